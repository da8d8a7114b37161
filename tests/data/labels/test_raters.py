"""Tests of targets that are aggregated from individual raters, and of soft labels."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
from helpers import select_rows
from hypothesis import given
from hypothesis import strategies as st

from affectnet import AffectData, Predictor
from affectnet.errors import DataError
from affectnet.features import Columns

CLASSES = ["anger", "joy", "sadness"]
TARGETS = ["valence", "emotion"]
RATER_COLUMNS = list("wxyz")


def make_ratings_table(rows, rater_count=4, ratings_per_row=3):
    """Return a long-format table with noisy ratings, in which 40% of the labels are drawn at random."""
    rng = np.random.default_rng(0)
    ratings = rows.loc[rows.index.repeat(ratings_per_row), ["id", *TARGETS]].reset_index(drop=True)
    raters = np.concatenate([rng.choice(rater_count, ratings_per_row, replace=False) for _ in rows["id"]])
    ratings["rater"] = [f"r{rater}" for rater in raters]
    ratings["valence"] = (ratings["valence"] + rng.normal(0, 3, len(ratings))).round(1)
    ratings["emotion"] = ratings["emotion"].mask(rng.random(len(ratings)) < 0.4, rng.choice(CLASSES, len(ratings)))
    return ratings


def find_majority(votes):
    """Return the most frequent of ``votes``, or None for a tie."""
    (label, max_count), *others = Counter(votes).most_common()
    return None if others and others[0][1] == max_count else label


def load_corpus(manifest, targets=TARGETS, **options):
    return AffectData(manifest, targets, {"a": Columns(["a"])}, **options).load_corpus()


@given(st.lists(st.lists(st.sampled_from([*CLASSES, ""]), min_size=4, max_size=4), min_size=1))
def test_majority_is_unique_most_frequent_vote(votes):
    majorities = [find_majority(filter(None, row)) if any(row) else None for row in votes]
    expected = np.array([label and CLASSES.index(label) for label in majorities], float)
    manifest = pd.DataFrame(votes, columns=RATER_COLUMNS).assign(a=1.0)
    corpus = load_corpus(manifest, {"emotion": CLASSES}, raters={"emotion": RATER_COLUMNS})
    np.testing.assert_array_equal(corpus.values["emotion"], expected)


@pytest.mark.parametrize("layout", ["wide", "long", "crowd", "long_manifest"])
def test_all_rating_layouts_give_mean_and_majority(project, layout):
    ratings = make_ratings_table(project.rows, rater_count=200 if layout == "crowd" else 4)
    rows = project.rows.drop(columns=TARGETS)
    if layout == "wide":
        wide = ratings.pivot(index="id", columns="rater")
        raters = {target: [f"{target}_{rater}" for rater in wide[target]] for target in TARGETS}
        corpus = load_corpus(rows.join(wide.set_axis(wide.columns.map("_".join), axis=1), on="id"), raters=raters)
    elif layout == "long_manifest":
        rows.merge(ratings).to_csv("long.csv", index=False, sep=";", decimal=",")
        corpus = load_corpus("long.csv", ratings="long.csv")
    else:
        corpus = load_corpus(rows, ratings=ratings.sample(frac=1, random_state=0))
    np.testing.assert_allclose(corpus.values["valence"], ratings.groupby("id")["valence"].mean())
    majorities = ratings.groupby("id")["emotion"].agg(find_majority)
    np.testing.assert_array_equal(corpus.values["emotion"], majorities.map(CLASSES.index, na_action="ignore"))
    assert len(corpus.raters["emotion"]) == (3 if layout == "crowd" else 4)
    tie_count = majorities.isna().sum()
    assert tie_count > 0
    assert any(f"{tie_count} rows" in note and "emotion" in note for note in map(str, corpus.notes))


def test_rows_with_majority_for_other_label_are_dropped(project):
    ratings, rows = make_ratings_table(project.rows), project.rows.drop(columns="emotion")
    corpus = load_corpus(rows, {"emotion": CLASSES[:2]}, ratings=ratings, other_labels="drop")
    majorities = ratings.groupby("id")["emotion"].agg(find_majority)
    assert list(corpus.manifest.ids) == list(majorities.index[majorities != "sadness"])


def test_missing_value_code_is_located_in_ratings_table(project, capsys):
    ratings = make_ratings_table(project.rows)
    ratings.loc[10, "valence"] = 9999
    ratings.to_csv("ratings.csv", index=False)
    project.data["ratings"] = "ratings.csv"
    message = project.get_error(capsys)
    assert "ratings.csv, row 12: 9999" in message
    assert "'valence'" in message


@pytest.mark.slow
def test_soft_labels_train_towards_vote_proportions_including_ties(project):
    vote_patterns = [
        ["joy", "joy", "joy", "anger"],
        ["anger", "anger", "anger", "sadness"],
        ["joy", "joy", "sadness", "sadness"],
    ]
    pattern_indices = np.arange(121) % 3
    project.rows = project.rows.drop(columns="emotion")
    project.rows[["a", "b"]] = np.eye(3, 2, dtype=int)[pattern_indices]
    project.rows[RATER_COLUMNS] = np.array(vote_patterns)[pattern_indices]
    project.data |= {"targets": ["emotion"], "raters": {"emotion": RATER_COLUMNS}, "soft_labels": True}
    project.data["trusted_columns"] = ["a", "b"]
    del project.data["features"]["c"]
    project.config["model"] |= {"calibrate": False, "class_weights": 0, "dropout": 0, "input_dropout": 0}
    project.config["model"] |= {"select_classes_by": "loss", "weight_averaging": 1}
    run = project.fit("run", "--trainer.max_epochs", 20, "--trainer.check_val_every_n_epoch", 20)
    assert len(select_rows(run.predictions, split="test", fold="all")) == 81
    probabilities = Predictor(run.checkpoint).predict(project.rows[:3]).filter(like="_prob_")
    np.testing.assert_allclose(probabilities, [[0.25, 0.75, 0], [0.75, 0, 0.25], [0, 0.5, 0.5]], atol=0.06)
    assert not run.read_statistics("reliability").empty


@pytest.mark.parametrize("is_long_manifest", [False, True])
def test_where_rater_filters_ratings_but_not_utterances(project, is_long_manifest):
    ratings = make_ratings_table(project.rows).sample(frac=1, random_state=0).rename(columns={"rater": "judge"})
    manifest = project.rows.drop(columns=TARGETS)
    if is_long_manifest:
        manifest = ratings = ratings.merge(manifest)
    corpus = load_corpus(manifest, ratings=ratings, where={"rater": {"not": "r2"}}, columns={"rater": "judge"})
    expected = ratings.query("judge != 'r2'").groupby("id")["valence"].mean()
    assert len(corpus.manifest.ids) == 121
    np.testing.assert_allclose(corpus.values["valence"], expected[corpus.manifest.ids])


def test_shared_ratings_table_requires_corpus_column_for_shared_ids(project):
    manifests = dict.fromkeys("ab", project.rows.drop(columns=TARGETS))
    first = make_ratings_table(project.rows)
    ratings = pd.concat([first.assign(corpus="a"), first.assign(corpus="b", valence=first["valence"] + 1)])
    values = load_corpus(manifests, ratings=ratings).values["valence"]
    np.testing.assert_allclose(values[121:], values[:121] + 1)
    with pytest.raises(DataError, match=r"(?s)'u000'.*column corpus"):
        load_corpus(manifests, ratings=ratings.drop(columns="corpus"))


def test_ratings_are_not_joined_on_row_numbers(project):
    ratings = make_ratings_table(project.rows)
    with pytest.raises(DataError, match="column id"):
        load_corpus(project.rows.drop(columns="id"), ratings=ratings.assign(id=ratings.index // 3 + 1))


def test_ratings_without_matching_ids_are_rejected(project):
    ratings = make_ratings_table(project.rows)
    with pytest.raises(DataError, match="'xu000'"):
        load_corpus(project.rows, ratings=ratings.assign(id="x" + ratings["id"]))


def test_ratings_with_misspelled_ids_are_rejected(project):
    ratings = make_ratings_table(project.rows)
    ratings["id"] = ratings["id"].mask(ratings["rater"] != "r0", ratings["id"] + ".wav")
    with pytest.raises(DataError, match=r"'u000\.wav'.*'u000'"):
        load_corpus(project.rows, ratings=ratings)
