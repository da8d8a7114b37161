"""The LightningModule that trains encoders, pooling and heads together."""

import copy
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Literal, cast, override

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer

from affectnet.data.datamodule import AffectData
from affectnet.data.datasets import Batch
from affectnet.data.feature_store import FeatureStore
from affectnet.data.leakage.pretrained_corpora import summarize_pretrained_overlap
from affectnet.data.sequences.dataset import (
    SequenceBatch,
    count_epoch_steps,
    create_evaluation_loader,
    create_training_loader,
    select_rows,
)
from affectnet.data.sequences.sources import SequenceInput, SequenceSet
from affectnet.data.spec import DROPOUT_STREAM, FoldSeed
from affectnet.data.targets import Target
from affectnet.errors import InputError
from affectnet.features import Feature
from affectnet.io.config.arguments import get_parameter_names
from affectnet.models import custom_optimization
from affectnet.models.checkpoint_validation import read_ensemble_spec, require_same_ensemble_spec
from affectnet.models.custom_components import COMPONENT_KEYS, Component, fingerprint_components
from affectnet.models.end_to_end import optimization
from affectnet.models.end_to_end.embedding import Embeddings, average_windows, embed_rows, predict_rows
from affectnet.models.end_to_end.initialization import fit_statistics, update_embedding_mean
from affectnet.models.end_to_end.members import (
    NETWORKS_KEY,
    find_learned_columns,
    get_bounds,
    load_networks,
    merge_member_states,
    read_sequence_features,
    require_same_context_turns,
)
from affectnet.models.end_to_end.network import EndToEndNetwork, MemberNetwork, NetworkFactory
from affectnet.models.end_to_end.objective import TrainingObjective
from affectnet.models.end_to_end.pooled_source import load_source_model
from affectnet.models.end_to_end.prior import Prior
from affectnet.models.end_to_end.prior_fitting import select_mixing_weights
from affectnet.models.end_to_end.selection import (
    BestEpoch,
    compute_metrics,
    compute_selection_score,
    predict_split,
)
from affectnet.models.end_to_end.sequences import cache_frozen_layers, load_sequences
from affectnet.models.end_to_end.settings import validate_sequence_settings, validate_settings
from affectnet.models.intervals import compute_half_widths
from affectnet.models.module import AffectModule
from affectnet.models.objective import RowOutputs
from affectnet.models.prediction_table import tabulate_predictions
from affectnet.models.stacked.network import create_generator
from affectnet.models.trainer_validation import validate_end_to_end_settings
from affectnet.runs.checkpoints import MEMBERS_KEY, METADATA_KEY
from affectnet.runs.exports import PRETRAINED_NAME
from affectnet.runtime.distributed import run_on_all_ranks
from affectnet.runtime.fast_matmul import fast_matmul

# The top-level keys of a checkpoint. Only that of an unfinished member has a training state.
BEST_EPOCHS_KEY = "best_epochs"
VALIDATION_HISTORY_KEY = "validation_history"
TRAINING_STATE_KEY = "training_state"


