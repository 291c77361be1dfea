"""The result of a comparison: its statistics, and their output as text, JSON, tables and a figure."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from s2l.analysis import text
from s2l.analysis.pairs import Paired
from s2l.analysis.statistics import aggregate_scores, compute_sign_test
from s2l.comparison.normalisation import HNS
from s2l.utils.files import prepare_directory, write_atomically
from s2l.utils.strings import format_count

SOURCE_LABELS = "AB"
FIGURE_FILENAMES = ("compare-effects.png", "compare-effects.pdf")
NEGLIGIBLE_HNS = 0.01  # the grey band of the paper's Figure 2


class SourceReport(NamedTuple):
    name: str
    parse_notes: list[str]  # which columns and rows were used
    exclusions: list[str]


@dataclass(frozen=True, repr=False)
class Comparison:
    """The statistics of one source, or of the paired difference of two. Its `repr` is the printed report."""

    sources: list[SourceReport]
    title: str
    summary: pd.DataFrame  # a row per statistic
    tasks: pd.DataFrame  # a row per task
    json_fields: dict[str, Any]  # further fields of the JSON
    notes: list[str]
    paired: Paired | None = None

    def __repr__(self) -> str:
        lines = []
        for label, source in zip(SOURCE_LABELS, self.sources, strict=False):
            lines.append(f"{label} = {source.name}")
            lines += [f"  {line}" for line in (*source.parse_notes, *source.exclusions)]
        lines.append(self.title)
        for name, value, interval, method in self.summary.itertuples(index=False):
            number = text.format_number(value, signed=self.paired is not None)
            lines.append(f"  {name:<18}{number:>10}   {interval}  {method}")
        return "\n".join([*lines, *self.notes])

    def to_json(self) -> str:
        """Return the estimates, their intervals, how each source was read, and the notes, as JSON."""
        fields = {"sources": [source.name for source in self.sources]} | self.json_fields
        for name, value, interval, _ in self.summary.itertuples(index=False):
            key = name.lower().replace(" ", "_")
            fields |= {key: value, f"{key}_interval": interval if np.isfinite(interval).all() else None}
        labelled = list(zip(SOURCE_LABELS, self.sources, strict=False))
        fields["reading"] = {label.lower(): source.parse_notes for label, source in labelled}
        exclusions = [f"{label}: {line}" for label, source in labelled for line in source.exclusions]
        return json.dumps(fields | {"notes": exclusions + self.notes}, indent=2)

    def save(self, directory: str | os.PathLike[str]) -> list[Path]:
        """Write the JSON, both tables as CSV and LaTeX, and for two sources the plot of Figure 2.

        Args:
            directory: the output directory. All files of an earlier comparison in it are removed.

        Returns:
            The paths of the written files.
        """
        files = {"compare-summary.json": self.to_json().encode()}
        for name, table in (("summary", self.summary), ("tasks", self.tasks)):
            files[f"compare-{name}.csv"] = text.to_csv(table).encode()
            files[f"compare-{name}.tex"] = text.to_latex(table, self.title).encode()
        if self.paired is not None:
            files |= self._render_figure(self.paired)
        directory = Path(directory).expanduser()
        # Removing first means that a failed write cannot leave a mixture of two comparisons.
        with prepare_directory(directory):
            for name in (*files, *FIGURE_FILENAMES):
                (directory / name).unlink(missing_ok=True)
        for name, content in files.items():
            write_atomically(directory / name, content)
        return [directory / name for name in files]

    def _render_figure(self, paired: Paired) -> dict[str, bytes]:
        from s2l.analysis import plots, style  # Matplotlib is slow to import

        figure = plots.sorted_effects(paired, band=NEGLIGIBLE_HNS if paired.unit == HNS else 0.0)
        caption = [f"{format_count(len(paired.pairs), 'pair')}."]
        for label, source in zip(SOURCE_LABELS, self.sources, strict=True):
            caption += [f"{label} = {source.name}:", *source.parse_notes]
        caption += json.loads(self.to_json())["notes"]
        images = style.render_figure(figure, " ".join(caption))
        return {f"compare-effects.{extension}": content for extension, content in images.items()}


def summarise_scores(
    source: SourceReport, runs: pd.DataFrame, metric_name: str, unit: str, notes: list[str]
) -> Comparison:
    """Compute the mean, median and IQM of one source.

    Args:
        source: how the source was read.
        runs: a row per run, with `task` and `value`.
        metric_name: how a run's value was measured, such as "last".
        unit: the unit of `value`.
        notes: lines to print after the statistics.
    """
    by_task = runs.groupby("task")["value"]
    groups = [group.to_numpy() for _, group in by_task]
    rows = [(kind, *aggregate_scores(groups, kind), "bootstrap") for kind in ("mean", "median", "IQM")]
    size = f"{format_count(len(groups), 'task')}, {format_count(len(runs), 'run')}"
    title = f"{metric_name.capitalize()} {unit}, with 95% intervals; {size}"
    tasks = pd.DataFrame({"runs": by_task.size(), unit: by_task.mean()}).reset_index()
    json_fields = {"unit": unit, "tasks": len(groups), "runs": len(runs)}
    return Comparison([source], title, _build_summary(rows), tasks, json_fields, notes)


def summarise_differences(
    sources: list[SourceReport], paired: Paired, json_fields: dict[str, Any], notes: list[str]
) -> Comparison:
    """Compute the mean and median difference of two sources, and the sign test.

    Args:
        sources: how each source was read.
        paired: at least one pair, of one contrast and one metric.
        json_fields: further fields of the JSON.
        notes: lines to print after the statistics.
    """
    mean = replace(paired, within="mean").estimate_effect()
    median = paired.estimate_effect("median")
    interval, method = (mean.interval, mean.test) if mean.tasks > 1 else (mean.bootstrap, "bootstrap")
    rows = [
        ("mean difference", mean.value, interval, method),
        ("median difference", median.value, median.bootstrap, "bootstrap"),
    ]
    pairs = paired.pairs
    effects = paired.compute_task_effects()
    win_count = int((pairs["difference"] > 0).sum())
    ahead_count = int((effects > 0).sum())
    p_value = compute_sign_test(effects)
    win_summary = (
        f"A is ahead in {win_count:,} of {len(pairs):,} pairs, and on {ahead_count:,} of {len(effects):,} "
        f"tasks (sign test p = {text.format_number(p_value)})."
    )
    json_fields = json_fields | {
        "unit": paired.unit,
        "tasks": len(effects),
        "tasks_ahead": ahead_count,
        "pairs": len(pairs),
        "wins": win_count,
        "sign_test_p": p_value,
    }
    tasks = pairs.groupby("task").agg(pairs=("seed", "size"), A=("value", "mean"), B=("against", "mean"))
    tasks[f"{paired.within} Δ"] = effects
    quantity = f"{pairs['metric'].iloc[0]} {paired.unit}"
    title = f"A − B in {quantity}, with 95% intervals; {format_count(len(pairs), 'pair')}"
    summary = _build_summary(rows)
    return Comparison(
        sources, title, summary, tasks.reset_index(), json_fields, [win_summary, *notes], paired
    )


def _build_summary(rows: list[Any]) -> pd.DataFrame:
    rows = [
        (name, value, interval, method if np.isfinite(interval).all() else "no interval")
        for name, value, interval, method in rows
    ]
    return pd.DataFrame(rows, columns=["statistic", "value", "95% interval", "interval method"])
