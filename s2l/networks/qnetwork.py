"""Scaled PQN's network (Castanyer et al. 2025), for one learner."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from s2l.method.links import link
from s2l.networks.layers import Conv, Dense, LayerNorm

HIDDEN_INIT = nn.initializers.orthogonal(2**0.5)
HEAD_INIT = nn.initializers.orthogonal(0.01)
NORM_EPSILON = 1e-5
MAX_PIXEL_VALUE = 255.0


class QNetwork(nn.Module):
    """Maps uint8 frames [B, H, W, 4], or vectors [B, D], to action values [num_heads, B, num_actions].

    Attributes:
        num_actions: the size of the action space.
        convolutions: (output channels, kernel size, stride) of each convolution. With none, the inputs
            are vectors, and the encoder is a dense layer of size `feature_dim`.
        width: the size of the residual stream.
        num_blocks: the number of residual blocks. Each ends in a link.
        feature_dim: the input size of the heads.
        num_heads: the number of horizons that share this trunk.
        matmul_dtype: the dtype of the trunk's dense matrix products.
    """

    num_actions: int
    convolutions: tuple[tuple[int, int, int], ...]
    width: int
    num_blocks: int
    feature_dim: int
    num_heads: int = 1
    matmul_dtype: str = "float32"

    @nn.compact
    def __call__(self, observations: jax.Array) -> jax.Array:
        def apply_dense_norm(x: jax.Array, output_dim: int) -> jax.Array:
            return LayerNorm(NORM_EPSILON)(Dense(output_dim, HIDDEN_INIT, self.matmul_dtype)(x))

        if self.convolutions:
            x = observations / MAX_PIXEL_VALUE
        else:
            x = nn.relu(apply_dense_norm(observations, self.feature_dim))
        for channels, kernel_size, stride in self.convolutions:
            x = Conv(channels, kernel_size, stride, HIDDEN_INIT)(x)
            x = nn.relu(LayerNorm(NORM_EPSILON, axes=3)(x))
        x = x.reshape(len(x), -1)
        # Expose the largest layer's inputs and output cotangents: Kron's `outer` argument takes them.
        self.sow("outer", "inputs", x)
        x = self.perturb("outputs", Dense(self.width, HIDDEN_INIT, self.matmul_dtype)(x))
        x = skip = LayerNorm(NORM_EPSILON)(x)
        for _ in range(self.num_blocks):
            hidden = apply_dense_norm(nn.relu(x), self.width)
            x = link(x + apply_dense_norm(nn.relu(hidden), self.width) + skip)
        x = nn.relu(apply_dense_norm(x, self.feature_dim))
        # `head_0` is the behaviour head, so its initial weights do not depend on `num_heads`.
        names = [f"head_{distance}" for distance in reversed(range(self.num_heads))]
        return jnp.stack([Dense(self.num_actions, HEAD_INIT, name=name)(x) for name in names])
