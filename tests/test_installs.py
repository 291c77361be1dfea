"""The declared requirements, and each way to install, in a new environment outside the checkout."""

import json
import re
import shutil
import sys
import tomllib
from pathlib import Path

import jupytext
import nbformat
import papermill
import pytest
from commands import ROOT, copy_repository, run_command
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from s2l.records.workspace import Workspace

UV = [sys.executable, "-m", "uv"]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
SPECIFIERS = {
    canonicalize_name(requirement.name): requirement.specifier
    for requirement in map(Requirement, PROJECT["dependencies"])
}
COLAB_VERSIONS_PATH = ROOT / "tests/data/colab-versions.txt"
COLAB_PYTHON_VERSION = "3.13"
OLDEST_PYTHON_VERSION = "3.12"
FIGURE_2 = "02_atari57-figure2.png"

COLAB_STUB = """
import os
import types

# A sample of the libraries that Colab's kernel imports before the first cell.
import google.protobuf, matplotlib.pyplot, pandas

drive = types.SimpleNamespace(mount=lambda path: os.makedirs(f"{path}/MyDrive"))
output = None  # JAX imports it
"""


@pytest.fixture(autouse=True)
def isolated_environment(monkeypatch):
    """Keep the checkout and the enclosing `make` from affecting the new environments."""
    for name in ("PYTHONPATH", "MAKEFLAGS", "PYTHON", "VENV", "GPU", "ARGS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PIP_COMPILE", "false")  # compiling every module would double pip's time


@pytest.fixture
def clone(tmp_path):
    return copy_repository(tmp_path / "clone")


def parse_versions(requirements):
    pins = re.findall(r"^([\w.-]+)==(\S+)", requirements, re.MULTILINE)
    return {canonicalize_name(name): Version(version) for name, version in pins}


def list_installed_versions(venv):
    return parse_versions(run_command(*UV, "pip", "freeze", "--python", venv))


def create_venv(version, parent_directory):
    bootstrap = [sys.executable, ROOT / "scripts/bootstrap.py"]
    python = run_command(*bootstrap, "python", version, parent_directory / "python").splitlines()[-1]
    run_command(python, "-m", "venv", parent_directory / "venv")
    return parent_directory / "venv"


def train_pong(s2l_command, directory):
    directory.mkdir(exist_ok=True)
    run_command(s2l_command, "train", "Pong", "--scale", "smoke", cwd=directory)
    (entry,) = Workspace(directory, fresh=True).list_entries()
    return entry.record


def check_all_figures_are_drawn(s2l_command, directory):
    directory.mkdir()
    run_command(s2l_command, "reproduce", cwd=directory)
    expected = run_command("git", "ls-files", "figures", cwd=ROOT).split()
    assert f"figures/laptop/{FIGURE_2}" in expected
    assert {str(path.relative_to(directory)) for path in directory.glob("figures/*/*")} == set(expected)


def test_the_emulators_are_pinned_to_the_versions_of_the_shipped_runs(workspace):
    records = [entry.record for entry in workspace.list_entries()]
    for name in ("envpool", "mujoco", "gymnasium"):
        (version,) = {record.provenance.versions[name] for record in records}
        assert SPECIFIERS[name] == f"=={version}"


def test_each_lower_bound_is_a_release_that_the_tests_run():
    colab_versions = parse_versions(COLAB_VERSIONS_PATH.read_text())
    pinned_versions = parse_versions((ROOT / "constraints.txt").read_text())
    assert colab_versions.pop("flax") not in SPECIFIERS["flax"]  # it fails with Colab's JAX
    for name, (specifier,) in SPECIFIERS.items():
        oldest_tested = colab_versions.get(name, pinned_versions[name])
        assert oldest_tested in SPECIFIERS[name], name
        assert Version(specifier.version).release[:2] == oldest_tested.release[:2], name


def test_requires_python_admits_only_versions_that_envpool_supports():
    candidates = ["3.11.9", "3.12.0", "3.13.0", "3.14.8", "3.15.0"]
    assert list(SpecifierSet(PROJECT["requires-python"]).filter(candidates)) == candidates[1:-1]


def test_make_rejects_an_unsupported_interpreter_before_touching_the_venv(tmp_path):
    python = tmp_path / "python3.15"
    python.write_text("#!/bin/sh\necho 3.15\n")
    python.chmod(0o755)
    with pytest.raises(AssertionError, match=r"is not one of Python 3\.12 3\.13 3\.14"):
        run_command("make", "install", f"PYTHON={python}", f"VENV={tmp_path}/venv", cwd=ROOT)
    assert not (tmp_path / "venv").exists()


