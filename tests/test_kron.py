"""Kron against its formulas, written out one tensor at a time in float64."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from s2l.optimisers import triangular
from s2l.optimisers.kron import (
    _sample_noise,
    advance_schedule,
    drop_caches,
    kron,
    restore_caches,
    scale_by_kron,
)
from s2l.optimisers.stacking import group_by_shape, unstack_tree
from s2l.utils.errors import S2LError

# Two equal shapes, a convolution kernel, uncached and diagonal factors on either side, vectors, a scalar.
SHAPES = [(6, 4), (4,), (3, 2, 2, 5), (6, 4), (16, 2), (2, 16), (30, 4), (4, 30), (5, 1), (4,), ()]
SMALL_SHAPES = [(6, 4), (4,)]


def estimate_spectral_norm(s):
    scale = np.abs(s).max()
    n = s / scale
    x = n.T @ n[:, np.linalg.norm(n, axis=0).argmax()]
    return scale * np.linalg.norm(n @ x) / np.linalg.norm(x)


class ReferenceKron:
    """Kron for one tensor. A diagonal factor is a full matrix here, and a vector is a column."""

    def __init__(self, shape, max_triangular):
        self.is_matrix = len(shape) > 1
        self.m = np.zeros(shape).reshape(-1, shape[-1] if self.is_matrix else 1)
        self.factors = [np.eye(n) for n in self.m.shape]
        self.triangular = [self.is_matrix and 1 < n <= max_triangular for n in self.m.shape]

    def update_factors(self, m, v, should_balance):
        if should_balance and self.is_matrix:
            maxima = [np.abs(q).max() for q in self.factors]
            self.factors = [q * np.sqrt(np.prod(maxima)) / np.abs(q).max() for q in self.factors]
        left, right = self.factors
        a, b = left @ m @ right.T, np.linalg.inv(left).T @ v @ np.linalg.inv(right)
        for axis, (p, c) in enumerate([(a @ a.T, b @ b.T), (a.T @ a, b.T @ b)][: 1 + self.is_matrix]):
            if self.triangular[axis]:
                step = np.triu(p - c) / estimate_spectral_norm(p + c)
            else:
                step = np.diag(np.diag(p - c)) / np.diag(p + c).max()
            self.factors[axis] = self.factors[axis] - 0.1 * step @ self.factors[axis]

    def compute_direction(self, t, grad, probe=None, should_balance=False):
        self.m = 0.9 * self.m + 0.1 * grad.reshape(self.m.shape).astype(float)
        m = self.m / (1 - 0.9**t)
        if probe is not None:
            v = probe.reshape(m.shape).astype(float)
            m = m + np.sqrt(2.0**-23) * np.abs(m).mean() * v
            self.update_factors(m, v, should_balance)
        left, right = self.factors
        u = left.T @ (left @ m @ right.T) @ right
        return (u * min(1, 1.1 / (np.sqrt(np.mean(u**2)) + 1e-12))).reshape(grad.shape)


def make_random_tree(rng, shapes, scale=1.0):
    return [np.asarray(scale * rng.standard_normal(shape), np.float32) for shape in shapes]


def compute_relative_error(actual, expected):
    return np.linalg.norm(np.ravel(actual - expected)) / np.linalg.norm(np.ravel(expected))


@jax.jit
def sample_next_noise(state, template):
    """Return the next step's probes, and whether it would balance the factors."""
    probes, should_balance = _sample_noise(state.key, state.count, state.momenta)
    return unstack_tree(probes, template), should_balance


def compute_reference_schedule(steps):
    is_due, counter = [], 0
    for n in range(steps):
        counter += 1
        is_due.append(counter >= 1 / np.clip(np.exp(-0.001 * (n - 500)), 0.03, 1))
        counter *= not is_due[-1]
    return is_due


