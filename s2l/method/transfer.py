"""Transfer rules: how a learner combines its own activation with that of its source."""

from collections.abc import Callable
from typing import get_args

import jax
import jax.numpy as jnp

from s2l.config.schema import Rule
from s2l.utils.errors import S2LError, check_name

RULES = get_args(Rule)
RMS_EPSILON = 1e-8

# One of `RULES`, or a function from (own, source) to the resulting activation.
TransferRule = str | Callable[[jax.Array, jax.Array], jax.Array]


def transfer(
    activations: jax.Array, rule: TransferRule = "add", detach: bool = True, cap: float = 1.0
) -> jax.Array:
    """Transfer K learners' activations at one depth, from the shortest horizon to the longest.

        h[0] = u[0]        h[k] = u[k] + factor · stop_gradient(h[k-1])

    With ρ = rms(u[k]) / rms(h[k-1]) over the last axis, the factor is 1 for "add", ρ for "matched",
    min(1, cap · ρ) for "capped" and 0 for "none". No gradient flows through the factor. "last" is "add"
    at a network's last depth only, so at a single depth the two are equal.

    Args:
        activations: u, [K, ..., features].
        rule: a rule's name, or a function that computes h[k] from u[k] and the detached h[k-1].
        detach: False omits the stop_gradient, so that a learner's loss also trains its sources.
        cap: the limit of the "capped" rule.

    Returns:
        h, of the same shape as `activations`.
    """
    check_rule(rule)
    activations = jnp.asarray(activations)
    if activations.ndim == 0 or len(activations) == 0:
        raise S2LError(f"Activations of shape {activations.shape} have no learners. Stack them as [K, ...].")
    results = [activations[0]]
    for own in activations[1:]:
        results.append(apply_rule(own, results[-1], rule, detach, cap))
    return jnp.stack(results)


def apply_rule(own: jax.Array, source: jax.Array, rule: TransferRule, detach: bool, cap: float) -> jax.Array:
    """Return h[k] from `own` = u[k] and `source` = h[k-1]. The other arguments are as in `transfer`."""
    if rule == "none":
        return own
    if detach:
        source = jax.lax.stop_gradient(source)
    if callable(rule):
        result = rule(own, source)
        if getattr(result, "shape", None) != own.shape:
            raise S2LError(
                f"A transfer rule must return an array with the shape of `own`, {own.shape}, "
                f"but it returned {jax.tree.map(jax.typeof, result)}."
            )
        return result
    if source.shape != own.shape:
        raise S2LError(f"rule={rule!r} needs equal shapes at a link, not {source.shape} and {own.shape}.")
    if rule in ("matched", "capped"):
        ratio = jax.lax.stop_gradient(_compute_rms(own) / (_compute_rms(source) + RMS_EPSILON))
        source = source * (ratio if rule == "matched" else jnp.minimum(1.0, cap * ratio))
    return own + source


def check_rule(rule: TransferRule) -> None:
    """Raise `S2LError` unless `rule` is one of `RULES` or a function."""
    if not callable(rule):
        check_name("transfer rule", rule, RULES)


def _compute_rms(features: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.mean(jnp.square(features), axis=-1 if features.ndim else None, keepdims=True))
