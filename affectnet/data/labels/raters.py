"""Individual raters' annotations, from manifest columns or a long-format ratings table, aligned by manifest row."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from affectnet.data.labels.columns import TargetColumn, get_spelling_key
from affectnet.errors import InputError, ValidationIssue
from affectnet.io.manifest import CORPUS, Manifest, apply_column_mapping, get_key_column
from affectnet.io.manifest_options import find_unmatched_filter_values, match_rows, relabel_table
from affectnet.io.normalization import (
    is_unknown_speaker,
    normalize_group,
    normalize_id,
    normalize_id_fuzzy,
    unify_spellings,
)
from affectnet.io.tables.cells import is_missing, is_number
from affectnet.io.tables.table import TableSource, read_table

RATER_COLUMN = "rater"
# Label Studio's name for the rater column.
ANNOTATOR_COLUMN = "annotator"
# Beyond this count, the raters of a ratings table are anonymous: each row has the ratings #1, #2 and so on.
MAX_NAMED_RATERS = 20
ANONYMOUS_RATER_PREFIX = "#"
# The size limit of the dense [raters, rows] matrix.
MAX_ANNOTATION_CELLS = 100_000_000
# Follows the rater's name in the key of each label after the first.
_LABEL_SUFFIX = re.compile(r" \(label \d+\)$")
_LABEL_SEPARATOR = re.compile(r"\s*[;|,]\s*")


def read_ratings_table(
    source: TableSource,
    manifest: Manifest,
    corpus: str,
    other_corpus_ids: set[str],
    targets: Sequence[str],
    issues: list[ValidationIssue],
) -> Manifest:
    """Read ``data.ratings``, a table with one row for each rating, with the options of ``manifest``.

    Args:
        source: The ratings table.
        manifest: The manifest of the rated rows.
        corpus: The manifest's corpus name, or "" for a single manifest.
        other_corpus_ids: The ids of the other corpora that share this table.
        targets: The target names.
        issues: The list that validation issues are appended to.

    Returns:
        The table, whose column ``id`` has the matching manifest id, or "" if there is none.
    """
    options = manifest.options
    table = read_table(source, ["id", "audio", RATER_COLUMN, *targets, *options.column_mapping.values()])
    table = relabel_table(apply_column_mapping(table, options), options.relabel)
    if RATER_COLUMN in options.where:
        rater_filter = {RATER_COLUMN: options.where[RATER_COLUMN]}
        for (_, rater), suggestion in find_unmatched_filter_values(table, rater_filter).items():
            message = f"no row has the rater {rater!r} ({suggestion})"
            issues.append(ValidationIssue(table.path, None, message, "correct data.where."))
        table = table.select_rows(match_rows(table, rater_filter, issues))

    keys = table.get_strings(get_key_column(table))
    if corpus and table.has_column(CORPUS):
        corpora = table.get_strings(CORPUS)
        aliases = [name for name in corpora.unique() if normalize_group(name) == normalize_group(corpus)]
        keys = corpora.mask(corpora.isin(aliases), corpus) + "/" + keys
    # Later entries take precedence, so an exact match overrides a normalized one.
    id_lookup = {normalize_id(row_id): row_id for row_id in manifest.ids}
    id_lookup |= {row_id: row_id for row_id in manifest.ids}
    id_lookup |= {f"{corpus}/{row_id}": row_id for row_id in manifest.ids}
    id_by_key = {key: id_lookup.get(key, id_lookup.get(normalize_id(key), "")) for key in keys.unique()}
    issues += _check_joined_ids(table.path, id_by_key, manifest, other_corpus_ids)
    return Manifest(table.path, table.with_column("id", keys.map(id_by_key)).frame, table.separator, options=options)


def _check_joined_ids(
    path: Path, id_by_key: Mapping[str, str], manifest: Manifest, other_corpus_ids: set[str]
) -> Iterator[ValidationIssue]:
    """Yield at most one issue with ``id_by_key``, which maps each key of the ratings table to a manifest id or ""."""
    if manifest.ids_are_row_numbers:
        yield ValidationIssue(
            path, None, f"{manifest.path} has no ids to join the ratings on", "add a column id to it."
        )
        return
    ambiguous_keys = [key for key, row_id in id_by_key.items() if row_id and key in other_corpus_ids]
    if ambiguous_keys:
        hint = "add a column corpus, or set ratings separately for each corpus."
        yield ValidationIssue(path, None, f"several corpora have the id {ambiguous_keys[0]!r}", hint)
        return

    hint = "use identical ids in both files."
    # A key with a slash may belong to another corpus or directory.
    unmatched_keys = [key for key, row_id in id_by_key.items() if not (row_id or "/" in key or key in other_corpus_ids)]
    fuzzy_lookup = {normalize_id_fuzzy(row_id): row_id for row_id in manifest.ids} if unmatched_keys else {}
    misspelled_key = next((key for key in unmatched_keys if normalize_id_fuzzy(key) in fuzzy_lookup), None)
    if misspelled_key:
        row_id = fuzzy_lookup[normalize_id_fuzzy(misspelled_key)]
        yield ValidationIssue(path, None, f"{manifest.path} spells its id {misspelled_key!r} as {row_id!r}", hint)
    elif not any(id_by_key.values()) and not other_corpus_ids:
        example = next(iter(id_by_key), "")
        message = f"none of its ids, such as {example!r}, is in {manifest.path}, which has {manifest.ids[0]!r}"
        yield ValidationIssue(path, None, message, hint)


@dataclass(frozen=True)
class RaterColumn:
    """A column of annotations, with the manifest row and the rater of each cell.

    Attributes:
        column: The cells.
        row_indices: The manifest row of each cell, [cells].
        raters: The rater of each cell, or "" if unknown, [cells].
        weights: For a column of ``data.votes``, the votes of each cell, [cells].
        has_proportions: Whether ``weights`` are proportions or percentages, and not counts.
    """

    column: TargetColumn
    row_indices: np.ndarray
    raters: np.ndarray
    weights: np.ndarray | None = None
    has_proportions: bool = False

    @classmethod
    def from_manifest(cls, manifest: Manifest, name: str, target: str) -> Self:
        """Wrap the manifest column ``name`` of ``data.raters``, whose name is also the rater's."""
        row_count = len(manifest.ids)
        return cls(TargetColumn(manifest, name, target), np.arange(row_count), np.full(row_count, name, object))

    @classmethod
    def from_ratings_table(cls, ratings: Manifest, manifest: Manifest, target: str) -> Self:
        """Wrap the column ``target`` of a ratings table, without the ratings of rows that ``manifest`` lacks."""
        index_by_id = {row_id: index for index, row_id in enumerate(manifest.ids)}
        row_indices = np.array([index_by_id.get(row_id, -1) for row_id in ratings.ids], int)
        is_matched = row_indices >= 0
        ratings = replace(ratings, frame=ratings.frame[is_matched])
        return cls(TargetColumn(ratings, target, target), row_indices[is_matched], _read_rater_names(ratings))

    def split_labels(self, known_keys: Collection[str], declared_keys: Collection[str]) -> Self:
        """Return a column with one cell for each label of a cell such as ``anger; fear`` or ``["anger", "fear"]``.

        Args:
            known_keys: Spelling keys of the labels that occur or are declared. Text is split only if a part is known.
            declared_keys: Spelling keys of the declared classes, which are never split.
        """
        column, cells = self.column, self.column.cells
        labels_by_cell = {cell: decoded.values for cell, decoded in column.structured_cells.items() if decoded.values}
        distinct_cells = pd.Series(cells.unique(), dtype="string")
        for cell in distinct_cells[~is_number(distinct_cells)]:
            parts = tuple(filter(None, _LABEL_SEPARATOR.split(cell)))
            is_splittable = cell not in column.structured_cells and get_spelling_key(cell) not in declared_keys
            if is_splittable and parts != (cell,) and any(get_spelling_key(part) in known_keys for part in parts):
                labels_by_cell[cell] = parts
        is_split = cells.isin(labels_by_cell).to_numpy(bool)
        if self.weights is not None or not is_split.any():
            return self

        exploded = pd.Series([labels_by_cell.get(cell, (cell,)) for cell in cells]).explode()
        cell_indices, labels = exploded.index.to_numpy(), exploded.to_numpy(object)
        id_frame = column.table.frame[[column.table.find_column("id")]].iloc[cell_indices]
        table = replace(column.table, frame=id_frame).with_column(column.name, labels)
        # data.relabel has already been applied to the cells that are not split.
        label_mapping = {column.name: table.options.get_label_mapping(column.name)}
        mapped_labels = relabel_table(table, label_mapping).get_strings(column.name).to_numpy(object)
        table = table.with_column(column.name, np.where(is_split[cell_indices], mapped_labels, labels))
        return type(self)(replace(column, table=table), self.row_indices[cell_indices], self.raters[cell_indices])


