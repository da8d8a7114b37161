"""Coordination and failure handling, with forked ranks in a gloo group on loopback."""

import os
import signal
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from forked_commands import FORKSERVER_CONTEXT

from affectnet.runtime import watchdog
from affectnet.runtime.distributed import get_min_gpu_memory, run_on_all_ranks

pytestmark = pytest.mark.slow

WORLD_SIZE = 3


def join_group_and_call(function, rank, store, *arguments):
    dist.init_process_group("gloo", store, world_size=WORLD_SIZE, rank=rank)
    watchdog.GRACE_SECONDS = 0.1
    function(rank, *arguments)


def run_ranks(tmp_path, function, *arguments):
    """Return each rank's exit code, which is None if it was still running at the timeout."""
    store = (tmp_path / "store").as_uri()
    processes = [
        FORKSERVER_CONTEXT.Process(target=join_group_and_call, args=(function, rank, store, *arguments))
        for rank in range(WORLD_SIZE)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
    exit_codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    return exit_codes


def fail_on_one_rank(rank, failing_rank, is_killed):
    with watchdog.RankWatchdog():
        if rank != failing_rank:
            time.sleep(3600)  # Like an NCCL operation, this does not notice a closed connection.
        if is_killed:
            os.kill(os.getpid(), signal.SIGKILL)
        raise SystemExit(7)


@pytest.mark.parametrize(
    ("failing_rank", "is_killed", "expected"), [(0, False, [7, 1, 1]), (2, True, [1, 1, -signal.SIGKILL])]
)
def test_blocked_ranks_exit_when_one_rank_fails(tmp_path, failing_rank, is_killed, expected):
    assert run_ranks(tmp_path, fail_on_one_rank, failing_rank, is_killed) == expected


def finish_at_different_times(rank):
    for _ in range(2):
        with watchdog.RankWatchdog():
            time.sleep(0.4 * rank)
            assert run_on_all_ranks(lambda: rank) == list(range(WORLD_SIZE))


def test_watchdog_tolerates_slow_ranks(tmp_path):
    assert run_ranks(tmp_path, finish_at_different_times) == [0] * WORLD_SIZE


def check_min_gpu_memory(rank):
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(total_memory=[80, 16, 40][rank])
    assert get_min_gpu_memory(torch.device("cuda")) == 16


def test_every_rank_gets_memory_of_smallest_gpu(tmp_path):
    assert run_ranks(tmp_path, check_min_gpu_memory) == [0] * WORLD_SIZE


def wait_for_slow_rank(rank, store, start_barrier):
    start_barrier.wait(120)
    dist.init_process_group("gloo", store, timeout=timedelta(seconds=2), world_size=2, rank=rank)

    def get_rank_after_delay():
        time.sleep(3 * rank)
        return rank

    assert run_on_all_ranks(get_rank_after_delay) == [0, 1]


def test_run_on_all_ranks_outlasts_timeout_of_default_group(tmp_path):
    store, start_barrier = (tmp_path / "store").as_uri(), FORKSERVER_CONTEXT.Barrier(2)
    processes = [
        FORKSERVER_CONTEXT.Process(target=wait_for_slow_rank, args=(rank, store, start_barrier)) for rank in range(2)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
    assert [process.exitcode for process in processes] == [0, 0]
