"""Metrics and pairing, against small cases with known results."""

import fake_records
import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats

from s2l import studies
from s2l.analysis import metrics, tables
from s2l.analysis.pairs import pair_runs
from s2l.analysis.runs import DRIFT_PARTS, Runs

NAN = float("nan")
STEPS = np.arange(9.0) * 10
CURVE = np.array([0, 2, 2, 6, 8, 5, 3, 9, 7.0])


def make_table(*runs, **columns):
    """Each run is (method, task, seed, scores)."""
    rows = [(*run, step, score) for *run, scores in runs for step, score in enumerate(scores, 1)]
    return pd.DataFrame(rows, columns=["method", "task", "seed", "step", "score"]).assign(**columns)


def pair_arms(frame, metric=metrics.TERMINAL, **options):
    return pair_runs(frame, [("a", "b")], [metric], **options)


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        (metrics.ENDPOINT, 7),
        (metrics.AUC, (1 + 2 + 4 + 7 + 6.5 + 4 + 6 + 8) / 8),
        (metrics.FIRST_HALF, (2 + 4 + 7) / 3),  # step 0 is excluded
        (metrics.SECOND_HALF, (6.5 + 4 + 6 + 8) / 4),
        (metrics.LAST_QUARTER, (6 + 8) / 2),
        # The second half is 8, 5, 3, 9, 7.
        *zip(metrics.DYNAMICS, [(3 + 2 + 6 + 2) / 4, 8 - 3, 3 + 2 + 2, 3], strict=True),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_metric_matches_known_value(metric, expected):
    assert metric.measure(STEPS, CURVE) == approx(expected)
    assert np.isnan(metric.measure(STEPS, CURVE * NAN))


def test_increasing_curve_has_no_decreases():
    assert [metric.measure(STEPS, STEPS) for metric in metrics.DYNAMICS] == [10, 0, 0, 0]


def test_auc_weighs_by_time():
    assert metrics.compute_auc(np.array([0, 1, 10.0]), np.array([0, 2, 4.0])) == approx((1 * 1 + 9 * 3) / 10)


def test_terminal_uses_those_of_the_last_ten_points_that_both_runs_have():
    arm_scores = [100, 100, 1, 2, 3, 4, 5, 6, 7, 8, 9, NAN]
    baseline_scores = [0, 0, NAN, 1, 1, 1, 1, 1, 1, 1, 1, 50]
    (row,) = pair_arms(
        make_table(("a", "x", 0, arm_scores), ("b", "x", 0, baseline_scores))
    ).pairs.itertuples()
    assert (row.value, row.against, row.difference) == (5.5, 1, 4.5)


def test_auc_uses_the_steps_where_both_runs_have_a_value():
    frame = make_table(("a", "x", 0, [9, 2, 4, 6]), ("b", "x", 0, [NAN, 1, NAN, 1]))
    assert pair_arms(frame, metrics.AUC).pairs["difference"].item() == 4 - 1


def test_differences_are_formed_within_a_seed_whatever_the_order_of_rows():
    arm_scores, baseline_scores = (10, 21, 0), (9, 19, 30)
    runs = [
        (m, "x", seed, [v, v])
        for m, values in (("a", arm_scores), ("b", baseline_scores))
        for seed, v in enumerate(values)
    ]
    frame = make_table(*runs).sample(frac=1, random_state=0)
    assert pair_arms(frame, within="median").compute_task_effects().item() == 1  # the medians differ by -9
    assert pair_arms(frame, within="mean").compute_task_effects().item() == -9


def test_excluded_pairs_have_reasons():
    frame = pd.concat(
        [
            make_table(("a", "good", 0, [1, 2]), ("b", "good", 0, [1, 1]), ("a", "alone", 0, [1, 1])),
            make_table(("a", "long", 0, [NAN, NAN]), ("b", "long", 0, [NAN, 1])),
            make_table(("a", "short", 0, [1]), ("b", "short", 0, [1, 1])),
            make_table(("a", "unstable", 0, [1]), fault="diverged at step 1", diverged=True),
            make_table(("b", "unstable", 0, [1, 1]), ("b", "moved", 0, [1, 1])),
            make_table(("a", "moved", 0, [1, 1]), data="other"),
        ]
    ).fillna({"fault": "", "data": "", "diverged": False})
    paired = pair_arms(frame, noun="game")
    assert list(paired.pairs["task"]) == ["good"]
    assert dict(zip(paired.excluded["task"], paired.excluded["reason"], strict=True)) == {
        "alone": "no run of b",
        "long": "no finished game",
        "short": "different budgets",
        "unstable": "a: diverged at step 1",
        "moved": "different data",
    }
    assert (paired.count, paired.diverged, len(tables.tabulate_exclusions(paired))) == (1, 1, 4)


