"""Recipe for one corpus of EmoBox (Ma et al., 2024), with the folds of its leaderboard."""

import json
import logging
import re
from pathlib import Path

import pandas as pd

from affectnet.data.corpora.common import add_audio_column, read_numbered_lines, require_columns
from affectnet.data.labels.emotions import canonicalize_emotions
from affectnet.errors import InputError, ValidationIssue, format_list, raise_for_issues
from affectnet.io.files import list_files, read_text, resolve_paths
from affectnet.io.manifest import parse_split_name
from affectnet.io.tables.table import read_table

log = logging.getLogger(__name__)

LIST_NAME_PATTERN = re.compile(r".+_(?P<split>[^_]+)_fold(?P<separator>_?)(?P<fold>\d+)")
# The keys that a list may use for each column. In the .json files, the ids are the keys of the records.
LIST_KEYS = {"id": ("id", "key"), "wav": ("wav", "audio"), "emotion": ("emo", "label")}
LABEL_MAP_NAMES = ("label_map.json", "label_dict.json")
# Only data.seg.wrd.stm has the speakers.
STM_PATTERN = re.compile(r"<id=(?P<id>.*),lang=[\w-]*,spk=(?P<speaker>.*),emotion=")
RESTORE_HINT = "restore the file from EmoBox's repository."


def prepare_emobox(corpus_directory: Path) -> pd.DataFrame:
    """Build a manifest from the split lists. One fold becomes the column ``split``, and several the column ``fold``."""
    directory, list_paths = _find_lists(corpus_directory)
    lists = {key: _read_list(path) for key, path in list_paths.items()}
    entries = pd.concat(
        table.assign(split=split, fold=fold)
        for (fold, split), table in lists.items()
        # MER2023 lists its first test set both as test and as test1.
        if not (split == "test1" and (fold, "test") in lists and table["id"].isin(lists[fold, "test"]["id"]).all())
    )
    manifest = _merge_folds(directory, entries).reset_index(drop=True)
    manifest = _add_speakers(manifest, directory / "data.seg.wrd.stm")
    source_labels, label_map = manifest["emotion"], _read_label_map(directory)
    # The maps are incomplete: EmoDB's lacks "neutral".
    manifest["emotion"] = canonicalize_emotions(source_labels.map(lambda label: label_map.get(label, label)))
    if manifest["emotion"].nunique() < source_labels.nunique():
        manifest["source_emotion"] = source_labels
    return add_audio_column(manifest.drop(columns="wav"), _resolve_audio_paths(directory, manifest["wav"]))


def _find_lists(root: Path) -> tuple[Path, dict[tuple[int, str], Path]]:
    """Return the corpus's directory at or below ``root``, and one list file for each fold and split."""
    files = list_files(root, [".json", ".jsonl"])
    matches = {
        file: match
        for file in files
        if (match := LIST_NAME_PATTERN.fullmatch(file.stem)) and parse_split_name(match["split"]) is not None
    }
    directories = sorted({file.parents[1] for file in matches})
    if not directories:
        raise InputError(f"{root} contains no fold_1/NAME_test_fold_1.jsonl. Pass a corpus's directory in EmoBox/data.")
    if len(directories) > 1:
        raise InputError(f"{root} contains {len(directories)} of EmoBox's corpora. Pass one, such as {directories[0]}.")
    fold_directories = {file.parent for file in matches}
    if ignored := [file for file in files if file.parent in fold_directories and file not in matches]:
        log.warning("These lists are skipped, because their names have no split and fold: %s.", format_list(ignored))
    # A list may exist as .json and .jsonl, and as fold1 and fold_1. Like EmoBox's loader, prefer fold_1.jsonl.
    path_by_key = {}
    for file, match in sorted(matches.items(), key=lambda item: (item[1]["separator"], item[0].suffix)):
        path_by_key[int(match["fold"]), parse_split_name(match["split"]) or ""] = file
    return directories[0], dict(sorted(path_by_key.items(), key=lambda item: item[1]))


def _read_list(path: Path) -> pd.DataFrame:
    """Read the columns id, wav and emotion of one list, and start and end if it has segment times."""
    table = read_table(path, ["key", *LIST_KEYS["wav"], *LIST_KEYS["emotion"]])
    keys = {column: next(filter(table.has_column, names), names[0]) for column, names in LIST_KEYS.items()}
    require_columns(table, list(keys.values()))
    issues: list[ValidationIssue] = []
    table.check_unique(keys["id"], issues)
    times = {
        name: table.get_seconds(f"{name}_time", issues) for name in ("start", "end") if table.has_column(f"{name}_time")
    }
    raise_for_issues(issues)
    columns = {column: table.get_strings(key) for column, key in keys.items()}
    return pd.DataFrame({"id": columns["id"], "wav": columns["wav"], **times, "emotion": columns["emotion"]})


