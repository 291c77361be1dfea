"""Continuous-control environments: flat observations, actions in [-1, 1], and action repeat."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from s2l.config.schema import DEFAULT_TIME_LIMIT
from s2l.config.tasks import DMC_TASKS, is_envpool_task
from s2l.envs.assets import create_untextured_assets
from s2l.envs.pool import import_envpool, make_pool

# envpool gives every task of a body the same observation keys. These are the ones that dm_control's task
# lacks, by task or else by body.
_UNUSED_KEYS = {
    "dog-fetch": "",
    "dog": "ball_state target_position",
    "finger-spin": "target_position dist_to_target",
    "fish-upright": "target",
    "humanoid-run_pure_state": "joint_angles head_height extremities torso_vertical com_velocity",
    "humanoid": "position",
    "quadruped-escape": "ball_state target_position",
    "quadruped-fetch": "origin rangefinder",
    "quadruped": "origin rangefinder ball_state target_position",
}


class ControlStep(NamedTuple):
    """The result of one repeated action in each env."""

    observations: np.ndarray  # [B, O]
    rewards: np.ndarray  # [B], summed over the repeats
    terminated: np.ndarray  # [B]
    done: np.ndarray  # [B]: terminated or truncated


class ControlEnvs:
    """A batch of envs. After an episode ends, call `reset`.

    Args:
        vector_env: an envpool pool or a Gymnasium vector env.
        action_space: the bounded Box of one env.
        action_repeat: the number of environment steps per action.
        unused_keys: the keys to drop from dictionary observations.
    """

    def __init__(
        self, vector_env: Any, action_space: Any, action_repeat: int = 1, unused_keys: Sequence[str] = ()
    ) -> None:
        self.vector_env = vector_env
        self.action_repeat = action_repeat
        self.unused_keys = unused_keys
        self._action_low = action_space.low.ravel()
        self._action_radius = (action_space.high.ravel() - self._action_low) / 2
        self._action_shape = action_space.shape
        self.action_dim = len(self._action_low)

    def reset(self, **options: Any) -> np.ndarray:
        """Reset every env with `options`, such as `seed`, and return the observations [B, O]."""
        return self._flatten_observations(self.vector_env.reset(**options)[0])

    def step(self, actions: np.ndarray) -> ControlStep:
        """Rescale `actions` [B, A] from [-1, 1] to the env's bounds, and repeat them."""
        env_actions = self._action_low + (actions.astype(self._action_low.dtype) + 1) * self._action_radius
        env_actions = env_actions.reshape(-1, *self._action_shape)
        reward_sums = np.zeros(len(actions))
        terminated = np.zeros(len(actions), bool)
        done = np.zeros(len(actions), bool)
        for _ in range(self.action_repeat):
            observations, rewards, step_terminated, step_truncated, _ = self.vector_env.step(env_actions)
            reward_sums += np.where(done, 0.0, rewards)
            terminated |= step_terminated & ~done
            done |= step_terminated | step_truncated
            if done.all():
                break
        return ControlStep(self._flatten_observations(observations), reward_sums, terminated, done)

    def evaluate_policy(self, policy: Callable[[np.ndarray], Any], **reset_options: Any) -> np.ndarray:
        """Run one new episode in each env.

        Args:
            policy: maps observations [B, O] to actions [B, A].
            reset_options: passed to `reset`.

        Returns:
            The episodes' returns, [B]. All are NaN if an action is not finite.
        """
        observations = self.reset(**reset_options)
        returns = np.zeros(len(observations))
        is_running = np.ones(len(observations), bool)
        while is_running.any():
            actions = np.asarray(policy(observations))
            if not np.isfinite(actions).all():
                return np.full_like(returns, np.nan)
            observations, rewards, _, done = self.step(actions)
            returns += rewards * is_running
            is_running &= ~done
        return returns

    def _flatten_observations(self, observations: Any) -> np.ndarray:
        parts = [observations]
        if isinstance(observations, dict):
            parts = [part for key, part in observations.items() if key not in self.unused_keys]
        return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1, dtype=np.float32)


def make_control_envs(
    task: str, seeds: Sequence[int], action_repeat: int, episode_steps: int, textures: bool = True
) -> ControlEnvs:
    """Create a batch of environments.

    Args:
        task: one of `DMC_TASKS` or `GYM_TASKS`, which envpool runs, or any other Gymnasium id.
        seeds: one per env.
        action_repeat: the number of environment steps per action.
        episode_steps: the time limit, in environment steps, or 0 for the task's own.
        textures: if False, a DMC env is far quicker to create and has the same physics, but renders blank
            surfaces.
    """
    if not is_envpool_task(task):
        from s2l.envs.gymnasium import make_vector_env  # imports MuJoCo

        envs = make_vector_env(task, seeds, episode_steps)
        return ControlEnvs(envs, envs.single_action_space, action_repeat)
    time_limit = episode_steps or DEFAULT_TIME_LIMIT
    if task not in DMC_TASKS:
        pool = make_pool("mujoco.gym", task, seeds, max_episode_steps=time_limit)
        return ControlEnvs(pool, pool.action_space, action_repeat)
    words = task.replace("-", "_").split("_")
    env_id = "".join(word[0].upper() + word[1:] for word in words) + "-v1"
    base_path = import_envpool("mujoco.dmc").make_spec(env_id).config.base_path
    with nullcontext(base_path) if textures else create_untextured_assets(base_path) as assets_path:
        pool = make_pool("mujoco.dmc", env_id, seeds, max_episode_steps=time_limit, base_path=assets_path)
    body = task.partition("-")[0]
    unused_keys = _UNUSED_KEYS.get(task, _UNUSED_KEYS.get(body, ""))
    return ControlEnvs(pool, pool.action_space, action_repeat, unused_keys.split())
