"""Loading of checkpoints and exports, and the entries that affectnet adds to a Lightning checkpoint."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from affectnet.errors import InputError
from affectnet.io.downloads import find_optional_file
from affectnet.io.files import diagnose_placeholder_file
from affectnet.runs import exports, schemas
from affectnet.runs.migrations.checkpoints import upgrade_checkpoint
from affectnet.runtime.files import atomic_write
from affectnet.version import __version__

# The top-level keys of a checkpoint, besides Lightning's.
METADATA_KEY = "affectnet"  # schemas.StoredMetadata
DATA_KEY = "AffectData"  # schemas.StoredDataDescription
BEST_WEIGHTS_KEY = "best_weights"
WEIGHT_AVERAGE_KEY = "weight_average"
UNFINISHED_KEY = "unfinished"
# In the metadata of an end-to-end model: a list of schemas.StoredMember.
MEMBERS_KEY = "members"
# In the metadata: the half-width of each rating's prediction interval, by target.
HALF_WIDTHS_KEY = "interval_half_widths"

_CHECKPOINT_HINT = "Set --ckpt_path to the model.ckpt in a run directory."


def load_checkpoint(
    source: str | Path | None, *, allow_export: bool = False, allow_unfinished: bool = True
) -> dict[str, Any]:
    """Load a checkpoint or an export, and migrate it to the current checkpoint format. No stored code is run.

    Args:
        source: A checkpoint file. With ``allow_export``, also an export directory, its index file, or its name on the
            Hugging Face Hub, as ``OWNER/NAME`` or ``OWNER/NAME@REVISION``. The string ``"pretrained"`` and None select
            the export that is part of the package.
        allow_export: Accept an export, which lacks the optimizer state and the digests of the training data.
        allow_unfinished: Accept the checkpoint of a fit that is running or was interrupted.

    Raises:
        InputError: If ``source`` is missing, damaged, or written by a later release.
    """
    if allow_export and (index_path := find_export_index(source)):
        return _load_export(index_path, _may_link_to_cache(source))
    if is_pretrained_source(source):
        raise InputError(f"The ready model is an export, which lacks the state of its fit. {_CHECKPOINT_HINT}")

    path = Path(str(source)).expanduser()
    checkpoint = _read_checkpoint_file(path)
    migrate_checkpoint(checkpoint)
    if checkpoint.get(UNFINISHED_KEY) and not allow_unfinished:
        raise InputError(
            f"{path} is from a fit that has not finished. Wait for the fit, or resume it: affectnet fit "
            f"--config {path.with_name('config.yaml')} --ckpt_path {path}"
        )
    return checkpoint


def is_pretrained_source(source: str | Path | None, base_directory: Path = Path()) -> bool:
    """Return whether ``source`` selects the ready model. A ``Path`` never does.

    Raises:
        InputError: If ``source`` is ``"pretrained"``, and that is also the name of a model in ``base_directory``.
    """
    if source != exports.PRETRAINED_NAME:
        return source is None
    local_path = base_directory / exports.PRETRAINED_NAME
    if any(path.is_file() for path in (local_path, local_path / exports.INDEX_FILE, local_path / "model.ckpt")):
        raise InputError(
            f"{source!r} names both the ready model and {local_path.absolute()}. Write ./{source} for the local one, "
            f"or {exports.PRETRAINED_DIRECTORY} for the ready model."
        )
    return True


def find_export_index(source: str | Path | None) -> Path | None:
    """Return the index path of the export that ``source`` names, or None if it names a checkpoint.

    An export on the Hub is downloaded. :func:`load_checkpoint` lists the forms of ``source``.
    """
    if is_pretrained_source(source):
        return exports.PRETRAINED_DIRECTORY / exports.INDEX_FILE
    path = Path(str(source)).expanduser()
    if exports.is_hub_name(path):
        return exports.download_export(path.as_posix())
    if path.is_dir() and not (path / "model.ckpt").exists():
        return path / exports.INDEX_FILE
    return path if path.suffix == ".json" else None


def read_export_card(source: str | Path | None) -> str:
    """Return the model card of the export that ``source`` names, or "" if it has none or is a checkpoint."""
    if not (index_path := find_export_index(source)):
        return ""
    if exports.is_hub_name(path := Path(str(source)).expanduser()):
        find_optional_file(path.as_posix().partition("@")[0], index_path.parent.name, exports.MODEL_CARD_FILE)
    return exports.read_model_card(index_path, _may_link_to_cache(source))


def migrate_checkpoint(checkpoint: dict[str, Any]) -> None:
    """Check that this release can read ``checkpoint``, and migrate it in place.

    :func:`load_checkpoint` does this itself. Call it directly only on a checkpoint that Lightning has read.
    """
    if not isinstance(checkpoint, dict) or METADATA_KEY not in checkpoint:
        raise InputError(f"The checkpoint was not written by affectnet. {_CHECKPOINT_HINT}")
    metadata = checkpoint[METADATA_KEY]
    if metadata["format"] > schemas.CHECKPOINT_FORMAT:
        raise InputError(f"The checkpoint needs affectnet {metadata['version']} or later. Upgrade affectnet.")
    upgrade_checkpoint(checkpoint)


def create_checkpoint_metadata(
    serialized_spec: Any, code_digest: str, model_name: str, half_widths: Mapping[str, float]
) -> schemas.StoredMetadata:
    """Return the entry to store under ``METADATA_KEY``.

    Args:
        serialized_spec: The ensemble's structure, as a :class:`~affectnet.runs.schemas.StoredEnsembleSpec`.
        code_digest: The digests of the model's custom components.
        model_name: The name of the model class in a config.
        half_widths: The half-width of each rating's prediction interval, by target.
    """
    return schemas.StoredMetadata(
        format=schemas.CHECKPOINT_FORMAT,
        version=__version__,
        layout=serialized_spec,
        own_code=code_digest,
        model=model_name,
        interval_half_widths=dict(half_widths),
    )


def write_half_widths(path: Path, half_widths: Mapping[str, float]) -> None:
    """Atomically replace the interval half-widths in the checkpoint at ``path``."""
    checkpoint = load_checkpoint(path)
    checkpoint[METADATA_KEY][HALF_WIDTHS_KEY] = dict(half_widths)
    with atomic_write(path) as temporary_path:
        torch.save(checkpoint, temporary_path)


def require_model_name(checkpoint: dict[str, Any], name: str) -> dict[str, Any]:
    """Return ``checkpoint``, or raise an ``InputError`` if a model class other than ``name`` wrote it."""
    stored_name = checkpoint[METADATA_KEY]["model"]
    if stored_name != name:
        raise InputError(f"The checkpoint holds a {stored_name}, not {name}. Use {stored_name}.load_from_checkpoint.")
    return checkpoint


def _may_link_to_cache(source: str | Path | None) -> bool:
    """Return whether the Hub's client or a package installer wrote the export, either of which may use symlinks."""
    return is_pretrained_source(source) or exports.is_hub_name(Path(str(source)).expanduser())


