"""Tests of chance levels against numerical optimization, and of intervals against SciPy and simulated coverage."""

import re

import numpy as np
import pandas as pd
import pytest
from helpers import assign_split, compute_reference_metric, make_component, make_rows, select_rows
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

from affectnet.cli import main
from affectnet.data.targets import make_target
from affectnet.evaluation.jackknife import compute_class_chance_levels, create_jackknife
from affectnet.evaluation.resampling import REPLICATES, VALUE

REGRESSION_METRICS = ("ccc", "pearson", "rmse")
CLASSIFICATION_METRICS = ("wf1", "uar", "macro_f1", "accuracy")
UNEQUAL_SPEAKERS = np.repeat(np.arange(5), [9, 30, 14, 20, 11])


def make_jackknife(clusters, class_count=0, is_cross_validated=False):
    """Create the jackknife of a classification target, or of a regression target if ``class_count`` is 0."""
    return create_jackknife(make_target("", list(map(str, range(class_count)))), clusters, is_cross_validated)


def sample_predictions(rng, speakers, has_classes):
    """Return targets and two models' predictions, each with a speaker effect. The benchmark uses another generator."""
    speaker_effects = 0.5 * rng.normal(size=(3, speakers[-1] + 1))[:, speakers]
    targets, first_errors, second_errors = speaker_effects + rng.uniform(-1.7, 1.7, (3, len(speakers)))
    arrays = [targets, targets + 0.7 * first_errors, 0.6 * targets + second_errors]
    return [np.digitize(values, [-0.2, 0.8]) for values in arrays] if has_classes else arrays


def estimate_difference(jackknife, metric, targets, first, second):
    return jackknife.estimate_metrics(targets, first)[metric] - jackknife.estimate_metrics(targets, second)[metric]


@given(st.lists(st.integers(1, 50), min_size=2, max_size=6))
def test_weighted_f1_chance_level_matches_numerical_optimum(class_counts):
    priors = np.array(class_counts) / sum(class_counts)

    def compute_negative_f1(rates):
        return -np.sum(priors * 2 * priors * rates / (priors + rates))

    simplex = {"bounds": optimize.Bounds(0, 1), "constraints": optimize.LinearConstraint(np.ones(len(priors)), 1, 1)}
    expected = -optimize.minimize(compute_negative_f1, priors, method="SLSQP", tol=1e-10, **simplex).fun
    assert compute_class_chance_levels(np.array([class_counts], float))["wf1"][0] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("metric", CLASSIFICATION_METRICS)
def test_chance_level_matches_best_random_predictor(metric):
    rng, priors = np.random.default_rng(0), [0.6, 0.3, 0.1]
    targets = rng.choice(3, 20_000, p=priors)
    prediction_rates = [priors, [1, 0, 0], [1 / 3] * 3, [0.75, 0.25, 0], [0.8, 0.15, 0.05]]
    scores = [compute_reference_metric(metric, targets, rng.choice(3, 20_000, p=rates)) for rates in prediction_rates]
    estimate = make_jackknife(np.zeros(20_000), class_count=3).estimate_chance_levels(targets)[metric]
    assert estimate[VALUE] == pytest.approx(max(scores), abs=0.008)


@pytest.mark.parametrize("metric", ["ccc", "rmse", *CLASSIFICATION_METRICS])
def test_replicates_match_leave_one_speaker_out_scores(metric):
    has_classes = metric in CLASSIFICATION_METRICS
    targets, predictions, _ = sample_predictions(np.random.default_rng(0), UNEQUAL_SPEAKERS, has_classes)
    estimate = make_jackknife(UNEQUAL_SPEAKERS, 3 * has_classes).estimate_metrics(targets, predictions)[metric]
    assert estimate[VALUE] == pytest.approx(compute_reference_metric(metric, targets, predictions))
    row_masks = [speaker != UNEQUAL_SPEAKERS for speaker in range(5)]
    expected = [compute_reference_metric(metric, targets[mask], predictions[mask]) for mask in row_masks]
    assert sorted(estimate[REPLICATES]) == pytest.approx(sorted(expected))


def test_accuracy_difference_matches_paired_t_test_for_equal_clusters():
    speakers = np.repeat(np.arange(6), 20)
    targets, *predictions = sample_predictions(np.random.default_rng(0), speakers, has_classes=True)
    expected = stats.ttest_rel(*((values == targets).reshape(6, 20).mean(1) for values in predictions))
    jackknife = make_jackknife(speakers, class_count=3)
    difference = estimate_difference(jackknife, "accuracy", targets, *predictions)
    interval = jackknife.compute_difference_interval(difference)
    assert [interval["low"], interval["high"]] == pytest.approx(expected.confidence_interval())
    assert jackknife.compute_p_value(difference) == pytest.approx(expected.pvalue)


@pytest.mark.slow
@pytest.mark.parametrize("class_count", [0, 3])
@pytest.mark.parametrize("cluster_sizes", [[25] * 4, [12, 20, 25, 40, 60], [8, 10, 15, 20, 20, 30, 30, 40, 70, 90]])
def test_score_and_difference_intervals_have_nominal_coverage(cluster_sizes, class_count):
    rng = np.random.default_rng(0)

    def sample_estimates(jackknife, speakers):
        targets, *predictions = sample_predictions(rng, speakers, has_classes=class_count > 0)
        first, second = (jackknife.estimate_metrics(targets, values) for values in predictions)
        return {metric: (first[metric], first[metric] - second[metric]) for metric in first}

    def contains(interval, estimate):
        return interval["low"] <= estimate[VALUE] <= interval["high"]

    population = np.arange(500_000)
    true_estimates = sample_estimates(make_jackknife(population, class_count), population)
    speakers = np.repeat(range(len(cluster_sizes)), cluster_sizes)
    jackknife, trials = make_jackknife(speakers, class_count), []
    for _ in range(1500):
        for metric, (score, difference) in sample_estimates(jackknife, speakers).items():
            true_score, true_difference = true_estimates[metric]
            covers_score = contains(jackknife.compute_score_interval(score, metric, 0), true_score)
            covers_difference = contains(jackknife.compute_difference_interval(difference), true_difference)
            trials.append((metric, covers_score, covers_difference))
    coverage = pd.DataFrame(trials, columns=["metric", "score", "difference"]).groupby("metric").mean()
    assert coverage.stack().between(0.92, 0.98).all(), coverage


