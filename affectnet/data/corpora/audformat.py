"""Recipe for a database in audEERING's audformat, as audb and nkululeko use it."""

import logging
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

import pandas as pd

from affectnet.data.corpora.audformat_database import END_OF_FILE, SEGMENT_KEY, Database
from affectnet.data.corpora.common import DIMENSIONS, add_audio_column, add_source_columns, find_path, mark_unused
from affectnet.errors import InputError, format_list, suggest_choice
from affectnet.io.manifest import parse_split_name
from affectnet.io.normalization import normalize_text

log = logging.getLogger(__name__)

# A table duplicates another if this fraction of its rows match in file name and labels.
MIN_MATCHING_FRACTION = 0.8
# Two shorter tables can have equal labels in the same order by chance.
MIN_ROWS_FOR_ORDER_MATCH = 10


def prepare_audformat(corpus_directory: Path, tables: Sequence[str] = ()) -> pd.DataFrame:
    """Build a manifest with one row for each segment, and one for each file without segments.

    Args:
        corpus_directory: A directory that contains db.yaml.
        tables: The names of the tables to read. The default is all of them.
    """
    header_path = find_path(corpus_directory, "db.yaml")
    if header_path is None:
        raise InputError(f"{corpus_directory} contains no db.yaml. Pass the database's directory.")
    database = Database.from_header(header_path)
    frames = _read_tables(database, tables)
    segments = _collect_segments(frames)
    _warn_about_overlaps(frames, segments)
    frames = {name: _align_to_segments(frame, segments) for name, frame in frames.items()}

    is_whole_file = _find_whole_files(segments)
    times = segments[["start", "end"]].replace(END_OF_FILE, float("nan"))
    id_suffixes = "@" + times["start"].astype("string") + "-" + times["end"].astype("string").fillna("")
    manifest = pd.DataFrame({"id": segments["file"] + id_suffixes.mask(is_whole_file, "")})
    if not is_whole_file.all():
        manifest = manifest.join(times)
    splits = _assign_splits(database, frames, manifest["id"])
    if splits.any():
        manifest = mark_unused(manifest.assign(split=splits), splits == "", "it is in no split's table")
    source_columns, emotion_columns = _merge_tables(database, frames, manifest.index)
    manifest = add_source_columns(manifest, source_columns, emotion_columns)

    label_columns = manifest.columns.intersection(["speaker", "text", *DIMENSIONS, "emotion", *emotion_columns])
    labels = (manifest[label_columns] if len(label_columns) else source_columns).assign(split=splits)
    table_rows = {name: frame.index for name, frame in frames.items()}
    _check_duplicate_utterances(header_path, segments, labels, table_rows, strict=not tables)
    return add_audio_column(manifest, database.resolve_media(segments["file"]))


def _read_tables(database: Database, requested_tables: Sequence[str]) -> dict[str, pd.DataFrame]:
    """Return the non-empty tables among ``requested_tables``, or among all tables if it is empty."""
    available_tables = list(database.get_entry("tables") or ())
    for name in requested_tables:
        if name not in available_tables:
            suggestion = suggest_choice(name, available_tables)
            raise InputError(f"{database.header_path} has no table {name!r} ({suggestion}). Correct --tables.")
    frames = {name: database.read_annotations(name) for name in requested_tables or available_tables}
    non_empty_frames = {name: frame for name, frame in frames.items() if frame is not None}
    if not non_empty_frames:
        raise InputError(
            f"{database.header_path} lists no table with rows. Pass the directory of an audformat database."
        )
    return non_empty_frames


def _find_whole_files(segments: pd.DataFrame) -> pd.Series:
    return (segments["start"] == 0) & (segments["end"] == END_OF_FILE)


