"""The base class of the LightningModules: hyperparameters, validation of the data, and checkpoint metadata."""

import copy
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self, override

import pandas as pd
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from affectnet.data.datamodule import AffectData
from affectnet.data.datasets import Batch
from affectnet.data.spec import CheckpointMetadata, EnsembleSpec, FeatureSlice, FoldSeed
from affectnet.data.targets import Target
from affectnet.errors import InputError, raise_for_issues
from affectnet.features import Feature
from affectnet.features.pipeline.inputs import find_empty_columns
from affectnet.io.config.arguments import get_parameter_names
from affectnet.io.config.class_paths import strip_local_paths
from affectnet.io.manifest import select_input_columns
from affectnet.models.checkpoint_validation import (
    require_same_ensemble_spec,
    require_same_training,
)
from affectnet.models.custom_components import (
    COMPONENT_KEYS,
    add_metric_conventions,
    require_trusted_components,
    validate_target_kinds,
)
from affectnet.models.metrics import list_metric_names
from affectnet.models.objective import RowOutputs
from affectnet.models.optimization import DEFAULT_MAX_EPOCHS, EpochSpec
from affectnet.models.trainer_validation import (
    validate_device_settings,
    validate_monitors,
)
from affectnet.runs.checkpoints import (
    DATA_KEY,
    HALF_WIDTHS_KEY,
    METADATA_KEY,
    create_checkpoint_metadata,
    load_checkpoint,
    migrate_checkpoint,
    require_model_name,
)


