"""The export format: a JSON index, the ensemble's weights, and a subdirectory for each pretrained model.

An export may come from an untrusted source, so reading one rejects whatever could run code or access a file outside
its directory. Custom classes, and links to hub models other than the stock ones, need ``trust``. That is checked where
they are instantiated, as for a checkpoint.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from affectnet.errors import InputError
from affectnet.io.files import diagnose_placeholder_file
from affectnet.runs.migrations.checkpoints import upgrade_export_index
from affectnet.runs.schemas import EXPORT_FORMAT, StoredExportIndex
from affectnet.version import __version__

# The export that is part of the package, and the name that selects it wherever an export is accepted.
PRETRAINED_DIRECTORY = Path(__file__).parents[1] / "pretrained"
PRETRAINED_NAME = "pretrained"

INDEX_FILE = "affectnet.json"
# The index has this name until all other files are in place.
UNFINISHED_INDEX_FILE = "unfinished.json"
WEIGHTS_FILE = "ensemble.safetensors"
MODELS_DIRECTORY = "models"
MODEL_CARD_FILE = "README.md"
ONNX_FILE = "model.onnx"
ONNX_WEIGHTS_FILE = "model.onnx.data"
VAD_LICENSE_FILE = "LICENSE-silero-vad"
# The top-level files and directories that an export writes, besides its index.
GENERATED_ENTRIES = (WEIGHTS_FILE, MODELS_DIRECTORY, MODEL_CARD_FILE, ONNX_FILE, ONNX_WEIGHTS_FILE, VAD_LICENSE_FILE)

# The files in a pretrained model's subdirectory.
PRETRAINED_WEIGHTS_FILE = "model.safetensors"
PRETRAINED_CONFIG_FILES = (
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
)

_MODEL_DIRECTORY_PATTERN = r"models/\w[\w-]*"
# This excludes pickles, code, and any index or adapter config that could name other files.
_ALLOWED_MODEL_FILE = re.compile(
    "|".join(map(re.escape, PRETRAINED_CONFIG_FILES))
    + r"|model\.safetensors|(tokenizer|vocab|added_tokens|normalizer)\.json|chat_template\.jinja|LICENSE"
    + r"|[\w.-]+\.(txt|model|spm|codes)"
)
# transformers follows these config keys to other files, to code, or to kernels on the Hub.
_UNSAFE_CONFIG_KEY = re.compile(
    r"(_files?|_path|_implementation(_internal)?)$|^(auto_map|custom_\w+|quantization_config|transformers_weights"
    r"|init_inputs|vocab|merges|(\w+_)?backbone)$"
)
# The built-in components that load no pretrained model, and no file that the export names.
_CLASSES_WITHOUT_MODEL = frozenset(
    {"Columns", "Context", "FeatureTable", "FrameTable", "Lexicon", "Morphosyntax", "OpenSmile"}
    | {"Conllu", "Spacy", "SpectralGate"}
)
# The built-in components whose model may be a link to the Hub.
_LINKABLE_CLASSES = frozenset({"SpeechEncoder", "TextEncoder", "TextClassifier", "Whisper", "Rewrite"})
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w.-]+)?")
_HUB_LINK = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*@[0-9a-f]{40}")
_DAMAGE_HINT = "Copy or download the whole directory again."
_TAMPERING_HINT = "It was modified after it was written. Ask its author to export it again."


def flatten_components[T](components: Mapping[str, Mapping[str, T]]) -> dict[str, T]:
    """Return the ``features`` by name and the ``steps`` as ``derive.NAME``, in one dict."""
    return dict(components["features"]) | {f"derive.{name}": step for name, step in components["steps"].items()}


def is_allowed_model_file(file_name: str) -> bool:
    """Return whether a pretrained model's subdirectory may contain a file of this name."""
    return bool(_ALLOWED_MODEL_FILE.fullmatch(file_name))


def is_unsafe_config_key(key: str) -> bool:
    """Return whether ``key`` in a pretrained model's config can make transformers load code or other files."""
    return bool(_UNSAFE_CONFIG_KEY.search(key))


def is_linkable(component: Mapping[str, Any]) -> bool:
    """Return whether a serialized ``component`` is a built-in class whose model is a Hub repository at a commit."""
    arguments = component["arguments"]
    link = f"{arguments.get('model')}@{arguments.get('revision')}"
    return component["class"] in _LINKABLE_CLASSES and bool(_HUB_LINK.fullmatch(link))


