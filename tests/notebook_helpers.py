"""Runs notebooks in the test's own process, and captures what they display."""

import re
from pathlib import Path
from types import SimpleNamespace

import fake_records
import jupytext
import pytest

from s2l import first_pair
from s2l.analysis import style
from s2l.notebook import Notebook, live, output
from s2l.utils.files import PROJECT_DIRECTORY

DEFAULTS = {"scale": "smoke", "train": False, "tasks": None, "seeds": None, "overrides": {}, "arms": None}
DEFAULTS |= {"baseline": "base", "fresh": False, "workspace": None}
OWN_ARM = {"method": "s2l4", "discounts": [0.8, 0.9, 0.95, 0.99]}

# Notebook sources in Jupytext's percent format, by name.
SOURCES = {path.stem: path.read_text() for path in sorted(PROJECT_DIRECTORY.glob("notebooks/[0-9]*.py"))}
_RELEASED_TEXT = Path(__file__).with_name("released_notebooks.txt").read_text()
RELEASED_SOURCES = dict(re.findall(r"^# === (\w+)\n(.*?)(?=^# === |\Z)", _RELEASED_TEXT, re.M | re.S))
STUDY_NOTEBOOKS = [name for name, source in SOURCES.items() if "study=" in source]


@pytest.fixture(name="outputs")
def capture_outputs(monkeypatch):
    """Everything that is displayed, live updates included: Markdown as text, and images as bytes."""
    outputs = []

    def display(displayed, **_):
        outputs.append(displayed.data)
        return SimpleNamespace(update=display)

    for module in (output, live, first_pair):
        monkeypatch.setattr(module, "display", display)
    monkeypatch.setattr(live, "can_update_displays", lambda: True)
    with style.use_style():  # restores the rcParams that a Page sets
        yield outputs


def open_notebook(workspace, study="atari57", **parameters):
    return Notebook("02_atari57", DEFAULTS | {"workspace": workspace.root} | parameters, study)


def execute_source(source, workspace, **parameters):
    """Run the code cells of `source` at smoke scale without training, and return their variables."""
    namespace = {}
    for cell in jupytext.reads(source, "py:percent").cells:
        if cell.cell_type == "code":
            exec(cell.source, namespace)
        if "parameters" in cell.metadata.get("tags", []):
            namespace |= {"scale": "smoke", "train": False, "workspace": workspace.root} | parameters
    return namespace


def add_first_pair(workspace):
    """Add fake records of the pair that 01_method selects at smoke scale."""
    return fake_records.fill_workspace(workspace, "smoke", ["atari57"], **first_pair.SMOKE_GRID)


def read_figure_files(workspace):
    return {path: path.read_bytes() for path in (workspace.root / "figures").rglob("*.*")}


def join_text(outputs):
    return "\n".join(output for output in outputs if isinstance(output, str))
