"""Near-duplicate search over acoustic fingerprints, in near-linear time.

An inverted index of hashed peak triplets proposes candidates with their time offset, and each candidate is then
verified on the aligned peaks. The index entries and the candidates per clip are both bounded.
"""

from collections.abc import Iterator, Sequence
from itertools import batched, combinations
from typing import NamedTuple

import numpy as np
import pandas as pd

from affectnet.io.audio.fingerprints import ATTENUATION, FREQUENCY, TIME

# Part of the cache key of the matches: increment it when they would change.
MATCHER_VERSION = 1
# Each peak forms a triplet with every pair of the next four.
TRIPLET_OFFSETS = np.array([(0, *pair) for pair in combinations(range(1, 5), 2)])
# The harmonics of one instant carry little more than the pitch, so they do not form a triplet.
MIN_TRIPLET_MS = 24
HASH_STEP_MS, HASH_STEP_HZ = 16, 24
# Only the central peaks of a reference are indexed, while every peak of a query is looked up.
INDEXED_PEAK_COUNT = 40
MAX_HITS_PER_HASH, MAX_CANDIDATES, MIN_VOTES = 16, 8, 2
OFFSET_STEP_MS = 32
BATCH_SIZE = 256
TOLERANCE_MS, TOLERANCE_HZ, TOLERANCE_DB = 5, 4, 8
MAX_VERIFIED_PEAKS = 256
# A match needs MATCH_MARGIN + MIN_MATCH_RATE * peak_count peaks, so short clips need a higher rate.
MIN_MATCH_RATE, MATCH_MARGIN, MIN_MATCH_COUNT = 0.3, 5, 9
# Each third of the clip and its strongest peaks must match too: a shared jingle or room tone is not a duplicate.
MIN_PART_MATCH_RATE = 0.15
# The matched peaks must differ by one gain. With crosstalk between two microphones, it changes at each turn.
MIN_EQUAL_GAIN_RATE = 0.75
# Matches at few instants or few frequencies are one vowel, or a periodic signal.
MIN_DISTINCT_TIMES, MIN_DISTINCT_FREQUENCIES = 4, 6


class Triplets(NamedTuple):
    """Parallel arrays: each triplet's hash, the index of its fingerprint, and its time in ms."""

    hashes: np.ndarray
    clips: np.ndarray
    times: np.ndarray


