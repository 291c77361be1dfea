"""TD3+BC (Fujimoto and Gu 2021) with SimBa critics."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from s2l.agents.critics import Critics, CriticState
from s2l.agents.replay import Transitions
from s2l.agents.train_state import Array, Metrics, Params, TrainState
from s2l.config.schema import OfflineConfig
from s2l.networks.simba import PlainActor


class TD3BCState(NamedTuple):
    actor: TrainState
    target_actor: Params
    critics: CriticState


class TD3BC:
    """The offline agent that `config` specifies. Observations are normalised by the caller."""

    def __init__(self, config: OfflineConfig, observation_dim: int, action_dim: int) -> None:
        self.config = config
        self.observation_dim = observation_dim
        self.action_dim = action_dim
        self.actor = PlainActor(config.actor_width, action_dim)
        self.critics = Critics(config, num_twins=2)
        self.optimiser = optax.adam(config.actor_learning_rate)

    def init(self, key: jax.Array) -> TD3BCState:
        """Return the initial state, drawn from `key`."""
        actor_key, critic_key = jax.random.split(key)
        observations = jnp.zeros((1, self.observation_dim))
        actions = jnp.zeros((1, self.action_dim))

        @jax.jit
        def init_actor(key: jax.Array) -> tuple[TrainState, Params]:
            params = self.actor.init(key, observations)["params"]
            return TrainState(params, self.optimiser.init(params)), params

        actor, target_actor = init_actor(actor_key)
        return TD3BCState(actor, target_actor, self.critics.init(critic_key, observations, actions))

    def select_actions(self, params: Params, observations: Array) -> jax.Array:
        """Return the actions [B, A] of the actor `params` at `observations` [B, O]."""
        return self.actor.apply({"params": params}, observations)

    def compute_targets(self, state: TD3BCState, batch: Transitions, noise: Array) -> jax.Array:
        """Return the targets [K, B] of `batch`, at the target actor's action smoothed by `noise` [B, A]."""
        bound = self.config.target_noise_clip
        smoothing = jnp.clip(self.config.target_noise * noise, -bound, bound)
        next_actions = self.select_actions(state.target_actor, batch.next_observations)
        return self.critics.compute_targets(state.critics, batch, jnp.clip(next_actions + smoothing, -1, 1))

    def compute_actor_loss(self, params: Params, state: TD3BCState, batch: Transitions) -> jax.Array:
        """Return the normalised value loss plus the cloning loss of the actor `params` on `batch`."""
        actions = self.select_actions(params, batch.observations)
        q_values = self.critics.compute_behaviour_q(state.critics.online[0], batch.observations, actions)
        weight = self.config.value_weight / jax.lax.stop_gradient(jnp.abs(q_values).mean())
        return -weight * q_values.mean() + jnp.square(actions - batch.actions).mean()

    def update_actor(self, state: TD3BCState, batch: Transitions) -> TD3BCState:
        """Return `state` after one step of the actor on `batch`, and one of both target networks."""
        gradients = jax.grad(self.compute_actor_loss)(state.actor.params, state, batch)
        actor = state.actor.apply_gradients(self.optimiser, gradients)
        target_actor = optax.incremental_update(actor.params, state.target_actor, self.config.tau)
        return TD3BCState(actor, target_actor, self.critics.update_targets(state.critics))

    def compute_diagnostics(self, state: TD3BCState, batch: Transitions, noise: Array) -> Metrics:
        """Return the critics' diagnostics on `batch`. `noise` is [B, A]."""
        targets = self.compute_targets(state, batch, noise)
        return self.critics.compute_diagnostics(state.critics, batch, targets)

    def update_critics(
        self, state: TD3BCState, batch: Transitions, noise: Array
    ) -> tuple[TD3BCState, Metrics]:
        """Take one step of the critics. `update_actor` must follow every `actor_every`-th, on the same batch.

        Args:
            state: the agent's state.
            batch: normalised transitions.
            noise: unit normal, [B, A].

        Returns:
            The new state, and the behaviour critic's `loss` and mean target `value`.
        """
        targets = self.compute_targets(state, batch, noise)
        critics, loss = self.critics.update_critics(state.critics, batch, targets)
        return state._replace(critics=critics), {"loss": loss, "value": targets[-1].mean()}
