"""Measure the UAR on held-out speakers after training on 50, 100 and 400 clips, with and without the ready model."""

from collections.abc import Iterator
from functools import partial
from statistics import mean, stdev
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import balanced_accuracy_score

import affectnet
from affectnet.data.labels.emotions import canonicalize_emotions
from benchmarks.support.corpora import read_corpus
from benchmarks.support.harness import Benchmark, run_benchmark

# The number of test speakers of each corpus. The clips to train on are drawn from the other speakers.
TEST_SPEAKER_COUNTS = {"nemo": 4, "emovo": 2}
# The number of draws, by the number of clips in each.
DRAW_COUNTS = {50: 3, 100: 3, 400: 2}
# The validation folds within a draw, each of which trains one member of the ensemble.
FOLD_COUNT = 3
# The tolerated UAR below the best alternative, which is about one standard deviation between draws.
MAX_LOSS = 0.02


def split_speakers(rows: pd.DataFrame, test_speaker_count: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the rows to draw from, and the test rows."""
    speakers = np.random.default_rng(0).permutation(sorted(rows["speaker"].unique()))
    is_test = rows["speaker"].isin(speakers[-test_speaker_count:])
    return rows[~is_test], rows[is_test]


def draw_clips(rows: pd.DataFrame, clip_count: int, seed: int) -> pd.DataFrame:
    """Sample at most ``clip_count`` rows, with equally many of each class as far as possible."""
    shuffled = rows.sample(frac=1, random_state=seed)
    return shuffled.iloc[np.argsort(shuffled.groupby("emotion").cumcount(), kind="stable")[:clip_count]].sort_index()


def score_unchanged_model(source: str, test_rows: pd.DataFrame, cache_dir: str | None) -> float:
    """Return the UAR of ``source`` when it chooses among the corpus's classes."""
    table = affectnet.Predictor(source, cache_dir=cache_dir).predict(test_rows[["id", "audio"]], whole=True)
    probabilities = pd.DataFrame({name: table[f"emotion_prob_{name}"] for name in test_rows["emotion"].unique()})
    return balanced_accuracy_score(test_rows["emotion"], probabilities.fillna(0).idxmax(axis=1))


def iter_fit_scores(
    benchmark: Benchmark, source: str, rows: pd.DataFrame, seed: int, **settings: Any
) -> Iterator[tuple[str, float]]:
    """Yield the test UAR of each model, all on the features of ``source``."""
    adapted = affectnet.EndToEndModel(init_from=source)
    data = adapted.add_source_features(affectnet.AffectData(rows, ["emotion"], **settings))
    models = {"init_from": adapted, "AffectModel": affectnet.AffectModel(), "EndToEndModel": affectnet.EndToEndModel()}
    for name, model in models.items():
        run = affectnet.fit(data, model, out=benchmark.create_directory("run"), seed=seed, report=False)
        yield name, run.results.query("split == 'test' and fold == 'all' and metric == 'uar'")["value"].item()


def measure_corpus(corpus: str, benchmark: Benchmark) -> None:
    if benchmark.is_tiny and corpus != "nemo":
        return
    source, cache_dir = benchmark.options["source"] or "pretrained", benchmark.options["cache_dir"]
    rows = read_corpus(benchmark, corpus)[["id", "audio", "speaker", "emotion"]]
    rows["emotion"] = canonicalize_emotions(rows["emotion"])
    pool, test_rows = split_speakers(rows, TEST_SPEAKER_COUNTS[corpus])
    unchanged_score = score_unchanged_model(source, test_rows, cache_dir)
    benchmark.record(f"{corpus}, unchanged: UAR", unchanged_score, test_rows=len(test_rows))

    for clip_count, draw_count in benchmark.select_size(DRAW_COUNTS, {50: 1}).items():
        scores: dict[str, list[float]] = {}
        for seed in range(draw_count):
            clips = draw_clips(pool, clip_count, seed)
            manifest = pd.concat([clips.assign(split="train"), test_rows.assign(split="test")])
            folds = benchmark.select_size(FOLD_COUNT, 2)
            for name, score in iter_fit_scores(benchmark, source, manifest, seed, cache_dir=cache_dir, folds=folds):
                scores.setdefault(name, []).append(score)
        best_alternative = max(unchanged_score, mean(scores["AffectModel"]), mean(scores["EndToEndModel"]))
        for name, values in scores.items():
            minimum = best_alternative - MAX_LOSS if name == "init_from" else None
            deviation = round(stdev(values), 3) if len(values) > 1 else None
            benchmark.record(f"{corpus}, {len(clips)} clips, {name}: UAR", mean(values), minimum, sd=deviation)


if __name__ == "__main__":
    run_benchmark(
        "few_shot",
        __doc__,
        {corpus: partial(measure_corpus, corpus) for corpus in TEST_SPEAKER_COUNTS},
        source="the model to start from; by default the ready model",
        cache_dir="the feature cache; by default the usual one",
    )
