"""Online control: one env, a replay buffer on the device, and one jitted call per interaction."""

import zlib
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from s2l.agents.diagnostics import convert_to_columns
from s2l.agents.replay import ObservationStats, ReplayBuffer, RunningMoments, Transitions
from s2l.agents.sac_ddpg import SacDdpgAgent, SacDdpgState
from s2l.agents.train_state import Array, Metrics, Params
from s2l.config.schema import ControlConfig
from s2l.config.tasks import is_envpool_task
from s2l.envs.control import ControlEnvs, make_control_envs
from s2l.optimisers.kron import iterate_schedule
from s2l.training.compiling import PackedPyTree, get_cached_steps, jit, prefers_eigen
from s2l.training.precompile import make_dry_run_steps, make_placeholder_state
from s2l.training.trainer import LogRow, Trainer, TrainerState, check_replay, iterate_replay_steps
from s2l.utils.seeding import make_env_seeds, make_rng


class InteractionInputs(NamedTuple):
    """What the host sends to the device at each interaction. U is `updates_per_interaction`."""

    transition_index: Array  # a scalar
    transition_row: Array
    obs_stats: ObservationStats
    observation: Array  # [1, O], at which the next action is chosen
    exploration_noise: Array  # [1, A]
    batch_indices: Array  # [U, B]
    update_noise: Array  # [U, 2, B, A]


class JittedControlSteps:
    """The jitted functions of SAC or DDPG. They depend on no seed or task, so runs share them."""

    def __init__(self, config: ControlConfig, observation_dim: int, action_dim: int) -> None:
        self.agent = SacDdpgAgent(config, observation_dim, action_dim)
        self.sample_actions = jit(self._sample_actions)
        self.update_and_act = jit(
            self._update_and_act, prefers_eigen(config), donate_argnums=(0, 1), static_argnums=3
        )
        self.compute_diagnostics = jit(self.agent.compute_diagnostics)

    def _sample_actions(
        self, params: Params, obs_stats: ObservationStats, observations: Array, noise: Array
    ) -> jax.Array:
        return self.agent.sample_actions(params, obs_stats.normalise(observations), noise)[0]

    def _update_and_act(
        self,
        packed_state: PackedPyTree[SacDdpgState],
        replay_buffer: ReplayBuffer,
        packed_inputs: PackedPyTree[InteractionInputs],
        is_due: bool | None,
    ) -> tuple[PackedPyTree[SacDdpgState], ReplayBuffer, jax.Array, Metrics]:
        """Insert a transition, run its updates, and sample the next action. `is_due` is for Kron."""
        inputs = packed_inputs.unpack()
        replay_buffer = replay_buffer.insert(inputs.transition_index, inputs.transition_row)

        def update(state: SacDdpgState, draws: tuple[Array, Array]) -> tuple[SacDdpgState, Metrics]:
            indices, noise = draws
            return self.agent.update(state, replay_buffer.get_batch(indices, inputs.obs_stats), noise, is_due)

        state, metrics = jax.lax.scan(
            update, packed_state.unpack(), (inputs.batch_indices, inputs.update_noise)
        )
        action = self._sample_actions(
            state.actor.params, inputs.obs_stats, inputs.observation, inputs.exploration_noise
        )
        return PackedPyTree.pack(state), replay_buffer, action, jax.tree.map(jnp.mean, metrics)


