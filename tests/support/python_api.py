"""Factories for tests that use the Python API and a plain Trainer."""

import numpy as np
from lightning.pytorch import Trainer

from affectnet.data.datamodule import AffectData
from affectnet.features.columns import Columns
from affectnet.features.text_encoder import TextEncoder


def load_corpus(rows, features=None, targets=("valence",), file="manifest.csv", **settings):
    """Write ``rows`` to ``file``, unless they are None, and load that file as a corpus."""
    if rows is not None:
        rows.to_parquet(file) if file.endswith("parquet") else rows.to_csv(file, index=False)
    targets = targets if isinstance(targets, dict) else list(targets)
    return AffectData(file, targets, features or {"a": Columns(["a"])}, **settings).load_corpus()


QUIET_TRAINER_OPTIONS = {
    "logger": False,
    "enable_progress_bar": False,
    "enable_checkpointing": False,
    "enable_model_summary": False,
}


def create_data(project, tiny, target):
    """Return a set-up data module with missing values in a column feature, and with a text encoder."""
    project.rows.loc[::7, "b"] = np.nan
    project.write_arguments("fit")
    features = {"ab": Columns(["a", "b"]), "words": TextEncoder(tiny("bert"))}
    data = AffectData(project.directory / "manifest.csv", [target], features, seeds=1, batch_size=16)
    data.setup("fit")
    return data


def fit_with_trainer(model, data, max_epochs, *callbacks):
    trainer = Trainer(
        accelerator="cpu",
        max_epochs=max_epochs,
        num_sanity_val_steps=0,
        callbacks=list(callbacks),
        **QUIET_TRAINER_OPTIONS,
    )
    trainer.fit(model, data)
