"""``predict --center speaker`` with models that were trained without it."""

import logging
import shutil
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from conversations import assert_same_probabilities, format_rttm, write_conversation
from dialogue_rows import make_dialogues
from end_to_end_project import configure_end_to_end
from helpers import ROOT, assign_split, make_component, make_rows, make_tone
from hypothesis import given
from hypothesis import strategies as st
from stored_fine_tuned import copy_fine_tuned_runs

import affectnet
from affectnet import InputError, Predictor
from affectnet.cli import main
from affectnet.data.spec import CenteringStatistics
from affectnet.inference import centering, feature_batches
from affectnet.inference.feature_batches import FeatureBatch

COLUMNS = ["a", "b", "c"]
SCORE_PATTERN = "^valence$|_prob_"


def center_on_other_rows(values, speakers, train_mean):
    """Subtract from each row the offset of its speaker's other rows, shrunk by four rows at ``train_mean``."""
    centered = values.copy()
    for index in values.index:
        others = values[speakers == speakers[index]].drop(index) - train_mean
        centered.loc[index] -= others.sum() / (others.count() + 4)
    return centered


def make_new_rows():
    """Return rows of speakers with 1, 2, 9 and 18 utterances, each speaker with an offset."""
    rows = make_rows(30, seed=5)[["id", "text", *COLUMNS]].assign(speaker=np.repeat(list("wxyz"), [1, 2, 9, 18]))
    rows["a"] += rows["speaker"].map({"w": 0.5, "x": -1, "y": 1, "z": -0.7})
    rows.loc[5, "b"] = np.nan
    return rows.sample(frac=1, random_state=0, ignore_index=True)


def fit_on_fixed_split(project, *options):
    """Fit on columns with a mean of 10, and return the checkpoint and the mean of the training rows."""
    project.rows = assign_split(project.rows)
    project.rows["c"] += 10
    project.data["targets"] = ["valence", "emotion"]
    return project.fit("run", *options).checkpoint, project.rows.query("split == 'train'")[COLUMNS].mean()


def assert_same_scores(actual, expected):
    pd.testing.assert_frame_equal(actual.filter(regex=SCORE_PATTERN), expected.filter(regex=SCORE_PATTERN), atol=1e-4)


def center_matrix(values, groups, batch_count=1, robust_columns=()):
    """Apply ``center_batches`` with a training mean of 0, and return the rows in their original order."""
    batches = (
        FeatureBatch(torch.tensor(values[indices]).float(), {}, pd.DataFrame(index=indices))
        for indices in np.array_split(np.arange(len(values)), batch_count)
    )
    stage = centering.CenteringStage(CenteringStatistics("speaker", [0.0] * values.shape[1], robust_columns), {}, False)
    centered = np.empty_like(values)
    for batch in centering.center_batches(batches, groups, stage):
        centered[batch.segment_indices] = batch.features
    return centered


@pytest.mark.parametrize("model", ["AffectModel", "LinearProbe", pytest.param("EndToEndModel", marks=pytest.mark.slow)])
def test_predictions_equal_those_of_manually_centered_columns(project, model, capsys):
    if model != "AffectModel":
        project.config["model"] = make_component(model)
    checkpoint, train_mean = fit_on_fixed_split(project)
    rows = make_new_rows().eval("c = c + 10")
    rows.to_csv("new.csv", index=False)
    manual_rows = rows.assign(**center_on_other_rows(rows[COLUMNS], rows["speaker"], train_mean))
    expected = Predictor(checkpoint).predict(manual_rows)
    assert "centered_on" not in expected and expected["valence_low"].notna().all()

    affectnet.export(checkpoint, "export")
    main(["predict", "--ckpt_path=export", "--input=new.csv", "--center=speaker", "--out=new.parquet"])
    table = pd.read_parquet("new.parquet")
    assert_same_scores(table, expected)
    assert table.groupby("speaker")["centered_on"].max().tolist() == [1, 2, 9, 18]
    assert table[["valence_low", "valence_high"]].isna().all(axis=None)
    capsys.readouterr()
    assert_same_scores(Predictor(checkpoint).predict(rows, center="speaker"), expected)
    messages = capsys.readouterr().err
    assert "2 speakers have fewer than 8" in messages and "intervals are left empty" in messages


