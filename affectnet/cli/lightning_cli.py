"""The ``LightningCLI`` behind ``fit``, ``validate``, ``test`` and every other command that reads a config."""

import inspect
import sys
from argparse import SUPPRESS, Action
from enum import Enum
from pathlib import Path
from typing import Any, override

from jsonargparse import Namespace, set_parsing_settings
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

import affectnet
from affectnet.cli.model_section import add_model_arguments, instantiate_model
from affectnet.cli.parser import ConfigParser, resolve_relative_paths
from affectnet.data.datamodule import AffectData
from affectnet.io.config.arguments import is_serializable
from affectnet.io.config.class_paths import get_import_path, resolve_import_path
from affectnet.models.affect_model import AffectModel
from affectnet.models.module import AffectModule
from affectnet.models.registry import get_model_class
from affectnet.report import terminal
from affectnet.runs.directory import REUSED_ROWS_WARNING, RunDirectory
from affectnet.runs.run import Run
from affectnet.runs.study import Study
from affectnet.runtime.process import is_main_process
from affectnet.training.config_trust import find_config_risk
from affectnet.training.experiment import STUDY_COMMANDS, TRAINER_DEFAULTS, validate_seed
from affectnet.training.trainer import command_context

# The options that are passed to the command's Python function, if the command has them.
FUNCTION_OPTIONS = ("out", "overwrite", "report", "ckpt_path", "degrade", "ridge", "format")

# Importing lightning.pytorch.cli enables configs at remote URLs, from which relative paths could not be resolved.
set_parsing_settings(config_read_mode_fsspec_enabled=False)


class AffectCLI(LightningCLI):
    """Parses a command's configs and options, and instantiates the data module, the model and the study.

    It uses LightningCLI's instantiation-only mode, because a command does more than call one Trainer method: ``fit``
    also evaluates, and writes a run directory. ``run`` calls the Python function of the command's name, which creates
    the Trainer from ``trainer_config``.

    Args:
        command: The command's name, which selects the options beside the config keys.
        summary: The description in ``--help``.
        arguments: The command-line arguments after the command's name.
    """

    parser: ConfigParser
    datamodule: AffectData
    model: AffectModule
    study: Study
    trainer_config: dict[str, Any]

    def __init__(self, command: str, summary: str, arguments: list[str]) -> None:
        self.command = command
        parser_kwargs = {
            "prog": f"affectnet {command}",
            "usage": f"affectnet {command} --config CONFIG [--config CONFIG ...] [--SECTION.KEY VALUE ...]",
            "description": summary,
            "parser_mode": "omegaconf+",
            "add_help": False,
            "is_root": True,
        }
        with command_context():
            super().__init__(
                AffectModel,
                AffectData,
                save_config_callback=None,  # RunWriter saves the config, also for runs that start from Python.
                trainer_defaults=TRAINER_DEFAULTS | ({"devices": "auto"} if command in STUDY_COMMANDS else {}),
                seed_everything_default=0,
                parser_kwargs=parser_kwargs,
                parser_class=ConfigParser,
                args=arguments,
                run=False,
                auto_configure_optimizers=False,  # The model creates its optimizer from its constructor arguments.
                load_from_checkpoint_support=False,
            )

    @override
    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(self.trainer_class, "trainer")
        parser.set_defaults({f"trainer.{key}": value for key, value in self.trainer_defaults.items()})
        add_model_arguments(parser)
        parser.add_lightning_class_args(AffectData, "data")
        parser.add_argument("--study", type=Study, default=Study())

    @override
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        command, add_argument = self.command, parser.add_argument
        if command == "extract":
            add_argument("--out", type=str | None, help="A directory to export the features and derived columns to.")
            add_argument("--format", choices=["parquet", "csv"], default="parquet", help="parquet or csv.")
            add_argument("--overwrite", action="store_true", help="Replace existing files in --out.")
        elif command != "check":
            add_argument("--out", type=str | None, help="The run directory. By default a new one under runs/.")
            add_argument("--overwrite", action="store_true", help="Replace an existing run in --out.")
            add_argument("--report", type=bool, default=True, help="Write report.html to the run directory.")

        restored_keys = "The model's keys, the targets and the seeds are restored from it."
        if command == "fit":
            description = f"A model.ckpt to resume, in its run directory unless --out is set. {restored_keys}"
            add_argument("--ckpt_path", type=str | None, help=description)
        elif command in ("validate", "test"):
            add_argument("--ckpt_path", type=str, required=True, help=f"The model.ckpt to evaluate. {restored_keys}")

        if command == "test":
            description = "Also evaluate with added noise, reverberation and a telephone band."
            add_argument("--degrade", action="store_true", help=description)
        elif command == "explain":
            add_argument("--ridge", type=float, default=0.0, help="The L2 penalty on the linear model's coefficients.")

        description = "Allow a run directory's config to import custom classes and to use its endpoint or logger."
        add_argument("--trust", action="store_true", help=description)
        description = "Show this help, or with a topic, every key of that section."
        add_argument("-h", "--help", action=_HelpAction, nargs="?", const=command, default=SUPPRESS, help=description)

    @override
    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        # As under "python train.py", a class_path may name a module in the working directory.
        sys.path.append(str(Path.cwd()))
        # Parsing a config imports its classes, and --trust may follow --config.
        self.parser.trust = "--trust" in args
        self.config = parser.parse_args(args)
        resolve_relative_paths(self.config.data, Path.cwd())
        validate_seed(self.config.seed_everything)

    @override
    def instantiate_classes(self) -> None:
        instances = self.parser.instantiate(Namespace(data=self.config.data, study=self.config.study))
        self.datamodule, self.study = instances.data, instances.study
        self.model = instantiate_model(self.config.model.clone(with_meta=False).as_dict())
        if self.command in {"check", "extract"}:  # The other commands do this once they have read any checkpoint.
            self.datamodule = self.model.add_source_features(self.datamodule)
        self.study.validate_feature_names(list(self.datamodule.settings.features))

        # The callbacks and loggers stay class paths, which the run's config.yaml can store.
        self.trainer_config = _serialize_parsed_value(self.config.trainer.clone(with_meta=False))

    def run(self) -> Any:
        """Call the command's Python function, such as ``affectnet.fit``, and return its result."""
        function = getattr(affectnet, self.command)
        options = {key: self.config[key] for key in FUNCTION_OPTIONS if key in self.config}
        if self.command == "extract":
            return function(self.datamodule, trainer=self.trainer_config, **options)
        if self.parser.config_paths:
            options["name"] = "+".join(path.stem for path in self.parser.config_paths)
        if self.config.seed_everything is not False:
            options["seed"] = self.config.seed_everything
        return function(self.datamodule, self.model, study=self.study, trainer=self.trainer_config, **options)


