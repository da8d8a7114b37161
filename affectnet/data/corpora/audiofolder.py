"""Recipe for the AudioFolder layout of Hugging Face's datasets library."""

import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from affectnet.data.corpora.common import add_audio_column, add_source_columns, mark_unused
from affectnet.data.labels.emotions import canonicalize_emotions
from affectnet.errors import InputError, ValidationIssue, raise_for_issues
from affectnet.io.audio.formats import AUDIO_SUFFIXES
from affectnet.io.files import list_files, resolve_paths
from affectnet.io.manifest import SPLIT_NAMES
from affectnet.io.tables.table import read_table

log = logging.getLogger(__name__)

FILE_COLUMNS = ("file_name", "audio_file_name")
SPLIT_BY_KEYWORD = {keyword: split for keyword, split in SPLIT_NAMES.items() if split != "unused"}
SPLIT_BY_KEYWORD |= {"eval": "test", "evaluation": "test"}


def prepare_audiofolder(corpus_directory: Path) -> pd.DataFrame:
    """Build a manifest from the metadata files or, without any, from the recordings and their directory names."""
    audio_paths = list_files(corpus_directory, AUDIO_SUFFIXES)
    table_paths = list_files(corpus_directory, [".csv", ".jsonl", ".parquet"])
    metadata_paths = [path for path in table_paths if path.stem == "metadata"]
    if not audio_paths and not metadata_paths:
        raise InputError(
            f"{corpus_directory} contains no recordings and no metadata.csv. Unpack any archives, and pass the "
            "dataset's directory. If the audio is inside Parquet files, save it as files first."
        )
    metadata = pd.DataFrame(index=range(len(audio_paths)))
    if metadata_paths:
        metadata = _read_metadata(metadata_paths)
        listed_paths = metadata.pop("file_name").tolist()
        if unlisted := set(audio_paths).difference(listed_paths):
            log.warning(
                "%d recordings are in no metadata file and are skipped, such as %s.", len(unlisted), min(unlisted)
            )
        audio_paths = listed_paths

    relative_paths = [Path(os.path.relpath(path, corpus_directory)) for path in audio_paths]
    manifest = pd.DataFrame({"id": [path.as_posix() for path in relative_paths]}, dtype="string")
    if "start" in metadata and not manifest["id"].is_unique:
        manifest["id"] += "@" + metadata["start"]
    if not metadata_paths:
        manifest["emotion"] = _infer_classes(corpus_directory, relative_paths)
    splits = _infer_splits(relative_paths)
    if any(splits):
        manifest["split"] = splits
        manifest = mark_unused(manifest, manifest["split"] == "", "it is outside every split directory")
    emotion_columns = [column for column in metadata if re.search("emotion|^label$", column.lower())]
    return add_audio_column(add_source_columns(manifest, metadata, emotion_columns), audio_paths)


def _read_metadata(metadata_paths: list[Path]) -> pd.DataFrame:
    """Concatenate the metadata files as strings, with resolved paths in the column ``file_name``."""
    frames = []
    issues: list[ValidationIssue] = []
    location_by_segment: dict[tuple[Path, str], str] = {}
    for metadata_path in metadata_paths:
        table = read_table(metadata_path, FILE_COLUMNS)
        file_column = next(filter(None, map(table.find_column, FILE_COLUMNS)), None)
        if file_column is None:
            raise InputError(
                f"{metadata_path} has no column file_name. Add it, with paths relative to {metadata_path.parent}."
            )
        columns = {column: table.get_strings(column) for column in table.frame if column != file_column}
        frame, file_names = pd.DataFrame(columns, table.frame.index), table.get_strings(file_column)
        frame["file_name"] = [Path(os.path.normpath(path)) for path in resolve_paths(metadata_path.parent, file_names)]
        segments = zip(frame["file_name"], frame.get("start", [""] * len(frame)), strict=True)
        for row, file_name, segment in zip(table.row_numbers, file_names, segments, strict=True):
            hint = "list each recording once, or add the columns start and end."
            if not file_name:
                issues.append(ValidationIssue(metadata_path, row, f"the {file_column} is empty", hint))
            elif segment in location_by_segment:
                message = f"{file_name!r} is also in {location_by_segment[segment]}"
                issues.append(ValidationIssue(metadata_path, row, message, hint))
            location_by_segment.setdefault(segment, f"{metadata_path}, row {row}")
        frames.append(frame)
    raise_for_issues(issues)
    return pd.concat(frames, ignore_index=True).fillna("")


def _infer_classes(corpus_directory: Path, relative_paths: list[Path]) -> pd.Series:
    """Return each parent directory's name, or "" for a recording directly in a split, as in a blind test set."""
    classes = pd.Series(["" if _find_split([path.parent.name]) else path.parent.name for path in relative_paths])
    if len(set(classes) - {""}) < 2:
        raise InputError(
            f"{corpus_directory} has no labels. Add a metadata.csv, or put each class's recordings in a directory."
        )
    return canonicalize_emotions(classes)


def _infer_splits(relative_paths: list[Path]) -> list[str]:
    """Return the splits that the directory names give, or else the file names if all of them give one."""
    directory_splits = [_find_split(path.parts[:-1]) for path in relative_paths]
    if any(directory_splits):
        return directory_splits
    file_splits = [_find_split([path.stem]) for path in relative_paths]
    return file_splits if all(file_splits) else []


def _find_split(names: Iterable[str]) -> str:
    """Return the split of the first keyword in ``names``, or "" if there is none."""
    words = (word for name in names for word in re.split(r"[-._ 0-9]", name.lower()))
    return next((SPLIT_BY_KEYWORD[word] for word in words if word in SPLIT_BY_KEYWORD), "")