def test_rows_without_speaker_are_unchanged_or_rejected(project, capsys):
    predictor, rows = Predictor(project.fit().checkpoint), make_new_rows()
    is_unknown = rows["speaker"] == "y"
    table = predictor.predict(rows.assign(speaker=rows["speaker"].mask(is_unknown)), center="speaker")
    assert_same_scores(table[is_unknown], predictor.predict(rows)[is_unknown])
    assert (table["centered_on"][is_unknown] == 1).all() and "9 rows have no speaker" in capsys.readouterr().err

    anonymous_rows = rows.drop(columns="speaker").assign(id=rows["speaker"] + "_" + rows["id"])
    with pytest.raises(InputError, match=r"none of the 30 rows.*--speaker_pattern"):
        predictor.predict(anonymous_rows, center="speaker")
    expected = predictor.predict(rows, center="speaker")
    assert_same_scores(predictor.predict(anonymous_rows, center="speaker", speaker_pattern="^(.)_"), expected)
    with pytest.raises(InputError, match="center must be 'speaker' or None, got 'corpus'"):
        predictor.predict(rows, center="corpus")
    assert predictor.predict(rows[:2].assign(a="many"), center="speaker").columns.equals(expected.columns)


@pytest.mark.slow
def test_model_trained_on_centered_speakers_is_centered_once(project):
    predictor, rows = Predictor(project.fit("run", "--data.center=speaker").checkpoint), make_new_rows()
    pd.testing.assert_frame_equal(predictor.predict(rows, center="speaker"), predictor.predict(rows))


def test_model_trained_on_centered_corpora_is_then_centered_by_speaker(project):
    project.config["model"] = make_component("LinearProbe", clip_ratings=False)
    predictor, rows = Predictor(project.fit("run", "--data.center=corpus").checkpoint), make_new_rows().fillna(0)
    table, by_corpus = predictor.predict(rows, center="speaker"), predictor.predict(rows)
    # The model is linear, so centring its inputs centres its ratings.
    expected = center_on_other_rows(by_corpus[["valence"]], rows["speaker"], project.rows["valence"].mean())
    np.testing.assert_allclose(table["valence"], expected["valence"], atol=0.5)
    assert (table["valence"] - by_corpus["valence"]).abs().max() > 3
    assert table.groupby("speaker")["centered_on"].max().tolist() == [1, 2, 9, 18]


@pytest.mark.slow
def test_context_columns_are_centered_too(project):
    project.rows = make_dialogues()
    project.rows["valence"] = project.rows.groupby("dialogue")["a"].shift().fillna(0)
    project.data["features"]["before"] = make_component("Context", of="ab")
    project.config["model"] = make_component("LinearProbe", clip_ratings=False)
    predictor, rows = Predictor(project.fit().checkpoint), make_dialogues(1, 20).drop(columns="valence")
    shifted_rows = rows.assign(a=rows["a"] + 1)
    plain_shift, centered_shift = (
        (predictor.predict(shifted_rows, center=center)["valence"] - predictor.predict(rows, center=center)["valence"])
        for center in (None, "speaker")
    )
    assert plain_shift.mean() > 0.3 and abs(centered_shift.mean()) < 0.1 * plain_shift.mean()


@pytest.mark.slow
def test_recording_without_speakers_is_one_group(project, capsys):
    project.add_audio()
    project.data |= {"features": {"level": make_component("custom_components.Loudness")}, "trim_pauses": False}
    predictor = Predictor(project.fit().checkpoint, trust=True)
    soundfile.write("long.wav", make_tone(seconds=10), 16_000)
    table = predictor.predict("long.wav", window=1, center="speaker")
    assert table["centered_on"].tolist() == [10] * 10 and "normalised as one speaker" in capsys.readouterr().err


@pytest.mark.slow
def test_turns_with_too_little_speech_do_not_shift_other_rows(tiny_pretrained_directory):
    turns = [("ann", 0.5, 2.5), ("bob", 3, 5), ("ann", 5.5, 7.5), ("bob", 8, 10)]
    write_conversation("call", turns)
    Path("backchannels.rttm").write_text(format_rttm("call", [*turns, ("bob", 1, 1.3), ("ann", 3.5, 3.8)]))
    predictor = Predictor(tiny_pretrained_directory)
    table = predictor.predict("call.wav", speakers="backchannels.rttm", center="speaker")
    is_too_short = table["error"].str.contains("but the model needs")
    assert is_too_short.sum() == 2 and table["centered_on"][~is_too_short].tolist() == [2] * 4
    expected = predictor.predict("call.wav", speakers="call.rttm", center="speaker")
    assert_same_probabilities(table[~is_too_short], expected)


