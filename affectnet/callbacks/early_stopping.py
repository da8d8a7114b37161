"""Early stopping and best-weight restoration for each ensemble member."""

# The hooks narrow the type of pl_module to the model that they support.
# mypy: disable-error-code="override"

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor, nn

from affectnet.errors import InputError, format_list

if TYPE_CHECKING:
    from affectnet.models.affect_model import AffectModel

# Sentinel wait count for members whose learning rate schedule has ended.
SCHEDULE_ENDED = 1 << 40


class MemberEarlyStopping(Callback):
    """Early stopping that tracks each member separately, and restores the weights of its best validation epoch.

    A member stops after ``patience`` validations without improvement, or when its learning rate schedule ends. Its
    best weights are final from then on. The fit ends when all members have stopped.

    The list attributes have one entry per model group.

    Args:
        patience: The number of validations without improvement after which a member stops. None disables this limit.

    Attributes:
        best_epochs: The index of each member's best epoch ``[members]``, or -1 before its first finite score.
        active_masks: Which members ``[members]`` had not stopped when the latest validation began.
        best_states: During a fit, each network's ``state_dict`` with every member at its best epoch.
        latest_state: Between fits, the model's ``state_dict`` after the last epoch, from which a fit resumes.
    """

    def __init__(self, patience: int | None = None) -> None:
        self.patience = patience
        self.best_epochs: list[Tensor] = []
        self.active_masks: list[Tensor] = []
        self.best_states: list[dict[str, Tensor]] = []
        self.latest_state: dict[str, Tensor] = {}
        self._best_scores: list[Tensor] = []
        self._wait_counts: list[Tensor] = []

    @property
    def has_best_weights(self) -> bool:
        """Whether a fit is in progress or was interrupted, and every member has had a finite validation score."""
        return bool(self.best_states) and all((epochs >= 0).all() for epochs in self.best_epochs)

    def has_schedule_ended(self, group_index: int) -> bool:
        """Return whether the model group at ``group_index`` has reached the end of its learning rate schedule."""
        return bool(self._wait_counts) and bool((self._wait_counts[group_index] >= SCHEDULE_ENDED).all())

    def on_train_start(self, trainer: Trainer, pl_module: "AffectModel") -> None:
        # Between fits the model holds the best weights, and a resumed fit continues from the latest ones.
        self.best_states = [_clone_state(network) for network in pl_module.networks]
        if trainer.global_step > 0 and self.latest_state:
            pl_module.load_state_dict(self.latest_state)
        else:
            member_counts = [network.member_count for network in pl_module.networks]
            self._best_scores = [torch.full([count], -torch.inf, dtype=torch.float64) for count in member_counts]
            self._wait_counts = [torch.zeros(count, dtype=torch.int64) for count in member_counts]
            self.best_epochs = [torch.full([count], -1) for count in member_counts]
        self.latest_state = {}

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: "AffectModel") -> None:
        if not pl_module.is_fitting:
            return
        self.active_masks = self._compute_active_masks()
        for group_index in range(len(self.active_masks)):
            self._update_group(pl_module, group_index, trainer.current_epoch)
        have_all_stopped = not any(mask.any() for mask in self._compute_active_masks())
        trainer.should_stop |= trainer.strategy.reduce_boolean_decision(have_all_stopped)

    def _compute_active_masks(self) -> list[Tensor]:
        return [wait_counts < (self.patience or SCHEDULE_ENDED) for wait_counts in self._wait_counts]

    def _update_group(self, pl_module: "AffectModel", index: int, epoch: int) -> None:
        objective, evaluation = pl_module.objectives[index], pl_module.evaluations[index]
        scores, best_scores = objective.compute_selection_scores(evaluation), self._best_scores[index]
        is_improved = (scores > best_scores) & self.active_masks[index]
        min_gains = objective.network.output_layer.MIN_RELATIVE_GAIN * scores.abs()
        resets_wait = is_improved & (scores - best_scores > min_gains)

        self._best_scores[index] = torch.where(is_improved, scores, best_scores)
        self._wait_counts[index] = torch.where(resets_wait, 0, self._wait_counts[index] + 1)
        decay_epochs = pl_module.decay_epochs_by_group[index]
        if decay_epochs is not None and epoch + 1 >= decay_epochs:
            self._wait_counts[index].fill_(SCHEDULE_ENDED)

        self.best_epochs[index][is_improved] = epoch
        if improved_members := is_improved.nonzero().flatten().tolist():
            objective.network.copy_members_to(self.best_states[index], improved_members)
            # Only the copy is calibrated, so calibration does not affect training.
            objective.calibrate_members(self.best_states[index], improved_members, evaluation)

    def on_train_end(self, trainer: Trainer, pl_module: "AffectModel") -> None:
        failed_models = [
            f"{model_spec.target} from {'+'.join(model_spec.features)}"
            for model_group, group_epochs in zip(pl_module.ensemble_spec.model_groups, self.best_epochs, strict=True)
            for model_spec, epochs in zip(model_group, group_epochs.view(len(model_group), -1), strict=True)
            if (epochs < 0).any()
        ]
        if failed_models:
            raise InputError(
                f"No finite validation score was computed for these models: {format_list(failed_models)}. Let "
                "validation run at least once. If it did, lower model.learning_rate or set model.standardize to all."
            )
        self.restore_best_weights(pl_module)

    def restore_best_weights(self, pl_module: "AffectModel") -> None:
        """Load each member's best weights into ``pl_module``, and retain its current weights as ``latest_state``."""
        self.latest_state = _clone_state(pl_module)
        pl_module.load_state_dict(self.latest_state | pl_module.merge_network_states(self.best_states))
        self.best_states = []

    def serialize_state(self, current_state: dict[str, Tensor]) -> dict[str, Any]:
        """Return this callback's checkpoint entry. ``current_state`` is the model's ``state_dict``."""
        return {
            "scores": self._best_scores,
            "waited": self._wait_counts,
            "epochs": self.best_epochs,
            "latest": current_state if self.has_best_weights else self.latest_state,
        }

    def restore_state(self, state: Mapping[str, Any]) -> None:
        """Restore the entry that ``serialize_state`` returned."""
        self._best_scores = state["scores"]
        self._wait_counts = state["waited"]
        self.best_epochs = state["epochs"]
        self.latest_state = state["latest"]
        self.best_states = []


def _clone_state(module: nn.Module) -> dict[str, Tensor]:
    return {key: tensor.clone() for key, tensor in module.state_dict().items()}
