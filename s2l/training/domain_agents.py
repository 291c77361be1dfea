"""Each domain's `Agent`: how it is taken from a trainer, applies its networks and creates its envs."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from s2l.agents.replay import ObservationStats
from s2l.agents.sac_ddpg import SacDdpgAgent
from s2l.agents.td3bc import TD3BC
from s2l.agents.train_state import Params, get_chain_params
from s2l.config.schema import STACKED_FRAMES
from s2l.envs.atari import AtariEnvs, sample_epsilon_greedy
from s2l.envs.control import ControlEnvs, make_control_envs
from s2l.envs.maze import OBSERVATIONS, MazeEpisodes, generate_maze, score_policy
from s2l.training.agent import Agent, EpisodeEnvs, check_batch, check_integer
from s2l.training.atari import get_atari_steps
from s2l.training.maze import get_maze_steps
from s2l.utils.errors import S2LError
from s2l.utils.seeding import make_rng

GYMNASIUM_PACKAGES = ("gymnasium.envs.", "gymnasium.wrappers.")


class PQNAgent(Agent):
    """PQN. `params` has an entry per learner."""

    _algorithm: Any

    @classmethod
    def export_trainer(cls, trainer: Any) -> tuple[Params, dict[str, Any]]:
        return get_chain_params(trainer.agent_state), {}

    def init_params(self, key: jax.Array) -> Params:
        return get_chain_params(self._algorithm.init(key))

    def _apply_policy(self, params: Params, observations: jax.Array) -> jax.Array:
        return self._apply_chain(params, observations)[0][-1].argmax(-1)

    def _apply_chain(self, params: Params, *inputs: jax.Array) -> tuple[jax.Array, Params]:
        observations = jnp.moveaxis(inputs[0], 1, -1)  # channels last; a batch of vectors is unchanged
        q_values, state = self._algorithm.chain.apply(
            {"params": params}, observations, mutable="intermediates"
        )
        return jnp.concatenate(q_values), state["intermediates"]

    def _check_inputs(self, observations: ArrayLike, actions: ArrayLike | None) -> list[np.ndarray]:
        if actions is not None:
            raise S2LError(f"On {self.config.task}, the values are of every action: omit `actions`.")
        return [self._check_observations(observations)]


class AtariAgent(PQNAgent):
    """PQN on an Atari game."""

    frames_per_second = 15  # an action lasts four frames at 60 Hz

    @cached_property
    def observation_shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return STACKED_FRAMES, self.config.frame, self.config.frame

    @cached_property
    def _algorithm(self) -> Any:
        return get_atari_steps(self.config).agent

    def _start_episodes(self, env_seeds: Sequence[int]) -> EpisodeEnvs:
        envs = AtariEnvs(self.config, env_seeds)
        rng = make_rng(env_seeds[0], "saved agent exploration")
        done = np.zeros(len(env_seeds), bool)
        latest_observations = envs.observations.copy()

        def step(greedy_actions: np.ndarray) -> tuple[np.ndarray, ...]:
            actions = sample_epsilon_greedy(rng, self.config.epsilon_end, greedy_actions, envs.num_actions)
            # Only unfinished games are emulated: one game can last a hundred times as long as the others.
            env_ids = np.flatnonzero(~done).astype(np.int32)
            observations, _, _, truncated, info = envs.pool.step(actions[env_ids].astype(np.int32), env_ids)
            rewards = np.zeros(len(done))
            rewards[info["env_id"]] = info["reward"]
            done[info["env_id"]] = truncated | (info["terminated"] != 0)
            latest_observations[info["env_id"]] = observations
            return actions, latest_observations.copy(), rewards, done.copy()

        return EpisodeEnvs(envs.pool, envs.observations, step)


class MazeAgent(PQNAgent):
    """PQN on a maze."""

    frames_per_second = 5
    observation_shape = OBSERVATIONS.shape[1:]

    def evaluate(self, num_episodes: int = 10, seed: int = 0) -> np.ndarray:
        """Return the exact score, which the run's `return` is, `num_episodes` times. `seed` has no effect."""
        check_integer("num_episodes", num_episodes, minimum=1)
        score = score_policy(generate_maze(self.config.task), self.select_actions(OBSERVATIONS))
        return np.full(num_episodes, score)

    @cached_property
    def _algorithm(self) -> Any:
        return get_maze_steps(self.config).agent

    def _start_episodes(self, env_seeds: Sequence[int]) -> EpisodeEnvs:
        episodes = MazeEpisodes(generate_maze(self.config.task), env_seeds)
        return EpisodeEnvs(episodes, OBSERVATIONS[episodes.cells], episodes.step)


