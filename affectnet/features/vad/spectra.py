"""The power spectrum that Silero VAD and the acoustic cues share."""

import numpy as np
import torch
from torch import Tensor


def compute_power_spectrum(frames: Tensor, window_size: int) -> Tensor:
    """Map ``frames`` [..., window_size] to their power spectra [..., window_size // 2 + 1] under a Hann window."""
    window = np.hanning(window_size + 1)[:-1]
    if torch.onnx.is_in_onnx_export():  # torch.fft cannot be traced, and is several times faster than this product.
        basis = np.fft.rfft(np.diag(window))
        real, imaginary = (frames @ torch.from_numpy(part.astype(np.float32)) for part in (basis.real, basis.imag))
        return real.square() + imaginary.square()
    squares = torch.view_as_real(torch.fft.rfft(frames * frames.new_tensor(window))).square_()
    return squares[..., 0] + squares[..., 1]
