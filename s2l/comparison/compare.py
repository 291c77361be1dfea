"""`s2l.compare`: one source's aggregates, or the paired difference of two."""

import os
from typing import Any

import pandas as pd

from s2l.analysis.metrics import ENDPOINT
from s2l.analysis.pairs import pair_runs
from s2l.comparison.arms import Arms
from s2l.comparison.normalisation import HNS, normalise_scores
from s2l.comparison.parsing import POSITION_PREFIX
from s2l.comparison.report import (
    SOURCE_LABELS,
    Comparison,
    SourceReport,
    summarise_differences,
    summarise_scores,
)
from s2l.comparison.result_files import read_results, split_source
from s2l.comparison.results import RUN_COLUMNS, Results, align_steps, format_note, label_runs
from s2l.comparison.task_names import match_tasks
from s2l.records.workspace import Workspace
from s2l.utils.errors import S2LError

Source = str | os.PathLike[str]
MAX_TASKS = 10_000
MAX_GRID_SIZE = 5_000_000  # tasks × seeds
MAX_ERROR_LENGTH = 1000
LAST_STEP_METRIC = ENDPOINT._replace(name="last")


def compare(
    a: Source,
    b: Source | None = None,
    *,
    raw: bool = False,
    normalise: bool = False,
    study: str | None = None,
    scale: str | None = None,
    workspace: Source | None = None,
    fresh: bool = False,
) -> Comparison:
    """Compute the mean, median and IQM of `a`, or the paired difference `a` minus `b`.

    Args:
        a, b: a CSV or JSON file, with any picks as in `FILE:COLUMN:VALUE`, or an arm such as `s2l4`.
        raw: do not normalise any score.
        normalise: human-normalise Atari scores even if they do not look like raw returns.
        study: the study of an arm. The default is the one in which your own arm was trained, else `atari57`.
        scale: the scale of an arm's runs. The default is that of your own arm, else `laptop`.
        workspace: the directory in which an arm's records are looked up.
        fresh: ignore the shipped records.

    Returns:
        The statistics, with notes on how each source was read and what was left out.
    """
    if raw and normalise:
        raise S2LError("--raw and --normalise contradict each other. Give only one.")
    resolved_workspace = Workspace(workspace, fresh, must_exist=True)
    names = [os.fspath(source) for source in (a, b) if source is not None]
    files = {name: file for name in names if (file := split_source(name))}
    if not files and b is not None:
        return _compare_arms(Arms(names, study, scale, resolved_workspace), raw)

    sources = []
    metric = LAST_STEP_METRIC
    for name in names:
        if name in files:
            sources.append(read_results(name, *files[name]))
        elif files:
            sources.append(Arms([name], study, scale, resolved_workspace).get_results())
        else:
            arms = Arms([name], study, scale, resolved_workspace)
            metric = arms.metric
            sources.append(arms.get_results(metric))
    if b is not None:
        return _compare_results(sources, raw, normalise)
    sources[0].remove_unusable_runs()
    _check_size(sources)
    unit, notes = normalise_scores(sources, raw, normalise)
    return summarise_scores(_report_source(sources[0]), sources[0].get_last_rows(), metric.name, unit, notes)


def _compare_arms(arms: Arms, raw: bool) -> Comparison:
    if arms.names[0] == arms.names[1]:
        raise S2LError(f"Both sources are the arm {arms.names[0]!r}. Give two different arms.")
    paired, notes = arms.pair(raw)
    if paired.empty:
        raise _make_empty_error("These arms have no usable pair. `s2l status` shows what is missing.", notes)
    table = arms.runs.table
    tasks = [set(table["task"][table["method"] == name]) for name in arms.names]
    json_fields = {"unmatched": _list_unmatched(*tasks), "paired_by": "seeds"}
    reports = [SourceReport(name, arms.parse_notes[name], []) for name in arms.names]
    return summarise_differences(reports, paired, json_fields, notes)


