"""Validated, immutable snapshots of the ``data`` keys. ``AffectData`` documents the keys."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Required, Self, TypeAlias, TypedDict

import pandas as pd

from affectnet.data.augmentation import Augmentation
from affectnet.data.labels.columns import TARGET_KIND_NAMES, TargetKind
from affectnet.derive import Step
from affectnet.errors import InputError, suggest_choice
from affectnet.features import Columns, Feature
from affectnet.features.context import select_with_sources
from affectnet.features.pipeline.config import PipelineConfig, build_pipeline_config, get_trainable_encoders
from affectnet.features.vad.detection import AudioPreprocessingConfig, VadName
from affectnet.io.cache import digest_json
from affectnet.io.config.class_paths import instantiate
from affectnet.io.manifest import DIALOGUE, STANDARD_COLUMNS, TURN
from affectnet.io.manifest_options import (
    LabelMappings,
    ManifestOptions,
    RowFilters,
    ValueCodes,
    validate_manifest_options,
)
from affectnet.io.tables.table import InMemoryTable, TableSource, digest_table
from affectnet.runs.scopes import ALL_SUBSETS, OTHER_CORPORA

LEAVE_ONE_SPEAKER_OUT = "speaker"
# Names are written to results.csv, where + joins features and a spreadsheet would evaluate a leading = or @.
NAME_PATTERN = re.compile(r"\w[\w-]*")

if TYPE_CHECKING:
    PathOrFrame: TypeAlias = str | Path | pd.DataFrame
else:  # jsonargparse would offer to instantiate a DataFrame.
    PathOrFrame = Path
# By target, the column of vote counts for each class. YAML keys may be numbers.
VoteColumns = dict[str, dict[Any, str]]


class CorpusKeys(TypedDict, total=False):
    """One named entry of ``data.manifest``. A mapping extends the ``data`` key of the same name."""

    manifest: Required[PathOrFrame]
    test_only: bool
    columns: dict[str, str | None]
    sheet: str | int | None
    channel: int | str | None
    missing_values: ValueCodes
    real_values: ValueCodes
    audio_root: Path | None
    audio_path: str | None
    speaker_pattern: str | None
    relabel: LabelMappings
    where: RowFilters
    scales: dict[str, list[float]]
    raters: dict[str, list[str]]
    ratings: PathOrFrame | None
    votes: VoteColumns


@dataclass(frozen=True)
class CorpusSettings:
    """The keys that may differ between corpora, resolved for one corpus.

    The keys of ``scales`` and ``votes`` are case-folded. ``local_scales`` has the targets whose scale the corpus's
    entry in ``data.manifest`` specifies.
    """

    manifest: TableSource
    manifest_options: ManifestOptions
    test_only: bool
    scales: Mapping[str, list[float]]
    raters: Mapping[str, list[str]]
    ratings: TableSource | None
    votes: VoteColumns
    local_scales: frozenset[str]

    @classmethod
    def from_keys(cls, defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> Self:
        """Merge the ``overrides`` of one entry of ``data.manifest`` into the ``defaults`` of all corpora."""
        keys = _merge_corpus_keys(defaults, overrides)
        keys["audio_root"] = keys["audio_root"] and str(keys["audio_root"].absolute())
        for target, rater_columns in keys["raters"].items():
            if target in keys["relabel"]:  # A target's label mapping also applies to its raters.
                keys["relabel"] = dict.fromkeys(rater_columns, keys["relabel"][target]) | keys["relabel"]
        manifest_options = ManifestOptions.from_dict(keys)
        validate_manifest_options(manifest_options)
        return cls(
            manifest=keys["manifest"],
            manifest_options=manifest_options,
            test_only=keys["test_only"],
            scales={target.casefold(): bounds for target, bounds in keys["scales"].items()},
            raters=keys["raters"],
            ratings=keys["ratings"],
            votes={target.casefold(): _validate_votes(target, columns) for target, columns in keys["votes"].items()},
            local_scales=frozenset(map(str.casefold, overrides.get("scales", ()))),
        )

    def get_vote_columns(self, target: str) -> dict[str, str]:
        """Return the column of vote counts for each class of ``target``."""
        return self.votes.get(target.casefold(), {})

    @property
    def annotation_columns(self) -> list[str]:
        """The manifest columns that ``raters`` and ``votes`` name."""
        return [*chain(*self.raters.values()), *chain(*map(dict.values, self.votes.values()))]

    @property
    def is_long_format(self) -> bool:
        """Whether the manifest is also the ``ratings`` table, with one row for each rating."""
        if isinstance(self.manifest, InMemoryTable) and isinstance(self.ratings, InMemoryTable):
            return self.manifest.content == self.ratings.content
        if isinstance(self.manifest, Path) and isinstance(self.ratings, Path):
            return self.manifest.resolve() == self.ratings.resolve()
        return False

    def validate(self, used_columns: set[str]) -> None:
        """Raise an ``InputError`` for an invalid key. ``used_columns`` are the targets and the features' inputs."""
        options, standard_columns = self.manifest_options, (*STANDARD_COLUMNS, DIALOGUE, TURN)
        known_columns = {*standard_columns, *used_columns, *options.where, *options.relabel}
        # Any column may be renamed, so only a reversed or a misspelled mapping is an error.
        for name, source in options.columns.items():
            if name not in known_columns and (
                source in STANDARD_COLUMNS or get_close_matches(name, standard_columns, cutoff=0.8)
            ):
                raise InputError(
                    f"The keys of data.columns must be standard column names, as in {{audio: file}}, got {name!r} "
                    f"({suggest_choice(name, standard_columns)})."
                )
        if isinstance(options.channel, int) and options.channel < 1:
            raise InputError(f"data.channel counts from 1, got {options.channel}.")
        for target, bounds in self.scales.items():
            if len(bounds) != 2 or bounds[0] == bounds[1]:
                raise InputError(f"data.scales takes two different bounds, as in {{{target}: [1, 5]}}, got {bounds}.")
        for column in chain(*self.raters.values()):
            _validate_column_name(column)


