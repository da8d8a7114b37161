"""The base class of features and steps, which configs and checkpoints rebuild from their constructor arguments."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self

from affectnet.io.config.arguments import (
    coerce_argument,
    copy_containers,
    get_parameter_names,
    install_coercion,
    is_serializable,
)
from affectnet.io.config.hashing import hash_content

# The arguments that take either the name of a pretrained model or its directory.
MODEL_ARGUMENTS = ("model", "encoder")


class Configurable:
    """An object that can be rebuilt from its constructor arguments.

    A built-in class declares its ``stored_name`` as a class keyword, and stores each argument unchanged in an attribute
    of the same name. A custom class may do anything with its arguments, so ``__new__`` keeps them, and attributes that
    were changed later are found by comparison with a second instance.

    Attributes:
        stored_name: The name of the class in cache keys and checkpoints.
        is_built_in: Whether the class declares its ``stored_name``.
        untracked_attributes: The attributes that cannot change the results, or that the cache key covers otherwise.
    """

    stored_name: ClassVar[str]
    is_built_in: ClassVar[bool] = False
    untracked_attributes: ClassVar[tuple[str, ...]] = ()

    _constructor_call: tuple[tuple[Any, ...], dict[str, Any]]
    _initial_hashes: dict[str, str | None] | None = None
    _runtime_attributes: frozenset[str] = frozenset()

    def __init_subclass__(cls, stored_name: str | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.stored_name = stored_name or cls.__name__
        cls.is_built_in = stored_name is not None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # This cannot happen in __init_subclass__, which runs before a dataclass gets its constructor.
        owner = next(base for base in cls.__mro__ if "__init__" in vars(base))
        if issubclass(owner, Configurable) and owner is not Configurable and not owner.is_built_in:
            install_coercion(owner)
        instance = super().__new__(cls)
        instance._constructor_call = copy_containers((args, kwargs))
        return instance

    def __init__(self) -> None:
        # With __new__ overridden, object.__init__ would accept and ignore any arguments.
        super().__init__()

    def get_arguments(self) -> dict[str, Any]:
        """Return the constructor arguments by name, including the defaults."""
        constructor = type(self).__init__
        if self.is_built_in:
            arguments = {name: copy_containers(getattr(self, name)) for name in get_parameter_names(type(self))}
        else:
            args, kwargs = self._constructor_call
            bound = inspect.signature(constructor).bind(self, *args, **kwargs)
            bound.apply_defaults()
            arguments = dict(zip(list(bound.arguments)[1:], bound.args[1:], strict=False)) | bound.kwargs
        error_prefix = f"{type(self).__name__}."
        return {name: coerce_argument(constructor, name, value, error_prefix) for name, value in arguments.items()}

    def get_config_arguments(self) -> dict[str, Any]:
        """Return the arguments for a run's config.yaml, in which a local model is a path."""
        arguments = self.get_arguments()
        for name in MODEL_ARGUMENTS:
            value = arguments.get(name)
            if value and isinstance(value, str) and Path(value).is_dir():
                arguments[name] = Path(value)
        return arguments

    def get_checkpoint_arguments(self) -> dict[str, Any]:
        """Return the arguments that rebuild this object later, from any working directory."""
        return self.get_arguments()

    def get_checkpoint_attributes(self) -> dict[str, Any]:
        """Return the changed attributes to set on the rebuilt object. Other objects must be created in ``load``."""
        arguments = self.get_arguments()
        return {
            name: value
            for name, value in self.get_changed_attributes().items()
            if name in arguments or isinstance(value, str | int | float | list | tuple | dict | None)
        }

    def get_state(self) -> Any:
        """Return any further JSON-serialisable state that a checkpoint must store."""

    def set_state(self, state: Any) -> None:
        """Restore the result of ``get_state``."""

    def get_security_risk(self) -> str | None:
        """Return a phrase that says why using this object from a checkpoint requires ``--trust``, or None."""
        return None

    def get_changed_attributes(self) -> dict[str, Any]:
        """Return the attributes of a custom class's instance that were set or mutated after its construction."""
        initial_hashes = self._get_initial_hashes()
        return {
            name: vars(self)[name]
            for name, digest in self.hash_attributes().items()
            if name not in initial_hashes or initial_hashes[name] != digest
        }

    def find_nondeterministic_attributes(self) -> set[str]:
        """Return the attributes, such as a timestamp, that differ between two calls of the constructor."""
        reference = self._create_reference()
        return set() if reference is self else set(reference.get_changed_attributes())

    def hash_attributes(self) -> dict[str, str | None]:
        """Return the digest of each tracked attribute, or None for an attribute that cannot be hashed."""
        if self.is_built_in:
            return {}
        initial_hashes = self._get_initial_hashes()
        return self._hash_tracked(
            {name: value for name, value in vars(self).items() if name in initial_hashes or not name.startswith("_")}
        )

    @contextmanager
    def ignore_attribute_changes(self) -> Iterator[None]:
        """Treat the attributes that are set within this context, such as a loaded model, as runtime state."""
        existing_names, changed_names = set(vars(self)), set(self.get_changed_attributes())
        try:
            yield
        finally:
            self._runtime_attributes |= vars(self).keys() - existing_names
            initial_hashes = self._get_initial_hashes()
            for name, digest in self.hash_attributes().items():
                if name in changed_names:
                    continue
                if digest is None and initial_hashes[name] is not None:
                    self._runtime_attributes |= {name}
                initial_hashes[name] = digest

    def _get_initial_hashes(self) -> dict[str, str | None]:
        """Return the digests of the attributes that the constructor sets, measured on a second instance."""
        if self.is_built_in:
            return {}
        if self._initial_hashes is None:
            self._initial_hashes = self._hash_tracked(vars(self._create_reference()))
        return self._initial_hashes

    def _create_reference(self) -> Self:
        """Repeat the constructor call, or return this instance if its arguments cannot be used twice."""
        # Examples are an iterator and an open file. The results of such an instance are never reused.
        is_repeatable = is_serializable(self._constructor_call) or hash_content(self._constructor_call)
        args, kwargs = copy_containers(self._constructor_call)
        return type(self)(*args, **kwargs) if is_repeatable else self

    def _hash_tracked(self, attributes: Mapping[str, Any]) -> dict[str, str | None]:
        untracked = {"_constructor_call", *self.untracked_attributes, *self._runtime_attributes}
        hashes = {name: hash_content(value) for name, value in attributes.items() if name not in untracked}
        return {name: content_hash.digest if content_hash else None for name, content_hash in hashes.items()}
