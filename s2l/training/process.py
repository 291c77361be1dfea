"""Settings of the process that trains: its allocator, its compilation cache and its device."""

import ctypes
import gc
import os
import platform

from s2l.records.workspace import Workspace
from s2l.utils.hardware import get_cpu_name

# Parameters of glibc's `mallopt`, from malloc.h.
M_TRIM_THRESHOLD = -1
M_TOP_PAD = -2
M_MMAP_MAX = -4
M_ARENA_MAX = -8
ALLOCATOR_OPTIONS = {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: 2**31 - 1, M_TOP_PAD: 2**26, M_ARENA_MAX: 1}
# Importing and tracing create about a million long-lived objects, which Python's default would scan often.
GC_THRESHOLD = 200_000


def tune_allocator() -> None:
    """Collect garbage less often, and stop glibc from returning XLA's large buffers after every call.

    The process then never releases memory, so this is only for processes that s2l itself starts.
    """
    gc.set_threshold(GC_THRESHOLD)
    if platform.libc_ver()[0] != "glibc":
        return
    for option, value in ALLOCATOR_OPTIONS.items():
        ctypes.CDLL(None).mallopt(option, value)


def enable_compilation_cache(workspace: Workspace) -> None:
    """Enable JAX's persistent compilation cache in `workspace`, unless the user has configured one."""
    import jax

    if not jax.config.jax_compilation_cache_dir and "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(workspace.cache_directory / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def get_device_name() -> str:
    """Return the kind of device that JAX computes on, such as `cpu: AMD EPYC`."""
    import jax

    device = jax.devices()[0]
    return f"{device.platform}: {get_cpu_name() if device.platform == 'cpu' else device.device_kind}"
