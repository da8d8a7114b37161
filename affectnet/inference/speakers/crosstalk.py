"""Separation of each channel's own speech from the crosstalk of the other channels."""

from collections.abc import Callable

import numpy as np
from scipy import ndimage, signal

from affectnet.features.vad.detection import FRAME_SAMPLES, MIN_LEVEL, find_true_spans
from affectnet.inference.segmentation import MARGIN_FRAMES
from affectnet.inference.speakers.spans import bridge_gaps
from affectnet.inference.speakers.tracks import SpeakerError
from affectnet.inference.unscored_sound import NOISE_FLOOR_QUANTILE
from affectnet.io.audio.decoding import SAMPLE_RATE

# A channel is dominant where its power, averaged over 0.3 s, exceeds that of every other channel by 3 dB.
DOMINANCE_FRAMES, DOMINANCE_RATIO = 9, 2.0
# If no channel is dominant for this fraction of the speech, the channels do not separate the speakers.
MIN_DOMINANT_FRACTION = 0.25
# Crosstalk can arrive this many frames late, as reverberation or as a telephone line's echo.
MAX_ECHO_FRAMES = 10
# Two channels are coupled if their cross-correlation, over 8 s of the telephone band, has a peak of this many SDs.
EXCERPT_FRAMES, CORRELATION_BAND_HZ, MIN_CORRELATION_PEAK = 256, (200, 3400), 6.5
# Without coupling, only the faint nonlinear residue of an echo canceller is crosstalk. More is simultaneous speech.
MAX_UNCOUPLED_GAIN = 10 ** (-30 / 10)
# A speaker's own speech exceeds the expected crosstalk and noise by 6 dB.
MIN_SPEECH_RATIO = 4.0
# The longest gap between the loud frames of one phrase, and the minimum number of those frames.
MAX_GAP_FRAMES, MIN_LOUD_FRAMES = 12, 4
# Faint speech that is no speaker's own belongs to the nearest speaker within this distance.
MAX_FAINT_FRAMES = 16

# Returns the samples from a start to a stop index of all channels [channels, samples].
type ChannelReader = Callable[[int, int], np.ndarray]


