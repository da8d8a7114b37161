"""Migrations of checkpoints and exports.

Each step spells out the keys of its format, so that it does not change with the current schema.
"""

import json
import math
from collections.abc import Callable
from typing import Any

from affectnet.errors import InputError
from affectnet.runs.migrations.two_stage import is_two_stage, migrate_two_stage
from affectnet.runs.schemas import CHECKPOINT_FORMAT, StoredManifestOptions

# By the format that introduced them: new hyperparameters, with the values that reproduce the earlier training.
_ADDED_HYPERPARAMETERS: dict[int, dict[str, Any]] = {
    2: {"input_dropout": 0.0, "robust_scaling": False, "weight_averaging": 1.0},
    3: {"clip_ratings": False},
    4: {"head": "linear", "metrics": {}},
    5: {"decay_epochs": None, "tuning_epochs": 2, "tuning_rate": 1e-3},
    7: {"optimizer": None, "lr_scheduler": None},
}
ADDED_PROBE_HYPERPARAMETERS = {"consistency": 0.0}
# Every value that `batch_size: auto` has resolved to in any release.
_AUTOMATIC_BATCH_SIZES = (32, 64, 128)
# Marks a feature fingerprint of format 6 or earlier that covers changed attributes, and cannot be recomputed.
_LEGACY_FINGERPRINT_PREFIX = "legacy:"


def get_added_hyperparameters(stored_format: int) -> dict[str, Any]:
    """Return the ``AffectModel`` hyperparameters that ``stored_format`` lacks, with the values that it implies."""
    added: dict[str, Any] = {}
    for introduced_in, hyperparameters in _ADDED_HYPERPARAMETERS.items():
        if introduced_in > stored_format:
            added |= hyperparameters
    return added


def is_probe(hyperparameters: dict[str, Any]) -> bool:
    """Return whether stored ``hyperparameters`` are those of a ``LinearProbe`` or of a subclass of it."""
    return "penalties" in hyperparameters


def upgrade_checkpoint(checkpoint: dict[str, Any]) -> None:
    """Convert ``checkpoint`` to the current format in place. A second call changes nothing."""
    metadata = checkpoint["affectnet"]
    stored_format = metadata["format"]
    if not is_probe(checkpoint["hyper_parameters"]):
        checkpoint["hyper_parameters"] |= get_added_hyperparameters(stored_format)
    if stored_format < 4:
        _move_best_weights_out_of_callbacks(checkpoint)
    steps = {
        2: _upgrade_to_2,
        3: _upgrade_to_3,
        4: _upgrade_to_4,
        5: _upgrade_to_5,
        6: _upgrade_to_6,
        7: _upgrade_to_7,
        8: _upgrade_to_8,
        9: _upgrade_to_9,
    }
    for next_format in range(stored_format + 1, CHECKPOINT_FORMAT + 1):
        steps[next_format](checkpoint)
        metadata["format"] = next_format
    _fill_ensemble_spec(metadata["layout"])
    _fill_data_description(checkpoint["AffectData"])


def upgrade_export_index(index: dict[str, Any]) -> None:
    """Convert an export's index to the current format in place. Its checkpoint has a format of its own."""
    if index["format"] < 4:
        index.pop("tuning", None)  # It repeated the trainable_layers of the features.
        index["checkpoint"]["model"] = "LinearProbe" if is_probe(index["settings"]) else "AffectModel"


def recover_batch_size(training_fingerprint: str, compute_fingerprint: Callable[[int], str], default: int) -> int:
    """Return the batch size that ``batch_size: auto`` resolved to in the release that wrote a checkpoint.

    A checkpoint does not store the size, but its training fingerprint depends on it.

    Args:
        training_fingerprint: The checkpoint's training fingerprint.
        compute_fingerprint: Computes the fingerprint of the current data with a given batch size.
        default: The size to return if no candidate reproduces the fingerprint.
    """
    for batch_size in _AUTOMATIC_BATCH_SIZES:
        if compute_fingerprint(batch_size) == training_fingerprint:
            return batch_size
    return default


