"""Downloads Minari datasets, validates them, and reads each into one array."""

import hashlib
import math
import shutil
import warnings
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import minari
import numpy as np
from minari.storage import get_dataset_path

from s2l.agents.replay import Transitions
from s2l.config.memory import FLOAT_BYTES, GIB, get_memory_limit
from s2l.envs import gymnasium  # noqa: F401  # installs the handler of MuJoCo's warnings
from s2l.utils.errors import S2LError
from s2l.utils.files import HASH_LENGTH

MAX_DATASET_BYTES = 16 * GIB
MAX_CAUSE_LENGTH = 200


class Dataset(NamedTuple):
    """A dataset in memory."""

    rows: np.ndarray  # [transitions, row size], in the layout of `Transitions`
    observation_dim: int
    episode_returns: np.ndarray
    content_hash: str  # of `rows`
    env_spec: gym.envs.registration.EnvSpec


def get_dataset_directory(dataset_id: str) -> Path:
    """Return the directory of `dataset_id`, below `MINARI_DATASETS_PATH` or Minari's default."""
    try:
        return get_dataset_path(dataset_id)
    except OSError as error:
        raise S2LError(
            f"Cannot use Minari's directory {error.filename}: {error.strerror}. "
            "Set MINARI_DATASETS_PATH to another."
        ) from None


def download_dataset(dataset_id: str) -> None:
    """Download `dataset_id`, which has no directory yet. A failure leaves no directory either."""
    directory = get_dataset_directory(dataset_id)
    try:
        minari.download_dataset(dataset_id)
        if not any(directory.glob("data/*")):
            raise ValueError("the download was empty")
    except BaseException as error:  # Minari propagates whatever its remote raises
        shutil.rmtree(directory, ignore_errors=True)
        if not isinstance(error, Exception):
            raise
        raise S2LError(
            f"The dataset {dataset_id} is not in {directory}, and downloading it failed "
            f"({_summarise_error(error)}). Check its id and the network, or copy it there. "
            "`s2l collect` makes local datasets instead."
        ) from None


def load_dataset(dataset_id: str) -> Dataset:
    """Read `dataset_id` from disk, or raise an `S2LError` that says why TD3+BC cannot use it."""
    try:
        minari_dataset = minari.load_dataset(dataset_id)
        _check_spaces(dataset_id, minari_dataset)
        rows, episode_returns = _read_rows(dataset_id, minari_dataset)
        env_spec = _recover_env_spec(dataset_id, minari_dataset)
    except ImportError as error:  # the Arrow and Parquet formats need pyarrow, as the error says
        raise S2LError(
            f"Cannot read the format of the dataset {dataset_id}: {_summarise_error(error)}"
        ) from None
    except (OSError, ValueError, KeyError, AssertionError) as error:
        cause = f"is missing, truncated or corrupt ({_summarise_error(error)})"
        raise _make_corruption_error(dataset_id, cause) from None
    content_hash = hashlib.sha256(rows.data).hexdigest()[:HASH_LENGTH]
    return Dataset(
        rows, math.prod(minari_dataset.observation_space.shape), episode_returns, content_hash, env_spec
    )


def _check_spaces(dataset_id: str, minari_dataset: minari.MinariDataset) -> None:
    spaces = (minari_dataset.observation_space, minari_dataset.action_space)
    if (
        not all(isinstance(space, gym.spaces.Box) for space in spaces)
        or not minari_dataset.action_space.is_bounded()
    ):
        observation_type, action_type = (type(space).__name__ for space in spaces)
        raise S2LError(
            f"The dataset {dataset_id} has {observation_type} observations and {action_type} actions. "
            "TD3+BC needs Box observations and bounded Box actions: "
            "choose a continuous-control dataset, such as mujoco/hopper/medium-v0."
        )


