"""The speed and the validation scores of ``precision: int8`` beside float32."""

import time
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import recall_score
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import affectnet
from affectnet.features import SpeechEncoder, TextEncoder
from affectnet.features.pipeline.loading import CHUNK_ROWS
from affectnet.io.audio.decoding import SAMPLE_RATE
from benchmarks.support.corpora import read_corpus
from benchmarks.support.harness import Benchmark

PRECISIONS = ("full", "int8")
SPEECH_MODEL, TEXT_MODEL = "openai/whisper-base", "FacebookAI/roberta-base"
TINY_SPEECH_MODEL = "openai/whisper-tiny"
MIN_SPEEDUP = 1.5
# For each model, the chunks of its column that are timed.
CHUNK_COUNTS = {SPEECH_MODEL: 4, "facebook/wav2vec2-base-960h": 1, TEXT_MODEL: 2}
# By corpus: the number of rows that are scored.
ROW_COUNTS = dict.fromkeys(("ased", "banglaser", "cremad", "emodb", "emovo", "nemo", "urdu"), 350) | {"meld": 1500}
MAX_UAR_LOSS = 0.005
TEST_SPEAKER_FRACTION, FOLD_COUNT, RIDGE_PENALTY = 0.3, 4, 300.0


def measure_int8_speed(benchmark: Benchmark) -> None:
    """Time both precisions alternately on sorted chunks, as ``extract`` forms them, without loading or decoding."""
    random = np.random.default_rng(0)
    for model, chunk_count in benchmark.select_size(CHUNK_COUNTS, {TINY_SPEECH_MODEL: 1}).items():
        is_text = model == TEXT_MODEL
        encoder_class: Any = TextEncoder if is_text else SpeechEncoder
        if is_text:
            inputs = sorted(read_corpus(benchmark, "meld")["text"].dropna(), key=len)
        else:  # Noise with the lengths of EmoDB's clips.
            durations = np.sort(random.lognormal(0.95, 0.35, 535))
            inputs = [random.standard_normal(int(seconds * SAMPLE_RATE), np.float32) for seconds in durations]
        encoders = {precision: encoder_class(model, precision=precision) for precision in PRECISIONS}
        for encoder in encoders.values():
            encoder.load(torch.device("cpu"))
            encoder.extract(inputs[:1])
        chunk_size = benchmark.select_size(CHUNK_ROWS["text" if is_text else "audio"], 2)
        seconds: dict[str, float] = dict.fromkeys(PRECISIONS, 0.0)
        for start in np.linspace(0, len(inputs) - chunk_size, chunk_count + 2, dtype=int)[1:-1]:
            for precision, encoder in encoders.items():
                start_time = time.process_time()
                encoder.extract(inputs[start : start + chunk_size])
                seconds[precision] += time.process_time() - start_time
        benchmark.record_speedup(f"{model} in int8, CPU time", seconds["int8"], seconds["full"], MIN_SPEEDUP)


def measure_int8_accuracy(benchmark: Benchmark) -> None:
    """Compare the validation UAR of both precisions on each corpus. No test row is read."""
    differences = []
    for corpus, row_count in benchmark.select_size(ROW_COUNTS, {"emodb": 60}).items():
        rows = _select_development_rows(read_corpus(benchmark, corpus), row_count)
        encoder_class: Any = SpeechEncoder if "audio" in rows else TextEncoder
        model = benchmark.select_size(SPEECH_MODEL if "audio" in rows else TEXT_MODEL, TINY_SPEECH_MODEL)
        features = {precision: encoder_class(model, precision=precision) for precision in PRECISIONS}
        data = affectnet.AffectData(rows, [], features, cache_dir=benchmark.work_directory / "int8_cache")
        paths = affectnet.extract(data, out=benchmark.create_directory(corpus), trainer={"accelerator": "cpu"})
        scores = {path.stem: _compute_probe_uar(pd.read_parquet(path), rows) for path in paths}
        differences.append(scores["int8"] - scores["full"])
        benchmark.record(f"{corpus}: int8's change of UAR", differences[-1], row_count=len(rows), **scores)
    benchmark.record("int8's mean change of UAR", float(np.mean(differences)), -MAX_UAR_LOSS)


def _select_development_rows(rows: pd.DataFrame, row_count: int) -> pd.DataFrame:
    """Sample ``row_count`` rows outside the test split, which is 30% of the speakers if the corpus has none."""
    if "split" in rows:
        rows = rows[rows["split"] != "test"]
    else:
        speakers = np.random.default_rng(0).permutation(sorted(set(rows["speaker"])))
        rows = rows[~rows["speaker"].isin(speakers[: round(TEST_SPEAKER_FRACTION * len(speakers))])]
    rows = rows.sample(min(row_count, len(rows)), random_state=0)
    return rows.filter(["id", "audio", "text", "speaker", "emotion"]).reset_index(drop=True)


def _compute_probe_uar(table: pd.DataFrame, rows: pd.DataFrame) -> float:
    """Return the UAR of a ridge probe on unseen speakers, averaged over the layers above 0 to reduce its variance."""
    probe = make_pipeline(StandardScaler(), RidgeClassifier(RIDGE_PENALTY, class_weight="balanced"))
    layers = dict.fromkeys(column.partition("_")[0] for column in table if column.startswith("layer"))
    scores = []
    for layer in list(layers)[1:]:
        vectors = table.filter(like=f"{layer}_").to_numpy()
        predictions = cross_val_predict(
            probe, vectors, rows["emotion"], groups=rows["speaker"], cv=GroupKFold(FOLD_COUNT)
        )
        scores.append(recall_score(rows["emotion"], predictions, average="macro"))
    return float(np.mean(scores))
