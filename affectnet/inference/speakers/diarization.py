"""Speaker diarisation with pyannote.audio, which is the extra ``diarization``."""

import io
import os
import warnings
from contextlib import redirect_stdout
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

from affectnet.errors import InputError
from affectnet.inference.speakers.tracks import SpeakerTrack, create_tracks
from affectnet.io.audio.decoding import SAMPLE_RATE, join_chunks
from affectnet.io.audio.recordings import Recording
from affectnet.runtime.extras import require_extra
from affectnet.runtime.progress import create_progress_bar

DEFAULT_DIARIZATION_MODEL = "pyannote/speaker-diarization-community-1"
TELEMETRY_VARIABLE = "PYANNOTE_METRICS_ENABLED"


class DiarizedSpeakers:
    """The speakers that a pyannote pipeline finds in each recording. The pipeline stays loaded between calls.

    Args:
        model: The pipeline's name on the Hugging Face Hub, its directory or its ``config.yaml``.
        device: The device of the pipeline.
    """

    def __init__(self, model: str | Path | None, device: torch.device) -> None:
        require_extra("diarization", required_by="--speakers auto")
        # pyannote reports usage and audio durations by default. It reads the variable on import and on every call.
        os.environ[TELEMETRY_VARIABLE] = "false"
        name = os.path.expanduser(model or DEFAULT_DIARIZATION_MODEL)  # noqa: PTH111 (a hub name is not a path)
        self._pipeline = load_pipeline(str(Path(name).absolute()) if Path(name).exists() else name, device)

    def find_tracks(self, recording: Recording) -> list[SpeakerTrack]:
        # Passing the samples keeps the times identical to the model's, and needs no FFmpeg for pyannote's decoder.
        waveform = recording.read_spooled(0, recording.sample_count)
        if waveform is None:
            waveform = join_chunks(recording.decode_chunks(), recording.sample_count)
        audio = {"waveform": torch.from_numpy(waveform)[None], "sample_rate": SAMPLE_RATE}
        with (
            create_progress_bar("Diarising", None, "batch") as progress_bar,
            # pyannote would otherwise disable TF32 for the whole process.
            torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        ):
            output = self._pipeline(audio, hook=lambda *_, **__: progress_bar.update())
        turns = output.speaker_diarization.itertracks(yield_label=True)
        return create_tracks(recording, ((str(name), turn.start, turn.end) for turn, _, name in turns))


@lru_cache(maxsize=1)
def load_pipeline(model: str, device: torch.device) -> Any:
    """Load a ``SpeakerDiarization`` pipeline. Other classes are refused, as some upload the audio to a service."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\s*torchcodec is not installed correctly")
        from pyannote.audio import Pipeline
        from pyannote.audio.pipelines import SpeakerDiarization

    try:
        with redirect_stdout(io.StringIO()):  # pyannote prints its advice to stdout, which may hold the predictions.
            pipeline = Pipeline.from_pretrained(model)
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        raise InputError(
            f"--speakers auto cannot download {model} ({type(error).__name__}). pyannote's models are gated: accept "
            f"the conditions at https://huggingface.co/{model}, and set HF_TOKEN to a token of that account. Without "
            "a connection, pass the directory of a downloaded pipeline as --diarization_model."
        ) from error
    except Exception as error:  # A malformed pipeline fails in the YAML parser, an import, pickle or a constructor.
        raise InputError(
            f"--diarization_model {model} cannot be loaded ({type(error).__name__}: {error}). Pass the name of a "
            "pyannote pipeline, or a directory with its config.yaml and models."
        ) from error
    if not isinstance(pipeline, SpeakerDiarization):
        raise InputError(
            f"--diarization_model must be a SpeakerDiarization pipeline, which runs locally, but {model} is a "
            f"{type(pipeline).__name__} pipeline."
        )
    pipeline.legacy = False
    return pipeline.to(device)
