"""Tests of a study's statistics tables against SciPy, statsmodels and brute-force definitions."""

from itertools import combinations, permutations

import numpy as np
import pandas as pd
import pytest
from helpers import Project, assign_split, compute_reference_ccc, make_component, make_rows, select_rows
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.multitest import multipletests

from affectnet.cli import main
from affectnet.errors import InputError
from affectnet.evaluation.contributions import compute_interaction_index
from affectnet.evaluation.paired_tests import adjust_holm
from affectnet.evaluation.run_comparison import compare_runs

RATERS = ["r1", "r2", "r3"]


@pytest.fixture(scope="module")
def ablation_project(tmp_path_factory):
    """The features a, b and c with a fixed test set. Valence is a * (1 + b), so a and b interact."""
    project, rng = Project(tmp_path_factory.mktemp("study")), np.random.default_rng(1)
    rows = make_rows(600, 40)
    rows["split"] = np.where(rows["speaker"].astype(int) < 15, "test", "train")
    for rater in RATERS:
        rows[rater] = rows["a"] * (1 + rows["b"]) + rng.normal(0, 0.4, 600)
    project.rows = rows.assign(valence=rows[RATERS].mean(axis=1), r3=rows["r3"].mask(rows.index % 3 == 0))
    project.data |= {
        "targets": ["valence", "emotion"],
        "features": {name: make_component("Columns", names=[name]) for name in "abc"},
        "raters": {"valence": RATERS},
        "cache_dir": "cache",
        "batch_size": 32,
    }
    project.config["model"] |= {"fusion": "concatenate", "hidden": [32], "dropout": 0.1}
    return project


@pytest.fixture(scope="module")
def run(ablation_project):
    return ablation_project.run("ablate", "study", "--trainer.max_epochs", 12)


def get_fold_scores(run, features, split="test"):
    rows = select_rows(run.results, features=features, split=split, metric="ccc")
    return rows.query("fold != 'all'")["value"].to_numpy()


@pytest.mark.slow
def test_summary_has_fold_statistics_and_validation_ranks(run):
    summary = select_rows(run.read_statistics("summary"), metric="ccc")
    assert summary["rank"].tolist() == list(range(1, 8))
    assert summary["val_mean"].is_monotonic_decreasing
    for row in summary.itertuples():
        test, val = get_fold_scores(run, row.features), get_fold_scores(run, row.features, "val")
        assert [row.test_mean, row.test_sd, row.val_mean] == pytest.approx([test.mean(), test.std(ddof=1), val.mean()])
        assert row.test_all == pytest.approx(run.get_score("ccc", features=row.features))
        assert row.low < row.test_all < row.high


@pytest.mark.slow
def test_differences_match_paired_t_tests_with_holm_correction(run):
    family = select_rows(run.read_statistics("differences"), target="valence", family="adding a")
    assert set(family["minus_features"]) == {"b", "c", "b+c"}
    for row in family.itertuples():
        expected = stats.ttest_rel(get_fold_scores(run, row.features), get_fold_scores(run, row.minus_features))
        assert (row.fold_t, row.fold_p) == pytest.approx((expected.statistic, expected.pvalue))
        score, reference = (run.get_score("ccc", features=name) for name in (row.features, row.minus_features))
        assert row.difference == pytest.approx(score - reference)
    for column in ("p", "fold_p"):
        np.testing.assert_allclose(family[f"{column}_holm"], multipletests(family[column], method="holm")[1])
    assert (family["p_holm"] < 0.01).all()


@pytest.mark.slow
def test_shapley_values_sum_to_gain_over_chance_level(run):
    values = select_rows(run.read_statistics("shapley"), target="valence").set_index("feature")["value"]
    assert values.sum() == pytest.approx(run.get_score("ccc", features="a+b+c"))
    assert values["a"] > values["b"] > abs(values["c"])
    chance_level = select_rows(run.read_statistics("result"), metric="wf1")["baseline"].item()
    gain = run.get_score("wf1", features="a+b+c") - chance_level
    assert select_rows(run.read_statistics("shapley"), target="emotion")["value"].sum() == pytest.approx(gain)


@pytest.mark.slow
def test_interactions_identify_interacting_pair(run):
    pairs = select_rows(run.read_statistics("interactions"), target="valence").set_index(["feature", "other"])
    assert pairs["value"].idxmax() == ("a", "b")
    assert pairs["low"]["a", "b"] > 0


