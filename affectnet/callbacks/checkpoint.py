"""The checkpoint of a run, which serves both for resuming and as the final model."""

# The hooks narrow the type of pl_module to the model that they support.
# mypy: disable-error-code="override"

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, LightningModule, Trainer

from affectnet.runs.checkpoints import UNFINISHED_KEY
from affectnet.runtime.files import atomic_write

if TYPE_CHECKING:
    from affectnet.models.module import AffectModule

# An epoch can be shorter than a save, so saves are throttled to this fraction of the wall time.
MAX_SAVE_TIME_FRACTION = 0.05


class RollingCheckpoint(Callback):
    """A single checkpoint file that is replaced atomically at the end of an epoch.

    Args:
        path: The checkpoint file.
        initial_delay_seconds: The time before the first save.
    """

    def __init__(self, path: Path, initial_delay_seconds: float = 0) -> None:
        self.path = path
        self._next_save_time = time.monotonic() + initial_delay_seconds
        self._is_saving = False

    def setup(self, trainer: Trainer, pl_module: "AffectModule", stage: str) -> None:
        # affectnet.fit calibrates this file's prediction intervals from its final evaluation, and studies need none.
        # The model must calibrate them during the fit only for the files of a ModelCheckpoint.
        pl_module.calibrates_intervals = bool(trainer.checkpoint_callbacks)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: "AffectModule") -> None:
        if trainer.strategy.broadcast(self._should_save(pl_module)):
            start_time = time.monotonic()
            self.save_checkpoint(trainer)
            self._next_save_time = start_time + (time.monotonic() - start_time) / MAX_SAVE_TIME_FRACTION

    def _should_save(self, pl_module: "AffectModule") -> bool:
        return pl_module.is_resumable and time.monotonic() >= self._next_save_time

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._is_saving:  # The files of other callbacks, such as ModelCheckpoint, are not marked.
            checkpoint[UNFINISHED_KEY] = not trainer.state.finished

    def save_checkpoint(self, trainer: Trainer) -> None:
        """Write the checkpoint on rank zero. Every rank must call this."""
        self._is_saving = True
        try:
            if trainer.is_global_zero:
                with atomic_write(self.path) as temporary_path:
                    trainer.save_checkpoint(temporary_path, weights_only=False)
            else:
                trainer.save_checkpoint(self.path, weights_only=False)
        finally:
            self._is_saving = False
