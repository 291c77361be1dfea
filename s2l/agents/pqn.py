"""Scaled PQN with K learners: each regresses on its own Q(λ) return, from shared rollouts."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from s2l.agents.train_state import (
    Array,
    ChainState,
    Params,
    TrainState,
    init_chain_state,
    make_chain,
    make_optimiser,
)
from s2l.config.schema import STACKED_FRAMES, AtariConfig, MazeConfig
from s2l.config.sizes import MAZE_OBSERVATION_DIM
from s2l.method.targets import q_lambda
from s2l.networks.qnetwork import QNetwork
from s2l.optimisers.kron import FactoredGradient


class Samples(NamedTuple):
    """The regression data of a rollout or a minibatch."""

    observations: jax.Array  # [B, H, W, 4] in uint8, or a maze's [B, 2]
    actions: jax.Array  # [B]
    fillers: jax.Array  # [B]; true for the reset step after an episode's end, which is not a transition
    targets: jax.Array  # [B, K]


class LearnerGradient(NamedTuple):
    """One learner's gradient, and that of its largest kernel again as (inputs, output cotangents)."""

    params: Params
    factored: FactoredGradient


class PQN:
    """The agent that `config` specifies, for an environment with `num_actions` actions."""

    def __init__(self, config: AtariConfig | MazeConfig, num_actions: int) -> None:
        self.config = config
        self.num_heads = len(config.discounts) // config.learners
        self.network = QNetwork(
            num_actions,
            config.convolutions if isinstance(config, AtariConfig) else (),
            config.width,
            config.blocks,
            config.features,
            self.num_heads,
            config.matmul,
        )
        self.chain = make_chain(config, self.network)
        self.optimiser = make_optimiser(config)

    def init(self, key: jax.Array) -> ChainState:
        """Return the initial state, drawn from `key`."""
        if isinstance(self.config, AtariConfig):
            observations = jnp.zeros((1, self.config.frame, self.config.frame, STACKED_FRAMES), jnp.uint8)
        else:
            observations = jnp.zeros((1, MAZE_OBSERVATION_DIM))
        return init_chain_state(self.config, self.network, key, observations)

    def compute_q_values(self, params: Params, observations: Array) -> jax.Array:
        """Return Q [K, B, actions] under `params` at `observations` [B, H, W, 4], by learner or by head."""
        return jnp.concatenate(self.chain.apply({"params": params}, observations))

    def select_greedy_actions(self, params: Params, observations: Array) -> tuple[jax.Array, jax.Array]:
        """Return the behaviour learner's greedy actions [B], and max Q [K, B], at `observations`."""
        q_values = self.compute_q_values(params, observations)
        return q_values[-1].argmax(-1), q_values.max(-1)

    def compute_targets(self, rewards: Array, terminated: Array, fillers: Array, values: Array) -> jax.Array:
        """Return the Q(λ) returns [K, T, B]. `values` is max Q, [K, T + 1, B]; the others are [T, B]."""
        return q_lambda(
            jnp.asarray(rewards),
            jnp.asarray(terminated),
            jnp.asarray(fillers),
            jnp.asarray(values),
            jnp.array(self.config.discounts),
            self.config.q_lambda,
        )

    def compute_losses(self, q_values: jax.Array, samples: Samples) -> jax.Array:
        """Return the mean squared errors [K] of `q_values` [K, B, actions] on `samples`, without fillers."""
        taken_q = jnp.sum(q_values * jax.nn.one_hot(samples.actions, q_values.shape[-1]), axis=-1)
        td_errors = jnp.where(samples.fillers, 0.0, taken_q - samples.targets.T)
        return jnp.square(td_errors).sum(1) / jnp.maximum(1, jnp.sum(~samples.fillers))

    def compute_gradients(
        self, params: Params, samples: Samples
    ) -> tuple[dict[str, LearnerGradient], jax.Array]:
        """Compute each learner's gradient of the summed TD loss. With `shared_trunk`, it is the heads' mean.

        Args:
            params: the chain's parameters.
            samples: a minibatch.

        Returns:
            The gradients by learner name, and the losses, [K].
        """

        def loss_fn(variables: Params) -> tuple[jax.Array, tuple[jax.Array, Params]]:
            q_values, collections = self.chain.apply(variables, samples.observations, mutable="outer")
            losses = self.compute_losses(jnp.concatenate(q_values), samples)
            return losses.sum() / self.num_heads, (losses, collections["outer"])

        # The gradient with respect to a zero perturbation of a layer's output is that output's cotangent.
        output_shape = (len(samples.observations), self.config.width)
        perturbations = {name: {"outputs": jnp.zeros(output_shape)} for name in params}
        variables = {"params": params, "perturbations": perturbations}
        gradients, (losses, sown) = jax.grad(loss_fn, has_aux=True)(variables)
        learner_gradients = {}
        for name in params:
            factored = (sown[name]["inputs"][0], gradients["perturbations"][name]["outputs"])
            learner_gradients[name] = LearnerGradient(gradients["params"][name], factored)
        return learner_gradients, losses

    def update_learner(
        self, learner: TrainState, gradient: LearnerGradient, is_due: bool | None = None
    ) -> TrainState:
        """Return `learner` after one step on `gradient`, clipped to `clip_norm`. `is_due` is for Kron."""
        max_norm = self.config.clip_norm
        clip_factor = max_norm / jnp.maximum(optax.tree.norm(gradient.params), max_norm)
        clipped = optax.tree.scale(clip_factor, gradient.params)
        inputs, cotangents = gradient.factored
        outer = inputs, clip_factor * cotangents
        return learner.apply_gradients(self.optimiser, clipped, outer=outer, is_due=is_due)
