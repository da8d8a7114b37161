"""Decoding, downmixing and resampling of audio to 16 kHz mono float32, with PyAV's bundled FFmpeg."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, groupby
from pathlib import Path
from typing import Any, Self, cast

import av
import numpy as np

from affectnet.io.audio.containers import (
    MAX_DURATION_MESSAGE,
    MAX_RECORDING_HOURS,
    AudioError,
    iter_audio_frames,
    validate_file_size,
)
from affectnet.io.memory_file import InMemoryFile, ReadableFile

SAMPLE_RATE = 16_000
# Full scale of 16-, 24- and 32-bit integer samples, which some programs save as floats without rescaling.
INTEGER_SCALES = (2.0**15, 2.0**23, 2.0**31)
# Normalized float audio may exceed full scale, but not by more than this factor.
MAX_NORMALIZED_PEAK = 32
# Audio on an integer scale has a lower peak only if it is silent.
MIN_INTEGER_PEAK = 128
LANDMARK_SAMPLES = 512
ARRAY_BLOCK_SAMPLES = 1 << 18
SILENCE_CHUNK_SAMPLES = 60 * SAMPLE_RATE
# A codec's frames of about 20 ms are joined before and after resampling, as each costs the same Python calls.
JOINED_FRAME_SAMPLES, RESAMPLED_CHUNK_SAMPLES = 1 << 13, 1 << 14


@dataclass(frozen=True, eq=False)
class SampleArray:
    """An in-memory recording.

    Attributes:
        name: The name of the recording in error messages.
        values: The samples [samples, channels], of a float type, int16 or int32.
        sample_rate: The sample rate in Hz.
    """

    name: str
    values: np.ndarray
    sample_rate: int

    def __str__(self) -> str:
        return self.name

    def iter_blocks(self, channel: int) -> Iterator[np.ndarray]:
        """Yield the samples of the 0-based ``channel`` in float32 blocks, with integers rescaled to [-1, 1]."""
        full_scale = np.float32(2.0 ** (8 * self.values.itemsize - 1) if self.values.dtype.kind == "i" else 1)
        for start in range(0, len(self.values), ARRAY_BLOCK_SAMPLES):
            yield self.values[start : start + ARRAY_BLOCK_SAMPLES, channel].astype(np.float32) / full_scale


InMemoryAudio = InMemoryFile | SampleArray
AudioSource = Path | InMemoryAudio


@dataclass(frozen=True)
class DownmixConfig:
    """The conversion of a recording's channels to a mono waveform.

    Attributes:
        channel: The 1-based channel to select, or None for the weighted mean of all channels.
        inverted_channels: The 0-based channels whose polarity is inverted before averaging.
        full_scale: The divisor that normalizes the samples to [-1, 1].
    """

    channel: int | None = None
    inverted_channels: tuple[int, ...] = ()
    full_scale: float = 1.0

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Deserialize the output of ``to_dict``."""
        return cls(stored["channel"], tuple(stored["inverted"]), stored["full_scale"])

    def to_dict(self) -> dict[str, Any]:
        """Serialize the config under the keys that the cache stores and that cache keys hash."""
        return {"channel": self.channel, "inverted": list(self.inverted_channels), "full_scale": self.full_scale}

    def apply(self, samples: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Downmix ``samples`` [samples, channels] with the channel ``weights`` [channels] to a waveform [samples]."""
        channel_count = samples.shape[1]
        if channel_count == 1 or self.channel:
            waveform = samples[:, min(self.channel or 1, channel_count) - 1]
        else:
            if self.inverted_channels:
                samples = samples * _get_polarities(self.inverted_channels, channel_count)
            waveform = np.average(samples, 1, weights)
        return waveform if self.full_scale == 1 else waveform / np.float32(self.full_scale)


# Receives the chunks of a waveform with the downmix that produced them, and yields the same samples.
ChunkObserver = Callable[[DownmixConfig, Iterable[np.ndarray]], Iterable[np.ndarray]]


@dataclass(frozen=True)
class AudioInfo:
    """The properties of a decoded recording.

    Attributes:
        sample_count: The length of the waveform at 16 kHz.
        channel_count: The maximum number of channels in the stream.
        waveform_digest: The result of ``digest_waveform``.
        downmix: The conversion that produces the waveform.
        has_gaps: Whether silence was inserted for gaps in the timestamps.
        landmark_digest: The digest of the ``LANDMARK_SAMPLES`` samples that end at the peak, which is invariant to
            trimming and padding. It is "" if the peak is not unique.
        peak_index: The index of the sample with the largest magnitude.
    """

    sample_count: int
    channel_count: int
    waveform_digest: str
    downmix: DownmixConfig
    has_gaps: bool
    landmark_digest: str
    peak_index: int

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Deserialize the output of ``to_dict``."""
        return cls(
            sample_count=stored["samples"],
            channel_count=stored["channels"],
            waveform_digest=stored["sound"],
            downmix=DownmixConfig.from_dict(stored["mixing"]),
            has_gaps=stored["has_gaps"],
            landmark_digest=stored["landmark"],
            peak_index=stored["peak_at"],
        )

    def to_dict(self) -> dict[str, Any]:
        """Serialize the properties under the keys that the cache stores."""
        return {
            "samples": self.sample_count,
            "channels": self.channel_count,
            "sound": self.waveform_digest,
            "mixing": self.downmix.to_dict(),
            "has_gaps": self.has_gaps,
            "landmark": self.landmark_digest,
            "peak_at": self.peak_index,
        }


def scan_audio(
    source: AudioSource, channel: int | None = None, observe: ChunkObserver = lambda _, chunks: chunks
) -> AudioInfo:
    """Decode a whole recording in bounded memory, to validate it and to determine its downmix.

    Args:
        source: The file or in-memory recording.
        channel: The 1-based channel to select, or None to mix all channels.
        observe: Receives the waveform of each decoding pass. That of the last pass is the recording's.

    Raises:
        AudioError: If the recording has no usable audio.
    """
    if not isinstance(source, SampleArray):
        validate_file_size(source)
    # Each correction of the downmix needs another pass. A typical file needs none.
    scan = _AudioScan(source, DownmixConfig(channel), observe)
    if not channel and (inverted_channels := scan.find_inverted_channels()):
        scan = _AudioScan(source, replace(scan.downmix, inverted_channels=inverted_channels), observe)
    if (full_scale := scan.infer_full_scale()) != 1:
        scan = _AudioScan(source, replace(scan.downmix, full_scale=full_scale), observe)
    return scan.get_info()


def count_samples(path: Path) -> int:
    """Return the length of a recording at 16 kHz, by decoding it."""
    return scan_audio(path).sample_count


def decode_audio(source: AudioSource, info: AudioInfo | None = None) -> np.ndarray:
    """Return a recording as a 16 kHz float32 waveform [samples]. Passing its ``info`` saves a decoding pass."""
    info = info or scan_audio(source)
    return join_chunks(decode_chunks(source, info.downmix), info.sample_count)


def join_chunks(chunks: Iterable[np.ndarray], sample_count: int) -> np.ndarray:
    """Return the first ``sample_count`` samples of ``chunks``. Concatenating them would double the peak memory."""
    waveform = np.zeros(sample_count, np.float32)
    offset = 0
    for chunk in chunks:
        waveform[offset : offset + chunk.size] = chunk[: max(waveform.size - offset, 0)]
        offset += chunk.size
    return waveform


def decode_chunks(source: AudioSource, downmix: DownmixConfig) -> Iterator[np.ndarray]:
    """Yield the waveform of ``decode_audio`` in consecutive chunks."""
    for samples, weights in _iter_resampled_chunks(source):
        yield samples if weights is None else downmix.apply(samples, weights)


def digest_waveform(waveform: np.ndarray) -> str:
    """Return the SHA-256 hex digest of a float32 waveform, or "" if all its samples are zero."""
    return hashlib.sha256(_to_canonical_bytes(waveform)).hexdigest() if waveform.any() else ""


def resample_waveform(waveform: np.ndarray, sample_rate: int) -> np.ndarray:
    """Resample a mono waveform from ``sample_rate`` to 16 kHz."""
    return np.concatenate([np.empty(0, np.float32), *_resample_mono([waveform], sample_rate)])


class _AudioScan:
    """The statistics of one decoding pass over a recording with a fixed downmix."""

    def __init__(self, source: AudioSource, downmix: DownmixConfig, observe: ChunkObserver) -> None:
        self.downmix = downmix
        self._sample_count = self._channel_count = self._peak_index = 0
        self._peak = self._energy = 0.0
        self._has_gaps = False
        self._hash = hashlib.sha256()
        self._landmark_digest = ""
        self._recent_samples = np.zeros(0, np.float32)
        # The scatter matrix [channels, channels] of the weighted channels.
        self._scatter = np.zeros((0, 0))
        for chunk in observe(downmix, self._decode_chunks(source)):
            self._update_waveform_statistics(chunk)
        if not self._channel_count:
            raise AudioError("the recording has no samples")

    def get_info(self) -> AudioInfo:
        return AudioInfo(
            sample_count=self._sample_count,
            channel_count=self._channel_count,
            waveform_digest=self._hash.hexdigest() if self._peak else "",
            downmix=self.downmix,
            has_gaps=self._has_gaps,
            landmark_digest=self._landmark_digest,
            peak_index=self._peak_index,
        )

    def find_inverted_channels(self) -> tuple[int, ...]:
        """Return the channels in antiphase to the first loud one, if inverting them more than doubles the mix power."""
        energies = self._scatter.diagonal()
        reference_channel = np.argmax(energies >= energies.max() / 4)
        channels = tuple(np.flatnonzero(self._scatter[reference_channel] < 0).tolist())
        polarities = _get_polarities(channels, self._channel_count)
        return channels if polarities @ self._scatter @ polarities > 2 * self._scatter.sum() else ()

    def infer_full_scale(self) -> float:
        """Return 1 for normalized samples, and one of ``INTEGER_SCALES`` for integer values stored as floats."""
        # A click can have any peak, but the mean power of normalized audio never exceeds 1.
        if self._peak <= MAX_NORMALIZED_PEAK or self._energy <= self._sample_count:
            return 1.0
        for scale in INTEGER_SCALES:
            if MIN_INTEGER_PEAK < self._peak < 2 * scale:  # The factor 2 allows for resampling overshoot.
                return scale
        raise AudioError(f"the peak amplitude {self._peak:.3g} matches no known scale; save the samples in [-1, 1]")

    def _decode_chunks(self, source: AudioSource) -> Iterator[np.ndarray]:
        for samples, weights in _iter_resampled_chunks(source):
            if weights is None:
                self._has_gaps = True
                yield samples
            else:
                self._update_channel_statistics(samples, weights)
                yield self.downmix.apply(samples, weights)

    def _update_channel_statistics(self, samples: np.ndarray, weights: np.ndarray) -> None:
        sample_count, channel_count = samples.shape
        if channel_count > self._channel_count:
            self._channel_count = channel_count
            self._scatter = np.zeros((channel_count, channel_count))
        if channel_count == self._channel_count > 1:
            sums = np.ones(sample_count, np.float32) @ samples
            self._scatter += np.outer(weights, weights) * (samples.T @ samples - np.outer(sums, sums) / sample_count)

    def _update_waveform_statistics(self, chunk: np.ndarray) -> None:
        magnitudes = np.abs(chunk)
        peak = magnitudes.max(initial=0)
        if not np.isfinite(peak):
            raise AudioError("the recording has NaN or infinite samples")
        extended_chunk = np.concatenate([self._recent_samples, chunk])
        if peak and peak >= self._peak:
            peak_offset = int(magnitudes.argmax())
            landmark = extended_chunk[: self._recent_samples.size + peak_offset + 1][-LANDMARK_SAMPLES:]
            # A stationary tone or a clipped signal reaches its peak repeatedly, so it has no landmark.
            is_unique = peak > self._peak and np.count_nonzero(magnitudes == peak) == 1
            is_complete = landmark.size == LANDMARK_SAMPLES and np.count_nonzero(landmark) > LANDMARK_SAMPLES / 2
            self._landmark_digest = digest_waveform(landmark) if is_unique and is_complete else ""
            self._peak, self._peak_index = float(peak), self._sample_count + peak_offset
        self._sample_count += chunk.size
        self._recent_samples = extended_chunk[-LANDMARK_SAMPLES:]
        self._energy += float(np.einsum("i,i", chunk, chunk))  # BLAS would start threads in every worker.
        self._hash.update(_to_canonical_bytes(chunk))
        if self._sample_count > MAX_RECORDING_HOURS * 3600 * SAMPLE_RATE:
            raise AudioError(MAX_DURATION_MESSAGE)


def _get_polarities(inverted_channels: tuple[int, ...], channel_count: int) -> np.ndarray:
    return np.array([-1 if channel in inverted_channels else 1 for channel in range(channel_count)], np.float32)


def _to_canonical_bytes(waveform: np.ndarray) -> bytes:
    return (waveform + np.float32(0)).tobytes()  # Adding zero converts -0.0 to 0.0.


def _iter_resampled_chunks(source: AudioSource) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    """Yield 16 kHz chunks [samples, channels] and their downmix weights. A gap is [samples] of zeros, and None."""
    return _iter_array_chunks(source) if isinstance(source, SampleArray) else _iter_file_chunks(source)


def _iter_array_chunks(array: SampleArray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    channel_count = array.values.shape[1]
    streams = [array.iter_blocks(channel) for channel in range(channel_count)]
    if array.sample_rate != SAMPLE_RATE:
        streams = [_resample_mono(stream, array.sample_rate) for stream in streams]
    for channel_blocks in zip(*streams, strict=True):
        yield np.stack(channel_blocks, 1), np.ones(channel_count, np.float32)


def _iter_file_chunks(path: ReadableFile) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    def get_segment_key(timed_frame: tuple[float, av.AudioFrame]) -> tuple[int, int, str, str]:
        gap_seconds, frame = timed_frame
        return round(gap_seconds * SAMPLE_RATE), frame.sample_rate, frame.layout.name, frame.format.name

    inserted_samples = 0
    # A stream may change its sample rate or channel layout, but a resampler accepts only one frame format.
    for (gap_samples, *_), timed_frames in groupby(iter_audio_frames(path), get_segment_key):
        for start in range(inserted_samples, gap_samples, SILENCE_CHUNK_SAMPLES):
            yield np.zeros(min(gap_samples - start, SILENCE_CHUNK_SAMPLES), np.float32), None
        inserted_samples = gap_samples
        yield from _resample_frames(_join_frames(timed_frames))


def _join_frames(timed_frames: Iterable[tuple[float, av.AudioFrame]]) -> Iterator[av.AudioFrame]:
    """Concatenate consecutive frames of one format. For 20 ms, a resampler call costs as much as its work."""
    fifo = av.AudioFifo()
    for _, frame in timed_frames:
        frame.pts = None  # The FIFO rejects irregular timestamps.
        fifo.write(frame)
        if fifo.samples >= JOINED_FRAME_SAMPLES:
            yield cast(av.AudioFrame, fifo.read())
    if last_frame := fifo.read():
        yield last_frame


def _resample_mono(blocks: Iterable[np.ndarray], sample_rate: int) -> Iterator[np.ndarray]:
    def create_frame(block: np.ndarray) -> av.AudioFrame:
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(block[None], np.float32), format="flt", layout="mono")
        frame.sample_rate = sample_rate
        return frame

    return (samples[:, 0] for samples, _ in _resample_frames(map(create_frame, blocks)))


def _resample_frames(frames: Iterable[av.AudioFrame]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the samples [samples, channels] of ``frames`` at 16 kHz, with the downmix weights of their layout."""
    # By default each resampler starts one thread per core, and these persist until the next garbage collection.
    resampler = av.AudioResampler(format="flt", rate=SAMPLE_RATE, frame_size=RESAMPLED_CHUNK_SAMPLES, threads=1)
    weights = None
    for frame in chain(frames, [None]):  # None flushes the resampler.
        for resampled in resampler.resample(frame):
            if weights is None:
                weights = _get_downmix_weights(resampled.layout)
            yield resampled.to_ndarray().reshape(resampled.samples, -1), weights


def _get_downmix_weights(layout: av.AudioLayout) -> np.ndarray:
    """Weight the front center channel, which carries the dialogue in surround sound, as much as all others together.

    FFmpeg's downmix is not used, because it makes a stereo signal louder than the same signal in mono.
    """
    channels = layout.channels
    return np.array([len(channels) - 1 if channel.name == "FC" else 1 for channel in channels], np.float32)