def test_pair_from_two_devices_is_valid_and_marked():
    frame = pd.concat(
        [make_table(("a", "x", 0, [1]), device="cpu"), make_table(("b", "x", 0, [1]), device="gpu")]
    )
    assert list(pair_arms(frame).pairs["mixed_devices"]) == [True]


def test_sni_matches_known_values():
    assert list(metrics.compute_sni([3, -1, 0, 5], [1, -3, 0, -5])) == [1, 1, 0, 2]


def test_table_8_is_a_geometric_mean_and_undefined_unless_both_are_positive():
    frame = make_table(
        *[("a", "up", 0, [2]), ("b", "up", 0, [1]), ("a", "up", 1, [16]), ("b", "up", 1, [2])],
        *[
            ("a", "negative", 0, [-2]),
            ("b", "negative", 0, [-1]),
            ("a", "zero", 0, [1]),
            ("b", "zero", 0, [0]),
        ],
    )
    ratios = tables.geometric_ratios(pair_arms(frame, metrics.AUC))
    assert list(ratios["a ÷ b"]) == [approx(4), "undefined", "undefined"]


def test_mad_is_over_seeds_and_needs_three():
    scores = {("a", "x"): (1, 2, 10), ("b", "x"): (0, 4, 9), ("a", "y"): (1, 2), ("b", "y"): (1, 5)}
    frame = make_table(
        *[(*run, seed, [v]) for run, values in scores.items() for seed, v in enumerate(values)]
    )
    spread = pair_arms(frame).as_mad()
    assert spread.pairs[["task", "value", "against", "difference"]].to_numpy().tolist() == [["x", 1, 4, -3]]
    assert spread.count == 3


def test_horizons_are_chosen_per_game_over_seeds_and_globally_over_all_pairs():
    aucs = {
        "x": {"short": (3, 3, 1), "long": (2, 2, 900)},  # medians of SNI: 1 and 2/3
        "y": {"short": (1, 1, 1), "long": (2, 2, 2)},  # 0 and 2/3
    }
    runs = [(h, t, s, [v]) for t, arms in aucs.items() for h, vs in arms.items() for s, v in enumerate(vs)]
    frame = make_table(*runs, *[("base", t, s, [1]) for t in aucs for s in range(4)], ("short", "y", 3, [99]))
    paired = pair_runs(frame, [("short", "base"), ("long", "base")], [metrics.AUC]).as_sni()
    selection = tables.selection(paired)
    assert list(selection["best"]) == ["short", "long", "long"]
    assert list(selection["Δ short"]) == [1, 0, 0]  # seed 3 is excluded, since one arm lacks it


def make_runs(workspace, study, task, make_columns):
    """Return the first run group of `study`, with the columns from `make_columns` in each curve."""
    groups = studies.build_run_groups(study, "smoke", [task])[:1]
    for job in groups[0].jobs.values():
        record = fake_records.make_record(job)
        workspace.add_record(
            record.replace(curve=record.curve | make_columns(job, len(record.curve["step"])))
        )
    return Runs(study, groups, workspace, next(iter(groups[0].jobs)))


@pytest.mark.parametrize(
    ("study", "task", "raw", "score", "unit"),
    [
        ("atari57", "Pong", -3.05, 0.5, "HNS"),  # random -20.7, human 14.6
        ("offline", "mujoco/hopper/medium-v0", 3234.3, 100, "normalised score"),
        ("offline", "mujoco/halfcheetah/expert-v0", -280.178953, 0, "normalised score"),
        ("offline", "mujoco/walker2d/simple-v0", (1.629008 + 4592.3) / 2, 50, "normalised score"),
        ("offline", "mujoco/ant/simple-v0", 12, 12, "return"),
        ("control", "walker-walk", 700, 700, "return"),
    ],
)
def test_scores_are_normalised(workspace, study, task, raw, score, unit):
    runs = make_runs(workspace, study, task, lambda job, points: {"return": [raw] * points})
    assert (runs.unit, runs.pair(metrics.AUC).pairs["value"].item()) == (unit, approx(score))


