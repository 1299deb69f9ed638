"""The HTML report: one file, with no script and nothing to fetch."""

import base64
from collections.abc import Iterable, Sequence

import jinja2

from oodbench.reports.figures.plots import Plot
from oodbench.reports.tables.table import Table


def as_html(
    name: str, tables: Sequence[Table], details: Sequence[Table], plots: Iterable[Plot], notes: Sequence[str]
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("oodbench.reports.formats"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    page = environment.get_template("report.html")
    return page.render(name=name, tables=tables, details=details, plots=list(plots), notes=notes)
