"""Atari: each iteration is a rollout from many envs, then a few epochs of minibatch updates on it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from s2l.agents.diagnostics import convert_to_columns, measure_links
from s2l.agents.pqn import PQN, LearnerGradient, Samples
from s2l.agents.train_state import Array, ChainState, Metrics, Params, get_chain_params
from s2l.config.schema import STACKED_FRAMES, AtariConfig
from s2l.config.tasks import load_atari_games
from s2l.envs.atari import AtariEnvs, StepResult, sample_epsilon_greedy, stack_results
from s2l.optimisers.kron import iterate_schedule
from s2l.training.compiling import get_cached_steps, jit, prefers_eigen
from s2l.training.precompile import make_dry_run_steps, make_placeholder_state
from s2l.training.trainer import LogRow, Trainer, TrainerState, check_replay, iterate_replay_steps
from s2l.utils.seeding import make_env_seeds, make_rng

Gradients = tuple[dict[str, LearnerGradient], jax.Array]  # by learner name, and the losses [K]


class PolicyOutput(NamedTuple):
    greedy_actions: jax.Array  # [B]
    values: jax.Array  # max Q, [K, B]
    observations: jax.Array  # [B, H, W, 4], as the network takes them; kept on the device for the updates


class Interaction(NamedTuple):
    policy_output: PolicyOutput
    actions: np.ndarray  # [B]
    result: StepResult


class JittedAtariSteps:
    """PQN's jitted functions. They depend on no seed or game, so runs share them."""

    def __init__(self, config: AtariConfig, num_actions: int) -> None:
        self.agent = PQN(config, num_actions)
        self.apply_policy = jit(self._apply_policy, eigen_matmul=True)
        self.compute_targets = jit(self.agent.compute_targets)
        self.build_samples = jit(self._build_samples)
        self.compute_gradients = jit(self._compute_gradients)
        # Separate from the gradients, so that one compilation serves every learner.
        self.update_learner = jit(
            self.agent.update_learner, prefers_eigen(config), donate_argnums=0, static_argnums=2
        )
        self.measure_links = jit(self._measure_links)

    def step_epsilon_greedy(
        self, params: Params, envs: AtariEnvs, rng: np.random.Generator, epsilon: float
    ) -> Interaction:
        """Take one step in `envs` with the `epsilon`-greedy policy of `params`, drawing from `rng`."""
        output = self.apply_policy(params, envs.observations)
        actions = sample_epsilon_greedy(rng, epsilon, np.asarray(output.greedy_actions), envs.num_actions)
        return Interaction(output, actions, envs.step(actions))

    def run_updates(self, state: ChainState, samples: Samples, indices: np.ndarray) -> tuple[ChainState, Any]:
        """Update every learner once per minibatch.

        Args:
            state: the learners. Its buffers are donated.
            samples: a rollout.
            indices: the samples of each minibatch, [updates, B].

        Returns:
            The new state, and each update's losses, [updates, K].
        """
        # The host runs this loop. In a compiled one, a convolution's gradient is many times slower on a
        # CPU, and Kron's schedule makes a GPU wait for the host.
        all_losses = []
        for minibatch_indices, is_due in zip(indices, iterate_schedule(state), strict=False):
            gradients, losses = self.compute_gradients(get_chain_params(state), samples, minibatch_indices)
            state = {name: self.update_learner(state[name], gradients[name], is_due) for name in state}
            all_losses.append(losses)
        return state, all_losses

    def _apply_policy(self, params: Params, env_observations: Array) -> PolicyOutput:
        observations = _interleave_frames(env_observations)
        return PolicyOutput(*self.agent.select_greedy_actions(params, observations), observations)

    def _build_samples(
        self, observations: list[jax.Array], actions: Array, results: StepResult, values: list[jax.Array]
    ) -> Samples:
        targets = self.agent.compute_targets(*results, jnp.stack(values, axis=1))
        return Samples(
            jnp.concatenate(observations),
            jnp.ravel(actions),
            jnp.ravel(results.fillers),
            targets.reshape(len(targets), -1).T,
        )

    def _compute_gradients(self, params: Params, samples: Samples, indices: Array) -> Gradients:
        return self.agent.compute_gradients(params, jax.tree.map(lambda column: column[indices], samples))

    def _measure_links(self, params: Params, observations: Array, indices: Array) -> Metrics:
        return measure_links(self.agent.chain, params, observations[indices])[1]


def get_atari_steps(config: AtariConfig) -> JittedAtariSteps:
    """Return the jitted functions for the hyperparameters and the game of `config`."""
    return get_cached_steps(JittedAtariSteps, config, load_atari_games()[config.task].num_actions)


