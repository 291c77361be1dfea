"""Times the parts of a workload."""

import math
import time
from collections.abc import Callable
from functools import partial

import jax

from s2l.benchmark.workloads import (
    KRON_STEADY_STATE_STEP,
    Part,
    Workload,
    prepare_workload,
    repeat_part,
    set_kron_step,
)
from s2l.config.presets import Job
from s2l.config.schema import AtariConfig
from s2l.sweep.costs import KRON_UPDATE_INTERVAL, Measurement

MIN_TIMED_SECONDS = 0.5
MAX_WARM_UP_UPDATES = 250  # the last timing has under twice as many, so each updates Kron's factors
CPU_ROLLOUT = 8  # a whole `paper` rollout takes a CPU core several seconds


def prepare_measurement(job: Job) -> Callable[[], Measurement]:
    """Compile the workload of `job`, and return the function that times it."""
    config = job.config
    if isinstance(config, AtariConfig) and jax.default_backend() == "cpu":
        config = config.replace(rollout=max(CPU_ROLLOUT, config.minibatch // config.envs))
    return partial(_measure_workload, job, prepare_workload(config))


def _measure_workload(job: Job, workload: Workload) -> Measurement:
    env_seconds = acting_seconds = factor_update_seconds = 0.0
    if workload.step_envs:
        env_seconds, _ = _time_part(workload, workload.step_envs)
    if workload.collect_rollout:
        rollout_seconds, _ = _time_part(workload, workload.collect_rollout)
        acting_seconds = max(0.0, rollout_seconds - env_seconds)
    update_seconds, update_count = _time_part(workload, workload.run_updates)
    if job.config.optimiser == "kron":
        warm_up_seconds, _ = _time_part(workload, workload.run_updates, 0, MAX_WARM_UP_UPDATES)
        # The warm-up updates the factors on every update, and the steady state on this fraction of them.
        fraction = update_count // KRON_UPDATE_INTERVAL / update_count
        factor_update_seconds = max(0.0, (warm_up_seconds - update_seconds) / (1 - fraction))
        update_seconds -= fraction * factor_update_seconds
    return Measurement(
        config=job.config,
        env_seconds=env_seconds,
        acting_seconds=acting_seconds,
        update_seconds=update_seconds,
        factor_update_seconds=factor_update_seconds,
    )


def _time_part(
    workload: Workload, part: Part, kron_step: int = KRON_STEADY_STATE_STEP, max_units: float = math.inf
) -> tuple[float, int]:
    """Double the calls until they take `MIN_TIMED_SECONDS`. Return the seconds per unit, and the units."""
    call_count = 1
    while True:
        set_kron_step(workload.trainer, kron_step)
        jax.block_until_ready(workload.trainer.agent_state)
        start_time = time.perf_counter()
        unit_count = repeat_part(workload.trainer, part, call_count)
        seconds = time.perf_counter() - start_time
        if seconds >= MIN_TIMED_SECONDS or unit_count >= max_units:
            return seconds / unit_count, unit_count
        call_count *= 2
