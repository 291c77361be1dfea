"""The interface between each domain's trainer and the training loop."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from s2l.utils.errors import S2LError
from s2l.utils.progress import make_progress

# One row of the curve, without its step. None is a missing value, and NaN or infinity is divergence.
LogRow = dict[str, float | None]
# Pytrees by name. A checkpoint stores their leaves in the names' alphabetical order, so a name that changes
# that order makes existing checkpoints unreadable.
TrainerState = dict[str, Any]


class CheckpointMismatchError(S2LError):
    """A checkpoint cannot continue here as it would have where it was written."""


class Trainer(ABC):
    """Trains in short iterations, between which it can be saved and restored exactly."""

    step: int = 0
    total_steps: int
    agent_state: Any
    data_hashes: Mapping[str, str] = {}  # of the run's inputs, by the name of the provenance field

    @abstractmethod
    def train_iteration(self) -> LogRow | None:
        """Train for one iteration. Return a row at each logging step and on divergence, else None."""

    def get_state(self) -> TrainerState:
        """Return all that `set_state` needs. The pytree's structure is the same at every step."""
        return {"agent": self.agent_state}

    def set_state(self, state: TrainerState, step: int) -> None:
        """Bring a new trainer to `step`, at which `get_state` returned `state`.

        `state` may also have `episodes`: any prefix of those that `flush_episodes` had written by then.
        """
        self.agent_state = state["agent"]
        self.step = step

    def flush_episodes(self, write: Callable[[list[np.ndarray]], None]) -> None:  # noqa: B027
        """Pass `write` the episodes finished since it last succeeded, if `set_state` can use them."""


def has_diverged(row: LogRow) -> bool:
    """Return whether `row` has a NaN or infinite value."""
    return any(value is not None and not math.isfinite(value) for value in row.values())


def iterate_replay_steps(num_steps: int) -> Iterator[int]:
    """Yield `range(num_steps)` and report progress, since replaying a long run takes minutes."""
    with make_progress("Replaying the emulator", num_steps, show_bar=False) as progress:
        for index in range(num_steps):
            yield index
            progress.update()


def check_replay(expected_checksum: int, actual_checksum: int) -> None:
    """Raise unless the checksums match. Emulators cannot be saved, so a resumed run replays its actions."""
    if expected_checksum != actual_checksum:
        raise CheckpointMismatchError(
            "the emulator's replay of the saved actions gave other observations, so the environment has "
            "changed or is not determined by its seed"
        )
