"""The animations of the maze notebook, and the runs that they need."""

from dataclasses import replace
from functools import partial

from s2l.analysis.maze_plots import animate_values
from s2l.analysis.text import escape_markdown
from s2l.notebook import Report, captions, say
from s2l.notebook.live import train_with_live_curves


def show_value_animations(report: Report) -> None:
    """Show and save the values over training of `s2l4` and of each arm that the reader added to `report`.

    Each needs its run on the first maze and seed with `log_values`, which is trained if `train` allows it.
    """
    group = report.runs.groups[0]
    jobs = {
        arm: replace(group.jobs[arm], config=group.jobs[arm].config.replace(log_values=True))
        for arm in ["s2l4", *report.own_arms]
    }
    if report.selection.is_training:
        train_with_live_curves([group._replace(jobs=jobs)], report.workspace)
    caption = f"{captions.describe_scale(report.selection)} · one run on {group.task}, seed {group.seed}"
    for index, (arm, job) in enumerate(jobs.items()):
        if entry := report.workspace.find(job.config):
            name = f"values-{index}" if index else "values"
            report.page.show_animation(
                name, partial(animate_values, entry.record, arm), caption, [entry.name]
            )
        else:
            say(f"*With `train = True`, the values of {escape_markdown(arm)} on {group.task} appear here.*")
