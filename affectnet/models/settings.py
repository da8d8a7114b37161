"""Validation of a model's hyperparameters, and their conversion to the form that configs and checkpoints store."""

from collections.abc import Mapping
from typing import Any

from affectnet.errors import InputError
from affectnet.io.config.arguments import coerce_argument
from affectnet.io.config.class_paths import serialize
from affectnet.models.custom_components import (
    BUILT_IN_CHOICES,
    COMPONENT_KEYS,
    BuiltInChoices,
    serialize_components,
    validate_selection_metrics,
)

# The smallest valid value of each numeric hyperparameter of the models.
MIN_VALUES = {
    "projection_width": 1,
    "learning_rate": 0,
    "weight_decay": 0,
    "weight_averaging": 1,
    "patience": 1,
    "decay_epochs": 1,
    "tuning_epochs": 1,
    "tuning_rate": 0,
    "epochs": 1,
    "encoder_learning_rate": 0,
    "lora_rank": 0,
    "max_seconds": 1,
}
FRACTION_KEYS = ("dropout", "input_dropout", "label_smoothing", "frozen_weight")


def normalize_settings(
    model_class: type[Any],
    arguments: Mapping[str, Any],
    fixed_settings: Mapping[str, Any] = {},
    choices: BuiltInChoices = BUILT_IN_CHOICES,
) -> dict[str, Any]:
    """Validate the constructor ``arguments`` of ``model_class``, and convert them to built-in types.

    ``optimizer`` and ``lr_scheduler`` are returned unchanged.

    Args:
        model_class: The class whose constructor's annotations declare the valid types.
        arguments: The hyperparameters by name.
        fixed_settings: The values of the network's hyperparameters that the constructor does not accept.
        choices: The built-in components that the model implements, by key.
    """
    settings = dict(arguments)
    for name, value in arguments.items():
        if name not in COMPONENT_KEYS:
            settings[name] = serialize(coerce_argument(model_class.__init__, name, value, "model."))
    settings |= serialize_components({**fixed_settings, **arguments}, choices)
    validate_selection_metrics(settings)
    if settings["class_weights"] < 0:
        raise InputError(f"model.class_weights must be at least 0, got {settings['class_weights']}.")
    return {name: settings[name] for name in arguments}


def validate_training_ranges(settings: Mapping[str, Any]) -> None:
    """Raise ``InputError`` if a numeric hyperparameter in ``settings`` is out of range."""
    for key in FRACTION_KEYS:
        if not 0 <= settings.get(key, 0) < 1:
            raise InputError(f"model.{key} must be at least 0 and below 1, got {settings[key]}.")
    for key, min_value in MIN_VALUES.items():
        if settings.get(key) not in (None, "auto") and settings[key] < min_value:
            raise InputError(f"model.{key} must be at least {min_value}, got {settings[key]}.")
    if settings["hidden"] != "tapered" and any(width < 1 for width in settings["hidden"]):
        raise InputError(f"Each width in model.hidden must be at least 1, got {settings['hidden']}.")
