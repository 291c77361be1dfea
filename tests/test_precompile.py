"""A new trainer compiles the programs that its first update runs, in the background and only once."""

import threading

import jax
import pytest
from helpers import make_smoke_config

from s2l.config.presets import Job
from s2l.training.run import make_trainer, prepare_inputs

COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"
CASES = {
    "Qbert": {"_apply_policy", "_build_samples", "_compute_gradients", "update_learner"},
    "cartpole-swingup": {"_update_and_act"},
    "s2l-local/halfcheetah/random-v0": {"_scan_groups"},
}


@pytest.mark.parametrize("task", CASES)
def test_first_update_reuses_the_background_compilations(task, workspace):
    # No other test has these settings, so the steps are new to this process.
    settings = {"log_games": 7} if task == "Qbert" else {"eval_episodes": 3}
    config = make_smoke_config(task, **settings)
    prepare_inputs(Job(config, "base", "smoke"), workspace)
    compilations = []

    def record_compilation(event, _duration, fun_name=None, **_):
        if event == COMPILE_EVENT:
            compilations.append((fun_name, threading.current_thread() is threading.main_thread()))

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    try:
        trainer = make_trainer(config, workspace)
        while trainer.step < trainer.total_steps:
            trainer.train_iteration()
    finally:
        jax.monitoring.unregister_event_duration_listener(record_compilation)
    for name in CASES[task]:
        assert [is_main for other, is_main in compilations if other == f"jit({name})"] == [False], name
