"""The paired comparison: differences are formed within a seed, and only then aggregated.

It reads a long table with a row per logged point: `method`, `task`, `seed`, `step` and `score`.
These columns are optional, and constant within a run:

    cell      further settings that paired runs share
    fault     the text that says why the run is invalid, such as "diverged at step 4,096"
    diverged  whether that fault is a divergence
    emulator  the emulator's version, which must be equal within a pair
    data      the hash of the run's dataset or strata, which must be equal within a pair
    device    a pair is marked if its devices differ
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Self

import numpy as np
import pandas as pd

from s2l.analysis.metrics import Metric, compute_mad, compute_sni
from s2l.analysis.statistics import Aggregation, Effect, estimate_effect
from s2l.analysis.text import Tally

GROUP_COLUMNS = ["task", "cell", "seed"]
CONTRAST_COLUMNS = ["arm", "baseline"]
COLUMN_DEFAULTS = {"cell": "", "fault": "", "diverged": False, "emulator": "", "data": "", "device": ""}
MIN_MAD_SEEDS = 3
EMULATOR_REMEDY = (
    "Train both on one version: delete the record of the other version and train that run again, "
    "or use --fresh if that record is shipped"
)


class Exclusion(StrEnum):
    """The cause for which a pair is excluded."""

    DIVERGED = "diverged"
    INVALID_RUN = "invalid run"
    MISSING_RUN = "missing run"
    DIFFERENT_EMULATORS = "different emulators"
    DIFFERENT_DATA = "different data"
    DIFFERENT_BUDGETS = "different budgets"
    NO_FINISHED_GAME = "no finished game"
    UNDEFINED_METRIC = "undefined metric"


@dataclass(frozen=True)
class Paired:
    """A row per pair and metric: in `pairs` if it is valid, and otherwise in `excluded`.

    Both have `arm`, `baseline`, `metric`, `task`, `cell` and `seed`. `pairs` adds the arm's `value`, the
    baseline's (`against`), their `difference`, and `mixed_devices`. `excluded` adds the `cause`, which is
    an `Exclusion`, and the `reason` as text.
    """

    pairs: pd.DataFrame
    excluded: pd.DataFrame
    table: pd.DataFrame
    within: Aggregation = "mean"  # reduces a task's differences to its effect
    unit: str = "score"
    noun: str = "task"
    metric_labels: Mapping[tuple[str, str, str], str] = field(
        default_factory=dict
    )  # by arm, baseline, metric

    @property
    def empty(self) -> bool:
        return self.pairs.empty

    @property
    def count(self) -> int:
        """The number of pairs that are valid for at least one metric."""
        unique_pairs = self.pairs.drop_duplicates(CONTRAST_COLUMNS + GROUP_COLUMNS)
        return int(unique_pairs["seeds"].sum()) if "seeds" in unique_pairs else len(unique_pairs)

    @property
    def diverged(self) -> int:
        """The number of compared runs that diverged."""
        runs = self._select_rows(self.excluded).drop_duplicates(["method", *GROUP_COLUMNS])
        return int(runs["diverged"].sum())

    @property
    def diverged_pairs(self) -> Tally:
        """The pairs lost to divergence, out of those and the valid ones."""
        if self.excluded.empty:
            return Tally(0, self.count)
        diverged = self.excluded[self.excluded["cause"] == Exclusion.DIVERGED]
        diverged_count = len(diverged.drop_duplicates(CONTRAST_COLUMNS + GROUP_COLUMNS))
        return Tally(diverged_count, diverged_count + self.count)

    @property
    def methods(self) -> list[str]:
        """The names of the baselines, then of the arms."""
        return list(dict.fromkeys([*self.pairs["baseline"], *self.pairs["arm"]]))

    def format_quantity(self, metric: str) -> str:
        """Return the name `metric` with its unit, such as "terminal HNS" or "AUC of HNS"."""
        if self.unit == "SNI":
            return f"SNI of {metric}"
        return f"{metric} of {self.unit}" if "AUC" in metric else f"{metric} {self.unit}"

    def get_metric_label(self, arm: str, baseline: str, metric: str) -> str:
        """Return the display name of `metric` in one contrast. A drift source is named by its discounts."""
        return self.metric_labels.get((arm, baseline, metric), metric)

    def get_curves(self) -> pd.DataFrame:
        """Return the rows of `table` for the runs of the valid pairs."""
        return self._select_rows(self.pairs)

    def get_scores(self) -> pd.DataFrame:
        """Return a row per metric and run of the valid pairs, with its `method` and `value`."""
        renames = [{"baseline": "method", "against": "value"}, {"arm": "method", "value": "value"}]
        runs = [self.pairs[["metric", *GROUP_COLUMNS, *names]].rename(columns=names) for names in renames]
        return pd.concat(runs).drop_duplicates(["metric", "method", *GROUP_COLUMNS])

    def compute_task_effects(self) -> pd.Series:
        """Return each task's differences, reduced by `within`."""
        return self.pairs.groupby("task", sort=False)["difference"].agg(self.within)

    def estimate_effect(self, across: Aggregation = "mean") -> Effect:
        """Return the tasks' effects, reduced by `across`. For several arms or metrics, `split` first."""
        differences = (group.to_numpy() for _, group in self.pairs.groupby("task")["difference"])
        diverged_count, pair_count = self.diverged_pairs
        effect = estimate_effect(differences, self.within, across)
        return effect._replace(diverged_fraction=diverged_count / max(pair_count, 1))

    def count_wins(self, expected_sign: int = 1) -> tuple[Tally, Tally]:
        """Count the tasks, and the pairs, whose difference has `expected_sign`."""
        tasks = expected_sign * self.compute_task_effects()
        pairs = expected_sign * self.pairs["difference"]
        return Tally(int((tasks > 0).sum()), len(tasks)), Tally(int((pairs > 0).sum()), len(pairs))

    def compute_improvement_probability(self, expected_sign: int = 1) -> float:
        """Return the probability that a run of the arm beats any run of the baseline in its task and cell.

        This is rliable's statistic: Mann-Whitney's U, normalised and averaged over tasks. A tie counts
        half. With `expected_sign=-1` the lower value wins.
        """
        runs = self.pairs[["task", "cell", "value", "against"]].melt(["task", "cell"], value_name="score")
        ranks = runs.groupby(["task", "cell"])["score"].rank(ascending=expected_sign > 0)
        arm_ranks = runs.assign(rank=ranks)[runs["variable"] == "value"].groupby(["task", "cell"])["rank"]
        probabilities = (arm_ranks.mean() - (arm_ranks.size() + 1) / 2) / arm_ranks.size()
        return float(probabilities.groupby("task").mean().mean())

    def where(self, **filters: Any) -> Self:
        """Select the pairs whose columns have the values in `filters`: one value each, or a list."""

        def filter_rows(frame: pd.DataFrame) -> pd.DataFrame:
            for name, value in filters.items():
                frame = frame[frame[name].isin(value if isinstance(value, list) else [value])]
            return frame

        return replace(self, pairs=filter_rows(self.pairs), excluded=filter_rows(self.excluded))

    def split(self, *columns: str) -> Iterator[tuple[tuple[Any, ...], Self]]:
        """Yield each value of `columns` that has valid pairs, with those pairs, in order of appearance."""
        excluded = dict(iter(self.excluded.groupby(list(columns))))
        for key, pairs in self.pairs.groupby(list(columns), sort=False):
            yield key, replace(self, pairs=pairs, excluded=excluded.get(key, self.excluded.iloc[:0]))

    def common(self) -> Self:
        """Select the tasks and seeds that every arm has, so that arms can be ranked."""
        comparison_count = len(self.pairs.drop_duplicates([*CONTRAST_COLUMNS, "metric"]))
        is_complete = self.pairs.groupby(GROUP_COLUMNS)["arm"].transform("size") == comparison_count
        return replace(self, pairs=self.pairs[is_complete])

    def as_sni(self) -> Self:
        """Replace each difference by its SNI, which makes raw returns comparable across games."""
        pairs = self.pairs.assign(difference=compute_sni(self.pairs["value"], self.pairs["against"]))
        return replace(self, pairs=pairs, unit="SNI")

    def as_mad(self) -> Self:
        """Reduce each task and cell with at least `MIN_MAD_SEEDS` pairs to both arms' cross-seed MAD."""
        groups = self.pairs.groupby([*CONTRAST_COLUMNS, "metric", "task", "cell"], sort=False, as_index=False)
        rows = groups.agg(
            value=("value", compute_mad),
            against=("against", compute_mad),
            seed=("seed", "first"),
            seeds=("seed", "size"),
            mixed_devices=("mixed_devices", "any"),
        )
        rows = rows[rows["seeds"] >= MIN_MAD_SEEDS]
        return replace(self, pairs=rows.assign(difference=rows["value"] - rows["against"]))

    def _select_rows(self, pairs: pd.DataFrame) -> pd.DataFrame:
        if pairs.empty:
            return self.table.iloc[:0]
        runs = pd.concat(
            pairs[[role, *GROUP_COLUMNS]].rename(columns={role: "method"}) for role in CONTRAST_COLUMNS
        )
        return self.table.merge(runs.drop_duplicates())


