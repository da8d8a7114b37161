"""Configs with AffectModel and trainable_layers or context_turns, which EndToEndModel trains."""

import logging

import pytest
import yaml
from end_to_end_project import configure_end_to_end
from helpers import assign_split

from affectnet import AffectData, AffectModel, EndToEndModel, InputError, LinearProbe, fit
from affectnet.features import TextEncoder
from affectnet.training.experiment import Experiment

VARY_LAYERS = {"data.features.words.trainable_layers": [0, 1]}


def create_experiment(model=None, command="fit", encoder_arguments=None, **options):
    encoder = TextEncoder("bert", **{"trainable_layers": 1} if encoder_arguments is None else encoder_arguments)
    return Experiment.from_options(AffectData("corpus.csv", ["valence"], {"words": encoder}), model, options, command)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {}),
        ({"dropout": 0.1, "hidden": [8], "loss": "mse"}, {"dropout": 0.1, "hidden": [8], "loss": "mse"}),
        ({"tuning_epochs": 5}, {"epochs": 5}),
        ({"tuning_rate": 0.02}, {"encoder_learning_rate": 0.02, "lora_rank": 16}),
        ({"fusion": "concatenate", "hidden": "tapered", "batch_norm": False}, {}),
        ({"fusion": "affectnet.models.GatedFusion"}, {"fusion": "affectnet.models.GatedFusion"}),
    ],
)
def test_changed_settings_are_carried_over(settings, expected):
    assert create_experiment(AffectModel(**settings)).model.settings == EndToEndModel(**expected).settings


def test_ignored_settings_are_reset_and_logged(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("affectnet"), "propagate", True)
    with caplog.at_level(logging.INFO, "affectnet"):
        trainer = {"max_epochs": 50, "max_steps": 900, "precision": "bf16-mixed"}
        trainer = create_experiment(AffectModel(batch_norm=False, dropout=0.1), trainer=trainer).trainer
    assert (trainer["max_epochs"], trainer["max_steps"], trainer["precision"]) == (None, -1, "bf16-mixed")
    assert "data.features.words" in caplog.text
    assert "ignored: model.batch_norm=False, trainer.max_epochs=50, trainer.max_steps=900." in caplog.text
    assert create_experiment(EndToEndModel(), trainer={"max_epochs": 50}).trainer["max_epochs"] == 50


@pytest.mark.parametrize(
    ("command", "encoder_arguments", "vary", "expected_class"),
    [
        ("fit", {"context_turns": 2}, {}, EndToEndModel),
        ("fit", {}, VARY_LAYERS, AffectModel),
        ("sweep", {}, VARY_LAYERS, EndToEndModel),
        ("sweep", {}, {"data.features.words.trainable_layers": [0]}, AffectModel),
        ("sweep", {}, {"data.features.words": [{"class_path": "X", "init_args": {"context_turns": 1}}]}, EndToEndModel),
        ("explain", {"trainable_layers": 1}, {}, AffectModel),
    ],
)
def test_model_is_replaced_only_if_command_needs_it(command, encoder_arguments, vary, expected_class):
    assert type(create_experiment(None, command, encoder_arguments, study={"vary": vary}).model) is expected_class


@pytest.mark.parametrize(
    ("encoder_arguments", "trainer", "expected"),
    [(None, {}, "bf16-mixed"), (None, {"precision": 32}, 32), (None, {"accelerator": "cpu"}, None), ({}, {}, None)],
)
def test_end_to_end_model_defaults_to_bfloat16_on_gpu(monkeypatch, encoder_arguments, trainer, expected):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.is_bf16_supported", lambda including_emulation: True)
    assert create_experiment(encoder_arguments=encoder_arguments, trainer=trainer).trainer["precision"] == expected


def test_varied_tuning_keys_are_renamed():
    experiment = create_experiment(command="sweep", study={"vary": {"model.tuning_rate": [1e-3, 1e-4]}})
    assert experiment.study.vary == {"model.encoder_learning_rate": [1e-3, 1e-4]}
    assert experiment.model.settings["lora_rank"] == 16


def test_subclass_and_linear_probe_are_rejected(project, tiny):
    class MyModel(AffectModel):
        pass

    with pytest.raises(InputError, match=r"MyModel.*data\.features\.words.*EndToEndModel"):
        create_experiment(MyModel())
    data = AffectData(project.rows, ["valence"], {"words": TextEncoder(tiny("bert"), trainable_layers=1)})
    with pytest.raises(InputError, match=r"LinearProbe.*'words'.*EndToEndModel"):
        fit(data, LinearProbe())


@pytest.mark.slow
def test_config_that_lists_every_key_of_affect_model_is_trained_end_to_end(project, tiny, capsys):
    project.rows = assign_split(project.rows)
    configure_end_to_end(project, tiny)
    project.config["model"] = AffectModel(tuning_epochs=1, tuning_rate=0.02).settings
    project.config["trainer"]["max_epochs"] = 50
    run = project.fit()
    assert "EndToEndModel replaces AffectModel" in capsys.readouterr().err
    config = yaml.safe_load((run.directory / "config.yaml").read_text())
    expected = EndToEndModel(epochs=1, encoder_learning_rate=0.02, lora_rank=16)
    assert config["model"] == {"class_path": "EndToEndModel", **expected.settings}
    assert run.provenance["end_to_end"]["epochs"] == [1]