def write_export(
    index_path: Path,
    *,
    metadata: dict[str, Any],
    hyperparameters: dict[str, Any],
    data_description: dict[str, Any],
    state_dict: Mapping[str, Tensor],
) -> None:
    """Write the ensemble's weights and the index, once the pretrained models are in the index's directory.

    :class:`~affectnet.runs.schemas.StoredExportIndex` describes the arguments that go into the index.
    """
    directory = index_path.parent
    save_file({name: tensor.contiguous().clone() for name, tensor in state_dict.items()}, directory / WEIGHTS_FILE)
    model_files = [path.relative_to(directory).as_posix() for path in directory.glob(f"{MODELS_DIRECTORY}/*/*")]
    index = StoredExportIndex(
        format=EXPORT_FORMAT,
        version=__version__,
        files=[WEIGHTS_FILE, *sorted(model_files)],
        checkpoint=metadata,
        settings=hyperparameters,
        data=data_description,
    )
    index_path.write_text(json.dumps(index, indent=1, ensure_ascii=False) + "\n", "utf-8")


def read_index(index_path: Path) -> StoredExportIndex:
    """Read and migrate an export's index, and check that it lists only files that an export can contain."""
    if not index_path.is_file():
        raise InputError(
            f"{index_path.parent} has no {index_path.name}, so it is not a finished export. Set --ckpt_path to a "
            "directory that 'affectnet export' wrote, or to the model.ckpt in a run directory."
        )
    with wrap_damage_errors(index_path):
        index = json.loads(index_path.read_bytes())
        if index["format"] > EXPORT_FORMAT:
            raise InputError(f"The export needs affectnet {index['version']} or later. Upgrade affectnet.")
        _require_allowed_files(index["files"])
        upgrade_export_index(index)
    return index


def read_export(index_path: Path, allow_external_links: bool) -> tuple[StoredExportIndex, dict[str, Tensor]]:
    """Read an export, after checking that it is complete, and self-contained apart from its links to the Hub.

    Args:
        index_path: The export's index file.
        allow_external_links: Accept symbolic links that leave the directory, as the Hub client creates them.

    Returns:
        The index with absolute paths to the pretrained models, and the ensemble's state dict.
    """
    directory = index_path.parent.absolute()
    if not allow_external_links:
        model_paths = [directory / MODELS_DIRECTORY, *directory.glob(f"{MODELS_DIRECTORY}/**/*")]
        _require_no_external_links(directory, [index_path, directory / WEIGHTS_FILE, *model_paths])
    index = read_index(index_path)
    for file_name in index["files"]:
        path = directory / file_name
        if not path.is_file():
            raise InputError(f"The export lacks {path}. {_DAMAGE_HINT}")
        if path.suffix == ".safetensors" and (diagnosis := diagnose_placeholder_file(path)):
            raise InputError(f"{path} contains no weights ({diagnosis}). {_DAMAGE_HINT}")

    for section in ("features", "steps"):
        for name, component in index["data"]["recipe"][section].items():
            if risk := _find_risk(directory, component, index["files"]):
                raise InputError(f"The export's {name!r} {risk}. {_TAMPERING_HINT}")
            if component.pop("stored", False):
                component["arguments"]["model"] = str(directory / component["arguments"]["model"])
            if component.get("linked"):
                _require_no_local_namesake(component["arguments"]["model"])
    return index, load_file(directory / WEIGHTS_FILE)


def read_model_card(index_path: Path, allow_external_links: bool) -> str:
    """Return the text of an export's model card, or "" if it has none. The arguments are those of ``read_export``."""
    card_path = index_path.with_name(MODEL_CARD_FILE)
    if not allow_external_links:
        _require_no_external_links(index_path.parent, [card_path])
    return card_path.read_text("utf-8-sig", "replace") if card_path.is_file() else ""


@contextmanager
def wrap_damage_errors(index_path: Path) -> Iterator[None]:
    """Convert the errors that a malformed index or weights file causes to an ``InputError``."""
    try:
        yield
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, SafetensorError) as error:
        raise InputError(
            f"The export with the index {index_path} is damaged, or is not an export ({error!r}). {_DAMAGE_HINT}"
        ) from error


def is_hub_name(path: Path) -> bool:
    """Return whether ``path`` is ``OWNER/NAME`` or ``OWNER/NAME@REVISION``.

    A path whose parent directory exists is local, so that a mistyped path is never sent to the Hub.
    """
    has_file_suffix = path.suffix in {".ckpt", ".json", ".onnx", ".pt"}
    return bool(_HUB_NAME.fullmatch(path.as_posix())) and not has_file_suffix and not path.parent.exists()


