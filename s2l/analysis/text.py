"""Numbers and tables as text. A user's labels are escaped for CSV, LaTeX, Markdown and figures.

Formatting is done here and not by pandas, whose output changes between versions.
"""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import pandas as pd

MISSING = "–"
SIGNIFICANT_DIGITS = 3
ROUNDING_ERROR = 1e-12  # smaller magnitudes differ between machines
FIXED_POINT_EXPONENTS = range(-5, 12)
_CSV_SUFFIXES = {"matches": "count"}  # a tuple cannot have a field named `count`
_LATEX_ESCAPES = str.maketrans(
    {character: rf"\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"[": "{[}", "]": "{]}", "*": "{*}", "–": "--", "§": r"\S{}"}
    | {character: f"${character}$" for character in "<>|"}
    | {"Δ": r"$\Delta$", "γ": r"$\gamma$", "λ": r"$\lambda$", "η": r"$\eta$", "−": "$-$"}
    | {"±": r"$\pm$", "×": r"$\times$", "·": r"$\cdot$", "÷": r"$\div$"}
)


def format_number(value: float, signed: bool = False) -> str:
    """Return `value` with three significant digits or all its integer digits. `signed` adds a plus sign.

    A magnitude just below 1, such as 0.9995, gets up to six digits so that it does not read as 1.
    """
    if not math.isfinite(value):
        return MISSING
    if abs(value) < ROUNDING_ERROR:
        return "0"
    sign = "+" if signed else ""
    rounded = abs(float(f"{value:.{SIGNIFICANT_DIGITS}g}"))
    if rounded == 1 and round(abs(value), 6) < 1:
        return f"{value:{sign}g}"
    exponent = math.floor(math.log10(rounded))
    if exponent not in FIXED_POINT_EXPONENTS:
        return f"{value:{sign}.{SIGNIFICANT_DIGITS - 1}e}"
    return f"{value:{sign},.{max(0, SIGNIFICANT_DIGITS - 1 - exponent)}f}"


def format_discount(discount: float) -> str:
    """Return `discount` without visible rounding, since the horizon depends on its distance from 1."""
    return f"{discount:.10g}"


def use_minus_sign(text: str) -> str:
    """Replace each hyphen in `text` that is a number's sign by a minus sign."""
    return re.sub(r"(?<![\w-])-(?=[\d.])", "−", text)


def format_list(names: Iterable[str], max_count: int = 8) -> str:
    """Join the first `max_count` of `names` with commas, and count the rest."""
    names = list(names)
    text = ", ".join(names[:max_count])
    return f"{text} and {len(names) - max_count:,} more" if len(names) > max_count else text


# A named tuple in a table is displayed as one cell, and exported to CSV as a column per field.
class Interval(NamedTuple):
    """The interval of a difference, displayed with signs."""

    low: float
    high: float

    def __str__(self) -> str:
        return self._format_bounds(signed=True)

    def _format_bounds(self, signed: bool) -> str:
        if math.isnan(self.low):
            return MISSING
        return f"[{format_number(self.low, signed)}, {format_number(self.high, signed)}]"


class UnsignedInterval(Interval):
    """The interval of a score, displayed without plus signs."""

    def __str__(self) -> str:
        return self._format_bounds(signed=False)


class Tally(NamedTuple):
    """A count out of a total."""

    matches: int
    total: int

    def __str__(self) -> str:
        return f"{self.matches:,} of {self.total:,}" if self.total else MISSING


def escape_markdown(text: str) -> str:
    """Escape `text` with HTML entities: notebooks parse mathematics before they parse backslashes."""
    markup = r"[&<>|\\`*]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[])"
    return re.sub(markup, lambda match: f"&#{ord(match[0])};", text).replace("$", "<span>&#36;</span>")


def escape_figure_text(text: object) -> str:
    """Return `text` on one line, escaped so that Matplotlib does not parse it as mathematics."""
    return " ".join(str(text).split()).replace("$", r"\$")


def escape_latex(text: str) -> str:
    """Escape the special characters of `text`, and convert its mathematical symbols to macros."""
    return use_minus_sign(text).translate(_LATEX_ESCAPES)


def escape_csv(value: Any) -> str:
    """Return `value` as a CSV field: ten digits of a float, and an apostrophe before a formula's prefix."""
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.10g}"
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else str(value)


def to_markdown(frame: pd.DataFrame) -> str:
    """Return `frame` as a Markdown table. Columns with Δ in their name show plus signs."""
    header, *rows = _format_rows(frame, escape_markdown)
    alignments = [":--" if is_text else "--:" for is_text in _detect_text_columns(frame)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, alignments, *rows])


def to_latex(frame: pd.DataFrame, note: str = "") -> str:
    """Return `frame` as a `tabular` for the booktabs package, with `note` as its last line."""
    header, *rows = (" & ".join(row) + r" \\" for row in _format_rows(frame, escape_latex))
    columns = "".join("l" if is_text else "r" for is_text in _detect_text_columns(frame))
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    if note:
        note = escape_latex(" ".join(note.split()))
        lines.append(rf"\multicolumn{{{len(columns)}}}{{l}}{{\footnotesize {note}}} \\")
    return "\n".join([*lines, r"\end{tabular}", ""])


def to_csv(frame: pd.DataFrame) -> str:
    """Return `frame` as CSV, with a column for each field of a named tuple."""
    columns: list[list[Any]] = []
    for name, column in frame.astype(object).items():
        fields = next((value._fields for value in column if hasattr(value, "_fields")), ())
        if not fields:
            columns.append([name, *column])
        for field in fields:
            header = f"{name} {_CSV_SUFFIXES.get(field, field.replace('_', ' '))}"
            columns.append([header, *(getattr(value, field, math.nan) for value in column)])
    file = io.StringIO()
    rows = (map(escape_csv, row) for row in zip(*columns, strict=True))
    csv.writer(file, lineterminator="\n").writerows(rows)
    return file.getvalue()


def _format_cell(value: Any, column_name: str) -> str:
    if isinstance(value, float):
        return format_discount(value) if column_name == "γ" else format_number(value, "Δ" in column_name)
    return f"{value:,}" if type(value) is int and column_name != "seed" else str(value)


def _format_rows(frame: pd.DataFrame, escape: Callable[[str], str]) -> list[list[str]]:
    header = list(map(str, frame.columns))
    rows = [list(map(_format_cell, row, header)) for row in frame.astype(object).itertuples(index=False)]
    return [[escape(" ".join(cell.split())) for cell in row] for row in [header, *rows]]


def _detect_text_columns(frame: pd.DataFrame) -> list[bool]:
    return [any(isinstance(value, str) for value in column) for _, column in frame.items()]
