"""Batched augmentation, and the transforms that it shares with offline copies."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from helpers import DEVICE, make_tone
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

from affectnet import Augmentation
from affectnet.errors import InputError
from affectnet.models.end_to_end.augmentation import DEFAULT_AUGMENTATION, WaveformAugmentation
from affectnet.runtime.tensors import PaddedSequences

SAMPLE_RATE = 16_000
ALL_TRANSFORMS = vars(DEFAULT_AUGMENTATION) | {"gain": (-6, 6), "telephone": True, "probability": 0.6}


def augment_batch(settings, clips, seed=0):
    torch.manual_seed(seed)
    waveforms = PaddedSequences.from_sequences([torch.from_numpy(clip).to(DEVICE) for clip in clips])
    return WaveformAugmentation(settings)(waveforms)


@pytest.fixture(params=["offline", "batched"])
def augment(request):
    """Return a function that applies all the given transforms to a clip. In a batch, most of its row is padding."""

    def augment_clip(clip, seed=0, **transforms):
        settings = Augmentation(probability=1, **transforms)
        if request.param == "offline":
            return settings.apply(clip, np.random.default_rng(seed))
        values, lengths = augment_batch(settings, [clip, make_noise(3 * clip.size)], seed)
        return values[0, : lengths[0]].cpu().numpy()

    return augment_clip


def make_noise(sample_count=4 * SAMPLE_RATE):
    return np.random.default_rng(1).normal(0, 0.1, sample_count).astype(np.float32)


def compute_gains_db(original, augmented):
    frequencies, powers = signal.welch(np.stack([original, augmented]), SAMPLE_RATE, nperseg=1024)
    return frequencies[1:-1], 10 * np.log10(powers[1] / powers[0])[1:-1]


@pytest.mark.parametrize("slope", [0, 1, 2])
def test_noise_has_requested_snr_and_slope(augment, slope):
    clean = make_tone(seconds=4)
    noise = augment(clean, noise=(10, 10), noise_slope=(slope, slope)) - clean
    assert 10 * np.log10((clean**2).sum() / (noise**2).sum()) == pytest.approx(10, abs=0.1)
    frequencies, power = signal.welch(noise, SAMPLE_RATE, nperseg=1024)
    assert np.polyfit(np.log(frequencies[10:-5]), np.log(power[10:-5]), 1)[0] == pytest.approx(-slope, abs=0.05)


def test_reverb_has_requested_rt60_and_level_and_preserves_energy(augment):
    impulse = signal.unit_impulse(SAMPLE_RATE, dtype=np.float32)
    response = augment(impulse, reverb=(0.6, 0.6), reverb_level=(-3, -3))
    assert 10 * np.log10((response[1:] ** 2).sum() / response[0] ** 2) == pytest.approx(-3, abs=0.01)
    decay_db = 10 * np.log10(np.cumsum(response[::-1] ** 2)[::-1][800:5000])
    assert -60 / np.polyfit(np.arange(len(decay_db)) / SAMPLE_RATE, decay_db, 1)[0] == pytest.approx(0.6, rel=0.05)
    short_clip = make_noise(2000)  # Most of its reverberation would fall into the padding.
    assert augment(short_clip, reverb=(1, 1)).std() == pytest.approx(short_clip.std(), rel=0.01)


@pytest.mark.parametrize("factor", [0.9, 1.13])
def test_speed_scales_length_and_pitch(augment, factor):
    augmented = augment(make_tone(1000, seconds=1), speed=(factor, factor))
    assert augmented.size == pytest.approx(SAMPLE_RATE / factor, abs=1)
    frequencies, power = signal.periodogram(augmented, SAMPLE_RATE)
    assert frequencies[power.argmax()] == pytest.approx(1000 * factor, abs=2)


def test_gain_scales_the_samples_and_flat_equalization_does_not(augment):
    clip = make_noise()
    np.testing.assert_allclose(augment(clip, gain=(6, 6), equalization=(-9, -9)), clip * 10**0.3, atol=1e-5)


def test_equalization_varies_between_bands_within_its_range(augment):
    clip = make_noise()
    equalized = augment(clip, equalization=(-9, 3))
    assert 4 < np.ptp(compute_gains_db(clip, equalized)[1]) < 12.3
    assert equalized.std() == pytest.approx(clip.std(), rel=1e-3)


def test_telephone_filter_passes_only_its_band(augment):
    clip = make_noise()
    frequencies, gains = compute_gains_db(clip, augment(clip, telephone=True))
    assert abs(gains[(frequencies > 600) & (frequencies < 2200)]).max() < 0.5
    assert gains[(frequencies < 130) | (frequencies > 6500)].max() < -20


@pytest.mark.parametrize("seed", range(3))
def test_frequency_mask_attenuates_its_fraction_of_the_mel_scale(augment, seed):
    clip = make_noise()
    frequencies, gains = compute_gains_db(clip, augment(clip, seed, frequency_mask=(0.2, 0.2)))
    gains -= np.median(gains)
    is_masked = gains < -3
    mels = 2595 * np.log10(1 + frequencies[is_masked] / 700)
    assert np.ptp(mels) / 2840 == pytest.approx(0.2, abs=0.02)
    assert np.median(gains[is_masked]) == pytest.approx(-40, abs=0.5)
    assert np.quantile(abs(gains[~is_masked]), 0.95) < 0.05


@pytest.mark.parametrize("seed", range(3))
def test_time_mask_zeroes_one_span_of_the_clip(augment, seed):
    clip = make_noise(1000)
    augmented = augment(clip, seed, time_mask=(0.25, 0.25))
    changed = np.flatnonzero(augmented != make_noise(1000))
    assert len(changed) == np.ptp(changed) + 1 == pytest.approx(250, abs=1)
    assert not augmented[changed].any()
    assert clip.all()


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=5), st.integers(0, 1000))
def test_batch_is_finite_reproducible_and_padded_with_zeros(lengths, seed):
    clips = [make_noise(length) for length in lengths] + [np.zeros(500, np.float32)]
    augmented = augment_batch(Augmentation(**ALL_TRANSFORMS), clips, seed)
    assert augmented.values.isfinite().all()
    assert augmented.values.shape == (len(clips), max(augmented.lengths))
    assert not augmented.values[~augmented.create_mask()].any()
    assert not augmented.values[-1].any()
    assert torch.equal(augmented.values, augment_batch(Augmentation(**ALL_TRANSFORMS), clips, seed).values)


@pytest.mark.parametrize("arguments", [{"probability": 0.3}, {"copies": 1}])
def test_clips_are_selected_independently_and_the_input_is_unchanged(arguments):
    torch.manual_seed(0)
    waveforms = PaddedSequences(torch.ones(1000, 8), [8] * 1000)
    augmentation = WaveformAugmentation(Augmentation(noise=(0, 10), **arguments))
    first, second = ((augmentation(waveforms).values != 1).any(dim=1).float() for _ in range(2))
    assert first.mean() == pytest.approx(0.3, abs=0.05)
    assert (first * second).mean() == pytest.approx(0.09, abs=0.03)
    assert (waveforms.values == 1).all()


def test_no_value_is_read_from_the_device(monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *args, **kwargs: nullcontext())  # It rejects the meta device.
    # A tensor on the meta device has no data, so an operation that would synchronise a GPU raises.
    waveforms = PaddedSequences(torch.empty(3, 900, device="meta"), [900, 500, 20])
    augmentation = WaveformAugmentation(Augmentation(**ALL_TRANSFORMS | {"probability": 1}))
    assert augmentation(waveforms).values.is_meta
    assert not augmentation.state_dict()


def test_mask_fraction_of_one_is_rejected():
    with pytest.raises(InputError, match=r"data.augment.time_mask takes fractions .* got \(0.0, 10.0\)"):
        Augmentation(time_mask=(0, 10))
