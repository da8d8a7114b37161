"""A reader for the header and the tables of an audformat database (https://audeering.github.io/audformat/)."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pandas as pd
import yaml

from affectnet.data.corpora.common import COLUMN_ALIASES, require_columns
from affectnet.data.labels.emotions import get_canonical_emotion
from affectnet.errors import InputError, ValidationIssue, format_list, raise_for_issues
from affectnet.io.files import read_text, resolve_paths
from affectnet.io.normalization import normalize_text
from affectnet.io.tables.table import EmptyTableError, Table, read_table

SEGMENT_KEY = ["file", "start", "end"]
# Replaces audformat's NaT as a segment's end, because index keys must compare equal to themselves.
END_OF_FILE = float("inf")
# The formats to which audb converts media files. Its cached tables keep the original file names.
FLAVOR_SUFFIXES = (".wav", ".flac")


@dataclass(frozen=True)
class Database:
    """An audformat database, with the path and the parsed contents of its db.yaml."""

    header_path: Path
    header: Any

    @classmethod
    def from_header(cls, path: Path) -> Self:
        """Parse the header at ``path``. All values stay strings, like the cells of the tables."""
        try:
            return cls(path, yaml.load(read_text(path), yaml.BaseLoader))
        except yaml.YAMLError as error:
            message = f"{path} is not valid YAML: {error}\nRemedy: save the database again with audformat."
            raise InputError(message) from error

    def get_entry(self, *keys: str) -> Any:
        """Return the header's value under the nested ``keys``, or None if there is none."""
        entry = self.header
        for key in keys:
            entry = entry.get(key) if isinstance(entry, dict) else None
        return entry

    def read_annotations(self, name: str) -> pd.DataFrame | None:
        """Read the table ``name`` as strings, indexed by ``SEGMENT_KEY``. Return None if it has no rows."""
        is_segmented = self.get_entry("tables", name, "type") == "segmented"
        table = self._read_table_file("tables", name, SEGMENT_KEY if is_segmented else ["file"])
        if table is None:
            return None
        issues: list[ValidationIssue] = []
        segments = pd.DataFrame({"file": table.get_strings("file"), "start": 0.0, "end": END_OF_FILE})
        if is_segmented:
            times = {column: table.get_seconds(column, issues).round(6) for column in ("start", "end")}
            segments = segments.assign(**times).fillna({"start": 0.0, "end": END_OF_FILE})
        for row, file in segments["file"][segments.duplicated() | (segments["file"] == "")].items():
            message = f"this segment of {file} is listed twice" if file else "the column file is empty"
            issues.append(ValidationIssue(table.path, row, message, "give each row a distinct file or segment."))
        raise_for_issues(issues)
        return self._decode_columns("tables", name, table).set_axis(pd.MultiIndex.from_frame(segments))

    def resolve_media(self, files: pd.Series) -> list[Path]:
        """Return each file's path or, if it does not exist, that of the copy which audb converted to another format."""
        paths = resolve_paths(self.header_path.parent, files)
        for suffix in FLAVOR_SUFFIXES:
            converted_paths = resolve_paths(self.header_path.parent, files.str.replace(r"\.\w+$", suffix, regex=True))
            paths = [
                converted if not os.path.isfile(path) and os.path.isfile(converted) else path  # noqa: PTH113 (may raise)
                for path, converted in zip(paths, converted_paths, strict=True)
            ]
        return paths

    def _find_table_file(self, name: str, suffixes: tuple[str, ...] = ("parquet", "csv")) -> Path | None:
        paths = (self.header_path.with_name(f"{self.header_path.stem}.{name}.{suffix}") for suffix in suffixes)
        return next(filter(Path.is_file, paths), None)

    def _read_table_file(self, section: str, name: str, index_columns: list[str]) -> Table | None:
        """Read a table of the header's ``section``, which is tables or misc_tables. Return None if it has no rows."""
        path = self._find_table_file(name)
        if path is None:
            hint = "Load the whole database with audb, and pass the directory that contains its tables."
            if self._find_table_file(name, ("pkl",)):
                hint = "Pickled tables are not read, because they can run code. Save it with storage_format='parquet'."
            elif section == "tables" and (available := list(filter(self._find_table_file, self.get_entry(section)))):
                hint += f" Or select among the existing tables with --tables: {format_list(available, ' ')}"
            raise InputError(f"{self.header_path} lists the table {name}, but it has no Parquet or CSV file. {hint}")
        columns = [*index_columns, *(self.get_entry(section, name, "columns") or ())]
        try:
            table = read_table(path, columns)
        except EmptyTableError:  # audformat allows empty tables.
            return None
        require_columns(table, columns)
        return table

    def _decode_columns(self, section: str, name: str, table: Table) -> pd.DataFrame:
        """Return the table's columns, and the fields that their schemes attach to each label."""
        column_names = self.get_entry(section, name, "columns") or ()
        columns = {column: table.get_strings(column) for column in column_names}
        for column in column_names:
            scheme_id = self.get_entry(section, name, "columns", column, "scheme_id")
            labels = self.get_entry("schemes", scheme_id, "labels")
            if isinstance(labels, str) and (section, name) != ("misc_tables", labels):
                labels = self._read_misc_table(labels)
            if isinstance(labels, dict):
                for field, values in _expand_scheme(column, columns[column], labels).items():
                    columns[f"{column}.{field}" if field != column and field in columns else field] = values
        return pd.DataFrame(columns, table.frame.index)

    def _read_misc_table(self, name: str) -> dict[str, dict[str, str]]:
        """Read a table of labels, such as speakers with their genders, as a record for each label."""
        levels = list(self.get_entry("misc_tables", name, "levels") or ())
        table = self._read_table_file("misc_tables", name, levels) if levels else None
        if table is None:
            return {}
        records = self._decode_columns("misc_tables", name, table).to_dict("records")
        return dict(zip(table.get_strings(levels[0]), records, strict=False))


def _expand_scheme(column: str, codes: pd.Series, labels: dict[str, Any]) -> dict[str, pd.Series]:
    """Return the columns that a scheme derives from ``codes``. ``labels`` maps each code to a record or a value."""

    def map_codes(value_by_code: dict[str, Any]) -> pd.Series:
        lookup = {normalize_text(code): str(value) for code, value in value_by_code.items() if value != "null"}
        return codes.map({code: lookup.get(normalize_text(code), "") for code in codes.unique()})

    if records := {code: record for code, record in labels.items() if isinstance(record, dict)}:
        columns = {}
        for field in dict.fromkeys(field for record in records.values() for field in record):
            name = f"{column}.{field}" if field == column else field
            columns[name] = map_codes({code: record.get(field, "") for code, record in records.items()})
        return columns
    # A sentence or an emotion replaces its code. Any other value may be only an attribute, like a speaker's gender.
    values = map_codes(labels)
    has_emotions = any(get_canonical_emotion(str(value)) for value in labels.values())
    if has_emotions or column in ("text", *COLUMN_ALIASES["text"]):
        return {column: values.mask(values == "", codes), f"{column}_code": codes}
    return {f"{column}_meaning": values} if labels else {}
