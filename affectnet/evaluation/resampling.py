"""The resampling plan of a stratified delete-a-group jackknife, and its variance estimator.

A *clustering* partitions the rows into clusters, and each *replicate* deletes one cluster. Crossed speakers and
dialogues have three clusterings: the speakers, the dialogues and their intersections.

An *estimate* is an array of shape [2 + replicates]:

- ``estimate[VALUE]`` is the metric on all rows.
- ``estimate[CLUSTER_EFFECT]`` is the part of that value which is due to the clusters' mean errors. Only RMSE has one.
- ``estimate[REPLICATES]`` is the metric in each replicate.

A linear combination of estimates, such as a paired difference or a Shapley value, is an estimate too.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

VALUE, CLUSTER_EFFECT, REPLICATES = 0, 1, slice(2, None)
MIN_CLUSTERS = 4
# More clusters are merged at random into this many groups, which stay independent. This bounds time and memory.
MAX_CLUSTERS = 5000
# Bell and McCaffrey's degrees of freedom are conservative for a few unequal clusters, so they are blended with n - 1.
# The weight was calibrated by simulation, and benchmarks/intervals.py checks the coverage.
BELL_MCCAFFREY_WEIGHT = 0.7
MIN_VARIANCE = 1e-24


class Stratum(NamedTuple):
    """The row indices of one corpus or test set, and the weight of its score in the mean over strata."""

    rows: np.ndarray | slice
    weight: float


UNSTRATIFIED = (Stratum(slice(None), 1.0),)


@dataclass(frozen=True, eq=False)
class ReplicateBlock:
    """The replicates of one stratum under one clustering.

    Attributes:
        clustering: Index of the clustering.
        rows: Row indices of the stratum.
        weight: Weight of the stratum.
        cluster_of_row: Each row's cluster, numbered from 0 within the block, [stratum rows].
        cluster_fractions: Each cluster's fraction of the stratum's rows, [clusters].
        replicates: Index of the replicate that deletes each cluster, [clusters].
    """

    clustering: int
    rows: np.ndarray | slice
    weight: float
    cluster_of_row: np.ndarray
    cluster_fractions: np.ndarray
    replicates: np.ndarray

    @property
    def cluster_count(self) -> int:
        return len(self.cluster_fractions)


class ResamplingPlan:
    r"""The replicates of a delete-a-group jackknife for the weighted mean of a metric over strata.

    Within one clustering, the variance of an estimate is

    .. math:: \sum_g (1 - f_g) (\hat\theta_{(g)} - \hat\theta)^2

    where :math:`f_g` is cluster g's fraction of its stratum's rows, and :math:`\hat\theta_{(g)}` is the replicate that
    deletes it. For n equal clusters, the factor is the usual (n - 1) / n.

    Args:
        clusters: Cluster labels, [rows], or [rows, 2] for two crossed clusterings.
        strata: The strata, whose weights sum to 1.
        max_clusters: Maximum number of replicates in each clustering.

    Attributes:
        replicate_of_row: Index of the replicate that deletes each row, [clusterings, rows].
        has_intervals: Whether there are enough clusters for a confidence interval.
        degrees_of_freedom: The degrees of freedom that follow from the cluster sizes alone.
        effective_row_count: Kish's effective sample size of the weighted rows.
    """

    def __init__(
        self, clusters: np.ndarray, strata: Sequence[Stratum] = UNSTRATIFIED, max_clusters: int = MAX_CLUSTERS
    ) -> None:
        cluster_indices = index_clusters(clusters, max_clusters).T
        cluster_counts = cluster_indices.max(1) + 1
        self.replicate_of_row = cluster_indices + (cluster_counts.cumsum() - cluster_counts)[:, None]
        self._blocks = [
            _create_block(clustering, stratum, replicate_of_row)
            for clustering, replicate_of_row in enumerate(self.replicate_of_row)
            for stratum in strata
        ]
        # Arrays over the blocks are [clusterings, strata]. The slice [:2] excludes the intersection of two clusterings.
        shape = len(cluster_indices), len(strata)
        block_sizes = np.reshape([block.cluster_count for block in self._blocks], shape)
        self.has_intervals = (
            cluster_counts[:2].min() >= MIN_CLUSTERS and (block_sizes[:2] - 1).sum(1).min() >= MIN_CLUSTERS - 1
        )
        self.effective_row_count = 1 / sum(
            block.weight**2 / len(block.cluster_of_row) for block in self._blocks[: len(strata)]
        )

        self._block_degrees = np.reshape(
            [compute_cluster_degrees_of_freedom(block.cluster_fractions) for block in self._blocks], shape
        )
        # The blocks' relative variances if all clusters have equal variance.
        relative_variances = np.reshape(
            [block.weight**2 * (block.cluster_fractions @ block.cluster_fractions) for block in self._blocks], shape
        )
        relative_variances[block_sizes < 2] = MIN_VARIANCE
        degrees = _pool_degrees_of_freedom(relative_variances.T, self._block_degrees.T)
        degrees = np.minimum(degrees, (cluster_counts - 1).clip(min=1))[:2]
        self.degrees_of_freedom = float(degrees.min())
        self._coarsest_clustering_index = int(degrees.argmin())

        self._block_of_replicate, self._variance_weights = _weight_replicates(self._blocks, cluster_counts.sum())
        # A stratum with a single cluster has no variance estimate, so it gets the other strata's mean cluster variance.
        stratum_sizes = block_sizes.min(0)
        is_singleton = stratum_sizes < 2
        inflation = 1 + is_singleton.sum() * stratum_sizes / max((~is_singleton).sum(), 1)
        self._variance_weights *= inflation[self._block_of_replicate % len(strata)]

    def combine_blocks(
        self, estimate_block: Callable[[ReplicateBlock], Mapping[str, np.ndarray]]
    ) -> dict[str, np.ndarray]:
        """Return each metric's estimate of the weighted mean over the strata, [2 + replicates].

        Args:
            estimate_block: Returns each metric's estimate within one block, [2 + clusters of the block].
        """
        if len(self._blocks) == 1:
            return dict(estimate_block(self._blocks[0]))
        estimates: dict[str, np.ndarray] = {}
        for block in self._blocks:
            for metric, block_estimate in estimate_block(block).items():
                estimate = estimates.setdefault(metric, np.zeros(REPLICATES.start + len(self._variance_weights)))
                deviations = block_estimate[REPLICATES] - block_estimate[VALUE]
                estimate[REPLICATES][block.replicates] += block.weight * deviations
                if block.clustering == self._coarsest_clustering_index:
                    estimate[[VALUE, CLUSTER_EFFECT]] += block.weight * block_estimate[[VALUE, CLUSTER_EFFECT]]
        for estimate in estimates.values():
            estimate[REPLICATES] += estimate[VALUE]
        return estimates

    def compute_deviations(self, estimate: np.ndarray) -> np.ndarray:
        """Return the scaled deviations [replicates], whose squares sum to the variance within each clustering."""
        return np.sqrt(self._variance_weights) * (estimate[REPLICATES] - estimate[VALUE])

    def compute_standard_error(self, estimate: np.ndarray) -> float:
        """Return the jackknife standard error of ``estimate[VALUE]``."""
        return float(np.sqrt(combine_variances(self._compute_block_variances(estimate)).sum()))

    def compute_degrees_of_freedom(self, estimate: np.ndarray) -> float:
        """Return Satterthwaite's degrees of freedom of ``estimate``, pooled over clusterings and then strata."""
        if len(self._blocks) == 1:
            return self.degrees_of_freedom
        block_variances = self._compute_block_variances(estimate).clip(min=MIN_VARIANCE)
        stratum_variances = combine_variances(block_variances)
        stratum_degrees = stratum_variances**2 / (block_variances**2 / self._block_degrees).sum(0)
        one_way_degrees = self._block_degrees[:2]
        stratum_degrees = stratum_degrees.clip(one_way_degrees.min(0), one_way_degrees.max(0))
        degrees = _pool_degrees_of_freedom(stratum_variances, stratum_degrees)
        if len(stratum_variances) == 1:
            return float(degrees)
        # A small stratum's variance is often underestimated, which inflates the degrees of freedom. The harmonic mean
        # with the design-based value limits that.
        return float(2 / (1 / degrees + 1 / self.degrees_of_freedom))

    def _compute_block_variances(self, estimate: np.ndarray) -> np.ndarray:
        """Return each block's variance, [clusterings, strata]."""
        squares = self.compute_deviations(estimate) ** 2
        return np.bincount(self._block_of_replicate, squares, len(self._blocks)).reshape(self._block_degrees.shape)


