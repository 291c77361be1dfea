"""From a job to its record or its agent: find it, or else prepare the job's inputs and then train.

No function here acquires a lock while it holds another.
"""

import json
import os
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from s2l.config.code_identity import check_loaded_code
from s2l.config.memory import check_memory, describe_largest_setting
from s2l.config.presets import Job, resolve_job
from s2l.config.schema import Config, ControlConfig, MazeConfig, OfflineConfig, get_probe, remove_probe
from s2l.config.tasks import is_local_dataset
from s2l.records.record import Callback, Curve, Record, serialise_record, write_record
from s2l.records.workspace import RecordEntry, Workspace
from s2l.training.agent import Agent
from s2l.training.atari import AtariTrainer
from s2l.training.checkpoint import Checkpointer
from s2l.training.control import ControlTrainer
from s2l.training.loop import TrainingLoop
from s2l.training.maze import MazeTrainer
from s2l.training.probes import ProbedTrainer, get_strata_filename, write_strata
from s2l.training.process import enable_compilation_cache, get_device_name
from s2l.training.trainer import LogRow, Trainer
from s2l.training.weights import SUFFIX, get_weights_path, read_agent, write_weights
from s2l.utils.errors import S2LError
from s2l.utils.files import acquire_lock, prepare_directory
from s2l.utils.progress import report_if_slow
from s2l.utils.strings import parse_literal

# `s2l.datasets` and the offline trainer are imported inside functions, because Minari is slow to import.


def train(
    task: str,
    method: str = "s2l4",
    seed: int = 0,
    scale: str = "laptop",
    *,
    workspace: str | os.PathLike[str] | None = None,
    fresh: bool = False,
    callback: Callable[[LogRow], object] | None = None,
    **overrides: Any,
) -> Record:
    """Train one run. A finished run is returned at once, and a stopped one resumes.

    Args:
        task: an Atari game (`Pong`), a control task (`walker-walk`), a maze (`maze-3`), a Gymnasium id
            or a Minari dataset id.
        method: `s2l4`, `s2l2`, `base` or an ablation.
        seed: the run's seed.
        scale: `smoke`, `laptop` or `paper`.
        workspace: the directory for records and checkpoints. The default is `S2L_WORKSPACE`, else the nearest
            workspace at or above the working directory, else the working directory.
        fresh: ignore the shipped records.
        callback: called with each row as it is logged: a dict of `step`, `return` and the other columns.
        overrides: settings to change, such as `steps=50_000`.

    Returns:
        The run's record, with its `config`, `curve`, `outcome` and `provenance`.
    """
    job = resolve_job(task, method, seed, scale, **overrides)
    job_callback = _adapt_row_callback(callback)
    resolved_workspace = Workspace(workspace, fresh)
    # Both calls refuse bad input, and do so before any directory is created.
    if not resolved_workspace.find(job.config):
        check_memory(job.config)
    for note in resolved_workspace.describe_selection([job.config]):
        print(note, file=sys.stderr)
    resolved_workspace.initialise()
    return run_job(job, resolved_workspace, job_callback)


def load_agent(
    task: str | os.PathLike[str],
    method: str = "s2l4",
    seed: int = 0,
    scale: str = "laptop",
    *,
    workspace: str | os.PathLike[str] | None = None,
    fresh: bool = False,
    callback: Callable[[LogRow], object] | None = None,
    train: bool = False,
    trust_code: bool = False,
    **overrides: Any,
) -> Agent:
    """Load the final agent of a run.

    Args:
        task: as in `s2l.train`, or the path of a `.safetensors` file, which needs no other argument.
        method, seed, scale, workspace, fresh, callback, overrides: as in `s2l.train`.
        train: if the weights are missing, train them. A run that has a record gets no second one.
        trust_code: let the agent import the rule or environment that its file names. Code that the
            arguments name is always imported.

    Returns:
        The agent.
    """
    if isinstance(task, os.PathLike) or str(task).endswith(SUFFIX):
        if overrides:
            raise S2LError(f"A weights file has its own settings: remove {', '.join(overrides)}.")
        return read_agent(Path(task).expanduser(), trust_code=trust_code)
    job = resolve_job(task, method, seed, scale, **overrides)
    resolved_workspace = Workspace(workspace, fresh, must_exist=not train)
    path = get_weights_path(job.config, resolved_workspace)
    if train:
        prepare_weights(job, resolved_workspace, _adapt_row_callback(callback))
    elif not path.exists():
        entry = resolved_workspace.find(job.config)
        cause = "has not been trained"
        if entry:
            cause = "ships without weights" if entry.shipped else "has a record but no weights"
        command = _format_weights_command(job, overrides, resolved_workspace)
        raise S2LError(f"{job} ({scale}) {cause}. Pass train=True to load_agent, or run: {command}")
    enable_compilation_cache(resolved_workspace)
    return read_agent(path, job.config, trust_code)


