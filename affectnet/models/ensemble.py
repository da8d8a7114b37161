"""Prediction on new rows with the trained members of a fit."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self, override

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from affectnet.data.sequences.sources import SequenceSet
from affectnet.data.spec import EnsembleSpec, FoldSeed
from affectnet.data.targets import Target
from affectnet.errors import InputError, format_list
from affectnet.models.checkpoint_validation import find_learned_columns, read_ensemble_spec
from affectnet.models.prediction_table import average_member_scores, tabulate_predictions
from affectnet.models.stacked.network import StackedNetwork, build_networks
from affectnet.models.stacked.state_schema import NETWORKS_KEY
from affectnet.models.training_mean import InputScaling
from affectnet.runs.checkpoints import HALF_WIDTHS_KEY, METADATA_KEY

MAX_BATCH_ELEMENTS = 1 << 22
# The hidden activations of a narrow input take about as much memory as this many columns.
MIN_ROW_ELEMENTS = 256


class Ensemble(ABC):
    """The members of a fit. They read rows of the feature matrix, and the embeddings of any sequences.

    The two steps are separate, because speaker normalisation between them needs the embeddings of all rows.

    Attributes:
        ensemble_spec: The features and the targets.
        networks: The trained modules.
        half_widths: The half-width of the prediction interval, by target name.
        pooled_names: The features whose columns of the feature matrix are read. The other columns may have any value.
        max_lengths: By name, the features that are read as sequences, with their longest window or None.
        has_initial_embedding_means: Whether ``get_training_means`` may describe the encoders before fine-tuning.
    """

    ensemble_spec: EnsembleSpec
    networks: Sequence[nn.Module]
    half_widths: Mapping[str, float]
    pooled_names: set[str]
    max_lengths: Mapping[str, int | None]
    has_initial_embedding_means = False

    @abstractmethod
    def embed(self, sequences: SequenceSet) -> dict[str, Tensor]:
        """Return the embeddings [rows, width] of each feature in ``max_lengths``, on the CPU."""

    @abstractmethod
    def get_training_means(self) -> dict[str, Tensor]:
        """Return the training mean [width] of each embedding that normalisation applies to, by feature name."""

    @abstractmethod
    def iter_input_scalings(self) -> Iterator[InputScaling]:
        """Yield the training statistics with which the members scale the feature matrix."""

    @abstractmethod
    def compute_outputs(self, features: Tensor, embeddings: Mapping[str, Tensor]) -> dict[Target, Tensor]:
        """Compute each target's ratings or logits [members, rows, outputs].

        Args:
            features: The unscaled feature matrix [rows, columns].
            embeddings: The result of ``embed`` for the same rows.
        """

    @abstractmethod
    def get_bounds(self) -> dict[str, tuple[float, float]]:
        """Return the range within which the members clip each rating, by target name."""

    @abstractmethod
    def find_learned_columns(self) -> dict[str, set[str]]:
        """Return, by feature, the columns of the user's tables that had values in some member's training rows."""

    def compute_scores(self, features: Tensor, embeddings: Mapping[str, Tensor] = {}) -> dict[str, Tensor]:
        """Compute the mean ratings [rows] or probabilities [rows, classes], by target name."""
        scores = {}
        for target, outputs in self.compute_outputs(features, embeddings).items():
            mean_scores = average_member_scores(target, outputs)
            scores[target.name] = (mean_scores if target.classes else mean_scores[:, 0]).to(features)
        return scores

    @torch.inference_mode()
    def predict(
        self,
        features: Tensor,
        embeddings: Mapping[str, Tensor] = {},
        probability_weights: np.ndarray | float = 1.0,
        width_factors: np.ndarray | float = 1.0,
    ) -> pd.DataFrame:
        """Apply ``compute_outputs``, and then ``tabulate_predictions``, which describe the arguments."""
        outputs = self.compute_outputs(features, embeddings)
        return tabulate_predictions(outputs, self.half_widths, self.get_bounds(), probability_weights, width_factors)


class StackedEnsemble(Ensemble):
    """The members of an ``AffectModel`` or a ``LinearProbe``, which read only the feature matrix.

    Args:
        ensemble_spec: The features, targets, folds and seeds of the fit.
        networks: The network of each target.
        fold: Use only the members of this fold. By default all members are averaged.
        half_widths: The half-width of the prediction interval, by target name.
    """

    networks: Sequence[StackedNetwork]

    def __init__(
        self,
        ensemble_spec: EnsembleSpec,
        networks: Sequence[StackedNetwork],
        fold: int | None = None,
        half_widths: Mapping[str, float] | None = None,
    ) -> None:
        self.ensemble_spec = ensemble_spec
        self.networks = networks
        self.half_widths = half_widths or {}
        self.pooled_names = ensemble_spec.input_names
        self.max_lengths = {}
        self._member_indices = select_members(ensemble_spec.fold_seeds, fold)

    @classmethod
    def from_checkpoint(cls, checkpoint: Mapping[str, Any], fold: int | None = None) -> Self:
        """Build the networks of a loaded checkpoint or export, whose components must be trusted, in evaluation mode."""
        ensemble_spec = read_ensemble_spec(checkpoint)
        networks = build_networks(ensemble_spec, checkpoint["hyper_parameters"])
        # A subclass of the model may have stored further tensors.
        state_dict = {
            key: value for key, value in checkpoint["state_dict"].items() if key.startswith(f"{NETWORKS_KEY}.")
        }
        _wrap_networks(networks).eval().load_state_dict(state_dict)
        return cls(ensemble_spec, networks, fold, checkpoint[METADATA_KEY][HALF_WIDTHS_KEY])

    @override
    def embed(self, sequences: SequenceSet) -> dict[str, Tensor]:
        return {}

    @override
    def get_training_means(self) -> dict[str, Tensor]:
        return {}

    @override
    def iter_input_scalings(self) -> Iterator[InputScaling]:
        return (get_input_scaling(network, self._member_indices) for network in self.networks)

    @override
    def compute_outputs(self, features: Tensor, embeddings: Mapping[str, Tensor]) -> dict[Target, Tensor]:
        outputs = {}
        for network, (model_spec,) in zip(self.networks, self.ensemble_spec.model_groups, strict=True):
            columns = torch.from_numpy(self.ensemble_spec.get_column_indices(model_spec))
            batch_size = max(1, MAX_BATCH_ELEMENTS // (network.member_count * max(len(columns), MIN_ROW_ELEMENTS)))
            was_training = network.training
            network.eval()
            batch_outputs = [
                network(batch[:, columns].expand(network.member_count, -1, -1))[self._member_indices]
                for batch in features.split(batch_size)
            ]
            network.train(was_training)
            outputs[network.target] = torch.cat(batch_outputs, dim=1)
        return outputs

    @override
    def get_bounds(self) -> dict[str, tuple[float, float]]:
        bounds = {}
        for network in self.networks:
            if not network.target.classes:
                minimum, maximum = network.output_layer.get_buffer("bounds").aminmax()
                bounds[network.target.name] = float(minimum), float(maximum)
        return bounds

    @override
    def find_learned_columns(self) -> dict[str, set[str]]:
        return find_learned_columns(self.ensemble_spec, _wrap_networks(self.networks).state_dict())


def get_input_scaling(network: StackedNetwork, members: list[int]) -> InputScaling:
    """Return the scaling of these ``members`` of ``network``, which has one model."""
    columns = np.concatenate([feature_slice.columns for feature_slice in network.feature_slices[0]])
    return InputScaling(columns, network.scaler.mean[members, 0], network.scaler.outlier_limit[members, 0])


def select_members(fold_seeds: Sequence[FoldSeed], fold: int | None) -> list[int]:
    """Return the indices of the members of ``fold``, or of all members if it is None."""
    folds = [fold_seed.fold for fold_seed in fold_seeds]
    if fold is not None and fold not in folds:
        raise InputError(
            f"The checkpoint has no fold {fold}. Set fold to one of {format_list(dict.fromkeys(folds))}, or omit "
            "it to use all folds."
        )
    return [index for index, member_fold in enumerate(folds) if fold in {None, member_fold}]


def _wrap_networks(networks: Sequence[StackedNetwork]) -> nn.Module:
    """Return a module whose ``state_dict`` has the keys of a checkpoint."""
    return nn.ModuleDict({NETWORKS_KEY: nn.ModuleList(networks)})
