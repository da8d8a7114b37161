"""Recognition of the corpora that the ready model was trained on. An export holds no digests of its rows."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from affectnet.data.corpora.file_names import CREMAD_NAME_PATTERN, EMODB_NAME_PATTERN
from affectnet.data.corpus import Corpus
from affectnet.data.validation import ValidatedCorpus
from affectnet.io.manifest import CORPUS
from affectnet.runs.notes import Note, NoteCode

# By corpus, the pattern of its name in a path or in the column corpus, and that of its file names. The file names of
# BanglaSER cannot be told from those of RAVDESS.
TRAINING_CORPORA = {
    "CREMA-D": (r"crema[\W_]?d", CREMAD_NAME_PATTERN),
    "BanglaSER": (r"bangla[\W_]?ser", None),
    "EmoDB": (r"emo[\W_]?db", EMODB_NAME_PATTERN),
}


def summarize_pretrained_overlap(validated: ValidatedCorpus) -> Iterator[Note]:
    """Yield a warning if test rows, or without any the other rows, appear to come from ``TRAINING_CORPORA``."""
    rows = validated.test_rows if validated.test_rows.size else validated.splits.development
    if counts := count_training_corpus_rows(validated.corpus, rows):
        listing = ", ".join(f"{name} ({count} rows)" for name, count in counts.items())
        yield Note(
            f"Warning: model.init_from=pretrained was trained on {listing}, which these rows come from by their names. "
            "That inflates the scores. Remove model.init_from, or evaluate on another corpus.",
            NoteCode.SOURCE_TRAINING_CORPUS,
        )


def count_training_corpus_rows(corpus: Corpus, rows: np.ndarray) -> Counter[str]:
    """Count the ``rows`` whose id, audio path or corpus name indicates a training corpus, by its name."""
    manifest = corpus.manifest
    names: dict[int, list[str]] = {row: [manifest.local_ids[row]] for row in rows.tolist()}
    for row, clip in corpus.inputs.clips:
        if row in names and isinstance(source := clip.recording.source, Path):
            names[row].append(source.absolute().as_posix())
    if manifest.has_column(CORPUS):
        corpus_names = manifest.get_strings(CORPUS).tolist()
        for row, row_names in names.items():
            row_names.append(corpus_names[row])

    counts: Counter[str] = Counter()
    for title, (name_pattern, file_pattern) in TRAINING_CORPORA.items():
        pattern = rf"(?i:(?<![a-z]){name_pattern}(?![a-z]))"
        if file_pattern:
            pattern += rf"|(^|/){file_pattern}(\.\w+)?$"
        search = re.compile(pattern).search
        counts[title] = sum(any(map(search, row_names)) for row_names in names.values())
    return +counts
