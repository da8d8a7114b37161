"""An adapter that runs an ordinary ``nn.Module`` in a stacked network, with one instance per member."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Generator, Tensor, nn

from affectnet.errors import InputError
from affectnet.models.stacked.dropout import SeededDropout
from affectnet.runtime.distributed import BatchShard

# A head takes one tensor, and a fusion takes a list of tensors.
type InputWidths = int | list[int]

TRIAL_ROW_COUNT = 3


class PerMember(nn.Module):
    """A custom head or fusion module. Each member's seed determines its instance's initial weights and dropout.

    Args:
        config_key: ``head`` or ``fusion``.
        factory: Called as ``factory(input_widths[member])``, or with ``output_width`` as a second argument.
        input_widths: Each member's input width, or list of widths.
        generators: Each member's random number generator.
        output_width: The required output width, or None if any width is valid.
    """

    def __init__(
        self,
        config_key: str,
        factory: Callable[..., Any],
        input_widths: Sequence[InputWidths],
        generators: Sequence[Generator],
        output_width: int | None = None,
    ) -> None:
        super().__init__()
        self._input_widths = input_widths
        self.member_modules = nn.ModuleList()
        with _fork_global_rng(torch.device("cpu")) as set_seed:
            for widths, generator in zip(input_widths, generators, strict=True):
                set_seed(generator.initial_seed() + zlib.crc32(config_key.encode()))
                module, self.output_width = create_custom_module(config_key, factory, widths, output_width)
                self.member_modules.append(module)

    def forward(self, inputs: Sequence[Tensor], shard: BatchShard, dropout: SeededDropout | None) -> Tensor:
        """Map tensors ``[members, local rows, width]`` to ``[members, local rows, output_width]``."""
        if self.training:
            # With the global batch, the module's batch norm and dropout do not depend on the number of devices.
            inputs = [shard.gather(tensor) for tensor in inputs]
        inputs_by_member = list(zip(*(tensor.unbind() for tensor in inputs), strict=True))
        seeds = dropout.generate_seeds() if dropout else [0]
        outputs = []
        with _fork_global_rng(inputs[0].device) as set_seed:
            for member, (module, widths) in enumerate(zip(self.member_modules, self._input_widths, strict=True)):
                set_seed(seeds[member % len(seeds)])
                # The module may call view() on its inputs or modify them in place.
                copies = [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs_by_member[member]]
                member_outputs = module(copies if isinstance(widths, list) else copies[0][:, :widths].contiguous())
                outputs.append(member_outputs.reshape(len(copies[0]), -1))
        return shard.select_local_rows(torch.stack(outputs)) if self.training else torch.stack(outputs)


@contextmanager
def _fork_global_rng(device: torch.device) -> Iterator[Callable[[int], object]]:
    """Yield a function that seeds PyTorch's global generator, and restore the generator's state on exit."""
    is_cpu = device.type == "cpu"
    with torch.random.fork_rng([] if is_cpu else [device], device_type="cuda" if is_cpu else device.type):
        yield torch.default_generator.manual_seed if is_cpu else torch.manual_seed


def create_custom_module(
    config_key: str, factory: Callable[..., Any], widths: InputWidths, output_width: int | None
) -> tuple[nn.Module, int]:
    """Create one member's module, check it with a trial forward pass, and return it with its output width."""
    arguments = (widths,) if output_width is None else (widths, output_width)
    trial_inputs: Tensor | list[Tensor]
    if isinstance(widths, list):
        trial_inputs = [torch.zeros(TRIAL_ROW_COUNT, width) for width in widths]
        input_description = f"a list of {len(widths)} tensors [rows, {widths[0]}]"
    else:
        trial_inputs = torch.zeros(TRIAL_ROW_COUNT, widths)
        input_description = f"[rows, {widths}]"
    requirement = (
        f"model.{config_key} must be an nn.Module class whose constructor accepts ({', '.join(map(str, arguments))}) "
        f"and its init_args, and whose forward maps {input_description} to [rows, {output_width or 'any width'}]."
    )

    try:
        module = factory(*arguments)
        with torch.no_grad():
            shape = tuple(module.eval()(trial_inputs).shape)
    except (TypeError, RuntimeError, AttributeError) as error:
        raise InputError(f"{requirement}\n  Cause: {type(error).__name__}: {error}") from error
    actual_width = shape[1] if len(shape) == 2 else 1
    if shape not in {(TRIAL_ROW_COUNT,), (TRIAL_ROW_COUNT, actual_width)} or output_width not in {None, actual_width}:
        raise InputError(f"{requirement} Got shape {list(shape)} for {TRIAL_ROW_COUNT} rows.")
    return module.train(), actual_width
