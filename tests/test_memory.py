"""The memory estimate against measured peaks, and the errors of runs that do not fit."""

import subprocess
import sys

import jax.numpy as jnp
import pytest

import s2l
from s2l.config import memory
from s2l.config.memory import GIB, MIB, check_memory, estimate_memory, get_memory_limit
from s2l.config.presets import resolve_job
from s2l.training.run import run_job
from s2l.utils.errors import S2LError

DATASET = "s2l-local/halfcheetah/random-v0"
# (task, method, scale, settings, peak resident MiB), from `make bench` on a CPU.
MEASURED_PEAKS = [
    ("Pong", "base", "paper", {}, 1807),
    ("Pong", "s2l4", "paper", {}, 2532),
    ("Pong", "base", "laptop", {}, 802),
    ("Pong", "s2l4", "laptop", {}, 855),
    ("Pong", "base", "laptop", {"width": 512}, 977),
    ("walker-walk", "base", "laptop", {}, 680),
    ("walker-walk", "s2l4", "laptop", {}, 922),
    ("walker-walk", "base", "paper", {}, 957),
    ("walker-walk", "s2l4", "paper", {}, 1558),
    ("dog-run", "base", "laptop", {}, 1041),
    ("dog-run", "base", "paper", {}, 2053),
    ("dog-run", "base", "paper", {"optimiser": "kron"}, 3289),
    ("dog-run", "base", "paper", {"size": [1, 2]}, 2301),
    (DATASET, "base", "laptop", {}, 482),
    (DATASET, "base", "paper", {"dataset_steps": 100_000}, 691),
    (DATASET, "s2l4", "paper", {"dataset_steps": 100_000}, 1423),
]


@pytest.fixture
def small_machine(monkeypatch):
    """8 GiB of memory and no GPU."""
    monkeypatch.setattr(memory, "get_memory_limit", lambda: 8 * GIB)
    monkeypatch.setattr(memory, "get_visible_gpus", list)


@pytest.mark.parametrize(("task", "method", "scale", "settings", "peak_mib"), MEASURED_PEAKS)
def test_estimate_matches_measured_peak(task, method, scale, settings, peak_mib):
    estimate = estimate_memory(resolve_job(task, method, 0, scale, **settings).config)
    assert sum(estimate) / MIB == pytest.approx(peak_mib, rel=0.3)


@pytest.mark.usefixtures("small_machine")
@pytest.mark.parametrize(
    ("task", "scale", "name", "value", "other_settings"),
    [
        ("Pong", "laptop", "width", 16384, {}),
        ("Pong", "laptop", "envs", 16384, {"steps": 10**6}),
        ("Pong", "paper", "rollout", 2048, {}),
        ("Pong", "paper", "features", 16384, {"max_triangular": 16384}),
        ("walker-walk", "laptop", "actor_width", 16384, {}),
        ("walker-walk", "paper", "batch", 16384, {"blocks": 4}),
        ("dog-run", "laptop", "eval_episodes", 1000, {}),
        ("dog-run", "paper", "replay", 10**7, {"steps": 10**8}),
        (DATASET, "laptop", "width", 8192, {}),
    ],
)
def test_oversized_run_is_refused_naming_setting(task, scale, name, value, other_settings, workspace):
    with pytest.raises(S2LError, match=rf"limit here is 8.0 GiB.* most is {name}={value}\."):
        s2l.train(task, scale=scale, workspace=workspace.root, **{name: value}, **other_settings)
    assert not workspace.root.exists()


@pytest.mark.usefixtures("small_machine")
def test_suggested_worker_count_is_largest_that_fits():
    config = resolve_job("Pong", "s2l4", 0, "paper").config
    check_memory(config, 3)
    with pytest.raises(S2LError, match="4 workers do not fit: use --workers 3 or fewer"):
        check_memory(config, 4)


@pytest.mark.usefixtures("small_machine")
def test_gpu_memory_does_not_count_against_host(monkeypatch):
    monkeypatch.setattr(memory, "get_visible_gpus", lambda: ["0"])
    check_memory(resolve_job("Pong", width=16384).config)
    with pytest.raises(S2LError, match="envs=16384"):
        check_memory(resolve_job("Pong", width=16384, envs=16384, steps=10**6).config)


@pytest.mark.parametrize(
    ("cgroup_line", "own_file", "parent_file", "unlimited"),
    [
        ("0::/job/step", "job/step/memory.max", "job/memory.max", "max"),
        ("4:memory:/job", "memory/job/memory.limit_in_bytes", "memory/memory.limit_in_bytes", str(2**63)),
    ],
)
def test_limit_of_parent_cgroup_applies(cgroup_line, own_file, parent_file, unlimited, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "CGROUP_LIST_PATH", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "CGROUP_DIRECTORY", tmp_path)
    (tmp_path / own_file).parent.mkdir(parents=True)
    for name, content in {"cgroup": cgroup_line, own_file: unlimited, parent_file: str(MIB)}.items():
        (tmp_path / name).write_text(content + "\n")
    assert get_memory_limit() == MIB


def test_xla_out_of_memory_becomes_s2l_error(workspace):
    job = resolve_job("Qbert", "s2l4", 0, "smoke")
    with pytest.raises(S2LError, match=r"ran out of memory on .* contributes most"):
        run_job(job, workspace, lambda *_: jnp.zeros((2**30, 2**20)).block_until_ready())


def test_memory_module_imports_no_jax_or_numpy():
    script = "import sys, s2l.config.memory; assert not {'jax', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