class ControlTrainer(Trainer):
    """Trains SAC or DDPG. The first iteration evaluates the initial policy; each later one is an interaction.

    Args:
        config: the run's config.
        env: a batch of one env to train in. The default is `config.task`, which evaluations always use.
    """

    def __init__(self, config: ControlConfig, env: ControlEnvs | None = None) -> None:
        self.config = config
        self.total_steps = config.steps
        self.env = env or self._make_envs(make_env_seeds(config.seed, "envs", 1))
        self.observation = self.env.reset()
        observation_dim = self.observation.shape[1]
        action_dim = self.env.action_dim
        self.jitted = get_cached_steps(JittedControlSteps, config, observation_dim, action_dim)
        self.obs_moments = RunningMoments(observation_dim)
        self.obs_moments.update(self.observation[0])
        num_interactions = config.steps // config.action_repeat
        # It stays on the host until the first update moves it to the device.
        capacity = min(config.replay, num_interactions)
        self.replay_buffer = ReplayBuffer.create(capacity, observation_dim, action_dim)
        # One action more than were taken: each interaction ends by choosing the next action.
        self.action_history = np.zeros((num_interactions + 1, 1, action_dim), np.float32)
        self.action_history[0] = make_rng(config.seed, "first action").uniform(-1, 1, action_dim)
        self._env_checksum = 0
        self._has_started = False
        self._episode_rows: list[np.ndarray] = []
        # Each is [T, O + 2]: next observations, rewards and terminations. Resets and actions give the rest.
        self._unsaved_episodes: list[np.ndarray] = []
        if num_interactions > config.random_transitions:
            self._precompile_update()
        self.agent_state = self.jitted.agent.init(jax.random.PRNGKey(config.seed))

    @property
    def agent_state(self) -> SacDdpgState:
        """The agent's state. It is stored packed, since every interaction passes it to a jitted call."""
        # Unpacked with NumPy, since XLA takes seconds to compile a kernel for each leaf.
        on_host = replace(self._packed_state, buffer=np.array(self._packed_state.buffer))
        return jax.device_put(on_host.unpack(), may_alias=False)

    @agent_state.setter
    def agent_state(self, state: SacDdpgState) -> None:
        self._kron_schedule = iterate_schedule(state)
        self._packed_state = jax.jit(PackedPyTree.pack)(state)

    def train_iteration(self) -> LogRow | None:
        metrics = self._run_interaction() if self._has_started else {}
        self._has_started = True
        is_finite = np.isfinite(self.action_history[self._interaction_count]).all()
        if is_finite and self.step % self.config.eval_every and self.step < self.total_steps:
            return None
        row: LogRow = {
            "return": self._evaluate_policy() if is_finite else np.nan,
            "loss": None,
            "value": None,
        }
        if metrics:
            row |= {name: float(value) for name, value in metrics.items()} | self._compute_diagnostics()
        return row

    def get_state(self) -> TrainerState:
        actions = self.action_history[: self._interaction_count + 1]
        return super().get_state() | {"env_actions": actions, "env_checksum": self._env_checksum}

    def set_state(self, state: TrainerState, step: int) -> None:
        """Restoring or replaying each episode also rebuilds the replay buffer and the observation moments."""
        super().set_state(state, step)
        self._has_started = True
        self.action_history[: len(state["env_actions"])] = state["env_actions"]
        restored_count = 0
        for episode in state.get("episodes", ()):
            self._restore_episode(restored_count, episode)
            restored_count += len(episode)
        for offset in iterate_replay_steps(self._interaction_count - restored_count):
            index = restored_count + offset
            self.replay_buffer = self.replay_buffer.insert(index, self._step_env(self.action_history[index]))
        check_replay(state["env_checksum"], self._env_checksum)

    def flush_episodes(self, write: Callable[[list[np.ndarray]], None]) -> None:
        if self._unsaved_episodes:
            write(self._unsaved_episodes)
            self._unsaved_episodes = []

    @property
    def _interaction_count(self) -> int:
        return self.step // self.config.action_repeat

    def _make_envs(self, seeds: list[int]) -> ControlEnvs:
        config = self.config
        return make_control_envs(
            config.task, seeds, config.action_repeat, config.episode_steps, textures=False
        )

    def _step_env(self, action: np.ndarray) -> np.ndarray:
        """Take `action` [1, A], and return the transition as a row of the replay buffer."""
        next_observation, reward, terminated, done = self.env.step(action)
        row = Transitions(self.observation, next_observation, action, reward, terminated).to_rows()[0]
        self._env_checksum = zlib.crc32(row.data, self._env_checksum)
        self._episode_rows.append(row)
        if done[0]:
            self._finish_episode()
        self.observation = self.env.reset() if done[0] else next_observation
        self.obs_moments.update(self.observation[0])
        return row

    def _finish_episode(self) -> None:
        # In envpool's tasks, a reset depends only on the seed and the number of earlier resets, so resuming
        # can skip an episode's steps. Another env may draw random numbers or keep state in any step.
        if is_envpool_task(self.config.task):
            episode = Transitions.from_rows(np.array(self._episode_rows), self.observation.shape[1])
            columns = (episode.next_observations, episode.rewards, episode.terminated)
            self._unsaved_episodes.append(np.column_stack(columns))
        self._episode_rows = []

    def _restore_episode(self, start_index: int, episode: np.ndarray) -> None:
        """Have the effect of `_step_env` on each transition of `episode`, with a reset and no step."""
        indices = start_index + np.arange(len(episode))
        next_observations = episode[:, :-2]
        observations = np.concatenate([self.observation, next_observations[:-1]])
        actions = self.action_history[indices, 0]
        rows = Transitions(observations, next_observations, actions, episode[:, -2], episode[:, -1]).to_rows()
        self._env_checksum = zlib.crc32(rows.tobytes(), self._env_checksum)
        self.replay_buffer = self.replay_buffer.insert(indices, rows)
        self.observation = self.env.reset()
        for observation in (*observations[1:], *self.observation):
            self.obs_moments.update(observation)

    def _precompile_update(self) -> None:
        config = self.config
        action_dim = self.env.action_dim
        inputs = InteractionInputs(
            transition_index=np.array(0, np.int32),
            transition_row=self.replay_buffer.rows[0],
            obs_stats=self.obs_moments.get_stats(),
            observation=self.observation,
            exploration_noise=np.zeros((1, action_dim), np.float32),
            batch_indices=np.zeros((config.updates_per_interaction, config.batch), np.int32),
            update_noise=np.zeros((config.updates_per_interaction, 2, config.batch, action_dim), np.float32),
        )
        state = make_placeholder_state(lambda key: PackedPyTree.pack(self.jitted.agent.init(key)))
        make_dry_run_steps(self.jitted).update_and_act(
            state, self.replay_buffer, PackedPyTree.pack(inputs), None
        )

    def _run_interaction(self) -> Metrics:
        config = self.config
        action_dim = self.env.action_dim
        index = self._interaction_count
        row = self._step_env(self.action_history[index])
        self.step += config.action_repeat
        rng = make_rng(config.seed, "interaction", index)
        exploration_noise = rng.standard_normal((1, action_dim), np.float32)
        obs_stats = self.obs_moments.get_stats()
        if index < config.random_transitions:
            self.replay_buffer = self.replay_buffer.insert(index, row)
            if index + 1 < config.random_transitions:
                self.action_history[index + 1] = rng.uniform(-1, 1, action_dim)
            else:
                self.action_history[index + 1] = self.jitted.sample_actions(
                    self.agent_state.actor.params, obs_stats, self.observation, exploration_noise
                )
            return {}
        num_updates = config.updates_per_interaction
        inputs = InteractionInputs(
            transition_index=np.array(index, np.int32),
            transition_row=row,
            obs_stats=obs_stats,
            observation=self.observation,
            exploration_noise=exploration_noise,
            batch_indices=self.replay_buffer.sample_indices(rng, index + 1, num_updates, config.batch),
            update_noise=rng.standard_normal((num_updates, 2, config.batch, action_dim), np.float32),
        )
        # Most interactions update no preconditioner, and their program omits the test of Kron's schedule.
        is_due = False if set(islice(self._kron_schedule, num_updates)) == {False} else None
        self._packed_state, self.replay_buffer, action, metrics = self.jitted.update_and_act(
            self._packed_state, self.replay_buffer, PackedPyTree.pack(inputs), is_due
        )
        self.action_history[index + 1] = action
        return metrics

    def _compute_diagnostics(self) -> LogRow:
        rng = make_rng(self.config.seed, "diagnostics", self.step)
        indices = self.replay_buffer.sample_indices(rng, self._interaction_count, self.config.batch)
        batch = jax.jit(ReplayBuffer.get_batch)(self.replay_buffer, indices, self.obs_moments.get_stats())
        noise = rng.standard_normal(batch.actions.shape, np.float32)
        return convert_to_columns(self.jitted.compute_diagnostics(self.agent_state, batch, noise))

    def _evaluate_policy(self) -> float:
        config = self.config
        envs = self._make_envs(make_env_seeds(config.seed, "evaluation", config.eval_episodes, self.step))
        params = self.agent_state.actor.params
        obs_stats = self.obs_moments.get_stats()
        zero_noise = np.zeros((config.eval_episodes, envs.action_dim), np.float32)
        returns = envs.evaluate_policy(
            lambda observations: self.jitted.sample_actions(params, obs_stats, observations, zero_noise)
        )
        return float(returns.mean())
