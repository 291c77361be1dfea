"""Compiles a trainer's steps in background threads, while it initialises and starts its envs."""

import copy
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np


def make_dry_run_steps[Steps](steps: Steps) -> Steps:
    """Return a copy of `steps` whose jitted attributes start compiling instead of running.

    Each takes arrays or `jax.ShapeDtypeStruct`s, and returns the shapes of its outputs. A later call of the
    original with the same shapes waits for that compilation, and raises any error that it has.
    """
    dry_run_steps = copy.copy(steps)
    for name, value in vars(steps).items():
        if isinstance(value, jax.stages.Wrapped):
            setattr(dry_run_steps, name, partial(_start_compiling, value, {}))
    return dry_run_steps


def make_placeholder_state[State](init: Callable[[jax.Array], State]) -> State:
    """Return zeros in the shapes of `init(key)`, without compiling `init` or allocating them."""
    shapes = jax.eval_shape(lambda: init(jax.random.PRNGKey(0)))
    return jax.tree.map(lambda leaf: np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape), shapes)


def _start_compiling(function: jax.stages.Wrapped, outputs: dict[Hashable, Any], *args: Any) -> Any:
    """Start compiling `function` for `args`, unless `outputs` has its result for the same signature."""
    leaves, treedef = jax.tree.flatten(args)
    signature = (treedef, *((leaf.shape, leaf.dtype) if hasattr(leaf, "shape") else leaf for leaf in leaves))
    if signature not in outputs:
        # Tracing and lowering hold the GIL, so another thread would gain nothing. XLA releases it.
        traced = function.trace(*args)
        executor = ThreadPoolExecutor(1)
        executor.submit(traced.lower().compile)
        executor.shutdown(wait=False)
        outputs[signature] = traced.out_info
    return outputs[signature]
