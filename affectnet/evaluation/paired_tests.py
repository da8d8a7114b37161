"""Paired comparisons of models, with Holm's correction, and the main effects of a sweep's hyperparameters."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from affectnet.evaluation.jackknife import Jackknife
from affectnet.evaluation.resampling import VALUE
from affectnet.evaluation.target_results import ModelKey, TargetResults
from affectnet.runs.study import Study

# The sweep key whose main effect is the learning curve.
TRAIN_FRACTION_KEY = "data.train_fraction"
NO_CHANGE = {"change": np.nan, "change_low": np.nan, "change_high": np.nan}


class MetricEstimate(NamedTuple):
    """One model's test metric.

    Attributes:
        estimate: The jackknife estimate of the pooled score (fold ``all``), [2 + replicates].
        by_fold: The score in each fold, [folds].
    """

    estimate: np.ndarray
    by_fold: np.ndarray


def compare_pairs(pairs: Sequence[tuple[MetricEstimate, MetricEstimate]], jackknife: Jackknife) -> pd.DataFrame:
    """Test the first score minus the second in each of ``pairs``, which form one family for Holm's correction.

    Returns:
        One row for each pair. ``difference``, ``low``, ``high``, ``p`` and ``p_holm`` come from the jackknife over the
        clusters, and the ``fold_`` columns from a paired t-test over the folds.
    """
    differences = [first.estimate - second.estimate for first, second in pairs]
    table = pd.DataFrame(
        {
            "difference": difference[VALUE],
            **jackknife.compute_difference_interval(difference),
            "p": jackknife.compute_p_value(difference),
        }
        for difference in differences
    )
    fold_differences = np.stack([first.by_fold - second.by_fold for first, second in pairs])
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # One fold or equal scores give NaN.
        fold_test = stats.ttest_1samp(fold_differences, 0, axis=1)
    return table.assign(
        p_holm=adjust_holm(table["p"].to_numpy()),
        fold_difference=fold_differences.mean(1),
        fold_t=fold_test.statistic,
        fold_p=fold_test.pvalue,
        fold_p_holm=adjust_holm(fold_test.pvalue),
    )


def adjust_holm(p_values: np.ndarray) -> np.ndarray:
    """Apply Holm's (1979) step-down correction to ``p_values`` [tests]. NaN does not count as a test.

    The implementation in statsmodels runs the garbage collector in each call, which costs a quarter of a short study.

    >>> adjust_holm(np.array([0.04, np.nan, 0.01, 0.03]))
    array([0.06,  nan, 0.03, 0.06])
    """
    test_count = np.count_nonzero(~np.isnan(p_values))
    order = np.argsort(p_values)[:test_count]
    adjusted = p_values.copy()
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(test_count, 0, -1)).clip(max=1)
    return adjusted


def iter_test_families(
    ranked_models: Sequence[ModelKey], study: Study, is_cross_validated: bool
) -> Iterator[tuple[str, list[tuple[ModelKey, ModelKey]]]]:
    """Yield the name and the model pairs of each family of tests. A family may be empty.

    The families compare the best model with the rest, each variant with the base, and each feature combination with
    itself less one feature.
    """
    # If a feature combination occurs at several layers or settings, a pair must match in those too.
    has_repeated_features = len({model.features for model in ranked_models}) < len(ranked_models)
    conditions = {model: (model.layer, model.setting) if has_repeated_features else None for model in ranked_models}
    model_index = {(model.subset, conditions[model]): model for model in ranked_models}

    def pair_models(reference_subsets: Sequence[tuple[str, ...]]) -> list[tuple[ModelKey, ModelKey]]:
        pairs = []
        for model, subset in zip(ranked_models, reference_subsets, strict=True):
            reference = model_index.get((subset, conditions[model]))
            if reference is not None and reference != model:
                pairs.append((model, reference))
        return pairs

    if not is_cross_validated:  # Under cross-validation the ranking has used the test rows, which biases these tests.
        yield "best", [(ranked_models[0], model) for model in ranked_models[1:]]
    for variant, replacements in study.variants.items():
        base_subsets = [study.find_base_subset(model.subset, replacements) for model in ranked_models]
        yield f"variant {variant}", pair_models(base_subsets)
    for feature in dict.fromkeys(name for model in ranked_models for name in model.subset):
        reduced_subsets = [tuple(name for name in model.subset if name != feature) for model in ranked_models]
        yield f"adding {feature}", pair_models(reduced_subsets)


def compute_sweep_effects(
    target: TargetResults, scores: Mapping[ModelKey, MetricEstimate], chance_level: float
) -> Iterator[dict[str, Any]]:
    """Yield the rows of effects.csv, one for each value of each swept key.

    A row has the mean score over the settings with that value, and the paired change from the key's previous value.
    Numeric values are in ascending order.
    """
    jackknife = target.jackknives[target.metric]
    validation_means = target.get_fold_scores("val").mean(axis=1)
    model_by_setting = {model.setting: model for model in scores}
    for key, key_rows in target.settings.groupby("key", sort=False):
        numeric_choices = pd.to_numeric(key_rows["choice"], errors="coerce")
        if numeric_choices.notna().all():
            key_rows = key_rows.loc[numeric_choices.sort_values(kind="stable").index]
        previous = None
        for choice, choice_rows in key_rows.groupby("choice", sort=False):
            models = [model_by_setting[setting] for setting in choice_rows["setting"]]
            estimate = np.mean([scores[model].estimate for model in models], axis=0)
            yield {
                "key": key,
                "choice": choice,
                "settings": len(choice_rows),
                **choice_rows[["training_rows", "training_speakers"]].mean().to_dict(),
                "val_mean": validation_means.loc[models].mean(),
                "value": estimate[VALUE],
                **jackknife.compute_score_interval(estimate, target.metric, chance_level),
                **(NO_CHANGE if previous is None else jackknife.compute_change(previous, estimate)),
            }
            previous = estimate
