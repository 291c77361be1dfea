import csv
import io

import pandas as pd
import pytest
from matplotlib.figure import Figure

from s2l.analysis import style
from s2l.analysis.text import (
    Interval,
    Tally,
    escape_figure_text,
    format_number,
    to_csv,
    to_latex,
    to_markdown,
)

TABLE = pd.DataFrame(
    {
        "=name": ["=1+1", "a_b%$", "-x|y\n\\input{z}"],
        "Δ": [-0.5, 1234.56, float("nan")],
        "95%": [Interval(-1.0, 2.0)] * 3,
        "ahead": [Tally(4, 5)] * 3,
    }
)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (0.049, "0.0490"),
        (39.09, "39.1"),
        (-12345.6, "-12,346"),
        (0.9995, "0.9995"),
        (1 - 1e-9, "1.00"),
        (1.0004, "1.00"),
        (-0.0, "0"),
        (3e-9, "3.00e-09"),
    ],
)
def test_format_number(value, text):
    assert format_number(value) == text


def test_csv_escapes_formulas_but_not_numbers():
    header, *rows = csv.reader(io.StringIO(to_csv(TABLE)))
    assert header == ["'=name", "Δ", "95% low", "95% high", "ahead count", "ahead total"]
    assert rows[0] == ["'=1+1", "-0.5", "-1", "2", "4", "5"]
    assert [row[:2] for row in rows[1:]] == [["a_b%$", "1234.56"], ["'-x|y\n\\input{z}", ""]]


def test_latex_escapes_every_special_character():
    lines = to_latex(TABLE, "50% of #1").splitlines()
    assert lines[2] == r"=name & $\Delta$ & 95\% & ahead \\"
    assert lines[4] == r"=1+1 & $-$0.500 & {[}$-$1.00, +2.00{]} & 4 of 5 \\"
    assert lines[5].startswith(r"a\_b\%\$ & +1,235 &")
    assert lines[6].startswith(r"-x$|$y \textbackslash{}input\{z\} & -- &")
    assert r"50\% of \#1" in lines[8]


def test_markdown_keeps_its_columns_and_shows_no_markup():
    lines = to_markdown(TABLE.assign(more=["<b>*x*</b>", "[a](b)", "_y_"])).splitlines()
    assert [line.count("|") for line in lines] == [6] * 5
    assert not any(markup in "".join(lines) for markup in ("<b>", "*", "](", "_y", "$", "\\"))


def test_figure_renders_invalid_mathtext_literally():
    figure = Figure(figsize=(3, 1))
    figure.suptitle(escape_figure_text(r"$\frac{$ a_b%$"))
    files = style.render_figure(figure, r"$\nonsense$")
    assert files["png"].startswith(b"\x89PNG")
    assert b"CreationDate" not in files["pdf"]
    assert style.render_figure(figure, "another caption")["png"] != files["png"]


def test_discount_column_is_not_rounded():
    assert to_markdown(pd.DataFrame({"γ": [0.9975]})).endswith("| 0.9975 |")
