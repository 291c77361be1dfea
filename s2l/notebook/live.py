"""Trains a notebook's missing runs on local workers, and shows their progress and their growing curves."""

import io
import os
import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from IPython import get_ipython
from IPython.display import Image, Pretty, display

from s2l.analysis.method_plots import plot_live_curves
from s2l.analysis.runs import format_cell
from s2l.config.presets import Job
from s2l.config.schema import Config, remove_probe
from s2l.notebook.output import REPRODUCE_VARIABLE, SCREEN_DPI
from s2l.records.record import Curve
from s2l.records.workspace import Workspace
from s2l.studies import RunGroup
from s2l.sweep.disk import describe_weights_size
from s2l.sweep.local import LocalExecutor
from s2l.sweep.plan import find_missing_jobs
from s2l.utils.progress import LOG_INTERVAL_SECONDS

MAX_CHARTS = 4
MAX_LINES = 8  # per chart
# Drawing competes with the workers for a core, so it gets at most this share of the elapsed time.
MAX_DRAWING_SHARE = 0.03
STATUS_INTERVAL_SECONDS = 1.0


def train_with_live_curves(groups: Sequence[RunGroup], workspace: Workspace) -> None:
    """Train the runs of `groups` that `workspace` lacks. The charts are removed once all have finished."""
    workspace.initialise()
    jobs = find_missing_jobs((job for group in groups for job in group.jobs.values()), workspace)
    if not jobs:
        return
    print(describe_weights_size(jobs))
    live = LiveCurves(groups, workspace)
    executor = LocalExecutor(callback=live.add_row, status_callback=live.show_status, require_gpu=False)
    try:
        executor.run(jobs, workspace)
    finally:
        live.clear_status()
    live.clear_charts()


def can_update_displays() -> bool:
    """Return False in a script, in a terminal and under `s2l reproduce`, which all show only printed text."""
    return hasattr(get_ipython(), "kernel") and not os.environ.get(REPRODUCE_VARIABLE)


class LiveCurves:
    """The workers' status, then a chart for each of the `MAX_CHARTS` run groups that logged most recently.

    Args:
        groups: the run groups, whose labels name the lines.
        workspace: supplies the curves of the arms that have already finished.
    """

    def __init__(self, groups: Sequence[RunGroup], workspace: Workspace) -> None:
        self._groups = groups
        self._workspace = workspace
        # Configs are keys without their probe, since a probed run also serves for the unprobed one.
        self._group_indices: dict[Config, int] = {}
        for index, group in enumerate(groups):
            for job in group.jobs.values():
                self._group_indices.setdefault(remove_probe(job.config), index)
        self._curves: dict[Config, Curve] = {}
        # Each visible chart's PNG by group index, least recently updated first. None marks an outdated one.
        self._charts: dict[int, bytes | None] = {}
        self._start_time = time.monotonic()
        self._drawing_seconds = 0.0
        self._status_time = self._start_time
        self._status_summary = ""

    @cached_property
    def _handles(self) -> list[Any]:
        """The displays of the status and of the charts. They are created together, to stay adjacent."""
        count = 1 + min(len(self._groups), MAX_CHARTS) if can_update_displays() else 0
        return [display(Pretty(""), display_id=True) for _ in range(count)]

    def show_status(self, lines: list[str]) -> None:
        """Show `lines` in place of the previous ones, or else print them, if that is due."""
        elapsed = time.monotonic() - self._status_time
        if self._handles and (elapsed >= STATUS_INTERVAL_SECONDS or lines[0] != self._status_summary):
            self._handles[0].update(Pretty("\n".join(lines)))
            self._redraw_if_due()
        elif elapsed >= LOG_INTERVAL_SECONDS:
            print(*lines, sep="\n", flush=True)
        else:
            return
        self._status_time = time.monotonic()
        self._status_summary = lines[0]

    def add_row(self, job: Job, curve: Curve) -> None:
        """Store `job`'s `curve` so far, and redraw if that is due. Rows of several runs may interleave."""
        config = remove_probe(job.config)
        if (index := self._group_indices.get(config)) is None:
            return  # a prerequisite, such as the run that generates drift strata
        self._curves[config] = curve
        self._charts.pop(index, None)
        self._charts[index] = None
        if len(self._charts) > MAX_CHARTS:
            del self._charts[next(iter(self._charts))]
        self._redraw_if_due()

    def clear_status(self) -> None:
        """Remove the status."""
        for handle in self._handles[:1]:
            handle.update(Pretty(""))

    def clear_charts(self) -> None:
        """Remove the charts."""
        for handle in self._handles[1:]:
            handle.update(Pretty(""))

    def _redraw_if_due(self) -> None:
        budget_seconds = MAX_DRAWING_SHARE * (time.monotonic() - self._start_time)
        if all(self._charts.values()) or self._drawing_seconds > budget_seconds:
            return
        start_time = time.thread_time()
        for handle, index in zip(self._handles[1:], sorted(self._charts), strict=False):
            png = self._charts[index] or self._render_chart(self._groups[index])
            self._charts[index] = png
            handle.update(Image(png))
        self._drawing_seconds += time.thread_time() - start_time

    def _select_arms(self, group: RunGroup) -> dict[str, Job]:
        """Return all arms, or of more than `MAX_LINES` the first two and the last ones that have logged."""
        labels = list(group.jobs)
        if len(labels) > MAX_LINES:
            logged = [label for label in labels[2:] if remove_probe(group.jobs[label].config) in self._curves]
            labels = labels[:2] + logged[2 - MAX_LINES :]
        return {label: group.jobs[label] for label in labels}

    def _render_chart(self, group: RunGroup) -> bytes:
        curves = {}
        for label, job in self._select_arms(group).items():
            if curve := self._curves.get(remove_probe(job.config)):
                curves[label] = curve
            elif entry := self._workspace.find(job.config):
                curves[label] = entry.record.curve
            else:
                curves[label] = {"step": [], "return": []}  # reserves the arm's colour
        title = ", ".join(filter(None, [group.task, format_cell(group.cell), f"seed {group.seed}"]))
        total_steps = max(job.config.steps for job in group.jobs.values())
        png = io.BytesIO()
        plot_live_curves(curves, title, total_steps).savefig(png, dpi=SCREEN_DPI)
        return png.getvalue()
