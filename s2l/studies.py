"""Each section of the paper as a grid of runs, and the selection that commands and notebooks share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, NamedTuple

from s2l.config.presets import SCALES, Job, Settings, get_setting_names, resolve_job
from s2l.config.tasks import (
    LOCAL_DATASETS,
    MAZE_TASKS,
    OFFICIAL_DATASETS,
    RANDOM_DATASETS,
    check_dataset_id,
    identify_task,
    load_atari_games,
)
from s2l.utils.errors import S2LError, check_name

Arms = dict[str, Settings]  # label -> {"method": name, setting: value, ...}
MAX_RUNS = 100_000

ALL_GAMES = tuple(load_atari_games())
# The paper's five games are unknown: these are the Atari-5 subset.
DEVELOPMENT_GAMES = ("BattleZone", "DoubleDunk", "NameThisGame", "Phoenix", "Qbert")
# The games on which `base` improved most at `laptop` scale. The mechanism studies use them at that scale.
MECHANISM_GAMES = ("Assault", "Atlantis", "CrazyClimber", "KungFuMaster", "VideoPinball")
# Drawn once from the other 52, by random.Random(0).sample.
DRAWN_GAMES = (
    "Assault",
    "DemonAttack",
    "Freeway",
    "Gravitar",
    "IceHockey",
    "Jamesbond",
    "Kangaroo",
    "MsPacman",
    "Pitfall",
    "Pong",
    "VideoPinball",
)
# All have six actions, so that they share compiled networks.
SMOKE_GAMES = ("Qbert", "SpaceInvaders", "Pong")

HORIZONS = (4, 8, 10, 16, 32, 64, 100)
RULES = ("add", "last", "matched", "capped")
DEPTHS = (1, 2, 4)
SIZES = ((1, 1), (2, 1), (3, 1), (4, 1), (1, 2), (1, 3), (1, 4), (2, 2), (3, 3))


@dataclass(frozen=True)
class Grid:
    """Every arm runs on each task, in each cell (a few settings), with each seed."""

    tasks: tuple[str, ...]
    seeds: tuple[int, ...]
    cells: tuple[Settings, ...] = ({},)
    excluded_tasks: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by arm

    def count_pairs(self, *arms: str) -> int:
        """Return the number of run groups that have all of `arms`."""
        excluded = {task for arm in arms for task in self.excluded_tasks.get(arm, ())}
        return len(set(self.tasks) - excluded) * len(self.cells) * len(self.seeds)


@dataclass(frozen=True)
class Study:
    """The arms that a section of the paper compares, and their grid at each scale."""

    domain: str
    arms: Arms
    grids: dict[str, Grid]  # by scale
    settings: Settings = field(default_factory=dict)  # applied to every arm, the user's included
    seed_offsets: Mapping[str, int] = field(default_factory=dict)  # by arm; added to the group's seed


class RunGroup(NamedTuple):
    """The runs that pair with each other: one per arm, on the same task, cell and seed."""

    task: str
    cell: Settings
    seed: int
    jobs: dict[str, Job]  # by arm

    @property
    def unique_jobs(self) -> tuple[Job, ...]:
        """The jobs, with the arms that have equal configs listed once."""
        return tuple({job.config: job for job in self.jobs.values()}.values())


def _make_arms(*names: str) -> Arms:
    return {name: {"method": name} for name in names}


def _make_control_cells(sizes: Sequence[tuple[int, int]]) -> tuple[Settings, ...]:
    return tuple(
        {"algorithm": algorithm, "optimiser": optimiser, "size": size}
        for size, optimiser, algorithm in product(sizes, ("adamw", "kron"), ("sac", "ddpg"))
    )


def _make_mechanism_grids(paper_grid: Grid, skipped_in_smoke: Sequence[str] = ()) -> dict[str, Grid]:
    smoke_grid = Grid(SMOKE_GAMES[:2], (0,), excluded_tasks=dict.fromkeys(skipped_in_smoke, ALL_GAMES))
    return {"smoke": smoke_grid, "laptop": Grid(MECHANISM_GAMES, (100,)), "paper": paper_grid}


_FOUR_SEEDS = (0, 1, 2, 3)
_FIVE_SEEDS = (0, 1, 2, 3, 4)
_FULL_GRID = Grid(ALL_GAMES, _FOUR_SEEDS)
_DEVELOPMENT_GRID = Grid(DEVELOPMENT_GAMES, _FOUR_SEEDS)
_TWO_LEARNER_METHODS = ("s2l2", "s2l2-writable")
_ABLATION_ARMS = _make_arms("base", "s2l4", "s2l4-all99", "s2l4-writable", "base-wide", *_TWO_LEARNER_METHODS)
_SHARED_TRUNK_ARMS = _make_arms("base", "s2l4", "mdh4", "mdh4-wide")
_HORIZON_ARMS: Arms = {f"H={h}": {"method": "s2l2", "discounts": (1 - 1 / h, 0.99)} for h in HORIZONS}
_RULE_ARMS: Arms = {rule: {"method": "s2l2", "rule": rule} for rule in RULES}
_MAZE_ARMS: Arms = {
    **_ABLATION_ARMS,
    **_SHARED_TRUNK_ARMS,
    **_HORIZON_ARMS,
    **_RULE_ARMS,
    **{f"base-blocks{depth}": {"method": "base", "blocks": depth} for depth in DEPTHS},
    **{f"s2l4-blocks{depth}": {"method": "s2l4", "blocks": depth} for depth in DEPTHS},
    **{f"s2l4-last-blocks{depth}": {"method": "s2l4", "blocks": depth, "rule": "last"} for depth in DEPTHS},
    "base-gamma90": {"method": "base", "discounts": (0.9,)},
    "base-reseeded": {"method": "base"},
    "s2l4-values": {"method": "s2l4", "log_values": True},
}
# These need only three compilations.
_SMOKE_MAZE_ARMS = {"base", "s2l4", "s2l4-all99", "mdh4", "base-gamma90", "base-reseeded", "s2l4-values"}
_MAZE_GRID = Grid(MAZE_TASKS, (0, 1), excluded_tasks={"s2l4-values": MAZE_TASKS[1:]})
_MAZE_GRIDS = {
    "smoke": Grid(
        MAZE_TASKS[:2],
        (0,),
        excluded_tasks={
            **_MAZE_GRID.excluded_tasks,
            **dict.fromkeys(_MAZE_ARMS.keys() - _SMOKE_MAZE_ARMS, MAZE_TASKS),
        },
    ),
    "laptop": _MAZE_GRID,
    "paper": _MAZE_GRID,
}

# In training order. Drift follows the `base` runs that generate its strata, and precedes the
# studies that can reuse its probed runs.
STUDIES = {
    "atari57": Study(
        "atari",
        _make_arms("base", "s2l4"),
        {"smoke": Grid(SMOKE_GAMES, (0,)), "laptop": Grid(ALL_GAMES, (0,)), "paper": _FULL_GRID},
    ),
    "control": Study(
        "control",
        _make_arms("base", "s2l4"),
        {
            # SAC with AdamW, and DDPG with Kron.
            "smoke": Grid(
                ("cartpole-swingup", "cartpole-balance"), (0,), _make_control_cells(SIZES[:1])[::3]
            ),
            "laptop": Grid(
                ("cartpole-swingup", "cheetah-run", "finger-spin", "walker-walk"),
                (0, 1, 2),
                _make_control_cells(SIZES[:1]),
            ),
            "paper": Grid(
                ("dog-run", "dog-trot", "humanoid-run", "humanoid-walk"),
                _FIVE_SEEDS,
                _make_control_cells(SIZES),
            ),
        },
    ),
    "offline": Study(
        "offline",
        _make_arms("base", "s2l4"),
        {
            "smoke": Grid(RANDOM_DATASETS[::2], (0,)),  # HalfCheetah and Walker2d have equal shapes
            "laptop": Grid(LOCAL_DATASETS, (0, 1, 2)),
            "paper": Grid(OFFICIAL_DATASETS, _FIVE_SEEDS),
        },
    ),
    "drift": Study(
        "atari",
        _make_arms("s2l4-all99", "s2l4"),
        _make_mechanism_grids(Grid(DEVELOPMENT_GAMES + DRAWN_GAMES, (100, 101, 102, 103))),
        settings={"probe": True},
    ),
    # Without transfer the behaviour learner is `base`, so those runs are that ablation too.
    "ablations": Study(
        "atari",
        _ABLATION_ARMS,
        _make_mechanism_grids(
            Grid(
                ALL_GAMES, _FOUR_SEEDS, excluded_tasks=dict.fromkeys(_TWO_LEARNER_METHODS, DEVELOPMENT_GAMES)
            )
        ),
    ),
    "shared-trunk": Study("atari", _SHARED_TRUNK_ARMS, _make_mechanism_grids(_FULL_GRID)),
    "horizons": Study(
        "atari",
        _make_arms("base") | _HORIZON_ARMS,
        _make_mechanism_grids(_DEVELOPMENT_GRID, [f"H={h}" for h in HORIZONS if h not in (4, 10)]),
    ),
    "transfer-rules": Study(
        "atari",
        _make_arms("base") | _RULE_ARMS,
        _make_mechanism_grids(_DEVELOPMENT_GRID, ["capped"]),
    ),
    # The mazes are a test bed, not a section of the paper. `maze-pairs` is a subset of `mazes`.
    "maze-pairs": Study("maze", _make_arms("base", "s2l4"), _MAZE_GRIDS),
    "mazes": Study("maze", _MAZE_ARMS, _MAZE_GRIDS, seed_offsets={"base-reseeded": 1000}),
}


def select_runs(
    studies: Sequence[str],
    scale: str,
    tasks: Sequence[str] | None = None,
    seeds: Sequence[int] | None = None,
    overrides: Mapping[str, Any] | None = None,
    arms: Arms | None = None,
) -> dict[str, list[RunGroup]]:
    """Select the runs of several studies. Each study takes the `tasks` and `overrides` of its own domain.

    Args:
        studies: keys of `STUDIES`.
        scale, tasks, seeds, overrides, arms: as in `build_run_groups`.

    Returns:
        Each study's run groups. The list is empty if none of `tasks` is of the study's domain.
    """
    for study in studies:
        check_name("study", study, STUDIES)
    domains = list(dict.fromkeys(STUDIES[study].domain for study in studies))
    overrides = overrides or {}
    for name in overrides:
        check_name("setting", name, (valid for domain in domains for valid in get_setting_names(domain)))
    task_domains = {task: identify_task(task)[0] for task in tasks or ()}
    for task, domain in task_domains.items():
        if domain not in domains:
            raise _make_domain_error(studies[0], task)

    selection = {}
    for study in studies:
        domain = STUDIES[study].domain
        study_tasks = None if tasks is None else [task for task in tasks if task_domains[task] == domain]
        study_overrides = {name: overrides[name] for name in overrides if name in get_setting_names(domain)}
        selection[study] = build_run_groups(study, scale, study_tasks, seeds, study_overrides, arms)
    return selection


def build_run_groups(
    study: str,
    scale: str,
    tasks: Sequence[str] | None = None,
    seeds: Sequence[int] | None = None,
    overrides: Mapping[str, Any] | None = None,
    arms: Arms | None = None,
) -> list[RunGroup]:
    """Expand one study's grid into run groups.

    Args:
        study: a key of `STUDIES`.
        scale: a key of `SCALES`.
        tasks: replaces the grid's tasks.
        seeds: replaces the grid's seeds.
        overrides: settings to change in every arm. An arm's own settings take precedence.
        arms: further arms by label, each with a "method" and any settings. Their records carry the label.

    Returns:
        One group per seed, cell and task. The task varies fastest and the seed slowest.
    """
    check_name("study", study, STUDIES)
    check_name("scale", scale, SCALES)
    definition = STUDIES[study]
    grid = definition.grids[scale]
    overrides = dict(overrides or {})
    if duplicates := sorted(definition.arms.keys() & (arms or {}).keys()):
        raise S2LError(f"The {study} study already has an arm {duplicates[0]!r}. Give yours another label.")
    user_arms = arms or {}
    arms = definition.arms | user_arms
    tasks = list(
        dict.fromkeys(_resolve_task(study, task) for task in (grid.tasks if tasks is None else tasks))
    )
    seeds = list(dict.fromkeys(grid.seeds if seeds is None else seeds))
    # Overriding a setting that the cells vary makes some of them equal, and each must count once.
    overridden = ({name: overrides.get(name, value) for name, value in cell.items()} for cell in grid.cells)
    cells = list({repr(cell): cell for cell in overridden}.values())
    run_count = len(tasks) * len(seeds) * len(cells) * len(arms)
    if run_count > MAX_RUNS:
        raise S2LError(
            f"The grid has {run_count:,} runs, over the limit of {MAX_RUNS:,}. Give fewer tasks or seeds."
        )

    groups = []
    for seed, cell, task in product(seeds, cells, tasks):
        jobs = {}
        for label, arm in arms.items():
            if task not in grid.excluded_tasks.get(label, ()):
                arm_settings = {name: value for name, value in arm.items() if name != "method"}
                settings = definition.settings | overrides | cell | arm_settings
                arm_seed = seed + definition.seed_offsets.get(label, 0)
                job = resolve_job(task, arm["method"], arm_seed, scale, **settings)
                jobs[label] = replace(job, method=label) if label in user_arms else job
        groups.append(RunGroup(task, cell, seed, jobs))
    return groups


def build_job_groups(study: str, scale: str, *args: Any, **kwargs: Any) -> list[tuple[Job, ...]]:
    """Return the `unique_jobs` of each group of `build_run_groups`, which takes the same arguments."""
    return [group.unique_jobs for group in build_run_groups(study, scale, *args, **kwargs)]


def _resolve_task(study: str, name: str) -> str:
    domain, task = identify_task(name)
    if domain != STUDIES[study].domain:
        raise _make_domain_error(study, task)
    return task


def _make_domain_error(study: str, name: str) -> S2LError:
    domain, task = identify_task(name)
    if domain == "offline":
        check_dataset_id(task)  # a misspelt name gets a suggestion instead
    example = STUDIES[study].grids["laptop"].tasks[0]
    return S2LError(
        f"{task} is not a task of the {study} study, "
        f"which takes {STUDIES[study].domain} tasks such as {example}."
    )
