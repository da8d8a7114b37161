"""Timelines of the predictions for each recording, as Praat TextGrids, WebVTT subtitles or plots."""

import html
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from affectnet.data.targets import Target
from affectnet.errors import InputError
from affectnet.features.pipeline.config import PipelineConfig
from affectnet.inference.output_table import OutputRow, get_transcript_columns
from affectnet.inference.segmentation import Speaker
from affectnet.io.audio.decoding import SAMPLE_RATE
from affectnet.io.audio.recordings import Recording
from affectnet.io.manifest import Manifest
from affectnet.runtime.files import atomic_write

log = logging.getLogger(__name__)

NAME_PLACEHOLDER = "{name}"
SUFFIXES = (".png", ".pdf", ".svg", ".textgrid", ".vtt")
# Most file systems allow 255 bytes, and the temporary file has a longer name than its destination.
MAX_FILE_NAME_BYTES = 240

# The start and end in seconds, and the label.
type Interval = tuple[float, float, str]


@dataclass(frozen=True)
class Timeline:
    """The predictions for one recording, in temporal order.

    Attributes:
        name: The name of the recording.
        duration: Its duration in seconds.
        rows: The rows of the output table that have a prediction.
        times: The start and end of each row in seconds [rows, 2].
        targets: The model's targets.
        text_columns: The columns of ``rows`` that hold transcripts.
        speakers: The speaker of each row, if the recording was split at speaker turns.
    """

    name: str
    duration: float
    rows: pd.DataFrame
    times: np.ndarray
    targets: Sequence[Target]
    text_columns: Sequence[str]
    speakers: Sequence[str] = ()

    def split_by_speaker(self) -> dict[str, "Timeline"]:
        """Return the timeline of each speaker, ordered by name. It is empty if the rows have no speakers."""
        indices_by_speaker = defaultdict(list)
        for index, speaker in enumerate(self.speakers):
            indices_by_speaker[speaker].append(index)
        return {
            speaker: replace(self, rows=self.rows.iloc[indices], times=self.times[indices], speakers=())
            for speaker, indices in sorted(indices_by_speaker.items())
        }

    def list_tiers(self) -> list[tuple[str, list[str]]]:
        """Return the name and the label of each row, for each target and then for each transcript."""
        tiers = []
        for target in self.targets:
            values = self.rows[target.name]
            tiers.append((target.name, [str(value) if target.classes else f"{value:.4g}" for value in values]))
        tiers += [(name, [str(text) for text in self.rows[name]]) for name in self.text_columns]
        return tiers


def parse_timeline_patterns(timeline: str | Path | Sequence[str | Path] | None, has_audio: bool) -> list[str]:
    """Validate the ``timeline`` argument of ``predict``, and return its distinct path patterns."""
    paths = [timeline] if isinstance(timeline, str | Path) else timeline or []
    patterns = list(dict.fromkeys(str(Path(path).expanduser()) for path in paths))
    for pattern in patterns:
        if Path(pattern).suffix.lower() not in SUFFIXES:
            raise InputError(f"--timeline must end in .png, .pdf, .svg, .TextGrid or .vtt, got {pattern!r}.")
    if patterns and not has_audio:
        raise InputError(
            "--timeline needs recordings, but this model reads none. Add --transcribe, or omit --timeline."
        )
    return patterns


