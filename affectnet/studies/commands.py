"""The functions ``ablate``, ``layers``, ``transfer`` and ``sweep``, and the runner that they share."""

import copy
import logging
import math
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any, Unpack

import psutil
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins.environments import LightningEnvironment

from affectnet.data.datamodule import AffectData
from affectnet.data.sources import MAX_IN_MEMORY_BYTES
from affectnet.errors import InputError
from affectnet.io.cache import digest_json
from affectnet.io.config.class_paths import find_local_paths
from affectnet.io.tables.table import write_table
from affectnet.models.custom_components import fingerprint_components
from affectnet.models.end_to_end.cost import format_duration
from affectnet.models.module import AffectModule
from affectnet.report import wandb_summary
from affectnet.runs.directory import RunDirectory, parse_comparable_config
from affectnet.runs.run import Run
from affectnet.runtime.distributed import run_on_all_ranks, run_on_rank_zero, single_process_mode
from affectnet.studies.best_config import write_best_config
from affectnet.studies.conditions import StudyCondition
from affectnet.studies.designs import STUDY_DESIGNS
from affectnet.studies.jobs import Job, JobRunner, ResultStore
from affectnet.training.experiment import Experiment, RunOptions, dump_config
from affectnet.training.run_writer import RunWriter, get_output_directory
from affectnet.training.trainer import (
    command_context,
    create_trainer,
    instantiate_trainer_config,
    run_on_devices,
    validate_study_trainer,
)
from affectnet.version import __version__

log = logging.getLogger(__name__)

# The job cost (weights * rows * epochs) that justifies a process. It takes several times a process's start-up.
MIN_COST_PER_PROCESS = 8e10
# Each process needs memory, and a scheduler's memory limit is not visible here. `trainer.devices` can ask for more.
MAX_AUTO_PROCESSES = 3
PROCESS_BASE_BYTES = 1 << 30


@command_context()
def ablate(data: AffectData, model: AffectModule | None = None, **options: Unpack[RunOptions]) -> Run:
    """Train every feature combination, and measure feature importance by ablation.

    Each feature's contribution is reported alone, on top of all other features, and as a Shapley value, with
    confidence intervals and paired tests. ``study.subsets`` restricts the combinations.

    Args:
        data: The corpus and its features.
        model: An ``AffectModel``, a ``LinearProbe`` or an ``EndToEndModel``. Defaults to ``AffectModel()``.
        **options: The options of ``fit``, such as ``out``, ``seed``, ``study`` and ``trainer``.

    Returns:
        The finished run. ``Run.fit_best`` trains the combination that ranks first on validation.
    """
    return _run_study("ablate", data, model, options)


@command_context()
def layers(data: AffectData, model: AffectModule | None = None, **options: Unpack[RunOptions]) -> Run:
    """Probe every layer of each encoder, and select the best layer on validation.

    Args:
        data: The corpus, with at least one ``SpeechEncoder`` or ``TextEncoder``. Their ``layer`` is ignored.
        model: The ``AffectModel`` or ``LinearProbe`` to train on each layer. Defaults to ``AffectModel()``.
        **options: The options of ``fit``.

    Returns:
        The finished run. ``Run.fit_best`` trains on the layer that ranks first on validation.
    """
    return _run_study("layers", data, model, options)


@command_context()
def transfer(data: AffectData, model: AffectModule | None = None, **options: Unpack[RunOptions]) -> Run:
    """Run a cross-corpus evaluation: train on each corpus and leave-one-corpus-out, and test on every corpus.

    For a cross-lingual evaluation, or one across any other column, pass ``study={"across": COLUMN}``.

    Args:
        data: The corpora and their features.
        model: An ``AffectModel``, a ``LinearProbe`` or an ``EndToEndModel``. Defaults to ``AffectModel()``.
        **options: The options of ``fit``.

    Returns:
        The finished run, with a score for each pair of training set and test corpus.
    """
    return _run_study("transfer", data, model, options)


@command_context()
def sweep(data: AffectData, model: AffectModule | None = None, **options: Unpack[RunOptions]) -> Run:
    """Run a grid search or a random search over config keys, and select the best setting on validation.

    Pass the search space as in ``study={"vary": {"model.dropout": [0.2, 0.5]}}``. Varying ``data.train_fraction``
    gives a learning curve.

    Args:
        data: The corpus and its features.
        model: Any model of ``fit``, with the base settings. Defaults to ``AffectModel()``.
        **options: The options of ``fit``.

    Returns:
        The finished run. ``Run.fit_best`` trains the setting that ranks first on validation.
    """
    return _run_study("sweep", data, model, options)


