"""Transitions of continuous control: their storage layout, their normalisation and the replay buffer."""

from typing import NamedTuple

import numpy as np

from s2l.agents.train_state import Array

INITIAL_COUNT = 1e-4  # the weight of the running moments' prior, a unit normal
VARIANCE_EPSILON = 1e-8
DATASET_STD_EPSILON = 1e-3  # TD3+BC's


class ObservationStats(NamedTuple):
    """The mean and standard deviation that normalise observations, each float32 [O]."""

    mean: Array
    std: Array

    @classmethod
    def from_observations(cls, observations: np.ndarray) -> "ObservationStats":
        """Return the statistics of a dataset's `observations` [N, O]."""
        mean = observations.mean(0, np.float64).astype(np.float32)
        std = np.sqrt(np.square(observations - mean).mean(0, np.float64)) + DATASET_STD_EPSILON
        return cls(mean, std.astype(np.float32))

    def normalise(self, observations: Array) -> Array:
        """Return `observations` [B, O] with zero mean and unit variance."""
        return (observations - self.mean) / self.std


class RunningMoments:
    """The mean and variance of a stream of observations, by Welford's algorithm in float64."""

    def __init__(self, observation_dim: int) -> None:
        self.count = INITIAL_COUNT
        self.mean = np.zeros(observation_dim)
        self.variance = np.ones(observation_dim)

    def update(self, observation: np.ndarray) -> None:
        """Add one `observation` [O]."""
        self.count += 1
        delta = observation - self.mean
        self.mean += delta / self.count
        self.variance += (delta * (observation - self.mean) - self.variance) / self.count

    def get_stats(self) -> ObservationStats:
        """Return the statistics of the observations so far."""
        std = np.sqrt(self.variance + VARIANCE_EPSILON)
        return ObservationStats(self.mean.astype(np.float32), std.astype(np.float32))


class Transitions(NamedTuple):
    """A batch of transitions. Stored, each is one float32 row of these fields, so one gather samples them."""

    observations: Array  # [B, O]
    next_observations: Array  # [B, O]
    actions: Array  # [B, A], in [-1, 1]
    rewards: Array  # [B]
    terminated: Array  # [B]; 0 at a time limit, which bootstraps

    @staticmethod
    def get_row_size(observation_dim: int, action_dim: int) -> int:
        """Return the number of elements in a stored transition."""
        return 2 * observation_dim + action_dim + 2

    @classmethod
    def from_rows(cls, rows: Array, observation_dim: int) -> "Transitions":
        """Split `rows` [B, row size] into fields."""
        return cls(
            observations=rows[:, :observation_dim],
            next_observations=rows[:, observation_dim : 2 * observation_dim],
            actions=rows[:, 2 * observation_dim : -2],
            rewards=rows[:, -2],
            terminated=rows[:, -1],
        )

    def to_rows(self) -> np.ndarray:
        """Join the fields into float32 rows [B, row size], on the host."""
        return np.column_stack(self).astype(np.float32, copy=False)


class ReplayBuffer(NamedTuple):
    """A ring buffer of transitions. It is a pytree, so a jitted step can insert into it and sample it."""

    rows: Array  # [capacity, row size]

    @classmethod
    def create(cls, capacity: int, observation_dim: int, action_dim: int) -> "ReplayBuffer":
        """Return an empty buffer of `capacity` transitions, on the host."""
        return cls(np.zeros((capacity, Transitions.get_row_size(observation_dim, action_dim)), np.float32))

    def insert(self, transition_index: int | Array, row: Array) -> "ReplayBuffer":
        """Return the buffer with `row` as transition `transition_index`. A host buffer changes in place."""
        insert_index = transition_index % len(self.rows)
        if isinstance(self.rows, np.ndarray):
            self.rows[insert_index] = row
            return self
        return ReplayBuffer(self.rows.at[insert_index].set(row))

    def sample_indices(self, rng: np.random.Generator, num_inserted: int, *shape: int) -> np.ndarray:
        """Draw int32 indices of `shape` from `rng`, uniform over the rows of `num_inserted` inserts."""
        return rng.integers(min(num_inserted, len(self.rows)), size=shape, dtype=np.int32)

    def get_batch(self, indices: Array, obs_stats: ObservationStats) -> Transitions:
        """Return the transitions at `indices` [B], with their observations normalised by `obs_stats`."""
        batch = Transitions.from_rows(self.rows[indices], len(obs_stats.mean))
        return batch._replace(
            observations=obs_stats.normalise(batch.observations),
            next_observations=obs_stats.normalise(batch.next_observations),
        )
