"""The columns that operations read, and their validation before any model is loaded."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import pandas as pd
import torch

from affectnet.derive import Conllu
from affectnet.errors import InputError, ValidationIssue
from affectnet.features import FeatureTable, FrameTable, Lexicon, Lookup
from affectnet.features.frame_table import FrameSequences, concatenate_frames, get_frame_columns
from affectnet.features.pipeline.config import PipelineConfig
from affectnet.features.turns import get_dialogue_features
from affectnet.io.audio.clips import Clip, read_clips
from affectnet.io.cache import Cache
from affectnet.io.dialogues import DialogueTurns, read_turns
from affectnet.io.manifest import Manifest
from affectnet.io.operation import ColumnKind

MAX_TEXT_LENGTH = 200_000


class AudioItem(Protocol):
    """A waveform that is loaded on demand."""

    @property
    def key(self) -> str:
        """A digest that changes with the samples."""

    @property
    def sample_count(self) -> int: ...

    @property
    def sort_key(self) -> tuple:
        """The item's position in the processing order."""

    @property
    def clip(self) -> Clip | None:
        """The part of a recording that ``load`` decodes, or None if it reads the cache instead."""

    def load(self) -> np.ndarray:
        """Return the float32 mono waveform at 16 kHz."""


class Column(Protocol):
    """A column of audio, texts or parses, from the manifest or from a step."""

    @property
    def kind(self) -> ColumnKind: ...

    @property
    def items(self) -> Sequence[AudioItem | str]:
        """The item of each row, available after ``materialize``."""

    def materialize(self, device: torch.device) -> None:
        """Compute ``items``. Every rank must call this."""

    def prefetch(self, rows: Sequence[int], device: torch.device) -> None:
        """Cache the audio of ``rows``, so that loading it does not need a second model in memory."""


@dataclass(frozen=True)
class InputColumn:
    """A column that is read from the user's files."""

    kind: ColumnKind
    items: Sequence[AudioItem | str]

    def materialize(self, device: torch.device) -> None:
        pass

    def prefetch(self, rows: Sequence[int], device: torch.device) -> None:
        pass


@dataclass(frozen=True)
class PipelineInputs:
    """All that a pipeline reads from the user's files.

    Attributes:
        columns: The audio, text and parse columns by name.
        tables: The values of each ``Lookup`` feature by name.
        notes: Messages for the user.
        turns: The dialogue structure, if a feature reads other turns.
        frames: For each ``FrameTable`` by name, each row's float32 array [frames, columns], which ``tables`` pools.
    """

    columns: dict[str, InputColumn]
    tables: dict[str, pd.DataFrame]
    notes: list[str]
    turns: DialogueTurns | None = None
    frames: dict[str, Sequence[np.ndarray]] = field(default_factory=dict)

    @property
    def clips(self) -> list[tuple[int, Clip]]:
        """The clips of all audio columns, each with its row index."""
        return [
            (row, item)
            for column in self.columns.values()
            for row, item in enumerate(column.items)
            if isinstance(item, Clip)
        ]


def get_content_key(item: AudioItem | str) -> str:
    """Return the string that identifies an item's content. A text or a parse identifies itself."""
    return item if isinstance(item, str) else item.key


