"""The main claims as one figure, and the experiments that would decide the claims."""

import math
import textwrap
from collections.abc import Mapping
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from s2l.analysis import claims
from s2l.analysis.runs import TASK_NOUNS, Runs
from s2l.analysis.statistics import Verdict, compute_sign_test_size
from s2l.analysis.style import BLACK, GREY, NUMBER_FORMATTER, ORANGE, add_legend, use_style
from s2l.analysis.tables import build_table
from s2l.analysis.text import Tally, format_number
from s2l.studies import STUDIES
from s2l.utils.strings import format_count

SECONDS_PER_HOUR = 3600
# The layout of `plot_main_claims`, in inches.
FIGURE_WIDTH = 11.0
ROW_HEIGHT = 0.62
LEGEND_HEIGHT = 0.4
AXIS_LEFT = 4.2
AXIS_WIDTH = 3.4
NOTE_CHARACTERS = 56
REPORTED_MARKER: dict[str, Any] = {"marker": "D", "color": ORANGE, "linestyle": "", "markersize": 6.5}


@use_style()
def plot_main_claims(card: pd.DataFrame) -> Figure:
    """Plot the reported effect and ours on one axis for each main claim, at the largest scale with runs.

    Args:
        card: a scorecard, or the `pd.concat` of the scorecards of several scales.
    """
    rows = claims.select_main_claims(card).to_dict("records")
    height = LEGEND_HEIGHT + ROW_HEIGHT * len(rows) + 0.05
    figure = Figure(figsize=(FIGURE_WIDTH, height))

    def draw_text(x: float, y: float, text: str, **properties: Any) -> None:
        figure.text(x / FIGURE_WIDTH, y / height, text, **properties)

    for index, row in enumerate(rows):
        y = height - LEGEND_HEIGHT - ROW_HEIGHT * (index + 0.4)  # the baseline of the row's first line
        bounds = (AXIS_LEFT / FIGURE_WIDTH, (y - 0.1) / height, AXIS_WIDTH / FIGURE_WIDTH, 0.3 / height)
        _plot_claim(figure.add_axes(bounds), row)
        evidence = [f"{row['scale']} scale", format_count(row["pairs"], "pair")]
        if not math.isnan(row["baseline level"]):
            evidence.append(f"baseline level {format_number(row['baseline level'])}")
        draw_text(0.1, y, row["claim"], size=9.5)
        subtitle = f"{row['topic']} · reported {row['reported']}"
        draw_text(0.1, y - 0.07, subtitle, size=7.5, color=GREY, va="top")
        right = AXIS_LEFT + AXIS_WIDTH + 0.25
        colour = claims.VERDICT_COLOURS[row["verdict"]]
        draw_text(right, y + 0.05, row["verdict"], size=9.5, weight="bold", color=colour)
        lines = [" · ".join(evidence), *textwrap.wrap(row["note"], NOTE_CHARACTERS, max_lines=2)]
        draw_text(right, y, "\n".join(lines), size=7.5, va="top")
    legend_entries = [
        REPORTED_MARKER | {"label": "reported"},
        REPORTED_MARKER | {"marker": "<", "label": "reported direction only"},
        {"marker": "o", "color": GREY, "label": "ours, with 95% interval"},
    ]
    add_legend(figure, legend_entries)
    return figure


def tabulate_required_pairs(studies: Mapping[str, Runs]) -> pd.DataFrame:
    """Tabulate the experiment that would decide each claim for which the paper reports a win rate.

    Args:
        studies: the `paper`-scale runs by study, as `claims.load_claim_runs` returns them. Their wall times
            give the cost.

    Returns:
        A row per claim, with the sample size at which a sign test has 80% power at the reported win rate,
        the number of pairs in that sample, and their total wall time if both arms have been timed.
    """
    rows = []
    for claim in claims.load_claims():
        if not claim["trials"] or claim["statistic"] == "MAD" or claim["study"] not in studies:
            continue
        runs = studies[claim["study"]]
        wins = Tally(int(claim["wins"]), int(claim["trials"]))
        pair_count = sample_size = compute_sign_test_size(wins.matches / wins.total)
        sample = format_count(sample_size, "pair")
        if claim["count_unit"] == "tasks":
            seed_count = len(STUDIES[runs.study].grids["paper"].seeds)
            pair_count *= seed_count
            sample = f"{format_count(sample_size, TASK_NOUNS[runs.domain])} × {seed_count} seeds"
            if sample_size > wins.total:
                sample += f" (the paper has {wins.total})"
        seconds, source = _measure_pair_cost(runs, claim["arm"], claim["baseline"])
        row = {
            "claim": claim["main_title"] or claim["claim"],
            "reported wins": wins,
            "sample for 80% power": sample,
            "pairs": pair_count,
            "hours of training": pair_count * seconds / SECONDS_PER_HOUR,
            "timed on": source,
        }
        rows.append(row)
    return build_table(rows)


def _plot_claim(axis: Axes, row: Mapping[Any, Any]) -> None:
    """Plot one claim on an axis that is symmetric about zero."""
    reported = row["reported"].value
    points = [abs(point) for point in (reported, row["our Δ"], *row["95% interval"]) if not math.isnan(point)]
    limit = 1.12 * (max(points, default=0) or 1)
    colour = claims.VERDICT_COLOURS[row["verdict"]]
    face_colour = "white" if row["verdict"] == Verdict.NOT_RUN else colour
    axis.axvline(0, color=BLACK, linewidth=0.8)
    axis.plot(row["95% interval"], [0.3, 0.3], color=colour, linewidth=2.2)
    axis.plot(row["our Δ"], 0.3, "o", color=colour, markerfacecolor=face_colour, markersize=7)
    if math.isnan(reported):
        marker = "<" if row["side"] < 0 else ">"
        axis.plot(0.97 * limit * row["side"], 0.75, marker, color=ORANGE)
    else:
        axis.plot(reported, 0.75, **REPORTED_MARKER)
    axis.set(xlim=(-limit, limit), ylim=(0, 1), yticks=[])
    axis.xaxis.set(major_locator=MaxNLocator(6, steps=[1, 2, 5, 10]), major_formatter=NUMBER_FORMATTER)
    axis.tick_params(labelsize=7, length=2, pad=1.5)
    axis.spines["left"].set_visible(False)


def _measure_pair_cost(runs: Runs, *arms: str) -> tuple[float, str]:
    """Return the summed median seconds of `arms` on their most frequent common device, and its name."""
    completed = runs.table[runs.table["method"].isin(arms) & (runs.table["fault"] == "")]
    last_rows = completed.drop_duplicates(["method", "record"], keep="last")
    has_all_arms = last_rows.groupby("device")["method"].transform("nunique") == len(arms)
    if not has_all_arms.any():
        return math.nan, "not measured"
    device = last_rows["device"][has_all_arms].mode()[0]
    seconds = last_rows[last_rows["device"] == device].groupby("method")["seconds"]
    return float(seconds.median().sum()), f"{format_count(int(seconds.size().sum()), 'run')}, {device}"
