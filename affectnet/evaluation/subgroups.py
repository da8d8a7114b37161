"""Subgroup analysis: the selected model's score by speaker and by manifest column, and tests of the gaps."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from affectnet.data.targets import Target
from affectnet.evaluation.clusters import CLUSTER, CROSSED_CLUSTER, SPEAKER_INDEX, find_strata, get_clusters
from affectnet.evaluation.jackknife import CONFIDENCE_LEVEL, NO_INTERVAL, create_jackknife
from affectnet.evaluation.paired_tests import adjust_holm
from affectnet.evaluation.raters import compute_pooled_score
from affectnet.evaluation.resampling import (
    MIN_CLUSTERS,
    MIN_VARIANCE,
    UNSTRATIFIED,
    VALUE,
    ResamplingPlan,
    Stratum,
    combine_variances,
    index_clusters,
)
from affectnet.evaluation.target_results import TargetResults
from affectnet.io.normalization import unify_spellings
from affectnet.runs.scopes import STRATUM_COLUMNS

EMPTY_LABEL = "(empty)"
GAP_COLUMNS = ["gap", "gap_low", "gap_high", "p", "p_holm"]

# Limits for the columns that are analysed by default.
MAX_SUBGROUPS = 12
MIN_ROWS_PER_SUBGROUP = 5
# A column with more distinct values has too many subgroups even after their spellings are unified.
MAX_SPELLINGS = 10 * MAX_SUBGROUPS
RATER_NAME_PATTERN = "(rater|rating|annotator|annotation|labell?er|judge|coder|evaluator|vote)s?"
# Two columns agree like raters if their alpha exceeds both MIN_ALPHA and MIN_ALPHA_Z_SCORE standard errors.
MIN_ALPHA = 0.2
MIN_ALPHA_Z_SCORE = 3.5
MAX_ALPHA_ROWS = 2000


def score_speakers(target: TargetResults, predictions: np.ndarray) -> Iterator[dict[str, Any]]:
    """Yield the rows of speakers.csv from ``predictions`` [rows], if the run is leave-one-speaker-out."""
    if not target.is_leave_one_speaker_out:
        return
    speaker_names = _restore_speaker_case(target.rows["speaker"], target.details)
    for indices in target.rows.groupby("speaker").indices.values():
        yield {
            "metric": target.scorer.available_metric,
            "speaker": speaker_names.iloc[indices[0]],
            "rows": len(indices),
            "value": compute_pooled_score(target, target.target_values[indices], predictions[indices]),
        }


def score_subgroups(target: TargetResults, predictions: np.ndarray, columns: Sequence[str]) -> pd.DataFrame:
    """Return groups.csv from ``predictions`` [rows], with one row for each value of each manifest column."""
    description = target.scorer.target
    # A custom metric would need one call for each cluster of each subgroup, so the default metric replaces it.
    metric = target.metric if target.metric in description.metric_names else description.metric_names[0]
    rows = target.rows.filter(["truth", CLUSTER, CROSSED_CLUSTER, SPEAKER_INDEX, *STRATUM_COLUMNS])
    tables = []
    for column in columns:
        labels = unify_spellings(target.details[column]).replace("", EMPTY_LABEL).to_numpy()
        labelled_rows = rows.assign(prediction=predictions, label=labels)
        table = compare_subgroups(labelled_rows, description, metric, target.is_cross_validated, target.cluster_unit)
        table.insert(0, "column", column)
        tables.append(table.assign(metric=metric))
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()


def compare_subgroups(
    rows: pd.DataFrame, target: Target, metric: str, is_cross_validated: bool = False, cluster_unit: str = "speakers"
) -> pd.DataFrame:
    """Score each subgroup, and test its gap to the other subgroups.

    Args:
        rows: Test rows with the columns ``truth``, ``prediction``, ``cluster`` and ``label``, which names the subgroup.
            The other columns of ``assign_clusters`` and the stratum columns are optional.
        target: The target that the rows belong to.
        metric: One of its built-in metrics.
        is_cross_validated: Whether the predictions are pooled out-of-fold predictions.
        cluster_unit: The plural noun for the clusters, for the column ``note``.

    Returns:
        One row for each subgroup, sorted by label. A subgroup without an interval has no gap, and a ``note``.
    """
    all_targets, all_predictions = rows["truth"].to_numpy(), rows["prediction"].to_numpy()
    speakers = rows.get(SPEAKER_INDEX, rows[CLUSTER]).to_numpy()
    # Indexing once merges surplus clusters identically in all subgroups.
    clusters = index_clusters(get_clusters(rows))
    records, deviations, degrees = [], [], {}
    is_tested = np.full(len(rows), False)
    for subgroup_index, (label, indices) in enumerate(sorted(rows.groupby("label").indices.items())):
        strata = _weight_strata_by_size(rows.iloc[indices])
        jackknife = create_jackknife(target, clusters[indices], is_cross_validated, strata)
        targets = all_targets[indices]
        estimate = jackknife.estimate_metrics(targets, all_predictions[indices])[metric]
        interval, note = NO_INTERVAL, ""
        if not jackknife.has_intervals:
            note = f"No 95% CI or test: that takes {MIN_CLUSTERS} {cluster_unit}."
        elif (targets == targets[0]).all():
            note = f"No 95% CI or test: every row has the same {target.name}."
        else:
            chance_level = jackknife.estimate_chance_levels(targets)[metric][VALUE]
            interval = jackknife.compute_score_interval(estimate, metric, chance_level)
            # Scatter the subgroup's replicate deviations to the cluster indices that all subgroups share.
            row_deviations = jackknife.plan.compute_deviations(estimate)[jackknife.plan.replicate_of_row]
            cluster_deviations = np.zeros((clusters.shape[1], clusters.max() + 1))
            np.put_along_axis(cluster_deviations, clusters[indices].T, row_deviations, axis=1)
            deviations.append(cluster_deviations)
            degrees[subgroup_index] = jackknife.plan.compute_degrees_of_freedom(estimate)
            is_tested[indices] = True
        counts = {"rows": len(indices), "speakers": len(np.unique(speakers[indices]))}
        value = estimate[VALUE] if len(indices) > 1 else np.nan
        records.append({"label": label, **counts, "value": value, **interval, "note": note})

    table, gaps = pd.DataFrame(records), pd.DataFrame(columns=GAP_COLUMNS, dtype=float)
    if len(deviations) > 1:
        subgroups = table.loc[list(degrees)].assign(degrees=list(degrees.values()))
        max_degrees = ResamplingPlan(clusters[is_tested]).degrees_of_freedom
        gaps = _test_gaps(subgroups, np.stack(deviations, axis=1), max_degrees, bool(target.classes), metric)
    return table.drop(columns="note").join(gaps).assign(note=table["note"])


def select_subgroup_columns(target: TargetResults) -> list[str]:
    """Return the manifest columns to analyse by default: those with few values that hold no text or annotations."""
    details = target.details.drop(columns=["start", "end", *target.scope, *target.text_columns], errors="ignore")
    details = details.assign(
        **{column: unify_spellings(details[column]) for column in details if details[column].nunique() <= MAX_SPELLINGS}
    )
    speakers = target.rows["speaker"].to_numpy()
    max_subgroups = min(MAX_SUBGROUPS, len(details) // MIN_ROWS_PER_SUBGROUP)
    detector = AnnotationColumnDetector(details, target.annotation_columns, speakers)
    selected = []
    for column, values in details.items():
        if not 1 < values.nunique() <= max_subgroups or _resembles_transcripts(values):
            continue
        identifies_speaker = values.nunique() == len(set(speakers)) and _is_speaker_attribute(values, speakers)
        if identifies_speaker and target.is_leave_one_speaker_out:  # speakers.csv covers it.
            continue
        if not detector.is_annotation_column(column):
            selected.append(column)
    return selected


class AnnotationColumnDetector:
    """A detector of manifest columns that hold ratings or labels. Conditioning on one would distort every metric.

    Args:
        details: The manifest columns of the test rows, as strings.
        declared_columns: The columns that the config declares as targets, raters or vote counts.
        speakers: The speaker of each row, [rows].
    """

    def __init__(self, details: pd.DataFrame, declared_columns: list[str], speakers: np.ndarray) -> None:
        self._details = details
        self._declared_columns = [column.casefold() for column in declared_columns]
        self._speakers = speakers

    def is_annotation_column(self, column: str) -> bool:
        """Return whether the column's name, its sparsity or its agreement with another column marks it as a rater's."""
        keywords = "|".join([RATER_NAME_PATTERN, *map(re.escape, self._declared_columns)])
        if re.search(rf"(?<![^\W\d_])({keywords})(?![^\W\d_])", column.casefold()):
            return True
        is_filled = self._details[column] != ""
        values = self._details[column][is_filled]
        if len(values) < MIN_ROWS_PER_SUBGROUP * values.nunique():  # For example, a rater of only a few clips.
            return True
        if _is_speaker_attribute(values, self._speakers[is_filled.to_numpy()]):
            return False
        other_columns = [other for other in self._details if other != column]
        is_numbered = any(re.sub(r"\d+", "0", other) == re.sub(r"\d+", "0", column) for other in other_columns)
        return is_numbered or any(self._agrees_with(column, other) for other in other_columns)

    def _agrees_with(self, column: str, other: str) -> bool:
        """Return whether two columns agree as a rater does with another rater, or with the mean or majority."""
        first, second = self._encoded_sample[column], self._encoded_sample[other]
        if other.casefold() not in self._declared_columns and np.array_equal(first[0], second[0], equal_nan=True):
            return False  # Identical columns are one attribute under two names.
        for first_values, second_values, is_nominal in zip(first, second, (True, False), strict=True):
            pairs = np.stack([first_values, second_values])[:, ~np.isnan(first_values + second_values)]
            if not pairs.size:
                continue
            if _compute_pair_alpha(pairs, is_nominal) > max(MIN_ALPHA, MIN_ALPHA_Z_SCORE / pairs.shape[1] ** 0.5):
                return True
        return False

    @cached_property
    def _encoded_sample(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """A row sample of each column, as nominal codes and as numbers. NaN marks an empty or non-numeric value."""
        sample = self._details.sample(min(len(self._details), MAX_ALPHA_ROWS), random_state=0).to_numpy(object).T
        codes, labels = pd.factorize(sample.ravel())
        codes = codes.reshape(sample.shape)
        numbers = pd.to_numeric(labels, errors="coerce").astype(float)
        numbers[~(np.abs(numbers) < 1e100)] = np.nan
        nominal_codes = np.where(sample == "", np.nan, codes)
        return {column: (nominal_codes[index], numbers[codes[index]]) for index, column in enumerate(self._details)}


def _compute_pair_alpha(pairs: np.ndarray, is_nominal: bool) -> float:
    """Return Krippendorff's alpha of two raters' ``pairs`` [2, rows], without its small-sample correction."""
    if is_nominal:
        proportions = np.unique(pairs, return_counts=True)[1] / pairs.size
        observed, expected = np.mean(pairs[0] != pairs[1]), 1 - proportions @ proportions
    else:
        observed, expected = np.mean((pairs[0] - pairs[1]) ** 2), 2 * pairs.var()
    return float(1 - observed / expected) if expected > 1e-12 else 0.0


def _is_speaker_attribute(values: pd.Series, speakers: np.ndarray) -> bool:
    """Return whether ``values`` is constant within each speaker, given at least two rows per speaker on average."""
    distinct_counts = values.groupby(speakers).nunique()
    return len(values) >= 2 * len(distinct_counts) and bool((distinct_counts == 1).all())


def _resembles_transcripts(values: pd.Series) -> bool:
    """Return whether a column seems to hold the few sentences of an acted corpus, by its name or its values."""
    if re.search("text|transcri|utterance|sentence|word", str(values.name).casefold()):
        return True
    return any(len(value.split()) > 2 or len(value) > 24 or value.endswith(tuple(".!?。")) for value in set(values))


def _restore_speaker_case(speakers: pd.Series, details: pd.DataFrame) -> pd.Series:
    """Return the column of ``details`` that equals the case-folded ``speakers``, or else ``speakers``."""
    for column, first_value in details.iloc[0].items():
        if first_value.casefold() == speakers.iloc[0] and (details[column].str.casefold() == speakers).all():
            return details[column]
    return speakers


def _weight_strata_by_size(rows: pd.DataFrame) -> Sequence[Stratum]:
    """Return the strata of a subgroup, weighted by their row counts, because some may be too small for equal weight."""
    strata = find_strata(rows)
    if len(strata) == 1:
        return UNSTRATIFIED
    return [Stratum(indices, len(rows.iloc[indices]) / len(rows)) for indices, _ in strata]


def _compute_variances(deviations: np.ndarray) -> np.ndarray:
    """Reduce ``deviations`` [clusterings, subgroups, clusters] to variances [subgroups]."""
    return combine_variances((deviations**2).sum(-1))


def _test_gaps(
    subgroups: pd.DataFrame, deviations: np.ndarray, max_degrees: float, has_classes: bool, metric: str
) -> pd.DataFrame:
    """Test each subgroup's score minus the row-weighted mean of the other subgroups' scores.

    The other subgroups are not pooled, because pooling groups with different means raises CCC. The deviations of a
    cluster that is on both sides of a contrast cancel, as in a paired test. With disjoint clusters, this is Welch's
    t-test.

    Args:
        subgroups: The ``rows``, ``value`` and ``degrees`` (of freedom) of each subgroup.
        deviations: Scaled replicate deviations, [clusterings, subgroups, clusters].
        max_degrees: The degrees of freedom of all clusters together.
        has_classes: Whether ``metric`` is a classification metric.
        metric: The name of the metric.

    Returns:
        The ``GAP_COLUMNS``, with the index of ``subgroups``.
    """
    sizes, scores, subgroup_degrees = (subgroups[column].to_numpy(float) for column in ("rows", "value", "degrees"))
    contrasts = -sizes / (sizes.sum() - sizes)[:, None]  # [gaps, subgroups]
    np.fill_diagonal(contrasts, 1)
    gaps = contrasts @ scores
    variances = _compute_variances(deviations)
    standard_errors = np.sqrt(_compute_variances(contrasts @ deviations)).clip(min=1e-12)
    if not has_classes:
        # A subgroup's variance estimate correlates with its score, so the error under equal variances is a lower bound.
        if metric == "rmse":
            cluster_variances = (variances * (subgroup_degrees + 1)).clip(min=MIN_VARIANCE)
            scales = np.sqrt(np.average(cluster_variances, weights=subgroup_degrees) / cluster_variances)
        else:
            mean_score = sizes @ scores / sizes.sum()
            scales = (1 - mean_score**2) / (1 - scores**2).clip(min=1e-6)  # The delta method for Fisher's z.
        standard_errors = np.maximum(standard_errors, np.sqrt(_compute_variances(contrasts * scales @ deviations)))

    components = (contrasts**2 * variances).clip(min=MIN_VARIANCE)
    degrees = (components.sum(1) ** 2 / (components**2 @ (1 / subgroup_degrees))).clip(max=max_degrees)
    p_values = 2 * stats.t.sf(np.abs(gaps) / standard_errors, degrees)
    margins = stats.t.ppf((1 + CONFIDENCE_LEVEL) / 2, degrees) * standard_errors
    if has_classes:
        # All rows of a small subgroup can be correct by chance, so the binomial standard error is a lower bound.
        proportion = (sizes @ scores + 1) / (sizes.sum() + 2)
        binomial_errors = np.sqrt(proportion * (1 - proportion) * (contrasts**2 @ (1 / sizes)))
        p_values = np.maximum(p_values, 2 * stats.norm.sf(np.abs(gaps) / binomial_errors))
        margins = np.maximum(margins, stats.norm.ppf((1 + CONFIDENCE_LEVEL) / 2) * binomial_errors)
    adjusted_p_values = adjust_holm(p_values) if len(p_values) > 2 else p_values  # Two subgroups make a single test.
    columns = gaps, gaps - margins, gaps + margins, p_values, adjusted_p_values
    return pd.DataFrame(dict(zip(GAP_COLUMNS, columns, strict=True)), subgroups.index)
