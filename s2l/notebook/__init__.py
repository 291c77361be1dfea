"""The objects that notebooks call. They compose run selection, captions and output."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from s2l.analysis import claims, overview
from s2l.analysis.pairs import Paired
from s2l.analysis.runs import Runs
from s2l.notebook import captions
from s2l.notebook.live import train_with_live_curves
from s2l.notebook.manifest import format_json, remove_orphaned_figures
from s2l.notebook.output import Page, say
from s2l.notebook.selection import RunSelection
from s2l.parameters import ParameterDependent, invalidate_on_error, read_parameters
from s2l.records.saved_arms import save_arms
from s2l.utils.errors import S2LError
from s2l.utils.interrupts import install_interrupt_handler
from s2l.utils.strings import format_count

__all__ = ["Notebook", "Page", "Report", "say"]

# The attribute of a table of runs that holds the parameters that selected it. pandas copies it to subsets.
SELECTION_ATTRIBUTE = "s2l_selection"

install_interrupt_handler()
# Otherwise the kernel's first JAX call would reserve 75% of the GPU's memory, which the workers need.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


class Report(ParameterDependent):
    """Shows and saves the results of a run selection. It starts by saying which runs there are.

    Args:
        name: the notebook's name.
        selection: the runs, after any training.
    """

    def __init__(self, name: str, selection: RunSelection) -> None:
        selection.load()
        self.name = name
        self.selection = selection
        self.scale = selection.scale
        self.workspace = selection.workspace
        self._selection_key = format_json([selection.scale, selection.changes, str(self.workspace.root)])
        for runs in selection.studies.values():
            runs.table.attrs[SELECTION_ATTRIBUTE] = self._selection_key
        remove_orphaned_figures(self.workspace)
        notes = self.workspace.describe_selection(selection.list_configs())
        self.page = Page(name, self.workspace, self.scale, selection.changes, notes)
        say(captions.describe_run_counts(selection, name))

    @property
    def studies(self) -> dict[str, Runs]:
        """Each selected study's runs."""
        self.check_current()
        return self.selection.studies

    @property
    def runs(self) -> Runs:
        """The runs of the notebook's only study."""
        if len(self.studies) > 1:
            raise S2LError(f"This notebook has several studies: {list(self.studies)}. Use `studies[name]`.")
        return next(iter(self.studies.values()))

    @property
    def own_arms(self) -> list[str]:
        """The labels of the arms that the reader added."""
        return list(self.selection.parameters.arms)

    def figure(self, name: str, draw: Callable[..., Figure], paired: Paired, **options: Any) -> None:
        """Show `draw(paired, **options)`, and save it as `name`. Without pairs, delete any saved one."""
        self._show_pairs(self.page.show_figure, name, draw, paired, options)

    def table(self, name: str, build: Callable[..., pd.DataFrame], paired: Paired, **options: Any) -> None:
        """Show `build(paired, **options)`, and save it as `name`. Without pairs, delete any saved one."""
        self._show_pairs(self.page.show_table, name, build, paired, options)

    def describe(self, words: Callable[..., str], paired: Paired, **options: Any) -> None:
        """Show the Markdown of `words(paired, **options)`, if there are pairs."""
        self._check_pairs(paired)
        if not paired.empty:
            say(words(paired, **options))

    def account(self, paired: Paired) -> None:
        """Say how many pairs of `paired` count, and list each excluded pair with its reason."""
        self._check_pairs(paired)
        say(captions.describe_exclusions(paired))

    def show_figure(self, name: str, figure: Figure, caption: str = "", records: Iterable[str] = ()) -> None:
        """Show and save a figure of the notebook's own, as `Page.show_figure` does."""
        self.check_current()
        self.page.show_figure(name, figure, caption, records)

    def show_table(
        self, name: str, table: pd.DataFrame, caption: str = "", records: Iterable[str] = ()
    ) -> None:
        """Show and save a table of the notebook's own, as `Page.show_table` does."""
        self.check_current()
        self.page.show_table(name, table, caption, records)

    def claims(self, checks: Mapping[str, Any] | None = None) -> pd.DataFrame:
        """Return a row per claim about the selected studies, and per claim of the theory's `checks`.

        Runs with overrides or a code variant get no verdict.
        """
        is_modified = bool(self.selection.parameters.overrides or self.selection.variant)
        return claims.scorecard(self.studies, self.scale, is_modified, checks)

    def scorecard(self, card: pd.DataFrame | None = None, drawn: bool = False) -> None:
        """Show and save `card`, by default the result of `claims()`: as a figure if `drawn`, else a table."""
        card = self.claims() if card is None else card
        records = self.selection.get_entries()
        caption = f"{captions.describe_scale(self.selection)} · {format_count(len(records), 'run')}"
        if drawn:
            self.show_figure("forest", claims.plot_scorecard(card), caption, records)
        else:
            self.show_table("scorecard", card.drop(columns=["topic", "side"]), caption, records)

    def show_main_claims(self, card: pd.DataFrame) -> None:
        """Show and save the main claims of `card`, each at the largest scale that has runs.

        With default parameters, the runs of the other scale that gives evidence are considered too.
        """
        cards = [card]
        records = set(self.selection.get_entries())
        if self.scale in claims.EVIDENCE_SCALES and not self.selection.changes:
            (other_scale,) = set(claims.EVIDENCE_SCALES) - {self.scale}
            studies = claims.load_claim_runs(self.workspace, other_scale)
            cards.append(claims.scorecard(studies, other_scale))
            records |= {entry.name for runs in studies.values() for entry in runs.found.values()}
        caption = "Each claim at the largest scale that has runs"
        self.show_figure("main", overview.plot_main_claims(pd.concat(cards)), caption, records)

    def show_required_pairs(self) -> None:
        """Show and save the sample size that would decide each claim, with its cost at `paper` scale."""
        studies = claims.load_claim_runs(self.workspace, "paper")
        records = {entry.name for runs in studies.values() for entry in runs.found.values()}
        self.show_table("required-pairs", overview.tabulate_required_pairs(studies), records=records)

    def _check_pairs(self, paired: Paired) -> None:
        self.check_current()
        if paired.table.attrs.get(SELECTION_ATTRIBUTE, self._selection_key) != self._selection_key:
            raise S2LError("These pairs were computed with other parameters. Run the cells above again.")

    def _show_pairs(
        self,
        show: Callable[..., None],
        name: str,
        build: Callable[..., Any],
        paired: Paired,
        options: Mapping[str, Any],
    ) -> None:
        self._check_pairs(paired)
        if paired.empty:
            self.page.remove(name)
            say(captions.describe_absence(name, paired))
        else:
            caption = captions.format_caption(self.selection, paired)
            show(name, build(paired, **options), caption, set(paired.get_curves()["record"]))


class Notebook(Report):
    """Selects a notebook's runs from its parameters, and trains the missing ones if `train` allows it.

    Args:
        name: the notebook's name.
        namespace: the notebook's `globals()`, after its parameters cell.
        study: a key of `STUDIES`, or None for every study that a claim rests on.
    """

    def __init__(self, name: str, namespace: Mapping[str, Any], study: str | None = None) -> None:
        with invalidate_on_error(namespace, Report):
            selection = RunSelection(read_parameters(namespace), study, namespace)
            if not study and (selection.parameters.arms or selection.baseline != "base"):
                say("Each claim names its own arms, so `arms` and `baseline` have no effect here.")
            if selection.is_training:
                parameters = selection.parameters
                arms = parameters.arms if study else {}
                save_arms(selection.workspace, arms, selection.groups, parameters.scale, parameters.overrides)
                train_with_live_curves(selection.list_groups(), selection.workspace)
            super().__init__(name, selection)
