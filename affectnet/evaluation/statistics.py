"""The tables in a run's ``statistics`` directory, computed from its stored results and predictions."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from affectnet.evaluation.contributions import compute_attributions, compute_contributions
from affectnet.evaluation.paired_tests import MetricEstimate, compare_pairs, compute_sweep_effects, iter_test_families
from affectnet.evaluation.raters import compute_pairwise_agreement, compute_reliability, score_against_raters
from affectnet.evaluation.resampling import VALUE
from affectnet.evaluation.subgroups import score_speakers, score_subgroups, select_subgroup_columns
from affectnet.evaluation.target_results import MODEL_COLUMNS, ModelKey, TargetResults
from affectnet.evaluation.transfer import TransferCell, compute_transfer_means
from affectnet.models.metrics import Scorer
from affectnet.runs.directory import STATISTICS_TABLES, RunDirectory
from affectnet.runs.migrations import derive_contributions
from affectnet.runs.scopes import ALL_FOLDS, SETTING, select_rows
from affectnet.runs.study import replace_features

# The value of the column "among" in result.csv for the selection among all models.
ANY_FEATURES = "any"
# The value of the column "condition" in degradation.csv for the unmodified recordings.
CLEAN_CONDITION = "as recorded"

type Row = dict[str, Any]


def compute_statistics(
    directory: RunDirectory, results: pd.DataFrame, scorers: Iterable[Scorer] = ()
) -> dict[str, pd.DataFrame]:
    """Compute the statistics of a run whose predictions and test rows are stored.

    Args:
        directory: The run directory.
        results: The contents of results.csv.
        scorers: The targets' scorers, which are needed only for custom metrics.

    Returns:
        The non-empty tables by name.
    """
    scorer_by_target = {scorer.target.name: scorer for scorer in scorers}
    table_parts = defaultdict(list)
    for target_name in results["target"].unique():
        target = TargetResults(directory, results, target_name, scorer_by_target.get(target_name))
        for scope, table_name, table in _iter_target_tables(target):
            if not table.empty:
                metric = table.pop("metric") if "metric" in table else target.metric
                key_columns = {"target": target_name, "metric": metric, **scope}
                table_parts[table_name].append(table.assign(**key_columns)[[*key_columns, *table.columns]])
    unused_columns = [] if SETTING in results else [SETTING, f"minus_{SETTING}"]
    return {
        table_name: pd.concat(parts, ignore_index=True).drop(columns=unused_columns, errors="ignore")
        for table_name, parts in table_parts.items()
    }


def read_statistics(directory: RunDirectory) -> dict[str, pd.DataFrame]:
    """Return a run's statistics tables by name. Outdated tables are recomputed in memory from the predictions."""
    paths = {name: directory.statistics_directory / f"{name}.csv" for name in STATISTICS_TABLES}
    tables = {name: directory.read_table(path) for name, path in paths.items() if path.exists()}
    input_paths = directory.predictions_path, directory.test_rows_path, directory.test_details_path
    if not (tables and all(path.exists() for path in input_paths) and directory.has_outdated_statistics):
        return tables
    results = directory.read_table(directory.results_path)
    table_parts = defaultdict(list)
    for target_name in results["target"].unique():
        target_filter = {"target": target_name}
        stored_tables = {name: select_rows(table, target_filter) for name, table in tables.items()}
        for name, table in _recompute_tables(directory, select_rows(results, target_filter), stored_tables):
            if not table.empty:
                table_parts[name].append(table)
    return {name: pd.concat(parts, ignore_index=True) for name, parts in table_parts.items()}


def _recompute_tables(
    directory: RunDirectory, results: pd.DataFrame, stored_tables: dict[str, pd.DataFrame]
) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield one target's recomputed tables, and then the stored rows that cannot be recomputed.

    Reading a run imports none of its code, so the rows of custom metrics stay as stored. If the main metric is custom,
    all rows do.
    """
    target = TargetResults(directory, results, results["target"].iloc[0])
    if target.metric == target.scorer.available_metric:
        yield from compute_statistics(directory, results).items()
        custom_metrics = set(target.results["metric"]) - set(target.scorer.target.metric_names)
        if custom_metrics:
            yield from ((name, table[table["metric"].isin(custom_metrics)]) for name, table in stored_tables.items())
        return
    contributions = []
    for scope in target.scopes:
        contributions += derive_contributions(
            stored_tables,
            {"target": target.name, "metric": target.metric, **scope},
            target.select_scope(scope).variant_features,
            target.scorer.get_sign(target.metric) > 0,
            target.transcribed_features,
        )
    yield "contributions", pd.DataFrame(contributions)
    yield from stored_tables.items()


def _iter_target_tables(target: TargetResults) -> Iterator[tuple[dict[str, str], str, pd.DataFrame]]:
    """Yield the scope, the name and the contents of each of one target's tables."""
    transfer_cells = []
    for scope in target.scopes:
        analysis = _ScopeAnalysis(target.select_scope(scope))
        for name, table in analysis.compute_tables().items():
            yield scope, name, table
        if target.is_transfer:
            transfer_cells.append(TransferCell(analysis.target, analysis.pooled_predictions))
    if transfer_cells:
        yield {}, "transfer", compute_transfer_means(transfer_cells)


