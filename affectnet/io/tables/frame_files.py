"""The reader of tables with one row per frame, such as the output of OpenFace, py-feat or openSMILE."""

import csv
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from affectnet.errors import InputError, ValidationIssue, suggest_choice
from affectnet.io.manifest_options import ManifestOptions
from affectnet.io.tables.cells import get_numeric_codes
from affectnet.io.tables.formats import SEPARATORS
from affectnet.io.tables.missing_codes import UNAMBIGUOUS_CODES, find_feature_codes, read_numeric_column
from affectnet.io.tables.table import EmptyTableError, Table, read_table

AUTO_TIME_COLUMN = "auto"
TIME_COLUMNS = ("timestamp", "time", "frameTime", "approx_time")
FRAME_COLUMN = "frame"
# OpenFace writes zeros for a frame in which it found no face, and 0 in this column.
SUCCESS_COLUMN = "success"
# The columns that locate a frame, identify a face or rate its detection, in lowercase.
METADATA_COLUMN = re.compile(
    r"frame([ _]?(id|index|number|time))?|(approx_)?time(stamp)?|face([ _]?id|score|rect\w+)?|confidence|success"
    r"|identity(_\d+)?|input|file|name|video|"
)
EXCLUDE_COLUMN_HINT = " To exclude a column, list the others under the FrameTable's 'columns'."


@dataclass(frozen=True)
class FrameFile:
    """The frames of a file.

    Attributes:
        table: The cells, for the columns that are not features.
        columns: The names of the feature columns.
        values: The float32 features [frames, columns], with NaN for missing values.
    """

    table: Table
    columns: list[str]
    values: np.ndarray


