"""The output that all commands with a run directory share: config, provenance, statistics, report and loggers."""

import logging
import math
from collections.abc import Iterator
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
import yaml
from lightning.pytorch.loggers import Logger, WandbLogger

from affectnet.data.feature_store import FeatureStore
from affectnet.data.settings import DataSettings
from affectnet.data.stacked_batches import UNCENTERED_ROW_INTERVAL
from affectnet.data.validation import ValidatedCorpus, uses_within_speaker_training
from affectnet.errors import InputError
from affectnet.evaluation.run_tables import (
    get_text_columns,
    list_transcribed_features,
    tabulate_test_details,
    tabulate_test_rows,
)
from affectnet.evaluation.statistics import compute_statistics
from affectnet.features.base import MAX_QUANTILE_COLUMNS
from affectnet.features.pipeline.config import get_trainable_layers
from affectnet.features.pipeline.extraction import can_have_outliers
from affectnet.features.vad.detection import PAUSE_MARGIN, SPEECH_LEVEL
from affectnet.features.vad.vocal_cues import FRAME_SAMPLES
from affectnet.io.audio.decoding import SAMPLE_RATE
from affectnet.io.config.class_paths import collect_local_paths, ensure_list, find_local_paths
from affectnet.io.tables.table import write_table
from affectnet.models.architecture import is_standardized
from affectnet.models.custom_components import create_scorer
from affectnet.models.optimization import DEFAULT_MAX_EPOCHS, EpochSpec
from affectnet.models.stacked.fusion import MAX_Z_SCORE
from affectnet.models.stacked.outputs import LABEL_SMOOTHING
from affectnet.runs.directory import RunDirectory
from affectnet.runs.notes import serialize_notes
from affectnet.runs.run import Run
from affectnet.runs.scopes import ALL_FOLDS
from affectnet.runtime.process import is_main_process
from affectnet.training.backends import get_backend
from affectnet.training.experiment import STUDY_COMMANDS, Experiment, RunOptions, dump_config
from affectnet.training.trainer import instantiate_trainer_argument

log = logging.getLogger(__name__)

# The commands that also train each feature alone.
SINGLE_FEATURE_COMMANDS = ("ablate", "layers", "transfer")


