"""Checks the records that a branch adds to BASE: `python scripts/check_pull_request.py origin/main`.

Beyond the checks of `s2l check`, it makes those that need the repository's history.
"""

import subprocess
import sys
from argparse import ArgumentParser
from pathlib import Path

from s2l.contributions import check_records, list_record_files
from s2l.records.record import read_record
from s2l.records.workspace import SHIPPED_LIST, Workspace
from s2l.utils.errors import S2LError

DATA_DIRECTORIES = ("data/runs", "data/probes")


def run_git(*arguments: str) -> str:
    result = subprocess.run(["git", *arguments], capture_output=True, text=True)
    if result.returncode:
        raise S2LError(f"`git {' '.join(arguments)}` failed: {result.stderr.strip()}")
    return result.stdout


def list_paths(command: str, *arguments: str) -> list[Path]:
    return [Path(name) for name in run_git(command, "-z", *arguments).split("\0") if name]


def is_upstream_code(commit: str, base: str) -> bool:
    """Return whether `commit` exists, and has the package of a commit in the history of `base`."""
    command = ["git", "diff", "--quiet", f"{base}...{commit}", "--", "s2l"]
    return subprocess.run(command, capture_output=True).returncode == 0


def find_problems(base: str) -> list[str]:
    """Return a message for each invalid change of the tracked data since the working tree left `base`."""
    merge_base = run_git("merge-base", base, "HEAD").strip()
    diff = ("diff", "--name-only", "--no-renames", merge_base)
    problems = [
        f"{path} ships, and was edited or deleted. Restore it with `git checkout {base} -- {path}`."
        for path in list_paths(*diff, "--diff-filter=a", "--", *DATA_DIRECTORIES)
    ]
    listed_names = set(run_git("show", f"{merge_base}:{SHIPPED_LIST}").split())
    current_names = Path(SHIPPED_LIST).read_text().split() if Path(SHIPPED_LIST).exists() else []
    problems += [
        f"{SHIPPED_LIST} no longer lists {name}. Restore that line."
        for name in sorted(listed_names.difference(current_names))
    ]
    if problems:
        return problems

    workspace = Workspace(".")
    added_paths = list_paths(*diff, "--diff-filter=A", "--", *DATA_DIRECTORIES)
    earlier_paths = set(list_paths("ls-files", "data/runs")).difference(added_paths)
    new_records = [path for path in added_paths if path.is_relative_to("data/runs") and not path.is_symlink()]
    result = check_records(new_records, map(read_record, earlier_paths), workspace)
    if result.rejected:
        return list(result.rejected.values())

    expected_names: set[str] = set()
    paths_by_commit = {}
    for path, record in result.accepted.items():
        expected_names.update(list_record_files(path, record, workspace))
        paths_by_commit[record.provenance.commit] = path
    problems += [
        f"{path} is not a regular file at the path of a new record or of its drift strata. Remove or move it."
        for path in added_paths
        if path.is_symlink() or path.as_posix() not in expected_names
    ]
    problems += [
        f"{path} was trained at commit {commit}, which this repository lacks or which changes s2l/. "
        f"Push that commit if it leaves s2l/ unchanged. Otherwise train the run at a commit of {base}."
        for commit, path in paths_by_commit.items()
        if not is_upstream_code(commit, base)
    ]
    if not problems:
        print(result)
    return problems


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__, epilog="Run it at the repository's root.")
    parser.add_argument("base", metavar="BASE", help="the revision that the branch is to be merged into")
    try:
        messages = find_problems(parser.parse_args().base)
    except S2LError as error:
        messages = [str(error)]
    sys.exit("\n".join(f"Error: {message}" for message in messages) or None)
