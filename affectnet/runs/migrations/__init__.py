"""Migrations from every earlier stored format. They run in memory on plain dicts and tables, and change no file."""

from affectnet.runs.migrations.checkpoints import (
    has_folds_that_split_dialogues,
    recover_batch_size,
    recover_feature_fingerprint,
)
from affectnet.runs.migrations.run_directory import derive_contributions, migrate_config

__all__ = [
    "derive_contributions",
    "has_folds_that_split_dialogues",
    "migrate_config",
    "recover_batch_size",
    "recover_feature_fingerprint",
]
