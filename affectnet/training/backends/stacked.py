"""The backend of ``AffectModel``, which trains many small networks in one batched matrix product."""

import gc
from collections.abc import Iterator, Sequence
from typing import override

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import LambdaCallback
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from affectnet.callbacks.checkpoint import RollingCheckpoint
from affectnet.data.datamodule import AffectData
from affectnet.data.spec import FoldSeed, ModelGroup
from affectnet.evaluation.run_tables import tabulate_outputs
from affectnet.io.config.class_paths import has_custom_methods
from affectnet.models.affect_model import PER_MODEL_KEYS, AffectModel
from affectnet.models.custom_components import create_scorer
from affectnet.models.objective import RowOutputs
from affectnet.models.optimization import DEFAULT_MAX_EPOCHS, supports_auto_decay
from affectnet.runtime.lightning_compat import disable_prepare_data
from affectnet.training.backends.base import (
    EVALUATION_SPLITS,
    Backend,
    GroupContext,
    GroupPlan,
    SpecResult,
    Workload,
)

# Most model groups of a study finish sooner, and never write a checkpoint.
FIRST_CHECKPOINT_SECONDS = 30


class StackedBackend(Backend):
    """Trains all folds and seeds in one Trainer."""

    name = "stacked"
    model: AffectModel

    @property
    @override
    def per_spec_keys(self) -> tuple[str, ...]:
        # A subclass's methods may read hparams, which hold the values of only one spec.
        return () if has_custom_methods(self.model, AffectModel) else PER_MODEL_KEYS

    @property
    @override
    def schedule_key(self) -> bool:
        return supports_auto_decay(self.model.hparams)

    @override
    def plan_groups(
        self, workload: Workload, device: torch.device, process_count: int, max_epochs: int | None
    ) -> list[GroupPlan]:
        from affectnet.training.backends.planning import plan_network_groups

        return plan_network_groups(workload, self.model, device, process_count, max_epochs)

    @override
    def train_group(
        self,
        data: AffectData,
        group: ModelGroup,
        fold_seed_batches: Sequence[tuple[FoldSeed, ...]],
        context: GroupContext,
    ) -> Iterator[SpecResult]:
        outputs_by_split: dict[str, list[RowOutputs]] = {split: [] for split in EVALUATION_SPLITS}
        fold_curves: list[Tensor] = []
        for fold_seeds in fold_seed_batches:
            batch_outputs, batch_curves, validation_interval = self._train_batch(data, group, fold_seeds, context)
            for split, outputs in batch_outputs.items():
                outputs_by_split[split] += outputs
            fold_curves += batch_curves
            gc.collect()  # The Trainer and the model form a reference cycle that holds the weights.

        feature_store = data.feature_store
        scorer = create_scorer(self.model.settings, feature_store.spec.get_target(group[0].target))
        spec_tables = tabulate_outputs(feature_store, group, scorer, outputs_by_split)
        mean_curves = pad_sequence(fold_curves, padding_value=torch.nan).nanmean(1).T  # [specs, validations]
        for spec, tables, mean_curve in zip(group, spec_tables, mean_curves, strict=True):
            table_keys = feature_store.spec.get_table_keys(spec)
            curve = [
                table_keys | {"epoch": number * validation_interval, "metric": scorer.selection_metric, "value": value}
                for number, value in enumerate(mean_curve[~mean_curve.isnan()].tolist(), start=1)
            ]
            yield SpecResult(spec, tables, curve)

        for fold_seeds in fold_seed_batches:
            context.get_checkpoint_path(group, fold_seeds).unlink(missing_ok=True)

    def _train_batch(
        self, data: AffectData, group: ModelGroup, fold_seeds: tuple[FoldSeed, ...], context: GroupContext
    ) -> tuple[dict[str, list[RowOutputs]], list[Tensor], int]:
        """Train and evaluate ``group`` on one batch of fold seeds.

        Returns:
            Each split's outputs for each fold seed, each fold seed's validation curve [validations, specs], and the
            number of epochs between validations.
        """
        from affectnet.callbacks.learning_curves import LearningCurveRecorder

        group_data = data.select_model_group(group, fold_seeds)
        disable_prepare_data(group_data)
        model = self.model.clone_untrained()
        model.model_overrides = [context.overrides_by_setting.get(spec.setting, {}) for spec in group]

        def report_progress(trainer: Trainer, _: LightningModule) -> None:
            context.on_progress(1 / (model.planned_epochs or DEFAULT_MAX_EPOCHS))

        checkpoint_path = context.get_checkpoint_path(group, fold_seeds)
        curve_recorder = LearningCurveRecorder()
        checkpoint_callback = RollingCheckpoint(checkpoint_path, FIRST_CHECKPOINT_SECONDS)
        progress_callback = LambdaCallback(on_train_epoch_end=report_progress)
        trainer = context.create_trainer({}, [curve_recorder, checkpoint_callback, progress_callback])
        resume_path = checkpoint_path if checkpoint_path.exists() else None
        trainer.fit(model, group_data, ckpt_path=resume_path, weights_only=True)

        outputs_by_split = {}
        for split, evaluate in zip(EVALUATION_SPLITS, (trainer.validate, trainer.test), strict=True):
            evaluate(model, datamodule=group_data, verbose=False)
            outputs_by_split[split] = model.evaluations[0].fold_outputs
        return outputs_by_split, curve_recorder.get_fold_curves(), trainer.check_val_every_n_epoch or 1
