"""Descriptions of regression and classification targets.

A network returns *outputs* ``[..., rows, output_count]``: ratings or logits. *Scores* are outputs in the form that an
ensemble averages: ratings or probabilities. A *prediction* is one number per row: a rating or a class index.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, override

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Target(ABC):
    """A manifest column to predict.

    Attributes:
        name: The column name.
        classes: The class names in index order. Empty for a regression target.
        kind: The name of the target type in config keys, such as ``model.select_ratings_by``.
        metric_names: The built-in metrics of this target type. The first is the default.
    """

    name: str
    classes: tuple[str, ...] = ()

    kind: ClassVar[str]
    metric_names: ClassVar[tuple[str, ...]]

    @property
    def output_count(self) -> int:
        return len(self.classes) or 1

    @property
    def declaration(self) -> list[str] | str:
        """The value that declares this target in ``data.targets``."""
        return list(self.classes) or "regression"

    @abstractmethod
    def encode_targets(self, targets: Tensor) -> Tensor:
        """Encode values ``[rows]`` or soft labels as the ``[rows, output_count]`` response of a linear model."""

    @abstractmethod
    def to_scores(self, outputs: Tensor) -> Tensor:
        """Convert outputs to scores of the same shape."""

    @abstractmethod
    def to_predictions(self, scores: Tensor) -> Tensor:
        """Convert scores or outputs ``[..., rows, output_count]`` to predictions ``[..., rows]``."""

    @abstractmethod
    def cast_values(self, values: Tensor) -> Tensor:
        """Cast predictions or target values to the dtype that third-party metrics expect."""

    @abstractmethod
    def get_constant_baselines(self, targets: np.ndarray) -> list[float]:
        """Return the candidate predictions of a constant baseline for ``targets``."""

    @abstractmethod
    def decode_predictions(self, predictions: np.ndarray) -> np.ndarray:
        """Convert predictions to the values that result tables show: ratings or class names."""


class RegressionTarget(Target):
    """A rating on a numeric scale."""

    kind = "ratings"
    metric_names = ("ccc", "pearson", "rmse")

    @override
    def encode_targets(self, targets: Tensor) -> Tensor:
        return targets[:, None]

    @override
    def to_scores(self, outputs: Tensor) -> Tensor:
        return outputs

    @override
    def to_predictions(self, scores: Tensor) -> Tensor:
        return scores[..., 0]

    @override
    def cast_values(self, values: Tensor) -> Tensor:
        return values.double()

    @override
    def get_constant_baselines(self, targets: np.ndarray) -> list[float]:
        return [targets.mean(), np.median(targets)]

    @override
    def decode_predictions(self, predictions: np.ndarray) -> np.ndarray:
        return predictions


class ClassificationTarget(Target):
    """A categorical label."""

    kind = "classes"
    metric_names = ("wf1", "uar", "macro_f1", "accuracy")

    @override
    def encode_targets(self, targets: Tensor) -> Tensor:
        if targets.ndim == 2:  # Soft labels.
            return targets
        class_indices = torch.arange(self.output_count).to(targets)
        return (targets[:, None] == class_indices).to(targets)

    @override
    def to_scores(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1)

    @override
    def to_predictions(self, scores: Tensor) -> Tensor:
        return scores.argmax(-1)

    @override
    def cast_values(self, values: Tensor) -> Tensor:
        return values.long()

    @override
    def get_constant_baselines(self, targets: np.ndarray) -> list[float]:
        return np.unique(targets).tolist()

    @override
    def decode_predictions(self, predictions: np.ndarray) -> np.ndarray:
        return np.array(self.classes)[predictions.astype(int)]


def make_target(name: str, classes: Sequence[str] = ()) -> Target:
    """Create a classification target, or a regression target if ``classes`` is empty."""
    return ClassificationTarget(name, tuple(classes)) if classes else RegressionTarget(name)
