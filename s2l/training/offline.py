"""Offline control: the dataset is on the device, and one jitted call runs many updates."""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from s2l.agents.diagnostics import convert_to_columns
from s2l.agents.replay import ObservationStats, ReplayBuffer, Transitions
from s2l.agents.td3bc import TD3BC, TD3BCState
from s2l.agents.train_state import Array, Metrics, Params
from s2l.config.schema import OfflineConfig
from s2l.datasets.loading import Dataset
from s2l.envs.gymnasium import make_envs_from_spec
from s2l.training.compiling import get_cached_steps, jit, prefers_eigen
from s2l.training.precompile import make_dry_run_steps, make_placeholder_state
from s2l.training.trainer import LogRow, Trainer, TrainerState, has_diverged
from s2l.utils.seeding import make_env_seeds, make_rng

# Enough to amortise the dispatch overhead, and few enough that a stop signal takes effect in seconds.
UPDATES_PER_CALL = 20


class UpdateInputs(NamedTuple):
    """What the host sends to the device for U updates."""

    batch_indices: Array  # [U, B]
    noise: Array  # [U, B, A]


class JittedOfflineSteps:
    """TD3+BC's jitted functions. They depend on no seed or dataset, so runs share them."""

    def __init__(self, config: OfflineConfig, observation_dim: int, action_dim: int) -> None:
        self.agent = TD3BC(config, observation_dim, action_dim)
        self.select_actions = jit(self._select_actions)
        self.scan_groups = jit(self._scan_groups, prefers_eigen(config), donate_argnums=0, static_argnums=4)
        self.compute_diagnostics = jit(self.agent.compute_diagnostics)

    def run_updates(
        self,
        state: TD3BCState,
        replay_buffer: ReplayBuffer,
        obs_stats: ObservationStats,
        inputs: UpdateInputs,
        update_count: int,
    ) -> tuple[TD3BCState, list[Metrics]]:
        """Run the updates of `inputs`, after `update_count` earlier ones.

        The host divides them into groups that end with the actor's update, so that the compiled program
        has no branch, which would make a GPU wait for the host.

        Returns:
            The new state, and the metrics of the updates, in one or more parts.
        """
        period = self.agent.config.actor_every
        all_metrics = []
        start = 0
        while remaining := len(inputs.noise) - start:
            until_actor = period - (update_count + start) % period
            group_size = min(until_actor, remaining)
            stop = start + (remaining - remaining % period if group_size == period else group_size)
            groups = UpdateInputs(*(x[start:stop].reshape(-1, group_size, *x.shape[1:]) for x in inputs))
            state, metrics = self.scan_groups(
                state, replay_buffer, obs_stats, groups, group_size == until_actor
            )
            all_metrics.append(metrics)
            start = stop
        return state, all_metrics

    def _select_actions(self, params: Params, obs_stats: ObservationStats, observations: Array) -> jax.Array:
        return self.agent.select_actions(params, obs_stats.normalise(observations))

    def _scan_groups(
        self,
        state: TD3BCState,
        replay_buffer: ReplayBuffer,
        obs_stats: ObservationStats,
        groups: UpdateInputs,
        should_update_actor: bool,
    ) -> tuple[TD3BCState, Metrics]:
        def update_critics(state: TD3BCState, inputs: UpdateInputs) -> tuple[TD3BCState, Metrics]:
            batch = replay_buffer.get_batch(inputs.batch_indices, obs_stats)
            return self.agent.update_critics(state, batch, inputs.noise)

        def update_group(state: TD3BCState, inputs: UpdateInputs) -> tuple[TD3BCState, Metrics]:
            state, metrics = jax.lax.scan(update_critics, state, inputs)
            if should_update_actor:
                state = self.agent.update_actor(
                    state, replay_buffer.get_batch(inputs.batch_indices[-1], obs_stats)
                )
            return state, metrics

        return jax.lax.scan(update_group, state, groups)


