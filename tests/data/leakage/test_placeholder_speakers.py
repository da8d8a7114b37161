"""Speakers that only name clips count as unknown, and the summary of check agrees with its notes."""

import numpy as np
import pytest
from helpers import assign_split, make_rows

from affectnet import AffectData
from affectnet.cli import main
from affectnet.errors import DataError
from affectnet.features import Columns
from affectnet.runs.notes import NoteCode


def validate_data(manifest, **settings):
    return AffectData(manifest, ["valence"], {"a": Columns(["a"])}, **settings).validate_corpus()


def make_clip_rows(row_count=40):
    return make_rows(row_count).assign(audio=[f"wav/Clip_{index}.wav" for index in range(row_count)])


CLIP_NAMES = {
    "id": lambda rows: rows["id"],
    "path": lambda rows: rows["audio"],
    "file name": lambda rows: rows["audio"].str[4:],
    "stem": lambda rows: rows["audio"].str[4:-4].str.upper(),
}


@pytest.mark.parametrize("kind", [*CLIP_NAMES, "counter"])
def test_per_clip_speakers_are_unknown_unless_trusted(kind):
    rows = make_clip_rows().assign(speaker=CLIP_NAMES.get(kind, lambda rows: rows.index * 7))
    default, trusted = validate_data(rows), validate_data(rows, trusted_columns=["speaker"])
    assert default.manifest.speakers is None
    assert default.splits.speaker_note.code == NoteCode.SPEAKERS_UNKNOWN
    assert len(set(trusted.manifest.speakers)) == 40
    assert trusted.splits.speaker_note.code == NoteCode.SPEAKER_INDEPENDENT
    assert default.splits.fingerprint == trusted.splits.fingerprint


@pytest.mark.parametrize("kind", CLIP_NAMES)
def test_clip_names_among_real_speakers_are_unknown(kind):
    rows = assign_split(make_clip_rows())
    is_test = rows["split"] == "test"
    validated = validate_data(rows.assign(speaker=rows["speaker"].mask(is_test, CLIP_NAMES[kind](rows))))
    assert validated.manifest.unknown_speaker_mask.tolist() == is_test.tolist()
    assert validated.splits.speaker_note.code == NoteCode.SPEAKERS_UNKNOWN


def test_placeholders_are_detected_per_corpus():
    rows = make_rows(60)
    validated = validate_data({"named": rows[:40], "numbered": rows[40:].assign(speaker=range(20))})
    assert validated.manifest.unknown_speaker_mask.tolist() == [False] * 40 + [True] * 20


def test_real_speakers_may_name_their_recording_or_have_one_clip():
    rows = make_rows(44).assign(start=range(44), end=range(1, 45))
    rows.loc[:19, "speaker"] = [f"guest {index}" for index in range(20)]
    rows.loc[20, "speaker"] = rows.loc[20, "id"]
    rows = rows.assign(audio=rows["speaker"].where(rows.index > 20, "x" + rows["id"]))
    assert not validate_data(rows).manifest.unknown_speaker_mask.any()


def test_segments_of_one_recording_stay_together_under_placeholder_speakers():
    rows = make_rows(40).assign(audio=[f"{index // 4}.wav" for index in range(40)], start=range(40), end=range(1, 41))
    rows["speaker"] = rows["id"]
    assert all((np.bincount(fold.test // 4) % 4 == 0).all() for fold in validate_data(rows).splits.folds)
    with pytest.raises(DataError) as error:
        validate_data(rows.assign(split=np.where(rows.index < 10, "test", "train")))
    assert len(error.value.problems) == 1


LIMITED_MANIFESTS = {
    "no speakers": (lambda rows: rows.drop(columns="speaker"), "speaker-independent"),
    "clip names": (lambda rows: rows.assign(speaker=rows["id"]), "speaker-independent"),
    "some unknown": (lambda rows: rows.replace({"speaker": {"03": "Unknown"}}), "speaker-independent"),
    "shared speakers": (lambda rows: rows.assign(fold=rows.index % 3), "speaker-independent"),
    "no test rows": (lambda rows: assign_split(rows).replace({"split": {"test": "train"}}), "no test"),
    "skipped rows": (lambda rows: rows.replace({"speaker": {"03": ""}}), "skipped"),
    "shared audio": (lambda rows: assign_split(rows).drop(columns="speaker").assign(audio="same.wav"), "repeat"),
}


@pytest.mark.parametrize("kind", LIMITED_MANIFESTS)
def test_check_summary_names_the_limitation(project, capsys, kind):
    edit_rows, expected = LIMITED_MANIFESTS[kind]
    project.rows = edit_rows(project.rows)
    project.data |= {"skip_bad_rows": True, "allow_shared_audio": True}
    main(project.write_arguments("check"))
    summary = capsys.readouterr().out.splitlines()[-1]
    assert expected in summary
    assert "No problems" not in summary


def test_placeholders_are_detected_per_value_of_the_corpus_column():
    rows = make_rows(80).assign(corpus=np.repeat(["clips", "people"], 40))
    is_clip = rows["corpus"] == "clips"
    validated = validate_data(rows.assign(speaker=rows["speaker"].mask(is_clip, "speaker_" + rows["id"])))
    assert validated.manifest.unknown_speaker_mask.tolist() == is_clip.tolist()
