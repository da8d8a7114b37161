"""The layers that all targets share: encoders, cross-attention and pooling."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from affectnet.data.scaling import invert_std
from affectnet.data.sequences.sources import SequenceInput
from affectnet.io.audio.decoding import SAMPLE_RATE
from affectnet.models.end_to_end.encoders import TrainableEncoder
from affectnet.models.end_to_end.pooling import CrossAttention, Frames, StatisticsPooling
from affectnet.runtime.tensors import PaddedSequences, create_length_mask

# Adam moves a parameter by about the learning rate in each step. This factor lets a short fit change the layer weights.
LAYER_LOGIT_SCALE = 3.0
TABLE_FRAME_WIDTH, TABLE_KERNEL_SIZE = 128, 5
MAX_TABLE_FRAMES = 4096
MAX_TABLE_Z_SCORE = 5.0


class Standardizer(nn.Module):
    """Z-scoring of the last dimension with fixed statistics. A missing value gets the mean."""

    mean: Tensor
    factor: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("factor", torch.ones(width))

    def fit_statistics(self, values: Tensor, shrinkage: float = 0.0) -> None:
        """Set the statistics from ``values`` [rows, width].

        Args:
            values: The training rows, with NaN for missing values.
            shrinkage: The weight of the mean variance in each column's variance, for columns of the same unit.
        """
        mean = values.double().nanmean(0).nan_to_num(0)
        variance = (values - mean).square().nanmean(0).nan_to_num(0)
        self.mean.copy_(mean)
        self.factor.copy_(invert_std(variance.lerp(variance.mean(), shrinkage).sqrt()))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean).nan_to_num(0) * self.factor


class PretrainedFrames(nn.Module):
    """The frames of a speech or text encoder: a learned weighted sum of its layer-normalised hidden states.

    Args:
        encoder: The encoder.
        settings: The model's hyperparameters.

    Attributes:
        width: The width of a frame.
        max_length: The longest window in samples, or None for text.
    """

    def __init__(self, encoder: TrainableEncoder, settings: Mapping[str, Any]) -> None:
        super().__init__()
        self.encoder, self.width = encoder, encoder.width
        self.max_length = encoder.max_samples and min(encoder.max_samples, int(settings["max_seconds"] * SAMPLE_RATE))
        self.layer_logits = nn.Parameter(torch.zeros(encoder.layer_count))

    def compute_layer_weights(self) -> Tensor:
        """Return the weights [layers], which sum to 1."""
        return (LAYER_LOGIT_SCALE * self.layer_logits).softmax(0)

    def mix_layers(self, layers: Sequence[Tensor]) -> Tensor:
        """Reduce the hidden states, each [batch, positions, width], to one tensor of that shape."""
        weights = self.compute_layer_weights().unbind()
        terms = [weight * F.layer_norm(layer, [self.width]) for weight, layer in zip(weights, layers, strict=True)]
        return sum(terms[1:], terms[0])

    def forward(self, inputs: SequenceInput) -> Frames:
        frozen = inputs.padded
        if inputs.kind == "waveforms" and (limit := self.encoder.max_samples):  # Speed perturbation lengthens a window.
            frozen = PaddedSequences(frozen.values[:, :limit], [min(length, limit) for length in frozen.lengths])
        if inputs.kind != "hidden_states":
            frozen = self.encoder.encode_frozen(frozen)
        mask = frozen.create_mask()
        if any(inputs.starts):
            mask &= ~create_length_mask(inputs.starts, mask.shape[1], mask.device)
        return Frames(self.mix_layers(self.encoder(frozen)), mask)


class TableFrames(nn.Module):
    """The frames of a ``FrameTable``: a temporal convolution of its ``column_count`` standardised columns."""

    width = TABLE_FRAME_WIDTH
    max_length = MAX_TABLE_FRAMES

    def __init__(self, column_count: int) -> None:
        super().__init__()
        self.standardizer = Standardizer(column_count)
        self.convolution = nn.Conv1d(column_count, self.width, TABLE_KERNEL_SIZE, padding=TABLE_KERNEL_SIZE // 2)

    def forward(self, inputs: SequenceInput) -> Frames:
        mask = inputs.padded.create_mask()
        values = self.standardizer(inputs.padded.values).clamp(-MAX_TABLE_Z_SCORE, MAX_TABLE_Z_SCORE)
        return Frames(F.gelu(self.convolution((values * mask[..., None]).mT)).mT, mask)


class Trunk(nn.Module):
    """Maps the sequences of a batch to one embedding for each feature.

    Args:
        encoders: The frame encoder of each feature, by name.
        poolings: The pooling layer of each feature, in the same order.
        has_cross_attention: Let the features attend to each other before pooling, if there are several.
    """

    def __init__(
        self,
        encoders: Mapping[str, PretrainedFrames | TableFrames],
        poolings: Sequence[StatisticsPooling],
        has_cross_attention: bool,
    ) -> None:
        super().__init__()
        # The modules are registered by index, because a feature's name may contain dots.
        self.encoders_by_name = dict(encoders)
        self.encoders = nn.ModuleList(encoders.values())
        widths = [encoder.width for encoder in encoders.values()]
        self.cross_attention = CrossAttention(widths) if has_cross_attention and len(widths) > 1 else None
        self.poolings = nn.ModuleList(poolings)
        self.embedding_widths = {name: pooling.output_width for name, pooling in zip(encoders, poolings, strict=True)}

    def forward(self, sequences: Mapping[str, SequenceInput]) -> dict[str, Tensor]:
        """Return the embeddings [batch, width] by feature name."""
        return self.pool_frames([encoder(sequences[name]) for name, encoder in self.encoders_by_name.items()])

    def pool_frames(self, features: Sequence[Frames]) -> dict[str, Tensor]:
        """Return the embeddings [batch, width] by feature name, from each encoder's frames."""
        if self.cross_attention:
            features = self.cross_attention(features)
        items = zip(self.encoders_by_name, self.poolings, features, strict=True)
        return {name: pooling(frames) for name, pooling, frames in items}
