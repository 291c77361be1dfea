"""Intervals, tests and verdicts, against SciPy and simulations."""

import numpy as np
import pytest
from pytest import approx
from scipy import stats

from s2l.analysis import statistics
from s2l.analysis.statistics import aggregate_scores, compute_sign_test, estimate_effect

GRIDS = [(5, 1), (4, 3), (9, 5), (57, 4)]


def simulate_differences(rng, tasks, seeds, true_effect):
    """Tasks differ from each other as much as seeds do."""
    return true_effect + rng.normal(size=(tasks, 1)) + rng.normal(size=(tasks, seeds))


@pytest.mark.parametrize(("within", "across"), [("mean", "mean"), ("median", "mean"), ("median", "median")])
@pytest.mark.parametrize(("tasks", "seeds"), GRIDS)
def test_the_verdicts_interval_covers_the_truth(monkeypatch, tasks, seeds, within, across):
    # The small grids' verdicts don't use the bootstrap, and fewer resamples only make it narrower.
    monkeypatch.setattr(statistics, "RESAMPLE_COUNT", 200 if tasks >= statistics.MIN_BOOTSTRAP_TASKS else 1)
    rng = np.random.RandomState(0)
    intervals = [
        estimate_effect(simulate_differences(rng, tasks, seeds, 0.7), within, across).interval
        for _ in range(200)
    ]
    assert np.mean([low <= 0.7 <= high for low, high in intervals]) >= 0.9


@pytest.mark.parametrize(("tasks", "seeds"), GRIDS)
def test_simulated_effects_give_the_three_verdicts(tasks, seeds):
    for true_effect, verdict, opposite in (
        (5, "agrees", "disagrees"),
        (-5, "disagrees", "agrees"),
        (0, *["inconclusive"] * 2),
    ):
        estimate = estimate_effect(simulate_differences(np.random.RandomState(1), tasks, seeds, true_effect))
        assert (estimate.get_verdict(1), estimate.get_verdict(-1)) == (verdict, opposite)


def test_too_little_evidence_gives_no_verdict():
    assert estimate_effect([]).get_verdict() == "not run"
    assert (
        estimate_effect([[1.0, 1.1]]).get_verdict()
        == estimate_effect([[1.0], [1.001]]).get_verdict()
        == "inconclusive"
    )
    assert estimate_effect([[1.0], [1.001], [1.002]]).get_verdict() == "agrees"
    assert estimate_effect(np.zeros((30, 2))).get_verdict() == "inconclusive"


def test_below_twenty_tasks_the_interval_is_students():
    values = simulate_differences(np.random.RandomState(2), 20, 3, 1)
    few, many = estimate_effect(values[:19], "median"), estimate_effect(values, "median")
    assert few.interval == approx(
        tuple(stats.ttest_1samp(np.median(values[:19], 1), 0).confidence_interval())
    )
    assert few.interval != few.bootstrap
    assert many.interval == many.bootstrap


def test_the_bootstrap_matches_a_plain_loop_on_a_ragged_grid():
    rng = np.random.RandomState(3)
    groups = [rng.normal(task % 3, 3, size=1 + task % 4) for task in range(8)]
    resampled = [
        np.mean([np.median(rng.choice(groups[task], len(groups[task]))) for task in rng.choice(8, 8)])
        for _ in range(2000)
    ]
    low, high = np.percentile(resampled, [2.5, 97.5])
    assert estimate_effect(groups, "median").bootstrap == approx((low, high), abs=0.07 * (high - low))
    assert estimate_effect(groups, "median") == estimate_effect(
        [group[::-1] for group in groups[::-1]], "median"
    )


def test_aggregates_match_scipy():
    rng = np.random.RandomState(4)
    groups = [rng.lognormal(size=1 + task % 5) for task in range(12)]
    means = [group.mean() for group in groups]
    expected = {
        "mean": np.mean(means),
        "median": np.median(means),
        "IQM": stats.trim_mean(np.hstack(groups), 0.25),
    }
    for kind, value in expected.items():
        estimate, (low, high) = aggregate_scores(groups, kind)
        assert low < estimate == approx(value)
        assert estimate < high


def test_the_sign_test_is_exact_and_excludes_ties():
    assert compute_sign_test([1] * 40 + [-1] * 17 + [0] * 5) == approx(stats.binomtest(40, 57).pvalue)
    assert compute_sign_test([1, -1]) == compute_sign_test([0, 0]) == compute_sign_test([]) == 1


@pytest.mark.parametrize("win_rate", [1.0, 42 / 52, 40 / 57, 465 / 720])
def test_sign_test_size_is_the_smallest_with_80_percent_power(win_rate):
    def compute_power(size):
        win_counts = np.arange(size + 1)
        is_significant = 2 * stats.binom.sf(win_counts - 1, size, 0.5) <= 0.05
        return stats.binom.pmf(win_counts[is_significant], size, win_rate).sum()

    size = statistics.compute_sign_test_size(win_rate)
    assert max(map(compute_power, range(1, size))) < 0.8 <= compute_power(size)


def test_profile_band_of_single_seeds_is_the_binomial_interval():
    low, high = statistics.compute_profile_band(np.arange(100.0)[:, None], np.array([-1, 29.5, 99]))
    expected_low, expected_high = np.array(stats.binom.interval(0.95, 100, 0.7)) / 100
    assert low == approx([1, expected_low, 0], abs=0.015)
    assert high == approx([1, expected_high, 0], abs=0.015)
