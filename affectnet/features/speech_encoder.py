"""Utterance embeddings from pretrained speech models."""

import math
import re
from collections.abc import Sequence
from itertools import islice
from typing import Any, Literal, override

import numpy as np
import torch

from affectnet.errors import InputError
from affectnet.features.base import AudioExtractor, Layer
from affectnet.features.encoder import Encoder, TrainableLayers
from affectnet.features.pooling import LayerPooler
from affectnet.features.speech_backbones import BACKBONES, SpeechBackbone
from affectnet.features.whisper_network import load_whisper_network
from affectnet.io.audio.decoding import SAMPLE_RATE
from affectnet.io.config.arguments import coerce_arguments
from affectnet.io.downloads import CONFIG_FILE, get_model_file
from affectnet.io.pretrained import (
    OPTIONAL_WEIGHTS,
    WeightMismatchError,
    load_frozen_model,
    load_preprocessor,
    wrap_model_errors,
)
from affectnet.runtime.inference import EncoderPrecision

_GATE_WEIGHTS = re.compile(r"\.gate_bb_linear\.")
_BLOCK_WEIGHTS = re.compile(r"(^|\.)encoder\.layers\.")


class SpeechEncoder(Encoder[np.ndarray], AudioExtractor, stored_name="SpeechEncoder"):
    """Time-pooled hidden states of a wav2vec2, HuBERT, ExHuBERT, WavLM, data2vec, w2v-BERT or Whisper model.

    Args:
        model: A model name on the Hugging Face hub, or a local directory.
        layer: A layer index (0 is the input of the first block), last, or all for a learned weighted sum of the layers.
        input: The audio column.
        full_window: Pad each clip to Whisper's 30 s training window. Several times slower. Other models ignore it.
        precision: full, half, int8 (for x86 CPUs), int8_weights (the weights of int8, multiplied in float32), or auto,
            which is half for models of at least 50 million parameters on a GPU or on a CPU with fast bfloat16.
        revision: A branch, tag or commit of the model.
        gates: If false, run ExHuBERT as standard HuBERT without its gates and their skip connections, as AutoModel
            loads it and as the FinnAffect study did. Other models ignore it.
        pooling: mean, or mean_std for statistics pooling, which concatenates the mean and the standard deviation.
        trainable_layers: The number of top blocks that EndToEndModel trains, or all for every block up to layer.
        max_frames_gb: The disk budget in GB for the frozen blocks' hidden states. If they are larger, EndToEndModel
            recomputes them in every epoch instead of caching them.
    """

    @coerce_arguments
    def __init__(
        self,
        model: str,
        layer: Layer = "all",
        input: str = "audio",
        full_window: bool = False,
        precision: EncoderPrecision = "auto",
        revision: str | None = None,
        gates: bool = True,
        pooling: Literal["mean", "mean_std"] = "mean",
        trainable_layers: TrainableLayers = 0,
        max_frames_gb: float = 20.0,
    ) -> None:
        super().__init__(model, layer, input, precision, revision, trainable_layers, max_frames_gb)
        if full_window and trainable_layers:
            raise InputError(
                f"full_window cannot be combined with trainable_layers={trainable_layers}, because training runs "
                "on unpadded clips. Remove full_window."
            )
        self.full_window = full_window
        self.gates = gates
        self.pooling = pooling

    @property
    def backbone(self) -> SpeechBackbone:
        """The loaded model."""
        return self._backbone

    @override
    def get_cache_settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {"full_window": self.full_window, "precision": self.precision}
        # The defaults are omitted, so that they match the entries that were cached before these arguments existed.
        if not self.gates:
            settings["gates"] = self.gates
        if self.pooling != "mean":
            settings["pooling"] = self.pooling
        return settings

    @override
    def load(self, device: torch.device) -> None:
        network: Any = None
        if self.precision == "int8" and (network := load_whisper_network(self.model, self.commit, self.max_layer)):
            preprocessor = load_preprocessor(self.model, self.commit)
        else:
            network, preprocessor = self.load_network_and_preprocessor()
        if preprocessor.sampling_rate != SAMPLE_RATE:
            raise InputError(f"{self.model} needs {preprocessor.sampling_rate} Hz audio. Choose a 16 kHz model.")
        self.runtime = self.select_runtime(network, device)
        pooler = LayerPooler(network.encoder.layers, self.max_layer, self.model, include_std=self.pooling == "mean_std")
        backbone_class = BACKBONES[network.config.model_type]
        self._backbone: SpeechBackbone = backbone_class(network, preprocessor, self.runtime, pooler, self.full_window)

    @override
    def unload(self) -> None:
        del self._backbone

    def load_network_and_preprocessor(self) -> tuple[Any, Any]:
        """Load the unmodified network and its transformers feature extractor."""
        from transformers import AutoModel, PreTrainedConfig

        with wrap_model_errors(self.model):
            config, _ = PreTrainedConfig.get_config_dict(get_model_file(self.model, self.commit, CONFIG_FILE).parent)
        model_type = config.get("model_type", "")
        if "exhubert" in f"{model_type} {config.get('architectures')} {config.get('auto_map')}".lower():
            return self._load_exhubert(config)
        if model_type not in BACKBONES:
            raise InputError(f"{self.model} is a {model_type} model, but SpeechEncoder takes: {', '.join(BACKBONES)}.")
        try:
            network = load_frozen_model(AutoModel, self.model, self.commit, OPTIONAL_WEIGHTS)
        except WeightMismatchError as error:
            # Some ExHuBERT models have a standard HuBERT config, and differ only in their weights.
            if any(map(_GATE_WEIGHTS.search, error.weight_names)):
                return self._load_exhubert(config)
            raise
        return network, load_preprocessor(self.model, self.commit)

    @override
    def extract(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        # Long clips are split evenly into windows, because attention is quadratic.
        windows_by_clip = [np.array_split(clip, math.ceil(clip.size / self._backbone.max_samples)) for clip in inputs]
        windows = [window for clip_windows in windows_by_clip for window in clip_windows]
        vectors = iter(self._pool_windows(windows))
        return [_average_windows(list(islice(vectors, len(clip_windows)))) for clip_windows in windows_by_clip]

    def _load_exhubert(self, config_dict: dict[str, Any]) -> tuple[Any, Any]:
        from transformers import HubertConfig, HubertModel, Wav2Vec2FeatureExtractor

        from affectnet.features.exhubert import ExHubertModel

        config = HubertConfig.from_dict(config_dict | {"model_type": "hubert"})
        model_class, unused_weights = (ExHubertModel, None) if self.gates else (HubertModel, _BLOCK_WEIGHTS)
        network = load_frozen_model(
            model_class, self.model, self.commit, OPTIONAL_WEIGHTS, unused_weights, config=config
        )
        # Its authors use HuBERT's preprocessor, which only standardises the waveform.
        return network, Wav2Vec2FeatureExtractor()

    def _pool_windows(self, windows: list[np.ndarray]) -> list[np.ndarray]:
        frame_counts = [self._backbone.count_frames(window.size) for window in windows]
        if not self.runtime.has_int8_activations:
            return self.runtime.map_batches(windows, frame_counts, self._pool_batch)
        # Even clips with equal frame counts differ in their padding, so int8 encodes one at a time.
        if self._backbone.is_thread_safe:
            return self.runtime.map_in_threads(windows, self._pool_batch)
        return self.runtime.map_batches(windows, frame_counts, self._pool_batch, max_positions=1)

    def _pool_batch(self, windows: list[np.ndarray]) -> list[np.ndarray]:
        return list(self._backbone.pool_batch(windows).cpu().numpy())


def _average_windows(vectors: list[np.ndarray]) -> np.ndarray:
    return vectors[0] if len(vectors) == 1 else np.mean(vectors, 0)
