"""Run every command on CUDA, and time ``extract`` and end-to-end ``fit`` beside a tuned transformers script.

Without a GPU it runs on the CPU and says so. It needs neither a network nor a corpus: the inputs are generated, and the
encoders are base-size with random weights, unless options name local models.

Both sides of a timing run in this process, after a warm-up, so imports are excluded. Both include loading the model and
reading the files. affectnet starts from an empty cache, and also validates the corpus and writes its run directory.
"""

import gc
import io
import math
import time
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from affectnet.cli import COMMANDS, main
from benchmarks.support import all_commands
from benchmarks.support.batched_encoding import extract_embeddings, supports_bfloat16, train_classifier
from benchmarks.support.harness import RAW_AUDIO, Benchmark, format_data_options, make_component, run_benchmark
from benchmarks.support.random_inputs import BASE_WIDTH, HEAD_WIDTH, generate_inputs, save_random_model

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
COLUMNS_BY_ARCHITECTURE = {"whisper": "audio", "wav2vec2": "audio", "bert": "text"}
# The number of inputs, by device type and column.
EXTRACTION_SIZES = {"cuda": {"audio": 5000, "text": 50_000}, "cpu": {"audio": 32, "text": 1000}}
TRAINING_SIZES = {"cuda": {"audio": 1500, "text": 5000}, "cpu": {"audio": 20, "text": 200}}
WARM_UP_SIZE = 10
EPOCH_COUNT = 3
TRAINING_BATCH_SIZE = 32 if DEVICE.type == "cuda" else 4
# The splits of every five rows.
SPLIT_CYCLE = ("train", "train", "train", "dev", "test")
MIN_SPEEDUP = 1.2
# It downloads an environment, and computes nothing.
SKIPPED_COMMANDS = {"install-trankit"}
# The limit for a rating with unit variance. A GPU may compute in bfloat16.
MAX_DEVICE_DIFFERENCE = 0.05


def run_command(*arguments: object) -> None:
    with redirect_stdout(io.StringIO()):
        main([str(argument) for argument in arguments])


def time_call(function: Callable[[], object]) -> float:
    """Return the wall time of ``function``, including the GPU work that it queues."""
    gc.collect()
    start = time.perf_counter()
    function()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def prepare_model(benchmark: Benchmark, architecture: str, is_small: bool) -> Path:
    """Return the directory that the option ``--<architecture>`` names, or else that of a random model."""
    if benchmark.options[architecture]:
        return Path(benchmark.options[architecture]).resolve()
    layer_count, width = (2, HEAD_WIDTH) if is_small else (12, BASE_WIDTH)
    directory = benchmark.work_directory / f"models/{architecture}_{width}"
    if not directory.exists():
        save_random_model(architecture, layer_count, directory, width)
    return directory


def measure_commands(benchmark: Benchmark) -> None:
    """Record each command's seconds and peak GPU memory. A failed command has no value, and the others still run."""
    directory = benchmark.create_directory("commands")
    all_commands.write_corpus(directory / "corpus")
    architectures = benchmark.select_size(list(COLUMNS_BY_ARCHITECTURE), ["whisper", "bert"])
    models = {name: prepare_model(benchmark, name, is_small=True) for name in architectures}
    command_lines = all_commands.list_command_lines(directory, models, DEVICE.type)
    for label, arguments in command_lines.items():
        if DEVICE.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        try:
            seconds = time_call(partial(run_command, *arguments))
        except (Exception, SystemExit):
            traceback.print_exc()
            seconds = math.nan
        gpu_megabytes = round((torch.cuda.max_memory_allocated() - initial_bytes) / 1e6, 1)
        benchmark.record(f"{label} on {DEVICE.type}: seconds", seconds, minimum=0, gpu_megabytes=gpu_megabytes)

    untested = COMMANDS.keys() - SKIPPED_COMMANDS - {arguments[0] for arguments in command_lines.values()}
    benchmark.record("commands that were not run", len(untested), maximum=0, names=sorted(untested))
    for name in ("frozen", "end_to_end"):
        paths = [all_commands.get_predictions_path(directory, name, is_reference) for is_reference in (False, True)]
        if all(path.exists() for path in paths):
            ratings, reference = (pd.read_csv(path)["arousal"] for path in paths)
            difference = (ratings - reference).abs().max()
            benchmark.record(f"{name}: largest difference from the CPU", difference, maximum=MAX_DEVICE_DIFFERENCE)


