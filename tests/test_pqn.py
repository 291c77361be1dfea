import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    apply_dense,
    apply_layer_norm,
    copy_tree,
    flatten_tree,
    make_smoke_config,
    perturb_tree,
    train_to_end,
)

from s2l.agents.pqn import PQN, Samples
from s2l.agents.train_state import get_chain_params
from s2l.config.presets import METHODS, resolve_job
from s2l.config.sizes import count_parameters
from s2l.method.chain import get_learner_names
from s2l.networks.layers import LayerNorm
from s2l.optimisers.kron import kron
from s2l.training.atari import AtariTrainer, get_atari_steps

KEY = jax.random.PRNGKey(0)


def make_samples(config, rows=8):
    rng = np.random.default_rng(0)
    frames = rng.integers(256, size=(rows, config.frame, config.frame, 4), dtype=np.uint8)
    targets = rng.standard_normal((rows, len(config.discounts)), np.float32)
    return Samples(frames, rng.integers(6, size=rows), np.arange(rows) % 4 == 0, targets)


def compute_losses(params, agent, samples):
    return agent.compute_losses(agent.compute_q_values(params, samples.observations), samples)


def count_initialised_parameters(config):
    learners = jax.eval_shape(get_atari_steps(config).agent.init, KEY)
    return sum(leaf.size for leaf in jax.tree.leaves(get_chain_params(learners)))


def test_paper_network_has_reference_parameter_count():
    assert count_initialised_parameters(resolve_job("Pong", "base", 0, "paper").config) == 2_521_510


@pytest.mark.parametrize("method", ["base", "s2l4", "base-wide", "mdh4", "mdh4-wide"])
def test_closed_form_parameter_count_matches_network(method):
    config = resolve_job("Boxing", method, 0, "laptop").config
    assert count_parameters(config) == count_initialised_parameters(config)


@pytest.mark.parametrize("scale", ["smoke", "laptop", "paper"])
@pytest.mark.parametrize("size", [{}, {"width": 48, "blocks": 3}, {"width": 1024}])
def test_wide_methods_match_four_learners_at_any_size(scale, size):
    counts = {
        method: count_parameters(resolve_job("Alien", method, 0, scale, **size).config) for method in METHODS
    }
    for method in ("base-wide", "mdh4-wide"):
        assert counts[method] == pytest.approx(counts["s2l4"], rel=0.02)


def test_network_chain_matches_reference_formula():
    config = make_smoke_config("Pong", "s2l2", blocks=2, convolutions=[(3, 4, 2), (5, 3, 1)])
    agent, frames = PQN(config, 6), make_samples(config).observations
    params = perturb_tree(jax.jit(agent.chain.init)(KEY, frames)["params"])
    expected, sources = [], [0, 0]
    for learner in (params[name] for name in get_learner_names(2)):

        def normalised_dense(x, index, learner=learner):
            return apply_layer_norm(
                apply_dense(x, learner[f"Dense_{index}"]), learner[f"LayerNorm_{index + 2}"], 1e-5
            )

        x = frames / 255
        for index, (_, kernel, stride) in enumerate(config.convolutions):
            patches = np.lib.stride_tricks.sliding_window_view(x, (kernel, kernel), (1, 2))[
                :, ::stride, ::stride
            ]
            layer = learner[f"Conv_{index}"]
            x = np.einsum("bhwcij,ijco->bhwo", patches, layer["kernel"]) + layer["bias"]
            x = apply_layer_norm(x, learner[f"LayerNorm_{index}"], 1e-5).clip(0)
        h = g = normalised_dense(x.reshape(len(x), -1), 0)
        for block in range(2):
            own = h + normalised_dense(normalised_dense(h.clip(0), 2 * block + 1).clip(0), 2 * block + 2) + g
            h = sources[block] = own + sources[block]
        expected.append(apply_dense(normalised_dense(h, 5).clip(0), learner["head_0"]))
    np.testing.assert_allclose(jax.jit(agent.compute_q_values)(params, frames), expected, atol=1e-4)


def test_layer_norm_gradient_matches_flax_autodiff():
    x, weights = np.random.default_rng(0).standard_normal((2, 4, 3, 3, 5), np.float32)
    layer_norm, reference = (
        LayerNorm(1e-5, axes=3),
        nn.LayerNorm(1e-5, reduction_axes=(1, 2, 3), feature_axes=(1, 2, 3)),
    )
    variables = perturb_tree(layer_norm.init(KEY, x))

    def gradients(norm):
        return flatten_tree(
            jax.jit(jax.grad(lambda *inputs: (norm.apply(*inputs) * weights).sum(), (0, 1)))(variables, x)
        )

    np.testing.assert_allclose(gradients(layer_norm), gradients(reference), atol=1e-5)


@pytest.mark.parametrize(("method", "expected"), [("s2l4", np.eye(4)), ("s2l4-writable", np.tri(4))])
def test_loss_reaches_other_learners_only_when_writable(method, expected):
    config = make_smoke_config("Pong", method)
    agent = get_atari_steps(config).agent
    jacobian = jax.jit(jax.jacrev(compute_losses), static_argnums=1)(
        get_chain_params(agent.init(KEY)), agent, make_samples(config)
    )
    has_gradient = [
        [
            flatten_tree(jax.tree.map(lambda g, k=k: g[k], jacobian[name])).any()
            for name in get_learner_names(4)
        ]
        for k in range(4)
    ]
    np.testing.assert_array_equal(has_gradient, expected)


