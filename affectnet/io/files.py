"""File system input: text files, path resolution and directory listings."""

import json
import os
import re
import unicodedata
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from affectnet.errors import InputError, format_list
from affectnet.io.memory_file import ReadableFile

# Lowercase prefixes of files that an incomplete download or export leaves under a data file's name.
PLACEHOLDER_SIGNATURES = {
    b"version https://git-lfs": "the file is a Git LFS pointer; run 'git lfs pull' in its repository",
    b"/annex/objects/": "the file is a git-annex pointer; run 'git annex get' or 'datalad get' in its repository",
    b"\x1f\x8b": "the file is compressed with gzip; decompress it",
    b"<!doctype html": "the file is a web page; download the raw file",
    b"<html": "the file is a web page; download the raw file",
    b'file type = "ootextfile': "the file is in Praat's format; export its rows as CSV",
}
# Python decodes the bytes of a file name that is not UTF-8 to surrogates.
_SURROGATE = re.compile("[\ud800-\udfff]")


def read_text(path: Path) -> str:
    """Read a text file as UTF-8, or as UTF-16 or UTF-32 if it starts so, without translating line endings.

    Raises:
        InputError: If the file cannot be opened or decoded.
    """
    try:
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise InputError(f"{path} cannot be opened ({error.strerror}). Check the path.") from error
    except UnicodeDecodeError as error:
        if b"\0" in content:
            raise InputError(
                f"{path} is a binary file, not text. Formats such as NumPy arrays (.npy, .npz), pickle, HDF5 and "
                "MATLAB are not supported. Save it as UTF-8 text or, if it is a table, as .csv or .parquet with named "
                "columns."
            ) from error
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line_number}: the text is not UTF-8. It is probably in a legacy code page such as "
            "Windows-1252, which the file does not declare. Save it as UTF-8 ('CSV UTF-8' in Excel)."
        ) from error


def diagnose_placeholder_file(path: ReadableFile) -> str:
    """Return an error message if the file is empty or matches ``PLACEHOLDER_SIGNATURES``, and "" otherwise."""
    try:
        with path.open("rb") as file:
            prefix = file.read(256).lstrip().lower()
    except OSError:
        return ""
    if not prefix:
        return "the file is empty"
    return next((message for signature, message in PLACEHOLDER_SIGNATURES.items() if prefix.startswith(signature)), "")


def resolve_paths(directory: Path, cells: Iterable[str]) -> list[Path]:
    """Resolve the paths in ``cells`` against ``directory``.

    Backslashes are separators, and ``~`` is expanded. Names match in any Unicode normalization form, because macOS
    writes NFD and most other systems write NFC.
    """

    @cache
    def index_directory(parent: Path) -> dict[str, str]:
        try:
            return {unicodedata.normalize("NFC", child.name): child.name for child in parent.iterdir()}
        except (OSError, ValueError):
            return {}

    def find_on_disk(path: Path) -> Path:
        if str(path).isascii() or os.path.exists(path):  # noqa: PTH110 (Path.exists raises on an overlong name)
            return path
        parent = find_on_disk(path.parent)
        return parent / index_directory(parent).get(unicodedata.normalize("NFC", path.name), path.name)

    # Path.expanduser raises on a name such as ~a.wav.
    return [find_on_disk(directory / os.path.expanduser(cell.replace("\\", "/"))) for cell in cells]  # noqa: PTH111


def list_files(directory: Path, suffixes: Iterable[str]) -> list[Path]:
    """Return the sorted files under ``directory``, at any depth, that have one of the lowercase ``suffixes``."""
    return filter_by_suffix(walk_files(directory), suffixes)


def walk_files(directory: Path) -> list[Path]:
    """Return the files under ``directory``, following symlinks and skipping hidden entries and ``__MACOSX``."""
    paths = []
    for parent, subdirectories, file_names in os.walk(directory, followlinks=True):
        subdirectories[:] = [name for name in subdirectories if not name.startswith((".", "__MACOSX"))]
        paths += [Path(parent, name) for name in file_names if not name.startswith(".")]
    return paths


def filter_by_suffix(paths: Iterable[Path], suffixes: Iterable[str]) -> list[Path]:
    """Return the sorted ``paths`` that have one of the lowercase ``suffixes``.

    Raises:
        InputError: If a selected path is not valid UTF-8.
    """
    suffixes = set(suffixes)
    selected_paths = [path for path in paths if path.suffix.lower() in suffixes]
    invalid_names = [ascii(str(path)) for path in selected_paths if _SURROGATE.search(str(path))]
    if invalid_names:
        raise InputError(
            f"These file names are not UTF-8: {format_list(invalid_names)}. Rename the files, or extract them again."
        )
    return sorted(selected_paths)
