"""Launching a changed sweep in the same folder: nothing stale may pass for current."""

import pytest

from oodbench.core import layout
from oodbench.jobs import inspection
from oodbench.reports import Report
from tests.helpers import EXACT, TINY_DDPM, enter_plan, run_here, stamps, tiny_sweep


@pytest.fixture
def relaunch(images, tmp_path):
    """Runs a sweep; returns the learning rates of ERM's runs that the tables then use."""

    def run(lr=0.1, **values):
        hparams = {} if "grid" in values else {"lr": lr}
        sweep = tiny_sweep(images, tmp_path, **{"test_envs": [0], "steps": 1, **values})
        fixed = {name: value for name, value in sweep.hparams.items() if name != "lr"}
        run_here(sweep.model_copy(update={"hparams": fixed | hparams}))
        return sorted(run.hparams["lr"] for run in Report(tmp_path).collection.runs if run.algorithm == "ERM")

    return run


def test_other_hyperparameters_replace_the_run(relaunch, tmp_path):
    assert [relaunch(0.1), relaunch(0.2), relaunch(0.3, algorithms=["SD"]), relaunch(0.1)] == [
        [0.1],
        [0.2],
        [0.2],
        [0.1],
    ]
    assert "Left out 1 run that a later launch replaced" in Report(tmp_path).render()


@pytest.mark.parametrize(
    "wider", [{"n_hparams": 2}, {"n_trials": 2}, {"selection": ["leave_one_out"]}, {"test_envs": [0, 1]}]
)
def test_a_narrower_launch_keeps_earlier_runs_only_if_their_settings_still_hold(wider, relaunch):
    everything = relaunch(0.1, **wider)
    assert relaunch(0.1) == everything != [0.1]
    assert relaunch(0.2) == [0.2]


@pytest.mark.parametrize("wider", [{"n_trials": 2}, {"test_envs": [0, 1]}, {"algorithms": ["ERM", "SD"]}])
def test_a_narrower_launch_keeps_earlier_dsi_results_only_if_their_settings_still_hold(wider, relaunch, tmp_path):
    def thresholds(changes, **values):
        relaunch(dsi={"exact": EXACT["exact"] | changes}, **values)
        cells = Report(tmp_path, ["validation"]).cells(with_winners=True)
        return [trial["dsi"]["setting"]["threshold"] for cell in cells if cell["dsi"] for trial in cell["trials"]]

    assert thresholds({}, **wider) == thresholds({"shards": 2}) == [1, 1]
    assert thresholds({"threshold": 0.0}) == [0]
    assert thresholds({}, **wider) == [1, 1]


def test_a_grid_reuses_its_finished_points_and_drops_removed_ones(relaunch, tmp_path):
    assert relaunch(grid={"lr": [0.2, 0.3]}) == [0.2, 0.3]
    assert relaunch(grid={"lr": [0.1, 0.2, 0.3]}) == [0.1, 0.2, 0.3]
    assert relaunch(grid={"lr": [0.3]}) == [0.3]
    assert len(stamps(tmp_path, "*/done")) == 3


def test_more_targets_of_a_single_source_replace_the_run(relaunch, tmp_path):
    relaunch(split="single_source", train_envs=[0], test_envs=[1])
    assert relaunch(split="single_source", train_envs=[0], test_envs=[]) == [0.1]
    assert [cell["notes"] for cell in Report(tmp_path, ["validation"]).cells()] == ["", ""]


def test_another_algorithm_s_launch_does_not_hide_unfinished_runs(relaunch, images, tmp_path):
    relaunch()
    wider = tiny_sweep(images, tmp_path, test_envs=[0], steps=1, n_hparams=3, hparams={"lr": 0.1})
    enter_plan(wider)
    relaunch(algorithms=["SD"])
    assert Report(tmp_path, ["validation"]).cells()[0]["notes"] == "unfinished or failed: draw 1, 2 (trial 0)"


def test_deleting_spares_a_finished_run_whatever_it_has_lost(relaunch, tmp_path):
    relaunch(n_hparams=2)
    first, second = (path.parent for path in stamps(tmp_path, "*/done"))
    (first / layout.FEATURES).unlink()
    (second / layout.RESULTS).write_text("")
    assert inspection.delete_incomplete(tmp_path, lambda _: True) == 0


def test_a_launch_says_what_leaves_the_tables_and_they_say_how_their_rows_differ(relaunch, tmp_path, caplog):
    def differences():
        return [note for note in Report(tmp_path, ["validation"]).tables()[0].notes if "differ in" in note]

    relaunch(0.1, algorithms=["ERM", "SD"], n_trials=2)
    relaunch(0.1)
    assert (differences(), "tables lose" in caplog.text) == ([], False)
    relaunch(0.2)
    relaunch(0.2)
    assert caplog.text.count("the tables lose 2 finished runs of ERM. Nothing is deleted") == 1
    assert differences() == ["The rows differ in lr: 0.2 for ERM; 0.1 for SD."]


def test_a_changed_variant_s_old_results_are_announced_and_leave_the_caption(relaunch, images, tmp_path, caplog):
    relaunch(dsi={"mine": EXACT["exact"]}, test_envs=[0, 1])
    changed = {"mine": {"denoiser": TINY_DDPM}}
    narrower = tiny_sweep(images, tmp_path, test_envs=[0], steps=1, hparams={"lr": 0.1}, dsi=changed)
    enter_plan(narrower)
    assert "mine has other settings now" in caplog.text
    report = Report(tmp_path, ["validation"])
    assert [cell["n"] for cell in report.cells()] == [1, 1, 0, 0]
    assert "DSI (mine: no result yet)" in report.tables()[0].caption
    assert "Left out 2 post-hoc results that a later launch replaced" in report.render()
