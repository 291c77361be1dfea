"""Decides what each column of a result file is: used in a role, picked by value, ignored, or an error."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

import pandas as pd

from s2l.analysis.text import format_list
from s2l.comparison.parsing import MAX_NAME_LENGTH, get_role
from s2l.utils.errors import S2LError, make_unknown_name_error

ROLES = ("task", "seed", "step", "score")
MAX_LISTED_NAMES = 20
NUMERIC_SAMPLE_SIZE = 1000
MIN_DISTINCT_MEASUREMENTS = 3
# Words for what a run logs beside its return.
DIAGNOSTIC_WORDS = (
    "loss|error|std|stdev|stddev|stderr|sem|var|variance|ci|entropy|kl|accuracy|success|length|len"
    "|time|runtime|walltime|timestamp|date|created|seconds|minutes|hours|duration|fps|sps"
)
# The last word of a numeric column that holds measurements or row numbers, as opposed to a setting.
MEASUREMENT_HEADER = re.compile(
    rf"(^|[\W_])({DIAGNOSTIC_WORDS}|score|return|reward|hns|mean|median|min|max|index)s?( ?\(.*\))?$"
    r"|^\(column \d+\)$"
)
RUN_ID_HEADER = re.compile(r"(run)?[ _]?(name|id)|run")


@dataclass
class Selection:
    """What the picks of a source string, and then the headers, say about a file's columns."""

    columns: dict[str, str] = field(default_factory=dict)  # by role
    values: list[tuple[str, str]] = field(default_factory=list)  # keep the rows with this column and value
    ignored: list[str] = field(default_factory=list)


def quote_names(names: Iterable[str]) -> str:
    """Return the first `MAX_LISTED_NAMES` of `names`, quoted and separated by commas."""
    return format_list(map(repr, names), MAX_LISTED_NAMES)


def parse_picks(cells: pd.DataFrame, picks: str) -> Selection:
    """Resolve `picks`, the text after `FILE:`, against the columns and values of `cells`.

    Colons separate the picks. A name may contain colons itself, so the longest match is used.
    """
    selection = Selection()
    parts = picks.split(":") if picks else []
    while parts:
        for end in range(len(parts), 0, -1):
            if _add_pick(selection, cells, ":".join(parts[:end])):
                parts = parts[end:]
                break
        else:
            labels = [column for column in cells.columns if not _is_numeric(cells[column])]
            values = [value for column in labels for value in cells[column].unique()[:MAX_LISTED_NAMES]]
            raise make_unknown_name_error("column or value", parts[0], [*cells.columns, *values])
    return selection


def assign_roles(cells: pd.DataFrame, selection: Selection) -> None:
    """Add to `selection.columns` each role that a header of `cells` names. Task and score are required."""
    for role in ROLES:
        if role in selection.columns:
            continue
        assigned_columns = [*selection.columns.values(), *selection.ignored]
        available = [column for column in cells.columns if column not in assigned_columns]
        candidates = [column for column in available if get_role(column) == role]
        if role == "seed":
            candidates = [column for column in candidates if "seed" in column.lower()] or candidates
        if role == "step":
            candidates = [column for column in candidates if "epoch" not in column.lower()] or candidates
        if role == "score" and not candidates:
            unnamed = [column for column in available if get_role(column) is None]
            value_columns = [column for column in unnamed if column.lower() == "value"]
            candidates = (
                value_columns or [column for column in unnamed if _is_numeric(cells[column])] or unnamed
            )
        if len(candidates) > 1:
            syntax = "FILE:COLUMN" if role == "score" else f"FILE:{role}=COLUMN"
            raise S2LError(f"the {role} could be any of {quote_names(candidates)}. Pick one with {syntax}.")
        if candidates:
            selection.columns[role] = candidates[0]
        elif role in ("task", "score"):
            raise S2LError(f"it has no {role} column. Name one `{role}`, or pick it with FILE:{role}=COLUMN.")


