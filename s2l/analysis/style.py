"""The style, labels and layout that all figures share, and their deterministic rendering to files."""

import io
import textwrap
from collections.abc import Iterable, Mapping
from itertools import cycle
from typing import Any

import matplotlib.style
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.rcsetup import cycler
from matplotlib.ticker import FuncFormatter
from matplotlib.transforms import Bbox

from s2l.analysis.text import escape_figure_text, use_minus_sign
from s2l.config.tasks import LOCAL_NAMESPACE, is_local_dataset
from s2l.studies import HORIZONS, RULES

# Okabe and Ito's palette, then Tol's muted one: both are safe for colour-blind readers.
BLUE = "#0072B2"
SKY = "#56B4E9"
ORANGE = "#E69F00"
RED = "#D55E00"
PINK = "#CC79A7"
GREEN = "#009E73"
BLACK = "#222222"
GREY = "#6F6F6F"
LIGHT_GREY = "#C4C4C4"
EXTRA_COLOURS = ("#AA4499", "#DDCC77", "#882255", "#44AA99", "#332288", "#CC6677", "#117733", "#88CCEE")
COLOURS = {
    "base": GREY,
    "base-wide": BLACK,
    "s2l4": BLUE,
    "s2l2": SKY,
    "s2l4-all99": ORANGE,
    "s2l4-writable": RED,
    "s2l2-writable": PINK,
    "mdh4": GREEN,
    "mdh4-wide": "#999933",
    "base-gamma90": "#117733",
    "base-reseeded": "#A0A0A0",
    "s2l4-last": ORANGE,
    **dict(zip(RULES, (SKY, "#332288", "#117733", "#CC6677"), strict=True)),
    **{
        f"H={h}": to_hex(matplotlib.colormaps["viridis"](rank / len(HORIZONS)))
        for rank, h in enumerate(HORIZONS)
    },
}
METHOD_LABELS = {
    "base-wide": "wide PQN",
    "s2l4": "S2L-4",
    "s2l2": "S2L-2",
    "s2l4-all99": "all γ = .99",
    "s2l4-writable": "writable S2L-4",
    "s2l2-writable": "writable S2L-2",
    "s2l4-no-transfer": "no transfer",
    "mdh4": "MDH-4",
    "mdh4-wide": "wide MDH-4",
    "base-gamma90": "PQN at γ = .9",
    "base-reseeded": "reseeded PQN",
    "s2l4-last": "S2L-4, rule last",
    **{f"H={h}": f"H = {h}" for h in HORIZONS},
}
BASE_LABELS = {"task": "SimBa", "dataset": "TD3+BC"}  # by task noun; otherwise PQN
STEP_LABELS = {
    "game": "agent steps",
    "task": "environment steps",
    "dataset": "updates",
    "maze": "agent steps",
}
# Lengths of dashes and gaps, in line widths. The first method is solid, so it shows through a tied line.
DASH_PATTERNS = ((4, 1.5), (2, 1.2), (5, 1.2, 1, 1.2), (8, 2), (3, 1, 1, 1, 1, 1), (2.5, 3), (6, 1, 3, 1))
LINESTYLES = ("-", *((0, dashes) for dashes in DASH_PATTERNS))
RANDOM_LINE: dict[str, Any] = {"color": "#A0A0A0", "linewidth": 0.9, "linestyle": (0, (1, 2))}
NUMBER_FORMATTER = FuncFormatter(lambda value, _: use_minus_sign(f"{value:g}"))
MAX_LABEL_LENGTH = 32
MAX_LEGEND_COLUMNS = 6
OUTLIER_IQR_MULTIPLE = 1.5  # Tukey's fences
CAPTION_CHARACTERS_PER_INCH = 15
CAPTION_LINE_HEIGHT = 0.14  # inches
CAPTION_STYLE: dict[str, Any] = {"size": 7.5, "color": GREY}
# These fields vary between machines or runs.
OMITTED_METADATA = {"png": ["Software"], "pdf": ["Creator", "Producer", "CreationDate"]}
FIGURE_WIDTH = 9.0  # inches
STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "axes.prop_cycle": cycler(color=[BLUE, ORANGE, GREEN, RED, PINK, SKY]),
    "figure.labelsize": 9,
    "figure.constrained_layout.wspace": 0.06,
    "figure.constrained_layout.h_pad": 0.07,
    "figure.constrained_layout.w_pad": 0.07,
    "grid.color": "#EAEAEA",
    "grid.linewidth": 0.6,
    "legend.frameon": False,
    "legend.columnspacing": 1.4,
    "legend.handlelength": 2.8,
    "lines.linewidth": 1.6,
    "savefig.dpi": 130,
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"], BLACK),
    **dict.fromkeys(["xtick.color", "ytick.color"], GREY),
    **dict.fromkeys(["xtick.labelsize", "ytick.labelsize"], 8),
    **dict.fromkeys(["xtick.major.width", "ytick.major.width"], 0.6),
}


