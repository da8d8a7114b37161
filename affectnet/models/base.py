"""The base class of the models on pooled features, whose members are stacked in one network per target."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, cast, override

import pandas as pd
import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torchmetrics import MetricCollection

from affectnet.data.datamodule import AffectData
from affectnet.data.datasets import Batch
from affectnet.data.spec import EnsembleSpec
from affectnet.data.stacked_batches import StackedBatch
from affectnet.data.targets import Target
from affectnet.errors import InputError
from affectnet.features import Feature
from affectnet.features.pipeline.config import requires_end_to_end
from affectnet.models.architecture import Architecture
from affectnet.models.checkpoint_validation import (
    find_learned_columns,
    read_ensemble_spec,
    require_same_ensemble_spec,
    require_same_hyperparameters,
)
from affectnet.models.custom_components import (
    create_custom_loss,
    create_scorer,
    fingerprint_components,
    validate_target_kinds,
)
from affectnet.models.ensemble import Ensemble, StackedEnsemble
from affectnet.models.intervals import compute_half_widths, evaluate_calibration_split
from affectnet.models.metric_modules import create_metric_collection
from affectnet.models.module import AffectModule
from affectnet.models.objective import Evaluation, Objective, RowOutputs, StepOutputs, average_scores
from affectnet.models.stacked.network import StackedNetwork, build_networks
from affectnet.models.stacked.state_schema import NETWORKS_KEY
from affectnet.models.trainer_validation import (
    require_no_shared_parameters,
    validate_fit_limits,
    validate_training_settings,
)
from affectnet.runtime.fast_matmul import fast_matmul

# One batch per model group. A group whose epoch has fewer steps than the others' gets None for the remaining steps.
type GroupBatches = list[StackedBatch | None]


class StackedModel(AffectModule):
    """An ensemble with one small network per target, fold and seed. Subclasses define how they are trained.

    Attributes:
        objectives: The network, metrics and loss of each model group.
    """

    # Hyperparameters and state

    @override
    def _reset(self, settings: Mapping[str, Any]) -> None:
        super()._reset(settings)
        self.add_module(NETWORKS_KEY, nn.ModuleList())
        self.metric_collections = nn.ModuleList()
        self.objectives: list[Objective] = []
        self._has_stale_half_widths = False
        self._step_outputs: list[list[StepOutputs]] = []
        self._evaluations: list[Evaluation] | None = None

    @override
    def _list_trained_state(self) -> list[object]:
        return [self.get_submodule(NETWORKS_KEY), self.metric_collections, self.objectives]

    @property
    def networks(self) -> list[StackedNetwork]:
        """The network of each model group. Empty before ``build``."""
        return [objective.network for objective in self.objectives]

    @property
    @override
    def member_count(self) -> int:
        return sum(network.member_count for network in self.networks)

    def build(self, ensemble_spec: EnsembleSpec) -> None:
        """Create untrained networks for ``ensemble_spec``, with their losses and metrics."""
        self.hparams.update(self.settings)  # Validates the values that were assigned after construction.
        Architecture(self.hparams).require_memory(ensemble_spec)
        validate_target_kinds(self.hparams, ensemble_spec.targets)
        self.ensemble_spec = ensemble_spec
        self.component_fingerprints = fingerprint_components(self.hparams)
        networks = build_networks(ensemble_spec, self.hparams)
        self.add_module(NETWORKS_KEY, nn.ModuleList(networks))
        self.objectives = [
            Objective(
                network, create_scorer(self.hparams, network.target), create_custom_loss(self.hparams, network.target)
            )
            for network in networks
        ]
        # Every rank has the outputs of all rows, so the metrics need no synchronisation.
        self.metric_collections = nn.ModuleList(
            create_metric_collection(network.target, sync_on_compute=False) for network in networks
        )

    def merge_network_states(self, network_states: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
        """Convert one ``state_dict`` per network to the corresponding entries of this model's ``state_dict``."""
        return {
            f"{NETWORKS_KEY}.{index}.{key}": tensor
            for index, state_dict in enumerate(network_states)
            for key, tensor in state_dict.items()
        }

    # Setup

    def needs_features(self, group_index: int) -> bool:
        """Return whether the batches of the model group at ``group_index`` must contain the features."""
        return True

    @override
    def create_loader(self, data: AffectData, split: str) -> Iterable[Any]:
        get_epoch = (lambda: self.current_epoch) if split == "train" else None
        return data.extract_features().create_loader(split, get_epoch, self.needs_features)

    @override
    def validate_trainer(self, trainer: Trainer) -> None:
        validate_training_settings(trainer)

    @override
    def _validate_fit(self, data: AffectData) -> None:
        super()._validate_fit(data)
        validate_fit_limits(self.trainer)
        require_no_shared_parameters(self)

    @override
    def validate_data(self, data: AffectData, stage: str) -> None:
        for name, feature in data.settings.features.items():
            if requires_end_to_end(feature):
                raise InputError(
                    f"{self.NAME} cannot fine-tune {name!r} or read its earlier turns. Use EndToEndModel, or remove "
                    "trainable_layers and context_turns."
                )
        data.settings.require_feature_augmentation()
        super().validate_data(data, stage)

    @override
    def _find_learned_columns(self) -> dict[str, set[str]]:
        return find_learned_columns(self.ensemble_spec, self.state_dict())

    @override
    def setup(self, stage: str) -> None:
        self._stage = stage
        data = self.datamodule
        if self.networks:
            require_same_ensemble_spec(self.ensemble_spec, data.feature_store.spec)
        elif stage in {"fit", "validate"}:  # In the other stages, a checkpoint provides the networks.
            self.build(data.feature_store.spec)
            for network in self.networks:
                network.fit_statistics(data.feature_store.get_training_statistics(network.target.name))
            self._data_description = data.feature_store.description

    # Training

    @override
    def on_fit_start(self) -> None:
        super().on_fit_start()
        self._has_stale_half_widths = self.calibrates_intervals

    @override
    def on_train_end(self) -> None:
        self._update_half_widths()
        self._has_stale_half_widths = False

    def _get_best_states(self) -> Sequence[Mapping[str, Tensor]]:
        """Return the ``state_dict`` of each network that a checkpoint would store."""
        return [network.state_dict() for network in self.networks]

    def _update_half_widths(self) -> None:
        if self._has_stale_half_widths:
            feature_store = self.datamodule.feature_store
            evaluations = evaluate_calibration_split(feature_store, self.objectives, self._get_best_states())
            outputs = {target: evaluation.fold_outputs for target, evaluation in evaluations.items()}
            self.half_widths = compute_half_widths(feature_store.validated_corpus, outputs)

    @override
    def iter_learned_weights(self) -> Iterator[tuple[str, int, int, str, str, int | None, float]]:
        for network in self.networks:
            for member, (_, fold_seed) in enumerate(product(network.feature_slices, self.ensemble_spec.fold_seeds)):
                for weight in network.iter_fusion_weights(member):
                    yield network.target.name, fold_seed.fold, fold_seed.repeat, *weight

    # Validation and testing

    @override
    def on_validation_epoch_start(self) -> None:
        self._require_trained()
        self._step_outputs = [[] for _ in self.objectives]
        self._evaluations = None

    @override
    def validation_step(self, batches: GroupBatches, batch_idx: int) -> None:
        for group_index, (network, batch) in enumerate(zip(self.networks, batches, strict=True)):
            if batch is None:
                continue
            with fast_matmul(self.device):
                inputs = self._preprocess_batch(group_index, batch)
                outputs = network.compute_outputs(inputs, batch.shard, finite_differences=self.is_fitting)
            self._step_outputs[group_index].append((outputs.cpu(), batch.targets.cpu(), batch.row_indices))

    def _preprocess_batch(self, group_index: int, batch: StackedBatch) -> Tensor:
        """Return the batch's input to ``StackedNetwork.compute_outputs``."""
        network = self.objectives[group_index].network
        features = batch.get_training_features(network.scaler.mean)
        return network.preprocess(features)

    @property
    def evaluations(self) -> list[Evaluation]:
        """Each model group's results in the latest validation or test epoch.

        They are computed on first access, because callbacks receive ``on_validation_epoch_end`` before the model.
        """
        if self._evaluations is None:
            group_outputs = zip(self.objectives, self._step_outputs, strict=False)
            self._evaluations = [objective.evaluate(step_outputs) for objective, step_outputs in group_outputs]
        return self._evaluations

    @property
    @override
    def fold_outputs(self) -> dict[Target, list[RowOutputs]]:
        pairs = zip(self.networks, self.evaluations, strict=True)
        return {network.target: evaluation.fold_outputs for network, evaluation in pairs}

    @override
    def get_validation_scores(self) -> dict[str, float]:
        scores = {}
        for objective, evaluation in zip(self.objectives, self.evaluations, strict=True):
            metric_name = objective.scorer.selection_metric
            scores[f"{objective.scorer.target.name} {metric_name}"] = float(evaluation.metrics[metric_name].mean())
        return scores

    @override
    def on_validation_epoch_end(self) -> None:
        if self.trainer.state.fn == "fit":
            return
        # Outside a fit, the logged values are those of the pooled ensemble: fold "all" in results.csv.
        for group_index, (objective, evaluation) in enumerate(zip(self.objectives, self.evaluations, strict=True)):
            scorer, target = objective.scorer, objective.network.target
            rows, scores = average_scores(target, evaluation.fold_outputs)
            predictions = target.to_predictions(scores.float())[0]
            targets = torch.from_numpy(self.datamodule.validated_corpus.corpus.values[target.name][rows])
            metrics = self._compute_logged_metrics(group_index, predictions, targets)
            for name in scorer.custom_metrics:
                metrics[name] = torch.tensor(scorer.compute_metric(predictions, targets, name))
            self._log_means("test" if self.trainer.testing else "val", target, metrics)

    on_test_epoch_start = on_validation_epoch_start
    test_step = validation_step
    on_test_epoch_end = on_validation_epoch_end

    def _compute_logged_metrics(self, group_index: int, predictions: Tensor, targets: Tensor) -> dict[str, Tensor]:
        collection = cast(MetricCollection, self.metric_collections[group_index])
        collection.update(predictions, targets)
        metrics = collection.compute()
        collection.reset()
        return metrics

    # Prediction

    @override
    def forward(self, features: Tensor | Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Compute the ensemble's scores, without dropout.

        Args:
            features: Unscaled features: a tensor ``[rows, ...]`` per feature name, or their concatenation.

        Returns:
            Ratings ``[rows]`` or class probabilities ``[rows, classes]``, by target name.
        """
        return self._create_ensemble().compute_scores(self.ensemble_spec.concatenate_features(features))

    @override
    def predict_step(self, batch: Batch, batch_idx: int) -> pd.DataFrame:
        """Return the columns of ``affectnet predict`` for the rows of ``batch``."""
        predictions = self._create_ensemble().predict(self.ensemble_spec.concatenate_features(batch.features))
        return self._prepend_input_columns(predictions, batch)

    def _create_ensemble(self) -> Ensemble:
        self._require_trained()
        return StackedEnsemble(self.ensemble_spec, self.networks, half_widths=self.half_widths)

    # Checkpoints

    @override
    def _restore_networks(self, checkpoint: dict[str, Any], features: Mapping[str, Feature] | None) -> None:
        require_same_hyperparameters(checkpoint, self.hparams)
        self.build(read_ensemble_spec(checkpoint))
        self.load_state_dict(checkpoint["state_dict"])
