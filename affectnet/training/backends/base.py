"""The interface of a training backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from lightning.pytorch import Callback, Trainer

from affectnet.data.datamodule import AffectData
from affectnet.data.feature_store import FeatureStore
from affectnet.data.spec import EnsembleSpec, FoldSeed, ModelGroup, ModelSpec
from affectnet.evaluation.run_tables import ModelTables
from affectnet.models.module import AffectModule
from affectnet.models.optimization import EpochSpec

# Takes overrides of the run's trainer config, and additional callbacks.
type TrainerFactory = Callable[[dict[str, Any], list[Callback]], Trainer]

EVALUATION_SPLITS = ("val", "test")


class Workload(NamedTuple):
    """The model specs of a study that share their data and config, with the sizes that determine their cost.

    Attributes:
        specs: The model specs to train.
        ensemble_spec: The features, targets and fold seeds.
        epoch_specs: The structure of an epoch, by target.
        row_count: The number of rows in the feature matrix.
        training_row_count: The mean number of training rows of a model.
    """

    specs: Sequence[ModelSpec]
    ensemble_spec: EnsembleSpec
    epoch_specs: Mapping[str, EpochSpec]
    row_count: int
    training_row_count: float


class GroupPlan(NamedTuple):
    """The arguments of one call to ``train_group``, with a ``cost`` that is proportional to its duration."""

    group: ModelGroup
    fold_seed_batches: tuple[tuple[FoldSeed, ...], ...]
    cost: float


class SpecResult(NamedTuple):
    """The results, predictions and validation curve of one model spec of a study."""

    spec: ModelSpec
    tables: ModelTables
    curve: list[dict[str, Any]]


@dataclass(frozen=True)
class GroupContext:
    """The resources that a study provides for training one model group.

    Attributes:
        device: The device of this process.
        create_trainer: Creates a single-device Trainer with the study's config.
        get_checkpoint_path: Returns the path from which a group's batch of fold seeds resumes.
        on_progress: Receives the fraction of one batch of fold seeds that has just been completed.
        overrides_by_setting: The hyperparameter overrides of each sweep setting in the group.
    """

    device: torch.device
    create_trainer: TrainerFactory
    get_checkpoint_path: Callable[[ModelGroup, Sequence[FoldSeed]], Path]
    on_progress: Callable[[float], None]
    overrides_by_setting: Mapping[str, dict[str, Any]]


class Backend(ABC):
    """A training algorithm for one family of models. No other code depends on a model's type.

    Args:
        model: The model that ``fit`` trains in place, and whose hyperparameters ``train_group`` uses.
    """

    # Stored in a run's provenance.
    name: ClassVar[str]
    # Whether the targets share weights, so that the result for one depends on the others.
    trains_targets_jointly: ClassVar[bool] = False
    # Whether it can train a model spec on a single layer of a feature, as the command `layers` needs.
    supports_layer_specs: ClassVar[bool] = True

    def __init__(self, model: AffectModule) -> None:
        self.model = model

    def fit(
        self, trainer: Trainer, data: AffectData, ckpt_path: Path | None, create_trainer: Callable[[], Trainer]
    ) -> None:
        """Train the model on every fold and seed, and leave it with its best weights. Every rank must call this.

        Args:
            trainer: The run's Trainer, with the user's callbacks and loggers.
            data: The corpus, features and folds.
            ckpt_path: A checkpoint to resume from, which the model has already restored.
            create_trainer: Creates another Trainer like ``trainer``.
        """
        trainer.fit(self.model, data, ckpt_path=ckpt_path, weights_only=True)

    def estimate_seconds(
        self,
        load_data: Callable[[], AffectData],
        specs: Sequence[ModelSpec],
        device: torch.device,
        max_epochs: int | None,
    ) -> float:
        """Estimate the time that encoders need on one device to train and evaluate ``specs``. It is 0 without any."""
        return 0.0

    def describe_training(self, store: FeatureStore, max_epochs: int | None) -> dict[str, Any]:
        """Return the provenance keys that the methods section of this backend needs, beyond the common ones."""
        return {}

    @abstractmethod
    def plan_groups(
        self, workload: Workload, device: torch.device, process_count: int, max_epochs: int | None
    ) -> list[GroupPlan]:
        """Partition a study's model specs into groups for ``train_group``.

        Args:
            workload: The model specs, and the sizes of their data.
            device: The device whose memory limits the size of a group.
            process_count: The number of processes over which to balance the groups.
            max_epochs: The value of ``trainer.max_epochs``.
        """

    @abstractmethod
    def train_group(
        self,
        data: AffectData,
        group: ModelGroup,
        fold_seed_batches: Sequence[tuple[FoldSeed, ...]],
        context: GroupContext,
    ) -> Iterator[SpecResult]:
        """Train and evaluate the model specs of a study's ``group``, one batch of fold seeds at a time.

        The caller must store each result before it requests the next, as exhausting the iterator deletes the group's
        checkpoints.
        """

    @property
    def per_spec_keys(self) -> tuple[str, ...]:
        """The hyperparameters that may differ between the model specs of one group."""
        return ()

    @property
    def schedule_key(self) -> Hashable:
        """A value that the specs of one group must share, and that can change with the ``per_spec_keys``."""
        return None

    def check_study_support(self) -> None:  # noqa: B027
        """Raise ``InputError`` if ``train_group`` cannot train the model."""
