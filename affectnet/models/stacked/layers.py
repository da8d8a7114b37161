"""Layers with a leading member dimension.

Member ``i`` of a layer computes the same as the corresponding ``torch.nn`` layer with that member's weights.
Activations have the shape ``[members, batch, width]``, with the batch dimension innermost in memory, so that one call
of PyTorch's batch norm serves all members without a copy.

Where a method takes ``members``, that slice selects the members that the first dimension of its tensors refers to.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from affectnet.data.scaling import KNOT_COUNT, invert_std
from affectnet.features.outliers import shrink_offsets
from affectnet.models.stacked.dropout import SeededDropout
from affectnet.runtime.distributed import BatchShard

ALL_MEMBERS = slice(None)
# The defaults of nn.BatchNorm1d.
BATCH_NORM_EPSILON = 1e-5
BATCH_NORM_MOMENTUM = 0.1


class StackedLinear(nn.Module):
    """An independent linear layer for each member, initialised as ``nn.Linear``.

    Args:
        input_widths: Each member's input width. The weights of narrower members are padded with zeros.
        output_width: The output width of every member.
        generators: Each member's random number generator for the initial weights.
        precedes_batch_norm: Omit the parameters whose effect a following batch norm cancels.
    """

    is_frozen: Tensor | None

    def __init__(
        self,
        input_widths: Sequence[int],
        output_width: int,
        generators: Sequence[Generator],
        precedes_batch_norm: bool = False,
    ) -> None:
        super().__init__()
        weights = torch.zeros(len(input_widths), output_width, max(input_widths))
        biases = torch.zeros(len(input_widths), output_width)
        for member, (width, generator) in enumerate(zip(input_widths, generators, strict=True)):
            bound = 1 / math.sqrt(width)
            weights[member, :, :width] = torch.empty(output_width, width).uniform_(-bound, bound, generator=generator)
            biases[member].uniform_(-bound, bound, generator=generator)
        self.weight = nn.Parameter(weights)
        # Batch norm cancels a bias, and the magnitude of the weight on a single input. Their gradients are rounding
        # error, which Adam would normalise into full-size steps.
        self.bias = None if precedes_batch_norm else nn.Parameter(biases)
        is_frozen = (torch.tensor(input_widths) == 1)[:, None, None] & precedes_batch_norm
        self.register_buffer("is_frozen", is_frozen if is_frozen.any() else None, persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        """Map ``[members, batch, input_width]`` to ``[members, batch, output_width]``."""
        weight: Tensor = self.weight
        if self.is_frozen is not None:
            weight = torch.where(self.is_frozen, weight.detach(), weight)
        outputs = torch.bmm(weight, inputs.mT)
        if self.bias is not None:
            outputs.add_(self.bias[..., None])
        return outputs.mT


class StackedBatchNorm(nn.Module):
    """An independent batch norm for each member. Its training statistics are synchronised across devices."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, member_count: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(member_count, width))
        self.bias = nn.Parameter(torch.zeros(member_count, width))
        self.register_buffer("running_mean", torch.zeros(member_count, width))
        self.register_buffer("running_var", torch.ones(member_count, width))

    def forward(self, inputs: Tensor, shard: BatchShard) -> Tensor:
        """Normalise ``inputs`` ``[members, local rows, width]``, which are this rank's ``shard`` of the batch."""
        if self.training:
            inputs = shard.gather(inputs)
        member_count, row_count, width = inputs.shape
        channels = inputs.mT.reshape(1, member_count * width, row_count)
        state = self.running_mean.view(-1), self.running_var.view(-1), self.weight.view(-1), self.bias.view(-1)
        if self.training and inputs.is_cpu and inputs.dtype == self.running_mean.dtype:
            normalized = _apply_training_batch_norm_on_cpu(channels, *state)
        else:
            normalized = F.batch_norm(channels, *state, self.training, BATCH_NORM_MOMENTUM, BATCH_NORM_EPSILON)
        outputs = normalized.view(member_count, width, row_count).mT
        return shard.select_local_rows(outputs) if self.training else outputs


def _apply_training_batch_norm_on_cpu(
    channels: Tensor, running_mean: Tensor, running_var: Tensor, weight: Tensor, bias: Tensor
) -> Tensor:
    """Compute batch norm as a group norm with one channel per group, which takes under half the time on a CPU."""
    channel_count, row_count = channels.shape[1:]
    outputs, means, inverse_stds = torch.native_group_norm(
        channels.contiguous(), weight, bias, 1, channel_count, row_count, channel_count, BATCH_NORM_EPSILON
    )
    with torch.no_grad():
        unbiased_variances = inverse_stds[0].pow(-2).sub_(BATCH_NORM_EPSILON).mul_(row_count / (row_count - 1))
        running_mean.lerp_(means[0], BATCH_NORM_MOMENTUM)
        running_var.lerp_(unbiased_variances, BATCH_NORM_MOMENTUM)
    return outputs


class StackedBlock(nn.Module):
    """A linear layer followed by optional batch norm, ReLU and dropout."""

    def __init__(
        self, input_widths: Sequence[int], output_width: int, generators: Sequence[Generator], batch_norm: bool
    ) -> None:
        super().__init__()
        self.linear = StackedLinear(input_widths, output_width, generators, precedes_batch_norm=batch_norm)
        self.norm = StackedBatchNorm(len(input_widths), output_width) if batch_norm else None

    def forward(self, inputs: Tensor, shard: BatchShard, dropout: SeededDropout | None) -> Tensor:
        outputs = self.linear(inputs)
        if self.norm is not None:
            outputs = self.norm(outputs, shard)
        outputs = outputs.relu()
        return dropout.drop_units(outputs) if dropout else outputs


