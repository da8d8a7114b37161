"""Conversion of table cells: missing values, numbers, times, spreadsheet formulas and binary data."""

import hashlib
import pickle
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

# A cell value as data.missing_values and data.real_values list it.
ValueCode = int | float | str

# The lowercase spellings of a missing value in spreadsheets, R and pandas.
MISSING_TOKENS = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "#null!"})
BINARY_PLACEHOLDER_PREFIX = "<binary data "
MAX_INSPECTED_CELLS = 100

_NOT_A_NUMBER = "is not a number"
_NUMBER_PATTERN = r"[+-]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][+-]?\d+)?"
_THOUSANDS_PATTERN = r"[+-]?[1-9]\d{0,2},\d{3}"
_CLOCK_PATTERN = r"^(?:(\d+) days?\.? )?(?:(\d+):)?(\d+):([0-5]?\d(?:\.\d+)?)$"
_SECONDS_PER_CLOCK_FIELD = [86_400, 3600, 60, 1]
_TIMEDELTA_PATTERN = r"\d+(?:\.\d+)? ?(?:ms|s|sec|min)|P(?:\d+D)?T[\d.HMS]+|\d+ days?"
# Leading apostrophes are part of the match, so that escaping is reversible for text that already has one.
_FORMULA = re.compile(r"'*(?![+-]?\d+(\.\d+)?$)[=+@\t\r-]")
# The keys of Hugging Face's Audio feature that hold an encoded file and decoded samples.
_AUDIO_KEYS = ("bytes", "array")
# The CSV and JSON serializations of such a struct, of a bytes object, and of a data URI.
_SERIALIZED_BINARY = re.compile(
    r"""\{(['"]path['"]: [^,]*, )?['"](bytes|array)['"]: (?!None|null)"""
    r"""|b['"].{0,20}\\x[0-9a-f]{2}|data:\w+/\w+;base64,"""
)


def is_missing(cells: pd.Series) -> np.ndarray:
    """Return the mask of the string ``cells`` that are in ``MISSING_TOKENS``, ignoring case."""
    return cells.str.lower().isin(MISSING_TOKENS).to_numpy(bool)


def is_number(cells: pd.Series) -> np.ndarray:
    """Return the mask of the string ``cells`` that are numbers, with either decimal mark."""
    return cells.str.replace("−", "-").str.fullmatch(_NUMBER_PATTERN).to_numpy(bool)


def match_codes(cells: pd.Series, codes: Sequence[ValueCode]) -> np.ndarray:
    """Return the mask of the ``cells`` that are in ``codes``. Numbers match by value, and strings ignoring case.

    >>> match_codes(pd.Series(["999,0", "99", "X"]), [999, "x"]).tolist()
    [True, False, True]
    """
    if not codes:
        return np.zeros(len(cells), bool)
    values, _ = parse_numbers(cells, comma_is_decimal=True)
    matches_string = cells.str.casefold().isin([str(code).casefold() for code in codes]).to_numpy(bool)
    return np.isin(values, get_numeric_codes(codes)) | matches_string


def get_numeric_codes(codes: Sequence[ValueCode]) -> list[float]:
    """Return the ``codes`` that are numbers or numeric strings, as floats."""
    return [float(str(code).replace(",", ".")) for code in codes if re.fullmatch(_NUMBER_PATTERN, str(code))]


def parse_numbers(cells: pd.Series, comma_is_decimal: bool) -> tuple[np.ndarray, dict[int, str]]:
    """Parse string cells as numbers with either decimal mark.

    Args:
        cells: The strings, indexed by row number.
        comma_is_decimal: Whether 1,234 has a decimal comma if no other cell resolves the ambiguity.

    Returns:
        The float64 values, with NaN for missing and non-numeric cells, and an error message for each invalid row.

    >>> parse_numbers(pd.Series(["0,5", "NA", "1,234"]), comma_is_decimal=False)
    (array([0.5  ,   nan, 1.234]), {})
    >>> parse_numbers(pd.Series(["5", "1,234"]), comma_is_decimal=False)[1]
    {1: 'may have a decimal comma or a thousands separator'}
    """
    cells = cells.str.replace("−", "-")
    is_valid = is_number(cells)
    errors = dict.fromkeys(cells.index[~is_valid & ~is_missing(cells)], _NOT_A_NUMBER)
    has_comma = is_valid & cells.str.contains(",", regex=False).to_numpy(bool)
    if has_comma.any():
        has_point = is_valid & cells.str.contains(".", regex=False).to_numpy(bool)
        if has_point.any():
            minority = has_comma if has_comma.sum() <= has_point.sum() else has_point
            errors |= dict.fromkeys(cells.index[minority], "has a different decimal mark from the rest of the column")
        elif not comma_is_decimal and cells[has_comma].str.fullmatch(_THOUSANDS_PATTERN).all():
            errors |= dict.fromkeys(cells.index[has_comma], "may have a decimal comma or a thousands separator")
    values = np.full(len(cells), np.nan)
    values[is_valid] = cells[is_valid].str.replace(",", ".").to_numpy(object).astype(np.float64)
    return values, errors


