"""Pins a few updates of each domain, as a CPU computes them. Imports no JAX.

If a pinned value changes, so has the mathematics: increment that domain's number in `PROTOCOLS`, so that
older records stop pairing with new ones, and pin the new values under it.
"""

from typing import NamedTuple

from s2l.config.presets import Settings

RELATIVE_TOLERANCE = 1e-3


class Pin(NamedTuple):
    """A short run of seed 0 at `smoke` scale. An offline run trains on `make_random_dataset`."""

    task: str
    method: str
    settings: Settings
    expected: dict[int, tuple[float, float]]  # by protocol: the last row's `loss` and `value`


PINS = {
    "pqn": Pin(
        "Qbert", "s2l4", {"steps": 128, "epsilon_end": 1.0, "learning_rate": 3e-3}, {1: (0.0274505, 0.049258)}
    ),
    "ddpg": Pin(
        "cartpole-swingup",
        "base",
        {"steps": 120, "algorithm": "ddpg", "optimiser": "kron"},
        {1: (0.380347, -0.831993)},
    ),
    "sac": Pin("cartpole-swingup", "s2l4", {"steps": 120}, {1: (0.280238, -0.574852)}),
    "td3bc": Pin("s2l-local/halfcheetah/random-v0", "s2l4", {"steps": 40}, {1: (1.40754, -0.877628)}),
    "maze": Pin("maze-0", "s2l4", {"steps": 2560, "epsilon_end": 1.0}, {1: (0.0164953, 0.104161)}),
}


class CheckResult(NamedTuple):
    """The outcome of training a pin's run, and of resuming it from its last checkpoint before the end."""

    pin_error: float  # the larger relative error of `loss` and `value`; infinite if the run diverged
    resume_error: float  # the same, of the resumed run against the uninterrupted one
    is_restore_exact: bool  # a checkpoint restores the agent's state bit for bit
    is_resume_exact: bool  # the resumed run ends with the same curve and state, bit for bit
    is_deterministic_device: bool  # a GPU's kernels may sum in another order on each call

    @property
    def matches_pin(self) -> bool:
        return self.pin_error <= RELATIVE_TOLERANCE

    @property
    def resumes(self) -> bool:
        if self.is_deterministic_device:
            return self.is_restore_exact and self.is_resume_exact
        return self.is_restore_exact and self.resume_error <= RELATIVE_TOLERANCE

    def __str__(self) -> str:
        relation = "match" if self.matches_pin else "DO NOT MATCH"
        updates = f"updates {relation} the pin (relative error {self.pin_error:.0e})"
        if not self.is_restore_exact:
            return f"{updates}; resuming FAILS (a checkpoint restores another state)"
        if self.is_resume_exact:
            return f"{updates}; resumes bit for bit"
        verdict = "resumes, but not bit for bit" if self.resumes else "resuming FAILS"
        return f"{updates}; {verdict} (relative error {self.resume_error:.0e})"
