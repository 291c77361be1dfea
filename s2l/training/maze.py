"""Mazes: PQN with the environment inside the compiled call, which runs many rollouts and their updates."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from s2l.agents.diagnostics import convert_to_columns, measure_links
from s2l.agents.pqn import PQN, Samples
from s2l.agents.train_state import Array, ChainState, Metrics, Params, get_chain_params
from s2l.config.schema import MazeConfig
from s2l.envs.maze import MOVES, NUM_CELLS, OBSERVATIONS, Maze, compute_values, generate_maze, score_policy
from s2l.method.targets import q_lambda
from s2l.training.compiling import get_cached_steps, jit, prefers_eigen
from s2l.training.probes import compute_drift
from s2l.training.trainer import LogRow, Trainer, TrainerState
from s2l.utils.seeding import make_rng

MAX_ROLLOUTS_PER_CALL = 75  # the default interval between logged rows
STRATUM_SHAPE = (32, 256)  # steps × trajectories
GREEDY = -1  # in `Noise.actions`


class Noise(NamedTuple):
    """The random numbers of each step and env, [..., T, B]. None depends on the agent."""

    actions: Array  # the exploratory action, or `GREEDY`
    timeouts: Array  # whether the step truncates the episode
    starts: Array  # the next cell, if the step is a filler


class EnvState(NamedTuple):
    cells: Array  # [B]
    done: Array  # [B]; the episode has ended, so the next step is a filler


class Trajectories(NamedTuple):
    cells: Array  # [T + 1, B]
    actions: Array  # [T, B]
    fillers: Array  # [T, B]


class Landmark(NamedTuple):
    """What drift compares between two logged rows, each [K, N]."""

    targets: np.ndarray
    features: np.ndarray


def sample_noise(uniform: np.ndarray, epsilon: Array | float, maze: Maze, config: MazeConfig) -> Noise:
    """Convert `uniform` samples [4, ..., T, B] to the noise of an `epsilon`-greedy policy in `maze`."""
    explore, action, timeout, start = uniform
    return Noise(
        np.where(explore < epsilon, (action * len(MOVES)).astype(np.int8), GREEDY),
        timeout < 1 / config.episode_steps,
        maze.starts.astype(np.int32)[(start * len(maze.starts)).astype(int)],
    )


def run_policy(maze: Maze, policy: Array, envs: EnvState, noise: Noise) -> tuple[EnvState, Trajectories]:
    """Step `envs` through `noise` [T, B] with the greedy actions `policy` [cells]. Call it under `jit`."""

    def step(envs: EnvState, noise: Noise) -> tuple[EnvState, Trajectories]:
        actions = jnp.where(noise.actions == GREEDY, policy[envs.cells], noise.actions)
        cells = jnp.where(envs.done, noise.starts, maze.next_cells[envs.cells, actions])
        done = ~envs.done & (noise.timeouts | (maze.rewards[cells] > 0))
        return EnvState(cells, done), Trajectories(cells, actions, envs.done)

    next_envs, steps = jax.lax.scan(step, envs, noise)
    return next_envs, steps._replace(cells=jnp.concatenate([envs.cells[None], steps.cells]))


class JittedMazeSteps:
    """PQN's jitted functions. The maze and the discounts are arguments, so runs share them."""

    def __init__(self, config: MazeConfig) -> None:
        self.config = config
        self.agent = PQN(config, len(MOVES))
        self.run_rollouts = jit(self._run_rollouts, prefers_eigen(config), donate_argnums=0)
        self.measure = jit(self._measure)

    def _compute_targets(self, maze: Maze, discounts: Array, values: Array, steps: Trajectories) -> jax.Array:
        rewards = jnp.asarray(maze.rewards)[steps.cells[1:]]
        fillers = jnp.asarray(steps.fillers)
        step_values = jnp.asarray(values)[:, steps.cells]
        return q_lambda(
            rewards, rewards > 0, fillers, step_values, jnp.asarray(discounts), self.config.q_lambda
        )

    def _run_rollouts(
        self,
        carry: tuple[ChainState, EnvState],
        maze: Maze,
        discounts: Array,
        inputs: tuple[Noise, Array],
        rollout_count: int,
    ) -> tuple[ChainState, EnvState, jax.Array, jax.Array]:
        """Train on `rollout_count` rows of `inputs`. Also return the last's losses and mean targets, [K]."""

        def update(samples: Samples, state: ChainState, indices: Array) -> tuple[ChainState, jax.Array]:
            minibatch = jax.tree.map(lambda column: column[indices], samples)
            gradients, losses = self.agent.compute_gradients(get_chain_params(state), minibatch)
            return {name: self.agent.update_learner(state[name], gradients[name]) for name in state}, losses

        def run_rollout(index: int, carry: tuple) -> tuple:
            state, envs, *_ = carry
            noise, indices = jax.tree.map(lambda column: column[index], inputs)
            # One pass over all cells costs less than a pass per step.
            policy, values = self.agent.select_greedy_actions(get_chain_params(state), OBSERVATIONS)
            envs, steps = run_policy(maze, policy, envs, noise)
            targets = self._compute_targets(maze, discounts, values, steps)
            samples = Samples(
                jnp.asarray(OBSERVATIONS)[steps.cells[:-1].ravel()],
                jnp.ravel(steps.actions),
                jnp.ravel(steps.fillers),
                targets.reshape(len(targets), -1).T,
            )
            state, losses = jax.lax.scan(partial(update, samples), state, indices)
            return state, envs, losses.mean(0), samples.targets.mean(0)

        zeros = jnp.zeros(len(discounts))
        return jax.lax.fori_loop(0, rollout_count, run_rollout, (*carry, zeros, zeros))

    def _measure(
        self, params: Params, maze: Maze, discounts: Array, stratum: Trajectories
    ) -> tuple[jax.Array, jax.Array, jax.Array, Metrics]:
        """Return Q and the last link's result in each cell, the targets on `stratum`, and link metrics."""
        _, metrics = measure_links(self.agent.chain, params, OBSERVATIONS)
        q_values, sown = self.agent.chain.apply({"params": params}, OBSERVATIONS, mutable="intermediates")
        q_values = jnp.concatenate(q_values)
        links = sown["intermediates"]["links"]
        features = links[-1].result
        # The residual stream is a sum, so what each link adds reaches the last link unchanged.
        received = sum(link.result - link.own for link in links)
        own_mean_square, received_mean_square = jnp.square(jnp.stack([features - received, received])).mean(
            (2, 3)
        )
        metrics["own_share"] = own_mean_square / (own_mean_square + received_mean_square)
        return q_values, features, self._compute_targets(maze, discounts, q_values.max(-1), stratum), metrics


