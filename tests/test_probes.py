import json
import signal
from contextlib import contextmanager

import numpy as np
import pytest
from helpers import flatten_tree, make_smoke_config, train_to_end

from s2l.config.presets import resolve_job
from s2l.records.workspace import Workspace
from s2l.training.atari import AtariTrainer
from s2l.training.probes import ProbedTrainer, compute_drift, get_strata_filename, read_strata
from s2l.training.run import prepare_inputs, run_job
from s2l.utils.errors import RunInterruptedError, S2LError
from s2l.utils.files import acquire_lock

PROBED = resolve_job("Qbert", "s2l4", 0, "smoke", probe=True)
PROBE = PROBED.config.probe


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("probes"))
    prepare_inputs(PROBED, workspace)
    return workspace, workspace.root / get_strata_filename(PROBE)


def test_drift_matches_manual_calculation():
    drift = compute_drift(np.array([[3.0, -3.0], [0, 0]]), np.array([[7.0, 1.0], [0, 0]]))
    assert drift["raw"].tolist() == [4, 0] and drift["normalised"].tolist() == [4 / ((3 + 5) / 2), 0]


def test_probes_change_no_training_state(prepared):
    probed, plain = (
        ProbedTrainer(PROBED.config, prepared[1]),
        AtariTrainer(make_smoke_config("Qbert", "s2l4")),
    )
    train_to_end(probed)
    train_to_end(plain)
    np.testing.assert_array_equal(flatten_tree(probed.agent_state), flatten_tree(plain.agent_state))
    assert probed.envs.checksum == plain.envs.checksum


def test_probed_run_resumes_exactly_and_serves_unprobed_config(prepared, tmp_path):
    workspace, _ = prepared
    with pytest.raises(RunInterruptedError):
        run_job(
            PROBED,
            workspace,
            lambda _, curve: len(curve["step"]) == 5 and signal.raise_signal(signal.SIGTERM),
        )
    resumed, plain_job = run_job(PROBED, workspace), resolve_job("Qbert", "s2l4", 0, "smoke")
    other_workspace = Workspace(tmp_path)
    plain, uninterrupted = run_job(plain_job, other_workspace), run_job(PROBED, other_workspace)
    assert (
        resumed.curve == uninterrupted.curve
        and resumed.provenance.strata_hash == uninterrupted.provenance.strata_hash
    )
    assert {name: resumed.curve[name] for name in plain.curve} == plain.curve
    assert len(resumed.curve) == len(plain.curve) + 2 * 2 * 4 and min(resumed.curve["drift_raw_policy_0"]) > 0
    assert workspace.find(plain_job.config).record == resumed


def test_frozen_parameters_give_zero_drift(prepared, monkeypatch):
    trainer = ProbedTrainer(PROBED.config, prepared[1])
    monkeypatch.setattr(trainer.jitted, "run_updates", lambda learners, *_: (learners, np.zeros((1, 4))))
    drifts = [value for name, value in trainer.train_iteration().items() if name.startswith("drift")]
    assert drifts == [0] * 16 and np.abs(trainer.landmark_targets["random"]).max() > 0


def test_arms_and_seeds_share_strata_under_their_own_discounts(prepared):
    other = make_smoke_config("Qbert", "s2l4-all99", probe=True)
    assert other.probe == PROBE == make_smoke_config("Qbert", "s2l4", 101, probe=True).probe
    mixed, long = ProbedTrainer(PROBED.config, prepared[1]), ProbedTrainer(other, prepared[1])
    np.testing.assert_array_equal(flatten_tree(mixed.strata), flatten_tree(long.strata))
    for name, (observations, results) in mixed.strata.items():
        assert observations.shape == (33, PROBE.windows, 4, 16, 16) and results.fillers.any()
        assert mixed.landmark_targets[name].shape == (4, (~results.fillers).sum())
        np.testing.assert_array_equal(mixed.landmark_targets[name][3], long.landmark_targets[name][3])
        assert (mixed.landmark_targets[name][0] != long.landmark_targets[name][0]).any()


def test_missing_weights_are_retrained_without_second_record(prepared):
    workspace, path = prepared
    before, records = path.read_bytes(), len(workspace.list_entries())
    for file in (path, *workspace.root.rglob("*.safetensors")):
        file.unlink()
    prepare_inputs(PROBED, workspace)
    assert path.read_bytes() == before and len(workspace.list_entries()) == records


def test_preparing_inputs_never_nests_locks(workspace, monkeypatch):
    lock_depths = []
    held_locks = []

    @contextmanager
    def record_lock(*args):
        held_locks.append(args)
        lock_depths.append(len(held_locks))
        with acquire_lock(*args):
            yield
        held_locks.pop()

    monkeypatch.setattr("s2l.training.run.acquire_lock", record_lock)
    run_job(PROBED, workspace)
    assert lock_depths == [1, 1, 1]  # the policy's run, the strata, and the probed run


def test_truncated_or_mismatched_strata_are_refused(prepared, tmp_path):
    saved, path = json.loads(prepared[1].read_text()), tmp_path / "strata.json"
    saved["policy"]["seeds"][0] += 1
    for content, message in (
        (json.dumps(saved), "other frames"),
        (json.dumps(saved)[:-9], "truncated or corrupt"),
    ):
        path.write_text(content)
        with pytest.raises(S2LError, match=message):
            read_strata(PROBE, path)
