"""The per-learner columns hold what docs/records.md says, and change no training."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from helpers import flatten_tree, make_smoke_config, train_to_end

import s2l
from s2l.agents.diagnostics import convert_to_columns, measure_links
from s2l.agents.replay import Transitions
from s2l.agents.train_state import get_chain_params
from s2l.training.atari import AtariTrainer
from s2l.training.control import ControlTrainer


class Doubler(nn.Module):
    def __call__(self, x):
        return s2l.link(2 * s2l.link(x))


def test_link_columns_are_the_rms_by_learner_and_link():
    _, metrics = measure_links(s2l.Chain(Doubler(), 3), {}, np.float32([[1, 7], [-7, 1]]))  # of RMS 5
    expected = {
        "own_rms_link0": [5, 5, 5],
        "received_rms_link0": [0, 5, 10],
        "own_rms_link1": [10, 20, 30],
        "received_rms_link1": [0, 10, 30],
    }
    assert convert_to_columns(metrics) == {
        f"{name}_{k}": value for name, values in expected.items() for k, value in enumerate(values)
    }


def test_columns_are_rounded_and_never_signal_divergence():
    columns = convert_to_columns({"entropy": np.float32(-1.23456), "loss": np.array([np.inf, np.nan, 12345])})
    assert columns == {"entropy": -1.23, "loss_0": None, "loss_1": None, "loss_2": 12300}


def test_last_atari_learner_is_the_behaviour_learner():
    for row in train_to_end(AtariTrainer(make_smoke_config("Qbert", "s2l4"))):
        assert row["loss_3"] == pytest.approx(row["loss"], rel=0.005)
        assert row["value_3"] == pytest.approx(row["value"], rel=0.005)
        assert row["received_rms_link0_0"] == 0
        assert row["received_rms_link0_1"] == row["own_rms_link0_0"] > 0


def test_sac_diagnostics_match_the_training_loss_and_change_no_state():
    config = make_smoke_config("cartpole-swingup", "s2l4")
    trainer = ControlTrainer(config)
    first_row, *_, last_row = train_to_end(trainer)
    undiagnosed = ControlTrainer(config)
    undiagnosed._compute_diagnostics = dict
    train_to_end(undiagnosed)
    state = trainer.agent_state
    np.testing.assert_array_equal(flatten_tree(state), flatten_tree(undiagnosed.agent_state))
    assert "loss_0" not in first_row
    assert last_row["temperature"] == pytest.approx(np.exp(state.log_temperature.params), rel=0.005)

    agent = trainer.jitted.agent
    batch = Transitions.from_rows(np.asarray(trainer.replay_buffer.rows)[:16], agent.observation_dim)
    noise = np.random.default_rng(0).standard_normal((16, 1), np.float32)

    @jax.jit
    def compute_expected(state):
        targets = agent.compute_targets(state, batch, noise)
        losses = agent.critics.compute_losses(get_chain_params(state.critics.online[0]), batch, targets)
        next_batch = batch._replace(observations=batch.next_observations)
        _, entropy = agent.compute_actor_loss(state.actor.params, state, next_batch, noise)
        return {"loss": losses, "value": targets.mean(1), "entropy": entropy}

    actual = trainer.jitted.compute_diagnostics(state, batch, noise)
    for name, expected in compute_expected(state).items():
        np.testing.assert_allclose(actual[name], expected, rtol=1e-4)
