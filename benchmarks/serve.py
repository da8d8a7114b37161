"""Compare ``POST /predict`` of ``affectnet serve`` with ``Predictor.predict``, for one client and for eight.

The server is a separate process. Its requests alternate with direct calls, so that both see the same machine load.
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import av
import httpx2
import numpy as np
import pandas as pd
import psutil
from scipy.io import wavfile

from affectnet import Predictor
from affectnet.inference.export.synthetic_speech import synthesize_speech
from affectnet.inference.server.limits import Limits
from affectnet.io.audio.decoding import SAMPLE_RATE
from benchmarks.support.harness import ROOT, Benchmark, run_benchmark

CLIP_SECONDS, CLIENT_COUNT = 3, 8
# PyTorch's threads busy-wait after a call, and would take the cores from the other process.
SETTLING_SECONDS = 0.05
MAX_OVERHEAD_MILLISECONDS, MAX_DIFFERENCE, MAX_REJECTION_SECONDS = 20, 1e-6, 2


@contextmanager
def start_server(checkpoint: str) -> Iterator[tuple[httpx2.Client, psutil.Process]]:
    """Yield a client of a new server on a free loopback port, and the server's process."""
    command = [sys.executable, str(ROOT / "train.py"), "serve", "--port=0", f"--ckpt_path={checkpoint}"]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            _, url, *_ = process.stdout.readline().split()
            with httpx2.Client(base_url=url, timeout=300, trust_env=False) as client:
                yield client, process
        finally:
            process.terminate()


def post_file(client: httpx2.Client, path: Path) -> httpx2.Response:
    return client.post("/predict", files={"audio": (path.name, path.read_bytes())})


def time_call(function: Callable[[Path], Any], path: Path) -> tuple[float, float]:
    """Return the wall time of a call, and this process's CPU time, in milliseconds."""
    time.sleep(SETTLING_SECONDS)
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    function(path)
    return 1000 * (time.perf_counter() - wall_start), 1000 * (time.process_time() - cpu_start)


def measure_overhead(
    benchmark: Benchmark, client: httpx2.Client, server: psutil.Process, predictor: Predictor, paths: list[Path]
) -> None:
    functions = (predictor.predict, lambda path: post_file(client, path).raise_for_status().json())
    for function in functions:
        function(paths[0])
    server_start = sum(server.cpu_times()[:2])
    paths = paths * benchmark.select_size(8, 1)
    timings = np.array([[time_call(function, path) for function in functions] for path in paths])
    (direct_wall, request_wall), (direct_cpu, client_cpu) = timings.T
    server_cpu = 1000 * (sum(server.cpu_times()[:2]) - server_start) / len(paths)
    benchmark.record(
        "overhead of a warm request, ms",
        np.median(request_wall - direct_wall),
        maximum=MAX_OVERHEAD_MILLISECONDS,
        predictor_ms=round(float(np.median(direct_wall)), 1),
        request_ms=round(float(np.median(request_wall)), 1),
    )
    benchmark.record(
        "CPU overhead of the client and the server, ms",
        server_cpu + client_cpu.mean() - direct_cpu.mean(),
        predictor_ms=round(float(direct_cpu.mean()), 1),
    )


def measure_concurrency(benchmark: Benchmark, client: httpx2.Client, predictor: Predictor, paths: list[Path]) -> None:
    round_count = benchmark.select_size(4, 1)
    expected = pd.concat([predictor.predict(path) for path in paths] * round_count).select_dtypes("number")
    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        responses = list(pool.map(lambda path: post_file(client, path).raise_for_status(), paths * round_count))
    rate = len(responses) / (time.perf_counter() - start)
    rows = pd.DataFrame([row for response in responses for row in json.loads(response.content)])
    differences = rows[expected.columns].astype(float).fillna(-1).to_numpy() - expected.fillna(-1).to_numpy()
    name = f"{CLIENT_COUNT} clients: largest difference from Predictor"
    benchmark.record(name, np.abs(differences).max(), maximum=MAX_DIFFERENCE, requests_per_second=round(rate, 1))


def measure_rejection(benchmark: Benchmark, client: httpx2.Client) -> None:
    """Time the rejection of a FLAC file of silence that lasts twice the default duration limit."""
    path = benchmark.work_directory / "silence.flac"
    sample_rate = benchmark.select_size(8000, 100)
    with av.open(path, "w") as container:
        stream = container.add_stream("flac", rate=sample_rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 60 * sample_rate), np.int16), format="s16", layout="mono")
        frame.sample_rate = sample_rate
        for _ in range(round(2 * Limits.max_minutes)):
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    start = time.perf_counter()
    assert post_file(client, path).status_code == httpx2.codes.CONTENT_TOO_LARGE
    seconds = time.perf_counter() - start
    benchmark.record(
        "rejection of an overlong file, s", seconds, None, MAX_REJECTION_SECONDS, bytes=path.stat().st_size
    )


def measure_server(benchmark: Benchmark) -> None:
    checkpoint = benchmark.options["ckpt_path"] or "pretrained"
    paths = [benchmark.work_directory / f"{seed}.wav" for seed in range(CLIENT_COUNT)]
    for seed, path in enumerate(paths):
        wavfile.write(path, SAMPLE_RATE, (synthesize_speech(CLIP_SECONDS, seed) * 32767).astype(np.int16))
    predictor = Predictor(checkpoint)
    with start_server(checkpoint) as (client, process):
        measure_overhead(benchmark, client, process, predictor, paths)
        measure_concurrency(benchmark, client, predictor, paths)
        measure_rejection(benchmark, client)
        benchmark.record("resident memory of the server, GB", process.memory_info().rss / 1e9)


if __name__ == "__main__":
    run_benchmark("serve", __doc__, {"server": measure_server}, ckpt_path="the model; by default the ready model")
