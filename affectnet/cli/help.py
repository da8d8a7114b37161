"""The ``--help`` of the commands that read a config. Its text comes from the constructors' docstrings."""

import copy
import inspect
import json
import textwrap
from argparse import SUPPRESS, Action
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, cast

import docstring_parser

from affectnet import derive, features
from affectnet.cli.model_section import get_default_settings
from affectnet.errors import InputError, suggest_choice
from affectnet.models.module import AffectModule
from affectnet.models.registry import MODEL_CLASSES

if TYPE_CHECKING:
    from affectnet.cli.parser import ConfigParser

LINE_WIDTH = 110
NAME_COLUMN_WIDTH = 30
SECTIONS = ("data", "model", "trainer", "study")
CLASSES_BY_SECTION: dict[str, Sequence[type]] = {
    "features": features.BUILT_IN_FEATURES,
    "derive": derive.BUILT_IN_STEPS,
}
TOPICS = (*SECTIONS, *CLASSES_BY_SECTION, "all")

COMMON_DATA_KEYS = ("data.manifest", "data.targets", "data.features", "data.derive", "data.folds", "data.seeds")
COMMON_TRAINING_KEYS = (
    "data.batch_size",
    "model.class_path",
    # Those that the selected model class lacks are omitted.
    *("model.penalties", "model.pooling", "model.epochs", "model.hidden", "model.dropout", "model.loss"),
    *("model.learning_rate", "model.patience", "model.optimizer", "model.lr_scheduler"),
    "trainer.max_epochs",
    "trainer.callbacks",
    "trainer.logger",
)
COMMON_DEVICE_KEYS = ("trainer.accelerator", "trainer.devices")
COMMON_KEYS_BY_COMMAND = {
    "fit": COMMON_TRAINING_KEYS,
    "ablate": ("study.subsets", "study.groups", "study.variants", *COMMON_TRAINING_KEYS),
    "layers": ("study.variants", *COMMON_TRAINING_KEYS),
    "transfer": ("study.across", "study.subsets", *COMMON_TRAINING_KEYS),
    "sweep": ("study.vary", "study.samples", *COMMON_TRAINING_KEYS),
    "explain": ("study.subsets",),
}

# For the options that Lightning and jsonargparse define, and whose behaviour differs here or needs an example.
DESCRIPTION_OVERRIDES = {
    "--config": "A YAML config. It can be repeated, and later files take precedence.",
    "--print_config": "Print the merged config and exit. --print_config=skip_default omits the defaults.",
    "--seed_everything": "The random seed.",
    "--trainer.max_epochs": "The maximum number of epochs, by default the length of the learning-rate schedule.",
    "--trainer.callbacks": "Callbacks, as in --trainer.callbacks+=EarlyStopping --trainer.callbacks.monitor NAME.",
    "--trainer.logger": "Loggers beside the CSV log, such as TensorBoardLogger or WandbLogger. false disables all.",
    "--trainer.enable_checkpointing": "Add Lightning's default ModelCheckpoint. model.ckpt is written in any case.",
}


