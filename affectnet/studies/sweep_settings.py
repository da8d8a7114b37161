"""The settings of a sweep: the combinations of ``study.vary``, and the data and conditions that they lead to."""

import copy
import json
import math
import random
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from affectnet.data.datamodule import AffectData
from affectnet.data.settings import instantiate_operations
from affectnet.data.sources import MAX_IN_MEMORY_BYTES
from affectnet.data.validation import ValidatedCorpus
from affectnet.errors import InputError, suggest_choice
from affectnet.io.config.arguments import get_parameter_names
from affectnet.io.config.class_paths import serialize
from affectnet.models.module import AffectModule
from affectnet.runs.study import Study
from affectnet.studies.conditions import ConditionData, StudyCondition, suppress_notes
from affectnet.training.backends import get_backend

MAX_SETTINGS = 1000
# Settings are sampled by their index in the grid, which must fit in an int64.
MAX_GRID_SIZE = 2**62
# The trainer keys that a sweep can vary, with the types of their values.
TRAINER_KEY_TYPES: dict[str, Any] = {
    "trainer.max_epochs": int,
    "trainer.gradient_clip_val": float | int | None,
    "trainer.precision": str | int,
}
# These keys determine the test rows and the metrics, which all settings must share.
FIXED_KEYS = ("data.manifest", "data.ratings", "data.targets", "data.folds", "model.metrics")


