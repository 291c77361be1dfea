"""A rule given as "module:function" trains in the shipped agents, and its source identifies the run."""

import shutil
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import flatten_tree, make_smoke_config

from s2l.agents.critics import Critics
from s2l.agents.pqn import PQN, LearnerGradient
from s2l.agents.replay import Transitions
from s2l.agents.train_state import TrainState, get_chain_params
from s2l.config.user_code import load_rule
from s2l.optimisers.kron import kron
from s2l.utils.errors import S2LError

GATE_PATH = Path(__file__).parents[1] / "examples/gate.py"
HALF_SOURCE = "def blend(own, source):\n    return own + 0.5 * source\n"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(GATE_PATH, tmp_path)


def resolve_rule(rule):
    return make_smoke_config("Pong", "s2l4", rule=rule).rule


def test_only_edits_of_the_code_change_the_identity():
    path = Path("blends.py")
    path.write_text(HALF_SOURCE)
    original = resolve_rule("blends:blend")
    path.write_text(f'"""A docstring."""\n# A comment.\n{HALF_SOURCE}')
    assert resolve_rule("blends:blend") == original
    path.write_text(f"{HALF_SOURCE}HELPER = 1\n")
    assert resolve_rule("blends:blend") != original
    path.unlink()
    assert resolve_rule(original) == original


def test_the_executed_source_is_the_hashed_one(monkeypatch):
    path = Path("stale_blends.py")
    path.write_text(HALF_SOURCE)
    with monkeypatch.context() as patch:
        patch.syspath_prepend(Path.cwd())
        imported = __import__("stale_blends")
    half = resolve_rule("stale_blends:blend")
    path.write_text(HALF_SOURCE.replace("0.5", "0.1"))
    with pytest.raises(S2LError, match="now has the hash"):
        load_rule(half)
    assert load_rule(resolve_rule("stale_blends:blend"))(0, 1) == 0.1
    assert imported.blend(0, 1) == 0.5
    del sys.modules["stale_blends"]


def test_resolving_executes_neither_the_module_nor_its_packages():
    Path("lab/ideas").mkdir(parents=True)
    Path("lab/__init__.py").write_text("raise RuntimeError")
    Path("lab/ideas/blends.py").write_text(f"{HALF_SOURCE}raise RuntimeError")
    assert resolve_rule("lab.ideas.blends:blend").startswith("lab.ideas.blends:blend@")


def test_a_notebook_finds_the_module_in_its_workspace(monkeypatch):
    expected = resolve_rule("gate:apply_gate")
    search_path = list(sys.path)
    Path("notebooks").mkdir()
    monkeypatch.chdir("notebooks")
    assert resolve_rule("gate:apply_gate") == expected
    assert sys.path == search_path


def test_one_learner_ignores_the_rule():
    assert make_smoke_config("Pong", "base", rule="gate:apply_gate") == make_smoke_config("Pong", "base")


@pytest.mark.parametrize(
    ("rule", "source", "message"),
    [
        (lambda own, source: own, "", "%%writefile"),
        ("__main__:blend", "", "%%writefile"),
        ("caped", "", "Did you mean 'capped'"),
        ("gate.py", "", "module:function"),
        ("missing_module:blend", "", "'missing_module' is not in"),
        ("gate:aply_gate", "", "Did you mean 'apply_gate'"),
        ("bad:apply_gate", "from gate import apply_gate", "does not define"),
        ("bad:blend", "def blend(:", "not valid Python"),
        ("bad:blend", "blend = 3", "must be a function"),
    ],
)
def test_bad_rules_name_the_cause(rule, source, message):
    Path("bad.py").write_text(source)
    with pytest.raises(S2LError, match=message):
        load_rule(resolve_rule(rule))


def test_gate_belongs_to_each_receiver_and_keeps_isolation():
    observations, actions = np.random.default_rng(0).standard_normal((2, 16, 3), np.float32)
    critics = Critics(make_smoke_config("cartpole-swingup", "s2l2", rule="gate:apply_gate"), 1)
    state = critics.init(jax.random.PRNGKey(0), observations, actions)
    params = get_chain_params(state.online[0])
    assert "transfer_rule" not in params["source_1"]

    base = Critics(make_smoke_config("cartpole-swingup"), 1).init(
        jax.random.PRNGKey(0), observations, actions
    )
    expected = base.target[0]["behaviour"]
    actual = {name: params["behaviour"][name] for name in expected}
    np.testing.assert_array_equal(flatten_tree(actual), flatten_tree(expected))

    batch = Transitions(observations, observations, actions, np.ones(16), np.zeros(16))
    targets = np.ones((2, 16), np.float32)
    gradients = jax.jit(jax.grad(lambda params: critics.compute_losses(params, batch, targets)[-1]))(params)
    assert not flatten_tree(gradients["source_1"]).any()

    updated = jax.jit(lambda state: critics.update_targets(critics.update_critics(state, batch, targets)[0]))(
        state
    )
    initial_gate = flatten_tree(params["behaviour"]["transfer_rule"])
    for chain_params in (get_chain_params(updated.online[0]), updated.target[0]):
        assert (flatten_tree(chain_params["behaviour"]["transfer_rule"]) != initial_gate).any()


def test_a_rule_kernel_of_the_factored_shape_gets_its_own_gradient():
    config = make_smoke_config("Qbert", minibatch=2, width=12)
    agent = PQN(config, 6)
    rng = np.random.default_rng(0)
    inputs, cotangents = (rng.standard_normal((2, size), np.float32) / 10 for size in (64, 12))
    gradients = {"Dense_0": inputs.T @ cotangents, "transfer_rule": np.full((64, 12), 0.01, np.float32)}
    params = jax.tree.map(jnp.zeros_like, gradients)
    with pytest.raises(S2LError, match=r"outer_shape=\(64, 12\)"):
        agent.optimiser.update(gradients, agent.optimiser.init(params), params)

    learner = TrainState(params, agent.optimiser.init(params))
    actual = agent.update_learner(learner, LearnerGradient(gradients, (inputs, cotangents))).params
    plain = kron(config.learning_rate, max_triangular=config.max_triangular)
    expected = TrainState(params, plain.init(params)).apply_gradients(plain, gradients).params
    np.testing.assert_array_equal(flatten_tree(actual), flatten_tree(expected))
