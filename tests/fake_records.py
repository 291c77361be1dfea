"""Synthetic records for tests. They are only ever written to temporary workspaces."""

import zlib
from datetime import UTC, datetime

import numpy as np

from s2l import studies
from s2l.analysis.runs import get_score_normaliser
from s2l.config.schema import get_probe, remove_probe
from s2l.envs.maze import NUM_CELLS
from s2l.records.record import Provenance, Record

VERSIONS = {"envpool": "1.2.7", "mujoco": "4.2.0", "gymnasium": "1.4.0"}
DIVERGED_POINT_COUNT = 2


def make_record(job, gain=0.1, noise=0.02, **changes):
    """Return a record of `job`. Chains end about `gain` above `base`, and short horizons drift less."""
    config = job.config
    task_rng = _make_rng(config.task)
    run_rng = _make_rng(remove_probe(config).content_hash)
    if config.domain in ("atari", "maze"):
        rollouts = np.rint(np.arange(1, config.log_points + 1) * config.rollouts / config.log_points)
        steps = (rollouts * config.envs * config.rollout).astype(int)
    else:
        steps = np.arange(0, config.steps + 1, config.eval_every)
    progress = steps / steps[-1]
    asymptote = task_rng.lognormal(-0.7, 1) if config.domain == "atari" else task_rng.uniform(0.4, 0.8)
    # Only the detached chain with mixed discounts and several networks gets the whole gain.
    gain_fraction = (config.learners > 1) * (0.4 + 0.3 * config.detach + 0.3 * (config.discounts[0] < 0.99))
    run_gain = gain * gain_fraction * task_rng.normal(1, 0.4) + run_rng.normal(0, noise)
    multipliers = 1 + run_gain * progress + run_rng.normal(0, noise, len(steps))
    scores = asymptote * (1 - np.exp(-4 * progress)) * multipliers
    offset, scale = get_score_normaliser(config.task) or (0, 1 if config.domain == "maze" else 1000)
    returns = offset + scale * scores * (100 if config.domain == "offline" else 1)
    curve = {"step": steps.tolist(), "return": returns.tolist()}
    if config.domain == "atari":
        curve["return"][0] = None
    if get_probe(config):
        curve |= _make_drift_columns(config.discounts, progress, run_rng)
    if config.domain == "maze":
        curve |= _make_drift_columns(config.discounts, progress, run_rng, strata=["random"])
        curve |= {
            name: run_rng.uniform(0.1, 1, len(steps)).round(3).tolist() for name in list_maze_columns(config)
        }
    provenance = Provenance(
        commit="0" * 40,
        versions=VERSIONS,
        device="fake",
        machine="fake",
        finished=datetime(2026, 1, 1, tzinfo=UTC),
        seconds=(progress * 100 * (1 + config.learners)).tolist(),
        strata_hash="fake" if get_probe(config) else None,
    )
    labels = {"method": job.method, "scale": job.scale, "outcome": "completed"}
    return Record(**labels | {"config": config, "curve": curve, "provenance": provenance} | changes)


def make_diverged_record(job):
    """Return a record of `job` that diverged at its second log point."""
    record = make_record(job)
    curve = {name: column[:DIVERGED_POINT_COUNT] for name, column in record.curve.items()}
    provenance = record.provenance.replace(seconds=record.provenance.seconds[:DIVERGED_POINT_COUNT])
    return record.replace(outcome="diverged", curve=curve, provenance=provenance)


def fill_workspace(workspace, scale, names=studies.STUDIES, share=1.0, gain=0.1, **grid):
    """Add about a fraction `share` of the runs of the studies `names`. `grid` goes to `build_run_groups`."""
    jobs = {}
    for name in names:
        for group in studies.build_run_groups(name, scale, **grid):
            for job in group.unique_jobs:
                config = remove_probe(job.config)
                if config not in jobs or get_probe(job.config):
                    jobs[config] = job  # a probed run also matches the config without a probe
    for config, job in jobs.items():
        if _make_rng("kept", config.content_hash).random() < share:
            workspace.add_record(make_record(job, gain))
    return workspace


def list_maze_columns(config):
    """Return the names of a maze record's diagnostics, other than target drift."""
    by_discount = ["loss", "value", "value_error"]
    if config.log_values:
        by_discount += [f"cell{cell}_value" for cell in range(NUM_CELLS)]
    by_network = ["own_share", "feature_drift_raw", "feature_drift_normalised"]
    by_network += [f"{side}_rms_link{link}" for side in ("own", "received") for link in range(config.blocks)]
    names = [f"{name}_{k}" for name in by_discount for k in range(len(config.discounts))]
    return ["loss", "value", *names, *(f"{name}_{k}" for name in by_network for k in range(config.learners))]


def _make_rng(*keys):
    return np.random.default_rng(zlib.crc32(repr(keys).encode()))


def _make_drift_columns(discounts, progress, rng, strata=("random", "policy")):
    columns = {}
    for k, discount in enumerate(discounts):
        for kind, exponent in (("raw", 0.5), ("normalised", 0.2)):
            for stratum in strata:
                drift = (
                    rng.lognormal(-3, 0.2, len(progress)) / (1 - discount) ** exponent / (1 + 5 * progress)
                )
                columns[f"drift_{kind}_{stratum}_{k}"] = drift.tolist()
    return columns
