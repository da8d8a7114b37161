"""Command-line options, timing of commands, and the JSON results of a benchmark."""

import json
import math
import os
import platform
import shutil
import subprocess
import sys
import time
from argparse import ArgumentParser
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import torch

import affectnet

ROOT = Path(__file__).parents[2]
# For comparisons with a baseline that has neither VAD nor loudness normalisation.
RAW_AUDIO = ("--data.trim_pauses", "false", "--data.normalize_level", "false")


@dataclass
class Benchmark:
    """The settings of one benchmark run, and its measurements so far.

    Args:
        corpora_directory: The directory with a subdirectory for each corpus.
        work_directory: The directory for manifests and runs.
        is_tiny: Whether to use minimal sizes, which exercise the code but measure nothing useful.
        options: The benchmark's additional command-line options.
    """

    corpora_directory: Path
    work_directory: Path
    is_tiny: bool
    options: dict[str, Any]
    measurements: list[dict[str, Any]] = field(default_factory=list)

    def select_size[Size](self, full: Size, tiny: Size) -> Size:
        return tiny if self.is_tiny else full

    def record(
        self, name: str, value: float, minimum: float | None = None, maximum: float | None = None, **details: Any
    ) -> None:
        """Store and print a measurement. ``minimum`` and ``maximum`` are its target."""
        is_met = (minimum is None or value >= minimum) and (maximum is None or value <= maximum)
        measurement = {
            "name": name,
            "value": float(value) if math.isfinite(value) else None,
            "minimum": minimum,
            "maximum": maximum,
            "met": bool(is_met),
        }
        self.measurements.append(measurement | details)
        print(f"{'met   ' if is_met else 'MISSED'} {name}: {value:.4g} {details or ''}", flush=True)

    def record_speedup(self, name: str, seconds: float, baseline_seconds: float, minimum: float) -> None:
        timings = {"seconds": round(seconds, 2), "baseline_seconds": round(baseline_seconds, 2)}
        self.record(f"{name}: speed-up", baseline_seconds / seconds, minimum, None, **timings)

    def create_directory(self, name: str) -> Path:
        """Return an empty subdirectory of ``work_directory``, so that no run resumes an earlier one."""
        directory = self.work_directory / name
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        return directory


@dataclass(frozen=True)
class ResourceUsage:
    """A command's wall time, and the peak resident memory of its processes, sampled twice a second."""

    seconds: float
    peak_gb: float


def time_command(*arguments: object, source_directory: Path = ROOT, **environment: object) -> ResourceUsage:
    """Run an affectnet command in a new process, from the code in ``source_directory``."""
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    command = [sys.executable, str(source_directory / "train.py"), *map(str, arguments)]
    start, peak_bytes = time.perf_counter(), 0
    # A study's workers start with "python -m", which imports from the working directory first.
    process = psutil.Popen(command, cwd=source_directory, env=variables, stdout=subprocess.DEVNULL)
    while process.returncode is None:
        with suppress(psutil.NoSuchProcess):
            members = (process, *process.children(recursive=True))
            peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in members))
        with suppress(psutil.TimeoutExpired):
            process.wait(0.5)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return ResourceUsage(time.perf_counter() - start, peak_bytes / 1e9)


def make_component(class_path: str, **init_args: object) -> dict[str, Any]:
    return {"class_path": class_path, "init_args": init_args}


def format_data_options(**settings: object) -> list[str]:
    """Return the command-line options that set the ``data`` keys to ``settings``."""
    values = {key: json.dumps(value) if isinstance(value, dict | list) else value for key, value in settings.items()}
    return [f"--data.{key}={value}" for key, value in values.items()]


def get_pooled_score(run: affectnet.Run, metric: str) -> float:
    """Return the test score of fold ``all``. With several corpora, it is their mean."""
    return run.statistics["result"].query("metric == @metric")["value"].iloc[0]


def describe_machine() -> dict[str, Any]:
    return {
        "python": platform.python_version(),
        "affectnet": affectnet.__version__,
        "torch": version("torch"),
        "cpu_count": os.cpu_count(),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
    }


def run_benchmark(
    name: str, description: str | None, parts: Mapping[str, Callable[[Benchmark], None]], **extra_options: str
) -> None:
    """Parse the command line, run the selected ``parts``, and write ``OUT/<name>.json``.

    The exit status is 1 if a full-size run misses a target.

    Args:
        name: The name of the results file and of the work directory.
        description: The text of ``--help``.
        parts: The functions that record measurements, by the names that ``--only`` takes.
        extra_options: The help text of each additional option.
    """
    parser = ArgumentParser(description=description)
    parser.add_argument("--corpora", type=Path, default=Path("corpora"), help="has a subdirectory for each corpus")
    parser.add_argument("--out", type=Path, default=ROOT / "benchmarks/results", help="gets the JSON and the runs")
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts), help="the parts to run")
    parser.add_argument("--tiny", action="store_true", help="use minimal sizes, and ignore the targets")
    for option, help_text in extra_options.items():
        parser.add_argument(f"--{option}", help=help_text)
    options = parser.parse_args()

    benchmark = Benchmark(options.corpora.resolve(), options.out.resolve() / name, options.tiny, vars(options))
    benchmark.work_directory.mkdir(parents=True, exist_ok=True)
    for part in options.only:
        parts[part](benchmark)
    results = {"tiny": options.tiny, "machine": describe_machine(), "measurements": benchmark.measurements}
    (options.out / f"{name}.json").write_text(json.dumps(results, indent=1, default=float) + "\n")
    if not options.tiny and not all(measurement["met"] for measurement in benchmark.measurements):
        sys.exit(1)
