"""A folder as commit 412a805 stored it opens whole, and none of its work is done again."""

import csv
import io
import shutil
from pathlib import Path

import pytest

from oodbench import predict
from oodbench.core import layout
from oodbench.dsi.scoring import explore
from oodbench.jobs import read_sweep
from oodbench.reports import Report
from tests.helpers import ROOT, run_here, stamps, summary


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/data/format1", tmp_path / "copy"))


def rows(text, without=()):
    return [
        {key: value for key, value in row.items() if key not in without} for row in csv.DictReader(io.StringIO(text))
    ]


def assert_the_cells_are_as_stored():
    stored, found = rows(Path("cells.csv").read_text(), without=["protocol"]), rows(Report("out").render("csv"))
    for then, now in zip(stored, found, strict=True):
        assert now["notes"].startswith(then.pop("notes"))
        assert {key: now[key] for key in then} == then


def work():
    return stamps("out", "**/*.safetensors") | stamps("out", "**/done")


def test_its_tables_and_status_are_the_same():
    def grids(markdown):
        return [line.replace("**", "") for line in markdown.splitlines() if line.startswith("| ERM")]

    assert_the_cells_are_as_stored()
    # That release wrote settings as Python does.
    stored = Path("tables.md").read_text().replace("'", "").replace("threshold 1.0,", "threshold 1,")
    assert set(grids(stored)) <= set(grids(Report("out").render("markdown", with_details=True)))
    assert (
        summary(Path("out")) == "prepare 1 done diffusion 6 done train 2 done select 2 done transfer 4 done dsi 4 done"
    )
    assert len({cell["row"] for cell in Report("out", every_recipe=True).cells()}) == 2


@pytest.mark.parametrize(
    ("flags", "stored"),
    [([], "predictions"), (["--dsi", "ddpm"], "predictions_dsi"), (["--dsi", "exact"], "predictions_dsi_exact")],
)
def test_it_predicts_the_same(flags, stored, capsys):
    assert predict.main(["--input_dir", "out", "--images", "pictures/c", *flags]) == 0
    new, old = rows(capsys.readouterr().out), rows(Path(f"{stored}.csv").read_text())
    for now, then in zip(new, old, strict=True):
        assert (now["path"], now["label"], now["level"]) == (then["path"], then["label"], then["level"])
        assert float(now["confidence"]) == pytest.approx(float(then["confidence"]), abs=2e-3)


def test_its_logits_can_be_explored():
    group = Report("out").collection.groups[0]
    applied, tried = group.applied("validation", "exact")
    assert explore(applied.folder, **tried.setting) == tried.test.as_json()


@pytest.mark.parametrize("narrowing", [{}, {"n_trials": 1}])
def test_launching_again_does_nothing_and_loses_nothing(narrowing):
    before = work()
    for _ in range(2):
        run_here(read_sweep("sweep.toml", **narrowing))
        assert work() == before
        assert_the_cells_are_as_stored()


def test_its_replaced_runs_come_back_untrained_and_a_new_row_reuses_its_denoisers():
    before = work()
    run_here(read_sweep("sweep.toml", hparams={"lr": 0.001}, dsi={"ddpm": {"threshold": 0.7}}))
    assert work() == before
    assert {run.hparams["lr"] for run in Report("out").collection.runs} == {0.001}
    assert {cell["n"] for cell in Report("out").cells()} == {2}
    fits = stamps("out", "diffusion/*/done")
    run_here(read_sweep("sweep.toml", algorithms=["SD"], n_trials=1, dsi={"ddpm": {"threshold": 0.7}}))
    assert stamps("out", "diffusion/*/done") == fits


def test_weights_that_it_did_not_hash_count_from_the_first_launch_on(monkeypatch):
    run_here(read_sweep("sweep.toml", n_trials=1))
    for user in ("planning.dataset_plan", "stages.train"):
        monkeypatch.setattr(f"oodbench.jobs.{user}.initial_weights", lambda *_: "a newer upload")
    before = stamps("out", f"*/{layout.RESULTS}")
    run_here(read_sweep("sweep.toml", n_trials=1))
    assert len(stamps("out", f"*/{layout.RESULTS}")) == len(before) + 1
    assert {cell["n"] for cell in Report("out").cells()} == {1}


def test_settings_that_it_chose_on_a_validation_domain_are_shown_under_that_rule():
    report = Report(ROOT / "tests/data/format1_cdsprites")
    means = {(cell["selection"], cell["dsi"]): round(cell["mean"], 1) for cell in report.cells()}
    assert [means["validation_domain", name] for name in ("", "ddpm", "exact")] == [49.1, 59.7, 73.3]
    assert [key for key in means if key[0] == "validation"] == [("validation", "")]
    assert "the validation rule picked the checkpoints" in report.render("markdown")
