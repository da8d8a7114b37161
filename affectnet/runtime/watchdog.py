"""Termination of all ranks when one fails. A rank that is blocked in a collective operation cannot detect that."""

import logging
import os
import threading
from enum import IntEnum
from types import TracebackType

import torch
import torch.distributed as dist

from affectnet.runtime.distributed import create_coordination_group

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 0.5
# Time for a rank to exit with its regular error message, as every rank does after an InputError or SIGTERM.
GRACE_SECONDS = 10.0


class RankStatus(IntEnum):
    """The status of a rank, ordered so that the maximum over all ranks is the status of the job."""

    FINISHED, RUNNING, FAILED = range(3)


class RankWatchdog:
    """A context in which a thread exchanges each rank's status over gloo. Every rank must enter it.

    If another rank raises an exception or is killed, this process exits with status 1.
    """

    def __enter__(self) -> None:
        self._status, self._has_exited = RankStatus.RUNNING, threading.Event()
        self._thread = threading.Thread(target=self._monitor_ranks, args=[create_coordination_group()], daemon=True)
        self._thread.start()

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._status = RankStatus.FAILED if error_type else RankStatus.FINISHED
        self._has_exited.set()
        self._thread.join(GRACE_SECONDS if error_type else None)

    def _monitor_ranks(self, group: dist.ProcessGroup) -> None:
        while (job_status := self._exchange_status(group)) == RankStatus.RUNNING:
            self._has_exited.wait(HEARTBEAT_SECONDS)
        if job_status == RankStatus.FINISHED:
            dist.destroy_process_group(group)
        elif not self._has_exited.wait(GRACE_SECONDS):
            log.error("Rank %d stops because another rank failed or was killed. See that rank's output.", group.rank())
            os._exit(1)

    def _exchange_status(self, group: dist.ProcessGroup) -> RankStatus:
        status = torch.tensor(int(self._status), device="cpu")
        try:
            dist.all_reduce(status, dist.ReduceOp.MAX, group)
        except RuntimeError:  # A rank's connection has closed.
            return RankStatus.FAILED
        return RankStatus(int(status))
