"""The HTML report: one file, with no script and nothing to fetch."""

import base64
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import jinja2

from oodbench.reports.figures import cell_figures, charts, svg
from oodbench.reports.figures.errors import Mistake
from oodbench.reports.figures.gallery import all_plots
from oodbench.reports.figures.thumbnails import Thumbnails
from oodbench.reports.tables.captions import line_label
from oodbench.reports.tables.table import Table
from oodbench.reports.view import View
from oodbench.results.catalogue import Catalogue
from oodbench.results.predictions import Unavailable

MAX_BYTES = 19_500_000
"""Once the page is this large, no more cells get figures."""
_PICTURE_BYTES = 1_875_000
"""Base64 makes them a third larger."""
_FEW_CELLS = 200
_LARGE_SIDE, _SMALL_SIDE = 96, 48


class Shown(NamedTuple):
    """A mistake, in words."""

    file: str
    label: str
    predicted: str
    confidence: float
    picture: bytes | None


class Section(NamedTuple):
    """The figures of one table's cells."""

    view: View
    lines: list[str]
    """As HTML."""
    n_left_out: int


def as_html(
    root: Path,
    views: Sequence[View],
    tables: Sequence[Table],
    details: Sequence[Table],
    notes: Sequence[str],
    pictures: bool = True,
) -> str:
    plots = [_parts().figure(plot) for plot in all_plots(views, root, pictures, with_cells=False)]
    values = {"name": root.resolve().name, "tables": tables, "details": details, "plots": plots, "notes": notes}
    page = _environment().get_template("report.html")
    room = MAX_BYTES - len(_encoded(page.render(**values, sections=[], pictures=pictures)))
    sections = _sections(views, root, pictures, room)
    return _encoded(page.render(**values, sections=sections, pictures=pictures)).decode()


def _encoded(text: str) -> bytes:
    """A file's name need not be valid Unicode."""
    return text.encode(errors="replace")


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("oodbench.reports.formats"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "base64": lambda data: base64.b64encode(data).decode(),
        "svg": svg.as_svg,
        "pen_class": svg.pen_class,
        "shortened": charts.shortened,
        "captions": cell_figures.captions,
    }
    environment.globals |= {"palette": charts.PALETTE, "zip": zip}
    return environment


@cache
def _parts() -> Any:
    return _environment().get_template("parts.html").module


def _sections(views: Sequence[View], root: Path, pictures: bool, room: int) -> list[Section]:
    """Every table's first rule is served before any second one, in case the room runs out."""
    distinct = list({(view.sheet, view.rule): view for view in views}.values())
    n_cells = sum(len(view.lines) * len(view.sheet.columns) for view in distinct)
    thumbnails = Thumbnails(_LARGE_SIDE if n_cells <= _FEW_CELLS else _SMALL_SIDE, _PICTURE_BYTES)
    turns, seen = [], Counter[Any]()
    for view in distinct:
        seen[view.sheet] += 1
        turns.append(seen[view.sheet])
    sections = {}
    for number in sorted(range(len(distinct)), key=turns.__getitem__):
        sections[number], room = _section(distinct[number], root, thumbnails if pictures else None, room)
    return [section for _, section in sorted(sections.items()) if section.lines or section.n_left_out]


def _section(view: View, root: Path, thumbnails: Thumbnails | None, room: int) -> tuple[Section, int]:
    """Also returns the room that is left."""
    catalogue, lines, n_left_out = cell_figures.catalogue_of(root, view), [], 0
    for line in view.lines:
        cells = []
        for column in view.sheet.columns:
            if room <= 0:
                n_left_out += bool(view.sheet.cell(view.rule, *line, column).outcomes)
            elif found := cell_figures.cell_figures(view, line, column, catalogue):
                shown, notes = _shown(found.mistakes, view, catalogue, thumbnails)
                cells.append(_parts().cell_figures(view.sheet.label(column), found, shown, notes))
                room -= len(_encoded(cells[-1]))
        if cells:
            lines.append(_parts().line_figures(line_label(view, line), cell_figures.line_figure(view, line), cells))
            room -= len(_encoded(lines[-1])) - sum(len(_encoded(cell)) for cell in cells)
    return Section(view, lines, n_left_out), room


def _shown(
    mistakes: Sequence[Mistake], view: View, catalogue: Catalogue | None, thumbnails: Thumbnails | None
) -> tuple[list[Shown], list[str]]:
    """With the reasons why pictures are missing."""
    if catalogue is None or thumbnails is None:
        return [], []
    shown, reasons = [], []
    for env, image, label, predicted, confidence in mistakes:
        try:
            picture = thumbnails.get(view.sheet.protocol, catalogue, env, image)
        except Unavailable as error:
            picture = None
            reasons.append(str(error))
        name = PurePath(catalogue.path(env, image)).name
        shown.append(Shown(name, catalogue.classes[label], catalogue.classes[predicted], confidence, picture))
    return shown, list(dict.fromkeys(reasons))
