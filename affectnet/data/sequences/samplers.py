"""Length-bucketed batches of window indices, sharded across ranks."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
from torch.utils.data import DistributedSampler

from affectnet.data.sequences.sources import SequenceSet
from affectnet.data.spec import BATCH_ORDER_STREAM, FoldSeed
from affectnet.runtime.distributed import get_rank, get_world_size

# The rows of this many batches are sorted together. More would save little padding, and make the batches less random.
BATCHES_PER_BUCKET = 16


class ShardedBatchSampler(DistributedSampler[np.ndarray]):
    """A sampler of this rank's batches. Lightning calls ``set_epoch`` on a ``DistributedSampler``, and keeps it."""

    def __init__(self) -> None:
        super().__init__([], get_world_size(), get_rank())  # type: ignore[arg-type]


class BucketBatchSampler(ShardedBatchSampler):
    """Shuffled training batches of similar length, with one random window of each row.

    The batches depend only on the seed and the epoch. Each rank takes its share of every batch.

    Args:
        sequences: The windows of all rows.
        rows: The training rows.
        batch_size: The largest number of rows in a batch, summed over all ranks.
        fold_seed: The member's seed.
        strata: For balanced batches, the stratum of each of ``rows`` at each level [rows, levels]. The strata of a
            level share their parent's rows equally, so small ones are repeated and large ones are subsampled.

    Attributes:
        probabilities: The share [rows] of each row in an epoch.
    """

    def __init__(
        self,
        sequences: SequenceSet,
        rows: np.ndarray,
        batch_size: int,
        fold_seed: FoldSeed,
        strata: np.ndarray | None = None,
    ) -> None:
        super().__init__()
        self._sequences, self._rows, self._fold_seed = sequences, rows, fold_seed
        self._batch_count = math.ceil(len(rows) / batch_size)
        levels = np.zeros((len(rows), 1), int) if strata is None else strata
        self._strata = np.unique(levels, axis=0, return_inverse=True)[1].ravel()
        self.probabilities = compute_balancing_weights(levels)

    def __len__(self) -> int:
        return self._batch_count

    def __iter__(self) -> Iterator[np.ndarray]:
        generator = np.random.default_rng(self._fold_seed.get_entropy(BATCH_ORDER_STREAM, self.epoch))
        indices = self._sample_indices(generator)
        rows, row_offsets = self._rows[indices], self._sequences.row_offsets
        windows = generator.integers(row_offsets[rows], row_offsets[rows + 1])

        # Sorting by the length's quantile within its stratum spreads each stratum evenly over a bucket's batches.
        batch_sizes = np.array([len(batch) for batch in np.array_split(windows, self._batch_count)])
        buckets = np.repeat(np.arange(self._batch_count) // BATCHES_PER_BUCKET, batch_sizes)
        lengths = pd.Series(self._sequences.position_counts[windows]).groupby([buckets, self._strata[indices]])
        quantiles = (lengths.rank(method="first") - 0.5) / lengths.transform("size")
        batches = np.array_split(windows[np.lexsort([quantiles.to_numpy(), buckets])], self._batch_count)
        for index in generator.permutation(self._batch_count):
            # Rows are repeated only if a batch has fewer rows than there are ranks.
            batch = np.resize(batches[index], max(len(batches[index]), self.num_replicas))
            yield batch[self.rank :: self.num_replicas]

    def _sample_indices(self, generator: np.random.Generator) -> np.ndarray:
        """Draw one epoch's indices into the rows by systematic sampling. With equal weights, it is a permutation."""
        row_count = len(self._rows)
        order = np.lexsort([generator.random(row_count), self._strata])
        boundaries = np.cumsum(self.probabilities[order]) * row_count
        positions = np.searchsorted(boundaries, np.arange(row_count) + generator.uniform(0.01, 0.99))
        return generator.permutation(order[positions])


class SortedBatchSampler(ShardedBatchSampler):
    """Evaluation batches of ``windows``, longest first. Batches are repeated so that all ranks have equally many.

    Args:
        sequences: The windows of all rows.
        windows: The window indices to evaluate.
        max_positions: The limit on a batch's padded number of frames and tokens.
    """

    def __init__(self, sequences: SequenceSet, windows: np.ndarray, max_positions: int) -> None:
        super().__init__()
        batches = split_by_length(windows, sequences.position_counts[windows], max_positions)
        batch_count = math.ceil(len(batches) / self.num_replicas) * self.num_replicas
        self._batches = [batches[index % len(batches)] for index in range(self.rank, batch_count, self.num_replicas)]

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter(self._batches)


def split_by_length(indices: np.ndarray, lengths: np.ndarray, max_positions: int) -> list[np.ndarray]:
    """Sort ``indices`` by descending ``lengths``, and split them into batches of up to ``max_positions`` with padding.

    >>> [batch.tolist() for batch in split_by_length(np.arange(4), np.array([2, 9, 3, 4]), 8)]
    [[1], [3, 2], [0]]
    """
    order = np.argsort(-lengths, kind="stable")
    batches, start = [], 0
    while start < len(order):
        stop = start + max(1, max_positions // lengths[order[start]])
        batches.append(indices[order[start:stop]])
        start = stop
    return batches


def compute_balancing_weights(strata: np.ndarray) -> np.ndarray:
    """Return sampling probabilities [rows] that are uniform at each level of ``strata`` [rows, levels].

    >>> compute_balancing_weights(np.array([[0, 0], [0, 1], [0, 1], [1, 0]])).tolist()
    [0.25, 0.125, 0.125, 0.5]
    """
    table = pd.DataFrame(np.column_stack([np.zeros(len(strata), int), strata, np.arange(len(strata))]))
    weights = np.ones(len(strata))
    for level in range(1, table.shape[1]):
        weights /= table.groupby(list(range(level)))[level].transform("nunique").to_numpy()
    return weights
