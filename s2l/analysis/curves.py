"""Figures of paired results over training. `paired` is a result of `Runs.pair` that has valid pairs."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullLocator

from s2l.analysis import style
from s2l.analysis.pairs import CONTRAST_COLUMNS, GROUP_COLUMNS, Paired
from s2l.analysis.runs import SCORE_UNITS, get_score_normaliser
from s2l.analysis.statistics import MIN_VERDICT_TASKS, Aggregation, compute_t_margin
from s2l.analysis.style import (
    NUMBER_FORMATTER,
    RANDOM_LINE,
    STEP_LABELS,
    add_legend,
    create_figure,
    use_style,
)
from s2l.analysis.text import escape_figure_text
from s2l.utils.strings import format_count

# Early in a run only some games have finished an episode, and their average would be biased.
MIN_TASK_COVERAGE = 0.9
MAX_PANELS = 120
MAX_TASK_LINES = 12
MAX_LARGE_COLUMNS = 4
RANDOM_LEGEND_ENTRY = RANDOM_LINE | {"label": "random policy"}


@use_style()
def differences(paired: Paired) -> Figure:
    """Plot the mean over tasks of the paired difference at each step, with Student's 95% band over tasks."""
    parts = list(paired.split(*CONTRAST_COLUMNS))
    palette = style.get_method_colours(paired.methods)
    column_count = len(parts) if len(parts) <= MAX_LARGE_COLUMNS else 3
    row_count = math.ceil(len(parts) / column_count)
    figure, axes = create_figure(row_count, column_count, height=1 + 2.2 * row_count, sharey=True)
    for axis, ((arm, baseline), part) in zip(axes.flat, parts, strict=False):
        colour = palette[arm]
        scores = _pivot_methods(part, "score")
        effects = (scores[arm] - scores[baseline]).groupby(["step", "task"]).agg(paired.within)
        by_task = effects.unstack("task")
        if len(by_task) and by_task.shape[1] <= MAX_TASK_LINES:
            axis.plot(by_task, color=colour, linewidth=0.6, alpha=0.45)
            for task in dict.fromkeys([by_task.mean().idxmin(), by_task.mean().idxmax()]):
                step = by_task[task].abs().idxmax()
                label = style.get_task_label(str(task))
                axis.text(step, by_task[task][step], label, ha="right", va="bottom", size=7, color=style.GREY)
        by_step = _filter_by_coverage(effects).groupby("step")
        mean = by_step.mean()
        margin = compute_t_margin(by_step.std(), by_step.size().where(by_step.size() >= MIN_VERDICT_TASKS))
        axis.fill_between(mean.index, mean - margin, mean + margin, color=colour, alpha=0.15, linewidth=0)
        axis.plot(mean, color=colour, linewidth=2.2)
        axis.axhline(0, color=style.BLACK, linewidth=0.7)
        axis.set_title(style.format_contrast(arm, baseline, paired.noun))
        _format_step_axis(axis, STEP_LABELS[paired.noun], 5 if column_count < 3 else 3)
    for axis in axes.flat[len(parts) :]:
        axis.remove()
    for axis in axes[:, 0]:
        axis.set_ylabel(escape_figure_text(f"Δ {paired.unit}"))
    return figure


