"""Atomic file writes."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from affectnet.errors import InputError

_HINT_BY_ERRNO: dict[int | None, str] = {
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "Grant write permission"),
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG, None), "Free some disk space"),
}


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces ``path`` if the block succeeds. Parent directories are created.

    A process that is killed leaves either the old file or the new one.

    Raises:
        InputError: If the block or the rename raises ``OSError``.
    """
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        hint = _HINT_BY_ERRNO.get(error.errno, "Check the path")
        raise InputError(f"{path} cannot be written ({error}). {hint}, or choose another --out.") from error
