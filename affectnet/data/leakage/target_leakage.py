"""Inputs that contain a target under another name."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from affectnet.data.corpus import Corpus
from affectnet.data.targets import Target
from affectnet.errors import ValidationIssue, format_list
from affectnet.io.normalization import normalize_text

# A small sample of rows rules out nearly every column. Only the remaining ones are tested on the larger sample.
SCREENING_ROW_COUNT, MAX_ROW_COUNT = 200, 2000
MAX_REGRESSOR_COUNT = 200
# A column with fewer values besides its mode can match the target by chance.
MIN_INFORMATIVE_ROWS = 5
MIN_CORRELATION = 0.999
# A copy may contain imputed values or predate label corrections, so it only has to match in this fraction of the rows.
MIN_MATCH_FRACTION = 0.9
TRIMMING_ITERATIONS = 3


def find_target_leakage(corpus: Corpus, trusted_columns: Sequence[str]) -> Iterator[ValidationIssue]:
    """Yield an issue for each feature column or input text that reveals a target.

    A column with the name of the target is allowed, because that target's model does not read it.
    """
    path = corpus.manifest.path
    hint = (
        "exclude it by listing the other columns under the FeatureTable's 'columns' or the 'names' of Columns. If it "
        "is not derived from the target and new recordings will have it too, list it in data.trusted_columns."
    )
    for target in corpus.targets:
        allowed_columns = [name.casefold() for name in (target.name, *trusted_columns)]
        for feature_name, table in corpus.inputs.tables.items():
            candidates = table.loc[:, ~table.columns.str.casefold().isin(allowed_columns)]
            for subject, reason in _find_leaking_columns(corpus, target, candidates).items():
                message = f"feature {feature_name!r} leaks the target {target.name}: {subject} {reason}"
                yield ValidationIssue(path, None, message, hint)
        for name, column in corpus.inputs.columns.items():
            if column.kind == "text" and _equals_labels(corpus, target, name):
                message = f"the text in column {name!r} is the target {target.name}"
                yield ValidationIssue(path, None, message, "set the feature's input to the column of transcripts.")


def _find_leaking_columns(corpus: Corpus, target: Target, table: pd.DataFrame) -> dict[str, str]:
    """Map the description of each leaking column of ``table`` to the reason why it leaks ``target``."""
    raters, is_categorical = corpus.raters.get(target.name, {}), bool(target.classes)
    rater_columns = {name.casefold() for name in raters}
    reasons = {repr(name): "is one of its raters" for name in table if name.casefold() in rater_columns}
    reasons |= _find_vote_columns(corpus, target, table)

    values = corpus.values[target.name]
    references = {target.name: values, **raters}
    if not is_categorical and corpus.manifest.speakers is not None:
        by_speaker = pd.Series(values).groupby(corpus.manifest.speakers)
        centered = (values - by_speaker.transform("mean")).to_numpy()
        z_scores = (centered / by_speaker.transform("std").replace(0, 1)).to_numpy()
        references[f"{target.name} minus each speaker's mean"] = centered
        references[f"{target.name} z-scored by speaker"] = z_scores
    for name, reference in references.items():
        for column in _find_copies(table, reference, is_categorical):
            reasons.setdefault(repr(column), f"is a copy of {name}")
    for column in _find_sorted_indices(table, values):
        reasons.setdefault(repr(column), f"numbers the rows in the order of {target.name}")
    if reasons:
        return reasons

    if is_categorical:
        aggregate, columns = "argmax", _find_undeclared_votes(table, values, target)
    else:
        aggregate, columns = "mean", _find_undeclared_raters(table, values, target)
    return {f"the {aggregate} of {format_list(columns)}": f"is {target.name}"} if columns else {}


def _find_vote_columns(corpus: Corpus, target: Target, table: pd.DataFrame) -> dict[str, str]:
    """Return the reasons for the columns that ``data.votes`` names, and for copies of vote counts or fractions."""
    find_column = corpus.manifest.find_column
    declared = set(map(find_column, corpus.vote_columns.get(target.name, ()))) - {None}
    if not declared:
        return {}
    reasons = {repr(name): "is one of its vote counts" for name in table if find_column(name) in declared}
    if (votes := corpus.votes.get(target.name)) is not None:
        totals = np.where(votes.any(1), votes.sum(1), np.nan)
        for label, counts in zip(target.classes, votes.T, strict=False):
            for reference in (np.where(np.isnan(totals), np.nan, counts), counts / totals):
                for column in _find_copies(table, reference, is_categorical=False):
                    reasons.setdefault(repr(column), f"is a copy of the votes for {label}")
    return reasons


def _find_sorted_indices(table: pd.DataFrame, values: np.ndarray) -> Iterator[str]:
    """Yield the integer columns that are a row index written after the table was sorted by ``values``."""
    is_integer = (table[:SCREENING_ROW_COUNT] % 1 == 0).all().to_numpy()
    is_labeled = ~np.isnan(values)
    integers, values = table.loc[:, is_integer][is_labeled], values[is_labeled]
    level_count = len(np.unique(values))
    if len(values) < 4 * MIN_INFORMATIVE_ROWS or level_count < 2:
        return
    for name in integers:
        if integers[name].is_unique:
            steps = np.diff(values[np.argsort(integers[name].to_numpy())])
            is_monotonic = (steps >= 0).all() or (steps <= 0).all()
            is_grouped_by_level = np.count_nonzero(steps) < level_count < len(values) / 4
            if is_monotonic or is_grouped_by_level:
                yield name


def _find_undeclared_votes(table: pd.DataFrame, labels: np.ndarray, target: Target) -> list[str]:
    """Return one column for each class, if they are named after the classes and their argmax is the label."""
    columns = [next((name for name in table if label.casefold() in name.casefold()), "") for label in target.classes]
    if not all(columns) or len(set(columns)) < len(columns):
        return []
    is_labeled = ~np.isnan(labels)
    counts, class_indices = table[columns].fillna(-np.inf).to_numpy()[is_labeled], labels[is_labeled].astype(int)
    label_counts = counts[np.arange(len(class_indices)), class_indices]
    is_argmax = (label_counts == counts.max(1)) & (counts.max(1) > counts.min(1))
    return columns if len(class_indices) >= 2 * MIN_INFORMATIVE_ROWS and is_argmax.mean() >= MIN_CORRELATION else []


def _find_undeclared_raters(table: pd.DataFrame, values: np.ndarray, target: Target) -> list[str]:
    """Return the columns whose mean is the target: those named after it, or those with equal least-squares weights."""
    candidates = [[name for name in table if target.name.casefold() in name.casefold()]]
    rows = np.flatnonzero(~np.isnan(values))[:MAX_ROW_COUNT]
    regressors = table.iloc[rows].dropna(axis=1)
    if 1 < regressors.shape[1] <= min(MAX_REGRESSOR_COUNT, len(rows) / 2):
        weights = np.linalg.lstsq(regressors.to_numpy(np.float64), values[rows])[0]
        has_max_weight = np.abs(weights - weights.max()) < 0.01 * weights.max()
        if abs(weights[has_max_weight].sum() - 1) < 0.01:
            candidates.append(list(regressors.columns[has_max_weight]))
    for columns in candidates:
        if len(columns) > 1 and _find_copies(table[columns].mean(axis=1).to_frame(), values, is_categorical=False):
            return columns
    return []


def _find_copies(table: pd.DataFrame, values: np.ndarray, is_categorical: bool) -> list[str]:
    """Return the columns that are a function of ``values``: rescaled, rounded, ranked, thresholded or recoded."""
    labeled_rows = np.flatnonzero(~np.isnan(values))
    if len(labeled_rows) < 2 * MIN_INFORMATIVE_ROWS or table.empty:
        return []
    labeled_rows = labeled_rows[np.argsort(values[labeled_rows], kind="stable")]
    candidates, cells, matches = np.arange(table.shape[1]), np.empty(0), np.empty(0)
    for sample_size in (SCREENING_ROW_COUNT, MAX_ROW_COUNT):
        rows = labeled_rows[np.linspace(0, len(labeled_rows) - 1, min(len(labeled_rows), sample_size)).astype(int)]
        cells = table.iloc[rows, candidates].to_numpy(np.float64)
        matches = _match_targets(cells, values[rows], is_categorical)
        is_candidate = matches.sum(0) >= MIN_MATCH_FRACTION * (~np.isnan(cells)).sum(0) - 1
        candidates, cells, matches = candidates[is_candidate], cells[:, is_candidate], matches[:, is_candidate]
    names = table.columns[candidates]
    return [name for index, name in enumerate(names) if _matches_beyond_mode(cells[:, index], matches[:, index])]


def _match_targets(cells: np.ndarray, targets: np.ndarray, is_categorical: bool) -> np.ndarray:
    """Return a mask [rows, columns] of the ``cells`` that a copy of the sorted ``targets`` [rows] would have."""
    if not cells.size:
        return np.zeros(cells.shape, bool)
    # Forward filling makes each step go from a column's previous value to its next, across missing values.
    levels = pd.DataFrame(np.where(np.isnan(cells), np.nan, targets[:, None])).ffill().to_numpy()
    steps = np.nan_to_num(np.diff(pd.DataFrame(cells).ffill().to_numpy(), axis=0))
    is_function_of_target = ~((steps != 0) & (np.diff(levels, axis=0) == 0)).any(0)
    if is_categorical:
        matches = pd.DataFrame(cells).groupby(targets).transform("median").to_numpy() == cells
    else:
        is_function_of_target &= (steps >= 0).all(0) | (steps <= 0).all(0)
        matches = _find_linear_inliers(cells, targets)
    return np.where(is_function_of_target, ~np.isnan(cells), matches)


def _find_linear_inliers(cells: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Fit each column to ``targets`` by least trimmed squares, and return the inlier mask [rows, columns].

    A column has no inliers unless their correlation exceeds ``MIN_CORRELATION``.
    """
    is_present = is_inlier = ~np.isnan(cells)
    x, y = np.nan_to_num(cells), targets[:, None]
    cutoff_ranks = (MIN_MATCH_FRACTION * is_present.sum(0)).astype(int).clip(max=len(cells) - 1)[None]
    for iteration in range(TRIMMING_ITERATIONS + 1):
        inlier_counts = is_inlier.sum(0).clip(min=1)
        x, y = x - (x * is_inlier).sum(0) / inlier_counts, y - (y * is_inlier).sum(0) / inlier_counts
        products, squares = (x * y * is_inlier).sum(0), (y * y * is_inlier).sum(0).clip(min=1e-300)
        if iteration < TRIMMING_ITERATIONS:
            residuals = np.where(is_present, np.abs(x - y * products / squares), np.inf)
            cutoffs = np.take_along_axis(np.sort(residuals, axis=0), cutoff_ranks, axis=0)
            is_inlier = is_present & (residuals <= cutoffs)
    return is_inlier & (products**2 > MIN_CORRELATION**2 * squares * (x * x * is_inlier).sum(0))


def _matches_beyond_mode(column: np.ndarray, matches: np.ndarray) -> bool:
    """Return whether the values besides the column's mode match too. A nearly constant column matches any target."""
    values, counts = np.unique(column[~np.isnan(column)], return_counts=True)
    if counts.sum() < 2 * MIN_INFORMATIVE_ROWS:
        return False
    is_informative = ~np.isnan(column) & (column != values[counts.argmax()])
    min_match_count = max(MIN_INFORMATIVE_ROWS, (2 * MIN_MATCH_FRACTION - 1) * is_informative.sum())
    return bool((is_informative & matches).sum() >= min_match_count)


def _equals_labels(corpus: Corpus, target: Target, column: str) -> bool:
    """Return whether the text in ``column`` equals the label of ``target`` in every labelled row."""
    manifest = corpus.manifest
    if not manifest.has_column(target.name):
        return False
    pairs = zip(manifest.get_strings(column), manifest.get_strings(target.name), strict=True)
    return all(normalize_text(text).casefold() == normalize_text(label).casefold() for text, label in pairs if label)
