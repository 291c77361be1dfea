import envpool
import jax
import numpy as np
import pytest
from helpers import flatten_tree, make_smoke_config, train_to_end

from s2l.agents.replay import ObservationStats, ReplayBuffer, RunningMoments, Transitions
from s2l.agents.train_state import get_chain_params
from s2l.config.presets import resolve_job
from s2l.config.tasks import DMC_TASKS
from s2l.envs.control import make_control_envs
from s2l.training.compiling import MAX_PACKED_SIZE, PackedPyTree, jit
from s2l.training.control import ControlTrainer

# dm_control's own sizes, for the bodies to which envpool adds entries of zeros.
OBSERVATION_DIMS = {
    "dog-run": 223,
    "dog-fetch": 232,
    "humanoid-walk": 67,
    "humanoid-run_pure_state": 55,
    "cheetah-run": 17,
    "finger-spin": 9,
    "finger-turn_hard": 12,
    "fish-upright": 21,
    "quadruped-walk": 78,
    "quadruped-fetch": 90,
    "quadruped-escape": 101,
}


def collect_random_transitions(task, **settings):
    trainer = ControlTrainer(make_smoke_config(task, random_transitions=1000, eval_every=1000, **settings))
    train_to_end(trainer)
    return Transitions.from_rows(trainer.replay_buffer.rows, trainer.observation.shape[1])


@pytest.mark.parametrize("task", OBSERVATION_DIMS)
def test_unused_observation_keys_are_dropped_and_zero(task):
    envs = make_control_envs(task, [0], 1, 10)
    assert envs.reset().shape == (1, OBSERVATION_DIMS[task])
    entries = envs.vector_env.step(np.full((1, envs.action_dim), 0.1))[0]
    # envpool fills in the quadruped's `origin` for every task, but dm_control shows it only in `escape`.
    assert not any(entries[name].any() for name in envs.unused_keys if name != "origin")


def test_action_is_rescaled_and_repeated_with_summed_rewards():
    envs, reference_pool = (
        make_control_envs("quadruped-walk", [5], 2, 10),
        envpool.make_gymnasium("QuadrupedWalk-v1", seed=[5]),
    )
    envs.reset()
    reference_pool.reset()
    bounds = np.where(
        np.arange(envs.action_dim) % 2, reference_pool.action_space.high, reference_pool.action_space.low
    )
    assert (np.abs(bounds) != 1).any()
    rewards = envs.step(np.sign(bounds)[None])[1]
    assert rewards == pytest.approx(
        reference_pool.step(bounds[None])[1] + reference_pool.step(bounds[None])[1]
    )


def test_time_limits_bootstrap_and_no_transition_spans_episodes():
    before, after, _, rewards, terminated = collect_random_transitions("walker-walk")
    episode_starts = np.flatnonzero((before[1:] != after[:-1]).any(1)) + 1
    assert episode_starts.tolist() == list(range(30, 200, 30)) and not terminated.any()
    # An episode starts at rest, so a row that ended in a reset would end with no velocity.
    assert not before[episode_starts, -9:].any() and after[:, -9:].any(1).all()
    assert 0 < rewards.max() <= 2


def test_fall_terminates_episode():
    before, after, _, _, terminated = collect_random_transitions("Hopper-v5", episode_steps=1000)
    fallen = (after[:, 0] <= 0.7) | (np.abs(after[:, 1]) >= 0.2)
    np.testing.assert_array_equal(terminated, fallen)
    np.testing.assert_array_equal((before[1:] != after[:-1]).any(1), fallen[:-1])
    assert fallen.sum() > 3


def test_running_moments_match_numpy():
    data, moments = np.random.default_rng(0).normal(5, 3, (500, 4)), RunningMoments(4)
    for row in data:
        moments.update(row)
    np.testing.assert_allclose(moments.get_stats(), [data.mean(0), data.std(0)], 1e-5)


