"""Checkpoints: two checksummed files per run, written alternately, so that one survives a failed write.

Finished episodes never change, so they are written once, to further files that a checkpoint lists by hash.
"""

import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from s2l.agents.archive import deserialise_leaves, serialise_pytree
from s2l.utils.files import hash_bytes, prepare_directory, write_atomically

CHECKSUM_BYTES = 32
NUM_FILES = 2


class Checkpointer:
    """Saves and loads the checkpoints `<name>.0` and `<name>.1` in `directory`, and their episodes."""

    def __init__(self, directory: Path, name: str) -> None:
        self.paths = [directory / f"{name}.{index}" for index in range(NUM_FILES)]
        self._save_count = 0
        self._episode_hashes: list[str] = []

    def save(self, tree: Any, **metadata: Any) -> None:
        """Write the leaves of `tree` and `metadata` over the older checkpoint, or raise `S2LError`."""
        content = serialise_pytree(
            tree, number=self._save_count, episode_hashes=self._episode_hashes, **metadata
        )
        path = self.paths[self._save_count % NUM_FILES]
        with prepare_directory(path.parent):
            try:
                # Overwritten in place: on Google Drive, replaced files would count against the quota.
                with path.open("wb") as file:
                    file.write(hashlib.sha256(content).digest())
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
            except OSError:
                with suppress(OSError):
                    path.unlink()  # a partial file would occupy the space that the record needs
                raise
        self._save_count += 1

    def load(self) -> tuple[list[np.ndarray], dict[str, Any]] | None:
        """Return the leaves and the metadata of the newest valid checkpoint, or None if there is none."""
        valid_checkpoints = []
        for path in filter(Path.is_file, self.paths):
            with path.open("rb") as file:
                checksum = file.read(CHECKSUM_BYTES)
                content = file.read()
            if hashlib.sha256(content).digest() == checksum:
                valid_checkpoints.append(deserialise_leaves(content))
            else:
                print(f"Skipping the truncated or corrupt checkpoint {path.name}.", file=sys.stderr)
        if not valid_checkpoints:
            return None
        leaves, metadata = max(valid_checkpoints, key=lambda checkpoint: checkpoint[1]["number"])
        self._save_count = metadata["number"] + 1
        self._episode_hashes = metadata.pop("episode_hashes", [])
        return leaves, metadata

    def save_episodes(self, episodes: list[np.ndarray]) -> None:
        """Write `episodes`, which follow those already saved, to a new file, or raise `S2LError`."""
        content = serialise_pytree(episodes)
        content_hash = hash_bytes(content)
        write_atomically(self._get_episodes_path(content_hash), content)
        self._episode_hashes.append(content_hash)

    def iterate_episodes(self) -> Iterator[np.ndarray]:
        """Yield the episodes of the loaded checkpoint in order, up to the first invalid file."""
        for index, content_hash in enumerate(self._episode_hashes):
            path = self._get_episodes_path(content_hash)
            content = path.read_bytes() if path.is_file() else b""
            if hash_bytes(content) != content_hash:
                print(f"{path.name} is missing or corrupt: replaying from its start.", file=sys.stderr)
                del self._episode_hashes[index:]
                return
            yield from deserialise_leaves(content)[0]

    def delete(self) -> None:
        """Delete both checkpoints and all episodes."""
        for path in self.paths[0].parent.glob(f"{self.paths[0].stem}.*"):
            path.unlink(missing_ok=True)

    def _get_episodes_path(self, content_hash: str) -> Path:
        return self.paths[0].with_suffix(f".episodes-{content_hash}")
