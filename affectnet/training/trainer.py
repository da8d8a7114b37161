"""Creation of a Trainer from a config's ``trainer`` section, and execution on the processes that it launches."""

import atexit
import logging
import signal
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import (
    BasePredictionWriter,
    Checkpoint,
    DeviceStatsMonitor,
    EarlyStopping,
    LearningRateMonitor,
    ProgressBar,
    ThroughputMonitor,
)
from lightning.pytorch.plugins import AsyncCheckpointIO
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import disable_possible_user_warnings

from affectnet.callbacks.progress import FitProgressBar
from affectnet.errors import InputError
from affectnet.io.config.class_paths import ensure_list, instantiate
from affectnet.models.trainer_validation import (
    validate_device_settings,
    validate_fit_limits,
)
from affectnet.runtime.distributed import destroy_process_groups, run_on_all_ranks
from affectnet.runtime.lightning_compat import disable_sigterm_handler, get_cluster_environment
from affectnet.runtime.process import exit_on_sigterm, is_main_process, requeue_on_signal
from affectnet.training.experiment import TRAINER_PARAMETERS

# Under SLURM, Lightning resumes from any file in default_root_dir whose name contains this.
HPC_CHECKPOINT_PATTERN = "*hpc_ckpt_*"

# The Trainer's arguments that must keep their defaults, and the reasons.
UNSUPPORTED_ARGUMENTS = {
    "limit_predict_batches": "no command calls Trainer.predict",
    "model_registry": "the checkpoint is written to the run directory. Use affectnet export to share it",
    "barebones": "a run needs its checkpoint. Set trainer.logger and trainer.enable_progress_bar to false instead",
}
_NO_LOGGER_REASON = "a study trains its model groups without loggers"
UNSUPPORTED_STUDY_CALLBACKS = {
    EarlyStopping: "it would make a model depend on its group. Lower trainer.max_epochs",
    Checkpoint: "a study stores no models. Run fit with a config from the study's best/ directory",
    ProgressBar: "a study has one progress bar for all its models",
    LearningRateMonitor: _NO_LOGGER_REASON,
    DeviceStatsMonitor: _NO_LOGGER_REASON,
    ThroughputMonitor: _NO_LOGGER_REASON,
}


def create_trainer(
    trainer_config: dict[str, Any], callbacks: Sequence[Callback] = (), add_progress_bar: bool = False
) -> Trainer:
    """Create a Trainer, and reject the settings that would have no effect or give wrong results.

    Args:
        trainer_config: A value for every argument of the Trainer.
        callbacks: Callbacks to put before those in ``trainer_config``.
        add_progress_bar: Add a ``FitProgressBar``, unless the config has another bar or disables it.
    """
    arguments = instantiate_trainer_config(trainer_config)
    _reject_unsupported_arguments(arguments)
    all_callbacks = [*callbacks, *ensure_list(arguments["callbacks"])]
    has_progress_bar = any(isinstance(callback, ProgressBar) for callback in all_callbacks)
    if add_progress_bar and arguments["enable_progress_bar"] is not False and not has_progress_bar:
        all_callbacks.append(FitProgressBar())
    # enable_checkpointing is false by default, only so that Lightning adds no ModelCheckpoint of its own.
    if any(isinstance(callback, Checkpoint) for callback in all_callbacks):
        arguments["enable_checkpointing"] = True
    arguments["callbacks"] = all_callbacks
    arguments["default_root_dir"] = _avoid_hpc_checkpoints(arguments["default_root_dir"])

    try:
        trainer = Trainer(**arguments)
    except (MisconfigurationException, ValueError, ImportError) as error:
        raise InputError(f"Invalid trainer settings: {error}") from error
    validate_device_settings(trainer)
    disable_sigterm_handler(trainer)
    return trainer


def _reject_unsupported_arguments(arguments: dict[str, Any]) -> None:
    """Raise ``InputError`` for Trainer ``arguments`` that the commands do not support."""
    for key, reason in UNSUPPORTED_ARGUMENTS.items():
        if arguments[key] != TRAINER_PARAMETERS[key].default:
            raise InputError(f"trainer.{key}={arguments[key]!r} is not supported: {reason}.")
    if arguments["limit_test_batches"] == 0:
        raise InputError("trainer.limit_test_batches cannot be 0. To evaluate only the validation rows, use validate.")
    for callback in ensure_list(arguments["callbacks"]):
        if isinstance(callback, BasePredictionWriter):
            name = type(callback).__name__
            raise InputError(f"trainer.callbacks cannot include {name}: no command calls Trainer.predict.")
    if any(isinstance(plugin, AsyncCheckpointIO) for plugin in ensure_list(arguments["plugins"])):
        raise InputError("trainer.plugins cannot include AsyncCheckpointIO: model.ckpt is replaced atomically.")


