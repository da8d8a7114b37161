"""Exceptions for invalid input, validation issues, and the size limits of error messages."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

MAX_LISTED_ITEMS = 20
MAX_CELL_LENGTH = 160
MAX_ISSUE_LENGTH = 600
MAX_LINE_LENGTH = 4000
# The environment variable that disables MAX_LISTED_ITEMS, MAX_ISSUE_LENGTH and MAX_LINE_LENGTH.
LIST_ALL_VARIABLE = "AFFECTNET_LIST_ALL"

_QUOTED_VALUE = re.compile(r"""(?<![\w\\])(?:'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+")(?!\w)""")
# A bytes literal up to its last escape. Path resolution may have replaced its backslashes with slashes.
_BYTES_LITERAL = re.compile(r"""\bb\\?['"](?=[^'"]{0,20}[\\/]x[0-9a-f]{2}).*[\\/]x[0-9a-f]{2}[^\s'"]*\\?['"]?""")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# The variable parts of a message template: config snippets, quoted values, paths and numbers.
_MESSAGE_PARAMETER = re.compile(rf"\{{.*\}}|{_QUOTED_VALUE.pattern}|(?<!\S)[^\s/\\]*+[/\\]\S*|\d+")


class InputError(ValueError):
    """Invalid data or configuration. The command line prints the message without a traceback."""

    def __str__(self) -> str:
        return "\n".join(sanitize_message(line, MAX_LINE_LENGTH) for line in super().__str__().split("\n"))


@dataclass(frozen=True)
class ValidationIssue:
    """An error in an input file.

    Attributes:
        file: The path of the file.
        row: The row number as a spreadsheet displays it, or None if the issue concerns the whole file.
        message: The description of the error.
        hint: The remedy.
        skippable: Whether only this row is affected, so that ``data.skip_bad_rows`` can drop it.
    """

    file: Path
    row: int | None
    message: str
    hint: str
    skippable: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "message", sanitize_message(self.message, MAX_ISSUE_LENGTH))

    def __str__(self) -> str:
        location = self.file if self.row is None else f"{self.file}, row {self.row}"
        return f"{location}: {self.message}"


class DataError(InputError):
    """A failed validation of input files.

    Attributes:
        problems: Every ``ValidationIssue``. The message lists at most ``MAX_LISTED_ITEMS`` of each type.
    """

    def __init__(self, message: str, problems: Sequence[ValidationIssue] = ()) -> None:
        super().__init__(message)
        self.problems = problems


def raise_for_issues(issues: Iterable[ValidationIssue]) -> None:
    """Raise a ``DataError`` with the distinct ``issues``, unless there are none."""
    distinct_issues = list(dict.fromkeys(issues))
    if distinct_issues:
        noun = "problem" if len(distinct_issues) == 1 else "problems"
        message = f"{len(distinct_issues)} {noun} in the data:\n{format_issues(distinct_issues)}"
        raise DataError(message, distinct_issues)


def format_issues(issues: Iterable[ValidationIssue]) -> str:
    """Format at most ``MAX_LISTED_ITEMS`` issues of each type, with each hint below its rows.

    Two issues have the same type if their hints differ only in parameters, such as a column name.
    """
    issues_by_template: dict[str, list[ValidationIssue]] = defaultdict(list)
    templates: dict[str, str] = {}
    for issue in issues:
        if issue.hint not in templates:
            templates[issue.hint] = _MESSAGE_PARAMETER.sub("", issue.hint)
        issues_by_template[templates[issue.hint]].append(issue)

    lines = []
    for group in issues_by_template.values():
        selected_issues = _select_issues(group)
        lines_by_hint = defaultdict(list)
        for issue in selected_issues:
            lines_by_hint[issue.hint].append(f"  {issue}")
        for hint, issue_lines in lines_by_hint.items():
            lines += ["", *issue_lines, f"  Remedy: {hint}"]
        if len(selected_issues) < len(group):
            lines.insert(-1, f"  {_format_omitted_count(len(group))}")
    return "\n".join(lines)


def _select_issues(issues: list[ValidationIssue]) -> list[ValidationIssue]:
    """Select issues round-robin by file, hint and message template, so that frequent ones do not displace rare ones."""
    if not _exceeds_limit(issues):
        return issues
    counts = Counter[tuple[Path, str, str]]()
    ranks = []
    for issue in issues:
        key = issue.file, issue.hint, _MESSAGE_PARAMETER.sub("", issue.message)
        ranks.append(counts[key])
        counts[key] += 1
    indices = sorted(range(len(issues)), key=ranks.__getitem__)[:MAX_LISTED_ITEMS]
    return [issues[index] for index in sorted(indices)]


def limit_lines(lines: Iterable[str]) -> list[str]:
    """Return the first ``MAX_LISTED_ITEMS`` lines and, if there are more, a line with the total count."""
    lines = list(lines)
    return [*lines[:MAX_LISTED_ITEMS], _format_omitted_count(len(lines))] if _exceeds_limit(lines) else lines


def format_list(items: Iterable[object], separator: str = ", ") -> str:
    """Join the first ``MAX_LISTED_ITEMS`` items, each truncated, and append the total count if there are more.

    >>> format_list(["anger", "joy"])
    'anger, joy'
    >>> format_list(range(25))[58:]
    '17, 18, 19, ... and 5 more (25 in total; AFFECTNET_LIST_ALL=1 lists all)'
    """
    return separator.join(sanitize_message(item, MAX_CELL_LENGTH) for item in limit_lines(map(str, items)))


def suggest_choice(name: str, choices: Iterable[str]) -> str:
    """Return a hint with the closest match to ``name``, or with all ``choices`` if none is close.

    >>> suggest_choice("valance", ["id", "valence"])
    "did you mean 'valence'?"
    >>> suggest_choice("pitch", ["id", "valence"])
    'available: id, valence'
    """
    choices = list(choices)
    choices_by_key = {choice.casefold(): choice for choice in choices}
    if matches := get_close_matches(name.casefold(), choices_by_key, n=1):
        return f"did you mean {choices_by_key[matches[0]]!r}?"
    return f"available: {format_list(choices)}"


def sanitize_message(text: str, max_length: int) -> str:
    r"""Replace bytes literals, escape control characters, and truncate long quoted values and then the whole text.

    >>> sanitize_message("unknown label " + repr(b"RIFF\x00\x01WAVE"), 100)
    'unknown label <binary data>'
    """
    text = _BYTES_LITERAL.sub("<binary data>", text)
    text = _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)
    if len(text) > MAX_CELL_LENGTH:
        text = _QUOTED_VALUE.sub(lambda match: _truncate_middle(match[0], MAX_CELL_LENGTH), text)
    return text if len(text) <= max_length or _is_limit_disabled() else _truncate_middle(text, max_length)


def _truncate_middle(text: str, max_length: int) -> str:
    half_length = (max_length - len("[...]")) // 2
    return text if len(text) <= max_length else f"{text[:half_length]}[...]{text[-half_length:]}"


def _is_limit_disabled() -> bool:
    return os.environ.get(LIST_ALL_VARIABLE, "") not in {"", "0"}


def _exceeds_limit(items: Sequence[object]) -> bool:
    return len(items) > MAX_LISTED_ITEMS and not _is_limit_disabled()


def _format_omitted_count(total_count: int) -> str:
    return f"... and {total_count - MAX_LISTED_ITEMS} more ({total_count} in total; {LIST_ALL_VARIABLE}=1 lists all)"
