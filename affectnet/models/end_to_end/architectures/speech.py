"""The speech architectures. They compute their spectrograms in batches, on the device of the waveforms."""

import copy
import math
from typing import Any, override

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from affectnet.derive.whisper import encoder as whisper_encoder
from affectnet.derive.whisper.encoder import SAMPLES_PER_FRAME
from affectnet.features.pooling import get_traced_length
from affectnet.features.speech_backbones import (
    VARIANCE_EPSILON,
    W2vBertBackbone,
    Wav2Vec2Backbone,
    WhisperBackbone,
    count_convolution_frames,
    is_padding_unsafe,
    preprocess_for_tracing,
)
from affectnet.features.wav2vec2_convolutions import UnpaddedFeatureEncoder, replace_position_convolution
from affectnet.models.end_to_end.architectures.base import Architecture
from affectnet.runtime.tensors import PaddedSequences, create_length_mask, move_to_device


class WhisperArchitecture(Architecture):
    """Whisper's encoder, without padding to 30 s."""

    max_samples = WhisperBackbone.max_samples
    supports_packing = True

    def __init__(self, network: Any, preprocessor: Any) -> None:
        super().__init__(network.config)
        self.preprocessor = preprocessor
        self.conv1, self.conv2 = network.encoder.conv1, network.encoder.conv2
        self.embed_positions = network.encoder.embed_positions
        self.final_norm = network.encoder.layer_norm

    @override
    def count_positions(self, length: int) -> int:
        return math.ceil(length / SAMPLES_PER_FRAME)

    @override
    def embed(self, inputs: PaddedSequences) -> Tensor:
        frame_counts = list(map(self.count_positions, inputs.lengths))
        mels = whisper_encoder.compute_log_mels(self.preprocessor, inputs.values, frame_counts)
        return whisper_encoder.embed_log_mels(self, mels, frame_counts)

    @override
    def embed_for_tracing(self, values: Tensor) -> Tensor:
        frame_count = (get_traced_length(values) + SAMPLES_PER_FRAME - 1) // SAMPLES_PER_FRAME
        mels = whisper_encoder.compute_traceable_log_mels(self.preprocessor, values, frame_count)
        return whisper_encoder.embed_log_mels(self, mels)


class Wav2Vec2Architecture(Architecture):
    """wav2vec2, HuBERT, ExHuBERT and data2vec."""

    max_samples = Wav2Vec2Backbone.max_samples
    supports_packing = True

    def __init__(self, network: Any, preprocessor: Any) -> None:
        super().__init__(network.config)
        self.preprocessor = preprocessor
        self.feature_encoder = UnpaddedFeatureEncoder(network.feature_extractor)
        self.feature_projection = network.feature_projection
        self.position_embedding = network.encoder.pos_conv_embed
        replace_position_convolution(self.position_embedding)
        self.input_norm: nn.Module = network.encoder.layer_norm
        if "StableLayerNorm" in type(network.encoder).__name__:  # A pre-norm encoder normalises after its last block.
            self.input_norm, self.final_norm = nn.Identity(), self.input_norm

    @override
    def count_positions(self, length: int) -> int:
        return count_convolution_frames(self.config, max(length, Wav2Vec2Backbone.min_samples))

    @override
    def embed(self, inputs: PaddedSequences) -> Tensor:
        waveforms = _pad_to_min_length(inputs, Wav2Vec2Backbone.min_samples)
        self.feature_encoder.sample_counts = waveforms.lengths
        frames = self._encode_samples(_standardize(waveforms) if self.preprocessor.do_normalize else waveforms.values)
        frame_counts = list(map(self.count_positions, inputs.lengths))
        if is_padding_unsafe(self.config):
            clips = [clip[None, :frame_count] for clip, frame_count in zip(frames, frame_counts, strict=True)]
            return pad_sequence([self._add_positions(clip)[0] for clip in clips], batch_first=True)
        mask = create_length_mask(frame_counts, frames.shape[1], frames.device)
        return self._add_positions(frames.masked_fill(~mask[..., None], 0))

    @override
    def embed_for_tracing(self, values: Tensor) -> Tensor:
        return self._add_positions(self._encode_samples(preprocess_for_tracing(values, self.preprocessor)[None]))

    def _encode_samples(self, waveforms: Tensor) -> Tensor:
        projected = self.feature_projection(self.feature_encoder(waveforms).transpose(1, 2))
        return projected[0] if isinstance(projected, tuple) else projected

    def _add_positions(self, frames: Tensor) -> Tensor:
        return self.input_norm(frames + self.position_embedding(frames))


class WavLMArchitecture(Wav2Vec2Architecture):
    """WavLM, whose blocks share a relative position bias. Its embedding moves out of the first block, and is frozen."""

    supports_packing = False

    def __init__(self, network: Any, preprocessor: Any) -> None:
        super().__init__(network, preprocessor)
        first_attention = network.encoder.layers[0].attention
        self.position_bias = copy.deepcopy(first_attention)
        for name in ("q_proj", "k_proj", "v_proj", "out_proj"):
            delattr(self.position_bias, name)
        del first_attention.rel_attn_embed

    @override
    def create_block_arguments(self, hidden_states: Tensor, mask: Tensor | None) -> dict[str, Any]:
        batch_size, frame_count, _ = hidden_states.shape
        bias = self.position_bias.compute_bias(frame_count, frame_count)  # [heads, frames, frames]
        return {"attention_mask": mask, "position_bias": bias.repeat(batch_size, 1, 1)}


