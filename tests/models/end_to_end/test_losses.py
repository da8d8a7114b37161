"""The masked losses, against those of torch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import compute_reference_ccc
from torch.testing import assert_close

from affectnet.data.sequences.dataset import Labels
from affectnet.data.targets import make_target
from affectnet.models.end_to_end.losses import MaskedLoss, create_class_mask
from affectnet.models.end_to_end.model import EndToEndModel
from affectnet.models.stacked.layers import ALL_MEMBERS
from affectnet.models.stacked.outputs import create_output_layer

EMOTION, VALENCE = make_target("emotion", ["anger", "joy", "sadness"]), make_target("valence")
TRAINING_VALUES = torch.tensor([0.0, 0, 0, 0, 1, 1, 2])
LABELED_ROWS = torch.tensor([0, 2, 3, 5])


def compute_loss(target, outputs, values, rows=LABELED_ROWS, class_mask=None, **overrides):
    """Return the loss of ``outputs`` [6, outputs], of which ``rows`` have the labels ``values``."""
    settings = EndToEndModel(**{"class_weights": False} | overrides).settings | {"standardize_targets": True}
    output_layer = create_output_layer(target, 1, settings)
    output_layer.fit_statistics(ALL_MEMBERS, TRAINING_VALUES)
    if target.classes and class_mask is None:
        class_mask = torch.ones(6, 3, dtype=torch.bool)
    loss = MaskedLoss(target, settings, class_mask)
    return loss(output_layer, outputs[None], Labels(rows, values.float()), torch.arange(6))[0]


@pytest.mark.parametrize("seed", range(3))
def test_cross_entropy_equals_torch_on_the_labeled_rows(seed):
    torch.manual_seed(seed)
    logits, classes, shares = torch.randn(6, 3), torch.randint(3, (4,)), torch.randn(4, 3).softmax(1)
    for labels in (classes, shares):
        expected = F.cross_entropy(logits[LABELED_ROWS], labels, label_smoothing=0.2)
        assert_close(compute_loss(EMOTION, logits, labels, label_smoothing=0.2), expected)
    expected = F.cross_entropy(logits[LABELED_ROWS], classes, 1 / torch.tensor([4.0, 2, 1]))
    assert_close(compute_loss(EMOTION, logits, classes, label_smoothing=0, class_weights=True), expected)


@pytest.mark.parametrize("seed", range(3))
def test_rating_losses_equal_their_references_on_the_labeled_rows(seed):
    torch.manual_seed(seed)
    outputs, ratings = torch.randn(6, 1), torch.randn(4)
    predictions = outputs[LABELED_ROWS, 0]
    expected = F.mse_loss(predictions, ratings) / TRAINING_VALUES.var(correction=0)
    assert_close(compute_loss(VALENCE, outputs, ratings, loss="mse"), expected)
    expected = 1 - compute_reference_ccc(ratings.numpy(), predictions.numpy())
    assert compute_loss(VALENCE, outputs, ratings).item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("target", [EMOTION, VALENCE], ids=["classes", "ratings"])
@pytest.mark.parametrize("rows", [[], [4], [1, 4]])
def test_exactly_the_labeled_rows_get_a_gradient(target, rows):
    outputs = torch.linspace(-1, 2, 6 * target.output_count).view(6, -1).requires_grad_()
    compute_loss(target, outputs, torch.arange(len(rows)), torch.tensor(rows, dtype=torch.long)).backward()
    assert outputs.grad.isfinite().all()
    assert outputs.grad.any(1).nonzero()[:, 0].tolist() == rows


def test_masked_class_is_absent_from_the_loss_and_the_gradient():
    torch.manual_seed(0)
    logits, classes = torch.randn(6, 3, requires_grad=True), torch.tensor([0, 1, 1, 0])
    loss = compute_loss(EMOTION, logits, classes, class_mask=torch.tensor([[True, True, False]] * 6))
    assert_close(loss, F.cross_entropy(logits[LABELED_ROWS, :2], classes, label_smoothing=0.1))
    assert not torch.autograd.grad(loss, logits)[0][:, 2].any()


def test_class_mask_reads_only_the_training_rows():
    values, corpora = np.array([0, 1, 2, 0, 1, np.nan, 2]), np.array([0, 0, 0, 1, 1, 1, 1])
    mask = create_class_mask(EMOTION, values, corpora, np.arange(6))
    assert mask.tolist() == [[True, True, True]] * 3 + [[True, True, False]] * 4


def test_corpus_with_a_single_class_is_not_masked():
    assert create_class_mask(EMOTION, np.array([0.0, 1, 2, 2, 2]), np.array([0, 0, 0, 1, 1]), np.arange(5)).all()
