"""A cache of preprocessed inputs, so that a fit scales, mixes and ranks each row once instead of in every epoch."""

import math
from collections.abc import Hashable
from typing import Self

import numpy as np
import torch
from torch import Tensor

from affectnet.data.stacked_batches import SplitDataset, StackedBatch, subtract_speaker_offsets
from affectnet.models.stacked.network import StackedNetwork
from affectnet.runtime.tensors import move_to_device

MAX_CACHE_BYTES = 1 << 30
# A CPU chunk is small enough to stay in the processor's cache between operations.
MAX_CPU_CHUNK_ELEMENTS = 1 << 18
MAX_GPU_CHUNK_ELEMENTS = 1 << 26
MIN_CHUNK_ROWS = 16


class InputCache:
    """The output of ``StackedNetwork.preprocess`` for every training and validation row.

    Members with identical features and statistics, such as the seeds of one fold, share a table.

    Args:
        values: ``[variants, tables, rows, width]``. The second variant, if any, is speaker-normalised.
        table_indices: The table of each member, ``[models, fold seeds]``.
        row_positions: The position in a table of each row of the feature matrix.
    """

    def __init__(self, values: Tensor, table_indices: Tensor, row_positions: Tensor) -> None:
        self._flat_values = values.flatten(0, 2)
        self._table_offsets = table_indices[..., None] * values.shape[2]
        self._centered_offset = values.shape[1] * values.shape[2]
        self._row_positions = row_positions

    @classmethod
    @torch.no_grad()
    def create(cls, network: StackedNetwork, train: SplitDataset, val: SplitDataset) -> Self | None:
        """Preprocess the rows of ``train`` and ``val``.

        Returns:
            None if the features change between epochs, if the cache would exceed ``MAX_CACHE_BYTES``, or if
            preprocessing is only standardisation, which is as fast as a lookup.
        """
        if not (train.is_precomputed and (network.fusion.layer_mixes or network.fusion.normal_scores)):
            return None
        table_members, table_indices = _deduplicate_members(network)
        rows = np.unique(np.concatenate([*train.row_indices, *val.row_indices]))
        row_indices = torch.from_numpy(train.add_copy_indices(rows))
        variant_count = 2 if train.fetch_speaker_means else 1
        shape = (variant_count, len(table_members), len(row_indices), sum(network.fusion.widths))
        if math.prod(shape) * torch.float32.itemsize > MAX_CACHE_BYTES:
            return None

        values = network.scaler.mean.new_empty(shape)
        chunk_elements = MAX_CPU_CHUNK_ELEMENTS if values.is_cpu else MAX_GPU_CHUNK_ELEMENTS
        chunk_size = max(MIN_CHUNK_ROWS, chunk_elements // network.scaler.mean.shape[2])
        for chunk_rows, chunk in zip(row_indices.split(chunk_size), values.split(chunk_size, dim=2), strict=True):
            _preprocess_chunk(network, train, table_members, chunk_rows, chunk)
        row_positions = torch.zeros(len(train.targets), dtype=torch.long)
        row_positions[row_indices] = torch.arange(len(row_indices))
        return cls(values, torch.tensor(table_indices).view(-1, network.fold_seed_count), row_positions)

    def get_inputs(self, batch: StackedBatch) -> Tensor:
        """Return the preprocessed inputs ``[members, local rows, width]`` of ``batch``."""
        indices = self._table_offsets + self._row_positions[batch.local_row_indices]
        if batch.is_centered is not None:
            indices += batch.is_centered * self._centered_offset
        inputs = self._flat_values.index_select(0, move_to_device(indices.flatten(), self._flat_values.device))
        return inputs.view(self._table_offsets.numel(), -1, inputs.shape[1])


def _deduplicate_members(network: StackedNetwork) -> tuple[list[int], list[int]]:
    """Return the first member with each distinct preprocessing, and every member's index into that list."""
    fusion = network.fusion
    statistics = [*network.scaler.buffers(), *fusion.layer_mixes.parameters(), *fusion.normal_scores.buffers()]
    table_index_by_key: dict[Hashable, int] = {}
    table_members: list[int] = []
    table_indices: list[int] = []
    for member in range(network.member_count):
        feature_names = [feature_slice.feature.name for feature_slice in network.get_member_slices(member)]
        key = (*feature_names, *(statistic[member].cpu().numpy().tobytes() for statistic in statistics))
        if key not in table_index_by_key:
            table_index_by_key[key] = len(table_members)
            table_members.append(member)
        table_indices.append(table_index_by_key[key])
    return table_members, table_indices


def _preprocess_chunk(
    network: StackedNetwork, dataset: SplitDataset, table_members: list[int], row_indices: Tensor, out: Tensor
) -> None:
    """Write the preprocessed ``row_indices`` to ``out`` ``[variants, tables, rows, width]``."""
    features = move_to_device(dataset.fetch_features(row_indices[None], None), out.device)
    speaker_statistics = None
    if dataset.fetch_speaker_means:
        speaker_statistics = dataset.fetch_speaker_means(row_indices[None], torch.tensor(True))
    for table_index, member in enumerate(table_members):
        members = slice(member, member + 1)
        model_index = member // network.fold_seed_count
        model_features = features[model_index, None]
        out[0, table_index] = network.preprocess(model_features, members)[0]
        if speaker_statistics:
            means, weights = (statistic[model_index, None] for statistic in speaker_statistics)
            centered = subtract_speaker_offsets(model_features, means, network.scaler.mean[members], weights)
            out[1, table_index] = network.preprocess(centered, members)[0]