def run_job(
    job: Job, workspace: Workspace, callback: Callback | None = None, show_progress_bar: bool = True
) -> Record:
    """Return the record of a job, and train it first if it has none.

    Args:
        job: the run.
        workspace: holds its record, checkpoints and inputs.
        callback: called as `callback(job, curve)` after each logged row.
        show_progress_bar: if False, print progress as plain lines even in a terminal.

    Raises:
        RunLockedError: if another process is training the run.
        RunInterruptedError: after a stop signal.
    """
    if entry := workspace.find(job.config):
        check_dataset(entry)
        return entry.record
    check_memory(job.config)
    prepare_inputs(job, workspace, show_progress_bar)
    message = f"{job} is being trained by another process. Wait for that one, or stop it."
    with _acquire_workspace_lock(workspace, job.config.content_hash, message):
        if entry := workspace.find(job.config):
            return entry.record
        return _train_and_save(job, workspace, callback, show_progress_bar)


def prepare_inputs(job: Job, workspace: Workspace, show_progress_bar: bool = True) -> None:
    """Download or generate a job's dataset or drift strata, if missing. The arguments are as in `run_job`."""
    check_loaded_code(job.config.variant)
    enable_compilation_cache(workspace)
    if isinstance(job.config, OfflineConfig):
        from s2l.datasets.collection import prepare_dataset

        prepare_dataset(job.config, show_progress_bar)
    elif probe := get_probe(job.config):
        path = workspace.get_data_file(get_strata_filename(probe))
        if path.exists():
            return
        policy_job = Job(probe.policy, "base", job.scale)
        print(f"{job}: generating drift strata with the final policy of {policy_job}.", file=sys.stderr)
        weights_path = prepare_weights(policy_job, workspace, show_progress_bar=show_progress_bar)
        params = read_agent(weights_path, probe.policy).params
        with _acquire_workspace_lock(workspace, probe.content_hash):
            if not path.exists():
                write_strata(probe, params, path)


def prepare_weights(
    job: Job, workspace: Workspace, callback: Callback | None = None, show_progress_bar: bool = True
) -> Path:
    """Return the path of a job's weights, and train them first if they are missing. See `run_job`."""
    job = replace(job, config=remove_probe(job.config), keep_weights=True)
    path = get_weights_path(job.config, workspace)
    if path.exists():
        return path
    workspace.find(job.config)  # refuses an unknown dataset
    check_memory(job.config)
    workspace.initialise()
    _check_writable(path.parent)
    prepare_inputs(job, workspace, show_progress_bar)
    with _acquire_workspace_lock(workspace, job.config.content_hash):
        if not path.exists():  # another process may have trained them in the meantime
            _train_and_save(job, workspace, callback, show_progress_bar)
    return path


def check_dataset(entry: RecordEntry) -> None:
    """Raise `S2LError` if the dataset on disk differs from the one that `entry` was trained on.

    A config identifies a dataset that is not local by its id alone, and the files under that id can change.
    """
    config = entry.record.config
    if not isinstance(config, OfflineConfig) or is_local_dataset(config.task):
        return
    from s2l.datasets.loading import get_dataset_directory, load_dataset

    if not get_dataset_directory(config.task).exists():
        return
    if load_dataset(config.task).content_hash != entry.record.provenance.dataset_hash:
        raise S2LError(
            f"The dataset {config.task} has changed since the run in data/runs/{entry.name}. "
            "Give the new data a new version in its id, or a `variant` to its runs."
        )


def make_trainer(config: Config, workspace: Workspace) -> Trainer:
    """Return the trainer of `config`, whose inputs `prepare_inputs` has prepared for `workspace`."""
    if isinstance(config, MazeConfig):
        return MazeTrainer(config)
    if isinstance(config, ControlConfig):
        return ControlTrainer(config)
    if isinstance(config, OfflineConfig):
        from s2l.datasets.collection import get_dataset_id
        from s2l.datasets.loading import load_dataset
        from s2l.training.offline import OfflineTrainer

        return OfflineTrainer(config, load_dataset(get_dataset_id(config)))
    if config.probe:
        return ProbedTrainer(config, workspace.get_data_file(get_strata_filename(config.probe)))
    return AtariTrainer(config)


