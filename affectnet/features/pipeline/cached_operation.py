"""Application of an operation to a column through the cache, and the lifetime of the operation's model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any, override

import torch
from tqdm import tqdm

from affectnet.errors import InputError, raise_for_issues
from affectnet.features.pipeline.inputs import Column, get_content_key
from affectnet.features.pipeline.loading import iterate_chunks, sort_rows
from affectnet.io.cache import Cache, digest_json
from affectnet.io.config.arguments import is_serializable
from affectnet.io.manifest import Manifest
from affectnet.io.operation import Failure, Operation
from affectnet.io.pretrained import Pretrained
from affectnet.runtime.distributed import get_rank, get_world_size, run_on_all_ranks
from affectnet.runtime.progress import create_progress_bar

# Receives serialised results by row index.
StoreResults = Callable[[Mapping[int, bytes | Failure]], None]


class Loader:
    """Loads an operation for each unit of work and unloads it afterwards, so that one model is in memory at a time."""

    def __init__(self, operation: Operation) -> None:
        self.operation = operation

    def get_key_fields(self, cache: Cache) -> dict[str, Any]:
        """Return the operation's cache key fields, and record the settings that they reflect."""
        key_fields = self.operation.get_cache_key_fields(cache)
        self._keyed_settings = self._snapshot_settings()
        return key_fields

    @contextmanager
    def load_operation(self, name: str, device: torch.device) -> Iterator[None]:
        """Keep the operation loaded on ``device`` within this context. ``name`` is for error messages."""
        if self._snapshot_settings() != self._keyed_settings:  # The results would be cached under an outdated key.
            raise InputError(f"The settings of {name!r} changed during the run. Start it again.")
        with self.operation.ignore_attribute_changes():
            self.operation.load(device)
            try:
                yield
            finally:
                self.operation.unload()
                torch.cuda.empty_cache()

    def _snapshot_settings(self) -> list[dict[str, Any]]:
        arguments, hashes = self.operation.get_arguments(), self.operation.hash_attributes()
        return [
            {name: value for name, value in arguments.items() if is_serializable(value)},
            {name: hashes[name] for name in self.operation.get_changed_attributes()},
        ]


class PersistentLoader(Loader):
    """Keeps an operation loaded until ``release``. It also keeps the key fields, which may hash all the weights."""

    def __init__(self, operation: Operation) -> None:
        super().__init__(operation)
        self._key_fields: dict[str, Any] | None = None
        self._exit_stack: ExitStack | None = None

    @override
    def get_key_fields(self, cache: Cache) -> dict[str, Any]:
        self._key_fields = self._key_fields or super().get_key_fields(cache)
        return self._key_fields

    @contextmanager
    def load_operation(self, name: str, device: torch.device) -> Iterator[None]:
        if self._exit_stack is None:
            exit_stack = ExitStack()
            with disable_transformers_progress() if isinstance(self.operation, Pretrained) else nullcontext():
                exit_stack.enter_context(super().load_operation(name, device))
            self._exit_stack = exit_stack
        try:
            yield
        except BaseException:
            self.release()  # Interrupted work may have left the operation in an inconsistent state.
            raise

    def release(self) -> None:
        """Unload the operation, and discard its key fields."""
        exit_stack = self._exit_stack
        self._exit_stack = self._key_fields = None
        if exit_stack:
            exit_stack.close()


_active_loaders: ContextVar[tuple[PersistentLoader, ...]] = ContextVar("active_loaders", default=())


@contextmanager
def use_loaders(loaders: Iterable[PersistentLoader]) -> Iterator[None]:
    """Make the pipelines that are created within this context load their operations through ``loaders``."""
    token = _active_loaders.set(tuple(loaders))
    try:
        yield
    finally:
        _active_loaders.reset(token)


