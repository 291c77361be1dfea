"""Progress in a terminal and in a log."""

import sys
import time

import pytest

from s2l.utils import progress
from s2l.utils.progress import make_progress, report_if_slow


@pytest.mark.parametrize(("is_terminal", "show_bar"), [(False, True), (True, False), (True, True)])
def test_progress_is_plain_lines_unless_bar_is_requested_in_terminal(
    is_terminal, show_bar, capsys, monkeypatch
):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    with make_progress("Pong", 3000, 1000, show_bar) as meter:
        meter.update(1000)
        meter.update(1000)
    output = capsys.readouterr().err
    if is_terminal and show_bar:
        assert "\rPong: 100%|" in output
    else:
        prefixes = [line.partition(" steps")[0] for line in output.split("\n")]
        assert prefixes == ["Pong: 2,000/3,000", "Pong: 3,000/3,000", ""] and "\r" not in output


def test_only_slow_block_is_reported(capsys, monkeypatch):
    with report_if_slow("fast"):
        pass
    monkeypatch.setattr(progress, "SLOW_SECONDS", 0)
    output = ""
    deadline = time.monotonic() + 10
    with report_if_slow("slow"):
        while not output.endswith("\n") and time.monotonic() < deadline:
            time.sleep(0.01)
            output += capsys.readouterr().err
    assert output == "slow\n"
