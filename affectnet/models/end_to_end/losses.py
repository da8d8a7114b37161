"""The masked losses of an end-to-end member."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from affectnet.data.sequences.dataset import Labels
from affectnet.data.targets import Target
from affectnet.models.custom_components import create_custom_loss, get_target_setting
from affectnet.models.stacked.layers import ALL_MEMBERS
from affectnet.models.stacked.outputs import OutputLayer

# Its softmax is exactly zero. Unlike minus infinity, its product with a zero probability is not NaN.
MASKED_LOGIT = -1e4
# The CCC of one row is constant, and that of a few is mostly noise. A batch has so few if the ratings are sparse.
MIN_CCC_ROW_COUNT = 4


class MaskedLoss(nn.Module):
    """The loss of one target on the labelled rows of a batch, without the classes that a row's corpus lacks.

    Args:
        target: The target.
        settings: The model's hyperparameters.
        class_mask: For a classification target, the classes [manifest rows, classes] that each row can have.
    """

    class_mask: Tensor | None

    def __init__(self, target: Target, settings: Mapping[str, Any], class_mask: Tensor | None = None) -> None:
        super().__init__()
        self.custom_loss = create_custom_loss(settings, target)
        self.uses_ccc = not target.classes and get_target_setting(target, settings["loss"]) == "ccc"
        self.label_smoothing = settings["label_smoothing"]
        self.register_buffer("class_mask", class_mask, persistent=False)

    def forward(self, output_layer: OutputLayer, outputs: Tensor, labels: Labels, row_indices: Tensor) -> Tensor:
        """Return the loss of each branch [branches].

        Args:
            output_layer: The target's output layer, which has its class weights and its scale.
            outputs: The logits or ratings [branches, batch, outputs].
            labels: The batch's labels.
            row_indices: The manifest rows [batch].
        """
        if not len(labels.indices):
            return 0 * outputs.sum((1, 2))  # DDP needs a gradient for every parameter.
        outputs, values = outputs[:, labels.indices], labels.values
        if self.uses_ccc and len(values) < MIN_CCC_ROW_COUNT:
            # For accurate predictions, 1 - CCC approaches half the mean squared error of the z-scores.
            z_scores, target_z_scores = output_layer.to_loss_inputs(outputs, values, ALL_MEMBERS)
            return (z_scores - target_z_scores).square().mean(1) / 2
        if self.class_mask is not None:
            mask = self.class_mask[row_indices[labels.indices]]
            outputs = outputs.masked_fill(~mask, MASKED_LOGIT)
            if self.custom_loss is None:
                values = values if values.ndim == 2 else F.one_hot(values.long(), mask.shape[1]).float()
                values = values.lerp(mask / mask.sum(1, keepdim=True), self.label_smoothing)
        return self.compute_losses(output_layer, outputs, values.expand(len(outputs), *values.shape))

    def compute_losses(self, output_layer: OutputLayer, outputs: Tensor, values: Tensor) -> Tensor:
        """Return the unmasked losses [branches] of ``outputs`` [branches, rows, outputs], with the same ``values``."""
        if self.custom_loss is None:
            return output_layer.compute_losses(outputs, values, ALL_MEMBERS)
        return output_layer.compute_custom_losses(self.custom_loss, outputs, values, ALL_MEMBERS)


def create_class_mask(target: Target, values: np.ndarray, corpora: np.ndarray, training_rows: np.ndarray) -> Tensor:
    """Return a mask [rows, classes] that is false where a class occurs in training, but not in the row's corpus.

    Such a corpus never had the class as an option, so its rows are no evidence against it. A corpus with a single class
    is not masked, because its loss would be zero.

    Args:
        target: A classification target.
        values: The class indices [rows] or soft labels [rows, classes], with NaN for a missing label.
        corpora: The corpus index of each row.
        training_rows: The rows whose labels may be read.
    """
    probabilities = target.encode_targets(torch.tensor(values[training_rows])).nan_to_num(0)
    counts = probabilities.new_zeros(corpora.max() + 1, target.output_count)
    is_present = counts.index_add_(0, torch.from_numpy(corpora[training_rows]), probabilities) > 0
    return (is_present | ~is_present.any(0) | (is_present.sum(1, keepdim=True) == 1))[corpora]
