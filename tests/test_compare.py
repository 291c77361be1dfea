"""`s2l.compare` on two files and on a study's arms, and its output files."""

import csv
import json
from datetime import UTC, datetime
from pathlib import Path

import pytest
from scipy import stats

import s2l
from s2l import cli
from s2l.records.record import Provenance, Record
from s2l.studies import build_run_groups
from s2l.utils.errors import S2LError

CURVE_HEADER = "task,seed,step,score\n"
# D4RL's random and expert returns.
HALFCHEETAH = (-280.178953, 12135.0)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_file(name, content):
    Path(name).write_text(content)
    return name


def get_fields(*sources, **options):
    return json.loads(s2l.compare(*sources, **options).to_json())


def compare_contents(first, second, **options):
    return get_fields(write_file("a.csv", first), write_file("b.csv", second), **options)


def add_run(workspace, arm, task, returns, study="atari57", scale="smoke", outcome="completed", **provenance):
    job = build_run_groups(study, scale, [task])[0].jobs[arm]
    steps = list(range(1, len(returns) + 1))
    versions = dict.fromkeys(["envpool", "mujoco", "gymnasium"], "1")
    defaults = {"commit": None, "versions": versions, "device": "cpu", "machine": "", "seconds": steps}
    record = Record(
        method=arm,
        scale=scale,
        config=job.config,
        outcome=outcome,
        curve={"step": steps, "return": returns},
        provenance=Provenance(finished=datetime.now(UTC), **defaults | provenance),
    )
    workspace.add_record(record)


@pytest.fixture
def options(workspace):
    workspace.root.mkdir(exist_ok=True)
    return {"scale": "smoke", "workspace": workspace.root, "fresh": True}


def test_pairs_by_seed_where_seeds_match_and_by_mean_elsewhere():
    first = "task,seed,score\nMy_Task,0,1\nMy_Task,1,5\nMy_Task,2,9\ny,0,10\ny,1,20\nz,0,1\n"
    second = "task,seed,score\nmy-task,2,6\nmy-task,1,6\nmy-task,0,0\ny,0,12\nw,0,1\n"
    fields = compare_contents(first, second)
    assert (fields["pairs"], fields["wins"], fields["mean_difference"]) == (4, 3, 2)
    assert fields["mean_difference_interval"] == pytest.approx(stats.t.interval(0.95, 1, 2, 1))
    assert fields["unmatched"] == {"a": ["z"], "b": ["w"]}
    assert "Seeds do not match, so task means are paired: y." in fields["notes"]
    assert compare_contents(second, first)["mean_difference"] == -2


def test_tasks_of_different_versions_are_not_paired():
    first = "task,score\nHopper-v2,10\nAnt-v4,10\nSwimmer,10\n"
    fields = compare_contents(first, "task,score\nHopper-v4,0\nant-v4,8\nSwimmer-v3,8\n")
    assert fields["mean_difference"] == 2
    assert fields["unmatched"] == {"a": ["Hopper-v2"], "b": ["Hopper-v4"]}


def test_longer_source_is_read_where_the_other_ends():
    first = CURVE_HEADER + "x,0,300,90\nx,0,200,5\nx,0,100,0\n"
    fields = compare_contents(first, "task,seed,global_step,score\nx,0,100,1\nx,0,200,3\n")
    assert fields["mean_difference"] == 2
    assert "x at step 200" in fields["notes"][-1]
    fields = compare_contents(first, CURVE_HEADER + "x,0,150,3\n")
    assert fields["mean_difference"] == 87
    assert "A is read at a later step" in fields["notes"][-1]
    assert compare_contents(first, "task,seed,score\nx,0,3\n")["mean_difference"] == 87


@pytest.mark.parametrize("header", ["frames", "iteration", "epoch", "_step", "step (k)"])
def test_steps_in_different_units_are_not_compared(header):
    fields = compare_contents(CURVE_HEADER + "x,0,2,5\nx,0,8,90\n", f"task,seed,{header},score\nx,0,2,3\n")
    assert fields["mean_difference"] == 87
    assert "its own last step" in fields["notes"][-1]


@pytest.mark.parametrize(("seeds", "paired_by"), [((0, 1, 2), "seeds"), ((5, 6, 7), "task means")])
def test_incomplete_run_does_not_affect_other_runs(seeds, paired_by):
    first = CURVE_HEADER + "x,0,1,0\nx,0,4,70\nx,1,1,0\nx,1,4,90\nx,2,1,0\n"
    second = CURVE_HEADER + "".join(f"x,{seed},1,5\nx,{seed},4,50\n" for seed in seeds)
    fields = compare_contents(first, second)
    assert (fields["mean_difference"], fields["paired_by"]) == (30, paired_by)
    assert "A: Left out (incomplete): x seed 2 at step 1 of 4." in fields["notes"]


def test_sources_in_different_units_are_refused_or_noted():
    returns = "task,score\nAlien,900\n"
    with pytest.raises(S2LError, match=r"'loss' in b\.csv are not plainly raw"):
        compare_contents(returns, "task,loss\nAlien,900\n")
    fields = compare_contents(returns, "task,hns\nAlien,0.1\n", raw=True)
    assert "Only b.csv looks normalised" in fields["notes"][1]


