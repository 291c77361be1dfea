"""The scorecard: each claim of the paper as one signed statistic, with our estimate and a verdict."""

import csv
import math
from collections import Counter
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from s2l.analysis import metrics
from s2l.analysis.pairs import MIN_MAD_SEEDS, Paired
from s2l.analysis.runs import DRIFT_PARTS, Runs
from s2l.analysis.statistics import MIN_VERDICT_TASKS, NO_INTERVAL, Verdict
from s2l.analysis.style import BLACK, BLUE, GREY, LIGHT_GREY, RED, use_style
from s2l.analysis.tables import build_table, get_interval_columns
from s2l.analysis.text import MISSING, Tally, format_number, to_markdown, use_minus_sign
from s2l.config.presets import SCALES
from s2l.config.tasks import is_local_dataset
from s2l.records.workspace import Workspace
from s2l.studies import STUDIES, select_runs
from s2l.utils.files import PROJECT_DIRECTORY
from s2l.utils.strings import format_count

Claim = dict[str, str]  # a row of claims.csv; data/reference/README.md describes the columns

METRICS = {
    metric.name: metric
    for metric in (
        *(value for value in vars(metrics).values() if isinstance(value, metrics.Metric)),
        *metrics.DYNAMICS,
        *(metrics.drift(kind) for kind in metrics.DRIFT_KINDS),
        *(metrics.drift(kind, part) for kind in metrics.DRIFT_KINDS for part in DRIFT_PARTS),
    )
}
EVIDENCE_SCALES = ("laptop", "paper")
THEORY_SCALE = "any"
UNTESTED_NOTE = "this scale does not test the claim"
VERDICT_COLOURS = {
    Verdict.AGREES: BLUE,
    Verdict.DISAGREES: RED,
    Verdict.INCONCLUSIVE: GREY,
    Verdict.NOT_RUN: "#909090",
}

# The layout of `plot_scorecard`, in inches. A text column is (x, horizontal alignment).
TEXT_COLUMNS = (
    (0.1, "left"),
    (4.95, "right"),
    (5.75, "right"),
    (8.05, "right"),
    (9.05, "right"),
    (9.2, "left"),
)
ZERO_X = 6.75
INTERVAL_HALF_WIDTH = 0.75
CHARACTER_WIDTH = 0.058
ROW_HEIGHT = 0.17
TOPIC_ROWS = 1.5
FONT_SIZE = 7.8


class Reported(NamedTuple):
    """What the paper reports: an effect (NaN if it gives none), and a count or a direction."""

    value: float
    detail: str

    def __str__(self) -> str:
        value = "" if math.isnan(self.value) else f"{self.value:+g}"
        return "; ".join(filter(None, [value, self.detail]))


@cache
def load_claims() -> list[Claim]:
    """Return the paper's claims."""
    lines = (PROJECT_DIRECTORY / "data/reference/claims.csv").read_text("utf-8").splitlines()
    return list(csv.DictReader(lines))


def get_claim_studies() -> list[str]:
    """Return the names of the studies that test a claim."""
    return list(dict.fromkeys(claim["study"] for claim in load_claims() if claim["study"]))


def load_claim_runs(workspace: Workspace, scale: str) -> dict[str, Runs]:
    """Return the runs that `workspace` has of each claim's study at `scale`, with default settings."""
    selection = select_runs(get_claim_studies(), scale)
    return {study: Runs(study, groups, workspace) for study, groups in selection.items()}


