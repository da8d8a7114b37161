"""The run directory: the paths of its files, reading and writing them, and protection of existing runs."""

import os
import platform
import re
import secrets
import shutil
import time
from collections.abc import Iterable
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from affectnet.errors import InputError
from affectnet.io.config.class_paths import ensure_list
from affectnet.io.manifest import CORPUS, DIALOGUE
from affectnet.io.tables.cells import unescape_formula
from affectnet.io.tables.table import InMemoryTable, digest_table
from affectnet.runs.migrations import run_directory as migrations
from affectnet.runs.schemas import RUN_DIRECTORY_FORMAT
from affectnet.runs.scopes import HELD_OUT, SCOPE_COLUMNS, SETTING, get_unique_ids
from affectnet.runtime.files import atomic_write
from affectnet.version import __version__

STATISTICS_TABLES = (
    "result",
    "summary",
    "differences",
    "shapley",
    "interactions",
    "raters",
    "agreement",
    "degradation",
    "reliability",
    "groups",
    "speakers",
    "transfer",
    "effects",
    "contributions",
)
# `explain` writes a run directory for each method.
EXPLAIN_METHODS = ("linear", "tree")
REUSED_ROWS_WARNING = "Every row helped to select that model, so report the study's score, not that of its fit."

_RECORDED_PACKAGES = ("torch", "lightning", "transformers", "opensmile", "av", "numpy", "pandas", "scikit-learn")
# The CSV columns that hold users' text, which is escaped if a spreadsheet would evaluate it as a formula.
_USER_TEXT_COLUMNS = ("column", "label", "rule", "prediction", "speaker", "choice")
# The CSV columns that are read as strings, even if their cells look like numbers or missing values.
_STRING_COLUMNS = (
    *_USER_TEXT_COLUMNS,
    *SCOPE_COLUMNS,
    HELD_OUT,
    SETTING,
    *("target", "features", "layer", "fold", "minus_features", "minus_layer", "minus_setting"),
    *("feature", "other", "among", "variant", "group", "rater", "against", "note", "condition", "key", "mean_of"),
)
# The Trainer's keys that do not affect the results.
_IGNORED_TRAINER_KEYS = ("devices", "num_nodes", "strategy", "logger", "enable_progress_bar")
# The callbacks that do affect them.
_TRAINING_CALLBACKS = ("EarlyStopping", "GradientAccumulationScheduler")


