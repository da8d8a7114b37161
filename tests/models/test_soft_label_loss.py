"""Tests of the classification loss on soft labels."""

import torch
from torch.nn import functional

from affectnet.models.stacked.outputs import ClassificationOutput

ALL_MEMBERS = slice(None)


def sample_logits_and_soft_labels():
    """Return two tensors of shape [2 members, 9 rows, 3 classes]."""
    logits, label_logits = torch.randn(2, 2, 9, 3, generator=torch.Generator().manual_seed(0)).unbind()
    return logits, label_logits.softmax(2)


def test_soft_label_loss_matches_cross_entropy():
    logits, soft_labels = sample_logits_and_soft_labels()
    layer = ClassificationOutput(2, 3, class_weight_power=0, calibrate=False)
    expected = torch.stack([functional.cross_entropy(*pair) for pair in zip(logits, soft_labels, strict=True)])
    torch.testing.assert_close(layer.compute_losses(logits, soft_labels, ALL_MEMBERS), expected)


def test_weighted_loss_is_equal_for_one_hot_and_index_labels():
    logits, soft_labels = sample_logits_and_soft_labels()
    layer = ClassificationOutput(2, 3, class_weight_power=1, calibrate=False)
    layer.fit_statistics(ALL_MEMBERS, torch.tensor([0, 0, 0, 1, 2, 2]))
    labels = soft_labels.argmax(2)
    one_hot_losses = layer.compute_losses(logits, functional.one_hot(labels, 3).float(), ALL_MEMBERS)
    torch.testing.assert_close(one_hot_losses, layer.compute_losses(logits, labels, ALL_MEMBERS))
