"""Speaker and corpus normalisation: subtraction of each group's mean from the features, without reading labels.

Training and prediction both use ``assign_centering_groups`` and ``GroupStatistics``.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from affectnet.data.corpus import Corpus
from affectnet.errors import InputError
from affectnet.features.outliers import compute_inlier_statistics, find_outliers
from affectnet.io.manifest import CORPUS, Manifest
from affectnet.runs.notes import Note, NoteCode

# The mean of a few clips mostly reflects their emotion, so it is shrunk by this many pseudo-rows at the training mean.
PRIOR_ROW_COUNT = 4
# Of two values, neither is an outlier.
MIN_ROWS_FOR_OUTLIERS = 3
# If the group explains more of a target's variance, centring removes the signal that is to be predicted.
MAX_EXPLAINED_VARIANCE = 0.5

# Row indices [rows] with their features [rows, width].
type FeatureBatches = Iterable[tuple[np.ndarray, Tensor]]


@dataclass(frozen=True)
class GroupStatistics:
    """The feature sums of groups of rows.

    Attributes:
        group_indices: The group of each row.
        group_sizes: The number of rows that were read for each group.
        sums: The sums [groups, width] of the values that are not missing.
        counts: The numbers [groups, width] of those values.
        robust_columns: The columns in which an outlier within its group counts as missing.
        robust_values: The values [rows, robust columns].
        is_outlier: The mask [rows, robust columns] of those that count as missing.
    """

    group_indices: np.ndarray
    group_sizes: np.ndarray
    sums: Tensor
    counts: Tensor
    robust_columns: Tensor
    robust_values: Tensor
    is_outlier: Tensor

    @classmethod
    def from_batches(
        cls, batches: FeatureBatches, group_indices: np.ndarray, robust_columns: Sequence[int] | np.ndarray
    ) -> Self:
        """Accumulate the statistics in one pass over ``batches``, which must not be empty."""
        batches = iter(batches)
        first_batch = next(batches)
        group_count, width = group_indices.max() + 1, first_batch[1].shape[1]
        sums, counts = torch.zeros(2, group_count, width, dtype=torch.float64)
        columns = torch.tensor(robust_columns, dtype=torch.long)
        robust_values = torch.full((len(group_indices), len(columns)), torch.nan)
        is_read = np.zeros(len(group_indices), bool)
        for rows, features in chain([first_batch], batches):
            robust_values[torch.tensor(rows)], is_read[rows] = features[:, columns], True
            groups = torch.from_numpy(group_indices[rows])
            sums.index_add_(0, groups, features.nan_to_num(0).double())
            counts.index_add_(0, groups, (~features.isnan()).double())

        read_rows = np.flatnonzero(is_read)
        is_outlier = torch.zeros_like(robust_values, dtype=torch.bool)
        if len(columns):
            for group, indices in pd.Series(read_rows).groupby(group_indices[read_rows]).indices.items():
                values = robust_values[read_rows[indices]]
                if len(indices) >= MIN_ROWS_FOR_OUTLIERS and (group_outliers := find_outliers(values)).any():
                    is_outlier[read_rows[indices]] = group_outliers
                    inliers = values.masked_fill(group_outliers, torch.nan).double()
                    sums[group, columns] = inliers.nansum(0)
                    counts[group, columns] = (~inliers.isnan()).double().sum(0)
        group_sizes = np.bincount(group_indices[read_rows], minlength=group_count)
        return cls(group_indices, group_sizes, sums, counts, columns, robust_values, is_outlier)

    def compute_pooled_mean(self, row_mask: np.ndarray) -> Tensor:
        """Return the mean [width] over the groups that have a row in ``row_mask``."""
        groups = np.unique(self.group_indices[row_mask])
        indices = torch.from_numpy(groups)
        mean = (self.sums[indices].sum(0) / self.counts[indices].sum(0).clamp(min=1)).float()
        # A group may be too small to reveal its outlier, so outliers are detected again in the pooled rows.
        is_member = torch.from_numpy(np.isin(self.group_indices, groups))
        mean[self.robust_columns] = compute_inlier_statistics(self.robust_values[is_member]).mean
        return mean

    def compute_offsets(self, train_mean: Tensor) -> "GroupOffsets":
        """Return each group's shrunken offset from ``train_mean`` [width]."""
        offsets = _shrink_mean_offsets(self.sums, self.counts, train_mean)
        return GroupOffsets(self.group_indices, self.group_sizes, offsets, train_mean, self.robust_columns.tolist())

    def compute_leave_one_out_offsets(self, features: Tensor, rows: np.ndarray, train_mean: Tensor) -> Tensor:
        """Return the shrunken offsets [rows, width] of the other rows in the group of each of ``rows``.

        Args:
            features: The values [rows, width] that were accumulated for ``rows``.
            rows: The row indices.
            train_mean: The training mean [width].
        """
        is_counted = ~features.isnan()
        is_counted[:, self.robust_columns] &= ~self.is_outlier[rows]
        groups = self.group_indices[rows]
        sums, counts = self.sums[groups] - features.where(is_counted, 0), self.counts[groups] - is_counted.double()
        return _shrink_mean_offsets(sums, counts, train_mean)


