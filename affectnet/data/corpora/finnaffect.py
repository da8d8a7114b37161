"""Recipe for FinnAffect (Lahtinen, Vaaras, Mustanoja and Räsänen): the full corpus, or only its public ratings."""

from pathlib import Path

import numpy as np
import pandas as pd

from affectnet.data.corpora.common import (
    find_path,
    mark_unreadable_clips,
    measure_clips,
    read_corpus_table,
    read_transcript,
)
from affectnet.errors import InputError, ValidationIssue, raise_for_issues
from affectnet.io.tables.cells import is_missing

RATERS = ["a1", "a2", "a3", "a4", "a5"]


def prepare_finnaffect(corpus_directory: Path) -> pd.DataFrame:
    """Build a manifest with the paper's split.

    The test set has the utterances that all five raters rated. The training set has the utterances of other speakers.
    """
    ratings = pd.concat([_read_ratings(corpus_directory, name) for name in ("valence", "arousal")], axis=1, sort=False)
    is_test = ratings.notna().all(axis=1)
    speakers = _read_speakers(corpus_directory, ratings.index)
    splits = np.where(is_test, "test", np.where(speakers.isin(speakers[is_test]), "unused", "train"))
    manifest = pd.DataFrame({"speaker": speakers, "split": splits}).join(ratings).rename_axis("id").reset_index()
    if transcript_directory := find_path(corpus_directory, "txts_filtered", "txts"):
        manifest["text"] = _read_transcripts(transcript_directory, manifest)
    if audio_directory := find_path(corpus_directory, "wavs"):
        manifest["audio"] = [audio_directory / f"{row_id}.wav" for row_id in manifest["id"]]
        return mark_unreadable_clips(manifest, measure_clips(manifest["audio"])["error"])
    return manifest


def _read_ratings(corpus_directory: Path, target: str) -> pd.DataFrame:
    """Return the mean rating and each rater's, indexed by id, without the full corpus's unrated utterances."""
    names = [f"{target}_annotated_normalized.csv", f"{target}_normalized.csv"]
    table = read_corpus_table(corpus_directory, names, ["mean", *RATERS], index_column="id")
    table = table.select_rows(~is_missing(table.get_strings("mean")))
    source_columns = {target: "mean"} | {f"{target}_{rater}": rater for rater in RATERS}
    issues: list[ValidationIssue] = []
    ratings = {column: table.get_numbers(source_column, issues) for column, source_column in source_columns.items()}
    raise_for_issues(issues)
    return pd.DataFrame(ratings, index=table.get_strings("id"))


def _read_speakers(corpus_directory: Path, ids: pd.Index) -> pd.Series:
    """Return the speaker of each id. The paper's table is preferred, because it merges the ids of one person."""
    name, column = "speaker_ids_anon.csv", "speaker_id_fixed_int"
    if not find_path(corpus_directory, name):
        name, column = "metadata.csv", "speaker id"
    table = read_corpus_table(corpus_directory, [name], [column], index_column="id")
    speakers = table.get_strings(column).set_axis(table.get_strings("id")).reindex(ids, fill_value="")
    missing_ids = ids[is_missing(speakers)]
    if len(missing_ids):
        raise InputError(
            f"{table.path} has no speaker for {len(missing_ids)} rated ids, such as {missing_ids[0]}. Restore the file."
        )
    return speakers


def _read_transcripts(transcript_directory: Path, manifest: pd.DataFrame) -> list[str]:
    """Return each row's transcript. Only an unused row may lack one."""
    transcripts, issues = [], []
    for row_id, split in zip(manifest["id"], manifest["split"], strict=True):
        path = transcript_directory / f"{row_id}.txt"
        try:
            transcripts.append(read_transcript(path))
        except InputError as error:
            transcripts.append("")
            if split != "unused":
                issues.append(ValidationIssue(path, None, str(error), "unpack the transcripts again."))
    raise_for_issues(issues)
    return transcripts
