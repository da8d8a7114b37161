"""Recovery from SIGKILL, SIGTERM, full disks and read-only directories."""

import os
import random
import shutil
import time
from pathlib import Path

import pandas as pd
import pytest
from forked_commands import run_forked_command
from helpers import assign_split, make_component, run_train_script
from pandas.testing import assert_frame_equal

from affectnet import Predictor
from affectnet.cli import main
from affectnet.errors import InputError

KILL_COUNT = int(os.environ.get("AFFECTNET_TEST_KILLS", 8))
TIMEOUT_SECONDS = 120


@pytest.fixture
def project(project):
    project.add_audio()
    project.rows = assign_split(project.rows[:66])
    project.data["features"] = {
        "loud": make_component("custom_components.Loudness"),
        "a": make_component("Columns", names=["a"]),
    }
    project.config["trainer"] |= {"max_epochs": 6, "accelerator": "cpu", "devices": 1}
    return project


def prepare_command(project, command, name):
    """Return the arguments of a command with a separate cache and output directory, and the path of its result."""
    options = ["--overwrite"] if command == "extract" else ["--report", "false"]
    arguments = project.write_arguments(command, "--data.cache_dir", f"cache-{name}", "--out", name, *options)
    result_name = "features/loud.parquet" if command == "extract" else "predictions.parquet"
    return arguments, project.directory / name / result_name


def compute_expected_result(project, command):
    """Run ``command`` without interruption, and return its result."""
    arguments, result_path = prepare_command(project, command, "uninterrupted")
    main(arguments)
    return pd.read_parquet(result_path)


def make_signal_options(signal_name, epoch):
    return [
        "--trainer.callbacks=custom_components.SendSignal",
        f"--trainer.callbacks.name={signal_name}",
        f"--trainer.callbacks.epoch={epoch}",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["extract", "fit", "ablate"])
def test_rerun_after_random_kill_matches_uninterrupted_result(project, command):
    for name in ("warm-up", "uninterrupted"):  # The first duration includes the start of the fork server.
        arguments, expected_path = prepare_command(project, command, name)
        start_time = time.monotonic()
        assert run_forked_command(TIMEOUT_SECONDS, arguments)[0] == 0
    duration = time.monotonic() - start_time

    generator, kill_count = random.Random(0), 0
    for attempt in range(5 * KILL_COUNT):
        arguments, result_path = prepare_command(project, command, str(attempt))
        exit_code, _ = run_forked_command(generator.uniform(0, duration), arguments)
        if exit_code == 0 or (result_path.parent / "results.csv").exists():
            continue
        main(arguments)
        assert_frame_equal(pd.read_parquet(result_path), pd.read_parquet(expected_path), check_exact=True)
        kill_count += 1
        if kill_count == KILL_COUNT:
            break
    assert kill_count == KILL_COUNT


@pytest.mark.slow
@pytest.mark.parametrize(("max_file_bytes", "is_extracted"), [(40_000, False), (100_000, True)])
def test_full_disk_is_reported_and_rerun_succeeds(project, max_file_bytes, is_extracted):
    project.config["model"]["projection_width"] = 1024
    expected = compute_expected_result(project, "fit")
    arguments, result_path = prepare_command(project, "fit", "full")
    if is_extracted:
        main(prepare_command(project, "extract", "full")[0])
    exit_code, stderr = run_forked_command(TIMEOUT_SECONDS, arguments, max_file_bytes=max_file_bytes)
    assert exit_code == 1, stderr
    error = stderr.partition("affectnet: ")[2]
    assert "space" in error
    assert is_extracted or "data.cache_dir" in error
    assert "Traceback" not in stderr
    main(arguments)
    assert_frame_equal(pd.read_parquet(result_path), expected)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["fit", "ablate"])
def test_rerun_writes_missing_report(project, capsys, command):
    arguments = project.write_arguments(command, "--out", "run")
    report_path = project.directory / "run/report.html"
    main(arguments)
    report_path.unlink()
    main(arguments)
    assert "95% CI" in report_path.read_text()
    assert "--overwrite" in project.get_error(capsys, "--out", "run", command=command)


