"""Segmentation of the input rows into what gets a prediction: whole rows, sliding windows or utterances."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import torch

from affectnet.derive import Conllu
from affectnet.errors import InputError
from affectnet.features import Lookup
from affectnet.features.pipeline.config import PipelineConfig
from affectnet.features.vad.detection import (
    FRAME_SAMPLES,
    VadName,
    detect_speech,
    find_true_spans,
    select_vad_device,
    split_into_blocks,
    split_into_frames,
)
from affectnet.inference.inputs import ValidatedRows, get_audio_columns
from affectnet.inference.unscored_sound import SoundCoverage
from affectnet.io.audio.clips import Clip
from affectnet.io.audio.decoding import SAMPLE_RATE
from affectnet.io.audio.recordings import Recording, RecordingReader
from affectnet.io.audio.segment_columns import read_times
from affectnet.io.manifest import Manifest
from affectnet.runs.schemas import AUDIO_PREPROCESSING_KEY, StoredDataDescription
from affectnet.runtime.progress import create_progress_bar

log = logging.getLogger(__name__)

MIN_HOP_SECONDS = 0.1
# A recording is segmented if it exceeds both this multiple of the training clips' 95% quantile and this duration.
LONG_RECORDING_FACTOR = 2
LONG_RECORDING_SECONDS = 10

FRAMES_PER_SECOND = SAMPLE_RATE / FRAME_SAMPLES
# A pause always ends an utterance if it lasts both this long and this fraction of the median training clip.
FORCED_BOUNDARY_SECONDS = 1.0
FORCED_BOUNDARY_FRACTION = 0.25
# A boundary at a pause of d seconds costs -PAUSE_WEIGHT * log(d / NEUTRAL_PAUSE_SECONDS).
NEUTRAL_PAUSE_SECONDS = 0.1
PAUSE_WEIGHT = 3.0
# Continuous speech has a candidate boundary at the quietest frame of each such block, which counts as a short pause.
ENERGY_MINIMUM_BLOCK_FRAMES = 16
ENERGY_MINIMUM_PAUSE_FRAMES = 0.5
# Lower bounds on the duration prior, so that very short or equally long training clips force no boundary into a word.
MIN_MEDIAN_SECONDS = 0.5
MIN_LOG_DURATION_SD = 0.35
# The distance between the 5% and 95% quantiles of a normal distribution, in standard deviations.
QUANTILE_RANGE_SDS = 3.29
# As multiples of the median duration: where the extra penalty on an utterance starts, and the longest candidate.
OVERLONG_RATIO = 1.5
MAX_DURATION_RATIO = 5
# Each utterance extends this far into the adjacent pauses, because the detector misses faint onsets and offsets.
MARGIN_FRAMES = 6

_SEGMENTATION_HINT = "For text, add --transcribe. Otherwise, put each segment in its own row, with start and end."


# Returns the speech flag and the RMS level of each frame of a recording.
type FrameAnalyzer = Callable[[Recording], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Speaker:
    """A speaker of the input's ``recording``. The same name in another recording is another speaker."""

    name: str
    recording: Recording


@dataclass(frozen=True)
class Segment:
    """A part of an input row that gets one prediction.

    Attributes:
        row_index: The index of its row among the valid rows.
        clip: Its audio, or None if the model reads no audio.
        kind: How it was derived from the row.
        speaker: Its speaker, if the row was split at speaker turns.
        has_overlap: Whether another speaker speaks during it.
    """

    row_index: int
    clip: Clip | None
    kind: Literal["row", "turn", "window", "utterance"] = "row"
    speaker: Speaker | None = None
    has_overlap: bool = False


def create_row_segments(rows: ValidatedRows, config: PipelineConfig) -> list[Segment]:
    """Return one segment for each whole row."""
    audio_columns = get_audio_columns(config)
    row_count = len(rows.manifest.frame)
    clips: Sequence[Any] = [None] * row_count
    if audio_columns and row_count:
        clips = rows.inputs.columns[audio_columns[0]].items
    return [Segment(row_index, clip) for row_index, clip in enumerate(clips)]


