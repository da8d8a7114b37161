"""Progress bars, and their observation from another thread."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, override

from tqdm import tqdm

from affectnet.runtime.distributed import get_rank
from affectnet.runtime.process import is_main_process

BAR_FORMAT_WITHOUT_COUNTS = "{l_bar}{bar}| [{elapsed}<{remaining}]"
TERMINAL_REFRESH_SECONDS = 0.1
LOG_FILE_REFRESH_SECONDS = 10.0

_is_suppressed = ContextVar("is_suppressed", default=False)
_active_monitor: "ContextVar[ProgressMonitor | None]" = ContextVar("active_monitor", default=None)


class CancellationError(BaseException):
    """The work was cancelled. Like ``KeyboardInterrupt``, this bypasses the handlers of ordinary errors."""


class ProgressMonitor:
    """The open progress bars of one thread's work. Another thread may read them, and cancel the work."""

    def __init__(self) -> None:
        self.open_bars: dict[int, _MonitoredBar] = {}
        self.is_cancelled = False

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Record every bar that is created within the block, including the suppressed ones, and display none."""
        token = _active_monitor.set(self)
        try:
            yield
        finally:
            _active_monitor.reset(token)

    def list_steps(self) -> list[dict[str, Any]]:
        """Return the ``description``, ``completed`` and ``total`` of each open bar, outermost first."""
        bars = self.open_bars.copy().values()
        return [{"description": bar.desc, "completed": bar.n, "total": bar.total} for bar in bars]

    def cancel(self) -> None:
        """Make the next update of a bar raise ``CancellationError``."""
        self.is_cancelled = True


class _MonitoredBar(tqdm):
    def __init__(self, monitor: ProgressMonitor, description: str, total: int | None, initial: float) -> None:
        super().__init__(total=total, initial=initial, disable=True)
        self.desc, self._progress_monitor = description, monitor
        monitor.open_bars[id(self)] = self

    @override
    def update(self, n: float | None = 1) -> None:
        if self._progress_monitor.is_cancelled:
            raise CancellationError
        self.n += n

    @override
    def close(self) -> None:
        self._progress_monitor.open_bars.pop(id(self), None)


@contextmanager
def suppress_progress_bars(enabled: bool = True) -> Iterator[None]:
    """Disable the progress bars that are created within the block. With ``enabled=False``, show them."""
    token = _is_suppressed.set(enabled)
    try:
        yield
    finally:
        _is_suppressed.reset(token)


@contextmanager
def suppress_loading_bars() -> Iterator[None]:
    """Disable the bar that transformers shows whenever it loads weights. Downloads keep theirs."""
    from transformers.utils.logging import set_tqdm_hook

    previous_hook = set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(previous_hook)


def create_progress_bar(
    description: str, total: int | None, unit: str, *, show: bool = True, initial: float = 0, fractional: bool = False
) -> tqdm:
    """Create a progress bar that only the main process displays.

    Args:
        description: The text before the bar.
        total: The number of units, or None if it is unknown.
        unit: The name of one unit, such as ``"row"``.
        show: False disables the bar.
        initial: The number of units that are already complete.
        fractional: Whether updates may be fractions of a unit. The counts and the rate are then not displayed.
    """
    if monitor := _active_monitor.get():
        return _MonitoredBar(monitor, description, total, initial)
    is_visible = show and total != 0 and get_rank() == 0 and is_main_process() and not _is_suppressed.get()
    return tqdm(
        desc=description,
        total=total,
        initial=initial,
        unit=unit,
        bar_format=BAR_FORMAT_WITHOUT_COUNTS if fractional else None,
        disable=not is_visible,
        mininterval=TERMINAL_REFRESH_SECONDS if sys.stderr.isatty() else LOG_FILE_REFRESH_SECONDS,
        smoothing=0 if fractional else 0.1,
        dynamic_ncols=True,
    )
