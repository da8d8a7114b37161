"""Columns that are computed from another column: a step's output, and audio after VAD and loudness normalisation."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, override

import numpy as np
import torch

from affectnet.derive.base import Transform
from affectnet.errors import InputError
from affectnet.features.pipeline.cached_operation import CachedOperation, StoreResults
from affectnet.features.pipeline.inputs import AudioItem
from affectnet.features.vad.detection import SUBFRAME_SAMPLES, AudioPreprocessingConfig, VadName, find_true_spans
from affectnet.io.audio.clips import Clip
from affectnet.io.cache import Cache
from affectnet.io.operation import ColumnKind, Failure, Operation


@dataclass(frozen=True)
class DerivedAudio:
    """An ``AudioItem`` whose waveform is a step's output in the cache."""

    key: str
    sample_count: int
    sort_key: tuple
    derivation: "Derivation"
    clip = None

    def load(self) -> np.ndarray:
        return self.derivation.read_waveform(self.key)


class Derivation(CachedOperation[Transform]):
    """A step's output, as a ``Column``.

    Texts and parses are computed eagerly, because their content is their key. Audio is computed when it is first read.
    """

    progress_verb = "Deriving"
    items: Sequence[AudioItem | str] = ()

    @property
    def kind(self) -> ColumnKind:
        return self.operation.writes

    def materialize(self, device: torch.device) -> None:
        if self.items:
            return
        self._device = device
        self.tolerates_failures = self.operation.passes_through_failures
        self.column.materialize(device)
        sources: Sequence[Any] = self.column.items
        pairs = zip(self.keys, sources, strict=True)
        if self.kind == "audio":
            self.items = [DerivedAudio(key, source.sample_count, source.sort_key, self) for key, source in pairs]
        else:
            texts = {key: entry.decode() for key, entry in self._read_all_entries(device)}
            self.items = [texts.get(key, source) for key, source in pairs]

    def prefetch(self, rows: Sequence[int], device: torch.device) -> None:
        if self.kind == "audio":
            unique_keys = list(dict.fromkeys(self.keys[row] for row in rows))
            self._compute_entries(self._find_missing_keys(unique_keys), device)

    def read_waveform(self, key: str) -> np.ndarray:
        """Return the derived waveform for ``key``, computing it if it is not cached."""
        entries = dict(self._read_entries([key], self._device))
        return np.frombuffer(entries[key], "<f4").copy()

    @override
    def _validate_entry(self, key: str, entry: bytes) -> bytes | None:
        if self.kind == "audio":
            return entry
        source = self.column.items[self._rows_by_key[key][0]]
        text = self.operation.validate_cached_result(source, entry.decode())
        return None if text is None else text.encode()

    @override
    def _compute_rows(self, rows: list[int], inputs: list[Any], store: StoreResults) -> None:
        def store_by_index(results: Mapping[int, Any]) -> None:
            store({rows[index]: self._serialize_result(rows[index], result) for index, result in results.items()})

        self.operation.derive_with_callback(inputs, store_by_index)

    def _serialize_result(self, row: int, result: Any) -> bytes | Failure:
        if isinstance(result, Failure):
            return result
        if self.kind != "audio":
            return result.encode(errors="replace")
        source = self.column.items[row]
        if isinstance(source, str) or np.shape(result) != (source.sample_count,):
            raise InputError(
                f"The step {self.name!r} must return as many samples as its input has, got shape {np.shape(result)}."
            )
        if not np.isfinite(result).all():
            return Failure("its audio is not finite", "fix or remove that row, or check the step's weights.")
        return np.asarray(result, "<f4").tobytes()


class AudioPreprocessor(Operation, stored_name="SpeechFinder"):
    """Voice activity detection and level measurement. ``AudioPreprocessingConfig`` describes the arguments."""

    reads = ("audio",)
    input = "audio"
    _device = torch.device("cpu")

    def __init__(self, trim_pauses: bool, normalize_level: bool, vad: VadName) -> None:
        self.trim_pauses = trim_pauses
        self.normalize_level = normalize_level
        self.vad = vad

    @override
    def get_cache_settings(self) -> dict[str, Any]:
        return {"trim_pauses": self.trim_pauses, "normalize_level": self.normalize_level}

    @override
    def get_cache_key_fields(self, cache: Cache) -> dict[str, Any]:
        fields = super().get_cache_key_fields(cache)
        if self.trim_pauses:
            fields["silero"] = _get_silero_version()
            if self.vad != "silero":  # Entries without this field were computed by Silero VAD alone.
                fields["vad"] = self.vad
        return fields

    @override
    def load(self, device: torch.device) -> None:
        self._device = device

    @torch.inference_mode()
    def analyze_waveforms(self, waveforms: Sequence[np.ndarray]) -> list[dict[str, Any]]:
        """Return the cache entry of each of ``waveforms``, with the fields of ``PreprocessedAudio``."""
        config = AudioPreprocessingConfig(self.trim_pauses, self.normalize_level, self.vad)
        results = config.analyze_waveforms(list(map(torch.from_numpy, waveforms)), self._device)
        return [
            {
                "spans": (find_true_spans(keep_mask.numpy()) * SUBFRAME_SAMPLES).clip(max=waveform.size).tolist(),
                "offset": float(waveform.mean()) if self.normalize_level else 0.0,
                "gain": float(gain),
                "has_speech": bool(has_speech),
            }
            for waveform, (keep_mask, gain, has_speech) in zip(waveforms, results, strict=True)
        ]


@dataclass(frozen=True)
class PreprocessedAudio:
    """An ``AudioItem`` that trims and normalises ``source`` when it is loaded.

    Attributes:
        spans: The start and stop sample of each span to keep.
        offset: The DC offset to subtract.
        gain: The factor to apply afterwards.
        has_speech: Whether any speech was detected.
    """

    key: str
    source: AudioItem
    spans: list[list[int]]
    offset: float
    gain: float
    has_speech: bool

    @property
    def sample_count(self) -> int:
        return sum(stop - start for start, stop in self.spans)

    @property
    def sort_key(self) -> tuple:
        return self.source.sort_key

    @property
    def clip(self) -> Clip | None:
        return self.source.clip

    def load(self) -> np.ndarray:
        waveform = self.source.load()
        trimmed = np.concatenate([waveform[start:stop] for start, stop in self.spans])
        return (trimmed - self.offset) * np.float32(self.gain)


class PreprocessedAudioColumn(CachedOperation[AudioPreprocessor]):
    """A ``Column`` of trimmed and normalised audio. Only the spans and gains are cached, not the waveforms."""

    progress_verb = "Detecting speech in"
    kind: ColumnKind = "audio"
    items: Sequence[PreprocessedAudio] = ()

    def materialize(self, device: torch.device) -> None:
        if self.items:
            return
        entries = {key: json.loads(entry) for key, entry in self._read_all_entries(device)}
        sources: Sequence[Any] = self.column.items
        items = []
        for key, source in zip(self.keys, sources, strict=True):
            entry = entries[key]
            items.append(
                PreprocessedAudio(key, source, entry["spans"], entry["offset"], entry["gain"], entry["has_speech"])
            )
        self.items = items

    def prefetch(self, rows: Sequence[int], device: torch.device) -> None:
        self.column.prefetch(rows, device)

    @override
    def _compute_rows(self, rows: list[int], inputs: list[Any], store: StoreResults) -> None:
        entries = self.operation.analyze_waveforms(inputs)
        store({row: json.dumps(entry).encode() for row, entry in zip(rows, entries, strict=True)})


@functools.cache
def _get_silero_version() -> str:
    return version("silero-vad")
