"""Fusion of a model's features into one vector per row."""

from collections.abc import Sequence

import torch
from torch import Generator, Tensor, nn

from affectnet.data.spec import FeatureSlice
from affectnet.models.architecture import Architecture
from affectnet.models.stacked.dropout import SeededDropout
from affectnet.models.stacked.layers import NormalScores, StackedBlock, WeightedSum, compute_weighted_sum
from affectnet.models.stacked.per_member import PerMember
from affectnet.runtime.distributed import BatchShard

# Robust scaling clips at this z-score, so that a single outlier cannot dominate its row.
MAX_Z_SCORE = 3.0
# Small enough to approximate a derivative, and large enough to be resolved in half precision.
FINITE_DIFFERENCE_STEP = 0.05


class ModalityWeights(WeightedSum):
    """The weights of the projected features, learned from the validation loss.

    The training loss would favour the feature that overfits most easily.
    """

    squared_gradient_sum: Tensor

    def __init__(self, member_count: int, feature_count: int) -> None:
        super().__init__(member_count, feature_count)
        self.register_buffer("squared_gradient_sum", torch.zeros(member_count, 1))

    def apply_gradients(self, gradients: Tensor) -> None:
        """Take one AdaGrad-Norm step, with ``gradients`` ``[members, features]`` of the loss by the log weights."""
        gradients = (gradients - gradients.mean(1, keepdim=True)).nan_to_num(0, 0, 0).to(self.logits)
        self.squared_gradient_sum += gradients.square().sum(1, keepdim=True)
        self.logits.sub_(gradients / (self.squared_gradient_sum.sqrt() + 1e-12) / self.LOGIT_SCALE)


class Fusion(nn.Module):
    """Layer mixing and robust scaling of each feature, followed by concatenation or by projection and averaging.

    Args:
        feature_slices: The input features, in column order.
        architecture: The model's hyperparameters.
        generators: Each member's random number generator for the initial weights.
    """

    def __init__(
        self, feature_slices: Sequence[FeatureSlice], architecture: Architecture, generators: Sequence[Generator]
    ) -> None:
        super().__init__()
        member_count, settings = len(generators), architecture.settings
        projection_width = settings["projection_width"]
        self.depths = [feature_slice.depth for feature_slice in feature_slices]
        self.widths = [feature_slice.width for feature_slice in feature_slices]
        self._is_clipped = [architecture.uses_robust_scaling(feature_slice) for feature_slice in feature_slices]

        # The dictionaries are keyed by feature index, and omit the features that need no such layer.
        self.layer_mixes = nn.ModuleDict()
        self.normal_scores = nn.ModuleDict()
        self.projections = nn.ModuleList()
        for index, feature_slice in enumerate(feature_slices):
            if feature_slice.depth > 1:
                self.layer_mixes[str(index)] = WeightedSum(member_count, feature_slice.depth)
            if architecture.uses_normal_scores(feature_slice):
                self.normal_scores[str(index)] = NormalScores(member_count, feature_slice.width)
            if architecture.uses_projections:
                input_widths = [feature_slice.width] * member_count
                projection = StackedBlock(input_widths, projection_width, generators, settings["batch_norm"])
                self.projections.append(projection)

        self.custom_fusion: PerMember | None = None
        self.modality_weights: ModalityWeights | None = None
        if architecture.fusion_factory:
            member_widths = [[projection_width] * len(feature_slices)] * member_count
            self.custom_fusion = PerMember("fusion", architecture.fusion_factory, member_widths, generators)
        elif settings["modality_weights"] and len(self.projections) > 1:
            self.modality_weights = ModalityWeights(member_count, len(feature_slices))

    def preprocess(self, inputs: Tensor, members: slice) -> Tensor:
        """Mix each feature's layers and apply robust scaling.

        Args:
            inputs: Standardised features ``[members, batch, sum(depth * width)]``.
            members: The members that the first dimension refers to.

        Returns:
            ``[members, batch, sum(width)]``.
        """
        if not (self.layer_mixes or any(self._is_clipped)):
            return inputs
        shapes = list(zip(self.depths, self.widths, strict=True))
        features = list(inputs.split([depth * width for depth, width in shapes], dim=2))
        for key, layer_mix in self.layer_mixes.items():
            features[int(key)] = layer_mix(features[int(key)].unflatten(2, shapes[int(key)]), members)
        for key, normal_scores in self.normal_scores.items():
            features[int(key)] = normal_scores(features[int(key)], members)
        for index, is_clipped in enumerate(self._is_clipped):
            if is_clipped:
                features[index] = features[index].clamp(-MAX_Z_SCORE, MAX_Z_SCORE)
        return torch.cat(features, dim=2)

    def forward(
        self, inputs: Tensor, shard: BatchShard, dropout: SeededDropout | None, finite_differences: bool = False
    ) -> list[Tensor]:
        """Fuse the output of ``preprocess``.

        Returns:
            A list that starts with the fused vectors ``[members, batch, fused width]``. With ``finite_differences``,
            one more entry follows per modality weight, with its logarithm increased by ``FINITE_DIFFERENCE_STEP``.
        """
        if not self.projections:
            return [inputs]
        projected = []
        for projection, feature in zip(self.projections, inputs.split(self.widths, dim=2), strict=True):
            projected.append(projection(dropout.drop_inputs(feature) if dropout else feature, shard, dropout))
        if self.custom_fusion is not None:
            return [self.custom_fusion(projected, shard, dropout)]
        if self.modality_weights is None:
            return [sum(projected[1:], projected[0]) / len(projected)]

        weights = self.modality_weights.compute_weights()
        fused = compute_weighted_sum(projected, weights)
        if not finite_differences:
            return [fused]
        perturbed = [
            fused + FINITE_DIFFERENCE_STEP * weight * (feature - fused)
            for weight, feature in zip(weights.T[:, :, None, None], projected, strict=True)
        ]
        return [fused, *perturbed]