def assert_identical(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def assert_follows_formula(shapes, max_triangular, steps, outer_shape=None):
    """Compare every update and factor. Return the number of steps that balanced the factors."""
    rng = np.random.default_rng(0)
    params = make_random_tree(rng, shapes)
    optimiser = kron(
        lambda n: 1 / (2 + n),
        weight_decay=0.1,
        max_triangular=max_triangular,
        key=jax.random.PRNGKey(1),
        outer_shape=outer_shape,
    )
    state, update = optimiser.init(params), jax.jit(optimiser.update, donate_argnums=1)
    references = [ReferenceKron(shape, max_triangular) for shape in shapes]
    balance_count = 0
    for n, is_due in enumerate(compute_reference_schedule(steps)):
        # The first gradients are large enough for the RMS clipping to apply.
        grads = make_random_tree(rng, shapes, scale=10 if n < 20 else 1)
        outer = None
        if outer_shape:
            outer = make_random_tree(rng, [(3, length) for length in outer_shape])
            grads[shapes.index(outer_shape)] = outer[0].T @ outer[1]
        probes, should_balance = jax.device_get(sample_next_noise(state[0], grads))
        balance_count += is_due and should_balance
        updates, state = update(grads, state, params, outer=outer)
        for reference, g, v, p, u in zip(references, grads, probes, params, updates, strict=True):
            direction = reference.compute_direction(n + 1, g, v if is_due else None, should_balance)
            decay = 0.1 * p * (p.ndim > 1)
            error = np.linalg.norm(np.ravel(-(2 + n) * np.asarray(u) - decay - direction))
            assert error < 1e-4 * np.sqrt(p.size), (n, p.shape)
    # Balancing changes no update, so only the factors can show it.
    for stacked, indices in zip(state[0].factors, group_by_shape(params).values(), strict=True):
        for axis, stack in enumerate(stacked):
            for q, i in zip(np.asarray(stack), indices, strict=True):
                assert (
                    compute_relative_error(q if q.ndim == 2 else np.diag(q), references[i].factors[axis])
                    < 1e-4
                )
    return balance_count


def test_updates_follow_the_formula_on_and_between_preconditioner_updates():
    assert 1 <= assert_follows_formula(SHAPES, max_triangular=20, steps=560) <= 15


@pytest.mark.parametrize("outer_shape", [(12, 5), (16, 2), (30, 4), (6, 4)])
def test_factored_gradient_follows_the_formula(outer_shape):
    """With a cached, an uncached and a diagonal left factor, and a shape that two tensors have."""
    assert_follows_formula([outer_shape, (6, 4)], max_triangular=20, steps=560, outer_shape=outer_shape)


@pytest.mark.slow
def test_tiled_factors_follow_the_formula():
    assert_follows_formula([(2 * triangular.TILE_SIZE + 7, 160)], max_triangular=8192, steps=3)


@pytest.mark.parametrize("n", [12, 14])
def test_tiled_products_equal_matmul(monkeypatch, n):
    monkeypatch.setattr(triangular, "TILE_SIZE", 4)
    p, q, x = make_random_tree(np.random.default_rng(0), [(2, n, n), (2, n, n), (2, n, 7)])
    p, q = np.triu(p), np.triu(q)

    def compute_products(p, q, x):
        return (
            triangular.multiply_dense(q, x),
            triangular.multiply_triangular(p, q),
            triangular.compute_gram(q),
            triangular.compute_row_gram(x),
        )

    for actual, expected in zip(
        jax.jit(compute_products)(p, q, x), (q @ x, p @ q, q.mT @ q, x @ x.mT), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_preconditioner_schedule_matches_reference():
    def step(preconditioner_age, count):
        return advance_schedule(count, preconditioner_age)[::-1]

    is_due = np.asarray(jax.lax.scan(step, jnp.int32(0), jnp.arange(5000))[1])
    assert is_due.tolist() == compute_reference_schedule(5000)
    assert is_due[:501].all() and not is_due[501]
    assert set(np.diff(np.flatnonzero(is_due[4010:]))) == {34}


@jax.jit
def apply_gradients(state, grads):
    """Return the state and updates after a sequence of gradients."""
    return jax.lax.scan(lambda state, g: kron(1.0).update(g, state)[::-1], state, grads)


def run_small_problem(seed=0, scale=1.0):
    grads = make_random_tree(np.random.default_rng(0), [(600, *shape) for shape in SMALL_SHAPES], scale)
    state = jax.jit(lambda key: kron(1.0, key=key).init([g[0] for g in grads]))(jax.random.PRNGKey(seed))
    return *apply_gradients(state, grads), grads


def test_the_seed_is_data_in_the_state():
    first, again, other = (run_small_problem(seed)[1] for seed in (1, 1, 2))
    assert_identical(first, again)
    assert compute_relative_error(first[0], other[0]) > 0.01


@pytest.mark.parametrize("scale", [0.0, 1e-6, 1e12])
def test_extreme_gradients_give_finite_clipped_updates(scale):
    state, updates, _ = run_small_problem(scale=scale)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))
    for u in updates:
        rms = np.sqrt(np.square(u).reshape(600, -1).mean(1))
        assert rms.max() <= 1.1001
        assert rms[-100:].mean() == pytest.approx(0.9 * (scale > 0), abs=0.2)


