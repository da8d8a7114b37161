"""Plots of a timeline, with one panel for each target, and one lane for each speaker."""

import logging
from itertools import batched
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from affectnet.data.targets import Target
from affectnet.inference.timeline import Timeline
from affectnet.models.intervals import COVERAGE

log = logging.getLogger(__name__)

BLUE = "#0072b2"
GREY = "#b9bec6"
# Okabe and Ito's colours, which readers with a colour vision deficiency can distinguish. The order suits the classes of
# the ready model, in which anger is red, neutral grey and sadness blue.
CLASS_COLORS = ("#d55e00", "#009e73", "#cc79a7", "#e69f00", "#999999", BLUE, "#56b4e9", "#000000")
# Labels are never parsed as mathtext, and text stays editable in SVG and PDF files.
STYLE: dict[Any, Any] = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none", "pdf.fonttype": 42}
# The time axis of a longer recording is in minutes.
MAX_DURATION_IN_SECONDS = 300
MAX_LANES = 24
MAX_LANE_LABEL_LENGTH = 24
LEGEND_COLUMNS = 7


def save_plot(timeline: Timeline, path: Path, file_format: str) -> None:
    """Plot ``timeline``, and save it to ``path`` as png, pdf or svg."""
    unit_name, unit_seconds = ("Minutes", 60) if timeline.duration > MAX_DURATION_IN_SECONDS else ("Seconds", 1)
    with matplotlib.rc_context(STYLE):
        figure = Figure(layout="constrained")
        plot_panels = _plot_speakers if timeline.speakers else _plot_targets
        panels = plot_panels(figure, timeline, unit_seconds)
        for axes in panels:
            axes.spines[["top", "right"]].set_visible(False)
        panels[-1].set(xlim=(0, timeline.duration / unit_seconds), xlabel=unit_name)
        panels[-1].xaxis.set_major_locator(MaxNLocator(12, steps=[1, 2, 5, 10]))
        figure.savefig(path, format=file_format, dpi=150)


def _create_panels(figure: Figure, heights: list[float]) -> list[Axes]:
    """Size ``figure`` for panels of these ``heights`` in inches, and return them. They share the time axis."""
    figure.set_size_inches(12, 0.8 + sum(heights))
    return list(figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0])


def _plot_targets(figure: Figure, timeline: Timeline, unit_seconds: int) -> list[Axes]:
    heights = [0.5 + 0.3 * len(target.classes) if target.classes else 1.8 for target in timeline.targets]
    panels = _create_panels(figure, heights)
    for axes, target in zip(panels, timeline.targets, strict=True):
        plot_target = _plot_classes if target.classes else _plot_ratings
        plot_target(axes, timeline, target, timeline.times / unit_seconds)
    panels[0].set_title(timeline.name, loc="left")
    return panels


def _plot_speakers(figure: Figure, timeline: Timeline, unit_seconds: int) -> list[Axes]:
    """Draw a lane for each target and speaker. The lanes of a target have the same scale."""
    lanes = _select_lanes(timeline.split_by_speaker())
    panels = _create_panels(figure, [0.8 + 0.5 / len(lanes)] * (len(lanes) * len(timeline.targets)))
    figure.suptitle(timeline.name, x=0.01, ha="left")
    for target, target_panels in zip(timeline.targets, batched(panels, len(lanes)), strict=True):
        for axes, (speaker, lane) in zip(target_panels, lanes.items(), strict=True):
            axes.sharey(target_panels[0])
            plot_lane = _plot_predicted_classes if target.classes else _plot_ratings
            plot_lane(axes, lane, target, lane.times / unit_seconds)
            label = speaker if len(speaker) <= MAX_LANE_LABEL_LENGTH else f"{speaker[:12]}…{speaker[-11:]}"
            axes.set_ylabel(label, rotation=0, ha="right", va="center")
        _label_target(target_panels[0], timeline, target)
    return panels


