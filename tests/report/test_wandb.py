"""What fits and studies log to Weights & Biases, read back from offline runs."""

import json
import os
import shutil
import struct
import sys
from pathlib import Path
from unittest import mock

import pytest
import yaml
from helpers import ROOT, RunOutput, make_component, run_train_script, select_rows
from wandb.proto.wandb_internal_pb2 import Record
from wandb.wandb_agent import Agent

import affectnet
from affectnet.cli import main

pytestmark = pytest.mark.slow

# An offline run is a LevelDB log of protobuf records.
BLOCK_BYTES, HEADER_BYTES = 32768, 7
FULL_RECORD, LAST_FRAGMENT = 1, 4


def read_records(log_path):
    content = log_path.read_bytes()
    records, fragments, offset = [], b"", HEADER_BYTES
    while offset + HEADER_BYTES <= len(content):
        remaining_in_block = BLOCK_BYTES - offset % BLOCK_BYTES
        if remaining_in_block < HEADER_BYTES:
            offset += remaining_in_block
            continue
        _, size, fragment_type = struct.unpack_from("<IHB", content, offset)
        fragments += content[offset + HEADER_BYTES : offset + HEADER_BYTES + size]
        offset += HEADER_BYTES + size
        if fragment_type in (FULL_RECORD, LAST_FRAGMENT):
            records.append(Record.FromString(fragments))
            fragments = b""
    return records


def decode_items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def get_summary(records):
    return decode_items(item for record in records for item in record.summary.update)


def get_history(records):
    return [decode_items(record.history.item) for record in records]


def get_run_infos(records):
    return [record.run for record in records if record.HasField("run")]


def read_logged_table(log_path, name):
    (table_path,) = log_path.parent.glob(f"files/media/table/{name}_*.table.json")
    return json.loads(table_path.read_text())["data"]


def test_fit_logs_curves_config_results_confusion_and_weights(project, tiny):
    project.data["targets"] = ["valence", "emotion"]
    project.data["features"]["words"] = make_component("TextEncoder", model=tiny("bert"))
    run_train_script(*project.write_arguments("fit", "--config", ROOT / "configs/wandb.yaml", "--out", "run"))
    run = RunOutput("run")
    (log_path,) = run.directory.glob("wandb/offline-run-*/*.wandb")
    records = read_records(log_path)

    assert {(info.project, info.display_name) for info in get_run_infos(records)} == {("affectnet", "run")}
    for key in ("train/valence/loss", "val/valence/ccc", "val/emotion/uar"):
        assert sum(key in step for step in get_history(records)) == 4
    config = decode_items(item for record in records for item in record.config.update)
    assert (config["model"]["hidden"], config["data"]["folds"]) == ([8], 5)
    summary = get_summary(records)
    assert summary["result/test/valence/ccc"] == pytest.approx(run.get_score("ccc"))
    assert sum(summary[f"modality_weight/valence/{name}"] for name in ("ab", "c", "words")) == pytest.approx(1)

    assert [row[-1] for row in read_logged_table(log_path, "results")] == pytest.approx(run.results["value"].tolist())
    layer_weights = read_logged_table(log_path, "layer_weights/emotion")
    assert [row[:2] for row in layer_weights] == [["words", 0], ["words", 1], ["words", 2]]
    predictions = select_rows(run.predictions, target="emotion", split="test", fold="all")
    confusion = read_logged_table(log_path, "confusion/test/emotion")
    counts = {(true_label, predicted_label): count for true_label, predicted_label, count in confusion if count}
    assert counts == predictions.groupby(["truth", "prediction"]).size().to_dict()
    assert b"u007" not in log_path.read_bytes()


def test_study_logs_one_grouped_run_with_tables_and_curves(project, tiny):
    project.data["features"] = {"words": make_component("TextEncoder", model=tiny("bert"))}
    run_train_script(*project.write_arguments("layers", "--config", ROOT / "configs/wandb.yaml", "--out", "probe"))
    run = RunOutput("probe")
    (log_path,) = run.directory.glob("wandb/offline-run-*/*.wandb")
    records = read_records(log_path)

    assert {(info.run_group, info.job_type) for info in get_run_infos(records)} == {("probe", "layers")}
    history = get_history(records)
    scores_by_layer = {step["layer"]: step["layers/val/valence/words"] for step in history if "layer" in step}
    ranking = select_rows(run.read_statistics("summary"), metric="ccc")
    assert scores_by_layer == pytest.approx(dict(zip(ranking["layer"].astype(int), ranking["val_mean"], strict=True)))
    assert sum("val/valence/ccc" in step for step in history) == 4
    expected_score = select_rows(run.read_statistics("result"), metric="ccc")["value"].item()
    assert get_summary(records)["result/test/valence/ccc"] == pytest.approx(expected_score)
    assert list(log_path.parent.glob("files/media/table/statistics/summary_*.table.json"))


def test_wandb_agent_runs_the_shipped_sweep_config(project, monkeypatch):
    """The test sends the agent its command in place of a server, so the run stays offline."""
    sweep = yaml.safe_load((ROOT / "configs/wandb_sweep.yaml").read_text())
    main(["init", "."])
    shutil.copy(project.write_arguments("fit")[2], "configs/demo.yaml")
    trial = {
        key: space["values"][-1] if "values" in space else space["min"] for key, space in sweep["parameters"].items()
    }
    trial |= {"model.patience": None, "model.batch_norm": False}
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    with mock.patch.dict(os.environ, WANDB_SWEEP_ID="sweep"):
        agent = Agent(None, None)
        agent._sweep_command = sweep["command"]
        arguments = {key: {"value": value} for key, value in trial.items()}
        agent._command_run({"run_id": "trial1", "program": sweep["program"], "args": arguments})
        assert agent._run_processes["trial1"]._popen.wait(300) == 0

    (run_path,) = Path("runs").iterdir()
    run = affectnet.Run(run_path)
    assert {key: run.config["model"][key.removeprefix("model.")] for key in trial} == trial
    (log_path,) = Path().rglob("run-trial1.wandb")
    fold_scores = select_rows(run.results, split="val", metric="ccc").query("fold != 'all'")["value"]
    assert get_summary(read_records(log_path))[sweep["metric"]["name"]] == pytest.approx(fold_scores.mean())
