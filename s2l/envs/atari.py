"""Atari on envpool, with filler steps marked and the scores of whole games recorded."""

import sys
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from s2l.config.schema import AtariConfig
from s2l.config.tasks import load_atari_games
from s2l.envs.pool import make_pool

SLOW_START_ENVS = 64  # starting this many emulators takes several seconds


class StepResult(NamedTuple):
    """The result of one step in each env, [B], or of T stacked steps, [T, B]."""

    rewards: np.ndarray  # clipped
    terminated: np.ndarray  # a lost life or the game's end, but not the time limit
    # After an episode's end, envpool spends a step on the reset. It ignores the action, and the
    # observation before it is the ended episode's last.
    fillers: np.ndarray


class AtariEnvs:
    """A batch of emulators that reset automatically.

    Args:
        config: gives the game, the frame size and the time limit.
        seeds: one per env.
        pool_options: further arguments for envpool, such as `render_mode`.
    """

    def __init__(self, config: AtariConfig, seeds: Sequence[int], **pool_options: Any) -> None:
        if len(seeds) >= SLOW_START_ENVS:
            print(f"Starting {len(seeds):,} emulators of {config.task}.", file=sys.stderr, flush=True)
        self.pool = make_pool(
            "atari",
            f"{config.task}-v5",
            seeds,
            episodic_life=True,
            reward_clip=True,
            repeat_action_probability=0.0,
            img_height=config.frame,
            img_width=config.frame,
            max_episode_steps=config.episode_steps,
            **pool_options,
        )
        self.num_actions = load_atari_games()[config.task].num_actions
        self.observations: np.ndarray = self.pool.reset()[0]  # [B, 4, H, W], uint8
        self.scores: list[float] = []  # of finished games, unclipped, in order
        self.checksum = 0  # of all frames and rewards so far
        self._running_scores = np.zeros(len(seeds))
        self._done = np.zeros(len(seeds), bool)

    def step(self, actions: np.ndarray) -> StepResult:
        """Take `actions` [B], and update `observations`, `scores` and `checksum`."""
        fillers = self._done
        self.observations, rewards, terminated, truncated, info = self.pool.step(actions.astype(np.int32))
        self._done = terminated | truncated
        self._running_scores += info["reward"]
        game_over = truncated | (info["terminated"] != 0)
        self.scores += self._running_scores[game_over].tolist()
        self._running_scores[game_over] = 0
        self.checksum = zlib.crc32(self.observations[:, -1].tobytes() + rewards.tobytes(), self.checksum)
        return StepResult(rewards, terminated, fillers)


def stack_results(results: Sequence[StepResult]) -> StepResult:
    """Stack T `results` into one, whose fields are [T, B]."""
    return StepResult(*map(np.stack, zip(*results, strict=True)))


def sample_epsilon_greedy(
    rng: np.random.Generator, epsilon: float, greedy_actions: np.ndarray, num_actions: int
) -> np.ndarray:
    """Replace each of `greedy_actions` [B] by a uniform one of `num_actions`, with probability `epsilon`.

    The draws from `rng` do not depend on `greedy_actions`, so paired runs explore identically.
    """
    uniform_samples = rng.random(len(greedy_actions))
    random_actions = rng.integers(num_actions, size=len(greedy_actions))
    return np.where(uniform_samples < epsilon, random_actions, greedy_actions)
