"""A one-dimensional convolution as a linear layer on patches."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class PatchConvolution(nn.Module):
    """A frozen convolution whose ``nn.Linear`` can be cast or quantised like any other.

    It is fastest if the input's channels are contiguous, as those of its output are.

    Args:
        convolution: A convolution without groups or dilation, and with a number of zeros as its padding.
    """

    def __init__(self, convolution: nn.Conv1d) -> None:
        super().__init__()
        self.kernel_size, self.stride = convolution.kernel_size[0], convolution.stride[0]
        self.padding = int(convolution.padding[0])
        self.linear = nn.Linear(self.kernel_size * convolution.in_channels, convolution.out_channels, device="meta")
        self.linear.weight = nn.Parameter(convolution.weight.mT.flatten(1), requires_grad=False)
        self.linear.register_parameter("bias", dict(convolution.named_parameters()).get("bias"))

    def forward(self, inputs: Tensor) -> Tensor:
        """Map ``inputs`` [batch, input channels, positions] to [batch, output channels, output positions]."""
        if torch.jit.is_tracing():  # ONNX cannot unfold an axis of dynamic size.
            filters = self.linear.weight.reshape(self.linear.out_features, self.kernel_size, -1).transpose(1, 2)
            return F.conv1d(inputs, filters, self.linear.bias, self.stride, self.padding)
        padded = F.pad(inputs.mT, (0, 0, self.padding, self.padding)) if self.padding else inputs.mT
        patches = padded.contiguous().unfold(1, self.kernel_size, self.stride).mT.flatten(2)
        return self.linear(patches.contiguous()).mT
