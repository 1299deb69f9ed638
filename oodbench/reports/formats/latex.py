"""Tables as a LaTeX document."""

from collections.abc import Sequence

from oodbench.reports.formats import escaping
from oodbench.reports.tables.table import Entry, Table

_ROWS_PER_PAGE = 36
_PREAMBLE = r"""\documentclass{article}
\usepackage[margin=2cm]{geometry}
\usepackage[table]{xcolor}
\usepackage{booktabs}
\usepackage{graphicx}
\setlength{\parindent}{0pt}
\begin{document}
"""


def as_latex(tables: Sequence[Table], notes: Sequence[str]) -> str:
    """A whole document. Each tabular can be copied into a paper that loads the same packages."""
    blocks = []
    for table in tables:
        blocks += [rf"\subsection*{{{escaping.latex(table.title)}}}", escaping.latex(table.caption)]
        for start in range(0, len(table.rows), _ROWS_PER_PAGE):
            blocks.append(_tabular(table, table.rows[start : start + _ROWS_PER_PAGE]))
        blocks += (rf"{{\footnotesize {escaping.latex(note)}\par}}" for note in table.notes)
    return _PREAMBLE + "\n" + "\n\n".join([*blocks, *map(escaping.latex, notes)]) + "\n\n\\end{document}\n"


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