def _shrink_mean_offsets(sums: Tensor, counts: Tensor, train_mean: Tensor) -> Tensor:
    return ((sums - counts * train_mean) / (counts + PRIOR_ROW_COUNT)).float()


@dataclass(frozen=True)
class GroupOffsets:
    """The shrunken offset of each group from the training mean.

    Attributes:
        group_indices: The group of each row.
        group_sizes: The number of rows from which each group's offset was estimated.
        values: The offsets [groups, width].
        train_mean: The training mean [width].
        robust_columns: The columns in which the group means exclude outliers.
    """

    group_indices: np.ndarray
    group_sizes: np.ndarray
    values: Tensor
    train_mean: Tensor
    robust_columns: list[int]

    def subtract_(self, features: Tensor, rows: np.ndarray, columns: np.ndarray | None = None) -> Tensor:
        """Subtract the offsets in place from ``features`` [rows, columns], and return it."""
        offsets = self.values[self.group_indices[rows]]
        return features.sub_(offsets if columns is None else offsets[:, columns])

    def get_group_sizes(self, rows: np.ndarray) -> np.ndarray:
        """Return the size of the group of each of ``rows``."""
        return self.group_sizes[self.group_indices[rows]]


def compute_group_offsets(
    batches: FeatureBatches,
    group_indices: np.ndarray,
    robust_columns: Sequence[int] | np.ndarray,
    train_mean: Tensor | None = None,
    is_training: np.ndarray | None = None,
) -> GroupOffsets:
    """Estimate how far each group's features lie from the training mean.

    Args:
        batches: The features, with indices into ``group_indices``.
        group_indices: The group of each row.
        robust_columns: The columns in which the means exclude outliers.
        train_mean: The training mean [width] of a checkpoint. By default it is computed from ``batches``.
        is_training: A mask of the rows to compute it from. By default all rows.
    """
    statistics = GroupStatistics.from_batches(batches, group_indices, robust_columns)
    if train_mean is None:
        train_mean = statistics.compute_pooled_mean(
            np.ones(len(group_indices), bool) if is_training is None else is_training
        )
    return statistics.compute_offsets(train_mean)


def assign_centering_groups(
    manifest: Manifest, by: str, is_training: np.ndarray | None = None, default_corpora: np.ndarray | None = None
) -> np.ndarray:
    """Return the centring group of each row.

    Test rows never share a group with training rows. So they shift no training row, and they get the same scores when
    they are evaluated alone. A row without a known speaker is a group by itself.

    Args:
        manifest: The rows.
        by: "speaker" or "corpus".
        is_training: A mask of the training and validation rows. By default those whose split is not test.
        default_corpora: The corpus of each row, if the manifest has no such column.
    """
    partitions = manifest.splits != "test" if is_training is None else is_training
    return encode_groups(get_group_names(manifest, by, default_corpora), partitions)