def test_replay_buffer_overwrites_oldest_rows_on_host_and_device():
    rng = np.random.default_rng(0)
    transitions = Transitions(*(rng.random(shape, np.float32) for shape in [(5, 3), (5, 3), (5, 2), 5, 5]))
    obs_stats = ObservationStats(np.full(3, 1, np.float32), np.full(3, 2, np.float32))
    for insert in (ReplayBuffer.insert, jit(ReplayBuffer.insert)):
        replay_buffer = ReplayBuffer.create(3, 3, 2)
        for index, row in enumerate(transitions.to_rows()):
            replay_buffer = insert(replay_buffer, index, row)
        batch = replay_buffer.get_batch(np.arange(3), obs_stats)
        expected = jax.tree.map(lambda column: column[[3, 4, 2]], transitions)
        np.testing.assert_allclose(batch[:2], (np.array(expected[:2]) - 1) / 2, atol=1e-7)
        np.testing.assert_array_equal(flatten_tree(batch[2:]), flatten_tree(expected[2:]))
    assert set(replay_buffer.sample_indices(rng, 2, 100)) == {0, 1}
    assert set(replay_buffer.sample_indices(rng, 5, 100)) == {0, 1, 2}


def test_packed_pytree_round_trip_preserves_bits():
    # As floats, these integers are denormal or NaN, which arithmetic would alter.
    tree = {
        "count": np.int32(3),
        "key": np.array([0x7F800001, 2**32 - 1], np.uint32),
        "layers": [
            np.arange(6, dtype=np.float32).reshape(2, 3),
            np.arange(MAX_PACKED_SIZE + 1, dtype=np.float32),
        ],
    }
    packed = jit(lambda tree: PackedPyTree.pack(tree.unpack()))(PackedPyTree.pack(tree))
    assert len(jax.tree.leaves(packed)) == 2
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), packed.unpack(), tree)


def test_update_count_and_state_are_independent_of_evaluation_interval():
    frequent, infrequent = (
        ControlTrainer(make_smoke_config("walker-walk", eval_every=every)) for every in (100, 400)
    )
    assert (len(train_to_end(frequent)), len(train_to_end(infrequent))) == (5, 2)
    assert frequent.agent_state.actor.opt_state[0].count == 2 * (200 - 40)
    np.testing.assert_array_equal(flatten_tree(frequent.agent_state), flatten_tree(infrequent.agent_state))
    np.testing.assert_array_equal(frequent.obs_moments.get_stats(), infrequent.obs_moments.get_stats())


@pytest.mark.slow
def test_every_dmc_task_steps():
    suite = {name for name, spec in envpool.registration.registry.specs.items() if "dmc" in spec[0]}
    assert len(suite) == len(DMC_TASKS)
    for task in DMC_TASKS:
        envs = make_control_envs(task, [0], 2, 4)
        assert np.isfinite(envs.evaluate_policy(lambda _, size=envs.action_dim: np.zeros((1, size)))).all(), (
            task
        )


@pytest.mark.slow
@pytest.mark.parametrize("task", ["dog-run", "humanoid-walk"])
@pytest.mark.parametrize("algorithm", ["sac", "ddpg"])
@pytest.mark.parametrize("optimiser", ["adamw", "kron"])
@pytest.mark.parametrize("method", ["base", "s2l4"])
def test_paper_size_agents_take_real_updates(task, algorithm, optimiser, method):
    agent = {"algorithm": algorithm, "optimiser": optimiser}
    short_run = {
        "steps": 18,
        "random_transitions": 8,
        "updates_per_interaction": 1,
        "eval_episodes": 1,
        "episode_steps": 10,
    }
    trainer = ControlTrainer(resolve_job(task, method, 0, "paper", **agent, **short_run).config)
    assert trainer.observation.shape == (1, OBSERVATION_DIMS[task])

    def flatten_networks():
        return [
            flatten_tree(params)
            for params in (
                trainer.agent_state.actor.params,
                *get_chain_params(trainer.agent_state.critics.online[0]).values(),
            )
        ]

    before = flatten_networks()
    assert np.isfinite(train_to_end(trainer)[-1]["loss"])
    assert len(before) == (5 if method == "s2l4" else 2) and before[1].size > 4_000_000
    assert all(
        np.isfinite(new).all() and (new != old).mean() > 0.5
        for new, old in zip(flatten_networks(), before, strict=True)
    )
