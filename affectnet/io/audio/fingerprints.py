"""Acoustic fingerprints: the spectrogram peaks of a clip, which survive gain, resampling and lossy coding.

A fingerprint is an int32 array [peaks, 3] in time order. Its columns are the time in ms, the frequency in Hz, and the
attenuation in dB relative to the strongest peak.
"""

import base64
import zlib
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from affectnet.io.audio.decoding import SAMPLE_RATE
from affectnet.io.cache import digest_json

# Part of the cache keys. Checkpoints store fingerprints too, so a change to the extraction needs a migration.
FINGERPRINT_VERSION = 1
TIME, FREQUENCY, ATTENUATION = range(3)
WINDOW_SIZE, HOP_SIZE = 1024, 256
WINDOW = np.hanning(WINDOW_SIZE + 1)[:-1].astype(np.float32)
HOP_MS, BIN_HZ = 1000 * HOP_SIZE / SAMPLE_RATE, SAMPLE_RATE / WINDOW_SIZE
# The telephone band, which every speech codec preserves.
MIN_BIN, MAX_BIN = int(300 / BIN_HZ), int(3400 / BIN_HZ)
# A peak is the maximum within this many frames and bins.
FRAME_RADIUS, BIN_RADIUS = 2, 3
MAX_ATTENUATION_DB = 40
# In dB per squared frame or bin. The ridge of a stationary tone or a click is flatter: its maxima are rounding noise.
MIN_CURVATURE = 0.02
# A peak is kept if it is among the MAX_LOCAL_RANK strongest within RANK_RADIUS_MS.
MAX_LOCAL_RANK, RANK_RADIUS_MS = 16, 250
# Long clips are processed in blocks, to bound memory. The margin covers the window and RANK_RADIUS_MS.
BLOCK_SIZE, BLOCK_MARGIN = 512 * HOP_SIZE, 24 * HOP_SIZE


