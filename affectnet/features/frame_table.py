"""Precomputed frame-level features, such as facial action units."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, override

import numpy as np
import pandas as pd

from affectnet.errors import DataError, InputError, ValidationIssue, format_list, raise_for_issues
from affectnet.features.base import Lookup
from affectnet.features.feature_table import get_id_columns, match_ids, report_missing_ids
from affectnet.io.audio.segment_columns import read_times
from affectnet.io.config.arguments import coerce_arguments
from affectnet.io.files import resolve_paths
from affectnet.io.manifest import CORPUS, DIALOGUE, STANDARD_COLUMNS, TURN, Manifest
from affectnet.io.tables.cells import is_missing
from affectnet.io.tables.frame_files import AUTO_TIME_COLUMN, FRAME_COLUMN, TIME_COLUMNS, FrameFile, FrameReader

MEAN_SUFFIX, SD_SUFFIX = "_mean", "_sd"
# A longer median step between frames indicates times in milliseconds.
MAX_FRAME_STEP_SECONDS = 5


class FrameSequences(NamedTuple):
    """The frames of each row, as float32 arrays [frames, columns] with NaN for missing values."""

    columns: list[str]
    sequences: Sequence[np.ndarray]

    def pool(self) -> pd.DataFrame:
        """Return each row's mean and population SD of each column, over the frames that have a value."""
        pooled = np.empty((len(self.sequences), len(self.columns), 2))
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Without values, the result is NaN.
            for row, frames in enumerate(self.sequences):
                pooled[row, :, 0] = np.nanmean(frames, axis=0, dtype=np.float64)
                pooled[row, :, 1] = np.nanstd(frames, axis=0, dtype=np.float64)
        names = [name + suffix for name in self.columns for suffix in (MEAN_SUFFIX, SD_SUFFIX)]
        return pd.DataFrame(pooled.reshape(len(pooled), len(names)), columns=names)

    def reorder_columns(self, columns: list[str]) -> list[np.ndarray]:
        """Return the sequences with ``columns``, which must be a permutation of theirs unless they are empty."""
        if not any(map(len, self.sequences)):
            return [np.empty((0, len(columns)), np.float32)] * len(self.sequences)
        if columns == self.columns:
            return list(self.sequences)
        indices = pd.Index(self.columns).str.casefold().get_indexer(pd.Index(columns).str.casefold())
        return [frames[:, indices] for frames in self.sequences]


