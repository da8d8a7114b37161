"""The ``Table`` class, and the reader and writer for all tabular files. Cells are converted to numbers on demand."""

import hashlib
import io
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from python_calamine import CalamineError

from affectnet.errors import InputError, ValidationIssue, raise_for_issues, suggest_choice
from affectnet.io.cache import digest_file
from affectnet.io.files import diagnose_placeholder_file
from affectnet.io.tables.cells import (
    ValueCode,
    escape_formulas,
    get_numeric_codes,
    has_binary_cells,
    match_codes,
    parse_numbers,
    parse_seconds,
    replace_binary_cells,
)
from affectnet.io.tables.formats import (
    JSON_SUFFIXES,
    PARQUET_SUFFIXES,
    WORKBOOK_SUFFIXES,
    read_delimited,
    read_json,
    read_parquet,
    read_workbook,
)
from affectnet.runtime.files import atomic_write

TABLE_SUFFIXES = {".csv", ".tsv", ".txt", *PARQUET_SUFFIXES, *WORKBOOK_SUFFIXES, *JSON_SUFFIXES}
MAX_QUOTED_CELL_LENGTH = 60


class EmptyTableError(InputError):
    """A table with a header and no data rows."""


@dataclass(frozen=True)
class InMemoryTable:
    """A DataFrame serialized as Parquet, so that a run on it equals a run on its saved copy.

    Attributes:
        content: The bytes of the Parquet file.
        name: The name of the table in error messages.
    """

    content: bytes = field(repr=False)
    name: str = "DataFrame"

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, name: str = "DataFrame") -> Self:
        """Serialize ``frame``, which must have unique, single-level column names."""
        if frame.columns.nlevels > 1 or frame.columns.map(str).has_duplicates:
            raise InputError(f"The columns of {name} must have unique, single-level names, got {list(frame.columns)}.")
        # Parquet cannot store paths, mixed types, or complex or sparse values. The readers accept any cell as a string.
        string_columns = [
            column for column, dtype in frame.dtypes.items() if dtype.kind in "Oc" or isinstance(dtype, pd.SparseDtype)
        ]
        converted = frame.astype(dict.fromkeys(string_columns, "object"))
        converted = converted.astype(dict.fromkeys(string_columns, "string"))
        converted.attrs = {}
        return cls(converted.rename(columns=str).to_parquet(), name)

    def open(self) -> io.BytesIO:
        """Return a binary stream of the Parquet content."""
        return io.BytesIO(self.content)


TableSource = Path | InMemoryTable