def _collect_segments(frames: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Return the sorted ``SEGMENT_KEY`` of each manifest row. A whole file is omitted if it has segments."""
    segments = pd.concat(frame.index.to_frame(index=False) for frame in frames.values()).drop_duplicates()
    is_segmented_file = _find_whole_files(segments) & segments["file"].duplicated(keep=False)
    return segments[~is_segmented_file].sort_values(SEGMENT_KEY, ignore_index=True)


def _align_to_segments(frame: pd.DataFrame, segments: pd.DataFrame) -> pd.DataFrame:
    """Reindex a table by the manifest rows that it covers. A whole file's annotations apply to all of its segments."""
    segment_indices, file_indices = (
        pd.Series(frame.index.get_indexer(pd.MultiIndex.from_frame(keys)))
        for keys in (segments, segments.assign(start=0.0, end=END_OF_FILE))
    )
    indices = segment_indices.mask(segment_indices < 0, file_indices)
    indices = indices[indices >= 0]
    return frame.iloc[indices].set_axis(indices.index)


def _assign_splits(database: Database, frames: Mapping[str, pd.DataFrame], ids: pd.Series) -> pd.Series:
    """Return each row's split, or "" if none of its tables has one. Raise InputError if two tables disagree."""
    splits, source_tables = pd.Series("", ids.index), pd.Series("", ids.index)
    for name, frame in frames.items():
        split_id = database.get_entry("tables", name, "split_id")
        split = database.get_entry("splits", split_id, "type")
        if split not in ("train", "dev", "test"):
            continue
        if split == "test" and (test_set := parse_split_name(split_id) or "").startswith("test"):
            split = test_set
        conflicting_rows = frame.index[~splits[frame.index].isin(["", split])]
        if len(conflicting_rows):
            row = conflicting_rows[0]
            raise InputError(
                f"{database.header_path}: {ids[row]} is {splits[row]} in the table {source_tables[row]}, but {split} "
                f"in {name}. Select the tables of one partitioning with --tables."
            )
        splits[frame.index], source_tables[frame.index] = split, name
    return splits


def _merge_tables(
    database: Database, frames: Mapping[str, pd.DataFrame], row_index: pd.Index
) -> tuple[pd.DataFrame, list[str]]:
    """Return the columns of all tables, and the names of those that hold emotions."""
    values_by_column: dict[str, dict[str, pd.Series]] = defaultdict(dict)
    for table, frame in frames.items():
        for column, values in frame.items():
            values_by_column[column][table] = values[values != ""]
    columns: dict[str, pd.Series] = {}
    emotion_columns: list[str] = []
    for column, values_by_table in values_by_column.items():
        merged = _merge_column(database, column, values_by_table)
        columns |= {name: values.reindex(row_index, fill_value="") for name, values in merged.items()}
        schemes = [database.get_entry("tables", table, "columns", column, "scheme_id") for table in values_by_table]
        if any("emotion" in str(name).lower() for name in (column, *schemes)) and not column.endswith("_code"):
            emotion_columns += merged
        if column not in merged:
            log.warning("The tables disagree on %s, so it became %s. Select with --tables.", column, ", ".join(merged))
    return pd.DataFrame(columns, row_index), emotion_columns


def _merge_column(database: Database, column: str, values_by_table: Mapping[str, pd.Series]) -> dict[str, pd.Series]:
    """Merge a column across tables at the coarsest level without conflicts.

    The levels are all tables, the tables whose names differ only in their split (acted.train and acted.test), and
    single tables.
    """

    def strip_split(table: str) -> str:
        split_id = database.get_entry("tables", table, "split_id")
        return ".".join(word for word in table.split(".") if word != split_id) or table

    for names in ([column] * len(values_by_table), [f"{strip_split(table)}.{column}" for table in values_by_table]):
        groups = defaultdict(list)
        for name, values in zip(names, values_by_table.values(), strict=True):
            groups[name].append(values)
        merged = {name: pd.concat(group) for name, group in groups.items()}
        if not any(map(_has_conflicts, merged.values())):
            return {name: values[~values.index.duplicated()] for name, values in merged.items()}
    return {f"{table}.{column}": values for table, values in values_by_table.items()}


def _has_conflicts(values: pd.Series) -> bool:
    """Return whether an index label of ``values`` occurs with different values."""
    repeated = values[values.index.duplicated(keep=False)]
    return bool((repeated.map(normalize_text).groupby(level=0).nunique() != 1).any())


def _check_duplicate_utterances(
    header_path: Path, segments: pd.DataFrame, labels: pd.DataFrame, table_rows: Mapping[str, pd.Index], strict: bool
) -> None:
    """Report utterances that would get several rows, for example one for each sensor.

    Args:
        header_path: The database's db.yaml.
        segments: Each row's file, start and end.
        labels: The columns that describe the utterance and not its recording, such as speaker, split and emotion.
        table_rows: The rows that each table covers.
        strict: Whether a table that duplicates another is an error, and not a warning.
    """
    stems = segments.assign(file=[PurePosixPath(file).stem for file in segments["file"]])
    segment_ids = stems.groupby(SEGMENT_KEY).ngroup()
    originals: list[str] = []
    original_by_duplicate: dict[str, str] = {}
    # A duplicate's name usually extends its original's, as in laryngo.files, so shorter names come first.
    for name in sorted(table_rows, key=lambda name: (-len(table_rows[name]), len(name))):
        rows = table_rows[name]
        matches = (other for other in originals if _is_duplicate_table(rows, table_rows[other], segment_ids, labels))
        inherited = (source for table, source in original_by_duplicate.items() if rows.isin(table_rows[table]).all())
        original = next(matches, None) or next(inherited, None)
        if original is None:
            originals.append(name)
        else:
            original_by_duplicate[name] = original

    if original_by_duplicate:
        duplicate, original = next(iter(original_by_duplicate.items()))
        message = (
            f"{header_path} lists the same utterances twice, as for two sensors: the table {duplicate} repeats "
            f"{original} with other files, such as {segments['file'][table_rows[duplicate][0]]}. Select one set of "
            f"tables, as in: --tables {shlex.join(name for name in table_rows if name in originals)}"
        )
        if strict:
            raise InputError(message)
        log.warning("%s", message)
    elif "speaker" in labels:
        is_repeated = labels.assign(segment=segment_ids).duplicated() & (labels["speaker"] != "")
        if is_repeated.any():
            log.warning(
                "%d rows repeat the file name, speaker and labels of a row in another directory. If they are another "
                "sensor's recordings, select one sensor with data.where: %s.",
                is_repeated.sum(),
                format_list(segments["file"][is_repeated]),
            )


def _is_duplicate_table(rows: pd.Index, other_rows: pd.Index, segment_ids: pd.Series, labels: pd.DataFrame) -> bool:
    """Return whether two tables of different files have equal labels, for equal file names or else row by row."""
    if rows.isin(other_rows).any():
        return False
    left, right = labels.loc[rows], labels.loc[other_rows]
    shared_columns = labels.columns[(left != "").any() & (right != "").any()]
    left, right = left[shared_columns], right[shared_columns]
    left_keys, right_keys = (pd.MultiIndex.from_frame(frame.assign(segment=segment_ids)) for frame in (left, right))
    if left_keys.isin(right_keys).mean() >= MIN_MATCHING_FRACTION:
        return True
    return (
        "speaker" in shared_columns
        and len(left) == len(right) >= MIN_ROWS_FOR_ORDER_MATCH
        and len(left.drop_duplicates()) > 1
        and bool((left.to_numpy() == right.to_numpy()).all())
    )


def _warn_about_overlaps(frames: Mapping[str, pd.DataFrame], segments: pd.DataFrame) -> None:
    """Warn if segments of different tables overlap, as words and sentences do, because each becomes a row."""
    within_tables = [_find_overlaps(frame.index.to_frame(index=False)) for frame in frames.values()]
    if overlaps := sorted(_find_overlaps(segments).difference(*within_tables)):
        log.warning(
            "%d segments overlap a segment of another table, as in %s, so their audio is in several rows. "
            "Select one segmentation with --tables.",
            len(overlaps),
            overlaps[0][0],
        )


def _find_overlaps(segments: pd.DataFrame) -> set[tuple[str, float, float]]:
    """Return the segments that start before an earlier segment of their file ends."""
    segments = segments.sort_values(SEGMENT_KEY)
    previous_ends = segments.groupby("file")["end"].cummax().groupby(segments["file"]).shift()
    return set(segments[segments["start"] < previous_ends].itertuples(index=False, name=None))
