"""Queries about this machine's CPUs and GPUs. Imports no JAX."""

import os
import platform
import shutil
import subprocess
from functools import cache
from pathlib import Path

from s2l.utils.files import hash_bytes
from s2l.utils.strings import format_count

CPU_INFO_PATH = Path("/proc/cpuinfo")
GPU_INFO_DIRECTORY = Path("/proc/driver/nvidia/gpus")
# By their flag in /proc/cpuinfo, the widest first.
INSTRUCTION_SETS = {"avx512f": "AVX-512", "avx2": "AVX2", "sve": "SVE", "asimd": "NEON"}
GPU_REMEDY = 'Install JAX for CUDA (`make GPU=1`), or set CUDA_VISIBLE_DEVICES="" to train on the CPU.'


def get_available_cpus() -> list[int]:
    """Return the indices of the CPU cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def get_visible_gpus() -> list[str]:
    """Return the visible NVIDIA GPUs, as identifiers for CUDA_VISIBLE_DEVICES."""
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return []
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return [name for name in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if name not in ("", "-1")]
    return list(_get_gpu_field("uuid"))


def get_machine_kind() -> str:
    """Return a label for speed measurements, such as "NVIDIA L4, AMD EPYC, AVX2, 2 cores".

    It names the instruction set, because virtual machines report one name for several CPU generations.
    """
    gpu_names = sorted(set(_get_gpu_field("name") or ["GPU"])) if get_visible_gpus() else []
    core_count = format_count(len(get_available_cpus()), "core")
    return ", ".join([*gpu_names, get_cpu_name(), get_instruction_set(), core_count])


@cache
def get_instruction_set() -> str:
    """Return the CPU's widest vector instruction set, such as "AVX2", or else its architecture."""
    cpu_info = _read_cpu_info()
    flags = cpu_info.get("flags", cpu_info.get("Features", "")).split()
    return next((name for flag, name in INSTRUCTION_SETS.items() if flag in flags), platform.machine())


@cache
def get_cpu_name() -> str:
    """Return the CPU's model name, or the architecture if the system does not report one."""
    return _read_cpu_info().get("model name", platform.machine())


@cache
def get_hardware_hash() -> str:
    """Return a hash of the CPU model and generation, the core count and the GPU models."""
    # Virtual machines report one model name for CPU generations that differ in speed and rounding.
    cpu_info = _read_cpu_info()
    generation = [cpu_info.get(field) for field in ("cpu family", "model", "CPU part")]
    gpu_models = sorted(path.read_text().splitlines()[0] for path in GPU_INFO_DIRECTORY.glob("*/information"))
    return hash_bytes(repr((get_cpu_name(), generation, os.cpu_count(), gpu_models)).encode())


def query_gpus(field: str, *options: str) -> list[str]:
    """Return each GPU's `field` from nvidia-smi with further `options`, without units. Empty on failure."""
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits", *options]
    result = subprocess.run(command, capture_output=True, text=True)
    return result.stdout.strip().splitlines() if result.returncode == 0 else []


@cache
def _get_gpu_field(field: str) -> list[str]:
    return query_gpus(field)


def _read_cpu_info() -> dict[str, str]:
    lines = CPU_INFO_PATH.read_text().splitlines() if CPU_INFO_PATH.exists() else []
    fields = (line.partition(":") for line in lines)
    return {name.strip(): value.strip() for name, _, value in fields}
