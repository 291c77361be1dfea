"""The mazes and their exact solutions. Imports no JAX, so that analysis can use it.

Cells are numbered `row * SIDE + column`. Moves are deterministic, and only entering a goal is rewarded.
"""

import random
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

SIDE = 11
NUM_CELLS = SIDE * SIDE
MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))  # (row, column) offset by action: up, right, down, left
GOAL_REWARDS = (0.6, 1.0)
# The probability of removing a wall that the spanning tree leaves, which creates a cycle.
SHORTCUT_PROBABILITY = 0.5
SHORT_DISCOUNT = 0.9
SCORE_DISCOUNT = 0.99
# The least fraction of starts at which no action is optimal at both of these discounts.
MIN_DISAGREEMENT = 0.1
# (row, column) of each cell, scaled to ±1: [cells, 2].
OBSERVATIONS = (np.indices((SIDE, SIDE)).reshape(2, -1).T * 2 / (SIDE - 1) - 1).astype(np.float32)

CELL_PIXELS = 16
WALL_PIXELS = 2
AGENT_COLOUR = (0, 114, 178)
GOAL_COLOURS = ((230, 159, 0), (0, 158, 115))  # in the order of `GOAL_REWARDS`


class Maze(NamedTuple):
    """A maze as lookup tables."""

    next_cells: np.ndarray  # [cells, actions]; the cell itself where a wall blocks the move
    rewards: np.ndarray  # [cells]; for entering the cell, and nonzero only at the two terminal goals
    starts: np.ndarray  # [cells - 2]; every cell but the goals


@cache
def generate_maze(task: str) -> Maze:
    """Return the maze named `task`, such as "maze-3". It depends only on the number in that name."""
    # Unlike NumPy's generators, `Random.random` is guaranteed to be the same in every version.
    rng = random.Random(int(task.removeprefix("maze-")))
    next_cells = _generate_passages(rng)
    while True:
        rewards = np.zeros(NUM_CELLS)
        goals = sorted(range(NUM_CELLS), key=lambda _: rng.random())[: len(GOAL_REWARDS)]
        rewards[goals] = GOAL_REWARDS
        maze = Maze(next_cells, rewards, np.flatnonzero(rewards == 0))
        is_shared = find_optimal_actions(maze, SHORT_DISCOUNT) & find_optimal_actions(maze, SCORE_DISCOUNT)
        if np.mean(~is_shared[maze.starts].any(1)) >= MIN_DISAGREEMENT:
            return maze


def compute_values(maze: Maze, discount: float, policy: np.ndarray | None = None) -> np.ndarray:
    """Compute exact state values by value iteration.

    Args:
        maze: the maze.
        discount: γ.
        policy: the action in each cell, [cells], or None for an optimal policy.

    Returns:
        V, [cells]. It is zero at the goals, and wherever `policy` never reaches one.
    """
    successors = maze.next_cells if policy is None else maze.next_cells[np.arange(NUM_CELLS), policy, None]
    is_start = maze.rewards == 0
    values = np.zeros(NUM_CELLS)
    while True:  # no path to a goal is longer than `NUM_CELLS`, so the fixed point is reached exactly
        updated = is_start * (maze.rewards + discount * values)[successors].max(1)
        if np.array_equal(updated, values):
            return values
        values = updated


def find_optimal_actions(maze: Maze, discount: float) -> np.ndarray:
    """Return whether each action is optimal in `maze` at `discount`, [cells, actions]."""
    q_values = (maze.rewards + discount * compute_values(maze, discount))[maze.next_cells]
    return q_values == q_values.max(1, keepdims=True)


def score_policy(maze: Maze, policy: np.ndarray) -> float:
    """Return the mean value of `policy` [cells] in `maze` at `SCORE_DISCOUNT`, divided by the optimal one."""
    values = compute_values(maze, SCORE_DISCOUNT, policy)
    return float(values.sum() / compute_values(maze, SCORE_DISCOUNT).sum())


class MazeEpisodes:
    """One episode in `maze` per entry of `seeds`, which selects its start. Training does not use it."""

    def __init__(self, maze: Maze, seeds: Sequence[int]) -> None:
        self.maze = maze
        self.cells = maze.starts[np.mod(seeds, len(maze.starts))]
        self.step_count = 0

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        """Take `actions` [B], and return them with the observations, rewards and whether each is done."""
        self.cells = self.maze.next_cells[self.cells, actions]
        self.step_count += 1
        rewards = self.maze.rewards[self.cells]
        # After `NUM_CELLS` steps, a deterministic policy is in a cycle.
        return actions, OBSERVATIONS[self.cells], rewards, (rewards > 0) | (self.step_count >= NUM_CELLS)

    def render(self) -> np.ndarray:
        """Return the image of the first episode, [1, H, W, 3]."""
        image = np.zeros((SIDE * CELL_PIXELS + WALL_PIXELS,) * 2 + (3,), np.uint8)
        colours = dict(zip(GOAL_REWARDS, GOAL_COLOURS, strict=True))
        size = CELL_PIXELS - WALL_PIXELS
        is_open = self.maze.next_cells != np.arange(NUM_CELLS)[:, None]
        for cell, (_, has_right, has_down, _) in enumerate(is_open):
            top, left = np.multiply(divmod(cell, SIDE), CELL_PIXELS) + WALL_PIXELS
            image[top : top + size, left : left + size + has_right * WALL_PIXELS] = 255
            image[top : top + size + has_down * WALL_PIXELS, left : left + size] = 255
            colour = AGENT_COLOUR if cell == self.cells[0] else colours.get(self.maze.rewards[cell], 255)
            image[top : top + size, left : left + size] = colour
        return image[None]


def _generate_passages(rng: random.Random) -> np.ndarray:
    """Return `Maze.next_cells` for a random spanning tree (Kruskal's algorithm) with shortcuts."""
    walls = [
        (row * SIDE + column, action, (row + down) * SIDE + column + right)
        for row, column in np.ndindex(SIDE, SIDE)
        for action, (down, right) in enumerate(MOVES)
        if down + right > 0 and max(row + down, column + right) < SIDE
    ]
    components = np.arange(NUM_CELLS)
    next_cells = np.repeat(components[:, None], len(MOVES), axis=1)
    for cell, action, neighbour in sorted(walls, key=lambda _: rng.random()):
        if components[cell] != components[neighbour] or rng.random() < SHORTCUT_PROBABILITY:
            components[components == components[neighbour]] = components[cell]
            next_cells[cell, action] = neighbour
            next_cells[neighbour, (action + 2) % len(MOVES)] = cell
    return next_cells
