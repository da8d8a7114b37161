"""Detect vocal activity that Silero VAD misses, and reject the background noise that it accepts.

Silero VAD assigns low probabilities to shouts, screams, crying and whispers. Two acoustic cues detect those: harmonics
whose pitch changes, and a spectral envelope that changes without repeating. Stationary noise, hum and tones have
neither, and sweeps, sirens and dialling tones have too few spectral peaks. Every cue is a ratio, so the
result does not depend on the recording's level.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from affectnet.features.vad.frame_filters import TimeAxis, compute_moving_max
from affectnet.features.vad.spectra import compute_power_spectrum

# Durations, radii and lags are in frames of 32 ms. Frequencies are in DFT bins of 31.25 Hz.
FRAME_SAMPLES = 512
BIN_COUNT = 240
# 16 bands from 125 Hz to 7.5 kHz, on a mel-like scale.
BAND_EDGES = (4, 7, 11, 15, 20, 26, 33, 41, 51, 63, 78, 94, 115, 138, 167, 200, BIN_COUNT)
# Harmonics are measured from 125 Hz to 5.1 kHz, for a pitch of 125 to 1,333 Hz. The period of mains hum would alias
# onto longer periods.
HARMONIC_BINS, PITCH_PERIODS, ENVELOPE_RADIUS = range(4, 164), range(12, 129), 8
# Spectra are clamped 50 dB below their frame's peak, and about 100 dB below the loudest frame.
FRAME_POWER_FLOOR, RECORDING_POWER_FLOOR, MIN_POWER = 1e-5, 1e-9, 1e-20
# A level that lasts 1.5 s, or half as long at either end of the recording, is the noise floor.
NOISE_FLOOR_RADIUS = 24
CORRELATION_LAGS, TONALITY_LAG_COUNT, ENVELOPE_LAG, REPETITION_LAGS = range(1, 7), 3, 4, range(4, 21)
SMOOTHING_RADIUS, PROBABILITY_RADIUS = 2, 3

# Foreground frames, in dB. They are at most MAX_LEVEL_DROP below the loudest frame within LEVEL_RADIUS.
MIN_SNR, MIN_NOVELTY, MAX_LEVEL_DROP, LEVEL_RADIUS = 4.5, 3.0, 45.0, 16
# Voiced foreground frames.
MIN_HARMONICITY, MAX_VOICED_TONALITY = 0.35, 0.4
# Sustained voiced frames need not be foreground, since a long scream is its own noise floor.
SUSTAINED_HARMONICITY, MAX_PITCH_STABILITY = 0.45, 0.6
# Articulated frames, which may be unvoiced. All but the tonality are in dB.
ARTICULATED_SNR, ARTICULATED_NOVELTY, MIN_ENVELOPE_CHANGE, MAX_ARTICULATED_TONALITY = 6.0, 3.5, 3.5, 0.3
# For each detector, the radius of a window and the number of its frames that must be positive.
SILERO_DENSITY, VOICED_DENSITY, ARTICULATED_DENSITY = (8, 3), (6, 6), (10, 12)
# Silero's speech need not be foreground if its mean probability within the radius exceeds this.
CERTAIN_PROBABILITY, CERTAIN_RADIUS = 0.9, 6
# The cues are unreliable if no frame within the radius reaches this SNR. Silero then decides alone, provided that
# its smoothed probability exceeds LOW_SNR_PROBABILITY within the radius.
RELIABLE_SNR, LOW_SNR_PROBABILITY, LOW_SNR_RADIUS = 15.0, 0.8, 32
# Detections extend by this many frames into adjacent foreground.
EXTENSION_RADIUS = 3
# Crying can hold one pitch. Harmonic foreground is kept within this radius of detected voice, and within this many
# dB of the loudest frame in that radius.
HELD_PITCH_RADIUS, HELD_PITCH_LEVEL_DROP = 32, 15.0
# Without detected voice, it needs a smoothed Silero probability above this in that radius, and this density.
HELD_PITCH_PROBABILITY, HELD_PITCH_DENSITY = 0.2, (10, 12)
# A frame holds pure tones if its third peak is below this, in dB. The cues are ignored where more than this fraction
# of the frames above the noise do so, within the radius.
PURE_TONE_THIRD_PEAK, PURE_TONE_FRACTION, PURE_TONE_RADIUS, PEAK_RADIUS = -27.0, 0.5, 32, 2
# Silero is ignored where the tonality exceeds this and the novelty is below this, in dB. No voice is so steady.
STEADY_TONE_TONALITY, STEADY_TONE_NOVELTY = 0.9, 1.0


@dataclass(frozen=True)
class VocalCues:
    """Acoustic measurements, each of shape [clips, frames].

    Attributes:
        level: The power from 125 Hz to 7.5 kHz, in dB.
        snr: The excess over the local noise floor in dB, as an RMS over the bands.
        envelope_change: The change of the spectral shape in dB, towards the more similar of past and future. A gain
            change or a step between two stationary noises has none.
        novelty: The distance in dB to the most similar nearby excerpt. Stationary and periodic sounds have none.
        harmonicity: The cepstral peak of the spectral fine structure, from 0 to about 1.
        tonality: The correlation of the fine structure over 0.16 s. It is near 1 for a constant pitch without noise.
        pitch_stability: The ratio of that correlation's minimum over the lags to its maximum. It is near 1 for a
            constant pitch even in noise, and lower for a glide or vibrato.
        third_peak: The third highest spectral peak relative to the highest, in dB. One or two sinusoids have none.
    """

    level: Tensor
    snr: Tensor
    envelope_change: Tensor
    novelty: Tensor
    harmonicity: Tensor
    tonality: Tensor
    pitch_stability: Tensor
    third_peak: Tensor


def compute_vocal_cues(frames: Tensor, time: TimeAxis) -> VocalCues:
    """Measure the cues of ``frames`` [clips, frames, FRAME_SAMPLES]."""
    power = compute_power_spectrum(frames, FRAME_SAMPLES)[..., :BIN_COUNT]
    power_floor = time.compute_max(torch.linalg.vector_norm(frames, dim=2)).square() * RECORDING_POWER_FLOOR + MIN_POWER

    band_power = _project_bins(_BAND_MATRIX, power)
    band_power = band_power + band_power.amax(0) * FRAME_POWER_FLOOR + power_floor
    envelope = _to_decibels(time.compute_moving_mean(band_power, 1, zero_pad=False))
    # A morphological opening follows steps in the noise level, which a moving minimum would report as activity.
    noise_floor = time.compute_moving_max(-time.compute_moving_max(-envelope, NOISE_FLOOR_RADIUS), NOISE_FLOOR_RADIUS)

    harmonic_power = power[..., HARMONIC_BINS.start : HARMONIC_BINS.stop] + power_floor[..., None]
    spectrum = _to_decibels(harmonic_power + power.amax(2, keepdim=True) * FRAME_POWER_FLOOR)
    fine_structure = _project_bins(_FINE_STRUCTURE_MATRIX, spectrum)
    fine_structure = fine_structure / fine_structure.square().sum(0).sqrt().clamp(min=1.0)
    harmonicity = _project_bins(_CEPSTRUM_MATRIX, fine_structure.permute(1, 2, 0)).amax(0)
    correlations = _compare_lagged(
        time.extend_edges(fine_structure, CORRELATION_LAGS[-1]), CORRELATION_LAGS, lambda a, b: (a * b).sum(0)
    )
    return VocalCues(
        level=_to_decibels(band_power.sum(0)),
        snr=(_to_decibels(band_power) - noise_floor).relu().square().mean(0).sqrt(),
        envelope_change=_compute_envelope_change(envelope, time),
        novelty=_compute_novelty(envelope, time),
        harmonicity=harmonicity,
        # The maximum of both directions ignores the onset and the offset of a tone.
        tonality=correlations[-TONALITY_LAG_COUNT:].mean(0).amax(0),
        pitch_stability=_compute_pitch_stability(correlations, harmonicity, time).amax(0),
        third_peak=_compute_third_peak(harmonic_power),
    )


def detect_vocal_activity(
    cues: VocalCues, silero_speech: Tensor, silero_probabilities: Tensor, time: TimeAxis
) -> Tensor:
    """Combine ``cues`` with Silero's decisions and probabilities into a boolean mask [clips, frames]."""
    audible = cues.level > time.compute_moving_max(cues.level, LEVEL_RADIUS) - MAX_LEVEL_DROP
    above_noise = audible & (cues.snr > MIN_SNR)
    foreground = above_noise & (cues.novelty > MIN_NOVELTY)

    sustained = time.compute_moving_mean(cues.harmonicity, SMOOTHING_RADIUS) > SUSTAINED_HARMONICITY
    harmonic = foreground & (cues.harmonicity > MIN_HARMONICITY)
    voiced = harmonic & (cues.tonality < MAX_VOICED_TONALITY)
    voiced = voiced | (audible & sustained & (cues.pitch_stability < MAX_PITCH_STABILITY))
    voiced = time.remove_sparse_frames(voiced, *VOICED_DENSITY)
    near_peak = cues.level > time.compute_moving_max(cues.level, HELD_PITCH_RADIUS) - HELD_PITCH_LEVEL_DROP
    smoothed_probabilities = time.compute_moving_mean(silero_probabilities, PROBABILITY_RADIUS)
    speech_like = time.dilate_mask(smoothed_probabilities > HELD_PITCH_PROBABILITY, HELD_PITCH_RADIUS)
    anchors = voiced | time.remove_sparse_frames(harmonic & speech_like, *HELD_PITCH_DENSITY)
    held_pitch = harmonic & near_peak & time.dilate_mask(anchors, HELD_PITCH_RADIUS)
    articulated = (
        audible
        & (cues.snr > ARTICULATED_SNR)
        & (cues.novelty > ARTICULATED_NOVELTY)
        & (cues.envelope_change > MIN_ENVELOPE_CHANGE)
        & (cues.tonality < MAX_ARTICULATED_TONALITY)
    )
    detected = voiced | held_pitch | time.remove_sparse_frames(articulated, *ARTICULATED_DENSITY)
    detected = detected & ~_detect_pure_tones(cues, above_noise, time)
    detected = detected | time.remove_sparse_frames(silero_speech & foreground, *SILERO_DENSITY)
    detected = detected | (foreground & time.dilate_mask(detected, EXTENSION_RADIUS))
    certain = time.compute_moving_mean(silero_probabilities, CERTAIN_RADIUS) > CERTAIN_PROBABILITY
    confident = time.dilate_mask(smoothed_probabilities > LOW_SNR_PROBABILITY, LOW_SNR_RADIUS)
    low_snr = ~time.dilate_mask(cues.snr > RELIABLE_SNR, LOW_SNR_RADIUS)
    steady_tone = (cues.tonality > STEADY_TONE_TONALITY) & (cues.novelty < STEADY_TONE_NOVELTY)
    silero_only = (audible & certain) | (silero_speech & confident & low_snr)
    return detected | (silero_only & ~time.dilate_mask(steady_tone, CERTAIN_RADIUS))