class CachedOperation[OperationType: Operation](ABC):
    """An operation bound to its input column and to the cache. Rows with equal content are computed once.

    Attributes:
        key_fields: The operation's part of each cache key.
        failures: The failure for each key that could not be computed.
        progress_verb: The first words of the progress bar's label.
        tolerates_failures: Whether to continue after a failed row instead of raising an error.
    """

    progress_verb = "Extracting"
    tolerates_failures = False

    def __init__(self, name: str, operation: OperationType, column: Column, manifest: Manifest, cache: Cache) -> None:
        self.name = name
        self.operation = operation
        self.column = column
        self.manifest = manifest
        self.cache = cache
        persistent_loaders = (loader for loader in _active_loaders.get() if loader.operation is operation)
        self._loader = next(persistent_loaders, None) or Loader(operation)
        self.key_fields = self._loader.get_key_fields(cache)
        self.failures: dict[str, Failure] = {}

    @cached_property
    def keys(self) -> list[str]:
        """The base key of each row. Its entry may be stored under a variant's key. The column must be materialised."""
        return list(self._compute_keys({}, range(len(self.column.items))))

    @property
    def cache_label(self) -> str:
        """The name under which ``affectnet cache`` lists the entries."""
        model_suffix = f" {self.operation.model}" if isinstance(self.operation, Pretrained) else ""
        return self.operation.stored_name + model_suffix

    def fill_cache(self, device: torch.device) -> None:
        """Compute all rows that the cache lacks, divided among the ranks. Every rank must call this."""
        self.column.materialize(device)
        # The ranks agree on the missing keys before any of them writes, so that the work is divided evenly.
        missing_keys = set().union(*run_on_all_ranks(lambda: self._find_missing_keys(list(self._rows_by_key))))
        local_keys = [key for key in self._rows_by_key if key in missing_keys][get_rank() :: get_world_size()]

        def compute_local_keys() -> dict[str, Failure]:
            self._compute_entries(self._find_missing_keys(local_keys), device)
            return self.failures

        for failures in run_on_all_ranks(compute_local_keys):
            self.failures |= failures

    @abstractmethod
    def _compute_rows(self, rows: list[int], inputs: list[Any], store: StoreResults) -> None:
        """Apply the loaded operation to the ``inputs`` of ``rows``, and pass the serialised results to ``store``."""

    def _validate_entry(self, key: str, entry: bytes) -> bytes | None:
        """Return the value to use for a cache entry, or None to recompute it."""
        return entry

    @cached_property
    def _rows_by_key(self) -> dict[str, list[int]]:
        """The rows to compute, grouped by key, in processing order."""
        return self._group_rows(range(len(self.keys)))

    def _group_rows(self, rows: Sequence[int]) -> dict[str, list[int]]:
        rows_by_key: dict[str, list[int]] = {}
        for row in sort_rows(self.column, rows):
            rows_by_key.setdefault(self.keys[row], []).append(row)
        return rows_by_key

    def _compute_keys(self, variant: dict[str, Any], rows: Iterable[int]) -> Iterator[str]:
        # The kind distinguishes a parse from a text. Both are strings, and some operations read either.
        prefix = digest_json([self.key_fields | variant, self.column.kind])
        return (digest_json([prefix, get_content_key(self.column.items[row])]) for row in rows)

    def _map_variant_keys(self, variant: dict[str, Any], keys: Collection[str]) -> dict[str, str]:
        """Return a mapping from the key of each entry under ``variant`` to its base key in ``keys``."""
        variant_keys = self._compute_keys(variant, (self._rows_by_key[key][0] for key in keys)) if variant else keys
        return dict(zip(variant_keys, keys, strict=True))

    def _find_missing_keys(self, keys: Sequence[str]) -> Sequence[str]:
        """Return those of ``keys`` that have no entry under any variant."""
        for variant in self.operation.get_cache_variants():
            base_keys = self._map_variant_keys(variant, keys)
            keys = [base_keys[key] for key in self.cache.find_missing_keys(list(base_keys))]
        return keys

    def _read_all_entries(self, device: torch.device) -> Iterator[tuple[str, bytes]]:
        """Fill the cache, and yield every key with its entry. Every rank must call this."""
        self.fill_cache(device)
        return self._read_entries(list(self._rows_by_key), device)

    def _read_entries(self, keys: Sequence[str], device: torch.device) -> Iterator[tuple[str, bytes]]:
        """Yield each of ``keys`` that has not failed, with its entry.

        Entries that are corrupt, or that a rank on another node wrote to its local cache, are recomputed.
        """
        unread_keys = dict.fromkeys(keys)
        for is_retry in (False, True):
            if is_retry:
                self._compute_entries(list(unread_keys), device)
            for variant in self.operation.get_cache_variants():
                base_keys = self._map_variant_keys(variant, unread_keys)
                for variant_key, entry in self.cache.read(list(base_keys)):
                    key = base_keys[variant_key]
                    value = self._validate_entry(key, entry)
                    if value is not None:
                        del unread_keys[key]
                        yield key, value
                if not unread_keys:
                    return
        if unread_keys.keys() - self.failures.keys():
            raise InputError(f"The cache {self.cache.path} loses entries that are written to it. Delete it, and rerun.")

    def _write_entries(self, entries: Mapping[str, bytes]) -> None:
        base_keys = self._map_variant_keys(self.operation.get_loaded_variant(), entries)
        self.cache.write(self.cache_label, {variant_key: entries[key] for variant_key, key in base_keys.items()})

    def _compute_entries(self, keys: Sequence[str], device: torch.device) -> None:
        """Load the operation, and compute and cache the entries of ``keys`` in chunks."""
        rows = [self._rows_by_key[key][0] for key in keys if key not in self.failures]
        if not rows:
            return
        chunks = iterate_chunks(self.column, rows, device)
        label = f"{self.progress_verb} {self.name}"
        with self._loader.load_operation(self.name, device), create_progress_bar(label, len(rows), "row") as bar:
            for chunk, inputs in chunks:
                self._compute_rows(chunk, inputs, partial(self._store_results, bar))
                # If a whole chunk fails, the cause is in the settings, and further chunks would fail too.
                if not self.tolerates_failures and all(self.keys[row] in self.failures for row in chunk):
                    break
        if not self.tolerates_failures:
            self._raise_for_failures(
                {row: self.failures[key] for row, key in enumerate(self.keys) if key in self.failures}
            )

    def _store_results(self, bar: tqdm, results: Mapping[int, bytes | Failure]) -> None:
        results_by_key = {self.keys[row]: result for row, result in results.items()}
        self.failures.update({key: result for key, result in results_by_key.items() if isinstance(result, Failure)})
        self._write_entries({key: result for key, result in results_by_key.items() if isinstance(result, bytes)})
        bar.update(len(results))

    def _raise_for_failures(self, failures: Mapping[int, Failure]) -> None:
        raise_for_issues(
            self.manifest.create_issue(row, f"{self.name!r}: {failure.message}", failure.hint)
            for row, failure in failures.items()
        )


@contextmanager
def disable_transformers_progress() -> Iterator[None]:
    """Hide the progress bar that transformers shows while it loads weights. Download progress stays visible."""
    from transformers.utils.logging import set_tqdm_hook

    previous_hook = set_tqdm_hook(lambda create_bar, args, kwargs: create_bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(previous_hook)
