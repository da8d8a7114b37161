"""Conversion between Python objects and their config form, ``{class_path: ..., init_args: ...}``."""

import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import yaml

from affectnet.errors import InputError
from affectnet.io.config.arguments import is_serializable
from affectnet.io.config.configurable import Configurable
from affectnet.io.config.hashing import get_defined_members, hash_object

LOCAL_PATH_MARKER = "#"
LOCAL_OBJECT_HINT = (
    "Define classes and functions at the top level of a module, and pass them only numbers, strings, lists and dicts."
)


class LocalPath(str):
    """The class path ``MODULE.NAME#HASH`` of an object that no other process can import or rebuild.

    Examples are a lambda, a class from a script or a notebook, and an instance with an array as an argument. In memory
    the path references the object as ``target``. In a file it is an ordinary string.
    """

    target: Any

    def __new__(cls, path: str, target: Any) -> Self:
        instance = super().__new__(cls, path)
        instance.target = target
        return instance

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str(self),)


for _dumper in (yaml.SafeDumper, yaml.Dumper):
    _dumper.add_representer(LocalPath, _dumper.represent_str)


def serialize(value: Any) -> Any:
    """Convert ``value`` to the types that YAML can store. Objects become class paths with their arguments.

    >>> serialize({"loss": partial(np.round, decimals=2), "sizes": (np.int64(3),)})
    {'loss': {'class_path': 'numpy.round', 'init_args': {'decimals': 2}}, 'sizes': [3]}
    """
    match value:
        case np.generic():
            return value.item()
        case Enum():
            return value.name
        case str() | int() | float() | None:
            return value
        case Path():
            return str(value.expanduser().absolute())
        case dict():
            return {key: serialize(item) for key, item in value.items()}
        case list() | tuple():
            return [serialize(item) for item in value]
        case partial() if not value.args and is_serializable(value.keywords, extra_types=()):
            return {"class_path": get_import_path(value.func), "init_args": serialize(value.keywords)}
    if _is_class_or_function(value):
        return {"class_path": get_import_path(value)}
    class_path = get_import_path(type(value))
    arguments = None if isinstance(class_path, LocalPath) else _infer_arguments(value)
    if arguments is None:
        return {"class_path": create_local_path(value)}
    return {"class_path": class_path, "init_args": serialize(arguments)}


def instantiate(annotation: Any, serialized: Any) -> Any:
    """Build the objects whose class paths ``serialized`` contains, and validate them against ``annotation``."""

    def resolve_local_objects(value: Any) -> Any:
        if isinstance(value, list):
            return [resolve_local_objects(item) for item in value]
        if not isinstance(value, dict):
            return value
        if LOCAL_PATH_MARKER in str(value.get("class_path")):
            return resolve_import_path(value["class_path"])
        return {key: resolve_local_objects(item) for key, item in value.items()}

    if not any(iterate_class_paths(serialized)):
        return serialized
    from jsonargparse import ArgumentError, ArgumentParser

    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--value", type=annotation)
    try:
        return parser.instantiate(parser.parse_object({"value": resolve_local_objects(serialized)})).value
    except ArgumentError as error:
        raise InputError(str(error)) from error


def get_import_path(target: Any) -> str:
    """Return the shortest import path of a class or function, or a ``LocalPath`` if it has none."""
    parts = str(getattr(target, "__module__", "")).split(".")
    for depth in range(1, len(parts) + 1):
        module_name = ".".join(parts[:depth])
        with suppress(KeyError, AttributeError):
            # A notebook may bind a name in __main__ to other code later.
            if module_name != "__main__" and getattr(sys.modules[module_name], target.__name__) is target:
                return f"{module_name}.{target.__name__}"
    return create_local_path(target)


def resolve_import_path(path: str) -> Any:
    """Return the object that an import path or a ``LocalPath`` names."""
    if isinstance(path, LocalPath):
        return path.target
    if LOCAL_PATH_MARKER in path:
        # The script or notebook that defined the object may be running again.
        if match := re.fullmatch(rf"(__main__\.\w+){LOCAL_PATH_MARKER}\w+", path):
            with suppress(AttributeError):
                return pkgutil.resolve_name(match[1])
        raise InputError(
            f"{path} existed only in the Python process that created the run, where the Run object that was returned "
            f"still references it. {LOCAL_OBJECT_HINT}"
        )
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"{path} cannot be imported ({error}). Put its module in the working directory.") from error


def iterate_values(serialized: Any) -> Iterator[Any]:
    """Yield ``serialized`` and every value in its nested dicts and lists, parents first."""
    yield serialized
    if isinstance(serialized, dict | list):
        for item in serialized.values() if isinstance(serialized, dict) else serialized:
            yield from iterate_values(item)


def iterate_class_paths(serialized: Any) -> Iterator[str]:
    """Yield every ``class_path`` in the nested dicts and lists of ``serialized``."""
    for value in iterate_values(serialized):
        if isinstance(value, dict) and isinstance(value.get("class_path"), str):
            yield value["class_path"]


