"""Precomputed features from a table."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Literal, override

import numpy as np
import pandas as pd

from affectnet.errors import InputError, ValidationIssue
from affectnet.features.base import Lookup
from affectnet.io.config.arguments import coerce_arguments
from affectnet.io.manifest import STANDARD_COLUMNS, Manifest
from affectnet.io.normalization import normalize_id, normalize_id_fuzzy
from affectnet.io.tables.missing_codes import find_feature_codes, read_numeric_column
from affectnet.io.tables.table import Table, read_table

EXCLUDE_COLUMN_HINT = " To exclude a column, list the others under the FeatureTable's 'columns'."


class FeatureTable(Lookup, stored_name="FeatureTable"):
    """Precomputed features from a table, joined to the manifest on the column id. Empty cells are missing values.

    Args:
        path: The table, in any format that a manifest can have.
        columns: The feature columns. Defaults to all except id, audio, start, end, text, speaker, split and fold.
        missing_rows: For ids that the table lacks, error to stop, or fill to impute the training mean.
        sheet: The sheet of a workbook, if several sheets have these columns.
    """

    @coerce_arguments
    def __init__(
        self,
        path: Path,
        columns: list[str] | None = None,
        missing_rows: Literal["error", "fill"] = "error",
        sheet: str | int | None = None,
    ) -> None:
        self.path = Path(path)
        self.columns = columns
        self.missing_rows = missing_rows
        self.sheet = sheet

    @override
    def read_values(self, manifest: Manifest, issues: list[ValidationIssue]) -> pd.DataFrame:
        column_mapping, requested_columns = manifest.options.column_mapping, self.columns or []
        id_columns = get_id_columns(manifest, self.path)
        expected_columns = [*reversed(id_columns), *requested_columns]
        table = read_table(self.path, expected_columns, sheet=self.sheet, required_columns=requested_columns)
        id_column = next(filter(table.has_column, id_columns), "id")
        reserved_names = {*STANDARD_COLUMNS, *map(str.casefold, column_mapping.values())}
        names = requested_columns or [name for name in table.frame if name.casefold() not in reserved_names]
        if not names:
            raise InputError(f"{self.path} has no feature columns. Add numeric columns beside {id_column!r}.")
        if not table.require_columns([id_column, *names], issues):
            return pd.DataFrame(np.nan, index=range(len(manifest.ids)), columns=names)

        ids = match_ids(manifest, table.get_strings(id_column))
        issues += report_missing_ids(self, self.path, manifest, set(ids))
        is_used = ids.isin(set(manifest.ids))
        table, ids = table.select_rows(is_used), ids[is_used]
        _check_unique_ids(table, id_column, issues)

        read_column = partial(
            read_numeric_column,
            options=manifest.options,
            issues=issues,
            find_codes=find_feature_codes,
            extra_hint=EXCLUDE_COLUMN_HINT,
        )
        values = pd.DataFrame({name: read_column(table, name) for name in names}, index=ids)
        return values[~ids.duplicated()].reindex(manifest.ids).reset_index(drop=True)


def get_id_columns(manifest: Manifest, path: Path) -> list[str]:
    """Return the names, in order of precedence, of the column on which the table at ``path`` joins ``manifest``."""
    if manifest.ids_are_row_numbers:
        raise InputError(f"The manifest has no column 'id' to join {path} on. Add one, or name it in data.columns.")
    return [manifest.options.column_mapping.get("id", "id"), "id"]


def match_ids(manifest: Manifest, table_ids: pd.Series) -> pd.Index:
    """Return ``table_ids`` as ``manifest`` spells them."""
    id_mapping = _match_reformatted_ids(set(manifest.ids), set(table_ids))
    return pd.Index([id_mapping.get(row_id, row_id) for row_id in table_ids], dtype=object)


def report_missing_ids(
    feature: Lookup, path: Path, manifest: Manifest, table_ids: set[str]
) -> Iterator[ValidationIssue]:
    """Yield an issue for each id that the table lacks, or a single issue if most differ only in spelling."""
    missing_ids = {index: row_id for index, row_id in enumerate(manifest.ids) if row_id not in table_ids}
    if not missing_ids:
        return
    unmatched_ids = {normalize_id_fuzzy(row_id): row_id for row_id in sorted(table_ids - set(manifest.ids))}
    similar_ids = {}
    for index, row_id in missing_ids.items():
        similar_id = unmatched_ids.get(normalize_id_fuzzy(row_id))
        # The same file name in another directory is a different recording.
        if similar_id is not None and not _have_different_directories(similar_id, row_id):
            similar_ids[index] = similar_id

    if len(similar_ids) > len(missing_ids) / 2:
        index, similar_id = next(iter(similar_ids.items()))
        message = f"{path} spells this id {similar_id!r}, and differs likewise in {len(similar_ids) - 1} more"
        yield manifest.create_issue(index, message, "use the same ids in both files.")
    elif feature.missing_rows == "error":
        hint = "add the rows, with ids spelled as in the manifest."
        if len(missing_ids) < len(manifest.ids) / 2:
            hint += f" Or set the {feature.stored_name}'s missing_rows to fill, which imputes the training mean."
        for index in missing_ids:
            yield manifest.create_issue(index, f"{path} has no such id", hint, skippable=True)


def _check_unique_ids(table: Table, id_column: str, issues: list[ValidationIssue]) -> None:
    """Report each duplicate id or, if most ids repeat, that the table is frame-level."""
    row_counts = table.get_strings(id_column).value_counts(sort=False)
    repeated = row_counts[row_counts > 1]
    if len(repeated) <= len(row_counts) / 2:
        table.check_unique(id_column, issues)
        return
    message = (
        f"it has {row_counts.sum()} rows for {len(row_counts)} ids, such as {repeated.iloc[0]} for "
        f"{repeated.index[0]!r}, as a frame-level table does, but a FeatureTable needs one row for each id"
    )
    hint = f"use a FrameTable, or pool each id's rows, as in table.groupby({id_column!r}).mean(numeric_only=True)."
    issues.append(ValidationIssue(table.path, None, message, hint))


def _match_reformatted_ids(manifest_ids: set[str], table_ids: set[str]) -> dict[str, str]:
    """Map table ids that a program has reformatted, such as 7 for 007, to their unambiguous match in the manifest."""
    unmatched_ids = manifest_ids - table_ids
    if not unmatched_ids:
        return {}
    counts = Counter(map(normalize_id, manifest_ids)) | Counter(map(normalize_id, table_ids))
    candidates = {normalize_id(row_id): row_id for row_id in unmatched_ids}
    normalized_ids = {row_id: normalize_id(row_id) for row_id in table_ids - manifest_ids}
    return {row_id: candidates[key] for row_id, key in normalized_ids.items() if key in candidates and counts[key] == 1}


def _have_different_directories(*ids: str) -> bool:
    return len({row_id.casefold().split("/")[-2] for row_id in ids if "/" in row_id}) > 1
