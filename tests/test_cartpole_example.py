"""The complete example trains a policy that balances the pole."""

import runpy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

EXAMPLE_PATH = Path(__file__).parents[1] / "examples/cartpole.py"


@pytest.mark.slow
def test_cartpole_example_learns():
    example = runpy.run_path(str(EXAMPLE_PATH))
    variables, episode_returns = example["train_agent"](seed=0)
    assert np.mean(episode_returns[:50]) < 40

    env = gym.make("CartPole-v1")
    total_reward = 0.0
    for seed in range(5):
        observation, _ = env.reset(seed=seed)
        done = False
        while not done:
            action = np.asarray(example["compute_q_values"](variables, observation))[-1].argmax()
            observation, reward, terminated, truncated, _ = env.step(action)
            total_reward += reward
            done = terminated or truncated
    assert total_reward / 5 > 200