def validate_window(config: PipelineConfig, window: float | None, hop: float | None) -> None:
    """Raise an ``InputError`` if ``window`` and ``hop`` are invalid, or the model's inputs cannot be windowed."""
    if window is None:
        if hop is not None:
            raise InputError(f"`hop` requires `window`, got hop={hop} and no window.")
        return
    hop = window if hop is None else hop
    if not MIN_HOP_SECONDS <= hop <= window < math.inf:
        raise InputError(
            f"`hop` must be at least {MIN_HOP_SECONDS} s and at most `window`, which must be finite, got hop={hop} "
            f"and window={window}."
        )
    require_segmentable_inputs(config, "window")


def require_segmentable_inputs(config: PipelineConfig, argument: str) -> None:
    """Raise an ``InputError`` that names ``argument`` if an input of the model describes a whole row."""
    if name := _find_row_level_input(config):
        raise InputError(f"`{argument}` cannot be used, as {name!r} has one value per row. {_SEGMENTATION_HINT}")


def split_into_windows(segments: Sequence[Segment], window: float, hop: float) -> list[Segment]:
    """Split each row or turn into windows of ``window`` seconds. The last one is shifted to end with its clip."""
    window_samples, hop_samples = round(window * SAMPLE_RATE), round(hop * SAMPLE_RATE)
    windows = []
    for segment in segments:
        if (clip := segment.clip) is None:
            continue
        last_start = max(clip.start, clip.stop - window_samples)
        for start in (*range(clip.start, last_start, hop_samples), last_start):
            window_clip = replace(clip, start=start, stop=min(start + window_samples, clip.stop))
            windows.append(replace(segment, clip=window_clip, kind="window"))
    return windows


def split_into_utterances(
    segments: list[Segment],
    manifest: Manifest,
    config: PipelineConfig,
    description: StoredDataDescription,
    coverage: SoundCoverage,
    analyze_frames: FrameAnalyzer,
) -> list[Segment]:
    """Replace each long recording or turn by its utterances, unless its row has a start or end time.

    Args:
        segments: One segment for each row of ``manifest``, or for each of its turns.
        manifest: The valid rows.
        config: The pipeline of the call.
        description: The checkpoint's description of the training data.
        coverage: Receives the frames with sound of each long recording.
        analyze_frames: The voice activity detection of the call.
    """
    if not description["clip_seconds"]:
        return segments
    max_samples = max(LONG_RECORDING_FACTOR * description["clip_seconds"][-1], LONG_RECORDING_SECONDS) * SAMPLE_RATE
    clips_by_row = _find_long_rows(segments, manifest, max_samples)
    if not clips_by_row:
        return segments
    if name := _find_row_level_input(config):
        log.warning(
            f"{len(clips_by_row)} of the recordings, such as {manifest.ids[min(clips_by_row)]!r}, are much longer than "
            f"the training clips. They are scored whole, as {name!r} describes a whole row. {_SEGMENTATION_HINT}"
        )
        return segments

    utterances: dict[int, list[Segment]] = {}
    with create_progress_bar("Segmenting", len(clips_by_row), "file", show=len(clips_by_row) > 1) as progress_bar:
        for row_index, clips in clips_by_row.items():
            # The turns of a row may be on several channels.
            recordings = list(dict.fromkeys(clip.recording for clip in clips.values()))
            is_speech, levels = (np.max(arrays, 0) for arrays in zip(*map(analyze_frames, recordings), strict=True))
            row_clip = Clip(recordings[0], 0, recordings[0].sample_count)
            coverage.add_recording(row_index, str(manifest.ids[row_index]), row_clip, is_speech, levels)
            for index, clip in clips.items():
                if clip.sample_count > max_samples:
                    parts = _split_clip(clip, *analyze_frames(clip.recording), description)
                    if parts or segments[index].kind == "row":  # A turn without speech keeps its output row.
                        utterances[index] = [replace(segments[index], clip=part, kind="utterance") for part in parts]
            progress_bar.update()
    if utterances:
        log.info(
            "%d of %d %s are long, and were segmented at their pauses. --whole disables this.",
            len(utterances),
            len(segments),
            "turns" if segments[0].speaker else "recordings",
        )
    return [part for index, segment in enumerate(segments) for part in utterances.get(index, [segment])]


