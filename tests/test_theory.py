import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from s2l.method import targets, theory
from s2l.method.theory import Check, SharedFeature


@pytest.fixture
def find_failed_checks(monkeypatch):
    """Provide a function that replaces `owner.name` and returns the names of the checks that then fail."""

    def patch_and_check(owner, name, replacement):
        monkeypatch.setattr(owner, name, replacement)
        theory._get_jitted_q_lambda.cache_clear()
        return {claim for claim, check in theory.checks().items() if not check.passed}

    yield patch_and_check
    theory._get_jitted_q_lambda.cache_clear()


def test_checks_pass_with_values_that_print_the_same_everywhere():
    expected = {"ratio": 21.1, "bound": 1.0, "identity": 0.0, "contraction": 1.0}
    assert repr(theory.checks()) == repr({name: Check(value, True) for name, value in expected.items()})


def test_formulas_on_a_closed_form_case():
    # γ = λ = ½: c₂ = ½·½ + ¼·½, and c₃ = ½·(½ + ¼·½) + ⅛·¼.
    assert theory.sensitivity([0.5], 0.5, 3).tolist() == [[0.5, 0.375, 0.34375]]
    assert theory.reach([0.5], 0.5, 3).tolist() == [[1, 1.25, 1.3125]]
    assert theory.measured_weights([0.5], 0.5, 3).tolist() == [[0.25, 0.0625, 0.03125]]
    assert SharedFeature([0.5], trace=0.5, steps=2).gains(2.0).tolist() == [2.5**2 / 0.625]


def test_random_changes_approach_the_bound_without_reaching_it():
    random_changes, _ = theory.measured_changes(theory.DISCOUNTS, trials=256)
    ratios = random_changes[:, -1].max(-1) / theory.sensitivity(theory.DISCOUNTS)[:, -1]
    assert ((ratios > 0.5) & (ratios < 1)).all()


@pytest.mark.parametrize("factor", [0.99, 1.01])
def test_a_return_with_the_wrong_discount_fails_the_bound(find_failed_checks, factor):
    original = targets.q_lambda
    assert find_failed_checks(targets, "q_lambda", lambda *a: original(*a[:4], a[4] * factor, a[5])) == {
        "bound"
    }


def test_a_return_that_ignores_each_learners_discount_fails_the_ratio(find_failed_checks):
    original = targets.q_lambda
    assert "ratio" in find_failed_checks(
        targets, "q_lambda", lambda *a: original(*a[:4], a[4] * 0 + 0.99, a[5])
    )


def test_a_wrong_sum_fails_the_identity(find_failed_checks):
    original = theory.reach
    assert find_failed_checks(theory, "reach", lambda *a: original(*a) * 1.000001) == {"identity"}


def test_an_update_that_ignores_detaching_fails_the_contraction(find_failed_checks):
    original = SharedFeature.update
    assert find_failed_checks(SharedFeature, "update", lambda _, *a: original(SharedFeature(), *a)) == {
        "contraction"
    }


def test_update_is_autodiffs_step_but_its_jacobian_is_not():
    model = SharedFeature(detached=1)
    step = 0.5
    reward = 0.05
    b, c = model._compute_coefficients(reward)

    def compute_loss(state):
        angles = jnp.where(jnp.arange(4) < 3, state[0], jax.lax.stop_gradient(state[0]))
        predictions = state[1:] * jnp.stack([jnp.cos(angles), jnp.sin(angles)])
        target = jax.lax.stop_gradient(jnp.array([[1.0], [0.0]]) * b + c * predictions)
        return jnp.square(predictions - target).sum() / 2

    state = np.random.default_rng(0).normal(size=5)
    expected = state - step * jax.jit(jax.grad(compute_loss))(state)
    np.testing.assert_allclose(model.update(state, step, reward), expected, atol=1e-5)

    diagonal = 1 - step * np.r_[(b**2 / (1 - c))[:3].sum(), 1 - c]
    np.testing.assert_allclose(model.compute_jacobian(step, reward), np.diag(diagonal), atol=1e-7)
    autodiff = np.eye(5) - step * jax.jit(jax.hessian(compute_loss))(model.compute_fixed_point(reward))
    assert np.abs(np.diag(autodiff) - diagonal).min() > 0.1


def test_detaching_the_longest_horizon_stabilises_an_unstable_step_size():
    shared, detached = SharedFeature(), SharedFeature(detached=1)
    assert shared.gains().argmax() == 3
    step = np.sqrt(shared.largest_step() * detached.largest_step())
    assert abs(shared.angles(step)[-1]) > 0.1
    assert abs(detached.angles(step)[-1]) < 1e-9


def test_a_head_can_diverge_while_the_angle_contracts():
    model = SharedFeature()
    assert abs(model.compute_jacobian(10.0, 0.01)[0, 0]) < 1
    assert not model.contracts(10.0, 0.01)


def test_importing_needs_no_jax():
    code = "import sys, s2l.method.theory; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
