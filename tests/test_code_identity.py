"""Runs belong to the training code that produced them."""

import json
import os
import shutil
import subprocess
import sys
from importlib import import_module

import pytest
from commands import ROOT, S2L, SMALL_SWEEP_ARGUMENTS, commit_all, run_command

from s2l.config import code_identity
from s2l.config.code_identity import hash_sources
from s2l.utils.errors import S2LError

SOURCE = '''"""Module docstring."""
def add[T](own: T, source, scale=1.0, *, name="γ"):
    """Docstring."""
    match name:
        case None | False:
            raise ValueError(f"{name!r:>{scale}} {own}")
    return own + scale * source
'''


@pytest.fixture
def package_copy(tmp_path, monkeypatch):
    """A copy of the package that subprocesses import, and whose code is its own reference."""
    directory = tmp_path / "copy"
    shutil.copytree(ROOT / "s2l", directory / "s2l", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("data", "notebooks"):
        (directory / name).symlink_to(ROOT / name)
    (directory / "s2l/config/code_reference.txt").write_text(code_identity.get_code_hash())
    monkeypatch.delenv("S2L_VARIANT")
    monkeypatch.setenv("PYTHONPATH", str(directory))
    monkeypatch.chdir(tmp_path)
    return directory


def edit_transfer_rule(directory):
    path = directory / "s2l/method/transfer.py"
    source = path.read_text()
    assert "return own + source" in source
    path.write_text(source.replace("return own + source", "return own - 5 * source"))
    return path, source


def test_the_code_reference_is_current():
    assert code_identity.get_code_hash() == code_identity.get_reference_hash(), "Run `make code-reference`."


def test_the_hash_is_the_same_on_every_python_version():
    assert hash_sources({"example.py": SOURCE.encode()}) == "8efe0727c52b"


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("Docstring.", "Another docstring.", True),
        ('"""Module docstring."""', "# A comment.", True),
        ("own + scale * source", "(\n own\n + scale*source)  # comment", True),
        ("\n", "\r\n", True),
        ("own + scale", "own - scale", False),
        ("1.0", "1", False),
        ("1.0", "0.0", False),
        ("False", "None", False),
        ('"γ"', '""', False),
        ("!r", "", False),
    ],
)
def test_only_changes_to_the_syntax_tree_change_the_hash(old, new, is_same):
    hashes = {hash_sources({"example.py": text.encode()}) for text in (SOURCE, SOURCE.replace(old, new))}
    assert (len(hashes) == 1) is is_same


def test_every_module_that_training_imports_is_hashed_or_known_not_to_affect_curves():
    code = "import sys, s2l.training.run, s2l.training.offline, s2l.datasets.collection; print(*sys.modules)"
    modules = [
        import_module(name)
        for name in run_command(sys.executable, "-c", code).split()
        if name.startswith("s2l.")
    ]
    paths = {os.path.relpath(module.__file__, ROOT / "s2l") for module in modules}
    unhashed = paths - code_identity.read_training_sources().keys()
    assert {path.split("/")[0] for path in unhashed} == {"config", "records", "utils"}


@pytest.mark.parametrize("is_committed", [False, True])
def test_commands_select_the_edited_variant_until_the_edit_is_reverted(package_copy, is_committed):
    def get_status():
        return json.loads(run_command(*S2L, "status", "atari57", "--tasks", "Pong", "--json"))

    path, original_source = edit_transfer_rule(package_copy)
    if is_committed:
        run_command("git", "init", cwd=package_copy)
        commit_all(package_copy)
    status = get_status()
    assert status["total"]["done"] == 0
    assert status["notes"][0].startswith("Variant: edited-")
    path.write_text(original_source + "# A comment is not an edit.\n")
    status = get_status()
    assert (status["total"]["done"], status["notes"]) == (2, [])


def test_runs_of_edited_code_are_recorded_and_compared_as_its_variant(package_copy):
    path, original_source = edit_transfer_rule(package_copy)
    assert "Variant: edited-" in run_command(*S2L, "sweep", *SMALL_SWEEP_ARGUMENTS)
    (record_path,) = package_copy.parent.glob("data/runs/control/*/*.json")
    assert json.loads(record_path.read_text())["config"]["variant"].startswith("edited-")
    result = subprocess.run([*S2L, "compare", "s2l4", "base"], capture_output=True, text=True)
    assert result.returncode == 1 and "edited-" in result.stderr
    path.write_text(original_source)
    status = json.loads(run_command(*S2L, "status", *SMALL_SWEEP_ARGUMENTS, "--json"))
    assert status["total"]["done"] == 0


@pytest.mark.parametrize(
    ("statements", "is_refused"),
    [
        ("edit(); import s2l.utils.seeding", True),
        ("import s2l.utils.seeding; check(''); edit()", False),
        ("import s2l.utils.seeding; check(''); edit(); importlib.reload(s2l.utils.seeding)", True),
    ],
)
def test_code_loaded_after_an_edit_cannot_train_as_the_original(package_copy, statements, is_refused):
    path = package_copy / "s2l/utils/seeding.py"
    code = (
        "import importlib, pathlib; from s2l.config.code_identity import check_loaded_code as check\n"
        f"def edit(): pathlib.Path({str(path)!r}).write_text('edited = True')\n"
        f"{statements}; check('')"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert ("edited since s2l was imported" in result.stderr) is is_refused
    assert bool(result.returncode) is is_refused


def test_a_job_of_another_code_variant_is_refused():
    with pytest.raises(S2LError, match="variant='edited-0123'"):
        code_identity.check_loaded_code("edited-0123")
