"""Reads a result file, in long CSV, wide CSV or JSON, and reports how it was read."""

import csv
import re
from pathlib import Path

import numpy as np
import pandas as pd

from s2l.analysis.text import format_list
from s2l.comparison.columns import (
    DIAGNOSTIC_WORDS,
    ROLES,
    Selection,
    assign_roles,
    check_unused_columns,
    parse_picks,
    quote_names,
)
from s2l.comparison.parsing import POSITION_PREFIX, SEED_KEY, get_role, parse_csv, parse_json, parse_numbers
from s2l.comparison.results import Quantity, Results, label_runs
from s2l.comparison.task_names import SUMMARY_NAME, unify_task_names
from s2l.utils.errors import S2LError
from s2l.utils.strings import format_count

MAX_BYTES = 200_000_000
MAX_PATH_LENGTH = 4096
MAX_LISTED_RENAMES = 3
# Words in the name of a score. The first pattern that matches decides.
QUANTITY_PATTERNS = {
    Quantity.OTHER: DIAGNOSTIC_WORDS,
    Quantity.NORMALISED: "hns|norm|normali[sz]ed",
    Quantity.RETURN: "return|reward|rew",
    Quantity.SCORE: "score|value|mean|avg|average|median",
}


def split_source(source: str) -> tuple[Path, str] | None:
    """Split `FILE` or `FILE:PICKS` into the path and the picks, or return None if it names no file."""
    for end in [len(source), *(colon.start() for colon in re.finditer(":", source[:MAX_PATH_LENGTH]))]:
        try:
            if (path := Path(source[:end]).expanduser()).is_file():
                return path, source[end + 1 :]
        except (OSError, RuntimeError):  # the name is too long, or starts with an unknown ~user
            continue
    return None


def read_results(name: str, path: Path, picks: str) -> Results:
    """Read a result file, or raise an `S2LError` that names the file, the cause and the remedy.

    Args:
        name: the source as the user wrote it.
        path: the file.
        picks: the columns and values to select, separated by colons.

    Returns:
        A row per run and step. Blank, diverged and incomplete runs are still included.
    """
    try:
        if path.stat().st_size > MAX_BYTES:
            raise S2LError(f"it is over {MAX_BYTES // 10**6} MB. Keep only the last rows of each run.")
        text = path.read_text(encoding="utf-8-sig")
        is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
        return _parse_results(name, text, picks, is_json)
    except OSError as error:
        cause = f"{error.strerror}."
    except UnicodeDecodeError:
        cause = "it is not UTF-8 text. Save it as UTF-8."
    except (ValueError, csv.Error, RecursionError, OverflowError) as error:
        cause = f"it is truncated or malformed ({str(error).split('C error:')[-1].strip()}). Export it again."
    except S2LError as error:
        cause = str(error)
    raise S2LError(f"Cannot read {path}: {cause}")


def _parse_results(name: str, text: str, picks: str, is_json: bool) -> Results:
    cells, delimiter, header_line = (parse_json(text), ",", 1) if is_json else parse_csv(text)
    if cells.empty:
        raise S2LError("it has no scores.")
    selection = parse_picks(cells, picks)
    assign_roles(cells, selection)
    columns = selection.columns
    parse_notes = [_describe_json(cells) if is_json else _describe_csv(cells, columns, header_line)]
    for column, value in selection.values:
        cells = cells[cells[column] == value]
        parse_notes.append(f"Picked {column} = {value!r}: {format_count(len(cells), 'row')}.")

    is_summary = np.zeros(len(cells), bool)
    summary_names = []
    for column in (columns[role] for role in ("task", "seed") if role in columns):
        names = [value for value in cells[column].unique() if SUMMARY_NAME.search(value)]
        is_summary |= cells[column].isin(names).to_numpy()
        summary_names += names
    cells = cells[~is_summary]

    table = _build_table(cells, columns, delimiter)
    reasons = check_unused_columns(cells, table, selection)
    _check_duplicates(table, cells[list(reasons)])
    for reason in dict.fromkeys(reasons.values()):
        ignored = [repr(column) for column in reasons if reasons[column] == reason]
        parse_notes.append(f"Ignored ({reason}): {', '.join(ignored)}.")
    spellings = dict(zip(cells[columns["task"]].to_numpy(), table["task"].to_numpy(), strict=True))
    if renames := [f"{spelling} as {task}" for spelling, task in spellings.items() if spelling != task]:
        parse_notes.append(f"Read {format_list(renames, MAX_LISTED_RENAMES)}.")

    quantity, quantity_name = _identify_quantity(cells, selection, is_json)
    step_unit = _get_step_unit(columns["step"]) if "step" in columns else None
    results = Results(name, table.reset_index(drop=True), quantity, quantity_name, step_unit, parse_notes)
    results.note_exclusion("summary rows", summary_names)
    return results


def _describe_json(cells: pd.DataFrame) -> str:
    is_position = cells["seed"].str.startswith(POSITION_PREFIX)
    runs = dict.fromkeys(np.where(is_position, "runs without seeds", "integer keys as seeds").tolist())
    return f"JSON, {format_count(len(cells), 'value')}: top-level keys as tasks, {', '.join(runs)}."


