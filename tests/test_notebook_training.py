"""Notebooks train on worker processes: in a real kernel, and as a plain script."""

import base64
import os
import re
import sys

import psutil
import pytest
from commands import get_local_curves, run_command, wait_until
from jupyter_client.manager import start_new_kernel
from notebook_helpers import capture_outputs  # noqa: F401

from s2l.notebook import live
from s2l.studies import build_run_groups
from s2l.training.checkpoint import Checkpointer

SMALL_SETTINGS = {"discounts": [0.99], "algorithm": "sac", "optimiser": "adamw"}


def format_training_cell(**parameters):
    namespace = {"scale": "smoke", "tasks": ["cartpole-swingup"], "fresh": True} | parameters
    return f"from s2l.notebook import Notebook\nnb = Notebook('03_control', {namespace!r}, 'control')\n"


def execute_until(client, source, condition, action):
    """Execute `source`, call `action` once `condition(outputs)` holds, and return the outputs' contents."""
    outputs = []
    client.execute(source)
    while not condition(outputs):
        message = client.get_iopub_msg(timeout=600)
        assert message["msg_type"] != "error", message["content"]
        outputs.append(message["content"])
    action()
    return outputs


def list_display_data(outputs, mime_type):
    return [output["data"][mime_type] for output in outputs if mime_type in output.get("data", {})]


def has_two_progress_bars_and_a_chart(outputs):
    statuses = list_display_data(outputs, "text/plain")
    return any(text.count("%|") == 2 for text in statuses) and bool(list_display_data(outputs, "image/png"))


@pytest.mark.slow
def test_an_interrupt_and_a_killed_kernel_checkpoint_every_run_and_leave_no_worker(workspace):
    overrides = SMALL_SETTINGS | {"steps": 200_000}
    groups = build_run_groups("control", "smoke", ["cartpole-swingup"], [0, 1], overrides)
    hashes = {job.config.content_hash for group in groups for job in group.jobs.values()}
    source = format_training_cell(seeds=[0, 1], overrides=overrides, workspace=str(workspace.root))
    manager, client = start_new_kernel(env=os.environ | {"S2L_WORKERS": "2"})
    kernel = psutil.Process(manager.provisioner.pid)
    workers = []

    def read_saved_steps():
        directory = workspace.cache_directory / "checkpoints"
        return [Checkpointer(directory, name).load()[1]["step"] for name in sorted(hashes)]

    try:
        outputs = execute_until(client, source, has_two_progress_bars_and_a_chart, manager.interrupt_kernel)
        while outputs[-1].get("execution_state") != "idle":
            outputs.append(client.get_iopub_msg(timeout=600)["content"])
        assert not kernel.children()
        assert {output["name"] for output in outputs if "text" in output} == {"stdout"}
        assert "Stopped. 0 of 2 runs finished." in "".join(output.get("text", "") for output in outputs)
        assert base64.b64decode(list_display_data(outputs, "image/png")[-1]).startswith(b"\x89PNG")
        first_steps = read_saved_steps()

        def kill_kernel():
            workers.extend(kernel.children())
            kernel.kill()

        outputs = execute_until(client, source, has_two_progress_bars_and_a_chart, kill_kernel)
        assert len(workers) == 2
        wait_until(lambda: all(not worker.is_running() or worker.status() == "zombie" for worker in workers))
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    resumed_steps = re.findall(r"from step ([\d,]+)", "".join(output.get("text", "") for output in outputs))
    assert sorted(resumed_steps) == sorted(f"{step:,}" for step in first_steps)
    assert all(second > first for first, second in zip(first_steps, read_saved_steps(), strict=True))


def test_a_script_without_a_main_guard_runs_once_and_a_workers_error_has_its_traceback(workspace, tmp_path):
    (tmp_path / "broken.py").write_text("print('Loading the rule.')\nblend = 1 / 0\n")
    arms = {"mine": {"method": "s2l2", "discounts": [0.9, 0.99], "rule": "broken:blend"}}
    cell = format_training_cell(seeds=[0], overrides=SMALL_SETTINGS, arms=arms, workspace=str(workspace.root))
    script = "import sys\nprint('Starting.')\nsys.excepthook = lambda _, error, __: print(error)\n" + cell
    (tmp_path / "script.py").write_text(script)
    command = f"'{sys.executable}' script.py 2>stderr.txt; echo Status $?"
    output = run_command("sh", "-c", command, cwd=tmp_path, env=os.environ | {"S2L_WORKERS": "1"})
    assert output.count("Starting.") == 1
    assert "Loading the rule.\n" in output
    assert "1 of 2 runs finished. 1 failed" in output
    assert re.search(r'broken\.py", line 2.*ZeroDivisionError.*Status 1', output, re.S)
    assert (tmp_path / "stderr.txt").read_text() == ""
    assert len(get_local_curves(workspace)) == 1


def test_a_throttled_chart_is_drawn_with_a_later_status(workspace, outputs, monkeypatch):
    groups = build_run_groups("atari57", "smoke", ["Pong"])
    curves = live.LiveCurves(groups, workspace)
    monkeypatch.setattr(live, "MAX_DRAWING_SHARE", 0)
    for job in groups[0].jobs.values():
        curves.add_row(job, {"step": [1], "return": [0.5]})
    assert sum(isinstance(output, bytes) for output in outputs) == 1
    monkeypatch.setattr(live, "MAX_DRAWING_SHARE", 1e9)
    curves.show_status(["0 of 2 runs finished.", "Pong"])
    assert outputs[-2] == "0 of 2 runs finished.\nPong"
    assert len({output for output in outputs if isinstance(output, bytes)}) == 2


def test_without_a_kernel_the_status_is_printed_at_intervals(workspace, capsys, monkeypatch):
    curves = live.LiveCurves([], workspace)
    curves.show_status(["early"])
    monkeypatch.setattr(live, "LOG_INTERVAL_SECONDS", 0)
    curves.show_status(["0 of 2 runs finished.", "Pong"])
    assert capsys.readouterr().out == "0 of 2 runs finished.\nPong\n"
