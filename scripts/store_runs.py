"""Store a study, a probe, a fine-tuned model and a multi-corpus run of the installed release, for tests/stored_runs.

The runs' files contain the output directory's path, so pass one that may be published.
"""

import os
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import affectnet
from affectnet.features import Columns, TextEncoder

SENTENCES = ["A good day.", "A bad day.", "Very good!", "Very bad!"]
OPTIONS: dict = {"report": False, "seed": 0, "trainer": {"max_epochs": 3, "accelerator": "cpu"}}


def make_manifest(seed: int, row_count: int = 48) -> pd.DataFrame:
    """Return a manifest of six speakers whose targets depend on the columns ``a`` and ``text``."""
    signal, distractor, noise = np.random.default_rng(seed).normal(size=(3, row_count)).round(3)
    return pd.DataFrame(
        {
            "id": [f"u{index}" for index in range(row_count)],
            "speaker": [f"s{index % 6}" for index in range(row_count)],
            "text": np.array(SENTENCES)[(signal < 0) + 2 * (abs(signal) > 1)],
            "a": signal,
            "b": distractor,
            "valence": (signal + noise / 3).round(3),
            "emotion": np.where(signal + noise / 2 > 0, "joy", "anger"),
        }
    )


def store_runs(output_directory: Path) -> None:
    """Write the manifests, the runs, and each checkpoint's predictions for ``new.csv``."""
    output_directory.mkdir(parents=True)
    os.chdir(output_directory)
    for seed, name in enumerate(("north", "south", "new")):
        make_manifest(seed, 8 if name == "new" else 48).to_csv(f"{name}.csv", index=False)

    def make_data(**overrides: Any) -> affectnet.AffectData:
        features = {"a": Columns(["a"]), "b": Columns(["b"])}
        settings: dict[str, Any] = {"manifest": "north.csv", "targets": ["valence", "emotion"], "features": features}
        settings |= {"folds": 3, "seeds": 1, "cache_dir": "cache"}
        return affectnet.AffectData(**settings | overrides)

    model = affectnet.AffectModel(projection_width=2)
    encoder = TextEncoder("sentence-transformers/all-MiniLM-L6-v2", trainable_layers=1, precision="full")
    affectnet.ablate(make_data(), model, out="study", **OPTIONS)
    affectnet.fit(make_data(), affectnet.LinearProbe(), out="probe", **OPTIONS)
    corpora = make_data(manifest={"north": "north.csv", "south": "south.csv"}, center="corpus")
    affectnet.fit(corpora, model, out="corpora", **OPTIONS)
    affectnet.fit(make_data(features={"words": encoder}, targets=["valence"]), model, out="fine_tuned", **OPTIONS)
    for name in ("probe", "corpora", "fine_tuned"):
        predictor = affectnet.Predictor(f"{name}/model.ckpt")
        predictor.predict("new.csv").to_csv(f"{name}_predictions.csv", index=False)
    for log_directory in list(Path().glob("*/logs")):
        shutil.rmtree(log_directory)
    shutil.rmtree("cache")


if __name__ == "__main__":
    store_runs(Path(sys.argv[1]))
