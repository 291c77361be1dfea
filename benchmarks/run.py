"""Times s2l and its peers alternately, on an idle machine, and stores the rows in benchmarks/results.csv.

Usage: run.py PEERS_PYTHON [PATTERN...]. Patterns select the cases to time again, by a part of their names.
The rows of other kinds of machine are kept.
"""

import csv
import json
import subprocess
import sys
import tempfile
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from s2l.config.presets import S2L4_DISCOUNTS
from s2l.records.provenance import get_commit, get_library_versions
from s2l.utils.hardware import GPU_REMEDY, get_machine_kind, get_visible_gpus

BENCHMARK_DIRECTORY = Path(__file__).parent
ON_GPU = bool(get_visible_gpus())
MACHINE_KIND = get_machine_kind()  # read before any script changes its CPU affinity
SHORT_COMMIT_LENGTH = 7
RESULT_COLUMNS = [
    *("machine", "case", "ours", "peer", "ratio", "unit", "peer_name"),
    *(f"{side}_{name}" for name in ("spread", "compile_s", "peak_mb") for side in ("ours", "peer")),
    *("share_of_peak", "peak_gflops", "device", "commit", "python", "jax", "peer_versions"),
]


class WorkloadSpec(NamedTuple):
    script: str
    case: str
    arguments: str  # as JSON


class Case(NamedTuple):
    name: str
    ours: WorkloadSpec
    peer: WorkloadSpec | None
    peer_name: str
    unit: str
    flops: float = 0  # in the matrix products of one unit, by the plain formulas


class CaseGroup(NamedTuple):
    """Cases whose sides are timed in rotation. A side that several of them share has one process."""

    cases: list[Case]
    num_repeats: int


def make_s2l_workload(case: str, **arguments: Any) -> WorkloadSpec:
    return WorkloadSpec("ours.py", case, json.dumps(arguments))


def make_peer_workload(case: str, **arguments: Any) -> WorkloadSpec:
    return WorkloadSpec("peers.py", case, json.dumps(arguments))


def count_atari_flops(learners: int) -> float:
    """Count a rollout's FLOPs: 33 forward passes, and 64 gradients and Kron steps without factor updates."""
    first_layer = 400 * 256 * 32
    other_layers = 81 * 512 * 64 + 49 * 576 * 64 + 3136 * 512 + 3 * 512**2
    shapes = [(256, 32), (400, 32), (400, 32), (512, 64), (576, 64), (3136, 512), *[(512, 512)] * 3]
    kron = sum(rows * columns * (rows + columns) for rows, columns in shapes)
    return (
        2
        * learners
        * (33 * 128 * (first_layer + other_layers) + 64 * (128 * (2 * first_layer + 3 * other_layers) + kron))
    )


def count_simba_flops(width: int, blocks: int, batch: int, passes: float) -> float:
    """Count an update's FLOPs. A backward pass counts as two `passes`: for the inputs and the weights."""
    return 2 * passes * batch * blocks * 8 * width**2


def list_groups(temporary_directory: str) -> list[CaseGroup]:
    """Return the comparisons, in the order of the results table."""
    groups = []
    # On a CPU, one rollout of four learners takes the peer over a minute.
    for method, discounts, cpu_repeats in (("base", [0.99], 2), ("s2l4", S2L4_DISCOUNTS, 1)):
        ours = make_s2l_workload("atari", method=method)
        peer = make_peer_workload("atari", discounts=discounts)
        flops = count_atari_flops(len(discounts))
        case = Case(f"atari {method}", ours, peer, "PyTorch, kron-torch", "rollout", flops)
        groups.append(CaseGroup([case], 5 if ON_GPU else cpu_repeats))
    for scale, width, actor_width, batch, updates, num_repeats in (
        ("paper", 512, 128, 256, 200 if ON_GPU else 20, 5),
        ("laptop", 64, 64, 128, 200, 7),
    ):
        make_workload = partial(make_s2l_workload, method="base", scale=scale, updates=updates)
        sbx = make_peer_workload("sac", width=width, actor_width=actor_width, batch=batch, updates=updates)
        sac_flops = count_simba_flops(width, 2, batch, 6) + count_simba_flops(actor_width, 1, batch, 4)
        d3rlpy = make_peer_workload("td3bc", width=width, updates=updates)
        for agent, peer, peer_name, flops in (
            ("sac", sbx, "sbx-rl", sac_flops),
            ("td3bc", d3rlpy, "d3rlpy", count_simba_flops(width, 2, 256, 9)),
        ):
            name = f"{agent} 2x{width}"
            base = make_workload(agent)
            cases = [Case(name, base, peer, peer_name, "update", flops)]
            if agent == "sac" and scale == "paper":
                ours = make_workload(agent, matmul="bfloat16")
                cases.append(Case(f"{name} bfloat16", ours, peer, peer_name, "update", flops))
            cases.append(
                Case(f"{name} s2l4", make_workload(agent, method="s2l4"), base, "our base", "update")
            )
            groups.append(CaseGroup(cases, num_repeats))
    make_workload = partial(make_s2l_workload, "four_runs", workspace=f"{temporary_directory}/four runs")
    case = Case(
        "notebook", make_workload(in_notebook=True), make_workload(in_notebook=False), "s2l sweep", "call"
    )
    groups.append(CaseGroup([case], 2))
    make_workload = partial(
        make_s2l_workload, "first_update", workspace=f"{temporary_directory}/first update"
    )
    for cache, num_repeats in (("cold", 2), ("warm", 3)):
        case = Case(f"first update, {cache} cache", make_workload(is_warm=cache == "warm"), None, "", "call")
        groups.append(CaseGroup([case], num_repeats))
    return groups


