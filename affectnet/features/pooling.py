"""Masked temporal pooling of a transformer's hidden states."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from affectnet.errors import InputError
from affectnet.runtime.tensors import create_length_mask


def compute_masked_mean(hidden_states: Tensor, lengths: Sequence[int] | Tensor) -> Tensor:
    """Average ``hidden_states`` [batch, positions, width] over the first ``lengths`` positions, in float32.

    >>> compute_masked_mean(torch.tensor([[[1.0], [3.0], [9.0]]]), [2])
    tensor([[2.]])
    """
    return _average_positions(hidden_states, _create_mask(lengths, hidden_states))


def pool_positions(hidden_states: Tensor, mask: Tensor, include_std: bool) -> Tensor:
    """Map [batch, positions, width] to the float32 mean where ``mask`` is true, optionally followed by the SD."""
    mean = _average_positions(hidden_states, mask)
    if not include_std:
        return mean
    variance = _average_positions((hidden_states - mean[:, None]).square(), mask)
    # A single frame has zero variance, where the gradient of the square root is infinite.
    return torch.cat([mean, variance.clamp(min=torch.finfo(variance.dtype).tiny).sqrt()], dim=1)


def get_traced_length(values: Tensor) -> Tensor:
    """Return the size of the first axis as a tensor, so that it stays dynamic in a traced graph."""
    size = values.shape[0]
    return size if isinstance(size, Tensor) else torch.tensor(size)


class _MaxLayerReached(Exception):
    """Ends a forward pass early."""


class LayerPooler:
    """Forward hooks that pool the input of each block, so that no layer's frames have to stay in memory.

    Args:
        blocks: The transformer blocks. Those above ``max_layer`` are deleted.
        max_layer: The layer at which the forward pass stops, or None to run all blocks.
        model: The model's name, for error messages.
        include_std: Append each dimension's standard deviation to the means (statistics pooling).
    """

    def __init__(self, blocks: nn.ModuleList, max_layer: int | None, model: str, include_std: bool = False) -> None:
        if max_layer is not None:
            if max_layer > len(blocks):
                raise InputError(f"{model} has no layer {max_layer}. Choose 0 to {len(blocks)}, last or all.")
            del blocks[max_layer + 1 :]
        self._max_layer = max_layer
        self._include_std = include_std
        self._batch = threading.local()  # Each thread may run its own forward pass.
        for block in blocks:
            block.register_forward_pre_hook(self._pool_block_input, with_kwargs=True)

    def pool_layers(self, forward: Callable[[], Tensor], lengths: Sequence[int] | Tensor) -> Tensor:
        """Run ``forward``, which returns the last hidden state, and return the pooled layers [batch, layers, width]."""
        self._batch.lengths = lengths
        self._batch.mask = None
        self._batch.pooled_layers = []
        with suppress(_MaxLayerReached):
            self._pool_layer(forward())
        return torch.stack(self._batch.pooled_layers, dim=1)

    def _pool_block_input(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._pool_layer(args[0] if args else kwargs["hidden_states"])
        if len(self._batch.pooled_layers) - 1 == self._max_layer:
            raise _MaxLayerReached

    def _pool_layer(self, hidden_states: Tensor) -> None:
        if self._batch.mask is None:  # All layers of a batch share it.
            self._batch.mask = _create_mask(self._batch.lengths, hidden_states)
        self._batch.pooled_layers.append(pool_positions(hidden_states, self._batch.mask, self._include_std))


def _create_mask(lengths: Sequence[int] | Tensor, hidden_states: Tensor) -> Tensor:
    """Return the mask [batch, positions]. A traced graph passes a tensor, because a list would become a constant."""
    if isinstance(lengths, Tensor):
        return torch.arange(hidden_states.shape[1]) < lengths.reshape(-1, 1)
    return create_length_mask(lengths, hidden_states.shape[1], hidden_states.device)


def _average_positions(hidden_states: Tensor, mask: Tensor) -> Tensor:
    return hidden_states.masked_fill(~mask[..., None], 0).sum(1, dtype=torch.float32) / mask.sum(1, keepdim=True)
