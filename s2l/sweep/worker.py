"""A worker process, which keeps its cores, its GPU and its compiled code from one job to the next."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from enum import Enum, auto
from multiprocessing.connection import Connection, Pipe
from typing import IO, NamedTuple

from s2l.config.presets import Job
from s2l.records.record import Curve
from s2l.records.workspace import Workspace
from s2l.sweep.resources import WorkerResources
from s2l.training.process import get_device_name, tune_allocator
from s2l.utils.errors import RunInterruptedError, RunLockedError, S2LError
from s2l.utils.hardware import GPU_REMEDY
from s2l.utils.progress import redirect_progress

# The delay before retrying a run that another process is training.
LOCK_RETRY_SECONDS = 1.0
PARENT_POLL_SECONDS = 0.5
# A forked process would inherit the locks of JAX's and envpool's threads, and multiprocessing's "spawn" would
# execute the parent's script again, which a notebook's .py file does not guard against.
WORKER_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[3:]; from s2l.sweep.worker import serve_jobs; "
    "serve_jobs(int(sys.argv[1]), int(sys.argv[2]))"
)

_send_lock = threading.Lock()  # any thread may report progress


class JobOutcome(Enum):
    FINISHED = auto()
    LOCKED = auto()  # another process is training the run
    FAILED = auto()  # it raised an exception
    CRASHED = auto()  # the worker process died
    GPU_UNAVAILABLE = auto()


class JobResult(NamedTuple):
    outcome: JobOutcome
    message: str = ""


class CurveUpdate(NamedTuple):
    """Sent after each logged row."""

    job: Job
    curve: Curve


class StatusUpdate(NamedTuple):
    """One line that says what a worker is doing. It replaces the previous one."""

    text: str


class ProgressMode(Enum):
    BAR = auto()  # if stderr is a terminal
    LINES = auto()  # which several workers can interleave
    STATUS = auto()  # `StatusUpdate` messages


class Worker:
    """The parent's handle on one worker process.

    Args:
        resources: the cores and GPU that the process uses.
        workspace: where it writes checkpoints and records.
        progress_mode: how it reports its progress.
        output_file: receives its stdout and stderr. By default it inherits them.
    """

    def __init__(
        self,
        resources: WorkerResources,
        workspace: Workspace,
        progress_mode: ProgressMode,
        output_file: IO[bytes] | None = None,
    ) -> None:
        self.connection, child_connection = Pipe()
        self.connection.send((resources, workspace, progress_mode))
        descriptor = child_connection.fileno()
        # The child inherits a blocked SIGINT, and the parent forwards it as SIGTERM. In the parent, blocking
        # only delays the signal, whereas ignoring would lose it.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-c", WORKER_PROGRAM, str(descriptor), str(os.getpid()), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=output_file,
                stderr=output_file,
                pass_fds=[descriptor],
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        child_connection.close()

    def submit_job(self, job: Job) -> None:
        """Send `job` to the process. If the process has died, `receive_message` reports that."""
        self.job = job
        self.status = f"{job}: starting."
        with contextlib.suppress(OSError):
            self.connection.send(job)

    def fileno(self) -> int:
        """Return the descriptor that becomes readable when a message is ready."""
        return self.connection.fileno()

    def receive_message(self) -> CurveUpdate | StatusUpdate | JobResult:
        """Block until the process sends a message, and return it. A `JobResult` ends the submitted job."""
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            message = f"Its process exited with status {self.process.wait()}."
            remedy = "If memory ran out, use fewer workers: --workers, or S2L_WORKERS in a notebook."
            return JobResult(JobOutcome.CRASHED, f"{message} {remedy}")


def configure_worker_process(resources: WorkerResources) -> None:
    """Restrict this process to `resources`, and tune its allocator. Call it before JAX is imported."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, resources.cpus)
    if resources.gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = resources.gpu
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    tune_allocator()


def serve_jobs(descriptor: int, parent_pid: int) -> None:
    """Train the jobs that arrive on the socket `descriptor`, until it closes or `parent_pid` exits."""
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    connection = Connection(descriptor)
    resources, workspace, progress_mode = connection.recv()
    configure_worker_process(resources)
    threading.Thread(target=_terminate_after_exit, args=(parent_pid,), daemon=True).start()
    if progress_mode is ProgressMode.STATUS:
        redirect_progress(lambda text: _send_update(connection, StatusUpdate(text)))
    with contextlib.suppress(EOFError, ConnectionError, RunInterruptedError):
        if resources.gpu and get_device_name().startswith("cpu"):
            connection.recv()  # the first job is refused, and the parent decides whether to continue
            message = f"A worker was assigned a GPU that JAX cannot use. {GPU_REMEDY}"
            connection.send(JobResult(JobOutcome.GPU_UNAVAILABLE, message))
        while job := connection.recv():
            connection.send(_execute_job(job, workspace, connection, progress_mode is ProgressMode.BAR))


def _send_update(connection: Connection, update: CurveUpdate | StatusUpdate) -> None:
    with _send_lock, contextlib.suppress(ConnectionError):  # the parent is stopping, and SIGTERM follows
        connection.send(update)


def _execute_job(
    job: Job, workspace: Workspace, connection: Connection, show_progress_bar: bool
) -> JobResult:
    from s2l.training.run import run_job

    def send_curve(job: Job, curve: Curve) -> None:
        _send_update(connection, CurveUpdate(job, curve))

    try:
        record = run_job(job, workspace, send_curve, show_progress_bar)
    except RunInterruptedError:
        raise
    except RunLockedError:
        time.sleep(LOCK_RETRY_SECONDS)
        return JobResult(JobOutcome.LOCKED)
    except S2LError as error:
        return JobResult(JobOutcome.FAILED, str(error))
    except Exception as error:
        return JobResult(JobOutcome.FAILED, f"{type(error).__name__}: {error}\n\n{traceback.format_exc()}")
    return JobResult(JobOutcome.FINISHED, str(record))


def _terminate_after_exit(parent_pid: int) -> None:
    """Send SIGTERM to this process if the parent is killed, so that the run saves a checkpoint and stops."""
    while os.getppid() == parent_pid:
        time.sleep(PARENT_POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)
