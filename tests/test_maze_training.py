"""The maze trainer, against plain Python references, and its records in analysis."""

import signal

import imageio.v3 as iio
import jax
import numpy as np
import pytest
from fake_records import fill_workspace, make_record
from helpers import copy_tree, flatten_tree, make_smoke_config, train_to_end

from s2l.agents.pqn import PQN
from s2l.agents.train_state import get_chain_params
from s2l.analysis import metrics
from s2l.analysis.runs import Runs, load_runs
from s2l.config.presets import resolve_job
from s2l.config.sizes import count_parameters
from s2l.envs.maze import NUM_CELLS, OBSERVATIONS, compute_values, generate_maze
from s2l.records.record import serialise_record
from s2l.records.workspace import Workspace
from s2l.studies import build_run_groups
from s2l.training.maze import GREEDY, EnvState, MazeTrainer, get_maze_steps, run_policy, sample_noise
from s2l.training.run import load_agent, run_job
from s2l.utils.errors import RunInterruptedError


def make_trainer(method="base", seed=0, **overrides):
    return MazeTrainer(make_smoke_config("maze-3", method, seed, **overrides))


def compute_rms(array):
    return np.sqrt(np.square(array).reshape(len(array), -1).mean(1))


def test_env_steps_match_a_python_loop():
    maze = generate_maze("maze-3")
    rng = np.random.default_rng(0)
    policy = rng.integers(4, size=NUM_CELLS)
    noise = sample_noise(rng.random((4, 400, 16)), 0.8, maze, make_smoke_config("maze-3"))
    assert np.mean(noise.actions == GREEDY) == pytest.approx(0.2, abs=0.02)
    assert noise.timeouts.mean() == pytest.approx(1 / 50, abs=0.006)
    assert set(noise.starts.flat) == set(maze.starts)
    envs = EnvState(maze.starts[:16], np.zeros(16, bool))
    _, steps = jax.device_get(jax.jit(run_policy)(maze, policy, envs, noise))
    assert maze.rewards[steps.cells].any()
    for env, cell in enumerate(envs.cells):
        is_done = False
        for t in range(400):
            action = policy[cell] if noise.actions[t, env] == GREEDY else noise.actions[t, env]
            assert (steps.cells[t, env], steps.actions[t, env], steps.fillers[t, env]) == (
                cell,
                action,
                is_done,
            )
            if is_done:
                cell = noise.starts[t, env]
                is_done = False
            else:
                cell = maze.next_cells[cell, action]
                is_done = noise.timeouts[t, env] or maze.rewards[cell] > 0


def test_arms_share_their_noise_and_initial_behaviour_learner():
    base, s2l4, other_seed = make_trainer(), make_trainer("s2l4"), make_trainer(seed=1)
    for get_tree in (lambda t: (t.sample_inputs(3), t.envs), lambda t: t.agent_state["behaviour"]):
        assert np.array_equal(flatten_tree(get_tree(base)), flatten_tree(get_tree(s2l4)))
        assert not np.array_equal(flatten_tree(get_tree(base)), flatten_tree(get_tree(other_seed)))
    assert np.array_equal(flatten_tree(base.stratum), flatten_tree(other_seed.stratum))


def test_logging_settings_do_not_change_training():
    trainers = [
        make_trainer(steps=25_600, log_points=1),
        make_trainer(steps=25_600, log_points=7, log_values=True),
    ]
    assert [len(train_to_end(trainer)) for trainer in trainers] == [1, 7]
    assert np.array_equal(*(flatten_tree(trainer.agent_state) for trainer in trainers))


def test_mazes_seeds_lengths_and_discounts_share_compiled_steps():
    other = make_smoke_config("maze-7", "s2l4-all99", 5, steps=512)
    assert get_maze_steps(make_smoke_config("maze-3", "s2l4")) is get_maze_steps(other)


def test_diagnostics_match_direct_computation_on_the_stratum():
    trainer = make_trainer("s2l4", log_values=True)
    maze, config = trainer.maze, trainer.config
    cells, _, fillers = trainer.stratum
    chain = trainer.jitted.agent.chain
    apply = jax.jit(lambda params: chain.apply({"params": params}, OBSERVATIONS, mutable="intermediates"))

    def measure():
        q_values, sown = copy_tree(apply(get_chain_params(trainer.agent_state)))
        values = q_values[:, 0].max(-1)
        returns = [values[:, cells[-1]]]
        for t in reversed(range(len(fillers))):
            rewards = maze.rewards[cells[t + 1]]
            bootstrap = np.array(config.discounts)[:, None] * (
                0.35 * values[:, cells[t + 1]] + 0.65 * returns[0]
            )
            returns.insert(0, np.where(fillers[t], values[:, cells[t]], rewards + (rewards == 0) * bootstrap))
        return values, np.stack(returns[:-1], 1)[:, ~fillers], sown["intermediates"]["links"][0]

    _, old_targets, old_link = measure()
    row = trainer.train_iteration()
    values, targets, link = measure()
    optimal_values = [compute_values(maze, discount) for discount in config.discounts]
    expected = {
        "drift_raw_random": compute_rms(targets - old_targets),
        "feature_drift_raw": compute_rms((link.result - old_link.result)[:, cells[:-1][~fillers]]),
        "value_error": compute_rms((values - optimal_values)[:, maze.starts]),
        "own_share": 1 / (1 + (compute_rms(link.received) / compute_rms(link.own)) ** 2),
        "cell17_value": values[:, 17],
    }
    for name, column in expected.items():
        assert [row[f"{name}_{k}"] for k in range(4)] == pytest.approx(column, rel=6e-3), name


