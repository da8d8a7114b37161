"""Training-set statistics of the feature matrix: moments, outlier limits, quantiles and encoder layer weights."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from affectnet.data.ridge import clip_row_norms, compute_correlation, solve_ridge
from affectnet.data.sources import FeatureSource
from affectnet.data.spec import FeatureSlice
from affectnet.errors import InputError, format_list
from affectnet.features.base import FeatureShape
from affectnet.features.outliers import InlierStatistics, compute_inlier_statistics, shrink_offsets, shrink_outliers
from affectnet.runtime.distributed import get_rank, get_world_size, run_on_all_ranks
from affectnet.runtime.fast_matmul import fast_matmul
from affectnet.runtime.progress import create_progress_bar

VALUES_PER_CHUNK = 1 << 20
# The number of quantiles of each column. Their levels are evenly spaced normal scores from -3 to 3.
KNOT_COUNT = 32
QUANTILE_LEVELS = torch.special.ndtr(torch.linspace(-3, 3, KNOT_COUNT, dtype=torch.float64))
# More training or validation rows would hardly change the ranking of the layers.
MAX_LAYER_PROBE_ROWS = 1024
# With this exponent, a layer whose correlation is 4% below the best layer's gets half its weight.
LAYER_WEIGHT_EXPONENT = 16


@dataclass(frozen=True)
class TrainingStatistics:
    """The statistics of each fold seed's training rows, for one target.

    Attributes:
        mean: The means [fold seeds, columns] of the feature matrix.
        std: The standard deviations [fold seeds, columns].
        outlier_limit: The distances [fold seeds, columns] from the mean beyond which values are shrunk. They are
            infinite for a pretrained encoder.
        targets: The target values of each fold seed's training rows.
        get_quantiles: Maps column indices to their quantiles and normal scores, both [fold seeds, columns, knots].
        get_layer_weights: Maps a feature to its layer weights [fold seeds, layers].
    """

    mean: Tensor
    std: Tensor
    outlier_limit: Tensor
    targets: list[Tensor]
    get_quantiles: Callable[[np.ndarray], tuple[Tensor, Tensor]]
    get_layer_weights: Callable[[FeatureSlice], Tensor]


class FeatureStatistics:
    """The column statistics of several sets of training rows, from one pass over the feature matrix.

    Args:
        source: The feature matrix.
        row_sets: The row indices of each set, by key.
        copy_indices: The rows [manifest rows, copies] of ``source`` that hold each row's augmented copies.

    Attributes:
        notes: The counts of missing values and outliers, for the user.
    """

    def __init__(
        self, source: FeatureSource, row_sets: Mapping[Hashable, np.ndarray], copy_indices: np.ndarray
    ) -> None:
        row_count, robust_columns = len(copy_indices), source.robust_columns
        self._row_sets, self._set_indices = row_sets, {key: index for index, key in enumerate(row_sets)}
        has_quantiles = np.repeat([shape.has_quantiles for shape in source.shapes], source.feature_widths)
        # Quantiles and outlier limits need the raw values, which are retained only for their columns.
        self._retained_columns = np.union1d(np.flatnonzero(has_quantiles), robust_columns)
        masks = np.stack([np.isin(np.arange(row_count), rows) for rows in row_sets.values()])
        self._mean, self._std, missing_counts, self._values = _compute_moments(source, masks, self._retained_columns)
        self._limit = torch.full_like(self._mean, torch.inf)
        outlier_counts = self._exclude_outliers(masks, robust_columns)
        if copy_indices.size and robust_columns.size:
            self._widen_limits(source, copy_indices, robust_columns)
        # A standard deviation below the resolution of float32 is rounding error in a constant column.
        self._std[self._std <= 1e-6 * self._mean.abs()] = 0
        self._get_set_quantiles = cache(self._compute_set_quantiles)
        self.notes = list(_summarize_missing_values(source, missing_counts, row_count))
        for shape, counts in zip(source.shapes, outlier_counts.split(source.feature_widths), strict=True):
            if counts.any():
                self.notes.append(_format_outlier_note(shape, counts))

    def get_moments(self, keys: Sequence[Hashable]) -> InlierStatistics:
        """Return the mean, standard deviation and outlier limit of the row sets ``keys``, each [keys, columns]."""
        indices = [self._set_indices[key] for key in keys]
        return InlierStatistics(self._mean[indices], self._std[indices], self._limit[indices])

    def get_quantiles(self, keys: Sequence[Hashable], columns: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the quantiles of the row sets ``keys`` and their normal scores, both [keys, columns, knots]."""
        knots, scores = zip(*(self._get_set_quantiles(key, tuple(columns)) for key in keys), strict=True)
        return torch.stack(knots), torch.stack(scores)

    def _compute_set_quantiles(self, key: Hashable, columns: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        values = self._values[self._row_sets[key]][:, np.searchsorted(self._retained_columns, columns).tolist()].T
        mean, limit = (table[self._set_indices[key], list(columns), None] for table in (self._mean, self._limit))
        return compute_normal_scores(torch.where(values.isnan(), mean, shrink_outliers(values, mean, limit)))

    def _exclude_outliers(self, masks: np.ndarray, columns: np.ndarray) -> Tensor:
        """Replace the statistics of ``columns`` by those of their inliers, for each of ``masks`` [row sets, rows].

        Returns:
            For each column of the feature matrix, the number of values that exceed the limit of any row set.
        """
        counts = torch.zeros(self._mean.shape[1], dtype=torch.long)
        if not len(columns):
            return counts
        values = self._values
        if len(columns) < len(self._retained_columns):
            values = values[:, np.searchsorted(self._retained_columns, columns)]
        statistics_by_mask: dict[bytes, InlierStatistics] = {}  # Targets usually share their rows.
        for index, mask in enumerate(masks):
            key = mask.tobytes()
            if key not in statistics_by_mask:
                statistics_by_mask[key] = compute_inlier_statistics(values[torch.from_numpy(mask)])
            for table, statistic in zip((self._mean, self._std, self._limit), statistics_by_mask[key], strict=True):
                table[index, columns] = statistic
        mean, limit = self._mean[:, columns], self._limit[:, columns]
        limit[limit == 0] = torch.inf  # The model ignores a constant column, so it has no outliers.
        counts[columns] = ((values < (mean - limit).amax(0)) | (values > (mean + limit).amin(0))).sum(0)
        return counts

    def _widen_limits(self, source: FeatureSource, copy_indices: np.ndarray, columns: np.ndarray) -> None:
        """Extend each row set's limits on ``columns`` to cover its augmented copies, which are training rows too."""
        copy_rows = np.unique(copy_indices[np.concatenate(list(self._row_sets.values()))])
        values = torch.cat([source.read_rows(rows)[:, columns] for rows in source.split_rows(copy_rows)])
        for index, training_rows in enumerate(self._row_sets.values()):
            statistics = compute_inlier_statistics(
                values[np.searchsorted(copy_rows, copy_indices[training_rows].ravel())]
            )
            limit = (statistics.mean - self._mean[index, columns]).abs() + statistics.limit
            self._limit[index, columns] = self._limit[index, columns].maximum(limit)


def _compute_moments(
    source: FeatureSource, masks: np.ndarray, retained_columns: np.ndarray
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Compute the moments of the row sets ``masks`` [row sets, rows], with the rows sharded across all ranks.

    Missing values are ignored. A column without any value in a row set has a mean and a standard deviation of 0.

    Returns:
        The mean and the standard deviation [row sets, columns], the number of missing values [columns], and the
        values [rows, retained columns].
    """
    local_rows = np.array_split(np.arange(masks.shape[1]), get_world_size())[get_rank()]
    chunk_size = max(1, min(source.max_batch_size, VALUES_PER_CHUNK // source.width))
    retained_indices = torch.from_numpy(retained_columns)

    def accumulate_local_sums() -> tuple[Tensor, Tensor, Tensor]:
        retained_values = torch.empty(len(local_rows), len(retained_columns))
        sums = torch.zeros(3, len(masks), source.width, dtype=torch.float64)  # The counts, sums and sums of squares.
        missing_counts = torch.zeros(source.width, dtype=torch.int64)
        with create_progress_bar("Computing feature statistics", len(local_rows), "row") as progress_bar:
            for start in range(0, len(local_rows), chunk_size):
                rows = local_rows[start : start + chunk_size]
                values, weights = source.read_rows(rows), torch.from_numpy(masks[:, rows]).double()
                retained_values[start : start + chunk_size] = values.index_select(1, retained_indices)
                if values.sum().isnan():
                    is_missing = values.isnan()
                    values = values.masked_fill(is_missing, 0)
                    sums[0].addmm_(weights, is_missing.double(), alpha=-1)
                    missing_counts += is_missing.sum(0)
                values = values.double()
                sums[0] += weights.sum(1, keepdim=True)
                sums[1].addmm_(weights, values)
                sums[2].addmm_(weights, values.square_())
                progress_bar.update(len(rows))
        return sums, missing_counts, retained_values

    sums_by_rank, missing_by_rank, values_by_rank = zip(*run_on_all_ranks(accumulate_local_sums), strict=True)
    sums = torch.stack(sums_by_rank).sum(0)
    mean, mean_square = sums[1:] / sums[0].clamp(min=1)
    std = (mean_square - mean.square()).clamp(min=0).sqrt()
    return mean.float(), std.float(), torch.stack(missing_by_rank).sum(0), torch.cat(values_by_rank)


def _summarize_missing_values(source: FeatureSource, missing_counts: Tensor, row_count: int) -> Iterator[str]:
    """Yield a note for each feature with missing values, and raise an ``InputError`` for one without any value."""
    for shape, counts in zip(source.shapes, missing_counts.split(source.feature_widths), strict=True):
        if (counts == row_count).all():
            raise InputError(f"Feature {shape.name!r} has no values in any row. Check its input, or remove it.")
        if counts.any():
            yield f"Feature {shape.name!r}: {int(counts.sum())} missing values are imputed with their training mean."


def _format_outlier_note(shape: FeatureShape, counts: Tensor) -> str:
    """Format the note on one feature's outlier ``counts`` [depth * width]."""
    column_counts = counts.view(shape.depth, -1).sum(0).tolist()
    names = [name for name, count in zip(shape.columns, column_counts, strict=False) if count]
    location = f", in {format_list(names)}" if names else ""
    return (
        f"Feature {shape.name!r}: {sum(column_counts)} value(s) far outside the training distribution are shrunk "
        f"towards the training mean{location}."
    )


def invert_std(std: Tensor) -> Tensor:
    """Return ``1 / std``, or 0 for a column that is constant in training, as its weights are untrained."""
    return torch.where(std > 0, 1 / std, 0)


def standardize_features(values: Tensor, mean: Tensor, std: Tensor, outlier_limit: Tensor) -> Tensor:
    """Return the z-scores of ``values``. A missing value gets the mean, and an outlier is shrunk towards it."""
    offsets = (values - mean).nan_to_num_(0)
    if torch.compiler.is_exporting() or outlier_limit.isfinite().any():  # A graph cannot branch on a value.
        offsets = shrink_offsets(offsets, outlier_limit)
    return offsets.mul_(invert_std(std))


def compute_normal_scores(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the quantiles of ``values`` [columns, rows] and their standardised normal scores, both [columns, knots].

    Ties get their mean rank, so a constant column scores 0.
    """
    sorted_values, row_count = torch.from_numpy(np.sort(values.contiguous().numpy())), values.shape[1]
    left_ranks = torch.searchsorted(sorted_values, sorted_values)
    right_ranks = torch.searchsorted(sorted_values, sorted_values, right=True)
    scores = torch.special.ndtri((left_ranks + right_ranks) / 2 / row_count)
    scores = (scores - scores.mean(1, keepdim=True)) / scores.std(1, correction=0, keepdim=True).clamp(min=1e-6)
    knot_indices = (QUANTILE_LEVELS * row_count).long()
    return sorted_values[:, knot_indices], scores[:, knot_indices]


def sample_rows(rows: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Select at most ``MAX_LAYER_PROBE_ROWS`` of ``rows`` by the hash of their ids, independently of other rows."""
    order = np.argsort(pd.util.hash_array(ids[rows].astype(object)), kind="stable")
    return np.sort(rows[order[:MAX_LAYER_PROBE_ROWS]])


def compute_layer_weights(
    read_features: Callable[[np.ndarray], Tensor],
    targets: Tensor,
    train_rows: np.ndarray,
    val_rows: np.ndarray,
    moments: Tensor,
) -> Tensor:
    """Weight an encoder's layers by the validation correlation of a ridge probe on each.

    The weights are fixed before training, so no training step has to mix the layers.

    Args:
        read_features: Maps row indices to features [rows, layers * width].
        targets: The encoded targets [all rows, outputs].
        train_rows: The rows to fit the probes on.
        val_rows: The rows to score them on.
        moments: The training mean, standard deviation and outlier limit [3, layers, width].

    Returns:
        Weights [layers] that sum to 1.
    """
    _, layer_count, width = moments.shape
    train_features, val_features = (
        standardize_features(read_features(rows).cpu().view(-1, layer_count, width), *moments)
        for rows in (train_rows, val_rows)
    )
    centered_targets = targets[train_rows] - targets[train_rows].mean(0)
    alphas = torch.full([1, 1], float(len(train_rows)))

    def predict_from_layer(layer: int) -> Tensor:
        chunk = train_features[:, layer].contiguous(), centered_targets
        return val_features[:, layer] @ solve_ridge(lambda: [chunk], len(train_rows), [width], [(0,)], alphas)[0, :, 0]

    with fast_matmul(train_features.device), torch.autocast("cpu", enabled=False):
        predictions = torch.stack([predict_from_layer(layer) for layer in range(layer_count)])
    correlations = compute_correlation(clip_row_norms(predictions), targets[val_rows]).nan_to_num(0).clamp(min=1e-3)
    weights = (correlations / correlations.max()).pow(LAYER_WEIGHT_EXPONENT).clamp(min=1e-9)
    return weights / weights.sum()
