import json
import shlex

import fake_records
import pytest
from commands import (
    S2L,
    extract_commands,
    get_local_curves,
    run_command,
)

from s2l import cli
from s2l.config.presets import resolve_job
from s2l.records.record import write_record
from s2l.records.workspace import Workspace
from s2l.sweep.local import LocalExecutor
from s2l.sweep.slurm import SlurmExecutor


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def submitted_jobs(monkeypatch):
    """The jobs that sweeps submit to their executors, which are replaced by mocks."""
    jobs = []
    for executor in (LocalExecutor, SlurmExecutor):
        monkeypatch.setattr(executor, "run", lambda self, submitted, workspace: jobs.extend(submitted))
    return jobs


def get_cli_error(line, capsys):
    with pytest.raises(SystemExit) as exit_info:
        cli.main(shlex.split(line))
    message = capsys.readouterr().err
    assert exit_info.value.code in (1, 2)
    assert message.startswith("Error: ")
    assert message.count("\n") == 1
    return message


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("trian Pong", "train"),
        ("train", "TASK"),
        ("train Pnog", "'Pong'"),
        ("train Pong --method s2l44", "'s2l4'"),
        ("train Pong --scale lapto", "'laptop'"),
        ("train Pong --seed -1", "seed=-1"),
        ("train Pong --set step=5", "'steps'"),
        ("train Pong --set steps", "KEY=VALUE"),
        ("train Pong --set discounts=[.9,1]", "above 0 and below 1"),
        ("train Pong --set discounts=[.9", "[0.9, 0.99]"),
        ("train Pong --set minibatch=100", "use minibatch=128"),
        ("train Pong --set learning_rate=nan", "finite"),
        ("evaluate Pong", "s2l evaluate Pong --train"),
        ("evaluate Pong --set train=1", "Unknown atari setting"),
        ("evaluate Pong --episodes 0", "above 0"),
        ("evaluate Pong --train --video pong.txt", ".gif"),
        ("evaluate absent.safetensors", "Cannot read"),
        ("sweep atari75", "'atari57'"),
        ("sweep atari57 --tasks walker-walk", "atari tasks"),
        ("sweep atari57 drift --tasks Pong walker-walk", "atari tasks"),
        ("sweep atari57 --seeds one", "integer"),
        ("sweep atari57 --seeds 0-3", "integer"),
        ("sweep atari57 --set method=base", "Unknown"),
        ("sweep atari57 --workers 0", "above 0"),
        ("sweep atari57 --workers 99999", "1,024"),
        ("sweep atari57 --minutes nan", "above 0"),
        ("sweep atari57 --slurm partition=gpu", "--on slurm"),
        ("sweep atari57 --fresh --on slurm --slurm array=0-9", "--array"),
        ("sweep atari57 --fresh --on slurm --slurm 'comment=a\nb'", "one line"),
        ("sweep atari57 --fresh --on slurm --slurm time=8h", "hours:minutes:seconds"),
        ("train MinAtar/Breakout-v1", "Did you mean 'Breakout'"),
        ("train mujoco/hoper/medium-v0", "Did you mean 'mujoco/hopper/medium-v0'"),
        ("sweep offline --tasks mujoco/hoper/medium-v0", "Did you mean 'mujoco/hopper/medium-v0'"),
        ("status atari57 --tasks MinAtar/Breakout-v1", "Did you mean 'Breakout'"),
        ("train Pong --set width=16384 --set blocks=32", "GiB"),
        ("evaluate Pong --workspace absent", "absent is not an existing directory"),
        ("status --workspace absent", "absent is not an existing directory"),
        ("compare s2l4 base --workspace absent", "absent is not an existing directory"),
        ("status --scale papre", "'paper'"),
        ("collect s2l-local/hoper/medium-v0", "'s2l-local/hopper/medium-v0'"),
        ("collect --scale big", "smoke, laptop, paper"),
        ("reproduce 02_atari75", "'02_atari57'"),
        ("reproduce --scale smok", "'smoke'"),
        ("reproduce 02 -p sedes 1", "'seeds'"),
    ],
)
def test_bad_input_gets_one_line_with_the_remedy(line, remedy, capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(LocalExecutor, "run", lambda *_: pytest.fail("The sweep started."))
    assert remedy in get_cli_error(line, capsys)
    assert not list(tmp_path.rglob("*.json"))
    assert not (tmp_path / "absent").exists()


def test_a_truncated_record_and_an_unwritable_workspace_are_explained(workspace, capsys, tmp_path):
    path = write_record(fake_records.make_record(resolve_job("Pong")), workspace.runs_directory)
    path.write_bytes(path.read_bytes()[:300])
    assert f"{path} is truncated" in get_cli_error(f"status --workspace {workspace.root}", capsys)
    (tmp_path / "file").touch()
    assert "Cannot write" in get_cli_error("train Pong --workspace file/below", capsys)


def test_slurm_executor_without_sbatch_suggests_the_local_one(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "--on local" in get_cli_error("sweep control --scale smoke --on slurm", capsys)


def test_settings_are_parsed_as_literals():
    texts = ["discounts=[.8,.9]", "learning_rate=1e-4", "detach=false", "optimiser=radam", "steps=1e5"]
    settings = dict(cli.parse_arguments(["train", "Pong", *(f"--set={text}" for text in texts)]).overrides)
    assert resolve_job("Pong", "s2l2", **settings) == resolve_job(
        "Pong",
        "s2l2",
        discounts=(0.8, 0.9),
        learning_rate=0.0001,
        detach=False,
        optimiser="radam",
        steps=10**5,
    )


@pytest.mark.parametrize(
    "grid_options",
    [
        "--tasks pong Breakout --seeds 3 4",
        "--tasks Pong,Breakout --seeds 3,4",
        "--tasks Pong --seeds 3 --tasks Breakout --seeds 4",
    ],
)
def test_a_sweep_takes_pairs_then_tasks_then_seeds(grid_options, submitted_jobs):
    cli.main(shlex.split(f"sweep atari57 --fresh {grid_options}"))
    assert [str(job) for job in submitted_jobs] == [
        f"{task} {method} seed {seed}"
        for seed in (3, 4)
        for task in ("Pong", "Breakout")
        for method in ("base", "s2l4")
    ]


def test_task_names_may_contain_spaces_and_atari_settings_do_not_reach_the_mazes(submitted_jobs):
    cli.main(shlex.split("sweep all --tasks 'Space Invaders' Pong --set minibatch=512"))
    assert {job.config.task for job in submitted_jobs} == {"SpaceInvaders", "Pong"}
    cli.main(shlex.split("status --set minibatch=512"))


def test_each_study_takes_the_tasks_of_its_domain(capsys):
    cli.main(shlex.split("status atari57 control offline --fresh --tasks Pong walker-walk --seeds 0 --json"))
    report = json.loads(capsys.readouterr().out)
    assert {name: row["missing"] for name, row in report["studies"].items()} == {"atari57": 2, "control": 8}


@pytest.mark.parametrize("command", ["train Pong", "sweep atari57", "status atari57"])
def test_commands_say_when_a_local_record_overrides_a_shipped_one(command, tmp_path, capsys):
    cli.main(shlex.split(command))
    assert "own record" not in capsys.readouterr().out
    Workspace(tmp_path).add_record(fake_records.make_record(resolve_job("Pong", "s2l4")))
    cli.main(shlex.split(command))
    output = capsys.readouterr().out
    assert "For 1 run, this workspace's own record is used instead of the shipped one" in output
    assert "ships with s2l" not in output


def test_own_arms_are_swept_counted_and_compared_by_label(submitted_jobs, tmp_path, capsys):
    arms = {
        "fast": {"method": "s2l4", "learning_rate": 1e-3},
        "slow": {"method": "s2l4", "learning_rate": 1e-5},
    }
    options = ["control", "--scale", "smoke", "--set", "batch=8", "--arms", json.dumps(arms)]
    for seed in ("3", "4"):
        cli.main(["sweep", *options, "--seeds", seed])
    assert {job.method for job in submitted_jobs} == {"base", "s2l4", "fast", "slow"}
    swept_jobs = set(submitted_jobs)
    submitted_jobs.clear()
    cli.main(shlex.split(get_cli_error("compare fast base", capsys).partition("Train them: s2l")[2]))
    assert set(submitted_jobs) == {job for job in swept_jobs if job.method != "slow"}
    for job in swept_jobs:
        Workspace(tmp_path).add_record(fake_records.make_record(job))
    capsys.readouterr()
    cli.main(["status", *options, "--seeds", "3", "5", "--json"])
    total = json.loads(capsys.readouterr().out)["total"]
    assert (total["done"], total["missing"]) == (16, 16)
    for baseline in ("base", "slow"):
        cli.main(["compare", "fast", baseline, "--json"])
        assert json.loads(capsys.readouterr().out)["pairs"] == 8  # 2 tasks × 2 agents × 2 seeds
    assert "Did you mean 'fast'" in get_cli_error("compare fsat base", capsys)


def test_train_initialises_a_workspace_and_trains_once(tmp_path):
    command = [*S2L, "train", "cartpole-swingup", "--method", "base", "--scale", "smoke"]
    first = run_command(*command)
    assert "Training 1 run on cpu" in first
    assert (tmp_path / first.split("Record: ")[1].strip()).is_file()
    assert "Already trained" in run_command(*command, cwd=tmp_path / "notebooks")
    assert len(get_local_curves(Workspace(tmp_path))) == 1


@pytest.mark.parametrize("page", ["cli.md", "cluster.md"])
def test_documented_sweeps_plan_their_runs(page, submitted_jobs):
    for arguments in extract_commands(page):
        cli.parse_arguments(arguments)
        if arguments[0] in ("sweep", "status"):
            submitted_jobs.clear()
            cli.main([*arguments, "--fresh"])
            assert bool(submitted_jobs) == (arguments[0] == "sweep")


@pytest.mark.slow
def test_documented_smoke_commands_run():
    commands = [arguments for arguments in extract_commands("cli.md") if "smoke" in arguments]
    assert {arguments[0] for arguments in commands} == {
        "reproduce",
        "train",
        "evaluate",
        "sweep",
        "status",
        "collect",
    }
    for arguments in commands:
        run_command(*S2L, *arguments)
