"""Measure the coverage of the 90% prediction intervals on new speakers, and the confidence on short clips."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import affectnet
from affectnet.features import Columns, FeatureTable
from affectnet.features.vad.detection import detect_speech, split_into_frames
from affectnet.io.audio.decoding import SAMPLE_RATE, decode_audio
from benchmarks.support.corpora import create_speech_encoder, get_finnaffect_table_paths, read_corpus
from benchmarks.support.harness import Benchmark, run_benchmark

MIN_COVERAGE, MAX_COVERAGE = 0.85, 0.95
MODEL_CLASSES = (affectnet.AffectModel, affectnet.LinearProbe)
ROWS_BY_SPEAKER_COUNT = {5: 30, 10: 30, 40: 10}
SPLIT_KINDS = ("cross-validation", "test", "dev and test")
# For each trial: the SD between speakers over that within them, and the number of features.
TRIALS = tuple(product((0.5, 1.0), (8, 64)))
FRAGMENT_SECONDS, FRAGMENTS_PER_CLIP = (0.25, 0.5, 0.75, 1.0, 1.25), 2
MAX_OVERCONFIDENCE = 0.1


def generate_rows(
    random: np.random.Generator, weights: np.ndarray, effect: float, speaker_count: int, rows_per_speaker: int
) -> pd.DataFrame:
    """Generate features ``x0``, ``x1``, ... and a ``rating`` that is linear in them, with speaker offsets in both."""
    speakers = np.repeat(np.arange(speaker_count), rows_per_speaker)
    signal = random.normal(size=(len(speakers), len(weights)))
    features = signal + effect * random.normal(size=(speaker_count, len(weights)))[speakers]
    noise = 0.6 * effect * random.normal(size=speaker_count)[speakers] + 0.5 * random.normal(size=len(speakers))
    ratings = signal @ weights / np.linalg.norm(weights) + noise
    return pd.DataFrame(features).add_prefix("x").assign(rating=ratings, speaker=speakers)


def fit_run(benchmark: Benchmark, data: affectnet.AffectData, model: Any = None) -> affectnet.Run:
    trainer = {"enable_progress_bar": False}
    return affectnet.fit(data, model, out=benchmark.create_directory("run"), report=False, trainer=trainer)


def is_covered(predictions: pd.DataFrame, rows: pd.DataFrame, target: str) -> pd.Series:
    return rows[target].between(predictions[f"{target}_low"], predictions[f"{target}_high"])


def simulate_trial(benchmark: Benchmark, seed: int) -> Iterator[dict[str, Any]]:
    """Yield the coverage on 1,000 new speakers for each speaker count, split and model."""
    effect, feature_count = TRIALS[seed]
    features: dict[str, Any] = {"x": Columns([f"x{index}" for index in range(feature_count)])}
    conditions = list(product(ROWS_BY_SPEAKER_COUNT, SPLIT_KINDS, MODEL_CLASSES))
    for index, (speaker_count, split_kind, model_class) in enumerate(benchmark.select_size(conditions, conditions[:2])):
        random = np.random.default_rng([seed, index, feature_count])
        weights = random.normal(size=feature_count)
        rows = generate_rows(random, weights, effect, speaker_count + 2, ROWS_BY_SPEAKER_COUNT[speaker_count])
        is_test = rows["speaker"] >= speaker_count
        is_dev = (rows["speaker"] < speaker_count // 5) & (split_kind == "dev and test")
        rows["split"] = np.select([is_test, is_dev], ["test", "dev"], "train")
        if split_kind == "cross-validation":
            rows = rows[~is_test].drop(columns="split")
        predictor = fit_run(benchmark, affectnet.AffectData(rows, ["rating"], features), model_class()).predictor
        new_rows = generate_rows(random, weights, effect, 1000, 2)
        coverage = is_covered(predictor.predict(new_rows), new_rows, "rating").mean()
        yield {"condition": f"{speaker_count} speakers, {split_kind}", "coverage": coverage}


def measure_simulated(benchmark: Benchmark) -> None:
    seeds = range(benchmark.select_size(len(TRIALS), 1))
    runs = pd.DataFrame(row for seed in seeds for row in simulate_trial(benchmark, seed))
    for condition, coverage in runs.groupby("condition")["coverage"]:
        extremes = [coverage.min(), coverage.max()]
        benchmark.record(f"{condition}: coverage", coverage.mean(), MIN_COVERAGE, MAX_COVERAGE, extremes=extremes)


def measure_finnaffect(benchmark: Benchmark) -> None:
    """Score the test rows, which have five listeners' mean, and the unused rows, which have one listener's rating."""
    files = get_finnaffect_table_paths(benchmark)
    files["prosody"] = benchmark.corpora_directory / "finnaffect/prosody.parquet"
    features: dict[str, Any] = {name: FeatureTable(path) for name, path in files.items()}
    rows, targets = read_corpus(benchmark, "finnaffect"), ["valence", "arousal"]
    new_rows = rows.query("split != 'train'").reset_index(drop=True)
    for model_class in MODEL_CLASSES:
        predictor = fit_run(benchmark, affectnet.AffectData(rows, targets, features), model_class()).predictor
        predictions = predictor.predict(new_rows[["id"]], files=files)
        for target in targets:
            for split, coverage in is_covered(predictions, new_rows, target).groupby(new_rows["split"]).mean().items():
                name = f"FinnAffect, {model_class.__name__}, {target}, {split}: coverage"
                benchmark.record(name, coverage, MIN_COVERAGE, MAX_COVERAGE)


def cut_fragments(rows: pd.DataFrame, random: np.random.Generator) -> Iterator[tuple[int, float, np.ndarray]]:
    """Yield the row index, duration and samples of random fragments of speech, and of each whole clip (as ``inf``)."""
    for index, path in rows["audio"].items():
        samples = decode_audio(Path(path))
        frames = split_into_frames(torch.from_numpy(samples))
        speech_starts = np.flatnonzero(detect_speech(frames, "hybrid").numpy()) * len(samples) // len(frames)
        for seconds in random.choice(FRAGMENT_SECONDS, FRAGMENTS_PER_CLIP, replace=False):
            length = int(seconds * SAMPLE_RATE)
            start = random.integers(speech_starts[0], max(speech_starts[0] + 1, speech_starts[-1] - length))
            yield index, seconds, samples[start : start + length]
        yield index, np.inf, samples


def measure_short_clips(benchmark: Benchmark) -> None:
    """Compare confidence with accuracy on fragments of held-out speakers' CREMA-D clips."""
    rows = read_corpus(benchmark, "cremad", max_rows=600)[["id", "audio", "speaker", "emotion"]]
    features: dict[str, Any] = {"voice": create_speech_encoder(benchmark, "tiny")}
    run, outcomes = fit_run(benchmark, affectnet.AffectData(rows, ["emotion"], features)), []
    for fold, ids in run.predictions.query("split == 'test' and fold != 'all'").groupby("fold")["id"]:
        fragments = cut_fragments(rows[rows["id"].isin(ids)], np.random.default_rng(int(fold)))
        indices, durations, clips = zip(*fragments, strict=True)
        table = affectnet.Predictor(run.path / "model.ckpt", fold=int(fold)).predict(clips, sample_rate=SAMPLE_RATE)
        table["correct"] = table["emotion"] == rows["emotion"][list(indices)].to_numpy()
        outcomes.append(table.assign(seconds=durations, confidence=table.filter(like="_prob_").max(axis=1)))
    for seconds, table in pd.concat(outcomes).groupby("seconds"):
        scored = table[table["error"] == ""]
        benchmark.record(f"{seconds} s: share scored", len(scored) / len(table), 0.99 if seconds == np.inf else None)
        if len(scored) >= benchmark.select_size(50, 1):
            accuracy = scored["correct"].mean()
            overconfidence = scored["confidence"].mean() - accuracy
            benchmark.record(
                f"{seconds} s: overconfidence", overconfidence, None, MAX_OVERCONFIDENCE, accuracy=accuracy
            )


if __name__ == "__main__":
    parts = {"simulated": measure_simulated, "finnaffect": measure_finnaffect, "short_clips": measure_short_clips}
    run_benchmark("prediction_intervals", __doc__, parts)
