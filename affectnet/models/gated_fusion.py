"""Gated fusion, which also serves as the example of a custom ``model.fusion`` module."""

import torch
from torch import Tensor, nn


class GatedFusion(nn.Module):
    r"""A weighted mean of the projected features, with weights that a gate computes for each row.

    .. math:: \sum_k g_k h_k, \quad g = \mathrm{softmax}(W [h_1, \dots, h_K] + b)

    Args:
        widths: The width of each projected feature. All equal ``model.projection_width``.
        dropout: The dropout rate on the gate's inputs.

    >>> GatedFusion([2, 2])([torch.zeros(1, 2), torch.ones(1, 2)]).tolist()
    [[0.5, 0.5]]
    """

    def __init__(self, widths: list[int], dropout: float = 0.0) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.gate = nn.Linear(sum(widths), len(widths))
        # Zero initialisation makes the initial output the unweighted mean.
        nn.init.zeros_(self.gate.weight)
        nn.init.zeros_(self.gate.bias)

    def forward(self, features: list[Tensor]) -> Tensor:
        """Fuse one ``[rows, width]`` tensor per feature into ``[rows, width]``."""
        weights = self.gate(self.dropout(torch.cat(features, dim=1))).softmax(dim=1)  # [rows, features]
        return (weights[:, :, None] * torch.stack(features, dim=1)).sum(dim=1)
