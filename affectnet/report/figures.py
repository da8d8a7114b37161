"""The matplotlib figures of a report."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

BLUE, ORANGE, GREY, LIGHT_GREY, BLACK = "#0072b2", "#d55e00", "#8a8f98", "#e3e5e8", "#222222"
# Labels come from users, so they are never parsed as mathtext. Text remains editable in SVG and PDF.
RC_PARAMS: dict[Any, Any] = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "affectnet",
    "pdf.fonttype": 42,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
MAX_SCATTER_POINTS = 2000
MAX_TICK_LABEL_LENGTH = 30
# Larger matrices have no room for text in their cells.
MAX_ANNOTATED_ROWS, MAX_ANNOTATED_CORPORA = 20, 14


def _create_figure(width: float = 4.6, height: float = 3.2) -> tuple[Figure, Axes]:
    figure = Figure((width, height), layout="constrained")
    return figure, figure.subplots()


def _get_test_label(scores: pd.DataFrame) -> str:
    return "Test" if scores["low"].isna().all() else "Test, with 95% CI"


def _truncate_label(label: str) -> str:
    return label if len(label) <= MAX_TICK_LABEL_LENGTH else "…" + label[1 - MAX_TICK_LABEL_LENGTH :]


def _label_matrix_axes(axes: Axes, values: pd.DataFrame, x_label: str, y_label: str) -> None:
    axes.set_xticks(np.arange(values.shape[1]) + 0.5, values.columns, rotation=40, ha="right")
    axes.set_yticks(np.arange(len(values)) + 0.5, values.index)
    axes.set(xlabel=x_label, ylabel=y_label, frame_on=False)
    axes.invert_yaxis()


def plot_feature_combinations(ranking: pd.DataFrame, features: Sequence[str], metric_title: str) -> Figure:
    """Plot the scores of each feature combination above a matrix of its features, as in an UpSet plot.

    Args:
        ranking: Rows of statistics/summary.csv, best first.
        features: The feature names, one for each row of the matrix.
        metric_title: The label of the score axis.
    """
    count = len(ranking)
    positions = np.arange(count)
    marker_size = float(np.clip(420 / count, 1.5, 7))
    figure = Figure((min(10, 3.5 + 0.3 * count), 2.9 + 0.2 * len(features)), layout="constrained")
    score_axes, matrix_axes = figure.subplots(2, sharex=True, height_ratios=[2.4, 0.2 * len(features)])

    score_axes.vlines(positions, ranking["low"], ranking["high"], color=BLUE, alpha=0.35, linewidth=marker_size / 3)
    score_axes.plot(
        positions, ranking["test_all"], "o", color=BLUE, markersize=marker_size, label=_get_test_label(ranking)
    )
    score_axes.plot(positions, ranking["val_mean"], "_", color=ORANGE, markersize=marker_size + 3, label="Validation")
    score_axes.set(ylabel=metric_title, xlim=(-1, count))
    score_axes.legend()

    is_included = np.array([[name in subset.split("+") for subset in ranking["features"]] for name in features])
    for mask, color in ((is_included, BLACK), (~is_included, LIGHT_GREY)):
        feature_indices, subset_indices = np.nonzero(mask)
        matrix_axes.plot(subset_indices, feature_indices, "o", color=color, markersize=marker_size)
    matrix_axes.set(xticks=[], ylim=(len(features) - 0.5, -0.5), xlabel="Feature combinations, by validation score")
    matrix_axes.set_yticks(range(len(features)), features)
    matrix_axes.set_frame_on(False)
    return figure


def plot_sweep_effect(effects: pd.DataFrame, x_values: pd.Series, x_label: str, metric_title: str) -> Figure:
    """Plot the validation and test scores against the values of one swept key.

    Args:
        effects: The key's rows of statistics/effects.csv.
        x_values: A number for each row, or a name. Names are spaced evenly.
        x_label: The label of the horizontal axis.
        metric_title: The label of the score axis.
    """
    figure, axes = _create_figure()
    is_categorical = not pd.api.types.is_numeric_dtype(x_values)
    positions = np.arange(len(x_values)) if is_categorical else x_values
    axes.vlines(positions, effects["low"], effects["high"], color=BLUE, alpha=0.35, linewidth=2)
    axes.plot(positions, effects["value"], "o-", color=BLUE, label=_get_test_label(effects))
    axes.plot(positions, effects["val_mean"], "s--", color=ORANGE, markersize=4, label="Validation")
    if is_categorical:
        label_style: dict[str, Any] = {"rotation": 30, "ha": "right"} if x_values.str.len().sum() > 40 else {}
        axes.set_xticks(positions, [_truncate_label(label) for label in x_values], **label_style)
    axes.set(xlabel=x_label, ylabel=metric_title)
    axes.legend()
    return figure


def plot_bars(labels: Sequence[str], values: pd.Series, low: pd.Series, high: pd.Series, x_label: str) -> Figure:
    """Plot a horizontal bar for each label, with an error bar from ``low`` to ``high``."""
    figure, axes = _create_figure(height=0.8 + 0.28 * len(labels))
    positions = range(len(labels))
    axes.barh(positions, values, color=np.where(values < 0, ORANGE, BLUE), height=0.6)
    axes.hlines(positions, low, high, color=BLACK, linewidth=1)
    axes.set_yticks(positions, labels)
    axes.set(xlabel=x_label)
    axes.invert_yaxis()
    return figure


def plot_intervals(labels: Sequence[str], series: Mapping[str, pd.DataFrame], x_label: str) -> Figure:
    """Draw a forest plot of up to three series, each with ``value``, ``low`` and ``high`` for every label."""
    figure, axes = _create_figure(height=1.1 + 0.16 * len(labels) * (len(series) + 1))
    axes.axvline(0, color=GREY, linewidth=0.8)
    styles = [(GREY, "s"), (BLUE, "o"), (ORANGE, "D")]
    for index, (name, estimates) in enumerate(series.items()):
        color, marker = styles[index]
        offset = (index - (len(series) - 1) / 2) / (len(series) + 1)
        positions = np.arange(len(labels)) + offset
        axes.hlines(positions, estimates["low"], estimates["high"], color=color, linewidth=1.5)
        axes.plot(estimates["value"], positions, marker, color=color, markersize=5, label=name)
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlabel=x_label, ylim=(len(labels) - 0.5, -0.5))
    figure.legend(loc="outside upper center", ncols=len(series))
    return figure


def plot_heatmap(
    values: pd.DataFrame,
    color_values: pd.DataFrame,
    value_format: str,
    *,
    diverging: bool = False,
    x_label: str = "",
    y_label: str = "",
) -> Figure:
    """Plot a square heat map.

    Args:
        values: The number written in each cell. A cell with NaN stays empty.
        color_values: The number that determines the colour of each cell.
        value_format: The format specification for ``values``.
        diverging: Whether the colour scale is symmetric about zero, instead of starting at zero.
        x_label: The label of the columns.
        y_label: The label of the rows.
    """
    size = min(1.8 + 0.45 * len(values), 10)
    figure, axes = _create_figure(size + 0.3, size)
    limit = float(color_values.abs().max(axis=None)) or 1.0
    axes.pcolormesh(color_values, cmap="RdBu" if diverging else "Blues", vmin=-limit if diverging else 0, vmax=limit)
    if len(values) <= MAX_ANNOTATED_ROWS:
        for (row, column), value in np.ndenumerate(values.to_numpy()):
            if np.isnan(value):
                continue
            color = "white" if abs(color_values.iat[row, column]) > 0.6 * limit else "black"
            axes.text(column + 0.5, row + 0.5, f"{value:{value_format}}", ha="center", va="center", color=color, size=8)
    _label_matrix_axes(axes, values, x_label, y_label)
    return figure


def plot_transfer_matrix(scores: pd.DataFrame, low: pd.DataFrame, high: pd.DataFrame, higher_is_better: bool) -> Figure:
    """Plot scores [training sets, test corpora] with their intervals as a heat map in which darker is better."""
    figure, axes = _create_figure(min(1.6 + 0.85 * scores.shape[1], 12), min(1.3 + 0.55 * len(scores), 10))
    signed_scores = scores if higher_is_better else -scores
    worst, best = signed_scores.min(axis=None), signed_scores.max(axis=None)
    intensities = (signed_scores - worst) / (float(best - worst) or 1.0)
    axes.pcolormesh(intensities, cmap="Blues", vmin=-0.1, vmax=1.1, edgecolors="white")
    if scores.shape[1] <= MAX_ANNOTATED_CORPORA:
        for (row, column), score in np.ndenumerate(scores.to_numpy()):
            color = "white" if intensities.iat[row, column] > 0.55 else "black"
            text_style: dict[str, Any] = {"ha": "center", "va": "center", "color": color}
            if not np.isnan(score):
                axes.text(column + 0.5, row + 0.4, f"{score:z.2f}", size=10, **text_style)
            if not np.isnan(low.iat[row, column]):
                interval = f"{low.iat[row, column]:z.2f} to {high.iat[row, column]:z.2f}"
                axes.text(column + 0.5, row + 0.72, interval, size=6.5, **text_style)
    _label_matrix_axes(axes, scores, "Tested on", "Trained on")
    return figure


def plot_curves(
    curves: Mapping[str, pd.Series], x_label: str, y_label: str, starred: Mapping[str, int] | None = None
) -> Figure:
    """Plot named curves that have integer indices. ``starred`` maps each name to the index to mark with a star."""
    has_side_legend = len(curves) > 3
    figure, axes = _create_figure(7 if has_side_legend else 4.6)
    lines = []
    for index, (name, curve) in enumerate(curves.items()):
        # The default colour cycle repeats after ten lines.
        line_style = ["-", "--", ":"][index // 10 % 3]
        (line,) = axes.plot(curve.index, curve, line_style, marker="." if len(curve) < 30 else "")
        lines.append(line)
        if starred:
            axes.plot(starred[name], curve[starred[name]], "*", color=line.get_color(), markersize=12)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel=x_label, ylabel=y_label)
    figure.legend(lines, list(curves), loc="outside right upper" if has_side_legend else "outside lower center")
    return figure


def plot_predictions(targets: np.ndarray, predictions: np.ndarray) -> Figure:
    """Draw a scatter plot of predicted against true ratings, for at most ``MAX_SCATTER_POINTS`` random rows."""
    figure, axes = _create_figure(3.8, 3.6)
    sample = np.random.default_rng(0).permutation(len(targets))[:MAX_SCATTER_POINTS]
    alpha = 0.7 if len(sample) < 300 else 0.25
    axes.plot(targets[sample], predictions[sample], ".", color=BLUE, alpha=alpha, markeredgewidth=0)
    axes.axline((targets.mean(), targets.mean()), slope=1, color=GREY, linewidth=0.8)
    axes.set(xlabel="True rating", ylabel="Predicted rating")
    return figure