def pair_runs(
    table: pd.DataFrame,
    contrasts: Sequence[tuple[str, str]],
    metrics: Sequence[Metric],
    within: Aggregation = "mean",
    unit: str = "score",
    noun: str = "task",
) -> Paired:
    """Measure pairs of runs that share a task, cell and seed.

    Args:
        table: the long table that this module's docstring describes.
        contrasts: (arm, baseline) values of its `method` column.
        metrics: the metrics to apply to both runs of each pair.
        within: reduces a task's differences to its effect.
        unit, noun: the display names of a score's unit and of a task.

    Returns:
        The valid and the excluded pairs.
    """
    table = table[table["method"].isin([method for contrast in contrasts for method in contrast])]
    defaults = COLUMN_DEFAULTS | {metric.column: np.nan for metric in metrics}
    table = table.assign(**{name: value for name, value in defaults.items() if name not in table})
    columns = {name: table[name].to_numpy(float) for name in {"step", *(metric.column for metric in metrics)}}
    attributes = {name: table[name].to_numpy() for name in COLUMN_DEFAULTS}
    runs: dict[str, dict[tuple[Any, ...], dict[str, Any]]] = {}  # by method, then by group
    row_indices: dict[Any, Any] = table.groupby(["method", *GROUP_COLUMNS], sort=False).indices
    for (method, *group_values), rows in row_indices.items():
        run = {name: column[rows[0]] for name, column in attributes.items()}
        runs.setdefault(method, {})[tuple(group_values)] = run | {
            "rows": rows,
            "steps": columns["step"][rows],
        }

    pairs = []
    excluded = []
    for contrast in contrasts:
        arm_runs, baseline_runs = (runs.get(method, {}) for method in contrast)
        for group, _ in sorted((arm_runs | baseline_runs).items(), key=lambda item: item[1]["rows"][0]):
            arm = arm_runs.get(group, {})
            baseline = baseline_runs.get(group, {})
            if exclusion := _get_exclusion(contrast, arm, baseline):
                excluded += [(*contrast, metric.name, *group, *exclusion) for metric in metrics]
                continue
            steps, i, j = np.intersect1d(arm["steps"], baseline["steps"], return_indices=True)
            for metric in metrics:
                curves = columns[metric.column][np.array([arm["rows"][i], baseline["rows"][j]])]  # [2, T]
                curves[:, ~np.isfinite(curves).all(0)] = np.nan
                value, against = (metric.measure(steps, curve) for curve in curves)
                key = (*contrast, metric.name, *group)
                if not np.isnan(value - against):
                    pairs.append((*key, value, against, value - against, arm["device"] != baseline["device"]))
                    continue
                is_game_score = noun == "game" and metric.column in ("score", "return")
                cause = Exclusion.NO_FINISHED_GAME if is_game_score else Exclusion.UNDEFINED_METRIC
                excluded.append((*key, cause, cause.value))

    key_columns = [*CONTRAST_COLUMNS, "metric", *GROUP_COLUMNS]
    dtypes = dict.fromkeys(["value", "against", "difference"], float)
    pair_table = pd.DataFrame(pairs, columns=[*key_columns, *dtypes, "mixed_devices"]).astype(dtypes)
    excluded_table = pd.DataFrame(excluded, columns=[*key_columns, "cause", "reason"])
    return Paired(pair_table, excluded_table, table, within, unit, noun)


