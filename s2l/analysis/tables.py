"""Paired results as tables and sentences. Columns with Δ hold the arm's value minus the baseline's.

`paired` is a result of `Runs.pair`, and `across` reduces its tasks' effects: "mean" or "median".
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, get_args

import pandas as pd

from s2l.analysis.metrics import ENDPOINT, FIRST_HALF, compute_geometric_ratio
from s2l.analysis.pairs import CONTRAST_COLUMNS, GROUP_COLUMNS, MIN_MAD_SEEDS, Exclusion, Paired
from s2l.analysis.runs import Runs, format_cell_values
from s2l.analysis.statistics import (
    MIN_BOOTSTRAP_RUNS,
    MIN_VERDICT_TASKS,
    NO_INTERVAL,
    Aggregation,
    Effect,
    Verdict,
    aggregate_scores,
    compute_sign_test,
)
from s2l.analysis.text import MISSING, Tally, escape_markdown, format_discount, format_list, format_number
from s2l.config.schema import NON_HYPERPARAMETER_FIELDS, AtariConfig, Config
from s2l.config.sizes import count_parameters
from s2l.utils.strings import format_count

ALL_PAIRS = "all pairs"
IMPROVEMENT_COLUMN = "P(improvement)"
SUBGROUP_FACTORS = ("algorithm", "optimiser", "task", "size")
MAX_LISTED_LEVELS = 12
MIN_INTERVAL_PAIRS = 3
VERDICT_LABELS = {Verdict.AGREES: "a gain", Verdict.DISAGREES: "a loss", Verdict.INCONCLUSIVE: "inconclusive"}


class Gain(NamedTuple):
    """A task's mean difference, and the number of seeds on which the difference is positive."""

    mean: float
    positive_seeds: int
    seeds: int

    def __str__(self) -> str:
        return f"{format_number(self.mean, signed=True)} ({self.positive_seeds}/{self.seeds})"


def get_interval_columns(effect: Effect, pair_count: int) -> dict[str, Any]:
    """Return the two intervals of `effect` by column name. They are empty if `pair_count` is too low."""
    return {
        "95% interval": effect.interval if pair_count >= MIN_INTERVAL_PAIRS else NO_INTERVAL,
        "bootstrap": effect.bootstrap if pair_count >= MIN_BOOTSTRAP_RUNS else NO_INTERVAL,
    }


def build_table(rows: list[dict[str, Any]]) -> pd.DataFrame:
    """Return a table of `rows`, without the `bootstrap` column if it is empty or equals `95% interval`."""
    table = pd.DataFrame(rows, dtype=object)
    if "bootstrap" not in table:
        return table
    is_empty = all(pd.isna(interval.low) for interval in table["bootstrap"])
    if is_empty or table["bootstrap"].equals(table["95% interval"]):
        return table.drop(columns="bootstrap")
    return table


def effects(paired: Paired, across: Aggregation = "mean", side: int = 1) -> pd.DataFrame:
    """Return a row per contrast and metric. `side` is the sign of an improvement: -1 if lower is better."""
    direction = "higher" if side > 0 else "lower"
    rows = []
    for (arm, baseline, metric), part in paired.split(*CONTRAST_COLUMNS, "metric"):
        effect = part.estimate_effect(across)
        task_tally, pair_tally = part.count_wins(side)
        row = _make_contrast_column(arm, baseline)
        if paired.unit == "SNI":
            row["metric"] = paired.format_quantity(metric)
        else:
            means = part.pairs.groupby("task")[["value", "against"]].mean().mean()
            row["metric"] = paired.get_metric_label(arm, baseline, metric)
            row |= {"arm mean": means["value"], "baseline mean": means["against"]}
        row |= {f"{across} Δ": effect.value, **get_interval_columns(effect, part.count)}
        row[IMPROVEMENT_COLUMN] = part.compute_improvement_probability(side)
        rows.append(row | {f"{paired.noun}s {direction}": task_tally, f"pairs {direction}": pair_tally})
    return build_table(rows)


