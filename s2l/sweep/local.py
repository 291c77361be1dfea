"""The local executor: dispatches jobs, in order, to worker processes on this machine."""

import math
import os
import signal
import sys
import tempfile
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import IO, Any

from s2l.config.presets import Job
from s2l.records.record import Callback
from s2l.records.workspace import Workspace
from s2l.sweep.plan import UNUSED_GPU_WARNING, balance_last_jobs
from s2l.sweep.resources import WorkerResources, allocate_resources, choose_worker_count
from s2l.sweep.status import get_failure_log_path, get_failures_directory
from s2l.sweep.timing import TimeEstimator
from s2l.sweep.worker import CurveUpdate, JobOutcome, JobResult, ProgressMode, StatusUpdate, Worker
from s2l.utils.errors import RunInterruptedError, S2LError
from s2l.utils.files import write_atomically
from s2l.utils.strings import format_count

POLL_SECONDS = 0.2
# A job whose worker dies, for example from lack of memory, is retried at the end of the queue.
MAX_ATTEMPTS = 2
MAX_READ_BYTES = 2**20


@dataclass(frozen=True)
class LocalExecutor:
    """Trains jobs in worker processes."""

    worker_count: int | None = None  # by default, as many as the cores, the GPUs and the memory allow
    timeout_minutes: float | None = None  # after this long, every run saves and stops
    callback: Callback | None = None  # called in this process
    # Called every `POLL_SECONDS` with the lines of a progress display. The workers then print no progress,
    # and their other output goes to this process's `sys.stdout`.
    status_callback: Callable[[list[str]], None] | None = None
    require_gpu: bool = True  # if False, warn and train on the CPU if there is a GPU that JAX cannot use

    def run(self, jobs: Sequence[Job], workspace: Workspace) -> None:
        """Train `jobs`, and write their records to `workspace`.

        Raises:
            RunInterruptedError: after SIGINT or SIGTERM.
            S2LError: at the end, if any job failed.
        """
        worker_count = choose_worker_count(jobs, self.worker_count)
        resources = allocate_resources(worker_count)
        gpu_count = len({allocation.gpu for allocation in resources} - {None})
        devices = format_count(gpu_count, "GPU") if gpu_count else "the CPU"
        print(
            f"Training {format_count(len(jobs), 'run')} with {format_count(worker_count, 'worker')} on "
            f"{devices}. Time: {TimeEstimator(workspace).estimate(jobs, worker_count)}.",
            flush=True,
        )
        received_signals: list[int] = []
        deadline = time.monotonic() + 60 * (self.timeout_minutes or math.inf)
        is_main_thread = threading.current_thread() is threading.main_thread()  # no other can set handlers
        with ExitStack() as cleanup:
            for signal_number in (signal.SIGINT, signal.SIGTERM) if is_main_thread else ():
                handler = signal.signal(signal_number, lambda number, _: received_signals.append(number))
                cleanup.callback(signal.signal, signal_number, handler)
            # Unlike a pipe, a file neither blocks nor fails a worker that writes while its parent stops.
            output_file = (
                cleanup.enter_context(tempfile.TemporaryFile("ab+")) if self.status_callback else None
            )
            pool = _WorkerPool(jobs, resources, workspace, output_file, self.require_gpu)
            cleanup.callback(pool.stop_workers)
            while pool.has_unfinished_jobs and not received_signals and time.monotonic() < deadline:
                pool.dispatch_jobs()
                if self.status_callback:
                    self.status_callback(pool.list_statuses())
                pool.receive_messages(self.callback)
            if self.status_callback and received_signals:
                self.status_callback(["Stopping: each run saves a checkpoint after its current iteration."])
        workspace.refresh()

        summary = pool.describe_progress()
        if pool.has_unfinished_jobs:
            summary += " The rest continue from their checkpoints when you run this again."
        if received_signals:
            raise RunInterruptedError(f"Stopped. {summary}")
        if pool.failures:
            raise S2LError(
                f"{summary} {len(pool.failures):,} failed, and the next attempt trains them again. "
                f"The errors are in {get_failures_directory(workspace)}. The first:\n{pool.failures[0]}"
            )
        print(summary)


