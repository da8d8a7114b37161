"""The settings that determine a run's results, as Python objects and as the config that reproduces the run."""

import inspect
import logging
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self, TypedDict

import lightning
import torch
import yaml
from lightning.pytorch import Trainer

from affectnet.data.datamodule import AffectData
from affectnet.data.settings import instantiate_operations
from affectnet.data.spec import CenteringStatistics
from affectnet.errors import InputError, suggest_choice
from affectnet.io.config.arguments import get_parameter_names
from affectnet.io.config.class_paths import (
    LocalPath,
    bind_local_paths,
    create_local_path,
    ensure_list,
    find_local_paths,
    has_custom_methods,
    resolve_import_path,
    serialize,
    strip_local_hashes,
)
from affectnet.io.tables.table import InMemoryTable
from affectnet.models.affect_model import TUNING_KEYS, AffectModel
from affectnet.models.checkpoint_validation import read_ensemble_spec
from affectnet.models.custom_components import COMPONENT_KEYS, iter_external_class_paths, strip_metric_conventions
from affectnet.models.end_to_end.model import EndToEndModel
from affectnet.models.end_to_end.source_features import get_prior_features
from affectnet.models.module import AffectModule
from affectnet.models.registry import MODEL_CLASSES
from affectnet.runs.checkpoints import DATA_KEY, METADATA_KEY
from affectnet.runs.directory import RunDirectory, read_run_config
from affectnet.runs.study import Study
from affectnet.training.config_trust import require_trusted_config
from affectnet.training.end_to_end_conversion import convert_to_end_to_end, find_end_to_end_keys

log = logging.getLogger(__name__)

STUDY_COMMANDS = ("ablate", "layers", "transfer", "sweep")
TRAINER_PARAMETERS = dict(inspect.signature(Trainer).parameters)
# The defaults that differ from Lightning's.
TRAINER_DEFAULTS: dict[str, Any] = {
    "devices": 1,
    "num_sanity_val_steps": 0,
    "enable_checkpointing": False,
    "enable_model_summary": False,
}
MAX_SEED = 2**32 - 1


class RunOptions(TypedDict, total=False):
    """The keyword arguments of every function that writes a run directory. ``fit`` documents them."""

    out: str | Path | None
    overwrite: bool
    report: bool
    seed: int | None
    study: Study | dict[str, Any] | None
    trainer: dict[str, Any] | None
    name: str


