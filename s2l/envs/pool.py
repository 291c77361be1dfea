"""Creates envpool environments."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

from s2l.utils.errors import S2LError
from s2l.utils.hardware import get_available_cpus

# The module that `import envpool` runs to register all 21 families of tasks. It also imports pyplot.
REGISTRATION_MODULE = "envpool.entry"


def skip_unused_families() -> None:
    """Make envpool register only the families that `import_envpool` is asked for, which saves 0.8 s.

    envpool has no option for this. Other users of envpool in the process would find their tasks missing, so
    this is only for processes that s2l itself starts.
    """
    sys.modules.setdefault(REGISTRATION_MODULE, ModuleType(REGISTRATION_MODULE))


def import_envpool(family: str) -> ModuleType:
    """Return envpool, with the tasks of its subpackage `family`, such as "mujoco.dmc", registered.

    Raises:
        S2LError: if libEGL or libOpenGL cannot be loaded.
    """
    if REGISTRATION_MODULE not in sys.modules:
        import matplotlib

        # Otherwise envpool sets it to a fixed directory in /tmp, which only the first user can write.
        os.environ.setdefault("MPLCONFIGDIR", matplotlib.get_cachedir())
    try:
        import_module(f"envpool.{family}.registration")
    except (ImportError, OSError) as error:
        if not any(library in str(error) for library in ("libEGL", "libOpenGL")):
            raise
        raise S2LError(
            f"envpool needs libEGL and libOpenGL, even for Atari ({error}). On Debian or Ubuntu, run "
            "`sudo apt-get install libegl1 libopengl0`. Without root, run `conda install conda-forge::libegl "
            "conda-forge::libopengl` in a conda environment, or delete .venv and run `make install`."
        ) from None
    return import_module("envpool")


def make_pool(family: str, name: str, seeds: Sequence[int], **settings: Any) -> Any:
    """Return a synchronous envpool environment with the Gymnasium API.

    Args:
        family: as in `import_envpool`.
        name: envpool's task id, such as "Pong-v5".
        seeds: one seed for each environment in the pool.
        **settings: further keyword arguments of `envpool.make_gymnasium`.
    """
    # envpool's default counts the machine's CPUs, and ignores this process's CPU affinity.
    num_threads = min(len(get_available_cpus()), len(seeds))
    return import_envpool(family).make_gymnasium(
        name, num_envs=len(seeds), num_threads=num_threads, seed=list(seeds), **settings
    )