def format_help(parser: "ConfigParser", command: str, topic: str | None, model_class: type[AffectModule]) -> str:
    """Return the help text of ``command``.

    Args:
        parser: The command's parser.
        command: The command's name.
        topic: One of ``TOPICS``, or None for the command's options and its most common keys.
        model_class: The class that the preceding options select, whose common keys and defaults are shown.
    """
    if topic not in (None, *TOPICS):
        raise InputError(f"--help has no topic {topic!r} ({suggest_choice(str(topic), TOPICS)}).")
    actions = {action.option_strings[0].lstrip("-"): action for action in parser.actions_by_option.values()}
    model_actions = {cls: _describe_model_actions(cls, actions) for cls in MODEL_CLASSES.values()}
    # The model's keys, and options such as --trainer.callbacks.help, have no default in the parser.
    actions = {key: action for key, action in actions.items() if action.default != SUPPRESS or "." not in key}
    blocks = [f"usage: {parser.usage}", str(parser.description)]

    if topic in (None, "all"):
        options = [action for key, action in actions.items() if key.partition(".")[0] not in SECTIONS]
        blocks.append(_format_actions("Options", options))
    if topic is None:
        common_keys = (*COMMON_DATA_KEYS, *COMMON_KEYS_BY_COMMAND.get(command, ()), *COMMON_DEVICE_KEYS)
        selected_actions = actions | model_actions[model_class]
        common_actions = [selected_actions[key] for key in common_keys if key in selected_actions]
        blocks.append(_format_actions("Common config keys", common_actions, is_brief=True))
        class_lists = {name: ", ".join(cls.__name__ for cls in classes) for name, classes in CLASSES_BY_SECTION.items()}
        blocks.append("\n".join(["Classes:", *(_format_entry(f"data.{n}", text) for n, text in class_lists.items())]))
        blocks.append(f"For the full descriptions and all other keys: {parser.prog} --help {{{','.join(TOPICS)}}}")

    actions_by_group: dict[str, list[Action]] = {}
    for key, action in actions.items():
        actions_by_group.setdefault(key.rpartition(".")[0], []).append(action)
    for section in (section for section in SECTIONS if topic in (section, "all")):
        blocks.append(_format_actions(f"Keys of {section}", actions_by_group[section]))
        if section == "data":
            description = cast(dict, parser.groups)["data.augment"].title
            blocks.append(_format_actions(f"Keys of data.augment. {description}", actions_by_group["data.augment"]))
        elif section == "model":
            blocks += [_format_actions(f"Keys of {cls.NAME}", model_actions[cls].values()) for cls in model_actions]
        elif section == "trainer":
            blocks.append(f"For a callback's arguments: {parser.prog} --trainer.callbacks.help CLASS")
    for section, classes in CLASSES_BY_SECTION.items():
        if topic in (section, "all"):
            blocks.append(f"Classes for data.{section}, as NAME: {{class_path: CLASS, init_args: {{KEY: VALUE}}}}")
            blocks += map(_format_class, classes)
    return "\n\n".join(blocks)


def _describe_model_actions(model_class: type[AffectModule], actions: dict[str, Action]) -> dict[str, Action]:
    """Return a copy of the action of each key of ``model_class``, with that class's description and default."""
    docstring = docstring_parser.parse(inspect.getdoc(model_class) or "", docstring_parser.Style.GOOGLE)
    descriptions = {argument.arg_name: argument.description for argument in docstring.params}
    described_actions = {}
    for key, default in get_default_settings(model_class).items():
        action = described_actions[f"model.{key}"] = copy.copy(actions[f"model.{key}"])
        action.help, action.default = descriptions[key], default
    return described_actions


def _format_actions(title: str, actions: Iterable[Action], is_brief: bool = False) -> str:
    """Format one entry for each action. With ``is_brief``, only the first sentence of its description is shown."""
    lines = [f"{title}:"]
    for action in actions:
        # jsonargparse adds variants such as --key+ and --key:keep.
        names = [option for option in action.option_strings if "+" not in option and ":" not in option]
        # Lightning's docstrings end with Lightning's default, which may differ from this parser's.
        description = " ".join(str(action.help).split()).partition(" Default: ")[0].replace("``", "")
        description = DESCRIPTION_OVERRIDES.get(names[-1], description)
        if is_brief:
            description = description.partition(". ")[0].removesuffix(".") + "."
        if action.required:
            description += " (required)"
        elif action.nargs != 0 and action.default not in (None, SUPPRESS):
            description += f" (default: {_format_value(action.default)})"
        lines.append(_format_entry(", ".join(names), description))
    return "\n".join(lines)


def _format_class(cls: type) -> str:
    docstring = docstring_parser.parse(inspect.getdoc(cls) or "")
    parameters = inspect.signature(cls).parameters
    lines = [textwrap.fill(f"{cls.__name__}: {docstring.short_description}", LINE_WIDTH, subsequent_indent="  ")]
    for argument in docstring.params:
        if argument.args[0] == "param":  # As opposed to an attribute.
            default = parameters[argument.arg_name].default
            suffix = "required" if default is inspect.Parameter.empty else f"default: {_format_value(default)}"
            lines.append(_format_entry(argument.arg_name, f"{argument.description} ({suffix})"))
    return "\n".join(lines)


def _format_value(value: Any) -> str:
    """Format a default as it is written in a config."""
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _format_entry(name: str, description: str) -> str:
    """Format two columns. The description of a name that overflows its column starts on the next line."""
    indent = " " * NAME_COLUMN_WIDTH
    text = textwrap.fill(
        " ".join(description.split()),
        LINE_WIDTH,
        initial_indent=indent,
        subsequent_indent=indent,
        break_on_hyphens=False,
    )
    label = f"  {name} "
    return label + text[len(label) :] if len(label) <= NAME_COLUMN_WIDTH else f"{label.rstrip()}\n{text}"