@use_style()
def by_steps_and_time(paired: Paired, across: Aggregation = "median") -> Figure:
    """Plot each method's score, reduced over the common tasks by `across`, against steps and wall time.

    The time panel omits the pairs whose two runs used different devices.
    """
    line_styles = style.make_line_styles(paired.methods, paired.noun)
    paired = paired.common()
    figure, ((step_axis, time_axis),) = create_figure(1, 2, sharey=True)
    scores = _filter_by_coverage(_average_runs(paired, "score")).groupby("step").agg(across)
    timed = replace(paired, pairs=paired.pairs[~paired.pairs["mixed_devices"]]).common()
    timed_scores = _filter_by_coverage(_average_runs(timed, "score")).groupby("step").agg(across)
    minutes = _average_runs(timed, "seconds").groupby("step").median() / 60
    # A probed run has the scores of the same run without a probe, but its time includes the probing.
    is_probed = paired.get_curves().groupby("method")["probed"].any()
    for method, line_style in line_styles.items():
        step_axis.plot(scores[method], **line_style)
        time_style = line_style | {"linestyle": ":"} if is_probed[method] else line_style
        if method in minutes:
            time_axis.plot(minutes[method][timed_scores.index], timed_scores[method], **time_style)
    _format_step_axis(step_axis, STEP_LABELS[paired.noun])
    tasks = format_count(paired.pairs["task"].nunique(), paired.noun)
    step_axis.set(
        title="For equal experience", ylabel=escape_figure_text(f"{across} {paired.unit} over {tasks}")
    )
    time_label = "minutes of training, median run"
    if is_probed.any():
        time_label += "\ndotted: overstated, as it includes the drift probes"
    time_title = "For equal time"
    if omitted_count := paired.count - timed.count:
        time_title += f", without {format_count(omitted_count, 'pair')} run on different devices"
    time_axis.set(title=time_title, xlabel=time_label, xlim=(0, None))
    if timed.empty:
        time_axis.set_xticks([])
    time_axis.tick_params(labelleft=True)
    time_axis.grid(axis="y")
    legend_entries = list(line_styles.values())
    if paired.unit in SCORE_UNITS.values():
        legend_entries.append(RANDOM_LEGEND_ENTRY)
        for axis in (step_axis, time_axis):
            axis.hlines(0, *axis.get_xlim(), **RANDOM_LINE)
    add_legend(figure, legend_entries)
    return figure


@use_style()
def per_task(paired: Paired, column: str = "return") -> Figure:
    """Plot a panel per task, with each method's mean and interquartile range of `column` over runs."""
    curves = paired.get_curves()
    line_styles = style.make_line_styles(paired.methods, paired.noun)
    tasks = list(dict.fromkeys(paired.pairs["task"]))[:MAX_PANELS]
    figure, axes = _create_task_grid(len(tasks))
    is_compact = axes[0].get_gridspec().ncols > MAX_LARGE_COLUMNS
    points = curves.groupby(["task", "method", "step"])[column]
    summary = pd.DataFrame(
        {"mean": points.mean(), "low": points.quantile(0.25), "high": points.quantile(0.75)}
    )
    legend_entries = dict(line_styles)
    for axis, task in zip(axes, tasks, strict=True):
        task_curves = dict(iter(summary.loc[task].groupby("method")))
        for method in (method for method in line_styles if method in task_curves):
            steps = task_curves[method].index.get_level_values("step")
            mean, low, high = task_curves[method].to_numpy().T
            axis.plot(steps, mean, linewidth=1 if is_compact else 1.6, **line_styles[method])
            if np.any(low < high):
                axis.fill_between(steps, low, high, color=line_styles[method]["color"], alpha=0.18, lw=0)
        if column in ("return", "score") and (normaliser := get_score_normaliser(task)):
            is_raw = column == "return" or paired.unit == "return"
            axis.axhline(normaliser[0] if is_raw else 0, zorder=1, **RANDOM_LINE)
            legend_entries[""] = RANDOM_LEGEND_ENTRY
        axis.set_title(style.get_task_label(task), size=7.5 if is_compact else 9, pad=3, y=1)
        axis.set_xlim(0, 1.01 * curves["step"].max())  # the last step is just under a round budget
        # Around a constant curve, the default range's tick labels would overlap the next panel.
        if np.isclose(axis.dataLim.height, 0):
            axis.set_ylim(axis.dataLim.y0 - 1, axis.dataLim.y0 + 1)
        _format_step_axis(axis, tick_count=3 if is_compact else 4)
        locator = MaxNLocator(3 if is_compact else 6, steps=[1, 2, 5, 10])
        axis.yaxis.set(major_locator=locator, major_formatter=_format_thousands)
        if is_compact:
            axis.tick_params(labelsize=6.5, length=2, pad=1)
    figure.supxlabel(STEP_LABELS[paired.noun], y=0.06 / figure.get_figheight())
    figure.supylabel(escape_figure_text(paired.unit if column == "score" else column), x=0.005)
    add_legend(figure, legend_entries.values())
    return figure


