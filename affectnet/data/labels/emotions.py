"""Canonical names of the common emotion classes, which let corpora be combined."""

import re
from collections import Counter

import pandas as pd

OTHER, NO_AGREEMENT = "other", "xxx"
EMOTION_ALIASES = {
    "anger": ("angry", "ang"),
    "boredom": ("bored",),
    "calm": (),
    "contempt": (),
    "disgust": ("disgusted", "dis"),
    "excited": ("excitement", "exc"),
    "fear": ("fearful", "fea"),
    "frustration": ("frustrated", "fru"),
    "happiness": ("happy", "hap", "joy"),
    "neutral": ("neutrality", "neu"),
    "sadness": ("sad",),
    "surprise": ("surprised", "sur"),
    OTHER: ("oth",),
    NO_AGREEMENT: ("noagreement",),
}
_EMOTION_BY_ALIAS = {alias: emotion for emotion, aliases in EMOTION_ALIASES.items() for alias in (emotion, *aliases)}


def get_canonical_emotion(label: str) -> str | None:
    """Return the canonical name of ``label``, or None if it is not a known emotion."""
    return _EMOTION_BY_ALIAS.get(_normalize_alias(label))


def canonicalize_emotions(labels: pd.Series) -> pd.Series:
    """Replace known emotions by their canonical names, unless that would merge two of the corpus's classes.

    >>> canonicalize_emotions(pd.Series(["Angry", "SAD", "sad", "Pride", "joy", "happy"])).tolist()
    ['anger', 'sadness', 'sadness', 'Pride', 'joy', 'happy']
    """
    distinct_labels = labels.dropna().unique()
    alias_counts = Counter(map(get_canonical_emotion, set(map(_normalize_alias, distinct_labels))))
    emotions = {label: get_canonical_emotion(label) for label in distinct_labels}
    return labels.map({label: name if name and alias_counts[name] == 1 else label for label, name in emotions.items()})


def _normalize_alias(label: str) -> str:
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", "", label.lower())