def download_export(hub_name: str) -> Path:
    """Download an export from the Hub, and return the path of its index. A complete cached copy needs no request."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import RemoteEntryNotFoundError

    from affectnet.io.pretrained import wrap_model_errors

    repository, _, revision = hub_name.partition("@")
    with wrap_model_errors(hub_name):
        cached_index = try_to_load_from_cache(repository, INDEX_FILE, revision=revision or None)
        if isinstance(cached_index, str) and _is_complete(Path(cached_index)):
            return Path(cached_index)
        # The cache may hold a commit from before or during the upload, so the revision is resolved again.
        try:
            index_path = Path(hf_hub_download(repository, INDEX_FILE, revision=revision or None))
        except RemoteEntryNotFoundError as error:
            raise InputError(
                f"{repository} has no {INDEX_FILE}. Specify a repository with a model that 'affectnet export' wrote."
            ) from error
        commit = index_path.parent.name
        for file_name in read_index(index_path)["files"]:
            hf_hub_download(repository, file_name, revision=commit)
    return index_path


def _is_complete(index_path: Path) -> bool:
    return all((index_path.parent / file_name).is_file() for file_name in read_index(index_path)["files"])


def _require_allowed_files(relative_paths: Iterable[str]) -> None:
    for relative_path in relative_paths:
        directory, _, file_name = relative_path.rpartition("/")
        is_model_file = re.fullmatch(_MODEL_DIRECTORY_PATTERN, directory) and is_allowed_model_file(file_name)
        if relative_path != WEIGHTS_FILE and not is_model_file:
            raise InputError(f"The export lists {relative_path!r}, which is not an allowed file. {_TAMPERING_HINT}")


def _require_no_external_links(directory: Path, paths: Iterable[Path]) -> None:
    directory = directory.resolve()
    # A snapshot in the Hub's cache links to the blobs beside it.
    blob_directory = directory.parent.with_name("blobs") if directory.parent.name == "snapshots" else None
    for path in paths:
        if not path.is_symlink():
            continue
        link_target = Path(os.path.normpath(path.parent.resolve() / path.readlink()))
        if link_target.parent != blob_directory and not path.resolve().is_relative_to(directory):
            raise InputError(f"{path} is a symbolic link to a path outside the export. Replace it with a copy.")


def _require_no_local_namesake(model: str) -> None:
    # Every loader prefers a local directory to the Hub, and nothing has checked the files of this one.
    if Path(model).exists():
        raise InputError(
            f"The export links to {model} on the Hugging Face hub, but {Path(model).absolute()} would be loaded "
            "instead. Rename it, or run affectnet in another working directory."
        )


def _find_risk(directory: Path, component: dict[str, Any], listed_files: list[str]) -> str | None:
    """Describe how a serialized ``component`` could access something outside the export, or return None."""
    if "__path__" in _iter_nested_keys(component):
        return "has a __path__ argument, which reads a file outside the export"
    is_custom_class = not component["class"].isidentifier()
    has_stored_model = component.get("stored", False)
    if component.get("linked"):
        return None if is_linkable(component) and not has_stored_model else "has a link that is not to a Hub commit"
    if not has_stored_model and (is_custom_class or component["class"] in _CLASSES_WITHOUT_MODEL):
        return None

    model = component["arguments"].get("model")
    if not (has_stored_model and re.fullmatch(rf"{_MODEL_DIRECTORY_PATTERN}(/model\.safetensors)?", str(model))):
        return f"loads the model {model!r} from outside the export"
    # Without local weights, the model's name would be looked up on the Hub.
    weights_file = model if model.endswith(f"/{PRETRAINED_WEIGHTS_FILE}") else f"{model}/{PRETRAINED_WEIGHTS_FILE}"
    if component["class"] == "Trankit" or weights_file not in listed_files:
        return f"loads the model {model!r}, whose weights are not in the export"
    for path in (directory / model).glob("[!.]*"):
        if path.relative_to(directory).as_posix() not in listed_files:
            return f"has a file {path.name} that the index does not list"
        if path.name in PRETRAINED_CONFIG_FILES:
            for key in _iter_nested_keys(json.loads(path.read_bytes())):
                if is_unsafe_config_key(key):
                    return f"has the key {key!r} in its {path.name}, which can load code or other files"
    return None


def _iter_nested_keys(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _iter_nested_keys(item)
