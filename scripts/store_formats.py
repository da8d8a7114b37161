"""Write a small run and its cache with the installed release, for tests/stored. Run it when a format's version rises.

The run's files contain the output directory's path, so pass one that may be published.
"""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from scipy.io import wavfile

from affectnet.cli import main

TEXTS = ["A good day.", "A bad day.", "Very good!", "Very bad!"]


def make_encoder_config(class_path: str, model: str) -> dict[str, object]:
    return {"class_path": class_path, "init_args": {"model": model, "layer": 1}}


def store_run(output_directory: Path) -> None:
    output_directory.mkdir(parents=True)
    os.chdir(output_directory)
    for pitch in (200, 400):
        wavfile.write(f"{pitch}.wav", 16_000, (9000 * np.sin(np.arange(1600) * pitch * np.pi / 8000)).astype(np.int16))
    a, noise = np.random.default_rng(0).normal(size=(2, 48)).round(3)
    rows = pd.DataFrame({"speaker": [f"s{row % 6}" for row in range(48)], "a": a, "valence": (a + noise / 3).round(3)})
    rows["split"] = rows["speaker"].map({"s0": "test", "s1": "dev"}).fillna("train")
    rows["text"] = np.array(TEXTS)[(a < 0) + 2 * (abs(a) > 1)]
    rows["audio"], rows["emotion"] = np.where(noise > 0, "400.wav", "200.wav"), np.where(a > 0, "joy", "anger")
    rows.to_csv("manifest.csv", index_label="id")
    features = {
        "a": {"class_path": "Columns", "init_args": {"names": ["a"]}},
        "words": make_encoder_config("TextEncoder", "sentence-transformers/all-MiniLM-L6-v2"),
        "voice": make_encoder_config("SpeechEncoder", "openai/whisper-tiny"),
    }
    data = {"manifest": "manifest.csv", "targets": ["valence", "emotion"], "features": features, "cache_dir": "cache"}
    config = {
        "data": data | {"seeds": 1, "allow_shared_audio": True},
        "model": {"projection_width": 2},
        "trainer": {"max_epochs": 3},
    }
    Path("config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    main(["fit", "--config", "config.yaml", "--out", "run", "--report", "false", "--trainer.accelerator", "cpu"])
    shutil.rmtree("run/logs")


if __name__ == "__main__":
    store_run(Path(sys.argv[1]))
