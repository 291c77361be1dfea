"""The content of the figures and of the overview's table."""

import runpy

import fake_records
import numpy as np
import pandas as pd
import pytest
from commands import ROOT
from pytest import approx

from s2l import studies
from s2l.analysis import claims, curves, metrics, overview, plots, style, tables
from s2l.analysis.pairs import pair_runs
from s2l.analysis.runs import Runs
from s2l.notebook.captions import format_caption
from s2l.notebook.selection import RunSelection
from s2l.parameters import Parameters
from s2l.records.workspace import Workspace

GAMES = ["Pong", "Qbert", "Alien", "Phoenix", "Boxing"]


def make_paper_runs(directory, game_count):
    grid = {"tasks": GAMES[:game_count], "seeds": [0]}
    workspace = fake_records.fill_workspace(Workspace(directory, fresh=True), "paper", ["atari57"], **grid)
    return Runs("atari57", studies.build_run_groups("atari57", "paper", **grid), workspace)


@pytest.mark.parametrize("game_count", [1, 2, 3, 5])
def test_intervals_need_three_games_and_bootstraps_five_runs(tmp_path, game_count):
    runs = make_paper_runs(tmp_path, game_count)
    paired = runs.pair(metrics.TERMINAL)
    has_interval = game_count >= 3
    has_bootstrap = game_count >= 5
    assert bool(plots.profiles(paired).axes[0].collections) == has_bootstrap
    assert ("bootstrap" in tables.effects(paired)) == has_bootstrap
    assert np.isfinite(tables.effects(paired)["95% interval"].item()).all() == has_interval
    assert np.isfinite(tables.aggregates(paired)["IQM 95% interval"][0]).all() == has_bootstrap
    assert ("interval" in tables.in_words(paired)) == has_interval
    assert len(plots.sorted_effects(paired, band=0.01).axes[0].containers[0]) == game_count

    (axis,) = overview.plot_main_claims(claims.scorecard({"atari57": runs}, "paper")).axes
    _, interval, estimate, reported = (line.get_xdata() for line in axis.lines)
    assert np.isfinite(interval).all() == has_interval
    assert [*estimate, *reported] == approx([paired.estimate_effect("median").value, 0.049])


def test_the_readme_shows_curves_only_if_a_paper_pair_exists(tmp_path):
    format_paper_curves = runpy.run_path(ROOT / "scripts/generate_docs.py")["format_paper_curves"]
    workspace = Workspace(tmp_path, fresh=True)
    groups = studies.build_run_groups("atari57", "paper")
    texts = []
    for job in groups[0].unique_jobs:
        workspace.add_record(fake_records.make_record(job))
        texts.append(format_paper_curves(Runs("atari57", groups, workspace)))
    assert texts[0] == ""
    assert "1 of the paper's 228 pairs, on 1 of its 57 games" in texts[1]


def test_a_partial_paper_grid_is_shown_beside_the_size_of_the_whole(tmp_path):
    make_paper_runs(tmp_path, 3)
    selection = RunSelection(Parameters(scale="paper", fresh=True), "atari57", {"workspace": tmp_path})
    selection.load()
    paired = selection.studies["atari57"].pair(metrics.TERMINAL)
    assert format_caption(selection, paired).endswith("3 pairs on 3 games; the paper has 228 on 57")
    assert claims.scorecard(selection.studies, "paper")["note"].item().endswith("the paper has 228 pairs")


@pytest.mark.parametrize("game_count", [1, 2])
def test_the_time_panel_omits_a_pair_run_on_different_devices(tmp_path, game_count):
    runs = make_paper_runs(tmp_path, game_count)
    is_slow_run = (runs.table["task"] == "Pong") & (runs.table["method"] == "base")
    runs.table.loc[is_slow_run, ["device", "seconds"]] = ("slow", 1e6)
    _, time_axis = curves.by_steps_and_time(runs.pair(metrics.TERMINAL)).axes
    assert "without 1 pair" in time_axis.get_title("left")
    final_minutes = [line.get_xdata()[-1] for line in time_axis.lines]
    assert final_minutes == approx([200 / 60, 500 / 60] if game_count > 1 else [])


def test_curves_have_method_names_distinct_dashes_and_the_random_score(tmp_path):
    figure = curves.per_task(make_paper_runs(tmp_path, 1).pair(metrics.TERMINAL))
    assert [text.get_text() for text in figure.legends[0].texts] == ["PQN", "S2L-4", "random policy"]
    base_line, s2l_line, random_line = figure.axes[0].lines
    assert (base_line.get_linestyle(), s2l_line.get_linestyle()) == ("-", "--")
    assert list(random_line.get_ydata()) == [-20.7, -20.7]


def test_every_arm_of_a_study_has_its_own_dashes():
    for name in studies.STUDIES.keys() - {"mazes"}:  # its arms are those of several studies
        study = studies.STUDIES[name]
        line_styles = style.make_line_styles(study.arms, "game").values()
        assert len({line_style["linestyle"] for line_style in line_styles}) == len(study.arms)


def test_forest_labels_only_the_outlier():
    scores = {"v": 1, "w": 2, "x": 3, "y": 4, "outlier": 30}
    rows = [
        (method, task, 0, 1, score * (method == "a")) for task, score in scores.items() for method in "ab"
    ]
    table = pd.DataFrame(rows, columns=["method", "task", "seed", "step", "score"])
    (axis,) = plots.forest(pair_runs(table, [("a", "b")], [metrics.ENDPOINT])).axes
    assert [text.get_text() for text in axis.texts] == ["outlier"]


def test_required_pairs_have_a_cost_only_if_both_arms_were_timed(tmp_path):
    runs = make_paper_runs(tmp_path, 2)
    (row,) = overview.tabulate_required_pairs({"atari57": runs}).to_dict("records")
    assert (row["sample for 80% power"], row["pairs"]) == ("49 games × 4 seeds", 196)
    assert row["hours of training"] == approx(196 * (200 + 500) / 3600)  # the fake runs' seconds

    runs.table["device"] = runs.table["method"]
    (row,) = overview.tabulate_required_pairs({"atari57": runs}).to_dict("records")
    assert np.isnan(row["hours of training"])
