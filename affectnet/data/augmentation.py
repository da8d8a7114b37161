"""Waveform augmentation, for training and for the robustness test ``test --degrade``."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import fft

from affectnet.errors import InputError
from affectnet.io.audio.clips import Clip
from affectnet.io.audio.decoding import SAMPLE_RATE, resample_waveform
from affectnet.io.cache import digest_json

Range = tuple[float, float]

# Part of the cache key of every augmented copy. Increment it when the same settings give different samples.
AUGMENTATION_VERSION = 1
MAX_COPY_COUNT = 20
# The transforms of offline copies, if the config specifies none.
DEFAULT_COPY_TRANSFORMS: dict[str, Any] = {
    "noise": (5, 25),
    "noise_slope": (0, 2),
    "reverb": (0.2, 1.0),
    "telephone": True,
}
DEFAULT_REVERB_LEVEL = (-10.0, 5.0)
TELEPHONE_BAND_HZ = (300, 3400)
# Coloured noise is flat below this frequency. Most of its power would otherwise be inaudible.
MIN_COLORED_NOISE_HZ = 50
# The delay between the direct sound and the first reflection.
PREDELAY_RANGE_SECONDS = (0.002, 0.02)
BUTTERWORTH_ORDER_RANGE, STOPBAND_GAIN_RANGE_DB = (4, 60), (-90, -45)
EQUALIZER_BAND_COUNT = 8
FREQUENCY_MASK_GAIN_DB = -40
RMS_PRESERVING_FILTERS = frozenset({"equalization", "frequency_mask"})
FILTER_TRANSFORMS = RMS_PRESERVING_FILTERS | {"telephone"}
# Zero padding keeps the circular convolution of a filter from wrapping the clip's end into its start.
FILTER_PADDING_SAMPLES = SAMPLE_RATE // 10


@dataclass(frozen=True)
class Augmentation:
    """Random transforms of the training waveforms. Each range is [minimum, maximum].

    Args:
        noise: Add noise at a signal-to-noise ratio (SNR) from this range, in dB, such as [15, 40].
        gain: Apply a gain from this range, in dB, such as [-6, 6]. In an offline copy, data.normalize_level undoes it.
        speed: Speed perturbation, which also shifts the pitch, by a factor from this range, such as [0.9, 1.1].
        probability: The probability of each transform. By default 0.5, or 0.3 for an offline copy, which always gets
            at least one transform.
        copies: Offline augmentation: extract this many augmented copies of each training clip, once. If no transform
            is specified, they get coloured noise, reverberation and a telephone band.
        noise_slope: The range of the noise's spectral slope, in which 0 is white, 1 is pink and 2 is brown noise.
        reverb: Add reverberation with a decay time (RT60) from this range, in seconds, such as [0.2, 1].
        reverb_level: The range of the reverberant-to-direct energy ratio, in dB.
        telephone: Apply a band-pass filter from 300 to 3,400 Hz.
        equalization: Give each of 8 mel-spaced bands its own gain from this range, in dB, such as [-6, 6]. Like
            frequency_mask, it preserves the clip's RMS.
        frequency_mask: Attenuate one band by 40 dB. Its width is a fraction of the mel scale, such as [0, 0.15].
        time_mask: Set one span of samples to zero. Its length is a fraction of the clip, such as [0, 0.1].
    """

    noise: Range | None = None
    gain: Range | None = None
    speed: Range | None = None
    probability: float | None = None
    copies: int = 0
    noise_slope: Range | None = None
    reverb: Range | None = None
    reverb_level: Range = DEFAULT_REVERB_LEVEL
    telephone: bool | None = None
    equalization: Range | None = None
    frequency_mask: Range | None = None
    time_mask: Range | None = None

    def __post_init__(self) -> None:
        fields = vars(self)  # The instance is frozen, so its fields are set through this dictionary.
        if self.copies and not self.enabled:
            fields |= {name: value for name, value in DEFAULT_COPY_TRANSFORMS.items() if fields[name] is None}
        # Ranges become tuples of floats, so that Python arguments and a config give the same cache keys.
        fields |= {name: tuple(map(float, value)) for name, value in fields.items() if isinstance(value, list | tuple)}
        if not 0 <= self.effective_probability <= 1:
            raise InputError(f"data.augment.probability must be from 0 to 1, got {self.probability}.")
        if self.speed and not all(0.25 <= factor <= 4 for factor in self.speed):
            raise InputError(f"data.augment.speed takes factors from 0.25 to 4, such as [0.9, 1.1], got {self.speed}.")
        if self.reverb and not all(0.05 <= seconds <= 10 for seconds in self.reverb):
            raise InputError(f"data.augment.reverb takes 0.05 to 10 seconds, such as [0.2, 1], got {self.reverb}.")
        for name in ("frequency_mask", "time_mask"):
            if fields[name] and not all(0 <= fraction < 1 for fraction in fields[name]):
                raise InputError(
                    f"data.augment.{name} takes fractions from 0 to below 1, such as [0, 0.1], got {fields[name]}."
                )
        if not 0 <= self.copies <= MAX_COPY_COUNT:
            raise InputError(f"data.augment.copies must be from 0 to {MAX_COPY_COUNT}, got {self.copies}.")

    @property
    def effective_probability(self) -> float:
        """``probability``, with its default resolved."""
        default = 0.3 if self.copies else 0.5
        return default if self.probability is None else float(self.probability)

    @property
    def enabled(self) -> bool:
        """Whether any transform is specified."""
        return bool(self._transforms)

    @property
    def _transforms(self) -> dict[str, Range | bool]:
        """The specified transforms, in the order in which they draw random numbers."""
        transforms = {
            "speed": self.speed,
            "gain": self.gain,
            "reverb": self.reverb,
            "telephone": self.telephone,
            "noise": self.noise,
            "equalization": self.equalization,
            "frequency_mask": self.frequency_mask,
            "time_mask": self.time_mask,
        }
        return {name: bounds for name, bounds in transforms.items() if bounds}

    def get_cache_key_fields(self) -> dict[str, Any]:
        """Return the fields for cache keys and training fingerprints.

        The later fields are omitted at their defaults, so that they do not invalidate keys that predate them.
        """
        fields: dict[str, Any] = {
            "noise": self.noise,
            "gain": self.gain,
            "speed": self.speed,
            "probability": self.effective_probability,
        }
        optional_fields = (
            ("copies", self.copies, 0),
            ("noise_slope", self.noise_slope, None),
            ("reverb", self.reverb, None),
            ("reverb_level", self.reverb_level, DEFAULT_REVERB_LEVEL),
            ("telephone", self.telephone, None),
            ("equalization", self.equalization, None),
            ("frequency_mask", self.frequency_mask, None),
            ("time_mask", self.time_mask, None),
        )
        return fields | {key: value for key, value, default in optional_fields if value != default}

    def sample_parameters(self, rng: np.random.Generator) -> dict[str, float]:
        """Select the transforms for one clip, and return the parameter of each by name."""
        transforms, probability = self._transforms, self.effective_probability
        parameters = {
            name: _sample_range(bounds, rng) for name, bounds in transforms.items() if rng.random() < probability
        }
        if self.copies and not parameters:
            name = list(transforms)[rng.integers(len(transforms))]
            parameters[name] = _sample_range(transforms[name], rng)
        return parameters

    def sample_room_response(self, rt60: float, rng: np.random.Generator) -> np.ndarray:
        """Return a float32 impulse response: the direct sound, then noise that decays by 60 dB in ``rt60`` seconds."""
        level_db = _sample_range(self.reverb_level, rng)
        times = np.arange(round(rt60 * SAMPLE_RATE)) / SAMPLE_RATE
        response = rng.standard_normal(times.size) * 1e-3 ** (times / rt60)
        response *= times > rng.uniform(*PREDELAY_RANGE_SECONDS)
        response *= 10 ** (level_db / 20) / np.linalg.norm(response)
        response[0] = 1
        return response.astype(np.float32)

    def sample_noise_slope(self, rng: np.random.Generator) -> float:
        """Return the spectral slope of one clip's noise."""
        return _sample_range(self.noise_slope, rng) if self.noise_slope else 0

    def sample_filter_gains(
        self, parameters: Mapping[str, float], frequencies: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Return the joint amplitude response at ``frequencies`` in Hz of the filters that ``parameters`` selects."""
        gains = np.ones_like(frequencies)
        mel_fractions = np.log1p(frequencies / 700) / np.log1p(SAMPLE_RATE / 2 / 700)
        if "telephone" in parameters:
            gains *= sample_band_pass_gains(frequencies, *TELEPHONE_BAND_HZ, rng)
        if "equalization" in parameters and self.equalization:
            gains_db = [_sample_range(self.equalization, rng) for _ in range(EQUALIZER_BAND_COUNT)]
            gains *= 10 ** (np.interp(mel_fractions, np.linspace(0, 1, EQUALIZER_BAND_COUNT), gains_db) / 20)
        if "frequency_mask" in parameters:
            low, high = _sample_span(parameters["frequency_mask"], rng)
            gains[(low <= mel_fractions) & (mel_fractions < high)] *= 10 ** (FREQUENCY_MASK_GAIN_DB / 20)
        return gains

    def get_output_length(self, sample_count: int, rng: np.random.Generator) -> int:
        """Return the length of the waveform that ``apply`` returns for a generator in the same state."""
        return _get_resampled_length(sample_count, self.sample_parameters(rng).get("speed", 1))

    def apply(self, waveform: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return a randomly transformed float32 copy of ``waveform`` [samples]."""
        parameters = self.sample_parameters(rng)
        if "speed" in parameters:
            resampled = resample_waveform(waveform, round(SAMPLE_RATE * parameters["speed"]))
            length = _get_resampled_length(waveform.size, parameters["speed"])
            # Resampling returns no samples for a clip that is shorter than its filter.
            waveform = np.resize(resampled if resampled.size else waveform, length)
        if "reverb" in parameters:
            waveform = add_reverb(waveform, self.sample_room_response(parameters["reverb"], rng))
        if "noise" in parameters:
            waveform = add_noise(waveform, parameters["noise"], self.sample_noise_slope(rng), rng)
        if not FILTER_TRANSFORMS.isdisjoint(parameters):
            filtered = apply_filter(waveform, lambda hertz: self.sample_filter_gains(parameters, hertz, rng))
            waveform = filtered if RMS_PRESERVING_FILTERS.isdisjoint(parameters) else _match_rms(filtered, waveform)
        if "time_mask" in parameters:
            waveform = waveform.copy()
            waveform[sample_time_mask(parameters["time_mask"], waveform.size, rng)] = 0
        return (waveform * 10 ** (parameters.get("gain", 0) / 20)).astype(np.float32, copy=False)


# The conditions of ``test --degrade``, by their names in the result tables.
DEGRADATIONS = {
    "pink noise at 10 dB": Augmentation(noise=(10, 10), noise_slope=(1, 1), probability=1),
    "reverberation of 0.6 s": Augmentation(reverb=(0.6, 0.6), reverb_level=(0, 0), probability=1),
    "telephone band": Augmentation(telephone=True, probability=1),
}


@dataclass(frozen=True)
class AugmentedClip:
    """An augmented copy of a clip.

    Its transforms are seeded by the clip's content and ``copy_number``, so all runs and seeds share the cached copies.
    """

    clip: Clip
    augmentation: Augmentation
    copy_number: int

    @cached_property
    def key(self) -> str:
        # Only the presence of copies is keyed, so raising their number keeps the existing ones.
        fields = self.augmentation.get_cache_key_fields() | {"copies": bool(self.augmentation.copies)}
        return digest_json([AUGMENTATION_VERSION, self.clip.key, fields, self.copy_number])

    @cached_property
    def sample_count(self) -> int:
        return self.augmentation.get_output_length(self.clip.sample_count, self._create_rng())

    @property
    def sort_key(self) -> tuple:
        return self.clip.sort_key

    def load(self) -> np.ndarray:
        """Decode and augment the waveform."""
        return self.augmentation.apply(self.clip.load(), self._create_rng())

    def _create_rng(self) -> np.random.Generator:
        return np.random.default_rng(int(self.key, 16))


def add_noise(waveform: np.ndarray, snr_db: float, slope: float, rng: np.random.Generator) -> np.ndarray:
    """Add Gaussian noise with the power spectrum ``frequency ** -slope``, at ``snr_db`` over the whole clip."""
    noise = rng.standard_normal(waveform.size, np.float32)
    if slope:
        fft_size = fft.next_fast_len(waveform.size, real=True)
        weights = compute_noise_gains(fft.rfftfreq(fft_size, 1 / SAMPLE_RATE), slope)
        noise = fft.irfft(fft.rfft(noise, fft_size) * weights, fft_size)[: waveform.size]
        noise /= _compute_rms(noise)
    return waveform + noise * _compute_rms(waveform) / 10 ** (snr_db / 20)


def compute_noise_gains(frequencies: np.ndarray, slope: float) -> np.ndarray:
    """Return the amplitude response at ``frequencies`` in Hz that gives white noise the spectral ``slope``."""
    return frequencies.clip(min=MIN_COLORED_NOISE_HZ) ** (-slope / 2)


def add_reverb(waveform: np.ndarray, response: np.ndarray) -> np.ndarray:
    """Convolve ``waveform`` with the impulse ``response``, preserving its length and RMS."""
    from scipy.signal import oaconvolve

    return _match_rms(oaconvolve(waveform, response)[: waveform.size], waveform)


def apply_filter(waveform: np.ndarray, get_gains: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Apply the zero-phase filter whose amplitude response ``get_gains`` returns for frequencies in Hz."""
    fft_size = fft.next_fast_len(waveform.size + FILTER_PADDING_SAMPLES, real=True)
    gains = get_gains(fft.rfftfreq(fft_size, 1 / SAMPLE_RATE))
    return fft.irfft(fft.rfft(waveform, fft_size) * gains, fft_size)[: waveform.size]


def sample_band_pass_gains(
    frequencies: np.ndarray, low_hz: float, high_hz: float, rng: np.random.Generator
) -> np.ndarray:
    """Return the amplitude response of a Butterworth band-pass filter with a random order and stopband gain."""
    order = np.exp(rng.uniform(*np.log(BUTTERWORTH_ORDER_RANGE)))
    stopband_gain = 10 ** (rng.uniform(*STOPBAND_GAIN_RANGE_DB) / 20)
    frequencies = frequencies.clip(min=10)
    gains = ((1 + (low_hz / frequencies) ** (2 * order)) * (1 + (frequencies / high_hz) ** (2 * order))) ** -0.5
    return gains.clip(min=stopband_gain)


def sample_time_mask(fraction: float, sample_count: int, rng: np.random.Generator) -> slice:
    """Return a random slice that covers ``fraction`` of ``sample_count`` samples."""
    start, end = _sample_span(fraction, rng)
    return slice(int(start * sample_count), int(end * sample_count))


def _sample_span(width: float, rng: np.random.Generator) -> tuple[float, float]:
    """Return the bounds of a random interval of ``width`` within [0, 1]."""
    start = rng.uniform(0, 1 - width)
    return start, start + width


def _match_rms(waveform: np.ndarray, reference: np.ndarray) -> np.ndarray:
    return waveform * _compute_rms(reference) / max(_compute_rms(waveform), 1e-12)


def _compute_rms(waveform: np.ndarray) -> float:
    return float(np.sqrt(np.mean(waveform**2)))


def _sample_range(bounds: Range | bool, rng: np.random.Generator) -> float:
    """Sample uniformly between ``bounds``. A transform without a parameter has a boolean instead, which gives 1."""
    return 1 if isinstance(bounds, bool) else rng.uniform(min(bounds), max(bounds))


def _get_resampled_length(sample_count: int, speed: float) -> int:
    return max(1, round(sample_count / speed))