def compute_replicate_sums(cluster_sums: np.ndarray, deleted_fraction: float = 1) -> np.ndarray:
    """Return the total over all clusters, and then the total without each cluster. A single cluster is not deleted.

    Args:
        cluster_sums: Sums within each cluster, [clusters, statistics].
        deleted_fraction: The fraction of a cluster's weight that its replicate deletes.

    Returns:
        An array of shape [1 + clusters, statistics].
    """
    total = cluster_sums.sum(0, keepdims=True, dtype=float)
    replicates = total - deleted_fraction * cluster_sums if len(cluster_sums) > 1 else total
    return np.concatenate([total, replicates])


def pack_estimate(values: np.ndarray, cluster_effect: float = 0.0) -> np.ndarray:
    """Return an estimate [2 + replicates] from the full-sample value followed by the replicates, [1 + replicates]."""
    return np.concatenate([values[:1], [cluster_effect], values[1:]])


def index_clusters(clusters: np.ndarray, max_clusters: int = MAX_CLUSTERS) -> np.ndarray:
    """Map cluster labels to indices below ``max_clusters``, and append the intersection of two crossed clusterings.

    Args:
        clusters: Cluster labels, [rows] or [rows, 2].
        max_clusters: Clusters beyond this count are merged at random, with a fixed seed.

    Returns:
        Cluster indices, [rows, 1] or [rows, 3].

    >>> index_clusters(np.array([["ann", "call 1"], ["ann", "call 2"], ["bo", "call 2"]])).max(0).tolist()
    [1, 1, 2]
    """
    codes = [pd.factorize(column, sort=True)[0] for column in clusters.reshape(len(clusters), -1).T]
    if len(codes) == 2:
        codes.append(pd.factorize(codes[0] * len(clusters) + codes[1], sort=True)[0])
    return np.stack([np.random.default_rng(0).permutation(code.max() + 1)[code] % max_clusters for code in codes], 1)


