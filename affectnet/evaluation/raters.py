"""Inter-rater agreement and reliability, and a model's scores against individual raters.

A rater's *annotations* are an array [rows, labels] of ratings or class indices. Each row is sorted with NaN last, and
only a classification target can have several labels in a row.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
from scipy import sparse

from affectnet.data.targets import make_target
from affectnet.evaluation.clusters import find_strata
from affectnet.evaluation.jackknife import MAX_CORRELATION, NO_INTERVAL, RegressionJackknife
from affectnet.evaluation.resampling import MIN_CLUSTERS, VALUE, ReplicateBlock, compute_replicate_sums, pack_estimate
from affectnet.evaluation.target_results import TargetResults
from affectnet.runs.scopes import ALL_FOLDS

ICC_SINGLE, ICC_AVERAGE = "icc_single", "icc_average"
# The value of the column "against" in agreement.csv for the leave-one-rater-out mean.
OTHER_RATERS_MEAN = "mean of the others"
# Bounds the memory of a product with the label similarity matrix, which may be dense.
SIMILARITY_BATCH_SIZE = 2048


def score_against_raters(
    target: TargetResults, predictions_by_fold: Mapping[str, np.ndarray]
) -> Iterator[dict[str, Any]]:
    """Yield one model's rows of raters.csv, from each fold's predictions [rows] with NaN outside the fold."""
    for rater, annotations in target.raters.items():
        scores = {
            fold: score_against_rater(target, annotations, predictions)
            for fold, predictions in predictions_by_fold.items()
        }
        pooled_score = scores.pop(ALL_FOLDS)
        fold_scores = [score for score in scores.values() if not np.isnan(score)]
        yield {
            "rater": rater,
            "rows": count_rated_rows(annotations),
            "test_mean": np.mean(fold_scores) if fold_scores else np.nan,
            "test_all": pooled_score,
        }


def score_against_rater(target: TargetResults, annotations: np.ndarray, predictions: np.ndarray) -> float:
    """Score ``predictions`` [rows] against one rater's ``annotations``. Any of the rater's labels is a match."""
    references, _ = _resolve_label_sets(annotations, predictions[:, None])
    if target.classes:
        # Labels outside the classes never match. They count as one class, or each of them would lower the UAR.
        references = references.clip(max=len(target.classes))
    return compute_stratified_score(target, references, predictions)


def compute_pairwise_agreement(target: TargetResults) -> Iterator[dict[str, Any]]:
    """Yield the rows of agreement.csv: each pair of raters, and each rater against the mean of the other ratings."""
    target = target.include_unlabelled_rows()
    pairs = [(rater, other, target.raters[other]) for rater, other in combinations(target.raters, 2)]
    for rater, means in compute_leave_one_rater_out_means(target).items():
        pairs.append((rater, OTHER_RATERS_MEAN, means[:, None]))
    for rater, reference_name, reference_annotations in pairs:
        references, values = _resolve_label_sets(reference_annotations, target.raters[rater])
        yield {
            "rater": rater,
            "against": reference_name,
            "rows": _find_complete_pairs(values, references).sum(),
            "value": compute_stratified_score(target, references, values),
        }


def count_rated_rows(annotations: np.ndarray) -> int:
    """Count the rows in which ``annotations`` has a rating or a label."""
    return int((~np.isnan(annotations[:, 0])).sum())


def compute_leave_one_rater_out_means(target: TargetResults) -> dict[str, np.ndarray]:
    """Return the mean of the other raters' ratings [rows] for each rater, or an empty dict for classes."""
    if len(target.raters) < 2 or target.classes:
        return {}
    ratings = np.hstack(list(target.raters.values())).T  # [raters, rows]
    filled_ratings, is_rated = np.nan_to_num(ratings), ~np.isnan(ratings)
    other_counts = is_rated.sum(0) - is_rated
    means = (filled_ratings.sum(0) - filled_ratings) / np.where(other_counts, other_counts, np.nan)
    return dict(zip(target.raters, means, strict=True))


