import random
import subprocess
import sys
from statistics import mean

import pytest

from s2l import studies
from s2l.config.presets import SCALES
from s2l.config.schema import remove_probe
from s2l.config.tasks import load_atari_games
from s2l.studies import STUDIES, build_job_groups, build_run_groups, select_runs
from s2l.utils.errors import S2LError


def get_arm_configs(study, scale, arm):
    return {group.jobs[arm].config for group in build_run_groups(study, scale) if arm in group.jobs}


@pytest.mark.parametrize(
    ("study", "arm", "paper", "laptop"),
    [
        ("atari57", "s2l4", 228, 57),
        ("control", "s2l4", 720, 48),
        ("offline", "s2l4", 45, 27),
        ("drift", "s2l4-all99", 64, 5),
        ("ablations", "s2l4-all99", 228, 5),
        ("ablations", "s2l4-writable", 228, 5),
        ("ablations", "base-wide", 228, 5),
        ("ablations", "s2l2", 208, 5),
        ("ablations", "s2l2-writable", 208, 5),
        ("shared-trunk", "mdh4", 228, 5),
        ("shared-trunk", "mdh4-wide", 228, 5),
        ("transfer-rules", "matched", 20, 5),
        ("maze-pairs", "s2l4", 40, 40),
        ("mazes", "s2l4-last-blocks4", 40, 40),
        ("mazes", "s2l4-values", 2, 2),
    ],
)
def test_grids_have_their_sizes(study, arm, paper, laptop):
    assert len(get_arm_configs(study, "paper", arm)) == paper
    assert len(get_arm_configs(study, "laptop", arm)) == laptop


def test_the_horizon_study_has_140_source_runs():
    configs = {
        job.config for jobs in build_job_groups("horizons", "paper") for job in jobs if job.method == "s2l2"
    }
    assert len(configs) == 140
    assert {round(1 / (1 - config.discounts[0])) for config in configs} == {4, 8, 10, 16, 32, 64, 100}


def test_studies_share_runs():
    for arm in ("base", "s2l4"):
        assert get_arm_configs("ablations", "paper", arm) == get_arm_configs("atari57", "paper", arm)
        assert get_arm_configs("shared-trunk", "paper", arm) == get_arm_configs("atari57", "paper", arm)
    for arm in ("s2l4", "s2l4-all99"):
        assert set(map(remove_probe, get_arm_configs("drift", "laptop", arm))) == get_arm_configs(
            "ablations", "laptop", arm
        )
    s2l2_configs = get_arm_configs("ablations", "laptop", "s2l2")
    assert (
        get_arm_configs("horizons", "laptop", "H=10")
        == get_arm_configs("transfer-rules", "laptop", "add")
        == s2l2_configs
    )


def test_the_maze_study_has_the_mechanism_arms_and_trains_equal_configs_once():
    for study in ("ablations", "shared-trunk", "horizons", "transfer-rules", "maze-pairs"):
        assert STUDIES[study].arms.items() <= STUDIES["mazes"].arms.items()
    assert sum(map(len, build_job_groups("mazes", "laptop"))) == 25 * 40 + 2
    assert sum(map(len, build_job_groups("mazes", "smoke"))) == 6 * 2 + 1
    assert get_arm_configs("maze-pairs", "laptop", "s2l4") == get_arm_configs("mazes", "paper", "s2l4")


def test_the_noise_floor_differs_from_base_only_in_its_seed():
    for group in build_run_groups("mazes", "smoke", seeds=[0, 1]):
        assert group.jobs["base-reseeded"].config == group.jobs["base"].config.replace(seed=group.seed + 1000)


def test_with_one_block_last_is_add_and_trains_once():
    assert get_arm_configs("transfer-rules", "paper", "last") == get_arm_configs(
        "transfer-rules", "paper", "add"
    )
    assert {len(jobs) for jobs in build_job_groups("transfer-rules", "paper")} == {4}
    assert {len(jobs) for jobs in build_job_groups("transfer-rules", "laptop")} == {5}


@pytest.mark.parametrize("scale", SCALES)
def test_the_policies_that_generate_the_strata_are_trained_by_an_earlier_study(scale):
    order = list(STUDIES)
    assert order.index("atari57") < order.index("drift") < order.index("ablations")
    policies = {config.probe.policy for config in get_arm_configs("drift", scale, "s2l4")}
    assert policies <= get_arm_configs("atari57", scale, "base")


def test_the_drift_games_are_the_stated_draw():
    others = [game for game in studies.ALL_GAMES if game not in studies.DEVELOPMENT_GAMES]
    assert sorted(random.Random(0).sample(others, 11)) == list(studies.DRAWN_GAMES)


def test_the_mechanism_games_are_where_the_shipped_base_runs_gained_most(workspace):
    gains = {}
    for config in get_arm_configs("atari57", "laptop", "base"):
        curve, game = workspace.find(config).record.curve, load_atari_games()[config.task]
        if curve["games"][-1] >= 20:
            returns = [value for value in curve["return"] if value is not None]
            gains[config.task] = (mean(returns[-10:]) - returns[0]) / (game.human - game.random)
    assert sorted(sorted(gains, key=gains.get)[-5:]) == list(studies.MECHANISM_GAMES)


def test_more_tasks_come_before_more_seeds():
    order = [
        (group.task, group.seed) for group in build_run_groups("atari57", "paper", ["Pong", "Alien"], [7, 2])
    ]
    assert order == [("Pong", 7), ("Alien", 7), ("Pong", 2), ("Alien", 2)]


def test_equal_tasks_seeds_and_cells_are_deduplicated():
    assert len(build_run_groups("atari57", "laptop", ["MsPacman", "ALE/MsPacman-v5"], [1, 1])) == 1
    kron_groups = build_run_groups("control", "laptop", overrides={"optimiser": "kron"})
    assert len(kron_groups) == len({group.jobs["base"].config for group in kron_groups}) == 24


def test_an_arms_own_settings_take_precedence_over_the_overrides():
    arms = {"mine": {"method": "s2l4", "width": 48}}
    (group,) = build_run_groups("drift", "laptop", ["Pong"], overrides={"width": 32}, arms=arms)
    assert {arm: job.config.width for arm, job in group.jobs.items()} == {
        "s2l4-all99": 32,
        "s2l4": 32,
        "mine": 48,
    }
    assert group.jobs["mine"].config.probe


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("atari", "laptop"), "Did you mean 'atari57'"),
        (("drift", "lapto"), "Did you mean 'laptop'"),
        (("control", "laptop", ["Pong"]), "not a task of the control study"),
        (("atari57", "paper", None, range(5000)), "over the limit"),
    ],
)
def test_bad_grids_are_refused(arguments, message):
    with pytest.raises(S2LError, match=message):
        build_job_groups(*arguments)


def test_studies_import_nothing_heavy():
    code = "import sys, s2l.studies; print({'jax', 'pandas', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_each_study_takes_the_tasks_and_overrides_of_its_domain():
    names = ["atari57", "control", "offline"]
    selection = select_runs(names, "laptop", ["pong", "walker-walk"], [0], {"envs": 8, "width": 32})
    assert selection["offline"] == []
    atari, control = (selection[name][0].jobs["base"].config for name in names[:2])
    assert (atari.task, atari.envs, atari.width) == ("Pong", 8, 32)
    assert (control.task, control.width) == ("walker-walk", 32)
    with pytest.raises(S2LError, match="Unknown setting 'envs'"):
        select_runs(["control"], "laptop", overrides={"envs": 8})