@dataclass(frozen=True)
class DataSettings:
    """The arguments of ``AffectData`` at the start of a run."""

    manifest: TableSource | dict[str, Any]
    targets: list[str] | dict[str, TargetKind]
    features: dict[str, Feature]
    derive: dict[str, Step]
    folds: int | Literal["speaker"]
    seeds: int | Literal["auto"]
    batch_size: int | Literal["auto"]
    cache_dir: Path | None
    on_the_fly: bool
    augment: Augmentation
    skip_bad_rows: bool
    raters: dict[str, list[str]]
    columns: dict[str, str | None]
    sheet: str | int | None
    channel: int | str | None
    missing_values: ValueCodes
    real_values: ValueCodes
    allow_shared_audio: bool
    trusted_columns: list[str]
    audio_root: Path | None
    trim_pauses: bool
    normalize_level: bool
    vad: VadName
    audio_path: str | None
    speaker_pattern: str | None
    where: RowFilters
    relabel: LabelMappings
    other_labels: Literal["error", "drop"]
    scales: dict[str, list[float]]
    ratings: TableSource | None
    soft_labels: bool
    center: Literal["speaker", "corpus"] | None
    within_speakers: bool | Literal["auto"]
    train_fraction: float
    votes: VoteColumns
    inputs: list[str] | None

    def __post_init__(self) -> None:
        self._validate_operations()
        self._validate_targets()
        self._validate_ranges()
        operations = (*self.features.values(), *self.derive.values())
        input_columns = [operation.input for operation in operations if hasattr(operation, "input")]
        for corpus in self.corpora.values():
            corpus.validate({*self.target_kinds, *self.numeric_columns, *input_columns})
        self._validate_inputs()
        self._validate_augmentation()

    def _validate_operations(self) -> None:
        for key, operations, base_class, example in (
            ("features", self.features, Feature, "{'voice': OpenSmile()}"),
            ("derive", self.derive, Step, "{'asr': Whisper()}"),
        ):
            if not isinstance(operations, dict) or not all(isinstance(op, base_class) for op in operations.values()):
                raise InputError(f"data.{key} must map names to instances, as in {example}, got {operations!r}.")
            for name in operations:
                if not NAME_PATTERN.fullmatch(name):
                    raise InputError(f"A name in data.{key} may contain only letters, digits, _ and -, got {name!r}.")

    def _validate_targets(self) -> None:
        for name, kind in self.target_kinds.items():
            if isinstance(kind, str) and kind not in TARGET_KIND_NAMES:
                suggestion = suggest_choice(kind, TARGET_KIND_NAMES)
                raise InputError(f"In data.targets, {name} cannot be {kind!r} ({suggestion}).")
            if any(isinstance(label, bool) for label in kind):
                raise InputError(
                    f"data.targets.{name} has boolean classes, got {kind}. YAML reads yes, no, on and off as booleans. "
                    "Put them in quotes."
                )
            _validate_column_name(name)

    def _validate_ranges(self) -> None:
        for key, value, minimum in (
            ("folds", self.folds, 2),
            ("seeds", self.seeds, 1),
            ("batch_size", self.batch_size, 2),
        ):
            if not isinstance(value, str) and value < minimum:
                raise InputError(f"data.{key} must be at least {minimum}, got {value}.")
        if not 0 < self.train_fraction <= 1:
            raise InputError(f"data.train_fraction must be above 0 and at most 1, got {self.train_fraction}.")

    def _validate_inputs(self) -> None:
        if self.inputs is None:
            return
        if not self.inputs or len(set(self.inputs)) < len(self.inputs):
            raise InputError(f"data.inputs must name one or more features, each once, got {self.inputs}.")
        for name in self.inputs:
            if name not in self.features:
                suggestion = suggest_choice(name, self.features)
                raise InputError(f"data.inputs names {name!r}, which is not in data.features ({suggestion}).")
        for name in get_trainable_encoders(self.features):
            if name not in self.inputs:
                raise InputError(f"The feature {name!r} has trainable_layers, so data.inputs must name it.")

    def _validate_augmentation(self) -> None:
        augment = self.augment
        if augment.copies and self.normalize_level and not replace(augment, gain=None, copies=0).enabled:
            raise InputError(
                f"data.normalize_level would undo data.augment.gain {augment.gain}, which is the only transform of "
                "the copies. Add another transform to data.augment, or remove gain."
            )
        if self.on_the_fly and augment.copies:
            self.require_feature_augmentation()

    def require_operations(self) -> None:
        """Raise ``InputError`` without any feature or step. The constructor allows that for ``model.init_from``."""
        if not self.features and not self.derive:
            raise InputError("data.features needs at least one entry.")

    def require_feature_augmentation(self) -> None:
        """Raise ``InputError`` unless ``augment`` applies to the pooled features. EndToEndModel does not need that."""
        if self.augment.enabled and self.on_the_fly == bool(self.augment.copies):
            raise InputError(
                "data.augment needs exactly one of data.augment.copies, which are extracted once, and data.on_the_fly, "
                f"which augments in every step and is far slower. Got copies={self.augment.copies} and "
                f"on_the_fly={self.on_the_fly}."
            )

    @property
    def input_features(self) -> tuple[str, ...]:
        """The names of the features that the model reads."""
        return tuple(self.features if self.inputs is None else self.inputs)

    @property
    def target_kinds(self) -> dict[str, TargetKind]:
        """The declared kind of each target, by name."""
        return self.targets if isinstance(self.targets, dict) else dict.fromkeys(self.targets, "auto")

    @property
    def numeric_columns(self) -> list[str]:
        """The manifest columns that the ``Columns`` features read."""
        return [name for feature in self.features.values() if isinstance(feature, Columns) for name in feature.names]

    @property
    def vote_columns(self) -> dict[str, list[str]]:
        """By target, its columns of vote counts in any corpus."""
        return {
            target: [name for corpus in self.corpora.values() for name in corpus.get_vote_columns(target).values()]
            for target in self.target_kinds
        }

    @cached_property
    def corpus_defaults(self) -> CorpusSettings:
        """The settings of a corpus that overrides no key."""
        return CorpusSettings.from_keys(self._default_corpus_keys, {})

    @cached_property
    def corpora(self) -> dict[str, CorpusSettings]:
        """The settings of each corpus by name. A single unnamed manifest has the name ""."""
        if not isinstance(self.manifest, dict):
            return {"": self.corpus_defaults}
        entries = {
            name: entry if isinstance(entry, dict) else {"manifest": entry} for name, entry in self.manifest.items()
        }
        return {name: CorpusSettings.from_keys(self._default_corpus_keys, entry) for name, entry in entries.items()}

    @property
    def _default_corpus_keys(self) -> dict[str, Any]:
        shared_keys = (key for key in CorpusKeys.__annotations__ if key != "test_only")
        return {key: getattr(self, key) for key in shared_keys} | {"test_only": False}

    @property
    def dataframes(self) -> list[InMemoryTable]:
        """The manifests and ratings tables that were passed as DataFrames."""
        tables = (table for corpus in self.corpora.values() for table in (corpus.manifest, corpus.ratings))
        return [table for table in tables if isinstance(table, InMemoryTable)]

    @property
    def manifest_digest(self) -> str:
        digests = {name: digest_table(corpus.manifest) for name, corpus in self.corpora.items()}
        return digests.get("") or digest_json(digests)

    @cached_property
    def pipeline_config(self) -> PipelineConfig:
        """The pipeline of all features. Without features, which only ``extract`` allows, it has all the steps."""
        preprocessing = AudioPreprocessingConfig(self.trim_pauses, self.normalize_level, self.vad)
        extra_steps = () if self.features else self.derive
        return build_pipeline_config(self.features, self.derive, preprocessing, extra_steps=extra_steps)

    @cached_property
    def model_pipeline_config(self) -> PipelineConfig:
        """The pipeline of the model's inputs, including the source feature of each Context among them."""
        config = self.pipeline_config  # Building it validates the sources.
        if self.inputs is None:
            return config
        features = select_with_sources(self.inputs, self.features)
        return build_pipeline_config(features, self.derive, config.audio_preprocessing)


