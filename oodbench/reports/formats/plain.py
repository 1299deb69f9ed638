"""Tables as text, Markdown and LaTeX."""

import textwrap
from collections.abc import Sequence

from oodbench.reports.formats import escaping
from oodbench.reports.tables.table import Entry, Table

_TEXT_WIDTH = 110
_LATEX_ROWS_PER_PAGE = 36
_LATEX_PREAMBLE = r"""\documentclass{article}
\usepackage[margin=2cm]{geometry}
\usepackage[table]{xcolor}
\usepackage{booktabs}
\usepackage{graphicx}
\setlength{\parindent}{0pt}
\begin{document}
"""


def as_text(tables: Sequence[Table], notes: Sequence[str]) -> str:
    blocks = []
    for table in tables:
        grid = [[escaping.one_line(str(cell)) for cell in row] for row in table.rows]
        grid.insert(0, [escaping.one_line(name) for name in table.header])
        widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
        grid.insert(1, ["-" * width for width in widths])
        lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in grid]
        heading = [f"== {escaping.one_line(table.title)}", _wrapped(table.caption), ""]
        blocks.append("\n".join([*heading, *lines, *map(_wrapped, table.notes)]))
    return "\n\n".join([*blocks, *map(_wrapped, notes)]) + "\n"


def _wrapped(text: str) -> str:
    return textwrap.fill(escaping.one_line(text), _TEXT_WIDTH)


def as_markdown(tables: Sequence[Table], notes: Sequence[str]) -> str:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(cells)} |"

    def cell(entry: Entry) -> str:
        return f"**{escaping.markdown(str(entry))}**" if entry.mark == "⇑" else escaping.markdown(str(entry))

    blocks = []
    for table in tables:
        head = [line([escaping.markdown(name) for name in table.header]), line(["---"] * len(table.header))]
        grid = "\n".join([*head, *(line([cell(entry) for entry in row]) for row in table.rows)])
        blocks += [f"### {escaping.markdown(table.title)}", escaping.markdown(table.caption), grid]
        blocks += map(escaping.markdown, table.notes)
    return "\n\n".join([*blocks, *map(escaping.markdown, notes)]) + "\n"


def as_latex(tables: Sequence[Table], notes: Sequence[str]) -> str:
    """A whole document. Each tabular can be copied into a paper that loads the same packages."""
    blocks = []
    for table in tables:
        blocks += [rf"\subsection*{{{escaping.latex(table.title)}}}", escaping.latex(table.caption)]
        for start in range(0, len(table.rows), _LATEX_ROWS_PER_PAGE):
            blocks.append(_tabular(table, table.rows[start : start + _LATEX_ROWS_PER_PAGE]))
        blocks += (rf"{{\footnotesize {escaping.latex(note)}\par}}" for note in table.notes)
    return _LATEX_PREAMBLE + "\n" + "\n\n".join([*blocks, *map(escaping.latex, notes)]) + "\n\n\\end{document}\n"


def _tabular(table: Table, rows: Sequence[Sequence[Entry]]) -> str:
    def cell(entry: Entry) -> str:
        # The braces keep a leading [ or * from being read as part of the line break before it.
        text = ("\\textbf" if entry.mark == "⇑" else "") + f"{{{escaping.latex(str(entry))}}}"
        return rf"\cellcolor{{green!20}}{text}" if entry.mark else text

    columns = "l" * table.label_columns + "c" * (len(table.header) - table.label_columns)
    return "\n".join(
        [
            r"\begin{center}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{columns}}}",
            r"\toprule",
            " & ".join(rf"\textbf{{{escaping.latex(name)}}}" for name in table.header) + r" \\",
            r"\midrule",
            *(" & ".join(map(cell, row)) + r" \\" for row in rows),
            r"\bottomrule",
            r"\end{tabular}}",
            r"\end{center}",
        ]
    )
