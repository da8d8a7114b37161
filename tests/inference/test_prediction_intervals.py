"""The 90% prediction intervals of ratings."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assign_split, make_rows, select_rows
from hypothesis import given, strategies
from matplotlib.figure import Figure
from scipy import stats

import affectnet
from affectnet import AffectData, AffectModel, LinearProbe, Predictor
from affectnet.cli import main
from affectnet.data.targets import make_target
from affectnet.features import Columns, Context, TextEncoder
from affectnet.inference.timeline import Timeline
from affectnet.inference.timeline_plot import save_plot
from affectnet.models.intervals import compute_cluster_correction, compute_conformal_half_width

INTERVAL_COLUMNS = ["valence_low", "valence_high"]


def make_rows_with_speaker_offsets(speaker_count, seed):
    rows = make_rows(5 * speaker_count, speaker_count, seed)
    offsets = np.random.default_rng(seed + 100).normal(size=(speaker_count, 3)) * [0.5, 0.5, 4]
    rows[["a", "b", "valence"]] += offsets[rows["speaker"].astype(int)]
    return rows


def fit_run(rows, model=None, features=None, **settings):
    data = AffectData(rows, ["valence"], features or {"x": Columns(["a", "b"])}, seeds=1, **settings)
    return affectnet.fit(data, model or LinearProbe(), report=False, trainer={"accelerator": "cpu", "max_epochs": 10})


def get_residuals(run, split):
    rows = select_rows(run.predictions, split=split, fold="all").set_index("id")
    return rows["truth"].astype(float) - rows["prediction"].astype(float)


def get_half_width(run, rows):
    table = run.predictor.predict(rows)
    return (table["valence_high"] - table["valence"]).max()


@given(strategies.integers(9, 200))
def test_conformal_half_width_is_smallest_with_90_percent_coverage(row_count):
    residuals = np.random.default_rng(row_count).normal(size=row_count)
    rank = int((np.abs(residuals) <= compute_conformal_half_width(residuals)).sum())
    assert 10 * (rank - 1) < 9 * (row_count + 1) <= 10 * rank


def test_cluster_correction_ranges_from_speaker_count_to_row_count():
    speakers = np.repeat(np.arange(4), 10)
    for residuals, degrees_of_freedom in ((speakers + 1.0, 4), (np.resize([1.0, -1.0], 40), 40), (np.zeros(40), 40)):
        expected = stats.t.ppf(0.95, degrees_of_freedom) / stats.norm.ppf(0.95)
        assert compute_cluster_correction(residuals, speakers) == pytest.approx(expected)


@pytest.mark.parametrize("model_class", [LinearProbe, AffectModel])
@pytest.mark.parametrize("has_test_set", [False, True])
def test_coverage_on_new_speakers_is_near_90_percent(model_class, has_test_set):
    rows, new_rows = make_rows_with_speaker_offsets(100, seed=0), make_rows_with_speaker_offsets(400, seed=1)
    table = fit_run(assign_split(rows, dev=False) if has_test_set else rows, model_class()).predictor.predict(new_rows)
    assert 0.85 <= new_rows["valence"].between(table["valence_low"], table["valence_high"]).mean() <= 0.95
    assert table["valence"].between(table["valence_low"], table["valence_high"]).all()


def test_context_model_calibrates_on_out_of_fold_residuals():
    rows = make_rows().assign(dialogue=lambda rows: rows["speaker"], turn=np.arange(121) // 11)
    run = fit_run(rows, features={"x": Columns(["a", "b"]), "before": Context("x")})
    assert get_half_width(run, rows) == pytest.approx(np.sort(get_residuals(run, "test").abs())[109], rel=1e-5)


def test_fine_tuned_model_calibrates_on_out_of_fold_residuals(tiny):
    rows = make_rows(44).assign(valence=lambda rows: rows["a"] + rows["text"].str.count("good"))
    data = AffectData(rows, ["valence"], {"words": TextEncoder(tiny("bert"), trainable_layers=1)}, seeds=1, folds=2)
    model = AffectModel(tuning_epochs=1, tuning_rate=0.01, clip_ratings=False)
    run = affectnet.fit(data, model, report=False, trainer={"accelerator": "cpu", "max_epochs": 1})
    assert run.provenance["end_to_end"]["encoders"]["words"]["trainable_blocks"] == 1
    assert get_half_width(run, rows) == pytest.approx(np.sort(get_residuals(run, "test").abs())[40], rel=1e-5)


def test_export_keeps_interval_of_out_of_fold_residuals():
    rows = make_rows()
    run = fit_run(rows)
    half_width = np.sort(get_residuals(run, "test").abs())[109]  # ceil(0.9 * 122) = 110
    affectnet.export(run.path / "model.ckpt", "export")
    rows.to_csv("rows.csv", index=False)
    main(["predict", "--ckpt_path=export", "--input=rows.csv", "--out=out.csv"])
    table = pd.read_csv("out.csv")
    unclipped = table[["valence"]].to_numpy() + half_width * np.array([-1, 1])
    expected = unclipped.clip(rows["valence"].min(), rows["valence"].max())
    np.testing.assert_allclose(table[INTERVAL_COLUMNS], expected, atol=1e-4)
    assert table["valence_low"].min() == pytest.approx(rows["valence"].min())


@pytest.mark.slow
def test_fixed_test_set_does_not_affect_interval():
    rows = assign_split(make_rows(), dev=False)
    noisy_rows = rows.assign(valence=rows["valence"].mask(rows["split"] == "test", 100 - rows["valence"]))
    assert get_half_width(fit_run(rows), rows) == get_half_width(fit_run(noisy_rows), rows) > 0


def test_folds_that_share_speakers_calibrate_on_validation_speakers():
    rows = make_rows().assign(fold=np.arange(121) % 3)
    run = fit_run(rows)
    residuals = get_residuals(run, "val")
    speakers = pd.factorize(rows.set_index("id")["speaker"][residuals.index])[0]
    expected = compute_conformal_half_width(residuals) * compute_cluster_correction(residuals.to_numpy(), speakers)
    assert get_half_width(run, rows) == pytest.approx(expected, rel=1e-5)


def test_centered_model_omits_interval_for_speaker_with_few_clips():
    rows = make_rows()
    new_rows = rows[:15].assign(speaker=["many"] * 8 + ["few"] * 7)
    table = fit_run(rows, center="speaker").predictor.predict(new_rows)
    assert table["valence"].notna().all()
    assert table[INTERVAL_COLUMNS].notna().all(axis=1).tolist() == [True] * 8 + [False] * 7


def test_too_few_held_out_rows_give_no_interval():
    rows = make_rows(40).assign(split=["dev"] * 8 + ["train"] * 32)
    table = fit_run(rows).predictor.predict(rows)
    assert table["valence"].notna().all()
    assert table[INTERVAL_COLUMNS].isna().all(axis=None)


@pytest.mark.slow
def test_format_5_probe_has_no_interval_until_fit_is_resumed():
    rows = make_rows()
    run = fit_run(rows)
    expected, path = run.predictor.predict(rows), run.path / "model.ckpt"
    checkpoint = torch.load(path)
    checkpoint["affectnet"]["format"] = 5
    del checkpoint["affectnet"]["interval_half_widths"]
    torch.save(checkpoint, path)
    assert LinearProbe.load_from_checkpoint(path).half_widths == {}
    pd.testing.assert_frame_equal(
        Predictor(path).predict(rows), expected.assign(valence_low=np.nan, valence_high=np.nan)
    )
    main(["fit", f"--config={run.path / 'config.yaml'}", f"--ckpt_path={path}"])
    pd.testing.assert_frame_equal(Predictor(path).predict(rows), expected)


@pytest.mark.parametrize("has_interval", [True, False])
def test_timeline_band_shows_prediction_interval_not_sd(has_interval, monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    rows = pd.DataFrame({"valence": [2, 4.5], "valence_low": [1, 3.5], "valence_high": [3, 5], "valence_sd": 0.1})
    if not has_interval:
        rows[INTERVAL_COLUMNS] = np.nan
    times = np.array([[0.0, 2.0], [3.0, 4.0]])
    save_plot(Timeline("talk", 5, rows, times, [make_target("valence")], []), Path("talk.png"), "png")
    bands = [patch.get_bbox().extents.tolist() for patch in figures[0].axes[0].patches]
    assert bands == ([[0, 1, 2, 3], [3, 3.5, 4, 5]] if has_interval else [])