def test_missing_sources_and_workspace(options):
    with pytest.raises(S2LError, match=r"no task to compare.*b\.csv.*other"):
        compare_contents("task,score\nx,1\n", "task,score\nother,1\n")
    with pytest.raises(S2LError, match=r"no file 'c\.csv'"):
        s2l.compare("c.csv")
    with pytest.raises(S2LError, match="Did you mean 's2l4'"):
        s2l.compare("s2l5")
    with pytest.raises(S2LError, match="s2l sweep atari57 --scale smoke"):
        s2l.compare("base", **options)
    with pytest.raises(S2LError, match="not an existing directory"):
        s2l.compare("base", workspace="absent")


def test_arms_pair_with_each_other_and_with_files(workspace, options):
    add_run(workspace, "base", "Pong", [None, -20.7, -20.7])
    add_run(workspace, "s2l4", "Pong", [None, -20.7, 14.6], device="gpu")
    add_run(workspace, "base", "Qbert", [None, 100, 100])
    add_run(workspace, "s2l4", "Qbert", [None, None], outcome="diverged")
    fields = get_fields("s2l4", "base", **options)
    assert (fields["pairs"], fields["paired_by"]) == (1, "seeds")
    # The terminal metric averages the last log points, whose HNS are 0 and 1.
    assert fields["mean_difference"] == pytest.approx(0.5)
    assert get_fields("s2l4", **options)["mean"] == pytest.approx(0.5)
    assert get_fields("s2l4", "base", raw=True, **options)["mean_difference"] == pytest.approx(17.65)
    assert "diverged" in fields["notes"][1] and "Qbert seed 0" in fields["notes"][1]
    assert "different devices: Pong seed 0" in fields["notes"][2]

    fields = get_fields(write_file("a.csv", "task,seed,score\npong,0,-20.7\n"), "s2l4", **options)
    assert (fields["mean_difference"], fields["paired_by"]) == (-1, "seeds")
    assert "diverged" in fields["notes"][0]
    with pytest.raises(S2LError, match="two different arms"):
        s2l.compare("base", "base", **options)


def test_arms_without_a_usable_pair_raise_error_with_cause(workspace, options):
    add_run(workspace, "base", "Pong", [0])
    add_run(workspace, "s2l4", "Pong", [None], outcome="diverged")
    with pytest.raises(S2LError, match=r"no usable pair.*diverged"):
        s2l.compare("s2l4", "base", **options)
    with pytest.raises(S2LError, match=r"no task to compare.*diverged"):
        s2l.compare("s2l4", **options)


def test_offline_arms_use_the_normalised_score_and_equal_datasets(workspace, options):
    options["study"] = "offline"
    cheetah, walker = (group.task for group in build_run_groups("offline", "smoke"))
    for arm, final_return in zip(("base", "s2l4"), HALFCHEETAH, strict=True):
        add_run(workspace, arm, cheetah, [final_return], "offline", dataset_hash="same")
    assert get_fields("s2l4", **options)["mean"] == pytest.approx(100)
    for arm in ("base", "s2l4"):
        add_run(workspace, arm, walker, [5], "offline", dataset_hash=arm)
    fields = get_fields("s2l4", "base", **options)
    assert (fields["pairs"], fields["mean_difference"]) == (1, pytest.approx(100))
    assert "different data" in fields["notes"][1]

    returns = write_file("a.csv", f"task,return\n{cheetah},{HALFCHEETAH[1]}\n")
    assert get_fields(returns, "base", **options)["mean_difference"] == pytest.approx(100)
    with pytest.raises(S2LError, match="normalised already"):
        s2l.compare(write_file("a.csv", f"task,score\n{cheetah},100\n"), "base", **options)


def test_variant_selects_its_own_runs_and_is_named(workspace, options, monkeypatch):
    add_run(workspace, "base", "Pong", [-20.7])
    monkeypatch.setenv("S2L_VARIANT", "my-edit")
    with pytest.raises(S2LError, match=r"Variant: my-edit.*no runs of base"):
        s2l.compare("base", **options)
    add_run(workspace, "base", "Pong", [14.6])
    result = s2l.compare("base", **options)
    assert list(result.tasks["HNS"]) == [1]
    assert "Variant: my-edit" in str(result)


def test_own_record_takes_precedence_over_the_shipped_one(workspace):
    add_run(workspace, "base", "Pong", [14.6], scale="laptop")
    result = s2l.compare("base", workspace=workspace.root)
    assert result.tasks.set_index("task")["HNS"]["Pong"] == 1
    assert "instead of the shipped one" in str(result)


def test_output_escapes_names_and_replaces_an_earlier_comparison(capsys):
    first = write_file("$a_$.csv", "task,score\n=1+1,2\na_b%$,4\n$\\frac$,3\n")
    second = write_file("b.csv", "task,score\n=1+1,1\na_b%$,1\n$\\frac$,4\n")
    cli.main(["compare", first, second, "--json", "--out", "out"])
    assert json.loads(capsys.readouterr().out)["mean_difference"] == 1
    rows = csv.DictReader(Path("out/compare-tasks.csv").read_text().splitlines())
    assert {row["task"] for row in rows} == {"'=1+1", "a_b%$", "$\\frac$"}
    assert r"a\_b\%\$" in Path("out/compare-tasks.tex").read_text()
    # Matplotlib would raise an error if it parsed `$\frac$` as mathematics.
    assert Path("out/compare-effects.png").read_bytes().startswith(b"\x89PNG")

    unrelated_path = Path(write_file("out/compare-notes.txt", "unrelated"))
    written_paths = s2l.compare(second).save("out")
    assert set(Path("out").iterdir()) == {*written_paths, unrelated_path}
    assert not list(Path("out").glob("*effects*"))