def _read_rater_names(ratings: Manifest) -> np.ndarray:
    """Return the rater of each rating in a unified spelling, or "" if the rater is unknown."""
    column = RATER_COLUMN if ratings.has_column(RATER_COLUMN) else ANNOTATOR_COLUMN
    if not ratings.has_column(column):
        return np.full(len(ratings.ids), "", object)
    names = unify_spellings(ratings.get_strings(column))
    # "Na" and "Nan" are personal names, unlike "NA" and "nan".
    is_empty = is_missing(names) & (names != names.str.capitalize()).to_numpy(bool)
    unknown_names = [name for name in names.unique() if is_unknown_speaker(name.lower())]
    return names.mask(is_empty | names.isin(unknown_names).to_numpy(bool), "").to_numpy(object)


class Annotations:
    """One corpus's individual annotations of a target, in which a rater counts once for each row.

    A rater's repeated ratings of a row are averaged, and a rater's several labels form one set.

    Args:
        columns: The rater columns.
        values: The ratings or label indices of each column, with NaN for none, [cells].
        row_count: The number of manifest rows.
        has_classes: Whether ``values`` are label indices.
    """

    def __init__(
        self, columns: Sequence[RaterColumn], values: Sequence[np.ndarray], row_count: int, has_classes: bool
    ) -> None:
        self._columns = columns
        self._row_count = row_count
        self._has_proportions = any(column.has_proportions for column in columns)
        frames = (
            pd.DataFrame(
                {
                    "row": column.row_indices,
                    "rater": column.raters,
                    # Without a rater name, each table row of each column counts as another rater.
                    "source_row": np.where(column.raters == "", column.column.table.frame.index, -1),
                    "column_index": np.where(column.raters == "", column_index, -1),
                    "value": column_values,
                    "weight": 1.0 if column.weights is None else column.weights,
                }
            )
            for column_index, (column, column_values) in enumerate(zip(columns, values, strict=True))
        )
        frame = pd.concat(frames, ignore_index=True).dropna(subset="value")
        frame["annotation"] = frame.groupby(["row", "rater", "source_row", "column_index"], sort=False).ngroup()
        if not has_classes:
            frame["value"] = frame.groupby("annotation")["value"].transform("mean")
        self._frame = frame.drop_duplicates(["annotation", "value"])

    @cached_property
    def values_by_rater(self) -> dict[str, np.ndarray]:
        """Each rater's values [rows], with NaN for none. A rater's second label has the key ``NAME (label 2)``.

        It is empty for vote proportions, which do not determine the number of raters.
        """
        if self._has_proportions or self._frame.empty:
            return {}
        frame = self._frame
        if any(column.weights is not None for column in self._columns):  # Expand each vote count to single votes.
            self._validate_matrix_size(int(frame.groupby("row")["weight"].sum().max()))
            frame = frame.loc[frame.index.repeat(frame["weight"].astype(int))].reset_index(drop=True)
            frame["annotation"] = frame.index
        label_indices = frame.groupby("annotation").cumcount().to_numpy()
        rater_indices, names = pd.factorize(frame["rater"])
        # A spreadsheet would evaluate a name that starts with = or @ as a formula.
        has_valid_names = all(re.match(r"\w", name) for name in names)
        is_wide_format = all(len(set(column.raters)) <= 1 for column in self._columns)
        if not has_valid_names or (len(names) > MAX_NAMED_RATERS and not is_wide_format):
            rater_indices = frame.groupby("row")["annotation"].rank(method="dense").to_numpy(int) - 1
            names = [f"{ANONYMOUS_RATER_PREFIX}{number}" for number in range(1, rater_indices.max() + 2)]

        keys, key_indices = np.unique(label_indices * len(names) + rater_indices, return_inverse=True)
        self._validate_matrix_size(len(keys))
        matrix = np.full((len(keys), self._row_count), np.nan)
        matrix[key_indices, frame["row"]] = frame["value"]
        return {
            names[rater_index] + (f" (label {label_index + 1})" if label_index else ""): values
            for label_index, rater_index, values in zip(*divmod(keys, len(names)), matrix, strict=True)
        }

    def compute_mean(self) -> np.ndarray:
        """Return each row's mean rating [rows], or NaN for a row without ratings."""
        if not self._has_proportions:
            return pd.DataFrame(self.values_by_rater, range(self._row_count), dtype=float).mean(axis=1).to_numpy()
        weighted = self._frame.assign(total=self._frame["value"] * self._frame["weight"])
        sums = weighted.groupby("row").sum(numeric_only=True)
        return (sums["total"] / sums["weight"]).reindex(range(self._row_count)).to_numpy()

    def compute_majority(self) -> np.ndarray:
        """Return the label index with the most votes in each row [rows], or NaN for a tie or a row without votes."""
        # Rounding preserves a tie between a proportion and a sum of proportions, such as 0.3 and 0.1 + 0.2.
        votes = self._frame.groupby(["row", "value"])["weight"].sum().round(9).reset_index()
        top_votes = votes[votes["weight"] == votes.groupby("row")["weight"].transform("max")]
        majorities = top_votes.drop_duplicates("row", keep=False)
        return majorities.set_index("row")["value"].reindex(range(self._row_count)).to_numpy()

    def count_votes(self, class_count: int) -> np.ndarray:
        """Return the votes [rows, classes + 1], with other labels last. A rater's labels share one vote equally."""
        frame = self._frame
        weights = frame["weight"] / frame.groupby("annotation")["value"].transform("size")
        votes = np.zeros((self._row_count, class_count + 1))
        np.add.at(votes, (frame["row"], frame["value"].clip(upper=class_count).astype(int)), weights)
        return votes.astype(np.float32)

    def _validate_matrix_size(self, rating_count: int) -> None:
        if self._row_count * rating_count > MAX_ANNOTATION_CELLS:
            raise InputError(
                f"{self._columns[-1].column.table.path} has {rating_count:,} ratings of one utterance. With "
                f"{self._row_count:,} rows, the rater matrix would exceed its limit of {MAX_ANNOTATION_CELLS:,} cells. "
                "Remove some ratings of that utterance."
            )


def group_by_rater(values_by_rater: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Stack the entries of ``Annotations.values_by_rater`` into [rows, labels] for each rater, sorted with NaN last.

    >>> group_by_rater({"ann": np.array([2.0, 1]), "ann (label 2)": np.array([0, np.nan])})["ann"].tolist()
    [[0.0, 2.0], [1.0, nan]]
    """
    columns_by_rater = defaultdict(list)
    for key, values in values_by_rater.items():
        columns_by_rater[_LABEL_SUFFIX.sub("", key)].append(values)
    return {rater: np.sort(np.column_stack(columns), axis=1) for rater, columns in columns_by_rater.items()}
