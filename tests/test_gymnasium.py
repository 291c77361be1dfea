"""Any Gymnasium id with suitable spaces is a control task."""

import gymnasium as gym
import numpy as np
import pytest
from helpers import make_smoke_config

from s2l.config.presets import resolve_job
from s2l.config.tasks import identify_task, is_envpool_task
from s2l.envs.control import make_control_envs
from s2l.training.control import ControlTrainer
from s2l.training.trainer import CheckpointMismatchError
from s2l.utils.errors import S2LError

UNIT_BOX = gym.spaces.Box(-1, 1, (1,))


class NoiseEnv(gym.Env):
    def __init__(self, observation_space=UNIT_BOX, action_space=UNIT_BOX, is_seeded=True):
        self.observation_space = observation_space
        self.action_space = action_space
        self.is_seeded = is_seeded

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed if self.is_seeded else None)
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.np_random.random(1, np.float32), 1.0, False, False, {}


@pytest.fixture
def register_env():
    def register(**kwargs):
        gym.register("lab/Noise-v0", NoiseEnv, kwargs=kwargs)
        return "lab/Noise-v0"

    yield register
    gym.registry.pop("lab/Noise-v0", None)


@pytest.mark.parametrize(
    "name", ["Pendulum-v1", "Ant-v5", "Hopper-v4", "phys2d/Pendulum-v0", "my_package.envs:lab/Pong-v0"]
)
def test_gymnasium_ids_keep_their_spelling(name):
    assert identify_task(name) == ("control", name)
    assert not is_envpool_task(name)
    config = resolve_job(name).config
    assert (config.twin_critics, config.action_repeat, config.episode_steps) == (True, 1, 0)


def test_other_names_keep_their_meaning():
    assert is_envpool_task(identify_task("Hopper-v5")[1])
    assert identify_task("lab/Unregistered-v0")[0] == "offline"
    with pytest.raises(S2LError, match="Did you mean 'Pendulum-v1'"):
        identify_task("Pendulm-v1")


@pytest.mark.parametrize(("episode_steps", "expected_length"), [(0, 200), (30, 30), (300, 300)])
def test_episodes_match_gymnasium(episode_steps, expected_length):
    reference = gym.make("Pendulum-v1", max_episode_steps=-1)
    reference.reset(seed=7)
    reference.reset()
    expected = sum(reference.step(np.float32([1.0]))[1] for _ in range(expected_length))
    envs = make_control_envs("Pendulum-v1", [3, 7], 1, episode_steps)
    returns = envs.evaluate_policy(lambda _: np.full((2, 1), 0.5))
    assert returns[1] == pytest.approx(expected)
    assert returns[0] != returns[1]


def test_env_without_time_limit_ends_and_actions_stay_in_bounds(register_env):
    low, high = np.float32([-0.3, 0.4])
    assert low + 2 * ((high - low) / 2) > high
    envs = make_control_envs(register_env(action_space=gym.spaces.Box(low, high, (1,))), [0], 1, 0)
    assert envs.evaluate_policy(lambda _: np.ones((1, 1))).tolist() == [1000]


@pytest.mark.parametrize(
    "spaces",
    [
        {"action_space": gym.spaces.Discrete(2)},
        {"action_space": gym.spaces.Box(0, np.inf, (1,))},
        {"action_space": gym.spaces.Box(0, 3, (1,), np.int32)},
        {"observation_space": gym.spaces.Box(0, 1, (8, 8))},
        {"observation_space": gym.spaces.Dict(position=UNIT_BOX)},
    ],
)
def test_other_spaces_point_to_the_example(spaces, register_env):
    with pytest.raises(S2LError, match=r"examples/cartpole\.py"):
        make_control_envs(register_env(**spaces), [0], 1, 0)


@pytest.mark.parametrize("name", ["missing_module:Point-v0", "json:Unregistered-v0"])
def test_an_id_that_gymnasium_lacks_names_the_remedy(name):
    with pytest.raises(S2LError, match="with a module that registers it"):
        make_control_envs(name, [0], 1, 0)


@pytest.mark.parametrize("is_seeded", [True, False])
def test_resuming_replays_exactly_or_is_refused(is_seeded, register_env):
    config = make_smoke_config(register_env(is_seeded=is_seeded), episode_steps=7)
    original = ControlTrainer(config)
    while original.step < 30:
        original.train_iteration()
    original.flush_episodes(lambda _: pytest.fail("any step may use the random generator"))
    resumed = ControlTrainer(config)
    if is_seeded:
        resumed.set_state(original.get_state(), original.step)
        np.testing.assert_array_equal(resumed.replay_buffer.rows, original.replay_buffer.rows)
    else:
        with pytest.raises(CheckpointMismatchError, match="not determined by its seed"):
            resumed.set_state(original.get_state(), original.step)
