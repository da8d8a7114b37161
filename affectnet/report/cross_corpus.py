"""The report section on cross-corpus and cross-lingual evaluation (``transfer``)."""

import pandas as pd

from affectnet.evaluation.target_results import TargetResults
from affectnet.evaluation.transfer import ACROSS, CHANGE, WITHIN, get_display_metric
from affectnet.io.manifest import CORPUS
from affectnet.models.metrics import get_metric_title
from affectnet.report import figures
from affectnet.report.blocks import INTERVAL_COLUMNS, Block, Plot, Section, Table, select_columns
from affectnet.report.finished_run import FinishedRun
from affectnet.report.prose import render_paragraphs
from affectnet.runs.scopes import OTHER_CORPORA, TRAINED_ON, select_rows


def build_transfer_section(run: FinishedRun, target: TargetResults, title: str) -> Section:
    """Return the section with the matrix of training sets by test corpora, and the mean scores of each feature."""
    metric = get_display_metric(target.metric, target.classes)
    metric_title = get_metric_title(metric)
    domain = target.study.across
    cell_scores, mean_scores = (
        select_rows(run.get_statistics(name, target, all_metrics=True, all_scopes=True), {"metric": metric})
        for name in ("result", "transfer")
    )
    mean_titles = {WITHIN: f"within-{domain}", ACROSS: f"cross-{domain}", CHANGE: "change"}
    mean_columns = {
        "features": "features",
        "figure": "mean",
        "corpora": "of",
        "value": metric_title,
        **INTERVAL_COLUMNS,
    }
    cell_columns = {
        TRAINED_ON: "trained on",
        CORPUS: "tested on",
        "value": metric_title,
        **INTERVAL_COLUMNS,
        "baseline": "chance level",
        "note": "note",
    }
    blocks: list[Block] = [
        _plot_matrix(cell_scores, target, metric),
        Table(
            f"Cross-{domain} scores by feature",
            select_columns(mean_scores.assign(figure=mean_scores["figure"].map(mean_titles)), mean_columns),
            f"Each {domain} has equal weight. The intervals are over the test {target.cluster_unit}.",
        ),
        Table("All cells", select_columns(cell_scores, cell_columns), collapsed=True),
    ]
    return Section(title, blocks, _render_summary(run, target, metric, mean_scores, cell_scores["features"].iloc[0]))


def _plot_matrix(cell_scores: pd.DataFrame, target: TargetResults, metric: str) -> Plot:
    domain = target.study.across
    order = {"index": cell_scores[TRAINED_ON].unique(), "columns": cell_scores[CORPUS].unique()}
    scores, low, high = (
        cell_scores.pivot(index=TRAINED_ON, columns=CORPUS, values=column).reindex(**order)
        for column in ("value", "low", "high")
    )
    note = f"Test {get_metric_title(metric)}, with 95% CI. The diagonal is cross-validated."
    if OTHER_CORPORA in scores.index:
        note += f" The row {OTHER_CORPORA} is leave-one-{domain}-out: it trains on all but the test {domain}."
    figure = figures.plot_transfer_matrix(scores, low, high, higher_is_better=target.scorer.get_sign(metric) > 0)
    return Plot(f"Cross-{domain} evaluation", figure, note)


def _render_summary(
    run: FinishedRun, target: TargetResults, metric: str, mean_scores: pd.DataFrame, all_features: str
) -> str:
    """Summarize the mean scores of the model with ``all_features``, and list the features that transfer alone."""
    full_model = mean_scores[mean_scores["features"] == all_features]
    means = full_model.set_index("figure").to_dict("index")

    is_single_feature = ~mean_scores["features"].str.contains("+", regex=False)
    singles = mean_scores[(mean_scores["figure"] == ACROSS) & is_single_feature]
    above_chance, not_above_chance = [], []
    if len(singles) > 1 and singles["low"].notna().all():
        sign = target.scorer.get_sign(metric)
        singles = singles.sort_values("value", ascending=sign < 0)
        worst_bounds = singles["low" if sign > 0 else "high"]
        is_above_chance = sign * (worst_bounds - singles["baseline"]) > 0
        above_chance = singles.loc[is_above_chance, "features"].tolist()
        not_above_chance = singles.loc[~is_above_chance, "features"].tolist()

    paragraphs = render_paragraphs(
        "cross_corpus_summary.jinja",
        features=all_features,
        domain=target.study.across,
        metric=get_metric_title(metric),
        within=means[WITHIN],
        across=means[ACROSS],
        change=means.get(CHANGE),
        covers_different_domains=full_model["corpora"].nunique() > 1,
        above_chance=above_chance,
        not_above_chance=not_above_chance,
        warnings=run.warnings,
    )
    return " ".join(paragraphs)
