"""The fields of a request. None of them can name a path or a model on the server."""

import math
from dataclasses import dataclass, fields
from typing import Any, Literal, Self

from starlette.datastructures import FormData, UploadFile

from affectnet.errors import InputError, suggest_choice

BOOLEANS = {"true": True, "1": True, "yes": True, "on": True, "false": False, "0": False, "no": False, "off": False}
MAX_RTTM_MEGABYTES = 2
# Overlapping windows may cover this multiple of the duration limit.
MAX_WINDOWED_AUDIO_RATIO = 4


@dataclass(frozen=True)
class RequestOptions:
    """The validated fields of a request. They correspond to the arguments of ``Predictor.predict``.

    Attributes:
        audio: The recording.
        speakers: "channels", "auto" or an uploaded RTTM file.
        transcribe: Whether to transcribe with the server's Whisper model.
    """

    audio: UploadFile
    speakers: UploadFile | str | None = None
    center: Literal["speaker"] | None = None
    transcribe: bool = False
    language: str | None = None
    whole: bool = False
    window: float | None = None
    hop: float | None = None
    channel: str | None = None

    @classmethod
    def from_form(cls, form: FormData) -> Self:
        """Parse ``form``, in which an empty text field counts as absent. Raise ``InputError`` if it is invalid."""
        if not isinstance(form.get("audio"), UploadFile):
            raise InputError("The file field 'audio' is missing. With curl, send it as: -F audio=@call.wav")
        names = [field.name for field in fields(cls)]
        for name in form:
            if name not in names:
                raise InputError(f"The field {name!r} is unknown ({suggest_choice(name, names)}).")
            if (value_count := len(form.getlist(name))) > 1:
                raise InputError(f"The field {name!r} must occur once, got {value_count} values.")
        return cls(**{name: _parse_field(name, value) for name, value in form.items() if value != ""})

    def validate_workload(self, duration: float, max_seconds: float) -> None:
        """Raise ``InputError`` if the windows of a recording of ``duration`` seconds add up to too much audio."""
        if not (self.window and self.hop):
            return
        windowed_seconds = max(duration - self.window, 0) / self.hop * self.window
        if windowed_seconds > MAX_WINDOWED_AUDIO_RATIO * max_seconds:
            raise InputError(
                f"window={self.window:g} and hop={self.hop:g} yield {windowed_seconds / 60:.0f} minutes of audio, "
                f"which exceeds the limit of {MAX_WINDOWED_AUDIO_RATIO * max_seconds / 60:g}. Increase hop."
            )


def _parse_field(name: str, value: UploadFile | str) -> Any:
    if isinstance(value, UploadFile):
        if name not in {"audio", "speakers"}:
            raise InputError(f"The field {name!r} must be text, got a file.")
        if name == "speakers" and (value.size or 0) > MAX_RTTM_MEGABYTES * 1e6:
            raise InputError(f"The RTTM file in 'speakers' exceeds the limit of {MAX_RTTM_MEGABYTES} MB.")
        return value
    match name:
        case "speakers" if value not in {"channels", "auto"}:
            raise InputError(f"The field 'speakers' must be channels, auto or an uploaded RTTM file, got {value!r}.")
        case "center" if value != "speaker":
            raise InputError(f"The field 'center' must be speaker, got {value!r}.")
        case "transcribe" | "whole":
            if value.lower() not in BOOLEANS:
                raise InputError(f"The field {name!r} must be true or false, got {value!r}.")
            return BOOLEANS[value.lower()]
        case "window" | "hop":
            return _parse_seconds(name, value)
    return value


def _parse_seconds(name: str, value: str) -> float:
    try:
        seconds = float(value)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 24 * 3600:
        raise InputError(f"The field {name!r} must be a positive number of seconds within a day, got {value!r}.")
    return seconds
