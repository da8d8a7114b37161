"""Migration of a model that was fine-tuned in two stages, in checkpoint formats 5 to 7, to an ``EndToEndModel``."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

# The hyperparameters that both classes have.
_SHARED_KEYS = (
    *("projection_width", "modality_weights", "hidden", "fusion", "head", "dropout", "input_dropout", "loss"),
    *("class_weights", "learning_rate", "weight_decay", "select_ratings_by", "select_classes_by", "calibrate"),
    *("clip_ratings", "metrics", "optimizer", "lr_scheduler"),
)
# The values of the other hyperparameters that describe the second stage.
_ADDED_HYPERPARAMETERS: dict[str, Any] = {
    "pooling": "mean",
    "lora_rank": 16,
    "augment": False,
    "balance": [],
    "frozen_weight": 0.0,
    "init_from": None,
    "max_seconds": 60.0,
    "target_weights": {},
    "label_smoothing": 0.0,
}
# An export stored the adapters among the weights, under this prefix.
_EXPORTED_ADAPTER_PREFIX = "adapters/"
_LORA_MATRICES = {"down": "lora_A", "up": "lora_B"}
_CUSTOM_MODULE_INDEX = re.compile(r"(?<=\.member_copies\.)\d+")


def is_two_stage(checkpoint: Mapping[str, Any]) -> bool:
    """Return whether a checkpoint of format 7 is an ``AffectModel`` with trainable layers, at any stage of its fit."""
    features = json.loads(checkpoint["AffectData"]["recipe"])["features"].values()
    has_trainable_layers = any((entry["arguments"] | entry["changes"]).get("trainable_layers") for entry in features)
    return checkpoint["affectnet"]["model"] == "AffectModel" and (has_trainable_layers or "tuning" in checkpoint)


def migrate_two_stage(checkpoint: dict[str, Any]) -> None:
    """Convert a two-stage ``checkpoint`` in place, with one network for each fold and seed.

    One from the first stage has no adapters. Its members keep their heads, so it can be evaluated but not resumed.
    """
    metadata, settings = checkpoint["affectnet"], checkpoint["hyper_parameters"]
    head = {
        "concatenates": settings["fusion"] == "concatenate",
        "is_tapered": settings["hidden"] == "tapered",
        "batch_norm": settings["batch_norm"],
        "standardize": settings["standardize"],
        "robust_scaling": settings["robust_scaling"],
    }
    metadata["model"] = "EndToEndModel"
    metadata["members"] = [fold_seed | {"two_stage": head} for fold_seed in metadata["layout"]["draws"]]
    checkpoint["hyper_parameters"] = {
        **{key: settings[key] for key in _SHARED_KEYS},
        **_ADDED_HYPERPARAMETERS,
        "fusion": "project" if head["concatenates"] else settings["fusion"],
        "hidden": [] if head["is_tapered"] else settings["hidden"],
        "epochs": settings["tuning_epochs"],
        "encoder_learning_rate": settings["tuning_rate"],
    }

    adapters = checkpoint.pop("adapters", {})
    state_dict: dict[str, Any] = {}
    for key, tensor in checkpoint["state_dict"].items():
        if key.startswith(_EXPORTED_ADAPTER_PREFIX):
            adapters[key.removeprefix(_EXPORTED_ADAPTER_PREFIX)] = tensor
        elif key.startswith("stacks."):
            state_dict.update(_split_members(key, tensor))
        else:
            state_dict[key] = tensor
    feature_names = [feature["name"] for feature in metadata["layout"]["features"]]
    checkpoint["state_dict"] = state_dict | {_rename_adapter(key, feature_names): adapters[key] for key in adapters}
    if checkpoint.get("unfinished"):
        checkpoint["best_epochs"] = []


def _split_members(key: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Yield each member's part of a stacked network's tensor. A custom module's tensor belongs to one member."""
    if match := _CUSTOM_MODULE_INDEX.search(key):
        yield f"networks.{match[0]}.{_CUSTOM_MODULE_INDEX.sub('0', key, count=1)}", tensor
    else:
        yield from ((f"networks.{member}.{key}", part) for member, part in enumerate(tensor.split(1)))


def _rename_adapter(key: str, feature_names: list[str]) -> str:
    """
    >>> _rename_adapter("1/4/0.fc1.down/voice", ["words", "voice"])
    'networks.4.adapted_encoders.1_1.blocks.0.fc1.lora_A.default.weight'
    """
    target_index, member, matrix_path, feature_name = key.split("/", 3)
    linear_path, _, matrix = matrix_path.rpartition(".")
    encoder_path = f"networks.{member}.adapted_encoders.{target_index}_{feature_names.index(feature_name)}"
    return f"{encoder_path}.blocks.{linear_path}.{_LORA_MATRICES[matrix]}.default.weight"
