"""Readers for delimited text, workbooks, JSON and Parquet. Each returns a DataFrame indexed by row number."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import pandas as pd
from python_calamine import CalamineWorkbook

from affectnet.errors import InputError, ValidationIssue, format_list, raise_for_issues, suggest_choice
from affectnet.io.files import read_text
from affectnet.io.tables.cells import unescape_formula

JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
PARQUET_SUFFIXES = {".parquet", ".pq"}
WORKBOOK_SUFFIXES = {".xlsx", ".xlsm", ".xls", ".ods"}
SEPARATORS = ",\t;|"
HEADER_SEARCH_ROWS = 30
MAX_CELL_CHARACTERS = 10_000_000

_QUOTING_HINT = 'enclose a cell that contains quotes in double quotes, and write each quote inside it as "".'
_JSON_HINT = "Write one object per row, with the column names as keys, either in a list or one per line."
_LINE_BREAK = re.compile(r"\r\n|\r|\n")
_NON_WHITESPACE = re.compile(r"\S")


class Header(NamedTuple):
    """A candidate header row: its 1-based number, its stripped cells, and its casefolded expected column names."""

    row_number: int
    cells: list[str]
    matched_columns: set[str]

    @property
    def score(self) -> tuple[int, int]:
        """The sort key of candidates: the number of matched columns, then of non-empty cells."""
        return len(self.matched_columns), sum(map(bool, self.cells))


def find_headers(
    path: Path, candidates: Mapping[str, Iterable[list[str]]], expected_columns: Sequence[str]
) -> dict[str, Header]:
    """Locate the header row, which may follow a title, by its number of ``expected_columns``.

    Args:
        path: The file, for the error message.
        candidates: The rows of the file for each separator or sheet name.
        expected_columns: The names of which the header must contain at least one, ignoring case.

    Returns:
        The best header of each candidate that has one, in descending order of score.
    """
    expected_keys = {name.casefold() for name in expected_columns}
    headers: dict[str, Header] = {}
    for candidate, rows in candidates.items():
        for row_number, row in enumerate(islice(rows, HEADER_SEARCH_ROWS), start=1):
            cells = [cell.strip() for cell in row]
            header = Header(row_number, cells, expected_keys.intersection(map(str.casefold, cells)))
            if header.matched_columns and (candidate not in headers or header.score > headers[candidate].score):
                headers[candidate] = header
    if not headers:
        raise InputError(
            f"{path} has no header row with any of the columns {format_list(dict.fromkeys(expected_columns))}. "
            "Add a header, with commas, tabs or semicolons between the names."
        )
    return dict(sorted(headers.items(), key=lambda item: item[1].score, reverse=True))


def read_delimited(path: Path, expected_columns: Sequence[str]) -> tuple[pd.DataFrame, str]:
    """Read a CSV or TSV file, and return its string cells and its separator. Blank rows are skipped."""
    text = read_text(path)
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    # All separators tie for a single column, and the first wins. Outside .csv files, commas are then part of the text.
    separators = SEPARATORS if path.suffix.lower() == ".csv" else f"\t{SEPARATORS}"
    candidates = {separator: _parse_csv(text[:MAX_CELL_CHARACTERS], separator) for separator in separators}
    separator, header = next(iter(find_headers(path, candidates, expected_columns).items()))
    if separator == "\t" and _has_r_row_names(text, header):
        header = header._replace(cells=["", *header.cells])
    rows = _read_data_rows(path, text, separator, header)
    frame = pd.DataFrame(list(rows.values()), index=list(rows), columns=header.cells, dtype="string")
    if re.search(r"'[=+@\t\r-]", text):
        frame = frame.map(unescape_formula).astype("string")
    return frame, separator


def _read_data_rows(path: Path, text: str, separator: str, header: Header) -> dict[int, list[str]]:
    """Return the cells below ``header`` by row number. Raise ``DataError`` for ragged rows and unbalanced quotes."""
    column_count = len(header.cells)
    # Trailing columns without a name may be omitted in the data rows.
    min_cell_count = max(count for count, name in enumerate(header.cells, start=1) if name)
    rows, issues = {}, []
    row_number = 0
    try:
        for row_number, cells in enumerate(_parse_records(text, separator, header), start=1):
            if row_number <= header.row_number or _is_blank(cells):
                continue
            if len(cells) < min_cell_count or not _is_blank(cells[column_count:]):
                message = f"{len(cells)} cells, but the header has {column_count}"
                hint = f"write one cell per column, and enclose cells that contain {separator!r} in double quotes."
                issues.append(ValidationIssue(path, row_number, message, hint))
            if _spans_whole_rows(cells[:min_cell_count], separator):
                message = "an unclosed double quote makes the following rows part of one cell"
                issues.append(ValidationIssue(path, row_number, message, _QUOTING_HINT))
            rows[row_number] = (cells + [""] * column_count)[:column_count]
    except csv.Error as error:
        issues.append(ValidationIssue(path, row_number + 1, f"a stray double quote ({error})", _QUOTING_HINT))
    raise_for_issues(issues)
    return rows


def _parse_csv(text: str, separator: str, strict: bool = False) -> Iterable[list[str]]:
    return csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=strict)


def _parse_records(text: str, separator: str, header: Header) -> Iterable[list[str]]:
    """Split ``text`` into records, without CSV quoting rules if each line is a complete tab-separated row.

    TSV files are often written without quoting, and a transcript may begin with a quotation mark.
    """
    if separator == "\t":
        lines = _LINE_BREAK.split(text)
        if all(line.count("\t") == len(header.cells) - 1 for line in lines[header.row_number :] if line.strip()):
            return ([_unquote_cell(cell) for cell in line.split("\t")] for line in lines)
    return _parse_csv(text, separator, strict=True)


def _unquote_cell(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"(?:[^"]|"")*"', cell) else cell


def _is_blank(cells: list[str]) -> bool:
    return not any(map(str.strip, cells))


def _has_r_row_names(text: str, header: Header) -> bool:
    """Return whether each row starts with a row number that has no header cell, as R's ``write.table`` writes."""
    rows = [line.split("\t") for line in _LINE_BREAK.split(text)[header.row_number :] if line.strip()]
    has_extra_cell = all(len(cells) == len(header.cells) + 1 and cells[0].strip('"').isdecimal() for cells in rows)
    return has_extra_cell and any(cells[-1].strip() for cells in rows)


