"""Hashing, validation and loading of recordings. Validation precedes the loading of any model, and is cached."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np
import torch

from affectnet.errors import InputError
from affectnet.io.audio.containers import AudioError
from affectnet.io.audio.decoding import (
    SAMPLE_RATE,
    AudioInfo,
    AudioSource,
    DownmixConfig,
    SampleArray,
    decode_chunks,
    join_chunks,
    scan_audio,
)
from affectnet.io.audio.fingerprints import compute_fingerprint, get_fingerprint_key
from affectnet.io.audio.formats import get_cache_key_fields
from affectnet.io.audio.spool import Spool, SpooledWaveform, get_spool
from affectnet.io.cache import Cache, digest_file, digest_json
from affectnet.runtime.prefetch import prefetch_map
from affectnet.runtime.progress import create_progress_bar

# Part of every audio cache key: increment it when the decoded samples of a file change.
DECODER_VERSION = 1
# The label of AudioInfo and fingerprint entries in the cache.
CACHE_STEP = "length"
ENTRIES_PER_COMMIT = 512
FILES_PER_TASK = 64
# Either amount of work takes longer than starting a process.
FILES_PER_WORKER, BYTES_PER_WORKER = 200, 5_000_000
MAX_WORKERS = 16
# A longer recording is fingerprinted later, so that its check takes bounded memory.
MAX_FINGERPRINTED_SAMPLES = 60 * SAMPLE_RATE

# A recording and its 1-based channel, or None for the mix of all channels.
SourceChannel = tuple[AudioSource, int | None]
# The size in bytes and the modification time in nanoseconds.
FileStamp = tuple[int, int]


@dataclass(frozen=True)
class Recording:
    """A validated recording.

    Attributes:
        source: The file or in-memory recording.
        content_digest: The cache key of the decoded waveform.
        info: The result of ``scan_audio``.
        file_stamp: The state of the file when it was hashed, to detect a later modification.
        spooled: The decoded samples, as far as this run has stored them. Only those of a file on disk are stored.
    """

    source: AudioSource
    content_digest: str
    info: AudioInfo
    file_stamp: FileStamp
    spooled: SpooledWaveform | None = field(default=None, compare=False)

    @property
    def path(self) -> Path:
        """The path of the file, or the name of the in-memory recording."""
        return Path(str(self.source))

    @property
    def sample_count(self) -> int:
        return self.info.sample_count

    def read_spooled(self, start: int, stop: int) -> np.ndarray | None:
        """Return the samples ``start:stop`` if the spool has them."""
        with _detect_modification(self):
            return self.spooled.read(start, stop) if self.spooled else None

    def decode_chunks(self) -> Iterator[np.ndarray]:
        """Yield the waveform in consecutive chunks, and store them in the spool."""
        chunks = decode_chunks(self.source, self.info.downmix)
        return self.spooled.write_through(chunks) if self.spooled else chunks


# The last decoded waveform by content digest. It serves a recording's other clips if the spool is full.
_last_decoded: dict[str, np.ndarray] = {}


def load_samples(recording: Recording, start: int, stop: int) -> np.ndarray:
    """Return a new array of the samples ``start:stop``. Decode the whole recording if the spool lacks them."""
    samples = recording.read_spooled(start, stop)
    if samples is not None:
        return samples
    waveform = _last_decoded.get(recording.content_digest)
    if waveform is None:
        _last_decoded.clear()
        with _detect_modification(recording):
            waveform = join_chunks(recording.decode_chunks(), recording.sample_count)
        _last_decoded[recording.content_digest] = waveform
    return waveform[start:stop].copy()


class RecordingReader:
    """A streaming reader of sample ranges, in bounded memory.

    If the spool lacks a recording, it is decoded once provided that the ranges are sorted by start.
    """

    def __init__(self) -> None:
        self._recording: Recording | None = None
        self._chunks: Iterator[np.ndarray] = iter(())
        self._buffer = np.empty(0, np.float32)
        self._buffer_end = 0

    def read(self, recording: Recording, start: int, stop: int) -> np.ndarray:
        """Return the samples ``start:stop`` of ``recording``."""
        if (spooled_samples := recording.read_spooled(start, stop)) is not None:
            return spooled_samples
        if recording != self._recording or start < self._buffer_end - self._buffer.size:
            self._recording = recording
            self._chunks = recording.decode_chunks()
            self._buffer, self._buffer_end = np.empty(0, np.float32), 0
        chunks = [self._buffer]
        with _detect_modification(recording):
            while self._buffer_end < stop:
                chunk = next(self._chunks, None)
                if chunk is None:
                    raise AudioError(f"the recording ends before sample {stop}")
                self._buffer_end += chunk.size
                if self._buffer_end > start:
                    chunks.append(chunk)
        samples = np.concatenate(chunks) if len(chunks) > 1 else self._buffer
        self._buffer = samples[start - self._buffer_end :]
        return self._buffer[: stop - start]


def inspect_recordings(
    sources: list[SourceChannel], cache: Cache, with_fingerprints: bool = False
) -> dict[SourceChannel, Recording | str]:
    """Hash and validate recordings in parallel. A recording whose ``AudioInfo`` is cached is not decoded.

    The samples of the others go to the spool, from which the later passes of the run read them.

    Args:
        sources: The distinct recordings, each with its channel.
        cache: The store of ``AudioInfo`` and acoustic fingerprints.
        with_fingerprints: Also cache the fingerprint of each new, short recording, to avoid decoding it again.

    Returns:
        The ``Recording`` or an error message for each of ``sources``.
    """
    batches = batch_for_workers(sources)
    spool = get_spool()
    inspect_batch = partial(_inspect_batch, cache=cache, spool=spool, with_fingerprints=with_fingerprints)
    worker_count = count_workers([source for source, _ in sources])
    results: list[Recording | str] = []
    pending_entries: dict[str, bytes] = {}
    with create_progress_bar("Checking recordings", len(sources), "file") as progress:
        for batch_results, entries in prefetch_map(inspect_batch, batches, worker_count):
            results += batch_results
            pending_entries |= entries
            if len(pending_entries) >= ENTRIES_PER_COMMIT or len(results) == len(sources):
                cache.write(CACHE_STEP, pending_entries)
                pending_entries = {}
            spool.update_index()  # The workers of later passes inherit the index.
            progress.update(len(batch_results))
    return dict(zip(sources, results, strict=True))


def batch_for_workers[Item](items: Sequence[Item]) -> list[tuple[Item, ...]]:
    """Split ``items`` into batches of at most ``FILES_PER_TASK``, which are smaller if there are few items."""
    return list(batched(items, min(FILES_PER_TASK, len(items) // FILES_PER_TASK + 1)))


def count_workers(sources: Sequence[AudioSource]) -> int:
    """Return the number of worker processes for decoding ``sources``, or 0 to decode in this process."""
    if not all(isinstance(source, Path) for source in sources):  # A worker would send back a copy of the content.
        return 0
    useful_count = max(len(sources) // FILES_PER_WORKER, sum(map(_get_file_size, sources)) // BYTES_PER_WORKER)
    worker_count = min(torch.get_num_threads(), useful_count, MAX_WORKERS)
    return worker_count if worker_count > 1 else 0


def _inspect_batch(
    sources: Sequence[SourceChannel], cache: Cache, spool: Spool, with_fingerprints: bool
) -> tuple[list[Recording | str], dict[str, bytes]]:
    """Return the result for each of ``sources``, and the new cache entries, which the parent process writes."""
    results: dict[SourceChannel, Recording | str] = {}
    hashed_sources = []
    for source, channel in sources:
        try:
            source_digest, stamp = _hash_source(source)
        except FileNotFoundError:
            results[source, channel] = f"the recording {source} does not exist"
        except OSError as error:
            results[source, channel] = f"the recording {source} cannot be opened ({error.strerror})"
        else:
            info_key = digest_json(["survey", source_digest, channel])
            hashed_sources.append((source, channel, source_digest, stamp, info_key))

    cached_entries = dict(cache.read([info_key for *_, info_key in hashed_sources]))
    new_entries = {}
    for source, channel, source_digest, stamp, info_key in hashed_sources:
        if info_key in cached_entries:
            info, waveform = AudioInfo.from_dict(json.loads(cached_entries[info_key])), None
        else:
            try:
                max_samples = MAX_FINGERPRINTED_SAMPLES if with_fingerprints else 0
                info, waveform = _scan_into_spool(source, channel, source_digest, spool, max_samples)
            except (AudioError, OSError) as error:
                results[source, channel] = f"the recording {source} cannot be decoded ({error})"
                continue
            new_entries[info_key] = json.dumps(info.to_dict()).encode()
        content_digest = _get_content_digest(source_digest, info)
        if waveform is not None:
            fingerprint_key = get_fingerprint_key(content_digest, 0, info.sample_count)
            new_entries[fingerprint_key] = compute_fingerprint(waveform).tobytes()
        spooled = _locate_in_spool(source, source_digest, info.downmix, spool)
        results[source, channel] = Recording(source, content_digest, info, stamp, spooled)
    return [results[source] for source in sources], new_entries


def _scan_into_spool(
    source: AudioSource, channel: int | None, source_digest: str, spool: Spool, max_samples: int
) -> tuple[AudioInfo, np.ndarray | None]:
    """Return the result of ``scan_audio``, and the waveform if it has at most ``max_samples``."""
    retained_chunks: list[np.ndarray] = []

    def store_chunks(downmix: DownmixConfig, chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        retained_chunks.clear()
        spooled, sample_count = _locate_in_spool(source, source_digest, downmix, spool), 0
        for chunk in spooled.write_through(chunks) if spooled else chunks:
            sample_count += chunk.size
            if sample_count <= max_samples:
                retained_chunks.append(chunk)
            yield chunk

    info = scan_audio(source, channel, store_chunks)
    return info, join_chunks(retained_chunks, info.sample_count) if info.sample_count <= max_samples else None


def _locate_in_spool(
    source: AudioSource, source_digest: str, downmix: DownmixConfig, spool: Spool
) -> SpooledWaveform | None:
    """Return the spool's entry for a file's waveform under ``downmix``, or None for an in-memory recording."""
    return SpooledWaveform(spool, f"{source_digest} {downmix}") if isinstance(source, Path) else None


def _hash_source(source: AudioSource) -> tuple[str, FileStamp]:
    """Return the digest of the undecoded content, and the file stamp from before it was read."""
    if isinstance(source, SampleArray):
        sample_hash = hashlib.sha256()
        for channel in range(source.values.shape[1]):
            for block in source.iter_blocks(channel):
                sample_hash.update(block.data)
        fields = ["array", DECODER_VERSION, source.sample_rate, source.values.shape, sample_hash.hexdigest()]
        return digest_json(fields), _get_file_stamp(source)
    if isinstance(source, Path) and not source.is_file():
        raise FileNotFoundError(source)
    stamp = _get_file_stamp(source)
    file_digest = digest_file(source) if isinstance(source, Path) else hashlib.sha256(source.content).hexdigest()
    return digest_json(["audio", DECODER_VERSION, file_digest, *get_cache_key_fields(source)]), stamp


def _get_content_digest(source_digest: str, info: AudioInfo) -> str:
    """Return the cache key of the waveform, which is ``source_digest`` unless decoding applies a correction."""
    if info.has_gaps or info.downmix != DownmixConfig():
        return digest_json([source_digest, info.downmix.to_dict()])
    return source_digest


@contextmanager
def _detect_modification(recording: Recording) -> Iterator[None]:
    """Raise ``InputError`` if the file changed since it was hashed, as results would be cached under a stale key."""
    try:
        yield
        is_unchanged = _get_file_stamp(recording.source) == recording.file_stamp
    except (AudioError, OSError):
        is_unchanged = False
    if not is_unchanged:
        raise InputError(f"{recording.path} was changed or deleted during the run. Run the command again.")


def _get_file_stamp(source: AudioSource) -> FileStamp:
    if not isinstance(source, Path):
        return 0, 0
    status = source.stat()
    return status.st_size, status.st_mtime_ns


def _get_file_size(source: AudioSource) -> int:
    try:
        return _get_file_stamp(source)[0]
    except (OSError, ValueError):  # _inspect_batch reports an invalid path with its row.
        return 0
