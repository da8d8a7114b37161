"""The dialogue structure of a manifest: the dialogue, turn order and speaker of each row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from affectnet.errors import ValidationIssue
from affectnet.io.manifest import CORPUS, DIALOGUE, TEST_SET, TURN, Manifest
from affectnet.io.normalization import normalize_id
from affectnet.io.tables.cells import is_missing

UNKNOWN_SPEAKER = -1
_IGNORE_TURNS_HINT = " To order by start time or row order instead, set data.columns to {turn: null}."


@dataclass(frozen=True, eq=False)
class DialogueTurns:
    """Parallel integer arrays [rows] that locate each row in its dialogue.

    Attributes:
        dialogues: The dialogue id.
        turn_ranks: The sort key of the row within its dialogue.
        speakers: The speaker id, or ``UNKNOWN_SPEAKER``.
    """

    dialogues: np.ndarray
    turn_ranks: np.ndarray
    speakers: np.ndarray

    @classmethod
    def concatenate(cls, parts: Sequence["DialogueTurns"]) -> Self:
        """Concatenate the turns of several manifests, with offsets that keep their dialogue ids disjoint."""
        offsets = np.cumsum([0, *(part.dialogues.max() + 1 for part in parts[:-1])])
        return cls(
            np.concatenate([part.dialogues + offset for part, offset in zip(parts, offsets, strict=True)]),
            np.concatenate([part.turn_ranks for part in parts]),
            np.concatenate([part.speakers for part in parts]),
        )

    def select_rows(self, rows: np.ndarray, versions: np.ndarray | int = 0) -> "DialogueTurns":
        """Return the turns at the indices ``rows``.

        ``versions`` has the augmented copy's index for each of ``rows``. Each version forms a separate dialogue.
        """
        dialogues = self.dialogues[rows] * (np.max(versions) + 1) + versions
        return DialogueTurns(dialogues, self.turn_ranks[rows], self.speakers[rows])

    def group_by_dialogue(self) -> list[np.ndarray]:
        """Return the row indices of each dialogue in turn order. The sort is stable."""
        order = np.lexsort((self.turn_ranks, self.dialogues))
        return np.split(order, np.flatnonzero(np.diff(self.dialogues[order])) + 1)

    def get_cache_key_fields(self) -> list[list[list[int]]]:
        """Return each dialogue's row indices and speaker pattern, which do not depend on the numbering of the ids."""
        fields = []
        for rows in self.group_by_dialogue():
            speakers = pd.Series(self.speakers[rows]).replace(UNKNOWN_SPEAKER, np.nan)
            fields.append([rows.tolist(), pd.factorize(speakers)[0].tolist()])
        return sorted(fields)


def read_turns(manifest: Manifest, issues: list[ValidationIssue]) -> DialogueTurns:
    """Read the dialogue structure of ``manifest``. No dialogue spans two corpora, splits, test sets or folds.

    Missing, non-numeric and duplicate turn numbers are appended to ``issues``.
    """
    dialogues = assign_dialogue_ids(get_dialogue_names(manifest), *_get_partition_columns(manifest))
    speakers = np.full(len(dialogues), UNKNOWN_SPEAKER)
    if manifest.speakers is not None:
        speakers = np.where(manifest.unknown_speaker_mask, UNKNOWN_SPEAKER, pd.factorize(manifest.speakers)[0])
    return DialogueTurns(dialogues, _rank_turns(manifest, dialogues, issues), speakers)


def get_dialogue_names(manifest: Manifest) -> np.ndarray:
    """Return the normalized dialogue name of each row, or "" for a row without one."""
    mapping = manifest.options.column_mapping
    # In tables of film lines, the column "dialogue" is often the transcript.
    is_transcript = mapping.get("text", "").casefold() == DIALOGUE and DIALOGUE not in mapping
    if is_transcript or not manifest.has_column(DIALOGUE):
        return np.full(len(manifest.frame), "", object)
    return np.where(is_missing(manifest.get_strings(DIALOGUE)), "", _normalize_column(manifest, DIALOGUE))


def assign_dialogue_ids(names: np.ndarray, *scopes: np.ndarray) -> np.ndarray:
    """Return an integer id for each distinct combination of ``names`` and ``scopes``, and for each unnamed row.

    >>> assign_dialogue_ids(np.array(["b", "", "b", "", "b"]), np.array([1, 1, 1, 1, 2])).tolist()
    [2, 0, 2, 1, 3]
    """
    unnamed_row_keys = np.where(names == "", np.arange(len(names)), -1)
    keys = pd.DataFrame(dict(enumerate([*scopes, names, unnamed_row_keys])))
    return keys.groupby(list(keys)).ngroup().to_numpy()


