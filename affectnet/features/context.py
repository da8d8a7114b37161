"""Conversational context: exponentially weighted means of a feature over the other turns of a dialogue."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import ClassVar

import numpy as np

from affectnet.errors import InputError
from affectnet.features.base import Feature
from affectnet.io.config.arguments import coerce_arguments
from affectnet.io.dialogues import UNKNOWN_SPEAKER, DialogueTurns

MIN_HALF_LIFE = 0.1
# A mean is missing if the total weight of its turns is below this. The latest turn has a weight of 1.
MIN_TOTAL_WEIGHT = 1e-6


class Context(Feature, stored_name="Context"):
    """Dialogue context: decaying means of another feature over the speaker's and the interlocutors' previous turns.

    The manifest needs the column dialogue.

    Args:
        of: The name of the source feature.
        half_lives: The time scales in turns, which the model combines in a weighted sum. A turn's weight halves with
            each half-life.
        future: Also include the following turns. Prediction is then not causal, and needs the complete dialogue.
    """

    # Part of the feature's fingerprint in a checkpoint. Increment it when the same settings give different values.
    version: ClassVar[int] = 1

    @coerce_arguments
    def __init__(self, of: str, half_lives: list[float] = [1, 4, 16], future: bool = False) -> None:  # noqa: B006
        if not half_lives or not all(MIN_HALF_LIFE <= half_life < math.inf for half_life in half_lives):
            raise InputError(
                f"Context.half_lives must list finite numbers of turns of at least {MIN_HALF_LIFE}, as in [1, 4, 16], "
                f"got {half_lives!r}."
            )
        self.of = of
        self.half_lives = list(half_lives)
        self.future = future

    @property
    def has_named_columns(self) -> bool:
        return False

    @property
    def view_count(self) -> int:
        """The number of means per half-life: the speaker's and the others', of the past and optionally the future."""
        return 4 if self.future else 2

    def aggregate_turns(self, vectors: np.ndarray, turns: DialogueTurns) -> np.ndarray:
        """Map each row's source vector [rows, width] to its context [rows, half-lives * views * width]."""
        context = np.empty((len(vectors), len(self.half_lives), self.view_count, vectors.shape[1]), np.float32)
        for rows in turns.group_by_dialogue():
            directions = [(slice(0, 2), rows), (slice(2, 4), rows[::-1])] if self.future else [(slice(0, 2), rows)]
            for views, ordered_rows in directions:
                means = compute_decayed_means(vectors[ordered_rows], turns.speakers[ordered_rows], self.half_lives)
                for row, row_means in zip(ordered_rows, means, strict=True):
                    context[row, :, views] = row_means
        return context.reshape(len(vectors), -1)


def select_with_sources(names: Iterable[str], features: Mapping[str, Feature]) -> dict[str, Feature]:
    """Return the features with these ``names``, and the source feature of each ``Context`` among them."""
    selected = {name: features[name] for name in names}
    source_names = [feature.of for feature in selected.values() if isinstance(feature, Context)]
    return selected | {name: features[name] for name in source_names}


def average_upper_layers(values: np.ndarray, depth: int) -> np.ndarray:
    """Map [rows, depth * width] to [rows, width], the mean of the upper half of the layers, which encode affect."""
    return values.reshape(len(values), depth, -1)[:, depth // 2 :].mean(1)


def compute_decayed_means(
    vectors: np.ndarray, speakers: np.ndarray, half_lives: Sequence[float]
) -> Iterator[np.ndarray]:
    """Yield, for each turn of a dialogue, the exponentially weighted means of the previous turns.

    A turn at distance d has the weight ``0.5 ** (d / half_life)``. NaN marks a missing value.

    Args:
        vectors: The turns' vectors [turns, width], in chronological order.
        speakers: The turns' speaker indices [turns].
        half_lives: The half-lives, in turns.

    Yields:
        An array [half-lives, 2, width] with the mean over the same speaker's turns and the mean over the other
        speakers' turns. For an unknown speaker, both are over all turns.

    >>> *_, last = compute_decayed_means(np.array([[6.0], [1], [0], [9]]), np.array([0, 1, 0, 0]), [2])
    >>> last.round(6).tolist()
    [[[2.0], [1.0]]]
    """
    decay = 0.5 ** (1 / np.array(half_lives, float))[:, None]
    # An accumulator [2, half-lives, width] has the weighted sums of the values and the sums of their weights.
    zeros = total_sums = np.zeros((2, len(half_lives), vectors.shape[1]))
    # A speaker's accumulator decays only at their next turn, so the cost does not grow with the number of speakers.
    latest_by_speaker: dict[int, tuple[int, np.ndarray]] = {}
    for index, (vector, speaker) in enumerate(zip(vectors, speakers.tolist(), strict=True)):
        updated_index, speaker_sums = latest_by_speaker.get(speaker, (index, zeros))
        speaker_sums = speaker_sums * decay ** (index - updated_index)
        views = (total_sums, total_sums) if speaker == UNKNOWN_SPEAKER else (speaker_sums, total_sums - speaker_sums)
        value_sums, weight_sums = np.stack(views, axis=2)
        yield value_sums / np.where(weight_sums < MIN_TOTAL_WEIGHT, np.nan, weight_sums)

        is_present = ~np.isnan(vector)
        increment = np.stack((np.where(is_present, vector, 0), is_present))[:, None]
        total_sums = total_sums * decay + increment
        latest_by_speaker[speaker] = index + 1, speaker_sums * decay + increment
