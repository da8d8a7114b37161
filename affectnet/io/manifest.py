"""The manifest: a table with one row per utterance."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from affectnet.errors import InputError, ValidationIssue
from affectnet.io.manifest_options import (
    ManifestOptions,
    apply_column_mapping,
    check_extracted_speakers,
    extract_speakers,
    find_unmatched_filter_values,
    format_audio_paths,
    has_filter_value,
    match_rows,
    parse_template_columns,
    relabel_table,
)
from affectnet.io.normalization import is_unknown_speaker, normalize_speaker, normalize_text
from affectnet.io.tables.cells import is_missing
from affectnet.io.tables.table import Table, TableSource, read_table

STANDARD_COLUMNS = ("id", "audio", "start", "end", "text", "speaker", "split", "fold")
# Not in STANDARD_COLUMNS, because a feature table may have measurements with these names.
DIALOGUE, TURN = "dialogue", "turn"
# Generated columns: the name of each row's manifest, and of its test set if there are several.
CORPUS, TEST_SET = "corpus", "test_set"
# The columns that a table of predictions copies from its input.
INPUT_COLUMNS = ("audio", "speaker", CORPUS, DIALOGUE, TURN)
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("dev", "val", "valid", "validation", "devel", "development"), "dev"),
    **dict.fromkeys(("test", "testing"), "test"),
    "unused": "unused",
}
DEFAULT_OPTIONS = ManifestOptions()
_NAMED_TEST_SET = re.compile(r"test(\d+|[ _-]\w[\w-]*|[a-d])", re.IGNORECASE)


@dataclass(frozen=True)
class Manifest(Table):
    """The selected rows of a manifest. Each has an ``id``, and a ``split`` that is train, dev, test or "".

    Attributes:
        ids_are_row_numbers: Whether the ids were generated, because neither ``id`` nor ``audio`` identifies the rows.
        options: The options with which the file was read.
        required_columns: The columns that the config refers to by name.
        hidden_columns: The standard columns that the file has and ``data.columns`` sets to null.
        unmatched_filter_values: The result of ``find_unmatched_filter_values``.
        has_named_test_sets: Whether ``split`` names several test sets, which are then in the column ``test_set``.
        corpus_paths: The file of each corpus, if named manifests were joined. Ids and speakers then have the prefix
            ``CORPUS/``.
        has_id_collisions: Whether two corpora share an id.
        placeholder_speakers: The values of ``speaker_labels`` that identify a clip and not a person.
    """

    ids_are_row_numbers: bool = False
    options: ManifestOptions = DEFAULT_OPTIONS
    required_columns: Sequence[str] = ()
    hidden_columns: Sequence[str] = ()
    unmatched_filter_values: Mapping[tuple[str, str], str] = field(default_factory=dict)
    has_named_test_sets: bool = False
    corpus_paths: Mapping[str, Path] = field(default_factory=dict)
    has_id_collisions: bool = False
    placeholder_speakers: frozenset[str] = frozenset()
    missing_column_hint = (
        "add the column, correct its name in the config, or map it in data.columns, as in {audio: file}."
    )

    @property
    def audio_root(self) -> Path:
        """The base directory of relative audio paths."""
        return Path(self.options.audio_root or self.path.parent)

    @cached_property
    def ids(self) -> np.ndarray:
        """The unique id of each row."""
        return self.get_strings("id").to_numpy(object)

    @cached_property
    def local_ids(self) -> np.ndarray:
        """The ids without their corpus prefix."""
        if not self.corpus_paths:
            return self.ids
        return np.array([self.strip_corpus_prefix(row_id) for row_id in self.ids], object)

    @property
    def feature_table_ids(self) -> np.ndarray:
        """The join keys for a feature table, which have the corpus prefix only if two corpora share an id."""
        return self.ids if self.has_id_collisions else self.local_ids

    @cached_property
    def corpora(self) -> np.ndarray:
        """The corpus name of each row, which is "" for an unnamed manifest."""
        return self.get_strings(CORPUS).to_numpy(object) if self.corpus_paths else np.full(len(self.frame), "", object)

    @cached_property
    def splits(self) -> np.ndarray:
        """The standard split name of each row."""
        return self.get_strings("split").to_numpy(object)

    @cached_property
    def breakdown_columns(self) -> dict[str, np.ndarray]:
        """The columns for whose values the metrics are also reported separately."""
        columns = {CORPUS: self.corpora} if self.corpus_paths else {}
        if self.has_named_test_sets:
            columns[TEST_SET] = self.get_strings(TEST_SET).to_numpy(object)
        return columns

    @cached_property
    def speaker_labels(self) -> np.ndarray:
        """The normalized ``speaker`` cells, so that variants such as "Ann" and "ann" cannot leak across splits."""
        if not self.has_column("speaker"):
            return np.full(len(self.frame), "", object)
        names = self.get_strings("speaker")
        # The capitalized forms Na and Nan are personal names, not missing values.
        names = names.mask(is_missing(names) & (names != names.str.capitalize()).to_numpy(bool), "")
        return names.map({name: normalize_speaker(name) for name in names.unique()}).to_numpy(object)

    @cached_property
    def speakers(self) -> np.ndarray | None:
        """The ``speaker_labels`` with "" for unknown and placeholder speakers, or None if no speaker is known."""
        unknown = {label for label in set(self.speaker_labels) if is_unknown_speaker(self.strip_corpus_prefix(label))}
        unknown |= self.placeholder_speakers
        speakers = np.array(["" if label in unknown else label for label in self.speaker_labels], object)
        return speakers if speakers.any() else None

    @property
    def unknown_speaker_mask(self) -> np.ndarray:
        """The mask [rows] of the rows without a known speaker."""
        return np.ones(len(self.frame), bool) if self.speakers is None else self.speakers == ""

    def strip_corpus_prefix(self, name: str) -> str:
        """Return an id or a speaker label without the ``CORPUS/`` prefix of a joined manifest."""
        return name.partition("/")[2] if self.corpus_paths else name

    def get_source_path(self, index: int | np.integer) -> Path:
        """Return the file that contains the row at the positional ``index``."""
        return self.corpus_paths.get(self.corpora[index], self.path)

    def format_row_location(self, index: int) -> str:
        """Format the row number of the positional ``index``, with its file if the manifest is joined."""
        location = f"row {self.frame.index[index]}"
        return f"{location} of {self.get_source_path(index)}" if self.corpus_paths else location

    def create_issue(
        self, index: int | np.integer, message: str, hint: str, skippable: bool = False
    ) -> ValidationIssue:
        """Create an issue with the file, row number and id of the row at the positional ``index``."""
        if skippable:
            hint += " To continue without such rows, set their split to 'unused', or set data.skip_bad_rows to true."
        row_number = int(self.frame.index[index])
        message = f"id {self.local_ids[index]!r}: {message}"
        return ValidationIssue(self.get_source_path(index), row_number, message, hint, skippable)


def read_manifest(
    source: TableSource,
    required_columns: Sequence[str],
    issues: list[ValidationIssue],
    options: ManifestOptions = DEFAULT_OPTIONS,
    corpus: str = "",
    optional_columns: Collection[str] = (),
    is_long_format: bool = False,
) -> Manifest:
    """Read a manifest, apply ``options``, and drop the rows whose split is "unused".

    Args:
        source: The file or in-memory table.
        required_columns: The columns that the config refers to. They identify the header row and the sheet.
        issues: The list to which invalid ids, splits and options are appended.
        options: The column mapping, label mappings, row filters and templates.
        corpus: The name of the manifest, if there are several.
        optional_columns: The columns that ``options`` may refer to although only another table has them.
        is_long_format: Whether the file has one row per rating, so that ids need not be unique.
    """
    mapping = options.column_mapping
    referenced_columns = [*required_columns, *options.where, *parse_template_columns(options.audio_path)]
    source_columns = [mapping.get(name, name) for name in referenced_columns]
    expected_columns = [*STANDARD_COLUMNS, *mapping.values(), *referenced_columns]
    table = read_table(source, expected_columns, sheet=options.sheet, required_columns=source_columns)
    table.require_columns([mapping[name] for name in mapping if name not in optional_columns], issues)

    hidden_columns = [name for name, mapped in options.columns.items() if mapped is None and table.has_column(name)]
    table = apply_column_mapping(table, options).drop_columns(hidden_columns)
    table = relabel_table(table, options.relabel)

    # The manifest's name overwrites the file's corpus column, but a filter on that column's values still applies.
    file_corpora = table.get_strings(CORPUS) if has_filter_value(table, options.where, CORPUS) else None
    ids_are_row_numbers = not _has_row_identifier(table, is_long_format)
    table = _add_generated_columns(table, ids_are_row_numbers, corpus, options, issues)

    filter_table = table if file_corpora is None else table.with_column(CORPUS, file_corpora)
    where = {
        name: condition
        for name, condition in options.where.items()
        if name not in optional_columns or table.has_column(name)
    }
    unmatched_filter_values = find_unmatched_filter_values(filter_table, where)
    table = table.select_rows(match_rows(filter_table, where, issues))
    if not is_long_format:
        table.check_unique("id", issues)

    splits, test_sets = _parse_splits(table, issues) if table.has_column("split") else ("", None)
    if test_sets is not None:
        table = table.with_column(TEST_SET, test_sets)
    table = _drop_unused_rows(table.with_column("split", splits))
    if options.speaker_pattern:
        issues += check_extracted_speakers(table)
    return Manifest(
        table.path,
        table.frame,
        table.separator,
        ids_are_row_numbers=ids_are_row_numbers,
        options=options,
        required_columns=source_columns,
        hidden_columns=hidden_columns,
        unmatched_filter_values=unmatched_filter_values,
        has_named_test_sets=test_sets is not None,
    )


def get_key_column(table: Table) -> str:
    """Return the column that identifies the utterance in a table with one row per rating."""
    if table.has_column("id"):
        return "id"
    if table.has_column("audio") and not table.has_column("start"):
        return "audio"
    raise InputError(f"{table.path} has no column that identifies the utterance of each rating. Add a column 'id'.")


def parse_split_name(name: str) -> str | None:
    """Return the standard name of a split or of a named test set, or None if ``name`` is neither.

    >>> [parse_split_name(name) for name in ("Validation", "Test2", "anger")]
    ['dev', 'test2', None]
    """
    return name.lower() if _NAMED_TEST_SET.fullmatch(name) else SPLIT_NAMES.get(name.lower())


def select_input_columns(manifest: Manifest, output_names: Collection[str]) -> pd.DataFrame:
    """Return the ``id`` and the ``INPUT_COLUMNS`` of ``manifest``, indexed by row number.

    A column is omitted if it is among ``output_names``, the model's targets and steps. Numeric columns keep their
    dtype, so that the predictions can be merged with the input on them.
    """
    reserved_names = {name.casefold() for name in output_names}
    columns = {"id": manifest.get_strings("id").astype(str)}
    for name in INPUT_COLUMNS:
        if manifest.has_column(name) and name not in reserved_names:
            column = manifest.frame[manifest.find_column(name)]
            columns[name] = column if pd.api.types.is_numeric_dtype(column) else manifest.get_strings(name).astype(str)
    return pd.DataFrame(columns)


def _has_row_identifier(table: Table, is_long_format: bool) -> bool:
    """Return whether ``table`` has an ``id`` column, or an ``audio`` column that can serve as one."""
    if table.has_column("audio") and not table.has_column("id"):
        return get_key_column(table) == "audio" if is_long_format else table.get_strings("audio").is_unique
    return table.has_column("id")


def _add_generated_columns(
    table: Table, ids_are_row_numbers: bool, corpus: str, options: ManifestOptions, issues: list[ValidationIssue]
) -> Table:
    """Add the corpus name, the default ids, and the paths and speakers that ``options`` derive."""
    if corpus:
        table = table.with_column(CORPUS, corpus)
    if ids_are_row_numbers:
        table = table.with_column("id", [str(number) for number in range(1, len(table.frame) + 1)])
    elif not table.has_column("id"):
        table = table.with_column("id", table.get_strings("audio"))
    if options.audio_path:
        table = table.with_column("audio", format_audio_paths(table, options.audio_path, issues))
    if options.speaker_pattern:
        table = table.with_column("speaker", extract_speakers(table, options.speaker_pattern))
    return table


def _parse_splits(table: Table, issues: list[ValidationIssue]) -> tuple[list[str], list[str] | None]:
    """Return each row's standard split name, and each row's test set name if there are several test sets."""
    cells = table.get_strings("split")
    cells = cells.mask(is_missing(cells), "")
    names = {cell: normalize_text(cell) for cell in cells.unique()}
    splits = {
        cell: "test" if _NAMED_TEST_SET.fullmatch(name) else SPLIT_NAMES.get(name.lower(), "")
        for cell, name in names.items()
    }
    # A column that only marks unused rows may be empty in the others.
    allows_empty = set(splits.values()) <= {"", "unused"}
    hint = (
        "use train, dev, test, a test set name such as test2, or unused. data.relabel can map other names to these, "
        "and data.columns: {split: null} ignores the column."
    )
    for row_number, cell in cells.items():
        if not splits[cell] and (cell or not allows_empty):
            message = f"unknown split {cell!r}" if cell else "the split is empty"
            issues.append(ValidationIssue(table.path, row_number, message, hint))

    # Each test set takes the spelling of its first row.
    spellings: dict[str | None, str] = {}
    test_sets = {
        cell: spellings.setdefault(parse_split_name(name), name)
        for cell, name in names.items()
        if splits[cell] == "test"
    }
    row_splits = [splits[cell] for cell in cells]
    return row_splits, [test_sets.get(cell, "") for cell in cells] if len(spellings) > 1 else None


def _drop_unused_rows(table: Table) -> Table:
    selected = table.select_rows((table.get_strings("split") != "unused").to_numpy(bool))
    if selected.frame.empty and not table.frame.empty:
        raise InputError(f"Every row of {table.path} has the split 'unused'. Assign some rows to train and test.")
    return selected
