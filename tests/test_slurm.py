"""Sweeps on a real Slurm: `make test-slurm` starts one, with two cores and arrays of at most two jobs."""

import json
import re
import subprocess

import pytest
from commands import S2L, SMALL_SWEEP_ARGUMENTS, get_local_curves, make_small_job, run_command, wait_until

from s2l.records.workspace import Workspace

pytestmark = pytest.mark.slurm


def submit_sweep(workspace, *arguments):
    output = run_command(*S2L, "sweep", *arguments, "--workspace", workspace.root, "--on", "slurm")
    return re.search(r"Slurm id (\d+)", output)[1]


def wait_for_empty_queue():
    wait_until(lambda: not run_command("squeue", "--noheader", "--format=%i"), interval=1)


def test_requeued_jobs_end_on_the_curves_of_a_local_sweep(workspace, tmp_path):
    grid = [
        *SMALL_SWEEP_ARGUMENTS,
        "--seeds",
        "0",
        "1",
        "2",
        "--set",
        "steps=2000",
        "--set",
        "eval_every=1000",
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("S2L_CHECKPOINT_SECONDS", "0.1")
        array = submit_sweep(
            workspace, *grid, "--slurm", "partition=tiny", "--slurm", "comment=a b; c", "--slurm", "time=1-2"
        )
    description = run_command("scontrol", "show", "job", array)
    assert (
        len(run_command("squeue", "--noheader", "--array").splitlines()) == 2
    )  # three runs, in the site's limit
    assert "Comment=a b; c" in description
    assert "TimeLimit=1-02:00:00" in description

    def has_checkpoint(seed):
        content_hash = make_small_job(seed, steps=2000, eval_every=1000).config.content_hash
        return (workspace.cache_directory / "checkpoints" / f"{content_hash}.0").exists()

    # One job is pre-empted, and the other gets the warning that precedes a timeout.
    stop_commands = {0: ["scontrol", "requeue", f"{array}_0"], 1: ["scancel", "--signal=USR2", f"{array}_1"]}

    def stop_started_jobs():
        for seed in [seed for seed in stop_commands if has_checkpoint(seed)]:
            run_command(*stop_commands.pop(seed))
        return not stop_commands

    wait_until(stop_started_jobs)
    wait_for_empty_queue()

    for index in (0, 1):
        log = (workspace.cache_directory / f"slurm/{array}_{index}_0_log.out").read_text()
        assert log.count("Training ") == 2, log
        assert re.search(rf"seed {index}: (?!2,000)[\d,]+/2,000", log), log
    assert "out of requested 1560 minutes" in log  # submitit's own count, in the job that got the warning
    local = Workspace(tmp_path / "local")
    run_command(*S2L, "sweep", *grid, "--workspace", local.root)
    assert len(get_local_curves(local)) == 3
    assert get_local_curves(workspace) == get_local_curves(local)


def test_datasets_are_ready_before_submission_and_a_job_holds_several_runs(workspace):
    grid = ["offline", "--scale", "smoke", "--set", "discounts=[.99]"]
    array = submit_sweep(workspace, *grid, "--workers", "2", "--slurm", "hold")
    assert "halfcheetah" in run_command("sh", "-c", 'find "$MINARI_DATASETS_PATH"')
    assert "CPUs/Task=2" in run_command("scontrol", "show", "job", array)
    run_command("scontrol", "release", array)
    wait_for_empty_queue()
    log = (workspace.cache_directory / f"slurm/{array}_0_log.out").read_text()
    assert "2 runs with 2 workers" in log
    assert "Collecting" not in log
    total = json.loads(run_command(*S2L, "status", *grid, "--workspace", workspace.root, "--json"))["total"]
    assert (total["done"], total["missing"]) == (2, 0)


def test_a_refused_submission_gives_slurms_reason(workspace):
    command = [
        *S2L,
        "sweep",
        *SMALL_SWEEP_ARGUMENTS,
        "--workspace",
        workspace.root,
        "--on",
        "slurm",
        "--slurm",
        "partition=none",
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert "invalid partition" in result.stderr
    assert "Traceback" not in result.stderr
