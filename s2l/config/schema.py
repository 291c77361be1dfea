"""The config classes. Two runs are the same exactly when their configs are equal.

The defaults here are those of the `paper` scale, and they never change: a default is also the value of a
field that an older record lacks. A new field defaults to the previous behaviour, and new values for existing
fields go in `presets`. The names and order of the fields determine `content_hash`.

The docstring of each field is its entry in docs/settings.md.
"""

from typing import TYPE_CHECKING, Annotated, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, model_validator

from s2l.utils.files import hash_bytes

# Increment a domain's number when its mathematics changes: older records then show as superseded.
PROTOCOLS = {"atari": 1, "control": 1, "offline": 1, "maze": 1}
STACKED_FRAMES = 4
MAX_SIZE = 16_384
DEFAULT_TIME_LIMIT = 1000

Rule = Literal["add", "last", "matched", "capped", "none"]
USER_RULE_PATTERN = r"(?P<module>\w+(\.\w+)*):(?P<function>\w+)(@(?P<hash>[0-9a-f]+))?"
Precision = Literal["float32", "bfloat16"]
Discount = Annotated[float, Field(gt=0, lt=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
SmallCount = Annotated[int, Field(ge=1, le=64)]
Size = Annotated[int, Field(ge=1, le=MAX_SIZE)]
Steps = Annotated[int, Field(ge=1, le=10**9)]

# The fields that select a run's data, length and code. No network, optimiser or update depends on them.
NON_HYPERPARAMETER_FIELDS = ("task", "seed", "steps", "variant", "protocol", "probe", "recipe")


class FrozenModel(BaseModel):
    """An immutable, hashable model that is compared by value."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @property
    def content_hash(self) -> str:
        """A hash of the non-default fields, for file names. Adding a field to the class preserves it."""
        return hash_bytes(self.model_dump_json(exclude_defaults=True).encode())

    def replace(self, **changes: object) -> Self:
        """Return a validated copy with the fields in `changes` replaced."""
        return self.model_validate({**self.__dict__, **changes})


class RunConfig(FrozenModel):
    """The settings that every domain has."""

    domain: str
    protocol: int
    variant: str = ""
    """A label that separates runs of different code. Edited training code sets it to `edited-<hash>`."""
    task: str
    seed: int = Field(ge=0, lt=2**31)
    steps: Steps
    discounts: tuple[Discount, ...] = Field((0.99,), min_length=1, max_length=16)
    """One discount per learner, in ascending order. The last is the behaviour learner's."""
    rule: str = Field("add", pattern=f"^({'|'.join(get_args(Rule))}|{USER_RULE_PATTERN})$")
    """The transfer rule: `add`, `last`, `matched`, `capped`, `none`, or your own as `module:function`."""
    cap: Positive = 1.0
    """With `rule="capped"`, the largest ratio of the received activation's RMS to the learner's own."""
    detach: bool = True
    """Stop a receiver's gradient from reaching its sources."""
    width: Size = 512
    """The width of the value network's residual stream."""
    blocks: SmallCount
    """The number of residual blocks in the value network. Each ends in a transfer point."""
    optimiser: str
    """The optimiser."""
    learning_rate: Positive
    """The optimiser's constant learning rate."""
    weight_decay: NonNegative
    """Decoupled weight decay. Kron applies it to tensors of rank 2 and above."""
    max_triangular: Size = 8192
    """With Kron, the longest axis that has a triangular factor. A longer axis has a diagonal one."""
    matmul: Precision = "float32"
    """The dtype of the hidden layers' matrix products. Parameters stay float32."""

    @property
    def learners(self) -> int:
        """The number of separate value networks."""
        return len(self.discounts)

    def _get_unused_fields(self) -> list[str]:
        """Return the names of the settings that have no effect on this run."""
        unused = []
        if self.learners == 1 or (self.rule == "last" and self.blocks == 1):
            unused.append("rule")
        if self.learners == 1 or self.rule == "none":
            unused.append("detach")
        if self.learners == 1 or self.rule != "capped":
            unused.append("cap")
        if self.optimiser != "kron":
            unused.append("max_triangular")
        return unused

    @model_validator(mode="after")
    def _canonicalise(self) -> Self:
        if list(self.discounts) != sorted(self.discounts):
            raise ValueError(
                f"discounts={list(self.discounts)} must be in ascending order: use {sorted(self.discounts)}"
            )
        # Resetting the unused fields makes equivalent runs compare equal, so that studies share them.
        for name in self._get_unused_fields():
            self.__dict__[name] = type(self).model_fields[name].default
        return self


class PQNConfig(RunConfig):
    """The logic that PQN's domains share. Each declares the fields itself, since their order is hashed."""

    if TYPE_CHECKING:
        envs: int
        rollout: int
        minibatch: int
        shared_trunk: bool
        epsilon_start: float
        epsilon_end: float
        epsilon_fraction: float
        log_points: int

    @property
    def learners(self) -> int:
        return 1 if self.shared_trunk else len(self.discounts)

    @property
    def rollouts(self) -> int:
        """The number of rollouts in the run."""
        return self.steps // (self.envs * self.rollout)

    @property
    def log_schedule(self) -> set[int]:
        """The numbers of completed rollouts at which a row is logged."""
        return {round(row * self.rollouts / self.log_points) for row in range(1, self.log_points + 1)}

    def compute_epsilon(self, step: int) -> float:
        """Return the probability of a random action in the rollout that starts at `step`."""
        decay_steps = self.epsilon_fraction * (self.rollouts * self.envs * self.rollout)
        decay_fraction = min(1.0, step / decay_steps) if decay_steps else 1.0
        return self.epsilon_start + decay_fraction * (self.epsilon_end - self.epsilon_start)

    def _get_unused_fields(self) -> list[str]:
        return super()._get_unused_fields() + (["shared_trunk"] if len(self.discounts) == 1 else [])

    @model_validator(mode="after")
    def _validate_sizes(self) -> Self:
        batch_size = self.envs * self.rollout
        if batch_size % self.minibatch:
            divisors = (size for size in range(1, min(batch_size, MAX_SIZE) + 1) if batch_size % size == 0)
            closest = min(divisors, key=lambda size: abs(size - self.minibatch))
            raise ValueError(
                f"minibatch={self.minibatch} must divide envs × rollout = {batch_size}: "
                f"use minibatch={closest}"
            )
        if self.steps < batch_size:
            raise ValueError(
                f"steps={self.steps} is less than one rollout of envs={self.envs} × rollout={self.rollout}: "
                f"use at least {batch_size} steps, or fewer envs"
            )
        return self


class AtariConfig(PQNConfig):
    """Scaled PQN on an Atari game."""

    domain: Literal["atari"] = "atari"
    steps: Steps = 2_500_000
    """The number of agent steps over all envs, rounded down to whole rollouts."""
    blocks: SmallCount = 1
    optimiser: Literal["kron", "radam"] = "kron"
    learning_rate: Positive = 2.5e-4 / 3
    weight_decay: NonNegative = 0.0
    envs: Size = 128
    """The number of parallel environments."""
    frame: int = Field(84, ge=8, le=160)
    """The height and width of a frame, in pixels."""
    episode_steps: Steps = 27_000
    """The time limit of a game, in agent steps."""
    convolutions: tuple[tuple[Size, SmallCount, SmallCount], ...] = Field(
        ((32, 8, 4), (64, 4, 2), (64, 3, 1)), min_length=1, max_length=16
    )
    """The encoder's layers, each as (channels, kernel size, stride)."""
    features: Size = 512
    """The width of the layer before the head."""
    shared_trunk: bool = False
    """Train one network with a head per discount, instead of a chain."""
    rollout: Size = 32
    """The number of steps per env between two rounds of updates."""
    q_lambda: Fraction = 0.65
    """The trace decay λ of the Q(λ) return."""
    epsilon_start: Fraction = 1.0
    """The initial probability of a random action."""
    epsilon_end: Fraction = 0.005
    """The final probability of a random action."""
    epsilon_fraction: Fraction = 0.1
    """The fraction of `steps` over which ε decays linearly."""
    epochs: SmallCount = 2
    """The number of passes over each rollout."""
    minibatch: Size = 128
    """The number of samples per update. It must divide `envs` × `rollout`."""
    clip_norm: Positive = 10.0
    """The maximum norm of each learner's gradient."""
    log_points: Size = 50
    """The number of rows in the curve."""
    log_games: Size = 20
    """The number of most recent games that a logged return averages."""
    probe: "Probe | None" = None
    """Measure target drift: `True`, or a mapping of probe settings."""

    @property
    def feature_maps(self) -> list[tuple[int, int]]:
        """The side length and the number of channels of each convolution's output."""
        side = self.frame
        shapes = []
        for channels, kernel, stride in self.convolutions:
            side = (side - kernel) // stride + 1
            shapes.append((side, channels))
        return shapes

    @model_validator(mode="after")
    def _validate_frame(self) -> Self:
        if min(side for side, _ in self.feature_maps) < 1:
            raise ValueError(
                f"frame={self.frame} is too small for convolutions={self.convolutions}: use a larger frame"
            )
        return self


class Probe(FrozenModel):
    """The settings of a game's two strata: the fixed trajectories on which target drift is measured."""

    policy: AtariConfig  # the run whose final weights generate the policy stratum
    epsilon: Fraction = 0.05
    """The probability of a random action in the policy stratum."""
    envs: Size = 16
    """The number of envs that generate each stratum."""
    steps: Size = 2048
    """The number of steps per env. It must be a multiple of `rollout`."""
    windows: Size = 256
    """The number of trajectories of `rollout` steps in each stratum."""

    @model_validator(mode="after")
    def _validate_sizes(self) -> Self:
        rollout = self.policy.rollout
        if self.steps % rollout:
            raise ValueError(f"probe.steps={self.steps} must be a multiple of rollout={rollout}")
        if (available := self.steps // rollout * self.envs) < self.windows:
            raise ValueError(
                f"probe.windows={self.windows} exceeds probe.envs × probe.steps / rollout = {available}"
            )
        return self


class MazeConfig(PQNConfig):
    """PQN on a maze, with a dense layer in place of the convolutions."""

    domain: Literal["maze"] = "maze"
    steps: Steps = 384_000
    """The number of agent steps over all envs, rounded down to whole rollouts."""
    width: Size = 32
    blocks: SmallCount = 1
    optimiser: Literal["adam", "radam", "kron"] = "adam"
    learning_rate: Positive = 3e-4
    weight_decay: NonNegative = 0.0
    envs: Size = 32
    """The number of parallel environments."""
    episode_steps: Steps = 50
    """The mean of the random time limit: each step truncates the episode with probability 1 / this."""
    features: Size = 32
    """The width of the first layer, and of the layer before the head."""
    shared_trunk: bool = False
    """Train one network with a head per discount, instead of a chain."""
    rollout: Size = 8
    """The number of steps per env between two rounds of updates."""
    q_lambda: Fraction = 0.65
    """The trace decay λ of the Q(λ) return."""
    epsilon_start: Fraction = 1.0
    """The initial probability of a random action."""
    epsilon_end: Fraction = 0.1
    """The final probability of a random action."""
    epsilon_fraction: Fraction = 0.5
    """The fraction of `steps` over which ε decays linearly."""
    epochs: SmallCount = 1
    """The number of passes over each rollout."""
    minibatch: Size = 64
    """The number of samples per update. It must divide `envs` × `rollout`."""
    clip_norm: Positive = 10.0
    """The maximum norm of each learner's gradient."""
    log_points: Size = 20
    """The number of rows in the curve."""
    log_values: bool = False
    """Also log each learner's value of every cell. Training is unchanged."""


class ActorCriticConfig(RunConfig):
    """The settings that online and offline control share. `width` and `blocks` are the critic's."""

    blocks: SmallCount = 2
    optimiser: Literal["adamw", "kron"] = "adamw"
    learning_rate: Positive = 1e-4
    weight_decay: NonNegative = 1e-2
    batch: Size = 256
    """The number of transitions per update."""
    tau: Fraction = 0.005
    """The step size of the target networks' moving average."""
    eval_every: Steps
    """The interval between evaluations, in the unit of `steps`."""
    eval_episodes: Size = 10
    """The number of episodes per evaluation."""
    episode_steps: Size = DEFAULT_TIME_LIMIT
    """The time limit of an episode, in environment steps."""


class ControlConfig(ActorCriticConfig):
    """SimBa's SAC or DDPG on a continuous-control task."""

    domain: Literal["control"] = "control"
    steps: Steps = 1_000_000
    """The number of environment steps, action repeats included."""
    eval_every: Steps = 50_000
    episode_steps: int = Field(DEFAULT_TIME_LIMIT, ge=0, le=MAX_SIZE)
    """The time limit of an episode, in environment steps. 0 selects a Gymnasium environment's own."""
    algorithm: Literal["sac", "ddpg"] = "sac"
    """The actor-critic algorithm."""
    actor_width: Size = 128
    """The width of the actor's residual stream."""
    actor_blocks: SmallCount = 1
    """The number of residual blocks in the actor."""
    twin_critics: bool = False
    """Train two chains of critics, and bootstrap from their minimum."""
    action_repeat: SmallCount = 2
    """The number of environment steps per action."""
    replay: int = Field(1_000_000, ge=1, le=10**8)
    """The capacity of the replay buffer, in transitions."""
    random_transitions: Steps = 5000
    """The number of transitions with random actions before the first update."""
    updates_per_interaction: SmallCount = 2
    """The number of updates after each action."""
    temperature: Positive = 0.01
    """SAC's initial entropy coefficient."""
    temperature_learning_rate: Positive = 1e-4
    """Adam's learning rate for the logarithm of SAC's temperature."""
    noise: NonNegative = 0.1
    """The standard deviation of DDPG's action noise."""

    def _get_unused_fields(self) -> list[str]:
        unused = ["noise"] if self.algorithm == "sac" else ["temperature", "temperature_learning_rate"]
        return super()._get_unused_fields() + unused

    @model_validator(mode="after")
    def _validate_sizes(self) -> Self:
        for name in ("steps", "eval_every"):
            if (value := getattr(self, name)) % self.action_repeat:
                raise ValueError(f"{name}={value} must be a multiple of action_repeat={self.action_repeat}")
        return self


class Recipe(FrozenModel):
    """The settings with which a local dataset is collected."""

    policy: str  # the hash of the behaviour policy's file, or "random"
    steps: int = Field(ge=1, le=10**7)
    seed: int = Field(0, ge=0)


class OfflineConfig(ActorCriticConfig):
    """TD3+BC with SimBa critics on a Minari dataset."""

    domain: Literal["offline"] = "offline"
    steps: Steps = 200_000
    """The number of critic updates."""
    eval_every: Steps = 5000
    actor_width: Size = 256
    """The width of the actor's two hidden layers."""
    actor_learning_rate: Positive = 3e-4
    """Adam's learning rate for the actor."""
    actor_every: SmallCount = 2
    """The number of critic updates per update of the actor and the target networks."""
    value_weight: NonNegative = 2.5
    """The weight of the value term against behaviour cloning in the actor's loss (TD3+BC's α)."""
    target_noise: NonNegative = 0.2
    """The standard deviation of the noise on the target action."""
    target_noise_clip: NonNegative = 0.5
    """The bound on the magnitude of that noise."""
    recipe: Recipe | None = None  # None unless the dataset is a local one


AtariConfig.model_rebuild()
Config = AtariConfig | ControlConfig | OfflineConfig | MazeConfig
CONFIG_CLASSES: dict[str, type[Config]] = {
    "atari": AtariConfig,
    "control": ControlConfig,
    "offline": OfflineConfig,
    "maze": MazeConfig,
}


def get_probe(config: Config) -> Probe | None:
    """Return the drift probe of `config`, or None if it has none."""
    return config.probe if isinstance(config, AtariConfig) else None


def remove_probe(config: Config) -> Config:
    """Return the config of the same training without a drift probe."""
    return config.model_copy(update={"probe": None}) if get_probe(config) else config
