"""Reading of the speaker turns in NIST's Rich Transcription Time Marked (RTTM) format."""

import math
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from affectnet.errors import InputError, ValidationIssue, raise_for_issues
from affectnet.io.audio.segment_columns import END_TOLERANCE_SECONDS
from affectnet.io.files import diagnose_placeholder_file, read_text
from affectnet.io.normalization import normalize_text

NULL_FIELD = "<NA>"
RECORD_FORMAT = "SPEAKER FILE_ID CHANNEL START DURATION <NA> <NA> NAME <NA> <NA>"
IGNORED_RECORD_TYPES = {
    *("SEGMENT", "NOSCORE", "NO_RT_METADATA", "LEXEME", "NON-LEX", "NON-SPEECH", "FILLER", "EDIT", "IP", "SU", "CB"),
    *("A/P", "SPKR-INFO"),
}
# pyannote writes these ids for an annotation without a URI, and for audio that was passed in memory.
PLACEHOLDER_FILE_IDS = {NULL_FIELD, "waveform"}
_COMMENT = re.compile(r"^[;#].*|\s;;.*")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")


class RttmTurn(NamedTuple):
    """A SPEAKER record, with ``start`` and ``end`` in seconds and ``channel`` as the file spells it."""

    speaker: str
    channel: str
    start: float
    end: float


def read_rttm(path: Path) -> dict[str, list[RttmTurn]]:
    """Return the turns of each file id, in the file's order. A placeholder id is replaced by the stem of ``path``.

    Raises:
        InputError: If the file is unreadable or has a malformed line.
    """
    turns_by_file_id = defaultdict(list)
    issues = []
    lines = read_text(path).splitlines()
    if any(map(str.strip, lines)) and (diagnosis := diagnose_placeholder_file(path)):
        raise InputError(f"{path} is not an RTTM file: {diagnosis}.")
    for line_number, line in enumerate(lines, 1):
        fields = _COMMENT.sub("", normalize_text(line)).split()
        if not fields or fields[0].upper() in IGNORED_RECORD_TYPES:
            continue
        try:
            file_id, turn = _parse_speaker_record(fields)
        except ValueError as error:
            hint = f"write each turn as {RECORD_FORMAT}, with spaces between the fields and the times in seconds."
            issues.append(ValidationIssue(path, line_number, str(error), hint))
        else:
            turns_by_file_id[path.stem if file_id in PLACEHOLDER_FILE_IDS else file_id].append(turn)
    raise_for_issues(issues)
    return dict(turns_by_file_id)


def _parse_speaker_record(fields: list[str]) -> tuple[str, RttmTurn]:
    """Return the file id and the turn. The format forbids spaces in both names, but many programs write them.

    >>> _parse_speaker_record("SPEAKER my call 1 0,5 2 <NA> <NA> Speaker 1 <NA> <NA>".split())
    ('my call', RttmTurn(speaker='Speaker 1', channel='1', start=0.5, end=2.5))
    """
    if fields[0].upper() != "SPEAKER":
        raise ValueError(f"{fields[0]!r} is not an RTTM record type")
    if len(fields) < 8:
        raise ValueError(f"the record has {len(fields)} fields, but the speaker's name is field 8")
    # The two fields between the duration and the name are null in a SPEAKER record.
    null_index = next((index for index in range(5, len(fields) - 2) if fields[index] == NULL_FIELD), 5)
    *file_id_words, channel, start_field, duration_field = fields[1:null_index]
    start, duration = _parse_seconds(start_field, "start"), _parse_seconds(duration_field, "duration")
    first_word, *other_fields = fields[null_index + 2 :]
    if first_word == NULL_FIELD:
        raise ValueError(f"the speaker's name is {NULL_FIELD}")
    # The last two fields are the confidence and the lookahead time.
    speaker = " ".join([first_word, *(word for word in other_fields[:-2] if word != NULL_FIELD)])
    return " ".join(file_id_words), RttmTurn(speaker, channel, start, start + duration)


def _parse_seconds(field: str, name: str) -> float:
    """Parse a time with either decimal mark. RTTM has no thousands separator."""
    seconds = float(field.replace(",", ".")) if _NUMBER.fullmatch(field) else math.nan
    if not -END_TOLERANCE_SECONDS <= seconds < math.inf:
        raise ValueError(f"the {name} must be a non-negative number of seconds, got {field!r}")
    return max(seconds, 0.0)