def _spans_whole_rows(cells: list[str], separator: str) -> bool:
    """Return whether a record has several lines that each have a full row of cells, as after an unclosed quote."""
    record = separator.join(cells)
    if "\n" not in record or len(cells) < 2:
        return False
    lines = [line for line in record.split("\n") if line.strip()]
    return len(lines) > 1 and all(line.count(separator) >= len(cells) - 1 for line in lines)


def read_workbook(
    path: Path, expected_columns: Sequence[str], required_columns: Collection[str], sheet: str | None
) -> pd.DataFrame:
    """Read a sheet of an Excel or OpenDocument workbook as string cells.

    If ``sheet`` is None, exactly one non-empty sheet must match the ``required_columns``.
    """
    sheets = _load_sheets(path, sheet)
    headers = find_headers(path, sheets, expected_columns)
    frames = {name: _build_frame(headers[name], sheets[name]) for name in _select_sheets(headers, required_columns)}
    non_empty_names = [name for name in sheets if name in frames and not frames[name].empty]
    if len(non_empty_names) > 1:
        raise InputError(
            f"{path} has several matching sheets: {format_list(map(repr, non_empty_names))}. Select one with "
            "data.sheet for a manifest, --sheet for predict, or the sheet argument of FeatureTable or Lexicon, or "
            "delete the others."
        )
    return frames[(non_empty_names or list(frames))[0]]


def _load_sheets(path: Path, sheet: str | None) -> dict[str, list[list[str]]]:
    """Return the rows of ``sheet``, or of every sheet if it is None, by sheet name."""
    with path.open("rb") as file:
        workbook = CalamineWorkbook.from_filelike(file)
    names = {name.casefold(): name for name in workbook.sheet_names}
    if sheet is not None and sheet.casefold() not in names:
        raise InputError(f"{path} has no sheet {sheet!r} ({suggest_choice(sheet, names.values())}).")
    sheets = {}
    for name in names.values() if sheet is None else [names[sheet.casefold()]]:
        rows = workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
        sheets[name] = [list(map(_format_workbook_cell, row)) for row in rows]
    return sheets