def check_unused_columns(cells: pd.DataFrame, runs: pd.DataFrame, selection: Selection) -> dict[str, str]:
    """Raise `S2LError` if a column without a role distinguishes rows that would otherwise be pooled.

    Args:
        cells: the picked rows.
        runs: the canonical `task` and `seed` of each row of `cells`.
        selection: the columns that are used, picked or ignored on request.

    Returns:
        The reason for ignoring each remaining column, by column.
    """
    used = [*selection.columns.values(), *(column for column, _ in selection.values)]
    reasons = {
        column: "on request" if column in selection.ignored else _get_ignore_reason(cells, column, runs)
        for column in cells.columns
        if column not in used
    }
    conflicts = [column for column, reason in reasons.items() if not reason]
    if not conflicts:
        return reasons
    conflicts.sort(key=lambda column: (get_role(column) is None, cells[column].nunique()))
    listing = " and ".join(f"{column!r} ({quote_names(cells[column].unique())})" for column in conflicts)
    column = conflicts[0]
    raise S2LError(
        f"its rows differ in {listing}. Pick a value by appending :{column}={cells[column].iloc[0]} "
        f"to the source, or append :ignore={column} if these rows belong together."
    )


def _get_ignore_reason(cells: pd.DataFrame, column: str, runs: pd.DataFrame) -> str:
    """Return why ignoring `column` pools no two experiments, or an empty string if it might."""
    values = cells[column]
    distinct_count = values.nunique()
    if distinct_count <= 1:
        return "constant"
    if get_role(column) in ("method", "metric"):
        return ""
    if values.groupby(runs["task"].to_numpy()).nunique().max() == 1:
        return "one value per task"
    roles = set(map(get_role, cells.columns))
    by_run = values.groupby([runs["task"].to_numpy(), runs["seed"].to_numpy()])
    counts = by_run.nunique()
    is_one_per_run = counts.max() == 1 and distinct_count == len(counts)
    # Without a method column, the run's name may be all that distinguishes two methods.
    if is_one_per_run and "method" in roles and RUN_ID_HEADER.fullmatch(column.lower()):
        return "run identifier"
    # A few values that several runs share are a setting, even under a name such as `noise_std`.
    is_shared_by_runs = counts.max() == 1 and 2 * distinct_count <= len(counts)
    has_measurement_name = get_role(column) == "step" or (
        MEASUREMENT_HEADER.search(column[:MAX_NAME_LENGTH].lower()) and not is_shared_by_runs
    )
    varies_along_curve = ((counts >= MIN_DISTINCT_MEASUREMENTS) & (2 * counts > by_run.size())).any()
    has_named_score = "score" in roles or "value" in map(str.lower, cells.columns)
    is_alternative_score = not has_named_score and 2 * distinct_count > len(values)
    if _is_numeric(values) and (has_measurement_name or varies_along_curve or is_alternative_score):
        return "another measurement"
    return ""


def _is_numeric(values: pd.Series) -> bool:
    """Return whether most non-blank `values` are numbers or timestamps."""
    sample = values[values.ne("")].head(NUMERIC_SAMPLE_SIZE)
    return 2 * sample.str.fullmatch(r"(?i)[+−-]?(nan|inf|[\d.][\d.,e+±/:tz %-]*)").sum() > len(sample)


def _find_names(name: str, names: Iterable[str]) -> list[str]:
    """Return `name` if it is among `names`, else those that differ from it only in case."""
    matches = [other for other in names if other.casefold() == name.strip().casefold()]
    return [name] if name in matches else matches


def _add_pick(selection: Selection, cells: pd.DataFrame, pick: str) -> bool:
    """Add `pick` to `selection`, and return whether it names a column or a value."""
    key, _, value = pick.partition("=")
    role, columns = "score", _find_names(pick, cells.columns)
    if not columns and key in (*ROLES, "ignore"):
        role, columns = key, _find_names(value, cells.columns)
    if columns and role == "ignore":
        selection.ignored += columns
    elif columns:
        if role in selection.columns:
            columns.append(selection.columns[role])
        if len(columns) > 1:
            raise S2LError(f"the {role} could be any of {quote_names(columns)}. Pick only one.")
        selection.columns[role] = columns[0]
    else:
        targets = dict.fromkeys(_find_names(key, cells.columns), value) or dict.fromkeys(cells.columns, pick)
        matches = [
            (column, match)
            for column, target in targets.items()
            for match in _find_names(target, cells[column].unique())
        ]
        if len(matches) > 1:
            choices = quote_names(map("=".join, matches))
            raise S2LError(f"the pick {pick!r} could be any of {choices}. Write one of those.")
        selection.values += matches
        return bool(matches)
    return True
