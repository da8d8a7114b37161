"""Confidence intervals, p-values and chance levels from a delete-a-group jackknife over speakers or dialogues.

``affectnet.evaluation.resampling`` defines the layout of an *estimate*.
"""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import override

import numpy as np
import torch
from scipy import special, stats

from affectnet.data.targets import Target
from affectnet.evaluation.resampling import (
    CLUSTER_EFFECT,
    MAX_CLUSTERS,
    UNSTRATIFIED,
    VALUE,
    ReplicateBlock,
    ResamplingPlan,
    Stratum,
    compute_replicate_sums,
    pack_estimate,
)
from affectnet.models.metrics import (
    Scorer,
    compute_ccc_from_moments,
    compute_metrics_from_class_counts,
    compute_pearson_from_moments,
)

CONFIDENCE_LEVEL = 0.95
NO_INTERVAL = {"low": np.nan, "high": np.nan}
MAX_CORRELATION = 1 - 1e-12
MIN_POSITIVE = 1e-300
# The next two constants were calibrated by simulation, and benchmarks/intervals.py checks the coverage.
# The probability that the standard deviation of the clusters' mean errors exceeds its upper confidence limit.
CLUSTER_EFFECT_TAIL_PROBABILITY = 0.04
# Deleting one of a few speakers shifts both variances in Pearson's r too far, so its replicates delete this fraction.
PEARSON_DELETED_FRACTION = 0.6


