"""The length, the parameter groups and the default learning rate schedule of an end-to-end fit."""

import math
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.types import LRSchedulerConfigType
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from affectnet.errors import InputError
from affectnet.models.custom_optimization import create_scheduler_config
from affectnet.models.end_to_end.network import EndToEndNetwork
from affectnet.models.trainer_validation import validate_max_steps

# epochs=auto aims at this number of steps, within the two bounds on the number of epochs.
AUTO_STEP_COUNT = 400
MIN_AUTO_EPOCHS, MAX_AUTO_EPOCHS = 3, 20
WARMUP_FRACTION = 0.1
MAX_GRADIENT_NORM = 1.0
# The arguments by which OneCycleLR and CyclicLR replace the rate of every parameter group.
ABSOLUTE_RATE_ARGUMENTS = ("base_lr", "max_lr")
# encoder_learning_rate=auto is this rate up to this width, and falls with this power of a larger width. That gives
# the usual 3e-5 for base models and 2e-5 for large ones.
REFERENCE_LEARNING_RATE, REFERENCE_WIDTH, WIDTH_EXPONENT = 8e-5, 384, 1.5
LORA_LEARNING_RATE = 5e-4
# The frozen branch has larger batches, and inputs that do not change.
FROZEN_BRANCH_RATE_FACTOR = 2.5


def resolve_epoch_count(setting: int | str, steps_per_epoch: int, max_epochs: int | None) -> int:
    """Return the length of the schedule, from ``model.epochs`` and ``trainer.max_epochs``.

    >>> resolve_epoch_count("auto", 50, None), resolve_epoch_count("auto", 50, 9), resolve_epoch_count(4, 50, 9)
    (8, 9, 4)
    """
    if isinstance(setting, int):
        return setting
    if max_epochs is not None and max_epochs > 0:
        return max_epochs
    return min(max(math.ceil(AUTO_STEP_COUNT / steps_per_epoch), MIN_AUTO_EPOCHS), MAX_AUTO_EPOCHS)


def limit_epochs(trainer: Trainer, setting: int | str, steps_per_epoch: int, max_epochs: int | None) -> int:
    """End the fit of ``trainer`` with the schedule or at the requested ``max_epochs``, and return the former's length.

    Raises:
        InputError: If the last epochs would not be validated, and so could never be selected.
    """
    validate_max_steps(trainer, steps_per_epoch)
    interval = trainer.check_val_every_n_epoch or 1
    schedule_epochs = resolve_epoch_count(setting, steps_per_epoch, max_epochs)
    if setting == "auto" and max_epochs in {None, -1} and trainer.max_steps > 0:
        schedule_epochs = trainer.max_steps * interval  # The steps end the fit first.
    epoch_count = max_epochs if max_epochs is not None and 0 <= max_epochs < schedule_epochs else schedule_epochs
    if epoch_count % interval:
        raise InputError(
            f"trainer.check_val_every_n_epoch={interval} must divide the {epoch_count} epochs of the fit, because "
            "only a validated epoch can be selected. Set model.epochs to a multiple of it."
        )
    trainer.fit_loop.max_epochs = epoch_count
    return schedule_epochs


def create_default_scheduler(optimizer: Optimizer, trainer: Trainer, schedule_epochs: int) -> LRSchedulerConfigType:
    """Return the warm-up and decay over ``schedule_epochs``. A lower ``trainer.max_epochs`` runs only its beginning."""
    step_count = max(1, int(trainer.estimated_stepping_batches) * schedule_epochs // max(1, trainer.max_epochs or 0))
    return {"scheduler": LambdaLR(optimizer, lambda step: compute_rate_factor(step, step_count)), "interval": "step"}


def create_custom_scheduler(
    optimizer: Optimizer, trainer: Trainer, settings: Mapping[str, Any], default_target: str
) -> LRSchedulerConfigType:
    """Return ``model.lr_scheduler``. A plateau scheduler whose monitor names no target monitors ``default_target``."""
    stored = settings["lr_scheduler"]
    init_args = dict(stored.get("init_args", {}))
    # These arguments would give the encoders the rate of the heads, so each group keeps its ratio to that rate.
    for name in ABSOLUTE_RATE_ARGUMENTS:
        if isinstance(init_args.get(name), int | float) and settings["learning_rate"]:
            factor = init_args[name] / settings["learning_rate"]
            init_args[name] = [factor * group["lr"] for group in optimizer.param_groups]
    config = create_scheduler_config({"lr_scheduler": stored | {"init_args": init_args}}, optimizer, trainer)
    if monitor := stored.get("monitor"):
        config["monitor"] = monitor if "/" in monitor else f"val/{default_target}/{monitor}"
        config["frequency"] = trainer.check_val_every_n_epoch or 1
    return config


def resolve_encoder_learning_rate(settings: Mapping[str, Any], width: int) -> float:
    """Return the peak learning rate of an encoder whose hidden states have ``width``."""
    if settings["encoder_learning_rate"] != "auto":
        return float(settings["encoder_learning_rate"])
    if settings["lora_rank"]:
        return LORA_LEARNING_RATE
    return REFERENCE_LEARNING_RATE * math.pow(min(1, REFERENCE_WIDTH / width), WIDTH_EXPONENT)


def create_parameter_groups(
    model: nn.Module, network: EndToEndNetwork, settings: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """Group the trainable parameters of ``model`` by learning rate. Only matrices have weight decay."""
    rates = {
        parameter: resolve_encoder_learning_rate(settings, encoder.width)
        for encoder in network.encoders.values()
        for parameter in encoder.parameters()
    }
    for head in network.heads_by_target.values():
        if head.frozen_branch:
            rates |= dict.fromkeys(
                head.frozen_branch.parameters(), FROZEN_BRANCH_RATE_FACTOR * settings["learning_rate"]
            )
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            weight_decay = settings["weight_decay"] if parameter.ndim > 1 else 0.0
            learning_rate = rates.get(parameter, settings["learning_rate"])
            groups.setdefault((learning_rate, weight_decay), []).append(parameter)
    return [{"params": group, "lr": rate, "weight_decay": decay} for (rate, decay), group in groups.items()]


def compute_rate_factor(step: int, step_count: int) -> float:
    """Return the factor on the learning rates at ``step``: a linear warm-up, and a linear decay to zero.

    >>> [round(compute_rate_factor(step, 100), 2) for step in (0, 9, 55, 100)]
    [0.1, 1.0, 0.5, 0.0]
    """
    warmup = (step + 1) / (WARMUP_FRACTION * step_count)
    return max(0.0, min(1.0, warmup, (1 - step / step_count) / (1 - WARMUP_FRACTION)))
