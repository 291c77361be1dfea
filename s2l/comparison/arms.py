"""A study's arms as sources, with the runs, metrics and pairing of the notebooks."""

import json
import shlex
from collections.abc import Sequence

import pandas as pd

from s2l.analysis.metrics import ENDPOINT, TERMINAL, Metric
from s2l.analysis.pairs import Paired
from s2l.analysis.runs import Runs
from s2l.comparison.results import RUN_COLUMNS, Quantity, Results, format_note, label_runs
from s2l.records.saved_arms import load_saved_arms
from s2l.records.workspace import Workspace
from s2l.studies import STUDIES, RunGroup, build_run_groups
from s2l.utils.errors import S2LError, make_unknown_name_error

DEFAULT_STUDY = "atari57"
DEFAULT_SCALE = "laptop"


class Arms:
    """The recorded runs of some arms of a study.

    Args:
        names: labels of the study's own arms, or of arms that the user has trained.
        study: a key of `STUDIES`, or None for that of the user's arms, else `DEFAULT_STUDY`.
        scale: a key of `SCALES`, or None for that of the user's arms, else `DEFAULT_SCALE`.
        workspace: where the records are looked up.
    """

    def __init__(
        self, names: Sequence[str], study: str | None, scale: str | None, workspace: Workspace
    ) -> None:
        study, scale, groups = _select_groups(names, study, scale, workspace)
        self.names = names
        self.parse_notes: dict[str, list[str]] = {}
        for name in names:
            configs = [group.jobs[name].config for group in groups if name in group.jobs]
            found_count = sum(workspace.find(config) is not None for config in configs)
            selection_notes = workspace.describe_selection(configs)
            if not found_count:
                command = _format_sweep_command(name, study, scale, workspace)
                raise S2LError(
                    " ".join([*selection_notes, f"There are no runs of {name} yet. Train them: {command}"])
                )
            run_count_note = (
                f"{found_count:,} of {len(configs):,} runs of the {study} study at {scale} scale."
            )
            self.parse_notes[name] = [run_count_note, *selection_notes]
        groups = [
            group._replace(jobs=jobs)
            for group in groups
            if (jobs := {name: group.jobs[name] for name in names if name in group.jobs})
        ]
        self.runs = Runs(study, groups, workspace)
        self.metric = TERMINAL if STUDIES[study].domain == "atari" else ENDPOINT

    def pair(self, raw: bool) -> tuple[Paired, list[str]]:
        """Pair the first arm with the second, in raw return if `raw`.

        Returns:
            The pairs, and notes on those that are excluded or were trained on different devices.
        """
        if raw:
            self.runs.table["score"] = self.runs.table["return"]
            self.runs.unit = "return"
        paired = self.runs.pair(self.metric, contrasts=[(self.names[0], self.names[1])])
        notes = []
        for reason, rows in paired.excluded.groupby("reason"):
            notes += format_note(f"Pairs left out ({reason})", label_runs(_merge_cell_into_seed(rows)))
        mixed_pairs = _merge_cell_into_seed(paired.pairs[paired.pairs["mixed_devices"].astype(bool)])
        notes += format_note("Pairs whose runs are from different devices", label_runs(mixed_pairs))
        return paired, notes

    def get_results(self, metric: Metric | None = None) -> Results:
        """Return the first arm's curves of raw return, or with `metric` one measured value per run."""
        name = self.names[0]
        table = _merge_cell_into_seed(self.runs.table).rename(columns={"return": "value"})
        is_faulty = table["fault"] != ""
        faulty_rows = table[is_faulty]
        table = table.loc[~is_faulty, [*RUN_COLUMNS, "step", "value"]]
        if metric:
            values = [
                metric.measure(curve["step"].to_numpy(), curve["value"].to_numpy())
                for _, curve in table.groupby(RUN_COLUMNS, sort=False)
            ]
            table = table.drop_duplicates(RUN_COLUMNS, keep="last").assign(value=values)
        results = Results(name, table, Quantity.RECORDED_RETURN, "return", "steps", self.parse_notes[name])
        for fault, rows in faulty_rows.groupby("fault"):
            results.note_exclusion(str(fault), label_runs(rows))
        return results


def _select_groups(
    names: Sequence[str], study: str | None, scale: str | None, workspace: Workspace
) -> tuple[str, str, list[RunGroup]]:
    """Return the study, scale and grid of the arms `names`. A user's arm has its own stored grid."""
    saved_arms = [
        saved
        for saved in load_saved_arms(workspace)
        if study in (None, saved.study) and scale in (None, saved.scale)
    ]
    matches = [saved for saved in saved_arms if saved.label in names]
    grids = sorted({(saved.study, saved.scale) for saved in matches})
    if len(grids) > 1:
        choices = " or ".join(f"--study {name} --scale {grid_scale}" for name, grid_scale in grids)
        raise S2LError(f"The arms {', '.join(names)} were trained on several grids. Select one: {choices}.")
    study, scale = grids[0] if grids else (study or DEFAULT_STUDY, scale or DEFAULT_SCALE)
    groups = build_run_groups(study, scale)
    if matches:
        first, last = matches[0], matches[-1]
        if first.overrides != last.overrides:
            raise S2LError(
                f"{first.label} was trained with the overrides {first.overrides}, and {last.label} with "
                f"{last.overrides}. Sweep them with equal --set values, and put what differs in --arms."
            )
        arms = {saved.label: saved.arm for saved in matches}
        groups = build_run_groups(
            study, scale, first.tasks + last.tasks, first.seeds + last.seeds, first.overrides, arms
        )
    labels = [*STUDIES[study].arms, *(saved.label for saved in saved_arms)]
    for name in names:
        if name not in labels:
            error = make_unknown_name_error(f"{study} arm", name, labels)
            hint = "Check its path." if set(name) & set("./") else error
            raise S2LError(f"There is no file {name!r}. {hint}")
    return study, scale, groups


def _format_sweep_command(name: str, study: str, scale: str, workspace: Workspace) -> str:
    command = ["s2l", "sweep", study, "--scale", scale]
    for saved in load_saved_arms(workspace):
        if (saved.label, saved.study, saved.scale) == (name, study, scale):
            command += ["--tasks", *saved.tasks, "--seeds", *map(str, saved.seeds)]
            command += [f"--set={key}={json.dumps(value)}" for key, value in saved.overrides.items()]
            command += ["--arms", json.dumps({name: saved.arm})]
    return shlex.join(command)


def _merge_cell_into_seed(rows: pd.DataFrame) -> pd.DataFrame:
    """Make `seed` a string that identifies a run within its task."""
    seeds = [f"{seed} {cell}".strip() for seed, cell in zip(rows["seed"], rows["cell"], strict=True)]
    return rows.assign(seed=seeds)
