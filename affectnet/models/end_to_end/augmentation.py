"""Batched waveform augmentation on the training device.

Each clip's transforms, filters and room response are sampled on the host by ``Augmentation``, so they have the same
distribution as those of offline copies, and nothing is read back from the device.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.fft import next_fast_len
from torch import Tensor, nn

from affectnet.data.augmentation import (
    FILTER_PADDING_SAMPLES,
    FILTER_TRANSFORMS,
    RMS_PRESERVING_FILTERS,
    Augmentation,
    compute_noise_gains,
    sample_time_mask,
)
from affectnet.errors import InputError
from affectnet.io.audio.decoding import SAMPLE_RATE
from affectnet.runtime.tensors import PaddedSequences, move_to_device

DEFAULT_AUGMENTATION = Augmentation(
    noise=(8, 35),
    noise_slope=(0, 2),
    reverb=(0.2, 0.8),
    reverb_level=(-12, 3),
    speed=(0.9, 1.1),
    equalization=(-8, 8),
    frequency_mask=(0, 0.12),
    probability=0.4,
)

# The frequencies in Hz at which the host samples a filter's response. The device interpolates between them.
RESPONSE_FREQUENCIES = np.linspace(0, SAMPLE_RATE / 2, 2049)
# FFT sizes are multiples of this, so that cuFFT can reuse its plans.
FFT_SIZE_STEP = 4096

# The result of ``Augmentation.sample_parameters`` for each clip.
ClipParameters = Sequence[dict[str, float]]
Transform = Callable[[PaddedSequences, ClipParameters, np.random.Generator], Tensor]


class WaveformAugmentation(nn.Module):
    """Apply independent random transforms to each waveform of a batch, using torch's global random generator.

    Args:
        settings: The transforms and their probability. Speed factors are rounded to whole percent.
    """

    def __init__(self, settings: Augmentation) -> None:
        super().__init__()
        # An offline copy always has a transform, but here that would leave no clean clip to train on.
        self.settings = replace(settings, copies=0, probability=settings.effective_probability)

    @torch.no_grad()
    def forward(self, waveforms: PaddedSequences) -> PaddedSequences:
        """Return augmented float32 copies of ``waveforms`` [batch, samples]. Only ``speed`` changes their lengths."""
        rng = np.random.default_rng(int(torch.randint(2**62, (), device="cpu")))
        parameters = [self.settings.sample_parameters(rng) for _ in waveforms.lengths]
        transforms: list[tuple[frozenset[str], Transform]] = [
            (frozenset({"reverb"}), self._add_reverb),
            (frozenset({"noise"}), self._add_noise),
            (FILTER_TRANSFORMS, self._apply_filters),
        ]
        with torch.autocast(waveforms.values.device.type, enabled=False):
            values, lengths = _perturb_speed(waveforms, parameters)
            for names, transform in transforms:
                rows = [row for row, selected in enumerate(parameters) if not names.isdisjoint(selected)]
                if rows:
                    indices = move_to_device(torch.tensor(rows), values.device)
                    clips = PaddedSequences(values.index_select(0, indices), [lengths[row] for row in rows])
                    transformed = transform(clips, [parameters[row] for row in rows], rng)
                    values.index_copy_(0, indices, transformed * clips.create_mask())
            for row, selected in enumerate(parameters):
                if "time_mask" in selected:
                    values[row, sample_time_mask(selected["time_mask"], lengths[row], rng)].zero_()
            if self.settings.gain:
                values *= _copy_like([[10 ** (selected.get("gain", 0) / 20)] for selected in parameters], values)
        return PaddedSequences(values, lengths)

    def _add_reverb(self, clips: PaddedSequences, parameters: ClipParameters, rng: np.random.Generator) -> Tensor:
        values = clips.values
        sample_count = values.shape[1]
        sampled = [self.settings.sample_room_response(selected["reverb"], rng) for selected in parameters]
        responses = PaddedSequences.from_sequences([torch.from_numpy(response[:sample_count]) for response in sampled])
        # The size of fftconvolve's transform is the length of its output, which the padding makes a fast one.
        output_length = sample_count + max(responses.lengths) - 1
        padded = F.pad(values, (0, _get_fft_size(output_length) - output_length))
        convolved = _import_torchaudio().functional.fftconvolve(padded, move_to_device(responses.values, values.device))
        reverberant = convolved[:, :sample_count]
        return reverberant * _compute_rms_ratios(clips, reverberant)

    def _add_noise(self, clips: PaddedSequences, parameters: ClipParameters, rng: np.random.Generator) -> Tensor:
        noise = torch.randn_like(clips.values)
        if self.settings.noise_slope:
            slopes = [self.settings.sample_noise_slope(rng) for _ in parameters]
            noise = _filter_waveforms(noise, [compute_noise_gains(RESPONSE_FREQUENCIES, slope) for slope in slopes])
        snr_db = _copy_like([selected["noise"] for selected in parameters], noise)
        return _import_torchaudio().functional.add_noise(clips.values, noise * clips.create_mask(), snr_db)

    def _apply_filters(self, clips: PaddedSequences, parameters: ClipParameters, rng: np.random.Generator) -> Tensor:
        gains = [self.settings.sample_filter_gains(selected, RESPONSE_FREQUENCIES, rng) for selected in parameters]
        filtered = _filter_waveforms(clips.values, gains)
        keeps_rms = _copy_like([[not RMS_PRESERVING_FILTERS.isdisjoint(selected)] for selected in parameters], filtered)
        return filtered * torch.where(keeps_rms.bool(), _compute_rms_ratios(clips, filtered), 1)


def _perturb_speed(waveforms: PaddedSequences, parameters: ClipParameters) -> PaddedSequences:
    """Return a float32 copy of ``waveforms`` in which each clip that has a speed factor is resampled."""
    clips = []
    for values, length, selected in zip(waveforms.values.float(), waveforms.lengths, parameters, strict=True):
        speed_percent = round(100 * selected.get("speed", 1))
        clip = values[:length]
        clips.append(clip if speed_percent == 100 else _get_resampler(speed_percent, values.device)(clip))
    return PaddedSequences.from_sequences(clips)


def _filter_waveforms(values: Tensor, gains: Sequence[np.ndarray]) -> Tensor:
    """Apply to each row of ``values`` [batch, samples] the zero-phase filter with ``gains`` at RESPONSE_FREQUENCIES."""
    sample_count = values.shape[1]
    fft_size = _get_fft_size(sample_count + FILTER_PADDING_SAMPLES)
    responses = F.interpolate(_copy_like([gains], values), fft_size // 2 + 1, mode="linear", align_corners=True)[0]
    return torch.fft.irfft(torch.fft.rfft(values, fft_size) * responses, fft_size)[:, :sample_count]


def _compute_rms_ratios(clips: PaddedSequences, transformed: Tensor) -> Tensor:
    """Return the factors [batch, 1] that give ``transformed`` the RMS of ``clips``, ignoring the padding."""
    transformed_norms = (transformed * clips.create_mask()).norm(dim=1, keepdim=True)
    return clips.values.norm(dim=1, keepdim=True) / transformed_norms.clamp(min=1e-12)


def _get_fft_size(min_size: int) -> int:
    return FFT_SIZE_STEP * next_fast_len(-(-min_size // FFT_SIZE_STEP), real=True)


def _copy_like(host_values: Sequence[Any], reference: Tensor) -> Tensor:
    """Copy ``host_values`` to the device of ``reference`` as float32, without waiting for the device."""
    return move_to_device(torch.from_numpy(np.array(host_values, np.float32)), reference.device)


@cache
def _get_resampler(speed_percent: int, device: torch.device) -> nn.Module:
    """Return a resampler with a precomputed kernel. ``functional.resample`` would wait for the device in each call."""
    return _import_torchaudio().transforms.Resample(speed_percent, 100).to(device)


def _import_torchaudio() -> Any:
    """Import torchaudio, whose CUDA build fails to load beside a CPU-only torch."""
    try:
        import torchaudio
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"Augmentation needs torchaudio, which cannot be loaded with torch {torch.__version__} ({error}). Install "
            "torchaudio from the same package index as torch."
        ) from error
    return torchaudio
