"""Measures whether each learner's loss reaches only its own parameters."""

from typing import Any

import jax
import jax.numpy as jnp

from s2l.method.chain import Chain, get_learner_names


def gradient_matrix(chain: Chain, variables: Any, *args: Any, **kwargs: Any) -> jax.Array:
    """Compute the norm of the gradient of each learner's loss with respect to each learner's parameters.

    The loss is a surrogate: the mean squared distance of the outputs from 1.

    Args:
        chain: a chain of K learners.
        variables: its variables, as `chain.init` returns them.
        *args, **kwargs: the other arguments of `chain.apply`, including `rngs`, `method` and `mutable`.

    Returns:
        [K, K], with a row for each loss. The learners are isolated exactly when it is diagonal.
    """

    def compute_losses(params: Any) -> jax.Array:
        outputs = chain.apply({**variables, "params": params}, *args, **kwargs)
        if kwargs.get("mutable", False) is not False:
            outputs, _ = outputs
        errors = [jnp.square(output - 1).reshape(chain.learners, -1) for output in jax.tree.leaves(outputs)]
        return jnp.stack([error.mean(1) for error in errors]).sum(0)

    jacobian = jax.jit(jax.jacrev(compute_losses))(variables["params"])
    squared_norms = [
        sum(jnp.square(leaf).reshape(chain.learners, -1).sum(1) for leaf in jax.tree.leaves(jacobian[name]))
        for name in get_learner_names(chain.learners)
    ]
    return jnp.sqrt(jnp.stack(squared_norms, axis=1))