def scorecard(
    studies: Mapping[str, Runs], scale: str, modified: bool = False, checks: Mapping[str, Any] | None = None
) -> pd.DataFrame:
    """Evaluate the paper's claims.

    Args:
        studies: the runs by study. The claims about other studies are omitted.
        scale: the scale of those runs.
        modified: the runs have non-default settings. They are measured, but give no verdict, as do runs
            of a code variant.
        checks: the result of `theory.checks()`. Without it the claims about the theory are omitted.

    Returns:
        A row per claim, with the reported effect, our estimate, the baseline's level and the verdict.
    """

    @cache
    def measure_pairs(study: str, arm: str, baseline: str, metric: str, subgroup: str) -> Paired:
        if not subgroup:
            return studies[study].pair(METRICS[metric], contrasts=[(arm, baseline)])
        factor, factor_level = subgroup.split("=")
        return measure_pairs(study, arm, baseline, metric, "").where(**{factor: factor_level})

    rows = []
    for claim in load_claims():
        row: dict[str, Any] = {key: claim[key] for key in ("topic", "where", "claim")}
        row["side"] = int(claim["expected_sign"])
        detail = f"{claim['wins']} of {claim['trials']}" if claim["trials"] else claim["detail"]
        row["reported"] = Reported(float(claim["value"] or "nan"), detail)
        if runs := studies.get(claim["study"]):
            key = (claim["study"], claim["arm"], claim["baseline"])
            paired = measure_pairs(*key, claim["metric"], claim["subgroup"])
            baseline_level = math.nan
            if METRICS[claim["metric"]].column == "score":
                final_metric = metrics.TERMINAL if runs.domain == "atari" else metrics.ENDPOINT
                final_pairs = measure_pairs(*key, final_metric.name, claim["subgroup"]).pairs
                baseline_level = float(final_pairs.groupby("task")["against"].mean().median())
            is_modified = modified or any(config.variant for config in runs.found)
            rows.append(row | _evaluate_claim(claim, paired, baseline_level, scale, is_modified))
        elif checks and not claim["study"]:
            rows.append(row | _evaluate_check(checks[claim["metric"]]))
    return build_table(rows)


def in_words(card: pd.DataFrame) -> str:
    """Return a Markdown list that counts the verdicts of the scorecard `card`, with the theory's apart."""
    is_theory = card["scale"] == THEORY_SCALE
    lines = []
    for subject, rows in (("experiments", card[~is_theory]), ("theory", card[is_theory])):
        if counts := Counter(rows["verdict"]):
            summary = ", ".join(f"**{verdict}** {counts[verdict]}" for verdict in Verdict if counts[verdict])
            lines.append(f"- {format_count(len(rows), 'claim')} about the {subject}: {summary}.")
    return "\n".join(lines + _describe_untested_claims(card))


def select_main_claims(card: pd.DataFrame) -> pd.DataFrame:
    """Select a row per main claim, at the largest scale that has runs.

    Args:
        card: a scorecard, or the `pd.concat` of the scorecards of several scales.

    Returns:
        At most ten rows of `card`, in the paper's order. `claim` is a title that stands without its topic.
    """
    rows = _filter_main_claims(card).to_dict("records")
    best_rows = dict.fromkeys(row["claim"] for row in rows)
    for title in best_rows:
        best_rows[title] = max((row for row in rows if row["claim"] == title), key=_rank_evidence)
    return pd.DataFrame(list(best_rows.values()), columns=card.columns, dtype=object)


def summarise_main_claims(card: pd.DataFrame) -> str:
    """Summarise the main claims in Markdown.

    Args:
        card: a scorecard, or the `pd.concat` of the scorecards of several scales.

    Returns:
        A table of `select_main_claims`, then a list of the claims that each scale of `card` does not test.
    """
    rows = [
        {
            "claim": row["claim"],
            "reported": row["reported"],
            "ours, 95% interval": format_estimate(row),
            **{name: row[name] for name in ("pairs", "scale", "baseline level")},
            "verdict": format_verdict(row),
        }
        for row in select_main_claims(card).to_dict("records")
    ]
    sentences = "\n".join(_describe_untested_claims(_filter_main_claims(card)))
    return use_minus_sign(f"{to_markdown(build_table(rows))}\n\n{sentences}".strip())


def format_estimate(row: Mapping[Any, Any]) -> str:
    """Return our estimate in a scorecard's `row`, followed by its interval if it has one."""
    estimate = format_number(row["our Δ"], signed=True)
    return estimate if math.isnan(row["95% interval"].low) else f"{estimate} {row['95% interval']}"


