"""The base class of extractors and steps, which read one column and whose results are cached by content."""

import inspect
import re
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch

from affectnet.errors import InputError
from affectnet.io.cache import Cache, digest_file
from affectnet.io.config.arguments import copy_containers, find_string_paths, get_parameter_names, is_serializable
from affectnet.io.config.configurable import Configurable
from affectnet.io.config.hashing import find_runtime_globals, find_source_file, hash_content, is_importable

ColumnKind = Literal["audio", "text", "parse"]


@dataclass(frozen=True)
class Failure:
    """The result for an input that could not be processed. It is reported with its row, and is not cached."""

    message: str
    hint: str


class Operation(Configurable):
    """A computation on one column, cached by the content of each input and by ``get_cache_key_fields``.

    Attributes:
        version: Part of the cache key. Increment it when the same settings give different results.
        reads: The column kinds that the operation accepts. A manifest column is read as the first of them.
        input: The name of the input column.
    """

    version: ClassVar[int] = 1
    reads: ClassVar[tuple[ColumnKind, ...]]
    input: str
    __initial_members__: ClassVar[dict[str, Any]]
    _initial_file_state: list[Any] | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.__initial_members__ = {
            name: copy_containers(member) if _is_serializable_container(member) else member
            for name, member in _get_public_members(cls).items()
        }

    def load(self, device: torch.device) -> None:
        """Load models and other resources. This is called only if a row is missing from the cache."""

    def unload(self) -> None:
        """Release the resources that ``load`` acquired."""

    def get_cache_settings(self) -> dict[str, Any]:
        """Return the arguments of a built-in class that affect its results, by their names in the cache key."""
        return {}

    def get_cache_key_fields(self, cache: Cache) -> dict[str, Any]:
        """Return everything but the input that determines the results, in JSON-serialisable types."""
        if self.is_built_in:
            settings = self._serialize_setting(self.get_cache_settings())
            return {"class": self.stored_name, "version": self.version, "settings": settings}
        return self._get_custom_key_fields()

    def get_cache_variants(self) -> list[dict[str, Any]]:
        """Return the additional key fields of each acceptable cache entry, in order of preference."""
        return [{}]

    def get_loaded_variant(self) -> dict[str, Any]:
        """Return the cache variant that the loaded operation computes."""
        return {}

    def _get_custom_key_fields(self) -> dict[str, Any]:
        """Return the key fields of a custom class.

        ``source`` is the digest of the class's file. ``dependencies`` covers the other custom files, the arguments that
        JSON cannot store, the changed attributes and the module variables. If any of these cannot be verified, a random
        ``nonce`` keeps other runs from reusing the results. ``changes`` has the changed attributes that ``settings``
        does not cover, for the feature's fingerprint.
        """
        cls = type(self)
        arguments, changed_attributes = self._get_keyed_arguments(), self.get_changed_attributes()
        settings = {name: changed_attributes.get(name, value) for name, value in arguments.items()}
        source_file = find_source_file(cls.__module__)
        fields = {
            "class": cls.__qualname__,
            "version": self.version,
            "settings": self._serialize_setting(settings),
            "source": digest_file(source_file) if source_file else secrets.token_hex(),
        }

        attribute_hashes = self.hash_attributes()
        state: list[Any] = []
        if changed_attributes:
            state += [changed_attributes, self._serialize_setting(changed_attributes)]
        if changes := self._serialize_changes(changed_attributes, attribute_hashes):
            fields["changes"] = changes
        file_digests = [digest_file(path) for path in find_string_paths(cls.__init__, arguments)]
        state += file_digests
        file_state = [fields["settings"], file_digests]
        self._initial_file_state = self._initial_file_state or file_state
        if not is_serializable(arguments) or file_state != self._initial_file_state:
            # An argument or its file may have changed after the constructor derived attributes from it.
            state += [arguments, attribute_hashes]
        content_hash = hash_content([cls, state])
        if content_hash and (runtime_globals := find_runtime_globals(content_hash.source_files)):
            state.append(runtime_globals)
            content_hash = hash_content([cls, state])
        if content_hash and (state or len(content_hash.source_files) > 1 or not is_importable(cls)):
            fields["dependencies"] = content_hash.digest

        is_patched = _has_patched_members(cls)
        if not content_hash or content_hash.has_edited_source or is_patched or None in attribute_hashes.values():
            fields["nonce"] = secrets.token_hex()
        return fields

    def _serialize_changes(self, changed_attributes: dict[str, Any], hashes: dict[str, str | None]) -> dict[str, Any]:
        """Return the digest and the JSON form of each attribute that the caller changed, except plain arguments."""
        argument_names = {"input", *self.get_arguments()}
        names = {
            name
            for name, value in changed_attributes.items()
            if name not in argument_names or not is_serializable(value)
        }
        if names:
            names -= self.find_nondeterministic_attributes()
        # The digest of a path covers its location, which must not matter.
        return {
            name: [None if is_serializable(value) else hashes[name], self._serialize_setting(value)]
            for name, value in changed_attributes.items()
            if name in names
        }

    def _get_keyed_arguments(self) -> dict[str, Any]:
        """Return a custom class's arguments, except those that its built-in superclass omits from the cache key."""
        built_in_classes = (cls for cls in type(self).__mro__ if getattr(cls, "is_built_in", False))
        excluded = {name for cls in built_in_classes for name in get_parameter_names(cls)}
        excluded = (excluded - self.get_cache_settings().keys()) | {"input"}
        return {name: value for name, value in self.get_arguments().items() if name not in excluded}

    def _serialize_setting(self, value: Any) -> Any:
        """Convert ``value`` to JSON-serialisable types. A path is replaced by the digest of its content."""
        if isinstance(value, Path):
            if not value.exists():
                raise InputError(f"{value}, an argument of {type(self).__name__}, does not exist. Check the path.")
            return digest_file(value)
        if isinstance(value, dict):
            return {str(key): self._serialize_setting(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._serialize_setting(item) for item in value]
        if isinstance(value, str | int | float | None):
            return value
        return re.sub(r" at 0x[\da-f]+", "", repr(value))


def _has_patched_members(cls: type[Operation]) -> bool:
    """Return whether a public class attribute was reassigned or mutated after the definition of ``cls``."""
    for name, member in _get_public_members(cls).items():
        initial_member = cls.__initial_members__.get(name)
        is_equal = _is_serializable_container(initial_member) and repr(member) == repr(initial_member)
        if member is not initial_member and not is_equal:
            return True
    return False


def _is_serializable_container(member: Any) -> bool:
    """Return whether ``member`` is a list or dict of settings. One that starts empty is a cache or a log."""
    return type(member) in {list, dict} and bool(member) and is_serializable(member)


def _get_public_members(cls: type) -> dict[str, Any]:
    return {name: inspect.getattr_static(cls, name, None) for name in dir(cls) if not name.startswith("_")}
