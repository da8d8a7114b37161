"""The time and channel columns of a manifest, and detection of such columns under nonstandard names."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations

import numpy as np
import pandas as pd

from affectnet.errors import ValidationIssue, suggest_choice
from affectnet.io.manifest import STANDARD_COLUMNS, Manifest
from affectnet.io.normalization import normalize_text
from affectnet.io.tables.cells import is_missing

# Annotation tools round times, and codecs add or trim a few frames.
END_TOLERANCE_SECONDS = 0.1
MIX_CHANNEL = "mix"
CHANNEL_NAMES = {"left": 1, "l": 1, "a": 1, "right": 2, "r": 2, "b": 2}
CHANNEL_HINT = "specify the channel as a number from 1, as left or right, as A or B, or as mix for all channels."
CHANNEL_COLUMN_NAMES = ("channel", "channel_id", "chan", "ch", "side", "track")
MAX_TIME_COLUMN_CANDIDATES = 50

_TIME_NAME_PATTERNS = {
    "start": r"start|begin|beginning|beg|onset|from|[tx]_?min|t_?0|t_?start|t_?beg",
    "end": r"end|stop|finish|offset|to|until|[tx]_?max|t_?1|t_?end|t_?stop",
}
_DURATION_NAME_PATTERN = r"(duration|dur|length)"
_NAME_PREFIX_PATTERN = r"((time|seg|segment|utt|utterance|clip|turn|audio|speech|sample|frame)_?)?"
_NAME_SUFFIX_PATTERN = (
    r"(_?(time|timestamp|ts|t|at|s|sec|secs|seconds|ms|msec|milliseconds|sample|samples|frame|ss_msec))*"
)
# Seconds, milliseconds, and samples at the most common rates.
_COMMON_UNITS_PER_SECOND = (1, 1000, 16_000, 48_000)
# Also video and feature frames, and samples at other rates.
_ALL_UNITS_PER_SECOND = (*_COMMON_UNITS_PER_SECOND, 24, 25, 30, 50, 100, 8000, 22_050, 24_000, 44_100)


def read_times(manifest: Manifest, issues: list[ValidationIssue]) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and end of each row in seconds, where NaN denotes the bound of the recording."""
    all_missing = np.full(len(manifest.frame), np.nan)
    starts = manifest.get_seconds("start", issues) if manifest.has_column("start") else all_missing
    ends = manifest.get_seconds("end", issues) if manifest.has_column("end") else all_missing
    end_column = manifest.options.column_mapping.get("end", "")
    if _matches_name(end_column, _DURATION_NAME_PATTERN) and (starts > 0).any():
        message = f"data.columns maps end to {end_column!r}, but a duration is relative to the start"
        issues.append(ValidationIssue(manifest.path, None, message, "add a column end with start plus duration."))
    return starts, ends


def read_channels(manifest: Manifest, issues: list[ValidationIssue]) -> list[int | None]:
    """Return the 1-based channel of each row, or None for the mix of all channels."""
    column = get_channel_column(manifest)
    if column is None:
        return [parse_channel(str(manifest.options.channel or MIX_CHANNEL))] * len(manifest.frame)
    if not manifest.has_column(column):  # check_ignored_channel_columns reports this, unless all recordings are mono.
        return [None] * len(manifest.frame)
    strings = manifest.get_strings(column)
    cells = strings.mask(is_missing(strings), MIX_CHANNEL).tolist()
    for index, cell in enumerate(cells):
        if not _is_channel(cell):
            issues.append(manifest.create_issue(index, f"unknown channel {cell!r}", CHANNEL_HINT))
    return list(map(parse_channel, cells))


def get_channel_column(manifest: Manifest) -> str | None:
    """Return the column that ``data.channel`` names, or None if it is unset or selects one channel for all rows."""
    value = manifest.options.channel
    return value if isinstance(value, str) and (manifest.has_column(value) or not _is_channel(value)) else None


