"""Report blocks on the selected model: its weights, errors, and scores by corpus, condition, rater and subgroup."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from affectnet.errors import InputError, suggest_choice
from affectnet.evaluation import raters
from affectnet.evaluation.clusters import get_speaker_unit
from affectnet.evaluation.raters import ICC_AVERAGE, ICC_SINGLE, compute_reliability
from affectnet.evaluation.subgroups import score_speakers, score_subgroups, select_subgroup_columns
from affectnet.evaluation.target_results import TargetResults
from affectnet.evaluation.transfer import get_display_metric
from affectnet.models.metrics import get_metric_title
from affectnet.report import figures
from affectnet.report.blocks import INTERVAL_COLUMNS, SCORE_COLUMNS, SCORE_LEGEND, Block, Plot, Table, select_columns
from affectnet.report.finished_run import FinishedRun
from affectnet.runs.scopes import SCOPE_LEVELS, select_overall_scope

LEARNING_CURVE_COUNT = 3
WORST_ERROR_COUNT = 15
MAX_TRANSCRIPT_LENGTH = 300
MAX_SUBGROUP_COUNT = 200
RELIABILITY_TITLES = {
    "alpha_interval": "Krippendorff's α, interval",
    "alpha_nominal": "Krippendorff's α, nominal",
    "fleiss_kappa": "Fleiss's κ",
    ICC_SINGLE: "ICC(1,1), single rating",
    ICC_AVERAGE: "ICC(1,k), mean rating",
}

TOP_COEFFICIENT_COUNT = 20


def tabulate_all_metrics(run: FinishedRun, target: TargetResults) -> Table:
    """Return the validation and test scores, under every metric, of a run that has one model."""
    scores = run.get_statistics("summary", target, all_metrics=True)
    scores = scores.assign(metric=scores["metric"].map(get_metric_title))
    return Table("All metrics", select_columns(scores, {"metric": "metric"} | SCORE_COLUMNS), SCORE_LEGEND)


def tabulate_corpus_scores(run: FinishedRun, target: TargetResults) -> Iterator[Table]:
    """Yield the test scores of each corpus and named test set, if the run has several."""
    if target.is_transfer or not target.scope:
        return
    scores = run.get_statistics("result", target, all_metrics=True, all_scopes=True).query("among == 'any'")
    scores = scores.drop(select_overall_scope(scores).index)
    scores = scores[scores["metric"].isin([target.metric, get_display_metric(target.metric, target.classes)])]
    scope_titles = {level: level.replace("_", " ") for level in SCOPE_LEVELS if level in scores}
    columns = {
        **scope_titles,
        "metric": "metric",
        "value": "test",
        **INTERVAL_COLUMNS,
        "baseline": "chance level",
        "note": "note",
    }
    scores = scores.assign(metric=scores["metric"].map(get_metric_title))
    yield Table(f"By {' and '.join(scope_titles.values())}", select_columns(scores, columns))


def tabulate_degradation(run: FinishedRun, target: TargetResults) -> Iterator[Table]:
    """Yield the scores of ``test --degrade``, if the run has them."""
    scores = run.get_statistics("degradation", target)
    if scores.empty:
        return
    columns = {
        "condition": "condition",
        "value": get_metric_title(target.metric),
        **INTERVAL_COLUMNS,
        "change": "change",
        "change_low": "change, low",
        "change_high": "change, high",
    }
    note = "All conditions have the same test rows. The change is the paired difference from the original recordings."
    yield Table("Robustness to degraded audio", select_columns(scores, columns), note)


def build_error_blocks(
    run: FinishedRun, target: TargetResults, subgroup_columns: Sequence[str], include_transcripts: bool
) -> Iterator[Block]:
    """Yield the plots and tables on the test predictions of the model that was selected on validation.

    Args:
        run: The run to describe.
        target: One of ``run.targets``.
        subgroup_columns: The manifest columns to break the score down by. If empty, suitable ones are selected.
        include_transcripts: Whether the table of the worst errors quotes the text columns.
    """
    predictions = target.read_selected_predictions(target.select_fold_models(target.models))
    yield _plot_confusion_matrix(target, predictions) if target.classes else _plot_ratings(target, predictions)

    best_models = run.get_statistics("summary", target).head(LEARNING_CURVE_COUNT)
    if curves := run.get_validation_curves(target, best_models):
        yield Plot(
            "Learning curves", figures.plot_curves(curves, "Epoch", f"Validation {get_metric_title(target.metric)}")
        )

    if target.has_annotations:
        yield from _tabulate_reliability(target)
        if target.raters:
            yield _tabulate_rater_scores(target, predictions)
    yield from _tabulate_speakers(target, predictions)
    # Subgroup scores are recomputed, because the run stores them only for the default columns.
    requested_columns = dict.fromkeys(_resolve_subgroup_column(target, name) for name in subgroup_columns)
    for column in requested_columns or select_subgroup_columns(target):
        yield _tabulate_subgroups(target, predictions, column, collapsed=not requested_columns)
    yield _tabulate_worst_errors(target, predictions, target.text_columns if include_transcripts else [])


def _plot_confusion_matrix(target: TargetResults, predictions: np.ndarray) -> Plot:
    true_labels = pd.Categorical.from_codes(target.target_values.astype(int), target.classes)
    predicted_labels = pd.Categorical.from_codes(predictions.astype(int), target.classes)
    counts = pd.crosstab(true_labels, predicted_labels, dropna=False)
    proportions = counts.div(counts.sum(axis=1).clip(lower=1), axis=0)
    figure = figures.plot_heatmap(counts, proportions, ".0f", x_label="Predicted", y_label="True")
    return Plot("Confusion matrix", figure, "Counts of test rows, shaded by their proportion of the true class.")


def _plot_ratings(target: TargetResults, predictions: np.ndarray) -> Plot:
    is_sampled = len(predictions) > figures.MAX_SCATTER_POINTS
    note = f"A random sample of {figures.MAX_SCATTER_POINTS} test rows." if is_sampled else "All test rows."
    return Plot("True and predicted ratings", figures.plot_predictions(target.target_values, predictions), note)


def _tabulate_reliability(target: TargetResults) -> Iterator[Table]:
    table = pd.DataFrame(compute_reliability(target))
    if table.empty:
        return
    notes = ["Computed on the test rows with two or more ratings. 1 is perfect agreement, and 0 is chance level."]
    if not target.classes:
        notes.append("The ICCs are one-way, so the constant offset of a rater counts as error.")
    notes += [note for note in table.pop("note").unique() if note]
    table.insert(0, "coefficient", table.pop("metric").map(RELIABILITY_TITLES))
    yield Table("Inter-rater reliability", table, " ".join(notes))


def _tabulate_rater_scores(target: TargetResults, predictions: np.ndarray) -> Table:
    """Score the model, and the mean of the other raters, against each rater."""
    annotations = target.raters.values()
    table = pd.DataFrame(
        {
            "rater": list(target.raters),
            "rows": [raters.count_rated_rows(values) for values in annotations],
            "the model": [raters.score_against_rater(target, values, predictions) for values in annotations],
        }
    )
    if leave_one_out_means := raters.compute_leave_one_rater_out_means(target):
        table["the other raters' mean"] = [
            raters.compute_stratified_score(target, means, target.raters[rater][:, 0])
            for rater, means in leave_one_out_means.items()
        ]
    return Table("Against each rater", table, f"Test {get_metric_title(target.scorer.available_metric)}.")


def _tabulate_speakers(target: TargetResults, predictions: np.ndarray) -> Iterator[Table]:
    scores = pd.DataFrame(score_speakers(target, predictions))
    if scores.empty:
        return
    columns = {"speaker": "speaker", "rows": "rows", "value": get_metric_title(scores["metric"][0])}
    note = "Leave-one-speaker-out (LOSO): each speaker is scored by models that were not trained on that speaker."
    yield Table("Each speaker", select_columns(scores, columns), note)


def _resolve_subgroup_column(target: TargetResults, name: str) -> str:
    """Return the manifest column that matches ``name``, ignoring case."""
    details = target.details
    column = {candidate.casefold(): candidate for candidate in details}.get(name.casefold())
    if column is None:
        raise InputError(
            f"--by names the column {name!r}, which {target.path} lacks ({suggest_choice(name, details)})."
        )
    value_count = details[column].nunique()
    if value_count > MAX_SUBGROUP_COUNT:
        raise InputError(
            f"--by takes columns with at most {MAX_SUBGROUP_COUNT} distinct values, but {name!r} has {value_count}. "
            "Bin its values first."
        )
    return column


def _tabulate_subgroups(target: TargetResults, predictions: np.ndarray, column: str, collapsed: bool) -> Table:
    scores = score_subgroups(target, predictions, [column])
    columns = {"label": "value", "rows": "rows"}
    speaker_unit = get_speaker_unit(target.rows)
    if speaker_unit != "rows":
        columns["speakers"] = "recordings" if speaker_unit == "recordings" else "speakers"
    columns |= {
        "value": get_metric_title(scores["metric"][0]),
        **INTERVAL_COLUMNS,
        "gap": "gap",
        "gap_low": "gap, low",
        "gap_high": "gap, high",
        "p_holm": "p (Holm)",
    }
    notes = []
    if scores["gap"].notna().any():
        notes.append("The fairness gap is a subgroup's score minus the mean of the other subgroups with an interval.")
    if scores["note"].nunique() > 1:
        columns["note"] = "note"
    elif not target.no_interval_reason:  # Otherwise the summary already gives the reason.
        notes.append(scores["note"][0])
    return Table(f"By {column}", select_columns(scores, columns), " ".join(notes).strip(), collapsed)


def _tabulate_worst_errors(target: TargetResults, predictions: np.ndarray, text_columns: Sequence[str]) -> Table:
    details = target.details
    table = pd.DataFrame({"id": details.index, "truth": target.target_values, "prediction": predictions})
    for column in text_columns:
        title = f"{column} (text)" if column in {*table, "probability"} else column
        table[title] = details[column].str.slice(0, MAX_TRANSCRIPT_LENGTH).to_numpy()
    if not target.classes:
        worst_first = np.argsort(-np.abs(target.target_values - predictions))
        return Table("Worst errors", table.iloc[worst_first[:WORST_ERROR_COUNT]])

    decode = target.scorer.target.decode_predictions
    table = table.assign(truth=decode(target.target_values), prediction=decode(predictions))
    probabilities = target.read_probabilities(target.select_fold_models(target.models))
    table.insert(3, "probability", probabilities.max(axis=1).to_numpy())
    misclassified = table[table["truth"] != table["prediction"]]
    note = "The misclassified rows with the highest confidence."
    return Table("Worst errors", misclassified.nlargest(WORST_ERROR_COUNT, "probability"), note)


def tabulate_interpretable_model(run: FinishedRun, target: TargetResults) -> Iterator[Table]:
    """Yield the coefficients or the decision rules of the best model of ``explain``."""
    best_features = run.get_statistics("summary", target)["features"].iloc[0]
    coefficients = run.get_table(run.directory.coefficients_path, target)
    if not coefficients.empty:
        coefficients = coefficients[coefficients["features"] == best_features].dropna(subset="per_sd")
        by_column = coefficients.groupby(["feature", "column", "label"])["per_sd"]
        means = pd.DataFrame({"coefficient": by_column.mean(), "coefficient SD": by_column.std()}).reset_index()
        largest = means.sort_values("coefficient", key=abs, ascending=False).head(TOP_COEFFICIENT_COUNT)
        note = f"Standardised coefficients of {best_features}, as mean ± SD over folds."
        yield Table("Largest coefficients", largest, note)

    rules = run.get_table(run.directory.rules_path, target)
    if not rules.empty:
        rules = rules[rules["features"] == best_features].query("fold == fold.iloc[0] and repeat == 0")
        if not target.classes:
            rules = rules.astype({"prediction": float})
        columns = {"rule": "rule", "prediction": "prediction", "training_rows": "training rows"}
        yield Table("Rules", select_columns(rules, columns), "The decision tree of the first fold.")


def plot_learned_weights(run: FinishedRun, target: TargetResults) -> Iterator[Plot]:
    """Yield plots of the modality weights and the layer weights that a fit has learned."""
    weights = run.get_table(run.directory.weights_path, target)
    if weights.empty:
        return
    for kind, rows in weights.groupby("kind", sort=False):
        if kind == "modality":
            ranges = rows.groupby("feature")["weight"].agg(["mean", "min", "max"]).sort_values("mean", ascending=False)
            figure = figures.plot_bars(
                list(ranges.index), ranges["mean"], ranges["min"], ranges["max"], "Weight, with its range over models"
            )
            note = "A fusion weight does not measure what a feature adds. For feature importance, run ablate."
            yield Plot("Modality weights", figure, note)
        else:
            mean_weights = rows.groupby(["feature", rows["layer"].astype(int)])["weight"].mean()
            curves = {feature: mean_weights[feature] for feature in rows["feature"].unique()}
            yield Plot("Layer weights", figures.plot_curves(curves, "Layer", "Mean weight"))
