"""Commands on several processes and nodes."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from custom_components import pop_extracted_lengths
from helpers import (
    ROOT,
    RunOutput,
    assert_results_match_predictions,
    assign_split,
    make_component,
    read_doc_commands,
    run_train_script,
    select_rows,
)
from pandas.testing import assert_frame_equal

from affectnet.cli import main

pytestmark = pytest.mark.slow

THREAD_LISTING_SCRIPT = """
import atexit, os, pathlib
from affectnet.cli import main

def list_threads():
    names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
    pathlib.Path(f"threads{os.environ['LOCAL_RANK']}").write_text("".join(names))

atexit.register(list_threads)
main()
"""


def make_manual_environment(node_rank):
    return {"NODE_RANK": node_rank}


def make_slurm_environment(node_rank):
    variables = {"NTASKS": 2, "NTASKS_PER_NODE": 1, "JOB_ID": 1, "JOB_NAME": "job", "NODELIST": "127.0.0.1"}
    variables |= {"NODEID": node_rank, "PROCID": node_rank, "LOCALID": 0}
    return {f"SLURM_{name}": value for name, value in variables.items()}


def run_on_two_nodes(project, command, make_environment):
    """Run the documented multi-node command as two nodes on loopback, and return their exit codes."""
    Path("mine.yaml").write_text(Path(project.write_arguments(command)[2]).read_text())
    with socket.create_server(("127.0.0.1", 0)) as server:
        free_port = server.getsockname()[1]
    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port, "NCCL_SOCKET_IFNAME": "lo"}
    options = read_doc_commands("docs/how-to/distributed.md")["ablate"][1:]
    arguments = [sys.executable, ROOT / "train.py", command, *options, "--report=false"]

    processes = []
    for node_rank in range(2):
        # NCCL lets two ranks share a GPU only if their host ids differ.
        variables = rendezvous | make_environment(node_rank) | {"NCCL_HOSTID": f"node{node_rank}"}
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        processes.append(subprocess.Popen(arguments, env=environment))
    try:
        return [process.wait(300) for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("on_the_fly", [False, True])
def test_two_processes_match_single_process_with_uneven_batches(project, on_the_fly):
    project.add_audio()
    project.config["trainer"]["accelerator"] = "cpu"
    project.rows = assign_split(project.rows, dev=not on_the_fly)
    project.rows.loc[(project.rows["split"] == "train") & (project.rows.index % 2 == 0), "emotion"] = np.nan
    project.data["features"]["voice"] = make_component("custom_components.Loudness")
    project.data |= {"targets": ["valence", "emotion"], "batch_size": 15, "folds": 3, "on_the_fly": on_the_fly}
    project.data["trim_pauses"] = False  # The clips are identified by their lengths.
    if on_the_fly:
        project.data["augment"] = {"noise": [10, 20]}

    # Cache every other row, as after an interruption in which only rank 0 finished its shard.
    all_rows = project.rows
    project.rows = all_rows[::2]
    main(project.write_arguments("extract", "--data.targets", "[valence]"))
    cached_lengths = pop_extracted_lengths()
    project.rows = all_rows

    run_train_script(*project.write_arguments("fit", "--out", "distributed", "--trainer.devices", 2))
    lengths_by_rank = [pop_extracted_lengths(rank) for rank in range(2)]
    assert min(map(len, lengths_by_rank)) >= (60 if on_the_fly else 30)
    if not on_the_fly:
        lengths = cached_lengths + lengths_by_rank[0] + lengths_by_rank[1]
        assert len(lengths) == len(set(lengths)) == 121

    run, expected = RunOutput("distributed"), project.fit("single")
    assert len(select_rows(run.predictions, target="valence", split="test", fold="all")) == 33
    assert_results_match_predictions(run)
    assert_frame_equal(run.results, expected.results, atol=2e-5, rtol=2e-5)
    assert_frame_equal(
        run.predictions.drop(columns="prediction"), expected.predictions.drop(columns="prediction"), atol=2e-5
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("command", ["extract", "fit", "ablate"])
def test_gloo_threads_stop_before_exit(project, command):
    project.config["trainer"] |= {"accelerator": "cpu", "devices": 2, "max_epochs": 1}
    Path("script.py").write_text(THREAD_LISTING_SCRIPT)
    run_train_script(*project.write_arguments(command, "--out", "run"), script="script.py")
    thread_names = Path("threads0").read_text()
    assert thread_names
    assert "gloo" not in thread_names


@pytest.mark.parametrize("command", ["fit", "ablate"])
def test_device_error_on_first_node_terminates_both(project, command):
    project.config["trainer"]["callbacks"] = [make_component("custom_components.DeviceError")]
    assert 0 not in run_on_two_nodes(project, command, make_manual_environment)
    assert Path("device-error").exists()


@pytest.mark.parametrize(
    ("command", "make_environment"), [("fit", make_manual_environment), ("ablate", make_slurm_environment)]
)
def test_two_nodes_share_cache_and_match_single_node(project, command, make_environment):
    project.add_audio()
    project.data["features"]["voice"] = make_component("custom_components.Loudness")
    assert run_on_two_nodes(project, command, make_environment) == [0, 0]
    assert len(pop_extracted_lengths()) == 121
    assert_frame_equal(RunOutput("runs/cluster").results, project.run(command, "single").results, atol=2e-5, rtol=2e-5)
    assert not pop_extracted_lengths()
