"""Project paths, content hashes, atomic writes and inter-process file locks."""

import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from s2l.utils.errors import RunLockedError, S2LError

PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
# The directory with the shipped notebooks/ and data/. A wheel includes it inside the package.
PROJECT_DIRECTORY = (
    PACKAGE_DIRECTORY / "project" if (PACKAGE_DIRECTORY / "project").is_dir() else PACKAGE_DIRECTORY.parent
)
HASH_LENGTH = 12


def hash_bytes(content: bytes) -> str:
    """Return the first `HASH_LENGTH` hexadecimal digits of the SHA-256 of `content`."""
    return hashlib.sha256(content).hexdigest()[:HASH_LENGTH]


@contextmanager
def prepare_directory(directory: Path) -> Iterator[None]:
    """Create `directory`, and convert an `OSError` in the `with` block to an `S2LError` that names it."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise S2LError(
            f"Cannot write in {directory}: {error.strerror or error}. "
            "Free some space or make it writable, or choose another workspace."
        ) from None


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to `path` through a temporary file, so that readers never see a partial file."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.tmp")
    with prepare_directory(path.parent):
        try:
            with temporary_path.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


@contextmanager
def acquire_lock(directory: Path, name: str, error_message: str | None = None) -> Iterator[None]:
    """Hold an inter-process lock. The operating system releases it if the process dies.

    Args:
        directory: where the lock file is created.
        name: the lock file's stem.
        error_message: if given and the lock is held elsewhere, raise `RunLockedError` with this message
            instead of blocking.
    """
    from filelock import FileLock, Timeout  # imports asyncio, which read-only commands do not need

    lock = FileLock(directory / f"{name}.lock")
    with prepare_directory(directory):
        try:
            lock.acquire(blocking=error_message is None)
        except Timeout:
            raise RunLockedError(error_message) from None
    try:
        yield
    finally:
        lock.release()
