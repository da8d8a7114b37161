"""The SpectralGate and Demucs steps."""

from functools import partial
from importlib.metadata import distribution

import numpy as np
import pytest
import torch
from helpers import apply_step, make_tone
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import resample_poly

from affectnet.derive import Demucs, SpectralGate
from affectnet.derive.demucs import CHUNK_SAMPLES, MODEL_SAMPLE_RATE, SOURCES, WEIGHTS_URL, load_hdemucs_class
from affectnet.errors import InputError
from affectnet.io.audio.decoding import decode_audio

NOISE = np.random.default_rng(0).normal(0, 0.03, 500_000).astype("f")


def compute_snr(reference, estimate):
    return 10 * np.log10(reference.var() / (estimate - reference).var())


@pytest.mark.parametrize("step_class", [SpectralGate, Demucs])
def test_wet_outside_unit_interval_is_rejected(step_class):
    with pytest.raises(InputError, match=r"wet.*1\.5"):
        step_class(wet=1.5)


def test_spectral_gate_improves_snr_and_preserves_clean_speech(corpora):
    for path in sorted((corpora / "emodb/wav").iterdir())[::100]:
        clean = np.pad(decode_audio(path), 4000)
        noisy = clean + 2 * NOISE[: clean.size]
        gated_noisy, gated_clean = apply_step(SpectralGate(), [noisy, clean])
        assert compute_snr(clean, gated_noisy) > compute_snr(clean, noisy) + 2
        assert compute_snr(clean, gated_clean) > 18


@pytest.mark.parametrize("step_name", ["SpectralGate", "Demucs"])
def test_wet_mix_is_linear_and_preserves_length(tiny, step_name):
    create_step = SpectralGate if step_name == "SpectralGate" else partial(Demucs, tiny("demucs"))
    noisy_tone = make_tone(200, 1) + NOISE[:16_000]
    clips = [noisy_tone, NOISE[:1], NOISE[:160], np.zeros(9000, "f"), np.pad(NOISE[:9000], 9000)]
    denoised_clips = apply_step(create_step(wet=1), clips)
    mixed_clips = apply_step(create_step(wet=0.25), clips)
    assert np.abs(denoised_clips[0] - noisy_tone).max() > 0.01
    for clip, denoised, mixed in zip(clips, denoised_clips, mixed_clips, strict=True):
        assert denoised.shape == clip.shape
        assert np.isfinite(denoised).all()
        np.testing.assert_allclose(mixed, 0.25 * denoised + 0.75 * clip, atol=1e-6)


@torch.no_grad()
def test_demucs_matches_vocal_stem_of_network(tiny):
    clip = make_tone(300, 1) + NOISE[:16_000]
    network = load_hdemucs_class()(SOURCES, channels=4).eval()
    network.load_state_dict(torch.load(tiny("demucs")))
    stems = network(torch.from_numpy(resample_poly(clip, 441, 160)).repeat(1, 2, 1))
    expected = resample_poly(stems[0, 3].mean(0).numpy(), 160, 441)
    np.testing.assert_allclose(apply_step(Demucs(tiny("demucs")), [clip])[0], expected, atol=1e-4)


@given(st.integers(1, NOISE.size) | st.sampled_from([CHUNK_SAMPLES, CHUNK_SAMPLES + 1, 2 * CHUNK_SAMPLES - 16_000]))
def test_demucs_crossfade_reconstructs_signal_from_bounded_chunks(sample_count):
    chunk_sizes = []

    def halve_chunk(chunk):
        chunk_sizes.append(chunk.size)
        return chunk / 2

    step = Demucs()
    step._separate_vocals = halve_chunk
    np.testing.assert_allclose(step.denoise(NOISE[:sample_count]), NOISE[:sample_count] / 2, atol=1e-7)
    assert max(chunk_sizes) <= CHUNK_SAMPLES


def test_demucs_rejects_incomplete_weights(tiny, tmp_path):
    weights = torch.load(tiny("demucs"))
    weights.popitem()
    torch.save(weights, tmp_path / "partial.pt")
    with pytest.raises(InputError, match=r"partial\.pt"):
        apply_step(Demucs(tmp_path / "partial.pt"), [])


def test_demucs_downloads_default_weights(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("affectnet.derive.demucs.WEIGHTS_URL", f"file://{tiny('demucs')}")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    clips = [make_tone()]
    np.testing.assert_array_equal(apply_step(Demucs(), clips), apply_step(Demucs(tiny("demucs")), clips))


def test_demucs_constants_match_torchaudio_pipeline():
    # The source is read as text, because torchaudio may fail to import.
    source = distribution("torchaudio").locate_file("torchaudio/pipelines/_source_separation_pipeline.py").read_text()
    bundle = source.split("HDEMUCS_HIGH_MUSDB_PLUS = ")[1].split("\n)")[0].replace('"', "'")
    assert f"'{WEIGHTS_URL.split('/torchaudio/')[1]}'" in bundle
    assert f"hdemucs_high, sources={SOURCES}" in bundle
    assert f"sample_rate={MODEL_SAMPLE_RATE}" in bundle
