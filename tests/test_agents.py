"""Kept weights, loaded agents and `s2l evaluate`, on the real emulators."""

import importlib.util
import json
import os
import re
import shlex
import subprocess
import sys

import fake_records
import jax
import numpy as np
import pytest
import safetensors.numpy
from commands import ROOT, S2L, get_local_curves
from helpers import apply_dense, apply_layer_norm
from PIL import Image
from safetensors import safe_open

import s2l
from s2l import cli
from s2l.config.presets import resolve_job
from s2l.config.user_code import load_rule
from s2l.envs.atari import AtariEnvs
from s2l.records.workspace import Workspace
from s2l.sweep.disk import estimate_weights_bytes
from s2l.training import agent as agent_module
from s2l.training import domain_agents
from s2l.training.atari import get_atari_steps
from s2l.training.run import make_trainer, run_job
from s2l.training.weights import get_weights_path, write_weights
from s2l.utils.errors import S2LError
from s2l.utils.seeding import make_env_seeds

RUNS = {
    "atari": ("Qbert", "s2l4", 0, "smoke"),
    "control": ("cartpole-swingup", "s2l4", 0, "smoke"),
    "offline": ("s2l-local/hopper/random-v0", "base", 0, "smoke"),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("agents")


@pytest.fixture(scope="module")
def load(root):
    """Return a function that trains a domain's run once, and loads its agent from the file alone."""
    agents = {}

    def load_domain(domain):
        if domain not in agents:
            record = s2l.train(*RUNS[domain], workspace=root)
            agents[domain] = s2l.load_agent(get_weights_path(record.config, Workspace(root)))
            assert agents[domain].record == record
        return agents[domain]

    return load_domain


@pytest.fixture
def rewrite_file(load, root, tmp_path):
    """Return a function that copies a domain's weights with `edit(tensors, metadata)` applied."""

    def rewrite(domain, edit):
        with safe_open(get_weights_path(load(domain).config, Workspace(root)), "numpy") as file:
            tensors, metadata = file.get_tensors(), file.metadata()
        edit(tensors, metadata)
        safetensors.numpy.save_file(tensors, tmp_path / "edited.safetensors", metadata)
        return tmp_path / "edited.safetensors"

    return rewrite


@pytest.mark.parametrize("domain", ["control", "offline"])
def test_final_evaluation_is_reproduced_on_its_env_seeds(domain, load, monkeypatch):
    agent = load(domain)
    config = agent.config
    env_seeds = make_env_seeds(config.seed, "evaluation", config.eval_episodes, config.steps)
    monkeypatch.setattr(agent_module, "_make_episode_seeds", lambda *_: env_seeds)
    assert agent.evaluate(2).mean() == pytest.approx(agent.record.curve["return"][-1], rel=1e-4)


def test_atari_episodes_are_whole_games_with_unclipped_scores(load):
    trained = load("atari")
    config = trained.config.replace(episode_steps=27_000, epsilon_end=1.0)
    agent = type(trained)(trained.record.replace(config=config), trained.params, {})
    episode = agent.run_episode(seed=0)
    envs = AtariEnvs(config, make_env_seeds(0, "saved agent", 1))
    lost_lives = 0
    for observation, action in zip(episode.observations, episode.actions, strict=True):
        assert not envs.scores
        np.testing.assert_array_equal(observation, envs.observations[0])
        lost_lives += envs.step(action[None]).terminated[0]
    assert lost_lives > 1 and episode.rewards.max() > 1
    assert envs.scores == [episode.rewards.sum()] == agent.evaluate(1, seed=0).tolist()


def test_evaluation_in_several_batches_plays_the_same_episodes(load, monkeypatch):
    agent = load("offline")  # its episodes terminate at different steps
    expected = agent.evaluate(2)
    monkeypatch.setattr(agent_module, "MAX_PARALLEL_ENVS", 1)
    np.testing.assert_allclose(agent.evaluate(2), expected, rtol=1e-4)
    assert len({*expected, *agent.evaluate(2, seed=1)}) == 4


def test_atari_games_of_unequal_lengths_score_as_if_all_were_emulated_to_the_end(load):
    trained = load("atari")
    config = trained.config.replace(episode_steps=27_000, epsilon_end=1.0)
    agent = type(trained)(trained.record.replace(config=config), trained.params, {})
    env_seeds = make_env_seeds(0, "saved agent", 3)
    reference = AtariEnvs(config, env_seeds).pool
    is_running = np.ones(3, bool)
    lengths = np.zeros(3, int)
    observations = None
    for step in agent._iterate_steps(agent._start_episodes(env_seeds)):
        if observations is not None:
            np.testing.assert_array_equal(step.observations[is_running], observations[is_running])
        observations, *_, info = reference.step(step.actions.astype(np.int32))
        np.testing.assert_array_equal(step.rewards, info["reward"] * is_running)
        lengths += is_running
        is_running &= info["terminated"] == 0
    assert not is_running.any()
    assert len(set(lengths)) == 3


def test_episodes_of_any_length_share_one_compiled_shape(load):
    trained = load("control")
    agent = type(trained)(trained.record, trained.params, trained.metadata)
    observations = np.random.default_rng(0).standard_normal((300, *agent.observation_shape), np.float32)
    values = agent.compute_values(observations)
    assert values.shape == (4, 300)
    for start in (200, 260):
        np.testing.assert_allclose(agent.compute_values(observations[start:]), values[:, start:], atol=1e-5)
    assert agent._jitted_values._cache_size() == 1


def test_atari_values_match_the_trainer_and_features_follow_the_rule(load, monkeypatch):
    agent = load("atari")
    monkeypatch.setattr(agent_module, "MAX_BATCH_SIZE", 2)
    observations = np.random.default_rng(0).integers(256, size=(4, 4, 16, 16), dtype=np.uint8)
    expected = get_atari_steps(agent.config).apply_policy(agent.params, observations[2:])
    values = agent.compute_values(observations)
    assert values.shape == (4, 4, 6)
    np.testing.assert_allclose(values.max(-1)[:, 2:], expected.values, atol=1e-6)
    np.testing.assert_array_equal(agent.select_actions(observations)[2:], expected.greedy_actions)
    own, result = agent.compute_features(observations, kind="own"), agent.compute_features(observations)
    assert result.shape == (4, 1, 4, 32)
    np.testing.assert_allclose(result, own.cumsum(0), atol=1e-5)


def test_control_values_and_features_match_a_numpy_critic(load):
    trained = load("control")
    metadata = trained.metadata | {"action_low": [1.0], "action_high": [5.0]}
    agent = type(trained)(trained.record, trained.params, metadata)
    observations = trained.run_episode().observations[:1]
    unit_actions = trained.select_actions(observations)
    np.testing.assert_allclose(agent.select_actions(observations), 3 + 2 * unit_actions, rtol=1e-6)
    normalised = (observations - metadata["observation_mean"]) / metadata["observation_std"]
    features = 0
    for index, name in enumerate(["source_3", "source_2", "source_1", "behaviour"]):
        layers = jax.device_get(agent.params["critic_0"][name]["Simba_0"])
        x = apply_dense(np.hstack([normalised, unit_actions]), layers["Dense_0"])
        hidden = apply_dense(apply_layer_norm(x, layers["LayerNorm_0"], 1e-6), layers["Dense_1"])
        features = features + x + apply_dense(np.maximum(hidden, 0), layers["Dense_2"])
        values = apply_dense(apply_layer_norm(features, layers["LayerNorm_1"], 1e-6), layers["Dense_3"])
        np.testing.assert_allclose(agent.compute_features(observations)[index, 0], features, atol=1e-4)
        np.testing.assert_allclose(agent.compute_values(observations)[index], values[:, 0], atol=1e-4)


@pytest.mark.parametrize("domain", RUNS)
def test_video_shows_motion(domain, load, tmp_path):
    max_steps = 30 if domain == "atari" else 3
    video = Image.open(load(domain).record_video(tmp_path / "new/video.gif", max_steps=max_steps))
    assert 2 < video.n_frames <= max_steps + 1  # Pillow merges equal frames
    assert video.size == ((160, 210) if domain == "atari" else (480, 480))


@pytest.mark.slow
@pytest.mark.parametrize("domain", ["control", "offline"])
def test_video_without_egl_driver_names_the_library(domain, load, root, tmp_path):
    path = get_weights_path(load(domain).config, Workspace(root))
    command = [*S2L, "evaluate", path, "--episodes", "1", "--video", tmp_path / "video.gif"]
    environment = os.environ | {"__EGL_VENDOR_LIBRARY_FILENAMES": str(tmp_path / "absent.json")}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert re.search(r"^Error: Cannot render .*libegl-mesa0", result.stderr, re.M)


@pytest.mark.parametrize(
    ("domain", "call", "message"),
    [
        ("atari", lambda agent: agent.select_actions(np.zeros((4, 16, 16))), r"\[B, 4, 16, 16\].*\[None\]"),
        ("atari", lambda agent: agent.compute_values(np.zeros((1, 4, 16, 16)), [0]), "omit `actions`"),
        ("atari", lambda agent: agent.compute_features(np.zeros((1, 4, 16, 16)), kind="owm"), "'own'"),
        ("atari", lambda agent: agent.evaluate(0), "num_episodes=0"),
        ("atari", lambda agent: agent.evaluate(seed=-1), "seed=-1"),
        ("atari", lambda agent: agent.record_video("video.txt"), r"\.gif"),
        ("control", lambda agent: agent.compute_values(np.zeros((2, 5)), np.zeros((3, 1))), "not 3"),
        ("control", lambda agent: agent.select_actions(np.zeros((0, 5))), "B ≥ 1"),
    ],
)
def test_bad_arguments_are_explained(domain, call, message, load):
    with pytest.raises(S2LError, match=message):
        call(load(domain))


def test_mp4_is_written_or_names_its_library(load, tmp_path):
    path = tmp_path / "video.mp4"
    if importlib.util.find_spec("imageio_ffmpeg"):
        assert b"ftyp" in load("atari").record_video(path).read_bytes()[:16]
    else:
        with pytest.raises(S2LError, match="imageio-ffmpeg"):
            load("atari").record_video(path)


def test_bad_files_are_explained(rewrite_file, tmp_path):
    for edit, message in (
        (lambda _, metadata: metadata.update(s2l_format="2"), "format 2.*Upgrade"),
        (lambda _, metadata: metadata.pop("s2l_format"), "not an s2l agent"),
        (lambda tensors, _: tensors.popitem(), "do not match the networks"),
    ):
        path = rewrite_file("atari", edit)
        with pytest.raises(S2LError, match=message):
            s2l.load_agent(path)
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(S2LError, match="truncated"):
        s2l.load_agent(str(path))
    with pytest.raises(S2LError, match="Cannot read"):
        s2l.load_agent(tmp_path / "absent.safetensors")


def test_code_that_a_file_names_is_imported_only_if_trusted(rewrite_file, tmp_path, monkeypatch):
    (tmp_path / "own_hopper.py").write_text("from gymnasium.envs.mujoco.hopper_v5 import HopperEnv")
    monkeypatch.syspath_prepend(tmp_path)

    def rename_module(_, metadata):
        metadata["agent"] = metadata["agent"].replace("gymnasium.envs.mujoco.hopper_v5", "own_hopper")

    path = rewrite_file("offline", rename_module)
    with pytest.raises(S2LError, match=r"own_hopper:HopperEnv.*trust_code=True"):
        s2l.load_agent(path)
    assert "own_hopper" not in sys.modules
    s2l.load_agent(path, trust_code=True).evaluate(1)
    assert sys.modules.pop("own_hopper")


def test_own_rule_and_environment_load_by_argument_and_need_trust_by_path(workspace, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "agent_gate.py").write_text(
        "import pathlib, flax.linen as nn\n"
        "pathlib.Path('imported').touch()\n"
        "def apply_gate(own, source): return own + nn.sigmoid(nn.Dense(1)(own)) * source\n"
    )
    run = ("gymnasium.envs:Pendulum-v1", "s2l2", 0, "smoke")
    job = resolve_job(*run, rule="agent_gate:apply_gate")
    path = get_weights_path(job.config, workspace)
    write_weights(path, make_trainer(job.config, workspace), fake_records.make_record(job))
    (tmp_path / "imported").unlink()
    load_rule.cache_clear()
    with pytest.raises(S2LError, match=r"agent_gate:apply_gate.*gymnasium.envs:Pendulum-v1.*trust_code"):
        s2l.load_agent(path)
    assert not (tmp_path / "imported").exists()
    agent = s2l.load_agent(*run, workspace=workspace.root, rule="agent_gate:apply_gate")
    assert "transfer_rule" in agent.params["critic_0"]["behaviour"]
    assert agent.metadata["action_high"] == [2.0]
    episode = s2l.load_agent(path, trust_code=True).run_episode()
    assert agent.compute_values(episode.observations, episode.actions).shape == (2, len(episode.rewards))


def test_shipped_run_says_how_to_train_its_weights(workspace):
    workspace.root.mkdir()
    with pytest.raises(S2LError, match=r"ships without weights.*s2l evaluate Pong --train --method s2l4"):
        s2l.load_agent("Pong", workspace=workspace.root)
    assert not list(workspace.root.iterdir())


def test_suggested_command_trains_weights_without_second_record(tmp_path, capsys):
    workspace = Workspace(tmp_path / "a b's")
    settings = {"steps": np.int64(128), "discounts": (0.9, 0.95, 0.98, 0.99), "variant": "1"}
    job = resolve_job(*RUNS["atari"], **settings)
    workspace.add_record(fake_records.make_record(job))
    curves = get_local_curves(workspace)
    with pytest.raises(S2LError, match="has a record but no weights") as raised:
        s2l.load_agent(*RUNS["atari"], workspace=workspace.root, **settings)
    cli.main([*shlex.split(str(raised.value).partition("run: s2l")[2]), "--json", "--episodes", "2"])
    report = json.loads(capsys.readouterr().out)
    agent = s2l.load_agent(*RUNS["atari"], workspace=workspace.root, **settings)
    assert report["returns"] == agent.evaluate(2).tolist()
    assert get_local_curves(workspace) == curves


def test_callback_receives_each_row_and_unwritable_weights_lose_no_record(workspace, capsys):
    workspace.initialise()
    (workspace.root / "data/agents").touch()
    rows = []
    record = s2l.train(*RUNS["atari"], workspace=workspace.root, callback=rows.append)
    assert {name: [row[name] for row in rows] for name in rows[0]} == record.curve
    assert workspace.find(record.config).record == record
    assert "recorded without its weights" in capsys.readouterr().err
    with pytest.raises(S2LError, match="callback=1"):
        s2l.train(*RUNS["atari"], workspace=workspace.root, callback=1)


@pytest.mark.parametrize("keeps_weights", [True, False])
def test_sweep_states_disk_space_and_can_opt_out(keeps_weights, workspace, monkeypatch, capsys):
    monkeypatch.setattr("s2l.sweep.local.LocalExecutor.run", lambda _, jobs, to: run_job(jobs[-1], to))
    arguments = shlex.split("sweep atari57 --scale smoke --tasks Qbert --seeds 0 --workspace")
    cli.main([*arguments, str(workspace.root), *([] if keeps_weights else ["--no-weights"])])
    assert ("0.1 MiB in data/agents" in capsys.readouterr().out) == keeps_weights
    assert len(list(workspace.root.rglob("*.safetensors"))) == keeps_weights
    assert len(get_local_curves(workspace)) == 1


@pytest.mark.parametrize("task", ["Pong", "walker-walk", "mujoco/walker2d/medium-v0"])
def test_disk_estimate_matches_parameter_shapes(task):
    job = resolve_job(task, "s2l2", 0, "paper")
    vectors = {"observation_mean": 24, "observation_std": 24, "action_low": 6, "action_high": 6}
    metadata = {name: [1.0] * size for name, size in vectors.items()}
    agent = domain_agents.AGENT_CLASSES[job.config.domain](fake_records.make_record(job), {}, metadata)
    leaves = jax.tree.leaves(jax.eval_shape(agent.init_params, jax.random.PRNGKey(0)))
    actual_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)
    assert estimate_weights_bytes(job.config) == pytest.approx(actual_bytes, rel=0.01)


def test_documented_examples_run(root, monkeypatch):
    monkeypatch.chdir(root)
    monkeypatch.setenv("MPLBACKEND", "agg")
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/agents.md").read_text(), re.S | re.M)
    script, count = re.subn(r'"MsPacman", steps=50_000', '"Qbert", scale="smoke"', "\n".join(blocks))
    assert count == 2
    namespace = {}
    exec(script, namespace)
    assert len(namespace["axis"].lines) == 4
    assert (root / "mspacman.gif").is_file() and (root / "values.png").is_file()
