"""Precomputed dependency parses from a CoNLL-U file."""

import io
import unicodedata
from pathlib import Path

import conllu

from affectnet.derive.base import Step
from affectnet.errors import InputError, ValidationIssue
from affectnet.io.config.arguments import coerce_arguments
from affectnet.io.files import read_text
from affectnet.io.manifest import Manifest
from affectnet.io.parses import get_words, serialize_conllu

Sentences = list[conllu.TokenList]

_MATCH_HINT = (
    "add a sentence with '# sent_id = ID' for each row. If a different text was parsed, set Conllu's input to its "
    "column in the manifest, or to null to match by id only."
)


class Conllu(Step, stored_name="Conllu"):
    """Precomputed dependency parses from a CoNLL-U file.

    Each row is matched to the document or sentence with its id, or else to the first sentence with its text.

    Args:
        path: The CoNLL-U file.
        input: The manifest column that was parsed, against which id matches are verified. null matches by id only.
    """

    writes = "parse"

    @coerce_arguments
    def __init__(self, path: Path, input: str | None = "text") -> None:
        self.path = Path(path)
        self.input = input

    def read_parses(self, manifest: Manifest, issues: list[ValidationIssue]) -> list[str]:
        """Return the CoNLL-U text of each row. Append an issue, and return "", for a row without a match."""
        sentences = self._read_sentences()
        sentences_by_id = {} if manifest.ids_are_row_numbers else _index_by_id(sentences)
        sentences_by_text: dict[str, Sentences] = {"": []}
        for sentence in sentences:
            sentences_by_text.setdefault(_get_normalized_text([sentence]), [sentence])

        parses = []
        for index, (row_id, text) in enumerate(zip(manifest.ids, self._read_texts(manifest, issues), strict=True)):
            match = sentences_by_id.get(row_id)
            # Parsers number their sentences from 1, so an id can match by coincidence.
            if text is not None and (match is None or text not in {"", _get_normalized_text(match)}):
                match = sentences_by_text.get(text)
            if match is None:
                has_id = row_id in sentences_by_id
                reason = "has a different text for this id" if has_id else "has no sentence with this id or text"
                issues.append(manifest.create_issue(index, f"{self.path} {reason}", _MATCH_HINT, skippable=True))
            parses.append(serialize_conllu(match or []))
        return parses

    def _read_texts(self, manifest: Manifest, issues: list[ValidationIssue]) -> list[str] | list[None]:
        """Return the normalized text of each row, or None for every row if the manifest has no text to compare."""
        if self.input and self.input != "text":  # Only the default column is optional.
            manifest.require_columns([self.input], issues)
        if self.input and manifest.has_column(self.input):
            texts = list(map(_normalize_text, manifest.get_strings(self.input)))
            if any(texts):
                return texts
        return [None] * len(manifest.ids)

    def _read_sentences(self) -> Sentences:
        try:
            sentences = list(conllu.parse_incr(io.StringIO(read_text(self.path), newline=None)))
        except conllu.exceptions.ParseException as error:
            raise InputError(f"{self.path} cannot be parsed ({error}). Save it as CoNLL-U.") from error
        for sentence_number, sentence in enumerate(sentences, start=1):
            words = get_words(sentence)
            has_consecutive_ids = [word["id"] for word in words] == list(range(1, len(words) + 1))
            if not has_consecutive_ids or any("deprel" not in word for word in words):
                raise InputError(
                    f"{self.path}, sentence {sentence.metadata.get('sent_id', sentence_number)}: the words must be "
                    "numbered from 1, have ten tab-separated columns, and be followed by an empty line."
                )
        return sentences


def _index_by_id(sentences: Sentences) -> dict[str, Sentences]:
    """Group ``sentences`` by ``sent_id`` and by ``newdoc id``. A document id takes precedence."""
    by_sentence_id: dict[str, Sentences] = {}
    by_document_id: dict[str, Sentences] = {}
    document: Sentences = []
    for sentence in sentences:
        if "newdoc id" in sentence.metadata or "newdoc" in sentence.metadata:
            document = by_document_id[sentence.metadata.get("newdoc id") or ""] = []
        document.append(sentence)
        by_sentence_id.setdefault(sentence.metadata.get("sent_id", ""), []).append(sentence)
    return by_sentence_id | by_document_id


def _get_normalized_text(sentences: Sentences) -> str:
    texts = (sentence.metadata.get("text") or _join_surface_forms(sentence) for sentence in sentences)
    return _normalize_text("".join(texts))


def _join_surface_forms(sentence: conllu.TokenList) -> str:
    """Concatenate the token forms, with each multiword token instead of its words, and without empty nodes."""
    ranges = [token["id"] for token in sentence if not isinstance(token["id"], int) and token["id"][1] == "-"]
    covered_ids = {word_id for first, _, last in ranges for word_id in range(first, last + 1)}
    surface_ids = {*ranges, *(word["id"] for word in get_words(sentence))} - covered_ids
    return "".join(token["form"] for token in sentence if token["id"] in surface_ids)


def _normalize_text(text: str) -> str:
    """Remove whitespace and case, so that texts compare equal regardless of tokenization."""
    return "".join(unicodedata.normalize("NFC", text).split()).casefold()
