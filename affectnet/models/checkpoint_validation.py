"""Checks that a checkpoint is compatible with the model and the data that it is resumed or evaluated with."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from affectnet.data.spec import EnsembleSpec
from affectnet.errors import InputError
from affectnet.features.base import FeatureShape
from affectnet.runs.checkpoints import METADATA_KEY

# The hyperparameters that determine which weights exist and what they mean.
STRUCTURAL_KEYS = ("projection_width", "modality_weights", "hidden", "batch_norm", "standardize", "robust_scaling")


def read_ensemble_spec(checkpoint: Mapping[str, Any]) -> EnsembleSpec:
    """Return the ensemble's structure from a checkpoint in the current format."""
    return EnsembleSpec.from_dict(checkpoint[METADATA_KEY]["layout"])


def find_learned_columns(spec: EnsembleSpec, state_dict: Mapping[str, Tensor]) -> dict[str, set[str]]:
    """Return, by feature, the columns of the user's tables that had values in some member's training rows."""
    matrix_columns = [
        (feature, column)
        for feature in spec.features
        for column in (feature.columns or [""] * feature.width) * feature.depth
    ]
    learned_columns = defaultdict(set)
    for group_index, (model_spec, *_) in enumerate(spec.model_groups):
        mean = state_dict[f"stacks.{group_index}.scaler.mean"]
        factor = state_dict[f"stacks.{group_index}.scaler.factor"]
        had_values = ((mean != 0) | ((factor != 0) & (factor != 1))).flatten(0, 1).any(0)
        for column_index in spec.get_column_indices(model_spec)[had_values.numpy()]:
            feature, column = matrix_columns[column_index]
            if feature.is_user_table:
                learned_columns[feature.name].add(column)
    return learned_columns


def require_same_hyperparameters(checkpoint: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    """Raise ``InputError`` if the model's ``settings`` differ from the checkpoint's in any of ``STRUCTURAL_KEYS``."""
    for key in STRUCTURAL_KEYS:
        stored_value = checkpoint["hyper_parameters"][key]
        if stored_value != settings[key]:
            raise InputError(
                f"The checkpoint has model.{key}={stored_value!r}, but the model has {settings[key]!r}. Create the "
                "model with AffectModel.load_from_checkpoint."
            )


def require_same_training(checkpoint: Mapping[str, Any], current_spec: EnsembleSpec, component_digests: str) -> None:
    """Raise ``InputError`` unless a fit can resume ``checkpoint`` with the current data and custom code.

    Args:
        checkpoint: The checkpoint to resume.
        current_spec: The ensemble's structure on the current data.
        component_digests: The digests of the model's custom components, separated by spaces.
    """
    trained_spec = read_ensemble_spec(checkpoint)
    trained_digests = {*trained_spec.custom_code_digests.split(), *checkpoint[METADATA_KEY]["own_code"].split()}
    current_digests = {*current_spec.custom_code_digests.split(), *component_digests.split()}
    if not trained_digests <= current_digests or trained_spec.training_fingerprint != current_spec.training_fingerprint:
        raise InputError(
            "The checkpoint cannot be resumed, because the training or validation data, the custom code, the batch "
            "size or the augmentation has changed, which invalidates its best epochs. Undo the change, or start a new "
            "fit with --overwrite or another --out."
        )


def require_same_ensemble_spec(trained_spec: EnsembleSpec, current_spec: EnsembleSpec) -> None:
    """Raise ``InputError`` if the features, targets, folds or seeds differ from the checkpoint's."""
    if trained_spec == current_spec:
        return
    if trained_spec.features != current_spec.features:
        trained, current = _format_features(trained_spec.features), _format_features(current_spec.features)
        difference = f"features ({trained}) than the config's ({current})"
    else:
        difference = "targets, classes, folds or seeds than the config's"
    raise InputError(f"The checkpoint was trained on other {difference}. Use the config.yaml and the data of its run.")


def _format_features(features: tuple[FeatureShape, ...]) -> str:
    return "; ".join(
        f"{shape.name}: {shape.kind}, layer {shape.layer}, width {shape.width}, settings {shape.fingerprint[:8]}"
        for shape in features
    )
