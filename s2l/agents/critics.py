"""The critics of SAC, DDPG and TD3+BC: one chain of SimBa critics, or two for clipped double Q-learning."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from s2l.agents.diagnostics import measure_links
from s2l.agents.replay import Transitions
from s2l.agents.train_state import (
    Array,
    ChainState,
    Metrics,
    Params,
    get_chain_params,
    init_chain_state,
    make_chain,
    make_optimiser,
)
from s2l.config.schema import ActorCriticConfig
from s2l.method.targets import compute_one_step_targets
from s2l.networks.simba import Critic


class CriticState(NamedTuple):
    """The online and target critics, with one entry per twin."""

    online: list[ChainState]
    target: list[Params]


class Critics:
    """`num_twins` independent chains of the critic that `config` specifies."""

    def __init__(self, config: ActorCriticConfig, num_twins: int) -> None:
        self.config = config
        self.num_twins = num_twins
        self.network = Critic(config.width, config.blocks, config.matmul)
        self.chain = make_chain(config, self.network)
        self.optimiser = make_optimiser(config)

    def init(self, key: jax.Array, observations: jax.Array, actions: jax.Array) -> CriticState:
        """Return the initial state from `key`, given example `observations` [B, O] and `actions` [B, A]."""
        twin_keys = [jax.random.fold_in(key, index) for index in range(self.num_twins)]
        online = [init_chain_state(self.config, self.network, k, observations, actions) for k in twin_keys]
        return CriticState(
            online, jax.device_put([get_chain_params(twin) for twin in online], may_alias=False)
        )

    def compute_behaviour_q(self, twin: ChainState, observations: Array, actions: Array) -> jax.Array:
        """Return the Q [B] of `twin`'s behaviour critic at `observations` [B, O] and `actions` [B, A].

        Nothing is detached, so the actor's gradient with respect to the action passes through every learner.
        """
        chain = self.chain.clone(detach=False)
        return chain.apply({"params": get_chain_params(twin)}, observations, actions)[-1]

    def compute_targets(
        self,
        state: CriticState,
        batch: Transitions,
        next_actions: jax.Array,
        entropy_bonus: jax.Array | float = 0.0,
    ) -> jax.Array:
        """Compute one-step targets. Each discount bootstraps from the minimum of its own target critics.

        Args:
            state: the critics.
            batch: normalised transitions.
            next_actions: the actions at the next observations, [B, A].
            entropy_bonus: added to the next values, [B] or a scalar.

        Returns:
            The targets, [K, B].
        """
        next_q = [
            self.chain.apply({"params": params}, batch.next_observations, next_actions)
            for params in state.target
        ]
        min_next_q = jnp.min(jnp.array(next_q), axis=0)
        return compute_one_step_targets(
            jnp.asarray(batch.rewards),
            jnp.asarray(batch.terminated),
            min_next_q + entropy_bonus,
            jnp.array(self.config.discounts),
        )

    def compute_losses(self, params: Params, batch: Transitions, targets: jax.Array) -> jax.Array:
        """Return the mean squared errors [K] of one chain's `params` on `batch`, against `targets` [K, B]."""
        q_values = self.chain.apply({"params": params}, batch.observations, batch.actions)
        return jnp.mean(jnp.square(q_values - targets), axis=1)

    def compute_diagnostics(self, state: CriticState, batch: Transitions, targets: jax.Array) -> Metrics:
        """Return the first twin's `loss`, mean target `value` and link RMS on `batch`, each [K]."""
        params = get_chain_params(state.online[0])
        q_values, link_metrics = measure_links(self.chain, params, batch.observations, batch.actions)
        return {"loss": jnp.square(q_values - targets).mean(1), "value": targets.mean(1), **link_metrics}

    def update_critics(
        self, state: CriticState, batch: Transitions, targets: jax.Array, is_due: bool | None = None
    ) -> tuple[CriticState, jax.Array]:
        """Take one gradient step on each twin's summed losses on `batch`, against `targets` [K, B].

        `is_due` is for Kron.

        Returns:
            The new state, and the behaviour critic's loss, averaged over the twins.
        """

        def loss_fn(params: Params) -> tuple[jax.Array, jax.Array]:
            losses = self.compute_losses(params, batch, targets)
            return losses.sum(), losses[-1]

        online = []
        mean_loss = jnp.zeros(())
        for twin in state.online:
            gradients, loss = jax.grad(loss_fn, has_aux=True)(get_chain_params(twin))
            online.append(
                {
                    name: twin[name].apply_gradients(self.optimiser, gradients[name], is_due=is_due)
                    for name in twin
                }
            )
            mean_loss += loss / self.num_twins
        return state._replace(online=online), mean_loss

    def update_targets(self, state: CriticState) -> CriticState:
        """Return `state` with the target critics moved towards the online ones by `tau`."""
        online_params = [get_chain_params(twin) for twin in state.online]
        return state._replace(target=optax.incremental_update(online_params, state.target, self.config.tau))
