"""The short pair of 01_method, with its live curves and its clip."""

import io
import math

import fake_records
import numpy as np
import pytest
from notebook_helpers import capture_outputs, join_text, read_figure_files  # noqa: F401
from PIL import Image

from s2l import first_pair
from s2l.analysis import curves, metrics
from s2l.config.presets import resolve_job
from s2l.first_pair import CLIPS_DIRECTORY, FirstPair, describe_scores


def show_result(notebook):
    pair = notebook.runs.pair(metrics.ENDPOINT)
    notebook.figure("first-pair", curves.per_task, pair)
    notebook.describe(describe_scores, pair)
    notebook.clip()


def test_by_default_it_shows_the_shipped_pair_and_its_clip(workspace, outputs):
    notebook = FirstPair("01_method", {"workspace": workspace.root})
    show_result(notebook)
    base, s2l4 = notebook.runs.found.values()
    assert base.shipped and s2l4.shipped
    assert "steps of MsPacman, the score is" in outputs[-2]
    assert f"{s2l4.record.curve['return'][-1]:.0f} for s2l4" in outputs[-2]
    (clip_path,) = CLIPS_DIRECTORY.rglob("*.gif")
    assert outputs[-1] == clip_path.read_bytes()
    assert {path.parent.name for path in read_figure_files(workspace)} == {"laptop"}


def test_a_local_record_does_not_get_the_shipped_clip(workspace, outputs):
    fake_records.fill_workspace(workspace, "laptop", ["atari57"], **first_pair.SHIPPED_GRID)
    FirstPair("01_method", {"workspace": workspace.root}).clip()
    assert "a clip of the agent appears here" in outputs[-1]


def test_train_replicates_the_shipped_pair(workspace, outputs, monkeypatch):
    monkeypatch.setattr(first_pair, "train_with_live_curves", lambda *_: None)
    notebook = FirstPair("01_method", {"workspace": workspace.root, "train": True})
    runs = [(job.config.task, job.method, job.config.steps) for job in notebook.runs.missing.values()]
    assert runs == [("MsPacman", "base", 50_000), ("MsPacman", "s2l4", 50_000)]


def test_with_no_finished_game_it_says_why_there_is_no_plot(workspace, outputs):
    for method in ("base", "s2l4"):
        record = fake_records.make_record(resolve_job("MsPacman", method, 0, "laptop", steps=25_600))
        curve = record.curve | {"return": [None] * len(record.curve["step"])}
        workspace.add_record(record.replace(curve=curve))
    show_result(FirstPair("01_method", {"workspace": workspace.root, "overrides": {"steps": 25_600}}))
    assert "no finished game. A score is logged only when a game ends, so raise `steps`" in join_text(outputs)


@pytest.mark.slow
def test_at_smoke_scale_the_curves_grow_and_the_clip_shows_play(workspace, outputs, capsys, monkeypatch):
    monkeypatch.setattr("s2l.notebook.live.MAX_DRAWING_SHARE", math.inf)
    notebook = FirstPair("01_method", {"scale": "smoke", "workspace": workspace.root})
    assert len({output for output in outputs if isinstance(output, bytes)}) == 24  # one per logged row
    assert all(len(set(entry.record.curve["return"])) > 2 for entry in notebook.runs.found.values())
    assert "s2l4 seed 0" in capsys.readouterr().out
    show_result(notebook)
    assert "steps of SpaceInvaders" in outputs[-2]
    clip = Image.open(io.BytesIO(outputs[-1]))
    first_frame = np.asarray(clip.convert("RGB"))
    clip.seek(clip.n_frames - 1)
    assert clip.n_frames > 50
    assert (np.asarray(clip.convert("RGB")) != first_frame).any(-1).mean() > 0.02
    assert "s2l4 seed 0" not in "".join(capsys.readouterr())
