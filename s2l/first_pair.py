"""A reader's first pair: one short run group of the Atari study, and a clip of its agent."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from IPython.display import Image, display

from s2l.analysis.pairs import Paired
from s2l.analysis.runs import get_score_normaliser
from s2l.analysis.text import escape_markdown, format_number
from s2l.config.presets import Job
from s2l.notebook import Report, say
from s2l.notebook.live import train_with_live_curves
from s2l.notebook.selection import RunSelection
from s2l.parameters import Parameters, invalidate_on_error, read_parameters
from s2l.utils.files import PROJECT_DIRECTORY

SHIPPED_GRID: dict[str, Any] = {"tasks": ["MsPacman"], "seeds": [0], "overrides": {"steps": 50_000}}
# The smoke preset truncates a game before its first point, and most games start with an idle screen.
SMOKE_GRID = {"seeds": [0], "tasks": ["SpaceInvaders"], "overrides": {"steps": 3072, "episode_steps": 120}}
# A shipped clip has the path of its run's record below this directory, with the suffix .gif.
CLIPS_DIRECTORY = PROJECT_DIRECTORY / "data/clips"
CLIP_ARM = "s2l4"
CLIP_STEPS = 400
CLIP_WIDTH = 240  # pixels


class FirstPair(Report):
    """The Atari study on one game and seed with a short budget, unless the parameters give others.

    The default pair ships with the project. With `train = True`, it is trained again.

    Args:
        name: the notebook's name.
        namespace: the notebook's `globals()`, after its parameters cell.
    """

    def __init__(self, name: str, namespace: Mapping[str, Any]) -> None:
        with invalidate_on_error(namespace, Report):
            selection = RunSelection(_shorten_grid(read_parameters(namespace)), "atari57", namespace)
            if selection.is_training:
                train_with_live_curves(selection.list_groups(), selection.workspace)
            super().__init__(name, selection)
            if selection.scale == "laptop" and selection.changes == SHIPPED_GRID:
                self.page.changes = {}  # this notebook's defaults, although they are not the study's

    def clip(self) -> None:
        """Show the trained agent playing: its shipped clip, or with `train` a new one."""
        job = self.runs.groups[0].jobs[CLIP_ARM]
        entry = self.runs.found.get(job.config)
        if entry and (path := (CLIPS_DIRECTORY / entry.name).with_suffix(".gif")).exists():
            gif = path.read_bytes()
        elif self.selection.is_training:
            gif = self._record_clip(job)
        else:
            say("*With `train = True`, a clip of the agent appears here.*")
            return
        display(Image(gif, format="gif", width=CLIP_WIDTH))

    def _record_clip(self, job: Job) -> bytes:
        from s2l.training.run import prepare_weights
        from s2l.training.weights import read_agent

        agent = read_agent(prepare_weights(job, self.workspace), job.config)
        with tempfile.TemporaryDirectory() as directory:
            return agent.record_video(Path(directory, "clip.gif"), max_steps=CLIP_STEPS).read_bytes()


def describe_scores(paired: Paired) -> str:
    """Return a sentence per game of `paired`, with each arm's last score and the random policy's."""
    sentences = []
    for task, curves in paired.get_curves().groupby("task", sort=False):
        last_step = curves["step"].max()
        returns = curves.groupby(["method", "seed"], sort=False)["return"].last().groupby("method").mean()
        scores = ", ".join(f"{format_number(returns[arm])} for {arm}" for arm in returns.index)
        sentence = f"After {last_step:,.0f} steps of {task}, the score is {scores}."
        if normaliser := get_score_normaliser(str(task)):
            sentence += f" In a whole game, a random policy scores {format_number(normaliser[0])}."
        sentences.append(escape_markdown(sentence))
    return "\n\n".join(sentences)


def _shorten_grid(parameters: Parameters) -> Parameters:
    """Fill in one game, one seed and a short budget."""
    defaults: dict[str, Any] = SMOKE_GRID if parameters.scale == "smoke" else SHIPPED_GRID
    grid = {
        "tasks": parameters.tasks or defaults["tasks"],
        "seeds": parameters.seeds or defaults["seeds"],
        "overrides": defaults["overrides"] | parameters.overrides,
    }
    is_replication = bool(parameters.train) and grid == SHIPPED_GRID
    return parameters.model_copy(update=grid | {"fresh": parameters.fresh or is_replication})
