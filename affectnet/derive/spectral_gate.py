"""Stationary noise reduction by spectral gating."""

from importlib.metadata import version
from typing import Any, override

import numpy as np

from affectnet.derive.base import Denoiser
from affectnet.io.audio.decoding import SAMPLE_RATE
from affectnet.io.cache import Cache
from affectnet.io.config.arguments import coerce_arguments
from affectnet.runtime.extras import require_extra

FFT_SIZE = 512
# The noise spectrum is estimated from this fraction of the frames, those with the lowest level.
NOISE_FRAME_FRACTION = 0.1


class SpectralGate(Denoiser, stored_name="SpectralGate"):
    """Stationary noise reduction by spectral gating, with the noise profile of each clip's quietest frames.

    It uses noisereduce and has no weights. Requires: pip install 'affectnet[denoise]'.

    Args:
        wet: The weight of the denoised signal in the mix with the original signal, from 0 to 1.
        input: The audio column.
    """

    @coerce_arguments
    def __init__(self, wet: float = 0.8, input: str = "audio") -> None:
        require_extra("denoise", required_by="SpectralGate")
        super().__init__(wet, input)

    @override
    def get_cache_settings(self) -> dict[str, Any]:
        return {"wet": self.wet}

    @override
    def get_cache_key_fields(self, cache: Cache) -> dict[str, Any]:
        return super().get_cache_key_fields(cache) | {"noisereduce": version("noisereduce")}

    @override
    def denoise(self, waveform: np.ndarray) -> np.ndarray:
        from noisereduce import reduce_noise

        frames = waveform[: waveform.size // FFT_SIZE * FFT_SIZE].reshape(-1, FFT_SIZE)
        # Digital silence is padding, which would bias the noise estimate.
        frames = frames[frames.any(axis=1)]
        noise_frame_count = len(frames) * NOISE_FRAME_FRACTION
        if noise_frame_count < 1:
            return waveform
        noise_indices = np.sort(frames.std(axis=1).argsort()[: round(noise_frame_count)])
        return reduce_noise(
            waveform,
            SAMPLE_RATE,
            stationary=True,
            y_noise=frames[noise_indices].ravel(),
            n_fft=FFT_SIZE,
            padding=8 * FFT_SIZE,
            # The default smoothing spreads the mask across harmonics, which attenuates the speech.
            freq_mask_smooth_hz=64,
            time_mask_smooth_ms=16,
        )
