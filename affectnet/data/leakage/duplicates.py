"""Rows that contain the same audio or features, or segments of the same recording."""

import copy
import json
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from affectnet.data.corpus import Corpus
from affectnet.data.leakage.feature_duplicates import FeatureDuplicates, find_equal_input_pairs
from affectnet.errors import ValidationIssue
from affectnet.io.audio.clips import Clip, load_fingerprints
from affectnet.io.audio.decoding import SAMPLE_RATE, digest_waveform
from affectnet.io.audio.fingerprint_index import MATCHER_VERSION, FingerprintIndex, select_central_peaks
from affectnet.io.audio.fingerprints import FINGERPRINT_VERSION, deserialize_fingerprints, serialize_fingerprints
from affectnet.io.audio.segment_columns import END_TOLERANCE_SECONDS, read_channels, read_times
from affectnet.io.cache import Cache, digest_json
from affectnet.io.normalization import normalize_text
from affectnet.io.tables.cells import is_missing

ALLOW_SHARED_AUDIO_HINT = "If a published split intends this, set data.allow_shared_audio to true."
# A landmark that occurs in more distinct recordings is a shared beep or jingle.
MAX_RECORDINGS_PER_LANDMARK = 5
# A checkpoint stores about 3 s of each training clip's fingerprint.
STORED_PEAK_COUNT = 64


class AudioInterval(NamedTuple):
    """The samples ``start:stop`` that manifest row ``row`` reads from ``source``, which is a digest or a path."""

    source: str
    start: float
    stop: float
    row: int

    def overlaps(self, other: "AudioInterval", allow_crosstalk: bool = False) -> bool:
        """Return whether the intervals overlap by more than a rounding error.

        With ``allow_crosstalk``, as for the turns of two speakers, they must share half of the shorter interval.
        """
        shorter_length = min(self.stop - self.start, other.stop - other.start)
        tolerance = min(END_TOLERANCE_SECONDS * SAMPLE_RATE, shorter_length)
        min_overlap = shorter_length / 2 if allow_crosstalk else tolerance
        return min(self.stop, other.stop) - max(self.start, other.start) >= min_overlap