class RunDirectory:
    """The files of one run. The ``read_*`` methods migrate earlier formats in memory.

    Args:
        path: The directory, which need not exist.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_path = path / "config.yaml"
        self.provenance_path = path / "provenance.yaml"
        self.checkpoint_path = path / "model.ckpt"
        self.results_path = path / "results.csv"
        self.predictions_path = path / "predictions.parquet"
        self.degraded_predictions_path = path / "degraded_predictions.parquet"
        self.weights_path = path / "weights.csv"
        self.curves_path = path / "curves.csv"
        self.settings_path = path / "settings.csv"
        self.coefficients_path = path / "coefficients.csv"
        self.rules_path = path / "rules.csv"
        self.test_rows_path = path / "test_rows.parquet"
        self.unlabelled_rows_path = path / "unlabelled_rows.parquet"
        self.test_details_path = path / "test_details.parquet"
        self.report_path = path / "report.html"
        self.statistics_directory = path / "statistics"
        self.best_directory = path / "best"
        self.partial_directory = path / ".affectnet-parts"
        self.logs_directory = path / "logs"

    @classmethod
    def with_unique_name(cls, parent: Path, name: str) -> Self:
        """Return a directory in ``parent`` whose name is ``name`` with a timestamp and a random suffix."""
        return cls(parent / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")

    def list_result_directories(self) -> list["RunDirectory"]:
        """Return the subdirectory of each method if ``explain`` wrote this directory, and otherwise only itself."""
        subdirectories = [RunDirectory(self.path / method) for method in EXPLAIN_METHODS]
        is_explanation = subdirectories[-1].rules_path.exists() and not self.results_path.exists()
        return subdirectories if is_explanation else [self]

    def get_best_config_path(self, target: str) -> Path:
        """Return the path of the config that refits a study's best model for ``target``."""
        file_stem = re.sub(r"\W", lambda match: quote(match[0], safe=""), target)
        return self.best_directory / f"{file_stem}.yaml"

    def get_manifest_path(self, manifest: InMemoryTable) -> Path:
        """Return the path for a manifest that was a DataFrame. It is named by content, so it replaces no other file."""
        return self.path / f"manifest-{digest_table(manifest)[:12]}.parquet"

    def require_writable(self) -> None:
        """Raise an ``InputError`` unless the directory can be created, or it and its subdirectories are writable."""
        nearest_existing = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        subdirectories = (self.logs_directory, self.statistics_directory, self.best_directory, self.partial_directory)
        for directory in (nearest_existing, *filter(Path.exists, subdirectories)):
            if not directory.is_dir() or not os.access(directory, os.W_OK):
                raise InputError(
                    f"{directory} is not a writable directory. Change its permissions, or choose another --out."
                )

    def require_no_existing_run(self, command: str, config_text: str) -> None:
        """Raise an ``InputError`` if a new run would overwrite results.

        An unfinished run of the same command and config does not count: a study continues it, and a fit without a
        checkpoint has no state to overwrite.
        """
        protected_paths = [self.checkpoint_path, self.results_path]
        if not self._was_started_by(command, config_text):
            protected_paths += [self.config_path, *self._list_output_paths()]
        existing_paths = [path for path in protected_paths if path.exists()]
        if not existing_paths:
            return
        is_resumable = self.checkpoint_path in existing_paths and not self._has_provenance_line("tuning:")
        resume_hint = f", add --ckpt_path {self.checkpoint_path} to fit to resume it" if is_resumable else ""
        raise InputError(
            f"{self.path} already holds a run ({existing_paths[0].name}). Choose another --out{resume_hint}, or add "
            "--overwrite (overwrite=True) to replace it."
        )

    def can_resume(self, config_text: str) -> bool:
        """Return whether the directory holds an interrupted fit of this config."""
        is_interrupted = self.checkpoint_path.exists() and not self.results_path.exists()
        return is_interrupted and self._was_started_by("fit", config_text)

    def is_missing_only_report(self, command: str, config_text: str) -> bool:
        """Return whether a run of this command and config was interrupted just before it wrote its report."""
        required_paths = (self.results_path, self.provenance_path, self.statistics_directory / "result.csv")
        if self.report_path.exists() or not all(path.exists() for path in required_paths):
            return False
        return self._was_started_by(command, config_text) and self._read_stored_provenance().get("report", False)

    def read_provenance(self) -> dict[str, Any]:
        """Return the provenance with the current keys. Its ``format`` is the stored one."""
        provenance = self._read_stored_provenance()
        if provenance["format"] < RUN_DIRECTORY_FORMAT:
            migrations.upgrade_provenance(provenance, migrations.migrate_config(_read_yaml(self.config_path)))
        migrations.fill_provenance(provenance)
        return provenance

    def read_config(self) -> dict[str, Any]:
        """Return the config with the current keys, and with the resolved ``seeds`` and ``batch_size``."""
        return migrations.resolve_trained_config(_read_yaml(self.config_path), self._read_stored_provenance())

    def read_table(self, path: Path) -> pd.DataFrame:
        """Read one of the run's CSV files, and restore users' text. A missing file gives an empty table."""
        if not path.exists() or path.stat().st_size == 0:
            return pd.DataFrame()
        table = pd.read_csv(path, dtype=dict.fromkeys(_STRING_COLUMNS, str), keep_default_na=False, na_values=[""])
        table = table.fillna(dict.fromkeys(_STRING_COLUMNS, ""))
        return table.assign(**{name: table[name].map(unescape_formula) for name in _USER_TEXT_COLUMNS if name in table})

    def read_test_rows(self, target: str) -> pd.DataFrame:
        """Return the rows of ``test_rows.parquet`` for ``target``, with their dialogues if the manifest had any."""
        rows = pd.read_parquet(self.test_rows_path, filters=[("target", "==", target)])
        if not self.has_outdated_statistics or not self.test_details_path.exists():
            return rows
        details = pd.read_parquet(self.test_details_path)
        dialogues = migrations.find_dialogues(details, self.read_config()["data"], self.read_provenance()["texts"])
        if dialogues is not None:
            has_corpora = CORPUS in pd.read_csv(self.results_path, nrows=0)
            dialogues.index = pd.Index(get_unique_ids(details, has_corpora))
            rows[DIALOGUE] = dialogues[get_unique_ids(rows, has_corpora)].to_numpy()
        return rows

    @cached_property
    def has_outdated_statistics(self) -> bool:
        """Whether the stored statistics ignore dialogues and pool the corpora, and so have to be recomputed."""
        return self._read_stored_provenance()["format"] < migrations.FIRST_FORMAT_WITH_CURRENT_STATISTICS

    def migrate_results(self, results: pd.DataFrame) -> pd.DataFrame:
        """Return rows of ``results.csv`` in which the scope ``all`` is a mean over corpora and test sets."""
        return migrations.average_within_parts(results) if self.has_outdated_statistics else results

    def write_config(self, config_text: str) -> None:
        with atomic_write(self.config_path) as temporary_path:
            temporary_path.write_bytes(config_text.encode())

    def write_manifest(self, manifest: InMemoryTable) -> None:
        with atomic_write(self.get_manifest_path(manifest)) as temporary_path:
            temporary_path.write_bytes(manifest.content)

    def write_provenance(self, details: dict[str, Any]) -> None:
        """Write ``details`` after the format and the versions of Python and the main packages."""
        packages = {"python": platform.python_version(), "affectnet": __version__}
        packages |= {name: version(name) for name in _RECORDED_PACKAGES}
        provenance = {"format": RUN_DIRECTORY_FORMAT, "packages": packages} | details
        text = yaml.safe_dump(provenance, sort_keys=False, allow_unicode=True, width=120)
        with atomic_write(self.provenance_path) as temporary_path:
            temporary_path.write_text(text, "utf-8")

    def write_predictions(self, tables: Iterable[pa.Table]) -> None:
        """Write one table for each model. No row group spans two tables, so a reader can load one model at a time."""
        remaining_tables = iter(tables)
        first_table = next(remaining_tables)
        with (
            atomic_write(self.predictions_path) as temporary_path,
            pq.ParquetWriter(temporary_path, first_table.schema) as writer,
        ):
            writer.write_table(first_table)
            for table in remaining_tables:
                writer.write_table(table)

    def delete_outputs(self, keep_checkpoint: bool = False) -> None:
        """Delete the files that a run generates, and leave the user's files."""
        paths = self._list_output_paths()
        if not keep_checkpoint:
            paths.append(self.checkpoint_path)
        if self._has_provenance_line("command: (ablate|layers|sweep)"):
            paths += self.best_directory.glob("*.yaml")
        for path in paths:
            path.unlink(missing_ok=True)

    def delete_partial_results(self) -> None:
        shutil.rmtree(self.partial_directory, ignore_errors=True)

    def _list_output_paths(self) -> list[Path]:
        return [
            self.results_path,
            self.predictions_path,
            self.weights_path,
            self.curves_path,
            self.settings_path,
            self.coefficients_path,
            self.rules_path,
            self.degraded_predictions_path,
            self.test_rows_path,
            self.unlabelled_rows_path,
            self.test_details_path,
            self.report_path,
            *(self.statistics_directory / f"{name}.csv" for name in STATISTICS_TABLES),
        ]

    def _read_stored_provenance(self) -> dict[str, Any]:
        provenance = _read_yaml(self.provenance_path)
        if provenance["format"] > RUN_DIRECTORY_FORMAT:
            raise InputError(
                f"{self.path} has format {provenance['format']}, which a later affectnet wrote. Upgrade affectnet."
            )
        return provenance

    def _has_provenance_line(self, pattern: str) -> bool:
        """Search the provenance without parsing it, since a directory that is to be replaced may hold anything."""
        if not self.provenance_path.exists():
            return False
        return bool(re.search(rf"(?m)^{pattern}\s".encode(), self.provenance_path.read_bytes()))

    def _was_started_by(self, command: str, config_text: str) -> bool:
        """Return whether the stored run has this command and config, apart from defaults that have changed since."""
        try:
            if self.provenance_path.exists() and self._read_stored_provenance()["command"] != command:
                return False
            stored_text = self.config_path.read_text("utf-8")
            stored, requested = parse_comparable_config(stored_text), parse_comparable_config(config_text)
            if "vad" not in yaml.safe_load(stored_text)["data"]:  # The default detector changed in 0.6.0.
                requested["data"]["vad"] = stored["data"]["vad"]
            if requested["trainer"].get("max_epochs") is None and self._has_legacy_max_epochs():
                requested["trainer"]["max_epochs"] = stored["trainer"]["max_epochs"]
        except (OSError, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError):
            return False
        return stored == requested

    def _has_legacy_max_epochs(self) -> bool:
        return "trainer.max_epochs" in get_config_overrides(self.config_path)


