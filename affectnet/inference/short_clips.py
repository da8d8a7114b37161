"""Discounting and withholding of the predictions for clips with much less speech than the training clips."""

from dataclasses import dataclass

import numpy as np

# As fractions of a short training clip's speech: the minimum that is scored, and the minimum that is not discounted.
# A complete shouted sentence can have a third of that speech, and must still be scored.
MIN_SCORED_FRACTION = 0.25
MIN_UNDISCOUNTED_FRACTION = 0.9
# The exponents of the ratio of a clip's speech duration to the undiscounted minimum. Both were tuned on EmoDB.
PROBABILITY_EXPONENT = 1.5
WIDTH_EXPONENT = -0.5
TOO_LITTLE_SPEECH_ERROR = "too little speech"


@dataclass(frozen=True)
class ShortClipRule:
    """The thresholds below which a clip's prediction is discounted or withheld.

    Attributes:
        short_speech_seconds: The 5% quantile of the training clips' speech durations. 0 disables the rule.
    """

    short_speech_seconds: float

    @property
    def min_scored_seconds(self) -> float:
        return MIN_SCORED_FRACTION * self.short_speech_seconds

    @property
    def min_undiscounted_seconds(self) -> float:
        return MIN_UNDISCOUNTED_FRACTION * self.short_speech_seconds

    def compute_discounts(self, speech_seconds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the ``probability_weights`` and ``width_factors`` of ``Ensemble.predict``: 1 unless a clip is short.

        >>> [values.round(3).tolist() for values in ShortClipRule(10).compute_discounts(np.array([5.76, 9, np.inf]))]
        [[0.512, 1.0, 1.0], [1.25, 1.0, 1.0]]
        """
        is_short = speech_seconds < self.min_undiscounted_seconds
        ratios = np.divide(speech_seconds, self.min_undiscounted_seconds, np.ones(is_short.shape), where=is_short)
        return ratios**PROBABILITY_EXPONENT, ratios**WIDTH_EXPONENT

    def format_error(self, speech_seconds: float) -> str:
        """Return the ``error`` cell of a clip whose prediction is withheld."""
        return (
            f"{TOO_LITTLE_SPEECH_ERROR}: {speech_seconds:.2f} s, but the model needs {self.min_scored_seconds:.2f} s, "
            f"as 95% of its training clips had at least {self.short_speech_seconds:.2f} s"
        )
