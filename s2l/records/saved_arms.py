"""The arms that a user has trained, stored by label so that later commands can refer to them."""

from collections.abc import Mapping, Sequence

from pydantic import BaseModel, TypeAdapter, ValidationError

from s2l.config.presets import Settings
from s2l.records.workspace import Workspace
from s2l.studies import Arms, RunGroup
from s2l.utils.errors import S2LError
from s2l.utils.files import acquire_lock, write_atomically

SAVED_ARMS_FILENAME = "data/arms.json"


class SavedArm(BaseModel):
    """An arm's definition, and the grid on which it was trained."""

    label: str
    study: str
    scale: str
    arm: Settings
    overrides: Settings
    tasks: list[str]
    seeds: list[int]


_FILE_SCHEMA = TypeAdapter(list[SavedArm])


def load_saved_arms(workspace: Workspace) -> list[SavedArm]:
    """Return the arms stored in `workspace`, the most recently trained first."""
    path = workspace.root / SAVED_ARMS_FILENAME
    try:
        return _FILE_SCHEMA.validate_json(path.read_text(encoding="utf-8-sig")) if path.exists() else []
    except (OSError, UnicodeDecodeError, ValidationError):
        raise S2LError(
            f"{path} is unreadable or corrupt. Delete it, and repeat each sweep with --arms to store its "
            "labels again. Finished runs are not trained again."
        ) from None


def save_arms(
    workspace: Workspace,
    arms: Arms,
    selection: Mapping[str, Sequence[RunGroup]],
    scale: str,
    overrides: Settings,
) -> None:
    """Store `arms` in `workspace`, for each study of `selection`.

    A label that is already stored for the study and scale is replaced. If its definition is unchanged, it
    keeps its earlier tasks and seeds too.

    Args:
        workspace: where to store them.
        arms: the user's arms by label.
        selection: the run groups of each study, from `select_runs`.
        scale, overrides: the arguments that produced `selection`.
    """
    new_arms = [
        SavedArm(
            label=label, study=study, scale=scale, arm=arm, overrides=overrides,
            tasks=[group.task for group in groups], seeds=[group.seed for group in groups],
        )
        for study, groups in selection.items() if groups
        for label, arm in arms.items()
    ]  # fmt: skip
    if not new_arms:
        return
    with acquire_lock(workspace.cache_directory / "locks", "arms"):
        by_key = {(saved.label, saved.study, saved.scale): saved for saved in load_saved_arms(workspace)}
        for new_arm in new_arms:
            stored_arm = by_key.pop((new_arm.label, new_arm.study, new_arm.scale), new_arm)
            is_unchanged = _serialise_definition(stored_arm) == _serialise_definition(new_arm)
            earlier = stored_arm if is_unchanged else new_arm
            new_arm.tasks = list(dict.fromkeys(earlier.tasks + new_arm.tasks))
            new_arm.seeds = list(dict.fromkeys(earlier.seeds + new_arm.seeds))
        content = _FILE_SCHEMA.dump_json([*new_arms, *by_key.values()], indent=2)
        write_atomically(workspace.root / SAVED_ARMS_FILENAME, content + b"\n")


def _serialise_definition(saved: SavedArm) -> Settings:
    return saved.model_dump(mode="json", include={"arm", "overrides"})
