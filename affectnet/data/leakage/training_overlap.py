"""Overlap between test rows and a checkpoint's training data, which the checkpoint stores only as short digests."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from affectnet.data.corpus import Corpus
from affectnet.data.leakage.duplicates import ALLOW_SHARED_AUDIO_HINT, AudioInterval, DuplicateIndex
from affectnet.data.leakage.speakers import summarize_duplicates, summarize_speaker_overlap
from affectnet.data.spec import TrainingDigests
from affectnet.errors import ValidationIssue
from affectnet.features.pipeline.inputs import get_content_key
from affectnet.io.audio.fingerprints import deserialize_fingerprints, serialize_fingerprints
from affectnet.io.cache import digest_json
from affectnet.io.manifest import Manifest
from affectnet.io.normalization import normalize_speaker
from affectnet.runs.notes import Note, NoteCode

# Both constants are part of the checkpoint format.
DIGEST_LENGTH = 12
DIGESTED_COLUMN_COUNT = 16


def compute_training_digests(corpus: Corpus, duplicates: DuplicateIndex, rows: np.ndarray) -> TrainingDigests:
    """Digest the speakers, ids, audio and features of the training and validation ``rows``."""
    manifest, row_set = corpus.manifest, set(rows.tolist())
    speakers = set() if manifest.speakers is None else _add_unprefixed_names(manifest, manifest.speakers[rows])
    intervals = {
        f"{interval.source}:{interval.start}:{interval.stop}"
        for interval in _get_stored_intervals(duplicates)
        if interval.row in row_set
    }
    feature_digests = {
        digest
        for digests in duplicates.feature_duplicates.identifying_digests
        for digest in digests[digests.index.isin(rows)]
    }
    return TrainingDigests(
        speakers=_join_digests(speakers),
        ids="" if manifest.ids_are_row_numbers else _join_digests(manifest.ids[rows]),
        rows=_join_digests(_serialize_rows(corpus, rows)),
        audio_intervals=" ".join(sorted(intervals)),
        audio_fingerprints=duplicates.audio_duplicates.serialize_fingerprints(row_set)
        if duplicates.audio_duplicates
        else "",
        features=" ".join(sorted(feature_digests)),
    )


def merge_training_digests(first: TrainingDigests, second: TrainingDigests) -> TrainingDigests:
    """Return the digests of the rows of two fits, of which one started from the other."""

    def merge_sets(*serialized_sets: str) -> str:
        return " ".join(sorted({item for serialized in serialized_sets for item in serialized.split()}))

    fingerprints = deserialize_fingerprints(first.audio_fingerprints) + deserialize_fingerprints(
        second.audio_fingerprints
    )
    return TrainingDigests(
        speakers=merge_sets(first.speakers, second.speakers),
        ids=merge_sets(first.ids, second.ids),
        rows=merge_sets(first.rows, second.rows),
        audio_intervals=merge_sets(first.audio_intervals, second.audio_intervals),
        audio_fingerprints=serialize_fingerprints(fingerprints),
        features=merge_sets(first.features, second.features),
    )


class TrainingOverlap:
    """The overlap between a corpus of test rows and the training and validation rows of a checkpoint.

    Args:
        corpus: The test rows.
        duplicates: The index of ``corpus``.
        digests: The checkpoint's digests.
        is_same_manifest: Whether the checkpoint was trained on the manifest that ``corpus`` comes from.
    """

    def __init__(
        self, corpus: Corpus, duplicates: DuplicateIndex, digests: TrainingDigests, is_same_manifest: bool
    ) -> None:
        self._manifest, self._digests = corpus.manifest, digests
        self._is_same_manifest = is_same_manifest
        audio_rows = set(_find_overlapping_rows(digests, duplicates, corpus.manifest.unknown_speaker_mask))
        if duplicates.audio_duplicates:
            audio_rows |= duplicates.audio_duplicates.find_matching_rows(digests.audio_fingerprints)
        training_features = set(digests.features.split())
        feature_rows = {
            row
            for table_digests in duplicates.feature_duplicates.digests
            for row in table_digests.index[table_digests.isin(training_features)]
        }
        self._audio_rows, self._feature_rows = sorted(audio_rows), sorted(feature_rows - audio_rows)
        # Many corpora have a speaker 03 and a row 1, so equal names indicate overlap only within one corpus.
        row_digests = map(_digest_text, _serialize_rows(corpus, np.arange(len(corpus.manifest.ids))))
        self._is_same_corpus = (
            is_same_manifest
            or bool(audio_rows or feature_rows)
            or not set(digests.rows.split()).isdisjoint(row_digests)
        )

    def find_leakage(self, source: str = "the checkpoint") -> Iterator[tuple[int, ValidationIssue]]:
        """Yield each row whose audio or features ``source`` was trained or validated on, with its issue."""
        hint = f"set the split of these rows to 'unused'. {ALLOW_SHARED_AUDIO_HINT}"
        for subject, rows in (("recording", self._audio_rows), ("features", self._feature_rows)):
            message = f"{source} was trained or validated on the same {subject}"
            yield from ((row, self._manifest.create_issue(row, message, hint)) for row in rows)

    def summarize(self) -> tuple[list[Note], Note]:
        """Return the notes on the test rows, and the note on speaker independence."""
        ids = self._manifest.ids
        notes = [Note(f"The checkpoint is scored on {len(ids)} test rows.", NoteCode.SPLIT_RULE)]
        training_ids = set(self._digests.ids.split())
        repeated_count = sum(_digest_text(row_id) in training_ids for row_id in ids) if self._is_same_corpus else 0
        if repeated_count:
            message = f"{repeated_count} of them have the id of a training or validation row. This inflates the scores."
            notes.append(Note(message, NoteCode.REPEATED_IDS))
        duplicate_notes, speaker_note = summarize_duplicates(
            self._summarize_speakers(), len(self._audio_rows), len(self._feature_rows)
        )
        return notes + duplicate_notes, speaker_note

    def _summarize_speakers(self) -> Note:
        manifest, training_speakers = self._manifest, set(self._digests.speakers.split())
        labels = set(manifest.get_strings("speaker").str.lower()) if manifest.has_column("speaker") else set()
        shared_speakers = {
            normalize_speaker(label)
            for label in labels
            if not training_speakers.isdisjoint(self._digest_speaker(label))
        }
        if manifest.speakers is not None and not training_speakers:
            message = "The checkpoint's training rows had no speakers, so the scores may not be speaker-independent."
            return Note(message, NoteCode.SPEAKERS_UNKNOWN)
        if manifest.speakers is not None and shared_speakers and not self._is_same_corpus:
            message = (
                f"These rows are from another manifest. {len(shared_speakers)} of their speaker labels also occur in "
                "training, but may denote different people."
            )
            return Note(message, NoteCode.SPEAKERS_UNKNOWN)
        return summarize_speaker_overlap(manifest, [(shared_speakers, np.arange(len(manifest.ids)))])

    def _digest_speaker(self, label: str) -> Iterator[str]:
        """Yield the digest of each form under which a checkpoint may have stored the speaker ``label``."""
        # Another config may give the same corpus another name, and checkpoint formats 1 and 2 did not normalise labels.
        names = {label} if self._is_same_manifest else _add_unprefixed_names(self._manifest, [label])
        return (_digest_text(spelling) for name in names for spelling in (name, normalize_speaker(name)))


def _add_unprefixed_names(manifest: Manifest, speakers: Iterable[str]) -> set[str]:
    """Return each speaker both with and without the corpus prefix."""
    return {name for speaker in speakers for name in (speaker, manifest.strip_corpus_prefix(speaker))}


def _serialize_rows(corpus: Corpus, rows: np.ndarray) -> Iterator[str]:
    """Yield each row's id with the content keys of its audio, its texts and the leading columns of its tables."""
    columns = corpus.inputs.columns.values()
    tables = [table.iloc[:, :DIGESTED_COLUMN_COUNT].to_numpy() for table in corpus.inputs.tables.values()]
    for row in rows:
        content_keys = [get_content_key(column.items[row]) for column in columns]
        table_digests = [hashlib.sha256(table[row].tobytes()).hexdigest() for table in tables]
        yield " ".join([corpus.manifest.local_ids[row], *content_keys, *table_digests])


