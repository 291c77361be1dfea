"""Runs a workspace's notebooks with papermill."""

import ast
import os
import re
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jupytext
import papermill
from nbclient.exceptions import DeadKernelError
from nbformat import NotebookNode
from traitlets.config import Config

from s2l.config.presets import SCALES
from s2l.notebook.output import NOTES_KEY, REPRODUCE_VARIABLE
from s2l.parameters import Parameters, check_parameter_name
from s2l.records.workspace import Workspace
from s2l.studies import STUDIES, build_job_groups
from s2l.utils.errors import S2LError, check_name, make_unknown_name_error
from s2l.utils.files import PROJECT_DIRECTORY, prepare_directory
from s2l.utils.hardware import get_available_cpus

MAX_KERNELS = 8
# The path of a Unix socket has at most 103 bytes, of which our directory and file names take about 25.
MAX_TMPDIR_BYTES = 70


def run_notebooks(names: Sequence[str], workspace: Workspace, parameters: Mapping[str, Any]) -> None:
    """Execute notebooks, which write their figures and tables, and print their notes on the selected runs.

    Args:
        names: each notebook's name, number or title. If it is empty, all notebooks run.
        workspace: the workspace that holds the notebooks.
        parameters: values by name. Each notebook receives those that its parameters cell assigns.
    """
    requested_scale = parameters.get("scale", "laptop")
    check_name("scale", requested_scale, SCALES)
    workspace.initialise()
    paths = _find_notebooks(names, workspace.root / "notebooks")
    notebooks = {path.stem: read_notebook(path) for path in paths}
    accepted_names = {name: get_parameter_names(notebook) for name, notebook in notebooks.items()}
    valid_names = sorted({"scale", "train", "fresh"}.union(*accepted_names.values()) - {"workspace"})
    for name in parameters:
        check_parameter_name(name, valid_names)

    executions = [(name, requested_scale) for name in notebooks]
    # Only a call without parameters adds the paper's scale, so that it is never trained by accident.
    if parameters.keys() <= {"fresh"}:
        paper_studies = _find_paper_studies(workspace)
        executions += [
            (name, "paper")
            for name, notebook in notebooks.items()
            if "scale" in accepted_names[name] and _reads_any_study(notebook, paper_studies)
        ]
    is_training = bool(parameters.get("train", requested_scale == "smoke"))

    def run_notebook(name: str, scale: str) -> None:
        values = {**_get_reset_values(name), **parameters, "scale": scale}
        accepted_values = {key: value for key, value in values.items() if key in accepted_names[name]}
        notes = execute_notebook(notebooks[name], workspace, f"{scale}/{name}", accepted_values, is_training)
        print("\n  ".join([f"Ran {name} ({scale})", *notes]), flush=True)

    if is_training:
        # Sequentially, and the claims last, since they judge the runs that the other notebooks train.
        for name, scale in sorted(executions, key=lambda execution: execution[0].endswith("claims")):
            run_notebook(name, scale)
    else:
        with ThreadPoolExecutor(min(len(get_available_cpus()), MAX_KERNELS)) as pool:
            list(pool.map(run_notebook, *zip(*executions, strict=True)))
    print(
        f"Figures are in {workspace.root / 'figures'}, and notebooks in {get_executed_directory(workspace)}."
    )


def get_executed_directory(workspace: Workspace) -> Path:
    """Return the directory, ignored by git, that holds the executed notebooks of `workspace`."""
    return workspace.cache_directory / "executed"


def execute_notebook(
    notebook: NotebookNode,
    workspace: Workspace,
    name: str,
    parameters: Mapping[str, Any],
    training: bool = False,
) -> list[str]:
    """Execute `notebook` in a new kernel, and save it with its outputs.

    Args:
        notebook: the notebook to execute.
        workspace: the kernel's default workspace.
        name: the saved notebook's path below `get_executed_directory`, without the extension.
        parameters: the values that papermill injects.
        training: whether the notebook may train. If so, its progress is printed.

    Returns:
        The notes that the notebook showed, such as the name of a code variant.
    """
    output_path = get_executed_directory(workspace) / f"{name}.ipynb"
    # The kernel inherits these. JUPYTER_PREFER_ENV_PATH selects this environment over a user-wide kernel.
    os.environ.update(
        {"S2L_WORKSPACE": str(workspace.root), "JUPYTER_PREFER_ENV_PATH": "1", REPRODUCE_VARIABLE: "1"}
    )
    with prepare_directory(output_path.parent):
        jupytext.write(notebook, output_path)
    training_options = {"log_output": True, "stdout_file": sys.stdout, "stderr_file": sys.stderr}
    socket_parent = None if len(tempfile.gettempdirb()) <= MAX_TMPDIR_BYTES else "/tmp"
    try:
        # Sockets in a private directory, since TCP ports would be open to the machine's other users.
        with tempfile.TemporaryDirectory(dir=socket_parent) as socket_directory:
            executed = papermill.execute_notebook(
                output_path,
                output_path,
                dict(parameters),
                kernel_name="python3",
                language="python",
                config=Config({"KernelManager": {"transport": "ipc", "ip": f"{socket_directory}/kernel"}}),
                progress_bar=False,
                request_save_on_cell_execute=False,
                shutdown_kernel="immediate",
                **(training_options if training else {}),
            )
    except papermill.PapermillExecutionError as error:
        if len(error.traceback) == 1:  # an S2LError, whose message is complete
            raise S2LError(error.evalue) from None
        raise S2LError(
            f"{error.ename}: {error.evalue}. Its cell and traceback are in {output_path}."
        ) from None
    except DeadKernelError:
        raise S2LError(f"The kernel of {name} died, perhaps for lack of memory. See {output_path}.") from None
    outputs = [output for cell in executed.cells for output in cell.get("outputs", [])]
    notes = [note for output in outputs for note in output.get("metadata", {}).get(NOTES_KEY, [])]
    return list(dict.fromkeys(notes))


