"""The training loop of every domain: it logs, checkpoints, resumes, and builds the record."""

import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields
from datetime import UTC, datetime

import jax
import jax.numpy as jnp
import numpy as np

from s2l.config.presets import Job
from s2l.optimisers.kron import drop_caches, restore_caches
from s2l.records import provenance
from s2l.records.record import Callback, Curve, Provenance, Record
from s2l.training.checkpoint import Checkpointer
from s2l.training.compiling import jit, prefers_eigen
from s2l.training.process import get_device_name
from s2l.training.trainer import CheckpointMismatchError, LogRow, Trainer, TrainerState, has_diverged
from s2l.utils.errors import RunInterruptedError, S2LError
from s2l.utils.hardware import get_hardware_hash
from s2l.utils.progress import make_progress, report_if_slow

CHECKPOINT_SECONDS = 120.0
SIGNIFICANT_DIGITS = 7
# submitit sends SIGUSR2 shortly before Slurm's time limit.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR2") if hasattr(signal, name)]
# Read on import, since the checkout may change while this code is running.
COMMIT = provenance.get_commit()


@dataclass
class History:
    """What a run has logged so far. The fields are keys of a checkpoint's metadata."""

    curve: Curve = field(default_factory=lambda: {"step": [], "return": []})
    seconds: list[float] = field(default_factory=list)  # `elapsed` at each row
    elapsed: float = 0.0  # seconds of training, summed over all resumptions
    diverged: bool = False
    devices: list[str] = field(default_factory=list)

    def append_row(self, step: int, row: LogRow) -> None:
        """Add `row` to the curve at `step`. Values are rounded, and those that are not finite become None."""
        self.diverged = has_diverged(row)
        values = {name: _round_value(value) for name, value in row.items()} | {"step": step}
        missing_column = [None] * len(self.seconds)
        self.curve = {
            name: [*self.curve.get(name, missing_column), values.get(name)] for name in self.curve | values
        }
        self.seconds.append(round(self.elapsed, 2))


