"""Measure the test scores of EndToEndModel, beside those of the default model on the same frozen encoder and split."""

import json
from statistics import mean
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import balanced_accuracy_score

import affectnet
from affectnet.features import Context, SpeechEncoder, TextEncoder
from benchmarks.accuracy import Metric, compute_weighted_f1
from benchmarks.cross_corpus import LABEL_SETTINGS
from benchmarks.support.corpora import create_text_encoder, read_corpus
from benchmarks.support.harness import Benchmark, run_benchmark

WITHIN_CORPORA = ("cremad", "banglaser", "nemo")
TRAINING_CORPORA, UNSEEN_CORPORA = ("cremad", "banglaser", "emodb"), ("nemo", "ased", "urdu", "emovo")
TEST_SPEAKER_FRACTION, VALIDATION_SPEAKER_FRACTION = 0.3, 0.12
# This validation speaker has nine of a training speaker's recordings, which the leakage check rejects.
EXCLUDED_SPEAKERS = {"banglaser": ["19"]}
CONTEXT_TURNS = 4


def split_by_speaker(rows: pd.DataFrame, test_fraction: float) -> pd.DataFrame:
    """Return ``rows`` with a fixed speaker-independent split, in which ``test_fraction`` of the speakers are test."""
    speakers = np.random.default_rng(0).permutation(sorted(set(rows["speaker"])))
    test_count = round(len(speakers) * test_fraction)
    validation_count = max(1, round(len(speakers) * VALIDATION_SPEAKER_FRACTION))
    splits = dict.fromkeys(speakers[: test_count + validation_count], "dev") | dict.fromkeys(
        speakers[:test_count], "test"
    )
    return rows.assign(split=[splits.get(speaker, "train") for speaker in rows["speaker"]])


def predict_test_rows(benchmark: Benchmark, name: str, is_end_to_end: bool, **settings: Any) -> pd.DataFrame:
    """Train a model on the ``data`` keys in ``settings``, and return its final prediction for each test row."""
    model = affectnet.EndToEndModel(**json.loads(benchmark.options["model"] or "{}")) if is_end_to_end else None
    run = affectnet.fit(
        affectnet.AffectData(**settings),
        model,
        out=benchmark.create_directory(f"{name}_{'end_to_end' if is_end_to_end else 'frozen'}"),
        report=False,
        trainer=benchmark.select_size({}, {"max_epochs": 1}),
    )
    return run.predictions.query("split == 'test' and fold == 'all'")


def predict_from_speech(benchmark: Benchmark, name: str, **settings: Any) -> list[pd.DataFrame]:
    """Return the test predictions of the end-to-end model and of the frozen model."""
    model = benchmark.options["speech_encoder"] or "openai/whisper-tiny"
    encoders = SpeechEncoder(model, trainable_layers=benchmark.select_size("all", 1)), SpeechEncoder(model)
    return [
        predict_test_rows(benchmark, name, bool(encoder.trainable_layers), features={"voice": encoder}, **settings)
        for encoder in encoders
    ]


def compute_score(predictions: pd.DataFrame, metric: Metric = balanced_accuracy_score) -> float:
    return float(metric(predictions["truth"].to_numpy(), predictions["prediction"].to_numpy()))


def measure_within_corpus(benchmark: Benchmark) -> None:
    gains = []
    for name in benchmark.select_size(WITHIN_CORPORA, WITHIN_CORPORA[:1]):
        rows = split_by_speaker(read_corpus(benchmark, name), TEST_SPEAKER_FRACTION)
        rows = rows[~rows["speaker"].isin(EXCLUDED_SPEAKERS.get(name, []))]
        end_to_end, frozen = map(
            compute_score, predict_from_speech(benchmark, name, manifest=rows, targets=["emotion"])
        )
        gains.append(end_to_end - frozen)
        benchmark.record(f"{name}: UAR gain on new speakers", gains[-1], -0.01, end_to_end=end_to_end, frozen=frozen)
    benchmark.record("Within a corpus: mean UAR gain", mean(gains), 0.01)


def measure_cross_corpus(benchmark: Benchmark) -> None:
    manifest: dict[str, Any] = {
        name: split_by_speaker(read_corpus(benchmark, name), test_fraction=0)
        for name in benchmark.select_size(TRAINING_CORPORA, TRAINING_CORPORA[:1])
    }
    for name in benchmark.select_size(UNSEEN_CORPORA, UNSEEN_CORPORA[:1]):
        manifest[name] = {"manifest": read_corpus(benchmark, name), "test_only": True}
    end_to_end, frozen = (
        {name: compute_score(rows) for name, rows in predictions.groupby("corpus")}
        for predictions in predict_from_speech(benchmark, "cross_corpus", manifest=manifest, **LABEL_SETTINGS)
    )
    gain = mean(end_to_end.values()) - mean(frozen.values())
    benchmark.record("Unseen corpora: mean UAR gain", gain, 0.03, end_to_end=end_to_end, frozen=frozen)


def measure_meld(benchmark: Benchmark) -> None:
    words = create_text_encoder(benchmark)
    text_settings: dict[str, Any] = {
        "trainable_layers": benchmark.select_size("all", 1),
        "context_turns": CONTEXT_TURNS,
    }
    text_settings |= json.loads(benchmark.options["text_settings"] or "{}")
    settings = {"manifest": read_corpus(benchmark, "meld"), "targets": ["emotion"]}
    end_to_end, frozen = (
        compute_score(
            predict_test_rows(benchmark, "meld", is_end_to_end, features=features, **settings), compute_weighted_f1
        )
        for is_end_to_end, features in [
            (True, {"words": TextEncoder(words.model, **text_settings)}),
            (False, {"words": words, "before": Context("words")}),
        ]
    )
    benchmark.record("MELD with earlier turns: weighted F1", end_to_end, 0.64, frozen=frozen, **text_settings)


if __name__ == "__main__":
    run_benchmark(
        "end_to_end",
        __doc__,
        {"within_corpus": measure_within_corpus, "cross_corpus": measure_cross_corpus, "meld": measure_meld},
        model="arguments of EndToEndModel, as JSON",
        speech_encoder="the speech model, by default openai/whisper-tiny",
        text_settings="arguments of the fine-tuned TextEncoder, as JSON",
    )
