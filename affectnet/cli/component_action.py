"""The option type of the model keys whose values are nested mappings."""

import copy
from argparse import Action
from typing import Any, cast, override

import yaml
from omegaconf import OmegaConf

from affectnet.errors import InputError
from affectnet.models.custom_components import BUILT_IN_CHOICES


class ComponentAction(Action):
    """Sets a model key that takes a ``class_path``, or one of its nested keys, such as ``--model.loss.delta 2``.

    jsonargparse cannot validate these keys, because a component may be any class or function, with or without type
    annotations. The value stays a dict with only the keys that the user wrote, and the model validates it.
    """

    @override
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        try:
            value = cast(dict, OmegaConf.to_container(OmegaConf.from_dotlist([f"value={values}"])))["value"]
        except yaml.YAMLError as error:
            raise InputError(f"{option_string} is not valid YAML, got {values!r}: {error}") from error

        component_key = self.dest.removeprefix("model.")
        option_keys = str(option_string).removeprefix("--").split(".")
        *parent_keys, leaf_key = option_keys[option_keys.index(component_key) :]
        section = {component_key: copy.deepcopy(namespace.get(self.dest))}
        parent = section
        for key in parent_keys:
            current = parent.get(key)
            if not isinstance(current, dict):
                is_class_path = isinstance(current, str) and current not in BUILT_IN_CHOICES.get(component_key, ())
                parent[key] = {"class_path": current} if is_class_path else {}
            parent = parent[key]
        parent[leaf_key] = value
        namespace[self.dest] = section[component_key]
