"""The argument parser of the commands that read a config."""

import copy
import json
from argparse import Action
from pathlib import Path
from typing import Any, NoReturn, override

from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser

from affectnet.cli.component_action import ComponentAction
from affectnet.cli.model_section import complete_model_section, omit_listed_defaults
from affectnet.errors import InputError
from affectnet.io.config.configurable import MODEL_ARGUMENTS
from affectnet.models.custom_components import OPTIMIZATION_KEYS
from affectnet.runs.checkpoints import is_pretrained_source
from affectnet.runs.directory import get_config_overrides
from affectnet.training.config_trust import CONFIG_SECTIONS, is_run_config, require_trusted_config


class ConfigParser(LightningArgumentParser):
    """A ``LightningArgumentParser`` with these additions:

    - The ``model`` section may be a class name, flat keys, or ``class_path`` with ``init_args``.
    - The ``optimizer`` and ``lr_scheduler`` sections set the model's keys of those names.
    - Relative paths in a config file start from that file's directory.
    - A run directory's config needs ``--trust`` to import custom code.
    - The option value ``None``, which W&B sweeps write, means ``null``.
    - Errors raise ``InputError``, with a suggestion for a misspelt key or class.

    Args:
        is_root: False for the nested parsers that jsonargparse creates for each ``class_path``, with this same class.

    Attributes:
        trust: Whether a run directory's config may import custom code.
        config_paths: The config files that have been parsed.
        raw_configs: The mappings that have been parsed, before any validation.
    """

    def __init__(self, *args: Any, is_root: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.is_root = is_root
        self.trust = False
        self.config_paths: list[Path] = []
        self.raw_configs: list[dict[str, Any]] = []

    @property
    def actions_by_option(self) -> dict[str, Action]:
        return self._option_string_actions

    @override
    def parse_path(self, path: Any, *args: Any, **kwargs: Any) -> Namespace:
        config_path = Path(path).absolute()
        if is_run_config(config_path):
            require_trusted_config(Path(path), self.trust)
        config = super().parse_path(path, *args, **kwargs)
        self.config_paths.append(config_path)
        # An older run's config must repeat its run, although defaults have changed since.
        config.update(Namespace(get_config_overrides(config_path)))
        return resolve_relative_paths(config, config_path.parent)

    @override
    def dump(self, namespace: Namespace, *args: Any, **kwargs: Any) -> str:
        """Serialize the config sections, so that ``--print_config`` gives a config that every command accepts."""
        # jsonargparse also dumps to resolve interpolations, which must keep options such as --out.
        if self.is_root and hasattr(self, "print_config"):
            namespace = Namespace({key: namespace.clone()[key] for key in CONFIG_SECTIONS if key in namespace})
            model_section = namespace.model.clone(with_meta=False).as_dict()
            namespace.model = Namespace(complete_model_section(model_section, kwargs.get("skip_default", False)))
        return super().dump(namespace, *args, **kwargs)

    @override
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if not self.exit_on_error:  # jsonargparse catches a nested parser's errors, to try a union's other types.
            super().error(message, ex)
        from affectnet.cli.hints import find_hint

        lines = [message, find_hint(self), f"See '{self.prog} --help all' for every key."]
        raise InputError("\n".join(filter(None, lines))) from ex

    # jsonargparse has no public hooks for the next three steps. pyproject.toml pins its major version.

    @override
    def _parse_optional(self, arg_string: str) -> Any:
        """Look up an option, after registering it if it is an alias or a nested key of a component."""
        option = arg_string.partition("=")[0]
        if self.is_root and option.startswith("--") and option not in self.actions_by_option:
            action = self._find_aliased_action(option.removeprefix("--").split("."))
            if action:
                self.actions_by_option[option] = action
        return super()._parse_optional(arg_string)

    def _find_aliased_action(self, keys: list[str]) -> Action | None:
        if keys[:2] == ["model", "init_args"]:
            keys = ["model", *keys[2:]]
        for depth in range(len(keys), 0, -1):
            action = self.actions_by_option.get(f"--{'.'.join(keys[:depth])}")
            if action and (depth == len(keys) or isinstance(action, ComponentAction)):
                return action
        return None

    @override
    def _get_values(self, action: Action, arg_strings: list[str]) -> Any:
        """Convert an option's value, accepting ``None`` for null and a class name for ``--model``."""
        if self.is_root and arg_strings == ["None"]:
            arg_strings = ["null"]
        elif self.is_root and action.dest == "model" and _is_model_name(arg_strings[0]):
            arg_strings = [json.dumps({"class_path": arg_strings[0]})]
        return super()._get_values(action, arg_strings)

    @override
    def _apply_actions(self, cfg: Any, parent_key: str = "", prev_cfg: Any = None, skip_fn: Any = None) -> Namespace:
        """Validate a loaded mapping, which is a whole config or the section ``parent_key``, in its canonical form."""
        if self.is_root and isinstance(cfg, dict):
            if parent_key == "model":
                cfg = _flatten_model_section(cfg)
            elif not parent_key:
                cfg = _normalize_config(cfg, prev_cfg or Namespace())
            self.raw_configs.append(copy.deepcopy({parent_key: cfg} if parent_key else cfg))
        return super()._apply_actions(cfg, parent_key, prev_cfg, skip_fn)


def _is_model_name(value: Any) -> bool:
    """Return whether a ``model`` value names a class, rather than a file or an inline mapping."""
    if not isinstance(value, str) or Path(value).suffix in {".yaml", ".yml", ".json"}:
        return False
    return all(part.isidentifier() for part in value.split("."))


def _flatten_model_section(section: dict[str, Any]) -> dict[str, Any]:
    """Move ``init_args`` up beside ``class_path``, so that a later value overrides an earlier one in either form."""
    init_args = section.get("init_args") or {}
    if not isinstance(init_args, dict):
        raise InputError(f"model.init_args must be a mapping, got {init_args!r}.")
    return {key: value for key, value in section.items() if key != "init_args"} | init_args


def _normalize_config(config: dict[str, Any], previous_config: Namespace) -> dict[str, Any]:
    """Return ``config`` with a flat ``model`` section, and with the optimizer and scheduler as model keys.

    >>> _normalize_config({"model": "LinearProbe", "optimizer": "SGD"}, Namespace())
    {'model': {'class_path': 'LinearProbe'}, 'model.optimizer': 'SGD'}
    """
    config = dict(config)
    if _is_model_name(config.get("model")):
        config["model"] = {"class_path": config["model"]}
    elif isinstance(config.get("model"), dict):
        previous_keys = set(previous_config.get("model", Namespace()).keys())
        config["model"] = omit_listed_defaults(_flatten_model_section(config["model"]), previous_keys)

    for key in OPTIMIZATION_KEYS:
        if key in config:
            component = config.pop(key)
            if component is not None:
                component = _merge_init_args(previous_config.get(f"model.{key}"), component)
            config[f"model.{key}"] = component
    return config


def _merge_init_args(previous: Any, component: Any) -> Any:
    """Keep the class and the ``init_args`` of an earlier config, as LightningCLI does, unless the class changes."""
    if isinstance(previous, str):
        previous = {"class_path": previous}
    if not (isinstance(previous, dict) and isinstance(component, dict)):
        return component
    if component.get("class_path") not in (None, previous.get("class_path")):
        return component
    init_args = (previous.get("init_args") or {}) | (component.get("init_args") or {})
    return previous | component | {"init_args": init_args}


def resolve_relative_paths(value: Any, base_directory: Path) -> Any:
    """Make the paths in a parsed config absolute, in place, and return the config.

    A relative path starts from ``base_directory``, unless it exists only relative to the working directory.
    """
    if isinstance(value, Path) and "${" not in str(value):  # Interpolations are resolved after the last file.
        path = value.expanduser()
        exists_only_in_cwd = path.exists() and not (base_directory / path).exists()
        return (path if exists_only_in_cwd else base_directory / path).absolute()
    if isinstance(value, list):
        return [resolve_relative_paths(item, base_directory) for item in value]
    if isinstance(value, Namespace | dict):
        for key, item in list(value.items()):
            name = str(key).rpartition(".")[2]
            if name == "init_from" and is_pretrained_source(item, base_directory):
                continue
            if item and isinstance(item, str) and name in (*MODEL_ARGUMENTS, "init_from"):
                # A pretrained model's name is a path only if that exists.
                path = resolve_relative_paths(Path(item), base_directory)
                value[key] = str(path) if (path.is_dir() if name in MODEL_ARGUMENTS else path.exists()) else item
            else:
                value[key] = resolve_relative_paths(item, base_directory)
    return value
