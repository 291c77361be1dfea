"""Helpers for the tests of commands, sweeps and installations."""

import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

from s2l.config.presets import resolve_job

ROOT = Path(__file__).parents[1]
S2L = [sys.executable, "-m", "s2l"]
# The control study reduced to its cheapest run: with one discount, both of its arms are `base`.
SMALL_SWEEP_ARGUMENTS = shlex.split(
    "control --scale smoke --tasks cartpole-swingup "
    "--set discounts=[.99] --set algorithm=sac --set optimiser=adamw"
)


def make_small_job(seed=0, **overrides):
    return resolve_job("cartpole-swingup", "base", seed, "smoke", **overrides)


def run_command(*command, **options):
    """Run a command, assert that it succeeds, and return its stdout and stderr."""
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    assert result.returncode == 0, result.stdout[-5000:]
    return result.stdout


def wait_until(condition, timeout=600, interval=0.02):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(interval)


def get_local_curves(workspace):
    """Return the curve of each local record by config, and assert that no run was recorded twice."""
    records = [entry.record for entry in workspace.list_entries() if not entry.shipped]
    curves = {record.config: record.curve for record in records}
    assert len(curves) == len(records)
    return curves


def extract_commands(page):
    """Return the `s2l` commands in a page's shell examples, as lists of arguments."""
    blocks = re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.S | re.M)
    text = re.sub(r"\\?\n +", " ", "".join(blocks))  # an indented line continues the command
    lines = [shlex.split(line, comments=True) for line in text.splitlines()]
    commands = [arguments[1:] for arguments in lines if arguments[:1] == ["s2l"]]
    assert commands
    return commands


def copy_repository(directory):
    """Copy the checkout's current files, committed or not, into a new git repository."""
    listing = run_command("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listing.splitlines():
        if (ROOT / name).is_file():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes((ROOT / name).read_bytes())
    run_command("git", "init", cwd=directory)
    commit_all(directory)
    return directory


def commit_all(directory):
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    run_command("git", "add", "--all", cwd=directory)
    run_command("git", *author, "commit", "--message", "Snapshot", cwd=directory)
