"""Value targets for all learners at once. The learner axis K comes first."""

import jax
import jax.numpy as jnp

from s2l.utils.errors import S2LError


def q_lambda(
    rewards: jax.Array,
    terminated: jax.Array,
    fillers: jax.Array,
    values: jax.Array,
    discounts: jax.Array,
    trace: float,
) -> jax.Array:
    """Compute each learner's Q(λ) returns over a rollout of T steps in B environments.

        G[t] = r[t] + γ (1 - terminated[t]) ((1 - λ) V[t+1] + λ G[t+1]),        G[T] = V[T]

    Args:
        rewards: r, [T, B].
        terminated: whether the step ended in a terminal state, [T, B].
        fillers: whether the row follows an episode's end and holds its last observation, [T, B].
            There G[t] = V[t], which stops the trace and gives a truncated step the target r + γ V[t+1].
        values: V = max Q, [K, T + 1, B].
        discounts: γ, [K].
        trace: λ.

    Returns:
        G, [K, T, B].
    """
    shapes = [array.shape for array in (rewards, terminated, fillers, values)]
    values_shape = (len(discounts), len(rewards) + 1, *rewards.shape[1:])
    if rewards.ndim != 2 or shapes != [rewards.shape, rewards.shape, rewards.shape, values_shape]:
        raise S2LError(
            "q_lambda takes rewards, terminated and fillers of shape [T, B] and values of shape "
            f"[K, T + 1, B], with K = {len(discounts)} discounts. The shapes are {shapes}."
        )
    discounts = jnp.asarray(discounts)
    values = jnp.moveaxis(values, 1, 0)

    def compute_return(next_return: jax.Array, row: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        reward, is_terminal, is_filler, value, next_value = row
        bootstrap = discounts[:, None] * ((1 - trace) * next_value + trace * next_return)
        target = jnp.where(is_filler, value, reward + jnp.where(is_terminal, 0.0, bootstrap))
        return target, target

    rows = (rewards, terminated, fillers, values[:-1], values[1:])
    _, returns = jax.lax.scan(compute_return, values[-1], rows, reverse=True)
    return jnp.moveaxis(returns, 0, 1)


def compute_one_step_targets(
    rewards: jax.Array, terminated: jax.Array, next_values: jax.Array, discounts: jax.Array
) -> jax.Array:
    """Compute each learner's target r + γ (1 - terminated) V(s′).

    Args:
        rewards: r, [B].
        terminated: 1 where s′ is terminal and 0 elsewhere, [B].
        next_values: V(s′), [K, B].
        discounts: γ, [K].

    Returns:
        The targets, [K, B].
    """
    assert next_values.shape == (len(discounts), len(rewards))
    return rewards + discounts[:, None] * (1.0 - terminated) * next_values
