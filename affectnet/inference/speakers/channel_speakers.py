"""One speaker for each channel."""

import logging

import numpy as np

from affectnet.features.vad.detection import FRAME_SAMPLES, find_true_spans
from affectnet.inference.segmentation import FrameAnalyzer
from affectnet.inference.speakers.crosstalk import detect_channel_activity
from affectnet.inference.speakers.tracks import SpeakerError, SpeakerTrack, load_channels
from affectnet.io.audio.recordings import Recording, RecordingReader
from affectnet.io.cache import Cache

log = logging.getLogger(__name__)


class ChannelSpeakers:
    """The speakers ``channel_1``, ``channel_2`` and so on. Each must be loudest on their own channel.

    Args:
        analyze_frames: The voice activity detection of the call.
        cache: The cache of the recordings' properties.
    """

    def __init__(self, analyze_frames: FrameAnalyzer, cache: Cache) -> None:
        self._analyze_frames, self._cache = analyze_frames, cache

    def find_tracks(self, recording: Recording) -> list[SpeakerTrack]:
        channel_count = recording.info.channel_count
        if channel_count == 1:
            raise SpeakerError(
                "--speakers channels needs a channel for each speaker, but the recording is mono. Pass an RTTM file "
                "or auto instead"
            )
        channels = load_channels(recording, range(1, channel_count + 1), self._cache)
        is_speech, levels = map(np.stack, zip(*map(self._analyze_frames, channels), strict=True))

        def read_channels(start: int, stop: int) -> np.ndarray:
            stop = min(stop, recording.sample_count)
            return np.stack([RecordingReader().read(channel, start, stop) for channel in channels])

        tracks = []
        for index, is_active in enumerate(detect_channel_activity(is_speech, levels, read_channels)):
            if is_speech[index].any() and not is_active.any():
                log.warning("Channel %d of %s has only crosstalk, and gets no rows.", index + 1, recording.path)
            spans = np.minimum(FRAME_SAMPLES * find_true_spans(is_active), recording.sample_count)
            tracks.append(SpeakerTrack(f"channel_{index + 1}", channels[index], spans))
        return tracks
