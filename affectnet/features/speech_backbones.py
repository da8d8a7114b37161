"""Batched inference for each speech architecture, such that a clip's embedding does not depend on its batch."""

import math
from abc import ABC, abstractmethod
from typing import Any, override

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from affectnet.derive.whisper import encoder as whisper_encoder
from affectnet.derive.whisper.encoder import SAMPLES_PER_FRAME
from affectnet.features.pooling import LayerPooler, get_traced_length
from affectnet.features.wav2vec2_convolutions import UnpaddedFeatureEncoder, replace_position_convolution
from affectnet.io.audio.decoding import SAMPLE_RATE
from affectnet.runtime.inference import InferenceRuntime
from affectnet.runtime.tensors import PaddedSequences, create_additive_mask, create_length_mask, move_to_device

# The constant that Wav2Vec2FeatureExtractor adds to the variance.
VARIANCE_EPSILON = 1e-7


class SpeechBackbone(ABC):
    """A loaded speech model with its preprocessor and pooler.

    Attributes:
        max_samples: The longest input of one forward pass. Longer clips are split into windows.
        is_thread_safe: Whether several threads may call ``pool_batch`` at once.
    """

    max_samples = 60 * SAMPLE_RATE
    is_thread_safe = False

    def __init__(
        self, network: Any, preprocessor: Any, runtime: InferenceRuntime, pooler: LayerPooler, full_window: bool
    ) -> None:
        self.network = runtime.prepare_network(self._get_encoder(network))
        self.preprocessor = preprocessor
        self.device = runtime.device
        self.pooler = pooler
        self.full_window = full_window

    @abstractmethod
    def pool_batch(self, waveforms: list[np.ndarray]) -> Tensor:
        """Encode ``waveforms``, and return their pooled layers [clips, layers, width]."""

    def pool_for_tracing(self, waveform: Tensor) -> Tensor:
        """Map ``waveform`` [samples] to [1, layers, width], in operations that ONNX supports for any length."""
        raise NotImplementedError

    def count_frames(self, sample_count: int) -> int:
        """Return the approximate number of frames that a clip occupies in a batch."""
        return math.ceil(sample_count / SAMPLES_PER_FRAME)

    def _get_encoder(self, network: Any) -> Any:
        """Return the part of ``network`` that computes the hidden states."""
        # An adapter follows the last block, and only shortens the sequence for a decoder.
        network.adapter = None
        return network

    def _pool_padded(self, inputs: list[Tensor], frame_counts: list[int]) -> Tensor:
        padded = pad_sequence(inputs, batch_first=True).to(self.device)
        mask = create_length_mask([len(clip) for clip in inputs], padded.shape[1], self.device).long()
        return self.pooler.pool_layers(
            lambda: self.network(padded, attention_mask=mask).last_hidden_state, frame_counts
        )


class Wav2Vec2Backbone(SpeechBackbone):
    """wav2vec2, HuBERT, WavLM and data2vec: convolutions over the waveform, followed by a transformer."""

    min_samples = 400

    @override
    def pool_batch(self, waveforms: list[np.ndarray]) -> Tensor:
        config = self.network.config
        if is_padding_unsafe(config) and len(waveforms) > 1:
            return torch.cat([self.pool_batch([waveform]) for waveform in waveforms])
        clips = [self._normalize_waveform(_pad_to_length(waveform, self.min_samples)) for waveform in waveforms]
        self.network.feature_extractor.sample_counts = [len(clip) for clip in clips]
        return self._pool_padded(clips, [count_convolution_frames(config, len(clip)) for clip in clips])

    @override
    def pool_for_tracing(self, waveform: Tensor) -> Tensor:
        clip = preprocess_for_tracing(waveform, self.preprocessor)
        frame_count = count_convolution_frames(self.network.config, get_traced_length(clip))
        return self.pooler.pool_layers(lambda: self.network(clip[None]).last_hidden_state, frame_count)

    @override
    def _get_encoder(self, network: Any) -> Any:
        network.feature_extractor = UnpaddedFeatureEncoder(network.feature_extractor)
        replace_position_convolution(network.encoder.pos_conv_embed)
        return super()._get_encoder(network)

    def _normalize_waveform(self, waveform: np.ndarray) -> Tensor:
        """Standardise ``waveform`` as the preprocessor would. Calling it takes longer than encoding on a GPU."""
        if self.preprocessor.do_normalize:
            waveform = (waveform - waveform.mean()) / np.sqrt(waveform.var() + VARIANCE_EPSILON)
        return torch.from_numpy(waveform)


