"""Rows whose feature values are equal because they describe the same utterance, and not by chance."""

import hashlib
import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from affectnet.data.corpus import Corpus
from affectnet.io.manifest import DIALOGUE

# Shorter texts, such as "Yeah.", are equal by chance.
MIN_WORD_COUNT = 5
MAX_GROUP_SIZE = 30
DIGEST_BATCH_SIZE = 4096
# The statistics of a wider table are computed on this many evenly spaced columns.
MAX_SAMPLED_COLUMNS = 64
# A row needs this many non-zero values. Informative ones are not the column's minimum, maximum, mean or median.
MIN_VALUE_COUNT = 3
MIN_INFORMATIVE_COUNT, MIN_INFORMATIVE_FRACTION = 2, 0.25
MAX_EXPECTED_COLLISIONS = 0.01
MIN_DETERMINED_FRACTION = 0.9
# Natural repeats follow Zipf's law: the largest group of equal rows is this many times the median one.
ZIPF_RATIO = 4
# If a smaller fraction of the distinct rows repeats, random copying would give groups of one size.
MAX_RARE_REPEAT_FRACTION = 0.05
MAX_CHANCE_REPEAT_FRACTION = 0.5
# With fewer groups of equal rows, their targets may all be equal, or all differ, by chance.
MIN_GROUP_COUNT = 8
MIN_READER_COUNT = 3
# A row with this many non-integer values is not equal to another by chance, as a row of zero counts is.
MIN_FRACTIONAL_VALUES = 4
# The leading columns distinguish most rows, so a wide table is not compared in full.
LEADING_COLUMN_COUNT = 16

# Distances are the root mean square over the columns, in standard deviations.
MAX_DISTANCE = 0.02
# Rows that are close by chance are more frequent up to this distance than up to MAX_DISTANCE.
CONTROL_DISTANCE = 0.1
MIN_CLOSE_TO_CONTROL_RATIO = 10
MIN_CONTINUOUS_COLUMNS, MIN_CONTINUOUS_LEVELS = 8, 50
# A k-d tree is near-linear only in few dimensions, so it indexes a random projection.
PROJECTION_SIZE = 8
NEIGHBOR_COUNT = 3
# Larger components occur if the rows are so dense that all nearest neighbors are close.
MAX_COMPONENT_SIZE = 30