class DuplicateIndex:
    """An index of the duplicate and overlapping rows of a corpus.

    Recordings are identified by their decoded samples, or by their paths if no feature reads audio. With
    ``detects_near_duplicates``, rows also match by acoustic fingerprint and by their values in a feature table.
    """

    def __init__(self, corpus: Corpus, cache: Cache, detects_near_duplicates: bool = True) -> None:
        self.detects_near_duplicates = detects_near_duplicates
        self._corpus, self._manifest = corpus, corpus.manifest
        # Digital silence has an empty digest. It is identical in every corpus, so it identifies nothing.
        self._clips = [(row, clip) for row, clip in corpus.inputs.clips if clip.recording.info.waveform_digest]
        self.reads_audio = any(column.kind == "audio" for column in corpus.inputs.columns.values())
        intervals: Iterable[AudioInterval] = []
        if self.reads_audio:
            intervals = [*self._get_clip_intervals(), *self._get_landmark_intervals(), *self._digest_segments(cache)]
        elif self._paths:
            intervals = self._get_path_intervals()
        self.intervals = sorted(intervals)
        self.audio_duplicates = AudioDuplicates(self._clips, cache) if self._clips else None
        self.feature_duplicates = FeatureDuplicates(corpus)

    def enable_near_duplicates(self) -> Self:
        """Return a copy that detects near duplicates."""
        index = copy.copy(self)
        index.detects_near_duplicates = True
        return index

    def find_audio_pairs(self) -> Iterator[tuple[int, int]]:
        """Yield enough pairs of row indices to connect all rows whose audio is equal or overlaps."""
        yield from self._find_overlapping_pairs(None)
        yield from self._pair_near_duplicate_audio()

    def find_feature_pairs(self, numeric_only: bool = False) -> Iterator[tuple[int, int]]:
        """Yield each row whose inputs duplicate an earlier row's, paired with that row.

        Without speakers and audio, only the inputs identify an utterance. Less specific feature rows then count too,
        and so do long texts unless ``numeric_only`` is set.
        """
        yield from self._pair_near_duplicates(self.feature_duplicates.find_groups())
        if not self.reads_audio and self._manifest.speakers is None and not self._manifest.placeholder_speakers:
            yield from find_equal_input_pairs(self._corpus, numeric_only)

    def find_identical_clips(self) -> Iterator[tuple[int, int]]:
        """Yield each row that has exactly the clip of an earlier row, paired with that row."""
        if not self.reads_audio:
            return
        first_rows: dict[tuple[str, float, float], int] = {}
        for source, start, stop, row in self.intervals:
            first_row = first_rows.setdefault((source, start, stop), row)
            if first_row != row:
                yield row, first_row

    def find_recording_pairs(self, row_mask: np.ndarray) -> Iterator[tuple[int, int]]:
        """Yield each row in ``row_mask``, paired with the first such row from the same recording."""
        by_digest = [(clip.recording.info.waveform_digest, row) for row, clip in self._clips]
        by_path = [(path, row) for row, path in enumerate(self._paths) if path]
        first_rows: dict[str, int] = {}
        for source, row in [*by_digest, *by_path]:
            if row_mask[row] and (first_row := first_rows.setdefault(source, row)) != row:
                yield row, first_row

    def find_shared_audio(self, partitions: np.ndarray) -> dict[int, int]:
        """Map each row whose audio overlaps that of a row in another partition to that row.

        Args:
            partitions: The name of each row's split or fold.
        """
        pairs = dict(self._find_overlapping_pairs(partitions))
        for row, other_row in self._pair_near_duplicate_audio():
            if partitions[row] != partitions[other_row] and pairs.get(other_row) != row:
                pairs.setdefault(row, other_row)
        return pairs

    def find_shared_features(self, partitions: np.ndarray) -> dict[int, int]:
        """Map each row whose features duplicate those of a row in another partition to that row."""
        pairs = self.find_feature_pairs(numeric_only=True)
        return {row: other_row for row, other_row in pairs if partitions[row] != partitions[other_row]}

    def check_partitions(self, partitions: np.ndarray) -> Iterator[ValidationIssue]:
        """Yield an issue for each duplicate that crosses ``partitions``, the splits or folds in the manifest."""
        manifest = self._manifest

        def create_issue(row: int, other_row: int, subject: str, hint: str) -> ValidationIssue:
            location = manifest.format_row_location(other_row)
            message = f"{subject} in {partitions[row]} here and in {partitions[other_row]} on {location}"
            return manifest.create_issue(row, message, f"{hint} {ALLOW_SHARED_AUDIO_HINT}")

        audio_pairs = self.find_shared_audio(partitions)
        for row, other_row in sorted(audio_pairs.items()):
            hint = "keep the recording in one partition, or set one row's split to 'unused'."
            yield create_issue(row, other_row, "the same recording is", hint)
        for row, other_row in sorted(self.find_shared_features(partitions).items()):
            if row not in audio_pairs and other_row not in audio_pairs:
                hint = "keep the rows of an utterance in one partition."
                yield create_issue(row, other_row, "the same features are", hint)
        split_recordings: dict[int, int] = {}
        for row, first_row in self.find_recording_pairs(manifest.unknown_speaker_mask):
            if partitions[row] != partitions[first_row] and row not in audio_pairs and first_row not in audio_pairs:
                split_recordings.setdefault(first_row, row)
        for first_row, row in split_recordings.items():
            hint = "keep each recording in one partition, or add the rows' speakers."
            yield create_issue(row, first_row, "segments of one recording are", hint)

    def _pair_near_duplicate_audio(self) -> Iterator[tuple[int, int]]:
        if self.audio_duplicates:
            yield from self._pair_near_duplicates(self.audio_duplicates.find_groups())

    def _pair_near_duplicates(self, groups: Iterable[list[int]]) -> Iterator[tuple[int, int]]:
        """Yield each row of each group, paired with the group's first row."""
        if self.detects_near_duplicates:
            for first_row, *other_rows in groups:
                yield from ((row, first_row) for row in other_rows)

    def _find_overlapping_pairs(self, partitions: np.ndarray | None) -> Iterator[tuple[int, int]]:
        """Sweep over the sorted intervals. With ``partitions``, yield one overlap across them per interval."""
        speakers = np.where(self._manifest.unknown_speaker_mask, "", self._manifest.speaker_labels)
        # By source, and then by partition and speaker, the interval that ends last so far.
        active_by_source: dict[str, dict[tuple[str | None, str], AudioInterval]] = {}
        for interval in self.intervals:
            partition = None if partitions is None else partitions[interval.row]
            speaker = speakers[interval.row]
            previous = active_by_source.get(interval.source, {})
            active = {key: other for key, other in previous.items() if other.stop > interval.start}
            for (other_partition, other_speaker), other in active.items():
                has_two_speakers = bool(speaker and other_speaker and speaker != other_speaker)
                if (partitions is None or other_partition != partition) and interval.overlaps(other, has_two_speakers):
                    yield interval.row, other.row
                    if partitions is not None:
                        break
            if interval.stop >= active.get((partition, speaker), interval).stop:
                active[partition, speaker] = interval
            active_by_source[interval.source] = active

    @cached_property
    def _paths(self) -> list[str]:
        """The normalised audio path of each row, which is empty if the cell is missing or only punctuation."""
        if not self._manifest.has_column("audio"):
            return []
        cells = self._manifest.get_strings("audio")
        cells = cells.mask(is_missing(cells) | ~cells.str.contains(r"[^-?. ]").to_numpy(bool), "")
        return [cell and os.path.normpath(normalize_text(cell).replace("\\", "/")) for cell in cells]

    def _get_clip_intervals(self) -> Iterator[AudioInterval]:
        """Yield each clip's interval, identified by the digest of its recording."""
        for row, clip in self._clips:
            yield AudioInterval(clip.recording.info.waveform_digest, clip.start, clip.stop, row)

    def _get_path_intervals(self) -> Iterator[AudioInterval]:
        """Yield each row's interval from its path and times, without reading the file."""
        manifest = self._manifest
        starts, ends = (seconds * SAMPLE_RATE for seconds in read_times(manifest, []))
        # Two speakers or channels of one file have distinct features, even in simultaneous speech.
        tracks = list(zip(read_channels(manifest, []), manifest.speaker_labels, strict=True))
        for row, path in enumerate(self._paths):
            if path:
                stop = math.inf if np.isnan(ends[row]) else ends[row]
                yield AudioInterval(f"{path} {tracks[row]}", np.nan_to_num(starts[row]), stop, row)

    def _get_landmark_intervals(self) -> Iterator[AudioInterval]:
        """Yield each clip's interval relative to its recording's landmark, which survives trimming and padding."""
        recordings = {
            (clip.recording.info.landmark_digest, clip.recording.info.waveform_digest) for _, clip in self._clips
        }
        recording_counts = Counter(landmark for landmark, _ in recordings)
        for row, clip in self._clips:
            landmark, peak_index = clip.recording.info.landmark_digest, clip.recording.info.peak_index
            is_specific = landmark and recording_counts[landmark] <= MAX_RECORDINGS_PER_LANDMARK
            if is_specific and clip.start <= peak_index < clip.stop:
                yield AudioInterval(landmark, clip.start - peak_index, clip.stop - peak_index, row)

    def _digest_segments(self, cache: Cache) -> Iterator[AudioInterval]:
        """Yield the segments that may also exist as a separate file of equal length, identified by their samples."""
        file_lengths = {clip.sample_count for _, clip in self._clips if clip.is_full_recording}
        segments = [
            (row, digest_json(["sound", clip.key]), clip)
            for row, clip in self._clips
            if not clip.is_full_recording and clip.sample_count in file_lengths
        ]
        clips_by_key = {key: clip for _, key, clip in sorted(segments, key=lambda segment: segment[2].sort_key)}
        digests = dict(cache.read(list(clips_by_key))) if clips_by_key else {}
        new_digests = {
            key: digest_waveform(clip.load()).encode() for key, clip in clips_by_key.items() if key not in digests
        }
        cache.write("length", new_digests)
        digests |= new_digests
        for row, key, clip in segments:
            if waveform_digest := digests[key].decode():
                yield AudioInterval(waveform_digest, 0, clip.sample_count, row)