def instantiate_operations(keys: dict[str, Any]) -> dict[str, Any]:
    """Return the ``data`` section of a config, with its features and steps instantiated."""
    annotations = {"features": dict[str, Feature], "derive": dict[str, Step]}
    return keys | {key: instantiate(annotation, keys[key]) for key, annotation in annotations.items() if key in keys}


def coerce_table_source(table: Any, label: str = "") -> Any:
    """Convert a string to a ``Path``, and a DataFrame to an ``InMemoryTable`` that messages call by ``label``."""
    if isinstance(table, pd.DataFrame):
        return InMemoryTable.from_frame(table, f"DataFrame {label}".strip())
    return Path(table).expanduser() if isinstance(table, str) else table


def coerce_named_manifests(entries: Mapping[str, Any], audio_root: Path | None) -> dict[str, Any]:
    """Validate the entries of ``data.manifest``, and coerce their paths and DataFrames."""
    if not entries:
        raise InputError("data.manifest names no corpus. Give a path, or names with paths, as in {emodb: emodb.csv}.")
    manifests: dict[str, Any] = {}
    for name, entry in entries.items():
        is_valid_name = isinstance(name, str) and NAME_PATTERN.fullmatch(name)
        if not is_valid_name or name in {ALL_SUBSETS, OTHER_CORPORA} or name.lower() in map(str.lower, manifests):
            raise InputError(
                f"Invalid corpus name {name!r} in data.manifest. Use a unique name of letters, digits, _ and -, other "
                "than all and others. Put a number in quotes."
            )
        keys = _coerce_corpus_keys(name, entry if isinstance(entry, Mapping) else {"manifest": entry})
        if isinstance(keys["manifest"], InMemoryTable):
            # The table is saved in the run directory, which must not become the root of its relative paths.
            keys["audio_root"] = keys.get("audio_root") or audio_root or Path.cwd()
        manifests[name] = keys if len(keys) > 1 else keys["manifest"]
    return manifests