def in_words(paired: Paired, across: Aggregation = "mean") -> str:
    """Return a Markdown list with the result and the verdict of each contrast and metric."""
    lines = []
    for (arm, baseline, metric), part in paired.split(*CONTRAST_COLUMNS, "metric"):
        effect = part.estimate_effect(across)
        quantity = paired.format_quantity(paired.get_metric_label(arm, baseline, metric))
        text = f"{arm} is ahead of {baseline} on {part.count_wins()[0].matches:,} of "
        text += f"{format_count(effect.tasks, paired.noun)} in {quantity}"
        estimate = format_number(effect.value, signed=True)
        if effect.tasks < MIN_VERDICT_TASKS:
            text += (
                f". The {across} effect is {estimate}, and a verdict needs {MIN_VERDICT_TASKS} {paired.noun}s"
            )
        else:
            text += f" (sign test, p = {compute_sign_test(part.compute_task_effects()):.2g}). "
            text += f"The {across} effect is {estimate}, 95% {effect.test} interval {effect.interval}"
            if effect.test == "t" and across != "mean":
                text += " for the mean"
        if effect.diverged_fraction:
            text += f", with {part.diverged_pairs} pairs lost to divergence"
        lines.append(f"- {escape_markdown(text)}: **{VERDICT_LABELS[effect.get_verdict()]}**.")
    return "\n".join(lines)


def suite(paired: Paired, band: float, development: Sequence[str]) -> pd.DataFrame:
    """Return the median effect and the counts around ±`band`, with and without the `development` games."""
    rows = []
    for contrast, all_games in paired.split(*CONTRAST_COLUMNS):
        held_out = [task for task in all_games.compute_task_effects().index if task not in development]
        for name, part in (("all", all_games), ("not development", all_games.where(task=held_out))):
            task_effects = part.compute_task_effects()
            effect = part.estimate_effect("median")
            row = {
                "games": name,
                "improved": part.count_wins()[0],
                f"above {band}": int((task_effects > band).sum()),
                f"within ±{band}": int((task_effects.abs() <= band).sum()),
                f"below −{band}": int((task_effects < -band).sum()),
                "sign test p": MISSING if part.empty else f"{compute_sign_test(task_effects):.2g}",
                "median Δ": effect.value,
                **get_interval_columns(effect, part.count),
                IMPROVEMENT_COLUMN: part.compute_improvement_probability(),
            }
            rows.append(_make_contrast_column(*contrast) | row)
    return build_table(rows)


def aggregates(paired: Paired) -> pd.DataFrame:
    """Return each method's mean, median and IQM with bootstrap intervals, on the common tasks and seeds."""
    rows = []
    for (metric, method), runs in paired.common().get_scores().groupby(["metric", "method"], sort=False):
        row: dict[str, Any] = {"method": method, "metric": paired.format_quantity(str(metric))}
        scores = [values for _, values in runs.groupby("task")["value"]]
        for kind in get_args(Aggregation):
            row[kind], interval = aggregate_scores(scores, kind)
            row[f"{kind} 95% interval"] = interval if len(runs) >= MIN_BOOTSTRAP_RUNS else NO_INTERVAL
        rows.append(row)
    return build_table(rows)


def per_task(paired: Paired) -> pd.DataFrame:
    """Return a row per task with each method's mean and each arm's effect, for one metric."""
    scores = paired.get_scores().groupby(["task", "method"])["value"].mean().unstack()
    columns = [scores[method] for method in paired.methods]
    for (arm, baseline), part in paired.split(*CONTRAST_COLUMNS):
        wins = (part.pairs["difference"] > 0).groupby(part.pairs["task"]).agg(["sum", "size"])
        tallies = [Tally(*map(int, row)) for row in wins.to_numpy()]
        columns.append(part.compute_task_effects().rename(f"Δ {arm} − {baseline}"))
        columns.append(pd.Series(tallies, wins.index, name=f"{arm} pairs higher"))
    table = pd.concat(columns, axis=1, sort=False)
    return table.reset_index(names=paired.noun, allow_duplicates=True)


def per_seed(paired: Paired) -> pd.DataFrame:
    """Return the difference in every pair, with a column per seed, for one metric."""
    table = paired.pairs.pivot(index=[*CONTRAST_COLUMNS, "task"], columns="seed", values="difference")
    table = table.rename(columns="Δ seed {}".format).reset_index()
    return table.rename(columns={"task": paired.noun})


