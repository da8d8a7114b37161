"""Synthetic dialogues, and a reference implementation of the Context feature."""

from itertools import product

import numpy as np
import pandas as pd
from helpers import make_rows

from affectnet import AffectData
from affectnet.features import Columns, Context

HALF_LIVES = (1, 4, 16)


def make_dialogues(session_count=5, dialogues_per_session=3, turn_count=8):
    """Return rows in chronological order. Each session has two speakers, who occur in no other session."""
    rows = make_rows(session_count * dialogues_per_session * turn_count)
    sessions = rows.index // (dialogues_per_session * turn_count)
    speakers = 2 * sessions + np.random.default_rng(1).integers(2, size=len(rows))
    dialogues, turns = rows.index // turn_count, rows.index % turn_count
    return rows.assign(speaker=speakers, dialogue=dialogues, turn=turns, session=sessions)


def compute_reference_context(vectors, dialogues, turns, speakers, half_lives=HALF_LIVES, future=False):
    """Return the decayed means of each row's other turns, as [rows, half-lives * directions * 2 * width].

    The factor 2 is for the turns of the same speaker and those of other speakers. An unknown speaker is None.
    """
    vectors, dialogues, speakers = np.asarray(vectors, float), list(dialogues), list(speakers)
    ranks = pd.Series(list(turns)).groupby(dialogues).rank().to_numpy()
    directions, means = (1, -1) if future else (1,), []
    for row, half_life, direction, same_speaker in product(range(len(vectors)), half_lives, directions, (True, False)):
        distances = direction * (ranks[row] - ranks)
        is_context = [
            dialogues[other] == dialogues[row]
            and distances[other] > 0
            and (speakers[row] is None or (speakers[other] == speakers[row]) == same_speaker)
            for other in range(len(vectors))
        ]
        values = vectors[is_context]
        weights = 0.5 ** ((distances[is_context, None] - 1) / half_life) * ~np.isnan(values)
        total_weights = np.where(weights.sum(0) < 1e-6, np.nan, weights.sum(0))
        means.append(np.nansum(weights * values, axis=0) / total_weights)
    return np.reshape(means, (len(vectors), -1))


def compute_column_context(rows, dialogue_columns=("dialogue",)):
    """Return the reference context of the columns a and b."""
    dialogues = rows[list(dialogue_columns)].astype(str).agg("/".join, axis=1)
    return compute_reference_context(rows[["a", "b"]].to_numpy(), dialogues, rows["turn"], rows["speaker"])


def make_dialogue_data(manifest, targets=("valence",), features=None, **settings):
    features = features or {"before": Context("ab"), "ab": Columns(["a", "b"])}
    return AffectData(manifest, targets if isinstance(targets, dict) else list(targets), features, **settings)


def read_feature(data, name="before"):
    """Return the values [rows, width] of the feature ``name``."""
    return np.concatenate([batch.features[name] for batch in data.predict_dataloader()])


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
