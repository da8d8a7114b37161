"""Validation and construction of ``model.optimizer`` and ``model.lr_scheduler``."""

import inspect
import logging
import math
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.types import LRSchedulerConfigType
from torch.optim import Optimizer, lr_scheduler

from affectnet.data.targets import Target
from affectnet.errors import InputError, suggest_choice
from affectnet.io.config.class_paths import resolve_import_path
from affectnet.models.custom_components import Component, create_factory, serialize_component
from affectnet.models.metrics import LOWER_IS_BETTER, METRIC_TITLES, list_metric_names

log = logging.getLogger(__name__)

# The model key that holds each of these optimizer arguments, so that sweeps and reports have a single source for them.
MODEL_KEYS_BY_OPTIMIZER_ARGUMENT = {"lr": "learning_rate", "weight_decay": "weight_decay"}
# The schedulers that are designed to step after every batch.
PER_STEP_SCHEDULERS = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)
LIGHTNING_PLATEAU_PATH = "lightning.pytorch.cli.ReduceLROnPlateau"
TORCH_PLATEAU_PATH = "torch.optim.lr_scheduler.ReduceLROnPlateau"
TRIAL_STEP_COUNT = 3


def normalize_optimization_settings(
    settings: Mapping[str, Any], defaults: Mapping[str, Any], is_stacked: bool = True
) -> dict[str, Any]:
    """Validate ``optimizer`` and ``lr_scheduler``, and convert them to their serializable form.

    Args:
        settings: The model's hyperparameters.
        defaults: The default values of ``learning_rate`` and ``weight_decay``.
        is_stacked: Whether several members share each parameter, which needs an element-wise optimizer.

    Returns:
        A copy of ``settings``, in which the optimizer's ``lr`` and ``weight_decay`` have moved to the model's keys.
    """
    settings = dict(settings)
    if settings["optimizer"] is not None:
        settings["optimizer"], arguments = _normalize_optimizer(settings["optimizer"])
        for argument, value in arguments.items():
            key = MODEL_KEYS_BY_OPTIMIZER_ARGUMENT[argument]
            if settings[key] not in {value, defaults[key]}:
                log.warning(
                    "model.optimizer sets %s=%s, which overrides model.%s=%s.", argument, value, key, settings[key]
                )
            settings[key] = value
        if is_stacked:
            _validate_optimizer(settings)
    if settings["lr_scheduler"] is not None:
        if isinstance(settings.get("decay_epochs"), int):
            raise InputError(
                f"model.decay_epochs={settings['decay_epochs']} and model.lr_scheduler both define the learning rate "
                "schedule. Remove one of them."
            )
        settings["lr_scheduler"] = _normalize_scheduler(settings)
    return settings


def create_optimizer(settings: Mapping[str, Any], param_groups: Sequence[dict[str, Any]]) -> Optimizer:
    """Create ``model.optimizer`` for ``param_groups``."""
    optimizer = _instantiate("optimizer", settings["optimizer"], param_groups)
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"model.optimizer must create a torch.optim.Optimizer, got {type(optimizer).__name__}.")
    return optimizer


def create_scheduler_config(
    settings: Mapping[str, Any], optimizer: Optimizer, trainer: Trainer
) -> LRSchedulerConfigType:
    """Create ``model.lr_scheduler`` for ``optimizer``, in the form that ``configure_optimizers`` returns."""
    config = settings["lr_scheduler"]
    scheduler = _instantiate("lr_scheduler", config, optimizer)
    if isinstance(scheduler, lr_scheduler.OneCycleLR):  # It raises an exception when stepped beyond its end.
        step_count = trainer.estimated_stepping_batches if config["interval"] == "step" else trainer.max_epochs
        if step_count is None or not 0 <= step_count <= scheduler.total_steps:
            raise InputError(
                f"model.lr_scheduler OneCycleLR has total_steps={scheduler.total_steps}, but the fit would step it "
                f"{step_count if step_count and 0 < step_count < math.inf else 'unlimited'} times. Increase "
                "total_steps, or limit the fit with trainer.max_epochs or trainer.max_steps."
            )
    return {"scheduler": scheduler, "interval": config["interval"]}


def get_plateau_metric(settings: Mapping[str, Any]) -> str | None:
    """Return the validation metric that ``model.lr_scheduler`` monitors, or None unless it is a plateau scheduler."""
    monitor = settings["lr_scheduler"].get("monitor")
    return monitor and monitor.rpartition("/")[2]


def validate_plateau_monitor(settings: Mapping[str, Any], targets: Sequence[Target]) -> None:
    """Raise ``InputError`` unless every target has the validation metric that a plateau scheduler monitors."""
    metric_name = get_plateau_metric(settings)
    if metric_name is None:
        return
    metrics_by_target = {target.name: set(list_metric_names(target, settings)) for target in targets}
    shared_metrics = sorted(set.intersection(*metrics_by_target.values()))
    choices = [f"val/{target_name}/{name}" for target_name in metrics_by_target for name in shared_metrics]
    monitor = settings["lr_scheduler"]["monitor"]
    if monitor not in {*choices, *shared_metrics}:
        raise InputError(
            f"model.lr_scheduler cannot monitor {monitor!r}. Each member monitors its own validation score, so the "
            f"metric must be logged for every target. Set monitor to one of {', '.join(choices)}."
        )


