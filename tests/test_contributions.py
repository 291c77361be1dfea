"""The checks of contributed records: in a workspace, in a pull request, and in this repository."""

import json
import runpy
import shutil
from datetime import timedelta
from pathlib import Path

import fake_records
import pytest
from commands import ROOT, commit_all, extract_commands, run_command

from s2l import cli
from s2l.config.presets import resolve_job
from s2l.contributions import check_records, check_workspace, copy_records, read_checked_record
from s2l.records import workspace as workspace_module
from s2l.records.record import read_record
from s2l.records.workspace import SHIPPED_LIST, Workspace
from s2l.studies import build_job_groups
from s2l.training.probes import get_strata_filename
from s2l.training.run import run_job
from s2l.utils.files import hash_bytes

find_problems = runpy.run_path(ROOT / "scripts/check_pull_request.py")["find_problems"]
BASE_JOB, S2L_JOB = build_job_groups("atari57", "paper", ["Alien"], [3])[0]


def change_provenance(record, **changes):
    return record.replace(provenance=record.provenance.replace(**changes))


def add_fake_records(workspace, jobs, **provenance):
    records = (change_provenance(fake_records.make_record(job), **provenance) for job in jobs)
    return [workspace.add_record(record) for record in records]


def test_shipped_records_are_tracked_and_unlisted_tracked_records_pass(workspace):
    listed = {ROOT / "data/runs" / name for name in (ROOT / SHIPPED_LIST).read_text().split()}
    tracked = {ROOT / name for name in run_command("git", "ls-files", "data/runs", cwd=ROOT).splitlines()}
    assert not listed - tracked, f"{SHIPPED_LIST} lists records that git does not track."
    shipped_records = [read_checked_record(path, workspace) for path in listed]
    assert not check_records(tracked - listed, shipped_records, Workspace(ROOT)).rejected


@pytest.mark.parametrize(
    "directory", ["atari/Assault", "control/cheetah-run", "offline/*hopper*", "maze/maze-0"]
)
def test_real_records_of_each_domain_pass(workspace, directory):
    paths = sorted(ROOT.glob(f"data/runs/{directory}/laptop-*.json"))
    result = check_records(paths, [], workspace)
    assert len(result.accepted) == len(paths) > 1, result


def test_a_shipped_record_completes_a_pair_but_is_never_replaced(workspace):
    base_path, s2l_path = add_fake_records(workspace, [BASE_JOB, S2L_JOB])
    assert (
        "Alien base seed 3 has no valid record" in check_records([s2l_path], [], workspace).rejected[s2l_path]
    )
    result = check_records([base_path, s2l_path], [read_record(base_path)], workspace)
    assert list(result.accepted) == [s2l_path]
    assert "duplicates an earlier record" in result.rejected[base_path]


def test_a_diverged_run_passes_and_a_later_attempt_does_not(workspace):
    diverged = fake_records.make_diverged_record(S2L_JOB)
    diverged_path = workspace.add_record(diverged)
    finished = diverged.provenance.finished + timedelta(days=1)
    base_path, retry_path = add_fake_records(workspace, [BASE_JOB, S2L_JOB], finished=finished)
    result = check_workspace(Workspace(workspace.root, fresh=True))
    assert (set(result.accepted), set(result.rejected)) == ({base_path, diverged_path}, {retry_path})


def change_config(record, **changes):
    return record.replace(config=record.config.replace(**changes))


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda record: change_config(record, variant="edited-1"), "variant='edited-1'"),
        (lambda record: change_provenance(record, commit=None), "names no commit"),
        (lambda record: change_provenance(record, commit="--output=x"), "names no commit"),
        (lambda record: change_provenance(record, versions={"envpool": "0.8"}), "envpool 0.8"),
        (lambda record: change_provenance(record, dataset_hash="other"), "dataset_hash differs"),
        (lambda record: change_config(record, q_lambda=0.5), "it has q_lambda=0.5 instead of 0.65."),
        (lambda record: change_config(record, protocol=0), "it has protocol=0 instead of"),
        (lambda record: change_config(record, seed=4), "it has seed=4 instead of 0."),
        (lambda record: change_config(record, task="Tetris"), "no study has the task 'Tetris'"),
        (lambda record: record.replace(scale="laptop"), "it has scale='laptop' instead of 'paper'."),
        (
            lambda _: fake_records.make_diverged_record(S2L_JOB).replace(outcome="completed"),
            "lacks the 50 rows up to step 2,498,560",
        ),
    ],
)
def test_a_modified_run_fails_with_its_partner(workspace, modify, message):
    (base_path,) = add_fake_records(workspace, [BASE_JOB])
    path = workspace.add_record(modify(fake_records.make_record(S2L_JOB)))
    result = check_records([base_path, path], [], workspace)
    assert not result.accepted
    assert result.rejected[path].startswith(str(path)) and message in result.rejected[path]
    assert "not in a whole pair" in result.rejected[base_path]


def test_drift_strata_must_match_and_are_copied(workspace, tmp_path, monkeypatch):
    monkeypatch.setattr("s2l.contributions.PROJECT_DIRECTORY", tmp_path / "project without strata")
    (jobs,) = build_job_groups("drift", "paper", ["Pong"], [100])
    paths = add_fake_records(workspace, jobs, strata_hash=hash_bytes(b"{}"))
    strata_name = get_strata_filename(jobs[0].config.probe)
    assert "needs its drift strata" in str(check_records(paths, [], workspace))
    (workspace.root / "data/probes").mkdir()
    (workspace.root / strata_name).write_text("[]")
    assert "other drift strata" in str(check_records(paths, [], workspace))
    (workspace.root / strata_name).write_text("{\n}\n")
    accepted = check_records(paths, [], workspace).accepted
    assert len(copy_records(accepted, workspace, tmp_path / "out")) == 3
    assert (tmp_path / "out" / strata_name).read_text() == "{\n}\n"

    record = accepted[paths[0]]
    del record.curve["drift_raw_policy_3"]
    assert "drift_raw_policy_3" in str(check_records([workspace.add_record(record)], [], workspace))


