"""``fit``, ``validate`` and ``test``."""

import copy
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, Unpack

import pandas as pd
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger

from affectnet.callbacks.checkpoint import RollingCheckpoint
from affectnet.data.augmentation import DEGRADATIONS
from affectnet.data.datamodule import AffectData
from affectnet.data.targets import Target
from affectnet.errors import InputError
from affectnet.evaluation.run_tables import ModelTables, tabulate_learned_weights, tabulate_outputs
from affectnet.io.tables.table import write_table
from affectnet.models.custom_components import create_scorer
from affectnet.models.intervals import compute_half_widths, select_calibration_split
from affectnet.models.module import AffectModule
from affectnet.models.objective import RowOutputs
from affectnet.runs.checkpoints import UNFINISHED_KEY, load_checkpoint, write_half_widths
from affectnet.runs.directory import RunDirectory, get_config_overrides
from affectnet.runs.notes import Note, NoteCode
from affectnet.runs.run import Run
from affectnet.runtime.distributed import run_on_rank_zero
from affectnet.training.backends import get_backend
from affectnet.training.experiment import Experiment, RunOptions
from affectnet.training.run_writer import RunWriter, get_output_directory
from affectnet.training.trainer import command_context, create_trainer, limits_evaluation_batches, run_on_devices

log = logging.getLogger(__name__)

type Command = Literal["fit", "validate", "test"]
# Each target's outputs for each fold seed, by split or by degradation condition.
type Evaluations = dict[str, dict[Target, list[RowOutputs]]]

PARTIAL_EVALUATION_NOTE = Note(
    "The trainer limits the evaluation batches, so the scores may cover only some rows. No statistics are computed.",
    NoteCode.PARTIAL_EVALUATION,
)
UNFINISHED_CHECKPOINT_NOTE = Note(
    "The checkpoint is from an unfinished fit, so the finished model may score differently.",
    NoteCode.UNFINISHED_CHECKPOINT,
)


@command_context()
def fit(
    data: AffectData,
    model: AffectModule | None = None,
    *,
    ckpt_path: str | Path | None = None,
    **options: Unpack[RunOptions],
) -> Run:
    """Train all folds, and evaluate each model's best epoch on the validation and test rows.

    Args:
        data: The corpus and its features. Neither it nor ``model`` is modified, so both can be reused.
        model: An ``AffectModel``, a ``LinearProbe`` or an ``EndToEndModel``, which supplies the hyperparameters. By
            default ``AffectModel()``.
        ckpt_path: A model.ckpt to resume, in its run directory unless ``out`` is set.
        **options: Any of the following.

    Keyword Args:
        out: The run directory. By default a new one under runs/. An interrupted run in it is resumed.
        overwrite: Replace an existing run in ``out``.
        report: Write report.html to the run directory.
        seed: The random seed. By default that of Lightning's ``seed_everything``, or else 0.
        study: A ``Study``, or a dict of its arguments.
        trainer: Arguments for Lightning's Trainer, such as ``{"max_epochs": 20}``.
        name: The prefix of a new run directory's name.

    Returns:
        The finished run.
    """
    return Runner("fit", Experiment.from_options(data, model, options), ckpt_path, options).run()


@command_context()
def validate(
    data: AffectData, model: AffectModule | None = None, *, ckpt_path: str | Path, **options: Unpack[RunOptions]
) -> Run:
    """Evaluate a checkpoint on its validation rows.

    Args:
        data: The corpus and features that the checkpoint was trained on.
        model: Needed only if the checkpoint has custom components, which must be specified again.
        ckpt_path: A run's model.ckpt.
        **options: As for ``fit``.
    """
    return Runner("validate", Experiment.from_options(data, model, options), ckpt_path, options).run()


@command_context()
def test(
    data: AffectData,
    model: AffectModule | None = None,
    *,
    ckpt_path: str | Path,
    degrade: bool = False,
    **options: Unpack[RunOptions],
) -> Run:
    """Evaluate a checkpoint on its test rows, or on those of another manifest.

    Args:
        data: The corpus, with the features that the checkpoint was trained on.
        model: Needed only if the checkpoint has custom components, which must be specified again.
        ckpt_path: A run's model.ckpt.
        degrade: Also evaluate with added noise, reverberation and a telephone band.
        **options: As for ``fit``.
    """
    return Runner("test", Experiment.from_options(data, model, options), ckpt_path, options, degrade).run()


