"""The results of one source, and the choice of the runs and steps that count."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np
import pandas as pd

from s2l.comparison.parsing import POSITION_PREFIX

RUN_COLUMNS = ["task", "seed"]
# A run is incomplete if it ends before this fraction of the steps of its task's longest run.
MIN_COMPLETED_FRACTION = 0.95


class Quantity(Enum):
    """What a source's name for its values says that they are."""

    RECORDED_RETURN = auto()  # from an s2l record
    RETURN = auto()
    SCORE = auto()  # a return or a normalised score
    NORMALISED = auto()
    OTHER = auto()  # such as a loss


@dataclass
class Results:
    """One source's values, and notes on how it was parsed."""

    name: str
    # `task`, `seed` (a string), `step` (NaN if absent) and `value` (NaN if blank, infinite if diverged).
    table: pd.DataFrame
    quantity: Quantity
    quantity_name: str
    step_unit: str | None
    parse_notes: list[str]  # which columns and rows were used
    exclusions: list[str] = field(default_factory=list)

    def note_exclusion(self, reason: str, names: Iterable[str]) -> None:
        """Record that the rows, runs or tasks `names`, if there are any, are left out for `reason`."""
        self.exclusions += format_note(f"Left out ({reason})", names)

    def keep_tasks(self, tasks: Iterable[str], reason: str) -> None:
        """Remove every task that is not among `tasks`, and record `reason`."""
        is_kept = self.table["task"].isin(list(tasks))
        self.note_exclusion(reason, self.table["task"][~is_kept].unique())
        self.table = self.table[is_kept]

    def remove_unusable_runs(self) -> None:
        """Remove the runs that are blank, diverged or incomplete, and the rows without a finite value."""
        table = self.table.sort_values("step", kind="stable")
        table = table.assign(run=table.groupby(RUN_COLUMNS).ngroup())
        last_rows = table.dropna(subset="value").drop_duplicates("run", keep="last")
        is_blank = ~table["run"].isin(last_rows["run"])
        self.note_exclusion("blank", label_runs(table[is_blank].drop_duplicates("run")))
        is_diverged = np.isinf(last_rows["value"])
        self.note_exclusion("diverged: the last value is not finite", label_runs(last_rows[is_diverged]))
        max_steps = last_rows.groupby("task")["step"].transform("max")
        is_incomplete = ~is_diverged & (last_rows["step"] < MIN_COMPLETED_FRACTION * max_steps)
        incomplete = last_rows[is_incomplete]
        ends = zip(label_runs(incomplete), incomplete["step"], max_steps[is_incomplete], strict=True)
        labels = [f"{run} at step {step:.12g} of {max_step:.12g}" for run, step, max_step in ends]
        self.note_exclusion("incomplete", labels)

        table = table[table["run"].isin(last_rows["run"][~is_diverged & ~is_incomplete])]
        has_value = np.isfinite(table["value"])
        if not has_value.all():
            self.parse_notes.append(f"Rows of the remaining runs that have no value: {(~has_value).sum():,}.")
        self.table = table[has_value].drop(columns="run")

    def get_last_rows(self) -> pd.DataFrame:
        """Return the row of each run's last step. Call `remove_unusable_runs` first, which sorts the rows."""
        return self.table.drop_duplicates(RUN_COLUMNS, keep="last")


def align_steps(first: Results, second: Results) -> list[str]:
    """On each task, truncate the longer source at the shorter one's last step, if all its runs logged that.

    Args:
        first, second: sources with the same tasks. Their tables are modified.

    Returns:
        Notes that name the tasks whose steps differ.
    """
    if first.step_unit is None or second.step_unit is None:
        return []
    if first.step_unit != second.step_unit:
        return [f"A counts {first.step_unit} and B {second.step_unit}, so each is read at its own last step."]
    ends = pd.DataFrame(
        {0: first.table.groupby("task")["step"].max(), 1: second.table.groupby("task")["step"].max()}
    )
    common_ends = ends.min(axis=1)
    notes = []
    for index, (label, results) in enumerate((("A", first), ("B", second))):
        table = results.table
        row_ends = table["task"].map(common_ends)
        logged_counts = (table["step"] == row_ends).groupby(table["task"]).sum()
        all_logged = logged_counts == table.groupby("task")["seed"].nunique()
        is_longer = ends[index] > common_ends
        truncated = common_ends[is_longer & all_logged]
        results.table = table[~(table["task"].isin(truncated.index) & (table["step"] > row_ends))]
        labels = [f"{task} at step {step:.12g}" for task, step in truncated.items()]
        notes += format_note(f"{label} is longer, and is read where the other source ends", labels)
        has_step_mismatch = ~all_logged & (common_ends < MIN_COMPLETED_FRACTION * ends[index])
        notes += format_note(
            f"{label} is read at a later step than the other source", ends.index[has_step_mismatch]
        )
    return notes


def label_runs(rows: pd.DataFrame) -> list[str]:
    """Return a label such as "Pong seed 2" for the `task` and `seed` of each of `rows`."""
    return [
        f"{task} run {seed}" if seed.startswith(POSITION_PREFIX) else f"{task} seed {seed}"
        for task, seed in zip(rows["task"], rows["seed"], strict=True)
    ]


def format_note(heading: str, names: Iterable[str]) -> list[str]:
    """Return one note that lists the distinct `names` after `heading`, or no note if there are none."""
    listing = ", ".join(sorted(set(names)))
    return [f"{heading}: {listing}."] if listing else []
