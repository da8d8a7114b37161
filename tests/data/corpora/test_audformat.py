"""Tests of the audformat recipe, on databases that the audformat library writes."""

import re
from pathlib import Path

import audformat
import pandas as pd
import pytest
from prepare_helpers import get_prepare_error, get_values, replace_in_file, run_prepare, write_text_file

from affectnet.data.corpora.audformat import prepare_audformat
from affectnet.errors import InputError


def add_table(database, name, index, split=None, **columns):
    database[name] = audformat.Table(index, split_id=split)
    for column, values in columns.items():
        database[name][column] = audformat.Column(scheme_id=column if column in database.schemes else None)
        database[name][column].set(values)


def add_recordings(database, prefix, file_template, speakers):
    """Add the tables files, emotion.train and emotion.test for 12 recordings."""
    files, emotions = [file_template.format(index) for index in range(12)], ["angry", "happy", "pride"] * 4
    add_table(database, f"{prefix}files", audformat.filewise_index(files), speaker=speakers, device=prefix or "mic")
    for split, rows in {"train": slice(8), "test": slice(8, 12)}.items():
        database.splits[split] = audformat.Split(split)
        index = audformat.filewise_index(files[rows])
        add_table(database, f"{prefix}emotion.{split}", index, split, emotion=emotions[rows])


def save_database(database, storage_format="csv", media_suffix=None):
    database.save("in", storage_format=storage_format)
    for path in map(Path, database.files):
        write_text_file("in" / (path.with_suffix(media_suffix) if media_suffix else path))


@pytest.fixture
def database():
    """Four files, with their speakers in a misc table and their emotions in one table for each split."""
    database, files = audformat.Database("synthetic"), [f"wav/{name}.wav" for name in "abcd"]
    database.schemes["gender"] = audformat.Scheme(labels=["female", "male"])
    database["speakers"] = audformat.MiscTable(pd.Index([3, 8], name="speaker", dtype="Int64"))
    database["speakers"]["gender"] = audformat.Column(scheme_id="gender")
    database["speakers"]["gender"].set(["male", "female"])
    database.schemes["speaker"] = audformat.Scheme("int", labels="speakers")
    database.schemes["transcription"] = audformat.Scheme(labels={"s1": "No.", "s2": "The tram, at last."})
    database.schemes["room"] = audformat.Scheme(labels={"01": {"size": 12}, "02": {"size": 40}})
    database.schemes["emotion"] = audformat.Scheme(labels=["angry", "happy", "pride"])
    database.splits["train"], database.splits["test"] = audformat.Split("train"), audformat.Split("test")
    columns = {"speaker": [3, 3, 8, 8], "transcription": ["s1", "s2"] * 2, "room": ["01", "02", "02", None]}
    add_table(database, "files", audformat.filewise_index(files), **columns)
    add_table(database, "emotion.train", audformat.filewise_index(files[:2]), "train", emotion=["angry", "happy"])
    add_table(database, "emotion.test", audformat.filewise_index(files[2:3]), "test", emotion=["pride"])
    add_table(database, "emotion", audformat.filewise_index(files[1:]), emotion=["happy", None, "angry"])
    add_table(database, "empty", audformat.filewise_index(), emotion=[])
    return database


@pytest.mark.parametrize("storage_format", ["csv", "parquet"])
def test_tables_are_joined_and_schemes_expanded(database, storage_format):
    save_database(database, storage_format)
    manifest = run_prepare("audformat")
    assert get_values(manifest, "audio", "split", "speaker", "gender", "text", "room", "size", "emotion") == [
        ["in/wav/a.wav", "train", "3", "male", "No.", "01", "12", "anger"],
        ["in/wav/b.wav", "train", "3", "male", "The tram, at last.", "02", "40", "happiness"],
        ["in/wav/c.wav", "test", "8", "female", "No.", "02", "40", "pride"],
        ["in/wav/d.wav", "unused", "8", "female", "The tram, at last.", "", "", "anger"],
    ]
    assert "start" not in manifest


@pytest.mark.parametrize("storage_format", ["csv", "parquet"])
def test_segments_inherit_file_annotations(database, storage_format):
    index = audformat.segmented_index(["wav/a.wav"] * 2 + ["wav/c.wav"], ["0s", "1.25s", "0s"], ["1s", pd.NaT, pd.NaT])
    add_table(database, "segments", index, valence=[0.5, -0.25, 1.0], note=["x", "y", "z"])
    save_database(database, storage_format)
    manifest = run_prepare("audformat", "in", "--tables", "files", "segments")
    assert manifest.index.tolist() == ["wav/a.wav@0.0-1.0", "wav/a.wav@1.25-", "wav/b.wav", "wav/c.wav", "wav/d.wav"]
    assert get_values(manifest[:4], "start", "end", "speaker", "valence", "source_note") == [
        ["0.0", "1.0", "3", "0.5", "x"],
        ["1.25", "", "3", "-0.25", "y"],
        ["0.0", "", "3", "", ""],
        ["0.0", "", "8", "1.0", "z"],
    ]


def test_conflicting_tables_get_separate_columns(database, capsys):
    add_table(database, "perceived.train", audformat.filewise_index("wav/a.wav"), "train", emotion=["happy"])
    add_table(database, "perceived.test", audformat.filewise_index("wav/c.wav"), "test", emotion=["angry"])
    save_database(database)
    manifest = run_prepare("audformat")
    expected = [["anger", "happiness"], ["pride", "anger"]]
    assert get_values(manifest[::2], "emotion.emotion", "perceived.emotion") == expected
    assert "emotion" not in manifest
    assert "perceived.emotion" in capsys.readouterr().err