def read_inputs(
    manifest: Manifest, config: PipelineConfig, cache: Cache, issues: list[ValidationIssue]
) -> PipelineInputs:
    """Read the columns, tables and lexicons that ``config`` requires, and append their errors to ``issues``."""
    inputs = PipelineInputs(
        {}, {}, [], read_turns(manifest, issues) if get_dialogue_features(config.features) else None
    )

    @contextmanager
    def collect_errors(name: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            issues.append(ValidationIssue(manifest.path, None, f"{name!r}: {error}", "fix that file."))

    for name, kind in config.input_columns.items():
        if manifest.require_columns([name], issues):
            # A clip is None only if its row has an issue.
            items: list[Any] = (
                read_clips(manifest, name, cache, issues)
                if kind == "audio"
                else _read_texts(manifest, name, issues, inputs.notes)
            )
            inputs.columns[name] = InputColumn(kind, items)
    for name, step in config.steps.items():
        if manifest.has_column(name):
            message = f"column {name!r} has the name of a step in data.derive"
            hint = "rename the step, or remove it to use the column."
            issues.append(ValidationIssue(manifest.path, None, message, hint))
        if isinstance(step, Conllu):
            with collect_errors(name):
                inputs.columns[name] = InputColumn("parse", step.read_parses(manifest, issues))
    for name, feature in config.features.items():
        with collect_errors(name):
            if isinstance(feature, FrameTable):
                frames = feature.read_frames(manifest, issues)
                inputs.tables[name], inputs.frames[name] = frames.pool(), frames.sequences
            elif isinstance(feature, Lookup):
                inputs.tables[name] = feature.read_values(manifest, issues)
            elif isinstance(feature, Lexicon):
                _ = feature.word_lists
    return inputs


def concatenate_inputs(inputs_by_corpus: Mapping[str, PipelineInputs]) -> PipelineInputs:
    """Concatenate the rows of several corpora. A column that any corpus lacks has been reported, and is dropped."""
    if "" in inputs_by_corpus:  # The only corpus has no name.
        return inputs_by_corpus[""]
    corpora = list(inputs_by_corpus.values())
    columns = {
        name: InputColumn(column.kind, [item for corpus in corpora for item in corpus.columns[name].items])
        for name, column in corpora[0].columns.items()
        if all(name in corpus.columns for corpus in corpora)
    }
    tables = {
        name: pd.concat([corpus.tables[name] for corpus in corpora], ignore_index=True)
        for name in corpora[0].tables
        if all(name in corpus.tables for corpus in corpora)
    }
    frames = {}
    for name in corpora[0].frames.keys() & tables.keys():
        parts = {
            corpus: FrameSequences(get_frame_columns(list(inputs.tables[name])), inputs.frames[name])
            for corpus, inputs in inputs_by_corpus.items()
        }
        joined = concatenate_frames(name, parts)
        tables[name], frames[name] = joined.pool(), joined.sequences
    notes = [f"{name}: {note}" for name, corpus in inputs_by_corpus.items() for note in corpus.notes]
    turns = corpora[0].turns and DialogueTurns.concatenate([corpus.turns for corpus in corpora if corpus.turns])
    return PipelineInputs(columns, tables, notes, turns, frames)


def find_empty_columns(
    manifest: Manifest, config: PipelineConfig, inputs: PipelineInputs, learned_columns: Mapping[str, set[str]]
) -> Iterator[ValidationIssue]:
    """Yield an issue for each empty column among ``learned_columns``, because imputation would hide the error.

    Args:
        manifest: The rows to predict.
        config: The trained model's pipeline.
        inputs: The result of ``read_inputs``.
        learned_columns: By feature name, the table columns that had values in training.
    """
    for name, feature in config.features.items():
        table = inputs.tables.get(name)
        if table is None:
            continue
        # A single row may legitimately lack a measure.
        if isinstance(feature, FeatureTable | FrameTable) and (feature.missing_rows == "fill" or len(table) == 1):
            continue
        path = feature.path if isinstance(feature, FeatureTable) else manifest.path
        for column in table.columns[table.isna().all()]:
            if column in learned_columns.get(name, ()):
                message = f"column {column!r} is empty, and the model's feature {name!r} needs it"
                yield ValidationIssue(path, None, message, "fill it in, or fit a model without it.")


def _read_texts(manifest: Manifest, column: str, issues: list[ValidationIssue], notes: list[str]) -> list[str]:
    # Without NFC, many tokenizers read a letter and its combining accent as two unknown characters.
    texts = [unicodedata.normalize("NFC", text) for text in manifest.get_strings(column)]
    for index, text in enumerate(texts):
        if len(text) > MAX_TEXT_LENGTH:
            message = f"its {column} has {len(text):,} characters, over the limit of {MAX_TEXT_LENGTH:,}"
            issues.append(manifest.create_issue(index, message, "split it into several rows.", skippable=True))
    empty_count = texts.count("")
    if empty_count == len(texts):
        issues.append(ValidationIssue(manifest.path, None, f"column {column!r} is empty", "fill in the texts."))
    elif empty_count:
        notes.append(f"{empty_count} rows have no text in {column!r}, and are encoded as the empty string.")
    return texts
