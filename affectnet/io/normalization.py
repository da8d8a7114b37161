"""Normalization of ids, labels and speaker names, so that spelling variants compare equal."""

import re
import unicodedata

import pandas as pd
import regex

# The values that corpora use for an unidentified speaker.
_UNKNOWN_SPEAKER = re.compile(
    r"[\W_]+|-(1|9+)|[(\[<]?(speaker[ _-])?"
    r"(unk|unknown|none|missing|unidentified|unspecified|undefined|not known|anonymous|others?|xxx+|n\.a)"
    r"([ _-]speaker)?[)\]>.?]*"
)


def normalize_text(text: str) -> str:
    """Apply NFC, remove format characters, collapse whitespace, and strip the ``.0`` of an integer stored as a float.

    >>> [normalize_text(text) for text in ("3.0", "03", "Ann \\u00a0Lee\\u200b", "ha\\u0308pea\\u0308")]
    ['3', '03', 'Ann Lee', 'häpeä']
    """
    if not text.isascii():
        text = unicodedata.normalize("NFC", regex.sub(r"\p{Cf}", "", text))
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", " ".join(text.split()))


def normalize_id(row_id: str) -> str:
    """Normalize an id, and strip the leading zeros of an integer, as spreadsheets do.

    >>> normalize_id("001"), normalize_id("1.0"), normalize_id("0a")
    ('1', '1', '0a')
    """
    return re.sub(r"^0+(?=\d+$)", "", normalize_text(row_id))


def normalize_id_fuzzy(row_id: str) -> str:
    """Normalize an id for approximate matching, ignoring its directory, suffix, case, punctuation and zero padding.

    >>> normalize_id_fuzzy("wav/Ann_01.WAV") == normalize_id_fuzzy("'ann_1'")
    True
    """
    unquoted = normalize_text(row_id).casefold().strip("'\"")
    file_name = re.split(r"[/\\]", unquoted)[-1]
    stem = re.sub(r"\.[a-z]\w{1,3}$", "", file_name)
    unpadded = re.sub(r"(?<!\d)0+(?=\d)", "", stem)
    return re.sub(r"[\W_]+", "_", unpadded)


def normalize_label(label: str) -> str:
    """Normalize a class label, ignoring case, spaces and the leading zeros of an integer.

    >>> normalize_label("Very  Sad"), normalize_label("03"), normalize_label("3.0")
    ('verysad', '3', '3')
    """
    return normalize_id(label).casefold().replace(" ", "")


def normalize_group(name: str) -> str:
    """Normalize a value of a grouping column, ignoring case. Leading zeros stay significant."""
    return normalize_text(name).casefold()


def normalize_speaker(name: str) -> str:
    """Normalize a speaker name, ignoring case, compatibility characters, underscores and apostrophe variants.

    >>> normalize_speaker("Ann_Lee")
    'ann lee'
    """
    lowercase_name = unicodedata.normalize("NFKC", name).lower()
    return normalize_text(lowercase_name.translate(str.maketrans("_’`", " ''"))) or name


def is_unknown_speaker(normalized_name: str) -> bool:
    """Return whether a result of ``normalize_speaker`` denotes an unidentified speaker, such as "unknown" or "-1"."""
    return bool(_UNKNOWN_SPEAKER.fullmatch(normalized_name))


def unify_spellings(cells: pd.Series) -> pd.Series:
    """Replace each cell by the most frequent spelling among the cells that are equal under ``normalize_group``.

    >>> unify_spellings(pd.Series(["f", "F ", "F", "03", "3", "3.0"])).tolist()
    ['F', 'F', 'F', '03', '3', '3']
    """
    normalized = cells.map({cell: normalize_text(cell) for cell in cells.unique()})
    # Ties are broken by code point order, so that the result does not depend on the row order.
    by_frequency = normalized.value_counts().sort_index().sort_values(ascending=False, kind="stable").index
    canonical_by_key: dict[str, str] = {}
    replacements = {name: canonical_by_key.setdefault(normalize_group(name), name) for name in by_frequency}
    return normalized.map(replacements).astype(cells.dtype)
