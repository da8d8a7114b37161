"""Recipes for corpora whose labels are in file or directory names: EmoDB, RAVDESS, CREMA-D and class directories."""

import logging
import re
from collections import defaultdict
from pathlib import Path

import pandas as pd

from affectnet.data.corpora.common import find_path, read_corpus_table, require_identical_files
from affectnet.data.labels.emotions import canonicalize_emotions
from affectnet.errors import InputError, format_list
from affectnet.io.audio.formats import list_recordings
from affectnet.io.files import list_files
from affectnet.io.manifest import parse_split_name

log = logging.getLogger(__name__)

EMODB_EMOTIONS = {
    "W": "anger",
    "L": "boredom",
    "E": "disgust",
    "A": "fear",
    "F": "happiness",
    "T": "sadness",
    "N": "neutral",
}
# The values of each field's codes, from 1.
RAVDESS_FIELDS = {
    "emotion": ("neutral", "calm", "happy", "sad", "angry", "fearful", "disgust", "surprised"),
    "intensity": ("normal", "strong"),
    "text": ("Kids are talking by the door.", "Dogs are sitting by the door."),
}
CREMAD_EMOTIONS = ("ANG", "DIS", "FEA", "HAP", "NEU", "SAD")
CREMAD_INTENSITIES = {"LO": "low", "MD": "medium", "HI": "high"}
CREMAD_SENTENCES = {
    "IEO": "It's eleven o'clock.",
    "TIE": "That is exactly what happened.",
    "IOM": "I'm on my way to the meeting.",
    "IWW": "I wonder what this is about.",
    "TAI": "The airplane is almost full.",
    "MTI": "Maybe tomorrow it will be cold.",
    "IWL": "I would like a new alarm clock.",
    "ITH": "I think I have a doctor's appointment.",
    "DFA": "Don't forget a jacket.",
    "ITS": "I think I've seen this before.",
    "TSI": "The surface is slick.",
    "WSI": "We'll stop in a couple of minutes.",
}
# The final letters identify the take. The clips that release 2.0 added may have none.
EMODB_NAME_PATTERN = r"(?P<speaker>\d\d)(?P<sentence>[ab]\d\d)(?P<emotion>[WLEAFTN])[a-z]{0,3}"
CREMAD_NAME_PATTERN = (
    rf"(?P<speaker>\d{{4}})_(?P<text>{'|'.join(CREMAD_SENTENCES)})_(?P<emotion>{'|'.join(CREMAD_EMOTIONS)})"
    r"_(?P<intensity>[A-Z]{1,2})"
)


def prepare_emodb(corpus_directory: Path) -> pd.DataFrame:
    """Build a manifest for Berlin EmoDB, with transcripts from any sentences.tsv (columns code and text)."""
    manifest = _parse_file_names(corpus_directory, EMODB_NAME_PATTERN, example="03a01Fa.wav")
    manifest["emotion"] = manifest["emotion"].map(EMODB_EMOTIONS)
    if find_path(corpus_directory, "sentences.tsv"):
        table = read_corpus_table(corpus_directory, ["sentences.tsv"], ["code", "text"])
        text_by_code = dict(zip(table.get_strings("code"), table.get_strings("text"), strict=True))
        manifest["text"] = manifest["sentence"].map(text_by_code)
    return manifest


def prepare_ravdess(corpus_directory: Path) -> pd.DataFrame:
    """Build a manifest for the speech recordings of RAVDESS, without its songs."""
    pattern = r"03-01-0(?P<emotion>[1-8])-0(?P<intensity>[12])-0(?P<text>[12])-0[12]-(?P<speaker>\d\d)"
    manifest = _parse_file_names(corpus_directory, pattern, example="03-01-06-01-02-01-12.wav")
    for field, values in RAVDESS_FIELDS.items():
        manifest[field] = [values[int(code) - 1] for code in manifest[field]]
    manifest["emotion"] = canonicalize_emotions(manifest["emotion"])
    manifest["gender"] = ["male" if int(speaker) % 2 else "female" for speaker in manifest["speaker"]]
    return manifest


def prepare_cremad(corpus_directory: Path) -> pd.DataFrame:
    """Build a manifest for CREMA-D, labelled with the intended emotion of each recording."""
    manifest = _parse_file_names(corpus_directory, CREMAD_NAME_PATTERN, example="1001_DFA_ANG_XX.wav")
    manifest["text"] = manifest["text"].map(CREMAD_SENTENCES)
    manifest["intensity"] = manifest["intensity"].map(CREMAD_INTENSITIES)
    manifest["emotion"] = canonicalize_emotions(manifest["emotion"])
    if find_path(corpus_directory, "VideoDemographics.csv"):
        table = read_corpus_table(corpus_directory, ["VideoDemographics.csv"], ["ActorID", "Sex"])
        gender_by_speaker = dict(zip(table.get_strings("ActorID"), table.get_strings("Sex").str.lower(), strict=True))
        manifest["gender"] = manifest["speaker"].map(gender_by_speaker)
    return manifest


def prepare_class_directories(corpus_directory: Path) -> pd.DataFrame:
    """Build a manifest from ``CLASS/**/*`` or ``SPLIT/CLASS/**/*`` below ``corpus_directory``."""
    audio_paths = list_recordings(corpus_directory)
    relative_paths = [path.relative_to(corpus_directory) for path in audio_paths]
    splits = [parse_split_name(path.parts[0]) for path in relative_paths]
    has_splits = any(splits)
    non_split_names = {path.parts[0] for path, split in zip(relative_paths, splits, strict=True) if split is None}
    if has_splits and non_split_names:
        raise InputError(
            f"{corpus_directory} has split directories, and {min(non_split_names)} beside them. Move it, or rename it "
            "to train, dev or test."
        )
    class_depth = 1 if has_splits else 0
    if unlabelled_paths := [path for path in relative_paths if len(path.parts) < class_depth + 2]:
        raise InputError(
            f"These recordings in {corpus_directory} are in no class directory. Move them: "
            f"{format_list(unlabelled_paths)}"
        )
    manifest = pd.DataFrame({"id": [path.as_posix() for path in relative_paths], "audio": audio_paths})
    manifest["emotion"] = [path.parts[class_depth] for path in relative_paths]
    if manifest["emotion"].nunique() < 2:
        raise InputError(
            f"{corpus_directory} must have a directory of recordings for each of two or more classes. Pass the parent "
            "of the class directories."
        )
    return manifest.assign(split=splits) if has_splits else manifest


def _parse_file_names(corpus_directory: Path, pattern: str, example: str) -> pd.DataFrame:
    """Return a row for each WAV file whose stem matches ``pattern``, with a column for each named group."""
    paths_by_stem = defaultdict(list)
    for path in list_files(corpus_directory, [".wav"]):
        paths_by_stem[path.stem].append(path)
    rows = []
    skipped_paths: list[Path] = []
    for stem, paths in paths_by_stem.items():
        if match := re.fullmatch(pattern, stem):
            require_identical_files(corpus_directory, paths)  # Some archives contain every file twice.
            rows.append({"id": stem, "audio": paths[0], **match.groupdict()})
        else:
            skipped_paths += paths
    if not rows:
        raise InputError(
            f"{corpus_directory} contains no recordings with names like {example}. Pass the corpus's directory."
        )
    if skipped_paths:
        names = format_list(path.relative_to(corpus_directory) for path in skipped_paths)
        log.warning(
            "%d recordings are skipped, because their names are not like %s: %s.", len(skipped_paths), example, names
        )
    return pd.DataFrame(rows)
