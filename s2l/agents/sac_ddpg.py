"""SimBa's SAC and DDPG. They differ in the policy, and in SAC's temperature."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from s2l.agents.critics import Critics, CriticState
from s2l.agents.replay import Transitions
from s2l.agents.train_state import Array, Metrics, Params, TrainState, init_train_state, make_optimiser
from s2l.config.schema import ControlConfig
from s2l.networks.simba import Simba

LOG_STD_MIN = -10
LOG_STD_MAX = 2
TARGET_ENTROPY_PER_DIMENSION = -0.5


class SacDdpgState(NamedTuple):
    actor: TrainState
    critics: CriticState
    log_temperature: TrainState  # constant in DDPG, whose log-probabilities are zero


class SacDdpgAgent:
    """SAC or DDPG, as `config.algorithm` selects. Observations are normalised by the caller."""

    def __init__(self, config: ControlConfig, observation_dim: int, action_dim: int) -> None:
        self.config = config
        self.observation_dim = observation_dim
        self.action_dim = action_dim
        self.is_sac = config.algorithm == "sac"
        self.target_entropy = TARGET_ENTROPY_PER_DIMENSION * action_dim
        head_sizes = (action_dim, action_dim) if self.is_sac else (action_dim,)
        self.actor = Simba(config.actor_width, config.actor_blocks, head_sizes, config.matmul)
        self.critics = Critics(config, num_twins=2 if config.twin_critics else 1)
        self.optimiser = make_optimiser(config)
        self.temperature_optimiser = optax.adam(config.temperature_learning_rate)

    def init(self, key: jax.Array) -> SacDdpgState:
        """Return the initial state, drawn from `key`."""
        actor_key, critic_key = jax.random.split(key)
        observations = jnp.zeros((1, self.observation_dim))
        actions = jnp.zeros((1, self.action_dim))
        log_temperature = jnp.log(jnp.float32(self.config.temperature))
        return SacDdpgState(
            init_train_state(self.config, self.actor, actor_key, observations),
            self.critics.init(critic_key, observations, actions),
            TrainState(log_temperature, self.temperature_optimiser.init(log_temperature)),
        )

    def sample_actions(
        self, params: Params, observations: Array, noise: Array
    ) -> tuple[jax.Array, jax.Array]:
        """Sample the policy.

        Args:
            params: the actor's parameters.
            observations: [B, O].
            noise: unit normal, [B, A]. Zeros give the greedy actions.

        Returns:
            Actions in [-1, 1], [B, A], and their log-probabilities, [B].
        """
        outputs = self.actor.apply({"params": params}, observations)
        mean = outputs[0]
        if not self.is_sac:
            return jnp.clip(jnp.tanh(mean) + self.config.noise * noise, -1, 1), jnp.zeros(len(mean))
        log_std = LOG_STD_MIN + (LOG_STD_MAX - LOG_STD_MIN) / 2 * (1 + jnp.tanh(outputs[1]))
        pre_tanh_action = mean + jnp.exp(log_std) * noise
        gaussian_log_probs = -0.5 * (jnp.square(noise) + jnp.log(2 * jnp.pi)) - log_std
        # log(1 - tanh²), in a form that does not overflow.
        log_jacobian = 2 * (jnp.log(2.0) - pre_tanh_action - jax.nn.softplus(-2 * pre_tanh_action))
        return jnp.tanh(pre_tanh_action), jnp.sum(gaussian_log_probs - log_jacobian, axis=-1)

    def compute_actor_loss(
        self, params: Params, state: SacDdpgState, batch: Transitions, noise: Array
    ) -> tuple[jax.Array, jax.Array]:
        """Return mean(α log π - Q) and the entropy of the actor `params` on `batch`. `noise` is [B, A]."""
        actions, log_probs = self.sample_actions(params, batch.observations, noise)
        q_values = [
            self.critics.compute_behaviour_q(twin, batch.observations, actions)
            for twin in state.critics.online
        ]
        losses = jnp.exp(state.log_temperature.params) * log_probs - jnp.min(jnp.stack(q_values), axis=0)
        return losses.mean(), -log_probs.mean()

    def update_actor(
        self, state: SacDdpgState, batch: Transitions, noise: Array, is_due: bool | None = None
    ) -> SacDdpgState:
        """Return `state` after one step of the actor and the temperature on `batch`. `noise` is [B, A]."""
        gradient_fn = jax.grad(self.compute_actor_loss, has_aux=True)
        gradients, entropy = gradient_fn(state.actor.params, state, batch, noise)
        log_temperature = state.log_temperature
        if self.is_sac:
            # The loss α (H - H*) equals its own derivative with respect to log α.
            gradient = jnp.exp(log_temperature.params) * (entropy - self.target_entropy)
            log_temperature = log_temperature.apply_gradients(self.temperature_optimiser, gradient)
        actor = state.actor.apply_gradients(self.optimiser, gradients, is_due=is_due)
        return SacDdpgState(actor, state.critics, log_temperature)

    def compute_targets(self, state: SacDdpgState, batch: Transitions, noise: Array) -> jax.Array:
        """Return the targets [K, B] of `batch`. All discounts share one next action, from `noise` [B, A]."""
        next_actions, log_probs = self.sample_actions(state.actor.params, batch.next_observations, noise)
        entropy_bonus = -jnp.exp(state.log_temperature.params) * log_probs
        return self.critics.compute_targets(state.critics, batch, next_actions, entropy_bonus)

    def compute_diagnostics(self, state: SacDdpgState, batch: Transitions, noise: Array) -> Metrics:
        """Return the critics' diagnostics on `batch`, and SAC's own. `noise` is [B, A]."""
        metrics = self.critics.compute_diagnostics(
            state.critics, batch, self.compute_targets(state, batch, noise)
        )
        if self.is_sac:
            # At the targets' next observations, so that the actor is compiled and applied only once.
            _, log_probs = self.sample_actions(state.actor.params, batch.next_observations, noise)
            metrics |= {"entropy": -log_probs.mean(), "temperature": jnp.exp(state.log_temperature.params)}
        return metrics

    def update(
        self, state: SacDdpgState, batch: Transitions, noise: Array, is_due: bool | None = None
    ) -> tuple[SacDdpgState, Metrics]:
        """Update the actor, the temperature, the critics and the target critics, in that order.

        Args:
            state: the agent's state.
            batch: normalised transitions.
            noise: unit normal, [2, B, A]: for the actor's loss, then for the targets.
            is_due: for Kron, as in `scale_by_kron`.

        Returns:
            The new state, and the behaviour critic's `loss` and mean target `value`.
        """
        state = self.update_actor(state, batch, noise[0], is_due)
        targets = self.compute_targets(state, batch, noise[1])
        critics, loss = self.critics.update_critics(state.critics, batch, targets, is_due)
        state = state._replace(critics=self.critics.update_targets(critics))
        return state, {"loss": loss, "value": targets[-1].mean()}