def compute_stratified_score(target: TargetResults, references: np.ndarray, predictions: np.ndarray) -> float:
    """Average ``compute_pooled_score`` over the strata in which it is defined. Both arrays cover ``target.rows``."""
    strata = find_strata(target.rows)
    scores = np.array([compute_pooled_score(target, references[rows], predictions[rows]) for rows, _ in strata])
    weights = np.array([stratum.weight for stratum in strata])
    is_defined = ~np.isnan(scores)
    return float(np.average(scores[is_defined], weights=weights[is_defined])) if is_defined.any() else np.nan


def compute_pooled_score(target: TargetResults, references: np.ndarray, predictions: np.ndarray) -> float:
    """Return the target's computable metric on the rows where neither array is NaN, or NaN for fewer than two rows."""
    is_complete = _find_complete_pairs(references, predictions)
    if is_complete.sum() < 2:
        return np.nan
    scorer, references, predictions = target.scorer, references[is_complete], predictions[is_complete]
    label_count = int(max(references.max(), predictions.max())) + 1 if target.classes else 0
    if label_count > len(target.classes):
        if scorer.available_metric in scorer.custom_metrics:  # A custom metric may accept only the target's classes.
            return np.nan
        scorer = replace(scorer, target=make_target(target.name, list(map(str, range(label_count)))))
    return scorer.compute_metric(predictions, references)


def compute_reliability(target: TargetResults) -> Iterator[dict[str, Any]]:
    """Yield the rows of reliability.csv, from the named and the anonymous raters' annotations of the test rows."""
    target = target.include_unlabelled_rows()
    annotations, similarity = target.annotations, None
    if any(rater_annotations.shape[1] > 1 for rater_annotations in annotations):
        ratings, similarity = encode_label_sets(annotations)
    else:
        ratings = np.hstack([np.empty((len(target.rows), 0)), *annotations])
    return compute_reliability_coefficients(
        ratings, target.clusters, bool(target.classes), target.cluster_unit, similarity
    )


def compute_reliability_coefficients(
    ratings: np.ndarray,
    clusters: np.ndarray,
    has_classes: bool,
    cluster_unit: str = "speakers",
    similarity: sparse.csr_array | None = None,
) -> Iterator[dict[str, Any]]:
    """Yield Krippendorff's alpha and either Fleiss's kappa or the one-way ICCs, each with a jackknife interval.

    Rows may have different raters and different numbers of them. Rows with fewer than two ratings are ignored.

    Args:
        ratings: Ratings or label indices, with NaN for none, [rows, raters].
        clusters: Cluster labels, [rows] or [rows, 2].
        has_classes: Whether ``ratings`` are nominal.
        cluster_unit: The plural noun for the clusters, for the column ``note``.
        similarity: Partial agreement between labels, from 0 to 1, [labels, labels]. The default is the identity.
    """
    has_pairs = (~np.isnan(ratings)).sum(1) > 1
    if has_pairs.sum() < 2:
        return
    ratings, clusters = ratings[has_pairs], clusters[has_pairs]
    is_rated = ~np.isnan(ratings)
    values, row_indices, rating_counts = ratings[is_rated], np.nonzero(is_rated)[0], is_rated.sum(1)

    def estimate_block(block: ReplicateBlock) -> dict[str, np.ndarray]:
        arguments = values, row_indices, rating_counts, block.cluster_of_row
        if has_classes:
            coefficients = _compute_nominal_coefficients(*arguments, similarity)
        else:
            coefficients = _compute_interval_coefficients(*arguments)
        return {name: pack_estimate(coefficient) for name, coefficient in coefficients.items()}

    # Like CCC, these coefficients are bounded by 1, so they use its Fisher z interval. No model or fold is involved.
    jackknife = RegressionJackknife(clusters)
    with np.errstate(divide="ignore", invalid="ignore"):
        estimates = jackknife.plan.combine_blocks(estimate_block)

    counts = {"rows": len(rating_counts), "ratings": len(values)}
    for name, estimate in estimates.items():
        value, note = estimate[VALUE], ""
        if (values == values[0]).all():
            value, note = np.nan, "Agreement cannot be measured: every rating is the same."
        elif not jackknife.has_intervals:
            note = f"There is no 95% CI: that takes {MIN_CLUSTERS} test {cluster_unit} with rows rated twice."
        elif not (np.abs(estimate) < MAX_CORRELATION).all():
            note = "There is no 95% CI: the ratings vary too little."
        summary = {"value": value, **(NO_INTERVAL if note else jackknife.compute_score_interval(estimate, "ccc", 0))}
        yield {"metric": name, **summary, **counts, "note": note}
        if name == ICC_SINGLE:
            # The error variance of a row's mean is proportional to 1 / count, so the counts are averaged harmonically.
            rater_count = 1 / np.mean(1 / rating_counts)
            summary = {column: _apply_spearman_brown(icc, rater_count) for column, icc in summary.items()}
            yield {"metric": ICC_AVERAGE, **summary, **counts, "note": note}


