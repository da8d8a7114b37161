"""Custom losses, metrics, fusion modules and heads, written as ordinary PyTorch without a member dimension."""

import torch
from torch import nn


def huber(predictions, targets, delta=1.0):
    return nn.functional.huber_loss(predictions, targets, delta=delta)


def mae(predictions, targets):
    return (predictions - targets).abs().mean()


class MeanFusion(nn.Module):
    """The unweighted mean of the projected features."""

    def __init__(self, widths):
        super().__init__()

    def forward(self, features):
        return torch.stack(features).mean(0)


class UnbatchableHead(nn.Module):
    """A head with what vmap cannot batch: batch norm, dropout, an in-place update and a data-dependent branch."""

    def __init__(self, input_width, output_width, width=6):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(input_width, width, bias=False), nn.BatchNorm1d(width), nn.Dropout(0.2))
        self.output = nn.Linear(width, output_width)

    def forward(self, inputs):
        inputs.view(-1).mul_(2)
        return self.output(self.layers(inputs).tanh()) if inputs.abs().max() < 1e9 else None
