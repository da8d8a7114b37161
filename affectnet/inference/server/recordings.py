"""Validation of uploaded recordings, and their conversion for playback."""

import wave
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from http import HTTPStatus
from typing import IO

import av
import numpy as np
from starlette.exceptions import HTTPException

from affectnet.inference.inputs import MAX_CHANNELS
from affectnet.inference.server.limits import Limits
from affectnet.io.audio.containers import AudioError, iter_audio_frames, open_container, validate_file_size
from affectnet.io.audio.decoding import SAMPLE_RATE, decode_chunks, scan_audio
from affectnet.io.memory_file import InMemoryFile

INT16_MAX = 2**15 - 1


def validate_recording(file: InMemoryFile, limits: Limits) -> float:
    """Return the duration of ``file`` in seconds. Decoding stops at the duration limit.

    Raises:
        HTTPException: With status 413 if the recording is too long, and 422 if it cannot be decoded.
    """
    with _wrap_audio_errors(file):
        validate_file_size(file)
        # Demuxing rejects a long recording quickly. Only decoding is exact, as timestamps may be missing or wrong.
        if not _exceeds_by_packets(file, limits.max_seconds):
            duration = _measure_decoded_seconds(file, limits.max_seconds)
            if duration <= limits.max_seconds:
                return duration
    message = (
        f"{file.name!r} is longer than the limit of {limits.max_minutes:g} minutes. Split the recording, or start the "
        "server with a larger --max_minutes."
    )
    raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)


def write_playback_wav(file: InMemoryFile, output: IO[bytes], keep_channels: bool) -> None:
    """Write the waveform that the model receives to ``output`` as a 16-bit WAV file, which every browser can play.

    Its timeline is that of the predictions, whereas a browser seeks inexactly in many compressed formats.
    """
    with _wrap_audio_errors(file):
        info = scan_audio(file)
        downmixes = [info.downmix]
        if keep_channels:
            downmixes = [replace(info.downmix, channel=index + 1) for index in range(info.channel_count)]
        with wave.open(output, "wb") as writer:
            writer.setparams((len(downmixes), 2, SAMPLE_RATE, info.sample_count, "NONE", ""))
            for chunks in zip(*(decode_chunks(file, downmix) for downmix in downmixes), strict=True):
                writer.writeframesraw(np.rint(np.stack(chunks, 1).clip(-1, 1) * INT16_MAX).astype(np.int16).tobytes())


def _exceeds_by_packets(file: InMemoryFile, max_seconds: float) -> bool:
    """Return whether the packets' durations exceed ``max_seconds``. Errors are left for decoding to diagnose."""
    with suppress(av.FFmpegError), open_container(file) as container:
        for stream in container.streams.audio[:1]:
            # The extra second allows for the encoder's delay and padding.
            remaining_ticks = int((max_seconds + 1) / (stream.time_base or 1))
            for packet in container.demux(stream):
                remaining_ticks -= packet.duration or 0
                if remaining_ticks < 0:
                    return True
    return False


def _measure_decoded_seconds(file: InMemoryFile, max_seconds: float) -> float:
    """Return the duration including timestamp gaps, or any larger value than ``max_seconds`` if it exceeds that."""
    duration = audio_seconds = 0.0
    for gap_seconds, frame in iter_audio_frames(file):
        if (channel_count := frame.layout.nb_channels) > MAX_CHANNELS:
            raise AudioError(f"it has {channel_count} channels, and the limit is {MAX_CHANNELS}")
        audio_seconds += frame.samples / frame.sample_rate
        duration = round(audio_seconds + gap_seconds, 3)
        if duration > max_seconds:
            break
    if not audio_seconds:
        raise AudioError("the recording has no samples")
    return duration


@contextmanager
def _wrap_audio_errors(file: InMemoryFile) -> Iterator[None]:
    try:
        yield
    except (AudioError, OSError) as error:
        message = (
            f"{file.name!r} cannot be read as a recording ({error}). Choose an intact audio or video file, such as "
            "WAV, MP3, M4A or WebM."
        )
        raise HTTPException(HTTPStatus.UNPROCESSABLE_ENTITY, message) from error