class FeatureDuplicates:
    """A detector of duplicate rows in the ``Columns`` and ``FeatureTable`` features.

    Rows are compared within each feature, and across the concatenation of all features if that is narrow.
    """

    def __init__(self, corpus: Corpus) -> None:
        self._manifest = corpus.manifest
        tables = _drop_target_columns(corpus)
        self._feature_count = sum(table.shape[1] >= MIN_VALUE_COUNT for table in tables)
        self._reads_audio = any(column.kind == "audio" for column in corpus.inputs.columns.values())
        self._target_values = corpus.values
        if len(tables) > 1 and sum(table.shape[1] for table in tables) <= MAX_SAMPLED_COLUMNS:
            tables.append(pd.concat(tables, axis=1))
        self._tables = [table for table in tables if table.shape[1] >= MIN_VALUE_COUNT]

    @cached_property
    def digests(self) -> list[pd.Series]:
        """For each table, the digest of each row by row index."""
        return [pd.Series(list(_digest_rows(table))) for table in self._tables]

    @cached_property
    def identifying_digests(self) -> list[pd.Series]:
        """The subset of ``digests`` that no other utterance would have."""
        return [digests[keys.index] for digests, keys in zip(self.digests, self._identifying_keys, strict=True)]

    def find_groups(self) -> Iterator[list[int]]:
        """Yield each group of row indices that are duplicates of each other."""
        for keys in self._identifying_keys:
            repeated = keys[keys.duplicated(keep=False)]
            yield from (rows.tolist() for rows in repeated.groupby(repeated).groups.values())

    @cached_property
    def _identifying_keys(self) -> list[pd.Series]:
        """For each table, a key for each identifying row. Rows that are equal up to rounding share a key."""
        keys, candidates = [], []
        for table, digests in zip(self._tables, self.digests, strict=True):
            column_step = math.ceil(table.shape[1] / MAX_SAMPLED_COLUMNS)
            values = table.iloc[:, ::column_step].reset_index(drop=True).astype(float)
            is_informative = _find_informative_rows(values)
            keys.append(_merge_near_equal(digests, values[is_informative & ~digests.duplicated()]))
            candidates.append(keys[-1][is_informative & self._varies_by_utterance(values, keys[-1])])
        feature_candidates = candidates[: self._feature_count]
        return [self._select_identifying(*pair, feature_candidates) for pair in zip(keys, candidates, strict=True)]

    def _varies_by_utterance(self, values: pd.DataFrame, keys: pd.Series) -> bool:
        """Return False if ``values`` describe a speaker or a dialogue, or if their rows may be equal by chance."""
        manifest = self._manifest
        contexts = [manifest.speaker_labels]
        if manifest.has_column(DIALOGUE):
            contexts.append(manifest.get_strings(DIALOGUE).to_numpy())
        if any(_compute_determined_fraction(keys, context) >= MIN_DETERMINED_FRACTION for context in contexts):
            return False
        return not _has_chance_collisions(values[~keys.duplicated()])

    def _select_identifying(
        self, keys: pd.Series, candidates: pd.Series, feature_candidates: list[pd.Series]
    ) -> pd.Series:
        """Return the ``candidates`` among one table's ``keys``, without those that repeat because their text does."""
        if candidates.empty:
            return candidates
        manifest = self._manifest
        texts = manifest.get_strings("text").to_numpy() if manifest.has_column("text") else None
        # If no text repeats, the fraction is NaN and the features may still be computed from the text.
        is_textual = texts is not None and not _compute_determined_fraction(keys, texts) < MIN_DETERMINED_FRACTION
        repeats = self._summarize_repeats(candidates, feature_candidates)
        if repeats.is_script(is_textual) or self._has_natural_repeats(candidates, repeats, is_textual):
            return candidates.iloc[:0]
        # If most rows repeat, the corpus was copied, short texts included.
        is_copied = repeats.are_copies or (candidates.value_counts() > 1).mean() > MAX_CHANCE_REPEAT_FRACTION
        if texts is not None and is_textual and not is_copied:
            candidates = candidates[_get_long_text_mask(texts[candidates.index])]
        return candidates[candidates.groupby(candidates).transform("size") <= _get_max_group_size(len(keys))]

    @cached_property
    def _speakers(self) -> pd.Series:
        """The speaker of each row. A row without a known speaker counts as a separate speaker."""
        manifest = self._manifest
        return pd.Series(np.where(manifest.unknown_speaker_mask, manifest.ids, manifest.speaker_labels))

    def _summarize_repeats(self, keys: pd.Series, feature_candidates: list[pd.Series]) -> "RepeatSummary":
        """Compare the targets and the other features within each group of rows that share a key but not a speaker."""
        repeated = keys[self._speakers[keys.index].groupby(keys).transform("nunique") > 1]
        targets = pd.DataFrame(self._target_values, self._speakers.index).dropna(how="all")
        target_keys = pd.util.hash_pandas_object(targets, index=False) if targets.size else keys.iloc[:0]

        def compute_equal_fraction(other_keys: pd.Series) -> float:
            rows = repeated.index.intersection(other_keys.index)
            return _compute_determined_fraction(other_keys[rows], repeated[rows].to_numpy())

        equal_fraction = compute_equal_fraction(target_keys)
        feature_fractions = [compute_equal_fraction(candidates) for candidates in feature_candidates]
        is_target_diverse = (target_keys.value_counts(normalize=True) ** 2).sum() < 0.6
        return RepeatSummary(
            speaker_counts=self._speakers[repeated.index].groupby(repeated).nunique(),
            has_equal_targets=bool(is_target_diverse and equal_fraction >= MIN_DETERMINED_FRACTION),
            has_different_targets=equal_fraction < MIN_DETERMINED_FRACTION,
            has_different_inputs=self._reads_audio or any(share < 0.5 for share in feature_fractions),
        )

    def _has_natural_repeats(self, keys: pd.Series, repeats: "RepeatSummary", is_textual: bool) -> bool:
        """Return whether rows repeat as the embeddings of common phrases do, or as those of a script's sentences."""
        if (sizes := repeats.speaker_counts).empty:
            return False
        if sizes.nunique() > 2 and sizes.max() >= ZIPF_RATIO * sizes.median():
            return True
        if repeats.are_copies and not is_textual:
            return False
        may_be_textual = is_textual or not self._manifest.has_column("text")
        if may_be_textual and sizes.nunique() > 1 and len(sizes) < MAX_RARE_REPEAT_FRACTION * keys.nunique():
            return True
        min_speaker_count, min_speaker_fraction = (MIN_READER_COUNT, 0.5) if is_textual else (8, 0.8)
        return bool(sizes.median() >= max(min_speaker_count, min_speaker_fraction * self._speakers.nunique()))


