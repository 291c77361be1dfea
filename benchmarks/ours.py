"""s2l's side: the trainers themselves, iterated as the training loop iterates them."""

import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from side import Workload, serve_measurements

from s2l.benchmark.workloads import prepare_workload, repeat_part
from s2l.config.presets import resolve_job
from s2l.records.workspace import Workspace
from s2l.training.compiling import jit
from s2l.training.process import get_device_name, tune_allocator
from s2l.training.run import train
from s2l.utils.files import PROJECT_DIRECTORY

S2L = [sys.executable, "-m", "s2l"]
# Two pairs. Both games have six actions, so they share compiled networks.
SHORT_RUN_GAMES = ["Qbert", "SpaceInvaders"]
SHORT_RUN_SETTINGS = {"steps": 4096, "episode_steps": 100, "log_points": 8}
POLL_SECONDS = 0.01


def prepare_atari(
    method: str, scale: str = "paper", task: str = "Pong", rollouts: int = 1, **settings: Any
) -> Workload:
    """Time `rollouts` rollouts and their updates."""
    trainer = prepare_workload(resolve_job(task, method, 0, scale, **settings).config).trainer

    def run_rollout() -> int:
        trainer.train_iteration()
        return 1

    return lambda: repeat_part(trainer, run_rollout, rollouts)