@dataclass(frozen=True)
class FrameReader:
    """The settings with which frame files are read.

    Attributes:
        columns: The names of the feature columns, in which * is a wildcard. None selects all.
        reserved_columns: The lowercase names that, like a ``METADATA_COLUMN``, only their exact name selects.
        key_columns: Further columns that ``FrameFile.table`` must keep.
        options: The source of ``missing_values`` and ``real_values``.
    """

    columns: Sequence[str] | None
    reserved_columns: Collection[str]
    key_columns: Sequence[str]
    options: ManifestOptions

    def read_table(self, path: Path) -> tuple[Table, list[str]]:
        """Return the cells of ``path`` and the names of its feature columns. A file may have no frames.

        Raises:
            InputError: If the file is unreadable or malformed, or lacks a requested column.
        """
        if path.suffix.lower() == ".npy":
            table = self._read_array(path)
            return table, list(table.frame)
        header = _read_first_line(path)
        try:
            return self._read_plain_csv(path, header)
        except (InputError, pa.ArrowException, OSError):
            pass  # The general reader accepts other dialects, and its errors name the row and the cell.
        expected_columns = [*self._kept_columns, *(self.columns or [])]
        first_cells = [cell.strip(' "') for cell in re.split(f"[{SEPARATORS}]", ",".join(header))]
        # A file may have only features. Its first line is then the header, unless it is a title.
        if len(first_cells) > 1 and all(first_cells[1:]) and _is_header(first_cells):
            expected_columns.append(first_cells[-1])
        try:
            table = read_table(path, expected_columns)
        except EmptyTableError:
            return Table(path, pd.DataFrame()), []
        return table, self._select_columns(path, list(table.frame))

    def parse_frames(self, table: Table, columns: list[str], issues: list[ValidationIssue]) -> FrameFile:
        """Convert the ``columns`` of ``table`` to numbers, and append its invalid cells to ``issues``."""
        frame = table.frame[columns]
        is_numeric = np.array([dtype.kind in "fiub" for dtype in frame.dtypes], bool)
        values = np.full(frame.shape, np.nan)
        values[:, is_numeric] = frame.loc[:, is_numeric].to_numpy(np.float64, na_value=np.nan)
        # A file may have 700 columns, so only those with a suspicious value are validated one by one.
        codes = [*UNAMBIGUOUS_CODES, *get_numeric_codes(self.options.get_missing_values(*columns))]
        is_suspicious = (np.isin(values, codes) | (np.abs(values) > np.finfo(np.float32).max)).any(axis=0)
        for index in np.flatnonzero(is_suspicious | ~is_numeric):
            values[:, index] = read_numeric_column(
                table, columns[index], self.options, issues, find_feature_codes, extra_hint=EXCLUDE_COLUMN_HINT
            )
        if table.has_column(SUCCESS_COLUMN):
            is_feature = [name.casefold() != SUCCESS_COLUMN for name in columns]
            values[np.ix_(table.get_numbers(SUCCESS_COLUMN, []) == 0, is_feature)] = np.nan
        return FrameFile(table, columns, values.astype(np.float32))

    @property
    def _kept_columns(self) -> list[str]:
        return [*self.key_columns, FRAME_COLUMN, SUCCESS_COLUMN, *TIME_COLUMNS]

    def _is_kept(self, name: str) -> bool:
        return name.casefold() in map(str.casefold, self._kept_columns)

    def _select_columns(self, path: Path, header: Sequence[str]) -> list[str]:
        """Return the names in ``header`` that ``columns`` selects, ignoring case."""
        names = {name.casefold(): name for name in header}
        candidates = [
            key
            for key in names
            if not (key in self.reserved_columns or METADATA_COLUMN.fullmatch(key) or key.startswith("unnamed: "))
        ]
        keys = []
        for pattern in self.columns or ["*"]:
            pattern_key = pattern.casefold()
            wildcard = re.compile(".*".join(map(re.escape, pattern_key.split("*"))))
            if pattern_key in names:
                keys.append(pattern_key)
            elif matches := list(filter(wildcard.fullmatch, candidates)):
                keys += matches
            elif self.columns:
                raise InputError(f"{path} has no column {pattern!r} ({suggest_choice(pattern, header)}). Add it.")
            else:
                raise InputError(f"{path} has no feature columns. Add numeric columns.")
        return [names[key] for key in dict.fromkeys(keys)]

    def _read_plain_csv(self, path: Path, header: list[str]) -> tuple[Table, list[str]]:
        """Read a comma-separated file whose features are all numbers. This is far faster than ``read_table``."""
        if path.suffix.lower() != ".csv" or len(set(header)) < len(header) or not _is_header(header):
            raise InputError(f"{path} is not a plain CSV file.")
        columns = self._select_columns(path, header)
        types = dict.fromkeys(filter(self._is_kept, header), pa.string()) | dict.fromkeys(columns, pa.float64())
        frame = pyarrow.csv.read_csv(
            path,
            pyarrow.csv.ReadOptions(column_names=header, skip_rows=1),
            pyarrow.csv.ParseOptions(ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=types, include_columns=list(types), strings_can_be_null=True),
        ).to_pandas()
        frame.index += 2
        return Table(path, frame.dropna(how="all"), ","), columns

    def _read_array(self, path: Path) -> Table:
        """Read an array [frames, columns], whose columns are named by ``columns`` or by their indices."""
        hint = "Save a numeric array [frames, columns] with numpy.save."
        try:
            with path.open("rb") as file:
                array = np.lib.format.read_array(file, allow_pickle=False)
        except OSError as error:
            raise InputError(f"{path} cannot be opened ({error.strerror or error}). Check the path.") from error
        except (ValueError, MemoryError) as error:
            raise InputError(f"{path} cannot be read ({error}). {hint}") from error
        if array.ndim != 2 or array.dtype.kind not in "fiub":
            raise InputError(f"{path} has the shape {array.shape} and the type {array.dtype}. {hint}")
        names = self.columns or list(map(str, range(array.shape[1])))
        if len(set(names)) != array.shape[1]:
            raise InputError(
                f"{path} has {array.shape[1]} columns, but {len(set(names))} are expected. Save the array as "
                "[frames, columns]. If the FrameTable has 'columns', it must name each of them."
            )
        return Table(path, pd.DataFrame(array.astype(np.float64), range(1, len(array) + 1), list(dict.fromkeys(names))))


def _is_header(cells: list[str]) -> bool:
    """Return whether ``cells`` include a name, or are the column indices that pandas writes for an array."""
    filled_cells = list(filter(None, cells))
    has_name = any(re.search(r"[^\W\d]", re.sub(r"(?i)(?<=\d)e[+-]?\d+|nan|inf", "", cell)) for cell in cells)
    return has_name or (len(filled_cells) > 1 and filled_cells == list(map(str, range(len(filled_cells)))))


def _read_first_line(path: Path) -> list[str]:
    """Return the stripped, comma-separated cells of the first line, or none if the file is unreadable."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            return [cell.strip() for cell in next(csv.reader(file, skipinitialspace=True), [])]
    except (OSError, ValueError, csv.Error):
        return []
