"""Records as long tables: one study's for pairing, or all of a workspace's."""

import csv
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from s2l.analysis.metrics import DRIFT_KINDS, Floats, Metric, drift
from s2l.analysis.pairs import COLUMN_DEFAULTS, Paired, pair_runs
from s2l.analysis.text import escape_markdown, format_discount, format_list
from s2l.config.presets import Job, Settings
from s2l.config.schema import Config, get_probe
from s2l.config.tasks import is_envpool_task, load_atari_games
from s2l.records.record import Record
from s2l.records.workspace import RecordEntry, Workspace
from s2l.studies import STUDIES, RunGroup
from s2l.utils.files import PROJECT_DIRECTORY

TASK_NOUNS = {"atari": "game", "control": "task", "offline": "dataset", "maze": "maze"}
SCORE_UNITS = {"atari": "HNS", "offline": "normalised score"}
RAW_UNITS = {"maze": "share of optimal value"}  # otherwise "return"
STRATA = {"random": "random stratum", "policy": "policy stratum"}
DRIFT_PARTS = ("source 1", "source 2", "source 3", *STRATA.values())
# In mazes, these columns repeat the behaviour learner's, whose index differs between arms.
BEHAVIOUR_COLUMNS = {"own_share": "own_share", "feature_drift": "feature_drift_normalised"}
D4RL_EXPERT_SCORE = 100
_STUDY_COLUMNS = ["method", "task", "seed", *COLUMN_DEFAULTS, "probed", "record"]
_RUN_COLUMNS = [
    "task",
    "method",
    "seed",
    "scale",
    "domain",
    "outcome",
    "unit",
    "record",
    "shipped",
    "selected",
]
_CURVE_COLUMNS = ["step", "return", "score", "seconds"]


def get_score_normaliser(task: str) -> tuple[float, float] | None:
    """Return the return that scores zero on `task` and the return per unit of score, or None if unknown."""
    if game := load_atari_games().get(task):
        return game.random, game.human - game.random
    for component in task.lower().split("/")[:-1]:
        if component in _load_d4rl_references():
            random_return, expert_return = _load_d4rl_references()[component]
            return random_return, (expert_return - random_return) / D4RL_EXPERT_SCORE
    return None


def format_cell_values(cell: Settings) -> dict[str, str]:
    """Return each setting of the grid's `cell` as text, such as "2×1" for `size=(2, 1)`."""
    return {
        name: "×".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
        for name, value in cell.items()
    }


def format_cell(cell: Settings) -> str:
    """Return the value that the `cell` column has for the grid's `cell`, such as "sac adamw 2×1"."""
    return " ".join(format_cell_values(cell).values())


