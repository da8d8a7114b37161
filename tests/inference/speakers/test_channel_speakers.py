"""One speaker for each channel."""

import numpy as np
import pandas as pd
import pytest
import soundfile
from conversations import SAMPLE_RATE, assert_same_probabilities, create_voices, write_audio, write_conversation
from scipy import signal

from affectnet import Predictor
from affectnet.cli import main

TURNS = [("channel_1", 0.5, 2.5), ("channel_2", 3, 4.5), ("channel_1", 5, 8), ("channel_2", 6, 9.5)]


@pytest.fixture(scope="module")
def predictor(tiny_pretrained_directory):
    return Predictor(tiny_pretrained_directory)


def add_crosstalk(voices, decibels, delay_seconds=0.003, reverberation_seconds=0.0):
    """Add each voice to the other channel through a room's impulse response, and add noise."""
    rng = np.random.default_rng(0)
    tail_length = int(reverberation_seconds * SAMPLE_RATE)
    tail = rng.normal(0, 0.08, tail_length) * np.logspace(0, -3, tail_length)
    response = np.r_[np.zeros(int(delay_seconds * SAMPLE_RATE)), 1, tail]
    response *= 10 ** (decibels / 20) / np.linalg.norm(response)
    crosstalk = signal.fftconvolve(voices[::-1], response[None])[:, : voices.shape[1]]
    return voices + crosstalk + rng.normal(0, 1e-4, voices.shape)


def assert_turns_match(table, turns):
    assert table["speaker"].tolist() == [name for name, _, _ in turns]
    np.testing.assert_allclose(table[["start", "end"]], [times for _, *times in turns], atol=0.45)


@pytest.mark.usefixtures("tiny_pretrained")
def test_each_speaker_is_scored_on_their_channel(predictor):
    write_audio("call.wav", create_voices(TURNS))
    main(["predict", "--input=call.wav", "--speakers=channels", "--out=new.parquet"])
    table = pd.read_parquet("new.parquet")
    assert_turns_match(table, TURNS)
    assert table["overlap"].tolist() == [False, False, True, True]
    rows = table[["audio", "start", "end"]].assign(side=[1, 2, 1, 2])
    assert_same_probabilities(table, predictor.predict(rows, channel="side"))
    assert_same_probabilities(predictor.predict("call.wav", speakers="channels", channel="right"), table[1::2])


@pytest.mark.parametrize("second_gain", [1, 0.2])
def test_simultaneous_speakers_both_get_rows(predictor, second_gain):
    turns = [("channel_1", 0.5, 3.5), ("channel_2", 0.9, 3.9)]
    table = predictor.predict(create_voices(turns) * [[1], [second_gain]], sample_rate=SAMPLE_RATE, speakers="channels")
    assert_turns_match(table, turns)
    assert table["overlap"].all()


@pytest.mark.parametrize(
    ("second_gain", "crosstalk"),
    [(1, (-8,)), (1, (-15, 0.2)), (1, (-12, 0.003, 0.4)), (0.1, (-20,))],
    ids=["loud", "echo", "reverberation", "quiet speaker"],
)
def test_crosstalk_in_real_speech_gets_no_rows(predictor, corpora, second_gain, crosstalk):
    voices, turns, start = np.zeros((2, 11 * SAMPLE_RATE)), [], SAMPLE_RATE // 2
    for index, name in enumerate(["03a01Nc", "08a02Wc", "03a04Wc", "08a01Na"]):
        speech = soundfile.read(corpora / f"emodb/wav/{name}.wav")[0]
        voices[index % 2, start : start + len(speech)] = speech * (second_gain if index % 2 else 1)
        turns.append((f"channel_{index % 2 + 1}", start / SAMPLE_RATE, (start + len(speech)) / SAMPLE_RATE))
        start += len(speech) + SAMPLE_RATE // 3
    table = predictor.predict(add_crosstalk(voices, *crosstalk), sample_rate=SAMPLE_RATE, speakers="channels")
    assert_turns_match(table, turns)
    assert not table["overlap"].any()


@pytest.mark.usefixtures("tiny_pretrained")
def test_channel_with_only_crosstalk_is_reported(capsys):
    write_audio("call.wav", add_crosstalk(create_voices(TURNS) * [[1], [0]], -15))
    main(["predict", "--input=call.wav", "--speakers=channels", "--out=new.parquet"])
    assert "Channel 2 of" in capsys.readouterr().err
    assert_turns_match(pd.read_parquet("new.parquet"), TURNS[::2])


@pytest.mark.usefixtures("tiny_pretrained")
def test_mono_recording_fails_with_the_cause(capsys):
    write_conversation()
    with pytest.raises(SystemExit, match="1"):
        main(["predict", "--input=call.wav", "--speakers=channels"])
    assert "the recording is mono. Pass an RTTM file or auto" in capsys.readouterr().err


def test_duplicated_and_silent_channels_fail_with_the_cause(predictor):
    waveform = create_voices(TURNS[:2]).sum(0)
    sources = [np.stack([waveform, 0.9 * waveform]), np.zeros((2, SAMPLE_RATE)), create_voices(TURNS)[:, 16_000:16_100]]
    duplicated, *silent = predictor.predict(sources, sample_rate=SAMPLE_RATE, speakers="channels")["error"]
    assert "nearly the same signal" in duplicated
    assert ["no speaker has a turn" in error for error in silent] == [True, True]
