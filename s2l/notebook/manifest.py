"""A directory of saved figures and tables, whose manifest lists the records that each was drawn from."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from s2l.records.workspace import Workspace
from s2l.utils.errors import S2LError
from s2l.utils.files import PROJECT_DIRECTORY, acquire_lock, prepare_directory, write_atomically

MANIFEST_FILENAME = "manifest.json"


class ManifestEntry(BaseModel):
    """One figure or table. `records` are paths relative to data/runs."""

    files: list[str]
    notebook: str
    parameters: dict[str, Any]
    records: list[str]


class FigureDirectory:
    """The directory `figures/<name>` of `workspace`. An entry's key is the stem of its files."""

    def __init__(self, workspace: Workspace, name: str) -> None:
        self.workspace = workspace
        self.path = workspace.root / "figures" / name
        self.manifest_path = self.path / MANIFEST_FILENAME

    def save(self, stem: str, entry: ManifestEntry, contents: Iterable[bytes]) -> None:
        """Write the `contents` of each of `entry.files`, and list them in the manifest under `stem`."""
        with self._edit_entries() as entries:
            for filename, content in zip(entry.files, contents, strict=True):
                write_atomically(self.path / filename, content)
            entries[stem] = entry

    def conflicts_with(self, stem: str, entry: ManifestEntry, contents: Iterable[bytes]) -> bool:
        """Return whether `stem` is saved with the same parameters and records, but with other `contents`."""
        if self._read_entries().get(stem) != entry:
            return False
        paths = [self.path / filename for filename in entry.files]
        return any(
            path.is_file() and path.read_bytes() != content
            for path, content in zip(paths, contents, strict=True)
        )

    def remove_entries(self, predicate: Callable[[str, ManifestEntry], bool]) -> None:
        """Delete each entry, with its files, for which `predicate(stem, entry)` is true."""
        if not any(predicate(stem, entry) for stem, entry in self._read_entries().items()):
            return  # without taking the lock, so that a read-only workspace can be viewed
        with self._edit_entries() as entries, prepare_directory(self.path):
            for stem in [stem for stem, entry in entries.items() if predicate(stem, entry)]:
                for filename in entries.pop(stem).files:
                    # Only the last component, so that an edited manifest deletes nothing elsewhere.
                    (self.path / Path(filename).name).unlink(missing_ok=True)

    def _read_entries(self) -> dict[str, ManifestEntry]:
        try:
            return TypeAdapter(dict[str, ManifestEntry]).validate_json(self.manifest_path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (OSError, ValidationError):
            raise S2LError(
                f"{self.manifest_path} is unreadable or corrupt. Delete it and draw the figures again."
            ) from None

    @contextmanager
    def _edit_entries(self) -> Iterator[dict[str, ManifestEntry]]:
        # Concurrent notebooks share the manifest.
        with acquire_lock(self.workspace.cache_directory, "manifest"):
            entries = self._read_entries()
            yield entries
            write_atomically(self.manifest_path, _serialise_entries(entries))


def remove_orphaned_figures(workspace: Workspace) -> None:
    """Delete each figure and table of `workspace` that was drawn from a record that no longer exists."""
    runs_directories = (workspace.runs_directory, PROJECT_DIRECTORY / "data/runs")

    @cache
    def has_record(name: str) -> bool:
        return any((directory / name).exists() for directory in runs_directories)

    for path in workspace.root.glob(f"figures/*/{MANIFEST_FILENAME}"):
        directory = FigureDirectory(workspace, path.parent.name)
        directory.remove_entries(lambda _, entry: not all(map(has_record, entry.records)))


def format_json(value: Any) -> str:
    """Return `value` as one line of JSON. A value of a type that JSON lacks becomes its text."""
    return json.dumps(value, ensure_ascii=False, default=str)


def _serialise_entries(entries: Mapping[str, ManifestEntry]) -> bytes:
    lines = (f"{format_json(stem)}: {format_json(entries[stem].model_dump())}" for stem in sorted(entries))
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()
