"""Conversion of a config with ``AffectModel`` to ``EndToEndModel``, for features that only the latter can train."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from affectnet.data.settings import DataSettings
from affectnet.errors import InputError
from affectnet.features.pipeline.config import requires_end_to_end
from affectnet.io.config.class_paths import iterate_values
from affectnet.models.affect_model import AffectModel
from affectnet.models.end_to_end.model import EndToEndModel
from affectnet.runs.study import Study

log = logging.getLogger(__name__)

# The arguments of a feature that ``requires_end_to_end`` reads.
END_TO_END_ARGUMENTS = ("trainable_layers", "context_turns")
RENAMED_KEYS = {"tuning_epochs": "epochs", "tuning_rate": "encoder_learning_rate"}
# tuning_rate is the rate of LoRA adapters of this rank, and would be far too high for whole blocks.
TUNING_LORA_RANK = 16
UNSUPPORTED_VALUES = {"fusion": "concatenate", "hidden": "tapered"}
# The Trainer's arguments that are sized for AffectModel's short epochs, with their defaults.
EPOCH_LIMIT_DEFAULTS = {
    "max_epochs": None,
    "min_epochs": None,
    "max_steps": -1,
    "min_steps": None,
    "max_time": None,
    "check_val_every_n_epoch": 1,
}


def find_end_to_end_keys(command: str, data_settings: DataSettings, study: Study) -> list[str]:
    """Return the config keys for which ``command`` needs ``EndToEndModel``."""
    if command in {"layers", "explain"}:  # They train no encoder.
        return []
    features = data_settings.features
    names = features if command in {"ablate", "transfer"} else study.select_base_features(features)
    keys = [f"data.features.{name}" for name in names if requires_end_to_end(features[name])]
    if command == "sweep":
        keys += [key for key, values in study.vary.items() if _sets_end_to_end_argument(key, values)]
    return keys


def _sets_end_to_end_argument(varied_key: str, values: list[Any]) -> bool:
    """Return whether one of a sweep's ``values`` is, or is a feature with, a nonzero ``END_TO_END_ARGUMENTS``."""
    overrides = [{varied_key.rpartition(".")[2]: value} for value in values]
    mappings = [node for node in iterate_values(overrides) if isinstance(node, dict)]
    return any(mapping.get(name) for mapping in mappings for name in END_TO_END_ARGUMENTS)


def convert_to_end_to_end(
    model: AffectModel, study: Study, trainer: Mapping[str, Any], requiring_keys: Collection[str]
) -> tuple[EndToEndModel, Study, dict[str, Any]]:
    """Return the model, the study and the Trainer's arguments with which ``EndToEndModel`` replaces ``model``.

    Each key that differs from its default in ``AffectModel`` is carried over, or else logged as ignored. The other keys
    get the defaults of ``EndToEndModel``.

    Args:
        model: The configured model.
        study: The study, whose ``vary`` may have keys of ``model``.
        trainer: A value for every argument of the Trainer.
        requiring_keys: The result of ``find_end_to_end_keys``.

    Raises:
        InputError: If ``model`` is of a subclass, whose methods would be lost.
    """
    reason = f"trainable_layers or context_turns in {', '.join(requiring_keys)}"
    if type(model) is not AffectModel:
        raise InputError(
            f"{type(model).__name__} is a subclass of AffectModel, which cannot apply {reason}. Derive it from "
            "EndToEndModel, or remove those arguments."
        )
    defaults = AffectModel().settings
    changed_settings = {key: value for key, value in model.settings.items() if value != defaults[key]}
    settings, ignored_keys = {}, []
    for key, value in changed_settings.items():
        new_key = RENAMED_KEYS.get(key, key)
        if new_key in EndToEndModel.CONFIG_KEYS and (key, value) not in UNSUPPORTED_VALUES.items():
            settings[new_key] = value
        else:
            ignored_keys.append(f"model.{key}={value}")
    if "tuning_rate" in changed_settings or "model.tuning_rate" in study.vary:
        settings["lora_rank"] = TUNING_LORA_RANK
    ignored_keys += [
        f"trainer.{key}={trainer[key]}" for key, value in EPOCH_LIMIT_DEFAULTS.items() if trainer[key] != value
    ]

    log.info("EndToEndModel replaces AffectModel, because of %s.", reason)
    if ignored_keys:
        log.info(
            "These settings of AffectModel are ignored: %s. To configure the training, add --model EndToEndModel, and "
            "set its keys, such as model.epochs.",
            ", ".join(ignored_keys),
        )
    varied_names = {f"model.{key}": f"model.{new_key}" for key, new_key in RENAMED_KEYS.items()}
    study = replace(study, vary={varied_names.get(key, key): values for key, values in study.vary.items()})
    return EndToEndModel(**settings), study, {**trainer, **EPOCH_LIMIT_DEFAULTS}
