"""Utterance embeddings from pretrained text models."""

from collections.abc import Sequence
from typing import Any, override

import numpy as np
import torch
from torch import Tensor, nn

from affectnet.errors import InputError
from affectnet.features.base import Layer, TextExtractor
from affectnet.features.encoder import Encoder, TrainableLayers
from affectnet.features.pooling import LayerPooler, compute_masked_mean, get_traced_length
from affectnet.features.tokenization import TruncatingTokenizer
from affectnet.io.config.arguments import coerce_arguments
from affectnet.io.pretrained import OPTIONAL_WEIGHTS, load_frozen_model
from affectnet.runtime.inference import EncoderPrecision

# The submodule with the transformer blocks, by model_type. Other architectures always run all their blocks.
BLOCK_PATHS = {
    "bert": "encoder.layer",
    "roberta": "encoder.layer",
    "xlm-roberta": "encoder.layer",
    "camembert": "encoder.layer",
    "electra": "encoder.layer",
    "mpnet": "encoder.layer",
    "deberta": "encoder.layer",
    "deberta-v2": "encoder.layer",
    "distilbert": "transformer.layer",
    "modernbert": "layers",
}


class TextEncoder(Encoder[str], TextExtractor, stored_name="TextEncoder"):
    """Hidden states of a pretrained language model such as BERT or RoBERTa, mean-pooled over all tokens.

    The mean includes the special tokens.

    Args:
        model: A model name on the Hugging Face hub, or a local directory.
        layer: A layer index (0 is the input of the first block), last, or all for a learned weighted sum of the layers.
        input: The text column.
        max_tokens: Truncate texts to this many tokens, or to the model's maximum length if that is lower.
        precision: full, half, int8 (for x86 CPUs), int8_weights (the weights of int8, multiplied in float32), or auto,
            which is half for models of at least 50 million parameters on a GPU or on a CPU with fast bfloat16.
        revision: A branch, tag or commit of the model.
        trainable_layers: The number of top blocks that EndToEndModel trains, or all for every block up to layer.
        max_frames_gb: The disk budget in GB for the frozen blocks' hidden states. If they are larger, EndToEndModel
            recomputes them in every epoch instead of caching them.
        context_turns: The number of earlier turns of the dialogue that EndToEndModel reads before the text, with their
            speakers. The frozen vectors do not depend on it.
    """

    @coerce_arguments
    def __init__(
        self,
        model: str,
        layer: Layer = "all",
        input: str = "text",
        max_tokens: int = 512,
        precision: EncoderPrecision = "auto",
        revision: str | None = None,
        trainable_layers: TrainableLayers = 0,
        max_frames_gb: float = 20.0,
        context_turns: int = 0,
    ) -> None:
        super().__init__(model, layer, input, precision, revision, trainable_layers, max_frames_gb)
        if context_turns < 0:
            raise InputError(f"The context_turns of {model} must be at least 0, got {context_turns}.")
        self.max_tokens = max_tokens
        self.context_turns = context_turns

    @property
    def network(self) -> nn.Module:
        """The loaded model."""
        return self._network

    @override
    def get_cache_settings(self) -> dict[str, Any]:
        return {"max_tokens": self.max_tokens, "precision": self.precision}

    @override
    def load(self, device: torch.device) -> None:
        network = self.load_network()
        self._tokenizer = TruncatingTokenizer(self.model, self.commit, network, self.max_tokens)
        self.runtime = self.select_runtime(network, device)
        self._pooler = None
        if block_path := BLOCK_PATHS.get(network.config.model_type):
            self._pooler = LayerPooler(network.get_submodule(block_path), self.max_layer, self.model)
        encoder = network.get_encoder() if network.config.is_encoder_decoder else network
        self._network = self.runtime.prepare_network(encoder)

    @override
    def unload(self) -> None:
        del self._network
        self._tokenizer.log_truncations()

    def load_network(self) -> Any:
        """Load the unmodified network."""
        from transformers import AutoModel

        return load_frozen_model(AutoModel, self.model, self.commit, OPTIONAL_WEIGHTS)

    @override
    def extract(self, inputs: Sequence[str]) -> list[np.ndarray]:
        sequences = self._tokenizer.encode(inputs)
        return self.runtime.map_batches(sequences, list(map(len, sequences)), self._pool_batch)

    def pool_for_tracing(self, token_ids: Tensor) -> Tensor:
        """Map ``token_ids`` [tokens] to [1, layers, width], in operations that ONNX supports for any length."""
        token_ids = self._tokenizer.truncate_for_tracing(token_ids)
        model_inputs = {"input_ids": token_ids[None], "attention_mask": torch.ones_like(token_ids)[None]}
        return self._pool_layers(model_inputs, get_traced_length(token_ids))

    def _pool_batch(self, sequences: list[list[int]]) -> list[np.ndarray]:
        model_inputs = self._tokenizer.pad_batch(sequences, self.runtime.device)
        return list(self._pool_layers(model_inputs, list(map(len, sequences))).cpu().numpy())

    def _pool_layers(self, model_inputs: dict[str, Tensor], lengths: list[int] | Tensor) -> Tensor:
        if self._pooler:
            return self._pooler.pool_layers(lambda: self._network(**model_inputs).last_hidden_state, lengths)
        output = self._network(**model_inputs, output_hidden_states=True)
        # In some models, hidden_states[-1] precedes the final layer norm.
        layers = [*output.hidden_states[:-1], output.last_hidden_state]
        return torch.stack([compute_masked_mean(layer, lengths) for layer in layers], dim=1)