class Runs:
    """The records that a workspace has of one study.

    Args:
        study: a key of `STUDIES`.
        groups: the study's run groups.
        workspace: where to find the records.
        baseline: the arm with which `pair` compares the others by default.

    Attributes:
        table: a row per logged point, in the format that `pairs.pair_runs` reads.
        found, missing: the record of each config that has one, and the job of each that has none.
    """

    def __init__(
        self, study: str, groups: list[RunGroup], workspace: Workspace, baseline: str = "base"
    ) -> None:
        self.study = study
        self.domain = STUDIES[study].domain
        self.groups = groups
        self.baseline = baseline
        self.arms = list(dict.fromkeys(arm for group in groups for arm in group.jobs))
        self.tasks = list(dict.fromkeys(group.task for group in groups))
        self.found: dict[Config, RecordEntry] = {}
        self.missing: dict[Config, Job] = {}
        # Raw and normalised scores must never be averaged together.
        is_normalised = self.domain in SCORE_UNITS and all(map(get_score_normaliser, self.tasks))
        self.unit = _get_unit(self.domain, is_normalised)

        rows = []
        curves = []
        task_indices = {task: index for index, task in enumerate(self.tasks)}
        for group in sorted(groups, key=lambda group: task_indices[group.task]):
            for arm, job in group.jobs.items():
                if not (entry := workspace.find(job.config)):
                    self.missing[job.config] = job
                    continue
                self.found[job.config] = entry
                uses_drift = self.domain == "maze" or get_probe(job.config) is not None
                key = {
                    "method": arm,
                    "task": group.task,
                    "cell": format_cell(group.cell),
                    "seed": group.seed,
                }
                rows.append(key | _get_pairing_attributes(entry, uses_drift))
                curve = _compute_score_columns(entry.record, is_normalised)
                if self.domain == "maze":
                    curve |= _get_logged_columns(entry.record)
                    last = job.config.learners - 1
                    curve |= {name: curve[f"{column}_{last}"] for name, column in BEHAVIOUR_COLUMNS.items()}
                curves.append(curve | (_compute_drift_columns(entry.record) if uses_drift else {}))
        self.table = _build_long_table(pd.DataFrame(rows, columns=_STUDY_COLUMNS), curves)

    def pair(self, *metrics: Metric, contrasts: Sequence[tuple[str, str]] | None = None) -> Paired:
        """Measure `metrics` on each (arm, baseline) of `contrasts`: by default, each arm with `baseline`."""
        if contrasts is None:
            contrasts = [(arm, self.baseline) for arm in self.arms if arm != self.baseline]
        noun = TASK_NOUNS[self.domain]
        paired = pair_runs(
            self.table, contrasts, metrics, "median" if noun == "game" else "mean", self.unit, noun
        )
        cells = {format_cell(group.cell): format_cell_values(group.cell) for group in self.groups}
        for frame in (paired.pairs, paired.excluded):
            for name in STUDIES[self.study].grids["paper"].cells[0]:
                frame[name] = [cells[cell][name] for cell in frame["cell"]]
        return replace(paired, metric_labels=self._label_drift_sources(contrasts))

    def describe_missing_runs(self) -> str:
        """Return a line of Markdown with the arms, tasks and seeds of the missing runs."""
        missing_keys = [
            (arm, group.task, str(group.seed))
            for group in self.groups
            for arm, job in group.jobs.items()
            if job.config in self.missing
        ]
        arms, tasks, seeds = (format_list(dict.fromkeys(names)) for names in zip(*missing_keys, strict=True))
        return escape_markdown(f"arms {arms}; {TASK_NOUNS[self.domain]}s {tasks}; seeds {seeds}")

    def configs(self) -> dict[str, Config]:
        """Return each arm's config on the first task that it runs."""
        first_configs = {
            arm: job.config for group in reversed(self.groups) for arm, job in group.jobs.items()
        }
        return {arm: first_configs[arm] for arm in self.arms}

    def _label_drift_sources(self, contrasts: Sequence[tuple[str, str]]) -> dict[tuple[str, str, str], str]:
        source_discounts = {arm: config.discounts[:-1] for arm, config in self.configs().items()}
        labels = {}
        for arm, baseline in contrasts:
            sources = zip(source_discounts.get(arm, ()), source_discounts.get(baseline, ()), strict=False)
            for number, discounts in enumerate(sources, 1):
                label = "source γ = " + " vs ".join(map(format_discount, dict.fromkeys(discounts)))
                for kind in DRIFT_KINDS:
                    labels[arm, baseline, drift(kind, f"source {number}").name] = drift(kind, label).name
        return labels


def load_runs(workspace: str | os.PathLike[str] | None = None, fresh: bool = False) -> pd.DataFrame:
    """Load every record, shipped or not, as one table with a row per logged point.

    Args:
        workspace: the workspace's directory. The default is the same as for the commands.
        fresh: ignore the shipped records.

    Returns:
        A table with `task`, `method`, `seed`, `scale`, `step`, the curve's columns, the normalised `score`
        and every setting. A column that a run lacks is NaN. docs/statistics.md lists all columns.
    """
    store = Workspace(workspace, fresh, must_exist=True)
    rows = []
    curves = []
    seen_configs = set()
    for record, name, shipped in store.list_entries():
        config = record.config
        is_normalised = config.domain in SCORE_UNITS and get_score_normaliser(config.task) is not None
        row: dict[str, Any] = dict(config) | {"probe": get_probe(config) is not None}
        if recipe := row.pop("recipe", None):
            row["dataset_steps"] = recipe.steps
        row |= {"method": record.method, "scale": record.scale, "outcome": record.outcome}
        row |= {"record": name, "shipped": shipped, "selected": config not in seen_configs}
        rows.append(row | {"unit": _get_unit(config.domain, is_normalised)})
        seen_configs.add(config)
        curves.append(_get_logged_columns(record) | _compute_score_columns(record, is_normalised))
    runs = pd.DataFrame(
        rows, columns=list(dict.fromkeys([*_RUN_COLUMNS, *(key for row in rows for key in row)]))
    )
    # SAC's temperature is both a setting and a column of the curve.
    table = _build_long_table(runs.rename(columns={"temperature": "initial_temperature"}), curves)
    leading_columns = [*_RUN_COLUMNS[:4], *_CURVE_COLUMNS]
    return table[list(dict.fromkeys([*leading_columns, *table]))].astype({"step": int})


