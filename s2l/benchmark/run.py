"""Plans the checks and measurements of `s2l benchmark`, runs them, and prints the report."""

import math
import time
from collections.abc import Sequence

from s2l.benchmark.pins import PINS, RELATIVE_TOLERANCE, CheckResult
from s2l.benchmark.processes import Failure, Task, TaskStatus, run_tasks
from s2l.config.memory import GIB, get_memory_limit
from s2l.config.presets import SCALES, Settings, resolve_job
from s2l.records.workspace import Workspace
from s2l.studies import STUDIES, select_runs
from s2l.sweep.costs import CostModel, Measurement, write_measurements
from s2l.sweep.plan import deduplicate_jobs, order_jobs
from s2l.sweep.resources import allocate_resources, get_default_worker_count
from s2l.sweep.status import NAME_WIDTH
from s2l.sweep.timing import estimate_wall_time
from s2l.utils.errors import S2LError, check_name
from s2l.utils.hardware import get_machine_kind, get_visible_gpus
from s2l.utils.strings import format_count

# By name: the domain, the method and the settings.
WORKLOADS: dict[str, tuple[str, str, Settings]] = {
    "atari base": ("atari", "base", {}),
    "sac kron": ("control", "base", {"optimiser": "kron"}),
    "sac adamw": ("control", "base", {}),
    "td3bc base": ("offline", "base", {}),
    "maze base": ("maze", "base", {}),
}
# A CPU's time is proportional to the work, but small networks leave a GPU partly idle.
GPU_WORKLOADS: dict[str, tuple[str, str, Settings]] = {
    "atari s2l4": ("atari", "s2l4", {}),
    "sac kron 2×2": ("control", "base", {"optimiser": "kron", "size": (2, 2)}),
    "sac adamw 2×2": ("control", "base", {"size": (2, 2)}),
    "td3bc s2l4": ("offline", "s2l4", {}),
}
GPU_WORKLOAD_TIMEOUT_SECONDS = 240  # leaves time to measure the others within five minutes
GPU_PROCESSES_PER_WORKER = 2  # a process spends most of its time compiling, or waiting for the others
PROCESS_BYTES = 3 * GIB

PIN_REMEDY = (
    f"An update differs from its pin by more than {RELATIVE_TOLERANCE:g}, so runs trained here are not "
    "comparable with others. Restore any edited training code, and install the versions in constraints.txt."
)
RESUME_REMEDY = (
    "An interrupted run would not continue as it should, so train without interruptions. On a GPU, "
    "try again with XLA_FLAGS=--xla_gpu_deterministic_ops=true."
)
FAILURE_REMEDY = "If memory ran out, stop other programs or use --workers 1."
GPU_PIN_REMEDY = 'If it passes with CUDA_VISIBLE_DEVICES="", the cause is the GPU or its libraries.'


