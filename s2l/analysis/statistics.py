"""Estimates, intervals and verdicts for values grouped by task."""

from collections.abc import Callable, Iterable
from enum import StrEnum
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from s2l.analysis.metrics import Floats
from s2l.analysis.text import Interval, UnsignedInterval

Aggregation = Literal["mean", "median", "IQM"]

SIGNIFICANCE_LEVEL = 0.05
RESAMPLE_COUNT = 2000
MAX_BOOTSTRAP_VALUES = 20_000  # resampling more takes minutes
BOOTSTRAP_BATCH_VALUES = 500_000
# With fewer tasks the bootstrap's coverage is too low, and Student's t is used instead.
MIN_BOOTSTRAP_TASKS = 20
MIN_VERDICT_TASKS = 3
# Tables and figures show no bootstrap of fewer runs: it is little more than their range.
MIN_BOOTSTRAP_RUNS = 5
# If a larger fraction of the pairs diverged, the remaining ones are a biased sample.
MAX_DIVERGED_FRACTION = 0.05
MAX_SAMPLE_SIZE = 10_000
NO_INTERVAL = Interval(np.nan, np.nan)


class Verdict(StrEnum):
    """Whether an effect has the expected sign."""

    AGREES = "agrees"
    DISAGREES = "disagrees"
    INCONCLUSIVE = "inconclusive"
    NOT_RUN = "not run"


class Effect(NamedTuple):
    """A paired difference, aggregated over tasks."""

    value: float
    interval: Interval  # the one that verdicts use
    bootstrap: Interval
    tasks: int
    diverged_fraction: float = 0.0  # of the pairs; these do not contribute to `value`

    @property
    def test(self) -> str:
        """The method behind `interval`: "t" or "bootstrap"."""
        return "t" if self.tasks < MIN_BOOTSTRAP_TASKS else "bootstrap"

    @property
    def has_excess_divergence(self) -> bool:
        return self.diverged_fraction > MAX_DIVERGED_FRACTION

    def get_verdict(self, expected_sign: int = 1) -> Verdict:
        """Return whether the effect has `expected_sign`, which is 1 or -1."""
        if self.has_excess_divergence or 0 < self.tasks < MIN_VERDICT_TASKS:
            return Verdict.INCONCLUSIVE
        if not self.tasks:
            return Verdict.NOT_RUN
        low, high = sorted(expected_sign * bound for bound in self.interval)
        if low > 0:
            return Verdict.AGREES
        return Verdict.DISAGREES if high < 0 else Verdict.INCONCLUSIVE


