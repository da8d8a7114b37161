"""The stacked network: scaling, layer mixing, fusion and an MLP for all members of a model group."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, cast

import numpy as np
import torch
from torch import Generator, Tensor, nn

from affectnet.data.scaling import TrainingStatistics
from affectnet.data.spec import WEIGHT_INIT_STREAM, EnsembleSpec, FeatureSlice, ModelGroup
from affectnet.models.architecture import Architecture
from affectnet.models.stacked.dropout import SeededDropout
from affectnet.models.stacked.fusion import Fusion
from affectnet.models.stacked.layers import ALL_MEMBERS, NormalScores, Scaler, StackedBlock, StackedLinear, WeightedSum
from affectnet.models.stacked.outputs import create_output_layer
from affectnet.models.stacked.per_member import PerMember
from affectnet.models.stacked.state_schema import PREPROCESSING_KEY_PREFIXES, get_member_index, register_state_schema
from affectnet.runtime.distributed import BatchShard


class StackedNetwork(nn.Module):
    """The independent networks of one model group, computed together.

    The group has one member per model, fold and seed, ordered by model first. Every parameter and buffer has a leading
    member dimension, except those of custom modules, and no value is shared between members.

    Args:
        ensemble_spec: The features, targets, folds and seeds.
        model_group: The models of this network. They have the same target and the same layer shapes.
        architecture: The model's hyperparameters.
    """

    def __init__(self, ensemble_spec: EnsembleSpec, model_group: ModelGroup, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.target = ensemble_spec.get_target(model_group[0].target)
        self.feature_slices = [ensemble_spec.get_feature_slices(model_spec) for model_spec in model_group]
        self.fold_seed_count = len(ensemble_spec.fold_seeds)
        self.member_count = len(model_group) * self.fold_seed_count
        generators = [
            create_generator(fold_seed.get_entropy(WEIGHT_INIT_STREAM))
            for _ in model_group
            for fold_seed in ensemble_spec.fold_seeds
        ]

        input_width = max(len(ensemble_spec.get_column_indices(model_spec)) for model_spec in model_group)
        standardizes_all = all(
            architecture.is_standardized(feature_slice) for slices in self.feature_slices for feature_slice in slices
        )
        self.scaler = Scaler(self.member_count, input_width, standardizes_all)
        self.fusion = Fusion(self.feature_slices[0], architecture, generators)

        if self.fusion.custom_fusion is None:
            widths = [architecture.get_fused_width(self.get_member_slices(index)) for index in range(self.member_count)]
        else:
            widths = [self.fusion.custom_fusion.output_width] * self.member_count
        self.hidden_blocks = nn.ModuleList()
        for width in architecture.get_hidden_widths(self.feature_slices[0]):
            self.hidden_blocks.append(StackedBlock(widths, width, generators, architecture.settings["batch_norm"]))
            widths = [width] * self.member_count

        self.head: PerMember | StackedLinear
        if architecture.head_factory:
            self.head = PerMember("head", architecture.head_factory, widths, generators, self.target.output_count)
        else:
            self.head = StackedLinear(widths, self.target.output_count, generators)
        self.output_layer = create_output_layer(self.target, self.member_count, architecture.settings)
        register_state_schema(self)

    def get_member_slices(self, member: int) -> list[FeatureSlice]:
        """Return the input features of ``member``."""
        return self.feature_slices[member // self.fold_seed_count]

    def fit_statistics(self, statistics: TrainingStatistics) -> None:
        """Set each member's feature scaling, layer weights and target statistics from its training rows."""
        for model_index, feature_slices in enumerate(self.feature_slices):
            members = slice(model_index * self.fold_seed_count, (model_index + 1) * self.fold_seed_count)
            self._fit_preprocessing(members, feature_slices, statistics)
        for index, targets in enumerate(statistics.targets):
            self.output_layer.fit_statistics(slice(index, None, self.fold_seed_count), targets)

    def _fit_preprocessing(
        self, members: slice, feature_slices: list[FeatureSlice], statistics: TrainingStatistics
    ) -> None:
        columns = np.concatenate([feature_slice.columns for feature_slice in feature_slices])
        column_counts = [feature_slice.columns.size for feature_slice in feature_slices]
        is_standardized = [self.architecture.is_standardized(feature_slice) for feature_slice in feature_slices]
        self.scaler.set_statistics(
            members,
            statistics.mean[:, columns],
            statistics.std[:, columns],
            statistics.outlier_limit[:, columns],
            torch.from_numpy(np.repeat(is_standardized, column_counts)),
        )
        for key, layer_mix in self.fusion.layer_mixes.items():
            cast(WeightedSum, layer_mix).set_weights(members, statistics.get_layer_weights(feature_slices[int(key)]))
        for key, normal_scores in self.fusion.normal_scores.items():
            index = int(key)
            quantiles, scores = statistics.get_quantiles(feature_slices[index].columns)
            start = sum(column_counts[:index])
            knots = self.scaler.scale_quantiles(quantiles, members, slice(start, start + column_counts[index]))
            cast(NormalScores, normal_scores).set_knots(members, knots, scores)

    def preprocess(self, features: Tensor, members: slice = ALL_MEMBERS) -> Tensor:
        """Apply the untrained layers to ``features`` ``[members, rows, columns]``: scaling and layer mixing."""
        return self.fusion.preprocess(self.scaler(features, members), members)

    def forward(
        self, features: Tensor, shard: BatchShard | None = None, dropout: SeededDropout | None = None
    ) -> Tensor:
        """Compute logits, or ratings in their original scale.

        Args:
            features: Unscaled features ``[members, local rows, columns]``.
            shard: This rank's rows of the batch. By default the whole batch.
            dropout: The dropout of the current training step, if any.

        Returns:
            The outputs of all ranks ``[members, global rows, outputs]``.
        """
        return self.compute_outputs(self.preprocess(features), shard, dropout)

    def compute_outputs(
        self,
        inputs: Tensor,
        shard: BatchShard | None = None,
        dropout: SeededDropout | None = None,
        finite_differences: bool = False,
    ) -> Tensor:
        """Apply the trained layers to the ``inputs`` that ``preprocess`` returned.

        With ``finite_differences``, the outputs under each perturbed modality weight are appended along the last
        dimension. Ratings are then not clipped, nor in training mode, because clipping would zero the loss gradient.
        """
        shard = shard or BatchShard(0, inputs.shape[1], inputs.shape[1])
        fused_variants = self.fusion(inputs, shard, dropout, finite_differences)
        outputs = [self._apply_mlp(fused, shard, dropout) for fused in fused_variants]
        if finite_differences:
            return torch.cat(outputs, dim=2)
        return outputs[0] if self.training else self.output_layer.clip_outputs(outputs[0], ALL_MEMBERS)

    def _apply_mlp(self, activations: Tensor, shard: BatchShard, dropout: SeededDropout | None) -> Tensor:
        for block in self.hidden_blocks:
            activations = block(activations, shard, dropout)
        if isinstance(self.head, PerMember):
            outputs = self.head([activations], shard, dropout)
        else:
            outputs = self.head(activations)
        return self.output_layer(shard.gather(outputs.float()))

    def copy_members_to(self, state_dict: MutableMapping[str, Tensor], members: list[int]) -> None:
        """Overwrite the trained tensors of ``members`` in ``state_dict``, an earlier copy of this network's state."""
        for key, tensor in self.state_dict().items():
            if key.startswith(PREPROCESSING_KEY_PREFIXES):
                continue
            member = get_member_index(key)
            if member is None:
                state_dict[key][members] = tensor[members]
            elif member in members:
                state_dict[key] = tensor.clone()

    def iter_fusion_weights(self, member: int) -> Iterator[tuple[str, str, int | None, float]]:
        """Yield ``(kind, feature name, layer, weight)`` for the modality weights and layer weights of ``member``."""
        names = [feature_slice.feature.name for feature_slice in self.get_member_slices(member)]
        if self.fusion.modality_weights is not None:
            weights = self.fusion.modality_weights.compute_weights()[member].tolist()
            for name, weight in zip(names, weights, strict=True):
                yield "modality", name, None, weight
        for key, layer_mix in self.fusion.layer_mixes.items():
            for layer, weight in enumerate(cast(WeightedSum, layer_mix).compute_weights()[member].tolist()):
                yield "layer", names[int(key)], layer, weight


def build_networks(ensemble_spec: EnsembleSpec, settings: Mapping[str, Any]) -> list[StackedNetwork]:
    """Build an untrained network for each model group, from the model's hyperparameters ``settings``."""
    architecture = Architecture(settings)
    return [StackedNetwork(ensemble_spec, model_group, architecture) for model_group in ensemble_spec.model_groups]


def create_generator(entropy: list[int]) -> Generator:
    """Create a CPU random number generator whose seed is derived from ``entropy``."""
    return Generator().manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))
