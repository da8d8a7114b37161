"""Rejection of Trainer settings that would give wrong results, or have no effect, with a model."""

import math
from collections.abc import Sequence

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    BatchSizeFinder,
    EarlyStopping,
    LearningRateFinder,
    ModelCheckpoint,
    ModelPruning,
    StochasticWeightAveraging,
    Timer,
    WeightAveraging,
)
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn

from affectnet.errors import InputError
from affectnet.models.stacked.state_schema import NETWORKS_KEY
from affectnet.runtime.lightning_compat import is_subprocess_ddp, validates_once_per_epoch

SUPPORTED_PRECISIONS = ("32-true", "bf16-mixed", "16-mixed")
_AVERAGING_REASON = (
    "each member ends with the weights of its best validation epoch, which would replace the average. Set "
    "model.weight_averaging, such as 5, to average the weights of each member"
)
UNSUPPORTED_CALLBACK_REASONS = {
    StochasticWeightAveraging: _AVERAGING_REASON,
    WeightAveraging: _AVERAGING_REASON,
    ModelPruning: "it ranks the weights of all folds together, which would couple their models",
    BaseFinetuning: "the model has no backbone. Set trainable_layers on an encoder to fine-tune it",
    BatchSizeFinder: "the batch size determines the learning rate schedule. Set data.batch_size",
    LearningRateFinder: (
        "it would select one rate from the training rows of all folds, which include each fold's test rows. Vary "
        "model.learning_rate with sweep"
    ),
}


def validate_device_settings(trainer: Trainer) -> None:
    """Raise ``InputError`` for an unsupported precision or strategy."""
    if trainer.precision not in SUPPORTED_PRECISIONS:
        raise InputError(
            f"trainer.precision must be one of {', '.join(SUPPORTED_PRECISIONS)}, got {trainer.precision!r}."
        )
    if not (is_subprocess_ddp(trainer) or isinstance(trainer.strategy, SingleDeviceStrategy)):
        raise InputError(
            f"trainer.strategy must be auto or ddp with subprocesses, got {type(trainer.strategy).__name__}. In a "
            "notebook, set trainer.devices to 1."
        )


def validate_training_settings(trainer: Trainer) -> None:
    """Raise ``InputError`` for settings that would couple the members or prevent the selection of their best epochs."""
    if trainer.gradient_clip_val and trainer.gradient_clip_algorithm != "value":
        raise InputError(
            f"trainer.gradient_clip_val={trainer.gradient_clip_val} clips by the global norm, which would couple the "
            "models of different folds. Set trainer.gradient_clip_algorithm to value, or remove "
            "trainer.gradient_clip_val."
        )
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        for callback_class, reason in UNSUPPORTED_CALLBACK_REASONS.items():
            if isinstance(callback, callback_class):
                raise InputError(f"trainer.callbacks cannot include {type(callback).__name__}: {reason}.")

    if trainer.accumulate_grad_batches < 1:
        raise InputError(f"trainer.accumulate_grad_batches must be at least 1, got {trainer.accumulate_grad_batches}.")

    requirement = "Each member's weights are selected by a validation at the end of an epoch."
    interval, max_epochs = trainer.check_val_every_n_epoch, trainer.max_epochs
    if trainer.limit_val_batches == 0:
        raise InputError(f"trainer.limit_val_batches cannot be 0. {requirement}")
    if not validates_once_per_epoch(trainer):
        raise InputError(f"trainer.val_check_interval must be left unset. {requirement}")
    if not interval:
        raise InputError(f"trainer.check_val_every_n_epoch must be at least 1, got {interval}. {requirement}")
    if max_epochs is not None and 0 <= max_epochs < interval:
        raise InputError(
            f"trainer.max_epochs must be at least trainer.check_val_every_n_epoch={interval}, got {max_epochs}. "
            f"{requirement}"
        )