def parse_comparable_config(config_text: str) -> dict[str, Any]:
    """Parse and migrate a resolved config, and drop the keys that do not affect the results."""
    config = yaml.safe_load(config_text)
    for key in _IGNORED_TRAINER_KEYS:
        config["trainer"].pop(key, None)
    callbacks = ensure_list(config["trainer"].pop("callbacks", None))
    if training_callbacks := [item for item in callbacks if _get_class_path(item).endswith(_TRAINING_CALLBACKS)]:
        config["trainer"]["callbacks"] = training_callbacks
    return migrations.migrate_config(config)


def _get_class_path(component: dict[str, Any] | str) -> str:
    return component["class_path"] if isinstance(component, dict) else component


def get_config_overrides(config_path: Path) -> dict[str, Any]:
    """Return the values, by dotted key, that make the config of an earlier release repeat its run.

    The result is empty unless ``config_path`` is a run's ``config.yaml`` or one of the configs under its ``best/``.
    """
    is_best_config = config_path.parent.name == "best"
    directory = RunDirectory(config_path.parents[1] if is_best_config else config_path.parent)
    if not (is_best_config or config_path == directory.config_path) or not directory.provenance_path.exists():
        return {}
    return migrations.get_config_overrides(_read_yaml(config_path), directory._read_stored_provenance())


def read_run_config(config_path: Path) -> dict[str, Any]:
    """Read a config that a run wrote, in the form that repeats the run in this release."""
    config = migrations.migrate_config(_read_yaml(config_path))
    for dotted_key, value in get_config_overrides(config_path).items():
        section, key = dotted_key.split(".")
        config[section][key] = value
    return config


def _read_yaml(path: Path) -> dict[str, Any]:
    return yaml.load(path.read_text("utf-8"), yaml.CSafeLoader)
