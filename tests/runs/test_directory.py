"""The comparison of configs that decides whether a command resumes an interrupted run."""

import yaml
from helpers import ROOT, make_component

from affectnet.runs.directory import parse_comparable_config


def parse_with_callbacks(*callbacks):
    config = yaml.safe_load((ROOT / "tests/stored/0.7.0/run/config.yaml").read_text())
    config["trainer"]["callbacks"] = list(callbacks) or None
    return parse_comparable_config(yaml.safe_dump(config))


def test_only_callbacks_that_change_training_distinguish_configs():
    monitor = make_component("lightning.pytorch.callbacks.LearningRateMonitor")
    early_stopping = make_component("lightning.pytorch.callbacks.EarlyStopping", monitor="val/valence/ccc")
    assert parse_with_callbacks(monitor) == parse_with_callbacks()
    assert parse_with_callbacks(early_stopping) != parse_with_callbacks()
    assert parse_with_callbacks(early_stopping, monitor) == parse_with_callbacks(early_stopping)
