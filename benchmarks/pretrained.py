"""Measure the ready model's accuracy, calibration and robustness on four corpora that it was not trained on."""

from affectnet import Predictor
from benchmarks.support.harness import Benchmark, run_benchmark
from benchmarks.support.unseen_corpora import tabulate_scores

TARGETS = {
    "Four classes, mean UAR": {"minimum": 0.65},
    "Four classes with --center speaker, mean UAR without urdu": {"minimum": 0.80},
    "Six classes, nemo": {"minimum": 0.53},
    "Expected calibration error": {"maximum": 0.08},
    "UAR lost to a telephone band": {"maximum": 0.05},
    "UAR lost to noise at 10 dB": {"maximum": 0.04},
}


def measure_scores(benchmark: Benchmark) -> None:
    cache_directory = benchmark.options["cache_dir"] or benchmark.create_directory("cache")
    for name, score in tabulate_scores(benchmark, Predictor(cache_dir=cache_directory))["all"].items():
        benchmark.record(name, score.value, **TARGETS.get(name, {}), interval=f"{score.low:.3f} to {score.high:.3f}")


if __name__ == "__main__":
    run_benchmark("pretrained", __doc__, {"scores": measure_scores}, cache_dir="a feature cache to reuse")
