"""Notes about the data and the splits of a run, with the codes under which provenance.yaml stores them."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from affectnet.errors import limit_lines


class NoteCode(StrEnum):
    """The kinds of note that code must recognize. The values are stored, so they must not change."""

    SKIPPED_ROW = "skipped_row"
    SHARED_AUDIO = "shared_audio"
    SOURCE_TRAINING_CORPUS = "source_training_corpus"
    REPEATED_IDS = "repeated_ids"
    CENTERING_REMOVES_TARGET = "centering_removes_target"
    CENTERING_READS_TEST_INPUTS = "centering_reads_test_inputs"
    UNFINISHED_CHECKPOINT = "unfinished_checkpoint"
    PARTIAL_EVALUATION = "partial_evaluation"
    SPEAKER_INDEPENDENT = "speaker_independent"
    SPEAKER_OVERLAP = "speaker_overlap"
    SPEAKERS_UNKNOWN = "speakers_unknown"
    PLACEHOLDER_SPEAKERS = "placeholder_speakers"
    SPLIT_SPEAKERS = "split_speakers"
    SPLIT_RULE = "split_rule"
    NO_TEST_ROWS = "no_test_rows"
    TRAIN_FRACTION = "train_fraction"
    REPEATED_TEXTS = "repeated_texts"
    CONFLICTING_LABELS = "conflicting_labels"
    TARGET_FROM_MAPPED_COLUMN = "target_from_mapped_column"
    TARGET_FROM_VOTES = "target_from_votes"
    UNUSED_TARGET_COLUMN = "unused_target_column"
    VOTE_PROPORTIONS = "vote_proportions"


@dataclass(frozen=True)
class Note:
    """A message for the user. The functions of this module treat a ``str`` as a note without a code."""

    message: str
    code: NoteCode | None = None

    def __str__(self) -> str:
        return self.message


def _get_code(note: Note | str) -> NoteCode | None:
    return note.code if isinstance(note, Note) else None


def has_code(notes: Iterable[Note | str], *codes: NoteCode) -> bool:
    """Return whether any of ``notes`` has one of ``codes``."""
    return any(_get_code(note) in codes for note in notes)


def limit_notes(notes: Iterable[Note | str]) -> list[str]:
    """Return the messages to print: all general ones, followed by a limited number about skipped rows."""
    general: list[str] = []
    skipped: list[str] = []
    for note in notes:
        messages = skipped if _get_code(note) == NoteCode.SKIPPED_ROW else general
        messages.append(str(note))
    return general + limit_lines(skipped)


def serialize_notes(notes: Iterable[Note | str]) -> dict[str, Any]:
    """Return the provenance keys ``notes`` (the messages) and ``note_codes`` (the message indices of each code).

    >>> serialize_notes(["5 folds.", Note("Skipped row 3.", NoteCode.SKIPPED_ROW)])
    {'notes': ['5 folds.', 'Skipped row 3.'], 'note_codes': {'skipped_row': [1]}}
    """
    messages = []
    indices_by_code: dict[str, list[int]] = {}
    for index, note in enumerate(notes):
        messages.append(str(note))
        if code := _get_code(note):
            indices_by_code.setdefault(code.value, []).append(index)
    return {"notes": messages, "note_codes": indices_by_code}
