"""Prediction with the speaker turns of an RTTM file."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conversations import (
    SAMPLE_RATE,
    TURNS,
    assert_same_probabilities,
    create_voices,
    format_rttm,
    list_turns,
    write_audio,
    write_conversation,
)
from hypothesis import given
from hypothesis import strategies as st
from pyannote.core import Annotation, Segment

from affectnet import InputError, Predictor
from affectnet.cli import main
from affectnet.inference import scoring
from affectnet.inference.speakers.rttm_speakers import match_file_ids
from affectnet.inference.speakers.tracks import create_tracks
from affectnet.inference.speakers.turns import Conversation
from affectnet.io.audio import decoding
from affectnet.io.audio.clips import Clip
from affectnet.io.audio.recordings import inspect_recordings
from affectnet.io.cache import MemoryCache

MONOLOGUE = [("ann", 0.5, 3), ("ann", 4.5, 7), ("ann", 8.5, 11.5), ("bob", 11.5, 13.5)]


@pytest.fixture(scope="module")
def predictor(tiny_pretrained_directory):
    return Predictor(tiny_pretrained_directory)


@pytest.fixture(scope="module")
def silent_recording():
    source = decoding.SampleArray("silence", np.zeros((20 * SAMPLE_RATE, 1), np.float32), SAMPLE_RATE)
    return inspect_recordings([(source, None)], MemoryCache())[source, None]


@pytest.mark.usefixtures("tiny_pretrained")
def test_short_recording_gets_the_predictions_of_its_separate_turns(predictor):
    waveform = write_conversation()
    Path("call.rttm").write_text(format_rttm("call", TURNS[::-1]))
    main(["predict", "--input=call.wav", "--speakers=call.rttm", "--out=new.parquet"])
    table = pd.read_parquet("new.parquet")
    assert table.columns[:6].tolist() == ["id", "audio", "speaker", "start", "end", "overlap"]
    assert list_turns(table) == TURNS
    assert table["overlap"].tolist() == [False, False, True, True]
    assert (table["audio"] == "call.wav").all()
    clips = [waveform[round(start * SAMPLE_RATE) : round(end * SAMPLE_RATE)] for _, start, end in TURNS]
    assert_same_probabilities(table, predictor.predict(clips, sample_rate=SAMPLE_RATE))


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 39), st.integers(1, 12)), min_size=1, max_size=8))
def test_turns_and_overlap_agree_with_pyannote(silent_recording, records):
    turns = [(name, start / 2, (start + length) / 2) for name, start, length in records]
    annotation = Annotation()
    for index, (name, start, end) in enumerate(turns):
        annotation[Segment(start, min(end, 20)), index] = name
    overlaps = annotation.support().get_overlap()
    expected = {
        (name, turn.start, turn.end, bool(overlaps.crop(turn)))
        for turn, _, name in annotation.support().itertracks(yield_label=True)
    }
    conversation = Conversation(silent_recording, create_tracks(silent_recording, turns))
    assert expected == {
        (turn.speaker.name, clip.start / SAMPLE_RATE, clip.stop / SAMPLE_RATE, conversation.has_overlap(clip))
        for turn in conversation.split_row(0, Clip(silent_recording, 0, silent_recording.sample_count))
        if (clip := turn.clip)
    }


def test_short_pause_is_bridged_unless_another_speaker_fills_it(predictor):
    write_conversation()
    turns = [("ann", 0.5, 1.5), ("ann", 1.7, 2.505), ("bob", 2.5, 4), ("ann", 4.5, 5.5), ("bob", 5.5, 5.55)]
    Path("call.rttm").write_text(format_rttm("call", [*turns, ("ann", 5.55, 7)]))
    table = predictor.predict("call.wav", speakers="call.rttm")
    assert list_turns(table) == [("ann", 0.5, 2.505), ("bob", 2.5, 4), ("ann", 4.5, 5.5), ("ann", 5.55, 7)]
    assert not table["overlap"].any()


def test_long_turn_is_segmented_unless_whole_is_set(predictor):
    write_conversation(turns=MONOLOGUE)
    turns = [("ann", 0.5, 11.5), ("bob", 11, 13.5)]
    Path("call.rttm").write_text(format_rttm("call", turns))
    table = predictor.predict("call.wav", speakers="call.rttm")
    assert table["speaker"].tolist() == ["ann", "ann", "ann", "bob"]
    assert table["overlap"].tolist() == [False, False, True, True]
    np.testing.assert_allclose(table[["start", "end"]][:3], [times for _, *times in MONOLOGUE[:3]], atol=0.35)
    assert table["start"].min() >= 0.5
    assert table["end"][2] <= 11.5
    assert list_turns(predictor.predict("call.wav", speakers="call.rttm", whole=True)) == turns


def test_speech_outside_the_turns_is_reported(predictor):
    write_conversation(turns=MONOLOGUE)
    Path("call.rttm").write_text(format_rttm("call", MONOLOGUE[1:]))
    (interval,) = predictor.predict("call.wav", speakers="call.rttm").attrs["unscored_sound"]
    assert [interval["start"], interval["end"]] == pytest.approx([0.5, 3], abs=0.35)


def test_windows_stay_within_turns(predictor):
    write_conversation()
    table = predictor.predict("call.wav", speakers="call.rttm", window=1.5, hop=1)
    expected = [("ann", 0.5), ("ann", 1), ("bob", 2.5), ("ann", 4.5), ("ann", 5.5), ("bob", 6), ("bob", 7)]
    assert list_turns(table) == [(name, start, start + 1.5) for name, start in expected]
    assert table["overlap"].tolist() == [False, False, False, False, True, True, False]


def test_manifest_rows_are_cut_at_turns_and_lose_their_speaker(predictor):
    write_conversation()
    rows = pd.DataFrame({"id": ["a", "pause", "b"], "start": [1, 4.1, 4.5], "end": [4, 4.4, 6]})
    table = predictor.predict(rows.assign(audio="call.wav", Speaker="cem"), speakers=Path("call.rttm"))
    assert table["id"].tolist() == ["a", "a", "pause", "b"]
    assert list_turns(table) == [("ann", 1, 2.5), ("bob", 2.5, 4), ("", 4.1, 4.4), ("ann", 4.5, 6)]
    assert table["error"].tolist() == ["", "", "id 'pause': no speaker has a turn in it", ""]


@pytest.mark.usefixtures("tiny_pretrained")
def test_silent_turn_keeps_its_row_and_does_not_fail_the_command():
    write_conversation()
    Path("call.rttm").write_text(format_rttm("call", [TURNS[0], ("cem", 4.05, 4.45)]))
    main(["predict", "--input=call.wav", "--speakers=call.rttm", "--out=new.parquet"])
    table = pd.read_parquet("new.parquet")
    assert table["speaker"].tolist() == ["ann", "cem"]
    assert table["error"][1].startswith("too little speech")


@pytest.mark.slow
def test_each_turn_is_transcribed(predictor, tiny):
    waveform = write_conversation()
    options = {"transcribe": tiny("transcriber"), "language": "en"}
    table = predictor.predict("call.wav", speakers="call.rttm", **options)
    clips = [waveform[round(start * SAMPLE_RATE) : round(end * SAMPLE_RATE)] for _, start, end in TURNS]
    assert table["text"].tolist() == predictor.predict(clips, sample_rate=SAMPLE_RATE, **options)["text"].tolist()


@pytest.mark.parametrize("speakers", ["all.rttm", "turns"])
def test_directory_is_matched_by_file_id(predictor, speakers):
    for name in ("audio/a/call", "audio/b/call", "audio/My talk", "audio/unlisted"):
        write_audio(f"{name}.wav", create_voices().sum(0))
    texts = [format_rttm(file_id, [TURNS[index]]) for index, file_id in enumerate(["a/call", "b/call.wav", "my_talk"])]
    Path("all.rttm").write_text("".join(texts))
    Path("turns").mkdir()
    for index, text in enumerate(texts):
        Path(f"turns/{index}.rttm").write_text(text)
    table = predictor.predict("audio", speakers=speakers).set_index("id")
    assert list_turns(table.loc[["a/call.wav", "b/call.wav", "My talk.wav"]]) == TURNS[:3]
    assert "no turns with the file id 'unlisted'" in table.loc["unlisted.wav", "error"]


def test_file_id_of_two_recordings_is_refused(predictor):
    write_conversation("a/call")
    write_conversation("b/call")
    table = predictor.predict(["a/call.wav", "b/call.wav"], speakers="a/call.rttm")
    assert table["error"].str.contains("ambiguous").tolist() == [True, True]
    assert table.columns[:6].tolist() == ["id", "audio", "speaker", "start", "end", "overlap"]
    with pytest.raises(InputError, match=r"a/call.rttm and b/call.rttm both have turns for the file id 'call'"):
        predictor.predict("a/call.wav", speakers=".")


def test_file_ids_prefer_the_exact_name_and_fall_back_to_row_ids():
    paths = [Path("/data/Call.wav"), Path("/data/call.flac"), Path("/data/17.wav"), Path("/data/v1.2.wav")]
    matches = match_file_ids(
        ["call", "Call", "session", "C:\\x\\v1.2"], {path: [] for path in paths} | {paths[2]: ["session"]}
    )
    assert [matches[path] for path in paths] == [["Call"], ["call"], ["session"], ["C:\\x\\v1.2"]]


@pytest.mark.usefixtures("tiny_pretrained")
def test_other_file_id_is_accepted_only_for_a_single_recording(predictor, capsys):
    waveform = write_conversation()
    Path("call.rttm").write_text(format_rttm("damaged"))
    main(["predict", "--input=call.wav", "--speakers=call.rttm", "--out=new.parquet"])
    assert "names only the recording 'damaged'" in capsys.readouterr().err
    assert list_turns(pd.read_parquet("new.parquet")) == TURNS
    for source in (waveform, Path("call.wav").read_bytes()):
        assert list_turns(predictor.predict(source, sample_rate=SAMPLE_RATE, speakers="call.rttm")) == TURNS
    Path("damaged.wav").write_text("no audio")
    assert (predictor.predict(["call.wav", "damaged.wav"], speakers="call.rttm")["error"] != "").all()


@pytest.mark.usefixtures("tiny_pretrained")
def test_turns_past_the_end_are_clipped_with_a_warning(predictor, capsys):
    write_conversation()
    Path("call.rttm").write_text(format_rttm("call", [("bob", 6, 12), ("ann", 15, 1e30)]))
    main(["predict", "--input=call.wav", "--speakers=call.rttm", "--out=new.parquet"])
    assert "call.wav lasts 9.0 s, but its turns" in capsys.readouterr().err
    assert list_turns(pd.read_parquet("new.parquet")) == [("bob", 6, 9)]
    Path("call.rttm").write_text(format_rttm("call", [(name, 1000 * start, 1000 * end) for name, start, end in TURNS]))
    assert "duration in seconds" in predictor.predict("call.wav", speakers="call.rttm")["error"].item()


def test_speakers_with_a_channel_each_are_scored_on_it(predictor):
    write_audio("call.wav", create_voices())
    Path("call.rttm").write_text(format_rttm("call", channels={"ann": 1, "bob": "B"}))
    table = predictor.predict("call.wav", speakers="call.rttm")
    rows = pd.DataFrame(TURNS, columns=["speaker", "start", "end"]).assign(audio="call.wav", side=[1, 2, 1, 2])
    assert_same_probabilities(table, predictor.predict(rows, channel="side"))
    second_channel = predictor.predict("call.wav", speakers="call.rttm", channel=2)
    assert list_turns(second_channel) == TURNS[1::2]
    assert second_channel["overlap"].tolist() == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize("is_array", [False, True])
@pytest.mark.parametrize("speakers", ["call.rttm", "channels"])
def test_decoding_count_does_not_grow_with_the_turns(predictor, monkeypatch, speakers, is_array):
    monkeypatch.setattr(scoring, "MAX_BATCH_SEGMENTS", 3)
    iter_chunks, decoding_counts = decoding._iter_resampled_chunks, []

    def count_decoding(source):
        decoding_counts[-1] += 1
        return iter_chunks(source)

    monkeypatch.setattr(decoding, "_iter_resampled_chunks", count_decoding)
    for turn_count in (6, 18):
        turns = [("ab"[index % 2], 2 * index, 2 * index + 1.5) for index in range(turn_count)]
        write_audio("call.wav", voices := create_voices(turns))
        Path("call.rttm").write_text(format_rttm("call", turns))
        decoding_counts.append(0)
        table = predictor.predict(voices if is_array else "call.wav", sample_rate=SAMPLE_RATE, speakers=speakers)
        assert len(table) == turn_count
    assert decoding_counts[1] <= decoding_counts[0]
    assert is_array or decoding_counts[0] == (3 if speakers == "channels" else 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speakers": "channel"}, "RTTM file, channels or auto, but 'channel' does not exist"),
        ({"speakers": 2}, "RTTM file, channels or auto, got 2"),
        ({"speakers": "empty.rttm"}, "empty.rttm has no SPEAKER records"),
        ({"speakers": "call.wav"}, "call.wav is a binary file"),
        ({"speakers": "call.rttm", "speaker_pattern": "(c)all"}, "--speakers and --speaker_pattern"),
        ({"speakers": "call.rttm", "diarization_model": "pipeline"}, "--diarization_model needs --speakers auto"),
    ],
)
def test_invalid_arguments_are_refused(predictor, options, message):
    write_conversation()
    Path("empty.rttm").touch()
    with pytest.raises(InputError, match=message):
        predictor.predict("call.wav", **options)
