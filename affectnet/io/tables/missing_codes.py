"""Detection of undeclared missing-value codes such as 999 and -1, which would otherwise be used as real values."""

from collections.abc import Callable, Sequence

import numpy as np

from affectnet.errors import ValidationIssue
from affectnet.io.manifest_options import ManifestOptions
from affectnet.io.tables.cells import get_numeric_codes
from affectnet.io.tables.table import Table

_REPEATED_NINES = [10**digit_count - 1 for digit_count in range(2, 10)]
_SURVEY_CODES = (66, 77, 88, 97, 98, 777, 888, 998)
# A real measurement is unlikely to both equal one of these and be an outlier in its column.
UNAMBIGUOUS_CODES = [*_REPEATED_NINES, *(-code for code in _REPEATED_NINES), 999.9, -999.9, -999.25]
CANDIDATE_CODES = [*UNAMBIGUOUS_CODES, *range(-9, 0), 8, 9, *_SURVEY_CODES, *(-code for code in _SURVEY_CODES)]
# Bipolar rating scales seldom extend beyond -3 to 3.
MAX_BIPOLAR_RATING = 3
# In a smaller sample, outliers occur by chance.
MIN_OUTLIER_SAMPLE_SIZE = 20
OUTLIER_DISTANCE_RATIO = 6
MIN_INLIER_FRACTION = 0.75
MAX_LISTED_CODES = 10


def read_numeric_column(
    table: Table,
    name: str,
    options: ManifestOptions,
    issues: list[ValidationIssue],
    find_codes: Callable[[np.ndarray], list[float]],
    aliases: Sequence[str] = (),
    extra_hint: str = "",
) -> np.ndarray:
    """Return a column as float64 [rows], with NaN for its declared missing values, and report undeclared ones.

    Args:
        table: The table to read.
        name: The column name.
        options: The source of ``missing_values`` and ``real_values``.
        issues: The list to which invalid cells and undeclared codes are appended.
        find_codes: A function from the values to the suspected codes, such as ``find_rating_codes``.
        aliases: Other column names whose declarations also apply, such as the target of a rater's column.
        extra_hint: A suffix for the hint on non-numeric cells.
    """
    values = table.get_numbers(name, issues, extra_hint, options.get_missing_values(name, *aliases))
    real_values = get_numeric_codes(options.get_real_values(name, *aliases))
    codes = [code for code in find_codes(values) if code not in real_values]
    if not codes:
        return values

    is_code = np.isin(values, codes)
    other_values = values[~is_code & ~np.isnan(values)]
    reason = ""
    if other_values.size:
        reason = f", as the other values range from {other_values.min():g} to {other_values.max():g}"
    listed_codes = ", ".join(f"{code:.12g}" for code in codes[:MAX_LISTED_CODES])
    config_entry = f"{{{aliases[0] if aliases else name}: [{listed_codes}]}}"
    hint = (
        f"if it denotes a missing value, empty the cells or set data.missing_values: {config_entry}. "
        f"If it is a real value, set data.real_values: {config_entry}."
    )
    for index in np.flatnonzero(is_code):
        message = f"{values[index]:.12g} in column {name!r} looks like a code for a missing value{reason}"
        issues.append(ValidationIssue(table.path, int(table.frame.index[index]), message, hint))
    return values


def find_rating_codes(values: np.ndarray, same_scale: np.ndarray | None = None) -> list[float]:
    """Return the ratings that are ``CANDIDATE_CODES`` outside the scale of the others, or extreme outliers.

    Args:
        values: The ratings, with NaN for missing ones.
        same_scale: Further ratings on the same scale, such as those of other raters, to estimate its range.

    >>> find_rating_codes(np.array([1, 2, 3, 5, -1, -2, 99.0])), find_rating_codes(np.array([-1, 0, 1, 2.0]))
    ([-2.0, -1.0, 99.0], [])
    """
    ratings = values if same_scale is None else np.concatenate([values, same_scale])
    ratings = ratings[~np.isnan(ratings)]
    is_candidate = np.isin(ratings, CANDIDATE_CODES)
    # Single-digit candidates that are the majority of the ratings belong to the scale.
    if np.count_nonzero(ratings[is_candidate & (np.abs(ratings) < 10)]) > len(ratings) / 2:
        is_candidate &= np.abs(ratings) >= 10
    codes = _find_outliers(ratings[~is_candidate])
    scale = np.setdiff1d(ratings[~is_candidate], codes)
    if len(scale) < 2:
        return np.intersect1d(values, UNAMBIGUOUS_CODES).tolist() if len(scale) else []

    low, high, max_step = scale[0], scale[-1], np.diff(scale).max()
    is_binary = len(scale) == 2
    may_be_bipolar = low == 0 and (1 < high <= MAX_BIPOLAR_RATING or is_binary or (high > 1 and -high in ratings))
    # Candidates are tested in order of distance, because each accepted one extends the scale.
    for candidate in sorted(set(ratings[is_candidate]), key=lambda value: max(low - value, value - high)):
        distance = max(low - candidate, candidate - high)
        if candidate < 0 <= low:
            is_real = (may_be_bipolar and candidate == -1) or (is_binary and candidate == -high)
        else:
            is_real = distance <= max(max_step, may_be_bipolar) or distance < (high - low) / 3
        if is_real:
            low, high = min(low, candidate), max(high, candidate)
        else:
            codes.append(candidate)
    return np.intersect1d(values, codes).tolist()


def find_feature_codes(values: np.ndarray) -> list[float]:
    """Return the ``UNAMBIGUOUS_CODES`` in a feature column that are far from its other values.

    Other outliers are legitimate in measurements. 99 is a code only if it recurs beside values on a rating scale.
    """
    is_candidate = np.isin(values, UNAMBIGUOUS_CODES)
    if not is_candidate.any():
        return []
    other_values = values[~is_candidate & ~np.isnan(values)]
    is_rating_scale = len(other_values) >= MIN_OUTLIER_SAMPLE_SIZE and np.abs(other_values).max() <= 10
    is_99_a_code = is_rating_scale and (values == 99).sum() > 1
    low, high = (other_values.min(), other_values.max()) if other_values.size else (0, 0)
    candidates = [code for code in np.unique(values[is_candidate]).tolist() if code != 99 or is_99_a_code]
    return [code for code in candidates if max(low - code, code - high) > max(high - low, abs(code) / 2)]


def _find_outliers(values: np.ndarray) -> list[float]:
    """Return the distinct values beyond the first jump by ``OUTLIER_DISTANCE_RATIO`` in distance from the median.

    At least three distinct values and ``MIN_INLIER_FRACTION`` of all values must precede the jump.
    """
    distinct_values, counts = np.unique(values, return_counts=True)
    if len(distinct_values) < 4 or len(values) < MIN_OUTLIER_SAMPLE_SIZE:
        return []
    distances = np.abs(distinct_values - np.median(values))
    order = np.argsort(distances)
    has_enough_inliers = (counts[order].cumsum() >= MIN_INLIER_FRACTION * len(values)) & (np.arange(len(order)) >= 2)
    is_jump = distances[order][1:] > OUTLIER_DISTANCE_RATIO * distances[order][:-1]
    jump_indices = np.flatnonzero(has_enough_inliers[:-1] & is_jump)
    return distinct_values[order[jump_indices[0] + 1 :]].tolist() if jump_indices.size else []
