"""Turns a single-learner Flax Linen module into a chain of learners."""

from collections.abc import Callable
from functools import partial
from itertools import count
from numbers import Integral
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from s2l.method.links import apply_chain
from s2l.method.transfer import TransferRule, check_rule
from s2l.utils.errors import S2LError

RULE_KEY = "transfer_rule"  # of a rule's parameters, within the parameters of the receiving learner

Method = str | Callable[..., Any] | None


def get_learner_names(learner_count: int) -> list[str]:
    """Return the keys of a chain's parameters, from the shortest horizon to the longest.

    Names count from the behaviour learner, and Flax derives a module's random keys from its name, so
    chains of any length have the same initial behaviour learner.
    """
    return [f"source_{distance}" for distance in range(learner_count - 1, 0, -1)] + ["behaviour"]


class Chain(nn.Module):
    """Copies of a module with separate parameters, joined at each `link`.

    It takes the module's arguments and returns the outputs as [K, ...], from the shortest horizon to the
    behaviour learner. If the "intermediates" collection is mutable, its "links" entry receives a
    `LinkActivations` for each link, with fields of shape [K, ..., features].

    Attributes:
        learner: the module to copy.
        learners: K, the number of copies.
        rule: as in `transfer`, or a module that takes (own, source). Parameters that it creates are stored
            for each link of each receiving learner, in `params[learner_name]["transfer_rule"]["link_N"]`.
        detach, cap: as in `transfer`.
    """

    learner: nn.Module
    learners: int = 4
    rule: TransferRule = "add"
    detach: bool = True
    cap: float = 1.0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call_method("__call__", *args, **kwargs)

    @nn.compact
    def call_method(self, method_name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call the method `method_name` of every learner with the other arguments, and stack the outputs."""
        self._check_attributes(method_name)
        copies = [self.learner.copy(name=name) for name in get_learner_names(self.learners)]
        outputs, links = apply_chain(
            [partial(getattr(copy, method_name), *args, **kwargs) for copy in copies],
            rule=[_bind_rule(self.rule, copy) for copy in copies[1:]],
            detach=self.detach,
            cap=self.cap,
            require_link=method_name == "__call__",
            return_links=True,
        )
        if self.is_mutable_collection("intermediates"):
            for activations in jax.tree.map(lambda *leaves: jnp.stack(leaves), *links):
                self.sow("intermediates", "links", activations)
        return outputs

    @nn.nowrap
    def init_rule_params(self, key: jax.Array, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Initialise the rule's parameters for one receiving learner whose module is initialised separately.

        Args:
            key: the random key.
            *args, **kwargs: example arguments of the module.

        Returns:
            The entries to merge into that learner's parameters: {"transfer_rule": ...}, or {} if the rule
            has no parameters. Under `jax.jit`, the module's own initialisation is eliminated as dead code.
        """
        if not callable(self.rule):
            return {}
        params = self.clone(learners=2).init(key, *args, **kwargs)["params"]["behaviour"]
        return {RULE_KEY: params[RULE_KEY]} if RULE_KEY in params else {}

    @nn.nowrap
    def apply(self, variables: Any, *args: Any, method: Method = None, **kwargs: Any) -> Any:
        """Run `nn.Module.apply`, where `method` may also be a method of `learner`, or its name."""
        return super().apply(variables, *args, method=self._resolve_method(method), **kwargs)

    @nn.nowrap
    def init_with_output(self, rngs: Any, *args: Any, method: Method = None, **kwargs: Any) -> Any:
        """Run `nn.Module.init_with_output`, which `init` calls, with `method` as in `apply`."""
        return super().init_with_output(rngs, *args, method=self._resolve_method(method), **kwargs)

    @nn.nowrap
    def _resolve_method(self, method: Method) -> Method:
        """Return the function of the chain that calls a method of `learner`, and other values unchanged."""
        name = method if isinstance(method, str) else getattr(method, "__name__", "")
        function = getattr(method, "__func__", method)
        if isinstance(method, str) or (name and getattr(type(self.learner), name, None) is function):
            return lambda chain, /, *args, **kwargs: chain.call_method(name, *args, **kwargs)
        return method

    @nn.nowrap
    def _check_attributes(self, method_name: str) -> None:
        check_rule(self.rule)
        if not isinstance(self.learner, nn.Module):
            raise S2LError(
                f"Chain takes a Linen module, as in Chain(Net()), not {self.learner!r:.80}. "
                "For other functions, use s2l.apply_chain."
            )
        if not isinstance(self.learners, Integral) or self.learners < 1:
            raise S2LError(
                f"`learners` must be a count of at least one learner, not {self.learners!r}. "
                "Pass the discounts to the function that computes the targets."
            )
        if not callable(getattr(type(self.learner), method_name, None)):
            raise S2LError(f"method={method_name!r} is not a method of {type(self.learner).__name__}.")


class _RuleModule(nn.Module):
    """Owns the submodules that the function `rule` creates."""

    rule: Callable[[jax.Array, jax.Array], jax.Array]

    @nn.compact
    def __call__(self, own: jax.Array, source: jax.Array) -> jax.Array:
        return self.rule(own, source)


def _bind_rule(rule: TransferRule, receiver: nn.Module) -> TransferRule:
    """Return `rule` as a function whose nth call stores its variables under the nth link of `receiver`."""
    if not callable(rule):
        return rule
    module = rule if isinstance(rule, nn.Module) else _RuleModule(rule, parent=None)
    rule_scope = receiver.scope.push(RULE_KEY, reuse=True)
    link_indices = count()

    def apply_bound_rule(own: jax.Array, source: jax.Array) -> jax.Array:
        return module.copy(parent=rule_scope.push(f"link_{next(link_indices)}"))(own, source)

    return apply_bound_rule
