"""Trains a pin's run through the training loop, with and without resuming."""

import io
import math
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stderr
from pathlib import Path

import jax
import numpy as np

from s2l.benchmark.pins import CheckResult, Pin
from s2l.benchmark.workloads import make_trainer
from s2l.config.presets import Job, resolve_job
from s2l.optimisers.kron import drop_caches
from s2l.records.record import Curve
from s2l.training.checkpoint import Checkpointer
from s2l.training.loop import TrainingLoop


def check_pin(pin: Pin) -> CheckResult:
    """Train the run of `pin` on JAX's default device, resume it, and compare both with what is expected."""
    job = resolve_job(pin.task, pin.method, 0, "smoke", **pin.settings)
    is_cpu = jax.default_backend() == "cpu"
    with (
        tempfile.TemporaryDirectory() as directory,
        # A GPU's default is TF32, whose rounding error exceeds the pins' tolerance.
        jax.default_matmul_precision(None if is_cpu else "highest"),
        redirect_stderr(io.StringIO()),  # the loop's progress
    ):
        checkpointer = Checkpointer(Path(directory), "check")
        uninterrupted = _train_from_checkpoint(job, checkpointer)
        resumed = _train_from_checkpoint(job, checkpointer)
        resumed.save_checkpoint()
        restored = _train_from_checkpoint(job, checkpointer)  # has no step left to train
    metrics = _get_final_metrics(uninterrupted)
    has_equal_curve = resumed.history.curve == uninterrupted.history.curve
    return CheckResult(
        pin_error=_compute_relative_error(metrics, pin.expected[job.config.protocol]),
        resume_error=_compute_relative_error(_get_final_metrics(resumed), metrics),
        is_restore_exact=_have_equal_states(restored, resumed),
        is_resume_exact=has_equal_curve and _have_equal_states(resumed, uninterrupted),
        is_deterministic_device=is_cpu,
    )


def _train_from_checkpoint(job: Job, checkpointer: Checkpointer) -> TrainingLoop:
    """Run a new trainer to the end of `job`, and save a checkpoint at every row but the last."""
    loop = TrainingLoop(job, make_trainer(job.config), checkpointer)

    def save_checkpoint(_job: Job, _curve: Curve) -> None:
        if loop.trainer.step < loop.trainer.total_steps:
            loop.save_checkpoint()

    loop.run(save_checkpoint, show_progress_bar=False)
    return loop


def _get_final_metrics(loop: TrainingLoop) -> list[float]:
    values = (loop.history.curve[name][-1] for name in ("loss", "value"))
    return [math.nan if value is None else value for value in values]


def _compute_relative_error(actual: Sequence[float], expected: Sequence[float]) -> float:
    error = float(np.max(np.abs(np.divide(actual, expected) - 1)))
    return math.inf if math.isnan(error) else error


def _have_equal_states(first: TrainingLoop, second: TrainingLoop) -> bool:
    """Compare the agents' states without Kron's caches, which a checkpoint does not store."""
    states = (drop_caches(loop.trainer.agent_state) for loop in (first, second))
    return jax.tree.all(jax.tree.map(np.array_equal, *states))
