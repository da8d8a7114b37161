"""Validation of rating scales: mismatches between corpora, and missing-value codes next to the end of a scale.

An *end code* is a value such as 0 or 6 beside a scale from 1 to 5, which the value alone cannot identify as missing.
The evidence is the distribution of the ratings, and whether the features or the other raters predict its rows to be at
the end of the scale or in the middle.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np
import pandas as pd
from numpy.polynomial.polyutils import mapdomain
from scipy import stats

from affectnet.data.corpus import Corpus, find_corpus_column
from affectnet.data.settings import DataSettings
from affectnet.errors import ValidationIssue, format_list, raise_for_issues
from affectnet.io.joined_manifest import JOINED_MANIFEST_PATH
from affectnet.io.tables.cells import get_numeric_codes

# Maps row indices to their features [rows, columns], as an array or a CPU tensor.
type FeatureReader = Callable[[np.ndarray], object]

STANDARD_SCALES = (
    *((0, high) for high in (1, 3, 4, 5, 6, 10)),
    *((1, high) for high in (3, 5, 7, 9)),
    *((-high, high) for high in (1, 2, 3)),
)
# Corpora whose ranges overlap in a smaller fraction of their joint range are considered to be on different scales.
MIN_RANGE_OVERLAP = 0.7
# The range of fewer ratings is too uncertain to contradict a declared scale.
MIN_RANGE_ROWS = 10

# The upper ends of the Likert scales that start at 1.
LIKERT_MAXIMA = (5, 7, 9)
MAX_END_CODE = 10
MIN_Z_SCORE = 3.0
# The size of the sample on which end codes are tested.
MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS, MAX_SAMPLE_COLUMNS = 20, 1000, 1024


def find_scale_mismatches(
    target: str, ratings: Mapping[str, np.ndarray], common_scale: list[float] | None, settings: DataSettings
) -> Iterator[ValidationIssue]:
    """Yield one issue if the corpora of several manifests seem to be on different scales.

    Args:
        target: The target name.
        ratings: Each corpus's ratings, already mapped to ``common_scale`` if there is one, [rows].
        common_scale: The low and high end of the common scale.
        settings: The data settings, with each corpus's declared scale.
    """
    mapped = {corpus: values[~np.isnan(values)] for corpus, values in ratings.items() if not np.isnan(values).all()}
    if len(mapped) < 2:
        return
    scales = {corpus: settings.corpora[corpus].scales.get(target.casefold()) for corpus in mapped}
    originals = {
        corpus: mapdomain(values, common_scale, scales[corpus] or common_scale).round(9) if common_scale else values
        for corpus, values in mapped.items()
    }
    lows, highs = np.array([[values.min(), values.max()] for values in mapped.values()]).T
    joint_range = np.ptp(np.r_[lows, highs])
    ranges_differ = highs.min() - lows.max() < MIN_RANGE_OVERLAP * joint_range

    def is_mismatch(corpus: str) -> bool:
        values, scale = originals[corpus], scales[corpus]
        other_values = [mapped[other] for other in mapped if other != corpus]
        is_truncated = (values.min(), values.max()) in STANDARD_SCALES and _is_truncated(mapped[corpus], other_values)
        if scale is None:
            return ranges_differ or is_truncated
        if len(values) < MIN_RANGE_ROWS:
            return False
        range_fraction = np.ptp(mapped[corpus]) / joint_range if joint_range else 1
        # A scale in the corpus's entry needs stronger evidence against it than one inherited from data.scales.
        if target.casefold() in settings.corpora[corpus].local_scales:
            return range_fraction < 0.15 and _fits_narrower_scale(values, scale)
        return is_truncated or range_fraction < 0.25 or (ranges_differ and _fits_narrower_scale(values, scale))

    if any(map(is_mismatch, mapped)):
        hint = (
            f"add scales: {{{target}: [LOW, HIGH]}} to each entry of data.manifest, even if they are equal. An entry "
            "without scales inherits data.scales."
        )
        yield ValidationIssue(JOINED_MANIFEST_PATH, None, _format_mismatch(target, originals), hint)


def find_corpus_column_mismatches(corpus: Corpus) -> Iterator[ValidationIssue]:
    """Yield an issue for each target whose corpora, in the manifest column ``corpus``, span different scales.

    Such corpora cannot declare separate scales, so ranges that merely differ are accepted.
    """
    corpora = None if corpus.manifest.corpus_paths else find_corpus_column(corpus)
    if corpora is None:
        return
    for target in _list_regression_targets(corpus):
        ratings = {
            name: values.dropna().to_numpy()
            for name, values in pd.Series(corpus.values[target]).groupby(corpora)
            if (values.min(), values.max()) in (*STANDARD_SCALES, (1, 10), (0, 100))
        }
        if any(_is_truncated(values, list(ratings.values())) for values in ratings.values()):
            hint = (
                "add an entry to data.manifest for each corpus, as in "
                f"NAME: {{manifest: FILE, where: {{corpus: NAME}}, scales: {{{target}: [LOW, HIGH]}}}}."
            )
            yield ValidationIssue(corpus.manifest.path, None, _format_mismatch(target, ratings), hint)


def find_end_codes(
    corpus: Corpus, settings: DataSettings, read_features: FeatureReader | None = None
) -> Iterator[ValidationIssue]:
    """Yield an issue for each rating that is an end code. A declared scale or ``data.real_values`` disables the check.

    ``read_features`` defaults to the feature tables, which need no extraction.
    """
    if read_features is None and corpus.inputs.tables:
        read_features = partial(_read_feature_tables, corpus)
    for target in _list_regression_targets(corpus):
        for corpus_name in pd.unique(corpus.manifest.corpora):
            corpus_settings = settings.corpora[corpus_name]
            if target.casefold() in corpus_settings.scales:
                continue
            columns = target, *corpus_settings.raters.get(target, ())
            real_values = get_numeric_codes(corpus_settings.manifest_options.get_real_values(*columns))
            for ratings in _iter_rating_tables(corpus, target, corpus.manifest.corpora == corpus_name):
                candidates = (code for code in _list_candidate_codes(ratings.to_numpy()) if code not in real_values)
                for code in candidates:
                    if evidence := _find_code_evidence(ratings.to_numpy(), code, read_features):
                        yield from _report_end_code(corpus, target, ratings, code, evidence)


def require_no_end_codes(corpus: Corpus, settings: DataSettings, read_features: FeatureReader) -> None:
    """Repeat ``find_end_codes`` with the extracted features, if there are any, and raise DataError for a code."""
    if settings.features.keys() - corpus.inputs.tables.keys():
        raise_for_issues(find_end_codes(corpus, settings, read_features))


def _list_regression_targets(corpus: Corpus) -> list[str]:
    return [target.name for target in corpus.targets if not target.classes]


def _format_mismatch(target: str, ratings: Mapping[str, np.ndarray]) -> str:
    ranges = (f"{corpus} from {values.min():g} to {values.max():g}" for corpus, values in ratings.items())
    return f"{target} seems to be on different scales: {format_list(ranges, '; ')}"


def _is_truncated(values: np.ndarray, other_corpora: list[np.ndarray]) -> bool:
    """Return whether another corpus exceeds the range of ``values`` too often for sampling to explain it."""
    outside_fraction = max(np.mean((other < values.min()) | (other > values.max())) for other in other_corpora)
    return bool(outside_fraction >= 0.05 and (1 - outside_fraction) ** len(values) < 0.001)


def _fits_narrower_scale(values: np.ndarray, scale: list[float]) -> bool:
    """Return whether ``values`` span a standard scale that is narrower than ``scale``, and centred on them no worse.

    >>> _fits_narrower_scale(np.array([1.8, 3, 4.2]), [1, 7]), _fits_narrower_scale(np.array([2.8, 4, 5.2]), [1, 7])
    (True, False)
    """
    declared_offset = abs(values.mean() - np.mean(scale))
    for low, high in STANDARD_SCALES:
        if low <= values.min() and values.max() <= high and high - low < np.ptp(scale):
            offset = abs(values.mean() - (low + high) / 2)
            min_coverage = 0.5 if offset < declared_offset else 0.8
            if offset <= declared_offset and np.ptp(values) >= min_coverage * (high - low):
                return True
    return False


def _iter_rating_tables(corpus: Corpus, target: str, row_mask: np.ndarray) -> Iterator[pd.DataFrame]:
    """Yield the raters' columns, and then the target's unless it is their mean. Rows outside ``row_mask`` are NaN."""
    raters = pd.DataFrame(corpus.raters[target], range(len(row_mask)), dtype=float)
    raters[~row_mask] = np.nan
    yield raters.dropna(axis=1, how="all")
    values = np.where(row_mask, corpus.values[target], np.nan)
    if not np.allclose(values, raters.mean(axis=1), equal_nan=True):
        yield pd.DataFrame({target: values})


def _list_candidate_codes(ratings: np.ndarray) -> list[float]:
    """Return the lowest and the highest rating, each if it is a common code and separate from the other values."""
    levels = np.unique(ratings[~np.isnan(ratings)])
    if len(levels) < 4 or levels[0] < -1 or levels[-1] > MAX_END_CODE:
        return []
    is_low_code = levels[0] in {-1, 0} and levels[1] >= levels[0] + 1
    is_high_code = levels[-1] % 1 == 0 and any(levels[-2] <= maximum < levels[-1] for maximum in LIKERT_MAXIMA)
    return levels[[0, -1]][[is_low_code, is_high_code]].tolist()


def _find_code_evidence(ratings: np.ndarray, code: float, read_features: FeatureReader | None) -> str:
    """Return the evidence that ``code`` in ``ratings`` [rows, raters] is a missing value, or "" if there is none."""
    distances = np.abs(ratings - code)  # Distances make the tests identical for both ends of the scale.
    levels, counts = np.unique(distances[~np.isnan(distances)], return_counts=True)
    # On a real scale, the gap to the nearest rating would hold as many levels as the next interval of that length.
    skipped_level_count = np.count_nonzero(levels[2:] < 2 * levels[1] - 1e-9)
    if counts[0] * np.log1p(skipped_level_count) > -np.log(0.05):
        return "it is not adjacent to their range"

    predictions = {"the other raters": _average_other_raters(distances)}
    if read_features:
        predictions["the features"] = _predict_from_features(distances, read_features)
    is_confirmed_level = False
    for predictor, predicted_distances in predictions.items():
        is_mid_scale = _test_mid_scale(distances, predicted_distances)
        if is_mid_scale:
            return f"{predictor} predict mid-scale values for its rows"
        is_confirmed_level |= is_mid_scale is False

    others = ratings[distances > 0]
    is_likert = others.min() == 1 and others.max() in LIKERT_MAXIMA and code < MAX_END_CODE and not (others % 1).any()
    if is_likert and not is_confirmed_level and _is_frequency_spike(*counts[:3]):
        return "it is far more frequent than the tail of their distribution"
    return ""


def _is_frequency_spike(code_count: int, end_count: int, adjacent_level_count: int) -> bool:
    """Return whether the counts fall significantly from the inner level to the end level, but not on to the code."""
    if (
        end_count > 0.5 * adjacent_level_count
        or stats.binom.cdf(end_count, end_count + adjacent_level_count, 0.5) > 0.005
    ):
        return False
    # A real level would have at most about 0.6 times the rows of the end level.
    return bool(stats.binom.sf(code_count - 1, code_count + end_count, 0.6 / 1.6) < 0.005)


def _test_mid_scale(distances: np.ndarray, predictions: np.ndarray) -> bool | None:
    """Test whether the code's cells resemble average cells (True) or the scale's end (False). None is inconclusive.

    Args:
        distances: The ratings' distances from the code, [rows, raters].
        predictions: Held-out predictions of ``distances``, with NaN for none, [rows, raters].
    """
    is_valid = ~np.isnan(distances + predictions)
    is_code, is_rating = is_valid & (distances == 0), is_valid & (distances > 0)
    if not is_code.any() or is_rating.any(1).sum() < MIN_SAMPLE_ROWS:
        return None
    is_end = is_rating & (distances <= np.quantile(distances[is_rating], 0.05))
    code_mean, end_mean, rating_mean = (predictions[mask].mean() for mask in (is_code, is_end, is_rating))
    if end_mean >= rating_mean:  # The predictions carry no signal.
        return None
    # A two-sample t-test against the more distant of the two hypotheses.
    is_nearer_to_middle = bool(code_mean > (end_mean + rating_mean) / 2)
    is_reference = is_end if is_nearer_to_middle else is_rating
    residuals = np.concatenate([predictions[mask] - predictions[mask].mean() for mask in (is_code, is_reference)])
    code_row_count, reference_row_count = is_code.any(1).sum(), is_reference.any(1).sum()
    standard_error = residuals.std() * np.sqrt(1 / code_row_count + 1 / reference_row_count)
    critical_value = stats.t.isf(stats.norm.sf(MIN_Z_SCORE), code_row_count + reference_row_count - 2)
    is_significant = abs(code_mean - predictions[is_reference].mean()) > critical_value * standard_error
    return is_nearer_to_middle if is_significant else None


def _average_other_raters(distances: np.ndarray) -> np.ndarray:
    """Return, for each cell of ``distances`` [rows, raters], the mean of its row's other non-code cells, or NaN."""
    is_rating, values = distances > 0, np.nan_to_num(distances)
    other_counts = is_rating.sum(1, keepdims=True) - is_rating
    return (values.sum(1, keepdims=True) - values) / np.where(other_counts > 0, other_counts, np.nan)


