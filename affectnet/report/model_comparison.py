"""Report blocks that compare a study's models: feature contributions, rankings and paired differences."""

from collections.abc import Iterator

import pandas as pd

from affectnet.evaluation.paired_tests import TRAIN_FRACTION_KEY
from affectnet.evaluation.target_results import TargetResults
from affectnet.models.metrics import get_metric_title
from affectnet.report import figures
from affectnet.report.blocks import INTERVAL_COLUMNS, SCORE_COLUMNS, SCORE_LEGEND, Block, Plot, Table, select_columns
from affectnet.report.finished_run import FinishedRun
from affectnet.report.formatting import (
    CONTRIBUTION_TITLES,
    format_variant_suffix,
    get_contribution_legend,
    label_features,
    split_by_variant,
)

TOP_SUBSET_COUNT = 3
TOP_SETTING_COUNT = 5


def tabulate_contributions(run: FinishedRun, target: TargetResults) -> Iterator[Table]:
    """Yield a table for each variant, with a row for each feature and a column for each kind of contribution."""
    for variant, contributions in split_by_variant(run.get_statistics("contributions", target)):
        table = pd.DataFrame({"feature": label_features(contributions)})
        for kind, rows in contributions.groupby("kind", sort=False):
            kind_title = CONTRIBUTION_TITLES[kind]
            columns = {"value": kind_title, "low": f"{kind_title}, low", "high": f"{kind_title}, high"}
            table = table.join(select_columns(rows.set_index("feature"), columns))
        title = f"Contributions to test {get_metric_title(target.metric)}{format_variant_suffix(variant)}"
        yield Table(title, table.reset_index(drop=True), " ".join(get_contribution_legend(contributions)))


def plot_contributions(run: FinishedRun, target: TargetResults) -> Iterator[Plot]:
    """Yield a plot of each variant's contributions and, for three or more features, of their interactions."""
    interactions = run.get_statistics("interactions", target)
    for variant, contributions in split_by_variant(run.get_statistics("contributions", target)):
        suffix = format_variant_suffix(variant)
        labels = label_features(contributions)
        series = {
            CONTRIBUTION_TITLES[kind]: rows.set_index("feature").reindex(labels.index)
            for kind, rows in contributions.groupby("kind", sort=False)
        }
        figure = figures.plot_intervals(list(labels), series, f"Gain in test {get_metric_title(target.metric)}")
        note = "Feature importance by ablation" + ("." if target.no_interval_reason else ", with 95% CI.")
        yield Plot(f"Contributions{suffix}", figure, note)

        pairs = interactions if interactions.empty else interactions[interactions["variant"] == variant]
        if len(pairs) > 1:
            matrix = pairs.pivot(index="other", columns="feature", values="value")
            matrix = matrix.reindex(index=pairs["other"].unique(), columns=pairs["feature"].unique())
            # Interactions are stored as differences in the metric, and are shown as gains, like the contributions.
            gains = target.scorer.get_sign(target.metric) * matrix
            note = "Blue pairs are complementary, and red pairs are redundant. Values near zero may be noise."
            yield Plot(f"Interactions{suffix}", figures.plot_heatmap(gains, gains, "+z.2f", diverging=True), note)


def build_ranking_blocks(run: FinishedRun, target: TargetResults) -> Iterator[Block]:
    """Yield the ranking of the run's models and their paired differences."""
    ranking = run.get_statistics("summary", target)
    if run.command == "layers":
        yield from _build_layer_blocks(ranking, target)
    elif run.command == "sweep":
        yield from _build_sweep_blocks(ranking, run.get_statistics("effects", target), target)
    else:
        yield from _build_subset_blocks(ranking, target)

    differences = run.get_statistics("differences", target)
    if not differences.empty:
        compared = "setting" if "setting" in differences else "features"
        columns = {"family": "family", compared: "this", f"minus_{compared}": "minus"}
        if run.command == "layers":
            columns |= {"layer": "layer", "minus_layer": "minus layer"}
        columns |= {"difference": "difference", **INTERVAL_COLUMNS, "p_holm": "p (Holm)"}
        yield Table("Paired differences", select_columns(differences, columns), collapsed=True)


