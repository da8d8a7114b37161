"""The backend of ``EndToEndModel``, which trains each fold and seed with a separate Trainer."""

import gc
import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, override

import pandas as pd
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import LambdaCallback
from rich.filesize import decimal

from affectnet.callbacks.checkpoint import RollingCheckpoint
from affectnet.data.datamodule import AffectData
from affectnet.data.feature_store import FeatureStore
from affectnet.data.spec import FoldSeed, ModelGroup, ModelSpec
from affectnet.evaluation.run_tables import tabulate_outputs
from affectnet.models.custom_components import create_scorer
from affectnet.models.end_to_end.cost import estimate_cost, format_duration, require_memory
from affectnet.models.end_to_end.description import describe_training
from affectnet.models.end_to_end.model import EndToEndModel
from affectnet.models.end_to_end.network import NetworkFactory
from affectnet.runs.checkpoints import load_checkpoint
from affectnet.runtime.lightning_compat import disable_prepare_data
from affectnet.training.backends.base import Backend, GroupContext, GroupPlan, SpecResult, Workload

log = logging.getLogger(__name__)

# A study's member that finishes sooner writes no checkpoint.
FIRST_CHECKPOINT_SECONDS = 30


class EndToEndBackend(Backend):
    """Trains one member after another. A member predicts all targets, so a study's group has a spec for each."""

    name = "end_to_end"
    trains_targets_jointly = True
    supports_layer_specs = False
    model: EndToEndModel

    @override
    def fit(
        self, trainer: Trainer, data: AffectData, ckpt_path: Path | None, create_trainer: Callable[[], Trainer]
    ) -> None:
        data.trainer = trainer  # Extraction runs on its device.
        fold_seeds = data.extract_features().spec.fold_seeds
        pending = [fold_seed for fold_seed in fold_seeds if fold_seed not in self.model.finished_fold_seeds]
        if pending:
            self._log_cost(trainer, data, tuple(pending))
        for index, fold_seed in enumerate(pending):
            _fit_member(self.model, create_trainer() if index else trainer, data, fold_seed, ckpt_path)

    def _log_cost(self, trainer: Trainer, data: AffectData, fold_seeds: tuple[FoldSeed, ...]) -> None:
        store = data.feature_store.select_fold_seeds(fold_seeds)
        with trainer.precision_plugin.forward_context():
            cost = estimate_cost(store, self.model.hparams, trainer.strategy.root_device, trainer.max_epochs)
        require_memory(cost, trainer.strategy.root_device)
        models = f"{len(fold_seeds)} models" if len(fold_seeds) > 1 else "1 model"
        duration, size = format_duration(cost.seconds / trainer.world_size), decimal(cost.weight_bytes)
        log.info("Training %s end to end will take %s. The trained weights take %s.", models, duration, size)

    @override
    def estimate_seconds(
        self,
        load_data: Callable[[], AffectData],
        specs: Sequence[ModelSpec],
        device: torch.device,
        max_epochs: int | None,
    ) -> float:
        store = load_data().feature_store
        group_stores = (store.select_model_group(group, store.spec.fold_seeds) for group in _group_by_trunk(specs))
        return sum(estimate_cost(group, self.model.hparams, device, max_epochs).seconds for group in group_stores)

    @override
    def describe_training(self, store: FeatureStore, max_epochs: int | None) -> dict[str, Any]:
        settings = self.model.hparams
        if self.model.member_count:
            network = self.model.network
        else:  # A study trains copies of the model.
            factory = NetworkFactory(store.spec, store.validated_corpus.pipeline_config.features, settings)
            network = factory.create_network(store.spec.fold_seeds[0], self.model.create_prior(store))
        return {self.name: describe_training(network, store, settings, max_epochs)}

    @override
    def plan_groups(
        self, workload: Workload, device: torch.device, process_count: int, max_epochs: int | None
    ) -> list[GroupPlan]:
        spec = workload.ensemble_spec
        fold_seed_batches = tuple((fold_seed,) for fold_seed in spec.fold_seeds)
        plans = []
        for group in _group_by_trunk(workload.specs):
            # An encoder's cost grows with its depth and with the square of its width.
            size = sum(feature.depth * feature.width**2 for feature in spec.get_feature_slices(group[0]))
            plans.append(GroupPlan(group, fold_seed_batches, size * workload.training_row_count * len(spec.fold_seeds)))
        return plans

    @override
    def train_group(
        self,
        data: AffectData,
        group: ModelGroup,
        fold_seed_batches: Sequence[tuple[FoldSeed, ...]],
        context: GroupContext,
    ) -> Iterator[SpecResult]:
        fold_seeds = tuple(fold_seed for batch in fold_seed_batches for fold_seed in batch)
        group_data = data.select_model_group(group, fold_seeds)
        disable_prepare_data(group_data)
        model = self.model.clone_untrained(**context.overrides_by_setting.get(group[0].setting, {}))
        checkpoint_path = context.get_checkpoint_path(group, fold_seeds)
        if checkpoint_path.exists():
            model.restore(load_checkpoint(checkpoint_path), group_data.settings.features)
        context.on_progress(len(model.finished_fold_seeds))

        def report_progress(trainer: Trainer, _: LightningModule) -> None:
            context.on_progress(1 / (trainer.max_epochs or 1))

        callbacks = [
            RollingCheckpoint(checkpoint_path, FIRST_CHECKPOINT_SECONDS),
            LambdaCallback(on_train_epoch_end=report_progress),
        ]
        for fold_seed in fold_seeds[len(model.finished_fold_seeds) :]:
            _fit_member(model, context.create_trainer({}, callbacks), group_data, fold_seed, checkpoint_path)

        trainer, outputs = context.create_trainer({}, []), {}
        for split, evaluate in {"val": trainer.validate, "test": trainer.test}.items():
            evaluate(model, datamodule=group_data, verbose=False)
            outputs[split] = model.fold_outputs
        store = group_data.feature_store
        for spec in group:
            scorer = create_scorer(model.hparams, store.spec.get_target(spec.target))
            (tables,) = tabulate_outputs(store, (spec,), scorer, {s: o[scorer.target] for s, o in outputs.items()})
            keys = store.spec.get_table_keys(spec) | {"metric": scorer.selection_metric}
            curve = pd.DataFrame(model.validation_history).groupby("epoch")[f"{spec.target} {keys['metric']}"].mean()
            yield SpecResult(spec, tables, [keys | {"epoch": epoch, "value": value} for epoch, value in curve.items()])
        checkpoint_path.unlink(missing_ok=True)


def _fit_member(
    model: EndToEndModel, trainer: Trainer, data: AffectData, fold_seed: FoldSeed, ckpt_path: Path | None
) -> None:
    """Train one member, or resume it from ``ckpt_path`` if ``model`` has restored it."""
    resume_path = ckpt_path if fold_seed in model.fold_seeds else None
    trainer.fit(model, data.select_fold(fold_seed.fold, fold_seed.repeat), ckpt_path=resume_path, weights_only=True)
    trainer.strategy.optimizers, trainer.strategy.lr_scheduler_configs = [], []  # Frees the moments on the device.
    gc.collect()


def _group_by_trunk(specs: Sequence[ModelSpec]) -> list[ModelGroup]:
    """Group the specs that differ only in their target."""
    groups: dict[Hashable, list[ModelSpec]] = defaultdict(list)
    for spec in specs:
        groups[replace(spec, target="")].append(spec)
    return [tuple(group) for group in groups.values()]