def _predict_from_features(distances: np.ndarray, read_features: FeatureReader) -> np.ndarray:
    """Return held-out ridge predictions of ``distances`` [rows, raters] for a row sample, and NaN elsewhere."""
    from sklearn.linear_model import RidgeCV

    rng = np.random.default_rng(0)
    has_code = (distances == 0).any(1)
    training_rows = rng.permutation(np.flatnonzero(~has_code & (distances > 0).any(1)))[:MAX_SAMPLE_ROWS]
    code_rows = rng.permutation(np.flatnonzero(has_code))[:MAX_SAMPLE_ROWS]
    predictions = np.full(distances.shape, np.nan)
    if len(training_rows) < MIN_SAMPLE_ROWS:
        return predictions
    batches = np.array_split(np.r_[training_rows, code_rows], 16)
    features = np.concatenate([_sample_columns(np.asarray(read_features(rows))) for rows in batches]).astype(float)
    ranks = np.nan_to_num(pd.DataFrame(features).rank(pct=True).to_numpy(), nan=0.5)  # Ranks are robust to outliers.
    alphas = np.logspace(-1, 3, 5)
    ridge = RidgeCV(alphas, scoring="neg_mean_squared_error", store_cv_results=True)
    ridge.fit(ranks[: len(training_rows)], np.nanmean(distances[training_rows], axis=1))
    predictions[training_rows] = ridge.cv_results_[:, alphas == ridge.alpha_]  # Leave-one-out predictions.
    predictions[code_rows] = ridge.predict(ranks[len(training_rows) :])[:, None]
    return predictions