def _build_subset_blocks(ranking: pd.DataFrame, target: TargetResults) -> Iterator[Block]:
    metric_title = get_metric_title(target.metric)
    for variant, replacements in target.study.get_variant_replacements().items():
        # This includes the subsets in which the variant replaces nothing.
        is_in_variant = [
            bool(target.study.find_base_subset(tuple(features.split("+")), replacements))
            for features in ranking["features"]
        ]
        subsets = ranking[is_in_variant]
        if subsets.empty:
            continue
        suffix = format_variant_suffix(variant)
        feature_lists = subsets["features"].str.split("+")
        figure = figures.plot_feature_combinations(subsets, list(feature_lists.explode().unique()), metric_title)
        yield Plot(f"Feature combinations{suffix}", figure)

        is_top = subsets["rank"] <= subsets["rank"].head(TOP_SUBSET_COUNT).max()
        selected = subsets[is_top | (subsets["group"] != "") | (feature_lists.str.len() == 1)]
        columns = {"rank": "rank", "features": "features", "group": "group"} | SCORE_COLUMNS
        note = f"{metric_title} of the top {TOP_SUBSET_COUNT} on validation, the groups and the single features."
        yield Table(f"Best feature combinations{suffix}", select_columns(selected, columns), f"{note} {SCORE_LEGEND}")
    columns = {"rank": "rank", "features": "features"} | SCORE_COLUMNS
    yield Table("All feature combinations", select_columns(ranking, columns), collapsed=True)


def _build_layer_blocks(ranking: pd.DataFrame, target: TargetResults) -> Iterator[Block]:
    metric_title = get_metric_title(target.metric)
    ranking = ranking.astype({"layer": int})
    best_layers = ranking.drop_duplicates("features")
    scores = ranking.pivot(index="layer", columns="features", values="val_mean")[best_layers["features"]]
    curves = {encoder: scores[encoder].dropna() for encoder in scores}
    starred = dict(zip(best_layers["features"], best_layers["layer"], strict=True))
    figure = figures.plot_curves(curves, "Layer", f"Validation {metric_title}", starred)
    yield Plot("Layer-wise probing", figure, "A star marks the best layer of each encoder on validation.")
    columns = {"features": "encoder", "layer": "layer"} | SCORE_COLUMNS
    yield Table("Best layers", select_columns(best_layers, columns), f"{metric_title}. {SCORE_LEGEND}")
    yield Table(f"Validation {metric_title} by layer", scores.reset_index(names="layer number"), collapsed=True)


def _build_sweep_blocks(ranking: pd.DataFrame, effects: pd.DataFrame, target: TargetResults) -> Iterator[Block]:
    metric_title = get_metric_title(target.metric)
    for key, rows in effects.groupby("key", sort=False):
        note = "Each point is the mean over the settings with that value." if rows["settings"].max() > 1 else ""
        if key == TRAIN_FRACTION_KEY:
            figure = figures.plot_sweep_effect(rows, rows["training_rows"], "Training rows per model", metric_title)
            note = f"All points have the same validation and test rows. {note}".strip()
            yield Plot("Learning curve over the training set size", figure, note)
        else:
            figure = figures.plot_sweep_effect(rows, rows["choice"], str(key), metric_title)
            yield Plot(f"Effect of {key}", figure, note)

    columns = {
        "key": "key",
        "choice": "value",
        "val_mean": "validation",
        "value": "test",
        **INTERVAL_COLUMNS,
        "change": "change",
        "change_low": "change, low",
        "change_high": "change, high",
    }
    note = "The change is the paired difference in the test score from the row above. Select values by validation."
    yield Table("Effect of each key", select_columns(effects, columns), f"{metric_title}. {note}")

    settings = select_columns(ranking, {"rank": "rank", "setting": "setting"} | SCORE_COLUMNS)
    note = f"{metric_title} of the best settings on validation. {SCORE_LEGEND}"
    yield Table("Best settings", settings.head(TOP_SETTING_COUNT), note)
    if len(settings) > TOP_SETTING_COUNT:
        yield Table("All settings", settings, collapsed=True)