def recover_feature_fingerprint(
    name: str, stored_fingerprint: str, current_fingerprint: str, stored_recipe: str, current_recipe: str
) -> str:
    """Return the checkpoint's fingerprint if it is a legacy one of the same feature, and otherwise the current one.

    Args:
        name: The name of the feature.
        stored_fingerprint: Its fingerprint in the checkpoint.
        current_fingerprint: Its fingerprint in the current run.
        stored_recipe: The checkpoint's serialised features and steps.
        current_recipe: Those of the current run.
    """
    if not stored_fingerprint.startswith(_LEGACY_FINGERPRINT_PREFIX):
        return current_fingerprint
    has_same_digest = stored_fingerprint == _LEGACY_FINGERPRINT_PREFIX + current_fingerprint
    has_same_settings = _read_feature_settings(stored_recipe, name) == _read_feature_settings(current_recipe, name)
    return stored_fingerprint if has_same_digest or has_same_settings else current_fingerprint


def _read_feature_settings(recipe: str, name: str) -> list[Any]:
    entry = json.loads(recipe)["features"][name]
    class_path = entry["class"].partition("#")[0]  # The digest of a script's class changes with the release.
    if "." not in class_path:  # The changed attributes of a built-in class are now stored as its arguments.
        return [class_path, entry["arguments"] | entry["changes"]]
    return [class_path, entry["arguments"], entry["changes"]]


def has_folds_that_split_dialogues(split_fingerprint: str, compute_fingerprint: Callable[[], str]) -> bool:
    """Return whether a checkpoint has the folds of releases up to 0.4.0, which ignored the dialogue column.

    Args:
        split_fingerprint: The checkpoint's split fingerprint, or "" if there is no checkpoint.
        compute_fingerprint: Splits the current data without regard to dialogues, and returns the fingerprint.
    """
    if not split_fingerprint:
        return False
    try:
        return compute_fingerprint() == split_fingerprint
    except InputError:
        return False