class AudioDuplicates:
    """An acoustic fingerprint matcher for clips that differ only in gain, sample rate or codec.

    Args:
        clips: Each clip with its row index. There must be at least one.
        cache: The cache of the fingerprints and their matches.
    """

    def __init__(self, clips: Sequence[tuple[int, Clip]], cache: Cache) -> None:
        self._cache = cache
        clips_by_key = {clip.key: clip for _, clip in clips}
        # Sorted by key, so that the matches do not depend on the order of the rows.
        self._clips = [clips_by_key[key] for key in sorted(clips_by_key)]
        self._rows_by_key: dict[str, list[int]] = defaultdict(list)
        for row, clip in clips:
            self._rows_by_key[clip.key].append(row)

    def find_groups(self) -> Iterator[list[int]]:
        """Yield the row indices of each pair of matching clips."""
        for first_index, second_index in self._matches:
            first, second = self._clips[first_index], self._clips[second_index]
            # Overlapping segments of one file are compared by their times, which allows for crosstalk between channels.
            overlaps_in_time = first.start < second.stop and second.start < first.stop
            if first.recording.source != second.recording.source or not overlaps_in_time:
                yield sorted({*self._rows_by_key[first.key], *self._rows_by_key[second.key]})

    def serialize_fingerprints(self, rows: set[int]) -> str:
        """Serialize an excerpt of the fingerprint of each of ``rows``, for a checkpoint to store."""
        clips = [clip for clip in self._clips if not rows.isdisjoint(self._rows_by_key[clip.key])]
        fingerprints = load_fingerprints(clips, self._cache)
        return serialize_fingerprints([select_central_peaks(peaks, STORED_PEAK_COUNT) for peaks in fingerprints])

    def find_matching_rows(self, serialized: str) -> set[int]:
        """Return the indices of the rows that match a fingerprint in the output of ``serialize_fingerprints``."""
        if not serialized:
            return set()
        stored, fingerprints = deserialize_fingerprints(serialized), load_fingerprints(self._clips, self._cache)
        # Either clip may be a part of the other, and an index holds only the central peaks.
        indices = {index for index, _ in FingerprintIndex(stored).find_matches(fingerprints)}
        indices |= {index for _, index in FingerprintIndex(fingerprints).find_matches(stored)}
        return {row for index in indices for row in self._rows_by_key[self._clips[index].key]}

    @cached_property
    def _matches(self) -> list[list[int]]:
        """The matching pairs of indices into ``_clips``. They are cached, so a warm run reads no fingerprints."""
        if len(self._clips) < 2:
            return []
        key = digest_json(["fingerprint matches", FINGERPRINT_VERSION, MATCHER_VERSION, sorted(self._rows_by_key)])
        serialized = self._cache.get(key)
        if serialized is None:
            fingerprints = load_fingerprints(self._clips, self._cache)
            pairs = np.array(list(FingerprintIndex(fingerprints).find_matches(fingerprints)), int).reshape(-1, 2)
            serialized = json.dumps(np.unique(np.sort(pairs), axis=0).tolist()).encode()
            self._cache.write("length", {key: serialized})
        return json.loads(serialized)
