"""Stacks the tensors of a pytree by shape, so that a compiled program handles each shape once."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
from jax import Array


def group_by_shape(leaves: Sequence[Array]) -> dict[tuple[int, ...], list[int]]:
    """Return the indices of the non-empty `leaves`, by their shape as a vector or a matrix.

    A scalar is a vector of length 1. A tensor of rank above 2 is the matrix (all other axes, last axis).
    """
    groups: dict[tuple[int, ...], list[int]] = {}
    for index, leaf in enumerate(leaves):
        if leaf.size:
            shape = (math.prod(leaf.shape[:-1]), leaf.shape[-1]) if leaf.ndim > 1 else (leaf.size,)
            groups.setdefault(shape, []).append(index)
    return groups


def stack_tree(tree: optax.Params) -> list[Array]:
    """Return a float32 stack, [G, n] or [G, m, n], for each group of G leaves of `group_by_shape`."""
    leaves = jax.tree.leaves(tree)
    return [
        jnp.stack([leaves[index].reshape(shape) for index in indices], dtype=jnp.float32)
        for shape, indices in group_by_shape(leaves).items()
    ]


def unstack_tree(stacks: Sequence[Array], template: optax.Params) -> optax.Params:
    """Invert `stack_tree`: return `stacks` as a pytree with the structure and shapes of `template`."""
    leaves, structure = jax.tree.flatten(template)
    for stack, indices in zip(stacks, group_by_shape(leaves).values(), strict=True):
        for row, index in enumerate(indices):
            leaves[index] = stack[row].reshape(leaves[index].shape)
    return jax.tree.unflatten(structure, leaves)


def reduce_mean(stack: Array) -> Array:
    """Return the mean of each tensor of `stack`, as [G, 1, ...]."""
    return stack.mean(range(1, stack.ndim), keepdims=True)


def reduce_max(stack: Array) -> Array:
    """Return the largest entry of each tensor of `stack`, as [G, 1, ...]."""
    return stack.max(range(1, stack.ndim), keepdims=True)
