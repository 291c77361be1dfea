"""Pictures of a maze: its exact solutions, and each learner's values as training goes on."""

import io
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection
from matplotlib.colors import ListedColormap, PowerNorm, to_rgb
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.patheffects import withStroke
from PIL import Image

from s2l.analysis import style
from s2l.analysis.text import format_discount
from s2l.envs.maze import (
    MOVES,
    NUM_CELLS,
    SCORE_DISCOUNT,
    SIDE,
    Maze,
    compute_values,
    find_optimal_actions,
    generate_maze,
    score_policy,
)
from s2l.records.record import Record

INK = "#14213D"  # walls and goals
# Without its darkest part, on which the walls would not show. Few levels keep the GIF small.
_VALUE_LEVELS = matplotlib.colormaps["YlGnBu_r"](np.linspace(0.24, 1, 48))
VALUE_COLOURS = ListedColormap(_VALUE_LEVELS).with_extremes(bad=INK)
COLOUR_EXPONENT = 2  # stretches the scale near 1, where all the values of a long horizon lie
DARK_VALUE = 0.55  # below it, an arrow is white
COLOUR_BAR_TICKS = (0, 0.4, 0.6, 0.8, 0.9, 1)
TEXT_SHADE_COUNT = 16
FRAME_MILLISECONDS = 300
LAST_FRAME_MILLISECONDS = 3000
ANIMATION_DPI = 100
MIN_ANIMATION_COLUMNS = 4


@style.use_style()
def plot_optimal_policies(task: str, discounts: Sequence[float]) -> Figure:
    """Plot the optimal values and policy of the maze `task`, with a panel for each of `discounts`.

    Every panel traces the route from one start: that at which the first discount's policy loses most.
    """
    maze = generate_maze(task)
    policies = [find_short_sighted_policy(maze, discount) for discount in discounts]
    regrets = compute_values(maze, SCORE_DISCOUNT) - compute_values(maze, SCORE_DISCOUNT, policies[0])
    is_optimal = find_optimal_actions(maze, SCORE_DISCOUNT)
    figure, (axes,) = style.create_figure(1, len(discounts), height=0.85 + 8 / max(len(discounts), 2))
    figure.set_layout_engine("compressed", wspace=0.02)
    for axis, discount, policy in zip(axes, discounts, policies, strict=True):
        values = compute_values(maze, discount)
        image = _draw_maze(axis, maze, values)
        route = [int(regrets.round(9).argmax())]
        while not maze.rewards[route[-1]] and len(route) < NUM_CELLS:
            route.append(maze.next_cells[route[-1], policy[route[-1]]])
        rows, columns = np.divmod(route, SIDE)
        outline = [withStroke(linewidth=4.4, foreground="white")]
        route_style = {"color": style.ORANGE, "linewidth": 2.6, "path_effects": outline, "markersize": 6}
        axis.plot(columns, rows, "o-", markevery=[0], zorder=3, **route_style)

        cells = np.setdiff1d(maze.starts, route)
        is_shared = is_optimal[cells, policy[cells]]
        colours = [
            ("white", 0.7) if value < DARK_VALUE else (INK, 0.45) for value in values[cells[is_shared]]
        ]
        _draw_arrows(axis, cells[is_shared], policy, 0.46, color=colours)
        outline = [withStroke(linewidth=1.5, foreground="white")]
        _draw_arrows(axis, cells[~is_shared], policy, 0.6, color=style.RED, path_effects=outline)
        axis.set_title(f"γ = {format_discount(discount)}", loc="center", size=11)
        axis.set_xlabel(f"score {score_policy(maze, policy):.3f}")
    figure.colorbar(image, ax=axes, label="optimal value", ticks=COLOUR_BAR_TICKS, pad=0.012, aspect=22)
    arrow_entry = {"marker": "$→$", "markersize": 9, "linestyle": "none"}
    legend_entries = [
        arrow_entry | {"color": style.GREY, "label": "best action"},
        arrow_entry | {"color": style.RED, "label": f"best here, but not at γ = {SCORE_DISCOUNT}"},
        {"color": style.ORANGE, "linewidth": 2.6, "label": "route from one start"},
    ]
    style.add_legend(figure, legend_entries)
    return figure


def find_short_sighted_policy(maze: Maze, discount: float) -> np.ndarray:
    """Return an optimal policy [cells] at `discount`. A tie goes to an action that the score prefers."""
    return (2 * find_optimal_actions(maze, discount) + find_optimal_actions(maze, SCORE_DISCOUNT)).argmax(1)


def get_logged_values(record: Record) -> np.ndarray:
    """Return each learner's value of each cell, [rows, K, cells], from a `record` with `log_values`."""
    learners = range(len(record.config.discounts))
    columns = [[record.curve[f"cell{cell}_value_{k}"] for cell in range(NUM_CELLS)] for k in learners]
    return np.array(columns, float).transpose(2, 0, 1)


