"""Whisper's encoder for inputs of any length. The ``forward`` method in transformers requires exactly 30 s."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from affectnet.runtime.tensors import create_length_mask, move_to_device

SAMPLES_PER_FRAME = 320
# The second convolution has a stride of 2.
MELS_PER_FRAME = 2


def compute_log_mels(preprocessor: Any, waveforms: Tensor, frame_counts: Sequence[int]) -> Tensor:
    """Compute, in one batch, the log-mel spectrogram that ``preprocessor`` gives for each clip alone.

    Args:
        preprocessor: The model's ``WhisperFeatureExtractor``.
        waveforms: The clips [clips, samples], padded with zeros, on the device of the computation.
        frame_counts: The number of encoder frames to which each clip is padded with silence.

    Returns:
        A tensor [clips, mel bands, 2 * max(frame_counts)], which is zero after each clip's frames.
    """
    window_size, hop_length, device = preprocessor.n_fft, preprocessor.hop_length, waveforms.device
    margin, frame_size = window_size // 2, MELS_PER_FRAME * hop_length
    samples = F.pad(waveforms.float(), (margin, max(frame_counts) * frame_size - waveforms.shape[1] + margin))
    # Reflect each clip at its boundaries, as torch.stft(center=True) would for a single clip.
    samples[:, :margin] = samples[:, margin + 1 : window_size + 1].flip(1)
    stops = margin + frame_size * move_to_device(torch.tensor(frame_counts), device)[:, None]
    offsets = torch.arange(margin, device=device)
    samples.scatter_(1, stops + offsets, samples.gather(1, stops - 2 - offsets))
    with torch.autocast(device.type, enabled=False):
        window = torch.hann_window(window_size, device=device)
        spectra = torch.stft(samples, window_size, hop_length, window=window, center=False, return_complex=True)
        spectra = spectra[..., :-1]
        mel_filters = move_to_device(torch.from_numpy(preprocessor.mel_filters.T).float(), device)
        mels = mel_filters @ (spectra.real**2 + spectra.imag**2)
    mask = _create_mel_mask(frame_counts, mels)
    return _scale_logarithmically(mels * mask) * mask


def compute_traceable_log_mels(preprocessor: Any, waveform: Tensor, frame_count: Tensor | int) -> Tensor:
    """Compute the log-mel spectrogram [1, mel bands, 2 * frame_count] of ``waveform`` [samples] for an ONNX graph.

    The Fourier transform is a convolution, because complex tensors cannot be exported.
    """
    window_size, hop_length = preprocessor.n_fft, preprocessor.hop_length
    padded = F.pad(waveform[None, None], (0, frame_count * MELS_PER_FRAME * hop_length - waveform.shape[0]))
    basis = np.fft.rfft(np.diag(np.hanning(window_size + 1)[:-1]), axis=0)  # [frequencies, window_size]
    kernels = torch.from_numpy(np.concatenate([basis.real, basis.imag]).astype(np.float32))[:, None]
    reflected = F.pad(padded, (window_size // 2, window_size // 2), "reflect")
    squares = F.conv1d(reflected, kernels, stride=hop_length)[..., :-1].square()
    mel_filters = torch.from_numpy(preprocessor.mel_filters.T.astype(np.float32))
    return _scale_logarithmically(mel_filters @ (squares[:, : len(basis)] + squares[:, len(basis) :]))


def embed_log_mels(encoder: Any, mels: Tensor, frame_counts: Sequence[int] | None = None) -> Tensor:
    """Apply the encoder's convolutions and position embeddings.

    Args:
        encoder: A ``WhisperEncoder``.
        mels: The log-mel spectrograms [clips, mel bands, 2 * frames].
        frame_counts: Each clip's number of frames, if the batch is padded.

    Returns:
        The input [clips, frames, width] of the first block.
    """
    hidden_states = F.gelu(encoder.conv1(mels))
    if frame_counts is not None:
        hidden_states = hidden_states * _create_mel_mask(frame_counts, hidden_states)
    hidden_states = F.gelu(encoder.conv2(hidden_states)).transpose(1, 2)
    return hidden_states.contiguous() + encoder.embed_positions.weight[: hidden_states.shape[1]]


def run_blocks(encoder: Any, hidden_states: Tensor, attention_mask: Tensor | None = None) -> Tensor:
    """Apply the encoder's transformer blocks and final layer norm to ``hidden_states`` [clips, frames, width]."""
    for block in encoder.layers:
        hidden_states = block(hidden_states, attention_mask)
    return encoder.layer_norm(hidden_states)


def _scale_logarithmically(mels: Tensor) -> Tensor:
    """Apply Whisper's scaling: a logarithm that is clamped 80 dB below each clip's peak."""
    log_mels = mels.clamp(min=1e-10).log10()
    return (log_mels.maximum(log_mels.amax((1, 2), keepdim=True) - 8) + 4) / 4


def _create_mel_mask(frame_counts: Sequence[int], padded: Tensor) -> Tensor:
    """Return the mask [clips, 1, mel frames] of the positions in ``padded`` that are not padding."""
    lengths = [MELS_PER_FRAME * frame_count for frame_count in frame_counts]
    return create_length_mask(lengths, padded.shape[2], padded.device)[:, None]
