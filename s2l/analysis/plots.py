"""Figures of paired results at the end of training. `paired` is a result of `Runs.pair` with valid pairs."""

import re

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator, NullLocator

from s2l.analysis import style
from s2l.analysis.metrics import compute_geometric_ratio
from s2l.analysis.pairs import CONTRAST_COLUMNS, Paired
from s2l.analysis.statistics import MIN_BOOTSTRAP_RUNS, MIN_VERDICT_TASKS, compute_profile_band
from s2l.analysis.style import BLACK, BLUE, GREY, LIGHT_GREY, NUMBER_FORMATTER, RED, create_figure, use_style
from s2l.analysis.tables import compute_median_matrix
from s2l.analysis.text import escape_figure_text, format_number, use_minus_sign
from s2l.utils.strings import format_count

MAX_TASK_LABELS = 90
MAX_HORIZONTAL_CHARACTERS = 115  # longer rows of tick labels are rotated
MIN_BAR_SLOTS = 6  # fewer bars are centred instead of widened
MAX_BAND_THRESHOLDS = 128
HNS_LINEAR_THRESHOLD = 0.01


@use_style()
def sorted_effects(paired: Paired, band: float = 0.0) -> Figure:
    """Plot each task's effect as a bar, in descending order, with a dot per seed and a panel per arm.

    With `band`, effects within ±`band` are grey, and the y axis is logarithmic outside it.
    """
    parts = list(paired.split(*CONTRAST_COLUMNS, "metric"))
    palette = style.get_method_colours(paired.methods)
    figure, axes = create_figure(len(parts), height=3.9 * len(parts))
    for axis, ((arm, baseline, metric), part) in zip(axes.flat, parts, strict=True):
        effects = part.compute_task_effects().sort_values(ascending=False, kind="stable")
        is_above = effects > band
        is_below = effects < -band
        loss_colour = GREY if palette[arm] == RED else RED
        bar_colours = np.select([is_above, is_below], [palette[arm], loss_colour], LIGHT_GREY)
        bars = axis.bar(np.arange(len(effects)), effects, 0.78, color=bar_colours)
        if len(part.pairs) > len(effects):
            x = effects.index.get_indexer(pd.Index(part.pairs["task"]))
            size = 7 if len(effects) > 20 else 24
            axis.scatter(x, part.pairs["difference"], size, BLACK, ec="white", lw=size / 35, zorder=3)
        elif len(effects) <= MIN_BAR_SLOTS:
            axis.bar_label(bars, [use_minus_sign(format_number(value, True)) for value in effects], padding=2)
        counts = f"ahead on {is_above.sum()}, behind on {is_below.sum()}"
        y_label = escape_figure_text(
            f"Δ {paired.format_quantity(paired.get_metric_label(arm, baseline, metric))}"
        )
        if band:
            axis.set_yscale("symlog", linthresh=band, linscale=0.4)
            axis.axhspan(-band, band, color=LIGHT_GREY, alpha=0.3, linewidth=0, zorder=0)
            axis.yaxis.set(major_formatter=NUMBER_FORMATTER, minor_locator=NullLocator())
            within_count = len(effects) - is_above.sum() - is_below.sum()
            counts = f"{is_above.sum()} above +{band:g}, {within_count} within ±{band:g}, "
            counts += f"{is_below.sum()} below −{band:g}"
            y_label += ", log scale"
        axis.margins(y=0.1)
        axis.axhline(0, color=GREY, linewidth=0.6)
        median_label = use_minus_sign(f"median {format_number(effects.median(), signed=True)}")
        axis.axhline(effects.median(), color=BLACK, linewidth=0.8, linestyle=(0, (4, 3)), label=median_label)
        axis.legend(loc="upper right")
        _format_task_axis(axis, list(effects.index))
        contrast = style.format_contrast(arm, baseline, paired.noun)
        axis.set(title=f"{contrast} on {format_count(len(effects), paired.noun)}: {counts}", ylabel=y_label)
    return figure