class WorkloadProcess:
    """One side of a comparison, as a subprocess that is set up and times its workload on request."""

    def __init__(self, side: WorkloadSpec) -> None:
        script, case, arguments = side
        python = sys.executable if script == "ours.py" else sys.argv[1]
        command = [python, str(BENCHMARK_DIRECTORY / script), case, arguments]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.setup_seconds = self._read_measurement()
        self.times: list[float] = []

    def measure_once(self) -> None:
        print(file=self.process.stdin, flush=True)
        self.times.append(self._read_measurement())

    def stop(self) -> None:
        self.process.communicate()

    def summarise(self, prefix: str) -> dict[str, str]:
        spread = (max(self.times) - min(self.times)) / median(self.times)
        return {
            prefix: f"{median(self.times):.4g}",
            f"{prefix}_spread": f"{spread:.2f}" if len(self.times) > 1 else "",
            f"{prefix}_compile_s": f"{self.setup_seconds:.0f}",
            f"{prefix}_peak_mb": f"{self.peak_mb:.0f}",
        }

    def _read_measurement(self) -> float:
        for line in self.process.stdout:
            if line.startswith("measurement "):
                fields = json.loads(line.removeprefix("measurement "))
                self.peak_mb = fields["peak_mb"]
                self.device = fields.get("device")
                self.versions = fields.get("versions", "")
                return fields["seconds"]
        raise SystemExit(f"{self.process.args} failed: see its output above.")


def measure_peak_flops(size: int = 8192 if ON_GPU else 2048) -> float:
    """Return the machine's float32 FLOP/s."""
    process = WorkloadProcess(make_s2l_workload("matmul", size=size, dtype="float32"))
    if ON_GPU and process.device.startswith("cpu"):
        process.stop()
        raise SystemExit(f"A GPU is visible, but JAX cannot use it. {GPU_REMEDY}")
    for _ in range(5):
        process.measure_once()
    process.stop()
    return 2 * size**3 / min(process.times)


def measure_cases(cases: list[Case], num_repeats: int, peak_flops: float) -> list[dict[str, str]]:
    """Time the sides of `cases` in rotation, `num_repeats` times, and return a row for each case."""
    sides = dict.fromkeys(side for case in cases for side in (case.ours, case.peer) if side)
    processes = {side: WorkloadProcess(side) for side in sides}
    for _ in range(num_repeats):
        for process in processes.values():
            process.measure_once()
    for process in processes.values():
        process.stop()
    rows = []
    for case in cases:
        ours = processes[case.ours]
        row = {"case": case.name, "unit": f"s/{case.unit}", "device": ours.device, **ours.summarise("ours")}
        row["peak_gflops"] = f"{peak_flops / 1e9:.0f}"
        if case.flops:
            row["share_of_peak"] = f"{case.flops / float(row['ours']) / peak_flops:.2f}"
        if case.peer:
            peer = processes[case.peer]
            row |= peer.summarise("peer") | {"peer_name": case.peer_name, "peer_versions": peer.versions}
            row["ratio"] = f"{float(row['peer']) / float(row['ours']):.3g}"
        rows.append(row)
    return rows


def get_provenance() -> dict[str, str]:
    """Return the columns that say on which kind of machine, and with which code, a row is measured."""
    versions = get_library_versions()
    commit = (get_commit() or "unknown")[:SHORT_COMMIT_LENGTH]
    return {"machine": MACHINE_KIND, "commit": commit, "python": versions["python"], "jax": versions["jax"]}


def update_results(path: Path, row: dict[str, str], columns: list[str], names: list[str]) -> None:
    """Put `row` in the table at `path`, in place of any row of the same machine and case.

    The rows are ordered by machine, and then as their cases are in `names`. Other cases are removed.
    """
    existing_rows = csv.DictReader(path.read_text().splitlines()) if path.exists() else []
    rows = {(entry["machine"], entry["case"]): entry for entry in (*existing_rows, row)}
    machines = dict.fromkeys(machine for machine, _ in rows)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows[key] for key in product(machines, names) if key in rows)


def is_selected(name: str, patterns: list[str]) -> bool:
    return not patterns or any(pattern in name for pattern in patterns)


def main() -> None:
    provenance = get_provenance()
    peak_flops = measure_peak_flops()
    with tempfile.TemporaryDirectory() as temporary_directory:
        groups = list_groups(temporary_directory)
        names = [case.name for group in groups for case in group.cases]
        for cases, num_repeats in groups:
            selected_cases = [case for case in cases if is_selected(case.name, sys.argv[2:])]
            for row in measure_cases(selected_cases, num_repeats, peak_flops):
                print(
                    ", ".join(f"{name} {row[name]}" for name in RESULT_COLUMNS[1:6] if name in row),
                    flush=True,
                )
                update_results(BENCHMARK_DIRECTORY / "results.csv", row | provenance, RESULT_COLUMNS, names)


if __name__ == "__main__":
    main()