@use_style()
def drift(paired: Paired) -> Figure:
    """Plot a panel per drift metric, with each method's mean over games between consecutive landmarks."""
    panels = list(paired.split("metric"))
    line_styles = style.make_line_styles(paired.methods, paired.noun)
    figure, axes = create_figure(1, len(panels))
    for axis, ((metric,), panel) in zip(axes.flat, panels, strict=True):
        means = _average_runs(panel.common(), metric).groupby("step").mean()
        for method in panel.methods:
            axis.plot(means[method], **line_styles[method])
        if means.gt(0).any(axis=None):
            axis.set_yscale("log")
            locators = {"major_locator": LogLocator(subs=(1, 2, 5)), "minor_locator": NullLocator()}
            axis.yaxis.set(**locators, major_formatter=NUMBER_FORMATTER)
        title = paired.get_metric_label(panel.pairs["arm"].iloc[0], panel.pairs["baseline"].iloc[0], metric)
        axis.set(title=title, ylabel="mean over games, log scale")
        _format_step_axis(axis, STEP_LABELS[paired.noun])
    add_legend(figure, line_styles.values())
    return figure


def _pivot_methods(paired: Paired, column: str) -> pd.DataFrame:
    """Return `column` with a column per method, at the points where all methods have a value."""
    return paired.get_curves().pivot(index=[*GROUP_COLUMNS, "step"], columns="method", values=column).dropna()


def _average_runs(paired: Paired, column: str) -> pd.DataFrame:
    return _pivot_methods(paired, column).groupby(["step", "task"]).mean()


def _filter_by_coverage(by_task: pd.DataFrame | pd.Series) -> Any:
    task_counts = by_task.groupby("step").transform("size").to_numpy()
    return by_task[task_counts >= MIN_TASK_COVERAGE * task_counts.max(initial=0)]


def _create_task_grid(task_count: int) -> tuple[Figure, list[Any]]:
    """Lay out a panel per task explicitly, since the constrained layout takes seconds for 57 panels."""
    if task_count <= MAX_LARGE_COLUMNS:
        column_count = task_count
        row_height = 2.3
    elif task_count <= 20:
        column_count = 3 if task_count <= 9 else MAX_LARGE_COLUMNS
        row_height = 1.75
    else:
        column_count = 6
        row_height = 1.0
    row_count = math.ceil(task_count / column_count)
    height = 0.95 + row_count * row_height
    figure = Figure(figsize=(style.FIGURE_WIDTH, height))
    margins = {"left": 0.075, "right": 0.98, "bottom": 0.5 / height, "top": 1 - 0.7 / height}
    grid = figure.add_gridspec(row_count, column_count, wspace=0.3, hspace=0.55 / row_height, **margins)
    return figure, [figure.add_subplot(grid[index]) for index in range(task_count)]


def _format_step_axis(axis: Axes, label: str = "", tick_count: int = 5) -> None:
    locator = MaxNLocator(tick_count, steps=[1, 2, 2.5, 5, 10])
    axis.xaxis.set(major_locator=locator, major_formatter=EngFormatter(sep=""))
    axis.set(xlabel=label, xlim=(0, None))
    axis.grid(axis="y")


def _format_thousands(value: float, tick_index: int) -> str:
    return f"{NUMBER_FORMATTER(value / 1000)}k" if abs(value) >= 1000 else NUMBER_FORMATTER(value)
