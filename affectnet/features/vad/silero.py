"""The 16 kHz Silero VAD network, batched over clips and frames.

The silero-vad package processes one frame per call, and importing it limits PyTorch to one thread.
"""

from functools import cache
from importlib.metadata import distribution

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from affectnet.features.vad.spectra import compute_power_spectrum

# Silero classifies frames of 32 ms, each preceded by this many samples of the previous frame.
CONTEXT_SAMPLES = 64
WINDOW_SIZE, HOP_SIZE, WINDOWS_PER_FRAME = 256, 128, 4
FRAMES_PER_BLOCK = 2048


class SileroVad(nn.Module):
    """Convolutions over the spectra within each frame, followed by an LSTM over the frames."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv1d(129, 128, 3, 1, 1)
        self.conv2 = nn.Conv1d(128, 64, 3, 2, 1)
        self.conv3 = nn.Conv1d(64, 64, 3, 2, 1)
        self.conv4 = nn.Conv1d(64, 128, 3, 1, 1)
        self.lstm = nn.LSTM(128, 128, batch_first=True)
        self.final_conv = nn.Conv1d(128, 1, 1)

    def forward(self, frames: Tensor) -> Tensor:
        """Map ``frames`` [clips, frames, 512] to speech probabilities [clips, frames]. No frame sees a later one."""
        contexts = F.pad(frames[..., -CONTEXT_SAMPLES:], (0, 0, 1, 0))[:, :-1]
        if torch.onnx.is_in_onnx_export():
            return self._process_block(contexts, frames, None)[0]
        state, probabilities = None, []
        # cuDNN would round the LSTM's float32 to TF32.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            for block in zip(contexts.split(FRAMES_PER_BLOCK, 1), frames.split(FRAMES_PER_BLOCK, 1), strict=True):
                block_probabilities, state = self._process_block(*block, state)
                probabilities.append(block_probabilities)
        return torch.cat(probabilities, 1)

    def _process_block(
        self, contexts: Tensor, frames: Tensor, state: tuple[Tensor, Tensor] | None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Return the speech probabilities of ``frames``, and the LSTM state after them."""
        reflections = frames[..., -CONTEXT_SAMPLES - 1 : -1].flip(2)
        padded = torch.cat([contexts, frames, reflections], 2).flatten(0, 1)
        starts = range(0, WINDOWS_PER_FRAME * HOP_SIZE, HOP_SIZE)  # Tensor.unfold cannot be traced.
        windows = torch.stack([padded[:, start : start + WINDOW_SIZE] for start in starts], 1)
        hidden, length = compute_power_spectrum(windows, WINDOW_SIZE).sqrt_(), WINDOWS_PER_FRAME
        for convolution in (self.conv1, self.conv2, self.conv3, self.conv4):
            outputs = [_convolve_at(convolution, hidden, length, i) for i in range(0, length, convolution.stride[0])]
            hidden, length = torch.stack(outputs, 1).relu_(), len(outputs)
        hidden, next_state = self.lstm(hidden.view(frames.shape[0], -1, self.lstm.input_size), state)
        logits = F.linear(hidden.relu(), self.final_conv.weight[..., 0], self.final_conv.bias)
        return logits[..., 0].sigmoid(), next_state


@cache
def load_silero_vad(device: torch.device) -> SileroVad:
    """Load the network onto ``device``, with the weights that the silero-vad package ships."""
    weights = load_file(str(distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k.safetensors")))
    del weights["stft_conv.weight"]  # It holds the basis of compute_power_spectrum.
    state_dict = {
        name.replace("lstm_cell", "lstm") + "_l0" if "lstm" in name else name: weight
        for name, weight in weights.items()
    }
    with torch.inference_mode(False), torch.random.fork_rng([]):
        network = SileroVad()
        network.load_state_dict(state_dict)
        return network.to(device).eval().requires_grad_(False)


def _convolve_at(convolution: nn.Conv1d, inputs: Tensor, length: int, position: int) -> Tensor:
    """Return the output [frames, channels] of ``convolution`` at one position of ``inputs`` [frames, length, channels].

    On at most four positions, matrix products that skip the zero padding are several times faster than ``conv1d``.
    """
    start, stop = max(position - 1, 0), min(position + 2, length)
    weight = convolution.weight[..., start - position + 1 : stop - position + 1]
    return F.linear(inputs[:, start:stop].flatten(1), weight.transpose(1, 2).flatten(1), convolution.bias)
