"""Feature values for a manifest: extractors and tallies through the cache, and the context derived from them."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import batched
from typing import Any, override

import numpy as np
import pandas as pd
import torch

from affectnet.errors import InputError
from affectnet.features.base import NO_LAYER, Extractor, FeatureShape, FeatureValues, Tally
from affectnet.features.context import Context, average_upper_layers
from affectnet.features.encoder import Encoder
from affectnet.features.outliers import compute_inlier_statistics, shrink_outliers
from affectnet.features.pipeline.cached_operation import CachedOperation, StoreResults
from affectnet.features.pipeline.loading import GPU_CHUNK_FACTOR, load_inputs, sort_rows, split_into_chunks
from affectnet.io.cache import digest_json, pack_vectors, unpack_vectors
from affectnet.io.dialogues import DialogueTurns
from affectnet.io.operation import Failure
from affectnet.io.pretrained import Pretrained

# Maps a waveform and its row index to the augmented waveform.
AugmentWaveform = Callable[[np.ndarray, int], np.ndarray]

OVERFLOW_FAILURE = Failure(
    "its vector is not finite", "fix or remove that row. In half precision, set precision to full."
)
# A Context reads its source in blocks of this many values, because all layers of all rows may not fit in memory.
MAX_VALUES_PER_READ = 1 << 22


class Extraction(CachedOperation[Extractor]):
    """The vectors of one extractor, read from the cache or computed on the fly."""

    def read_shape(self, device: torch.device) -> FeatureShape:
        """Return the feature's shape from the cache entry of the shortest input."""
        _, entry = next(self._read_entries(list(self._rows_by_key)[-1:], device))
        layers = unpack_vectors(entry)
        if not self.operation.has_named_columns:
            return self._create_shape(layers, ())
        serialized_names = self.cache.get(self._column_names_key)
        if serialized_names is None:
            with self._loader.load_operation(self.name, device):
                serialized_names = self._write_column_names()
        return self._create_shape(layers, json.loads(serialized_names))

    def load_extractor(self, device: torch.device) -> FeatureShape:
        """Load the extractor permanently for ``compute_into``, and return its shape. Every rank must call this."""
        self.column.materialize(device)
        self.column.prefetch(range(len(self.column.items)), device)
        with self.operation.ignore_attribute_changes():
            self.operation.load(device)
            (layers,) = self._extract_vectors(load_inputs(self.column, [0]))
            return self._create_shape(layers, self.operation.column_names())

    def read_into(self, output: np.ndarray, rows: Sequence[int], device: torch.device) -> None:
        """Read the selected layers of ``rows`` from the cache into ``output`` [rows, depth * width]."""
        indices_by_key: dict[str, list[int]] = {}
        for index, row in enumerate(rows):
            indices_by_key.setdefault(self.keys[row], []).append(index)
        for key, entry in self._read_entries(list(indices_by_key), device):
            self._copy_layers(unpack_vectors(entry), output, indices_by_key[key])

    def compute_into(self, output: np.ndarray, rows: Sequence[int], augment: AugmentWaveform | None) -> None:
        """Compute the selected layers of ``rows`` into ``output`` [rows, depth * width], bypassing the cache."""
        indices = {row: index for index, row in enumerate(rows)}
        for chunk in split_into_chunks(self.column, sort_rows(self.column, rows), GPU_CHUNK_FACTOR):
            inputs = load_inputs(self.column, chunk)
            if augment and self.column.kind == "audio":
                inputs = list(map(augment, inputs, chunk))
            vectors = dict(zip(chunk, self._extract_vectors(inputs), strict=True))
            self._raise_for_failures({row: OVERFLOW_FAILURE for row in vectors if self._has_overflow(vectors[row])})
            for row, layers in vectors.items():
                self._copy_layers(layers, output, [indices[row]])

    @override
    def _compute_rows(self, rows: list[int], inputs: list[Any], store: StoreResults) -> None:
        vectors = zip(rows, self._extract_vectors(inputs), strict=True)
        if self.operation.has_named_columns and self.cache.get(self._column_names_key) is None:
            self._write_column_names()
        store(
            {row: OVERFLOW_FAILURE if self._has_overflow(layers) else pack_vectors(layers) for row, layers in vectors}
        )

    def _extract_vectors(self, inputs: list[Any]) -> list[np.ndarray]:
        """Return a float32 array [layers, width] for each of ``inputs``."""
        vectors = [np.atleast_2d(np.asarray(output, np.float32)) for output in self.operation.extract(inputs)]
        if len(vectors) != len(inputs) or any(array.ndim != 2 or array.shape != vectors[0].shape for array in vectors):
            shapes = sorted({array.shape for array in vectors})
            raise self._create_shape_error(f"{len(vectors)} arrays of shapes {shapes} for {len(inputs)} inputs")
        return vectors

    def _has_overflow(self, layers: np.ndarray) -> bool:
        if isinstance(self.operation, Pretrained):  # A network has no missing values, so NaN is an overflow too.
            return not np.isfinite(layers).all()
        return bool(np.isinf(layers).any())

    @property
    def _column_names_key(self) -> str:
        return digest_json(["columns", self.key_fields])

    def _write_column_names(self) -> bytes:
        serialized_names = json.dumps(list(self.operation.column_names())).encode()
        self.cache.write(self.cache_label, {self._column_names_key: serialized_names})
        return serialized_names

    def _create_shape(self, layers: np.ndarray, column_names: Sequence[str]) -> FeatureShape:
        """Describe the feature, given the ``layers`` [layers, width] of any row."""
        depth, width = self._select_layers(layers).shape
        if column_names and len(column_names) != width:
            raise InputError(
                f"The extractor of {self.name!r} has {len(column_names)} column_names, but returns {width} values."
            )
        layer = str(self.operation.layer) if self._has_layers(layers) else NO_LAYER
        # Editing an extractor's source or upgrading its library invalidates its cache, but not its checkpoints.
        keys = ["class", "version", "settings", "revision", *self.key_fields.keys() & {"changes"}]
        fingerprint = digest_json([self.key_fields.get(key) for key in keys])
        return FeatureShape(
            self.name, self.operation.stored_name, layer, depth, width, fingerprint, tuple(column_names)
        )

    def _has_layers(self, layers: np.ndarray) -> bool:
        return len(layers) > 1 or isinstance(self.operation, Encoder)

    def _select_layers(self, layers: np.ndarray) -> np.ndarray:
        layer = self.operation.layer if self._has_layers(layers) else "all"
        if isinstance(layer, str):
            return layers if layer == "all" else layers[-1:]
        if layer >= len(layers):
            raise InputError(f"Feature {self.name!r} has no layer {layer}. Choose 0 to {len(layers) - 1}, last or all.")
        return layers[layer : layer + 1]

    def _copy_layers(self, layers: np.ndarray, output: np.ndarray, indices: list[int]) -> None:
        selected = self._select_layers(layers)
        if selected.size != output.shape[1]:
            raise self._create_shape_error(f"both {selected.size} and {output.shape[1]} values")
        output[indices] = selected.ravel()

    def _create_shape_error(self, actual: str) -> InputError:
        return InputError(
            f"The extractor of {self.name!r} must return one array for each input, all of one shape, got {actual}."
        )


