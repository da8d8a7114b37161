"""The torch ``Dataset`` and the DataLoaders of an end-to-end model."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from affectnet.data.centering import get_group_names
from affectnet.data.datasets import read_training_rows
from affectnet.data.feature_store import FeatureStore
from affectnet.data.sequences.samplers import BucketBatchSampler, ShardedBatchSampler, SortedBatchSampler
from affectnet.data.sequences.sources import SequenceInput, SequenceSet
from affectnet.data.spec import FoldSeed
from affectnet.io.manifest import CORPUS
from affectnet.runtime.inference import InferenceRuntime

# Pooled features cost almost nothing, so their heads see this many epochs in each epoch of the encoders.
RANDOM_ROWS_FACTOR = 4


class Labels(NamedTuple):
    """The ``indices`` [labelled rows] of a batch's rows that have a target, and their ``values``.

    The values are ratings or class indices [labelled rows], or soft labels [labelled rows, classes].
    """

    indices: Tensor
    values: Tensor


class LabeledRows(NamedTuple):
    """Training rows: their ``row_indices`` [batch], pooled ``features`` [batch, columns] and ``labels`` by target."""

    row_indices: Tensor
    features: Tensor
    labels: dict[str, Labels]


class SequenceBatch(NamedTuple):
    """A batch of windows.

    Attributes:
        sequences: The padded waveforms, tokens or frames, by feature name.
        window_indices: The indices [batch] of the windows in their ``SequenceSet``.
        rows: In training, the row of each window.
        random_rows: In training, a larger sample without sequences, for the heads that read only pooled features.
    """

    sequences: dict[str, SequenceInput]
    window_indices: Tensor
    rows: LabeledRows | None = None
    random_rows: LabeledRows | None = None


class SequenceDataset(Dataset[SequenceBatch]):
    """A map-style dataset whose index is an array of window indices, and whose item is their padded batch."""

    def __init__(self, sequences: SequenceSet) -> None:
        self.sequences = sequences

    def __len__(self) -> int:
        return len(self.sequences.window_rows)

    def __getitem__(self, windows: np.ndarray) -> SequenceBatch:
        return SequenceBatch(self.sequences.read_windows(windows), torch.tensor(windows))


class TrainingDataset(SequenceDataset):
    """A ``SequenceDataset`` whose batches also have pooled features and labels.

    Args:
        sequences: The windows of all manifest rows.
        store: The pooled features and the labels.
        rows: The training rows.
        probabilities: The probability of each of ``rows`` in ``random_rows``, drawn with torch's global generator.
    """

    def __init__(
        self, sequences: SequenceSet, store: FeatureStore, rows: np.ndarray, probabilities: np.ndarray
    ) -> None:
        super().__init__(sequences)
        self._store, self._rows, self._cumulative_probabilities = store, rows, probabilities.cumsum()
        corpus = store.validated_corpus.corpus
        self._targets = {spec.target: corpus.get_target_values(spec.target, True) for spec in store.spec.model_specs}

    def __getitem__(self, windows: np.ndarray) -> SequenceBatch:
        draws = torch.rand(RANDOM_ROWS_FACTOR * len(windows), dtype=torch.float64).numpy()
        random_rows = self._rows[np.searchsorted(self._cumulative_probabilities[:-1], draws)]
        rows = self._read_rows(self.sequences.window_rows[windows])
        return super().__getitem__(windows)._replace(rows=rows, random_rows=self._read_rows(random_rows))

    def _read_rows(self, rows: np.ndarray) -> LabeledRows:
        labels = {}
        for name, values in self._targets.items():
            indices = np.flatnonzero(~np.isnan(values[rows].reshape(len(rows), -1)[:, 0]))
            labels[name] = Labels(torch.tensor(indices), torch.tensor(values[rows[indices]], dtype=torch.float32))
        features = read_training_rows(self._store.source, rows, self._store.copy_indices)
        return LabeledRows(torch.tensor(rows), features, labels)


def select_rows(store: FeatureStore, fold_seed: FoldSeed, split: str) -> np.ndarray:
    """Return the rows of one member's ``split`` that have a value for any of the store's targets."""
    index, is_training = store.spec.fold_seeds.index(fold_seed), split == "train"
    row_sets = (store.get_row_indices(spec.target, split, is_training)[index] for spec in store.spec.model_specs)
    return reduce(np.union1d, row_sets)


def count_epoch_steps(store: FeatureStore, fold_seed: FoldSeed) -> int:
    """Return the number of training batches in one epoch of a member."""
    return math.ceil(len(select_rows(store, fold_seed, "train")) / store.validated_corpus.batch_size)


def encode_corpora(store: FeatureStore) -> np.ndarray:
    """Return the index of each manifest row's corpus."""
    validated = store.validated_corpus
    return pd.factorize(get_group_names(validated.manifest, CORPUS, validated.subset_columns.get(CORPUS)))[0]


def create_training_loader(
    store: FeatureStore, sequences: SequenceSet, fold_seed: FoldSeed, balance: Sequence[str]
) -> DataLoader[SequenceBatch]:
    """Return the training batches of one member.

    Args:
        store: The pooled features, the labels and the folds.
        sequences: The windows of all manifest rows.
        fold_seed: The member.
        balance: Any of ``corpus`` and ``class``. The classes are those of the first classification target.
    """
    corpus, rows = store.validated_corpus.corpus, select_rows(store, fold_seed, "train")
    targets = [store.spec.get_target(spec.target) for spec in store.spec.model_specs]
    levels = [encode_corpora(store)] if "corpus" in balance else []
    if "class" in balance:
        # The rows without a class form one more stratum.
        levels += [np.nan_to_num(corpus.values[target.name], nan=-1) for target in targets if target.classes][:1]
    strata = np.column_stack(levels)[rows].astype(int) if levels else None
    sampler = BucketBatchSampler(sequences, rows, store.validated_corpus.batch_size, fold_seed, strata)
    return _create_loader(TrainingDataset(sequences, store, rows, sampler.probabilities), sampler)


def create_evaluation_loader(
    sequences: SequenceSet, rows: np.ndarray, device: torch.device
) -> DataLoader[SequenceBatch]:
    """Return batches of all windows of ``rows``, in a size that suits ``device``."""
    max_positions = InferenceRuntime(device).positions_per_batch
    sampler = SortedBatchSampler(sequences, sequences.get_window_indices(rows), max_positions)
    return _create_loader(SequenceDataset(sequences), sampler)


def _create_loader(dataset: SequenceDataset, sampler: ShardedBatchSampler) -> DataLoader[SequenceBatch]:
    # A batch is a copy of slices that are already decoded, so worker processes would only add transfers.
    # An iterator would otherwise draw from the global generator, which a resumed epoch does before it is seeded.
    return DataLoader(
        dataset, batch_size=None, sampler=sampler, collate_fn=lambda batch: batch, generator=torch.Generator()
    )