def _describe_csv(cells: pd.DataFrame, columns: dict[str, str], header_line: int) -> str:
    roles = ", ".join(f"{role} from {columns[role]!r}" for role in ROLES if role in columns)
    location = f" below the header on line {header_line}" if header_line > 1 else ""
    return f"CSV, {format_count(len(cells), 'row')}{location}: {roles}."


def _build_table(cells: pd.DataFrame, columns: dict[str, str], delimiter: str) -> pd.DataFrame:
    """Convert `cells` to the columns of `Results.table`, with one spelling for each task and seed."""
    for role in ("task", "seed", "step"):
        if role in columns and (is_blank := cells[columns[role]].eq("")).any():
            location = f"{cells.index.name} {is_blank.idxmax()!r}"
            raise S2LError(f"{location} has no {role}. Fill it in, or remove it.")
    tasks = cells[columns["task"]]
    table = pd.DataFrame({"task": tasks.map(unify_task_names(tasks.unique()))})
    table = table.assign(seed=f"{POSITION_PREFIX}1", step=np.nan)
    if "seed" in columns:
        seeds = cells[columns["seed"]]
        table["seed"] = seeds.map({seed: _normalise_seed(seed) for seed in seeds.unique()})
        _check_seed_prefixes(table, columns["seed"])
    if "step" in columns:
        table["step"] = parse_numbers(cells[columns["step"]], delimiter, is_step=True)
        if (is_infinite := np.isinf(table["step"])).any():
            raise S2LError(f"line {is_infinite.idxmax()} has no finite step. Fill it in, or remove it.")
    table["value"] = parse_numbers(cells[columns["score"]], delimiter)
    if table["value"].isna().all():
        raise S2LError(f"it has no scores in {columns['score']!r} among the picked rows.")
    return table


def _normalise_seed(seed: str) -> str:
    """Return "7" for `07`, `7.0` and `seed_7`."""
    match = SEED_KEY.fullmatch(re.sub(r"[.,]0*$", "", seed))
    return str(int(match[1])) if match else seed


def _check_seed_prefixes(table: pd.DataFrame, column: str) -> None:
    """Raise `S2LError` if run names such as `dqn_0` and `ppo_0` hold a method as well as a seed."""
    runs = table.drop_duplicates(["task", "seed"]).reset_index(drop=True)
    parts = runs["seed"].str.extract(r"^(?P<prefix>.{0,200}\D)(?P<number>\d+)$").dropna()
    for _, names in parts.groupby(runs["task"]):
        prefixes = names["prefix"].unique()
        # Generated names such as `sunny-wind-12` share neither part.
        if len(prefixes) > 1 and names.nunique().min() < len(names):
            raise S2LError(
                f"the seeds in {column!r} start with different names: {quote_names(prefixes)}. "
                "Put the name and the seed in separate columns, and pick one name with FILE:NAME."
            )


def _check_duplicates(table: pd.DataFrame, ignored_cells: pd.DataFrame) -> None:
    keys = ["task", "seed", "step"]
    is_duplicate = table.duplicated(keys).to_numpy()
    if not is_duplicate.any():
        return
    index = is_duplicate.argmax()
    run = label_runs(table.iloc[[index]])[0]
    if pd.notna(step := table["step"].iloc[index]):
        run += f" at step {step:.12g}"
    groups = table.groupby(keys, dropna=False).ngroup().to_numpy()
    distinct_counts = ignored_cells[groups == groups[index]].nunique()
    remedy = "Remove it, or give each run its own seed."
    if differing := list(distinct_counts.index[distinct_counts > 1]):
        remedy = (
            f"The rows differ in {quote_names(differing)}. Pick rows with FILE:COLUMN=VALUE, "
            "or give a column its role with FILE:seed=COLUMN or FILE:step=COLUMN."
        )
    raise S2LError(f"{table.index.name} {table.index[index]} is a duplicate of {run}. {remedy}")


def _identify_quantity(cells: pd.DataFrame, selection: Selection, is_json: bool) -> tuple[Quantity, str]:
    """Classify the scores by their header, or by the values of the metric columns if there are any."""
    names = [selection.columns["score"]]
    metric_columns = [column for column in cells.columns if get_role(column) == "metric"]
    metrics = [cells[column].iloc[0] for column in metric_columns if column not in selection.ignored]
    if names[0].lower() in ("value", "score") and any(metrics):
        names = metrics
    name = " ".join(names)
    words = re.split(r"[^a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    is_score_name = get_role(name) == "score"
    for quantity, pattern in QUANTITY_PATTERNS.items():
        if quantity is Quantity.OTHER and is_score_name:  # as in `return (mean ± std)`
            continue
        if any(re.fullmatch(f"({pattern})s?", word) for word in words):
            return quantity, name
    # A wide table's columns, like JSON keys, are named after methods.
    is_method_name = is_json or not selection.columns.keys() & {"seed", "step"}
    return Quantity.SCORE if is_method_name or is_score_name else Quantity.OTHER, name


def _get_step_unit(header: str) -> str:
    """Return what the step column `header` counts. An unrecognised header is a unit of its own."""
    name = re.sub(r"^\w+/", "", header.lower())
    stem = re.sub(r"[\W_]", "", name)
    unit = re.fullmatch(r"(?:global|total|env|environment|agent)?(?:time)?(step|frame|iteration)s?", stem)
    is_wandb_row_index = name == "_step"
    return f"{unit[1]}s" if unit and not is_wandb_row_index else repr(name)