def test_importing_envpool_leaves_matplotlibs_cache_in_the_users_directory(tmp_path, monkeypatch):
    monkeypatch.delenv("MPLCONFIGDIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    program = "from s2l.envs.pool import make_pool; make_pool('atari', 'Pong-v5', [0])"
    run_command(sys.executable, "-c", program, cwd=ROOT)
    assert list(tmp_path.glob("matplotlib/fontlist*"))


@pytest.mark.slow
def test_make_provides_a_missing_python_and_its_gl_libraries(clone, tmp_path, monkeypatch):
    programs = tmp_path / "bin"
    programs.mkdir()
    for name in ("make", "cat", "touch", "git", "uname"):
        (programs / name).symlink_to(shutil.which(name))
    (programs / "python3").symlink_to(Path(sys.executable).resolve())
    monkeypatch.setenv("PATH", str(programs))

    figure = clone / "figures/laptop" / FIGURE_2
    figure.unlink()
    run_command("make", "figures", "ARGS=02_atari57", cwd=clone)
    assert figure.exists()
    assert "pip" not in run_command("make", "install", cwd=clone)

    record = train_pong(clone / ".venv/bin/s2l", tmp_path / "workspace")
    assert record.provenance.versions["python"].startswith((ROOT / ".python-version").read_text().strip())
    program = "import envpool; print(open('/proc/self/maps').read())"
    memory_map = run_command(clone / ".venv/bin/python", "-c", program)
    gl_libraries = re.findall(r"/\S*/lib(?:EGL|OpenGL)\.so", memory_map)
    assert {Path(library).parent for library in gl_libraries} == {clone / ".venv-conda/lib"}


@pytest.mark.slow
def test_the_wheel_draws_and_trains_on_the_oldest_python(clone, tmp_path):
    run_command(*UV, "build", "--out-dir", tmp_path, clone)  # builds the wheel from the source archive
    (wheel,) = tmp_path.glob("*.whl")
    venv = create_venv(OLDEST_PYTHON_VERSION, tmp_path)
    run_command(*UV, "pip", "install", "--python", venv, "--constraint", clone / "constraints.txt", wheel)
    check_all_figures_are_drawn(venv / "bin/s2l", tmp_path / "workspace")
    assert train_pong(venv / "bin/s2l", tmp_path / "workspace").provenance.commit is None


@pytest.mark.slow
def test_the_conda_environment_draws_and_trains(clone, tmp_path):
    prefix = tmp_path / "conda"
    run_command("micromamba", "create", "--yes", "--prefix", prefix, "--file", "environment.yml", cwd=clone)
    train_pong(prefix / "bin/s2l", tmp_path / "workspace")
    run_command(prefix / "bin/s2l", "reproduce", "02_atari57", cwd=tmp_path / "workspace")
    assert (tmp_path / "workspace/figures/laptop" / FIGURE_2).exists()


@pytest.fixture
def colab_venv(tmp_path, monkeypatch):
    """An environment with Colab's versions, registered as the Jupyter kernel "colab"."""
    venv = create_venv(COLAB_PYTHON_VERSION, tmp_path)
    run_command(*UV, "pip", "install", "--python", venv, "--requirement", COLAB_VERSIONS_PATH)
    (site_packages,) = venv.glob("lib/python*/site-packages")
    (site_packages / "google/colab.py").write_text(COLAB_STUB)
    # The CUDA plugin is present as metadata only.
    plugin = site_packages / "jax_cuda13_plugin-0.11.1.dist-info"
    plugin.mkdir()
    (plugin / "METADATA").write_text("Metadata-Version: 2.1\nName: jax-cuda13-plugin\nVersion: 0.11.1\n")
    (plugin / "top_level.txt").write_text("jax_cuda13_plugin\n")

    kernel_directory = tmp_path / "jupyter/kernels/colab"
    kernel_directory.mkdir(parents=True)
    argv = [f"{venv}/bin/python", "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    argv.append("--IPKernelApp.code_to_run=import google.colab")
    kernel_spec = {"argv": argv, "display_name": "Colab", "language": "python"}
    (kernel_directory / "kernel.json").write_text(json.dumps(kernel_spec))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "jupyter"))
    return venv


@pytest.mark.slow
def test_colabs_kernel_installs_from_git_trains_every_domain_and_draws(colab_venv, clone, tmp_path):
    versions_before = list_installed_versions(colab_venv)
    notebook = jupytext.read(ROOT / "notebooks/02_atari57.py")
    setup_cell = notebook.cells[0].source
    notebook.cells[0].source = setup_cell.replace('source = ""', f"source = {clone.as_uri()!r}")
    (example,) = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/colab.md").read_text(), re.S | re.M)
    # Once s2l is installed, the set-up cell needs no source.
    notebook.cells += [nbformat.v4.new_code_cell(setup_cell), nbformat.v4.new_code_cell(example)]
    content = tmp_path / "content"
    content.mkdir()
    path = content / "02_atari57.ipynb"
    jupytext.write(notebook, path)
    parameters = {"scale": "smoke", "train": True, "tasks": ["Pong"], "seeds": [0]}
    papermill.execute_notebook(path, path, parameters, kernel_name="colab", cwd=content, progress_bar=False)

    pinned_names = parse_versions((content / "pins.txt").read_text()).keys()
    assert {"jax", "jaxlib", "jax-cuda13-plugin", "ipykernel", "numpy", "protobuf"} <= pinned_names
    versions_after = list_installed_versions(colab_venv)
    assert {name for name in versions_before if versions_before[name] != versions_after[name]} == {"flax"}

    drive_workspace = Workspace(content / "drive/MyDrive/s2l-workspace", fresh=True)
    records = [entry.record for entry in drive_workspace.list_entries()]
    assert {record.method for record in records if record.config.task == "Pong"} == {"base", "s2l4"}
    assert {record.config.domain for record in records} == {"atari", "control", "offline"}
    head = run_command("git", "rev-parse", "HEAD", cwd=clone).strip()
    for record in records:
        assert record.outcome == "completed"
        assert record.provenance.commit == head
        assert record.provenance.versions["jax"] == str(versions_before["jax"])
    assert list(drive_workspace.root.glob("figures/custom/02_atari57-figure2*.png"))
    check_all_figures_are_drawn(colab_venv / "bin/s2l", tmp_path / "workspace")