def encode_label_sets(annotations: Sequence[np.ndarray]) -> tuple[np.ndarray, sparse.csr_array]:
    """Encode each distinct set of labels in the raters' ``annotations`` as one nominal value.

    Returns:
        The set indices [rows, raters], with NaN for an empty set, and the sets' Jaccard similarities [sets, sets].

    >>> indices, similarity = encode_label_sets([np.array([[0.0, 1]]), np.array([[1.0]])])
    >>> indices.tolist(), similarity.toarray().tolist()
    ([[0.0, 1.0]], [[1.0, 0.5], [0.5, 1.0]])
    """
    max_set_size = max(labels.shape[1] for labels in annotations)
    padded = np.full((len(annotations[0]), len(annotations), max_set_size), -1)
    for rater_index, labels in enumerate(annotations):
        padded[:, rater_index, : labels.shape[1]] = np.nan_to_num(labels, nan=-1)
    is_rated = padded[:, :, 0] >= 0
    distinct_sets, set_indices = np.unique(padded[is_rated], axis=0, return_inverse=True)
    indices = np.full(is_rated.shape, np.nan)
    indices[is_rated] = set_indices

    is_member = distinct_sets >= 0
    shape = len(distinct_sets), padded.max(initial=0) + 1
    membership = sparse.csr_array((np.ones(is_member.sum()), (is_member.nonzero()[0], distinct_sets[is_member])), shape)
    similarity, set_sizes = (membership @ membership.T).tocoo(), is_member.sum(1)
    similarity.data /= set_sizes[similarity.row] + set_sizes[similarity.col] - similarity.data
    return indices, similarity.tocsr()


