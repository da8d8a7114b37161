"""Device transfers, padded sequences and their masks."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


def move_to_device(values: Tensor, device: torch.device) -> Tensor:
    """Copy ``values`` to ``device``, asynchronously for CUDA only.

    On MPS, an asynchronous copy is corrupted if its source is freed before it completes.
    """
    return values.to(device, non_blocking=device.type == "cuda")


def create_length_mask(lengths: Sequence[int], size: int, device: torch.device) -> Tensor:
    """Return a boolean mask [len(lengths), size] that is true on the first ``lengths[i]`` positions of row ``i``."""
    return torch.arange(size, device=device) < move_to_device(torch.tensor(lengths), device)[:, None]


def create_additive_mask(mask: Tensor) -> Tensor:
    """Convert a boolean mask [batch, positions] to an attention bias [batch, 1, 1, positions]."""
    return torch.where(mask, 0.0, -torch.inf)[:, None, None]


class PaddedSequences(NamedTuple):
    """A batch of waveforms, token ids or frames of different lengths.

    Attributes:
        values: The sequences [batch, positions, ...], padded with zeros at the end.
        lengths: The number of positions of each sequence. They stay on the host, so reading them never waits for a GPU.
    """

    values: Tensor
    lengths: list[int]

    @classmethod
    def from_sequences(cls, sequences: Sequence[Tensor]) -> "PaddedSequences":
        """Pad ``sequences``, each of shape [positions, ...]."""
        return cls(pad_sequence(list(sequences), batch_first=True), [len(sequence) for sequence in sequences])

    def create_mask(self) -> Tensor:
        """Return the boolean mask [batch, positions] that is false on the padding."""
        return create_length_mask(self.lengths, self.values.shape[1], self.values.device)
