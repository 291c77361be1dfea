"""The workspace: the directory that holds a user's notebooks, records and figures."""

import os
from bisect import insort
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from s2l.config.code_identity import get_code_variant
from s2l.config.schema import PROTOCOLS, Config, remove_probe
from s2l.config.tasks import check_dataset_id
from s2l.records.record import Record, read_record, write_record
from s2l.utils.errors import S2LError
from s2l.utils.files import PROJECT_DIRECTORY, prepare_directory, write_atomically
from s2l.utils.strings import format_count

SUBDIRECTORIES = ("notebooks", "data", "figures")
# Lists the records that ship with the project, by their paths relative to data/runs.
SHIPPED_LIST = "data/shipped.txt"


class RecordEntry(NamedTuple):
    record: Record
    name: str  # the file's path relative to data/runs
    shipped: bool


class Workspace:
    """Finds runs by the value of their config, among the workspace's own records and the shipped ones.

    Args:
        root: the workspace's directory. The default is `S2L_WORKSPACE`, else the nearest workspace at or
            above the working directory, else the working directory.
        fresh: ignore the shipped records.
        must_exist: raise `S2LError` if the directory does not exist, as commands that only read do.
    """

    def __init__(
        self, root: str | os.PathLike[str] | None = None, fresh: bool = False, must_exist: bool = False
    ) -> None:
        root = root or os.environ.get("S2L_WORKSPACE") or _find_nearest_workspace()
        self.root = Path(root).expanduser().resolve()
        if must_exist and not self.root.is_dir():
            raise S2LError(
                f"The workspace {self.root} is not an existing directory. "
                "Check the path in --workspace, `workspace` or S2L_WORKSPACE."
            )
        self.fresh = fresh
        self.runs_directory = self.root / "data/runs"
        self.cache_directory = self.root / ".s2l"  # checkpoints, locks and compiled code
        self._entries: dict[str, RecordEntry] = {}
        self._index: dict[Config, list[RecordEntry]] = {}
        self._is_current = False

    def __reduce__(self) -> tuple[type, tuple[Path, bool]]:
        """Send only the path to a worker process, which reads the records itself."""
        return Workspace, (self.root, self.fresh)

    def initialise(self) -> None:
        """Create the subdirectories, and copy in each notebook that the workspace lacks."""
        for name in SUBDIRECTORIES:
            with prepare_directory(self.root / name):
                pass
        directory = self.root / "notebooks"
        for source in sorted(PROJECT_DIRECTORY.glob("notebooks/[0-9]*.py")):
            paired_files = [source, *source.parent.glob(f"{source.stem}.ipynb")]
            if not any((directory / f"{source.stem}{suffix}").exists() for suffix in (".py", ".ipynb")):
                for paired_file in paired_files:
                    write_atomically(directory / paired_file.name, paired_file.read_bytes())

    def get_data_file(self, name: str) -> Path:
        """Return the path of `name`, such as `data/probes/...`: the workspace's file, else the shipped one.

        If neither exists, or with `fresh`, it is the path in the workspace.
        """
        local_path = self.root / name
        shipped_path = PROJECT_DIRECTORY / name
        return local_path if self.fresh or local_path.exists() or not shipped_path.exists() else shipped_path

    def list_entries(self) -> list[RecordEntry]:
        """Return every record: the workspace's own before the shipped ones, and each earliest first."""
        self._update_index()
        return sorted(self._entries.values(), key=_get_precedence)

    def refresh(self) -> None:
        """Make the next `find` list the files again, to see the records that other processes have added."""
        self._is_current = False

    def add_record(self, record: Record) -> Path:
        """Write `record` to the workspace, and return its path."""
        path = write_record(record, self.runs_directory)
        self.refresh()
        return path

    def find(self, config: Config) -> RecordEntry | None:
        """Return the first of `list_entries` that has `config`, or None if the run has yet to be trained.

        A probed run also matches the same config without a probe.

        Raises:
            S2LError: if there is no record and `config.task` is the id of a dataset that cannot exist.
        """
        if matches := self._find_all(config):
            return matches[0]
        if config.domain == "offline":
            check_dataset_id(config.task)
        return None

    def is_superseded(self, config: Config) -> bool:
        """Return whether `config` has a record under an earlier protocol."""
        earlier_protocols = range(PROTOCOLS[config.domain])
        return any(self._find_all(config.model_copy(update={"protocol": n})) for n in earlier_protocols)

    def describe_selection(self, configs: Iterable[Config]) -> list[str]:
        """Return the notes that every command and notebook prints about the runs of `configs`.

        They name any code variant, and count the local records that take precedence over shipped ones.
        """
        unique_configs = set(configs)
        notes = []
        for variant in sorted({config.variant for config in unique_configs} - {""}):
            note = f"Variant: {variant}."
            if variant == get_code_variant() and "S2L_VARIANT" not in os.environ:
                note += " The training code is edited, so the runs of the original code do not count for it."
            notes.append(note)
        overriding_names = {
            matches[0].name
            for matches in map(self._find_all, unique_configs)
            if matches and not matches[0].shipped and matches[-1].shipped
        }
        if overriding_names:
            count = format_count(len(overriding_names), "run")
            notes.append(f"For {count}, this workspace's own record is used instead of the shipped one.")
        return notes

    def _find_all(self, config: Config) -> list[RecordEntry]:
        if not self._is_current:
            self._update_index()
        return self._index.get(config, [])

    def _update_index(self) -> None:
        """List the files, and read and index only the new ones. A worker does this twice per run."""
        files = dict(self._list_files())
        if not self._entries.keys() <= files.keys():
            self._entries = {name: entry for name, entry in self._entries.items() if name in files}
            self._index = {
                config: [entry for entry in entries if entry.name in files]
                for config, entries in self._index.items()
            }
        for name, shipped in files.items():
            if name in self._entries:
                continue
            directory = PROJECT_DIRECTORY / "data/runs" if shipped else self.runs_directory
            entry = self._entries[name] = RecordEntry(read_record(directory / name), name, shipped)
            for config in list_matching_configs(entry.record):
                insort(self._index.setdefault(config, []), entry, key=_get_precedence)
        self._is_current = True

    def _list_files(self) -> Iterator[tuple[str, bool]]:
        """Yield each record file's name, and whether it is shipped."""
        shipped_names = (PROJECT_DIRECTORY / SHIPPED_LIST).read_text().split()
        for name in [] if self.fresh else shipped_names:
            if os.access(f"{PROJECT_DIRECTORY}/data/runs/{name}", os.F_OK):
                yield name, True
        # A file name ends in the hash of the content, so it identifies a shipped record at any path.
        shipped_filenames = {name.rpartition("/")[2] for name in shipped_names}
        for name in _walk_json_files(self.runs_directory, "", set()):
            if name.rpartition("/")[2] not in shipped_filenames:
                yield name, False


