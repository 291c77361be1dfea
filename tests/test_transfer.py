import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import apply_dense, flatten_tree

import s2l
from s2l.method.chain import get_learner_names

KEY = jax.random.PRNGKey(0)
INPUTS = np.random.default_rng(0).standard_normal((5, 3), np.float32)


def compute_reference_transfer(own, rule, cap=1.0):
    results = np.array(own, np.float64)
    for k in range(1, len(own)):
        for sample in range(own.shape[1]):
            source = results[k - 1, sample]
            ratio = np.sqrt(np.mean(own[k, sample] ** 2)) / (np.sqrt(np.mean(source**2)) + 1e-8)
            factor = {"add": 1, "last": 1, "none": 0, "matched": ratio, "capped": min(1, cap * ratio)}[rule]
            results[k, sample] += factor * source
    return results


class SmallNetwork(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            x = s2l.link(x + jnp.tanh(nn.Dense(3)(x)))
        return nn.Dense(2)(x)


class EncoderNetwork(nn.Module):
    def setup(self):
        self.encoder = SmallNetwork()
        self.head = nn.Dense(1)

    def encode(self, x, scale=1.0):
        return scale * self.encoder(x)

    def decode(self, features):
        return self.head(features)

    def __call__(self, x):
        return self.decode(self.encode(x))


def apply_gate(own, source):
    return own + nn.sigmoid(nn.Dense(own.shape[-1])(own)) * source


class ScalarGate(nn.Module):
    @nn.compact
    def __call__(self, own, source):
        return own + self.param("weight", nn.initializers.normal(1.0), ()) * source


@pytest.mark.parametrize("rule", ["add", "last", "matched", "capped", "none"])
@pytest.mark.parametrize("cap", [1.0, 0.3])
def test_each_rule_equals_the_float64_reference(rule, cap):
    rng = np.random.default_rng(1)
    own = rng.standard_normal((4, 6, 5)) * 10 ** rng.uniform(-1, 1, (4, 6, 1))
    np.testing.assert_allclose(
        s2l.transfer(own, rule, cap=cap), compute_reference_transfer(own, rule, cap), atol=1e-4
    )


def test_the_jacobian_is_the_identity_when_detached_and_triangular_when_writable():
    own = jnp.arange(1.0, 5.0)[:, None]
    for detach, expected in ((True, np.eye(4)), (False, np.tri(4))):
        np.testing.assert_array_equal(jax.jacrev(s2l.transfer)(own, "add", detach).squeeze(), expected)


def test_no_gradient_flows_through_the_scale_factor():
    jacobian = jax.jacrev(s2l.transfer)(jnp.array([[4.0], [1.0]]), "matched", False)
    np.testing.assert_allclose(jacobian.squeeze(), [[1, 0], [0.25, 1]], atol=1e-6)


@pytest.mark.parametrize("rule", ["add", "last", "matched", "capped", "none"])
def test_a_chain_transfers_at_each_link(rule):
    chain = s2l.Chain(SmallNetwork(), 3, rule)
    variables = chain.init(KEY, INPUTS)
    learners = [variables["params"][name] for name in get_learner_names(3)]
    hidden = np.stack([INPUTS] * 3)
    for depth in range(2):
        own = np.stack(
            [h + np.tanh(apply_dense(h, p[f"Dense_{depth}"])) for h, p in zip(hidden, learners, strict=True)]
        )
        hidden = own if (rule, depth) == ("last", 0) else compute_reference_transfer(own, rule)
    expected = [apply_dense(h, p["Dense_2"]) for h, p in zip(hidden, learners, strict=True)]
    np.testing.assert_allclose(chain.apply(variables, INPUTS), expected, atol=1e-5)


def test_cross_learner_gradients_are_exactly_zero_unless_writable():
    for detach, expected in ((True, np.eye(4)), (False, np.tri(4))):
        chain = s2l.Chain(SmallNetwork(), detach=detach)
        matrix = s2l.gradient_matrix(chain, chain.init(KEY, INPUTS), INPUTS)
        np.testing.assert_array_equal(matrix != 0, expected)


def test_chains_of_any_length_start_from_one_behaviour_learner():
    one, four = (s2l.Chain(SmallNetwork(), k).init(KEY, INPUTS)["params"] for k in (1, 4))
    np.testing.assert_array_equal(flatten_tree(one["behaviour"]), flatten_tree(four["behaviour"]))
    assert not np.array_equal(flatten_tree(four["behaviour"]), flatten_tree(four["source_1"]))


def test_a_link_outside_a_chain_does_nothing():
    s2l.Chain(SmallNetwork()).init(KEY, INPUTS)
    assert s2l.link(INPUTS) is INPUTS


def test_invalid_arguments_raise_errors_that_name_them():
    with pytest.raises(s2l.S2LError, match="Did you mean 'capped'"):
        s2l.transfer(INPUTS, "caped")
    with pytest.raises(s2l.S2LError, match="no transfer point"):
        s2l.Chain(nn.Dense(2)).init(KEY, INPUTS)
    with pytest.raises(s2l.S2LError, match=r"as in Chain\(Net\(\)\), not <class"):
        s2l.Chain(SmallNetwork).init(KEY, INPUTS)
    for learners in (0, (0.9, 0.99)):
        with pytest.raises(s2l.S2LError, match="count of at least one learner"):
            s2l.Chain(SmallNetwork(), learners).init(KEY, INPUTS)


def test_transfer_calls_a_rule_function_with_the_detached_source():
    def subtract_source(own, source):
        return own - 2 * source

    own = jnp.array([[1.0], [2.0], [4.0]])
    assert s2l.transfer(own, subtract_source).tolist() == [[1], [0], [4]]
    np.testing.assert_array_equal(jax.jacrev(s2l.transfer)(own, subtract_source).squeeze(), np.eye(3))
    jacobian = jax.jacrev(s2l.transfer)(own, subtract_source, False).squeeze()
    assert jacobian.tolist() == [[1, 0, 0], [-2, 1, 0], [4, -2, 1]]


@pytest.mark.parametrize("rule", [lambda own, source: None, lambda own, source: own.sum()])
def test_a_rule_must_return_the_shape_of_own(rule):
    with pytest.raises(s2l.S2LError, match=r"shape of `own`, \(3,\), but it returned"):
        s2l.transfer(INPUTS, rule)


def test_a_learned_gate_equals_the_reference_and_leaves_other_parameters_unchanged():
    chain = s2l.Chain(SmallNetwork(), 3, apply_gate)
    params = chain.init(KEY, INPUTS)["params"]
    learners = [params[name] for name in get_learner_names(3)]
    hidden = [INPUTS] * 3
    for depth in range(2):
        for k, learner in enumerate(learners):
            hidden[k] = hidden[k] + np.tanh(apply_dense(hidden[k], learner[f"Dense_{depth}"]))
            if k > 0:
                logits = apply_dense(hidden[k], learner["transfer_rule"][f"link_{depth}"]["Dense_0"])
                hidden[k] = hidden[k] + hidden[k - 1] / (1 + np.exp(-logits))
    expected = [apply_dense(h, learner["Dense_2"]) for h, learner in zip(hidden, learners, strict=True)]
    np.testing.assert_allclose(chain.apply({"params": params}, INPUTS), expected, atol=1e-5)

    gates = [gate for learner in learners[1:] for gate in learner.pop("transfer_rule").values()]
    assert len({flatten_tree(gate).tobytes() for gate in gates}) == 4
    ungated = chain.clone(rule="add").init(KEY, INPUTS)["params"]
    jax.tree.map(np.testing.assert_array_equal, params, ungated)


@pytest.mark.parametrize(
    ("network", "rule"), [(SmallNetwork(), apply_gate), (EncoderNetwork(), ScalarGate())]
)
def test_rule_parameters_are_trained_by_their_receiver_only(network, rule):
    chain = s2l.Chain(network, 3, rule)
    variables = chain.init(KEY, INPUTS)
    assert sorted(variables["params"]) == sorted(get_learner_names(3))
    np.testing.assert_array_equal(s2l.gradient_matrix(chain, variables, INPUTS) != 0, np.eye(3))
    writable = s2l.gradient_matrix(chain.clone(detach=False), variables, INPUTS)
    np.testing.assert_array_equal(writable != 0, np.tri(3))
    gradients = jax.jit(jax.grad(lambda variables: chain.apply(variables, INPUTS)[-1].sum()))(variables)
    assert flatten_tree(gradients["params"]["behaviour"]["transfer_rule"]).all()


def test_init_rule_params_completes_separately_initialised_learners():
    chain = s2l.Chain(SmallNetwork(), 2, apply_gate)
    network_params = SmallNetwork().init(KEY, INPUTS)["params"]
    rule_params = jax.jit(chain.init_rule_params)(KEY, INPUTS)
    params = {"source_1": network_params, "behaviour": network_params | rule_params}
    assert jax.tree.map(jnp.shape, params) == jax.tree.map(jnp.shape, chain.init(KEY, INPUTS)["params"])
    assert chain.apply({"params": params}, INPUTS).shape == (2, 5, 2)
    for rule in ("capped", jnp.maximum):
        assert chain.clone(rule=rule).init_rule_params(KEY, INPUTS) == {}


@pytest.mark.parametrize("rule", ["add", "last", "none"])
def test_intermediates_hold_the_activations_at_each_link(rule):
    chain = s2l.Chain(SmallNetwork(), 3, rule)
    variables = chain.init(KEY, INPUTS)
    assert list(variables) == ["params"]
    outputs, state = chain.apply(variables, INPUTS, mutable="intermediates")
    first, last = state["intermediates"]["links"]
    for activations, has_transfer in ((first, rule == "add"), (last, rule != "none")):
        assert activations.own.shape == (3, 5, 3)
        assert not activations.received[0].any()
        np.testing.assert_array_equal(activations.received[1:], has_transfer * activations.result[:-1])
        np.testing.assert_array_equal(activations.result, activations.own + activations.received)
    expected = apply_dense(last.result[-1], variables["params"]["behaviour"]["Dense_2"])
    np.testing.assert_allclose(outputs[-1], expected, atol=1e-6)


def test_apply_and_init_take_a_method_of_the_learner():
    chain = s2l.Chain(EncoderNetwork(), 2)
    params = chain.init(KEY, INPUTS)["params"]
    encoders = {name: learner["encoder"] for name, learner in params.items()}
    expected = s2l.Chain(SmallNetwork(), 2).apply({"params": encoders}, INPUTS)
    for method in ("encode", EncoderNetwork.encode, chain.learner.encode):
        features = chain.apply({"params": params}, INPUTS, scale=2.0, method=method)
        np.testing.assert_array_equal(features, 2 * expected)
    outputs = chain.apply({"params": params}, INPUTS, method=lambda chain, x: chain(x)[-1])
    np.testing.assert_array_equal(chain.apply({"params": params}, expected[-1], method="decode")[-1], outputs)
    assert list(chain.init(KEY, INPUTS, method="encode")["params"]["behaviour"]) == ["encoder"]
    with pytest.raises(s2l.S2LError, match="'encod' is not a method of EncoderNetwork"):
        chain.apply({"params": params}, INPUTS, method="encod")


def test_gradient_matrix_forwards_keyword_arguments():
    class StochasticNetwork(nn.Module):
        @nn.compact
        def __call__(self, x, *, train):
            x = nn.BatchNorm(use_running_average=not train)(nn.Dense(3)(x))
            return s2l.link(nn.Dropout(0.5, deterministic=not train)(x))

    chain = s2l.Chain(StochasticNetwork(), 2)
    variables = chain.init(KEY, INPUTS, train=False)
    matrix = s2l.gradient_matrix(
        chain, variables, INPUTS, train=True, rngs={"dropout": KEY}, mutable=["batch_stats"]
    )
    np.testing.assert_array_equal(matrix != 0, np.eye(2))


def make_linear_learner(weight):
    return lambda x, offset=0.0: s2l.link(weight * s2l.link(weight * x)) + offset


def test_apply_chain_runs_functions_with_one_rule_or_one_for_each_receiver():
    learners = [make_linear_learner(weight) for weight in (1.0, 2.0, 3.0)]
    # The first link gives 1, 3, 6. The second gives 1, 2·3 + 1, 3·6 + 7.
    assert s2l.apply_chain(learners, jnp.ones(()), offset=0.5).tolist() == [1.5, 7.5, 25.5]
    assert s2l.apply_chain(learners, jnp.ones(()), rule=["none", jnp.multiply]).tolist() == [1, 4, 72]


@pytest.mark.parametrize(
    ("learners", "options", "message"),
    [
        ([], {}, "non-empty list of functions"),
        (s2l.link, {}, "non-empty list of functions"),
        ([s2l.link, make_linear_learner(1.0)], {}, r"counts are \[1, 2\]"),
        ([s2l.link, lambda x: s2l.link(x[:1])], {}, r"equal shapes at a link, not \(5, 3\) and \(1, 3\)"),
        ([s2l.link] * 2, {"rule": ["add"] * 2}, "2 learners need 1 rules, not 2"),
    ],
)
def test_apply_chain_refuses_inconsistent_learners(learners, options, message):
    with pytest.raises(s2l.S2LError, match=message):
        s2l.apply_chain(learners, INPUTS, **options)
    assert s2l.link(INPUTS) is INPUTS


def make_scan(function):
    def body(carry, _):
        return function(carry), None

    return lambda x: jax.lax.scan(body, x, length=2)[0]


@pytest.mark.parametrize("transform", [jax.jit, jax.checkpoint, jax.vmap, make_scan])
def test_link_inside_a_jax_transformation_raises_even_if_its_trace_is_cached(transform):
    block = transform(lambda x: s2l.link(2 * x))

    def learner(x):
        return s2l.link(block(x))

    expected = learner(INPUTS)  # caches a trace in which `link` is the identity
    for wrap in (lambda function: function, jax.jit):
        with pytest.raises(s2l.S2LError, match="inside a JAX transformation"):
            wrap(lambda x: s2l.apply_chain([learner] * 2, x))(INPUTS)
    np.testing.assert_array_equal(learner(INPUTS), expected)


@pytest.mark.parametrize("transform", [nn.jit, nn.remat])
def test_link_inside_a_linen_transformation_raises(transform):
    with pytest.raises(s2l.S2LError, match="inside a JAX transformation"):
        s2l.Chain(transform(SmallNetwork)()).init(KEY, INPUTS)


@pytest.mark.parametrize("transform", [jax.jit, jax.checkpoint, jax.vmap])
def test_transformations_between_links_and_around_the_chain_keep_the_result(transform):
    block = transform(lambda x: 2 * x)
    learners = [lambda x: s2l.link(block(x))] * 2
    outputs = transform(lambda x: s2l.apply_chain(learners, x)[-1])(INPUTS)
    np.testing.assert_array_equal(outputs, 4 * INPUTS)
