"""A learned gate for the shipped agents: pass rule="gate:apply_gate". See docs/extending.md."""

import flax.linen as nn
import jax


def apply_gate(own: jax.Array, source: jax.Array) -> jax.Array:
    """Return `own` plus the fraction of each feature of `source` that a dense layer selects."""
    gate = nn.sigmoid(nn.Dense(own.shape[-1])(own))
    return own + gate * source
