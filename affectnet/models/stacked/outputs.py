"""The output layers of a stacked network, with their losses and their calibration."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, override

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from affectnet.data.targets import Target
from affectnet.models.metrics import compute_ccc, get_target_setting

# The probability mass that label smoothing spreads uniformly over the classes.
LABEL_SMOOTHING = 0.2
# The grid of inverse temperatures that temperature scaling searches.
INVERSE_TEMPERATURES = torch.logspace(-3, 2, 41, base=2)
MAX_CHUNK_ELEMENTS = 1 << 20


class OutputLayer(nn.Module, ABC):
    """The last layer of a stacked network, which holds each member's statistics of the target.

    In every method, ``members`` selects the members that the first dimension of the tensors refers to.
    """

    # The keys of the network's state_dict for which ``compute_calibration`` returns values.
    CALIBRATED_KEYS: ClassVar[tuple[str, ...]] = ()
    # The relative improvement of the validation score that resets the early stopping counter.
    MIN_RELATIVE_GAIN: ClassVar[float] = 0.0

    @abstractmethod
    def fit_statistics(self, members: slice, targets: Tensor) -> None:
        """Set the statistics of ``members`` from their training ``targets`` ``[rows]``."""

    @abstractmethod
    def compute_losses(self, outputs: Tensor, targets: Tensor, members: slice) -> Tensor:
        """Compute the built-in loss ``[members]`` from ``[members, rows, outputs]`` and ``[members, rows]``."""

    @abstractmethod
    def to_loss_inputs(self, outputs: Tensor, targets: Tensor, members: slice) -> tuple[Tensor, Tensor]:
        """Convert each member's outputs and targets to the form that the losses of ``torch.nn`` expect."""

    def compute_custom_losses(
        self, loss_function: Callable[..., Tensor], outputs: Tensor, targets: Tensor, members: slice
    ) -> Tensor:
        """Call ``loss_function`` once per member, and return the losses ``[members]``."""
        loss_inputs = zip(*self.to_loss_inputs(outputs.float(), targets, members), strict=True)
        losses = [
            loss_function(member_outputs.contiguous(), member_targets).mean()
            for member_outputs, member_targets in loss_inputs
        ]
        return torch.stack(losses).to(outputs.dtype)

    def smooth_labels(self, targets: Tensor) -> Tensor:
        """Apply label smoothing to class targets. Ratings are returned unchanged."""
        return targets

    def clip_outputs(self, outputs: Tensor, members: slice) -> Tensor:
        """Clip ratings to the training range. Logits are returned unchanged."""
        return outputs

    def compute_calibration(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Fit the buffers in ``CALIBRATED_KEYS`` to validation ``outputs`` ``[members, rows, outputs]``."""
        return {}


class RegressionOutput(OutputLayer):
    """An output layer that maps z-scores back to the scale of the ratings."""

    # Averaged weights keep improving by less than this for dozens of epochs.
    MIN_RELATIVE_GAIN = 1e-3

    mean: Tensor
    std: Tensor
    bounds: Tensor

    def __init__(self, member_count: int, loss: Any, standardize_targets: bool, clip_ratings: bool) -> None:
        super().__init__()
        self._uses_mse = loss == "mse"
        self._standardize_targets = standardize_targets
        self._clip_ratings = clip_ratings
        self.register_buffer("mean", torch.zeros(member_count, 1, 1))
        self.register_buffer("std", torch.ones(member_count, 1, 1))
        self.register_buffer("bounds", torch.tensor([-torch.inf, torch.inf]).repeat(member_count, 1, 1))

    @override
    def fit_statistics(self, members: slice, targets: Tensor) -> None:
        if self._standardize_targets:
            self.mean[members] = targets.float().mean()
            self.std[members] = float(targets.float().std(correction=0)) or 1.0
        if self._clip_ratings:
            self.bounds[members] = _compute_float32_bounds(targets)

    @override
    def forward(self, outputs: Tensor) -> Tensor:
        return torch.addcmul(self.mean, outputs, self.std)

    @override
    def clip_outputs(self, outputs: Tensor, members: slice) -> Tensor:
        clipped = outputs.clamp(*self.bounds[members].to(outputs.device).split(1, dim=2))
        # Infinite outputs are preserved, so that divergence is detected and reported.
        return torch.where(outputs.isfinite(), clipped, outputs)

    @override
    def compute_losses(self, outputs: Tensor, targets: Tensor, members: slice) -> Tensor:
        if self._uses_mse:
            std = self.std[members, 0].to(outputs.device)
            return ((outputs.squeeze(2) - targets) / std).square().mean(1)
        return 1 - compute_ccc(outputs.squeeze(2), targets)

    @override
    def to_loss_inputs(self, outputs: Tensor, targets: Tensor, members: slice) -> tuple[Tensor, Tensor]:
        mean = self.mean[members, 0].to(outputs.device)
        std = self.std[members, 0].to(outputs.device)
        return (outputs.squeeze(2) - mean) / std, (targets - mean) / std


def _compute_float32_bounds(values: Tensor) -> Tensor:
    """Return the minimum and maximum of ``values`` in float32, rounded towards each other."""
    exact_bounds = torch.stack(values.aminmax())
    bounds = exact_bounds.float()
    is_outside = (bounds.double() < exact_bounds[0]) | (bounds.double() > exact_bounds[1])
    return torch.where(is_outside, bounds.nextafter(bounds.flip(0)), bounds)


class ClassificationOutput(OutputLayer):
    """An output layer for logits, which it multiplies by an inverse temperature in evaluation mode."""

    CALIBRATED_KEYS = ("output.logit_factor",)

    logit_factor: Tensor
    class_counts: Tensor

    def __init__(self, member_count: int, class_count: int, class_weight_power: float, calibrate: bool) -> None:
        super().__init__()
        self._class_weight_power = class_weight_power
        self._calibrate = calibrate
        self.register_buffer("logit_factor", torch.ones(member_count, 1, 1))
        self.register_buffer("class_counts", torch.zeros(member_count, class_count))

    @override
    def fit_statistics(self, members: slice, targets: Tensor) -> None:
        self.class_counts[members] = targets.long().bincount(minlength=self.class_counts.shape[1]).float()

    @override
    def forward(self, outputs: Tensor) -> Tensor:
        return outputs if self.training else outputs * self.logit_factor

    @override
    def compute_losses(self, outputs: Tensor, targets: Tensor, members: slice) -> Tensor:
        """Compute the class-weighted cross-entropy, normalised as by ``F.cross_entropy``."""
        class_counts = self.class_counts[members].to(outputs.device).clamp(min=1)
        class_weights = torch.pow(class_counts, -self._class_weight_power)
        if targets.ndim == 3:  # Soft labels.
            weighted_targets = targets * class_weights[:, None]
            return -(weighted_targets * outputs.log_softmax(-1)).sum((1, 2)) / weighted_targets.sum((1, 2))
        losses = F.cross_entropy(outputs.mT, targets.long(), reduction="none")
        if not self._class_weight_power:
            return losses.mean(-1)
        row_weights = class_weights.gather(-1, targets.long())
        return (losses * row_weights).sum(-1) / row_weights.sum(-1)

    @override
    def smooth_labels(self, targets: Tensor) -> Tensor:
        class_count = self.class_counts.shape[1]
        probabilities = targets if targets.ndim == 3 else F.one_hot(targets.long(), class_count).to(targets)
        return (1 - LABEL_SMOOTHING) * probabilities + LABEL_SMOOTHING / class_count

    @override
    def to_loss_inputs(self, outputs: Tensor, targets: Tensor, members: slice) -> tuple[Tensor, Tensor]:
        return outputs, targets if targets.ndim == 3 else targets.long()

    @override
    def compute_calibration(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        if not self._calibrate:
            return {}
        return {self.CALIBRATED_KEYS[0]: fit_logit_factors(outputs, targets.long())[:, None, None]}


def fit_logit_factors(logits: Tensor, labels: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Find each member's inverse temperature with the lowest cross-entropy, by grid search.

    As in Platt scaling, the labels are smoothed by one pseudo-row. Otherwise a member with perfect validation accuracy
    would get the largest factor.

    Args:
        logits: ``[members, rows, classes]``.
        labels: Class indices ``[rows]``.
        offsets: Non-positive values ``[classes]``, added to the logits after scaling.

    Returns:
        The factors ``[members]``.

    >>> fit_logit_factors(torch.tensor([[[0.0, 8.0]] * 99]), torch.tensor([1] * 72 + [0] * 27))
    tensor([0.1250])
    """
    smoothing = 1 / (len(labels) + 1)
    label_logits = logits.gather(2, labels.expand(len(logits), -1)[..., None])[..., 0]
    mean_label_logits = ((1 - smoothing) * label_logits + smoothing * logits.mean(2)).mean(1)

    # Subtracting each row's maximum prevents overflow in the exponential.
    mean_label_logits -= logits.amax(2).mean(1)
    shifted_logits = (logits - logits.amax(2, keepdim=True)).mT.contiguous()  # [members, classes, rows]
    class_offsets = logits.new_zeros(1) if offsets is None else offsets[:, None]
    log_normalizers = []
    for factors in INVERSE_TEMPERATURES.split(max(1, MAX_CHUNK_ELEMENTS // logits.numel())):
        scaled_logits = torch.addcmul(class_offsets, factors[:, None, None, None], shifted_logits)
        log_normalizers.append(scaled_logits.exp_().sum(2).log_().mean(2))
    losses = torch.cat(log_normalizers) - INVERSE_TEMPERATURES[:, None] * mean_label_logits
    return INVERSE_TEMPERATURES[losses.argmin(0)]


def create_output_layer(target: Target, member_count: int, settings: Mapping[str, Any]) -> OutputLayer:
    """Create the output layer for ``target`` from the model's hyperparameters ``settings``."""
    if target.classes:
        class_weight_power = float(settings["class_weights"])
        return ClassificationOutput(member_count, target.output_count, class_weight_power, settings["calibrate"])
    loss = get_target_setting(target, settings["loss"])
    return RegressionOutput(member_count, loss, settings["standardize_targets"], settings["clip_ratings"])
