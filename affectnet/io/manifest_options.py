"""The config keys that control how a manifest is read, and the table transformations that they specify."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from affectnet.errors import InputError, ValidationIssue, suggest_choice
from affectnet.io.normalization import normalize_group, normalize_label
from affectnet.io.tables.cells import ValueCode
from affectnet.io.tables.structured_cells import unwrap_column, unwrap_single_values
from affectnet.io.tables.table import Table

# A list that applies to every rating, label and feature column, or a list for each column name.
ValueCodes = list[ValueCode] | dict[str, list[ValueCode]]
# A mapping from old to new values for each column name.
LabelMappings = dict[str, dict[Any, Any]]
# A condition for each column name: a value, a list of values, or a mapping with the keys not, min or max.
RowFilters = dict[str, Any]

BOUND_OPERATORS = {"min": np.greater_equal, "max": np.less_equal}
_TEMPLATE_FIELD = re.compile(r"\{([^{}]+)\}")


@dataclass(frozen=True)
class ManifestOptions:
    """The options for reading a manifest. ``AffectData`` documents each field under the same name."""

    columns: Mapping[str, str | None] = field(default_factory=dict)
    sheet: str | int | None = None
    channel: int | str | None = None
    missing_values: ValueCodes = field(default_factory=list)
    real_values: ValueCodes = field(default_factory=list)
    audio_root: str | None = None
    audio_path: str | None = None
    speaker_pattern: str | None = None
    relabel: LabelMappings = field(default_factory=dict)
    where: RowFilters = field(default_factory=dict)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Deserialize the output of ``to_dict``. Missing keys take their defaults, and unknown keys are ignored."""
        return cls(
            columns=stored.get("columns", {}),
            sheet=stored.get("sheet"),
            channel=stored.get("channel"),
            missing_values=stored.get("missing_values", []),
            real_values=stored.get("real_values", []),
            audio_root=stored.get("audio_root"),
            audio_path=stored.get("audio_path"),
            speaker_pattern=stored.get("speaker_pattern"),
            relabel=stored.get("relabel", {}),
            where=stored.get("where", {}),
        )

    def to_dict(self) -> dict[str, Any]:
        """Serialize the options under the keys that checkpoints and exports store."""
        return deepcopy(
            {
                "columns": self.columns,
                "sheet": self.sheet,
                "channel": self.channel,
                "missing_values": self.missing_values,
                "real_values": self.real_values,
                "audio_root": self.audio_root,
                "audio_path": self.audio_path,
                "speaker_pattern": self.speaker_pattern,
                "relabel": self.relabel,
                "where": self.where,
            }
        )

    @property
    def column_mapping(self) -> dict[str, str]:
        """The file's column name for each standard name that ``columns`` maps to one."""
        return {name: source_name for name, source_name in self.columns.items() if source_name}

    def to_prediction_options(self, hidden_columns: Sequence[str]) -> Self:
        """Return the options that a checkpoint stores for ``predict``, which has no row filters.

        A null in ``columns`` is preserved only for ``hidden_columns``, which the training manifest contained. Any other
        becomes "", which declares the column as optional: it is read if the prediction input has it.
        """
        columns = {
            name: None if name in hidden_columns else source_name or "" for name, source_name in self.columns.items()
        }
        return replace(self, columns=columns, where={})

    def drop_file_options(self) -> Self:
        """Return a copy without the options that apply only to one manifest file."""
        return replace(self, sheet=None, audio_root=None, audio_path=None, speaker_pattern=None)

    def get_label_mapping(self, column: str) -> dict[Any, Any]:
        """Return the entry of ``relabel`` for ``column``, matched case-insensitively."""
        return next((mapping for name, mapping in self.relabel.items() if name.casefold() == column.casefold()), {})

    def get_missing_values(self, *columns: str) -> Sequence[ValueCode]:
        """Return the ``missing_values`` that apply to any of ``columns``."""
        return _select_codes(self.missing_values, columns)

    def get_real_values(self, *columns: str) -> Sequence[ValueCode]:
        """Return the ``real_values`` that apply to any of ``columns``."""
        return _select_codes(self.real_values, columns)


