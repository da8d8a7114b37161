"""The waveforms, tokens and frames of consecutive batches of segments."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from affectnet.data.sequences.loading import load_source, load_tokens
from affectnet.data.sequences.sources import SequenceSet, SequenceSource
from affectnet.features import Feature, TextEncoder
from affectnet.features.pipeline.inputs import PipelineInputs
from affectnet.features.pipeline.pipeline import Pipeline
from affectnet.io.dialogues import DialogueTurns


class SequenceReader:
    """Reads the sequences of one batch after another, and keeps the texts that the next batch needs as earlier turns.

    Args:
        features: The model's features by name.
        max_lengths: By name, the features to read, with their longest window or None.
        inputs: The frame tables of all input rows.
        turns: The dialogue structure of all segments, if a feature reads other turns.
        device: The device for a step whose audio is not cached.
    """

    def __init__(
        self,
        features: Mapping[str, Feature],
        max_lengths: Mapping[str, int | None],
        inputs: PipelineInputs,
        turns: DialogueTurns | None,
        device: torch.device,
    ) -> None:
        self._max_lengths, self._inputs, self._turns, self._device = max_lengths, inputs, turns, device
        self._turn_encoders = {
            name: feature
            for name in max_lengths
            if isinstance(feature := features[name], TextEncoder) and feature.context_turns
        }
        # By feature name, the index and the text of the latest segments.
        self._histories: dict[str, list[tuple[int, str]]] = {name: [] for name in self._turn_encoders}

    @property
    def requires_turn_order(self) -> bool:
        """Whether the segments must be read in the order of their dialogues and turns."""
        return bool(self._turn_encoders)

    def read_batch(self, pipeline: Pipeline, row_indices: Sequence[int]) -> SequenceSet:
        """Return the sequences of the segments of ``pipeline``, which belong to the input rows ``row_indices``.

        The row numbers of the pipeline's manifest are the segment indices.
        """
        frames: dict[str, Sequence[np.ndarray]] = {
            name: [tables[row] for row in row_indices] for name, tables in self._inputs.frames.items()
        }
        batch_inputs = PipelineInputs({}, {}, [], frames=frames)
        sources = {
            name: load_source(name, pipeline, batch_inputs, max_length, self._device)
            for name, max_length in self._max_lengths.items()
            if name not in self._turn_encoders
        }
        # This comes last, so that a batch whose audio fails to load does not enter the history.
        for name in self._turn_encoders:
            texts = map(str, pipeline.features[name].column.items)
            sources[name] = self._tokenize_turns(name, list(zip(pipeline.manifest.row_numbers, texts, strict=True)))
        return SequenceSet(sources, len(row_indices))

    def _tokenize_turns(self, name: str, batch_turns: list[tuple[int, str]]) -> SequenceSource:
        encoder, history = self._turn_encoders[name], self._histories[name]
        turns = history + batch_turns
        self._histories[name] = turns[-encoder.context_turns :]
        segment_indices, texts = zip(*turns, strict=True)
        assert self._turns is not None
        source = load_tokens(encoder, texts, self._turns.select_rows(np.array(segment_indices)))
        return replace(source, row_offsets=source.row_offsets[len(history) :])
