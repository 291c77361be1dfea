"""Runs each task in a process of its own, with the cores and the GPU of a sweep's worker. Imports no JAX."""

import contextlib
import math
import multiprocessing
import pkgutil
import signal
import time
import traceback
from collections import deque
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from s2l.envs.pool import skip_unused_families
from s2l.records.workspace import Workspace
from s2l.sweep.resources import WorkerResources
from s2l.sweep.worker import configure_worker_process
from s2l.training.process import enable_compilation_cache, get_device_name
from s2l.utils.errors import S2LError
from s2l.utils.hardware import GPU_REMEDY

POLL_SECONDS = 0.2


class Task(NamedTuple):
    """A call of `function` on `argument`. If it returns a function, that is the part that must be timed."""

    name: str
    function: str  # as `module:name`, since only the task's process imports it
    argument: Any
    deadline: float = math.inf  # the task is skipped unless it is prepared by this `time.monotonic()`


class TaskStatus(Enum):
    PREPARED = auto()
    SKIPPED = auto()


class Failure(NamedTuple):
    """The result of a task that raised an unexpected exception, or whose process died."""

    message: str


class _TaskProcess:
    def __init__(self, task: Task, resources: WorkerResources, workspace: Workspace) -> None:
        self.task = task
        self.resources = resources
        context = multiprocessing.get_context("spawn")
        self.connection, child_connection = context.Pipe()
        self.process = context.Process(
            target=_serve_task, args=(child_connection, task, resources, workspace), daemon=True
        )
        self.process.start()
        child_connection.close()

    def fileno(self) -> int:
        return self.connection.fileno()

    def start_timing(self) -> None:
        with contextlib.suppress(OSError):  # `receive_message` reports a dead process
            self.connection.send(None)

    def receive_message(self) -> Any:
        try:
            message = self.connection.recv()
        except (EOFError, OSError):
            self.process.join()
            return Failure(f"Its process exited with status {self.process.exitcode}.")
        if isinstance(message, S2LError):
            raise message
        return message

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


def run_tasks(
    tasks: Sequence[Task], slots: Sequence[WorkerResources], workspace: Workspace, is_exclusive: bool
) -> Iterator[tuple[Task, Any]]:
    """Run tasks concurrently, starting them in order.

    Args:
        tasks: what to run.
        slots: the resources of each concurrent process.
        workspace: holds the compilation cache.
        is_exclusive: run a timed part only while every other process is idle, as a shared GPU requires.

    Yields:
        Each task as it ends, with its result, a `Failure` or `TaskStatus.SKIPPED`.

    Raises:
        S2LError: at once, if a task raises one. The other tasks would have the same error.
    """
    queue = deque(tasks)
    free_slots = deque(slots)
    running: list[Any] = []
    prepared: list[_TaskProcess] = []

    def release(process: _TaskProcess, result: Any) -> tuple[Task, Any]:
        process.stop()
        (running if process in running else prepared).remove(process)
        free_slots.append(process.resources)
        return process.task, result

    try:
        while queue or running or prepared:
            while queue and free_slots:
                running.append(_TaskProcess(queue.popleft(), free_slots.popleft(), workspace))
            ready: list[Any] = wait(running, POLL_SECONDS)
            for process in ready:
                message = process.receive_message()
                if message is not TaskStatus.PREPARED:
                    yield release(process, message)
                elif is_exclusive:
                    running.remove(process)
                    prepared.append(process)
                else:
                    process.start_timing()
            for process in [process for process in running if time.monotonic() > process.task.deadline]:
                yield release(process, TaskStatus.SKIPPED)
            while prepared and not running:
                prepared[0].start_timing()
                yield release(prepared[0], prepared[0].receive_message())
    finally:
        for process in (*running, *prepared):
            process.stop()


def _serve_task(connection: Connection, task: Task, resources: WorkerResources, workspace: Workspace) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops this process
    try:
        _configure_process(resources, workspace)
        result = pkgutil.resolve_name(task.function)(task.argument)
        if callable(result):
            connection.send(TaskStatus.PREPARED)
            connection.recv()
            result = result()
    except S2LError as error:
        result = error
    except ImportError as error:
        result = S2LError(
            f"A dependency cannot be imported ({error}). Install s2l again, with `make install`."
        )
    except Exception:
        result = Failure(traceback.format_exc())
    with contextlib.suppress(ConnectionError):
        connection.send(result)


def _configure_process(resources: WorkerResources, workspace: Workspace) -> None:
    configure_worker_process(resources)
    skip_unused_families()
    enable_compilation_cache(workspace)
    try:
        device_name = get_device_name()
    except RuntimeError as error:
        raise S2LError(f"JAX cannot initialise its device ({error}). {GPU_REMEDY}") from None
    if resources.gpu and device_name.startswith("cpu"):
        raise S2LError(f"A GPU is visible, but JAX cannot use it. {GPU_REMEDY}")
