"""Kron: PSGD with Kronecker factors (Xi-Lin Li), as an Optax transformation.

Each step whitens the gradient's momentum with a preconditioner, which is itself updated on a schedule.
The algorithm and its constants are those of `kron-torch` 0.3.3.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple, SupportsInt

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from s2l.optimisers import preconditioner
from s2l.optimisers.preconditioner import Caches, FactoredGradient, Factors, whiten_stack
from s2l.optimisers.stacking import reduce_max, reduce_mean, stack_tree, unstack_tree
from s2l.utils.errors import S2LError

MOMENTUM_DECAY = 0.9
MAX_UPDATE_RMS = 1.1
RMS_EPSILON = 1e-12
BALANCE_PROBABILITY = np.float32(0.01)  # float32, so that `jax_enable_x64` draws the same numbers
# The frequency of preconditioner updates is 1 during the warm-up, then decays exponentially to its minimum.
WARMUP_STEPS = 500
FREQUENCY_DECAY_RATE = 0.001
MIN_FREQUENCY = 0.03
# A NumPy scalar, because `optax.inject_hyperparams` would turn a Python int into a traced array.
DEFAULT_MAX_TRIANGULAR = np.int32(8192)


class KronState(NamedTuple):
    """The state of `scale_by_kron`. The last four fields have an entry for each stack of `stack_tree`."""

    count: Array  # type: ignore[assignment]  # Optax's name for it, though tuples have a count method
    preconditioner_age: Array  # steps since the last preconditioner update
    key: Array
    momenta: tuple[Array, ...]
    factors: tuple[Factors, ...]
    caches: tuple[Caches, ...] | None  # None after `drop_caches`
    whitened: tuple[Array | None, ...]  # the whitened momentum, for the stack of `outer_shape` only


class _Preconditioning(NamedTuple):
    """The values that a preconditioner update replaces, with an entry for each stack."""

    factors: tuple[Factors, ...]
    caches: tuple[Caches, ...]
    debiased_momenta: tuple[Array, ...]  # already whitened where `whitened` is not None
    whitened: tuple[Array | None, ...]


def kron(
    learning_rate: optax.ScalarOrSchedule,
    *,
    weight_decay: float = 0.0,
    max_triangular: SupportsInt = DEFAULT_MAX_TRIANGULAR,
    key: Array | None = None,
    outer_shape: tuple[int, int] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Create the Kron optimiser: a chain of `scale_by_kron`, weight decay and the learning rate.

    Args:
        learning_rate: a number, or a function of the number of earlier steps.
        weight_decay: decoupled weight decay, for tensors of rank 2 and above.
        max_triangular, key, outer_shape: as in `scale_by_kron`.

    Returns:
        A transformation whose updates have the dtypes of the gradients.
    """
    chain = optax.chain(
        scale_by_kron(max_triangular=max_triangular, key=key, outer_shape=outer_shape),
        optax.add_decayed_weights(weight_decay, mask=partial(jax.tree.map, lambda x: jnp.ndim(x) > 1)),
        optax.scale_by_learning_rate(learning_rate),
    )

    def update(
        gradients: optax.Updates, state: optax.OptState, params: optax.Params | None = None, **extra_args: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        if params is None:
            if isinstance(weight_decay, jax.core.Tracer) or weight_decay != 0:
                raise S2LError("Kron's weight_decay needs the parameters: call update(grads, state, params).")
            params = gradients  # Optax requires a value even when the decay is 0
        updates, state = chain.update(gradients, state, params, **extra_args)
        return jax.tree.map(lambda u, g: u.astype(jnp.result_type(g)), updates, gradients), state

    return optax.GradientTransformationExtraArgs(chain.init, update)


def scale_by_kron(
    *,
    max_triangular: SupportsInt = DEFAULT_MAX_TRIANGULAR,
    key: Array | None = None,
    outer_shape: tuple[int, int] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Create the transformation from gradients to their whitened momentum, clipped to `MAX_UPDATE_RMS`.

    A tensor of rank above 2 is viewed as the matrix (all other axes, last axis). Under `vmap`, every state
    pays for a preconditioner update whenever one is due, so batch only states with equal step counts.

    The test of whether one is due makes a GPU wait for the host. To omit it, pass `update` the next value
    of `iterate_schedule` as the static argument `is_due`.

    Args:
        max_triangular: the longest axis with a triangular factor. Longer axes and vectors get diagonal ones.
        key: seeds the preconditioner's noise. Only `init` reads it, so one compiled `update` serves any seed.
        outer_shape: the shape [m, n] of one large dense kernel. `update` then requires `outer=(X, D)`, of
            shapes [B, m] and [B, n], where XᵀD is that kernel's gradient. This is faster for a small B.

    Returns:
        A transformation for pytrees of real floating-point arrays. Its state and updates are float32.
    """

    def init(params: optax.Params) -> KronState:
        _check_dtypes(params)
        if isinstance(max_triangular, jax.core.Tracer):
            raise S2LError(
                "Kron's max_triangular sets the shapes of its state, so it must not be a traced value. "
                'Pass static_args="max_triangular" to optax.inject_hyperparams.'
            )
        initial_key = jax.random.PRNGKey(0) if key is None else key
        return _init_state(params, initial_key, int(max_triangular), outer_shape)

    def update(
        gradients: optax.Updates,
        state: KronState,
        params: optax.Params | None = None,
        *,
        outer: FactoredGradient | None = None,
        is_due: bool | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, KronState]:
        _check_dtypes(gradients)
        if state.caches is None:
            raise S2LError("This Kron state has no caches: pass it through restore_caches first.")
        if outer_shape and outer is None:
            raise S2LError(f"Kron with outer_shape={outer_shape} needs factors: pass outer=(X, D) to update.")
        return _compute_directions(gradients, state, outer, is_due)

    return optax.GradientTransformationExtraArgs(init, update)


def advance_schedule[Scalar: (Array, np.ndarray)](
    count: Scalar, preconditioner_age: Scalar
) -> tuple[Scalar, Scalar]:
    """Advance the schedule of preconditioner updates: every step at first, every 34th from about step 4,000.

    Args:
        count: the number of earlier steps.
        preconditioner_age: the number of steps since the last preconditioner update.

    Returns:
        Whether this step updates the preconditioner, and the next `preconditioner_age`.
    """
    xp = count.__array_namespace__()
    decay_steps = (count - WARMUP_STEPS).astype(xp.float32)
    frequency = xp.clip(xp.exp(-FREQUENCY_DECAY_RATE * decay_steps), MIN_FREQUENCY, 1.0)
    is_due = preconditioner_age + 1 >= 1 / frequency
    return is_due, xp.where(is_due, 0, preconditioner_age + 1)


def iterate_schedule(tree: Any) -> Iterator[bool | None]:
    """Return `is_due` for each later step of the first Kron state in `tree`, or always None without one."""
    for node in jax.tree.leaves(tree, is_leaf=_is_state):
        if _is_state(node):
            return _iterate_schedule(int(node.count), np.array(node.preconditioner_age))
    return repeat(None)


def map_states[Tree](function: Callable[[KronState], KronState], tree: Tree) -> Tree:
    """Return `tree` with `function` applied to each of its Kron states."""
    return jax.tree.map(lambda node: function(node) if _is_state(node) else node, tree, is_leaf=_is_state)


def drop_caches[Tree](tree: Tree) -> Tree:
    """Return `tree` without the caches of its Kron states, which a checkpoint need not store."""
    return map_states(lambda state: state._replace(caches=None), tree)


def restore_caches[Tree](tree: Tree) -> Tree:
    """Return `tree` with the caches that `drop_caches` removed, bit for bit on the same machine."""
    return map_states(lambda state: state._replace(caches=_compute_all_caches(state.factors)), tree)


def _iterate_schedule(count: int, preconditioner_age: np.ndarray) -> Iterator[bool]:
    while True:
        is_due, preconditioner_age = advance_schedule(np.array(count), preconditioner_age)
        count += 1
        yield bool(is_due)


def _is_state(node: object) -> bool:
    return isinstance(node, KronState)


def _check_dtypes(tree: optax.Params) -> None:
    for path, leaf in jax.tree.leaves_with_path(tree):
        dtype = getattr(leaf, "dtype", type(leaf))
        if not jnp.issubdtype(dtype, jnp.floating):
            raise S2LError(
                f"Kron requires real floating-point leaves, but tree{jax.tree_util.keystr(path)} is {dtype}. "
                "Convert that leaf, or exclude it with optax.partition."
            )


@partial(jax.jit, static_argnums=(2, 3))
def _init_state(
    params: optax.Params, key: Array, max_triangular: int, outer_shape: tuple[int, int] | None
) -> KronState:
    momenta = tuple(jnp.zeros_like(stack) for stack in stack_tree(params))
    factors = tuple(preconditioner.init_factors(stack.shape, max_triangular) for stack in momenta)
    # The state may be donated, so it shares no buffer with itself or with the caller.
    return KronState(
        count=jnp.zeros((), jnp.int32),
        preconditioner_age=jnp.zeros((), jnp.int32),
        key=jnp.copy(jax.random.key_data(key)),
        momenta=momenta,
        factors=factors,
        caches=tuple(map(preconditioner.init_caches, factors)),
        whitened=tuple(
            jnp.zeros_like(stack) if outer_shape and stack.shape == (1, *outer_shape) else None
            for stack in momenta
        ),
    )


@partial(jax.jit, static_argnums=3)
def _compute_directions(
    gradients: optax.Updates, state: KronState, outer: FactoredGradient | None, is_due: bool | None
) -> tuple[optax.Updates, KronState]:
    stacks = stack_tree(gradients)
    _check_shapes(stacks, state.momenta)
    if not stacks:
        return gradients, state
    count = optax.safe_increment(state.count)
    debias = 1 / (1 - jnp.float32(MOMENTUM_DECAY) ** count)
    momenta = tuple(map(_update_momentum, state.momenta, stacks))
    caches = state.caches or ()
    # Whitening is linear, so between preconditioner updates only the new gradient has to be whitened.
    whitened = tuple(
        None
        if previous is None or outer is None
        else _update_momentum(previous, preconditioner.whiten_factored_gradient(outer, factors, cache))
        for previous, factors, cache in zip(state.whitened, state.factors, caches, strict=True)
    )
    debiased = tuple(debias * (m if w is None else w) for m, w in zip(momenta, whitened, strict=True))

    update_preconditioner = partial(_update_preconditioner, state, momenta, debias)
    result = _Preconditioning(state.factors, caches, debiased, whitened)
    if is_due is None:
        condition, preconditioner_age = advance_schedule(state.count, state.preconditioner_age)
        result = _apply_if(condition, update_preconditioner, result)
    else:
        preconditioner_age = jnp.where(is_due, 0, state.preconditioner_age + 1)
        result = update_preconditioner(result) if is_due else result
    directions = [
        _clip_by_rms(whiten_stack(momentum, factors, cache) if whitened_momentum is None else momentum)
        for factors, cache, momentum, whitened_momentum in zip(*result, strict=True)
    ]
    state = KronState(
        count, preconditioner_age, state.key, momenta, result.factors, result.caches, result.whitened
    )
    return unstack_tree(directions, gradients), state


def _check_shapes(gradients: Sequence[Array], momenta: Sequence[Array]) -> None:
    actual = [stack.shape for stack in gradients]
    expected = [stack.shape for stack in momenta]
    if actual != expected:
        raise S2LError(
            f"Kron's gradients must match the parameters given to init. As (tensor count, *shape), these "
            f"were {expected}, but the gradients are {actual}. Exclude frozen leaves with optax.partition."
        )


def _update_momentum(momentum: Array, gradient: Array) -> Array:
    return MOMENTUM_DECAY * momentum + (1 - MOMENTUM_DECAY) * gradient


def _update_preconditioner(
    state: KronState, momenta: Sequence[Array], debias: Array, previous: _Preconditioning
) -> _Preconditioning:
    debiased = [debias * momentum for momentum in momenta]
    probes, should_balance = _sample_noise(state.key, state.count, debiased)
    damped = list(map(preconditioner.add_damping, debiased, probes))
    factors = tuple(preconditioner.balance_factors(entry, should_balance) for entry in previous.factors)
    factors = tuple(map(preconditioner.update_factors, damped, probes, factors))
    caches = _compute_all_caches(factors)
    whitened = list(previous.whitened)
    for index, entry in enumerate(previous.whitened):
        if entry is not None:
            damped[index] = whiten_stack(damped[index], factors[index], caches[index])
            whitened[index] = whiten_stack(momenta[index], factors[index], caches[index])
    return _Preconditioning(factors, caches, tuple(damped), tuple(whitened))


def _sample_noise(key: Array, count: Array, stacks: Sequence[Array]) -> tuple[list[Array], Array]:
    """Return a standard normal probe for each stack, and whether to balance the factors."""
    probe_key, balance_key = jax.random.split(jax.random.fold_in(key, count))
    sizes = [stack.size for stack in stacks]
    probes = lax.split(jax.random.normal(probe_key, (sum(sizes),), jnp.float32), sizes)
    should_balance = jax.random.bernoulli(balance_key, BALANCE_PROBABILITY)
    return [probe.reshape(stack.shape) for probe, stack in zip(probes, stacks, strict=True)], should_balance


@jax.jit
def _compute_all_caches(factors: tuple[Factors, ...]) -> tuple[Caches, ...]:
    return tuple(map(preconditioner.compute_caches, factors))


def _apply_if[Tree](condition: Array, function: Callable[[Tree], Tree], tree: Tree) -> Tree:
    """Return `function(tree)` if `condition`, else `tree`. A loop avoids the copy that `lax.cond` makes."""
    _, tree = lax.while_loop(
        lambda carry: carry[0], lambda carry: (jnp.bool(False), function(carry[1])), (condition, tree)
    )
    return tree


def _clip_by_rms(stack: Array) -> Array:
    rms = jnp.sqrt(reduce_mean(stack * stack))
    # The squares can overflow when a gradient follows a long run of zeros. The largest entry bounds the RMS.
    rms = jnp.where(jnp.isinf(rms), reduce_max(jnp.abs(stack)), rms)
    return stack * jnp.minimum(1.0, MAX_UPDATE_RMS / (rms + RMS_EPSILON))