class RepeatSummary(NamedTuple):
    """The groups of rows that have equal values in one table under several speakers.

    ``speaker_counts`` has each group's number of speakers. The flags say what holds within most groups, and
    ``has_different_inputs`` refers to the audio and the other features.
    """

    speaker_counts: pd.Series
    has_equal_targets: bool
    has_different_targets: bool
    has_different_inputs: bool

    @property
    def are_copies(self) -> bool:
        """Whether the targets repeat with the rows, and no other input distinguishes the rows."""
        return self.has_equal_targets and not self.has_different_inputs and len(self.speaker_counts) >= MIN_GROUP_COUNT

    def is_script(self, is_textual: bool) -> bool:
        """Return whether each group is several readings of one sentence.

        Args:
            is_textual: Whether the text determines the feature values.
        """
        counts = self.speaker_counts
        has_many_readers = bool(counts.median() >= MIN_READER_COUNT)
        if self.has_different_inputs:
            return self.has_different_targets or (is_textual and has_many_readers)
        if not self.has_different_targets or len(counts) < MIN_GROUP_COUNT:
            return False
        return has_many_readers or (is_textual and counts.nunique() > 1)


def find_equal_input_pairs(corpus: Corpus, numeric_only: bool) -> Iterator[tuple[int, int]]:
    """Yield each row whose texts and feature values all equal an earlier row's, paired with that row.

    Only rows that are too specific to be equal by chance count: those with ``MIN_FRACTIONAL_VALUES`` non-integer
    values and, unless ``numeric_only`` is set, those with a long text.
    """
    manifest, columns = corpus.manifest, corpus.inputs.columns.values()
    texts = [pd.Series(column.items, dtype=object) for column in columns if column.kind == "text"]
    tables = _drop_target_columns(corpus)
    leading_columns = [*texts, *(table.iloc[:, :LEADING_COLUMN_COUNT] for table in tables if table.shape[1])]
    if not leading_columns:
        return
    leading_hashes = pd.util.hash_pandas_object(pd.concat(leading_columns, axis=1, ignore_index=True), index=False)
    rows = np.flatnonzero(leading_hashes.duplicated(keep=False))
    texts, tables = [text.iloc[rows] for text in texts], [table.iloc[rows] for table in tables]

    fractional_counts = sum(((table.to_numpy() % 1 > 0).sum(1) for table in tables), np.zeros(len(rows)))
    is_specific = fractional_counts >= MIN_FRACTIONAL_VALUES
    if numeric_only and manifest.has_column("text"):  # The values may be computed from a common phrase such as "Yeah."
        is_specific &= _get_long_text_mask(manifest.get_strings("text").iloc[rows])
    if not numeric_only and not manifest.has_column("audio"):
        for text in texts:
            is_specific |= _get_long_text_mask(text)
    if not is_specific.any():
        return

    cells = pd.concat([*texts, *tables], axis=1, ignore_index=True)[is_specific]
    groups = cells.index.to_series().groupby(pd.util.hash_pandas_object(cells, index=False))
    first_rows = groups.transform("first")[groups.transform("size") <= _get_max_group_size(len(manifest.ids))]
    yield from ((row, first_row) for row, first_row in first_rows.items() if row != first_row)


