"""The interface of a trained agent, and the episodes and videos that every domain builds on it."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import batched, islice
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from s2l.agents.train_state import Params
from s2l.method.links import LinkActivations
from s2l.records.record import Record
from s2l.training.compiling import jit
from s2l.training.video import check_video_path, render_frame, write_video
from s2l.utils.errors import S2LError, check_name
from s2l.utils.seeding import make_env_seeds

# These bound the memory of a call.
MAX_BATCH_SIZE = 256
MAX_PARALLEL_ENVS = 32


class Episode(NamedTuple):
    """The T steps of one episode."""

    observations: np.ndarray  # [T, ...], each before its action
    actions: np.ndarray  # [T, ...]
    rewards: np.ndarray  # [T], unclipped


class EpisodeEnvs(NamedTuple):
    """B envs at the start of an episode."""

    vector_env: Any  # an envpool pool, a Gymnasium vector env or `MazeEpisodes`
    observations: np.ndarray
    # Maps greedy actions to (the actions taken, next observations, unclipped rewards, done).
    step: Callable[[np.ndarray], tuple[np.ndarray, ...]]


class Agent(ABC):
    """A trained agent, as `s2l.load_agent` returns it. K counts its horizons, from the shortest.

    Attributes:
        params: the networks' parameters, as nested dictionaries.
        record: the record of the training that produced `params`.
        config: that run's config.
        metadata: what else acting needs, such as observation statistics. It is stored as JSON.
    """

    observation_shape: tuple[int, ...]
    frames_per_second: int

    def __init__(self, record: Record, params: Params, metadata: dict[str, Any]) -> None:
        self.record = record
        self.config: Any = record.config
        self.params = params
        self.metadata = metadata

    def __repr__(self) -> str:
        return f"<Agent of {self.record}>"

    def select_actions(self, observations: ArrayLike) -> np.ndarray:
        """Return the greedy actions at `observations` [B, ...]: indices [B], or [B, A] in the env's units."""
        return self._map_batches(self._jitted_policy, [self._check_observations(observations)], axis=0)

    def compute_values(self, observations: ArrayLike, actions: ArrayLike | None = None) -> np.ndarray:
        """Compute every horizon's action values.

        Args:
            observations: [B, ...], as the env gives them.
            actions: in control, [B, A] in the env's units. The default is `select_actions(observations)`.

        Returns:
            [K, B, num_actions] for discrete actions. In control [K, B], the minimum over twin critics.
        """
        return self._map_batches(self._jitted_values, self._check_inputs(observations, actions), axis=1)

    def compute_features(
        self, observations: ArrayLike, actions: ArrayLike | None = None, kind: str = "result"
    ) -> np.ndarray:
        """Compute every learner's activation at each link. With twin critics, they are the first twin's.

        Args:
            observations, actions: as in `compute_values`.
            kind: `own` before the transfer, `received` from the source, or their combination, `result`.

        Returns:
            [K, links, B, width]. With `shared_trunk`, the first axis has one entry.
        """
        check_name("kind", kind, LinkActivations._fields)
        return self._map_batches(
            lambda *arguments: getattr(self._jitted_links(*arguments), kind),
            self._check_inputs(observations, actions),
            axis=2,
        )

    def evaluate(self, num_episodes: int = 10, seed: int = 0) -> np.ndarray:
        """Play whole episodes with the policy that the run's `return` measures.

        Args:
            num_episodes: the number of episodes. On Atari, each is a game with all its lives.
            seed: determines the episodes. It is independent of the run's seed.

        Returns:
            Each episode's undiscounted, unclipped return, [num_episodes].
        """
        check_integer("num_episodes", num_episodes, minimum=1)
        returns = []
        for env_seeds in batched(_make_episode_seeds(seed, num_episodes), MAX_PARALLEL_ENVS):
            steps = self._iterate_steps(self._start_episodes(env_seeds))
            returns.append(sum(step.rewards for step in steps))
        return np.concatenate(returns)

    def run_episode(self, seed: int = 0) -> Episode:
        """Play the episode of `evaluate(1, seed)`, and return its observations, actions and rewards."""
        steps = self._iterate_steps(self._start_episodes(_make_episode_seeds(seed, 1)))
        return Episode(*map(np.concatenate, zip(*steps, strict=True)))

    def record_video(self, path: str | os.PathLike[str], seed: int = 0, max_steps: int = 500) -> Path:
        """Render the episode of `run_episode(seed)`, with one frame per action.

        Args:
            path: the file to write. Its suffix selects the format, such as `.gif` or `.webp`.
            seed: as in `evaluate`.
            max_steps: a longer episode is truncated to this many actions.

        Returns:
            The file's path.
        """
        check_integer("max_steps", max_steps, minimum=1)
        video_path = check_video_path(path)
        envs = self._start_episodes(_make_episode_seeds(seed, 1))
        frames = [render_frame(envs.vector_env)]
        frames += [render_frame(envs.vector_env) for _ in islice(self._iterate_steps(envs), max_steps)]
        if hasattr(envs.vector_env, "close"):
            envs.vector_env.close()  # frees any OpenGL context before the interpreter exits
        write_video(video_path, frames, self.frames_per_second)
        return video_path

    @classmethod
    @abstractmethod
    def export_trainer(cls, trainer: Any) -> tuple[Params, dict[str, Any]]:
        """Return the `params` and `metadata` of the agent that `trainer` has trained."""

    @classmethod
    def list_code_references(cls, metadata: dict[str, Any]) -> list[str]:
        """Return the `module:name` references in `metadata` that this agent would import."""
        return []

    @abstractmethod
    def init_params(self, key: jax.Array) -> Params:
        """Return initial parameters from `key`, with the structure that `params` must have."""

    @abstractmethod
    def _apply_policy(self, params: Params, observations: jax.Array) -> jax.Array:
        """Return the greedy actions."""

    @abstractmethod
    def _apply_chain(self, params: Params, *inputs: jax.Array) -> tuple[jax.Array, Params]:
        """Return the values, and the chain's "intermediates" collection."""

    @abstractmethod
    def _check_inputs(self, observations: ArrayLike, actions: ArrayLike | None) -> list[np.ndarray]:
        """Return the validated inputs of `_apply_chain`."""

    @abstractmethod
    def _start_episodes(self, env_seeds: Sequence[int]) -> EpisodeEnvs:
        """Create and reset one env per seed."""

    @cached_property
    def _jitted_policy(self) -> Callable[..., jax.Array]:
        return jit(self._apply_policy)

    @cached_property
    def _jitted_values(self) -> Callable[..., jax.Array]:
        return jit(lambda *arguments: self._apply_chain(*arguments)[0])

    @cached_property
    def _jitted_links(self) -> Callable[..., LinkActivations]:
        def stack_links(*arguments: Any) -> LinkActivations:
            links = self._apply_chain(*arguments)[1]["links"]
            return jax.tree.map(lambda *leaves: jnp.stack(leaves, axis=1), *links)

        return jit(stack_links)

    def _check_observations(self, observations: ArrayLike) -> np.ndarray:
        return check_batch("observations", observations, self.observation_shape)

    def _map_batches(self, function: Callable[..., Any], inputs: list[np.ndarray], axis: int) -> np.ndarray:
        """Apply `function` to slices of `inputs`, and concatenate its outputs along their batch `axis`."""
        row_count = len(inputs[0])
        outputs = []
        for start in range(0, row_count, MAX_BATCH_SIZE):
            batch = [array[start : start + MAX_BATCH_SIZE] for array in inputs]
            # Each new shape takes seconds to compile, so all but a batch of envs are padded to one size.
            if row_count > MAX_PARALLEL_ENVS and len(batch[0]) < MAX_BATCH_SIZE:
                batch = [np.resize(array, (MAX_BATCH_SIZE, *array.shape[1:])) for array in batch]
            outputs.append(function(self.params, *batch))
        return np.concatenate(outputs, axis)[(slice(None),) * axis + (slice(row_count),)]

    def _iterate_steps(self, envs: EpisodeEnvs) -> Iterator[Episode]:
        """Yield a step of every env, [B, ...], until all first episodes end. Later rewards count as zero."""
        observations = envs.observations
        is_running = np.ones(len(observations), bool)
        while is_running.any():
            greedy_actions = self.select_actions(observations)
            if not np.isfinite(greedy_actions).all():
                raise S2LError(f"The agent's actions are not finite, so it cannot play ({self.record}).")
            actions, next_observations, rewards, done = envs.step(greedy_actions)
            yield Episode(observations, actions, np.where(is_running, rewards, 0).astype(float))
            is_running &= ~done
            observations = next_observations


def check_batch(name: str, values: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    """Return `values` as an array, or raise an `S2LError` about `name` unless it is [B, *shape] numbers."""
    array = np.asarray(values)
    if array.shape[1:] != shape or not array.size or array.dtype.kind not in "iuf":
        raise S2LError(
            f"`{name}` must be numbers of shape [B, {', '.join(map(str, shape))}] with B ≥ 1, not "
            f"{array.dtype} of shape {list(array.shape)}. For a single one, pass {name}[None]."
        )
    return array


def _make_episode_seeds(seed: int, num_episodes: int) -> list[int]:
    check_integer("seed", seed, minimum=0)
    return make_env_seeds(seed, "saved agent", num_episodes)


def check_integer(name: str, value: Any, minimum: int) -> None:
    """Raise an `S2LError` about `name` unless `value` is an integer of at least `minimum`."""
    if not isinstance(value, Integral) or int(value) < minimum:
        raise S2LError(f"{name}={value!r} must be an integer of at least {minimum}.")