def _train_and_save(
    job: Job, workspace: Workspace, callback: Callback | None, show_progress_bar: bool
) -> Record:
    """Train `job`, and save its record and weights. The caller holds the run's lock."""
    config = job.config
    _check_writable(workspace.runs_directory)
    enable_compilation_cache(workspace)
    checkpointer = Checkpointer(workspace.cache_directory / "checkpoints", config.content_hash)
    with _convert_memory_errors(job):
        with report_if_slow(f"{job}: initialising the networks, the environments and the inputs."):
            trainer = make_trainer(config, workspace)
        check_loaded_code(config.variant)
        loop = TrainingLoop(job, trainer, checkpointer)
        record = loop.run(callback, show_progress_bar)
    try:
        if not workspace.find(config):  # a run that is repeated for its weights has a record already
            workspace.add_record(record)
    except S2LError as error:
        raise S2LError(
            f"{job} finished, but is not recorded. {error} {_save_recovery_data(loop, record)}"
        ) from None
    # The weights come after the record, so that a full disk loses the weights, not the record.
    if job.keep_weights:
        try:
            write_weights(get_weights_path(config, workspace), trainer, record)
        except S2LError as error:
            remedy = (
                "recovers them from its final checkpoint" if loop.save_checkpoint() else "trains them again"
            )
            print(
                f"Warning: {job} is recorded without its weights. {error} `s2l evaluate --train` {remedy}.",
                file=sys.stderr,
            )
            return record
    checkpointer.delete()
    return record


def _save_recovery_data(loop: TrainingLoop, record: Record) -> str:
    """Preserve a finished run whose record cannot be written, and return the instructions to recover it."""
    if loop.save_checkpoint():
        return "Its final checkpoint is saved: start it again to write the record without training."
    try:
        path = write_record(record, Path(tempfile.mkdtemp(prefix="s2l-record-")))
    except (OSError, S2LError):
        return f"Save this record as a .json file in data/runs:\n{serialise_record(record).decode()}"
    return f"The record is saved as {path}: move it into data/runs."


def _check_writable(directory: Path) -> None:
    """Raise `S2LError` before training, instead of after it, if `directory` is not writable."""
    with prepare_directory(directory), tempfile.TemporaryFile(dir=directory, buffering=0) as file:
        file.write(b"\0")


@contextmanager
def _convert_memory_errors(job: Job) -> Iterator[None]:
    try:
        yield
    except (MemoryError, ValueError, jax.errors.JaxRuntimeError) as error:
        # XLA reports its status code only in the message.
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise S2LError(
            f"{job} ran out of memory on {get_device_name()}. {describe_largest_setting(job.config)} "
            "Reduce it, or run fewer workers or other programs on the device."
        ) from None


@contextmanager
def _acquire_workspace_lock(
    workspace: Workspace, name: str, error_message: str | None = None
) -> Iterator[None]:
    with acquire_lock(workspace.cache_directory / "locks", name, error_message):
        workspace.refresh()  # the lock's previous holder may have added a record
        yield


def _adapt_row_callback(callback: Callable[[LogRow], object] | None) -> Callback | None:
    if callback is None:
        return None
    if not callable(callback):
        raise S2LError(f"callback={callback!r:.80} must be a function that takes a row, such as `print`.")

    def pass_last_row(_: Job, curve: Curve) -> None:
        callback({name: column[-1] for name, column in curve.items()})

    return pass_last_row


def _format_weights_command(job: Job, overrides: dict[str, Any], workspace: Workspace) -> str:
    """Return the shell command that trains the weights of `job`, which was resolved with `overrides`."""
    words = ["s2l", "evaluate", job.config.task, "--train", "--method", job.method]
    words += ["--seed", str(job.config.seed), "--scale", job.scale]
    for name, value in overrides.items():
        is_bare_word = isinstance(value, str) and parse_literal(value) == value
        text = value if is_bare_word else json.dumps(value, default=lambda array: array.tolist())
        words += ["--set", f"{name}={text}"]
    words += ["--workspace", str(workspace.root)]
    if workspace.fresh:
        words.append("--fresh")
    return shlex.join(words)
