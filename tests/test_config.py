import pytest

from s2l.config import tasks
from s2l.config.presets import resolve_job
from s2l.config.schema import AtariConfig
from s2l.config.tasks import check_dataset_id, identify_task
from s2l.utils.errors import S2LError


def test_any_changed_setting_makes_a_new_run():
    config = resolve_job("Pong", "s2l4", rule="capped").config
    changes = {
        "variant": "mine",
        "discounts": (0.8, 0.99),
        "rule": "add",
        "optimiser": "radam",
        "matmul": "bfloat16",
        "convolutions": [(8, 4, 2)],
        "probe": True,
        "weight_decay": 0.1,
        "detach": False,
        "shared_trunk": True,
    }
    for name in AtariConfig.model_fields.keys() - {"domain", "protocol", "task", "seed"}:
        value = getattr(config, name)
        changed = changes[name] if name in changes else value * 2 if isinstance(value, int) else value / 2
        other = resolve_job("Pong", "s2l4", **{"rule": "capped", name: changed}).config
        assert other != config and other.content_hash != config.content_hash, name


def test_task_spellings_and_unused_settings_give_equal_configs():
    def make_config(task, method, **settings):
        return resolve_job(task, method, 0, "paper", **settings).config

    assert make_config("Pong", "s2l4", discounts=[0.9, 0.99], cap=3) == make_config(
        "Pong", "s2l2", rule="last"
    )
    assert make_config("Pong", "s2l2", blocks=2) != make_config("Pong", "s2l2", blocks=2, rule="last")
    assert make_config("Pong", "base", rule="matched", detach=False) == make_config("pong", "base")
    assert make_config("dog-run", "base", noise=0.3, max_triangular=5) == make_config("DogRun-v1", "base")


def test_learning_rate_size_and_rule_presets():
    assert resolve_job("Pong", "base", 0, "paper", optimiser="radam").config.learning_rate == pytest.approx(
        2.5e-4
    )
    config = resolve_job("dog-run", "s2l4", 0, "paper", optimiser="kron", size=[3, 2]).config
    assert (config.actor_blocks, config.actor_width, config.blocks, config.width) == (3, 256, 6, 1024)
    assert (config.learning_rate, config.rule) == (5e-5, "add")
    assert resolve_job("dog-run", "s2l2", 0, "smoke", rule="last", size=[2, 1]).config.rule == "last"
    assert resolve_job("mujoco/hopper/expert-v0", "s2l4").config.rule == "capped"


def test_spellings_of_a_game_identify_one_task():
    assert {identify_task(name) for name in ("ALE/MsPacman-v5", "ms_pacman", "MsPacmanNoFrameskip-v4")} == {
        ("atari", "MsPacman")
    }


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        (["Pongg"], {}, "Did you mean 'Pong'"),
        (["Hopper-v3"], {}, "Did you mean 'Hopper-v5'"),
        (["zzzzzz"], {}, "Give an Atari game"),
        (["s2l-local/hoper/medium-v0"], {}, "Did you mean 's2l-local/hopper/medium-v0'"),
        (["Pong", "s2l5"], {}, "Did you mean 's2l"),
        (["walker-walk", "mdh4"], {}, "Atari games and mazes only"),
        (["Pong", "base", 0, "lapto"], {}, "Did you mean 'laptop'"),
        (["Pong", "base", -1], {}, "seed=-1"),
        (["Pong"], {"widht": 3}, "Did you mean 'width'"),
        (["Pong"], {"discounts": [0.9, 1.0]}, "above 0 and below 1"),
        (["Pong"], {"discounts": [0.99, 0.9]}, r"use \[0.9, 0.99\]"),
        (["Pong"], {"minibatch": 100}, "use minibatch=128"),
        (["Pong"], {"steps": 10}, "at least 512"),
        (["Pong"], {"probe": True, "rollout": 24}, "probe.steps=2048 must be a multiple of rollout=24"),
        (["Pong"], {"frame": 8}, "too small"),
        (["Pong"], {"width": 10**9}, "less than or equal to 16384"),
        (["Pong"], {"learning_rate": float("nan")}, "finite"),
        (["dog-run"], {"size": 2}, "two integer multipliers"),
        (["dog-run"], {"optimiser": "adam"}, "Did you mean 'adamw'"),
    ],
)
def test_bad_settings_name_the_cause_and_the_remedy(arguments, settings, message):
    with pytest.raises(S2LError, match=message):
        resolve_job(*arguments, **settings)


@pytest.mark.parametrize(
    ("name", "suggestion"),
    [
        ("MinAtar/Breakout-v1", "Breakout"),
        ("mujoco/hoper/medium-v0", "mujoco/hopper/medium-v0"),
        ("mujoco/walker/expert-v0", "mujoco/walker2d/expert-v0"),
        ("MuJoCo/HalfCheetah/simple-v0", "mujoco/halfcheetah/simple-v0"),
        ("mujoco/hopper/medium-v2", "mujoco/hopper/medium-v0"),
        ("mujoco/hopper-medium-v0", "mujoco/hopper/medium-v0"),
    ],
)
def test_an_id_that_the_remote_cannot_have_is_an_unknown_task(name, suggestion, monkeypatch, tmp_path):
    monkeypatch.delenv("MINARI_REMOTE", raising=False)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    with pytest.raises(S2LError, match=f"Unknown task .* Did you mean '{suggestion}'"):
        check_dataset_id(name)
    (tmp_path / name).mkdir(parents=True)
    check_dataset_id(name)


def test_another_remote_may_have_any_namespace_but_no_misspelling(monkeypatch):
    monkeypatch.delenv("MINARI_REMOTE", raising=False)
    for name in ("mujoco/ant/medium-v0", "mujoco/humanoid/expert-v0", "D4RL/door/human-v2"):
        check_dataset_id(name)
    with pytest.raises(S2LError, match="MINARI_REMOTE"):
        check_dataset_id("lab/robot/teleop-v0")
    monkeypatch.setenv("MINARI_REMOTE", "hf://lab")
    check_dataset_id("lab/robot/teleop-v0")
    with pytest.raises(S2LError, match="Did you mean"):
        check_dataset_id("mujoco/hoper/medium-v0")


def test_the_repeated_minari_defaults_are_minaris(monkeypatch, tmp_path):
    from minari.storage import get_dataset_path, remotes

    monkeypatch.delenv("MINARI_DATASETS_PATH")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert get_dataset_path() == tmp_path / tasks.DEFAULT_DATASETS_PATH.removeprefix("~/")
    assert remotes.DEFAULT_REMOTE == tasks.DEFAULT_REMOTE