def test_base_learns_and_its_discount_sets_its_values():
    rows = train_to_end(MazeTrainer(resolve_job("maze-3").config))
    assert rows[0]["return"] < 0.5 and max(row["return"] for row in rows[-5:]) > 0.8
    short_rows = train_to_end(MazeTrainer(resolve_job("maze-3", discounts=(0.9,)).config))
    assert max(rows[-1]["value_error_0"], short_rows[-1]["value_error_0"]) < 0.15
    assert short_rows[-1]["value"] < rows[-1]["value"] - 0.1


@pytest.mark.parametrize("method", ["s2l4", "base-wide", "mdh4-wide"])
def test_parameter_count_is_exact_and_matches_s2l4(method):
    config = make_smoke_config("maze-3", method)
    params = get_chain_params(jax.eval_shape(PQN(config, 4).init, jax.random.PRNGKey(0)))
    count = sum(leaf.size for leaf in jax.tree.leaves(params))
    assert count == count_parameters(config)
    assert count == pytest.approx(count_parameters(make_smoke_config("maze-3", "s2l4")), rel=0.02)


@pytest.mark.parametrize("method", ["s2l4", "mdh4"])
def test_interrupted_run_ends_with_same_record(method, tmp_path):
    job = resolve_job("maze-3", method, 0, "smoke", log_points=20)
    expected = run_job(job, Workspace(tmp_path / "uninterrupted"))
    workspace = Workspace(tmp_path / "stopped")
    with pytest.raises(RunInterruptedError):
        run_job(
            job, workspace, lambda _, curve: len(curve["step"]) == 3 and signal.raise_signal(signal.SIGTERM)
        )
    logged = []
    assert run_job(job, workspace, lambda *_: logged.append(1)).curve == expected.curve
    assert len(logged) == 17
    assert expected.curve.keys() == make_record(job).curve.keys()
    assert len(serialise_record(expected)) < 12_000


def test_saved_agent_reproduces_its_record_and_follows_the_maze(tmp_path):
    agent = load_agent("maze-3", "s2l4", 0, "smoke", workspace=tmp_path, train=True, log_values=True)
    curve = agent.record.curve
    assert agent.evaluate(2) == pytest.approx([curve["return"][-1]] * 2)
    expected_values = [curve[f"cell17_value_{k}"][-1] for k in range(4)]
    assert agent.compute_values(OBSERVATIONS)[:, 17].max(-1) == pytest.approx(expected_values, rel=6e-3)
    assert agent.compute_features(OBSERVATIONS).shape == (4, 1, NUM_CELLS, 32)
    episode = agent.run_episode()
    cells = np.abs(episode.observations[:, None] - OBSERVATIONS).sum(-1).argmin(1)
    assert np.array_equal(generate_maze("maze-3").next_cells[cells, episode.actions][:-1], cells[1:])
    assert iio.imread(agent.record_video(tmp_path / "maze.gif", max_steps=3)).shape[-3:] == (178, 178, 3)


def test_non_finite_parameters_end_the_run_as_diverged():
    trainer = make_trainer(steps=25_600, log_points=1)
    trainer.agent_state = jax.tree.map(lambda x: x * np.nan if x.ndim else x, trainer.agent_state)
    assert np.isnan(trainer.train_iteration()["loss"]) and trainer.step < trainer.total_steps


def test_analysis_pairs_the_noise_floor_and_reads_the_diagnostics(tmp_path):
    workspace = fill_workspace(Workspace(tmp_path, fresh=True), "smoke", ["mazes"])
    runs = Runs("mazes", build_run_groups("mazes", "smoke"), workspace)
    assert runs.unit == "share of optimal value"
    assert len(runs.pair(metrics.ENDPOINT, contrasts=[("base-reseeded", "base")]).pairs) == 2
    assert len(runs.pair(metrics.drift("raw"), contrasts=[("s2l4", "s2l4-all99")]).pairs) == 2
    for table in (runs.table, load_runs(tmp_path, fresh=True)):
        assert table["value_error_0"].notna().all() and "cell0_value_0" not in table
