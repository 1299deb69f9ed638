"""The figures of whole tables."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from oodbench.core import layout
from oodbench.reports import Report
from oodbench.reports.figures.gallery import all_plots
from tests.reports.fake_runs import write_dsi, write_run


def table_plots(root):
    report = Report(root, ["validation"])
    return {plot.title: plot for plot in all_plots(report.views, root, pictures=True, with_cells=False)}


def test_a_legend_of_many_long_names_is_beside_the_data_and_whole(tmp_path):
    for number in range(40):
        write_run(tmp_path, [0.5, 0.6], [0.4, 0.5], algorithm=f"a rather long name for the row number {number}")
    figure = table_plots(tmp_path)["toy: learning curves"].figure
    figure.draw_without_rendering()
    (axes,), box = figure.axes, figure.legends[0].get_window_extent()
    assert len({text.get_text() for text in figure.legends[0].texts}) == 40
    assert 2 * figure.dpi < axes.bbox.width < axes.bbox.x1 < box.x0
    assert 0 <= box.y0 < box.y1 <= figure.bbox.height


def test_a_run_measured_on_both_kinds_of_samples_counts_once(tmp_path):
    run = write_run(tmp_path, [0.5], [0.5], variation_samples="training")
    for name, samples, value in [("a", {}, 0.1), ("b", {"samples": "training"}, 0.2), ("c", {}, 0.3)]:
        tensors = {key: np.full(3, value) for key in ("variation_available", "variation_all", "informativeness")}
        (folder := tmp_path / "expansion" / name).mkdir(parents=True)
        tensors["sup_variation_lower_bound"] = np.array([value])
        save_file(tensors, folder / layout.EXPANSION, {"run_id": run.name} | samples)
    plot = table_plots(tmp_path)["toy: expansion function for a"]
    assert plot.figure.axes[0].collections[0].get_offsets().tolist() == [[0.2, 0.2]] * 3


def test_dsi_settings_with_different_gates_are_never_averaged(tmp_path):
    write_dsi(write_run(tmp_path, [0.5], [0.5]), 0.7)
    (path,) = tmp_path.glob(f"dsi/*/{layout.DSI_RESULTS}")
    record = json.loads(path.read_text())
    (first,), gated = record["models"][0]["results"], {"gate": "reconstruction", "gate_quantile": 0.9}
    record["models"][0]["results"] = [
        {
            "setting": first["setting"] | own,
            "test": first["test"] | {"accuracy": score},
            "validation": {"accuracy": score},
        }
        for own, score in [({}, 0.6), ({"threshold": 0.5}, 0.5), (gated, 0.8), (gated | {"threshold": 0.5}, 0.7)]
    ]
    path.write_text(json.dumps(record))
    plots = table_plots(tmp_path)
    by_threshold, by_gate = (
        plots[f"toy: sd accuracy by {axis}"].figure.axes[0].lines[0] for axis in ("threshold k", "gate")
    )
    assert by_threshold.get_ydata() == pytest.approx([80, 70])
    assert dict(zip(*by_gate.get_data()[::-1], strict=True)) == {"confidence": 60, "reconstruction 0.9": 80}


def test_the_scatter_names_its_estimate_and_a_wide_table_says_what_it_leaves_out(tmp_path):
    for target in range(13):
        write_run(tmp_path, [0.5], [0.5], target=target, features=[[(0.5, 1)]], domains=list(map(str, range(13))))
    plot = next(all_plots(Report(tmp_path).views, tmp_path, pictures=True))
    assert plot.figure.axes[1].get_xlabel() == "corrected variation"
    assert plot.caption.startswith("An analysis that reads test accuracy.")
    assert plot.caption.endswith("It has the first 12 of 13 columns.")