@use_style()
def forest(paired: Paired) -> Figure:
    """Plot the tasks' effects, their mean and its interval: a row per contrast and a panel per metric."""
    rows = {contrast: index for index, (contrast, _) in enumerate(paired.split(*CONTRAST_COLUMNS))}
    panels = list(paired.split("metric"))
    palette = style.get_method_colours(paired.methods)
    figure, axes = create_figure(1, len(panels), height=1.1 + 0.5 * len(rows), sharey=True)
    colour_by_baseline = paired.pairs["arm"].nunique() < paired.pairs["baseline"].nunique()
    for axis, ((metric,), panel) in zip(axes.flat, panels, strict=True):
        for (arm, baseline), part in panel.split(*CONTRAST_COLUMNS):
            y = rows[arm, baseline]
            effect = part.estimate_effect()
            task_effects = part.compute_task_effects()
            colour = palette[baseline if colour_by_baseline else arm]
            axis.plot(
                task_effects, np.full(effect.tasks, y + 0.2), "|", color=colour, alpha=0.6, markersize=5
            )
            style.label_outliers(axis, task_effects, y + 0.2)
            if effect.tasks >= MIN_VERDICT_TASKS:
                axis.plot(effect.interval, [y, y], color=colour, linewidth=2.2)
            axis.plot(effect.value, y, "o", color=colour, markersize=7, markeredgecolor="white")
        axis.axvline(0, color=BLACK, linewidth=0.7, zorder=1)
        axis.xaxis.set(major_locator=MaxNLocator(5, steps=[1, 2, 5, 10]), major_formatter=NUMBER_FORMATTER)
        axis.set(
            title=escape_figure_text(metric),
            xlabel=escape_figure_text(paired.unit if paired.unit == "SNI" else f"Δ {paired.unit}"),
            ylim=(len(rows) - 0.35, -0.4),
        )
        axis.spines["left"].set_visible(False)
        axis.tick_params(axis="y", length=0, labelsize=9)
        axis.grid(axis="x")
    labels = [style.format_contrast(arm, baseline, paired.noun) for arm, baseline in rows]
    axes[0, 0].set_yticks(range(len(rows)), labels)
    return figure


@use_style()
def profiles(paired: Paired) -> Figure:
    """Plot each method's fraction of runs above each score, with a pointwise 95% bootstrap band."""
    scores = paired.get_scores()
    line_styles = style.make_line_styles(paired.methods, paired.noun)
    figure, ((axis,),) = create_figure(height=3.0)
    padding = 0.02 * scores["value"].abs().max()
    x_min = scores["value"].min() - padding
    x_max = scores["value"].max() + padding
    for method, line_style in line_styles.items():
        runs = scores[scores["method"] == method].sort_values("value")
        by_task = runs.groupby("task")["value"]
        weights = 1 / by_task.transform("size") / by_task.ngroups
        axis.step([x_min, *runs["value"], x_max], [1, *(1 - weights.cumsum()), 0], where="post", **line_style)
        if by_task.ngroups >= MIN_VERDICT_TASKS and len(runs) >= MIN_BOOTSTRAP_RUNS:
            quantiles = runs["value"].quantile(np.linspace(0, 1, MAX_BAND_THRESHOLDS), "nearest").unique()
            low, high = compute_profile_band((values for _, values in by_task), np.asarray(quantiles))
            axis.fill_between(quantiles, low, high, step="post", color=line_style["color"], alpha=0.15, lw=0)
    if paired.unit == "HNS" and scores["task"].nunique() > MIN_BAR_SLOTS:
        axis.set_xscale("symlog", linthresh=HNS_LINEAR_THRESHOLD, linscale=0.5)
        axis.xaxis.set(major_formatter=NUMBER_FORMATTER, minor_locator=NullLocator())
    axis.set_xlabel(escape_figure_text(f"{paired.format_quantity(scores['metric'].iloc[0])}, τ"))
    axis.set(ylabel="fraction of runs above τ", ylim=(0, 1.02))
    axis.grid()
    style.add_legend(figure, line_styles.values())
    return figure