@cache
def _load_d4rl_references() -> dict[str, tuple[float, float]]:
    rows = csv.DictReader((PROJECT_DIRECTORY / "data/reference/d4rl.csv").read_text().splitlines())
    return {row["body"]: (float(row["random"]), float(row["expert"])) for row in rows}


def _get_unit(domain: str, is_normalised: bool) -> str:
    return SCORE_UNITS[domain] if is_normalised else RAW_UNITS.get(domain, "return")


def _get_logged_columns(record: Record) -> dict[str, Floats]:
    """Return the curve without the hundreds of columns of `log_values`, which only a few runs have."""
    return {
        name: np.array(values, dtype=float)
        for name, values in record.curve.items()
        if not name.startswith("cell")
    }


def _get_pairing_attributes(entry: RecordEntry, uses_drift: bool) -> dict[str, Any]:
    record = entry.record
    provenance = record.provenance
    return {
        "fault": _describe_fault(record),
        "diverged": record.outcome == "diverged",
        "emulator": _describe_emulator(entry),
        "data": (provenance.strata_hash if uses_drift else provenance.dataset_hash) or "",
        "device": provenance.device,
        "probed": get_probe(record.config) is not None,
        "record": entry.name,
    }


def _describe_fault(record: Record) -> str:
    if record.outcome == "diverged":
        return f"diverged at step {max(filter(None, record.curve['step']), default=0):,.0f}"
    return "missing evaluation" if record.config.domain != "atari" and None in record.curve["return"] else ""


def _describe_emulator(entry: RecordEntry) -> str:
    """Name the emulator's versions. An unknown version includes the record's name, so it equals no other."""
    if entry.record.config.domain == "maze":
        return "s2l"  # the protocol, which is in the config, identifies the mazes
    libraries = ["envpool"] if is_envpool_task(entry.record.config.task) else ["mujoco", "gymnasium"]
    versions = entry.record.provenance.versions
    return " with ".join(
        f"{name} {versions.get(name, f'(no version in {entry.name})')}" for name in libraries
    )


def _compute_score_columns(record: Record, is_normalised: bool) -> dict[str, Floats]:
    returns = np.array(record.curve["return"], dtype=float)
    normaliser = get_score_normaliser(record.config.task) if is_normalised else None
    offset, scale = normaliser or (0, 1)
    return {
        "step": np.array(record.curve["step"], dtype=float),
        "return": returns,
        "score": (returns - offset) / scale,
        "seconds": np.array(record.provenance.seconds),
    }


def _compute_drift_columns(record: Record) -> dict[str, Floats]:
    """Return the columns of `metrics.drift`: the mean over sources and strata, and each of them apart."""
    learner_count = len(record.config.discounts)
    if learner_count == 1 or record.outcome != "completed":
        return {}
    strata = ["random"] if record.config.domain == "maze" else list(STRATA)
    columns = {}
    for kind in DRIFT_KINDS:
        curves = [
            [record.curve[f"drift_{kind}_{stratum}_{k}"] for stratum in strata] for k in range(learner_count)
        ]
        values = np.array(curves, dtype=float)  # [learner, stratum, T]
        by_stratum = values[:-1].mean(0)
        parts = {f"source {number}": source.mean(0) for number, source in enumerate(values[:-1], 1)}
        parts |= {STRATA[stratum]: column for stratum, column in zip(strata, by_stratum, strict=True)}
        parts["behaviour learner"] = values[-1].mean(0)
        columns[drift(kind).column] = by_stratum.mean(0)
        columns |= {drift(kind, part).column: column for part, column in parts.items()}
    return columns


def _build_long_table(runs: pd.DataFrame, curves: list[dict[str, Floats]]) -> pd.DataFrame:
    """Repeat each row of `runs` for each point of its curve, and append the curves' columns."""
    lengths = np.array([len(curve["step"]) for curve in curves], dtype=int)
    padding = np.full(lengths.max(initial=0), np.nan)
    names = dict.fromkeys([*_CURVE_COLUMNS, *(name for curve in curves for name in curve)])
    columns = {
        name: np.concatenate([[], *(curve.get(name, padding[: len(curve["step"])]) for curve in curves)])
        for name in names
    }
    repeated_runs = runs.iloc[np.repeat(np.arange(len(runs)), lengths)].reset_index(drop=True)
    return pd.DataFrame(dict(repeated_runs.items()) | columns)
