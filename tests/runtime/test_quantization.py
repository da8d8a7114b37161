"""int8 linear layers and patch convolutions, compared with float64 and with PyTorch's own layers."""

import copy

import pytest
import torch
from torch import nn

from affectnet.runtime import quantization
from affectnet.runtime.inference import InferenceRuntime
from affectnet.runtime.patch_convolution import PatchConvolution
from affectnet.runtime.quantization import Int8Linear, has_int8_kernel, quantize_network

CPU = torch.device("cpu")
requires_kernel = pytest.mark.skipif(not has_int8_kernel(CPU), reason="needs an x86 CPU with oneDNN")


@pytest.fixture(autouse=True)
def seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def compute_relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@requires_kernel
@pytest.mark.parametrize("seed", range(12))
def test_random_layer_is_close_to_float32(seed):
    torch.manual_seed(seed)
    in_features = [1, 7, 24, 32, 96, 768][seed % 6]
    out_features, row_count = torch.randint(1, 80, (2,)).tolist()
    linear = nn.Linear(in_features, out_features, bias=seed % 3 > 0)
    inputs = torch.randn(row_count, 2, in_features).transpose(0, 1) * 10.0 ** (seed - 3)
    actual = Int8Linear(linear)(inputs)
    assert actual.shape == (2, row_count, out_features)
    assert compute_relative_error(actual, linear(inputs)) < 0.02


@requires_kernel
@pytest.mark.parametrize("row_count", [1, 5, 300])
def test_extreme_values_do_not_saturate(monkeypatch, row_count):
    # Without the rotation, every product has the largest magnitude, and rounding loses nothing.
    monkeypatch.setattr(quantization, "ROTATION_BLOCK_SIZE", 1)
    linear = nn.Linear(512, 64)
    linear.weight.copy_(torch.randn(64, 512).sign())
    linear.weight[0], linear.weight[1] = 1, -1
    inputs = torch.randn(row_count, 512).sign()
    inputs[0] = 1
    torch.testing.assert_close(Int8Linear(linear)(inputs), linear(inputs), rtol=0, atol=1e-3)


@requires_kernel
def test_rotation_suppresses_outlier_channel(monkeypatch):
    linear, inputs = nn.Linear(256, 64, bias=False), torch.randn(100, 256)
    inputs[:, 9] = 200
    linear.weight[:, 9] = 0
    rounded = Int8Linear(linear)
    error = compute_relative_error(rounded(inputs), linear(inputs))
    monkeypatch.setattr(quantization, "ROTATION_BLOCK_SIZE", 1)
    assert error < compute_relative_error(Int8Linear(linear)(inputs), linear(inputs)) / 3


@requires_kernel
def test_row_does_not_depend_on_other_rows():
    layer, inputs = Int8Linear(nn.Linear(384, 40)), torch.randn(50, 384)
    inputs[1] *= 1e6
    inputs[2], inputs[3, 5], inputs[4, 5] = 0, torch.nan, torch.inf
    outputs = layer(inputs)
    assert outputs.isfinite().all(1).tolist() == [index not in {3, 4} for index in range(50)]
    torch.testing.assert_close(outputs[2], layer.bias)
    for start, stop in [(0, 1), (5, 8), (9, 50)]:
        assert torch.equal(layer(inputs[start:stop]), outputs[start:stop])


@requires_kernel
def test_attention_projections_follow_their_inputs():
    attention = nn.ModuleDict({name: nn.Linear(32, 8) for name in ("q_proj", "k_proj")})
    references = {name: Int8Linear(linear) for name, linear in attention.items()}
    quantize_network(attention, quantize_activations=True)
    first, second = torch.randn(2, 5, 32)
    for name, inputs in [("q_proj", first), ("k_proj", first), ("k_proj", second), ("q_proj", first)]:
        assert torch.equal(attention[name](inputs), references[name](inputs))


@requires_kernel
def test_rounded_weights_equal_mean_of_int8_products():
    full = nn.Sequential(nn.Conv1d(256, 16, 3, stride=2, padding=1))
    int8, rounded = copy.deepcopy(full), copy.deepcopy(full)
    quantize_network(int8, quantize_activations=True)
    quantize_network(rounded, quantize_activations=False)
    inputs = torch.randn(1, 256, 1) + 0.1 * torch.randn(1, 256, 4000)
    expected = int8(inputs).mean(2)
    errors = [compute_relative_error(network(inputs).mean(2), expected) for network in (rounded, full)]
    assert errors[0] < errors[1] / 10


@pytest.mark.parametrize("seed", range(8))
def test_patch_convolution_matches_conv1d(seed):
    torch.manual_seed(seed)
    in_channels, out_channels, kernel_size, stride = torch.randint(1, 6, (4,)).tolist()
    convolution = nn.Conv1d(in_channels, out_channels, kernel_size, stride, padding=seed % 3, bias=seed % 2 > 0)
    inputs = torch.randn(2, in_channels, kernel_size + 3 * seed)
    torch.testing.assert_close(PatchConvolution(convolution)(inputs), convolution(inputs))


@pytest.mark.parametrize(("device", "architecture"), [("cuda", "x86_64"), ("mps", "arm64"), ("cpu", "arm64")])
def test_device_without_kernel_uses_rounded_weights(monkeypatch, caplog, device, architecture):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"architecture": architecture})
    with caplog.at_level("INFO", "affectnet"):
        runtime = InferenceRuntime.for_network(nn.Linear(2, 2), torch.device(device), "int8")
    assert (runtime.has_int8_weights, runtime.has_int8_activations, runtime.dtype) == (True, False, torch.float32)
    assert f"({device})" in caplog.text


def test_int8_batches_have_no_padding():
    sizes = [3, 5, 3, 4, 5, 3]
    runtime = InferenceRuntime(CPU, has_int8_weights=True, has_int8_activations=True)
    assert runtime.map_batches(sizes, sizes, lambda batch: [batch] * len(batch)) == [
        [size] * sizes.count(size) for size in sizes
    ]
