"""Parameters with their optimiser state, and the optimiser and chain that a config specifies."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax

from s2l.config.schema import AtariConfig, RunConfig
from s2l.config.user_code import load_rule
from s2l.method.chain import Chain, get_learner_names
from s2l.optimisers.kron import kron

Array = jax.Array | np.ndarray
Params = Any  # a pytree of arrays
Metrics = dict[str, jax.Array]


class TrainState(NamedTuple):
    """One network's parameters and optimiser state."""

    params: Params
    opt_state: optax.OptState

    def apply_gradients(
        self, optimiser: optax.GradientTransformation, gradients: Params, **extra_args: Any
    ) -> "TrainState":
        """Return the state after one step of `optimiser` on `gradients`, passing it `extra_args`."""
        updates, opt_state = optimiser.update(gradients, self.opt_state, self.params, **extra_args)
        return TrainState(optax.apply_updates(self.params, updates), opt_state)


# A chain's learners by name. Each has its own optimiser state and gradient clipping.
ChainState = dict[str, TrainState]


def get_chain_params(state: Mapping[str, TrainState]) -> Params:
    """Return the parameters of each learner in `state` by name, as `Chain.apply` takes them."""
    return {name: learner.params for name, learner in state.items()}


def make_chain(config: RunConfig, network: nn.Module) -> Chain:
    """Return the chain of copies of `network` that `config` specifies."""
    return Chain(network, config.learners, load_rule(config.rule), config.detach, config.cap)


def make_optimiser(config: RunConfig, key: jax.Array | None = None) -> optax.GradientTransformation:
    """Return the optimiser that `config` specifies. `key` seeds Kron, and only `init` reads it."""
    if config.optimiser == "kron":
        return kron(
            config.learning_rate,
            weight_decay=config.weight_decay,
            max_triangular=config.max_triangular,
            key=key,
            outer_shape=_get_factored_kernel_shape(config),
        )
    return optax.chain(
        optax.scale_by_radam() if config.optimiser == "radam" else optax.scale_by_adam(),
        optax.add_decayed_weights(config.weight_decay),
        optax.scale_by_learning_rate(config.learning_rate),
    )


@partial(jax.jit, static_argnums=(0, 1))
def init_train_state(config: RunConfig, network: nn.Module, key: jax.Array, *inputs: jax.Array) -> TrainState:
    """Initialise `network` on the example `inputs`, and the optimiser of `config`, both from `key`."""
    network_key, optimiser_key = jax.random.split(key)
    params = network.init(network_key, *inputs)["params"]
    return TrainState(params, make_optimiser(config, optimiser_key).init(params))


def init_chain_state(config: RunConfig, network: nn.Module, key: jax.Array, *inputs: jax.Array) -> ChainState:
    """Call `init_train_state` with these arguments for each learner of the chain.

    A learner's key depends on its distance from the behaviour learner, so that all methods start from the
    same behaviour learner. Every learner but the first also owns the parameters of a user's rule.
    """
    names = get_learner_names(config.learners)
    state = {}
    for distance, name in enumerate(reversed(names)):
        learner_key = jax.random.fold_in(key, distance)
        state[name] = init_train_state(config, network, learner_key, *inputs)
        if name != names[0] and callable(load_rule(config.rule)):
            state[name] = _add_rule_params(config, network, learner_key, state[name].params, *inputs)
    return state


@partial(jax.jit, static_argnums=(0, 1))
def _add_rule_params(
    config: RunConfig, network: nn.Module, key: jax.Array, params: Params, *inputs: jax.Array
) -> TrainState:
    rule_key, optimiser_key = jax.random.split(key)
    params = params | make_chain(config, network).init_rule_params(rule_key, *inputs)
    return TrainState(params, make_optimiser(config, optimiser_key).init(params))


def _get_factored_kernel_shape(config: RunConfig) -> tuple[int, int] | None:
    """Return the shape of the Q network's largest kernel, if its gradient is cheaper to whiten as factors."""
    if not isinstance(config, AtariConfig):
        return None
    side, channels = config.feature_maps[-1]
    input_size = side**2 * channels
    if config.minibatch < config.width < input_size <= config.max_triangular:
        return input_size, config.width
    return None
