"""The thread that runs predictions in order of arrival, and the progress and cancellation of its jobs."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any

from starlette.exceptions import HTTPException

from affectnet.runtime.progress import ProgressMonitor

POLL_INTERVAL_SECONDS = 0.25


class Job[Result]:
    """A queued or running call of ``function`` in ``executor``."""

    def __init__(self, function: Callable[[], Result], executor: ThreadPoolExecutor) -> None:
        self._monitor = ProgressMonitor()
        self._is_started = False
        self._future = asyncio.get_running_loop().run_in_executor(executor, self._run, function)

    def _run(self, function: Callable[[], Result]) -> Result:
        self._is_started = True
        with self._monitor.activate():
            return function()

    async def iter_progress(self) -> AsyncIterator[dict[str, Any]]:
        """Yield the job's progress every ``POLL_INTERVAL_SECONDS`` until it ends."""
        while True:
            await asyncio.wait([self._future], timeout=POLL_INTERVAL_SECONDS)
            if self._future.done():
                return
            yield {"is_queued": not self._is_started, "steps": self._monitor.list_steps()}

    def get_result(self) -> Result:
        """Return the result of the finished job, or raise its exception."""
        if self._future.cancelled():
            raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, "The server is shutting down.")
        return self._future.result()

    def cancel(self) -> None:
        """Remove the job from the queue, or interrupt it at its next progress update."""
        self._future.cancel()
        self._monitor.cancel()

    def close(self) -> None:
        """Cancel the job, and drop its exception, whose reference cycle would keep the upload in memory."""
        self.cancel()
        del self._future


class Worker:
    """A single thread, so that only one recording and its features are in memory at a time."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "affectnet-predict")
        self._jobs: set[Job] = set()

    @contextmanager
    def submit_job[Result](self, function: Callable[[], Result]) -> Iterator[Job[Result]]:
        """Queue a call of ``function``, and cancel it if it has not finished when the context exits."""
        job = Job(function, self._executor)
        self._jobs.add(job)
        try:
            yield job
        finally:
            job.close()
            self._jobs.remove(job)

    def cancel_jobs(self) -> None:
        for job in self._jobs:
            job.cancel()