def _sample_columns(features: np.ndarray) -> np.ndarray:
    """Return at most ``MAX_SAMPLE_COLUMNS`` evenly spaced columns of ``features`` [rows, columns]."""
    column_count = features.shape[1]
    return features[:, np.linspace(0, column_count - 1, min(column_count, MAX_SAMPLE_COLUMNS)).astype(int)]


def _read_feature_tables(corpus: Corpus, row_indices: np.ndarray) -> np.ndarray:
    """Return the concatenated feature tables [rows, columns], with zeros in the columns that are targets."""
    tables = [table.iloc[row_indices].reset_index(drop=True) for table in corpus.inputs.tables.values()]
    features = pd.concat(tables, axis=1)
    is_target = features.columns.str.casefold().isin([target.name.casefold() for target in corpus.targets])
    return np.where(is_target, 0, features.to_numpy(float))


def _report_end_code(
    corpus: Corpus, target: str, ratings: pd.DataFrame, code: float, evidence: str
) -> Iterator[ValidationIssue]:
    """Yield an issue for each cell of ``ratings`` that equals ``code``."""
    others = ratings.mask(ratings == code)
    message = (
        f"looks like a missing-value code: the other ratings range from {others.min(axis=None):g} to "
        f"{others.max(axis=None):g}, and {evidence}"
    )
    entry = f"{{{target}: [{code:g}]}}"
    hint = (
        f"if the value is missing, empty the cells or set data.missing_values: {entry}. "
        f"If it is a real rating, set data.real_values: {entry}."
    )
    for row, column_index in np.argwhere((ratings == code).to_numpy()):
        column = ratings.columns[column_index]
        rater = "" if column == target else f" of rater {column!r}"
        yield corpus.manifest.create_issue(row, f"the {target} {code:g}{rater} {message}", hint)