class _WorkerPool:
    """A queue of jobs and one worker per entry of `resources`, which is restarted if it dies."""

    def __init__(
        self,
        jobs: Sequence[Job],
        resources: Sequence[WorkerResources],
        workspace: Workspace,
        output_file: IO[bytes] | None,
        require_gpu: bool,
    ) -> None:
        self.failures: list[str] = []
        self._finished_count = 0
        self._job_count = len(jobs)
        self._queue = deque(balance_last_jobs(jobs, len(resources)))
        self._resources = resources
        self._workspace = workspace
        self._workers: dict[int, Worker] = {}
        self._busy_workers: set[Any] = set()
        self._crash_counts: Counter[Job] = Counter()
        self._require_gpu = require_gpu
        self._printed_notes: set[str] = set()
        self._output_file = output_file
        self._output_offset = 0
        self._progress_mode = ProgressMode.BAR if len(resources) == 1 else ProgressMode.LINES
        if output_file:
            self._progress_mode = ProgressMode.STATUS

    @property
    def has_unfinished_jobs(self) -> bool:
        return bool(self._queue or self._busy_workers)

    def describe_progress(self) -> str:
        """Return a sentence with the number of finished runs."""
        return f"{self._finished_count:,} of {format_count(self._job_count, 'run')} finished."

    def list_statuses(self) -> list[str]:
        """Return the number of finished runs, then each busy worker's status."""
        statuses = [worker.status for worker in self._workers.values() if worker in self._busy_workers]
        return [self.describe_progress(), *statuses]

    def dispatch_jobs(self) -> None:
        """Submit the next job to each idle worker."""
        for index, allocation in enumerate(self._resources):
            worker = self._workers.get(index)
            if not self._queue or worker in self._busy_workers:
                continue
            if worker is None or worker.process.poll() is not None:
                worker = Worker(allocation, self._workspace, self._progress_mode, self._output_file)
                self._workers[index] = worker
            worker.submit_job(self._queue.popleft())
            self._busy_workers.add(worker)

    def receive_messages(self, callback: Callback | None) -> None:
        """Handle the messages that arrive within `POLL_SECONDS`, passing curves to `callback`."""
        worker: Any
        ready_workers = wait(self._busy_workers, POLL_SECONDS)
        self._forward_output()
        for worker in ready_workers:
            match worker.receive_message():
                case StatusUpdate(text):
                    worker.status = text
                case CurveUpdate(job, curve) if callback:
                    callback(job, curve)
                case JobResult() as result:
                    self._busy_workers.remove(worker)
                    self._handle_result(worker.job, result)

    def stop_workers(self) -> None:
        """Send SIGTERM to every worker, and wait until each has saved its checkpoint and exited."""
        for worker in self._workers.values():
            worker.connection.close()
            worker.process.terminate()
        for worker in self._workers.values():
            worker.process.wait()
        self._forward_output()

    def _forward_output(self) -> None:
        if not self._output_file:
            return
        while output := os.pread(self._output_file.fileno(), MAX_READ_BYTES, self._output_offset):
            self._output_offset += len(output)
            print(output.decode(errors="replace"), end="", flush=True)

    def _handle_result(self, job: Job, result: JobResult) -> None:
        if result.outcome is JobOutcome.CRASHED:
            self._crash_counts[job] += 1
        log_path = get_failure_log_path(job, self._workspace)
        match result.outcome:
            case JobOutcome.GPU_UNAVAILABLE if self._require_gpu:
                raise S2LError(result.message)
            case JobOutcome.GPU_UNAVAILABLE:
                self._print_once(UNUSED_GPU_WARNING)
                self._queue.appendleft(job)
            case JobOutcome.LOCKED:
                self._print_once(f"Another process is training {job}.")
                self._queue.append(job)
            case JobOutcome.CRASHED if self._crash_counts[job] < MAX_ATTEMPTS:
                self._queue.append(job)
            case JobOutcome.FINISHED:
                self._finished_count += 1
                self._print_progress(result.message)
                log_path.unlink(missing_ok=True)
            case _:
                self.failures.append(f"{job} ({job.scale}): {result.message}")
                self._print_progress(f"{job} failed. {result.message.splitlines()[0]}")
                try:
                    write_atomically(log_path, f"{self.failures[-1]}\n".encode())
                except S2LError:  # on a full disk, the message may hold the only copy of a record
                    print(result.message, file=sys.stderr)

    def _print_once(self, note: str) -> None:
        if note not in self._printed_notes:
            self._printed_notes.add(note)
            print(note, flush=True)

    def _print_progress(self, message: str) -> None:
        print(f"[{self._finished_count + len(self.failures)}/{self._job_count}] {message}", flush=True)
