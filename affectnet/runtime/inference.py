"""The device, precision and batch size with which a frozen pretrained network runs."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from torch import nn

from affectnet.errors import InputError
from affectnet.runtime.fast_matmul import fast_matmul, has_fast_bfloat16
from affectnet.runtime.parallel import map_single_threaded
from affectnet.runtime.quantization import has_int8_kernel, quantize_network

log = logging.getLogger(__name__)

Precision = Literal["auto", "full", "half"]
EncoderPrecision = Literal["auto", "full", "half", "int8", "int8_weights"]

# Frames or tokens in one forward pass, by device type. A CPU reaches full throughput with far fewer than a GPU.
POSITIONS_PER_BATCH = {"cpu": 2048, "cuda": 16384}
# Smaller models gain too little from half precision.
LARGE_MODEL_PARAMETER_COUNT = 50_000_000
OUT_OF_MEMORY_MESSAGE = (
    "Device {} is out of memory even with a batch size of 1. Close other programs, shorten the inputs, or choose a "
    "smaller model. Completed results are in the cache."
)
NO_INT8_KERNEL_MESSAGE = (
    "precision: int8 is faster only on x86 CPUs. On this device (%s), the same rounded weights run in float32."
)
# Only CUDA raises a specific exception. Other allocators raise RuntimeError with one of these phrases.
OUT_OF_MEMORY_PHRASES = ("out of memory", "can't allocate memory", "not enough memory")


@dataclass
class InferenceRuntime:
    """The execution settings of one frozen network.

    Attributes:
        device: The device that the network runs on.
        dtype: The dtype of its matrix products.
        has_int8_weights: Whether the weights of its linear layers are rounded to int8.
        has_int8_activations: Whether their inputs are rounded too, so that the products run in int8. This amplifies
            the float32 rounding differences between batch shapes, so batches must then not be padded.
        batch_halving_count: How often the batch size has been halved after running out of memory.
    """

    device: torch.device
    dtype: torch.dtype = torch.float32
    has_int8_weights: bool = False
    has_int8_activations: bool = False
    batch_halving_count: int = 0

    @classmethod
    def for_network(
        cls,
        network: nn.Module,
        device: torch.device,
        precision: EncoderPrecision,
        min_parameter_count: float = LARGE_MODEL_PARAMETER_COUNT,
    ) -> Self:
        """Choose the dtype for ``network`` on ``device``.

        ``precision="auto"`` selects half precision if the network has at least ``min_parameter_count`` parameters and
        the device is a GPU or a CPU with bfloat16 instructions. On a device without an int8 kernel, ``"int8"`` means
        ``"int8_weights"``, so that a trained model receives equivalent features everywhere.
        """
        is_cuda = device.type == "cuda"
        if precision == "auto":
            is_large = sum(parameter.numel() for parameter in network.parameters()) >= min_parameter_count
            supports_half = is_cuda or (device.type == "cpu" and has_fast_bfloat16())
            precision = "half" if is_large and supports_half else "full"
        if precision == "full":
            return cls(device)
        if precision == "int8" and not has_int8_kernel(device):
            log.info(NO_INT8_KERNEL_MESSAGE, device)
            precision = "int8_weights"
        if precision != "half":
            return cls(device, has_int8_weights=True, has_int8_activations=precision == "int8")
        # bfloat16 is preferred, because the activations of the largest models overflow float16.
        lacks_bfloat16 = is_cuda and not torch.cuda.is_bf16_supported(including_emulation=False)
        return cls(device, torch.float16 if lacks_bfloat16 else torch.bfloat16)

    @property
    def is_half_precision(self) -> bool:
        return self.dtype != torch.float32

    @property
    def positions_per_batch(self) -> int:
        return POSITIONS_PER_BATCH.get(self.device.type, POSITIONS_PER_BATCH["cpu"])

    def prepare_network(self, network: nn.Module) -> Any:
        """Move ``network`` to the device, and quantise or cast its linear layers. Other layers keep float32."""
        if self.has_int8_weights:
            quantize_network(network, self.has_int8_activations)
        for module in network.modules():
            if isinstance(module, nn.Linear):
                module.to(self.dtype)
        for name, parameter in network.named_parameters():
            if name.endswith("_bias"):  # DeBERTa stores its query and value biases outside their nn.Linear.
                parameter.data = parameter.data.to(self.dtype)
        return network.to(self.device)

    def autocast(self) -> torch.autocast:
        """Return an autocast context for ``dtype``, which overrides the Trainer's precision."""
        dtype = self.dtype if self.is_half_precision else None
        return torch.autocast(self.device.type, dtype, enabled=self.is_half_precision)

    @contextmanager
    def inference_context(self) -> Iterator[None]:
        """Run the block in inference mode and in this runtime's precision."""
        with torch.inference_mode(), self.autocast(), fast_matmul(self.device):
            yield

    def map_batches[Item, Output](
        self,
        items: Sequence[Item],
        sizes: Sequence[int],
        process_batch: Callable[[list[Item]], Sequence[Output]],
        max_positions: int = 0,
    ) -> list[Output]:
        """Process ``items`` in batches of similar size, and halve the batch size on running out of memory.

        Args:
            items: The inputs.
            sizes: The number of frames or tokens of each item.
            process_batch: Returns one output for each item of a batch.
            max_positions: The limit on a batch's padded size. 0 means ``positions_per_batch``.

        Returns:
            The outputs in the order of ``items``.
        """
        max_positions = max_positions or self.positions_per_batch
        order = sorted(range(len(items)), key=lambda index: -sizes[index])
        outputs: dict[int, Output] = {}

        def get_batch_size(padded_size: int) -> int:
            return max_positions // 2**self.batch_halving_count // padded_size

        with self.inference_context():
            while len(outputs) < len(order):
                start = len(outputs)
                padded_size = sizes[order[start]]
                indices = order[start : start + max(1, get_batch_size(padded_size))]
                if self.has_int8_activations:
                    indices = [index for index in indices if sizes[index] == padded_size]
                try:
                    outputs.update(zip(indices, process_batch([items[index] for index in indices]), strict=True))
                except (RuntimeError, MemoryError) as error:
                    if not _is_out_of_memory(error):
                        raise
                    if len(indices) == 1:
                        raise InputError(OUT_OF_MEMORY_MESSAGE.format(self.device)) from error
                    while get_batch_size(padded_size) > len(indices) // 2:
                        self.batch_halving_count += 1
        return [outputs[index] for index in range(len(items))]

    def map_in_threads[Item, Output](
        self, items: Sequence[Item], process_batch: Callable[[list[Item]], Sequence[Output]]
    ) -> list[Output]:
        """Call the thread-safe ``process_batch`` with one item at a time on each of the CPU's threads."""

        def process_item(item: Item) -> Output:
            with torch.inference_mode(), self.autocast():
                return process_batch([item])[0]

        with fast_matmul(self.device):  # Unlike the other contexts, this one is process-wide.
            return map_single_threaded(process_item, items)


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return any(phrase in str(error) for phrase in OUT_OF_MEMORY_PHRASES)