def _read_rows(dataset_id: str, minari_dataset: minari.MinariDataset) -> tuple[np.ndarray, np.ndarray]:
    """Return all transitions as rows, and the return of each episode."""
    if minari_dataset.total_steps == 0:
        raise _make_corruption_error(dataset_id, "is empty")
    row_size = Transitions.get_row_size(
        math.prod(minari_dataset.observation_space.shape), minari_dataset.action_space.low.size
    )
    num_bytes = FLOAT_BYTES * minari_dataset.total_steps * row_size
    if num_bytes > (max_bytes := min(MAX_DATASET_BYTES, get_memory_limit())):
        raise S2LError(
            f"The dataset {dataset_id} needs {num_bytes / GIB:.1f} GiB of memory, and the limit is "
            f"{max_bytes / GIB:.1f} GiB. Choose a smaller one."
        )
    rows = np.empty((minari_dataset.total_steps, row_size), np.float32)
    episode_returns = []
    row_count = 0
    for episode in minari_dataset.iterate_episodes():
        episode_rows = _convert_episode(dataset_id, minari_dataset, episode)
        rows[row_count : row_count + len(episode_rows)] = episode_rows
        row_count += len(episode_rows)
        episode_returns.append(episode.rewards.sum())
    if row_count != len(rows):
        raise _make_corruption_error(
            dataset_id, f"is truncated: it has {row_count:,} of its {len(rows):,} steps"
        )
    return rows, np.array(episode_returns)


def _convert_episode(
    dataset_id: str, minari_dataset: minari.MinariDataset, episode: minari.EpisodeData
) -> np.ndarray:
    num_steps = len(episode.rewards)
    if len(episode.observations) != num_steps + 1:
        cause = f"has {len(episode.observations)} observations for episode {episode.id}'s {num_steps} steps"
        raise _make_corruption_error(dataset_id, cause)
    observations = episode.observations.reshape(num_steps + 1, -1)
    _check_size(
        dataset_id,
        "observations",
        observations.shape[1],
        minari_dataset.observation_space,
        "observation space",
    )
    low = minari_dataset.action_space.low.ravel()
    high = minari_dataset.action_space.high.ravel()
    actions = (episode.actions.reshape(num_steps, len(low)) - low) * (2 / (high - low)) - 1
    # Only terminations end the bootstrap: truncations do not.
    rows = Transitions(
        observations[:-1], observations[1:], actions, episode.rewards, episode.terminations
    ).to_rows()
    if not np.isfinite(rows).all():
        raise _make_corruption_error(dataset_id, f"has NaN or infinite values in episode {episode.id}")
    return rows


def _recover_env_spec(dataset_id: str, minari_dataset: minari.MinariDataset) -> gym.envs.registration.EnvSpec:
    try:
        with warnings.catch_warnings():
            # The official datasets require one old MuJoCo version. The record names the version that ran.
            warnings.filterwarnings("ignore", ".*does not meet the requirement")
            env = minari_dataset.recover_environment(eval_env=True)
    except (ValueError, ImportError, gym.error.Error) as error:
        raise S2LError(
            f"The dataset {dataset_id} has no environment to evaluate in ({_summarise_error(error)}). "
            "Install its environment's package, or create the dataset with `env=`."
        ) from None
    env_name = f"environment {env.spec.id}"
    _check_size(
        dataset_id, "observations", minari_dataset.observation_space.low.size, env.observation_space, env_name
    )
    _check_size(dataset_id, "actions", minari_dataset.action_space.low.size, env.action_space, env_name)
    return env.spec


def _check_size(dataset_id: str, kind: str, size: int, expected_space: gym.Space, space_name: str) -> None:
    if size != (expected_size := gym.spaces.flatdim(expected_space)):
        raise S2LError(
            f"The dataset {dataset_id} stores {kind} of size {size}, but its {space_name} has size "
            f"{expected_size}. Choose a dataset that stores the {kind} of its own environment."
        )


def _make_corruption_error(dataset_id: str, cause: str) -> S2LError:
    directory = get_dataset_directory(dataset_id)
    return S2LError(f"The dataset {dataset_id} {cause}. Repair it, or delete {directory} to get it again.")


def _summarise_error(error: Exception) -> str:
    first_line = str(error).partition("\n")[0]
    return first_line[:MAX_CAUSE_LENGTH] or type(error).__name__
