"""The peers' side, with our networks' sizes, batches and optimisers."""

import os
import sys
from importlib import metadata

import numpy as np
from side import Workload, serve_measurements

PACKAGES = {"atari": ("torch", "kron-torch"), "sac": ("sbx-rl", "jax"), "td3bc": ("d3rlpy", "torch")}


def synchronise_torch() -> None:
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()


def prepare_atari(discounts: list[float]) -> Workload:
    import torch
    from torch_pqn import MINIBATCH, Agent

    agent = Agent(discounts)
    agent.update(agent.collect_rollout(), torch.arange(MINIBATCH))  # compiles a refit and a plain step
    for optimiser in agent.optimisers:
        optimiser._prob_step += 5000  # from here Kron refits on every 34th step, as ours does
        optimiser._update_counter += 1

    def run_workload() -> int:
        agent.train_iteration()
        synchronise_torch()
        return 1

    return run_workload


def prepare_sac(width: int, actor_width: int, batch: int, updates: int) -> Workload:
    """Time updates only, two per call as in the protocol."""
    import gymnasium as gym
    import jax
    import optax
    import sbx

    class WalkerShapedEnv(gym.Env):
        observation_space, action_space = gym.spaces.Box(-1, 1, (24,)), gym.spaces.Box(-1, 1, (6,))

        def reset(self, **_: object) -> tuple:
            return self.observation_space.sample(), {}

        def step(self, _: object) -> tuple:
            return self.observation_space.sample(), 0.5, False, False, {}

    policy = {
        "net_arch": {"pi": [actor_width], "qf": [width, width]},
        "n_critics": 1,
        "optimizer_class": optax.adamw,
        "optimizer_kwargs": {"weight_decay": 1e-2},
    }
    model = sbx.SAC(
        "SimbaPolicy", WalkerShapedEnv(), learning_rate=1e-4, learning_starts=1000, batch_size=batch,
        gradient_steps=2, policy_kwargs=policy,
    )  # fmt: skip
    model.learn(1003)

    def run_workload() -> int:
        for _ in range(updates // 2):
            model.train(2, batch)
        jax.block_until_ready(model.policy.qf_state)
        return updates

    return run_workload


def prepare_td3bc(width: int, updates: int) -> Workload:
    import d3rlpy
    import torch

    torch.set_float32_matmul_precision("high")
    rng = np.random.default_rng(0)
    steps = 100_000
    columns = [rng.uniform(-1, 1, (steps, size)).astype(np.float32) for size in (17, 6, 1)]
    dataset = d3rlpy.dataset.MDPDataset(*columns, np.zeros(steps), timeouts=np.arange(steps) % 1000 == 999)
    agent = d3rlpy.algos.TD3PlusBCConfig(
        critic_encoder_factory=d3rlpy.models.SimBaEncoderFactory(
            feature_size=width, hidden_size=4 * width, n_blocks=2
        ),
        critic_optim_factory=d3rlpy.optimizers.AdamWFactory(weight_decay=1e-2),
        observation_scaler=d3rlpy.preprocessing.StandardObservationScaler(
            columns[0].mean(0), columns[0].std(0)
        ),
        compile_graph=torch.cuda.is_available(),
    ).create("cuda:0" if torch.cuda.is_available() else "cpu:0")
    agent.build_with_dataset(dataset)

    def run_workload(count: int = updates) -> int:
        for _ in range(count):
            agent.update(dataset.sample_transition_batch(256))
        synchronise_torch()
        return count

    run_workload(8)
    return run_workload


if __name__ == "__main__":
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in PACKAGES[sys.argv[1]])
    serve_measurements(
        {"atari": prepare_atari, "sac": prepare_sac, "td3bc": prepare_td3bc}, versions=versions
    )
