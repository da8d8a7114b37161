"""The inputs and encoder passes of an ONNX graph, and the models that a graph cannot represent.

This module imports no ONNX package, so it can report unsupported models before the extra is required.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from affectnet.errors import InputError
from affectnet.features import SpeechEncoder, TextEncoder
from affectnet.features.pipeline.config import deserialize_components
from affectnet.features.speech_backbones import BACKBONES, SpeechBackbone
from affectnet.features.vad.detection import AudioPreprocessingConfig
from affectnet.inference.export.contents import ExportContents
from affectnet.inference.short_clips import ShortClipRule
from affectnet.inference.trained_model import load_ensemble
from affectnet.io.audio.decoding import SAMPLE_RATE
from affectnet.io.downloads import CONFIG_FILE
from affectnet.io.pretrained import load_model_json
from affectnet.runs.checkpoints import DATA_KEY
from affectnet.runs.exports import MODELS_DIRECTORY
from affectnet.runs.schemas import AUDIO_PREPROCESSING_KEY, PIPELINE_KEY
from affectnet.runtime.extras import require_extra

AUDIO_INPUT = "audio"
TOKEN_IDS_INPUT = "input_ids"


def require_onnx_support(contents: ExportContents) -> None:
    """Raise an ``InputError`` if a graph cannot represent the model, or the ONNX packages are not installed."""
    if reasons := "".join(f"\n  {reason}" for reason in _find_unsupported_parts(contents)):
        raise InputError(
            f"An ONNX graph cannot represent this model:{reasons}\nIt supports SpeechEncoder (Whisper and the wav2vec2 "
            "family) on one audio column, and TextEncoder. Export without --onnx, or fit a model with only those."
        )
    require_extra("onnx", required_by="--onnx")


def _find_unsupported_parts(contents: ExportContents) -> Iterator[str]:
    audio_columns = [feature.input for feature in contents.features.values() if isinstance(feature, SpeechEncoder)]
    for name, feature in contents.features.items():
        if type(feature) not in {SpeechEncoder, TextEncoder}:
            yield f"the feature {name!r} is {type(feature).__name__}"
        elif isinstance(feature, TextEncoder) and feature.context_turns:
            yield f"the feature {name!r} reads earlier turns, but a graph takes one text"
        elif feature.input in contents.steps:
            step_class = type(contents.steps[feature.input]).__name__
            yield f"the feature {name!r} reads the step {feature.input!r} ({step_class})"
        elif isinstance(feature, SpeechEncoder):
            model_type = load_model_json(feature.model, feature.commit, CONFIG_FILE).get("model_type")
            if model_type in BACKBONES and BACKBONES[model_type].pool_for_tracing is SpeechBackbone.pool_for_tracing:
                yield f"the feature {name!r} is a {model_type} model"
            elif feature.input != audio_columns[0]:
                yield f"the feature {name!r} reads a second audio column, {feature.input!r}"
    if contents.is_two_stage:
        yield "it was fine-tuned by affectnet 0.7.0 or earlier, which trained other adapters for each target"
    if centering := contents.description["center"]:
        yield f"data.center needs all of a {centering['by']}'s clips, but a graph takes one clip"
    for target in contents.spec.targets:
        if target.name == AUDIO_INPUT or target.name.startswith(TOKEN_IDS_INPUT):
            yield f"the target {target.name!r} has the name of a graph input"


@dataclass(frozen=True)
class EncoderPass:
    """One forward pass of an encoder in the graph.

    Attributes:
        input_name: The graph input that it reads.
        features: The features that it computes, by name. They differ only in their layer.
    """

    input_name: str
    features: dict[str, Any]

    @property
    def encoder(self) -> Any:
        return next(iter(self.features.values()))

    @property
    def reads_audio(self) -> bool:
        return self.input_name == AUDIO_INPUT

    @property
    def model_directory(self) -> str:
        """The encoder's subdirectory, relative to the export."""
        return f"{MODELS_DIRECTORY}/{Path(self.encoder.model).name}"


class OnnxPlan:
    """The parts of an export that its ONNX graph is built from.

    Args:
        checkpoint: The export, as ``load_checkpoint`` returns it.
        trust: Allow the export to import a custom fusion module or head.

    Attributes:
        passes: The encoders, grouped by the frozen forward pass that pools them.
        sequence_inputs: By name, the graph input of each feature that an end-to-end trunk embeds.
        window_samples: The longest waveform that the trunk embeds at once, or None if it reads no audio.
    """

    def __init__(self, checkpoint: dict[str, Any], trust: bool) -> None:
        self.hyperparameters: dict[str, Any] = checkpoint["hyper_parameters"]
        description = checkpoint[DATA_KEY]
        self.audio_preprocessing = AudioPreprocessingConfig.from_dict(description[AUDIO_PREPROCESSING_KEY])
        self.expects_speech: bool = description["expects_speech"]
        self.short_clip_rule = ShortClipRule(description["short_speech_seconds"])
        self.features, _ = deserialize_components(description[PIPELINE_KEY], trust)
        self.ensemble = load_ensemble(checkpoint, self.features, None, trust, torch.device("cpu"))
        self.spec = self.ensemble.ensemble_spec
        self.passes = _group_into_passes(self.features)
        self.sequence_inputs = {
            name: encoder_pass.input_name
            for encoder_pass in self.passes
            for name in encoder_pass.features
            if name in self.ensemble.max_lengths
        }
        window_lengths = set(filter(None, self.ensemble.max_lengths.values()))
        if len(window_lengths) > 1:
            raise InputError(
                "An ONNX graph cannot represent speech encoders with different windows. Export without --onnx, or fit "
                f"with model.max_seconds of at most {min(window_lengths) / SAMPLE_RATE:g}."
            )
        self.window_samples = min(window_lengths, default=None)


def _group_into_passes(features: dict[str, Any]) -> list[EncoderPass]:
    """Group the features that differ only in their layer, and stop each group's encoder at the highest of these."""
    groups: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, feature in features.items():
        settings = feature.get_checkpoint_arguments() | feature.get_checkpoint_attributes() | {"layer": None}
        groups[json.dumps(settings, sort_keys=True)][name] = feature
    text_pass_count = sum(isinstance(next(iter(group.values())), TextEncoder) for group in groups.values())

    passes = []
    for group in groups.values():
        first_name, encoder = next(iter(group.items()))
        if isinstance(encoder, TextEncoder):
            input_name = TOKEN_IDS_INPUT if text_pass_count == 1 else f"{TOKEN_IDS_INPUT}_{first_name}"
        else:
            input_name = AUDIO_INPUT
        layers = [feature.layer for feature in group.values()]
        encoder.max_layer = max(layers) if all(isinstance(layer, int) for layer in layers) else None
        passes.append(EncoderPass(input_name, group))
    return passes
