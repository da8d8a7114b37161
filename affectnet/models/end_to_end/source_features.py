"""The features that a stored model on pooled features reads, and their counterparts in ``data.features``."""

import copy
import json
from collections.abc import Collection, Mapping
from typing import Any

from affectnet.data.datamodule import AffectData
from affectnet.errors import InputError
from affectnet.features import Context, Feature, FeatureTable, FrameTable, Lexicon
from affectnet.features.encoder import Encoder
from affectnet.features.pipeline.config import BUILT_IN_CLASSES, deserialize_components
from affectnet.runs.checkpoints import DATA_KEY, MEMBERS_KEY, METADATA_KEY
from affectnet.runs.schemas import PIPELINE_KEY

# These read files that only the user can name.
FILE_FEATURE_CLASSES = (FeatureTable, FrameTable, Lexicon)
# The pooled vectors of an encoder do not depend on the first two. The revision is compared separately.
IGNORED_ARGUMENTS = ("trainable_layers", "max_frames_gb", "revision")
NAME_PREFIX = "source_"


class SourceFeatures:
    """Some features of a checkpoint or an export.

    Args:
        checkpoint: The result of ``load_checkpoint``.
        input_names: The features. The source feature of each ``Context`` among them is included.
        label: The name of the checkpoint in messages.
    """

    def __init__(self, checkpoint: Mapping[str, Any], input_names: Collection[str], label: str) -> None:
        sections = json.loads(checkpoint[DATA_KEY][PIPELINE_KEY])
        entries = sections["features"]
        inputs = [name for name in entries if name in input_names]
        contexts = [name for name in inputs if entries[name]["class"] == Context.stored_name]
        context_sources = [entries[name]["arguments"]["of"] for name in contexts]
        # Every Context follows its source.
        self._entries = {name: entries[name] for name in (*context_sources, *inputs)}
        self._input_names, self._step_names, self._label = inputs, set(sections["steps"]), label

    def add_to_data(self, data: AffectData) -> AffectData:
        """Return a copy of ``data`` whose model reads all of the features. Those that it lacks are added."""
        settings = data.settings
        features = dict(settings.features)
        names = self._match_features(features, add_missing=True)
        for name in names.values():
            step_name = getattr(features[name], "input", None)
            if step_name in self._step_names and step_name not in settings.derive:
                raise InputError(
                    f"{self._label} reads the step {step_name!r}, which data.derive lacks. Copy it from the "
                    "config.yaml of its run."
                )
        inputs = list(dict.fromkeys([*settings.input_features, *(names[name] for name in self._input_names)]))
        return data.copy(
            features=features, inputs=None if settings.inputs is None and inputs == list(features) else inputs
        )

    def get_input_names(self, features: Mapping[str, Feature]) -> dict[str, str]:
        """Return the name among ``features`` of each input, by its name in the checkpoint."""
        names = self._match_features(dict(features), add_missing=False)
        return {name: names[name] for name in self._input_names}

    def _match_features(self, features: dict[str, Feature], add_missing: bool) -> dict[str, str]:
        """Return the counterpart of each stored feature. With ``add_missing``, ``features`` is completed in place."""
        names: dict[str, str] = {}
        for name, entry in self._entries.items():
            stored = _rebuild_feature(name, entry, names)
            if stored is None:
                if name not in features:
                    raise InputError(
                        f"{self._label} reads the feature {name!r} ({entry['class']}), which needs your files or code. "
                        "Copy it to data.features from the config.yaml of its run, under that name."
                    )
                names[name] = name
            elif match := next((key for key, feature in features.items() if _is_equal(feature, stored)), None):
                names[name] = match
                if isinstance(encoder := features[match], Encoder) and isinstance(stored, Encoder):
                    features[match] = encoder = copy.copy(encoder)
                    encoder.revision = encoder.commit = stored.revision
            elif add_missing:
                names[name] = name
                while names[name] in features:
                    names[name] = NAME_PREFIX + names[name]
                features[names[name]] = stored
            else:
                raise InputError(
                    f"data.features lacks the feature {name!r} of {self._label}, or has other settings for it. With "
                    "your own Trainer, fit on the result of model.add_source_features(data)."
                )
        return names


def get_prior_features(checkpoint: Mapping[str, Any], label: str) -> SourceFeatures | None:
    """Return the features that the prior of an end-to-end ``checkpoint`` reads, or None if it has no prior."""
    members = checkpoint[METADATA_KEY].get(MEMBERS_KEY)
    if not members or "prior" not in members[0]:
        return None
    return SourceFeatures(checkpoint, members[0]["prior"]["features"].values(), label)


def _rebuild_feature(name: str, entry: Mapping[str, Any], names: Mapping[str, str]) -> Feature | None:
    """Instantiate ``entry``, or return None if that needs files or trust. ``names`` renames a Context's source."""
    feature_class = BUILT_IN_CLASSES.get(entry["class"])
    if feature_class is None or feature_class in FILE_FEATURE_CLASSES or entry["changes"]:
        return None
    features, _ = deserialize_components(json.dumps({"features": {name: entry}, "steps": {}}), trust=False)
    if isinstance(feature := features[name], Context):
        feature.of = names[feature.of]
    return feature


def _is_equal(feature: Feature, stored: Feature) -> bool:
    """Return whether ``feature`` gives the pooled vectors of ``stored``, once it is pinned to the same revision."""
    if type(feature) is not type(stored) or feature.get_changed_attributes():
        return False
    arguments, stored_arguments = feature.get_checkpoint_arguments(), stored.get_checkpoint_arguments()
    is_same_revision = feature.get_arguments().get("revision") in {None, stored_arguments.get("revision")}
    return is_same_revision and all(
        value == stored_arguments[key] for key, value in arguments.items() if key not in IGNORED_ARGUMENTS
    )
