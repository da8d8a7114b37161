"""Padding-free batches: the blocks run on the concatenated sequences, and only their attention runs on padded ones."""

from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from affectnet.runtime.tensors import create_additive_mask

# The name under which a transformers config selects attend_packed.
PACKED_ATTENTION = "affectnet_packed_sdpa"


class Packing:
    """The conversion between padded sequences with ``mask`` [batch, positions] and their concatenation.

    >>> import torch
    >>> packing = Packing(torch.tensor([[True, False], [True, True]]))
    >>> packed = packing.pack(torch.tensor([[1, 9], [2, 3]]))
    >>> packed.tolist(), packing.unpack(packed).tolist()
    ([[1, 2, 3]], [[1, 0], [2, 3]])
    """

    def __init__(self, mask: Tensor) -> None:
        self.attention_bias = create_additive_mask(mask)
        self._shape = mask.shape
        self._indices = mask.flatten().nonzero()[:, 0]

    def pack(self, padded: Tensor) -> Tensor:
        """Map [batch, positions, ...] to [1, total positions, ...]."""
        return padded.flatten(0, 1).index_select(0, self._indices)[None]

    def unpack(self, packed: Tensor) -> Tensor:
        """Map [1, total positions, ...] to [batch, positions, ...], with zeros as padding."""
        values = packed.squeeze(0)
        padded = values.new_zeros(self._shape.numel(), *values.shape[1:]).index_copy_(0, self._indices, values)
        return padded.unflatten(0, self._shape)


def attend_packed(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Packing | Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Compute transformers' SDPA attention. If ``attention_mask`` is a ``Packing``, the inputs are concatenated.

    The inputs have the shape [batch, heads, positions, head width], and the output [batch, positions, heads, ...].
    """
    if not isinstance(attention_mask, Packing):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    query, key, value = (attention_mask.unpack(part.transpose(1, 2)).transpose(1, 2) for part in (query, key, value))
    output, _ = sdpa_attention_forward(module, query, key, value, attention_mask.attention_bias, **options)
    return attention_mask.pack(output), None


AttentionInterface.register(PACKED_ATTENTION, attend_packed)