@given(st.integers(0, 1000), st.integers(1, 40), st.integers(1, 12))
def test_centering_is_independent_of_blocks_batches_and_storage(seed, row_count, group_count):
    random = np.random.default_rng(seed)
    values, groups = random.normal(2, size=(row_count, 3)), random.integers(group_count, size=row_count)
    values[random.random(values.shape) < 0.2] = np.nan
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(centering, "MAX_BLOCK_GROUPS", 3)
        patch.setattr(centering, "MAX_BATCH_ROWS", 5)
        patch.setattr(feature_batches, "MAX_SPOOL_MEMORY_BYTES", 100)
        centered = center_matrix(values, groups, batch_count=min(row_count, 4))
    expected = center_on_other_rows(pd.DataFrame(values), pd.Series(groups), 0)
    np.testing.assert_allclose(centered, expected, atol=1e-5)


def test_outlier_does_not_shift_other_rows():
    values = np.random.default_rng(0).normal(size=(20, 1))
    with_outlier = np.vstack([values, [[1e6]]])
    centered = center_matrix(with_outlier, np.zeros(21, int), robust_columns=[0])
    np.testing.assert_allclose(centered[:20], center_matrix(values, np.zeros(20, int)), atol=1e-5)
    assert centered[20, 0] == pytest.approx(1e6 - values.sum() / 24)


def test_spool_keeps_little_in_memory_and_reports_unusable_directory(monkeypatch):
    monkeypatch.setattr(feature_batches, "MAX_SPOOL_MEMORY_BYTES", 1 << 16)
    batches = [FeatureBatch(torch.ones(100, 1000), {}, pd.DataFrame(index=range(100)))] * 50
    tracemalloc.start()
    with feature_batches.FeatureSpool([]) as spool:
        spool.write_batches(batches)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 0.1 * 50 * batches[0].features.nbytes

    monkeypatch.setenv("TMPDIR", "missing")
    monkeypatch.setattr(tempfile, "tempdir", "missing")
    with pytest.raises(InputError, match=r"in missing .*TMPDIR"), feature_batches.FeatureSpool([]) as spool:
        spool.write_batches(batches)


@pytest.mark.slow
def test_fine_tuned_model_stores_mean_of_trained_embeddings(project, tiny):
    configure_end_to_end(project, tiny)
    project.rows = assign_split(project.rows)
    project.model |= {"frozen_weight": 0, "clip_ratings": False}
    del project.data["features"]["c"], project.data["folds"]
    predictor = Predictor(project.fit().checkpoint)
    # The training rows, as one speaker, have no offset from the training mean.
    rows = project.rows.query("split == 'train'").assign(speaker="all").drop(columns="split")
    plain, centered = (predictor.predict(rows, center=center)["valence"] for center in (None, "speaker"))
    assert (centered - plain).abs().max() < 0.05 * plain.std()

    rows = rows[rows["text"].str.startswith("good")]
    plain_good, centered_good = (predictor.predict(rows, center=center)["valence"] for center in (None, "speaker"))
    assert abs(centered_good.mean() - plain.mean()) < 0.5 * abs(plain_good.mean() - plain.mean())


def assert_centers_stored_model(source, manifest, **arguments):
    predictor, rows = Predictor(source, **arguments), pd.read_csv(manifest).drop(columns="split", errors="ignore")
    rows = rows.assign(speaker=["alone", *["together"] * (len(rows) - 1)])
    plain, centered = (predictor.predict(rows, center=center) for center in (None, "speaker"))
    assert centered.filter(regex=SCORE_PATTERN).notna().all(axis=None)
    assert_same_scores(centered[:1], plain[:1])
    assert centered["centered_on"].tolist() == [1, *[len(rows) - 1] * (len(rows) - 1)]
    assert not centered.filter(regex=SCORE_PATTERN).equals(plain.filter(regex=SCORE_PATTERN))


@pytest.mark.slow
@pytest.mark.parametrize("directory", sorted((ROOT / "tests/stored").iterdir()), ids=lambda path: path.name)
def test_checkpoint_of_every_release_is_centered(directory, tmp_path):
    shutil.copytree(directory, tmp_path, dirs_exist_ok=True)
    assert_centers_stored_model("run/model.ckpt", "manifest.csv", cache_dir="cache")


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.7.0", "0.8.0"])
def test_stored_fine_tuned_model_is_centered(release, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("affectnet"), "propagate", True)
    copy_fine_tuned_runs(release, tmp_path)
    assert_centers_stored_model("speech/model.ckpt", "manifest.csv")
    assert ("from before fine-tuning" in caplog.text) == (release == "0.8.0")
