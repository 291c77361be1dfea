"""Trains the behaviour policies of the local datasets: three stages of one SAC run for each body."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from s2l.config.presets import resolve_job
from s2l.config.schema import ControlConfig
from s2l.config.tasks import GYM_TASKS
from s2l.datasets.policies import serialise_policy
from s2l.records import provenance
from s2l.training.control import ControlTrainer
from s2l.utils.errors import S2LError, check_name
from s2l.utils.files import write_atomically
from s2l.utils.progress import make_progress

# Hopper takes the longest to learn not to fall.
STEPS_BY_BODY = {"halfcheetah": 120_000, "hopper": 300_000, "walker2d": 120_000}
SETTINGS = {
    "eval_every": 5000,
    "eval_episodes": 5,
    "random_transitions": 5000,
    "updates_per_interaction": 1,
    "blocks": 1,
    "learning_rate": 1e-3,
}
# A stage is the evaluation whose return is nearest to this fraction of the best. It comes no later than the
# stage above it, since a late dip in a noisy evaluation does not indicate a weak policy.
RETURN_FRACTIONS = {"expert": 1.0, "medium": 2 / 3, "simple": 1 / 3}


class Evaluation(NamedTuple):
    step: int
    mean_return: float
    serialised_policy: bytes


def train_policies(body: str, output_directory: Path) -> None:
    """Train SAC, and write `<body>-<stage>.npz` for each stage and `<body>.json` with their provenance.

    Args:
        body: a key of `GYM_TASKS`.
        output_directory: where the files are written.
    """
    check_name("body", body, GYM_TASKS)
    job = resolve_job(GYM_TASKS[body], "base", 0, "laptop", steps=STEPS_BY_BODY[body], **SETTINGS)
    assert isinstance(job.config, ControlConfig)
    evaluations = _train_and_evaluate(job.config, str(job))
    best_return = max(evaluation.mean_return for evaluation in evaluations)
    stages = {}
    for stage, fraction in RETURN_FRACTIONS.items():
        distances = [abs(evaluation.mean_return - fraction * best_return) for evaluation in evaluations]
        evaluations = evaluations[: np.argmin(distances) + 1]
        selected = evaluations[-1]
        write_atomically(output_directory / f"{body}-{stage}.npz", selected.serialised_policy)
        stages[stage] = {"step": selected.step, "return": round(selected.mean_return, 1)}
    summary = {
        "command": f"s2l collect --train-policies {body}",
        "stages": stages,
        "config": job.config.model_dump(mode="json"),
        "commit": provenance.get_commit(),
        "versions": provenance.get_library_versions(),
    }
    write_atomically(output_directory / f"{body}.json", (json.dumps(summary, indent=2) + "\n").encode())


def _train_and_evaluate(config: ControlConfig, description: str) -> list[Evaluation]:
    trainer = ControlTrainer(config)
    evaluations = []
    with make_progress(description, trainer.total_steps) as progress:
        while trainer.step < trainer.total_steps:
            if row := trainer.train_iteration():
                mean_return = row["return"]
                if mean_return is None or not np.isfinite(mean_return):
                    raise S2LError(f"{description} diverged at step {trainer.step:,}. No policy was written.")
                params = trainer.agent_state.actor.params
                policy = serialise_policy(config, trainer.obs_moments.get_stats(), params)
                evaluations.append(Evaluation(trainer.step, mean_return, policy))
                progress.set_postfix_str(f"return {mean_return:.5g}", refresh=False)
            progress.update(trainer.step - progress.n)
    return evaluations
