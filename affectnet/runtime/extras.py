"""Optional dependencies."""

from importlib.util import find_spec

from affectnet.errors import InputError

# The modules of each entry of project.optional-dependencies.
MODULES_BY_EXTRA = {
    "denoise": ("noisereduce",),
    "diarization": ("pyannote.audio",),
    "onnx": ("onnx", "onnxruntime", "onnxscript"),
    "openai": ("openai",),
    "serve": ("python_multipart", "starlette", "uvicorn"),
    "spacy": ("spacy",),
}


def require_extra(extra: str, required_by: str) -> None:
    """Check that the packages of an extra are installed, without importing them.

    Args:
        extra: A key of ``MODULES_BY_EXTRA``.
        required_by: The option or class that needs the extra, for the error message.

    Raises:
        InputError: If a package is missing. The message includes the install command.
    """
    # find_spec raises an error for a module whose namespace package is missing.
    missing_modules = [
        name for name in MODULES_BY_EXTRA[extra] if not (find_spec(name.partition(".")[0]) and find_spec(name))
    ]
    if missing_modules:
        raise InputError(
            f"{required_by} requires packages that are not installed: {', '.join(missing_modules)}. "
            f"Run: pip install 'affectnet[{extra}]'"
        )
