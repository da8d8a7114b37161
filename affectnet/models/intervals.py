"""Split conformal prediction intervals for ratings."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from scipy.special import ndtri, stdtrit
from torch import Tensor

from affectnet.data.feature_store import FeatureStore
from affectnet.data.targets import Target
from affectnet.data.validation import ValidatedCorpus
from affectnet.models.objective import Evaluation, Objective, RowOutputs, average_scores
from affectnet.runtime.fast_matmul import fast_matmul

COVERAGE = 0.9


def compute_conformal_half_width(residuals: np.ndarray) -> float:
    """Return the ``ceil((n + 1) * COVERAGE)``-th smallest of ``n`` absolute ``residuals``, or NaN if n is too small.

    >>> compute_conformal_half_width(-np.arange(1.0, 20.0)), compute_conformal_half_width(np.ones(8))
    (18.0, nan)
    """
    rank = math.ceil(round((len(residuals) + 1) * COVERAGE, 9))
    return float(np.sort(np.abs(residuals))[rank - 1]) if rank <= len(residuals) else math.nan


def compute_cluster_correction(residuals: np.ndarray, speaker_indices: np.ndarray) -> float:
    r"""Return the factor that widens an interval whose ``residuals`` come from few speakers.

    The conformal quantile assumes exchangeable rows. A speaker's residuals share an offset, so a few speakers tend
    to understate the error on a new speaker. The factor is Student's t quantile over the normal quantile, with
    Satterthwaite's degrees of freedom for the mean squared residual:

    .. math:: \nu = n^2 / (n + \rho^2 \sum_s n_s (n_s - 1))

    Speaker s has :math:`n_s` of the n rows, and :math:`\rho` is the offsets' fraction of the mean squared residual.
    """
    row_counts, mean_square = np.bincount(speaker_indices), np.mean(residuals**2)
    speaker_means = np.bincount(speaker_indices, residuals) / row_counts
    within_degrees = len(residuals) - len(row_counts)
    offset_fraction = 0.0
    if within_degrees and mean_square:
        within_variance = np.sum((residuals - speaker_means[speaker_indices]) ** 2) / within_degrees
        offset_fraction = max(0.0, 1 - within_variance / mean_square)
    degrees = len(residuals) ** 2 / (len(residuals) + offset_fraction**2 * np.sum(row_counts * (row_counts - 1)))
    quantile = (1 + COVERAGE) / 2
    return float(stdtrit(degrees, quantile) / ndtri(quantile))


def select_calibration_split(data: ValidatedCorpus) -> str:
    """Return "test" under speaker-independent cross-validation, and otherwise "val".

    Out-of-fold rows are preferred, since they selected no epoch or penalty. A fixed test set is never used. If the
    manifest's folds share speakers, only the validation rows are grouped by speaker.
    """
    splits, speakers = data.splits, data.manifest.speakers
    if not splits.has_test or "test" in data.manifest.splits:
        return "val"
    shares_speakers = speakers is not None and any(
        set(speakers[fold.test]) & set(speakers[fold.development]) - {""} for fold in splits.folds
    )
    return "val" if shares_speakers else "test"


def compute_half_widths(
    data: ValidatedCorpus, outputs: Mapping[Target, Sequence[RowOutputs]], split: str | None = None
) -> dict[str, float]:
    """Return each rating's interval half-width, from its ``outputs`` on ``split``, by default the calibration split.

    Classification targets, and ratings with too few held-out rows, are omitted.
    """
    half_widths = {}
    is_validation_split = (split or select_calibration_split(data)) == "val"
    for target, fold_outputs in outputs.items():
        if target.classes:
            continue
        rows, scores = average_scores(target, fold_outputs)
        residuals = data.corpus.values[target.name][rows] - target.to_predictions(scores)[0].numpy()
        half_width = compute_conformal_half_width(residuals)
        # Out-of-fold residuals need no correction: with few speakers, a fold's models are worse than the ensemble.
        if is_validation_split:
            half_width *= compute_cluster_correction(residuals, _encode_speakers(data, rows))
        if math.isfinite(half_width):
            half_widths[target.name] = half_width
    return half_widths


@torch.no_grad()
def evaluate_calibration_split(
    feature_store: FeatureStore, objectives: Sequence[Objective], network_states: Sequence[Mapping[str, Tensor]]
) -> dict[Target, Evaluation]:
    """Evaluate the regression targets on the calibration split during a fit. Every rank must call this.

    Args:
        feature_store: The features and folds.
        objectives: The objective of each model group. Their networks are copied, and not modified.
        network_states: The ``state_dict`` to evaluate for each network.
    """
    split = select_calibration_split(feature_store.validated_corpus)
    evaluations = {}
    for group_index, objective in enumerate(objectives):
        if objective.network.target.classes:
            continue
        network = copy.deepcopy(objective.network).eval()
        network.load_state_dict(network_states[group_index])
        device = network.scaler.mean.device
        step_outputs = []
        for batches in feature_store.create_loader(split):
            if (batch := batches[group_index]) is not None:
                with fast_matmul(device):
                    outputs = network(batch.to(device).features, batch.shard)
                step_outputs.append((outputs.cpu(), batch.targets, batch.row_indices))
        evaluations[network.target] = replace(objective, network=network).evaluate(step_outputs)
    return evaluations


def _encode_speakers(data: ValidatedCorpus, rows: np.ndarray) -> np.ndarray:
    """Return a speaker index from 0 for each of ``rows``. Each row without a known speaker gets a distinct index."""
    labels = data.manifest.speaker_labels[rows]
    return pd.factorize(np.where(data.manifest.unknown_speaker_mask[rows], rows.astype(object), labels))[0]
