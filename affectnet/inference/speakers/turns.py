"""Segmentation of the input rows at speaker turns."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from affectnet.inference.inputs import ValidatedRows
from affectnet.inference.segmentation import Segment, Speaker
from affectnet.inference.speakers.spans import bridge_gaps, measure_intersections, merge_spans
from affectnet.inference.speakers.tracks import SpeakerError, SpeakerSource, SpeakerTrack
from affectnet.io.audio.clips import Clip
from affectnet.io.audio.decoding import SAMPLE_RATE
from affectnet.io.audio.recordings import Recording
from affectnet.io.dialogues import DialogueTurns
from affectnet.runtime.progress import create_progress_bar, suppress_progress_bars

# A turn continues across a pause of up to this duration in which nobody else speaks.
MAX_PAUSE_SAMPLES = SAMPLE_RATE // 4
# A shorter turn, or part of a turn within a row, gets no segment.
MIN_TURN_SAMPLES = SAMPLE_RATE // 10
# Adjacent turns overlap by up to this much when their starts and durations are rounded.
MAX_ROUNDING_SAMPLES = SAMPLE_RATE // 50


class Conversation:
    """The turns of all speakers of one recording.

    Args:
        recording: The recording of the input rows. If it is one channel, other channels' speakers only cause overlap.
        tracks: Its speakers.
    """

    def __init__(self, recording: Recording, tracks: Sequence[SpeakerTrack]) -> None:
        self._recording = recording
        no_spans = np.empty((0, 2), int)
        all_spans = np.concatenate([no_spans, *(track.spans for track in tracks)])
        self._overlaps = merge_spans(all_spans, min_count=2)
        self._overlaps = self._overlaps[np.diff(self._overlaps)[:, 0] > MAX_ROUNDING_SAMPLES]

        channel, speech = recording.info.downmix.channel, merge_spans(all_spans)
        self._tracks = [track for track in tracks if channel in (None, track.recording.info.downmix.channel)]
        turns = [bridge_gaps(track.spans, MAX_PAUSE_SAMPLES, barriers=speech) for track in self._tracks]
        self._turns = np.concatenate([no_spans, *turns])
        self._track_indices = np.repeat(np.arange(len(turns)), list(map(len, turns)))

    def split_row(self, row_index: int, clip: Clip) -> Iterator[Segment]:
        """Yield a segment for the part of each turn that lies within the row's ``clip``."""
        turns = self._turns.clip(clip.start, clip.stop)
        for index in np.flatnonzero(np.diff(turns)[:, 0] >= MIN_TURN_SAMPLES):
            track = self._tracks[self._track_indices[index]]
            turn_clip = Clip(track.recording, *turns[index].tolist())
            yield Segment(row_index, turn_clip, "turn", Speaker(track.name, self._recording))

    def has_overlap(self, clip: Clip) -> bool:
        """Return whether several speakers speak at once within ``clip``."""
        return bool(measure_intersections(np.array([[clip.start, clip.stop]]), self._overlaps) > MAX_ROUNDING_SAMPLES)


class TurnSegmenter:
    """The turns of all recordings of one call."""

    def __init__(self, source: SpeakerSource) -> None:
        self._source = source
        self._conversations: dict[Recording, Conversation] = {}

    def split_rows(self, rows: ValidatedRows, row_segments: Sequence[Segment]) -> tuple[ValidatedRows, list[Segment]]:
        """Return ``rows`` with an error for each one that has no turn, and a segment for each turn of the others."""
        clips_by_recording: dict[Recording, dict[int, Clip]] = defaultdict(dict)
        for segment in row_segments:
            assert segment.clip is not None
            clips_by_recording[segment.clip.recording][segment.row_index] = segment.clip

        segments: list[Segment] = []
        messages: dict[int, str] = {}
        has_several_recordings = len(clips_by_recording) > 1
        with (
            create_progress_bar("Finding turns", len(clips_by_recording), "file", show=has_several_recordings) as bar,
            suppress_progress_bars(has_several_recordings),
        ):
            for recording, clips in clips_by_recording.items():
                try:
                    conversation = Conversation(recording, self._source.find_tracks(recording))
                except SpeakerError as error:
                    messages |= dict.fromkeys(clips, str(error))
                else:
                    self._conversations[recording] = conversation
                    for row_index, clip in clips.items():
                        segments += (turns := list(conversation.split_row(row_index, clip)))
                        if not turns:
                            messages[row_index] = "no speaker has a turn in it"
                bar.update()
        row_numbers, row_ids = rows.manifest.row_numbers, rows.manifest.ids
        errors = {row_numbers[index]: f"id {row_ids[index]!r}: {message}" for index, message in messages.items()}
        return replace(rows, errors=rows.errors | errors), segments

    def mark_overlap(self, segments: Sequence[Segment]) -> list[Segment]:
        """Set ``has_overlap`` of the final ``segments``, and return them in temporal order within each row."""
        keyed_segments = []
        for segment in segments:
            clip, speaker = segment.clip, segment.speaker
            assert clip is not None and speaker is not None
            has_overlap = self._conversations[speaker.recording].has_overlap(clip)
            sort_key = segment.row_index, clip.start, clip.stop, speaker.name
            keyed_segments.append((sort_key, replace(segment, has_overlap=has_overlap)))
        return [segment for _, segment in sorted(keyed_segments, key=lambda pair: pair[0])]


def encode_speakers(segments: Sequence[Segment]) -> np.ndarray | None:
    """Return the index of each segment's speaker [segments], or None unless the rows were split at speaker turns."""
    if not segments or segments[0].speaker is None:
        return None
    return pd.factorize(np.array([segment.speaker for segment in segments], object))[0]


def create_dialogue_turns(segments: Sequence[Segment], row_turns: DialogueTurns) -> DialogueTurns:
    """Return the dialogue structure of ``segments``.

    The segments of a row are consecutive turns at that row's position in ``row_turns``. If they have speakers, each
    recording is a dialogue instead, in the order of the segments' starts.
    """
    speakers = encode_speakers(segments)
    if speakers is None:
        return row_turns.select_rows(np.array([segment.row_index for segment in segments], int))
    clips = [segment.clip for segment in segments if segment.clip]
    dialogues = pd.factorize(np.array([clip.recording.source for clip in clips], object))[0]
    return DialogueTurns(dialogues, np.array([clip.start for clip in clips]), speakers)
