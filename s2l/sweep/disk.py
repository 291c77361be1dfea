"""Estimates the disk space of runs' weights in closed form. Imports no JAX."""

from collections.abc import Iterable

from s2l.config.memory import DEFAULT_TASK_SIZE, FLOAT_BYTES, GIB, MIB, SIMBA_EXPANSION, TASK_SIZES
from s2l.config.presets import Job
from s2l.config.schema import Config, ControlConfig, OfflineConfig
from s2l.config.sizes import count_parameters


def estimate_weights_bytes(config: Config) -> int:
    """Return the size of the weights of `config`, assuming the largest task of its body in control."""
    if not isinstance(config, ControlConfig | OfflineConfig):
        return FLOAT_BYTES * count_parameters(config)
    task = TASK_SIZES.get(config.task.partition("-")[0], DEFAULT_TASK_SIZE)

    def count_network_parameters(width: int, hidden_size: int) -> int:
        return (task.observation_dim + 2 * task.action_dim) * width + hidden_size * width**2

    block_size = 2 * SIMBA_EXPANSION  # a block's parameter count, in units of width²
    critic_size = config.learners * count_network_parameters(config.width, block_size * config.blocks)
    if isinstance(config, OfflineConfig):
        return FLOAT_BYTES * (2 * critic_size + count_network_parameters(config.actor_width, 1))
    num_twins = 2 if config.twin_critics else 1
    actor_size = count_network_parameters(config.actor_width, block_size * config.actor_blocks)
    return FLOAT_BYTES * (num_twins * critic_size + actor_size)


def describe_weights_size(jobs: Iterable[Job]) -> str:
    """Return a sentence that states the disk space that the weights of `jobs` will take."""
    total_bytes = sum(estimate_weights_bytes(job.config) for job in jobs if job.keep_weights)
    if not total_bytes:
        return "No weights are kept."
    size = f"{total_bytes / GIB:,.1f} GiB" if total_bytes >= GIB else f"{max(total_bytes / MIB, 0.1):.1f} MiB"
    return f"Weights: about {size} in data/agents."