class FrameTable(Lookup, stored_name="FrameTable"):
    """Frame-level features, such as the output of OpenFace or py-feat. Set either input or path.

    EndToEndModel reads the frames. Other models read each column's mean and standard deviation.

    Args:
        input: The manifest column with each row's file: a table, or a .npy array [frames, columns].
        path: One table with the frames of all rows, joined to the manifest on the column id.
        columns: The feature columns, in which * is a wildcard, as in AU*_r. Defaults to all except the targets and
            metadata such as frame, timestamp, face_id and confidence. For an array, the names of all its columns.
        time_column: The column of times in seconds, by which start and end select a row's frames. auto is timestamp,
            time, frameTime or approx_time. Set it to null if the frames are already cut to the rows.
        missing_rows: For rows without frames, error to stop, or fill to treat the feature as missing.
    """

    @coerce_arguments
    def __init__(
        self,
        input: str | None = None,
        path: Path | None = None,
        columns: list[str] | None = None,
        time_column: str | None = AUTO_TIME_COLUMN,
        missing_rows: Literal["error", "fill"] = "error",
    ) -> None:
        if (input is None) == (path is None):
            raise InputError(
                "FrameTable needs exactly one of input, a manifest column with each row's file, and path, a table of "
                f"all rows' frames. Got input={input!r} and path={path and str(path)!r}."
            )
        self.input = input
        self.path = path
        self.columns = columns
        self.time_column = time_column
        self.missing_rows = missing_rows

    @override
    def read_values(self, manifest: Manifest, issues: list[ValidationIssue]) -> pd.DataFrame:
        return self.read_frames(manifest, issues).pool()

    def read_frames(self, manifest: Manifest, issues: list[ValidationIssue]) -> FrameSequences:
        """Return the frames of each row of ``manifest``, in time order. Append bad files and cells to ``issues``."""
        mapping = manifest.options.column_mapping
        time_columns = [self.time_column] if self.time_column and self.time_column != AUTO_TIME_COLUMN else []
        # The manifest's required columns include the targets and the raters.
        reserved = [*STANDARD_COLUMNS, CORPUS, DIALOGUE, TURN, *manifest.required_columns, *mapping, *mapping.values()]
        key_columns = [*time_columns, *(get_id_columns(manifest, self.path) if self.path else [])]
        reader = FrameReader(
            self.columns, set(map(str.casefold, reserved + key_columns)), key_columns, manifest.options
        )
        intervals = np.column_stack(read_times(manifest, issues))
        if self.path:
            groups = list(self._read_long_table(self.path, reader, manifest, intervals, issues))
        else:
            groups = list(self._read_row_files(str(self.input), reader, manifest, intervals, issues))
        columns = list({name.casefold(): name for name in self.columns or []}.values())
        if not columns or any("*" in name for name in columns):
            columns = _select_common_columns([group.frames for group in groups])
        return _merge_groups(groups, columns, manifest, issues)

    def _read_row_files(
        self, column: str, reader: FrameReader, manifest: Manifest, intervals: np.ndarray, issues: list[ValidationIssue]
    ) -> Iterator["_FrameGroup"]:
        """Read each distinct file once. An error in a file is a skippable issue of each row that names it."""
        if not manifest.require_columns([column], issues):
            return
        cells = manifest.get_strings(column)
        rows_by_path = defaultdict(list)
        paths = resolve_paths(manifest.audio_root, cells)
        for row, (path, is_empty) in enumerate(zip(paths, is_missing(cells), strict=True)):
            if is_empty:
                issues += self._report_empty_row(manifest, row, f"its {column} is empty", "enter its file's path.")
            else:
                rows_by_path[path].append(row)
        for path, rows in rows_by_path.items():
            try:
                file_issues: list[ValidationIssue] = []
                file = reader.parse_frames(*reader.read_table(path), file_issues)
                times = self._read_frame_times(file, intervals[rows], file_issues)
                raise_for_issues(file_issues)
                if times is None and self.time_column and len(np.unique(np.nan_to_num(intervals[rows]), axis=0)) > 1:
                    raise InputError(
                        f"{path} serves rows with different start and end, but has no time column. Set the "
                        "FrameTable's time_column, or give each row its own file."
                    )
            except InputError as error:
                message, hint = _split_error(error)
                issues += [manifest.create_issue(row, message, hint, skippable=True) for row in rows]
                continue
            all_frames = np.arange(len(file.values))
            yield self._select_frames(file, times, dict.fromkeys(rows, all_frames), manifest, intervals, issues)

    def _read_long_table(
        self, path: Path, reader: FrameReader, manifest: Manifest, intervals: np.ndarray, issues: list[ValidationIssue]
    ) -> Iterator["_FrameGroup"]:
        table, columns = reader.read_table(path)
        id_column = next(filter(table.has_column, get_id_columns(manifest, path)), "id")
        if not table.require_columns([id_column], issues):
            return
        ids = match_ids(manifest, table.get_strings(id_column))
        issues += report_missing_ids(self, path, manifest, set(ids))
        is_used = ids.isin(set(manifest.ids))
        file = reader.parse_frames(table.select_rows(is_used), columns, issues)
        indices_by_id = pd.Series(0, ids[is_used]).groupby(level=0).indices
        indices = {row: indices_by_id[row_id] for row, row_id in enumerate(manifest.ids) if row_id in indices_by_id}
        times = self._read_frame_times(file, intervals, issues)
        yield self._select_frames(file, times, indices, manifest, intervals, issues)

    def _read_frame_times(
        self, file: FrameFile, intervals: np.ndarray, issues: list[ValidationIssue]
    ) -> np.ndarray | None:
        """Return the time of each frame in seconds, or None if it is unknown or no row has an interval."""
        table = file.table
        if not self.time_column or np.isnan(intervals).all():
            return None
        if not len(file.values):
            return np.empty(0)
        is_auto = self.time_column == AUTO_TIME_COLUMN
        column = next(filter(table.has_column, TIME_COLUMNS), None) if is_auto else self.time_column
        if column is None or not table.require_columns([column], issues):
            return None
        times = table.get_seconds(column, issues)
        for row_number in table.frame.index[is_missing(table.get_strings(column))]:
            issues.append(ValidationIssue(table.path, row_number, f"its {column} is empty", "give each frame a time."))
        steps = np.diff(np.unique(times[~np.isnan(times)]))
        if is_auto and steps.size and np.median(steps) > MAX_FRAME_STEP_SECONDS:
            message = f"its {column} advances by {np.median(steps):g} for each frame, so it may not be in seconds"
            hint = f"convert it to seconds. If it is in seconds, set the FrameTable's time_column to {column}."
            issues.append(ValidationIssue(table.path, None, message, hint))
        return times

    def _select_frames(
        self,
        file: FrameFile,
        times: np.ndarray | None,
        indices_by_row: Mapping[int, np.ndarray],
        manifest: Manifest,
        intervals: np.ndarray,
        issues: list[ValidationIssue],
    ) -> "_FrameGroup":
        """Take each row's frames from its indices into ``file``, from its start up to but excluding its end."""
        path, table = file.table.path, file.table
        numbers = table.get_numbers(FRAME_COLUMN, []) if table.has_column(FRAME_COLUMN) else None
        sort_keys = times if numbers is None else numbers
        sequences = {}
        for row, candidates in indices_by_row.items():
            start, end = np.where(np.isnan(intervals[row]), [-np.inf, np.inf], intervals[row])
            indices = candidates
            if times is not None:
                indices = candidates[(start <= times[candidates]) & (times[candidates] < end)]
            if sort_keys is not None:
                indices = indices[np.argsort(sort_keys[indices], kind="stable")]
            sequences[row] = file.values[indices]
            if numbers is not None and (repeats := indices[1:][np.diff(numbers[indices]) == 0]).size:
                message = f"{path}, row {table.frame.index[repeats[0]]} repeats frame {numbers[repeats[0]]:g}"
                hint = "keep one row for each frame. If several faces were detected, keep the speaker's."
                issues.append(manifest.create_issue(row, message, hint, skippable=True))
            elif len(candidates) and not len(indices):
                message = f"{path} has no frame from {max(start, 0):g} to {end:g} s"
                hint = "correct start and end, or set the FrameTable's time_column to null if the frames are cut."
                issues += self._report_empty_row(manifest, row, message, hint)
            elif np.isnan(sequences[row]).all():
                issues += self._report_empty_row(manifest, row, f"{path} has no frame with a value", "add the frames.")
        return _FrameGroup(path, list(sequences), FrameSequences(file.columns, list(sequences.values())))

    def _report_empty_row(self, manifest: Manifest, row: int, message: str, hint: str) -> Iterator[ValidationIssue]:
        if self.missing_rows == "error":
            hint += " Or set the FrameTable's missing_rows to fill."
            yield manifest.create_issue(row, message, hint, skippable=True)