def _select_lanes(lanes: dict[str, Timeline]) -> dict[str, Timeline]:
    """Keep the ``MAX_LANES`` speakers with the most speech."""
    if len(lanes) > MAX_LANES:
        log.warning("The plot shows only the %d of %d speakers who speak most.", MAX_LANES, len(lanes))
    selected_speakers = sorted(lanes, key=lambda speaker: -np.diff(lanes[speaker].times).sum())[:MAX_LANES]
    return {speaker: lane for speaker, lane in lanes.items() if speaker in selected_speakers}


def _label_target(axes: Axes, timeline: Timeline, target: Target) -> None:
    """Name ``target`` above its first lane, with the legend of its classes."""
    if not target.classes:
        has_intervals = timeline.rows[f"{target.name}_low"].notna().any()
        axes.set_title(target.name + f" ({COVERAGE:.0%} prediction interval)" * int(has_intervals), loc="left", size=10)
        return
    axes.legend(
        [Patch(color=color) for color in _assign_colors(target).values()],
        target.classes,
        title=f"{target.name} (predicted class, and its probability)",
        alignment="left",
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=LEGEND_COLUMNS,
        borderpad=0,
        frameon=False,
    )


def _assign_colors(target: Target) -> dict[str, Any]:
    class_count = len(target.classes)
    has_enough_colors = class_count <= len(CLASS_COLORS)
    colors = CLASS_COLORS if has_enough_colors else matplotlib.colormaps["turbo"](np.linspace(0, 1, class_count))
    return dict(zip(target.classes, colors, strict=False))


def _plot_predicted_classes(axes: Axes, timeline: Timeline, target: Target, times: np.ndarray) -> None:
    """Draw a bar for each row, with the colour of the predicted class and the height of its probability."""
    for label, color in _assign_colors(target).items():
        is_predicted = (timeline.rows[target.name] == label).to_numpy(bool)
        starts, ends = times[is_predicted].T
        probabilities = timeline.rows[f"{target.name}_prob_{label}"].to_numpy(float)[is_predicted]
        axes.bar(starts, probabilities, ends - starts, align="edge", color=color, linewidth=0)
    axes.set(ylim=(0, 1), yticks=[0, 1])


def _plot_classes(axes: Axes, timeline: Timeline, target: Target, times: np.ndarray) -> None:
    """Draw a row of bars for each class. A bar's height is the probability, and the predicted class is blue."""
    starts, durations = times[:, 0], times[:, 1] - times[:, 0]
    baselines = np.arange(len(target.classes))[::-1]
    for label, baseline in zip(target.classes, baselines.tolist(), strict=True):
        heights = 0.9 * timeline.rows[f"{target.name}_prob_{label}"].to_numpy(float)
        colors = np.where(timeline.rows[target.name] == label, BLUE, GREY)
        axes.axhline(baseline, color=GREY, linewidth=0.4)
        if len(times):
            axes.bar(starts, heights, durations, baseline, align="edge", color=colors, linewidth=0)
    axes.set_yticks(baselines + 0.45, target.classes)
    axes.tick_params(axis="y", length=0)
    axes.set(ylim=(0, len(target.classes)), ylabel=f"{target.name}\n(probability)")


def _plot_ratings(axes: Axes, timeline: Timeline, target: Target, times: np.ndarray) -> None:
    """Draw a line for each rating, and a band for its prediction interval if the model has one."""
    starts, ends = times.T
    ratings, low, high = (timeline.rows[target.name + suffix].to_numpy(float) for suffix in ("", "_low", "_high"))
    axes.use_sticky_edges = False
    axes.set(ylabel=target.name)
    if np.isfinite(low).any():
        axes.bar(starts, high - low, ends - starts, low, align="edge", color=BLUE, alpha=0.2)
        axes.set(ylabel=f"{target.name}\n({COVERAGE:.0%} prediction interval)")
    axes.hlines(ratings, starts, ends, color=BLUE, linewidth=2)
