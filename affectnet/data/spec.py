"""The specification of an ensemble, which the data passes to the model and a checkpoint stores.

A ``ModelSpec`` predicts one target from some features, and a ``FoldSeed`` is one fold with one seed. A *member* is the
network that learns one ``ModelSpec`` on one ``FoldSeed``. A ``ModelGroup`` holds the specs whose networks have the same
target and shape, so that they train in one batched product. Its members are ordered by spec, and then by fold seed.

The string keys in ``to_dict`` and ``from_dict`` are the checkpoint format. They do not follow renamed attributes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from affectnet.data.targets import Target, make_target
from affectnet.errors import InputError
from affectnet.features.base import NO_LAYER, FeatureShape
from affectnet.features.pipeline.config import PipelineConfig, serialize_components
from affectnet.features.vad.detection import AudioPreprocessingConfig
from affectnet.runs.migrations import recover_feature_fingerprint
from affectnet.runs.schemas import AUDIO_PREPROCESSING_KEY, PIPELINE_KEY
from affectnet.runs.scopes import HELD_OUT, SETTING, TRAINED_ON

# The independent random streams of a member.
WEIGHT_INIT_STREAM, BATCH_ORDER_STREAM, DROPOUT_STREAM, AUGMENTATION_STREAM = range(1, 5)


class TrainingSet(NamedTuple):
    """A training set of ``transfer``: one corpus, or all corpora except ``held_out``. It is empty in other commands."""

    trained_on: str = ""
    held_out: str = ""

    def to_dict(self) -> dict[str, str]:
        return {TRAINED_ON: self.trained_on, HELD_OUT: self.held_out}


@dataclass(frozen=True)
class ModelSpec:
    """The target and the inputs of one model.

    Attributes:
        target: The name of the target.
        features: The names of the input features.
        layer: The only encoder layer to read, in a layer study.
        trained_on: The training corpus, in a cross-corpus study.
        held_out: The corpus that is excluded from training, in a cross-corpus study.
        setting: The name of the hyperparameter combination, in a sweep.
    """

    target: str
    features: tuple[str, ...]
    layer: int | None = None
    trained_on: str = ""
    held_out: str = ""
    setting: str = ""

    @property
    def training_set(self) -> TrainingSet:
        return TrainingSet(self.trained_on, self.held_out)

    def to_dict(self) -> dict[str, Any]:
        return {
            "target": self.target,
            "features": self.features,
            "layer": self.layer,
            "trained_on": self.trained_on,
            "held_out": self.held_out,
            "setting": self.setting,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        return cls(
            target=stored["target"],
            features=tuple(stored["features"]),
            layer=stored["layer"],
            trained_on=stored["trained_on"],
            held_out=stored["held_out"],
            setting=stored["setting"],
        )


type ModelGroup = tuple[ModelSpec, ...]


@dataclass(frozen=True)
class FoldSeed:
    """The seed of a member's initial weights, batch order and dropout.

    It does not depend on the ``ModelSpec``, so models are compared under common random numbers.

    Attributes:
        seed: The run's global seed.
        fold: The fold's number.
        repeat: The index of this model among the fold's ``data.seeds`` models.
    """

    seed: int
    fold: int
    repeat: int

    def get_entropy(self, stream: int, *counters: int) -> list[int]:
        """Return the entropy for a random generator of ``stream``, at ``counters`` such as the epoch and the step."""
        return [stream, self.seed, self.fold, self.repeat, *counters]

    def to_dict(self) -> dict[str, int]:
        return {"seed": self.seed, "fold": self.fold, "repeat": self.repeat}

    @classmethod
    def from_dict(cls, stored: Mapping[str, int]) -> Self:
        return cls(seed=stored["seed"], fold=stored["fold"], repeat=stored["repeat"])


@dataclass(frozen=True, eq=False)
class FeatureSlice:
    """The part of one feature that a model reads: ``depth * width`` ``columns`` of the feature matrix."""

    feature: FeatureShape
    depth: int
    width: int
    columns: np.ndarray


@dataclass(frozen=True)
class TrainingDigests:
    """Digests of the training and validation rows, by which ``test`` detects leakage without storing the rows.

    Each attribute is a serialized set, which is empty if the rows have no such input.
    """

    speakers: str = ""
    ids: str = ""
    rows: str = ""
    audio_intervals: str = ""
    audio_fingerprints: str = ""
    features: str = ""


@dataclass(frozen=True)
class EnsembleSpec:
    """The features, targets and members of an ensemble.

    Only the first five attributes take part in comparisons, as a checkpoint can be evaluated where the others differ.

    Attributes:
        features: The blocks of the feature matrix, in order.
        targets: The targets.
        fold_seeds: The fold and seed of each member of a model.
        model_groups: The models, grouped by the batched network that trains them.
        split_fingerprint: A digest of the rows that each fold trains, validates and tests on.
        training_fingerprint: A digest of everything that the training and validation rows contribute to training.
        training_digests: The digests for leakage detection.
        custom_code_digests: The space-separated digests of custom extractors and steps.
        groups_duplicates: Whether the folds keep duplicate audio in one partition.
        detects_near_duplicates: Whether that includes near duplicates.
    """

    features: tuple[FeatureShape, ...]
    targets: tuple[Target, ...]
    fold_seeds: tuple[FoldSeed, ...]
    model_groups: tuple[ModelGroup, ...]
    split_fingerprint: str
    training_fingerprint: str = field(default="", compare=False)
    training_digests: TrainingDigests = field(default=TrainingDigests(), compare=False)
    custom_code_digests: str = field(default="", compare=False)
    groups_duplicates: bool = field(default=False, compare=False)
    detects_near_duplicates: bool = field(default=False, compare=False)

    def is_same_training(self, other: "EnsembleSpec") -> bool:
        """Return whether ``other`` describes the same ensemble on the same training data."""
        return self == other and self.training_fingerprint == other.training_fingerprint

    @property
    def model_specs(self) -> list[ModelSpec]:
        """The models of all groups."""
        return [model for group in self.model_groups for model in group]

    @property
    def input_names(self) -> set[str]:
        """The names of the features that any model reads."""
        return {name for model in self.model_specs for name in model.features}

    def get_target(self, name: str) -> Target:
        return next(target for target in self.targets if target.name == name)

    def get_feature_slices(self, model: ModelSpec) -> list[FeatureSlice]:
        """Return the inputs of ``model``. They exclude a table column with the name of its target."""
        slices, offset = {}, 0
        for feature in self.features:
            indices = offset + np.arange(feature.depth * feature.width).reshape(feature.depth, feature.width)
            offset += indices.size
            if feature.name not in model.features:
                continue
            if model.layer is not None:
                indices = indices[[model.layer]]
            if feature.is_user_table:
                indices = indices[:, [column.casefold() != model.target.casefold() for column in feature.columns]]
            if indices.size:
                slices[feature.name] = FeatureSlice(feature, indices.shape[0], indices.shape[1], indices.ravel())
        return [slices[name] for name in model.features if name in slices]

    def get_column_indices(self, model: ModelSpec) -> np.ndarray:
        """Return the columns of the feature matrix that ``model`` reads."""
        return np.concatenate([feature_slice.columns for feature_slice in self.get_feature_slices(model)])

    def concatenate_features(self, features: Tensor | Mapping[str, Tensor]) -> Tensor:
        """Return the feature matrix [rows, total width], given that matrix or a tensor [rows, ...] for each feature."""
        widths = {feature.name: feature.depth * feature.width for feature in self.features}
        if isinstance(features, Tensor) and features.shape[1:] == (sum(widths.values()),):
            return features.float()
        if isinstance(features, Mapping) and all(name in features for name in widths):
            blocks = [torch.as_tensor(features[name]).flatten(1) for name in widths]
            if [block.shape[1] for block in blocks] == list(widths.values()):
                return torch.cat(blocks, dim=1).float()
        raise InputError(
            f"`features` must map each feature name to a tensor [rows, width], with the widths {widths}, or be their "
            "concatenation. The batches of data.predict_dataloader() have that mapping as `features`."
        )

    def create_model_spec(self, target: str, features: tuple[str, ...]) -> ModelSpec:
        """Return the spec for ``target``, without the ``features`` whose only column is that target."""
        slices = self.get_feature_slices(ModelSpec(target, features))
        return ModelSpec(target, tuple(feature_slice.feature.name for feature_slice in slices))

    def get_table_keys(self, model: ModelSpec) -> dict[str, str]:
        """Return the values that identify ``model`` in the result tables, by column."""
        if model.layer is None:
            layers = [feature_slice.feature.layer for feature_slice in self.get_feature_slices(model)]
            layers = [layer for layer in layers if layer != NO_LAYER]
            layer = "+".join(layers[:1] if len(set(layers)) == 1 else layers) or NO_LAYER
        else:
            layer = str(model.layer)
        keys = {"features": "+".join(model.features), "layer": layer}
        if model.setting:
            keys[SETTING] = model.setting
        keys["target"] = model.target
        if model.trained_on:
            keys |= model.training_set.to_dict()
        return keys

    def drop_training_digests(self) -> Self:
        """Return a copy that contains no digest of a training row, for an export."""
        return replace(self, training_digests=TrainingDigests())

    def to_dict(self) -> dict[str, Any]:
        """Serialize to built-in types, so that a checkpoint loads with ``weights_only``."""
        digests = self.training_digests
        return {
            "features": tuple(feature.to_dict() for feature in self.features),
            "targets": tuple({"name": target.name, "classes": target.classes} for target in self.targets),
            "draws": tuple(fold_seed.to_dict() for fold_seed in self.fold_seeds),
            "stacks": tuple(tuple(model.to_dict() for model in group) for group in self.model_groups),
            "split_fingerprint": self.split_fingerprint,
            "training_fingerprint": self.training_fingerprint,
            "seen_speakers": digests.speakers,
            "seen_ids": digests.ids,
            "seen_rows": digests.rows,
            "seen_audio": digests.audio_intervals,
            "own_code": self.custom_code_digests,
            "guarded": self.groups_duplicates,
            "seen_landmarks": digests.audio_fingerprints,
            "seen_features": digests.features,
            "detects_near_duplicates": self.detects_near_duplicates,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Deserialize the output of ``to_dict``. An older format must have been migrated."""
        return cls(
            features=tuple(FeatureShape.from_dict(feature) for feature in stored["features"]),
            targets=tuple(make_target(target["name"], target["classes"]) for target in stored["targets"]),
            fold_seeds=tuple(FoldSeed.from_dict(fold_seed) for fold_seed in stored["draws"]),
            model_groups=tuple(tuple(ModelSpec.from_dict(model) for model in group) for group in stored["stacks"]),
            split_fingerprint=stored["split_fingerprint"],
            training_fingerprint=stored["training_fingerprint"],
            training_digests=TrainingDigests(
                speakers=stored["seen_speakers"],
                ids=stored["seen_ids"],
                rows=stored["seen_rows"],
                audio_intervals=stored["seen_audio"],
                audio_fingerprints=stored["seen_landmarks"],
                features=stored["seen_features"],
            ),
            custom_code_digests=stored["own_code"],
            groups_duplicates=stored["guarded"],
            detects_near_duplicates=stored["detects_near_duplicates"],
        )