class Scaler(nn.Module):
    """Mean imputation, outlier shrinkage and standardisation, with each member's training statistics.

    Args:
        member_count: The number of members.
        width: The number of input columns.
        standardizes_all: Whether every column is standardised, in which case ``offset`` is zero and is skipped.
    """

    mean: Tensor
    factor: Tensor
    offset: Tensor
    outlier_limit: Tensor

    def __init__(self, member_count: int, width: int, standardizes_all: bool) -> None:
        super().__init__()
        self._standardizes_all = standardizes_all
        for name in ("mean", "factor", "offset"):
            self.register_buffer(name, torch.zeros(member_count, 1, width))
        self.register_buffer("outlier_limit", torch.full((member_count, 1, width), torch.inf))
        # Cached, because reading the buffer in every step would synchronise with the GPU.
        self._has_finite_limits = False
        self.register_load_state_dict_post_hook(Scaler._refresh_limit_flag)

    def _refresh_limit_flag(self, *_: Any) -> None:
        self._has_finite_limits = bool(self.outlier_limit.isfinite().any())

    def set_statistics(
        self, members: slice, mean: Tensor, std: Tensor, outlier_limit: Tensor, is_standardized: Tensor
    ) -> None:
        """Store the statistics ``[members, columns]``. ``is_standardized`` is a mask ``[columns]``."""
        index = (members, 0, slice(mean.shape[1]))
        self.mean[index] = mean
        self.factor[index] = torch.where(is_standardized, invert_std(std), 1)
        self.offset[index] = torch.where(is_standardized, 0, mean)
        self.outlier_limit[index] = outlier_limit
        self._has_finite_limits |= bool(outlier_limit.isfinite().any())

    def scale_quantiles(self, quantiles: Tensor, members: slice, columns: slice) -> Tensor:
        """Standardise ``quantiles`` ``[members, columns, knots]`` with the same rounding as ``forward``."""
        return (quantiles - self.mean[members, :, columns].mT) * self.factor[members, :, columns].mT

    def forward(self, inputs: Tensor, members: slice = ALL_MEMBERS) -> Tensor:
        deviations = (inputs - self.mean[members]).nan_to_num_(0)
        if self._has_finite_limits:
            deviations = shrink_offsets(deviations, self.outlier_limit[members])
        outputs = deviations.mul_(self.factor[members])
        return outputs if self._standardizes_all else outputs.add_(self.offset[members])


class NormalScores(nn.Module):
    """A rank-based inverse normal transform, linearly interpolated between quantiles of the training rows."""

    knots: Tensor
    scores: Tensor
    slopes: Tensor

    def __init__(self, member_count: int, width: int) -> None:
        super().__init__()
        for name in ("knots", "scores", "slopes"):
            self.register_buffer(name, torch.zeros(member_count, width, KNOT_COUNT))

    def set_knots(self, members: slice, knots: Tensor, scores: Tensor) -> None:
        """Store ascending ``knots`` and their normal ``scores``, both ``[members, width, KNOT_COUNT]``."""
        self.knots[members] = knots
        self.scores[members] = scores
        self.slopes[members, :, :-1] = (scores.diff() / knots.diff()).nan_to_num(0, 0, 0)

    def forward(self, inputs: Tensor, members: slice = ALL_MEMBERS) -> Tensor:
        knots, scores, slopes = self.knots[members], self.scores[members], self.slopes[members]
        values = inputs.mT.maximum(knots[..., :1]).contiguous()
        knot_indices = _find_lower_knots(knots, values)
        distances = values.sub_(knots.gather(2, knot_indices))
        return scores.gather(2, knot_indices).addcmul_(distances, slopes.gather(2, knot_indices)).mT


def _find_lower_knots(knots: Tensor, values: Tensor) -> Tensor:
    """Return the index of the last knot that does not exceed each value. ``KNOT_COUNT`` must be a power of two."""
    if not values.is_cpu:
        return torch.searchsorted(knots, values, right=True).sub_(1)
    # A branchless binary search. On a CPU, branch mispredictions make searchsorted three times slower.
    indices = torch.zeros_like(values, dtype=torch.long)
    for bit in reversed(range(KNOT_COUNT.bit_length() - 1)):
        indices.add_(knots[..., 1 << bit :].gather(2, indices) <= values, alpha=1 << bit)
    return indices


class WeightedSum(nn.Module):
    """A softmax-weighted sum of tensors. The weights start uniform, and the optimizer does not train them."""

    # Checkpoints store the log weights divided by this factor.
    LOGIT_SCALE = 10.0

    def __init__(self, member_count: int, term_count: int) -> None:
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(member_count, term_count), requires_grad=False)

    def set_weights(self, members: slice, weights: Tensor) -> None:
        """Store ``weights`` ``[members, terms]``, whose rows sum to one."""
        self.logits[members] = weights.log() / self.LOGIT_SCALE

    def compute_weights(self) -> Tensor:
        """Return the weights ``[members, terms]``."""
        return (self.logits * self.LOGIT_SCALE).softmax(dim=1)

    def forward(self, terms: Tensor, members: slice = ALL_MEMBERS) -> Tensor:
        """Reduce ``[members, batch, terms, width]`` to ``[members, batch, width]``."""
        return compute_weighted_sum(terms.unbind(2), self.compute_weights()[members])


def compute_weighted_sum(terms: Sequence[Tensor], weights: Tensor) -> Tensor:
    """Sum ``terms``, each ``[members, batch, width]``, with per-member ``weights`` ``[members, terms]``."""
    first_weight, *other_weights = weights[:, None, None].unbind(3)
    total = terms[0] * first_weight
    for term, weight in zip(terms[1:], other_weights, strict=True):
        total.addcmul_(term, weight)
    return total
