"""Bytes and binary file objects as the input of ``predict``."""

import os
import tempfile
from io import BytesIO
from pathlib import Path

import hypothesis
import numpy as np
import pytest
import soundfile
from browser_recordings import RECORDER_FORMATS, encode_stream
from helpers import encode_audio, make_tone
from hypothesis import strategies
from pandas.testing import assert_frame_equal

from affectnet import InputError, Predictor
from affectnet.inference.export.synthetic_speech import synthesize_speech
from affectnet.io.audio.containers import AudioError
from affectnet.io.audio.decoding import scan_audio
from affectnet.io.memory_file import InMemoryFile

SPEECH = np.repeat(synthesize_speech(1.5), 3)  # At 48 kHz.
CODECS = {"wav": "pcm_s24le", "flac": "flac", "mp3": "libmp3lame", "ogg": "libopus", "m4a": "aac", "aiff": "pcm_s16be"}


def scan_or_get_error(source):
    try:
        return scan_audio(source)
    except AudioError as error:
        return str(error)


def write_recordings():
    for suffix, codec in CODECS.items():
        encode_audio(f"speech.{suffix}", codec, 48_000, "stereo", [SPEECH, SPEECH / 2])
    for suffix in RECORDER_FORMATS:
        Path(f"recorded.{suffix}").write_bytes(encode_stream(SPEECH, suffix))
    return sorted(path.name for path in Path().glob("*.*") if path.is_file())


@pytest.mark.slow
def test_bytes_and_file_objects_give_the_rows_of_their_paths(tiny_pretrained):
    predictor, names = Predictor(), write_recordings()
    expected = predictor.predict(names)
    assert len(expected) == 8 and (expected["error"] == "").all()

    from_bytes = predictor.predict([Path(name).read_bytes() for name in names])
    assert from_bytes["id"].tolist() == list("01234567")
    assert_frame_equal(from_bytes.drop(columns="id"), expected.drop(columns=["id", "audio"]), check_exact=True)
    with Path(names[0]).open("rb") as file:
        for _ in range(2):
            assert_frame_equal(predictor.predict(file), predictor.predict(names[0]), check_exact=True)
        assert_frame_equal(predictor.predict([file, *names[1:]]), expected, check_exact=True)


@pytest.mark.slow
def test_unnamed_and_equally_named_files_stay_distinct(tiny_pretrained):
    predictor = Predictor()
    contents = []
    for seed in (1, 2):
        soundfile.write(f"{seed}.wav", synthesize_speech(1.5, seed), 16_000)
        contents.append(Path(f"{seed}.wav").read_bytes())
    expected = predictor.predict(["1.wav", "2.wav"])["emotion_prob_anger"]
    assert expected[0] != expected[1]

    files = [BytesIO(content) for content in contents]
    for file in files:
        file.name = "1.wav"
    np.testing.assert_array_equal(predictor.predict(files)["emotion_prob_anger"], expected)

    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, contents[0])
    os.close(write_descriptor)
    with os.fdopen(read_descriptor, "rb") as pipe, tempfile.TemporaryFile() as temporary_file:
        temporary_file.write(contents[1])
        table = predictor.predict([pipe, temporary_file, bytearray(b"text"), b""])
    assert table["id"].tolist() == ["0", "1", "2", "3"]
    np.testing.assert_array_equal(table["emotion_prob_anger"][:2], expected)
    assert "bytes_2 cannot be decoded" in table["error"][2] and "the file is empty" in table["error"][3]
    with Path("1.wav").open() as text_file, pytest.raises(InputError, match="mode='rb'"):
        predictor.predict(text_file)


@pytest.mark.parametrize("name", ["call.ulaw", "call.sln16", "call.raw"])
def test_name_selects_the_headerless_format(name):
    Path(name).write_bytes((SPEECH * 2**15).astype("<i2").tobytes())
    assert scan_or_get_error(InMemoryFile(name, Path(name).read_bytes())) == scan_or_get_error(Path(name))


def test_damaged_content_gives_the_result_of_the_damaged_file():
    contents = {name: Path(name).read_bytes() for name in write_recordings()}

    @hypothesis.given(strategies.sampled_from(list(contents)), strategies.floats(0, 1), strategies.binary(max_size=50))
    def compare_results(name, fraction, trailer):
        content = contents[name][: int(fraction * len(contents[name]))] + trailer
        Path(name).write_bytes(content)
        assert scan_or_get_error(InMemoryFile(name, content)) == scan_or_get_error(Path(name))

    compare_results()


@pytest.mark.filterwarnings("ignore:The demuxer did not use")
def test_playlist_in_memory_cannot_open_a_local_file():
    soundfile.write("private.wav", make_tone(), 16_000)
    playlist = Path("playlist.wav")
    playlist.write_text("ffconcat version 1.0\nfile private.wav\n")
    assert scan_audio(playlist).sample_count == 8000
    with pytest.raises(AudioError):
        scan_audio(InMemoryFile(playlist.name, playlist.read_bytes()))
