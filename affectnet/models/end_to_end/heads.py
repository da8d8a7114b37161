"""The layers of one target: scaling of the pooled features, projections, fusion and the output."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from affectnet.data.scaling import TrainingStatistics, standardize_features
from affectnet.data.spec import FeatureSlice
from affectnet.data.targets import Target
from affectnet.models.custom_components import create_factory
from affectnet.models.stacked.fusion import MAX_Z_SCORE
from affectnet.models.stacked.layers import ALL_MEMBERS
from affectnet.models.stacked.outputs import create_output_layer
from affectnet.models.stacked.per_member import create_custom_module

# A narrower input has proportionally less input dropout, because its columns are less redundant.
FULL_INPUT_DROPOUT_WIDTH = 256
# The frozen branch has the dropout of AffectModel, as it sees about as many epochs.
FROZEN_DROPOUT = {"dropout": 0.5, "input_dropout": 0.3}


class PooledInput(nn.Module):
    """One feature of the pooled feature matrix, standardised and with its layers mixed as in ``AffectModel``."""

    columns: Tensor
    moments: Tensor
    layer_weights: Tensor

    def __init__(self, feature_slice: FeatureSlice) -> None:
        super().__init__()
        self.feature_slice = feature_slice
        columns = torch.from_numpy(feature_slice.columns).view(feature_slice.depth, feature_slice.width)
        self.register_buffer("columns", columns, persistent=False)
        self.register_buffer("moments", torch.zeros(3, *columns.shape))  # The mean, the SD and the outlier limit.
        self.register_buffer("layer_weights", torch.ones(feature_slice.depth))

    def fit_statistics(self, statistics: TrainingStatistics) -> None:
        """Set the scaling and the layer weights from the ``statistics`` of one member."""
        moments = torch.cat([statistics.mean, statistics.std, statistics.outlier_limit])
        self.moments.copy_(moments[:, self.columns.cpu()])
        if self.feature_slice.depth > 1:
            self.layer_weights.copy_(statistics.get_layer_weights(self.feature_slice)[0])

    def forward(self, features: Tensor) -> Tensor:
        """Map the feature matrix [batch, columns] to [batch, width]."""
        z_scores = standardize_features(features[:, self.columns], *self.moments.unbind())
        return (z_scores * self.layer_weights[:, None]).sum(1).clamp(-MAX_Z_SCORE, MAX_Z_SCORE)


class FusionBranch(nn.Module):
    """A projection of each feature, their weighted sum or a custom fusion, and an MLP.

    Args:
        widths: The width of each feature.
        output_count: The width of the output.
        settings: The model's hyperparameters.
    """

    def __init__(self, widths: Sequence[int], output_count: int, settings: Mapping[str, Any]) -> None:
        super().__init__()
        width, dropout = settings["projection_width"], settings["dropout"]
        self.projections = nn.ModuleList(
            nn.Sequential(
                nn.Dropout(settings["input_dropout"] * min(1, input_width / FULL_INPUT_DROPOUT_WIDTH)),
                *_create_block(input_width, width, dropout),
            )
            for input_width in widths
        )
        self.custom_fusion = self.modality_logits = None
        if isinstance(settings["fusion"], dict):
            factory = create_factory(settings["fusion"])
            self.custom_fusion, width = create_custom_module("fusion", factory, [width] * len(widths), None)
        elif settings["modality_weights"] and len(widths) > 1:
            self.modality_logits = nn.Parameter(torch.zeros(len(widths)))

        self.hidden_layers = nn.Sequential()
        for hidden_width in settings["hidden"]:
            self.hidden_layers.extend(_create_block(width, hidden_width, dropout))
            width = hidden_width
        if isinstance(settings["head"], dict):
            self.head, _ = create_custom_module("head", create_factory(settings["head"]), width, output_count)
        else:
            self.head = nn.Linear(width, output_count)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        """Map the features, each [batch, width], to float32 outputs [batch, output_count]."""
        projected = [projection(feature) for projection, feature in zip(self.projections, features, strict=True)]
        if self.custom_fusion is not None:
            fused = self.custom_fusion(projected).reshape(projected[0].shape[0], -1)
        elif self.modality_logits is not None:
            fused = (torch.stack(projected, dim=2) * self.modality_logits.softmax(0)).sum(2)
        else:
            fused = torch.stack(projected).mean(0)
        return self.head(self.hidden_layers(fused)).reshape(fused.shape[0], -1).float()


def _create_block(input_width: int, output_width: int, dropout: float) -> list[nn.Module]:
    # Batch normalisation would be wrong here: a batch's rows have similar lengths, so they are no random sample.
    return [nn.Linear(input_width, output_width), nn.LayerNorm(output_width), nn.ReLU(), nn.Dropout(dropout)]


class TargetHead(nn.Module):
    """The branches of one target, whose outputs are averaged.

    The end-to-end branch reads the trunk's embeddings, and the pooled vectors of the other features. The frozen branch
    reads the pooled vectors of all features, and exists only if it differs and ``frozen_weight`` is positive.

    Args:
        target: The target.
        feature_slices: The target's features in the pooled feature matrix.
        embedding_widths: The width of each of the trunk's embeddings, by feature name.
        settings: The model's hyperparameters.
    """

    def __init__(
        self,
        target: Target,
        feature_slices: Sequence[FeatureSlice],
        embedding_widths: Mapping[str, int],
        settings: Mapping[str, Any],
    ) -> None:
        super().__init__()
        self.target = target
        slices = {feature_slice.feature.name: feature_slice for feature_slice in feature_slices}
        self.feature_names = list(slices)
        self.frozen_weight = settings["frozen_weight"] if embedding_widths.keys() & slices else 0.0
        self.pooled_names = [name for name in slices if self.frozen_weight or name not in embedding_widths]
        self.pooled_inputs = nn.ModuleList(PooledInput(slices[name]) for name in self.pooled_names)

        widths = [embedding_widths.get(name, feature_slice.width) for name, feature_slice in slices.items()]
        self.branch = FusionBranch(widths, target.output_count, settings)
        self.frozen_branch = None
        if self.frozen_weight:
            pooled_widths = [feature_slice.width for feature_slice in feature_slices]
            self.frozen_branch = FusionBranch(pooled_widths, target.output_count, {**settings, **FROZEN_DROPOUT})
        self.output_layer = create_output_layer(target, 1, {**settings, "standardize_targets": True})

    def fit_statistics(self, statistics: TrainingStatistics) -> None:
        """Set the scaling of the pooled features and of the target from the ``statistics`` of one member."""
        for pooled_input in self.pooled_inputs.children():
            assert isinstance(pooled_input, PooledInput)
            pooled_input.fit_statistics(statistics)
        self.output_layer.fit_statistics(ALL_MEMBERS, statistics.targets[0])

    def predict_end_to_end(self, embeddings: Mapping[str, Tensor], features: Tensor) -> Tensor:
        """Return the end-to-end branch's logits or ratings [1, batch, outputs].

        Args:
            embeddings: The standardised embeddings [batch, width] by feature name.
            features: The pooled feature matrix [batch, columns].
        """
        layers = dict(zip(self.pooled_names, self.pooled_inputs, strict=True))
        inputs = [embeddings[name] if name in embeddings else layers[name](features) for name in self.feature_names]
        return self.output_layer(self.branch(inputs)[None])

    def predict_frozen(self, features: Tensor) -> Tensor:
        """Return the frozen branch's logits or ratings [1, batch, outputs], from the matrix [batch, columns]."""
        assert self.frozen_branch is not None
        return self.output_layer(self.frozen_branch([layer(features) for layer in self.pooled_inputs])[None])

    def forward(self, embeddings: Mapping[str, Tensor], features: Tensor) -> Tensor:
        """Return the branches' weighted mean [batch, outputs]. For classes, it is that of their log-probabilities."""
        outputs = self.predict_end_to_end(embeddings, features)
        if self.frozen_branch:
            outputs = outputs + self.frozen_weight * (self.predict_frozen(features) - outputs)
        return self.output_layer.clip_outputs(outputs, ALL_MEMBERS)[0]

    def iter_modality_weights(self) -> Iterator[tuple[str, float]]:
        """Yield each feature's name and weight in the end-to-end branch, if it learns any."""
        if self.branch.modality_logits is not None:
            yield from zip(self.feature_names, self.branch.modality_logits.softmax(0).tolist(), strict=True)
