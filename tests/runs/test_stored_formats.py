"""The cache, checkpoint and run directory of each release still open. Never change the files under stored/."""

import html
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from custom_components import pop_training_records
from helpers import ROOT, RunOutput, select_rows

from affectnet import AffectModel, Predictor, Run
from affectnet.cli import main
from affectnet.evaluation.jackknife import compute_class_chance_levels
from affectnet.features import SpeechEncoder, TextEncoder
from affectnet.runs.checkpoints import load_checkpoint
from affectnet.runs.schemas import CHECKPOINT_FORMAT, RUN_DIRECTORY_FORMAT

RELEASE_DIRECTORIES = sorted((ROOT / "tests/stored").iterdir())


@pytest.fixture(params=RELEASE_DIRECTORIES, ids=lambda path: path.name)
def stored_run(request, tmp_path, monkeypatch):
    """A copy of a release's run. Loading an encoder fails, so every vector must come from the stored cache."""
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)
    for encoder_class in (SpeechEncoder, TextEncoder):
        monkeypatch.setattr(encoder_class, "load", lambda *_: pytest.fail("The stored cache was not used."))
    return RunOutput("run")


def run_on_stored_checkpoint(command, *options):
    local_paths = ["--data.manifest", "manifest.csv", "--data.cache_dir", "cache"]
    main([command, "--config", "run/config.yaml", *local_paths, "--ckpt_path", "run/model.ckpt", *options])


def test_current_formats_have_stored_fixture():
    run = RunOutput(RELEASE_DIRECTORIES[-1] / "run")
    assert run.provenance["format"] == RUN_DIRECTORY_FORMAT
    assert torch.load(run.checkpoint)["affectnet"]["format"] == CHECKPOINT_FORMAT


def test_checkpoint_reproduces_test_predictions(stored_run):
    table = Predictor(stored_run.checkpoint, cache_dir="cache").predict("manifest.csv").set_index("id")
    ratings = select_rows(stored_run.predictions, split="test", fold="all", target="valence")
    labels = select_rows(stored_run.predictions, split="test", fold="all", target="emotion")
    np.testing.assert_allclose(table["valence"][ratings["id"]], ratings["prediction"].astype(float), atol=1e-5)
    np.testing.assert_allclose(table["emotion_prob_joy"][labels["id"]], labels["prob_joy"], atol=1e-5)
    assert AffectModel.load_from_checkpoint(stored_run.checkpoint).hparams["projection_width"] == 2


@pytest.mark.slow
def test_test_command_reproduces_scores_and_report_shows_them(stored_run):
    run_on_stored_checkpoint("test", "--out", "retested", "--report", "false")
    expected = select_rows(stored_run.results, split="test")["value"]
    np.testing.assert_allclose(RunOutput("retested").results["value"], expected, atol=1e-5)
    main(["report", "run", "retested"])
    assert f"{stored_run.get_score('ccc'):.3f}".lstrip("-") in Path("report.html").read_text()


def test_fit_resumes_from_latest_weights(stored_run):
    before = load_checkpoint(stored_run.checkpoint)
    options = ["--trainer.max_epochs", "5", "--trainer.callbacks", "custom_components.TrainingRecorder"]
    run_on_stored_checkpoint("fit", "--report", "false", *options)
    after = load_checkpoint(stored_run.checkpoint)
    assert pop_training_records() == [(0, 1, 3)]
    assert after["global_step"] == before["global_step"] // 3 * 5
    # Two more epochs change the weights only slightly, while a reinitialisation would change them arbitrarily.
    old_weights, new_weights = (state["best_weights"]["latest"]["stacks.0.head.weight"] for state in (before, after))
    assert 1e-4 < (new_weights - old_weights).abs().max() < 0.01
    assert RunOutput("run").get_score("ccc", "val") >= stored_run.get_score("ccc", "val") - 1e-6


@pytest.mark.slow
def test_run_opens_with_stored_scores(stored_run):
    run = Run("run")
    np.testing.assert_allclose(run.results["value"], stored_run.results["value"])
    result = select_rows(run.statistics["result"], metric="ccc")
    assert result["value"].item() == pytest.approx(stored_run.get_score("ccc"), abs=1e-6)
    assert result["note"].item() in html.unescape(html.unescape(run._repr_html_()))


@pytest.mark.slow
def test_report_shows_recomputed_chance_level_and_note(stored_run):
    main(["report", "run", "--out", "page.html"])
    labels = select_rows(stored_run.predictions, target="emotion", split="test", fold="all")["truth"]
    chance_level = compute_class_chance_levels(labels.value_counts().to_numpy(float)[None])["wf1"][0]
    page = html.unescape(Path("page.html").read_text())
    assert re.search(rf"(?i)chance[^.]* {chance_level:.3f}", page)
    # The stored runs have one test speaker, which is too few for a confidence interval.
    note = select_rows(Run("run").statistics["result"], metric="ccc")["note"].item()
    assert re.search(r"\b1\b", note)
    assert note in page