def get_maze_steps(config: MazeConfig) -> JittedMazeSteps:
    """Return the jitted functions for the hyperparameters of `config`, whatever its discounts' values."""
    cleared = {"discounts": (0.0,) * len(config.discounts), "log_points": None, "log_values": None}
    return get_cached_steps(JittedMazeSteps, config.model_copy(update=cleared))


_run_jitted_policy = jit(run_policy)


class MazeTrainer(Trainer):
    """Trains PQN as `config` specifies, and logs the exact score, the value errors and the drift."""

    def __init__(self, config: MazeConfig) -> None:
        self.config = config
        self.jitted = get_maze_steps(config)
        self.maze = generate_maze(config.task)
        self.discounts = np.array(config.discounts, np.float32)
        self.optimal_values = np.array([compute_values(self.maze, discount) for discount in config.discounts])
        self.rollout_size = config.envs * config.rollout
        self.total_steps = config.rollouts * self.rollout_size
        self.agent_state = self.jitted.agent.init(jax.random.PRNGKey(config.seed))
        self.envs = self._reset_envs(make_rng(config.seed, "envs"), config.envs)
        self.stratum = self._generate_stratum()
        self.landmark, *_ = self._measure()

    def train_iteration(self) -> LogRow | None:
        first = self.step // self.rollout_size
        next_log = min(rollouts for rollouts in self.config.log_schedule if rollouts > first)
        count = min(next_log - first, MAX_ROLLOUTS_PER_CALL)
        self.agent_state, self.envs, losses, mean_targets = self.jitted.run_rollouts(
            (self.agent_state, self.envs), self.maze, self.discounts, self.sample_inputs(first), count
        )
        self.step += count * self.rollout_size
        losses, mean_targets = jax.device_get((losses, mean_targets))
        is_finite = np.isfinite(losses).all()
        if is_finite and first + count < next_log:
            return None
        previous = self.landmark
        self.landmark, score, diagnostics = self._measure()
        diagnostics |= {"loss": losses, "value": mean_targets}
        for kind, drifts in compute_drift(previous.targets, self.landmark.targets).items():
            diagnostics[f"drift_{kind}_random"] = drifts
        for kind, drifts in compute_drift(previous.features, self.landmark.features).items():
            diagnostics[f"feature_drift_{kind}"] = drifts
        loss = float(losses[-1]) if is_finite else np.nan
        return {"return": score, "loss": loss, "value": float(mean_targets[-1])} | convert_to_columns(
            diagnostics
        )

    def sample_inputs(self, first: int) -> tuple[Noise, np.ndarray]:
        """Return the noise and the minibatch indices of `MAX_ROLLOUTS_PER_CALL` rollouts from `first` on."""
        config = self.config

        def sample_uniform(purpose: str, *shape: int) -> np.ndarray:
            rng = make_rng(config.seed, purpose)
            # PCG64 advances once per sample, so a rollout's samples depend only on its index.
            rng.bit_generator.advance(first * math.prod(shape))  # type: ignore[attr-defined]
            return rng.random((MAX_ROLLOUTS_PER_CALL, *shape))

        steps = (first + np.arange(MAX_ROLLOUTS_PER_CALL)) * self.rollout_size
        epsilons = np.array([config.compute_epsilon(step) for step in steps.tolist()])
        uniform = sample_uniform("exploration", 4, config.rollout, config.envs).swapaxes(0, 1)
        permutations = (
            sample_uniform("minibatches", config.epochs, self.rollout_size).argsort().astype(np.int32)
        )
        indices = permutations.reshape(MAX_ROLLOUTS_PER_CALL, -1, config.minibatch)
        return sample_noise(uniform, epsilons[:, None, None], self.maze, config), indices

    def get_state(self) -> TrainerState:
        return super().get_state() | {"envs": self.envs, "landmark": self.landmark}

    def set_state(self, state: TrainerState, step: int) -> None:
        super().set_state(state, step)
        self.envs = state["envs"]
        self.landmark = state["landmark"]

    def _reset_envs(self, rng: np.random.Generator, num_envs: int) -> EnvState:
        return EnvState(rng.choice(self.maze.starts, num_envs).astype(np.int32), np.zeros(num_envs, bool))

    def _generate_stratum(self) -> Trajectories:
        """Return the random policy's trajectories, which are the same for every seed and arm."""
        rng = make_rng(0, "random stratum")
        envs = self._reset_envs(rng, STRATUM_SHAPE[1])
        noise = sample_noise(rng.random((4, *STRATUM_SHAPE)), 1.0, self.maze, self.config)
        return jax.device_get(_run_jitted_policy(self.maze, np.zeros(NUM_CELLS, np.int32), envs, noise)[1])

    def _measure(self) -> tuple[Landmark, float, dict[str, Array]]:
        """Return the landmark, the score and the diagnostics of the current parameters."""
        maze = self.maze
        outputs = self.jitted.measure(get_chain_params(self.agent_state), maze, self.discounts, self.stratum)
        q_values, features, targets, diagnostics = jax.device_get(outputs)
        values = q_values.max(-1)
        diagnostics["value_error"] = np.sqrt(np.square(values - self.optimal_values)[:, maze.starts].mean(1))
        if self.config.log_values:
            diagnostics |= {f"cell{cell}_value": column for cell, column in enumerate(values.T)}
        is_transition = ~self.stratum.fillers
        visits = np.bincount(self.stratum.cells[:-1][is_transition], minlength=NUM_CELLS)
        # With these weights, an RMS over the cells equals the RMS over the stratum's states.
        weighted_features = features * np.sqrt(visits / visits.mean())[:, None]
        landmark = Landmark(targets[:, is_transition], weighted_features.reshape(len(features), -1))
        return landmark, score_policy(maze, q_values[-1].argmax(-1)), diagnostics
