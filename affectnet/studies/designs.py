"""The experimental designs of ``ablate``, ``layers``, ``transfer`` and ``sweep``: which models each one trains."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, override

import pandas as pd

from affectnet.data.datamodule import AffectData
from affectnet.data.feature_store import FeatureStore
from affectnet.data.spec import EnsembleSpec, ModelSpec
from affectnet.errors import InputError
from affectnet.features import Columns, Context, Feature
from affectnet.features.base import NO_LAYER
from affectnet.features.pipeline.config import requires_end_to_end
from affectnet.models.module import AffectModule
from affectnet.runs.study import Study, replace_features
from affectnet.runtime.progress import suppress_progress_bars
from affectnet.studies.conditions import ConditionData, StudyCondition
from affectnet.studies.sweep_settings import (
    Setting,
    SweepData,
    build_sweep_conditions,
    sample_settings,
    tabulate_settings,
)
from affectnet.training.backends import get_backend


class StudyDesign:
    """The base class of the designs. Its default behaviour is that of ``ablate``.

    Args:
        study: The ``study`` section of the config.
        model: The model to train.
        data: The data as configured.

    Attributes:
        data: The data that the study trains on, as adapted by ``_adapt_data``.
    """

    # Whether validation selects a best model, for which a config is then written.
    selects_best_model = True

    def __init__(self, study: Study, model: AffectModule, data: AffectData) -> None:
        self.study = study
        self.backend = get_backend(model)
        self.backend.check_study_support()
        # Workers and sweeps load data that the model has not validated, so its defaults are resolved here.
        automatic = {key: value for key, value in model.DATA_DEFAULTS.items() if getattr(data, key) == "auto"}
        self.data = self._adapt_data(data.copy(**automatic) if automatic else data)

    def validate(self) -> None:
        """Validate the data and the model without extracting features."""
        self.backend.model.validate_data(self.data, "fit")

    def list_trainer_overrides(self) -> list[dict[str, Any]]:
        """Return each set of overrides that a condition applies to the trainer config."""
        return []

    def build_conditions(self) -> list[StudyCondition]:
        """Extract the features, and return a condition for each training set. Every rank must call this."""
        feature_store = self.data.extract_features()
        specs = self._list_specs(feature_store)
        conditions: list[StudyCondition] = []
        for training_set, store in feature_store.training_sets.items():
            with suppress_progress_bars(bool(conditions)):
                data = ConditionData.from_feature_store(store, partial(self.data.replace_feature_store, store))
            training_set_specs = [spec for spec in specs if spec.training_set == training_set]
            conditions.append(StudyCondition(data, self.backend, training_set_specs))
        return conditions

    def tabulate_settings(self) -> pd.DataFrame:
        """Return the table settings.csv, which only a sweep has."""
        return pd.DataFrame()

    def get_setting(self, summary_row: pd.Series) -> Setting:
        """Return the config overrides of the model in a row of statistics/summary.csv."""
        return Setting({})

    def configure_features(self, summary_row: pd.Series, features: Mapping[str, Feature]) -> dict[str, Feature]:
        """Return ``features`` with the arguments that they had for the model in a row of statistics/summary.csv."""
        return dict(features)

    def _adapt_data(self, data: AffectData) -> AffectData:
        # `list_subsets` raises for too many subsets, which should happen before any file is read.
        settings = data.settings
        for target in settings.targets:
            inputs = [name for name in settings.input_features if not _is_column(settings.features[name], target)]
            self.study.list_subsets(self.study.select_base_features(inputs))
        return self._add_variant_inputs(data)

    def _add_variant_inputs(self, data: AffectData) -> AffectData:
        """Add the replacement features of the variants to ``data.inputs``, if that is set."""
        if data.settings.inputs is None:
            return data
        replacements = [name for variant in self.study.variants.values() for name in variant.values()]
        return data.copy(inputs=list(dict.fromkeys([*data.settings.inputs, *replacements])))

    def _list_specs(self, feature_store: FeatureStore) -> list[ModelSpec]:
        return list_subset_specs(self.study, feature_store.spec)


class LayerDesign(StudyDesign):
    """Layer-wise probing: a model for each layer of each encoder."""

    @override
    def configure_features(self, summary_row: pd.Series, features: Mapping[str, Feature]) -> dict[str, Feature]:
        name = summary_row["features"]
        return {**features, name: replace_argument(features[name], "layer", int(summary_row["layer"]))}

    @override
    def _adapt_data(self, data: AffectData) -> AffectData:
        for name, feature in data.settings.features.items():
            if requires_end_to_end(feature):
                raise InputError(
                    f"layers probes frozen encoders. Remove trainable_layers and context_turns from {name!r}."
                )
        if not self.backend.supports_layer_specs:
            raise InputError(
                f"layers probes pooled vectors, and cannot use {self.backend.model.NAME}. Add --model LinearProbe, or "
                "sweep over a feature's layer."
            )
        data = self._add_variant_inputs(data)
        inputs = {name: data.settings.features[name] for name in data.settings.input_features}
        encoders = {
            name: replace_argument(feature, "layer", "all")
            for name, feature in inputs.items()
            if not (feature.has_named_columns or isinstance(feature, Context))
        }
        return data.copy(features=encoders, inputs=None) if encoders else data

    @override
    def _list_specs(self, feature_store: FeatureStore) -> list[ModelSpec]:
        ensemble_spec = feature_store.spec
        specs = [
            replace(ensemble_spec.create_model_spec(target.name, (feature.name,)), layer=layer)
            for target in ensemble_spec.targets
            for feature in ensemble_spec.features
            if feature.depth > 1 and feature.layer != NO_LAYER
            for layer in range(feature.depth)
        ]
        if not specs:
            raise InputError("data.features has no feature with layers to probe. Add a SpeechEncoder or a TextEncoder.")
        return specs


class TransferDesign(StudyDesign):
    """Cross-corpus evaluation: the same models on each training set."""

    selects_best_model = False

    @override
    def _adapt_data(self, data: AffectData) -> AffectData:
        return self._add_variant_inputs(data).copy_for_transfer(self.study.across)

    @override
    def _list_specs(self, feature_store: FeatureStore) -> list[ModelSpec]:
        specs = list_subset_and_full_specs(self.study.default_to_singles(), feature_store.spec)
        return [
            replace(spec, trained_on=training_set.trained_on, held_out=training_set.held_out)
            for training_set in feature_store.training_sets
            for spec in specs
        ]


class SweepDesign(StudyDesign):
    """A grid search or random search: a model for each setting."""

    def __init__(self, study: Study, model: AffectModule, data: AffectData) -> None:
        super().__init__(study, model, data)
        self._settings = sample_settings(study, model, data.seed)
        self._sweep_data = SweepData(self.data)

    @override
    def validate(self) -> None:
        super().validate()
        for setting in self._settings:
            try:
                self._sweep_data.validate_setting(setting, setting.apply_to_model(self.backend.model))
            except (InputError, TypeError) as error:
                raise InputError(f"study.vary has the invalid setting {setting.name}.\n{error}") from error

    @override
    def list_trainer_overrides(self) -> list[dict[str, Any]]:
        return [overrides for setting in self._settings if (overrides := setting.get_overrides("trainer"))]

    @override
    def build_conditions(self) -> list[StudyCondition]:
        # The provenance needs the base features even if no setting uses them, and all ranks must extract together.
        self.data.extract_features()
        return build_sweep_conditions(self._settings, self._sweep_data, self.backend.model)

    @override
    def tabulate_settings(self) -> pd.DataFrame:
        return tabulate_settings(self._settings, self._sweep_data)

    @override
    def get_setting(self, summary_row: pd.Series) -> Setting:
        return next(setting for setting in self._settings if setting.name == summary_row["setting"])

    @override
    def _adapt_data(self, data: AffectData) -> AffectData:
        return data.select_features(self.study.select_base_features(data.settings.features))


STUDY_DESIGNS: dict[str, type[StudyDesign]] = {
    "ablate": StudyDesign,
    "layers": LayerDesign,
    "transfer": TransferDesign,
    "sweep": SweepDesign,
}


def list_subset_specs(study: Study, ensemble_spec: EnsembleSpec) -> list[ModelSpec]:
    """Return a spec for each target, variant and subset. A subset that a variant does not change appears once."""
    base_features = _list_base_inputs(study, ensemble_spec)
    specs = []
    for target in ensemble_spec.targets:
        # This omits a feature that consists of the target's own column.
        inputs = ensemble_spec.create_model_spec(target.name, base_features).features
        candidates = [
            ensemble_spec.create_model_spec(target.name, replace_features(subset, replacements))
            for replacements in study.get_variant_replacements().values()
            for subset in study.list_subsets(inputs)
        ]
        target_specs = [spec for spec in dict.fromkeys(candidates) if spec.features]
        if not target_specs:
            raise InputError(f"study.subsets has no subset with an input for the target {target.name!r}. Add one.")
        specs += target_specs
    return specs


def list_subset_and_full_specs(study: Study, ensemble_spec: EnsembleSpec) -> list[ModelSpec]:
    """Return the result of ``list_subset_specs``, followed by any missing specs with all features."""
    base_features = _list_base_inputs(study, ensemble_spec)
    full_specs = [
        ensemble_spec.create_model_spec(target.name, replace_features(base_features, replacements))
        for target in ensemble_spec.targets
        for replacements in study.get_variant_replacements().values()
    ]
    return list(dict.fromkeys([*list_subset_specs(study, ensemble_spec), *full_specs]))


def replace_argument(feature: Feature, name: str, value: object) -> Feature:
    """Return a copy of ``feature`` with the constructor argument ``name`` set to ``value``.

    ``feature`` itself is returned if it has no such argument, or already has that value.
    """
    arguments = feature.get_config_arguments()
    if name not in arguments or arguments[name] == value == vars(feature).get(name):
        return feature
    modified_attributes = {key: vars(feature)[key] for key in feature.get_changed_attributes() if key != name}
    new_feature = type(feature)(**arguments | {name: value})
    vars(new_feature).update(modified_attributes)
    return new_feature


def _list_base_inputs(study: Study, ensemble_spec: EnsembleSpec) -> tuple[str, ...]:
    """Return the model inputs, without the variants' replacements and the features that only a Context reads."""
    inputs = {name for (spec,) in ensemble_spec.model_groups for name in spec.features}
    return study.select_base_features(feature.name for feature in ensemble_spec.features if feature.name in inputs)


def _is_column(feature: Feature, column: str) -> bool:
    return isinstance(feature, Columns) and feature.names == [column]
