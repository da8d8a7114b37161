"""The parts of a checkpoint that inference uses, instantiated once and kept between calls."""

import copy
import logging
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from affectnet.data.spec import CenteringStatistics
from affectnet.derive import Whisper
from affectnet.errors import InputError
from affectnet.features import Feature
from affectnet.features.encoder import Encoder
from affectnet.features.pipeline.cached_operation import PersistentLoader, disable_transformers_progress, use_loaders
from affectnet.features.pipeline.config import (
    PipelineConfig,
    build_pipeline_config,
    deserialize_components,
)
from affectnet.features.tokenization import TruncatingTokenizer
from affectnet.features.vad.detection import AudioPreprocessingConfig
from affectnet.io.cache import digest_file
from affectnet.io.config.class_paths import LocalPath, bind_local_paths
from affectnet.io.manifest_options import ManifestOptions
from affectnet.io.operation import Operation
from affectnet.io.pretrained import Pretrained
from affectnet.io.tables.table import InMemoryTable, TableSource, digest_table
from affectnet.models.custom_components import NETWORK_KEYS, require_trusted_components
from affectnet.models.ensemble import Ensemble, StackedEnsemble
from affectnet.runs.checkpoints import DATA_KEY, MEMBERS_KEY, METADATA_KEY
from affectnet.runs.schemas import AUDIO_PREPROCESSING_KEY, MANIFEST_OPTIONS_KEY, PIPELINE_KEY, StoredDataDescription

log = logging.getLogger(__name__)

# The output column of `transcribe`, for a model that reads no text.
TRANSCRIPT_COLUMN = "text"
# The duration quantiles of typical utterances. They segment the recordings that are transcribed for a text model.
DEFAULT_CLIP_SECONDS = (1.5, 4.0, 10.0)


class ChangedModelError(InputError):
    """The files of a local pretrained model differ from those that the checkpoint was trained with."""

    def __init__(self, model: str) -> None:
        super().__init__(f"{model} has changed since the model was trained. Restore it, or fit again.")


def has_local_model_changed(model: str, trained_revision: str) -> bool:
    """Return whether ``model`` is a local directory whose digest is no longer ``trained_revision``."""
    path = Path(model)  # A checkpoint stores a local model by its absolute path.
    return path.is_absolute() and (not path.is_dir() or digest_file(path) != trained_revision)


def load_ensemble(
    checkpoint: Mapping[str, Any], features: Mapping[str, Feature], fold: int | None, trust: bool, device: torch.device
) -> Ensemble:
    """Build the members of a checkpoint or an export, in evaluation mode.

    Args:
        checkpoint: The result of ``load_checkpoint``.
        features: Its features by name.
        fold: Use only the members of this fold.
        trust: Allow the checkpoint to import a custom fusion module or head.
        device: The device of an end-to-end model's networks.
    """
    require_trusted_components(checkpoint["hyper_parameters"], NETWORK_KEYS, trust)
    if MEMBERS_KEY not in checkpoint[METADATA_KEY]:
        return StackedEnsemble.from_checkpoint(checkpoint, fold)
    from affectnet.models.end_to_end.ensemble import EndToEndEnsemble

    # The pipeline checks the revisions only later, when a changed model might have been loaded and then restored.
    for name, revision in checkpoint[DATA_KEY]["revisions"].items():
        if isinstance(feature := features.get(name), Encoder) and has_local_model_changed(feature.model, revision):
            raise ChangedModelError(feature.model)
    with disable_transformers_progress():
        return EndToEndEnsemble(checkpoint, features, fold, device)