class _HelpAction(Action):
    """Prints the help of the command in ``const`` and exits. An optional value selects a topic."""

    @override
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        from affectnet.cli.help import format_help

        topic = None if values == self.const else values
        print(format_help(parser, self.const, topic, get_model_class(namespace.model.class_path)))
        parser.exit()


def _serialize_parsed_value(value: Any) -> Any:
    """Convert a parsed value back to config types.

    Unlike ``parser.dump``, this preserves the arguments of callbacks whose defaults are objects, by omitting them.
    """
    match value:
        case Namespace() if "class_path" in value and "init_args" in value:
            parameters = inspect.signature(resolve_import_path(value.class_path)).parameters
            object_defaults = {
                name: parameter.default
                for name, parameter in parameters.items()
                if not is_serializable(parameter.default)
            }
            init_args = {
                name: argument
                for name, argument in value.init_args.items(branches=True, nested=False)
                if name not in object_defaults or argument is not object_defaults[name]
            }
            return _serialize_parsed_value(dict(value.items(branches=True, nested=False)) | {"init_args": init_args})
        case Namespace():
            return _serialize_parsed_value(dict(value.items(branches=True, nested=False)))
        case dict():
            return {key: _serialize_parsed_value(item) for key, item in value.items()}
        case list() | tuple():
            return [_serialize_parsed_value(item) for item in value]
        case Enum():
            return value.name
        case str() | int() | float() | None:
            return value
    return get_import_path(value) if callable(value) else str(value)


def run_command(command: str, summary: str, arguments: list[str]) -> None:
    result = AffectCLI(command, summary, arguments).run()
    if not is_main_process():
        return
    if command != "extract":
        _print_run(command, result)
    elif result:
        print("Wrote:", *result, sep="\n  ")


def _print_run(command: str, run: Run) -> None:
    display_path = run.path.relative_to(Path.cwd()) if run.path.is_relative_to(Path.cwd()) else run.path
    run_directory = RunDirectory(display_path)
    if command == "explain":
        linear_run, tree_run = (Run(directory.path) for directory in run_directory.list_result_directories())
        print("\nLinear models")
        terminal.print_study(linear_run.statistics, by_layer=False)
        terminal.print_coefficients(linear_run.table("coefficients"), linear_run.statistics["summary"])
        print("\nDecision trees")
        terminal.print_study(tree_run.statistics, by_layer=False)
    elif command == "transfer":
        terminal.print_transfer(run.statistics, run.provenance["classes"])
    elif command in STUDY_COMMANDS:
        terminal.print_study(run.statistics, by_layer=command == "layers")
        _print_best_configs([run_directory.get_best_config_path(target) for target in run.results["target"].unique()])
    else:
        terminal.print_fit(run.results, run.statistics)
    print(run.provenance["speakers"], f"Results are in {display_path}", sep="\n")


def _print_best_configs(config_paths: list[Path]) -> None:
    print("To train the best on validation:")
    for path in config_paths:
        print(f"  affectnet fit --config {path}{' --trust' if find_config_risk(path) else ''}")
    if REUSED_ROWS_WARNING in config_paths[0].read_text("utf-8"):
        print(REUSED_ROWS_WARNING)
