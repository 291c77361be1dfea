"""Ships runs: `make land FROM="WORKSPACE... RECORD.json..."`.

Ships the records of merged pull requests, each workspace's records that pass `s2l check`, and each record
named explicitly, which need not be in a grid or a pair. Then it executes the notebooks and draws the figures
from the shipped records alone, and stages it all for one commit.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nbformat
from generate_docs import generate_pages

from s2l.config.code_identity import get_code_variant
from s2l.contributions import check_records, check_workspace, copy_records, read_checked_record
from s2l.notebook.reproduce import get_executed_directory, read_notebook, run_notebooks
from s2l.records.record import Record
from s2l.records.workspace import SHIPPED_LIST, Workspace
from s2l.utils.errors import S2LError
from s2l.utils.files import PROJECT_DIRECTORY, write_atomically

RUNS_DIRECTORY = PROJECT_DIRECTORY / "data/runs"


def run_git(*arguments: str) -> list[str]:
    result = subprocess.run(
        ["git", *arguments], cwd=PROJECT_DIRECTORY, stdout=subprocess.PIPE, text=True, check=True
    )
    return result.stdout.splitlines()


def ship_records(sources: list[Path], empty_workspace: Workspace) -> list[str]:
    """Copy records into the checkout and list them. Return the relative paths of the files to stage."""
    list_path = PROJECT_DIRECTORY / SHIPPED_LIST
    names = {name for name in list_path.read_text().split() if (RUNS_DIRECTORY / name).exists()}
    initial_count = len(names)
    paths = [SHIPPED_LIST]

    def add_records(records: dict[Path, Record], workspace: Workspace) -> None:
        paths.extend(copy_records(records, workspace, PROJECT_DIRECTORY))
        names.update("/".join(path.parts[-3:]) for path in records)
        write_atomically(list_path, "".join(f"{name}\n" for name in sorted(names)).encode())

    checkout = Workspace(PROJECT_DIRECTORY)
    tracked_paths = {PROJECT_DIRECTORY / name for name in run_git("ls-files", "data/runs")}
    merged_paths = filter(Path.exists, tracked_paths - {RUNS_DIRECTORY / name for name in names})
    result = check_records(merged_paths, [entry.record for entry in empty_workspace.list_entries()], checkout)
    if result.rejected:
        raise S2LError(f"Some tracked records cannot ship. Remove them with `git rm`.\n{result}")
    add_records(result.accepted, checkout)
    for source in sources:
        if source.is_dir():
            result = check_workspace(Workspace(source))
            print(f"{source}:\n{result}")
            add_records(result.accepted, Workspace(source))
        else:
            workspace = Workspace(source / "../../../../..")  # above data/runs/<domain>/<task>/<file>
            add_records({source: read_checked_record(source, workspace)}, workspace)
    print(f"{len(names)} records ship, {len(names) - initial_count} of them new.")
    return paths


def ship_notebook(path: Path) -> None:
    """Copy an executed notebook into the checkout, without the metadata that differs between executions."""
    notebook = nbformat.read(path, as_version=4)
    notebook.cells = [cell for cell in notebook.cells if "injected-parameters" not in cell.metadata.tags]
    execution_count = 0
    for index, cell in enumerate(notebook.cells):
        cell.id = f"cell-{index}"
        cell.metadata = {
            key: value for key in ("tags", "cellView", "jupyter") if (value := cell.metadata.get(key))
        }
        execution_count += cell.cell_type == "code"
        for part in (cell, *cell.get("outputs", [])):
            if "execution_count" in part:
                part.execution_count = execution_count
    source = read_notebook(PROJECT_DIRECTORY / "notebooks" / f"{path.stem}.py")
    source.metadata.jupytext.pop("text_representation", None)
    notebook.metadata = {**source.metadata, "language_info": {"name": "python"}}
    text = nbformat.writes(nbformat.from_dict(notebook))
    write_atomically(PROJECT_DIRECTORY / "notebooks" / path.name, f"{text}\n".encode())


def ship_figures(empty_workspace: Workspace) -> list[str]:
    """Replace the tracked figures, so that none outlives its notebook cell."""
    old_paths = run_git("ls-files", "figures")
    for name in old_paths:
        (PROJECT_DIRECTORY / name).unlink(missing_ok=True)
    shutil.copytree(empty_workspace.root / "figures", PROJECT_DIRECTORY / "figures", dirs_exist_ok=True)
    return old_paths + [
        str(path.relative_to(empty_workspace.root)) for path in empty_workspace.root.glob("figures/*/*")
    ]


def land_runs(sources: list[Path]) -> None:
    """Ship the records of `sources`, regenerate everything that depends on them, and stage it."""
    if variant := get_code_variant():
        raise S2LError(f"The training code is the variant {variant}. Run `make code-reference` first.")
    for source in sources:
        if not (source.is_file() or (source / "data/runs").is_dir()):
            raise S2LError(f"{source} is neither a record nor a workspace with runs. Check FROM.")
    # An empty workspace sees the shipped records, but not the checkout's unlisted ones.
    empty_workspace = Workspace(tempfile.mkdtemp(prefix="s2l-land-"))
    paths = ship_records(sources, empty_workspace)
    empty_workspace.initialise()
    for executed_copy in empty_workspace.root.glob("notebooks/*.ipynb"):
        executed_copy.unlink()
    run_notebooks([], empty_workspace, {})
    for path in get_executed_directory(empty_workspace).glob("laptop/*.ipynb"):
        ship_notebook(path)
        paths += [f"notebooks/{path.stem}.{suffix}" for suffix in ("py", "ipynb")]
    for path, text in generate_pages():
        path.write_text(text)
        paths.append(str(path))
    paths += ship_figures(empty_workspace) + run_git("ls-files", "--deleted", "data/runs")
    subprocess.run(
        ["git", "add", "--pathspec-from-file=-"],
        cwd=PROJECT_DIRECTORY,
        input="\n".join(paths),
        text=True,
        check=True,
    )
    shutil.rmtree(empty_workspace.root)
    print("Staged:", *run_git("diff", "--cached", "--shortstat") or ["nothing new."])


if __name__ == "__main__":
    try:
        land_runs([Path(argument).resolve() for argument in sys.argv[1:]])
    except S2LError as error:
        sys.exit(f"Error: {error}")
