"""The text that describes a notebook's runs: their origin, what is missing, and each figure's caption."""

import os
import shlex

from s2l.analysis import tables
from s2l.analysis.pairs import CONTRAST_COLUMNS, GROUP_COLUMNS, Exclusion, Paired
from s2l.analysis.text import escape_markdown, format_list
from s2l.config.schema import remove_probe
from s2l.config.tasks import is_local_dataset
from s2l.notebook.manifest import format_json
from s2l.notebook.output import format_table
from s2l.notebook.selection import RunSelection
from s2l.studies import STUDIES
from s2l.utils.strings import format_count

COST_URL = "../docs/notebooks.md#the-cost-of-training"
# The parameters that leave every run of the paper's grid selected.
COMPLETE_GRID_CHANGES = {"fresh", "arms", "baseline", "official"}
PARTIAL_GRID = "paper scale, not the paper's complete grid"


def describe_run_counts(selection: RunSelection, notebook_name: str) -> str:
    """Return Markdown that counts the found and the missing runs, and says how to train the missing ones."""
    entries = selection.get_entries().values()
    shipped_count = sum(entry.shipped for entry in entries)
    origins = f"{shipped_count:,} shipped with the project and {len(entries) - shipped_count:,} trained here"
    found = f"{format_count(len(entries), 'run')}: {origins}." if entries else "There are no runs yet."
    opening = f"**{describe_scale(selection)}.** {found}"
    incomplete = {study: runs for study, runs in selection.studies.items() if runs.missing}
    if not incomplete:
        return f"{opening} None is missing."

    missing = {remove_probe(config) for runs in incomplete.values() for config in runs.missing}
    paragraphs = [f"{opening} Missing: {format_count(len(missing), 'run')}, among"]
    paragraphs.append(
        "\n".join(f"- {study}: {runs.describe_missing_runs()}" for study, runs in incomplete.items())
    )
    if superseded_count := sum(map(selection.workspace.is_superseded, missing)):
        paragraphs.append(f"{superseded_count:,} of them ran under an earlier protocol, and are superseded.")
    paragraphs.append(f"To train them, check [the cost]({COST_URL}), then set `train = True` above or run")
    paragraphs.append(f"    {_format_training_command(selection, notebook_name, list(incomplete))}")
    return "\n\n".join(paragraphs)


def describe_scale(selection: RunSelection) -> str:
    """Return the scale's name, and how much its runs count as evidence."""
    if selection.scale == "smoke":
        return "smoke scale, no evidence"
    if selection.study and STUDIES[selection.study].domain == "maze":
        return f"{selection.scale} scale on mazes, not an experiment of the paper"
    if selection.scale != "paper":
        return f"{selection.scale} scale, smaller than the paper's"
    has_missing_runs = any(runs.missing for runs in selection.studies.values())
    if has_missing_runs or selection.variant or selection.changes.keys() - COMPLETE_GRID_CHANGES:
        return PARTIAL_GRID
    return "paper scale, the complete grid"


def format_caption(selection: RunSelection, paired: Paired) -> str:
    """Return the line below a figure or table of `paired`: its scale, and its numbers of pairs and tasks."""
    counts = [part.count for _, part in paired.split(*CONTRAST_COLUMNS)]
    pair_count = format_count(max(counts), "pair")
    if min(counts) < max(counts):
        pair_count = f"{min(counts):,} to {pair_count}"
    if len(counts) > 1:
        pair_count += " per comparison"
    tasks = set(paired.pairs["task"])
    parts = [describe_scale(selection), f"{pair_count} on {format_count(len(tasks), paired.noun)}"]
    if selection.study and parts[0] == PARTIAL_GRID:
        grid = STUDIES[selection.study].grids["paper"]
        parts[1] += f"; the paper has {grid.count_pairs():,} on {len(grid.tasks):,}"
    if any(map(is_local_dataset, tasks)):
        parts.append("local datasets, not the paper's")
    if paired.diverged:
        parts.append(f"{format_count(paired.diverged, 'diverged run')} left out")
    return " · ".join(parts)


def describe_exclusions(paired: Paired) -> str:
    """Return Markdown that counts the pairs of `paired`, and lists each excluded pair with its reason."""
    exclusions = tables.tabulate_exclusions(paired)
    text = f"Pairs that count: {paired.count:,}. Run but left out: {len(exclusions):,}."
    text += f" Diverged runs: {paired.diverged:,}."
    if mixed_count := paired.pairs.drop_duplicates(CONTRAST_COLUMNS + GROUP_COLUMNS)["mixed_devices"].sum():
        text += f" Pairs whose two runs used different devices: {mixed_count:,}."
    return text if exclusions.empty else f"{text}\n\n{format_table(exclusions)}"


def describe_absence(name: str, paired: Paired) -> str:
    """Return Markdown that says why `paired` has no valid pair for the figure or table `name`."""
    reasons = escape_markdown(format_list(dict.fromkeys(paired.excluded["reason"]), max_count=3))
    text = f"There are no pairs for `{name}`: {reasons}." if reasons else f"There are no pairs for `{name}`."
    if Exclusion.NO_FINISHED_GAME in set(paired.excluded["cause"]):
        text += " A score is logged only when a game ends, so raise `steps` in `overrides`."
    return f"*{text}*"


def _format_training_command(selection: RunSelection, notebook_name: str, studies: list[str]) -> str:
    if selection.changes:
        arguments = ["s2l", "reproduce", notebook_name, "--scale", selection.scale, "--train"]
        for name, value in selection.changes.items():
            arguments += ["-p", name, format_json(value)]
    else:
        arguments = ["s2l", "sweep", *studies, "--scale", selection.scale]
    if selection.has_explicit_workspace:
        arguments += ["--workspace", str(selection.workspace.root)]
    # The command derives an edited variant from the code, but a label may be set in this kernel alone.
    if label := os.environ.get("S2L_VARIANT"):
        return f"S2L_VARIANT={shlex.quote(label)} {shlex.join(arguments)}"
    return shlex.join(arguments)
