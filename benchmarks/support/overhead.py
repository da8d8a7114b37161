"""The fraction of a cold ``extract``'s wall time that is spent outside the encoder, on a CPU with default settings.

The target applies to whisper-base, which the example configs use. whisper-tiny is measured for comparison.

The encoder's time is that of ``SpeechEncoder.extract``, from waveforms to pooled vectors. Start-up (imports and loading
the model) is left out, and reported separately.
"""

import json
import subprocess
import sys

from benchmarks.support.corpora import create_speech_encoder, read_corpus
from benchmarks.support.harness import ROOT, Benchmark, format_data_options, make_component

CLIP_COUNT = 1000
MAX_OVERHEAD = 0.15


def measure_overhead(benchmark: Benchmark) -> None:
    rows = read_corpus(benchmark, "cremad", CLIP_COUNT + 1)[["audio"]]
    for size in benchmark.select_size(["base", "tiny"], ["tiny"]):
        directory = benchmark.create_directory(f"overhead_{size}")
        manifests = [directory / "warm_up.csv", directory / "manifest.csv"]
        rows[:1].to_csv(manifests[0], index=False)
        rows[1:].to_csv(manifests[1], index=False)
        model = create_speech_encoder(benchmark, size).model
        features = {"encoder": make_component("SpeechEncoder", model=model)}
        options = [*format_data_options(features=features, cache_dir=directory / "cache"), "--trainer.accelerator=cpu"]
        command = [sys.executable, "-m", "benchmarks.support.timed_extract", *map(str, manifests), *options]
        seconds = json.loads(subprocess.check_output(command, cwd=ROOT).splitlines()[-1])
        overhead, cpu_overhead = (
            1 - seconds[f"encoder{clock}"] / (seconds[f"total{clock}"] - seconds[f"load{clock}"])
            for clock in ("", "_cpu")
        )
        benchmark.record(
            f"whisper-{size}, {len(rows) - 1} Opus clips: fraction of time outside the encoder",
            overhead,
            maximum=MAX_OVERHEAD if size == "base" else None,
            cpu_fraction=round(cpu_overhead, 3),
            seconds={name: round(value, 2) for name, value in seconds.items()},
        )
