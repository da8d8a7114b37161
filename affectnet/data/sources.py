"""Precomputed and on-the-fly features behind one interface."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self, override

import numpy as np
import torch
from torch import Tensor

from affectnet.data.augmentation import Augmentation
from affectnet.data.centering import GroupOffsets
from affectnet.data.spec import AUGMENTATION_STREAM, are_aligned_blocks
from affectnet.features.base import FeatureShape
from affectnet.features.pipeline.extraction import Extraction, FeatureSet, can_have_outliers
from affectnet.runtime.tensors import move_to_device

# A larger feature matrix is read from the cache, which all processes share.
MAX_IN_MEMORY_BYTES = 3 << 29
VALUES_PER_READ = 1 << 24

# (row indices [fold seeds, rows], the epoch or None outside training) -> features [models * fold seeds, rows, width]
# The next training batch may overwrite the result.
type FeatureFetcher = Callable[[Tensor, int | None], Tensor]


class FeatureSource(ABC):
    """The feature matrix [rows, width], which concatenates all features.

    Args:
        feature_set: The features by name.
        extracted_shapes: The shapes of those that come from an extractor.

    Attributes:
        max_batch_size: The maximum number of rows to read in one call.
        offsets: The speaker or corpus offsets that are subtracted from every row, if any.
    """

    max_batch_size: int
    offsets: GroupOffsets | None = None

    def __init__(self, feature_set: FeatureSet, extracted_shapes: Mapping[str, FeatureShape]) -> None:
        self.feature_set = feature_set
        self.shapes = tuple(
            extracted_shapes[name] if isinstance(feature, Extraction) else feature.shape
            for name, feature in feature_set.items()
        )
        self.feature_widths = [shape.depth * shape.width for shape in self.shapes]
        self.width = sum(self.feature_widths)

    @abstractmethod
    def read_rows(self, rows: np.ndarray, epoch: int | None = None) -> Tensor:
        """Return the features [rows, width]. For training rows, ``epoch`` seeds any on-the-fly augmentation."""

    @abstractmethod
    def create_fetcher(self, column_sets: Sequence[np.ndarray]) -> FeatureFetcher:
        """Return the function that reads the batches of a model group, whose models read ``column_sets``."""

    def iterate_batches(self, row_count: int) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Yield the indices and the features of the first ``row_count`` rows, in batches."""
        for rows in self.split_rows(np.arange(row_count)):
            yield rows, self.read_rows(rows)

    def split_rows(self, rows: np.ndarray) -> list[np.ndarray]:
        """Split ``rows`` into batches of at most ``max_batch_size``."""
        return np.split(rows, range(self.max_batch_size, len(rows), self.max_batch_size))

    def split_features(self, matrix: Tensor) -> dict[str, Tensor]:
        """Split ``matrix`` [rows, width] into a view [rows, feature width] for each feature name."""
        return dict(zip(self.feature_set, matrix.split(self.feature_widths, dim=1), strict=True))

    @property
    def robust_columns(self) -> np.ndarray:
        """The indices of the columns whose statistics exclude outliers."""
        is_robust = [can_have_outliers(feature) for feature in self.feature_set.values()]
        return np.flatnonzero(np.repeat(is_robust, self.feature_widths))

    def apply_offsets(self, offsets: GroupOffsets) -> Self:
        """Return a view of the same features that subtracts ``offsets``."""
        view = copy.copy(self)
        view.offsets = offsets
        return view

    def _subtract_offsets(self, values: Tensor, rows: np.ndarray, columns: np.ndarray | None = None) -> Tensor:
        return self.offsets.subtract_(values, rows, columns) if self.offsets else values

    def _assemble_matrix(
        self,
        feature_set: FeatureSet,
        rows: np.ndarray,
        fill_block: Callable[[Extraction, np.ndarray], None],
        columns: np.ndarray | None = None,
    ) -> Tensor:
        """Concatenate the features of ``rows``.

        Args:
            feature_set: The features to concatenate.
            rows: The row indices.
            fill_block: Writes an extractor's vectors into an array [rows, feature width].
            columns: The sorted columns to return, by default all. A feature without any of them is not read.
        """
        columns = np.arange(self.width) if columns is None else columns
        matrix = np.empty((len(rows), len(columns)), np.float32)
        offsets = np.cumsum(self.feature_widths) - self.feature_widths
        for feature, offset, width in zip(feature_set.values(), offsets, self.feature_widths, strict=True):
            start, stop = np.searchsorted(columns, [offset, offset + width])
            if start == stop:
                continue
            has_all_columns = stop - start == width
            block = matrix[:, start:stop] if has_all_columns else np.empty((len(rows), width), np.float32)
            if isinstance(feature, Extraction):
                fill_block(feature, block)
            else:
                block[:] = feature.values[rows]
            if not has_all_columns:
                matrix[:, start:stop] = block[:, columns[start:stop] - offset]
        return torch.from_numpy(matrix)


