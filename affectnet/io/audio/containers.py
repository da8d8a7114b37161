"""Demuxing of media files into timestamped audio frames, with detection of truncation and corruption."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer

from affectnet.io.audio.formats import (
    AUDIO_SUFFIXES,
    HEADERLESS_FORMATS,
    MISDETECTED_DEMUXER,
    UNKNOWN_FORMAT_MESSAGE,
    is_headerless,
)
from affectnet.io.files import diagnose_placeholder_file
from affectnet.io.memory_file import ReadableFile

# A recording of this duration decodes to 2.8 GB.
MAX_RECORDING_HOURS = 12
MAX_DURATION_MESSAGE = f"the duration exceeds the limit of {MAX_RECORDING_HOURS} hours; split it into several files"
# By default FFmpeg probes much of a WAV file for embedded surround streams, which is slower than decoding it.
WAV_OPTIONS = {"max_probe_packets": "1", "max_size": "16384"}
# An in-memory file may be an upload. As a playlist, it must not make FFmpeg open a local file or a URL.
IN_MEMORY_OPTIONS = {"protocol_whitelist": "none"}

# The FFmpeg formats that store a timestamp for each frame. For the others it only counts frames.
TIMESTAMPED_FORMATS = {"mov", "matroska", "ogg", "mpegts", "mpeg", "flv", "avi"}
# Their timeline starts at zero, unless a late first timestamp shows that the file is an excerpt of a broadcast.
ZERO_BASED_FORMATS = {"mov", "matroska"}
MAX_AUDIO_START_SECONDS, MAX_VIDEO_START_SECONDS = 60, 1
# The formats whose header declares the duration. For the others FFmpeg estimates it from the file size.
FORMATS_WITH_DURATION = {"mov", "flac", "aiff", "au", "nistsphere", "wv"}
# A smaller timestamp discontinuity is codec delay or clock jitter.
MIN_GAP_SECONDS = 0.05
# Tolerances for declared durations and sizes, which are often inexact.
RELATIVE_TOLERANCE, TOLERANCE_SECONDS, TOLERANCE_BYTES = 0.02, 0.15, 128
MAX_MP3_FRAME_BYTES, MAX_OGG_PAGE_BYTES = 1441, 65_307
# The decoder drops the frames of the encoder's delay and padding.
MAX_DROPPED_MP3_FRAMES = 3

_METADATA_TAG = re.compile(rb"^\0*(ID3|TAG)|LYRICSBEGIN|APETAGEX")
# Valid content after the data chunk of a WAV file: another chunk, a tag or padding.
_WAV_TRAILER = re.compile(rb"\0?(?!RIFF)[\w ]{4}...\0|\0?(ID3|TAG)|\0{64}", re.DOTALL)
_MP3_FRAME_COUNT = re.compile(rb"(?:Xing|Info)\0\0\0[\x01\x03\x05\x07\x09\x0b\x0d\x0f](....)", re.DOTALL)


class AudioError(Exception):
    """A file without usable audio. The message is a clause that the caller completes with the path."""


def iter_audio_frames(path: ReadableFile) -> Iterator[tuple[float, av.AudioFrame]]:
    """Yield each frame of the first audio stream, with the cumulative duration of the timestamp gaps before it.

    Inserting silence for these gaps aligns the samples with the timeline of a media player.

    Raises:
        AudioError: If the file is unreadable, corrupt, truncated or longer than ``MAX_RECORDING_HOURS``.
    """
    try:
        with open_container(path) as container:
            _validate_container(container)
            format_name = container.format.name.partition(",")[0]
            has_timestamps = format_name in TIMESTAMPED_FORMATS
            end_seconds, gap_seconds = _get_timeline_origin(container, format_name), 0.0
            for frame in _decode_packets(container, path):
                if has_timestamps and (gap := (frame.time or 0) - end_seconds) > MIN_GAP_SECONDS:
                    end_seconds += gap
                    gap_seconds += gap
                end_seconds += frame.samples / frame.sample_rate
                yield gap_seconds, frame
            declared_seconds = _get_declared_end(container, format_name)
            if declared_seconds * (1 - RELATIVE_TOLERANCE) > end_seconds + TOLERANCE_SECONDS * has_timestamps:
                raise AudioError(
                    f"the file is truncated: it has {end_seconds:.2f} s of the {declared_seconds:.2f} s in its header"
                )
    except av.FFmpegError as error:
        raise AudioError(diagnose_placeholder_file(path) or error.strerror) from error


def validate_file_size(path: ReadableFile) -> None:
    """Raise ``AudioError`` if the size of a WAV, CAF or Ogg file contradicts its headers, which FFmpeg ignores."""
    with path.open("rb") as file:
        header = file.read(8192)
        size = file.seek(0, os.SEEK_END)
        if header.startswith(b"RIFF") and (data_chunk := re.search(rb"data(....)", header, re.DOTALL)):
            data_size = int.from_bytes(data_chunk[1], "little")
            data_end = file.seek(data_chunk.end() + data_size)
            has_excess_bytes = size * (1 - RELATIVE_TOLERANCE) > data_end + TOLERANCE_BYTES
            if data_size and has_excess_bytes and not _WAV_TRAILER.match(file.read(64)):
                raise AudioError(
                    f"the WAV data chunk ends at byte {data_end:,} of {size:,}, as after a crash or a concatenation"
                )
        if header.startswith(b"OggS"):
            file.seek(max(0, size - MAX_OGG_PAGE_BYTES))
            page = file.read().rpartition(b"OggS\0")[2]
            # The signature is followed by 21 header bytes, the segment count, the segment sizes, and the segments.
            if len(page) < 22 or len(page) < 22 + page[21] + sum(page[22 : 22 + page[21]]):
                raise AudioError("the file is truncated: it ends within an Ogg page")
    declared_size = _parse_declared_size(header)
    # A program that writes to a pipe cannot know the size, and declares approximately the maximum of the field.
    is_placeholder = declared_size >= 2**62 or min(abs(declared_size - 2**31), abs(declared_size - 2**32)) < 2**20
    if not is_placeholder and declared_size * (1 - RELATIVE_TOLERANCE) > size + TOLERANCE_BYTES:
        raise AudioError(f"the file is truncated: it has {size:,} of the {declared_size:,} bytes in its header")


def open_container(path: ReadableFile) -> InputContainer:
    """Open ``path`` by its header or, if it has none, by the format that its suffix defines."""
    suffix = path.suffix.lower()
    if not is_headerless(path):
        return _open_with_demuxer(path, None, WAV_OPTIONS if suffix == ".wav" else {})
    # Any bytes are valid samples, so a placeholder such as a Git LFS pointer would decode to noise.
    diagnosis = diagnose_placeholder_file(path)
    if diagnosis or suffix not in HEADERLESS_FORMATS:
        raise AudioError(diagnosis or UNKNOWN_FORMAT_MESSAGE)
    demuxer, sample_rate = HEADERLESS_FORMATS[suffix]
    options = {"sample_rate": str(sample_rate), "ch_layout": "mono"} if sample_rate else {}
    return _open_with_demuxer(path, demuxer, options)


def _open_with_demuxer(path: ReadableFile, demuxer: str | None, options: dict[str, str]) -> InputContainer:
    """Open ``path`` with the FFmpeg ``demuxer``, or with the one that FFmpeg detects if that is None."""
    if isinstance(path, Path):
        return av.open(path.absolute(), format=demuxer, container_options=options)
    file = path.open("rb")
    # FFmpeg's detection uses the suffix. It would interpret other parts of a name as a URL or a pattern.
    file.name = f"audio{path.suffix}" if path.suffix.lower() in AUDIO_SUFFIXES else "audio"
    return av.open(file, "r", format=demuxer, container_options=options | IN_MEMORY_OPTIONS)


def _validate_container(container: InputContainer) -> None:
    if container.format.name == MISDETECTED_DEMUXER:
        raise AudioError(UNKNOWN_FORMAT_MESSAGE)
    if (container.duration or 0) > MAX_RECORDING_HOURS * 3600 * av.time_base:
        raise AudioError(MAX_DURATION_MESSAGE)
    if not container.streams.audio:
        raise AudioError("the file has no audio stream")


def _get_timeline_origin(container: InputContainer, format_name: str) -> float:
    """Return the timestamp in seconds that a media player displays as zero."""
    start_seconds = (container.start_time or 0) / av.time_base
    # A player starts a video at its first frame.
    max_start_seconds = MAX_AUDIO_START_SECONDS if len(container.streams) == 1 else MAX_VIDEO_START_SECONDS
    return 0.0 if format_name in ZERO_BASED_FORMATS and start_seconds < max_start_seconds else start_seconds


def _decode_packets(container: Any, path: ReadableFile) -> Iterator[av.AudioFrame]:
    """Yield the decoded frames, and skip the tags and padding that FFmpeg reports as corrupt packets.

    These occur at the end of a file and between concatenated files.
    """
    frame_count = declared_count = 0
    is_in_tag = is_after_padding = False
    for packet in container.demux(container.streams.audio[0]):
        if not (frame_count or declared_count) and container.format.name == "mp3" and packet.pos:
            declared_count = _read_mp3_frame_count(path, packet.pos)
        try:
            frames = packet.decode()
        except av.FFmpegError as error:
            position = packet.pos or 0
            if packet.pts is None and position >= container.size:  # The FLAC parser may repeat the last packet.
                continue
            content = bytes(packet)
            is_in_tag = is_in_tag or bool(_METADATA_TAG.search(content))
            is_after_padding = not is_in_tag and not any(content[:32])
            if not (is_in_tag or is_after_padding):
                raise AudioError(f"the file is corrupt or truncated at byte {position:,}: {error.strerror}") from error
            continue
        if frames:
            # Audio may resume after padding only if a complete file precedes it.
            if is_after_padding and frame_count < (declared_count * (1 - RELATIVE_TOLERANCE) or math.inf):
                raise AudioError("the file is corrupt: part of the audio is overwritten with zero bytes")
            frame_count += len(frames)
            is_in_tag = is_after_padding = False
            yield from frames
    if frame_count + MAX_DROPPED_MP3_FRAMES < declared_count * (1 - RELATIVE_TOLERANCE):
        fraction = frame_count / declared_count
        raise AudioError(f"the file is truncated: it has {fraction:.0%} of the frames in its header")


def _read_mp3_frame_count(path: ReadableFile, first_frame_offset: int) -> int:
    """Return the frame count in the Xing or Info frame that precedes the first audio frame, or 0 if there is none."""
    with path.open("rb") as file:
        start = file.seek(max(0, first_frame_offset - MAX_MP3_FRAME_BYTES))
        match = _MP3_FRAME_COUNT.search(file.read(first_frame_offset - start))
    return int.from_bytes(match[1]) if match else 0


def _get_declared_end(container: Any, format_name: str) -> float:
    """Return the end time in seconds that the header declares for the audio stream, or 0 if it declares none."""
    stream = container.streams.audio[0]
    if format_name in FORMATS_WITH_DURATION and stream.duration:
        return float(((stream.start_time or 0) + stream.duration) * stream.time_base)
    if format_name == "matroska":
        match = re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", ""))
        return 3600 * int(match[1]) + 60 * int(match[2]) + float(match[3]) if match else 0
    return 0


def _parse_declared_size(header: bytes) -> int:
    """Return the byte count in a RIFF, RIFX, RF64, Wave64 or CAF header, or 0 for another format."""
    match header[:4]:
        case b"RIFF":
            return int.from_bytes(header[4:8], "little")
        case b"RIFX":
            return int.from_bytes(header[4:8], "big")
        case b"RF64":
            return int.from_bytes(header[20:28], "little")
        case b"riff":
            return int.from_bytes(header[16:24], "little")
        case b"caff":
            return int.from_bytes(header.partition(b"data")[2][:8], "big")
    return 0
