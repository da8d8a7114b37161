"""Faster float32 matrix products on AMD processors, at full precision.

PyTorch dispatches these products to MKL, which does not use AVX-512 on AMD processors. oneDNN is two to three times
faster there. The only setting that selects oneDNN also permits rounding to bfloat16, which it does on processors with
AMX. Trial products therefore verify the precision before the setting is used.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache

import torch

# Relative to the largest value, the trial products have errors of about 1e-6 in float32 and 1e-3 in bfloat16.
MAX_RELATIVE_ERROR = 2e-5
# (members, width, batch size) of a stacked and of a single product, for which oneDNN uses different kernels.
TRIAL_SHAPES = [(8, 128, 32), (1, 512, 512)]


@contextmanager
def fast_matmul(device: torch.device) -> Iterator[None]:
    """Dispatch float32 matrix products to oneDNN within the block, if that is exact and faster on ``device``."""
    with _enable_onednn() if device.type == "cpu" and can_use_onednn() else nullcontext():
        yield


def has_fast_bfloat16() -> bool:
    """Return whether the CPU has AVX-512 bfloat16 instructions that oneDNN can use."""
    capabilities = torch.cpu.get_capabilities()
    is_x86 = capabilities["architecture"] == "x86_64"
    return torch.backends.mkldnn.is_available() and is_x86 and capabilities["avx512_bf16"]


@cache
def can_use_onednn() -> bool:
    """Return whether this is an AMD processor with AVX-512 on which oneDNN keeps float32 precision."""
    if not (has_fast_bfloat16() and "AMD" in torch.cpu.get_capabilities()["cpu_name"]):
        return False
    generator = torch.Generator().manual_seed(0)
    with _enable_onednn(), torch.autocast("cpu", enabled=False):
        for member_count, width, batch_size in TRIAL_SHAPES:
            weights = torch.randn(member_count, width, width, generator=generator)
            inputs = torch.randn(member_count, width, batch_size, generator=generator)
            expected = weights.double() @ inputs.double()
            if (weights @ inputs - expected).abs().max() > MAX_RELATIVE_ERROR * expected.abs().max():
                return False
    return True


@contextmanager
def _enable_onednn() -> Iterator[None]:
    matmul_settings = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    previous_precision = matmul_settings.fp32_precision
    matmul_settings.fp32_precision = "bf16"
    try:
        yield
    finally:
        matmul_settings.fp32_precision = previous_precision