class CenteringStatistics(NamedTuple):
    """The training statistics of speaker or corpus normalisation.

    Attributes:
        by: The value of ``data.center``.
        mean: The training mean of each column, onto which every group is shifted.
        robust_columns: The columns in which a group's mean excludes outliers.
    """

    by: Literal["speaker", "corpus"]
    mean: list[float]
    robust_columns: Sequence[int]

    def to_dict(self) -> dict[str, Any]:
        return {"by": self.by, "mean": self.mean, "robust_columns": self.robust_columns}

    @classmethod
    def from_description(cls, description: Mapping[str, Any]) -> Self | None:
        """Read the statistics from a checkpoint's data description, or return None if the model uses no centring."""
        stored = description["center"]
        return cls(stored["by"], stored["mean"], stored["robust_columns"]) if stored else None


@dataclass(frozen=True, eq=False)
class CheckpointMetadata:
    """What the DataModule needs to reproduce the inputs and the folds of a trained model."""

    spec: EnsembleSpec
    manifest_digest: str
    preprocessing: AudioPreprocessingConfig
    centering: CenteringStatistics | None
    serialized_components: str

    @classmethod
    def from_description(cls, spec: EnsembleSpec, description: Mapping[str, Any]) -> Self:
        """Combine ``spec`` with a checkpoint's data description, which ``FeatureStore.description`` creates."""
        preprocessing = AudioPreprocessingConfig.from_dict(description[AUDIO_PREPROCESSING_KEY])
        centering = CenteringStatistics.from_description(description)
        return cls(spec, description["manifest"], preprocessing, centering, description[PIPELINE_KEY])

    def recover_fingerprints(self, shapes: Sequence[FeatureShape], config: PipelineConfig) -> tuple[FeatureShape, ...]:
        """Return the current ``shapes``, with the checkpoint's fingerprints where those cannot be recomputed."""
        stored_fingerprints = {shape.name: shape.fingerprint for shape in self.spec.features}
        recipes = self.serialized_components, serialize_components(config)
        recovered = []
        for shape in shapes:
            stored_fingerprint = stored_fingerprints.get(shape.name, "")
            fingerprint = recover_feature_fingerprint(shape.name, stored_fingerprint, shape.fingerprint, *recipes)
            recovered.append(replace(shape, fingerprint=fingerprint))
        return tuple(recovered)


def are_aligned_blocks(column_sets: Sequence[np.ndarray], column_count: int) -> bool:
    """Return whether a matrix of ``column_count`` columns divides into equal blocks, and each column set is one block.

    Models with such inputs read a view of the matrix, and need no copy.

    >>> are_aligned_blocks([np.arange(4, 8), np.arange(4)], 12), are_aligned_blocks([np.arange(1, 5)], 12)
    (True, False)
    """
    width = len(column_sets[0])
    return column_count % width == 0 and all(
        np.array_equal(columns, columns[0] // width * width + np.arange(width)) for columns in column_sets
    )