class PrecomputedFeatures(FeatureSource):
    """Features that are extracted once into the cache. The constructor extracts what the cache lacks.

    The whole matrix is held in memory if it fits. Otherwise each model group holds its columns or, if those do not fit
    either, reads each batch from the cache.

    Args:
        feature_set: The features of the manifest rows.
        row_count: The number of manifest rows.
        device: The device for extraction and training.
        copies: The features of the augmented copies and their number. Their rows follow the manifest rows.
    """

    def __init__(
        self,
        feature_set: FeatureSet,
        row_count: int,
        device: torch.device,
        copies: tuple[FeatureSet, int] | None = None,
    ) -> None:
        self._copy_feature_set, copy_count = copies or ({}, 0)
        self._original_count, self._row_count = row_count, row_count + copy_count
        self._device = device
        fill_cache(feature_set, device)
        fill_cache(self._copy_feature_set, device)
        extractions = {name: feature for name, feature in feature_set.items() if isinstance(feature, Extraction)}
        super().__init__(feature_set, {name: extraction.read_shape(device) for name, extraction in extractions.items()})
        self.max_batch_size = min(4096, max(1, VALUES_PER_READ // self.width))
        is_in_memory = fits_in_memory(self._row_count, self.width)
        self._matrix = self._read_cache(np.arange(self._row_count)) if is_in_memory else None

    @override
    def read_rows(self, rows: np.ndarray, epoch: int | None = None) -> Tensor:
        return self._read_columns(rows)

    @override
    def create_fetcher(self, column_sets: Sequence[np.ndarray]) -> FeatureFetcher:
        matrix = None if self.offsets else self._matrix
        if matrix is None:
            columns = np.unique(np.concatenate(column_sets))
            column_sets = [np.searchsorted(columns, model_columns) for model_columns in column_sets]
            is_on_gpu = self._fits_on_gpu(4 * self._row_count * len(columns))
            if not (is_on_gpu or fits_in_memory(self._row_count, len(columns))):
                return _create_streaming_fetcher(lambda rows, epoch: self._read_columns(rows, columns), column_sets)
            matrix = torch.empty(self._row_count, len(columns), device=self._device if is_on_gpu else "cpu")
            for rows in self.split_rows(np.arange(self._row_count)):
                matrix[rows[0] : rows[-1] + 1] = self._read_columns(rows, columns)
        is_view = are_aligned_blocks(column_sets, matrix.shape[1])
        copied_width = 0 if is_view else len(column_sets) * max(map(len, column_sets))
        if self._fits_on_gpu(matrix.nbytes + 4 * self._row_count * copied_width):
            matrix = matrix.to(self._device)  # A step then transfers only row indices.
        indexer = BatchIndexer.from_matrix(matrix, column_sets)
        # Allocating a large batch takes longer than filling it, so training batches reuse one buffer.
        buffer = indexer.table.new_empty(0)
        return lambda rows, epoch: indexer.gather(rows, out=None if epoch is None else buffer)

    def _read_columns(self, rows: np.ndarray, columns: np.ndarray | None = None) -> Tensor:
        """Return the centred features [rows, columns], from memory or from the cache."""
        if self._matrix is None:
            values = self._read_cache(rows, columns)
        else:
            values = self._matrix[rows] if columns is None else self._matrix[rows][:, columns]
        return self._subtract_offsets(values, rows, columns)

    def _read_cache(self, rows: np.ndarray, columns: np.ndarray | None = None) -> Tensor:
        def read_feature_set(feature_set: FeatureSet, set_rows: np.ndarray) -> Tensor:
            def fill_block(extraction: Extraction, block: np.ndarray) -> None:
                extraction.read_into(block, set_rows.tolist(), self._device)

            return self._assemble_matrix(feature_set, set_rows, fill_block, columns)

        is_copy = rows >= self._original_count
        if not is_copy.any():
            return read_feature_set(self.feature_set, rows)
        originals = read_feature_set(self.feature_set, rows[~is_copy])
        copies = read_feature_set(self._copy_feature_set, rows[is_copy] - self._original_count)
        inverse_permutation = np.argsort(np.argsort(is_copy, kind="stable"))
        return torch.cat([originals, copies])[torch.from_numpy(inverse_permutation)]

    def _fits_on_gpu(self, byte_count: int) -> bool:
        """Return whether the device is a GPU, and ``byte_count`` is below a quarter of its free memory."""
        if self._device.type != "cuda":
            return False
        torch.cuda.empty_cache()  # Memory that an earlier model group released would otherwise count as used.
        return byte_count < torch.cuda.mem_get_info(self._device)[0] / 4


class OnTheFlyFeatures(FeatureSource):
    """Features that are extracted for each batch, and never cached. All extractors stay loaded."""

    max_batch_size = 64

    def __init__(self, feature_set: FeatureSet, augmentation: Augmentation, seed: int, device: torch.device) -> None:
        extractions = {name: feature for name, feature in feature_set.items() if isinstance(feature, Extraction)}
        shapes = {name: extraction.load_extractor(device) for name, extraction in extractions.items()}
        super().__init__(feature_set, shapes)
        self._augmentation, self._seed = augmentation, seed

    @override
    def read_rows(self, rows: np.ndarray, epoch: int | None = None) -> Tensor:
        transform = None if epoch is None else partial(self._augment_waveform, epoch)

        def fill_block(extraction: Extraction, block: np.ndarray) -> None:
            extraction.compute_into(block, rows.tolist(), transform)

        return self._subtract_offsets(self._assemble_matrix(self.feature_set, rows, fill_block), rows)

    @override
    def create_fetcher(self, column_sets: Sequence[np.ndarray]) -> FeatureFetcher:
        return _create_streaming_fetcher(self.read_rows, column_sets)

    def _augment_waveform(self, epoch: int, waveform: np.ndarray, row: int) -> np.ndarray:
        # Seeded by the row, so that the result is the same in any batch, on any rank and for every feature.
        return self._augmentation.apply(waveform, np.random.default_rng([AUGMENTATION_STREAM, self._seed, epoch, row]))


@dataclass(frozen=True)
class BatchIndexer:
    """The inputs of a model group, arranged so that one ``index_select`` gathers a batch.

    Row ``r`` of model ``m`` is ``table[starts[m] + r * stride]``.
    """

    table: Tensor
    starts: Tensor
    stride: int

    @classmethod
    def from_matrix(cls, matrix: Tensor, column_sets: Sequence[np.ndarray]) -> Self:
        """Arrange each model's columns of ``matrix`` [rows, columns]. Narrower models are padded with zeros."""
        width = max(map(len, column_sets))
        if are_aligned_blocks(column_sets, matrix.shape[1]):
            starts = torch.tensor([columns[0] // width for columns in column_sets])
            return cls(matrix.view(-1, width), starts[:, None, None], matrix.shape[1] // width)
        tables = matrix.new_zeros(len(column_sets), len(matrix), width)
        for table, columns in zip(tables, column_sets, strict=True):
            table[:, : len(columns)] = matrix.index_select(1, torch.from_numpy(columns).to(matrix.device))
        return cls(tables.view(-1, width), torch.arange(len(column_sets))[:, None, None] * len(matrix), 1)

    def gather(self, row_indices: Tensor, out: Tensor | None = None) -> Tensor:
        """Return the inputs [models * fold seeds, rows, width] for ``row_indices`` [fold seeds, rows]."""
        indices = move_to_device(self.starts.add(row_indices, alpha=self.stride).flatten(), self.table.device)
        return torch.index_select(self.table, 0, indices, out=out).view(-1, row_indices.shape[1], self.table.shape[1])


def _create_streaming_fetcher(
    read_rows: Callable[[np.ndarray, int | None], Tensor], column_sets: Sequence[np.ndarray]
) -> FeatureFetcher:
    """Return a fetcher that reads the distinct rows of each batch with ``read_rows``."""

    def fetch_features(row_indices: Tensor, epoch: int | None) -> Tensor:
        unique_rows, inverse = row_indices.unique(return_inverse=True)
        return BatchIndexer.from_matrix(read_rows(unique_rows.numpy(), epoch), column_sets).gather(inverse)

    return fetch_features


def fits_in_memory(row_count: int, width: int) -> bool:
    """Return whether a float32 matrix of this shape is within ``MAX_IN_MEMORY_BYTES``."""
    return 4 * row_count * width <= MAX_IN_MEMORY_BYTES


def fill_cache(feature_set: FeatureSet, device: torch.device) -> None:
    """Extract the vectors that the cache lacks, one extractor at a time. The rows are sharded across all ranks."""
    for feature in feature_set.values():
        if isinstance(feature, Extraction):
            feature.fill_cache(device)
