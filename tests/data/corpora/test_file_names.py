"""Tests of the recipes that read labels from file and directory names, and of behaviour common to all recipes."""

from pathlib import Path

import pytest
from prepare_helpers import create_empty_files, get_prepare_error, get_values, run_prepare, write_text_file

from affectnet.data.corpora import RECIPES
from affectnet.errors import InputError


@pytest.mark.parametrize("recipe", RECIPES)
def test_directory_without_corpus_is_rejected(recipe, capsys):
    create_empty_files("in/a.wav")
    assert "/in " in get_prepare_error(capsys, recipe)


def test_manifest_escapes_spreadsheet_formulas():
    create_empty_files("in/=1+1/a.wav", "in/joy/b.wav")
    assert run_prepare("folder")["emotion"].to_dict() == {"'=1+1/a.wav": "'=1+1", "joy/b.wav": "joy"}


def test_ravdess_skips_songs_and_identical_copies():
    name = "Actor_12/03-01-06-01-02-01-12.wav"
    create_empty_files(f"in/{name}", f"in/again/{name}", "in/Actor_01/03-02-01-01-01-01-01.wav")
    (row,) = run_prepare("ravdess").to_dict("records")
    assert row == {
        "audio": f"in/{name}",
        "emotion": "fear",
        "intensity": "normal",
        "text": "Dogs are sitting by the door.",
        "speaker": "12",
        "gender": "female",
    }


def test_cremad_decodes_emotion_sentence_and_gender():
    create_empty_files("in/AudioWAV/1001_DFA_ANG_XX.wav", "in/AudioWAV/1040_IEO_SAD_X.wav")
    create_empty_files("in/AudioMP3/1001_DFA_ANG_XX.mp3")
    write_text_file("in/VideoDemographics.csv", '"ActorID","Age","Sex"\n1001,51,"Male"\n1040,42,"Female"\n')
    assert get_values(run_prepare("cremad"), "speaker", "emotion", "text", "gender") == [
        ["1001", "anger", "Don't forget a jacket.", "male"],
        ["1040", "sadness", "It's eleven o'clock.", "female"],
    ]


def test_emodb_rejects_different_files_with_equal_names():
    write_text_file("in/wav/03a01Fa.wav", "microphone")
    write_text_file("in/laryngo/03a01Fa.wav", "laryngograph")
    with pytest.raises(InputError, match=r"laryngo/03a01Fa\.wav, wav/03a01Fa\.wav"):
        RECIPES["emodb"](Path("in"))


def test_emodb_accepts_missing_take_letter_and_warns_about_other_names(capsys):
    create_empty_files("in/03a01Fa.wav", "in/03a01W.wav", "in/03a01Fa (1).wav")
    assert run_prepare("emodb")["emotion"].to_dict() == {"03a01Fa": "happiness", "03a01W": "anger"}
    assert "03a01Fa (1).wav" in capsys.readouterr().err


@pytest.mark.parametrize("has_splits", [False, True])
def test_class_directories_with_speaker_pattern(has_splits):
    first, second = ("in/Train", "in/val") if has_splits else ("in", "in")
    create_empty_files(
        f"{first}/joy/ann_1.WAV", f"{first}/joy/._ann_1.WAV", f"{second}/sad/old/bo_1.mp3", "in/notes.txt"
    )
    manifest = run_prepare("folder", "in", "--speaker", r"(\w+)_\d")
    assert get_values(manifest, "emotion", "speaker") == [["joy", "ann"], ["sad", "bo"]]
    assert list(manifest.get("split", [])) == (["train", "dev"] if has_splits else [])


def test_class_directories_in_named_test_sets():
    create_empty_files("in/train/joy/a.wav", "in/Test1/sad/b.wav", "in/Test2/joy/c.wav")
    expected = [["test1", "sad"], ["test2", "joy"], ["train", "joy"]]
    assert get_values(run_prepare("folder").sort_index(), "split", "emotion") == expected


def test_unknown_directory_beside_splits_is_rejected(capsys):
    create_empty_files("in/train/joy/a.wav", "in/eval/joy/b.wav")
    assert " eval " in get_prepare_error(capsys, "folder")
