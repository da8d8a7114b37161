"""Dependency parses: CoNLL-U text in the cache, and ``conllu`` token lists in memory."""

from collections.abc import Iterable, Mapping
from typing import Any

import conllu
from conllu.parser import DEFAULT_FIELDS


def serialize_conllu(sentences: Iterable[Iterable[Mapping[str, Any]]]) -> str:
    """Serialize the non-empty ``sentences`` without comments, so that the cache key is independent of their ids."""
    blocks = []
    for sentence in sentences:
        tokens = [conllu.Token({name: token.get(name) for name in DEFAULT_FIELDS}) for token in sentence]
        if tokens:
            blocks.append(conllu.TokenList(tokens).serialize())
    return "".join(blocks)


def parse_conllu(text: str) -> conllu.SentenceList:
    """Deserialize the output of ``serialize_conllu``."""
    return conllu.parse(text)


def get_words(sentence: conllu.TokenList) -> list[conllu.Token]:
    """Return the syntactic words of ``sentence``, without multiword token ranges and empty nodes.

    >>> text = "1-2\\tettei\\n1\\tett\\tettä\\n2\\tei\\tei\\n2.1\\tole\\tolla\\n"
    >>> [word["lemma"] for word in get_words(parse_conllu(text)[0])]
    ['että', 'ei']
    """
    return [token for token in sentence if isinstance(token["id"], int)]
