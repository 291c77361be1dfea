"""Puts a run's dataset on disk: downloads it, or collects a local one with a shipped behaviour policy."""

import shutil
import sys
from collections.abc import Iterable
from importlib import metadata

import gymnasium as gym
import numpy as np
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from minari.namespace import create_namespace, list_local_namespaces, namespace_hierarchy

from s2l.config.code_identity import check_loaded_code, get_code_variant
from s2l.config.presets import get_policy_filename, resolve_job
from s2l.config.schema import OfflineConfig, Recipe
from s2l.config.tasks import GYM_TASKS, LOCAL_DATASETS, RANDOM_DATASETS, is_local_dataset
from s2l.datasets.loading import download_dataset, get_dataset_directory
from s2l.datasets.policies import Policy, load_policy
from s2l.utils.errors import check_name
from s2l.utils.files import PROJECT_DIRECTORY, acquire_lock, hash_bytes, prepare_directory
from s2l.utils.progress import make_progress
from s2l.utils.seeding import make_rng

NUM_EPISODE_SEEDS = 2**31


def collect_datasets(names: Iterable[str], steps: int) -> list[str]:
    """Collect the local datasets that are not on disk yet.

    Args:
        names: entries of `LOCAL_DATASETS` or `RANDOM_DATASETS`.
        steps: the minimum number of transitions in each.

    Returns:
        Their ids in Minari.
    """
    dataset_ids = []
    for name in names:
        check_name("local dataset", name, LOCAL_DATASETS + RANDOM_DATASETS)
        config = resolve_job(name, dataset_steps=steps).config
        assert isinstance(config, OfflineConfig)
        dataset_ids.append(prepare_dataset(config))
    return dataset_ids


def get_dataset_id(config: OfflineConfig) -> str:
    """Return the Minari id of the dataset of `config`.

    A local dataset's id has the hash of its recipe, and of the code variant if there is one, so that data
    collected with other settings or by edited code is never mistaken for it.
    """
    if not is_local_dataset(config.task):
        return config.task
    assert config.recipe
    components = [config.task.removesuffix("-v0"), config.recipe.content_hash]
    if variant := get_code_variant():
        components.append(hash_bytes(variant.encode()))
    return "-".join([*components, "v0"])


def prepare_dataset(config: OfflineConfig, show_progress_bar: bool = True) -> str:
    """Download or collect the dataset of `config` if it is not on disk, and return its Minari id.

    If `show_progress_bar` is False, collecting prints its progress as plain lines even in a terminal.
    """
    dataset_id = get_dataset_id(config)
    directory = get_dataset_directory(dataset_id)
    lock_directory = get_dataset_directory(".s2l-locks")
    # Without a lock directory, no s2l process is writing, and Minari's directory may be read-only.
    if directory.exists() and not lock_directory.exists():
        return dataset_id
    with acquire_lock(lock_directory, "datasets"):
        if directory.exists():
            return dataset_id
        if is_local_dataset(config.task):
            assert config.recipe
            _collect_dataset(config.task, dataset_id, config.recipe, show_progress_bar)
        else:
            download_dataset(dataset_id)
    return dataset_id


def _collect_dataset(task: str, dataset_id: str, recipe: Recipe, show_progress_bar: bool) -> None:
    check_loaded_code(get_code_variant())
    _, body, _ = task.split("/")
    env = gym.make(GYM_TASKS[body])
    policy = None
    if task not in RANDOM_DATASETS:
        policy = load_policy(PROJECT_DIRECTORY / get_policy_filename(task), env.action_space.shape[0])
    rng = make_rng(recipe.seed, task)
    episodes = []
    with make_progress(f"Collecting {task}", recipe.steps, show_bar=show_progress_bar) as progress:
        remaining_steps = recipe.steps
        while remaining_steps > 0:
            episodes.append(_collect_episode(env, policy, rng))
            progress.update(min(len(episodes[-1].rewards), remaining_steps))
            remaining_steps -= len(episodes[-1].rewards)
    dataset_metadata = {
        "dataset_id": dataset_id,
        "minari_version": metadata.version("minari"),
        "algorithm_name": "SAC" if policy else "random",
        "description": f"A local dataset made by s2l, not an official one. Recipe: {recipe}",
    }
    _write_dataset(dataset_id, env, episodes, dataset_metadata)
    mean_return = np.mean([np.sum(episode.rewards) for episode in episodes])
    print(f"{dataset_id} (local): {len(episodes):,} episodes, mean return {mean_return:.1f}", file=sys.stderr)


def _collect_episode(env: gym.Env, policy: Policy | None, rng: np.random.Generator) -> EpisodeBuffer:
    """Run one episode with actions sampled from `policy`, or uniform ones if it is None."""
    action_shape = env.action_space.shape
    seed = int(rng.integers(NUM_EPISODE_SEEDS))
    observations = [env.reset(seed=seed)[0]]
    steps = []
    done = False
    while not done:
        if policy:
            action = np.asarray(policy(observations[-1][None], rng.standard_normal((1, *action_shape))))[0]
        else:
            action = rng.uniform(-1, 1, action_shape).astype(np.float32)
        observation, reward, terminated, truncated, _ = env.step(action)
        observations.append(observation)
        steps.append((action, reward, terminated, truncated))
        done = terminated or truncated
    actions, rewards, terminations, truncations = map(np.array, zip(*steps, strict=True))
    return EpisodeBuffer(
        seed=seed,
        observations=np.array(observations),
        actions=actions,
        rewards=rewards,
        terminations=terminations,
        truncations=truncations,
    )


def _write_dataset(
    dataset_id: str, env: gym.Env, episodes: list[EpisodeBuffer], dataset_metadata: dict[str, str]
) -> None:
    """Write to a temporary directory and rename it, so that readers never see a partial dataset."""
    directory = get_dataset_directory(dataset_id)
    temporary_directory = directory.with_name(f".{directory.name}")
    with prepare_directory(directory.parent):
        for namespace in namespace_hierarchy(dataset_id.rpartition("/")[0]):
            if namespace not in list_local_namespaces():
                create_namespace(namespace)
        shutil.rmtree(temporary_directory, ignore_errors=True)
        temporary_directory.mkdir()
        storage = MinariStorage.new(
            temporary_directory / "data", env.observation_space, env.action_space, env.spec
        )
        storage.update_episodes(episodes)
        storage.update_metadata(dataset_metadata)
        temporary_directory.rename(directory)
