"""Feature contributions to the test score: alone, added to all other features, Shapley values and interactions."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import comb

from affectnet.evaluation.paired_tests import MetricEstimate
from affectnet.evaluation.resampling import REPLICATES, VALUE
from affectnet.evaluation.target_results import TargetResults
from affectnet.runs.scopes import ALL_FOLDS

ALONE, UNIQUE, SHAPLEY = CONTRIBUTION_KINDS = ("alone", "unique", "shapley")

type SubsetScores = Mapping[frozenset[str], MetricEstimate]


def compute_interaction_index(scores: np.ndarray, *players: int) -> np.ndarray:
    r"""Return the exact Shapley interaction index of ``players`` (Grabisch and Roubens, 1999).

    .. math:: I(S) = \sum_T \frac{(-1)^{|S \setminus T|}}{(m + 1) \binom{m}{|T \setminus S|}} v(T), \quad m = n - |S|

    For one player, this is the Shapley value. For a pair, it is positive for synergy and negative for redundancy.

    Args:
        scores: The score v of each subset T of the n players, indexed by the subset's bit mask, [2 ** n, ...].
        players: The indices of the players in S.

    Returns:
        An array of shape [...].

    >>> scores = np.array([0.0, 0.25, 0.5, 1.0])
    >>> [float(compute_interaction_index(scores, *players)) for players in [(0,), (1,), (0, 1)]]
    [0.375, 0.625, 0.25]
    """
    subset_masks = np.arange(len(scores))
    player_mask = sum(1 << player for player in players)
    other_count = len(scores).bit_length() - 1 - len(players)
    signs = (-1.0) ** np.bitwise_count(player_mask & ~subset_masks)
    weights = 1 / ((other_count + 1) * comb(other_count, np.bitwise_count(subset_masks & ~player_mask)))
    return np.tensordot(signs * weights, scores, axes=1)


def compute_contributions(
    target: TargetResults, scores: SubsetScores, chance_estimate: np.ndarray
) -> Iterator[dict[str, Any]]:
    """Yield the rows of contributions.csv: each variant, feature and kind whose feature combinations were trained.

    Args:
        target: The results of one target in one scope.
        scores: The main metric of each trained feature combination.
        chance_estimate: The estimate of the chance level, which is the score of the empty set, [2 + replicates].
    """
    estimates = {frozenset[str](): chance_estimate} | {subset: score.estimate for subset, score in scores.items()}
    for variant, features in target.variant_features.items():
        for feature, kind, contrast in _iter_contrasts(target, features, estimates):
            value, low, high = contrast["value"], contrast["low"], contrast["high"]
            if target.scorer.get_sign(target.metric) < 0:  # Contributions are stored as gains.
                value, low, high = -value, -high, -low
            yield {
                "variant": variant,
                "feature": feature,
                "kind": kind,
                "value": value,
                "low": low,
                "high": high,
                "score": contrast.get("score", np.nan),
                "reference": contrast.get("reference", np.nan),
                "transcribed": feature in target.transcribed_features,
            }


def compute_attributions(
    target: TargetResults, scores: SubsetScores, chance_estimate: np.ndarray, order: int
) -> Iterator[dict[str, Any]]:
    """Yield the rows of shapley.csv (``order`` 1) or interactions.csv (``order`` 2), in the metric's direction.

    A variant has rows only if all of its feature combinations were trained. The other arguments are those of
    ``compute_contributions``.
    """
    jackknife = target.jackknives[target.metric]
    for variant, features in target.variant_features.items():
        if len(features) < 2 or not _has_all_subsets(features, scores):
            continue
        empty_score = MetricEstimate(chance_estimate, _compute_fold_chance_levels(target))
        subset_scores = [empty_score, *(scores[subset] for subset in _list_subsets(features)[1:])]
        estimates = np.stack([score.estimate for score in subset_scores])
        fold_scores = np.stack([score.by_fold for score in subset_scores])
        for players in combinations(range(len(features)), order):
            estimate = compute_interaction_index(estimates, *players)
            fold_values = pd.Series(compute_interaction_index(fold_scores, *players))
            yield {
                "variant": variant,
                **{column: features[player] for column, player in zip(("feature", "other"), players, strict=False)},
                "value": estimate[VALUE],
                **jackknife.compute_difference_interval(estimate),
                "fold_mean": fold_values.mean(),
                "fold_sd": fold_values.std(),
            }


def _iter_contrasts(
    target: TargetResults, features: Sequence[str], estimates: Mapping[frozenset[str], np.ndarray]
) -> Iterator[tuple[str, str, dict[str, float]]]:
    """Yield each feature and kind of contribution, with its value and interval in the metric's direction."""
    full_set, subset_estimates = frozenset(features), None
    if _has_all_subsets(features, estimates):
        subset_estimates = np.stack([estimates[subset] for subset in _list_subsets(features)])
    for player, feature in enumerate(features):
        pairs = {ALONE: (frozenset([feature]), frozenset[str]()), UNIQUE: (full_set, full_set - {feature})}
        if len(features) == 1:
            pairs[SHAPLEY] = pairs[ALONE]
        for kind, (subset, reference) in pairs.items():
            if subset in estimates and reference in estimates:
                yield feature, kind, _compare_estimates(target, estimates[subset], estimates[reference])
        if subset_estimates is not None and len(features) > 1:
            shapley_estimate = compute_interaction_index(subset_estimates, player)
            interval = target.jackknives[target.metric].compute_difference_interval(shapley_estimate)
            yield feature, SHAPLEY, {"value": shapley_estimate[VALUE], **interval}


def _compare_estimates(target: TargetResults, estimate: np.ndarray, reference: np.ndarray) -> dict[str, float]:
    """Return the paired difference of two estimates, its interval and both scores."""
    jackknife, reference_score = target.jackknives[target.metric], reference[VALUE]
    if np.allclose(reference[REPLICATES], reference_score, rtol=0, atol=1e-12):
        # Against a constant, such as the chance level of CCC, shift the score interval so that the tables agree.
        score_interval = jackknife.compute_score_interval(estimate, target.metric, reference_score)
        interval = {name: bound - reference_score for name, bound in score_interval.items()}
    else:
        interval = jackknife.compute_difference_interval(estimate - reference)
    score = estimate[VALUE]
    return {"value": score - reference_score, **interval, "score": score, "reference": reference_score}


def _compute_fold_chance_levels(target: TargetResults) -> np.ndarray:
    """Return the chance level of the main metric on each fold's test rows, [folds]."""
    chance_levels = []
    for fold in target.get_fold_scores("test").columns:
        rows = target.rows[target.rows["fold"].isin([fold, ALL_FOLDS])]
        jackknife = target.create_jackknives(rows)[target.metric]
        chance_levels.append(jackknife.estimate_chance_levels(rows["truth"].to_numpy())[target.metric][VALUE])
    return np.array(chance_levels)


def _list_subsets(features: Sequence[str]) -> list[frozenset[str]]:
    """Return every subset of ``features``, indexed by its bit mask.

    >>> [sorted(subset) for subset in _list_subsets(["a", "b"])]
    [[], ['a'], ['b'], ['a', 'b']]
    """
    masks = range(2 ** len(features))
    return [frozenset(name for bit, name in enumerate(features) if mask >> bit & 1) for mask in masks]


def _has_all_subsets(features: Sequence[str], scores: Mapping[frozenset[str], object]) -> bool:
    """Return whether ``scores`` has every non-empty subset of ``features``."""
    sizes = range(1, len(features) + 1)
    return all(frozenset(subset) in scores for size in sizes for subset in combinations(features, size))
