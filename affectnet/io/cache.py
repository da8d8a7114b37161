"""Content-addressed cache on SQLite. Each write is a transaction, so interrupted and concurrent runs are safe."""

import hashlib
import json
import os
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import batched
from pathlib import Path

import numpy as np
import platformdirs

from affectnet.errors import InputError

FORMAT_VERSION = 1
LOCK_TIMEOUT_SECONDS = 600
READ_ONLY_TIMEOUT_SECONDS = 1
KEYS_PER_QUERY = 256


def digest_json(value: object) -> str:
    """Return the SHA-256 hex digest of a JSON-serializable value, independent of the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def digest_file(path: Path) -> str:
    """Return the SHA-256 hex digest of a file, or of the relative paths and contents of a directory's files.

    Hidden files and directories are excluded.
    """
    if path.is_dir():
        files = (file.relative_to(path) for file in path.rglob("*") if file.is_file())
        visible_files = (file for file in files if not any(part.startswith(".") for part in file.parts))
        return digest_json({file.as_posix(): digest_file(path / file) for file in visible_files})
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def pack_vectors(vectors: np.ndarray) -> bytes:
    """Serialize an array [layers, width] as its shape in uint32 and its values in float32, both little-endian."""
    return np.array(vectors.shape, "<u4").tobytes() + vectors.astype("<f4", copy=False).tobytes()


def unpack_vectors(packed: bytes) -> np.ndarray:
    """Deserialize the output of ``pack_vectors`` into a read-only array [layers, width]."""
    shape = np.frombuffer(packed, "<u4", count=2).tolist()
    return np.frombuffer(packed, "<f4", offset=8).reshape(shape)


class Cache:
    """A persistent key-value store of bytes. An entry with an invalid checksum is a cache miss.

    Args:
        directory: The directory of the database. Defaults to ``$AFFECTNET_CACHE``, or to the user's cache directory.
    """

    def __init__(self, directory: Path | None = None) -> None:
        self.path = _get_database_path(directory)
        with self._connect() as database:
            database.execute("PRAGMA page_size = 16384")
            database.execute(
                "CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, step TEXT, checksum INTEGER, value BLOB)"
            )

    def find_missing_keys(self, keys: Sequence[str]) -> list[str]:
        """Return the ``keys`` that have no entry, in their original order. Checksums are not verified."""
        cached_keys = {key for (key,) in self._select_rows("key", keys)}
        return [key for key in keys if key not in cached_keys]

    def read(self, keys: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        """Yield the key and value of each valid entry among ``keys``, in arbitrary order."""
        for key, checksum, value in self._select_rows("key, checksum, value", keys):
            if isinstance(value, bytes) and checksum == _compute_checksum(key, value):
                yield key, value

    def get(self, key: str) -> bytes | None:
        """Return the value of ``key``, or None on a cache miss."""
        return dict(self.read([key])).get(key)

    def write(self, step: str, entries: Mapping[str, bytes]) -> None:
        """Store ``entries`` atomically, under the label ``step`` by which ``affectnet cache`` lists them."""
        rows = [(key, step, _compute_checksum(key, value), value) for key, value in entries.items()]
        if rows:
            with self._connect() as database:
                database.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?)", rows)

    def summarize_steps(self) -> list[tuple[str, int, int]]:
        """Return the label, entry count and byte count of each step, in descending order of size."""
        with self._connect() as database:
            # LIMIT prevents subquery flattening, so that SQLite sorts the sizes and not the values.
            query = "SELECT step, count(*), sum(size) FROM (SELECT step, length(value) AS size FROM entries LIMIT -1)"
            return database.execute(f"{query} GROUP BY step ORDER BY 3 DESC").fetchall()

    def delete_steps(self, steps: Sequence[str]) -> int:
        """Delete the entries of ``steps``, reclaim their disk space, and return their count."""
        with self._connect() as database:
            # With secure_delete, SQLite would first copy every deleted page to the journal.
            database.execute("PRAGMA secure_delete = OFF")
            deleted_count = database.executemany("DELETE FROM entries WHERE step = ?", zip(steps)).rowcount
            database.commit()
            database.execute("VACUUM")
        return deleted_count

    def _select_rows(self, columns: str, keys: Sequence[str]) -> Iterable[tuple]:
        with self._connect() as database:
            for batch in batched(keys, KEYS_PER_QUERY):
                query = f"SELECT {columns} FROM entries WHERE key IN ({','.join('?' * len(batch))})"
                yield from database.execute(query, batch).fetchall()

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=LOCK_TIMEOUT_SECONDS)) as database, database:
                yield database
        except (sqlite3.Error, OSError) as error:
            raise InputError(
                f"The cache {self.path} cannot be used ({error}). Free disk space, set data.cache_dir to a writable "
                "directory, or delete the file if it is corrupt."
            ) from error


class MemoryCache(Cache):
    """An in-memory cache over a read-only view of the database in ``directory``, which may be missing or locked."""

    def __init__(self, directory: Path | None = None) -> None:
        self.path = _get_database_path(directory)
        self._entries: dict[str, bytes] = {}
        self._is_database_readable = os.access(self.path, os.R_OK)

    def find_missing_keys(self, keys: Sequence[str]) -> list[str]:
        return super().find_missing_keys([key for key in keys if key not in self._entries])

    def read(self, keys: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        yield from [(key, self._entries[key]) for key in keys if key in self._entries]
        yield from super().read([key for key in keys if key not in self._entries])

    def write(self, step: str, entries: Mapping[str, bytes]) -> None:
        self._entries |= entries

    def _select_rows(self, columns: str, keys: Sequence[str]) -> Iterable[tuple]:
        if keys and self._is_database_readable:
            try:
                yield from super()._select_rows(columns, keys)
            except sqlite3.Error:  # Every entry can be recomputed, so a database error is only a cache miss.
                self._is_database_readable = False

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        uri = f"{self.path.absolute().as_uri()}?mode=ro"
        with closing(sqlite3.connect(uri, timeout=READ_ONLY_TIMEOUT_SECONDS, uri=True)) as database:
            yield database


def _get_database_path(directory: Path | None) -> Path:
    directory = directory or Path(os.environ.get("AFFECTNET_CACHE") or platformdirs.user_cache_dir("affectnet"))
    return directory.expanduser() / f"cache-v{FORMAT_VERSION}.sqlite"


def _compute_checksum(key: str, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(key.encode()))
