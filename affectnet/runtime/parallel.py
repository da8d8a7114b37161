"""An ordered parallel map in which each item's PyTorch operators run on one thread."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch


def map_single_threaded[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Apply the thread-safe ``function`` to ``items``, to as many at once as PyTorch has threads.

    Short operators scale better this way than by intra-op parallelism, and each result is independent of the number
    of threads. ``function`` must enter thread-local contexts, such as inference mode, itself.
    """
    thread_count = torch.get_num_threads()
    if thread_count == 1:
        return list(map(function, items))
    try:
        with ThreadPoolExecutor(thread_count, initializer=torch.set_num_threads, initargs=(1,)) as executor:
            return list(executor.map(function, items))
    finally:
        torch.set_num_threads(thread_count)  # The workers have also changed the default for new threads.
