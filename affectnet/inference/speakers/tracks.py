"""The interface between the sources of speaker turns and the segmentation."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from affectnet.inference.speakers.spans import merge_spans
from affectnet.io.audio.decoding import SAMPLE_RATE
from affectnet.io.audio.recordings import Recording, inspect_recordings
from affectnet.io.cache import Cache


class SpeakerError(Exception):
    """The speakers of one recording cannot be determined. The message becomes the ``error`` of its rows."""


class SpeakerTrack(NamedTuple):
    """When one speaker of a recording speaks.

    Attributes:
        name: The speaker's name, which is unique only within the recording.
        recording: The audio to score, which is the speaker's channel if they have one.
        spans: The sorted, disjoint spans of their speech, in samples [spans, 2].
    """

    name: str
    recording: Recording
    spans: np.ndarray


class SpeakerSource(Protocol):
    """A way to determine who speaks when."""

    def find_tracks(self, recording: Recording) -> list[SpeakerTrack]:
        """Return the track of each speaker of ``recording``, or raise ``SpeakerError``."""


def create_tracks(recording: Recording, turns: Iterable[tuple[str, float, float]]) -> list[SpeakerTrack]:
    """Group ``turns``, each a speaker with a start and an end in seconds, and clip them to ``recording``."""
    times_by_name = defaultdict(list)
    for name, start, end in turns:
        times_by_name[name].append((start, end))
    duration = recording.sample_count / SAMPLE_RATE
    return [
        SpeakerTrack(name, recording, merge_spans(np.rint(np.clip(times, 0, duration) * SAMPLE_RATE).astype(int)))
        for name, times in times_by_name.items()
    ]


def load_channels(recording: Recording, channels: Sequence[int], cache: Cache) -> list[Recording]:
    """Return each of the 1-based ``channels`` of ``recording`` as a recording. Each is decoded once."""
    channel_recordings = []
    for result in inspect_recordings([(recording.source, channel) for channel in channels], cache).values():
        if isinstance(result, str):
            raise SpeakerError(result)
        channel_recordings.append(result)
    return channel_recordings