@style.use_style()
def animate_values(record: Record, arm: str, caption: str) -> bytes:
    """Return a GIF of each learner's values above the exact ones, with a frame per logged row.

    Args:
        record: a maze run with `log_values`.
        arm: the run's label.
        caption: the caption below the image.
    """
    maze = generate_maze(record.config.task)
    discounts = record.config.discounts
    values = get_logged_values(record)
    column_count = max(len(discounts), MIN_ANIMATION_COLUMNS)
    figure, axes = style.create_figure(2, len(discounts), height=1.2 + 15.2 / column_count)
    figure.set_layout_engine("compressed", wspace=0.02)
    figure.set_dpi(ANIMATION_DPI)
    canvas = FigureCanvasAgg(figure)
    images = []
    for (learned_axis, exact_axis), discount in zip(axes.T, discounts, strict=True):
        images.append(_draw_maze(learned_axis, maze, np.zeros(NUM_CELLS)))
        _draw_maze(exact_axis, maze, compute_values(maze, discount))
        learned_axis.set_title(f"γ = {format_discount(discount)}", loc="center", size=11)
        learned_axis.set_xlabel("RMS error")
    axes[0, 0].set_ylabel("learned", size=11)
    axes[1, 0].set_ylabel("exact", size=11)
    figure.colorbar(images[0], ax=axes, label="value", ticks=COLOUR_BAR_TICKS, pad=0.012, aspect=40)
    title = figure.suptitle("step", size=11)
    figure.supxlabel(
        "\n".join(style.wrap_caption(figure, caption)), x=0.008, ha="left", **style.CAPTION_STYLE
    )

    # The background is drawn once. Each frame restores it, and draws only the artists that change.
    changing_artists: list[Any] = [title, *(axis.xaxis.label for axis in axes[0])]
    figure.draw_without_rendering()
    figure.set_layout_engine(None)
    for text in changing_artists:
        text.set_text("")
    canvas.draw()
    background = canvas.copy_from_bbox(figure.bbox)
    for axis in axes[0]:
        changing_artists += [*axis.images, *axis.collections, *axis.texts]
    frames = []
    for row, step in enumerate(record.curve["step"]):
        score = np.array(record.curve["return"], float)[row]
        title.set_text(f"{style.get_method_label(arm, 'maze')} after {step:,} steps: score {score:.2f}")
        for k, (axis, image) in enumerate(zip(axes[0], images, strict=True)):
            image.set_data(_convert_to_grid(maze, values[row, k]))
            axis.xaxis.label.set_text(
                f"RMS error {np.array(record.curve[f'value_error_{k}'], float)[row]:.3f}"
            )
        canvas.restore_region(background)
        for artist in changing_artists:
            figure.draw_artist(artist)
        frames.append(Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB"))
    return _encode_gif(frames)


def _encode_gif(frames: list[Image.Image]) -> bytes:
    greys = np.linspace(to_rgb(style.BLACK), 1, TEXT_SHADE_COUNT)
    colours = np.vstack([_VALUE_LEVELS[:, :3], to_rgb(INK), greys])
    palette = Image.new("P", (1, 1))
    palette.putpalette((255 * colours).astype(np.uint8).tobytes())
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    durations = [FRAME_MILLISECONDS] * len(rest) + [LAST_FRAME_MILLISECONDS]
    file = io.BytesIO()
    first.save(file, "gif", save_all=True, append_images=rest, duration=durations, loop=0)
    return file.getvalue()


def _convert_to_grid(maze: Maze, values: np.ndarray) -> np.ndarray:
    """Return `values` as [row, column], with NaN at the goals."""
    return np.where(maze.rewards > 0, np.nan, values).reshape(SIDE, SIDE)


def _draw_arrows(axis: Axes, cells: np.ndarray, policy: np.ndarray, length: float, **options: Any) -> None:
    rows, columns = np.divmod(cells, SIDE)
    down, right = length * np.array(MOVES)[policy[cells]].T
    shape: dict[str, Any] = {"width": length / 6, "headwidth": 4, "headlength": 3.4, "headaxislength": 3}
    axis.quiver(columns, rows, right, down, units="xy", angles="xy", scale=1, pivot="mid", **shape, **options)


def _draw_maze(axis: Axes, maze: Maze, values: np.ndarray) -> AxesImage:
    """Draw the walls and goals of `maze` over `values` [cells], and return the image of the values."""
    norm = PowerNorm(COLOUR_EXPONENT, vmin=0, vmax=1)
    image = axis.imshow(_convert_to_grid(maze, values), VALUE_COLOURS, norm, interpolation="nearest")
    cells, actions = np.nonzero(maze.next_cells == np.arange(NUM_CELLS)[:, None])
    offsets = np.array(MOVES)[actions, ::-1] / 2  # (x, y) from the cell's centre to the wall's
    centres = np.stack(np.divmod(cells, SIDE)[::-1], axis=1) + offsets
    segments = np.stack([centres - offsets[:, ::-1], centres + offsets[:, ::-1]], axis=1)
    walls = LineCollection(list(segments), colors=INK, linewidths=1.5, capstyle="round", clip_on=False)
    axis.add_collection(walls, autolim=False)
    for goal in np.flatnonzero(maze.rewards).tolist():
        row, column = divmod(goal, SIDE)
        label = f"{maze.rewards[goal]:g}".removeprefix("0")
        box = {"boxstyle": "circle,pad=0.3", "facecolor": INK, "edgecolor": "none"}  # covers a route's end
        axis.text(column, row, label, ha="center", va="center", color="white", size=7, bbox=box, zorder=5)
    axis.set(xticks=[], yticks=[], xlim=(-0.5, SIDE - 0.5), ylim=(SIDE - 0.5, -0.5), frame_on=False)
    return image
