"""Tests of inter-rater reliability against published examples, statsmodels, SciPy and the definitions."""

from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.inter_rater import aggregate_raters, fleiss_kappa

from affectnet.evaluation.raters import compute_reliability_coefficients, encode_label_sets

NAN = np.nan


def compute_coefficients(ratings, has_classes, speakers=None):
    """Return the table rows by coefficient. By default, each row is a cluster."""
    ratings = np.array(ratings, float)
    speakers = np.arange(len(ratings)) if speakers is None else speakers
    return {row["metric"]: row for row in compute_reliability_coefficients(ratings, speakers, has_classes)}


def sample_ratings(rng, row_count, rater_count, missing_rate=0.3):
    ratings = (rng.normal(size=(row_count, 1)) + rng.normal(size=(row_count, rater_count)) + 2).round().clip(0, 4)
    return np.where(rng.random(ratings.shape) < missing_rate, np.nan, ratings)


def compute_mean_distance(values, distance):
    return np.mean([distance(*pair) for pair in permutations(values, 2)])


def test_alpha_matches_krippendorff_example():
    ratings_by_rater = [
        [1, 2, 3, 3, 2, 1, 4, 1, 2, NAN, NAN, NAN],
        [1, 2, 3, 3, 2, 2, 4, 1, 2, 5, NAN, 3],
        [NAN, 3, 3, 3, 2, 3, 4, 2, 2, 5, 1, NAN],
        [1, 2, 3, 3, 2, 4, 4, 1, 2, 5, 1, NAN],
    ]
    ratings = np.transpose(ratings_by_rater)
    nominal = compute_coefficients(ratings, has_classes=True)["alpha_nominal"]
    assert (round(nominal["value"], 3), nominal["rows"], nominal["ratings"]) == (0.743, 11, 40)
    assert round(compute_coefficients(ratings, has_classes=False)["alpha_interval"]["value"], 3) == 0.849


def test_icc_matches_shrout_and_fleiss_example():
    ratings = [[9, 2, 5, 8], [6, 1, 3, 2], [8, 4, 6, 8], [7, 1, 2, 6], [10, 5, 6, 9], [6, 2, 4, 7]]
    coefficients = compute_coefficients(ratings, has_classes=False)
    assert [round(coefficients[name]["value"], 2) for name in ("icc_single", "icc_average")] == [0.17, 0.44]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 10**6), st.integers(2, 6))
def test_coefficients_match_definitions_with_missing_ratings(seed, rater_count):
    rng = np.random.default_rng(seed)
    ratings = sample_ratings(rng, 30, rater_count)
    rows = [row[~np.isnan(row)] for row in ratings if (~np.isnan(row)).sum() > 1]
    all_ratings, counts = np.concatenate(rows), np.array([len(row) for row in rows])

    def compute_alpha(distance):
        observed = np.average([compute_mean_distance(row, distance) for row in rows], weights=counts)
        return 1 - observed / compute_mean_distance(all_ratings, distance)

    priors = np.mean([np.bincount(row.astype(int), minlength=5) / len(row) for row in rows], axis=0)
    disagreement = np.mean([compute_mean_distance(row, np.not_equal) for row in rows])
    f_statistic = stats.f_oneway(*rows).statistic
    effective_raters = (len(all_ratings) - counts @ counts / len(all_ratings)) / (len(rows) - 1)
    expected = {
        "alpha_interval": compute_alpha(lambda first, second: (first - second) ** 2),
        "alpha_nominal": compute_alpha(np.not_equal),
        "fleiss_kappa": 1 - disagreement / (1 - priors @ priors),
        "icc_single": (f_statistic - 1) / (f_statistic - 1 + effective_raters),
    }
    # The coefficients are invariant to the order of the raters and to an offset of the scale.
    coefficients = compute_coefficients(rng.permuted(ratings, axis=1), has_classes=True)
    coefficients |= compute_coefficients(ratings + 1e6, has_classes=False)
    assert {name: coefficients[name]["value"] for name in expected} == pytest.approx(expected, abs=1e-8)


def test_kappa_matches_statsmodels():
    votes = sample_ratings(np.random.default_rng(0), 50, 4, missing_rate=0)
    expected = fleiss_kappa(aggregate_raters(votes)[0])
    assert compute_coefficients(votes, has_classes=True)["fleiss_kappa"]["value"] == pytest.approx(expected)


def test_alpha_and_kappa_of_label_sets_use_jaccard_distance():
    def compute_jaccard_distance(first, second):
        return 1 - len(first & second) / len(first | second)

    is_selected = np.random.default_rng(0).random((30, 3, 4)) < [0.6, 0.4, 0.2, 0.2]  # [rows, raters, labels]
    is_selected[:, :, 0] |= ~is_selected.any(2)
    rows = [[set(np.flatnonzero(mask)) for mask in row] for row in is_selected]
    observed = np.mean([compute_mean_distance(row, compute_jaccard_distance) for row in rows])
    expected = compute_mean_distance([labels for row in rows for labels in row], compute_jaccard_distance)
    indices, similarity = encode_label_sets(list(np.sort(np.where(is_selected, np.arange(4), np.nan)).swapaxes(0, 1)))
    alpha, kappa = compute_reliability_coefficients(indices, np.arange(30), has_classes=True, similarity=similarity)
    assert alpha["value"] == pytest.approx(1 - observed / expected)
    assert kappa["value"] == pytest.approx(1 - observed / (expected * 89 / 90))


@pytest.mark.parametrize("has_classes", [False, True])
def test_reliability_intervals_have_nominal_coverage(has_classes):
    rng = np.random.default_rng(0)

    def sample_coefficients(speakers):
        latent = 0.5 * rng.normal(size=speakers.max() + 1)[speakers] + rng.normal(size=len(speakers))
        ratings = (latent[:, None] + rng.normal(size=(len(speakers), 4)) + 2).round().clip(0, 4)
        return compute_coefficients(np.where(rng.random(ratings.shape) < 0.3, np.nan, ratings), has_classes, speakers)

    population = sample_coefficients(np.arange(200_000))
    speakers = np.repeat(np.arange(8), [10, 15, 20, 20, 30, 30, 40, 70])
    is_covered = pd.DataFrame(
        {name: row["low"] <= population[name]["value"] <= row["high"] for name, row in sample.items()}
        for sample in (sample_coefficients(speakers) for _ in range(300))
    )
    assert is_covered.mean().between(0.9, 0.99).all()


@pytest.mark.parametrize("has_classes", [False, True])
def test_missing_intervals_have_distinct_notes(has_classes):
    cases = {
        "constant ratings": ([[1, 1]] * 5, NAN),
        "perfect agreement": ([[0, 0], [1, 1], [2, 2]] * 2, 1),
        "three clusters": ([[0, 0], [1, 1], [2, 2], [1, NAN]], 1),
    }
    notes = {}
    for case, (ratings, expected_value) in cases.items():
        rows = compute_coefficients(ratings, has_classes).values()
        for row in rows:
            assert [row["value"], row["low"]] == pytest.approx([expected_value, NAN], nan_ok=True)
        (notes[case],) = {row["note"] for row in rows}
    assert len(set(notes.values()) - {""}) == 3
    assert "4" in notes["three clusters"] and "speakers" in notes["three clusters"]


@pytest.mark.parametrize("has_classes", [False, True])
def test_no_coefficients_with_one_doubly_rated_row(has_classes):
    assert not compute_coefficients([[1, NAN], [NAN, 2], [3, 3]], has_classes)
