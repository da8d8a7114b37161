"""The feature pipeline, which connects steps and features to a manifest's columns and to the cache."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np
import pandas as pd
import torch

from affectnet.derive import Transform, Whisper
from affectnet.features.base import NO_LAYER, Extractor, FeatureShape, FeatureValues, Tally
from affectnet.features.encoder import Encoder
from affectnet.features.pipeline.cached_operation import CachedOperation
from affectnet.features.pipeline.config import PipelineConfig
from affectnet.features.pipeline.derivation import AudioPreprocessor, Derivation, PreprocessedAudioColumn
from affectnet.features.pipeline.extraction import Extraction, FeatureSet, TallyExtraction, add_context_features
from affectnet.features.pipeline.inputs import AudioItem, Column, PipelineInputs, get_content_key
from affectnet.features.pipeline.transcription import (
    LanguageAssignment,
    Transcription,
    compute_word_error_rate,
    count_languages,
    format_languages,
)
from affectnet.features.vad.detection import NO_PREPROCESSING
from affectnet.io.audio.decoding import SAMPLE_RATE
from affectnet.io.cache import Cache, digest_json
from affectnet.io.manifest import Manifest

# The manifest column against which transcripts are scored.
REFERENCE_COLUMN = "text"


class Pipeline:
    """The steps and features of ``config``, bound to the rows of ``manifest``. It never sees labels.

    The constructor resolves the revision of each pretrained model, but loads none.

    Args:
        config: The features and steps.
        manifest: The rows.
        inputs: The result of ``read_inputs``.
        cache: The feature cache.
        add_note: Receives messages for the user.
        languages: By Whisper step, each row's language, if it was decided from more rows than these.
    """

    def __init__(
        self,
        config: PipelineConfig,
        manifest: Manifest,
        inputs: PipelineInputs,
        cache: Cache,
        add_note: Callable[[str], None],
        languages: Mapping[str, Sequence[LanguageAssignment]] | None = None,
    ) -> None:
        self.config = config
        self.manifest = manifest
        self.columns: dict[str, Column] = dict(inputs.columns)
        self.derivations: dict[str, Derivation] = {}
        self.transcriptions: dict[str, Transcription] = {}
        self.preprocessed_audio: dict[str, PreprocessedAudioColumn] = {}
        self.features: dict[str, Extraction | TallyExtraction] = {}
        self.word_error_rates: dict[str, float] = {}
        self._tables = inputs.tables
        self._turns = inputs.turns
        self._frames = inputs.frames
        self._add_note = add_note
        self._connect_steps(cache, languages or {})
        self._connect_audio_preprocessing(cache)
        self._connect_features(cache)
        self._share_forward_passes()

    def prepare_features(
        self, device: torch.device, trained_shapes: Sequence[FeatureShape] = (), training_rows: np.ndarray | None = None
    ) -> FeatureSet:
        """Run the steps and the VAD, and compute all features except the extractors. Every rank must call this.

        Args:
            device: The device for pretrained models.
            trained_shapes: A trained model's shapes, which fix each tally's columns and each Context's outlier limits.
            training_rows: The rows from which a Context estimates its outlier limits instead.

        Returns:
            Each feature by name: an ``Extraction`` that is computed on demand, or its values.
        """
        self._note_uncached_operations()
        self._materialize_columns(device)
        trained_columns = {(shape.name, shape.kind): shape.columns for shape in trained_shapes}
        features: dict[str, Extraction | FeatureValues] = {}
        for name, feature in self.config.drop_contexts().features.items():
            extraction, kind = self.features.get(name), feature.stored_name
            if isinstance(extraction, TallyExtraction):
                table, notes = extraction.compute_table(trained_columns.get((name, kind)), device)
                for note in notes:
                    self._add_note(note)
                features[name] = _wrap_table(name, kind, table, extraction.key_fields)
            else:
                features[name] = extraction or _wrap_table(name, kind, self._tables[name], None)
        if self._turns is not None:
            contexts = self.config.contexts
            features = add_context_features(features, contexts, self._turns, device, trained_shapes, training_rows)
        return {name: features[name] for name in self.config.features}

    def find_rows_without_speech(self, device: torch.device) -> list[int]:
        """Return the rows in which the VAD rejects any of the manifest's clips. Without trimming there are none."""
        rows: set[int] = set()
        for name, column in self.preprocessed_audio.items():
            if name in self.config.input_columns:
                column.materialize(device)
                rows.update(row for row, item in enumerate(column.items) if not item.has_speech)
        return sorted(rows)

    def iterate_speech_durations(
        self, device: torch.device, include_pauses: bool = True
    ) -> Iterator[tuple[int, float]]:
        """Yield the row index and the speech duration in seconds of each of the manifest's clips.

        With ``include_pauses``, the duration is from the first speech to the last. Otherwise it is the trimmed length.
        """
        for name, kind in self.config.input_columns.items():
            if kind != "audio":
                continue
            if column := self.preprocessed_audio.get(name):
                column.materialize(device)
                sample_counts = [
                    item.spans[-1][1] - item.spans[0][0] if include_pauses else item.sample_count
                    for item in column.items
                ]
            else:
                sample_counts = [cast(AudioItem, item).sample_count for item in self.columns[name].items]
            yield from enumerate(sample_count / SAMPLE_RATE for sample_count in sample_counts)

    def get_model_revisions(self) -> dict[str, dict[str, str]]:
        """Return the name and revision of each pretrained model, by feature name or by ``derive.STEP``."""
        return {
            name: {"model": cached.operation.model, "revision": cached.key_fields["revision"]}
            for name, cached in self._operations.items()
            if "revision" in cached.key_fields
        }

    def count_languages(self) -> dict[str, dict[str, int]]:
        """Return each Whisper step's row counts by decided language. Requires ``prepare_features``."""
        return {name: count_languages(step.assignments or ()) for name, step in self.transcriptions.items()}

    def get_custom_code_hashes(self) -> str:
        """Return the digests of the source of all custom steps and features, separated by spaces."""
        return " ".join(
            cached.key_fields[field]
            for cached in self._operations.values()
            for field in ("source", "dependencies")
            if field in cached.key_fields
        )

    def compute_fingerprint(self, rows: np.ndarray) -> str:
        """Return a digest of all feature inputs of ``rows``. Requires ``prepare_features``."""
        keys = [[get_content_key(cached.column.items[row]) for row in rows] for cached in self.features.values()]
        tables = [hashlib.sha256(table.to_numpy()[rows].tobytes()).hexdigest() for table in self._tables.values()]
        dialogues = [self._turns.select_rows(rows).get_cache_key_fields()] if self._turns else []
        frames = [
            [hashlib.sha256(sequences[row].tobytes()).hexdigest() for row in rows]
            for _, sequences in sorted(self._frames.items())
        ]
        return digest_json([keys, tables, *dialogues, *frames])

    @property
    def _operations(self) -> dict[str, CachedOperation[Any]]:
        steps = {f"derive.{name}": derivation for name, derivation in self.derivations.items()}
        return {**steps, **self.features}

    def _connect_steps(self, cache: Cache, languages: Mapping[str, Sequence[LanguageAssignment]]) -> None:
        for name, step in self.config.steps.items():
            if not isinstance(step, Transform):
                continue
            source = self.columns[step.input]
            derivation = Derivation(name, step, source, self.manifest, cache)
            if isinstance(step, Whisper) and step.needs_language_decision(cache):
                derivation = Transcription(name, step, source, self.manifest, cache, self.config, languages.get(name))
                self.transcriptions[name] = derivation
            self.columns[name] = self.derivations[name] = derivation

    def _connect_audio_preprocessing(self, cache: Cache) -> None:
        """Preprocess the audio columns that features read. Steps receive the original audio."""
        preprocessing = self.config.audio_preprocessing
        if preprocessing == NO_PREPROCESSING:
            return
        names = {feature.input for feature in self.config.features.values() if isinstance(feature, Extractor)}
        if preprocessing.trim_pauses:  # Whether a clip has speech matters even if only a step reads it.
            names.update(self.config.input_columns)
        for name, column in self.columns.items():
            if column.kind == "audio" and name in names:
                operation = AudioPreprocessor(
                    preprocessing.trim_pauses, preprocessing.normalize_level, preprocessing.vad
                )
                self.preprocessed_audio[name] = PreprocessedAudioColumn(name, operation, column, self.manifest, cache)

    def _connect_features(self, cache: Cache) -> None:
        for name, feature in self.config.features.items():
            if isinstance(feature, Extractor):
                column = self.preprocessed_audio.get(feature.input) or self.columns[feature.input]
                self.features[name] = Extraction(name, feature, column, self.manifest, cache)
            elif isinstance(feature, Tally):
                self.features[name] = TallyExtraction(name, feature, self.columns[feature.input], self.manifest, cache)

    def _share_forward_passes(self) -> None:
        """Give encoders that differ only in ``layer`` the same ``max_layer``, so that they share cache entries."""
        groups: dict[str, list[Encoder]] = {}
        for cached in self.features.values():
            if isinstance(cached.operation, Encoder):
                groups.setdefault(digest_json([cached.key_fields, cached.operation.input]), []).append(cached.operation)
        for encoders in groups.values():
            layers = [encoder.layer for encoder in encoders if isinstance(encoder.layer, int)]
            for encoder in encoders:
                encoder.max_layer = max(layers) if len(layers) == len(encoders) else None

    def _note_uncached_operations(self) -> None:
        for name, cached in self._operations.items():
            if "nonce" in cached.key_fields:
                self._add_note(
                    f"{name!r} is recomputed in every run, because its code or its state cannot be hashed. To cache "
                    f"it, define {type(cached.operation).__name__} in a module, create models and connections in "
                    "load(), and restart Python after editing the source."
                )

    def _materialize_columns(self, device: torch.device) -> None:
        for derivation in self.derivations.values():
            derivation.materialize(device)
            if derivation.kind == "text":
                self._summarize_texts(derivation)
        for name, column in self.preprocessed_audio.items():
            column.materialize(device)
            if count := sum(not item.has_speech for item in column.items):
                self._add_note(
                    f"No speech was detected in {count} of {len(column.items)} clips in {name!r}, so they are not "
                    "trimmed."
                )

    def _summarize_texts(self, derivation: Derivation) -> None:
        """Add notes on a step's text output, and record the word error rate of a transcript."""
        name, texts = derivation.name, list(map(str, derivation.items))
        if isinstance(derivation, Transcription) and derivation.decides_languages and derivation.assignments:
            for note in format_languages(name, derivation.assignments):
                self._add_note(note)
        if failure_count := sum(key in derivation.failures for key in derivation.keys):
            self._add_note(f"Step {name!r} failed on {failure_count} rows, which keep their input text.")
        if empty_count := texts.count(""):
            self._add_note(f"Step {name!r} returned no text for {empty_count} of {len(texts)} rows.")
        if _derives_from_audio(derivation) and self.manifest.has_column(REFERENCE_COLUMN):
            rate, row_count = compute_word_error_rate(list(self.manifest.get_strings(REFERENCE_COLUMN)), texts)
            if row_count:
                self.word_error_rates[name] = rate
                self._add_note(
                    f"Step {name!r}: word error rate {rate:.1%} against the column {REFERENCE_COLUMN!r}, on "
                    f"{row_count} rows."
                )


def _derives_from_audio(column: Column) -> bool:
    return column.kind == "audio" or (isinstance(column, Derivation) and _derives_from_audio(column.column))


def _wrap_table(name: str, kind: str, table: pd.DataFrame, key_fields: dict[str, Any] | None) -> FeatureValues:
    """Convert ``table`` to a feature. ``key_fields`` is a tally's, or None for a table from the user."""
    columns = tuple(map(str, table.columns))
    # These two fields of a custom class vary between runs, which must not invalidate a checkpoint.
    settings = key_fields and {key: value for key, value in key_fields.items() if key not in {"nonce", "dependencies"}}
    fingerprint = digest_json([settings, columns])
    shape = FeatureShape(name, kind, NO_LAYER, 1, len(columns), fingerprint, columns, is_user_table=key_fields is None)
    return FeatureValues(shape, table.to_numpy())