def test_the_command_copies_only_what_passes(workspace, tmp_path, capsys):
    command = ["check", "--fresh", "--workspace", str(workspace.root), "--out", str(tmp_path / "out")]
    add_fake_records(workspace, [resolve_job("Pong", "base", 0, "smoke")])
    with pytest.raises(SystemExit, match="1"):
        cli.main(command)
    assert "has no new" in capsys.readouterr().err
    *paths, _ = add_fake_records(workspace, [BASE_JOB, S2L_JOB, resolve_job("Pong", "base", 3, "paper")])
    with pytest.raises(SystemExit, match="1"):
        cli.main(command)
    assert "2 records passed, and 1 failed." in capsys.readouterr().out
    copies = {path.relative_to(tmp_path / "out") for path in tmp_path.glob("out/**/*.json")}
    assert copies == {path.relative_to(workspace.root) for path in paths}


def test_the_documented_commands_parse():
    commands = [cli.parse_arguments(arguments).command for arguments in extract_commands("adding-runs.md")]
    assert {"benchmark", "status", "sweep", "check"} == set(commands)


def run_git(*arguments):
    return run_command("git", "-c", "user.name=Test", "-c", "user.email=test@example.org", *arguments).strip()


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """The working directory: a repository on the branch `runs`, whose `main` ships `BASE_JOB` alone."""
    repository = Workspace(tmp_path / "repository")
    (path,) = add_fake_records(repository, [BASE_JOB])
    monkeypatch.chdir(repository.root)
    monkeypatch.setattr(workspace_module, "PROJECT_DIRECTORY", repository.root)
    Path(SHIPPED_LIST).write_text(f"{path.relative_to(repository.runs_directory)}\n")
    run_git("init", "--initial-branch", "main")
    commit_all(repository.root)
    run_git("switch", "--create", "runs")
    return repository


def test_two_contributors_train_disjoint_pairs_and_both_merge(repository, tmp_path, monkeypatch):
    commit = run_git("rev-parse", "main")
    monkeypatch.setattr("s2l.training.loop.COMMIT", commit)
    for seed in (0, 1):
        workspace = Workspace(tmp_path / f"workspace{seed}")
        for job in build_job_groups("maze-pairs", "laptop", ["maze-0"], [seed])[0]:
            run_job(job, workspace)
        run_git("switch", "--create", f"seed{seed}", "main")
        cli.main(["check", "--workspace", str(workspace.root), "--out", "."])
        commit_all(repository.root)
        assert find_problems("main") == []
    run_git("switch", "main")
    for seed in (0, 1):
        run_git("merge", "--no-edit", "--no-gpg-sign", f"seed{seed}")
    assert len(check_workspace(repository).accepted) == 4

    run_git("switch", "--create", "repeated")
    add_fake_records(repository, build_job_groups("maze-pairs", "laptop", ["maze-0"], [0])[0], commit=commit)
    commit_all(repository.root)
    assert ["duplicates an earlier record" in message for message in find_problems("main")] == [True, True]


def edit_return(path):
    fields = json.loads(path.read_text())
    fields["curve"]["return"][-1] += 1
    path.write_text(json.dumps(fields))


def nest_directory(path):
    Path("data/runs/mine/atari/Alien").mkdir(parents=True)
    shutil.move(path, "data/runs/mine/atari/Alien")


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda shipped, _: edit_return(shipped), "ships, and was edited or deleted"),
        (lambda shipped, _: shipped.unlink(), "ships, and was edited or deleted"),
        (lambda *_: Path(SHIPPED_LIST).write_text(""), "no longer lists atari/Alien/paper-base-seed3"),
        (lambda _, new: edit_return(new), "was edited, renamed or moved"),
        (lambda _, new: new.write_text(new.read_text()[:300]), "truncated or corrupt"),
        (
            lambda _, new: new.with_name("my notes.txt").write_text("text"),
            "my notes.txt is truncated or corrupt",
        ),
        (lambda _, new: new.with_name("link.json").symlink_to(new), "link.json is not a regular file"),
        (lambda _, new: nest_directory(new), "not a regular file at the path of a new record"),
    ],
)
def test_an_invalid_pull_request_fails(repository, modify, message):
    (shipped_path,) = repository.runs_directory.rglob("*.json")
    (new_path,) = add_fake_records(repository, [S2L_JOB], commit=run_git("rev-parse", "main"))
    modify(shipped_path, new_path)
    commit_all(repository.root)
    (problem,) = find_problems("main")
    assert message in problem


@pytest.mark.parametrize(("changed_directory", "problem_count"), [("docs", 0), ("s2l", 1), (None, 1)])
def test_a_records_commit_must_have_the_upstream_package(repository, changed_directory, problem_count):
    commit = "1" * 40
    if changed_directory:
        Path(changed_directory).mkdir()
        Path(changed_directory, "file").touch()
        commit_all(repository.root)
        commit = run_git("rev-parse", "HEAD")
    add_fake_records(repository, [S2L_JOB], commit=commit)
    commit_all(repository.root)
    assert [f"trained at commit {commit}" in message for message in find_problems("main")] == [
        True
    ] * problem_count
