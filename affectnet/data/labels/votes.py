"""Vote counts: reading ``data.votes``, detecting counts that are listed as raters, and computing soft labels."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np
from scipy import stats

from affectnet.data.labels.columns import TargetColumn
from affectnet.data.labels.emotions import get_canonical_emotion
from affectnet.data.labels.raters import RaterColumn
from affectnet.data.targets import Target
from affectnet.errors import ValidationIssue
from affectnet.io.manifest import Manifest
from affectnet.io.manifest_options import relabel_table
from affectnet.io.tables.cells import is_missing, is_number
from affectnet.io.tables.missing_codes import UNAMBIGUOUS_CODES, read_numeric_column

MAX_VOTES_PER_ROW = 10_000
# The maximum error of a proportion that is rounded to whole percent.
ROUNDING_ERROR = 0.005
# The variance of the row totals over the sum of the column variances: 1 for independent columns, more for raters.
MAX_VARIANCE_RATIO = 0.7
SIGNIFICANCE_LEVEL = 0.001
# Fewer distinct values may be class codes, whatever their distribution.
MIN_COUNT_LEVELS = 8


def read_vote_columns(
    manifest: Manifest, target: str, columns_by_label: Mapping[str, str], issues: list[ValidationIssue]
) -> list[RaterColumn]:
    """Return one weighted ``RaterColumn`` for each label, over the rows in which that label has votes.

    The result is empty if a column is missing or holds an invalid count, which is appended to ``issues``.
    """
    names = list(columns_by_label.values())
    if not manifest.require_columns(names, issues):
        return []
    counts = np.column_stack(
        [read_numeric_column(manifest, name, manifest.options, issues, _find_count_codes, [target]) for name in names]
    )
    counts = np.nan_to_num(counts)
    proportion_total = _infer_proportion_total(counts)
    if count_issues := _check_counts(manifest, names, counts, proportion_total):
        issues += count_issues
        return []
    columns = []
    for (label, name), weights in zip(columns_by_label.items(), counts.T, strict=True):
        id_frame = manifest.frame.loc[weights > 0, [manifest.find_column("id")]]
        table = replace(manifest, frame=id_frame).with_column(name, label)
        table = relabel_table(table, {name: manifest.options.get_label_mapping(target)})
        column = TargetColumn(table, name, target, vote_labels=tuple(columns_by_label))
        row_indices = np.flatnonzero(weights)
        raters = np.full(len(row_indices), "", object)
        columns.append(RaterColumn(column, row_indices, raters, weights[row_indices], proportion_total is not None))
    return columns


def compute_soft_labels(
    targets: Sequence[Target],
    values: Mapping[str, np.ndarray],
    votes: Mapping[str, np.ndarray],
    manifest: Manifest,
    issues: list[ValidationIssue],
) -> dict[str, np.ndarray]:
    """Return the vote proportions [rows, classes] of each target in ``votes``, with NaN in rows not to train on.

    A labelled row without votes is one-hot. An unlabelled row needs at least half of its votes to be for the classes.

    Args:
        targets: All targets.
        values: Each target's class indices, with NaN for none, [rows].
        votes: The votes of the targets that have any, with other labels last, [rows, classes + 1].
        manifest: The manifest, for the error location.
        issues: The list to which an issue is appended if no target has votes.
    """
    soft_labels = {}
    for name, target_votes in votes.items():
        class_votes, other_votes, labels = target_votes[:, :-1], target_votes[:, -1], values[name]
        totals = class_votes.sum(1)
        one_hot = (labels[:, None] == np.arange(class_votes.shape[1])).astype(np.float32)
        proportions = np.divide(class_votes, totals[:, None], out=one_hot, where=totals[:, None] > 0)
        is_usable = ~np.isnan(labels) | ((totals > 0) & (totals >= other_votes - 1e-6))
        soft_labels[name] = np.where(is_usable[:, None], proportions, np.nan)
    if targets and not soft_labels and not issues:
        message = "data.soft_labels is set, but no target has both classes and raters"
        hint = "set data.raters, data.ratings or data.votes, or remove data.soft_labels."
        issues.append(ValidationIssue(manifest.path, None, message, hint))
    return soft_labels


def are_vote_counts(columns: Sequence[TargetColumn], known_labels: Collection[str], may_be_classes: bool) -> bool:
    """Return whether ``columns`` of ``data.raters`` hold one vote count for each class, and not raters' annotations.

    Args:
        columns: The manifest columns that are listed as raters.
        known_labels: The declared classes, and the values of the target's column.
        may_be_classes: Whether the target may be a classification target, whose raters' numbers would be class codes.
    """
    distinct_cells = (column.cells.drop_duplicates() for column in columns)
    if len(columns) < 2 or not all((is_number(cells) | is_missing(cells)).all() for cells in distinct_cells):
        return False
    counts = np.column_stack([column.parse_numbers([]) for column in columns])
    if (counts < 0).any() or not (counts > 0).any():
        return False
    return (
        _are_named_after_classes([column.name for column in columns], known_labels)
        or _are_negatively_correlated(counts)
        or (may_be_classes and _have_count_distribution(counts))
    )


def _find_count_codes(counts: np.ndarray) -> list[float]:
    """Return the missing-value codes, such as 999, that exceed five times the column's largest other count."""
    is_code = np.isin(counts, UNAMBIGUOUS_CODES)
    max_count = np.nanmax(counts[~is_code], initial=1)
    return [code for code in np.unique(counts[is_code]).tolist() if abs(code) > 5 * max_count]


