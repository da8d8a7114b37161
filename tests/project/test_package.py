"""Installation and first use: help, the wheel, ``init`` and the demo."""

import os
import subprocess
import sys
import zipfile

import pandas as pd
import pytest
import soundfile
from helpers import ROOT, RunOutput, assert_results_match_predictions
from tiny_pretrained import EMOTIONS

from affectnet.cli import COMMANDS, main
from affectnet.inference.export.synthetic_speech import synthesize_speech


def capture_help(capsys, *command):
    with pytest.raises(SystemExit) as exit_info:
        main([*command, "--help"])
    assert exit_info.value.code == 0
    return " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(capsys, command):
    assert f" {command} " in capture_help(capsys)
    assert f"affectnet {command}" in capture_help(capsys, command)


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    """The directory into which the wheel was unpacked."""
    directory = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", directory], cwd=ROOT, check=True)
    (wheel,) = directory.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(directory / "site")
    return directory / "site"


def run_installed_command(site_directory, *arguments):
    script = "import sys, affectnet.cli as cli; assert 'site' in cli.__file__; cli.main(sys.argv[1:])"
    environment = os.environ | {"PYTHONPATH": str(site_directory)}
    process = subprocess.run([sys.executable, "-c", script, *arguments], env=environment, capture_output=True)
    assert (process.returncode, b"leaked" in process.stderr) == (0, False), process.stderr


@pytest.mark.slow
def test_wheel_includes_ready_model(site_directory):
    sizes = {path.name: path.stat().st_size for path in (site_directory / "affectnet/pretrained").iterdir()}
    assert sizes.keys() == {"affectnet.json", "ensemble.safetensors", "README.md"}
    assert sum(sizes.values()) <= 20e6

    soundfile.write("clip.wav", synthesize_speech(2.0), 16_000)
    run_installed_command(site_directory, "predict", "--input", "clip.wav", "--out", "table.csv")
    probabilities = pd.read_csv("table.csv").filter(like="emotion_prob_")
    assert list(probabilities) == [f"emotion_prob_{name}" for name in EMOTIONS]
    assert probabilities.sum(axis=1).item() == pytest.approx(1)


@pytest.mark.slow
def test_wheel_runs_demo_outside_checkout(site_directory):
    run_installed_command(site_directory, "init", "mine")
    run_installed_command(site_directory, "fit", "--config", "mine/configs/demo.yaml", "--out", "run")
    run = RunOutput("run")
    assert_results_match_predictions(run)
    assert min(run.get_score("ccc", target=target) for target in ("valence", "arousal")) > 0.75
    assert run.get_score("uar") > 0.65


def test_init_does_not_overwrite_edited_files(tmp_path):
    main(["init", "mine"])
    main(["init", "mine"])
    (tmp_path / "mine/configs/demo.yaml").write_text("edited")
    with pytest.raises(SystemExit):
        main(["init", "mine"])
    assert (tmp_path / "mine/configs/demo.yaml").read_text() == "edited"