def test_a_restored_state_continues_exactly():
    state, _, grads = run_small_problem()
    tree = {"learners": [(optax.EmptyState(), state)], "step": np.int32(3)}
    saved = jax.device_get(drop_caches(tree))
    assert len(jax.tree.leaves(saved)) == len(jax.tree.leaves(tree)) - 2
    restored = restore_caches(saved)
    assert_identical(restored, tree)
    assert_identical(apply_gradients(restored["learners"][0][1], grads), apply_gradients(state, grads))


@pytest.mark.slow
def test_large_caches_are_restored_exactly_and_not_copied_between_preconditioner_updates():
    shapes = [(3136, 512), (512, 512), (512, 512), (81, 64), (128, 6)]
    grads = make_random_tree(np.random.default_rng(0), shapes)
    state = kron(1.0).init(grads)
    assert_identical(restore_caches(drop_caches(state)), state)
    update = jax.jit(kron(1.0).update, donate_argnums=1).lower(grads, state).compile()
    for _ in range(2):
        _, state = update(grads, state)
    assert_identical(restore_caches(jax.device_get(drop_caches(state))), state)

    # The entry computation is what runs on every step.
    entry = update.as_text().split("\nENTRY ")[1].splitlines()
    large = [line for line in entry if re.search(r"= f32\[(1,)?3136,3136\]", line)]
    assert large and not [line for line in large if re.search(r" (copy|fusion)\(", line)]


def test_donating_the_state_keeps_the_callers_key():
    key, grads = jax.random.PRNGKey(3), make_random_tree(np.random.default_rng(0), SMALL_SHAPES)
    state = kron(1.0, key=key).init(grads)
    jax.jit(lambda state: jax.tree.map(lambda x: x + 1, state), donate_argnums=0)(state)
    assert state[0].key.is_deleted() and not key.is_deleted()


def test_missing_arguments_raise_errors_with_remedy():
    grads = make_random_tree(np.random.default_rng(0), SMALL_SHAPES)
    state = kron(1.0).init(grads)
    with pytest.raises(S2LError, match="needs the parameters"):
        kron(1.0, weight_decay=0.1).update(grads, state)
    with pytest.raises(S2LError, match=r"pass outer=\(X, D\)"):
        kron(1.0, outer_shape=SMALL_SHAPES[0]).update(grads, state)
    with pytest.raises(S2LError, match="restore_caches"):
        kron(1.0).update(grads, drop_caches(state))


@pytest.mark.parametrize("nonzero_steps", [0, 50])
def test_updates_are_finite_and_resume_after_a_long_run_of_zero_gradients(nonzero_steps):
    shapes = [(6, 4), (4,), (30, 4), (6, 4)]  # the last tensor is a control, whose gradient is never zero
    resume_step = 6007  # not a step that updates the preconditioner
    grads = make_random_tree(np.random.default_rng(0), [(resume_step + 100, *shape) for shape in shapes], 1e3)
    for gradient in grads[:-1]:
        gradient[nonzero_steps:resume_step] = 0
    state, updates = apply_gradients(kron(1.0).init([gradient[0] for gradient in grads]), grads)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((state, updates)))
    for update in updates:
        rms = np.sqrt(np.square(update).reshape(len(update), -1).mean(1))
        assert rms.max() <= 1.1001
        assert rms[resume_step:].min() > 0.01
    assert not any(update[resume_step - 1].any() for update in updates[:-1])


