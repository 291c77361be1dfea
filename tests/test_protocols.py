"""Checks the pinned updates of `s2l/benchmark/pins.py`, which says what to do if one changes."""

import pytest

from s2l.benchmark.checks import check_pin
from s2l.benchmark.pins import PINS


@pytest.mark.parametrize("name", PINS)
def test_updates_change_only_with_protocol(name):
    result = check_pin(PINS[name])
    assert result.matches_pin, result
    assert result.resumes, result
