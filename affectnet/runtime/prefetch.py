"""An ordered parallel map for audio decoding. It uses processes, as PyAV's many short calls contend for the GIL."""

import multiprocessing
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader

from affectnet.errors import InputError


def prefetch_map[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], worker_count: int
) -> Iterator[Result]:
    """Yield ``function(item)`` for each item in order, prefetching in up to ``worker_count`` forked processes.

    The calling process computes the results itself if ``worker_count`` is 0 or it cannot fork.
    """
    # A spawned process would import every module again, including the user's script.
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    if worker_count < 1 or len(items) < 2 or not can_fork:
        yield from map(function, items)
        return

    def call_function(item: Any) -> Result | InputError:
        try:
            return function(item)
        except InputError as error:  # The DataLoader would add the worker's traceback to the message.
            return InputError(str(error))

    # Unlike a Pool's, a DataLoader's workers exit when their parent is killed.
    loader: DataLoader[Any] = DataLoader(
        items,  # type: ignore[arg-type]
        batch_size=None,
        collate_fn=call_function,
        num_workers=min(worker_count, len(items)),
        multiprocessing_context="fork",
        generator=torch.Generator(),  # Leaves the global random state unchanged.
    )
    for result in loader:
        if isinstance(result, InputError):
            raise result
        yield result
