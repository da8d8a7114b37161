"""Language identification from Whisper's scores, pooled over the clips of each speaker or recording and each corpus.

A *margin* is the log probability of a candidate language minus that of the best language accepted so far. On a short
clip, an error can have as large a margin as a correct detection, but most errors have a small one. A language is
therefore accepted only if the margins of all the clips that it would take are large on average.
"""

import math
from collections.abc import Collection

import numpy as np
import pandas as pd

# The mean margin that a second language must exceed, and that a group's language must have over those of its corpus.
MIN_SECOND_LANGUAGE_MARGIN, MIN_GROUP_MARGIN = 3.0, 2.0
# More clips contain more errors with a large margin, so beyond this many the summed excess must outweigh a penalty.
UNPENALIZED_CLIP_COUNT, PENALTY_FACTOR = 3, 1.75


def decide_languages(scores: np.ndarray, corpora: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return each clip's language, as a column index of the log probabilities ``scores`` [clips, languages].

    ``groups`` identifies each clip's speaker or recording within its entry of ``corpora``. A clip whose scores are all
    zero has no influence, and gets its group's language.

    >>> scores = np.log([[0.999, 0.001], [0.3, 0.7], [0.99, 0.01], [0.001, 0.999], [0.001, 0.999]])
    >>> decide_languages(scores, np.zeros(5), np.array(list("aaabb"))).tolist()
    [0, 0, 0, 1, 1]
    """
    decisions = np.zeros(len(scores), int)
    for corpus_rows in _group_indices(corpora):
        corpus_scores = scores[corpus_rows]
        corpus_primary = int(np.exp(corpus_scores).sum(0).argmax())
        corpus_languages = _add_languages(corpus_scores, corpus_primary, range(scores.shape[1]))
        for indices in _group_indices(groups[corpus_rows]):
            group_scores = corpus_scores[indices]
            primary = _select_primary_language(group_scores, corpus_languages, len(corpus_rows))
            languages = np.array(_add_languages(group_scores, primary, corpus_languages))
            decisions[corpus_rows[indices]] = languages[group_scores[:, languages].argmax(1)]
    return decisions


def _group_indices(labels: np.ndarray) -> list[np.ndarray]:
    return [np.asarray(indices) for indices in pd.Series(labels).groupby(labels).indices.values()]


def _compute_penalty(clip_count: int) -> float:
    return PENALTY_FACTOR * math.log(max(1, clip_count - UNPENALIZED_CLIP_COUNT))


def _select_primary_language(scores: np.ndarray, corpus_languages: list[int], corpus_size: int) -> int:
    """Return the most likely of ``corpus_languages``, unless the group's ``scores`` clearly favour another."""
    totals = scores.sum(0)
    best = int(totals.argmax())
    default = corpus_languages[totals[corpus_languages].argmax()]
    # A single clip is held to the same margin as a second language.
    min_total_margin = MIN_SECOND_LANGUAGE_MARGIN + MIN_GROUP_MARGIN * max(0, scores.any(1).sum() - 1)
    excess = totals[best] - totals[default] - min_total_margin
    return best if excess > _compute_penalty(corpus_size) else default


def _add_languages(scores: np.ndarray, primary: int, candidates: Collection[int]) -> list[int]:
    """Return ``primary`` and each of ``candidates`` that ``scores`` support, by greedy forward selection."""
    scores = scores[scores.any(1)]
    languages = [primary]
    detected = scores.argmax(1)
    penalties = np.full(scores.shape[1], np.inf)
    penalties[list(candidates)] = _compute_penalty(len(scores))
    while True:
        excess = scores.max(1) - scores[:, languages].max(1) - MIN_SECOND_LANGUAGE_MARGIN
        support = np.bincount(detected, excess, scores.shape[1]) - penalties
        if support.max() <= 0:
            return languages
        languages.append(int(support.argmax()))
