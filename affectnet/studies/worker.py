"""The entry point of an additional CPU process of a study, which ``StudyRunner`` starts.

A worker rebuilds the study from the run's config.yaml, so it also works for a study that was started in a notebook.
"""

import gc
import os
import sys
from contextlib import suppress
from pathlib import Path

import torch

from affectnet.errors import InputError
from affectnet.runs.directory import RunDirectory
from affectnet.studies.commands import StudyRunner
from affectnet.training.experiment import Experiment
from affectnet.training.run_writer import RunWriter
from affectnet.training.trainer import command_context


@command_context()
def run_worker(command: str, run_path: Path, expected_fingerprint: str, process_count: int) -> None:
    """Train jobs of the study in ``run_path``, unless its data or code differ from those of the main process."""
    run_directory = RunDirectory(run_path)
    experiment = Experiment.from_config_file(run_directory.config_path, trust=True)
    runner = StudyRunner(RunWriter(command, experiment, run_directory, {}))
    runner.prepare()
    if runner.store.fingerprint == expected_fingerprint:
        runner.train(torch.device("cpu"), process_count, is_leader=False)


if __name__ == "__main__":
    gc.freeze()
    command, run_path, fingerprint, process_count = sys.argv[1:]
    # The main process gets the same error or interrupt, and reports it.
    with suppress(InputError, KeyboardInterrupt):
        run_worker(command, Path(run_path), fingerprint, int(process_count))
    # The results are on disk, and a normal exit would report the frozen objects as leaks.
    os._exit(0)
