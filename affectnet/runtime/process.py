"""Process-level behaviour: the main process, signal handling, SLURM requeueing and start-up imports.

This module does not import PyTorch, so the command line can use it before it loads a command.
"""

import atexit
import gc
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from types import ModuleType

log = logging.getLogger(__name__)

# A shell reports termination by a signal as 128 plus the signal's number.
SIGINT_EXIT_CODE = 128 + signal.SIGINT
SIGTERM_EXIT_CODE = 128 + signal.SIGTERM
# Set by Lightning, torchrun and SLURM.
RANK_VARIABLES = ("LOCAL_RANK", "NODE_RANK", "RANK", "SLURM_PROCID")
INTERACTIVE_JOB_NAMES = ("bash", "interactive")
STDERR_DESCRIPTOR = 2


def is_main_process() -> bool:
    """Return whether this is global rank 0. Unlike ``get_rank``, this works before the process group exists."""
    return all(os.environ.get(name, "0") == "0" for name in RANK_VARIABLES)


@contextmanager
def handle_signal(signal_number: int, handler: Callable[..., None] | signal.Handlers) -> Iterator[None]:
    """Install ``handler`` within the block. Do nothing outside the main thread, which alone may set handlers."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal_number, handler)
    try:
        yield
    finally:
        signal.signal(signal_number, previous_handler)


def exit_on_sigterm() -> AbstractContextManager[None]:
    """Return a context in which SIGTERM immediately raises ``SystemExit(SIGTERM_EXIT_CODE)``.

    Lightning's handler acts only during ``Trainer.fit``, and misses a signal that arrives after the last batch.
    """

    def raise_system_exit(*_: object) -> None:
        raise SystemExit(SIGTERM_EXIT_CODE)

    return handle_signal(signal.SIGTERM, raise_system_exit)


def requeue_on_signal(signal_number: int | None = None, auto_requeue: bool = True) -> AbstractContextManager[None]:
    """Return a context in which a signal requeues the SLURM job. A user-defined handler takes precedence.

    Lightning requeues only during ``Trainer.fit``. It installs no handler if one exists, so within this context it
    writes no ``hpc_ckpt`` file.

    Args:
        signal_number: The signal that SLURM sends before the time limit. By default SIGUSR1.
        auto_requeue: False restores the signal's default action.
    """
    if "SLURM_JOB_ID" not in os.environ or os.environ.get("SLURM_JOB_NAME") in INTERACTIVE_JOB_NAMES:
        return nullcontext()
    signal_number = signal_number or signal.SIGUSR1
    if signal.getsignal(signal_number) not in (signal.SIG_DFL, _requeue_job):
        return nullcontext()
    return handle_signal(signal_number, _requeue_job if auto_requeue else signal.SIG_DFL)


def _requeue_job(*_: object) -> None:
    """Ask SLURM to requeue the job. The run continues until it is terminated, and resumes from its run directory."""
    if not is_main_process() or multiprocessing.current_process().daemon:  # Decoding workers inherit this handler.
        return
    job_id = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        job_id = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        subprocess.run(["scontrol", "requeue", job_id], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        log.warning("SLURM job %s could not be requeued (%s). If it times out, submit it again.", job_id, error)
    else:
        log.info("Requeued SLURM job %s.", job_id)


def import_without_gc(module_name: str) -> ModuleType:
    """Import a module with garbage collection disabled, and exclude the imported objects from later collections.

    Traversing PyTorch's objects otherwise takes about 30% of the CPU time of a small ``fit``.
    """
    if module_name not in sys.modules:
        gc.disable()
        try:
            import_module(module_name)
        finally:
            gc.freeze()
            gc.enable()
    return sys.modules[module_name]


@atexit.register
def _suppress_leak_report() -> None:
    """Suppress the report in which triton's bindings list frozen objects as leaks after interpreter shutdown.

    The bindings have no option for it, and unfreezing would add a second to every exit. This handler is registered
    before those of PyTorch, so it runs after them. ``sys.stderr`` stays connected.
    """
    if gc.get_freeze_count() and "triton" in sys.modules:
        sys.stderr.flush()
        sys.stderr = sys.__stderr__ = os.fdopen(os.dup(STDERR_DESCRIPTOR), "w", buffering=1)  # type: ignore[misc]
        os.dup2(os.open(os.devnull, os.O_WRONLY), STDERR_DESCRIPTOR)
