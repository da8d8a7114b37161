"""Conversion of a feature's column to its sequences."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

import numpy as np
import torch

from affectnet.data.sequences.sources import SequenceSource
from affectnet.features import TextEncoder
from affectnet.features.pipeline.inputs import AudioItem, Column, PipelineInputs
from affectnet.features.pipeline.loading import iterate_waveforms
from affectnet.features.pipeline.pipeline import Pipeline
from affectnet.features.turns import tokenize_turns
from affectnet.io.dialogues import DialogueTurns
from affectnet.runtime.progress import create_progress_bar


def load_source(
    name: str,
    pipeline: Pipeline,
    inputs: PipelineInputs,
    max_length: int | None,
    device: torch.device,
    directory: Path | None = None,
) -> SequenceSource:
    """Load the sequences of one feature for all rows of ``pipeline``.

    Args:
        name: The name of a ``SpeechEncoder``, a ``TextEncoder`` or a ``FrameTable``.
        pipeline: A pipeline whose columns are materialised.
        inputs: The dialogues and the frame tables of the same rows.
        max_length: The longest window, in samples or frames.
        device: The device for a step whose audio is not cached.
        directory: The directory of a temporary file for waveforms and frames. By default they are held in memory.
    """
    if name in inputs.frames:
        return load_frames(inputs.frames[name], max_length, directory)
    feature, column = pipeline.config.features[name], pipeline.features[name].column
    if isinstance(feature, TextEncoder):
        return load_tokens(feature, list(map(str, column.items)), inputs.turns)
    return load_waveforms(column, max_length, device, directory)


def load_waveforms(
    column: Column, max_length: int | None, device: torch.device, directory: Path | None = None
) -> SequenceSource:
    """Decode every clip of ``column`` once, so that no epoch decodes audio."""
    lengths = [cast(AudioItem, item).sample_count for item in column.items]

    def iterate_rows() -> Iterator[tuple[int, np.ndarray]]:
        with create_progress_bar("Loading waveforms", len(lengths), "row") as progress_bar:
            for row, waveform in iterate_waveforms(column, range(len(lengths)), device):
                yield row, waveform
                progress_bar.update()

    return SequenceSource.from_rows("waveforms", lengths, iterate_rows(), max_length, directory=directory)


def load_tokens(feature: TextEncoder, texts: Sequence[str], turns: DialogueTurns | None) -> SequenceSource:
    """Tokenise ``texts``, each after its ``feature.context_turns`` earlier turns."""
    token_ids, starts = zip(*tokenize_turns(feature, texts, turns), strict=True)
    rows = enumerate(np.array(row_ids, np.int64) for row_ids in token_ids)
    return SequenceSource.from_rows("tokens", list(map(len, token_ids)), rows, starts=starts)


def load_frames(tables: Sequence[np.ndarray], max_length: int | None, directory: Path | None = None) -> SequenceSource:
    """Store ``tables``, each [frames, columns]. An empty table becomes one frame of missing values."""
    rows = enumerate(table if len(table) else np.full((1, table.shape[1]), np.nan, np.float32) for table in tables)
    lengths = [max(1, len(table)) for table in tables]
    return SequenceSource.from_rows("frames", lengths, rows, max_length, directory=directory)
