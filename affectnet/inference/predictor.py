"""The public interface for prediction."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import pandas as pd
import torch

from affectnet.errors import InputError
from affectnet.features.pipeline.config import PipelineConfig
from affectnet.inference import inputs, output_table, segmentation
from affectnet.inference.centering import create_centering_stages
from affectnet.inference.inputs import PredictionInput, Source
from affectnet.inference.scoring import SegmentScorer
from affectnet.inference.speakers.sources import create_speaker_source, validate_speaker_options
from affectnet.inference.speakers.turns import TurnSegmenter
from affectnet.inference.timeline import TimelineWriter, parse_timeline_patterns
from affectnet.inference.trained_model import TrainedModel
from affectnet.inference.unscored_sound import SoundCoverage
from affectnet.io.cache import Cache, MemoryCache
from affectnet.io.config.class_paths import LocalPath
from affectnet.io.manifest_options import ManifestOptions, validate_manifest_options
from affectnet.io.tables.table import InMemoryTable, TableSource
from affectnet.runs.checkpoints import load_checkpoint
from affectnet.runtime.distributed import single_process_mode
from affectnet.runtime.progress import suppress_progress_bars

# All predictors share this lock, because an encoder holds per-batch state and sets process-wide backend flags.
_PREDICTION_LOCK = threading.RLock()


class Predictor:
    """A trained model with its preprocessing steps and feature extractors, for inference on new data.

    An end-to-end model's encoders are loaded at once, and other pretrained models on first use. All stay loaded between
    calls. Calls from several threads are serialised.

    Args:
        checkpoint: A run's ``model.ckpt``, a directory that ``export`` wrote, or the name of such an export on the
            Hugging Face Hub, as ``OWNER/NAME`` or ``OWNER/NAME@REVISION``. By default, and for ``"pretrained"``, the
            ready model of seven emotions, whose encoder is downloaded on first use.
        trust: Allow the checkpoint to import classes from outside affectnet, and to send text to the endpoint of a
            ``Rewrite`` step.
        fold: Use only the ensemble members of this fold. By default all members are averaged.
        device: The device of the pretrained encoders. By default a GPU if one is available.
        cache_dir: Store extracted features and transcripts in this cache. By default nothing is written to disk.
        local_paths: The run's classes that exist only in this process. ``Run.predictor`` sets this.

    Raises:
        InputError: If the checkpoint is missing, damaged or unfinished, or needs ``trust``.

    Example:
        ```python
        predictor = Predictor("runs/mine/model.ckpt")
        table = predictor.predict(["a.wav", "b.wav"])
        ```
    """

    def __init__(
        self,
        checkpoint: str | Path | None = None,
        trust: bool = False,
        fold: int | None = None,
        device: str | None = None,
        cache_dir: str | Path | None = None,
        *,
        local_paths: Mapping[str, LocalPath] | None = None,
    ) -> None:
        loaded_checkpoint = load_checkpoint(checkpoint, allow_export=True, allow_unfinished=False)
        self._device = _resolve_device(device)
        self._model = TrainedModel(loaded_checkpoint, fold, trust, local_paths or {}, self._device)
        self._open_cache: Callable[[], Cache] = MemoryCache
        if cache_dir:
            self._open_cache = partial(Cache, Path(cache_dir).expanduser().absolute())
            self._open_cache()  # An unusable directory is reported here, not in the first call.
        self._training_manifest_path: Path | None = None

    @property
    def trained_model(self) -> TrainedModel:
        """The ensemble, with its targets and its pipeline."""
        return self._model

    @classmethod
    def _from_run(
        cls,
        checkpoint: str | Path,
        trust: bool,
        run_path: Path,
        data_config: Mapping[str, Any],
        local_paths: Mapping[str, LocalPath],
    ) -> Self:
        """Create a predictor that reads a run's cache without writing to it, and recognises the run's manifest rows."""
        predictor = cls(checkpoint, trust, local_paths=local_paths)
        if data_config["cache_dir"]:
            predictor._open_cache = partial(MemoryCache, run_path / Path(data_config["cache_dir"]).expanduser())
        if not isinstance(data_config["manifest"], dict):
            predictor._training_manifest_path = run_path / data_config["manifest"]
        return predictor

    def predict(
        self,
        source: Source = None,
        texts: str | Sequence[str] | None = None,
        *,
        sample_rate: int | None = None,
        transcribe: str | None = None,
        language: str | None = None,
        whole: bool = False,
        window: float | None = None,
        hop: float | None = None,
        files: Mapping[str, str | Path] | None = None,
        channel: int | str | None = None,
        sheet: str | None = None,
        audio_root: str | Path | None = None,
        audio_path: str | None = None,
        speaker_pattern: str | None = None,
        speakers: str | Path | None = None,
        diarization_model: str | Path | None = None,
        center: Literal["speaker"] | None = None,
        timeline: str | Path | Sequence[str | Path] | None = None,
        overwrite: bool = False,
    ) -> pd.DataFrame:
        """Predict the targets for recordings, texts or the rows of a manifest.

        A recording that is much longer than the training clips is segmented into utterances at its pauses, unless it
        has ``start`` and ``end`` times, or ``whole`` or ``window`` is set. With ``speakers``, it is first split
        into turns, and each turn is treated in that way.

        Args:
            source: An audio file, a directory of audio files, a manifest as a file or DataFrame, an array of samples,
                the content of an audio file as bytes or a binary file object, or a list of recordings.
            texts: One transcript for each recording, or the only input of a text model. A manifest has its own.
            sample_rate: The sample rate of the arrays in ``source``, in Hz.
            transcribe: A Whisper model, as a directory, ``OWNER/NAME`` or ``OWNER/NAME@REVISION``. Its transcripts are
                added to the table, and replace any text input.
            language: The language to transcribe. By default the Whisper model's own, and otherwise it is detected.
            whole: Do not segment long recordings into utterances.
            window: Predict for sliding windows of this duration, in seconds.
            hop: The interval between the starts of two windows, in seconds. By default ``window``.
            files: The file that covers these rows, for each ``FeatureTable`` or ``Conllu`` by name.
            channel: The audio channel, as for ``data.channel``. By default the one that the model was trained with,
                or all with ``speakers``.
            sheet: The sheet that holds the manifest, if a workbook has several candidates.
            audio_root: The base directory of relative audio paths. By default the directory of a manifest file, and
                otherwise the working directory.
            audio_path: A path template for a manifest of bare file names, as for ``data.audio_path``.
            speaker_pattern: A regular expression that finds the speaker in a file name, as for
                ``data.speaker_pattern``. It fills the column ``speaker``, which speaker normalisation uses.
            speakers: Who spoke when: an RTTM file or a directory of them, ``"channels"`` for one speaker on each
                channel, or ``"auto"`` for pyannote.audio. It fills the columns ``speaker`` and ``overlap``.
            diarization_model: The pyannote pipeline for ``speakers="auto"``, as a directory or a name on the Hugging
                Face Hub. By default pyannote/speaker-diarization-community-1.
            center: ``"speaker"`` subtracts from each row's features the offset of that speaker's other rows in this
                call. That removes a speaker's constant mood along with their voice.
            timeline: One or more files to write for each recording: .png, .pdf, .svg, .TextGrid or .vtt. ``{name}`` in
                a path is replaced by the recording's name.
            overwrite: Replace existing timeline files.

        Returns:
            A table with one row for each input, utterance or window. It starts with the input's identifying columns,
            and with ``start`` and ``end`` for segments. Each target has the columns ``TARGET`` and ``TARGET_sd``, the
            standard deviation over the ensemble. A rating adds ``TARGET_low`` and ``TARGET_high``, a 90% prediction
            interval, and a class target adds ``TARGET_prob_CLASS``. A row without a prediction has the reason in
            ``error``. ``attrs["unscored_sound"]`` lists the intervals of segmented recordings that contain sound but
            have no row.

        Raises:
            InputError: If an argument is invalid, or the input lacks a column that the model needs. A problem with a
                single row is reported in ``error`` instead.
        """
        if whole and window is not None:
            raise InputError(f"--whole and --window are mutually exclusive, got both, with window={window}.")
        model = self._model
        centering_stages = create_centering_stages(model, center)
        manifest_source = inputs.as_manifest_source(source)
        training_options = model.find_training_options(manifest_source)
        is_training_manifest = training_options is not None
        options = training_options or model.manifest_options.drop_file_options()
        options = _override_options(
            options if speakers is None else replace(options, channel=None),  # Speakers may be on any channel.
            audio_root,
            channel=channel,
            sheet=sheet,
            audio_path=audio_path,
            speaker_pattern=speaker_pattern,
        )

        with _PREDICTION_LOCK, single_process_mode():
            config = model.create_pipeline_config(transcribe, language)
            timeline_patterns = parse_timeline_patterns(timeline, has_audio=bool(inputs.get_audio_columns(config)))
            validate_speaker_options(speakers, diarization_model, speaker_pattern, config, model.spec.targets)

            # Read the input, and set aside the invalid rows.
            if manifest_source is None:
                request = inputs.create_input(source, texts, sample_rate, config, options)
            else:
                request = self._read_manifest(manifest_source, config, options)
            request = inputs.match_model_inputs(request, config, model.spec, files or {}, is_training_manifest)
            segmentation.validate_window(config, window, hop)
            with suppress_progress_bars(len(request.manifest.frame) == 1):
                rows = inputs.read_valid_rows(request, config, model.spec, model.learned_columns, self._open_cache())

            # Divide the rows into the segments that get a prediction each.
            segments = segmentation.create_row_segments(rows, config)
            recordings = [segment.clip.recording for segment in segments if segment.clip]
            timeline_writer = TimelineWriter(timeline_patterns, recordings, overwrite)
            coverage, analyze_frames = SoundCoverage(), segmentation.create_frame_analyzer(config, self._device)
            turn_segmenter = None
            if speakers is not None:
                turn_segmenter = TurnSegmenter(
                    create_speaker_source(
                        speakers, diarization_model, rows, segments, analyze_frames, self._open_cache(), self._device
                    )
                )
                rows, segments = turn_segmenter.split_rows(rows, segments)
            if window is not None:
                segments = segmentation.split_into_windows(segments, window, window if hop is None else hop)
            elif not (whole or is_training_manifest):
                segments = segmentation.split_into_utterances(
                    segments, rows.manifest, config, model.description, coverage, analyze_frames
                )
            if turn_segmenter:
                segments = turn_segmenter.mark_overlap(segments)

            # Extract the features, and apply the ensemble.
            scorer = SegmentScorer(model, config, rows, segments, self._device, self._open_cache, centering_stages)
            with model.keep_models_loaded():
                batch_predictions = scorer.predict()

            # Assemble the output.
            output_rows = output_table.list_output_rows(rows, segments, scorer.errors)
            output_table.log_errors(output_rows, request.manifest)
            table = output_table.build_table(
                output_rows, batch_predictions, request, config, model, bool(centering_stages), speakers is not None
            )
            timeline_writer.write(output_rows, table, request.manifest, config, model.spec.targets)
            output_segments = [row.segment for row in output_rows if row.segment]
            table.attrs["unscored_sound"] = coverage.report_unscored(
                (segment.row_index, segment.clip) for segment in output_segments
            )
            return table

    def _read_manifest(self, source: TableSource, config: PipelineConfig, options: ManifestOptions) -> PredictionInput:
        table_features = [shape for shape in self._model.spec.features if shape.is_user_table]
        columns = [*config.input_columns, *(column for shape in table_features for column in shape.columns)]
        manifest = inputs.read_input_manifest(source, columns, options)
        if self._training_manifest_path and isinstance(source, InMemoryTable) and not options.audio_root:
            manifest = inputs.infer_training_audio_root(
                manifest,
                inputs.get_audio_columns(config),
                self._training_manifest_path,
                self._model.description["manifest"],
                self._model.manifest_options,
            )
        return PredictionInput(manifest)


def _resolve_device(device: str | None) -> torch.device:
    try:
        return torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"device={device!r} cannot be used ({error}). Use cpu, cuda or mps.") from error


def _override_options(options: ManifestOptions, audio_root: str | Path | None, **overrides: Any) -> ManifestOptions:
    """Return ``options`` with the arguments of ``predict`` that are not None."""
    if audio_root is not None:
        directory = Path(audio_root).expanduser()
        if not directory.is_dir():
            raise InputError(f"audio_root must be the base directory of the audio paths, got {str(audio_root)!r}.")
        overrides["audio_root"] = str(directory.absolute())
    options = replace(options, **{name: value for name, value in overrides.items() if value is not None})
    validate_manifest_options(options)
    return options
