"""Estimates the training time of jobs from this kind of machine's records, or else its benchmark."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import median

from s2l.config.presets import Job
from s2l.config.schema import Config
from s2l.records.workspace import Workspace
from s2l.sweep.costs import CostModel, RunCost, get_workload_key, read_measurements
from s2l.utils.hardware import get_hardware_hash, get_visible_gpus
from s2l.utils.strings import format_count, format_significant

MAX_MINUTES_SHOWN = 120  # a longer time is shown in hours


@dataclass(frozen=True)
class TimeEstimate:
    seconds: float  # for the runs that have a measurement
    unmeasured: int  # the number of runs that have none

    def __str__(self) -> str:
        if not self.seconds:
            return "no measurement on this machine" if self.unmeasured else "none"
        minutes = max(1, round(self.seconds / 60))
        hours = format_significant(round(minutes / 60, 1))
        text = f"about {minutes} min" if minutes < MAX_MINUTES_SHOWN else f"about {hours} h"
        if self.unmeasured:
            text += f", plus {format_count(self.unmeasured, 'run')} with no measurement"
        return text


class TimeEstimator:
    """Predicts training times from the completed runs in `workspace` with this machine's hardware hash.

    For a job that is like none of those runs, it uses the measurements of `s2l benchmark`.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._cost_model = CostModel(read_measurements(workspace))
        timings: dict[tuple[Hashable, int], list[tuple[int, float]]] = defaultdict(list)
        for record, _, _ in workspace.list_entries():
            if record.provenance.machine == get_hardware_hash() and record.outcome == "completed":
                config = record.config
                key = (get_workload_key(config), config.learners)
                timings[key].append((config.steps, record.provenance.seconds[-1]))
        # By workload, then by the number of learners.
        self._seconds_per_step: dict[Hashable, dict[int, float]] = defaultdict(dict)
        for (workload, num_learners), runs in timings.items():
            # Start-up time has the least weight in the longest runs.
            max_steps = max(steps for steps, _ in runs)
            median_seconds = median(seconds for steps, seconds in runs if steps == max_steps)
            self._seconds_per_step[workload][num_learners] = median_seconds / max_steps

    def estimate(self, jobs: Sequence[Job], worker_count: int = 1) -> TimeEstimate:
        """Return the wall time that `worker_count` workers need for `jobs`."""
        return estimate_wall_time([self._predict_cost(job.config) for job in jobs], worker_count)

    def _predict_cost(self, config: Config) -> RunCost | None:
        """Scale the time of a run of the same workload by steps and by learners."""
        rates = self._seconds_per_step.get(get_workload_key(config))
        if not rates:
            return self._cost_model.predict_cost(config)
        closest = min(rates, key=lambda num_learners: abs(num_learners - config.learners))
        return RunCost(rates[closest] * config.steps * config.learners / closest)


def estimate_wall_time(costs: Sequence[RunCost | None], worker_count: int) -> TimeEstimate:
    """Return the time that `worker_count` workers need for runs of `costs`, where None is unmeasured."""
    known_costs = [cost for cost in costs if cost]
    durations = [cost.seconds for cost in known_costs]
    lower_bounds = [sum(durations) / worker_count, *durations]
    if gpus := get_visible_gpus():
        lower_bounds.append(sum(cost.device_seconds for cost in known_costs) / len(gpus))
    return TimeEstimate(max(lower_bounds), len(costs) - len(known_costs))
