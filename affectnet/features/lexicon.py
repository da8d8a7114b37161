"""Lexicon-based sentiment and emotion features."""

from functools import cached_property
from pathlib import Path
from typing import Any, TypedDict, override

import conllu
import numpy as np
import pandas as pd
import regex

from affectnet.errors import InputError, suggest_choice
from affectnet.features.base import Tally
from affectnet.features.word_lists import PRESETS, WordListFormat, normalize_word, read_word_list
from affectnet.io.cache import Cache, digest_json
from affectnet.io.config.arguments import coerce_arguments
from affectnet.io.parses import get_words

CUSTOM_LIST_PREFIX = "list"
TOKEN_COUNT_MEASURE = "tokens"


class WordList(TypedDict):
    """A lexicon as a checkpoint stores it: the names of its scores, and each word's scores."""

    columns: list[str]
    scores: dict[str, list[float]]


class Lexicon(Tally, stored_name="Lexicon"):
    """Mean affective scores of the tokens that occur in each lexicon, and the number of those tokens (coverage).

    An utterance without a match gets zeros.

    Args:
        path: A lexicon with a column of words and columns of scores, in any table format that a manifest can have.
        word: The name of the lexicon's word column.
        columns: The score columns. Defaults to the numeric columns or, if there are none, the categorical columns,
            which are one-hot encoded.
        presets: The published files of Finnish lexicons, under any of the keys SELF, FEIL, nouns210 and nouns420.
        input: A parse column to match lemmas, or a text column to match surface forms.
        join_compounds: Remove compound boundaries from lemmas, so that työ#päivä matches työpäivä. The FinnAffect study
            did not.
        sheet: The sheet of the workbook at path, if several sheets have these columns.
    """

    reads = ("text", "parse")
    untracked_attributes = ("word_lists",)

    @coerce_arguments
    def __init__(
        self,
        path: Path | None = None,
        word: str = "word",
        columns: list[str] | None = None,
        presets: dict[str, Path] | None = None,
        input: str = "text",
        join_compounds: bool = False,
        sheet: str | int | None = None,
    ) -> None:
        for name in presets or {}:
            if name not in PRESETS:
                raise InputError(f"Lexicon.presets has the unknown key {name!r} ({suggest_choice(name, PRESETS)}).")
        if path is None and not presets:
            raise InputError("Lexicon requires path or presets.")
        self.path = path
        self.word = word
        self.columns = columns
        self.presets = presets
        self.input = input
        self.join_compounds = join_compounds
        self.sheet = sheet

    @cached_property
    def word_lists(self) -> dict[str, WordList]:
        """The lexicons by their column prefix, read on first use."""
        presets = self.presets or {}
        files = [(presets[name], list_format) for name, list_format in PRESETS.items() if name in presets]
        if self.path is not None:
            columns = tuple(self.columns) if self.columns else None
            files.append((self.path, WordListFormat(CUSTOM_LIST_PREFIX, self.word, columns, sheet=self.sheet)))
        word_lists: dict[str, WordList] = {}
        for path, list_format in files:
            table = read_word_list(Path(path), list_format)
            scores = dict(zip(table.index, table.to_numpy().tolist(), strict=True))
            word_lists[list_format.prefix] = {"columns": list(table.columns), "scores": scores}
        return word_lists

    @override
    def get_state(self) -> Any:
        return self.word_lists

    @override
    def set_state(self, state: Any) -> None:
        self.word_lists = state

    @override
    def get_cache_settings(self) -> dict[str, Any]:
        return {"join_compounds": self.join_compounds}

    @override
    def get_cache_key_fields(self, cache: Cache) -> dict[str, Any]:
        """Add the digest of the scores, so that the key does not depend on the files that they came from."""
        return super().get_cache_key_fields(cache) | {"lists": digest_json(self.word_lists)}

    @override
    def compute_measures(self, utterance: str | conllu.SentenceList) -> dict[str, float]:
        tokens = self._tokenize(utterance)
        measures: dict[str, float] = {TOKEN_COUNT_MEASURE: len(tokens)}
        for prefix, word_list in self.word_lists.items():
            matches = [word_list["scores"][token] for token in tokens if token in word_list["scores"]]
            if matches:
                means = np.nansum(matches, axis=0) / np.isfinite(matches).sum(0).clip(min=1)
                names = [f"{prefix}_{name}" for name in word_list["columns"]]
                measures.update(zip(names, means.tolist(), strict=True))
                measures[f"{prefix}_coverage"] = len(matches)
        return measures

    @override
    def select_columns(self, training_measures: set[str]) -> list[str]:
        names = (
            f"{prefix}_{name}"
            for prefix, word_list in self.word_lists.items()
            for name in (*word_list["columns"], "coverage")
        )
        return list(dict.fromkeys(names))

    @override
    def format_notes(self, totals: pd.Series) -> list[str]:
        token_count = totals[TOKEN_COUNT_MEASURE]
        coverages = ", ".join(
            f"{prefix} {totals.get(f'{prefix}_coverage', 0) / max(token_count, 1):.1%}" for prefix in self.word_lists
        )
        return [f"lexicon coverage of the {token_count:.0f} tokens in {self.input!r}: {coverages}."]

    def _tokenize(self, utterance: str | conllu.SentenceList) -> list[str]:
        """Return the normalised words of a string, or the lemmas of a parse."""
        if isinstance(utterance, str):
            # In the re module, \w would split words at the vowel signs of Indic scripts.
            return regex.findall(r"\w+(?:['-]\w+)*", normalize_word(utterance))
        words = [word for sentence in utterance for word in get_words(sentence)]
        lemmas = [normalize_word(word["form"] if word["lemma"] == "_" else word["lemma"]) for word in words]
        return [lemma.replace("#", "") for lemma in lemmas] if self.join_compounds else lemmas