def create_frame_analyzer(config: PipelineConfig, device: torch.device) -> FrameAnalyzer:
    """Return the voice activity detection for one call, which analyses each recording at most once."""
    return cache(partial(_analyze_frames, vad=config.audio_preprocessing.vad, device=select_vad_device(device)))


def _find_row_level_input(config: PipelineConfig) -> str | None:
    """Return the name of an input that cannot be segmented together with the recording, if there is one."""
    components = config.features | config.steps
    names = [name for name, component in components.items() if isinstance(component, Lookup | Conllu)]
    segmented_columns = get_audio_columns(config)[:1]
    names += [name for name in config.input_columns if name not in segmented_columns]
    return names[0] if names else None


def _find_long_rows(segments: Sequence[Segment], manifest: Manifest, max_samples: float) -> dict[int, dict[int, Clip]]:
    """Return the clips, by row index and segment index, of the rows that are a whole recording over ``max_samples``."""
    clips_by_row: dict[int, dict[int, Clip]] = defaultdict(dict)
    for index, segment in enumerate(segments):
        if segment.clip and segment.clip.recording.sample_count > max_samples:
            clips_by_row[segment.row_index][index] = segment.clip
    if not clips_by_row:
        return {}
    start_times, end_times = read_times(manifest, [])
    has_no_times = np.isnan(start_times) & np.isnan(end_times)
    return {row_index: clips for row_index, clips in clips_by_row.items() if has_no_times[row_index]}


@torch.inference_mode()
def _analyze_frames(recording: Recording, vad: VadName, device: torch.device) -> tuple[np.ndarray, np.ndarray]:
    """Return each frame's speech flag and RMS level. Only one block of the recording is in memory at a time."""
    reader = RecordingReader()
    is_speech: list[bool] = []
    levels: list[float] = []
    blocks = list(split_into_blocks(math.ceil(recording.sample_count / FRAME_SAMPLES)))
    # Only a ProgressMonitor reads this bar. The terminal shows one for all recordings.
    with create_progress_bar("Detecting speech", len(blocks), "block", show=False) as progress_bar:
        for padded_block, unpadded_frames in blocks:
            start = padded_block.start * FRAME_SAMPLES
            stop = min(padded_block.stop * FRAME_SAMPLES, recording.sample_count)
            frames = split_into_frames(torch.from_numpy(reader.read(recording, start, stop)))
            is_speech += detect_speech(frames.to(device), vad)[unpadded_frames].tolist()
            levels += frames[unpadded_frames].std(1).tolist()
            progress_bar.update()
    return np.array(is_speech), np.array(levels, np.float32)


