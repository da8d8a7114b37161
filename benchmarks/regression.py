"""Time ``fit``, ``ablate`` and ``predict`` beside an earlier git revision, and measure their growth with the rows.

The two sides alternate, as whole commands, and each figure is the fastest of three runs. Training reads a full cache.
"""

import io
import subprocess
import tarfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.support.corpora import make_finnaffect_features, write_manifest
from benchmarks.support.harness import (
    RAW_AUDIO,
    ROOT,
    Benchmark,
    format_data_options,
    make_component,
    run_benchmark,
    time_command,
)

MAX_SLOWDOWN = 1.05


def export_revision(benchmark: Benchmark) -> Path:
    """Return a directory with the source of ``--revision``, or this checkout if none is given."""
    if not benchmark.options["revision"]:
        return ROOT
    directory = benchmark.create_directory("source")
    archive = subprocess.check_output(["git", "archive", benchmark.options["revision"]], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(directory, filter="data")
    return directory


def compare_command(benchmark: Benchmark, name: str, sources: Sequence[Path], *arguments: str) -> None:
    """Record the ratio of the times from two source directories. ``{side}`` in an argument becomes 0 or 1."""
    seconds: list[list[float]] = [[], []]
    for _ in range(benchmark.select_size(3, 1)):
        for side, source_directory in enumerate(sources):
            side_arguments = [argument.replace("{side}", str(side)) for argument in arguments]
            seconds[side].append(time_command(*side_arguments, source_directory=source_directory).seconds)
    earlier, current = map(min, seconds)
    benchmark.record(f"{name}: time ratio", current / earlier, None, MAX_SLOWDOWN, earlier=earlier, current=current)


def measure_tables(benchmark: Benchmark) -> None:
    sources = (export_revision(benchmark), ROOT)
    options = format_data_options(
        manifest=write_manifest(benchmark, "finnaffect"),
        targets=["valence"],
        features=make_finnaffect_features(benchmark),
    )
    output = (f"--out={benchmark.create_directory('tables')}/{{side}}", "--overwrite")
    for command in ("fit", "ablate"):
        compare_command(benchmark, f"{command} on FinnAffect", sources, command, *options, *output)


def measure_audio(benchmark: Benchmark) -> None:
    sources, directory = (export_revision(benchmark), ROOT), benchmark.create_directory("audio")
    manifest_path = write_manifest(benchmark, "emodb")
    options = format_data_options(
        manifest=manifest_path,
        targets=["emotion"],
        features={"voice": make_component("SpeechEncoder", model="openai/whisper-tiny")},
        cache_dir=directory / "cache",
    )
    # Releases differ in their default VAD, so neither side uses one.
    options += RAW_AUDIO
    time_command("extract", *options)
    compare_command(benchmark, "fit on EmoDB", sources, "fit", *options, f"--out={directory}/{{side}}", "--overwrite")
    for clip_count in benchmark.select_size((1, 300), (1,)):
        input_path = directory / f"{clip_count}.csv"
        pd.read_csv(manifest_path)[["audio"]].head(clip_count).to_csv(input_path, index=False)
        arguments = [f"--ckpt_path={directory}/{{side}}/model.ckpt", f"--input={input_path}", "--overwrite"]
        arguments.append(f"--out={directory}/predictions.csv")
        compare_command(benchmark, f"predict on {clip_count} clips", sources, "predict", *arguments)


def measure_growth(benchmark: Benchmark) -> None:
    """Time ``fit`` on a random table of 768 columns, and on ten times its rows."""
    random, seconds = np.random.default_rng(0), []
    for row_count in benchmark.select_size((10_000, 100_000), (100, 1000)):
        directory = benchmark.create_directory("growth")
        table = pd.DataFrame(random.standard_normal((row_count, 768), np.float32)).add_prefix("x")
        table.rename_axis("id").reset_index().to_parquet(directory / "table.parquet")
        rows = pd.DataFrame({"speaker": table.index // 20, "rating": table["x0"] + random.standard_normal(row_count)})
        rows.to_csv(directory / "manifest.csv", index_label="id")
        features = {"table": make_component("FeatureTable", path=str(directory / "table.parquet"))}
        options = format_data_options(
            manifest=directory / "manifest.csv", targets=["rating"], features=features, seeds=1
        )
        usage = time_command("fit", *options, f"--out={directory / 'run'}")
        seconds.append(usage.seconds)
    benchmark.record("fit on ten times the rows: time ratio", seconds[1] / seconds[0], maximum=10, seconds=seconds)
    benchmark.record("fit on the larger table: peak GB", usage.peak_gb, maximum=4)


if __name__ == "__main__":
    parts = {"tables": measure_tables, "audio": measure_audio, "growth": measure_growth}
    run_benchmark("regression", __doc__, parts, revision="a git revision; by default this checkout, to show the noise")
