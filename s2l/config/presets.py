"""Methods and scales as tables of settings, and the one function that resolves their names to a config."""

from dataclasses import dataclass
from functools import cache
from typing import Any, get_args

from pydantic import ValidationError

from s2l.config import tasks
from s2l.config.code_identity import get_code_variant
from s2l.config.schema import CONFIG_CLASSES, PROTOCOLS, AtariConfig, Config, MazeConfig
from s2l.config.sizes import count_parameters, match_parameter_count
from s2l.config.user_code import identify_rule
from s2l.utils.errors import S2LError, check_name, make_unknown_name_error
from s2l.utils.files import PROJECT_DIRECTORY, hash_bytes

Settings = dict[str, Any]

S2L4_DISCOUNTS = (0.9, 0.95, 0.98, 0.99)
S2L2_DISCOUNTS = (0.9, 0.99)
METHODS: dict[str, Settings] = {
    "base": {},
    "s2l4": {"discounts": S2L4_DISCOUNTS},
    "s2l2": {"discounts": S2L2_DISCOUNTS},
    "s2l4-all99": {"discounts": (0.99,) * 4},
    "s2l4-writable": {"discounts": S2L4_DISCOUNTS, "detach": False},
    "s2l2-writable": {"discounts": S2L2_DISCOUNTS, "detach": False},
    "s2l4-no-transfer": {"discounts": S2L4_DISCOUNTS, "rule": "none"},
    "base-wide": {},
    "mdh4": {"discounts": S2L4_DISCOUNTS, "shared_trunk": True},
    "mdh4-wide": {"discounts": S2L4_DISCOUNTS, "shared_trunk": True},
}
PQN_ONLY_METHODS = ("base-wide", "mdh4", "mdh4-wide")

# Each scale's changes to the defaults in `schema`, which are the paper's.
SCALES: dict[str, dict[str, Settings]] = {
    "smoke": {
        "atari": {
            "steps": 768,
            "envs": 2,
            "rollout": 32,
            "minibatch": 32,
            "frame": 16,
            "episode_steps": 40,
            "convolutions": ((4, 4, 4),),
            "width": 32,
            "features": 16,
            "max_triangular": 64,
            "log_points": 12,
        },
        "control": {
            "steps": 400,
            "eval_every": 100,
            "eval_episodes": 2,
            "episode_steps": 60,
            "random_transitions": 40,
            "batch": 16,
            "width": 8,
            "blocks": 1,
            "actor_width": 8,
        },
        "offline": {
            "steps": 80,
            "eval_every": 20,
            "eval_episodes": 2,
            "episode_steps": 30,
            "batch": 16,
            "width": 8,
            "blocks": 1,
            "actor_width": 16,
            "dataset_steps": 400,
        },
        "maze": {"steps": 12_800, "log_points": 10},
    },
    "laptop": {
        "atari": {
            "steps": 200_000,
            "envs": 16,
            "frame": 42,
            "convolutions": ((16, 6, 3), (32, 3, 2)),
            "width": 128,
            "blocks": 2,
            "features": 128,
            "max_triangular": 600,
        },
        "control": {
            "steps": 40_000,
            "eval_every": 2000,
            "random_transitions": 2500,
            "batch": 128,
            "width": 64,
            "actor_width": 64,
            "learning_rate": 3e-4,
        },
        "offline": {
            "steps": 20_000,
            "eval_every": 1000,
            "width": 64,
            "learning_rate": 3e-4,
            "dataset_steps": 100_000,
        },
        "maze": {},
    },
    "paper": {"atari": {}, "control": {}, "offline": {"dataset_steps": 1_000_000}, "maze": {}},
}
PROBE_SETTINGS: dict[str, Settings] = {
    "smoke": {"envs": 2, "steps": 128, "windows": 4},
    "laptop": {},
    "paper": {},
}
# Each optimiser's learning rate as a multiple of the scale's, which is for the domain's default optimiser.
LEARNING_RATE_FACTORS = {
    ("atari", "radam"): 3.0,
    ("control", "kron"): 0.5,
    ("offline", "kron"): 0.5,
}
# Settings that are not config fields, but determine some.
DERIVED_SETTINGS = {"atari": [], "control": ["size"], "offline": ["dataset_steps"], "maze": []}
# Config fields that are not settings.
RESERVED_FIELDS = ("domain", "protocol", "task", "seed", "recipe")


@dataclass(frozen=True)
class Job:
    """A run to train. Only `config` identifies it; `method` and `scale` label its record."""

    config: Config
    method: str
    scale: str
    keep_weights: bool = True

    def __str__(self) -> str:
        return f"{self.config.task} {self.method} seed {self.config.seed}"


def get_setting_names(domain: str) -> list[str]:
    """Return the names that `resolve_job` accepts as overrides for the tasks of `domain`."""
    fields = [name for name in CONFIG_CLASSES[domain].model_fields if name not in RESERVED_FIELDS]
    return fields + DERIVED_SETTINGS[domain]


