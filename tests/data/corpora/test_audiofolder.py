"""Tests of the recipe for Hugging Face's AudioFolder layout."""

import pandas as pd
import pytest
from prepare_helpers import create_empty_files, get_prepare_error, get_values, run_prepare, write_text_file

METADATA_WRITERS = {
    "csv": lambda table, path: table.to_csv(path, index=False),
    "jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    "parquet": lambda table, path: table.to_parquet(path, index=False),
}


@pytest.mark.parametrize("suffix", METADATA_WRITERS)
def test_metadata_columns_get_standard_names(suffix, capsys):
    metadata = pd.DataFrame(
        {"file_name": ["./clips/a.flac", "missing.flac"], "id": [1, 2], "Emotion": ["Angry", "Awe"]}
    )
    metadata = metadata.assign(transcription="Oh, no.", speaker_id="03")
    for split in ("train", "eval"):
        create_empty_files(f"in/data/{split}/clips/a.flac")
        METADATA_WRITERS[suffix](metadata, f"in/data/{split}/metadata.{suffix}")
    create_empty_files("in/data/train/unlisted.wav")
    manifest = run_prepare("audiofolder")
    assert manifest.index[0] == "data/eval/clips/a.flac"
    assert get_values(manifest[:3], "split", "emotion", "text", "speaker", "source_id") == [
        ["test", "anger", "Oh, no.", "03", "1"],
        ["unused", "Awe", "Oh, no.", "03", "2"],
        ["train", "anger", "Oh, no.", "03", "1"],
    ]
    assert "unlisted.wav" in capsys.readouterr().err


def test_directory_names_are_classes_without_metadata():
    create_empty_files("in/extra/sad/a.wav", "in/test/b.wav", "in/train_1/Happy/c.wav", "in/validation/sad/d.mp3")
    expected = [["unused", "sadness"], ["test", ""], ["train", "happiness"], ["dev", "sadness"]]
    assert get_values(run_prepare("audiofolder"), "split", "emotion") == expected


def test_repeated_recording_requires_segment_times(capsys):
    create_empty_files("in/a.wav")
    write_text_file("in/metadata.csv", "file_name,label\na.wav,sad\na.wav,calm\n")
    assert "metadata.csv, row 3: 'a.wav'" in get_prepare_error(capsys, "audiofolder")
    write_text_file("in/metadata.csv", "file_name,start,end,split\na.wav,0,1,train\na.wav,1,2,test\n")
    assert run_prepare("audiofolder")["split"].to_dict() == {"a.wav@0": "train", "a.wav@1": "test"}
