"""Metrics: functions that reduce one run's curve to a scalar.

A metric receives the steps that both runs of a pair logged, with NaN wherever either has no value, so the
two are always measured at the same points. It returns NaN if it is undefined on the curve.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]

TERMINAL_POINT_COUNT = 10
DRIFT_KINDS = ("raw", "normalised")


class Metric(NamedTuple):
    """A named function of one column of a run's curve."""

    name: str
    measure: Callable[[Floats, Floats], float]  # (steps [T], values [T]) -> scalar
    column: str = "score"


def compute_auc(steps: Floats, values: Floats, start: float = 0, end: float = 1) -> float:
    """Compute the trapezoid time-average of a curve.

    Args:
        steps: [T] ascending steps.
        values: [T] values, with NaN for a missing one.
        start, end: the window's inclusive bounds, as fractions of the last step.

    Returns:
        The average, or NaN if the window has no value.
    """
    steps, values = _select_window(steps, values, start, end)
    if len(steps) < 2:
        return _compute_mean(steps, values)
    return float(np.trapezoid(values, steps) / (steps[-1] - steps[0]))


def _compute_mean(steps: Floats, values: Floats, window: slice = slice(None)) -> float:
    valid_values = values[window][~np.isnan(values[window])]
    return float(valid_values.mean()) if valid_values.size else np.nan


def _select_window(steps: Floats, values: Floats, start: float, end: float) -> tuple[Floats, Floats]:
    mask = (steps >= start * steps[-1]) & (steps <= end * steps[-1]) & ~np.isnan(values)
    return steps[mask], values[mask]


def _compute_first_half_auc(steps: Floats, values: Floats) -> float:
    return compute_auc(steps, np.where(steps > 0, values, np.nan), end=0.5)


def _make_second_half_metric(name: str, statistic: Callable[[Floats], float]) -> Metric:
    def measure_second_half(steps: Floats, values: Floats) -> float:
        _, second_half = _select_window(steps, values, 0.5, 1)
        return float(statistic(second_half)) if len(second_half) > 1 else np.nan

    return Metric(name, measure_second_half)


def _compute_decreases(values: Floats) -> Floats:
    return np.maximum(values[:-1] - values[1:], 0)


TERMINAL = Metric("terminal", partial(_compute_mean, window=slice(-TERMINAL_POINT_COUNT, None)))
ENDPOINT = Metric("endpoint", partial(_compute_mean, window=slice(-1, None)))
AUC = Metric("AUC", compute_auc)
RETURN_AUC = Metric("return AUC", compute_auc, "return")
FIRST_HALF = Metric("first-half AUC", _compute_first_half_auc)
SECOND_HALF = Metric("second-half AUC", partial(compute_auc, start=0.5))
LAST_QUARTER = Metric("last-quarter AUC", partial(compute_auc, start=0.75))
DYNAMICS = (
    _make_second_half_metric("local fluctuation", lambda values: np.abs(np.diff(values)).mean()),
    _make_second_half_metric(
        "maximum drawdown", lambda values: (np.maximum.accumulate(values) - values).max()
    ),
    _make_second_half_metric("sum of falls", lambda values: _compute_decreases(values).sum()),
    _make_second_half_metric("worst single fall", lambda values: _compute_decreases(values).max()),
)


def drift(kind: str, *part: str) -> Metric:
    """Build the metric of mean target drift over training.

    Args:
        kind: one of `DRIFT_KINDS`.
        part: one of `runs.DRIFT_PARTS`, or "behaviour learner". The default is all sources and strata.
            Sources are numbered from the lowest discount; tables and figures label them by discount.

    Returns:
        The metric, whose name is also that of its column in `Runs.table`.
    """
    name = ", ".join([f"{kind} drift", *part])
    return Metric(name, _compute_mean, name)


def compute_sni(values: ArrayLike, baselines: ArrayLike) -> Floats:
    """Return (A − B) / ((|A| + |B|) / 2) elementwise for `values` A and `baselines` B, or 0 if both are 0."""
    a, b = np.asarray([values, baselines], dtype=float)
    magnitude = (abs(a) + abs(b)) / 2
    return (a - b) / np.where(magnitude == 0, 1, magnitude)


def compute_geometric_ratio(values: ArrayLike, baselines: ArrayLike) -> float:
    """Return the geometric mean of `values` [N] / `baselines` [N], or NaN unless all are positive."""
    terms = np.array([values, baselines], dtype=float)
    if not terms.size or not (terms > 0).all():
        return np.nan
    return float(np.exp(np.log(terms[0] / terms[1]).mean()))


def compute_mad(values: ArrayLike) -> float:
    """Return the unscaled median absolute deviation of `values` [N] from their median."""
    return float(np.median(np.abs(values - np.median(np.asarray(values)))))
