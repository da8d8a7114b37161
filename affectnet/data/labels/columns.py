"""Parsing of one table column of ratings or class labels, and inference of a target's kind."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal

import numpy as np
import pandas as pd

from affectnet.errors import ValidationIssue, format_list
from affectnet.io.manifest import Manifest
from affectnet.io.normalization import normalize_text
from affectnet.io.tables.cells import is_missing, is_number, match_codes
from affectnet.io.tables.missing_codes import find_rating_codes, read_numeric_column
from affectnet.io.tables.structured_cells import StructuredCell, decode_cells, unwrap_column

# A value of ``data.targets``: the name of a kind, or the list of classes.
TargetKind = Literal["auto", "regression", "classification"] | list[str | int | bool]
TARGET_KIND_NAMES = ("auto", "regression", "classification")

# Placeholders for a missing label, and the error values of spreadsheet formulas.
_PLACEHOLDER_PATTERN = re.compile(r"[-‐-―−?._…*/ ]*|n\.a\.?|#(value!|ref!|name\?|div/0!|num!)", re.IGNORECASE)
_MINUS_PATTERN = re.compile(r"[-‐-―−]+")


@dataclass(frozen=True)
class TargetColumn:
    """A table column that holds a target's consensus values, one rater's annotations or the votes for one label.

    Attributes:
        table: The manifest or the ratings table.
        name: The column name.
        target: The target name.
        vote_labels: For a column of ``data.votes``, the labels of all of the target's vote columns.
    """

    table: Manifest
    name: str
    target: str
    vote_labels: tuple[str, ...] = ()

    @cached_property
    def structured_cells(self) -> dict[str, StructuredCell]:
        """The distinct cells that hold a serialized list or mapping, with their decoded values."""
        if pd.api.types.is_numeric_dtype(self.table.frame[self.table.find_column(self.name)]):
            return {}
        return decode_cells(self.table.get_strings(self.name).unique())

    @cached_property
    def cells(self) -> pd.Series:
        """The cells as strings, with single-valued structures unwrapped and "" for ``data.missing_values``."""
        cells = self._unwrapped_table.get_strings(self.name)
        return cells.mask(match_codes(cells, self.table.options.get_missing_values(self.name, self.target)), "")

    @cached_property
    def _unwrapped_table(self) -> Manifest:
        return unwrap_column(self.table, self.name) if self.structured_cells else self.table

    def parse_numbers(self, issues: list[ValidationIssue]) -> np.ndarray:
        """Return the column as float64 with NaN for missing values, without a check for undeclared codes."""
        missing_values = self.table.options.get_missing_values(self.name, self.target)
        return self._unwrapped_table.get_numbers(self.name, issues, missing_values=missing_values)

    def read_ratings(self, issues: list[ValidationIssue], reference_ratings: np.ndarray | None = None) -> np.ndarray:
        """Return the column as float64 with NaN for missing values, and report undeclared missing-value codes.

        Args:
            issues: The list that validation issues are appended to.
            reference_ratings: Other ratings on the same scale, which help to detect a code.
        """
        table, find_codes = self._unwrapped_table, partial(find_rating_codes, same_scale=reference_ratings)
        return read_numeric_column(table, self.name, table.options, issues, find_codes, [self.target])

    def read_labels(self, kind: TargetKind, issues: list[ValidationIssue]) -> np.ndarray:
        """Return the normalized labels [rows], with "" for a missing value or a placeholder that ``kind`` omits."""
        if kind == "classification" and (is_number(self.cells) | is_missing(self.cells)).all():
            self.read_ratings(issues)  # Reports missing-value codes, which would otherwise become classes.
        declared_classes = set() if isinstance(kind, str) else {normalize_text(str(label)) for label in kind}
        labels = self.cells.map({cell: normalize_text(cell) for cell in self.cells.unique()})
        is_declared = labels.isin(declared_classes).to_numpy(bool)
        return labels.mask(self.find_missing_labels() & ~is_declared, "").to_numpy(object)

    def find_missing_labels(self) -> np.ndarray:
        """Return a mask [rows] of missing values and placeholders. "-" is a class if "+" is one."""
        labels = {cell: normalize_text(cell) for cell in self.cells.unique()}
        has_plus_class = any(re.fullmatch(r"\++", label) for label in (*labels.values(), *self.vote_labels))
        placeholders = [
            cell
            for cell, label in labels.items()
            if _PLACEHOLDER_PATTERN.fullmatch(label) and not (has_plus_class and _MINUS_PATTERN.fullmatch(label))
        ]
        return is_missing(self.cells) | self.cells.isin(placeholders).to_numpy(bool)

    def check_structured_cells(self) -> Iterator[ValidationIssue]:
        """Yield an issue for each structured cell that does not reduce to one value."""
        if not self.structured_cells:
            return
        for index in np.flatnonzero(self.cells.isin(self.structured_cells)):
            cell = self.cells.iloc[index]
            if values := self.structured_cells[cell].values:
                message = f"has {len(values)} values"
                hint = (
                    "keep one value in each cell. Several labels are read as one rater's if the column is in the "
                    "table that data.ratings names, which may be the manifest. Several ratings need one row each there."
                )
            else:
                message = "is a list or mapping that holds no single rating or label"
                hint = (
                    "write the value itself, a list of one value, or Label Studio's rating, number, choices or "
                    "taxonomy. A region needs a separate row, with its times in the columns start and end."
                )
            yield self.table.create_issue(index, f"{cell[:60]!r} in column {self.name!r} {message}", hint)

    def report_unknown_labels(
        self, labels: np.ndarray, is_unknown: np.ndarray, classes: Sequence[str]
    ) -> Iterator[ValidationIssue]:
        """Yield an issue at the first row of each distinct label in ``labels[is_unknown]``."""
        hint = (
            f"the classes are {format_list(classes)}. Correct the label, map it with data.relabel: "
            f"{{{self.target}: {{OLD: NEW}}}}, list all classes in data.targets: {{{self.target}: [...]}}, or set "
            "data.other_labels to drop, which excludes the labels that are not listed."
        )
        row_indices = np.flatnonzero(is_unknown)
        distinct_labels, first_indices, counts = np.unique(labels[row_indices], return_index=True, return_counts=True)
        for label, first_index, count in zip(distinct_labels, first_indices, counts, strict=True):
            suffix = f", and on {count - 1} more rows" if count > 1 else ""
            message = f"unknown label {label!r} in column {self.name!r}{suffix}"
            yield self.table.create_issue(row_indices[first_index], message, hint)


def infer_target_kind(columns: Sequence[TargetColumn], issues: list[ValidationIssue]) -> TargetKind | None:
    """Resolve the kind ``auto`` from a target's columns. Append an issue and return None if it is ambiguous."""
    path, target = columns[0].table.path, columns[0].target
    cells = pd.concat([column.cells[~column.find_missing_labels()] for column in columns])
    if cells.empty:
        issues.append(ValidationIssue(path, None, f"column {target!r} is empty", "fill in the ratings or labels."))
        return None
    # A minority of words among numbers are typing errors, not classes.
    if is_number(cells).mean() <= 0.5:
        return "classification"
    if any(cell.is_rating for column in columns for cell in column.structured_cells.values()):
        return "regression"
    numbers = np.concatenate([column.parse_numbers(issues) for column in columns])
    if np.nansum(numbers % 1) > 0:
        return "regression"
    message = f"column {target!r} holds only integers, which may be ratings or classes"
    hint = f"set data.targets: {{{target}: regression}} or {{{target}: classification}}."
    issues.append(ValidationIssue(path, None, message, hint))
    return None


def get_spelling_key(label: str) -> str:
    """Return a key that is equal for labels that differ only in case and whitespace."""
    return "".join(label.casefold().split())


def get_most_common_spellings(label_counts: Counter[str]) -> dict[str, str]:
    """Map each spelling key to its most frequent label."""
    return {get_spelling_key(label): label for label, _ in reversed(label_counts.most_common())}
