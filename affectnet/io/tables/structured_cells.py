"""Decoding of cells that hold a serialized list or mapping, as Label Studio's CSV export and pandas write them."""

import ast
import json
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from affectnet.io.tables.table import Table

NUMERIC_KEYS = ("rating", "number")
LABEL_KEYS = ("choices", "labels")
# A bracketed word such as [laughter] is an ordinary label.
_STRUCTURE_START = re.compile(r"""[\[{]\s*(?:["'\[\]{}]|[-+]?\.?\d|(?:null|None|nan)\b)""")
_NUMERIC_KEY = re.compile(rf"""["']({"|".join(NUMERIC_KEYS)})["']\s*:""")

# The labels from the root of a taxonomy to the selected node. Any other value is a path of length 1.
LabelPath = tuple[str, ...]


@dataclass(frozen=True)
class StructuredCell:
    """The content of a structured cell.

    Attributes:
        values: The labels or ratings, or None if the structure is unsupported.
        is_rating: Whether one of ``NUMERIC_KEYS`` declares the values as numbers.
    """

    values: tuple[str, ...] | None
    is_rating: bool = False


def decode_cells(cells: Iterable[str]) -> dict[str, StructuredCell]:
    """Decode the structured cells among the distinct ``cells`` of a column.

    A taxonomy path becomes its leaf label, unless several paths share that leaf.

    >>> decoded = decode_cells(['[{"rating": 3}]', "['joy']", '[{"taxonomy": [["bad", "fear"]]}]', "[noise]", "{1: 2}"])
    >>> [cell.values for cell in decoded.values()]
    [('3',), ('joy',), ('fear',), None]
    """
    paths_by_cell: dict[str, list[LabelPath]] = {}
    unsupported = {}
    for cell in filter(_STRUCTURE_START.match, cells):
        try:
            paths_by_cell[cell] = _extract_paths(_parse_literal(cell))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            unsupported[cell] = StructuredCell(None)
    distinct_paths = {path for paths in paths_by_cell.values() for path in paths}
    leaf_counts = Counter(path[-1] for path in distinct_paths)
    decoded = {}
    for cell, paths in paths_by_cell.items():
        values = tuple(path[-1] if leaf_counts[path[-1]] == 1 else "/".join(path) for path in paths)
        decoded[cell] = StructuredCell(values, is_rating=bool(_NUMERIC_KEY.search(cell)))
    return decoded | unsupported


def unwrap_single_values(cells: Iterable[str]) -> dict[str, str]:
    """Map each structured cell that has at most one value to that value, or to "" if it has none."""
    return {
        cell: "".join(content.values)
        for cell, content in decode_cells(cells).items()
        if content.values is not None and len(content.values) < 2
    }


def unwrap_column[TableType: Table](table: TableType, name: str) -> TableType:
    """Return ``table`` with each structured cell of the column ``name`` replaced by its single value."""
    cells = table.get_strings(name)
    unwrapped = unwrap_single_values(cells.unique())
    return table.with_column(name, cells.map(unwrapped).astype("string").fillna(cells)) if unwrapped else table


def _parse_literal(cell: str) -> Any:
    try:
        return json.loads(cell)
    except json.JSONDecodeError:
        # NumPy separates the strings of an array by spaces, which Python would parse as one concatenated string.
        return ast.literal_eval(re.sub(r"""(['"])\s+(?=['"])""", r"\1, ", cell))


def _extract_paths(data: Any) -> list[LabelPath]:
    """Return the values in parsed ``data``. Raise ValueError or TypeError for an unsupported structure."""
    if isinstance(data, list):
        return [path for item in data for path in _extract_paths(item)]
    if not isinstance(data, dict):
        return [] if data is None else [(_format_scalar(data),)]
    if not data:
        return []
    ((key, value),) = data.items()  # Further keys, such as a region's start and end, raise ValueError.
    if key == "taxonomy":
        return [tuple(map(_format_scalar, path if isinstance(path, list) else [path])) for path in value if path]
    if key not in (*NUMERIC_KEYS, *LABEL_KEYS):
        raise ValueError(f"Unsupported key {key!r}.")
    return _extract_paths(value)


def _format_scalar(value: Any) -> str:
    if not isinstance(value, str | int | float):
        raise TypeError(f"Expected a string or a number, got {type(value).__name__}.")
    return str(value).strip()
