"""The report of a tiny real sweep: its pictures, its post-hoc plot and its limits."""

import base64
import csv
import gzip
import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import stats

from oodbench import collect_results
from oodbench.reports import Report
from oodbench.reports.figures.cell_figures import cell_figures
from oodbench.reports.formats import page
from tests.helpers import run_here, tiny_sweep

CLASSES = ("<i>cat", "dog & co")


def write_flat_images(root):
    """Each in a colour of its own, which says nothing of its class and survives in a thumbnail."""
    random = np.random.default_rng(0)
    for folder in (root / domain / name for domain in "abc" for name in CLASSES):
        folder.mkdir(parents=True)
        for number in range(12):
            colour = tuple(random.integers(0, 256, 3).tolist())
            Image.new("RGB", (16, 16), colour).save(folder / f"{folder.parent.name}{folder.name[-1]}{number}.png")
    return root


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("page")
    settings = {"test_envs": [1], "n_trials": 2, "selection": ["validation"], "posthoc": {"t3a": {"method": "t3a"}}}
    run_here(tiny_sweep(write_flat_images(root / "data"), root / "out", **settings))
    return root / "out"


@pytest.fixture
def without_plots(monkeypatch):
    """Matplotlib takes most of a small page's time."""
    monkeypatch.setattr(page, "all_plots", lambda *_, **__: [])


def pictures_of(text):
    found = re.findall(r'webp;base64,([^"]+)">[^<]*<small>([^<]+)', text)
    return {name: np.asarray(Image.open(io.BytesIO(base64.b64decode(data))).convert("RGB")) for data, name in found}


def assert_shows_the_files(text, data):
    pictures = pictures_of(text)
    assert len(pictures) >= 6
    for name, pixels in pictures.items():
        (path,) = data.rglob(name)
        assert pixels[8, 8].tolist() == pytest.approx(Image.open(path).getpixel((0, 0)), abs=8)


def test_the_pictures_are_the_mistaken_files(folder, tmp_path, without_plots):
    report = Report(folder)
    text = report.render("html")
    assert_shows_the_files(text, folder.parent / "data")
    report.save_predictions(tmp_path / "p.csv")
    lines = csv.DictReader((tmp_path / "p.csv").read_text().splitlines())
    assert set(pictures_of(text)) <= {Path(own["path"]).name for own in lines if own["label"] != own["predicted"]}
    assert "<i>" not in text
    assert "&lt;i&gt;cat" in text


def test_pictures_and_their_names_can_be_left_out(folder, tmp_path, without_plots):
    collect_results.main(["--input_dir", str(folder), "--no_pictures", "--output", str(tmp_path / "r.html")])
    text = (tmp_path / "r.html").read_text()
    assert 'class="matrix"' in text
    assert "webp" not in text
    assert ".png" not in text


@pytest.mark.parametrize(
    ("stand_in", "said"),
    [("gone.png", "cannot be found"), ("private.png", "not the pictures"), ("notes.txt", "not the pictures")],
)
def test_only_the_scored_pictures_are_embedded(folder, tmp_path, without_plots, stand_in, said):
    Image.new("RGB", (16, 16)).save(tmp_path / "private.png")
    (tmp_path / "notes.txt").write_text("private")
    (path,) = shutil.copytree(folder, tmp_path / "out").rglob("catalogue-*")
    catalogue = json.loads(gzip.decompress(path.read_bytes()))
    catalogue["paths"] = [[str(tmp_path / stand_in)] * len(paths) for paths in catalogue["paths"]]
    path.write_bytes(gzip.compress(json.dumps(catalogue).encode()))
    text = Report(tmp_path / "out").render("html")
    assert said in text
    assert "webp" not in text
    path.unlink()
    assert "<th>class 1" in Report(tmp_path / "out").render("html")


def test_a_full_page_says_what_it_leaves_out(folder, monkeypatch, without_plots):
    whole = Report(folder).render("html")
    monkeypatch.setattr(page, "MAX_BYTES", len(whole[: whole.index('class="matrix"')]))
    text = Report(folder).render("html")
    assert (whole.count('class="matrix"'), text.count('class="matrix"')) == (2, 1)
    assert "the figures of 1 of these cells are left out" in text


def test_a_methods_point_is_its_paired_gain_at_its_recorded_cost(folder):
    report = Report(folder)
    plot, (view,) = next(report.plots()), report.views
    alone, with_t3a = ([view.cells(line)[0].values[trial] for trial in range(2)] for line in view.lines)
    point, _, (bar,) = plot.figure.axes[0].containers[0]
    costs = [json.loads(path.read_text())["settings"][0]["seconds_per_image"] for path in folder.rglob("costs.json")]
    assert point.get_xydata()[0] == pytest.approx([1000 * np.mean(costs), np.mean(with_t3a) - np.mean(alone)])
    assert bar.get_segments()[0][:, 1] == pytest.approx(stats.ttest_rel(with_t3a, alone).confidence_interval())
    assert plot.caption.startswith("An analysis that reads test accuracy.")


def test_training_on_all_domains_shows_validation_images(folder, tmp_path):
    run_here(tiny_sweep(folder.parent / "data", tmp_path, split="all", holdout_fraction=0.4))
    text = Report(tmp_path).render("html")
    assert_shows_the_files(text, folder.parent / "data")
    assert len({name[0] for name in pictures_of(text)}) > 1
    assert "reads test" not in text


def test_a_corrupted_table_has_no_figure_of_the_clean_test_images(folder, tmp_path):
    options = {"image_size": 16, "corruption": {"kind": "contrast", "severity": 5}}
    run_here(tiny_sweep(folder.parent / "data", tmp_path, test_envs=[1], dataset_options=options))
    report = Report(tmp_path)
    assert not any("learning curves" in plot.title or "predicts" in plot.title for plot in report.plots())
    view = report.views[0]
    found = cell_figures(view, view.lines[0], view.sheet.columns[0], None)
    assert "test" not in found.curves.legend
    assert 100 * found.confusion.counts.trace() / found.confusion.counts.sum() == pytest.approx(
        report.cells()[0]["mean"]
    )
