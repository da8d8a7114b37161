"""Tables of results for the terminal.

``statistics`` is always ``Run.statistics``: the tables in statistics/, by file name.
"""

import math
import re
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import batched
from typing import Any

import pandas as pd
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from affectnet.evaluation.transfer import get_display_metric
from affectnet.io.manifest import CORPUS
from affectnet.report.formatting import (
    CONTRIBUTION_TITLES,
    POOLED_TEST_DEFINITION,
    POOLED_TEST_TITLE,
    format_count,
    format_variant_suffix,
    get_contribution_legend,
    label_features,
    split_by_variant,
)
from affectnet.runs.scopes import ALL_FOLDS, SCOPE_COLUMNS, TRAINED_ON, format_scope, select_overall_scope, select_rows

TOP_MODEL_COUNT = 3
TOP_COEFFICIENT_COUNT = 10
# A longer list of speakers is split into columns, as far as the terminal width allows.
SPEAKERS_PER_COLUMN = 10
# In characters: the row labels of the transfer matrix, and each of its columns.
MATRIX_LABEL_WIDTH, MATRIX_COLUMN_WIDTH = 14, 16
SCORE_HEADERS = ("val", "test", POOLED_TEST_TITLE)
# Columns with these headers hold names, and may wrap. Numbers never wrap.
WRAPPING_HEADERS = {
    "column",
    "condition",
    "feature",
    "features",
    "minus",
    "setting",
    "speaker",
    "test set",
    "this",
    "trained on",
    "value",
}


def print_fit(results: pd.DataFrame, statistics: Mapping[str, pd.DataFrame]) -> None:
    """Print the scores of ``fit``, ``validate`` or ``test``. ``statistics`` is empty without test scores."""
    overall = {name: select_overall_scope(table) for name, table in statistics.items()}
    for (target, features), scores in select_overall_scope(results).groupby(["target", "features"], sort=False):
        title, table = f"{target} from {features}", _tabulate_splits(scores)
        if not statistics:
            _print_table(title, table)
            continue
        result = select_rows(overall["result"], {"target": target})
        table.add_row("test", "95% CI", *(_format_interval(row.low, row.high) for row in result.itertuples()))
        table.add_row("test", "chance level", *map(_format_score, result["baseline"]))
        _print_table(title, table)
        _print_notes(result)
        _print_corpus_scores(statistics["result"], target)
        if "degradation" in overall:
            _print_degradation(select_rows(overall["degradation"], {"target": target}), target)
        _print_speakers(overall, target)


def print_study(statistics: Mapping[str, pd.DataFrame], by_layer: bool) -> None:
    """Print the ranking and the selected model of ``ablate``, ``explain``, ``sweep`` or, ``by_layer``, ``layers``."""
    overall = {name: select_overall_scope(table) for name, table in statistics.items()}
    for target, ranking in overall["summary"].query("selects").groupby("target", sort=False):
        metric = ranking["metric"].iloc[0]
        tables = {name: select_rows(table, {"target": target, "metric": metric}) for name, table in overall.items()}
        is_sweep = "effects" in tables
        if "contributions" in tables and not tables["contributions"].empty:
            _print_contributions(tables["contributions"], f"{target}: each feature's gain in test {metric}")
        if is_sweep:
            _print_settings(ranking, f"{target}: {metric} of the top {TOP_MODEL_COUNT} settings on validation")
        elif by_layer:
            _print_layers(ranking, f"{target}: {metric} of each layer")
        else:
            _print_subsets(
                ranking, f"{target}: {metric} of the top {TOP_MODEL_COUNT} feature combinations, groups and singles"
            )
        _print_wrapped(POOLED_TEST_DEFINITION)
        if is_sweep:
            _print_effects(tables["effects"], f"{target}: {metric}")
        for result in tables["result"].itertuples():
            _print_selected_model(result, by_layer, is_sweep)
        _print_notes(tables["result"])
        _print_corpus_scores(statistics["result"], target)
        _print_speakers(overall, target)