class TrainingLoop:
    """Runs `trainer` to the end of `job`, from the newest checkpoint of `checkpointer` if there is one."""

    def __init__(self, job: Job, trainer: Trainer, checkpointer: Checkpointer) -> None:
        self.job = job
        self.trainer = trainer
        self.checkpointer = checkpointer
        self.history = History()
        # Another emulator or dataset would continue the run differently.
        self._data_sources = {"envpool": provenance.get_library_versions()["envpool"], **trainer.data_hashes}

    def run(self, callback: Callback | None = None, show_progress_bar: bool = True) -> Record:
        """Train, and return the record. The arguments are as in `run_job`.

        Raises:
            RunInterruptedError: after one of `STOP_SIGNALS`.
        """
        self._load_checkpoint()
        self.history.devices = sorted({*self.history.devices, get_device_name()})
        with _catch_stop_signals() as stop_event:
            self._train_until(stop_event, callback, show_progress_bar)
            if stop_event.is_set():
                # A checkpoint from before the first iteration would resume after the evaluation at step 0.
                is_saved = not self.history.elapsed or self.save_checkpoint()
                origin = "" if is_saved else " from its last saved checkpoint, if it has one"
                raise RunInterruptedError(
                    f"{self.job} stopped at step {self.trainer.step:,}. Start it again to continue{origin}."
                )
        return self._build_record()

    def save_checkpoint(self) -> bool:
        """Save a checkpoint and return True, or warn and return False: training can continue without it."""
        metadata = asdict(self.history) | {"step": self.trainer.step, "sources": self._data_sources}
        with suppress(S2LError):  # resuming replays the episodes that were not written
            self.trainer.flush_episodes(self.checkpointer.save_episodes)
        try:
            self.checkpointer.save(drop_caches(self.trainer.get_state()), **metadata)
        except S2LError as error:
            print(
                f"Warning: no checkpoint of {self.job} at step {self.trainer.step:,}. {error}",
                file=sys.stderr,
            )
            return False
        return True

    def _train_until(self, stop_event: threading.Event, callback: Callback | None, show_bar: bool) -> None:
        trainer = self.trainer
        history = self.history
        checkpoint_seconds = float(os.environ.get("S2L_CHECKPOINT_SECONDS", CHECKPOINT_SECONDS))
        last_save_time = time.monotonic()
        start_time = last_save_time - history.elapsed
        with (
            make_progress(str(self.job), trainer.total_steps, trainer.step, show_bar) as progress,
            ExitStack() as first_iteration,
        ):
            message = f"{self.job}: compiling and running the first iteration."
            first_iteration.enter_context(report_if_slow(message, progress))
            while trainer.step < trainer.total_steps and not history.diverged and not stop_event.is_set():
                row = trainer.train_iteration()
                first_iteration.close()
                history.elapsed = time.monotonic() - start_time
                if row is not None:
                    history.append_row(trainer.step, row)
                    if row["return"] is not None:
                        progress.set_postfix_str(f"return {row['return']:.5g}", refresh=False)
                    if callback:
                        callback(self.job, history.curve)
                progress.update(trainer.step - progress.n)
                if time.monotonic() - last_save_time >= checkpoint_seconds:
                    self.save_checkpoint()
                    last_save_time = time.monotonic()

    def _load_checkpoint(self) -> None:
        checkpoint = self.checkpointer.load()
        if checkpoint is None:
            return
        leaves, metadata = checkpoint
        try:
            if metadata["sources"] != self._data_sources:
                raise CheckpointMismatchError(
                    f"it was saved with {metadata['sources']}, and this process has {self._data_sources}"
                )
            state = self._unflatten_state(leaves) | {"episodes": self.checkpointer.iterate_episodes()}
            print(f"Resuming {self.job} from step {metadata['step']:,}.", file=sys.stderr, flush=True)
            self.trainer.set_state(state, metadata["step"])
        except CheckpointMismatchError as cause:
            raise S2LError(
                f"Cannot resume {self.job}: {cause}. Finish it with the installation that started it, "
                f"or delete {self.checkpointer.paths[0].with_suffix('.*')} to start again."
            ) from None
        self.history = History(**{entry.name: metadata[entry.name] for entry in fields(History)})

    def _unflatten_state(self, leaves: list[np.ndarray]) -> TrainerState:
        expected_state = drop_caches(self.trainer.get_state())
        expected_leaves, treedef = jax.tree.flatten(expected_state)
        error = CheckpointMismatchError("it was saved by a version of s2l or Optax with another state layout")
        if len(leaves) != len(expected_leaves):
            raise error
        state = jax.tree.unflatten(treedef, leaves)
        if jax.tree.map(np.shape, state["agent"]) != jax.tree.map(np.shape, expected_state["agent"]):
            raise error
        # Compiled with the steps' options, so that Kron's caches are rounded as they were in training.
        restore = jit(restore_caches, prefers_eigen(self.job.config))
        return state | {"agent": restore(jax.tree.map(jnp.array, state["agent"]))}

    def _build_record(self) -> Record:
        return Record(
            method=self.job.method,
            scale=self.job.scale,
            config=self.job.config,
            outcome="diverged" if self.history.diverged else "completed",
            curve=self.history.curve,
            provenance=Provenance(
                commit=COMMIT,
                versions=provenance.get_library_versions(),
                device=" + ".join(self.history.devices),
                machine=get_hardware_hash(),
                finished=datetime.now(UTC),
                seconds=self.history.seconds,
                **self.trainer.data_hashes,
            ),
        )


def _round_value(value: float | None) -> float | None:
    if value is None or not math.isfinite(value):
        return None
    return float(f"{value:.{SIGNIFICANT_DIGITS}g}")


@contextmanager
def _catch_stop_signals() -> Iterator[threading.Event]:
    """Set an event on `STOP_SIGNALS`, so that a run stops between iterations, where it can be saved."""
    stop_event = threading.Event()
    # Only the main thread can install handlers.
    signals = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
    previous_handlers = {number: signal.signal(number, lambda *_: stop_event.set()) for number in signals}
    try:
        yield stop_event
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
