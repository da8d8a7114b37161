"""The convolutions of wav2vec2 and its relatives, for batches of padded clips."""

import math
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from affectnet.runtime.patch_convolution import PatchConvolution
from affectnet.runtime.tensors import create_length_mask

# Output frames that are computed at once, over all clips. The first layer takes 128 KiB for each, which should stay in
# a CPU's cache. A GPU needs large products instead.
CPU_FRAMES_PER_TILE = 32
GPU_FRAMES_PER_TILE = 4096


class UnpaddedFeatureEncoder(nn.Module):
    """The convolutional feature encoder of wav2vec2, such that a clip's frames do not depend on its padding.

    The stock group norm of the first layer ignores the attention mask. Here its statistics are masked and folded into
    the filters, so the frames can be computed in tiles. The convolutions are linear layers on patches. They can
    therefore be quantised, and avoid cuDNN, which rounds float32 to TF32 and plans again for every clip length.

    Args:
        feature_encoder: The ``feature_extractor`` of a transformers model.

    Attributes:
        sample_counts: The lengths of the clips in the next batch.
    """

    def __init__(self, feature_encoder: Any) -> None:
        super().__init__()
        self.first_layer, *other_layers = feature_encoder.conv_layers
        self.other_layers = nn.Sequential(*map(_ChannelsLastLayer, other_layers))
        self.sample_counts: list[int] = []
        # The stride and the receptive field of an output frame, in frames of the first layer.
        self._stride = self._receptive_field = 1
        for layer in other_layers:
            self._receptive_field += (layer.conv.kernel_size[0] - 1) * self._stride
            self._stride *= layer.conv.stride[0]

    def forward(self, waveforms: Tensor) -> Tensor:
        """Map [clips, samples] to [clips, channels, frames]. The frames of the padding have arbitrary finite values."""
        if torch.jit.is_tracing():  # An exported graph receives a single unpadded clip.
            return self.other_layers(self.first_layer(waveforms[:, None]).transpose(1, 2)).transpose(1, 2)
        if not waveforms.is_cpu:
            return self.encode_batch(waveforms, self.sample_counts, GPU_FRAMES_PER_TILE).mT
        frames = [
            self.encode_batch(waveform[None, :sample_count], [sample_count], CPU_FRAMES_PER_TILE)[0]
            for waveform, sample_count in zip(waveforms, self.sample_counts, strict=True)
        ]
        return pad_sequence(frames, batch_first=True).mT

    def encode_batch(self, waveforms: Tensor, sample_counts: list[int], frames_per_tile: int) -> Tensor:
        """Map padded ``waveforms`` [clips, samples] to [clips, frames, channels], ``frames_per_tile`` at a time."""
        # The first layer stays in float32, because its filters amplify weak frequency bands.
        without_autocast = torch.autocast(waveforms.device.type, enabled=False)
        with without_autocast:
            patches, filters, bias = self._prepare_first_layer(waveforms, sample_counts)
        norm = _get_layer_norm(self.first_layer)
        step = max(1, frames_per_tile // len(waveforms)) * self._stride
        tiles = []
        for start in range(0, patches.shape[1] - self._receptive_field + 1, step):
            with without_autocast:
                tile_patches = patches[:, start : start + step - self._stride + self._receptive_field]
                hidden_states = self.first_layer.activation(norm((tile_patches @ filters).add_(bias)))
            tiles.append(self.other_layers(hidden_states))
        return torch.cat(tiles, dim=1)

    def _prepare_first_layer(self, waveforms: Tensor, sample_counts: list[int]) -> tuple[Tensor, Tensor, Tensor]:
        """Express the first convolution, with its group norm if it has one, as ``patches @ filters + bias``.

        Returns:
            The patches [clips, positions, kernel], the filters [clips or 1, kernel, channels] and the bias [channels].
        """
        convolution, norm = self.first_layer.conv, self.first_layer.layer_norm
        kernel_size, stride = convolution.kernel_size[0], convolution.stride[0]
        patches, filters = waveforms.unfold(1, kernel_size, stride), convolution.weight.permute(1, 2, 0)
        if not isinstance(norm, nn.GroupNorm):
            return patches, filters, filters.new_zeros(()) if convolution.bias is None else convolution.bias
        lengths = [(sample_count - kernel_size) // stride + 1 for sample_count in sample_counts]
        mask = create_length_mask(lengths, patches.shape[1], patches.device)[..., None]
        counts = mask.sum(1, keepdim=True)
        centered = (patches - (patches * mask).sum(1, keepdim=True) / counts) * mask
        # Each channel is its own group, so its variance follows from the covariance of the patches. Neighbouring
        # samples nearly cancel under a high-pass filter, which float32 cannot resolve. MPS has no float64.
        dtype = torch.float32 if patches.is_mps else torch.float64
        covariance = centered.to(dtype).mT @ centered.to(dtype) / counts
        variance = (filters * (covariance @ filters.to(dtype))).sum(1, keepdim=True).float().clamp(min=0)
        return centered, filters * (norm.weight * (variance + norm.eps).rsqrt()), norm.bias


class _ChannelsLastLayer(nn.Module):
    """A layer of the feature encoder, from [clips, positions, channels] to [clips, fewer positions, channels]."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.convolution = PatchConvolution(layer.conv)
        self.norm = _get_layer_norm(layer)
        self.activation = layer.activation

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.activation(self.norm(self.convolution(hidden_states.transpose(1, 2)).transpose(1, 2)))


class FourierConvolution(nn.Module):
    """The position embedding's grouped convolution, computed on a CPU by overlap-save, which suits its 128 taps.

    Args:
        convolution: A frozen convolution with a stride of 1. Its weight normalisation is folded into its weights.
    """

    def __init__(self, convolution: nn.Conv1d) -> None:
        super().__init__()
        self.weight = nn.Parameter(convolution.weight.detach(), requires_grad=False)
        self.bias = convolution.bias
        self._kernel_size, self._padding = convolution.kernel_size[0], int(convolution.padding[0])
        self._group_count = convolution.groups
        # A longer transform would waste less on the overlap, but reading its larger filter spectra takes longer.
        self._fft_size = self._kernel_size * 3 // 2

    @cached_property
    def _filter_spectra(self) -> Tensor:
        """The transfer functions [groups * frequencies, input channels of a group, output channels of a group]."""
        spectra = torch.fft.rfft(self.weight, self._fft_size).conj_physical()
        return spectra.unflatten(0, (self._group_count, -1)).permute(0, 3, 2, 1).flatten(0, 1).contiguous()

    def forward(self, inputs: Tensor) -> Tensor:
        """Map ``inputs`` [clips, channels, frames] as the convolution does."""
        if torch.jit.is_tracing() or not inputs.is_cpu:
            return F.conv1d(inputs, self.weight, self.bias, padding=self._padding, groups=self._group_count)
        clip_count, channel_count, frame_count = inputs.shape
        output_count = frame_count + 2 * self._padding - self._kernel_size + 1
        step = self._fft_size - self._kernel_size + 1
        padded_size = math.ceil(output_count / step) * step + self._kernel_size - 1
        padded = F.pad(inputs.float(), (self._padding, padded_size - frame_count - self._padding))
        # [clips * blocks, groups, channels of a group, frequencies]
        spectra = torch.fft.rfft(padded.unfold(2, self._fft_size, step).transpose(1, 2).flatten(0, 1))
        spectra = spectra.unflatten(1, (self._group_count, -1))
        products = spectra.permute(1, 3, 0, 2).flatten(0, 1) @ self._filter_spectra
        products = products.unflatten(0, (self._group_count, -1)).permute(2, 0, 3, 1)
        blocks = torch.fft.irfft(products, self._fft_size)[..., :step].reshape(clip_count, -1, channel_count, step)
        outputs = blocks.transpose(1, 2).flatten(2)[..., :output_count]
        return outputs if self.bias is None else outputs + self.bias[:, None]


def replace_position_convolution(position_embedding: Any) -> None:
    """Give a model's ``pos_conv_embed`` a ``FourierConvolution``. data2vec's stack of short convolutions is kept."""
    if hasattr(position_embedding, "conv"):
        position_embedding.conv = FourierConvolution(position_embedding.conv)


def _get_layer_norm(layer: Any) -> nn.Module:
    """Return the layer norm of a stock convolution layer, or the identity if it has a group norm or none."""
    norm = getattr(layer, "layer_norm", None)
    return norm if isinstance(norm, nn.LayerNorm) else nn.Identity()