def use_style() -> Any:
    """Return a context manager, also usable as a decorator, that replaces the user's rcParams by `STYLE`."""
    return matplotlib.style.context(["default", STYLE])


def get_method_colours(methods: Iterable[str]) -> dict[str, str]:
    """Return a colour for each of `methods`: its fixed one, else the next of `EXTRA_COLOURS`."""
    extra_colours = cycle(EXTRA_COLOURS)
    return {method: COLOURS.get(method) or next(extra_colours) for method in methods}


def get_method_label(method: str, noun: str) -> str:
    """Return the escaped display name of `method`. That of `base` depends on the domain's task `noun`."""
    if method == "base":
        return BASE_LABELS.get(noun, "PQN")
    return escape_figure_text(METHOD_LABELS.get(method, method))


def format_contrast(arm: str, baseline: str, noun: str, separator: str = "vs") -> str:
    """Join the `get_method_label` of `arm` and of `baseline` with `separator`."""
    return f"{get_method_label(arm, noun)} {separator} {get_method_label(baseline, noun)}"


def get_task_label(task: str) -> str:
    """Return the escaped name of `task`, truncated to `MAX_LABEL_LENGTH`. A local dataset is marked."""
    if is_local_dataset(task):
        task = f"{task.removeprefix(f'{LOCAL_NAMESPACE}/').removesuffix('-v0')} (local)"
    half_length = MAX_LABEL_LENGTH // 2
    if len(task) > MAX_LABEL_LENGTH:
        task = f"{task[: half_length - 1]}…{task[-half_length:]}"
    return escape_figure_text(task)


def make_line_styles(methods: Iterable[str], noun: str = "game") -> dict[str, dict[str, Any]]:
    """Return the `Line2D` properties of each of `methods`: colour, dashes, and its label for task `noun`."""
    return {
        method: {"color": colour, "linestyle": linestyle, "label": get_method_label(method, noun)}
        for (method, colour), linestyle in zip(get_method_colours(methods).items(), cycle(LINESTYLES))
    }


def create_figure(rows: int = 1, columns: int = 1, height: float = 3.2, **options: Any) -> tuple[Figure, Any]:
    """Return a figure of `height` inches, and its axes [`rows`, `columns`]. `options` go to `subplots`."""
    figure = Figure(figsize=(FIGURE_WIDTH, height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def add_legend(figure: Figure, line_styles: Iterable[Mapping[str, Any]]) -> None:
    """Add a legend above `figure`, with an entry for each set of `Line2D` properties in `line_styles`."""
    handles = [Line2D([], [], **line_style) for line_style in line_styles]
    labels = [str(handle.get_label()) for handle in handles]
    location: Any = "outside upper center" if figure.get_layout_engine() else "upper center"
    figure.legend(handles, labels, loc=location, ncols=min(len(handles), MAX_LEGEND_COLUMNS))


def label_outliers(axis: Axes, values: pd.Series, y: float) -> None:
    """Label the extremes of `values`, which are x coordinates by task at `y`, if they are outliers."""
    low, high = values.quantile([0.25, 0.75])
    margin = OUTLIER_IQR_MULTIPLE * (high - low)
    outliers = [values[values < low - margin].nsmallest(1), values[values > high + margin].nlargest(1)]
    for task, x in pd.concat(outliers).items():
        alignment = "left" if x < values.median() else "right"
        text_style: dict[str, Any] = {
            "ha": alignment,
            "va": "top",
            "size": 6.5,
            "color": GREY,
            "in_layout": False,
        }
        axis.annotate(get_task_label(str(task)), (x, y), (0, -3.5), textcoords="offset points", **text_style)


def wrap_caption(figure: Figure, caption: str) -> list[str]:
    """Return `caption` as escaped lines that fit the width of `figure`."""
    line_length = int(CAPTION_CHARACTERS_PER_INCH * figure.get_figwidth())
    return textwrap.wrap(escape_figure_text(caption), line_length, max_lines=8)


@use_style()
def render_figure(figure: Figure, caption: str = "") -> dict[str, bytes]:
    """Return the bytes of `figure` by format, "png" and "pdf", with `caption` below it."""
    figure.set_dpi(STYLE["savefig.dpi"])  # text is measured at the resolution that it is drawn in
    if engine := figure.get_layout_engine():
        engine.execute(figure)  # once, instead of once for each format
        figure.set_layout_engine(None)
    width, height = figure.get_size_inches()
    lines = wrap_caption(figure, caption)
    caption_height = CAPTION_LINE_HEIGHT * len(lines) + 0.1 if lines else 0
    caption_text = figure.text(0.008, -0.04 / height, "\n".join(lines), va="top", **CAPTION_STYLE)
    bounding_box = Bbox([[0, -caption_height], [width, height]])
    contents = {}
    for file_format, omitted_keys in OMITTED_METADATA.items():
        file = io.BytesIO()
        figure.savefig(
            file, format=file_format, bbox_inches=bounding_box, metadata=dict.fromkeys(omitted_keys)
        )
        contents[file_format] = file.getvalue()
    caption_text.remove()
    return contents