def _select_codes(codes: ValueCodes, columns: Sequence[str]) -> Sequence[ValueCode]:
    if not isinstance(codes, dict):
        return codes
    column_keys = {name.casefold() for name in columns}
    return [code for name, column_codes in codes.items() if name.casefold() in column_keys for code in column_codes]


def validate_manifest_options(options: ManifestOptions) -> None:
    """Raise ``InputError`` if ``where``, ``relabel``, ``audio_path`` or ``speaker_pattern`` is malformed."""
    for column, condition in options.where.items():
        if isinstance(condition, Mapping) and not all(_is_valid_predicate(*item) for item in condition.items()):
            raise InputError(
                f"data.where: the condition on {column!r} must be a value, a list, {{not: VALUES}} or numeric bounds "
                f"such as {{min: 1, max: 5}}, got {condition!r}."
            )
    for column, mapping in options.relabel.items():
        if not isinstance(mapping, Mapping) or any(isinstance(label, list | Mapping) for label in mapping.values()):
            raise InputError(
                f"data.relabel must map each old value to one new value, as in {{{column}: {{old: new}}}}, "
                f"got {mapping!r}."
            )
        if any(isinstance(label, bool) for label in (*mapping, *mapping.values())):
            raise InputError(
                f"data.relabel has a boolean for column {column!r}: {mapping!r}. YAML parses yes, no, on and off as "
                "booleans, so put them in quotes."
            )
    if options.audio_path and not parse_template_columns(options.audio_path):
        raise InputError(
            "data.audio_path must contain a column name in braces, as in 'wav/{audio}.wav', "
            f"got {options.audio_path!r}."
        )
    try:
        re.compile(options.speaker_pattern or "")
    except re.error as error:
        raise InputError(
            f"data.speaker_pattern must be a regular expression, got {options.speaker_pattern!r} ({error})."
        ) from error


def _is_valid_predicate(operator: str, operand: Any) -> bool:
    return operator == "not" or (operator in BOUND_OPERATORS and isinstance(operand, int | float))


def apply_column_mapping(table: Table, options: ManifestOptions) -> Table:
    """Return ``table`` with a copy of each column in ``data.columns`` under its standard name."""
    copies = {
        table.find_column(name) or name: table.frame[table.find_column(source_name)]
        for name, source_name in options.column_mapping.items()
        if table.has_column(source_name)
    }
    return replace(table, frame=table.frame.assign(**copies))


def relabel_table[TableType: Table](table: TableType, relabel: LabelMappings) -> TableType:
    """Apply ``data.relabel`` to ``table``. Old values match case-insensitively, but an exact match takes precedence."""
    columns = {}
    for name, mapping in relabel.items():
        if not table.has_column(name):
            continue
        cells = table.get_strings(name)
        exact_replacements = {str(old): "" if new is None else str(new) for old, new in mapping.items()}
        replacements = {cell: cell for cell in cells.unique()}
        for old, matching_cells in _find_matching_cells(cells, mapping).items():
            replacements |= dict.fromkeys(matching_cells, exact_replacements[str(old)])
        columns[table.find_column(name) or name] = cells.map(replacements | exact_replacements).astype("string")
    return replace(table, frame=table.frame.assign(**columns))


def match_rows(table: Table, where: RowFilters, issues: list[ValidationIssue]) -> np.ndarray:
    """Return the mask [rows] of the rows that satisfy every condition of ``data.where``.

    Missing columns and non-numeric cells under a bound are appended to ``issues``.
    """
    mask = np.ones(len(table.frame), bool)
    for name, condition in where.items():
        if not table.require_columns([name], issues):
            continue
        for operator, operand in _get_predicates(condition).items():
            if operator in BOUND_OPERATORS:
                mask &= BOUND_OPERATORS[operator](unwrap_column(table, name).get_numbers(name, issues), operand)
            else:
                cells = table.get_strings(name)
                matching_cells = set().union(*_find_matching_cells(cells, _to_value_list(operand)).values())
                is_match = cells.isin(matching_cells).to_numpy(bool)
                mask &= is_match if operator == "is" else ~is_match
    return mask


def has_filter_value(table: Table, where: RowFilters, column: str) -> bool:
    """Return whether ``column`` of ``table`` contains any value that ``where`` lists for it."""
    if not table.has_column(column):
        return False
    conditions = [condition for name, condition in where.items() if name.casefold() == column]
    values = [value for condition in conditions for value in _get_listed_values(condition)]
    return any(_find_matching_cells(table.get_strings(column), values).values())


