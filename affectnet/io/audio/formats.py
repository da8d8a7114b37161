"""Audio file formats: the recognized suffixes, and the encodings and sample rates of headerless files."""

import logging
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from affectnet.errors import format_list
from affectnet.io.files import filter_by_suffix, walk_files
from affectnet.io.memory_file import ReadableFile

log = logging.getLogger(__name__)


class HeaderlessFormat(NamedTuple):
    """An FFmpeg ``demuxer`` for mono audio. ``sample_rate`` is None if the codec defines it."""

    demuxer: str
    sample_rate: int | None = None


# G.711 is defined at 8 kHz. Asterisk's signed linear files state their rate in kHz in the suffix.
HEADERLESS_FORMATS = {
    **dict.fromkeys((".ul", ".ulaw", ".mulaw", ".pcmu"), HeaderlessFormat("mulaw", 8000)),
    **dict.fromkeys((".al", ".alaw", ".pcma"), HeaderlessFormat("alaw", 8000)),
    ".sln": HeaderlessFormat("s16le", 8000),
    ".sln44": HeaderlessFormat("s16le", 44_100),
    **{f".sln{khz}": HeaderlessFormat("s16le", 1000 * khz) for khz in (12, 16, 24, 32, 48, 96, 192)},
    **{f".{codec}": HeaderlessFormat(codec) for codec in ("gsm", "g722", "g729")},
}
# These formats are in use at many sample rates. FFmpeg would assume one, or detect a different format.
AMBIGUOUS_SUFFIXES = frozenset(
    {
        *(".raw", ".pcm", ".sw", ".uw", ".sb", ".ub", ".s8", ".u8", ".s16", ".u16", ".s24", ".s32", ".f32", ".f64"),
        *(".l16", ".vox", ".g726", ".dfpwm", ".aptx", ".aptxhd"),
    }
)
AUDIO_SUFFIXES = (
    *(".wav", ".wave", ".w64", ".rf64", ".bwf", ".aif", ".aiff", ".aifc", ".au", ".snd", ".caf", ".sph", ".nist"),
    *(".voc", ".flac", ".wv", ".ape", ".tta", ".shn", ".mp2", ".mp3", ".mpga", ".aac", ".ac3", ".amr", ".awb"),
    *(".ogg", ".oga", ".opus", ".spx", ".m4a", ".m4b", ".3ga", ".mka", ".weba", ".wma"),
    *(".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".ogv", ".avi", ".flv", ".wmv", ".asf", ".mpg", ".mpeg", ".mts"),
    *HEADERLESS_FORMATS,
)
# FFmpeg selects this game format from two bytes, with which about 3% of headerless speech files start.
MISDETECTED_DEMUXER = "ea_cdata"
UNKNOWN_FORMAT_MESSAGE = (
    "the file has no header, so its sample rate, channel count and encoding are unknown; convert it with the correct "
    "values, as in: ffmpeg -f s16le -ar 16000 -ac 1 -i INPUT OUTPUT.wav"
)
_CONTAINER_SIGNATURE = re.compile(
    rb"RIF[FX]|RF64|riff|FORM|\.snd|NIST_1A|fLaC|OggS|caff|wvpk|ajkg|Creative|#!AMR|ID3[\2-\4]\0|\x1aE\xdf\xa3|....ftyp",
    re.DOTALL,
)


def list_recordings(directory: Path) -> list[Path]:
    """Return the sorted audio and video files under ``directory``, and log the suffixes of the ignored files."""
    paths = walk_files(directory)
    suffixes = (path.suffix.lower() for path in paths)
    ignored_counts = Counter(suffix or "no suffix" for suffix in suffixes if suffix not in AUDIO_SUFFIXES)
    if ignored_counts:
        summary = format_list(f"{count} with {suffix}" for suffix, count in ignored_counts.most_common())
        log.warning(
            "Ignored the files in %s without a known audio suffix: %s. A manifest can list any file.",
            directory,
            summary,
        )
    return filter_by_suffix(paths, AUDIO_SUFFIXES)


def is_headerless(path: ReadableFile) -> bool:
    """Return whether ``path`` has a headerless format's suffix, and does not start with a container's signature."""
    suffix = path.suffix.lower()
    if suffix not in HEADERLESS_FORMATS and suffix not in AMBIGUOUS_SUFFIXES:
        return False
    with path.open("rb") as file:
        return not _CONTAINER_SIGNATURE.match(file.read(16))


def get_cache_key_fields(path: ReadableFile) -> list[object]:
    """Return the parameters that determine the samples of ``path`` besides its bytes. A header leaves none."""
    if not is_headerless(path):
        return []
    audio_format = HEADERLESS_FORMATS.get(path.suffix.lower())
    if audio_format is None:
        return ["headerless"]
    return ["headerless", audio_format.demuxer, audio_format.sample_rate] if audio_format.sample_rate else []