class W2vBertArchitecture(Architecture):
    """w2v-BERT, with the Kaldi filterbank of ``SeamlessM4TFeatureExtractor``, whose constants these are."""

    max_samples = W2vBertBackbone.max_samples
    WINDOW_SIZE = 400
    HOP_LENGTH = 160
    FFT_SIZE = 512
    PREEMPHASIS = 0.97
    INT16_SCALE = 2**15

    def __init__(self, network: Any, preprocessor: Any) -> None:
        super().__init__(network.config)
        self.stride = preprocessor.stride
        self.window = nn.Buffer(torch.tensor(preprocessor.window, dtype=torch.float32), persistent=False)
        self.mel_filters = nn.Buffer(torch.tensor(preprocessor.mel_filters, dtype=torch.float32), persistent=False)
        self.feature_projection = network.feature_projection
        self.position_embedding = network.encoder.embed_positions

    @override
    def count_positions(self, length: int) -> int:
        return self._count_windows(max(length, W2vBertBackbone.min_samples)) // self.stride

    @override
    def embed(self, inputs: PaddedSequences) -> Tensor:
        waveforms = _pad_to_min_length(inputs, W2vBertBackbone.min_samples)
        with torch.autocast(waveforms.values.device.type, enabled=False):
            log_mels = self._compute_log_mels(waveforms.values)
        log_mels = _standardize(PaddedSequences(log_mels, list(map(self._count_windows, waveforms.lengths))), 1)
        frame_count = self.count_positions(max(inputs.lengths))
        stacked = log_mels[:, : frame_count * self.stride].reshape(len(log_mels), frame_count, -1)
        return self.feature_projection(stacked)[0]

    @override
    def embed_for_tracing(self, values: Tensor) -> Tensor:
        raise NotImplementedError("w2v-BERT's filterbank cannot be exported to ONNX.")

    @override
    def create_block_arguments(self, hidden_states: Tensor, mask: Tensor | None) -> dict[str, Any]:
        positions = None if self.position_embedding is None else self.position_embedding(hidden_states)
        arguments = super().create_block_arguments(hidden_states, mask)
        return arguments | {"relative_position_embeddings": positions, "conv_attention_mask": mask}

    def _count_windows(self, sample_count: int) -> int:
        return (sample_count - self.WINDOW_SIZE) // self.HOP_LENGTH + 1

    def _compute_log_mels(self, waveforms: Tensor) -> Tensor:
        """Map [clips, samples] to [clips, windows, mel bands]."""
        windows = (waveforms * self.INT16_SCALE).unfold(1, self.WINDOW_SIZE, self.HOP_LENGTH)
        windows = windows - windows.mean(2, keepdim=True)
        emphasized = windows - self.PREEMPHASIS * torch.cat([windows[..., :1], windows[..., :-1]], dim=2)
        spectra = torch.fft.rfft(emphasized * self.window, self.FFT_SIZE)
        mels = (spectra.real**2 + spectra.imag**2) @ self.mel_filters
        return mels.clamp(min=torch.finfo(torch.float32).eps).log()


def _pad_to_min_length(waveforms: PaddedSequences, min_samples: int) -> PaddedSequences:
    """Extend each waveform with silence to at least ``min_samples``."""
    lengths = [max(length, min_samples) for length in waveforms.lengths]
    return PaddedSequences(F.pad(waveforms.values.float(), (0, max(lengths) - waveforms.values.shape[1])), lengths)


def _standardize(sequences: PaddedSequences, correction: int = 0) -> Tensor:
    """Standardise each sequence over its positions, with ``correction`` as in ``torch.var``. Padding becomes zero."""
    values = torch.atleast_3d(sequences.values)
    mask = sequences.create_mask()[..., None]
    lengths = move_to_device(torch.tensor(sequences.lengths), values.device)[:, None, None]
    centered = (values - (values * mask).sum(1, keepdim=True) / lengths) * mask
    variances = centered.square().sum(1, keepdim=True) / (lengths - correction)
    return (centered / (variances + VARIANCE_EPSILON).sqrt()).view_as(sequences.values)


# By the model_type of a transformers config.
SPEECH_ARCHITECTURES: dict[str, type[WhisperArchitecture | Wav2Vec2Architecture | W2vBertArchitecture]] = {
    "wav2vec2": Wav2Vec2Architecture,
    "hubert": Wav2Vec2Architecture,
    "data2vec-audio": Wav2Vec2Architecture,
    "wavlm": WavLMArchitecture,
    "wav2vec2-bert": W2vBertArchitecture,
    "whisper": WhisperArchitecture,
}
