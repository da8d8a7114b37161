"""The built-in metrics as torchmetrics classes.

Each takes ``predictions`` and ``targets`` of shape ``[..., rows]``, accumulates sufficient statistics over the rows,
and computes one value ``[...]`` per leading index, such as an ensemble member. Rows with a NaN target are ignored.
"""

from typing import Any, ClassVar, override

import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from affectnet.data.targets import Target
from affectnet.models.metrics import compute_metrics_from_class_counts, compute_metrics_from_moments, count_classes


class RegressionMetric(Metric):
    """Base class of the metrics that are functions of the first and second moments."""

    METRIC_NAME: ClassVar[str]
    is_differentiable = False
    higher_is_better = True
    full_state_update = False
    sums: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("sums", torch.zeros(()), dist_reduce_fx="sum")

    @override
    def update(self, predictions: Tensor, targets: Tensor) -> None:
        x, y = torch.broadcast_tensors(predictions.double(), targets.double())
        terms = torch.stack([torch.ones_like(x), x, y, x * y, x * x, y * y, (x - y).square()])
        batch_sums = terms.masked_fill_(y.isnan(), 0).sum(-1)
        self.sums = self.sums.to(batch_sums.device) + batch_sums

    @override
    def compute(self) -> Tensor:
        mean_x, mean_y, mean_xy, mean_xx, mean_yy, mean_squared_error = self.sums[1:] / self.sums[0]
        moments = mean_xy - mean_x * mean_y, mean_xx - mean_x.square(), mean_yy - mean_y.square()
        return compute_metrics_from_moments(*moments, mean_squared_error)[self.METRIC_NAME]


class ConcordanceCorrCoef(RegressionMetric):
    """Lin's concordance correlation coefficient, with population variances.

    >>> ConcordanceCorrCoef()(torch.tensor([1.0, 2.0, 3.0]), torch.tensor([2.0, 3.0, 4.0]))
    tensor(0.5714, dtype=torch.float64)
    """

    METRIC_NAME = "ccc"


class PearsonCorrCoef(RegressionMetric):
    """Pearson's correlation coefficient."""

    METRIC_NAME = "pearson"


class RootMeanSquaredError(RegressionMetric):
    """The root mean squared error."""

    METRIC_NAME = "rmse"
    higher_is_better = False


class ClassificationMetric(Metric):
    """Base class of the metrics that are functions of per-class counts. The inputs are class indices."""

    METRIC_NAME: ClassVar[str]
    is_differentiable = False
    higher_is_better = True
    full_state_update = False
    counts: Tensor

    def __init__(self, num_classes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_classes = num_classes
        self.add_state("counts", torch.zeros(()), dist_reduce_fx="sum")

    @override
    def update(self, predictions: Tensor, targets: Tensor) -> None:
        batch_counts = torch.stack(count_classes(predictions, targets, self.num_classes))
        self.counts = self.counts.to(batch_counts.device) + batch_counts

    @override
    def compute(self) -> Tensor:
        return compute_metrics_from_class_counts(*self.counts)[self.METRIC_NAME]


class WeightedF1Score(ClassificationMetric):
    """The mean of the classes' F1 scores, weighted by their support.

    >>> WeightedF1Score(num_classes=2)(torch.tensor([0, 0, 1, 1]), torch.tensor([0, 0, 0, 1]))
    tensor(0.7667, dtype=torch.float64)
    """

    METRIC_NAME = "wf1"


class UnweightedAverageRecall(ClassificationMetric):
    """The mean recall of the classes that occur in the targets."""

    METRIC_NAME = "uar"


class MacroF1Score(ClassificationMetric):
    """The mean F1 score of the classes that occur in the targets or the predictions."""

    METRIC_NAME = "macro_f1"


class Accuracy(ClassificationMetric):
    """The fraction of correctly classified rows."""

    METRIC_NAME = "accuracy"


def create_metric_collection(target: Target, **kwargs: Any) -> MetricCollection:
    """Create the built-in metrics of ``target``, keyed by metric name. ``kwargs`` are passed to each ``Metric``."""
    metrics: list[RegressionMetric | ClassificationMetric]
    if target.classes:
        metric_classes = (WeightedF1Score, UnweightedAverageRecall, MacroF1Score, Accuracy)
        metrics = [metric_class(target.output_count, **kwargs) for metric_class in metric_classes]
    else:
        metrics = [ConcordanceCorrCoef(**kwargs), PearsonCorrCoef(**kwargs), RootMeanSquaredError(**kwargs)]
    metrics_by_name: dict[str, Any] = {metric.METRIC_NAME: metric for metric in metrics}
    return MetricCollection(metrics_by_name, compute_groups=[list(metrics_by_name)])
