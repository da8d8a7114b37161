"""Custom losses, metrics, fusion modules and heads, specified by ``class_path`` or as Python objects."""

import inspect
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from affectnet.data.targets import ClassificationTarget, RegressionTarget, Target
from affectnet.errors import InputError, suggest_choice
from affectnet.io.config.class_paths import (
    LOCAL_PATH_MARKER,
    iterate_class_paths,
    require_trust,
    resolve_import_path,
    serialize,
)
from affectnet.io.config.hashing import hash_object
from affectnet.models.metrics import (
    METRIC_TITLES,
    MetricFunction,
    Scorer,
    get_target_setting,
    is_keyed_by_kind,
    list_metric_names,
)

# An import path, {class_path: PATH, init_args: {KEY: VALUE}}, or a class or function.
# The dict is not parameterised, because jsonargparse would instantiate the classes in a dict[str, Any].
Component = dict | str | Callable[..., Any]

type BuiltInChoices = Mapping[str, Sequence[str]]

NETWORK_KEYS = ("fusion", "head")
SCORING_KEYS = ("loss", "metrics")
OPTIMIZATION_KEYS = ("optimizer", "lr_scheduler")
COMPONENT_KEYS = (*NETWORK_KEYS, *SCORING_KEYS, *OPTIMIZATION_KEYS)
BUILT_IN_CHOICES = {"fusion": ("project", "concatenate"), "head": ("linear",), "loss": ("ccc", "mse")}
# A checkpoint may import these classes, and those of torch.optim, without --trust.
BUNDLED_CLASS_PATHS = {"affectnet.models.GatedFusion"}
_TORCH_OPTIM_CLASS_PATH = re.compile(r"torch\.optim\.(lr_scheduler\.)?[A-Z]\w*")

# The keys of a metric that stand beside its class_path and are not init_args.
METRIC_OPTIONS = ("higher_is_better", "convention")
METRIC_CONVENTIONS = ("torch", "sklearn")
METRIC_INPUTS = "the predictions and the targets, both [rows] of ratings or class indices"


def serialize_components(settings: Mapping[str, Any], choices: BuiltInChoices = BUILT_IN_CHOICES) -> dict[str, Any]:
    """Validate ``fusion``, ``head``, ``loss`` and ``metrics``, and convert them to built-in types."""
    loss = settings["loss"]
    if is_keyed_by_kind(loss) and loss.get("classes") in BUILT_IN_CHOICES["loss"]:
        raise InputError(
            f"model.loss.classes cannot be {loss['classes']!r}, which is a regression loss. Omit it for cross-entropy."
        )
    for key in NETWORK_KEYS:
        if isinstance(settings[key], nn.Module):
            raise InputError(
                f"model.{key} must be a class or a functools.partial, because every fold and seed needs a separate "
                f"instance. Got an instance of {type(settings[key]).__name__}."
            )
    return {
        **{key: serialize_component(key, settings[key], built_in_choices=choices) for key in NETWORK_KEYS},
        "loss": _map_over_kinds(partial(serialize_component, "loss"), loss),
        "metrics": _map_over_kinds(_serialize_metrics, settings["metrics"]),
    }


def _map_over_kinds(function: Callable[[Any], Any], setting: Any) -> Any:
    if is_keyed_by_kind(setting):
        return {kind: function(value) for kind, value in setting.items()}
    return function(setting)


def serialize_component(
    key: str, component: Component, options: Sequence[str] = (), built_in_choices: BuiltInChoices = BUILT_IN_CHOICES
) -> Any:
    """Convert ``component`` to the name of a built-in choice, or to ``{class_path, init_args}``.

    Args:
        key: The component's key under ``model``.
        component: The value of that key.
        options: The keys that remain beside ``class_path``. All others are shorthand for ``init_args``.
        built_in_choices: The names that the model implements, by key.
    """
    choices = built_in_choices.get(key, ())
    if isinstance(component, str) and "." not in component:
        if component in choices:
            return component
        suggestion = f" ({suggest_choice(component, choices)})" if choices else ""
        raise InputError(
            f"model.{key} cannot be {component!r}{suggestion}. Specify a custom component by its import path, such as "
            "module.Name."
        )

    config: dict[str, Any] = dict(component) if isinstance(component, dict) else {"class_path": component}
    if "class_path" not in config:
        raise InputError(
            f"model.{key} must have the form {{class_path: module.Name, init_args: {{KEY: VALUE}}}}, got {component!r}."
        )
    factory = config.pop("class_path")
    init_args = dict(config.pop("init_args", None) or {})
    init_args |= {name: config.pop(name) for name in list(config) if name not in options}
    if isinstance(factory, str):
        factory = resolve_import_path(factory)
    if not callable(factory):
        raise InputError(f"model.{key} must be a class or a function, got {factory!r}.")
    serialized = serialize(partial(factory, **init_args) if init_args else factory)
    return {name: value for name, value in serialized.items() if value} | config


