"""Sliding-window filters over a tensor's last axis. All of them can be traced into an ONNX graph."""

import math
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class TimeAxis:
    """The filters of a padded batch [..., clips, frames], whose results equal those of each clip alone.

    No filter reads the padding, and the padding of its result is undefined.

    Attributes:
        mask: Whether each of [clips, frames] is a frame, and not padding.
    """

    mask: Tensor

    @classmethod
    def from_unpadded(cls, frames: Tensor) -> Self:
        """Return the axis of ``frames`` [clips, frames, width] that have no padding."""
        return cls(torch.ones_like(frames[..., 0]) > 0)

    def compute_max(self, values: Tensor) -> Tensor:
        """Return each clip's maximum [..., clips, 1]."""
        return self.fill_padding(values, -math.inf).amax(-1, keepdim=True)

    def compute_sum(self, values: Tensor) -> Tensor:
        """Return each clip's sum [clips] of ``values`` [clips, frames]. Summing padding would change the rounding."""
        if torch.onnx.is_in_onnx_export():  # An exported graph receives a single unpadded clip.
            return values.sum(1)
        return torch.stack([row[:length].sum() for row, length in zip(values, self.mask.sum(1).tolist(), strict=True)])

    def compute_moving_max(self, values: Tensor, radius: int) -> Tensor:
        """Return the maximum within ``radius`` frames of each frame."""
        return compute_moving_max(self.fill_padding(values, -math.inf), radius)

    def compute_moving_mean(self, values: Tensor, radius: int, zero_pad: bool = True) -> Tensor:
        """Return the mean within ``radius`` frames. Without ``zero_pad``, the window shrinks at a clip's ends."""
        means = compute_moving_mean(self.fill_padding(values, 0.0), radius)
        return means if zero_pad else means / compute_moving_mean(self.mask.float(), radius)

    def dilate_mask(self, mask: Tensor, radius: int) -> Tensor:
        """Return whether ``mask`` has a true value within ``radius`` frames."""
        return dilate_mask(mask & self.mask, radius)

    def remove_sparse_frames(self, mask: Tensor, radius: int, min_count: int) -> Tensor:
        """Keep the true values that lie in a window of ``2 * radius + 1`` frames with at least ``min_count`` of them.

        >>> mask = torch.tensor([[1, 0, 1, 0, 0, 0, 1]]).bool()
        >>> TimeAxis(torch.ones_like(mask)).remove_sparse_frames(mask, 1, 2).int().tolist()
        [[1, 0, 1, 0, 0, 0, 0]]
        """
        counts = self.compute_moving_mean(mask.float(), radius) * (2 * radius + 1)
        return mask & self.dilate_mask(counts > min_count - 0.5, radius)

    def fill_padding(self, values: Tensor, fill_value: float) -> Tensor:
        """Replace the padding of ``values`` by ``fill_value``."""
        return torch.where(self.mask, values, fill_value)

    def extend_edges(self, values: Tensor, radius: int) -> Tensor:
        """Map [width, clips, frames] to [width, clips, frames + 2 * radius] by repeating each clip's end frames."""
        indices = torch.arange(-radius, self.mask.shape[1] + radius, device=values.device)
        indices = torch.minimum(indices, self.mask.long().sum(1, keepdim=True) - 1).clamp(min=0)
        return values.gather(2, indices.expand(values.shape[0], -1, -1))


def compute_moving_max(values: Tensor, radius: int) -> Tensor:
    """Return the maximum within ``radius`` positions of each position."""
    return F.max_pool1d(_flatten_to_rows(values), 2 * radius + 1, 1, radius).view_as(values)


def compute_moving_mean(values: Tensor, radius: int) -> Tensor:
    """Return the mean within ``radius`` positions of each position, with zeros beyond both ends."""
    # Explicit padding, because avg_pool1d rejects an input that is shorter than its kernel.
    return F.avg_pool1d(F.pad(_flatten_to_rows(values), (radius, radius)), 2 * radius + 1, 1).view_as(values)


def dilate_mask(mask: Tensor, radius: int) -> Tensor:
    """Return whether ``mask`` has a true value within ``radius`` positions.

    >>> dilate_mask(torch.tensor([False, False, True, False]), 1).tolist()
    [False, True, True, True]
    """
    return compute_moving_max(mask.float(), radius) > 0


def repeat_elements(values: Tensor, count: int) -> Tensor:
    """Repeat each element ``count`` times along the last axis."""
    return values.unsqueeze(-1).expand(*[-1] * values.dim(), count).flatten(-2)


def _flatten_to_rows(values: Tensor) -> Tensor:
    """Reshape [..., positions] to [1, rows, positions]."""
    return values[None].flatten(0, -2)[None]
