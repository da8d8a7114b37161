"""Speech enhancement by music source separation."""

import importlib.util
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from typing import Any, override

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

from affectnet.derive.base import Denoiser
from affectnet.errors import InputError
from affectnet.io.audio.decoding import SAMPLE_RATE
from affectnet.io.config.arguments import coerce_arguments
from affectnet.runtime.inference import InferenceRuntime

# The settings of torchaudio.pipelines.HDEMUCS_HIGH_MUSDB_PLUS.
WEIGHTS_URL = "https://download.pytorch.org/torchaudio/models/hdemucs_high_trained.pt"
SOURCES = ["drums", "bass", "other", "vocals"]
MODEL_SAMPLE_RATE = 44_100

CHUNK_SAMPLES = 10 * SAMPLE_RATE
OVERLAP_SAMPLES = SAMPLE_RATE
MIN_INPUT_SAMPLES = SAMPLE_RATE // 4


class Demucs(Denoiser, stored_name="Demucs"):
    """Speech enhancement by source separation: the vocal stem of torchaudio's Hybrid Demucs, as in the MELD study.

    Args:
        model: A file of HDemucs weights. By default, torchaudio's HDEMUCS_HIGH_MUSDB_PLUS is downloaded.
        wet: The weight of the vocal stem in the mix with the original signal, from 0 to 1.
        input: The audio column.
    """

    @coerce_arguments
    def __init__(self, model: Path | None = None, wet: float = 1.0, input: str = "audio") -> None:
        super().__init__(wet, input)
        self.model = model

    @override
    def get_cache_settings(self) -> dict[str, Any]:
        return {"model": self.model, "wet": self.wet}

    @override
    def load(self, device: torch.device) -> None:
        self._runtime = InferenceRuntime(device)
        self._network = self._runtime.prepare_network(self.load_network())

    @override
    def unload(self) -> None:
        del self._network

    def load_network(self) -> nn.Module:
        """Return the pretrained network on the CPU, in evaluation mode."""
        try:
            weights = self._load_weights()
            network = load_hdemucs_class()(SOURCES, channels=len(weights["freq_encoder.0.conv.weight"]))
            network.load_state_dict(weights)
        except Exception as error:  # Download, deserialization and shape errors share no base class.
            raise InputError(
                f"The HDemucs weights cannot be loaded from {self.model or WEIGHTS_URL}. Check your connection, or "
                f"download {WEIGHTS_URL} and set Demucs's model to the file.\n  Cause: {str(error)[:400]}"
            ) from error
        return network.eval()

    @override
    def denoise(self, waveform: np.ndarray) -> np.ndarray:
        """Separate the vocals in overlapping chunks, and join the chunks with linear crossfades."""
        vocals = np.empty_like(waveform)
        fade_in = np.linspace(0, 1, OVERLAP_SAMPLES, dtype=np.float32)
        for start in range(0, max(waveform.size - OVERLAP_SAMPLES, 1), CHUNK_SAMPLES - OVERLAP_SAMPLES):
            chunk = self._separate_vocals(waveform[start : start + CHUNK_SAMPLES])
            if start:
                previous_tail = vocals[start : start + OVERLAP_SAMPLES]
                chunk[:OVERLAP_SAMPLES] = fade_in * chunk[:OVERLAP_SAMPLES] + (1 - fade_in) * previous_tail
            vocals[start : start + CHUNK_SAMPLES] = chunk
        return vocals

    def _load_weights(self) -> dict[str, torch.Tensor]:
        if self.model is None:
            return torch.hub.load_state_dict_from_url(WEIGHTS_URL, map_location="cpu", weights_only=True)
        if self.model.suffix == ".safetensors":
            return load_file(self.model)
        return torch.load(self.model, map_location="cpu", weights_only=True)

    def _separate_vocals(self, chunk: np.ndarray) -> np.ndarray:
        from scipy.signal import resample_poly

        padded = np.pad(chunk, (0, max(0, MIN_INPUT_SAMPLES - chunk.size)))
        upsampled = resample_poly(padded, MODEL_SAMPLE_RATE, SAMPLE_RATE)
        with self._runtime.inference_context():
            stereo = torch.from_numpy(upsampled).to(self._runtime.device).expand(1, 2, -1)
            vocals = self._network(stereo)[0, SOURCES.index("vocals")].mean(0).cpu().numpy()
        return resample_poly(vocals, SAMPLE_RATE, MODEL_SAMPLE_RATE)[: chunk.size]


@cache
def load_hdemucs_class() -> Any:
    """Load torchaudio's ``HDemucs`` from its source file, because the package fails to import with a CPU-only torch."""
    path = distribution("torchaudio").locate_file("torchaudio/models/_hdemucs.py")
    spec: Any = importlib.util.spec_from_file_location("hdemucs", str(path))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.HDemucs
