"""The ``compare`` command: paired differences between stored models, computed from their run directories."""

from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from affectnet.errors import InputError, suggest_choice
from affectnet.evaluation.paired_tests import MetricEstimate, compare_pairs
from affectnet.evaluation.target_results import MANIFEST_ID, ModelKey, TargetResults
from affectnet.io.manifest import CORPUS
from affectnet.runs.directory import RunDirectory
from affectnet.runs.scopes import format_scope


class _Candidates(NamedTuple):
    """The models that match a selector, for one target in one scope. Validation selects among them."""

    target: TargetResults
    models: list[ModelKey]


def compare_runs(selectors: Sequence[str], metric: str | None = None) -> pd.DataFrame:
    """Compare every pair of ``selectors`` on each target and scope that all of them have.

    Args:
        selectors: Strings of the form ``RUN[:FEATURES[@LAYER or @SETTING]]``.
        metric: A built-in metric. The default is the first run's main metric.

    Raises:
        InputError: If a selector matches no model, or the runs cannot be paired.
    """
    candidates = [_find_candidates(selector) for selector in selectors]
    shared_keys = [key for key in candidates[0] if all(key in run_candidates for run_candidates in candidates)]
    if not shared_keys:
        raise InputError(f"{', '.join(selectors)} have no target in common. Compare models of the same target.")
    pair_names = pd.DataFrame(combinations(selectors, 2), columns=["this", "minus"])
    tables = []
    for key in shared_keys:
        reference = candidates[0][key].target
        target_metric = metric or reference.scorer.available_metric
        if target_metric not in reference.jackknives:
            suggestion = suggest_choice(target_metric, reference.jackknives)
            raise InputError(f"The target {reference.name} has no built-in metric {target_metric!r} ({suggestion}).")
        scores = [
            _estimate_paired_score(run_candidates[key], reference, target_metric) for run_candidates in candidates
        ]
        table = pair_names.join(compare_pairs(list(combinations(scores, 2)), reference.jackknives[target_metric]))
        table["note"] = reference.no_interval_reason
        key_columns = {"target": reference.name, "metric": target_metric, **reference.scope}
        tables.append(table.assign(**key_columns)[[*key_columns, *table]])
    return pd.concat(tables, ignore_index=True)


def _find_candidates(selector: str) -> dict[tuple[str, str], _Candidates]:
    """Return the models that match ``selector``, by target name and formatted scope."""
    path, model_selector = selector, ""
    if ":" in selector and not Path(selector).is_dir():
        path, _, model_selector = selector.rpartition(":")
    features, _, layer_or_setting = model_selector.partition("@")
    directory = RunDirectory(Path(path))
    if not (directory.results_path.exists() and directory.test_rows_path.exists()):
        raise InputError(f"{path} is not a finished run with test results. Pass the --out directory of such a run.")

    results = directory.read_table(directory.results_path)
    candidates = {}
    for target_name in results["target"].unique():
        target = TargetResults(directory, results, target_name)
        models = [
            model
            for model in target.models
            if (not features or set(model.subset) == set(features.split("+")))
            and layer_or_setting in {"", model.layer, model.setting}
        ]
        if models:
            for scope in target.scopes:
                candidates[target.name, format_scope(scope)] = _Candidates(target.select_scope(scope), models)
    if not candidates:
        model_names = results["features"]
        if layer_or_setting:
            model_names = model_names + "@" + results.get("setting", results["layer"])
        suggestion = suggest_choice(model_selector, model_names.unique())
        raise InputError(f"{path} has no model {model_selector!r} ({suggestion}).")
    return candidates


def _estimate_paired_score(candidates: _Candidates, reference: TargetResults, metric: str) -> MetricEstimate:
    """Score the selected candidate with the jackknife of ``reference``. Fold scores are NaN unless the folds match."""
    target = candidates.target
    order = _align_rows(target, reference)
    fold_models = target.select_fold_models(candidates.models)
    predictions = target.read_selected_predictions(fold_models)[order]
    estimate = reference.jackknives[metric].estimate_metrics(reference.target_values, predictions)[metric]

    folds = reference.get_fold_scores("test").columns
    has_same_folds = target.split_fingerprint == reference.split_fingerprint
    if not has_same_folds or target.strata_description != reference.strata_description:
        return MetricEstimate(estimate, np.full(len(folds), np.nan))
    fold_scores = target.get_fold_scores("test", metric)
    return MetricEstimate(estimate, np.array([fold_scores.loc[fold_models[fold], fold] for fold in folds]))


def _align_rows(target: TargetResults, reference: TargetResults) -> np.ndarray:
    """Return the index in ``target.rows`` of each row of ``reference``, or raise InputError if the test sets differ."""
    # The row index includes the corpus only in a run that has a scope for each corpus.
    id_column = "id" if (CORPUS in target.scope) == (CORPUS in reference.scope) else MANIFEST_ID
    ids, reference_ids = (pd.Index(results.rows.reset_index()[id_column]) for results in (target, reference))
    order = ids.get_indexer_for(reference_ids)
    has_same_rows = len(order) == len(ids) == len(reference_ids) and ids.is_unique and (order >= 0).all()
    if not (
        has_same_rows
        and target.classes == reference.classes
        and np.allclose(target.target_values[order], reference.target_values, rtol=1e-6, atol=0)
    ):
        raise InputError(
            f"{target.path} and {reference.path} differ in their test rows, classes or values of {target.name}, so "
            "they cannot be paired. Run both on the same manifest."
        )
    return order