def print_transfer(statistics: Mapping[str, pd.DataFrame], classes: Mapping[str, list[str]]) -> None:
    """Print the cross-corpus matrix and the mean scores of each feature. ``classes`` has the labels by target."""
    ranking_metrics = statistics["summary"].query("selects").groupby("target", sort=False)["metric"].first()
    corpora_per_table = max(1, (Console().width - MATRIX_LABEL_WIDTH) // MATRIX_COLUMN_WIDTH)
    for target, ranking_metric in ranking_metrics.items():
        metric = get_display_metric(ranking_metric, classes.get(target, []))
        cell_scores = select_rows(statistics["result"], {"target": target, "metric": metric})
        for corpora in batched(cell_scores[CORPUS].unique(), corpora_per_table):
            table = _create_table("trained on", *corpora)
            for training_set, rows in cell_scores.groupby(TRAINED_ON, sort=False):
                cells = {getattr(row, CORPUS): _format_estimate(row) for row in rows.itertuples()}
                table.add_row(Text(training_set), *(cells.get(corpus, "") for corpus in corpora))
            _print_table(f"{target}: cross-corpus test {metric}, with 95% CI", table)

        mean_scores = select_rows(statistics["transfer"], {"target": target, "metric": metric})
        headers = [f"{row.figure} ({row.corpora})" for row in mean_scores.drop_duplicates("figure").itertuples()]
        table = _create_table("features", *headers)
        for features, rows in mean_scores.groupby("features", sort=False):
            table.add_row(features, *map(_format_estimate, rows.itertuples()))
        _print_table(f"{target}: mean within-corpus and cross-corpus {metric}", table)
        _print_notes(cell_scores)


def print_differences(differences: pd.DataFrame) -> None:
    """Print the paired differences that ``compare`` has computed."""
    group_columns = ["target", "metric", *differences.filter(SCOPE_COLUMNS)]
    for (target, metric, *_), rows in differences.groupby(group_columns, sort=False):
        table = _create_table("this", "minus", "difference", "95% CI", "p (Holm)")
        for row in rows.itertuples():
            p_value = "none" if pd.isna(row.p_holm) else f"{row.p_holm:.2g}"
            interval = _format_interval(row.low, row.high)
            table.add_row(Text(row.this), Text(row.minus), f"{row.difference:+.3f}", interval, p_value)
        scope = format_scope(rows.iloc[0])
        subject = f"{target} in {scope}" if scope else target
        _print_table(f"{subject}: paired differences in test {metric}", table)
        _print_notes(rows)


def print_coefficients(coefficients: pd.DataFrame, summary: pd.DataFrame) -> None:
    """Print the largest standardised coefficients of the linear model that ``summary`` ranks first for each target."""
    best_models = select_overall_scope(summary).query("selects and rank == 1")[["target", "features"]]
    coefficients = coefficients.merge(best_models).dropna(subset="per_sd")
    for (target, features), rows in coefficients.groupby(["target", "features"], sort=False):
        moments = rows.groupby(["feature", "column", "label"])["per_sd"].agg(["mean", "std"])
        largest = moments.loc[moments["mean"].abs().nlargest(TOP_COEFFICIENT_COUNT).index]
        table = _create_table("feature", "column", "label", "per SD")
        for names, (mean, std) in largest.iterrows():
            table.add_row(*map(Text, names), _format_mean_and_std(mean, std))
        _print_table(f"{target}: the largest coefficients of {features}", table)


def _tabulate_splits(scores: pd.DataFrame) -> Table:
    """Tabulate one model's rows of results.csv: for each split, the mean over the folds and the pooled score."""
    fold_count = scores["fold"].nunique() - 1
    table = _create_table("split", "folds", *scores["metric"].unique())
    for split, rows in scores.groupby("split", sort=False):
        is_pooled = rows["fold"] == ALL_FOLDS
        if fold_count > 1:
            moments = rows[~is_pooled].groupby("metric", sort=False)["value"].agg(["mean", "std"])
            cells = [_format_mean_and_std(mean, std) for mean, std in moments.to_numpy()]
            table.add_row(split, f"mean of {fold_count}", *cells)
        cells = [f"{value:.3f}" for value in rows.loc[is_pooled, "value"]]
        table.add_row(split, "pooled", *cells, style="bold" if split == "test" else None)
    return table


def _print_corpus_scores(results: pd.DataFrame, target: str) -> None:
    """Print the scores of each corpus and named test set, if there are several."""
    scores = select_rows(results.drop(select_overall_scope(results).index), {"target": target, "among": "any"})
    if scores.empty:
        return
    table = _create_table("test set", *scores["metric"].unique())
    for scope, rows in scores.groupby(scores.apply(format_scope, axis=1), sort=False):
        table.add_row(Text(scope), *map(_format_estimate, rows.itertuples()))
    _print_table(f"{target}: scores on each corpus or test set, with 95% CI", table)


def _print_speakers(statistics: Mapping[str, pd.DataFrame], target: str) -> None:
    """Print the leave-one-speaker-out scores in column-major order, in as many columns as fit."""
    scores = select_rows(statistics.get("speakers", pd.DataFrame()), {"target": target})
    if scores.empty:
        return
    metric = scores["metric"].iloc[0]
    headers = ("speaker", "rows", metric)
    entries = [(row.speaker, str(row.rows), _format_score(row.value)) for row in scores.itertuples()]
    padding = 3
    entry_width = sum(max(map(cell_len, column)) + padding for column in zip(headers, *entries, strict=True))
    max_entries_per_line = max(1, min(Console().width // entry_width, math.ceil(len(entries) / SPEAKERS_PER_COLUMN)))
    line_count = math.ceil(len(entries) / max_entries_per_line)
    table = _create_table(*headers * math.ceil(len(entries) / line_count))
    for line_index in range(line_count):
        table.add_row(*(Text(cell) for entry in entries[line_index::line_count] for cell in entry))
    _print_table(f"{target}: leave-one-speaker-out (LOSO) test {metric} of each speaker", table)


def _print_degradation(scores: pd.DataFrame, target: str) -> None:
    table = _create_table("condition", *scores["metric"].unique())
    for condition, rows in scores.groupby("condition", sort=False):
        cells = [
            f"{row.value:.3f}" if pd.isna(row.change) else f"{row.value:.3f}\n{row.change:+.3f}"
            for row in rows.itertuples()
        ]
        table.add_row(condition, *cells)
    _print_table(f"{target}: robustness to degraded audio, with the change in each score", table)


def _print_contributions(contributions: pd.DataFrame, title: str) -> None:
    for variant, rows in split_by_variant(contributions):
        cells = {
            (row.feature, row.kind): f"{row.value:+z.3f}\n{_format_interval(row.low, row.high)}"
            for row in rows.itertuples()
        }
        kinds = rows["kind"].unique()
        table = _create_table("feature", *(CONTRIBUTION_TITLES[kind] for kind in kinds))
        for feature, label in label_features(rows).items():
            table.add_row(label, *(cells.get((feature, kind), "") for kind in kinds))
        _print_table(f"{title}{format_variant_suffix(variant)}, with 95% CI", table)
    for definition in get_contribution_legend(contributions):
        _print_wrapped(definition)


def _print_subsets(ranking: pd.DataFrame, title: str) -> None:
    is_single_feature = ~ranking["features"].str.contains("+", regex=False)
    is_listed = (ranking["rank"] <= TOP_MODEL_COUNT) | (ranking["group"] != "") | is_single_feature
    table = _create_table("rank", "features", *SCORE_HEADERS)
    for row in ranking[is_listed].itertuples():
        name = f"{row.group}: {row.features}" if row.group else row.features
        table.add_row(str(row.rank), name, *_format_model_scores(row), style="bold" if row.rank == 1 else None)
    _print_table(title, table)


def _print_layers(ranking: pd.DataFrame, title: str) -> None:
    table = _create_table("features", "layer", *SCORE_HEADERS, "")
    for _, rows in ranking.groupby("features", sort=False):
        best_rank = rows["rank"].min()
        for row in rows.sort_values("layer", key=lambda layers: layers.astype(int)).itertuples():
            marker, style = ("best on val", "bold") if row.rank == best_rank else ("", None)
            table.add_row(row.features, row.layer, *_format_model_scores(row), marker, style=style)
    _print_table(title, table)


def _print_settings(ranking: pd.DataFrame, title: str) -> None:
    table = _create_table("rank", "setting", *SCORE_HEADERS)
    for row in ranking.head(TOP_MODEL_COUNT).itertuples():
        key_lines = Text(re.sub(r", (?=(?:model|data|trainer)\.)", "\n", row.setting))
        table.add_row(str(row.rank), key_lines, *_format_model_scores(row), style="bold" if row.rank == 1 else None)
    _print_table(title, table)


def _print_effects(effects: pd.DataFrame, title: str) -> None:
    for key, rows in effects.groupby("key", sort=False):
        table = _create_table("value", "val", "test", "95% CI", "change", "its 95% CI")
        for row in rows.itertuples():
            cells = [_format_score(row.val_mean), _format_score(row.value), _format_interval(row.low, row.high)]
            if pd.notna(row.change):
                cells += [f"{row.change:+.3f}", _format_interval(row.change_low, row.change_high)]
            table.add_row(Text(row.choice), *cells)
        _print_table(f"{title} by {key}", table)


def _print_selected_model(result: Any, by_layer: bool, is_sweep: bool) -> None:
    """Print a row of statistics/result.csv. If the folds selected different models, "; " separates their names."""
    names = (result.setting if is_sweep else result.features).split("; ")
    if by_layer:
        names = [f"{name}, layer {layer}" for name, layer in zip(names, result.layer.split("; "), strict=True)]
    heading = "Selected on each fold's validation rows" if len(names) > 1 else "Selected on validation"
    if result.among != "any":
        heading += f" within {result.among}"
    _print_wrapped(f"{heading}: {_format_selection_counts(names)}")
    interval = _format_interval(result.low, result.high)
    print(f"  test {result.metric} {result.value:.3f} (95% CI {interval}, chance level {result.baseline:.3f})")


def _print_notes(rows: pd.DataFrame) -> None:
    if "mean_of" in rows:
        for strata in filter(None, rows["mean_of"].unique()):
            print(f"Each value is the mean of the scores within {strata}.")
    for note in filter(None, rows["note"].unique()):
        print(note)


def _format_selection_counts(names: Sequence[str]) -> str:
    """Format the models that the folds selected, the most frequent first.

    >>> _format_selection_counts(["a", "a+b", "a+b"])
    'a+b (2 folds); a (1 fold)'
    """
    if len(names) == 1:
        return names[0]
    return "; ".join(f"{name} ({format_count(count, 'fold')})" for name, count in Counter(names).most_common())


def _format_model_scores(row: Any) -> tuple[str, str, str]:
    """Return the cells under ``SCORE_HEADERS`` for a row of statistics/summary.csv."""
    return (
        _format_mean_and_std(row.val_mean, row.val_sd),
        _format_mean_and_std(row.test_mean, row.test_sd),
        f"{row.test_all:.3f}",
    )


def _format_score(value: float) -> str:
    return "" if pd.isna(value) else f"{value:.3f}"


def _format_mean_and_std(mean: float, std: float) -> str:
    return _format_score(mean) + ("" if pd.isna(std) else f" ±{std:.3f}")


def _format_interval(low: float, high: float) -> str:
    return "none" if pd.isna(low) else f"{low:.3f}, {high:.3f}"


def _format_estimate(row: Any) -> str:
    """Format a row's ``value`` above its interval."""
    return f"{row.value:.3f}\n{_format_interval(row.low, row.high)}"


def _create_table(*headers: str) -> Table:
    columns = [Column(Text(header), overflow="fold", no_wrap=header not in WRAPPING_HEADERS) for header in headers]
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)


def _print_table(title: str, table: Table) -> None:
    Console().print(Text(f"\n{title}", style="bold"), table)


def _print_wrapped(text: str) -> None:
    print(textwrap.fill(text, Console().width, subsequent_indent="  ", break_long_words=False))