@pytest.mark.slow
def test_baselines_are_chance_levels_of_test_rows(ablation_project, run):
    test_rows = ablation_project.rows.query("split == 'test'")
    priors = test_rows["emotion"].value_counts(normalize=True)
    baselines = run.read_statistics("result").set_index("metric")["baseline"]
    expected = {"ccc": 0, "pearson": 0, "rmse": test_rows["valence"].std(ddof=0)}
    expected |= {"accuracy": priors.max(), "uar": 1 / 3, "macro_f1": 1 / 3}
    assert baselines.drop("wf1").to_dict() == pytest.approx(expected)
    assert (priors**2).sum() < baselines["wf1"] < priors.max()


@pytest.mark.slow
def test_rater_scores_match_reference_ccc(ablation_project, run):
    test_rows = ablation_project.rows.query("split == 'test'").set_index("id")
    predictions = select_rows(run.predictions, target="valence", features="a+b", split="test").query("fold != 'all'")
    by_fold = predictions.pivot(index="id", columns="fold", values="prediction").astype(float)
    expected = [
        np.mean([compute_reference_ccc(ratings, by_fold[fold][ratings.index]) for fold in by_fold])
        for ratings in (test_rows[rater].dropna() for rater in RATERS)
    ]
    assert select_rows(run.read_statistics("raters"), features="a+b")["test_mean"].tolist() == pytest.approx(expected)
    summary = select_rows(run.read_statistics("summary"), features="a+b", metric="ccc")
    assert summary["rater_sd"].item() == pytest.approx(np.std(expected, ddof=1))


@pytest.mark.slow
def test_pairwise_agreement_matches_reference_ccc(ablation_project, run):
    test_rows = ablation_project.rows.query("split == 'test'")
    agreement = run.read_statistics("agreement").set_index(["rater", "against"])["value"]
    complete_rows = test_rows.dropna(subset="r3")
    assert agreement["r1", "r3"] == pytest.approx(compute_reference_ccc(complete_rows["r1"], complete_rows["r3"]))
    expected = compute_reference_ccc(test_rows["r1"], test_rows[["r2", "r3"]].mean(axis=1))
    assert agreement["r1", "mean of the others"] == pytest.approx(expected)


@pytest.mark.slow
def test_compare_pairs_models_within_and_across_runs(ablation_project, run):
    fit = ablation_project.fit("fit", "--data.targets", "[valence]", "--trainer.max_epochs", 1)
    main(["compare", f"{run.directory}:b+a", f"{run.directory}:b", str(fit.directory), "--out", "pairs.csv"])
    pairs = pd.read_csv("pairs.csv")
    scores = [run.get_score("ccc", features="a+b"), run.get_score("ccc", features="b"), fit.get_score("ccc")]
    assert pairs["difference"].tolist() == pytest.approx([first - second for first, second in combinations(scores, 2)])
    stored = select_rows(run.read_statistics("differences"), target="valence", family="adding a", features="a+b")
    columns = ["low", "high", "p", "fold_p"]
    assert pairs.loc[0, columns].tolist() == pytest.approx(stored.loc[0, columns].tolist())
    with pytest.raises(InputError, match="'d'"):
        compare_runs([f"{run.directory}:d", str(fit.directory)])


@pytest.mark.slow
def test_compare_rejects_runs_with_different_test_rows(project):
    project.fit("cross_validated")
    project.rows = assign_split(project.rows)
    project.fit("fixed_split")
    with pytest.raises(InputError, match=r"fixed_split .*cross_validated .*valence"):
        compare_runs(["cross_validated", "fixed_split"])


@given(st.lists(st.floats(0, 1), min_size=1, max_size=12))
def test_holm_correction_matches_statsmodels(p_values):
    np.testing.assert_allclose(adjust_holm(np.array(p_values)), multipletests(p_values, method="holm")[1])


def compute_reference_shapley_value(get_score, players, player):
    """Average the marginal gain of ``player`` over all permutations of ``players``."""
    coalitions = (frozenset(order[: order.index(player)]) for order in permutations(players))
    return np.mean([get_score(coalition | {player}) - get_score(coalition) for coalition in coalitions])


@given(st.integers(2, 5), st.integers(0, 10**6))
def test_interaction_index_matches_permutation_definition(player_count, seed):
    scores = np.random.default_rng(seed).random(2**player_count)

    def get_score(subset):
        return scores[sum(1 << player for player in subset)]

    expected = compute_reference_shapley_value(get_score, range(player_count), 1)
    assert compute_interaction_index(scores, 1) == pytest.approx(expected)
    other_players = range(1, player_count)
    with_first = compute_reference_shapley_value(lambda subset: get_score(subset | {0}), other_players, 1)
    without_first = compute_reference_shapley_value(get_score, other_players, 1)
    assert compute_interaction_index(scores, 0, 1) == pytest.approx(with_first - without_first)
