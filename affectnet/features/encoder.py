"""The base class of speech and text encoders."""

import math
from typing import Any, Literal, override

import torch

from affectnet.errors import InputError
from affectnet.features.base import Extractor, Layer
from affectnet.io.pretrained import TRUNCATION_KEY, Pretrained
from affectnet.runtime.inference import EncoderPrecision, InferenceRuntime

TrainableLayers = int | Literal["all"]


class Encoder[Input](Pretrained, Extractor[Input]):
    """A pretrained transformer whose hidden states are pooled over time.

    Attributes:
        max_layer: The layer at which the forward pass stops, or None to compute all layers.
    """

    def __init__(
        self,
        model: str,
        layer: Layer,
        input: str,
        precision: EncoderPrecision,
        revision: str | None,
        trainable_layers: TrainableLayers,
        max_frames_gb: float,
    ) -> None:
        if isinstance(layer, int) and layer < 0:
            raise InputError(f"The layer of {model} must be at least 0, 'last' or 'all', got {layer}.")
        if trainable_layers != "all" and trainable_layers < 0:
            raise InputError(f"The trainable_layers of {model} must be at least 0 or 'all', got {trainable_layers}.")
        self.model = model
        self.input = input
        self.precision = precision
        self.revision = self.commit = revision
        self.trainable_layers = trainable_layers
        self.max_frames_gb = max_frames_gb
        self.set_layer(layer)

    def set_layer(self, layer: Layer) -> None:
        """Select ``layer``, and stop the forward pass there."""
        self.layer = layer
        self.max_layer = layer if isinstance(layer, int) else None

    def validate_truncation(self, network: Any) -> None:
        """Raise ``InputError`` if an export has removed blocks of ``network`` that ``layer`` depends on."""
        block_count = getattr(network.config, TRUNCATION_KEY, {}).get("blocks")
        if block_count is not None and (self.max_layer is None or self.max_layer > block_count):
            raise InputError(
                f"{self.model} was truncated at layer {block_count} by an export, but layer is {self.layer!r}. "
                "Use the original model."
            )

    def select_runtime(self, network: Any, device: torch.device) -> InferenceRuntime:
        """Return the runtime for ``network``. A truncated network from an export keeps the full model's precision."""
        self.validate_truncation(network)
        truncation = getattr(network.config, TRUNCATION_KEY, None)
        if not truncation:
            return InferenceRuntime.for_network(network, device, self.effective_precision)
        min_parameter_count = 0 if truncation["was_large"] else math.inf
        return InferenceRuntime.for_network(network, device, self.effective_precision, min_parameter_count)

    @override
    def get_cache_variants(self) -> list[dict[str, Any]]:
        """Accept a cached pass over all layers in place of a pass that stops at ``max_layer``."""
        full_variants = super().get_cache_variants()
        if self.max_layer is None:
            return full_variants
        return [*full_variants, *(variant | {"highest": self.max_layer} for variant in full_variants)]

    @override
    def get_loaded_variant(self) -> dict[str, Any]:
        return super().get_loaded_variant() | ({} if self.max_layer is None else {"highest": self.max_layer})