def _drop_target_columns(corpus: Corpus) -> list[pd.DataFrame]:
    """Return the feature tables without the columns that are named after a target."""
    target_names = {target.name.casefold() for target in corpus.targets}
    return [table.loc[:, ~table.columns.str.casefold().isin(target_names)] for table in corpus.inputs.tables.values()]


def _get_max_group_size(row_count: int) -> float:
    """Return the maximum number of equal rows that count as one utterance. Larger groups are a scripted sentence."""
    return min(MAX_GROUP_SIZE, max(2, row_count / 10))


def _get_long_text_mask(texts: pd.Series | np.ndarray) -> np.ndarray:
    """Return a mask of the texts with at least ``MIN_WORD_COUNT`` words."""
    return np.array([len(text.split()) >= MIN_WORD_COUNT for text in texts], bool)


def _digest_rows(table: pd.DataFrame) -> Iterator[str]:
    """Digest each row in the precision of the model's inputs, with one representation for zero and one for NaN."""
    for start in range(0, len(table), DIGEST_BATCH_SIZE):
        with np.errstate(over="ignore"):
            values = np.ascontiguousarray(table.iloc[start : start + DIGEST_BATCH_SIZE].to_numpy("<f4") + 0)
        values[np.isnan(values)] = np.nan
        yield from (hashlib.sha256(row).hexdigest()[:12] for row in values)


def _merge_near_equal(digests: pd.Series, distinct_rows: pd.DataFrame) -> pd.Series:
    """Replace each digest by that of the first of ``distinct_rows`` that equals its row up to rounding."""
    distinct_digests = digests[distinct_rows.index].to_numpy()
    replacements = pd.Series(distinct_digests[find_representatives(distinct_rows)], distinct_digests)
    return digests.mask(digests.isin(distinct_digests), digests.map(replacements))


def _compute_determined_fraction(digests: pd.Series, keys: np.ndarray) -> float:
    """Return the fraction of the repeated, non-empty ``keys`` whose rows all have one digest, or NaN without any."""
    is_repeated = pd.Series(keys).duplicated(keep=False).to_numpy() & (keys != "")
    return float((digests[is_repeated].groupby(keys[is_repeated]).nunique() == 1).mean())


def _find_informative_rows(values: pd.DataFrame) -> np.ndarray:
    """Return a mask of the rows that are not mostly missing, zero, imputed or the output of a failed extraction."""
    minimum, maximum = values.min(), values.max()
    is_nonzero = values.abs().gt(0) & (minimum < maximum)
    is_informative = is_nonzero & values.gt(minimum) & values.lt(maximum)
    for imputed_value in (values.mean(), values.median()):
        is_informative &= (values - imputed_value).abs().gt(1e-3 * values.std())
    # The last of a row of probabilities follows from the others.
    redundant_count = int(np.allclose(values.sum(axis=1).loc[is_nonzero.any(axis=1)], 1, atol=0.02))
    has_enough_values = is_nonzero.sum(axis=1) >= MIN_VALUE_COUNT + redundant_count
    min_informative_count = max(MIN_INFORMATIVE_COUNT, MIN_INFORMATIVE_FRACTION * (minimum < maximum).sum())
    return (has_enough_values & (is_informative.sum(axis=1) >= min_informative_count)).to_numpy()


