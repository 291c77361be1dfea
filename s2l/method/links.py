"""Runs K functions as a chain of learners, joined at each call of `link`. It is independent of Flax."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from s2l.method.transfer import TransferRule, apply_rule, check_rule
from s2l.utils.errors import S2LError

_link_handler: ContextVar[Callable[[jax.Array], jax.Array] | None] = ContextVar("link_handler", default=None)
# Part of JAX's cache keys, so that a chain never reuses a trace in which `link` was the identity.
_is_in_chain = jax.make_user_context(default_value=False)


class LinkActivations(NamedTuple):
    """The activations at one link."""

    own: jax.Array  # the argument of `link`
    received: jax.Array  # the source's result before the rule is applied, or zeros if there is no transfer
    result: jax.Array  # the return value of `link`


def link(activation: jax.Array) -> jax.Array:
    """Mark a transfer point, as in `x = s2l.link(x)`.

    Args:
        activation: the learner's own activation, [..., features].

    Returns:
        In a chain, `activation` combined with the previous learner's at this link. Otherwise `activation`.
    """
    handler = _link_handler.get()
    return handler(activation) if handler else activation


def apply_chain(
    learners: Iterable[Callable[..., Any]],
    *args: Any,
    rule: TransferRule | list[TransferRule] = "add",
    detach: bool = True,
    cap: float = 1.0,
    require_link: bool = True,
    return_links: bool = False,
    **kwargs: Any,
) -> Any:
    """Call each learner in order. At its nth link, it receives the previous learner's result at its nth link.

    Args:
        learners: K functions, from the shortest horizon to the behaviour learner.
        *args, **kwargs: the arguments of every learner.
        rule: as in `transfer`, or a list of K - 1 rules, one for each learner after the first.
        detach, cap: as in `transfer`.
        require_link: whether it is an error if the learners never call `link`.
        return_links: whether to return the activations too.

    Returns:
        The learners' outputs, each leaf stacked as [K, ...]. With `return_links`, a pair of these and a list
        of `LinkActivations`, indexed as [learner][link].
    """
    functions = list(learners) if isinstance(learners, Iterable) else []
    if not functions or not all(map(callable, functions)):
        raise S2LError(f"`learners` must be a non-empty list of functions, not {learners!r:.80}.")
    rules = rule if isinstance(rule, list) else [rule] * (len(functions) - 1)
    if len(rules) != len(functions) - 1:
        raise S2LError(f"{len(functions)} learners need {len(functions) - 1} rules, not {len(rules)}.")

    outputs = []
    links: list[list[LinkActivations]] = []
    # A Python loop: on a CPU, vmap over convolutions is several times slower.
    for function, learner_rule in zip(functions, ["none", *rules], strict=True):
        check_rule(learner_rule)
        handler = _LinkHandler(links[-1] if links else [], learner_rule, detach, cap)
        token = _link_handler.set(handler)
        try:
            with _is_in_chain(True):
                outputs.append(function(*args, **kwargs))
        finally:
            _link_handler.reset(token)
        links.append(handler.links)

    link_counts = [len(learner_links) for learner_links in links]
    if len(set(link_counts)) > 1:
        raise S2LError(f"All learners must call s2l.link equally often, but their counts are {link_counts}.")
    if require_link and len(functions) > 1 and not links[0]:
        raise S2LError("The learners have no transfer point. Add `x = s2l.link(x)` after each block.")
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *outputs)
    return (stacked, links) if return_links else stacked


class _LinkHandler:
    """Implements `link` during the call of one learner."""

    def __init__(self, sources: list[LinkActivations], rule: TransferRule, detach: bool, cap: float) -> None:
        self.sources = sources
        self.rule = rule
        self.detach = detach
        self.cap = cap
        self.links: list[LinkActivations] = []
        self.trace_state = get_opaque_trace_state()

    def __call__(self, own: jax.Array) -> jax.Array:
        if get_opaque_trace_state() != self.trace_state:
            raise S2LError(
                "s2l.link was called inside a JAX transformation (such as jit, scan, remat or vmap) within a "
                "learner, so its activation cannot reach the next learner. Call s2l.link on the output of "
                "the transformed function, or transform the whole chain."
            )
        remaining = self.sources[len(self.links) :]
        if not remaining or self.rule == "none" or (self.rule == "last" and len(remaining) > 1):
            activations = LinkActivations(own, jnp.zeros_like(own), own)
        else:
            source = remaining[0].result
            result = apply_rule(own, source, self.rule, self.detach, self.cap)
            activations = LinkActivations(own, source, result)
        self.links.append(activations)
        return activations.result
