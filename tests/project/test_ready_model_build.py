"""The script that builds the ready model, its scoring code, and the committed model on real speech."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from sklearn.metrics import recall_score
from torchmetrics.functional.classification import multiclass_calibration_error

from affectnet import Predictor
from benchmarks.support import unseen_corpora
from benchmarks.support.harness import Benchmark
from benchmarks.support.unseen_corpora import EMOTIONS, SHARED_EMOTIONS


def make_scored_rows(seed, row_count=400, logit_factor=1.0):
    """Return two corpora whose labels are drawn from probabilities, with the logits multiplied by ``logit_factor``."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(row_count, len(EMOTIONS)))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    speakers = np.arange(row_count) % 12
    rows = pd.DataFrame(special.softmax(logit_factor * logits, axis=1), columns=EMOTIONS)
    return rows.assign(emotion=np.take(EMOTIONS, labels), speaker=speakers, corpus=np.where(speakers < 4, "a", "b"))


@given(st.integers(0, 1000))
def test_uar_is_mean_of_corpora_among_selected_classes(seed):
    rows = make_scored_rows(seed)
    expected = np.mean(
        [
            recall_score(group["emotion"], group[SHARED_EMOTIONS].idxmax(axis=1), average="macro")
            for _, group in rows[rows["emotion"].isin(SHARED_EMOTIONS)].groupby("corpus")
        ]
    )
    score = unseen_corpora.score_uar(rows, SHARED_EMOTIONS)
    assert score.value == pytest.approx(expected)
    assert score.low < score.value < score.high


def test_calibration_error_matches_torchmetrics():
    rows = make_scored_rows(0, logit_factor=3)
    expected = [
        multiclass_calibration_error(
            torch.tensor(group[EMOTIONS].to_numpy()), torch.tensor([*map(EMOTIONS.index, group["emotion"])]), 7, 10
        )
        for _, group in rows.groupby("corpus")
    ]
    assert unseen_corpora.score_calibration(rows).value == pytest.approx(np.mean(expected), abs=1e-5)


def test_cross_calibration_fits_each_temperature_on_other_corpora():
    sharp, calibrated = make_scored_rows(0, 6000, logit_factor=2), make_scored_rows(1, 6000)
    rows = pd.concat([sharp.assign(corpus="sharp"), calibrated.assign(corpus="calibrated")], ignore_index=True)
    log_odds = np.log(rows["anger"] / rows["fear"])
    rescaled = unseen_corpora.cross_calibrate(rows)
    factors = (np.log(rescaled["anger"] / rescaled["fear"]) / log_odds).groupby(rows["corpus"]).median()
    assert factors.to_dict() == pytest.approx({"sharp": 1.0, "calibrated": 0.5}, rel=0.06)


@pytest.mark.slow
def test_script_builds_calibrated_model_from_permitted_corpora(corpora, monkeypatch):
    feature = {"class_path": "SpeechEncoder", "init_args": {"model": "openai/whisper-tiny", "layer": 1}}
    Path("tiny.yaml").write_text(yaml.safe_dump({"data": {"features": {"small_6": feature, "small_7": feature}}}))
    options = ["--corpora", str(corpora), "--out", "model", "--work_dir", "work", "--tiny", "--config", "tiny.yaml"]
    monkeypatch.setattr(sys, "argv", ["build_pretrained", *options, "--report", "false"])
    runpy.run_module("scripts.build_pretrained", run_name="__main__")

    assert {path.name for path in Path("model").iterdir()} == {"affectnet.json", "ensemble.safetensors", "README.md"}
    trained_corpora = yaml.safe_load(Path("work/run/config.yaml").read_text())["data"]["manifest"]
    assert trained_corpora.keys() == {"cremad", "banglaser", "emodb"}
    rows = unseen_corpora.read_development_rows(Benchmark(corpora, Path("work"), True, {}))
    rows = unseen_corpora.add_probabilities(Predictor("model", cache_dir="work/cache"), rows)
    assert unseen_corpora.fit_logit_factor(rows) == pytest.approx(1, abs=0.15)
    score = unseen_corpora.score_uar(rows, SHARED_EMOTIONS)
    assert f"| Four classes, mean UAR | {score.value:.3f} (" in Path("model/README.md").read_text()


@pytest.mark.slow
def test_committed_model_recognises_emotions_in_unseen_language(corpora):
    rows = pd.read_csv(corpora / "emovo/manifest.csv").query("emotion in ['anger', 'sadness']")
    rows = rows.groupby(["speaker", "emotion"]).sample(2, random_state=0)
    table = Predictor().predict(rows, audio_root=corpora / "emovo")
    is_angry = table["emotion_prob_anger"] > table["emotion_prob_sadness"]
    assert np.mean(is_angry.to_numpy() == (rows["emotion"] == "anger").to_numpy()) >= 0.85
    assert (ROOT / "affectnet/pretrained/README.md").read_text().count("Open Database License") == 1