@use_style()
def ratios(paired: Paired) -> Figure:
    """Plot arm ÷ baseline for each pair and as a geometric mean: a row per metric and a panel per arm."""
    rows = {metric: index for index, ((metric,), _) in enumerate(paired.split("metric"))}
    parts = list(paired.split(*CONTRAST_COLUMNS))
    palette = style.get_method_colours(paired.methods)
    figure, axes = create_figure(len(parts), height=len(parts) * (0.9 + 0.3 * len(rows)))
    for axis, ((arm, baseline), part) in zip(axes.flat, parts, strict=True):
        colour = palette[arm]
        for metric, pairs in part.pairs.query("value > 0 and against > 0").groupby("metric"):
            y = rows[metric]
            pair_ratios = (pairs["value"] / pairs["against"]).set_axis(pairs["task"])
            axis.plot(pair_ratios, np.full(len(pairs), y), "|", color=colour, alpha=0.5, markersize=7)
            style.label_outliers(axis, pair_ratios, y)
            mean_ratio = compute_geometric_ratio(pairs["value"], pairs["against"])
            axis.plot(mean_ratio, y, "o", color=colour, markersize=7, markeredgecolor="white")
        axis.axvline(1, color=BLACK, linewidth=0.7)
        x_label = style.format_contrast(arm, baseline, paired.noun, "÷")
        axis.set(xlabel=x_label, xlim=(0, None), ylim=(len(rows) - 0.3, -0.5))
        labels = [escape_figure_text(paired.get_metric_label(arm, baseline, metric)) for metric in rows]
        axis.set_yticks(range(len(rows)), labels)
        axis.grid(axis="x")
    return figure


@use_style()
def heatmap(paired: Paired) -> Figure:
    """Plot each arm's median difference on each task and over all pairs, and outline each row's maximum."""
    import seaborn  # slow to import, and needed only here

    medians = compute_median_matrix(paired)
    figure, ((axis,),) = create_figure(height=max(2.2, 0.9 + 0.36 * len(medians)))
    limit = np.abs(medians.to_numpy()).max(initial=0) or 1
    baseline_label = style.get_method_label(paired.methods[0], paired.noun)
    seaborn.heatmap(
        medians.rename(
            index=style.get_task_label, columns=lambda arm: style.get_method_label(arm, paired.noun)
        ),
        ax=axis,
        cmap=seaborn.blend_palette([RED, "white", BLUE], as_cmap=True),
        vmin=-limit,
        vmax=limit,
        annot=True,
        fmt="+.3f",
        linewidths=2,
        xticklabels=True,
        yticklabels=True,
        cbar_kws={"label": f"median {escape_figure_text(paired.unit)} against {baseline_label}", "pad": 0.02},
    )
    for row, column in np.argwhere(medians.eq(medians.max(axis=1), axis=0)):
        axis.add_patch(Rectangle((column + 0.02, row + 0.06), 0.96, 0.88, fill=False, color=BLACK, lw=1.3))
    axis.tick_params(length=0, labelsize=9, labelrotation=0)
    axis.set(xlabel="", ylabel="")
    return figure


def _format_task_axis(axis: Axes, tasks: list[str]) -> None:
    labels = list(map(style.get_task_label, tasks)) if len(tasks) <= MAX_TASK_LABELS else []
    wrapped_labels = [re.sub(r"/| (?=\()", "\n", label) for label in labels]
    line_length = max((len(line) for label in wrapped_labels for line in label.split("\n")), default=0)
    if len(labels) * line_length <= MAX_HORIZONTAL_CHARACTERS:
        axis.set_xticks(range(len(labels)), wrapped_labels)
    else:
        axis.set_xticks(range(len(labels)), labels, rotation=90, size=7.5)
    margin = 0.8 + max(0, MIN_BAR_SLOTS - len(tasks)) / 2
    axis.set_xlim(-margin, len(tasks) - 1 + margin)
    axis.tick_params(axis="x", length=0)
    axis.grid(axis="y")
