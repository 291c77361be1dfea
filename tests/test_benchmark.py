import json
import math
import multiprocessing
import runpy
import time
from types import SimpleNamespace

import fake_records
import jax
import jax.numpy as jnp
import pytest
from commands import ROOT, S2L, run_command

from s2l import cli
from s2l.benchmark import measuring, run
from s2l.benchmark.checks import check_pin
from s2l.benchmark.pins import PINS, CheckResult
from s2l.benchmark.processes import Failure, Task, TaskStatus, run_tasks
from s2l.benchmark.workloads import KRON_STEADY_STATE_STEP, Workload, prepare_workload, repeat_part
from s2l.config.presets import resolve_job
from s2l.optimisers.kron import advance_schedule
from s2l.records.workspace import Workspace
from s2l.studies import STUDIES, select_runs
from s2l.sweep import costs
from s2l.sweep.costs import CostModel, Measurement, write_measurements
from s2l.sweep.plan import order_jobs
from s2l.sweep.resources import allocate_resources
from s2l.sweep.timing import TimeEstimator
from s2l.training.maze import MazeTrainer
from s2l.utils import hardware
from s2l.utils.errors import S2LError


def make_measurement(job, env=0.0, acting=0.0, update=0.0, factor_update=0.0):
    return Measurement(
        config=job.config,
        env_seconds=env,
        acting_seconds=acting,
        update_seconds=update,
        factor_update_seconds=factor_update,
    )


def resolve_paper_job(task, method="base", **settings):
    return resolve_job(task, method, 0, "paper", **settings)


def run_failing_benchmark(workspace, capsys):
    with pytest.raises(SystemExit) as exit_info:
        cli.main(["benchmark", "--scale", "smoke", "--workspace", str(workspace.root)])
    assert exit_info.value.code == 1
    assert not multiprocessing.active_children()
    return capsys.readouterr()


def test_a_wrong_pin_fails_the_command_but_the_measurements_reach_status(workspace, monkeypatch, capsys):
    pin = PINS["maze"]
    expected = {protocol: (1.01 * loss, value) for protocol, (loss, value) in pin.expected.items()}
    monkeypatch.setattr(run, "PINS", {"maze": pin._replace(expected=expected)})
    monkeypatch.setattr(run, "WORKLOADS", {"maze base": run.WORKLOADS["maze base"]})
    output, error = run_failing_benchmark(workspace, capsys)
    assert "DO NOT MATCH the pin (relative error 1e-02); resumes bit for bit" in output
    assert error == f"Error: Failed: check maze. {run.PIN_REMEDY}\n"
    cli.main(["status", "--scale", "smoke", "--json", "--workspace", str(workspace.root)])
    studies = json.loads(capsys.readouterr().out)["studies"]
    assert studies["mazes"]["left"]["seconds"] > 0
    assert studies["mazes"]["left"]["unmeasured"] == 0
    assert studies["control"]["left"]["unmeasured"] == studies["control"]["runs"]


def test_an_unusable_gpu_stops_the_command(workspace, monkeypatch, capsys):
    monkeypatch.setattr(run, "PINS", {})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "no-such-gpu")
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    assert hardware.GPU_REMEDY in run_failing_benchmark(workspace, capsys).err


