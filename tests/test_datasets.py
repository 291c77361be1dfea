import json
import shutil
import sys
import warnings
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer

import s2l
from s2l.config.presets import resolve_job
from s2l.config.tasks import LOCAL_DATASETS
from s2l.datasets.collection import collect_datasets, get_dataset_id, prepare_dataset
from s2l.datasets.loading import get_dataset_directory, load_dataset
from s2l.utils.errors import S2LError

OFFICIAL = "mujoco/hopper/medium-v0"
# Three episodes of random actions under an official id, written by minari 0.5.2 without reference scores.
SAMPLE_DIRECTORY = Path(__file__).parent / "data/written-by-minari-0.5.2"


@pytest.fixture(autouse=True)
def isolate_minari(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    monkeypatch.setattr(
        minari,
        "download_dataset",
        lambda name: shutil.copytree(SAMPLE_DIRECTORY, get_dataset_directory(name)),
    )


@pytest.fixture
def episodes_file():
    return get_dataset_directory(prepare_dataset(resolve_job(OFFICIAL).config)) / "data/main_data.hdf5"


def create_dataset(env, episodes, **options):
    with warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers("mine/trial-v0", episodes, env=env, **options)
    return "mine/trial-v0"


def make_episode(observations, actions):
    steps = len(actions)
    ends = np.arange(steps) == steps - 1
    return EpisodeBuffer(
        observations=observations,
        actions=actions,
        rewards=np.ones(steps),
        terminations=ends & False,
        truncations=ends,
    )


def test_official_layout_is_downloaded_once_and_trains_at_paper_size(workspace, monkeypatch):
    prepare_dataset(resolve_job(OFFICIAL).config)
    monkeypatch.setattr(minari, "download_dataset", lambda _: pytest.fail("downloaded twice"))
    assert minari.load_dataset(OFFICIAL).spec.minari_version == "0.5.2"
    with warnings.catch_warnings(action="error", category=UserWarning):
        record = s2l.train(
            OFFICIAL, "base", scale="paper", workspace=workspace.root, steps=2, eval_episodes=1
        )
    assert (record.outcome, record.config.width, record.config.recipe) == ("completed", 512, None)
    assert (
        record.curve["step"] == [0, 2]
        and record.provenance.dataset_hash == load_dataset(OFFICIAL).content_hash
    )


def test_rows_stay_within_episodes_and_only_terminations_are_masked(episodes_file):
    rows = iter(load_dataset(OFFICIAL).rows)
    with h5py.File(episodes_file) as file:
        assert [group["terminations"][-1] for group in file.values()] == [True, True, False]
        for group in file.values():
            for t in range(len(group["rewards"])):
                ends = [group["rewards"][t], group["terminations"][t]]
                expected = np.hstack([*group["observations"][t : t + 2], group["actions"][t], ends])
                np.testing.assert_allclose(next(rows), expected, atol=1e-6)
    assert next(rows, None) is None


def test_actions_are_rescaled_from_dataset_bounds(workspace):
    name = create_dataset("Pendulum-v1", [make_episode(np.eye(3, dtype=np.float32), np.float32([[-2], [1]]))])
    assert load_dataset(name).rows[:, 6].tolist() == [-1, 0.5]
    record = s2l.train(name, "base", scale="smoke", workspace=workspace.root, steps=20)
    assert record.outcome == "completed" and record.curve["return"][-1] < 0
    with h5py.File(get_dataset_directory(name) / "data/main_data.hdf5", "r+") as file:
        file["episode_0/rewards"][0] = 5
    with pytest.raises(S2LError, match="has changed since the run"):
        s2l.train(name, "base", scale="smoke", workspace=workspace.root, steps=20)


def test_failed_or_empty_download_raises_and_leaves_no_directory(monkeypatch):
    def fail(name):
        get_dataset_directory(name).mkdir(parents=True)
        raise ConnectionError("no route")

    for download, cause in (
        (fail, "no route"),
        (lambda name: get_dataset_directory(name).mkdir(), "was empty"),
    ):
        monkeypatch.setattr(minari, "download_dataset", download)
        with pytest.raises(S2LError, match=f"downloading it failed .*{cause}.*Check its id"):
            prepare_dataset(resolve_job(OFFICIAL).config)
        assert not get_dataset_directory(OFFICIAL).exists()


@pytest.mark.parametrize("corruption", ["truncated", "deleted", "no metadata"])
def test_corrupt_dataset_raises(episodes_file, corruption):
    if corruption == "truncated":
        episodes_file.write_bytes(episodes_file.read_bytes()[:9000])
    else:
        (episodes_file if corruption == "deleted" else episodes_file.with_name("metadata.json")).unlink()
    with pytest.raises(S2LError, match=r"missing, truncated or corrupt.*delete"):
        load_dataset(OFFICIAL)


def test_nan_error_names_episode(episodes_file):
    with h5py.File(episodes_file, "r+") as file:
        file["episode_1/rewards"][3] = np.nan
    with pytest.raises(S2LError, match="NaN or infinite values in episode 1"):
        load_dataset(OFFICIAL)


@pytest.mark.parametrize(
    ("env", "episodes", "message"),
    [
        ("Pendulum-v1", [], "is empty"),
        ("CartPole-v1", [make_episode(np.zeros((3, 4), np.float32), np.array([0, 1]))], "Discrete actions"),
        (
            "Pendulum-v1",
            [make_episode(np.zeros((2, 3), np.float32), np.zeros((2, 1)))],
            "2 observations for episode 0",
        ),
    ],
)
def test_unusable_dataset_raises(env, episodes, message):
    with pytest.raises(S2LError, match=message):
        load_dataset(create_dataset(env, episodes))


@pytest.mark.parametrize("declares_partial_space", [False, True])
def test_partial_observations_raise_error_with_both_sizes(declares_partial_space):
    episode = make_episode(np.zeros((3, 2), np.float32), np.zeros((2, 1), np.float32))
    space = gym.spaces.Box(-1, 1, (2,)) if declares_partial_space else None
    with pytest.raises(S2LError, match=r"^[^\n]*observations of size 2, but .* has size 3[^\n]*$"):
        load_dataset(create_dataset("Pendulum-v1", [episode], observation_space=space))


def test_arrow_format_without_pyarrow_raises_error_naming_it(episodes_file, monkeypatch):
    path = episodes_file.with_name("metadata.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"data_format": "arrow"}))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(S2LError, match=r"^[^\n]*pyarrow is not installed[^\n]*$"):
        load_dataset(OFFICIAL)


@pytest.mark.parametrize("task", ["MinAtar/Breakout-v1", "mujoco/hoper/medium-v0"])
def test_unknown_dataset_id_downloads_and_creates_nothing(task, workspace, monkeypatch):
    monkeypatch.setattr(minari, "download_dataset", lambda _: pytest.fail("tried a download"))
    with pytest.raises(S2LError, match=r"Unknown task.*Did you mean"):
        s2l.train(task, workspace=workspace.root)
    assert not workspace.root.exists()


def test_dataset_collected_by_edited_code_has_its_own_id(monkeypatch):
    names = ["s2l-local/hopper/random-v0"]
    with monkeypatch.context() as patch:
        patch.setenv("S2L_VARIANT", "edited-0123456789ab")
        (edited_id,) = collect_datasets(names, 20)
    (original_id,) = collect_datasets(names, 20)
    assert original_id != edited_id and {original_id, edited_id} == set(minari.list_local_datasets())
    config = resolve_job("s2l-local/hopper/medium-v0", "base", 0, "smoke").config
    assert get_dataset_id(config) == "s2l-local/hopper/medium-8fe3b64fcb16-v0"


def test_local_dataset_is_valid_minari_data_and_reproducible():
    (name,), (longer,) = (collect_datasets(["s2l-local/hopper/medium-v0"], steps) for steps in (100, 101))
    assert name != longer and name.startswith("s2l-local/") and name in minari.list_local_datasets()
    first = next(minari.load_dataset(name).iterate_episodes())
    env = gym.make("Hopper-v5")
    env.reset(seed=int(next(iter(minari.load_dataset(name).storage.get_episode_metadata([0])))["seed"]))
    np.testing.assert_array_equal([env.step(action)[0] for action in first.actions], first.observations[1:])
    before = load_dataset(name).content_hash
    shutil.rmtree(get_dataset_directory(name))
    assert load_dataset(*collect_datasets(["s2l-local/hopper/medium-v0"], 100)).content_hash == before


@pytest.mark.slow
def test_shipped_policies_improve_from_stage_to_stage():
    means = np.reshape(
        [load_dataset(name).episode_returns.mean() for name in collect_datasets(LOCAL_DATASETS, 4000)], (3, 3)
    )
    assert (np.diff(means) > 0).all(), means
