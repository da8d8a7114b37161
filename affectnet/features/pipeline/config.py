"""The dependency graph of features, preprocessing steps and manifest columns, and its form in a checkpoint."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from affectnet.derive import BUILT_IN_STEPS, Conllu, Step, Transform
from affectnet.errors import InputError, suggest_choice
from affectnet.features import BUILT_IN_FEATURES
from affectnet.features.base import Feature, Lookup
from affectnet.features.context import Context
from affectnet.features.encoder import Encoder
from affectnet.features.text_encoder import TextEncoder
from affectnet.features.vad.detection import AudioPreprocessingConfig
from affectnet.io.config.class_paths import bind_local_paths, get_import_path, require_trust, resolve_import_path
from affectnet.io.config.configurable import Configurable
from affectnet.io.operation import ColumnKind, Operation
from affectnet.io.stock_models import download_stock_model, is_stock_model

BUILT_IN_CLASSES: dict[str, Any] = {cls.stored_name: cls for cls in (*BUILT_IN_FEATURES, *BUILT_IN_STEPS)}


@dataclass(frozen=True)
class PipelineConfig:
    """The features of a model, and all that they depend on.

    Attributes:
        features: The features by name.
        steps: The required steps by name, in topological order.
        input_columns: The kind of each manifest column that a feature or step reads.
        audio_preprocessing: The preprocessing of the audio that features read.
    """

    features: dict[str, Feature]
    steps: dict[str, Step]
    input_columns: dict[str, ColumnKind]
    audio_preprocessing: AudioPreprocessingConfig

    @property
    def contexts(self) -> dict[str, Context]:
        return {name: feature for name, feature in self.features.items() if isinstance(feature, Context)}

    def drop_contexts(self) -> Self:
        """Return a copy without ``Context`` features, in which each row is independent of the others."""
        features = {name: feature for name, feature in self.features.items() if not isinstance(feature, Context)}
        return replace(self, features=features)


def build_pipeline_config(
    features: Mapping[str, Feature],
    steps: Mapping[str, Step],
    audio_preprocessing: AudioPreprocessingConfig,
    extra_steps: Iterable[str] = (),
) -> PipelineConfig:
    """Resolve and validate the inputs of ``features``, without reading any file.

    Args:
        features: The entries of ``data.features``.
        steps: The entries of ``data.derive``. Those that nothing reads are dropped.
        audio_preprocessing: The preprocessing of the audio that features read.
        extra_steps: The names of steps to keep even if no feature reads them.
    """
    config = PipelineConfig(dict(features), {}, {}, audio_preprocessing)

    def add_step(name: str, dependents: tuple[str, ...]) -> ColumnKind:
        step = steps[name]
        if name in dependents:
            raise InputError(f"The step {name!r} depends on its own result. Rename it, or change its input.")
        if not isinstance(step, Transform | Conllu):
            raise InputError(f"The step {name!r} needs a class_path, such as Whisper or SpectralGate.")
        if isinstance(step, Transform):
            add_input(name, step, (*dependents, name))
        config.steps[name] = step
        return step.writes

    def add_input(name: str, operation: Operation, dependents: tuple[str, ...]) -> None:
        column, default_kind = operation.input, operation.reads[0]
        if column in steps:
            kind = add_step(column, dependents)
        elif default_kind == "parse":
            hint = _suggest_parser(column, steps)
            raise InputError(f"{name!r} reads a parse, but data.derive has no step {column!r} ({hint}).")
        else:
            kind = config.input_columns.setdefault(column, default_kind)
        if kind not in operation.reads:
            raise InputError(f"{name!r} reads {' or '.join(operation.reads)}, but its input {column!r} is {kind}.")

    for name, feature in features.items():
        if isinstance(feature, Operation):
            add_input(name, feature, ())
        elif isinstance(feature, Context):
            _validate_context_source(name, feature, config.drop_contexts().features)
        elif not isinstance(feature, Lookup):
            raise InputError(f"Feature {name!r} needs a class_path, such as SpeechEncoder or OpenSmile.")
    for name in extra_steps:
        add_step(name, ())
    return config


def serialize_components(config: PipelineConfig) -> str:
    """Serialise the features and steps to JSON, from which a checkpoint rebuilds them without the run's config."""
    sections = {
        "features": {name: _serialize_component(feature) for name, feature in config.features.items()},
        "steps": {name: _serialize_component(step) for name, step in config.steps.items()},
    }
    return json.dumps(sections, default=_encode_object)


