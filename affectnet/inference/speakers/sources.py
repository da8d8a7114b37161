"""The ``speakers`` argument of ``predict``."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch

from affectnet.data.targets import Target
from affectnet.errors import InputError
from affectnet.features.pipeline.config import PipelineConfig
from affectnet.inference.inputs import ValidatedRows, get_audio_columns
from affectnet.inference.segmentation import FrameAnalyzer, Segment, require_segmentable_inputs
from affectnet.inference.speakers.tracks import SpeakerSource
from affectnet.io.cache import Cache

SPEAKER_COLUMN, OVERLAP_COLUMN = "speaker", "overlap"


def validate_speaker_options(
    speakers: str | Path | None,
    diarization_model: str | Path | None,
    speaker_pattern: str | None,
    config: PipelineConfig,
    targets: Sequence[Target],
) -> None:
    """Raise an ``InputError`` if ``speakers`` conflicts with another argument of ``predict`` or with the model."""
    if diarization_model is not None and speakers != "auto":
        raise InputError(f"--diarization_model needs --speakers auto, got speakers={speakers!r}.")
    if speakers is None:
        return
    if not isinstance(speakers, str | Path) or not speakers:
        raise InputError(f"--speakers takes an RTTM file, channels or auto, got {speakers!r}.")
    if speaker_pattern:
        raise InputError("--speakers and --speaker_pattern both fill the column speaker. Omit one of them.")
    if not get_audio_columns(config):
        raise InputError("--speakers needs recordings, but this model reads none. Add --transcribe, or omit it.")
    require_segmentable_inputs(config, "speakers")
    for name in (*(target.name for target in targets), *config.steps):
        if name in (SPEAKER_COLUMN, OVERLAP_COLUMN):
            raise InputError(f"--speakers writes the column {name!r}, which is also an output of this model.")


def create_speaker_source(
    speakers: str | Path,
    diarization_model: str | Path | None,
    rows: ValidatedRows,
    row_segments: Sequence[Segment],
    analyze_frames: FrameAnalyzer,
    cache: Cache,
    device: torch.device,
) -> SpeakerSource:
    """Return the source that ``speakers`` names.

    Args:
        speakers: "channels", "auto", or the path of RTTM files.
        diarization_model: The pipeline for "auto".
        rows: The input rows.
        row_segments: One segment for each valid row.
        analyze_frames: The voice activity detection of the call.
        cache: The cache of the recordings' properties.
        device: The device of the pretrained models.
    """
    if speakers == "channels":
        from affectnet.inference.speakers.channel_speakers import ChannelSpeakers

        return ChannelSpeakers(analyze_frames, cache)
    if speakers == "auto":
        from affectnet.inference.speakers.diarization import DiarizedSpeakers

        return DiarizedSpeakers(diarization_model, device)

    from affectnet.inference.speakers.rttm_speakers import RttmSpeakers

    row_ids = defaultdict(list)
    for segment in row_segments:
        if segment.clip:
            row_ids[segment.clip.recording.source].append(rows.manifest.ids[segment.row_index])
    return RttmSpeakers(Path(speakers).expanduser(), row_ids, len(row_ids) == 1 and not rows.errors, cache)
