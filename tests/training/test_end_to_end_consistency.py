"""EndToEndModel rejects the settings that would have no effect, and agrees with itself across commands."""

import re
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from end_to_end_project import add_speech_encoder, configure_end_to_end, get_test_predictions
from helpers import assign_split
from torch.optim.optimizer import register_optimizer_step_pre_hook

from affectnet import Predictor
from affectnet.cli import main


@pytest.fixture
def project(project, tiny):
    project.rows = assign_split(project.rows)
    return configure_end_to_end(project, tiny)


@pytest.mark.parametrize(
    ("options", "expected_pattern"),
    [
        (["--model.lora_rank=4", "--data.features.words.init_args.trainable_layers=0"], "lora_rank=4.*trainable_l"),
        (["--model.augment=true"], "model.augment=true.*SpeechEncoder"),
        (["--data.augment.noise=[0,5]"], "data.augment.*model.augment"),
    ],
)
def test_settings_without_effect_are_rejected(project, capsys, options, expected_pattern):
    assert re.search(expected_pattern, project.get_error(capsys, *options))


@pytest.mark.slow
def test_validation_interval_must_divide_epochs(project, capsys):
    error = project.get_error(capsys, "--model.epochs=3", "--trainer.check_val_every_n_epoch=2")
    assert re.search("check_val_every_n_epoch=2.*3 epochs", error)


@pytest.mark.slow
def test_max_steps_must_reach_first_validation(project, capsys):
    assert re.search("max_steps must be at least 4.*got 3", project.get_error(capsys, "--trainer.max_steps=3"))


@pytest.mark.slow
def test_members_that_exceed_memory_are_rejected_before_training(project, capsys, monkeypatch):
    monkeypatch.setattr(
        "affectnet.models.end_to_end.cost.psutil",
        SimpleNamespace(virtual_memory=lambda: psutil.virtual_memory()._replace(total=1000)),
    )
    assert re.search("1.0 kB of cpu.*data.folds", project.get_error(capsys))


@pytest.mark.slow
def test_one_cycle_scheduler_keeps_ratio_of_rates(project):
    project.model |= {"learning_rate": 0.01, "encoder_learning_rate": 0.001, "frozen_weight": 0}
    rates = []

    def record_rates(optimizer, args, kwargs):
        rates.append([group["lr"] for group in optimizer.param_groups])

    with register_optimizer_step_pre_hook(record_rates):
        project.fit("run", "--lr_scheduler=OneCycleLR", "--lr_scheduler.max_lr=0.02", "--lr_scheduler.total_steps=8")
    assert [min(step) / max(step) for step in rates] == pytest.approx([0.1] * 8)


@pytest.mark.slow
def test_checkpoint_rejects_other_context_turns(project, capsys):
    project.rows["dialogue"] = project.rows["speaker"]
    project.words["init_args"]["context_turns"] = 2
    run = project.fit()
    project.words["init_args"]["context_turns"] = 0
    error = project.get_error(capsys, "--ckpt_path", run.checkpoint, command="test")
    assert re.search("context_turns=2 for 'words'", error)


@pytest.mark.slow
def test_mixed_precision_fit_reports_scores_of_predict(project):
    run = project.fit("run", "--trainer.precision", "bf16-mixed")
    expected = get_test_predictions(run)
    predictions = Predictor(run.checkpoint).predict(project.rows).set_index("id")
    np.testing.assert_allclose(predictions.loc[expected.index, "valence"], expected, atol=1e-4)


@pytest.mark.slow
def test_speaker_mean_includes_rows_without_label(project):
    is_test = project.rows["split"] == "test"
    project.rows["valence"] = project.rows["valence"].mask(is_test & (project.rows.index % 2 == 0))
    project.data |= {"center": "speaker", "targets": ["valence"]}
    run = project.fit()
    expected = get_test_predictions(run)
    predictions = Predictor(run.checkpoint).predict(project.rows[is_test]).set_index("id")
    np.testing.assert_allclose(predictions.loc[expected.index, "valence"], expected, atol=1e-4)


@pytest.mark.slow
def test_leakage_through_init_from_is_detected(project, tiny, capsys):
    project.data["features"] = {}
    add_speech_encoder(project, tiny, trainable_layers=1)
    project.model["epochs"] = 1
    rows, speakers = project.rows, project.rows["speaker"].astype(int)
    project.rows = rows[speakers < 4].assign(split=np.where(speakers[speakers < 4] < 3, "train", "dev"))
    source = project.fit("source")
    main(["export", "--ckpt_path", str(source.checkpoint), "--out", "export"])

    project.rows = rows.assign(
        split=np.select([speakers < 2, speakers < 4, speakers < 6], ["test", "unused", "dev"], "train")
    )
    project.model["init_from"] = "source/model.ckpt"
    assert re.search("init_from=.*same recording", project.get_error(capsys))
    project.model["init_from"] = "export"
    assert any("init_from is an export" in note for note in project.fit("from_export").provenance["notes"])

    leaky_rows, project.rows = project.rows, project.rows[speakers >= 4]
    project.model["init_from"] = "source/model.ckpt"
    derived = project.fit("derived")
    project.rows = leaky_rows
    assert "same recording" in project.get_error(capsys, "--ckpt_path", derived.checkpoint, command="test")
