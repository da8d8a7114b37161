"""Recipe for MSP-Podcast (Lotfian and Busso, 2019)."""

import logging
import re
from pathlib import Path

import pandas as pd

from affectnet.data.corpora.common import (
    DIMENSIONS,
    RatedCorpus,
    add_audio_column,
    find_path,
    mark_unused,
    read_corpus_table,
    read_numbered_lines,
    read_transcript,
    require_columns,
)
from affectnet.data.labels.emotions import NO_AGREEMENT, OTHER, canonicalize_emotions
from affectnet.errors import ValidationIssue, raise_for_issues
from affectnet.io.files import list_files
from affectnet.io.manifest import parse_split_name
from affectnet.io.tables.cells import is_missing
from affectnet.io.tables.table import Table, read_table

log = logging.getLogger(__name__)

# Earlier releases misspell the file name.
CONSENSUS_FILE_NAMES = ("labels_consensus.csv", "labels_concensus.csv")
DIMENSION_COLUMNS = {"valence": "EmoVal", "arousal": "EmoAct", "dominance": "EmoDom"}
EMOTION_BY_CODE = {
    "A": "anger",
    "S": "sadness",
    "H": "happiness",
    "U": "surprise",
    "F": "fear",
    "D": "disgust",
    "C": "contempt",
    "N": "neutral",
    "O": OTHER,
    "X": NO_AGREEMENT,
    "": "",
}
# WORKER00000007; Other-wry; Amused,Happy; A:3.000000; V:5.000000; D:4.000000;
# The free text after "Other-" may contain any character, including a semicolon.
DETAIL_PATTERN = re.compile(
    r"^(?P<rater>[^;]+);\s*(?P<emotion>[^;-]*)-?(?P<comment>[^;]*);(?:\s*(?P<secondary>.*);)?"
    r"\s*A:(?P<arousal>\d(?:\.\d+)?);\s*V:(?P<valence>\d(?:\.\d+)?);\s*D:(?P<dominance>\d(?:\.\d+)?);?$",
    re.DOTALL,
)
# Releases 1.6 and 2.0 have these columns instead of EmoDetail. The rater is WorkerID in 2.0, and Workers in 1.6.
RATER_COLUMNS = ("WorkerID", "Workers")
PRIMARY_COLUMN, SECONDARY_COLUMN = "EmoClass_Major", "EmoClass_Second"
RESTORE_HINT = "restore the file from MSP-Podcast's archive."


def prepare_msp_podcast(corpus_directory: Path) -> RatedCorpus | pd.DataFrame:
    """Build a manifest of the clips with consensus labels, and a table of individual ratings if they are present.

    Test3 is excluded, because its labels are not published.
    """
    required_columns = ["FileName", "EmoClass", *DIMENSION_COLUMNS.values(), "SpkrID", "Gender"]
    manifest = _parse_consensus(read_corpus_table(corpus_directory, CONSENSUS_FILE_NAMES, required_columns))
    if transcript_directory := find_path(corpus_directory, "Transcripts"):
        manifest["text"] = _read_transcripts(transcript_directory, manifest["id"])
    elif archive_path := find_path(corpus_directory, "Transcripts.zip"):
        log.warning("To get the column text, unpack %s into a directory named Transcripts.", archive_path)
    if audio_directory := find_path(corpus_directory, "Audios", "Audio"):
        manifest = add_audio_column(manifest, _find_audio_paths(audio_directory, manifest["id"]))
    detail_table = _read_detail_table(corpus_directory)
    if detail_table is None:
        log.warning(
            "%s contains no labels_detailed.csv or labels.txt, so no ratings table is written.", corpus_directory
        )
        return manifest
    return RatedCorpus(manifest, _parse_ratings(detail_table, manifest["id"]))


def _parse_consensus(table: Table) -> pd.DataFrame:
    """Convert the consensus table to a manifest. It has no column ``split`` if no row has a Split_Set."""
    issues: list[ValidationIssue] = []
    table.check_unique("FileName", issues)
    if not table.has_column("Split_Set"):
        table = table.with_column("Split_Set", "")
    manifest = pd.DataFrame(
        {
            "id": _get_clip_ids(table),
            "speaker": _get_optional_strings(table, "SpkrID").replace("", "Unknown"),
            "gender": _get_optional_strings(table, "Gender").str.lower(),
            "split": _get_optional_strings(table, "Split_Set").map(lambda name: name and parse_split_name(name)),
            "emotion": canonicalize_emotions(_get_optional_strings(table, "EmoClass").str.upper().map(EMOTION_BY_CODE)),
            **{dimension: table.get_numbers(column, issues) for dimension, column in DIMENSION_COLUMNS.items()},
        }
    )
    for column, source_column in {"split": "Split_Set", "emotion": "EmoClass"}.items():
        for row, value in table.get_strings(source_column)[manifest[column].isna()].items():
            issues.append(ValidationIssue(table.path, row, f"unknown {source_column} {value!r}", RESTORE_HINT))
    raise_for_issues(issues)
    manifest = manifest.reset_index(drop=True)
    lacks_split = (manifest["split"] == "").astype(bool)
    if lacks_split.all():
        return manifest.drop(columns="split")
    return mark_unused(manifest, lacks_split, "its Split_Set is missing")