def format_verdict(row: Mapping[Any, Any]) -> str:
    """Return the verdict of a scorecard's `row`, followed by its note if it has one."""
    return f"{row['verdict']} ({row['note']})" if row["note"] else str(row["verdict"])


@use_style()
def plot_scorecard(card: pd.DataFrame) -> Figure:
    """Plot every row of the scorecard `card`. Units differ, so each row is scaled separately around zero."""
    topics = list(card.groupby("topic", sort=False))
    row_count = len(card) + TOPIC_ROWS * len(topics) + 2
    verdict_length = max(map(len, ["verdict", *map(format_verdict, card.to_dict("records"))]))
    width = TEXT_COLUMNS[-1][0] + CHARACTER_WIDTH * (verdict_length + 2)
    figure = Figure(figsize=(width, ROW_HEIGHT * row_count))
    axis = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(row_count - 1, -1))
    axis.set_axis_off()

    def draw_row(y: float, cells: list[str], verdict_colour: str = BLACK, weight: str = "normal") -> None:
        colours = [BLACK] * (len(TEXT_COLUMNS) - 1) + [verdict_colour]
        for text, (x, alignment), colour in zip(cells, TEXT_COLUMNS, colours, strict=False):
            axis.text(
                x, y, use_minus_sign(text), ha=alignment, va="center", c=colour, size=FONT_SIZE, weight=weight
            )

    draw_row(0, ["", "reported", "ours", "pairs", "baseline level", "verdict"], weight="bold")
    axis.text(ZERO_X - 0.05, 0, "← against", ha="right", va="center", size=FONT_SIZE, color=RED)
    axis.text(ZERO_X + 0.05, 0, "for →", va="center", size=FONT_SIZE, color=BLUE)
    axis.vlines(ZERO_X, 0.6, row_count - 1.4, color=BLACK, linewidth=0.6)
    y = 0.0
    for topic, rows in topics:
        y += TOPIC_ROWS
        axis.hlines(y - TOPIC_ROWS / 2, 0.1, width - 0.1, color=LIGHT_GREY, linewidth=0.5)
        draw_row(y, [str(topic)], weight="bold")
        for row in rows.to_dict("records"):
            y += 1
            colour = VERDICT_COLOURS[row["verdict"]]
            is_theory = row["scale"] == THEORY_SCALE
            estimate = row["our Δ"] if is_theory else format_number(row["our Δ"], signed=True)
            pair_count = MISSING if is_theory else f"{row['pairs']:,}"
            cells = [row["claim"], str(row["reported"]), estimate, pair_count]
            draw_row(y, [*cells, format_number(row["baseline level"]), format_verdict(row)], colour)
            if is_theory or not row["pairs"]:
                continue
            points = [row["side"] * point for point in (row["our Δ"], *row["95% interval"])]
            limit = max(abs(point) for point in points if not math.isnan(point)) or 1
            x, *bounds = (ZERO_X + INTERVAL_HALF_WIDTH * point / limit for point in points)
            axis.plot(bounds, [y, y], color=colour)
            face_colour = "white" if row["verdict"] == Verdict.NOT_RUN else colour
            axis.plot(x, y, "o", color=colour, markerfacecolor=face_colour, markersize=4.5)
    return figure


