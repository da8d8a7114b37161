"""Synthetic speech from a source-filter model, which the voice activity detector accepts as speech."""

import numpy as np
import torch
from scipy.signal import lfilter

from affectnet.features.vad.detection import SUBFRAME_SAMPLES, AudioPreprocessingConfig
from affectnet.io.audio.decoding import SAMPLE_RATE

# The first three formants of the vowels a, e, i, o and u.
VOWEL_FORMANTS_HZ = np.array(
    [(730, 1090, 2440), (530, 1840, 2480), (270, 2290, 3010), (570, 840, 2410), (300, 870, 2240)]
)
FORMANT_BANDWIDTH_HZ = 50
# The formants are constant within each frame.
FRAME_SAMPLES = 160
FRICATIVE_SAMPLES = 1200
PAUSE_SAMPLES = 1600
# Every word with its pause lasts longer than this.
MIN_WORD_SECONDS = 0.4


def synthesize_speech(seconds: float, seed: int = 0) -> np.ndarray:
    """Return a float32 waveform at 16 kHz of pseudo-words over faint noise."""
    rng = np.random.default_rng(seed)
    sample_count = round(seconds * SAMPLE_RATE)
    words = [_synthesize_word(rng) for _ in range(int(seconds / MIN_WORD_SECONDS) + 1)]
    return (np.concatenate(words)[:sample_count] + rng.normal(0, 1e-3, sample_count)).astype(np.float32)


def synthesize_long_speech(seconds: float, preprocessing: AudioPreprocessingConfig, seed: int = 0) -> np.ndarray:
    """Return a waveform of which about ``seconds`` remain after ``preprocessing``."""
    if not preprocessing.trim_pauses:
        return synthesize_speech(seconds, seed)
    # The detector rejects more of the synthetic speech the longer it lasts, so a large surplus is needed.
    waveform = synthesize_speech(4 * seconds, seed)
    subframe_mask, _, _ = preprocessing.analyze_waveform(torch.from_numpy(waveform))
    retained_sample_counts = subframe_mask.numpy().cumsum() * SUBFRAME_SAMPLES
    return waveform[: retained_sample_counts.searchsorted(seconds * SAMPLE_RATE) * SUBFRAME_SAMPLES + 1]


def _synthesize_word(rng: np.random.Generator) -> np.ndarray:
    """Return a pulse train with falling pitch that glides through three vowels, then a fricative, then a pause."""
    frame_count = int(rng.integers(25, 45))
    sample_count = frame_count * FRAME_SAMPLES
    pitch_hz = np.linspace(rng.uniform(150, 220), rng.uniform(100, 150), sample_count)
    voiced = np.diff(np.floor(pitch_hz.cumsum() / SAMPLE_RATE), prepend=0)

    pole_radius = np.exp(-np.pi * FORMANT_BANDWIDTH_HZ / SAMPLE_RATE)
    vowels = VOWEL_FORMANTS_HZ[rng.permutation(len(VOWEL_FORMANTS_HZ))[:3]]
    for formant_targets in vowels.T:
        formant_track = np.interp(np.linspace(0, 2, frame_count), range(3), formant_targets)
        filter_state = np.zeros(2)
        for frame, formant_hz in zip(voiced.reshape(frame_count, FRAME_SAMPLES), formant_track, strict=True):
            denominator = [1, -2 * pole_radius * np.cos(2 * np.pi * formant_hz / SAMPLE_RATE), pole_radius**2]
            frame[:], filter_state = lfilter([sum(denominator)], denominator, frame, zi=filter_state)
    voiced = 0.3 * voiced / np.abs(voiced).max() * np.hanning(sample_count) ** 0.5

    fricative = np.diff(rng.normal(0, 0.01, FRICATIVE_SAMPLES + 1)) * np.hanning(FRICATIVE_SAMPLES)
    word = lfilter([1, -0.95], 1, np.concatenate([voiced, fricative]))  # Pre-emphasis models the lip radiation.
    return np.pad(0.3 * word / np.abs(word).max(), (0, PAUSE_SAMPLES))
