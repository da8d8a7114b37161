"""The summary and the methods section of a report.

The wording is in ``templates/``. This module collects the facts for it from the files of the run, and uses no default
or constant of the current release.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from affectnet.evaluation.contributions import ALONE, UNIQUE
from affectnet.evaluation.paired_tests import TRAIN_FRACTION_KEY
from affectnet.evaluation.target_results import TargetResults
from affectnet.io.config.class_paths import LOCAL_PATH_MARKER, ensure_list
from affectnet.models.architecture import is_standardized
from affectnet.models.metrics import get_metric_title, get_target_setting
from affectnet.report.finished_run import FinishedRun
from affectnet.report.formatting import format_cell, format_count, format_with_interval, split_by_variant
from affectnet.runs.notes import NoteCode


def _get_class_name(component: Mapping[str, Any]) -> str:
    """Return the name of the class or function in the ``class_path`` of a config entry."""
    import_path = component["class_path"].partition(LOCAL_PATH_MARKER)[0]
    return import_path.rpartition(".")[2].removesuffix("()")


def _format_enumeration(items: Iterable[object]) -> str:
    """Join items as in a sentence.

    >>> _format_enumeration("abc")
    'a, b and c'
    """
    *leading, last = map(str, items)
    return f"{', '.join(leading)} and {last}" if leading else last


def _format_compact(value: float) -> str:
    return f"{value:g}".replace("-", "−", 1) if value < 0 else f"{value:g}"


def _format_range(bounds: Sequence[float]) -> str:
    return " to ".join(map(_format_compact, sorted(bounds)))


def _format_component(component: Mapping[str, Any]) -> str:
    """Format a config entry as its class name and arguments.

    >>> _format_component({"class_path": "torch.optim.SGD", "init_args": {"momentum": 0.9}})
    'SGD (momentum=0.9)'
    """
    arguments = ", ".join(f"{name}={value}" for name, value in component.get("init_args", {}).items())
    name = _get_class_name(component)
    return f"{name} ({arguments})" if arguments else name


@cache
def _get_environment() -> jinja2.Environment:
    """Return the environment for plain text. The HTML template escapes its output."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("affectnet.report"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "cell": format_cell,
        "class_name": _get_class_name,
        "compact": _format_compact,
        "component": _format_component,
        "count_of": format_count,
        "enumeration": _format_enumeration,
        "short_path": lambda path: "/".join(Path(path).parts[-2:]),  # A shared report must not reveal the directories.
        "value_range": _format_range,
        "with_interval": format_with_interval,
    }
    return environment


def render_paragraphs(template_name: str, **context: Any) -> list[str]:
    """Render a text template, split it into paragraphs at empty lines, and collapse all other whitespace."""
    text = _get_environment().get_template(template_name).render(context)
    return [" ".join(paragraph.split()) for paragraph in text.split("\n\n") if paragraph.strip()]


def render_summary(run: FinishedRun, target: TargetResults) -> str:
    """Return the paragraph that states the main result for ``target``."""
    paragraphs = render_paragraphs(
        "summary.jinja",
        command=run.command,
        result=run.get_main_result(target).to_dict(),
        has_several_models=len(target.models) > 1,
        metric=get_metric_title(target.metric),
        strata=target.strata_description,
        warnings=run.warnings,
        contributions=_summarize_contributions(run.get_statistics("contributions", target)),
        learning_curve=_summarize_learning_curve(run.get_statistics("effects", target), target),
        poor_rmse=_diagnose_poor_rmse(run, target),
    )
    return " ".join(paragraphs)


def _summarize_contributions(contributions: pd.DataFrame) -> dict[str, Any] | None:
    """Classify the features of the first variant by their unique contributions."""
    if contributions.empty:
        return None
    _, rows = split_by_variant(contributions)[0]
    has_several_features = rows["feature"].nunique() > 1
    unique = rows[(rows["kind"] == UNIQUE) & has_several_features]
    not_significant = unique.loc[(unique["low"] <= 0) & (unique["high"] >= 0), "feature"].tolist()
    above_chance = rows.loc[(rows["kind"] == ALONE) & (rows["low"] > 0), "feature"]
    return {
        "unique": unique.to_dict("records"),
        "not_significant": not_significant,
        "redundant": [feature for feature in above_chance if feature in not_significant],
        "transcribed": list(rows.loc[rows["transcribed"], "feature"].unique()),
    }


