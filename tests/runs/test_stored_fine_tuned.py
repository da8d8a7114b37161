"""The runs and the export that 0.7.0 fine-tuned in two stages predict and score as they did."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import make_component
from lightning.pytorch import Trainer
from stored_fine_tuned import (
    STORED_MODELS,
    TOLERANCE,
    assert_reproduces_predictions,
    assert_same_predictions,
    copy_fine_tuned_runs,
    read_predictions,
)

import affectnet
from affectnet.cli import main
from affectnet.runs.checkpoints import load_checkpoint

FINISHED_RUNS = ["multimodal", "speech"]

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def copy_stored_runs(tmp_path):
    copy_fine_tuned_runs("0.7.0", tmp_path)


@pytest.mark.parametrize(("source", "name"), STORED_MODELS)
def test_model_reproduces_stored_predictions(source, name):
    assert_reproduces_predictions(source, name)


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_new_export_reproduces_stored_predictions(name):
    affectnet.export(f"{name}/model.ckpt", "exported")
    shutil.rmtree("models")
    assert_same_predictions(affectnet.Predictor("exported").predict("new.csv"), f"{name}_predictions.csv")


@pytest.mark.parametrize(("command", "split"), [("test", "test"), ("validate", "val")])
@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_evaluation_reproduces_stored_predictions(name, command, split):
    options = ["--ckpt_path", f"{name}/model.ckpt", "--out", "evaluated", "--report", "false"]
    main([command, "--config", f"{name}/config.yaml", *options])
    actual, expected = read_predictions("evaluated", split), read_predictions(name, split)
    assert len(expected) > 0
    pd.testing.assert_frame_equal(actual, expected, check_categorical=False, atol=TOLERANCE)


def test_report_describes_both_stages():
    main(["report", "multimodal", "--out", "report.html"])
    report = " ".join(Path("report.html").read_text().split())
    assert "was then fine-tuned, with LoRA adapters of rank 16" in report
    assert "It did so for 3 of 6 models" in report


def test_stored_config_is_trained_end_to_end():
    main(["fit", "--config", "speech/config.yaml", "--out", "new", "--report", "false"])
    config = affectnet.Run("new").config
    expected = affectnet.EndToEndModel(projection_width=2, encoder_learning_rate=0.02, lora_rank=16)
    assert config["model"] == {"class_path": "EndToEndModel", **expected.settings}
    assert config["trainer"]["max_epochs"] is None


def test_migrated_checkpoint_loads_and_saves_as_end_to_end_model():
    assert load_checkpoint("speech/model.ckpt")["hyper_parameters"].keys() == set(affectnet.EndToEndModel.CONFIG_KEYS)
    trainer = Trainer(accelerator="cpu", logger=False)
    trainer.strategy.connect(affectnet.EndToEndModel.load_from_checkpoint("speech/model.ckpt"))
    trainer.save_checkpoint("saved.ckpt")
    assert_same_predictions(affectnet.Predictor("saved.ckpt").predict("new.csv"), "speech_predictions.csv")


def test_onnx_export_rejects_two_stage_model():
    with pytest.raises(affectnet.InputError, match=r"fine-tuned by affectnet 0\.7\.0 or earlier"):
        affectnet.export("speech/model.ckpt", "exported", onnx=True)


def test_unfinished_checkpoint_is_evaluated_but_not_resumed(capsys):
    stored_files = {path: path.read_bytes() for path in Path("unfinished").iterdir()}
    options = ["--config", "unfinished/config.yaml", "--ckpt_path", "unfinished/model.ckpt", "--report", "false"]
    with pytest.raises(SystemExit):
        main(["fit", *options])
    assert "unfinished two-stage fit" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path("unfinished").iterdir()} == stored_files

    main(["test", *options, "--out", "evaluated"])
    assert "unfinished_checkpoint" in affectnet.Run("evaluated").provenance["note_codes"]
    assert read_predictions("evaluated", "test")["rating"].notna().sum() == 2 * 24  # By fold, and pooled.


@pytest.mark.parametrize(
    "settings",
    [
        {"fusion": "concatenate", "hidden": "tapered", "standardize": ["ab"], "batch_norm": False},
        {"fusion": "affectnet.models.GatedFusion", "robust_scaling": False},
    ],
    ids=["concatenate", "custom_fusion"],
)
def test_members_without_adapters_predict_as_their_frozen_model(project, settings):
    project.data |= {"targets": ["valence", "emotion"], "folds": 2}
    project.data["features"]["words"] = make_component("TextEncoder", model="models/bert")
    project.config["model"] |= settings
    run = project.fit()
    checkpoint = torch.load(run.checkpoint)
    components = json.loads(checkpoint["AffectData"]["recipe"])
    components["features"]["words"]["arguments"]["trainable_layers"] = 1
    checkpoint["AffectData"]["recipe"], checkpoint["affectnet"]["format"] = json.dumps(components), 7
    torch.save(checkpoint, "first_stage.ckpt")

    assert load_checkpoint("first_stage.ckpt")["affectnet"]["model"] == "EndToEndModel"
    actual, expected = (
        affectnet.Predictor(path).predict(project.rows) for path in ("first_stage.ckpt", run.checkpoint)
    )
    pd.testing.assert_frame_equal(actual, expected, atol=1e-5)
