"""A frozen model on pooled features, whose outputs are mapped to new targets and mixed with a member's."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, cast, override

import numpy as np
import torch
from torch import Tensor, nn

from affectnet.data.spec import EnsembleSpec, ModelSpec
from affectnet.data.targets import Target
from affectnet.errors import InputError
from affectnet.features.base import FeatureShape
from affectnet.models.custom_components import NETWORK_KEYS, require_trusted_components
from affectnet.models.ensemble import StackedEnsemble
from affectnet.models.stacked.layers import ALL_MEMBERS
from affectnet.models.stacked.network import build_networks
from affectnet.models.stacked.outputs import OutputLayer
from affectnet.models.stacked.state_schema import NETWORKS_KEY
from affectnet.models.training_mean import InputScaling
from affectnet.runs.schemas import StoredPrior

# The hyperparameters that determine the outputs of a trained stacked network.
STORED_SETTINGS = (
    "fusion",
    "projection_width",
    "modality_weights",
    "hidden",
    "batch_norm",
    "head",
    "standardize",
    "robust_scaling",
)
# Only training reads these.
TRAINING_SETTINGS = {
    "loss": "mse",
    "standardize_targets": True,
    "clip_ratings": True,
    "class_weights": 0,
    "calibrate": True,
}
DEFAULT_PRIOR_WEIGHT = 0.5


def _require_same_layout(trained: FeatureShape, shape: FeatureShape) -> None:
    if (trained.depth, trained.width, trained.columns) != (shape.depth, shape.width, shape.columns):
        raise InputError(
            f"The feature {shape.name!r} does not have the columns that model.init_from was trained on: expected "
            f"{trained.depth} x {trained.width}, got {shape.depth} x {shape.width}, or other column names. Give it the "
            "same columns, or remove model.init_from."
        )


def describe_prior(spec: EnsembleSpec, settings: Mapping[str, Any], feature_names: Mapping[str, str]) -> StoredPrior:
    """Return the checkpoint entry for a source with ``spec`` and ``settings``. It identifies none of its rows."""
    public_spec = EnsembleSpec(
        tuple(replace(shape, fingerprint="") for shape in spec.features),
        spec.targets,
        spec.fold_seeds,
        spec.model_groups,
        split_fingerprint="",
    )
    return StoredPrior(
        layout=cast(Any, public_spec.to_dict()),
        settings={key: settings[key] for key in STORED_SETTINGS},
        features=dict(feature_names),
    )


class OutputMap(nn.Module):
    """An affine map from the source's outputs to one target's, and the weight of its result in a prediction."""

    matrix: Tensor
    offset: Tensor
    mixing_weight: Tensor

    def __init__(self, source_output_count: int, output_count: int) -> None:
        super().__init__()
        self.register_buffer("matrix", torch.zeros(source_output_count, output_count))
        self.register_buffer("offset", torch.zeros(output_count))
        self.register_buffer("mixing_weight", torch.tensor(DEFAULT_PRIOR_WEIGHT))

    def forward(self, source_outputs: Tensor) -> Tensor:
        """Map [batch, source outputs] to logits or z-scored ratings [batch, outputs]."""
        return (source_outputs @ self.matrix + self.offset).float()


class Prior(nn.Module):
    """The networks of ``model.init_from``, with an output map for each target. No optimizer trains it.

    Args:
        stored: The source's structure, and the name in ``spec`` of each of its inputs.
        spec: The features and the targets of the new model.

    Attributes:
        columns: The column of the new feature matrix for each column of the source's.
        maps_by_target: The map of each target whose inputs include all of the source's. So the source neither adds a
            feature that an ablation omits, nor reads a table column that is the target.
        moments: The training mean and the outlier limit [2, source columns] in the new training rows.
    """

    columns: Tensor
    moments: Tensor

    def __init__(self, stored: StoredPrior, spec: EnsembleSpec) -> None:
        super().__init__()
        require_trusted_components(stored["settings"], NETWORK_KEYS, trust=False)
        self.stored, self.source_spec = stored, EnsembleSpec.from_dict(stored["layout"])
        with torch.inference_mode(False):
            networks = build_networks(self.source_spec, stored["settings"] | TRAINING_SETTINGS)
        self.add_module(NETWORKS_KEY, nn.ModuleList(networks).requires_grad_(False))
        self._ensemble = StackedEnsemble(self.source_spec, networks)

        columns = self._map_columns(spec)
        self.register_buffer("columns", torch.from_numpy(columns), persistent=False)
        self.register_buffer("moments", torch.zeros(2, len(columns)))
        source_columns = [self.source_spec.get_column_indices(model) for model in self.source_spec.model_specs]
        self._input_positions = np.unique(np.concatenate(source_columns))
        source_output_count = sum(target.output_count for target in self.source_spec.targets)
        self.maps_by_target: dict[Target, OutputMap] = {}
        for model in spec.model_specs:
            if np.isin(columns[self._input_positions], spec.get_column_indices(model)).all():
                target = spec.get_target(model.target)
                self.maps_by_target[target] = OutputMap(source_output_count, target.output_count)
        self.maps = nn.ModuleList(self.maps_by_target.values())
        self.eval()

    def _map_columns(self, spec: EnsembleSpec) -> np.ndarray:
        blocks = []
        shapes = {shape.name: shape for shape in spec.features}
        for shape in self.source_spec.features:
            if name := self.stored["features"].get(shape.name):
                _require_same_layout(shape, shapes[name])
                blocks.append(spec.get_column_indices(ModelSpec("", (name,))))
            else:  # The source's networks do not read these columns.
                blocks.append(np.zeros(shape.depth * shape.width, int))
        return np.concatenate(blocks)

    @override
    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def get_input_scaling(self) -> InputScaling:
        """Return the training statistics of the columns that the source reads."""
        mean, outlier_limit = self.moments[:, None, torch.from_numpy(self._input_positions)]
        return InputScaling(self.columns.cpu().numpy()[self._input_positions], mean, outlier_limit)

    def compute_source_outputs(self, features: Tensor) -> Tensor:
        """Map the feature matrix [batch, columns] to the ratings and zero-mean logits [batch, source outputs]."""
        blocks = []
        for target, outputs in self._ensemble.compute_outputs(features[:, self.columns], {}).items():
            means = outputs.mean(0)
            blocks.append(means - means.mean(1, keepdim=True) if target.classes else means)
        return torch.cat(blocks, dim=1)

    def forward(
        self, outputs: Mapping[Target, Tensor], features: Tensor, output_layers: Mapping[Target, OutputLayer]
    ) -> dict[Target, Tensor]:
        """Return the weighted means of a member's ``outputs`` [batch, outputs] and the mapped source outputs."""
        source_outputs, mixed = self.compute_source_outputs(features), dict(outputs)
        for target, output_map in self.maps_by_target.items():
            layer = output_layers[target]
            prior_outputs = layer.clip_outputs(layer(output_map(source_outputs)[None]), ALL_MEMBERS)[0]
            mixed[target] = outputs[target] + output_map.mixing_weight * (prior_outputs - outputs[target])
        return mixed


def restore_prior(stored: StoredPrior, spec: EnsembleSpec, state: Mapping[str, Tensor]) -> Prior | None:
    """Return a prior with the source's networks from ``state``, or None if no target of ``spec`` can use it."""
    prior = Prior(stored, spec)
    network_state = {key: tensor for key, tensor in state.items() if key.startswith(f"{NETWORKS_KEY}.")}
    prior.load_state_dict(prior.state_dict() | network_state)
    return prior if prior.maps_by_target else None


def list_source_classes(targets: Sequence[Target]) -> list[tuple[Target, str | None]]:
    """Return the target and the class of each column of ``Prior.compute_source_outputs``. A rating has None."""
    return [(target, label) for target in targets for label in target.classes or [None]]
