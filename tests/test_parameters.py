"""Parsing and validation of notebook parameters."""

import pytest
from notebook_helpers import DEFAULTS, OWN_ARM, open_notebook

from s2l.parameters import parse_arms, read_parameters
from s2l.utils.errors import S2LError

PARAMETERS_CELL = "\n".join(f"{name} = {value!r}" for name, value in DEFAULTS.items())


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("train", "false", False),
        ("train", "True", True),
        ("train", "None", None),
        ("fresh", "true", True),
        ("tasks", "Pong", ["Pong"]),
        ("tasks", "Space Invaders", ["Space Invaders"]),
        ("tasks", "Ms Pacman, Pong", ["Ms Pacman", "Pong"]),
        ("tasks", "Pong Alien", ["Pong", "Alien"]),
        ("tasks", "[Pong, walker-walk]", ["Pong", "walker-walk"]),
        ("tasks", '["Pong"]', ["Pong"]),
        ("tasks", "", None),
        ("seeds", 3, [3]),
        ("seeds", "3", [3]),
        ("seeds", "[1,2]", [1, 2]),
        ("seeds", "1, 2", [1, 2]),
        ("seeds", range(2), [0, 1]),
        ("overrides", '{"detach": false, "learning_rate": 1e-4}', {"detach": False, "learning_rate": 1e-4}),
        ("arms", "{'x': {'method': 's2l2'}}", {"x": {"method": "s2l2"}}),
        ("baseline", '"H=4"', "H=4"),
    ],
)
def test_text_is_parsed(name, value, expected):
    assert getattr(read_parameters(DEFAULTS | {name: value}), name) == expected


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"scale": "lapop"}, "Did you mean 'laptop'"),
        ({"train": "maybe"}, "True, False or None"),
        ({"tasks": ["Pnog"]}, "Did you mean 'Pong'"),
        ({"tasks": "Space Invadres"}, "Did you mean 'SpaceInvaders'"),
        ({"tasks": []}, "a list of names"),
        ({"seeds": [0.5]}, "seed ids"),
        ({"seeds": True}, "seed ids"),
        ({"seeds": [-1]}, "Invalid seed"),
        ({"overrides": "steps=5"}, "settings by name"),
        ({"overrides": {"widht": 8}}, "Did you mean 'width'"),
        ({"overrides": {"method": "s2l2"}}, "setting 'method'"),
        ({"arms": {"x": OWN_ARM | {"discounts": [1.5]}}}, "below 1"),
        ({"arms": {"s2l4": OWN_ARM}}, "another label"),
        ({"baseline": "s2l"}, "Did you mean 's2l4'"),
        ({"official": True}, "not a task of the atari57 study"),
    ],
)
def test_invalid_parameters_are_rejected_before_anything_is_written(workspace, parameters, message):
    with pytest.raises(S2LError, match=message):
        open_notebook(workspace, **{"train": True} | parameters)
    assert not workspace.root.exists()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("mine", "labelled arms"),
        ({"x": "s2l4"}, "labelled arms"),
        ({"x": {"discounts": [0.9]}}, 'and a "method"'),
        ({" ": OWN_ARM}, "needs a label"),
        ({"x": {"method": "s2l5"}}, "Unknown method"),
        (dict.fromkeys(map(str, range(33)), OWN_ARM), "33 arms"),
    ],
)
def test_invalid_arms_are_rejected(value, message):
    with pytest.raises(S2LError, match=message):
        parse_arms(value)


@pytest.mark.parametrize(
    ("name", "message"),
    [("seed", "Did you mean 'seeds'"), ("task", "Did you mean 'tasks'"), ("steps", "in `overrides`")],
)
def test_an_unknown_parameter_is_rejected_until_it_is_corrected(name, message):
    for history in ([PARAMETERS_CELL, f"# Parameters\n{name} = 3\n"], [f"{PARAMETERS_CELL}\n{name} = 3"]):
        with pytest.raises(S2LError, match=message):
            read_parameters(DEFAULTS | {"In": history})
        read_parameters(DEFAULTS | {"In": [*history, "pairs = 1", "%time 1", PARAMETERS_CELL]})


def test_a_parameter_misspelt_in_place_gets_its_suggestion():
    cell = PARAMETERS_CELL.replace("tasks = None", "task = 'Pong'")
    namespace = {"In": [cell]}
    exec(cell, namespace)
    with pytest.raises(S2LError, match="Did you mean 'tasks'"):
        read_parameters(namespace)
