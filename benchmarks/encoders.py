"""Time ``extract`` with an empty cache beside plain transformers, both as whole processes, on a GPU if there is one.

Speed depends only on sizes, so the models are base-size with random weights, and the inputs are generated with the
lengths of EmoDB's clips and MELD's lines. The baseline runs a sample, and is scaled to all the inputs.

The parts ``int8_speed`` and ``int8_accuracy`` compare int8 with float32 on a CPU, with published models.
"""

import json
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pandas as pd
import torch

from benchmarks.support.harness import (
    RAW_AUDIO,
    Benchmark,
    format_data_options,
    make_component,
    run_benchmark,
    time_command,
)
from benchmarks.support.int8 import measure_int8_accuracy, measure_int8_speed
from benchmarks.support.overhead import measure_overhead
from benchmarks.support.random_inputs import generate_inputs, save_random_model

# By column: the number of inputs and the baseline's sample size.
CPU_SIZES = {"audio": (300, 8), "text": (5000, 200)}
GPU_SIZES = {"audio": (15_000, 300), "text": (80_000, 300)}
MIN_GPU_SPEEDUP, MIN_CPU_SPEEDUPS = 5, {"bert": 3, "wav2vec2": 2, "whisper": 5}


def time_baseline(model_directory: Path, sample: list[str], input_count: int) -> float:
    """Return the baseline's start-up time plus its time for ``sample``, scaled to ``input_count`` inputs."""
    sample_path = model_directory.with_name("sample.json")
    sample_path.write_text(json.dumps(sample))
    script = Path(__file__).parent / "support/plain_encoding.py"
    start = time.perf_counter()
    encoding_seconds = float(subprocess.check_output([sys.executable, script, model_directory, sample_path]))
    return time.perf_counter() - start + encoding_seconds * (input_count / len(sample) - 1)


def measure_encoder(architecture: str, benchmark: Benchmark) -> None:
    column, extractor = ("text", "TextEncoder") if architecture == "bert" else ("audio", "SpeechEncoder")
    has_gpu = torch.cuda.is_available()
    input_count, sample_size = benchmark.select_size((GPU_SIZES if has_gpu else CPU_SIZES)[column], (4, 2))
    directory = benchmark.create_directory(architecture)
    model_directory = directory / "model"
    save_random_model(architecture, benchmark.select_size(12, 1), model_directory)
    inputs = generate_inputs(column, input_count, directory)
    pd.DataFrame({column: inputs}).to_csv(directory / "manifest.csv", index=False)
    options = format_data_options(
        manifest=directory / "manifest.csv",
        features={"encoder": make_component(extractor, model=str(model_directory))},
        cache_dir=directory / "cache",
    )
    baseline_seconds = time_baseline(model_directory, inputs[:sample_size], input_count)
    usage = time_command("extract", *options, *RAW_AUDIO)
    name = f"{architecture}, {input_count} inputs"
    benchmark.record_speedup(
        name, usage.seconds, baseline_seconds, MIN_GPU_SPEEDUP if has_gpu else MIN_CPU_SPEEDUPS[architecture]
    )


if __name__ == "__main__":
    parts = {name: partial(measure_encoder, name) for name in MIN_CPU_SPEEDUPS}
    int8_parts = {"int8_speed": measure_int8_speed, "int8_accuracy": measure_int8_accuracy}
    run_benchmark("encoders", __doc__, {**parts, **int8_parts, "overhead": measure_overhead})