def format_options(
    rows: pd.DataFrame, model_directory: Path, directory: Path, **encoder_arguments: object
) -> list[str]:
    """Write ``rows`` as a manifest, and return the options that encode its input column with an empty cache."""
    rows.to_csv(directory / "manifest.csv", index=False)
    class_name = "TextEncoder" if "text" in rows else "SpeechEncoder"
    features = {"encoder": make_component(class_name, model=str(model_directory), **encoder_arguments)}
    options = format_data_options(manifest=directory / "manifest.csv", features=features, cache_dir=directory / "cache")
    return [*options, *RAW_AUDIO, f"--trainer.accelerator={DEVICE.type}", "--trainer.enable_progress_bar=false"]


def time_extraction(model_directory: Path, column: str, inputs: list[str], directory: Path) -> tuple[float, float]:
    """Return the seconds of ``extract`` and of the baseline."""
    options = format_options(pd.DataFrame({column: inputs}), model_directory, directory)
    baseline = partial(extract_embeddings, model_directory, inputs, DEVICE, directory / "embeddings.npy")
    return time_call(partial(run_command, "extract", *options)), time_call(baseline)


def time_training(model_directory: Path, column: str, inputs: list[str], directory: Path) -> tuple[float, float]:
    """Return the seconds of ``fit`` and of the baseline. Both train all blocks, with mean pooling of the last layer."""
    indices = np.arange(len(inputs))
    labels = indices // len(SPLIT_CYCLE) % 2
    rows = pd.DataFrame({column: inputs, "emotion": np.array(["anger", "neutral"])[labels]})
    rows["split"] = np.resize(SPLIT_CYCLE, len(rows))
    options = [
        *format_options(rows, model_directory, directory, layer="last", trainable_layers="all"),
        *format_data_options(targets=["emotion"], seeds=1, batch_size=TRAINING_BATCH_SIZE),
        *("--model=EndToEndModel", f"--model.epochs={EPOCH_COUNT}", "--model.pooling=mean", "--model.lora_rank=0"),
        *("--model.augment=false", "--model.frozen_weight=0"),
        f"--trainer.precision={'bf16-mixed' if supports_bfloat16(DEVICE) else '32-true'}",
        *(f"--out={directory / 'run'}", "--report=false"),
    ]
    inputs_by_split = {str(split): split_rows[column].to_dict() for split, split_rows in rows.groupby("split")}
    baseline_arguments = (model_directory, inputs_by_split, torch.tensor(labels), DEVICE)
    baseline = partial(train_classifier, *baseline_arguments, EPOCH_COUNT, TRAINING_BATCH_SIZE)
    return time_call(partial(run_command, "fit", *options)), time_call(baseline)


def measure_speedup(command: str, architecture: str, benchmark: Benchmark) -> None:
    time_both, sizes = (time_extraction, EXTRACTION_SIZES) if command == "extract" else (time_training, TRAINING_SIZES)
    column, name = COLUMNS_BY_ARCHITECTURE[architecture], f"{command}_{architecture}"
    model_directory = prepare_model(benchmark, architecture, is_small=benchmark.is_tiny)
    input_count = benchmark.select_size(sizes[DEVICE.type][column], WARM_UP_SIZE)
    inputs = generate_inputs(column, input_count, benchmark.create_directory("inputs"))
    if not benchmark.is_tiny:
        warm_up_model = model_directory if DEVICE.type == "cuda" else prepare_model(benchmark, architecture, True)
        time_both(warm_up_model, column, inputs[:WARM_UP_SIZE], benchmark.create_directory(name))
    seconds, baseline_seconds = time_both(model_directory, column, inputs, benchmark.create_directory(name))
    label = f"{command}, {architecture}, {input_count} inputs on {DEVICE.type}"
    benchmark.record_speedup(label, seconds, baseline_seconds, MIN_SPEEDUP)


if __name__ == "__main__":
    if DEVICE.type != "cuda":
        print("No CUDA device was found, so everything runs on the CPU. The results say nothing about a GPU.")
    timings = {
        f"{command}_{architecture}": partial(measure_speedup, command, architecture)
        for command in ("extract", "fit")
        for architecture in COLUMNS_BY_ARCHITECTURE
    }
    model_options = {
        name: f"a local directory to use in place of the random {name}" for name in COLUMNS_BY_ARCHITECTURE
    }
    run_benchmark("cuda", __doc__, {"commands": measure_commands} | timings, **model_options)