class Runner:
    """Executes one ``fit``, ``validate`` or ``test``, from an experiment to a finished run directory.

    Args:
        command: The command to execute.
        experiment: The requested settings. Those of a checkpoint take precedence.
        ckpt_path: The checkpoint to resume or to evaluate.
        options: The command's keyword arguments.
        degrade: Whether to also test under each of the ``DEGRADATIONS``.
    """

    def __init__(
        self,
        command: Command,
        experiment: Experiment,
        ckpt_path: str | Path | None,
        options: RunOptions,
        degrade: bool = False,
    ) -> None:
        self.command = command
        self.degrade = degrade
        self.ckpt_path = Path(ckpt_path).expanduser().resolve() if ckpt_path else None
        self.directory = _choose_directory(command, self.ckpt_path, options)
        self._checkpoint = None
        if self.ckpt_path:
            self._checkpoint = load_checkpoint(self.ckpt_path)
            experiment = experiment.restore_from_checkpoint(self._checkpoint)
        else:
            experiment = experiment.add_source_features(command)
        self.writer = RunWriter(command, experiment, self.directory, options)

        may_resume = command == "fit" and not self.ckpt_path and not self.writer.overwrite
        if may_resume and self.directory.can_resume(self.writer.config_text):
            log.info("Resuming the interrupted fit in %s.", self.directory.path)
            self.ckpt_path = self.directory.checkpoint_path.resolve()
            self._checkpoint = load_checkpoint(self.ckpt_path)
            # The run keeps the defaults of the release that started it.
            experiment = experiment.apply_overrides(get_config_overrides(self.directory.config_path))
            self.writer = RunWriter(command, experiment, self.directory, options)

        self.resumes_in_place = command == "fit" and self.ckpt_path == self.directory.checkpoint_path.resolve()
        self.trainer_config = experiment.trainer
        self.model = experiment.model
        base_features = experiment.study.select_base_features(experiment.data.settings.features)
        self.data = experiment.data.select_features(base_features)
        self.checkpoint_callback = RollingCheckpoint(self.directory.checkpoint_path)
        self._csv_logger = CSVLogger(self.directory.path, name=self.directory.logs_directory.name)
        # The provenance keys that name the source checkpoint and the CSV logs. None until the run has started.
        self._run_details: dict[str, Any] | None = None

    def run(self) -> Run:
        """Validate the settings and the data, execute the command on every device, and open the finished run."""
        if not self.ckpt_path and self.writer.write_missing_report():
            return self.writer.open_run(self.directory.path)
        trainer = self._create_trainer()
        if trainer.is_global_zero:
            self._check_directory()
        self._prepare_model_and_data(trainer)
        return self.writer.open_run(run_on_devices(trainer, lambda: self._run_on_rank(trainer)))

    def _create_trainer(self) -> Trainer:
        config = dict(self.trainer_config)
        config["callbacks"] = copy.deepcopy(config["callbacks"])  # A callback's state must not affect the next call.
        config["default_root_dir"] = config["default_root_dir"] or self.directory.logs_directory
        if config["logger"] is not False:
            loggers = [self._csv_logger, *self.writer.loggers] if self.command == "fit" else list(self.writer.loggers)
            config["logger"] = loggers or False

        # A fit that resumes after its last epoch never reaches on_train_start.
        start_callback = LambdaCallback(on_train_start=self._start_run, on_fit_end=self._start_run)
        trainer = create_trainer(config, [start_callback, self.checkpoint_callback], add_progress_bar=True)
        self.model.validate_trainer(trainer)
        return trainer

    def _check_directory(self) -> None:
        if self.resumes_in_place:
            self.directory.require_writable()
        else:
            self.writer.check_directory()

    def _prepare_model_and_data(self, trainer: Trainer) -> None:
        """Load any checkpoint into the model, and reject invalid input before any feature is extracted."""
        checkpoint, self._checkpoint = self._checkpoint, None  # The weights need not stay in memory twice.
        is_unfinished = bool(checkpoint and checkpoint.get(UNFINISHED_KEY))
        if checkpoint:
            self._require_enough_epochs(checkpoint["epoch"] + is_unfinished)
            self.model.restore(checkpoint, self.data.settings.features)
        self.model.validate_data(self.data, self.command)

        corpus = self.data.validated_corpus
        if self.degrade and (not corpus.corpus.inputs.clips or limits_evaluation_batches(trainer)):
            raise InputError("--degrade needs a feature with audio input, and no limit on the evaluation batches.")
        if self.command != "fit" and is_unfinished:
            corpus.add_notes(UNFINISHED_CHECKPOINT_NOTE)

    def _require_enough_epochs(self, completed_epochs: int) -> None:
        max_epochs = self.trainer_config["max_epochs"]
        if self.command == "fit" and max_epochs is not None and 0 <= max_epochs < completed_epochs:
            raise InputError(
                f"trainer.max_epochs must be at least the checkpoint's {completed_epochs} epochs, got {max_epochs}."
            )

    def _run_on_rank(self, trainer: Trainer) -> Path:
        """Train, evaluate and write the results. Every rank runs this, and rank 0's directory is the result."""
        if self.command == "fit":
            self._train(trainer)
            run_on_rank_zero(self.directory.delete_partial_results)

        trainer.loggers = []  # The final scores are not points of the learning curves. RunWriter logs them.
        evaluations = self._evaluate(trainer)
        if self.command == "fit":
            run_on_rank_zero(lambda: self._calibrate_intervals(evaluations))
        degraded_evaluations = self._evaluate_degraded(trainer) if self.degrade else {}

        self._start_run(trainer)
        is_partial = limits_evaluation_batches(trainer)
        run_on_rank_zero(lambda: self._write_results(evaluations, degraded_evaluations, is_partial))
        return self.directory.path

    def _train(self, trainer: Trainer) -> None:
        get_backend(self.model).fit(trainer, self.data, self.ckpt_path, self._create_trainer)
        if trainer.model is not None:  # Otherwise the checkpoint was complete, and only the evaluation is missing.
            self.checkpoint_callback.save_checkpoint(trainer)
        elif not self.resumes_in_place:
            raise InputError(
                f"{self.ckpt_path} is fully trained, so there is nothing to resume. To train it further, set "
                "model.init_from to it, and omit --ckpt_path."
            )

    def _evaluate(self, trainer: Trainer) -> Evaluations:
        evaluations = {}
        if self.command != "test":
            trainer.validate(self.model, datamodule=self.data, verbose=False)
            evaluations["val"] = self.model.fold_outputs
        if self.command != "validate" and self.data.validated_corpus.splits.has_test:
            trainer.test(self.model, datamodule=self.data, verbose=False)
            evaluations["test"] = self.model.fold_outputs
        return evaluations

    def _evaluate_degraded(self, trainer: Trainer) -> Evaluations:
        evaluations = {}
        for condition, augmentation in DEGRADATIONS.items():
            log.info("Evaluating under %s.", condition)
            degraded_store = self.data.feature_store.create_degraded_copy(augmentation)
            trainer.test(self.model, datamodule=self.data.replace_feature_store(degraded_store), verbose=False)
            evaluations[condition] = self.model.fold_outputs
        return evaluations

    def _calibrate_intervals(self, evaluations: Evaluations) -> None:
        """Add the half-widths of the ratings' prediction intervals to the run's checkpoint."""
        corpus = self.data.validated_corpus
        if half_widths := compute_half_widths(corpus, evaluations[select_calibration_split(corpus)]):
            write_half_widths(self.directory.checkpoint_path, half_widths)

    def _start_run(self, trainer: Trainer, *_: object) -> None:
        """Replace an earlier run's outputs, on the first call only. Every rank must call this.

        It is delayed until training has started, so that invalid data or settings never destroy a finished run.
        """
        if self._run_details is not None:
            return
        details = self._run_details = {"checkpoint": str(self.ckpt_path)} if self.ckpt_path else {}

        def write_initial_files() -> None:
            self._check_directory()
            details["logs"] = self._list_log_versions(trainer)
            self.writer.start_run(self.data.feature_store, keep_checkpoint=self.resumes_in_place, **details)

        run_on_rank_zero(write_initial_files)

    def _list_log_versions(self, trainer: Trainer) -> list[str]:
        """Return this run's subdirectories of logs/, which may also hold those of a run that it replaced."""
        has_earlier_logs = self.resumes_in_place and self.directory.provenance_path.exists()
        versions = self.directory.read_provenance()["logs"] if has_earlier_logs else []
        return versions + [Path(logger.log_dir).name for logger in trainer.loggers[:1] if isinstance(logger, CSVLogger)]

    def _tabulate(self, evaluations: Evaluations) -> Iterator[ModelTables]:
        """Yield the results and predictions of each target, from its evaluation on each split."""
        spec = self.model.ensemble_spec
        feature_store = self.data.feature_store.select_fold_seeds(self.model.fold_seeds)
        for group in spec.model_groups:
            target = spec.get_target(group[0].target)
            outputs = {split: by_target[target] for split, by_target in evaluations.items()}
            yield from tabulate_outputs(feature_store, group, create_scorer(self.model.hparams, target), outputs)

    def _write_results(self, evaluations: Evaluations, degraded_evaluations: Evaluations, is_partial: bool) -> None:
        feature_store, directory, model = self.data.feature_store, self.directory, self.model
        if is_partial:
            feature_store.validated_corpus.add_notes(PARTIAL_EVALUATION_NOTE)
        model_tables = list(self._tabulate(evaluations))
        results = pd.DataFrame([row for tables in model_tables for row in tables.results])
        weights = tabulate_learned_weights(model)

        details = (self._run_details or {}) | model.validation_selections
        self.writer.write_provenance(feature_store, **details)
        directory.write_predictions(tables.predictions for tables in model_tables)
        if degraded_evaluations:
            degraded_predictions = [
                tables.predictions.to_pandas().assign(condition=condition)
                for condition, by_target in degraded_evaluations.items()
                for tables in self._tabulate({"test": by_target})
            ]
            write_table(directory.degraded_predictions_path, pd.concat(degraded_predictions))
        if not is_partial and "test" in evaluations:
            self.writer.write_statistics(feature_store.validated_corpus, results)
        if not weights.empty:
            write_table(directory.weights_path, weights)
        write_table(directory.results_path, results)  # Last, because its existence marks the run as finished.

        for wandb_run in self.writer.wandb_runs:
            self._log_to_wandb(wandb_run, results, weights)
        self.writer.finish_run()

    def _log_to_wandb(self, wandb_run: Any, results: pd.DataFrame, weights: pd.DataFrame) -> None:
        from affectnet.report import wandb_summary

        wandb_summary.log_fit(wandb_run, results)
        wandb_summary.log_weights(wandb_run, weights)
        for target in self.model.ensemble_spec.targets:
            if target.classes:
                wandb_summary.log_confusion(wandb_run, pd.read_parquet(self.directory.predictions_path), target)


def _choose_directory(command: Command, ckpt_path: Path | None, options: RunOptions) -> RunDirectory:
    """Return the directory that ``out`` names, or else a new one under runs/, with two exceptions.

    A fit resumes in the run directory of its checkpoint. An evaluation whose ``out`` is that directory gets a new
    subdirectory of it.
    """
    output_directory = get_output_directory(options)
    if ckpt_path:
        candidate = output_directory or RunDirectory(ckpt_path.parent)
        holds_checkpoint = candidate.checkpoint_path.resolve() == ckpt_path
        if holds_checkpoint and command == "fit":
            return candidate
        if holds_checkpoint and output_directory:
            return RunDirectory.with_unique_name(output_directory.path, command)
    return output_directory or RunDirectory.with_unique_name(Path("runs"), options.get("name", command))