class AtariTrainer(Trainer):
    """Trains PQN as `config` specifies."""

    def __init__(self, config: AtariConfig) -> None:
        self.config = config
        self.jitted = get_atari_steps(config)
        self.rollout_size = config.envs * config.rollout
        self.total_steps = config.rollouts * self.rollout_size
        self._precompile_steps()
        self.agent_state = self.jitted.agent.init(jax.random.PRNGKey(config.seed))
        self.envs = AtariEnvs(config, make_env_seeds(config.seed, "envs", config.envs))
        self.action_history = np.zeros((config.rollouts, config.rollout, config.envs), np.uint8)

    @property
    def epsilon(self) -> float:
        """The probability of a random action at the current step."""
        return self.config.compute_epsilon(self.step)

    def train_iteration(self) -> LogRow | None:
        config = self.config
        rollout_index = self.step // self.rollout_size
        samples = self.collect_rollout(rollout_index)
        rng = make_rng(config.seed, "minibatches", rollout_index)
        permutations = np.array([rng.permutation(self.rollout_size) for _ in range(config.epochs)], np.int32)
        indices = permutations.reshape(-1, config.minibatch)
        self.agent_state, losses = self.jitted.run_updates(self.agent_state, samples, indices)
        self.step += self.rollout_size
        mean_losses = np.mean(jax.device_get(losses), axis=0)
        is_finite = np.isfinite(mean_losses).all()
        if is_finite and rollout_index + 1 not in config.log_schedule:
            return None
        recent_scores = self.envs.scores[-config.log_games :]
        targets = np.asarray(samples.targets)
        link_metrics = self.jitted.measure_links(
            get_chain_params(self.agent_state), samples.observations, indices[-1]
        )
        return {
            "return": float(np.mean(recent_scores)) if recent_scores else None,
            "games": len(self.envs.scores),
            "loss": float(mean_losses[-1]) if is_finite else np.nan,
            "value": float(targets[:, -1].mean()),
            **convert_to_columns({"loss": mean_losses, "value": targets.mean(0), **link_metrics}),
        }

    def collect_rollout(self, rollout_index: int) -> Samples:
        """Step the envs through rollout `rollout_index`, and return its `envs` × `rollout` samples."""
        params = get_chain_params(self.agent_state)
        rng = make_rng(self.config.seed, "exploration", rollout_index)
        interactions = [
            self.jitted.step_epsilon_greedy(params, self.envs, rng, self.epsilon)
            for _ in range(self.config.rollout)
        ]
        outputs, actions, results = zip(*interactions, strict=True)
        self.action_history[rollout_index] = actions
        final_output = self.jitted.apply_policy(params, self.envs.observations)
        return self.jitted.build_samples(
            [output.observations for output in outputs],
            self.action_history[rollout_index],
            stack_results(results),
            [output.values for output in (*outputs, final_output)],
        )

    def get_state(self) -> TrainerState:
        actions = self.action_history[: self.step // self.rollout_size]
        return super().get_state() | {"env_actions": actions, "env_checksum": self.envs.checksum}

    def set_state(self, state: TrainerState, step: int) -> None:
        super().set_state(state, step)
        actions = state["env_actions"]
        self.action_history[: len(actions)] = actions
        actions_by_step = actions.reshape(-1, self.config.envs)
        for index in iterate_replay_steps(len(actions_by_step)):
            self.envs.step(actions_by_step[index])
        check_replay(state["env_checksum"], self.envs.checksum)

    def _precompile_steps(self) -> None:
        config = self.config
        steps = make_dry_run_steps(self.jitted)
        state = make_placeholder_state(steps.agent.init)
        frames = np.zeros((config.envs, STACKED_FRAMES, config.frame, config.frame), np.uint8)
        output = steps.apply_policy(get_chain_params(state), frames)
        shape = (config.rollout, config.envs)
        samples = steps.build_samples(
            [output.observations] * config.rollout,
            np.zeros(shape, np.uint8),
            StepResult(np.zeros(shape, np.float32), np.zeros(shape, bool), np.zeros(shape, bool)),
            [output.values] * (config.rollout + 1),
        )
        indices = np.zeros((config.epochs, self.rollout_size), np.int32).reshape(-1, config.minibatch)
        steps.run_updates(state, samples, indices)


def _interleave_frames(frames: Array) -> jax.Array:
    """Return `jnp.moveaxis(frames, 1, -1)`, which XLA on a CPU would copy byte by byte."""
    shape = (len(frames), *frames.shape[2:], frames.shape[1])
    frame_indices = jax.lax.broadcasted_iota(jnp.int32, shape, 3)
    cases = [jnp.broadcast_to(frame[..., None], shape) for frame in jnp.unstack(frames, axis=1)]
    return jax.lax.select_n(frame_indices, *cases)
