"""Determines which runs are missing, and the order in which to train them."""

import sys
from collections.abc import Iterable, Sequence
from typing import Protocol

from s2l.config.presets import Job
from s2l.config.schema import Config, get_probe, remove_probe
from s2l.records.workspace import Workspace
from s2l.studies import RunGroup
from s2l.sweep.disk import describe_weights_size
from s2l.sweep.timing import TimeEstimator
from s2l.utils.hardware import GPU_REMEDY, get_visible_gpus
from s2l.utils.strings import format_count

UNUSED_GPU_WARNING = f"Warning: there is a GPU, but JAX is not using it. {GPU_REMEDY}"


class Executor(Protocol):
    """Trains jobs in the given order, skipping those that already have a record."""

    def run(self, jobs: Sequence[Job], workspace: Workspace) -> None: ...


def order_jobs(studies: Iterable[Sequence[RunGroup]]) -> list[Job]:
    """Order the jobs of several studies so that a partial sweep consists of whole run groups.

    Args:
        studies: each study's run groups.

    Returns:
        The jobs of every study's first seed, then those of every study's second seed, and so on.
    """
    jobs_by_rank: dict[int, list[Job]] = {}
    for groups in studies:
        seed_ranks: dict[int, int] = {}
        for group in groups:
            rank = seed_ranks.setdefault(group.seed, len(seed_ranks))
            jobs_by_rank.setdefault(rank, []).extend(group.unique_jobs)
    return [job for rank in sorted(jobs_by_rank) for job in jobs_by_rank[rank]]


def balance_last_jobs(jobs: Sequence[Job], worker_count: int) -> list[Job]:
    """Sort the last two `jobs` per worker by descending learner count, so that workers finish together."""
    if worker_count == 1:
        return list(jobs)
    start = -2 * worker_count
    return [*jobs[:start], *sorted(jobs[start:], key=lambda job: -job.config.learners)]


def deduplicate_jobs(jobs: Iterable[Job]) -> list[Job]:
    """Return the fewest jobs that cover `jobs`. A probed job replaces the same job without a probe."""
    requested: dict[Config, Job] = {}
    for job in jobs:
        requested.setdefault(job.config, job)
    probed = {remove_probe(config): job for config, job in requested.items() if get_probe(config)}
    return list(dict.fromkeys(probed.get(config, job) for config, job in requested.items()))


def find_missing_jobs(jobs: Iterable[Job], workspace: Workspace) -> list[Job]:
    """Return the deduplicated `jobs` that have no record in `workspace`, in their original order."""
    return deduplicate_jobs(job for job in jobs if not workspace.find(job.config))


def print_training_plan(jobs: Sequence[Job], workspace: Workspace) -> None:
    """Print the number of `jobs`, this process's device, the estimated time and the disk space."""
    from s2l.training.process import get_device_name

    device_name = get_device_name()
    estimate = TimeEstimator(workspace).estimate(jobs)
    print(f"Training {format_count(len(jobs), 'run')} on {device_name}. Time: {estimate}.")
    print(describe_weights_size(jobs), flush=True)
    if device_name.startswith("cpu") and get_visible_gpus():
        print(UNUSED_GPU_WARNING, file=sys.stderr)
