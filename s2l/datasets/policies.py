"""The files of the behaviour policies that collect the local datasets."""

from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from s2l.agents.archive import deserialise_leaves, serialise_pytree
from s2l.agents.replay import ObservationStats
from s2l.agents.sac_ddpg import SacDdpgAgent
from s2l.agents.train_state import Params
from s2l.config.schema import ControlConfig

# Maps observations [B, O] and unit normal noise [B, A] to actions [B, A].
Policy = Callable[[np.ndarray, np.ndarray], jax.Array]


def serialise_policy(config: ControlConfig, obs_stats: ObservationStats, params: Params) -> bytes:
    """Return the file content of the actor `params`, trained under `config` with `obs_stats`."""
    return serialise_pytree((np.stack(obs_stats), params), config=config.model_dump(mode="json"))


def load_policy(path: Path, action_dim: int) -> Policy:
    """Return the jitted policy in the file at `path`, whose actions have `action_dim` dimensions."""
    (stacked_stats, *leaves), metadata = deserialise_leaves(path.read_bytes())
    obs_stats = ObservationStats(*stacked_stats)
    agent = SacDdpgAgent(ControlConfig(**metadata["config"]), len(obs_stats.mean), action_dim)
    abstract_variables = jax.eval_shape(agent.actor.init, jax.random.PRNGKey(0), obs_stats.mean[None])
    params = jax.tree.unflatten(jax.tree.structure(abstract_variables["params"]), leaves)

    def sample_actions(observations: np.ndarray, noise: np.ndarray) -> jax.Array:
        return agent.sample_actions(params, obs_stats.normalise(observations), noise)[0]

    return jax.jit(sample_actions)
