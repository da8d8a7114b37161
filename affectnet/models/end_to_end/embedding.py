"""Evaluation of a member on rows: window embeddings, their averages, speaker normalisation and the outputs."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from affectnet.data.centering import compute_group_offsets
from affectnet.data.sequences.samplers import split_by_length
from affectnet.data.sequences.sources import SequenceInput, SequenceSet
from affectnet.data.sources import FeatureSource
from affectnet.data.targets import Target
from affectnet.models.end_to_end.network import MemberNetwork
from affectnet.runtime.fast_matmul import fast_matmul
from affectnet.runtime.inference import InferenceRuntime


class Embeddings(NamedTuple):
    """The ``indices`` of some windows or rows, and their ``values`` [len(indices), width] by name, on the CPU."""

    indices: np.ndarray
    values: dict[str, Tensor]


def get_device(network: MemberNetwork) -> torch.device:
    return next(network.parameters()).device


def embed_rows(network: MemberNetwork, sequences: SequenceSet, rows: np.ndarray) -> Embeddings:
    """Embed the distinct ``rows`` in this process, and return them in ascending order."""
    return embed_in_batches(network.embed, sequences, rows, get_device(network))


@torch.no_grad()
def embed_in_batches(
    embed: Callable[[Mapping[str, SequenceInput]], Mapping[str, Tensor]],
    sequences: SequenceSet,
    rows: np.ndarray,
    device: torch.device,
) -> Embeddings:
    """Apply ``embed`` on ``device`` to length-sorted batches of the windows of ``rows``, and average each row's."""
    windows = sequences.get_window_indices(rows)
    max_positions = InferenceRuntime(device).positions_per_batch

    def iterate_batches() -> Iterator[Embeddings]:
        for indices in split_by_length(windows, sequences.position_counts[windows], max_positions):
            batch = {name: inputs.to(device) for name, inputs in sequences.read_windows(indices).items()}
            yield Embeddings(indices, {name: values.cpu() for name, values in embed(batch).items()})

    with fast_matmul(device):
        return average_windows(iterate_batches(), sequences)


def average_windows(batches: Iterable[Embeddings], sequences: SequenceSet) -> Embeddings:
    """Average the embeddings of each row's windows. A repeated window, or part of a feature, counts once."""
    batches = list(batches)
    windows, first_indices = np.unique(np.concatenate([batch.indices for batch in batches]), return_index=True)
    rows, row_indices = np.unique(sequences.window_rows[windows], return_inverse=True)
    means = {}
    for name in batches[0].values:
        values = torch.cat([batch.values[name] for batch in batches])[torch.from_numpy(first_indices)].float()
        weights = 1 / sequences.count_repeats(name)[windows]
        weights /= np.bincount(row_indices, weights)[row_indices]
        weighted_values = values * torch.from_numpy(weights).float()[:, None]
        means[name] = values.new_zeros(len(rows), values.shape[1]).index_add_(
            0, torch.from_numpy(row_indices), weighted_values
        )
    return Embeddings(rows, means)


def center_embeddings(network: MemberNetwork, values: Mapping[str, Tensor], groups: np.ndarray) -> dict[str, Tensor]:
    """Apply ``data.center`` to the embeddings ``values`` [rows, width], given the group index of each row."""
    centered, rows = dict(values), np.arange(len(groups))
    for name, mean in network.get_training_means().items():
        offsets = compute_group_offsets([(rows, values[name])], groups, (), train_mean=mean.cpu())
        centered[name] = offsets.subtract_(values[name].clone(), rows)
    return centered


@torch.no_grad()
def predict_rows(network: MemberNetwork, embeddings: Embeddings, source: FeatureSource) -> dict[Target, Tensor]:
    """Return each target's outputs [rows, outputs] on the CPU, for embedded rows of the feature matrix ``source``."""
    device, (rows, values) = get_device(network), embeddings
    if source.offsets:
        values = center_embeddings(network, values, source.offsets.group_indices[rows])
    batch_outputs = []
    for indices in source.split_rows(np.arange(len(rows))):
        batch = {name: embedding[indices].to(device) for name, embedding in values.items()}
        batch_outputs.append(network.predict_outputs(batch, source.read_rows(rows[indices]).to(device)))
    return {target: torch.cat([outputs[target] for outputs in batch_outputs]).cpu() for target in batch_outputs[0]}
