"""The built-in metrics, and the ``Scorer`` that applies them and any custom metrics to one target.

The metrics are pure functions, vectorised over ensemble members. ``affectnet.models.metric_modules`` wraps them as
torchmetrics classes.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from affectnet.data.targets import ClassificationTarget, RegressionTarget, Target

METRIC_TITLES = {
    "ccc": "CCC",
    "pearson": "Pearson's r",
    "rmse": "RMSE",
    "wf1": "weighted F1",
    "uar": "UAR",
    "macro_f1": "macro F1",
    "accuracy": "accuracy",
    "loss": "loss",
}
LOWER_IS_BETTER = {"rmse", "loss"}

TARGET_KINDS = {RegressionTarget.kind, ClassificationTarget.kind}
type MetricFunction = Callable[[Tensor, Tensor], float]


def get_metric_title(metric: str) -> str:
    """Return the display name of a built-in ``metric``. A custom metric's name is returned unchanged."""
    return METRIC_TITLES.get(metric, metric)


def compute_ccc_from_moments(covariance: Tensor, mean_squared_error: Tensor) -> Tensor:
    r"""Compute Lin's concordance correlation coefficient from population moments.

    .. math:: \rho_c = 2 \sigma_{xy} / (\sigma_x^2 + \sigma_y^2 + (\mu_x - \mu_y)^2)

    The denominator equals the mean squared error plus twice the covariance. The result is 0 if either variable is
    constant.
    """
    twice_covariance = 2 * covariance
    return twice_covariance / (mean_squared_error + twice_covariance).clamp(min=1e-18)


def compute_pearson_from_moments(covariance: Tensor, prediction_variance: Tensor, target_variance: Tensor) -> Tensor:
    """Compute Pearson's r from moments. The result is 0 if either variable is constant."""
    std_product = (prediction_variance * target_variance).clamp(min=0).sqrt()
    return torch.where(std_product > 0, covariance / std_product, 0).clamp(-1, 1)


def compute_metrics_from_moments(
    covariance: Tensor, prediction_variance: Tensor, target_variance: Tensor, mean_squared_error: Tensor
) -> dict[str, Tensor]:
    """Compute the regression metrics, by name, from population moments."""
    return {
        "ccc": compute_ccc_from_moments(covariance, mean_squared_error),
        "pearson": compute_pearson_from_moments(covariance, prediction_variance, target_variance),
        "rmse": mean_squared_error.sqrt(),
    }


def compute_ccc(predictions: Tensor, targets: Tensor) -> Tensor:
    """Compute the differentiable CCC over the last dimension.

    Unlike torchmetrics' ``concordance_corrcoef``, it uses population variances and returns 0 for a constant input.

    >>> compute_ccc(torch.tensor([[1.0, 2.0, 3.0], [2.0, 2.0, 2.0]]), torch.tensor([2.0, 3.0, 4.0]))
    tensor([0.5714, 0.0000])
    """
    covariance = _compute_covariance(predictions, targets)
    return compute_ccc_from_moments(covariance, (predictions - targets).square().mean(-1))


