"""Time ``predict`` with the ready model: an hour of speech, and one short clip. The targets are for two cores.

The hour is nEMO's clips joined by pauses of 0.3 s, as a 16 kHz mono WAV file and as a 44.1 kHz stereo MP3 file. The
baseline is transformers in float32, cut at the same layer, without decoding, VAD or start-up. It encodes consecutive
30 s windows, which is the least that it can do: a vector for each utterance would take a whole window each.
"""

import itertools
import statistics
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import soundfile
import torch
from scipy.signal import resample_poly
from transformers import AutoFeatureExtractor, AutoModel

from affectnet import Predictor
from affectnet.features import SpeechEncoder
from affectnet.features.pipeline.config import deserialize_components
from affectnet.io.audio.decoding import SAMPLE_RATE, decode_audio
from affectnet.runs.checkpoints import DATA_KEY, load_checkpoint
from affectnet.runs.exports import PRETRAINED_DIRECTORY
from affectnet.runs.schemas import PIPELINE_KEY
from benchmarks.support.corpora import read_corpus
from benchmarks.support.harness import Benchmark, run_benchmark, time_command

HOUR_SECONDS, PAUSE_SECONDS, CLIP_SECONDS, WINDOW_SECONDS = 3600, 0.3, 3, 30
MAX_HOUR_SECONDS, MAX_PEAK_GB = 180, 2
# The sample rate and the gain of each channel, by file suffix.
FORMATS = {"wav": (SAMPLE_RATE, [1.0]), "mp3": (44_100, [1.0, 0.8])}


def get_model_source(benchmark: Benchmark) -> Path:
    return Path(benchmark.options["ckpt_path"] or PRETRAINED_DIRECTORY).absolute()


def iterate_speech(benchmark: Benchmark, seconds: int) -> Iterator[np.ndarray]:
    """Yield clips, each followed by a pause, that last ``seconds`` in total."""
    remaining_count = seconds * SAMPLE_RATE
    for path in itertools.cycle(read_corpus(benchmark, "nemo")["audio"]):
        waveform = np.pad(decode_audio(Path(path)), (0, round(PAUSE_SECONDS * SAMPLE_RATE)))[:remaining_count]
        yield waveform
        remaining_count -= waveform.size
        if not remaining_count:
            return


def write_speech(benchmark: Benchmark, seconds: int, suffix: str) -> Path:
    """Write a recording of this duration, unless an earlier run has, and return its path."""
    path = benchmark.work_directory / f"speech_{seconds}.{suffix}"
    if not path.exists():
        sample_rate, gains = FORMATS[suffix]
        with soundfile.SoundFile(path.with_suffix(".partial"), "w", sample_rate, len(gains), format=suffix) as file:
            for waveform in iterate_speech(benchmark, seconds):
                file.write(np.outer(resample_poly(waveform, sample_rate, SAMPLE_RATE), gains).clip(-1, 1))
        path.with_suffix(".partial").rename(path)
    return path


def measure_hour(suffix: str, benchmark: Benchmark) -> None:
    seconds = benchmark.select_size(int(benchmark.options["seconds"] or HOUR_SECONDS), 15)
    recording = write_speech(benchmark, seconds, suffix)
    output_path = benchmark.create_directory(suffix) / "predictions.csv"
    model_source = get_model_source(benchmark)
    usage = time_command("predict", "--ckpt_path", model_source, "--input", recording, "--out", output_path)
    details = {"audio_seconds": seconds, "utterances": int(pd.read_csv(output_path)["emotion"].count())}
    benchmark.record(f"{suffix}: seconds", usage.seconds, None, MAX_HOUR_SECONDS, **details)
    benchmark.record(f"{suffix}: peak GB", usage.peak_gb, None, MAX_PEAK_GB)


def measure_clip(benchmark: Benchmark) -> None:
    recording, model_source = write_speech(benchmark, CLIP_SECONDS, "wav"), get_model_source(benchmark)
    predictor = Predictor(model_source)
    durations = []
    for _ in range(benchmark.select_size(11, 2)):
        start = time.perf_counter()
        predictor.predict(recording)
        durations.append(time.perf_counter() - start)
    benchmark.record("3 s clip: seconds of a warm call", statistics.median(durations[1:]))
    usage = time_command("predict", "--ckpt_path", model_source, "--input", recording)
    benchmark.record("3 s clip: seconds of the command", usage.seconds)


@torch.inference_mode()
def measure_baseline(benchmark: Benchmark) -> None:
    checkpoint = load_checkpoint(get_model_source(benchmark), allow_export=True)
    features, _ = deserialize_components(checkpoint[DATA_KEY][PIPELINE_KEY], trust=False)
    feature = next(feature for feature in features.values() if isinstance(feature, SpeechEncoder))
    encoder: Any = AutoModel.from_pretrained(feature.model, revision=feature.revision, dtype=torch.float32).encoder
    encoder.layers = encoder.layers[: feature.max_layer]
    preprocess: Any = AutoFeatureExtractor.from_pretrained(feature.model, revision=feature.revision)

    window_count = benchmark.select_size(4, 1)
    speech = np.concatenate(list(iterate_speech(benchmark, window_count * WINDOW_SECONDS)))
    durations = []
    for window in np.split(speech, window_count):
        start = time.perf_counter()
        encoder(**preprocess(window, sampling_rate=SAMPLE_RATE, return_tensors="pt")).last_hidden_state.mean(1)
        durations.append(time.perf_counter() - start)
    benchmark.record("transformers: seconds for an hour", statistics.median(durations) * HOUR_SECONDS / WINDOW_SECONDS)


if __name__ == "__main__":
    hour_parts = {suffix: partial(measure_hour, suffix) for suffix in FORMATS}
    run_benchmark(
        "predict_hour",
        __doc__,
        {"clip": measure_clip, **hour_parts, "baseline": measure_baseline},
        ckpt_path="an export with a Whisper encoder, instead of the ready model",
        seconds="the duration of the recording, instead of an hour",
    )
