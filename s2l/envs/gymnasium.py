"""Creates any registered Gymnasium environment that SAC and DDPG can train in."""

import warnings
from collections.abc import Sequence
from functools import partial

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium.envs.registration import EnvSpec

from s2l.config.schema import DEFAULT_TIME_LIMIT
from s2l.config.user_code import extend_import_path
from s2l.envs.control import ControlEnvs
from s2l.utils.errors import S2LError


def _forward_mujoco_warning(text: str) -> None:
    if "deprecated" not in text:
        warnings.warn(text, stacklevel=1)


# MuJoCo would print, for every env, that Gymnasium's models use deprecated attributes, and leave a log file.
mujoco.set_mju_user_warning(_forward_mujoco_warning)


def make_vector_env(env_id: str, seeds: Sequence[int], episode_steps: int) -> gym.vector.VectorEnv:
    """Return a seeded batch of envs, so that each later `reset` is reproducible.

    Args:
        env_id: as `gymnasium.make` takes it.
        seeds: one per env.
        episode_steps: the time limit. 0 selects the registered one, else `DEFAULT_TIME_LIMIT`.
    """
    envs = gym.vector.SyncVectorEnv([partial(_make_env, env_id, episode_steps)] * len(seeds))
    envs.reset(seed=list(seeds))
    return envs


def make_envs_from_spec(env_spec: EnvSpec, num_envs: int, episode_steps: int) -> ControlEnvs:
    """Return `num_envs` unseeded envs of `env_spec`, limited to at most `episode_steps` steps an episode."""
    time_limit = min(episode_steps, env_spec.max_episode_steps or episode_steps)
    envs = gym.vector.SyncVectorEnv([partial(gym.make, env_spec, max_episode_steps=time_limit)] * num_envs)
    return ControlEnvs(envs, envs.single_action_space)


def _make_env(env_id: str, episode_steps: int) -> gym.Env:
    try:
        with extend_import_path():
            env = gym.make(env_id, max_episode_steps=episode_steps or None)
    except (gym.error.Error, ImportError) as error:
        raise S2LError(
            f"Gymnasium cannot create {env_id!r}: {str(error).rstrip('.')}. For an environment of your own, "
            "give `module:Name-v0`, with a module that registers it, installed or in the working directory."
        ) from None
    observations = env.observation_space
    actions = env.action_space
    if not (
        isinstance(observations, gym.spaces.Box)
        and len(observations.shape) == 1
        and isinstance(actions, gym.spaces.Box)
        and np.issubdtype(actions.dtype, np.floating)
        and actions.is_bounded()
    ):
        raise S2LError(
            f"{env_id} has {_describe_space(observations)} observations and {_describe_space(actions)} "
            "actions. SAC and DDPG need a one-dimensional Box of observations and a bounded Box of real "
            "actions. For other spaces, adapt examples/cartpole.py, a complete S2L agent in one file."
        )
    if not (env.spec and env.spec.max_episode_steps):
        env = gym.wrappers.TimeLimit(env, DEFAULT_TIME_LIMIT)
    # Rescaling from [-1, 1] can exceed a bound by a rounding error.
    return gym.wrappers.TransformAction(env, lambda action: action.clip(actions.low, actions.high), actions)


def _describe_space(space: gym.Space) -> str:
    if not isinstance(space, gym.spaces.Box):
        return type(space).__name__
    return f"{'bounded' if space.is_bounded() else 'unbounded'} {space.dtype} Box{list(space.shape)}"