class OfflineTrainer(Trainer):
    """Trains TD3+BC on `dataset`. The first iteration evaluates the initial policy."""

    def __init__(self, config: OfflineConfig, dataset: Dataset) -> None:
        self.config = config
        self.total_steps = config.steps
        self.data_hashes = {"dataset_hash": dataset.content_hash}
        self.envs = make_envs_from_spec(dataset.env_spec, config.eval_episodes, config.episode_steps)
        observations = Transitions.from_rows(dataset.rows, dataset.observation_dim).observations
        self.obs_stats = jax.device_put(ObservationStats.from_observations(np.asarray(observations)))
        self.replay_buffer = ReplayBuffer(jax.device_put(dataset.rows))
        self.jitted = get_cached_steps(
            JittedOfflineSteps, config, dataset.observation_dim, self.envs.action_dim
        )
        self._precompile_updates()
        self.agent_state = self.jitted.agent.init(jax.random.PRNGKey(config.seed))
        self._has_started = False

    def train_iteration(self) -> LogRow | None:
        metrics = self._run_updates() if self._has_started else {}
        self._has_started = True
        row: LogRow = {"return": None, "loss": None, "value": None}
        row |= {name: float(value) for name, value in metrics.items()}
        if has_diverged(row):
            return row
        if self.step % self.config.eval_every and self.step < self.total_steps:
            return None
        if metrics:
            row |= self._compute_diagnostics()
        return row | {"return": self._evaluate_policy()}

    def set_state(self, state: TrainerState, step: int) -> None:
        super().set_state(state, step)
        self._has_started = True

    def _precompile_updates(self) -> None:
        config = self.config
        num_updates = min(UPDATES_PER_CALL, config.eval_every, config.steps)
        inputs = UpdateInputs(
            np.zeros((num_updates, config.batch), np.int32),
            np.zeros((num_updates, config.batch, self.envs.action_dim), np.float32),
        )
        state = make_placeholder_state(self.jitted.agent.init)
        make_dry_run_steps(self.jitted).run_updates(state, self.replay_buffer, self.obs_stats, inputs, 0)

    def _run_updates(self) -> Metrics:
        config = self.config
        next_evaluation_step = (self.step // config.eval_every + 1) * config.eval_every
        update_counts = range(
            self.step, min(self.step + UPDATES_PER_CALL, next_evaluation_step, config.steps)
        )
        rngs = [make_rng(config.seed, "update", count) for count in update_counts]
        num_transitions = len(self.replay_buffer.rows)
        inputs = UpdateInputs(
            np.array([self.replay_buffer.sample_indices(rng, num_transitions, config.batch) for rng in rngs]),
            np.array([rng.standard_normal((config.batch, self.envs.action_dim), np.float32) for rng in rngs]),
        )
        self.agent_state, all_metrics = self.jitted.run_updates(
            self.agent_state, self.replay_buffer, self.obs_stats, inputs, self.step
        )
        self.step = update_counts.stop
        return jax.tree.map(lambda *parts: np.concatenate(parts, axis=None).mean(), *all_metrics)

    def _compute_diagnostics(self) -> LogRow:
        rng = make_rng(self.config.seed, "diagnostics", self.step)
        indices = self.replay_buffer.sample_indices(rng, len(self.replay_buffer.rows), self.config.batch)
        batch = jax.jit(ReplayBuffer.get_batch)(self.replay_buffer, indices, self.obs_stats)
        noise = rng.standard_normal(batch.actions.shape, np.float32)
        return convert_to_columns(self.jitted.compute_diagnostics(self.agent_state, batch, noise))

    def _evaluate_policy(self) -> float:
        seeds = make_env_seeds(self.config.seed, "evaluation", self.config.eval_episodes, self.step)
        policy = partial(self.jitted.select_actions, self.agent_state.actor.params, self.obs_stats)
        return float(self.envs.evaluate_policy(policy, seed=seeds).mean())
