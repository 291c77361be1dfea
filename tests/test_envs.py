"""The shortcuts that s2l takes with envpool change no observation or reward."""

import sys
import tempfile

import numpy as np
import pytest
from commands import run_command

from s2l.config.tasks import DMC_TASKS, GYM_TASKS
from s2l.envs.control import make_control_envs

# Each of these has its own textures, or randomises its model as well as its state at a reset.
QUICK_TASKS = (
    "dog-fetch",
    "fish-swim",
    "manipulator-insert_peg",
    "point_mass-hard",
    "walker-walk",
    "Hopper-v5",
)
TASKS = [
    pytest.param(task, marks=() if task in QUICK_TASKS else pytest.mark.slow)
    for task in (*DMC_TASKS, *GYM_TASKS.values())
]
EPISODE_STEPS = 40


def play_episode(envs, seed):
    """Return the bytes of every observation and reward of one episode with random actions."""
    rng = np.random.default_rng(seed)
    arrays = [envs.reset()]
    while True:
        result = envs.step(rng.uniform(-1, 1, (1, envs.action_dim)))
        arrays += result
        if result.done[0]:
            return b"".join(array.tobytes() for array in arrays)


@pytest.mark.parametrize("task", TASKS)
def test_episode_depends_on_reset_count_but_not_on_textures_or_earlier_steps(task):
    reference_envs = make_control_envs(task, [3], 1, EPISODE_STEPS)
    expected = [play_episode(reference_envs, seed) for seed in range(4)]
    envs = make_control_envs(task, [3], 1, EPISODE_STEPS, textures=False)
    assert play_episode(envs, 0) == expected[0]
    envs.reset()
    envs.reset()
    assert play_episode(envs, 3) == expected[3]


def test_untextured_envs_leave_no_temporary_files(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    envs = make_control_envs("cartpole-swingup", [0], 1, EPISODE_STEPS, textures=False)
    assert not list(tmp_path.glob("s2l-models-*"))
    assert np.isfinite(envs.reset()).all()


def test_skipping_unused_families_imports_no_others_and_no_matplotlib(tmp_path):
    program = """
import sys
from s2l.envs.control import make_control_envs
from s2l.envs.pool import make_pool, skip_unused_families
skip_unused_families()
make_pool("atari", "Pong-v5", [0]).reset()
for task in ("Hopper-v5", "cartpole-swingup"):
    make_control_envs(task, [0], 1, 10).reset()
print(*sys.modules)
"""
    modules = set(run_command(sys.executable, "-c", program, cwd=tmp_path).split())
    assert "envpool.atari" in modules
    assert not modules & {"envpool.jumanji", "envpool.box2d", "matplotlib"}