@dataclass(frozen=True)
class Setting:
    """One point of a sweep's grid. ``values`` maps each varied dotted key to its value."""

    values: dict[str, Any]

    @property
    def name(self) -> str:
        """The label in the column ``setting`` of the run's tables."""
        return _format_assignments(self.values)

    @property
    def data_key(self) -> str:
        """A key that is equal for settings with the same data, and empty if the setting overrides no data key."""
        return _format_assignments(self.get_overrides("data"))

    def get_overrides(self, section: str) -> dict[str, Any]:
        """Return the values for ``data``, ``model`` or ``trainer``, by key without that prefix."""
        prefix = f"{section}."
        return {key.removeprefix(prefix): value for key, value in self.values.items() if key.startswith(prefix)}

    def apply_to_model(self, model: AffectModule) -> AffectModule:
        """Return an untrained copy of ``model`` with the setting's values."""
        return model.clone_untrained(**self._resolve_arguments("model", model.settings))

    def apply_to_data(self, data: AffectData) -> AffectData:
        """Return a copy of ``data`` with the setting's values."""
        arguments = vars(data.settings) | {"augment": asdict(data.settings.augment)}
        return data.copy(**instantiate_operations(self._resolve_arguments("data", arguments)))

    def _resolve_arguments(self, section: str, base_arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return the constructor arguments of ``section`` that the setting changes.

        A nested key, such as ``data.features.words.layer``, yields a copy of the whole argument ``features``.
        """
        arguments: dict[str, Any] = {}
        for key, value in self.get_overrides(section).items():
            *parents, leaf = key.split(".")
            if parents and parents[0] not in arguments:
                arguments[parents[0]] = copy.deepcopy(serialize(base_arguments[parents[0]]))
            node = arguments
            for name in parents:
                container = _get_container(node, name)
                if not isinstance(container.get(name), dict):
                    nested_keys = [candidate for candidate, child in container.items() if isinstance(child, dict)]
                    hint = f" ({suggest_choice(name, nested_keys)})" if nested_keys else ""
                    raise InputError(
                        f"study.vary has {section}.{key}, but the config has no keys under {name!r}{hint}."
                    )
                node = container[name]
            _get_container(node, leaf)[leaf] = copy.deepcopy(value)
        return arguments


def _get_container(node: dict[str, Any], key: str) -> dict[str, Any]:
    """Return the dict that holds ``key`` in a config node. As on the command line, ``init_args`` may be omitted."""
    if "class_path" not in node:
        return node
    init_args = node.setdefault("init_args", {})
    return node if key in {"class_path", "init_args"} else init_args


def _format_value(value: Any) -> str:
    """Format a value as on the command line, without "; ", which separates the folds' settings in result.csv.

    >>> [_format_value(value) for value in (0.001, None, "mean", [64, 32], True)]
    ['0.001', 'null', 'mean', '[64, 32]', 'true']
    """
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.replace("; ", ";")


def _format_assignments(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={_format_value(value)}" for key, value in values.items())


def sample_settings(study: Study, model: AffectModule, seed: int) -> list[Setting]:
    """Return the grid of ``study.vary``, or ``study.samples`` random points of it, in row-major order."""
    if not study.vary:
        raise InputError("sweep requires study.vary, such as {model.dropout: [0.2, 0.5]}.")
    for key, values in study.vary.items():
        _validate_varied_key(key, values, model)

    grid_shape = [len(values) for values in study.vary.values()]
    grid_size = math.prod(grid_shape)
    setting_count = min(study.samples or grid_size, grid_size)
    if setting_count > MAX_SETTINGS or grid_size >= MAX_GRID_SIZE:
        raise InputError(
            f"study.vary has {grid_size} combinations, and the limit is {MAX_SETTINGS}. Use fewer values, or set "
            "study.samples for a random search."
        )
    flat_indices = sorted(random.Random(seed).sample(range(grid_size), setting_count))
    grid_points = zip(*np.unravel_index(flat_indices, grid_shape), strict=True)
    return [
        Setting({key: study.vary[key][index] for key, index in zip(study.vary, point, strict=True)})
        for point in grid_points
    ]


def _validate_varied_key(key: str, values: Sequence[Any], model: AffectModule) -> None:
    supported_keys = [
        *(f"model.{name}" for name in model.CONFIG_KEYS),
        *(f"data.{name}" for name in get_parameter_names(AffectData)),
        *TRAINER_KEY_TYPES,
    ]
    # Data and model keys can be nested, but trainer keys cannot.
    top_level_key = key if key.startswith("trainer.") else ".".join(key.split(".")[:2])
    if top_level_key in FIXED_KEYS:
        raise InputError(
            f"study.vary cannot contain {key}, because all settings must have the same test rows and metrics. Use "
            "separate runs."
        )
    if top_level_key not in supported_keys:
        raise InputError(f"study.vary cannot contain {key} for {model.NAME} ({suggest_choice(key, supported_keys)}).")
    for value in values:
        if not isinstance(value, TRAINER_KEY_TYPES.get(key, object)):
            raise InputError(
                f"study.vary gives {key} the value {value!r}, which is not of the type that Trainer takes."
            )
    labels = [_format_value(value) for value in values]
    for label in labels:
        if labels.count(label) > 1:
            raise InputError(f"study.vary gives {key} the value {label} more than once. Remove the duplicates.")


def _has_same_targets_and_folds(first: ValidatedCorpus, second: ValidatedCorpus) -> bool:
    if first.splits.fingerprint != second.splits.fingerprint or first.corpus.targets != second.corpus.targets:
        return False
    return all(
        np.array_equal(values, second.corpus.values[name], equal_nan=True)
        for name, values in first.corpus.values.items()
    )


class SweepData:
    """The data of each setting of a sweep. It retains as many feature matrices as fit in memory, and at least one.

    Args:
        base_data: The data of the settings that override no data key.
    """

    def __init__(self, base_data: AffectData) -> None:
        self._base_data = base_data
        self._summaries: dict[str, ConditionData] = {}
        self._datamodules: dict[str, AffectData] = {}

    def validate_setting(self, setting: Setting, model: AffectModule) -> None:
        """Validate ``model`` on the data of ``setting``, without extracting features. The base data must be valid."""
        data = self._datamodules.get(setting.data_key, self._base_data)
        if setting.data_key and data is self._base_data:
            data = setting.apply_to_data(self._base_data)
        with suppress_notes():
            model.validate_data(data, "fit")
        if data is self._base_data:
            return
        if not _has_same_targets_and_folds(data.validated_corpus, self._base_data.validated_corpus):
            raise InputError(
                "It changes the rows, the folds or the targets, so its scores are not comparable. Use a separate run."
            )
        self._datamodules[setting.data_key] = data

    def get_condition_data(self, setting: Setting) -> ConditionData:
        """Return the summary of a setting's data, extracting its features on the first call."""
        if setting.data_key not in self._summaries:
            load = partial(self._load, setting)
            with suppress_notes():
                self._summaries[setting.data_key] = ConditionData.from_feature_store(load().feature_store, load)
        return self._summaries[setting.data_key]

    def _load(self, setting: Setting) -> AffectData:
        key = setting.data_key
        if not key:
            return self._base_data
        evictable_keys = [other for other in self._datamodules if other in self._summaries and other != key]
        while sum(self._summaries[other].feature_bytes for other in evictable_keys) > MAX_IN_MEMORY_BYTES / 2:
            del self._datamodules[evictable_keys.pop()]
        if key not in self._datamodules:
            self._datamodules[key] = setting.apply_to_data(self._base_data)
        data = self._datamodules[key]
        data.trainer = self._base_data.trainer
        with suppress_notes():
            data.extract_features().compute_statistics()
        return data


def build_sweep_conditions(
    settings: Sequence[Setting], sweep_data: SweepData, model: AffectModule
) -> list[StudyCondition]:
    """Return the conditions of a sweep. Settings that differ only in the backend's ``per_spec_keys`` share one."""
    conditions: dict[Hashable, StudyCondition] = {}
    for setting in settings:
        backend = get_backend(setting.apply_to_model(model))
        data = sweep_data.get_condition_data(setting)
        per_spec_keys = backend.per_spec_keys
        shared_values = {
            key: value for key, value in setting.values.items() if key.removeprefix("model.") not in per_spec_keys
        }
        condition = conditions.setdefault(
            (_format_assignments(shared_values), backend.schedule_key),
            StudyCondition(data, backend, [], setting.get_overrides("trainer")),
        )
        condition.specs.extend(replace(spec, setting=setting.name) for (spec,) in data.ensemble_spec.model_groups)
        condition.overrides_by_setting[setting.name] = {key: backend.model.settings[key] for key in per_spec_keys}
    return list(conditions.values())


def tabulate_settings(settings: Sequence[Setting], sweep_data: SweepData) -> pd.DataFrame:
    """Return the table settings.csv, which has a row for each setting and varied key."""
    rows = []
    for setting in settings:
        data = sweep_data.get_condition_data(setting)
        sizes = {"training_rows": data.training_row_count, "training_speakers": data.training_speaker_count}
        for key, value in setting.values.items():
            rows.append({"setting": setting.name, "key": key, "choice": _format_value(value)} | sizes)
    return pd.DataFrame(rows)