def test_loss_is_mean_over_transitions_and_ignores_fillers():
    config = make_smoke_config("Pong", "s2l2")
    agent, samples = get_atari_steps(config).agent, make_samples(config)
    params, gradients = get_chain_params(agent.init(KEY)), jax.jit(agent.compute_gradients)
    taken = np.asarray(jax.jit(agent.compute_q_values)(params, samples.observations))[
        :, np.arange(8), samples.actions
    ]
    before = gradients(params, samples)
    np.testing.assert_allclose(
        before[1], np.square(taken - samples.targets.T)[:, ~samples.fillers].mean(1), 1e-5
    )
    samples.observations[0], samples.actions[0], samples.targets[0] = 7, 5, 1e6
    after = gradients(params, samples)
    np.testing.assert_array_equal(after[1], before[1])
    for name, gradient in after[0].items():
        np.testing.assert_array_equal(flatten_tree(gradient.params), flatten_tree(before[0][name].params))


def test_clipping_is_per_learner():
    config = make_smoke_config("Pong", "s2l2", optimiser="radam")
    jitted, samples = get_atari_steps(config), make_samples(config, config.minibatch)
    samples.targets[:, 0] = 1e4
    learners = jitted.agent.init(KEY)
    gradients, _ = jax.jit(jitted.agent.compute_gradients)(get_chain_params(learners), samples)
    learners, _ = jitted.run_updates(learners, samples, np.arange(config.minibatch)[None])
    received = {
        name: flatten_tree(optax.tree.get(learner.opt_state, "mu")) / 0.1
        for name, learner in learners.items()
    }
    assert np.linalg.norm(flatten_tree(gradients["source_1"].params)) > 1000
    assert np.linalg.norm(received["source_1"]) == pytest.approx(10, rel=1e-4)
    np.testing.assert_allclose(received["behaviour"], flatten_tree(gradients["behaviour"].params), atol=1e-6)


@pytest.mark.parametrize("method", ["s2l2", "s2l2-writable"])
def test_whitening_factored_gradient_changes_no_update(method):
    config = make_smoke_config("Pong", method, minibatch=8, width=12, clip_norm=0.5)
    jitted, samples = get_atari_steps(config), make_samples(config, 64)
    plain = optax.chain(optax.clip_by_global_norm(0.5), kron(config.learning_rate, max_triangular=64))
    plain_update = jax.jit(plain.update)
    # From here every fourth step refits.
    learners = copy_tree(optax.tree.set(jitted.agent.init(KEY), count=jnp.int32(1700)))
    opt_state = learners["source_1"].opt_state
    whitened = optax.tree.get(opt_state, "whitened")
    assert [w.shape for w in whitened if w is not None] == [(1, 64, 12)]
    state = optax.EmptyState(), copy_tree(optax.tree.set(opt_state, whitened=(None,) * len(whitened)))
    for rows in np.arange(64).reshape(8, 8):
        before = flatten_tree(learners["source_1"].params)
        gradient = jitted.compute_gradients(get_chain_params(learners), samples, rows)[0]["source_1"].params
        assert np.linalg.norm(flatten_tree(gradient)) > 0.5
        expected, state = plain_update(gradient, state)
        learners, _ = jitted.run_updates(learners, samples, rows[None])
        np.testing.assert_allclose(
            flatten_tree(learners["source_1"].params), before + flatten_tree(expected), 1.2e-7, 1e-10
        )


def test_shared_trunk_starts_as_base_and_takes_mean_loss():
    config = make_smoke_config("Pong", "mdh4")
    agent, samples = get_atari_steps(config).agent, make_samples(config)
    params, base = (
        get_chain_params(agent.init(KEY)),
        get_chain_params(get_atari_steps(make_smoke_config("Pong")).agent.init(KEY)),
    )
    np.testing.assert_array_equal(
        flatten_tree({name: params["behaviour"][name] for name in base["behaviour"]}), flatten_tree(base)
    )
    mean_gradient = jax.jit(jax.grad(lambda params: compute_losses(params, agent, samples).mean()))(params)
    np.testing.assert_allclose(
        flatten_tree(jax.jit(agent.compute_gradients)(params, samples)[0]["behaviour"].params),
        flatten_tree(mean_gradient),
        atol=1e-6,
    )
    for head in range(4):
        params["behaviour"][f"head_{head}"]["bias"] = 100 * jnp.eye(6)[head]
    assert (jax.jit(agent.select_greedy_actions)(params, samples.observations)[0] == 0).all()


def test_behaviour_learner_without_transfer_equals_base():
    def train_behaviour_learner(method):
        trainer = AtariTrainer(
            make_smoke_config("Qbert", method, epsilon_end=1.0, steps=128, learning_rate=3e-3)
        )
        start = flatten_tree(trainer.agent_state["behaviour"].params)
        assert len(train_to_end(trainer)) == 2
        return start, flatten_tree(trainer.agent_state["behaviour"].params)

    (start, end), (chain_start, chain_end) = (
        train_behaviour_learner("base"),
        train_behaviour_learner("s2l4-no-transfer"),
    )
    np.testing.assert_array_equal(chain_start, start)
    np.testing.assert_allclose(chain_end, end, atol=1e-5)
    assert np.abs(train_behaviour_learner("s2l4")[1] - end).max() > 1e-4
