"""Every benchmark runs at its tiny size, and a missed target fails a full-size run."""

import json
import runpy
import sys
from pathlib import Path

import pytest
from helpers import ROOT

from benchmarks.support.harness import run_benchmark

NAMES = sorted(path.stem for path in (ROOT / "benchmarks").glob("[a-z]*.py"))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_tiny_run_writes_finite_measurements(name, corpora, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, "--tiny", "--corpora", str(corpora), "--out", "results"])
    runpy.run_module(f"benchmarks.{name}", run_name="__main__")
    values = [
        measurement["value"] for measurement in json.loads(Path(f"results/{name}.json").read_text())["measurements"]
    ]
    assert values
    assert None not in values


def test_missed_target_sets_exit_status_after_writing_results(monkeypatch):
    def measure_example(benchmark):
        benchmark.record("score", 0.5, minimum=0.4)
        benchmark.record_speedup("fit", seconds=4, baseline_seconds=6, minimum=2)

    monkeypatch.setattr(sys, "argv", ["example", "--out", "results"])
    with pytest.raises(SystemExit, match="1"):
        run_benchmark("example", None, {"example": measure_example})
    measurements = json.loads(Path("results/example.json").read_text())["measurements"]
    assert [(item["value"], item["met"]) for item in measurements] == [(0.5, True), (1.5, False)]
