"""Speaker turns from RTTM files, and the matching of their file ids to recordings."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from affectnet.errors import InputError, format_list, suggest_choice
from affectnet.inference.speakers.tracks import SpeakerError, SpeakerTrack, create_tracks, load_channels
from affectnet.io.audio.decoding import SAMPLE_RATE, AudioSource
from affectnet.io.audio.formats import AUDIO_SUFFIXES
from affectnet.io.audio.recordings import Recording
from affectnet.io.audio.segment_columns import parse_channel
from affectnet.io.cache import Cache
from affectnet.io.files import list_files
from affectnet.io.normalization import normalize_text
from affectnet.io.rttm import RttmTurn, read_rttm

log = logging.getLogger(__name__)

# Diarisation systems round the end of the last turn up to their frame or window.
MAX_OVERRUN_SECONDS = 1.0


def read_rttm_files(path: Path) -> dict[str, list[RttmTurn]]:
    """Return the turns of each file id in an RTTM file, or in all ``.rttm`` files below a directory."""
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on an overlong name)
        raise InputError(f"--speakers takes an RTTM file, channels or auto, but {str(path)!r} does not exist.")
    turns_by_file_id: dict[str, list[RttmTurn]] = {}
    paths_by_file_id: dict[str, Path] = {}
    for file_path in list_files(path, [".rttm"]) if path.is_dir() else [path]:
        for file_id, turns in read_rttm(file_path).items():
            if paths_by_file_id.setdefault(file_id, file_path) != file_path:
                raise InputError(
                    f"{paths_by_file_id[file_id]} and {file_path} both have turns for the file id {file_id!r}. Remove "
                    "one of them, or use a unique file id for each recording."
                )
            turns_by_file_id[file_id] = turns
    if not turns_by_file_id:
        raise InputError(f"--speakers {path} has no SPEAKER records. Pass an RTTM file with a line for each turn.")
    return turns_by_file_id


class RttmSpeakers:
    """The turns of RTTM files. A speaker to whom they give one channel of several is scored on that channel.

    Args:
        path: An RTTM file, or a directory of them.
        row_ids: The ids of the input rows of each recording.
        has_single_recording: Whether the input, including its invalid rows, has only one recording.
        cache: The cache of the recordings' properties.
    """

    def __init__(
        self, path: Path, row_ids: Mapping[AudioSource, Sequence[str]], has_single_recording: bool, cache: Cache
    ) -> None:
        self._path, self._cache = path, cache
        self._turns = read_rttm_files(path)
        self._file_ids = match_file_ids(self._turns, row_ids)
        if has_single_recording and len(self._turns) == 1 and not self._file_ids:
            (source,), (file_id,) = row_ids, self._turns
            log.warning("%s names only the recording %r. Its turns are used for %s.", path, file_id, source)
            self._file_ids = {source: [file_id]}
        self._sources_by_file_id = defaultdict(list)
        for source, file_ids in self._file_ids.items():
            for file_id in file_ids:
                self._sources_by_file_id[file_id].append(source)

    def find_tracks(self, recording: Recording) -> list[SpeakerTrack]:
        turns = self._turns[self._get_file_id(recording)]
        self._check_overrun(turns, recording)
        tracks = create_tracks(recording, ((turn.speaker, turn.start, turn.end) for turn in turns))

        assignments = {(turn.speaker, parse_channel(turn.channel) or 0) for turn in turns}
        channels = sorted({channel for _, channel in assignments})
        if len(assignments) > len(tracks) or not 1 <= channels[0] < channels[-1] <= recording.info.channel_count:
            return tracks
        recordings = dict(zip(channels, load_channels(recording, channels, self._cache), strict=True))
        channels_by_speaker = dict(assignments)
        return [track._replace(recording=recordings[channels_by_speaker[track.name]]) for track in tracks]

    def _get_file_id(self, recording: Recording) -> str:
        path, file_ids = recording.path, self._file_ids.get(recording.source)
        if not file_ids:
            suggestion = suggest_choice(path.stem, self._turns)
            raise SpeakerError(f"{self._path} has no turns with the file id {path.stem!r} ({suggestion})")
        sources = self._sources_by_file_id[file_ids[0]]
        if len(file_ids) > 1 or len(sources) > 1:
            raise SpeakerError(
                f"the file ids in {self._path} are ambiguous: {format_list(map(repr, file_ids))} for "
                f"{format_list(sources)}. Use each recording's directory and name as its file id, as in "
                f"{path.parent.name}/{path.name}"
            )
        return file_ids[0]

    def _check_overrun(self, turns: Sequence[RttmTurn], recording: Recording) -> None:
        duration, last_end = recording.sample_count / SAMPLE_RATE, max(turn.end for turn in turns)
        message = (
            f"{recording.path} lasts {duration:.1f} s, but its turns in {self._path} end at {last_end:.1f} s. Check "
            "that they belong to this recording, and that fields 4 and 5 are the start and the duration in seconds"
        )
        if all(turn.start >= duration for turn in turns):
            raise SpeakerError(message)
        if last_end > duration + MAX_OVERRUN_SECONDS:
            log.warning("%s. They are clipped to the recording.", message)


def match_file_ids(
    file_ids: Iterable[str], row_ids: Mapping[AudioSource, Sequence[str]]
) -> dict[AudioSource, list[str]]:
    """Pair the recordings and the file ids that are each other's best match. A recording with several is ambiguous.

    A file id is the end of a recording's path, with or without the suffix, or else the id of one of its rows.

    Args:
        file_ids: The file ids of an RTTM file.
        row_ids: The ids of the input rows of each recording.

    >>> matches = match_file_ids(["b/call", "talk"], {Path("a/call.wav"): [], Path("b/call.wav"): []})
    >>> {path.as_posix(): file_ids for path, file_ids in matches.items()}
    {'b/call.wav': ['b/call']}
    """
    # Indexing every path suffix keeps the cost linear if many recordings have the same name.
    file_ids_by_suffix = defaultdict(list)
    distinct_file_ids = dict.fromkeys(file_ids)
    for file_id in distinct_file_ids:
        for path_suffix in _list_path_suffixes(file_id):
            file_ids_by_suffix[path_suffix].append(file_id)

    # The rank of a match is its number of path components, and then whether the file name is spelled identically.
    candidates: dict[AudioSource, dict[str, tuple[int, bool]]] = {}
    best_ranks: dict[str, tuple[int, bool]] = {}
    for source, ids in row_ids.items():
        path = Path(str(source))
        path_suffix = next((suffix for suffix in _list_path_suffixes(str(path)) if suffix in file_ids_by_suffix), ())
        matches = file_ids_by_suffix[path_suffix] if path_suffix else filter(distinct_file_ids.__contains__, ids)
        ranks = {file_id: (len(path_suffix), Path(file_id).name in (path.name, path.stem)) for file_id in matches}
        candidates[source] = ranks
        for file_id, rank in ranks.items():
            best_ranks[file_id] = max(rank, best_ranks.get(file_id, rank))

    file_ids_by_source = {}
    for source, ranks in candidates.items():
        available_ranks = {file_id: rank for file_id, rank in ranks.items() if rank == best_ranks[file_id]}
        if available_ranks:
            best_rank = max(available_ranks.values())
            file_ids_by_source[source] = [file_id for file_id, rank in available_ranks.items() if rank == best_rank]
    return file_ids_by_source


def _list_path_suffixes(path: str) -> list[tuple[str, ...]]:
    """Return the trailing components of ``path``, longest first, ignoring case, spaces and an audio file suffix."""
    normalized_path = normalize_text(path).casefold().replace(" ", "_")
    stem, dot, extension = normalized_path.rpartition(".")
    components = re.split(r"[/\\]+", stem if dot + extension in AUDIO_SUFFIXES else normalized_path)
    return [tuple(components[index:]) for index in range(len(components))]