def _serialize_torch_component(
    key: str, component: Component, module: ModuleType, base_class: type, options: Sequence[str] = ()
) -> dict[str, Any]:
    """Serialize ``component``, in which a class name without a module refers to ``module``."""
    config: dict[str, Any] = dict(component) if isinstance(component, dict) else {"class_path": component}
    name = config.get("class_path")
    if isinstance(name, str) and "." not in name:
        choices = [
            choice
            for choice, value in vars(module).items()
            if inspect.isclass(value) and issubclass(value, base_class) and not choice.startswith("_")
        ]
        if name not in choices:
            raise InputError(f"model.{key} cannot be {name!r} ({suggest_choice(name, choices)}).")
        config["class_path"] = f"{module.__name__}.{name}"
    return serialize_component(key, config, options)


def _normalize_optimizer(component: Component) -> tuple[dict[str, Any], dict[str, float]]:
    """Return the serialized optimizer without ``lr`` and ``weight_decay``, and the values that it set for them."""
    config = _serialize_torch_component("optimizer", component, torch.optim, Optimizer)
    init_args = config.pop("init_args", {})
    if inspect.isclass(resolve_import_path(config["class_path"])):
        arguments = {name: init_args.pop(name) for name in MODEL_KEYS_BY_OPTIMIZER_ARGUMENT if name in init_args}
    else:  # A function reveals its values only through the optimizer that it creates.
        param_groups = [{"params": [torch.zeros(2, 2)]}]
        optimizer = create_optimizer({"optimizer": config | {"init_args": init_args}}, param_groups)
        arguments = {name: optimizer.defaults.get(name, 0.0) for name in MODEL_KEYS_BY_OPTIMIZER_ARGUMENT}
    for name, value in arguments.items():
        try:
            arguments[name] = float(value)
        except (TypeError, ValueError) as error:
            raise InputError(f"model.optimizer's {name} must be a number, got {value!r}.") from error
    return config | ({"init_args": init_args} if init_args else {}), arguments


@torch.inference_mode(False)
@torch.enable_grad()
def _validate_optimizer(settings: Mapping[str, Any]) -> None:
    """Raise ``InputError`` unless the optimizer is element-wise, and supports the model's weight decay."""
    name = settings["optimizer"]["class_path"]
    hint = "Use an element-wise optimizer, such as AdamW, Adam, SGD or RMSprop."
    # Two members share a parameter. The first member's update must not depend on the values of the second.
    first_member_weights = []
    for second_member_scale in (1.0, 50.0):
        values = torch.linspace(0.1, 0.9, 9).view(3, 3)
        parameter = torch.stack([values, second_member_scale * values.T]).requires_grad_()
        optimizer = create_optimizer(settings, [{"params": [parameter], "lr": 0.01}])
        try:
            for _ in range(TRIAL_STEP_COUNT):
                _take_trial_step(optimizer, parameter)
        except (RuntimeError, ValueError) as error:
            raise InputError(f"model.optimizer {name} cannot update stacked parameters ({error}). {hint}") from error
        first_member_weights.append(parameter.detach()[0])
    if not torch.equal(*first_member_weights):
        raise InputError(
            f"model.optimizer {name} computes statistics over whole tensors, which would couple the models of "
            f"different folds. {hint}"
        )
    if settings["weight_decay"] and "weight_decay" not in optimizer.defaults:
        raise InputError(
            f"model.optimizer {name} does not support weight decay, but model.weight_decay is "
            f"{settings['weight_decay']}. Set model.weight_decay to 0."
        )


def _take_trial_step(optimizer: Optimizer, parameter: torch.Tensor) -> None:
    def compute_loss() -> Any:
        optimizer.zero_grad()
        loss = parameter.cosh().log().sum() + parameter.square().sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)


def _normalize_scheduler(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the serialized scheduler with its ``interval`` and, for a plateau scheduler, its ``monitor``."""
    options = ("interval", "monitor")
    config = _serialize_torch_component(
        "lr_scheduler", settings["lr_scheduler"], lr_scheduler, lr_scheduler.LRScheduler, options
    )
    init_args = config.setdefault("init_args", {})
    config |= {option: init_args.pop(option) for option in options if option in init_args}
    if config["class_path"] == LIGHTNING_PLATEAU_PATH:  # It only adds the argument monitor.
        config["class_path"] = TORCH_PLATEAU_PATH

    param_groups = [{"params": [torch.zeros(2, 2)]}]
    optimizer = create_optimizer(settings, param_groups) if settings["optimizer"] else torch.optim.AdamW(param_groups)
    scheduler = _instantiate("lr_scheduler", config, optimizer)
    if not isinstance(scheduler, lr_scheduler.LRScheduler):
        raise InputError(f"model.lr_scheduler must create an LRScheduler, got {type(scheduler).__name__}.")

    intervals = ["epoch", "step"]
    if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        intervals = ["epoch"]
        config["monitor"] = str(config.get("monitor") or getattr(scheduler, "monitor", "loss"))
        metric_name = config["monitor"].rpartition("/")[2]
        if config["class_path"] == TORCH_PLATEAU_PATH and metric_name in METRIC_TITLES:
            init_args.setdefault("mode", "min" if metric_name in LOWER_IS_BETTER else "max")
    elif "monitor" in config:
        raise InputError(f"model.lr_scheduler {config['class_path']} takes no monitor, got {config['monitor']!r}.")
    interval = config.setdefault("interval", "step" if isinstance(scheduler, PER_STEP_SCHEDULERS) else "epoch")
    if interval not in intervals:
        raise InputError(f"model.lr_scheduler's interval must be {' or '.join(intervals)}, got {interval!r}.")
    return config


def _instantiate(key: str, config: Mapping[str, Any], first_argument: Any) -> Any:
    try:
        return create_factory(config)(first_argument)
    except (TypeError, ValueError, RuntimeError) as error:
        name, init_args = config["class_path"], config.get("init_args", {})
        raise InputError(f"model.{key} {name} cannot be created with init_args={init_args}: {error}") from error
