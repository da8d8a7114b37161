"""Coercion of Python arguments, so that they give the same objects and errors as the values in a config file."""

import functools
import inspect
import typing
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeAliasType, Union

import numpy as np
import pandas as pd

from affectnet.errors import InputError, suggest_choice

# The attribute under which the wrapper of ``install_coercion`` references the wrapped constructor.
ORIGINAL_CONSTRUCTOR = "original_constructor"
# A scalar is validated only against annotations that consist of these types.
_VALIDATED_TYPES = (bool, int, float, list, dict, Literal, NoneType)


def coerce_argument(function: Callable[..., Any], name: str, value: Any, error_prefix: str) -> Any:
    """Convert ``value`` to the type that annotates the parameter ``name`` of ``function``.

    Args:
        function: The annotated function.
        name: The name of the parameter.
        value: The argument. It is returned unchanged if no conversion applies.
        error_prefix: The text before ``name`` in error messages, such as ``"data."``.

    Raises:
        InputError: If ``value`` is a string or a number that the annotation excludes.

    >>> def example(file: Path | None, fraction: float): ...
    >>> coerce_argument(example, "file", "a.csv", "").suffix, coerce_argument(example, "fraction", 1, "")
    ('.csv', 1.0)
    """
    types = _get_parameter_types(function).get(name, [])
    if isinstance(value, np.generic):
        value = value.item()

    if isinstance(value, str) and str not in types:
        literals = [member for member in types if typing.get_origin(member) is Literal]
        choices = [choice for literal in literals for choice in typing.get_args(literal)]
        if value in choices:
            return value
        if Path in types:
            return Path(value).expanduser()
        if list[str] in types:
            return [value]
        if choices:
            raise InputError(f"{error_prefix}{name} cannot be {value!r} ({suggest_choice(value, choices)}).")
    if isinstance(value, Path) and str in types and Path not in types:
        return str(value)
    if type(value) is int and float in types and int not in types:
        return float(value)
    if type(value) is float and value.is_integer() and int in types and float not in types:
        return int(value)
    if list[str] in types and isinstance(value, tuple | np.ndarray | pd.Index):
        return [str(element) for element in value]

    if type(value) in {str, int, float} and not _accepts_scalar(types, value):
        expected = " or ".join(map(inspect.formatannotation, types))
        raise InputError(f"{error_prefix}{name} cannot be {value!r}. Expected {expected}.")
    return value


@functools.cache
def _get_parameter_types(function: Callable[..., Any]) -> dict[str, list[Any]]:
    """Return the members of each parameter's annotation. Cached, because a fit validates its settings many times."""
    parameters = inspect.signature(function).parameters
    return {name: _flatten_union(parameter.annotation) for name, parameter in parameters.items()}


def coerce_arguments[**P](constructor: Callable[P, None]) -> Callable[P, None]:
    """Decorate an ``__init__`` method so that it receives each argument through ``coerce_argument``."""
    signature = inspect.signature(constructor)

    @functools.wraps(constructor)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> None:
        bound = signature.bind(*args, **kwargs)
        error_prefix = f"{type(args[0]).__name__}."
        for name, value in bound.arguments.items():
            bound.arguments[name] = coerce_argument(constructor, name, value, error_prefix)
        constructor(*bound.args, **bound.kwargs)

    return wrapper


def install_coercion(cls: type) -> None:
    """Apply ``coerce_arguments`` to the constructor that ``cls`` defines, except when a subclass calls it."""
    constructor = vars(cls)["__init__"]
    if hasattr(constructor, ORIGINAL_CONSTRUCTOR):
        return
    coercing_constructor = coerce_arguments(constructor)

    @functools.wraps(constructor)
    def wrapper(self: object, /, *args: Any, **kwargs: Any) -> None:
        is_outermost_call = type(self).__init__ is wrapper
        (coercing_constructor if is_outermost_call else constructor)(self, *args, **kwargs)

    setattr(wrapper, ORIGINAL_CONSTRUCTOR, constructor)
    cls.__init__ = wrapper  # type: ignore[misc]


def find_string_paths(function: Callable[..., Any], arguments: dict[str, Any]) -> list[Path]:
    """Return the existing files that string ``arguments`` name, where their annotation also admits a path.

    These are the paths that ``coerce_argument`` does not convert, as for ``str | Path`` and ``list[Path]``.
    """
    paths = []
    for name, value in arguments.items():
        if "Path" in str(_get_parameter_types(function).get(name)):
            items = value if isinstance(value, list | tuple) else [value]
            paths += [Path(item) for item in items if isinstance(item, str) and Path(item).is_file()]
    return paths


def get_parameter_names(cls: type) -> list[str]:
    """Return the names of the constructor parameters of ``cls``, which are its config keys."""
    return list(inspect.signature(cls.__init__).parameters)[1:]  # type: ignore[misc]


def copy_containers(value: Any) -> Any:
    """Copy the nested dicts, lists and tuples of ``value``, and share all other objects."""
    if type(value) is dict:
        return {key: copy_containers(item) for key, item in value.items()}
    if type(value) in {list, tuple}:
        return type(value)(map(copy_containers, value))
    return value


def is_serializable(value: Any, extra_types: tuple[type, ...] = (Path, Enum)) -> bool:
    """Return whether ``value`` consists only of containers, strings, numbers, None and ``extra_types``."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return all(is_serializable(item, extra_types) for item in value)
    return isinstance(value, (str, int, float, NoneType, *extra_types))


def _flatten_union(annotation: Any) -> list[Any]:
    if isinstance(annotation, TypeAliasType):
        return _flatten_union(annotation.__value__)
    if typing.get_origin(annotation) in {Union, UnionType}:
        return [member for argument in typing.get_args(annotation) for member in _flatten_union(argument)]
    return [annotation]


def _accepts_scalar(types: list[Any], value: str | float) -> bool:
    origins = [typing.get_origin(member) or member for member in types]
    if not origins or any(origin not in _VALIDATED_TYPES for origin in origins):
        return True
    return type(value) in origins or (bool in origins and value in (0, 1))
