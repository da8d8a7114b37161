"""Means over the cross-corpus matrix of ``transfer``, with intervals that resample the clusters of all corpora."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from affectnet.data.targets import RegressionTarget
from affectnet.evaluation.clusters import find_strata, get_clusters
from affectnet.evaluation.jackknife import create_jackknife
from affectnet.evaluation.resampling import VALUE
from affectnet.evaluation.target_results import ModelKey, TargetResults
from affectnet.io.manifest import CORPUS
from affectnet.runs.scopes import TRAINED_ON

# The values of the column "figure" in transfer.csv.
WITHIN, ACROSS, CHANGE = "within", "across", "change"


class TransferCell(NamedTuple):
    """One pair of training set and test corpus, with each model's predictions for ``target.rows``."""

    target: TargetResults
    predictions: dict[ModelKey, np.ndarray]


def get_display_metric(main_metric: str, classes: Sequence[str]) -> str:
    """Return the built-in metric in which to show the matrix. For classes it is UAR, which ignores class priors."""
    if classes:
        return "uar"
    return main_metric if main_metric in RegressionTarget.metric_names else RegressionTarget.metric_names[0]


def compute_transfer_means(cells: Sequence[TransferCell]) -> pd.DataFrame:
    """Return transfer.csv: the within-corpus mean, the cross-corpus mean and their paired difference.

    The rows of one model and metric are adjacent. The difference covers the corpora whose two cells test the same rows.
    """
    within_cells, across_cells = {}, {}
    for cell in cells:
        corpus = cell.target.scope[CORPUS]
        if cell.target.scope[TRAINED_ON] == corpus:
            within_cells[corpus] = cell
        if cell.target.is_headline:
            across_cells[corpus] = cell
    paired_corpora = [
        corpus
        for corpus, cell in within_cells.items()
        if corpus in across_cells and cell.target.rows.index.equals(across_cells[corpus].target.rows.index)
    ]
    row_lists = [
        _average_cells(WITHIN, list(within_cells.values())),
        _average_cells(ACROSS, list(across_cells.values())),
        _average_cells(
            CHANGE,
            [across_cells[corpus] for corpus in paired_corpora],
            [within_cells[corpus] for corpus in paired_corpora],
        ),
    ]
    return pd.DataFrame(row for rows in zip(*filter(None, row_lists), strict=True) for row in rows)


def _average_cells(
    statistic: str, cells: Sequence[TransferCell], reference_cells: Sequence[TransferCell] = ()
) -> list[dict[str, Any]]:
    """Return a row for each model and metric: the mean over ``cells``, minus the mean over any ``reference_cells``."""
    if not cells:
        return []
    first_target = cells[0].target
    test_rows = pd.concat(cell.target.rows for cell in cells)
    is_cross_validated = any(cell.target.is_cross_validated for cell in (*cells, *reference_cells))
    jackknife = create_jackknife(
        first_target.scorer.target, get_clusters(test_rows), is_cross_validated, find_strata(test_rows)
    )
    targets = test_rows["truth"].to_numpy()
    chance_estimates = jackknife.estimate_chance_levels(targets)

    def estimate_metrics(selected_cells: Sequence[TransferCell], model: ModelKey) -> dict[str, np.ndarray]:
        return jackknife.estimate_metrics(targets, np.concatenate([cell.predictions[model] for cell in selected_cells]))

    rows = []
    for model in first_target.models:
        references = estimate_metrics(reference_cells, model) if reference_cells else {}
        for metric, estimate in estimate_metrics(cells, model).items():
            if references:
                estimate, chance_level = estimate - references[metric], 0.0
                interval = jackknife.compute_difference_interval(estimate)
            else:
                chance_level = chance_estimates[metric][VALUE]
                interval = jackknife.compute_score_interval(estimate, metric, chance_level)
            keys = {"metric": metric, **model.to_columns(), "figure": statistic, "corpora": len(cells)}
            rows.append({**keys, "value": estimate[VALUE], **interval, "baseline": chance_level})
    return rows