def read_notebook(path: Path) -> NotebookNode:
    """Read the .py or .ipynb notebook at `path`, or raise an `S2LError` that names it."""
    try:
        return jupytext.read(path)
    except (OSError, ValueError) as error:
        raise S2LError(f"Cannot read the notebook {path}: {error}. Restore it, or delete it.") from None


def get_cell_contents(notebook: NotebookNode) -> list[tuple[str, str, list[str]]]:
    """Return each cell's type, source and tags, which a .py file and its .ipynb must have in common."""
    return [(cell.cell_type, cell.source, cell.metadata.get("tags", [])) for cell in notebook.cells]


def get_parameter_names(notebook: NotebookNode) -> set[str]:
    """Return the names that the cells of `notebook` tagged "parameters" assign."""
    source = "\n".join(source for _, source, tags in get_cell_contents(notebook) if "parameters" in tags)
    try:
        nodes = ast.walk(ast.parse(source))
    except SyntaxError as error:
        raise S2LError(f"A parameters cell is not valid Python. Correct the line {error.text!r}.") from None
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def _find_notebooks(names: Sequence[str], directory: Path) -> list[Path]:
    """Match `names` by file name, number or title. A notebook's .py takes precedence over its .ipynb."""
    paths = {path.stem: path for suffix in ("ipynb", "py") for path in directory.glob(f"[0-9]*.{suffix}")}
    stems = set() if names else set(paths)
    for name in names:
        if not (matches := {stem for stem in paths if Path(name).stem in (stem, *stem.split("_", 1))}):
            raise make_unknown_name_error("notebook", name, sorted(paths))
        stems |= matches
    selected_paths = [paths[stem] for stem in sorted(stems)]
    for path in selected_paths:
        ipynb_path = path.with_suffix(".ipynb")
        cells = get_cell_contents(read_notebook(path))
        if ipynb_path.exists() and get_cell_contents(read_notebook(ipynb_path)) != cells:
            print(f"Note: {ipynb_path.name} differs from {path.name}, which is the one that runs.")
    return selected_paths


def _get_reset_values(name: str) -> dict[str, Any]:
    """Return the defaults that replace the values that a reader saved. A reader's notebook keeps its grid."""
    is_shipped = (PROJECT_DIRECTORY / "notebooks" / f"{name}.py").exists()
    defaults = Parameters.model_validate({}).model_dump() if is_shipped else {}
    return {"train": None, "workspace": None} | defaults


def _find_paper_studies(workspace: Workspace) -> set[str]:
    """Return the studies with a `paper` pair that is neither an earlier study's nor a `laptop` one."""
    tasks = {record.config.task for record, _, _ in workspace.list_entries() if record.scale == "paper"}
    studies = set()
    earlier_configs: set[object] = set()
    for name, study in STUDIES.items():
        grid = study.grids["paper"]
        if grid is study.grids["laptop"]:
            continue
        for jobs in build_job_groups(name, "paper", [task for task in grid.tasks if task in tasks]):
            configs = {job.config for job in jobs if workspace.find(job.config)}
            if len(configs) > 1 and configs - earlier_configs:
                studies.add(name)
                earlier_configs |= configs
    return studies


def _reads_any_study(notebook: NotebookNode, studies: set[str]) -> bool:
    """Return whether `notebook` opens one of `studies`. A `Notebook` without a study opens them all."""
    code = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
    if named_studies := re.findall(r"""\bstudy=["']([\w-]+)""", code):
        return not studies.isdisjoint(named_studies)
    return bool(studies) and "Notebook(" in code