class RunWriter:
    """Writes a run directory. Only rank 0 calls the methods that write.

    Args:
        command: The command's name, which is stored in the provenance.
        experiment: The run as the user specified it, including features that the command does not use.
        run_directory: The directory to write.
        options: The command's options, of which ``overwrite`` and ``report`` apply here.
    """

    def __init__(self, command: str, experiment: Experiment, run_directory: RunDirectory, options: RunOptions) -> None:
        self.command = command
        self.experiment = experiment
        self.run_directory = run_directory
        self.overwrite = options.get("overwrite", False)
        self._writes_report = options.get("report", True)
        self.config = experiment.to_config(run_directory)
        self.config_text = dump_config(self.config)

    @cached_property
    def loggers(self) -> list[Logger]:
        """The loggers in ``trainer.logger``."""
        loggers = map(self._add_wandb_defaults, ensure_list(self.experiment.trainer["logger"]))
        return [instantiate_trainer_argument("logger", logger) for logger in loggers]

    @property
    def wandb_runs(self) -> list[Any]:
        return [logger.experiment for logger in self.loggers if isinstance(logger, WandbLogger)]

    def _add_wandb_defaults(self, logger: Logger | dict[str, Any]) -> Logger | dict[str, Any]:
        """Name a configured W&B run after the run directory and store its files there, unless the config sets these."""
        if not (isinstance(logger, dict) and logger["class_path"].endswith("WandbLogger")):
            return logger
        # The command line fills in WandbLogger's defaults, which are None and, for save_dir, ".".
        explicit_args = {key: value for key, value in logger.get("init_args", {}).items() if value not in (None, ".")}
        path = self.run_directory.path
        init_args = {"name": path.resolve().name, "save_dir": str(path)} | explicit_args
        if self.command in STUDY_COMMANDS:
            init_args = {"group": init_args["name"], "job_type": self.command} | init_args
        return logger | {"init_args": init_args}

    def check_directory(self) -> None:
        """Raise ``InputError`` if the directory is not writable, or holds a run that must not be replaced."""
        self.run_directory.require_writable()
        init_from = self.experiment.model.hparams.get("init_from")
        if init_from and Path(init_from).resolve() == self.run_directory.checkpoint_path.resolve():
            raise InputError(f"This run would replace model.init_from={init_from}. Choose another --out.")
        if not self.overwrite:
            self.run_directory.require_no_existing_run(self.command, self.config_text)

    def start_run(self, feature_store: FeatureStore, keep_checkpoint: bool = False, **details: Any) -> None:
        """Delete an earlier run's outputs, and write the config and the provenance.

        Call this only after the data has been validated, so that invalid input never destroys a finished run.

        Args:
            feature_store: The run's data.
            keep_checkpoint: Keep model.ckpt, because the run resumes from it.
            details: Additional provenance keys.
        """
        self.run_directory.delete_outputs(keep_checkpoint)
        for dataframe in feature_store.validated_corpus.settings.dataframes:
            self.run_directory.write_manifest(dataframe)
        self.run_directory.write_config(self.config_text)
        self.write_provenance(feature_store, **details)
        if self.experiment.trainer["enable_autolog_hparams"]:
            for logger in self.loggers:
                logger.log_hyperparams(yaml.safe_load(self.config_text))

        if local_paths := find_local_paths(self.config):
            log.info("The config and the checkpoint need this Python code, as they have %s.", ", ".join(local_paths))
        hparams = self.experiment.model.hparams
        if hparams.get("standardize", "all") != "all":
            # A name that matches no feature is not an error, because a protocol must suit any data config.
            features = feature_store.spec.features
            names = [feature.name for feature in features if is_standardized(hparams, feature.name, feature.kind)]
            log.info("Standardised features: %s.", ", ".join(names) or "none")

    def write_provenance(self, feature_store: FeatureStore, **details: Any) -> None:
        """Write provenance.yaml, with ``details`` as additional keys."""
        corpus, spec = feature_store.validated_corpus, feature_store.spec
        pipeline, training_sets, augment = corpus.pipeline, corpus.training_sets, corpus.settings.augment
        audio_features = [name for name, feature in pipeline.features.items() if feature.column.kind == "audio"]
        feature_values, backend = feature_store.source.feature_set, get_backend(self.experiment.model)
        provenance = {
            "command": self.command,
            "backend": backend.name,
            "models": pipeline.get_model_revisions(),
            **serialize_notes(corpus.notes),
            "speakers": corpus.splits.speaker_note.message,
            "classes": {target.name: list(target.classes) for target in spec.targets if target.classes},
            "word_error_rates": pipeline.word_error_rates,
            "languages": pipeline.count_languages(),
            "outlier_limited": [name for name, values in feature_values.items() if can_have_outliers(values)],
            "steps": list(corpus.pipeline_config.steps),
            "texts": list(get_text_columns(corpus)),
            "report": self._writes_report,
            "seeds": corpus.seed_count,
            "batch_size": corpus.batch_size,
            "features": {
                feature.name: {"kind": feature.kind, "depth": feature.depth, "width": feature.width}
                for feature in spec.features
            },
            "trainable_layers": get_trainable_layers(corpus.settings.features),
            "heard": audio_features,
            "transcribed": list_transcribed_features(corpus.pipeline_config),
            "augmented": audio_features if augment.enabled and (augment.copies or corpus.settings.on_the_fly) else [],
            "within_speakers": [
                target.name
                for target in spec.targets
                if any(uses_within_speaker_training(subset, target.name) for subset in training_sets.values())
            ],
            "method_settings": _collect_method_settings(corpus.settings),
            "split_fingerprint": corpus.splits.fingerprint,
        }
        if self.command != "test":
            provenance["batch_sizes"] = {
                " ".join(filter(None, (target.name, *name))): subset.get_batch_size_and_steps(target.name)[0]
                for name, subset in training_sets.items()
                for target in spec.targets
            }
            provenance["decay_epochs"] = sorted(set(filter(None, self._iterate_decay_epochs(feature_store))))
        if self.command in ("fit", *STUDY_COMMANDS):
            provenance |= backend.describe_training(feature_store, self.experiment.trainer["max_epochs"])
        self.run_directory.write_provenance(provenance | details)

    def _iterate_decay_epochs(self, feature_store: FeatureStore) -> Iterator[int | None]:
        """Yield the learning-rate schedule's length for all features together and, in a study, for each alone."""
        spec, training_sets = feature_store.spec, feature_store.validated_corpus.training_sets
        for training_set, (model_spec,) in product(training_sets.values(), spec.model_groups):
            epoch_spec = EpochSpec.from_corpus(training_set, model_spec.target)
            combinations = [spec.get_feature_slices(model_spec)]
            if self.command in SINGLE_FEATURE_COMMANDS:
                combinations += [[feature_slice] for feature_slice in combinations[0]]
            for slices in combinations:
                yield self.experiment.model.get_decay_epochs(epoch_spec, slices, self.experiment.trainer["max_epochs"])

    def write_statistics(self, corpus: ValidatedCorpus, results: pd.DataFrame) -> dict[str, pd.DataFrame]:
        """Write the test rows, then compute, write and return the statistics. The predictions must be written first."""
        directory = self.run_directory
        test_rows = tabulate_test_rows(corpus)
        is_labelled = test_rows["truth"].notna()
        write_table(directory.test_rows_path, test_rows[is_labelled])
        directory.unlabelled_rows_path.unlink(missing_ok=True)
        if not is_labelled.all():
            write_table(directory.unlabelled_rows_path, test_rows[~is_labelled])
        write_table(directory.test_details_path, tabulate_test_details(corpus))

        scorers = [create_scorer(self.config["model"], target) for target in corpus.corpus.targets]
        statistics = compute_statistics(directory, results, scorers)
        for name, table in statistics.items():
            write_table(directory.statistics_directory / f"{name}.csv", table)
        return statistics

    def finish_run(self) -> None:
        """Write the report, log the results and close the loggers. Every table must be written first."""
        self._write_report()
        for logger in self.loggers:
            if isinstance(logger, WandbLogger):  # It has received tables, which replace the scalars.
                logger.experiment.finish()
            else:
                logger.log_metrics(_get_result_scalars(self.run_directory), step=0)
                logger.finalize("success")

    def write_missing_report(self) -> bool:
        """Write the report if this same run was interrupted just before it, and return whether that was the case."""
        if self.overwrite or not self.run_directory.is_missing_only_report(self.command, self.config_text):
            return False
        if is_main_process():
            self._write_report()
        return True

    def _write_report(self) -> None:
        if self._writes_report and (self.run_directory.statistics_directory / "result.csv").exists():
            from affectnet.report.page import write_report

            write_report([self.run_directory.path], self.run_directory.report_path)

    def open_run(self, path: Path) -> Run:
        """Open the finished run at ``path``, with trust and with the config's local objects, such as lambdas."""
        return Run(path, trust=True, local_paths=collect_local_paths(self.config))


