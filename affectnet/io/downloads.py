"""Access to the files of pretrained models. The Hugging Face hub is contacted only for files that are not cached."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

CONFIG_FILE = "config.json"
# These small files are downloaded with every model, so that an export can include them without a connection.
LICENSE_FILES = ("README.md", "LICENSE")
DISABLE_CONVERSION_VARIABLE = "DISABLE_SAFETENSORS_CONVERSION"


def find_model_file(model: str, commit: str | None, name: str) -> Path | None:
    """Return the local path of the file ``name``, downloading it if necessary, or None if ``model`` has no such file.

    Args:
        model: The name of a hub repository, or a local directory.
        commit: The revision of a hub repository.
        name: The path of the file within the model.
    """
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import RemoteEntryNotFoundError

    if Path(model).is_dir():
        path = Path(model, name)
        return path if path.is_file() else None
    if _needs_download(model, commit, [name]):
        with suppress(RemoteEntryNotFoundError):
            hf_hub_download(model, name, revision=commit)
    cached_path = try_to_load_from_cache(model, name, revision=commit)
    return Path(cached_path) if isinstance(cached_path, str) else None


def get_model_file(model: str, commit: str | None, name: str) -> Path:
    """Like ``find_model_file``, but raise ``FileNotFoundError`` if ``model`` has no such file."""
    if path := find_model_file(model, commit, name):
        return path
    raise FileNotFoundError(f"{model} has no file {name}")


def find_optional_file(model: str, commit: str | None, name: str) -> Path | None:
    """Like ``find_model_file``, but also return None if the file cannot be downloaded."""
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    try:
        return find_model_file(model, commit, name)
    except (HfHubHTTPError, LocalEntryNotFoundError):
        return None


def load_from_snapshot[Loaded](
    from_pretrained: Callable[..., Loaded],
    model: str,
    commit: str | None,
    expected_files: Sequence[str] = (),
    optional_files: Sequence[str] = (),
) -> Loaded:
    """Call ``from_pretrained`` on the cached snapshot of ``model``, because a name would make it contact the hub.

    Args:
        from_pretrained: A loader from transformers.
        model: The name of a hub repository, or a local directory.
        commit: The revision of a hub repository.
        expected_files: Files that most models have, and whose absence would silently change the loaded object.
        optional_files: Names or patterns of such files that few models have.
    """
    from huggingface_hub import snapshot_download

    if Path(model).is_dir():
        return from_pretrained(model)
    snapshot_directory = get_model_file(model, commit, CONFIG_FILE).parent
    commit = snapshot_directory.name
    patterns = [*expected_files, *optional_files]
    if _needs_download(model, commit, expected_files, optional_files):
        snapshot_download(model, revision=commit, allow_patterns=patterns)
    with suppress(Exception):  # Each loader raises a different error for a file that is not downloaded yet.
        return from_pretrained(str(snapshot_directory))
    # This also caches the repository's file list, which distinguishes an interrupted download from a complete one.
    snapshot_download(model, revision=commit, allow_patterns=[*patterns, *LICENSE_FILES])
    with _disable_safetensors_conversion():
        return from_pretrained(model, revision=commit)


def _needs_download(
    model: str, commit: str | None, expected_files: Sequence[str], optional_files: Sequence[str] = ()
) -> bool:
    """Return whether the repository has any of these files but the hub's local cache does not.

    If the repository's file list is not cached, it is assumed to have ``expected_files`` and no ``optional_files``.
    """
    from huggingface_hub import get_cached_repo_tree, try_to_load_from_cache
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    names = (*expected_files, *optional_files)
    uncached_names = {name for name in names if try_to_load_from_cache(model, name, revision=commit) is None}
    try:
        return any(file.path in uncached_names for file in get_cached_repo_tree(model, revision=commit))
    except CachedRepoTreeNotFoundError:
        return not uncached_names.isdisjoint(expected_files)


@contextmanager
def _disable_safetensors_conversion() -> Iterator[None]:
    """Stop transformers from having the hub convert a pytorch_model.bin, which would download the weights twice."""
    previous_value = os.environ.get(DISABLE_CONVERSION_VARIABLE)
    os.environ[DISABLE_CONVERSION_VARIABLE] = "1"
    try:
        yield
    finally:
        if previous_value is None:
            del os.environ[DISABLE_CONVERSION_VARIABLE]
        else:
            os.environ[DISABLE_CONVERSION_VARIABLE] = previous_value