def _format_workbook_cell(cell: object) -> str:
    # Workbooks store every number as a float, including ids and class labels.
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def _select_sheets(headers: dict[str, Header], required_columns: Collection[str]) -> list[str]:
    """Return the sheets that have all ``required_columns``, or else those with the most matched columns."""
    required_keys = {name.casefold() for name in required_columns}
    max_match_count = max(len(header.matched_columns) for header in headers.values())
    # The minimum of two matches excludes a codebook sheet, which has one column name per row.
    matching_sheet_names = [
        name
        for name, header in headers.items()
        if required_keys <= header.matched_columns and len(header.matched_columns) >= min(max_match_count, 2)
    ]
    return matching_sheet_names or [
        name for name, header in headers.items() if len(header.matched_columns) == max_match_count
    ]


def _build_frame(header: Header, rows: list[list[str]]) -> pd.DataFrame:
    records = {
        row_number: cells
        for row_number, cells in enumerate(rows, start=1)
        if row_number > header.row_number and not _is_blank(cells)
    }
    return pd.DataFrame(list(records.values()), index=list(records), columns=header.cells, dtype="string")


def read_json(path: Path, expected_columns: Sequence[str]) -> pd.DataFrame:
    """Read a JSON or JSON Lines file as string cells.

    The row number is the line number in JSON Lines, and the 1-based record number in a single document.
    """
    records = _parse_json_documents(path)
    if len(records) == 1:
        (document,) = records.values()
        expected_keys = {name.casefold() for name in expected_columns}
        records = dict(enumerate(_extract_json_records(document, expected_keys), start=1))
    rows = []
    for row_number, record in records.items():
        if not isinstance(record, dict):
            raise InputError(f"{path}, row {row_number}: the record is not a JSON object. {_JSON_HINT}")
        rows.append({name.strip(): _format_json_cell(value) for name, value in record.items()})
    return pd.DataFrame(rows, index=list(records), dtype="string").fillna("").rename(columns=str)


def _parse_json_documents(path: Path) -> dict[int, Any]:
    """Return the top-level JSON values by the number of their first line. Numbers remain strings."""
    text = read_text(path)
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
    documents = {}
    line_number, start, end = 1, 0, 0
    while match := _NON_WHITESPACE.search(text, end):
        line_number += text.count("\n", start, match.start())
        start = match.start()
        if line_number in documents:
            raise InputError(f"{path}, line {line_number}: extra data after the JSON value. {_JSON_HINT}")
        try:
            documents[line_number], end = decoder.raw_decode(text, start)
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"{path} is not valid JSON ({error}). {_JSON_HINT}") from error
    return documents


def _extract_json_records(document: Any, expected_keys: set[str]) -> list[Any]:
    """Convert a document in any orientation of ``DataFrame.to_json`` or ``to_dict`` to a list of records."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if isinstance(document.get("data"), list):  # The orientations "split" and "table".
        names = document.get("columns")
        return [
            dict(zip(names, row, strict=False)) if names and isinstance(row, list) else row for row in document["data"]
        ]
    values = list(document.values())
    is_keyed_by_column = _has_any_key(document, expected_keys)
    if is_keyed_by_column and all(isinstance(value, list) for value in values) and len(set(map(len, values))) == 1:
        return [dict(zip(document, cells, strict=True)) for cells in zip(*values, strict=True)]
    if not all(isinstance(value, dict) for value in values):
        return [document]
    if is_keyed_by_column:
        row_keys = dict.fromkeys(key for column in values for key in column)
        return [{name: column.get(key) for name, column in document.items()} for key in row_keys]
    return [record if _has_any_key(record, {"id"}) else {"id": key} | record for key, record in document.items()]


def _has_any_key(record: dict[str, Any], keys: set[str]) -> bool:
    return not keys.isdisjoint(map(str.casefold, record))


def _format_json_cell(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def read_parquet(file: Path | IO[bytes], first_row_number: int) -> pd.DataFrame:
    """Read a Parquet file with its dtypes, and convert named index levels to columns."""
    frame = pd.read_parquet(file)
    frame = frame.reset_index([name for name in frame.index.names if name and name not in frame])
    frame.columns = [str(name).strip() for name in frame.columns]
    return frame.set_axis(range(first_row_number, first_row_number + len(frame)))