def _serialize_metrics(metrics: Any) -> dict[str, Any]:
    if not isinstance(metrics, dict) or "class_path" in metrics:
        raise InputError(
            f"model.metrics must map names to metrics, as in {{mae: {{class_path: my_parts.mae}}}}, got {metrics!r}."
        )
    configs = {}
    for name, metric in metrics.items():
        if name in METRIC_TITLES or not name.isidentifier():
            raise InputError(
                f"model.metrics has the invalid name {name!r}. Use letters, digits and underscores, and no name of a "
                "built-in metric."
            )
        config = serialize_component(f"metrics.{name}", metric, METRIC_OPTIONS)
        if config.get("convention", "torch") not in METRIC_CONVENTIONS:
            raise InputError(f"model.metrics.{name}.convention must be torch or sklearn, got {config['convention']!r}.")
        definition = _resolve_definition(config)
        instance = _create_callable(config) if inspect.isclass(definition) else definition
        higher_is_better = getattr(instance, "higher_is_better", None)
        configs[name] = config if higher_is_better is None else {"higher_is_better": bool(higher_is_better)} | config
    return configs


def _resolve_definition(config: Mapping[str, Any]) -> Any:
    """Return the class or function of a serialized component, without its bound arguments."""
    definition = resolve_import_path(config["class_path"])
    return definition.func if isinstance(definition, partial) else definition


def create_factory(config: Mapping[str, Any]) -> Callable[..., Any]:
    """Bind the class or function of a serialized component to its ``init_args``."""
    return partial(resolve_import_path(config["class_path"]), **config.get("init_args", {}))


def _create_callable(config: Mapping[str, Any]) -> Callable[..., Any]:
    """Instantiate a loss or metric class with its ``init_args``, or bind a function to them."""
    definition, init_args = resolve_import_path(config["class_path"]), config.get("init_args", {})
    if not inspect.isclass(_resolve_definition(config)):
        return partial(definition, **init_args) if init_args else definition
    try:
        return definition(**init_args)
    except TypeError as error:
        raise InputError(f"{config['class_path']} cannot be created with init_args={init_args}: {error}") from error


def iter_external_class_paths(setting: Any) -> Iterator[str]:
    """Yield every import path in a stored ``setting`` that requires trust, whichever form the setting has."""
    if isinstance(setting, dict) and "class_path" not in setting:
        for value in setting.values():
            yield from iter_external_class_paths(value)
        return
    path = str(setting["class_path"] if isinstance(setting, dict) else setting)
    is_import_path = isinstance(setting, dict) or "." in path
    if is_import_path and path not in BUNDLED_CLASS_PATHS and not _TORCH_OPTIM_CLASS_PATH.fullmatch(path):
        yield path


def require_trusted_components(settings: Mapping[str, Any], keys: Sequence[str], trust: bool) -> None:
    """Raise ``InputError`` if any of ``keys`` in the stored ``settings`` imports external code, unless ``trust``."""
    for key in keys:
        for path in iter_external_class_paths(settings.get(key)):
            require_trust(f"stored model's {key}", f"imports and runs {path}", trust)


def fingerprint_components(settings: Mapping[str, Any]) -> str:
    """Return space-separated digests of the custom components, which change when their source code is edited."""
    paths = iterate_class_paths([settings.get(key) for key in COMPONENT_KEYS])
    return " ".join(path if LOCAL_PATH_MARKER in path else hash_object(resolve_import_path(path)) for path in paths)


def create_custom_loss(settings: Mapping[str, Any], target: Target) -> Callable[..., Any] | None:
    """Create the custom loss for ``target``. Return None if it uses a built-in loss."""
    config = get_target_setting(target, settings["loss"])
    if not isinstance(config, dict):
        return None
    loss = _create_callable(config)
    if isinstance(loss, nn.Module) and any(parameter.requires_grad for parameter in loss.parameters()):
        raise InputError(
            f"model.loss {config['class_path']} has trainable parameters, which all folds would share. Move them to "
            "model.head."
        )
    return loss


def create_scorer(settings: Mapping[str, Any], target: Target) -> Scorer:
    """Create the scorer for ``target``, with the custom metrics of the hyperparameters ``settings``."""
    configs = get_target_setting(target, settings["metrics"]) or {}
    return Scorer(target, settings, {name: _create_metric(name, config, target) for name, config in configs.items()})


