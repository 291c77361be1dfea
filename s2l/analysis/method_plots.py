"""Figures that explain the method: the chain, its gradients, and curves as they grow."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from numpy.typing import ArrayLike

from s2l.analysis.style import BLACK, BLUE, GREY, RED, add_legend, create_figure, make_line_styles, use_style
from s2l.analysis.text import escape_figure_text, format_discount
from s2l.records.record import Curve


@use_style()
def chain(discounts: Sequence[float]) -> Figure:
    """Draw Figure 1, with a row for each of the ascending `discounts`."""
    figure, ((axis,),) = create_figure(height=0.6 + 0.8 * len(discounts))
    last = len(discounts) - 1
    stages = {1.5: "encoder", 2.9: "block", 3.9: "+", 4.9: "block", 5.9: "+", 6.9: "head"}

    def draw_node(x: float, y: float, label: str, edge: str = "none", fill: str = "white") -> Any:
        box = {"boxstyle": "circle,pad=0.2" if label == "+" else "round,pad=0.55", "ec": edge, "fc": fill}
        return axis.text(x, y, label, ha="center", va="center", bbox=box)

    def draw_arrow(start: Any, end: Any, colour: str, linestyle: str = "-") -> None:
        arrow_style = {
            "arrowstyle": "-|>",
            "color": colour,
            "linestyle": linestyle,
            "shrinkA": 0,
            "shrinkB": 1,
        }
        patches = {"patchA": start.get_bbox_patch(), "patchB": end.get_bbox_patch()}
        axis.annotate("", end.get_position(), start.get_position(), arrowprops=arrow_style | patches)

    input_node = draw_node(0, last / 2, "shared\ntransitions", BLACK)
    source_sums: list[Any] = []
    for k, discount in enumerate(discounts):
        edge, fill, role = (BLUE, "#DCEDF7", "behaviour") if k == last else (GREY, "#F2F2F2", "source")
        row = [draw_node(x, k, name, edge, fill) for x, name in stages.items()]
        row.append(
            draw_node(
                8.5,
                k,
                f"{role}, γ = {format_discount(discount)}\nown loss" + (", and acts" if k == last else ""),
            )
        )
        for start, end in zip([input_node, *row], row, strict=False):
            draw_arrow(start, end, edge)
        sums = [stage for stage in row if stage.get_text() == "+"]
        for source, receiver in zip(source_sums, sums, strict=False):
            draw_arrow(source, receiver, RED, "--")
            axis.text(source.get_position()[0] + 0.08, k - 0.5, "sg", color=RED, va="center")
        source_sums = sums
    axis.set(xlim=(-0.7, 9.4), ylim=(last + 0.45, -0.45))
    axis.set_title("Features pass to longer horizons through a stop-gradient (sg), and nothing passes back")
    axis.set_axis_off()
    return figure


@use_style()
def gradients(matrices: Mapping[str, ArrayLike], discounts: Sequence[float]) -> Figure:
    """Plot each of `matrices` [K, K] under its title, labelled by `discounts` [K]. Only zero is white."""
    figure, axes = create_figure(1, len(matrices), height=3.3)
    names = list(map(format_discount, discounts))
    max_norm = np.max(list(matrices.values()))
    for axis, (title, matrix) in zip(axes.flat, matrices.items(), strict=True):
        axis.imshow(np.ma.masked_equal(matrix, 0), cmap="Blues", vmin=-0.3 * max_norm, vmax=1.8 * max_norm)
        for (row, column), norm in np.ndenumerate(np.asarray(matrix)):
            axis.text(column, row, f"{norm:.3g}", ha="center", va="center", color=BLACK if norm else GREY)
        axis.set_xticks(range(len(names)), names)
        axis.set_yticks(range(len(names)), names)
        axis.set(
            title=escape_figure_text(title), xlabel="parameters of learner γ", ylabel="loss of learner γ"
        )
    return figure


@use_style()
def plot_live_curves(curves: Mapping[str, Curve], title: str, steps: int) -> Figure:
    """Plot the returns in `curves` under their arms' labels, with `title`, over a budget of `steps`."""
    figure, ((axis,),) = create_figure(height=2.8)
    line_styles = make_line_styles(curves)
    for arm, curve in curves.items():
        line_styles[arm]["label"] = escape_figure_text(arm)
        axis.plot(curve["step"], np.array(curve["return"], float), marker=".", **line_styles[arm])
    axis.set(title=escape_figure_text(f"{title}, so far"), xlim=(0, steps), xlabel="steps", ylabel="return")
    axis.xaxis.set_major_formatter(EngFormatter(sep=""))
    add_legend(figure, line_styles.values())
    return figure
