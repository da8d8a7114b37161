"""The default Whisper model, which the server offers only if its weights are already downloaded."""

from affectnet.io.downloads import find_optional_file
from affectnet.io.stock_models import ENCODER_FILES, STOCK_MODEL_MEGABYTES, TRANSCRIPTION_FILES, has_cached_files

DEFAULT_WHISPER_MODEL = "openai/whisper-small"


def find_cached_whisper(allow_download: bool) -> str | None:
    """Return ``NAME@COMMIT`` if a stock commit of ``DEFAULT_WHISPER_MODEL`` can transcribe offline, or else None.

    Args:
        allow_download: Download the tokenizer if only the weights are cached, as they are after a fit on the encoder.
    """
    for model, commit in STOCK_MODEL_MEGABYTES:
        if model != DEFAULT_WHISPER_MODEL or not has_cached_files(model, commit, ENCODER_FILES):
            continue
        if has_cached_files(model, commit, TRANSCRIPTION_FILES) or (
            allow_download and all(find_optional_file(model, commit, name) for name in TRANSCRIPTION_FILES)
        ):
            return f"{model}@{commit}"
    return None
