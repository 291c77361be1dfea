"""The commit and library versions that a record stores. None of it names a user, a host or a path."""

import json
import platform
import subprocess
from functools import cache
from importlib import metadata

from s2l.utils.files import PACKAGE_DIRECTORY

LIBRARIES = ("s2l", "jax", "flax", "optax", "envpool", "numpy", "mujoco", "gymnasium", "minari")


@cache
def get_commit() -> str | None:
    """Return the checkout's commit, or the commit that pip installed from a git URL, or None."""
    if not (PACKAGE_DIRECTORY.parent / ".git").exists():
        origin = json.loads(metadata.distribution("s2l").read_text("direct_url.json") or "{}")
        return origin.get("vcs_info", {}).get("commit_id")
    command = ["git", "rev-parse", "HEAD"]
    try:
        result = subprocess.run(command, cwd=PACKAGE_DIRECTORY, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return result.stdout.strip()


def get_library_versions() -> dict[str, str]:
    """Return the installed version of Python and of each of `LIBRARIES`."""
    return {"python": platform.python_version()} | {name: metadata.version(name) for name in LIBRARIES}
