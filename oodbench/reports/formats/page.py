"""The HTML report: one file, with no script and nothing to fetch."""

import base64
from collections.abc import Iterable, Sequence
from html import escape

from oodbench.reports.figures.plots import Plot
from oodbench.reports.tables.table import Table

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1e21; background: white }
body { max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
h2 { border-bottom: 1px solid #d0d4da; margin-top: 2.5rem }
h3, summary { font-size: 1rem; font-weight: 600; margin: 1.6rem 0 .2rem }
summary { cursor: pointer; margin-top: .6rem }
p, figcaption { color: #50555c; font-size: .875rem; margin: .3rem 0; max-width: 56rem }
nav a { margin-right: 1rem }
.scroll { overflow-x: auto }
table { border-collapse: collapse; margin: .6rem 0; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .8rem; text-align: left; white-space: nowrap; border-bottom: 1px solid #e6e8ec }
th { border-bottom: 2px solid #50555c }
.gain { background: #dcf5df }
.clear { font-weight: 700 }
figure { margin: 0 }
img { max-width: 100%; height: auto }
"""
_MARK_CLASSES = {"": "", "↑": ' class="gain"', "⇑": ' class="gain clear"'}


def as_html(
    name: str, tables: Sequence[Table], details: Sequence[Table], plots: Iterable[Plot], notes: Sequence[str]
) -> str:
    sections = {
        "Tables": [f"<h3>{escape(table.title)}</h3>{_table(table)}" for table in tables],
        "Figures": [_figure(plot) for plot in plots],
        "Details": [f"<details><summary>{escape(table.title)}</summary>{_table(table)}</details>" for table in details],
    }
    sections = {heading: parts for heading, parts in sections.items() if parts}
    return "\n".join(
        [
            '<!doctype html><html lang="en"><head><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{escape(name)}: oodbench report</title><style>{_STYLE}</style></head><body>",
            f"<h1>{escape(name)}</h1>",
            "<nav>" + "".join(f'<a href="#{heading}">{heading}</a>' for heading in sections) + "</nav>",
            *map(_paragraph, notes),
            *(part for heading, parts in sections.items() for part in [f'<h2 id="{heading}">{heading}</h2>', *parts]),
            "</body></html>\n",
        ]
    )


def _paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def _table(table: Table) -> str:
    head = "".join(f'<th scope="col">{escape(name)}</th>' for name in table.header)
    rows = ("".join(f"<td{_MARK_CLASSES[entry.mark]}>{escape(str(entry))}</td>" for entry in row) for row in table.rows)
    body = "\n".join(f"<tr>{row}</tr>" for row in rows)
    grid = f'<div class="scroll"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'
    return _paragraph(table.caption) + grid + "".join(map(_paragraph, table.notes))


def _figure(plot: Plot) -> str:
    data = base64.b64encode(plot.rendered("png")).decode()
    width = round(100 * plot.figure.get_figwidth())
    image = f'<img alt="{escape(plot.title)}" width="{width}" src="data:image/png;base64,{data}">'
    return f"<h3>{escape(plot.title)}</h3><figure><figcaption>{escape(plot.caption)}</figcaption>{image}</figure>"
