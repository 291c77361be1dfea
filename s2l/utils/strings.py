"""Parsing and formatting of the short strings that commands and notebooks share."""

import ast
import json
from contextlib import suppress
from typing import Any


def parse_literal(text: str) -> Any:
    """Return the value of `text` as a Python or JSON literal, or `text` itself if it is neither."""
    for parse in (ast.literal_eval, json.loads):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text.strip())
    return text


def format_significant(value: float) -> str:
    """Return `value` to three significant digits, such as "0.0123" or "4,150,000"."""
    return f"{float(f'{value:.3g}'):,.15g}"


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by the singular or plural of `noun`, such as "1,024 runs"."""
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"
