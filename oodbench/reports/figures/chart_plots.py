"""The cells' figures drawn with matplotlib, for files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from oodbench.reports.figures.cell_figures import captions, catalogue_of, cell_figures, line_figure
from oodbench.reports.figures.charts import PALETTE, Panels, Pen, shortened
from oodbench.reports.figures.errors import Confusion
from oodbench.reports.figures.plots import NAME_LENGTH, Plot, legend, panels, plain_log_ticks
from oodbench.reports.tables.captions import line_label
from oodbench.reports.view import View

_MARKERS: dict[str, dict[str, Any]] = {
    "points": {"markersize": 3},
    "halos": {"markersize": 7, "alpha": 0.4, "markeredgewidth": 0},
}


def cell_plots(view: View, root: Path) -> Iterator[Plot]:
    sheet, said, catalogue = view.sheet, captions(view), catalogue_of(root, view)

    def plot(place: str, kind: str, figure: Figure) -> Plot:
        # A saved file travels without its caption.
        reads_test = sheet.has_targets and kind in ("confusion matrix", "calibration")
        remark = f": {view.rule} selection" + ", test images" * reads_test
        figure.suptitle(shortened(place, 2 * NAME_LENGTH) + remark, fontsize="medium")
        return Plot(f"{sheet.title}: {kind}, {view.rule}, {place}", said[kind], figure)

    for line in view.lines:
        label = line_label(view, line)
        if search := line_figure(view, line):
            yield plot(label, "hyperparameters", _drawn(search))
        for column in sheet.columns:
            if found := cell_figures(view, line, column, catalogue):
                place = f"{label}, {sheet.label(column)}"
                if found.curves and found.curves.charts:
                    yield plot(place, "training curves", _drawn(found.curves))
                if found.confusion and found.calibration:
                    yield plot(place, "confusion matrix", _heat_map(found.confusion))
                    yield plot(place, "calibration", _drawn(found.calibration))


def _style(pen: Pen) -> dict[str, Any]:
    if pen.style in _MARKERS:
        return {"color": PALETTE[pen.colour], "linestyle": "none", "marker": "o", **_MARKERS[pen.style]}
    return {"color": PALETTE[pen.colour], "linestyle": pen.style, "linewidth": 1.2}


def _drawn(group: Panels) -> Figure:
    figure, every_axes = panels(len(group.charts))
    for axes, chart in zip(every_axes, group.charts, strict=True):
        for series in chart.series:
            lone = {"marker": "."} if len(series.x) == 1 else {}
            axes.plot(series.x, series.y, **lone | _style(series.pen))
        axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
        if chart.log_x:
            axes.set_xscale("log")
            plain_log_ticks(axes.xaxis, chart.x_zero)
        if chart.log_y:
            axes.set_yscale("log")
            plain_log_ticks(axes.yaxis)
        if chart.x_names:
            names = [shortened(name, NAME_LENGTH) for name in chart.x_names]
            axes.set_xticks(range(len(names)), names, rotation=30, ha="right")
    legend(figure, {name: Line2D([], [], **_style(pen)) for name, pen in group.legend.items()})
    return figure


def _heat_map(confusion: Confusion) -> Figure:
    height, width = confusion.counts.shape
    figure = Figure(figsize=(2.5 + 0.5 * width, 2 + 0.4 * height))
    axes, shares = figure.add_subplot(), confusion.shares
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for (row, column), count in np.ndenumerate(confusion.counts):
        axes.text(column, row, str(count), ha="center", va="center", color="w" if shares[row, column] > 0.6 else "k")
    true, predicted = ([shortened(name, NAME_LENGTH) for name in names] for names in confusion[:2])
    axes.set_xticks(range(width), predicted, rotation=45, ha="right")
    axes.set_yticks(range(height), true)
    axes.set(xlabel="predicted class", ylabel="true class")
    return figure
