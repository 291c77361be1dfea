"""The maze study's figures, tables and sentences. `paired` is a result of `Runs.pair` with valid pairs.

They show the directions that the paper reports on Atari, but never give a verdict on its claims.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from s2l.analysis import metrics, plots, style
from s2l.analysis.claims import Claim, load_claims
from s2l.analysis.maze_plots import find_short_sighted_policy
from s2l.analysis.pairs import CONTRAST_COLUMNS, GROUP_COLUMNS, Paired
from s2l.analysis.statistics import MIN_VERDICT_TASKS, Effect, Verdict, estimate_effect
from s2l.analysis.tables import build_table, get_interval_columns
from s2l.analysis.text import MISSING, escape_markdown, format_number, use_minus_sign
from s2l.config.presets import S2L4_DISCOUNTS
from s2l.config.schema import Config
from s2l.envs.maze import generate_maze, score_policy
from s2l.studies import DEPTHS, STUDIES
from s2l.utils.strings import format_count

Contrasts = list[tuple[str, str]]

FEATURE_DRIFT = metrics.drift("normalised")._replace(name="feature drift", column="feature_drift")
OWN_SHARE = metrics.ENDPOINT._replace(name="own share", column="own_share")
DRIFT_PANELS = {
    "drift_raw_random": "Targets, raw",
    "drift_normalised_random": "Targets, normalised",
    "feature_drift_normalised": "Features, normalised",
}
DIRECTIONS = {Verdict.AGREES: "higher", Verdict.DISAGREES: "lower", Verdict.INCONCLUSIVE: "unclear"}
PAPER_COLUMN = "paper, on Atari"
MAZE_COLUMN = "here, on mazes"
SERIES_OFFSET = 0.05  # between the markers of two series, in ticks


def list_reported_contrasts() -> Contrasts:
    """Return each (arm, baseline) whose scores the paper compares on Atari."""
    return list(dict.fromkeys((claim["arm"], claim["baseline"]) for claim in _load_atari_claims()))


def list_depth_contrasts(configs: Mapping[str, Config], own_arms: Sequence[str]) -> Contrasts:
    """Pair the depth arms in `configs`, and `own_arms`, with the `base` that has as many blocks, if any."""

    def index_by_depth(family: str) -> dict[int, str]:
        arms = [*(f"{family}-blocks{depth}" for depth in DEPTHS), family]
        return {configs[arm].blocks: arm for arm in arms if arm in configs}

    baselines = index_by_depth("base")
    arms = [*index_by_depth("s2l4").values(), *index_by_depth("s2l4-last").values(), *own_arms]
    return [(arm, baselines[configs[arm].blocks]) for arm in arms if configs[arm].blocks in baselines]


def describe_short_horizon(tasks: Sequence[str], discount: float) -> str:
    """Return a sentence with the scores of the optimal policies at `discount` on the mazes `tasks`."""
    scores = [
        score_policy(maze, find_short_sighted_policy(maze, discount)) for maze in map(generate_maze, tasks)
    ]
    return (
        f"Over {format_count(len(tasks), 'maze')}, a perfect agent at γ = {discount} scores "
        f"{np.mean(scores):.3f} on average, and {min(scores):.3f} at worst. More training cannot raise that."
    )


@style.use_style()
def plot_scores(paired: Paired) -> Figure:
    """Plot each method's mean score over training."""
    scores = paired.get_curves().groupby(["method", "step", "task"])["score"].mean()
    line_styles = style.make_line_styles(paired.methods, paired.noun)
    figure, ((axis,),) = style.create_figure(height=3.4)
    for method, line_style in line_styles.items():
        axis.plot(scores[method].groupby("step").mean(), **line_style)
    axis.set(xlabel="agent steps", ylabel=paired.unit, xlim=(0, None), ylim=(0, 1))
    axis.xaxis.set_major_formatter(EngFormatter(sep=""))
    axis.grid(axis="y")
    style.add_legend(figure, line_styles.values())
    return figure


@style.use_style()
def plot_drift(paired: Paired) -> Figure:
    """Plot the mean drift of each learner's targets and features, with a line per method."""
    curves = paired.get_curves()
    line_styles = style.make_line_styles(paired.methods, paired.noun)
    figure, (axes,) = style.create_figure(1, len(DRIFT_PANELS), height=3.4, sharex=True)
    source_count = 0
    for axis, (prefix, title) in zip(axes, DRIFT_PANELS.items(), strict=True):
        by_learner = curves.filter(regex=rf"^{prefix}_\d+$")
        means = by_learner.groupby([curves["method"], curves["task"]]).mean().groupby("method").mean()
        for method, line_style in line_styles.items():
            drifts = means.loc[method].dropna().to_numpy()
            source_count = max(source_count, len(drifts) - 1)
            axis.plot(np.arange(1 - len(drifts), 1), drifts, marker="o", markersize=5, **line_style)
        axis.set(title=title, ylim=(0, 1.08 * axis.dataLim.y1))
        axis.grid(axis="y")
    axes[0].set_ylabel("drift, mean over training")
    labels = [""] * max(0, source_count + 1 - len(S2L4_DISCOUNTS)) + [
        f"{gamma:g}" for gamma in S2L4_DISCOUNTS
    ]
    axes[0].set_xticks(range(1 - len(labels), 1), labels)
    figure.supxlabel("position in the chain, by its discount in S2L-4; the last learner acts")
    style.add_legend(figure, line_styles.values())
    return figure


