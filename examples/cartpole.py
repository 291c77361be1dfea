"""Trains S2L on Gymnasium's CartPole, with Q(λ) targets and no replay: `python examples/cartpole.py`."""

import flax.linen as nn
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax

import s2l

DISCOUNTS = np.array([0.9, 0.95, 0.98, 0.99], np.float32)  # the last is the behaviour learner's
TRACE = 0.9  # λ
NUM_ENVS = 32
ROLLOUT_STEPS = 32
NUM_ROLLOUTS = 200
NUM_MINIBATCHES = 8
LOG_INTERVAL = 20  # rollouts
WIDTH = 64


class QNetwork(nn.Module):
    """One learner: maps observations [..., 4] to action values [..., 2]."""

    @nn.compact
    def __call__(self, observations):
        x = nn.Dense(WIDTH)(observations)
        for _ in range(2):
            x = s2l.link(x + nn.Dense(WIDTH)(nn.relu(nn.LayerNorm()(x))))
        return nn.Dense(2)(nn.relu(nn.LayerNorm()(x)))


chain = s2l.Chain(QNetwork(), learners=len(DISCOUNTS))
compute_q_values = jax.jit(chain.apply)  # [K, ..., 2]
get_epsilon = optax.linear_schedule(1.0, 0.02, NUM_ROLLOUTS // 4)
# Adam is elementwise, so one instance keeps the learners independent. Norm clipping would need one each.
optimiser = optax.adam(optax.linear_schedule(3e-3, 0.0, NUM_ROLLOUTS * NUM_MINIBATCHES))


def compute_loss(variables, observations, actions, fillers, targets):
    """Return the sum over learners of the mean squared error on the taken actions."""
    values = jnp.sum(chain.apply(variables, observations) * jax.nn.one_hot(actions, 2), axis=-1)  # [K, B]
    return jnp.where(fillers, 0.0, jnp.square(values - targets.T)).mean(1).sum()


@jax.jit
def update_learners(variables, opt_state, rollout, last_observations, minibatch_indices):
    """Compute each learner's Q(λ) returns on `rollout`, then take one step for each minibatch."""
    observations, actions, rewards, terminated, fillers = rollout  # [T, B, ...]
    values = chain.apply(variables, jnp.concatenate([observations, last_observations[None]])).max(-1)
    targets = s2l.q_lambda(rewards, terminated, fillers, values, DISCOUNTS, TRACE)  # [K, T, B]
    samples = (observations, actions, fillers, jnp.moveaxis(targets, 0, -1))

    def train_minibatch(carry, indices):
        variables, opt_state = carry
        minibatch = [array.reshape(-1, *array.shape[2:])[indices] for array in samples]
        updates, opt_state = optimiser.update(jax.grad(compute_loss)(variables, *minibatch), opt_state)
        return (optax.apply_updates(variables, updates), opt_state), None

    return jax.lax.scan(train_minibatch, (variables, opt_state), minibatch_indices)[0]


def train_agent(seed=0):
    """Train the chain, and return its variables and the return of every finished episode."""
    rng = np.random.default_rng(seed)
    envs = gym.wrappers.vector.RecordEpisodeStatistics(gym.make_vec("CartPole-v1", NUM_ENVS))
    observations, _ = envs.reset(seed=seed)
    variables = jax.jit(chain.init)(jax.random.key(seed), observations)
    opt_state = optimiser.init(variables)
    # After an episode ends, Gymnasium's next step only resets the environment. That row is a filler.
    fillers = np.zeros(NUM_ENVS, bool)
    episode_returns = []

    for rollout_index in range(NUM_ROLLOUTS):
        epsilon = float(get_epsilon(rollout_index))
        rows = []
        for _ in range(ROLLOUT_STEPS):
            greedy_actions = np.asarray(compute_q_values(variables, observations))[-1].argmax(-1)
            actions = np.where(rng.random(NUM_ENVS) < epsilon, rng.integers(2, size=NUM_ENVS), greedy_actions)
            next_observations, rewards, terminated, truncated, info = envs.step(actions)
            rows.append((observations, actions, 0.1 * rewards, terminated, fillers))  # values stay under 10
            observations = next_observations
            fillers = terminated | truncated
            if fillers.any():
                episode_returns.extend(info["episode"]["r"][fillers])

        rollout = [np.stack(column) for column in zip(*rows, strict=True)]
        minibatch_indices = rng.permutation(ROLLOUT_STEPS * NUM_ENVS).reshape(NUM_MINIBATCHES, -1)
        variables, opt_state = update_learners(variables, opt_state, rollout, observations, minibatch_indices)
        if (rollout_index + 1) % LOG_INTERVAL == 0:
            step = (rollout_index + 1) * ROLLOUT_STEPS * NUM_ENVS
            print(f"step {step:7,}: mean return {np.mean(episode_returns[-NUM_ENVS:]):.0f}")
    return variables, episode_returns


if __name__ == "__main__":
    train_agent()
