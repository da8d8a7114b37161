"""Time ``fit`` with ``EndToEndModel`` beside transformers' ``Trainer``, on a GPU if there is one.

Both train the same blocks of a random whisper-tiny or bert-base, on the same rows, epochs and batch size. Both validate
after each epoch, test, and save. The Trainer's time is scaled from one epoch, and from a sample where every clip is
padded to 30 s. Imports are not timed.

``fit`` starts with an empty cache and keeps its defaults, except for VAD, loudness normalisation and the report. So it
also extracts the frozen features and trains a head on them. It augments the waveforms if all blocks are trained, and
otherwise caches the lower blocks. The Trainer does none of this.
"""

import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, override

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

import affectnet
from affectnet.features import SpeechEncoder, TextEncoder
from benchmarks.support.harness import Benchmark, run_benchmark
from benchmarks.support.random_inputs import generate_inputs, save_random_model
from benchmarks.support.trainer_baseline import TextTask, TrainerTimings, WhisperTask, time_trainer

EPOCH_COUNT, BATCH_SIZE, CLASS_COUNT = 3, 16, 4
SPLIT_PATTERN = ["train"] * 8 + ["val", "test"]


@dataclass(frozen=True)
class Workload:
    """An architecture's size, its manifest ``column``, its number of rows on a CPU and on a GPU, and its target."""

    architecture: str
    layer_count: int
    width: int
    column: str
    cpu_row_count: int
    gpu_row_count: int
    min_speedup: float


WHISPER = Workload("whisper", 4, 384, "audio", cpu_row_count=1000, gpu_row_count=8000, min_speedup=3)
TEXT = Workload("bert", 12, 768, "text", cpu_row_count=2000, gpu_row_count=14_000, min_speedup=1.3)


class EpochTimer(Callback):
    """Measures the ``seconds`` of the training loop, with its validations and checkpoints."""

    seconds = 0.0

    def __deepcopy__(self, memo: object) -> "EpochTimer":
        return self  # fit copies its callbacks.

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.seconds -= time.perf_counter()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.seconds += time.perf_counter()


class FitTimings(NamedTuple):
    """The seconds of the frozen features' ``extraction``, of the ``fit`` after it, and of that fit's ``epochs``."""

    extraction: float
    fit: float
    epochs: float


def time_fit(workload: Workload, rows: pd.DataFrame, block_count: int, batch_size: int, directory: Path) -> FitTimings:
    manifest_path, timer = directory / "manifest.csv", EpochTimer()
    labels = "class_" + rows["label"].astype(str)
    rows.assign(label=labels).rename(columns={"input": workload.column}).to_csv(manifest_path, index=False)
    encoder_class = TextEncoder if workload.column == "text" else SpeechEncoder

    def create_data() -> affectnet.AffectData:
        return affectnet.AffectData(
            manifest=manifest_path,
            targets=["label"],
            features={"encoder": encoder_class(str(directory / "model"), trainable_layers=block_count)},
            cache_dir=directory / "cache",
            batch_size=batch_size,
            trim_pauses=False,
            normalize_level=False,
        )

    start_time, data = time.perf_counter(), create_data()
    data.trainer = Trainer(devices=1, logger=False)  # It selects the device.
    data.extract_features()
    fit_start_time = time.perf_counter()
    precision = "bf16-mixed" if torch.cuda.is_available() else "32-true"
    trainer = {"callbacks": [timer], "precision": precision, "devices": 1}
    model = affectnet.EndToEndModel(epochs=EPOCH_COUNT)
    affectnet.fit(create_data(), model, out=directory / "run", report=False, trainer=trainer)
    return FitTimings(fit_start_time - start_time, time.perf_counter() - fit_start_time, timer.seconds)


def measure_training(workload: Workload, block_count: int, benchmark: Benchmark) -> None:
    has_gpu, directory = torch.cuda.is_available(), benchmark.create_directory(workload.architecture)
    row_count = int(benchmark.options["rows"] or (workload.gpu_row_count if has_gpu else workload.cpu_row_count))
    row_count = benchmark.select_size(row_count, 40)
    batch_size = benchmark.select_size(BATCH_SIZE, 8)
    is_whole = block_count == workload.layer_count
    layer_count, block_count = benchmark.select_size((workload.layer_count, block_count), (2, 2 if is_whole else 1))
    name = f"{workload.architecture}, top {block_count} of {layer_count} blocks"
    save_random_model(
        workload.architecture, layer_count, directory / "model", benchmark.select_size(workload.width, 64)
    )
    rows = pd.DataFrame({"input": generate_inputs(workload.column, row_count, directory)})
    rows["label"] = np.arange(row_count) // len(SPLIT_PATTERN) % CLASS_COUNT
    rows["split"] = np.resize(SPLIT_PATTERN, row_count)

    def time_baseline(task_class: type, sample: pd.DataFrame, **options: bool) -> TrainerTimings:
        create_task = partial(task_class, directory / "model", CLASS_COUNT, **options)
        return time_trainer(create_task, sample, block_count, batch_size, directory / "baseline")

    fit_timings = time_fit(workload, rows, block_count, batch_size, directory)
    seconds = fit_timings.extraction + fit_timings.fit
    if workload is TEXT:
        timings = time_baseline(TextTask, rows)
    else:
        # On a CPU, one batch of 30 s windows takes about half a minute.
        sample = rows if has_gpu else rows[: batch_size * len(SPLIT_PATTERN) // SPLIT_PATTERN.count("train")]
        timings = time_baseline(WhisperTask, sample)
        patched_seconds = time_baseline(WhisperTask, rows, is_patched=True).compute_total(rows["split"], EPOCH_COUNT)
        benchmark.record(f"{name}, against a Trainer without 30 s padding: speed-up", patched_seconds / seconds)
    total_seconds = timings.compute_total(rows["split"], EPOCH_COUNT)
    benchmark.record_speedup(f"{name}, {row_count} rows", seconds, total_seconds, workload.min_speedup)
    benchmark.record(f"{name}, with cached frozen features: speed-up", total_seconds / fit_timings.fit)
    epoch_seconds = EPOCH_COUNT * timings.compute_epoch(rows["split"])
    benchmark.record(f"{name}, epochs alone: speed-up", epoch_seconds / fit_timings.epochs)


if __name__ == "__main__":
    parts = {
        "whisper_all": partial(measure_training, WHISPER, 4),
        "whisper_top": partial(measure_training, WHISPER, 2),
        "text_all": partial(measure_training, TEXT, 12),
        "text_top": partial(measure_training, TEXT, 4),
    }
    run_benchmark("training_speed", __doc__, parts, rows="the number of rows, instead of the default for the device")