def test_resume_is_rejected_after_extractor_source_changes(project, capsys):
    source = "import custom_components\nclass EditedLoudness(custom_components.Loudness): pass\n"
    module_path = project.directory / "edited_extractor.py"
    module_path.write_text(source)
    project.data["features"]["loud"] = make_component("edited_extractor.EditedLoudness")
    (project.fit().directory / "results.csv").unlink()
    module_path.write_text(source + "# Edited.\n")
    error = project.get_error(capsys, "--out", "run")
    assert "checkpoint" in error
    assert "custom" in error


def test_unfinished_checkpoint_is_rejected_by_predict_and_flagged_by_test(project):
    project.config["trainer"]["callbacks"] = [make_component("custom_components.TrainingRecorder", fail_at_epoch=2)]
    with pytest.raises(OSError, match="power"):
        project.fit("run")
    del project.config["trainer"]["callbacks"]
    with pytest.raises(InputError, match="finished"):
        Predictor("run/model.ckpt", trust=True)
    run = project.run("test", "tested", "--ckpt_path", "run/model.ckpt")
    assert "unfinished_checkpoint" in run.provenance["note_codes"]


@pytest.mark.slow
@pytest.mark.parametrize("epoch", [2, -1])
@pytest.mark.parametrize("command", ["fit", "ablate"])
def test_sigterm_exits_with_143_and_rerun_resumes(project, command, epoch):
    arguments, result_path = prepare_command(project, command, "terminated")
    exit_code, stderr = run_forked_command(TIMEOUT_SECONDS, [*arguments, *make_signal_options("SIGTERM", epoch)])
    assert exit_code == 143, stderr
    assert "SIGTERM" in stderr
    assert "--out" in stderr
    assert "Traceback" not in stderr
    main(arguments)
    assert_frame_equal(pd.read_parquet(result_path), compute_expected_result(project, command))


@pytest.mark.slow
@pytest.mark.parametrize("command", ["fit", "ablate"])
def test_sigterm_to_rank_zero_stops_all_ranks(project, command):
    arguments, _ = prepare_command(project, command, "run")
    options = ["--trainer.devices", 2, "--trainer.max_epochs", 1000, "--model.patience", 1000]
    process = run_train_script(*arguments, *options, *make_signal_options("SIGTERM", 2), check=False)
    assert process.returncode == 143, process.stderr
    assert process.stderr.count("affectnet: Interrupted by SIGTERM") == 2
    assert "Traceback" not in process.stderr


@pytest.mark.slow
@pytest.mark.parametrize("command", ["fit", "ablate"])
def test_slurm_hpc_checkpoints_are_neither_written_nor_loaded(project, monkeypatch, command):
    expected = compute_expected_result(project, command)
    unrelated_checkpoint = project.fit("other", "--trainer.max_epochs", 1).checkpoint
    Path("scontrol").write_text("#!/bin/sh\necho $@ >> scontrol.log\n")
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(project.directory), prepend=os.pathsep)
    for name, value in {"NTASKS": "1", "JOB_ID": "7", "JOB_NAME": "job", "PROCID": "0", "LOCALID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)

    for name, hpc_directories in {"requeued": [], "with-hpc-files": [".", "with-hpc-files/logs"]}.items():
        for directory in map(Path, hpc_directories):
            directory.mkdir(parents=True, exist_ok=True)
            shutil.copy(unrelated_checkpoint, directory / "hpc_ckpt_1.ckpt")
        arguments, result_path = prepare_command(project, command, name)
        signal_options = make_signal_options("SIGUSR1", 1) if command == "fit" else []
        exit_code, stderr = run_forked_command(TIMEOUT_SECONDS, arguments + signal_options)
        assert exit_code == 0, stderr
        assert_frame_equal(pd.read_parquet(result_path), expected)
    if command == "fit":
        assert "requeue 7" in Path("scontrol.log").read_text()


@pytest.mark.parametrize("read_only_directory", ["run", "run/logs"])
def test_resume_in_read_only_directory_is_rejected(project, capsys, monkeypatch, read_only_directory):
    checkpoint, check_access = project.fit().checkpoint, os.access
    read_only_path = project.directory / read_only_directory
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path) != read_only_path and check_access(path, mode))
    error = project.get_error(capsys, "--ckpt_path", checkpoint, "--trainer.max_epochs", 8)
    assert f"{read_only_path} " in error
    assert "--out" in error
