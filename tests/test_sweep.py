import io
import os
import re
import signal
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import fake_records
import psutil
import pytest
from commands import S2L, SMALL_SWEEP_ARGUMENTS, get_local_curves, make_small_job, run_command, wait_until
from tensorboardX.proto.event_pb2 import Event

from s2l.config import memory
from s2l.config.presets import resolve_job
from s2l.config.schema import get_probe, remove_probe
from s2l.records.record import write_record
from s2l.records.workspace import Workspace
from s2l.studies import STUDIES, build_run_groups
from s2l.sweep import resources
from s2l.sweep.local import LocalExecutor
from s2l.sweep.plan import (
    balance_last_jobs,
    deduplicate_jobs,
    find_missing_jobs,
    order_jobs,
    print_training_plan,
)
from s2l.sweep.slurm import UNLIMITED_MINUTES, parse_time_limit
from s2l.sweep.status import compute_status, format_status, get_failure_log_path
from s2l.sweep.tensorboard import TensorBoardLogger
from s2l.sweep.timing import TimeEstimator
from s2l.training.run import run_job
from s2l.utils.errors import RunInterruptedError, S2LError
from s2l.utils.files import acquire_lock
from s2l.utils.hardware import get_hardware_hash


def start_sweep(workspace, *arguments, **environment):
    return subprocess.Popen(
        [*S2L, "sweep", *SMALL_SWEEP_ARGUMENTS, "--workspace", workspace.root, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | environment,
        start_new_session=True,
    )


def test_all_studies_together_train_each_run_once():
    requested = order_jobs(build_run_groups(study, "paper") for study in STUDIES)
    plan = deduplicate_jobs(requested)
    assert max(Counter(remove_probe(job.config) for job in plan).values()) == 1
    covered = {config for job in plan for config in (job.config, remove_probe(job.config))}
    assert covered >= {job.config for job in requested}
    indices = {job.config: index for index, job in enumerate(plan)}
    probed = [job.config for job in plan if get_probe(job.config)]
    assert len(probed) == 128
    assert all(indices[config.probe.policy] < indices[config] for config in probed)
    seed_ranks = [job.config.seed % 100 for job in plan]
    assert seed_ranks == sorted(seed_ranks)


def test_only_the_last_jobs_of_several_workers_start_longest_first():
    jobs = [resolve_job("Pong", method, seed) for seed in range(3) for method in ("base", "s2l4")]
    assert balance_last_jobs(jobs, 1) == jobs
    assert [jobs.index(job) for job in balance_last_jobs(jobs, 2)] == [0, 1, 3, 5, 2, 4]
    assert [jobs.index(job) for job in balance_last_jobs(jobs, 64)] == [1, 3, 5, 0, 2, 4]


def test_a_probed_run_replaces_the_unprobed_run(workspace):
    plain, probed = (resolve_job("Pong", "s2l4", 0, "smoke", probe=probe) for probe in (False, True))
    assert find_missing_jobs([plain, probed, plain], workspace) == [probed]
    write_record(fake_records.make_record(plain), workspace.runs_directory)
    assert find_missing_jobs([plain, probed], workspace) == [probed]


def test_estimates_come_from_this_machine_alone(workspace):
    def add_timed_record(job, seconds, hardware_hash):
        record = fake_records.make_record(job)
        times = [seconds] * len(record.provenance.seconds)
        provenance = record.provenance.replace(machine=hardware_hash, seconds=times)
        write_record(record.replace(provenance=provenance), workspace.runs_directory)

    workspace = Workspace(workspace.root, fresh=True)
    pair = [resolve_job("Breakout", method, steps=400_000) for method in ("base", "s2l4")]
    add_timed_record(resolve_job("Pong", "base", 1), 5.0, "another machine")
    assert str(TimeEstimator(workspace).estimate(pair)) == "no measurement on this machine"
    add_timed_record(resolve_job("Pong", "base", 2, steps=200_000), 150.0, get_hardware_hash())
    assert TimeEstimator(workspace).estimate(pair).seconds == pytest.approx(300 + 4 * 300)
    add_timed_record(resolve_job("Pong", "s2l4", 2, steps=200_000), 450.0, get_hardware_hash())
    estimator = TimeEstimator(workspace)
    assert estimator.estimate(pair * 10, worker_count=2).seconds == pytest.approx(10 * (300 + 900) / 2)
    assert estimator.estimate(pair, worker_count=64).seconds == pytest.approx(900)
    assert (
        str(estimator.estimate([*pair, make_small_job()])) == "about 20 min, plus 1 run with no measurement"
    )


def test_status_counts_every_kind_of_run(workspace, monkeypatch):
    done, diverged, failed, old, _ = jobs = [make_small_job(seed) for seed in range(5)]
    write_record(fake_records.make_record(done), workspace.runs_directory)
    write_record(fake_records.make_record(diverged, outcome="diverged"), workspace.runs_directory)
    write_record(
        fake_records.make_record(old, config=old.config.replace(protocol=0)), workspace.runs_directory
    )
    get_failure_log_path(failed, workspace).parent.mkdir(parents=True)
    get_failure_log_path(failed, workspace).touch()
    row = compute_status(jobs, workspace, TimeEstimator(workspace), worker_count=1)
    header, line, failure_hint, benchmark_hint = format_status(
        {"mine": row}, "smoke", 1, workspace
    ).splitlines()
    counts = dict(zip(header.split()[1:7], map(int, line.split()[1:7]), strict=True))
    assert counts == {"runs": 5, "done": 2, "diverged": 1, "missing": 3, "failed": 1, "superseded": 1}
    assert "failures" in failure_hint
    assert "s2l benchmark --scale smoke" in benchmark_hint


def test_cores_and_gpus_are_allocated_round_robin(monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.setattr(resources, "get_available_cpus", lambda: list(range(4, 16)))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert resources.allocate_resources(resources.get_default_worker_count()) == [
        ([core], None) for core in range(4, 16)
    ]
    assert all(len(allocation.cpus) == 1 for allocation in resources.allocate_resources(30))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
    allocations = resources.allocate_resources(resources.get_default_worker_count())
    assert Counter(allocation.gpu for allocation in allocations) == {"2": 4, "5": 4}
    assert sorted(core for allocation in allocations for core in allocation.cpus) == list(range(4, 16))


def test_the_worker_count_is_limited_by_memory(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(resources, "get_available_cpus", lambda: list(range(64)))
    jobs = [resolve_job("Pong", "s2l4", seed, "paper") for seed in range(64)]
    oversized_job = resolve_job("Pong", "s2l4", 0, "paper", width=16_384)
    for module in (resources, memory):
        monkeypatch.setattr(
            module, "get_memory_limit", lambda: 3 * sum(memory.estimate_memory(jobs[0].config))
        )
    assert resources.choose_worker_count([oversized_job, *jobs]) == 3
    with pytest.raises(S2LError, match="--workers 3 or fewer"):
        resources.choose_worker_count(jobs, 4)
    with pytest.raises(S2LError, match="width=16384"):
        resources.choose_worker_count([oversized_job])


@pytest.mark.parametrize(("free_runs", "expected_count"), [(100, 4), (2.5, 2), (0.5, 1), (None, 4)])
def test_the_worker_count_is_limited_by_free_gpu_memory(tmp_path, monkeypatch, free_runs, expected_count):
    jobs = [resolve_job("Pong", "s2l4", seed, "paper") for seed in range(8)]
    run_bytes = resources.CUDA_CONTEXT_BYTES + memory.estimate_memory(jobs[0].config).device
    reply = int(free_runs * run_bytes / memory.MIB) if free_runs else "[N/A]"
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{reply}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(resources, "get_visible_gpus", lambda: ["0"])
    monkeypatch.setattr(resources, "get_available_cpus", lambda: list(range(12)))
    for module in (resources, memory):
        monkeypatch.setattr(module, "get_memory_limit", lambda: 64 * memory.GIB)
    assert resources.choose_worker_count(jobs) == expected_count


def test_s2l_workers_replaces_the_default_worker_count(monkeypatch):
    monkeypatch.setenv("S2L_WORKERS", "37")
    assert resources.get_default_worker_count() == 37
    for text in ("0", "-1", "two"):
        monkeypatch.setenv("S2L_WORKERS", text)
        with pytest.raises(S2LError, match=f"S2L_WORKERS='{text}' must be"):
            resources.get_default_worker_count()


def read_tensorboard_returns(directory):
    """Parse the TFRecord format: an 8-byte length, a 4-byte checksum, the event, a 4-byte checksum."""
    (path,) = directory.rglob("events.out.tfevents.*")
    stream = io.BytesIO(path.read_bytes())
    returns = {}
    while header := stream.read(12):
        event = Event.FromString(stream.read(int.from_bytes(header[:8], "little")))
        stream.read(4)
        for value in event.summary.value:
            if value.tag == "return":
                returns[event.step] = value.simple_value
    return returns


def test_a_sweep_writes_every_row_to_tensorboard_and_a_resumed_run_replaces_its_file(workspace, tmp_path):
    job = make_small_job()
    LocalExecutor(1, callback=TensorBoardLogger(tmp_path / "events")).run([job], workspace)
    (curve,) = get_local_curves(workspace).values()
    expected = pytest.approx(dict(zip(curve["step"], curve["return"], strict=True)))
    assert read_tensorboard_returns(tmp_path / "events") == expected
    TensorBoardLogger(tmp_path / "events")(job, curve)
    assert read_tensorboard_returns(tmp_path / "events") == expected


def test_a_worker_that_cannot_use_its_gpu_trains_nothing(workspace, monkeypatch):
    monkeypatch.setattr(resources, "get_visible_gpus", lambda: ["0"])
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    with pytest.raises(S2LError, match="GPU=1"):
        LocalExecutor(1).run([make_small_job()], workspace)
    assert not get_local_curves(workspace)


def test_the_plan_names_the_device_and_an_unused_gpu(workspace, capsys, monkeypatch):
    monkeypatch.setattr("s2l.sweep.plan.get_visible_gpus", lambda: ["0"])
    monkeypatch.setattr("s2l.training.process.get_device_name", lambda: "cpu: some")
    print_training_plan([make_small_job()], workspace)
    out, err = capsys.readouterr()
    assert "Training 1 run on cpu: some. Time: no measurement" in out
    assert "JAX is not using it" in err


def test_without_require_gpu_a_worker_warns_and_trains_and_retries_locked_runs(
    workspace, capsys, monkeypatch
):
    monkeypatch.setattr(resources, "get_visible_gpus", lambda: ["0"])
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    locked_job, unlocked_job = make_small_job(0), make_small_job(1)
    lock = acquire_lock(workspace.cache_directory / "locks", locked_job.config.content_hash)
    logged_jobs = []

    def release_lock(job, curve):
        if not logged_jobs:
            lock.__exit__(None, None, None)
        logged_jobs.append(job)

    lock.__enter__()
    LocalExecutor(1, callback=release_lock, require_gpu=False).run([locked_job, unlocked_job], workspace)
    output = capsys.readouterr().out
    assert output.count(f"Another process is training {locked_job}") == 1
    assert output.count("JAX is not using it") == 1
    assert list(dict.fromkeys(logged_jobs)) == [unlocked_job, locked_job]
    assert not find_missing_jobs([locked_job, unlocked_job], workspace)


def test_a_failing_run_does_not_stop_the_rest(workspace, capsys):
    failing_job, valid_job = resolve_job("D4RL/absent/dataset-v0", "base", 0, "smoke"), make_small_job()
    with pytest.raises(S2LError, match=r"1 of 2 runs finished\. 1 failed.*\n.*D4RL/absent/dataset-v0"):
        LocalExecutor(1).run([failing_job, valid_job], workspace)
    assert "D4RL/absent/dataset-v0 base seed 0 failed" in capsys.readouterr().out
    assert list(get_local_curves(workspace)) == [valid_job.config]
    assert "D4RL/absent/dataset-v0" in get_failure_log_path(failing_job, workspace).read_text()


def test_two_sweeps_on_one_workspace_share_the_work(workspace):
    sweeps = [start_sweep(workspace, "--seeds", "0,1,2,3,4,5", "--workers", "1") for _ in range(2)]
    outputs = [sweep.communicate()[0] for sweep in sweeps]
    assert [sweep.returncode for sweep in sweeps] == [0, 0], outputs
    assert len(get_local_curves(workspace)) == 6
    trained = re.findall(r"seed (\d): 400/400 steps", "".join(outputs))
    assert sorted(trained) == list("012345")


def test_curves_are_unchanged_by_a_killed_worker_and_sigint(workspace, tmp_path):
    arguments = ["--seeds", "0", "1", "--workers", "2", "--set", "steps=1200"]
    # A checkpoint at every step shows immediately that a run has started, and slows it down.
    sweep = start_sweep(workspace, *arguments, S2L_CHECKPOINT_SECONDS="0")

    def list_workers():
        return set(psutil.Process(sweep.pid).children())

    wait_until(lambda: list(workspace.cache_directory.glob("checkpoints/*.1")))
    initial_workers = list_workers()
    cores = resources.get_available_cpus()
    if len(cores) == 1:
        cores *= 2  # both workers share it
    assert sorted(core for worker in initial_workers for core in worker.cpu_affinity()) == cores
    min(initial_workers, key=lambda worker: worker.pid).kill()
    wait_until(
        lambda: (
            len(psutil.Process(sweep.pid).children()) == 2
            and not all(w.is_running() for w in initial_workers)
        )
    )
    os.killpg(sweep.pid, signal.SIGINT)
    output = sweep.communicate()[0]
    assert sweep.returncode == 130, output
    assert "continue from their checkpoints" in output
    assert "Traceback" not in output

    run_command(*S2L, "sweep", *SMALL_SWEEP_ARGUMENTS, *arguments, "--workspace", workspace.root)
    uninterrupted = Workspace(tmp_path / "uninterrupted")
    for seed in (0, 1):
        run_job(make_small_job(seed, steps=1200), uninterrupted)
    assert get_local_curves(workspace) == get_local_curves(uninterrupted)
    assert not list(workspace.cache_directory.glob("checkpoints/*"))


def test_sigint_during_worker_start_raises_interrupted(workspace, monkeypatch):
    popen = subprocess.Popen

    def start_and_interrupt(*arguments, **options):
        process = popen(*arguments, **options)
        signal.raise_signal(signal.SIGINT)
        return process

    monkeypatch.setattr(subprocess, "Popen", start_and_interrupt)
    with pytest.raises(RunInterruptedError, match="0 of 1 run finished"):
        LocalExecutor(1, timeout_minutes=0.2).run([make_small_job(steps=10**8)], workspace)


def test_a_sweep_stops_at_its_timeout_in_any_thread(workspace, capsys):
    executor = LocalExecutor(1, timeout_minutes=0.01)
    with ThreadPoolExecutor() as threads:
        threads.submit(executor.run, [make_small_job(steps=10**8)], workspace).result()
    assert "0 of 1 run finished" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "expected_minutes"),
    [
        ("240", 240),
        ("10:30", 11),
        ("8:00:00", 480),
        ("2-12", 3600),
        ("1-2:30", 1590),
        ("1-0:00:01", 1441),
        ("0", UNLIMITED_MINUTES),
        ("unlimited", UNLIMITED_MINUTES),
    ],
)
def test_every_sbatch_time_format_is_converted_to_minutes(text, expected_minutes):
    assert parse_time_limit(text) == expected_minutes