def _get_stored_intervals(duplicates: DuplicateIndex) -> list[AudioInterval]:
    """Return the intervals of decoded audio, with their digests truncated as in a checkpoint."""
    if not duplicates.reads_audio:
        return []
    return [interval._replace(source=interval.source[:DIGEST_LENGTH]) for interval in duplicates.intervals]


def _find_overlapping_rows(
    digests: TrainingDigests, duplicates: DuplicateIndex, unknown_speaker_mask: np.ndarray
) -> Iterator[int]:
    """Yield the rows that overlap a training interval, or that have no speaker and come from a training recording."""
    training_intervals: dict[str, list[AudioInterval]] = defaultdict(list)
    for serialized in digests.audio_intervals.split():
        source, start, stop = serialized.split(":")
        training_intervals[source].append(AudioInterval(source, int(start), int(stop), row=-1))
    bounds = {
        source: np.array([(interval.start, interval.stop) for interval in intervals]).T
        for source, intervals in training_intervals.items()
    }
    for interval in _get_stored_intervals(duplicates):
        if interval.source in bounds:
            starts, stops = bounds[interval.source]
            overlap_lengths = stops.clip(max=interval.stop) - starts.clip(min=interval.start)
            nearest = training_intervals[interval.source][np.argmax(overlap_lengths)]
            if unknown_speaker_mask[interval.row] or interval.overlaps(nearest, allow_crosstalk=True):
                yield interval.row


def _join_digests(texts: Iterable[str]) -> str:
    return " ".join(sorted({_digest_text(text) for text in texts if text}))


def _digest_text(text: str) -> str:
    return digest_json(text)[:DIGEST_LENGTH]