class TallyExtraction(CachedOperation[Tally]):
    """The measures of one tally, which are cached as JSON."""

    def compute_table(self, columns: Sequence[str] | None, device: torch.device) -> tuple[pd.DataFrame, list[str]]:
        """Return the measures of each row, and notes for the user. ``columns`` defaults to the training rows'."""
        measures_by_key = {key: json.loads(entry) for key, entry in self._read_all_entries(device)}
        measures = pd.DataFrame([measures_by_key[key] for key in self.keys], dtype=np.float64)
        if columns is None:
            training_measures = measures[~np.isin(self.manifest.splits, ["dev", "test"])]
            columns = self.operation.select_columns(set(training_measures.dropna(axis=1, how="all")))
        notes = [f"Feature {self.name!r}: {note}" for note in self.operation.format_notes(measures.sum())]
        return measures.reindex(columns=columns).fillna(0), notes

    @override
    def _compute_rows(self, rows: list[int], inputs: list[Any], store: StoreResults) -> None:
        measures = map(self.operation.compute_measures, inputs)
        store({row: json.dumps(row_measures).encode() for row, row_measures in zip(rows, measures, strict=True)})


FeatureSet = Mapping[str, Extraction | FeatureValues]


def can_have_outliers(feature: Extraction | FeatureValues) -> bool:
    """Return False for a pretrained encoder and its Context, whose values are bounded by layer normalisation."""
    if isinstance(feature, Extraction):
        return not isinstance(feature.operation, Encoder)
    return feature.shape.kind != Context.stored_name or bool(feature.shape.input_limits)


