"""Times the workloads that have no peer, on one core like a sweep's worker, and writes benchmarks/width.csv.

Usage: width.py [PATTERN...]. Patterns select the cases to time again, by a part of their names.
The rows of other kinds of machine are kept.
"""

import os
import sys
import tempfile
from collections.abc import Iterator

from run import (
    BENCHMARK_DIRECTORY,
    WorkloadProcess,
    WorkloadSpec,
    get_provenance,
    is_selected,
    make_s2l_workload,
    update_results,
)

COLUMNS = [
    *("machine", "case", "ours", "ours_spread", "ours_compile_s", "ours_peak_mb", "unit"),
    *("device", "commit", "python", "jax"),
]


def list_cases(temporary_directory: str) -> Iterator[tuple[str, WorkloadSpec, str, int]]:
    """Yield each case's name, its side, its unit of work and its number of repeats."""
    for name, settings in {
        "Pong": {},
        "Boxing, 18 actions": {"task": "Boxing"},
        "Pong, 8 blocks": {"blocks": 8},
        "Pong, width 512": {"width": 512},
        "Pong, s2l4": {"method": "s2l4"},
    }.items():
        yield (
            f"laptop {name}",
            make_s2l_workload("atari", **{"method": "base"} | settings, scale="laptop", rollouts=2),
            "rollout",
            5,
        )
    for scale, updates, name, settings in (
        ("laptop", 200, "walker-walk", {}),
        ("laptop", 200, "walker-walk, DDPG", {"algorithm": "ddpg"}),
        ("laptop", 200, "walker-walk, Kron", {"optimiser": "kron"}),
        ("laptop", 200, "dog-run", {"task": "dog-run"}),
        ("paper", 8, "dog-run", {"task": "dog-run"}),
        ("paper", 34, "dog-run, Kron", {"task": "dog-run", "optimiser": "kron"}),
        ("paper", 4, "dog-run, twice as deep", {"task": "dog-run", "size": [2, 1]}),
        ("paper", 2, "dog-run, twice as wide", {"task": "dog-run", "size": [1, 2]}),
    ):
        side = make_s2l_workload("sac", method="base", scale=scale, updates=updates, physics=True, **settings)
        yield f"{scale} {name}", side, "update", 3
    yield "paper TD3+BC", make_s2l_workload("td3bc", method="base", scale="paper", updates=20), "update", 3
    for method in ("base", "s2l4"):
        yield (
            f"a whole laptop Pong run, {method}",
            make_s2l_workload("whole_run", method=method, task="Pong"),
            "run",
            1,
        )
    yield (
        "a second run in a warm worker",
        make_s2l_workload("short_runs", workspace=f"{temporary_directory}/warm"),
        "run",
        2,
    )
    yield "s2l --help", make_s2l_workload("command", arguments=["--help"]), "call", 5
    for name, seeds in (("the paper's grid", None), ("ten times the grid", list(range(45)))):
        grid = {"workspace": f"{temporary_directory}/{name}", "seeds": seeds}
        status_arguments = ["status", "--seeds", str(seeds)] if seeds else ["status"]
        reproduce_arguments = ["reproduce", "-p", "seeds", str(seeds)] if seeds else ["reproduce"]
        yield (
            f"s2l status, {name}",
            make_s2l_workload("command_on_fake_records", arguments=status_arguments, **grid),
            "call",
            1,
        )
        yield (
            f"make figures, {name}",
            make_s2l_workload("command_on_fake_records", arguments=reproduce_arguments, **grid),
            "call",
            1,
        )


def main() -> None:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    provenance = get_provenance()
    with tempfile.TemporaryDirectory() as temporary_directory:
        names = [name for name, *_ in list_cases(temporary_directory)]
        for name, side, unit, num_repeats in list_cases(temporary_directory):
            if not is_selected(name, sys.argv[1:]):
                continue
            process = WorkloadProcess(side)
            for _ in range(num_repeats):
                process.measure_once()
            process.stop()
            row = {"case": name, **process.summarise("ours"), "unit": f"s/{unit}", "device": process.device}
            print(*row.values(), sep=", ", flush=True)
            update_results(BENCHMARK_DIRECTORY / "width.csv", row | provenance, COLUMNS, names)


if __name__ == "__main__":
    main()