def compute_fingerprint(waveform: np.ndarray) -> np.ndarray:
    """Return the fingerprint of a 16 kHz mono waveform.

    >>> compute_fingerprint(np.zeros(16_000, np.float32)).shape
    (0, 3)
    """
    blocks = [np.empty((0, 3))]
    for start in range(0, len(waveform), BLOCK_SIZE):
        padded_start = max(start - BLOCK_MARGIN, 0)
        peaks = _find_peaks(waveform[padded_start : start + BLOCK_SIZE + BLOCK_MARGIN])
        peaks[:, TIME] += padded_start * HOP_MS / HOP_SIZE
        blocks.append(peaks[peaks[:, TIME].clip(min=0) * HOP_SIZE / HOP_MS // BLOCK_SIZE == start // BLOCK_SIZE])
    peaks = np.concatenate(blocks)
    peaks[:, ATTENUATION] -= peaks[:, ATTENUATION].min(initial=np.inf)
    peaks = peaks[peaks[:, ATTENUATION] < MAX_ATTENUATION_DB]
    return peaks[np.argsort(peaks[:, TIME], kind="stable")].round().astype("<i4")


def get_fingerprint_key(content_digest: str, start: int, stop: int) -> str:
    """Return the cache key for samples ``start:stop`` of the recording with ``content_digest``."""
    return digest_json(["fingerprint", FINGERPRINT_VERSION, content_digest, start, stop])


def unpack_fingerprint(packed: bytes) -> np.ndarray:
    """Invert ``fingerprint.tobytes()``."""
    return np.frombuffer(packed, "<i4").reshape(-1, 3)


def serialize_fingerprints(fingerprints: Sequence[np.ndarray]) -> str:
    """Compress fingerprints into ASCII text, at about 5 characters per peak."""
    if not fingerprints:
        return ""
    peaks = np.concatenate(fingerprints)
    peaks[:, TIME] = np.diff(peaks[:, TIME], prepend=0)
    values = np.concatenate([[len(fingerprints)], list(map(len, fingerprints)), peaks.T.ravel()]).astype("<i4")
    byte_planes = values.view(np.uint8).reshape(-1, 4).T
    return base64.b64encode(zlib.compress(byte_planes.tobytes(), 1)).decode()


def deserialize_fingerprints(text: str) -> list[np.ndarray]:
    """Invert ``serialize_fingerprints``."""
    if not text:
        return []
    byte_planes = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8).reshape(4, -1)
    values = byte_planes.T.copy().view("<i4").ravel()
    peak_counts, peaks = values[1 : 1 + values[0]], values[1 + values[0] :].reshape(3, -1).T.copy()
    peaks[:, TIME] = peaks[:, TIME].cumsum()
    return np.split(peaks, peak_counts.cumsum()[:-1])


def _find_peaks(waveform: np.ndarray) -> np.ndarray:
    """Return float peaks [peaks, 3], with the attenuation relative to an arbitrary reference."""
    power = _compute_smoothed_power(waveform)
    is_peak = power == _dilate(_dilate(power.T, BIN_RADIUS).T, FRAME_RADIUS)
    is_peak &= power > power.max() * 10 ** (-MAX_ATTENUATION_DB / 10)
    frames, bins = np.divmod(np.flatnonzero(is_peak[1:-1, 1:-1]), power.shape[1] - 2)  # Faster than np.nonzero.
    patches = 10 * np.log10(sliding_window_view(power, (3, 3))[frames, bins].astype(float) + 1e-30)
    levels = patches[:, 1, 1]
    neighbor_sums = np.maximum(patches[:, 0, 1] + patches[:, 2, 1], patches[:, 1, 0] + patches[:, 1, 2])
    is_sharp = neighbor_sums - 2 * levels < -MIN_CURVATURE
    frame_offsets, bin_offsets = _interpolate_maxima(patches[is_sharp])
    # The smoothing and the border each remove one frame and one bin, and the padding adds two frames.
    times = (frames[is_sharp] + frame_offsets) * HOP_MS
    frequencies = (bins[is_sharp] + bin_offsets + MIN_BIN + 2) * BIN_HZ
    levels = levels[is_sharp]
    distances = times[:, None] - times
    ranks = ((np.abs(distances, out=distances) < RANK_RADIUS_MS) & (levels > levels[:, None])).sum(1, np.int16)
    return np.stack([times, frequencies, -levels], 1)[ranks < MAX_LOCAL_RANK]


def _compute_smoothed_power(waveform: np.ndarray) -> np.ndarray:
    """Return the power spectrogram [frames, bins], smoothed so that its peaks do not depend on the frame grid."""
    frames = sliding_window_view(np.pad(waveform, WINDOW_SIZE), WINDOW_SIZE)[::HOP_SIZE]
    power = np.abs(fft.rfft(frames * WINDOW)[:, MIN_BIN:MAX_BIN]) ** 2
    power = power[:-2] + 2 * power[1:-1] + power[2:]
    return power[:, :-2] + 2 * power[:, 1:-1] + power[:, 2:]


def _dilate(values: np.ndarray, radius: int) -> np.ndarray:
    """Return the running maximum along the first axis. scipy.ndimage takes as long as the FFT for this."""
    values = np.ascontiguousarray(values)  # Each shift is then one vectorised loop.
    maxima = values.copy()
    for shift in range(1, radius + 1):
        np.maximum(maxima[shift:], values[:-shift], out=maxima[shift:])
        np.maximum(maxima[:-shift], values[shift:], out=maxima[:-shift])
    return maxima


def _interpolate_maxima(patches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the offsets in frames and bins of the maximum of a quadratic fitted to each patch [peaks, 3, 3]."""
    time_slope, bin_slope = (patches[:, 2, 1] - patches[:, 0, 1]) / 2, (patches[:, 1, 2] - patches[:, 1, 0]) / 2
    time_curvature = patches[:, 2, 1] + patches[:, 0, 1] - 2 * patches[:, 1, 1]
    bin_curvature = patches[:, 1, 2] + patches[:, 1, 0] - 2 * patches[:, 1, 1]
    cross_term = (patches[:, 2, 2] + patches[:, 0, 0] - patches[:, 2, 0] - patches[:, 0, 2]) / 4
    determinant = np.maximum(time_curvature * bin_curvature - cross_term**2, 0.1 * time_curvature * bin_curvature)
    frame_offsets = (cross_term * bin_slope - bin_curvature * time_slope) / determinant
    bin_offsets = (cross_term * time_slope - time_curvature * bin_slope) / determinant
    return frame_offsets.clip(-1, 1), bin_offsets.clip(-1, 1)