@style.use_style()
def plot_depth(paired: Paired, configs: Mapping[str, Config]) -> Figure:
    """Plot `OWN_SHARE` and AUC against the blocks in `configs`. `paired` must have both metrics."""
    series = _split_depth_series(paired, configs)
    depths = sorted({depth for parts in series.values() for depth in parts})
    line_styles = style.make_line_styles(["base", *series], paired.noun)
    figure, ((share_axis, score_axis, gain_axis),) = style.create_figure(1, 3, height=3.3, sharex=True)
    baseline_scores: dict[int, float] = {}
    for index, (name, parts) in enumerate(series.items()):
        x = np.searchsorted(depths, list(parts)) + SERIES_OFFSET * (index - (len(series) - 1) / 2)
        line_style = line_styles[name] | {"marker": "o", "markersize": 5}
        areas = [part.where(metric=metrics.AUC.name) for part in parts.values()]
        share_axis.plot(x, [_compute_own_share(part) for part in parts.values()], **line_style)
        score_axis.plot(x, [_compute_mean(area, "value") for area in areas], **line_style)
        _plot_effects(gain_axis, x, [area.estimate_effect() for area in areas], line_style)
        for depth, area in zip(parts, areas, strict=True):
            baseline_scores.setdefault(depths.index(depth), _compute_mean(area, "against"))
    score_axis.plot(pd.Series(baseline_scores).sort_index(), marker="o", markersize=5, **line_styles["base"])
    share_axis.set(title="Own share of the features", ylabel="at the end of training", ylim=(0, None))
    share_axis.yaxis.set_major_formatter("{x:.0%}")
    score_axis.set(title="Score", ylabel="AUC")
    gain_axis.set(title="Gain over PQN of equal depth", ylabel="Δ AUC, 95% interval")
    gain_axis.axhline(0, color=style.BLACK, linewidth=0.7)
    for axis in figure.axes:
        axis.set(xlabel="residual blocks", xticks=range(len(depths)), xticklabels=depths)
        axis.set_xlim(-0.35, len(depths) - 0.65)
        axis.grid(axis="y")
    style.add_legend(figure, line_styles.values())
    return figure


def describe_depth(paired: Paired, configs: Mapping[str, Config]) -> str:
    """Return a Markdown list that says what depth does to each series of `plot_depth`."""
    lines = []
    for name, parts in _split_depth_series(paired, configs).items():
        areas = {depth: part.where(metric=metrics.AUC.name) for depth, part in parts.items()}
        shares = [
            f"{_compute_own_share(part):.1%} with {format_count(n, 'block')}" for n, part in parts.items()
        ]
        text = f"The behaviour learner's own share is {', '.join(shares)}."
        for depth, area in areas.items():
            effect = area.estimate_effect()
            text += (
                f"\n    - With {format_count(depth, 'block')}, AUC against PQN is {_format_effect(effect)}."
            )
        differences = [area.pairs.set_index(GROUP_COLUMNS)["difference"] for area in areas.values()]
        changes = (differences[-1] - differences[0]).dropna()
        if len(parts) > 1 and len(changes):
            effect = estimate_effect(values.to_numpy() for _, values in changes.groupby("task"))
            text += f"\n    - With {max(parts)} blocks rather than {min(parts)}, "
            text += f"the gain is {_format_effect(effect)}."
        lines.append(f"- **{_get_label(name)}.** {text}")
    return "\n".join(lines)


@style.use_style()
def plot_comparisons(paired: Paired) -> Figure:
    """Draw `plots.forest`, with an arrow wherever the paper reports a direction on Atari."""
    figure = plots.forest(paired)
    contrasts = [contrast for contrast, _ in paired.split(*CONTRAST_COLUMNS)]
    arrow_style: dict[str, Any] = {"color": style.BLACK, "markersize": 5, "linestyle": "none"}
    for axis, ((metric,), _) in zip(figure.axes, paired.split("metric"), strict=True):
        for y, (arm, baseline) in enumerate(contrasts):
            for claim in _find_claims(arm, baseline, metric)[:1]:
                x, marker = (0.98, ">") if int(claim["expected_sign"]) > 0 else (0.02, "<")
                axis.plot(x, y, marker=marker, transform=axis.get_yaxis_transform(), **arrow_style)
    arrow_entry = arrow_style | {"marker": ">", "label": "the paper's direction, on Atari"}
    maze_entry = {"color": style.GREY, "marker": "o", "label": "mean and 95% interval, on mazes"}
    style.add_legend(figure, [maze_entry, arrow_entry])
    return figure


