"""Selection of the parts of a checkpoint that go into an export, and rejection of those that cannot."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from affectnet.derive import Conllu, Demucs, Rewrite, Spacy, Trankit, Whisper
from affectnet.errors import InputError
from affectnet.features import FeatureTable, FrameTable, Lexicon, SpeechEncoder, TextClassifier, TextEncoder
from affectnet.features.pipeline.config import deserialize_components
from affectnet.inference.trained_model import ChangedModelError, has_local_model_changed
from affectnet.io.cache import digest_file
from affectnet.io.config.class_paths import LOCAL_OBJECT_HINT, LOCAL_PATH_MARKER, find_local_paths
from affectnet.io.manifest_options import ManifestOptions
from affectnet.io.pretrained import Pretrained
from affectnet.models.checkpoint_validation import read_ensemble_spec
from affectnet.models.custom_components import NETWORK_KEYS, require_trusted_components
from affectnet.runs.checkpoints import DATA_KEY, HALF_WIDTHS_KEY, MEMBERS_KEY, METADATA_KEY
from affectnet.runs.exports import (
    MODELS_DIRECTORY,
    PRETRAINED_WEIGHTS_FILE,
    flatten_components,
    is_linkable,
    write_export,
)
from affectnet.runs.schemas import (
    AUDIO_PREPROCESSING_KEY,
    MANIFEST_OPTIONS_KEY,
    PIPELINE_KEY,
    StoredDataDescription,
    StoredMember,
)

CLASSES_WITH_PRETRAINED_MODEL = (SpeechEncoder, TextEncoder, TextClassifier, Whisper, Rewrite, Demucs)
MAX_DIRECTORY_NAME_LENGTH = 40
# Inference does not use these hyperparameters, which may name local code or files, so an export stores their defaults.
TRAINING_ONLY_DEFAULTS: dict[str, Any] = {
    "loss": "ccc",
    "metrics": {},
    "optimizer": None,
    "lr_scheduler": None,
    "init_from": None,
}
# The tensors of a stacked and of an end-to-end model. A subclass may have stored others.
NETWORK_PREFIXES = ("stacks.", "networks.")


@dataclass
class PretrainedModel:
    """A pretrained model in an export.

    Attributes:
        directory: Its subdirectory, relative to the export.
        components: The features and steps that use it, by name.
        is_linked: Whether the export refers to its commit on the hub. It then has no subdirectory.
    """

    directory: str
    components: dict[str, Any] = field(default_factory=dict)
    is_linked: bool = False

    @property
    def first_component(self) -> Any:
        return next(iter(self.components.values()))


class ExportContents:
    """The parts of a checkpoint to export. The constructor writes nothing.

    Args:
        checkpoint: The result of ``load_checkpoint``.
        trust: Allow the checkpoint to import custom classes.
        full_precision: Make the exported pretrained models run in float32.
        link_models: Refer to the pretrained models that come from the hub by their commits, instead of copying them.

    Attributes:
        components: The features by name, and the steps as ``derive.NAME``.
        serialized_components: Their serialized forms under the same names, with paths relative to the export.
        members: The members of an end-to-end model. It is empty for any other.
        initial_model: The ``init_from`` that training started from, or None.

    Raises:
        InputError: If a component cannot be exported.
    """

    def __init__(self, checkpoint: dict[str, Any], trust: bool, full_precision: bool, link_models: bool) -> None:
        self._checkpoint = checkpoint
        self.full_precision = full_precision
        self.version: str = checkpoint[METADATA_KEY]["version"]
        self.description: StoredDataDescription = checkpoint[DATA_KEY]
        self.spec = read_ensemble_spec(checkpoint)
        self.members: list[StoredMember] = checkpoint[METADATA_KEY].get(MEMBERS_KEY, [])
        self.initial_model: str | None = checkpoint["hyper_parameters"].get("init_from")
        self.hyperparameters = {
            key: TRAINING_ONLY_DEFAULTS.get(key, value) for key, value in checkpoint["hyper_parameters"].items()
        }
        # The two dicts share their entries, so an edit to serialized_components also reaches the index.
        self._serialized_sections = json.loads(self.description[PIPELINE_KEY])
        self.serialized_components = flatten_components(self._serialized_sections)

        # This check instantiates nothing, so the user is not asked for trust for a model that cannot be exported.
        _raise_if_unexportable(self._find_unsupported_classes())
        require_trusted_components(self.hyperparameters, NETWORK_KEYS, trust)
        self.features, self.steps = deserialize_components(self.description[PIPELINE_KEY], trust)
        self.components = flatten_components({"features": self.features, "steps": self.steps})
        self.pretrained_models = self._group_by_pretrained_model()
        for model in self.pretrained_models:
            entries = (self.serialized_components[name] for name in model.components)
            model.is_linked = link_models and all(map(is_linkable, entries))
        self._relocate_paths()
        _raise_if_unexportable(self._find_external_dependencies())

    @property
    def is_two_stage(self) -> bool:
        """Whether the model was fine-tuned by affectnet 0.7.0 or earlier, and has adapters for each target."""
        return any("two_stage" in member for member in self.members)

    def write(self, index_path: Path) -> None:
        """Write the index and the ensemble's weights, once the pretrained models are in the index's directory."""
        state_dict = self._checkpoint["state_dict"]
        write_export(
            index_path,
            metadata=self._create_metadata(),
            hyperparameters=self.hyperparameters,
            data_description=self._create_data_description(index_path.parent),
            state_dict={name: tensor for name, tensor in state_dict.items() if name.startswith(NETWORK_PREFIXES)},
        )

    # The next two methods list their keys explicitly, so that a new checkpoint key cannot leak training data.
    def _create_metadata(self) -> dict[str, Any]:
        metadata = self._checkpoint[METADATA_KEY]
        # An end-to-end model keeps the fingerprints of its features' settings, which init_from compares.
        features = tuple(shape if self.members else replace(shape, fingerprint="") for shape in self.spec.features)
        spec = replace(self.spec, features=features).to_dict()
        return {
            "format": metadata["format"],
            "version": metadata["version"],
            HALF_WIDTHS_KEY: metadata[HALF_WIDTHS_KEY],
            "layout": {
                "features": spec["features"],
                "targets": spec["targets"],
                "draws": spec["draws"],
                "stacks": spec["stacks"],
                "split_fingerprint": "",
            },
            "own_code": "",
            "model": metadata["model"],
            **({MEMBERS_KEY: self.members} if self.members else {}),
        }

    def _create_data_description(self, export_directory: Path) -> dict[str, Any]:
        description = self.description
        return {
            MANIFEST_OPTIONS_KEY: self._get_public_manifest_options().to_dict(),
            AUDIO_PREPROCESSING_KEY: description[AUDIO_PREPROCESSING_KEY],
            "expects_speech": description["expects_speech"],
            "clip_seconds": description["clip_seconds"],
            "short_speech_seconds": description["short_speech_seconds"],
            "center": description["center"],
            "full_precision": description["full_precision"],
            PIPELINE_KEY: self._serialized_sections,
            "revisions": self._compute_revisions(export_directory),
        }

    def _get_public_manifest_options(self) -> ManifestOptions:
        """Return the manifest options without local paths, and with ``relabel`` only for the feature columns.

        The relabelling of any other column, such as the speaker's, may name people.
        """
        options = ManifestOptions.from_dict(self.description[MANIFEST_OPTIONS_KEY]).drop_file_options()
        table_features = [shape for shape in self.spec.features if shape.is_user_table]
        feature_columns = {column.casefold() for shape in table_features for column in shape.columns}
        relabel = {name: mapping for name, mapping in options.relabel.items() if name.casefold() in feature_columns}
        return replace(options, relabel=relabel)

    def _compute_revisions(self, export_directory: Path) -> dict[str, str]:
        """Return each model's digest, commit or version, by which ``Predictor`` detects damage and changes."""
        revisions = {}
        for name, serialized in self.serialized_components.items():
            if serialized.get("stored"):
                revisions[name] = digest_file(export_directory / serialized["arguments"]["model"])
            elif serialized.get("linked"):
                revisions[name] = serialized["arguments"]["revision"]
            elif isinstance(self.components[name], Spacy):
                revisions[name] = self.description["revisions"][name]
        return revisions

    def _find_unsupported_classes(self) -> Iterator[str]:
        for name, serialized in self.serialized_components.items():
            if serialized["class"] == Trankit.stored_name:
                yield f"{name!r} (Trankit) needs its own environment and pickles. Fit with Spacy or Conllu instead."
            elif serialized["class"] == Rewrite.stored_name and serialized["arguments"].get("endpoint"):
                yield f"{name!r} (Rewrite) needs its endpoint. Fit with a local model, or put its text in the manifest."
            elif LOCAL_PATH_MARKER in serialized["class"]:
                yield f"{name!r} is a class that no other program can import. {LOCAL_OBJECT_HINT}"
        for key in NETWORK_KEYS:
            if find_local_paths(self.hyperparameters[key]):
                yield f"model.{key} is a class that no other program can import. {LOCAL_OBJECT_HINT}"

    def _group_by_pretrained_model(self) -> list[PretrainedModel]:
        """Return each distinct pretrained model once, in a subdirectory named after its first component."""
        models: dict[tuple, PretrainedModel] = {}
        for name, component in self.components.items():
            if not isinstance(component, CLASSES_WITH_PRETRAINED_MODEL):
                continue
            key = (str(component.model), getattr(component, "commit", None), getattr(component, "gates", True))
            if key not in models:
                slug = re.sub(r"[^a-z0-9]+", "_", name.removeprefix("derive.").lower())
                directory = f"{MODELS_DIRECTORY}/{slug[:MAX_DIRECTORY_NAME_LENGTH] or '_'}"
                if any(model.directory == directory for model in models.values()):
                    directory += f"-{len(models)}"
                models[key] = PretrainedModel(directory)
            models[key].components[name] = component
        return list(models.values())

    def _relocate_paths(self) -> None:
        """Point the serialized components to the export's copies of their models, and strip local directories."""
        for model in self.pretrained_models:
            for name, component in model.components.items():
                serialized = self.serialized_components[name]
                serialized.pop("linked", None)  # The source may be an export itself.
                if model.is_linked:
                    serialized["linked"] = True
                    continue
                overrides = self._get_argument_overrides(model, component)
                arguments = serialized["arguments"]
                serialized["stored"] = "model" in arguments
                arguments |= {key: value for key, value in overrides.items() if key in arguments}
                serialized["changes"] = {
                    key: value for key, value in serialized["changes"].items() if key not in overrides
                }
        for name, component in self.components.items():
            # A Lexicon's state holds its words. The others get a new file in each call, and only name the old one.
            if isinstance(component, Lexicon | FeatureTable | FrameTable | Conllu):
                serialized = self.serialized_components[name]
                serialized["arguments"] = _strip_directories(serialized["arguments"])

    def _get_argument_overrides(self, model: PretrainedModel, component: Any) -> dict[str, Any]:
        if isinstance(component, Demucs):
            return {"model": f"{model.directory}/{PRETRAINED_WEIGHTS_FILE}"}
        overrides = {"model": model.directory, "revision": None}
        return overrides | {"precision": component.float32_precision} if self.full_precision else overrides

    def _find_external_dependencies(self) -> Iterator[str]:
        """Describe each component that would still need a local file, or whose local model has changed."""
        revisions = self.description["revisions"]
        for name, serialized in self.serialized_components.items():
            component = self.components[name]
            subject = f"{name!r} ({serialized['class']})"
            stored_values = [serialized["arguments"], serialized["changes"], serialized["state"]]
            has_exported_model = serialized.get("stored") or serialized.get("linked")
            if isinstance(component, Spacy) and Path(component.model).is_dir():
                yield f"{subject} reads a pipeline from a directory. Install it as a package, and fit with its name."
            elif isinstance(component, Pretrained) and not (has_exported_model or isinstance(component, Spacy)):
                yield f"{subject} loads its model with custom code. Use a built-in class, or share the checkpoint."
            elif path := next(_iter_local_paths(stored_values), None):
                yield f"{subject} reads {path}. Return what it needs from its get_state(), or share the checkpoint."
            elif isinstance(component, Pretrained) and has_local_model_changed(
                component.model, revisions.get(name, "")
            ):
                yield f"{subject}: {ChangedModelError(component.model)}"
        for key, value in self.hyperparameters.items():
            if path := next(_iter_local_paths(value), None):
                yield f"model.{key} reads {path}. Pass it numbers or strings instead, or share the checkpoint."


def _raise_if_unexportable(reasons: Iterable[str]) -> None:
    if lines := "".join(f"\n  {reason}" for reason in reasons):
        raise InputError(f"The model cannot be exported:{lines}")


def _strip_directories(value: Any) -> Any:
    """Replace each local path in a serialized ``value`` by its file name."""
    if isinstance(value, str) and _is_local_path(value):
        return Path(value).name
    if not isinstance(value, dict):
        return value
    if "__path__" in value:
        return Path(value["__path__"]).name
    return {key: _strip_directories(item) for key, item in value.items()}


def _iter_local_paths(value: Any) -> Iterator[str]:
    """Yield the local paths in a serialized ``value``."""
    if isinstance(value, str) and _is_local_path(value):
        yield value
    elif isinstance(value, dict):
        if "__path__" in value:
            yield value["__path__"]
        yield from _iter_local_paths(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iter_local_paths(item)


def _is_local_path(text: str) -> bool:
    # A string such as "/a" is more likely a label or a pattern than a path.
    return Path(text).is_absolute() and len(Path(text).parts) > 2
