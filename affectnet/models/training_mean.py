"""The training mean of the feature matrix, recovered from the input scaling of trained members."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from affectnet.data.spec import CenteringStatistics, EnsembleSpec


class InputScaling(NamedTuple):
    """The ``mean`` and the ``outlier_limit`` [members, columns] that members store for some ``columns``."""

    columns: np.ndarray
    mean: Tensor
    outlier_limit: Tensor


def create_speaker_centering(spec: EnsembleSpec, scalings: Iterable[InputScaling]) -> CenteringStatistics:
    """Average ``scalings`` over all members and targets. A column that none of them reads gets a mean of 0."""
    width = sum(shape.depth * shape.width for shape in spec.features)
    sums, counts = torch.zeros(2, width, dtype=torch.float64)
    is_robust = np.zeros(width, bool)
    for columns, mean, outlier_limit in scalings:
        sums[columns] += mean.cpu().double().sum(0)
        counts[columns] += mean.cpu().ne(0).sum(0)  # A member stores 0 for a column without training values.
        is_robust[columns] |= outlier_limit.isfinite().any(0).cpu().numpy()
    return CenteringStatistics("speaker", (sums / counts.clamp(min=1)).tolist(), np.flatnonzero(is_robust).tolist())
