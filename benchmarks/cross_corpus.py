"""Measure leave-one-corpus-out UAR with whisper-base, on the four emotions that EmoDB, nEMO, ASED and URDU share."""

from statistics import mean
from typing import Any

import affectnet
from benchmarks.support.corpora import create_speech_encoder, read_corpus
from benchmarks.support.harness import Benchmark, get_pooled_score, run_benchmark

CORPORA = ("emodb", "nemo", "ased", "urdu")
LABEL_SETTINGS: dict[str, Any] = {
    "targets": {"emotion": ["anger", "happiness", "neutral", "sadness"]},
    "relabel": {"emotion": {"angry": "anger", "happy": "happiness", "sad": "sadness"}},
    "other_labels": "drop",
}
# The data settings, and the target for the mean UAR.
CONDITIONS: dict[str, tuple[dict[str, Any], float | None]] = {
    "defaults": ({}, 0.56),
    "within_speakers: false": ({"within_speakers": False}, None),
    "center: corpus": ({"center": "corpus"}, 0.68),
}


def compute_mean_uar(benchmark: Benchmark, **settings: Any) -> float:
    features: dict[str, Any] = {"voice": create_speech_encoder(benchmark, "base")}
    data = affectnet.AffectData(features=features, **LABEL_SETTINGS, **settings)
    return mean(
        get_pooled_score(affectnet.fit(data, out=benchmark.create_directory("run"), seed=seed, report=False), "uar")
        for seed in range(benchmark.select_size(3, 1))
    )


def measure_held_out_corpora(benchmark: Benchmark) -> None:
    manifests = {name: read_corpus(benchmark, name) for name in benchmark.select_size(CORPORA, CORPORA[:2])}
    for condition, (settings, minimum) in CONDITIONS.items():
        scores = {}
        for name, rows in manifests.items():
            manifest = manifests | {name: {"manifest": rows, "test_only": True}}
            scores[name] = compute_mean_uar(benchmark, manifest=manifest, **settings)
        benchmark.record(f"{condition}: UAR", mean(scores.values()), minimum, by_corpus=scores)


def measure_speaker_normalization(benchmark: Benchmark) -> None:
    rows = read_corpus(benchmark, "nemo")
    default, normalized = (compute_mean_uar(benchmark, manifest=rows, center=center) for center in (None, "speaker"))
    benchmark.record("nEMO: UAR gain from center: speaker", normalized - default, 0.08, default=default)


if __name__ == "__main__":
    parts = {"corpora": measure_held_out_corpora, "speakers": measure_speaker_normalization}
    run_benchmark("cross_corpus", __doc__, parts)