def test_cross_validation_inflation_controls_false_positive_rate():
    rng, speakers = np.random.default_rng(0), np.arange(300) % 10
    jackknives = [make_jackknife(speakers, is_cross_validated=flag) for flag in (True, False)]
    false_positive_counts = np.zeros(2)
    for _ in range(500):
        inputs, targets, predictions = rng.normal(size=(300, 8)), rng.normal(size=300), np.zeros(300)
        for is_test in (speakers % 5 == fold for fold in range(5)):
            predictions[is_test] = inputs[is_test] @ np.linalg.lstsq(inputs[~is_test], targets[~is_test])[0]
        for index, jackknife in enumerate(jackknives):
            estimate = jackknife.estimate_metrics(targets, predictions)["ccc"]
            interval = jackknife.compute_score_interval(estimate, "ccc", 0)
            false_positive_counts[index] += not interval["low"] <= 0 <= interval["high"]
    rate_with_inflation, rate_without_inflation = false_positive_counts / 500
    assert rate_with_inflation < 0.07 < rate_without_inflation


@given(st.integers(0, 10**6), st.sampled_from(REGRESSION_METRICS), st.booleans())
def test_p_value_is_consistent_with_interval(seed, metric, is_cross_validated):
    targets, *predictions = sample_predictions(np.random.default_rng(seed), UNEQUAL_SPEAKERS, has_classes=False)
    jackknife = make_jackknife(UNEQUAL_SPEAKERS, is_cross_validated=is_cross_validated)
    difference = estimate_difference(jackknife, metric, targets, *predictions)
    interval = jackknife.compute_difference_interval(difference)
    assert (jackknife.compute_p_value(difference) < 0.05) == (interval["low"] > 0 or interval["high"] < 0)


def test_perfect_accuracy_gets_clopper_pearson_interval():
    jackknife, labels = make_jackknife(np.repeat(np.arange(4), 10), class_count=2), np.arange(40) % 2
    interval = jackknife.compute_score_interval(jackknife.estimate_metrics(labels, labels)["accuracy"], "accuracy", 0.5)
    assert interval == pytest.approx({"low": 0.025 ** (1 / 40), "high": 1})


def test_identical_cluster_differences_fall_back_to_binomial_error():
    jackknife, labels = make_jackknife(np.repeat(np.arange(4), 10), class_count=2), np.arange(40) % 2
    predictions = [labels ^ (np.arange(40) % 10 < error_count) for error_count in (2, 3)]
    difference = estimate_difference(jackknife, "accuracy", labels, *predictions)
    assert jackknife.compute_p_value(difference) == pytest.approx(stats.binomtest(4, 4).pvalue, abs=0.01)


@pytest.mark.slow
def test_shapley_values_of_noise_features_are_not_significant(project):
    labels = np.random.default_rng(0).permutation(np.resize(list("wxyz"), 800))
    project.rows = make_rows(800, 20).assign(emotion=labels)
    features = {name: make_component("Columns", names=[name]) for name in "ab"}
    project.data |= {"targets": ["emotion"], "features": features, "batch_size": 64}
    run = project.run("ablate", "run")
    assert select_rows(run.read_statistics("result"), metric="wf1")["baseline"].item() == pytest.approx(0.25)
    assert (run.read_statistics("shapley")["low"] < 0).all()
    assert (run.read_statistics("shapley")["value"].abs() < 0.04).all()


@pytest.mark.slow
def test_three_test_speakers_report_reason_instead_of_interval(project, capsys):
    project.rows, project.report = assign_split(project.rows), "true"
    run = project.run("ablate", "run")
    (reason,) = run.read_statistics("result")["note"].unique()
    assert re.search(r"\b4\b.*speakers.*\b3\b", reason)
    assert reason in capsys.readouterr().out
    page = (run.directory / "report.html").read_text()
    assert reason in page
    assert page.count("95%") == 1
    for name in ("result", "summary", "shapley", "differences"):
        assert run.read_statistics(name).filter(["low", "high", "p", "p_holm"]).isna().all(axis=None)
    main(["compare", "run:ab", "run:c"])
    assert reason in capsys.readouterr().out


def test_recordings_are_clusters_without_speakers(project):
    rows = project.rows.drop(columns="speaker").assign(split=np.where(project.rows.index < 60, "test", "train"))
    project.rows = rows.assign(audio=rows.index // 20, start=rows.index, end=rows.index + 1)
    assert re.search(r"\b4\b.*recordings.*\b3\b", project.fit().read_statistics("result")["note"][0])


def test_no_interval_for_constant_test_targets(project):
    project.rows = project.rows.assign(split=np.where(project.rows.index < 40, "test", "train"))
    project.rows.loc[:39, "valence"] = 50
    result = project.fit().read_statistics("result")
    assert result["low"].isna().all()
    assert "valence" in result["note"][0]
