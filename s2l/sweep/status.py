"""Counts the finished, missing and failed runs among a set of jobs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path

from s2l.config.presets import Job
from s2l.records.workspace import Workspace
from s2l.sweep.plan import deduplicate_jobs
from s2l.sweep.timing import TimeEstimate, TimeEstimator
from s2l.utils.strings import format_count

NAME_WIDTH = 15
MIN_COUNT_WIDTH = 6


@dataclass(frozen=True)
class Status:
    """One row of `s2l status`. The field names are the keys of its JSON output."""

    runs: int
    done: int
    diverged: int  # a subset of `done`
    missing: int
    failed: int  # a subset of `missing`
    superseded: int  # a subset of `missing`: finished under an earlier protocol
    left: TimeEstimate


def get_failures_directory(workspace: Workspace) -> Path:
    """Return the directory of the failure logs."""
    return workspace.cache_directory / "failures"


def get_failure_log_path(job: Job, workspace: Workspace) -> Path:
    """Return the file that holds the error of the last failed attempt at `job`."""
    return get_failures_directory(workspace) / f"{job.config.content_hash}.txt"


def compute_status(
    jobs: Iterable[Job], workspace: Workspace, estimator: TimeEstimator, worker_count: int
) -> Status:
    """Count the distinct runs of `jobs`, and estimate the remaining time with `worker_count` workers."""
    entries = {job: workspace.find(job.config) for job in deduplicate_jobs(jobs)}
    outcomes = [entry.record.outcome for entry in entries.values() if entry]
    missing_jobs = [job for job, entry in entries.items() if not entry]
    return Status(
        runs=len(entries),
        done=len(outcomes),
        diverged=outcomes.count("diverged"),
        missing=len(missing_jobs),
        failed=sum(get_failure_log_path(job, workspace).exists() for job in missing_jobs),
        superseded=sum(workspace.is_superseded(job.config) for job in missing_jobs),
        left=estimator.estimate(missing_jobs, worker_count),
    )


def format_status(rows: Mapping[str, Status], scale: str, worker_count: int, workspace: Workspace) -> str:
    """Return `rows`, keyed by study, as a plain-text table."""
    widths = {field.name: max(MIN_COUNT_WIDTH, len(field.name)) for field in fields(Status)[:-1]}
    headers = "  ".join(name.rjust(width) for name, width in widths.items())
    lines = [f"{scale:<{NAME_WIDTH}}{headers}  time left, {format_count(worker_count, 'worker')}"]
    for study, row in rows.items():
        counts = "  ".join(f"{getattr(row, name):>{width},}" for name, width in widths.items())
        lines.append(f"{study:<{NAME_WIDTH}}{counts}  {row.left}")
    if any(row.failed for row in rows.values()):
        lines.append(f"The errors are in {get_failures_directory(workspace)}. The next sweep tries again.")
    if any(row.left.unmeasured for row in rows.values()):
        lines.append(f"`s2l benchmark --scale {scale}` measures the studies' own settings on this machine.")
    return "\n".join(lines)
