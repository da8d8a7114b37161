"""The timelines and the summary of each speaker."""

import html
import io
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import webvtt
from conversations import TURNS, create_voices, format_rttm, write_audio, write_conversation
from hypothesis import given
from hypothesis import strategies as st
from praatio import textgrid

from affectnet import InputError, Predictor, summarize_speakers
from affectnet.cli import main

pytestmark = pytest.mark.usefixtures("tiny_pretrained")

HOSTILE_NAMES = {"ann": '=1+"<b>"&$x^$', "bob": "süß-->"}


def write_hostile_conversation():
    write_conversation()
    Path("call.rttm").write_text(format_rttm("call", [(HOSTILE_NAMES[name], *times) for name, *times in TURNS]))


def read_tiers(path):
    grid = textgrid.openTextgrid(path, includeEmptyIntervals=False, reportingMode="error")
    return {tier.name: [tuple(entry) for entry in tier.entries] for tier in grid.tiers}


def test_textgrid_and_webvtt_have_a_tier_and_a_voice_for_each_speaker():
    write_hostile_conversation()
    table = Predictor().predict("call.wav", speakers="call.rttm", timeline=["call.TextGrid", "call.vtt"])
    assert read_tiers("call.TextGrid") == {
        f"{speaker} - emotion": list(zip(rows["start"], rows["end"], rows["emotion"], strict=True))
        for speaker, rows in table.groupby("speaker")
    }
    assert [(html.unescape(cue.voice), cue.start, cue.text) for cue in webvtt.read("call.vtt")] == [
        (speaker, f"00:00:{start:06.3f}", f"emotion: {emotion}")
        for speaker, start, emotion in table[["speaker", "start", "emotion"]].to_numpy()
    ]


def test_windows_are_trimmed_within_each_speaker():
    write_conversation()
    Predictor().predict("call.wav", speakers="call.rttm", window=2, hop=1, timeline="call.TextGrid")
    assert {name: [entry[:2] for entry in entries] for name, entries in read_tiers("call.TextGrid").items()} == {
        "ann - emotion": [(0.5, 2.5), (4.5, 5.75), (5.75, 7)],
        "bob - emotion": [(2.5, 4), (6, 7.25), (7.25, 8.5)],
    }


def test_channels_share_one_timeline():
    write_audio("call.wav", create_voices())
    Predictor().predict("call.wav", speakers="channels", timeline="{name}.TextGrid")
    assert list(read_tiers("call.TextGrid")) == ["channel_1 - emotion", "channel_2 - emotion"]


@pytest.mark.slow
def test_plot_has_a_lane_for_each_speaker():
    write_hostile_conversation()
    Predictor().predict("call.wav", speakers="call.rttm", timeline=["call.svg", "call.png", "call.pdf"])
    root = ElementTree.parse("call.svg").getroot()
    lanes = [set(group.itertext()) for group in root.iter() if group.get("id", "").startswith("axes_")]
    assert [lane & set(HOSTILE_NAMES.values()) for lane in lanes] == [{name} for name in HOSTILE_NAMES.values()]
    assert {"anger", "surprise"} <= lanes[0]


def test_command_prints_and_writes_the_summary_without_changing_the_csv(capsys):
    write_hostile_conversation()
    main(["predict", "--input=call.wav", "--speakers=call.rttm", "--summary=summary.csv"])
    output = capsys.readouterr()
    table, summary = pd.read_csv(io.StringIO(output.out)), pd.read_csv("summary.csv")
    assert len(table) == len(TURNS)
    assert summary["speaker"].tolist() == ["'" + HOSTILE_NAMES["ann"], HOSTILE_NAMES["bob"]]
    assert summary["speaking_seconds"].tolist() == [4.5, 4]
    assert all(name in output.err for name in HOSTILE_NAMES.values())
    pd.testing.assert_frame_equal(summarize_speakers(table), summary)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--summary=new.csv"], "--summary needs --speakers"),
        (["--speakers=channels", "--summary=new.txt"], "--summary must end in .csv or .parquet"),
        (["--speakers=channels", "--summary=old.csv"], "old.csv exists. Choose another --summary"),
        (["--speakers=channels", "--summary=new.csv", "--out=./new.csv"], "--summary and --out"),
    ],
)
def test_invalid_summary_path_is_refused(capsys, options, message):
    write_conversation()
    Path("old.csv").touch()
    with pytest.raises(SystemExit, match="1"):
        main(["predict", "--input=call.wav", *options])
    assert message in capsys.readouterr().err


def test_summary_weights_by_time_and_separates_recordings():
    columns = ["id", "audio", "speaker", "start", "end", "emotion", "valence", "error"]
    rows = [
        ("1", "a.wav", "A", 0, 3, "joy", 1, ""),
        ("2", "a.wav", "A", 5, 6, "anger", 5, ""),
        ("3", "a.wav", "A", 7, 7.5, None, None, "too little speech"),
        ("4", "a.wav", "B", 8, 8.25, None, None, "too little speech"),
        ("5", "", "A", 0, 2, "anger", 9, ""),
        ("6", "c.wav", "", None, None, None, None, "the recording does not exist"),
    ]
    table = pd.DataFrame(rows, columns=columns)
    table = table.assign(emotion_sd=0, emotion_prob_anger=0.5, emotion_prob_joy=0.5, valence_sd=0)
    expected = {
        "recording": ["a.wav", "a.wav", "5"],
        "speaker": ["A", "B", "A"],
        "speaking_seconds": [4.5, 0.25, 2],
        "scored_seconds": [4.0, 0, 2],
        "emotion_share_anger": [0.25, None, 1],
        "emotion_share_joy": [0.75, None, 0],
        "valence_mean": [2, None, 9],
    }
    pd.testing.assert_frame_equal(summarize_speakers(table), pd.DataFrame(expected))
    assert summarize_speakers(table[5:]).columns.tolist() == list(expected)
    with pytest.raises(InputError, match="lacks the columns speaker"):
        summarize_speakers(table.drop(columns="speaker"))


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 8), st.integers(-5, 5)), min_size=1, max_size=6))
def test_summary_of_overlapping_rows_equals_the_mean_over_seconds(rows):
    table = pd.DataFrame(rows, columns=["start", "length", "valence"])
    table = table.assign(end=table["start"] + table["length"], id="a", speaker="A", valence_sd=0, error="")
    ratings = [[rating for start, length, rating in rows if start <= second < start + length] for second in range(30)]
    means = [np.mean(values) for values in ratings if values]
    summary = summarize_speakers(table).iloc[0]
    assert [summary["speaking_seconds"], summary["valence_mean"]] == pytest.approx([len(means), np.mean(means)])