def _detect_pure_tones(cues: VocalCues, above_noise: Tensor, time: TimeAxis) -> Tensor:
    """Return whether one or two sinusoids explain most of the sound around each frame."""
    pure = above_noise & (cues.third_peak < PURE_TONE_THIRD_PEAK)
    pure_density, sound_density = (
        time.compute_moving_mean(mask.float(), PURE_TONE_RADIUS) for mask in (pure, above_noise)
    )
    return pure_density > PURE_TONE_FRACTION * sound_density


def _compute_third_peak(power: Tensor) -> Tensor:
    peaks = torch.where(power >= compute_moving_max(power, PEAK_RADIUS), power, power.amin(2, keepdim=True))
    highest = peaks.topk(3, dim=2).values
    return _to_decibels(highest[..., 2] / highest[..., 0])


def _compute_envelope_change(envelope: Tensor, time: TimeAxis) -> Tensor:
    extended = time.extend_edges(envelope, ENVELOPE_LAG)
    return _compare_lagged(extended, [ENVELOPE_LAG], lambda a, b: (a - b).std(0))[0].amin(0)


def _compute_novelty(envelope: Tensor, time: TimeAxis) -> Tensor:
    # A lag that points outside the recording must not be the most similar one.
    outside_level, radius = 1e3, REPETITION_LAGS[-1]
    extended = F.pad(time.fill_padding(envelope, outside_level), (radius, radius), value=outside_level)
    distances = _compare_lagged(extended, REPETITION_LAGS, lambda a, b: (a - b).square().mean(0))
    return time.compute_moving_mean(distances, SMOOTHING_RADIUS, zero_pad=False).amin((0, 1)).sqrt()