def check_ignored_channel_columns(manifest: Manifest) -> Iterator[ValidationIssue]:
    """Yield an issue if the channel column of multichannel recordings is missing, or exists but is not configured."""
    column = get_channel_column(manifest)
    if column and not manifest.has_column(column):
        message = f"no column {column!r} with each row's channel ({suggest_choice(column, manifest.frame.columns)})"
        hint = f"add the column, or use data.channel or predict's --channel to {CHANNEL_HINT}"
        yield ValidationIssue(manifest.path, None, message, hint)
    if manifest.options.channel is not None:
        return
    for name in filter(manifest.has_column, CHANNEL_COLUMN_NAMES):
        cells = manifest.get_strings(name)
        values = set(cells[~is_missing(cells)])
        if values and all(_is_channel(value) or value == "0" for value in values):
            message = f"column {name!r} appears to specify each row's channel, but the channels would be mixed"
            hint = f"set data.channel or predict's --channel to {name}, or to {MIX_CHANNEL}."
            yield ValidationIssue(manifest.path, None, message, hint)


def check_ignored_time_columns(
    manifest: Manifest, audio_cells: Sequence[str], durations: np.ndarray
) -> Iterator[ValidationIssue]:
    """Yield an issue for columns that appear to hold segment times but are not read as ``start`` and ``end``.

    Times that locate a pre-cut clip in its original recording are not reported.

    Args:
        manifest: The rows.
        audio_cells: The audio path of each row.
        durations: The duration in seconds of each row's recording, or NaN if it is unknown.
    """
    missing_roles = [
        role for role in _TIME_NAME_PATTERNS if not manifest.has_column(role) and role not in manifest.options.columns
    ]
    used_names = (*STANDARD_COLUMNS, *manifest.required_columns, *manifest.options.column_mapping.values())
    used_columns = set(map(manifest.find_column, used_names))
    unused_columns = [name for name in manifest.frame if name not in used_columns]
    recording_ids = pd.factorize(np.array(audio_cells, object))[0]
    roles = _find_time_columns(manifest, unused_columns, missing_roles, recording_ids, durations)
    if roles:
        yield _create_time_columns_issue(manifest, roles, missing_roles)
    elif missing_roles == ["end"]:
        yield from _check_ignored_duration_columns(manifest, unused_columns, durations)


def parse_channel(cell: str) -> int | None:
    """Return the 1-based channel that ``cell`` names, or None if it names no single channel."""
    name = normalize_text(cell).lower()
    return (int(name) or None) if name.isdecimal() else CHANNEL_NAMES.get(name)


def _is_channel(cell: str) -> bool:
    return cell.lower() == MIX_CHANNEL or parse_channel(cell) is not None


def _matches_name(column: str, pattern: str) -> bool:
    snake_case_name = re.sub(r"[\W_]+", "_", column.lower()).strip("_")
    return bool(re.fullmatch(f"{_NAME_PREFIX_PATTERN}({pattern}){_NAME_SUFFIX_PATTERN}", snake_case_name))


def _find_time_columns(
    manifest: Manifest, columns: list[str], missing_roles: list[str], recording_ids: np.ndarray, durations: np.ndarray
) -> dict[str, str]:
    """Return the role, "start" or "end", of each of ``columns`` that would segment the recordings."""
    roles = {name: role for name in columns for role in missing_roles if _matches_name(name, _TIME_NAME_PATTERNS[role])}
    times = {name: manifest.get_seconds(name, []) for name in roles}
    has_shared_recordings = len(set(recording_ids)) < len(recording_ids)
    if not has_shared_recordings and _spans_whole_clips({roles[name]: times[name] for name in roles}, durations):
        return {}
    roles = {name: role for name, role in roles.items() if _segments_recordings(times[name], recording_ids, durations)}
    if not roles and len(missing_roles) == 2 and has_shared_recordings:
        return _infer_time_columns(manifest, columns, recording_ids, durations)
    return roles


