"""SLURM's requeue signal outside a Trainer's fit, with a mock of scontrol."""

import os
import signal
from pathlib import Path

import pytest
from forked_commands import run_forked_command
from helpers import make_component

pytestmark = pytest.mark.slow

SLURM_PLUGIN = "lightning.pytorch.plugins.environments.SLURMEnvironment"


@pytest.fixture
def project(project, monkeypatch):
    Path("scontrol").write_text("#!/bin/sh\necho $@ >> scontrol.log\n")
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(project.directory), prepend=os.pathsep)
    for name, value in {"NTASKS": "1", "JOB_ID": "7", "JOB_NAME": "job", "PROCID": "0", "LOCALID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    project.config["trainer"] |= {"max_epochs": 2, "accelerator": "cpu", "devices": 1}
    return project


def run_with_signal_during_extraction(project, command, signal_name="SIGUSR1"):
    """Return the exit code, and the arguments of each call to scontrol."""
    project.data["features"] = {
        "length": make_component("signalling_extractor.SignallingExtractor", signal_name=signal_name)
    }
    options = [] if command == "extract" else ["--report", "false"]
    exit_code, _ = run_forked_command(120, project.write_arguments(command, "--out", "run", *options))
    return exit_code, set(Path("scontrol.log").read_text().splitlines()) if Path("scontrol.log").exists() else set()


@pytest.mark.parametrize("command", ["extract", "fit", "ablate"])
def test_signal_during_extraction_requeues_job(project, command):
    assert run_with_signal_during_extraction(project, command) == (0, {"requeue 7"})


def test_signal_during_study_requeues_array_task(project, monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "5")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "2")
    project.config["trainer"]["callbacks"] = [make_component("custom_components.SendSignal", name="SIGUSR1", epoch=1)]
    exit_code, stderr = run_forked_command(120, project.write_arguments("ablate", "--out", "run", "--report", "false"))
    assert exit_code == 0, stderr
    assert set(Path("scontrol.log").read_text().splitlines()) == {"requeue 5_2"}


def test_plugin_selects_signal(project):
    project.config["trainer"]["plugins"] = [make_component(SLURM_PLUGIN, requeue_signal="SIGUSR2")]
    assert run_with_signal_during_extraction(project, "fit", "SIGUSR2") == (0, {"requeue 7"})


def test_plugin_disables_requeueing(project):
    project.config["trainer"]["plugins"] = [make_component(SLURM_PLUGIN, auto_requeue=False)]
    assert run_with_signal_during_extraction(project, "fit") == (-signal.SIGUSR1, set())
