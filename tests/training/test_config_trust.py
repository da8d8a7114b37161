"""The ``--trust`` check for the configs in a run directory."""

import sys
from pathlib import Path

import pytest
import yaml
from helpers import Project, make_component

from affectnet import InputError, Run
from affectnet.cli import main
from affectnet.training.config_trust import require_trusted_config

MODULE = "untrusted_module"
# Importing the module creates the file "imported".
MODULE_SOURCE = """
open("imported", "w").close()

def mae(predictions, targets):
    return (predictions - targets).abs().mean()
"""


@pytest.fixture(scope="module")
def config_text(tmp_path_factory):
    """The config.yaml of a finished fit."""
    project = Project(tmp_path_factory.mktemp("shared-run"))
    project.data["cache_dir"] = str(project.directory / "cache")
    return (project.fit().directory / "config.yaml").read_text()


@pytest.fixture(autouse=True)
def custom_module(isolate_environment, monkeypatch, tmp_path):
    Path(f"{MODULE}.py").write_text(MODULE_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop(MODULE, None)


def write_run_config(config_text, section, keys):
    """Write a run directory whose config has ``keys`` added to ``section``, or in its place if they are a string."""
    config = yaml.safe_load(config_text)
    config[section] = config[section] | keys if isinstance(keys, dict) else keys
    Path("run").mkdir()
    Path("run/model.ckpt").touch()
    Path("run/config.yaml").write_text(yaml.safe_dump(config))
    return Path("run/config.yaml")


@pytest.mark.parametrize(
    ("section", "keys"),
    [
        ("data", {"features": {"x": make_component(f"{MODULE}.Extractor")}}),
        ("data", {"features": {"x": f"{MODULE}.Extractor"}}),
        ("data", {"derive": {"x": make_component(f"{MODULE}.Step")}}),
        (
            "data",
            {"derive": {"x": make_component("Rewrite", prompt="correct", model="m", endpoint="http://127.0.0.1:9")}},
        ),
        ("data", {"derive": {"x": make_component("Spacy", model=MODULE)}}),
        ("data", {"features.x": f"{MODULE}.Extractor"}),
        ("data", "other.yaml"),
        ("model", {"loss": f"{MODULE}.mae"}),
        ("model", {"optimizer": make_component(f"{MODULE}.Optimizer")}),
        ("model", {"head": {"class_path": "${oc.env:HEAD}"}}),
        ("trainer", {"callbacks": [f"{MODULE}.Callback"]}),
        ("trainer", {"callbacks": f"[{MODULE}.Callback]"}),
        ("trainer", {"callbacks": [make_component("lightning.pytorch.callbacks.LambdaCallback")]}),
        ("trainer", {"logger": make_component("lightning.pytorch.loggers.WandbLogger")}),
        ("trainer", {"callbacks": "./model.ckpt"}),
        ("study", {"vary": {"model.loss": [f"{MODULE}.mae"]}}),
        ("study", {"vary": {"data.features.x.class_path": [f"{MODULE}.Extractor"]}}),
    ],
)
def test_untrusted_config_is_rejected_before_any_import(config_text, capsys, section, keys):
    path = write_run_config(config_text, section, keys)
    with pytest.raises(SystemExit):
        main(["test", "--config", str(path), "--ckpt_path", "run/model.ckpt"])
    assert "--trust" in capsys.readouterr().err
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    ("section", "keys"),
    [
        (
            "model",
            {"loss": make_component("torch.nn.HuberLoss"), "fusion": make_component("affectnet.models.GatedFusion")},
        ),
        (
            "trainer",
            {"callbacks": [make_component("lightning.pytorch.callbacks.EarlyStopping", monitor="val/valence/ccc")]},
        ),
        ("data", {"derive": {"x": make_component("affectnet.derive.Whisper", model="openai/whisper-tiny")}}),
        ("model", {"optimizer": make_component("torch.optim.SGD", momentum=0.9)}),
        (
            "model",
            {"lr_scheduler": make_component("lightning.pytorch.cli.ReduceLROnPlateau", monitor="val/valence/ccc")},
        ),
        ("model", {"class_path": "EndToEndModel", "init_from": "./model.ckpt"}),
        ("study", {"vary": {"model.init_from": [None, "./model.ckpt"]}}),
        ("trainer", {"max_time": "00:12:00:00", "default_root_dir": "./logs"}),
        ("trainer", {"logger": make_component("lightning.pytorch.loggers.CSVLogger", save_dir="~/runs/logs.new")}),
        ("study", {"vary": {"data.features.x.path": ["a.csv", "b.csv"]}}),
    ],
)
def test_library_classes_do_not_require_trust(config_text, section, keys):
    assert require_trusted_config(write_run_config(config_text, section, keys), trust=False) is None


@pytest.mark.slow
def test_every_command_requires_trust_for_custom_loss(project, capsys):
    project.config["model"]["loss"] = make_component(f"{MODULE}.mae")
    expected = project.fit().get_score("ccc")
    project.run("ablate", "study")
    assert "best/valence.yaml --trust" in capsys.readouterr().out
    Path("imported").unlink()
    del sys.modules[MODULE]
    test_command = ["test", "--config", "run/config.yaml", "--ckpt_path", "run/model.ckpt", "--out", "tested"]
    commands = [[name, "--config=run/config.yaml"] for name in ("check", "extract", "fit", "ablate")]
    for arguments in [test_command, *commands, ["fit", "--config", "study/best/valence.yaml"]]:
        capsys.readouterr()
        with pytest.raises(SystemExit):
            main(arguments)
        assert f"{MODULE}.mae" in capsys.readouterr().err
    with pytest.raises(InputError, match="trust=True"):
        Run("study").fit_best()
    assert not Path("imported").exists()

    main([*test_command, "--trust", "--report", "false"])
    assert Run("tested").results.query("fold == 'all' and metric == 'ccc'")["value"].item() == pytest.approx(expected)
