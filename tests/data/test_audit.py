"""The data quality checks of ``affectnet check``."""

import shutil

import numpy as np
import pandas as pd
import pytest
import soundfile
from helpers import assign_split, make_component, make_tone
from pandas.testing import assert_frame_equal
from split_assertions import parse_integers

from affectnet import Predictor
from affectnet.cli import main


@pytest.fixture
def project(project):
    """A project with audio and a fixed split, whose encoders would fail to load."""
    project.add_audio()
    project.rows = assign_split(project.rows)
    project.data["targets"] = ["valence", "emotion"]
    project.data["features"] = {
        "voice": make_component("SpeechEncoder", model="never/loaded"),
        "words": make_component("TextEncoder", model="never/loaded"),
    }
    return project


def assert_rows_reported(output, expected_term_by_row):
    for row, term in expected_term_by_row.items():
        assert any(f"row {row}:" in line and term in line for line in output.splitlines()), (row, term)


def test_valid_corpus_passes_and_prints_counts(project, capsys):
    main(project.write_arguments("check"))
    output, rows = " ".join(capsys.readouterr().out.split()), project.rows
    assert "No problems" in output
    assert "train dev test all rows 55 33 33 121" in output
    assert "speakers 5 3 3 11" in output
    assert f" {sum(soundfile.info(path).duration for path in rows['audio']):.1f} " in output
    for label, counts in pd.crosstab(rows["emotion"], rows["split"], margins=True)[:-1].iterrows():
        assert " ".join(map(str, [label, *counts[["train", "dev", "test", "All"]]])) in output


def test_check_lists_all_errors_and_warnings(project, capsys):
    rows = project.rows
    (project.directory / rows["audio"][0]).write_text("not audio")
    waveforms = [np.zeros(0), np.zeros(8000), np.clip(9 * make_tone(), -1, 1), make_tone(seconds=0.01)]
    for index, waveform in enumerate(waveforms, start=1):
        soundfile.write(rows["audio"][index], waveform, 16_000)
    shutil.copy(rows["audio"][7], rows["audio"][11])
    rows.loc[5, "text"], rows.loc[12, "speaker"] = "", "07"
    rows.loc[(rows["split"] == "dev") & (rows["emotion"] == "anger"), "emotion"] = "joy"
    rows.loc[[6, 8, 9], "emotion"] = ["Joy", "sad ness", "joy "]
    project.data["features"]["lexicon"] = make_component("Lexicon", path="absent.csv")
    with pytest.raises(SystemExit) as exit_info:
        main(project.write_arguments("check"))
    assert exit_info.value.code == 1
    warnings, errors = capsys.readouterr()
    assert_rows_reported(errors, {2: "u000.wav", 3: "u001.wav", 8: "'Joy'", 10: "'sad ness'", 13: "row 9"})
    assert "absent.csv" in errors
    assert_rows_reported(warnings, {4: "silent", 5: "clipped", 6: "10 ms", 7: "'text'", 11: "'joy '"})
    for terms in (["'07'", "train", "test"], ["'anger'", "emotion", "dev"]):
        assert any(all(term in line for term in terms) for line in warnings.splitlines()), terms


@pytest.mark.slow
def test_segments_leak_only_if_they_overlap(project, capsys):
    soundfile.write("long.wav", make_tone(seconds=122), 16_000)
    project.rows = project.rows.assign(audio="long.wav", start=project.rows.index, end=project.rows.index + 1.0)
    main(project.write_arguments("check"))
    project.rows.loc[[0, 2], "end"] += 0.5  # Rows 0 to 2 are test, and row 3 is dev.
    assert project.get_error(capsys, command="check").startswith("1 ")
    project.data["features"] = {"loud": make_component("custom_components.Loudness")}
    assert "data.allow_shared_audio" in project.get_error(capsys)
    project.data["allow_shared_audio"] = True
    provenance = project.fit().provenance
    (note_index,) = provenance["note_codes"]["shared_audio"]
    assert parse_integers(provenance["notes"][note_index]) == [1]


@pytest.mark.slow
def test_mapped_columns_give_the_same_predictions(project, capsys):
    project.rows[["id", "a"]].to_csv("a.csv", index=False)
    project.data["features"] = {
        "loud": make_component("custom_components.Loudness"),
        "a": make_component("FeatureTable", path="a.csv"),
    }
    expected = project.fit("standard").predictions
    project.data["columns"] = {"id": "Utterance", "audio": "File", "speaker": "Who", "split": "Set"}
    assert "'File'" in project.get_error(capsys)
    project.rows = project.rows.rename(columns=project.data["columns"]).assign(speaker="ignored")
    project.rows[["Utterance", "a"]].to_csv("a.csv", index=False)
    run = project.fit("mapped")
    assert_frame_equal(run.predictions, expected)
    table = Predictor(run.checkpoint, trust=True).predict("manifest.csv")
    assert table["id"].tolist() == project.rows["Utterance"].tolist()


@pytest.mark.parametrize(
    ("settings", "expected_terms"),
    [
        ({"features": {"voice": {"class_path": "SpeechEncoder", "model": "x"}}}, ["init_args"]),
        ({"features": {"voice": {"class_path": "OpenSMILE"}}}, ["'OpenSmile'"]),
        ({"target": ["valence"]}, ["'targets'"]),
        ({"columns": {"file": "audio"}}, ["data.columns", "'file'", "{audio: file}"]),
    ],
)
def test_config_error_suggests_a_correction(project, capsys, settings, expected_terms):
    project.data |= settings
    message = project.get_error(capsys, command="check")
    assert all(term in message for term in expected_terms), message