def _read_transcripts(directory: Path, ids: pd.Series) -> list[str]:
    """Return each clip's transcript, or "" with a warning if it has none."""
    path_by_id = {path.stem: path for path in list_files(directory, [".txt"])}
    if missing_ids := [clip_id for clip_id in ids if clip_id not in path_by_id]:
        log.warning("%d clips have no transcript in %s, such as %s.", len(missing_ids), directory, missing_ids[0])
    return [read_transcript(path_by_id[clip_id]) if clip_id in path_by_id else "" for clip_id in ids]


def _find_audio_paths(directory: Path, ids: pd.Series) -> list[Path]:
    """Return each clip's path at any depth below ``directory``, and warn about clips without labels."""
    path_by_id = {path.stem: path for path in list_files(directory, [".wav"])}
    if unlabelled := path_by_id.keys() - set(ids):
        log.warning(
            "%d clips in %s have no labels and are skipped, such as %s.", len(unlabelled), directory, min(unlabelled)
        )
    return [path_by_id.get(clip_id, directory / f"{clip_id}.wav") for clip_id in ids]


def _read_detail_table(corpus_directory: Path) -> Table | None:
    """Read the individual ratings from labels_detailed.csv, or else from labels.txt."""
    if path := find_path(corpus_directory, "labels_detailed.csv"):
        return read_table(path, ["FileName", "EmoDetail", PRIMARY_COLUMN])
    path = find_path(corpus_directory, "labels.txt")
    if path is None:
        return None
    # labels.txt has the lines of EmoDetail, below a line that starts with the clip's file name.
    records, file_name = {}, ""
    for line_number, line in read_numbered_lines(path):
        first_field = line.partition(";")[0]
        if first_field.endswith(".wav"):
            file_name = first_field
        else:
            records[line_number] = (file_name, line)
    return Table(path, pd.DataFrame(records.values(), list(records), ["FileName", "EmoDetail"]))


def _parse_ratings(table: Table, ids: pd.Series) -> pd.DataFrame:
    """Convert the detail table to a ratings table of the clips in ``ids``."""
    if not table.has_column("EmoDetail") and any(map(table.has_column, (PRIMARY_COLUMN, *RATER_COLUMNS))):
        ratings = _parse_detail_columns(table)
    else:
        ratings = _parse_detail_lines(table)
    ratings = ratings.assign(id=_get_clip_ids(table))
    is_known = ratings["id"].astype(object).isin(set(ids))
    if not is_known.all():
        unknown_ids = ratings["id"][~is_known]
        log.warning(
            "%s, row %d: %r has no consensus label. %d such ratings are skipped. "
            "Check that the files are from one release.",
            table.path,
            unknown_ids.index[0],
            unknown_ids.iloc[0],
            len(unknown_ids),
        )
    ratings = ratings[is_known].astype(dict.fromkeys(DIMENSIONS, float))
    ratings["emotion"] = canonicalize_emotions(ratings["emotion"].str.strip())
    return ratings[["id", "rater", "emotion", *DIMENSIONS, "secondary", "comment"]]


def _parse_detail_lines(table: Table) -> pd.DataFrame:
    """Parse the column EmoDetail, which has all fields of a rating in one cell."""
    require_columns(table, ["FileName", "EmoDetail"])
    lines = table.get_strings("EmoDetail")
    ratings = lines.str.extract(DETAIL_PATTERN)
    example = "WORKER1; Sad; Sad,Fear; A:3; V:2; D:3;"
    raise_for_issues(
        ValidationIssue(table.path, row, f"{line[:80]!r} does not have the form {example!r}", RESTORE_HINT)
        for row, line in lines[ratings["rater"].isna()].items()
    )
    return ratings


def _parse_detail_columns(table: Table) -> pd.DataFrame:
    """Parse ratings that have a column for each field."""
    rater_column = next(filter(table.has_column, RATER_COLUMNS), RATER_COLUMNS[0])
    require_columns(table, ["FileName", rater_column, PRIMARY_COLUMN, *DIMENSION_COLUMNS.values()])
    # As in EmoDetail, a rater's free text follows "Other-".
    primary_labels = _get_optional_strings(table, PRIMARY_COLUMN).replace(EMOTION_BY_CODE)
    ratings = primary_labels.str.extract(r"(?P<emotion>[^-]*)-?(?P<comment>.*)", flags=re.DOTALL)
    issues: list[ValidationIssue] = []
    ratings = ratings.assign(
        rater=table.get_strings(rater_column),
        secondary=table.get_strings(SECONDARY_COLUMN) if table.has_column(SECONDARY_COLUMN) else "",
        **{dimension: table.get_numbers(column, issues) for dimension, column in DIMENSION_COLUMNS.items()},
    )
    raise_for_issues(issues)
    return ratings


def _get_optional_strings(table: Table, column: str) -> pd.Series:
    """Return a column as strings, with "" for each missing-value token."""
    values = table.get_strings(column)
    return values.mask(is_missing(values), "")


def _get_clip_ids(table: Table) -> pd.Series:
    return table.get_strings("FileName").str.removesuffix(".wav")
