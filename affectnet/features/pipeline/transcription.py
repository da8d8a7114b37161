"""Transcription with Whisper when the language is not specified, and the word error rate of transcripts.

The language is decided from all clips of a speaker or recording. The first pass transcribes each clip in the language
that Whisper detects for it, and keeps the language scores. Only clips whose decided language differs are transcribed
again. Each cache entry depends on one clip and its key alone.
"""

import json
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, cast, override

import numpy as np
import regex
import torch

from affectnet.derive import Transform, Whisper
from affectnet.derive.whisper.languages import decide_languages
from affectnet.errors import format_list
from affectnet.features.pipeline.cached_operation import CachedOperation, StoreResults
from affectnet.features.pipeline.config import PipelineConfig
from affectnet.features.pipeline.derivation import Derivation
from affectnet.features.pipeline.inputs import Column
from affectnet.io.cache import Cache
from affectnet.io.manifest import CORPUS, Manifest


class Detection(NamedTuple):
    """The first pass's result for one row.

    Attributes:
        text: The transcript in the detected language.
        language: The detected language.
        codes: The model's language codes, separated by spaces.
        scores: The log probability of each of ``codes``.
        corpus: The row's corpus, with its test rows as a separate corpus.
        group: The row's speaker or else its recording.
    """

    text: str
    language: str | None
    codes: str
    scores: np.ndarray
    corpus: str
    group: str


class LanguageAssignment(NamedTuple):
    """A row's decided ``language``, or None if there is no evidence. ``text`` is its transcript, if already known."""

    language: str | None
    text: str | None = None


class LanguageDetection(CachedOperation[Whisper]):
    """The first pass. ``audio_column`` is the manifest column from which the step's input derives."""

    progress_verb = "Deriving"
    audio_column: str

    def detect(self, device: torch.device) -> list[Detection]:
        """Return each row's detection. Every rank must call this."""
        results = {}
        for key, serialized_entry in self._read_all_entries(device):
            entry = json.loads(serialized_entry)
            results[key] = entry["text"], entry["language"], entry["codes"], np.array(entry["scores"], np.float32)
        labels = _label_rows(self.manifest, self.audio_column)
        return [Detection(*results[key], *row_labels) for key, row_labels in zip(self.keys, labels, strict=True)]

    @override
    def _compute_keys(self, variant: dict[str, Any], rows: Iterable[int]) -> Iterator[str]:
        return super()._compute_keys(variant | {"output": "language_detection"}, rows)

    @override
    def _compute_rows(self, rows: list[int], inputs: list[Any], store: StoreResults) -> None:
        entries = (
            {
                "text": transcript.text,
                "language": transcript.detected_language,
                "codes": " ".join(transcript.language_scores),
                "scores": [round(score, 3) for score in transcript.language_scores.values()],
            }
            for transcript in self.operation.transcribe(inputs, [None] * len(inputs))
        )
        store({row: json.dumps(entry).encode() for row, entry in zip(rows, entries, strict=True)})


class Transcription(Derivation):
    """The transcripts in the decided languages. Without ``assignments``, the languages are decided from ``column``."""

    def __init__(
        self,
        name: str,
        step: Whisper,
        column: Column,
        manifest: Manifest,
        cache: Cache,
        config: PipelineConfig,
        assignments: Sequence[LanguageAssignment] | None,
    ) -> None:
        super().__init__(name, step, column, manifest, cache)
        self.assignments = assignments
        self.decides_languages = assignments is None
        self.detection = LanguageDetection(name, step, column, manifest, cache)
        audio_column = step.input
        while audio_column in config.steps:
            audio_column = cast(Transform, config.steps[audio_column]).input
        self.detection.audio_column = audio_column

    def get_assignments(self, device: torch.device) -> Sequence[LanguageAssignment]:
        """Return each row's language, running the first pass if necessary. Every rank must call this."""
        if self.assignments is None:
            self.assignments = assign_languages(self.detection.detect(device))
        return self.assignments

    @override
    def materialize(self, device: torch.device) -> None:
        if self.items:
            return
        assignments = self.get_assignments(device)
        texts = {key: entry.decode() for key, entry in self._read_all_entries(device)}
        self.items = [
            texts[key] if text is None else text for key, (_, text) in zip(self.keys, assignments, strict=True)
        ]

    @cached_property
    def _rows_by_key(self) -> dict[str, list[int]]:
        """The rows that the first pass has not transcribed in their decided language, grouped by key."""
        assignments = self.assignments or ()
        return self._group_rows([row for row, assignment in enumerate(assignments) if assignment.text is None])

    def _get_language(self, row: int) -> str | None:
        return cast(Sequence[LanguageAssignment], self.assignments)[row].language

    @override
    def _compute_keys(self, variant: dict[str, Any], rows: Iterable[int]) -> Iterator[str]:
        for row in rows:
            yield from super()._compute_keys(variant | {"decided_language": self._get_language(row)}, [row])

    @override
    def _compute_rows(self, rows: list[int], inputs: list[Any], store: StoreResults) -> None:
        transcripts = self.detection.operation.transcribe(inputs, list(map(self._get_language, rows)))
        pairs = zip(rows, transcripts, strict=True)
        store({row: self._serialize_result(row, transcript.text) for row, transcript in pairs})


