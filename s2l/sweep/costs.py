"""Stores the measurements of `s2l benchmark`, and extrapolates a run's cost from them. Imports no JAX."""

import math
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic import Field, TypeAdapter, ValidationError

from s2l.config.schema import (
    DEFAULT_TIME_LIMIT,
    NON_HYPERPARAMETER_FIELDS,
    AtariConfig,
    Config,
    ControlConfig,
    FrozenModel,
    MazeConfig,
    OfflineConfig,
)
from s2l.config.sizes import count_parameters
from s2l.records.record import sanitise_filename
from s2l.records.workspace import Workspace
from s2l.utils.errors import S2LError
from s2l.utils.files import write_atomically
from s2l.utils.hardware import get_hardware_hash, get_machine_kind
from s2l.utils.strings import format_significant

# These have little effect on the time per step. The number of learners is accounted for separately.
TIME_INDEPENDENT_FIELDS = {
    *NON_HYPERPARAMETER_FIELDS,
    *("discounts", "rule", "cap", "detach", "learning_rate", "weight_decay"),
}
# A measurement is extrapolated to any config that differs from its own only in these.
_EXTRAPOLATED_FIELDS = {
    *TIME_INDEPENDENT_FIELDS,
    *("width", "blocks", "actor_width", "actor_blocks", "shared_trunk"),
    *("algorithm", "eval_every", "eval_episodes", "log_values"),
}
KRON_UPDATE_INTERVAL = 34  # the number of updates per factor update, after the warm-up
KRON_WARM_UP_FACTOR_UPDATES = 1140  # how many more the warm-up has than that interval would give


class Measurement(FrozenModel):
    """The times of the parts of one run, in one worker of a sweep."""

    config: Config = Field(discriminator="domain")
    env_seconds: float  # per step of one env; 0 in a maze, which is part of the compiled update
    acting_seconds: float  # per step in Atari; elsewhere it is part of the update
    update_seconds: float  # per update of all learners, without a factor update
    factor_update_seconds: float  # what Kron's factor update adds to that

    def __str__(self) -> str:
        times = {
            "update": self.update_seconds,
            "factor update": self.factor_update_seconds,
            "env step": self.env_seconds,
            "acting": self.acting_seconds,
        }
        parts = [
            f"{name} {format_significant(1000 * seconds)} ms" for name, seconds in times.items() if seconds
        ]
        rate = self.config.steps / self.predict_cost(self.config).seconds
        return f"{format_significant(rate)} steps/s on {self.config.task}: {', '.join(parts)}"

    def predict_cost(self, config: Config) -> "RunCost":
        """Return the cost of a whole run of `config`, whose networks may be larger or smaller."""
        update_count = _count_updates(config)
        network_seconds = (
            config.steps * self.acting_seconds
            + update_count * self.update_seconds
            + count_factor_updates(update_count) * self.factor_update_seconds
        )
        network_seconds *= _estimate_work(config) / _estimate_work(self.config)
        return RunCost(network_seconds + _count_env_steps(config) * self.env_seconds, network_seconds)


class RunCost(NamedTuple):
    seconds: float  # the run's duration
    device_seconds: float = 0.0  # the part of it for which the run needs a GPU to itself, if it has one


class CostModel:
    """Predicts the cost of a run from the closest of `measurements`."""

    def __init__(self, measurements: Iterable[Measurement]) -> None:
        self._measurements: dict[Hashable, list[Measurement]] = defaultdict(list)
        for measurement in measurements:
            self._measurements[get_workload_key(measurement.config, _EXTRAPOLATED_FIELDS)].append(measurement)

    def predict_cost(self, config: Config) -> RunCost | None:
        """Return the cost of `config`, or None if no measurement can be extrapolated to it."""
        candidates = self._measurements.get(get_workload_key(config, _EXTRAPOLATED_FIELDS))
        if not candidates:
            return None
        work = _estimate_work(config)
        closest = min(
            candidates, key=lambda candidate: abs(math.log(work / _estimate_work(candidate.config)))
        )
        return closest.predict_cost(config)


_MEASUREMENT_LIST = TypeAdapter(list[Measurement])


def write_measurements(workspace: Workspace, scale: str, measurements: Sequence[Measurement]) -> None:
    """Store `measurements` in `workspace`, in place of those of this kind of machine at `scale`."""
    content = _MEASUREMENT_LIST.dump_json(list(measurements), indent=2)
    write_atomically(_get_machine_directory(workspace) / f"{scale}.json", content)


def read_measurements(workspace: Workspace) -> list[Measurement]:
    """Return the measurements of this kind of machine in `workspace`, at every scale."""
    measurements = []
    for path in sorted(_get_machine_directory(workspace).glob("*.json")):
        try:
            measurements += _MEASUREMENT_LIST.validate_json(path.read_bytes())
        except (OSError, ValidationError):
            raise S2LError(
                f"Cannot read the measurements in {path}. Delete the file, or replace it with "
                f"`s2l benchmark --scale {path.stem}`."
            ) from None
    return measurements


def get_workload_key(config: Config, ignored_fields: Container[str] = TIME_INDEPENDENT_FIELDS) -> Hashable:
    """Return a key that is equal for the configs that differ from `config` only in `ignored_fields`."""
    return tuple(value for name, value in config.__dict__.items() if name not in ignored_fields)


def count_factor_updates(update_count: float) -> float:
    """Return how many of a run's first `update_count` updates also update Kron's factors, approximately."""
    return min(update_count, KRON_WARM_UP_FACTOR_UPDATES + update_count / KRON_UPDATE_INTERVAL)


def _get_machine_directory(workspace: Workspace) -> Path:
    name = sanitise_filename(get_machine_kind().replace(", ", "-"))
    return workspace.cache_directory / "benchmarks" / f"{name}-{get_hardware_hash()}"


def _estimate_work(config: Config) -> int:
    """Return a number that is about proportional to the networks' time per step."""
    if isinstance(config, AtariConfig | MazeConfig):
        return count_parameters(config)
    # Kron multiplies each kernel's gradient by square factors, which outweighs computing that gradient.
    exponent = 3 if config.optimiser == "kron" else 2
    return config.learners * config.blocks * config.width**exponent


def _count_updates(config: Config) -> float:
    if isinstance(config, ControlConfig):
        interaction_count = config.steps // config.action_repeat
        return max(0, interaction_count - config.random_transitions) * config.updates_per_interaction
    if isinstance(config, OfflineConfig):
        return config.steps
    return config.steps * config.epochs / config.minibatch


def _count_env_steps(config: Config) -> int:
    if isinstance(config, AtariConfig | MazeConfig):
        return config.steps
    evaluation_count = 1 + math.ceil(config.steps / config.eval_every)
    evaluation_steps = evaluation_count * config.eval_episodes * (config.episode_steps or DEFAULT_TIME_LIMIT)
    return evaluation_steps + (config.steps if isinstance(config, ControlConfig) else 0)