def _get_result_scalars(run_directory: RunDirectory) -> dict[str, float]:
    """Return the pooled results as ``result/SPLIT/TARGET/.../METRIC``, with any features, layer or corpus between."""
    results = run_directory.read_table(run_directory.results_path)
    results = results[results["fold"] == ALL_FOLDS]
    other_columns = results.columns.drop(["split", "target", "metric", "fold", "value"])
    name_columns = ["split", "target", *(name for name in other_columns if results[name].nunique() > 1), "metric"]
    return {
        "/".join(["result", *(row[name] for name in name_columns if row[name])]): row["value"]
        for row in results.to_dict("records")
    }


def get_output_directory(options: RunOptions) -> RunDirectory | None:
    """Return the directory that the option ``out`` names, if it is set."""
    out = options.get("out")
    return RunDirectory(Path(out).expanduser()) if out else None


def _collect_method_settings(data_settings: DataSettings) -> dict[str, Any]:
    """Return the ``method_settings`` of provenance.yaml: the constants that a report's methods section states.

    A run stores them so that its report remains true after a later release has changed a constant.
    """
    return {
        "max_pause_seconds": 2 * PAUSE_MARGIN * FRAME_SAMPLES / SAMPLE_RATE,
        "speech_level_dbfs": round(20 * math.log10(SPEECH_LEVEL), 2),
        "augmentation_probability": data_settings.augment.effective_probability,
        "speaker_normalized_fraction": 1 - 1 / UNCENTERED_ROW_INTERVAL,
        "max_rank_normalized_width": MAX_QUANTILE_COLUMNS,
        "scaled_value_clip": MAX_Z_SCORE,
        "layer_weighting": "ridge",
        "modality_weight_split": "val",
        "label_smoothing": LABEL_SMOOTHING,
        "default_max_epochs": DEFAULT_MAX_EPOCHS,
    }
