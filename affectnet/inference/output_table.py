"""The table that ``predict`` returns: one row for each segment, and one for each input row without a segment."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from affectnet.errors import MAX_ISSUE_LENGTH, limit_lines, sanitize_message
from affectnet.features.pipeline.config import PipelineConfig
from affectnet.inference.feature_batches import CENTERED_ON_COLUMN
from affectnet.inference.inputs import PredictionInput, ValidatedRows
from affectnet.inference.scoring import NO_SPEECH_ERROR
from affectnet.inference.segmentation import Segment
from affectnet.inference.short_clips import TOO_LITTLE_SPEECH_ERROR
from affectnet.inference.speakers.sources import OVERLAP_COLUMN, SPEAKER_COLUMN
from affectnet.inference.trained_model import TrainedModel
from affectnet.io.audio.decoding import SAMPLE_RATE
from affectnet.io.manifest import Manifest, select_input_columns

log = logging.getLogger(__name__)

SILENT_WINDOW_ERROR = "no speech, or too little, was found in this window"
SILENT_TURN_ERROR = f"{TOO_LITTLE_SPEECH_ERROR}: none was found in this turn"
NO_SEGMENT = -1


class OutputRow(NamedTuple):
    """One row of the output table.

    Attributes:
        row_number: The number of its input row in the manifest.
        segment_index: The index of its segment, or ``NO_SEGMENT``.
        segment: Its segment, or None if the input row has none.
        error: The reason why it has no prediction, or "".
    """

    row_number: int
    segment_index: int
    segment: Segment | None
    error: str


def list_output_rows(
    rows: ValidatedRows, segments: Sequence[Segment], segment_errors: Mapping[int, str]
) -> list[OutputRow]:
    """Return the output rows in the manifest's order.

    An utterance in which the detector finds no speech on its own is dropped, while a window or turn keeps its row.
    """
    row_numbers, row_ids = rows.manifest.row_numbers, rows.manifest.ids
    output_rows = [OutputRow(row_number, NO_SEGMENT, None, error) for row_number, error in rows.errors.items()]
    for segment_index, segment in enumerate(segments):
        error = segment_errors.get(segment_index, "")
        if error == NO_SPEECH_ERROR:
            if segment.kind not in {"window", "turn"}:
                continue
            error = SILENT_WINDOW_ERROR if segment.kind == "window" else SILENT_TURN_ERROR
        elif error.startswith(TOO_LITTLE_SPEECH_ERROR) and segment.kind == "row":
            error = f"id {row_ids[segment.row_index]!r}: {error}"
        output_rows.append(OutputRow(row_numbers[segment.row_index], segment_index, segment, error))

    covered_row_numbers = {row.row_number for row in output_rows}
    for row_number, row_id in zip(row_numbers, row_ids, strict=True):
        if row_number not in covered_row_numbers:
            output_rows.append(OutputRow(row_number, NO_SEGMENT, None, f"id {row_id!r}: {NO_SPEECH_ERROR}"))
    return sorted(output_rows, key=lambda row: (row.row_number, row.segment_index))


def is_input_error(error: str) -> bool:
    """Return whether an ``error`` cell reports invalid input, rather than a window or utterance with little speech."""
    return error not in {"", SILENT_WINDOW_ERROR} and not error.startswith(TOO_LITTLE_SPEECH_ERROR)


def log_errors(output_rows: Sequence[OutputRow], manifest: Manifest) -> None:
    """Log a warning for each distinct input error, and the number of segments with too little speech."""
    input_errors = dict.fromkeys((row.row_number, row.error) for row in output_rows if is_input_error(row.error))
    is_file = manifest.path.is_file()
    messages = [
        f"Not scored: {manifest.path}, row {row_number}: {error}" if is_file else f"Not scored: {error}"
        for row_number, error in input_errors
    ]
    for message in limit_lines(messages):
        log.warning("%s", sanitize_message(message, MAX_ISSUE_LENGTH))
    if any(error.endswith("does not exist") for _, error in input_errors):
        log.warning("Relative paths start from %s. To change that, set audio_root.", manifest.audio_root.absolute())

    short_segments = [row.segment for row in output_rows if row.segment and row.error and not is_input_error(row.error)]
    if short_segments:
        log.info(
            "%d of %d %ss contain too little speech, and get no prediction.",
            len(short_segments),
            len(output_rows),
            short_segments[0].kind,
        )


def get_transcript_columns(config: PipelineConfig) -> list[str]:
    """Return the names of the steps that write text, which the output table includes."""
    return [name for name, step in config.steps.items() if step.writes == "text"]


def build_table(
    output_rows: Sequence[OutputRow],
    batch_predictions: Sequence[pd.DataFrame],
    request: PredictionInput,
    config: PipelineConfig,
    model: TrainedModel,
    is_centered: bool,
    has_speakers: bool,
) -> pd.DataFrame:
    """Join the input's identifying columns, the segments' times, the predictions and the errors.

    Args:
        output_rows: The rows of the table.
        batch_predictions: The tables of ``SegmentScorer.predict``, indexed by segment index.
        request: The input of the call, including its invalid rows.
        config: The pipeline of the call.
        model: The trained model.
        is_centered: Whether the call normalises speakers or corpora.
        has_speakers: Whether the rows were split at speaker turns, whose speakers replace the input's.
    """
    manifest = request.manifest
    if request.audio_paths:  # The manifest holds absolute paths, and placeholders for arrays.
        frame = manifest.frame.drop(columns="audio", errors="ignore")
        if any(request.audio_paths):
            frame = frame.assign(audio=request.audio_paths)
        manifest = replace(manifest, frame=frame)
    if has_speakers:  # This fixes the position of the column.
        manifest = manifest.with_column(SPEAKER_COLUMN, "")
    row_indices = manifest.frame.index.get_indexer([row.row_number for row in output_rows])
    output_names = [*(target.name for target in model.spec.targets), *get_transcript_columns(config)]
    input_columns = select_input_columns(manifest, output_names).iloc[row_indices].reset_index(drop=True)
    input_columns = input_columns.assign(**_compute_time_columns(output_rows, manifest, row_indices, has_speakers))
    if has_speakers:
        segments = [row.segment for row in output_rows]
        input_columns[SPEAKER_COLUMN] = [
            segment.speaker.name if segment and segment.speaker else "" for segment in segments
        ]
        input_columns[OVERLAP_COLUMN] = [bool(segment and segment.has_overlap) for segment in segments]

    predictions = pd.concat(batch_predictions or [_create_empty_predictions(config, model, is_centered)])
    predictions = predictions.reindex([row.segment_index for row in output_rows]).reset_index(drop=True)
    errors = pd.DataFrame({"error": [row.error for row in output_rows]}, dtype="string")
    return pd.concat([input_columns, predictions, errors], axis=1)


def _compute_time_columns(
    output_rows: Sequence[OutputRow], manifest: Manifest, row_indices: np.ndarray, has_speakers: bool
) -> dict[str, np.ndarray]:
    """Return ``start`` and ``end`` in seconds: those of the segments if any row was segmented, else the manifest's."""
    columns = {
        name: manifest.get_seconds(name, [])[row_indices] for name in ("start", "end") if manifest.has_column(name)
    }
    if not has_speakers and all(row.segment is None or row.segment.kind == "row" for row in output_rows):
        return columns
    clips = [row.segment.clip if row.segment else None for row in output_rows]
    clip_times = np.array([(clip.start, clip.stop) if clip else (np.nan, np.nan) for clip in clips]) / SAMPLE_RATE
    return {
        name: np.where(np.isnan(seconds), columns.get(name, np.nan), seconds)
        for name, seconds in zip(("start", "end"), clip_times.T, strict=True)
    }


def _create_empty_predictions(config: PipelineConfig, model: TrainedModel, is_centered: bool) -> pd.DataFrame:
    """Return the prediction columns without rows, so that the table has the same columns if no row was scored."""
    dtypes: dict[str, type | str] = {}
    for target in model.spec.targets:
        if target.classes:
            dtypes[target.name] = str
            suffixes = ["sd", *(f"prob_{label}" for label in target.classes)]
        else:
            dtypes[target.name] = float
            suffixes = ["low", "high", "sd"]
        dtypes |= {f"{target.name}_{suffix}": float for suffix in suffixes}
    dtypes |= dict.fromkeys(get_transcript_columns(config), str)
    if is_centered:
        dtypes[CENTERED_ON_COLUMN] = "Int64"
    return pd.DataFrame({name: pd.Series(dtype=dtype) for name, dtype in dtypes.items()})
