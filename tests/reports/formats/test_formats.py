"""Awkward names stay text in every format, as read by that format's real consumer."""

import csv
import html
import json
import os
import re
import shutil
import subprocess

import pytest
from markdown_it import MarkdownIt
from PIL import Image

from oodbench import collect_results
from oodbench.reports import Report
from tests.reports.fake_runs import write_dsi, write_run

DOMAINS = ["=1+1", "a_b%c&d|e", "<script>x</script>", "-90%"]
ALGORITHM = "[1]*b*\\end{x}#$~^"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("names")
    for target in range(4):
        for trial in range(2):
            names = {"algorithm": ALGORITHM, "dataset": "<b>d_1</b>$x^", "domains": DOMAINS}
            run = write_run(
                root, [0.9], [0.5 + trial / 100], target=target, trial=trial, features=[[(0.5, 1)]], **names
            )
            write_dsi(run, 0.7)
    return root


def installed(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


def cells_of(page):
    return {html.unescape(cell) for cell in re.findall(r"<t[dh](?: [^>]*)?>([^<]*)</t[dh]>", page)}


def test_text_and_json(folder):
    assert all(name in Report(folder).render("text") for name in [*DOMAINS, ALGORITHM])
    assert [cell["test_domain"] for cell in json.loads(Report(folder).render("json"))["cells"][:4]] == DOMAINS


def test_csv(folder):
    rows = list(csv.DictReader(Report(folder).render("csv").splitlines()))
    assert [row["test_domain"] for row in rows[:4]] == ["'=1+1", *DOMAINS[1:]]
    assert not any(value.startswith("=") for row in rows for value in row.values())
    assert [rows[4][key] for key in ("algorithm", "selection", "dsi", "n", "mean", "std")] == [
        ALGORITHM,
        "validation",
        "sd",
        "2",
        "70.0",
        "0.0",
    ]


def test_markdown(folder):
    page = MarkdownIt("commonmark").enable("table").render(Report(folder).render("markdown", with_details=True))
    assert cells_of(page) >= {*DOMAINS, ALGORITHM, ALGORITHM + "*"}
    assert not re.search("<(script|b|em)>", page)


@installed("pdflatex")
@installed("pdftotext")
def test_latex_compiles(folder, tmp_path):
    collect_results.main(["--input_dir", str(folder), "--latex", "--details", "--output", str(tmp_path / "tables.tex")])
    result = subprocess.run(
        ["pdflatex", "-halt-on-error", "tables.tex"], cwd=tmp_path, capture_output=True, stdin=subprocess.DEVNULL
    )
    assert result.returncode == 0, result.stdout[-1000:]
    text = subprocess.run(
        ["pdftotext", tmp_path / "tables.pdf", "-"], capture_output=True, text=True, check=True
    ).stdout
    # TeX draws an underscore as a rule, which is not text.
    assert all(name in text for name in ["=1+1", "b%c&d|e", "<script>x</script>", "-90%", "[1]*b*\\end{x}#$"])


@installed("chromium")
def test_the_report_loads_in_a_browser(folder, tmp_path):
    collect_results.main(["--input_dir", str(folder), "--format", "html", "--output", str(tmp_path / "report.html")])
    source = (tmp_path / "report.html").read_text()
    assert not re.search(r'(src|href)="(?!data:|#)', source)
    probe = "<script>onload = () => document.title = [...document.images].map(i => i.naturalWidth > 300)</script>"
    (tmp_path / "probed.html").write_text(source.replace("</head>", probe + "</head>"))
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    browser = ["chromium", *flags, "--dump-dom", (tmp_path / "probed.html").as_uri()]
    page = subprocess.run(browser, capture_output=True, text=True, timeout=120, check=True).stdout
    assert "<title>true,true,true</title>" in page
    assert cells_of(page) >= {*DOMAINS, ALGORITHM}
    assert page.count("<script>x") == len(re.findall(r'alt="[^"]*<script>x', page))


def test_figures_save_as_png_and_pdf(folder, tmp_path):
    paths = Report(folder).save_figures(tmp_path)
    assert len(paths) == 3 + len(DOMAINS)
    for path in paths:
        assert path.parent == tmp_path
        assert Image.open(path).width > 300
        assert path.with_suffix(".pdf").read_bytes().startswith(b"%PDF")
