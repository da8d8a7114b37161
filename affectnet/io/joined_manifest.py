"""Concatenation of several named manifests, each already read and validated, into one."""

import os
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from affectnet.io.manifest import STANDARD_COLUMNS, TEST_SET, Manifest
from affectnet.io.tables.cells import is_missing

# The name of the joined manifest in error messages.
JOINED_MANIFEST_PATH = Path("data.manifest")


def join_manifests(manifests: Mapping[str, Manifest]) -> Manifest:
    """Concatenate ``manifests``, which are keyed by corpus name, into one with default options.

    Columns are aligned case-insensitively, and are empty for a corpus that lacks them. The ``fold`` column is dropped
    unless every corpus has it.
    """
    column_names = {name: name for name in STANDARD_COLUMNS}
    frames = []
    for corpus, manifest in manifests.items():
        # Corpora that are read from the same file share their speakers.
        speaker_prefix = next(name for name, other in manifests.items() if is_same_file(manifest, other))
        columns = _materialize_columns(manifest, corpus, speaker_prefix)
        aligned = {column_names.setdefault(name.casefold(), name): cells for name, cells in columns.items()}
        frames.append(pd.DataFrame(aligned))
    frame = pd.concat(frames).astype("string").fillna("")
    if "fold" in frame and not all(manifest.has_column("fold") for manifest in manifests.values()):
        frame = frame.drop(columns="fold")
    return Manifest(
        JOINED_MANIFEST_PATH,
        frame,
        ids_are_row_numbers=all(manifest.ids_are_row_numbers for manifest in manifests.values()),
        has_named_test_sets=any(manifest.has_named_test_sets for manifest in manifests.values()),
        corpus_paths={corpus: manifest.path for corpus, manifest in manifests.items()},
        has_id_collisions=any(manifest.has_id_collisions for manifest in manifests.values()),
    )


def is_same_file(first: Manifest, second: Manifest) -> bool:
    """Return whether two manifests were read from the same file and sheet."""
    return first.path.resolve() == second.path.resolve() and first.options.sheet == second.options.sheet


def get_prefixed_ids(corpus: str, manifest: Manifest) -> pd.Series:
    """Return the ids of ``manifest`` in the form ``CORPUS/ID``."""
    return f"{corpus}/" + manifest.get_strings("id")


def _materialize_columns(manifest: Manifest, corpus: str, speaker_prefix: str) -> dict[str, pd.Series]:
    """Return the columns of ``manifest`` in a form that is independent of its options, path and decimal mark."""
    mapping = manifest.options.column_mapping
    # The source of a mapped column is redundant, unless it is a standard name that is mapped too.
    dropped_columns = set(map(manifest.find_column, mapping.values())) - set(map(manifest.find_column, mapping))
    if not manifest.has_named_test_sets:  # An unrelated column with this name would be mistaken for test set names.
        dropped_columns.add(manifest.find_column(TEST_SET))
    columns = {name: manifest.get_strings(name) for name in manifest.frame if name not in dropped_columns}

    replacements: dict[str, object] = {"id": get_prefixed_ids(corpus, manifest)}
    if manifest.has_column("speaker"):
        has_speaker = (manifest.speaker_labels != "") & (manifest.speakers is not None)
        replacements["speaker"] = (f"{speaker_prefix}/" + manifest.get_strings("speaker")).where(has_speaker, "")
    if manifest.has_column("audio"):
        cells = manifest.get_strings("audio")
        paths = [os.path.join(manifest.audio_root, cell) for cell in cells]  # noqa: PTH118 (the cells are strings)
        replacements["audio"] = pd.Series(paths, cells.index).mask(is_missing(cells), "")
    for name in filter(manifest.has_column, ("start", "end")):
        replacements[name] = manifest.get_seconds(name, [])
    for name, values in replacements.items():
        columns[str(manifest.find_column(name))] = pd.Series(values, manifest.frame.index)
    return columns