class AffectModule(LightningModule):
    """A LightningModule that trains on an ``AffectData``, with one member for each fold and seed.

    The networks are built in ``setup`` or from a checkpoint, because their shapes depend on the data.

    Attributes:
        NAME: The name of the class in configs and checkpoints.
        CONFIG_KEYS: The constructor's parameters. Assigning to one, as in ``model.dropout = 0``, sets it for the next
            fit.
        DATA_DEFAULTS: The values that ``auto`` has in the ``data`` section for this class.
        ensemble_spec: The features, targets, folds and seeds of the networks.
        half_widths: The half-width of the prediction interval, by target name.
        calibrates_intervals: Whether a fit computes ``half_widths`` for each checkpoint and at its end.
    """

    NAME: ClassVar[str]
    CONFIG_KEYS: ClassVar[list[str]] = []
    DATA_DEFAULTS: ClassVar[Mapping[str, Any]] = {}

    ensemble_spec: EnsembleSpec
    component_fingerprints: str

    # Hyperparameters and state

    def _validate_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Validate the values of ``CONFIG_KEYS``, and return them in their serializable form."""
        raise NotImplementedError

    def _reset(self, settings: Mapping[str, Any]) -> None:
        """Set the hyperparameters, and discard all trained state."""
        self.hparams.update(self._validate_settings(settings))
        self.half_widths: dict[str, float] = {}
        self.calibrates_intervals = True
        self._requested_max_epochs: int | None = None
        self._stage = ""
        self._data_description: dict[str, Any] = {}
        self._input_columns = pd.DataFrame()

    def _list_trained_state(self) -> list[object]:
        """Return the large attributes that ``_reset`` discards."""
        raise NotImplementedError

    @override
    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.CONFIG_KEYS and not isinstance(value, nn.Module):
            self.hparams[name] = value
        super().__setattr__(name, value)

    @property
    def settings(self) -> dict[str, Any]:
        """The validated ``model`` section of a config."""
        return self._validate_settings({name: self.hparams[name] for name in self.CONFIG_KEYS})

    def clone_untrained(self, **overrides: Any) -> Self:
        """Return an untrained copy of this model, with ``overrides`` applied to its hyperparameters."""
        model = copy.deepcopy(self, memo={id(value): None for value in self._list_trained_state()})
        model._reset(self.settings | overrides)
        return model

    @property
    def member_count(self) -> int:
        """The number of members that have been built."""
        raise NotImplementedError

    @property
    def fold_seeds(self) -> tuple[FoldSeed, ...]:
        """The folds and seeds that have members."""
        return self.ensemble_spec.fold_seeds

    # Setup

    @LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: Trainer | None) -> None:
        """Attach ``trainer``. Lightning replaces ``max_epochs=None`` by 1000 before it calls any hook."""
        if trainer is not None and trainer is not self._trainer:
            self._requested_max_epochs = trainer.max_epochs
        if trainer is not None and trainer.state.fn == "fit" and trainer.max_epochs is None and trainer.max_steps == -1:
            trainer.fit_loop.max_epochs = self._get_default_max_epochs()
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]

    def _get_default_max_epochs(self) -> int:
        """Return the epoch limit for a Trainer that has neither ``max_epochs`` nor ``max_steps``."""
        return DEFAULT_MAX_EPOCHS

    @property
    def datamodule(self) -> AffectData:
        """The ``AffectData`` of the attached Trainer."""
        data = self.trainer.datamodule
        if not isinstance(data, AffectData):
            raise InputError(
                f"{self.NAME} requires an AffectData, as in trainer.fit(model, data), got datamodule={data!r}."
            )
        return data

    def add_source_features(self, data: AffectData) -> AffectData:
        """Return ``data``, or a copy with the features that ``init_from`` needs. ``affectnet.fit`` calls this."""
        return data

    def configure_data(self, data: AffectData, stage: str) -> bool:
        """Validate the Trainer and the data. ``AffectData`` calls this before it extracts features.

        Returns:
            False if the features depend on a checkpoint that has yet to be loaded.
        """
        validate_device_settings(self.trainer)
        if stage == "fit":
            self._validate_fit(data)
        elif stage != "validate" and not self.member_count:
            return False
        self.validate_data(data, stage)
        if stage == "fit":
            self._validate_monitors(data.validated_corpus.corpus.targets)
        return True

    def create_loader(self, data: AffectData, split: str) -> Iterable[Any]:
        """Return the batches of ``split``, which is "train", "val" or "test". ``AffectData`` calls this."""
        raise NotImplementedError

    def validate_trainer(self, trainer: Trainer) -> None:
        """Raise ``InputError`` for settings of ``trainer`` that would give wrong results with this model."""

    def _validate_fit(self, data: AffectData) -> None:
        self.validate_trainer(self.trainer)

    def _validate_monitors(self, targets: Sequence[Target]) -> None:
        validate_monitors(self.trainer, self.get_logged_metric_names(targets))

    def validate_data(self, data: AffectData, stage: str) -> None:
        """Read and validate the corpus for ``stage``, without extracting features.

        Args:
            data: The data module. A trained model imposes its classes, folds and seeds on it.
            stage: ``fit``, ``validate``, ``test`` or ``predict``.
        """
        metadata = None
        if self.member_count:
            metadata = CheckpointMetadata.from_description(self.ensemble_spec, self._data_description)
            trained_targets = [target.name for target in self.ensemble_spec.targets]
            if stage == "fit" and trained_targets != list(data.settings.targets):
                raise InputError(
                    f"The model was trained on {', '.join(trained_targets)}, but data.targets is "
                    f"{list(data.settings.targets)}. Create a new model for other targets."
                )
        validated = data.validate_corpus(stage, metadata, self.DATA_DEFAULTS)
        corpus = validated.corpus
        validate_target_kinds(self.hparams, corpus.targets)
        if validated.checkpoint:
            learned_columns = self._find_learned_columns()
            issues = find_empty_columns(corpus.manifest, validated.pipeline_config, corpus.inputs, learned_columns)
            raise_for_issues(issues)

    def _find_learned_columns(self) -> dict[str, set[str]]:
        """Return, by feature, the columns of the user's tables that had values in some member's training rows."""
        raise NotImplementedError

    @override
    def teardown(self, stage: str) -> None:
        self._stage = ""

    # Training

    @property
    def is_fitting(self) -> bool:
        """Whether the Trainer is in ``fit``, and past the sanity check."""
        return self.trainer.state.fn == "fit" and not self.trainer.sanity_checking

    @property
    def planned_epochs(self) -> int | None:
        """The maximum number of epochs of gradient descent in the current fit, or None if there is no limit."""
        return 0

    @property
    def progress_title(self) -> str:
        """The title of the current fit's progress bar."""
        return f"Training {self.member_count} models" if self.member_count > 1 else "Training 1 model"

    @property
    def is_resumable(self) -> bool:
        """Whether a checkpoint that is saved during the current fit could be evaluated and resumed."""
        return False

    @property
    def validation_selections(self) -> dict[str, dict[str, list[float]]]:
        """The values that validation selected for each member, by provenance key and target name."""
        return {}

    def get_decay_epochs(
        self, epoch_spec: EpochSpec, feature_slices: Sequence[FeatureSlice], max_epochs: int | None
    ) -> int | None:
        """Return the length of the linear learning rate decay for one target and its inputs, or None without one."""
        return None

    def get_logged_metric_names(self, targets: Sequence[Target]) -> list[str]:
        """Return the names of the metrics that a fit on ``targets`` logs."""
        names = []
        for target in targets:
            names += [f"val/{target.name}/{name}" for name in list_metric_names(target, self.hparams)]
            names.append(f"train/{target.name}/loss")
        return names

    @override
    def on_fit_start(self) -> None:
        self._data_description = self.datamodule.feature_store.description
        self.half_widths = {}

    def _update_half_widths(self) -> None:
        """Bring ``half_widths`` up to date with the weights that a checkpoint would store."""

    def iter_learned_weights(self) -> Iterator[tuple[str, int, int, str, str, int | None, float]]:
        """Yield ``(target, fold, repeat, kind, feature, layer, weight)`` for each modality weight and layer weight."""
        raise NotImplementedError

    # Evaluation and prediction

    @property
    def fold_outputs(self) -> dict[Target, list[RowOutputs]]:
        """Each target's outputs for each fold seed, in the latest validation or test epoch."""
        raise NotImplementedError

    def get_validation_scores(self) -> dict[str, float]:
        """Return each target's selection metric in the latest validation, by the names of the target and the metric."""
        raise NotImplementedError

    def _log_means(self, split: str, target: Target, metrics: Mapping[str, Tensor]) -> None:
        means = {f"{split}/{target.name}/{name}": float(values.mean()) for name, values in metrics.items()}
        self.log_dict(means, sync_dist=True)

    @override
    def on_predict_start(self) -> None:
        self._require_trained()
        target_names = [target.name for target in self.ensemble_spec.targets]
        manifest = self.datamodule.validated_corpus.manifest
        self._input_columns = select_input_columns(manifest, target_names).set_index("id")

    def _prepend_input_columns(self, predictions: pd.DataFrame, batch: Batch) -> pd.DataFrame:
        ids = self.datamodule.row_ids[batch.row_indices.cpu().numpy()]
        return pd.concat([self._input_columns.reindex(ids.tolist()).reset_index(), predictions], axis=1)

    def _require_trained(self) -> None:
        if not self.member_count:
            raise InputError(f"{self.NAME} is not trained. Fit it first, or pass ckpt_path.")

    # Checkpoints

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, trust: bool = False, **kwargs: Any) -> Self:
        """Load a model as ``LightningModule.load_from_checkpoint`` does, from any checkpoint format.

        Args:
            checkpoint_path: The checkpoint file.
            trust: Allow the checkpoint to import the custom components that it names, such as a loss or a head.
        """
        # Lightning calls the constructor before any hook, so the migrated hyperparameters are passed explicitly.
        checkpoint = load_checkpoint(checkpoint_path)
        require_model_name(checkpoint, cls.NAME)
        settings = checkpoint["hyper_parameters"]
        require_trusted_components(settings, [key for key in COMPONENT_KEYS if key not in kwargs], trust)
        if settings.get("metrics") and "metrics" not in kwargs:
            settings["metrics"] = add_metric_conventions(settings["metrics"])
        if not inspect.getfullargspec(cls.__init__).varkw:  # A subclass may fix some of the hyperparameters.
            settings = {name: value for name, value in settings.items() if name in get_parameter_names(cls)}
        return super().load_from_checkpoint(checkpoint_path, *args, **settings | kwargs)

    def restore(self, checkpoint: dict[str, Any], features: Mapping[str, Feature] | None = None) -> None:
        """Load the networks and the metadata of ``checkpoint``.

        Args:
            checkpoint: A checkpoint in any format.
            features: The features by name, from which pretrained weights are loaded. By default the checkpoint's.
        """
        migrate_checkpoint(checkpoint)
        require_model_name(checkpoint, self.NAME)
        self.half_widths = checkpoint[METADATA_KEY][HALF_WIDTHS_KEY]
        self._data_description = checkpoint[DATA_KEY]
        self._restore_networks(checkpoint, features)

    def _restore_networks(self, checkpoint: dict[str, Any], features: Mapping[str, Feature] | None) -> None:
        """Set ``ensemble_spec`` and ``component_fingerprints``, build the networks, and load their weights."""
        raise NotImplementedError

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._update_half_widths()
        checkpoint["hyper_parameters"] = strip_local_paths(checkpoint["hyper_parameters"])
        checkpoint[METADATA_KEY] = create_checkpoint_metadata(
            self.ensemble_spec.to_dict(), self.component_fingerprints, self.NAME, self.half_widths
        )
        checkpoint[DATA_KEY] = self._data_description

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if not self._stage:  # No Trainer is running.
            self.restore(checkpoint)
            return
        self.restore(checkpoint, self.datamodule.settings.features)
        self.validate_data(self.datamodule, self._stage)
        data_spec = self.datamodule.extract_features().spec
        require_same_ensemble_spec(self.ensemble_spec, data_spec)
        if self._stage == "fit":
            require_same_training(checkpoint, data_spec, self.component_fingerprints)
