"""What a launch and the status say about work in progress."""

from oodbench.core import layout
from oodbench.jobs import launch, store
from oodbench.jobs.launchers import local
from oodbench.jobs.planner import plan_sweep
from tests.helpers import summary, tiny_sweep


def test_a_launch_without_a_terminal_reports_progress_and_what_comes_next(images, tmp_path, monkeypatch, capfd, caplog):
    monkeypatch.setattr(local, "_SECONDS_BETWEEN_LINES", 0.2)
    caplog.set_level("INFO", "oodbench")
    assert launch(tiny_sweep(images, tmp_path, test_envs=[0], steps=1))
    lines = capfd.readouterr().err.splitlines()
    assert "[1/2] running train ERM on toy without a, draw 0, trial 0 (0%)" in lines
    assert lines[-1] == "[2/2] finished train ERM on toy without a, draw 0, trial 0"
    assert caplog.messages[-1].endswith(f"python -m oodbench.collect_results --input_dir {tmp_path}")


def test_status_names_running_jobs_and_counts_half_done_ones(images, tmp_path):
    plan = plan_sweep(tiny_sweep(images, tmp_path))
    plan.save(tmp_path)
    folder = tmp_path / plan.jobs[-1].key
    folder.mkdir()
    (folder / layout.SNAPSHOT).touch()
    with store.job_lock(folder):
        assert summary(tmp_path).endswith(f"running: train {plan.jobs[-1].label} log: {folder / layout.LOG}")
    assert "train 3 pending 1 pending job stopped partway" in summary(tmp_path)