def add_context_features(
    features: FeatureSet,
    contexts: Mapping[str, Context],
    turns: DialogueTurns,
    device: torch.device,
    trained_shapes: Iterable[FeatureShape],
    training_rows: np.ndarray | None = None,
) -> dict[str, Extraction | FeatureValues]:
    """Return ``features`` with the values of each of ``contexts`` added. Every rank must call this.

    A Context's half-lives take the role of an encoder's layers. An outlier in its source would spread to all later
    turns, so outliers are shrunk first.

    Args:
        features: The source features by name.
        contexts: The Context features by name.
        turns: The dialogue, speaker and rank of each row.
        device: The device for source vectors that are not cached.
        trained_shapes: A trained model's shapes, whose outlier limits apply unless ``training_rows`` is given.
        training_rows: The rows from which to estimate the outlier limits.
    """
    trained_limits = {shape.name: shape.input_limits for shape in trained_shapes}
    result = dict(features)
    for name, context in contexts.items():
        source = features[context.of]
        source_shape, vectors = _read_source_vectors(source, device)
        limits = trained_limits.get(name, ())
        # A model that was trained without limits must not get any.
        if training_rows is not None and can_have_outliers(source) and (limits or name not in trained_limits):
            statistics = compute_inlier_statistics(torch.tensor(vectors[training_rows], dtype=torch.float32))
            limits = tuple(statistics.mean.tolist()), tuple(statistics.limit.tolist())
        if limits and len(limits[0]) == source_shape.width:  # The caller reports a source whose width has changed.
            vectors = shrink_outliers(torch.tensor(vectors, dtype=torch.float32), *torch.tensor(limits)).numpy()

        half_lives = [float(half_life) for half_life in context.half_lives]
        settings = [context.version, source_shape.fingerprint, source_shape.layer, half_lives, context.future]
        depth, width = len(half_lives), context.view_count * source_shape.width
        shape = FeatureShape(
            name, context.stored_name, NO_LAYER, depth, width, digest_json(settings), input_limits=limits
        )
        result[name] = FeatureValues(shape, context.aggregate_turns(vectors, turns))
    return result


def _read_source_vectors(source: Extraction | FeatureValues, device: torch.device) -> tuple[FeatureShape, np.ndarray]:
    """Return the shape of ``source``, and the mean [rows, width] of its upper layers."""
    if isinstance(source, FeatureValues):
        return source.shape, average_upper_layers(source.values, source.shape.depth)
    source.fill_cache(device)
    shape = source.read_shape(device)
    row_size = shape.depth * shape.width
    vectors = np.empty((len(source.keys), shape.width), np.float32)
    for rows in batched(range(len(vectors)), max(1, MAX_VALUES_PER_READ // row_size)):
        block = np.empty((len(rows), row_size), np.float32)
        source.read_into(block, rows, device)
        vectors[list(rows)] = average_upper_layers(block, shape.depth)
    return shape, vectors
