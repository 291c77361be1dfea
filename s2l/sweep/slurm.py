"""The Slurm executor: submits one job array, in which each job runs a local sweep of a subset of the runs."""

import contextlib
import math
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

from s2l.config.presets import Job
from s2l.records.workspace import Workspace
from s2l.sweep.local import LocalExecutor
from s2l.utils.errors import RunInterruptedError, S2LError
from s2l.utils.files import prepare_directory
from s2l.utils.strings import format_count

DEFAULT_ARRAY_SIZE = 64
DEFAULT_TIME_LIMIT_MINUTES = 240
UNLIMITED_MINUTES = 10**8  # submitit needs a number
MAX_REQUEUES = 100
# submitit uses these to find its logs and to signal a job, and each job is one process on one node.
RESERVED_OPTIONS = ("array", "output", "error", "signal", "nodes", "ntasks", "ntasks_per_node")
# The formats of sbatch's --time.
TIME_LIMIT_PATTERNS = (
    r"(?P<minutes>\d{1,8})(:(?P<seconds>\d{1,8}))?",
    r"(?P<hours>\d{1,8}):(?P<minutes>\d{1,8}):(?P<seconds>\d{1,8})",
    r"(?P<days>\d{1,8})-(?P<hours>\d{1,8})(:(?P<minutes>\d{1,8})(:(?P<seconds>\d{1,8}))?)?",
)


@dataclass(frozen=True)
class SlurmExecutor:
    """Trains jobs on a Slurm cluster."""

    local_executor: LocalExecutor  # what each Slurm job runs
    max_array_size: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict)  # sbatch's options, by their long names

    def run(self, jobs: Sequence[Job], workspace: Workspace) -> None:
        """Submit `jobs`, and return without waiting for them."""
        options = self._normalise_options()
        time_limit_minutes = parse_time_limit(str(options.get("time", DEFAULT_TIME_LIMIT_MINUTES)))
        if not shutil.which("sbatch"):
            raise S2LError("Slurm's sbatch is not on PATH. Run this on a login node, or use --on local.")
        try:
            import submitit
        except ImportError:
            raise S2LError("--on slurm needs submitit: pip install submitit") from None

        _fetch_datasets(jobs, workspace)
        worker_count = self.local_executor.worker_count or 1
        array_size = min(
            math.ceil(len(jobs) / worker_count),
            self.max_array_size or DEFAULT_ARRAY_SIZE,
            _query_array_limit(),
        )
        log_directory = workspace.cache_directory / "slurm"
        with prepare_directory(log_directory):
            executor = submitit.SlurmExecutor(log_directory, max_num_timeout=MAX_REQUEUES)
        executor.update_parameters(
            job_name="s2l",
            # submitit tells a timeout from a pre-emption by this value, and ignores additional_parameters.
            time=time_limit_minutes,
            cpus_per_task=worker_count,
            array_parallelism=array_size,
            stderr_to_stdout=True,
            # Some versions of srun do not inherit the job's cores.
            setup=['export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"'],
            additional_parameters={"requeue": True, **options},
        )
        array_task = _ArrayTask(replace(self.local_executor, worker_count=worker_count), workspace)
        try:
            submitted = executor.map_array(
                array_task, [jobs[index::array_size] for index in range(array_size)]
            )
        except submitit.core.utils.FailedJobError as error:
            raise S2LError(
                f"Slurm refused the jobs: {str(error).strip()}\nCheck --slurm and --array."
            ) from None
        array_id = submitted[0].job_id.split("_")[0]
        print(
            f"Submitted {format_count(len(jobs), 'run')} as {format_count(array_size, 'job')}, with the "
            f"Slurm id {array_id}. Follow them with `s2l status`. Logs are in {log_directory}."
        )

    def _normalise_options(self) -> dict[str, Any]:
        options = {name.lstrip("-").replace("-", "_"): value for name, value in self.options.items()}
        for name, value in options.items():
            if name in RESERVED_OPTIONS:
                raise S2LError(f"s2l sets Slurm's {name!r} itself. Size the jobs with --array and --workers.")
            if not re.fullmatch(r"\w+", name) or not str(value).isprintable():
                raise S2LError(
                    f"Invalid Slurm option {name!r}. Give one line, such as --slurm partition=gpu."
                )
        return options


def parse_time_limit(text: str) -> int:
    """Convert a value of sbatch's `--time` to minutes, rounding up as Slurm does."""
    if text.upper() in ("UNLIMITED", "INFINITE", "-1"):
        return UNLIMITED_MINUTES
    for pattern in TIME_LIMIT_PATTERNS:
        if match := re.fullmatch(pattern, text):
            duration = timedelta(**{unit: int(count) for unit, count in match.groupdict("0").items()})
            return math.ceil(duration / timedelta(minutes=1)) or UNLIMITED_MINUTES
    raise S2LError(
        f"Invalid Slurm time={text!r}. Give minutes, hours:minutes:seconds or days-hours, such as 8:00:00."
    )


@dataclass(frozen=True)
class _ArrayTask:
    """The callable that each Slurm job runs."""

    executor: LocalExecutor
    workspace: Workspace

    def __call__(self, jobs: Sequence[Job]) -> None:
        with contextlib.suppress(RunInterruptedError):  # cancelled, or about to be requeued by Slurm
            self.executor.run(jobs, self.workspace)

    def checkpoint(self, jobs: Sequence[Job]) -> Any:
        """Return the call that submitit requeues before a timeout. It resumes from the runs' checkpoints."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, jobs)


def _fetch_datasets(jobs: Sequence[Job], workspace: Workspace) -> None:
    """Download or collect each dataset before submitting, because compute nodes often have no network."""
    job_by_dataset = {job.config.task: job for job in jobs if job.config.domain == "offline"}
    for job in job_by_dataset.values():
        from s2l.training.run import prepare_inputs

        prepare_inputs(job, workspace)


def _query_array_limit() -> int:
    result = subprocess.run(["scontrol", "show", "config"], capture_output=True, text=True)
    limits = re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", result.stdout)
    if not limits:
        raise S2LError(f"`scontrol show config` failed ({result.stderr.strip()}). Check that `sinfo` works.")
    return max(1, min(map(int, limits)))