def tabulate_directions(paired: Paired) -> pd.DataFrame:
    """Return a row per contrast, metric and statistic, with its direction on mazes and in the paper."""
    rows = []
    for (arm, baseline, metric), part in paired.split(*CONTRAST_COLUMNS, "metric"):
        signs: dict[Any, str] = {
            claim["statistic"]: "higher" if int(claim["expected_sign"]) > 0 else "lower"
            for claim in _find_claims(arm, baseline, metric)
        }
        for statistic, direction in (signs or {"mean": MISSING}).items():
            effect = part.estimate_effect(statistic)
            row = {"comparison": f"{arm} − {baseline}", "metric": f"{statistic} {metric}", "Δ": effect.value}
            row |= get_interval_columns(effect, part.count) | {"mazes higher": part.count_wins()[0]}
            rows.append(row | {MAZE_COLUMN: DIRECTIONS[effect.get_verdict()], PAPER_COLUMN: direction})
    return build_table(rows)


def describe_directions(paired: Paired) -> str:
    """Return a sentence that counts how the rows of `tabulate_directions` lie beside the paper's."""
    table = tabulate_directions(paired)
    rows = table[table[PAPER_COLUMN] != MISSING]
    unclear_count = int((rows[MAZE_COLUMN] == DIRECTIONS[Verdict.INCONCLUSIVE]).sum())
    same_count = int((rows[MAZE_COLUMN] == rows[PAPER_COLUMN]).sum())
    return (
        f"The paper reports a direction on Atari for {len(rows)} of these statistics. On mazes, the interval "
        f"points the same way for {same_count}, the other way for {len(rows) - same_count - unclear_count}, "
        f"and is unclear for {unclear_count}. None of this is a verdict on the paper."
    )


def describe_effects(paired: Paired) -> str:
    """Return a Markdown list with the direction and the interval of each contrast and metric."""
    return "\n".join(
        f"- **{_get_label(arm)}** against {_get_label(baseline)}: "
        f"{escape_markdown(metric)} is {_format_effect(part.estimate_effect())}."
        for (arm, baseline, metric), part in paired.split(*CONTRAST_COLUMNS, "metric")
    )


def _load_atari_claims() -> list[Claim]:
    return [claim for claim in load_claims() if claim["study"] and STUDIES[claim["study"]].domain == "atari"]


def _find_claims(arm: str, baseline: str, metric: str) -> list[Claim]:
    key = (arm, baseline, metric)
    return [
        claim for claim in _load_atari_claims() if (claim["arm"], claim["baseline"], claim["metric"]) == key
    ]


def _split_depth_series(paired: Paired, configs: Mapping[str, Config]) -> dict[str, dict[int, Paired]]:
    """Return each arm's pairs by series, which is its label without "-blocks<n>", and by ascending depth."""
    series: dict[str, dict[int, Paired]] = {}
    for (arm,), part in paired.split("arm"):
        depth = configs[arm].blocks
        name = arm.removesuffix(f"-blocks{depth}") if arm in STUDIES["mazes"].arms else arm
        series.setdefault(name, {})[depth] = part
    return {name: dict(sorted(parts.items())) for name, parts in series.items()}


def _compute_mean(paired: Paired, column: str) -> float:
    return float(paired.pairs.groupby("task")[column].mean().mean())


def _compute_own_share(paired: Paired) -> float:
    return _compute_mean(paired.where(metric=OWN_SHARE.name), "value")


def _plot_effects(axis: Axes, x: np.ndarray, effects: list[Effect], line_style: Mapping[str, Any]) -> None:
    axis.plot(x, [effect.value for effect in effects], **line_style)
    for position, effect in zip(x, effects, strict=True):
        if effect.tasks >= MIN_VERDICT_TASKS:
            axis.plot([position, position], effect.interval, color=line_style["color"], linewidth=1.1)


def _format_effect(effect: Effect) -> str:
    estimate = format_number(effect.value, signed=True)
    if effect.tasks < MIN_VERDICT_TASKS:
        return use_minus_sign(f"not comparable on {format_count(effect.tasks, 'maze')} ({estimate})")
    verdict = effect.get_verdict()
    direction = "not clearly different" if verdict == Verdict.INCONCLUSIVE else f"*{DIRECTIONS[verdict]}*"
    return use_minus_sign(f"{direction} ({estimate} {effect.interval})")


def _get_label(method: str) -> str:
    return escape_markdown("PQN" if method == "base" else style.METHOD_LABELS.get(method, method))