def _summarize_learning_curve(effects: pd.DataFrame, target: TargetResults) -> dict[str, Any] | None:
    """Return the last two points of a sweep over ``data.train_fraction``, and whether the score still improves."""
    curve = effects if effects.empty else effects[effects["key"] == TRAIN_FRACTION_KEY]
    if len(curve) < 2:
        return None
    previous, last = curve.tail(2).to_dict("records")
    gain_bounds = target.scorer.get_sign(target.metric) * pd.Series([last["change_low"], last["change_high"]])
    return {
        "previous": previous,
        "last": last,
        "is_improving": (gain_bounds > 0).all(),
        "has_interval": gain_bounds.notna().all(),
    }


def _diagnose_poor_rmse(run: FinishedRun, target: TargetResults) -> dict[str, Any] | None:
    """Return the RMSE and its cause if a setting that widens the predictions made it worse than chance level."""
    # The selected setting of a sweep may differ from the config in these keys.
    is_swept = not run.config["study"]["vary"].keys().isdisjoint({"model.loss", "model.spread_ratings"})
    if target.classes or is_swept or run.command == "explain":
        return None
    model_config = run.config["model"]
    if model_config.get("spread_ratings"):
        cause = "spread_ratings"
    elif "loss" in model_config and _get_loss(model_config, target) == "ccc":
        cause = "loss"
    else:
        return None
    rmse = run.get_statistics("result", target, all_metrics=True).query("metric == 'rmse'").iloc[0]
    if rmse["value"] > rmse["baseline"]:
        return {"value": rmse["value"], "baseline": rmse["baseline"], "cause": cause}
    return None


def _get_loss(model_config: Mapping[str, Any], target: TargetResults) -> str:
    """Return ``ccc``, ``mse``, ``cross-entropy``, or the name of a custom loss."""
    loss = get_target_setting(target.scorer.target, model_config["loss"])
    if isinstance(loss, dict):
        return _get_class_name(loss)
    return "cross-entropy" if target.classes else loss or "ccc"


def render_methods(run: FinishedRun) -> list[str]:
    """Return the paragraphs of the methods section."""
    skipped_indices = set(run.find_notes(NoteCode.SKIPPED_ROW))
    model_config = run.config["model"]
    losses = {target.name: _get_loss(model_config, target) for target in run.targets} if "loss" in model_config else {}
    return render_paragraphs(
        "methods.jinja",
        provenance=run.provenance,
        settings=run.provenance["method_settings"],
        model=model_config,
        is_subclass=LOCAL_PATH_MARKER in model_config.get("class_path", ""),
        data=run.config["data"],
        trainer=run.config["trainer"],
        seed=run.config["seed_everything"],
        callbacks=ensure_list(run.config["trainer"]["callbacks"]),
        notes=[note for index, note in enumerate(run.provenance["notes"]) if index not in skipped_indices],
        skipped_issue_count=len(skipped_indices),
        has_shared_audio=bool(run.find_notes(NoteCode.SHARED_AUDIO)),
        has_classes=any(target.classes for target in run.targets),
        has_ratings=any(not target.classes for target in run.targets),
        losses=losses,
        selection_metrics=sorted({get_metric_title(target.scorer.selection_metric) for target in run.targets}),
        sweep=_summarize_sweep(run) if run.command == "sweep" else None,
        features=_summarize_features(run),
        evaluation=_summarize_evaluation(run),
    )


def _summarize_sweep(run: FinishedRun) -> dict[str, Any]:
    settings = run.targets[0].settings
    return {
        "choices": {key: list(rows["choice"].unique()) for key, rows in settings.groupby("key", sort=False)},
        "setting_count": settings["setting"].nunique(),
        "grid_size": math.prod(len(values) for values in run.config["study"]["vary"].values()),
    }


def _select_used_features(run: FinishedRun) -> dict[str, dict[str, Any]]:
    """Return the entries of ``data.features`` that some model of the run has as an input."""
    used_names = {name for target in run.targets for model in target.models for name in model.subset}
    return {name: entry for name, entry in run.config["data"]["features"].items() if name in used_names}


def _summarize_sequences(run: FinishedRun) -> dict[str, Any]:
    """List the features that an end-to-end model read as frames or tokens, with the settings of each encoder."""
    entries, training = _select_used_features(run), run.provenance.get("end_to_end", {})
    encoders = {
        name: encoder | {key: entries[name].get("init_args", {}).get(key) for key in ("context_turns", "pooling")}
        for name, encoder in training.get("encoders", {}).items()
        if name in entries
    }
    frame_tables = [name for name in training.get("frame_tables", []) if name in entries]
    return {"encoders": encoders, "frame_tables": frame_tables, "sequences": [*encoders, *frame_tables]}