def deserialize_components(
    serialized: str, trust: bool, local_paths: Mapping[str, Any] | None = None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Rebuild the features and the steps from the result of ``serialize_components``.

    A stock model that an export links to is downloaded.

    Args:
        serialized: The JSON text.
        trust: Allow the text to import classes, run code, contact an endpoint, or link to any model on the hub.
        local_paths: The result of ``collect_local_paths``, for classes that exist only in this process.
    """
    sections = json.loads(serialized, object_hook=_decode_object)
    if local_paths:
        sections = bind_local_paths(sections, local_paths)
    features = {name: _deserialize_component(name, entry, trust) for name, entry in sections["features"].items()}
    steps = {name: _deserialize_component(name, entry, trust) for name, entry in sections["steps"].items()}
    return features, steps


def _suggest_parser(column: str, steps: Mapping[str, Step]) -> str:
    parsers = [name for name, step in steps.items() if isinstance(step, Transform | Conllu) and step.writes == "parse"]
    return suggest_choice(column, parsers) if parsers else "add Trankit, Spacy or Conllu there"


def _validate_context_source(name: str, context: Context, sources: Mapping[str, Feature]) -> None:
    if context.of not in sources:
        hint = suggest_choice(context.of, sources) if sources else "add a TextEncoder or a SpeechEncoder"
        raise InputError(
            f"{name!r} is the Context of {context.of!r}, which must be a feature of another class in data.features "
            f"({hint})."
        )


def _serialize_component(component: Configurable) -> dict[str, Any]:
    return {
        "class": component.stored_name if component.is_built_in else get_import_path(type(component)),
        "arguments": component.get_checkpoint_arguments(),
        "changes": component.get_checkpoint_attributes(),
        "state": component.get_state(),
    }


def _deserialize_component(name: str, entry: Mapping[str, Any], trust: bool) -> Configurable:
    class_path, subject = entry["class"], f"checkpoint's {name!r}"
    if class_path in BUILT_IN_CLASSES:
        component_class = BUILT_IN_CLASSES[class_path]
    else:
        require_trust(subject, f"imports and runs {class_path}", trust)
        component_class = resolve_import_path(class_path)
    component = component_class(**entry["arguments"])
    if changed_attributes := entry.get("changes"):
        # These bypass the constructor's validation.
        require_trust(subject, f"sets {', '.join(changed_attributes)} after construction", trust)
        vars(component).update(changed_attributes)
    require_trust(subject, component.get_security_risk(), trust)
    if entry.get("linked"):
        if is_stock_model(component.model, component.revision):
            download_stock_model(component.model, component.revision)
        else:
            require_trust(subject, f"loads {component.model} at {component.revision} from the hub", trust)
    component.set_state(entry["state"])
    return component


def _encode_object(value: object) -> dict[str, str]:
    return {"__path__": str(value.absolute())} if isinstance(value, Path) else {"__object__": type(value).__name__}


def _decode_object(fields: dict[str, Any]) -> Any:
    if "__object__" in fields:
        raise InputError(
            f"The checkpoint cannot store an argument of type {fields['__object__']} for a custom feature or step. "
            "Pass that class only numbers, strings, paths, lists and dicts, and fit again."
        )
    return Path(fields["__path__"]) if "__path__" in fields else fields


def requires_end_to_end(feature: Feature) -> bool:
    """Return whether ``feature`` sets ``trainable_layers`` or ``context_turns``, which only EndToEndModel applies."""
    has_context = isinstance(feature, TextEncoder) and feature.context_turns > 0
    return has_context or (isinstance(feature, Encoder) and feature.trainable_layers != 0)


def get_trainable_layers(features: Mapping[str, Feature]) -> dict[str, int | str]:
    """Return the nonzero ``trainable_layers`` of the encoders among ``features``, by feature name."""
    return {name: encoder.trainable_layers for name, encoder in get_trainable_encoders(features).items()}


def get_trainable_encoders(features: Mapping[str, Feature]) -> dict[str, Encoder]:
    """Return the encoders among ``features`` that have ``trainable_layers``, by feature name."""
    return {
        name: feature for name, feature in features.items() if isinstance(feature, Encoder) and feature.trainable_layers
    }
