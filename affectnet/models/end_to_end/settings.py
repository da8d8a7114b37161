"""Validation of the hyperparameters of ``EndToEndModel``."""

import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from affectnet.data.settings import DataSettings
from affectnet.data.validation import ValidatedCorpus
from affectnet.errors import InputError, suggest_choice
from affectnet.features import Feature, FrameTable, SpeechEncoder
from affectnet.features.encoder import Encoder
from affectnet.models.custom_components import BUILT_IN_CHOICES, OPTIMIZATION_KEYS
from affectnet.models.custom_optimization import MODEL_KEYS_BY_OPTIMIZER_ARGUMENT, normalize_optimization_settings
from affectnet.models.end_to_end.network import needs_frames
from affectnet.models.settings import normalize_settings, validate_training_ranges
from affectnet.runs.exports import PRETRAINED_NAME

CHOICES = BUILT_IN_CHOICES | {"fusion": ("project", "cross_attention")}


def validate_settings(model_class: type[Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Validate the constructor ``arguments`` of ``model_class``, and convert them to built-in types."""
    if isinstance(init_from := arguments["init_from"], str | Path) and init_from != PRETRAINED_NAME:
        path = Path(init_from).expanduser()  # A run's config.yaml must work from any directory.
        arguments = {**arguments, "init_from": str(path.absolute() if init_from and path.exists() else init_from)}
    settings = normalize_settings(model_class, arguments, choices=CHOICES)
    if any(settings[key] is not None for key in OPTIMIZATION_KEYS):
        parameters = inspect.signature(model_class.__init__).parameters
        defaults = {key: parameters[key].default for key in MODEL_KEYS_BY_OPTIMIZER_ARGUMENT.values()}
        settings = normalize_optimization_settings(settings, defaults, is_stacked=False)
    validate_training_ranges(settings)
    for name, weight in settings["target_weights"].items():
        if not weight > 0:
            raise InputError(f"model.target_weights.{name} must be above 0, got {weight}.")
    return settings


def has_frames(feature: Feature) -> bool:
    """Return whether ``feature`` is a sequence of frames or tokens before it is pooled."""
    return isinstance(feature, Encoder | FrameTable)


def validate_sequence_settings(settings: Mapping[str, Any], validated: ValidatedCorpus) -> None:
    """Raise ``InputError`` for hyperparameters that would have no effect on the features and targets of a corpus."""
    targets = {target.name: target for target in validated.corpus.targets}
    for name in settings["target_weights"]:
        if name not in targets:
            raise InputError(
                f"model.target_weights names {name!r}, which is no target ({suggest_choice(name, targets)})."
            )
    if "class" in settings["balance"] and not any(target.classes for target in targets.values()):
        raise InputError(f"model.balance has 'class', but the targets {list(targets)} are all ratings. Remove it.")
    features = validated.pipeline_config.features
    names = [name for name in validated.settings.input_features if has_frames(features[name])]
    if settings["fusion"] == "cross_attention" and len(names) < 2:
        raise InputError(
            f"model.fusion=cross_attention needs two encoders or frame tables in data.features, got {names}. Add one, "
            "or set model.fusion to project."
        )
    _validate_encoder_settings(settings, validated.settings, [features[name] for name in names])


def _validate_encoder_settings(settings: Mapping[str, Any], data: DataSettings, inputs: Sequence[Feature]) -> None:
    if settings["lora_rank"] and not any(
        isinstance(feature, Encoder) and feature.trainable_layers for feature in inputs
    ):
        raise InputError(
            f"model.lora_rank={settings['lora_rank']} needs an encoder with trainable_layers. Set that, or remove it."
        )
    reads_waveforms = any(isinstance(feature, SpeechEncoder) and needs_frames(feature, settings) for feature in inputs)
    if settings["augment"] is True and not reads_waveforms:
        raise InputError("model.augment=true needs a SpeechEncoder without full_window. Add one, or remove the key.")
    is_batch_augmented = reads_waveforms and settings["augment"] is not False
    if data.augment.enabled and not (is_batch_augmented or data.augment.copies or data.on_the_fly):
        raise InputError(
            "data.augment would have no effect, because the model augments no waveforms. With a SpeechEncoder, set "
            "model.augment to true. Otherwise set data.augment.copies."
        )
