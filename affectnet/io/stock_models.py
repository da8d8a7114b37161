"""The hub models that an export may link to without ``--trust``, and their download."""

import logging
from collections.abc import Iterable

from affectnet.errors import InputError
from affectnet.io.downloads import CONFIG_FILE, find_model_file, find_optional_file

log = logging.getLogger(__name__)

# The download size in MB, by repository and commit. A trusted repository is not enough, because anyone can add a
# commit to it by opening a pull request.
STOCK_MODEL_MEGABYTES = {
    ("openai/whisper-tiny", "169d4a4341b33bc18d8881c4b69c2e104e1cc0af"): 151,
    ("openai/whisper-base", "e37978b90ca9030d5170a5c07aadb050351a65bb"): 291,
    ("openai/whisper-small", "973afd24965f72e36ca33b3055d56a652f456b4d"): 967,
    ("openai/whisper-large-v3-turbo", "41f01f3fe87f28c78e2fbf8b568835947dd65ed9"): 1618,
}
ENCODER_FILES = (CONFIG_FILE, "preprocessor_config.json", "model.safetensors")
# With these 4 MB, the same weights also transcribe.
TRANSCRIPTION_FILES = (
    *("generation_config.json", "tokenizer_config.json", "tokenizer.json", "special_tokens_map.json"),
    *("added_tokens.json", "merges.txt", "vocab.json"),
)


def is_stock_model(model: str, commit: str | None) -> bool:
    """Return whether the files of the repository ``model`` at ``commit`` are known to be safe."""
    return (model, commit) in STOCK_MODEL_MEGABYTES


def has_cached_files(model: str, commit: str, names: Iterable[str]) -> bool:
    """Return whether the hub's local cache has all of the files ``names``. No request is made."""
    from huggingface_hub import try_to_load_from_cache

    return all(isinstance(try_to_load_from_cache(model, name, revision=commit), str) for name in names)


def download_stock_model(model: str, commit: str) -> None:
    """Announce and download a stock model. If its encoder's files are cached, no request is made.

    Raises:
        InputError: If the download fails.
    """
    from huggingface_hub import constants

    if has_cached_files(model, commit, ENCODER_FILES):
        return
    subject = f"{model} ({STOCK_MODEL_MEGABYTES[model, commit]:,} MB)"
    if not constants.HF_HUB_OFFLINE:
        # A warning, because a Python program shows no other level by default.
        log.warning(f"Downloading {subject} to {constants.HF_HUB_CACHE}. Later runs need no network.")
    try:
        for name in ENCODER_FILES:
            find_model_file(model, commit, name)
        for name in ("README.md", *TRANSCRIPTION_FILES):  # The first states the licence for a later export.
            find_optional_file(model, commit, name)
    except Exception as error:  # The hub and its HTTP client share no base exception.
        raise InputError(
            f"The model needs the encoder {subject}, which could not be downloaded to {constants.HF_HUB_CACHE}. "
            "Connect to the internet, unset HF_HUB_OFFLINE and run this again. Or run 'affectnet export --out DIR' "
            "for the same model on a connected machine, copy DIR here, and add --ckpt_path DIR.\n"
            f"  Cause: {type(error).__name__}: {' '.join(str(error).split())[:200]}"
        ) from error
