"""Writes the logged rows of runs as TensorBoard event files."""

import importlib.util
import os
import time
from pathlib import Path
from typing import Any

from s2l.config.presets import Job
from s2l.records.record import Curve, sanitise_filename
from s2l.utils.errors import S2LError
from s2l.utils.files import prepare_directory

MAX_OPEN_WRITERS = 256  # well below the usual limit of 1,024 open files


class TensorBoardLogger:
    """A training callback that writes each run's curve to its own subdirectory of `directory`."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        if importlib.util.find_spec("tensorboardX") is None:
            raise S2LError("--tensorboard needs the `tensorboard` extra: pip install tensorboardX")
        self.directory = Path(directory).expanduser().resolve()
        self._writers: dict[Job, Any] = {}
        with prepare_directory(self.directory):
            pass

    def __call__(self, job: Job, curve: Curve) -> None:
        """Write the last row of `curve`. A job's first call writes all rows, since it may have resumed."""
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.proto.summary_pb2 import Summary

        config = job.config
        run_name = sanitise_filename(f"{job.method}-seed{config.seed}")
        run_directory = self.directory / sanitise_filename(config.task) / f"{run_name}-{config.content_hash}"
        row_count = len(curve["step"])
        first_row = row_count - 1 if job in self._writers else 0
        with prepare_directory(run_directory):
            writer = self._writers.get(job) or self._open_writer(job, run_directory)
            for index in range(first_row, row_count):
                values = [
                    Summary.Value(tag=name, simple_value=column[index])
                    for name, column in curve.items()
                    if name != "step" and column[index] is not None
                ]
                event = Event(wall_time=time.time(), step=curve["step"][index], summary=Summary(value=values))
                writer.write_event(event)
            writer.flush()

    def _open_writer(self, job: Job, run_directory: Path) -> Any:
        from tensorboardX.event_file_writer import EventsWriter

        if len(self._writers) >= MAX_OPEN_WRITERS:
            self._writers.pop(next(iter(self._writers))).close()
        for outdated_file in run_directory.glob("events.out.tfevents.*"):
            outdated_file.unlink()
        self._writers[job] = EventsWriter(str(run_directory / "events"))
        return self._writers[job]
