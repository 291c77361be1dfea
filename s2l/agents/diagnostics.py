"""The curve columns that describe each learner. They are computed outside the updates, at logged rows."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from s2l.agents.train_state import Array, Metrics, Params
from s2l.method.chain import Chain

SIGNIFICANT_DIGITS = 3


def measure_links(chain: Chain, params: Params, *inputs: Array) -> tuple[jax.Array, Metrics]:
    """Apply `chain` with `params` to `inputs`.

    Returns:
        Its outputs, and for each link N the activations' RMS `own_rms_linkN` and `received_rms_linkN`, [K].
    """

    def compute_rms(activations: jax.Array) -> jax.Array:
        return jnp.sqrt(jnp.square(activations).mean(range(1, activations.ndim)))

    outputs, collections = chain.apply({"params": params}, *inputs, mutable="intermediates")
    metrics = {}
    for index, activations in enumerate(collections["intermediates"]["links"]):
        metrics[f"own_rms_link{index}"] = compute_rms(activations.own)
        metrics[f"received_rms_link{index}"] = compute_rms(activations.received)
    return outputs, metrics


def convert_to_columns(diagnostics: Mapping[str, Array]) -> dict[str, float | None]:
    """Return a column `name` for each scalar of `diagnostics`, and columns `name_k` for each array [K].

    A value that is not finite becomes None, so that a diagnostic never ends a run as diverged.
    """
    columns = {}
    for name, array in diagnostics.items():
        for index, value in np.ndenumerate(np.asarray(array)):
            rounded = float(f"{value:.{SIGNIFICANT_DIGITS}g}") if math.isfinite(value) else None
            columns[f"{name}_{index[0]}" if index else name] = rounded
    return columns
