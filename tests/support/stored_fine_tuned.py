"""Access to tests/stored_runs/fine_tuned, which scripts/store_fine_tuned.py wrote. Never change those files."""

import shutil

import numpy as np
import pandas as pd
import torch
from helpers import ROOT
from scipy.io import wavfile

import affectnet

STORED_DIRECTORY = "/tmp/fine_tuned"
LONG_CLIP_REPEATS = 305
# The two-stage models round frames to bfloat16, which amplifies differences in the last bit.
TOLERANCE = 2e-4
# Each stored checkpoint or export, and the name of its run.
STORED_MODELS = [
    ("multimodal/model.ckpt", "multimodal"),
    ("multimodal_export", "multimodal"),
    ("speech/model.ckpt", "speech"),
]


def copy_fine_tuned_runs(release, directory):
    """Copy the runs of ``release``, and replace the absolute paths in their configs and checkpoints."""
    shutil.copytree(ROOT / "tests/stored_runs/fine_tuned" / release, directory, dirs_exist_ok=True)
    for path in directory.glob("*/config.yaml"):
        path.write_text(path.read_text().replace(STORED_DIRECTORY, str(directory)))
    for path in directory.glob("*/model.ckpt"):
        checkpoint = torch.load(path)
        description = checkpoint["AffectData"]
        description["recipe"] = description["recipe"].replace(STORED_DIRECTORY, str(directory))
        torch.save(checkpoint, path)


def assert_same_predictions(actual, expected_path):
    expected = pd.read_csv(expected_path).filter(regex="^(valence|emotion)")
    pd.testing.assert_frame_equal(actual[expected.columns], expected, check_dtype=False, atol=TOLERANCE)


def read_predictions(run_directory, split):
    """Read a run's predictions. The file has ratings as strings, in the same column as the class names."""
    table = pd.read_parquet(f"{run_directory}/predictions.parquet").query("split == @split")
    ratings = pd.to_numeric(table["prediction"], errors="coerce")
    table = table.assign(rating=ratings, prediction=table["prediction"].where(ratings.isna()))
    return table.sort_values(["target", "fold", "id"], ignore_index=True)


def assert_reproduces_predictions(source, name):
    """Assert that the model at ``source`` predicts the new rows and a long clip as the run ``name`` did."""
    sample_rate, samples = wavfile.read("audio/0.wav")
    wavfile.write("long.wav", sample_rate, np.tile(samples, LONG_CLIP_REPEATS))
    long_row = pd.read_csv("new.csv").iloc[:1].assign(audio="long.wav")

    predictor = affectnet.Predictor(source)
    assert_same_predictions(predictor.predict("new.csv"), f"{name}_predictions.csv")
    assert_same_predictions(predictor.predict(long_row, whole=True), f"{name}_long_predictions.csv")