def _merge_folds(directory: Path, entries: pd.DataFrame) -> pd.DataFrame:
    """Reduce the entries of all lists to one row for each clip. Several folds must form a cross-validation."""
    for fold, fold_entries in entries.groupby("fold"):
        for split in ("test", "train"):
            if not fold_entries["split"].str.startswith(split).any():
                raise InputError(f"{directory}/fold_{fold} has no {split} list. Remedy: {RESTORE_HINT}")
        duplicate_ids = fold_entries["id"][fold_entries["id"].duplicated()]
        if len(duplicate_ids):
            raise InputError(f"{duplicate_ids.iloc[0]} is in two lists of {directory}/fold_{fold}. Remove it from one.")
    fold_count = entries["fold"].nunique()
    if fold_count == 1:
        return entries.drop(columns="fold")

    is_test = entries["split"] == "test"
    counts = is_test.groupby(entries["id"].to_numpy()).agg(["sum", "size"])
    invalid_ids = counts.index[(counts["sum"] != 1) | (counts["size"] != fold_count)]
    if len(invalid_ids):
        raise InputError(
            f"The folds in {directory} do not form a cross-validation: {len(invalid_ids)} clips, such as "
            f"{invalid_ids[0]}, are not tested in one fold and trained on in all others. Restore any missing fold, or "
            "pass a single fold's directory."
        )
    if (entries["split"] == "dev").any():
        log.warning("The valid lists in %s are not used. Pass a single fold's directory to use its list.", directory)
    return entries[is_test].drop(columns="split")


def _add_speakers(manifest: pd.DataFrame, stm_path: Path) -> pd.DataFrame:
    """Add the column ``speaker`` from the STM file, unless it identifies no clip's speaker."""
    if not stm_path.is_file():
        return manifest
    matches = (STM_PATTERN.search(line) for _, line in read_numbered_lines(stm_path))
    speaker_by_id = {match["id"]: match["speaker"] for match in matches if match}
    if unlisted := sorted(speaker_by_id.keys() - set(manifest["id"])):
        log.warning("%d clips of %s are in no list and are skipped, such as %s.", len(unlisted), stm_path, unlisted[0])
    speakers = pd.Series([speaker_by_id.get(clip_id, "") for clip_id in manifest["id"]], manifest.index)
    # For a corpus without speaker labels, such as RESD or MER2023, EmoBox writes the clip's name as the speaker.
    is_clip_name = [
        speaker in {clip_id, clip_id.partition("-")[2], Path(wav).name, Path(wav).stem}
        for speaker, clip_id, wav in zip(speakers, manifest["id"], manifest["wav"], strict=True)
    ]
    is_unknown = (speakers == "") | (~speakers.duplicated(keep=False) & pd.Series(is_clip_name, manifest.index))
    return manifest if is_unknown.all() else manifest.assign(speaker=speakers.mask(is_unknown, "Unknown"))


def _read_label_map(directory: Path) -> dict[str, str]:
    path = next(filter(Path.is_file, map(directory.joinpath, LABEL_MAP_NAMES)), None)
    if path is None:
        return {}
    try:
        label_map = json.loads(read_text(path), parse_int=str)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: invalid JSON ({error.msg}). Remedy: {RESTORE_HINT}") from error
    if not isinstance(label_map, dict) or not all(isinstance(label, str) for label in label_map.values()):
        raise InputError(f'{path} must map labels to labels, as in {{"hap": "Happy"}}. Remedy: {RESTORE_HINT}')
    return label_map


def _resolve_audio_paths(directory: Path, relative_paths: pd.Series) -> list[Path]:
    """Resolve ``relative_paths`` against the nearest ancestor of ``directory`` under which any of them exists."""
    for root in (directory, *directory.parents):
        paths = resolve_paths(root, relative_paths)
        if any(map(Path.is_file, paths)):
            return paths
    expected_path = directory.parent.parent / relative_paths.iloc[0]
    raise InputError(
        f"None of the clips that {directory} lists was found. Move or link the corpus so that {expected_path} exists."
    )
