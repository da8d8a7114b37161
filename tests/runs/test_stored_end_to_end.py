"""The end-to-end runs and the export of 0.8.0 still predict, render and resume."""

from pathlib import Path

import pytest
from stored_fine_tuned import STORED_MODELS, assert_reproduces_predictions, copy_fine_tuned_runs

import affectnet
from affectnet.cli import main
from affectnet.runs.checkpoints import load_checkpoint

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def copy_stored_runs(tmp_path):
    copy_fine_tuned_runs("0.8.0", tmp_path)


@pytest.mark.parametrize(("source", "name"), STORED_MODELS)
def test_model_reproduces_stored_predictions(source, name):
    assert_reproduces_predictions(source, name)


def test_report_describes_end_to_end_training():
    main(["report", "multimodal", "--out", "report.html"])
    assert "Attentive statistics pooling" in Path("report.html").read_text()


def test_unfinished_fit_resumes():
    assert len(load_checkpoint("unfinished/model.ckpt")["affectnet"]["members"]) == 1
    main(["fit", "--config", "unfinished/config.yaml", "--ckpt_path", "unfinished/model.ckpt", "--report", "false"])
    assert len(load_checkpoint("unfinished/model.ckpt", allow_unfinished=False)["affectnet"]["members"]) == 3
    assert affectnet.Run("unfinished").predictor.predict("new.csv")["valence"].notna().all()