@dataclass(frozen=True)
class Table:
    """An input table with case-insensitive column names and validating accessors.

    Attributes:
        path: The source file, for error messages.
        frame: The cells, indexed by the row number that a spreadsheet displays.
        separator: The field separator of a delimited file. A semicolon implies decimal commas.
    """

    path: Path
    frame: pd.DataFrame
    separator: str | None = None
    missing_column_hint: ClassVar[str] = "add the column, or correct its name in the config."

    @property
    def row_numbers(self) -> list[int]:
        return self.frame.index.tolist()

    def find_column(self, name: str) -> str | None:
        """Return the column name that equals ``name``, ignoring case and Unicode normalization, or None."""
        if name in self.frame:
            return name
        key = _normalize_column_name(name)
        return next((column for column in self.frame if _normalize_column_name(column) == key), None)

    def has_column(self, name: str) -> bool:
        return self.find_column(name) is not None

    def require_columns(self, names: Iterable[str], issues: list[ValidationIssue]) -> bool:
        """Append an issue for each of ``names`` that is missing or binary, and return whether there was none."""
        previous_count = len(issues)
        for name in names:
            column = self.find_column(name)
            if column is None:
                message = f"no column {name!r} ({suggest_choice(name, self.frame.columns)})"
                issues.append(ValidationIssue(self.path, None, message, self.missing_column_hint))
            elif has_binary_cells(self.frame[column]):
                message = f"column {name!r} contains embedded audio or other binary data, which is not supported"
                hint = "save each recording as a file and put its path in the column, or use another column."
                issues.append(ValidationIssue(self.path, None, message, hint))
        return len(issues) == previous_count

    def get_strings(self, name: str) -> pd.Series:
        """Return a column as stripped strings, with "" for empty cells. Values such as "None" and "03" are verbatim."""
        column = self.frame[self.find_column(name)]
        if pd.api.types.is_float_dtype(column) and _is_integral(column.dropna().astype(float)):
            column = column.astype("Int64")
        return column.astype("string").fillna("").str.strip()

    def get_numbers(
        self,
        name: str,
        issues: list[ValidationIssue],
        extra_hint: str = "",
        missing_values: Sequence[ValueCode] = (),
    ) -> np.ndarray:
        """Return a column as float64 [rows], with NaN for empty and non-numeric cells.

        Args:
            name: The column name.
            issues: The list to which non-numeric, ambiguous and out-of-range cells are appended.
            extra_hint: A suffix for the hint of these issues.
            missing_values: Further values that denote a missing value.
        """
        column = self.frame[self.find_column(name)]
        errors: dict[int, str] = {}
        if pd.api.types.is_numeric_dtype(column):
            values = column.to_numpy(np.float64, na_value=np.nan)
            if missing_values:
                values = np.where(np.isin(values, get_numeric_codes(missing_values)), np.nan, values)
        else:
            cells = self.get_strings(name)
            cells = cells.mask(match_codes(cells, missing_values), "")
            values, errors = parse_numbers(cells, comma_is_decimal=self.separator == ";")
        overflows = np.abs(values) > np.finfo(np.float32).max
        errors |= dict.fromkeys(column.index[overflows], "is infinite or too large")
        hint = f"write numbers like 1234.5, or leave the cell empty if the value is missing.{extra_hint}"
        issues += self._create_cell_issues(name, errors, hint)
        return np.where(overflows, np.nan, values)

    def get_seconds(self, name: str, issues: list[ValidationIssue]) -> np.ndarray:
        """Return a column of times as seconds [rows], with NaN for empty cells. Append invalid cells to ``issues``."""
        values, errors = parse_seconds(self.get_strings(name), comma_is_decimal=self.separator == ";")
        issues += self._create_cell_issues(name, errors, "write times in seconds, or like 1:02.5 or 0:01:02.5.")
        return values

    def select_rows(self, mask: np.ndarray) -> Self:
        """Return a copy with the rows where ``mask`` is true."""
        return replace(self, frame=self.frame[mask])

    def with_column(self, name: str, cells: object) -> Self:
        """Return a copy in which the column ``name`` is added or replaced."""
        return replace(self, frame=self.frame.assign(**{self.find_column(name) or name: cells}))

    def drop_columns(self, names: Iterable[str]) -> Self:
        """Return a copy without the columns ``names``."""
        return replace(self, frame=self.frame.drop(columns=list(map(self.find_column, names))))

    def check_unique(self, name: str, issues: list[ValidationIssue]) -> None:
        """Append an issue for each empty or duplicate cell of the column ``name``."""
        first_rows: dict[str, int] = {}
        for row_number, cell in self.get_strings(name).items():
            if not cell or first_rows.setdefault(cell, row_number) != row_number:
                message = (
                    f"duplicate {name} {cell!r}, also on row {first_rows[cell]}" if cell else f"the {name} is empty"
                )
                issues.append(ValidationIssue(self.path, row_number, message, f"use a unique {name} for each row."))

    def _create_cell_issues(self, name: str, errors: dict[int, str], hint: str) -> list[ValidationIssue]:
        if not errors:
            return []
        column = self.frame[self.find_column(name)]
        issues = []
        for row_number, error in errors.items():
            cell = str(column[row_number])[:MAX_QUOTED_CELL_LENGTH]
            issues.append(ValidationIssue(self.path, row_number, f"{cell!r} in column {name!r} {error}", hint))
        return issues