class TimelineWriter:
    """A writer of timeline files. The constructor validates their paths, so that a conflict is reported early.

    Args:
        patterns: The paths to write for each recording, in which ``{name}`` stands for the recording's name.
        recordings: The recordings, which may repeat.
        overwrite: Allow replacing existing files.
    """

    def __init__(self, patterns: Sequence[str], recordings: Iterable[Recording], overwrite: bool) -> None:
        self._patterns = patterns
        self._names = _assign_names(list(dict.fromkeys(recordings))) if patterns else {}
        for pattern in patterns:
            if NAME_PLACEHOLDER not in pattern and len(self._names) > 1:
                raise InputError(
                    f"--timeline must contain {NAME_PLACEHOLDER} for {len(self._names)} recordings, as in "
                    f"timelines/{NAME_PLACEHOLDER}{Path(pattern).suffix}, got {pattern!r}."
                )
        for name in self._names.values():
            for path in self._list_paths(name):
                _require_writable_path(path, overwrite)

    def write(
        self,
        output_rows: Sequence[OutputRow],
        table: pd.DataFrame,
        manifest: Manifest,
        config: PipelineConfig,
        targets: Sequence[Target],
    ) -> None:
        """Write the files of every recording.

        Args:
            output_rows: The rows of ``table``.
            table: The output table.
            manifest: The input rows, for their texts.
            config: The pipeline of the call.
            targets: The model's targets.
        """
        if not self._patterns:
            return
        input_text_columns = [name for name, kind in config.input_columns.items() if kind == "text"]
        row_numbers = [row.row_number for row in output_rows]
        table = table.assign(
            **{name: manifest.get_strings(name)[row_numbers].to_numpy() for name in input_text_columns}
        )
        text_columns = [*input_text_columns, *get_transcript_columns(config)]

        # The start sample, stop sample and table index of each scored segment.
        spans_by_recording: dict[Recording, list[tuple[int, int, int]]] = defaultdict(list)
        for table_index, row in enumerate(output_rows):
            if row.segment and (clip := row.segment.clip) and not row.error:
                speaker = row.segment.speaker  # A speaker's clip may be one channel of the recording.
                spans_by_recording[(speaker or clip).recording].append((clip.start, clip.stop, table_index))

        for recording, name in self._names.items():
            spans = np.array(sorted(spans_by_recording[recording]), int).reshape(-1, 3)
            table_indices = spans[:, 2]
            rows = [output_rows[index] for index in table_indices]
            times = _trim_windows(spans[:, :2] / SAMPLE_RATE, rows)
            order = times[:, 0].argsort(kind="stable")
            speakers = [segment.speaker.name for index in order if (segment := rows[index].segment) and segment.speaker]
            duration = recording.sample_count / SAMPLE_RATE
            ordered_rows = table.iloc[table_indices[order]]
            timeline = Timeline(name, duration, ordered_rows, times[order], targets, text_columns, speakers)
            for path in self._list_paths(name):
                _save_timeline(timeline, path)
        log.info("Timeline files written: %d.", len(self._names) * len(self._patterns))

    def _list_paths(self, name: str) -> list[Path]:
        return [Path(pattern.replace(NAME_PLACEHOLDER, name)) for pattern in self._patterns]


def _assign_names(recordings: Sequence[Recording]) -> dict[Recording, str]:
    """Name each recording by its path below their common directory.

    The file suffix, the channel and a counter are appended in turn, and only to names that would otherwise collide.
    """
    if not recordings:
        return {}
    paths = [Path(os.path.abspath(recording.path)) for recording in recordings]  # noqa: PTH100 (resolve follows links)
    common_directory = os.path.commonpath([path.parent for path in paths])
    names = [path.relative_to(common_directory).with_suffix("").as_posix() for path in paths]
    file_suffixes = [path.suffix for path in paths]
    channels = [f"-channel-{recording.info.downmix.channel or 'mix'}" for recording in recordings]
    counters = [f"-{number}" for number in range(1, len(paths) + 1)]
    for endings in (file_suffixes, channels, counters):
        # Some file systems are case-insensitive.
        distinct_pairs = {(name.casefold(), ending) for name, ending in zip(names, endings, strict=True)}
        ending_counts = Counter(name for name, _ in distinct_pairs)
        names = [
            name + ending if ending_counts[name.casefold()] > 1 else name
            for name, ending in zip(names, endings, strict=True)
        ]
    return dict(zip(recordings, names, strict=True))


def _require_writable_path(path: Path, overwrite: bool) -> None:
    # Unlike Path.exists, os.path.exists never raises.
    directory = next(parent for parent in path.absolute().parents if os.path.exists(parent))  # noqa: PTH110
    is_writable = directory.is_dir() and os.access(directory, os.W_OK)
    if not is_writable or len(os.fsencode(path.name)) > MAX_FILE_NAME_BYTES:
        raise InputError(
            f"{path} cannot be written. Set --timeline to a file name of at most {MAX_FILE_NAME_BYTES} bytes in a "
            "writable directory."
        )
    if path.is_dir() or (path.exists() and not overwrite):
        raise InputError(f"{path} exists. Choose another --timeline, or add --overwrite to replace the file.")


