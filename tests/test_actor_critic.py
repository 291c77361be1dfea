"""SAC, DDPG and TD3+BC against a float64 NumPy chain of critics."""

from functools import cache

import jax
import numpy as np
import pytest
from helpers import apply_dense, apply_layer_norm, flatten_tree, make_smoke_config, perturb_tree
from scipy import stats

from s2l.agents.replay import Transitions
from s2l.agents.sac_ddpg import SacDdpgAgent
from s2l.agents.td3bc import TD3BC
from s2l.agents.train_state import get_chain_params
from s2l.method.chain import get_learner_names

RNG = np.random.default_rng(0)
BATCH = Transitions(
    observations=RNG.standard_normal((6, 3), np.float32),
    actions=RNG.uniform(-1, 1, (6, 2)).astype(np.float32),
    rewards=RNG.standard_normal(6, np.float32),
    terminated=np.array([0, 1, 0, 0, 1, 0], np.float32),
    next_observations=RNG.standard_normal((6, 3), np.float32),
)
NOISE = 2 * RNG.standard_normal((6, 2), np.float32)
AGENTS = ["sac", "ddpg", "td3bc"]


@cache
def make_agent(name):
    if name == "td3bc":
        agent = TD3BC(make_smoke_config("mujoco/hopper/medium-v0", "s2l4", blocks=2), 3, 2)
    else:
        task = "Hopper-v5" if name == "twin-sac" else "walker-walk"
        agent = SacDdpgAgent(
            make_smoke_config(task, "s2l4", blocks=2, algorithm=name.removeprefix("twin-")), 3, 2
        )
    state = agent.init(jax.random.PRNGKey(0))
    state = state._replace(critics=state.critics._replace(target=perturb_tree(state.critics.target)))
    if name == "td3bc":
        state = state._replace(target_actor=perturb_tree(state.target_actor))
    return agent, state


def compute_rms(x):
    return np.sqrt(np.mean(x**2, axis=1, keepdims=True))


def compute_chain_values(params, observations, actions, capped, factors=None, source_actions=None):
    """[K, B]. `factors` keeps the capped rule's factors from its first use; sources may see other actions."""
    values = []
    sources = None
    factors = {} if factors is None else factors
    for name in get_learner_names(4):
        learner = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), params[name]["Simba_0"])
        learner_actions = actions if name == "behaviour" or source_actions is None else source_actions
        x = apply_dense(np.hstack([observations, learner_actions]), learner["Dense_0"])
        activations = []
        for block in range(2):
            hidden = apply_dense(
                apply_layer_norm(x, learner[f"LayerNorm_{block}"], 1e-6), learner[f"Dense_{2 * block + 1}"]
            )
            x = x + apply_dense(hidden.clip(0), learner[f"Dense_{2 * block + 2}"])
            if sources:
                factor = np.minimum(1, compute_rms(x) / (compute_rms(sources[block]) + 1e-8)) if capped else 1
                x = x + factors.setdefault((name, block), factor) * sources[block]
            activations.append(x)
        values.append(
            apply_dense(apply_layer_norm(x, learner["LayerNorm_2"], 1e-6), learner["Dense_5"])[:, 0]
        )
        sources = activations
    return np.array(values)


@pytest.mark.parametrize("name", AGENTS)
def test_actor_gradient_matches_finite_differences_through_all_critics(name):
    agent, state = make_agent(name)
    is_offline = name == "td3bc"
    critics = get_chain_params(state.critics.online[0])
    factors = {}

    def policy(params):
        if is_offline:
            return agent.select_actions(params, BATCH.observations), np.zeros(6, np.float32)
        return agent.sample_actions(params, BATCH.observations, NOISE)

    (actions, log_probs), vjp_fn = jax.vjp(jax.jit(policy), state.actor.params)
    actions = np.asarray(actions, np.float64)
    size = np.abs(compute_chain_values(critics, BATCH.observations, actions, is_offline, factors)[-1]).mean()

    def compute_finite_differences(source_actions):
        def loss(perturbed_actions):
            value = compute_chain_values(
                critics, BATCH.observations, perturbed_actions, is_offline, factors, source_actions
            )[-1].mean()
            return (
                -2.5 * value / size + np.mean((perturbed_actions - BATCH.actions) ** 2)
                if is_offline
                else -value
            )

        perturbations = 1e-6 * np.eye(12).reshape(12, 6, 2)
        cotangents = np.array(
            [
                (loss(actions + perturbation) - loss(actions - perturbation)) / 2e-6
                for perturbation in perturbations
            ],
            np.float32,
        )
        return flatten_tree(vjp_fn((cotangents.reshape(6, 2), np.full_like(log_probs, 0.01 / 6))))

    if is_offline:
        actual = flatten_tree(jax.jit(jax.grad(agent.compute_actor_loss))(state.actor.params, state, BATCH))
        assert min(factor.min() for factor in factors.values()) < 0.9
    else:
        actual = flatten_tree(
            jax.jit(jax.grad(agent.compute_actor_loss, has_aux=True))(
                state.actor.params, state, BATCH, NOISE
            )[0]
        )
    assert np.linalg.norm(actual - compute_finite_differences(None)) < 1e-3 * np.linalg.norm(actual)
    assert np.linalg.norm(actual - compute_finite_differences(actions)) > 0.1 * np.linalg.norm(actual)


