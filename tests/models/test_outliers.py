"""Outlier shrinkage: with an extreme feature value, every model must stay close to a control on the clean table."""

import numpy as np
import pandas as pd
import pytest
import torch
from dialogue_rows import make_dialogue_data, make_dialogues, read_feature
from helpers import assign_split, compute_reference_ccc, make_component, make_rows, select_rows
from hypothesis import given
from hypothesis import strategies as st

from affectnet import AffectData, AffectModel, Predictor
from affectnet.cli import main
from affectnet.data.scaling import compute_layer_weights
from affectnet.features import Columns
from affectnet.features.outliers import compute_inlier_statistics, find_outliers, shrink_outliers


def inject_outliers(rows, splits=("train", "dev", "test"), value=600.0):
    """Return ``rows`` with ``value`` in the informative column a, in the first row of each of ``splits``."""
    corrupted = rows.copy()
    corrupted.loc[[(rows["split"] == split).idxmax() for split in splits], "a"] = value
    return corrupted


def get_test_predictions(predictions, target):
    return select_rows(predictions, target=target, split="test", fold="all").set_index("id")


def compute_test_ccc(predictions):
    ratings = get_test_predictions(predictions, "valence")
    return compute_reference_ccc(ratings["truth"].to_numpy(float), ratings["prediction"].to_numpy(float))


def assert_close_to_control(predictions, control, rows):
    ratings = get_test_predictions(predictions, "valence")["prediction"].astype(float)
    assert ratings.between(rows["valence"].min(), rows["valence"].max()).all()
    assert compute_test_ccc(control) > 0.85
    assert compute_test_ccc(predictions) == pytest.approx(compute_test_ccc(control), abs=0.03)
    labels, control_labels = (get_test_predictions(table, "emotion")["prediction"] for table in (predictions, control))
    assert (labels == control_labels).mean() > 0.9


@pytest.fixture
def table_project(project):
    project.rows = assign_split(make_rows(330))
    project.data |= {"targets": ["valence", "emotion"], "features": {"ab": make_component("Columns", names=["a", "b"])}}
    return project


@given(st.floats(15, 1e30), st.sampled_from([-1, 1]), st.integers(1, 5), st.integers(60, 2000))
def test_inlier_statistics_exclude_outliers(magnitude, sign, outlier_count, row_count):
    values = np.random.default_rng(row_count).normal(size=(row_count, 2)).astype(np.float32)
    values[-3:, 0] = np.nan
    expected = values.astype(float)
    values[:outlier_count, 0], expected[:outlier_count, 0] = sign * magnitude, np.nan
    statistics = compute_inlier_statistics(torch.from_numpy(values))
    np.testing.assert_allclose(statistics.mean, np.nanmean(expected, axis=0), atol=1e-6)
    np.testing.assert_allclose(statistics.deviation, np.nanstd(expected, axis=0), rtol=1e-5)
    shrunk = shrink_outliers(torch.from_numpy(values), statistics.mean, statistics.limit).numpy()
    np.testing.assert_array_equal(shrunk[outlier_count:], values[outlier_count:])
    assert np.abs(shrunk[:outlier_count]).max() < 3


@pytest.mark.parametrize(
    "column",
    [
        np.arange(500) % 2,
        np.arange(500) == 7,
        np.arange(500) % 100 == 0,
        np.pad([1, 1, 1, 2, 5], (0, 495)),
        (np.arange(500) % 25 == 0) + np.linspace(0, 0.01, 500),
        np.exp(2 * torch.special.ndtri(torch.linspace(0.001, 0.999, 500)).numpy()),
    ],
    ids=["binary", "single nonzero", "sparse binary", "sparse counts", "rare class probability", "log-normal"],
)
def test_sparse_binary_and_heavy_tailed_columns_are_unchanged(column):
    values = torch.tensor(column, dtype=torch.float32)[:, None]
    statistics = compute_inlier_statistics(values)
    assert statistics.deviation.item() == pytest.approx(column.std(), rel=1e-5)
    assert torch.equal(shrink_outliers(values, statistics.mean, statistics.limit), values)
    values[1] = 1e6
    assert find_outliers(values)[:, 0].nonzero().tolist() == [[1]]


@pytest.mark.slow
def test_explain_coefficients_and_predictions_are_robust_to_outliers(table_project):
    clean_rows = table_project.rows
    for name, rows in {"control": clean_rows, "outlier": inject_outliers(clean_rows)}.items():
        table_project.rows = rows
        main(table_project.write_arguments("explain", "--out", name, "--report", "false"))
    predictions = (pd.read_parquet(f"{name}/linear/predictions.parquet") for name in ("outlier", "control"))
    assert_close_to_control(*predictions, clean_rows)
    inliers = select_rows(clean_rows, split="train")[1:].assign(intercept=1)
    expected = np.linalg.lstsq(inliers[["intercept", "a", "b"]], inliers["valence"])[0]
    coefficients = select_rows(pd.read_csv("outlier/linear/coefficients.csv"), target="valence")
    np.testing.assert_allclose(coefficients["per_unit"], expected, atol=0.15)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "center"),
    [
        ({"class_path": "LinearProbe"}, None),
        ({"class_path": "LinearProbe"}, "speaker"),
        ({"fusion": "concatenate", "learning_rate": 0.05}, None),
    ],
    ids=["probe", "centred probe", "concatenating network"],
)
def test_fit_and_predict_are_robust_to_outliers(table_project, model, center):
    table_project.config["model"], table_project.data["center"] = model, center
    clean_rows = table_project.rows
    control = table_project.fit("control")
    table_project.rows = inject_outliers(clean_rows)
    run = table_project.fit("outlier")
    assert_close_to_control(run.predictions, control.predictions, clean_rows)

    new_rows = select_rows(table_project.rows, split="test")
    predicted = Predictor(run.checkpoint).predict(new_rows)["valence"]
    expected = get_test_predictions(run.predictions, "valence").loc[new_rows["id"], "prediction"].astype(float)
    np.testing.assert_allclose(predicted, expected, atol=1e-3)
    assert predicted[0] == pytest.approx(clean_rows["valence"].mean(), abs=3)