def _run_study(command: str, data: AffectData, model: AffectModule | None, options: RunOptions) -> Run:
    # With "auto" on several GPUs, Lightning would run the user's whole script once for each.
    default_devices = 1 if torch.cuda.device_count() > 1 else "auto"
    experiment = Experiment.from_options(data, model, options, command, devices=default_devices)
    experiment = experiment.add_source_features(command)
    run_directory = get_output_directory(options) or _get_default_directory(command, experiment, options.get("name"))
    writer = RunWriter(command, experiment, run_directory, options)
    run_path = run_directory.path if writer.write_missing_report() else StudyRunner(writer).run()
    return writer.open_run(run_path)


def _get_default_directory(command: str, experiment: Experiment, name: str | None) -> RunDirectory:
    """Return the first unfinished directory named after the config, so that repeating a command resumes it."""
    config_text = dump_config(experiment.to_config(RunDirectory(Path())))
    config_digest = digest_json(parse_comparable_config(config_text))[:6]
    stem = "-".join(filter(None, (name, command, config_digest)))
    candidates = (RunDirectory(Path("runs") / f"{stem}-{number}") for number in count(1))
    return next(candidate for candidate in candidates if not candidate.results_path.exists())


class StudyRunner:
    """Plans a study, trains its jobs on one or more processes, and writes its run directory.

    Attributes:
        conditions: The conditions of the study. Set by ``prepare``.
        store: The results that the processes share. Set by ``prepare``.
    """

    conditions: list[StudyCondition]
    store: ResultStore

    def __init__(self, writer: RunWriter) -> None:
        experiment = writer.experiment
        self._writer = writer
        self._run_directory = writer.run_directory
        self._design = STUDY_DESIGNS[writer.command](experiment.study, experiment.model, experiment.data)
        self._data = self._design.data
        self._trainer_config = instantiate_trainer_config(experiment.trainer | {"logger": False})

    def run(self) -> Path:
        """Validate the study, run it on the configured devices, and return the path of its run directory."""
        # This Trainer only launches the processes. Each model group gets a single-device Trainer.
        launcher = create_trainer(self._trainer_config)
        self._design.backend.model.validate_trainer(launcher)
        validate_study_trainer(launcher, self._trainer_config)
        if launcher.is_global_zero:
            self._writer.check_directory()
        may_start_workers = self._trainer_config["devices"] == "auto" and isinstance(
            launcher.accelerator, CPUAccelerator
        )
        has_external_launcher = (
            int(os.environ.get("SLURM_NTASKS", 1)) > 1 or "LOCAL_RANK" in os.environ or launcher.num_nodes > 1
        )
        if may_start_workers and has_external_launcher:
            raise InputError(
                "trainer.devices cannot be 'auto' under an external launcher. Set it to the number of processes that "
                "the launcher starts on each node."
            )
        self._design.validate()
        for overrides in self._design.list_trainer_overrides():
            self._design.backend.model.validate_trainer(create_trainer(self._trainer_config | overrides))
        self._data.validated_corpus.require_test_rows(self._writer.command)
        return run_on_devices(launcher, lambda: self._run_on_rank(launcher, may_start_workers))

    def prepare(self) -> None:
        """Extract the features, and set ``conditions`` and ``store``. Every process must call this."""
        self.conditions = self._design.build_conditions()
        fingerprint_fields = [
            __version__,
            parse_comparable_config(self._writer.config_text),
            [fingerprint_components(condition.backend.model.hparams) for condition in self.conditions],
            [[condition.data.ensemble_spec.to_dict(), condition.data.fingerprint] for condition in self.conditions],
        ]
        self.store = ResultStore(self._run_directory, digest_json(fingerprint_fields))

    def train(self, device: torch.device, process_count: int, is_leader: bool) -> None:
        """Train jobs on ``device`` until none is left. See ``JobRunner`` for the arguments."""
        single_device_config: dict[str, Any] = self._trainer_config | {
            "devices": 1 if device.index is None else [device.index],
            "num_nodes": 1,
            "strategy": "auto",
            "plugins": [LightningEnvironment()],
            "enable_progress_bar": False,
        }

        def create_group_trainer(overrides: dict[str, Any], callbacks: list[Callback]) -> Trainer:
            # The state of the user's callbacks must not carry over from one group to the next.
            user_callbacks = copy.deepcopy(single_device_config["callbacks"])
            return create_trainer(single_device_config | {"callbacks": user_callbacks} | overrides, callbacks)

        jobs = self._plan_jobs(device, process_count)
        show_progress = self._trainer_config["enable_progress_bar"] is not False
        JobRunner(jobs, self.store, create_group_trainer, device, process_count, is_leader, show_progress).run()

    def _run_on_rank(self, launcher: Trainer, may_start_workers: bool) -> Path:
        self._data.trainer = launcher
        self.prepare()
        run_on_rank_zero(self._start_run)
        runs_encoders = any(run_on_all_ranks(lambda: launcher.is_global_zero and self._log_duration(launcher)))
        # Workers start after the extraction, so that only one process has held the encoders in memory. The steps of an
        # encoder are large enough for all threads.
        worker_count = self._count_cpu_processes() - 1 if may_start_workers and not runs_encoders else 0
        process_count = launcher.world_size + worker_count
        with self._start_workers(worker_count):
            run_on_all_ranks(lambda: self.train(launcher.strategy.root_device, process_count, launcher.is_global_zero))
        run_on_rank_zero(self._write_results)
        return self._run_directory.path

    def _start_run(self) -> None:
        self._writer.check_directory()
        trainable_layers: dict[str, int | str] = {}
        for condition in self.conditions:
            trainable_layers |= condition.trainable_layers
        self._writer.start_run(self._data.feature_store, trainable_layers=trainable_layers)

    def _log_duration(self, launcher: Trainer) -> bool:
        """Log the estimated time of the unfinished models that run encoders, and return whether there are any."""
        device, seconds = launcher.strategy.root_device, 0.0
        with single_process_mode(), launcher.precision_plugin.forward_context():
            for condition in self.conditions:
                pending_specs = [spec for spec in condition.specs if not self.store.is_finished(spec)]
                max_epochs = self._get_max_epochs(condition)
                seconds += condition.backend.estimate_seconds(condition.data.load, pending_specs, device, max_epochs)
        if seconds:
            device_count = min(launcher.world_size, len(self._plan_jobs(device, launcher.world_size)))
            devices = f" on {device_count} devices" if device_count > 1 else ""
            log.info(
                "The study's end-to-end training will take %s%s.", format_duration(seconds / device_count), devices
            )
        return seconds > 0

    def _get_max_epochs(self, condition: StudyCondition) -> int | None:
        return (self._trainer_config | condition.trainer_overrides)["max_epochs"]

    def _plan_jobs(self, device: torch.device, process_count: int) -> list[Job]:
        """Return all jobs, the most expensive first, so that the processes finish at about the same time."""
        processes_per_condition = math.ceil(process_count / len(self.conditions))
        jobs = []
        for condition in self.conditions:
            max_epochs = self._get_max_epochs(condition)
            plans = condition.backend.plan_groups(condition.workload, device, processes_per_condition, max_epochs)
            jobs += [Job(condition, plan) for plan in plans]
        return sorted(jobs, key=lambda job: -job.plan.cost)

    def _count_cpu_processes(self) -> int:
        """Return the number of CPU processes to use. Small steps scale better over processes than over threads."""
        is_reproducible = all(condition.data.is_reproducible for condition in self.conditions)
        if not is_reproducible or find_local_paths(self._writer.config):
            return 1
        total_cost = sum(job.plan.cost for job in self._plan_jobs(torch.device("cpu"), process_count=1))
        feature_bytes = sum(data.feature_bytes for data in {condition.data for condition in self.conditions})
        process_bytes = PROCESS_BASE_BYTES + min(feature_bytes, MAX_IN_MEMORY_BYTES)
        limits = (
            MAX_AUTO_PROCESSES,
            torch.get_num_threads(),
            total_cost / MIN_COST_PER_PROCESS,
            1 + psutil.virtual_memory().available / 2 / process_bytes,
            sum(len(condition.specs) for condition in self.conditions),
        )
        return max(1, int(min(limits)))

    @contextmanager
    def _start_workers(self, worker_count: int) -> Iterator[None]:
        """Run ``affectnet.studies.worker`` processes, which share this process's threads, until the context exits."""
        process_count = worker_count + 1
        thread_count = max(1, torch.get_num_threads() // process_count)
        command = [sys.executable, "-m", "affectnet.studies.worker", self._writer.command]
        command += [str(self._run_directory.path), self.store.fingerprint, str(process_count)]
        environment = os.environ | {
            "OMP_NUM_THREADS": str(thread_count),
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        }
        with ExitStack() as stack:
            for rank in range(1, process_count):
                worker = stack.enter_context(subprocess.Popen(command, env=environment | {"LOCAL_RANK": str(rank)}))
                stack.callback(worker.kill)
            if worker_count:
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(thread_count)
            yield

    def _write_results(self) -> None:
        directory = self._run_directory
        specs = [spec for condition in self.conditions for spec in condition.specs]
        results, curves = self.store.read_tables(specs)
        directory.write_predictions(self.store.iter_predictions(specs))
        settings = self._design.tabulate_settings()
        if not settings.empty:
            write_table(directory.settings_path, settings)
        statistics = self._writer.write_statistics(self._data.validated_corpus, results)
        if not curves.empty:
            write_table(directory.curves_path, curves)
        if self._design.selects_best_model:
            for _, summary_row in statistics["summary"].query("rank == 1").drop_duplicates("target").iterrows():
                write_best_config(directory, self._writer.experiment, self._design, summary_row)
        # results.csv marks the run as finished, so it is written after the other tables.
        write_table(directory.results_path, results)
        directory.delete_partial_results()
        for wandb_run in self._writer.wandb_runs:
            wandb_summary.log_study(wandb_run, results, statistics, curves, by_layer=self._writer.command == "layers")
        self._writer.finish_run()