def test_a_missing_emulator_stops_the_command(workspace, tmp_path, monkeypatch, capsys):
    (tmp_path / "envpool.py").write_text("raise ImportError('libEGL.so.1: cannot open shared object file')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(run, "PINS", {"sac": PINS["sac"]})
    monkeypatch.setattr(run, "WORKLOADS", {})
    assert "apt-get install libegl1" in run_failing_benchmark(workspace, capsys).err


def test_a_trainer_that_forgets_its_agent_fails_the_resume_check(monkeypatch):
    set_state = MazeTrainer.set_state
    monkeypatch.setattr(
        MazeTrainer,
        "set_state",
        lambda self, state, step: set_state(self, state | {"agent": self.agent_state}, step),
    )
    result = check_pin(PINS["maze"])
    assert result.matches_pin
    assert not result.is_restore_exact
    assert not result.is_resume_exact
    assert result.resume_error > 0.01


@pytest.mark.parametrize(
    ("resume_error", "is_restore_exact", "is_cpu", "text"),
    [
        (1e-6, True, True, "resuming FAILS"),
        (1e-6, True, False, "resumes, but not bit for bit"),
        (1e-2, True, False, "resuming FAILS"),
        (math.inf, True, False, "resuming FAILS"),
        (1e-6, False, False, "resuming FAILS"),
    ],
)
def test_only_a_gpu_may_resume_inexactly(resume_error, is_restore_exact, is_cpu, text):
    result = CheckResult(0.0, resume_error, is_restore_exact, False, is_cpu)
    assert text in str(result)
    assert result.resumes == ("FAILS" not in text)


def test_exclusive_timings_overlap_no_other_work(workspace, tmp_path, monkeypatch):
    (tmp_path / "sleeping_tasks.py").write_text(
        "import time\n"
        "def prepare(seconds):\n"
        "    time.sleep(seconds)\n"
        "    prepared_time = time.monotonic()\n"
        "    return lambda: (prepared_time, time.monotonic(), time.sleep(0.2), time.monotonic())\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    arguments = {"quick": 0, "slow": 1, "invalid": "text"}
    tasks = [Task(name, "sleeping_tasks:prepare", argument) for name, argument in arguments.items()]
    tasks.append(Task("late", "sleeping_tasks:prepare", 1000, deadline=time.monotonic()))
    results = {task.name: result for task, result in run_tasks(tasks, allocate_resources(4), workspace, True)}
    assert results.pop("late") is TaskStatus.SKIPPED
    failure = results.pop("invalid")
    assert isinstance(failure, Failure)
    assert "TypeError" in failure.message
    first, second = sorted(results.values(), key=lambda times: times[1])
    assert max(first[0], second[0]) < first[1]
    assert first[-1] < second[1]


@pytest.mark.parametrize("updates_per_call", [1, 64])
def test_timing_separates_the_update_from_the_factor_update(updates_per_call, monkeypatch):
    clock = SimpleNamespace(seconds=0.0, count=0, age=0)

    def run_updates():
        for _ in range(updates_per_call):
            is_due, clock.age = advance_schedule(jnp.int32(clock.count), clock.age)
            clock.count += 1
            clock.seconds += 0.011 if is_due else 0.001
        return updates_per_call

    workload = Workload(SimpleNamespace(agent_state=None), run_updates)
    monkeypatch.setattr(measuring, "prepare_workload", lambda config: workload)
    monkeypatch.setattr(measuring, "set_kron_step", lambda _, step: vars(clock).update(count=step, age=0))
    monkeypatch.setattr(measuring, "time", SimpleNamespace(perf_counter=lambda: clock.seconds))
    measurement = measuring.prepare_measurement(resolve_paper_job("Pong"))()
    assert measurement.update_seconds == pytest.approx(0.001)
    assert measurement.factor_update_seconds == pytest.approx(0.01)


def test_a_prepared_workload_updates_krons_factors_at_the_steady_rate():
    workload = prepare_workload(resolve_job("Pong", "base", 0, "smoke").config)

    def get_factors():
        (learner,) = workload.trainer.agent_state.values()
        return [leaf.tolist() for leaf in jax.tree.leaves(learner.opt_state[0].factors)]

    factors = get_factors()
    repeat_part(workload.trainer, workload.run_updates, costs.KRON_UPDATE_INTERVAL - 2)
    assert get_factors() == factors
    repeat_part(workload.trainer, workload.run_updates, 1)
    assert get_factors() != factors


def test_the_count_of_factor_updates_follows_krons_schedule():
    _, is_due = jax.lax.scan(
        lambda age, count: advance_schedule(count, age)[::-1], jnp.int32(0), jnp.arange(40_000)
    )
    for update_count in (400, KRON_STEADY_STATE_STEP, 40_000):
        assert costs.count_factor_updates(update_count) == pytest.approx(is_due[:update_count].sum(), abs=2)


def test_atari_costs_scale_the_networks_but_not_the_emulator():
    base = make_measurement(resolve_paper_job("Pong"), env=1e-3, acting=1e-4, update=0.1, factor_update=2.0)
    update_count = 2_500_000 / 64
    network_seconds = 250 + 0.1 * update_count + 2.0 * (1140 + update_count / 34)
    model = CostModel([base])
    for method, multiple in (("base", 1), ("mdh4", 1), ("s2l2", 2), ("s2l4", 4), ("base-wide", 4)):
        cost = model.predict_cost(resolve_paper_job("Qbert", method).config)
        assert cost == pytest.approx((2500 + multiple * network_seconds, multiple * network_seconds), 0.005)
    assert model.predict_cost(resolve_job("Pong").config) is None
    assert model.predict_cost(resolve_paper_job("Pong", optimiser="radam").config) is None


@pytest.mark.parametrize(("optimiser", "multiple"), [("adamw", 4 * 3 * 2**2), ("kron", 4 * 3 * 2**3)])
def test_control_costs_come_from_the_closest_size(optimiser, multiple):
    small = make_measurement(resolve_paper_job("dog-run", optimiser=optimiser), env=1e-3, update=0.1)
    job = resolve_paper_job("humanoid-run", "s2l4", optimiser=optimiser, algorithm="ddpg", size=(3, 2))
    env_seconds = 1e-3 * (1_000_000 + 21 * 10 * 1000)
    expected_seconds = env_seconds + multiple * 0.1 * 990_000
    assert CostModel([small]).predict_cost(job.config).seconds == pytest.approx(expected_seconds)
    large = make_measurement(resolve_paper_job("dog-run", optimiser=optimiser, size=(2, 2)), update=0.2)
    assert CostModel([small, large]).predict_cost(job.config).seconds == pytest.approx(6 * 0.2 * 990_000)


@pytest.mark.parametrize("scale", ["laptop", "paper"])
def test_the_workloads_cover_every_run_of_every_study(scale):
    jobs = [task.argument for task in run._list_tasks(scale, has_gpu=True) if task.name in run.WORKLOADS]
    model = CostModel(make_measurement(job, update=1.0) for job in jobs)
    study_jobs = order_jobs(select_runs(list(STUDIES), scale, seeds=[0]).values())
    assert not [str(job) for job in study_jobs if model.predict_cost(job.config) is None]


def test_estimates_prefer_records_and_queue_for_the_gpu(workspace, monkeypatch):
    workspace = Workspace(workspace.root, fresh=True)
    job = resolve_paper_job("mujoco/hopper/medium-v0")
    measurements = [make_measurement(job, env=1 / 4100, update=1e-3)]  # 100 s and 200 s in a run
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    write_measurements(workspace, "paper", measurements)
    assert TimeEstimator(workspace).estimate([job] * 8, 4).seconds == pytest.approx(8 * 200)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert TimeEstimator(workspace).estimate([job]).unmeasured == 1
    write_measurements(workspace, "paper", measurements)
    assert TimeEstimator(workspace).estimate([job] * 8, 4).seconds == pytest.approx(8 * 300 / 4)
    record = fake_records.make_record(job)
    seconds = [77.0] * len(record.provenance.seconds)
    provenance = record.provenance.replace(machine=hardware.get_hardware_hash(), seconds=seconds)
    workspace.add_record(record.replace(provenance=provenance))
    assert TimeEstimator(workspace).estimate([job]).seconds == pytest.approx(77)


def test_corrupt_measurements_name_their_file(workspace):
    write_measurements(workspace, "laptop", [])
    (path,) = workspace.cache_directory.glob("benchmarks/*/laptop.json")
    path.write_text("[{")
    with pytest.raises(S2LError, match=r"laptop\.json.*s2l benchmark --scale laptop"):
        TimeEstimator(workspace)


@pytest.mark.parametrize(("flags", "name"), [("avx avx2 avx512f", "AVX-512"), ("avx avx2", "AVX2")])
def test_the_machine_kind_names_the_instruction_set(flags, name, tmp_path, monkeypatch):
    cpu_name = hardware.get_cpu_name()  # cached before the file is replaced
    (tmp_path / "cpuinfo").write_text(f"flags\t\t: {flags}\n")
    monkeypatch.setattr(hardware, "CPU_INFO_PATH", tmp_path / "cpuinfo")
    monkeypatch.setattr(hardware, "get_instruction_set", hardware.get_instruction_set.__wrapped__)  # uncached
    monkeypatch.setattr(hardware, "get_available_cpus", lambda: [0, 1])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert hardware.get_machine_kind() == f"{cpu_name}, {name}, 2 cores"


def test_peer_results_are_kept_and_documented_by_machine(tmp_path):
    harness = runpy.run_path(ROOT / "benchmarks/run.py")
    generators = runpy.run_path(ROOT / "scripts/generate_docs.py")
    names = [case.name for group in harness["list_groups"](tmp_path) for case in group.cases]
    assert sorted(names) == sorted(generators["BENCHMARK_LABELS"])
    path = tmp_path / "results.csv"
    for machine, device, ratio in (("A", "cpu", 3), ("B", "cpu", 9), ("C", "gpu", 5), ("B", "cpu", 2)):
        row = {"machine": machine, "device": device, "case": "atari base", "ours": 0.5, "peer": ratio / 2}
        harness["update_results"](path, row | {"ratio": ratio}, harness["RESULT_COLUMNS"], names)
    cells = "| **3×**: 500 ms against 1.5 s | **2×**: 500 ms against 1 s | **5×**: 500 ms against 2.5 s |"
    assert cells in generators["generate_peers"](path)
    cpu_text, gpu_text = generators["generate_speed"](path).split("On a GPU")
    assert "(A; B)" in cpu_text
    assert "- 2.0–3.0× as fast as PyTorch" in cpu_text
    assert "- 5.0× as fast as PyTorch" in gpu_text


@pytest.mark.slow
def test_the_whole_command_passes_and_costs_every_study(tmp_path):
    output = run_command(*S2L, "benchmark", "--scale", "smoke", "--workspace", tmp_path, cwd=tmp_path)
    assert output.count("resumes bit for bit") == len(PINS)
    assert output.count("  about ") == len(STUDIES) + 1
    assert "no measurement" not in output