def _summarize_features(run: FinishedRun) -> dict[str, Any]:
    """List the features to which each kind of scaling and layer weighting applied."""
    model_config = run.config["model"]
    class_names = {name: _get_class_name(entry) for name, entry in _select_used_features(run).items()}
    shapes = {name: run.provenance["features"][name] for name in class_names if name in run.provenance["features"]}
    sequences = _summarize_sequences(run)
    if not model_config.get("frozen_weight"):  # Only the frozen head would read their pooled vectors.
        shapes = {name: shape for name, shape in shapes.items() if name not in sequences["sequences"]}
        class_names = {name: value for name, value in class_names.items() if name not in sequences["sequences"]}
    # Only AffectModel has scaling keys. The others z-score every feature.
    standardized = [
        name
        for name, class_name in class_names.items()
        if "standardize" not in model_config or is_standardized(model_config, name, class_name)
    ]
    # `layers` trains on one layer at a time.
    multilayer = [name for name, shape in shapes.items() if shape["depth"] > 1 and run.command != "layers"]
    is_robust = model_config.get("robust_scaling") and model_config["fusion"] != "concatenate"
    robustly_scaled = standardized if is_robust else []
    rank_normalized = [
        name
        for name, shape in shapes.items()
        if name in robustly_scaled
        and name not in multilayer
        and shape["width"] <= run.provenance["method_settings"]["max_rank_normalized_width"]
    ]
    input_counts = {len(model.subset) for target in run.targets for model in target.models}
    return sequences | {
        "count": len(_select_used_features(run)),
        "min_per_model": min(input_counts),
        "max_per_model": max(input_counts),
        "standardized": standardized,
        "outlier_limited": [name for name in run.provenance["outlier_limited"] if name in class_names],
        "context": [name for name, class_name in class_names.items() if class_name == "Context"],
        "multilayer": multilayer,
        "robustly_scaled": robustly_scaled,
        "rank_normalized": rank_normalized,
    }


def _summarize_evaluation(run: FinishedRun) -> dict[str, Any]:
    targets, first = run.targets, run.targets[0]
    custom_metrics = run.config["model"]["metrics"]
    fold_count = len(first.get_fold_scores("test").columns)
    return {
        "is_transfer": first.is_transfer,
        "is_cross_validated": first.is_cross_validated,
        "is_loso": first.is_leave_one_speaker_out,
        "is_ensemble": fold_count * run.config["data"]["seeds"] > 1,
        "selects_model": not first.is_transfer and any(len(target.models) > 1 for target in targets),
        "strata": list(dict.fromkeys(target.strata_description for target in targets if target.strata_description)),
        "has_custom_metrics": any(get_target_setting(target.scorer.target, custom_metrics) for target in targets),
        "cluster_names": list(
            dict.fromkeys(target.cluster_unit for target in targets if not target.no_interval_reason)
        ),
        "has_crossed_clusters": any(target.clusters.ndim > 1 for target in targets),
    }


def tabulate_components(run: FinishedRun) -> pd.DataFrame:
    """Return a row for each preprocessing step and feature that the run used, with its pretrained model."""
    steps = run.config["data"]["derive"]
    components = [(name, f"derive.{name}", steps[name]) for name in run.provenance["steps"] if name in steps]
    components += [(name, name, entry) for name, entry in _select_used_features(run).items()]
    rows = []
    for name, provenance_key, entry in components:
        arguments = entry.get("init_args", {})
        pretrained = run.provenance["models"].get(provenance_key, {})
        file_name = Path(arguments.get("path") or "").name
        rows.append(
            {
                "name": name,
                "class": _get_class_name(entry),
                "input": arguments.get("input") or arguments.get("of") or "",
                "source": pretrained.get("model") or file_name or ", ".join(arguments.get("names", [])),
                "revision": _abbreviate_hashes(pretrained.get("revision", "")),
                "layer": "" if run.command == "layers" else str(arguments.get("layer", "")),
            }
        )
    return pd.DataFrame(rows)


def _abbreviate_hashes(revision: str) -> str:
    return re.sub(r"([\da-f]{12})[\da-f]{28,}", r"\1", revision)
