"""Linear algebra on stacks of G matrices. P and Q are upper triangular, [G, n, n]. X is dense.

XLA has no triangular or symmetric product. On a CPU, large ones are therefore computed tile by tile,
skipping the tiles that are zero or mirrored: up to three quarters of the work.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

TILE_SIZE = 512

# Maps an output tile's row and column, and the tile count of the contracted axis, to the range to sum over.
ContractionRange = Callable[[int, int, int], tuple[int, int]]


def multiply_dense(q: Array, x: Array) -> Array:
    """Return QX, for X of shape [G, n, m]."""
    return _multiply(q, x, lambda row, column, count: (row, count))


def multiply_triangular(p: Array, q: Array) -> Array:
    """Return PQ."""
    return _multiply(p, q, lambda row, column, count: (row, column + 1))


def compute_gram(q: Array) -> Array:
    """Return QᵀQ. Barriers prevent fusion with the caller, so its rounding is the same in every program."""
    q = lax.optimization_barrier(q)
    gram = _multiply(q.mT, q, lambda row, column, count: (0, row + 1), is_symmetric=True)
    return lax.optimization_barrier(gram)


def compute_row_gram(x: Array) -> Array:
    """Return XXᵀ, for X of shape [G, n, m]."""
    return _multiply(x, x.mT, lambda row, column, count: (0, count), is_symmetric=True)


def solve_left(q: Array, x: Array) -> Array:
    """Return Q⁻ᵀX, for X of shape [G, n, m]."""
    # Both solves are transposed, so that LAPACK reads its column-major operands without a copy.
    return lax.linalg.triangular_solve(q.mT, x.mT, lower=True, left_side=False, transpose_a=True).mT


def solve_right(q: Array, x: Array) -> Array:
    """Return XQ⁻¹, for X of shape [G, m, n]."""
    return lax.linalg.triangular_solve(q.mT, x.mT, lower=True, left_side=True).mT


def _multiply(x: Array, y: Array, get_range: ContractionRange, is_symmetric: bool = False) -> Array:
    if x.shape[1] <= 2 * TILE_SIZE:
        return x @ y
    return lax.platform_dependent(
        x, y, cpu=lambda x, y: _multiply_tiled(x, y, get_range, is_symmetric), default=jnp.matmul
    )


def _multiply_tiled(x: Array, y: Array, get_range: ContractionRange, is_symmetric: bool) -> Array:
    """Compute XY in a loop over tiles, so that the compiled program does not grow with the matrices."""
    lengths = np.array([*x.shape[1:], y.shape[2]])  # of the rows, the contracted axis and the columns
    tile_counts = np.ceil(lengths / TILE_SIZE).astype(int)
    tile_sizes = np.ceil(lengths / tile_counts).astype(int)
    row_count, term_count, column_count = tile_counts.tolist()
    height, depth, width = tile_sizes.tolist()
    padding = (tile_counts * tile_sizes - lengths).tolist()
    x = jnp.pad(x, [(0, 0), (0, padding[0]), (0, padding[1])])
    y = jnp.pad(y, [(0, 0), (0, padding[1]), (0, padding[2])])
    tiles = [
        (row, column, *get_range(row, column, term_count))
        for row in range(row_count)
        for column in range(row if is_symmetric else 0, column_count)
    ]

    def write_tile(product: Array, indices: Array) -> tuple[Array, None]:
        row, column, start, stop = indices
        top = row * height
        left = column * width

        def add_term(term: Array, tile: Array) -> Array:
            x_tile = lax.dynamic_slice(x, (0, top, term * depth), (len(x), height, depth))
            y_tile = lax.dynamic_slice(y, (0, term * depth, left), (len(x), depth, width))
            return tile + x_tile @ y_tile

        tile = lax.fori_loop(start, stop, add_term, jnp.zeros((len(x), height, width), x.dtype))
        if is_symmetric:
            product = lax.dynamic_update_slice(product, tile.mT, (0, left, top))
        return lax.dynamic_update_slice(product, tile, (0, top, left)), None

    zeros = jnp.zeros((len(x), x.shape[1], y.shape[2]), x.dtype)
    product, _ = lax.scan(write_tile, zeros, jnp.array(tiles))
    return product[:, : lengths[0], : lengths[2]]
