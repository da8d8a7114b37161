"""Decoding of audio files without a header."""

import av
import numpy as np
import pytest
import soundfile
from helpers import make_tone

from affectnet.io.audio.containers import AudioError
from affectnet.io.audio.decoding import decode_audio
from affectnet.io.audio.formats import AMBIGUOUS_SUFFIXES, UNKNOWN_FORMAT_MESSAGE, list_recordings
from affectnet.io.audio.recordings import inspect_recordings
from affectnet.io.cache import Cache, digest_file, digest_json


@pytest.mark.parametrize(
    ("suffix", "subtype", "sample_rate"),
    [
        (".ul", "ULAW", 8000),
        (".UL", "ULAW", 8000),
        (".ulaw", "ULAW", 8000),
        (".al", "ALAW", 8000),
        (".alaw", "ALAW", 8000),
        (".sln", "PCM_16", 8000),
        (".sln16", "PCM_16", 16_000),
        (".sln44", "PCM_16", 44_100),
    ],
)
def test_headerless_file_decodes_like_wav(tmp_path, suffix, subtype, sample_rate):
    waveform, path = make_tone(440, 1, sample_rate), tmp_path / f"clip{suffix}"
    soundfile.write(path, waveform, sample_rate, subtype, format="RAW")
    soundfile.write(tmp_path / "reference.wav", waveform, sample_rate, subtype)
    assert decode_audio(path).size == 16_000
    np.testing.assert_allclose(decode_audio(path), decode_audio(tmp_path / "reference.wav"), atol=1e-6)
    assert path in list_recordings(tmp_path)


@pytest.mark.parametrize("suffix", [".gsm", ".g722"])
def test_codec_defined_sample_rate_preserves_duration_and_pitch(tmp_path, suffix):
    path = tmp_path / f"clip{suffix}"
    if suffix == ".gsm":
        soundfile.write(path, make_tone(440, 1, 8000), 8000, "GSM610", format="RAW")
    else:
        with av.open(path, "w") as container:
            stream = container.add_stream("g722", rate=16_000, layout="mono")
            frame = av.AudioFrame.from_ndarray(make_tone(440, 1)[None], format="flt", layout="mono")
            frame.sample_rate = 16_000
            container.mux([*stream.encode(frame), *stream.encode(None)])
    waveform = decode_audio(path)
    assert waveform.size == 16_000
    assert np.abs(np.fft.rfft(waveform)).argmax() == 440


@pytest.mark.parametrize("suffix", sorted(AMBIGUOUS_SUFFIXES))
def test_unknown_sample_rate_is_rejected(tmp_path, suffix):
    path = tmp_path / f"clip{suffix}"
    soundfile.write(path, make_tone(), 16_000, "PCM_16", format="RAW")
    with pytest.raises(AudioError) as error:
        decode_audio(path)
    assert error.value.args == (UNKNOWN_FORMAT_MESSAGE,)


def test_raw_samples_are_not_detected_as_another_format(tmp_path):
    samples = np.concatenate([[4, -1, -1, -1], 32_767 * make_tone()]).astype("<i2")
    path = tmp_path / "clip.dat"
    path.write_bytes(samples.tobytes())
    with pytest.raises(AudioError) as error:
        decode_audio(path)
    assert error.value.args == (UNKNOWN_FORMAT_MESSAGE,)


@pytest.mark.parametrize("suffix", [".ul", ".pcm", ".sw", ".gsm"])
@pytest.mark.parametrize("container", ["WAV", "AU", "NIST", "FLAC"])
def test_header_takes_precedence_over_suffix(tmp_path, suffix, container):
    path = tmp_path / f"clip{suffix}"
    soundfile.write(path, make_tone(), 16_000, "PCM_16", format=container)
    np.testing.assert_allclose(decode_audio(path), make_tone(), atol=1e-4)


def test_git_lfs_pointer_is_not_decoded_as_samples(tmp_path):
    path = tmp_path / "clip.ul"
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(AudioError):
        decode_audio(path)


def test_cache_key_includes_headerless_format(tmp_path):
    paths = [tmp_path / f"clip{suffix}" for suffix in (".ul", ".al", ".sln", ".sln16", ".sw")]
    for path in paths:
        soundfile.write(path, make_tone(440, 1, 8000), 8000, "ULAW", format="RAW")
    reference = tmp_path / "reference.wav"
    soundfile.write(reference, make_tone(), 16_000)
    *recordings, rejected, wav = inspect_recordings([(path, None) for path in (*paths, reference)], Cache()).values()
    assert [recording.sample_count for recording in recordings] == [16_000, 16_000, 8000, 4000]
    assert UNKNOWN_FORMAT_MESSAGE in rejected
    # Release 0.5.0 keyed every file by its bytes alone.
    assert digest_json(["audio", 1, digest_file(paths[0])]) not in {
        recording.content_digest for recording in recordings
    }
    assert wav.content_digest == digest_json(["audio", 1, digest_file(reference)])
