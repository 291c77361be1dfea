"""The notebooks as files: their two forms agree, their outputs are current, and they run anywhere."""

import json
import os
import re
import sys
import tempfile

import fake_records
import jupytext
import nbformat
import pytest
from commands import ROOT, commit_all, copy_repository, get_local_curves, run_command
from ipykernel.kernelspec import get_kernel_dict
from nbclient import NotebookClient

from s2l.notebook import reproduce
from s2l.notebook.captions import COST_URL
from s2l.notebook.output import REPRODUCE_VARIABLE
from s2l.notebook.reproduce import (
    get_cell_contents,
    get_executed_directory,
    get_parameter_names,
    read_notebook,
    run_notebooks,
)
from s2l.records.record import write_record
from s2l.records.workspace import Workspace
from s2l.studies import STUDIES, build_job_groups
from s2l.utils.errors import S2LError

SOURCES = sorted(ROOT.glob("notebooks/*.py"))
each_notebook = pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.stem)


@pytest.fixture(autouse=True)
def restore_environment(monkeypatch):
    """`run_notebooks` configures its kernels through environment variables."""
    monkeypatch.setenv("S2L_WORKSPACE", "")
    monkeypatch.setenv(REPRODUCE_VARIABLE, "")


def test_there_is_a_notebook_for_every_section():
    assert [source.name[:2] for source in SOURCES] == [f"{number:02}" for number in range(12)]


@each_notebook
def test_the_ipynb_is_its_py_executed(source):
    ipynb = read_notebook(source.with_suffix(".ipynb"))
    assert get_cell_contents(ipynb) == get_cell_contents(read_notebook(source)), "Run `make land`."
    counts = [cell.execution_count for cell in ipynb.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))


@each_notebook
def test_colab_gets_the_same_first_cell_and_a_form_field_for_each_parameter(source):
    first, *rest = get_cell_contents(read_notebook(source))
    assert first == get_cell_contents(read_notebook(SOURCES[0]))[0]
    (parameters,) = (text for _, text, tags in rest if "parameters" in tags)
    assert all("  # @param " in line for line in parameters.splitlines() if re.match(r"\w+ =", line))


@each_notebook
def test_saving_in_jupyterlab_leaves_the_py_unchanged(source):
    notebook = read_notebook(source)
    # JupyterLab adds the kernel's own description, and its editor's cell metadata.
    notebook.metadata.kernelspec.display_name = get_kernel_dict()["display_name"]
    notebook.metadata.language_info = {"name": "python", "version": "3.14.0"}
    notebook.cells[1].metadata.update(editable=True, slideshow={"slide_type": ""})
    assert jupytext.writes(notebook, "py:percent") == source.read_text()


@each_notebook
def test_a_notebook_that_can_train_links_to_the_cost(source):
    assert "### The cost of training\n" in (ROOT / "docs/notebooks.md").read_text()
    can_train = "train" in get_parameter_names(read_notebook(source))
    assert (f"({COST_URL})" in source.read_text()) == can_train


@each_notebook
def test_committed_outputs_are_current(source, workspace):
    # In an empty workspace the notebook sees only the shipped records, and overwrites no figure.
    workspace.initialise()
    nbval = [sys.executable, "-m", "pytest", "--nbval", "--nbval-current-env", f"{source.stem}.ipynb"]
    assert "skipped" not in run_command(*nbval, cwd=workspace.root / "notebooks")