@dataclass(frozen=True)
class Experiment:
    """The four sections of a config, as objects.

    Attributes:
        data: A copy of the user's data module, with the run's seed.
        model: An untrained copy of the user's model.
        study: The study design.
        trainer: A value for every argument of Lightning's Trainer. Callbacks and loggers may be class paths.
    """

    data: AffectData
    model: AffectModule
    study: Study
    trainer: dict[str, Any]

    @classmethod
    def from_options(
        cls,
        data: AffectData,
        model: AffectModule | None,
        options: RunOptions,
        command: str = "fit",
        **trainer_defaults: Any,
    ) -> Self:
        """Validate the arguments of ``fit`` or a similar function, and copy ``data`` and ``model``.

        Args:
            data: The data module.
            model: The model. None means ``AffectModel()``. An ``EndToEndModel`` replaces an ``AffectModel`` if a
                feature needs it.
            options: The function's keyword arguments.
            command: The function's name, which determines the features that are trained.
            trainer_defaults: Defaults that take precedence over ``TRAINER_DEFAULTS``.
        """
        trainer, study, seed = options.get("trainer") or {}, options.get("study") or {}, options.get("seed")
        _require_type("data", data, AffectData, "an AffectData")
        _require_type("model", model, AffectModule | None, "an AffectModel, a LinearProbe, an EndToEndModel or None")
        _require_type("trainer", trainer, dict, "a dict of the Trainer's arguments")
        for key in (options.keys() - RunOptions.__optional_keys__) & TRAINER_PARAMETERS.keys():
            raise InputError(f"{key!r} is an argument of the Trainer. Pass it as trainer={{{key!r}: ...}}.")
        _require_known_keys("options", options, RunOptions.__annotations__)
        _require_known_keys("trainer", trainer, TRAINER_PARAMETERS)
        if not isinstance(study, Study):
            _require_known_keys("study", study, get_parameter_names(Study))
            study = Study(**study)

        seed = int(data.seed if seed is None else seed)
        validate_seed(seed)
        data = data.copy(seed)
        study.validate_feature_names(list(data.settings.features))
        lightning_defaults = {name: parameter.default for name, parameter in TRAINER_PARAMETERS.items()}
        trainer = lightning_defaults | TRAINER_DEFAULTS | trainer_defaults | trainer
        model = AffectModel() if model is None else model.clone_untrained()
        if isinstance(model, AffectModel) and (keys := find_end_to_end_keys(command, data.settings, study)):
            model, study, trainer = convert_to_end_to_end(model, study, trainer, keys)
        if (
            isinstance(model, EndToEndModel)
            and trainer["precision"] is None
            and _has_bfloat16_gpu(trainer["accelerator"])
        ):
            trainer["precision"] = "bf16-mixed"
        return cls(data, model, study, trainer)

    @classmethod
    def from_config_file(cls, path: Path, trust: bool, local_paths: Mapping[str, LocalPath] | None = None) -> Self:
        """Load a config that a run wrote.

        Args:
            path: A run's config.yaml, or a config in its best/ directory.
            trust: Whether the config may import custom code.
            local_paths: The objects of this process that the config references, such as lambdas.
        """
        require_trusted_config(path, trust)
        config = bind_local_paths(read_run_config(path), local_paths or {})

        # A class_path that is no built-in model references an instance of the user's subclass.
        data_keys = instantiate_operations(config["data"])
        data_path = data_keys.pop("class_path", None)
        data = resolve_import_path(data_path).copy(**data_keys) if data_path else AffectData(**data_keys)
        model_keys = config["model"]
        model_path = model_keys.pop("class_path", AffectModel.NAME)
        create_model = MODEL_CLASSES.get(model_path) or resolve_import_path(model_path).clone_untrained

        options = RunOptions(seed=config["seed_everything"], study=config.get("study"), trainer=config["trainer"])
        return cls.from_options(data, create_model(**model_keys), options)

    def to_config(self, run_directory: RunDirectory) -> dict[str, Any]:
        """Return the resolved config, with every key. A DataFrame is replaced by its path in ``run_directory``."""

        def replace_dataframes(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: replace_dataframes(item) for key, item in value.items()}
            return run_directory.get_manifest_path(value) if isinstance(value, InMemoryTable) else value

        settings = self.data.settings
        data_section = {name: getattr(settings, name) for name in get_parameter_names(AffectData)}
        data_section["augment"] = asdict(settings.augment)
        data_section |= {key: replace_dataframes(data_section[key]) for key in ("manifest", "ratings")}
        if has_custom_methods(self.data, AffectData):
            data_section["class_path"] = create_local_path(self.data.copy(), named_after=type(self.data))

        model_section = {} if self.model.NAME == AffectModel.NAME else {"class_path": self.model.NAME}
        model_section |= self.model.settings
        if has_custom_methods(self.model, MODEL_CLASSES[self.model.NAME]):
            model_section["class_path"] = create_local_path(self.model.clone_untrained(), named_after=type(self.model))

        # Logger instances are omitted: they change no result, and serializing one creates another, which may connect.
        trainer_section = dict(self.trainer)
        loggers = ensure_list(self.trainer["logger"])
        if not all(isinstance(logger, dict) for logger in loggers):
            trainer_section["logger"] = [logger for logger in loggers if isinstance(logger, dict)] or None

        sections = {"trainer": trainer_section, "model": model_section, "data": data_section}
        return {"seed_everything": self.data.seed} | serialize(sections | {"study": asdict(self.study)})

    def apply_overrides(self, overrides: Mapping[str, Any]) -> Self:
        """Return a copy with new values for dotted keys of ``data``, ``model`` and ``trainer``."""
        sections: dict[str, dict[str, Any]] = {"data": {}, "model": {}, "trainer": {}}
        for dotted_key, value in overrides.items():
            section, key = dotted_key.split(".")
            sections[section][key] = value
        model_overrides = {key: value for key, value in sections["model"].items() if key in self.model.CONFIG_KEYS}
        return replace(
            self,
            data=self.data.copy(**sections["data"]),
            model=self.model.clone_untrained(**model_overrides),
            trainer=self.trainer | sections["trainer"],
        )

    def add_source_features(self, command: str) -> Self:
        """Return a copy whose data has the features of ``model.init_from``, also for each value in a sweep."""
        data = self.model.add_source_features(self.data)
        if command == "sweep" and "init_from" in self.model.CONFIG_KEYS:
            for source in self.study.vary.get("model.init_from", []):
                data = self.model.clone_untrained(init_from=source).add_source_features(data)
        return replace(self, data=data)

    def restore_from_checkpoint(self, checkpoint: dict[str, Any]) -> Self:
        """Return a copy with the checkpoint's model, targets, seeds and preprocessing, and log the keys that change.

        The run's config.yaml then describes the model that is really used.
        """
        model_name = checkpoint[METADATA_KEY]["model"]
        model = self.model if model_name == self.model.NAME else MODEL_CLASSES[model_name]()
        model_settings = _restore_model_settings(checkpoint, model.settings)

        spec = read_ensemble_spec(checkpoint)
        seed = spec.fold_seeds[0].seed
        centering = CenteringStatistics.from_description(checkpoint[DATA_KEY])
        data_settings: dict[str, Any] = {
            "seeds": spec.fold_seeds[-1].repeat + 1,
            **checkpoint[DATA_KEY]["hearing"],  # The stored audio preprocessing, by config key.
            "center": centering.by if centering else None,
        }
        target_names = [target.name for target in spec.targets]
        if list(self.data.settings.targets) != target_names:
            data_settings["targets"] = {target.name: target.declaration for target in spec.targets}
            log.info("The checkpoint's targets are %s.", ", ".join(target_names))

        changed_keys = [] if model is self.model else ["model.class_path"]
        changed_keys += [f"model.{key}" for key, value in model.settings.items() if model_settings[key] != value]
        changed_keys += [] if seed == self.data.seed else ["seed_everything"]
        requested_data = self.data.settings
        changed_keys += [f"data.{key}" for key, value in data_settings.items() if getattr(requested_data, key) != value]
        if changed_keys:
            log.info("These keys come from the checkpoint, not the config: %s.", ", ".join(changed_keys))
        data = self.data.copy(seed, **data_settings)
        if prior_features := get_prior_features(checkpoint, "The checkpoint"):  # Its source may have changed since.
            data = prior_features.add_to_data(data)
        return replace(self, data=data, model=model.clone_untrained(**model_settings))


