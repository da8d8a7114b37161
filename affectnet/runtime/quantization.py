"""Dynamic int8 quantisation of a frozen network, without calibration data.

Weights have a scale for each output channel, and activations have one for each frame or token. Both are first rotated
by the same Hadamard matrix, which preserves their product and spreads outlier channels over their neighbours, as in
QuaRot (Ashkboos et al., 2024).

The products use oneDNN's int8 operators, which PyTorch's compiler also targets. ``torch.ao.quantization`` and the
dtypes of FBGEMM's operators are deprecated, and torchao's kernel, ``torch._int_mm``, is not vectorised for AVX2.
"""

import math
import threading
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from affectnet.runtime.patch_convolution import PatchConvolution

# Without VNNI, x86 adds two products of a uint8 and an int8 in a saturating int16. Activations are shifted to 0..180,
# and 2 * 180 * 91 < 2**15. All processors use these ranges, so that they compute the same integers.
MAX_ACTIVATION = 90
MAX_WEIGHT = 91
# Channels that are rotated together. Larger blocks suppress outliers better, and take more time.
ROTATION_BLOCK_SIZE = 32
# The lower bound of a row's magnitude, which avoids dividing zeros by zero.
MIN_MAGNITUDE = 1e-30
# Convolutions with fewer input channels, such as those on a waveform or a spectrogram, stay in float32.
MIN_CONVOLUTION_CHANNELS = 256
# The input size for which oneDNN chooses the weights' memory layout.
TYPICAL_ROW_COUNT = 256
# The attribute names of the attention projections that receive the same tensor.
PROJECTION_NAMES = {"q_proj", "k_proj", "v_proj", "query", "key", "value", "query_proj", "key_proj", "value_proj"}
_POINTWISE_GEOMETRY = {"stride": [1, 1], "padding": [0, 0], "dilation": [1, 1], "groups": 1}


def has_int8_kernel(device: torch.device) -> bool:
    """Return whether ``device`` is an x86 processor with oneDNN, on which ``Int8Linear`` runs."""
    is_x86 = torch.cpu.get_capabilities()["architecture"] == "x86_64"
    return device.type == "cpu" and is_x86 and torch.backends.mkldnn.is_available()


def quantize_network(network: nn.Module, quantize_activations: bool) -> None:
    """Round the weights of the linear layers and wide convolutions of ``network`` to int8, in place.

    Args:
        network: A frozen float32 network on the CPU.
        quantize_activations: Multiply in int8, which requires ``has_int8_kernel``. Otherwise the rounded weights are
            float32 parameters, which any device can run and ONNX can export.
    """
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Conv1d and _is_quantizable(child):
                parent.add_module(name, PatchConvolution(child))
    projection_quantizer = _MemoizedQuantizer()
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if type(child) is not nn.Linear:  # A subclass may compute something else.
                continue
            layer = Int8Linear(child, projection_quantizer if name in PROJECTION_NAMES else None)
            if quantize_activations:
                parent.add_module(name, layer)
            else:
                child.weight = nn.Parameter(layer.weight, requires_grad=False)


class _QuantizedRows(NamedTuple):
    """Rotated activations in uint8 [1, channels, 1, rows], and each row's largest magnitude [1, 1, rows, 1]."""

    values: Tensor
    magnitudes: Tensor


class _MemoizedQuantizer(threading.local):
    """Quantises a tensor once for a thread's consecutive layers that receive it. It must not be modified in between."""

    _last_call: tuple[Tensor, _QuantizedRows] | None = None

    def __call__(self, inputs: Tensor) -> _QuantizedRows:
        if self._last_call is None or self._last_call[0] is not inputs:
            self._last_call = inputs, _quantize_rows(inputs)
        return self._last_call[1]