def prepare_sac(
    method: str, scale: str, updates: int, task: str = "walker-walk", physics: bool = False, **settings: Any
) -> Workload:
    """Time `updates` updates, with storing and acting. Only `physics` steps the simulator."""
    config = resolve_job(task, method, 0, scale, **settings).config
    trainer, run_updates, *_ = prepare_workload(config, physics)
    return lambda: repeat_part(trainer, run_updates, updates // config.updates_per_interaction)


def prepare_td3bc(method: str, scale: str, updates: int, **settings: Any) -> Workload:
    """Time `updates` updates on random transitions of HalfCheetah's shape, as for the peer."""
    from s2l.training.offline import UPDATES_PER_CALL

    config = resolve_job("mujoco/halfcheetah/medium-v0", method, 0, scale, **settings).config
    trainer, run_updates, *_ = prepare_workload(config)
    return lambda: repeat_part(trainer, run_updates, updates // UPDATES_PER_CALL)


def reset_workspace(workspace: Path, keep_compiled: bool) -> None:
    """Delete the runs in `workspace`, and its compilation cache unless `keep_compiled`."""
    for name in ("data", ".s2l/checkpoints" if keep_compiled else ".s2l"):
        shutil.rmtree(workspace / name, ignore_errors=True)


def make_environment(workspace: Path) -> dict[str, str]:
    """Return the environment of a command that uses `workspace` and that workspace's compilation cache."""
    inherited = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    return inherited | {"S2L_WORKSPACE": str(workspace), "JUPYTER_PREFER_ENV_PATH": "1"}


def prepare_four_runs(workspace: str, in_notebook: bool) -> Workload:
    """Time four short `laptop` runs with start-up and a warm cache, in `s2l sweep` or under papermill."""
    root = Path(workspace)
    command = [*S2L, "sweep", "atari57", "--fresh", "--tasks", *SHORT_RUN_GAMES]
    command += [f"--set={name}={value}" for name, value in SHORT_RUN_SETTINGS.items()]

    def run_workload() -> int:
        reset_workspace(root, keep_compiled=True)
        subprocess.run(
            command, check=True, env=make_environment(root), stdin=subprocess.DEVNULL, stdout=sys.stderr
        )
        assert len(Workspace(root, fresh=True).list_entries()) == 2 * len(SHORT_RUN_GAMES)
        return 1

    if in_notebook:
        path = write_training_notebook(root)
        parameters = {"train": True, "fresh": True, "tasks": SHORT_RUN_GAMES, "overrides": SHORT_RUN_SETTINGS}
        command = [sys.executable, "-m", "papermill", path, root / "executed.ipynb", "--no-progress-bar"]
        command += ["--parameters_yaml", json.dumps(parameters)]
    if not (root / ".s2l/compiled").exists():  # both sides share the workspace, so the first one compiles
        run_workload()
    return run_workload


def write_training_notebook(workspace: Path) -> Path:
    """Write 02_atari57 up to the cell that trains. The later cells draw figures, which a sweep does not."""
    import jupytext

    notebook = jupytext.read(PROJECT_DIRECTORY / "notebooks/02_atari57.py")
    (index,) = (index for index, cell in enumerate(notebook.cells) if "= Notebook(" in cell.source)
    del notebook.cells[index + 1 :]
    workspace.mkdir(parents=True, exist_ok=True)
    path = workspace / "training.ipynb"
    jupytext.write(notebook, path)
    return path


def prepare_first_update(workspace: str, is_warm: bool) -> Workload:
    """Time `s2l train Pong` to the end of its first iteration, at which it starts to write a checkpoint."""
    root = Path(workspace)
    environment = make_environment(root) | {"S2L_CHECKPOINT_SECONDS": "0"}

    def run_workload() -> int:
        reset_workspace(root, keep_compiled=is_warm)
        command = [*S2L, "train", "Pong", "--seed", "1000"]  # no such run ships
        with subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=sys.stderr
        ) as process:
            while not any(root.glob(".s2l/checkpoints/*")):
                if process.poll() is not None:
                    raise subprocess.CalledProcessError(process.returncode, command)
                time.sleep(POLL_SECONDS)
            process.kill()
        return 1

    if is_warm and not (root / ".s2l/compiled").exists():
        run_workload()
    return run_workload


def prepare_matmul(size: int, dtype: str) -> Workload:
    """Time products of square matrices."""
    matrix = jnp.ones((size, size), dtype)
    multiply = jit(jnp.matmul, eigen_matmul=True)

    def run_workload() -> int:
        return len(jax.block_until_ready([multiply(matrix, matrix) for _ in range(4)]))

    run_workload()
    return run_workload


def prepare_whole_run(method: str, task: str) -> Workload:
    """Time `s2l train` at `laptop` scale in a new workspace, with start-up, compilation and early refits."""
    return prepare_command(["train", task, "--method", method, "--fresh"])


def prepare_short_runs(workspace: str) -> Workload:
    """Time runs of ten rollouts, each with a new seed. The warm-up is the first run, which compiles."""
    seeds = itertools.count()

    def run_workload() -> int:
        train("Pong", "base", next(seeds), "laptop", workspace=workspace, steps=5120, log_points=10)
        return 1

    run_workload()
    return run_workload


def prepare_command(arguments: list[str]) -> Workload:
    """Time the `s2l` command with `arguments`, in an empty directory."""

    def run_workload() -> int:
        with tempfile.TemporaryDirectory() as directory:
            command = [*S2L, *arguments]
            subprocess.run(command, check=True, cwd=directory, stdin=subprocess.DEVNULL, stdout=sys.stderr)
        return 1

    return run_workload


def prepare_command_on_fake_records(
    arguments: list[str], workspace: str, seeds: list[int] | None
) -> Workload:
    """Time the `s2l` command with `arguments` on the tests' fake records of every `paper` study."""
    sys.path.append(str(PROJECT_DIRECTORY / "tests"))
    import fake_records

    if not Path(workspace).exists():
        fake_records.fill_workspace(Workspace(workspace), "paper", seeds=seeds)
    return prepare_command([*arguments, "--scale", "paper", "--workspace", workspace])


CASES = {
    "atari": prepare_atari,
    "sac": prepare_sac,
    "td3bc": prepare_td3bc,
    "four_runs": prepare_four_runs,
    "first_update": prepare_first_update,
    "matmul": prepare_matmul,
    "whole_run": prepare_whole_run,
    "short_runs": prepare_short_runs,
    "command": prepare_command,
    "command_on_fake_records": prepare_command_on_fake_records,
}

if __name__ == "__main__":
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    tune_allocator()
    serve_measurements(CASES, device=get_device_name())
