"""The workspace on Colab, with a stub of `google.colab`. test_installs.py tests the installation."""

import sys
from pathlib import Path
from types import SimpleNamespace

import jupytext
import pytest
from commands import ROOT

from s2l import colab
from s2l.records.workspace import Workspace

RUNTIME_WORKSPACE = "s2l-workspace"
DRIVE_WORKSPACE = "drive/MyDrive/s2l-workspace"


@pytest.fixture(autouse=True)
def isolated_runtime(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("S2L_WORKSPACE", "")
    monkeypatch.setattr(colab, "_drive_directory", None)


@pytest.fixture
def colab_stub(monkeypatch):
    drive = SimpleNamespace(mount=lambda path: Path(path, "MyDrive").mkdir(parents=True))
    monkeypatch.setitem(sys.modules, "google.colab", SimpleNamespace(drive=drive))


@pytest.fixture
def pip_commands(colab_stub, monkeypatch):
    """Make s2l appear uninstalled, and collect the commands that the set-up cell would run."""
    commands = []

    def record_command(command, **_):
        commands.append(command)
        return SimpleNamespace(returncode=0)

    monkeypatch.setattr("importlib.metadata.distributions", lambda **_: [])
    monkeypatch.setattr("subprocess.run", record_command)
    return commands


def run_setup_cell(source=""):
    cell = jupytext.read(ROOT / "notebooks/02_atari57.py").cells[0].source
    exec(cell.replace('source = ""', f"source = {source!r}"), {})


def test_the_setup_cell_prints_and_writes_nothing_outside_colab(tmp_path, capsys):
    run_setup_cell()
    colab.before_training()
    assert capsys.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())


def test_drive_is_mounted_only_for_training_and_then_kept(colab_stub, tmp_path):
    run_setup_cell()
    assert Workspace().root == tmp_path / RUNTIME_WORKSPACE
    assert not (tmp_path / "drive").exists()
    colab.before_training()
    assert Workspace().root == tmp_path / DRIVE_WORKSPACE
    run_setup_cell()
    assert Workspace().root == tmp_path / DRIVE_WORKSPACE


def test_changing_directory_does_not_move_the_drive_workspace(colab_stub, tmp_path, monkeypatch):
    run_setup_cell()
    monkeypatch.chdir(tmp_path / RUNTIME_WORKSPACE)
    colab.before_training()
    assert Workspace().root == tmp_path / DRIVE_WORKSPACE


def test_use_drive_false_never_mounts_drive(colab_stub, tmp_path):
    colab.set_up(use_drive=False)
    colab.before_training()
    assert Workspace().root == tmp_path / RUNTIME_WORKSPACE
    assert not (tmp_path / "drive").exists()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("https://example.org/s2l@main", "git+https://example.org/s2l@main"),
        ("git+https://example.org/s2l", "git+https://example.org/s2l"),
        ("https://example.org/s2l.whl", "https://example.org/s2l.whl"),
        ("s2l", "{working_directory}/s2l"),  # never PyPI's unrelated project of that name
    ],
)
def test_source_becomes_a_url_or_an_absolute_path(source, expected, pip_commands, tmp_path):
    run_setup_cell(source)
    (command,) = pip_commands
    assert str(command[-1]) == expected.format(working_directory=tmp_path)


def test_an_empty_source_is_an_error_before_installation(pip_commands):
    with pytest.raises(ValueError, match="`source`"):
        run_setup_cell()
    assert not pip_commands
