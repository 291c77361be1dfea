"""Random number generators keyed by seed, purpose and step."""

import zlib

import numpy as np

MAX_ENV_SEED = 2**31 - 1


def make_rng(seed: int, purpose: str, step: int = 0) -> np.random.Generator:
    """Return a generator that depends only on its arguments, so that paired runs draw the same numbers.

    Args:
        seed: the run's seed.
        purpose: the name of the stream. It is hashed into the seed, so renaming it changes results.
        step: the index of the rollout, interaction or update.
    """
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), step])


def make_env_seeds(seed: int, purpose: str, num_envs: int, step: int = 0) -> list[int]:
    """Return `num_envs` independent seeds from `make_rng(seed, purpose, step)`.

    Given one integer, envpool seeds env i with `seed + i`, so runs with adjacent seeds would share streams.
    """
    return make_rng(seed, purpose, step).integers(MAX_ENV_SEED, size=num_envs).tolist()
