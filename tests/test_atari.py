import envpool
import numpy as np
import pytest
from helpers import flatten_tree, make_smoke_config, train_to_end

from s2l.agents.train_state import get_chain_params
from s2l.config.presets import resolve_job
from s2l.config.tasks import load_atari_games
from s2l.envs.atari import AtariEnvs, stack_results
from s2l.training.atari import AtariTrainer
from s2l.utils.seeding import make_env_seeds


def run_random_actions(game, steps, episode_steps):
    """Step `AtariEnvs` and an unwrapped envpool with the same random actions."""
    envs = AtariEnvs(make_smoke_config(game, episode_steps=episode_steps), [3, 4])
    reference_pool = envpool.make_gymnasium(
        f"{game}-v5", num_envs=2, seed=[3, 4], episodic_life=True, max_episode_steps=episode_steps
    )
    reference_pool.reset()
    actions = np.random.default_rng(0).integers(
        load_atari_games()[game].num_actions, size=(steps, 2), dtype=np.int32
    )
    results = stack_results([envs.step(row) for row in actions])
    rows = [reference_pool.step(row)[1:] for row in actions]
    rewards, terminated, truncated = (np.array([row[index] for row in rows]) for index in range(3))
    return envs, results, rewards, terminated, truncated, np.array([row[3]["lives"] for row in rows])


def test_returns_do_not_leak_across_time_limit():
    envs, results, rewards, _, truncated, _ = run_random_actions("MsPacman", 400, 110)
    expected_scores, running = [], [0, 0]
    for step, env in np.ndindex(rewards.shape):
        running[env] += rewards[step, env]
        if truncated[step, env]:
            expected_scores.append(running[env])
            running[env] = 0
    assert envs.scores == expected_scores and len(expected_scores) == 6 and min(expected_scores) >= 10
    np.testing.assert_array_equal(results.rewards, np.sign(rewards))
    assert not results.terminated[truncated].any()


def test_lost_life_terminates_but_only_whole_games_are_scored():
    envs, results, _, terminated, _, lives = run_random_actions("Breakout", 500, 27_000)
    np.testing.assert_array_equal(results.terminated, terminated)
    np.testing.assert_array_equal(results.fillers[1:], terminated[:-1])
    assert 0 < len(envs.scores) == (terminated & (lives == 0)).sum() < terminated.sum() / 4


def test_filler_step_ignores_action():
    env_pair = [AtariEnvs(make_smoke_config("Breakout", frame=84, episode_steps=5), [1]) for _ in range(2)]
    for step in range(9):
        fillers = [
            envs.step(np.array([2 + index * (step == 5)])).fillers[0] for index, envs in enumerate(env_pair)
        ]
        assert fillers == [step == 5] * 2
    np.testing.assert_array_equal(env_pair[0].observations, env_pair[1].observations)


def test_filler_crosses_rollouts_and_truncation_bootstraps_from_last_frame():
    trainer = AtariTrainer(make_smoke_config("Pong", episode_steps=32))
    first, second = trainer.collect_rollout(0), trainer.collect_rollout(1)
    assert not first.fillers.any() and np.flatnonzero(second.fillers).tolist() == [0, 1]
    last_values = trainer.jitted.agent.select_greedy_actions(
        get_chain_params(trainer.agent_state), second.observations[:2]
    )[1]
    np.testing.assert_allclose(first.targets[-2:, 0], 0.99 * last_values[0], atol=1e-6)
    assert np.abs(last_values).min() > 1e-4


def test_adjacent_seeds_share_no_env_seed():
    assert not set(make_env_seeds(1, "envs", 128)) & set(make_env_seeds(2, "envs", 128))


def test_return_is_missing_until_first_game_ends_then_mean_of_recent_games():
    trainer = AtariTrainer(make_smoke_config("Qbert", episode_steps=100, log_games=3))
    rows = train_to_end(trainer)
    assert [row["return"] is None for row in rows] == [True] * 3 + [False] * 9
    assert rows[-1]["return"] == np.mean(trainer.envs.scores[-3:]) != np.mean(trainer.envs.scores)


def test_paper_log_and_epsilon_schedules():
    config = resolve_job("Pong", "base", 0, "paper").config
    assert config.rollouts == 610
    trainer = AtariTrainer(make_smoke_config("Pong", steps=610 * 64, log_points=50))
    assert sorted(trainer.config.log_schedule)[:3] == [12, 24, 37] and len(trainer.config.log_schedule) == 50
    for rollout, epsilon in ((0, 1.0), (30.5, 0.5025), (61, 0.005), (609, 0.005)):
        trainer.step = rollout * 64
        assert trainer.epsilon == pytest.approx(epsilon)


def test_paired_methods_explore_identically():
    base, chain = (AtariTrainer(make_smoke_config("Pong", method)) for method in ("base", "s2l4"))
    other_seed = AtariTrainer(make_smoke_config("Pong", seed=1))
    for trainer in (base, chain, other_seed):
        trainer.train_iteration()
    assert base.envs.checksum == chain.envs.checksum != other_seed.envs.checksum


@pytest.mark.slow
def test_all_57_games_take_a_training_step():
    assert len(load_atari_games()) == 57
    for game in sorted(load_atari_games(), key=lambda game: load_atari_games()[game].num_actions):
        trainer = AtariTrainer(make_smoke_config(game, steps=64))
        assert trainer.envs.pool.action_space.n == load_atari_games()[game].num_actions
        before = flatten_tree(get_chain_params(trainer.agent_state))
        assert np.isfinite(trainer.train_iteration()["loss"]), game
        assert (flatten_tree(get_chain_params(trainer.agent_state)) != before).any(), game