def test_a_tensor_with_zero_momentum_keeps_its_factors():
    grads = make_random_tree(np.random.default_rng(0), [(2, 6, 4), (2, 6, 4)])
    grads[0] *= 0
    (state, *_), _ = apply_gradients(kron(1.0).init([gradient[0] for gradient in grads]), grads)
    for unchanged, updated in state.factors[0]:
        np.testing.assert_array_equal(unchanged, np.eye(len(unchanged)))
        assert np.abs(updated - unchanged).max() > 0.01


def compute_updates(optimiser, params, step_count=3):
    """Return the updates of a jitted loop in which the gradient equals `params`."""

    def step(state, _):
        updates, state = optimiser.update(params, state, params)
        return state, updates

    return jax.jit(lambda: jax.lax.scan(step, optimiser.init(params), length=step_count)[1])()


def test_updates_are_the_same_under_x64(monkeypatch):
    monkeypatch.setattr(triangular, "TILE_SIZE", 3)  # so that the axis of length 7 is tiled
    params = make_random_tree(np.random.default_rng(0), [(7, 3), (3,)])
    optimiser = kron(0.1, weight_decay=0.1)
    expected = compute_updates(optimiser, params, 20)
    with jax.enable_x64():
        assert_identical(compute_updates(optimiser, params, 20), expected)
        updates = compute_updates(optimiser, [param.astype(np.float64) for param in params], 20)
    for update, expected_update in zip(updates, expected, strict=True):
        assert update.dtype == np.float64
        np.testing.assert_allclose(np.asarray(update), expected_update, atol=1e-6)


def test_inject_hyperparams_gives_the_same_updates():
    params = make_random_tree(np.random.default_rng(0), SMALL_SHAPES)
    schedule = optax.linear_schedule(0.1, 0.01, 3)
    expected = compute_updates(kron(schedule, weight_decay=0.1), params)
    updates = compute_updates(optax.inject_hyperparams(kron)(schedule, weight_decay=0.1), params)
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-7), updates, expected)

    optimiser = optax.inject_hyperparams(kron)(0.1, max_triangular=5)
    assert [q.shape for q in optimiser.init(params).inner_state[0].factors[0]] == [(1, 6), (1, 4, 4)]
    with pytest.raises(S2LError, match='static_args="max_triangular"'):
        jax.jit(optimiser.init)(params)


def test_kron_is_scale_by_kron_times_the_negative_learning_rate():
    params = make_random_tree(np.random.default_rng(0), SMALL_SHAPES)
    direction, _ = scale_by_kron().update(params, scale_by_kron().init(params))
    updates, _ = kron(0.5).update(params, kron(0.5).init(params))
    assert_identical(updates, optax.tree.scale(-0.5, direction))


@pytest.mark.parametrize(
    "params",
    [
        {},
        np.zeros((0, 3), np.float32),
        {"none": None, "masked": optax.MaskedNode(), "float": 2.0, "empty": np.ones((2, 0), np.float32)},
        [jnp.ones((2, 2), jnp.bfloat16), jnp.ones(2, jnp.float16)],
    ],
)
def test_updates_have_the_structure_shapes_and_dtypes_of_adamws(params):
    def apply_update(optimiser):
        updates, _ = optimiser.update(params, optimiser.init(params), params)
        return updates

    def get_types(tree):
        return jax.tree.map(lambda leaf: (jnp.shape(leaf), jnp.result_type(leaf)), tree)

    updates = apply_update(kron(0.1, weight_decay=0.1))
    assert get_types(updates) == get_types(apply_update(optax.adamw(0.1, eps=1e-3)))
    assert all((leaf < 0).all() for leaf in jax.tree.leaves(updates))


@pytest.mark.parametrize("leaf", [np.ones(2, np.complex64), np.arange(2), True, "relu", jnp.tanh])
def test_a_leaf_that_is_not_real_floating_point_is_named(leaf):
    with pytest.raises(S2LError, match=r"floating-point leaves, but tree\['bias'\] is"):
        kron(1.0).init({"bias": leaf, "kernel": np.ones((2, 2), np.float32)})


def test_gradients_that_differ_from_the_parameters_in_shape_are_refused():
    params = make_random_tree(np.random.default_rng(0), SMALL_SHAPES)
    with pytest.raises(S2LError, match=r"were \[\(1, 6, 4\), \(1, 4\)\], but the gradients are \[\(1, 4\)\]"):
        kron(1.0).update([None, params[1]], kron(1.0).init(params))
