"""The default model, which trains all members of the ensemble by gradient descent in the same steps."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, override

import torch
from lightning.pytorch import Callback
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.optim import Optimizer

from affectnet.callbacks.early_stopping import MemberEarlyStopping
from affectnet.callbacks.learning_rate import LinearLRDecay, MemberReduceLROnPlateau
from affectnet.callbacks.weight_averaging import MemberWeightAveraging
from affectnet.data.datamodule import AffectData
from affectnet.data.spec import FeatureSlice
from affectnet.data.stacked_batches import StackedBatch
from affectnet.data.targets import Target
from affectnet.errors import InputError
from affectnet.features import Feature
from affectnet.io.config.arguments import get_parameter_names
from affectnet.models import custom_optimization
from affectnet.models.base import GroupBatches, StackedModel
from affectnet.models.custom_components import COMPONENT_KEYS, OPTIMIZATION_KEYS, Component, create_factory
from affectnet.models.optimization import DEFAULT_MAX_EPOCHS, EpochSpec, MemberParameterGroups, resolve_decay_epochs
from affectnet.models.settings import normalize_settings, validate_training_ranges
from affectnet.models.stacked.dropout import SeededDropout
from affectnet.models.stacked.input_cache import InputCache
from affectnet.models.trainer_validation import validate_max_steps
from affectnet.runs.checkpoints import BEST_WEIGHTS_KEY, WEIGHT_AVERAGE_KEY
from affectnet.runtime.distributed import get_world_size
from affectnet.runtime.fast_matmul import fast_matmul

# The hyperparameters that may differ between the models of one model group.
PER_MODEL_KEYS = ("dropout", "input_dropout", "learning_rate", "weight_decay")
TUNING_KEYS = ("tuning_epochs", "tuning_rate")
# The checkpoint key of the trainer.max_epochs that the learning rate schedule was computed with, if one was set.
SCHEDULE_MAX_EPOCHS_KEY = "schedule_max_epochs"
DEFAULT_LEARNING_RATE = 5e-3
DEFAULT_WEIGHT_DECAY = 0.01


class AffectModel(StackedModel):
    """A small neural network over the features, trained separately for each target, fold and seed.

    Args:
        fusion: How the features are combined. project passes each feature through a separate layer, its projection,
            and averages the results. concatenate joins the features into one vector. Or the class_path of a module
            that combines the projections, such as affectnet.models.GatedFusion.
        projection_width: The output width of each feature's projection.
        modality_weights: Learn the weight of each projection in the average from the validation loss.
        hidden: The widths of the MLP's hidden layers. tapered derives three widths from the input width, as in
            FinnAffect.
        batch_norm: Use batch normalisation in the projections and hidden layers.
        dropout: The dropout rate in the projections and hidden layers.
        input_dropout: The dropout rate on a projection's inputs. It is reduced for features with few columns.
        standardize: The features to z-score with training statistics: all, or a list of feature or class names.
        robust_scaling: Before a projection, apply a rank-based inverse normal transform to standardised features of up
            to 256 columns, and clip all standardised features at three standard deviations.
        standardize_targets: Train on z-scored ratings. Predictions are always in the original scale.
        loss: ccc or mse for ratings, with cross-entropy for classes. Or the class_path of a custom loss. With both
            kinds of target, write {ratings: LOSS, classes: LOSS}.
        class_weights: Weight each class by its training count raised to minus this power. true means 1.
        learning_rate: The initial learning rate.
        weight_decay: The weight decay of the weight matrices. Biases and normalisation layers have none.
        weight_averaging: Validate and store an exponential moving average of the weights over about this many epochs.
            1 disables it.
        select_ratings_by: The validation metric that selects each member's best epoch for ratings: ccc, pearson, rmse,
            loss, or a custom metric.
        select_classes_by: The same for classes: wf1, uar, macro_f1, accuracy, loss, or a custom metric.
        patience: Early stopping: a member stops after this many validations without improvement. null disables it.
        calibrate: Calibrate each member's class probabilities by temperature scaling on its validation rows.
        clip_ratings: Clip each member's predictions to the range of its training ratings.
        head: The output layer: linear, or the class_path of a custom module.
        metrics: Custom metrics by name, such as {mae: {class_path: torchmetrics.MeanAbsoluteError}}. With both kinds
            of target, write {ratings: METRICS, classes: METRICS}.
        decay_epochs: The number of epochs over which the learning rate decays linearly to zero, after which training
            ends. null keeps it constant. auto is 12, more for a small corpus, or trainer.max_epochs if that is larger.
            auto means null with a custom fusion, head, optimizer or lr_scheduler, with fusion concatenate, with a
            learning_rate below 0.001, or if patience is null.
        tuning_epochs: If changed, the epochs of the EndToEndModel that replaces this model for trainable_layers.
        tuning_rate: If changed, that model trains LoRA adapters at this peak learning rate.
        optimizer: The class_path and init_args of an element-wise optimizer, such as torch.optim.SGD, or a callable
            that creates one from parameter groups. null is AdamW. Its lr and weight_decay, if set, replace
            learning_rate and weight_decay.
        lr_scheduler: The class_path and init_args of a learning rate scheduler, or a callable that creates one from an
            optimizer. It replaces the linear decay, and steps after each epoch unless interval is step.
            ReduceLROnPlateau acts on each member separately, by its validation loss or by the metric in monitor.
    """

    NAME = "AffectModel"

    def __init__(
        self,
        fusion: Component = "project",
        projection_width: int = 128,
        modality_weights: bool = True,
        hidden: list[int] | Literal["tapered"] = [],
        batch_norm: bool = True,
        dropout: float = 0.5,
        standardize: list[str] | Literal["all"] = "all",
        standardize_targets: bool = True,
        loss: Component = "ccc",
        class_weights: bool | float = 0.25,
        learning_rate: float = DEFAULT_LEARNING_RATE,
        weight_decay: float = DEFAULT_WEIGHT_DECAY,
        select_ratings_by: str = "ccc",
        select_classes_by: str = "wf1",
        patience: int | None = 15,
        calibrate: bool = True,
        input_dropout: float = 0.3,
        robust_scaling: bool = True,
        weight_averaging: float = 1,
        clip_ratings: bool = True,
        head: Component = "linear",
        metrics: dict = {},
        decay_epochs: int | Literal["auto"] | None = "auto",
        tuning_epochs: int = 2,
        tuning_rate: float = 1e-3,
        optimizer: Component | None = None,
        lr_scheduler: Component | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(ignore=COMPONENT_KEYS, logger=False)
        arguments = locals()
        self._reset({name: arguments[name] for name in self.CONFIG_KEYS})

    @override
    def _validate_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        settings = normalize_settings(AffectModel, settings)
        if any(settings[key] is not None for key in OPTIMIZATION_KEYS):
            defaults = {"learning_rate": DEFAULT_LEARNING_RATE, "weight_decay": DEFAULT_WEIGHT_DECAY}
            settings = custom_optimization.normalize_optimization_settings(settings, defaults)
        validate_training_ranges(settings)
        return settings

    @override
    def _reset(self, settings: Mapping[str, Any]) -> None:
        super()._reset(settings)
        # The model holds these callbacks, because their state is also needed outside a fit and in weights-only
        # checkpoints, for which Lightning does not call them.
        self.early_stopping = MemberEarlyStopping()
        self.weight_averager = MemberWeightAveraging()
        # In a sweep, each model's values of PER_MODEL_KEYS. A single entry applies to all models of a group.
        self.model_overrides: list[dict[str, Any]] = [{}]
        self.epoch_specs: list[EpochSpec] = []
        self.decay_epochs_by_group: list[int | None] = []
        self._schedule_max_epochs: int | None = None
        self._parameter_groups: MemberParameterGroups | None = None
        self._input_caches: dict[int, InputCache] = {}
        self._training_losses: dict[int, list[Tensor]] = {}
        self._idle_group_indices: list[int] = []

    @override
    def _list_trained_state(self) -> list[object]:
        training_state = [self.early_stopping, self.weight_averager, self._parameter_groups, self._input_caches]
        return [*super()._list_trained_state(), *training_state]

    def get_model_overrides(self, model_index: int) -> dict[str, Any]:
        """Return the hyperparameter overrides of the model at ``model_index`` in its group."""
        return self.model_overrides[model_index % len(self.model_overrides)]

    def _get_per_model_values(self, key: str) -> list[float]:
        return [overrides.get(key, self.hparams[key]) for overrides in self.model_overrides]

    # Setup

    @override
    def _get_default_max_epochs(self) -> int:
        decay_epochs = self.hparams["decay_epochs"]
        return max(DEFAULT_MAX_EPOCHS, decay_epochs if isinstance(decay_epochs, int) else 0)

    @override
    def _validate_fit(self, data: AffectData) -> None:
        super()._validate_fit(data)
        decay_epochs, max_epochs = self.hparams["decay_epochs"], self._requested_max_epochs
        if isinstance(decay_epochs, int) and max_epochs is not None and max_epochs > decay_epochs:
            raise InputError(
                f"trainer.max_epochs={max_epochs} would have no effect, because training ends with the learning rate "
                f"schedule after model.decay_epochs={decay_epochs}. Increase model.decay_epochs, or remove either key."
            )

    @override
    def _validate_monitors(self, targets: Sequence[Target]) -> None:
        super()._validate_monitors(targets)
        if self.hparams["lr_scheduler"] is not None:
            custom_optimization.validate_plateau_monitor(self.hparams, targets)

    @override
    def setup(self, stage: str) -> None:
        self._input_caches = {}
        if self.early_stopping.has_best_weights:  # The previous fit was interrupted.
            self.early_stopping.restore_best_weights(self)
        super().setup(stage)
        if stage == "fit":
            corpus = self.datamodule.validated_corpus
            self.epoch_specs = [EpochSpec.from_corpus(corpus, network.target.name) for network in self.networks]
            validate_max_steps(self.trainer, max(epoch_spec.step_count for epoch_spec in self.epoch_specs))
            self.decay_epochs_by_group = self._list_decay_epochs(self._requested_max_epochs)

    @override
    def get_decay_epochs(
        self, epoch_spec: EpochSpec, feature_slices: Sequence[FeatureSlice], max_epochs: int | None
    ) -> int | None:
        return resolve_decay_epochs(self.hparams, epoch_spec, feature_slices, max_epochs)

    def _list_decay_epochs(self, max_epochs: int | None) -> list[int | None]:
        return [
            self.get_decay_epochs(epoch_spec, network.feature_slices[0], max_epochs)
            for epoch_spec, network in zip(self.epoch_specs, self.networks, strict=True)
        ]

    @override
    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        self._input_caches = {}

    @override
    def configure_callbacks(self) -> list[Callback]:
        if self.trainer.state.fn != "fit":
            return []
        settings = self.settings
        self.early_stopping.patience = settings["patience"]
        self.weight_averager.span = settings["weight_averaging"]
        callbacks: list[Callback] = [self.early_stopping]
        if settings["weight_averaging"] > 1:
            callbacks.append(self.weight_averager)
        if settings["lr_scheduler"] is None:
            callbacks.append(LinearLRDecay())
        elif metric_name := custom_optimization.get_plateau_metric(settings):
            callbacks.append(MemberReduceLROnPlateau(create_factory(settings["lr_scheduler"]), metric_name))
        return callbacks

    @override
    def configure_optimizers(self) -> OptimizerLRScheduler:
        has_scheduler = self.hparams["lr_scheduler"] is not None
        uses_plateau_scheduler = has_scheduler and custom_optimization.get_plateau_metric(self.hparams) is not None
        learning_rates = self._get_per_model_values("learning_rate")
        rates_and_decays = list(zip(learning_rates, self._get_per_model_values("weight_decay"), strict=True))
        # The keys ignore max_epochs, so that a resumed fit has the same parameter groups under any value of it.
        schedule_keys = [
            decay_epochs and (decay_epochs, epoch_spec.step_count)
            for decay_epochs, epoch_spec in zip(self._list_decay_epochs(None), self.epoch_specs, strict=True)
        ]
        self._parameter_groups = MemberParameterGroups(
            self.networks, rates_and_decays, schedule_keys, per_member=uses_plateau_scheduler
        )

        optimizer: Optimizer
        if self.hparams["optimizer"] is None:
            # Lightning cannot clip the gradients of a fused optimizer in mixed precision.
            optimizer = torch.optim.AdamW(self._parameter_groups.param_groups, fused=not self.trainer.gradient_clip_val)
        else:
            optimizer = custom_optimization.create_optimizer(self.hparams, self._parameter_groups.param_groups)
        if not has_scheduler or uses_plateau_scheduler:  # See configure_callbacks.
            return optimizer
        scheduler_config = custom_optimization.create_scheduler_config(self.hparams, optimizer, self.trainer)
        return {"optimizer": optimizer, "lr_scheduler": scheduler_config}

    # Training

    @property
    @override
    def planned_epochs(self) -> int | None:
        max_epochs = self.trainer.max_epochs
        limits = [max_epochs] if max_epochs is not None and max_epochs >= 0 else []
        if all(self.decay_epochs_by_group):
            limits.append(max(filter(None, self.decay_epochs_by_group)))
        return min(limits, default=None)

    @property
    @override
    def is_resumable(self) -> bool:
        return self.early_stopping.has_best_weights

    @property
    @override
    def validation_selections(self) -> dict[str, dict[str, list[float]]]:
        best_epochs = zip(self.ensemble_spec.targets, self.early_stopping.best_epochs, strict=False)
        return {"best_epochs": {target.name: (epochs + 1).tolist() for target, epochs in best_epochs}}

    @override
    def on_fit_start(self) -> None:
        super().on_fit_start()
        self._schedule_max_epochs = self._requested_max_epochs
        if self.trainer.lr_scheduler_configs:  # A scheduler from a subclass also replaces the linear decay.
            self.decay_epochs_by_group = [None] * len(self.networks)

    @override
    def on_train_start(self) -> None:
        self._training_losses = {}
        feature_store = self.datamodule.feature_store
        for group_index, model_group in enumerate(self.ensemble_spec.model_groups):
            datasets = [feature_store.get_split_dataset(model_group, split) for split in ("train", "val")]
            if input_cache := InputCache.create(self.networks[group_index], *datasets):
                self._input_caches[group_index] = input_cache

    @override
    def needs_features(self, group_index: int) -> bool:
        return group_index not in self._input_caches

    @override
    def _preprocess_batch(self, group_index: int, batch: StackedBatch) -> Tensor:
        if group_index in self._input_caches:
            return self._input_caches[group_index].get_inputs(batch)
        return super()._preprocess_batch(group_index, batch)

    @override
    def training_step(self, batches: GroupBatches, batch_idx: int) -> Tensor:
        rates = self._get_per_model_values("dropout")
        input_rates = self._get_per_model_values("input_dropout")
        fold_seeds = self.ensemble_spec.fold_seeds
        losses = []
        for group_index, (objective, batch) in enumerate(zip(self.objectives, batches, strict=True)):
            if batch is not None:
                dropout = SeededDropout(rates, input_rates, fold_seeds, self.current_epoch, batch_idx, batch.shard)
                inputs = self._preprocess_batch(group_index, batch)
                outputs = objective.network.compute_outputs(inputs, batch.shard, dropout)
                losses.append(objective.compute_training_loss(outputs, batch))
                self._training_losses.setdefault(group_index, []).append(losses[-1].detach())
            elif get_world_size() > 1:
                # DDP waits for the gradient of every parameter, also those of a target whose shorter epoch has ended.
                losses += [0 * parameter.sum() for parameter in objective.network.parameters()]
        if batch_idx % self.trainer.accumulate_grad_batches == 0:
            self._idle_group_indices = [index for index, batch in enumerate(batches) if batch is None]
        return sum(losses[1:], losses[0])

    @override
    def on_after_backward(self) -> None:
        if self._parameter_groups is not None:
            self._parameter_groups.bind_gradients()

    @override
    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        # A group without a batch in this step must have no gradients, or momentum and weight decay would move it.
        for group_index in self._idle_group_indices:
            self.networks[group_index].zero_grad()
        if self._idle_group_indices and self._parameter_groups is not None:
            self._parameter_groups.bind_gradients()

    @override
    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        with fast_matmul(self.device):  # The step's closure runs the forward and backward passes.
            super().optimizer_step(*args, **kwargs)

    @override
    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        super().optimizer_zero_grad(epoch, batch_idx, optimizer)
        if self._parameter_groups is not None:
            self._parameter_groups.clear_gradients()

    @override
    def on_train_epoch_end(self) -> None:
        for group_index, losses in self._training_losses.items():
            network = self.networks[group_index]
            self._log_means("train", network.target, {"loss": torch.stack(losses) / network.member_count})
        self._training_losses = {}

    @override
    def on_validation_epoch_end(self) -> None:
        super().on_validation_epoch_end()
        if not self.is_fitting:
            return
        for group_index, (network, evaluation) in enumerate(zip(self.networks, self.evaluations, strict=True)):
            metrics = self._compute_logged_metrics(group_index, evaluation.predictions, evaluation.targets)
            self._log_means("val", network.target, evaluation.metrics | metrics)
            if network.fusion.modality_weights is not None:
                loss_differences = evaluation.perturbed_losses - evaluation.metrics["loss"][:, None]
                network.fusion.modality_weights.apply_gradients(loss_differences)

    # Checkpoints

    @override
    def _get_best_states(self) -> Sequence[Mapping[str, Tensor]]:
        return self.early_stopping.best_states if self.early_stopping.has_best_weights else super()._get_best_states()

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[BEST_WEIGHTS_KEY] = self.early_stopping.serialize_state(checkpoint["state_dict"])
        checkpoint[WEIGHT_AVERAGE_KEY] = self.weight_averager.serialize_state()
        checkpoint[SCHEDULE_MAX_EPOCHS_KEY] = self._schedule_max_epochs
        # With the best weights in its state_dict, a checkpoint from any epoch can be evaluated as it is.
        checkpoint["state_dict"] = checkpoint["state_dict"] | self.merge_network_states(self._get_best_states())

    @override
    def _restore_networks(self, checkpoint: dict[str, Any], features: Mapping[str, Feature] | None) -> None:
        super()._restore_networks(checkpoint, features)
        self.early_stopping.restore_state(checkpoint[BEST_WEIGHTS_KEY])
        self.weight_averager.restore_state(checkpoint[WEIGHT_AVERAGE_KEY])
        self._schedule_max_epochs = checkpoint.get(SCHEDULE_MAX_EPOCHS_KEY)

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if self._stage == "fit":
            self._require_unextended_schedule()

    def _require_unextended_schedule(self) -> None:
        """Raise ``InputError`` if ``trainer.max_epochs`` would extend a schedule that has already reached zero."""
        stored_epochs = self._list_decay_epochs(self._schedule_max_epochs)
        for index, (stored, requested) in enumerate(zip(stored_epochs, self.decay_epochs_by_group, strict=True)):
            if stored and requested and requested > stored and self.early_stopping.has_schedule_ended(index):
                raise InputError(
                    f"trainer.max_epochs={self._requested_max_epochs} cannot extend this checkpoint, because the "
                    f"learning rate for {self.networks[index].target.name!r} reached zero after {stored} epochs. Start "
                    "a new fit with that trainer.max_epochs, without ckpt_path."
                )


AffectModel.CONFIG_KEYS = get_parameter_names(AffectModel)
