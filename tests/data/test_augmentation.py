"""Waveform augmentation, offline copies, and ``test --degrade``."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from custom_components import Loudness, pop_extracted_lengths
from helpers import (
    RAW_AUDIO,
    RunOutput,
    assign_split,
    compute_reference_metric,
    make_component,
    run_train_script,
    select_rows,
)
from hypothesis import given
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal
from scipy import signal
from sklearn.linear_model import Ridge

import affectnet
from affectnet import AffectData, Augmentation, InputError, LinearProbe
from affectnet.data import sources
from affectnet.data.augmentation import DEGRADATIONS, add_noise
from affectnet.features import Columns

SAMPLE_RATE = 16_000


@pytest.fixture
def project(project):
    """A project with an audio feature, a table feature and two augmented copies."""
    project.add_audio()
    features = {"loud": make_component("custom_components.Loudness"), "a": make_component("Columns", names=["a"])}
    project.data |= {"features": features, "augment": {"copies": 2}} | RAW_AUDIO
    return project


def compute_spectrum_db(waveform):
    frequencies, power = signal.welch(waveform, SAMPLE_RATE, nperseg=1024)
    return frequencies, 10 * np.log10(power)


@pytest.mark.parametrize("slope", [0, 1, 2])
def test_noise_has_requested_snr_and_slope(slope):
    clean = np.sin(np.arange(10 * SAMPLE_RATE, dtype=np.float32))
    noise = add_noise(clean, 10, slope, np.random.default_rng(0)) - clean
    assert 20 * np.log10(clean.std() / noise.std()) == pytest.approx(10, abs=0.1)
    frequencies, levels = compute_spectrum_db(noise)
    assert np.polyfit(np.log10(frequencies[10:-5]), levels[10:-5], 1)[0] == pytest.approx(-10 * slope, abs=0.3)


def test_reverb_has_requested_rt60_and_level():
    reverb = Augmentation(reverb=(0.6, 0.6), reverb_level=(-3, -3), probability=1)
    response = reverb.apply(signal.unit_impulse(SAMPLE_RATE, dtype=np.float32), np.random.default_rng(0))
    assert 10 * np.log10((response[1:] ** 2).sum() / response[0] ** 2) == pytest.approx(-3, abs=0.01)
    decay_db = 10 * np.log10(np.cumsum(response[::-1] ** 2)[::-1][800:5000])  # Schroeder's backward integration.
    assert -60 / np.polyfit(np.arange(len(decay_db)) / SAMPLE_RATE, decay_db, 1)[0] == pytest.approx(0.6, rel=0.05)


@given(st.integers(0, 1000))
def test_telephone_filter_passes_only_its_band(seed):
    rng = np.random.default_rng(seed)
    white_noise = rng.standard_normal(2 * SAMPLE_RATE).astype(np.float32)
    frequencies, gains = compute_spectrum_db(Augmentation(telephone=True, probability=1).apply(white_noise, rng))
    gains -= compute_spectrum_db(white_noise)[1]
    assert abs(gains[(frequencies > 600) & (frequencies < 2200)]).max() < 0.5
    assert gains[((frequencies > 20) & (frequencies < 130)) | (frequencies > 6500)].max() < -20


@given(st.integers(0, 1000), st.integers(1, 3000))
def test_copy_differs_from_original_and_has_predicted_length(seed, sample_count):
    augmentation = Augmentation(
        copies=1, speed=(0.5, 2), noise=(0, 20), noise_slope=(0, 2), reverb=(0.1, 1), telephone=True
    )
    original = np.random.default_rng(0).normal(0, 0.1, sample_count).astype(np.float32)
    augmented = augmentation.apply(original, np.random.default_rng(seed))
    assert augmented.size == augmentation.get_output_length(sample_count, np.random.default_rng(seed))
    assert augmented.dtype == np.float32
    assert np.isfinite(augmented).all()
    assert sample_count < 400 or not np.array_equal(augmented, original)


@pytest.mark.slow
def test_copies_are_cached_for_training_rows_only_and_never_scored(project):
    project.rows = assign_split(project.rows)
    is_train = project.rows["split"] == "train"
    run = project.fit()
    extraction_counts = pd.Series(pop_extracted_lengths()).value_counts().sort_index()  # Each clip has a unique length.
    assert extraction_counts.tolist() == np.where(is_train, 3, 1).tolist()
    assert len(select_rows(run.predictions, fold="all")) == (~is_train).sum()
    project.run("ablate", "study", "--seed_everything", 1)
    project.run("test", "tested", "--ckpt_path", run.checkpoint)
    assert not pop_extracted_lengths()
    project.fit("three_copies", "--data.augment.copies", 3)
    assert len(pop_extracted_lengths()) == is_train.sum()


def test_copy_inherits_fold_target_and_table_features_of_its_original(project):
    features = {"loud": Loudness(), "a": Columns(["a"])}
    store = AffectData(project.rows, ["valence"], features, augment={"copies": 2}, **RAW_AUDIO).extract_features()
    clip_lengths, versions = 3200 + 16 * np.arange(121), set()
    for (batch,) in store.create_loader("train", get_epoch=lambda: 0):
        members = zip(batch.features, batch.targets, store.get_row_indices("valence", "train"), strict=True)
        for inputs, targets, train_rows in members:
            # Loudness returns the clip's length in column 2, which identifies the row.
            rows = np.abs(inputs[:, 2, None].numpy() - clip_lengths).argmin(1).tolist()
            assert set(rows) <= set(train_rows)
            np.testing.assert_allclose(np.c_[inputs[:, 3], targets], project.rows[["a", "valence"]].iloc[rows], 1e-6)
            versions |= set(zip(rows, inputs[:, 1].tolist(), strict=True))
    assert 2.5 * 121 < len(versions) <= 3 * 121


@pytest.mark.slow
def test_copies_give_equal_results_under_ddp_resuming_and_streaming(project, monkeypatch):
    project.config["trainer"]["accelerator"] = "cpu"
    run_train_script(*project.write_arguments("fit", "--out", "ddp", "--trainer.devices", 2, "--report", "true"))
    assert "2 augmented copies" in Path("ddp/report.html").read_text()
    expected = project.fit("single").results
    assert_frame_equal(RunOutput("ddp").results, expected, atol=1e-4)
    checkpoint = project.fit("resumed", "--trainer.max_epochs", 2).checkpoint
    assert_frame_equal(project.fit("resumed", "--ckpt_path", checkpoint).results, expected)
    monkeypatch.setattr(sources, "MAX_IN_MEMORY_BYTES", 0)
    assert_frame_equal(project.fit("streamed").results, expected)


@pytest.mark.slow
def test_degrade_scores_test_rows_under_each_condition(project, capsys):
    project.data |= {"targets": ["arousal", "emotion"], "augment": {}}
    project.config["trainer"]["max_epochs"], project.report = 15, "true"
    run = project.fit()
    capsys.readouterr()
    test_run = project.run("test", "tested", "--ckpt_path", run.checkpoint, "--degrade")
    output, report = " ".join(capsys.readouterr().out.split()), Path("tested/report.html").read_text()
    assert all(condition in output and condition in report for condition in DEGRADATIONS)
    assert_frame_equal(test_run.results, select_rows(run.results, split="test"))
    table, predictions = test_run.read_statistics("degradation"), pd.read_parquet("tested/degraded_predictions.parquet")
    assert table["condition"].nunique() == 4
    for row in table.query("condition != 'as recorded'").itertuples():
        selected = select_rows(predictions, condition=row.condition, target=row.target, fold="all")
        assert len(selected) == 121
        expected = compute_reference_metric(row.metric, selected["truth"], selected["prediction"])
        assert row.value == pytest.approx(expected, abs=1e-6)
        assert row.change == pytest.approx(row.value - run.get_score(row.metric, target=row.target), abs=1e-6)
    # Arousal determines the pitch of the tones, and noise corrupts the feature that measures it.
    assert select_rows(table, metric="ccc", condition="pink noise at 10 dB")["change_high"].item() < 0


@pytest.mark.slow
def test_invalid_augmentation_settings_are_rejected(project, capsys):
    message = project.get_error(capsys, "--data.on_the_fly", "true")
    assert "copies=2" in message and "on_the_fly=True" in message
    message = project.get_error(capsys, "--data.augment.copies", 500)
    assert all(term in message for term in ("data.augment.copies", "20", "500"))
    del project.data["features"]["loud"]
    assert "data.augment" in project.get_error(capsys)
    project.data["augment"] = {}
    checkpoint = project.fit().checkpoint
    assert "--degrade" in project.get_error(capsys, "--ckpt_path", checkpoint, "--degrade", command="test")


def test_default_transform_can_be_disabled():
    augmentation = Augmentation(copies=1, telephone=False)
    assert augmentation.noise and not augmentation.telephone


def test_gain_only_copies_are_rejected_with_loudness_normalization(project, capsys):
    project.data |= {"augment": {"copies": 1, "gain": [-6, 6]}, "normalize_level": True}
    message = project.get_error(capsys)
    assert "data.normalize_level" in message and "data.augment.gain" in message


@pytest.mark.slow
@pytest.mark.parametrize("consistency", [0.0, 3.0])
def test_probe_consistency_matches_ridge_on_copy_differences(project, consistency):
    rows = assign_split(project.rows)
    features = {"loud": Loudness()}
    augment = Augmentation(copies=2, gain=(-12, 12))
    data = AffectData(rows, ["valence"], features, seeds=1, augment=augment, **RAW_AUDIO)
    probe = LinearProbe([2.0], spread_ratings=False, clip_ratings=False, consistency=consistency)
    predictions = select_rows(affectnet.fit(data, probe, report=False).predictions, split="test", fold="all")

    data.setup("fit")
    store, train_indices = data.feature_store, np.flatnonzero(rows["split"] == "train")
    copy_indices = store.copy_indices[train_indices].ravel()
    values = store.source.read_rows(np.arange(copy_indices.max() + 1)).double().numpy()
    all_indices = np.concatenate([train_indices, copy_indices])
    values = (values - values[all_indices].mean(0)) / values[train_indices].std(0)
    ratings = rows["valence"].to_numpy()[np.concatenate([train_indices, train_indices.repeat(2)])]
    differences = consistency**0.5 * (values[copy_indices] - values[train_indices.repeat(2)])
    ridge = Ridge(2.0 * values.shape[1], fit_intercept=False).fit(
        np.vstack([values[all_indices], differences]), np.pad(ratings - ratings.mean(), (0, len(differences)))
    )
    expected = ridge.predict(values[np.flatnonzero(rows["split"] == "test")]) + ratings.mean()
    np.testing.assert_allclose(predictions["prediction"], expected, atol=1e-3)


def test_probe_consistency_needs_copies(project):
    data = AffectData(project.rows, ["valence"], {"a": Columns(["a"])})
    with pytest.raises(InputError, match=r"consistency=1\.0 .* data\.augment\.copies"):
        affectnet.fit(data, LinearProbe(consistency=1), report=False)
    with pytest.raises(InputError, match="at least 0, got -1"):
        LinearProbe(consistency=-1)