def subgroups(paired: Paired) -> pd.DataFrame:
    """Return each metric's mean effect, overall and by subgroup. The other columns are of the endpoint."""
    rows = []
    for contrast, all_pairs in paired.split(*CONTRAST_COLUMNS):
        for name, group in {ALL_PAIRS: all_pairs, **_split_subgroups(all_pairs)}.items():
            endpoint = group.where(metric=ENDPOINT.name)
            row = _make_contrast_column(*contrast) | {"subgroup": name}
            row |= {
                f"Δ {metric}": part.compute_task_effects().mean() for (metric,), part in group.split("metric")
            }
            row |= get_interval_columns(endpoint.estimate_effect(), endpoint.count)
            row[IMPROVEMENT_COLUMN] = endpoint.compute_improvement_probability()
            rows.append(row | {"pairs higher": endpoint.count_wins()[1]})
    return build_table(rows)


def late_gains(paired: Paired) -> str:
    """Return a Markdown list that counts the subgroups in which each arm starts behind and ends ahead."""
    lines = []
    for (arm, baseline), all_pairs in paired.split(*CONTRAST_COLUMNS):
        groups = list(_split_subgroups(all_pairs).values()) or [all_pairs]
        behind_count = sum(
            group.where(metric=FIRST_HALF.name).compute_task_effects().mean() < 0 for group in groups
        )
        ahead_count = sum(
            group.where(metric=ENDPOINT.name).compute_task_effects().mean() > 0 for group in groups
        )
        text = (
            f"{arm} is behind {baseline} in the first half in {Tally(behind_count, len(groups))} subgroups, "
        )
        text += f"and ahead at the end in {Tally(ahead_count, len(groups))}"
        if all_pairs.diverged_pairs.matches:
            text += f", with {all_pairs.diverged_pairs} pairs lost to divergence"
            if all_pairs.where(metric=ENDPOINT.name).estimate_effect().has_excess_divergence:
                text += ", which makes this inconclusive"
        lines.append(f"- {escape_markdown(text)}.")
    return "\n".join(lines)


def spread(paired: Paired) -> pd.DataFrame:
    """Return the `effects` on cross-seed MAD, over the configurations that have enough seeds."""
    mads = paired.as_mad()
    if mads.empty:
        return pd.DataFrame({"cross-seed MAD": [f"needs {MIN_MAD_SEEDS} paired seeds of a configuration"]})
    table = effects(mads, side=-1).rename(columns={"pairs lower": "configurations lower"})
    tallies = [part.count_wins()[1] for _, part in mads.split(*CONTRAST_COLUMNS, "metric")]
    table["configurations higher"] = pd.Series(tallies)
    return table


def gains_by_dataset(paired: Paired) -> pd.DataFrame:
    """Return each dataset's `Gain` in one metric, with a row per environment and a column per quality."""
    rows: dict[tuple[str, ...], dict[str, Any]] = {}
    for (arm, baseline, task), part in paired.split(*CONTRAST_COLUMNS, "task"):
        environment, quality = task.rsplit("/", 1)
        row = rows.setdefault(
            (arm, environment), _make_contrast_column(arm, baseline) | {"environment": environment}
        )
        row[quality] = Gain(part.compute_task_effects().item(), *part.count_wins()[1])
    return build_table(list(rows.values()))


def leave_one_out(paired: Paired) -> pd.DataFrame:
    """Return the mean effect in one metric without each task in turn."""
    rows = []
    for contrast, part in paired.split(*CONTRAST_COLUMNS):
        for task in part.compute_task_effects().index:
            remaining = replace(part, pairs=part.pairs[part.pairs["task"] != task])
            effect = remaining.estimate_effect()
            row = {"without": task, "mean Δ": effect.value, **get_interval_columns(effect, remaining.count)}
            rows.append(_make_contrast_column(*contrast) | row)
    return build_table(rows)


