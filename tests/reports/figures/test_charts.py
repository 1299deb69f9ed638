"""Curves and searches hold the records' numbers, and the SVG puts them where its ticks say."""

import json
import math
import re
from xml.etree import ElementTree

import numpy as np
import pytest

from oodbench.core import layout
from oodbench.reports import Report
from oodbench.reports.figures.cell_figures import cell_figures, line_figure
from oodbench.reports.figures.charts import Chart, Pen, Series
from oodbench.reports.figures.svg import HEIGHT, WIDTH, as_svg
from tests.reports.fake_runs import answers, write_predicted_run, write_run


def rewrite(run, change):
    path = run / layout.RESULTS
    path.write_text("".join(json.dumps(change(json.loads(line))) + "\n" for line in path.read_text().splitlines()))


def numbers(chart):
    return {series.pen.style: (list(series.x), pytest.approx(series.y, nan_ok=True)) for series in chart.series}


def test_curves_are_of_the_picked_run_with_all_that_it_logged(tmp_path):
    write_run(tmp_path, [0.1, 0.2, 0.3], [0.9, 0.9, 0.9])
    run = write_run(tmp_path, [0.5, 0.8, 0.7], [0.2, 0.3, 0.4], draw=1)
    logs = {"penalty": [None, 1, 2], "loss": [100, 1, 0.1], "risks_0": [1, 2, 3], "risks_1": [0, 0, 0], "note": "abc"}
    rewrite(run, lambda record: record | {"step_time": 1} | {key: own[record["step"]] for key, own in logs.items()})
    (view,) = Report(tmp_path, ["validation"]).views
    found = cell_figures(view, view.lines[0], view.sheet.columns[0], None)
    accuracy, loss, penalty, risks = found.curves.charts
    steps = [0, 1, 2]
    assert numbers(accuracy) == {"solid": (steps, [50, 80, 70]), "dashed": (steps, [20, 30, 40]), "halos": ([1], [30])}
    assert (loss.y_label, loss.log_y, numbers(loss)) == ("loss", True, {"solid": (steps, [100, 1, 0.1])})
    assert numbers(penalty) == {"solid": (steps, [math.nan, 1, 2])}
    assert [series.y for series in risks.series] == [[1, 2, 3], [0, 0, 0]]
    assert found.confusion is None
    assert "no predictions were stored" in found.notes[0]


def test_a_search_plots_the_rules_score_and_not_the_tests(tmp_path):
    for draw, right in enumerate([6, 9, 7]):
        validation, test = answers([right, right], [10, 10]), answers([draw, draw], [10, 10])
        run = write_predicted_run(tmp_path, [validation], [test], draw=draw, metric="nll")
        drawn = {
            "lr": 10.0 ** -(draw + 2),
            "decay": [0, 2e-6, 1e-2][draw],
            "optimizer": ["sgd", "adam", "sgd"][draw],
            "fixed": 1,
        }
        rewrite(run, lambda record, drawn=drawn: record | {"hparams": drawn})
    (view,) = Report(tmp_path, ["validation"]).views
    lr, decay, optimizer = line_figure(view, view.lines[0]).charts
    nll = [math.log(1 + math.exp(-2)) + 2 * wrong for wrong in (0.1, 0.3, 0.4)]
    assert numbers(lr) == {"points": ([1e-3, 1e-4, 1e-2], nll), "halos": ([1e-3], nll[:1])}
    assert lr.log_x
    assert (decay.series[0].x, decay.x_zero) == ([2e-6, 1e-2, 1e-7], 1e-7)
    assert [tick.text for tick in ElementTree.fromstring(as_svg(decay)).findall("text")[1:-1]] == ["0", "1e-5", "0.001"]
    assert [optimizer.x_names[place] for place in optimizer.series[0].x] == ["adam", "sgd", "sgd"]


def vertices(path):
    found = []
    for command, text in re.findall(r"([Mml])([-\d ]+)", path):
        for pair in np.array(re.findall(r"-?\d+", text), int).reshape(-1, 2):
            found.append(pair if command == "M" else found[-1] + pair)
    return np.unique(found, axis=0)


@pytest.mark.parametrize("style", ["solid", "points"])
@pytest.mark.parametrize("is_log", [False, True])
def test_a_reader_gets_the_values_back_from_the_ticks(style, is_log):
    random, scale = np.random.default_rng(0), np.log10 if is_log else np.asarray
    for _ in range(25):
        x, y = (
            np.linspace(0, 10 ** random.uniform(-6, 6), 9),
            10 ** random.uniform(-1, 1, 9) * 10 ** random.uniform(-8, 8),
        )
        y[random.integers(1, 8)] = np.nan
        drawing = ElementTree.fromstring(as_svg(Chart("y", "x", [Series(Pen(0, style), x, y)], log_y=is_log)))
        across = np.array([(float(t.text), int(t.get("x"))) for t in drawing.findall("text")[1:-1]]).T
        up = np.array([(float(t.text), int(t.get("y"))) for t in drawing.findall("g/text")]).T
        known = ~np.isnan(y)
        expected = [np.polyval(np.polyfit(*across, 1), x), np.polyval(np.polyfit(scale(up[0]), up[1], 1), scale(y))]
        assert vertices(drawing.findall("path")[1].get("d")) == pytest.approx(np.array(expected).T[known], abs=2)


@pytest.mark.parametrize("y", [[0, 0], [5, 5], [-1e30, 1e30], [1, 1 + 1e-12], [math.nan, 3]])
def test_awkward_values_and_names_stay_inside_the_chart(y):
    drawing = ElementTree.fromstring(as_svg(Chart("<b>&", "</svg>", [Series(Pen(0), [0, 0], y)], x_names=["<i>"])))
    assert {"<b>&", "</svg>", "<i>"} <= set(drawing.itertext())
    points = vertices(drawing.findall("path")[1].get("d"))
    assert ((points > 0) & (points < (WIDTH, HEIGHT))).all()