def test_reproduce_runs_a_users_notebook_and_reports_its_errors(workspace, capsys):
    directory = workspace.root / "notebooks"
    directory.mkdir(parents=True)
    user_source = '# %% tags=["parameters"]\nrate = 1\n\n# %%\nprint(1 / rate)\n'
    (directory / "02_atari57.py").write_text(user_source)
    jupytext.write(jupytext.reads(user_source + "print()\n", "py:percent"), directory / "02_atari57.ipynb")
    run_notebooks(["02"], workspace, {"rate": 1e-4, "scale": "paper"})
    assert "02_atari57.ipynb differs" in capsys.readouterr().out
    assert (
        read_notebook(get_executed_directory(workspace) / "paper/02_atari57.ipynb").cells[-1].outputs[0].text
        == "10000.0\n"
    )
    assert (directory / "02_atari57.py").read_text() == user_source

    with pytest.raises(S2LError, match=r"^ZeroDivisionError.*laptop/02_atari57\.ipynb"):
        run_notebooks(["atari57"], workspace, {"rate": 0})
    with pytest.raises(S2LError, match=r"^Unknown task 'walker-wlak'\. Did you mean 'walker-walk'\?$"):
        run_notebooks(["03_control.py"], workspace, {"tasks": "walker-wlak"})
    with pytest.raises(S2LError, match="in `overrides`"):
        run_notebooks(["03"], workspace, {"steps": 100})


def test_reproduce_names_the_variant_and_works_with_a_long_tmpdir(workspace, tmp_path, monkeypatch, capsys):
    long_directory = tmp_path / ("t" * 100)
    long_directory.mkdir()
    monkeypatch.setenv("TMPDIR", str(long_directory))
    monkeypatch.setattr(tempfile, "tempdir", None)  # the cached value of TMPDIR
    monkeypatch.setenv("S2L_VARIANT", "mine")
    run_notebooks(["05"], workspace, {})
    assert "Ran 05_drift (laptop)\n  Variant: mine.\n" in capsys.readouterr().out
    assert [path.name for path in (workspace.root / "figures").iterdir()] == ["custom"]


@pytest.mark.parametrize(
    ("study", "task", "expected"),
    [
        ("mazes", "maze-0", []),
        ("atari57", "Pong", ["00_claims", "02_atari57"]),
        ("shared-trunk", "Pong", ["00_claims", "02_atari57", "07_shared_trunk"]),
    ],
)
def test_reproduce_adds_the_paper_scale_only_for_a_notebooks_own_pairs(
    workspace, monkeypatch, study, task, expected
):
    executed_names = []

    def record_execution(_notebook, _workspace, name, *_):
        executed_names.append(name)
        return []

    monkeypatch.setattr(reproduce, "execute_notebook", record_execution)
    fake_records.fill_workspace(workspace, "paper", [study], tasks=[task], seeds=[0])
    run_notebooks([], Workspace(workspace.root, fresh=True), {})
    laptop_names = [f"laptop/{source.stem}" for source in SOURCES]
    assert sorted(executed_names) == laptop_names + [f"paper/{name}" for name in expected]


