"""Parses and validates a notebook's parameters, so that plain papermill is as safe as `s2l reproduce`."""

import ast
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, StrictInt, TypeAdapter, ValidationError

from s2l.config.presets import METHODS, SCALES, Settings, get_setting_names
from s2l.config.schema import CONFIG_CLASSES
from s2l.config.tasks import identify_task
from s2l.studies import Arms
from s2l.utils.errors import S2LError, check_name, make_unknown_name_error
from s2l.utils.strings import parse_literal

MAX_ARMS = 32
MAX_LABEL_LENGTH = 60
MAX_SEEDS = 10_000
ARMS_EXAMPLE = '{"mine": {"method": "s2l4", "discounts": [0.8, 0.9, 0.95, 0.99]}}'
INJECTED_CELL_HEADER = "# Parameters\n"  # the first line of the cell that papermill adds


def parse_arms(value: Any) -> Arms:
    """Parse and validate the `arms` of a notebook or a command.

    Args:
        value: a mapping from each label to a "method" and any settings, the same as Python or JSON text,
            or None for no arms.

    Returns:
        The arms by label. Their settings depend on the domain, so `studies.select_runs` validates those.
    """
    try:
        arms = TypeAdapter(Arms).validate_python(_parse_mapping(value))
    except ValidationError:
        raise _make_value_error("arms", value, f"labelled arms, such as {ARMS_EXAMPLE}") from None
    if len(arms) > MAX_ARMS:
        raise S2LError(f"There are {len(arms):,} arms, over the limit of {MAX_ARMS}. Give fewer.")
    for label, arm in arms.items():
        if not label.strip() or len(label) > MAX_LABEL_LENGTH or "method" not in arm:
            raise S2LError(
                f"The arm {label[:MAX_LABEL_LENGTH]!r} needs a label of 1 to {MAX_LABEL_LENGTH} characters "
                f'and a "method", as in {ARMS_EXAMPLE}.'
            )
        check_name("method", arm["method"], METHODS)
    return arms


def _parse_text(value: Any) -> Any:
    """Parse the Python or JSON text that papermill's `-p` and Colab's forms pass. Empty text is None."""
    return parse_literal(value.strip() or "None") if isinstance(value, str) else value


def _parse_mapping(value: Any) -> Any:
    value = _parse_text(value)
    return {} if value is None else value


def _parse_label(value: Any) -> str | None:
    parsed = _parse_text(value)
    return parsed if isinstance(parsed, str | None) else str(value)


def _parse_seeds(value: Any) -> Any:
    value = _parse_text(value)
    if isinstance(value, str):
        return [_parse_text(part) for part in value.strip("[]").replace(",", " ").split()]
    return [value] if isinstance(value, int) else value


def parse_tasks(value: Any) -> Any:
    """Return `value` as a list of names if it is text, else unchanged.

    Text is split at commas, and at spaces only between whole task names: "Space Invaders" is one task.
    """
    value = _parse_text(value)
    if not isinstance(value, str):
        return value
    tasks = []
    for part in value.strip("[]").split(","):
        words = [_parse_text(word) for word in part.split()]
        tasks += words if all(map(_is_task, words)) else [_parse_text(part)]
    return tasks


def _is_task(name: Any) -> bool:
    try:
        identify_task(str(name))
    except S2LError:
        return False
    return True


class Parameters(BaseModel):
    """A notebook's parameters. Each description completes the sentence "It must be ..."."""

    scale: str = Field("laptop", description="smoke, laptop or paper")
    train: Annotated[bool | None, BeforeValidator(_parse_text)] = Field(
        None, description="True, False or None"
    )
    tasks: Annotated[list[str] | None, BeforeValidator(parse_tasks)] = Field(
        None, min_length=1, description='a list of names, such as ["Pong"], or None'
    )
    seeds: Annotated[list[StrictInt] | None, BeforeValidator(_parse_seeds)] = Field(
        None, min_length=1, max_length=MAX_SEEDS, description="a list of seed ids, such as [0, 1], or None"
    )
    overrides: Annotated[Settings, BeforeValidator(_parse_mapping)] = Field(
        {}, description='settings by name, such as {"steps": 50000}'
    )
    arms: Annotated[Arms, BeforeValidator(parse_arms)] = {}
    baseline: Annotated[str | None, BeforeValidator(_parse_label)] = Field(
        None, description="the label of an arm, or None for the study's first"
    )
    fresh: bool = Field(False, description="True or False")
    official: bool = Field(False, description="True or False")


PARAMETER_NAMES = (*Parameters.model_fields, "workspace")


class ParameterDependent:
    """Base class of the objects that a notebook builds from its parameters.

    A failed cell leaves the previous object in the kernel, where lower cells would show its results.
    """

    is_stale = False

    def check_current(self) -> None:
        """Raise `S2LError` if the cell that builds this object has failed since it was built."""
        if self.is_stale:
            raise S2LError(
                "The cell after the parameters failed or was interrupted, so there are no results for "
                "the current parameters. Correct any error, and run that cell again."
            )


@contextmanager
def invalidate_on_error(namespace: Mapping[str, Any], cls: type[ParameterDependent]) -> Iterator[None]:
    """Mark each instance of `cls` among the values of `namespace` as stale if the `with` block raises."""
    try:
        yield
    except BaseException:
        for value in namespace.values():
            if isinstance(value, cls):
                value.is_stale = True
        raise


def read_parameters(namespace: Mapping[str, Any]) -> Parameters:
    """Parse and validate the parameters in `namespace`, a notebook's `globals()`, and return them."""
    with invalidate_on_error(namespace, ParameterDependent):
        values = {name: namespace[name] for name in PARAMETER_NAMES if name in namespace}
        for name in _find_assigned_names(namespace.get("In", []), set(values)):
            if not name.startswith(("_", "PAPERMILL_")):
                check_parameter_name(name, PARAMETER_NAMES)
        try:
            parameters = Parameters(**values)
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            raise _make_value_error(name, values[name], Parameters.model_fields[name].description) from None
        check_name("scale", parameters.scale, SCALES)
    return parameters


def check_parameter_name(name: str, valid_names: Iterable[str]) -> None:
    """Raise `S2LError`, with the parameter that was probably meant, unless `name` is in `valid_names`."""
    choices = list(valid_names)
    if name in choices:
        return
    if "overrides" in choices and any(name in get_setting_names(domain) for domain in CONFIG_CLASSES):
        raise S2LError(
            f"{name!r} is a setting, not a notebook parameter. "
            f'Give it in `overrides`, as in overrides = {{"{name}": ...}}.'
        )
    raise make_unknown_name_error("notebook parameter", name, choices)


def _find_assigned_names(history: Iterable[str], parameter_names: set[str]) -> list[str]:
    """Return the names that the latest parameters cell and papermill's cell assign in IPython's `history`."""
    assigned: list[str] = []
    for cell in history:
        with suppress(SyntaxError):
            statements = (node for node in ast.parse(cell).body if isinstance(node, ast.Assign))
            targets = (target for statement in statements for target in statement.targets)
            names = [target.id for target in targets if isinstance(target, ast.Name)]
            if cell.startswith(INJECTED_CELL_HEADER):
                assigned += names
            # A cell that assigns most of the parameters is the parameters cell.
            elif len(parameter_names.intersection(names)) > len(parameter_names) / 2:
                assigned = names
    return assigned


def _make_value_error(name: str, value: Any, expected: str | None) -> S2LError:
    return S2LError(f"Invalid {name}={value!r:.200}. It must be {expected}.")
