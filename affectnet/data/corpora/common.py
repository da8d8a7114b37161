"""Utilities shared by the corpus recipes: locating and reading files, and assembling a manifest."""

import filecmp
import math
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from affectnet.data.labels.emotions import canonicalize_emotions
from affectnet.errors import InputError, ValidationIssue, format_list, raise_for_issues
from affectnet.io.audio.containers import AudioError
from affectnet.io.audio.decoding import SAMPLE_RATE, count_samples
from affectnet.io.files import read_text
from affectnet.io.tables.table import Table, read_table
from affectnet.runtime.progress import create_progress_bar

# Archives are often unpacked into nested directories, so files are searched for at this many levels.
MAX_SEARCH_DEPTH = 4
DIMENSIONS = ("valence", "arousal", "dominance")
COLUMN_ALIASES = {"text": ("transcription", "transcript"), "speaker": ("speaker_id",)}
MISSING_CLIP_NOTE = "the clip is missing"


class RatedCorpus(NamedTuple):
    """A manifest, and a long-format table with one row for each individual rating."""

    manifest: pd.DataFrame
    ratings: pd.DataFrame


def find_path(corpus_directory: Path, *names: str) -> Path | None:
    """Return the shallowest file or directory with one of ``names``, preferring earlier names at equal depth.

    Raises:
        InputError: If that name has several matches at that depth, and they differ.
    """
    for depth in range(MAX_SEARCH_DEPTH):
        for name in names:
            candidates = corpus_directory.glob("*/" * depth + name)
            if matches := sorted(path for path in candidates if not _is_hidden(path.relative_to(corpus_directory))):
                require_identical_files(corpus_directory, matches)
                return matches[0]
    return None


def require_identical_files(corpus_directory: Path, paths: Iterable[Path]) -> None:
    """Raise InputError unless all ``paths`` are one directory, or files with equal contents."""
    first, *others = paths
    if different := [path for path in others if not (path.samefile(first) or filecmp.cmp(first, path, shallow=False))]:
        versions = format_list(path.relative_to(corpus_directory) for path in (first, *different))
        raise InputError(
            f"{corpus_directory} contains several versions of {first.name}: {versions}. Pass the directory of one."
        )


def read_corpus_table(
    corpus_directory: Path, names: Sequence[str], columns: Sequence[str], index_column: str = ""
) -> Table:
    """Find and read a table.

    Args:
        corpus_directory: The directory to search.
        names: The table's possible file names, in order of preference.
        columns: The required columns.
        index_column: The name for the table's index column, whose values must be unique.
    """
    path = find_path(corpus_directory, *names)
    if path is None:
        raise InputError(f"{corpus_directory} contains no {' or '.join(names)}. Pass the unpacked corpus's directory.")
    table = read_table(path, columns, index_column=index_column)
    require_columns(table, columns)
    if index_column:
        issues: list[ValidationIssue] = []
        table.check_unique(index_column, issues)
        raise_for_issues(issues)
    return table


def require_columns(table: Table, columns: Sequence[str]) -> None:
    """Raise DataError if ``table`` lacks any of ``columns``. The hint omits the config, which ``prepare`` lacks."""
    issues: list[ValidationIssue] = []
    table.require_columns(columns, issues)
    raise_for_issues(replace(issue, hint="restore the file from the corpus's distribution.") for issue in issues)


def read_numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the 1-based number and the stripped text of each non-blank line."""
    lines = enumerate(map(str.strip, re.split(r"\r\n|\r|\n", read_text(path))), start=1)
    return ((number, line) for number, line in lines if line)


def read_transcript(path: Path) -> str:
    """Read a text file as one line, with its whitespace collapsed."""
    return " ".join(read_text(path).split())


def add_source_columns(
    manifest: pd.DataFrame, source_columns: pd.DataFrame, emotion_columns: Collection[str]
) -> pd.DataFrame:
    """Join a corpus's arbitrary columns to ``manifest``, under the standard names where they have one.

    Args:
        manifest: The columns that the recipe has built.
        source_columns: The corpus's columns. One that collides with a recipe's column gets the prefix ``source_``.
        emotion_columns: The source columns whose labels are replaced by the canonical emotion names.
    """
    source_columns = source_columns.assign(
        **{column: canonicalize_emotions(source_columns[column]) for column in emotion_columns}
    )
    column_by_key = {column.lower(): column for column in source_columns}
    new_names = {column_by_key[key]: f"source_{key}" for key in {*manifest, "audio", "note"} if key in column_by_key}
    for standard_name, aliases in {**COLUMN_ALIASES, "split": (), "emotion": ()}.items():
        if matches := [column_by_key[key] for key in (standard_name, *aliases) if key in column_by_key]:
            new_names.setdefault(matches[0], standard_name)
    return manifest.join(source_columns.rename(columns=new_names))


def add_audio_column(manifest: pd.DataFrame, paths: Sequence[Path]) -> pd.DataFrame:
    """Add the column ``audio`` unless no file exists, and mark the rows of missing files. No file is decoded."""
    is_missing = pd.Series([not os.path.isfile(path) for path in paths], manifest.index)  # noqa: PTH113 (Path may raise)
    if is_missing.all():
        return manifest
    manifest = manifest.assign(audio=paths)[["id", "audio", *manifest.columns.drop("id")]]
    return mark_unused(manifest, is_missing, MISSING_CLIP_NOTE)


def mark_unused(manifest: pd.DataFrame, row_mask: pd.Series, note: str) -> pd.DataFrame:
    """Set the split ``unused`` and the column ``note`` in the rows of ``row_mask``."""
    if not row_mask.any():
        return manifest
    manifest = manifest.assign(**{column: "" for column in ("split", "note") if column not in manifest})
    return manifest.assign(split=manifest["split"].mask(row_mask, "unused"), note=manifest["note"].mask(row_mask, note))


def mark_unreadable_clips(manifest: pd.DataFrame, errors: pd.Series) -> pd.DataFrame:
    """Copy the ``errors`` of ``measure_clips`` to the column ``note``, and mark the rows that have one as unused."""
    return manifest.assign(note=errors, split=manifest["split"].mask(errors != "", "unused"))


def measure_clips(paths: pd.Series) -> pd.DataFrame:
    """Decode each clip, and return its ``duration`` in seconds and an empty ``error``, or else NaN and the error."""
    measurements = []
    with ThreadPoolExecutor(os.cpu_count()) as pool, create_progress_bar("Checking clips", len(paths), "file") as bar:
        for measurement in pool.map(_measure_clip, paths):
            measurements.append(measurement)
            bar.update()
    return pd.DataFrame(measurements, paths.index, ["duration", "error"])


def _measure_clip(path: Path) -> tuple[float, str]:
    if not path.is_file():
        return math.nan, MISSING_CLIP_NOTE
    try:
        return count_samples(path) / SAMPLE_RATE, ""
    except AudioError as error:
        return math.nan, f"the clip cannot be decoded ({error})"


def _is_hidden(path: Path) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in path.parts)
