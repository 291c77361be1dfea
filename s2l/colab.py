"""Selects the workspace on Colab. Each notebook's first cell installs s2l and then calls `set_up`."""

import os
from pathlib import Path

from s2l.records.workspace import Workspace

WORKSPACE_NAME = "s2l-workspace"
DRIVE_DIRECTORY = Path("drive/MyDrive")  # relative to /content, where Colab starts

_drive_directory: Path | None = None  # None outside Colab, and with `use_drive=False`


def set_up(use_drive: bool) -> None:
    """Create a workspace, and make it the default by setting `S2L_WORKSPACE`.

    Args:
        use_drive: keep the workspace on Google Drive, from now on if Drive is mounted, else from the first
            call of `before_training`. If false, the workspace is in the working directory.
    """
    global _drive_directory
    _drive_directory = DRIVE_DIRECTORY.absolute() if use_drive else None
    if _drive_directory and _drive_directory.is_dir():
        _select_workspace(_drive_directory)
    else:
        _select_workspace(Path.cwd())


def before_training() -> None:
    """Mount Google Drive and switch to the workspace there, so that runs outlive the runtime.

    It does nothing unless `set_up(use_drive=True)` has been called.
    """
    if _drive_directory is None:
        return
    if not _drive_directory.is_dir():
        from google.colab import drive

        drive.mount(str(_drive_directory.parent))
    _select_workspace(_drive_directory)


def _select_workspace(parent_directory: Path) -> None:
    workspace = Workspace(parent_directory / WORKSPACE_NAME)
    workspace.initialise()
    if os.environ.get("S2L_WORKSPACE") != str(workspace.root):
        os.environ["S2L_WORKSPACE"] = str(workspace.root)
        print(f"Runs and figures go to {workspace.root}.")
