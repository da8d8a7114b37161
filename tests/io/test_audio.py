"""Decoding of well-formed audio files to 16 kHz mono."""

import numpy as np
import pytest
import soundfile
from helpers import encode_audio, make_tone

from affectnet.data.augmentation import Augmentation
from affectnet.io.audio.containers import AudioError
from affectnet.io.audio.decoding import count_samples, decode_audio


def estimate_pitch(waveform):
    return np.abs(np.fft.rfft(waveform)).argmax() * 16_000 / waveform.size


@pytest.mark.parametrize(
    ("file_name", "subtype", "sample_rate", "channel_count"),
    [
        ("a.wav", "PCM_16", 16_000, 1),
        ("a.wav", "PCM_U8", 8_000, 1),
        ("a.wav", "PCM_24", 44_100, 2),
        ("a.wav", "PCM_32", 22_050, 3),
        ("a.wav", "FLOAT", 96_000, 6),
        ("a.wav", "PCM_16", 48_000, 10),
        ("a.flac", "PCM_24", 48_000, 2),
        ("a.ogg", "VORBIS", 44_100, 2),
        ("a.mp3", "MPEG_LAYER_III", 44_100, 2),
    ],
)
def test_decoding_preserves_duration_pitch_and_level(tmp_path, file_name, subtype, sample_rate, channel_count):
    path = tmp_path / file_name
    soundfile.write(path, np.tile(make_tone(440, 1, sample_rate)[:, None], channel_count), sample_rate, subtype)
    waveform = decode_audio(path)
    assert waveform.dtype == np.float32
    assert count_samples(path) == waveform.size == pytest.approx(16_000, abs=400)
    assert estimate_pitch(waveform) == pytest.approx(440, abs=2)
    assert waveform[1000:15000].std() == pytest.approx(0.4 / np.sqrt(2), rel=0.03)


def test_16_khz_mono_is_decoded_exactly(tmp_path):
    path = tmp_path / "a.wav"
    soundfile.write(path, make_tone(), 16_000)
    np.testing.assert_array_equal(decode_audio(path), soundfile.read(path, dtype="float32")[0])


@pytest.mark.parametrize("file_name", ["a.m4a", "a.mp4"])
def test_surround_downmix_gives_center_channel_half_the_weight(tmp_path, file_name):
    tone = make_tone(440, 1, 48_000)
    encode_audio(tmp_path / file_name, "aac", 48_000, "5.1", [tone * (channel == 2) for channel in range(6)])
    waveform = decode_audio(tmp_path / file_name)
    assert estimate_pitch(waveform) == pytest.approx(440, abs=2)
    assert waveform[2000:15000].std() == pytest.approx(tone.std() / 2, rel=0.05)


@pytest.mark.parametrize("file_name", ["text.wav", "zero_bytes.wav", "zero_samples.wav", "nan.wav"])
def test_file_without_valid_samples_is_rejected(tmp_path, file_name):
    (tmp_path / "text.wav").write_text("not audio")
    (tmp_path / "zero_bytes.wav").touch()
    soundfile.write(tmp_path / "zero_samples.wav", np.zeros(0), 16_000)
    soundfile.write(tmp_path / "nan.wav", np.full(800, np.nan), 16_000, "FLOAT")
    with pytest.raises(AudioError):
        count_samples(tmp_path / file_name)


def test_augmentation_applies_requested_gain_noise_and_speed():
    clean, rng = make_tone(400, 1), np.random.default_rng(0)
    amplified = Augmentation(gain=(6, 6), probability=1).apply(clean, rng)
    assert amplified.std() / clean.std() == pytest.approx(10 ** (6 / 20), rel=1e-4)
    noisy = Augmentation(noise=(20, 20), probability=1).apply(clean, rng)
    assert 20 * np.log10(clean.std() / (noisy - clean).std()) == pytest.approx(20, abs=0.3)
    accelerated = Augmentation(speed=(1.25, 1.25), probability=1).apply(clean, rng)
    assert (accelerated.size, estimate_pitch(accelerated)) == pytest.approx((12_800, 500), abs=2)
    np.testing.assert_array_equal(Augmentation((5, 9), (1, 2), (1, 2), probability=0).apply(clean, rng), clean)