class ControlAgent(Agent):
    """SAC or DDPG. `params` has `actor`, and `critic_<twin>` with an entry per learner."""

    frames_per_second = 25
    algorithm_class: Any = SacDdpgAgent

    @cached_property
    def observation_shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return self._obs_stats.mean.shape

    @classmethod
    def export_trainer(cls, trainer: Any) -> tuple[Params, dict[str, Any]]:
        metadata = _describe_spaces(trainer.obs_moments.get_stats(), trainer.env)
        return _get_actor_critic_params(trainer.agent_state), metadata

    def init_params(self, key: jax.Array) -> Params:
        return _get_actor_critic_params(self._algorithm.init(key))

    @cached_property
    def _algorithm(self) -> Any:
        return self.algorithm_class(self.config, *self.observation_shape, len(self._action_centre))

    @cached_property
    def _obs_stats(self) -> ObservationStats:
        return ObservationStats(*np.float32([self.metadata[f"observation_{key}"] for key in ("mean", "std")]))

    @cached_property
    def _action_centre(self) -> np.ndarray:
        return (np.float32(self.metadata["action_high"]) + np.float32(self.metadata["action_low"])) / 2

    @cached_property
    def _action_radius(self) -> np.ndarray:
        return np.float32(self.metadata["action_high"]) - self._action_centre

    def _normalise_actions(self, actions: Any) -> Any:
        return (actions - self._action_centre) / self._action_radius

    def _apply_actor(self, params: Params, observations: Any) -> jax.Array:
        zero_noise = jnp.zeros((len(observations), len(self._action_centre)))
        return self._algorithm.sample_actions(params, observations, zero_noise)[0]

    def _apply_policy(self, params: Params, observations: jax.Array) -> jax.Array:
        actions = self._apply_actor(params["actor"], self._obs_stats.normalise(observations))
        return actions * self._action_radius + self._action_centre

    def _apply_chain(self, params: Params, *inputs: jax.Array) -> tuple[jax.Array, Params]:
        critics = self._algorithm.critics
        normalised = (self._obs_stats.normalise(inputs[0]), self._normalise_actions(inputs[1]))
        outputs = [
            critics.chain.apply({"params": params[f"critic_{twin}"]}, *normalised, mutable="intermediates")
            for twin in range(critics.num_twins)
        ]
        q_values, states = zip(*outputs, strict=True)
        return jnp.stack(q_values).min(0), states[0]["intermediates"]

    def _check_inputs(self, observations: ArrayLike, actions: ArrayLike | None) -> list[np.ndarray]:
        observations = self._check_observations(observations)
        actions = self.select_actions(observations) if actions is None else actions
        actions = check_batch("actions", actions, self._action_centre.shape)
        if len(actions) != len(observations):
            raise S2LError(f"{len(observations)} observations need as many actions, not {len(actions)}.")
        return [observations, actions]

    def _reset_envs(self, env_seeds: Sequence[int]) -> tuple[ControlEnvs, np.ndarray]:
        config = self.config
        envs = make_control_envs(config.task, env_seeds, config.action_repeat, config.episode_steps)
        return envs, envs.reset()

    def _start_episodes(self, env_seeds: Sequence[int]) -> EpisodeEnvs:
        envs, observations = self._reset_envs(env_seeds)

        def step(actions: np.ndarray) -> tuple[np.ndarray, ...]:
            result = envs.step(self._normalise_actions(actions))
            return actions, result.observations, result.rewards, result.done

        return EpisodeEnvs(envs.vector_env, observations, step)


class OfflineAgent(ControlAgent):
    """TD3+BC. `metadata` holds the spec of the dataset's env, so that playing needs no dataset."""

    algorithm_class = TD3BC

    @classmethod
    def export_trainer(cls, trainer: Any) -> tuple[Params, dict[str, Any]]:
        env_spec = json.loads(trainer.envs.vector_env.envs[0].spec.to_json())
        metadata = _describe_spaces(trainer.obs_stats, trainer.envs) | {"env_spec": env_spec}
        return _get_actor_critic_params(trainer.agent_state), metadata

    @classmethod
    def list_code_references(cls, metadata: dict[str, Any]) -> list[str]:
        specs = [metadata["env_spec"], *metadata["env_spec"]["additional_wrappers"]]
        entry_points = [str(spec["entry_point"]) for spec in specs]
        return [name for name in entry_points if not name.startswith(GYMNASIUM_PACKAGES)]

    def _apply_actor(self, params: Params, observations: Any) -> jax.Array:
        return self._algorithm.select_actions(params, observations)

    def _reset_envs(self, env_seeds: Sequence[int]) -> tuple[ControlEnvs, np.ndarray]:
        from gymnasium.envs.registration import EnvSpec

        from s2l.envs.gymnasium import make_envs_from_spec

        env_spec = EnvSpec.from_json(json.dumps(self.metadata["env_spec"]))
        envs = make_envs_from_spec(env_spec, len(env_seeds), self.config.episode_steps)
        return envs, envs.reset(seed=list(env_seeds))


AGENT_CLASSES: dict[str, type[Agent]] = {
    "atari": AtariAgent,
    "control": ControlAgent,
    "offline": OfflineAgent,
    "maze": MazeAgent,
}


def _get_actor_critic_params(state: Any) -> Params:
    critics = {f"critic_{index}": get_chain_params(twin) for index, twin in enumerate(state.critics.online)}
    return {"actor": state.actor.params, **critics}


def _describe_spaces(obs_stats: ObservationStats, envs: ControlEnvs) -> dict[str, Any]:
    action_space = envs.vector_env.single_action_space
    return {
        "observation_mean": obs_stats.mean.tolist(),
        "observation_std": obs_stats.std.tolist(),
        "action_low": action_space.low.ravel().tolist(),
        "action_high": action_space.high.ravel().tolist(),
    }