def aggregate_values(values: Floats, kind: Aggregation) -> Floats:
    """Reduce `values` [..., N] to [...] by `kind`, ignoring NaN. Each kind is computed as a trimmed mean."""
    count = (~np.isnan(values)).sum(-1, keepdims=True)
    trim_count = {"mean": 0 * count, "IQM": count // 4, "median": (count - 1) // 2}[kind]
    rank = np.arange(values.shape[-1])
    mask = (rank >= trim_count) & (rank < count - trim_count)
    return np.where(mask, np.sort(values, axis=-1), 0).sum(-1) / mask.sum(-1)


def compute_t_margin(standard_deviation: Any, count: Any) -> Any:
    """Return the half-width of Student's 95% interval for the mean of `count` values, elementwise."""
    return special.stdtrit(count - 1, 1 - SIGNIFICANCE_LEVEL / 2) * standard_deviation / np.sqrt(count)


def estimate_effect(
    differences: Iterable[ArrayLike], within: Aggregation = "mean", across: Aggregation = "mean"
) -> Effect:
    """Aggregate paired differences.

    Args:
        differences: one array per task, of any length.
        within: reduces a task's differences to its effect.
        across: reduces the tasks' effects.

    Returns:
        The estimate and its 95% intervals. Student's interval is always for the mean of the tasks' effects.
    """
    values = _stack_tasks(differences)
    if not values.size:
        return Effect(np.nan, NO_INTERVAL, NO_INTERVAL, 0)
    effects = aggregate_values(values, within)
    bounds = _compute_bootstrap(
        values, lambda sample: aggregate_values(aggregate_values(sample, within), across)
    )
    interval = bootstrap = Interval(*bounds)
    if len(effects) < MIN_BOOTSTRAP_TASKS:
        margin = compute_t_margin(effects.std(ddof=1), len(effects)) if len(effects) > 1 else np.nan
        interval = Interval(float(effects.mean() - margin), float(effects.mean() + margin))
    return Effect(float(aggregate_values(effects, across)), interval, bootstrap, len(effects))


def aggregate_scores(scores: Iterable[ArrayLike], kind: Aggregation) -> tuple[float, Interval]:
    """Aggregate one method's scores.

    Args:
        scores: one array of runs per task, of any length.
        kind: the mean or median of the tasks' means, or the IQM of all runs.

    Returns:
        The estimate and its 95% bootstrap interval.
    """

    def compute_statistic(values: Floats) -> Floats:
        pooled = values.reshape(*values.shape[:-2], -1)
        return aggregate_values(pooled if kind == "IQM" else aggregate_values(values, "mean"), kind)

    values = _stack_tasks(scores)
    return float(compute_statistic(values)), UnsignedInterval(*_compute_bootstrap(values, compute_statistic))


def compute_profile_band(scores: Iterable[ArrayLike], thresholds: Floats) -> tuple[Any, Any]:
    """Compute the pointwise 95% bootstrap band of a performance profile.

    Args:
        scores: one array of runs per task, of any length.
        thresholds: [N] scores.

    Returns:
        The lower and upper bounds [N] of the fraction of runs above each threshold, with tasks weighted
        equally. Both are NaN if there is no bootstrap for this number of runs.
    """

    def compute_fractions(sample: Floats) -> Floats:
        weights = 1 / (~np.isnan(sample)).sum(-1, keepdims=True) / sample.shape[1]
        return np.stack([((sample > threshold) * weights).sum((1, 2)) for threshold in thresholds], -1)

    low, high = _compute_bootstrap(_stack_tasks(scores), compute_fractions)
    return low, high


def compute_sign_test(effects: ArrayLike) -> float:
    """Return the exact two-sided p-value that `effects` [N] have median zero. Ties are excluded."""
    signs = np.sign(np.asarray(effects, dtype=float))
    positive_count = int((signs > 0).sum())
    negative_count = int((signs < 0).sum())
    tail = special.bdtr(min(positive_count, negative_count), positive_count + negative_count, 0.5)
    return min(1.0, 2 * float(tail))


def compute_sign_test_size(win_rate: float, power: float = 0.8) -> int:
    """Compute the sample size that `compute_sign_test` needs at `SIGNIFICANCE_LEVEL`.

    Args:
        win_rate: the probability that a difference is positive, above 0.5.
        power: the required probability of a significant positive result.

    Returns:
        The smallest number of differences that has this power.
    """
    for size in range(1, MAX_SAMPLE_SIZE):
        loss_counts = np.arange(size // 2 + 1)
        significant = loss_counts[2 * special.bdtr(loss_counts, size, 0.5) <= SIGNIFICANCE_LEVEL]
        if significant.size and special.bdtr(significant[-1], size, 1 - win_rate) >= power:
            return size
    raise ValueError(f"win_rate={win_rate} needs over {MAX_SAMPLE_SIZE:,} differences for power={power}")


def _stack_tasks(groups: Iterable[ArrayLike]) -> Floats:
    """Return [task, seed], padded with NaN, and sorted so that the input's order changes no interval."""
    rows = sorted(np.sort(np.asarray(group, dtype=float)).tolist() for group in groups)
    width = max(map(len, rows), default=0)
    return np.array([row + [np.nan] * (width - len(row)) for row in rows])


def _compute_bootstrap(values: Floats, statistic: Callable[[Floats], Floats]) -> list[Any]:
    """Return the 95% percentile bounds of `statistic`, resampling tasks and then each task's seeds."""
    if not 2 <= values.size <= MAX_BOOTSTRAP_VALUES:
        return list(NO_INTERVAL)
    rng = np.random.RandomState(0)  # unlike Generator's, its stream is the same in every NumPy version
    seed_counts = (~np.isnan(values)).sum(1)
    batch_size = BOOTSTRAP_BATCH_VALUES // values.size
    estimates = []
    for start in range(0, RESAMPLE_COUNT, batch_size):
        tasks = rng.randint(len(values), size=(min(batch_size, RESAMPLE_COUNT - start), len(values), 1))
        seeds = (rng.random_sample((len(tasks), *values.shape)) * seed_counts[tasks]).astype(int)
        sample = np.where(np.arange(values.shape[1]) < seed_counts[tasks], values[tasks, seeds], np.nan)
        estimates.append(statistic(sample))
    return np.percentile(np.concatenate(estimates), [2.5, 97.5], axis=0).tolist()
