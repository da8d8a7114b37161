"""Baselines for studies, which train one model at a time as research scripts do.

Dense arithmetic takes the same time for any values, so the baselines train on random rows of FinnAffect's shape.
"""

import copy
import random
import time
from collections.abc import Callable, Sequence
from itertools import combinations, pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.support.harness import ResourceUsage

FOLD_COUNT = 5
# The training, validation and test rows of one fold.
SPLIT_SIZES = (3178, 795, 2000)


def compute_ccc_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    predictions = outputs.squeeze(1)
    covariance = ((predictions - predictions.mean()) * (targets - targets.mean())).mean()
    variances = predictions.var(unbiased=False) + targets.var(unbiased=False)
    return 1 - 2 * covariance / (variances + (predictions.mean() - targets.mean()) ** 2 + 1e-8)


def time_mlp(input_width: int, epoch_count: int) -> float:
    """Return the seconds to train the FinnAffect paper's MLP with a DataLoader and Adam, and test its best epoch."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    train, val, test = ((torch.randn(size, input_width), torch.randn(size)) for size in SPLIT_SIZES)
    first_width = min(512, max(128, input_width // 2))
    model = nn.Sequential()
    for inputs, outputs in pairwise([input_width, first_width, min(256, first_width), 128]):
        model.extend([nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU(), nn.Dropout(0.3)])
    model.append(nn.Linear(128, 1)).to(device)

    def compute_loss(features: Tensor, targets: Tensor) -> Tensor:
        return compute_ccc_loss(model(features.to(device)), targets.to(device))

    start = time.perf_counter()
    loader = DataLoader(TensorDataset(*train), batch_size=32, shuffle=True, drop_last=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    best_loss, best_weights = float("inf"), model.state_dict()
    for _ in range(epoch_count):
        model.train()
        for batch in loader:
            optimizer.zero_grad()
            compute_loss(*batch).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            validation_loss = compute_loss(*val).item()
        if validation_loss < best_loss:
            best_loss, best_weights = validation_loss, copy.deepcopy(model.state_dict())
    model.load_state_dict(best_weights)
    with torch.no_grad():
        compute_loss(*test).item()
    return time.perf_counter() - start


def list_subset_widths(feature_widths: Sequence[int]) -> list[int]:
    """Return the input width of every non-empty feature combination."""
    sizes = range(1, len(feature_widths) + 1)
    return [sum(subset) for size in sizes for subset in combinations(feature_widths, size)]


def time_beside_baseline(
    run_study: Callable[[], ResourceUsage], time_model: Callable[[int], float], widths: Sequence[int], sample_size: int
) -> tuple[ResourceUsage, float]:
    """Return a study's resource usage, and the baseline's estimated seconds for the same models.

    Args:
        run_study: Runs affectnet's command.
        time_model: Returns the baseline's seconds for one model of an input width.
        widths: The input width of each model of one fold.
        sample_size: The number of baseline models to time, one from each band of widths. Half run before the study and
            half after it, so that a change of load affects both sides.
    """
    generator = random.Random(0)
    sampled_widths = [generator.choice(band.tolist()) for band in np.array_split(sorted(widths), sample_size)]
    seconds = [time_model(width) for width in sampled_widths[::2]]
    usage = run_study()
    seconds += [time_model(width) for width in sampled_widths[1::2]]
    return usage, float(np.mean(seconds)) * len(widths) * FOLD_COUNT
