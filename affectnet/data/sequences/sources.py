"""Variable-length sequences in one flat tensor, split into windows of bounded length."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from rich.filesize import decimal
from torch import Tensor

from affectnet.derive.whisper.encoder import SAMPLES_PER_FRAME
from affectnet.errors import InputError
from affectnet.runtime.tensors import PaddedSequences, move_to_device

# hidden_states are the cached outputs of an encoder's frozen layers.
type SequenceKind = Literal["waveforms", "tokens", "frames", "hidden_states"]


class SequenceInput(NamedTuple):
    """One feature's part of a batch.

    Attributes:
        padded: Waveforms [batch, samples], token ids [batch, tokens], table frames [batch, frames, columns], or hidden
            states [batch, positions, layers, width].
        starts: The first position to pool in each sequence. The tokens of earlier turns precede it.
        kind: The content of ``padded``.
    """

    padded: PaddedSequences
    starts: list[int]
    kind: SequenceKind

    def to(self, device: torch.device, **_: object) -> Self:
        """Copy the values to ``device``."""
        return self._replace(padded=self.padded._replace(values=move_to_device(self.padded.values, device)))


@dataclass(frozen=True, eq=False)
class SequenceSource:
    """The sequences of one feature. Each row has one or more consecutive windows.

    Attributes:
        kind: The content of ``values``.
        values: The concatenation [positions, ...] of all windows.
        window_offsets: The boundaries [windows + 1] of the windows in ``values``.
        row_offsets: The boundaries [rows + 1] of each row's window indices.
        starts: The first position to pool in each window.
    """

    kind: SequenceKind
    values: Tensor
    window_offsets: np.ndarray
    row_offsets: np.ndarray
    starts: np.ndarray

    @classmethod
    def from_rows(
        cls,
        kind: SequenceKind,
        lengths: Sequence[int],
        rows: Iterable[tuple[int, np.ndarray]],
        max_length: int | None = None,
        starts: Sequence[int] | None = None,
        directory: Path | None = None,
    ) -> Self:
        """Store the sequences of at least one row.

        Args:
            kind: The content of the sequences.
            lengths: The length of each row, at least 1.
            rows: Each row's index with its sequence [length, ...], in any order.
            max_length: A longer row is split evenly into windows.
            starts: The first position to pool in each row. It requires that no row is split.
            directory: The directory of a temporary file for the values. By default they are held in memory.
        """
        counts = [1 if max_length is None else -(-length // max_length) for length in lengths]
        window_lengths = [
            length // count + (index < length % count)
            for length, count in zip(lengths, counts, strict=True)
            for index in range(count)
        ]
        window_offsets, row_offsets = compute_offsets(window_lengths), compute_offsets(counts)
        values = None
        for row, array in rows:
            sequence = torch.tensor(array)
            if values is None:
                values = allocate_values((int(window_offsets[-1]), *sequence.shape[1:]), sequence.dtype, directory)
            values[window_offsets[row_offsets[row]] : window_offsets[row_offsets[row + 1]]] = sequence
        assert values is not None, "rows must not be empty."
        window_starts = np.zeros(len(window_lengths), int) if starts is None else np.array(starts)
        return cls(kind, values, window_offsets, row_offsets, window_starts)

    @property
    def lengths(self) -> np.ndarray:
        """The length of each window."""
        return np.diff(self.window_offsets)

    @property
    def position_counts(self) -> np.ndarray:
        """The approximate number of frames or tokens that each window occupies in an encoder."""
        return -(-self.lengths // SAMPLES_PER_FRAME) if self.kind == "waveforms" else self.lengths

    def get_window(self, index: int) -> Tensor:
        """Return a view [length, ...] of one window."""
        return self.values[self.window_offsets[index] : self.window_offsets[index + 1]]

    def read_windows(self, indices: np.ndarray) -> SequenceInput:
        """Return the windows at ``indices`` as one padded batch."""
        padded = PaddedSequences.from_sequences([self.get_window(index) for index in indices.tolist()])
        return SequenceInput(padded, self.starts[indices].tolist(), self.kind)


class SequenceSet:
    """The aligned sequences of several features.

    A row has as many windows as its most divided feature. The other features repeat theirs, so a text accompanies every
    window of its recording.

    Args:
        sources: The sequences by feature name. It may be empty.
        row_count: The number of rows of each source.

    Attributes:
        row_offsets: The boundaries [rows + 1] of each row's window indices.
        window_rows: The row of each window.
        position_counts: The number of frames and tokens in each window.
    """

    def __init__(self, sources: Mapping[str, SequenceSource], row_count: int) -> None:
        self.sources = dict(sources)
        source_counts = {name: np.diff(source.row_offsets) for name, source in sources.items()}
        counts = np.max([np.ones(row_count, int), *source_counts.values()], axis=0)
        self.row_offsets = compute_offsets(counts)
        self.window_rows = rows = np.repeat(np.arange(row_count), counts)
        indices_in_row = np.arange(len(rows)) - self.row_offsets[rows]
        self._source_windows = {
            name: source.row_offsets[rows] + indices_in_row * source_counts[name][rows] // counts[rows]
            for name, source in sources.items()
        }
        self.position_counts = np.ones(len(rows), int)
        if sources:
            source_positions = [source.position_counts[self._source_windows[name]] for name, source in sources.items()]
            self.position_counts = np.sum(source_positions, axis=0)

    def get_window_indices(self, rows: np.ndarray) -> np.ndarray:
        """Return the indices of all windows of ``rows``, in ascending order."""
        return np.flatnonzero(np.isin(self.window_rows, rows))

    def count_repeats(self, name: str) -> np.ndarray:
        """Return, for each window, the number of windows that have the same part of the feature ``name``."""
        return np.bincount(self._source_windows[name])[self._source_windows[name]]

    def read_windows(self, indices: np.ndarray) -> dict[str, SequenceInput]:
        """Return each feature's padded batch of the windows at ``indices``."""
        return {name: source.read_windows(self._source_windows[name][indices]) for name, source in self.sources.items()}


def compute_offsets(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return the boundaries of consecutive sequences.

    >>> compute_offsets([2, 3]).tolist()
    [0, 2, 5]
    """
    return np.concatenate([[0], np.cumsum(lengths, dtype=int)])


def allocate_values(shape: Sequence[int], dtype: torch.dtype, directory: Path | None) -> Tensor:
    """Allocate a tensor in memory or, with ``directory``, in a memory-mapped file that is deleted with the tensor."""
    if directory is None:
        return torch.empty(*shape, dtype=dtype)
    byte_count = int(np.prod(shape)) * dtype.itemsize
    if byte_count > (free_bytes := shutil.disk_usage(directory).free):
        raise InputError(
            f"End-to-end training needs {decimal(byte_count)} of temporary space, but {directory} has "
            f"{decimal(free_bytes)} free. Set data.cache_dir to a directory on a larger disk."
        )
    with tempfile.TemporaryFile(dir=directory) as file:  # The mapping keeps the file's content after it is closed.
        if sys.platform == "linux":  # Reserves the space, so that the other ranks count it as used.
            os.posix_fallocate(file.fileno(), 0, byte_count)
        return torch.from_numpy(np.memmap(file, np.uint8, "w+", shape=byte_count)).view(dtype).view(*shape)
