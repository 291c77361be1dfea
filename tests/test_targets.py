import jax
import numpy as np
import pytest

from s2l.method.targets import q_lambda
from s2l.utils.errors import S2LError

DISCOUNTS = np.array([0.5, 0.9, 0.99], np.float32)


def compute_forward_view(rewards, terminated, truncated, values, discount, trace, start):
    """Return the λ-return by its definition: a weighted mean of n-step returns, up to the episode's end."""
    returns = []
    discounted_rewards = 0.0
    for n, t in enumerate(range(start, len(rewards))):
        discounted_rewards += discount**n * rewards[t]
        returns.append(discounted_rewards + (0 if terminated[t] else discount ** (n + 1) * values[t + 1]))
        if terminated[t] or truncated[t]:
            break
    partial_sum = sum((1 - trace) * trace**n * value for n, value in enumerate(returns[:-1]))
    return partial_sum + trace ** (len(returns) - 1) * returns[-1]


@pytest.mark.parametrize("trace", [0.0, 0.65, 1.0])
def test_q_lambda_equals_its_definition_with_terminals_truncations_and_fillers(trace):
    rng = np.random.default_rng(0)
    num_steps, num_envs = 9, 60
    rewards, values = (
        rng.standard_normal((num_steps, num_envs)),
        rng.standard_normal((3, num_steps + 1, num_envs)),
    )
    terminated, truncated = rng.random((2, num_steps, num_envs)) < 0.15
    fillers = np.zeros((num_steps + 1, num_envs), bool)
    fillers[0] = rng.random(num_envs) < 0.3  # episodes that ended on the previous rollout's last step
    for t in range(num_steps):
        terminated[t] &= ~fillers[t]
        truncated[t] &= ~fillers[t]
        fillers[t + 1] = terminated[t] | truncated[t]
    assert (terminated & truncated).any() and truncated[-1].any() and terminated[-1].any()

    targets = np.asarray(jax.jit(q_lambda)(rewards, terminated, fillers[:-1], values, DISCOUNTS, trace))
    for k, t, env in np.ndindex(targets.shape):
        column = rewards[:, env], terminated[:, env], truncated[:, env], values[k, :, env]
        expected = (
            values[k, t, env] if fillers[t, env] else compute_forward_view(*column, DISCOUNTS[k], trace, t)
        )
        assert targets[k, t, env] == pytest.approx(expected, abs=1e-5)
    assert (targets[:, terminated] == rewards[terminated].astype(np.float32)).all()


def test_q_lambda_refuses_values_without_the_bootstrap_row():
    rewards = np.zeros((4, 2))
    with pytest.raises(S2LError, match=r"\[K, T \+ 1, B\], with K = 3 discounts.*\(3, 4, 2\)"):
        q_lambda(rewards, rewards, rewards, np.zeros((3, 4, 2)), DISCOUNTS, 0.5)
