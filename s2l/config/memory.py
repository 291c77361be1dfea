"""Estimates a run's peak memory in closed form, to refuse a run that cannot fit. Imports no JAX or NumPy.

The constants are calibrated against the peaks in benchmarks/results.csv and benchmarks/width.csv.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from s2l.config.schema import (
    STACKED_FRAMES,
    AtariConfig,
    Config,
    ControlConfig,
    MazeConfig,
    OfflineConfig,
    RunConfig,
)
from s2l.config.sizes import count_parameters
from s2l.utils.errors import S2LError
from s2l.utils.hardware import get_visible_gpus

MIB = 2**20
GIB = 2**30
FLOAT_BYTES = 4
CGROUP_LIST_PATH = Path("/proc/self/cgroup")
CGROUP_DIRECTORY = Path("/sys/fs/cgroup")

# Python, the libraries and XLA's compiler, and the compiler's increment per residual block of a learner.
PROCESS_BYTES = {"atari": 650 * MIB, "control": 560 * MIB, "offline": 430 * MIB, "maze": 560 * MIB}
COMPILER_BYTES_PER_BLOCK = 12 * MIB
ATARI_EMULATOR_BYTES = 2 * MIB
# Arrays of the parameters' size: the parameters, the optimiser's moments, the gradient and temporaries.
PARAMETER_COPIES = 5
# Arrays of an activation's size: the value, the residuals of the backward pass and the cotangent.
ACTIVATION_COPIES = 4
KRON_FACTOR_COPIES = 2  # each factor Q, and its cached QᵀQ
KRON_UPDATE_COPIES = 4  # temporaries of one network's factors, while they are refitted
# Arrays of a rollout's size: the frames of each step, their concatenation and envpool's buffers.
ROLLOUT_COPIES = 3
MAZE_NOISE_FLOATS = 1200  # per sample of a rollout and epoch: a compiled call takes the noise of 75 rollouts
SIMBA_EXPANSION = 4  # the ratio of a SimBa block's hidden width to its residual width
ASSUMED_DATASET_STEPS = 1_000_000  # an official dataset's length; loading checks the true size


class TaskSize(NamedTuple):
    observation_dim: int
    action_dim: int
    simulator_bytes: int


# Upper bounds over each body's tasks. The capitalised bodies are Gymnasium's.
DEFAULT_TASK_SIZE = TaskSize(24, 6, 4 * MIB)
TASK_SIZES = {
    "Ant": TaskSize(105, 8, 4 * MIB),
    "Humanoid": TaskSize(376, 17, 4 * MIB),
    "HumanoidStandup": TaskSize(376, 17, 4 * MIB),
    "dog": TaskSize(232, 38, 32 * MIB),
    "humanoid": TaskSize(67, 21, 4 * MIB),
    "humanoid_CMU": TaskSize(137, 56, 4 * MIB),
    "manipulator": TaskSize(44, 5, 4 * MIB),
    "quadruped": TaskSize(101, 12, 4 * MIB),
    "stacker": TaskSize(63, 5, 4 * MIB),
    "swimmer": TaskSize(61, 14, 4 * MIB),
}


class MemoryEstimate(NamedTuple):
    """A run's peak memory, in bytes."""

    host: int  # always in main memory
    device: int  # in the GPU's memory if there is a GPU, else also in main memory


def check_memory(config: Config, num_workers: int = 1) -> None:
    """Raise an `S2LError` that names the setting to reduce, if runs of `config` cannot fit in main memory.

    Args:
        config: the run's config.
        num_workers: the number of such runs that train at once on this machine.
    """
    estimate = estimate_memory(config)
    limit = get_memory_limit()
    run_bytes = estimate.host + estimate.device
    if num_workers * run_bytes <= limit:
        return
    has_gpu = bool(get_visible_gpus())
    if has_gpu:
        run_bytes = estimate.host
    if num_workers * run_bytes <= limit:
        return
    message = (
        f"A run on {config.task} needs about {run_bytes / GIB:,.1f} GiB of memory, "
        f"and the limit here is {limit / GIB:,.1f} GiB."
    )
    if run_bytes <= limit:
        raise S2LError(
            f"{message} {num_workers} workers do not fit: use --workers {limit // run_bytes} or fewer."
        )
    largest_setting_note = describe_largest_setting(config, host_only=has_gpu)
    raise S2LError(f"{message} {largest_setting_note} Reduce it, or use a machine with more memory.")


