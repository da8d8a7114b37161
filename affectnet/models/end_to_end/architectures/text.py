"""The text architectures."""

from typing import Any, override

import torch
from torch import Tensor, nn

from affectnet.features.text_encoder import BLOCK_PATHS
from affectnet.models.end_to_end.architectures.base import Architecture
from affectnet.runtime.tensors import PaddedSequences


class BertArchitecture(Architecture):
    """BERT and the models that only differ in their embeddings, such as RoBERTa, DistilBERT and ELECTRA."""

    supports_packing = True

    def __init__(self, network: Any) -> None:
        super().__init__(network.config)
        self.embeddings = network.embeddings
        self.projection = getattr(network, "embeddings_project", nn.Identity())  # Small ELECTRA models have one.

    @override
    def embed(self, inputs: PaddedSequences) -> Tensor:
        return self._embed_tokens(inputs.values[:, : max(inputs.lengths)].long())

    @override
    def embed_for_tracing(self, values: Tensor) -> Tensor:
        return self._embed_tokens(values[None])

    def _embed_tokens(self, token_ids: Tensor) -> Tensor:
        return self.projection(self.embeddings(input_ids=token_ids))


class MPNetArchitecture(BertArchitecture):
    """MPNet, whose blocks share a relative position bias."""

    supports_packing = False

    def __init__(self, network: Any) -> None:
        super().__init__(network)
        self.encoder = network.encoder

    @override
    def create_block_arguments(self, hidden_states: Tensor, mask: Tensor | None) -> dict[str, Any]:
        arguments = super().create_block_arguments(hidden_states, mask)
        return arguments | {"position_bias": self.encoder.compute_position_bias(hidden_states)}


class DebertaArchitecture(BertArchitecture):
    """DeBERTa v1 to v3, whose blocks share relative position embeddings."""

    supports_packing = False

    def __init__(self, network: Any) -> None:
        super().__init__(network)
        self.encoder = network.encoder

    @override
    def create_block_arguments(self, hidden_states: Tensor, mask: Tensor | None) -> dict[str, Any]:
        token_mask = torch.ones_like(hidden_states[..., 0], dtype=torch.long) if mask is None else mask.long()
        return {
            "token_mask": token_mask,
            "attention_mask": self.encoder.get_attention_mask(token_mask),
            "relative_pos": self.encoder.get_rel_pos(hidden_states),
            "rel_embeddings": self.encoder.get_rel_embedding(),
        }

    @override
    def run_block(self, block: Any, index: int, hidden_states: Tensor, arguments: dict[str, Any]) -> Tensor:
        block_arguments = dict(arguments)
        token_mask = block_arguments.pop("token_mask")
        output = super().run_block(block, index, hidden_states, block_arguments)
        if index == 0 and (convolution := getattr(self.encoder, "conv", None)) is not None:
            return convolution(hidden_states * token_mask[..., None], output, token_mask)
        return output


class DebertaV1Architecture(DebertaArchitecture):
    """The first DeBERTa, which runs in float32, because its attention mask overflows under autocast."""

    @override
    def run_block(self, block: Any, index: int, hidden_states: Tensor, arguments: dict[str, Any]) -> Tensor:
        with torch.autocast(hidden_states.device.type, enabled=False):
            return super().run_block(block, index, hidden_states, arguments)


class ModernBertArchitecture(BertArchitecture):
    """ModernBERT, whose blocks have global or sliding-window attention, with different rotary embeddings."""

    supports_packing = False

    def __init__(self, network: Any) -> None:
        super().__init__(network)
        self.rotary_embedding = network.rotary_emb
        self.final_norm = network.final_norm

    @override
    def create_block_arguments(self, hidden_states: Tensor, mask: Tensor | None) -> dict[str, Any]:
        positions = torch.arange(hidden_states.shape[1], device=hidden_states.device)
        distances = (positions[:, None] - positions).abs()[None, None]
        is_visible = distances <= self.config.sliding_window
        if mask is not None:
            # Padding attends to itself, because the softmax of a fully masked row is undefined.
            is_visible = is_visible & (mask[:, None, None] | (distances == 0))
        arguments_by_type = {
            "full_attention": super().create_block_arguments(hidden_states, mask),
            "sliding_attention": {"attention_mask": torch.where(is_visible, 0.0, -torch.inf)},
        }
        return {
            layer_type: arguments
            | {"position_embeddings": self.rotary_embedding(hidden_states, positions[None], layer_type)}
            for layer_type, arguments in arguments_by_type.items()
            if layer_type in self.config.layer_types
        }

    @override
    def run_block(self, block: Any, index: int, hidden_states: Tensor, arguments: dict[str, Any]) -> Tensor:
        return super().run_block(block, index, hidden_states, arguments[self.config.layer_types[index]])


# By the model_type of a transformers config.
TEXT_ARCHITECTURES: dict[str, type[BertArchitecture]] = dict.fromkeys(BLOCK_PATHS, BertArchitecture) | {
    "mpnet": MPNetArchitecture,
    "deberta": DebertaV1Architecture,
    "deberta-v2": DebertaArchitecture,
    "modernbert": ModernBertArchitecture,
}
