"""The tables, plots and sections of a report, and their export as CSV, LaTeX, SVG and PDF."""

import io
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import pandas as pd
from matplotlib.figure import Figure

from affectnet.io.tables.cells import escape_formulas
from affectnet.report.formatting import POOLED_TEST_DEFINITION, POOLED_TEST_TITLE, format_cell

_LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",
        "*": "{*}",
        "\n": " ",
        "±": r"$\pm$",
        "−": "$-$",
        "α": r"$\alpha$",
        "κ": r"$\kappa$",
        "†": r"$\dagger$",
    }
)
INTERVAL_COLUMNS = {"low": "low", "high": "high"}

# The display titles of the score columns of statistics/summary.csv.
SCORE_COLUMNS = {
    "val_mean": "validation",
    "val_sd": "validation SD",
    "test_mean": "test",
    "test_sd": "test SD",
    "test_all": POOLED_TEST_TITLE,
    **INTERVAL_COLUMNS,
    "rater_sd": "SD over raters",
}
SCORE_LEGEND = f"Validation and test: mean ± SD over folds. {POOLED_TEST_DEFINITION}"


def escape_latex(text: str) -> str:
    r"""Escape ``text`` so that LaTeX typesets it literally.

    >>> print(escape_latex(r"\input{a_b} 5%"))
    \textbackslash{}input\{a\_b\} 5\%
    """
    return text.translate(_LATEX_ESCAPES)


def select_columns(table: pd.DataFrame, titles: Mapping[str, str]) -> pd.DataFrame:
    """Return the columns that ``titles`` maps, renamed and in its order. Columns that ``table`` lacks are skipped."""
    return table[[name for name in titles if name in table]].rename(columns=titles)


def _merge_columns(cells: pd.DataFrame, first: str, second: str, separator: str) -> None:
    """Append the non-empty cells of column ``second`` to column ``first``, and drop ``second``, in place."""
    cells[first] += cells.pop(second).map(lambda text: separator + text if text else "")


@dataclass
class Table:
    """A table of a report.

    Args:
        title: The caption, from which the file names derive.
        frame: The values, exported unformatted as CSV. For display, a column ``X SD`` is merged into ``X``, and the
            pairs ``low``/``high`` and ``X, low``/``X, high`` are merged into intervals.
        note: Text below the caption.
        collapsed: Whether the page initially hides the rows.
    """

    title: str
    frame: pd.DataFrame
    note: str = ""
    collapsed: bool = False

    @cached_property
    def formatted(self) -> pd.DataFrame:
        """The cells as display text, without the empty columns."""
        cells = self.frame.astype(object).map(format_cell)
        interval_titles = {}
        for name in self.frame.columns:
            if name.endswith(" SD") and name.removesuffix(" SD") in cells:
                _merge_columns(cells, name.removesuffix(" SD"), name, " ± ")
            elif name == "low" and "high" in cells:
                _merge_columns(cells, "low", "high", " to ")
                interval_titles[name] = "95% CI"
            elif name.endswith(", low"):
                quantity = name.removesuffix(", low")
                _merge_columns(cells, name, f"{quantity}, high", " to ")
                interval_titles[name] = f"{quantity}, 95% CI"
            elif name in {"features", "this", "minus"}:
                # The spaces let a long feature combination wrap.
                cells[name] = cells[name].str.replace("+", " + ")
            elif name == "p (Holm)":
                cells[name] = cells[name].replace("0.000", "< 0.001")
        return cells.loc[:, (cells != "").any()].rename(columns=interval_titles)

    @cached_property
    def is_numeric(self) -> list[bool]:
        """For each column of ``formatted``, whether it holds numbers and is therefore aligned right."""
        return [name not in self.frame or pd.api.types.is_numeric_dtype(self.frame[name]) for name in self.formatted]

    def to_latex(self) -> str:
        header, *body = (
            " & ".join(map(escape_latex, row)) + r" \\" for row in (self.formatted.columns, *self.formatted.to_numpy())
        )
        alignment = "".join("r" if is_numeric else "l" for is_numeric in self.is_numeric)
        lines = [
            r"% Needs \usepackage{booktabs}.",
            rf"\begin{{tabular}}{{{alignment}}}",
            r"\toprule",
            header,
            r"\midrule",
            *body,
            r"\bottomrule",
            r"\end{tabular}",
        ]
        return "\n".join(lines) + "\n"

    def export_files(self) -> dict[str, bytes]:
        """Return the contents of the downloadable files by file extension."""
        return {"csv": escape_formulas(self.frame).to_csv(index=False).encode(), "tex": self.to_latex().encode()}


@dataclass
class Plot:
    """A figure of a report, with its caption and a note below it."""

    title: str
    figure: Figure
    note: str = ""

    @cached_property
    def svg(self) -> bytes:
        return self._render("svg", timestamp_key="Date")

    @cached_property
    def pdf(self) -> bytes:
        return self._render("pdf", timestamp_key="CreationDate")

    def export_files(self) -> dict[str, bytes]:
        """Return the contents of the downloadable files by file extension."""
        return {"svg": self.svg}

    def _render(self, file_format: str, timestamp_key: str) -> bytes:
        """Render the figure without a timestamp, so that the output is reproducible."""
        with io.BytesIO() as buffer, warnings.catch_warnings():
            # Glyphs that matplotlib's fonts lack are drawn by the browser.
            warnings.filterwarnings("ignore", "Glyph|constrained_layout")
            self.figure.savefig(buffer, format=file_format, metadata={timestamp_key: None})
            return buffer.getvalue()


type Block = Table | Plot | str


@dataclass
class Section:
    """A section of a report. Its ``summary`` and ``summary_tables`` are shown at the top of the page."""

    title: str
    blocks: list[Block]
    summary: str = ""
    summary_tables: list[Table] = field(default_factory=list)