class _ScopeAnalysis:
    """The statistics of one target in one scope. The constructor streams the predictions, one model at a time.

    Attributes:
        pooled_predictions: For ``transfer``, each model's predictions of fold ``all``, [rows].
    """

    def __init__(self, target: TargetResults) -> None:
        self.target = target
        self.pooled_predictions: dict[ModelKey, np.ndarray] = {}
        self._ranked_models = target.rank_models(target.models)
        self._jackknives = list(dict.fromkeys(target.jackknives.values()))
        self._chance_estimates: dict[str, np.ndarray] = {}
        for jackknife in self._jackknives:
            self._chance_estimates |= jackknife.estimate_chance_levels(target.target_values)

        self._scores: dict[ModelKey, MetricEstimate] = {}
        self._interval_rows: list[Row] = []
        self._rater_rows: list[Row] = []
        self._has_annotations = target.has_annotations
        fold_scores = target.get_fold_scores("test")
        for model, predictions_by_fold in target.iter_test_predictions():
            estimates = self._estimate_metrics(predictions_by_fold[ALL_FOLDS])
            self._scores[model] = MetricEstimate(estimates[target.metric], fold_scores.loc[model].to_numpy())
            model_columns = model.to_columns()
            for metric, estimate in estimates.items():
                self._interval_rows.append(
                    model_columns | {"metric": metric} | self._compute_interval(estimate, metric)
                )
            if self._has_annotations:
                self._rater_rows += [model_columns | row for row in score_against_raters(target, predictions_by_fold)]
            if target.is_transfer:
                # The copy releases the array of all folds.
                self.pooled_predictions[model] = predictions_by_fold[ALL_FOLDS].copy()

    def compute_tables(self) -> dict[str, pd.DataFrame]:
        """Return the tables by name, without the target and scope columns. Some may be empty."""
        target = self.target
        chance_estimate = self._chance_estimates[target.metric]
        tables = {"result": pd.DataFrame(self._iter_result_rows()), "summary": self._tabulate_summary()}
        if len(self._ranked_models) > 1:
            tables["differences"] = self._tabulate_differences()
        if target.variant_features:
            scores = {frozenset(model.subset): score for model, score in self._scores.items()}
            tables["contributions"] = pd.DataFrame(compute_contributions(target, scores, chance_estimate))
            tables["shapley"] = pd.DataFrame(compute_attributions(target, scores, chance_estimate, order=1))
            tables["interactions"] = pd.DataFrame(compute_attributions(target, scores, chance_estimate, order=2))
        if not target.settings.empty:
            tables["effects"] = pd.DataFrame(compute_sweep_effects(target, self._scores, chance_estimate[VALUE]))
        tables["raters"] = pd.DataFrame(self._rater_rows)
        tables["degradation"] = pd.DataFrame(self._iter_degradation_rows())
        if self._has_annotations:
            tables["agreement"] = pd.DataFrame(compute_pairwise_agreement(target))
            tables["reliability"] = pd.DataFrame(compute_reliability(target))
        if target.is_headline:
            tables["groups"] = score_subgroups(target, self._selected_predictions, select_subgroup_columns(target))
            tables["speakers"] = pd.DataFrame(score_speakers(target, self._selected_predictions))
        return tables

    @cached_property
    def _selected_predictions(self) -> np.ndarray:
        """The predictions [rows] of the models that validation selects among all models."""
        return self.target.read_selected_predictions(self.target.select_fold_models(self._ranked_models))

    def _estimate_metrics(self, predictions: np.ndarray) -> dict[str, np.ndarray]:
        estimates: dict[str, np.ndarray] = {}
        for jackknife in self._jackknives:
            estimates |= jackknife.estimate_metrics(self.target.target_values, predictions)
        return estimates

    def _compute_interval(self, estimate: np.ndarray, metric: str) -> dict[str, float]:
        chance_level = self._chance_estimates[metric][VALUE]
        return self.target.jackknives[metric].compute_score_interval(estimate, metric, chance_level)

    def _summarize_estimate(self, estimate: np.ndarray, metric: str) -> dict[str, float]:
        """Return the columns ``value``, ``low`` and ``high`` of a score."""
        return {"value": estimate[VALUE], **self._compute_interval(estimate, metric)}

    def _iter_result_rows(self) -> Iterator[Row]:
        """Yield the scores of the selection among all models, and among each feature combination's layers."""
        target, ranked_models = self.target, self._ranked_models
        models_by_features = defaultdict(list)
        for model in ranked_models:
            models_by_features[model.features].append(model)
        selections = [(ANY_FEATURES, ranked_models)]
        selections += [
            (name, models) for name, models in models_by_features.items() if 1 < len(models) < len(ranked_models)
        ]
        notes = {"note": target.no_interval_reason} | ({"mean_of": target.strata_description} if target.scope else {})

        for selection_name, models in selections:
            fold_models = target.select_fold_models(models)
            is_unanimous = len(set(fold_models.values())) == 1
            listed_models = [model.to_columns() for model in fold_models.values()][: 1 if is_unanimous else None]
            model_columns = {column: "; ".join(model[column] for model in listed_models) for column in MODEL_COLUMNS}
            if models is ranked_models:
                predictions = self._selected_predictions
            else:
                predictions = target.read_selected_predictions(fold_models)
            for metric, estimate in self._estimate_metrics(predictions).items():
                yield {
                    "among": selection_name,
                    **model_columns,
                    "metric": metric,
                    **self._summarize_estimate(estimate, metric),
                    "baseline": self._chance_estimates[metric][VALUE],
                    **notes,
                }

    def _iter_degradation_rows(self) -> Iterator[Row]:
        """Yield each metric under each degradation, with its paired change from the clean recordings."""
        degraded_estimates = {
            condition: self._estimate_metrics(predictions)
            for condition, predictions in self.target.iter_degraded_predictions()
        }
        if not degraded_estimates:
            return
        for metric, clean in self._estimate_metrics(self._selected_predictions).items():
            yield {"metric": metric, "condition": CLEAN_CONDITION, **self._summarize_estimate(clean, metric)}
            for condition, estimates in degraded_estimates.items():
                summary = self._summarize_estimate(estimates[metric], metric)
                change = self.target.jackknives[metric].compute_change(clean, estimates[metric])
                yield {"metric": metric, "condition": condition, **summary, **change}

    def _tabulate_summary(self) -> pd.DataFrame:
        """Return each model's rank, fold means and standard deviations, and pooled test score with its interval."""
        keys, results = [*MODEL_COLUMNS, "metric"], self.target.results
        is_pooled = results["fold"] == ALL_FOLDS
        intervals = pd.DataFrame(self._interval_rows).set_index(keys)
        table = pd.DataFrame(index=intervals.index)
        for split in ("val", "test"):
            fold_values = results[~is_pooled & (results["split"] == split)].groupby(keys)["value"]
            table[f"{split}_mean"], table[f"{split}_sd"] = fold_values.mean(), fold_values.std()
        table["test_all"] = results[is_pooled & (results["split"] == "test")].set_index(keys)["value"]
        table = table.join(intervals).reset_index()
        table.insert(len(keys), "selects", table["metric"] == self.target.metric)
        if self._rater_rows:
            rater_scores = pd.DataFrame(self._rater_rows).assign(metric=self.target.metric)
            table = table.join(rater_scores.groupby(keys)["test_mean"].std().rename("rater_sd"), on=keys)
        ranks = pd.DataFrame(
            {**model.to_columns(), "rank": rank, **self._find_study_labels(model)}
            for rank, model in enumerate(self._ranked_models, start=1)
        )
        return ranks.merge(table, on=list(MODEL_COLUMNS))

    def _find_study_labels(self, model: ModelKey) -> Row:
        """Return the variants that ``model`` belongs to, and the feature groups that equal its features."""
        study = self.target.study
        variants = study.find_variants(model.subset)
        replacements = study.get_variant_replacements()[variants[0]]
        groups = [
            name
            for name, members in study.groups.items()
            if set(replace_features(members, replacements)).intersection(self.target.feature_names) == set(model.subset)
        ]
        return {"variant": "; ".join(variants), "group": "; ".join(groups)}

    def _tabulate_differences(self) -> pd.DataFrame:
        target, tables = self.target, []
        for family, pairs in iter_test_families(self._ranked_models, target.study, target.is_cross_validated):
            if not pairs:
                continue
            pair_names = pd.DataFrame(
                {"family": family, **first.to_columns(), **second.to_columns(prefix="minus_")}
                for first, second in pairs
            )
            scores = [(self._scores[first], self._scores[second]) for first, second in pairs]
            tables.append(pair_names.join(compare_pairs(scores, target.jackknives[target.metric])))
        return pd.concat(tables) if tables else pd.DataFrame()
