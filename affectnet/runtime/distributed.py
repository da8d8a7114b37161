"""Collective operations and batch sharding across ranks. In a single process, no communication takes place."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, Self

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from affectnet.errors import InputError

# A rank may wait while another extracts the features of a whole corpus.
COORDINATION_TIMEOUT = timedelta(days=14)

_is_single_process_mode = ContextVar("is_single_process_mode", default=False)


def _is_distributed() -> bool:
    return not _is_single_process_mode.get() and dist.is_available() and dist.is_initialized()


def get_rank() -> int:
    return dist.get_rank() if _is_distributed() else 0


def get_world_size() -> int:
    return dist.get_world_size() if _is_distributed() else 1


@contextmanager
def single_process_mode() -> Iterator[None]:
    """Ignore the process group within the block: the rank is 0, the world size is 1, and nothing is communicated."""
    token = _is_single_process_mode.set(True)
    try:
        yield
    finally:
        _is_single_process_mode.reset(token)


def create_coordination_group() -> Any:
    """Create a gloo group of all ranks with a long timeout. A rank that waited under NCCL would occupy its GPU."""
    return dist.new_group(timeout=COORDINATION_TIMEOUT, backend="gloo")


@cache
def _get_coordination_group(default_group: Any) -> Any:
    """Return the group for ``run_on_all_ranks``. ``default_group`` is only the cache key."""
    return create_coordination_group()


def destroy_process_groups() -> None:
    """Stop the groups' threads. A thread that frees a tensor during interpreter shutdown aborts the process."""
    _get_coordination_group.cache_clear()
    gc.collect()  # A finished DDP wrapper still references the default group.
    if dist.is_initialized():
        dist.destroy_process_group()


def run_on_all_ranks[Result](function: Callable[[], Result]) -> list[Result]:
    """Call ``function`` on this rank, wait for the others, and return every rank's result in rank order.

    Raises:
        InputError: On every rank, if ``function`` raised it on any.
    """
    if get_world_size() == 1:
        return [function()]
    group = _get_coordination_group(dist.group.WORLD)
    local_result: Result | InputError
    try:
        local_result = function()
    except InputError as error:
        local_result = error
    results: list[Any] = [None] * get_world_size()
    dist.all_gather_object(results, local_result, group)
    messages = dict.fromkeys(str(result) for result in results if isinstance(result, InputError))
    if messages:
        raise InputError("\n".join(messages))
    return results


def run_on_rank_zero(function: Callable[[], None]) -> None:
    """Call ``function`` on rank 0 while the other ranks wait. Every rank must call this."""
    run_on_all_ranks(function if get_rank() == 0 else lambda: None)


def get_min_gpu_memory(device: torch.device) -> int:
    """Return the memory of the smallest GPU among the ranks, in bytes. Every rank must call this."""
    return min(run_on_all_ranks(lambda: torch.cuda.get_device_properties(device).total_memory))


class _AllReduceSum(torch.autograd.Function):
    """A differentiable sum over ranks."""

    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        # Every rank computes the full loss, so this sum is too large by the world size. DDP's averaging cancels that.
        return _AllReduceSum.forward(context, gradient)


@dataclass(frozen=True)
class BatchShard:
    """This rank's rows ``start:stop`` of a global batch of ``total`` rows. Shards may differ in size."""

    start: int
    stop: int
    total: int

    @classmethod
    def for_current_rank(cls, total: int) -> Self:
        """Return this rank's shard of a global batch of ``total`` rows."""
        rank, world_size = get_rank(), get_world_size()
        return cls(total * rank // world_size, total * (rank + 1) // world_size, total)

    @property
    def is_full_batch(self) -> bool:
        return self.stop - self.start == self.total

    def select_local_rows(self, values: Tensor) -> Tensor:
        """Slice ``values`` [members, global rows, ...] to [members, local rows, ...]."""
        return values if self.is_full_batch else values[:, self.start : self.stop]

    def gather(self, values: Tensor) -> Tensor:
        """Gather ``values`` [members, local rows, width] from all ranks to [members, global rows, width].

        The result is differentiable.
        """
        if self.is_full_batch:
            return values
        return _AllReduceSum.apply(F.pad(values.float(), (0, 0, self.start, self.total - self.stop)))