def test_a_control_pair_needs_every_evaluation(workspace):
    runs = make_runs(workspace, "control", "walker-walk", lambda job, n: {"return": [None] + [1] * (n - 1)})
    paired = runs.pair(metrics.ENDPOINT)
    assert paired.empty
    assert "missing evaluation" in paired.excluded["reason"].item()


def test_drift_is_the_mean_over_intervals_strata_and_the_three_sources(workspace):
    def make_drift_columns(job, points):
        return {
            f"drift_raw_{stratum}_{k}": [level + extra - 1, level + extra + 1] * (points // 2)
            for k, level in enumerate([1, 2, 6, 1000])
            for stratum, extra in (("random", 0), ("policy", 10))
        }

    runs = make_runs(workspace, "drift", "Pong", make_drift_columns)
    parts = [
        (),
        ("source 1",),
        ("source 3",),
        ("random stratum",),
        ("policy stratum",),
        ("behaviour learner",),
    ]
    values = runs.pair(*(metrics.drift("raw", *part) for part in parts)).pairs["value"]
    assert list(values) == [8, 6, 11, 3, 13, 1005]


def test_drift_sources_are_labelled_by_discount(workspace):
    arms = {"own": {"method": "s2l4", "discounts": (0.5, 0.95, 0.9995, 0.9999)}}
    fake_records.fill_workspace(workspace, "smoke", ["drift"], arms=arms)
    runs = Runs("drift", studies.build_run_groups("drift", "smoke", arms=arms), workspace)
    sources = [metrics.drift("raw", part) for part in DRIFT_PARTS[:3]]
    table = tables.effects(runs.pair(*sources, contrasts=[("s2l4", "s2l4-all99"), ("own", "s2l4")]))
    discounts = ["0.9 vs 0.99", "0.95 vs 0.99", "0.98 vs 0.99", "0.5 vs 0.9", "0.95", "0.9995 vs 0.98"]
    assert list(table["metric"]) == [f"raw drift, source γ = {text}" for text in discounts]


@pytest.mark.parametrize(
    ("study", "library", "is_emulator"),
    [
        ("atari57", "envpool", True),
        ("atari57", "mujoco", False),
        ("control", "envpool", True),
        ("control", "gymnasium", False),
        ("offline", "mujoco", True),
        ("offline", "gymnasium", True),
        ("offline", "envpool", False),
    ],
)
def test_runs_from_different_emulator_versions_are_not_paired(workspace, study, library, is_emulator):
    paired = pair_versions(workspace, study, fake_records.VERSIONS, fake_records.VERSIONS | {library: "9.9"})
    assert paired.empty == is_emulator
    if is_emulator:
        reason = tables.tabulate_exclusions(paired)["reason"].item()
        assert f"{library} 9.9" in reason
        assert f"{library} {fake_records.VERSIONS[library]}" in reason
        assert "Train both on one version" in reason


def test_unknown_emulator_versions_count_as_different(workspace):
    assert list(pair_versions(workspace, "atari57", {}, {}).excluded["cause"]) == ["different emulators"]


def pair_versions(workspace, study, *versions):
    group = studies.build_run_groups(study, "smoke")[0]
    for job, job_versions in zip(group.jobs.values(), versions, strict=True):
        record = fake_records.make_record(job)
        workspace.add_record(record.replace(provenance=record.provenance.replace(versions=job_versions)))
    return Runs(study, [group], workspace).pair(metrics.AUC)


@pytest.mark.parametrize("sign", [1, -1])
def test_probability_of_improvement_matches_mann_whitney(sign):
    rng = np.random.RandomState(0)
    scores = {
        task: rng.randint(4, size=(2, seed_count)) for task, seed_count in (("x", 1), ("y", 4), ("z", 7))
    }
    runs = [
        ("ab"[index], task, seed, [value])
        for task, values in scores.items()
        for (index, seed), value in np.ndenumerate(values)
    ]
    expected = np.mean(
        [stats.mannwhitneyu(*sign * values).statistic / values[0].size ** 2 for values in scores.values()]
    )
    assert tables.effects(pair_arms(make_table(*runs)), side=sign)["P(improvement)"].item() == approx(
        expected
    )
