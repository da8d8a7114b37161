"""Tests of the MSP-Podcast recipe, on synthetic files in the layouts of several releases."""

from itertools import product
from pathlib import Path

import pandas as pd
import pytest
from prepare_helpers import get_prepare_error, get_values, read_output, replace_in_file, run_prepare, write_text_file

from affectnet.data.corpora.msp_podcast import prepare_msp_podcast
from affectnet.errors import DataError, InputError

DETAIL_LINES = [
    "WORKER00000001; Angry; Angry,Annoyed; A:6.000000; V:2.000000; D:5.000000;",
    'WORKER00000002; Other-half-"amused"; Other-so; so,Happy; A:3.000000; V:4.000000; D:1.000000;',
    "WORKER00000003; Happy; ; A:1.000000; V:7.000000; D:2.000000;",
    "WORKER00000004; Sad; A:2.000000; V:1.000000; D:3.000000;",
]


def write_msp_podcast(directory="in", is_early_release=False):
    """Write four labelled clips, the last without a transcript, and one unlabelled clip. Return the Labels path."""
    directory = Path(directory)
    file_names = [f"MSP-PODCAST_0001_000{number}.wav" for number in range(5)]
    labelled_names = file_names[:4]
    consensus = {
        "FileName": labelled_names,
        "EmoClass": list("AXOU"),
        "EmoAct": 3.2,
        "EmoVal": 4.4,
        "EmoDom": 2.6,
        "SpkrID": ["7", "Unknown", "12", "30"],
        "Gender": ["Male", "Unknown", "Female", "Male"],
        "Split_Set": ["Train", "Validation" if is_early_release else "Development", "Test1", "Test2"],
    }
    consensus_name = "labels_concensus.csv" if is_early_release else "labels_consensus.csv"
    write_text_file(directory / "Labels" / consensus_name, pd.DataFrame(consensus).to_csv(index=False))
    blocks = ["\n".join([f"{name}; A; A:3.200000; V:4.400000; D:2.600000;", *DETAIL_LINES]) for name in labelled_names]
    write_text_file(directory / "Labels/labels.txt", "\n\n".join(blocks))
    for name in file_names:
        write_text_file(directory / "Audios" / name)
    if not is_early_release:
        details = pd.DataFrame(product(labelled_names, DETAIL_LINES), columns=["FileName", "EmoDetail"])
        details.to_csv(directory / "Labels/labels_detailed.csv", index=False)
        for name in file_names[:3]:
            write_text_file((directory / "Transcripts" / name).with_suffix(".txt"), "so, the tram\nwas late\n")
    return directory / "Labels"


def update_csv(path, **columns):
    pd.read_csv(path).assign(**columns).to_csv(path, index=False)


@pytest.mark.parametrize("is_early_release", [False, True])
def test_manifest_preserves_test_sets_and_unknown_speakers(is_early_release, capsys):
    write_msp_podcast(is_early_release=is_early_release)
    manifest = run_prepare("msp-podcast")
    assert get_values(manifest, "speaker", "gender", "split", "emotion") == [
        ["7", "male", "train", "anger"],
        ["Unknown", "unknown", "dev", "xxx"],
        ["12", "female", "test1", "other"],
        ["30", "male", "test2", "surprise"],
    ]
    assert get_values(manifest[:1], "audio", "valence", "arousal", "dominance") == [
        ["in/Audios/MSP-PODCAST_0001_0000.wav", "4.4", "3.2", "2.6"]
    ]
    assert list(manifest.get("text", [])) == ([] if is_early_release else ["so, the tram was late"] * 3 + [""])
    assert read_output("out_ratings.csv").loc[manifest.index[2]].to_numpy().tolist() == [
        ["WORKER00000001", "anger", "2.0", "6.0", "5.0", "Angry,Annoyed", ""],
        ["WORKER00000002", "other", "4.0", "3.0", "1.0", "Other-so; so,Happy", 'half-"amused"'],
        ["WORKER00000003", "happiness", "7.0", "1.0", "2.0", "", ""],
        ["WORKER00000004", "sadness", "1.0", "2.0", "3.0", "", ""],
    ]
    assert "MSP-PODCAST_0001_0004" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file_name", "old_text", "new_text", "expected_row", "expected_text"),
    [
        ("labels_consensus.csv", ",O,", ",Q,", 4, "EmoClass 'Q'"),
        ("labels_consensus.csv", "Test2", "Exam", 5, "Split_Set 'Exam'"),
        ("labels_consensus.csv", "0001.wav", "0000.wav", 3, "FileName"),
        ("labels_detailed.csv", "V:7.000000", "V:", 4, "'WORKER00000003"),
    ],
)
def test_corrupt_label_is_reported_with_row(file_name, old_text, new_text, expected_row, expected_text):
    path = write_msp_podcast() / file_name
    replace_in_file(path, old_text, new_text)
    with pytest.raises(DataError) as error:
        prepare_msp_podcast(Path("in"))
    (issue,) = error.value.problems
    assert (issue.file, issue.row) == (path, expected_row)
    assert expected_text in issue.message