def list_matching_configs(record: Record) -> set[Config]:
    """Return the configs that `record` is a run of: its own, and that without its probe."""
    return {record.config, remove_probe(record.config)}


def _get_precedence(entry: RecordEntry) -> tuple[bool, datetime, str]:
    return entry.shipped, entry.record.provenance.finished, entry.name


def _walk_json_files(directory: Path, prefix: str, visited: set[Path]) -> Iterator[str]:
    """Yield `prefix` plus each JSON file's path below `directory`, following symbolic links only once."""
    _check_symlink(directory)
    if not directory.is_dir() or (resolved := directory.resolve()) in visited:
        return
    visited.add(resolved)
    try:
        children = sorted(os.scandir(directory), key=lambda child: child.name)
    except OSError as error:
        raise S2LError(
            f"Cannot list the records in {directory}: {error.strerror}. Make it readable."
        ) from None
    for child in children:
        if child.name.startswith("."):
            continue
        if child.name.endswith(".json") and child.is_file():
            yield prefix + child.name
        else:
            yield from _walk_json_files(Path(child), f"{prefix}{child.name}/", visited)


def _check_symlink(path: Path) -> None:
    if path.is_symlink() and not path.exists():
        raise S2LError(
            f"{path} is a symbolic link to {path.readlink()}, which does not exist. "
            "Mount or restore its target, or delete the link."
        )


def _find_nearest_workspace() -> Path:
    working_directory = Path.cwd()
    for directory in (working_directory, *working_directory.parents):
        if all((directory / name).is_dir() for name in SUBDIRECTORIES):
            return directory
    return working_directory
