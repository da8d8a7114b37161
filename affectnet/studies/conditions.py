"""The conditions of a study: its sets of model specs that share their data, model and trainer config."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

from affectnet.data.datamodule import AffectData
from affectnet.data.feature_store import FeatureStore
from affectnet.data.spec import EnsembleSpec, ModelSpec
from affectnet.data.validation import ValidatedCorpus
from affectnet.features.pipeline.config import get_trainable_layers
from affectnet.models.optimization import EpochSpec
from affectnet.training.backends import Backend, Workload

BYTES_PER_FEATURE_VALUE = 4


@dataclass(frozen=True, eq=False)
class ConditionData:
    """A summary of a condition's data, with which a study is planned while the features are not in memory.

    Attributes:
        load: Returns the DataModule with its features, which it may have to read from the cache again.
        ensemble_spec: The features, targets and fold seeds.
        fingerprint: A digest of the targets and inputs of all rows.
        epoch_specs: The structure of an epoch, by target.
        row_count: The number of rows in the feature matrix, including augmented copies.
        training_row_count: The mean number of training rows of a model.
        training_speaker_count: The mean number of training speakers of a model.
        is_reproducible: Whether another process would obtain the same data from the cache.
        trainable_layers: That argument of each trainable encoder.
    """

    load: Callable[[], AffectData]
    ensemble_spec: EnsembleSpec
    fingerprint: str
    epoch_specs: dict[str, EpochSpec]
    row_count: int
    training_row_count: float
    training_speaker_count: float
    is_reproducible: bool
    trainable_layers: dict[str, int | str]

    @classmethod
    def from_feature_store(cls, feature_store: FeatureStore, load: Callable[[], AffectData]) -> Self:
        """Summarize ``feature_store``. Every rank must call this, because they compute its statistics together."""
        feature_store.compute_statistics()
        corpus = feature_store.validated_corpus
        target_names = [target.name for target in feature_store.spec.targets]
        training_rows = [rows for name in target_names for rows in feature_store.get_row_indices(name, "train")]
        speaker_counts = [len(set(corpus.manifest.speaker_labels[rows]) - {""}) for rows in training_rows]
        # Another process would retry the failed rows of a preprocessing step, possibly with a different result.
        has_failures = any(derivation.failures for derivation in corpus.pipeline.derivations.values())
        return cls(
            load=load,
            ensemble_spec=feature_store.spec,
            fingerprint=corpus.compute_fingerprint(),
            epoch_specs={name: EpochSpec.from_corpus(corpus, name) for name in target_names},
            row_count=len(corpus.manifest.ids) * (1 + corpus.settings.augment.copies),
            training_row_count=sum(map(len, training_rows)) / len(training_rows),
            training_speaker_count=sum(speaker_counts) / len(training_rows),
            is_reproducible=not (corpus.settings.on_the_fly or has_failures),
            trainable_layers=get_trainable_layers(corpus.settings.features),
        )

    @property
    def feature_bytes(self) -> int:
        """The size of the feature matrix."""
        width = sum(feature.depth * feature.width for feature in self.ensemble_spec.features)
        return BYTES_PER_FEATURE_VALUE * self.row_count * width


@dataclass(frozen=True, eq=False)
class StudyCondition:
    """The model specs that may be trained in one group.

    Attributes:
        data: The data that they share.
        backend: The backend of their model.
        specs: The model specs.
        trainer_overrides: Overrides of the study's trainer config.
        overrides_by_setting: For each sweep setting among the specs, the values of ``backend.per_spec_keys``.
    """

    data: ConditionData
    backend: Backend
    specs: list[ModelSpec]
    trainer_overrides: dict[str, Any] = field(default_factory=dict)
    overrides_by_setting: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def trainable_layers(self) -> dict[str, int | str]:
        """That argument of each trainable encoder that is an input of some spec."""
        input_names = {name for spec in self.specs for name in spec.features}
        return {name: count for name, count in self.data.trainable_layers.items() if name in input_names}

    @property
    def workload(self) -> Workload:
        data = self.data
        return Workload(self.specs, data.ensemble_spec, data.epoch_specs, data.row_count, data.training_row_count)


@contextmanager
def suppress_notes() -> Iterator[None]:
    """Suppress the logged notes on the data, which every further validation of the same corpus would repeat."""
    logger = logging.getLogger(ValidatedCorpus.__module__)
    previous_level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