def _split_clip(
    clip: Clip, is_speech: np.ndarray, levels: np.ndarray, description: StoredDataDescription
) -> list[Clip]:
    """Return the utterances of ``clip``, given the speech flags and the levels of its whole recording."""
    frames = slice(clip.start // FRAME_SAMPLES, math.ceil(clip.stop / FRAME_SAMPLES))
    is_speech, levels = is_speech[frames], levels[frames]
    # A model of non-speech sounds needs the frames that the detector rejects. So does a model that was trained
    # without the detector, if there are no others.
    if not description["expects_speech"] and (
        description[AUDIO_PREPROCESSING_KEY]["trim_pauses"] or not is_speech.any()
    ):
        is_speech = np.ones_like(is_speech)
    frame_spans = find_utterances(is_speech, levels, description["clip_seconds"])
    sample_spans = (FRAME_SAMPLES * (frames.start + frame_spans)).clip(clip.start, clip.stop)
    return [replace(clip, start=start, stop=stop) for start, stop in sample_spans.tolist()]


def find_utterances(is_speech: np.ndarray, levels: np.ndarray, clip_seconds: Sequence[float]) -> np.ndarray:
    """Segment speech into utterances whose durations resemble those of the training clips.

    The durations have a log-normal prior. The boundaries jointly maximise its likelihood and prefer long pauses.

    Args:
        is_speech: The speech flag of each frame [frames].
        levels: The RMS level of each frame [frames].
        clip_seconds: The 5%, 50% and 95% quantiles of the training clips' durations.

    Returns:
        The start and stop frame of each utterance [utterances, 2].
    """
    if not is_speech.any():
        return np.empty((0, 2), int)
    short_seconds, median_seconds, long_seconds = clip_seconds
    log_duration_sd = max(math.log(long_seconds / short_seconds) / QUANTILE_RANGE_SDS, MIN_LOG_DURATION_SD)
    median_frames = max(median_seconds, MIN_MEDIAN_SECONDS) * FRAMES_PER_SECOND

    speech_spans = find_true_spans(is_speech)
    chunks = np.array([chunk for start, stop in speech_spans for chunk in _split_at_energy_minima(levels, start, stop)])
    pause_frames = chunks[1:, 0] - chunks[:-1, 1]
    forced_pause_frames = max(FORCED_BOUNDARY_SECONDS * FRAMES_PER_SECOND, FORCED_BOUNDARY_FRACTION * median_frames)
    passages = np.split(chunks, np.flatnonzero(pause_frames >= forced_pause_frames) + 1)
    utterances = np.concatenate([_merge_chunks(passage, median_frames, log_duration_sd) for passage in passages])

    # The margins of two neighbours meet in the middle of the pause between them.
    pause_midpoints = (utterances[:-1, 1] + utterances[1:, 0]) // 2
    lower_bounds, upper_bounds = np.r_[0, pause_midpoints], np.r_[pause_midpoints, len(is_speech)]
    return (utterances + np.array([-MARGIN_FRAMES, MARGIN_FRAMES])).clip(lower_bounds[:, None], upper_bounds[:, None])


def _split_at_energy_minima(levels: np.ndarray, start: int, stop: int) -> list[tuple[int, int]]:
    """Split the frames from ``start`` to ``stop`` at the quietest frame of each block."""
    block_size = ENERGY_MINIMUM_BLOCK_FRAMES
    block_starts = range(start + block_size // 2, stop - block_size, block_size)
    minima = [first + int(levels[first : first + block_size].argmin()) for first in block_starts]
    return list(pairwise([start, *minima, stop]))


def _merge_chunks(chunks: np.ndarray, median_frames: float, log_duration_sd: float) -> np.ndarray:
    """Merge adjacent ``chunks`` [chunks, 2] into the utterances of minimum total cost, by dynamic programming."""
    starts, stops = chunks.T
    pause_seconds = np.maximum(starts[1:] - stops[:-1], ENERGY_MINIMUM_PAUSE_FRAMES) / FRAMES_PER_SECOND
    boundary_costs = np.r_[0, -PAUSE_WEIGHT * np.log(pause_seconds / NEUTRAL_PAUSE_SECONDS)]
    # Bounding the duration keeps the running time linear.
    earliest_first_chunks = np.searchsorted(starts, stops - MAX_DURATION_RATIO * median_frames)

    min_costs = np.zeros(len(chunks) + 1)  # By the number of leading chunks.
    best_first_chunks = np.zeros(len(chunks), int)  # By the last chunk of an utterance.
    for last_chunk, stop in enumerate(stops):
        candidates = np.arange(min(earliest_first_chunks[last_chunk], last_chunk), last_chunk + 1)
        duration_ratios = (stop - starts[candidates]) / median_frames
        # An overlong utterance is weighted by its duration. Otherwise a few very long ones would cost less than the
        # boundaries that they avoid.
        overlong_weights = np.maximum(duration_ratios / OVERLONG_RATIO, 1)
        duration_costs = (np.log(duration_ratios) / log_duration_sd) ** 2 / 2 * overlong_weights
        costs = min_costs[candidates] + boundary_costs[candidates] + duration_costs
        min_costs[last_chunk + 1] = costs.min()
        best_first_chunks[last_chunk] = candidates[costs.argmin()]

    utterances = []
    last_chunk = len(chunks) - 1
    while last_chunk >= 0:
        first_chunk = best_first_chunks[last_chunk]
        utterances.append((starts[first_chunk], stops[last_chunk]))
        last_chunk = first_chunk - 1
    return np.array(utterances[::-1])
