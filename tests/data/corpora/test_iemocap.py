"""Tests of the IEMOCAP recipe, on synthetic files in the published layout."""

import re
import shutil
from pathlib import Path

import pytest
import yaml
from helpers import read_doc_blocks, read_doc_commands
from prepare_helpers import get_prepare_error, get_values, read_output, replace_in_file, run_prepare, write_text_file

from affectnet import AffectData
from affectnet.cli import main
from affectnet.features import Columns

DOC_PAGE = "docs/how-to/public-corpora.md"
# As in the real files, all turns of one speaker precede those of the other.
EVALUATION_TEMPLATE = """% [START_TIME - END_TIME] TURN_NAME EMOTION [V, A, D]

[2.0000 - 3.5000]\t{0}_F000\texc\t[4.5000, 3.5000, 2.0000]
C-E1:\tExcited;\t()
C-E2:\tHappiness; Excited;\t(giddy; loud (very))
C-F1:\tSurprise;\t()
A-E2:\tval 4; act 3; dom  2;\t()
A-E3:\tval 5; act 4; dom  ;\t(unsure)
A-F1:\tval 1; act 2; dom  3;\t()

[11.0000 - 12.0000]\t{0}_F001\txxx\t[2.5000, 2.5000, 2.5000]
C-E1:\tOther;\t(wry)

[9.2500 - 10.0000]\t{0}_M000\toth\t[1.5000, 4.0000, 5.0000]
C-E1:\tFrustration;\t()

"""
TRANSCRIPT_TEMPLATE = """{0}_F000 [002.0000-003.5000]: The kettle  sings: "tea"!
M: Hm.
{0}_MXX0 [004.0000-005.0000]: [LAUGHTER]
{0}_M000 [009.2500-010.0000]: Not again.
{0}_F001 [011.0000-012.0000]: Well, then.
"""


@pytest.fixture
def corpus_directory():
    """Five sessions, each with two dialogues of three rated turns."""
    root = Path("in/IEMOCAP_full_release")
    for number in range(1, 6):
        session = root / f"Session{number}"
        evaluations = session / "dialog/EmoEvaluation"
        for dialogue in (f"Ses0{number}F_impro01", f"Ses0{number}M_script01_1b"):
            write_text_file(evaluations / f"{dialogue}.txt", EVALUATION_TEMPLATE.format(dialogue))
            write_text_file(evaluations / f"._{dialogue}.txt", "\0\5")
            write_text_file(evaluations / f"Categorical/{dialogue}_e1_cat.txt", f"{dialogue}_F000 :Excited; ()")
            write_text_file(session / f"dialog/transcriptions/{dialogue}.txt", TRANSCRIPT_TEMPLATE.format(dialogue))
            for turn in ("F000", "F001", "M000"):
                write_text_file(session / f"sentences/wav/{dialogue}/{dialogue}_{turn}.wav")
    return root


def test_documented_command_lists_turns_in_time_order(corpus_directory, capsys):
    arguments = read_doc_commands(DOC_PAGE)["prepare"]
    main([*arguments[:2], str(corpus_directory.parent), *arguments[3:]])
    manifest = read_output("data/iemocap.csv")
    assert manifest["fold"].value_counts().to_dict() == dict.fromkeys("12345", 6)
    columns = "speaker", "gender", "turn", "emotion", "valence", "arousal", "dominance", "text"
    assert get_values(manifest[:3], *columns) == [
        ["Ses01F", "female", "1", "excited", "4.5", "3.5", "2.0", 'The kettle sings: "tea"!'],
        ["Ses01M", "male", "2", "other", "1.5", "4.0", "5.0", "Not again."],
        ["Ses01F", "female", "3", "xxx", "2.5", "2.5", "2.5", "Well, then."],
    ]
    assert get_values(manifest[2:4], "dialogue", "style", "speaker") == [
        ["Ses01F_impro01", "improvised", "Ses01F"],
        ["Ses01M_script01_1b", "scripted", "Ses01F"],
    ]
    assert all(Path("data", path).is_file() for path in manifest["audio"])
    assert "data.ratings: data/iemocap_ratings.csv" in capsys.readouterr().out