def estimate_memory(config: Config) -> MemoryEstimate:
    """Return the estimated peak memory of one process that trains `config`."""
    if isinstance(config, AtariConfig):
        estimate = _estimate_atari(config)
    elif isinstance(config, MazeConfig):
        estimate = _estimate_maze(config)
    else:
        estimate = _estimate_actor_critic(config)
    process_bytes = PROCESS_BYTES[config.domain] + COMPILER_BYTES_PER_BLOCK * config.learners * config.blocks
    return estimate._replace(host=estimate.host + process_bytes)


def describe_largest_setting(config: Config, host_only: bool = False) -> str:
    """Return a sentence that names the setting of `config` whose reduction saves the most memory.

    With `host_only`, the memory on the device does not count.
    """
    reduced_values = _list_reduced_values(config)

    def estimate_after_reducing(name: str) -> int:
        estimate = estimate_memory(config.model_copy(update={name: reduced_values[name]}))
        return estimate.host if host_only else estimate.host + estimate.device

    name = min(reduced_values, key=estimate_after_reducing)
    value = getattr(config, name)
    if name == "recipe":
        setting = f"dataset_steps={value.steps}"
    elif name == "probe":
        setting = f"probe.windows={value.windows}, with probe.envs={value.envs}"
    else:
        setting = f"{name}={value}"
    return f"The setting that contributes most is {setting}."


