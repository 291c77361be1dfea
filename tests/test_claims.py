"""The scorecard and its summaries."""

import fake_records
import numpy as np
import pandas as pd
import pytest
from pytest import approx

from s2l import studies
from s2l.analysis import claims, metrics, tables
from s2l.analysis.runs import Runs, get_score_normaliser
from s2l.method.theory import Check
from s2l.records.workspace import Workspace


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path, fresh=True)


def load_study(workspace, study, scale, **grid):
    return Runs(study, studies.build_run_groups(study, scale, **grid), workspace)


def make_card(workspace, study, scale, modified=False, **grid):
    return claims.scorecard({study: load_study(workspace, study, scale, **grid)}, scale, modified)


@pytest.mark.parametrize(("gain", "verdict"), [(0.2, "agrees"), (-0.2, "disagrees"), (0, "inconclusive")])
def test_verdict_follows_the_records(workspace, gain, verdict):
    fake_records.fill_workspace(workspace, "laptop", ["atari57"], gain=gain)
    (row,) = make_card(workspace, "atari57", "laptop").to_dict("records")
    assert (row["verdict"], row["pairs"], row["scale"], row["note"]) == (verdict, 57, "laptop", "")
    assert str(row["reported"]) == "+0.049; 40 of 57"
    assert list(make_card(workspace, "atari57", "laptop", modified=True)["verdict"]) == ["not run"]


def test_lower_drift_agrees_with_the_paper(workspace):
    card = make_card(fake_records.fill_workspace(workspace, "laptop", ["drift"]), "drift", "laptop")
    assert set(card["verdict"]) == {"agrees"}
    assert max(card["our Δ"]) < 0
    assert card["baseline level"].isna().all()


def test_control_claims_need_the_papers_budget(workspace):
    grid = {"seeds": [0], "overrides": {"size": (1, 1)}}
    cards = {}
    for scale in ("laptop", "paper"):
        fake_records.fill_workspace(workspace, scale, ["control"], gain=0.5, **grid)
        cards[scale] = make_card(workspace, "control", scale, **grid).set_index("claim")
    claim = "S2L-4 is ahead at 1M steps"
    assert set(cards["laptop"]["verdict"]) == {"not run"}
    assert cards["laptop"]["our Δ"][claim] > 0
    assert (cards["paper"]["verdict"][claim], cards["paper"]["pairs"][claim]) == ("agrees", 16)
    assert cards["paper"]["pairs"]["With SAC, it is ahead at the end"] == 8
    assert cards["paper"]["note"]["Its endpoint varies less between seeds"] == "needs 3 seeds"


@pytest.mark.parametrize(
    ("game_count", "diverged_count", "verdict"),
    [(20, 1, "agrees"), (19, 1, "inconclusive"), (57, 54, "inconclusive"), (4, 4, "inconclusive")],
)
def test_over_5_percent_diverged_pairs_is_inconclusive(workspace, game_count, diverged_count, verdict):
    games = studies.ALL_GAMES[:game_count]
    for index, (base_job, s2l_job) in enumerate(studies.build_job_groups("atari57", "laptop", games)):
        workspace.add_record(fake_records.make_record(base_job))
        record = fake_records.make_record(s2l_job, gain=0.5)
        workspace.add_record(fake_records.make_diverged_record(s2l_job) if index < diverged_count else record)
    runs = load_study(workspace, "atari57", "laptop", tasks=games)
    (row,) = claims.scorecard({"atari57": runs}, "laptop").to_dict("records")
    assert (row["verdict"], row["pairs"]) == (verdict, game_count - diverged_count)
    assert f"{diverged_count} of {game_count} pairs diverged" in row["note"]
    if row["pairs"]:
        sentence = tables.in_words(runs.pair(metrics.TERMINAL))
        expected = "a gain" if verdict == "agrees" else "inconclusive"
        assert sentence.endswith(
            f"{diverged_count} of {game_count} pairs lost to divergence: **{expected}**."
        )


@pytest.mark.parametrize(("level", "is_tested"), [(-0.1, False), (0.048, False), (0.05, True)])
def test_baseline_below_the_reported_gain_does_not_test_the_claim(workspace, level, is_tested):
    for group, score in zip(studies.build_run_groups("atari57", "smoke"), (-1, level, 5), strict=True):
        offset, scale = get_score_normaliser(group.task)
        for job in group.jobs.values():
            record = fake_records.make_record(job)
            returns = [offset + scale * score] * len(record.curve["step"])
            workspace.add_record(record.replace(curve=record.curve | {"return": returns}))
    card = make_card(workspace, "atari57", "smoke")
    assert card["baseline level"].item() == approx(level)
    assert (claims.UNTESTED_NOTE not in card["note"].item()) == is_tested
    for text in (claims.in_words(card), claims.summarise_main_claims(card)):
        assert ("The `smoke` scale does not test" not in text) == is_tested


def test_without_runs_only_the_theory_has_verdicts(workspace):
    checks = {name: Check(1.0, name != "bound") for name in ("ratio", "bound", "identity", "contraction")}
    card = claims.scorecard(claims.load_claim_runs(workspace, "smoke"), "smoke", checks=checks)
    assert len(card) == len(claims.load_claims())
    assert list(card[card["scale"] == "any"]["verdict"]) == ["agrees", "disagrees", "agrees", "agrees"]
    experiments = card[card["scale"] == "smoke"]
    assert set(experiments["verdict"]) == {"not run"}
    assert experiments["our Δ"].isna().all()
    assert len(claims.summarise_main_claims(card).splitlines()) == 2 + 10


def test_main_claims_use_the_largest_scale_that_has_runs(workspace):
    fake_records.fill_workspace(workspace, "laptop", ["ablations"])
    fake_records.fill_workspace(workspace, "paper", ["atari57"], tasks=["Pong", "Alien"], seeds=[0])
    grid = {"tasks": ["Pong", "Alien", "Qbert"], "seeds": [0]}
    card = pd.concat(
        [make_card(workspace, "ablations", "paper", **grid), make_card(workspace, "ablations", "laptop")]
    )
    rows = claims.select_main_claims(card)
    assert list(zip(rows["scale"], rows["pairs"], strict=True)) == [("paper", 2), *[("laptop", 5)] * 3]
    assert np.isnan(rows["95% interval"][0]).all()
    assert "| 2 | paper |" in claims.summarise_main_claims(card)


def test_each_claim_names_arms_of_its_study_and_the_sign_of_its_value():
    assert len({claim["claim"] for claim in claims.load_claims()}) == len(claims.load_claims())
    for claim in claims.load_claims():
        if claim["study"]:
            assert {claim["arm"], claim["baseline"]} <= studies.STUDIES[claim["study"]].arms.keys()
        assert not claim["value"] or float(claim["value"]) * int(claim["expected_sign"]) > 0