def validate_study_trainer(trainer: Trainer, trainer_config: dict[str, Any]) -> None:
    """Reject the settings that cannot work in a study, which trains each model group with a separate Trainer.

    Args:
        trainer: A Trainer created from ``trainer_config``.
        trainer_config: The study's trainer arguments, with the callbacks instantiated.
    """
    for callback in ensure_list(trainer_config["callbacks"]):
        for callback_class, reason in UNSUPPORTED_STUDY_CALLBACKS.items():
            if isinstance(callback, callback_class):
                raise InputError(f"In a study, trainer.callbacks cannot include {type(callback).__name__}: {reason}.")
    if trainer.checkpoint_callbacks:
        reason = UNSUPPORTED_STUDY_CALLBACKS[Checkpoint]
        raise InputError(f"In a study, trainer.enable_checkpointing must be false: {reason}.")
    if limits_evaluation_batches(trainer):
        raise InputError(
            "In a study, trainer.limit_val_batches, limit_test_batches and fast_dev_run must be unset: they would make "
            "a model depend on its group. For a quick study, lower trainer.max_epochs."
        )
    validate_fit_limits(trainer)


def instantiate_trainer_config(trainer_config: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of ``trainer_config`` with an instance in place of each class path."""
    return {key: instantiate_trainer_argument(key, value) for key, value in trainer_config.items()}


def instantiate_trainer_argument(key: str, value: Any) -> Any:
    """Instantiate the class paths in the value of the Trainer's argument ``key``."""
    try:
        return instantiate(TRAINER_PARAMETERS[key].annotation, value)
    except (MisconfigurationException, ValueError, ImportError) as error:
        raise InputError(f"Invalid trainer.{key}: {error}") from error


def _avoid_hpc_checkpoints(root_directory: str | Path | None) -> str | Path | None:
    """Return ``root_directory``, or under SLURM its first subdirectory ``affectnet/...`` without an HPC checkpoint."""
    if not SLURMEnvironment.detect():
        return root_directory
    directory = Path(root_directory or Path.cwd()).expanduser()
    while any(directory.glob(HPC_CHECKPOINT_PATTERN)):
        directory /= "affectnet"
    return directory


def limits_evaluation_batches(trainer: Trainer) -> bool:
    """Return whether validation or testing may skip rows. An integer limit counts batches, and 1.0 means all."""
    return any(isinstance(limit, int) or limit < 1 for limit in (trainer.limit_val_batches, trainer.limit_test_batches))


def run_on_devices[Result](trainer: Trainer, function: Callable[[], Result]) -> Result:
    """Launch the trainer's processes, call ``function`` in each, and return rank 0's result on every rank."""
    launcher = trainer.strategy.launcher

    def run_on_rank() -> Result:
        trainer.strategy.setup_environment()
        if isinstance(trainer.strategy, DDPStrategy):
            atexit.register(destroy_process_groups)
        try:
            with ExitStack() as exit_stack:
                if trainer.world_size > 1:
                    from affectnet.runtime.watchdog import RankWatchdog

                    exit_stack.enter_context(RankWatchdog())
                result = function()
                return run_on_all_ranks(lambda: result)[0]
        except MisconfigurationException as error:
            raise InputError(f"Invalid trainer settings: {error}") from error
        except SystemExit:
            if launcher:
                launcher.kill(signal.SIGTERM)
            raise

    cluster = get_cluster_environment(trainer)
    requeue_options = (cluster.requeue_signal, cluster.auto_requeue) if isinstance(cluster, SLURMEnvironment) else ()
    with requeue_on_signal(*requeue_options):
        return launcher.launch(run_on_rank, trainer=trainer) if launcher else run_on_rank()


@contextmanager
def command_context() -> Iterator[None]:
    """Configure logging, warnings and signal handlers for one command, and restore the caller's afterwards."""
    # Suppress Lightning's INFO logs, so that warnings about the data stay visible.
    levels = {logging.getLogger(name): logging.WARNING for name in ("lightning.pytorch", "lightning.fabric")}
    package_logger = logging.getLogger("affectnet")
    with ExitStack() as exit_stack:
        if not package_logger.hasHandlers():
            levels[package_logger] = package_logger.level or (logging.INFO if is_main_process() else logging.WARNING)
            handler = logging.StreamHandler()
            package_logger.addHandler(handler)
            exit_stack.callback(package_logger.removeHandler, handler)
        for logger, level in levels.items():
            exit_stack.callback(logger.setLevel, logger.level)
            logger.setLevel(level)

        exit_stack.enter_context(warnings.catch_warnings())
        disable_possible_user_warnings()
        warnings.filterwarnings("ignore", r".*isinstance\(treespec, LeafSpec\)")
        warnings.filterwarnings("ignore", ".*will run with no optimizer")  # LinearProbe has a closed-form solution.
        exit_stack.enter_context(exit_on_sigterm())
        exit_stack.enter_context(requeue_on_signal())
        try:
            yield
        except SystemExit as system_exit:
            if isinstance(system_exit.__context__, KeyboardInterrupt):  # Lightning turns Ctrl-C into a silent exit.
                raise KeyboardInterrupt from None
            raise
