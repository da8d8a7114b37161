"""Execution of a study's jobs by any number of processes, which coordinate through files."""

import gc
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from filelock import FileLock, Timeout

from affectnet.data.spec import FoldSeed, ModelGroup, ModelSpec
from affectnet.io.cache import digest_json
from affectnet.runs.directory import RunDirectory
from affectnet.runtime.distributed import single_process_mode
from affectnet.runtime.files import atomic_write
from affectnet.runtime.progress import create_progress_bar
from affectnet.studies.conditions import StudyCondition
from affectnet.training.backends import GroupContext, GroupPlan, SpecResult
from affectnet.training.backends.base import TrainerFactory

# Only finished jobs advance the progress bar beyond this fraction.
MAX_ESTIMATED_PROGRESS = 0.99


@dataclass(frozen=True)
class Job:
    """One model group of a condition, which a single process trains."""

    condition: StudyCondition
    plan: GroupPlan


class ResultStore:
    """The results of finished model specs on disk, through which processes share a study and resume it.

    Args:
        run_directory: The directory of the study.
        fingerprint: A digest of the study's config, code and data. It is part of every file name, so that results from
            a different study are never reused.
    """

    def __init__(self, run_directory: RunDirectory, fingerprint: str) -> None:
        self._run_directory = run_directory
        self.fingerprint = fingerprint

    def is_finished(self, spec: ModelSpec) -> bool:
        # A process on another node may ask after the study has ended and deleted the partial results.
        return self._get_path([spec], ".json").exists() or self._run_directory.results_path.exists()

    def get_lock(self, group: ModelGroup) -> FileLock:
        """Return the lock that a process holds while it trains ``group``. The OS releases it if the process dies."""
        self._run_directory.partial_directory.mkdir(parents=True, exist_ok=True)
        return FileLock(self._get_path(group, ".lock"))

    def get_checkpoint_path(self, group: ModelGroup, fold_seeds: Sequence[FoldSeed]) -> Path:
        return self._get_path([*group, *fold_seeds], ".ckpt")

    def write_result(self, result: SpecResult) -> None:
        with atomic_write(self._get_path([result.spec], ".parquet")) as temporary_path:
            pq.write_table(result.tables.predictions, temporary_path)
        # The JSON file marks the spec as finished, so it is written last.
        with atomic_write(self._get_path([result.spec], ".json")) as temporary_path:
            temporary_path.write_text(json.dumps({"results": result.tables.results, "curves": result.curve}))

    def read_tables(self, specs: Sequence[ModelSpec]) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the results and the validation curves of ``specs``."""
        results, curves = [], []
        for spec in specs:
            stored = json.loads(self._get_path([spec], ".json").read_text())
            results += stored["results"]
            curves += stored["curves"]
        return pd.DataFrame(results), pd.DataFrame(curves)

    def iter_predictions(self, specs: Sequence[ModelSpec]) -> Iterator[pa.Table]:
        for spec in specs:
            yield pq.ParquetFile(self._get_path([spec], ".parquet")).read()

    def _get_path(self, keys: Sequence[ModelSpec | FoldSeed], suffix: str) -> Path:
        digest = digest_json([self.fingerprint, *(key.to_dict() for key in keys)])
        return self._run_directory.partial_directory / f"{digest[:24]}{suffix}"


class JobRunner:
    """The loop in which one process trains the jobs that no other process has locked.

    Args:
        jobs: All jobs of the study, in the order in which to try them.
        store: The results that the processes share.
        create_trainer: Creates a Trainer on this process's device.
        device: The device of this process.
        process_count: The number of processes that run the study.
        is_leader: Whether this process also waits for the others, and takes over the jobs of any that fail.
        show_progress: Whether the leader shows a progress bar.
    """

    def __init__(
        self,
        jobs: Sequence[Job],
        store: ResultStore,
        create_trainer: TrainerFactory,
        device: torch.device,
        process_count: int,
        is_leader: bool,
        show_progress: bool,
    ) -> None:
        self._pending_jobs = list(jobs)
        self._store = store
        self._create_trainer = create_trainer
        self._device = device
        self._process_count = process_count
        self._is_leader = is_leader
        self._show_progress = show_progress and is_leader
        self._parent_pid = os.getppid()
        # The progress bar counts models weighted by their cost, so that its ETA holds although they differ in size.
        self._model_count = sum(
            len(job.plan.group) * len(batch) for job in jobs for batch in job.plan.fold_seed_batches
        )
        self._models_per_cost = self._model_count / sum(job.plan.cost for job in jobs)

    def run(self) -> None:
        """Train every job that is unfinished and unlocked. The leader returns only when all jobs are finished."""
        self._drop_finished_jobs()
        progress_bar = create_progress_bar(
            f"Training {self._model_count} models",
            self._model_count,
            "model",
            show=self._show_progress,
            initial=self._count_finished_models(),
            fractional=True,
        )
        # The first pass skips locked jobs. In a second pass, the leader blocks on them.
        lock_timeouts = (0, -1) if self._is_leader else (0,)
        with single_process_mode(), _freeze_gc(), progress_bar as self._progress_bar:
            for timeout in lock_timeouts:
                for job in list(self._pending_jobs):
                    with suppress(Timeout), self._store.get_lock(job.plan.group).acquire(timeout=timeout):
                        self._train(job)
                        self._drop_finished_jobs()
                        self._progress_bar.update(max(0, self._count_finished_models() - self._progress_bar.n))

    def _train(self, job: Job) -> None:
        condition, plan = job.condition, job.plan
        # A resumed study with another process count groups the specs differently, so some may be finished.
        group = tuple(spec for spec in plan.group if not self._store.is_finished(spec))
        if not group:
            return
        batch_cost = plan.cost / len(plan.fold_seed_batches)
        context = GroupContext(
            device=self._device,
            create_trainer=lambda overrides, callbacks: self._create_trainer(
                condition.trainer_overrides | overrides, callbacks
            ),
            get_checkpoint_path=self._store.get_checkpoint_path,
            on_progress=lambda fraction: self._report_progress(fraction * batch_cost),
            overrides_by_setting=condition.overrides_by_setting,
        )
        for result in condition.backend.train_group(condition.data.load(), group, plan.fold_seed_batches, context):
            self._store.write_result(result)

    def _report_progress(self, completed_cost: float) -> None:
        if not self._is_leader and os.getppid() != self._parent_pid:
            raise SystemExit(f"The study's main process (pid {self._parent_pid}) has exited, so this worker stops.")
        # The other processes are assumed to advance as fast as this one.
        busy_process_count = min(self._process_count, len(self._pending_jobs))
        increment = busy_process_count * completed_cost * self._models_per_cost
        max_increment = MAX_ESTIMATED_PROGRESS * self._model_count - self._progress_bar.n
        self._progress_bar.update(max(0, min(increment, max_increment)))

    def _drop_finished_jobs(self) -> None:
        self._pending_jobs = [
            job for job in self._pending_jobs if not all(map(self._store.is_finished, job.plan.group))
        ]

    def _count_finished_models(self) -> float:
        pending_cost = sum(job.plan.cost for job in self._pending_jobs)
        return max(0, self._model_count - self._models_per_cost * pending_cost)


@contextmanager
def _freeze_gc() -> Iterator[None]:
    """Exempt existing objects from garbage collection, so that the collection after each group skips PyTorch's."""
    was_frozen = gc.get_freeze_count() > 0
    gc.freeze()
    try:
        yield
    finally:
        if not was_frozen:
            gc.unfreeze()
