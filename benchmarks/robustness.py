"""Measure the UAR that a model loses on padded, rescaled or degraded clips, and the VAD's error counts."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

import affectnet
from affectnet.features.vad.detection import detect_speech, split_into_frames
from affectnet.io.audio.decoding import SAMPLE_RATE, decode_audio
from benchmarks.support import degradations
from benchmarks.support.corpora import create_speech_encoder, read_corpus
from benchmarks.support.degradations import Degradation
from benchmarks.support.harness import Benchmark, get_pooled_score, run_benchmark

DATA_SETTINGS: dict[str, dict[str, Any]] = {
    "no preprocessing": {"trim_pauses": False, "normalize_level": False},
    "default": {},
    "one augmented copy": {"augment": {"copies": 1}},
}
# The points of UAR that a model may lose, by its settings and the degradation.
MAX_LOSSES = {
    "default": {"generated room tone": 3, "recorded room tone": 3, "-20 dB": 1},
    "one augmented copy": {"pink noise": 5, "reverberation": 8, "telephone": 5},
}


def sample_clips(benchmark: Benchmark, corpus: str, count: int, id_pattern: str = "") -> list[np.ndarray]:
    rows = read_corpus(benchmark, corpus)
    paths = rows["audio"][rows["id"].str.contains(id_pattern)]
    return [decode_audio(Path(path)) for path in paths.sample(min(count, len(paths)), random_state=1)]


def sample_pauses(benchmark: Benchmark) -> list[np.ndarray]:
    corpora = ("ased", "banglaser", "cremad")
    return degradations.extract_pauses(clip for name in corpora for clip in sample_clips(benchmark, name, 50))


def create_degradations(benchmark: Benchmark) -> dict[str, Degradation]:
    return {
        "generated room tone": degradations.pad_with_room_tone,
        "recorded room tone": degradations.make_recorded_room_tone(sample_pauses(benchmark), relative_level=-30),
        "-20 dB": lambda clip, _: clip / 10,
        "pink noise": degradations.add_pink_noise,
        "babble": degradations.make_babble(list(map(Path, read_corpus(benchmark, "urdu")["audio"][::5]))),
        "reverberation": degradations.add_reverberation,
        "telephone": degradations.filter_telephone_band,
    }


def measure_degradations(benchmark: Benchmark) -> None:
    """Cross-validate on EmoDB. The degraded rows keep their speakers, so each fold scores its held-out clips."""
    rows = read_corpus(benchmark, "emodb")
    features: dict[str, Any] = {"voice": create_speech_encoder(benchmark, "base")}
    degraded_rows = {
        name: degradations.write_degraded_clips(rows, degrade, benchmark.create_directory(name))
        for name, degrade in create_degradations(benchmark).items()
    }
    for model_name in benchmark.select_size(list(DATA_SETTINGS), ["default"]):
        data = affectnet.AffectData(rows, ["emotion"], features, **DATA_SETTINGS[model_name])
        run = affectnet.fit(data, out=benchmark.create_directory("fit"), report=False)
        clean_uar = 100 * get_pooled_score(run, "uar")
        benchmark.record(f"{model_name}: UAR", clean_uar)
        for name, manifest in degraded_rows.items():
            data, directory = affectnet.AffectData(manifest, ["emotion"], features), benchmark.create_directory("test")
            test_run = affectnet.test(data, ckpt_path=run.path / "model.ckpt", out=directory, report=False)
            loss = clean_uar - 100 * get_pooled_score(test_run, "uar")
            benchmark.record(f"{model_name}, {name}: UAR lost", loss, maximum=MAX_LOSSES.get(model_name, {}).get(name))


def generate_vad_sets(benchmark: Benchmark) -> Iterator[tuple[str, bool, list[np.ndarray]]]:
    """Yield each set's name, whether its clips contain a voice, and the clips."""
    random = np.random.default_rng(1)
    yield "CREMA-D, high intensity", True, sample_clips(benchmark, "cremad", 300, "_HI$")
    yield "BanglaSER, anger", True, sample_clips(benchmark, "banglaser", 300, "^03-01-03")
    yield "ASED, sadness", True, sample_clips(benchmark, "ased", 300, "^s4")
    clips = sample_clips(benchmark, "emodb", benchmark.select_size(60, 2))
    yield "EmoDB, twice the pitch", True, [degradations.raise_pitch(clip, 2) for clip in clips]
    whispers = [np.pad(degradations.synthesize_whisper(clip, random), SAMPLE_RATE) for clip in clips]
    yield "EmoDB, whispered in noise", True, [clip + random.normal(0, clip.std() / 3, clip.size) for clip in whispers]
    sounds = degradations.generate_stationary_sounds(3, random).values()
    yield "Noise, hum and tones", False, [rms * sound for sound in sounds for rms in (1e-4, 1e-2, 0.3)]
    pauses = sample_pauses(benchmark)
    yield "Recorded room tone", False, [degradations.loop_pause(pause, 3 * SAMPLE_RATE) for pause in pauses]


@torch.inference_mode()
def measure_vad(benchmark: Benchmark) -> None:
    for name, has_voice, clips in generate_vad_sets(benchmark):
        for vad in ("hybrid", "silero"):
            masks = (detect_speech(split_into_frames(torch.from_numpy(clip).float()), vad) for clip in clips)
            error_count = sum(bool(mask.any()) != has_voice for mask in masks)
            benchmark.record(f"{name}, {vad}: errors", error_count, clip_count=len(clips))


if __name__ == "__main__":
    run_benchmark("robustness", __doc__, {"degradations": measure_degradations, "vad": measure_vad})