def _read_checkpoint_file(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged archive or pickle can raise almost anything.
        reason = "does not exist" if isinstance(error, FileNotFoundError) else "is not a readable checkpoint"
        if diagnosis := diagnose_placeholder_file(path):
            reason += f" ({diagnosis})"
        raise InputError(f"{path} {reason}. {_CHECKPOINT_HINT}") from error


def _load_export(index_path: Path, allow_external_links: bool) -> dict[str, Any]:
    with exports.wrap_damage_errors(index_path):
        index, state_dict = exports.read_export(index_path, allow_external_links)
        checkpoint = {
            METADATA_KEY: index["checkpoint"] | {"layout": _convert_lists_to_tuples(index["checkpoint"]["layout"])},
            DATA_KEY: index["data"] | {"recipe": json.dumps(index["data"]["recipe"])},
            "hyper_parameters": index["settings"],
            "state_dict": state_dict,
        }
        # No manifest counts as a training manifest, so the files of a FeatureTable or Conllu come only from the user.
        checkpoint[DATA_KEY] |= {"manifest": "", "corpora": {}}
        migrate_checkpoint(checkpoint)
        _require_schema_keys(checkpoint)
    return checkpoint


def _require_schema_keys(checkpoint: dict[str, Any]) -> None:
    """Raise a ``KeyError`` if an entry lacks a key of its schema, as an index that was edited by hand may."""
    spec = checkpoint[METADATA_KEY]["layout"]
    entries_by_schema: dict[Any, list[Any]] = {
        schemas.StoredMetadata: [checkpoint[METADATA_KEY]],
        schemas.StoredEnsembleSpec: [spec],
        schemas.StoredFeature: spec["features"],
        schemas.StoredTarget: spec["targets"],
        schemas.StoredFoldSeed: spec["draws"],
        schemas.StoredMember: checkpoint[METADATA_KEY].get(MEMBERS_KEY, []),
        schemas.StoredModelSpec: [model_spec for group in spec["stacks"] for model_spec in group],
        schemas.StoredDataDescription: [checkpoint[DATA_KEY]],
        schemas.StoredAudioPreprocessing: [checkpoint[DATA_KEY]["hearing"]],
    }
    for schema, entries in entries_by_schema.items():
        for entry in entries:
            if missing_keys := schema.__required_keys__ - entry.keys():
                raise KeyError(", ".join(sorted(missing_keys)))


def _convert_lists_to_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _convert_lists_to_tuples(item) for key, item in value.items()}
    if isinstance(value, list):
        return tuple(_convert_lists_to_tuples(item) for item in value)
    return value
