"""Tests of ``data.votes``: majority labels, soft labels and agreement from one count column for each class."""

import numpy as np
import pandas as pd
import pytest
from helpers import make_rows
from statsmodels.stats.inter_rater import fleiss_kappa

from affectnet import AffectData
from affectnet.cli import main
from affectnet.errors import DataError, InputError
from affectnet.features import Columns
from affectnet.runs.notes import NoteCode, has_code

CLASSES = ["anger", "joy", "sadness"]
VOTE_COLUMNS = {"anger": "A", "joy": "H", "sadness": "S"}
COUNT_COLUMNS = list(VOTE_COLUMNS.values())


def make_vote_rows(totals=6):
    rows = make_rows()
    probabilities = np.where(rows[["emotion"]].to_numpy() == CLASSES, 0.6, 0.2)
    rows[COUNT_COLUMNS] = np.random.default_rng(0).multinomial(totals, probabilities)
    return rows


def load_corpus(manifest, targets=("emotion",), **options):
    options = {"votes": {"emotion": VOTE_COLUMNS}} | options
    return AffectData(manifest, targets, {"x": Columns(["a"])}, **options).load_corpus()


def compute_majority(counts):
    counts = np.asarray(counts)
    return np.where((counts == counts.max(1, keepdims=True)).sum(1) == 1, counts.argmax(1), np.nan)


def compute_alpha(counts):
    """Compute Krippendorff's nominal alpha from the coincidence matrix."""
    coincidences = sum((np.outer(row, row) - np.diag(row)) / (row.sum() - 1) for row in counts if row.sum() > 1)
    margins, total = coincidences.sum(0), coincidences.sum()
    return 1 - (total - 1) * (total - np.trace(coincidences)) / (total**2 - margins @ margins)


@pytest.mark.slow
@pytest.mark.parametrize("totals", [6, np.arange(121) % 12], ids=["equal_totals", "varying_totals"])
def test_fit_uses_majority_and_reports_reliability(project, totals):
    project.rows = make_vote_rows(totals)
    project.data |= {"targets": ["emotion"], "votes": {"emotion": VOTE_COLUMNS}, "soft_labels": True}
    run = project.fit("run", "--trainer.max_epochs", 1)
    counts = project.rows[COUNT_COLUMNS].to_numpy()
    majority = compute_majority(counts)
    test_rows = pd.read_parquet(run.directory / "test_rows.parquet")
    np.testing.assert_array_equal(test_rows["truth"], majority[~np.isnan(majority)])
    coefficients = run.read_statistics("reliability").set_index("metric")["value"]
    assert coefficients["alpha_nominal"] == pytest.approx(compute_alpha(counts))
    if np.isscalar(totals):
        assert coefficients["fleiss_kappa"] == pytest.approx(fleiss_kappa(counts))
    assert not set(COUNT_COLUMNS) & set(run.read_statistics("groups")["column"])
    assert {"target_from_votes", "unused_target_column"} <= run.provenance["note_codes"].keys()
    config_path = run.directory / "config.yaml"
    main(["test", "--config", str(config_path), "--ckpt_path", str(run.checkpoint), "--report", "false"])


def test_soft_labels_include_ties_and_exclude_rows_without_votes():
    rows = make_vote_rows().astype(dict.fromkeys(COUNT_COLUMNS, float))
    rows.loc[:3, COUNT_COLUMNS] = [[2, 2, 0], [0, 0, 0], [np.nan] * 3, [np.nan, 3, 1]]
    corpus = load_corpus(rows, soft_labels=True)
    np.testing.assert_array_equal(corpus.values["emotion"][:4], [np.nan, np.nan, np.nan, 1])
    expected = [[0.5, 0.5, 0], [np.nan] * 3, [np.nan] * 3, [0, 0.75, 0.25]]
    np.testing.assert_array_equal(corpus.soft_labels["emotion"][:4], expected)


def test_mapped_column_overrides_majority():
    rows = make_vote_rows()
    corpus = load_corpus(rows, columns={"emotion": "emotion"}, soft_labels=True)
    np.testing.assert_array_equal(corpus.values["emotion"], rows["emotion"].map(CLASSES.index))
    np.testing.assert_allclose(corpus.soft_labels["emotion"], rows[COUNT_COLUMNS] / 6, atol=1e-6)
    assert has_code(corpus.notes, NoteCode.TARGET_FROM_MAPPED_COLUMN)
    assert not has_code(corpus.notes, NoteCode.TARGET_FROM_VOTES, NoteCode.VOTE_PROPORTIONS)


@pytest.mark.parametrize(("total", "decimals"), [(1, 2), (100, 0), (100, 1)])
def test_proportions_give_labels_but_no_raters(total, decimals):
    rows = make_vote_rows(np.arange(121) % 9 + 3)
    proportions = rows[COUNT_COLUMNS].div(rows[COUNT_COLUMNS].sum(axis=1), axis=0)
    corpus = load_corpus(rows.assign(**(proportions * total).round(decimals)), soft_labels=True)
    np.testing.assert_array_equal(corpus.values["emotion"], compute_majority(proportions))
    np.testing.assert_allclose(corpus.soft_labels["emotion"], proportions, atol=0.01)
    assert corpus.raters["emotion"] == {}
    assert has_code(corpus.notes, NoteCode.VOTE_PROPORTIONS)