class EndToEndModel(AffectModule):
    """A network on frames and tokens, which fine-tunes its encoders and predicts all targets from one trunk.

    Args:
        pooling: How frames become one vector. attentive learns a weight for each frame, and returns the weighted mean
            and standard deviation. mean averages them.
        fusion: How the features are combined. project passes each through a projection, and averages the results.
            cross_attention first lets the frames and tokens of the features attend to each other. Or the class_path
            of a module that combines the projections.
        lora_rank: Train LoRA adapters of this rank in the trainable_layers. 0 trains the whole blocks.
        epochs: The length of the learning rate schedule, after which training ends. auto is trainer.max_epochs if that
            is set, or else 3, and up to 20 for a small corpus.
        learning_rate: The peak learning rate of the pooling, the projections and the heads.
        encoder_learning_rate: That of the encoders. auto is 8e-5 up to a width of 384, about 3e-5 for base models,
            2e-5 for large ones, and 5e-4 for LoRA.
        augment: Augment the waveforms in each batch, on the training device, with data.augment or else with default
            transforms. auto does so if data.augment is set, or if the speech encoders have no frozen blocks to cache.
        balance: Give each corpus, each class, or each class within each corpus an equal share of the batches, as in
            [corpus, class].
        frozen_weight: The weight in the prediction of a second head, which reads the frozen pooled features. 0 omits
            that head, and its forward pass in predict.
        init_from: A checkpoint or an export to start from, or pretrained for the ready model. One of this class
            provides the initial weights. One on pooled features stays frozen: its features are added to the data, and
            its outputs are mapped to the targets and mixed with the new heads'.
        max_seconds: Longer clips are split into equal windows. Training draws one, and evaluation averages them.
        projection_width: The output width of each feature's projection.
        modality_weights: Learn the weight of each projection in the average.
        hidden: The widths of the hidden layers after the fusion.
        head: The output layer: linear, or the class_path of a custom module.
        dropout: The dropout rate in the projections and hidden layers.
        input_dropout: The dropout rate on a projection's inputs. It is reduced for features with few columns.
        loss: ccc or mse for ratings, with cross-entropy for classes. Or a custom loss, as for AffectModel.
        target_weights: The factor on each target's loss, such as {valence: 2}. By default 1.
        class_weights: Weight each class by its training count raised to minus this power. true means 1.
        label_smoothing: The probability mass that the cross-entropy spreads over the classes.
        weight_decay: The weight decay of the weight matrices.
        select_ratings_by: The validation metric of ratings: ccc, pearson, rmse, loss, or a custom metric. The mean
            over the targets selects the best epoch.
        select_classes_by: The same for classes: wf1, uar, macro_f1, accuracy, loss, or a custom metric.
        calibrate: Calibrate the class probabilities by temperature scaling on the validation rows.
        clip_ratings: Clip predictions to the range of the training ratings.
        metrics: Custom metrics, as for AffectModel.
        optimizer: The class_path and init_args of any optimizer. null is AdamW. Its lr and weight_decay, if set,
            replace learning_rate and weight_decay.
        lr_scheduler: The class_path and init_args of a learning rate scheduler. null is a linear warm-up and decay.

    Example:
        A fit trains one member, on the selected fold of the data or else on the first. Each further fold adds one::

            model = EndToEndModel()
            data.setup("fit")
            for fold_number in data.fold_numbers:
                Trainer().fit(model, data.select_fold(fold_number))
    """

    NAME = "EndToEndModel"
    DATA_DEFAULTS = {"seeds": 1, "batch_size": 16}  # noqa: RUF012

    def __init__(
        self,
        pooling: Literal["attentive", "mean"] = "mean",
        fusion: Component = "project",
        lora_rank: int = 0,
        epochs: int | Literal["auto"] = "auto",
        learning_rate: float = 2e-3,
        encoder_learning_rate: float | Literal["auto"] = "auto",
        augment: bool | Literal["auto"] = "auto",
        balance: list[Literal["corpus", "class"]] = [],
        frozen_weight: float = 0.5,
        init_from: str | None = None,
        max_seconds: float = 15.0,
        projection_width: int = 128,
        modality_weights: bool = True,
        hidden: list[int] = [],
        head: Component = "linear",
        dropout: float = 0.2,
        input_dropout: float = 0.2,
        loss: Component = "ccc",
        target_weights: dict[str, float] = {},
        class_weights: bool | float = 0.25,
        label_smoothing: float = 0.1,
        weight_decay: float = 0.01,
        select_ratings_by: str = "ccc",
        select_classes_by: str = "wf1",
        calibrate: bool = True,
        clip_ratings: bool = True,
        metrics: dict = {},
        optimizer: Component | None = None,
        lr_scheduler: Component | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(ignore=COMPONENT_KEYS, logger=False)
        arguments = locals()
        self._reset({name: arguments[name] for name in self.CONFIG_KEYS})

    # Hyperparameters and state

    @override
    def _validate_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        return validate_settings(EndToEndModel, settings)

    @override
    def _reset(self, settings: Mapping[str, Any]) -> None:
        super()._reset(settings)
        self.networks = nn.ModuleList()
        self.best_epochs: list[int] = []  # Of the finished members.
        self.validation_history: list[dict[str, float]] = []  # The epoch and the scores of every validation.
        self.objective: TrainingObjective | None = None
        self._factory: NetworkFactory | None = None
        self._best = BestEpoch()
        self._training_state: dict[str, Any] = {}
        self._schedule_epochs = 0
        self._cached_sequences: SequenceSet | None = None
        self._centered_predictions: pd.DataFrame | None = None
        self._step_embeddings: dict[int, list[Embeddings]] = {}
        self._member_outputs: list[dict[Target, RowOutputs]] | None = None

    @override
    def _list_trained_state(self) -> list[object]:
        return [self.networks, self.objective, self._factory, self._best, self._training_state, self._cached_sequences]

    @property
    def members(self) -> list[MemberNetwork]:
        """The networks, in the order of their training."""
        return cast(list[MemberNetwork], list(self.networks))

    @property
    def network(self) -> EndToEndNetwork:
        """The member that a fit trains."""
        return cast(EndToEndNetwork, self.networks[-1])

    @property
    @override
    def member_count(self) -> int:
        return len(self.networks)

    @property
    @override
    def fold_seeds(self) -> tuple[FoldSeed, ...]:
        return tuple(network.fold_seed for network in self.members)

    @property
    def finished_fold_seeds(self) -> tuple[FoldSeed, ...]:
        """The folds and seeds whose members are fully trained."""
        return self.fold_seeds[: len(self.best_epochs)]

    # Setup

    @override
    def validate_trainer(self, trainer: Trainer) -> None:
        validate_end_to_end_settings(trainer)

    @override
    def add_source_features(self, data: AffectData) -> AffectData:
        return load_source_model(self.hparams["init_from"]).add_features(data) if self.hparams["init_from"] else data

    def create_prior(self, store: FeatureStore) -> Prior | None:
        """Return the prior for a new member on ``store``, if ``init_from`` provides one."""
        if self.networks and self.network.prior:  # All members share it, even if the source changes.
            return copy.deepcopy(self.network.prior)
        source = self.hparams["init_from"]
        return load_source_model(source).create_prior(store.spec, store.validated_corpus) if source else None

    @override
    def validate_data(self, data: AffectData, stage: str) -> None:
        if stage == "fit" and not all(isinstance(network, EndToEndNetwork) for network in self.members):
            raise InputError(
                "A finished or unfinished two-stage fit of affectnet 0.7.0 or earlier cannot be resumed. test and "
                "validate still evaluate its checkpoint. Start a new fit without --ckpt_path, in another --out."
            )
        super().validate_data(data, stage)
        if stage == "fit":
            validate_sequence_settings(self.hparams, data.validated_corpus)
            if self.hparams["init_from"] and not self.networks:
                load_source_model(self.hparams["init_from"]).check_data(data.validated_corpus)
        if stage != "predict" and self.hparams["init_from"] == PRETRAINED_NAME:  # This also covers a stored model.
            data.validated_corpus.add_new_notes(summarize_pretrained_overlap(data.validated_corpus))

    @override
    def _find_learned_columns(self) -> dict[str, set[str]]:
        return find_learned_columns(self.members)

    @override
    def setup(self, stage: str) -> None:
        self._stage, store = stage, self.datamodule.feature_store
        self._cached_sequences, self._centered_predictions = None, None
        warnings.filterwarnings("ignore", r"Found \d+ module\(s\) in eval mode")  # Frozen layers stay in that mode.
        if self.networks:
            require_same_ensemble_spec(self.ensemble_spec, store.spec)
        if stage != "fit":
            return
        if not self.networks:
            self.hparams.update(self.settings)  # Validates the values that were assigned after construction.
            self.ensemble_spec, self.component_fingerprints = store.spec, fingerprint_components(self.hparams)
            if self.hparams["init_from"]:
                self.ensemble_spec = load_source_model(self.hparams["init_from"]).add_training_digests(store.spec)
        self._select_member(self.datamodule.selected_fold_seed)
        self._limit_epochs()

    def _limit_epochs(self) -> None:
        """Resolve the length of the schedule, and end the fit with it."""
        steps_per_epoch = count_epoch_steps(self.datamodule.feature_store, self.network.fold_seed)
        self._schedule_epochs = optimization.limit_epochs(
            self.trainer, self.hparams["epochs"], steps_per_epoch, self._requested_max_epochs
        )

    def _select_member(self, fold_seed: FoldSeed | None) -> None:
        """Make the member of ``fold_seed`` the last network, and create it unless its training is being resumed."""
        unfinished = self.fold_seeds[len(self.best_epochs) :]
        if unfinished and fold_seed in {None, *unfinished}:
            return
        fold_seed = fold_seed or self.ensemble_spec.fold_seeds[0]
        if unfinished or fold_seed in self.fold_seeds:
            reason = f"has not finished fold {unfinished[0].fold}" if unfinished else "is already trained on that fold"
            raise InputError(
                f"EndToEndModel cannot train fold {fold_seed.fold}, because it {reason}. To train a finished model "
                "further, save it and create another with init_from."
            )
        features = self.datamodule.validated_corpus.pipeline_config.features
        self._factory = self._factory or NetworkFactory(self.ensemble_spec, features, self.hparams)
        network = self._factory.create_network(fold_seed, self.create_prior(self.datamodule.feature_store))
        self.networks.requires_grad_(False).append(network)
        self._best, self._training_state = BestEpoch(), {}

    @override
    def create_loader(self, data: AffectData, split: str) -> Iterable[Any]:
        store = data.extract_features()
        if split == "train":
            self._prepare_member()  # The optimizer's schedule may need this loader before on_fit_start.
            return create_training_loader(store, self._sequences, self.network.fold_seed, self.hparams["balance"])
        self._require_trained()
        row_sets = [select_rows(store, network.fold_seed, split) for network in self._evaluated_members]
        if store.source.offsets and self.trainer.state.fn != "fit":
            # As for the pooled features, a group's mean is that of all its rows, whether or not they have a label.
            groups = store.source.offsets.group_indices[: len(data.row_ids)]
            row_sets = [np.flatnonzero(np.isin(groups, groups[rows])) for rows in row_sets]
        return [create_evaluation_loader(self._sequences, rows, self.device) for rows in row_sets]

    @property
    def _sequences(self) -> SequenceSet:
        """The inputs of all rows. Only a fit reads cached layers, so that evaluation and ``predict`` agree."""
        return self._cached_sequences or load_sequences(self.datamodule.feature_store, self.network, self.device)

    # Training

    @override
    def configure_optimizers(self) -> OptimizerLRScheduler:
        groups = optimization.create_parameter_groups(self, self.network, self.hparams)
        optimizer: Optimizer
        if self.hparams["optimizer"] is None:
            # Lightning cannot clip the gradients of a fused optimizer that unscales them itself.
            optimizer = torch.optim.AdamW(groups, fused=self.trainer.precision != "16-mixed")
        else:
            optimizer = custom_optimization.create_optimizer(self.hparams, groups)
        if self.hparams["lr_scheduler"] is None:
            scheduler = optimization.create_default_scheduler(optimizer, self.trainer, self._schedule_epochs)
        else:
            first_target = self.ensemble_spec.model_specs[0].target
            scheduler = optimization.create_custom_scheduler(optimizer, self.trainer, self.hparams, first_target)
        return {"optimizer": optimizer, "lr_scheduler": scheduler}

    def _prepare_member(self) -> None:
        """Fit the statistics of the member and cache its frozen layers, once it is on its device."""
        if self._cached_sequences:
            return
        store, network, trainer = self.datamodule.feature_store, self.network, self.trainer
        self.objective = TrainingObjective(network, store, self.hparams).to(self.device)
        with trainer.precision_plugin.forward_context():
            if self._training_state:
                self.objective.load_state_dict(self._training_state["objective"])
            else:
                fit_statistics(network, store, self._sequences)
                if self.hparams["init_from"]:
                    load_source_model(self.hparams["init_from"]).load_into(network, self.ensemble_spec)
            is_augmented = self.objective.augmentation is not None
            self._cached_sequences = cache_frozen_layers(store, network, self._sequences, is_augmented, self.device)
        network.train()

    @property
    @override
    def planned_epochs(self) -> int | None:
        return self.trainer.max_epochs

    @property
    @override
    def progress_title(self) -> str:
        return f"Training model {self.member_count} of {len(self.ensemble_spec.fold_seeds)}"

    @property
    @override
    def is_resumable(self) -> bool:
        return bool(self._best.state)

    @property
    @override
    def validation_selections(self) -> dict[str, dict[str, list[float]]]:
        return {"best_epochs": {target.name: list(self.best_epochs) for target in self.ensemble_spec.targets}}

    @override
    def on_fit_start(self) -> None:
        super().on_fit_start()
        self._prepare_member()

    @override
    def on_train_epoch_start(self) -> None:
        # Dropout and augmentation depend only on the member and the epoch, so a resumed fit gives the same result.
        entropy = self.network.fold_seed.get_entropy(DROPOUT_STREAM, self.current_epoch, self.global_rank)
        torch.manual_seed(create_generator(entropy).initial_seed())

    @override
    def training_step(self, batch: SequenceBatch, batch_idx: int) -> Tensor:
        assert self.objective is not None and batch.rows is not None
        weighted_losses = []
        for target, losses in self.objective(self.network, batch).items():
            weighted_losses.append(self.hparams["target_weights"].get(target.name, 1.0) * losses.sum())
            if row_count := len(batch.rows.labels[target.name].indices):
                self.log(f"train/{target.name}/loss", losses[0], on_step=False, on_epoch=True, batch_size=row_count)
        return torch.stack(weighted_losses).sum()

    @override
    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        with fast_matmul(self.device):  # The step's closure runs the forward and backward passes.
            super().optimizer_step(*args, **kwargs)

    @override
    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Clip as the Trainer specifies, and by default to a norm of 1."""
        max_value = optimization.MAX_GRADIENT_NORM if gradient_clip_val is None else gradient_clip_val
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        clip = nn.utils.clip_grad_value_ if gradient_clip_algorithm == "value" else nn.utils.clip_grad_norm_
        if max_value:
            clip(parameters, max_value)

    @override
    def on_fit_end(self) -> None:
        if self._best.state:  # Otherwise validation is disabled, and the last weights remain.
            self.network.load_trained_state(self._best.state)
        self.network.to(self.trainer.strategy.root_device)  # The Trainer has moved the model to the CPU.
        with self.trainer.precision_plugin.forward_context():
            update_embedding_mean(self.network, self.datamodule.feature_store, self._sequences)
        self.network.to(self.device)
        self.best_epochs.append(self._best.epoch or self.current_epoch)
        self.objective, self._cached_sequences = None, None
        self._best, self._training_state = BestEpoch(), {}
        self.network.eval().zero_grad()

    @override
    def iter_learned_weights(self) -> Iterator[tuple[str, int, int, str, str, int | None, float]]:
        for network in self.members:
            for target, *weight in network.iter_learned_weights():
                yield target, network.fold_seed.fold, network.fold_seed.repeat, *weight  # type: ignore[misc]

    # Validation and testing

    @property
    def _evaluated_members(self) -> list[MemberNetwork]:
        """The members that the evaluation DataLoaders stand for."""
        return [self.network] if self.trainer.state.fn == "fit" else self.members

    def _select_precision(self) -> AbstractContextManager[object]:
        """Return a context that disables mixed precision outside a fit, so that the scores are those of ``predict``."""
        return nullcontext() if self.trainer.state.fn == "fit" else torch.autocast(self.device.type, enabled=False)

    @override
    def on_validation_epoch_start(self) -> None:
        self._step_embeddings, self._member_outputs = {}, None

    @override
    def validation_step(self, batch: SequenceBatch, batch_idx: int, dataloader_idx: int = 0) -> None:
        with fast_matmul(self.device), self._select_precision():
            embeddings = self._evaluated_members[dataloader_idx].embed(batch.sequences)
        step = Embeddings(batch.window_indices.cpu().numpy(), {name: value.cpu() for name, value in embeddings.items()})
        self._step_embeddings.setdefault(dataloader_idx, []).append(step)

    def _get_member_outputs(self) -> list[dict[Target, RowOutputs]]:
        """Return each evaluated member's outputs. The first call of an epoch gathers them, so every rank makes it."""
        if self._member_outputs is None:
            store, steps_by_rank = self.datamodule.feature_store, run_on_all_ranks(lambda: self._step_embeddings)
            self._member_outputs = []
            for index, network in enumerate(self._evaluated_members):
                rows = average_windows((step for steps in steps_by_rank for step in steps[index]), self._sequences)
                predict = partial(predict_split, network, rows, store, "test" if self.trainer.testing else "val")
                if self.is_fitting and (prior := self.network.prior):
                    select_mixing_weights(prior, network.output_layers, predict, store.validated_corpus.corpus)
                self._member_outputs.append(predict())
            self._step_embeddings = {}
        return self._member_outputs

    @property
    @override
    def fold_outputs(self) -> dict[Target, list[RowOutputs]]:
        member_outputs = self._get_member_outputs()
        return {target: [outputs[target] for outputs in member_outputs] for target in member_outputs[0]}

    def _compute_metrics(self) -> dict[Target, dict[str, Tensor]]:
        corpus = self.datamodule.validated_corpus.corpus
        return compute_metrics(self.fold_outputs, self.network, corpus, self.hparams, self.trainer.state.fn == "fit")

    @override
    def get_validation_scores(self) -> dict[str, float]:
        names = {target: self.hparams[f"select_{target.kind}_by"] for target in self.fold_outputs}
        metrics = self._compute_metrics()
        return {
            f"{target.name} {name}": float(metrics[target][name]) for target, name in names.items() if target in metrics
        }

    @override
    def on_validation_epoch_end(self) -> None:
        metrics = self._compute_metrics()
        for target, target_metrics in metrics.items():
            self._log_means("test" if self.trainer.testing else "val", target, target_metrics)
        if not self.is_fitting:
            return
        fold_seed = self.network.fold_seed
        self.log_dict({"fold": float(fold_seed.fold), "repeat": float(fold_seed.repeat)}, sync_dist=True)
        self.validation_history.append({"epoch": self.current_epoch + 1, **self.get_validation_scores()})
        score, validated = compute_selection_score(metrics, self.hparams), self.datamodule.validated_corpus
        if score > self._best.score or not self._best.state:
            (outputs,) = self._get_member_outputs()
            self._best = BestEpoch.from_network(self.network, self.current_epoch + 1, score, outputs, validated.corpus)
            if self.calibrates_intervals:
                self.half_widths = compute_half_widths(validated, self.fold_outputs, "val")

    on_test_epoch_start = on_validation_epoch_start
    test_step = validation_step
    on_test_epoch_end = on_validation_epoch_end

    # Prediction

    @override
    def forward(self, sequences: Mapping[str, SequenceInput], features: Tensor) -> dict[str, Tensor]:
        """Compute the ensemble's scores for a batch of windows, without ``data.center``.

        Args:
            sequences: The waveforms, tokens or frames by feature name, as in ``SequenceBatch``.
            features: The rows [batch, columns] of the pooled feature matrix.

        Returns:
            Ratings [batch] or class probabilities [batch, classes], by target name.
        """
        self._require_trained()
        outputs = [network.predict_outputs(network.embed(sequences), features) for network in self.members]
        scores = {
            target: target.to_scores(torch.stack([member[target] for member in outputs])).mean(0)
            for target in outputs[0]
        }
        return {target.name: values if target.classes else values[:, 0] for target, values in scores.items()}

    @override
    def predict_step(self, batch: Batch, batch_idx: int) -> pd.DataFrame:
        """Return the columns of ``affectnet predict`` for the rows of ``batch``."""
        source, rows = self.datamodule.feature_store.source, batch.row_indices.cpu().numpy()
        if not source.offsets:
            return self._prepend_input_columns(self._predict_table(rows), batch)
        if self._centered_predictions is None:  # A speaker's mean needs all of the speaker's rows.
            self._centered_predictions = self._predict_table(np.arange(len(self.datamodule.row_ids)))
        return self._prepend_input_columns(self._centered_predictions.iloc[rows].reset_index(drop=True), batch)

    def _predict_table(self, sorted_rows: np.ndarray) -> pd.DataFrame:
        source = self.datamodule.feature_store.source
        with self._select_precision():
            outputs = [
                predict_rows(network, embed_rows(network, self._sequences, sorted_rows), source)
                for network in self.members
            ]
        stacked = {target: torch.stack([member[target] for member in outputs]) for target in outputs[0]}
        return tabulate_predictions(stacked, self.half_widths, get_bounds(self.members))

    # Checkpoints

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[METADATA_KEY][MEMBERS_KEY] = [network.to_dict() for network in self.members]
        checkpoint[BEST_EPOCHS_KEY] = list(self.best_epochs)
        checkpoint[VALIDATION_HISTORY_KEY] = list(self.validation_history)
        states = [network.get_trained_state() for network in self.members]
        if self.objective is not None:
            best, objective = self._best.to_dict(), self.objective.state_dict()
            checkpoint[TRAINING_STATE_KEY] = {"weights": states[-1], "best": best, "objective": objective}
            # With the best weights in its state_dict, a checkpoint from any epoch can be evaluated as it is.
            states[-1] = self._best.state or states[-1]
        elif "optimizer_states" in checkpoint:  # They are twice the size of the weights.
            checkpoint |= {"optimizer_states": [], "lr_schedulers": []}
        member_prefixes = f"{NETWORKS_KEY}.", "objective."
        other_state = {
            key: value for key, value in checkpoint["state_dict"].items() if not key.startswith(member_prefixes)
        }
        checkpoint["state_dict"] = other_state | merge_member_states(states)

    @override
    def _restore_networks(self, checkpoint: dict[str, Any], features: Mapping[str, Feature] | None) -> None:
        self.hparams.update(self.settings)
        self.ensemble_spec = read_ensemble_spec(checkpoint)
        self.component_fingerprints = fingerprint_components(self.hparams)
        if features:
            require_same_context_turns(checkpoint, features)
        stored = checkpoint | {"hyper_parameters": dict(self.hparams)}
        self.networks = nn.ModuleList(load_networks(stored, features or read_sequence_features(checkpoint)))
        self.objective, self._training_state = None, checkpoint.get(TRAINING_STATE_KEY, {})
        self.best_epochs = list(checkpoint.get(BEST_EPOCHS_KEY, [0] * self.member_count))
        self.validation_history = list(checkpoint.get(VALIDATION_HISTORY_KEY, []))
        self.networks[: len(self.best_epochs)].requires_grad_(False)
        self._best = BestEpoch()
        if self._training_state and (best := self._training_state["best"])["epoch"]:
            state = {key: tensor.clone() for key, tensor in self.network.get_trained_state().items()}
            self._best = BestEpoch(best["epoch"], best["score"], state)

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if self._stage == "fit":
            if not self._training_state:
                raise InputError("The checkpoint is fully trained. To train it further, set init_from to it instead.")
            self.network.load_trained_state(self._training_state["weights"])
        # Lightning then loads this, and it must include the pretrained weights.
        network_state = self.networks.state_dict(prefix=f"{NETWORKS_KEY}.")
        checkpoint["state_dict"] = checkpoint["state_dict"] | network_state


EndToEndModel.CONFIG_KEYS = get_parameter_names(EndToEndModel)