def resolve_job(
    task: str, method: str = "base", seed: int = 0, scale: str = "laptop", /, **overrides: Any
) -> Job:
    """Build a job from the scale's settings, then the method's, then `overrides`.

    Every command and notebook gets its configs here, so all of them select the same code variant.

    Args:
        task: an Atari game, a control task, a maze, a Gymnasium id or a Minari dataset id.
        method: a key of `METHODS`.
        seed: the run's seed.
        scale: a key of `SCALES`.
        overrides: config fields by name. In addition, `size=(depth, width)` multiplies a control agent's
            sizes, `dataset_steps` sets a local dataset's length, and `probe=True` measures target drift.

    Returns:
        The job, with a validated config. Its `variant` is that of the training code, unless overridden.
    """
    domain, task = tasks.identify_task(task)
    check_name("method", method, METHODS)
    check_name("scale", scale, SCALES)
    if method in PQN_ONLY_METHODS and domain not in ("atari", "maze"):
        raise S2LError(
            f"Method {method!r} is for Atari games and mazes only. For {task}, use 'base' or 's2l4'."
        )
    for name in overrides:
        check_name(f"{domain} setting", name, get_setting_names(domain))

    settings = {"protocol": PROTOCOLS[domain], "variant": get_code_variant(), "task": task, "seed": seed}
    settings |= _get_task_settings(domain, task) | SCALES[scale][domain] | METHODS[method] | overrides
    if "rule" in overrides:
        settings["rule"] = identify_rule(overrides["rule"])
    size = settings.pop("size", (1, 1))
    probe = settings.pop("probe", None)
    if domain == "offline":
        settings["recipe"] = _make_recipe(task, settings.pop("dataset_steps"))
    try:
        config = CONFIG_CLASSES[domain].model_validate(settings)
        if size != (1, 1):
            config = CONFIG_CLASSES[domain].model_validate(settings | _multiply_sizes(config, size))
        factor = LEARNING_RATE_FACTORS.get((domain, config.optimiser))
        if factor and "learning_rate" not in overrides:
            config = config.replace(learning_rate=config.learning_rate * factor)
        if isinstance(config, AtariConfig) and probe not in (None, False):
            config = config.replace(probe=_make_probe(config, scale, probe))
        if isinstance(config, AtariConfig | MazeConfig) and method.endswith("-wide"):
            s2l4_config = config.replace(discounts=S2L4_DISCOUNTS, shared_trunk=False)
            config = match_parameter_count(config, count_parameters(s2l4_config))
    except ValidationError as error:
        raise _convert_validation_error(error, domain) from None
    return Job(config, method, scale)


def get_policy_filename(dataset: str) -> str:
    """Return the path of the behaviour policy of the local `dataset`, relative to the project."""
    _, body, quality = dataset.removesuffix("-v0").split("/")
    return f"data/policies/{body}-{quality}.npz"


def _get_task_settings(domain: str, task: str) -> Settings:
    if domain == "control" and task not in tasks.DMC_TASKS:
        # A single critic overestimates values in tasks that terminate. Gymnasium's tasks skip frames already.
        settings = {"twin_critics": True, "action_repeat": 1}
        return settings if tasks.is_envpool_task(task) else settings | {"episode_steps": 0}
    return {"rule": "capped"} if domain == "offline" else {}


def _multiply_sizes(config: Config, size: Any) -> Settings:
    match size:
        case [int(depth), int(width)]:
            multipliers = {"blocks": depth, "actor_blocks": depth, "width": width, "actor_width": width}
            return {name: getattr(config, name) * factor for name, factor in multipliers.items()}
    raise S2LError(f"size={size!r} must be two integer multipliers, of depth and width: for example [2, 1].")


def _make_probe(config: AtariConfig, scale: str, probe: Any) -> Settings:
    """Return the probe's settings. All seeds and arms share the strata of the `base` run of seed 0."""
    if not isinstance(probe, dict) and probe is not True:
        raise S2LError(f"probe={probe!r} must be true, false, or settings such as {{'windows': 64}}.")
    inherited = {name: getattr(config, name) for name in ("frame", "episode_steps", "rollout", "variant")}
    policy = resolve_job(config.task, "base", 0, scale, **inherited).config
    probe_overrides = {} if probe is True else probe
    return PROBE_SETTINGS[scale] | probe_overrides | {"policy": policy}


@cache
def _hash_policy_file(dataset: str) -> str:
    if dataset in tasks.RANDOM_DATASETS:
        return "random"
    try:
        return hash_bytes((PROJECT_DIRECTORY / get_policy_filename(dataset)).read_bytes())
    except OSError as error:
        raise S2LError(
            f"Cannot read {error.filename}: {error.strerror}. Restore it, or install s2l again."
        ) from None


def _make_recipe(dataset: str, steps: Any) -> Settings | None:
    return {"policy": _hash_policy_file(dataset), "steps": steps} if tasks.is_local_dataset(dataset) else None


def _convert_validation_error(error: ValidationError, domain: str) -> S2LError:
    details = error.errors()[0]
    if details["type"] == "value_error":
        return S2LError(f"Invalid settings: {details['msg'].removeprefix('Value error, ')}.")
    field, *subfields = map(str, details["loc"])
    value = details["input"]
    if details["type"] == "literal_error" and not subfields:
        choices = get_args(CONFIG_CLASSES[domain].model_fields[field].annotation)
        return make_unknown_name_error(field, value, choices)
    if field == "discounts":
        return S2LError(
            f"Invalid discounts: {value!r}. Give 1 to 16 numbers, each above 0 and below 1, "
            "for example [0.9, 0.99]."
        )
    name = "dataset_steps" if field == "recipe" else field
    return S2LError(f"Invalid {name}={value!r}: {details['msg'].replace('Input', 'it', 1)}.")