def test_missing_column_error_names_no_config_key(capsys):
    replace_in_file(write_msp_podcast() / "labels_consensus.csv", "EmoVal", "Valence")
    message = get_prepare_error(capsys, "msp-podcast")
    assert "EmoVal" in message
    assert "config" not in message and "data." not in message.partition("EmoVal")[2]


def test_ratings_of_unknown_clips_are_skipped_with_warning(capsys):
    replace_in_file(write_msp_podcast() / "labels_detailed.csv", "0001_0000", "0009_0000")
    run_prepare("msp-podcast")
    assert len(read_output("out_ratings.csv")) == 15
    assert "row 2: 'MSP-PODCAST_0009_0000'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("split_values", "expected"),
    [("NA", []), ("", []), (["Train", "NA", "Test", "Test2"], ["train", "unused", "test", "test2"])],
)
def test_missing_splits_are_accepted(split_values, expected):
    update_csv(write_msp_podcast() / "labels_consensus.csv", Split_Set=split_values)
    manifest = run_prepare("msp-podcast")
    assert list(manifest.get("split", [])) == expected
    assert manifest["emotion"].tolist() == ["anger", "xxx", "other", "surprise"]


@pytest.mark.parametrize("rater_column", ["WorkerID", "Workers"])
def test_ratings_with_one_column_per_field(rater_column):
    path = write_msp_podcast() / "labels_detailed.csv"
    details = {
        "FileName": "MSP-PODCAST_0001_0001.wav",
        rater_column: ["W1", "W2"],
        "EmoClass_Major": ["Angry", "Other-half-amused"],
        "EmoClass_Second": ["Angry,Annoyed", ""],
        "EmoAct": [6, 3],
        "EmoVal": [2, 4],
        "EmoDom": [5, None],
    }
    pd.DataFrame(details).to_csv(path, index=False)
    run_prepare("msp-podcast")
    assert read_output("out_ratings.csv").loc["MSP-PODCAST_0001_0001"].to_numpy().tolist() == [
        ["W1", "anger", "2.0", "6.0", "5.0", "Angry,Annoyed", ""],
        ["W2", "other", "4.0", "3.0", "", "", "half-amused"],
    ]
    update_csv(path, EmoVal=["2", "high"])
    with pytest.raises(DataError) as error:
        prepare_msp_podcast(Path("in"))
    assert [(issue.file, issue.row) for issue in error.value.problems] == [(path, 3)]


def test_two_releases_in_one_directory_are_rejected():
    write_msp_podcast("in/first")
    update_csv(write_msp_podcast("in/second") / "labels_consensus.csv", EmoVal=1)
    with pytest.raises(InputError, match=r"first/Labels/labels_consensus\.csv, second/Labels"):
        prepare_msp_podcast(Path("in"))
