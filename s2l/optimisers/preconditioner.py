"""Kron's preconditioner for one stack of G equally shaped tensors: its factors, their update and their use.

A matrix M has two factors and is whitened to LᵀL M RᵀR. A vector has one. A diagonal factor is stored as
[G, n], and an upper triangular one as [G, n, n].
"""

import math

import jax.numpy as jnp
from jax import Array

from s2l.optimisers import triangular
from s2l.optimisers.stacking import reduce_max, reduce_mean

FACTOR_STEP_SIZE = 0.1
DAMPING = math.sqrt(2.0**-23)
MIN_DIVISOR = 2.0**-126  # the smallest normal float32
# Factors grow as the momentum shrinks. Below this momentum they stay constant, or they would overflow.
MIN_MOMENTUM = 2.0**-50
# A factor more than this many times as long as the other costs more to cache than its cache saves.
MAX_CACHED_ASPECT_RATIO = 7

Factors = tuple[Array, ...]
Caches = tuple[Array | None, ...]  # QᵀQ or None, for each factor Q
# A dense layer's inputs X [B, m] and output cotangents D [B, n]. The gradient of its kernel is XᵀD.
FactoredGradient = tuple[Array, Array]


def init_factors(shape: tuple[int, ...], max_triangular: int) -> Factors:
    """Return identity factors for a stack of `shape`. Axes longer than `max_triangular` get diagonal ones."""
    tensor_count, *lengths = shape
    return tuple(
        jnp.tile(jnp.eye(length, dtype=jnp.float32), (tensor_count, 1, 1))
        if len(lengths) == 2 and 1 < length <= max_triangular
        else jnp.ones((tensor_count, length), jnp.float32)
        for length in lengths
    )


def init_caches(identities: Factors) -> Caches:
    """Return the caches of the result of `init_factors`, without any matrix product."""
    return tuple(jnp.copy(q) if _is_cached(q, identities) else None for q in identities)


def compute_caches(factors: Factors) -> Caches:
    """Return QᵀQ for each factor Q whose cache saves time, and None for the others."""
    return tuple(triangular.compute_gram(q) if _is_cached(q, factors) else None for q in factors)


def add_damping(momentum: Array, probe: Array) -> Array:
    """Return `momentum` plus a small multiple of the noise `probe`, which keeps its covariance regular."""
    return momentum + DAMPING * reduce_mean(jnp.abs(momentum)) * probe


def balance_factors(factors: Factors, condition: Array) -> Factors:
    """If `condition`, rescale a matrix's two `factors` to the same largest entry, keeping their product."""
    if len(factors) == 1:
        return factors
    left, right = factors
    ratio = jnp.sqrt(reduce_max(jnp.abs(right)).ravel() / reduce_max(jnp.abs(left)).ravel())
    ratio = jnp.where(condition, ratio, 1.0)
    return left * _expand_like(ratio, left), right / _expand_like(ratio, right)


def update_factors(momentum: Array, probe: Array, factors: Factors) -> Factors:
    """Take one step on each factor towards equal covariances of A = L M Rᵀ and B = L⁻ᵀ V R⁻¹ on its axis.

    Args:
        momentum: M, of shape [G, n] or [G, m, n].
        probe: standard normal noise V, of the same shape.
        factors: (L,) or (L, R).

    Returns:
        The new factors. A tensor whose momentum is entirely below `MIN_MOMENTUM` keeps its old ones.
    """
    is_negligible = reduce_max(jnp.abs(momentum)).ravel() < MIN_MOMENTUM
    return tuple(
        jnp.where(_expand_like(is_negligible, q), q, _step_factor(q, a, b))
        for q, (a, b) in zip(factors, _transform_samples(momentum, probe, factors), strict=True)
    )


def whiten_stack(stack: Array, factors: Factors, caches: Caches) -> Array:
    """Return LᵀL M RᵀR for each tensor M of `stack`, given the `factors` and their `caches`."""
    for axis, (q, cache) in enumerate(zip(factors, caches, strict=True), 1):
        stack = _whiten_axis(stack, axis, q, cache)
    return stack


