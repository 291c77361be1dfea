"""The trainers as workloads whose parts can be timed separately. They need no dataset on disk."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from s2l.agents.replay import Transitions
from s2l.config.schema import AtariConfig, Config, ControlConfig, MazeConfig, OfflineConfig
from s2l.envs.control import ControlEnvs, ControlStep, make_control_envs
from s2l.optimisers.kron import map_states
from s2l.records.workspace import Workspace
from s2l.training import run
from s2l.training.atari import AtariTrainer
from s2l.training.control import ControlTrainer
from s2l.training.maze import MazeTrainer
from s2l.training.trainer import Trainer

if TYPE_CHECKING:
    from s2l.datasets.loading import Dataset

# Only the initial policy is evaluated, while the workload is prepared.
MINIMAL_EVALUATION = {"eval_every": 10**8, "eval_episodes": 1}
EVALUATION_STEPS = 10
RANDOM_TRANSITIONS = 1000
CONTROL_STEPS = 100_000  # more than any timing takes, with a replay buffer that is quick to allocate
DATASET_STEPS = 100_000
KRON_STEADY_STATE_STEP = 5000  # Kron's warm-up has ended by this step

# Does a piece of work, possibly without waiting for the device, and returns the number of units done.
Part = Callable[[], int]


class Workload(NamedTuple):
    """A trainer and the parts of its iteration. Each part has run once, so it is compiled."""

    trainer: Trainer
    run_updates: Part  # counts updates. Outside Atari, it includes acting
    step_envs: Part | None = None  # counts steps of one env
    collect_rollout: Part | None = None  # counts steps of one env, with acting


class ConstantEnv(ControlEnvs):
    """Repeats the first transition of `env`, so that no time is spent on physics."""

    def __init__(self, env: ControlEnvs) -> None:
        self.action_dim = env.action_dim
        self._observations = env.reset()
        self._result = env.step(np.zeros((1, env.action_dim)))

    def reset(self, **options: object) -> np.ndarray:
        return self._observations

    def step(self, actions: np.ndarray) -> ControlStep:
        return self._result


def make_random_dataset() -> "Dataset":
    """Return `DATASET_STEPS` uniformly random transitions of HalfCheetah's shape."""
    import gymnasium as gym

    from s2l.datasets.loading import Dataset  # Minari is slow to import

    observation_dim = 17
    action_dim = 6
    rng = np.random.default_rng(0)
    rows = Transitions(
        observations=rng.uniform(-1, 1, (DATASET_STEPS, observation_dim)),
        next_observations=rng.uniform(-1, 1, (DATASET_STEPS, observation_dim)),
        actions=rng.uniform(-1, 1, (DATASET_STEPS, action_dim)),
        rewards=rng.uniform(-1, 1, DATASET_STEPS),
        terminated=rng.random(DATASET_STEPS) < 0.1,
    ).to_rows()
    return Dataset(rows, observation_dim, np.zeros(1), "", gym.spec("HalfCheetah-v5"))


def make_trainer(config: Config) -> Trainer:
    """Return the trainer of `config`. An offline one trains on `make_random_dataset`, whatever its task."""
    if isinstance(config, OfflineConfig):
        from s2l.training.offline import OfflineTrainer

        return OfflineTrainer(config, make_random_dataset())
    return run.make_trainer(config, Workspace())  # only a drift probe reads the workspace


def set_kron_step(trainer: Trainer, step: int) -> None:
    """Move each Kron state in `trainer` to `step` of its schedule, just after a factor update."""
    trainer.agent_state = map_states(
        lambda state: state._replace(count=jnp.int32(step), preconditioner_age=jnp.int32(0)),
        trainer.agent_state,
    )


def repeat_part(trainer: Trainer, part: Part, call_count: int) -> int:
    """Call `part` `call_count` times, wait for the updates of `trainer`, and return the number of units."""
    unit_count = sum(part() for _ in range(call_count))
    # In control, each iteration has already waited for its action, and reading the state would copy it.
    if not isinstance(trainer, ControlTrainer):
        jax.block_until_ready(trainer.agent_state)
    return unit_count