def summarize_dialogues(manifest: Manifest) -> Iterator[str]:
    """Yield notes on the number and length of the dialogues, and on rows with incomplete context."""
    names = get_dialogue_names(manifest)
    is_named = names != ""
    dialogues = pd.Series(assign_dialogue_ids(names, *_get_partition_columns(manifest)))[is_named]
    if dialogues.size:
        turn_counts = dialogues.value_counts()
        yield f"{len(turn_counts)} dialogues, of {turn_counts.min()} to {turn_counts.max()} turns."
    if shared_count := (dialogues.groupby(names[is_named]).nunique() > 1).sum():
        yield f"{shared_count} dialogue names occur in several splits, folds or corpora. Context does not span these."
    if unnamed_count := (~is_named).sum():
        yield f"{unnamed_count} rows have no dialogue, and therefore no context."
    if unknown_count := (is_named & manifest.unknown_speaker_mask).sum():
        yield f"{unknown_count} turns have no known speaker, so their context does not distinguish between speakers."


def _normalize_column(manifest: Manifest, column: str) -> np.ndarray:
    cells = manifest.get_strings(column)
    return cells.map({cell: normalize_id(cell).casefold() for cell in cells.unique()}).to_numpy(object)


def _get_partition_columns(manifest: Manifest) -> list[np.ndarray]:
    """Return the normalized columns that partition the rows, and so bound a dialogue."""
    columns = [CORPUS, "split"]
    if manifest.has_named_test_sets:
        columns.append(TEST_SET)
    if "dev" not in manifest.splits and "test" not in manifest.splits:
        columns.append("fold")
    return [_normalize_column(manifest, name) for name in columns if manifest.has_column(name)]


def _rank_turns(manifest: Manifest, dialogues: np.ndarray, issues: list[ValidationIssue]) -> np.ndarray:
    """Return each row's rank by ``turn``, then by ``start``, then by row order."""
    all_missing = np.full(len(dialogues), np.nan)
    turns = manifest.get_numbers(TURN, []) if manifest.has_column(TURN) else all_missing
    starts = manifest.get_seconds("start", []) if manifest.has_column("start") else all_missing

    # The first of the two columns in which a dialogue has any value must be complete for that dialogue.
    is_ordered = np.bincount(dialogues)[dialogues] == 1
    for column, values, extra_hint in ((TURN, turns, _IGNORE_TURNS_HINT), ("start", starts, "")):
        if not manifest.has_column(column):
            continue
        cells = manifest.get_strings(column)
        is_empty = is_missing(cells)
        uses_column = ~is_ordered & np.isin(dialogues, dialogues[~is_empty])
        hint = f"number all rows of the dialogue in the column {TURN!r}.{extra_hint}"
        for index in np.flatnonzero(uses_column & np.isnan(values)):
            message = f"{column} is empty" if is_empty[index] else f"{column} {cells.iloc[index]!r} is not a number"
            issues.append(manifest.create_issue(index, message, hint))
        is_ordered |= uses_column

    starts = np.nan_to_num(starts)  # An empty cell denotes the start of the recording.
    issues += _find_duplicate_turns(manifest, dialogues, turns, starts)
    return np.argsort(np.lexsort((starts, turns)))


def _find_duplicate_turns(
    manifest: Manifest, dialogues: np.ndarray, turns: np.ndarray, starts: np.ndarray
) -> Iterator[ValidationIssue]:
    """Yield an issue for each repeated (dialogue, turn, start). Utterances may share a turn if their starts differ."""
    hint = f"use a unique {TURN} for each row, and a unique name for each dialogue.{_IGNORE_TURNS_HINT}"
    first_indices: dict[tuple, int] = {}
    for index, key in enumerate(zip(dialogues, turns, starts, strict=True)):
        if np.isnan(turns[index]):
            continue
        first_index = first_indices.setdefault(key, index)
        if first_index != index:
            location = manifest.format_row_location(first_index)
            message = f"duplicate {TURN} {turns[index]:g} in the dialogue, also on {location}"
            yield manifest.create_issue(index, message, hint)