class W2vBertBackbone(SpeechBackbone):
    """w2v-BERT: stacked filterbank frames, followed by a conformer."""

    min_samples = 560

    @override
    def pool_batch(self, waveforms: list[np.ndarray]) -> Tensor:
        options = {"sampling_rate": SAMPLE_RATE, "return_tensors": "pt", "return_attention_mask": True}
        with torch.autocast("cpu", enabled=False):
            outputs = [self.preprocessor(_pad_to_length(clip, self.min_samples), **options) for clip in waveforms]
        filterbanks = [output.input_features[0, : int(output.attention_mask.sum())] for output in outputs]
        return self._pool_padded(filterbanks, [len(filterbank) for filterbank in filterbanks])


class WhisperBackbone(SpeechBackbone):
    """Whisper: a log-mel spectrogram, followed by the transformer encoder."""

    max_samples = 30 * SAMPLE_RATE
    is_thread_safe = True

    @override
    def count_frames(self, sample_count: int) -> int:
        return super().count_frames(self.max_samples if self.full_window else sample_count)

    @override
    def pool_batch(self, waveforms: list[np.ndarray]) -> Tensor:
        window_lengths = [self.count_frames(waveform.size) for waveform in waveforms]
        clips = PaddedSequences.from_sequences([torch.from_numpy(waveform) for waveform in waveforms])
        mels = whisper_encoder.compute_log_mels(
            self.preprocessor, move_to_device(clips.values, self.device), window_lengths
        )
        embeddings = whisper_encoder.embed_log_mels(self.network, mels, window_lengths)
        frame_counts = [math.ceil(waveform.size / SAMPLES_PER_FRAME) for waveform in waveforms]
        mask = create_length_mask(frame_counts, embeddings.shape[1], self.device)
        attention_mask = None if self.full_window or len(waveforms) == 1 else create_additive_mask(mask)
        return self.pooler.pool_layers(
            lambda: whisper_encoder.run_blocks(self.network, embeddings, attention_mask), frame_counts
        )

    @override
    def pool_for_tracing(self, waveform: Tensor) -> Tensor:
        frame_count = (get_traced_length(waveform) + SAMPLES_PER_FRAME - 1) // SAMPLES_PER_FRAME
        window_length = self.count_frames(self.max_samples) if self.full_window else frame_count
        mels = whisper_encoder.compute_traceable_log_mels(self.preprocessor, waveform, window_length)
        embeddings = whisper_encoder.embed_log_mels(self.network, mels)
        return self.pooler.pool_layers(lambda: whisper_encoder.run_blocks(self.network, embeddings), frame_count)

    @override
    def _get_encoder(self, network: Any) -> Any:
        return network.encoder


def is_padding_unsafe(config: Any) -> bool:
    """Return whether a wav2vec2 variant's position embedding maps padding to non-zero values and convolves over it."""
    return config.model_type == "data2vec-audio" or (config.model_type == "hubert" and config.conv_pos_batch_norm)


def count_convolution_frames(config: Any, sample_count: Any) -> Any:
    """Return the exact output length of wav2vec2's convolutions. ``sample_count`` is a tensor during tracing."""
    length = sample_count
    for kernel_size, stride in zip(config.conv_kernel, config.conv_stride, strict=True):
        length = (length - kernel_size) // stride + 1
    return length


def preprocess_for_tracing(waveform: Tensor, preprocessor: Any) -> Tensor:
    """Pad and standardise ``waveform`` [samples] for wav2vec2, in operations that ONNX supports for any length."""
    padding: Any = (Wav2Vec2Backbone.min_samples - get_traced_length(waveform)).clamp(min=0)
    clip = F.pad(waveform, (0, padding))
    if not preprocessor.do_normalize:
        return clip
    centered = clip.double() - clip.double().mean()  # onnxruntime's long sums lose accuracy in float32.
    return (centered / (centered.square().mean() + VARIANCE_EPSILON).sqrt()).float()


def _pad_to_length(waveform: np.ndarray, min_samples: int) -> np.ndarray:
    return waveform if waveform.size >= min_samples else np.pad(waveform, (0, min_samples - waveform.size))


# By the model_type of a transformers config.
BACKBONES: dict[str, type[SpeechBackbone]] = {
    "wav2vec2": Wav2Vec2Backbone,
    "hubert": Wav2Vec2Backbone,
    "wavlm": Wav2Vec2Backbone,
    "data2vec-audio": Wav2Vec2Backbone,
    "wav2vec2-bert": W2vBertBackbone,
    "whisper": WhisperBackbone,
}
