"""A run that is interrupted, killed or out of disk space ends with the same curve as any other."""

import os
import re
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest

import s2l
from s2l.config.presets import resolve_job
from s2l.datasets.loading import get_dataset_directory
from s2l.records import provenance
from s2l.records.record import Record, read_record
from s2l.records.workspace import Workspace
from s2l.training import atari, control
from s2l.training.checkpoint import Checkpointer
from s2l.training.run import run_job
from s2l.utils.errors import RunInterruptedError, RunLockedError, S2LError
from s2l.utils.files import acquire_lock

DATA_DIRECTORY = Path(__file__).parent / "data"
JOBS = {
    "atari": resolve_job("Qbert", "s2l4", 0, "smoke"),
    # Stops between refits, where Kron relies on its caches and its whitened momentum.
    "between refits": resolve_job("Qbert", "base", 0, "smoke", steps=384, epochs=8, minibatch=2, width=12),
    "control": resolve_job("cartpole-swingup", "s2l4", 0, "smoke"),
    # Kron's caches, a replay buffer that wraps around, and a first stop among the random actions.
    "kron": resolve_job(
        "cartpole-swingup",
        "base",
        0,
        "smoke",
        algorithm="ddpg",
        optimiser="kron",
        replay=70,
        random_transitions=60,
    ),
    "offline": resolve_job("s2l-local/halfcheetah/random-v0", "s2l4", 0, "smoke"),
}


def interrupt_run(job, workspace, row_count, signal_number=signal.SIGTERM):
    """Train until the curve has `row_count` rows, and then raise the signal."""
    with pytest.raises(RunInterruptedError, match="Start it again"):
        run_job(
            job,
            workspace,
            lambda _, curve: len(curve["step"]) == row_count and signal.raise_signal(signal_number),
        )


def list_checkpoints(workspace):
    return sorted(workspace.cache_directory.glob("checkpoints/*.[01]"))


@pytest.mark.parametrize("name", JOBS)
def test_interrupted_run_ends_with_same_curve(name, tmp_path):
    job, workspace = JOBS[name], Workspace(tmp_path / "stopped")
    uninterrupted = run_job(job, Workspace(tmp_path / "uninterrupted"))
    interrupt_run(job, workspace, 2, signal.SIGINT)
    interrupt_run(job, workspace, 4)
    assert len(list_checkpoints(workspace)) == 2 and not workspace.find(job.config)
    logged = []
    resumed = run_job(job, workspace, lambda _, curve: logged.append(curve["step"][-1]))
    assert resumed.curve == uninterrupted.curve and logged == uninterrupted.curve["step"][4:]
    assert resumed.provenance.seconds == sorted(resumed.provenance.seconds)
    assert not list(workspace.cache_directory.glob("checkpoints/*"))
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize("corruption", [None, "delete", "truncate"])
def test_control_run_replays_only_the_episodes_that_are_not_saved(
    corruption, workspace, tmp_path, monkeypatch
):
    """Episodes have 30 interactions. The checkpoints are at 50 and 100, and each adds an episodes file."""
    job = JOBS["control"]
    expected = run_job(job, Workspace(tmp_path / "uninterrupted")).curve
    interrupt_run(job, workspace, 2)
    first_files = set(workspace.cache_directory.glob("checkpoints/*.episodes-*"))
    interrupt_run(job, workspace, 3)
    (path,) = set(workspace.cache_directory.glob("checkpoints/*.episodes-*")) - first_files
    if corruption == "delete":
        path.unlink()
    elif corruption == "truncate":
        path.write_bytes(path.read_bytes()[:-1])
    replayed_counts = []
    monkeypatch.setattr(control, "iterate_replay_steps", lambda n: replayed_counts.append(n) or range(n))
    interrupt_run(job, workspace, 4)
    assert run_job(job, workspace).curve == expected
    assert replayed_counts == [70 if corruption else 10, 0]