@pytest.mark.parametrize("count", ["-1", "2.5", "many", "inf", "999", "123456789012"])
def test_invalid_count_is_reported_with_row(count):
    rows = make_vote_rows().astype({"H": str})
    rows.loc[7, "H"] = count
    with pytest.raises(DataError) as error:
        load_corpus(rows)
    assert {issue.row for issue in error.value.problems} == {7}


def test_relabel_sums_counts():
    rows = make_vote_rows()
    corpus = load_corpus(rows, relabel={"emotion": {"sadness": "anger"}})
    np.testing.assert_array_equal(corpus.values["emotion"], compute_majority(np.c_[rows["A"] + rows["S"], rows["H"]]))


def test_rows_with_majority_for_other_label_are_dropped():
    rows = make_vote_rows()
    corpus = load_corpus(rows, {"emotion": CLASSES[:2]}, other_labels="drop")
    majority = compute_majority(rows[COUNT_COLUMNS])
    np.testing.assert_array_equal(corpus.values["emotion"], majority[majority != 2])


def test_minus_sign_is_class_beside_plus_sign():
    rows = make_vote_rows()
    corpus = load_corpus(rows, votes={"emotion": {"+": "A", "-": "H"}})
    np.testing.assert_array_equal(corpus.values["emotion"], compute_majority(rows[["A", "H"]]))


def test_counts_of_rating_levels_give_mean_rating(project):
    project.rows = make_vote_rows()
    project.data |= {"targets": {"level": "regression"}, "votes": {"level": {1: "A", 2: "H", 4: "S"}}}
    run = project.fit("run", "--trainer.max_epochs", 1)
    targets = pd.read_parquet(run.directory / "test_rows.parquet")["truth"]
    np.testing.assert_allclose(targets, project.rows[COUNT_COLUMNS] @ [1, 2, 4] / 6)
    assert set(run.read_statistics("reliability")["ratings"]) == {6 * 121}


def test_corpus_entry_overrides_vote_columns():
    rows = make_vote_rows()
    manifests = {
        "counted": rows,
        "renamed": {"manifest": rows.rename(columns={"A": "B"}), "votes": {"emotion": VOTE_COLUMNS | {"anger": "B"}}},
        "acted": {"manifest": rows.drop(columns=COUNT_COLUMNS), "votes": {"emotion": {}}},
    }
    corpus = load_corpus(manifests, soft_labels=True)
    majority, acted_labels = compute_majority(rows[COUNT_COLUMNS]), rows["emotion"].map(CLASSES.index)
    np.testing.assert_array_equal(corpus.values["emotion"], np.r_[majority, majority, acted_labels])
    np.testing.assert_array_equal(corpus.soft_labels["emotion"][-121:], np.eye(3)[acted_labels])


@pytest.mark.parametrize("column", ["H", "renamed_count", "renamed_proportion"])
def test_vote_counts_are_rejected_as_features(column):
    totals = np.arange(121) % 9 + 3
    rows = make_vote_rows(totals)
    rows = rows.assign(renamed_count=rows["H"], renamed_proportion=rows["H"] / totals)
    data = AffectData(rows, ["emotion"], {"x": Columns(["c", column])}, votes={"emotion": VOTE_COLUMNS})
    with pytest.raises(DataError, match=repr(column)):
        data.validate_corpus()


@pytest.mark.parametrize(
    "options",
    [
        {"votes": {"emotion": {"anger": "A", "joy": "A"}}},
        {"votes": {"emotion": {True: "A", False: "H"}}},
        {"votes": {"emotion": COUNT_COLUMNS}},
        {"votes": {"emotoin": VOTE_COLUMNS}},
        {"raters": {"emotion": ["emotion"]}},
    ],
)
def test_inconsistent_vote_settings_are_rejected(options):
    with pytest.raises(InputError, match=r"data\.votes"):
        load_corpus(make_vote_rows(), **options)


@pytest.mark.parametrize("kind", ["auto", "classification", "regression", CLASSES])
@pytest.mark.parametrize("layout", ["counts", "varying_totals", "proportions", "empty_for_zero", "class_names"])
def test_counts_listed_as_raters_are_rejected(kind, layout):
    totals = {"varying_totals": np.arange(121) % 7 + 4, "class_names": np.arange(121) ** 2 % 97}.get(layout, 6)
    rows, columns = make_vote_rows(totals).drop(columns="emotion"), COUNT_COLUMNS
    if layout == "proportions":
        rows[columns] /= 6
    elif layout == "empty_for_zero":
        rows[columns] = rows[columns].replace(0, np.nan)
    elif layout == "class_names":
        columns = ["n_angry", "n_happy", "n_sad"]
        rows[columns] = rows[COUNT_COLUMNS]
    with pytest.raises(DataError) as error:
        load_corpus(rows, {"emotion": kind}, votes={}, raters={"emotion": columns})
    (issue,) = error.value.problems
    assert "data.votes" in issue.hint


@pytest.mark.parametrize("agreement_rate", [0, 0.7])
def test_raters_with_numeric_classes_are_not_detected_as_counts(agreement_rate):
    rows, rng, raters = make_rows(), np.random.default_rng(0), list("wxyz")
    labels = rows.pop("emotion").map(CLASSES.index).to_numpy()[:, None]
    rows[raters] = np.where(rng.random((121, 4)) < agreement_rate, labels, rng.integers(3, size=(121, 4)))
    corpus = load_corpus(rows, {"emotion": "classification"}, votes={}, raters={"emotion": raters})
    counts = (rows[raters].to_numpy()[:, :, None] == np.arange(3)).sum(1)
    np.testing.assert_array_equal(corpus.values["emotion"], compute_majority(counts))