def whiten_factored_gradient(gradient: FactoredGradient, factors: Factors, caches: Caches) -> Array:
    """Return `whiten_stack` of the single matrix XᵀD, [1, m, n], computed as (X LᵀL)ᵀ (D RᵀR)."""
    inputs, cotangents = (
        _whiten_axis(jnp.asarray(part, jnp.float32)[None], 2, q, cache)
        for part, q, cache in zip(gradient, factors, caches, strict=True)
    )
    return inputs.mT @ cotangents


def _expand_like(values: Array, stack: Array) -> Array:
    return jnp.expand_dims(values, tuple(range(1, stack.ndim)))


def _is_triangular(q: Array) -> bool:
    return q.ndim == 3


def _is_cached(q: Array, factors: Factors) -> bool:
    shortest_length = min(factor.shape[1] for factor in factors)
    return _is_triangular(q) and q.shape[1] <= MAX_CACHED_ASPECT_RATIO * shortest_length


def _transform_samples(momentum: Array, probe: Array, factors: Factors) -> list[tuple[Array, Array]]:
    """Return A and B for each factor, oriented so that the factor acts on their rows."""
    if len(factors) == 1:
        (q,) = factors
        return [((momentum * q)[..., None], (probe / q)[..., None])]
    left, right = factors
    if _is_triangular(left):
        a = triangular.multiply_dense(left, momentum)
        b = triangular.solve_left(left, probe)
    else:
        a = momentum * left[:, :, None]
        b = probe / left[:, :, None]
    if _is_triangular(right):
        a = a @ right.mT
        b = triangular.solve_right(right, b)
    else:
        a = a * right[:, None]
        b = b / right[:, None]
    return [(a, b), (a.mT, b.mT)]


def _step_factor(q: Array, a: Array, b: Array) -> Array:
    """Return the factor `q` after one normalised gradient step."""
    if not _is_triangular(q):
        a_variance = jnp.square(a).sum(2)
        b_variance = jnp.square(b).sum(2)
        norm = jnp.maximum(reduce_max(a_variance + b_variance), MIN_DIVISOR)
        return q - FACTOR_STEP_SIZE * q * ((a_variance - b_variance) / norm)
    a_covariance = triangular.compute_row_gram(a)
    b_covariance = triangular.compute_row_gram(b)
    norm = jnp.maximum(_estimate_spectral_norm(a_covariance + b_covariance), MIN_DIVISOR)
    direction = jnp.triu(a_covariance - b_covariance) / norm
    return q - FACTOR_STEP_SIZE * triangular.multiply_triangular(direction, q)


def _estimate_spectral_norm(covariance: Array) -> Array:
    """Return a lower bound on the spectral norm, by power iteration from the row of largest norm."""
    scale = jnp.maximum(reduce_max(covariance), MIN_DIVISOR)
    scaled = covariance / scale
    row_index = jnp.square(scaled).sum(2, keepdims=True).argmax(1, keepdims=True)
    x = scaled @ jnp.take_along_axis(scaled, row_index, 1, mode="promise_in_bounds").mT
    y = scaled @ x
    return scale * jnp.sqrt(reduce_mean(y * y) / jnp.maximum(reduce_mean(x * x), MIN_DIVISOR))


def _whiten_axis(stack: Array, axis: int, q: Array, cache: Array | None) -> Array:
    """Multiply `stack` by QᵀQ along `axis`."""
    if cache is not None:
        return cache @ stack if axis == 1 else stack @ cache
    if _is_triangular(q):
        # XLA would copy a transposed left operand, so transpose the thin matrix instead of Q.
        return ((q @ stack).mT @ q).mT if axis == 1 else stack @ q.mT @ q
    scale = jnp.expand_dims(q, [other_axis for other_axis in range(1, stack.ndim) if other_axis != axis])
    return stack * scale * scale