def run_benchmark(workspace: Workspace, scale: str, worker_count: int | None = None) -> None:
    """Check and time this machine, print the results, and store the measurements.

    Args:
        workspace: where the measurements are stored.
        scale: the scale whose networks are timed, and whose studies are costed.
        worker_count: the number of a sweep's workers, which share the cores. The default is a sweep's.

    Raises:
        S2LError: at the end, if a check or a measurement failed.
    """
    check_name("scale", scale, SCALES)
    start_time = time.monotonic()
    workspace.initialise()
    worker_count = worker_count or get_default_worker_count()
    has_gpu = bool(get_visible_gpus())
    slots = allocate_resources(worker_count)
    print(f"Machine: {get_machine_kind()}.")
    print(
        f"Timing `{scale}` sizes on {format_count(len(slots[0].cpus), 'core')}, as a worker has.\n",
        flush=True,
    )
    if has_gpu:
        slots *= GPU_PROCESSES_PER_WORKER
    slots = slots[: max(1, get_memory_limit() // PROCESS_BYTES)]

    measurements = []
    failed_names = []
    remedies = []
    for task, result in run_tasks(_list_tasks(scale, has_gpu), slots, workspace, is_exclusive=has_gpu):
        print(f"{task.name:<{NAME_WIDTH}}{_describe_result(result)}", flush=True)
        if isinstance(result, Measurement):
            measurements.append(result)
            write_measurements(workspace, scale, measurements)
        if task_remedies := _list_remedies(result):
            failed_names.append(task.name)
            remedies += task_remedies
    if measurements:
        print(f"\n{_format_costs(measurements, scale, worker_count)}")
        print(f"`s2l status --scale {scale}` now uses these measurements.")
    print(f"Finished in {time.monotonic() - start_time:.0f} s.", flush=True)
    if failed_names:
        raise S2LError(f"Failed: {', '.join(failed_names)}. {' '.join(dict.fromkeys(remedies))}")


def _list_tasks(scale: str, has_gpu: bool) -> list[Task]:
    tasks = [Task(f"check {name}", "s2l.benchmark.checks:check_pin", pin) for name, pin in PINS.items()]
    task_names = {
        "atari": "Pong",
        "control": STUDIES["control"].grids[scale].tasks[0],
        "offline": "s2l-local/halfcheetah/random-v0",
        "maze": "maze-0",
    }
    gpu_deadline = time.monotonic() + GPU_WORKLOAD_TIMEOUT_SECONDS
    for name, (domain, method, settings) in (WORKLOADS | (GPU_WORKLOADS if has_gpu else {})).items():
        job = resolve_job(task_names[domain], method, 0, scale, **settings)
        deadline = gpu_deadline if name in GPU_WORKLOADS else math.inf
        tasks.append(Task(name, "s2l.benchmark.measuring:prepare_measurement", job, deadline))
    return tasks


def _describe_result(result: CheckResult | Measurement | Failure | TaskStatus) -> str:
    if result is TaskStatus.SKIPPED:
        return f"skipped: not compiled within {GPU_WORKLOAD_TIMEOUT_SECONDS} s. Run again to include it"
    return f"FAILED. {result.message}" if isinstance(result, Failure) else str(result)


def _list_remedies(result: CheckResult | Measurement | Failure | TaskStatus) -> list[str]:
    """Return what to do about `result`, which is nothing unless it is a failure."""
    if not isinstance(result, CheckResult):
        return [FAILURE_REMEDY] if isinstance(result, Failure) else []
    remedies = []
    if not result.matches_pin:
        remedies += [PIN_REMEDY] if result.is_deterministic_device else [PIN_REMEDY, GPU_PIN_REMEDY]
    if not result.resumes:
        remedies.append(RESUME_REMEDY)
    return remedies


def _format_costs(measurements: Sequence[Measurement], scale: str, worker_count: int) -> str:
    model = CostModel(measurements)
    selection = select_runs(list(STUDIES), scale)
    groups_by_name = {study: [groups] for study, groups in selection.items()}
    groups_by_name["total"] = list(selection.values())
    lines = [f"{scale:<{NAME_WIDTH}}  runs  time, {format_count(worker_count, 'worker')}"]
    for name, groups in groups_by_name.items():
        costs = [model.predict_cost(job.config) for job in deduplicate_jobs(order_jobs(groups))]
        lines.append(f"{name:<{NAME_WIDTH}}{len(costs):>6,}  {estimate_wall_time(costs, worker_count)}")
    sharing = "Workers run in parallel"
    if get_visible_gpus():
        sharing += ", but take turns on a GPU"
    lines += [
        "\nThese times are extrapolated from the rates above, on one task of each domain:",
        "- Atari and the mazes scale with the number of parameters, which covers learners, width and depth.",
        "- Control and offline scale with learners × depth × width² (width³ with Kron). DDPG counts as SAC.",
        "- Kron's factor updates follow its schedule, warm-up included.",
        f"- {sharing}. Start-up, compilation, checkpoints and drift probes are not counted.",
    ]
    return "\n".join(lines)
