"""Each rearrangement for speed against the plain computation that it replaces."""

import re
from itertools import islice

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from helpers import copy_tree, flatten_tree, make_smoke_config, perturb_tree

from s2l.agents.replay import ObservationStats, ReplayBuffer
from s2l.benchmark.workloads import make_trainer, set_kron_step
from s2l.networks import simba
from s2l.networks.layers import Conv
from s2l.optimisers.kron import advance_schedule, iterate_schedule, kron
from s2l.training.atari import _interleave_frames
from s2l.training.offline import JittedOfflineSteps, UpdateInputs

KEY = jax.random.PRNGKey(0)
DATASET = "mujoco/hopper/medium-v0"


def compute_output_and_gradients(module, variables, x):
    def loss_fn(variables, x):
        output = jax.numpy.asarray(module.apply(variables, x))
        return (output * np.cos(np.arange(output.size)).reshape(output.shape)).sum(), output

    return jax.jit(jax.grad(loss_fn, (0, 1), has_aux=True))(variables, x)


def assert_trees_close(actual, expected, tolerance=1e-5):
    """Compare each leaf relative to its largest entry."""
    for leaf, expected_leaf in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(leaf, expected_leaf, rtol=0, atol=tolerance * np.abs(expected_leaf).max())


@pytest.mark.parametrize(("size", "kernel_size", "stride"), [(20, 8, 4), (12, 6, 3), (13, 4, 2), (12, 3, 2)])
def test_convolution_matches_flax(size, kernel_size, stride):
    x = np.random.default_rng(0).standard_normal((2, size, size + stride, 3), np.float32)
    conv = Conv(5, kernel_size, stride, nn.initializers.orthogonal())
    reference = nn.Conv(5, (kernel_size, kernel_size), stride, "VALID", kernel_init=conv.kernel_init)
    variables = reference.init(KEY, x)
    np.testing.assert_array_equal(flatten_tree(conv.init(KEY, x)), flatten_tree(variables))
    variables = perturb_tree(variables)
    assert_trees_close(*(compute_output_and_gradients(module, variables, x) for module in (conv, reference)))


def test_interleaving_frames_moves_their_axis_last():
    frames = np.random.default_rng(0).integers(256, size=(3, 4, 5, 6), dtype=np.uint8)
    np.testing.assert_array_equal(
        jax.jit(_interleave_frames)(frames), np.moveaxis(frames, 1, -1), strict=True
    )


def test_low_rank_expansion_matches_plain_product(monkeypatch):
    x = 3 * np.random.default_rng(0).standard_normal((64, 5), np.float32)
    network = simba.Simba(32, 2, (3,))
    variables = perturb_tree(jax.jit(network.init)(KEY, x))
    assert simba._is_low_rank(x, network.width)
    actual = compute_output_and_gradients(network, variables, x)
    monkeypatch.setattr(simba, "MAX_LOW_RANK_COST", 0)
    assert_trees_close(actual, compute_output_and_gradients(network, variables, x))


def test_host_schedule_matches_compiled_schedule():
    def step(preconditioner_age, count):
        return advance_schedule(count, preconditioner_age)[::-1]

    _, expected = jax.lax.scan(step, np.int32(0), np.arange(5000, dtype=np.int32))
    params = np.ones(2, np.float32)
    assert list(islice(iterate_schedule(kron(1.0).init(params)), 5000)) == expected.tolist()
    assert next(iterate_schedule(optax.adam(1.0).init(params))) is None


def test_static_schedule_changes_no_kron_update():
    gradients = np.random.default_rng(0).standard_normal((12, 6, 4), np.float32)
    optimiser = kron(1.0)
    state = expected_state = optax.tree.set(optimiser.init(gradients[0]), count=np.int32(1700))
    schedule = list(islice(iterate_schedule(state), len(gradients)))
    assert set(schedule) == {False, True}
    for gradient, is_due in zip(gradients, schedule, strict=True):
        update, state = optimiser.update(gradient, state, is_due=is_due)
        expected_update, expected_state = optimiser.update(gradient, expected_state)
        assert_trees_close((update, state), (expected_update, expected_state))


@pytest.mark.parametrize(("actor_every", "first_update"), [(2, 0), (3, 4)])
def test_grouped_td3bc_updates_match_plain_loop(actor_every, first_update):
    config = make_smoke_config(DATASET, actor_every=actor_every)
    steps = JittedOfflineSteps(config, 3, 2)
    rng = np.random.default_rng(0)
    replay_buffer = ReplayBuffer(rng.random((50, 10), np.float32))
    obs_stats = ObservationStats(np.zeros(3, np.float32), np.ones(3, np.float32))
    inputs = UpdateInputs(rng.integers(50, size=(9, 8)), rng.standard_normal((9, 8, 2), np.float32))
    expected = steps.agent.init(KEY)
    state, all_metrics = steps.run_updates(
        copy_tree(expected), replay_buffer, obs_stats, inputs, first_update
    )
    update_critics, update_actor = jax.jit(steps.agent.update_critics), jax.jit(steps.agent.update_actor)
    losses = []
    for update_count, (indices, noise) in enumerate(zip(*inputs, strict=True), first_update + 1):
        batch = replay_buffer.get_batch(indices, obs_stats)
        expected, metrics = update_critics(expected, batch, noise)
        losses.append(metrics["loss"])
        if update_count % actor_every == 0:
            expected = update_actor(expected, batch)
    assert_trees_close(state, expected, 1e-3)
    np.testing.assert_allclose(flatten_tree([metrics["loss"] for metrics in all_metrics]), losses, 1e-5)


@pytest.mark.parametrize(
    ("task", "settings", "function_name"),
    [
        ("Qbert", {}, "update_learner"),
        ("cartpole-swingup", {"algorithm": "ddpg", "optimiser": "kron", "steps": 120}, "update_and_act"),
        (DATASET, {}, "scan_groups"),
    ],
)
def test_steady_state_update_has_no_data_dependent_control_flow(task, settings, function_name, monkeypatch):
    """A GPU waits for the host at each `while` or `cond`. A `scan` has a fixed length."""
    trainer = make_trainer(make_smoke_config(task, **settings))
    set_kron_step(trainer, 5000)
    function = getattr(trainer.jitted, function_name)
    programs = []

    def record_program(*args):
        programs.append(str(function.trace(*args).jaxpr))
        return function(*args)

    monkeypatch.setattr(trainer.jitted, function_name, record_program)
    while not programs:
        trainer.train_iteration()
    assert "dot_general" in programs[0]
    assert not re.search(r"\b(while|cond)\[", programs[0])