def test_restored_episodes_keep_their_terminations():
    config = resolve_job("Hopper-v5", "base", 0, "smoke", random_transitions=1000, eval_every=1000).config
    original = control.ControlTrainer(config)
    while original.step < 200:
        original.train_iteration()
    episodes = []
    original.flush_episodes(episodes.extend)
    resumed = control.ControlTrainer(config)
    resumed.set_state(original.get_state() | {"episodes": episodes}, original.step)
    assert len(episodes) > 1 and original.replay_buffer.rows[:, -1].any()
    np.testing.assert_array_equal(resumed.replay_buffer.rows, original.replay_buffer.rows)
    np.testing.assert_equal(vars(resumed.obs_moments), vars(original.obs_moments))


def test_killed_run_resumes_from_periodic_checkpoint_and_skips_truncated_one(tmp_path, capsys):
    job, workspace = JOBS["atari"], Workspace(tmp_path / "killed")
    uninterrupted = run_job(job, Workspace(tmp_path / "uninterrupted"))
    script = f"""
import os
from s2l.config.presets import resolve_job
from s2l.records.workspace import Workspace
from s2l.training.run import run_job
job = resolve_job("Qbert", "s2l4", 0, "smoke")
workspace = Workspace({str(workspace.root)!r})
run_job(job, workspace, lambda _, curve: len(curve["step"]) == 7 and os.kill(os.getpid(), 9))
"""
    killed = subprocess.run([sys.executable, "-c", script], env=os.environ | {"S2L_CHECKPOINT_SECONDS": "0"})
    assert killed.returncode == -signal.SIGKILL
    newest = list_checkpoints(workspace)[1]
    newest.write_bytes(newest.read_bytes()[:-100])
    logged = []
    resumed = run_job(job, workspace, lambda _, curve: logged.append(curve["step"][-1]))
    assert resumed.curve == uninterrupted.curve and logged == uninterrupted.curve["step"][5:]
    log = capsys.readouterr().err
    assert "truncated or corrupt checkpoint" in log
    assert f"Resuming {job} from step 320." in log and "Replaying the emulator: 160/160 steps" in log


@pytest.mark.parametrize(("name", "module"), [("atari", atari), ("control", control)])
def test_mismatched_replay_is_refused_and_checkpoint_is_kept(name, module, workspace, monkeypatch):
    interrupt_run(JOBS[name], workspace, 2)
    monkeypatch.setattr(module, "make_env_seeds", lambda seed, purpose, count: list(range(count)))
    with pytest.raises(S2LError, match=r"replay .* gave other observations.* delete"):
        run_job(JOBS[name], workspace)
    assert list_checkpoints(workspace)


def test_other_envpool_version_is_refused(workspace, monkeypatch):
    interrupt_run(JOBS["atari"], workspace, 1)
    monkeypatch.setattr(provenance, "get_library_versions", lambda: {"envpool": "9.9"})
    with pytest.raises(S2LError, match=r"Cannot resume.*9\.9"):
        run_job(JOBS["atari"], workspace)


def test_run_is_trained_once_by_one_process(workspace):
    job = JOBS["atari"]
    with (
        acquire_lock(workspace.cache_directory / "locks", job.config.content_hash),
        pytest.raises(RunLockedError, match="another process"),
    ):
        run_job(job, workspace)
    stale_workspace = Workspace(workspace.root)
    assert not stale_workspace.find(job.config)
    assert run_job(job, workspace) == run_job(job, stale_workspace, lambda *_: pytest.fail("trained twice"))
    assert len(list(workspace.runs_directory.rglob("*.json"))) == 1


@pytest.mark.parametrize("task", ["Qbert", "cartpole-swingup", "s2l-local/halfcheetah/random-v0"])
def test_nan_run_stops_and_is_recorded_as_diverged(task, workspace):
    record = s2l.train(task, "base", scale="smoke", workspace=workspace.root, learning_rate=1e30)
    assert record.outcome == "diverged" and record.curve["step"][-1] < record.config.steps
    assert workspace.find(record.config).record == record