def _evaluate_claim(
    claim: Claim, paired: Paired, baseline_level: float, scale: str, modified: bool
) -> dict[str, Any]:
    expected_sign = int(claim["expected_sign"])
    blocking_reasons = []
    notes = []
    if paired.diverged_pairs.matches:
        notes.append(f"{paired.diverged_pairs} pairs diverged")
    if any(map(is_local_dataset, paired.pairs["task"])):
        notes.append("local datasets")
    if modified and paired.diverged_pairs.total:
        blocking_reasons.append("modified settings")
    if not paired.empty:
        if (last_step := paired.table["step"].max()) < float(claim["steps"] or 0):
            blocking_reasons.append(f"only {last_step:,.0f} steps")
        if claim["statistic"] == "MAD":
            paired = paired.as_mad()
            if paired.empty:
                blocking_reasons.append(f"needs {MIN_MAD_SEEDS} seeds")
    effect = paired.estimate_effect("median" if claim["statistic"] == "median" else "mean")
    if 0 < effect.tasks < MIN_VERDICT_TASKS:
        notes.append(f"only {format_count(effect.tasks, paired.noun)}")
        effect = effect._replace(interval=NO_INTERVAL, bootstrap=NO_INTERVAL)
    elif effect.tasks and effect.test == "t" and claim["statistic"] == "median":
        notes.append("judged by the mean")
    if _is_baseline_below_reported_gain(baseline_level, float(claim["value"] or "nan")):
        notes.append(UNTESTED_NOTE)
    paper_pair_count = STUDIES[claim["study"]].grids["paper"].count_pairs(claim["arm"], claim["baseline"])
    if scale == "paper" and not claim["subgroup"] and 0 < paired.count < paper_pair_count:
        notes.append(f"the paper has {paper_pair_count:,} pairs")
    task_tally, pair_tally = paired.count_wins(expected_sign)
    return {
        "our Δ": effect.value,
        **get_interval_columns(effect, paired.count),
        "in favour": pair_tally if claim["count_unit"] == "pairs" else task_tally,
        "pairs": paired.count,
        "scale": scale,
        "baseline level": baseline_level,
        "verdict": Verdict.NOT_RUN if blocking_reasons else effect.get_verdict(expected_sign),
        "note": ", ".join(blocking_reasons + notes),
    }


def _evaluate_check(check: Any) -> dict[str, Any]:
    return {
        "our Δ": f"{check.value:.3g}",
        "95% interval": NO_INTERVAL,
        "bootstrap": NO_INTERVAL,
        "in favour": Tally(0, 0),
        "pairs": math.nan,
        "scale": THEORY_SCALE,
        "baseline level": math.nan,
        "verdict": Verdict.AGREES if check.passed else Verdict.DISAGREES,
        "note": "numerical check",
    }


def _is_baseline_below_reported_gain(baseline_level: float, reported_effect: float) -> bool:
    return reported_effect > 0 and baseline_level < reported_effect


def _filter_main_claims(card: pd.DataFrame) -> pd.DataFrame:
    titles = {claim["claim"]: claim["main_title"] for claim in load_claims() if claim["main_title"]}
    rows = card[card["claim"].isin(titles)]
    return rows.assign(claim=[titles[claim] for claim in rows["claim"]])


def _rank_evidence(row: Mapping[Any, Any]) -> tuple[bool, int]:
    has_runs = row["pairs"] > 0 or row["verdict"] != Verdict.NOT_RUN
    return has_runs, list(SCALES).index(row["scale"])


def _describe_untested_claims(card: pd.DataFrame) -> list[str]:
    """Return a Markdown list item for each scale and reason for which measured claims are not tested."""
    claims_by_reason: dict[tuple[str, str], list[str]] = {}
    for row in card.to_dict("records"):
        if _is_baseline_below_reported_gain(row["baseline level"], row["reported"].value):
            reason = (
                f"the baseline's own median score is {format_number(row['baseline level'])}, "
                f"less than the reported gain of {row['reported'].value:g}"
            )
        elif row["verdict"] == Verdict.NOT_RUN and row["pairs"]:
            reason = row["note"]
        else:
            continue
        claims_by_reason.setdefault((row["scale"], reason), []).append(row["claim"])
    lines = []
    for (scale, reason), titles in claims_by_reason.items():
        subject = f"“{titles[0]}”"
        if len(titles) > 1:
            subject += f" and {format_count(len(titles) - 1, 'other claim')}"
        lines.append(f"- The `{scale}` scale does not test {subject}: {reason}.")
    return lines