def combine_variances(variances: np.ndarray) -> np.ndarray:
    """Reduce ``variances`` [clusterings, ...] to the two-way cluster-robust variance [...].

    The formula is V1 + V2 - V12 (Cameron, Gelbach and Miller, 2011), bounded below by both one-way variances.

    >>> combine_variances(np.array([[4.0, 4.0], [3.0, 1.0], [2.0, 2.0]])).tolist()
    [5.0, 4.0]
    """
    if len(variances) == 1:
        return variances[0]
    first, second, intersection = variances
    return np.maximum(first + second - intersection, np.maximum(first, second))


def compute_cluster_degrees_of_freedom(cluster_fractions: np.ndarray) -> float:
    """Return the degrees of freedom of a mean over clusters with ``cluster_fractions`` [clusters] of the rows.

    The result is a weighted harmonic mean of n - 1 and of Bell and McCaffrey's (2002) approximation, which is lower for
    unequal clusters.

    >>> [round(compute_cluster_degrees_of_freedom(np.array(f)), 1) for f in ([0.25] * 4, [0.7, 0.1, 0.1, 0.1])]
    [3.0, 1.8]
    """
    cluster_count = len(cluster_fractions)
    if cluster_count < 2:
        return 1.0
    terms = cluster_fractions**2 / (1 - cluster_fractions)
    bell_mccaffrey = 1 / (cluster_fractions @ cluster_fractions + terms.sum() ** 2 - terms @ terms)
    return float(1 / (BELL_MCCAFFREY_WEIGHT / bell_mccaffrey + (1 - BELL_MCCAFFREY_WEIGHT) / (cluster_count - 1)))


def _pool_degrees_of_freedom(variances: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    """Return Satterthwaite's degrees of freedom, sum(v)^2 / sum(v^2 / df), with sums over the first axis."""
    return variances.sum(0) ** 2 / (variances**2 / degrees).sum(0)


def _create_block(clustering: int, stratum: Stratum, replicate_of_row: np.ndarray) -> ReplicateBlock:
    replicates, cluster_of_row, sizes = np.unique(
        replicate_of_row[stratum.rows], return_inverse=True, return_counts=True
    )
    return ReplicateBlock(clustering, stratum.rows, stratum.weight, cluster_of_row, sizes / sizes.sum(), replicates)


def _weight_replicates(blocks: Sequence[ReplicateBlock], replicate_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each replicate's block index and the weight of its squared deviation, both [replicates].

    A cluster that spans several strata is assigned to the stratum in which its fraction of the rows is largest.
    """
    block_of_replicate = np.zeros(replicate_count, int)
    fractions = np.zeros(replicate_count)
    for block_index, block in enumerate(blocks):
        is_largest = (block.cluster_fractions > fractions[block.replicates]) & (block.cluster_count > 1)
        block_of_replicate[block.replicates[is_largest]] = block_index
        fractions[block.replicates[is_largest]] = block.cluster_fractions[is_largest]
    return block_of_replicate, 1 - fractions
