"""One side of a comparison: a process that times its workload on request."""

import json
import resource
import sys
import time
from collections.abc import Callable

# Runs once, waits for the device, and returns the number of units done, such as rollouts or updates.
Workload = Callable[[], int]


def serve_measurements(cases: dict[str, Callable[..., Workload]], **metadata: str) -> None:
    """Prepare the case named on the command line, then time its workload once per line of stdin.

    Args:
        cases: by name, a function that sets up and warms up a workload.
        metadata: added to every measurement.
    """
    output = sys.stdout
    sys.stdout = sys.stderr  # the libraries print

    def write_measurement(seconds: float) -> None:
        peak_kb = max(
            resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
        )
        fields = {**metadata, "seconds": seconds, "peak_mb": peak_kb / 1024}
        print("measurement", json.dumps(fields), file=output, flush=True)

    start_time = time.perf_counter()
    run_workload = cases[sys.argv[1]](**json.loads(sys.argv[2]))
    write_measurement(time.perf_counter() - start_time)
    for _ in sys.stdin:
        start_time = time.perf_counter()
        num_units = run_workload()
        write_measurement((time.perf_counter() - start_time) / num_units)
