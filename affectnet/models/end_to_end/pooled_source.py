"""A checkpoint or an export on pooled features as ``model.init_from``, such as the ready model."""

from collections.abc import Iterator
from typing import Any, override

from affectnet.data.datamodule import AffectData
from affectnet.data.spec import CenteringStatistics, EnsembleSpec
from affectnet.data.validation import ValidatedCorpus
from affectnet.errors import InputError, format_list
from affectnet.models.custom_components import NETWORK_KEYS, iter_external_class_paths
from affectnet.models.end_to_end.initialization import InitialWeights, SourceModel
from affectnet.models.end_to_end.prior import Prior, describe_prior, list_source_classes, restore_prior
from affectnet.models.end_to_end.prior_fitting import match_classes
from affectnet.models.end_to_end.source_features import SourceFeatures
from affectnet.runs.checkpoints import DATA_KEY, MEMBERS_KEY, METADATA_KEY, load_checkpoint
from affectnet.runs.schemas import AUDIO_PREPROCESSING_KEY


def load_source_model(source: str) -> SourceModel:
    """Load the checkpoint or the export that ``model.init_from`` names."""
    checkpoint = load_checkpoint(source, allow_export=True, allow_unfinished=False)
    source_class = InitialWeights if MEMBERS_KEY in checkpoint[METADATA_KEY] else PooledSource
    return source_class(source, checkpoint)


class PooledSource(SourceModel):
    """An ``AffectModel`` or a ``LinearProbe``, all of whose members become the frozen prior of each new member."""

    def __init__(self, source: str, checkpoint: dict[str, Any]) -> None:
        super().__init__(source, checkpoint)
        self._description = checkpoint[DATA_KEY]
        self._features = SourceFeatures(checkpoint, self._spec.input_names, self.label)
        self._state = checkpoint["state_dict"]
        for key in NETWORK_KEYS:
            for class_path in iter_external_class_paths(self._settings[key]):
                raise InputError(
                    f"{self.label} has the custom {key} {class_path}. Name a model without custom modules."
                )

    @override
    def add_features(self, data: AffectData) -> AffectData:
        return self._features.add_to_data(data)

    @override
    def check_data(self, validated: ValidatedCorpus) -> None:
        names = self._features.get_input_names(validated.pipeline_config.features)
        revisions = validated.pipeline.get_model_revisions()
        for source_name, name in names.items():
            trained_revision = self._description["revisions"].get(source_name)
            if trained_revision and name in revisions and revisions[name]["revision"] != trained_revision:
                raise InputError(
                    f"{revisions[name]['model']} has changed since {self.label} was trained. Restore it, or fit that "
                    "model again."
                )
        super().check_data(validated)
        validated.add_new_notes([*self._summarize_targets(validated), *self._compare_preprocessing(validated)])

    def _summarize_targets(self, validated: ValidatedCorpus) -> Iterator[str]:
        """Yield a note on the matched classes of each classification target."""
        source_classes = [label for _, label in list_source_classes(self._spec.targets)]
        for target in validated.corpus.targets:
            if not target.classes:
                continue
            matches = {name: source_classes[index] for name, index in match_classes(target, self._spec.targets).items()}
            pairs = [name if name == label else f"{name} as {label}" for name, label in matches.items()]
            note = f"{self.label} knows {len(pairs)} of the {target.output_count} classes of {target.name}"
            note += f": {', '.join(pairs)}." if pairs else "."
            if unmatched := [name for name in target.classes if name not in matches]:
                note += (
                    f" Unmatched: {format_list(unmatched)}. To match a class, map it with data.relabel to one of "
                    f"{', '.join(filter(None, source_classes))}."
                )
            yield note

    def _compare_preprocessing(self, validated: ValidatedCorpus) -> Iterator[str]:
        centering = CenteringStatistics.from_description(self._description)
        trained = {"center": centering.by} if centering else {}
        if validated.corpus.inputs.clips:
            trained |= self._description[AUDIO_PREPROCESSING_KEY]
        changed = [f"data.{key}={value}" for key, value in trained.items() if getattr(validated.settings, key) != value]
        if changed:
            yield f"{self.label} was trained with {', '.join(changed)}, and may be less accurate with other values."

    @override
    def create_prior(self, spec: EnsembleSpec, validated: ValidatedCorpus) -> Prior | None:
        names = self._features.get_input_names(validated.pipeline_config.features)
        return restore_prior(describe_prior(self._spec, self._settings, names), spec, self._state)
