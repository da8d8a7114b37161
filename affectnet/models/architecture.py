"""The layer shapes and preprocessing options that follow from a model's hyperparameters."""

import math
from collections.abc import Hashable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import psutil

from affectnet.data.spec import EnsembleSpec, FeatureSlice, ModelSpec
from affectnet.errors import InputError
from affectnet.models.custom_components import create_factory

# The approximate size of the scaling statistics of one input column, counted as parameters.
STATISTICS_PER_COLUMN = 8
# A float32 parameter with its gradient, Adam's two moments, its moving average, and its best and latest copies.
BYTES_PER_PARAMETER = 28


def is_standardized(settings: Mapping[str, Any], feature_name: str, class_name: str) -> bool:
    """Return whether ``model.standardize`` selects a feature, by its name or by its extractor class."""
    return settings["standardize"] == "all" or not {feature_name, class_name}.isdisjoint(settings["standardize"])


class Architecture:
    """The structure of a model's networks.

    Args:
        settings: The model's hyperparameters, as documented in ``AffectModel``.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = settings
        self.uses_projections: bool = settings["fusion"] != "concatenate"
        self.fusion_factory = create_factory(settings["fusion"]) if isinstance(settings["fusion"], dict) else None
        self.head_factory = create_factory(settings["head"]) if isinstance(settings["head"], dict) else None

    def get_fused_width(self, feature_slices: Sequence[FeatureSlice]) -> int:
        """Return the output width of the built-in fusion."""
        if self.uses_projections:
            return self.settings["projection_width"]
        return sum(feature_slice.width for feature_slice in feature_slices)

    def get_hidden_widths(self, feature_slices: Sequence[FeatureSlice]) -> tuple[int, ...]:
        """Return the widths of the MLP's hidden layers."""
        if self.settings["hidden"] != "tapered":
            return tuple(self.settings["hidden"])
        first_width = min(512, max(128, self.get_fused_width(feature_slices) // 2))
        return first_width, min(256, first_width), 128

    def get_grouping_key(self, feature_slices: Sequence[FeatureSlice], bucket_width: int) -> Hashable:
        """Return a key that is equal for models that can share a stacked network.

        Concatenated single-layer features can be padded with zeros, so their total width only needs to match after
        rounding up to a multiple of ``bucket_width``.
        """
        if not self.uses_projections and all(feature_slice.depth == 1 for feature_slice in feature_slices):
            bucket_index = math.ceil(self.get_fused_width(feature_slices) / bucket_width)
            return self.get_hidden_widths(feature_slices), bucket_index
        return tuple(
            (
                feature_slice.depth,
                feature_slice.width,
                self.uses_robust_scaling(feature_slice),
                self.uses_normal_scores(feature_slice),
            )
            for feature_slice in feature_slices
        )

    def is_standardized(self, feature_slice: FeatureSlice) -> bool:
        return is_standardized(self.settings, feature_slice.feature.name, feature_slice.feature.kind)

    def uses_robust_scaling(self, feature_slice: FeatureSlice) -> bool:
        return self.settings["robust_scaling"] and self.uses_projections and self.is_standardized(feature_slice)

    def uses_normal_scores(self, feature_slice: FeatureSlice) -> bool:
        has_quantiles = feature_slice.depth == 1 and feature_slice.feature.has_quantiles
        return has_quantiles and self.uses_robust_scaling(feature_slice)

    def estimate_parameter_count(self, ensemble_spec: EnsembleSpec, model_spec: ModelSpec) -> int:
        """Estimate the size of one member of ``model_spec``, including its scaling statistics."""
        feature_slices = ensemble_spec.get_feature_slices(model_spec)
        output_count = ensemble_spec.get_target(model_spec.target).output_count
        widths = [self.get_fused_width(feature_slices), *self.get_hidden_widths(feature_slices), output_count]
        if self.uses_projections:
            widths.insert(0, sum(feature_slice.width for feature_slice in feature_slices))
        weight_count = sum(input_width * output_width for input_width, output_width in pairwise(widths))
        return weight_count + STATISTICS_PER_COLUMN * len(ensemble_spec.get_column_indices(model_spec))

    def require_memory(self, ensemble_spec: EnsembleSpec) -> None:
        """Raise ``InputError`` if training ``ensemble_spec`` would exceed this machine's memory."""
        parameters_per_fold_seed = sum(
            self.estimate_parameter_count(ensemble_spec, model_spec)
            for model_group in ensemble_spec.model_groups
            for model_spec in model_group
        )
        required_bytes = parameters_per_fold_seed * len(ensemble_spec.fold_seeds) * BYTES_PER_PARAMETER
        if required_bytes > psutil.virtual_memory().total:
            raise InputError(
                f"The models would need {required_bytes / 1e9:.0f} GB, more than this machine's memory. Reduce "
                "data.seeds, data.folds, model.projection_width or model.hidden."
            )