def _trim_windows(times: np.ndarray, rows: Sequence[OutputRow]) -> np.ndarray:
    """Remove the overlap between the windows of each input row and speaker from ``times`` [rows, 2]."""
    window_indices: dict[tuple[int, Speaker | None], list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        if row.segment and row.segment.kind == "window":
            window_indices[row.row_number, row.segment.speaker].append(index)
    times = times.copy()
    for indices in window_indices.values():
        times[indices] = remove_overlap(times[indices])
    return times


def remove_overlap(windows: np.ndarray) -> np.ndarray:
    """Shorten sorted ``windows`` [windows, 2] so that two neighbours meet in the middle of their overlap.

    >>> remove_overlap(np.array([[0.0, 4.0], [2.0, 6.0], [7.0, 9.0]])).tolist()
    [[0.0, 3.0], [3.0, 6.0], [7.0, 9.0]]
    """
    midpoints = (windows[:-1, 1] + windows[1:, 0]) / 2
    times = windows.copy()
    times[:-1, 1] = np.minimum(windows[:-1, 1], midpoints)
    times[1:, 0] = np.maximum(windows[1:, 0], midpoints)
    return times


def _save_timeline(timeline: Timeline, path: Path) -> None:
    with atomic_write(path) as temporary_path:
        match path.suffix.lower():
            case ".textgrid":
                temporary_path.write_text(format_textgrid(timeline), "utf-8")
            case ".vtt":
                temporary_path.write_text(format_webvtt(timeline), "utf-8")
            case suffix:
                from affectnet.inference.timeline_plot import save_plot  # matplotlib is slow to import.

                save_plot(timeline, temporary_path, suffix.removeprefix("."))


def format_textgrid(timeline: Timeline) -> str:
    """Format ``timeline`` in Praat's long format. A speaker's tiers are named as in ``Ann - emotion``."""
    parts = {f"{speaker} - ": part for speaker, part in timeline.split_by_speaker().items()} or {"": timeline}
    tiers = [(prefix + name, intervals) for prefix, part in parts.items() for name, intervals in _iter_tiers(part)]
    time_domain = ["xmin = 0", f"xmax = {_format_seconds(timeline.duration)}"]
    lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"', "", *time_domain]
    lines += ["tiers? <exists>", f"size = {len(tiers)}", "item []:"]
    for tier_number, (name, intervals) in enumerate(tiers, 1):
        header = ['class = "IntervalTier"', f"name = {_quote(name)}", *time_domain]
        header.append(f"intervals: size = {len(intervals)}")
        lines += [f"    item [{tier_number}]:", *(" " * 8 + line for line in header)]
        for interval_number, (start, end, label) in enumerate(intervals, 1):
            fields = [f"xmin = {_format_seconds(start)}", f"xmax = {_format_seconds(end)}", f"text = {_quote(label)}"]
            lines += [f"        intervals [{interval_number}]:", *(" " * 12 + line for line in fields)]
    return "\n".join(lines) + "\n"


def _iter_tiers(timeline: Timeline) -> Iterator[tuple[str, list[Interval]]]:
    """Yield the name and the intervals of each tier, with further numbered tiers for the rows that overlap."""
    row_groups = _group_disjoint_rows(timeline.times)
    for name, labels in timeline.list_tiers():
        for group_number, rows in enumerate(row_groups, 1):
            intervals = [(timeline.times[row, 0], timeline.times[row, 1], labels[row]) for row in rows]
            tier_name = name if group_number == 1 else f"{name} {group_number}"
            yield tier_name, list(_fill_gaps(intervals, timeline.duration))


def format_webvtt(timeline: Timeline) -> str:
    """Format ``timeline`` as subtitles. Each row is a cue in its speaker's voice: its predictions and transcripts."""
    tiers = timeline.list_tiers()
    target_tiers, text_tiers = tiers[: len(timeline.targets)], tiers[len(timeline.targets) :]
    blocks = ["WEBVTT"]
    for row, (start, end) in enumerate(timeline.times):
        predictions = ", ".join(f"{name}: {labels[row]}" for name, labels in target_tiers)
        lines = [_collapse_whitespace(text) for text in (predictions, *(labels[row] for _, labels in text_tiers))]
        # Escaping keeps a transcript from being parsed as a tag or as cue timings.
        payload = [html.escape(line, quote=False) for line in lines if line]
        if timeline.speakers:
            payload[0] = f"<v {html.escape(_collapse_whitespace(timeline.speakers[row]), quote=False)}>{payload[0]}"
        blocks.append("\n".join([f"{_format_timestamp(start)} --> {_format_timestamp(end)}", *payload]))
    return "\n\n".join(blocks) + "\n"


def _group_disjoint_rows(times: np.ndarray) -> list[list[int]]:
    """Assign each row of the sorted ``times`` [rows, 2] to the first group in which it overlaps no other row."""
    groups: list[list[int]] = [[]]
    for row, (start, _) in enumerate(times):
        for group in groups:
            if not group or times[group[-1], 1] <= start:
                group.append(row)
                break
        else:
            groups.append([row])
    return groups


def _fill_gaps(intervals: Iterable[Interval], duration: float) -> Iterator[Interval]:
    """Insert empty intervals, since Praat requires a tier to cover the whole recording."""
    previous_end = 0.0
    for start, end, label in intervals:
        if start > previous_end:
            yield previous_end, start, ""
        yield start, end, label
        previous_end = end
    if previous_end < duration:
        yield previous_end, duration, ""


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.replace("\0", " ").split())


def _quote(text: str) -> str:
    return '"' + _collapse_whitespace(text).replace('"', '""') + '"'


def _format_seconds(seconds: float) -> str:
    return np.format_float_positional(seconds, 8, trim="-")


def _format_timestamp(seconds: float) -> str:
    whole_seconds, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole_seconds // 3600:02}:{whole_seconds // 60 % 60:02}:{whole_seconds % 60:02}.{milliseconds:03}"
