"""The default model's preprocessing and defaults, against SciPy and scikit-learn."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assign_split, make_component, make_rows
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import LambdaCallback
from python_api import create_data, fit_with_trainer
from scipy import stats
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from affectnet import AffectData, AffectModel, InputError, Predictor
from affectnet.data.scaling import compute_layer_weights, compute_normal_scores
from affectnet.data.validation import AUTO_BATCH_SIZES
from affectnet.features import Columns
from affectnet.models.stacked import input_cache
from affectnet.models.stacked.layers import ALL_MEMBERS, NormalScores


@given(st.integers(0, 1000), st.sampled_from([2, 20, 3000]), st.sampled_from([0, 3]))
def test_normal_scores_match_scipy_at_knots_and_interpolate_linearly(seed, row_count, decimals):
    rng = np.random.default_rng(seed)
    training_values = rng.lognormal(size=row_count).round(decimals).astype(np.float32)
    new_values = rng.normal(0, 9, 50).astype(np.float32)
    knots, scores = compute_normal_scores(torch.tensor(training_values)[None])
    layer = NormalScores(1, 1)
    layer.set_knots(ALL_MEMBERS, knots[None], scores[None])

    exact_scores = stats.norm.ppf((stats.rankdata(training_values) - 0.5) / row_count)
    exact_scores = (exact_scores - exact_scores.mean()) / (exact_scores.std() or 1)
    score_by_value = dict(zip(training_values, exact_scores, strict=True))
    unique_knots = np.unique(knots.numpy())
    inputs = np.concatenate([new_values, unique_knots])
    expected = np.interp(inputs, unique_knots, [score_by_value[knot] for knot in unique_knots])
    np.testing.assert_allclose(layer(torch.tensor(inputs)[None, :, None]).flatten(), expected, atol=1e-3)


@pytest.mark.slow
def test_noise_feature_gets_low_modality_weight_and_barely_lowers_ccc(project):
    project.rows = assign_split(make_rows(900))
    project.config["model"] = {}
    del project.config["trainer"]["max_epochs"]
    project.data["batch_size"] = "auto"
    baseline_ccc = project.fit("baseline").get_score("ccc")

    noise = np.random.default_rng(1).normal(size=(900, 1000))
    pd.DataFrame(noise, project.rows["id"]).add_prefix("x").to_parquet("noise.parquet")
    noise_feature = make_component("FeatureTable", path="noise.parquet")
    project.data["features"] = {"ab": project.data["features"]["ab"], "noise": noise_feature}
    run = project.fit("noisy")
    assert pd.read_csv(run.directory / "weights.csv").set_index("feature")["weight"]["noise"] < 0.15
    assert run.get_score("ccc") > baseline_ccc - 0.02 > 0.85


def test_feature_outlier_leaves_predictions_in_range(project):
    project.rows = assign_split(project.rows)
    project.rows.loc[0, "a"] = 1e9
    assert project.fit().predictions["prediction"].between(0, 100).all()


@pytest.mark.slow
def test_predictions_are_clipped_to_training_range(project):
    project.rows = assign_split(project.rows).assign(valence=lambda rows: (3 + 3 * rows["a"]).clip(1.1, 4.9))
    project.config["trainer"]["max_epochs"] = 15
    project.config["model"] = {"weight_averaging": 1}
    clipped, unclipped = project.fit(), project.fit("unclipped", "--model.clip_ratings", "false")
    assert clipped.predictions["prediction"].between(1.1, 4.9).all()
    assert Predictor(clipped.checkpoint).predict("manifest.csv")["valence"].between(1.1, 4.9).all()
    assert not unclipped.predictions["prediction"].between(1.1, 4.9).all()
    assert clipped.get_score("rmse") < unclipped.get_score("rmse")


@pytest.mark.parametrize(
    ("rows", "seed_count", "batch_size"),
    [
        (assign_split(make_rows(2500)), 5, 64),
        (assign_split(make_rows(), dev=False), 1, 32),
        (make_rows(4000), 5, 128),
    ],
)
def test_auto_seed_count_and_batch_size_follow_splits_and_corpus_size(rows, seed_count, batch_size):
    rows.to_csv("manifest.csv", index=False)
    corpus = AffectData("manifest.csv", ["valence"], {"a": Columns(["a"])}).validate_corpus()
    assert (corpus.seed_count, corpus.batch_size) == (seed_count, batch_size)


@pytest.mark.slow
def test_resumed_fit_retains_auto_batch_size(project, monkeypatch):
    project.data["batch_size"] = "auto"
    checkpoint = project.fit().checkpoint
    monkeypatch.setitem(AUTO_BATCH_SIZES, 64, 0)
    assert project.fit("run", "--ckpt_path", checkpoint, "--trainer.max_epochs", 5).provenance["batch_size"] == 32


def test_layer_weights_match_sklearn_ridge_on_validation_rows():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(90, 3, 5)).astype(np.float32)
    targets = features[:, 0, 0] + 1.2 * features[:, 1, 0] + rng.normal(size=90).astype(np.float32)
    train, val = np.arange(60), np.arange(60, 90)
    outlier_limits = np.full((3, 5), np.inf, np.float32)
    statistics = torch.tensor(np.stack([features[train].mean(0), features[train].std(0), outlier_limits]))
    weights = compute_layer_weights(
        lambda rows: torch.tensor(features[rows]), torch.tensor(targets)[:, None], train, val, statistics
    )

    correlations = []
    for layer in range(3):
        ridge = make_pipeline(StandardScaler(), Ridge(60)).fit(features[train, layer], targets[train])
        correlations.append(stats.pearsonr(ridge.predict(features[val, layer]), targets[val])[0])
    expected = np.clip(correlations, 0, None) ** 16
    np.testing.assert_allclose(weights, expected / expected.sum(), atol=1e-4)


@pytest.mark.parametrize("within_speakers", [False, True])
def test_input_cache_does_not_change_weights(project, tiny, monkeypatch, within_speakers):
    data = create_data(project, tiny, "emotion").copy(within_speakers=within_speakers, seeds=2)
    states, is_cached = [], []
    recorder = LambdaCallback(on_train_end=lambda _, module: is_cached.append(not module.needs_features(0)))
    for max_bytes in (input_cache.MAX_CACHE_BYTES, 0):
        monkeypatch.setattr(input_cache, "MAX_CACHE_BYTES", max_bytes)
        model = AffectModel(projection_width=8)
        fit_with_trainer(model, data, 2, recorder)
        states.append(model.state_dict())
    assert is_cached == [True, False]
    torch.testing.assert_close(*states, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("key", "value"),
    [("dropout", 1.0), ("learning_rate", -0.1), ("weight_averaging", 0.5), ("patience", 0), ("hidden", [8, 0])],
)
def test_out_of_range_hyperparameter_raises(key, value):
    with pytest.raises(InputError) as error:
        AffectModel(**{key: value})
    assert f"model.{key}" in str(error.value)
    assert str(value) in str(error.value)
