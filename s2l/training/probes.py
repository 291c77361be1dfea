"""Target drift: how far each learner's Q(λ) targets move on fixed trajectories, between logged rows."""

import json
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from s2l.agents.train_state import Params, get_chain_params
from s2l.config.schema import AtariConfig, Probe
from s2l.envs.atari import AtariEnvs, StepResult, stack_results
from s2l.training.atari import AtariTrainer, get_atari_steps
from s2l.training.trainer import LogRow, TrainerState
from s2l.utils.errors import S2LError
from s2l.utils.files import hash_bytes, write_atomically
from s2l.utils.seeding import make_env_seeds, make_rng

STRATUM_NAMES = ("random", "policy")
FIRST_ACTION_LETTER = ord("a")  # a strata file stores each env's actions as a string, one letter per action
_REMEDY = "Delete the file to generate new ones here."


class Stratum(NamedTuple):
    """Fixed trajectories of T = `rollout` steps."""

    observations: np.ndarray  # [T + 1, windows, 4, H, W]
    results: StepResult  # [T, windows]


def get_strata_filename(probe: Probe) -> str:
    """Return the path of the strata of `probe`, relative to a workspace."""
    return f"data/probes/{probe.policy.task}-{probe.content_hash}.json"


def write_strata(probe: Probe, params: Params, path: Path) -> None:
    """Generate both strata of `probe` with the policy `params`, and write them to `path`.

    The emulator is deterministic, so the file holds only seeds, actions and a checksum of the frames.
    """
    jitted = get_atari_steps(probe.policy)
    strata = {}
    for name, epsilon in zip(STRATUM_NAMES, (1.0, probe.epsilon), strict=True):
        seeds = make_env_seeds(0, f"{name} stratum", probe.envs)
        rng = make_rng(0, f"{name} stratum actions")
        envs = AtariEnvs(probe.policy, seeds)
        actions = [jitted.step_epsilon_greedy(params, envs, rng, epsilon).actions for _ in range(probe.steps)]
        letters_by_env = np.array(actions, np.uint8).T + FIRST_ACTION_LETTER
        encoded_actions = [bytes(letters).decode() for letters in letters_by_env]
        strata[name] = {"seeds": seeds, "frames": envs.checksum, "actions": encoded_actions}
    write_atomically(path, (json.dumps(strata, indent=1) + "\n").encode())


def read_strata(probe: Probe, path: Path) -> dict[str, Stratum]:
    """Replay the strata of `probe` from the file at `path`, and return them by name."""
    strata = {}
    try:
        saved = json.loads(path.read_bytes())
        for name in STRATUM_NAMES:
            letters_by_env = np.array([list(letters.encode()) for letters in saved[name]["actions"]])
            actions = letters_by_env.T - FIRST_ACTION_LETTER
            envs = AtariEnvs(probe.policy, saved[name]["seeds"])
            if not np.isin(actions, range(envs.num_actions)).all():
                raise ValueError("an action is out of range")  # envpool does not check
            strata[name] = _sample_windows(probe, envs, actions)
            if envs.checksum != saved[name]["frames"]:
                raise S2LError(f"This emulator replays the drift strata {path} to other frames. {_REMEDY}")
    except (ValueError, KeyError, TypeError):
        raise S2LError(f"The drift strata {path} are truncated or corrupt. {_REMEDY}") from None
    return strata


def compute_drift(previous_targets: np.ndarray, targets: np.ndarray) -> dict[str, np.ndarray]:
    """Measure the change between two landmarks' targets, each [K, N].

    Returns:
        `raw`, the RMS of the change, and `normalised`, that divided by the mean of both RMS; each [K].
    """

    def compute_rms(values: np.ndarray) -> np.ndarray:
        return np.sqrt(np.square(values, dtype=np.float64).mean(1))

    raw = compute_rms(targets - previous_targets)
    magnitude = (compute_rms(previous_targets) + compute_rms(targets)) / 2
    return {"raw": raw, "normalised": raw / np.where(magnitude > 0, magnitude, 1.0)}


class ProbedTrainer(AtariTrainer):
    """Trains exactly as `AtariTrainer` does, and logs the drift on the strata in the file `strata_path`."""

    def __init__(self, config: AtariConfig, strata_path: Path) -> None:
        super().__init__(config)
        assert config.probe
        self.strata = read_strata(config.probe, strata_path)
        # Whitespace is removed, so that the hash does not depend on line endings.
        self.data_hashes = {"strata_hash": hash_bytes(b"".join(strata_path.read_bytes().split()))}
        self.landmark_targets = self._compute_targets()

    def train_iteration(self) -> LogRow | None:
        row = super().train_iteration()
        if row is None:
            return None
        previous_targets = self.landmark_targets
        self.landmark_targets = self._compute_targets()
        for stratum, targets in self.landmark_targets.items():
            for kind, drifts in compute_drift(previous_targets[stratum], targets).items():
                row |= {f"drift_{kind}_{stratum}_{k}": float(drift) for k, drift in enumerate(drifts)}
        return row

    def get_state(self) -> TrainerState:
        return super().get_state() | {"landmark_targets": self.landmark_targets}

    def set_state(self, state: TrainerState, step: int) -> None:
        super().set_state(state, step)
        self.landmark_targets = state["landmark_targets"]

    def _compute_targets(self) -> dict[str, np.ndarray]:
        """Return each stratum's targets without fillers, [K, transitions]."""
        params = get_chain_params(self.agent_state)
        targets_by_stratum = {}
        for name, (observations, results) in self.strata.items():
            values = np.stack(
                [self.jitted.apply_policy(params, batch).values for batch in observations], axis=1
            )
            targets = self.jitted.compute_targets(*results, values)
            targets_by_stratum[name] = np.asarray(targets)[:, ~results.fillers]
        return targets_by_stratum


def _sample_windows(probe: Probe, envs: AtariEnvs, actions: np.ndarray) -> Stratum:
    """Replay `actions` [steps, envs] in windows of `rollout` steps, and keep a seeded sample of them."""
    window_length = probe.policy.rollout
    num_candidates = probe.steps // window_length * probe.envs
    env_masks = make_rng(0, "windows").permutation(num_candidates).reshape(-1, probe.envs) < probe.windows
    windows = []
    for env_mask, window_actions in zip(
        env_masks, actions.reshape(-1, window_length, probe.envs), strict=True
    ):
        observations = [envs.observations[env_mask]]
        results = []
        for step_actions in window_actions:
            results.append(envs.step(step_actions))
            observations.append(envs.observations[env_mask])
        selected_results = StepResult(*(column[:, env_mask] for column in stack_results(results)))
        windows.append(Stratum(np.stack(observations), selected_results))
    return jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), *windows)
