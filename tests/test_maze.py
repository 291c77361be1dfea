"""The mazes and their exact solver, against breadth-first search and a linear solve."""

import subprocess
import sys
import zlib

import numpy as np
import pytest

from s2l.config.presets import resolve_job
from s2l.config.tasks import MAZE_TASKS, identify_task
from s2l.envs.maze import (
    MOVES,
    NUM_CELLS,
    OBSERVATIONS,
    SIDE,
    MazeEpisodes,
    compute_values,
    find_optimal_actions,
    generate_maze,
    score_policy,
)
from s2l.utils.errors import S2LError


def search_optimal_values(maze, discount):
    """Return the best discounted reward over both goals, from the lengths of paths that avoid the other."""
    values = np.zeros(NUM_CELLS)
    for goal in np.flatnonzero(maze.rewards):
        distances = {goal: 0}
        queue = [goal]
        for cell in queue:
            for neighbour in maze.next_cells[cell]:
                if neighbour not in distances and not maze.rewards[neighbour]:
                    distances[neighbour] = distances[cell] + 1
                    queue.append(neighbour)
                    value = maze.rewards[goal] * discount ** distances[cell]
                    values[neighbour] = max(values[neighbour], value)
    return values


def test_mazes_are_pinned_and_distinct():
    """If this changes, increment the maze's number in `PROTOCOLS`."""
    mazes = [generate_maze(task) for task in MAZE_TASKS]
    descriptions = [repr((maze.next_cells.tolist(), maze.rewards.tolist())) for maze in mazes]
    assert len(set(descriptions)) == 20
    assert zlib.crc32("".join(descriptions).encode()) == 1826406054


@pytest.mark.parametrize("task", MAZE_TASKS)
def test_maze_is_valid_and_its_optimal_policy_depends_on_the_discount(task):
    maze = generate_maze(task)
    for (cell, action), next_cell in np.ndenumerate(maze.next_cells):
        if next_cell != cell:
            assert tuple(np.subtract(divmod(next_cell, SIDE), divmod(cell, SIDE))) == MOVES[action]
            assert cell in maze.next_cells[next_cell]
    assert sorted(maze.rewards)[-3:] == [0, 0.6, 1]
    for discount in (0.9, 0.99):
        expected = search_optimal_values(maze, discount)
        np.testing.assert_allclose(compute_values(maze, discount), expected, rtol=1e-12)
        assert (expected[maze.starts] > 0).all()
    short, long = (find_optimal_actions(maze, discount) for discount in (0.9, 0.99))
    assert (~(short & long)[maze.starts].any(1)).mean() >= 0.1
    assert score_policy(maze, long.argmax(1)) == 1 > score_policy(maze, short.argmax(1))


def test_score_solves_the_bellman_equation_of_a_policy_with_cycles():
    maze = generate_maze("maze-3")
    rng = np.random.default_rng(0)
    optimal_policy = find_optimal_actions(maze, 0.99).argmax(1)
    policy = np.where(rng.random(NUM_CELLS) < 0.1, rng.integers(4, size=NUM_CELLS), optimal_policy)
    transitions = np.zeros((NUM_CELLS, NUM_CELLS))
    transitions[maze.starts, maze.next_cells[maze.starts, policy[maze.starts]]] = 1
    values = np.linalg.solve(np.eye(NUM_CELLS) - 0.99 * transitions, transitions @ maze.rewards)
    assert 0 < np.mean(values[maze.starts] > 1e-9) < 1
    assert score_policy(maze, policy) == pytest.approx(values.sum() / search_optimal_values(maze, 0.99).sum())


def test_image_shows_each_wall():
    maze = generate_maze("maze-3")
    (image,) = MazeEpisodes(maze, [0]).render()
    for (cell, action), next_cell in np.ndenumerate(maze.next_cells):
        row, column = np.multiply(divmod(cell, SIDE), 16) + 9 + np.multiply(MOVES[action], 8)
        assert image[row, column].any() == (next_cell != cell)


def test_observations_are_row_and_column():
    np.testing.assert_allclose(OBSERVATIONS[[0, 10, 60, 110]], [[-1, -1], [-1, 1], [0, 0], [1, -1]])


def test_names_and_settings_are_validated():
    assert identify_task("Maze_3") == ("maze", "maze-3")
    with pytest.raises(S2LError, match="Unknown task 'maze-20'"):
        identify_task("maze-20")
    with pytest.raises(S2LError, match="minibatch=60 must divide"):
        resolve_job("maze-3", minibatch=60)
    with pytest.raises(S2LError, match="Unknown maze setting 'probe'"):
        resolve_job("maze-3", probe=True)


def test_solver_imports_no_jax():
    code = "import sys, s2l.envs.maze; print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