class Int8Linear(nn.Module):
    """A frozen linear layer that multiplies in int8. Each row of its output depends only on that row of its input.

    Args:
        linear: The float32 layer, on the CPU.
        shared_quantizer: The quantiser that it shares with other layers on the same input.
    """

    def __init__(self, linear: nn.Linear, shared_quantizer: _MemoizedQuantizer | None = None) -> None:
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.bias = linear.bias
        self._quantize_inputs = shared_quantizer or _quantize_rows
        rotated = _rotate_channels(linear.weight.detach())
        self._weight_scales = _get_row_magnitudes(rotated) / MAX_WEIGHT
        self._weights = rotated.div_(self._weight_scales).round_().to(torch.int8)

    @cached_property
    def weight(self) -> Tensor:
        """The rounded weights [out_features, in_features] in float32. WavLM's attention reads them directly."""
        return _rotate_channels(self._weights * self._weight_scales)

    def forward(self, inputs: Tensor) -> Tensor:
        """Map ``inputs`` [..., in_features] to [..., out_features]."""
        values, magnitudes = self._quantize_inputs(inputs)
        # A 1x1 convolution, because oneDNN's matmul packs its weights again in every call on AVX2.
        outputs = torch.ops.onednn.qconv_pointwise.default(values, **self._kernel_arguments).permute(0, 2, 3, 1)
        if self.bias is None:
            outputs.mul_(magnitudes)
        else:
            torch.addcmul(self.bias, outputs, magnitudes, out=outputs)
        return outputs.view(*inputs.shape[:-1], self.out_features)

    @cached_property
    def _kernel_arguments(self) -> dict[str, Any]:
        """The packed weights and other constants of the product, whose outputs are relative to the rows' magnitudes."""
        scales = self._weight_scales.flatten() / MAX_ACTIVATION
        input_shape = [1, self.in_features, 1, TYPICAL_ROW_COUNT]
        packed_weights = torch.ops.onednn.qconv_prepack(
            self._weights[..., None, None], scales, x_scale=1.0, x_zp=0, x_shape=input_shape, **_POINTWISE_GEOMETRY
        )
        return _POINTWISE_GEOMETRY | {
            "x_scale": 1.0,
            "x_zero_point": 0,
            "qw": packed_weights,
            "w_scale": scales,
            "w_zero_point": torch.zeros(self.out_features, dtype=torch.long),
            # Cancels the shift of the activations, for which oneDNN has faster kernels than for a zero point.
            "bias": -MAX_ACTIVATION * self._weights.sum(1, dtype=torch.float32) * scales,
            "output_scale": 1.0,
            "output_zero_point": 0,
            "output_dtype": torch.float32,
            "attr": "none",
            "scalars": [],
            "algorithm": "",
        }


def _is_quantizable(convolution: nn.Conv1d) -> bool:
    is_dense = convolution.groups == 1 and convolution.dilation == (1,)
    has_zero_padding = convolution.padding_mode == "zeros" and not isinstance(convolution.padding, str)
    return is_dense and has_zero_padding and convolution.in_channels >= MIN_CONVOLUTION_CHANNELS


def _quantize_rows(inputs: Tensor) -> _QuantizedRows:
    """Rotate ``inputs`` [..., channels], and round each row to 0..2 * MAX_ACTIVATION."""
    channel_count = inputs.shape[-1]
    rotated = _rotate_channels(inputs).view(1, 1, -1, channel_count)
    magnitudes = _get_row_magnitudes(rotated)
    torch.addcdiv(_create_shift(channel_count), rotated, magnitudes, value=MAX_ACTIVATION, out=rotated)
    # PyTorch casts to uint8 three times as fast by way of int16.
    return _QuantizedRows(rotated.to(torch.int16).to(torch.uint8).permute(0, 3, 1, 2), magnitudes)


def _get_row_magnitudes(values: Tensor) -> Tensor:
    return values.amax(-1, keepdim=True).maximum(values.amin(-1, keepdim=True).neg_()).clamp_(min=MIN_MAGNITUDE)


def _rotate_channels(values: Tensor) -> Tensor:
    """Multiply ``values`` [..., channels] by a block-diagonal orthogonal matrix that is its own inverse."""
    block_size = math.gcd(values.shape[-1], ROTATION_BLOCK_SIZE)
    return (values.reshape(-1, block_size) @ _create_hadamard_matrix(block_size)).view(values.shape)


@cache
def _create_shift(channel_count: int) -> Tensor:
    """Return the offset after which a truncating cast rounds. As a scalar, it would prevent vectorisation."""
    return torch.full((channel_count,), MAX_ACTIVATION + 0.5)


@cache
def _create_hadamard_matrix(size: int) -> Tensor:
    """Return a symmetric orthogonal matrix [size, size] whose entries have equal magnitudes, for a power of 2."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    # Sylvester's matrix would concentrate a block's mean, which is large after a GELU, in its first channel. With the
    # signs of the Rudin-Shapiro sequence, it stays spread out. Stored models depend on them.
    signs = torch.tensor([(-1.0) ** (index & index >> 1).bit_count() for index in range(size)])
    return signs[:, None] * matrix * signs / math.sqrt(size)
