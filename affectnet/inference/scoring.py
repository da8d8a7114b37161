"""Feature extraction and ensemble prediction for segments, in batches of bounded size."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from affectnet.data.sources import PrecomputedFeatures
from affectnet.errors import DataError, InputError
from affectnet.features.base import FeatureValues
from affectnet.features.pipeline.config import PipelineConfig
from affectnet.features.pipeline.inputs import InputColumn, PipelineInputs
from affectnet.features.pipeline.pipeline import Pipeline
from affectnet.features.pipeline.transcription import Detection, LanguageAssignment, assign_languages, format_languages
from affectnet.inference import centering
from affectnet.inference.feature_batches import CENTERED_ON_COLUMN, FeatureBatch, add_context
from affectnet.inference.inputs import ValidatedRows, get_audio_columns, get_row_errors
from affectnet.inference.segmentation import Segment
from affectnet.inference.sequences import SequenceReader
from affectnet.inference.short_clips import ShortClipRule
from affectnet.inference.speakers.turns import create_dialogue_turns
from affectnet.inference.trained_model import ChangedModelError, TrainedModel
from affectnet.io.audio.clips import MAX_CLIP_HOURS, Clip, format_length_error
from affectnet.io.audio.decoding import SAMPLE_RATE
from affectnet.io.audio.recordings import RecordingReader
from affectnet.io.cache import Cache
from affectnet.io.dialogues import get_dialogue_names
from affectnet.runtime.progress import create_progress_bar, suppress_progress_bars

log = logging.getLogger(__name__)

NO_SPEECH_ERROR = "no speech was found in it"

MAX_BATCH_SEGMENTS = 256
MAX_BATCH_SAMPLES = 900 * SAMPLE_RATE
# A window needs speech for this fraction of a short training clip, or for this fraction of its own duration.
MIN_WINDOW_SPEECH_TO_CLIP_RATIO = 0.75
MIN_WINDOW_SPEECH_FRACTION = 0.5


@dataclass(frozen=True)
class _BatchAudio:
    """An audio item whose batch is decoded on first use and only once, so that cached features need no decoding."""

    key: str
    sample_count: int
    decode_batch: Callable[[], Mapping[str, np.ndarray]]
    clip = None

    @property
    def sort_key(self) -> tuple:
        return -self.sample_count, self.key

    def load(self) -> np.ndarray:
        return self.decode_batch()[self.key].copy()


class SegmentScorer:
    """The computation of one ``predict`` call.

    Args:
        model: The trained model.
        config: The pipeline of the call.
        rows: The valid input rows.
        segments: The segments to predict.
        device: The device of the pretrained models.
        open_cache: Returns the cache for one batch. An in-memory cache is thus freed after each batch.
        centering_stages: The speaker and corpus normalisations, in order.

    Attributes:
        errors: The reason why a segment has no prediction, by segment index. :meth:`predict` fills it.
    """

    def __init__(
        self,
        model: TrainedModel,
        config: PipelineConfig,
        rows: ValidatedRows,
        segments: Sequence[Segment],
        device: torch.device,
        open_cache: Callable[[], Cache],
        centering_stages: Sequence[centering.CenteringStage],
    ) -> None:
        self.errors: dict[int, str] = {}
        self._model = model
        self._config = config
        self._manifest = rows.manifest
        self._inputs = rows.inputs
        self._segments = segments
        self._device = device
        self._open_cache = open_cache
        self._centering_stages = centering_stages
        # By audio column and channel.
        self._readers: dict[str, dict[int | None, RecordingReader]] = defaultdict(lambda: defaultdict(RecordingReader))
        self._row_indices = np.array([segment.row_index for segment in segments], int)
        self._turns = create_dialogue_turns(segments, rows.inputs.turns) if rows.inputs.turns else None
        self._sequence_reader = SequenceReader(
            config.features, model.ensemble.max_lengths, rows.inputs, self._turns, device
        )
        self._reported_revisions: set[str] = set()
        self._short_clip_rule = ShortClipRule(model.description["short_speech_seconds"])
        # The speech duration of each segment's shortest recording. It is infinite for a segment without audio.
        self._speech_seconds = np.full(len(segments), math.inf)
        # By transcription step and segment index.
        self._languages: dict[str, dict[int, LanguageAssignment]] = {}

    def predict(self) -> list[pd.DataFrame]:
        """Return one table of predictions and transcripts for each batch, indexed by segment index."""
        self._reject_overlong_segments()
        centerings = [(self._assign_groups(stage), stage) for stage in self._centering_stages]
        batches = self._create_batches()
        segment_count = sum(map(len, batches))
        has_several_batches = len(batches) > 1
        if has_several_batches:
            self._assign_languages(batches)

        # A single batch shows the progress bars of its steps and extractors instead, unless it has only one segment.
        with (
            create_progress_bar("Predicting", segment_count, "row", show=has_several_batches) as progress_bar,
            suppress_progress_bars(has_several_batches or segment_count == 1),
        ):
            # Batches are streamed, unless Context needs the features of all segments at once. Centring spools them.
            feature_batches: Iterable[FeatureBatch] = self._iter_feature_batches(batches, progress_bar.update)
            if self._turns and self._config.contexts:
                shapes, contexts = self._model.spec.features, self._config.contexts
                feature_batches = add_context(list(feature_batches), shapes, contexts, self._turns, self._device)
            if self._turns:
                self._warn_about_missing_dialogues()
            for segment_groups, stage in centerings:
                feature_batches = centering.center_batches(feature_batches, segment_groups, stage, self._is_too_short)
            return [self._predict_batch(batch) for batch in feature_batches]

    def _reject_overlong_segments(self) -> None:
        max_samples = MAX_CLIP_HOURS * 3600 * SAMPLE_RATE
        for index, segment in enumerate(self._segments):
            if segment.clip and segment.clip.sample_count > max_samples:
                self.errors[index], _ = format_length_error(segment.clip)

    def _create_batches(self) -> list[list[int]]:
        """Group the segment indices by dialogue or else by recording duration, each in temporal order."""

        def get_sort_key(index: int) -> tuple:
            if self._turns and self._sequence_reader.requires_turn_order:
                return self._turns.dialogues[index], self._turns.turn_ranks[index]
            clip = self._segments[index].clip
            return (-clip.recording.sample_count, clip.recording.content_digest, clip.start) if clip else ()

        pending_indices = [index for index in range(len(self._segments)) if index not in self.errors]
        batches: list[list[int]] = []
        sample_count = 0
        for index in sorted(pending_indices, key=get_sort_key):
            if not batches or len(batches[-1]) >= MAX_BATCH_SEGMENTS or sample_count >= MAX_BATCH_SAMPLES:
                batches.append([])
                sample_count = 0
            batches[-1].append(index)
            if clip := self._segments[index].clip:
                sample_count += clip.sample_count
        return batches

    def _assign_languages(self, batches: Sequence[list[int]]) -> None:
        """Run Whisper's language detection on all batches first, so that the result does not depend on the batching."""
        if not self._create_pipeline(batches[0], self._get_items(batches[0]), self._open_cache()).transcriptions:
            return
        detections: dict[str, dict[int, Detection]] = defaultdict(dict)
        with (
            create_progress_bar("Transcribing", sum(map(len, batches)), "row") as progress_bar,
            suppress_progress_bars(True),
        ):
            for batch in batches:
                pipeline = self._create_pipeline(batch, self._get_items(batch), self._open_cache())
                with suppress(DataError):  # Feature extraction reports the row that an earlier step fails on.
                    for name, step in pipeline.transcriptions.items():
                        detections[name].update(zip(batch, step.detection.detect(self._device), strict=True))
                _release_audio(pipeline)
                progress_bar.update(len(batch))

        for name, detections_by_segment in detections.items():
            assignments = assign_languages(list(detections_by_segment.values()))
            self._languages[name] = dict(zip(detections_by_segment, assignments, strict=True))
            for note in format_languages(name, assignments):
                log.info(note)

    def _get_items(self, batch: Sequence[int]) -> dict[str, dict[int, Any]]:
        """Return the pipeline's input items, by input column and segment index."""
        audio_columns = get_audio_columns(self._config)
        items_by_column: dict[str, dict[int, Any]] = {}
        for name, column in self._inputs.columns.items():
            items: dict[int, Any]
            if name in audio_columns[:1]:
                items = {index: self._segments[index].clip for index in batch}
            else:
                items = {index: column.items[self._segments[index].row_index] for index in batch}
            items_by_column[name] = _share_decoding(items, self._readers[name]) if name in audio_columns else items
        return items_by_column

    def _create_pipeline(
        self, indices: Sequence[int], items: Mapping[str, Mapping[int, Any]], batch_cache: Cache
    ) -> Pipeline:
        """Create a pipeline without Context features, whose row numbers are these segment ``indices``."""
        row_indices = self._row_indices[list(indices)]
        manifest = replace(self._manifest, frame=self._manifest.frame.iloc[row_indices].set_axis(list(indices)))
        columns = {
            name: InputColumn(column.kind, [items[name][index] for index in indices])
            for name, column in self._inputs.columns.items()
        }
        tables = {name: table.iloc[row_indices] for name, table in self._inputs.tables.items()}
        languages = {
            name: [assignments[index] for index in indices]
            for name, assignments in self._languages.items()
            if all(index in assignments for index in indices)
        }
        inputs = PipelineInputs(columns, tables, [])
        pipeline = Pipeline(self._config.drop_contexts(), manifest, inputs, batch_cache, log.info, languages)
        self._check_model_revisions(pipeline)
        return pipeline

    def _check_model_revisions(self, pipeline: Pipeline) -> None:
        """Raise an error if a local pretrained model has changed since training, and warn if another one has."""
        for name, current in pipeline.get_model_revisions().items():
            trained_revision = self._model.description["revisions"].get(name, current["revision"])
            if current["revision"] == trained_revision or name in self._reported_revisions:
                continue
            if Path(current["model"]).is_dir():
                raise ChangedModelError(current["model"])
            log.warning("%s was trained with revision %s, and now has %s.", name, trained_revision, current["revision"])
            self._reported_revisions.add(name)

    def _iter_feature_batches(
        self, batches: Sequence[list[int]], on_progress: Callable[[int], object]
    ) -> Iterator[FeatureBatch]:
        for batch in batches:
            if feature_batch := self._extract_valid_segments(batch):
                yield feature_batch
            on_progress(len(batch))

    def _extract_valid_segments(self, batch: Sequence[int]) -> FeatureBatch | None:
        """Extract the features of ``batch``, and retry without the segments that fail. Return None if all do.

        The attempts share one cache, so no segment is computed twice.
        """
        items, batch_cache = self._get_items(batch), self._open_cache()
        while indices := [index for index in batch if index not in self.errors]:
            pipeline = self._create_pipeline(indices, items, batch_cache)
            try:
                self._measure_speech(pipeline, indices)
                if silent_indices := self._find_silent_segments(pipeline, indices):
                    self.errors |= dict.fromkeys(silent_indices, NO_SPEECH_ERROR)
                else:
                    return self._extract_features(pipeline)
            except DataError as error:
                self.errors |= get_row_errors(error, pipeline.manifest)
            finally:
                _release_audio(pipeline)
        return None

    def _measure_speech(self, pipeline: Pipeline, indices: Sequence[int]) -> None:
        for row, seconds in pipeline.iterate_speech_durations(self._device, include_pauses=False):
            self._speech_seconds[indices[row]] = min(seconds, self._speech_seconds[indices[row]])

    def _find_silent_segments(self, pipeline: Pipeline, indices: Sequence[int]) -> set[int]:
        """Return the indices of the segments without speech, if the model was trained on speech."""
        description = self._model.description
        if not description["expects_speech"]:
            return set()
        silent_indices = {indices[row] for row in pipeline.find_rows_without_speech(self._device)}
        # A window may contain only the edge of a word, which resembles no training clip.
        short_clip_seconds = min(description["clip_seconds"], default=0)
        for index in indices:
            segment = self._segments[index]
            if segment.clip and segment.kind == "window":
                window_seconds = segment.clip.sample_count / SAMPLE_RATE
                min_speech_seconds = min(
                    MIN_WINDOW_SPEECH_TO_CLIP_RATIO * short_clip_seconds, MIN_WINDOW_SPEECH_FRACTION * window_seconds
                )
                if self._speech_seconds[index] < min_speech_seconds:
                    silent_indices.add(index)
        return silent_indices

    def _extract_features(self, pipeline: Pipeline) -> FeatureBatch:
        trained_shapes = [shape for shape in self._model.spec.features if shape.name in pipeline.config.features]
        indices = pipeline.manifest.frame.index
        feature_set = dict(pipeline.prepare_features(self._device, trained_shapes))
        required_names = self._model.ensemble.pooled_names | {context.of for context in self._config.contexts.values()}
        for shape in trained_shapes:
            if shape.name not in required_names:  # This skips its frozen forward pass.
                zeros = np.zeros((len(indices), shape.depth * shape.width), np.float32)
                feature_set[shape.name] = FeatureValues(shape, zeros)
        source = PrecomputedFeatures(feature_set, len(indices), self._device)
        for trained, current in zip(trained_shapes, source.shapes, strict=True):
            if (trained.depth, trained.width, trained.columns) != (current.depth, current.width, current.columns):
                raise InputError(
                    f"Feature {trained.name!r} no longer has the columns that the model was trained on: expected "
                    f"{trained.depth} x {trained.width}, got {current.depth} x {current.width}."
                )
        transcripts = {name: list(step.items) for name, step in pipeline.derivations.items() if step.kind == "text"}
        features = source.read_rows(np.arange(len(indices)))
        sequences = self._sequence_reader.read_batch(pipeline, self._row_indices[indices].tolist())
        return FeatureBatch(features, self._model.ensemble.embed(sequences), pd.DataFrame(transcripts, index=indices))

    def _warn_about_missing_dialogues(self) -> None:
        dialogue_names = get_dialogue_names(self._manifest)
        row_count = sum(segment.kind == "row" and not dialogue_names[segment.row_index] for segment in self._segments)
        if row_count and len(self._segments) > 1:
            log.warning(
                f"{row_count} rows have no dialogue, and are scored as first turns. The model reads the preceding "
                "turns, so pass a manifest with the columns dialogue, turn and speaker."
            )

    def _assign_groups(self, stage: centering.CenteringStage) -> np.ndarray:
        """Return the centring group of each segment."""
        groups = centering.assign_segment_groups(self._manifest, self._segments, stage.statistics.by)
        if stage.statistics.by == "speaker":
            centering.validate_speaker_groups(self._manifest, self._segments, groups, stage)
        return groups

    def _is_too_short(self, indices: np.ndarray) -> np.ndarray:
        """Return the mask of the extracted segments ``indices`` that have too little speech for a prediction."""
        return self._speech_seconds[indices] < self._short_clip_rule.min_scored_seconds

    def _predict_batch(self, batch: FeatureBatch) -> pd.DataFrame:
        """Apply the ensemble, and withhold the predictions of the segments with too little speech.

        Those are rejected only here, so that they keep their transcripts and still serve as context, as in training.
        """
        rule, indices = self._short_clip_rule, batch.segment_indices
        probability_weights, width_factors = rule.compute_discounts(self._speech_seconds[indices])
        if self._centering_stages:
            is_small_group = batch.extra_columns[CENTERED_ON_COLUMN].to_numpy(int) < centering.MIN_RELIABLE_GROUP_SIZE
            # The intervals were calibrated only with the normalisation of training.
            width_factors[is_small_group | (not self._centering_stages[-1].is_trained)] = np.nan
        predictions = self._model.ensemble.predict(batch.features, batch.embeddings, probability_weights, width_factors)

        is_too_short = self._is_too_short(indices)
        for index in indices[is_too_short].tolist():
            self.errors[index] = rule.format_error(self._speech_seconds[index])
        predictions = predictions.set_axis(indices)[~is_too_short].reindex(indices)
        return pd.concat([predictions, batch.extra_columns], axis=1)


def _share_decoding(clips: Mapping[int, Clip], readers: Mapping[int | None, RecordingReader]) -> dict[int, _BatchAudio]:
    """Wrap ``clips``, by segment index, so that the first access decodes all of them in one pass for each channel."""

    @cache
    def decode_batch() -> dict[str, np.ndarray]:
        distinct_clips = {clip.key: clip for clip in clips.values()}
        return {
            key: readers[clip.recording.info.downmix.channel].read(clip.recording, clip.start, clip.stop)
            for key, clip in distinct_clips.items()
        }

    return {index: _BatchAudio(clip.key, clip.sample_count, decode_batch) for index, clip in clips.items()}


def _release_audio(pipeline: Pipeline) -> None:
    """Break the reference cycles that would keep a batch's decoded audio in memory until garbage collection."""
    for derivation in pipeline.derivations.values():
        derivation.items = ()
