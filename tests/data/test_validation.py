"""Errors for invalid rows and settings."""

import numpy as np
import pytest
from helpers import assign_split, make_component, select_rows
from pandas.testing import assert_frame_equal


@pytest.fixture
def corrupt_project(project):
    """A project whose manifest rows 3, 5, 7 and 10 are unreadable."""
    project.add_audio()
    project.rows = assign_split(project.rows).assign(start=np.nan, end=np.nan)
    (project.directory / "wav/u001.wav").unlink()
    (project.directory / "wav/u003.wav").write_text("not audio")
    project.rows.loc[5, ["start", "end"]] = [0.1, 60]
    project.rows.drop(index=8)[["id", "a"]].to_csv("table.csv", index=False)
    project.data["features"] = {
        "voice": make_component("custom_components.Loudness"),
        "table": make_component("FeatureTable", path="table.csv"),
    }
    return project


def test_error_lists_all_issues_with_file_row_and_hint(corrupt_project, capsys):
    rows = corrupt_project.rows
    rows.loc[20, "id"] = "u019"
    rows.loc[30, "split"] = "trian"
    rows.loc[[11, 40], "emotion"] = ["bliss", "Joy"]
    rows["valence"] = rows["valence"].astype(str).mask(rows.index == 50, "high")
    corrupt_project.data["targets"] = ["emotion", "valence", "arousl"]
    message = corrupt_project.get_error(capsys, "--out", "run")
    lines = message.splitlines()
    expected_values_by_row = {
        3: ["u001.wav"],
        5: ["u003.wav"],
        7: ["'u005'", "60"],
        10: ["table.csv"],
        22: ["'u019'", "row 21"],
        32: ["split", "'trian'"],
        13: ["'bliss'"],
        42: ["'Joy'"],
        52: ["'high'", "'valence'"],
    }
    for row, values in expected_values_by_row.items():
        assert any(all(value in line for value in (f"manifest.csv, row {row}:", *values)) for line in lines), row
    assert any("'arousl'" in line and "'arousal'" in line for line in lines)
    assert all(group.splitlines()[-1].startswith("  Remedy: ") for group in message.strip().split("\n\n")[1:])
    assert not (corrupt_project.directory / "run").exists()


def test_skip_bad_rows_equals_marking_them_unused(corrupt_project):
    run = corrupt_project.fit("run", "--data.skip_bad_rows", "true")
    assert len(run.provenance["note_codes"]["skipped_row"]) == 4
    corrupt_project.rows.loc[[1, 3, 5, 8], "split"] = "unused"
    assert_frame_equal(corrupt_project.fit("marked").predictions, run.predictions)


@pytest.mark.slow
def test_feature_table_joins_on_id_and_fills_missing_rows(project):
    project.rows.loc[4, ["a", "b"]] = np.nan
    expected = project.fit("columns").predictions
    project.rows.drop(index=4)[["b", "id", "a"]][::-1].to_csv("table.csv", sep=";", decimal=",")
    table = make_component("FeatureTable", path="table.csv", columns=["a", "b"], missing_rows="fill")
    project.data["features"]["ab"] = table
    assert_frame_equal(project.fit("table").predictions, expected)


@pytest.mark.slow
def test_integer_target_requires_a_declared_kind(project, capsys):
    project.rows["score"] = (project.rows["a"].clip(-1, 1).round() + 2).mask(project.rows.index == 0)
    project.data["targets"] = ["score"]
    message = project.get_error(capsys)
    assert "{score: regression}" in message and "{score: classification}" in message
    assert project.fit("rating", "--data.targets", "{score: regression}").get_score("ccc") > 0.5
    for name, kind in [("inferred", "classification"), ("listed", "[1, 2, 3]")]:
        predictions = project.fit(name, "--data.targets", f"{{score: {kind}}}").predictions
        assert set(select_rows(predictions, split="test")["truth"]) == {"1", "2", "3"}


@pytest.mark.parametrize(
    ("option", "value", "expected_terms"),
    [
        ("--data.manifest", "absent.csv", ["absent.csv"]),
        ("--data.fold_count", "3", ["fold_count"]),
        ("--data.folds", "12", ["data.folds", "12", "(11)"]),
        ("--data.batch_size", "1", ["data.batch_size", "2", "got 1"]),
        ("--data.seeds", "100000", ["data.seeds", "1000,", "500000"]),
        ("--data.augment.gain", "[1, 2]", ["data.augment", "data.on_the_fly"]),
        ("--data.features", "{x: {class_path: OpenSmile}}", ["manifest.csv", "'audio'"]),
        (
            "--data.features",
            "{x: {class_path: Columns, init_args: {names: [valence]}}}",
            ["data.features", "'valence'"],
        ),
        ("--data.features", "{x+y: {class_path: Columns, init_args: {names: [a]}}}", ["data.features", "'x+y'"]),
        ("--trainer.max_epochs", "0", ["max_epochs"]),
        ("--seed_everything", "-1", ["seed_everything"]),
        ("--data.targets", "{emotion: [yes, no]}", ["data.targets.emotion", "[True, False]"]),
        ("--model.dropout", "1", ["model.dropout"]),
        ("--trainer.gradient_clip_val", "1", ["gradient_clip"]),
        ("--trainer.precision", "bf16-true", ["trainer.precision"]),
        ("--ckpt_path", "manifest.csv", ["manifest.csv", "checkpoint"]),
        ("--out", "manifest.csv", ["manifest.csv", "--out"]),
    ],
)
def test_invalid_setting_error_names_parameter_and_value(project, capsys, option, value, expected_terms):
    message = project.get_error(capsys, option, value)
    assert all(term in message for term in expected_terms), message


def test_label_only_in_a_test_fold_is_rejected(project, capsys):
    project.rows.loc[5, "emotion"] = "jyo"
    message = project.get_error(capsys, "--data.targets", "[emotion]")
    assert "row 7: id 'u005'" in message and "'jyo'" in message


def test_feature_table_requires_an_id_column_in_the_manifest(project, capsys):
    project.rows.assign(id=range(121, 0, -1))[["id", "a"]].to_csv("table.csv")
    project.rows = project.rows.drop(columns="id")
    project.data["features"] = {"table": make_component("FeatureTable", path="table.csv")}
    message = project.get_error(capsys)
    assert "manifest.csv" in message and "'id'" in message
