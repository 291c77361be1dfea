"""The examples on comparing, and on using S2L in another agent, run as printed."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from s2l import cli

DOCS = Path(__file__).parents[1] / "docs"
SIMULATORS = {"envpool", "mujoco", "minari", "gymnasium"}


def examples(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.S | re.M)
    assert found
    return found


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    for name, content in zip(["mine.csv", "published.csv"], examples("comparing.md", "csv"), strict=True):
        (tmp_path / name).write_text(content)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("page", "unused"), [("own-agent.md", SIMULATORS), ("comparing.md", SIMULATORS | {"jax"})]
)
def test_python_examples_run_without_simulators(working_directory, page, unused):
    script = "\n".join([*examples(page, "python"), "import sys; print(*sys.modules)"])
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    modules = set(result.stdout.splitlines()[-1].split())
    assert "s2l" in modules
    assert not modules & unused


def test_commands_print_what_the_page_shows(working_directory, capsys):
    for example in examples("comparing.md", "console"):
        command, shown = example.split("\n", 1)
        cli.main(shlex.split(command)[2:])
        assert capsys.readouterr().out == shown
