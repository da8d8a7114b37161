"""Recipe for MELD (Poria et al., 2019).

Some test clips exist twice: under the name that the authors' code reads, and as a *twin* whose name has a prefix. Each
clip's duration is compared with the times in its table, which shows whether the twin is the correct one.
"""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from affectnet.data.corpora.common import find_path, mark_unreadable_clips, measure_clips, read_corpus_table
from affectnet.data.labels.emotions import canonicalize_emotions
from affectnet.errors import InputError
from affectnet.io.tables.table import Table

CLIP_DIRECTORIES = {"train": "train_splits", "dev": "dev_splits_complete", "test": "output_repeated_splits_test"}
SOURCE_COLUMNS = {"text": "Utterance", "speaker": "Speaker", "emotion": "Emotion", "sentiment": "Sentiment"}
# Older copies of the tables have cp1252's quotes and dashes as control characters.
CP1252_PUNCTUATION = {code: bytes([code]).decode("cp1252", "ignore") for code in range(0x80, 0xA0)}
TWIN_PREFIX = "final_videos_test"
# Clips end on a frame boundary of both video and audio, so their durations are inexact.
DURATION_TOLERANCE_SECONDS = 0.1
# The values of the column clip_check.
MATCH, TWIN_USED, TWIN_IGNORED, MISMATCH, NO_TIMES = "fits", "twin taken", "twin left", "differs", "no times"
CLIP_CHECK_DESCRIPTIONS = {
    MATCH: "fit",
    TWIN_USED: f"replaced by a {TWIN_PREFIX} twin that fits",
    TWIN_IGNORED: f"kept though only a {TWIN_PREFIX} twin fits",
    MISMATCH: f"off by over {DURATION_TOLERANCE_SECONDS} s",
    NO_TIMES: "without times",
}


def prepare_meld(corpus_directory: Path, use_twins: bool = True) -> pd.DataFrame:
    """Build a manifest, with text only if there are no clips. Ids start with the split, as MELD's restart in each.

    Args:
        corpus_directory: A directory that contains the three tables, and either all or none of the clip directories.
        use_twins: Whether to replace a clip by its twin if only the twin has the duration in the table.
    """
    clip_directories = {split: find_path(corpus_directory, name) for split, name in CLIP_DIRECTORIES.items()}
    missing_names = [CLIP_DIRECTORIES[split] for split, directory in clip_directories.items() if not directory]
    if 0 < len(missing_names) < len(CLIP_DIRECTORIES):
        raise InputError(
            f"{corpus_directory} has some of MELD's clips, but no {' or '.join(missing_names)}. "
            "Unpack all three archives."
        )
    frames, durations = [], []
    for split, clip_directory in clip_directories.items():
        required_columns = [*SOURCE_COLUMNS.values(), "Dialogue_ID", "Utterance_ID"]
        table = read_corpus_table(corpus_directory, [f"{split}_sent_emo.csv"], required_columns)
        dialogues, turns = "dia" + table.get_strings("Dialogue_ID"), table.get_strings("Utterance_ID")
        clip_names = dialogues + "_utt" + turns
        columns = {
            "id": f"{split}_" + clip_names,
            "split": split,
            **({"audio": [clip_directory / f"{name}.mp4" for name in clip_names]} if clip_directory else {}),
            **{column: table.get_strings(source_column) for column, source_column in SOURCE_COLUMNS.items()},
            "dialogue": f"{split}_" + dialogues,
            "turn": turns,
        }
        frames.append(pd.DataFrame(columns))
        durations.append(_read_times(table, "EndTime") - _read_times(table, "StartTime"))
    manifest = pd.concat(frames, ignore_index=True)
    manifest["text"] = manifest["text"].str.translate(CP1252_PUNCTUATION)
    manifest["emotion"] = canonicalize_emotions(manifest["emotion"])
    if "audio" not in manifest:
        return manifest
    return _check_clip_durations(manifest, pd.concat(durations, ignore_index=True), use_twins)


def summarize_clip_checks(manifest: pd.DataFrame) -> Iterator[str]:
    """Yield one line for each split, with the counts of the values in the column ``clip_check``."""
    for split in CLIP_DIRECTORIES:
        counts = manifest["clip_check"][manifest["split"] == split].value_counts()
        items = [f"{counts[status]} {text}" for status, text in CLIP_CHECK_DESCRIPTIONS.items() if status in counts]
        yield f"Lengths of {split} clips against the table's times: {', '.join(items) or 'no clips'}."


def _read_times(table: Table, column: str) -> pd.Series:
    """Return a column in seconds, with NaN for a missing or invalid time."""
    seconds = table.get_seconds(column, []) if table.has_column(column) else float("nan")
    return pd.Series(seconds, range(len(table.frame)))


def _check_clip_durations(manifest: pd.DataFrame, expected_durations: pd.Series, use_twins: bool) -> pd.DataFrame:
    """Add the column ``clip_check``, substitute matching twins, and mark the rows of unreadable clips as unused."""

    def match_durations(measurements: pd.DataFrame) -> pd.Series:
        return (measurements["duration"].astype(float) - expected_durations).abs() <= DURATION_TOLERANCE_SECONDS

    measurements = measure_clips(manifest["audio"])
    is_match = match_durations(measurements)
    twin_paths = manifest["audio"].map(lambda path: path.with_name(TWIN_PREFIX + path.name))
    is_twin_match = match_durations(measure_clips(twin_paths[~is_match & twin_paths.map(Path.is_file)]))
    is_replaced = is_twin_match & use_twins
    statuses = pd.Series(MISMATCH, manifest.index).case_when(
        [
            (is_replaced, TWIN_USED),
            (is_twin_match, TWIN_IGNORED),
            (is_match, MATCH),
            (measurements["error"] != "", ""),
            (expected_durations.isna(), NO_TIMES),
        ]
    )
    manifest = manifest.assign(audio=manifest["audio"].mask(is_replaced, twin_paths), clip_check=statuses)
    return mark_unreadable_clips(manifest, measurements["error"].mask(is_replaced, ""))
