"""A progress bar that spans a whole fit."""

# The hooks narrow the type of pl_module to the model that they support.
# mypy: disable-error-code="override"

import math
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from affectnet.runtime.progress import create_progress_bar

if TYPE_CHECKING:
    from affectnet.models.module import AffectModule


class FitProgressBar(ProgressBar):
    """A single bar over all epochs, whose ETA is that of the fit unless early stopping ends it sooner."""

    def __init__(self) -> None:
        super().__init__()
        self._is_enabled = True
        self._bar: tqdm = tqdm(disable=True)

    def disable(self) -> None:
        self._is_enabled = False

    def enable(self) -> None:
        self._is_enabled = True

    def on_train_start(self, trainer: Trainer, pl_module: "AffectModule") -> None:
        if pl_module.planned_epochs == 0:
            return
        step_limits = [trainer.max_steps] if trainer.max_steps > 0 else []
        if pl_module.planned_epochs is not None:
            steps_per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
            step_limits.append(pl_module.planned_epochs * steps_per_epoch)
        total = min(step_limits, default=None)
        title = pl_module.progress_title
        self._bar = create_progress_bar(title, total, "step", show=self._is_enabled, initial=trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._bar.update(trainer.global_step - self._bar.n)

    def on_validation_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.state.fn != "fit":
            total = int(sum(trainer.num_val_batches))
            self._bar = create_progress_bar("Scoring validation", total, "step", show=self._is_enabled)

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.state.fn != "fit":
            self._bar.update()

    def on_validation_end(self, trainer: Trainer, pl_module: "AffectModule") -> None:
        if trainer.state.fn != "fit":
            self._bar.close()
            return
        postfix = {"epoch": str(trainer.current_epoch + 1)}
        postfix |= {f"val {name}": f"{score:.3f}" for name, score in pl_module.get_validation_scores().items()}
        self._bar.set_postfix(postfix, refresh=False)

    def on_test_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._bar = create_progress_bar(
            "Scoring test", int(sum(trainer.num_test_batches)), "step", show=self._is_enabled
        )

    def on_test_batch_end(self, *_: Any, **__: Any) -> None:
        self._bar.update()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._bar.close()

    on_test_end = on_train_end
    on_exception = on_train_end
