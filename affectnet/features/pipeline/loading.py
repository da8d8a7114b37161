"""Loading of a column's rows in chunks, in an efficient order and ahead of their consumer."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from affectnet.features.pipeline.inputs import Column
from affectnet.io.audio.decoding import SAMPLE_RATE
from affectnet.io.parses import parse_conllu
from affectnet.runtime.prefetch import prefetch_map

# A chunk is the work between two cache commits, and so the most that a killed run can lose.
CHUNK_ROWS = {"audio": 32, "text": 256, "parse": 1024}
CHUNK_SAMPLES = 120 * SAMPLE_RATE
GPU_CHUNK_FACTOR = 8
MAX_DECODER_COUNT = 8
# Each decoder process holds a whole recording, so longer recordings are decoded in the main process.
MAX_PREFETCH_SAMPLES = 1800 * SAMPLE_RATE


def iterate_waveforms(column: Column, rows: Sequence[int], device: torch.device) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the index and the float32 waveform [samples] of each of ``rows``, in the order of ``sort_rows``.

    Args:
        column: A materialised audio column.
        rows: The row indices.
        device: The device for a step whose audio is not cached.
    """
    for chunk, waveforms in iterate_chunks(column, rows, device):
        yield from zip(chunk, waveforms, strict=True)


def iterate_chunks(column: Column, rows: Sequence[int], device: torch.device) -> Iterator[tuple[list[int], list[Any]]]:
    """Return an iterator over the row indices and the inputs of each chunk, which worker processes load in advance.

    Derived audio is cached before this function returns, so that its step and the consumer are never loaded together.
    """
    rows = sort_rows(column, rows)
    column.prefetch(rows, device)
    size_factor = max(1, torch.get_num_threads() // 4) if device.type == "cpu" else GPU_CHUNK_FACTOR
    chunks = list(split_into_chunks(column, rows, size_factor))
    worker_count = _count_decoders(column, rows, device)
    return zip(chunks, prefetch_map(partial(load_inputs, column), chunks, worker_count), strict=True)


def load_inputs(column: Column, rows: Sequence[int]) -> list[Any]:
    """Return the waveforms, strings or parsed sentences of ``rows``."""
    items: list[Any] = [column.items[row] for row in rows]
    if column.kind == "audio":
        return [item.load() for item in items]
    return list(map(parse_conllu, items)) if column.kind == "parse" else items


def sort_rows(column: Column, rows: Sequence[int]) -> list[int]:
    """Sort ``rows`` by descending length, which minimises padding and exposes out-of-memory errors early."""
    items = column.items

    def get_sort_key(row: int) -> tuple:
        item = items[row]
        return (-len(item),) if isinstance(item, str) else item.sort_key

    return sorted(rows, key=get_sort_key)


def split_into_chunks(column: Column, rows: list[int], size_factor: int) -> Iterator[list[int]]:
    """Split ``rows`` into chunks of up to ``size_factor`` times ``CHUNK_ROWS`` and ``CHUNK_SAMPLES``."""
    chunk: list[int] = []
    sample_count = 0
    for row in rows:
        item = column.items[row]
        chunk.append(row)
        sample_count += 0 if isinstance(item, str) else item.sample_count
        if len(chunk) >= CHUNK_ROWS[column.kind] * size_factor or sample_count >= CHUNK_SAMPLES * size_factor:
            yield chunk
            chunk, sample_count = [], 0
    if chunk:
        yield chunk


def _count_decoders(column: Column, rows: Sequence[int], device: torch.device) -> int:
    """Return the number of background processes that load audio. An encoder on a CPU needs most cores itself."""
    for row in rows:
        item = column.items[row]
        if isinstance(item, str) or not item.clip or item.clip.recording.sample_count > MAX_PREFETCH_SAMPLES:
            return 0
    return min(torch.get_num_threads() // (4 if device.type == "cpu" else 2), MAX_DECODER_COUNT)
