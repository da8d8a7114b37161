"""Migrations of a run directory's config, provenance and tables."""

import copy
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from affectnet.io.dialogues import assign_dialogue_ids
from affectnet.io.manifest import CORPUS, DIALOGUE
from affectnet.io.normalization import normalize_id
from affectnet.io.tables.cells import is_missing
from affectnet.runs.migrations.checkpoints import ADDED_PROBE_HYPERPARAMETERS, get_added_hyperparameters, is_probe
from affectnet.runs.scopes import ALL_SUBSETS, SCOPE_LEVELS, select_rows

# From this format on, intervals resample dialogues too, and the scope `all` is a mean over the corpora.
FIRST_FORMAT_WITH_CURRENT_STATISTICS = 6
# The default of trainer.max_epochs up to format 6.
_LEGACY_MAX_EPOCHS = 100

# The config keys that later releases added, with the values that reproduce a run without them.
_ADDED_DATA_KEYS: dict[str, Any] = {
    "audio_root": None,
    "audio_path": None,
    "speaker_pattern": None,
    "ratings": None,
    "center": None,
    "where": {},
    "relabel": {},
    "scales": {},
    "votes": {},
    "inputs": None,
    "other_labels": "error",
    "soft_labels": False,
    "within_speakers": "auto",
    "train_fraction": 1.0,
    "trim_pauses": False,
    "normalize_level": False,
    "vad": "silero",
}
_ADDED_AUGMENTATION_KEYS: dict[str, Any] = {
    "copies": 0,
    "noise_slope": None,
    "reverb": None,
    "reverb_level": [-10.0, 5.0],
    "telephone": None,
    "equalization": None,
    "frequency_mask": None,
    "time_mask": None,
}
_STUDY_KEYS: dict[str, Any] = {
    "subsets": "all",
    "groups": {},
    "variants": {},
    "across": "corpus",
    "vary": {},
    "samples": None,
}
# The provenance keys that a run may lack, with the values that describe it then.
_PROVENANCE_DEFAULTS: dict[str, Any] = {
    "report": True,
    "speakers": "",
    "languages": {},
    "features": {},
    "heard": [],
    "augmented": ["the audio features"],
    "outlier_limited": [],
    "within_speakers": [],
    "trainable_layers": {},
    "batch_sizes": {},
    "decay_epochs": [],
    "logs": [],
    "tuning": [],
}
# The wording of the notes up to 0.6.0, which stored no codes. It must not follow changes to the current messages.
_LEGACY_NOTE_PATTERNS = {
    "skipped_row": r"^Skipped ",
    "shared_audio": r"^Rows that repeat audio of another split or fold",
    "repeated_ids": r"^\d+ of them have the id of a row that it was trained or validated on",
    "centering_removes_target": r"^data\.center removes much of what is to be predicted",
    "centering_reads_test_inputs": r"That reads the inputs of the test rows, but not their labels\.$",
    "unfinished_checkpoint": r"^The checkpoint is from a fit that had not finished",
    "partial_evaluation": r"^The trainer limits its batches",
    "speaker_independent": r"the figures are speaker-independent\.$",
}
# By run format, the constants that its release introduced or changed.
_LEGACY_METHOD_SETTINGS: dict[int, dict[str, Any]] = {
    1: {"modality_weight_split": "train", "layer_weighting": "learned", "default_max_epochs": 100},
    2: {"modality_weight_split": "val", "max_rank_normalized_width": 256, "scaled_value_clip": 3.0},
    4: {
        "speaker_normalized_fraction": 0.875,
        "label_smoothing": 0.2,
        "max_pause_seconds": 0.512,
        "speech_level_dbfs": -26.02,
    },
    5: {
        "layer_weighting": "ridge",
        "lora_rank": 16,
        "tuning_warmup_fraction": 0.1,
        "tuning_head_rate_factor": 0.3,
        "tuning_max_gradient_norm": 1.0,
    },
}


def migrate_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a run's resolved ``config`` with the keys that later releases added."""
    migrated = dict(config)
    migrated["data"] = copy.deepcopy(_ADDED_DATA_KEYS) | config["data"]
    migrated["data"]["augment"] = copy.deepcopy(_ADDED_AUGMENTATION_KEYS) | config["data"]["augment"]
    migrated["study"] = copy.deepcopy(_STUDY_KEYS) | config.get("study", {})
    if is_probe(config["model"]):
        migrated["model"] = ADDED_PROBE_HYPERPARAMETERS | config["model"]
    elif not _is_end_to_end(config["model"]):
        migrated["model"] = get_added_hyperparameters(3) | config["model"]
    return migrated


