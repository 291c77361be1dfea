"""The figures, text and animations of 11_mazes."""

import io
import sys

import fake_records
import numpy as np
import pytest
from commands import run_command
from notebook_helpers import (
    OWN_ARM,
    SOURCES,
    capture_outputs,  # noqa: F401
    execute_source,
    join_text,
    open_notebook,
    read_figure_files,
)
from PIL import Image

from s2l.analysis import maze_plots, maze_results, metrics
from s2l.analysis.runs import Runs
from s2l.config.presets import resolve_job
from s2l.envs.maze import NUM_CELLS, SIDE, generate_maze
from s2l.notebook.animation import show_value_animations
from s2l.studies import build_run_groups

TASKS = ["maze-0", "maze-1", "maze-2", "maze-3"]


def make_runs(workspace, make_columns, arms=None):
    """Return runs of `TASKS` whose constant columns are `make_columns(config)`, by name."""
    groups = build_run_groups("mazes", "laptop", TASKS, [0], {"log_points": 2}, arms)
    for job in (job for group in groups for job in group.unique_jobs):
        record = fake_records.make_record(job)
        columns = {name: [value] * 2 for name, value in make_columns(job.config).items()}
        workspace.add_record(record.replace(curve=record.curve | columns))
    return Runs("mazes", groups, workspace)


def test_the_short_horizon_takes_the_small_goal_and_walls_match_the_maze():
    maze = generate_maze("maze-0")
    *axes, _ = maze_plots.plot_optimal_policies("maze-0", (0.9, 0.99)).axes
    routes = [axis.lines[0].get_xydata().astype(int) @ [1, SIDE] for axis in axes]
    assert [maze.rewards[route[-1]] for route in routes] == [0.6, 1.0]
    assert axes[1].get_xlabel() == "score 1.000"
    wall_centres = {tuple(segment.mean(0)) for segment in axes[0].collections[0].get_segments()}
    for cell, (row, column) in enumerate(np.ndindex(SIDE, SIDE)):
        assert ((column + 0.5, row) in wall_centres) == (cell + 1 not in maze.next_cells[cell])
        assert ((column, row + 0.5) in wall_centres) == (cell + SIDE not in maze.next_cells[cell])


def test_the_animation_has_a_frame_per_row_and_the_same_bytes_each_time():
    job = resolve_job("maze-0", "s2l2", 0, "smoke", log_values=True, log_points=3)
    record = fake_records.make_record(job)
    values = maze_plots.get_logged_values(record)
    assert values.shape == (3, 2, NUM_CELLS)
    assert values[:, 1, 17].tolist() == record.curve["cell17_value_1"]
    gif = maze_plots.animate_values(record, "mine", "caption")
    assert Image.open(io.BytesIO(gif)).n_frames == 3
    assert gif == maze_plots.animate_values(record, "mine", "caption")


def test_depth_is_compared_with_the_base_of_equal_depth(workspace):
    def make_columns(config):
        gain = (config.learners > 1) * (0.2 - 0.1 * config.blocks)
        return {
            "return": 0.4 + 0.05 * config.blocks + gain,
            f"own_share_{config.learners - 1}": 0.4 / config.blocks,
        }

    arms = {"mine": {"method": "s2l2", "blocks": 4}, "no baseline": {"method": "s2l2", "blocks": 3}}
    runs = make_runs(workspace, make_columns, arms)
    contrasts = maze_results.list_depth_contrasts(runs.configs(), list(arms))
    assert contrasts[-1] == ("mine", "base-blocks4")
    paired = runs.pair(maze_results.OWN_SHARE, metrics.AUC, contrasts=contrasts)
    lines = maze_results.describe_depth(paired, runs.configs()).splitlines()
    assert lines[0].endswith("40.0% with 1 block, 20.0% with 2 blocks, 10.0% with 4 blocks.")
    assert "With 1 block, AUC against PQN is *higher* (+0.100" in lines[1]
    assert "With 4 blocks, AUC against PQN is *lower* (−0.200" in lines[3]
    assert "With 4 blocks rather than 1, the gain is *lower* (−0.300" in lines[4]
    share_axis, score_axis, _ = maze_results.plot_depth(paired, runs.configs()).axes
    assert share_axis.lines[-1].get_ydata() == pytest.approx([0.1])
    assert score_axis.lines[-1].get_ydata() == pytest.approx([0.45, 0.5, 0.6])


def test_directions_are_counted_beside_the_papers(workspace):
    # S2L-4 is above every single network, below the writable chain, and tied with the other chains.
    def make_columns(config):
        return {"return": 0.25 * (1 + (config.learners > 1) + (config.learners == 4 and not config.detach))}

    runs = make_runs(workspace, make_columns)
    contrasts = [*maze_results.list_reported_contrasts(), ("base-reseeded", "base")]
    paired = runs.pair(metrics.AUC, metrics.SECOND_HALF, metrics.TERMINAL, contrasts=contrasts)
    text = maze_results.describe_directions(paired)
    assert "for 15 of these" in text
    assert "the same way for 8, the other way for 2, and is unclear for 5" in text
    auc_axis = maze_results.plot_comparisons(paired).axes[0]
    arrow_rows = [line.get_ydata()[0] for line in auc_axis.lines if line.get_marker() == ">"]
    assert [contrasts[row][1] for row in arrow_rows] == [
        "base",
        "s2l4-all99",
        "s2l4-writable",
        "s2l2-writable",
        "mdh4",
    ]


def test_drift_aligns_the_behaviour_learners_of_all_arms(workspace):
    runs = make_runs(
        workspace, lambda config: {f"feature_drift_normalised_{k}": k + 1 for k in range(config.learners)}
    )
    paired = runs.pair(metrics.AUC, contrasts=[("s2l2", "base"), ("mdh4", "base")])
    target_axis, _, feature_axis = maze_results.plot_drift(paired).axes
    assert [len(line.get_xdata()) for line in target_axis.lines] == [1, 2, 4]
    assert [line.get_xydata().tolist() for line in feature_axis.lines] == [
        [[0, 1]],
        [[-1, 1], [0, 2]],
        [[0, 1]],
    ]
    assert set(runs.table.query("method == 's2l4'")["feature_drift"]) == {4}


def test_with_no_records_it_draws_only_the_exact_solution(workspace, outputs):
    execute_source(SOURCES["11_mazes"], workspace)
    assert "There are no runs yet" in outputs[0]
    assert "the values of s2l4 on maze-0 appear here" in join_text(outputs)
    assert {path.stem for path in read_figure_files(workspace)} == {"11_mazes-optimal", "manifest"}


def test_reading_imports_no_jax(tmp_path):
    code = "import sys, s2l.notebook.animation, s2l.analysis.maze_results; print('jax' in sys.modules)"
    assert run_command(sys.executable, "-c", code, cwd=tmp_path).split() == ["False"]


@pytest.mark.slow
def test_a_readers_arm_trains_one_more_run_for_its_animation(workspace, outputs):
    fake_records.fill_workspace(workspace, "smoke", ["mazes"])
    notebook = open_notebook(workspace, "mazes", train=True, arms={"mine": OWN_ARM})
    show_value_animations(notebook)
    configs = [entry.record.config for entry in workspace.list_entries() if entry.record.method == "mine"]
    runs = sorted((config.task, config.log_values) for config in configs)
    assert runs == [("maze-0", False), ("maze-0", True), ("maze-1", False)]
    gifs = {content for path, content in read_figure_files(workspace).items() if path.suffix == ".gif"}
    assert gifs == set(outputs[-2:])
    assert len(gifs) == 2
