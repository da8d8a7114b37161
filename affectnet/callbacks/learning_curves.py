"""Recording of each member's validation score per epoch."""

# The hooks narrow the type of pl_module to the model that they support.
# mypy: disable-error-code="override"

from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

if TYPE_CHECKING:
    from affectnet.models.affect_model import AffectModel


class LearningCurveRecorder(Callback):
    """A recorder of the selection metric of a model with a single model group."""

    def __init__(self) -> None:
        self._scores: list[Tensor] = []

    @property
    def state_key(self) -> str:
        return "Curves"

    def on_validation_end(self, trainer: Trainer, pl_module: "AffectModel") -> None:
        if not pl_module.is_fitting:
            return
        objective = pl_module.objectives[0]
        scores = pl_module.evaluations[0].metrics[objective.scorer.selection_metric]
        scores = scores.masked_fill(~pl_module.early_stopping.active_masks[0], torch.nan)
        self._scores.append(scores.view(-1, objective.network.fold_seed_count))

    def get_fold_curves(self) -> list[Tensor]:
        """Return the scores ``[validations, models]`` of each fold and seed, with NaN after a member has stopped."""
        return list(torch.stack(self._scores).unbind(2))

    def state_dict(self) -> dict[str, Any]:
        return {"points": self._scores}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._scores = state_dict["points"]