def detect_channel_activity(is_speech: np.ndarray, levels: np.ndarray, read_channels: ChannelReader) -> np.ndarray:
    """Return where each channel's own speaker speaks [channels, frames], including a margin.

    Args:
        is_speech: The speech flags [channels, frames], which include crosstalk.
        levels: The RMS levels [channels, frames].
        read_channels: The access to the waveforms. It is called at most once for each channel.

    Raises:
        SpeakerError: If the channels have nearly the same level during most of the speech.
    """
    powers = np.maximum(levels.astype(float), MIN_LEVEL) ** 2
    gains = _estimate_gains(is_speech, powers, read_channels)
    # The window extends from MAX_ECHO_FRAMES before each frame to one frame after it.
    window_size = MAX_ECHO_FRAMES + 2
    recent_peaks = ndimage.maximum_filter1d(powers, window_size, mode="nearest", origin=(window_size - 1) // 2 - 1)
    noise_floors = np.quantile(powers, NOISE_FLOOR_QUANTILE, axis=1, keepdims=True)
    thresholds = np.minimum(MIN_SPEECH_RATIO * gains, 1) @ recent_peaks + MIN_SPEECH_RATIO * noise_floors
    # Speech that is louder than all other channels cannot be crosstalk, however low its signal-to-noise ratio.
    is_loud = is_speech & ((powers > thresholds) | _find_dominant_frames(powers, recent_peaks))

    is_active = np.zeros_like(is_loud)
    for channel, channel_is_loud in enumerate(is_loud):
        for start, stop in bridge_gaps(find_true_spans(channel_is_loud), MAX_GAP_FRAMES):
            is_active[channel, start:stop] = channel_is_loud[start:stop].sum() >= MIN_LOUD_FRAMES
    is_active |= is_speech & _extend_into_pauses(is_active, MAX_FAINT_FRAMES)
    return _extend_into_pauses(is_active, MARGIN_FRAMES)


def _estimate_gains(is_speech: np.ndarray, powers: np.ndarray, read_channels: ChannelReader) -> np.ndarray:
    """Return the fraction of each speaker's power that reaches each other channel [channels, speakers]."""
    mean_powers = ndimage.convolve1d(powers, np.ones(DOMINANCE_FRAMES) / DOMINANCE_FRAMES)
    is_dominant = is_speech & _find_dominant_frames(mean_powers, mean_powers)
    if is_dominant.sum() < MIN_DOMINANT_FRACTION * is_speech.any(0).sum():
        raise SpeakerError(
            "--speakers channels needs a channel for each speaker, but the channels have nearly the same signal. Pass "
            "an RTTM file or auto instead"
        )
    gains = np.zeros((len(powers), len(powers)))
    for speaker, frames in enumerate(is_dominant):
        if frames.any():
            gains[:, speaker] = np.median(mean_powers[:, frames] / mean_powers[speaker, frames], axis=1)
        # The median of a speaker with little speech may be simultaneous speech, which the waveforms reveal.
        if 0 < frames.sum() < EXCERPT_FRAMES:
            first_frame = int(np.correlate(frames, np.ones(min(EXCERPT_FRAMES, len(frames)))).argmax())
            excerpt = read_channels(first_frame * FRAME_SAMPLES, (first_frame + EXCERPT_FRAMES) * FRAME_SAMPLES)
            is_uncoupled = _measure_correlation_peaks(excerpt, speaker) < MIN_CORRELATION_PEAK
            gains[is_uncoupled, speaker] = gains[is_uncoupled, speaker].clip(max=MAX_UNCOUPLED_GAIN)
    np.fill_diagonal(gains, 0)
    return gains


def _measure_correlation_peaks(waveforms: np.ndarray, reference_channel: int) -> np.ndarray:
    """Return the peak of each channel's cross-correlation with the reference, in SDs over the lags.

    Only the phases of the short-time spectra are kept. A few loud glottal pulses would otherwise correlate by chance.
    """
    transform = signal.ShortTimeFFT.from_window("hann", SAMPLE_RATE, FRAME_SAMPLES, FRAME_SAMPLES // 2)
    is_in_band = (transform.f >= CORRELATION_BAND_HZ[0]) & (transform.f <= CORRELATION_BAND_HZ[1])
    whitened = transform.istft(np.sign(transform.stft(waveforms)) * is_in_band[:, None])
    correlations = signal.fftconvolve(whitened, whitened[[reference_channel], ::-1], axes=1)
    zero_lag, max_lag = whitened.shape[1] - 1, MAX_ECHO_FRAMES * FRAME_SAMPLES
    correlations = correlations[:, max(zero_lag - max_lag, 0) : zero_lag + max_lag]
    return np.abs(correlations).max(1) / np.maximum(correlations.std(1), MIN_LEVEL)


def _find_dominant_frames(powers: np.ndarray, rival_powers: np.ndarray) -> np.ndarray:
    """Return where ``powers`` [channels, frames] exceed all other channels' ``rival_powers`` by ``DOMINANCE_RATIO``."""
    second_highest, highest = np.sort(rival_powers, axis=0)[-2:]
    return powers > DOMINANCE_RATIO * np.where(rival_powers == highest, second_highest, highest)


def _extend_into_pauses(is_active: np.ndarray, max_distance: int) -> np.ndarray:
    """Give each frame without a speaker the speakers of the nearest frame within ``max_distance`` that has any."""
    if not is_active.any():
        return is_active
    distances, (nearest_frames,) = ndimage.distance_transform_edt(~is_active.any(0), return_indices=True)
    return is_active[:, nearest_frames] & (distances <= max_distance)
