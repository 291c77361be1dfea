"""Shows a notebook's text, figures and tables, and chooses the directory that each is saved in."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence

import matplotlib
import numpy as np
import pandas as pd
from IPython.display import Image, Markdown, display
from matplotlib.figure import Figure

from s2l.analysis import style
from s2l.analysis.text import escape_markdown, to_csv, to_latex, to_markdown
from s2l.config.code_identity import check_sources_unchanged, get_code_variant
from s2l.config.presets import S2L4_DISCOUNTS, SCALES, Settings
from s2l.notebook.manifest import FigureDirectory, ManifestEntry, format_json
from s2l.parameters import ParameterDependent
from s2l.records.workspace import Workspace
from s2l.utils.files import PROJECT_DIRECTORY, hash_bytes

MAX_VISIBLE_ROWS = 24  # a longer table is collapsed
SCREEN_DPI = 95
CUSTOM_DIRECTORY = "custom"
# The variables, other than parameters, that a notebook invites the reader to edit, with their defaults.
EDITABLE_VALUES: dict[str, Settings] = {
    "01_method": {"discounts": S2L4_DISCOUNTS},
    "04_theory": {"discounts": S2L4_DISCOUNTS, "trace": 0.65, "steps": 32},
}
# The output metadata in which `s2l reproduce` finds a notebook's notes.
NOTES_KEY = "s2l_notes"
# The environment variable that `s2l reproduce` sets in its kernels.
REPRODUCE_VARIABLE = "S2L_REPRODUCE"


def say(markdown: str) -> None:
    """Show `markdown` below the current cell."""
    display(Markdown(markdown))


def format_table(table: pd.DataFrame) -> str:
    """Return `table` as Markdown, collapsed if it has more than `MAX_VISIBLE_ROWS` rows."""
    if len(table) <= MAX_VISIBLE_ROWS:
        return to_markdown(table)
    return f"<details><summary>Show {len(table):,} rows</summary>\n\n{to_markdown(table)}\n\n</details>"


class Page(ParameterDependent):
    """Shows figures and tables, and saves them with a manifest. A notebook without runs needs only this.

    Args:
        name: the notebook's name, which starts each file name.
        workspace: the workspace whose `figures/` receives the files.
        directory: the subdirectory for default output. With `changes`, edited `EDITABLE_VALUES` or a code
            variant, the files go to `figures/custom/` instead.
        changes: the parameters that differ from the notebook's defaults.
        notes: sentences to show now and in every caption. By default they name any code variant.
    """

    def __init__(
        self,
        name: str,
        workspace: Workspace,
        directory: str = "analytic",
        changes: Settings | None = None,
        notes: Sequence[str] | None = None,
    ) -> None:
        check_sources_unchanged()
        self.name = name
        self.workspace = workspace
        self.directory = directory
        self.changes = changes or {}
        self.variant = get_code_variant()
        variant_notes = [f"Variant: {self.variant}."] if self.variant else []
        self.notes = variant_notes if notes is None else list(notes)
        # The calling notebook's variables, read at each save: it defines its editable values after the page.
        self._namespace = sys._getframe(1).f_globals
        matplotlib.rcParams.update(style.STYLE)  # for the figures that the notebook draws itself
        if self.notes:
            self._show_notes(self.notes)

    def show_figure(self, name: str, figure: Figure, caption: str = "", records: Iterable[str] = ()) -> None:
        """Show `figure`, and save it as PNG and PDF.

        Args:
            name: the end of the file names, unique within the notebook.
            figure: the figure.
            caption: a line to print in the image. The page's changes and notes follow it.
            records: the records that it was drawn from, by their paths relative to data/runs.
        """
        self.check_current()
        contents = style.render_figure(figure, self._extend_caption(caption))
        self._save(name, contents, records)
        display(Image(contents["png"], width=round(SCREEN_DPI * figure.get_figwidth())))

    def show_animation(
        self, name: str, render: Callable[[str], bytes], caption: str = "", records: Iterable[str] = ()
    ) -> None:
        """Show and save the GIF that `render(caption)` returns. Other arguments are as in `show_figure`."""
        self.check_current()
        gif = render(self._extend_caption(caption))
        self._save(name, {"gif": gif}, records)
        display(Image(gif, format="gif", width=round(SCREEN_DPI * style.FIGURE_WIDTH)))

    def show_table(
        self, name: str, table: pd.DataFrame, caption: str = "", records: Iterable[str] = ()
    ) -> None:
        """Show `table`, and save it as CSV and LaTeX. The other arguments are as in `show_figure`."""
        self.check_current()
        caption = self._extend_caption(caption)
        self._save(name, {"csv": to_csv(table).encode(), "tex": to_latex(table, caption).encode()}, records)
        markdown = format_table(table)
        say(f"{markdown}\n\n<sub>{escape_markdown(caption)}</sub>" if caption else markdown)

    def remove(self, name: str) -> None:
        """Delete the figure or table `name`, if it was saved with the current parameters."""
        directory, stem = self._get_output_location(name, self._is_custom())
        directory.remove_entries(lambda saved_stem, _: saved_stem == stem)

    def _show_notes(self, notes: list[str]) -> None:
        display(Markdown(escape_markdown(" ".join(notes))), metadata={NOTES_KEY: notes})

    def _get_changes(self) -> Settings:
        changes = dict(self.changes)
        for name, default in EDITABLE_VALUES.get(self.name, {}).items():
            value = np.asarray(self._namespace.get(name, default))
            if not np.array_equal(value, default):
                changes[name] = value.tolist()
        return changes

    def _get_parameters(self) -> Settings:
        scale = {"scale": self.directory} if self.directory in SCALES else {}
        variant = {"variant": self.variant} if self.variant else {}
        return scale | self._get_changes() | variant

    def _is_custom(self) -> bool:
        return bool(self.variant or self._get_changes())

    def _extend_caption(self, caption: str) -> str:
        parts = [caption, *self.notes]
        if changes := self._get_changes():
            assignments = (f"{name}={format_json(value)}" for name, value in changes.items())
            parts.append(f"changed: {', '.join(assignments)}")
        return " · ".join(filter(None, parts))

    def _get_output_location(self, name: str, is_custom: bool) -> tuple[FigureDirectory, str]:
        stem = f"{self.name}-{name}"
        if not is_custom:
            return FigureDirectory(self.workspace, self.directory), stem
        parameter_hash = hash_bytes(format_json(self._get_parameters()).encode())
        return FigureDirectory(self.workspace, CUSTOM_DIRECTORY), f"{stem}-{parameter_hash}"

    def _save(self, name: str, contents: Mapping[str, bytes], records: Iterable[str]) -> None:
        record_names = sorted(records)

        def make_entry(stem: str) -> ManifestEntry:
            files = [f"{stem}.{extension}" for extension in contents]
            parameters = self._get_parameters()
            return ManifestEntry(files=files, notebook=self.name, parameters=parameters, records=record_names)

        directory, stem = self._get_output_location(name, self._is_custom())
        # Equal records and parameters give other bytes if a cell was edited, as to try another network.
        if (
            not self._is_custom()
            and directory.conflicts_with(stem, make_entry(stem), contents.values())
            and not self._may_overwrite()
        ):
            directory, stem = self._get_output_location(name, is_custom=True)
            self._show_notes([f"{name} differs from the tracked version, so it is saved in figures/custom."])
        directory.save(stem, make_entry(stem), contents.values())

    def _may_overwrite(self) -> bool:
        """In a git checkout, only `s2l reproduce` of the committed notebook may redraw its output."""
        source = f"notebooks/{self.name}.py"
        if not ((self.workspace.root / ".git").exists() and (PROJECT_DIRECTORY / source).exists()):
            return True
        if not os.environ.get(REPRODUCE_VARIABLE):
            return False
        command = ["git", "diff", "--quiet", "HEAD", "--", source]
        return subprocess.run(command, cwd=self.workspace.root, capture_output=True).returncode == 0
