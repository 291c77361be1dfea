"""Task names: the domain of each, its canonical spelling in records, and which dataset ids can exist."""

import csv
import os
import re
from difflib import SequenceMatcher
from functools import cache
from pathlib import Path
from typing import NamedTuple

from s2l.utils.errors import S2LError, check_name, find_closest_name, make_unknown_name_error
from s2l.utils.files import PROJECT_DIRECTORY

_DMC_GOALS_BY_BODY = {
    "acrobot": "swingup swingup_sparse",
    "ball_in_cup": "catch",
    "cartpole": "balance balance_sparse swingup swingup_sparse three_poles two_poles",
    "cheetah": "run",
    "dog": "fetch run stand trot walk",
    "finger": "spin turn_easy turn_hard",
    "fish": "swim upright",
    "hopper": "hop stand",
    "humanoid": "run run_pure_state stand walk",
    "humanoid_CMU": "run stand walk",
    "lqr": "lqr_2_1 lqr_6_2",
    "manipulator": "bring_ball bring_peg insert_ball insert_peg",
    "pendulum": "swingup",
    "point_mass": "easy hard",
    "quadruped": "escape fetch run walk",
    "reacher": "easy hard",
    "stacker": "stack_2 stack_4",
    "swimmer": "swimmer6 swimmer15",
    "walker": "run stand walk",
}
DMC_TASKS = tuple(f"{body}-{goal}" for body, goals in _DMC_GOALS_BY_BODY.items() for goal in goals.split())
# The offline study's bodies. Online SAC trains the behaviour policies on these Gymnasium tasks.
GYM_TASKS = {"halfcheetah": "HalfCheetah-v5", "hopper": "Hopper-v5", "walker2d": "Walker2d-v5"}
MAZE_TASKS = tuple(f"maze-{number}" for number in range(20))
QUALITIES = ("simple", "medium", "expert")
LOCAL_NAMESPACE = "s2l-local"
OFFICIAL_DATASETS = tuple(f"mujoco/{body}/{quality}-v0" for body in GYM_TASKS for quality in QUALITIES)
LOCAL_DATASETS = tuple(name.replace("mujoco", LOCAL_NAMESPACE) for name in OFFICIAL_DATASETS)
RANDOM_DATASETS = tuple(f"{LOCAL_NAMESPACE}/{body}/random-v0" for body in GYM_TASKS)

# Minari's defaults, repeated here so that checking an id does not import it.
DEFAULT_DATASETS_PATH = "~/.minari/datasets"
DEFAULT_REMOTE = "hf://farama-minari"
DEFAULT_REMOTE_NAMESPACES = ("D4RL", "atari", "metaworld", "minigrid", "mujoco", "webagents")
# An id is a misspelling of another if each of its components has at least this `SequenceMatcher` ratio.
MISSPELLING_SIMILARITY = 0.75
MAX_TASK_NAME_LENGTH = 200
TASK_HINT = (
    "Give an Atari game (Pong), a control task (walker-walk), a Gymnasium id (Pendulum-v1, module:Name-v0) "
    "or a Minari dataset id with its namespace (mujoco/hopper/medium-v0). Mazes are maze-0 to maze-19."
)


class AtariGame(NamedTuple):
    random: float  # the score of a random policy
    human: float
    num_actions: int


@cache
def load_atari_games() -> dict[str, AtariGame]:
    """Return the 57 Atari games by name."""
    lines = (PROJECT_DIRECTORY / "data/reference/atari57.csv").read_text().splitlines()
    return {
        row["game"]: AtariGame(float(row["random"]), float(row["human"]), int(row["actions"]))
        for row in csv.DictReader(lines)
    }


def normalise_task_name(name: str) -> str:
    """Remove prefix, version, case and separators: `ALE/MsPacman-v5` and `ms_pacman` give `mspacman`."""
    stem = re.sub(r"^(ale|dm_control|dmc)/|(noframeskip|deterministic)?-v\d+$", "", name.strip().lower())
    return re.sub(r"[\s_-]", "", stem)


def find_online_task(name: str) -> str | None:
    """Return the canonical name of an Atari game, control task or maze in any usual spelling, or None."""
    key = re.sub(r"['’]s|['’.*]", "", normalise_task_name(name))  # Q*bert, Montezuma's Revenge
    return _index_online_tasks().get(key)


def is_envpool_task(task: str) -> bool:
    """Return whether envpool runs the canonical name `task`. Gymnasium runs all others."""
    return find_online_task(task) == task