def test_scheme_values_replace_emotion_codes_but_not_speakers():
    database = audformat.Database("synthetic")
    database.schemes["emotion"] = audformat.Scheme(labels={0: "Sad", 1: "joy"})
    database.schemes["speaker"] = audformat.Scheme(labels={"ann": "female", "bea": "female"})
    add_table(database, "all", audformat.filewise_index(["a.wav", "b.wav"]), emotion=[0, 1], speaker=["ann", "bea"])
    save_database(database)
    assert get_values(run_prepare("audformat"), "emotion", "emotion_code", "speaker", "speaker_meaning") == [
        ["sadness", "0", "ann", "female"],
        ["happiness", "1", "bea", "female"],
    ]


def test_conflicting_splits_are_rejected(database, capsys):
    add_table(database, "other.test", audformat.filewise_index("wav/a.wav"), "test")
    save_database(database)
    assert re.search(r"wav/a\.wav .*emotion\.train.*other\.test", get_prepare_error(capsys, "audformat"))


def test_unknown_table_error_suggests_closest_name(database, capsys):
    save_database(database)
    assert re.search("'file'.*'files'", get_prepare_error(capsys, "audformat", "in", "--tables", "file"))


def test_duplicate_file_is_reported_with_row(database, capsys):
    save_database(database)
    replace_in_file(Path("in/db.files.csv"), "wav/b", "wav/a")
    assert re.search(r"db\.files\.csv, row 3: .*wav/a\.wav", get_prepare_error(capsys, "audformat"))


def test_pickled_table_is_rejected(database, capsys):
    save_database(database)
    Path("in/db.files.csv").rename("in/db.files.pkl")
    assert "storage_format='parquet'" in get_prepare_error(capsys, "audformat")


def test_invalid_header_is_reported_with_line(capsys):
    write_text_file("in/db.yaml", "name: x\ntables: [\n")
    assert "line 3" in get_prepare_error(capsys, "audformat")


@pytest.mark.parametrize("file_template", ["laryngo/{:02}.wav", "wav/{:02}.flac", "wav/{:02}_egg.wav"])
def test_tables_of_second_sensor_are_rejected_unless_selected(file_template):
    database = audformat.Database("sensors")
    add_recordings(database, "laryngo.", file_template, list("aaaabbbbcccc"))
    add_recordings(database, "", "wav/{:02}.wav", list("aaaabbbbcccc"))
    save_database(database)
    with pytest.raises(InputError) as error:
        prepare_audformat(Path("in"))
    suggested_tables = str(error.value).rpartition("--tables")[2].split()
    assert sorted(suggested_tables) == ["emotion.test", "emotion.train", "files"]
    manifest = run_prepare("audformat", "in", "--tables", *suggested_tables)
    assert sorted(manifest.index) == [f"wav/{index:02}.wav" for index in range(12)]
    assert len(run_prepare("audformat", "in", "--overwrite", "--tables", *database.tables)) == 24


def test_equal_file_names_of_different_speakers_are_accepted(capsys):
    database = audformat.Database("sessions")
    add_recordings(database, "first.", "first/{:02}.wav", list("aaaabbbbcccc"))
    add_recordings(database, "second.", "second/{:02}.wav", list("ddddeeeeffff"))
    save_database(database)
    assert len(run_prepare("audformat")) == 24
    assert capsys.readouterr().err == ""


def test_second_sensor_within_one_table_warns(capsys):
    database, files = audformat.Database("sensors"), ["far/a.wav", "far/b.wav", "near/a.wav", "near/b.wav"]
    add_table(database, "files", audformat.filewise_index(files), speaker=["ann", "bo"] * 2)
    save_database(database)
    assert len(run_prepare("audformat")) == 4
    assert "near/a.wav, near/b.wav" in capsys.readouterr().err


def test_overlapping_segmentations_warn(capsys):
    database = audformat.Database("segments")
    add_table(database, "turns", audformat.segmented_index(["a.wav"] * 2, ["0s", "1s"], ["2s", "3s"]), valence=[1, 2])
    add_table(database, "words", audformat.segmented_index(["a.wav"], ["0.2s"], ["0.5s"]), word=["no"])
    save_database(database)
    run_prepare("audformat", "in", "--tables", "turns")
    assert capsys.readouterr().err == ""
    run_prepare("audformat", "in", "--overwrite")
    assert "--tables" in capsys.readouterr().err


def test_media_converted_by_audb_is_resolved(database):
    database.meta["audb"] = {"flavor": {"format": "flac", "mixdown": True, "sampling_rate": 8000}}
    save_database(database, media_suffix=".flac")
    manifest = run_prepare("audformat")
    assert manifest["audio"].to_dict() == {f"wav/{name}.wav": f"in/wav/{name}.flac" for name in "abcd"}
    assert manifest["split"].tolist() == ["train", "train", "test", "unused"]


def test_partial_audb_cache_error_lists_available_tables(database):
    save_database(database)
    Path("in/db.emotion.csv").unlink()
    with pytest.raises(InputError, match=r"--tables: emotion\.test emotion\.train empty files$"):
        prepare_audformat(Path("in"))