class FingerprintIndex:
    """An inverted index over one or more reference fingerprints."""

    def __init__(self, references: Sequence[np.ndarray]) -> None:
        self._references = references
        excerpts = [select_central_peaks(peaks, INDEXED_PEAK_COUNT) for peaks in references]
        hashes, clips, times = map(np.concatenate, zip(*_hash_batches(excerpts), strict=True))
        order = np.argsort(hashes, kind="stable")
        self._triplets = Triplets(hashes[order], clips[order], times[order])

    def find_matches(self, queries: Sequence[np.ndarray]) -> Iterator[tuple[int, int]]:
        """Yield (query index, reference index) where one clip is a copy of the other or of a part of it."""
        for triplets in _hash_batches(queries):
            for query, reference, offset_ms in self._find_candidates(triplets):
                query_peaks, reference_peaks = queries[query], self._references[reference]
                if query_peaks is not reference_peaks and is_same_audio(query_peaks, reference_peaks, offset_ms):
                    yield query, reference

    def _find_candidates(self, triplets: Triplets) -> list[list[int]]:
        """Return the query index, reference index and time offset of the pairs with the most votes."""
        order = np.argsort(triplets.hashes)  # Sorted lookups are cache-friendly.
        starts, stops = (self._triplets.hashes.searchsorted(triplets.hashes[order], side) for side in ("left", "right"))
        hit_counts = (stops - starts).clip(max=MAX_HITS_PER_HASH)
        lookups, hits = np.repeat(order, hit_counts), _concatenate_ranges(starts, hit_counts)
        offsets = triplets.times[lookups] - self._triplets.times[hits]
        votes = pd.DataFrame({"query": triplets.clips[lookups], "reference": self._triplets.clips[hits]})
        votes = votes.assign(offset=offsets, offset_bin=(offsets + OFFSET_STEP_MS // 2) // OFFSET_STEP_MS)
        candidates = votes.groupby(["query", "reference", "offset_bin"])["offset"].agg(["size", "median"]).reset_index()
        candidates = candidates[candidates["size"] >= MIN_VOTES].sort_values("size", ascending=False, kind="stable")
        candidates = candidates.drop_duplicates(["query", "reference"]).groupby("query").head(MAX_CANDIDATES)
        return candidates[["query", "reference", "median"]].to_numpy(int).tolist()


def select_central_peaks(fingerprint: np.ndarray, peak_count: int) -> np.ndarray:
    """Return at most ``peak_count`` consecutive peaks from the middle, which trimming is least likely to remove."""
    return fingerprint[max(len(fingerprint) - peak_count, 0) // 2 :][:peak_count]


def is_same_audio(first: np.ndarray, second: np.ndarray, offset_ms: int) -> bool:
    """Return whether the fingerprint with fewer peaks occurs in the other, if ``first`` lags by ``offset_ms``."""
    if len(first) > len(second):
        first, second, offset_ms = second, first, -offset_ms
    peaks = first[:: len(first) // MAX_VERIFIED_PEAKS + 1]
    required_count = max(MIN_MATCH_COUNT, MATCH_MARGIN + MIN_MATCH_RATE * len(peaks))
    # The votes give the offset only approximately, so the search is wider than the tolerance.
    times = peaks[:, TIME] - offset_ms
    starts = second[:, TIME].searchsorted(times - 3 * TOLERANCE_MS)
    neighbor_counts = second[:, TIME].searchsorted(times + 3 * TOLERANCE_MS, "right") - starts
    indices = np.repeat(np.arange(len(peaks)), neighbor_counts)
    differences = peaks[indices] - second[_concatenate_ranges(starts, neighbor_counts)]
    is_close = np.abs(differences[:, FREQUENCY]) <= TOLERANCE_HZ
    if is_close.sum() < required_count:
        return False
    deviations = np.abs(differences - np.median(differences[is_close], axis=0))
    is_close &= deviations[:, TIME] <= TOLERANCE_MS
    is_matched = np.bincount(indices[is_close], minlength=len(peaks)) > 0
    strongest = np.argsort(peaks[:, ATTENUATION], kind="stable")[: len(peaks) // 3]
    return bool(
        is_matched.sum() >= required_count
        and (deviations[is_close, ATTENUATION] <= TOLERANCE_DB).mean() >= MIN_EQUAL_GAIN_RATE
        and all(part.mean() >= MIN_PART_MATCH_RATE for part in (*np.array_split(is_matched, 3), is_matched[strongest]))
        and len(np.unique(peaks[is_matched, TIME] // MIN_TRIPLET_MS)) >= MIN_DISTINCT_TIMES
        and _count_clusters(peaks[is_matched, FREQUENCY], TOLERANCE_HZ) >= MIN_DISTINCT_FREQUENCIES
    )


def _hash_batches(fingerprints: Sequence[np.ndarray]) -> Iterator[Triplets]:
    """Yield the triplets of ``BATCH_SIZE`` fingerprints at a time, which bounds the temporary arrays."""
    for indices in batched(range(len(fingerprints)), BATCH_SIZE):
        batch = [fingerprints[index] for index in indices]
        peaks, clips = np.concatenate(batch), np.repeat(np.array(indices, np.int32), list(map(len, batch)))
        members = (np.arange(len(peaks))[:, None, None] + TRIPLET_OFFSETS).reshape(-1, 3)
        members = members[members[:, 2] < len(peaks)]
        first, last = members[:, 0], members[:, 2]
        members = members[(clips[first] == clips[last]) & (peaks[last, TIME] - peaks[first, TIME] >= MIN_TRIPLET_MS)]
        # Simultaneous harmonics have no stable time order, so the hash takes the peaks in frequency order.
        members = np.take_along_axis(members, np.argsort(peaks[members, FREQUENCY], axis=1, kind="stable"), axis=1)
        times, frequencies = peaks[members, TIME], peaks[members, FREQUENCY] // HASH_STEP_HZ
        intervals = (np.diff(times, axis=1) + HASH_STEP_MS // 2) // HASH_STEP_MS % 256
        hashes = np.concatenate([frequencies, intervals], axis=1) @ 256 ** np.arange(5, dtype=np.int64)
        yield Triplets(hashes, clips[members[:, 0]], times[:, 0].copy())


def _concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Concatenate ``range(start, start + length)`` for each pair.

    >>> _concatenate_ranges(np.array([5, 0, 2]), np.array([2, 0, 1])).tolist()
    [5, 6, 2]
    """
    return np.repeat(starts - lengths.cumsum() + lengths, lengths) + np.arange(lengths.sum())


def _count_clusters(values: np.ndarray, min_gap: int) -> int:
    """Count the clusters of ``values`` that are separated by more than ``min_gap``."""
    return 1 + int((np.diff(np.sort(values)) > min_gap).sum())
