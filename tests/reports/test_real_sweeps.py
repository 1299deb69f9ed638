"""From tiny real sweeps to figures that another program recomputes, and to a table that a paper can use."""

import json
import shutil
import subprocess

import pandas as pd
import pytest
from sklearn import metrics

from oodbench import collect_results
from oodbench.reports import Report
from oodbench.results.metrics import METRICS
from oodbench.results.predictions import read_predictions
from tests.helpers import run_here, tiny_sweep, write_images
from tests.reports.tables.test_tables import rows

ROWS = {"plain": {}, "no augmentation": {"hparams": {"data_augmentation": False}}, "with CORAL": {"algorithm": "CORAL"}}


@pytest.fixture(scope="module")
def ablation(tmp_path_factory):
    """Ten healthy images to each tumour."""
    root = tmp_path_factory.mktemp("imbalanced")
    write_images(root / "scans", classes=("healthy", "tumour"), count=80)
    for path in root.glob("scans/*/tumour/*.png"):
        if int(path.stem) >= 8:
            path.unlink()
    settings = {"metric": "balanced_accuracy", "rows": ROWS, "baseline": "plain", "test_envs": [0, 1]}
    settings |= {"steps": 21, "checkpoint_freq": 10}
    settings |= {"posthoc": {"t3a": {"method": "t3a", "choose": {"filter_k": [1, 20]}}}}
    run_here(tiny_sweep(root / "scans", root / "out", hparams={"class_balanced": True}, **settings))
    shutil.move(root / "scans", root / "moved")
    return root / "out"


def test_scikit_learn_recomputes_the_figures_from_the_predictions_file(ablation, tmp_path):
    path = tmp_path / "predictions.csv"
    collect_results.main(["--input_dir", str(ablation), "--predictions", str(path), "--output", str(tmp_path / "t.md")])
    images = pd.read_csv(path, keep_default_na=False)
    assert ",".join(images) == "row,posthoc,selection,test_domain,trial,path,label,predicted,confidence"
    assert all(f"/{image.test_domain}/{image.label}/" in image.path for image in images.itertuples())
    images["tumour"] = images.confidence.where(images.predicted == "tumour", 1 - images.confidence)
    oracles = {
        None: lambda own: 100 * metrics.balanced_accuracy_score(own.label, own.predicted),
        "accuracy": lambda own: 100 * metrics.accuracy_score(own.label, own.predicted),
        "macro_f1": lambda own: 100 * metrics.f1_score(own.label, own.predicted, average="macro"),
        "auroc": lambda own: 100 * metrics.roc_auc_score(own.label, own.tumour),
        "nll": lambda own: metrics.log_loss(own.label, own.tumour),
    }
    keys = ["row", "posthoc", "selection", "test_domain"]
    for metric, oracle in oracles.items():
        cells = Report(ablation, metric=metric).cells()
        assert {cell["metric"] for cell in cells} == {metric or "balanced_accuracy"}
        shown = {tuple(cell[key] for key in keys): cell["mean"] for cell in cells}
        assert len(shown) == 24
        assert len(set(shown.values())) > 4
        assert shown == pytest.approx({key: oracle(own) for key, own in images.groupby(keys)})


def test_the_tables_say_what_each_line_is(ablation):
    main, _, methods = Report(ablation, ["validation"]).tables()
    notes = " ".join(main.notes)
    assert "Selected by training-domain validation balanced accuracy." in main.caption
    assert "algorithm: ERM for plain, no augmentation; CORAL for with CORAL." in notes
    assert "data_augmentation: True for plain, with CORAL; False for no augmentation." in notes
    assert "‡ t3a: adapted to unlabelled test images." in notes
    assert "t3a: settings chosen among 2 on the training domains' held-out splits (" in notes
    assert float(rows(methods)["plain + t3a‡"][2]) > 0


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="LaTeX is not installed")
@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_the_fragment_compiles_in_a_paper(ablation, packages, tmp_path):
    flags = ["--input_dir", str(ablation), "--format", "booktabs", "--selection", "validation"]
    collect_results.main([*flags, "--output", str(tmp_path / "tables.tex")])
    paper = rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}\input{{tables}}\end{{document}}"
    (tmp_path / "paper.tex").write_text(paper)
    options = {"cwd": tmp_path, "capture_output": True, "stdin": subprocess.DEVNULL, "check": True}
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], **options)
    text = subprocess.run(["pdftotext", "-layout", "paper.pdf", "-"], **options).stdout.decode()
    assert text.count("Table ") == 3
    if "graphicx" in packages:
        difference = rows(Report(ablation, ["validation"]).tables()[0])["with CORAL"][-1]
        assert difference[difference.index("[") :] in text.replace("\N{MINUS SIGN}", "-")


@pytest.mark.parametrize(
    ("settings", "header", "said"),
    [
        ({"split": "all"}, ["Validation"], "These are validation figures"),
        ({"split": "fixed", "test_envs": [0, 1]}, ["a", "b", "Avg", "Worst"], "Trained by oodbench on c, d, with"),
        ({"validation_envs": [0]}, ["b", "c", "d", "Avg", "Worst"], "a labelled validation domain"),
    ],
)
def test_each_split_s_tables(settings, header, said, tmp_path):
    images = write_images(tmp_path / "images", domains="abcd", count=8)
    run_here(tiny_sweep(images, tmp_path / "out", steps=1, metric="nll", **settings))
    report = Report(tmp_path / "out")
    text = " ".join((report.render(with_details=True) + report.render_top_hparams()).split())
    assert report.tables()[0].header[1:] == header
    assert said in text
    assert "No run holds out" not in text
    assert report.save_predictions(tmp_path / "predictions.csv") == []
    scored = pd.read_csv(tmp_path / "predictions.csv").query("selection == 'validation'")
    assert all(f"/{image.test_domain}/" in image.path for image in scored.itertuples())


def test_a_corrupted_table_never_shows_the_clean_figure(images, tmp_path):
    options = {"image_size": 16, "corruption": {"kind": "gaussian_noise", "severity": 5}}
    run_here(tiny_sweep(images, tmp_path / "out", test_envs=[0], dataset_options=options))
    report = Report(tmp_path / "out", metric="nll")
    (table,), (cell,) = report.tables(), report.cells(with_winners=True)
    run = report.collection.runs[0]
    clean = METRICS["nll"](read_predictions(run.folder).get("env0_in", cell["trials"][0]["step"]))
    assert abs(cell["mean"] - clean) > 1e-4
    assert list(rows(table)) == ["ERM"]
    assert all("gaussian_noise, severity 5" in text for text in (table.title, table.caption, cell["notes"]))
    assert [draw["test"] for draw in json.loads(report.render_top_hparams("json"))["draws"]] == [None]