def _compare_results(sources: list[Results], raw: bool, normalise: bool) -> Comparison:
    first, second = sources
    matches = match_tasks(second.table["task"].unique(), first.table["task"].unique())
    second.table = second.table.assign(task=second.table["task"].map(matches))
    # Seeds are matched before any run is removed, so that one failed run does not unpair the others.
    runs = pd.concat(source.table[RUN_COLUMNS].drop_duplicates() for source in sources)
    is_paired = runs.duplicated(keep=False) & ~runs["seed"].str.startswith(POSITION_PREFIX)
    unpaired_tasks = set(runs["task"][~is_paired])

    for source in sources:
        source.remove_unusable_runs()
    first_tasks, second_tasks = (set(source.table["task"].unique()) for source in sources)
    for source in sources:
        source.keep_tasks(first_tasks & second_tasks, "only in this source")
    _check_size(sources)
    notes = align_steps(first, second)
    unit, unit_notes = normalise_scores(sources, raw, normalise)
    notes += unit_notes

    tasks = set(first.table["task"].unique())
    unpaired_tasks &= tasks
    json_fields: dict[str, Any] = {
        "unmatched": _list_unmatched(first_tasks, second_tasks),
        "paired_by": "seeds",
    }
    if unpaired_tasks:
        json_fields["paired_by"] = "task means" if unpaired_tasks == tasks else "seeds and task means"
        listed_tasks = ["every task"] if unpaired_tasks == tasks else unpaired_tasks
        notes += format_note("Seeds do not match, so task means are paired", listed_tasks)

    table = pd.concat(
        source.get_last_rows().assign(method=label)
        for label, source in zip(SOURCE_LABELS, sources, strict=True)
    )
    table["seed"] = table["seed"].mask(table["task"].isin(unpaired_tasks), "mean")
    table = table.groupby(["method", *RUN_COLUMNS], as_index=False).agg(score=("value", "mean"))
    table["step"] = 0  # `align_steps` has chosen each run's step
    is_atari = unit == HNS
    within: Any = "median" if is_atari else "mean"
    paired = pair_runs(table, [("A", "B")], [LAST_STEP_METRIC], within, unit, "game" if is_atari else "task")
    notes += format_note("Left out (the paired run is unusable)", label_runs(paired.excluded))
    if paired.empty:
        raise _make_empty_error("No pair has two usable runs.", notes)
    return summarise_differences([_report_source(source) for source in sources], paired, json_fields, notes)


def _list_unmatched(first_tasks: set[str], second_tasks: set[str]) -> dict[str, list[str]]:
    return {"a": sorted(first_tasks - second_tasks), "b": sorted(second_tasks - first_tasks)}


def _check_size(sources: list[Results]) -> None:
    for source in sources:
        if source.table.empty:
            exclusions = [f"{other.name}: {line}" for other in sources for line in other.exclusions]
            raise _make_empty_error("There is no task to compare.", exclusions)
        run_counts = source.get_last_rows().groupby("task").size()
        if len(run_counts) > MAX_TASKS or len(run_counts) * run_counts.max() > MAX_GRID_SIZE:
            raise S2LError(
                f"{source.name} has {len(run_counts):,} tasks with up to {run_counts.max():,} seeds: over "
                f"{MAX_TASKS:,} tasks, or {MAX_GRID_SIZE:,} tasks × seeds. Compare fewer."
            )


def _make_empty_error(message: str, notes: list[str]) -> S2LError:
    return S2LError(" ".join([message, *notes])[:MAX_ERROR_LENGTH])


def _report_source(source: Results) -> SourceReport:
    """Complete the notes on `source` with the steps at which its runs are read."""
    steps = source.get_last_rows()["step"].dropna()
    parse_notes = list(source.parse_notes)
    if len(steps):
        step_range = " to ".join(dict.fromkeys(f"{step:,.12g}" for step in (steps.min(), steps.max())))
        parse_notes.append(f"The last step used is {step_range}.")
    return SourceReport(source.name, parse_notes, source.exclusions)
