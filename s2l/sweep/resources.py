"""Allocates this machine's cores and GPUs to worker processes. Imports no JAX."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from s2l.config.memory import MIB, check_memory, estimate_memory, get_memory_limit
from s2l.config.presets import Job
from s2l.utils.errors import S2LError
from s2l.utils.hardware import get_available_cpus, get_visible_gpus, query_gpus

# A run leaves its GPU idle while the emulator steps, so several workers share each GPU.
WORKERS_PER_GPU = 4
CUDA_CONTEXT_BYTES = 500 * MIB  # an allowance for what each process takes of its GPU besides arrays


class WorkerResources(NamedTuple):
    cpus: list[int]
    gpu: str | None


def get_default_worker_count() -> int:
    """Return `S2L_WORKERS` if it is set, else one worker per core and at most `WORKERS_PER_GPU` per GPU."""
    if text := os.environ.get("S2L_WORKERS"):
        if not text.isdecimal() or int(text) == 0:
            raise S2LError(f"S2L_WORKERS={text!r} must be a positive integer. Correct it, or unset it.")
        return int(text)
    cpu_count = len(get_available_cpus())
    gpu_count = len(get_visible_gpus())
    return min(cpu_count, WORKERS_PER_GPU * gpu_count) if gpu_count else cpu_count


def choose_worker_count(jobs: Sequence[Job], requested_count: int | None = None) -> int:
    """Return the number of workers for `jobs`: `requested_count`, or the default reduced to fit in memory.

    A job that cannot fit even alone is not counted, since its worker refuses it without allocating.

    Raises:
        S2LError: if no job fits in memory, or if `requested_count` workers do not.
    """
    limit = get_memory_limit()
    gpus = get_visible_gpus()
    capacities = {}  # how many runs of each config fit at once
    for job in jobs:
        estimate = estimate_memory(job.config)
        if capacity := limit // (estimate.host if gpus else estimate.host + estimate.device):
            capacities[job.config] = capacity
    largest_config = min(capacities, key=capacities.__getitem__, default=jobs[0].config)
    default_count = min(get_default_worker_count(), capacities.get(largest_config, 1))
    if capacities and (free_bytes := _query_free_gpu_memory(gpus)):
        run_bytes = CUDA_CONTEXT_BYTES + max(estimate_memory(config).device for config in capacities)
        default_count = min(default_count, len(gpus) * max(1, min(free_bytes) // run_bytes))
    worker_count = min(requested_count or default_count, len(jobs))
    check_memory(largest_config, worker_count)
    return worker_count


def allocate_resources(worker_count: int) -> list[WorkerResources]:
    """Assign the cores and the GPUs round-robin to `worker_count` workers."""
    cpus = get_available_cpus()
    gpus = get_visible_gpus()
    return [
        WorkerResources(cpus[index % len(cpus) :: worker_count], gpus[index % len(gpus)] if gpus else None)
        for index in range(worker_count)
    ]


def _query_free_gpu_memory(gpus: Sequence[str]) -> list[int]:
    """Return the free bytes of each of `gpus` that reports them. A notebook's kernel may hold some."""
    lines = query_gpus("memory.free", f"--id={','.join(gpus)}") if gpus else []
    return [int(line) * MIB for line in lines if line.strip().isdecimal()]
