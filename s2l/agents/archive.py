"""The file format of checkpoints, weights and behaviour policies: a pytree's leaves and JSON metadata."""

import io
import json
from typing import Any

import jax
import numpy as np

METADATA_KEY = "notes"


def serialise_pytree(tree: Any, **metadata: Any) -> bytes:
    """Return a NumPy archive of the leaves of `tree`, in order, and of `metadata` as JSON."""
    arrays: dict[str, Any] = {METADATA_KEY: np.array(json.dumps(metadata).encode())}
    buffer = io.BytesIO()
    np.savez(buffer, *jax.device_get(jax.tree.leaves(tree)), **arrays)
    return buffer.getvalue()


def deserialise_leaves(content: bytes) -> tuple[list[np.ndarray], dict[str, Any]]:
    """Return the leaves and the metadata in `content`, a result of `serialise_pytree`."""
    with np.load(io.BytesIO(content), allow_pickle=False) as archive:
        leaves = [archive[f"arr_{index}"] for index in range(len(archive.files) - 1)]
        return leaves, json.loads(archive[METADATA_KEY].item())