def _infer_proportion_total(counts: np.ndarray) -> int | None:
    """Return 1 if ``counts`` [rows, labels] holds proportions, 100 if it holds percentages, and otherwise None.

    >>> [_infer_proportion_total(np.array([row])) for row in ([0.25, 0.75], [33, 33, 33], [0, 1], [2.5, 4])]
    [1, 100, None, None]
    """
    totals = counts.sum(1)
    totals = totals[totals > 0]
    if not totals.size:
        return None
    tolerance = ROUNDING_ERROR * counts.shape[1] + 1e-9
    if np.mean(np.abs(totals / 100 - 1) <= tolerance) >= 0.9:
        return 100
    return 1 if (counts % 1).any() and np.median(totals) <= 1 + tolerance else None


def _check_counts(
    manifest: Manifest, names: list[str], counts: np.ndarray, proportion_total: int | None
) -> list[ValidationIssue]:
    """Return an issue for each negative or fractional count, and for each row whose total is too large."""
    hint = (
        "data.votes takes non-negative integers, or proportions that sum to 1 or 100 in each row. Correct the cell, or "
        "list a missing-value code in data.missing_values."
    )
    is_invalid = (counts < 0) | ((counts % 1 != 0) & (proportion_total is None))
    issues = [
        manifest.create_issue(row, f"{counts[row, index]:g} in column {names[index]!r} is not a vote count", hint)
        for row, index in np.argwhere(is_invalid)
    ]
    # Some corpora publish proportions with one decimal, which multiplies the rounding error by 10.
    max_total = proportion_total * (1 + 10 * ROUNDING_ERROR * len(names)) if proportion_total else MAX_VOTES_PER_ROW
    totals = counts.sum(1)
    for row in np.flatnonzero(totals > max_total):
        message = f"the votes sum to {totals[row]:g}, which exceeds {proportion_total or MAX_VOTES_PER_ROW:,}"
        issues.append(manifest.create_issue(row, message, hint))
    return issues


def _are_named_after_classes(names: Sequence[str], known_labels: Collection[str]) -> bool:
    """Return whether each column name contains a different class name or emotion.

    >>> _are_named_after_classes(["n_angry", "n_sad"], []), _are_named_after_classes(["anger_1", "anger_2"], [])
    (True, False)
    """
    label_words = {label.casefold() for label in known_labels if len(label) > 1}
    class_words = []
    for name in names:
        words = re.findall(r"[^\W\d_]+", name.casefold())
        class_words.append(frozenset(word for word in words if word in label_words or get_canonical_emotion(word)))
    return all(class_words) and len(set(class_words)) == len(class_words)


def _are_negatively_correlated(counts: np.ndarray) -> bool:
    """Return whether the columns of ``counts`` [rows, columns] correlate negatively, as multinomial counts do.

    The test compares the variance ratio with its chi-squared quantiles. Raters correlate positively, and so do the
    nonzero cells of raters who enter 0 for the rows that they did not rate.
    """
    counts = counts[(counts > 0).any(1)]
    if len(counts) < 3 or not (np.nan_to_num(counts) == 0).any():
        return False
    nonzero_counts = np.where(counts > 0, counts, np.nan)[(counts > 0).sum(1) > 1]
    if len(nonzero_counts) > 2:
        upper_bound = stats.chi2.isf(SIGNIFICANCE_LEVEL, len(nonzero_counts) - 1) / (len(nonzero_counts) - 1)
        if _compute_variance_ratio(nonzero_counts) > upper_bound:
            return False
    lower_bound = stats.chi2.ppf(SIGNIFICANCE_LEVEL, len(counts) - 1) / (len(counts) - 1)
    return bool(_compute_variance_ratio(counts) < min(lower_bound, MAX_VARIANCE_RATIO))


def _have_count_distribution(counts: np.ndarray) -> bool:
    """Return whether ``counts`` has many integer levels with decreasing frequencies, and only chance agreement.

    This detects counts whose row totals vary so much that the columns do not correlate negatively.
    """
    levels, frequencies = np.unique(counts[~np.isnan(counts)], return_counts=True)
    if len(levels) < MIN_COUNT_LEVELS or (levels % 1).any() or np.ptp(frequencies) == 0:
        return False
    # Counts often agree at 0 and 1, so only pairs with a larger value are compared.
    is_equal = np.concatenate(
        [(first == second)[np.maximum(first, second) > 1] for first, second in combinations(counts.T, 2)]
    )
    proportions = frequencies / frequencies.sum()
    chance_agreement = (proportions[levels > 1] ** 2).sum() / (1 - proportions[levels <= 1].sum() ** 2)
    agrees_by_chance = is_equal.sum() < (chance_agreement + 0.03) * len(is_equal)
    return bool(agrees_by_chance and stats.spearmanr(levels, frequencies).statistic < -0.7)


def _compute_variance_ratio(values: np.ndarray) -> float:
    """Return the variance of the row totals over the sum of the column variances. NaN counts as the column mean."""
    masked = np.ma.masked_invalid(values)
    deviations = (masked - masked.mean(0)).filled(0)
    sum_of_squares = (deviations**2).sum()
    return float((deviations.sum(1) ** 2).sum() / sum_of_squares) if sum_of_squares else 1.0
