"""Parses CSV and JSON text into a table of strings, and a column of strings into numbers."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from s2l.utils.errors import S2LError

MAX_HEADER_LINES = 50
MAX_HEADER_CHARACTERS = 1_000_000
MAX_NAME_LENGTH = 200
DELIMITERS = ",;\t|"
# The headers of each role, once case, punctuation, a prefix such as `charts/` and a `(unit)` are removed.
ROLE_PATTERNS = {
    "task": r"(task|(atari)?game|env|environment|dataset)(name|id)?",
    "seed": r"(random)?seed|(run|trial|replicate)(id|number)?",
    "step": r"(global|total|env|environment|agent|training)?(step|timestep|frame|iteration|epoch)s?",
    "score": r"(mean|average|avg|final|eval|test|total|episode|episodic)*(score|return|reward)s?(mean)?",
    "method": r"(method|algo|algorithm|agent|arm|model|exp|experiment|variant|policy)(name|id)?",
    "metric": r"(metric|tag|key|variable|statistic)(name|\d+)?",
}
SEED_KEY = re.compile(r"(?:seed|run|trial)?[ _=-]?(\d+)", re.IGNORECASE)
# Prefixes the seed of a run that has only a position, so that it never pairs by seed.
POSITION_PREFIX = "#"
STANDARD_DEVIATION = re.compile(r"(?<=[\dnNf ])(±|\+/?-)([\s\d.,eE+-]|nan|NaN)*$")
THOUSANDS_SPACE = re.compile(r"(?<=\d)[\xa0\u202f](?=\d{3}(?!\d))")
WITH_THOUSANDS_COMMAS = r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"
WITH_THOUSANDS_POINTS = r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"


def get_role(header: str) -> str | None:
    """Return the key of `ROLE_PATTERNS` that `header` matches, or None."""
    stem = re.sub(r"^(charts|eval|train|rollout)/|\(.*\)|[\W_]", "", header[:MAX_NAME_LENGTH].lower())
    return next((role for role, pattern in ROLE_PATTERNS.items() if re.fullmatch(pattern, stem)), None)


def parse_csv(text: str) -> tuple[pd.DataFrame, str, int]:
    """Return the non-blank rows of `text` by line number, the delimiter, and the header's line number."""
    line_number, delimiter, header = _find_header(text)
    cells = pd.read_csv(
        io.StringIO(text), sep=delimiter, header=None, skiprows=line_number - 1, dtype=str, na_filter=False,
        skip_blank_lines=False, skipinitialspace=True,
    )  # fmt: skip
    counts = Counter(header)
    names = [
        name if name and counts[name] == 1 else f"{name} (column {number})".strip()
        for number, name in enumerate(header, 1)
    ]
    if "task" not in map(get_role, header):
        names[0] = "task (column 1)"
    cells = cells.set_axis(names, axis=1)
    cells.index = pd.RangeIndex(line_number, line_number + len(cells), name="line")
    cells = cells.iloc[1:].map(str.strip)
    return cells[cells.ne("").any(axis=1)], delimiter, line_number


def parse_json(text: str) -> pd.DataFrame:
    """Return a row per score of `text`, indexed by task.

    The columns are `task`, `seed`, `score`, and `key`, `key 2`, … for each level of keys that are not seeds.
    """
    # An object stays a tuple of its pairs, so that a repeated key is detected.
    tasks = json.loads(text, object_pairs_hook=tuple, parse_int=float)
    if not isinstance(tasks, tuple):
        raise S2LError('JSON must map each task to its scores, as in {"Pong": [18.5, 20]}.')
    rows = [row for task, value in tasks for row in _flatten_json(value, {"task": task.strip()})]
    cells = pd.DataFrame(rows, columns=None if rows else ["task", "score"]).fillna("")
    return cells.set_axis(pd.Index(cells["task"], name="top-level key"))


