"""Reporting of the intervals of segmented recordings that contain sound but have no row in the predictions."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import TypedDict

import numpy as np

from affectnet.errors import limit_lines
from affectnet.features.vad.detection import FRAME_SAMPLES, find_true_spans
from affectnet.io.audio.clips import Clip
from affectnet.io.audio.decoding import SAMPLE_RATE

log = logging.getLogger(__name__)

# A frame has sound if its RMS is at least 10 dB above the noise floor, and at most 45 dB below the speech.
NOISE_FLOOR_QUANTILE = 0.05
MIN_NOISE_FLOOR_RATIO = 10 ** (10 / 20)
MIN_SPEECH_LEVEL_RATIO = 10 ** (-45 / 20)
# The longest gap within a reported interval, and the minimum amount of sound in it.
MAX_GAP_FRAMES = 16
MIN_SOUND_FRAMES = 10


class SoundInterval(TypedDict):
    """An interval of the input row ``id``, with ``start`` and ``end`` in seconds from the start of its recording."""

    id: str
    start: float
    end: float


class SoundCoverage:
    """A record of the frames with sound in each segmented recording, for comparison with the output rows."""

    def __init__(self) -> None:
        # By row index: the row's id, its clip, and the sound flag of each frame.
        self._recordings: dict[int, tuple[str, Clip, np.ndarray]] = {}

    def add_recording(self, row_index: int, row_id: str, clip: Clip, is_speech: np.ndarray, levels: np.ndarray) -> None:
        """Register the clip of a row, with each frame's speech flag in ``is_speech`` and RMS in ``levels``."""
        speech_level = np.sqrt(np.mean(levels[is_speech] ** 2)) if is_speech.any() else 0.0
        noise_floor = np.quantile(levels, NOISE_FLOOR_QUANTILE)
        threshold = max(noise_floor * MIN_NOISE_FLOOR_RATIO, speech_level * MIN_SPEECH_LEVEL_RATIO)
        self._recordings[row_index] = row_id, clip, is_speech | (levels > threshold)

    def report_unscored(self, segments: Iterable[tuple[int, Clip | None]]) -> list[SoundInterval]:
        """Log and return the intervals with sound outside ``segments``, the row index and clip of each output row.

        A recording without any segment is skipped, since its only output row already has an error.
        """
        clips_by_row: dict[int, list[Clip]] = defaultdict(list)
        for row_index, clip in segments:
            if clip and row_index in self._recordings:
                clips_by_row[row_index].append(clip)
        intervals = [
            interval
            for row_index, clips in clips_by_row.items()
            for interval in _find_uncovered_intervals(*self._recordings[row_index], clips)
        ]
        if intervals:
            _log_intervals(intervals)
        return intervals


def _find_uncovered_intervals(
    row_id: str, clip: Clip, has_sound: np.ndarray, segment_clips: list[Clip]
) -> list[SoundInterval]:
    is_covered = np.zeros_like(has_sound)
    for segment_clip in segment_clips:
        first_frame = (segment_clip.start - clip.start) // FRAME_SAMPLES
        stop_frame = math.ceil((segment_clip.stop - clip.start) / FRAME_SAMPLES)
        is_covered[first_frame:stop_frame] = True

    intervals = []
    for start, stop in find_true_spans(~is_covered):
        sound_frames = start + np.flatnonzero(has_sound[start:stop])
        gap_indices = np.flatnonzero(np.diff(sound_frames) > MAX_GAP_FRAMES) + 1
        for frames in np.split(sound_frames, gap_indices):
            if frames.size >= MIN_SOUND_FRAMES:
                samples = np.minimum(clip.start + FRAME_SAMPLES * np.array([frames[0], frames[-1] + 1]), clip.stop)
                start_seconds, end_seconds = (samples / SAMPLE_RATE).tolist()
                intervals.append(SoundInterval(id=row_id, start=start_seconds, end=end_seconds))
    return intervals


def _log_intervals(intervals: list[SoundInterval]) -> None:
    longest_first = sorted(intervals, key=lambda interval: interval["start"] - interval["end"])
    lines = (f"{interval['id']!r}: {interval['start']:.1f} to {interval['end']:.1f} s" for interval in longest_first)
    log.warning(
        "%.1f s of sound has no row, as it was not detected as speech or as a speaker's turn. Longest first:\n  %s",
        sum(interval["end"] - interval["start"] for interval in intervals),
        "\n  ".join(limit_lines(lines)),
    )
