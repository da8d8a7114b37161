"""The served model: its start-up, its description, and the predictions for one request."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
from starlette.datastructures import UploadFile

from affectnet.errors import InputError
from affectnet.inference.export.synthetic_speech import synthesize_speech
from affectnet.inference.output_table import get_transcript_columns
from affectnet.inference.predictor import Predictor
from affectnet.inference.server.options import RequestOptions
from affectnet.inference.server.uploads import read_upload
from affectnet.inference.server.whisper_model import DEFAULT_WHISPER_MODEL, find_cached_whisper
from affectnet.inference.speakers.summary import summarize_speakers
from affectnet.io.audio.decoding import SAMPLE_RATE
from affectnet.io.tables.table import write_table
from affectnet.runtime.progress import suppress_progress_bars

WARM_UP_SECONDS = 3
TIMELINE_SUFFIXES = (".TextGrid", ".vtt")


class PredictionService:
    """A predictor with the models that requests may select. The constructor downloads and loads them.

    Args:
        predictor: The model to serve.
        is_ready_model: Whether that is the ready model, whose training data the page describes.
        whisper_model: The model of ``transcribe``. By default ``DEFAULT_WHISPER_MODEL``, provided that the served model
            needs transcripts or that its weights are already downloaded.
        language: The default language of the transcripts.
        diarization_model: The pipeline of ``speakers=auto``, which is otherwise unavailable.

    Raises:
        InputError: If a model cannot be loaded, or needs an input that cannot be computed from a recording.
    """

    def __init__(
        self,
        predictor: Predictor,
        is_ready_model: bool = False,
        whisper_model: str | None = None,
        language: str | None = None,
        diarization_model: str | None = None,
    ) -> None:
        self._predictor, self._is_ready_model = predictor, is_ready_model
        self._language, self._diarization_model = language, diarization_model
        config = predictor.trained_model.create_pipeline_config()
        self._needs_transcripts = "text" in config.input_columns.values()
        self._always_transcribes = self._needs_transcripts or bool(get_transcript_columns(config))
        self._whisper_model = whisper_model or (DEFAULT_WHISPER_MODEL if self._needs_transcripts or language else None)
        self._warm_up()
        if not (self._whisper_model or self._always_transcribes):
            self._whisper_model = find_cached_whisper(allow_download=is_ready_model)

    def _warm_up(self) -> None:
        """Predict for synthetic speech, which loads every model that was named."""
        waveform = synthesize_speech(WARM_UP_SECONDS)
        try:
            with suppress_progress_bars():
                arguments = self._get_transcription_arguments(bool(self._whisper_model), None)
                self._predictor.predict(waveform, sample_rate=SAMPLE_RATE, **arguments)
                if self._diarization_model:
                    arguments |= self._get_diarization_arguments()
                    self._predictor.predict(waveform, sample_rate=SAMPLE_RATE, speakers="auto", **arguments)
        except InputError as error:
            raise InputError(f"The model cannot be served, as it fails on a recording alone:\n{error}") from error

    def describe_model(self) -> dict[str, Any]:
        """Return the targets, the columns that can hold transcripts, and the options that requests can use."""
        model = self._predictor.trained_model
        config = model.create_pipeline_config(**self._get_transcription_arguments(bool(self._whisper_model), None))
        return {
            "is_ready_model": self._is_ready_model,
            "targets": [{"name": target.name, "classes": list(target.classes)} for target in model.spec.targets],
            "transcript_columns": get_transcript_columns(config),
            "always_transcribes": self._always_transcribes,
            "can_transcribe": self._always_transcribes or bool(self._whisper_model),
            "can_diarize": bool(self._diarization_model),
        }

    def predict_rows(self, options: RequestOptions) -> list[dict[str, Any]]:
        """Return the rows of ``Predictor.predict``."""
        with _create_request_directory() as directory:
            return _serialize_rows(self._predict_table(options, directory))

    def analyze_recording(self, options: RequestOptions) -> dict[str, Any]:
        """Return the ``rows``, their ``summary`` by speaker, and the text of the ``files`` to download, by suffix."""
        with _create_request_directory() as directory:
            paths = [directory / f"result{suffix}" for suffix in TIMELINE_SUFFIXES]
            table = self._predict_table(options, directory, timeline=paths)
            write_table(directory / "result.csv", table)
            files = {path.suffix: path.read_bytes().decode() for path in directory.glob("result.*")}
        summary = []
        if "end" in table:  # Without speakers, the summary is that of the whole recording.
            summary = _serialize_rows(summarize_speakers(table if options.speakers else table.assign(speaker="all")))
        return {"rows": _serialize_rows(table), "summary": summary, "files": files}

    def _predict_table(self, options: RequestOptions, directory: Path, **arguments: Any) -> pd.DataFrame:
        recording = read_upload(options.audio)
        source = BytesIO(recording.content)
        source.name = recording.name
        arguments |= self._get_transcription_arguments(options.transcribe, options.language)
        if isinstance(options.speakers, UploadFile):
            arguments["speakers"] = directory / "speakers.rttm"
            arguments["speakers"].write_bytes(read_upload(options.speakers).content)
        else:
            arguments["speakers"] = options.speakers
        if options.speakers == "auto":
            arguments |= self._get_diarization_arguments()
        table = self._predictor.predict(
            source,
            center=options.center,
            whole=options.whole,
            window=options.window,
            hop=options.hop,
            channel=options.channel,
            **arguments,
        )
        table["error"] = table["error"].str.replace(f"{directory}{os.sep}", "")
        return table

    def _get_transcription_arguments(self, is_requested: bool, language: str | None) -> dict[str, Any]:
        if self._needs_transcripts or (is_requested and not self._always_transcribes):
            if not self._whisper_model:
                raise InputError("Transcription is not available. Start the server with --transcribe.")
            return {"transcribe": self._whisper_model, "language": language or self._language}
        return {"language": language}  # Predictor.predict rejects a language without transcription.

    def _get_diarization_arguments(self) -> dict[str, Any]:
        if not self._diarization_model:
            raise InputError("speakers=auto is not available. Start the server with --diarization_model.")
        return {"diarization_model": self._diarization_model}


@contextmanager
def _create_request_directory() -> Iterator[Path]:
    """Yield a private temporary directory for the RTTM file and the outputs, and remove its path from errors."""
    with TemporaryDirectory(prefix="affectnet-") as directory:
        try:
            yield Path(directory)
        except InputError as error:
            raise InputError(str(error).replace(f"{directory}{os.sep}", "")) from error


def _serialize_rows(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Return the rows of ``table`` with None for missing values, since JSON has no NaN."""
    return [{name: None if pd.isna(cell) else cell for name, cell in row.items()} for row in table.to_dict("records")]