def _is_end_to_end(model_section: Mapping[str, Any]) -> bool:
    """Return whether a config's ``model`` is an ``EndToEndModel`` or a subclass of it."""
    return "pooling" in model_section


def resolve_trained_config(config: Mapping[str, Any], provenance: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``config`` with the current keys, and with the values that the run was trained with in place of auto."""
    resolved = migrate_config(config)
    if provenance["format"] < 5:
        resolved["model"] |= get_added_hyperparameters(provenance["format"])
    if provenance["format"] > 1:
        resolved["data"] |= {"seeds": provenance["seeds"], "batch_size": provenance["batch_size"]}
    return resolved


def get_config_overrides(config: Mapping[str, Any], provenance: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values, by dotted key, that make a run's stored ``config`` repeat that run in this release.

    These are the keys that the config lacks and whose defaults have changed, and those whose meaning has changed.
    """
    stored_format = provenance["format"]
    former_defaults: dict[str, dict[str, Any]] = {"data": {"vad": "silero"}, "model": {}}
    if stored_format < 4:
        former_defaults["data"] |= {"trim_pauses": False, "normalize_level": False}
    if stored_format < 5:
        former_defaults["model"] |= {"decay_epochs": None, "tuning_epochs": 2, "tuning_rate": 1e-3}
    overrides = {
        f"{section}.{key}": value
        for section, defaults in former_defaults.items()
        for key, value in defaults.items()
        if key not in config.get(section, {})
    }
    if stored_format < 7 and _is_max_epochs_inactive(config, provenance):
        overrides["trainer.max_epochs"] = None
    return overrides


def _is_max_epochs_inactive(config: Mapping[str, Any], provenance: Mapping[str, Any]) -> bool:
    """Return whether the run would have trained equally long without its ``trainer.max_epochs``.

    Up to format 6 that key was only an upper limit. It now also stretches a shorter learning-rate schedule.
    """
    max_epochs = config.get("trainer", {}).get("max_epochs")
    decay_epochs = config.get("model", {}).get("decay_epochs")
    if max_epochs is None:
        return False
    if isinstance(decay_epochs, int):
        return decay_epochs <= max_epochs
    automatic_schedules = provenance.get("decay_epochs") if decay_epochs == "auto" else None
    return max_epochs == _LEGACY_MAX_EPOCHS or bool(automatic_schedules and max(automatic_schedules) <= max_epochs)


def upgrade_provenance(provenance: dict[str, Any], config: Mapping[str, Any]) -> None:
    """Derive in place the keys that the provenance of an earlier format lacks. ``format`` stays as it was stored.

    Args:
        provenance: The run's stored provenance.
        config: The run's config, after :func:`migrate_config`.
    """
    if provenance["format"] < 6:
        provenance["transcribed"] = find_transcribed_features(config["data"], provenance["texts"])
    if provenance["format"] < 7:
        provenance["backend"] = "closed_form" if is_probe(config["model"]) else "stacked"
        provenance["note_codes"] = _derive_note_codes(provenance["notes"])
        provenance["method_settings"] = _derive_method_settings(provenance["format"], config["data"]["augment"])


def fill_provenance(provenance: dict[str, Any]) -> None:
    """Add in place the keys that only later releases or other commands write."""
    for key, value in _PROVENANCE_DEFAULTS.items():
        provenance.setdefault(key, copy.deepcopy(value))


def _derive_note_codes(notes: Sequence[str]) -> dict[str, list[int]]:
    indices_by_code = {
        code: [index for index, note in enumerate(notes) if re.search(pattern, note)]
        for code, pattern in _LEGACY_NOTE_PATTERNS.items()
    }
    return {code: indices for code, indices in indices_by_code.items() if indices}


def _derive_method_settings(stored_format: int, augmentation: Mapping[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for introduced_in, constants in _LEGACY_METHOD_SETTINGS.items():
        if introduced_in <= stored_format:
            settings |= constants
    probability = augmentation["probability"]
    if probability is None:
        probability = 0.3 if augmentation["copies"] else 0.5
    return settings | {"augmentation_probability": probability}


def find_transcribed_features(data_config: Mapping[str, Any], text_columns: Collection[str]) -> list[str]:
    """Return the features whose chain of preprocessing steps starts at audio and passes through a text column."""

    def get_argument(component: Mapping[str, Any], name: str) -> str | None:
        return component.get("init_args", {}).get(name)

    def is_transcribed(feature: Mapping[str, Any]) -> bool:
        # A Context reads the inputs of the feature that it names.
        source_feature = data_config["features"].get(get_argument(feature, "of"), feature)
        columns = [get_argument(source_feature, "input")]
        while columns[-1] in data_config["derive"] and columns[-1] not in columns[:-1]:
            columns.append(get_argument(data_config["derive"][columns[-1]], "input"))
        return columns[-1] not in text_columns and any(column in text_columns for column in columns)

    return [name for name, feature in data_config["features"].items() if is_transcribed(feature)]


def average_within_parts(results: pd.DataFrame) -> pd.DataFrame:
    """Replace each pooled score of the scope ``all`` by the mean of its test sets' or corpora's scores."""
    for level in reversed(SCOPE_LEVELS):
        if level not in results:
            continue
        group_keys = [results[column] for column in results if column not in {level, "value"}]
        is_overall = results[level] == ALL_SUBSETS
        means = results["value"].mask(is_overall).groupby(group_keys).transform("mean")
        results = results.assign(value=results["value"].mask(is_overall & means.notna(), means))
    return results


def find_dialogues(
    test_details: pd.DataFrame, data_config: Mapping[str, Any], text_columns: Collection[str]
) -> pd.Series | None:
    """Return the dialogue number of each row of ``test_details.parquet``, or None if it has no dialogue column."""
    columns = {str(name).casefold(): name for name in test_details if name not in text_columns}
    has_corpora = isinstance(data_config["manifest"], dict)
    # Several manifests are joined under the standard column names, while a single one keeps its names.
    column_name = DIALOGUE if has_corpora else (data_config.get("columns") or {}).get(DIALOGUE, DIALOGUE)
    if column_name is None or column_name.casefold() not in columns:
        return None
    cells = test_details[columns[column_name.casefold()]]
    dialogue_names = np.where(is_missing(cells), "", cells.map(normalize_id).str.casefold())
    corpora = [test_details[CORPUS].to_numpy()] if has_corpora else []
    return pd.Series(assign_dialogue_ids(dialogue_names, *corpora), test_details.index)


def derive_contributions(
    tables: Mapping[str, pd.DataFrame],
    keys: Mapping[str, str],
    features_by_variant: Mapping[str, Sequence[str]],
    higher_is_better: bool,
    transcribed_features: Collection[str],
) -> list[dict[str, Any]]:
    """Return the rows of contributions.csv from the other statistics of a run that was stored without that table.

    Args:
        tables: The stored statistics tables by name.
        keys: The target, metric and scope to derive the rows for.
        features_by_variant: The features of each variant of the study.
        higher_is_better: The direction of the metric. Contributions are stored as gains.
        transcribed_features: The features that read a transcript of the audio.
    """
    records = {name: select_rows(table, keys).to_dict("records") for name, table in tables.items()}
    chance_level = records["result"][0]["baseline"]
    rows = []
    for variant, features in features_by_variant.items():
        for feature in features:
            intervals = {}
            for record in records["summary"]:
                if record["features"] == feature:
                    intervals["alone"] = [record[column] - chance_level for column in ("test_all", "low", "high")]
            for record in records.get("differences", ()):
                if record["family"] == f"adding {feature}" and set(record["features"].split("+")) == set(features):
                    intervals["unique"] = [record["difference"], record["low"], record["high"]]
            for record in records.get("shapley", ()):
                if (record["variant"], record["feature"]) == (variant, feature):
                    intervals["shapley"] = [record["value"], record["low"], record["high"]]
            for kind, (value, low, high) in intervals.items():
                if not higher_is_better:
                    value, low, high = -value, -high, -low
                row: dict[str, Any] = {**keys, "variant": variant, "feature": feature, "kind": kind}
                row |= {"value": value, "low": low, "high": high, "score": np.nan, "reference": np.nan}
                rows.append(row | {"transcribed": feature in transcribed_features})
    return rows