def find_unmatched_filter_values(table: Table, where: RowFilters) -> dict[tuple[str, str], str]:
    """Return a spelling suggestion for each (column, value) that ``where`` lists and no row contains."""
    suggestions = {}
    for name in filter(table.has_column, where):
        cells = table.get_strings(name)
        for value, matching_cells in _find_matching_cells(cells, _get_listed_values(where[name])).items():
            if value != "" and not matching_cells:
                suggestions[name, str(value)] = suggest_choice(str(value), cells.unique())
    return suggestions


def _get_predicates(condition: Any) -> Mapping[str, Any]:
    """Return the operand of each operator in ``condition``. A bare value or list has the operator "is"."""
    return condition if isinstance(condition, Mapping) else {"is": condition}


def _get_listed_values(condition: Any) -> list[Any]:
    """Return the values that ``condition`` includes or excludes, without its numeric bounds."""
    operands = [operand for operator, operand in _get_predicates(condition).items() if operator not in BOUND_OPERATORS]
    return [value for operand in operands for value in _to_value_list(operand)]


def _to_value_list(operand: Any) -> list[Any]:
    values = operand if isinstance(operand, list | tuple | set) else [operand]
    return ["" if value is None else value for value in values]


def _find_matching_cells(cells: pd.Series, values: Iterable[Any]) -> dict[Any, list[str]]:
    """Return the distinct cells that match each config value.

    YAML parses 03 as a number, so a number matches regardless of leading zeros, and only a string distinguishes them.
    """
    distinct_cells = cells.unique()
    cells_by_string, cells_by_number = defaultdict(list), defaultdict(list)
    for cell, content in [*((cell, cell) for cell in distinct_cells), *unwrap_single_values(distinct_cells).items()]:
        cells_by_string[normalize_group(content)].append(cell)
        cells_by_number[normalize_label(content)].append(cell)

    def match_value(value: Any) -> list[str]:
        if isinstance(value, str):
            return cells_by_string[normalize_group(value)]
        return cells_by_number[normalize_label(str(value))]

    return {value: match_value(value) for value in values}


def parse_template_columns(template: str | None) -> list[str]:
    """Return the column names in a ``data.audio_path`` template.

    >>> parse_template_columns("{session}/wav/{audio}.wav")
    ['session', 'audio']
    """
    return _TEMPLATE_FIELD.findall(template or "")


def format_audio_paths(table: Table, template: str, issues: list[ValidationIssue]) -> pd.Series:
    """Fill in the ``data.audio_path`` template for each row. The path is "" if a referenced cell is empty."""
    paths = pd.Series("", table.frame.index, "string")
    if not table.require_columns(parse_template_columns(template), issues):
        return paths
    # The parts alternate between literal text and column names.
    for index, part in enumerate(_TEMPLATE_FIELD.split(template)):
        paths += table.get_strings(part).replace("", pd.NA) if index % 2 else part
    return paths.fillna("")


def extract_speakers(table: Table, pattern: str) -> list[str]:
    """Return each row's speaker according to ``data.speaker_pattern``, or "" if the pattern does not match.

    The pattern is searched in the file name of ``audio``, or of ``id`` if there is no such column. A pattern with a
    slash is searched in the whole path. The speaker is the last matched group, or the whole match.
    """
    speakers = []
    for cell in _get_recording_names(table):
        path = cell.replace("\\", "/")
        match = re.search(pattern, path if "/" in pattern else path.rpartition("/")[2])
        speakers.append((match[match.lastindex or 0] or "") if match else "")
    return speakers


def check_extracted_speakers(table: Table) -> Iterator[ValidationIssue]:
    """Yield an issue for the first row to which ``extract_speakers`` assigned no speaker."""
    names = _get_recording_names(table)[table.get_strings("speaker") == ""]
    if not names.empty:
        message = f"data.speaker_pattern matches no speaker in {names.iloc[0]!r} (affected rows: {len(names)})"
        yield ValidationIssue(table.path, int(names.index[0]), message, "change the pattern, or exclude these rows.")


def _get_recording_names(table: Table) -> pd.Series:
    return table.get_strings("audio" if table.has_column("audio") else "id")
