"""Placeholder speakers, and the notes on whether a split is speaker-independent."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from affectnet.io.manifest import CORPUS, Manifest
from affectnet.io.normalization import normalize_id_fuzzy
from affectnet.runs.notes import Note, NoteCode, has_code

# In a smaller corpus, a different speaker for each clip is plausible.
MIN_DISTINCT_SPEAKERS = 10
# Fewer speaker labels may equal their clip's name by chance, as in row 7 by speaker 7.
MIN_NAME_MATCHES = 3
TRUST_SPEAKERS_HINT = "If each is a different person, add speaker to data.trusted_columns."


def find_placeholder_speakers(manifest: Manifest, reads_audio: bool) -> frozenset[str]:
    """Return the speaker labels that identify a clip instead of a person.

    These are the labels of a corpus that has one speaker per clip, or that uses clip names as speakers. A speaker
    with several clips is never a placeholder, even if the label is the name of their recording.

    Args:
        manifest: The rows of all corpora.
        reads_audio: Whether rows with the same path and times count as one clip.
    """
    if manifest.speakers is None:
        return frozenset()
    clip_columns = ("audio", "start", "end") if reads_audio and manifest.has_column("audio") else ("id",)
    clips = pd.DataFrame(
        {name: manifest.get_strings(name).to_numpy() for name in clip_columns if manifest.has_column(name)}
    )
    clips = clips.assign(speaker=manifest.speakers)[~manifest.unknown_speaker_mask].drop_duplicates()
    has_single_clip = ~clips["speaker"].duplicated(keep=False)
    if manifest.has_column(CORPUS) and not manifest.corpora.any():
        corpora = manifest.get_strings(CORPUS).to_numpy()[clips.index]
    else:  # Named manifests that read the same file count as one corpus.
        corpora = np.array([str(manifest.corpus_paths.get(name)) for name in manifest.corpora[clips.index]], object)
    placeholders: set[str] = set()
    for _, mask in has_single_clip.groupby(corpora):
        rows = mask.index[mask].to_numpy()
        if len(mask) < MIN_DISTINCT_SPEAKERS or not mask.all():
            rows = _select_clip_name_rows(manifest, rows)
        placeholders.update(manifest.speakers[rows])
    return frozenset(placeholders)


def _select_clip_name_rows(manifest: Manifest, rows: np.ndarray) -> np.ndarray:
    """Return the ``rows`` whose speaker is their id, file name or path, or none if below ``MIN_NAME_MATCHES``."""
    paths = manifest.get_strings("audio").to_numpy() if manifest.has_column("audio") else manifest.local_ids
    is_clip_name = [
        normalize_id_fuzzy(manifest.strip_corpus_prefix(manifest.speaker_labels[row]))
        in (normalize_id_fuzzy(manifest.local_ids[row]), normalize_id_fuzzy(paths[row]))
        for row in rows
    ]
    return rows[is_clip_name] if sum(is_clip_name) >= MIN_NAME_MATCHES else rows[:0]


def get_placeholder_mask(manifest: Manifest) -> np.ndarray:
    """Return a mask of the rows whose speaker is in ``manifest.placeholder_speakers``."""
    return np.array([label in manifest.placeholder_speakers for label in manifest.speaker_labels], bool)


def summarize_placeholder_speakers(manifest: Manifest) -> Iterator[Note]:
    """Yield a note for each corpus that has placeholder speakers."""
    row_counts = pd.Series(manifest.corpora[get_placeholder_mask(manifest)]).value_counts()
    for corpus, row_count in row_counts.items():
        scope = f" of {corpus}" if corpus else ""
        yield Note(
            f"The speakers of {row_count} rows{scope} count as unknown, because each label occurs for only one clip, "
            f"as a clip name would. {TRUST_SPEAKERS_HINT}",
            NoteCode.PLACEHOLDER_SPEAKERS,
        )


def summarize_speaker_overlap(manifest: Manifest, folds: Sequence[tuple[set[str], np.ndarray]]) -> Note:
    """Return the note that states whether the test scores are speaker-independent.

    Args:
        manifest: The rows of all folds.
        folds: For each fold, its training and validation speakers, and the indices of its test rows.
    """
    speakers = manifest.speakers
    if speakers is None and manifest.placeholder_speakers:
        return Note(
            "The speakers are unknown, so the scores may not be speaker-independent.", NoteCode.SPEAKERS_UNKNOWN
        )
    if speakers is None:
        return Note(
            "The manifest names no speakers, so the scores are not speaker-independent.", NoteCode.SPEAKERS_UNKNOWN
        )
    test_speakers = {speaker for _, test_rows in folds for speaker in speakers[test_rows]} - {""}
    overlapping_rows = {
        row
        for training_speakers, test_rows in folds
        for row in test_rows
        if speakers[row] and speakers[row] in training_speakers
    }
    if overlapping_rows:
        overlapping_speakers = set(speakers[list(overlapping_rows)])
        return Note(
            f"{len(overlapping_speakers)} of {len(test_speakers)} test speakers ({len(overlapping_rows)} test rows) "
            "are also in training or validation, so the scores are not speaker-independent.",
            NoteCode.SPEAKER_OVERLAP,
        )
    if unknown_count := int((speakers == "").sum()):
        return Note(
            f"{unknown_count} rows have no known speaker, so the scores may not be speaker-independent.",
            NoteCode.SPEAKERS_UNKNOWN,
        )
    subject = "The only test speaker is not"
    if len(test_speakers) > 1:
        subject = f"None of the {len(test_speakers)} test speakers is"
    return Note(
        f"{subject} in training or validation: the scores are speaker-independent.", NoteCode.SPEAKER_INDEPENDENT
    )


def summarize_duplicates(speaker_note: Note, audio_row_count: int, feature_row_count: int) -> tuple[list[Note], Note]:
    """Return the warning about duplicates across partitions, if there are any, and the updated speaker note.

    Args:
        speaker_note: The result of ``summarize_speaker_overlap``. Duplicates void its claim of independence.
        audio_row_count: The number of rows that repeat the audio of another partition.
        feature_row_count: The number of further rows that repeat only its features.
    """
    row_count = audio_row_count + feature_row_count
    if not row_count:
        return [], speaker_note
    if has_code([speaker_note], NoteCode.SPEAKER_INDEPENDENT):
        subject = "audio occurs" if audio_row_count else "features occur"
        speaker_note = Note(
            f"The same {subject} under different speakers, so the scores may not be speaker-independent.",
            NoteCode.SPEAKER_OVERLAP,
        )
    scope = ", or its features" if feature_row_count else ""
    message = f"Rows that repeat audio of another split or fold{scope}: {row_count}. This leakage inflates the scores."
    return [Note(message, NoteCode.SHARED_AUDIO)], speaker_note