def _coerce_corpus_keys(name: str, keys: Mapping[str, Any]) -> dict[str, Any]:
    for key in keys:
        if key not in CorpusKeys.__annotations__:
            suggestion = suggest_choice(key, CorpusKeys.__annotations__)
            raise InputError(f"data.manifest.{name} has no key {key!r} ({suggestion}).")
    if "manifest" not in keys:
        raise InputError(f"data.manifest.{name} needs the path of its table, under the key manifest.")
    labels = {"manifest": name, "ratings": f"of {name}'s ratings", "audio_root": ""}
    return {key: coerce_table_source(value, labels[key]) if key in labels else value for key, value in keys.items()}


def _merge_corpus_keys(defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merge mappings one level deep, and ``relabel`` two levels deep. Other overrides replace their default."""
    merged = {**defaults, **overrides}
    for key, value in overrides.items():
        if isinstance(value, dict) and isinstance(defaults.get(key), dict):
            merged[key] = defaults[key] | value
            if key == "relabel":
                for column in value.keys() & defaults[key].keys():
                    merged[key][column] = defaults[key][column] | value[column]
    return merged


def _validate_votes(target: str, columns: Any) -> dict[str, str]:
    """Return one target's entry of ``data.votes``, with its classes as strings."""
    is_mapping = isinstance(columns, Mapping) and all(isinstance(name, str) for name in columns.values())
    if not is_mapping or len(columns) == 1:
        raise InputError(
            f"data.votes.{target} must map two or more classes to their columns, as in {{anger: votes_anger, fear: "
            f"votes_fear}}, got {columns!r}."
        )
    if any(label is None or isinstance(label, bool) for label in columns):
        raise InputError(f"YAML reads yes, no, on, off and null as other values. Quote them in data.votes.{target}.")
    if len({name.casefold() for name in columns.values()}) < len(columns):
        raise InputError(f"data.votes.{target} needs a different column for each class, got {columns!r}.")
    return {str(label): name for label, name in columns.items()}


def _validate_column_name(column: str) -> None:
    """Reject a name that a spreadsheet could evaluate as a formula when it opens the result tables."""
    if not re.match(r"\w", column):
        raise InputError(f"Rename the column {column!r} to start with a letter or digit.")
