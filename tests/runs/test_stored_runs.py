"""A study, a probe, a fine-tuned model and a multi-corpus run of release 0.5.0 still open.

scripts/store_runs.py wrote tests/stored_runs. Never change those files.
"""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT

import affectnet
from affectnet.cli import main

CHECKPOINT_RUNS = ["probe", "corpora", pytest.param("fine_tuned", marks=pytest.mark.slow)]
SCORE_KEYS = ["target", "features", "fold", "split", "metric"]


@pytest.fixture(autouse=True)
def copy_stored_runs(tmp_path):
    shutil.copytree(ROOT / "tests/stored_runs/0.5.0", tmp_path, dirs_exist_ok=True)
    for config_path in tmp_path.glob("**/*.yaml"):
        config_path.write_text(config_path.read_text().replace("/tmp/study", str(tmp_path)))


def read_scores(path):
    """Read a table of scores without corpus ``all``, which 0.5.0 pooled and later releases average."""
    scores = pd.read_csv(path)
    return scores[scores["corpus"] != "all"] if "corpus" in scores else scores


def assert_same_test_scores(actual_directory, expected_directory):
    actual, expected = (
        read_scores(f"{directory}/results.csv").query("split == 'test'").sort_values(SCORE_KEYS, kind="stable")
        for directory in (actual_directory, expected_directory)
    )
    assert len(expected) > 0
    np.testing.assert_allclose(actual["value"], expected["value"], atol=1e-3)


@pytest.mark.parametrize("name", CHECKPOINT_RUNS)
def test_checkpoint_reproduces_stored_predictions(name):
    expected = pd.read_csv(f"{name}_predictions.csv").filter(regex="^(valence|emotion)")
    actual = affectnet.Predictor(f"{name}/model.ckpt").predict("new.csv")[expected.columns]
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, atol=1e-4)


@pytest.mark.parametrize("name", CHECKPOINT_RUNS)
def test_checkpoint_reproduces_stored_test_scores(name):
    options = ["--ckpt_path", f"{name}/model.ckpt", "--out", "retested", "--report", "false"]
    main(["test", "--config", f"{name}/config.yaml", *options])
    assert_same_test_scores("retested", name)


@pytest.mark.parametrize(("name", "command"), [("study", "ablate"), ("probe", "fit"), ("corpora", "fit")])
def test_stored_config_repeats_the_run(name, command):
    main([command, "--config", f"{name}/config.yaml", "--out", "repeated", "--report", "false"])
    assert_same_test_scores("repeated", name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["study", "probe", "corpora", "fine_tuned"])
def test_report_shows_stored_score(name):
    main(["report", name, "--out", "report.html"])
    score = read_scores(f"{name}/statistics/result.csv").query("metric == 'ccc'")["value"].iloc[0]
    assert f"{abs(score):.3f}" in Path("report.html").read_text()


def test_stored_study_fits_its_best_model():
    study = affectnet.Run("study")
    assert set(study.statistics["contributions"]["feature"]) == {"a", "b"}
    scores = study.fit_best("valence").predictor.predict("new.csv")["valence"]
    assert np.corrcoef(scores, pd.read_csv("new.csv")["a"])[0, 1] > 0.9
