"""Access to private attributes of Lightning's Trainer. Each function raises an error if its attribute is removed."""

from functools import partial

from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.plugins import ClusterEnvironment
from lightning.pytorch.strategies import DDPStrategy


def is_subprocess_ddp(trainer: Trainer) -> bool:
    """Return whether the strategy is DDP with one program for each rank, rather than spawned or forked processes."""
    return isinstance(trainer.strategy, DDPStrategy) and trainer.strategy._start_method == "popen"


def get_cluster_environment(trainer: Trainer) -> ClusterEnvironment:
    """Return the detected or configured environment. A single-device strategy does not expose it."""
    return trainer._accelerator_connector.cluster_environment


def validates_once_per_epoch(trainer: Trainer) -> bool:
    """Return whether ``val_check_interval`` is the whole epoch. The integer 1 means every batch, unlike 1.0."""
    if vars(trainer)["_val_check_time_interval"] is not None:
        return False
    return isinstance(trainer.val_check_interval, float) and trainer.val_check_interval == 1


def disable_sigterm_handler(trainer: Trainer) -> None:
    """Disable Lightning's SIGTERM handler, whose broadcast deadlocks the ranks. Other handlers stay installed."""
    connector = trainer._signal_connector
    assert callable(connector._sigterm_notifier_fn)
    vars(connector)["_sigterm_notifier_fn"] = lambda *_: None


def disable_prepare_data(datamodule: LightningDataModule) -> None:
    """Restore the default ``prepare_data`` on ``datamodule``, so that a Trainer skips the hook.

    Lightning runs an overridden hook inside a barrier of all ranks, even for a single-device Trainer. Ranks that run
    different numbers of independent Trainers would deadlock there.
    """
    vars(datamodule)["prepare_data"] = partial(LightningDataModule.prepare_data, datamodule)
