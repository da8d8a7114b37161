"""Batched detection gives each clip the result that it has alone, and that the reference implementations give."""

from dataclasses import astuple

import numpy as np
import pytest
import torch
from helpers import DEVICE
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal

from affectnet.features.vad import detection, silero
from affectnet.features.vad.detection import AudioPreprocessingConfig, compute_speech_probabilities
from affectnet.features.vad.frame_filters import TimeAxis
from affectnet.features.vad.spectra import compute_power_spectrum
from affectnet.features.vad.vocal_cues import FRAME_SAMPLES, compute_vocal_cues, detect_vocal_activity
from affectnet.io.audio.decoding import decode_audio
from affectnet.runtime.tensors import PaddedSequences


def measure_batch(clips):
    """Return the cues, the probabilities and the decisions [10, clips, frames] of a padded batch."""
    batch = PaddedSequences.from_sequences(clips)
    time = TimeAxis(batch.create_mask())
    cues, probabilities = compute_vocal_cues(batch.values, time), compute_speech_probabilities(batch.values, time)
    decisions = detect_vocal_activity(cues, probabilities > 0.3, probabilities, time)
    return torch.stack([*astuple(cues), probabilities, decisions.float()])


@settings(max_examples=10)
@given(st.lists(st.integers(1, 70), min_size=2, max_size=3))
def test_padding_changes_no_measurement(frame_counts):
    generator = torch.Generator().manual_seed(0)
    clips = [
        torch.randn(count, FRAME_SAMPLES, generator=generator) * torch.randn(count, 1, generator=generator).mul(2).exp()
        for count in frame_counts
    ]
    batched = measure_batch(clips)
    for index, clip in enumerate(clips):
        torch.testing.assert_close(batched[:, index, : len(clip)], measure_batch([clip])[:, 0], atol=1e-3, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("vad", "frames_per_block"), [("hybrid", 2048), ("hybrid", 70), ("silero", 2048)])
def test_batched_results_equal_single_results(corpora, monkeypatch, vad, frames_per_block):
    paths = [*sorted(corpora.glob("cremad/audio/*"))[::400], *sorted(corpora.glob("emodb/wav/*"))[::40]]
    waveforms = [torch.from_numpy(decode_audio(path)) for path in paths]
    # The excerpts end within speech, where the padding is nearest to a decision.
    waveforms += [waveform[: len(waveform) // 2] for waveform in waveforms] + [torch.zeros(9000), waveforms[0][:1]]
    monkeypatch.setattr(detection, "FRAMES_PER_BLOCK", frames_per_block)
    monkeypatch.setattr(silero, "FRAMES_PER_BLOCK", frames_per_block)
    config = AudioPreprocessingConfig(trim_pauses=True, normalize_level=True, vad=vad)
    expected = list(map(config.analyze_waveform, waveforms))
    gain_tolerance = 0 if DEVICE.type == "cpu" else 1e-5
    torch.testing.assert_close(config.analyze_waveforms(waveforms, DEVICE), expected, atol=0, rtol=gain_tolerance)


@pytest.mark.slow
def test_batch_is_analyzed_on_the_device_of_its_frames(monkeypatch):
    # Meta tensors have no values, and most operations reject a mix of them and CPU tensors, as they do for CUDA.
    frames = torch.empty(2, 9, FRAME_SAMPLES, device="meta")
    monkeypatch.setattr(TimeAxis, "compute_sum", lambda _, values: values.sum(1))
    results = AudioPreprocessingConfig(True, True).analyze_batch(frames, TimeAxis.from_unpadded(frames))
    assert [(result.is_meta, *result.shape) for result in results] == [(True, 2, 288), (True, 2), (True, 2)]


def test_power_spectrum_matches_scipy():
    frames = np.random.default_rng(0).standard_normal((3, 256), np.float32)
    _, _, spectra = signal.stft(frames, window="hann", nperseg=256, boundary=None)
    expected = np.abs(spectra[..., 0] * 128) ** 2
    np.testing.assert_allclose(compute_power_spectrum(torch.from_numpy(frames), 256), expected, atol=1e-3)