def _resolve_label_sets(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Reduce two annotations [rows, labels] to one label each, [rows]: a shared label, or else the first of each.

    >>> [labels.tolist() for labels in _resolve_label_sets(np.array([[0.0, 1], [0, 1]]), np.array([[1.0], [2]]))]
    [[1.0, 0.0], [1.0, 2.0]]
    """
    is_shared = (first[:, :, None] == second[:, None, :]).any(2)
    first_labels = first[np.arange(len(first)), is_shared.argmax(1)]
    return first_labels, np.where(is_shared.any(1), first_labels, second[:, 0])


def _find_complete_pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return ~np.isnan(first) & ~np.isnan(second)


def _apply_spearman_brown(reliability: float, rater_count: float) -> float:
    """Return the reliability of a mean of k ratings, k r / (1 + (k - 1) r), or -inf at and below its pole."""
    denominator = 1 + (rater_count - 1) * reliability
    return -np.inf if denominator <= 0 else rater_count * reliability / denominator


def _compute_interval_coefficients(
    values: np.ndarray, row_indices: np.ndarray, rating_counts: np.ndarray, cluster_of_row: np.ndarray
) -> dict[str, np.ndarray]:
    """Return Krippendorff's interval alpha and ICC(1,1) in the full sample and in each replicate, [1 + clusters].

    Alpha is 1 - D_o / D_e with squared differences. ICC(1,1) is (MSB - MSW) / (MSB + (k0 - 1) MSW) (Shrout and Fleiss,
    1979), where k0 is the effective number of ratings per row of an unbalanced one-way ANOVA.

    Args:
        values: All ratings, [ratings].
        row_indices: The row of each rating, [ratings].
        rating_counts: The number of ratings of each row, [rows].
        cluster_of_row: The cluster of each row, [rows].
    """
    values = values - values.mean()  # Centring prevents cancellation in the sums of squares.
    row_means = np.bincount(row_indices, values) / rating_counts
    row_squares = np.bincount(row_indices, (values - row_means[row_indices]) ** 2)
    row_statistics = [
        rating_counts,
        rating_counts**2,
        rating_counts * row_means,
        rating_counts * row_means**2,
        row_squares,
        row_squares * rating_counts / (rating_counts - 1),
    ]
    sums = _sum_replicates(row_statistics, cluster_of_row)
    row_count, rating_count, squared_counts, first_moment, second_moment, ss_within, disagreement = sums
    ss_between = second_moment - first_moment**2 / rating_count
    ms_between, ms_within = ss_between / (row_count - 1), ss_within / (rating_count - row_count)
    effective_raters = (rating_count - squared_counts / rating_count) / (row_count - 1)
    return {
        "alpha_interval": 1 - (rating_count - 1) / rating_count * disagreement / (ss_between + ss_within),
        ICC_SINGLE: (ms_between - ms_within) / (ms_between + (effective_raters - 1) * ms_within),
    }


def _compute_nominal_coefficients(
    values: np.ndarray,
    row_indices: np.ndarray,
    rating_counts: np.ndarray,
    cluster_of_row: np.ndarray,
    similarity: sparse.csr_array | None,
) -> dict[str, np.ndarray]:
    """Return Krippendorff's nominal alpha and Fleiss's kappa in the full sample and in each replicate, [1 + clusters].

    Both are 1 - D_o / D_e, the observed over the expected disagreement of vote pairs. Alpha weights all votes equally,
    and kappa all rows. The arrays are those of ``_compute_interval_coefficients``, with label indices as ``values``.
    """
    labels = values.astype(int)
    label_count = labels.max() + 1
    if similarity is None:
        similarity = sparse.eye_array(label_count, format="csr")
    similarity = similarity[:label_count, :label_count]
    # The vote matrices are sparse, because free-text labels can number in the thousands.
    vote_weights, cluster_indices = np.ones(len(labels)), cluster_of_row[row_indices]
    row_votes = sparse.csr_array((vote_weights, (row_indices, labels)))
    cluster_votes = sparse.csr_array((vote_weights, (cluster_indices, labels)))
    cluster_proportions = sparse.csr_array((1 / rating_counts[row_indices], (cluster_indices, labels)))

    row_disagreement = (rating_counts**2 - _sum_pair_similarities(row_votes, similarity)) / (rating_counts - 1)
    row_statistics = [rating_counts, row_disagreement, row_disagreement / rating_counts]
    row_count, vote_count, observed_by_vote, observed_by_row = _sum_replicates(row_statistics, cluster_of_row)
    expected_by_vote = vote_count**2 - _sum_replicate_pair_similarities(cluster_votes, similarity)
    expected_by_row = row_count**2 - _sum_replicate_pair_similarities(cluster_proportions, similarity)
    return {
        "alpha_nominal": 1 - (vote_count - 1) * observed_by_vote / expected_by_vote,
        "fleiss_kappa": 1 - row_count * observed_by_row / expected_by_row,
    }


def _sum_replicates(row_statistics: list[np.ndarray], cluster_of_row: np.ndarray) -> np.ndarray:
    """Return the row count and the sum of each of ``row_statistics`` [rows], [1 + statistics, 1 + clusters]."""
    cluster_sums = np.stack([np.bincount(cluster_of_row, weights) for weights in [None, *row_statistics]], axis=1)
    return compute_replicate_sums(cluster_sums).T


def _sum_pair_similarities(votes: sparse.csr_array, similarity: sparse.csr_array) -> np.ndarray:
    """Sum ``similarity`` over all ordered pairs of votes within each row of ``votes`` [rows, labels]."""
    starts = range(0, votes.shape[0], SIMILARITY_BATCH_SIZE)
    batches = (votes[start : start + SIMILARITY_BATCH_SIZE] for start in starts)
    return np.concatenate([(batch @ similarity).multiply(batch).sum(1) for batch in batches])


def _sum_replicate_pair_similarities(cluster_votes: sparse.csr_array, similarity: sparse.csr_array) -> np.ndarray:
    """Sum ``similarity`` over all ordered pairs of ``cluster_votes`` [clusters, labels], as [1 + clusters]."""
    label_totals = cluster_votes.sum(0)
    weighted_totals = similarity @ label_totals
    deleted_sums = 2 * (cluster_votes @ weighted_totals) - _sum_pair_similarities(cluster_votes, similarity)
    return label_totals @ weighted_totals - np.r_[0, deleted_sums]
