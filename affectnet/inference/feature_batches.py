"""Batches of extracted features, and the operations that need the batches of all segments at once."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from tempfile import SpooledTemporaryFile, gettempdir
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from affectnet.errors import InputError
from affectnet.features import Context
from affectnet.features.base import FeatureShape, FeatureValues
from affectnet.features.pipeline.extraction import add_context_features
from affectnet.io.audio.spool import get_spool_directory
from affectnet.io.dialogues import DialogueTurns

# The output column with the number of segments from which a segment's speaker or corpus mean was estimated.
CENTERED_ON_COLUMN = "centered_on"
MAX_SPOOL_MEMORY_BYTES = 32 << 20


@dataclass(frozen=True)
class FeatureBatch:
    """The features of some segments.

    Attributes:
        features: The feature matrix [segments, width].
        embeddings: The ensemble's embeddings [segments, width] of the sequences, by feature name.
        extra_columns: The output columns besides the predictions, such as transcripts, indexed by segment index.
    """

    features: Tensor
    embeddings: Mapping[str, Tensor]
    extra_columns: pd.DataFrame

    @property
    def segment_indices(self) -> np.ndarray:
        return self.extra_columns.index.to_numpy()


def add_context(
    batches: Sequence[FeatureBatch],
    shapes: Sequence[FeatureShape],
    contexts: Mapping[str, Context],
    segment_turns: DialogueTurns,
    device: torch.device,
) -> Iterator[FeatureBatch]:
    """Insert the Context features into ``batches``. A segment that is in none of them is not a turn.

    Args:
        batches: The features besides ``contexts``.
        shapes: The shapes of all features of the trained model.
        contexts: The Context features by name.
        segment_turns: The dialogue structure of all segments. Those of one row are consecutive turns.
        device: The device of the pretrained models.
    """
    if not batches:
        return
    widths = {shape.name: shape.depth * shape.width for shape in shapes if shape.name not in contexts}
    blocks_by_batch = [
        dict(zip(widths, batch.features.split(list(widths.values()), dim=1), strict=True)) for batch in batches
    ]
    # Segment indices are in temporal order within each row.
    batch_order_indices = np.concatenate([batch.segment_indices for batch in batches])
    order = np.argsort(batch_order_indices)
    indices = batch_order_indices[order]

    source_names = {context.of for context in contexts.values()}
    sources = {
        shape.name: FeatureValues(shape, torch.cat([blocks[shape.name] for blocks in blocks_by_batch]).numpy()[order])
        for shape in shapes
        if shape.name in source_names
    }
    turns = segment_turns.select_rows(indices)
    features: Mapping[str, Any] = add_context_features(sources, contexts, turns, device, shapes)

    for batch, blocks in zip(batches, blocks_by_batch, strict=True):
        rows = np.searchsorted(indices, batch.segment_indices)
        all_blocks = blocks | {name: torch.from_numpy(features[name].values[rows]) for name in contexts}
        yield replace(batch, features=torch.cat([all_blocks[shape.name] for shape in shapes], dim=1))


class FeatureSpool(SpooledTemporaryFile[bytes]):
    """The rows of feature batches, in memory up to ``MAX_SPOOL_MEMORY_BYTES`` and then in an unnamed temporary file.

    A row is the concatenation of a segment's features and embeddings, and its position is its index in the spool.

    Args:
        leading_names: The embeddings that directly follow the features in a row, in that order.
    """

    def __init__(self, leading_names: Iterable[str]) -> None:
        super().__init__(MAX_SPOOL_MEMORY_BYTES, dir=get_spool_directory())
        self._embedding_names = list(leading_names)
        self._widths: list[int] = []
        self._extra_columns = pd.DataFrame(index=np.empty(0, int))

    @property
    def segment_indices(self) -> np.ndarray:
        """The segment index of each position."""
        return self._extra_columns.index.to_numpy()

    def write_batches(self, batches: Iterable[FeatureBatch]) -> None:
        """Store all ``batches`` of a call."""
        tables = []
        for batch in batches:
            self._embedding_names = list(dict.fromkeys([*self._embedding_names, *batch.embeddings]))
            blocks = [batch.features, *(batch.embeddings[name] for name in self._embedding_names)]
            self._widths = [block.shape[1] for block in blocks]
            tables.append(batch.extra_columns)
            try:
                self.write(torch.cat(blocks, dim=1).float().numpy().tobytes())
                self.flush()
            except OSError as error:
                raise InputError(
                    f"Normalisation cannot store the features in {get_spool_directory() or gettempdir()} ({error}). "
                    "Free some disk space, or set TMPDIR to another directory."
                ) from error
        if tables:
            self._extra_columns = pd.concat(tables)

    def read_rows(self, positions: np.ndarray) -> Tensor:
        """Return a copy of the rows [positions, width]."""
        values = np.empty((len(positions), sum(self._widths)), np.float32)
        for position, row in zip(positions.tolist(), values, strict=True):
            self.seek(position * row.nbytes)
            self.readinto(row.data)
        return torch.from_numpy(values)

    def create_batch(self, positions: np.ndarray, values: Tensor, **columns: Any) -> FeatureBatch:
        """Return the segments at ``positions``, with the rows ``values`` and these additional output ``columns``."""
        features, *embeddings = values.split(self._widths, dim=1)
        embeddings_by_name = dict(zip(self._embedding_names, embeddings, strict=True))
        return FeatureBatch(features, embeddings_by_name, self._extra_columns.iloc[positions].assign(**columns))