def prepare_workload(config: Config, physics: bool = False) -> Workload:
    """Build and compile a workload, with Kron past its warm-up.

    Args:
        config: the run to imitate.
        physics: whether `run_updates` steps the simulator in online control.
    """
    if isinstance(config, AtariConfig):
        workload = _prepare_atari(config)
    elif isinstance(config, ControlConfig):
        workload = _prepare_control(config, physics)
    elif isinstance(config, OfflineConfig):
        workload = _prepare_offline(config)
    else:
        workload = _prepare_maze(config)
    # With Kron, the first call updates the factors and the second does not.
    repeat_part(workload.trainer, workload.run_updates, 1)
    set_kron_step(workload.trainer, KRON_STEADY_STATE_STEP)
    repeat_part(workload.trainer, workload.run_updates, 1)
    return workload


def _prepare_atari(config: AtariConfig) -> Workload:
    trainer = AtariTrainer(config)
    samples = trainer.collect_rollout(0)
    rng = np.random.default_rng(0)
    # A GPU needs a queue of updates to be busy. On a CPU, one takes long enough.
    is_cpu = jax.default_backend() == "cpu"
    update_count = 1 if is_cpu else config.epochs * trainer.rollout_size // config.minibatch
    indices = rng.integers(trainer.rollout_size, size=(update_count, config.minibatch), dtype=np.int32)

    def run_updates() -> int:
        trainer.agent_state, _ = trainer.jitted.run_updates(trainer.agent_state, samples, indices)
        return update_count

    def step_envs() -> int:
        trainer.envs.step(rng.integers(trainer.envs.num_actions, size=config.envs))
        return config.envs

    def collect_rollout() -> int:
        jax.block_until_ready(trainer.collect_rollout(0))
        return trainer.rollout_size

    return Workload(trainer, run_updates, step_envs, collect_rollout)


def _prepare_control(config: ControlConfig, physics: bool) -> Workload:
    env = make_control_envs(config.task, [0], config.action_repeat, config.episode_steps, textures=False)
    trainer = ControlTrainer(
        config.replace(
            **MINIMAL_EVALUATION,
            episode_steps=EVALUATION_STEPS,
            random_transitions=RANDOM_TRANSITIONS,
            steps=CONTROL_STEPS,
        ),
        env if physics else ConstantEnv(env),
    )
    for _ in range(1 + RANDOM_TRANSITIONS):  # the first iteration is the evaluation
        trainer.train_iteration()

    def run_updates() -> int:
        trainer.train_iteration()
        return config.updates_per_interaction

    return Workload(trainer, run_updates, _make_physics_part(env))


def _prepare_offline(config: OfflineConfig) -> Workload:
    from s2l.training.offline import OfflineTrainer

    trainer = OfflineTrainer(config.replace(**MINIMAL_EVALUATION, steps=10**9), make_random_dataset())
    trainer.train_iteration()  # the evaluation
    trainer.envs.reset()
    return Workload(trainer, lambda: _count_iteration_steps(trainer), _make_physics_part(trainer.envs))


def _prepare_maze(config: MazeConfig) -> Workload:
    trainer = MazeTrainer(config)

    def run_updates() -> int:
        trainer.step = 0  # a whole run takes less time than a timing
        return _count_iteration_steps(trainer) * config.epochs // config.minibatch

    return Workload(trainer, run_updates)


def _count_iteration_steps(trainer: Trainer) -> int:
    first_step = trainer.step
    trainer.train_iteration()
    return trainer.step - first_step


def _make_physics_part(env: ControlEnvs) -> Part:
    rng = np.random.default_rng(0)

    def step_env() -> int:
        if env.step(rng.uniform(-1, 1, (1, env.action_dim))).done[0]:
            env.reset()
        return env.action_repeat

    return step_env
