"""Recordings with timestamp gaps, tags, truncation, unnormalized samples and several channels."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pandas as pd
import pytest
import soundfile
from helpers import make_component, make_rows, make_tone
from python_api import load_corpus

from affectnet import Predictor
from affectnet.cli import main
from affectnet.errors import DataError
from affectnet.features import OpenSmile
from affectnet.io.audio.containers import AudioError
from affectnet.io.audio.decoding import decode_audio, scan_audio
from affectnet.io.cache import digest_file, digest_json

NOISE = np.random.default_rng(0).uniform(-0.3, 0.3, 48_000).astype(np.float32)
COVER_ART_TAG = b"ID3\3\0\0\0\1\0\0" + np.random.default_rng(0).bytes(16_384)
# A transformation of the file's bytes, and the number of copies of the audio in its result.
MP3_VARIANTS = {
    "trailing_zeros": (lambda content: content + bytes(50_000), 1),
    "lyrics3_tag": (lambda content: content + b"LYRICSBEGINLYR00005hello000024LYRICS200TAG" + bytes(125), 1),
    "ape_tag": (lambda content: content + b"APETAGEX" + COVER_ART_TAG[10:], 1),
    "concatenated": (lambda content: content * 3, 3),
    "concatenated_with_tag": (lambda content: content + COVER_ART_TAG + content, 2),
    "concatenated_with_padding": (lambda content: content + bytes(4000) + content, 2),
}


def write_timestamped_audio(path, codec, samples_by_start, **options):
    """Encode 48 kHz mono samples at their start times in seconds, and return the path."""
    with av.open(path, "w", **options) as container:
        stream = container.add_stream(codec, rate=48_000, layout="mono")
        for start, samples in samples_by_start.items():
            frame = av.AudioFrame.from_ndarray(samples[None], format="fltp", layout="mono")
            frame.sample_rate, frame.pts, frame.time_base = 48_000, round(start * 48_000), Fraction(1, 48_000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return Path(path)


def load_clips(columns, **options):
    rows = make_rows(len(columns["audio"])).assign(**columns)
    return load_corpus(rows, {"voice": OpenSmile()}, **options).inputs.columns["audio"].items


@pytest.mark.parametrize(("file_name", "codec"), [("a.mp4", "aac"), ("a.webm", "libopus"), ("a.mka", "aac")])
@pytest.mark.parametrize("has_gap", [False, True])
def test_timestamp_offset_and_gap_are_filled_with_silence(file_name, codec, has_gap):
    event = np.pad(make_tone(440, 0.5, 48_000), (2 * 48_000, 48_000))
    path = write_timestamped_audio(file_name, codec, {0: np.zeros(15_360, "f"), 3: event} if has_gap else {3: event})
    (clip,) = load_clips({"audio": [file_name]})
    assert np.flatnonzero(np.abs(clip.load()) > 0.2)[[0, -1]] / 16_000 == pytest.approx([5, 5.5], abs=0.03)
    # Earlier releases cached features of the audio without its gaps under the digest of the file.
    assert clip.recording.content_digest != digest_json(["audio", 1, digest_file(path)])


@pytest.mark.parametrize("variant", MP3_VARIANTS)
def test_mp3_tags_padding_and_concatenation_are_accepted(variant):
    transform_bytes, copy_count = MP3_VARIANTS[variant]
    path = write_timestamped_audio("a.mp3", "libmp3lame", {0: np.tile(NOISE, 2)})
    expected = decode_audio(path)
    path.write_bytes(transform_bytes(path.read_bytes()))
    waveform = decode_audio(path)
    assert waveform.size / 16_000 == pytest.approx(2 * copy_count, abs=0.05 * copy_count)
    np.testing.assert_allclose(waveform[:31_000], expected[:31_000], atol=1e-6)


@pytest.mark.parametrize("replacement", [bytes(4000), COVER_ART_TAG[10:4010]], ids=["zeros", "random"])
def test_overwritten_mp3_frames_are_rejected(replacement):
    path = write_timestamped_audio("a.mp3", "libmp3lame", {0: np.tile(NOISE, 3)})
    content = path.read_bytes()
    path.write_bytes(content[:5000] + replacement + content[9000:])
    with pytest.raises(AudioError, match="corrupt"):
        scan_audio(path)


@pytest.mark.parametrize(
    "suffix", ["wav", "rf64", "w64", "aiff", "au", "caf", "nist", "flac", "mp3", "ogg", "m4a", "webm"]
)
def test_truncated_file_is_rejected(suffix):
    path, samples = Path(f"a.{suffix}"), np.tile(NOISE, 4)
    if codec := {"m4a": "aac", "webm": "libopus"}.get(suffix):
        write_timestamped_audio(path, codec, {0: samples}, options={"movflags": "faststart"})
    else:
        soundfile.write(path, samples, 48_000)
    assert scan_audio(path).sample_count == pytest.approx(64_000, abs=400)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 5])
    with pytest.raises(AudioError, match="truncated"):
        scan_audio(path)


@pytest.fixture
def wav_path():
    soundfile.write("a.wav", NOISE, 16_000)
    return Path("a.wav")


@pytest.mark.parametrize("offset", [0, 44], ids=["second_file", "raw_samples"])
def test_wav_with_audio_after_declared_end_is_rejected(wav_path, offset):
    content = wav_path.read_bytes()
    wav_path.write_bytes(content + content[offset:])
    with pytest.raises(AudioError, match=f"{len(content):,} of {2 * len(content) - offset:,}"):
        scan_audio(wav_path)


@pytest.mark.parametrize(
    "trailer",
    [COVER_ART_TAG, b"LIST" + (16_394).to_bytes(4, "little") + COVER_ART_TAG, bytes(9000)],
    ids=["id3_tag", "list_chunk", "padding"],
)
def test_wav_with_trailing_metadata_is_accepted(wav_path, trailer):
    wav_path.write_bytes(wav_path.read_bytes() + trailer)
    assert scan_audio(wav_path).sample_count == NOISE.size


@pytest.mark.parametrize("size", [0x7FFFF024, 0xFFFFFFFF])
def test_streamed_wav_with_placeholder_size_is_accepted(wav_path, size):
    content, size_field = wav_path.read_bytes(), size.to_bytes(4, "little")
    wav_path.write_bytes(content[:4] + size_field + content[8:40] + size_field + content[44:])
    assert scan_audio(wav_path).sample_count == NOISE.size


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        pytest.param(np.c_[NOISE, -NOISE], NOISE, id="antiphase"),
        pytest.param(np.c_[NOISE, -0.6 * NOISE], 0.8 * NOISE, id="antiphase_unequal_gain"),
        pytest.param(np.c_[NOISE, NOISE[::-1]], (NOISE + NOISE[::-1]) / 2, id="uncorrelated"),
        pytest.param(np.c_[NOISE, -NOISE] + 0.4, NOISE, id="antiphase_dc_offset"),
        pytest.param(NOISE * 2**15, NOISE, id="int16_scale"),
        pytest.param(NOISE * 2**31, NOISE, id="int32_scale"),
        pytest.param(np.c_[NOISE, -NOISE] * 2**15, NOISE, id="antiphase_int16_scale"),
        pytest.param(NOISE * 4, NOISE * 4, id="overshoot"),
        pytest.param(np.r_[NOISE, 200], np.r_[NOISE, 200], id="click"),
    ],
)
def test_polarity_and_scale_correction(samples, expected):
    soundfile.write("a.wav", samples, 16_000, "FLOAT")
    for _ in range(2):  # The second iteration reads the downmix from the cache.
        np.testing.assert_allclose(load_clips({"audio": ["a.wav"]})[0].load(), expected, atol=1e-6)


def test_amplified_float_samples_are_not_rescaled():
    samples = np.random.default_rng(0).uniform(-10, 10, 8000).astype(np.float32)
    soundfile.write("loud.wav", samples, 16_000, "FLOAT")
    np.testing.assert_array_equal(decode_audio(Path("loud.wav")), samples)


def test_tag_in_legacy_encoding_is_ignored():
    path, samples = Path("tagged.wav"), np.random.default_rng(0).uniform(-0.5, 0.5, 8000).astype(np.float32)
    with soundfile.SoundFile(path, "w", 16_000, 1, "FLOAT") as file:
        file.title = "h_pe_"
        file.write(samples)
    content = path.read_bytes()
    assert b"h_pe_" in content
    path.write_bytes(content.replace(b"h_pe_", "häpeä".encode("latin-1")))
    np.testing.assert_array_equal(decode_audio(path), samples)


@pytest.mark.parametrize(
    ("content", "diagnosis"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html>", "web page"),
        (b"", "empty"),
    ],
)
def test_placeholder_file_is_diagnosed(content, diagnosis):
    Path("a.wav").write_bytes(content)
    with pytest.raises(DataError, match=rf"row 2: .*a\.wav.*{diagnosis}"):
        load_clips({"audio": ["a.wav"]})


LEFT, RIGHT = NOISE, NOISE[::-1]


@pytest.fixture
def stereo_columns():
    soundfile.write("call.wav", np.c_[LEFT, RIGHT], 16_000, "FLOAT")
    return {"audio": ["call.wav"] * 4, "channel": ["A", "2", "right", ""]}


@pytest.mark.parametrize(
    ("channel", "expected"),
    [("channel", [LEFT, RIGHT, RIGHT, (LEFT + RIGHT) / 2]), (2, [RIGHT] * 4), ("left", [LEFT] * 4)],
    ids=["column", "number", "name"],
)
def test_channel_selection(stereo_columns, channel, expected):
    waveforms = [clip.load() for clip in load_clips(stereo_columns, channel=channel)]
    np.testing.assert_allclose(waveforms, expected, atol=1e-7)


def test_cache_key_depends_on_channel(stereo_columns):
    assert len({clip.key for clip in load_clips(stereo_columns, channel="channel")}) == 3
    assert len({clip.key for clip in load_clips(stereo_columns, channel="mix")}) == 1


def test_unconfigured_channel_column_is_reported_unless_unrelated(stereo_columns):
    with pytest.raises(DataError, match=r"(?s)column 'channel'.*data\.channel"):
        load_clips(stereo_columns)
    assert len(load_clips(stereo_columns | {"channel": "telephone"})) == 4


def test_invalid_channels_are_reported(stereo_columns):
    with pytest.raises(DataError, match=r"(?s)row 2: .*channel '0'.*row 5: .*channel 3"):
        load_clips(stereo_columns | {"channel": [0, 1, 2, 3]}, channel="channel")


@pytest.mark.slow
def test_prepare_and_predict_list_all_formats_and_use_training_channel(project, capsys):
    project.add_audio()
    project.data |= {"features": {"loud": make_component("custom_components.Loudness")}, "channel": 2}
    predictor = Predictor(project.fit().checkpoint, trust=True)
    tone = make_tone(seconds=0.25)
    for name, container in {"joy/a.sph": "NIST", "joy/b.au": "AU", "sad/c.caf": "CAF", "sad/d.xyz": "WAV"}.items():
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(f"in/{name}", np.c_[NOISE[:4000], tone], 16_000, format=container)
    main(["prepare", "folder", "in", "--overwrite"])
    assert "1 with .xyz" in capsys.readouterr().err

    predictions = predictor.predict("in")
    expected_ids = ["joy/a.sph", "joy/b.au", "sad/c.caf"]
    assert predictions["id"].tolist() == pd.read_csv("manifest.csv")["id"].tolist() == expected_ids
    tone_valence = predictor.predict(tone, sample_rate=16_000)["valence"].item()
    assert predictions["valence"].tolist() == pytest.approx([tone_valence] * 3, abs=0.01)
    assert predictor.predict("in", channel=1)["valence"][0] != pytest.approx(tone_valence, abs=0.01)