def _create_metric(name: str, config: Mapping[str, Any], target: Target) -> MetricFunction:
    """Create a custom metric as a function of ``(predictions, targets)``, and check it on synthetic inputs.

    Under the ``torch`` convention the metric is called with the tensors ``(predictions, targets)``, and under
    ``sklearn`` with the arrays ``(targets, predictions)``. The latter is the default only for scikit-learn's metrics.
    """
    function = _create_callable(config)
    is_from_sklearn = str(getattr(_resolve_definition(config), "__module__", "")).startswith("sklearn.")
    convention = config.get("convention", "sklearn" if is_from_sklearn else "torch")
    _validate_metric_signature(name, function, is_torch_by_default=convention == "torch" and "convention" not in config)

    compute_metric = partial(_call_metric, function, convention)
    trial_values = torch.arange(12) % target.output_count if target.classes else torch.linspace(0.1, 0.9, 12)
    trial_targets = target.cast_values(trial_values)
    try:
        with warnings.catch_warnings(action="ignore"):
            compute_metric(trial_targets.roll(1), trial_targets)
    except Exception as error:  # Custom code may raise any exception.
        raise InputError(
            f"model.metrics.{name} must accept {METRIC_INPUTS}, and return a scalar. It was called with "
            f"convention={convention}: torch passes the tensors (predictions, targets), and sklearn the NumPy arrays "
            f"(targets, predictions).\n  Cause: {type(error).__name__}: {error}"
        ) from error
    return compute_metric


def _validate_metric_signature(name: str, function: Callable[..., Any], is_torch_by_default: bool) -> None:
    """Reject a metric whose parameter names show that it would run, but return a wrong value."""
    first_name, second_name = _get_input_names(function)
    if re.search("score|prob", second_name):
        raise InputError(
            f"model.metrics.{name} requires probabilities as {second_name!r}, but metrics receive {METRIC_INPUTS}."
        )
    if is_torch_by_default and _takes_targets_first(function):
        raise InputError(
            f"model.metrics.{name} has the parameters ({first_name}, {second_name}), but metrics are called with "
            "(predictions, targets). To pass the targets first, set convention: sklearn beside its class_path."
        )


def _get_input_names(function: Callable[..., Any]) -> list[str]:
    """Return the names of a metric function's first two parameters, or empty strings for any other callable."""
    is_function = inspect.isfunction(function) or isinstance(function, partial)
    return [*(inspect.signature(function).parameters if is_function else ()), "", ""][:2]


def _takes_targets_first(function: Callable[..., Any]) -> bool:
    first_name, second_name = _get_input_names(function)
    return first_name == "y_true" or bool(re.search("pred|hat", second_name))


def add_metric_conventions(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's ``metrics`` with the ``convention`` that releases up to 0.6.0 inferred from the signature.

    This imports the metrics, so it needs trust and cannot be a part of the checkpoint's migration.
    """

    def add_conventions(configs: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: {"convention": "sklearn"} | config if _takes_targets_first(_resolve_definition(config)) else config
            for name, config in configs.items()
        }

    return _map_over_kinds(add_conventions, metrics)


def strip_metric_conventions(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``metrics`` without their ``convention``, which a checkpoint of 0.6.0 or earlier lacks."""

    def strip_conventions(configs: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: {key: value for key, value in config.items() if key != "convention"}
            for name, config in configs.items()
        }

    return _map_over_kinds(strip_conventions, metrics)


def _call_metric(function: Callable[..., Any], convention: str, predictions: Tensor, targets: Tensor) -> float:
    from torchmetrics import Metric  # Prediction imports this module, and does not need torchmetrics.

    if isinstance(function, Metric):  # Its state would grow with every call.
        function.reset()
    result = (
        function(targets.numpy(), predictions.numpy()) if convention == "sklearn" else function(predictions, targets)
    )
    return float(result[0] if isinstance(result, tuple) else result)  # SciPy also returns a p-value.


def validate_selection_metrics(settings: Mapping[str, Any]) -> None:
    """Raise ``InputError`` unless ``select_ratings_by`` and ``select_classes_by`` name metrics with a direction."""
    for target in (RegressionTarget(""), ClassificationTarget("")):
        key = f"select_{target.kind}_by"
        name = settings[key]
        custom_metrics = get_target_setting(target, settings["metrics"]) or {}
        choices = list_metric_names(target, settings)
        if name not in choices:
            raise InputError(f"model.{key} cannot be {name!r} ({suggest_choice(name, choices)}).")
        if name in custom_metrics and not isinstance(custom_metrics[name].get("higher_is_better"), bool):
            raise InputError(
                f"model.{key}={name!r} requires higher_is_better: true or false beside that metric's class_path."
            )


def validate_target_kinds(settings: Mapping[str, Any], targets: Sequence[Target]) -> None:
    """Raise ``InputError`` if one custom loss or metric would apply to both regression and classification targets.

    A regression loss or metric usually runs on class indices without an exception, and returns meaningless values.
    """
    if len({target.kind for target in targets}) < 2:
        return
    for key in SCORING_KEYS:
        if any(iterate_class_paths(settings[key])) and not is_keyed_by_kind(settings[key]):
            raise InputError(
                f"model.{key} is ambiguous, because the run has both ratings and classes. Write it as "
                f"{key}: {{ratings: ..., classes: ...}}. Either entry may be omitted."
            )
