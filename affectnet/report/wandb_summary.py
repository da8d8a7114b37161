"""Logging of a finished run's tables to Weights & Biases.

Metric names contain the target but not the corpus, so that runs are comparable on one dashboard. Row ids, texts and
audio are never logged. ``wandb`` is imported inside the functions, because it is optional and slow to import.
"""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from affectnet.data.targets import Target
from affectnet.runs.scopes import ALL_FOLDS, select_overall_scope

MAX_TABLE_ROWS = 200_000  # The limit of `wandb.Table`.
PRIVATE_TABLES = {"groups", "speakers"}  # These contain values from the manifest.


def log_fit(wandb_run: Any, results: pd.DataFrame) -> None:
    """Log results.csv as a table, and add each pooled score and each mean over the folds to the run summary."""
    import wandb

    wandb_run.log({"results": wandb.Table(dataframe=results)})
    for (split, target, metric), rows in select_overall_scope(results).groupby(["split", "target", "metric"]):
        is_pooled = rows["fold"] == ALL_FOLDS
        key = f"result/{split}/{target}/{metric}"
        wandb_run.summary[key] = float(rows.loc[is_pooled, "value"].item())
        wandb_run.summary[f"{key}_fold_mean"] = float(rows.loc[~is_pooled, "value"].mean())


def log_confusion(wandb_run: Any, predictions: pd.DataFrame, target: Target) -> None:
    """Log a confusion matrix of the pooled predictions of each split."""
    import wandb

    pooled = predictions[(predictions["target"] == target.name) & (predictions["fold"] == ALL_FOLDS)]
    class_indices = {label: index for index, label in enumerate(target.classes)}
    for split, rows in pooled.groupby("split"):
        chart = wandb.plot.confusion_matrix(
            y_true=rows["truth"].map(class_indices).tolist(),
            preds=rows["prediction"].map(class_indices).tolist(),
            class_names=list(target.classes),
            title=f"{target.name}, {split}",
        )
        wandb_run.log({f"confusion/{split}/{target.name}": chart})


def log_weights(wandb_run: Any, weights: pd.DataFrame) -> None:
    """Log the modality weights and the layer weights, averaged over the ensemble members."""
    import wandb

    for (kind, target), rows in weights.groupby(["kind", "target"]):
        key_columns = ["feature"] if kind == "modality" else ["feature", "layer"]
        means = rows.groupby(key_columns, sort=False)["weight"].mean().reset_index()
        wandb_run.log({f"{kind}_weights/{target}": wandb.Table(dataframe=means)})
        if kind == "modality":
            for feature, weight in means.to_numpy():
                wandb_run.summary[f"modality_weight/{target}/{feature}"] = float(weight)


def log_study(
    wandb_run: Any, results: pd.DataFrame, statistics: Mapping[str, pd.DataFrame], curves: pd.DataFrame, by_layer: bool
) -> None:
    """Log a whole study as one W&B run. Its result and validation curves have the same names as those of a fit.

    Args:
        wandb_run: The W&B run to log to.
        results: The table results.csv.
        statistics: The tables in statistics/, by file name.
        curves: The table curves.csv, which is empty for a model without epochs.
        by_layer: Whether the study is ``layers``, which also logs the scores against the layer index.
    """
    import wandb

    tables = {"results": results}
    tables |= {f"statistics/{name}": table for name, table in statistics.items() if name not in PRIVATE_TABLES}
    wandb_run.log({key: wandb.Table(dataframe=table) for key, table in tables.items() if len(table) <= MAX_TABLE_ROWS})
    if "transfer" in statistics:  # It selects no model, so it has mean scores in place of a result.
        full_models = statistics["result"][["target", "features"]].drop_duplicates()
        for row in statistics["transfer"].merge(full_models).itertuples():
            wandb_run.summary[f"transfer/{row.figure}/{row.target}/{row.metric}"] = row.value
        return

    for row in select_overall_scope(statistics["result"]).query("among == 'any'").itertuples():
        model_name = getattr(row, "setting", row.features)
        wandb_run.summary[f"result/test/{row.target}/{row.metric}"] = row.value
        wandb_run.summary[f"best/{row.target}"] = f"{model_name} layer {row.layer}" if by_layer else model_name
    ranking = select_overall_scope(statistics["summary"]).query("selects")
    if not curves.empty:
        _log_best_curves(wandb_run, curves, ranking)
    if by_layer:
        _log_layer_scores(wandb_run, ranking)


def _log_best_curves(wandb_run: Any, curves: pd.DataFrame, ranking: pd.DataFrame) -> None:
    best_models = ranking.query("rank == 1").filter(["target", "features", "layer", "setting"])
    for epoch, rows in curves.merge(best_models).groupby("epoch"):
        scores = {f"val/{row.target}/{row.metric}": row.value for row in rows.itertuples()}
        wandb_run.log({"epoch": epoch - 1} | scores)  # Lightning counts epochs from 0.


def _log_layer_scores(wandb_run: Any, ranking: pd.DataFrame) -> None:
    wandb_run.define_metric("layers/*", step_metric="layer")
    for layer, rows in ranking.groupby(ranking["layer"].astype(int)):
        scores = {
            f"layers/{split}/{row['target']}/{row['features']}": row[f"{split}_mean"]
            for _, row in rows.iterrows()
            for split in ("val", "test")
        }
        wandb_run.log({"layer": layer} | scores)
