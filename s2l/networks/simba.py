"""SimBa's residual networks (Lee et al. 2025), and TD3+BC's MLP actor."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from s2l.method.links import link
from s2l.networks.layers import Dense, LayerNorm

ORTHOGONAL_INIT = nn.initializers.orthogonal()
HE_INIT = nn.initializers.he_normal()
EXPANSION_FACTOR = 4  # of a residual block's hidden layer
ACTOR_HIDDEN_LAYERS = 2
MAX_LOW_RANK_COST = 0.6  # relative to the FLOPs of the plain product


class Simba(nn.Module):
    """Maps inputs [B, I] to one array [B, size] for each size of `output_dims`.

    The layers are Dense, blocks of x + Dense(relu(Dense(LayerNorm(x)))), LayerNorm and linear heads.

    Attributes:
        width: the size of the residual stream.
        num_blocks: the number of residual blocks. Each ends in a link.
        output_dims: the output size of each head.
        matmul_dtype: the dtype of the blocks' matrix products.
    """

    width: int
    num_blocks: int
    output_dims: tuple[int, ...]
    matmul_dtype: str = "float32"

    @nn.compact
    def __call__(self, inputs: jax.Array) -> list[jax.Array]:
        embedding = Dense(self.width, ORTHOGONAL_INIT)
        x = embedding(inputs)
        for index in range(self.num_blocks):
            norm = LayerNorm()
            expansion = Dense(EXPANSION_FACTOR * self.width, HE_INIT, self.matmul_dtype)
            if index == 0 and not self.is_initializing() and _is_low_rank(inputs, self.width):
                hidden = _expand_low_rank(inputs, embedding, norm, expansion)
            else:
                hidden = expansion(norm(x))
            x = link(x + Dense(self.width, HE_INIT, self.matmul_dtype)(nn.relu(hidden)))
        x = LayerNorm()(x)
        return [Dense(output_dim, ORTHOGONAL_INIT)(x) for output_dim in self.output_dims]


class Critic(nn.Module):
    """Maps observations [B, O] and actions [B, A] to Q(s, a), [B]. Its attributes are those of `Simba`."""

    width: int
    num_blocks: int
    matmul_dtype: str = "float32"

    @nn.compact
    def __call__(self, observations: jax.Array, actions: jax.Array) -> jax.Array:
        inputs = jnp.concatenate([observations, actions], axis=-1)
        (values,) = Simba(self.width, self.num_blocks, (1,), self.matmul_dtype)(inputs)
        return values[..., 0]


class PlainActor(nn.Module):
    """Maps observations [B, O] to actions [B, action_dim] in [-1, 1], through ReLU layers of size `width`."""

    width: int
    action_dim: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(ACTOR_HIDDEN_LAYERS):
            x = nn.relu(nn.Dense(self.width)(x))
        return jnp.tanh(nn.Dense(self.action_dim)(x))


def _is_low_rank(inputs: jax.Array, width: int) -> bool:
    """Return whether `_expand_low_rank` is faster than the plain product."""
    batch_size, input_dim = inputs.shape
    return (input_dim + 2) * (width + batch_size) <= MAX_LOW_RANK_COST * batch_size * width


def _expand_low_rank(inputs: jax.Array, embedding: Dense, norm: LayerNorm, expansion: Dense) -> jax.Array:
    """Return `expansion(norm(embedding(inputs)))` for `inputs` [B, I], in float32.

    Every normalised row is a linear combination of the same I + 2 vectors, so only these need the expansion.
    """
    embedding_params, norm_params, expansion_params = (
        layer.variables["params"] for layer in (embedding, norm, expansion)
    )
    ones = jnp.ones((len(inputs), 1))
    coefficients = jnp.hstack([inputs, ones])
    basis = jnp.vstack([embedding_params["kernel"], embedding_params["bias"]])
    basis -= basis.mean(1, keepdims=True)
    variance = jnp.square(coefficients @ basis).mean(1, keepdims=True)
    coefficients = jnp.hstack([coefficients * jax.lax.rsqrt(variance + norm.epsilon), ones])
    basis = jnp.vstack([basis * norm_params["scale"], norm_params["bias"]])
    return coefficients @ (basis @ expansion_params["kernel"]) + expansion_params["bias"]
