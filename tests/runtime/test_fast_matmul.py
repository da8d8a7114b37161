"""The selection of oneDNN for float32 matrix products."""

import platform

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from affectnet.runtime.fast_matmul import can_use_onednn, fast_matmul, has_fast_bfloat16

CPU = torch.device("cpu")
ZEN_4 = {"architecture": "x86_64", "cpu_name": "AMD EPYC", "avx512_bf16": True}


def get_fp32_precision():
    return torch.backends.mkldnn.matmul.fp32_precision


@pytest.fixture
def mock_cpu(monkeypatch):
    """Return a function that mocks a CPU, which rounds the oneDNN products for which ``should_round`` is true."""

    def install_mock(capabilities, should_round=lambda left: False, has_onednn=True):
        def multiply(left, right):
            dtype = left.dtype
            if get_fp32_precision() == "bf16" and dtype == torch.float32 and should_round(left):
                left, right = left.bfloat16(), right.bfloat16()
            return torch.matmul(left.double(), right.double()).to(dtype)

        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
        monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: has_onednn)
        monkeypatch.setattr(torch.Tensor, "__matmul__", multiply)
        can_use_onednn.cache_clear()

    previous_precision = get_fp32_precision()
    # This is not the default, so that restoring it can be distinguished from resetting it.
    torch.backends.mkldnn.matmul.fp32_precision = "ieee"
    yield install_mock
    torch.backends.mkldnn.matmul.fp32_precision = previous_precision
    can_use_onednn.cache_clear()


def is_onednn_selected(device=CPU):
    with fast_matmul(device):
        precision = get_fp32_precision()
    assert get_fp32_precision() == "ieee"
    return precision == "bf16"


@pytest.mark.parametrize(
    ("capabilities", "has_onednn", "expected_bfloat16", "expected_selection"),
    [
        (ZEN_4, True, True, True),
        (ZEN_4, False, False, False),
        (ZEN_4 | {"avx512_bf16": False}, True, False, False),
        (ZEN_4 | {"cpu_name": "Intel Xeon"}, True, True, False),
        ({"architecture": "arm64", "cpu_name": "Apple M2", "bf16": True}, True, False, False),
    ],
)
def test_onednn_requires_amd_cpu_with_bfloat16(
    mock_cpu, capabilities, has_onednn, expected_bfloat16, expected_selection
):
    mock_cpu(capabilities, has_onednn=has_onednn)
    assert has_fast_bfloat16() == expected_bfloat16
    assert is_onednn_selected() == expected_selection
    assert not is_onednn_selected(torch.device("cuda"))


@pytest.mark.parametrize(
    "should_round", [lambda left: len(left) > 1, lambda left: len(left) == 1], ids=["stacked", "single"]
)
def test_onednn_is_not_selected_if_it_rounds(mock_cpu, should_round):
    mock_cpu(ZEN_4, should_round)
    assert not is_onednn_selected()


def test_trial_products_disable_autocast_and_preserve_rng_state(mock_cpu):
    autocast_states, rng_state = [], torch.get_rng_state()
    mock_cpu(ZEN_4, lambda left: autocast_states.append(torch.is_autocast_enabled("cpu")))
    with torch.autocast("cpu"):
        assert is_onednn_selected()
    assert set(autocast_states) == {False}
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_precision_is_restored_after_exception(mock_cpu):
    mock_cpu(ZEN_4)
    with pytest.raises(RuntimeError, match="bf16"), fast_matmul(CPU):
        raise RuntimeError(get_fp32_precision())
    assert get_fp32_precision() == "ieee"


def test_torch_reports_expected_capability_keys():
    capabilities = torch.cpu.get_capabilities()
    is_x86 = platform.machine() in {"x86_64", "AMD64"}
    assert isinstance(capabilities["cpu_name"], str)
    assert (capabilities["architecture"] == "x86_64") == is_x86
    assert ("avx512_bf16" in capabilities) == is_x86


@given(st.integers(1, 6), st.integers(1, 600), st.integers(1, 300), st.integers(1, 70))
def test_products_and_gradients_keep_float32_precision(member_count, input_width, output_width, batch_size):
    generator = torch.Generator().manual_seed(0)
    shapes = [(output_width, input_width), (batch_size, input_width), (output_width, batch_size)]
    tensors = [torch.randn(member_count, *shape, generator=generator) for shape in shapes]

    def compute_product_and_gradients(dtype):
        weights, inputs, gradient = (tensor.to(dtype, copy=True).requires_grad_() for tensor in tensors)
        product = weights @ inputs.mT
        return product, *torch.autograd.grad(product, [weights, inputs], gradient)

    with fast_matmul(CPU):
        actual = compute_product_and_gradients(torch.float32)
    expected = compute_product_and_gradients(torch.float64)
    torch.testing.assert_close(actual, expected, atol=3e-4, rtol=0, check_dtype=False)