def _compute_pitch_stability(correlations: Tensor, harmonicity: Tensor, time: TimeAxis) -> Tensor:
    smoothed = time.compute_moving_mean(correlations, SMOOTHING_RADIUS, zero_pad=False)
    # A fast glide decorrelates at every lag. The squared harmonicity is a constant pitch's minimum correlation.
    return smoothed.amin(0) / torch.maximum(smoothed.amax(0), harmonicity.square()).clamp(min=1e-3)


def _compare_lagged(extended: Tensor, lags: Sequence[int], compare: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Compare each frame with the earlier and the later frame at each lag.

    Args:
        extended: The values [width, clips, frames + 2 * max(lags)], extended equally at both ends.
        lags: The distances in frames.
        compare: A symmetric measure that reduces the first axis.

    Returns:
        The measures [lags, 2, clips, frames].
    """
    radius = max(lags)
    measures = []
    for lag in lags:
        pairs = compare(extended[..., :-lag], extended[..., lag:])
        measures.append(torch.stack([pairs[:, radius - lag : -radius], pairs[:, radius : lag - radius or None]]))
    return torch.stack(measures)


def _project_bins(matrix: Tensor, values: Tensor) -> Tensor:
    """Map ``values`` [clips, frames, bins] by ``matrix`` [outputs, bins] to [outputs, clips, frames]."""
    return (matrix.to(values.device) @ values.flatten(0, 1).T).view(-1, values.shape[0], values.shape[1])


def _to_decibels(power: Tensor) -> Tensor:
    return 10 * power.log10()


def _build_matrices() -> tuple[Tensor, Tensor, Tensor]:
    """Return the band averaging, the subtraction of the spectral envelope and the cepstrum as matrices."""
    bands = torch.zeros(len(BAND_EDGES) - 1, BIN_COUNT)
    for band, (start, stop) in enumerate(pairwise(BAND_EDGES)):
        bands[band, start:stop] = 1 / (stop - start)
    bins = torch.tensor(HARMONIC_BINS, dtype=torch.float64)
    is_near = ((bins[:, None] - bins).abs() <= ENVELOPE_RADIUS).double()
    fine_structure = torch.eye(len(bins)) - is_near / is_near.sum(1, keepdim=True)
    phases = 2 * math.pi / FRAME_SAMPLES * torch.tensor(PITCH_PERIODS, dtype=torch.float64)[:, None] * bins
    return bands, fine_structure.float(), (phases.cos() * math.sqrt(2 / len(bins))).float()


with torch.inference_mode(False):
    _BAND_MATRIX, _FINE_STRUCTURE_MATRIX, _CEPSTRUM_MATRIX = _build_matrices()
