"""peft's low-rank adapters (LoRA) on a list of transformer blocks."""

from collections.abc import Callable

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn


def find_called_linears(blocks: nn.Module, run_blocks: Callable[[], object]) -> list[str]:
    """Return the names of the linear layers in ``blocks`` that ``run_blocks`` calls.

    An adapter on any other would have no effect: WavLM's attention reads the weights of its projections directly.
    """
    linears = {name: module for name, module in blocks.named_modules() if isinstance(module, nn.Linear)}
    called: set[nn.Module] = set()
    hooks = [linear.register_forward_pre_hook(lambda module, _: called.add(module)) for linear in linears.values()]
    with torch.no_grad():
        run_blocks()
    for hook in hooks:
        hook.remove()
    return [name for name, linear in linears.items() if linear in called]


def add_adapters(blocks: nn.Module, linear_names: list[str], rank: int) -> None:
    """Add adapters with a scale of 1 to the named layers of ``blocks``, and make only those trainable."""
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=linear_names), blocks)
