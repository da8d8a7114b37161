"""Tests of the clusters, against statsmodels' cluster-robust variances and simulated false-positive rates."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import make_rows, select_rows
from scipy import stats
from stored_runs import downgrade_run

import affectnet
from affectnet.cli import main
from affectnet.data.splits.groups import DIALOGUE_UNIT, PARTNER_UNIT
from affectnet.data.targets import make_target
from affectnet.evaluation.clusters import assign_clusters, get_cluster_units, get_clusters
from affectnet.evaluation.jackknife import ClassificationJackknife, RegressionJackknife
from affectnet.evaluation.subgroups import compare_subgroups

# 12 dialogues of 20 turns.
DIALOGUES, TURNS = np.divmod(np.arange(240), 20)
SPEAKERS_BY_DESIGN = {"nested": 5 * DIALOGUES + TURNS % 5, "crossed": TURNS % 5}


@pytest.fixture
def project(project):
    project.rows = make_rows(240).assign(speaker=SPEAKERS_BY_DESIGN["nested"], call=DIALOGUES)
    project.config["model"] = {"class_path": "LinearProbe", "select_classes_by": "accuracy"}
    project.data["columns"] = {"dialogue": "call"}
    return project


def make_test_rows(speakers, **columns):
    return assign_clusters(pd.DataFrame({"speaker": speakers, **columns}).astype({"speaker": str}))


def sample_dialogue_noise(rng, column_count):
    """Return noise [240, column_count] with a random effect for each dialogue."""
    return rng.normal(size=(12, column_count))[DIALOGUES] + rng.normal(size=(240, column_count))


@pytest.mark.parametrize(
    ("speakers", "columns", "expected_counts", "expected_units"),
    [
        (SPEAKERS_BY_DESIGN["nested"], {}, [60], ["speakers"]),
        (SPEAKERS_BY_DESIGN["nested"], {"dialogue": DIALOGUES}, [12], [DIALOGUE_UNIT]),
        (SPEAKERS_BY_DESIGN["crossed"], {"dialogue": DIALOGUES}, [5, 12], ["speakers", DIALOGUE_UNIT]),
        (DIALOGUES // 3 * 2 + TURNS % 2, {"dialogue": DIALOGUES}, [4], [PARTNER_UNIT]),
        (np.full(240, ""), {"dialogue": DIALOGUES}, [12], [DIALOGUE_UNIT]),
        (np.maximum(DIALOGUES, 9), {"dialogue": DIALOGUES}, [3], ["speakers"]),
        (DIALOGUES, {"duplicate_group": np.r_[239, 1:240]}, [11], ["groups of speakers linked by duplicates"]),
    ],
)
def test_clusters_link_speakers_dialogues_and_duplicates(speakers, columns, expected_counts, expected_units):
    rows = make_test_rows(speakers, **columns)
    assert pd.DataFrame(get_clusters(rows)).nunique().tolist() == expected_counts
    assert get_cluster_units(rows) == expected_units


def test_crossed_standard_error_matches_two_way_cluster_robust_ols():
    clusters = np.c_[SPEAKERS_BY_DESIGN["crossed"], DIALOGUES]
    is_correct = np.random.default_rng(0).normal(size=240) + (clusters[:, 0] - 2) + (DIALOGUES - 5.5) / 2 > 0
    jackknife = ClassificationJackknife(clusters, class_count=2)
    estimate = jackknife.estimate_metrics(np.ones(240), is_correct)["accuracy"]
    expected = sm.OLS(is_correct * 1.0, np.ones(240)).fit(cov_type="cluster", cov_kwds={"groups": clusters})
    assert jackknife.plan.compute_standard_error(estimate) == pytest.approx(expected.bse[0])


@pytest.mark.parametrize("design", SPEAKERS_BY_DESIGN)
def test_dialogue_clusters_control_false_positive_rate(design):
    rng, speakers = np.random.default_rng(0), SPEAKERS_BY_DESIGN[design]
    clusterings = get_clusters(make_test_rows(speakers, dialogue=DIALOGUES)), speakers
    jackknives = [RegressionJackknife(clusters, is_cross_validated=True) for clusters in clusterings]
    false_positive_counts = np.zeros(2)
    for _ in range(300):
        noise = sample_dialogue_noise(rng, 9)
        targets, inputs, predictions = noise[:, 0], noise[:, 1:], np.zeros(240)
        for is_test in (fold == DIALOGUES % 5 for fold in range(5)):
            predictions[is_test] = inputs[is_test] @ np.linalg.lstsq(inputs[~is_test], targets[~is_test])[0]
        for index, jackknife in enumerate(jackknives):
            estimate = jackknife.estimate_metrics(targets, predictions)["ccc"]
            interval = jackknife.compute_score_interval(estimate, "ccc", 0)
            false_positive_counts[index] += not interval["low"] <= 0 <= interval["high"]
    rate_with_dialogues, rate_with_speakers_only = false_positive_counts / 300
    assert rate_with_dialogues <= 0.07
    assert rate_with_speakers_only > 0.2


@pytest.mark.parametrize("design", SPEAKERS_BY_DESIGN)
def test_subgroups_of_dialogues_control_false_positive_rate(design):
    rng = np.random.default_rng(0)
    rows = make_test_rows(SPEAKERS_BY_DESIGN[design], dialogue=DIALOGUES, label=DIALOGUES % 2)
    p_values = []
    for _ in range(60):
        targets, errors = sample_dialogue_noise(rng, 2).T
        table = compare_subgroups(rows.assign(truth=targets, prediction=targets + errors), make_target("y", []), "rmse")
        p_values.append(table["p"][0])
    assert table["speakers"].tolist() == [rows["speaker"].nunique() // (2 if design == "nested" else 1)] * 2
    assert np.median(p_values) > 0.3
    assert np.mean(np.array(p_values) < 0.05) <= 0.07


def test_stored_and_recomputed_differences_match_paired_t_test_over_dialogues(project):
    project.rows["split"] = np.where(DIALOGUES < 7, "test", np.where(DIALOGUES < 9, "dev", "train"))
    project.data["targets"] = ["emotion"]
    run = project.run("ablate", "run")
    rows = select_rows(run.predictions, split="test", fold="all").merge(project.rows[["id", "call"]])
    accuracy = (rows["truth"] == rows["prediction"]).groupby([rows["features"], rows["call"]]).mean()
    expected = list(stats.ttest_rel(accuracy["ab+c"], accuracy["c"]).confidence_interval())

    main(["compare", "run:ab+c", "run:c", "--out", "pairs.csv"])
    stored = select_rows(run.read_statistics("contributions"), feature="ab", kind="unique")
    downgrade_run(run)
    recomputed = select_rows(affectnet.Run("run").statistics["contributions"], feature="ab", kind="unique")
    for table in (pd.read_csv("pairs.csv"), stored, recomputed):
        assert table.loc[0, ["low", "high"]].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("design", SPEAKERS_BY_DESIGN)
def test_no_interval_with_three_test_dialogues(project, design):
    splits = np.where(DIALOGUES < 3, "test", "train")
    project.rows = project.rows.assign(speaker=SPEAKERS_BY_DESIGN[design], split=splits)
    project.rows["second"] = project.rows["valence"] + 5 * project.rows["c"]
    project.data["raters"] = {"valence": ["arousal", "second"]}
    run = project.fit()
    for name in ("result", "reliability"):
        assert run.read_statistics(name)["low"].isna().all()
        assert run.read_statistics(name)["note"].str.contains(DIALOGUE_UNIT).all()
