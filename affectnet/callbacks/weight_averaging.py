"""An exponential moving average of the weights, updated once per validation."""

# The hooks narrow the type of pl_module to the model that they support.
# mypy: disable-error-code="override"

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor, nn

if TYPE_CHECKING:
    from affectnet.models.affect_model import AffectModel


class MemberWeightAveraging(Callback):
    """Weight averaging that swaps the average into the model during validation, and back out for training.

    It must follow ``MemberEarlyStopping`` in the callback list, which then records the averaged weights.

    Args:
        span: The approximate number of validations that the average covers.
    """

    def __init__(self, span: float = 1.0) -> None:
        self.span = span
        self._update_count = 0
        self._averages: dict[str, Tensor] = {}

    def on_train_start(self, trainer: Trainer, pl_module: "AffectModel") -> None:
        if trainer.global_step == 0:
            self._update_count = 0
            self._averages = {}

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: "AffectModel") -> None:
        if pl_module.is_fitting:
            self._update_averages(pl_module)
            self._swap_weights(pl_module)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: "AffectModel") -> None:
        if pl_module.is_fitting:
            self._swap_weights(pl_module)

    @torch.no_grad()
    def _update_averages(self, module: nn.Module) -> None:
        self._update_count += 1
        # The rate starts high, because the weights of the first epochs are far from the later ones.
        rate = max(2 / (self._update_count + 1), 1 / self.span)
        for key, tensor in _iter_trained_tensors(module):
            self._averages[key] = self._averages.get(key, tensor).to(tensor.device).lerp(tensor, rate)

    @torch.no_grad()
    def _swap_weights(self, module: nn.Module) -> None:
        for key, tensor in _iter_trained_tensors(module):
            replacement = self._averages[key]
            self._averages[key] = tensor.clone()
            tensor.copy_(replacement)

    def serialize_state(self) -> dict[str, Any]:
        """Return this callback's checkpoint entry."""
        return {"count": self._update_count, "weights": self._averages}

    def restore_state(self, state: Mapping[str, Any]) -> None:
        """Restore the entry that ``serialize_state`` returned."""
        self._update_count = state["count"]
        self._averages = state["weights"]


def _iter_trained_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the trainable parameters and batch norm statistics by ``state_dict`` key, and tied tensors only once."""
    visited_ids = set()
    for key, tensor in module.state_dict(keep_vars=True).items():
        is_trained = tensor.requires_grad or (".running_" in key and tensor.is_floating_point())
        if is_trained and id(tensor) not in visited_ids:
            visited_ids.add(id(tensor))
            yield key, tensor
