"""Conversion of the members' outputs to the table of predictions."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from affectnet.data.targets import Target


def average_member_scores(target: Target, outputs: Tensor) -> Tensor:
    """Average the members' ``outputs`` [members, rows, outputs] to ratings or probabilities [rows, outputs]."""
    return target.to_scores(outputs.cpu().double()).mean(0)


def tabulate_predictions(
    outputs: Mapping[Target, Tensor],
    half_widths: Mapping[str, float],
    bounds: Mapping[str, tuple[float, float]],
    probability_weights: np.ndarray | float = 1.0,
    width_factors: np.ndarray | float = 1.0,
) -> pd.DataFrame:
    """Return each target's prediction, its interval or class probabilities, and the SD between the members.

    Args:
        outputs: The clipped ratings or calibrated logits [members, rows, outputs] of each target, on any device.
        half_widths: The half-width of the prediction interval, by target name. Without one, the interval is NaN.
        bounds: The minimum and maximum of the interval, by target name. Without them, it is unbounded.
        probability_weights: Each row's weight in a mixture of its probabilities with the uniform distribution.
        width_factors: The factor on each row's interval half-width.
    """
    table: dict[str, np.ndarray | float] = {}
    for target, member_outputs in outputs.items():
        member_outputs = member_outputs.detach().cpu().double()
        mean_scores = average_member_scores(target, member_outputs)
        # Each member's rating, or its probability of the class that the ensemble predicts.
        member_scores = target.to_scores(member_outputs)[:, torch.arange(len(mean_scores)), mean_scores.argmax(1)]
        member_std = member_scores.std(0).numpy() if len(member_scores) > 1 else np.nan
        table[target.name] = target.decode_predictions(target.to_predictions(mean_scores).numpy())
        if target.classes:
            uniform_part = (1 - probability_weights) / target.output_count
            probabilities = probability_weights * mean_scores.numpy().T + uniform_part
            columns = {"sd": probability_weights * member_std}
            columns |= {f"prob_{label}": row for label, row in zip(target.classes, probabilities, strict=True)}
        else:
            ratings = mean_scores[:, 0].numpy()
            half_width = half_widths.get(target.name, np.nan) * width_factors
            minimum, maximum = bounds.get(target.name, (-np.inf, np.inf))
            low, high = np.maximum(ratings - half_width, minimum), np.minimum(ratings + half_width, maximum)
            columns = {"low": low, "high": high, "sd": member_std}
        for suffix, values in columns.items():
            table.setdefault(f"{target.name}_{suffix}", values)  # Another target may have that name.
    return pd.DataFrame(table)
