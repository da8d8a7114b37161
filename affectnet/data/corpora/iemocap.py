"""Recipe for IEMOCAP (Busso et al., 2008)."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from affectnet.data.corpora.common import DIMENSIONS, RatedCorpus, add_audio_column, read_numbered_lines
from affectnet.data.labels.emotions import get_canonical_emotion
from affectnet.errors import InputError, ValidationIssue, raise_for_issues
from affectnet.io.files import list_files

log = logging.getLogger(__name__)

SESSION_COUNT = 5
TARGETS = ("emotion", *DIMENSIONS)
RESTORE_HINT = "restore the file from IEMOCAP's archive."

_NUMBER = r"\d+(?:\.\d+)?"
DIALOGUE_PATTERN = re.compile(r"Ses\d\d[FM]_(impro|script)[0-9_ab]+")
# [1.5000 - 3.2500]  Ses01F_impro01_M000  fru  [2.5000, 2.0000, 3.5000]
TURN_PATTERN = re.compile(
    rf"\[(?P<start>{_NUMBER})\s*-\s*{_NUMBER}\]\s+(?P<id>Ses\d\d\w+_(?P<sex>[FM])\d+)\s+(?P<emotion>\w+)\s+"
    rf"\[(?P<valence>{_NUMBER}),\s*(?P<arousal>{_NUMBER}),\s*(?P<dominance>{_NUMBER})\]"
)
# C-E2:  Anger; Frustration;  (a comment)
CATEGORY_PATTERN = re.compile(r"C-(?P<rater>[EFM]\d+):(?P<categories>[A-Za-z;\s]*)(?:\((?P<comment>.*?)\)?)?")
# A-E3:  val 2; act 4; dom  3;  (a comment)
ATTRIBUTE_PATTERN = re.compile(
    rf"A-(?P<rater>[EFM]\d+):\s*val\s*(?P<valence>{_NUMBER})?\s*;\s*act\s*(?P<arousal>{_NUMBER})?\s*;"
    rf"\s*dom\s*(?P<dominance>{_NUMBER})?\s*;?\s*(?:\((?P<comment>.*?)\)?)?"
)
# Ses01F_impro01_M000 [001.5000-003.2500]: The words.
TRANSCRIPT_PATTERN = re.compile(r"(?P<id>\w+)\s+\[[^\]]*\]:(?P<text>.*)")

type Record = dict[str, Any]


def prepare_iemocap(corpus_directory: Path) -> RatedCorpus:
    """Build a manifest of all rated turns, in time order within each dialogue, and a table of individual ratings."""
    rows, audio_paths = [], []
    ratings: list[Record] = []
    issues: list[ValidationIssue] = []
    for path in _find_evaluation_files(corpus_directory):
        dialogue = path.stem
        turns = sorted(_parse_evaluation_file(path, issues), key=lambda item: float(item[0]["start"]))
        transcripts = _read_transcripts(path.parents[1] / "transcriptions" / path.name)
        for turn_number, (turn, annotations) in enumerate(turns, start=1):
            rows.append(_create_manifest_row(turn, dialogue, turn_number) | {"text": transcripts.get(turn["id"])})
            ratings += _iter_rating_rows(turn["id"], annotations)
            audio_paths.append(path.parents[2] / "sentences/wav" / dialogue / f"{turn['id']}.wav")
    raise_for_issues(issues)

    manifest = pd.DataFrame(rows).dropna(axis="columns", how="all")
    if "text" in manifest and manifest["text"].isna().any():
        missing_ids = manifest["id"][manifest["text"].isna()]
        log.warning(
            "%d turns have no line in dialog/transcriptions, such as %s.", len(missing_ids), missing_ids.iloc[0]
        )
    session_count = manifest["fold"].nunique()
    if session_count < SESSION_COUNT:
        log.warning("%s contains only %d of IEMOCAP's %d sessions.", corpus_directory, session_count, SESSION_COUNT)
    columns = ["id", "rater", *TARGETS, *(f"self_{target}" for target in TARGETS), "comment"]
    return RatedCorpus(add_audio_column(manifest, audio_paths), pd.DataFrame(ratings, columns=columns))


def _find_evaluation_files(corpus_directory: Path) -> list[Path]:
    """Return the EmoEvaluation file of each dialogue."""
    path_by_dialogue: dict[str, Path] = {}
    for path in list_files(corpus_directory, [".txt"]):
        if path.parent.name != "EmoEvaluation" or not DIALOGUE_PATTERN.fullmatch(path.stem):
            continue
        if path.stem in path_by_dialogue:
            other_path = path_by_dialogue[path.stem]
            raise InputError(f"{path} and {other_path} are the same dialogue. Pass the directory of one copy.")
        path_by_dialogue[path.stem] = path
    if not path_by_dialogue:
        raise InputError(
            f"{corpus_directory} contains no Session1/dialog/EmoEvaluation/*.txt. Pass the unpacked corpus's directory."
        )
    return list(path_by_dialogue.values())


def _parse_evaluation_file(path: Path, issues: list[ValidationIssue]) -> list[tuple[Record, list[Record]]]:
    """Return the fields of each turn's consensus line, with those of the raters' lines below it."""
    turns: dict[str, tuple[Record, list[Record]]] = {}
    annotations: list[Record] | None = None
    for line_number, line in read_numbered_lines(path):
        if match := TURN_PATTERN.fullmatch(line):
            if match["id"] in turns:
                issues.append(ValidationIssue(path, line_number, f"{match['id']} is listed twice", RESTORE_HINT))
            annotations = []
            turns[match["id"]] = match.groupdict(), annotations
        elif annotations is not None and (
            match := CATEGORY_PATTERN.fullmatch(line) or ATTRIBUTE_PATTERN.fullmatch(line)
        ):
            annotations.append(match.groupdict())
        elif not line.startswith("%"):
            message = f"{line[:80]!r} is neither a turn nor a rating of one"
            issues.append(ValidationIssue(path, line_number, message, RESTORE_HINT))
    if not turns:
        issues.append(ValidationIssue(path, None, "the file has no turns", RESTORE_HINT))
    return list(turns.values())


def _create_manifest_row(turn: Record, dialogue: str, turn_number: int) -> Record:
    # The F or M in the dialogue's name is the actor who wore the motion-capture markers. The speaker's is in the id.
    return {
        "id": turn["id"],
        "speaker": dialogue[:5] + turn["sex"],
        "gender": "female" if turn["sex"] == "F" else "male",
        "fold": int(dialogue[3:5]),
        "dialogue": dialogue,
        "turn": turn_number,
        "style": "improvised" if "impro" in dialogue else "scripted",
        "emotion": get_canonical_emotion(turn["emotion"]) or turn["emotion"],
        **{dimension: float(turn[dimension]) for dimension in DIMENSIONS},
    }


def _iter_rating_rows(turn_id: str, annotations: list[Record]) -> Iterator[Record]:
    """Yield one row for each rater of a turn, and one more for each of a rater's additional categories."""
    for rater_code in dict.fromkeys(annotation["rater"] for annotation in annotations):
        lines = [annotation for annotation in annotations if annotation["rater"] == rater_code]
        # The published consensus excludes the actors' self-assessments, so those get separate columns.
        prefix, rater = ("", rater_code) if rater_code.startswith("E") else ("self_", turn_id[:5] + rater_code[0])
        words = (word.strip() for line in lines for word in line.get("categories", "").split(";"))
        categories = list(filter(None, words)) or [""]
        first_row_fields = {prefix + name: line[name] for line in lines for name in DIMENSIONS if name in line}
        first_row_fields["comment"] = "; ".join(line["comment"] for line in lines if line["comment"])
        for index, category in enumerate(categories):
            row = {"id": turn_id, "rater": rater, f"{prefix}emotion": get_canonical_emotion(category) or category}
            yield row | first_row_fields if index == 0 else row


def _read_transcripts(path: Path) -> dict[str, str]:
    """Return the transcripts by turn id. Lines without an id belong to unrated turns, and are skipped."""
    if not path.is_file():
        return {}
    matches = (TRANSCRIPT_PATTERN.fullmatch(line) for _, line in read_numbered_lines(path))
    return {match["id"]: " ".join(match["text"].split()) for match in matches if match}