class TrainedModel:
    """The ensemble of a checkpoint, with its feature extractors and preprocessing steps.

    Args:
        checkpoint: The result of ``load_checkpoint``.
        fold: Use only the ensemble members of this fold.
        trust: Allow the checkpoint to import custom classes and to contact an endpoint.
        local_paths: The classes that the checkpoint names and that exist only in this process.
        device: The device of an end-to-end model's networks.

    Attributes:
        learned_columns: By feature, the columns of the user's tables that had values in training.
    """

    def __init__(
        self,
        checkpoint: dict[str, Any],
        fold: int | None,
        trust: bool,
        local_paths: Mapping[str, LocalPath],
        device: torch.device,
    ) -> None:
        self.description: StoredDataDescription = checkpoint[DATA_KEY]
        self.centering = CenteringStatistics.from_description(self.description)
        self.manifest_options = ManifestOptions.from_dict(self.description[MANIFEST_OPTIONS_KEY])
        self._audio_preprocessing = AudioPreprocessingConfig.from_dict(self.description[AUDIO_PREPROCESSING_KEY])
        self._features, self._steps = deserialize_components(self.description[PIPELINE_KEY], trust, local_paths)
        if self.description["full_precision"]:
            for feature in self._features.values():
                if isinstance(feature, Pretrained):
                    feature.auto_precision = "full"

        checkpoint = checkpoint | {"hyper_parameters": bind_local_paths(checkpoint["hyper_parameters"], local_paths)}
        self.ensemble = load_ensemble(checkpoint, self._features, fold, trust, device)
        self.spec = self.ensemble.ensemble_spec
        self.learned_columns = self.ensemble.find_learned_columns()
        self._warn_about_missing_intervals()

        components = [*self._features.values(), *self._steps.values()]
        self._loaders = [PersistentLoader(component) for component in components if isinstance(component, Operation)]
        # This holds at most one loader, by Whisper model and language.
        self._transcribers: dict[tuple[str, str | None], PersistentLoader] = {}
        # Unloading also stops the worker process of a step such as Trankit.
        weakref.finalize(self, _release_loaders, self._loaders, self._transcribers)

        if "audio" not in self.create_pipeline_config().input_columns.values():
            self.description["clip_seconds"] = DEFAULT_CLIP_SECONDS

    def find_training_options(self, source: TableSource | None) -> ManifestOptions | None:
        """Return the options that ``source`` was read with in training, or None if it is not a training manifest."""
        if source is None or not (isinstance(source, InMemoryTable) or source.is_file()):
            return None
        options_by_digest = {self.description["manifest"]: self.description[MANIFEST_OPTIONS_KEY]}
        options_by_digest |= self.description["corpora"]
        stored_options = options_by_digest.get(digest_table(source))
        return ManifestOptions.from_dict(stored_options) if stored_options else None

    def create_pipeline_config(self, transcribe: str | None = None, language: str | None = None) -> PipelineConfig:
        """Return the pipeline for one call. Its table readers are copies, so the caller may point them to other files.

        Args:
            transcribe: A Whisper model that produces every text input. If there is none, it only adds a transcript.
            language: The language to transcribe.
        """
        if language and not transcribe:
            raise InputError(f"`language` applies only together with `transcribe`, got only language={language!r}.")
        features, steps = _copy_table_readers(self._features), _copy_table_readers(self._steps)
        config = build_pipeline_config(features, steps, self._audio_preprocessing)
        if not transcribe:
            return config
        for column, kind in config.input_columns.items():
            if kind == "text":
                steps[column] = self._get_transcriber(str(transcribe), language)
        config = build_pipeline_config(features, steps, self._audio_preprocessing)
        if any(step.writes == "text" for step in config.steps.values()):
            return config
        steps[TRANSCRIPT_COLUMN] = self._get_transcriber(str(transcribe), language)
        return build_pipeline_config(features, steps, self._audio_preprocessing, extra_steps=[TRANSCRIPT_COLUMN])

    @contextmanager
    def keep_models_loaded(self) -> Iterator[None]:
        """Make the pipelines in this context reuse the loaded pretrained models, and leave them loaded afterwards."""
        loaders = [*self._loaders, *self._transcribers.values()]
        try:
            with use_loaders(loaders):
                yield
        except ChangedModelError:
            _release_loaders(self._loaders, self._transcribers)  # The next call reads the model's files again.
            raise
        finally:
            # A tokenizer would otherwise report its truncated texts only when it is unloaded, and keep them until then.
            for loader in loaders:
                for attribute in vars(loader.operation).values():
                    if isinstance(attribute, TruncatingTokenizer):
                        attribute.log_truncations()

    def _warn_about_missing_intervals(self) -> None:
        for target in self.spec.targets:
            if not target.classes and target.name not in self.ensemble.half_widths:
                log.warning(
                    f"{target.name}_low and {target.name}_high are empty: the model predates affectnet 0.6.0, or had "
                    "fewer than 9 held-out ratings. Run fit again to calibrate the interval."
                )

    def _get_transcriber(self, model: str, language: str | None) -> Operation:
        """Return the Whisper step for these arguments, and unload that of any other."""
        if (model, language) not in self._transcribers:
            _release_loaders([], self._transcribers)
            name, _, revision = (model, "", "") if Path(model).is_dir() else model.partition("@")
            self._transcribers[model, language] = PersistentLoader(Whisper(name, language, revision=revision or None))
        return self._transcribers[model, language].operation


def _copy_table_readers(components: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: component if isinstance(component, Operation) else copy.copy(component)
        for name, component in components.items()
    }


def _release_loaders(loaders: list[PersistentLoader], transcribers: dict[Any, PersistentLoader]) -> None:
    for loader in (*loaders, *transcribers.values()):
        loader.release()
    transcribers.clear()
