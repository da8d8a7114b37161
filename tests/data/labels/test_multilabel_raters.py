"""Tests that a rater with several labels or ratings for one row counts as one rater."""

import numpy as np
import pandas as pd
import pytest
from helpers import compute_reference_metric, make_rows, select_rows

from affectnet import AffectData
from affectnet.features import Columns


def load_corpus(annotations, kind, **options):
    ratings = pd.DataFrame(annotations, columns=["id", "rater", "label"])
    return AffectData(make_rows(3), {"label": kind}, {"a": Columns(["a"])}, ratings=ratings, **options).load_corpus()


@pytest.mark.parametrize("layout", ["row_per_label", "delimited_cell", "crowd"])
def test_identical_multilabel_raters_agree_perfectly(project, layout):
    rows = project.rows
    label_sets = [[label, "frustration"] if index % 5 == 0 else [label] for index, label in enumerate(rows["emotion"])]
    ratings = pd.concat(
        rows[["id"]].assign(rater=rater, emotion=[labels[::step] for labels in label_sets])
        for rater, step in {"ann": 1, "bo": -1, "cy": 1}.items()
    )
    if layout == "crowd":
        ratings["rater"] += ratings["id"]
    if layout == "delimited_cell":
        ratings["emotion"] = ratings["emotion"].str.join("; ")
    ratings.explode("emotion").to_csv("ratings.csv", index=False)
    project.data |= {"targets": {"emotion": ["anger", "joy", "sadness"]}, "ratings": "ratings.csv"}
    run = project.fit("run", "--data.other_labels", "drop", "--trainer.max_epochs", 1)

    reliability = run.read_statistics("reliability")
    assert reliability[["value", "ratings"]].to_numpy() == pytest.approx(np.array([[1, 3 * 121]] * 2))
    if layout != "crowd":
        assert run.read_statistics("agreement")[["value", "rows"]].to_numpy().tolist() == [[1, 121]] * 3
        predictions = select_rows(run.predictions, split="test", fold="all")
        expected = compute_reference_metric("wf1", predictions["truth"], predictions["prediction"])
        assert run.read_statistics("raters")["test_all"].tolist() == pytest.approx([expected] * 3)


def test_agreement_includes_tied_rows(project):
    rows = project.rows
    rows["ann"] = rows.pop("emotion")
    rows["bo"] = rows["ann"].mask(rows.index % 3 == 0, "joy")
    project.data |= {"targets": ["emotion"], "raters": {"emotion": ["ann", "bo"]}}
    run = project.fit("run", "--trainer.max_epochs", 1)
    expected = [121, compute_reference_metric("wf1", rows["bo"], rows["ann"])]
    assert run.read_statistics("agreement")[["rows", "value"]].iloc[0].tolist() == pytest.approx(expected)
    assert set(run.read_statistics("raters")["rows"]) == {(rows["ann"] == rows["bo"]).sum()}


def test_labels_of_one_rater_share_one_vote():
    annotations = [
        *[("u000", "ann", "anger"), ("u000", "Ann ", "joy"), ("u000", "bo", "anger")],
        *[("u001", "ann", "joy"), ("u001", "ann", "excited"), ("u001", "bo", "anger")],
        *[("u002", "ann", "anger|excited"), ("u002", "bo", "joy")],
    ]
    corpus = load_corpus(annotations, "classification", relabel={"label": {"excited": "joy"}}, soft_labels=True)
    np.testing.assert_array_equal(corpus.values["label"], [0, np.nan, 1])
    np.testing.assert_array_equal(corpus.soft_labels["label"], [[0.75, 0.25], [0.5, 0.5], [0.25, 0.75]])


def test_repeated_ratings_of_named_rater_are_averaged():
    annotations = [("u000", "ann", 1), ("u000", "ANN", 2), ("u000", "ann", 3), ("u000", "bo", 5), ("u001", "bo", 4)]
    corpus = load_corpus(annotations, "regression")
    np.testing.assert_array_equal(corpus.values["label"], [3.5, 4, np.nan])
    assert {rater: values[0] for rater, values in corpus.raters["label"].items()} == {"ann": 2, "bo": 5}


def test_anonymous_ratings_count_separately():
    corpus = load_corpus([("u000", "anonymous", 1), ("u000", "anonymous", 2), ("u000", "bo", 6)], "regression")
    assert corpus.values["label"][0] == 3
