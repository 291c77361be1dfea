"""Layers that the networks share. Flax derives parameter names and initial weights from the class names."""

from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier


class Dense(nn.Module):
    """An affine layer from [..., inputs] to [..., features], with float32 parameters and output.

    Attributes:
        features: the output size.
        kernel_init: the initialiser of the kernel. The bias starts at zero.
        matmul_dtype: the dtype of the matrix product.
    """

    features: int
    kernel_init: nn.initializers.Initializer
    matmul_dtype: str = "float32"

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = _get_param(self, "kernel", self.kernel_init, (x.shape[-1], self.features))
        bias = _get_param(self, "bias", nn.initializers.zeros, (self.features,))
        product = x.astype(self.matmul_dtype) @ kernel.astype(self.matmul_dtype)
        return product.astype(jnp.float32) + bias


class Conv(nn.Module):
    """A convolution without padding, from [B, H, W, C] to [B, H', W', features], as `flax.linen.Conv`.

    Attributes:
        features: the number of output channels.
        kernel_size, stride: the same along both axes.
        kernel_init: the initialiser of the kernel. The bias starts at zero.
    """

    features: int
    kernel_size: int
    stride: int
    kernel_init: nn.initializers.Initializer

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape = (self.kernel_size, self.kernel_size, x.shape[-1], self.features)
        kernel = _get_param(self, "kernel", self.kernel_init, shape)
        bias = _get_param(self, "bias", nn.initializers.zeros, (self.features,))
        stride = self.stride
        if all(length % stride == 0 for length in (*x.shape[1:3], self.kernel_size)):
            # This leaves a convolution of stride 1, whose gradients need no dilation.
            x = _space_to_depth(x, stride)
            kernel = jnp.moveaxis(_space_to_depth(jnp.moveaxis(kernel, -1, 0), stride), 0, -1)
            stride = 1
        # Without the barriers, XLA recomputes the adjacent layers inside each transpose of the backward pass.
        x = jax.lax.conv_general_dilated(
            optimization_barrier(x),
            kernel,
            (stride, stride),
            "VALID",
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )
        return optimization_barrier(x + bias)


class LayerNorm(nn.Module):
    """Layer normalisation with a hand-derived gradient, which makes fewer passes over memory than autodiff.

    With `flax.linen.LayerNorm` instead, a gradient takes 9% more CPU time for the paper's Atari network
    (265 against 244 ms) and 4% more for a 2 × 64 critic, and rounds differently. These are medians of 21
    interleaved timings at batch size 128, on an AMD EPYC with AVX2 and jax 0.12.2.

    Attributes:
        epsilon: added to the variance.
        axes: the number of trailing axes to normalise over. Each of their entries has a scale and a bias.
    """

    epsilon: float = 1e-6
    axes: int = 1

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape = x.shape[-self.axes :]
        scale = _get_param(self, "scale", nn.initializers.ones, shape)
        bias = _get_param(self, "bias", nn.initializers.zeros, shape)
        rows = x.reshape(-1, scale.size)
        return _normalise_rows(rows, scale.ravel(), bias.ravel(), self.epsilon).reshape(x.shape)


def _get_param(
    module: nn.Module, name: str, init: nn.initializers.Initializer, shape: tuple[int, ...]
) -> jax.Array:
    """`module.param`, which would trace `init` at every application only to check the shape."""
    if module.has_variable("params", name):
        return module.get_variable("params", name)
    return module.param(name, init, shape)


def _space_to_depth(x: jax.Array, size: int) -> jax.Array:
    """Move each block of `size` × `size` pixels of `x` [B, H, W, C] into the channels."""
    batch_size, height, width, _ = x.shape
    blocks = x.reshape(batch_size, height // size, size, width // size, -1).swapaxes(2, 3)
    return blocks.reshape(*blocks.shape[:3], -1)


class _Residuals(NamedTuple):
    x_hat: jax.Array  # [B, F]: the input, with zero mean and unit variance in each row
    inverse_std: jax.Array  # [B, 1]
    scale: jax.Array  # [F]


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def _normalise_rows(x: jax.Array, scale: jax.Array, bias: jax.Array, epsilon: float) -> jax.Array:
    output, _ = _normalise_rows_fwd(x, scale, bias, epsilon)
    return output


def _normalise_rows_fwd(
    x: jax.Array, scale: jax.Array, bias: jax.Array, epsilon: float
) -> tuple[jax.Array, _Residuals]:
    mean = x.mean(1, keepdims=True)
    variance = jnp.maximum(0.0, (x * x).mean(1, keepdims=True) - mean * mean)
    inverse_std = jax.lax.rsqrt(variance + epsilon)
    x_hat = (x - mean) * inverse_std
    return x_hat * scale + bias, _Residuals(x_hat, inverse_std, scale)


def _normalise_rows_bwd(
    epsilon: float, residuals: _Residuals, cotangent: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    x_hat, inverse_std, scale = residuals
    scale_cotangents = cotangent * x_hat  # [B, F], before the sum over the batch
    mean_weights = scale[:, None] / len(scale)  # y @ mean_weights is the mean of y * scale over a row
    centred = cotangent * scale - cotangent @ mean_weights
    x_cotangent = inverse_std * (centred - x_hat * (scale_cotangents @ mean_weights))
    return x_cotangent, scale_cotangents.sum(0), cotangent.sum(0)


_normalise_rows.defvjp(_normalise_rows_fwd, _normalise_rows_bwd)
