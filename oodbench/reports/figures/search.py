"""Each searched hyperparameter against the score by which a rule ranks a row's draws."""

import math
from collections import defaultdict
from typing import Any

from oodbench.reports.figures.charts import GREY, Chart, Panels, Pen, Series, spans_decades
from oodbench.reports.view import View
from oodbench.results.metrics import METRICS
from oodbench.results.rules import RULES, best_of_each_run

Point = tuple[dict[str, Any], float]
"""A draw's hyperparameters and score."""


def search_charts(view: View, row: str) -> Panels | None:
    sheet, metric = view.sheet, METRICS[view.sheet.rule_settings[row].metric]
    if sheet.corruption and RULES[view.rule].tunes_on == "test_out":  # That score is of the clean test domain.
        return None
    points: dict[Pen, list[Point]] = defaultdict(list)
    legend, has_colours = {}, len(sheet.columns) <= GREY
    for number, column in enumerate(sheet.columns):
        colour = number * has_colours
        for outcome in sheet.cell(view.rule, row, None, column).outcomes.values():
            legend[sheet.label(column) if has_colours else "a draw, in any column"] = Pen(colour, "points")
            for draw in best_of_each_run(outcome.group.candidates(view.rule)):
                point = draw.run.hparams, metric.sign * metric.scale * draw.score
                points[Pen(colour, "points")].append(point)
                if draw.run is outcome.pick.run:
                    points[Pen(colour, "halos")].append(point)
    drawn = [hparams for own in points.values() for hparams, _ in own]
    names = dict.fromkeys(name for hparams in drawn for name in hparams)
    varying = [name for name in names if any(hparams.get(name) != drawn[0].get(name) for hparams in drawn)]
    charts = [_chart(name, "score" + ", %" * metric.percent, points) for name in varying]
    return Panels(charts, legend | {"picked": Pen(GREY, "halos")}) if charts else None


def _chart(name: str, y_label: str, points: dict[Pen, list[Point]]) -> Chart:
    values: list[Any] = [hparams.get(name) for own in points.values() for hparams, _ in own]
    is_numeric = all(type(value) in (int, float) and math.isfinite(value) for value in values)
    names = [] if is_numeric else sorted(set(map(str, values)))
    non_zero = [value for value in values if value != 0]
    is_log = is_numeric and spans_decades(non_zero)
    # Weight decay, for one, is 0 by default and is searched over decades.
    zero = 10.0 ** (math.floor(math.log10(min(non_zero))) - 1) if is_log and 0 in values else None

    def place(value: Any) -> float:
        return (value or zero or 0) if is_numeric else names.index(str(value))

    series = [
        Series(pen, [place(hparams.get(name)) for hparams, _ in own], [score for _, score in own])
        for pen, own in points.items()
    ]
    return Chart(y_label, name, series, log_x=is_log, x_names=names, x_zero=zero)