def _get_exclusion(
    contrast: tuple[str, str], arm: dict[str, Any], baseline: dict[str, Any]
) -> tuple[Exclusion, str] | None:
    """Return the cause and the reason if two runs cannot be paired. A missing run is an empty dict."""
    runs = dict(zip(contrast, (arm, baseline), strict=True))
    if faults := [f"{name}: {run['fault']}" for name, run in runs.items() if run.get("fault")]:
        has_diverged = arm.get("diverged") or baseline.get("diverged")
        return Exclusion.DIVERGED if has_diverged else Exclusion.INVALID_RUN, "; ".join(faults)
    if missing_names := [name for name, run in runs.items() if not run]:
        return Exclusion.MISSING_RUN, f"no run of {missing_names[0]}"
    if arm["emulator"] != baseline["emulator"]:
        versions = "; ".join(f"{name} ran on {run['emulator']}" for name, run in runs.items())
        return Exclusion.DIFFERENT_EMULATORS, f"different emulators: {versions}. {EMULATOR_REMEDY}"
    if arm["data"] != baseline["data"]:
        return Exclusion.DIFFERENT_DATA, Exclusion.DIFFERENT_DATA.value
    if arm["steps"].max() != baseline["steps"].max():
        return Exclusion.DIFFERENT_BUDGETS, Exclusion.DIFFERENT_BUDGETS.value
    return None
