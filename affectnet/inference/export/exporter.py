"""The ``export`` function, and the staging that makes it atomic."""

import errno
import logging
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError

from affectnet.errors import InputError
from affectnet.inference.export.contents import ExportContents
from affectnet.inference.export.model_card import write_model_card
from affectnet.inference.export.onnx_plan import OnnxPlan, require_onnx_support
from affectnet.inference.export.pretrained_models import save_pretrained_model
from affectnet.runs.checkpoints import load_checkpoint
from affectnet.runs.exports import (
    GENERATED_ENTRIES,
    INDEX_FILE,
    MODELS_DIRECTORY,
    ONNX_FILE,
    UNFINISHED_INDEX_FILE,
    read_index,
)
from affectnet.runtime.process import exit_on_sigterm

log = logging.getLogger(__name__)

# A staging directory holds its lock, the new files, and the entries that those replace.
STAGING_DIRECTORY_TEMPLATE = ".export-{}.partial"
LOCK_FILE = "lock"
NEW_FILES_DIRECTORY = "new"
REPLACED_ENTRY_PREFIX = "old-"


def export(
    checkpoint: str | Path | None = None,
    out: str | Path | None = None,
    *,
    onnx: bool = False,
    link_models: bool = False,
    overwrite: bool = False,
    trust: bool = False,
) -> Path:
    """Export a model as a directory that ``Predictor`` loads without network access.

    The directory has the ensemble, the pretrained models without their unused layers, and a model card. It has no
    ids, digests or local paths of the training data. A failed or interrupted export leaves ``out`` unchanged.

    Args:
        checkpoint: A run's ``model.ckpt``, or an export, whose model card is kept. By default the ready model.
        out: The output directory, which must be new or empty. It is required.
        onnx: Also write ``model.onnx``, which needs only onnxruntime and NumPy. The exported encoders then run in
            float32.
        link_models: Refer to each pretrained model from the Hugging Face hub by its commit, instead of copying it.
            The recipient downloads it on first use, and needs ``trust`` unless it is a stock Whisper model.
        overwrite: Replace an existing export in ``out``. Other files there are kept.
        trust: Allow the checkpoint to import classes from outside affectnet, and an export to link to any model.

    Returns:
        The output directory.

    Raises:
        InputError: If ``out`` is occupied, or the model has a component that cannot be exported.
    """
    if out is None:
        raise InputError("export needs `out`, the output directory. For the ready model, call export(out=DIRECTORY).")
    if onnx and link_models:
        raise InputError("--onnx and --link_models are mutually exclusive, as the graph contains the encoders.")
    output_directory = Path(out).expanduser()
    remove_abandoned_staging(output_directory)
    remove_abandoned_staging(output_directory.parent)
    _require_free_directory(output_directory, overwrite)
    # Building networks draws random numbers, which must not advance the caller's generator.
    with exit_on_sigterm(), torch.random.fork_rng([]):
        loaded_checkpoint = load_checkpoint(checkpoint, allow_export=True, allow_unfinished=False)
        contents = ExportContents(loaded_checkpoint, trust, full_precision=onnx, link_models=link_models)
        if onnx:
            require_onnx_support(contents)
        with _stage_export(output_directory) as directory:
            for model in contents.pretrained_models:
                if not model.is_linked:
                    log.info("Saving the pretrained model of %s.", " and ".join(model.components))
                    save_pretrained_model(model, directory)
            index_path = directory / UNFINISHED_INDEX_FILE
            contents.write(index_path)
            onnx_plan = _write_onnx_graph(index_path, trust) if onnx else None
            write_model_card(directory, contents, checkpoint, onnx_plan)
    return output_directory


def _write_onnx_graph(index_path: Path, trust: bool) -> OnnxPlan:
    """Convert the staged export to ONNX, and check the graph against ``Predictor``."""
    from affectnet.inference.export.onnx_graph import write_graph
    from affectnet.inference.export.onnx_validation import validate_graph

    log.info("Building the ONNX graph.")
    plan = OnnxPlan(load_checkpoint(index_path, allow_export=True), trust)
    write_graph(plan, index_path.with_name(ONNX_FILE))
    max_difference = validate_graph(plan, index_path, trust)
    log.info("The graph and Predictor differ by at most %.1e on synthetic inputs.", max_difference)
    return plan


