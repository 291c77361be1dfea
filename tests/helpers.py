"""Helpers for the tests of training."""

import jax
import numpy as np

from s2l.config.presets import resolve_job


def make_smoke_config(task, method="base", seed=0, **overrides):
    return resolve_job(task, method, seed, "smoke", **overrides).config


def flatten_tree(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def copy_tree(tree):
    """Copy `tree` to the host, so that donating its buffers does not invalidate it."""
    return jax.tree.map(np.array, tree)


def train_to_end(trainer):
    """Train for `total_steps`, and return the logged rows."""
    rows = []
    while trainer.step < trainer.total_steps:
        if row := trainer.train_iteration():
            rows.append(row)
    return rows


def apply_layer_norm(x, params, epsilon):
    axes = tuple(range(1, x.ndim))
    x_hat = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)
    return x_hat * params["scale"] + params["bias"]


def apply_dense(x, params):
    return x @ params["kernel"] + params["bias"]


def perturb_tree(tree, seed=0, size=0.1):
    """Add noise to every leaf, since zero biases and unit scales would hide a mistake."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(
        lambda leaf: leaf + size * rng.standard_normal(leaf.shape, np.float32), copy_tree(tree)
    )
