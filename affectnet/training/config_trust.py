"""The ``--trust`` check for the configs that runs write, which are shared along with their checkpoints."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from affectnet.data.settings import instantiate_operations
from affectnet.errors import InputError
from affectnet.features.pipeline.config import BUILT_IN_CLASSES
from affectnet.io.config.class_paths import get_import_path, iterate_class_paths, iterate_values, require_trust
from affectnet.models.custom_components import BUNDLED_CLASS_PATHS
from affectnet.models.registry import MODEL_CLASSES
from affectnet.runs.directory import RunDirectory

CONFIG_SECTIONS = ("seed_everything", "trainer", "model", "data", "study")
BUILT_IN_CLASS_PATHS = {
    *BUILT_IN_CLASSES,
    *map(get_import_path, BUILT_IN_CLASSES.values()),
    *MODEL_CLASSES,
    *BUNDLED_CLASS_PATHS,
}
# Library classes that neither execute code that their arguments name nor send data anywhere.
LIBRARY_CLASS_PATH = re.compile(
    r"""
    torch\.nn\.\w+Loss
    | torch\.optim\.(lr_scheduler\.)?[A-Z]\w+
    | torchmetrics\.((classification|regression)\.)?[A-Z]\w+
    | lightning\.pytorch\.(
        callbacks\.(?!Lambda)[A-Z]\w+
        | cli\.ReduceLROnPlateau
        | loggers\.(CSV|TensorBoard)Logger
        | strategies\.DDPStrategy
        | plugins\.environments\.[A-Z]\w+
    )
    """,
    re.VERBOSE,
)
# Strings that are neither an import path nor YAML that could contain one.
LITERAL_VALUE = re.compile(
    r"""
    ([\w +/@-] | \.\d)*                   # words and numbers
    | \d+(:\d+)+                          # a duration
    | \.{1,2}                             # the current or parent directory
    | ([\w-]* | ~ | \.{1,2}) / [^{\[:]*   # a slash before the first dot: a metric, a model or a directory
    """,
    re.VERBOSE,
)
# The keys whose values name data files or weights, never a class: a feature's argument, and model.init_from.
FILE_KEY = re.compile(r"data\.features\.[\w-]+\.(init_args\.)?(?!class_path|init_args)\w+|model\.init_from")


def is_run_config(path: Path) -> bool:
    """Return whether ``path`` is the config.yaml of a run directory, or a config in its best/ directory."""
    return any(
        (path == directory.config_path or path.parent == directory.best_directory)
        and (directory.provenance_path.exists() or directory.checkpoint_path.exists())
        for directory in (RunDirectory(path.parent), RunDirectory(path.parent.parent))
    )


def require_trusted_config(path: Path, trust: bool) -> None:
    """Raise ``InputError``, without importing anything, if a run's config needs ``trust`` and it is false."""
    if not trust:
        require_trust(f"run's config {path}", find_config_risk(path), trust)


def find_config_risk(path: Path) -> str | None:
    """Return a description of the first action of a run's config that needs trust, or None."""
    try:
        config = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from error
    if not _is_resolved(config):
        return "refers to other files or variables, so its classes cannot be checked"

    for class_path in _iterate_importable_strings(config, path.parent):
        if class_path not in BUILT_IN_CLASS_PATHS and not LIBRARY_CLASS_PATH.fullmatch(class_path):
            return f"imports and runs {class_path}"
    # Only built-in classes remain, so the steps can be instantiated.
    steps = instantiate_operations({"derive": _get_mapping(config, "data", "derive")})["derive"]
    for name, step in steps.items():
        if risk := step.get_security_risk():
            return f"has the step {name!r}, which {risk}"
    for key in _get_mapping(config, "study", "vary"):
        if key.startswith("data.derive"):
            return f"varies {key}, which can name an endpoint or a model with code"
    return None


def _is_resolved(config: Any) -> bool:
    """Return whether ``config`` has the form that a run writes: no dotted keys, sub-config files or interpolations."""
    if not isinstance(config, dict) or config.keys() - CONFIG_SECTIONS:
        return False
    sections = [section for key, section in config.items() if key != "seed_everything"]
    if not all(isinstance(section, dict) and all(str(key).isidentifier() for key in section) for section in sections):
        return False
    if not all(isinstance(_get_mapping(config, "data", key), dict) for key in ("features", "derive")):
        return False
    return not any(isinstance(value, str) and "${" in value for value in iterate_values(config))


def _iterate_importable_strings(config: dict[str, Any], directory: Path) -> Iterator[str]:
    """Yield each string that the parser could import, or read as a sub-config file relative to ``directory``."""
    yield from iterate_class_paths(config)

    # In the trainer, the model and a sweep's values, any other string can name a class, or a file that names one.
    model_items = [(f"model.{key}", value) for key, value in config.get("model", {}).items()]
    items = [*model_items, *_get_mapping(config, "study", "vary").items()]
    for value in iterate_values(
        [config.get("trainer"), *(value for key, value in items if not FILE_KEY.fullmatch(key))]
    ):
        if isinstance(value, str) and not _is_literal(value, directory):
            yield value

    for key in ("features", "derive"):
        yield from (entry for entry in _get_mapping(config, "data", key).values() if isinstance(entry, str))


def _is_literal(text: str, directory: Path) -> bool:
    """Return whether ``text`` can name neither a class nor, relative to ``directory``, a sub-config file."""
    return bool(LITERAL_VALUE.fullmatch(text)) and not (directory / Path(text).expanduser()).is_file()


def _get_mapping(config: dict[str, Any], section: str, key: str) -> Any:
    return config.get(section, {}).get(key) or {}