def _require_free_directory(directory: Path, overwrite: bool) -> None:
    # Hidden files are ignored, so that a fresh clone of a repository counts as empty.
    if not directory.exists() or (directory.is_dir() and not any(directory.glob("[!.]*"))):
        return
    if not any((directory / name).is_file() for name in (INDEX_FILE, UNFINISHED_INDEX_FILE)):
        raise InputError(f"{directory} exists, and is not an export. Set --out to a new or empty directory.")
    if not overwrite:
        raise InputError(
            f"{directory} already holds an export. Choose another --out, or add --overwrite (overwrite=True) to "
            "replace it."
        )


@contextmanager
def _stage_export(output_directory: Path) -> Iterator[Path]:
    """Yield a hidden directory whose files move to ``output_directory`` if the block succeeds.

    The block must write the index as ``UNFINISHED_INDEX_FILE``. Renaming it is the last step.
    """
    is_new = not output_directory.exists()
    staging_name = STAGING_DIRECTORY_TEMPLATE.format(secrets.token_hex(4))
    staging_directory = (output_directory.parent if is_new else output_directory) / staging_name
    new_files = staging_directory / NEW_FILES_DIRECTORY
    created_parents = [parent for parent in staging_directory.parents if not parent.exists()]
    try:
        with FileLock(staging_directory / LOCK_FILE):
            new_files.mkdir(parents=True)
            yield new_files
            # safetensors creates files that only their owner can read.
            default_file_mode = new_files.stat().st_mode & 0o666
            for path in filter(Path.is_file, new_files.rglob("*")):
                path.chmod(default_file_mode)
            if is_new:
                new_files.rename(output_directory)
            else:
                _replace_generated_entries(new_files, output_directory)
            (output_directory / UNFINISHED_INDEX_FILE).rename(output_directory / INDEX_FILE)
    except (OSError, SafetensorError) as error:
        is_disk_full = getattr(error, "errno", errno.ENOSPC) in {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
        hint = "Free some disk space" if is_disk_full else "Make it writable"
        raise InputError(f"{output_directory} cannot be written ({error}). {hint}, or choose another --out.") from error
    finally:
        _remove_staging(staging_directory)
        for parent in created_parents:
            with suppress(OSError):  # It contains the finished export.
                parent.rmdir()


def remove_abandoned_staging(directory: Path) -> None:
    """Delete the staging directories that killed exports left in ``directory``. A running export holds its lock."""
    for staging_directory in directory.glob(STAGING_DIRECTORY_TEMPLATE.format("*")):
        with suppress(Timeout, OSError):  # It may belong to another user.
            with FileLock(staging_directory / LOCK_FILE, timeout=0):
                pass
            _remove_staging(staging_directory)


def _remove_staging(staging_directory: Path) -> None:
    """Delete ``staging_directory``, after restoring old models that were not replaced, which may hold users' files."""
    output_directory = staging_directory.parent
    old_models = staging_directory / f"{REPLACED_ENTRY_PREFIX}{MODELS_DIRECTORY}"
    was_interrupted = (output_directory / UNFINISHED_INDEX_FILE).exists()
    if was_interrupted and old_models.exists() and not (output_directory / MODELS_DIRECTORY).exists():
        old_models.rename(output_directory / MODELS_DIRECTORY)
    shutil.rmtree(staging_directory, ignore_errors=True)


def _replace_generated_entries(new_files: Path, output_directory: Path) -> None:
    """Replace the files of the export in ``output_directory``, and keep all others."""
    _copy_user_files(output_directory, new_files)
    (new_files / UNFINISHED_INDEX_FILE).replace(output_directory / UNFINISHED_INDEX_FILE)
    (output_directory / INDEX_FILE).unlink(missing_ok=True)
    for name in GENERATED_ENTRIES:
        if (output_directory / name).exists():
            (output_directory / name).rename(new_files.with_name(REPLACED_ENTRY_PREFIX + name))
        if (new_files / name).exists():
            (new_files / name).rename(output_directory / name)


def _copy_user_files(old_export: Path, new_files: Path) -> None:
    """Copy the files under the old export's ``models/`` that its index does not list."""
    generated_files = set()
    for index_name in (INDEX_FILE, UNFINISHED_INDEX_FILE):
        with suppress(InputError):
            generated_files.update(read_index(old_export / index_name)["files"])
    for path in filter(Path.is_file, (old_export / MODELS_DIRECTORY).rglob("*")):
        relative_path = path.relative_to(old_export)
        destination = new_files / relative_path
        if relative_path.as_posix() not in generated_files and not destination.exists():
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, destination)
