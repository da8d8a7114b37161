"""Config notations, ``--print_config``, ``--help`` and the hints for invalid configs."""

import inspect
import re
from pathlib import Path

import pytest
import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningCLI

import affectnet.models
from affectnet import AffectData, AffectModel, Augmentation, EndToEndModel, LinearProbe, Study, derive, features
from affectnet.cli import main
from affectnet.cli.lightning_cli import AffectCLI

SGD_PATH = "torch.optim.SGD"


def parse(project, *options):
    command, *arguments = project.write_arguments("fit", *options)
    return AffectCLI(command, "", arguments)


def write_config(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    return ["--config", name]


def capture_output(capsys, arguments):
    """Return the stdout of a command that exits successfully while it parses its arguments."""
    with pytest.raises(SystemExit) as exit_info:
        main(arguments)
    assert exit_info.value.code == 0
    return capsys.readouterr().out


def test_lightning_cli_instantiates_model_and_datamodule(project):
    cli = parse(project, "--model.dropout", 0.1, "--data.folds", 3, "--trainer.max_epochs", 7)
    assert isinstance(cli, LightningCLI)
    assert (type(cli.model), type(cli.datamodule)) == (AffectModel, AffectData)
    assert (cli.model.hparams["dropout"], cli.datamodule.folds, cli.trainer_config["max_epochs"]) == (0.1, 3, 7)


@pytest.mark.parametrize(
    ("config_text", "options"),
    [
        ("model: LinearProbe  # A comment.", ["--model.penalties=[2]"]),
        ("{model: 'affectnet.LinearProbe', model.penalties: [2]}", []),
        ("model: {class_path: LinearProbe, penalties: [2]}", []),
        ("model: {class_path: LinearProbe, init_args: {penalties: [2]}}", []),
        ("model: {class_path: LinearProbe, init_args: {penalties: [5]}}", ["--model.init_args.penalties=[2]"]),
        ("model: probe.yaml", []),
        ("model: {penalties: [2]}", ["--model", "LinearProbe"]),
        ("{}", ["--model=LinearProbe", "--model.init_args", "{penalties: [2]}"]),
        ("{}", ["--model", "{class_path: LinearProbe, init_args: {penalties: [2]}}"]),
        ("{}", ["--model", "probe.yaml"]),
    ],
)
def test_model_notations_are_equivalent(project, config_text, options):
    Path("probe.yaml").write_text("{class_path: LinearProbe, init_args: {penalties: [2]}}")
    model = parse(project, *write_config("override.yaml", config_text), *options).model
    assert type(model) is LinearProbe
    assert model.settings == LinearProbe(penalties=[2]).settings


@pytest.mark.parametrize(
    ("config_text", "options"),
    [
        ("{}", ["--optimizer", "SGD", "--optimizer.lr=1e-1", "--optimizer.momentum", "0.9"]),
        ("{}", ["--model.optimizer", SGD_PATH, "--model.optimizer.init_args", "{lr: 0.1, momentum: 0.9}"]),
        ("optimizer: {class_path: SGD, init_args: {lr: 0.1, momentum: 0.9}}", []),
        ("optimizer: {class_path: SGD, init_args: {lr: 0.1, momentum: 0.5}}", ["--optimizer.init_args.momentum=0.9"]),
        ("model: {optimizer: {class_path: SGD, init_args: {momentum: 0.9}}}", ["--optimizer.lr", "0.1"]),
        (
            "optimizer: {class_path: SGD, init_args: {lr: 0.1}}",
            ["--config", "{optimizer: {init_args: {momentum: 0.9}}}"],
        ),
        (
            "optimizer: {class_path: Adam, init_args: {eps: 0.1}}",
            ["--optimizer", "{class_path: SGD, lr: 0.1, momentum: 0.9}"],
        ),
    ],
)
def test_optimizer_notations_are_equivalent(project, config_text, options):
    settings = parse(project, *write_config("override.yaml", config_text), *options).model.settings
    assert settings["optimizer"] == {"class_path": SGD_PATH, "init_args": {"momentum": 0.9}}
    assert settings["learning_rate"] == 0.1


@pytest.mark.parametrize(
    ("config_text", "options"),
    [
        ("model: {class_path: EndToEndModel, init_args: {pooling: attentive, fusion: cross_attention}}", []),
        (
            "model: {fusion: cross_attention}",
            ["--model.pooling=attentive", "--model", "affectnet.models.EndToEndModel"],
        ),
        (
            yaml.safe_dump({"model": AffectModel().settings}),
            ["--model=EndToEndModel", "--model.pooling=attentive", "--model.fusion=cross_attention"],
        ),
    ],
    ids=["init_args", "options", "after_config_with_every_key"],
)
def test_end_to_end_model_gets_its_own_defaults(project, config_text, options):
    project.config["model"] = {}
    model = parse(project, *write_config("override.yaml", config_text), *options).model
    assert type(model) is affectnet.models.EndToEndModel
    assert model.settings == EndToEndModel(pooling="attentive", fusion="cross_attention").settings


def test_explicit_value_is_kept_if_it_is_the_default_of_another_class(project):
    dropout = AffectModel().settings["dropout"]
    assert dropout != EndToEndModel().settings["dropout"]
    assert parse(project, f"--model.dropout={dropout}", "--model=EndToEndModel").model.settings["dropout"] == dropout


def test_config_with_every_key_overrides_earlier_values(project):
    options = write_config("full.yaml", yaml.safe_dump({"model": AffectModel().settings}))
    assert parse(project, *options).model.settings == AffectModel().settings


def test_component_options_set_nested_keys(project):
    project.config["model"]["metrics"] = {"mae": "torchmetrics.MeanAbsoluteError"}
    options = ["--model.loss", "torch.nn.HuberLoss", "--model.loss.init_args.delta", 2, "--model.fusion=concatenate"]
    settings = parse(project, *options, "--model.metrics.mse=torchmetrics.MeanSquaredError").model.settings
    assert settings["loss"] == {"class_path": "torch.nn.HuberLoss", "init_args": {"delta": 2}}
    assert settings["fusion"] == "concatenate"
    assert list(settings["metrics"]) == ["mae", "mse"]


def test_later_configs_and_options_take_precedence(project):
    override = write_config("override.yaml", "model: {init_args: {dropout: 0.2, loss: mse}}")
    settings = parse(project, "--model.dropout=0.1", "--model.loss=ccc", *override, "--model.hidden=[4]").model.settings
    assert (settings["dropout"], settings["loss"], settings["hidden"]) == (0.2, "mse", [4])
    assert settings["projection_width"] == project.config["model"]["projection_width"]


def test_wandb_sweep_value_none_means_null(project):
    project.config["optimizer"] = "SGD"
    settings = parse(project, "--model.patience=None", "--optimizer=None").model.settings
    assert (settings["patience"], settings["optimizer"]) == (None, None)


def test_paths_are_relative_to_their_config(project):
    options = write_config("nested/override.yaml", "data: {manifest: other.csv}")
    data = parse(project, *options, "--data.cache_dir", "local-cache").datamodule
    assert data.manifest == project.directory / "nested/other.csv"
    assert data.cache_dir == project.directory / "local-cache"


@pytest.mark.parametrize(
    "options",
    [
        ["--optimizer", "SGD", "--optimizer.momentum", "0.9"],
        ["--model", "LinearProbe"],
        ["--model", "EndToEndModel", "--model.balance=[class]"],
    ],
)
def test_printed_config_parses_to_same_settings(project, capsys, options):
    expected = parse(project, *options)
    config_text = capture_output(capsys, project.write_arguments("fit", *options, "--out", "run", "--print_config"))
    config = yaml.safe_load(config_text)
    assert set(config) == {"seed_everything", "trainer", "model", "data", "study"}
    assert set(config["model"]) == {"class_path", *expected.model.CONFIG_KEYS}
    assert not Path("run").exists()

    cli = AffectCLI("fit", "", write_config("printed/config.yaml", config_text))
    assert cli.model.settings == expected.model.settings
    assert cli.trainer_config == expected.trainer_config
    assert cli.datamodule.manifest == expected.datamodule.manifest


def test_print_config_can_skip_defaults(project, capsys):
    config = yaml.safe_load(capture_output(capsys, project.write_arguments("test", "--print_config=skip_default")))
    assert config["model"] == project.config["model"]


def test_interpolation_preserves_command_options(project, monkeypatch, capsys):
    monkeypatch.setenv("CORPUS", str(project.directory))
    project.data["manifest"] = "${oc.env:CORPUS}/manifest.csv"
    config = parse(project, "--out", "elsewhere", "--report", "false", "--overwrite", "--ckpt_path", "a.ckpt").config
    assert (config.out, config.report, config.overwrite, config.ckpt_path) == ("elsewhere", False, True, "a.ckpt")
    printed = yaml.safe_load(capture_output(capsys, project.write_arguments("fit", "--out", "run", "--print_config")))
    assert printed["data"]["manifest"] == str(project.directory / "manifest.csv")
    assert "out" not in printed


@pytest.mark.parametrize("model_class", [AffectModel, EndToEndModel])
def test_default_help_is_short_and_shows_common_keys(capsys, model_class):
    help_text = capture_output(capsys, ["fit", "--model", model_class.NAME, "--help"])
    lines = help_text.splitlines()
    assert len(lines) < 80
    assert (
        float(re.search(r"--model.dropout .*?default:\s+([\d.]+)", help_text, re.DOTALL)[1])
        == model_class().settings["dropout"]
    )
    assert ("--model.pooling" in help_text) == (model_class is EndToEndModel)
    for text in ("--data.manifest", "--model.learning_rate", "--optimizer", "--trainer.max_epochs", "OpenSmile"):
        assert any(text in line for line in lines), text


@pytest.mark.parametrize(
    ("topic", "classes"),
    [
        ("data", [AffectData, Augmentation]),
        ("model", [AffectModel, LinearProbe, EndToEndModel]),
        ("trainer", [Trainer]),
        ("study", [Study]),
        ("features", features.BUILT_IN_FEATURES),
        ("derive", derive.BUILT_IN_STEPS),
    ],
)
def test_help_topic_describes_every_key(capsys, topic, classes):
    topic_text = capture_output(capsys, ["fit", "--help", topic])
    assert topic_text.split("\n\n", 2)[2].strip() in capture_output(capsys, ["fit", "--help", "all"])
    for cls in classes:
        for key in inspect.signature(cls).parameters:
            assert re.search(rf"^  (--[\w.]+\.)?{key}\b", topic_text, re.MULTILINE), (cls, key)
            if cls is not Trainer:
                first_words = re.search(rf"^ +{key}: (\S+ \S+)", cls.__doc__, re.MULTILINE)[1]
                assert first_words in " ".join(topic_text.split()), (cls, key)


def test_callback_help_lists_its_arguments(capsys):
    assert "patience" in capture_output(capsys, ["fit", "--trainer.callbacks.help", "EarlyStopping"])


@pytest.mark.parametrize(
    ("options", "expected_pattern"),
    [
        (["--data.features", "{x: {class_path: OpenSmile, feature_set: emobase}}"], "'feature_set'.*init_args"),
        (["--data.features", "{x: {class_path: OpenSmil}}"], "'OpenSmil'.*'OpenSmile'"),
        (["--data.features.x", "OpenSmil"], "'OpenSmil'.*'OpenSmile'"),
        (["--data.derive", "{x: {class_path: Wisper}}"], "'Wisper'.*'Whisper'"),
        (["--data.features", "{x: {class_path: Columns, init_args: {name: [a]}}}"], "'name'.*'names'"),
        (["--data.features.ab.init_args.name=[a]"], "'name'.*'names'"),
        (["--config", "{model: {droput: 0.1}}"], "'droput'.*'dropout'"),
        (["--config", "{model: {init_args: {droput: 0.1}}}"], "'droput'.*'dropout'"),
        (["--config", "{modle: {dropout: 0.1}}"], "'modle'.*'model'"),
        (["--model.droput", "0.1"], "'droput'.*'dropout'"),
        (["--trainer.max_epoch=1"], "'max_epoch'.*'max_epochs'"),
        (["--data.augment.copy", "1"], "'copy'.*'copies'"),
        (["--model", "LinearProb"], "'LinearProb'.*'LinearProbe'"),
        (["--model.penalties", "[1]"], "model.penalties.*--model LinearProbe"),
        (["--model.pooling", "attentive"], "model.pooling.*--model EndToEndModel"),
        (["--model.loss", "{"], "--model.loss.*'{'"),
        (["--seed_everything", "-1"], "seed_everything.*-1"),
        (["--help", "modle"], "'modle'.*'model'"),
    ],
)
def test_error_names_invalid_key_and_suggests_correction(project, capsys, options, expected_pattern):
    assert re.search(expected_pattern, project.get_error(capsys, *options))


def test_invalid_value_gets_no_unrelated_hint(project, capsys):
    error = project.get_error(capsys, "--data.features.ab.names=[a]", "--model.init_args.dropout=0.1", "--data.folds=x")
    assert "data.folds" in error
    assert "has no" not in error
