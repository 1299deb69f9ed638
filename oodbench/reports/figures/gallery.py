"""Which figures a report has."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import matplotlib

from oodbench.reports.figures import selection_plots
from oodbench.reports.figures.chart_plots import cell_plots
from oodbench.reports.figures.dsi_plots import dsi_plots
from oodbench.reports.figures.plots import STYLE, Plot
from oodbench.reports.figures.posthoc_plots import gain_plot
from oodbench.reports.sheets import Sheet
from oodbench.reports.view import View


def all_plots(views: Sequence[View], root: Path, pictures: bool, with_cells: bool = True) -> Iterator[Plot]:
    """Made one at a time, as a large sweep's would not fit in memory together."""
    plots = _plots(views, root, pictures, with_cells)
    while True:
        with matplotlib.rc_context(STYLE):  # Left before each yield, so that it styles none of the caller's figures.
            plot = next(plots, None)
        if plot is None:
            return
        yield plot


def _plots(views: Sequence[View], root: Path, pictures: bool, with_cells: bool) -> Iterator[Plot]:
    firsts: dict[Sheet, View] = {}
    for view in views:
        firsts.setdefault(view.sheet, view)
        yield from gain_plot(view)
    for sheet, view in firsts.items():
        yield from dsi_plots(sheet, view.rule, root, pictures)
        if sheet.has_targets and not sheet.corruption:
            yield from selection_plots.selection_scatter(sheet)
            yield from selection_plots.expansion_plot(sheet, root)
            yield from selection_plots.learning_curves(sheet, view.rule)
        if with_cells:
            yield from cell_plots(view, root)
