"""``sweep`` compared with separate fits, and learning curves over ``data.train_fraction``."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import torch
from custom_components import pop_training_records
from helpers import RunOutput, assign_split, compute_reference_metric, make_component, make_rows, select_rows
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

import affectnet
from affectnet import AffectData, AffectModel, LinearProbe
from affectnet.cli import main
from affectnet.features import Columns


def make_data(rows, **settings):
    return AffectData(rows, ["valence"], {"a": Columns(["a"])}, **settings)


@pytest.mark.slow
def test_settings_share_a_group_and_match_separate_fits(project):
    project.rows = assign_split(project.rows)
    project.data["features"] = {"abc": make_component("Columns", names=["a", "b", "c"])}
    project.config["study"]["vary"] = {
        "model.dropout": [0.0, 0.4],
        "model.learning_rate": [0.003, 0.02],
        "model.weight_decay": [0.0, 2.0],
        "model.projection_width": [8, 4],
    }
    options = ["--trainer.callbacks", "custom_components.TrainingRecorder", "--trainer.devices", 1, "--report", "true"]
    run = project.run("sweep", "sweep", *options)
    assert [member_count for _, member_count, _ in pop_training_records()] == [8, 8]
    assert "Effect of model.learning_rate" in (run.directory / "report.html").read_text()
    for setting in run.results["setting"].unique()[[0, 7, 10]]:
        fit = project.fit("separate", "--overwrite", *(f"--{assignment}" for assignment in setting.split(", ")))
        sweep_predictions = select_rows(run.predictions, setting=setting).drop(columns="setting")
        assert_frame_equal(sweep_predictions, fit.predictions, atol=1e-2)

    main(["fit", "--config", "sweep/best/valence.yaml", "--trust", "--out", "best", "--report", "false"])
    result = select_rows(run.read_statistics("result"), metric="ccc").iloc[0]
    val_scores = select_rows(run.results, split="val", fold="1", metric="ccc").set_index("setting")["value"]
    assert result["setting"] == val_scores.idxmax()
    assert RunOutput("best").get_score("ccc") == pytest.approx(result["value"], abs=1e-3)

    effects = select_rows(run.read_statistics("effects"), key="model.learning_rate")
    test_scores = select_rows(run.results, split="test", fold="all", metric="ccc")
    mean_scores = test_scores.groupby(test_scores["setting"].str.contains("rate=0.02"))["value"].mean()
    np.testing.assert_allclose(effects["value"], mean_scores, atol=1e-6)
    np.testing.assert_allclose(effects["change"].iloc[1], mean_scores.diff().iloc[1], atol=1e-6)


def test_each_fold_selects_a_setting_on_its_validation_rows(project):
    project.config["study"]["vary"] = {"data.features.c.names": [["c"], ["arousal"]], "model.penalties": [[0.01], [30]]}
    run = project.run("sweep", "sweep", "--model", "LinearProbe")
    val_scores = select_rows(run.results, split="val", metric="ccc").query("fold != 'all'")
    selected = val_scores.loc[val_scores.groupby("fold")["value"].idxmax(), ["fold", "setting"]]
    assert selected["setting"].nunique() > 1
    predictions = select_rows(run.predictions, split="test").merge(selected)
    expected = compute_reference_metric("ccc", predictions["truth"], predictions["prediction"])
    assert select_rows(run.read_statistics("result"), metric="ccc")["value"].item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
def test_random_search_is_determined_by_the_seed():
    data = make_data(assign_split(make_rows()), seeds=1)
    study = {"vary": {"model": {"penalties": np.arange(1.0, 99)[:, None], "clip_ratings": [True, False]}}, "samples": 3}
    runs = [affectnet.sweep(data, LinearProbe(), study=study, seed=seed, report=False) for seed in (0, 0, 1)]
    first, same_seed, other_seed = (set(run.results["setting"]) for run in runs)
    assert len(first) == 3
    assert first == same_seed != other_seed


@pytest.mark.slow
def test_learning_curve_rises_with_the_number_of_speakers():
    noise = pd.DataFrame(np.random.default_rng(1).normal(size=(800, 60))).add_prefix("n")
    rows = make_rows(800, speaker_count=40).join(noise)
    data = AffectData(rows, ["valence"], {"x": Columns(["a", *noise])}, seeds=1)
    run = affectnet.sweep(data, LinearProbe(), study={"vary": {"data.train_fraction": [1.0, 0.05, 0.15]}})
    curve = run.statistics["effects"]
    assert curve["choice"].tolist() == ["0.05", "0.15", "1.0"]
    assert curve["training_rows"].tolist() == pytest.approx(20 * curve["training_speakers"])
    assert (curve["change_low"][1:] > 0).all()
    assert ((curve["low"] < curve["value"]) & (curve["value"] < curve["high"])).all()
    assert "more data would probably help" in (run.path / "report.html").read_text()


def test_train_fraction_does_not_change_the_steps_per_epoch():
    reduced, full = (make_data(make_rows(900), train_fraction=fraction).validate_corpus() for fraction in (0.3, 1.0))
    assert reduced.get_batch_size_and_steps("valence") == full.get_batch_size_and_steps("valence")


def test_subclass_with_custom_optimizer_receives_each_learning_rate():
    class SgdModel(AffectModel):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=self.hparams.learning_rate)

    data = make_data(assign_split(make_rows()), seeds=1)
    study = {"vary": {"model.learning_rate": [0.001, 0.3]}}
    run = affectnet.sweep(data, SgdModel(), study=study, trainer={"max_epochs": 8}, report=False)
    assert run.statistics["effects"]["change"].iloc[1] > 0.03


@pytest.mark.slow
@settings(max_examples=8)
@given(st.integers(5, 40), st.lists(st.floats(0.01, 1), min_size=2, max_size=2))
def test_train_fractions_select_nested_sets_of_whole_speakers(speaker_count, fractions):
    rows = make_rows(speaker_count=speaker_count)
    fractions = [*sorted(fractions), 1.0]
    folds_by_fraction = [
        make_data(rows, train_fraction=fraction).validate_corpus().splits.folds for fraction in fractions
    ]
    for folds in zip(*folds_by_fraction, strict=True):
        speaker_sets = [set(rows["speaker"][fold.get_row_indices("train", 1)]) for fold in folds]
        assert all(smaller <= larger for smaller, larger in pairwise(speaker_sets))
        for fraction, fold, speakers in zip(fractions, folds, speaker_sets, strict=True):
            assert fold.get_row_indices("train", 1).tolist() == rows.index[rows["speaker"].isin(speakers)].tolist()
            assert abs(len(speakers) - max(1, fraction * len(speaker_sets[-1]))) <= 0.5
            for split in ("val", "test"):
                assert np.array_equal(fold.get_row_indices(split, 1), folds[-1].get_row_indices(split, 1))


@pytest.mark.parametrize(
    ("vary", "expected_in_error"),
    [
        ({}, []),
        ({"model.dropuot": [0.1]}, ["model.dropuot", "'model.dropout'"]),
        ({"model.dropout": 0.1}, ["model.dropout", "got 0.1"]),
        ({"model.dropout": [0.1, 1.5]}, ["model.dropout=1.5"]),
        ({"model.dropout": [0.1, 0.1]}, ["model.dropout", "0.1"]),
        ({"data.folds": [2, 3]}, ["data.folds"]),
        ({"data.where": [{"speaker": ["01", "02", "03", "04"]}]}, ["data.where=", "rows"]),
        ({"data.features.d.names": [["a"]]}, ["data.features.d.names", "'d'"]),
        ({"trainer.max_epochs": ["a", 1]}, ["trainer.max_epochs", "'a'"]),
        ({"data.train_fraction": [0]}, ["data.train_fraction=0"]),
        (
            {"model.patience": list(range(1, 40)), "model.projection_width": list(range(1, 40))},
            ["1521", "1000", "study.samples"],
        ),
    ],
)
def test_invalid_search_space_is_rejected_before_any_output(project, capsys, vary, expected_in_error):
    project.config["study"]["vary"] = vary
    error = project.get_error(capsys, "--out", "sweep", command="sweep")
    for expected in ("study.vary", *expected_in_error):
        assert expected in error
    assert not (project.directory / "sweep").exists()