def validate_seed(seed: int) -> None:
    if not 0 <= seed <= MAX_SEED:
        raise InputError(f"seed_everything must be from 0 to {MAX_SEED}, got {seed}.")


def dump_config(config: dict[str, Any]) -> str:
    """Return the text of a run's config.yaml."""
    header = f"# lightning.pytorch=={lightning.__version__}\n"
    if local_paths := find_local_paths(config):
        header += f"# Only the Python code that created this run can repeat it, as it has {', '.join(local_paths)}.\n"
    return header + yaml.safe_dump(config, sort_keys=False, allow_unicode=True)


def _restore_model_settings(checkpoint: dict[str, Any], requested: dict[str, Any]) -> dict[str, Any]:
    """Return the checkpoint's value for each key of ``requested``, except ``TUNING_KEYS``, which had no effect."""
    stored = checkpoint["hyper_parameters"]
    # An equal requested value is preferred, because it may reference a local object. The hash of such an object is
    # ignored, so that editing a script or restarting a notebook does not make its checkpoints unusable.
    settings = {
        key: value
        if key in TUNING_KEYS or strip_local_hashes(value) == strip_local_hashes(stored[key])
        else stored[key]
        for key, value in requested.items()
    }
    # A checkpoint of 0.6.0 or earlier lacks the convention that the requested metrics may now need.
    requested_metrics = strip_metric_conventions(requested.get("metrics", {}))
    if requested_metrics and strip_local_hashes(requested_metrics) == strip_local_hashes(stored["metrics"]):
        settings["metrics"] = requested["metrics"]
    # A checkpoint alone must not cause an import: the user has to name the same custom component.
    for key in COMPONENT_KEYS:
        if settings.get(key) != requested.get(key) and any(iter_external_class_paths(settings[key])):
            raise InputError(
                f"The checkpoint was trained with a custom model.{key}, {settings[key]}, but got {requested[key]!r}. "
                "Set the same value, or use the run's config.yaml."
            )
    return settings


def _has_bfloat16_gpu(accelerator: object) -> bool:
    """Return whether the Trainer's ``accelerator`` selects a CUDA GPU with bfloat16 instructions."""
    uses_cuda = accelerator in ("auto", "gpu", "cuda") and torch.cuda.is_available()
    return uses_cuda and torch.cuda.is_bf16_supported(including_emulation=False)


def _require_type(name: str, value: Any, expected_type: Any, description: str) -> None:
    if not isinstance(value, expected_type):
        raise InputError(f"{name} must be {description}, got {type(value).__name__}.")


def _require_known_keys(name: str, mapping: Mapping[str, Any], valid_keys: Collection[str]) -> None:
    for key in mapping:
        if key not in valid_keys:
            raise InputError(f"{name} has no key {key!r} ({suggest_choice(key, valid_keys)}).")
