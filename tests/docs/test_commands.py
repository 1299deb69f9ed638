"""The manual's commands and sweep files run. Each sweep is planned as written, and then run on a tiny scale."""

import importlib
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from oodbench.datasets.builtin.published import PACS
from oodbench.datasets.download.sources import SOURCES, Archive
from oodbench.jobs import read_sweep
from oodbench.jobs.planner import plan_sweep
from oodbench.reports import Report
from tests.docs.manual import blocks, but
from tests.helpers import ROOT, TINY_DDPM, run_here, write_images
from tests.networks.tiny_clip import save_clip

WITH_TESTS_OF_THEIR_OWN = ("dsi.md", "extending.md", "shipping.md")
COMMANDS = {
    str(page.relative_to(ROOT)): lines
    for page in but(*WITH_TESTS_OF_THEIR_OWN)
    if (lines := [line for block in blocks("sh", [page]) for line in block.splitlines() if "-m oodbench." in line])
}


@pytest.fixture
def workspace(images, tmp_path, monkeypatch):
    """What the pages take the reader to have."""
    monkeypatch.chdir(tmp_path)
    write_images(Path("data/PACS"), PACS.counts, count=10)
    shutil.make_archive("PACS", "zip", "data")
    monkeypatch.setattr(PACS, "counts", dict.fromkeys(PACS.counts, 20))
    monkeypatch.setattr(PACS, "n_classes", 2)
    monkeypatch.setitem(SOURCES, "PACS", replace(SOURCES["PACS"], archives=[Archive("PACS.zip", [])]))
    shutil.copytree(images, "my_images")
    rows = [f"{path},{path.parts[1]},{path.parts[2]}\n" for path in Path("my_images").glob("*/*/*")]
    Path("my_images.csv").write_text("path,domain,label\n" + "".join(rows))
    Path("results").mkdir()
    Path("results/published").symlink_to(ROOT / "results/published")


def shrunk(values):
    """Any table of a sweep, with tiny networks in place of those that would be downloaded."""
    values = {key: shrunk(value) if isinstance(value, dict) else value for key, value in values.items()}
    if "backbone" in values:
        values["backbone"] = save_clip(Path("clip")) if values["backbone"].startswith("open_clip:") else "cnn7"
    replacements = {"denoiser": TINY_DDPM, "sampler": {"steps": 1}, "frozen_stages": 1}
    return values | {key: value for key, value in replacements.items() if key in values}


def run_shrunk(sweep):
    assert plan_sweep(sweep, read_data=False).jobs
    values = shrunk(sweep.model_dump(exclude_unset=True))
    values["hparams"] = {"backbone": "cnn7", **values.get("hparams", {}), "batch_size": 4}
    values["dataset_options"] = {**sweep.dataset_options, "image_size": 16}
    values |= {"algorithms": sweep.algorithms[:3]} if "algorithms" in values else {}
    values |= {"datasets": sweep.datasets[:1], "data_dir": "data", "output_dir": str(sweep.folder), "test_envs": [0]}
    run_here(read_sweep(**values | {"n_hparams": 1, "n_trials": 1, "steps": 2}))
    assert {cell["n"] for cell in Report(sweep.folder).cells()} == {1}
    return True


@pytest.mark.parametrize("page", COMMANDS)
@pytest.mark.usefixtures("workspace")
def test_the_commands_run(page, monkeypatch):
    monkeypatch.setattr("oodbench.sweep.launch", run_shrunk)
    if "results/mine" in str(COMMANDS[page]):
        run_shrunk(read_sweep(ROOT / "docs/examples/mine.toml", dsi={}))
    for line in COMMANDS[page]:
        _, _, program, *flags = shlex.split(line, comments=True)
        assert importlib.import_module(program).main(flags) == 0, line


@pytest.mark.parametrize("text", blocks("toml", but("datasets.md")), ids=lambda _: "")  # test_columns.py reads those.
@pytest.mark.usefixtures("workspace")
def test_the_sweep_files_run(text):
    Path("sweep.toml").write_text(text)
    run_shrunk(read_sweep("sweep.toml"))