def assign_languages(detections: Sequence[Detection]) -> list[LanguageAssignment]:
    """Decide the language of each of ``detections``, and keep its text if that is already in this language."""
    codes = next((detection.codes.split() for detection in detections if detection.codes and detection.text), [])
    if not codes:
        return [LanguageAssignment(None, detection.text) for detection in detections]
    scores = np.zeros((len(detections), len(codes)), np.float32)
    for row, detection in enumerate(detections):
        if detection.text:  # The scores of a clip without speech are uninformative.
            scores[row] = detection.scores
    corpora = np.array([detection.corpus for detection in detections], object)
    decisions = decide_languages(scores, corpora, np.array([detection.group for detection in detections], object))
    corpora_with_speech = {detection.corpus for detection in detections if detection.text}
    assignments = []
    for detection, index in zip(detections, decisions, strict=True):
        language = codes[index] if detection.corpus in corpora_with_speech else None
        is_final = not (language and detection.codes) or detection.language == language
        assignments.append(LanguageAssignment(language, detection.text if is_final else None))
    return assignments


def count_languages(assignments: Iterable[LanguageAssignment]) -> dict[str, int]:
    """Return the number of rows for each language code, in descending order."""
    return dict(Counter(language for language, _ in assignments if language).most_common())


def format_languages(step_name: str, assignments: Sequence[LanguageAssignment]) -> Iterator[str]:
    """Yield the note on a step's decided languages, if it has any."""
    if counts := count_languages(assignments):
        summary = format_list(f"{language} for {count} clips" for language, count in counts.items())
        changed_count = sum(assignment.text is None for assignment in assignments)
        yield (
            f"Step {step_name!r} detected the language: {summary}. {changed_count} clips were detected differently in "
            "isolation, and take the language of their speaker, recording or corpus. Set Whisper's language to "
            "override this."
        )


def compute_word_error_rate(references: Sequence[str], hypotheses: Sequence[str]) -> tuple[float, int]:
    """Return the corpus-level word error rate and the number of non-empty references, ignoring case and punctuation.

    >>> compute_word_error_rate(["Don't go, Ann!", ""], ["dont... go on", "yes"])
    (0.3333333333333333, 1)
    """
    import jiwer

    pairs = zip(map(_normalize_transcript, references), map(_normalize_transcript, hypotheses), strict=True)
    scored_pairs = [(reference, hypothesis) for reference, hypothesis in pairs if reference]
    if not scored_pairs:
        return 0.0, 0
    scored_references, scored_hypotheses = zip(*scored_pairs, strict=True)
    return jiwer.wer(list(scored_references), list(scored_hypotheses)), len(scored_pairs)


def _normalize_transcript(text: str) -> str:
    without_apostrophes = regex.sub(r"['’]", "", unicodedata.normalize("NFKC", text).casefold())
    return " ".join(regex.sub(r"\p{P}", " ", without_apostrophes).split())


def _label_rows(manifest: Manifest, audio_column: str) -> list[tuple[str, str]]:
    """Return each row's corpus, and its speaker or else its recording.

    A corpus's test rows count as a separate corpus, so that they cannot change a training row's transcript.
    """
    corpora = manifest.get_strings(CORPUS) if manifest.has_column(CORPUS) else manifest.corpora
    speakers = [""] * len(corpora) if manifest.speakers is None else manifest.speakers
    rows = zip(corpora, manifest.splits, speakers, manifest.get_strings(audio_column), strict=True)
    return [
        (f"{split == 'test'}/{corpus}", f"speaker/{speaker}" if speaker else f"recording/{path}")
        for corpus, split, speaker, path in rows
    ]