class _FrameGroup(NamedTuple):
    """The frames that the file at ``path`` has for the manifest's ``rows``."""

    path: Path
    rows: list[int]
    frames: FrameSequences


def get_frame_columns(pooled_columns: Sequence[str]) -> list[str]:
    """Return the names of a FrameTable's frame columns, given those of its pooled columns.

    >>> get_frame_columns(["AU01_mean", "AU01_sd", "gaze_mean", "gaze_sd"])
    ['AU01', 'gaze']
    """
    return [name.removesuffix(MEAN_SUFFIX) for name in pooled_columns[::2]]


def concatenate_frames(name: str, frames_by_corpus: Mapping[str, FrameSequences]) -> FrameSequences:
    """Concatenate the rows that several corpora have for the feature ``name``. Their columns must be the same."""
    columns = _select_common_columns(list(frames_by_corpus.values()))
    sequences = []
    for corpus, frames in frames_by_corpus.items():
        if difference := _format_column_difference(frames, columns):
            raise InputError(
                f"In corpus {corpus!r}, feature {name!r} {difference}, unlike in another corpus. List the common "
                "columns under the FrameTable's 'columns'."
            )
        sequences += frames.reorder_columns(columns)
    return FrameSequences(columns, sequences)


def _merge_groups(
    groups: list[_FrameGroup], columns: list[str], manifest: Manifest, issues: list[ValidationIssue]
) -> FrameSequences:
    """Arrange the frames by manifest row, and report the files that do not have exactly ``columns``."""
    sequences = [np.empty((0, len(columns)), np.float32)] * len(manifest.frame)
    for path, rows, frames in groups:
        if difference := _format_column_difference(frames, columns):
            message = f"{path} {difference}, unlike the other files"
            hint = "write the same columns to all files, or list the common ones under the FrameTable's 'columns'."
            issues += [manifest.create_issue(row, message, hint, skippable=True) for row in rows]
            continue
        for row, sequence in zip(rows, frames.reorder_columns(columns), strict=True):
            sequences[row] = sequence
    return FrameSequences(columns, sequences)


def _select_common_columns(parts: Sequence[FrameSequences]) -> list[str]:
    """Return the most frequent list of columns among ``parts``."""
    counts = Counter(tuple(part.columns) for part in parts if part.columns)
    return list(counts.most_common(1)[0][0]) if counts else []


def _format_column_difference(frames: FrameSequences, expected_columns: list[str]) -> str:
    """Describe how the columns of ``frames`` differ from ``expected_columns``, ignoring order and case."""
    if frames.columns == expected_columns or not any(map(len, frames.sequences)):
        return ""
    comparisons = (("lacks", expected_columns, frames.columns), ("has", frames.columns, expected_columns))
    for verb, names, other_names in comparisons:
        other_keys = set(map(str.casefold, other_names))
        if unmatched := [repr(name) for name in names if name.casefold() not in other_keys]:
            return f"{verb} the columns {format_list(unmatched)}"
    return ""


def _split_error(error: InputError) -> tuple[str, str]:
    """Return the message and the hint of a file's first error."""
    if isinstance(error, DataError) and error.problems:
        return str(error.problems[0]), error.problems[0].hint
    return str(error).removesuffix("."), "correct the file, or its path, which is resolved like an audio path."