def compute_median_matrix(paired: Paired) -> pd.DataFrame:
    """Return the median differences [task + 1, arm] on the common seeds. The last row pools all pairs."""
    pairs = paired.common().pairs
    with_pooled = pd.concat([pairs, pairs.assign(task=ALL_PAIRS)])
    return with_pooled.pivot_table("difference", "task", "arm", "median", sort=False)


def selection(paired: Paired) -> pd.DataFrame:
    """Return the arms with the highest median difference on each task, and over all pairs."""
    rows = [
        {paired.noun: task, "best": ", ".join(row.index[row == row.max()])}
        | {f"Δ {arm}": median for arm, median in row.items()}
        for task, row in compute_median_matrix(paired).iterrows()
    ]
    return build_table(rows)


def geometric_ratios(paired: Paired) -> pd.DataFrame:
    """Return the geometric mean over seeds of arm ÷ baseline on each task, for one metric."""
    rows: dict[str, dict[str, Any]] = {}
    for (arm, baseline, task), part in paired.split(*CONTRAST_COLUMNS, "task"):
        ratio = compute_geometric_ratio(part.pairs["value"], part.pairs["against"])
        row = rows.setdefault(task, {paired.noun: task})
        row[f"{arm} ÷ {baseline}"] = "undefined" if pd.isna(ratio) else ratio
    return build_table(list(rows.values()))


def tabulate_exclusions(paired: Paired) -> pd.DataFrame:
    """Return the excluded pairs with their reasons, except those that only lack a run."""
    key_columns = [*CONTRAST_COLUMNS, *GROUP_COLUMNS]
    excluded = paired.excluded[paired.excluded["cause"] != Exclusion.MISSING_RUN]
    table = excluded[[*key_columns, "reason"]].drop_duplicates(key_columns)
    return table if any(table["cell"]) else table.drop(columns="cell")


def grid(runs: Runs) -> pd.DataFrame:
    """Return the factors of the design of `runs`, whose product is its number of pairs."""
    levels = pd.DataFrame(
        {"task": group.task, **format_cell_values(group.cell), "seed": str(group.seed)}
        for group in runs.groups
    )
    rows = [
        (name, format_list(column.unique(), MAX_LISTED_LEVELS), column.nunique())
        for name, column in levels.items()
    ]
    rows.append(("pairs", "every combination", len(levels)))
    return pd.DataFrame(rows, columns=["factor", "levels", "count"])


def settings(configs: Mapping[str, Config]) -> pd.DataFrame:
    """Return a row per hyperparameter and for `steps`, with a column for each arm of `configs`."""
    dumps = [config.model_dump(mode="json") for config in configs.values()]
    hidden_fields = {"domain", *NON_HYPERPARAMETER_FIELDS} - {"steps"}
    names = [name for name in dumps[0] if name not in hidden_fields]
    rows = [[name, *(_format_setting(dump[name]) for dump in dumps)] for name in names]
    return pd.DataFrame(rows, columns=["setting", *configs])


def networks(configs: Mapping[str, AtariConfig]) -> pd.DataFrame:
    """Return a row for each Atari arm of `configs`, with its architecture and parameter count."""
    rows = []
    for arm, config in configs.items():
        transfer = config.rule if config.detach else f"{config.rule}, writable"
        row = {
            "arm": arm,
            "networks": config.learners,
            "discounts": f"({', '.join(map(format_discount, config.discounts))})",
            "transfer": transfer if config.learners > 1 else "none",
            "width": config.width,
            "parameters": count_parameters(config),
            "counted on": config.task,
        }
        rows.append(row)
    return build_table(rows)


def _make_contrast_column(arm: str, baseline: str) -> dict[str, Any]:
    return {"comparison": f"{arm} − {baseline}"}


def _split_subgroups(paired: Paired) -> dict[str, Paired]:
    factors = [name for name in SUBGROUP_FACTORS if paired.pairs[name].nunique() > 1]
    return {f"{name} {value}": part for name in factors for (value,), part in paired.split(name)}


def _format_setting(value: Any) -> str:
    if isinstance(value, list):
        return f"({', '.join(map(_format_setting, value))})"
    if isinstance(value, float):
        return f"{value:.6g}"
    return MISSING if value is None else str(value)
