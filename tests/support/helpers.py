"""A small generated corpus, command-line runners, and reference metrics."""

import os
import re
import shlex
import subprocess
import sys
import warnings
from pathlib import Path

import av
import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
import yaml
from scipy import stats
from sklearn import metrics

from affectnet.cli import main

ROOT = Path(__file__).parents[2]
# AFFECTNET_TEST_ACCELERATOR=gpu runs the tests' commands on a GPU.
ACCELERATOR = os.environ.get("AFFECTNET_TEST_ACCELERATOR", "cpu")
DEVICE = torch.device("cuda" if ACCELERATOR == "gpu" else "cpu")
RAW_AUDIO = {"trim_pauses": False, "normalize_level": False}


def make_tone(pitch=220.0, seconds=0.5, rate=16_000):
    return (0.4 * np.sin(2 * np.pi * pitch * np.arange(int(seconds * rate)) / rate)).astype(np.float32)


def make_rows(row_count=121, speaker_count=11, seed=0):
    """Return a manifest in which valence follows column a, arousal b, and the emotion both. Column c is noise."""
    random = np.random.default_rng(seed)
    a, b, c = random.normal(size=(3, row_count)).round(4)
    return pd.DataFrame(
        {
            "id": [f"u{index:03}" for index in range(row_count)],
            "speaker": [f"{index % speaker_count:02}" for index in range(row_count)],
            "text": [
                " ".join(random.choice(["good", "bad", "day", "very"], 1 + index % 6)) for index in range(row_count)
            ],
            "a": a,
            "b": b,
            "c": c,
            "valence": (50 + 10 * a + random.normal(0, 3, row_count)).round(3),
            "arousal": (b + random.normal(0, 0.3, row_count)).round(3),
            "emotion": np.where(a > 0, "joy", np.where(b > 0, "anger", "sadness")),
        }
    )


def assign_split(rows, dev=True):
    speaker = rows["speaker"].astype(int)
    return rows.assign(split=np.where(speaker < 3, "test", np.where(dev & (speaker < 6), "dev", "train")))


def apply_step(step, inputs):
    step.load(DEVICE)
    try:
        return step.derive(inputs)
    finally:
        step.unload()


def encode_audio(path, codec, rate, layout, channels):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.stack(channels), format="fltp", layout=layout)
        frame.sample_rate = rate
        container.mux([*stream.encode(frame), *stream.encode(None)])


def make_component(name, /, **arguments):
    return {"class_path": name, "init_args": arguments}


class Project:
    """A manifest and a config in a directory. ``rows`` and ``config`` are written before each command."""

    def __init__(self, directory):
        self.directory = directory
        self.rows = make_rows()
        self.report = "false"
        self.config = {
            "data": {
                "manifest": "manifest.csv",
                "targets": ["valence"],
                "features": {
                    "ab": make_component("Columns", names=["a", "b"]),
                    "c": make_component("Columns", names=["c"]),
                },
                "batch_size": 16,
                "seeds": 1,
            },
            "study": {},
            "model": {"projection_width": 16, "hidden": [8], "learning_rate": 0.01},
            "trainer": {"max_epochs": 4, "accelerator": ACCELERATOR},
        }
        self.data = self.config["data"]

    def add_audio(self):
        (self.directory / "wav").mkdir()
        self.rows["audio"] = [f"wav/{name}.wav" for name in self.rows["id"]]
        for index, (path, b) in enumerate(zip(self.rows["audio"], self.rows["b"], strict=True)):
            soundfile.write(self.directory / path, make_tone(300 + 50 * b, 0.2 + 0.001 * index), 16_000)

    def write_arguments(self, command, *options):
        self.rows.to_csv(self.directory / "manifest.csv", index=False)
        (self.directory / "config.yaml").write_text(yaml.safe_dump(self.config, sort_keys=False))
        return [command, "--config", str(self.directory / "config.yaml"), *map(str, options)]

    def run(self, command, out, *options):
        main(self.write_arguments(command, "--out", self.directory / out, "--report", self.report, *options))
        return RunOutput(self.directory / out)

    def export(self, out="export", *options):
        main(self.write_arguments("extract", "--out", self.directory / out, *options))
        return self.directory / out

    def fit(self, out="run", *options):
        return self.run("fit", out, *options)

    def get_error(self, capsys, *options, command="fit"):
        """Run a command that must exit with status 1, and return its error message."""
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main(self.write_arguments(command, *options))
        assert exit_info.value.code == 1
        return capsys.readouterr().err.partition("affectnet: ")[2]


class RunOutput:
    """The files of a run directory, read without affectnet."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self.checkpoint = self.directory / "model.ckpt"
        self.results = pd.read_csv(self.directory / "results.csv", dtype={"fold": str, "layer": str})
        self.predictions = pd.read_parquet(self.directory / "predictions.parquet")
        self.provenance = yaml.safe_load((self.directory / "provenance.yaml").read_text())

    def read_statistics(self, name):
        return pd.read_csv(self.directory / f"statistics/{name}.csv", dtype={"layer": str, "minus_layer": str})

    def get_score(self, metric, split="test", fold="all", **filters):
        return select_rows(self.results, metric=metric, split=split, fold=fold, **filters)["value"].item()


def select_rows(frame, **filters):
    return frame[(frame[list(filters)] == pd.Series(filters)).all(axis=1)].reset_index(drop=True)


def run_train_script(*arguments, check=True, script=ROOT / "train.py", **environment):
    command = [sys.executable, script, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=600)
    assert not check or process.returncode == 0, process.stderr
    return process


def read_doc_blocks(page):
    return re.findall(r"^```(sh|yaml|python)\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def read_doc_commands(page):
    """Return the arguments of the page's affectnet commands, by command."""
    commands = (shlex.split(line) for _, text in read_doc_blocks(page) for line in re.findall(r"affectnet (.*)", text))
    return {arguments[0]: arguments for arguments in commands}


def compute_reference_ccc(targets, predictions):
    covariance = np.cov(targets, predictions, bias=True)[0, 1]
    return 2 * covariance / (np.var(targets) + np.var(predictions) + (np.mean(targets) - np.mean(predictions)) ** 2)


def compute_reference_metric(name, targets, predictions):
    if name in {"ccc", "pearson", "rmse"}:
        targets, predictions = np.asarray(targets, float), np.asarray(predictions, float)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {
            "ccc": lambda: compute_reference_ccc(targets, predictions),
            "pearson": lambda: np.nan_to_num(stats.pearsonr(targets, predictions)[0]),
            "rmse": lambda: metrics.root_mean_squared_error(targets, predictions),
            "wf1": lambda: metrics.f1_score(targets, predictions, average="weighted"),
            "macro_f1": lambda: metrics.f1_score(targets, predictions, average="macro"),
            "uar": lambda: metrics.balanced_accuracy_score(targets, predictions),
            "accuracy": lambda: metrics.accuracy_score(targets, predictions),
        }[name]()


def assert_results_match_predictions(run):
    keys = ["features", "layer", "target", "fold", "split"]
    groups = dict(list(run.predictions.groupby(keys)))
    assert set(groups) == set(run.results.groupby(keys).groups)
    for row in run.results.to_dict("records"):
        group = groups[tuple(row[key] for key in keys)]
        assert group["id"].is_unique
        assert row["value"] == pytest.approx(
            compute_reference_metric(row["metric"], group["truth"], group["prediction"]), abs=1e-7
        )