class Jackknife(ABC):
    """A delete-a-group jackknife for a family of metrics. Each metric is the weighted mean of its stratum values.

    Args:
        clusters: Cluster labels, [rows], or [rows, 2] for two crossed clusterings.
        is_cross_validated: Whether the predictions are pooled out-of-fold predictions.
        strata: The corpora or test sets to average over.
    """

    max_clusters = MAX_CLUSTERS
    # Under cross-validation, each of two folds trains the other's model, so their scores covary. For a model without
    # signal, this adds the following multiple of the variance: 1 for ratings, and 2 / pi for their signs.
    cross_validation_inflation = 1.0

    def __init__(
        self, clusters: np.ndarray, is_cross_validated: bool = False, strata: Sequence[Stratum] = UNSTRATIFIED
    ) -> None:
        self.plan = ResamplingPlan(clusters, strata, self.max_clusters)
        self.has_intervals = self.plan.has_intervals
        self._variance_inflation = self.cross_validation_inflation if is_cross_validated else 0
        # The relative increase of the cluster effect at the chi-squared upper limit of its standard deviation. The
        # factor 2 converts a relative change of the standard deviation to one of the variance.
        degrees = self.plan.degrees_of_freedom
        upper_limit_ratio = np.sqrt(degrees / stats.chi2.ppf(CLUSTER_EFFECT_TAIL_PROBABILITY, degrees))
        self._cluster_effect_margin = 2 * (upper_limit_ratio - 1)

    def estimate_metrics(self, targets: np.ndarray, predictions: np.ndarray) -> dict[str, np.ndarray]:
        """Return each metric's estimate [2 + replicates] from ``targets`` and ``predictions``, both [rows]."""
        return self.plan.combine_blocks(
            lambda block: self._estimate_block_metrics(block, targets[block.rows], predictions[block.rows])
        )

    def estimate_chance_levels(self, targets: np.ndarray) -> dict[str, np.ndarray]:
        """Return each metric's estimate [2 + replicates] for the best predictor that knows only a row's stratum."""
        return self.plan.combine_blocks(lambda block: self._estimate_block_chance_levels(block, targets[block.rows]))

    def compute_score_interval(self, estimate: np.ndarray, metric: str, chance_level: float) -> dict[str, float]:
        """Return ``low`` and ``high`` of one model's score. They stay within the range of a built-in ``metric``."""
        if not self.has_intervals:
            return NO_INTERVAL
        low, high = self._compute_score_bounds(estimate, metric, self._compute_critical_values(estimate, chance_level))
        return {"low": low, "high": high}

    def compute_difference_interval(self, estimate: np.ndarray) -> dict[str, float]:
        """Return ``low`` and ``high`` of a contrast of scores: a difference, a Shapley value or an interaction."""
        if not self.has_intervals:
            return NO_INTERVAL
        wald_bounds = self._compute_wald_bounds(estimate, self._compute_critical_values(estimate, null_value=0))
        bounds = [*wald_bounds, self._compute_cluster_effect_bound(estimate)]
        return {"low": min(bounds), "high": max(bounds)}

    def compute_change(self, before: np.ndarray, after: np.ndarray) -> dict[str, float]:
        """Return the paired difference of two estimates as ``change``, ``change_low`` and ``change_high``."""
        difference = after - before
        interval = self.compute_difference_interval(difference)
        return {"change": difference[VALUE], "change_low": interval["low"], "change_high": interval["high"]}

    def compute_p_value(self, estimate: np.ndarray) -> float:
        """Return the two-sided p-value against 0. It is below 0.05 exactly if the difference interval excludes 0."""
        if not self.has_intervals:
            return np.nan
        value, cluster_effect = estimate[VALUE], estimate[CLUSTER_EFFECT]
        standard_error = self._compute_standard_error(estimate) * np.sqrt(1 + self._variance_inflation)
        t_statistic = abs(value) / max(standard_error, 1e-12)
        p_value = 2 * stats.t.sf(t_statistic, self.plan.compute_degrees_of_freedom(estimate))
        if value * cluster_effect < 0:  # A larger cluster effect would cancel the difference.
            degrees = self.plan.degrees_of_freedom
            tail_probability = stats.chi2.cdf(degrees / (1 - value / cluster_effect / 2) ** 2, degrees)
            p_value = max(p_value, tail_probability * (1 - CONFIDENCE_LEVEL) / CLUSTER_EFFECT_TAIL_PROBABILITY)
        return float(p_value)

    @abstractmethod
    def _estimate_block_metrics(
        self, block: ReplicateBlock, targets: np.ndarray, predictions: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Return each metric's estimate [2 + clusters] from the block's ``targets`` and ``predictions``."""

    @abstractmethod
    def _estimate_block_chance_levels(self, block: ReplicateBlock, targets: np.ndarray) -> dict[str, np.ndarray]:
        """Return the estimate [2 + clusters] of each metric's chance level from the block's ``targets``."""

    def _compute_standard_error(self, estimate: np.ndarray) -> float:
        return self.plan.compute_standard_error(estimate)

    def _compute_critical_values(self, estimate: np.ndarray, null_value: float) -> np.ndarray:
        """Return the interval's lower and upper offset in standard errors, [2].

        These are -t and t, except under cross-validation. There the variance grows by the factor 1 + c / (1 + z^2),
        where c is ``cross_validation_inflation`` and z is the true value's distance from ``null_value`` in standard
        errors. The interval then comes from inverting the t-test on a grid of true values.
        """
        t_quantile = special.stdtrit(self.plan.compute_degrees_of_freedom(estimate), (1 + CONFIDENCE_LEVEL) / 2)
        if not self._variance_inflation:
            return np.array([-t_quantile, t_quantile])
        grid = np.linspace(-1, 1, 2001) * t_quantile * np.sqrt(1 + self._variance_inflation)
        z_scores = grid + (estimate[VALUE] - null_value) / max(self._compute_standard_error(estimate), 1e-12)
        is_accepted = np.abs(grid) <= t_quantile * np.sqrt(1 + self._variance_inflation / (1 + z_scores**2))
        return grid[is_accepted][[0, -1]]

    def _compute_score_bounds(self, estimate: np.ndarray, metric: str, critical_values: np.ndarray) -> np.ndarray:
        """Return the lower and upper bound of a score, [2]. Subclasses compute them on a transformed scale."""
        return self._compute_wald_bounds(estimate, critical_values)

    def _compute_wald_bounds(self, estimate: np.ndarray, critical_values: np.ndarray) -> np.ndarray:
        return estimate[VALUE] + critical_values * self._compute_standard_error(estimate)

    def _compute_cluster_effect_bound(self, estimate: np.ndarray) -> float:
        """Return the value with the cluster effect at its upper confidence limit.

        A sample of few speakers rarely includes one with a large mean error, so the replicates understate that risk.
        """
        return estimate[VALUE] + self._cluster_effect_margin * estimate[CLUSTER_EFFECT]


class RegressionJackknife(Jackknife):
    """The jackknife of CCC, Pearson's r and RMSE, computed from each cluster's moments.

    Score intervals use Fisher's z-transform for the correlations, and the logarithm for RMSE.
    """

    @override
    def _estimate_block_metrics(
        self, block: ReplicateBlock, targets: np.ndarray, predictions: np.ndarray
    ) -> dict[str, np.ndarray]:
        # Centring prevents cancellation in the sums of squares. Constant predictions become exactly zero.
        x = (predictions - predictions.mean()) * (predictions != predictions[0]).any()
        y = targets - targets.mean()
        errors = predictions - targets
        mean_x, mean_y, mean_xy, mean_squared_error = _compute_replicate_means(block, [x, y, x * y, errors**2])
        covariance = mean_xy - mean_x * mean_y
        ccc = compute_ccc_from_moments(torch.from_numpy(covariance), torch.from_numpy(mean_squared_error))
        return {
            "ccc": pack_estimate(ccc.numpy()),
            "pearson": _estimate_pearson(block, x, y),
            "rmse": _estimate_rmse(block, mean_squared_error, errors),
        }

    @override
    def _estimate_block_chance_levels(self, block: ReplicateBlock, targets: np.ndarray) -> dict[str, np.ndarray]:
        """Score the mean of ``targets``, which has zero correlation and an RMSE equal to their standard deviation."""
        centered = targets - targets.mean()
        mean, mean_square = _compute_replicate_means(block, [centered, centered**2])
        zero = pack_estimate(np.zeros_like(mean))
        return {"ccc": zero, "pearson": zero, "rmse": _estimate_rmse(block, mean_square - mean**2, centered)}

    @override
    def _compute_score_bounds(self, estimate: np.ndarray, metric: str, critical_values: np.ndarray) -> np.ndarray:
        if metric != "rmse":
            return np.tanh(self._compute_wald_bounds(_apply_fisher_transform(estimate), critical_values))
        low, high = np.exp(self._compute_wald_bounds(np.log(estimate.clip(min=MIN_POSITIVE)), critical_values))
        return np.array([low, max(high, self._compute_cluster_effect_bound(estimate))])


class ClassificationJackknife(Jackknife):
    """The jackknife of weighted F1, UAR, macro F1 and accuracy, computed from each cluster's class counts.

    Score intervals use the logit scale, or the Clopper-Pearson interval if the score is 0 or 1 or has no variance.
    """

    cross_validation_inflation = 2 / np.pi

    def __init__(
        self,
        clusters: np.ndarray,
        class_count: int,
        is_cross_validated: bool = False,
        strata: Sequence[Stratum] = UNSTRATIFIED,
    ) -> None:
        super().__init__(clusters, is_cross_validated, strata)
        self._class_count = class_count

    @override
    def _estimate_block_metrics(
        self, block: ReplicateBlock, targets: np.ndarray, predictions: np.ndarray
    ) -> dict[str, np.ndarray]:
        true_positives = self._count_classes(block, targets, weights=targets == predictions)
        counts = true_positives, self._count_classes(block, targets), self._count_classes(block, predictions)
        metrics = compute_metrics_from_class_counts(*map(torch.from_numpy, counts))
        return {metric: pack_estimate(values.numpy()) for metric, values in metrics.items()}

    @override
    def _estimate_block_chance_levels(self, block: ReplicateBlock, targets: np.ndarray) -> dict[str, np.ndarray]:
        chance_levels = compute_class_chance_levels(self._count_classes(block, targets))
        return {metric: pack_estimate(values) for metric, values in chance_levels.items()}

    @override
    def _compute_standard_error(self, estimate: np.ndarray) -> float:
        # A few speakers can have equal counts by chance. The binomial standard error then replaces the jackknife's.
        jackknife_error = super()._compute_standard_error(estimate)
        proportion = min(abs(estimate[VALUE]), 1)
        binomial_error = np.sqrt(proportion * (1 - proportion) / self.plan.effective_row_count)
        return binomial_error if jackknife_error < binomial_error / 8 else jackknife_error

    @override
    def _compute_score_bounds(self, estimate: np.ndarray, metric: str, critical_values: np.ndarray) -> np.ndarray:
        proportion = estimate[VALUE]
        margins = critical_values * self._compute_standard_error(estimate)
        if margins[1] > 1e-12 and 0 < proportion < 1:
            return special.expit(special.logit(proportion) + margins / (proportion * (1 - proportion)))
        row_count = round(self.plan.effective_row_count)
        return np.array(stats.binomtest(round(proportion * row_count), row_count).proportion_ci(CONFIDENCE_LEVEL))

    def _count_classes(
        self, block: ReplicateBlock, labels: np.ndarray, weights: np.ndarray | None = None
    ) -> np.ndarray:
        """Count ``labels`` [rows] in the full sample and in each replicate, [1 + clusters, classes]."""
        flat_indices = block.cluster_of_row * self._class_count + labels.astype(int)
        counts = np.bincount(flat_indices, weights, block.cluster_count * self._class_count)
        return compute_replicate_sums(counts.reshape(-1, self._class_count))


class CustomMetricJackknife(Jackknife):
    """The jackknife of a scorer's custom metrics. Each metric is called once for each replicate."""

    max_clusters = 30
    permutation_count = 20

    def __init__(
        self,
        clusters: np.ndarray,
        scorer: Scorer,
        is_cross_validated: bool = False,
        strata: Sequence[Stratum] = UNSTRATIFIED,
    ) -> None:
        super().__init__(clusters, is_cross_validated, strata)
        self._scorer = scorer

    @override
    def _estimate_block_metrics(
        self, block: ReplicateBlock, targets: np.ndarray, predictions: np.ndarray
    ) -> dict[str, np.ndarray]:
        return {
            metric: self._estimate_metric(block, metric, targets, predictions) for metric in self._scorer.custom_metrics
        }

    @override
    def _estimate_block_chance_levels(self, block: ReplicateBlock, targets: np.ndarray) -> dict[str, np.ndarray]:
        """Take the best of the constant predictors and of the mean over random permutations of ``targets``."""
        rng = np.random.default_rng(0)
        constants = [np.full(len(targets), value) for value in self._scorer.target.get_constant_baselines(targets)]
        permutations = [rng.permutation(targets) for _ in range(self.permutation_count)]
        chance_levels = {}
        for metric in self._scorer.custom_metrics:
            with warnings.catch_warnings(action="ignore"):  # A correlation with a constant is undefined.
                candidates = [self._estimate_metric(block, metric, targets, constant) for constant in constants]
            permuted = [self._estimate_metric(block, metric, targets, permutation) for permutation in permutations]
            candidates.append(np.mean(permuted, axis=0))
            signed_scores = [self._scorer.get_sign(metric) * candidate[VALUE] for candidate in candidates]
            chance_levels[metric] = candidates[np.nan_to_num(signed_scores, nan=-np.inf).argmax()]
        return chance_levels

    def _estimate_metric(
        self, block: ReplicateBlock, metric: str, targets: np.ndarray, predictions: np.ndarray
    ) -> np.ndarray:
        selections: list[np.ndarray | slice] = [slice(None)]
        for cluster in range(block.cluster_count):
            # Deleting a block's only cluster would leave no rows.
            selections.append(block.cluster_of_row != cluster if block.cluster_count > 1 else slice(None))
        scores = [self._scorer.compute_metric(predictions[rows], targets[rows], metric) for rows in selections]
        return pack_estimate(np.array(scores))


def create_jackknife(
    target: Target, clusters: np.ndarray, is_cross_validated: bool = False, strata: Sequence[Stratum] = UNSTRATIFIED
) -> Jackknife:
    """Create the jackknife of the built-in metrics of ``target``. The other arguments are those of ``Jackknife``."""
    if target.classes:
        return ClassificationJackknife(clusters, len(target.classes), is_cross_validated, strata)
    return RegressionJackknife(clusters, is_cross_validated, strata)


def compute_class_chance_levels(class_counts: np.ndarray) -> dict[str, np.ndarray]:
    """Return the best expected value of each classification metric for a predictor that ignores its input.

    Args:
        class_counts: Rows of each class, [samples, classes]. The first sample determines the majority class.

    Returns:
        Each metric's chance level, [samples].

    >>> levels = compute_class_chance_levels(np.array([[80.0, 10, 10, 0]]))
    >>> {metric: round(float(values[0]), 3) for metric, values in levels.items()}
    {'wf1': 0.711, 'uar': 0.333, 'macro_f1': 0.333, 'accuracy': 0.8}
    """
    priors = class_counts / class_counts.sum(1, keepdims=True)
    uniform_rate = 1 / (class_counts > 0).sum(1)
    return {
        "wf1": _compute_weighted_f1_chance_level(priors),
        "uar": uniform_rate,
        "macro_f1": uniform_rate,
        "accuracy": priors[:, priors[0].argmax()],
    }


def _compute_weighted_f1_chance_level(priors: np.ndarray) -> np.ndarray:
    r"""Return the highest weighted F1 [samples] of random predictions, for the class ``priors`` [samples, classes].

    A class with prior p that is predicted at the rate q has an F1 of 2pq / (p + q). The optimal rates are
    :math:`q = \max(0, c p^{3/2} - p)`, where c makes them sum to 1.
    """
    descending = -np.sort(-priors)
    # Candidate k for c assumes that only the k most frequent classes are predicted. The correct one is the smallest.
    multiplier = ((1 + descending.cumsum(1)) / (descending**1.5).cumsum(1)).min(1, keepdims=True)
    rates = (multiplier * priors**1.5 - priors).clip(min=0)
    return (2 * priors**2 * rates / (priors + rates).clip(min=MIN_POSITIVE)).sum(1)


def _compute_replicate_means(
    block: ReplicateBlock, variables: list[np.ndarray], deleted_fraction: float = 1
) -> np.ndarray:
    """Average each of ``variables`` [rows] in the full sample and in each replicate, [variables, 1 + clusters]."""
    cluster_sums = np.stack([np.bincount(block.cluster_of_row, weights) for weights in [None, *variables]], axis=1)
    row_counts, *totals = compute_replicate_sums(cluster_sums, deleted_fraction).T
    return np.stack(totals) / row_counts.clip(min=MIN_POSITIVE)


def _apply_fisher_transform(correlations: np.ndarray) -> np.ndarray:
    return np.arctanh(correlations.clip(-MAX_CORRELATION, MAX_CORRELATION))


def _estimate_pearson(block: ReplicateBlock, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the estimate [2 + clusters] of Pearson's r between the centred variables ``x`` and ``y``, both [rows].

    Each replicate deletes the fraction d = ``PEARSON_DELETED_FRACTION`` of a cluster. Its deviation on Fisher's z scale
    is extrapolated to a full deletion by (1 - d f) / (d (1 - f)), where f is the cluster's fraction of the rows. That
    factor is exact for a mean.
    """
    deleted, fractions = PEARSON_DELETED_FRACTION, block.cluster_fractions
    mean_x, mean_y, mean_xx, mean_yy, mean_xy = _compute_replicate_means(block, [x, y, x * x, y * y, x * y], deleted)
    moments = mean_xy - mean_x * mean_y, mean_xx - mean_x**2, mean_yy - mean_y**2
    correlations = compute_pearson_from_moments(*map(torch.from_numpy, moments)).numpy()
    extrapolation = (1 - deleted * fractions) / (deleted * (1 - fractions).clip(min=1e-12))
    z = _apply_fisher_transform(correlations)
    return pack_estimate(np.r_[correlations[0], np.tanh(z[0] + extrapolation * (z[1:] - z[0]))])


def _estimate_rmse(block: ReplicateBlock, mean_squared_errors: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Return the estimate [2 + clusters] of RMSE from ``mean_squared_errors`` [1 + clusters] and ``errors`` [rows].

    The cluster effect is V / (2 RMSE), the first-order contribution of the variance V of the clusters' mean errors.
    """
    fractions = block.cluster_fractions
    mean_errors = np.bincount(block.cluster_of_row, errors - errors.mean()) / (fractions * len(errors))
    between_variance = fractions @ mean_errors**2 / max(1 - float(fractions @ fractions), 1e-12)
    rmse = np.sqrt(mean_squared_errors.clip(min=0))
    return pack_estimate(rmse, float(between_variance) / max(2 * rmse[0], MIN_POSITIVE))
