"""Operations on spans, which are integer arrays [spans, 2] of start and stop indices."""

import numpy as np

from affectnet.features.vad.detection import find_true_spans


def merge_spans(spans: np.ndarray, min_count: int = 1) -> np.ndarray:
    """Return the sorted, disjoint spans that at least ``min_count`` of ``spans`` cover. Touching spans are joined.

    >>> spans = np.array([[4, 6], [0, 4], [5, 8], [9, 9]])
    >>> merge_spans(spans).tolist(), merge_spans(spans, min_count=2).tolist()
    ([[0, 8]], [[5, 6]])
    """
    bounds, counts = count_covering_spans(spans)
    return bounds[find_true_spans(counts >= min_count)]


def count_covering_spans(spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct bounds of ``spans``, and the number of spans that cover the range after each bound."""
    bounds = np.unique(spans)
    starts, stops = np.sort(spans, axis=0).T
    return bounds, starts.searchsorted(bounds, "right") - stops.searchsorted(bounds, "right")


def measure_intersections(spans: np.ndarray, disjoint_spans: np.ndarray) -> np.ndarray:
    """Return how much of each of ``spans`` lies within the sorted ``disjoint_spans`` [spans].

    >>> measure_intersections(np.array([[0, 3], [3, 4], [1, 9]]), np.array([[2, 3], [5, 7]])).tolist()
    [1.0, 0.0, 3.0]
    """
    if not len(disjoint_spans):
        return np.zeros(len(spans))
    cumulative_lengths = np.r_[0, np.diff(disjoint_spans).cumsum()].repeat(2)[1:-1]
    return np.diff(np.interp(spans, disjoint_spans.ravel(), cumulative_lengths))[:, 0]


def bridge_gaps(spans: np.ndarray, max_gap: float, barriers: np.ndarray | None = None) -> np.ndarray:
    """Join the sorted, disjoint ``spans`` across each gap of at most ``max_gap`` that intersects none of ``barriers``.

    >>> bridge_gaps(np.array([[0, 1], [2, 3], [4, 5], [9, 10]]), 1, barriers=np.array([[3, 4]])).tolist()
    [[0, 3], [4, 5], [9, 10]]
    """
    gaps = spans.ravel()[1:-1].reshape(-1, 2)
    is_bridged = np.diff(gaps)[:, 0] <= max_gap
    if barriers is not None:
        is_bridged &= measure_intersections(gaps, barriers) == 0
    return merge_spans(np.concatenate([spans, gaps[is_bridged]]))
