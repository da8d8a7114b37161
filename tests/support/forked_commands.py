"""Commands in processes from a preloaded fork server, for tests that kill them or limit their resources."""

import multiprocessing
import os
import resource
import sys
from pathlib import Path

import psutil

from affectnet.cli import main

FORKSERVER_CONTEXT = multiprocessing.get_context("forkserver")
FORKSERVER_CONTEXT.set_forkserver_preload(
    [
        "affectnet.cli.lightning_cli",
        "affectnet.training.runner",
        "affectnet.studies.commands",
        "sklearn.model_selection",
    ]
)
START_TIMEOUT_SECONDS = 120


def _run_main(arguments, working_directory, environment, started_event, extra_memory_bytes, max_file_bytes):
    os.chdir(working_directory)
    os.environ.update(environment)
    sys.stderr = Path("stderr.txt").open("w", buffering=1)  # noqa: SIM115
    if extra_memory_bytes:
        max_memory_bytes = psutil.Process().memory_info().vms + extra_memory_bytes
        resource.setrlimit(resource.RLIMIT_AS, (max_memory_bytes, max_memory_bytes))
    if max_file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    started_event.set()
    main(arguments)


def run_forked_command(timeout_seconds, arguments, extra_memory_bytes=0, max_file_bytes=0):
    """Run a command, and return its exit code and its stderr.

    Args:
        timeout_seconds: The time after which the process is killed. The exit code is then -9.
        arguments: The command-line arguments.
        extra_memory_bytes: The address space that the process may allocate after it starts. 0 means no limit.
        max_file_bytes: The maximum size of a file that it writes. 0 means no limit.
    """
    started_event = FORKSERVER_CONTEXT.Event()
    process = FORKSERVER_CONTEXT.Process(
        target=_run_main,
        args=(arguments, Path.cwd(), dict(os.environ), started_event, extra_memory_bytes, max_file_bytes),
    )
    process.start()
    assert started_event.wait(START_TIMEOUT_SECONDS)
    process.join(timeout_seconds)
    process.kill()
    process.join()
    return process.exitcode, Path("stderr.txt").read_text()
