"""The ``model`` section of a config, which accepts the keys of every model class, so that any class can follow it.

The classes have different defaults for the same key. The parsed section therefore holds only the keys that were set.
"""

import inspect
import logging
import operator
from argparse import SUPPRESS
from functools import reduce
from typing import Any

from lightning.pytorch.cli import LightningArgumentParser

from affectnet.cli.component_action import ComponentAction
from affectnet.errors import InputError
from affectnet.io.config.class_paths import LOCAL_OBJECT_HINT, find_local_paths, serialize
from affectnet.models.affect_model import AffectModel
from affectnet.models.custom_components import COMPONENT_KEYS, OPTIMIZATION_KEYS
from affectnet.models.end_to_end.model import EndToEndModel
from affectnet.models.module import AffectModule
from affectnet.models.registry import MODEL_CLASSES, get_model_class

log = logging.getLogger(__name__)


def add_model_arguments(parser: LightningArgumentParser) -> None:
    """Add ``--model``, ``--model.class_path``, and an option without a default for each key of each model class."""
    parser.add_class_arguments(AffectModel, "model", skip=set(AffectModel.CONFIG_KEYS), instantiate=False)
    description = f"The model class, also as --model NAME: {', '.join(MODEL_CLASSES)}."
    parser.add_argument("--model.class_path", type=str, default=AffectModel.NAME, help=description)

    annotations_by_key: dict[str, list[Any]] = {}
    for model_class in MODEL_CLASSES.values():
        for key, parameter in inspect.signature(model_class).parameters.items():
            annotations_by_key.setdefault(key, []).append(parameter.annotation)
    for key, annotations in annotations_by_key.items():
        aliases = [f"--{key}"] if key in OPTIMIZATION_KEYS else []
        conversion = (
            {"action": ComponentAction} if key in COMPONENT_KEYS else {"type": reduce(operator.or_, annotations)}
        )
        parser.add_argument(f"--model.{key}", *aliases, default=SUPPRESS, **conversion)


def get_default_settings(model_class: type[AffectModule]) -> dict[str, Any]:
    """Return the default of each key of ``model_class``, as a config holds it."""
    return {key: serialize(parameter.default) for key, parameter in inspect.signature(model_class).parameters.items()}


def omit_listed_defaults(section: dict[str, Any], previous_keys: set[str]) -> dict[str, Any]:
    """Return a section that lists every key, as a run's config.yaml does, without the keys that have their defaults.

    A later ``--model NAME`` then gets the defaults of that class. Any other section is returned as it is.

    Args:
        section: The flat ``model`` section of one config.
        previous_keys: The keys that earlier configs or options have set, and that ``section`` must override.
    """
    model_class = MODEL_CLASSES.get(str(section.get("class_path", AffectModel.NAME)))
    if model_class is None or not section.keys() >= set(model_class.CONFIG_KEYS):
        return section
    defaults = get_default_settings(model_class)
    omitted_keys = {key for key in defaults.keys() - previous_keys if section[key] == defaults[key]}
    return {key: value for key, value in section.items() if key not in omitted_keys}


def resolve_model_class(section: dict[str, Any]) -> type[AffectModule]:
    """Return the class that the parsed ``section`` names. With ``init_from``, EndToEndModel replaces the default."""
    model_class = get_model_class(section["class_path"])
    return EndToEndModel if model_class is AffectModel and section.get("init_from") else model_class


def complete_model_section(section: dict[str, Any], skip_defaults: bool) -> dict[str, Any]:
    """Return ``class_path`` and the keys of that class: all, or with ``skip_defaults`` only the changed ones."""
    model_class = resolve_model_class(section)
    defaults = get_default_settings(model_class)
    settings = {key: section.get(key, default) for key, default in defaults.items()}
    changed_settings = {key: value for key, value in settings.items() if value != defaults[key]}
    return {"class_path": model_class.NAME} | (changed_settings if skip_defaults else settings)


def instantiate_model(section: dict[str, Any]) -> AffectModule:
    """Instantiate the class that the parsed ``section`` names.

    A key of ``AffectModel`` is ignored by a class that lacks it, so that ``--model NAME`` can follow any config.
    """
    if local_paths := find_local_paths(section):
        raise InputError(
            f"{local_paths[0]} existed only in the Python process that created the run. {LOCAL_OBJECT_HINT}"
        )
    model_class = resolve_model_class(section)
    if model_class is not get_model_class(section["class_path"]):
        log.info("%s replaces AffectModel, because of model.init_from.", model_class.NAME)
    ignored_keys = []
    for key in section.keys() - {"class_path", *model_class.CONFIG_KEYS}:
        owner = next(cls for cls in MODEL_CLASSES.values() if key in cls.CONFIG_KEYS)
        if section[key] == get_default_settings(owner)[key]:
            continue
        if owner is not AffectModel:
            raise InputError(
                f"{model_class.NAME} has no key model.{key}, got {section[key]!r}. To use it, add --model {owner.NAME}."
            )
        ignored_keys.append(f"model.{key}")
    if ignored_keys:
        log.info("%s ignores %s.", model_class.NAME, ", ".join(sorted(ignored_keys)))
    return model_class(**{key: value for key, value in section.items() if key in model_class.CONFIG_KEYS})
