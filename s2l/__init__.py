"""Short-to-Long value learning: a long-horizon learner receives detached features from shorter horizons."""

from importlib import import_module
from typing import Any

# Takes a snapshot of the training code before any of it is imported.
from s2l.config import code_identity  # noqa: F401

# Loaded on first use, so that reading records imports no JAX and the method imports no emulator.
_MODULE_BY_NAME = {
    "transfer": "s2l.method.transfer",
    "Chain": "s2l.method.chain",
    "link": "s2l.method.links",
    "apply_chain": "s2l.method.links",
    "gradient_matrix": "s2l.method.isolation",
    "kron": "s2l.optimisers.kron",
    "scale_by_kron": "s2l.optimisers.kron",
    "q_lambda": "s2l.method.targets",
    "train": "s2l.training.run",
    "load_agent": "s2l.training.run",
    "load_runs": "s2l.analysis.runs",
    "compare": "s2l.comparison.compare",
    "S2LError": "s2l.utils.errors",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 's2l' has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
