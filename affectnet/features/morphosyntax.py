"""Relative frequencies of grammatical categories: the lingnorm features of the FinnAffect study."""

from collections import Counter
from typing import override

import conllu
import pandas as pd

from affectnet.errors import InputError
from affectnet.features.base import Tally
from affectnet.io.config.arguments import coerce_arguments
from affectnet.io.parses import get_words

LINGNORM_KEYS = [
    *("Case", "Clitic", "Connegative", "Derivation", "PronType", "InfForm", "NumType", "Number", "PartForm"),
    *("Reflex", "Voice", "VerbForm", "Tense", "Polarity", "Degree", "Mood", "Person", "upos", "xpos"),
]
TAG_FIELDS = ("upos", "xpos", "deprel")
TREE_DEPTH_COLUMN = "tree_depth"


class Morphosyntax(Tally, stored_name="Morphosyntax"):
    """Relative frequencies of Universal Dependencies features and tags, and the depth of the dependency tree.

    Each frequency is the fraction of an utterance's words, punctuation included, that have one Key=Value.

    Args:
        input: A parse column from Trankit, Spacy or Conllu.
        keys: The morphological features to count, and any of upos, xpos and deprel. Defaults to those of FinnAffect.
        columns: A fixed inventory, such as [Case=Nom, upos=VERB, tree_depth]. Defaults to the values that occur in the
            training rows.
    """

    reads = ("parse",)

    @coerce_arguments
    def __init__(self, input: str = "parse", keys: list[str] | None = None, columns: list[str] | None = None) -> None:
        for name in columns or ():
            if "=" not in name and name != TREE_DEPTH_COLUMN:
                raise InputError(
                    f"Each of Morphosyntax.columns must be Key=Value or {TREE_DEPTH_COLUMN}, got {name!r}."
                )
        self.input = input
        self.keys = keys
        self.columns = columns

    @override
    def compute_measures(self, utterance: conllu.SentenceList) -> dict[str, float]:
        sentences = [get_words(sentence) for sentence in utterance]
        words = [word for sentence in sentences for word in sentence]
        counts: Counter[str] = Counter()
        for word in words:
            annotations = (word["feats"] or {}) | {field: word[field] for field in TAG_FIELDS}
            counts.update(f"{key}={value}" for key, value in annotations.items() if value not in {None, "_"})
        frequencies = {name: count / len(words) for name, count in counts.items()}
        return frequencies | {TREE_DEPTH_COLUMN: max(map(compute_tree_depth, sentences), default=0)}

    @override
    def select_columns(self, training_measures: set[str]) -> list[str]:
        if self.columns:
            return list(dict.fromkeys(self.columns))
        keys = dict.fromkeys(LINGNORM_KEYS if self.keys is None else self.keys)
        names = [name for key in keys for name in sorted(training_measures) if name.startswith(f"{key}=")]
        return [*names, TREE_DEPTH_COLUMN]

    @override
    def format_notes(self, totals: pd.Series) -> list[str]:
        requested = self.columns or [f"{key}=" for key in self.keys or ()]
        missing = [name for name in requested if not totals.index.str.startswith(name).any()]
        if not missing:
            return []
        return [f"no word has {', '.join(missing)}. Names are case-sensitive, as in Case=Nom and upos=VERB."]


def compute_tree_depth(words: list[conllu.Token]) -> int:
    """Return the number of nodes on the longest path from a root. A word without a head is a root.

    >>> compute_tree_depth([{"id": 1, "head": 2}, {"id": 2, "head": 0}, {"id": 3, "head": 1}])
    3
    """
    children: dict[int, list[int]] = {}
    for word in words:
        children.setdefault(word["head"] or 0, []).append(word["id"])
    depth = 0
    level = children.pop(0, [])
    while level:
        depth += 1
        level = [child for head in level for child in children.pop(head, [])]
    return depth
