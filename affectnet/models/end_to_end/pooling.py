"""Pooling of frames to one vector, and attention between the frames of different features."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ATTENTION_WIDTH = 128
CROSS_ATTENTION_WIDTH, CROSS_ATTENTION_HEAD_COUNT = 256, 4
# The gradient of the square root is infinite at zero, which is the variance of a single frame.
MIN_VARIANCE = 1e-6


class Frames(NamedTuple):
    """The ``values`` [batch, positions, width] of one feature, and a ``mask`` [batch, positions] of those to use."""

    values: Tensor
    mask: Tensor


class StatisticsPooling(nn.Module):
    """The mean over time and optionally the standard deviation, with uniform or learned frame weights.

    Attentive statistics pooling follows Okabe et al. (2018). Its weights start uniform.

    Args:
        width: The width of a frame.
        is_attentive: Learn the frame weights. It implies ``include_std``.
        include_std: Append the standard deviation to the mean.

    >>> frames = Frames(torch.tensor([[[1.0], [3.0], [9.0]]]), torch.tensor([[True, True, False]]))
    >>> StatisticsPooling(1, is_attentive=True)(frames).detach()
    tensor([[2., 1.]])
    """

    def __init__(self, width: int, is_attentive: bool, include_std: bool = False) -> None:
        super().__init__()
        self.include_std = include_std or is_attentive
        self.output_width = 2 * width if self.include_std else width
        self.attention = None
        if is_attentive:
            score = nn.Linear(ATTENTION_WIDTH, 1, bias=False)
            nn.init.zeros_(score.weight)
            self.attention = nn.Sequential(nn.Linear(width, ATTENTION_WIDTH), nn.Tanh(), score)

    def forward(self, frames: Frames) -> Tensor:
        """Map ``frames`` to float32 vectors [batch, output_width]."""
        values = frames.values.float()
        scores = self.attention(values).float() if self.attention else torch.zeros_like(values[..., :1])
        weights = scores.masked_fill(~frames.mask[..., None], -torch.inf).softmax(1)
        mean = (weights * values).sum(1)
        if not self.include_std:
            return mean
        variance = (weights * (values - mean[:, None]).square()).sum(1)
        return torch.cat([mean, variance.clamp(min=MIN_VARIANCE).sqrt()], dim=1)


class CrossAttention(nn.Module):
    """A residual layer in which each feature's frames attend to the frames of all other features.

    The output projections start at zero, so training starts from independent features.

    Args:
        widths: The width of each feature's frames.
    """

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.input_projections = nn.ModuleList(nn.Linear(width, 3 * CROSS_ATTENTION_WIDTH) for width in widths)
        self.output_projections = nn.ModuleList(nn.Linear(CROSS_ATTENTION_WIDTH, width) for width in widths)
        for parameter in self.output_projections.parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: Sequence[Frames]) -> list[Frames]:
        """Return ``features`` with the same shapes, after adding what each frame retrieves from the others."""
        head_shape = (3, CROSS_ATTENTION_HEAD_COUNT, CROSS_ATTENTION_WIDTH // CROSS_ATTENTION_HEAD_COUNT)
        # For each feature, its queries, keys and values [3, batch, heads, positions, head width].
        projected = [
            projection(frames.values).view(*frames.mask.shape, *head_shape).permute(2, 0, 3, 1, 4)
            for projection, frames in zip(self.input_projections, features, strict=True)
        ]
        outputs = []
        for index, (frames, output_projection) in enumerate(zip(features, self.output_projections, strict=True)):
            others = [other for other in range(len(features)) if other != index]
            memory = torch.cat([projected[other] for other in others], dim=3)
            mask = torch.cat([features[other].mask for other in others], dim=1)[:, None, None]
            attended = F.scaled_dot_product_attention(projected[index][0], memory[1], memory[2], mask)
            outputs.append(Frames(frames.values + output_projection(attended.transpose(1, 2).flatten(2)), frames.mask))
        return outputs
