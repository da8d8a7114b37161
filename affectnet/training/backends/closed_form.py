"""The backend of ``LinearProbe``, which solves ridge regressions without gradient steps."""

from collections.abc import Iterator, Sequence
from typing import override

import torch

from affectnet.data.datamodule import AffectData
from affectnet.data.spec import FoldSeed, ModelGroup
from affectnet.errors import InputError
from affectnet.evaluation.run_tables import tabulate_outputs
from affectnet.io.config.class_paths import has_custom_methods
from affectnet.models.custom_components import create_scorer
from affectnet.models.linear_probe import LinearProbe
from affectnet.models.objective import RowOutputs
from affectnet.models.probe_solver import fit_probes
from affectnet.training.backends.base import (
    EVALUATION_SPLITS,
    Backend,
    GroupContext,
    GroupPlan,
    SpecResult,
    Workload,
)


class ClosedFormBackend(Backend):
    """Solves all the probes of a fold from one pass over its rows."""

    name = "closed_form"

    @override
    def check_study_support(self) -> None:
        if has_custom_methods(self.model, LinearProbe):
            raise InputError(
                f"model is {type(self.model).__name__}, a subclass of LinearProbe with custom methods. A study solves "
                "its probes without calling them. Use LinearProbe itself, or use fit."
            )

    @override
    def plan_groups(
        self, workload: Workload, device: torch.device, process_count: int, max_epochs: int | None
    ) -> list[GroupPlan]:
        from affectnet.training.backends.planning import plan_probe_groups

        return plan_probe_groups(workload, penalty_count=len(self.model.hparams["penalties"]))

    @override
    def train_group(
        self,
        data: AffectData,
        group: ModelGroup,
        fold_seed_batches: Sequence[tuple[FoldSeed, ...]],
        context: GroupContext,
    ) -> Iterator[SpecResult]:
        # The solver holds one fold in memory at a time, so it takes all the fold seeds together.
        fold_seeds = tuple(fold_seed for batch in fold_seed_batches for fold_seed in batch)
        feature_store = data.select_model_group(group, fold_seeds).feature_store
        hparams = self.model.hparams

        fold_outputs = []  # For each fold seed: {target: {split: [specs, rows, outputs]}}
        for probes_by_target in fit_probes(feature_store, group, hparams, context.device, EVALUATION_SPLITS):
            fold_outputs.append({target: probes.outputs for target, probes in probes_by_target.items()})
            context.on_progress(1 / len(fold_seeds))

        for target in fold_outputs[0]:
            specs = tuple(spec for spec in group if spec.target == target)
            outputs_by_split = {
                split: [
                    RowOutputs(row_indices, outputs[target][split])
                    for row_indices, outputs in zip(
                        feature_store.get_row_indices(target, split), fold_outputs, strict=True
                    )
                ]
                for split in EVALUATION_SPLITS
            }
            scorer = create_scorer(hparams, feature_store.spec.get_target(target))
            spec_tables = tabulate_outputs(feature_store, specs, scorer, outputs_by_split)
            for spec, tables in zip(specs, spec_tables, strict=True):
                yield SpecResult(spec, tables, curve=[])
