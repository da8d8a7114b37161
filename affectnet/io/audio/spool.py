"""A temporary store of decoded samples, through which all passes of a run share one decoding of each recording."""

import hashlib
import os
import struct
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

import numpy as np

# 149 hours of audio.
MAX_SPOOL_BYTES = 32 << 30
BLOCK_SAMPLES = 1 << 16
# /tmp is often held in memory, so large temporary files belong here unless TMPDIR is set.
DISK_DIRECTORY = "/var/tmp"
# The key, the size and the checksum of the value that follows.
_HEADER = struct.Struct("<16sII")

_live_spools: "weakref.WeakSet[Spool]" = weakref.WeakSet()


class Spool:
    """An append-only key-value store in an unnamed temporary file, which processes share after a fork.

    The file disappears with the last reference to this object, or when the process is killed. Every value can be
    recomputed, so a write that exceeds the size limit or fails is dropped.
    """

    def __init__(self) -> None:
        self._file = _create_file()
        if self._file:
            weakref.finalize(self, self._file.close)
        # The offset, size and checksum of each value in the first _indexed_size bytes of the file.
        self._index: dict[bytes, tuple[int, int, int]] = {}
        self._indexed_size = 0

    def __reduce__(self) -> tuple[Callable[[], "Spool"], tuple[()]]:
        """Unpickle as the receiving process's spool, which a forked worker shares with its parent."""
        return get_spool, ()

    def get(self, key: bytes) -> bytes | None:
        """Return the value of the 16-byte ``key``, or None if it is missing or incompletely written."""
        if key not in self._index:
            self.update_index()
        if not self._file or key not in self._index:
            return None
        offset, size, checksum = self._index[key]
        value = os.pread(self._file.fileno(), size, offset)
        return value if zlib.crc32(value) == checksum else None

    def put(self, key: bytes, value: bytes) -> None:
        """Append ``value``, unless the file would exceed ``MAX_SPOOL_BYTES`` or the disk space that is still free."""
        if not self._file or key in self._index:
            return
        with suppress(OSError):
            disk = os.fstatvfs(self._file.fileno())
            max_size = min(MAX_SPOOL_BYTES, disk.f_bavail * disk.f_frsize)
            if os.fstat(self._file.fileno()).st_size + _HEADER.size + len(value) <= max_size:
                os.writev(self._file.fileno(), [_HEADER.pack(key, len(value), zlib.crc32(value)), value])

    def update_index(self) -> None:
        """Index the values that any process has appended since the last call."""
        if not self._file:
            return
        offset, file_size = self._indexed_size, os.fstat(self._file.fileno()).st_size
        while (value_offset := offset + _HEADER.size) <= file_size:
            key, size, checksum = _HEADER.unpack(os.pread(self._file.fileno(), _HEADER.size, offset))
            self._index[key] = value_offset, size, checksum
            offset = value_offset + size
        self._indexed_size = offset


@dataclass(frozen=True)
class SpooledWaveform:
    """The blocks of one waveform in ``spool``. ``digest`` identifies its samples."""

    spool: Spool
    digest: str

    def read(self, start: int, stop: int) -> np.ndarray | None:
        """Return a new float32 array of the samples ``start:stop``, or None if the spool lacks any of them."""
        samples = np.empty(stop - start, np.float32)
        for block_start in range(start - start % BLOCK_SAMPLES, stop, BLOCK_SAMPLES):
            value = self.spool.get(self._get_key(block_start))
            if value is None:
                return None
            first, last = max(start, block_start), min(stop, block_start + BLOCK_SAMPLES)
            block = np.frombuffer(value, np.float32)
            samples[first - start : last - start] = block[first - block_start : last - block_start]
        return samples

    def write_through(self, chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield the consecutive ``chunks`` of the whole waveform as blocks, and store each block."""
        for index, block in enumerate(_regroup_into_blocks(chunks)):
            self.spool.put(self._get_key(index * BLOCK_SAMPLES), block.tobytes())
            yield block

    def _get_key(self, block_start: int) -> bytes:
        return hashlib.sha256(f"{self.digest}:{block_start}".encode()).digest()[:16]


def get_spool() -> Spool:
    """Return this process's spool, or a new one if nothing refers to the previous one any more."""
    spool = next(iter(_live_spools), None) or Spool()
    _live_spools.add(spool)
    return spool


def get_spool_directory() -> str | None:
    """Return the directory for large temporary files, or None for the default of ``tempfile``."""
    return DISK_DIRECTORY if "TMPDIR" not in os.environ and os.access(DISK_DIRECTORY, os.W_OK) else None


def _create_file() -> IO[bytes] | None:
    """Return an unnamed file to which processes append atomically, or None if the system cannot provide one."""
    with suppress(ImportError, OSError):
        import fcntl

        file = tempfile.TemporaryFile(buffering=0, dir=get_spool_directory())  # noqa: SIM115
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
        return file
    return None


def _regroup_into_blocks(chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield the samples of ``chunks`` in float32 blocks of ``BLOCK_SAMPLES``. The last block may be shorter."""
    pending: list[np.ndarray] = []
    pending_count = 0
    for chunk in chunks:
        while pending_count + chunk.size >= BLOCK_SAMPLES:
            head, chunk = np.split(chunk, [BLOCK_SAMPLES - pending_count])
            yield np.concatenate([*pending, head], dtype=np.float32)
            pending, pending_count = [], 0
        pending.append(chunk)
        pending_count += chunk.size
    if pending_count:
        yield np.concatenate(pending, dtype=np.float32)