def validate_end_to_end_settings(trainer: Trainer) -> None:
    """Raise ``InputError`` for settings that would leave an end-to-end member untrained or unselected."""
    if trainer.accumulate_grad_batches < 1:
        raise InputError(f"trainer.accumulate_grad_batches must be at least 1, got {trainer.accumulate_grad_batches}.")
    for key in ("limit_train_batches", "max_epochs", "max_steps"):
        if getattr(trainer, key) == 0:
            raise InputError(f"trainer.{key} cannot be 0, which would leave the model untrained.")
    if trainer.limit_val_batches == 0:
        raise InputError("trainer.limit_val_batches cannot be 0: validation selects the epoch, and calibrates it.")
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, StochasticWeightAveraging | WeightAveraging):
            name = type(callback).__name__
            raise InputError(f"trainer.callbacks cannot include {name}: the best epoch would replace the average.")


def validate_fit_limits(trainer: Trainer) -> None:
    """Raise ``InputError`` for limits that would have no effect on a fit, or would leave the model untrained."""
    for key in ("min_steps", "min_epochs"):  # Lightning sets min_epochs to 1 if only min_steps is given.
        if getattr(trainer, key) and not trainer.early_stopping_callbacks:
            raise InputError(
                f"trainer.{key}={getattr(trainer, key)} would have no effect, because each member stops by itself. "
                "Increase model.patience or model.decay_epochs."
            )
    if overfit_batches := trainer.overfit_batches:  # type: ignore[attr-defined]
        raise InputError(
            f"trainer.overfit_batches={overfit_batches} is not supported, because the batches are reshuffled "
            "in every epoch. Use trainer.limit_train_batches or data.train_fraction."
        )
    if trainer.limit_train_batches == 0:
        raise InputError("trainer.limit_train_batches cannot be 0, which would leave the model untrained.")
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, Timer) and callback.time_remaining() == 0:
            raise InputError("trainer.max_time, or the duration of a Timer, cannot be 0.")


def validate_max_steps(trainer: Trainer, batch_count: int) -> None:
    """Raise ``InputError`` if ``max_steps`` would end the fit before its first validation.

    Args:
        trainer: The Trainer of the fit.
        batch_count: The number of training batches in an epoch, before ``limit_train_batches``.
    """
    limit = trainer.limit_train_batches
    batch_count = min(batch_count, limit) if isinstance(limit, int) else int(batch_count * limit)
    required_steps = math.ceil(batch_count / trainer.accumulate_grad_batches) * (trainer.check_val_every_n_epoch or 1)
    if 0 <= trainer.max_steps < required_steps:
        raise InputError(
            f"trainer.max_steps must be at least {required_steps}, the number of steps before the first validation, "
            f"got {trainer.max_steps}."
        )


def validate_monitors(trainer: Trainer, metric_names: Sequence[str]) -> None:
    """Raise ``InputError`` if ``EarlyStopping`` or ``ModelCheckpoint`` monitors a metric outside ``metric_names``."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    modules = [type(component).__module__ for component in (trainer.lightning_module, *callbacks)]
    if not all(module.startswith(("lightning.", "affectnet.")) for module in modules):
        return  # A subclass or a custom callback may log further metrics.
    for callback in callbacks:
        if isinstance(callback, EarlyStopping):
            valid_monitors = [*metric_names]
        elif isinstance(callback, ModelCheckpoint):
            valid_monitors = [*metric_names, "epoch", "step"]
        else:
            continue
        if callback.monitor is not None and callback.monitor not in valid_monitors:
            hint = f"Set monitor to one of {', '.join(metric_names)}." if metric_names else "It logs no metrics."
            raise InputError(
                f"trainer.callbacks has {type(callback).__name__} with monitor={callback.monitor!r}, which the model "
                f"does not log. {hint}"
            )


def require_no_shared_parameters(model: nn.Module) -> None:
    """Raise ``InputError`` if ``model`` has a trainable parameter outside its stacked networks."""
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and not name.startswith(f"{NETWORKS_KEY}."):
            raise InputError(
                f"All folds would share the parameter {name!r}, which would then be trained on every fold's test "
                "rows. Move it to model.head or model.fusion, which are instantiated once per fold and seed."
            )