def parse_seconds(cells: pd.Series, comma_is_decimal: bool) -> tuple[np.ndarray, dict[int, str]]:
    """Parse string cells as seconds. Accept the input of ``parse_numbers``, timestamps, and pandas or ISO durations.

    >>> parse_seconds(pd.Series(["1:02.5", "0:00:01,200", "0 days 00:00:03", "NaT", "250ms", "7"]), False)[0].tolist()
    [62.5, 1.2, 3.0, nan, 0.25, 7.0]
    """
    values, errors = parse_numbers(cells.mask(cells.str.lower() == "nat", ""), comma_is_decimal)
    non_numeric_rows = [row for row, message in errors.items() if message == _NOT_A_NUMBER]
    if non_numeric_rows:
        seconds = _parse_durations(cells[non_numeric_rows])
        values[cells.index.isin(non_numeric_rows)] = seconds
        errors |= dict.fromkeys(non_numeric_rows, "is not a time")
        for row in seconds.dropna().index:
            del errors[row]
    return values, errors


def _parse_durations(cells: pd.Series) -> pd.Series:
    """Return the seconds of each timestamp or duration with a unit, and NaN for any other cell."""
    fields = cells.str.replace(",", ".").str.extract(_CLOCK_PATTERN)
    clock_seconds = (fields.fillna("0").astype(float) @ _SECONDS_PER_CLOCK_FIELD).where(fields[3].notna())
    timedeltas = pd.to_timedelta(cells[cells.str.fullmatch(_TIMEDELTA_PATTERN)], errors="coerce")
    return clock_seconds.fillna(timedeltas.dt.total_seconds())


def is_formula(cell: object) -> bool:
    """Return whether a spreadsheet would evaluate ``cell`` as a formula, ignoring leading apostrophes."""
    return isinstance(cell, str) and bool(_FORMULA.match(cell))


def escape_formulas(table: pd.DataFrame) -> pd.DataFrame:
    """Prefix each formula-like cell and column name with an apostrophe, to prevent CSV injection.

    >>> escape_formulas(pd.DataFrame({"=a": ["=1+1", "-3", "- yes"]})).to_dict("list")
    {"'=a": ["'=1+1", '-3', "'- yes"]}
    """

    def escape_cell(cell: object) -> object:
        return f"'{cell}" if is_formula(cell) else cell

    escaped = table.copy(deep=False)
    for name in table.select_dtypes(exclude=["number", "bool"]):
        escaped[name] = table[name].map(escape_cell)
    return escaped.rename(columns=escape_cell)


def unescape_formula(cell: str) -> str:
    """Invert ``escape_formulas`` for one cell.

    >>> [unescape_formula(cell) for cell in ("'=1+1", "'Tis", "''-")]
    ['=1+1', "'Tis", "'-"]
    """
    return cell[1:] if cell.startswith("'") and is_formula(cell) else cell


def replace_binary_cells(frame: pd.DataFrame) -> pd.DataFrame:
    """Replace each binary cell, such as embedded audio, by a digest, so that it is never read as a path or text."""
    converted = {
        name: column.map(_convert_binary_cell, na_action="ignore").astype("string")
        for name, column in frame.items()
        if _is_binary(_get_first_value(column))
    }
    return frame.assign(**converted) if converted else frame


def has_binary_cells(column: pd.Series) -> bool:
    """Return whether ``replace_binary_cells`` has written digests into ``column``."""
    value = _get_first_value(column)
    return isinstance(value, str) and value.startswith(BINARY_PLACEHOLDER_PREFIX)


def _get_first_value(column: pd.Series) -> object:
    """Return the first non-empty cell among the leading cells of an object or string column, or None."""
    cells = column.dropna().iloc[:MAX_INSPECTED_CELLS].array if column.dtype.kind == "O" else ()
    return next((cell for cell in cells if not isinstance(cell, str) or cell), None)


def _is_binary(cell: object) -> bool:
    if isinstance(cell, dict):
        return any(key in cell for key in _AUDIO_KEYS)
    return isinstance(cell, bytes) or (isinstance(cell, str) and bool(_SERIALIZED_BINARY.match(cell)))


def _convert_binary_cell(cell: object) -> object:
    if not _is_binary(cell):
        return cell
    if isinstance(cell, dict) and all(cell.get(key) is None for key in _AUDIO_KEYS):
        return cell.get("path")
    # Some writers store text in a Parquet column of the binary type.
    if isinstance(cell, bytes) and b"\0" not in cell:
        text = cell.decode(errors="replace")
        if "\ufffd" not in text:
            return text
    return f"{BINARY_PLACEHOLDER_PREFIX}{hashlib.sha256(pickle.dumps(cell, protocol=5)).hexdigest()[:16]}>"