def read_table(
    source: TableSource,
    expected_columns: Sequence[str],
    header_row_count: int = 1,
    index_column: str = "",
    sheet: str | int | None = None,
    required_columns: Collection[str] | None = None,
) -> Table:
    """Read a table in the format of its suffix. An unknown suffix denotes delimited text.

    Args:
        source: The file or in-memory table.
        expected_columns: The names by which the header row and the separator are identified. One match suffices.
        header_row_count: The number of header rows, whose cells are joined by underscores.
        index_column: A name that replaces the name of the first column.
        sheet: The sheet of a workbook. Defaults to the sheet that has the ``required_columns``.
        required_columns: The names by which a sheet is selected. Defaults to ``expected_columns``.

    Raises:
        InputError: If the file is unreadable or malformed.
        EmptyTableError: If it has no data rows.
    """
    if isinstance(source, InMemoryTable):
        # The row numbers of a DataFrame are its iloc positions.
        table = Table(Path(source.name), read_parquet(source.open(), first_row_number=0))
    else:
        sheet_columns = expected_columns if required_columns is None else required_columns
        table = _read_file(source, expected_columns, sheet_columns, sheet)
    if len(table.frame) < header_row_count or table.frame.empty:
        raise EmptyTableError(f"{table.path} has no rows below its header. Add at least one data row.")
    if header_row_count > 1:
        table = _flatten_header(table, header_row_count)
    if index_column:
        table.frame.columns = [index_column, *table.frame.columns[1:]]

    # An unnamed column is a row index written by pandas or R, or an empty column added by a spreadsheet.
    names = table.frame.columns
    frame = table.frame.loc[:, (names != "") & ~names.str.fullmatch(r"Unnamed: \d+")]
    raise_for_issues(
        ValidationIssue(table.path, None, f"{count} columns are named {name!r}", "use a unique name for each column.")
        for name, count in Counter(frame.columns).items()
        if count > 1
    )
    return replace(table, frame=replace_binary_cells(frame))


def write_table(path: Path, table: pd.DataFrame) -> None:
    """Write ``table`` atomically, as Parquet if ``path`` has that suffix, and else as CSV with escaped formulas."""
    with atomic_write(path) as temporary_path:
        if path.suffix.lower() == ".parquet":
            table.to_parquet(temporary_path, index=False)
        else:
            escape_formulas(table).to_csv(temporary_path, index=False)


def digest_table(source: TableSource) -> str:
    """Return the SHA-256 hex digest of the table's bytes."""
    return digest_file(source) if isinstance(source, Path) else hashlib.sha256(source.content).hexdigest()


def _read_file(
    path: Path, expected_columns: Sequence[str], required_columns: Collection[str], sheet: str | int | None
) -> Table:
    if diagnosis := diagnose_placeholder_file(path):
        raise InputError(f"{path} is not a table: {diagnosis}.")
    suffix = path.suffix.lower()
    try:
        if suffix in PARQUET_SUFFIXES:
            return Table(path, read_parquet(path, first_row_number=1))
        if suffix in WORKBOOK_SUFFIXES:
            sheet_name = None if sheet is None else str(sheet)  # YAML parses a name such as 2024 as an integer.
            return Table(path, read_workbook(path, expected_columns, required_columns, sheet_name))
        if suffix in JSON_SUFFIXES:
            return Table(path, read_json(path, expected_columns))
        return Table(path, *read_delimited(path, expected_columns))
    except (pa.ArrowException, CalamineError) as error:
        raise InputError(f"{path} cannot be read ({error}). Save it as 'CSV UTF-8', Excel or Parquet.") from error
    except OSError as error:
        raise InputError(f"{path} cannot be opened ({error.strerror or error}). Check the path.") from error


def _flatten_header(table: Table, header_row_count: int) -> Table:
    """Join the levels of a multi-row header. A heading extends over the empty cells to its right within its parent."""
    names = []
    levels = [""] * header_row_count
    for column in zip(table.frame.columns, *table.frame[: header_row_count - 1].to_numpy(), strict=True):
        cells = [cell.strip() for cell in column]
        first_level = next((level for level, cell in enumerate(cells) if cell), 0)
        levels = levels[:first_level] + cells[first_level:]
        names.append("_".join(filter(None, levels)))
    return replace(table, frame=table.frame[header_row_count - 1 :].set_axis(names, axis=1))


def _normalize_column_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _is_integral(values: pd.Series) -> bool:
    return bool(((values % 1 == 0) & (values.abs() < 2**63)).all())