def test_an_interrupt_fails_its_cell_with_one_plain_line():
    sources = [
        "import os, signal, time\nimport s2l.notebook\nfrom s2l.utils.errors import RunInterruptedError",
        "os.kill(os.getpid(), signal.SIGINT)\ntime.sleep(60)",
        "raise RunInterruptedError('Pong stopped at step 5.')",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    statuses = []

    def record_status(execute_reply, **_):
        statuses.append(execute_reply["content"]["status"])

    NotebookClient(notebook, allow_errors=True, on_cell_executed=record_status).execute()
    assert statuses == ["ok", "error", "error"]
    assert [[(output.name, output.text) for output in cell.outputs] for cell in notebook.cells[1:]] == [
        [("stdout", "Stopped. Run this cell again to continue.\n")],
        [("stdout", "Pong stopped at step 5.\n")],
    ]


def test_reproduce_ignores_parameters_saved_in_shipped_notebooks(workspace, tmp_path):
    workspace.initialise()
    shipped_path = workspace.root / "notebooks/05_drift.py"
    saved_values = {"train": True, "seeds": [7], "baseline": "s2l4", "workspace": str(tmp_path / "elsewhere")}
    text = shipped_path.read_text().split('study="drift")')[0] + 'study="drift")\n'
    for name, value in saved_values.items():
        text = re.sub(rf"^{name} = \S+", f"{name} = {value!r}", text, flags=re.MULTILINE)
    # Precedes the notebook's own call, so that a bug cannot start hours of training.
    text = text.replace("nb = Notebook(", "assert not train\nnb = Notebook(")
    text += "\n# %%\nprint(nb.selection.changes, nb.workspace.root)\n"
    for path in (shipped_path, shipped_path.with_stem("20_mine")):
        path.write_text(text)

    run_notebooks(["05", "20"], workspace, {"scale": "laptop"})
    for name, changes in {"05_drift": {}, "20_mine": {"seeds": [7], "baseline": "s2l4"}}.items():
        printed = (
            read_notebook(get_executed_directory(workspace) / f"laptop/{name}.ipynb")
            .cells[-1]
            .outputs[0]
            .text
        )
        assert printed == f"{changes} {workspace.root}\n"


@pytest.mark.slow
def test_every_notebook_trains_under_plain_papermill(workspace, tmp_path):
    workspace.initialise()
    # The claims come last, so that each study is trained by its own notebook.
    for source in [*SOURCES[1:], SOURCES[0]]:
        output = tmp_path / f"{source.stem}.ipynb"
        papermill = [sys.executable, "-m", "papermill", f"notebooks/{output.name}", output]
        run_command(*papermill, "-p", "scale", "smoke", cwd=workspace.root)
    workspace.refresh()
    jobs = [job for study in STUDIES for jobs in build_job_groups(study, "smoke") for job in jobs]
    assert all(workspace.find(job.config).record.outcome == "completed" for job in jobs)
    assert get_local_curves(workspace)
    manifest = json.loads((workspace.root / "figures/smoke/manifest.json").read_text())
    assert len({entry["notebook"] for entry in manifest.values() if entry["records"]}) >= len(SOURCES) - 2
    assert not (workspace.root / "figures/laptop").exists()


@pytest.mark.slow
def test_land_ships_finished_pairs_and_figures_then_stay_clean(tmp_path):
    clone, source = copy_repository(tmp_path / "clone"), Workspace(tmp_path / "sweep")
    run_command("git", "rm", "-rq", "--ignore-unmatch", "data/runs", cwd=clone)
    (pair, (unpaired_job, _), (unshipped_job, _), *_) = build_job_groups("atari57", "laptop")
    (paper_pair,) = build_job_groups("atari57", "paper", ["Qbert"], [0])
    *paths, _ = (
        source.add_record(fake_records.make_record(job)) for job in (*pair, *paper_pair, unpaired_job)
    )
    write_record(fake_records.make_record(unshipped_job), clone / "data/runs")
    (clone / "figures/laptop").mkdir(parents=True, exist_ok=True)
    (clone / "figures/laptop/stale.png").touch()
    run_command("git", "add", "figures", cwd=clone)
    in_clone = {"cwd": clone, "env": os.environ | {"PYTHONPATH": str(clone)}}

    run_command(sys.executable, "scripts/land.py", source.root, **in_clone)
    names = sorted(path.relative_to(source.runs_directory).as_posix() for path in paths)
    assert (clone / "data/shipped.txt").read_text().split() == names
    assert run_command("git", "ls-files", "data/runs", cwd=clone).split() == [
        f"data/runs/{name}" for name in names
    ]
    figures = run_command("git", "ls-files", "figures", cwd=clone).split()
    assert "figures/laptop/02_atari57-figure2.png" in figures
    assert "figures/laptop/stale.png" not in figures
    assert "figures/paper/02_atari57-curves.png" in figures
    assert "(figures/paper/02_atari57-curves.png)" in (clone / "README.md").read_text()
    assert all(
        get_cell_contents(read_notebook(path)) == get_cell_contents(read_notebook(path.with_suffix(".py")))
        for path in clone.glob("notebooks/*.ipynb")
    )
    assert str(tmp_path) not in (clone / "notebooks/02_atari57.ipynb").read_text()

    run_command("git", "clean", "--force", "data", cwd=clone)
    commit_all(clone)
    run_command(sys.executable, "-m", "s2l", "reproduce", **in_clone)
    assert run_command("git", "status", "--porcelain", cwd=clone) == ""
