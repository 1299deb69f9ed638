"""Tables as LaTeX: a whole document, or floats to \\input into a paper."""

import re
from collections import Counter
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
    blocks = []
    for table in tables:
        blocks += [rf"\subsection*{{{escaping.latex(table.title)}}}", escaping.latex(table.full_caption)]
        blocks += (
            f"\\begin{{center}}\n{_tabular(table, rows, shaded=True)}\n\\end{{center}}" for rows in _pages(table)
        )
        blocks += map(_note, table.notes)
    return _PREAMBLE + "\n" + "\n\n".join([*blocks, *map(escaping.latex, notes)]) + "\n\n\\end{document}\n"


def as_booktabs(tables: Sequence[Table], notes: Sequence[str]) -> str:
    """It needs only booktabs. Where the paper loads graphicx, a wide table shrinks to fit."""
    blocks, labels = [r"% For \input. Needs \usepackage{booktabs}, and graphicx to fit wide tables."], Counter[str]()
    for table in tables:
        name = "-".join(re.findall("[a-z0-9]+", table.title.lower()))
        for page, rows in enumerate(pages := _pages(table), start=1):
            labels[name] += 1
            title = escaping.latex(table.title)
            caption = escaping.latex(table.full_caption) if page == 1 else "Continued."
            own_notes = [*table.notes, *notes] if page == len(pages) else []
            lines = [
                r"\begin{table}[htbp]",
                r"\providecommand{\resizebox}[3]{#3}",
                rf"\caption[{{{title}}}]{{{title}. {caption}}}",
                rf"\label{{tab:{name}{f'-{labels[name]}' * (labels[name] > 1)}}}",
                rf"\smallskip{{\centering{_tabular(table, rows, shaded=False)}\par}}\smallskip",
                *map(_note, own_notes),
                r"\end{table}",
            ]
            blocks.append("\n".join(lines))
    return "\n\n".join(blocks) + "\n"


def _pages(table: Table) -> list[list[list[Entry]]]:
    return [table.rows[start : start + _ROWS_PER_PAGE] for start in range(0, len(table.rows) or 1, _ROWS_PER_PAGE)]


def _note(text: str) -> str:
    return rf"{{\footnotesize {escaping.latex(text)}\par}}"


def _tabular(table: Table, rows: Sequence[Sequence[Entry]], shaded: bool) -> str:
    def cell(entry: Entry, is_figure: bool) -> str:
        text = escaping.latex(str(entry))
        text = re.sub(r"-(?=\d)", "$-$", text) if is_figure else text
        # The braces keep a leading [ or * from being read as part of the line break before it.
        return r"\cellcolor{green!20}" * (shaded and bool(entry.mark)) + r"\textbf" * entry.bold + f"{{{text}}}"

    columns = "l" * table.label_columns + "c" * (len(table.header) - table.label_columns)
    return "\n".join(
        [
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{columns}}}",
            r"\toprule",
            " & ".join(rf"\textbf{{{escaping.latex(name)}}}" for name in table.header) + r" \\",
            r"\midrule",
            *(" & ".join(cell(e, kind == "c") for e, kind in zip(row, columns, strict=True)) + r" \\" for row in rows),
            r"\bottomrule",
            r"\end{tabular}}",
        ]
    )