@pytest.mark.parametrize("name", AGENTS)
def test_actor_update_leaves_critics_unchanged(name):
    agent, state = make_agent(name)
    after = jax.jit(agent.update_actor)(state, BATCH, *([] if name == "td3bc" else [NOISE]))
    np.testing.assert_array_equal(flatten_tree(after.critics.online), flatten_tree(state.critics.online))
    assert (flatten_tree(after.actor.params) != flatten_tree(state.actor.params)).any()


@pytest.mark.parametrize("name", ["sac", "td3bc"])
def test_critic_losses_are_isolated(name):
    agent, state = make_agent(name)
    jacobian = jax.jit(jax.jacrev(agent.critics.compute_losses))(
        get_chain_params(state.critics.online[0]), BATCH, np.ones((4, 6))
    )
    for j, learner in enumerate(get_learner_names(4)):
        has_gradient = (
            sum(np.abs(leaf).reshape(4, -1).sum(1) for leaf in jax.tree.leaves(jacobian[learner])) != 0
        )
        np.testing.assert_array_equal(has_gradient, np.eye(4)[j])


@pytest.mark.parametrize("name", [*AGENTS, "twin-sac"])
def test_targets_match_reference_loop(name):
    agent, state = make_agent(name)
    if name == "td3bc":
        greedy = agent.select_actions(state.target_actor, BATCH.next_observations)
        actions, log_probs = np.clip(greedy + np.clip(0.2 * NOISE, -0.5, 0.5), -1, 1), np.zeros(6)
    else:
        actions, log_probs = jax.jit(agent.sample_actions)(state.actor.params, BATCH.next_observations, NOISE)
    twins = [
        compute_chain_values(twin, BATCH.next_observations, actions, name == "td3bc")
        for twin in state.critics.target
    ]
    assert len(twins) == (2 if name in ("td3bc", "twin-sac") else 1)
    targets = np.asarray(jax.jit(agent.compute_targets)(state, BATCH, NOISE))
    for k, discount in enumerate((0.9, 0.95, 0.98, 0.99)):
        for row in range(6):
            next_value = min(twin[k, row] for twin in twins) - 0.01 * float(log_probs[row])
            expected = BATCH.rewards[row] + (0 if BATCH.terminated[row] else discount * next_value)
            assert targets[k, row] == pytest.approx(expected, abs=1e-4)


def test_sac_policy_is_squashed_gaussian_and_temperature_follows_entropy():
    agent, state = make_agent("sac")
    mean, log_std_output = map(
        np.float64, agent.actor.apply({"params": state.actor.params}, BATCH.observations)
    )
    std = np.exp(-10 + 6 * (1 + np.tanh(log_std_output)))
    unsquashed = mean + std * NOISE
    expected = (stats.norm.logpdf(unsquashed, mean, std) + 2 * np.log(np.cosh(unsquashed))).sum(1)
    actions, log_probs = jax.jit(agent.sample_actions)(state.actor.params, BATCH.observations, NOISE)
    np.testing.assert_allclose(actions, np.tanh(unsquashed), atol=1e-5)
    np.testing.assert_allclose(log_probs, expected, atol=1e-3)
    change = (
        jax.jit(agent.update_actor)(state, BATCH, NOISE).log_temperature.params - state.log_temperature.params
    )
    assert change == pytest.approx(-1e-4 * np.sign(-expected.mean() + 1), rel=0.02)


def test_ddpg_noise_is_added_before_clipping():
    agent, state = make_agent("ddpg")
    greedy, noisy = (
        agent.sample_actions(state.actor.params, BATCH.observations, size * NOISE)[0] for size in (0, 3)
    )
    np.testing.assert_allclose(noisy, np.clip(greedy + 0.3 * NOISE, -1, 1), atol=1e-6)
    assert np.abs(noisy).max() == 1


def test_td3bc_updates_targets_only_with_actor():
    agent, state = make_agent("td3bc")
    first, _ = jax.jit(agent.update_critics)(state, BATCH, NOISE)
    second = jax.jit(agent.update_actor)(first, BATCH)

    def flatten_delayed_params(state):
        return flatten_tree((state.actor.params, state.target_actor, state.critics.target))

    np.testing.assert_array_equal(flatten_delayed_params(first), flatten_delayed_params(state))
    online = flatten_tree((second.actor.params, [get_chain_params(twin) for twin in second.critics.online]))
    expected = 0.995 * flatten_tree((state.target_actor, state.critics.target)) + 0.005 * online
    np.testing.assert_allclose(
        flatten_tree((second.target_actor, second.critics.target)), expected, atol=1e-6
    )
    assert (flatten_tree(second.actor.params) != flatten_tree(first.actor.params)).any()
