"""EndToEndModel through fit, validate, test and check."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from custom_components import pop_training_records
from end_to_end_project import (
    RECORD_MEMBERS,
    add_speech_encoder,
    configure_end_to_end,
    get_test_predictions,
    load_weights,
)
from forked_commands import run_forked_command
from helpers import (
    ACCELERATOR,
    RunOutput,
    assert_results_match_predictions,
    assign_split,
    make_component,
    run_train_script,
    select_rows,
)
from pandas.testing import assert_frame_equal

from affectnet import EndToEndModel, InputError, Predictor
from affectnet.cli import main

ENCODER_PREFIX = "0.trunk.encoders.0.encoder."


@pytest.fixture
def project(project, tiny):
    return configure_end_to_end(project, tiny)


def list_files(run):
    return {path.relative_to(run.directory) for path in run.directory.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_fit_writes_same_files_and_tables_as_frozen_model(project, capsys):
    project.report = "true"
    project.data["targets"] = ["valence", "emotion"]
    run = project.fit()
    assert "Training 2 models end to end will take" in capsys.readouterr().err
    assert_results_match_predictions(run)
    assert (run.provenance["backend"], run.provenance["seeds"]) == ("end_to_end", 1)
    assert "trained end to end" in (run.directory / "report.html").read_text()

    project.config["model"] = {}
    project.words["init_args"] |= {"trainable_layers": 0}
    frozen = project.fit("frozen", "--data.seeds", 1)
    assert list_files(run) == list_files(frozen)
    for path in (path for path in list_files(run) if path.suffix == ".csv" and path.name != "metrics.csv"):
        assert list(pd.read_csv(run.directory / path)) == list(pd.read_csv(frozen.directory / path)), path
    for table in ("results", "predictions"):
        keys = [getattr(output, table).filter(["id", "target", "fold", "split", "metric"]) for output in (run, frozen)]
        assert_frame_equal(*keys)


@pytest.mark.slow
def test_validate_test_and_stored_config_reproduce_fit(project, tiny, capsys):
    project.rows = project.rows[:55].assign(dialogue=lambda rows: "d" + rows["speaker"])
    add_speech_encoder(project, tiny, trainable_layers="all")
    project.words["init_args"]["context_turns"] = 1
    project.data["features"]["before"] = make_component("Context", of="voice")
    project.data |= {"targets": ["arousal", "emotion"], "augment": {"copies": 1}, "center": "speaker"}
    project.model["fusion"] = "cross_attention"
    run = project.fit()

    def run_stored_config(command, *options):
        main([command, "--config", "run/config.yaml", "--out", command, "--report", "false", *options])
        return RunOutput(command)

    assert_frame_equal(run_stored_config("fit").predictions, run.predictions, check_exact=True)
    checkpoint_option = f"--ckpt_path={run.checkpoint}"
    for split, evaluated in (
        ("val", run_stored_config("validate", checkpoint_option)),
        ("test", run_stored_config("test", checkpoint_option, "--degrade")),
    ):
        assert_frame_equal(evaluated.results, select_rows(run.results, split=split), atol=1e-4)
    assert evaluated.read_statistics("degradation").query("metric == 'ccc'")["value"].nunique() > 1

    other_layers = "--data.features.words.init_args.trainable_layers=2"
    assert "trainable_layers" in project.get_error(capsys, checkpoint_option, other_layers, command="test")
    assert "model.init_from" in project.get_error(capsys, checkpoint_option, "--out", "more")


@pytest.mark.slow
def test_member_is_independent_of_its_test_rows(project):
    project.rows["fold"] = project.rows["speaker"].astype(int) % 2
    first, is_test = project.fit("first"), project.rows["fold"] == 0
    project.rows.loc[is_test, ["valence", "text"]] = project.rows[["valence", "text"]][::-1].to_numpy()[is_test]
    second = project.fit("second")
    for member, is_expected_equal in (("0.", True), ("1.", False)):
        weights = [load_weights(run.checkpoint, member).values() for run in (first, second)]
        assert all(map(torch.equal, *weights)) == is_expected_equal


@pytest.mark.slow
@pytest.mark.parametrize(
    ("killed_fit", "killed_epoch", "resumed_epochs"),
    [(1, 1, [(1, 1), (1, 2), (2, 0), (2, 1), (2, 2)]), (2, 2, [(2, 2)])],
    ids=["first_fold", "second_fold"],
)
def test_killed_fit_resumes_to_uninterrupted_result(project, killed_fit, killed_epoch, resumed_epochs):
    project.model["epochs"] = 3
    project.config["trainer"]["accelerator"] = "cpu"
    expected = project.fit("expected")
    callback = make_component("custom_components.KillProcess", epoch=killed_epoch, fit=killed_fit)
    options = ["--out", "run", "--report", "false", "--trainer.callbacks", yaml.safe_dump([callback])]
    options += ["--trainer.callbacks+=custom_components.CheckpointEveryEpoch"]
    assert run_forked_command(120, project.write_arguments("fit", *options))[0] == -9
    with pytest.raises(InputError, match="has not finished"):
        Predictor("run/model.ckpt")

    run = project.fit("run", *RECORD_MEMBERS)
    assert [record[1:] for record in pop_training_records()] == resumed_epochs
    assert_frame_equal(run.predictions, expected.predictions, check_exact=True)
    assert run.provenance["best_epochs"] == expected.provenance["best_epochs"]
    Path("run/results.csv").unlink()  # As after a kill between the last checkpoint and the tables.
    assert_frame_equal(project.fit("run").predictions, expected.predictions, check_exact=True)


@pytest.mark.slow
@pytest.mark.skipif(ACCELERATOR != "cpu", reason="needs two devices")
def test_two_processes_learn_as_one_does(project):
    project.data["targets"] = ["valence", "emotion"]
    project.model |= {"epochs": 12}
    run_train_script(*project.write_arguments("fit", "--out", "two", "--report", "false", "--trainer.devices", 2))
    one, two = project.fit("one"), RunOutput("two")
    assert_results_match_predictions(two)
    assert two.get_score("ccc") == pytest.approx(one.get_score("ccc"), abs=0.1)
    tested = project.run("test", "tested", "--ckpt_path", two.checkpoint)
    np.testing.assert_allclose(*(get_test_predictions(run, target="valence") for run in (tested, two)), atol=1e-4)


@pytest.mark.slow
def test_init_from_checkpoint_or_export_keeps_encoder_for_other_targets(project, capsys):
    is_source = project.rows["speaker"].astype(int) < 5
    source_rows, project.rows = project.rows[is_source], project.rows[~is_source]
    project.data["manifest"] = "source.csv"
    source_rows.to_csv("source.csv", index=False)
    source = project.fit("source")
    main(["export", "--ckpt_path", str(source.checkpoint), "--out", "export"])
    assert "would replace" in project.get_error(
        capsys, "--model.init_from=source/model.ckpt", "--out=source", "--overwrite"
    )

    project.data |= {"manifest": "manifest.csv", "targets": ["emotion"]}
    project.model["encoder_learning_rate"] = 0
    source_weights = load_weights(source.checkpoint, ENCODER_PREFIX)
    assert source_weights
    Path("nested").mkdir()
    for name, path in (("from_checkpoint", "../source/model.ckpt"), ("from_export", "../export")):
        Path("nested/init.yaml").write_text(f"model: {{init_from: {path}}}")
        run = project.fit(name, "--config", "nested/init.yaml")
        torch.testing.assert_close(load_weights(run.checkpoint, ENCODER_PREFIX), source_weights, rtol=0, atol=0)
        main(["check", "--config", f"{name}/config.yaml"])  # The path needs no --trust.
    assert not all(
        map(torch.equal, load_weights(project.fit().checkpoint, ENCODER_PREFIX).values(), source_weights.values())
    )


@pytest.mark.parametrize(
    ("options", "expected_pattern"),
    [
        (["--model.fusion=cross_attention"], r"cross_attention needs two.*\['words'\]"),
        (["--model.target_weights={valance: 2}"], "'valance'.*'valence'"),
        (["--model.init_from=missing.ckpt"], "missing.ckpt does not exist"),
    ],
)
def test_check_and_fit_reject_settings_that_do_not_suit_the_data(project, capsys, options, expected_pattern):
    for command in ("check", "fit"):
        assert re.search(expected_pattern, project.get_error(capsys, *options, command=command))


@pytest.mark.slow
def test_data_augment_needs_no_copies_with_end_to_end_model(project, tiny, capsys):
    project.rows = assign_split(project.rows[:55])
    project.data |= {"features": {}, "targets": ["arousal"]}
    add_speech_encoder(project, tiny, trainable_layers=1)
    clean = get_test_predictions(project.fit("clean"))
    project.data["augment"] = {"noise": [0, 5], "probability": 1}
    assert not np.allclose(get_test_predictions(project.fit("noisy")), clean, atol=1e-3)
    frozen = ["--model=AffectModel", "--data.features.voice.init_args.trainable_layers=0"]
    project.config["model"] = {}
    for command in ("check", "fit"):
        assert "exactly one of data.augment.copies" in project.get_error(capsys, *frozen, command=command)


@pytest.mark.slow
def test_fast_dev_run_trains_one_batch(project):
    run = project.fit("run", "--trainer.fast_dev_run", "true")
    assert len(EndToEndModel.load_from_checkpoint(run.checkpoint).members) == 2
