"""Detects isolated extreme feature values, and shrinks them towards their column's mean."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# A column can have this many outliers, or this fraction of its rows if that is more. More are part of its tail.
MAX_OUTLIER_COUNT, MAX_OUTLIER_FRACTION = 5, 0.005
MIN_VALUES_PER_OUTLIER = 6
# Repeats of a column's most extreme value, such as an extractor's error code, count once up to this fraction.
MAX_REPEAT_FRACTION = 0.05
# That fraction of equal outliers has a z-score of 4.36.
MAX_CANDIDATE_Z_SCORE = 4.2
# In a column of probabilities, several values this far from the median are a rare class.
MIN_RARE_CLASS_DISTANCE = 0.4
# An outlier is at least this many times as far from the median as the most distant value that cannot be one.
MIN_TAIL_FACTOR = 3.0
# With this many values, the factor is doubled, because a small sample underestimates the tail.
SMALL_SAMPLE_SIZE = 20
# The limit is this many standard deviations, or this multiple of the largest inlier offset if that is more.
MIN_LIMIT_Z_SCORE, LIMIT_MARGIN = 5.0, 1.5
VALUES_PER_BLOCK = 1 << 18


class InlierStatistics(NamedTuple):
    """Per-column statistics without outliers or missing values. ``limit`` is a distance from ``mean``."""

    mean: Tensor
    deviation: Tensor
    limit: Tensor


def shrink_offsets(offsets: Tensor, limit: Tensor) -> Tensor:
    """Replace each offset from the mean that exceeds ``limit`` by ``limit ** 2 / offset``, and keep the others.

    The function is continuous, and tends to 0: an implausible value is treated like a missing one.

    >>> shrink_offsets(torch.tensor([-3.0, 5.0, 10.0, -100.0]), torch.tensor(5.0)).tolist()
    [-3.0, 5.0, 2.5, -0.25]
    """
    ratios = offsets / limit.clamp(min=torch.finfo(limit.dtype).tiny)
    return offsets / ratios.square_().clamp_(min=1)


def shrink_outliers(values: Tensor, mean: Tensor, limit: Tensor) -> Tensor:
    """Apply ``shrink_offsets`` to unscaled ``values``. Values within ``limit``, and NaN, are returned unchanged."""
    offsets = values - mean
    return torch.where(offsets.abs() > limit, mean + shrink_offsets(offsets, limit), values)


def compute_inlier_statistics(values: Tensor) -> InlierStatistics:
    """Compute the statistics [columns] of ``values`` [rows, columns]. A column without values gets zeros."""
    blocks = values.split(max(16, VALUES_PER_BLOCK // max(1, len(values))), dim=1)
    statistics = []
    for block in blocks:
        moments = _compute_moments(block)
        if (is_outlier := _find_outliers(block, moments)).any():
            moments = _compute_moments(block.masked_fill(is_outlier, torch.nan))
        statistics.append(moments)
    mean, deviation, max_offset = torch.cat(statistics, dim=1)
    limit = torch.maximum(MIN_LIMIT_Z_SCORE * deviation, LIMIT_MARGIN * max_offset)
    return InlierStatistics(mean.float(), deviation.float(), limit.clamp(max=torch.finfo().max).float())


def find_outliers(values: Tensor) -> Tensor:
    """Return the mask of the outliers in ``values`` [rows, columns], each judged against its own column.

    >>> find_outliers(torch.tensor([[0.0, 1, 0, 0, 1, 0, 600, 1, 0, 0]]).T)[:, 0].nonzero().tolist()
    [[6]]
    """
    return _find_outliers(values, _compute_moments(values))


def _compute_moments(values: Tensor) -> Tensor:
    """Return the mean, the standard deviation and the largest offset from the mean, as float64 [3, columns]."""
    if not len(values):
        return values.new_zeros(3, values.shape[1], dtype=torch.float64)
    offsets, counts = values.to(torch.float64, copy=True), torch.tensor(len(values))
    if has_missing := (sums := offsets.sum(0)).isnan().any():
        sums, counts = offsets.nansum(0), (~values.isnan()).sum(0).clamp(min=1)
    offsets.sub_(mean := sums / counts).abs_()
    if has_missing:
        offsets.nan_to_num_(0)
    max_offset = offsets.amax(0)
    return torch.stack([mean, (offsets.square_().sum(0) / counts).sqrt(), max_offset])


def _find_outliers(values: Tensor, moments: Tensor) -> Tensor:
    max_count = max(MAX_OUTLIER_COUNT, int(MAX_OUTLIER_FRACTION * len(values)))
    # Only columns with a large z-score are sorted. k equal outliers among n rows have a z-score near sqrt(n / k).
    min_z_score = min(MAX_CANDIDATE_Z_SCORE, math.sqrt(len(values) / max_count) / 2)
    is_candidate = moments[2] > min_z_score * moments[1]
    is_outlier = torch.zeros_like(values, dtype=torch.bool)
    if is_candidate.any():
        candidates = np.ascontiguousarray(values[:, is_candidate].numpy().T)
        is_outlier[:, is_candidate] = torch.from_numpy(_exceeds_tail(candidates, max_count).T)
    return is_outlier


def _exceeds_tail(columns: np.ndarray, max_count: int) -> np.ndarray:
    """Return the mask of the values in ``columns`` [columns, rows] that lie far beyond their column's tail."""

    def select(ordered: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        return np.take_along_axis(ordered, ranks, axis=1).astype(np.float64)

    counts = (~np.isnan(columns)).sum(1, keepdims=True)
    distances = np.abs(columns - np.take_along_axis(np.sort(columns), counts // 2, axis=1))
    # Ties with the median are excluded, so a sparse or binary column is judged by its non-zero values.
    ordered, nonzero_counts = np.sort(distances), (distances > 0).sum(1, keepdims=True)
    typical = select(ordered, counts - 1 - nonzero_counts // 2)
    max_counts = np.minimum(np.ceil(nonzero_counts / MIN_VALUES_PER_OUTLIER).astype(int), max_count)
    repeat_counts = (distances == select(ordered, counts - 1)).sum(1, keepdims=True)
    max_counts += np.where(repeat_counts <= MAX_REPEAT_FRACTION * nonzero_counts, repeat_counts - 1, 0)
    tail = select(ordered, counts - 1 - np.minimum(max_counts, nonzero_counts // 2))
    # A heavy-tailed column has large gaps between its legitimate top values.
    factor = np.maximum(MIN_TAIL_FACTOR, np.sqrt(tail / typical)) * (1 + SMALL_SAMPLE_SIZE / nonzero_counts)
    is_probability = ~((columns < 0) | (columns > 1)).any(1, keepdims=True)
    has_rare_class = is_probability & ((distances >= MIN_RARE_CLASS_DISTANCE).sum(1, keepdims=True) > 1)
    return (distances > factor * tail) & ~has_rare_class