def create_local_path(target: Any, named_after: type | None = None) -> LocalPath:
    """Create a path that references ``target``, and whose hash changes with its source code and its settings.

    Args:
        target: A class, a function or an instance.
        named_after: A class whose name and hash the path takes instead.
    """
    content = target if named_after is None else named_after
    definition = content if _is_class_or_function(content) else type(content)
    if isinstance(content, Configurable):
        content = [
            hash_object(part) for part in (definition, content.get_arguments(), content.get_changed_attributes())
        ]
    call_suffix = "" if _is_class_or_function(target) else "()"
    name = f"{definition.__module__}.{definition.__qualname__}{call_suffix}"
    return LocalPath(f"{name}{LOCAL_PATH_MARKER}{hash_object(content)[:12]}", target)


def find_local_paths(serialized: Any) -> list[str]:
    """Return the class paths in ``serialized`` that another process cannot import."""
    return [path for path in iterate_class_paths(serialized) if LOCAL_PATH_MARKER in path]


def collect_local_paths(serialized: Any) -> dict[str, LocalPath]:
    """Return the ``LocalPath`` objects in ``serialized`` by their text, for ``bind_local_paths``.

    A checkpoint stores the class of a feature or step instead of the instance, so those classes are included too.
    """
    paths = [path for path in iterate_class_paths(serialized) if isinstance(path, LocalPath)]
    local_paths = {str(path): path for path in paths}
    for path in paths:
        if isinstance(path.target, Configurable):
            class_path = create_local_path(type(path.target))
            # A class's hash changes if its methods write to a script variable, so its name is a key as well.
            local_paths |= dict.fromkeys([str(class_path), class_path.partition(LOCAL_PATH_MARKER)[0]], class_path)
    return local_paths


def bind_local_paths(serialized: Any, local_paths: Mapping[str, LocalPath]) -> Any:
    """Return a copy of ``serialized``, as read from a file, whose local paths reference their objects again."""

    def bind(text: str) -> str:
        name, marker, _ = text.partition(LOCAL_PATH_MARKER)
        return local_paths.get(text, local_paths.get(name, text)) if marker else text

    return _map_strings(bind, serialized)


def strip_local_paths(serialized: Any) -> Any:
    """Return a copy of ``serialized`` with ordinary strings, which ``torch.load(weights_only=True)`` can read."""
    return _map_strings(str, serialized)


def strip_local_hashes(serialized: Any) -> Any:
    """Return a copy of ``serialized`` without the hashes of its local paths, to compare objects by name."""
    return _map_strings(lambda text: re.sub(rf"{LOCAL_PATH_MARKER}[\da-f]{{12}}$", "", text), serialized)


def require_trust(subject: str, risk: str | None, trust: bool) -> None:
    """Raise ``InputError`` if ``subject`` has a security ``risk`` and ``trust`` is false."""
    if risk and not trust:
        raise InputError(f"The {subject} {risk}. If you trust its author, add --trust (trust=True).")


def ensure_list(value: Any) -> list[Any]:
    """Normalise a Trainer argument that takes an object, a list of objects, a boolean or None to a list of objects."""
    if value is None or isinstance(value, bool):
        return []
    return value if isinstance(value, list) else [value]


def has_custom_methods(instance: Any, base: type) -> bool:
    """Return whether the class of ``instance`` adds anything but a constructor to its superclass ``base``."""
    classes = type(instance).__mro__
    return any(get_defined_members(cls).keys() - {"__init__"} for cls in classes[: classes.index(base)])


def _is_class_or_function(value: Any) -> bool:
    return inspect.isclass(value) or inspect.isroutine(value)


def _map_strings(function: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map_strings(function, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(function, item) for item in value]
    return function(value) if isinstance(value, str) else value


def _infer_arguments(instance: Any) -> dict[str, Any] | None:
    """Return serialisable constructor arguments that rebuild ``instance``, or None if there are none.

    Most classes store each argument under its name. Building a second instance shows whether this class does.
    """
    cls = type(instance)
    if isinstance(instance, Configurable):
        changed_attributes = instance.get_changed_attributes()
        arguments = instance.get_config_arguments() | changed_attributes
        if not is_serializable(arguments):
            return None
        with suppress(Exception):  # A custom constructor may reject the arguments with any error.
            if not changed_attributes or cls(**arguments).hash_attributes() == instance.hash_attributes():
                return arguments
        return None
    with suppress(Exception):
        arguments = {name: vars(instance)[name] for name in inspect.signature(cls).parameters if name in vars(instance)}
        if is_serializable(arguments, extra_types=()) and _hash_state(cls(**arguments)) == _hash_state(instance):
            return arguments
    return None


def _hash_state(instance: Any) -> dict[str, Any]:
    return {name: value if is_serializable(value) else hash_object(value) for name, value in vars(instance).items()}
