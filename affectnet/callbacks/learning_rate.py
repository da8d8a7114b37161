"""Learning rate schedules that differ between the model groups or the members of one optimizer."""

# The hooks narrow the type of pl_module to the model that they support.
# mypy: disable-error-code="override"

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, Trainer
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

if TYPE_CHECKING:
    from affectnet.models.affect_model import AffectModel

# Keys of the optimizer's parameter groups, which checkpoints store: the index of a model group, and of its member.
GROUP_INDEX_KEY = "stack"
MEMBER_INDEX_KEY = "member"


class LinearLRDecay(Callback):
    """A linear decay of each model group's learning rate to zero, over its ``decay_epochs_by_group`` entry.

    The rate is a function of the epoch and the batch index, and not of a step counter as in an ``LRScheduler``. The
    schedule therefore lasts the same number of epochs under gradient accumulation and batch limits, and for targets
    whose epochs differ in length. Each rate is set ahead of its step, so that ``LearningRateMonitor`` logs it.
    """

    def on_train_start(self, trainer: Trainer, pl_module: "AffectModel") -> None:
        self._set_learning_rates(trainer, pl_module, trainer.current_epoch, 0)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: "AffectModel", outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        next_index = batch_idx + 1
        if next_index == trainer.num_training_batches:
            self._set_learning_rates(trainer, pl_module, trainer.current_epoch + 1, 0)
        elif next_index % trainer.accumulate_grad_batches == 0:
            self._set_learning_rates(trainer, pl_module, trainer.current_epoch, next_index)

    def _set_learning_rates(self, trainer: Trainer, pl_module: "AffectModel", epoch: int, batch_index: int) -> None:
        for param_group in trainer.optimizers[0].param_groups:
            group_index = param_group.get(GROUP_INDEX_KEY, 0)  # The optimizer of a subclass may lack the key.
            decay_epochs = pl_module.decay_epochs_by_group[group_index]
            if decay_epochs is None:
                continue
            progress = (epoch + batch_index / pl_module.epoch_specs[group_index].step_count) / decay_epochs
            initial_rate = param_group.setdefault("initial_lr", param_group["lr"])
            param_group["lr"] = initial_rate * max(0.0, 1 - progress)


class MemberReduceLROnPlateau(Callback):
    """One ``ReduceLROnPlateau`` per member, driven by that member's validation metric.

    A shared scheduler would couple the members, and one fold's validation rows can be another fold's test rows. The
    optimizer must have separate parameter groups for each member.

    Args:
        scheduler_factory: Creates the scheduler from an optimizer.
        metric_name: The validation metric to monitor, such as ``loss`` or ``ccc``.
    """

    def __init__(self, scheduler_factory: Callable[[Optimizer], ReduceLROnPlateau], metric_name: str) -> None:
        self.scheduler_factory = scheduler_factory
        self.metric_name = metric_name
        self._schedulers: dict[tuple[int, int], ReduceLROnPlateau] = {}
        self._restored_states: list[dict[str, Any]] = []

    @property
    def state_key(self) -> str:
        return "plateau_schedulers"

    def on_train_start(self, trainer: Trainer, pl_module: "AffectModel") -> None:
        # Resuming replaces the optimizer's parameter groups, so they cannot be collected in an earlier hook.
        optimizer = trainer.optimizers[0]
        groups_by_member: dict[tuple[int, int], list[dict[str, Any]]] = {}
        for param_group in optimizer.param_groups:
            member_key = param_group[GROUP_INDEX_KEY], param_group[MEMBER_INDEX_KEY]
            groups_by_member.setdefault(member_key, []).append(param_group)
        for member_key, param_groups in groups_by_member.items():
            member_optimizer = copy.copy(optimizer)
            member_optimizer.param_groups = param_groups
            self._schedulers[member_key] = self.scheduler_factory(member_optimizer)
        for scheduler, state in zip(self._schedulers.values(), self._restored_states, strict=False):
            scheduler.load_state_dict(state)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: "AffectModel") -> None:
        if pl_module.is_fitting:
            for (group_index, member), scheduler in self._schedulers.items():
                scheduler.step(float(pl_module.evaluations[group_index].metrics[self.metric_name][member]))

    def state_dict(self) -> dict[str, Any]:
        states = [scheduler.state_dict() for scheduler in self._schedulers.values()]
        return {"schedulers": states or self._restored_states}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored_states = state_dict["schedulers"]