def get_memory_limit() -> int:
    """Return the machine's main memory in bytes, or the lowest limit of this process's cgroups if less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _list_cgroup_limit_files():
        with suppress(OSError, ValueError):  # the file is absent, or holds "max"
            limits.append(int(path.read_text()))
    return min(limits)


def _list_cgroup_limit_files() -> list[Path]:
    paths = []
    for line in CGROUP_LIST_PATH.read_text().splitlines() if CGROUP_LIST_PATH.exists() else []:
        _, controllers, group = line.split(":", 2)
        own_group = Path(group.lstrip("/"))
        for ancestor in (own_group, *own_group.parents):
            if not controllers:  # cgroup v2
                paths.append(CGROUP_DIRECTORY / ancestor / "memory.max")
            elif "memory" in controllers.split(","):
                paths.append(CGROUP_DIRECTORY / "memory" / ancestor / "memory.limit_in_bytes")
    return paths


def _list_reduced_values(config: Config) -> dict[str, Any]:
    """Return a smaller value for each size setting: half of it, or the paper's value if that is less."""
    fields = type(config).model_fields
    reduced_values: dict[str, Any] = {}
    for name, value in config:
        default = fields[name].default
        if type(value) is int and type(default) is int:
            reduced_values[name] = max(1, min(value // 2, default))
    reduced_values["steps"] = config.steps // 2  # a far shorter run would hide the effect of `replay`
    reduced_values["discounts"] = config.discounts[len(config.discounts) // 2 :]
    if isinstance(config, AtariConfig):
        reduced_values["convolutions"] = fields["convolutions"].default
        if config.probe:
            reduced_values["probe"] = None
    if isinstance(config, OfflineConfig) and config.recipe:
        reduced_values["recipe"] = config.recipe.model_copy(update={"steps": config.recipe.steps // 2})
    return reduced_values


def _estimate_atari(config: AtariConfig) -> MemoryEstimate:
    kernel_shapes = []
    input_channels = STACKED_FRAMES
    activation_size = (2 * config.blocks + 1) * config.width + config.features
    for (_, kernel, _), (side, channels) in zip(config.convolutions, config.feature_maps, strict=True):
        layer_norm_shape = (side**2, channels)
        kernel_shapes += [(kernel**2 * input_channels, channels), layer_norm_shape, layer_norm_shape]
        activation_size += side**2 * channels
        input_channels = channels
    kernel_shapes += [(side**2 * channels, config.width), (config.width, config.features)]
    kernel_shapes += [(config.width, config.width)] * (2 * config.blocks)
    factor_size = _count_factor_elements(config, kernel_shapes)
    # Acting keeps no residuals, so it needs one copy of the activations.
    activation_rows = max(ACTIVATION_COPIES * config.minibatch * config.learners, config.envs)
    num_floats = (
        PARAMETER_COPIES * count_parameters(config)
        + (KRON_FACTOR_COPIES * config.learners + KRON_UPDATE_COPIES) * factor_size
        + activation_rows * activation_size
    )
    observation_bytes = STACKED_FRAMES * config.frame**2
    rollout_bytes = config.envs * config.rollout * observation_bytes
    minibatch_bytes = FLOAT_BYTES * config.minibatch * observation_bytes
    # A checkpoint copies the action history, which has one byte per step.
    host_bytes = config.envs * ATARI_EMULATOR_BYTES + 2 * config.steps
    if probe := config.probe:
        # Two strata, and a copy of one while its windows are concatenated.
        host_bytes += 3 * probe.windows * (config.rollout + 1) * observation_bytes
        host_bytes += probe.envs * ATARI_EMULATOR_BYTES
    return MemoryEstimate(
        host_bytes, FLOAT_BYTES * num_floats + ROLLOUT_COPIES * rollout_bytes + minibatch_bytes
    )


def _estimate_maze(config: MazeConfig) -> MemoryEstimate:
    factor_size = _count_factor_elements(config, [(config.width, config.width)] * (2 * config.blocks + 1))
    activation_size = (2 * config.blocks + 1) * config.width + 2 * config.features
    num_floats = (
        PARAMETER_COPIES * count_parameters(config)
        + (KRON_FACTOR_COPIES * config.learners + KRON_UPDATE_COPIES) * factor_size
        + ACTIVATION_COPIES * config.minibatch * config.learners * activation_size
    )
    noise_floats = MAZE_NOISE_FLOATS * config.envs * config.rollout * config.epochs
    return MemoryEstimate(FLOAT_BYTES * noise_floats, FLOAT_BYTES * num_floats)


def _estimate_actor_critic(config: ControlConfig | OfflineConfig) -> MemoryEstimate:
    task = TASK_SIZES.get(config.task.partition("-")[0], DEFAULT_TASK_SIZE)
    row_bytes = FLOAT_BYTES * (2 * task.observation_dim + task.action_dim + 2)
    host_bytes = (config.eval_episodes + 1) * task.simulator_bytes
    input_size = task.observation_dim + task.action_dim
    if isinstance(config, ControlConfig):
        num_twins = 2 if config.twin_critics else 1
        actor_floats = _count_simba_floats(config, input_size, config.actor_width, config.actor_blocks, 1)
        num_interactions = config.steps // config.action_repeat
        num_transitions = min(config.replay, num_interactions)
        host_bytes += 2 * FLOAT_BYTES * num_interactions * task.action_dim  # the action history and its copy
    else:
        num_twins = 2
        actor_floats = config.actor_width * (
            PARAMETER_COPIES * config.actor_width + ACTIVATION_COPIES * config.batch
        )
        num_transitions = config.recipe.steps if config.recipe else ASSUMED_DATASET_STEPS
        host_bytes += num_transitions * row_bytes
    num_critics = num_twins * config.learners
    critic_floats = _count_simba_floats(config, input_size, config.width, config.blocks, num_critics)
    return MemoryEstimate(
        host_bytes, FLOAT_BYTES * (actor_floats + critic_floats) + num_transitions * row_bytes
    )


def _count_simba_floats(
    config: ControlConfig | OfflineConfig, input_size: int, width: int, num_blocks: int, num_networks: int
) -> int:
    """Return the number of floats that training `num_networks` SimBa networks needs."""
    hidden_width = SIMBA_EXPANSION * width
    kernel_shapes = [(input_size, width)] + [(width, hidden_width)] * (2 * num_blocks)
    parameter_count = sum(rows * columns for rows, columns in kernel_shapes)
    factor_size = _count_factor_elements(config, kernel_shapes)
    activation_size = config.batch * num_blocks * (hidden_width + width)
    network_floats = (
        PARAMETER_COPIES * parameter_count
        + KRON_FACTOR_COPIES * factor_size
        + ACTIVATION_COPIES * activation_size
    )
    return num_networks * network_floats + KRON_UPDATE_COPIES * factor_size


def _count_factor_elements(config: RunConfig, kernel_shapes: list[tuple[int, int]]) -> int:
    """Return the total size of Kron's triangular factors for `kernel_shapes`, or 0 for another optimiser."""
    if config.optimiser != "kron":
        return 0
    return sum(size**2 for shape in kernel_shapes for size in shape if size <= config.max_triangular)