def get_group_names(manifest: Manifest, by: str, default_corpora: np.ndarray | None = None) -> np.ndarray:
    """Return the name of each row's speaker or corpus, which is empty for an unknown speaker."""
    empty_names = np.full(len(manifest.ids), "", object)
    if manifest.has_column(CORPUS):
        corpora = manifest.get_strings(CORPUS).to_numpy(object)
    else:
        corpora = empty_names if default_corpora is None else default_corpora
    if by == CORPUS:
        return corpora + "/"  # The suffix makes an unnamed corpus one group.
    if manifest.speakers is None:
        return empty_names
    if manifest.corpus_paths or not manifest.has_column(CORPUS):  # Named manifests already prefix their speakers.
        return manifest.speakers
    return np.where(manifest.speakers == "", "", corpora + "/" + manifest.speakers)


def encode_groups(names: np.ndarray, partitions: np.ndarray) -> np.ndarray:
    """Return one index for each combination of name and partition. Each row with an empty name gets a separate one."""
    singleton_indices = np.where(names == "", np.arange(len(names)), -1)
    return pd.MultiIndex.from_arrays([names, partitions, singleton_indices]).factorize()[0]


def summarize_centering(corpus: Corpus, by: str) -> Iterator[Note]:
    """Yield the notes on ``data.center``, and raise an ``InputError`` if the corpus lacks the speakers for it."""
    if by == "speaker" and corpus.manifest.speakers is None:
        raise InputError(f"data.center is 'speaker', but {corpus.manifest.path} names no speakers. Add that column.")
    for confound in find_confounded_targets(corpus, by):
        yield Note(f"data.center removes much of the target's variance: {confound}.", NoteCode.CENTERING_REMOVES_TARGET)
    yield Note(
        f"Each {by}'s mean is subtracted from the features. This reads the inputs of the test rows, but not their "
        "labels.",
        NoteCode.CENTERING_READS_TEST_INPUTS,
    )


def find_confounded_targets(corpus: Corpus, by: str) -> Iterator[str]:
    """Yield a message for each target whose variance is mostly explained by ``by``, the speaker or the corpus."""
    manifest, names = corpus.manifest, get_group_names(corpus.manifest, by)
    scopes = manifest.corpora if by == "speaker" else np.full(len(names), "")
    for target in corpus.targets:
        for scope in pd.unique(scopes):
            rows = corpus.select_labeled_rows(np.flatnonzero((scopes == scope) & (names != "")), target.name)
            values = corpus.values[target.name][rows]
            vectors = np.eye(target.output_count)[values.astype(int)] if target.classes else values[:, None]
            explained_variance = compute_explained_variance(vectors, names[rows])
            if explained_variance > MAX_EXPLAINED_VARIANCE:
                suffix = f" in {scope}" if scope else ""
                yield f"the {by} explains {explained_variance:.0%} of {target.name}{suffix}"


def compute_explained_variance(values: np.ndarray, groups: np.ndarray) -> float:
    """Return the adjusted R squared of ``values`` [rows, outputs] on ``groups``. It is near 0 for random groups.

    >>> compute_explained_variance(np.array([[0], [0], [1], [1.0]]), np.array(list("aabb")))
    1.0
    """
    frame, group_count = pd.DataFrame(values), len(set(groups))
    if not 1 < group_count < len(values):
        return 0.0
    total_variance = frame.var().sum()
    if not total_variance:
        return 0.0
    residuals = frame - frame.groupby(groups).transform("mean")
    within_variance = (residuals**2).sum().sum() / (len(values) - group_count)
    return float(1 - within_variance / total_variance)