def _list_state_dicts(checkpoint: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the best weights and, if the checkpoint can be resumed, those of the latest epoch."""
    latest = checkpoint.get("best_weights", {}).get("latest")
    return [checkpoint["state_dict"], latest] if latest else [checkpoint["state_dict"]]


def _move_best_weights_out_of_callbacks(checkpoint: dict[str, Any]) -> None:
    # A fit by a plain Trainer had no such callback.
    empty_state: dict[str, Any] = {"scores": [], "waited": [], "epochs": [], "latest": {}}
    checkpoint["best_weights"] = checkpoint.get("callbacks", {}).pop("BestWeights", empty_state)


def _upgrade_to_2(checkpoint: dict[str, Any]) -> None:
    """Add the column mapping, the weight average and the gradient statistics of the modality weights."""
    checkpoint["AffectData"] |= {"columns": {}, "full_precision": True}
    checkpoint["weight_average"] = {"count": 0, "weights": {}}
    for state_dict in _list_state_dicts(checkpoint):
        for name, logits in list(state_dict.items()):
            if name.endswith("modality_mix.logits"):
                state_dict[name.replace("logits", "squared_slopes")] = logits.new_zeros(len(logits), 1)


def _upgrade_to_3(checkpoint: dict[str, Any]) -> None:
    """Add the manifest options, and an unbounded range for each rating."""
    if "AffectData" in checkpoint:
        description = checkpoint["AffectData"]
        description["conventions"] = {"columns": description.pop("columns")}
    for state_dict in _list_state_dicts(checkpoint):
        for name, mean in list(state_dict.items()):
            if name.endswith(".target_mean"):
                unbounded = mean.new_tensor([-math.inf, math.inf])
                state_dict[name.replace("mean", "range")] = unbounded.repeat(len(mean), 1, 1)


def _upgrade_to_4(checkpoint: dict[str, Any]) -> None:
    """Add the audio preprocessing, and move each target's buffers into an output layer."""
    metadata = checkpoint["affectnet"]
    metadata["own_code"] = ""
    if "AffectData" not in checkpoint:  # Lightning stored it under the name of the DataModule's subclass.
        entries = (entry for entry in checkpoint.values() if isinstance(entry, dict))
        checkpoint["AffectData"] = next(entry for entry in entries if "recipe" in entry)
    checkpoint["AffectData"] |= {
        "hearing": {"trim_pauses": False, "normalize_level": False},
        "expects_speech": False,
        "clip_seconds": [],
    }

    rating_buffers = {"target_mean": "mean", "target_deviation": "deviation", "target_range": "range"}
    class_buffers = {"logit_factor": "logit_factor", "class_counts": "counts"}
    classes_by_target = {target["name"]: target["classes"] for target in metadata["layout"]["targets"]}
    for state_dict in _list_state_dicts(checkpoint):
        for group_index, model_specs in enumerate(metadata["layout"]["stacks"]):
            prefix = f"stacks.{group_index}"
            buffers = {name: state_dict.pop(f"{prefix}.{name}") for name in rating_buffers | class_buffers}
            new_names = class_buffers if classes_by_target[model_specs[0]["target"]] else rating_buffers
            for old_name, new_name in new_names.items():
                state_dict[f"{prefix}.output.{new_name}"] = buffers[old_name]


def _upgrade_to_5(checkpoint: dict[str, Any]) -> None:
    """Add the name of the model class, of which there had been only one."""
    checkpoint["affectnet"]["model"] = "AffectModel"


def _upgrade_to_6(checkpoint: dict[str, Any]) -> None:
    """Add the prediction intervals, the speech duration of a short clip and the outlier limits."""
    checkpoint["affectnet"]["interval_half_widths"] = {}
    # Earlier formats stored the clips' durations only with their pauses, or not at all.
    description = checkpoint["AffectData"]
    description["short_speech_seconds"] = min(description["clip_seconds"], default=0.0)
    for state_dict in _list_state_dicts(checkpoint):
        for name, mean in list(state_dict.items()):
            if name.endswith(".scaler.mean"):
                state_dict.setdefault(name.removesuffix("mean") + "limit", mean.new_full(mean.shape, math.inf))


def _upgrade_to_7(checkpoint: dict[str, Any]) -> None:
    """Drop the bytecode digests of custom code, and give every component a ``changes`` entry.

    Format 7 hashes source files, so the earlier digests would never match and would prevent resuming. The same holds
    for the fingerprint of a feature with changed attributes and of its ``Context``, which are marked as legacy.
    """
    metadata = checkpoint["affectnet"]
    metadata["own_code"] = ""
    metadata["layout"]["own_code"] = metadata["layout"].get("own_code", "").partition(" ")[0]
    description = checkpoint["AffectData"]
    components = json.loads(description["recipe"])
    for section in components.values():
        for entry in section.values():
            entry.setdefault("changes", {})
    description["recipe"] = json.dumps(components)

    entries = components["features"]
    for feature in metadata["layout"]["features"]:
        entry = entries.get(feature["name"])
        if entry and entry["class"] == "Context" and not entry["changes"]:
            entry = entries.get(entry["arguments"]["of"])
        if entry and entry["changes"] and feature["fingerprint"]:
            feature["fingerprint"] = _LEGACY_FINGERPRINT_PREFIX + feature["fingerprint"]


def _upgrade_to_8(checkpoint: dict[str, Any]) -> None:
    """Replace two-stage fine-tuning by ``EndToEndModel``."""
    if is_two_stage(checkpoint):
        migrate_two_stage(checkpoint)


def _upgrade_to_9(checkpoint: dict[str, Any]) -> None:
    """Add a probe's ``consistency``. The other new key, a member's ``prior``, is optional."""
    if is_probe(checkpoint["hyper_parameters"]):
        checkpoint["hyper_parameters"] |= ADDED_PROBE_HYPERPARAMETERS


def _fill_ensemble_spec(spec: dict[str, Any]) -> None:
    """Add the keys that earlier formats lack, and those that exports omit."""
    digest_keys = ("seen_speakers", "seen_ids", "seen_rows", "seen_audio", "seen_landmarks", "seen_features")
    _fill(spec, dict.fromkeys(("training_fingerprint", "own_code", *digest_keys), ""))
    # Formats 1 and 2 did not group duplicate audio, and formats up to 5 grouped only exact duplicates.
    _fill(spec, {"guarded": False, "detects_near_duplicates": False})
    for feature in spec["features"]:
        _fill(feature, {"input_limits": ()})
    for model_specs in spec["stacks"]:
        for model_spec in model_specs:
            _fill(model_spec, {"trained_on": "", "held_out": "", "setting": ""})


def _fill_data_description(description: dict[str, Any]) -> None:
    """Add the keys that earlier formats lack, and those that exports omit."""
    _fill(description, {"manifest": "", "corpora": {}, "center": None, "full_precision": False})
    _fill(description["hearing"], {"vad": "silero"})
    if description["center"]:
        _fill(description["center"], {"robust_columns": ()})
    for options in (description["conventions"], *description["corpora"].values()):
        defaults = StoredManifestOptions(
            columns={},
            sheet=None,
            channel=None,
            missing_values=[],
            real_values=[],
            audio_root=None,
            audio_path=None,
            speaker_pattern=None,
            relabel={},
            where={},
        )
        _fill(options, dict(defaults))


def _fill(entry: dict[str, Any], defaults: dict[str, Any]) -> None:
    for key, value in defaults.items():
        entry.setdefault(key, value)