def test_outlier_limits_depend_only_on_training_rows():
    def get_limits(rows):
        data = AffectData(rows, ["valence"], {"ab": Columns(["a", "b"])}, seeds=1)
        return data.extract_features().get_training_statistics("valence").outlier_limit[0]

    rows = assign_split(make_rows())
    is_training = rows["split"] == "train"
    limits = get_limits(rows.assign(a=rows["a"].where(is_training, 50 * rows["a"])))
    np.testing.assert_allclose(limits, 5 * rows.loc[is_training, ["a", "b"]].std(ddof=0), rtol=1e-5)


def test_corpus_centering_removes_shift_beyond_outlier_limits():
    rows = assign_split(make_rows())
    is_test = (rows["split"] == "test").to_numpy()
    rows = inject_outliers(rows.assign(a=rows["a"] + 20 * is_test), ["test"], 1e9)
    data = AffectData(rows, ["valence"], {"ab": Columns(["a", "b"])}, center="corpus")
    inliers = rows.loc[is_test, "a"][1:]
    expected = inliers - (inliers - rows.loc[~is_test, "a"].mean()).sum() / (len(inliers) + 4)
    np.testing.assert_allclose(read_feature(data, "ab")[is_test, 0][1:], expected, atol=1e-4)


def test_context_does_not_propagate_outlier_to_later_turns():
    rows = make_dialogues()
    contexts = [
        read_feature(make_dialogue_data(rows.assign(a=rows["a"].mask(rows.index == 1, value))))
        for value in (1e6, rows["a"].drop(1).mean())
    ]
    np.testing.assert_allclose(*contexts, atol=1e-3)


def test_predict_applies_stored_context_limits(project):
    project.rows = make_dialogues()
    project.data["features"] = {
        "before": make_component("Context", of="ab"),
        "ab": make_component("Columns", names=["a", "b"]),
    }
    project.config["model"] = {"class_path": "LinearProbe"}
    predictor, dialogue = Predictor(project.fit().checkpoint), project.rows[:8]
    predictions = [
        predictor.predict(dialogue.assign(a=dialogue["a"].mask(dialogue.index == 1, value)))["valence"][2:]
        for value in (3000, project.rows["a"].mean())
    ]
    np.testing.assert_allclose(*predictions, atol=0.05)


def test_layer_weights_ignore_outlier_in_informative_layer():
    values = torch.randn(200, 2, generator=torch.Generator().manual_seed(0))
    targets = values[:, :1].clone()
    values[[0, 150], 0] = 600
    moments = torch.stack(compute_inlier_statistics(values[:150]))[..., None]
    weights = compute_layer_weights(values.__getitem__, targets, np.arange(150), np.arange(150, 200), moments)
    assert weights[0] > 0.99


def test_format_5_checkpoint_loads_without_outlier_limits(table_project):
    table_project.config["model"]["fusion"] = "concatenate"
    checkpoint = torch.load(table_project.fit("run", "--trainer.max_epochs", 1).checkpoint)
    checkpoint["state_dict"] = {
        name: value for name, value in checkpoint["state_dict"].items() if not name.endswith("scaler.limit")
    }
    checkpoint["affectnet"]["format"] = 5
    torch.save(checkpoint, "old.ckpt")
    scaler = AffectModel.load_from_checkpoint("old.ckpt", "cpu").networks[0].scaler
    training = select_rows(table_project.rows, split="train")[["a", "b"]]
    expected = (600 - training.mean()) / training.std(ddof=0)
    np.testing.assert_allclose(scaler(torch.full((1, 1, 2), 600.0))[0, 0], expected, rtol=1e-4)


@pytest.mark.parametrize(("row_count", "code_count"), [(200, 8), (3000, 120)])
def test_repeated_error_code_is_outlier(row_count, code_count):
    values = np.random.default_rng(0).normal(-10, 3, (row_count, 1))
    values[:code_count] = -201
    assert np.flatnonzero(find_outliers(torch.from_numpy(values))).tolist() == list(range(code_count))


@pytest.mark.parametrize(("high_count", "expected"), [(1, [0]), (3, [])])
def test_rare_class_posteriors_are_not_outliers(high_count, expected):
    values = np.abs(np.random.default_rng(0).normal(0, 0.03, (150, 1)))
    values[:high_count] += 0.9
    assert np.flatnonzero(find_outliers(torch.from_numpy(values))).tolist() == expected
