"""Audio degradations and synthetic sounds for testing. They are independent of affectnet's augmentation."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import linalg, signal
from scipy.io import wavfile

from affectnet.io.audio.decoding import SAMPLE_RATE, decode_audio

Degradation = Callable[[np.ndarray, np.random.Generator], np.ndarray]
# A filter that turns white noise pink, from Julius Smith's Spectral Audio Signal Processing.
PINK_FILTER = [0.049922035, -0.095993537, 0.050612699, -0.004408786], [1, -2.494956002, 2.017265875, -0.522189400]
ROOM_COUNT = 12
SNR_DB = 10


def compute_rms(waveform: np.ndarray) -> float:
    return float(np.sqrt(np.mean(waveform**2)))


def synthesize_room_tone(clip: np.ndarray, sample_count: int, random: np.random.Generator) -> np.ndarray:
    """Return noise with the spectrum and the level of the clip's quietest tenth."""
    frames = clip[: clip.size // 256 * 256].reshape(-1, 256)
    frames = frames[frames.any(axis=1)]
    quiet = frames[np.argsort(frames.std(axis=1))[: max(1, len(frames) // 10)]]
    quiet = quiet - quiet.mean(axis=1, keepdims=True)
    spectrum = np.sqrt((np.abs(np.fft.rfft(quiet * np.hanning(256))) ** 2).mean(0))
    noise = signal.fftconvolve(random.standard_normal(sample_count), np.fft.fftshift(np.fft.irfft(spectrum)), "same")
    return noise * compute_rms(quiet) / compute_rms(noise) + clip.mean()


def pad_with_room_tone(clip: np.ndarray, random: np.random.Generator) -> np.ndarray:
    before, after = (synthesize_room_tone(clip, 3 * SAMPLE_RATE // 2, random) for _ in range(2))
    return np.concatenate([before, clip, after])


def extract_pauses(clips: Iterable[np.ndarray]) -> list[np.ndarray]:
    """Return each clip's quietest 0.3 s without digital silence, if that is at least 20 dB below the clip's RMS."""
    hop, hop_count, pauses = 160, 30, []
    for clip in clips:
        variances = clip[: clip.size // hop * hop].reshape(-1, hop).var(axis=1)
        powers = np.convolve(np.where(variances > 1e-10, variances, 1.0), np.ones(hop_count) / hop_count, "valid")
        if powers.min() < clip.var() / 100:
            pauses.append(clip[powers.argmin() * hop :][: hop * hop_count])
    return pauses


def loop_pause(pause: np.ndarray, sample_count: int) -> np.ndarray:
    """Repeat ``pause`` forwards and backwards to ``sample_count`` samples, without its constant offset."""
    return np.resize(np.r_[pause, pause[::-1]] - pause.mean(), sample_count)


def make_recorded_room_tone(pauses: Sequence[np.ndarray], relative_level: float) -> Degradation:
    """Return a degradation that loops one of ``pauses`` for 1.5 to 1.6 s on each side, at ``relative_level`` dB."""

    def add_room_tone(clip: np.ndarray, random: np.random.Generator) -> np.ndarray:
        pause = pauses[int(random.integers(len(pauses)))]
        tone = loop_pause(pause, 2 * round(random.uniform(1.5, 1.6) * SAMPLE_RATE))
        before, after = np.split(tone * clip.std() / tone.std() * 10 ** (relative_level / 20) + clip.mean(), 2)
        return np.concatenate([before, clip, after])

    return add_room_tone


def raise_pitch(clip: np.ndarray, factor: float) -> np.ndarray:
    """Resample ``clip`` so that its pitch, formants and speed rise by ``factor``."""
    return signal.resample_poly(clip, 10, round(10 * factor)).astype(np.float32)


def synthesize_whisper(clip: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Resynthesise ``clip`` by LPC with noise excitation, high-passed at 1 kHz and attenuated by 20 dB."""
    window, order = signal.get_window("hann", 400), 16
    emphasized, output = signal.lfilter([1, -0.97], 1, clip), np.zeros(clip.size)
    for start in range(0, clip.size - window.size, window.size // 2):
        frame = emphasized[start : start + window.size] * window
        autocorrelation = np.correlate(frame, frame, "full")[window.size - 1 :][: order + 1]
        autocorrelation[0] = autocorrelation[0] * 1.001 + 1e-9
        coefficients = linalg.solve_toeplitz(autocorrelation[:-1], autocorrelation[1:])
        noise = signal.lfilter([1], np.r_[1, -coefficients], random.standard_normal(window.size))
        output[start : start + window.size] += noise * window * compute_rms(frame) / compute_rms(noise)
    output = signal.sosfilt(signal.butter(4, 1000, "highpass", fs=SAMPLE_RATE, output="sos"), output)
    return (output * 0.1 * compute_rms(clip) / compute_rms(output)).astype(np.float32)


def generate_stationary_sounds(seconds: float, random: np.random.Generator) -> dict[str, np.ndarray]:
    """Return noises, hums and tones by name, each with an RMS of 1."""
    times = np.arange(round(seconds * SAMPLE_RATE)) / SAMPLE_RATE
    white = random.standard_normal(times.size)
    sounds = {
        "white noise": white,
        "pink noise": signal.lfilter(*PINK_FILTER, white),
        "brown noise": signal.lfilter([1], [1, -0.995], white),
        "narrowband noise": signal.sosfilt(signal.butter(4, [400, 600], "band", fs=SAMPLE_RATE, output="sos"), white),
        "dial tone": np.sin(2 * np.pi * 350 * times) + np.sin(2 * np.pi * 440 * times),
    }
    sounds |= {f"{pitch} Hz tone": np.sin(2 * np.pi * pitch * times) for pitch in (60, 440, 3000)}
    for pitch in (49.9, 60, 120, 217):
        sounds[f"{pitch} Hz hum"] = hum = signal.sawtooth(2 * np.pi * pitch * times)
        sounds[f"{pitch} Hz hum in noise"] = hum + 0.1 * white
    return {name: (sound / compute_rms(sound)).astype(np.float32) for name, sound in sounds.items()}


def mix_noise(clip: np.ndarray, noise: np.ndarray) -> np.ndarray:
    return clip + noise * compute_rms(clip) / compute_rms(noise) / 10 ** (SNR_DB / 20)


def add_pink_noise(clip: np.ndarray, random: np.random.Generator) -> np.ndarray:
    return mix_noise(clip, signal.lfilter(*PINK_FILTER, random.standard_normal(clip.size + 2000))[2000:])


def make_babble(voice_paths: Sequence[Path]) -> Degradation:
    """Return a degradation that adds eight random voices from ``voice_paths`` at once."""
    voices = [decode_audio(path) for path in voice_paths]

    def add_babble(clip: np.ndarray, random: np.random.Generator) -> np.ndarray:
        selected = [voices[index] for index in random.choice(len(voices), 8, replace=False)]
        shifted = [np.roll(voice, random.integers(voice.size)) / compute_rms(voice) for voice in selected]
        return mix_noise(clip, np.sum([np.resize(voice, clip.size) for voice in shifted], axis=0))

    return add_babble


@cache
def simulate_impulse_response(seed: int) -> np.ndarray:
    """Simulate a room by the image method, with 0.6 s of reverberation that is as loud as the direct sound."""
    import pyroomacoustics

    random = np.random.default_rng(seed)
    size = random.uniform([4, 3, 2.4], [9, 7, 3.5])
    absorption, order = pyroomacoustics.inverse_sabine(0.6, size)
    room = pyroomacoustics.ShoeBox(size, SAMPLE_RATE, materials=pyroomacoustics.Material(absorption), max_order=order)
    room.add_source(random.uniform(0.2, 0.4, 3) * size).add_microphone(
        random.uniform(0.55, 0.8, 3) * size
    ).compute_rir()
    response = np.array(room.rir[0][0])
    arrival = int(np.argmax(np.abs(response) > 0.3 * np.abs(response).max()))
    response = response[max(arrival - 40, 0) :]
    response[80:] *= np.linalg.norm(response[:80]) / np.linalg.norm(response[80:])
    return response


def add_reverberation(clip: np.ndarray, random: np.random.Generator) -> np.ndarray:
    reverberant = signal.fftconvolve(clip, simulate_impulse_response(int(random.integers(ROOM_COUNT))))[
        : clip.size + SAMPLE_RATE // 4
    ]
    return reverberant * compute_rms(clip) / compute_rms(reverberant)


def filter_telephone_band(clip: np.ndarray, random: np.random.Generator) -> np.ndarray:
    return signal.fftconvolve(clip, signal.firwin(401, [300, 3400], pass_zero=False, fs=SAMPLE_RATE), "same")


def write_degraded_clips(rows: pd.DataFrame, degrade: Degradation, directory: Path) -> pd.DataFrame:
    """Return ``rows`` with degraded audio. The files are float WAVs, so that nothing clips."""
    paths = [str(directory / f"{index}.wav") for index in range(len(rows))]
    for index, (source, path) in enumerate(zip(rows["audio"], paths, strict=True)):
        waveform = degrade(decode_audio(Path(source)), np.random.default_rng(index))
        wavfile.write(path, SAMPLE_RATE, waveform.astype(np.float32))
    return rows.assign(audio=paths)