@pytest.mark.parametrize(
    ("task", "method", "settings"),
    [
        ("Qbert", "base", {"epsilon_end": 1.0, "steps": 256, "learning_rate": 3e-3}),
        ("pinned/hopper-v0", "base", {}),
    ],
)
def test_checkpoint_of_release_0_1_resumes(task, method, settings, workspace, tmp_path):
    """Each checkpoint was saved at the second row. The tolerance allows for another CPU's rounding."""
    dataset_directory = get_dataset_directory("pinned/hopper-v0")
    shutil.copytree(DATA_DIRECTORY / "written-by-minari-0.5.2", dataset_directory, dirs_exist_ok=True)
    shutil.copytree(DATA_DIRECTORY / "checkpoints-0.1", workspace.cache_directory / "checkpoints")
    job = resolve_job(task, method, 0, "smoke", **settings)
    expected = run_job(job, Workspace(tmp_path / "uninterrupted")).curve
    logged = []
    resumed = run_job(job, workspace, lambda _, curve: logged.append(curve["step"][-1])).curve
    assert logged == expected["step"][2:]
    assert resumed["loss"][2:] == pytest.approx(expected["loss"][2:], rel=1e-2)


def test_checkpoint_with_other_leaf_shapes_is_refused(workspace):
    job = JOBS["atari"]
    interrupt_run(job, workspace, 1)
    checkpointer = Checkpointer(workspace.cache_directory / "checkpoints", job.config.content_hash)
    leaves, metadata = checkpointer.load()
    del metadata["number"]
    checkpointer.save(leaves[::-1], **metadata)
    with pytest.raises(S2LError, match=r"another state layout. Finish it with the installation that started"):
        run_job(job, workspace)


@contextmanager
def limit_file_size(max_bytes):
    """Make longer writes to any file fail, as they do on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_full_disk_is_refused_before_training(workspace):
    with limit_file_size(0), pytest.raises(S2LError, match=r"Cannot write in .*runs"):
        run_job(JOBS["atari"], workspace, lambda *_: pytest.fail("trained"))


def test_failed_checkpoints_keep_earlier_one_and_training_continues(workspace, monkeypatch, capsys):
    job = JOBS["atari"]
    interrupt_run(job, workspace, 1)
    (path,) = list_checkpoints(workspace)
    content = path.read_bytes()
    monkeypatch.setenv("S2L_CHECKPOINT_SECONDS", "0")
    with limit_file_size(len(content) // 2):
        interrupt_run(job, workspace, 4)
        assert list_checkpoints(workspace) == [path] and path.read_bytes() == content
        assert run_job(job, workspace).outcome == "completed"
    assert f"Warning: no checkpoint of {job} at step 128" in capsys.readouterr().err


def test_unwritable_record_is_recovered_from_final_checkpoint(workspace):
    job = JOBS["atari"]
    blocking_file = workspace.runs_directory / "atari"
    blocking_file.parent.mkdir(parents=True)
    blocking_file.touch()
    curves = []
    with pytest.raises(S2LError, match=r"finished, but is not recorded.*start it again"):
        run_job(job, workspace, lambda _, curve: curves.append(curve))
    blocking_file.unlink()
    assert run_job(job, workspace, lambda *_: pytest.fail("trained again")).curve == curves[-1]


@pytest.mark.parametrize("is_every_disk_full", [False, True])
def test_record_survives_full_disk(is_every_disk_full, workspace, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    curves = []
    with ExitStack() as stack, pytest.raises(S2LError, match="finished, but is not recorded") as raised:

        def fill_disk(_, curve):
            curves.append(curve)
            if len(curves) == 1:
                (workspace.runs_directory / "atari").touch()
                stack.enter_context(limit_file_size(0 if is_every_disk_full else 20_000))

        run_job(JOBS["atari"], workspace, fill_disk)
    message = str(raised.value)
    if is_every_disk_full:
        record = Record.model_validate_json(message.partition("\n")[2])
    else:
        record = read_record(Path(re.search(r"saved as (.*): move", message)[1]))
    assert record.curve == curves[-1] and record.outcome == "completed"
    assert "Warning: no checkpoint" in capsys.readouterr().err
