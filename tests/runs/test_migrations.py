"""Migrations of configs, provenance and checkpoints whose defaults or keys have changed."""

import copy
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from helpers import ROOT

from affectnet import InputError, Run
from affectnet.runs.checkpoints import DATA_KEY, METADATA_KEY, load_checkpoint, migrate_checkpoint
from affectnet.runs.directory import RunDirectory, get_config_overrides
from affectnet.runs.migrations import recover_batch_size
from affectnet.runs.schemas import CHECKPOINT_FORMAT, RUN_DIRECTORY_FORMAT
from affectnet.training.experiment import Experiment

STORED = ROOT / "tests/stored"


def edit_yaml(path, edit):
    content = yaml.safe_load(path.read_text())
    edit(content)
    path.write_text(yaml.safe_dump(content))


def copy_stored_run(release):
    return RunDirectory(Path(shutil.copytree(STORED / release / "run", "run")).absolute())


@pytest.fixture
def run_without_vad_key(project):
    """The directory of a run whose config and checkpoint lack ``vad``, and which therefore used Silero alone."""
    directory = project.fit("run", "--data.vad", "silero").directory
    edit_yaml(directory / "config.yaml", lambda config: config["data"].pop("vad"))
    checkpoint = torch.load(directory / "model.ckpt")
    del checkpoint[DATA_KEY]["hearing"]["vad"]
    torch.save(checkpoint, directory / "model.ckpt")
    return directory


def test_config_without_vad_is_read_with_silero(run_without_vad_key):
    assert Run(run_without_vad_key).config["data"]["vad"] == "silero"
    assert Experiment.from_config_file(run_without_vad_key / "config.yaml", trust=False).data.vad == "silero"


def test_interrupted_fit_without_vad_resumes_with_silero(project, run_without_vad_key):
    (run_without_vad_key / "results.csv").unlink()
    assert Run(project.fit("run").directory).config["data"]["vad"] == "silero"


@pytest.mark.parametrize(
    ("max_epochs", "decay_epochs", "automatic_schedules", "is_dropped"),
    [
        (100, "auto", [12], True),
        (100, None, [], True),
        (100, 150, [150], False),
        (50, 20, [20], True),
        (50, "auto", [12, 30], True),
        (20, "auto", [12, 30], False),
        (50, None, [], False),
    ],
)
def test_format_6_max_epochs_is_dropped_unless_it_limited_training(
    max_epochs, decay_epochs, automatic_schedules, is_dropped
):
    directory = copy_stored_run("0.6.0")
    edit_yaml(directory.config_path, lambda config: config["trainer"].update(max_epochs=max_epochs))
    edit_yaml(directory.config_path, lambda config: config["model"].update(decay_epochs=decay_epochs))
    edit_yaml(directory.provenance_path, lambda provenance: provenance.update(decay_epochs=automatic_schedules))
    assert get_config_overrides(directory.config_path) == ({"trainer.max_epochs": None} if is_dropped else {})


@pytest.mark.slow
def test_interrupted_format_6_fit_resumes_with_default_max_epochs(project):
    del project.config["trainer"]["max_epochs"]
    run = project.fit()
    directory = RunDirectory(run.directory)
    edit_yaml(directory.config_path, lambda config: config["trainer"].update(max_epochs=100))
    edit_yaml(directory.provenance_path, lambda provenance: provenance.update(format=6))
    directory.results_path.unlink()
    resumed_run = project.fit()
    assert resumed_run.provenance["checkpoint"] == str(directory.checkpoint_path)
    assert resumed_run.results.equals(run.results)


def test_overrides_restore_only_former_defaults_that_config_lacks():
    directory = copy_stored_run("0.3.0")
    edit_yaml(directory.config_path, lambda config: config["data"].update(trim_pauses=True))
    assert get_config_overrides(directory.config_path) == {
        "data.normalize_level": False,
        "data.vad": "silero",
        "model.decay_epochs": None,
        "model.tuning_epochs": 2,
        "model.tuning_rate": 1e-3,
    }
    assert get_config_overrides(Path(shutil.copy(directory.config_path, "copy.yaml")).absolute()) == {}


@pytest.mark.parametrize("release", ["0.1.0", "0.5.0"])
def test_checkpoint_migration_is_idempotent(release):
    checkpoint = load_checkpoint(STORED / release / "run/model.ckpt")
    keys = (METADATA_KEY, DATA_KEY, "hyper_parameters")
    expected = copy.deepcopy([checkpoint[key] for key in keys])
    migrate_checkpoint(checkpoint)
    assert [checkpoint[key] for key in keys] == expected
    assert checkpoint[METADATA_KEY]["format"] == CHECKPOINT_FORMAT
    for state_dict in (checkpoint["state_dict"], checkpoint["best_weights"]["latest"]):
        assert state_dict["stacks.0.scaler.limit"].isposinf().all()


def test_later_checkpoint_format_is_rejected():
    torch.save({METADATA_KEY: {"format": CHECKPOINT_FORMAT + 1, "version": "9.0"}}, "model.ckpt")
    with pytest.raises(InputError, match=r"affectnet 9\.0"):
        load_checkpoint("model.ckpt")


def test_later_run_directory_format_is_rejected():
    directory = copy_stored_run("0.6.0")
    edit_yaml(directory.provenance_path, lambda provenance: provenance.update(format=RUN_DIRECTORY_FORMAT + 1))
    with pytest.raises(InputError, match=f"format {RUN_DIRECTORY_FORMAT + 1}"):
        Run(directory.path)


def test_batch_size_is_recovered_from_fingerprint():
    assert recover_batch_size("64", str, default=32) == 64
    assert recover_batch_size("other data", str, default=32) == 32
