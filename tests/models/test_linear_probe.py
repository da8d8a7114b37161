"""LinearProbe against scikit-learn, and through every command that takes a model."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_results_match_predictions, assign_split, make_component, make_rows, select_rows
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import Trainer
from pandas.testing import assert_frame_equal
from scipy import stats
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import affectnet
from affectnet import AffectData, AffectModel, InputError, LinearProbe, Predictor
from affectnet.cli import main
from affectnet.data.ridge import solve_ridge
from affectnet.features import Columns
from affectnet.models import probe_solver

PROBE_OPTIONS = ("--model", "LinearProbe")
COLUMNS = ["a", "b", "c"]


def make_reference_pipeline(estimator):
    return make_pipeline(StandardScaler(), SimpleImputer(), estimator)


def fit_probe(rows, target, model, columns=COLUMNS):
    return affectnet.fit(AffectData(rows, [target], {"x": Columns(columns)}, seeds=1), model, report=False)


def select_test_predictions(run, **cells):
    return select_rows(run.predictions, split="test", fold="all", **cells)


@given(st.integers(0, 1000), st.sampled_from([3, 9, 40]), st.lists(st.integers(1, 7), min_size=1, max_size=4))
def test_ridge_matches_sklearn_for_every_subset(seed, row_count, widths):
    rng = np.random.default_rng(seed)
    inputs, targets = rng.normal(size=(row_count, sum(widths))), rng.normal(size=(row_count, 2))
    feature_indices = range(len(widths))
    column_features, penalties = np.repeat(feature_indices, widths), rng.lognormal(size=(2, len(widths)))
    all_subsets = [subset for size in feature_indices for subset in combinations(feature_indices, size + 1)]
    subset_indices = rng.permutation(len(all_subsets))[: rng.integers(len(all_subsets)) + 1]
    subsets = [all_subsets[index] for index in subset_indices]
    chunks = list(zip(torch.tensor(inputs).split(4), torch.tensor(targets).split(4), strict=True))
    weights = solve_ridge(lambda: chunks, row_count, widths, subsets, torch.tensor(penalties)).numpy()

    # Scaling the columns turns a penalty per feature into scikit-learn's single penalty.
    scale = penalties[1, column_features] ** -0.5
    for index, subset in enumerate(subsets):
        is_used = np.isin(column_features, subset)
        ridge = Ridge(1, fit_intercept=False).fit((inputs * scale)[:, is_used], targets)
        np.testing.assert_allclose(weights[1, is_used, index], ridge.coef_.T * scale[is_used, None], atol=1e-8)
        assert not weights[:, ~is_used, index].any()


@pytest.mark.slow
@pytest.mark.parametrize("noise_column_count", [4, 90], ids=["more rows", "more columns"])
def test_ratings_match_ridge_with_best_validation_penalty(noise_column_count):
    noise = pd.DataFrame(np.random.default_rng(1).normal(size=(121, noise_column_count))).add_prefix("n")
    rows, columns = assign_split(make_rows().join(noise)), ["a", *noise]
    rows.loc[::5, "n0"] = np.nan
    train, val, test = (select_rows(rows, split=split) for split in ("train", "dev", "test"))
    penalties = LinearProbe().settings["penalties"]
    ridges = [
        make_reference_pipeline(Ridge(penalty * len(columns))).fit(train[columns], train["valence"])
        for penalty in penalties
    ]
    best_index = np.argmax([stats.pearsonr(ridge.predict(val[columns]), val["valence"])[0] for ridge in ridges])
    best_ridge, mean = ridges[best_index], train["valence"].mean()
    unscaled = best_ridge.predict(test[columns])
    scale = train["valence"].std(ddof=0) / np.sqrt(np.mean((best_ridge.predict(val[columns]) - mean) ** 2))

    for spread_ratings, expected in ((False, unscaled), (True, mean + scale * (unscaled - mean))):
        run = fit_probe(rows, "valence", LinearProbe(spread_ratings=spread_ratings, clip_ratings=False), columns)
        np.testing.assert_allclose(select_test_predictions(run)["prediction"], expected, atol=2e-3)
        assert run.provenance["penalties"] == {"valence": [penalties[best_index]]}


def test_uncalibrated_classes_match_ridge_classifier():
    rows = assign_split(make_rows())
    train, test = select_rows(rows, split="train"), select_rows(rows, split="test")
    classifier = make_reference_pipeline(RidgeClassifier(6)).fit(train[COLUMNS], train["emotion"])
    run = fit_probe(rows, "emotion", LinearProbe(penalties=[2], calibrate=False))
    assert select_test_predictions(run)["prediction"].tolist() == classifier.predict(test[COLUMNS]).tolist()


def test_probabilities_are_calibrated():
    rows = assign_split(make_rows(6000))
    noise = np.random.default_rng(1).gumbel(size=(6000, 3))
    logits = np.column_stack([1 + rows["a"], rows["b"], -1 - rows["a"]]) + noise
    rows["emotion"] = np.array(["joy", "anger", "sadness"])[logits.argmax(1)]
    predictions = select_test_predictions(fit_probe(rows, "emotion", LinearProbe()))
    confidence = predictions.filter(like="prob_").max(axis=1)
    is_correct = predictions["truth"] == predictions["prediction"]
    calibration_errors = (confidence - is_correct).groupby(pd.qcut(confidence, 3), observed=True).mean()
    assert calibration_errors.abs().max() < 0.07
    assert 0.6 < is_correct.mean() < 0.8


def test_middle_class_is_predicted_as_by_discriminant_analysis():
    rows = assign_split(make_rows(1500))
    rows["emotion"] = pd.qcut(rows["valence"], 3, labels=["negative", "neutral", "positive"]).astype(str)
    train, test = select_rows(rows, split="train"), select_rows(rows, split="test")
    expected = LinearDiscriminantAnalysis().fit(train[COLUMNS], train["emotion"]).predict(test[COLUMNS])
    predictions = select_test_predictions(fit_probe(rows, "emotion", LinearProbe()))["prediction"]
    assert (predictions == expected).mean() > 0.95


@pytest.mark.parametrize(("target", "metric"), [("valence", "ccc"), ("emotion", "wf1")])
def test_validation_outlier_barely_lowers_score(project, target, metric):
    project.rows = assign_split(make_rows(300))
    project.data["targets"] = [target]
    control_score = project.fit("control", *PROBE_OPTIONS).get_score(metric)
    project.rows.loc[3, "a"] = 1e3
    assert project.fit("outlier", *PROBE_OPTIONS).get_score(metric) > control_score - 0.06


@pytest.mark.slow
def test_ablate_fit_and_export_give_same_predictions(project, tiny):
    project.rows = assign_split(project.rows, dev=False)
    project.data |= {"targets": ["valence", "emotion"], "within_speakers": True}
    project.data["features"]["words"] = make_component("TextEncoder", model=tiny("bert"))
    project.report = "true"
    study = project.run("ablate", "study", *PROBE_OPTIONS)
    assert_results_match_predictions(study)
    assert "ridge regression" in (study.directory / "report.html").read_text()

    project.report = "false"
    run = project.fit("run", *PROBE_OPTIONS)
    for target, columns in (("valence", ["prediction"]), ("emotion", ["prob_joy", "prob_anger"])):
        study_rows = select_rows(study.predictions, features="ab+c+words", target=target)
        run_rows = select_rows(run.predictions, features="ab+c+words", target=target)
        assert_frame_equal(study_rows[columns].astype(float), run_rows[columns].astype(float), atol=1e-3)

    main(["export", "--ckpt_path", str(run.checkpoint), "--out", "export"])
    expected = select_test_predictions(run, target="emotion")
    predictions = Predictor("export").predict("manifest.csv").set_index("id")
    np.testing.assert_allclose(predictions["emotion_prob_joy"][expected["id"]], expected["prob_joy"], atol=1e-3)
    assert affectnet.Run(study.directory).fit_best("valence").config["model"]["class_path"] == "LinearProbe"


@pytest.mark.slow
def test_ablate_solves_once_per_fold_for_all_subsets_and_targets(project, monkeypatch):
    subset_counts = []

    def record_solve(iter_chunks, row_count, widths, subsets, penalties):
        subset_counts.append(len(subsets))
        return solve_ridge(iter_chunks, row_count, widths, subsets, penalties)

    monkeypatch.setattr(probe_solver, "solve_ridge", record_solve)
    project.data["targets"] = ["valence", "arousal", "emotion"]
    project.run("ablate", "study", *PROBE_OPTIONS)
    assert subset_counts == [3] * 5


@pytest.mark.slow
def test_probe_is_independent_of_test_rows(project):
    project.rows = assign_split(project.rows)
    original = project.fit("original", *PROBE_OPTIONS)
    project.rows.loc[project.rows["split"] == "test", ["a", "valence"]] *= 3
    modified = project.fit("modified", *PROBE_OPTIONS)
    assert_frame_equal(*(select_rows(run.predictions, split="val") for run in (original, modified)), check_exact=True)
    retested = project.run("test", "retested", "--ckpt_path", original.checkpoint)
    assert retested.get_score("ccc") == pytest.approx(modified.get_score("ccc"))


@pytest.mark.parametrize(
    ("model_config", "options"),
    [
        ("LinearProbe", ["--model.penalties", "[2]"]),
        ({"class_path": "affectnet.LinearProbe", "init_args": {"penalties": [5]}}, ["--model.init_args.penalties=[2]"]),
        ({"dropout": 0.1}, ["--model=LinearProbe", "--model.penalties=[2]"]),
        ({"class_path": "LinearProbe", "penalties": [2]}, []),
    ],
)
def test_probe_is_selected_by_each_config_syntax(project, model_config, options):
    project.config["model"] = model_config
    assert project.fit("run", *options).provenance["penalties"] == {"valence": [2.0] * 5}


def test_invalid_probe_settings_raise(project, capsys, monkeypatch):
    assert "'LinearProbe'" in project.get_error(capsys, "--model", "LinearProb")
    assert "--model LinearProbe" in project.get_error(capsys, "--model.penalties", "[1]")
    message = project.get_error(capsys, *PROBE_OPTIONS, "--model.penalties", "[0]")
    assert "model.penalties" in message
    assert "1e-6" in message
    monkeypatch.setattr(probe_solver, "MAX_SYSTEM_SIZE", 2)
    assert "3 columns" in project.get_error(capsys, *PROBE_OPTIONS)


def test_lightning_trainer_fits_probe_and_checkpoint_loads():
    rows, model = assign_split(make_rows()), LinearProbe()
    trainer = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    trainer.fit(model, AffectData(rows, ["valence"], {"a": Columns(["a"])}))
    checkpoint_path = trainer.checkpoint_callback.best_model_path
    inputs = torch.tensor(rows[["a"]].to_numpy())
    assert stats.pearsonr(model(inputs)["valence"].detach(), rows["valence"])[0] > 0.9
    assert LinearProbe.load_from_checkpoint(checkpoint_path)(inputs)["valence"].equal(model(inputs)["valence"])
    with pytest.raises(InputError, match=r"LinearProbe\.load_from_checkpoint"):
        AffectModel.load_from_checkpoint(checkpoint_path)


def test_fit_does_not_warn_about_missing_optimizer(recwarn):
    fit_probe(make_rows(), "valence", LinearProbe())
    assert [warning for warning in recwarn if "optimizer" in str(warning.message)] == []
