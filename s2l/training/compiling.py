"""How the trainers compile and call their steps, and share them between runs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from s2l.config.schema import NON_HYPERPARAMETER_FIELDS, AtariConfig, RunConfig
from s2l.utils.hardware import get_instruction_set

MAX_PACKED_SIZE = 16_384
MAX_CACHED_STEPS = 32  # a worker cycles through all the arms of a study
VECTOR_WIDTH = 512  # in bits; XLA's default is 256
MIN_YNNPACK_WIDTH = 128


def jit[**P, R](function: Callable[P, R], eigen_matmul: bool = False, **jit_options: Any) -> Callable[P, R]:
    """Return `jax.jit(function, **jit_options)`, with the compiler options that are fastest on a CPU.

    XLA computes convolutions and matrix products with YNNPACK. With AVX2, Eigen is faster for convolutions,
    and for the products of the functions that set `eigen_matmul`. Other CPUs keep XLA's choice.
    """
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": VECTOR_WIDTH}
    if get_instruction_set() == "AVX2":
        ynnpack_operations = ["REDUCE"] if eigen_matmul else ["REDUCE", "INDIVIDUAL_DOT"]
        options["xla_cpu_experimental_ynn_fusion_type"] = ",".join(
            f"LIBRARY_FUSION_TYPE_{operation}" for operation in ynnpack_operations
        )
    return jax.jit(function, compiler_options=options, **jit_options)


def prefers_eigen(config: RunConfig) -> bool:
    """Return `eigen_matmul` for the optimiser step of `config`, and so for restoring its caches exactly."""
    return isinstance(config, AtariConfig) or config.width < MIN_YNNPACK_WIDTH


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedPyTree[Tree]:
    """A pytree of 32-bit arrays whose leaves of at most `MAX_PACKED_SIZE` elements share one flat buffer.

    This reduces the per-argument dispatch overhead of a jitted call.
    """

    buffer: Any
    large_leaves: list[Any]
    # The shape and dtype of each leaf in `buffer`, and None for each of `large_leaves`, in the tree's order.
    leaf_specs: tuple[tuple[tuple[int, ...], np.dtype] | None, ...] = field(metadata={"static": True})
    treedef: Any = field(metadata={"static": True})

    @classmethod
    def pack(cls, tree: Tree) -> "PackedPyTree[Tree]":
        """Pack `tree`, with NumPy on the host or with JAX in a trace."""
        leaves, treedef = jax.tree.flatten(tree)
        small_leaves = [leaf.ravel().view(np.float32) for leaf in leaves if leaf.size <= MAX_PACKED_SIZE]
        return cls(
            small_leaves[0].__array_namespace__().concat(small_leaves),
            [leaf for leaf in leaves if leaf.size > MAX_PACKED_SIZE],
            tuple((leaf.shape, leaf.dtype) if leaf.size <= MAX_PACKED_SIZE else None for leaf in leaves),
            treedef,
        )

    def unpack(self) -> Tree:
        """Return the original pytree, bit for bit, with NumPy or JAX as `buffer` is."""
        offsets = np.cumsum([math.prod(shape) for shape, _ in filter(None, self.leaf_specs)])
        small_leaves = iter(self.buffer.__array_namespace__().split(self.buffer, offsets[:-1]))
        large_leaves = iter(self.large_leaves)
        leaves = []
        for spec in self.leaf_specs:
            if spec is None:
                leaves.append(next(large_leaves))
            else:
                shape, dtype = spec
                leaves.append(next(small_leaves).view(dtype).reshape(shape))
        return jax.tree.unflatten(self.treedef, leaves)


def get_cached_steps[Steps](make_steps: Callable[..., Steps], config: RunConfig, *sizes: int) -> Steps:
    """Return `make_steps(config, *sizes)`, created once for all configs with the same hyperparameters.

    A worker therefore compiles once for all tasks, seeds and run lengths. The config that `make_steps`
    receives has None in `NON_HYPERPARAMETER_FIELDS`.
    """
    cleared_fields = {name: None for name in NON_HYPERPARAMETER_FIELDS if hasattr(config, name)}
    return _call_cached(make_steps, config.model_copy(update=cleared_fields), *sizes)


@lru_cache(maxsize=MAX_CACHED_STEPS)
def _call_cached(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)
