"""The built-in metrics and losses, against SciPy, scikit-learn and PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import compute_reference_metric
from hypothesis import given
from hypothesis import strategies as st
from sklearn.utils.class_weight import compute_class_weight

from affectnet.data.targets import make_target
from affectnet.models.metric_modules import create_metric_collection
from affectnet.models.metrics import compute_ccc, compute_classification_metrics, compute_regression_metrics
from affectnet.models.stacked.layers import ALL_MEMBERS
from affectnet.models.stacked.outputs import ClassificationOutput

SEEDS = st.integers(0, 10**6)


def assert_metrics_match_reference(metrics, predictions, targets):
    for name, values in metrics.items():
        expected = [compute_reference_metric(name, targets, member_predictions) for member_predictions in predictions]
        assert values.tolist() == pytest.approx(expected)


@given(SEEDS, st.integers(1, 3), st.integers(3, 40), st.sampled_from([1e-3, 1, 1e3]))
def test_regression_metrics_match_reference(seed, member_count, row_count, scale):
    rng = np.random.default_rng(seed)
    targets = scale * rng.normal(3, 1, row_count)
    predictions = targets * rng.normal() + scale * rng.normal(size=(member_count, row_count))
    metrics = compute_regression_metrics(torch.tensor(predictions), torch.tensor(targets))
    assert_metrics_match_reference(metrics, predictions, targets)


@given(SEEDS, st.integers(1, 3), st.integers(1, 30), st.integers(2, 7))
def test_classification_metrics_match_sklearn_with_absent_classes(seed, member_count, row_count, class_count):
    labels = np.random.default_rng(seed).integers(class_count, size=(member_count + 1, row_count))
    targets, predictions = labels[0], labels[1:]
    metrics = compute_classification_metrics(torch.tensor(predictions), torch.tensor(targets), class_count)
    assert_metrics_match_reference(metrics, predictions, targets)


@pytest.mark.parametrize("classes", [(), ("anger", "joy", "sadness")], ids=["regression", "classification"])
def test_metric_modules_accumulate_batches_and_ignore_nan_targets(classes):
    target, rng = make_target("label", classes), np.random.default_rng(0)
    collection = create_metric_collection(target)
    for _ in range(2):  # The second pass checks that reset discards the first.
        targets, *predictions = rng.integers(3, size=(3, 40)).astype(float)
        targets[::6] = np.nan
        collection.reset()
        for rows in (slice(0, 15), slice(15, 40)):
            collection.update(torch.tensor(np.stack(predictions))[:, rows], torch.tensor(targets)[rows])
        metrics, is_labeled = collection.compute(), ~np.isnan(targets)
        assert metrics.keys() == set(target.metric_names)
        assert_metrics_match_reference(metrics, np.stack(predictions)[:, is_labeled], targets[is_labeled])


def test_constant_predictions_have_zero_correlation_and_finite_gradients():
    metrics = compute_regression_metrics(torch.ones(1, 4), torch.arange(4.0))
    assert (metrics["ccc"].item(), metrics["pearson"].item()) == (0, 0)
    predictions = torch.ones(4, requires_grad=True)
    compute_ccc(predictions, torch.ones(4)).backward()
    assert predictions.grad.isfinite().all()


@given(SEEDS)
def test_balanced_cross_entropy_matches_torch_with_sklearn_weights(seed):
    logits = torch.randn(1, 9, 3, generator=torch.Generator().manual_seed(seed))
    labels = torch.tensor([[0, 0, 0, 0, 0, 1, 1, 1, 2]])
    class_weights = torch.tensor(compute_class_weight("balanced", classes=np.arange(3), y=labels[0].numpy())).float()
    layer = ClassificationOutput(member_count=1, class_count=3, class_weight_power=1.0, calibrate=False)
    layer.fit_statistics(ALL_MEMBERS, labels[0])
    expected = F.cross_entropy(logits[0], labels[0], class_weights)
    assert layer.compute_losses(logits, labels, ALL_MEMBERS).item() == pytest.approx(expected.item(), rel=1e-5)