def compute_regression_metrics(predictions: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Compute CCC, Pearson's r and RMSE in float64.

    Args:
        predictions: Ratings ``[members, rows]``.
        targets: Ratings ``[rows]``.

    Returns:
        A tensor ``[members]`` for each metric name.
    """
    predictions, targets = predictions.double(), targets.double()
    # Subtracting the first row makes the variance of a constant exactly zero, which a rounded mean would not.
    shifted_predictions = predictions - predictions[:, :1]
    shifted_targets = targets - targets[:1]
    return compute_metrics_from_moments(
        _compute_covariance(shifted_predictions, shifted_targets),
        _compute_covariance(shifted_predictions, shifted_predictions),
        _compute_covariance(shifted_targets, shifted_targets),
        (predictions - targets).square().mean(-1),
    )


def _compute_covariance(x: Tensor, y: Tensor) -> Tensor:
    return ((x - x.mean(-1, keepdim=True)) * (y - y.mean(-1, keepdim=True))).mean(-1)


def count_classes(predictions: Tensor, targets: Tensor, class_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Count each class's true positives, target rows and predicted rows.

    Args:
        predictions: Class indices ``[..., rows]``.
        targets: Class indices that broadcast to ``predictions``. Rows with a NaN target are not counted.
        class_count: The number of classes.

    Returns:
        Three float64 tensors ``[..., class_count]``.
    """
    targets = targets.expand_as(predictions)
    is_labeled = ~targets.isnan()

    def count_rows(class_indices: Tensor, mask: Tensor) -> Tensor:
        counts = torch.zeros(*mask.shape[:-1], class_count, dtype=torch.float64, device=mask.device)
        return counts.scatter_add_(-1, class_indices.nan_to_num(0).long(), mask.double())

    true_positives = count_rows(targets, predictions == targets)
    return true_positives, count_rows(targets, is_labeled), count_rows(predictions, is_labeled)


def compute_metrics_from_class_counts(
    true_positives: Tensor, target_counts: Tensor, prediction_counts: Tensor
) -> dict[str, Tensor]:
    """Compute weighted F1, UAR, macro F1 and accuracy ``[...]`` from counts ``[..., classes]``.

    As in scikit-learn, UAR averages over the classes that occur in the targets, and macro F1 over those that occur in
    the targets or the predictions.
    """
    f1_scores = 2 * true_positives / (target_counts + prediction_counts).clamp(min=1)
    return {
        "wf1": (f1_scores * target_counts).sum(-1) / target_counts.sum(-1),
        "uar": (true_positives / target_counts.clamp(min=1)).sum(-1) / (target_counts > 0).sum(-1),
        "macro_f1": f1_scores.sum(-1) / (target_counts + prediction_counts > 0).sum(-1),
        "accuracy": true_positives.sum(-1) / target_counts.sum(-1),
    }


def compute_classification_metrics(predictions: Tensor, targets: Tensor, class_count: int) -> dict[str, Tensor]:
    """Compute each classification metric ``[members]`` from class indices ``[members, rows]`` and ``[rows]``."""
    return compute_metrics_from_class_counts(*count_classes(predictions, targets, class_count))


def is_keyed_by_kind(setting: Any) -> bool:
    """Return whether ``model.loss`` or ``model.metrics`` has the form ``{ratings: ..., classes: ...}``."""
    return isinstance(setting, dict) and bool(setting) and setting.keys() <= TARGET_KINDS


def get_target_setting(target: Target, setting: Any) -> Any:
    """Return the part of ``model.loss`` or ``model.metrics`` that applies to ``target``, or None."""
    return setting.get(target.kind) if is_keyed_by_kind(setting) else setting


def list_metric_names(target: Target, settings: Mapping[str, Any]) -> list[str]:
    """Return the names of the validation metrics of ``target``: the built-in ones, the loss, and the custom ones."""
    return [*target.metric_names, "loss", *(get_target_setting(target, settings["metrics"]) or {})]


@dataclass(frozen=True)
class Scorer:
    """The metrics of one target, and the choice among them for model selection.

    Attributes:
        target: The target to score.
        settings: The model's hyperparameters.
        custom_metrics: The functions of ``model.metrics`` by name. Empty for a run that is read from disk, because
            reading a run imports no custom code.
    """

    target: Target
    settings: Mapping[str, Any]
    custom_metrics: Mapping[str, MetricFunction] = field(default_factory=dict)

    @property
    def selection_metric(self) -> str:
        """The validation metric that selects each member's best epoch."""
        return self.settings[f"select_{self.target.kind}_by"]

    @property
    def ranking_metric(self) -> str:
        """The metric by which studies rank models. The default replaces the loss, which result tables omit."""
        return self.target.metric_names[0] if self.selection_metric == "loss" else self.selection_metric

    @property
    def available_metric(self) -> str:
        """The ranking metric, or the default metric if it is a custom metric whose function is not loaded."""
        is_available = self.ranking_metric in (*self.target.metric_names, *self.custom_metrics)
        return self.ranking_metric if is_available else self.target.metric_names[0]

    def get_sign(self, metric: str) -> int:
        """Return 1 if higher values of ``metric`` are better, and -1 otherwise."""
        metric_configs = get_target_setting(self.target, self.settings["metrics"]) or {}
        if metric in metric_configs:
            return -1 if metric_configs[metric].get("higher_is_better") is False else 1
        return -1 if metric in LOWER_IS_BETTER else 1

    def compute_metrics(self, predictions: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Compute every metric ``[members]`` from ``predictions`` ``[members, rows]`` and ``targets`` ``[rows]``."""
        metrics = self._compute_built_in_metrics(predictions, targets)
        for name in self.custom_metrics:
            values = [self.compute_metric(member_predictions, targets, name) for member_predictions in predictions]
            metrics[name] = torch.tensor(values, dtype=torch.float64)
        return metrics

    def compute_metric(
        self, predictions: Tensor | np.ndarray, targets: Tensor | np.ndarray, metric: str | None = None
    ) -> float:
        """Compute ``metric``, by default ``available_metric``, for one model's ``predictions`` ``[rows]``."""
        metric = metric or self.available_metric
        # Copies protect the inputs from a custom metric that modifies them in place.
        predictions = self.target.cast_values(torch.asarray(predictions, copy=True))
        targets = self.target.cast_values(torch.asarray(targets, copy=True))
        if metric in self.custom_metrics:
            return self.custom_metrics[metric](predictions, targets)
        return float(self._compute_built_in_metrics(predictions[None], targets)[metric])

    def _compute_built_in_metrics(self, predictions: Tensor, targets: Tensor) -> dict[str, Tensor]:
        if self.target.classes:
            return compute_classification_metrics(predictions, targets, self.target.output_count)
        return compute_regression_metrics(predictions, targets)