def test_documented_config_gives_session_folds_and_soft_labels(corpus_directory):
    # Validation rejects a constant target, so each session needs a second class.
    for path in corpus_directory.glob("*/dialog/EmoEvaluation/Ses*_script*.txt"):
        replace_in_file(path, "\toth\t", "\tang\t")
    main(["prepare", "iemocap", str(corpus_directory), "--out", "data/iemocap.csv"])
    config = next(yaml.safe_load(text) for language, text in read_doc_blocks(DOC_PAGE) if language == "yaml")
    options = config["data"] | {"features": {"x": Columns(["dominance"])}, "ratings": "data/iemocap_ratings.csv"}
    data = AffectData(
        **options, soft_labels=True, allow_shared_audio=True, trusted_columns=["dominance"]
    ).validate_corpus()
    sessions = data.manifest.get_strings("fold")
    assert [set(sessions.iloc[fold.test]) for fold in data.splits.folds] == list(map(set, "12345"))
    assert set(data.manifest.get_strings("emotion")) <= {"anger", "happiness", "neutral", "sadness"}
    assert data.corpus.soft_labels["emotion"][0].tolist() == [0, 1, 0, 0]


def test_ratings_count_each_rater_once_and_separate_self_assessments(corpus_directory):
    run_prepare("iemocap", corpus_directory)
    ratings = read_output("out_ratings.csv").loc["Ses03F_impro01_F000"]
    columns = "rater", "emotion", "valence", "arousal", "dominance", "self_emotion", "self_valence"
    assert get_values(ratings, *columns) == [
        ["E1", "excited", "", "", "", "", ""],
        ["E2", "happiness", "4", "3", "2", "", ""],
        ["E2", "excited", "", "", "", "", ""],
        ["Ses03F", "", "", "", "", "surprise", "1"],
        ["E3", "", "5", "4", "", "", ""],
    ]
    assert ratings["comment"].tolist() == ["", "giddy; loud (very)", "", "", "unsure"]


def test_missing_session_clip_and_transcripts_are_reported(corpus_directory, capsys):
    shutil.rmtree(corpus_directory / "Session5")
    (corpus_directory / "Session1/sentences/wav/Ses01F_impro01/Ses01F_impro01_M000.wav").unlink()
    (corpus_directory / "Session2/dialog/transcriptions/Ses02F_impro01.txt").unlink()
    assert run_prepare("iemocap")["split"].tolist() == ["", "unused"] + [""] * 22
    output = "".join(capsys.readouterr())
    assert re.search(r" 4 .* 5 sessions", output)
    assert re.search(r"\b3 turns.*Ses02F_impro01_F000", output)
    assert "Ses01F_impro01_M000" in output


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected"),
    [("act 3", "act three", "row 7: 'A-E2"), ("F001", "F000", "row 11: Ses02F_impro01_F000")],
)
def test_corrupt_evaluation_file_is_reported_with_line(corpus_directory, capsys, old_text, new_text, expected):
    relative_path = "Session2/dialog/EmoEvaluation/Ses02F_impro01.txt"
    replace_in_file(corpus_directory / relative_path, old_text, new_text)
    assert f"{relative_path}, {expected}" in get_prepare_error(capsys, "iemocap")


@pytest.mark.usefixtures("corpus_directory")
def test_existing_ratings_table_requires_overwrite(capsys):
    ratings_path = write_text_file("out_ratings.csv", "existing")
    message = get_prepare_error(capsys, "iemocap")
    assert "out_ratings.csv" in message
    assert "--overwrite" in message
    assert ratings_path.read_text() == "existing"
    assert run_prepare("iemocap", "in", "--overwrite").equals(run_prepare("iemocap"))
