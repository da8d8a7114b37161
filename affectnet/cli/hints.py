"""Suggestions for a config that failed to parse, derived from its keys and class names."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import yaml

from affectnet.errors import suggest_choice
from affectnet.features.pipeline.config import BUILT_IN_CLASSES
from affectnet.io.config.arguments import get_parameter_names
from affectnet.io.config.class_paths import LOCAL_OBJECT_HINT, find_local_paths

if TYPE_CHECKING:
    from affectnet.cli.parser import ConfigParser

# The sections that accept only the parser's keys, as opposed to names that the user chooses.
CLOSED_SECTIONS = ("", "trainer", "model", "data", "data.augment", "study")
OPERATION_SECTIONS = ("data.features", "data.derive")
CLASS_SPEC_KEYS = {"class_path", "init_args", "dict_kwargs"}


def find_hint(parser: "ConfigParser") -> str | None:
    """Return a remedy for the first recognised mistake in the configs and options that ``parser`` has read."""
    if not parser.is_root:
        return None
    configs = [*parser.raw_configs, *_parse_options(getattr(parser, "args", []))]
    if local_paths := find_local_paths(configs):
        return f"{local_paths[0]} existed only in the Python process that created the run. {LOCAL_OBJECT_HINT}"

    entries = [entry for config in configs for entry in _flatten(config)]
    valid_keys = [option.removeprefix("--") for option in parser.actions_by_option]
    return _find_unknown_key([key for key, _ in entries], valid_keys) or _find_invalid_operation(entries)


def _parse_options(arguments: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yield ``{dotted key: value}`` for each ``--key value`` and ``--key=value``."""
    for argument, next_argument in zip_longest(arguments, arguments[1:], fillvalue=""):
        if argument.startswith("--"):
            key, separator, text = argument.removeprefix("--").partition("=")
            value = None
            with suppress(yaml.YAMLError):
                value = yaml.safe_load(text if separator else next_argument)
            yield {key: value}


def _flatten(config: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of every node, parents first."""
    for key, value in config.items():
        yield f"{prefix}{key}", value
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")


def _find_unknown_key(keys: Sequence[str], valid_keys: Sequence[str]) -> str | None:
    """Return a suggestion for the first key that its section does not accept."""
    names_by_section: dict[str, list[str]] = {}
    for valid_key in valid_keys:
        section, _, name = valid_key.rpartition(".")
        if name.isidentifier():
            names_by_section.setdefault(section, []).append(name)

    for key in keys:
        names = key.removesuffix("+").split(".")
        for depth, name in enumerate(names):
            section = ".".join(names[:depth])
            if section not in CLOSED_SECTIONS or name in CLASS_SPEC_KEYS:
                break
            if name not in names_by_section[section]:
                suggestion = suggest_choice(name, names_by_section[section])
                return f"{section or 'The config'} has no key {name!r} ({suggestion})."
    return None


def _find_invalid_operation(entries: Sequence[tuple[str, Any]]) -> str | None:
    """Return a remedy for the first feature or step with an unknown class, or with a misplaced or unknown argument."""
    class_paths: dict[str, str] = {}
    for key, value in entries:
        parent_key, _, name = key.rpartition(".")
        if parent_key in OPERATION_SECTIONS and isinstance(value, str):
            class_paths[key] = value
        elif parent_key.rpartition(".")[0] in OPERATION_SECTIONS and name == "class_path":
            class_paths[parent_key] = str(value)
        elif parent_key in OPERATION_SECTIONS and isinstance(value, dict) and "class_path" in value:
            misplaced_keys = sorted(map(str, value.keys() - CLASS_SPEC_KEYS))
            if misplaced_keys:
                return (
                    f"{key} has {misplaced_keys[0]!r} beside class_path. Put a class's arguments under init_args: "
                    "{class_path: CLASS, init_args: {KEY: VALUE}}."
                )

    for operation_key, class_path in class_paths.items():
        if "." in class_path and not class_path.startswith("affectnet."):
            continue
        class_name = class_path.rpartition(".")[2]
        if class_name not in BUILT_IN_CLASSES:
            return f"{operation_key} has no class {class_name!r} ({suggest_choice(class_name, BUILT_IN_CLASSES)})."
        parameter_names = get_parameter_names(BUILT_IN_CLASSES[class_name])
        for key, _ in entries:
            parent_key, _, name = key.rpartition(".")
            is_argument = parent_key in (operation_key, f"{operation_key}.init_args") and name not in CLASS_SPEC_KEYS
            if is_argument and name.removesuffix("+") not in parameter_names:
                return f"{class_name} has no argument {name!r} ({suggest_choice(name, parameter_names)})."
    return None
