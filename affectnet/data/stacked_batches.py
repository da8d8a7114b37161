"""Batches for the stacked backend, in which every member of an ensemble reads different rows in the same step.

Each rank takes a slice of the same global batch. Unlike a ``DistributedSampler``, this never repeats a row.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from affectnet.data.sources import FeatureFetcher
from affectnet.data.spec import BATCH_ORDER_STREAM, FoldSeed
from affectnet.errors import InputError
from affectnet.runtime.distributed import BatchShard, get_world_size
from affectnet.runtime.tensors import move_to_device

PADDING_INDEX = -1
# In within-speaker training, one row in this many is not centred, so that the model still fits its training corpora.
UNCENTERED_ROW_INTERVAL = 8
# Evaluation batches of this many values fit in a CPU's cache.
EVALUATION_BATCH_VALUES = 1 << 20

# (row indices [fold seeds, rows], is_centered) -> (means [members, rows, width], weights [members, rows, 1])
type SpeakerMeanFetcher = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class StackedBatch:
    """One step's rows for all members of a model group.

    Attributes:
        targets: The values [fold seeds, global rows], with a further class axis for soft labels. Padding is NaN.
        row_indices: The rows [fold seeds, global rows] of the feature matrix, on the CPU. Padding is ``PADDING_INDEX``.
        local_row_indices: This rank's slice of ``row_indices``, in which padding is 0.
        features: The features [members, local rows, width], if requested. The next training batch may overwrite them.
        is_centered: In within-speaker training, a mask [1, local rows] of the rows to centre, on the CPU.
        speaker_means: The mean [members, local rows, width] of each row's speaker, if both of the above are present.
        speaker_weights: The fraction [members, local rows, 1] of each speaker's offset to subtract, likewise.
    """

    targets: Tensor
    row_indices: Tensor
    local_row_indices: Tensor
    features: Tensor | None = None
    is_centered: Tensor | None = None
    speaker_means: Tensor | None = None
    speaker_weights: Tensor | None = None

    @property
    def shard(self) -> BatchShard:
        """This rank's slice of the global batch."""
        return BatchShard.for_current_rank(self.row_indices.shape[1])

    def to(self, device: torch.device) -> Self:
        """Move the targets and the features to ``device``. The indices stay on the CPU."""
        if device.type == "cpu":
            return self

        def move_optional(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else move_to_device(tensor, device)

        return replace(
            self,
            targets=move_to_device(self.targets, device),
            features=move_optional(self.features),
            speaker_means=move_optional(self.speaker_means),
            speaker_weights=move_optional(self.speaker_weights),
        )

    def get_training_features(self, train_mean: Tensor) -> Tensor:
        """Return ``features``, with each speaker shifted towards ``train_mean`` [members, 1, width] if that applies."""
        assert self.features is not None, "needs_features() must be true for a model group that reads features."
        if self.speaker_means is None or self.speaker_weights is None:
            return self.features
        return subtract_speaker_offsets(self.features, self.speaker_means, train_mean, self.speaker_weights)


def subtract_speaker_offsets(features: Tensor, speaker_means: Tensor, train_mean: Tensor, weights: Tensor) -> Tensor:
    """Return ``features - weights * (speaker_means - train_mean)``, with a missing offset counted as 0."""
    offsets = (move_to_device(speaker_means, features.device) - train_mean).nan_to_num_(0)
    return torch.addcmul(features, offsets, move_to_device(weights, features.device), value=-1)


@dataclass(frozen=True)
class SplitDataset:
    """The rows of one split for all members of a model group.

    Attributes:
        fetch_features: The function that reads the group's columns of the feature matrix.
        targets: The target value or soft label of each row of the feature matrix.
        row_indices: The split's rows for each fold seed.
        batch_size: The global batch size.
        step_count: The number of batches per epoch.
        copy_indices: The rows [manifest rows, copies] of the feature matrix that hold each row's augmented copies.
        fetch_speaker_means: In within-speaker training, the function that reads the speaker means.
        is_precomputed: Whether the features of a row are the same in every epoch.
    """

    fetch_features: FeatureFetcher
    targets: Tensor
    row_indices: Sequence[np.ndarray]
    batch_size: int
    step_count: int
    copy_indices: np.ndarray
    fetch_speaker_means: SpeakerMeanFetcher | None = None
    is_precomputed: bool = True

    def add_copy_indices(self, rows: np.ndarray) -> np.ndarray:
        """Return the sorted union of ``rows`` and their augmented copies."""
        return np.setdiff1d(np.append(rows, self.copy_indices[rows]), PADDING_INDEX)

    def create_batch(self, row_indices: Tensor, epoch: int | None, include_features: bool = True) -> StackedBatch:
        """Gather the batch of ``row_indices`` [fold seeds, global rows]. ``epoch`` is None outside training."""
        targets = self.targets[row_indices]
        targets[row_indices == PADDING_INDEX] = torch.nan
        shard = BatchShard.for_current_rank(row_indices.shape[1])
        local_rows = shard.select_local_rows(row_indices).clamp(min=0)
        features = self.fetch_features(local_rows, epoch) if include_features else None
        if self.fetch_speaker_means is None:
            return StackedBatch(targets, row_indices, local_rows, features)
        # The rows are shuffled, so a fixed pattern selects a random subset.
        is_centered = shard.select_local_rows(torch.arange(row_indices.shape[1])[None]) % UNCENTERED_ROW_INTERVAL > 0
        means, weights = self.fetch_speaker_means(local_rows, is_centered) if include_features else (None, None)
        return StackedBatch(targets, row_indices, local_rows, features, is_centered, means, weights)


class StackedBatchLoader:
    """An iterable of lists with one batch for each model group, or None for a group whose epoch has ended.

    Args:
        datasets: The dataset of each model group.
        fold_seeds: The seeds of the batch order.
        get_epoch: Returns the current epoch. With it the rows are shuffled and augmented, and without it sequential.
        needs_features: Returns whether the batches of the group with that index must contain features. By default
            they all do.
    """

    def __init__(
        self,
        datasets: Sequence[SplitDataset],
        fold_seeds: Sequence[FoldSeed],
        get_epoch: Callable[[], int] | None = None,
        needs_features: Callable[[int], bool] | None = None,
    ) -> None:
        self._datasets, self._fold_seeds = datasets, fold_seeds
        self._get_epoch, self._needs_features = get_epoch, needs_features
        self._step_count = max(dataset.step_count for dataset in datasets)

    def __len__(self) -> int:
        return self._step_count

    def __iter__(self) -> Iterator[list[StackedBatch | None]]:
        epoch = self._get_epoch() if self._get_epoch else None
        iterators = [self._iterate_group(group_index, epoch) for group_index in range(len(self._datasets))]
        for _ in range(self._step_count):
            yield [next(iterator, None) for iterator in iterators]

    def _iterate_group(self, group_index: int, epoch: int | None) -> Iterator[StackedBatch]:
        dataset = self._datasets[group_index]
        include_features = self._needs_features is None or self._needs_features(group_index)
        if epoch is None:
            index_batches = get_evaluation_indices(dataset)
        else:
            index_batches = sample_training_indices(dataset, self._fold_seeds, epoch)
        for row_indices in index_batches:
            yield dataset.create_batch(row_indices, epoch, include_features)


def sample_training_indices(dataset: SplitDataset, fold_seeds: Sequence[FoldSeed], epoch: int) -> Sequence[Tensor]:
    """Return the shuffled row indices [fold seeds, batch size] of each step of ``epoch``.

    All fold seeds take the same number of steps, so those with fewer rows wrap around.
    """
    sequences = []
    for fold_seed, rows in zip(fold_seeds, dataset.row_indices, strict=True):
        rng = np.random.default_rng(fold_seed.get_entropy(BATCH_ORDER_STREAM, epoch))
        originals = np.resize(rng.permutation(rows), dataset.step_count * dataset.batch_size)
        # Each row is drawn as the original or as one of its copies, so augmentation does not lengthen the epoch.
        versions = np.column_stack([originals, dataset.copy_indices[originals]])
        sequences.append(versions[np.arange(len(originals)), rng.integers(versions.shape[1], size=len(originals))])
    return torch.from_numpy(np.stack(sequences)).split(dataset.batch_size, dim=1)


def get_evaluation_indices(dataset: SplitDataset) -> Sequence[Tensor]:
    """Return the sequential row indices [fold seeds, batch size] of each step, padded so that every rank has a row."""
    batch_size = max(math.ceil(max(map(len, dataset.row_indices)) / dataset.step_count), get_world_size())
    padded_length = dataset.step_count * batch_size
    padded = [
        np.pad(rows, (0, padded_length - len(rows)), constant_values=PADDING_INDEX) for rows in dataset.row_indices
    ]
    return torch.from_numpy(np.stack(padded)).split(batch_size, dim=1)


def compute_training_steps(row_counts: Sequence[int], max_batch_size: int) -> tuple[int, int]:
    """Return the batch size and the steps per epoch for folds with ``row_counts`` training rows."""
    batch_size = max(2, min(max_batch_size, *row_counts))
    if batch_size < get_world_size():
        raise InputError(
            f"A batch has {batch_size} rows, fewer than the {get_world_size()} devices. Raise data.batch_size or use "
            "fewer devices."
        )
    return batch_size, max(row_counts) // batch_size


def compute_evaluation_steps(
    row_sets: Sequence[np.ndarray], column_sets: Sequence[np.ndarray], max_batch_size: int
) -> tuple[int, int]:
    """Return the batch size and the steps for evaluating each fold seed's rows with each model's columns."""
    values_per_row = len(column_sets) * len(row_sets) * max(128, *map(len, column_sets))
    batch_size = min(max(EVALUATION_BATCH_VALUES // values_per_row, 64), max_batch_size)
    return batch_size, math.ceil(max(map(len, row_sets)) / batch_size)