def is_local_dataset(name: str) -> bool:
    """Return whether `name` is in the namespace of the datasets that s2l collects itself."""
    return name.startswith(f"{LOCAL_NAMESPACE}/")


def identify_task(name: str) -> tuple[str, str]:
    """Return the domain and the canonical name of the task `name`, or raise `S2LError`.

    Any well-formed Minari id is accepted, since a record can outlive its dataset. See `check_dataset_id`.
    So is any Gymnasium id of the form `module:Name-v0`, whose module is imported only to create the env.
    """
    name = str(name)
    if task := find_online_task(name):
        if task in GYM_TASKS.values() and name == task.replace("-v5", "-v4"):
            return "control", name
        if task in GYM_TASKS.values() and re.search(r"-v[0-4]$", name):
            raise make_unknown_name_error("task", name, [task])
        if task in MAZE_TASKS:
            return "maze", task
        domain = "atari" if task in load_atari_games() else "control"
        return domain, task
    if is_local_dataset(name):
        check_name("local dataset", name, LOCAL_DATASETS + RANDOM_DATASETS)
    if len(name) <= MAX_TASK_NAME_LENGTH and not name.lower().startswith("ale/"):
        if re.fullmatch(r"\w+(\.\w+)*:([\w-]+/)?[\w.-]+", name):
            return "control", name
        # A Gymnasium id has at most one namespace, so the usual dataset ids need no import.
        if name.count("/") <= 1 and name in _list_gymnasium_ids():
            return "control", name
        if re.fullmatch(r"([\w-]+/)+[\w-]+-v\d+", name):
            return "offline", name
    raise S2LError(f"Unknown task {name[:MAX_TASK_NAME_LENGTH]!r}. {_suggest_task(name)}")


def check_dataset_id(name: str) -> None:
    """Raise `S2LError` if the dataset `name` is not on disk and the user's Minari remote cannot have it."""
    if is_local_dataset(name) or name in OFFICIAL_DATASETS:
        return
    directory = Path(os.environ.get("MINARI_DATASETS_PATH", Path(DEFAULT_DATASETS_PATH).expanduser()))
    if (directory / name).is_dir():
        return
    if intended_name := _find_misspelt_dataset(name):
        raise S2LError(f"Unknown task {name!r}. Did you mean {intended_name!r}?")
    has_default_remote = os.environ.get("MINARI_REMOTE", DEFAULT_REMOTE) == DEFAULT_REMOTE
    if has_default_remote and name.partition("/")[0] not in DEFAULT_REMOTE_NAMESPACES:
        raise S2LError(
            f"Unknown task {name!r}. It is not a dataset in {directory}, and the Minari remote has only the "
            f"namespaces {', '.join(DEFAULT_REMOTE_NAMESPACES)} (MINARI_REMOTE selects another remote). "
            + _suggest_task(name)
        )


@cache
def _index_online_tasks() -> dict[str, str]:
    tasks = (*load_atari_games(), *DMC_TASKS, *GYM_TASKS.values(), *MAZE_TASKS)
    return {normalise_task_name(task): task for task in tasks}


def _list_gymnasium_ids() -> list[str]:
    import gymnasium

    return list(gymnasium.registry)


def _suggest_task(name: str) -> str:
    known_tasks = [*_index_online_tasks().values(), *OFFICIAL_DATASETS, *LOCAL_DATASETS]
    if re.fullmatch(r"\w+-v\d+", name):
        known_tasks += _list_gymnasium_ids()
    closest = find_online_task(name.rpartition("/")[2]) or find_closest_name(name, known_tasks)
    return f"Did you mean {closest!r}?" if closest else TASK_HINT


def _find_misspelt_dataset(name: str) -> str | None:
    """Return the official dataset that `name` misspells, or that it names with another version."""

    def split_components(dataset_id: str) -> list[str]:
        return dataset_id.lower().rpartition("-v")[0].split("/")

    components = split_components(name)
    for candidate in OFFICIAL_DATASETS:
        expected = split_components(candidate)
        # A missing separator, as in `mujoco/hopper-medium-v0`, also counts.
        if re.sub(r"[\W_]", "", "".join(components)) == "".join(expected):
            return candidate
        ratios = [SequenceMatcher(None, *parts).ratio() for parts in zip(components, expected, strict=False)]
        if len(components) == len(expected) and min(ratios) >= MISSPELLING_SIMILARITY:
            return candidate
    return None