def parse_numbers(cells: pd.Series, delimiter: str, is_step: bool = False) -> pd.Series:
    """Convert a column of strings to floats, or raise an `S2LError` that names the first invalid cell.

    Args:
        cells: the column. `mean ± std` is read as the mean.
        delimiter: the file's delimiter. With a semicolon, commas are likely to be decimal commas.
        is_step: the column counts steps, so that `1,000` is a thousand.

    Returns:
        The values: NaN for a blank cell, and infinity for a cell that spells NaN or infinity.
    """
    if delimiter == ";":
        cells = _remove_thousands_points(cells)
    numbers = pd.to_numeric(cells, errors="coerce").to_numpy(float, copy=True)
    is_unparsed = np.isnan(numbers)
    text = cells[is_unparsed].str.replace(STANDARD_DEVIATION, "", regex=True)
    text = text.str.replace(THOUSANDS_SPACE, "", regex=True).str.strip().str.replace("−", "-")
    text = text.str.replace(r"(?i)^[+-]?nan$", "inf", regex=True)
    with_comma = text[text.str.contains(",")]
    if len(with_comma):
        has_point = cells.str.contains(".", regex=False).any()
        can_be_thousands = with_comma.str.fullmatch(WITH_THOUSANDS_COMMAS).all()
        must_be_thousands = with_comma.str.contains(r",.*[,.]").any() or (
            delimiter != ";" and (has_point or is_step)
        )
        if can_be_thousands and not must_be_thousands:
            raise _make_number_error(with_comma, "is ambiguous: its comma may separate thousands or decimals")
        if can_be_thousands:
            text = text.str.replace(",", "")
        elif not has_point:
            text = text.str.replace(",", ".")
    numbers[is_unparsed] = pd.to_numeric(text, errors="coerce")
    is_invalid = np.isnan(numbers[is_unparsed]) & text.ne("").to_numpy()
    if is_invalid.any():
        raise _make_number_error(cells[is_unparsed][is_invalid], "is not a plain number")
    return pd.Series(numbers, cells.index)


def _remove_thousands_points(cells: pd.Series) -> pd.Series:
    """Remove the points of a column such as `1.200,5`, and reject one such as `13.455`, `31`."""
    has_point = cells.str.contains(".", regex=False)
    with_point = cells[has_point]
    if with_point.empty or not with_point.str.fullmatch(WITH_THOUSANDS_POINTS).all():
        return cells
    if with_point.str.contains(r"\..*[,.]").any():
        return cells.str.replace(".", "", regex=False)
    if cells[~has_point].str.contains(r"\d").any():
        raise _make_number_error(with_point, "is ambiguous: its point may separate thousands or decimals")
    return cells


def _make_number_error(cells: pd.Series, cause: str) -> S2LError:
    location = f"{cells.index.name} {cells.index[0]}, column {cells.name!r}"
    return S2LError(
        f"{cells.iloc[0][:MAX_NAME_LENGTH]!r} ({location}) {cause}. Write every number like 1234.5."
    )


def _find_header(text: str) -> tuple[int, str, list[str]]:
    """Return the first line that names a task column, else the first whose first cell is blank."""
    lines = islice(io.StringIO(text[:MAX_HEADER_CHARACTERS]), MAX_HEADER_LINES)
    candidates = [
        (line_number, delimiter, [name.strip() for name in names])
        for line_number, line in enumerate(lines, 1)
        for delimiter in DELIMITERS
        for names in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
        if len(names) > 1 and any(name.strip() for name in names[1:])
    ]
    named = [candidate for candidate in candidates if "task" in map(get_role, candidate[2])]
    if headers := named or [candidate for candidate in candidates if not candidate[2][0]]:
        return headers[0]
    raise S2LError("no header names its task column. Start it with a line such as `task,seed,score`.")


def _flatten_json(value: Any, labels: dict[str, str], key_count: int = 0) -> Iterator[dict[str, str]]:
    """Yield a row per leaf of `value`. Only the outermost list, or object of integer keys, holds runs."""
    if isinstance(value, list) and "seed" not in labels:
        for position, item in enumerate(value or [None], 1):
            yield from _flatten_json(item, labels | {"seed": f"{POSITION_PREFIX}{position}"}, key_count)
    elif isinstance(value, tuple) and value:
        has_seeds = "seed" not in labels and all(SEED_KEY.fullmatch(key.strip()) for key, _ in value)
        for key, item in value:
            if has_seeds:
                yield from _flatten_json(item, labels | {"seed": key.strip()}, key_count)
            else:
                column = f"key {key_count + 1}" if key_count else "key"
                yield from _flatten_json(item, labels | {column: key.strip()}, key_count + 1)
    else:
        score = "" if value in (None, ()) else str(value)
        yield {"seed": f"{POSITION_PREFIX}1"} | labels | {"score": score}