def _create_time_columns_issue(manifest: Manifest, roles: dict[str, str], missing_roles: list[str]) -> ValidationIssue:
    columns_by_role = {role: name for name, role in roles.items()}
    # Without a start column, "offset" is the start, as in manifests with an offset and a duration.
    if len(missing_roles) == 2 and [name.lower() for name in roles] == ["offset"]:
        columns_by_role = {"start": next(iter(roles))}
    names = " and ".join(map(repr, roles))
    message = f"the times in {names} are not read, so rows would include audio outside their segments"
    hint = (
        "rename them to start and end, in seconds, or map them with data.columns: "
        f"{_format_mapping(columns_by_role)}. If they do not segment the recordings, delete them or set data.columns: "
        f"{_format_mapping(dict.fromkeys(missing_roles, 'null'))}."
    )
    return ValidationIssue(manifest.path, None, message, hint)


def _check_ignored_duration_columns(
    manifest: Manifest, columns: list[str], durations: np.ndarray
) -> Iterator[ValidationIssue]:
    """Yield an issue for each duration column that implies an end before or after the end of a recording."""
    starts = np.nan_to_num(manifest.get_seconds("start", [])) if manifest.has_column("start") else 0
    for name in columns:
        if not _matches_name(name, _DURATION_NAME_PATTERN):
            continue
        if (np.abs(starts + manifest.get_seconds(name, []) - durations) > END_TOLERANCE_SECONDS).any():
            message = f"column {name!r} is not read, so every row would extend to the end of its recording"
            hint = "add a column end, in seconds. If the rows do extend that far, set data.columns: {end: null}."
            yield ValidationIssue(manifest.path, None, message, hint)


def _format_mapping(mapping: Mapping[str, str]) -> str:
    """Format ``mapping`` in YAML flow style."""
    return "{" + ", ".join(f"{key}: {value}" for key, value in mapping.items()) + "}"


def _segments_recordings(times: np.ndarray, recording_ids: np.ndarray, durations: np.ndarray) -> bool:
    """Return whether ``times`` vary within a recording, or lie in the interior of the recordings in a common unit."""
    is_valid = ~np.isnan(times) & ~np.isnan(durations)
    if not is_valid.any():
        return False
    times, durations = times[is_valid], durations[is_valid]
    if pd.Series(times).groupby(recording_ids[is_valid]).nunique().max() > 1:
        return True
    for units_per_second in _COMMON_UNITS_PER_SECOND if (times % 1 == 0).all() else [1]:
        seconds = times / units_per_second
        if (seconds <= durations + END_TOLERANCE_SECONDS).mean() >= 0.9:
            return bool((np.minimum(seconds, durations - seconds) > END_TOLERANCE_SECONDS).any())
    return False


def _spans_whole_clips(times_by_role: dict[str, np.ndarray], durations: np.ndarray) -> bool:
    """Return whether end minus start equals the duration of the recording, in some unit, for 90% of the rows."""
    if "end" not in times_by_role:
        return False
    spans = times_by_role["end"] - times_by_role.get("start", 0)
    is_integral = (spans % 1 == 0).all()
    for units_per_second in _ALL_UNITS_PER_SECOND:
        tolerance = max(END_TOLERANCE_SECONDS, 1 / units_per_second if is_integral else 0)
        if (np.abs(spans / units_per_second - durations) < tolerance).mean() >= 0.9:
            return True
    return False


def _infer_time_columns(
    manifest: Manifest, columns: list[str], recording_ids: np.ndarray, durations: np.ndarray
) -> dict[str, str]:
    """Return the roles of two columns, of any name, that split each recording into consecutive segments."""
    candidates = {}
    for name in columns[:MAX_TIME_COLUMN_CANDIDATES]:
        times = manifest.get_seconds(name, [])
        if ((times >= 0) & (times <= durations + END_TOLERANCE_SECONDS)).all():
            candidates[name] = times
    for (start_column, starts), (end_column, ends) in permutations(candidates.items(), 2):
        if (starts < ends).all():
            order = np.lexsort((starts, recording_ids))
            is_same_recording = np.diff(recording_ids[order]) == 0
            is_disjoint = (starts[order][1:] >= ends[order][:-1]) & (np.diff(ends[order]) > 0)
            if is_same_recording.sum() >= 5 and is_disjoint[is_same_recording].mean() >= 0.8:
                return {start_column: "start", end_column: "end"}
    return {}
