"""Voice activity detection with Silero VAD and acoustic cues, and loudness normalisation of the detected speech.

Only tensor operations are used, so that an ONNX export applies the same preprocessing.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from affectnet.features.vad.frame_filters import (
    TimeAxis,
    compute_moving_max,
    compute_moving_mean,
    dilate_mask,
    repeat_elements,
)
from affectnet.features.vad.silero import FRAMES_PER_BLOCK, load_silero_vad
from affectnet.features.vad.vocal_cues import FRAME_SAMPLES, compute_vocal_cues, detect_vocal_activity
from affectnet.runtime.inference import InferenceRuntime
from affectnet.runtime.tensors import create_length_mask

# The target RMS of speech: 26 dB below full scale, as in ITU-T P.56.
SPEECH_LEVEL = 0.05
# Silero's output depends on the level, so automatic gain control brings the peak within 4 s to this RMS. The gain is
# at most 30 times that of the loudest passage, because long silence would otherwise become loud noise.
AGC_LEVEL, AGC_RADIUS, AGC_MAX_RELATIVE_GAIN = 0.15, 125, 30.0
# Hysteresis: a frame is speech if it exceeds the low threshold, and the high threshold is exceeded within 0.5 s.
LOW_THRESHOLD, HIGH_THRESHOLD, HYSTERESIS_RADIUS = 0.3, 0.7, 16
# The frames kept before and after all speech, and on each side of a pause. Pauses up to 0.5 s therefore stay intact.
END_MARGIN, PAUSE_MARGIN = 3, 8
# The hybrid detector trims in subframes of 1 ms. An endpoint is where the power within 5 subframes reaches -30 dB
# relative to the loudest speech frame within 16 frames.
SUBFRAME_SAMPLES = 16
SUBFRAMES_PER_FRAME = FRAME_SAMPLES // SUBFRAME_SAMPLES
ENDPOINT_RADIUS, ENDPOINT_POWER_RATIO, ENDPOINT_PEAK_RADIUS = 5, 1e-3, 16
MIN_LEVEL = 1e-7

VadName = Literal["hybrid", "silero"]


@dataclass(frozen=True)
class AudioPreprocessingConfig:
    """The preprocessing that precedes audio feature extraction.

    Attributes:
        trim_pauses: Remove non-speech by voice activity detection.
        normalize_level: Scale the speech to an RMS of ``SPEECH_LEVEL``.
        vad: The detector: Silero VAD with acoustic cues, or Silero VAD alone.
    """

    trim_pauses: bool
    normalize_level: bool
    vad: VadName = "hybrid"

    def __post_init__(self) -> None:
        if not self.trim_pauses:  # No detector runs, so configs that differ only in vad must compare equal.
            object.__setattr__(self, "vad", "hybrid")

    def to_dict(self) -> dict[str, Any]:
        """Serialise to the checkpoint schema, whose keys are also those of the ``data`` config."""
        return {"trim_pauses": self.trim_pauses, "normalize_level": self.normalize_level, "vad": self.vad}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Deserialise from the checkpoint schema."""
        return cls(stored["trim_pauses"], stored["normalize_level"], stored["vad"])

    def analyze_waveform(self, waveform: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Detect the speech in ``waveform`` [samples], and measure its level.

        Returns:
            The mask [subframes] of the subframes to keep, the gain, and whether there is any speech. Without
            ``trim_pauses``, every frame counts as speech. A waveform without speech is kept entirely.
        """
        frames = split_into_frames(waveform)[None]
        with torch.autocast(frames.device.type, enabled=False):
            keep_masks, gains, has_speech = self.analyze_batch(frames, TimeAxis.from_unpadded(frames))
        return keep_masks[0], gains[0], has_speech[0]

    def analyze_waveforms(
        self, waveforms: Sequence[Tensor], device: torch.device
    ) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Return ``analyze_waveform`` of each of ``waveforms`` on the CPU, computed in batches on ``device``."""
        device = select_vad_device(device)

        def process_batch(batch: list[Tensor]) -> list[tuple[Tensor, Tensor, Tensor]]:
            clips = list(map(split_into_frames, batch))
            # A long clip is alone in its batch, and is not copied.
            frames = (pad_sequence(clips, batch_first=True) if len(clips) > 1 else clips[0][None]).to(device)
            time = TimeAxis(create_length_mask(list(map(len, clips)), frames.shape[1], device))
            results = (result.cpu() for result in self.analyze_batch(frames, time))
            return [
                (keep_mask[: len(clip) * SUBFRAMES_PER_FRAME], gain, has_speech)
                for clip, keep_mask, gain, has_speech in zip(clips, *results, strict=True)
            ]

        frame_counts = [math.ceil(len(waveform) / FRAME_SAMPLES) for waveform in waveforms]
        return InferenceRuntime(device).map_batches(waveforms, frame_counts, process_batch)

    def analyze_batch(self, frames: Tensor, time: TimeAxis) -> tuple[Tensor, Tensor, Tensor]:
        """Return the results of ``analyze_waveform`` for zero-padded ``frames`` [clips, frames, FRAME_SAMPLES]."""
        energies = torch.linalg.vector_norm(frames, dim=2).square()
        speech = detect_speech_in_batch(frames, time, self.vad) & time.mask if self.trim_pauses else time.mask
        has_speech = speech.float().sum(1) > 0
        if self.trim_pauses and self.vad == "hybrid":
            subframes = frames.view(frames.shape[0], -1, SUBFRAME_SAMPLES)
            subframe_energies = torch.linalg.vector_norm(subframes, dim=2).square()
            keep_mask = _trim_to_endpoints(speech, energies, subframe_energies, time) | ~has_speech[:, None]
            subframe_time = TimeAxis(repeat_elements(time.mask, SUBFRAMES_PER_FRAME))
            level = _compute_rms(subframe_energies, keep_mask, SUBFRAME_SAMPLES, subframe_time)
        else:
            keep_mask = repeat_elements(select_frames(speech), SUBFRAMES_PER_FRAME)
            level = _compute_rms(energies, speech | ~has_speech[:, None], FRAME_SAMPLES, time)
        # Digital silence and constant signals have no level to normalise.
        gain = torch.where(level > MIN_LEVEL, SPEECH_LEVEL / level.clamp(min=MIN_LEVEL), 1.0)
        return keep_mask, gain if self.normalize_level else torch.ones_like(gain), has_speech


NO_PREPROCESSING = AudioPreprocessingConfig(trim_pauses=False, normalize_level=False)


def select_vad_device(encoder_device: torch.device) -> torch.device:
    """Return the encoder's device if it is a CUDA device, and otherwise the CPU."""
    return encoder_device if encoder_device.type == "cuda" else torch.device("cpu")


def split_into_frames(waveform: Tensor) -> Tensor:
    """Remove the DC offset of ``waveform`` [samples], and split it into zero-padded [frames, FRAME_SAMPLES]."""
    frame_count = (waveform.shape[0] + FRAME_SAMPLES - 1) // FRAME_SAMPLES
    padding = frame_count * FRAME_SAMPLES - waveform.shape[0]
    return F.pad(waveform - waveform.mean(), (0, padding)).view(-1, FRAME_SAMPLES)


def compute_speech_probabilities(frames: Tensor, time: TimeAxis) -> Tensor:
    """Map ``frames`` [clips, frames, FRAME_SAMPLES] to Silero's level-independent probabilities [clips, frames]."""
    levels = time.compute_moving_mean(torch.linalg.vector_norm(frames, dim=2).square() / FRAME_SAMPLES, 2).sqrt()
    peak_levels = time.compute_moving_max(levels, AGC_RADIUS).maximum(time.compute_max(levels) / AGC_MAX_RELATIVE_GAIN)
    return load_silero_vad(frames.device)(frames * (AGC_LEVEL / peak_levels.clamp(min=MIN_LEVEL))[..., None])


def threshold_probabilities(probabilities: Tensor, time: TimeAxis) -> Tensor:
    """Convert speech ``probabilities`` [clips, frames] to a boolean mask by hysteresis thresholding."""
    nearby_peaks = time.compute_moving_max(time.compute_moving_mean(probabilities, 2), HYSTERESIS_RADIUS)
    return (probabilities > LOW_THRESHOLD) & (nearby_peaks > HIGH_THRESHOLD)


def detect_speech(frames: Tensor, vad: VadName) -> Tensor:
    """Return whether each of one clip's ``frames`` [frames, FRAME_SAMPLES] is speech, according to ``vad``."""
    with torch.autocast(frames.device.type, enabled=False):
        return detect_speech_in_batch(frames[None], TimeAxis.from_unpadded(frames[None]), vad)[0]


def detect_speech_in_batch(frames: Tensor, time: TimeAxis, vad: VadName) -> Tensor:
    """Map zero-padded ``frames`` [clips, frames, FRAME_SAMPLES] to the speech mask [clips, frames]."""
    probabilities = compute_speech_probabilities(frames, time)
    speech = threshold_probabilities(probabilities, time)
    if vad == "silero":
        return speech

    def detect_in_block(block: slice) -> Tensor:
        block_time = TimeAxis(time.mask[:, block])
        cues = compute_vocal_cues(frames[:, block], block_time)
        return detect_vocal_activity(cues, speech[:, block], probabilities[:, block], block_time)

    if torch.onnx.is_in_onnx_export():
        return detect_in_block(slice(None))
    return torch.cat([detect_in_block(padded)[:, inner] for padded, inner in split_into_blocks(frames.shape[1])], 1)


def split_into_blocks(frame_count: int) -> Iterator[tuple[slice, slice]]:
    """Yield the slice of each block with context on both sides, and the slice of the block itself within that."""
    for start in range(0, frame_count, FRAMES_PER_BLOCK):
        context = min(start, AGC_RADIUS)
        yield slice(start - context, start + FRAMES_PER_BLOCK + AGC_RADIUS), slice(context, context + FRAMES_PER_BLOCK)


def select_frames(speech: Tensor, end_margin: int = END_MARGIN) -> Tensor:
    """Extend the ``speech`` mask over short pauses and by ``end_margin`` at both ends. Without speech, select all."""
    extended = dilate_mask(speech, end_margin)
    return (_fill_between(extended) & dilate_mask(speech, PAUSE_MARGIN)) | (extended.float().sum(-1, keepdim=True) == 0)


def find_true_spans(mask: np.ndarray) -> np.ndarray:
    """Return the start and stop indices [spans, 2] of the runs of true values in ``mask``.

    >>> find_true_spans(np.array([True, True, False, True])).tolist()
    [[0, 2], [3, 4]]
    """
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def _trim_to_endpoints(speech: Tensor, energies: Tensor, subframe_energies: Tensor, time: TimeAxis) -> Tensor:
    """Return the mask of the subframes to keep, from the onset of the first speech to the offset of the last.

    The endpoints depend on the level of the speech and not on the frame grid. Room tone around a clip therefore
    neither enters the encoder's input nor shifts it.
    """
    peaks = compute_moving_max(energies * speech, ENDPOINT_PEAK_RADIUS) / SUBFRAMES_PER_FRAME
    thresholds = repeat_elements(peaks * ENDPOINT_POWER_RATIO, SUBFRAMES_PER_FRAME)
    keep_mask = repeat_elements(select_frames(speech, end_margin=1) & time.mask, SUBFRAMES_PER_FRAME)
    is_audible = compute_moving_mean(subframe_energies, ENDPOINT_RADIUS) >= thresholds
    return keep_mask & _fill_between(keep_mask & is_audible)


def _fill_between(mask: Tensor) -> Tensor:
    """Return a mask that is true from the first true value of ``mask`` to the last."""
    counts = mask.long().cumsum(-1)
    return (counts > 0) & (counts - mask.long() < counts[..., -1:])


def _compute_rms(energies: Tensor, mask: Tensor, samples_per_energy: int, time: TimeAxis) -> Tensor:
    sample_counts = samples_per_energy * (mask & time.mask).float().sum(1)
    return (time.compute_sum(energies * mask.float()) / sample_counts).sqrt()
