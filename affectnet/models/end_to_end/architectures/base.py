"""The interface between ``TrainableEncoder`` and a transformers architecture."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor, nn

from affectnet.models.end_to_end.packing import PACKED_ATTENTION
from affectnet.runtime.tensors import PaddedSequences, create_additive_mask


class Architecture(nn.Module, ABC):
    """The frozen parts of a pretrained network outside its blocks, and the calling convention of those blocks.

    A transformers model can only run all of its blocks, and inspects its attention mask on the host. Calling the
    blocks directly runs any range of them, without LayerDrop, SpecAugment or host synchronisation.

    Attributes:
        config: The transformers config.
        final_norm: The normalisation after the last block.
        max_samples: The longest waveform of one forward pass, or None for text.
        supports_packing: Whether the blocks mix positions only through transformers' attention interface, and need no
            position information. They can then run on concatenated sequences.
    """

    max_samples: int | None = None
    supports_packing = False

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        if self.supports_packing:
            config._attn_implementation = PACKED_ATTENTION  # The blocks share this config.
        self.final_norm: nn.Module = nn.Identity()

    def count_positions(self, length: int) -> int:
        """Return the number of hidden states of an input of ``length`` samples or tokens."""
        return length

    @abstractmethod
    def embed(self, inputs: PaddedSequences) -> Tensor:
        """Map waveforms or token ids to the first block's input [batch, positions, width]."""

    @abstractmethod
    def embed_for_tracing(self, values: Tensor) -> Tensor:
        """Map one unpadded input to [1, positions, width], in operations that ONNX supports for any length."""

    def create_block_arguments(self, hidden_states: Tensor, mask: Tensor | None) -> dict[str, Any]:
        """Return the arguments that all blocks of one forward pass share.

        Args:
            hidden_states: The input [batch, positions, width] of the first of these blocks.
            mask: The boolean mask [batch, positions] that is false on the padding, or None if there is no padding.
        """
        return {"attention_mask": None if mask is None else create_additive_mask(mask)}

    def run_block(self, block: Any, index: int, hidden_states: Tensor, arguments: dict[str, Any]) -> Tensor:
        """Apply ``block``, which has ``index`` in the pretrained network, to ``hidden_states``."""
        output = block(hidden_states, **arguments)
        return output[0] if isinstance(output, tuple) else output