def _has_chance_collisions(distinct_rows: pd.DataFrame) -> bool:
    """Return whether whole rows may be equal by chance, given how often distinct rows agree in half of the columns."""
    # A discrete column that only recodes another one would make the two halves dependent.
    codes = [pd.factorize(column)[0] for _, column in distinct_rows.items()]
    is_discrete = np.array([column.max() + 1 < (column >= 0).sum() for column in codes])
    is_recoded = is_discrete & pd.Series([column.tobytes() for column in codes]).duplicated().to_numpy()
    columns, collision_counts = distinct_rows.loc[:, ~is_recoded], []
    if columns.shape[1] < 2:
        return True
    for half in (columns.iloc[:, ::2], columns.iloc[:, 1::2]):
        sizes = pd.util.hash_pandas_object(half.dropna(how="all"), index=False).value_counts().to_numpy(float)
        collision_counts.append((sizes * (sizes - 1) / 2).sum())
    pair_count = len(distinct_rows) * (len(distinct_rows) - 1) / 2
    return any(collision_counts) and np.prod(np.add(collision_counts, 1)) > MAX_EXPECTED_COLLISIONS * pair_count


def find_representatives(distinct_rows: pd.DataFrame) -> np.ndarray:
    """Return, for each row, the index of the first row that equals it up to rounding, which may be the row itself.

    Close rows count only if the distances have a gap above them. Otherwise they are the low end of a continuum.

    >>> values = np.random.default_rng(0).normal(size=(4, 12))
    >>> find_representatives(pd.DataFrame(np.r_[values, values.round(2)])).tolist()
    [0, 1, 2, 3, 0, 1, 2, 3]
    """
    row_count = len(distinct_rows)
    # Outliers would inflate the standard deviations. A sparse column has none without its top values.
    deviations = distinct_rows.clip(*distinct_rows.quantile([0.02, 0.98]).to_numpy(), axis=1).std()
    deviations = deviations.where(deviations > 0, distinct_rows.std())
    scaled = ((distinct_rows - distinct_rows.mean()) / deviations).loc[:, deviations > 0].fillna(0).to_numpy()
    if not scaled.size:
        return np.arange(row_count)
    rows, neighbors = _find_neighbors(scaled)
    distances = np.sqrt(np.square(scaled[rows] - scaled[neighbors]).mean(1))
    is_close = distances <= MAX_DISTANCE
    control_count = np.count_nonzero(~is_close & (distances <= CONTROL_DISTANCE))
    # With few continuous columns, some rows may be close by chance without any at the control distance.
    continuous_count = (distinct_rows.nunique() > min(row_count / 3, MIN_CONTINUOUS_LEVELS)).sum()
    control_count += continuous_count < max(MIN_CONTINUOUS_COLUMNS, scaled.shape[1] / 2)
    if is_close.sum() < MIN_CLOSE_TO_CONTROL_RATIO * control_count:
        return np.arange(row_count)
    graph = coo_array((np.ones(is_close.sum()), (rows[is_close], neighbors[is_close])), shape=(row_count, row_count))
    components = connected_components(graph, directed=False)[1]
    _, first_rows, sizes = np.unique(components, return_index=True, return_counts=True)
    return first_rows[components] if sizes.max() <= MAX_COMPONENT_SIZE else np.arange(row_count)


def _find_neighbors(scaled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of pairs of rows that are nearest neighbors, within about ``CONTROL_DISTANCE``."""
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(scaled.shape[1], PROJECTION_SIZE)))[0]
    points = scaled @ basis / np.sqrt(basis.shape[1])
    neighbors = KDTree(points).query(points, k=NEIGHBOR_COUNT + 1, distance_upper_bound=CONTROL_DISTANCE)[1]
    rows, ranks = np.nonzero((neighbors < len(points)) & (neighbors != np.arange(len(points))[:, None]))
    return rows, neighbors[rows, ranks]
