"""Figures that compare each formula of the theory with its numerical measurement."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from s2l.analysis.style import BLUE, GREY, LIGHT_GREY, RED, add_legend, create_figure, use_style
from s2l.analysis.text import format_discount


class SharedFeature(Protocol):
    """The methods of `theory.SharedFeature` that are plotted. Importing that class would import JAX."""

    def contracts(self, step: np.ndarray, reward: np.ndarray, /) -> np.ndarray: ...
    def largest_step(self, reward: np.ndarray, /) -> np.ndarray: ...
    def angles(self, step: float, /) -> np.ndarray: ...


@use_style()
def weights(discounts: Sequence[float], measured: np.ndarray) -> Figure:
    """Plot the weights `measured` [K, steps] of `discounts` [K], relative to those of the first discount."""
    figure, ((axis,),) = create_figure(height=3.0)
    offsets = np.arange(1, measured.shape[1] + 1)
    for discount, ratios in zip(discounts, measured / measured[0], strict=True):
        (line,) = axis.plot(offsets, (discount / discounts[0]) ** offsets, linewidth=1)
        axis.plot(offsets, ratios, ".", color=line.get_color())
        axis.text(
            offsets[-1] + 0.5, ratios[-1], f"γ = {format_discount(discount)}: {ratios[-1]:.1f}×", va="center"
        )
    axis.set(xlim=(0, 1.17 * offsets[-1]), xlabel="k, steps to the value that changes")
    axis.set_ylabel(f"weight, relative to γ = {format_discount(discounts[0])}")
    axis.grid(axis="y")
    return figure


@use_style()
def bound(discounts: Sequence[float], formula: np.ndarray, random: np.ndarray, worst: np.ndarray) -> Figure:
    """Plot the sensitivity bound against measured changes of the return.

    Args:
        discounts: [K] discounts, one per panel.
        formula: [K, n] the bound for returns of 1 to n steps.
        random: [K, n, trials] the changes under random perturbations.
        worst: [K, n] the change under the worst-case perturbation.
    """
    figure, axes = create_figure(1, len(discounts), height=3.0, sharey=True)
    n = np.arange(1, formula.shape[1] + 1)
    # Rounding moves no point by a pixel, and hides the differences between library versions.
    random = random.round(3)
    worst = worst.round(3)
    for k, axis in enumerate(axes.flat):
        axis.fill_between(n, random[k].max(-1), color=LIGHT_GREY, alpha=0.6, linewidth=0)
        axis.plot(n, np.median(random[k], -1), color=GREY, linewidth=1)
        axis.plot(n, formula[k], color=BLUE)
        axis.plot(n, worst[k], ".", color=RED, markersize=4)
        axis.set(
            title=f"γ = {format_discount(discounts[k])}", xlabel="n, steps in the return", ylim=(0, 1.03)
        )
    axes[0, 0].set_ylabel("change of the return / δ")
    legend_colours = {
        "the bound": BLUE,
        "worst case": RED,
        "random: range": LIGHT_GREY,
        "random: median": GREY,
    }
    add_legend(figure, ({"label": label, "color": colour} for label, colour in legend_colours.items()))
    return figure


@use_style()
def stability(shared: SharedFeature, detached: SharedFeature, step: float) -> Figure:
    """Plot where the updates of `shared` and `detached` contract, and their angles at step size `step`."""
    figure, ((region, trajectory),) = create_figure(1, 2, height=3.6)
    steps = np.geomspace(2e-4, 30, 120)
    rewards = np.geomspace(0.005, 3, 70)
    contracting = sum(model.contracts(steps, rewards[:, None]).astype(int) for model in (shared, detached))
    colour_map = ListedColormap(["white", "#8FC7E8", "#E6E6E6"])
    region.pcolormesh(steps, rewards, contracting, cmap=colour_map, vmin=0, vmax=2, rasterized=True)
    arms = {"every loss moves the feature": (shared, RED), "longest horizon detached": (detached, BLUE)}
    for model, colour in arms.values():
        # Rounded, since the joins of an exactly straight line depend on the CPU's rounding error.
        region.plot(model.largest_step(rewards).round(8), rewards, color=colour, linewidth=1.2)
        trajectory.plot(model.angles(step), ".-", color=colour, linewidth=1)
    region.plot(step, 1, "k*")
    region.text(0.05, 0.1, "both contract", transform=region.transAxes)
    region.text(0.95, 0.85, "neither contracts", transform=region.transAxes, ha="right")
    region.set(xscale="log", yscale="log", xlim=steps[[0, -1]], ylim=rewards[[0, -1]])
    region.set(title="Where the joint update contracts", xlabel="step size η", ylabel="reward r")
    trajectory.set(title=f"At ★: η = {step:.2g}, r = 1", xlabel="updates", ylabel="angle θ, radians")
    add_legend(figure, ({"label": label, "color": colour} for label, (_, colour) in arms.items()))
    return figure
