"""Reading of affective lexicons: tables of words with their scores or classes."""

import unicodedata
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from affectnet.errors import InputError, ValidationIssue, raise_for_issues
from affectnet.io.tables.cells import is_missing, is_number
from affectnet.io.tables.table import Table, read_table

MAX_CLASS_COUNT = 20


@dataclass(frozen=True)
class WordListFormat:
    """The layout of a lexicon file.

    Attributes:
        prefix: The prefix of the feature's column names.
        word_column: The column of words.
        columns: The score columns. Defaults to the numeric columns or, if there are none, the categorical columns.
        classes: The allowed values of a categorical column. Defaults to the values that occur.
        header_row_count: The number of header rows.
        sheet: The sheet of a workbook.
    """

    prefix: str
    word_column: str
    columns: tuple[str, ...] | None = None
    classes: tuple[str, ...] = ()
    header_row_count: int = 1
    sheet: str | int | None = None


_EMOTIONS = ("anger", "anticipation", "disgust", "fear", "joy", "sadness")
_NORMS = ("Familiarity", "Valence", "Emotional Charge", "Offensiveness", "Concreteness")
PRESETS = {
    "SELF": WordListFormat("SELF", "word", ("positive", "negative", *_EMOTIONS, "surprise", "trust")),
    "FEIL": WordListFormat("FEIL", "finnish-fi", ("emotion-intensity-score", "emotion"), classes=(*_EMOTIONS, "trust")),
    "nouns210": WordListFormat(
        "210", "Finnish Word", tuple(f"Finnish {norm} {statistic}" for norm in _NORMS for statistic in ("mean", "SD"))
    ),
    "nouns420": WordListFormat(
        "420",
        "Finnish word",
        ("Valence_All_M", "Valence_All_SD", "Arousal_All_M", "Arousal_All_SD"),
        header_row_count=3,
    ),
}


def normalize_word(word: str) -> str:
    """Return the form in which words are matched: NFC, lower case and with ASCII apostrophes."""
    return unicodedata.normalize("NFC", word).lower().replace("’", "'")


def read_word_list(path: Path, list_format: WordListFormat) -> pd.DataFrame:
    """Return a lexicon's scores, indexed by word. Repeated words are averaged, and NaN marks an empty cell."""
    word_column = list_format.word_column
    required_columns = [word_column, *(list_format.columns or ())]
    table = read_table(path, required_columns, header_row_count=list_format.header_row_count, sheet=list_format.sheet)
    issues: list[ValidationIssue] = []
    table.require_columns(required_columns, issues)
    raise_for_issues(issues)
    table = table.select_rows((table.get_strings(word_column) != "").to_numpy(bool))
    if table.frame.empty:
        raise InputError(
            f"{path} has no words in its column {word_column!r}. Fill it in, or set Lexicon.word to another column."
        )

    scores: dict[str, np.ndarray] = {}
    for name in list_format.columns or _find_score_columns(table, word_column):
        if _is_numeric_column(table, name):
            scores[name] = table.get_numbers(name, issues)
        else:
            scores |= _encode_one_hot(table, name, list_format.classes, issues)
    raise_for_issues(issues)
    return pd.DataFrame(scores, index=table.get_strings(word_column).map(normalize_word)).groupby(level=0).mean()


def _find_score_columns(table: Table, word_column: str) -> list[str]:
    """Return the numeric columns or, if there are none, the categorical columns."""
    candidates = [name for name in table.frame if name != table.find_column(word_column)]
    numeric_columns = [name for name in candidates if _is_numeric_column(table, name)]
    return numeric_columns or [name for name in candidates if 1 < table.get_strings(name).nunique() <= MAX_CLASS_COUNT]


def _is_numeric_column(table: Table, name: str) -> bool:
    """Return whether over a fifth of the non-empty cells are numbers. The other cells are then reported as typos."""
    cells = table.get_strings(name)
    filled_cells = cells[~is_missing(cells)]
    return is_number(filled_cells).sum() > len(filled_cells) / 5


def _encode_one_hot(
    table: Table, name: str, classes: tuple[str, ...], issues: list[ValidationIssue]
) -> dict[str, np.ndarray]:
    """Return an indicator column for each class in the column ``name``, with NaN for an empty cell."""
    cells = table.get_strings(name).str.lower()
    cells = cells.mask(is_missing(cells), "")
    if not (cells != "").any():
        issues.append(ValidationIssue(table.path, None, f"column {name!r} is empty", "fill it in, or omit it."))
    if classes:
        for row, cell in cells[~cells.isin(["", *classes])].items():
            issues.append(
                ValidationIssue(table.path, row, f"unknown {name} {cell!r}", f"use one of {', '.join(classes)}.")
            )
        column_names = {label: label for label in classes}
    else:
        column_names = {label: f"{name}={label}" for label in sorted(set(cells) - {""})}
    return {column: np.where(cells == "", np.nan, cells == label) for label, column in column_names.items()}
