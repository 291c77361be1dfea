"""Kron against the `kron-torch` package, which runs in a separate environment."""

import os
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

from s2l.optimisers.kron import _sample_noise, kron
from s2l.optimisers.stacking import unstack_tree

TESTS_DIRECTORY = Path(__file__).parent
PEERS_PYTHON = os.environ.get("S2L_PEERS_PYTHON", str(TESTS_DIRECTORY.parent / ".venv-peers/bin/python"))
SHAPES = [(24, 16), (16,), (24, 16), (32, 3), (60, 8), (8, 60), (12, 1), (7,)]
SETTINGS = {"weight_decay": 0.01, "max_triangular": 40}
STEP_COUNT = 600  # past step 500, so that some steps use the factors of an earlier one


def make_correlated_gradients(rng, shape):
    """Return gradients with correlated rows of unequal scale, so that the factors move far from identity."""
    row_count = shape[0]
    mixing = (
        np.eye(row_count) + 0.5 * rng.standard_normal((row_count, row_count)) / row_count**0.5
    ) * np.logspace(-2, 0, row_count)
    return np.einsum("ij,tj...->ti...", mixing, rng.standard_normal((STEP_COUNT, *shape))).astype(np.float32)


@pytest.mark.slow
def test_updates_match_kron_torch(tmp_path):
    assert Path(PEERS_PYTHON).exists(), "Run `make test-all`, or set S2L_PEERS_PYTHON."
    rng = np.random.default_rng(0)
    params = [rng.standard_normal(shape, np.float32) for shape in SHAPES]
    grads = [make_correlated_gradients(rng, shape) for shape in SHAPES]
    optimiser = kron(1.0, **SETTINGS)

    def step(state, grad):
        probes, _ = _sample_noise(state[0].key, state[0].count, state[0].momenta)
        updates, state = optimiser.update(grad, state, params)
        return state, (updates, unstack_tree(probes, grad))

    _, (updates, probes) = jax.lax.scan(step, optimiser.init(params), grads)

    arrays = {"param": params, "grads": grads, "probes": probes}
    inputs = {f"{name}{i}": array for name, series in arrays.items() for i, array in enumerate(series)}
    np.savez(tmp_path / "inputs.npz", **inputs, **SETTINGS)
    subprocess.run(
        [
            PEERS_PYTHON,
            TESTS_DIRECTORY / "kron_torch_reference.py",
            tmp_path / "inputs.npz",
            tmp_path / "updates.npz",
        ],
        env=os.environ | {"TORCHDYNAMO_DISABLE": "1", "OMP_NUM_THREADS": "1"},
        check=True,
    )
    with np.load(tmp_path / "updates.npz") as expected:
        for update, expected_update in zip(updates, expected.values(), strict=True):
            np.testing.assert_allclose(update, expected_update, rtol=0, atol=1e-4)
