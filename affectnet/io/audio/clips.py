"""Clips: the segment of a recording that each manifest row refers to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from affectnet.errors import ValidationIssue
from affectnet.io.audio.decoding import SAMPLE_RATE, InMemoryAudio
from affectnet.io.audio.fingerprints import compute_fingerprint, get_fingerprint_key, unpack_fingerprint
from affectnet.io.audio.recordings import (
    CACHE_STEP,
    Recording,
    batch_for_workers,
    count_workers,
    inspect_recordings,
    load_samples,
)
from affectnet.io.audio.segment_columns import (
    CHANNEL_HINT,
    END_TOLERANCE_SECONDS,
    check_ignored_channel_columns,
    check_ignored_time_columns,
    get_channel_column,
    read_channels,
    read_times,
)
from affectnet.io.cache import Cache
from affectnet.io.files import resolve_paths
from affectnet.io.manifest import Manifest
from affectnet.runtime.prefetch import prefetch_map
from affectnet.runtime.progress import create_progress_bar

MAX_CLIP_HOURS = 2
_FILE_HINT = (
    "replace the file, or correct the path, which is relative to the manifest's directory or to data.audio_root."
)

# The message and hint of a ValidationIssue.
RowError = tuple[str, str]


@dataclass(frozen=True)
class Clip:
    """The samples ``start:stop`` of a recording at 16 kHz."""

    recording: Recording
    start: int
    stop: int

    @property
    def key(self) -> str:
        """The cache key of the samples."""
        return f"{self.recording.content_digest}:{self.start}:{self.stop}"

    @property
    def sample_count(self) -> int:
        return self.stop - self.start

    @property
    def is_full_recording(self) -> bool:
        return self.sample_count == self.recording.sample_count

    @property
    def sort_key(self) -> tuple[int, str, int]:
        """A key that groups the clips of each recording, and orders recordings and clips by descending length."""
        return -self.recording.sample_count, self.recording.content_digest, -self.sample_count

    @property
    def clip(self) -> "Clip":
        """This clip. Preprocessed and augmented audio expose their source clip under the same name."""
        return self

    def load(self) -> np.ndarray:
        """Return the clip as a float32 waveform [samples]."""
        return load_samples(self.recording, self.start, self.stop)


def read_clips(
    manifest: Manifest,
    column: str,
    cache: Cache,
    issues: list[ValidationIssue],
    max_hours: float = MAX_CLIP_HOURS,
    arrays: Mapping[str, InMemoryAudio] | None = None,
) -> list[Clip | None]:
    """Validate the recording, channel and segment of each manifest row.

    Args:
        manifest: The rows, with the optional columns ``start`` and ``end``.
        column: The column of audio paths.
        cache: The cache of validation results.
        issues: The list to which invalid rows are appended.
        max_hours: The maximum duration of a clip.
        arrays: In-memory recordings, by the name that ``column`` has for them. Only prediction passes this.

    Returns:
        The clip of each row, or None for an invalid row.
    """
    cells = manifest.get_strings(column).tolist()
    paths = resolve_paths(manifest.audio_root, cells)
    sources = [
        ((arrays or {}).get(cell, path), channel)
        for cell, path, channel in zip(cells, paths, read_channels(manifest, issues), strict=True)
    ]
    distinct_sources = list(dict.fromkeys(source for source, cell in zip(sources, cells, strict=True) if cell))
    # Prediction does not search for duplicates, and load_fingerprints processes segments individually.
    with_fingerprints = arrays is None and not manifest.has_column("end")
    results = inspect_recordings(distinct_sources, cache, with_fingerprints)
    recordings = [
        results[source] if cell else f"column {column!r} is empty" for source, cell in zip(sources, cells, strict=True)
    ]

    has_channel_column = get_channel_column(manifest) is not None
    clips: list[Clip | None] = []
    durations = np.full(len(recordings), np.nan)
    for index, (recording, start, end) in enumerate(zip(recordings, *read_times(manifest, issues), strict=True)):
        result: Clip | RowError
        if isinstance(recording, str):
            result = recording, _FILE_HINT
        else:
            durations[index] = recording.sample_count / SAMPLE_RATE
            result = _check_channel(recording, has_channel_column) or _create_clip(recording, start, end, max_hours)
        if isinstance(result, Clip):
            clips.append(result)
        else:
            clips.append(None)
            issues.append(manifest.create_issue(index, *result, skippable=True))

    issues += check_ignored_time_columns(manifest, cells, durations)
    if any(isinstance(recording, Recording) and recording.info.channel_count > 1 for recording in recordings):
        issues += check_ignored_channel_columns(manifest)
    return clips


def load_fingerprints(clips: Sequence[Clip], cache: Cache) -> list[np.ndarray]:
    """Return the acoustic fingerprint of each clip, and compute and cache the missing ones."""
    keys = [get_fingerprint_key(clip.recording.content_digest, clip.start, clip.stop) for clip in clips]
    entries = dict(cache.read(keys))
    missing_clips: dict[Recording, dict[str, Clip]] = {}
    for key, clip in zip(keys, clips, strict=True):
        if key not in entries:
            missing_clips.setdefault(clip.recording, {})[key] = clip

    def compute_batch(recordings: Sequence[Recording]) -> dict[str, bytes]:
        return {
            key: compute_fingerprint(clip.load()).tobytes()
            for recording in recordings
            for key, clip in missing_clips[recording].items()
        }

    if missing_clips:
        batches = batch_for_workers(list(missing_clips))
        worker_count = count_workers([recording.source for recording in missing_clips])
        with create_progress_bar("Fingerprinting clips", sum(map(len, missing_clips.values())), "clip") as progress:
            for new_entries in prefetch_map(compute_batch, batches, worker_count):
                cache.write(CACHE_STEP, new_entries)
                entries |= new_entries
                progress.update(len(new_entries))
    return [unpack_fingerprint(entries[key]) for key in keys]


def format_length_error(clip: Clip) -> RowError:
    """Return the message and hint for a clip that exceeds ``MAX_CLIP_HOURS``."""
    message = f"the clip of {clip.recording.path} exceeds the limit of {MAX_CLIP_HOURS} hours"
    return message, "split it into rows with start and end, or pass --window to predict."


def _check_channel(recording: Recording, has_channel_column: bool) -> RowError | None:
    """Return an error if the recording lacks the requested channel.

    A mono file satisfies a channel that is set for all rows, but not a per-row channel, which separates speakers.
    """
    channel, channel_count = recording.info.downmix.channel or 1, recording.info.channel_count
    if channel > channel_count and (has_channel_column or channel_count > 1):
        return f"{recording.path} has no channel {channel} (channel count: {channel_count})", CHANNEL_HINT
    return None


def _create_clip(recording: Recording, start: float, end: float, max_hours: float) -> Clip | RowError:
    """Return the clip from ``start`` to ``end`` in seconds, where NaN denotes the bound of the recording."""
    duration = recording.sample_count / SAMPLE_RATE
    start = 0.0 if np.isnan(start) else start
    end = duration if np.isnan(end) else end
    if 0 <= start < end <= duration + END_TOLERANCE_SECONDS:
        clip = Clip(recording, round(start * SAMPLE_RATE), min(round(end * SAMPLE_RATE), recording.sample_count))
        if clip.sample_count > max_hours * 3600 * SAMPLE_RATE:
            return format_length_error(clip)
        if clip.sample_count > 0:
            return clip
    message = f"{start:g} s to {end:g} s is not a segment of {recording.path}, which lasts {duration:.2f} s"
    return message, "specify start and end in seconds, within the recording, with start before end."
