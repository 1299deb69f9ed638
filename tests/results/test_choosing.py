"""Which of a sweep's models predicts."""

import subprocess
import sys

import pytest

from oodbench.algorithms import ALGORITHMS
from oodbench.core.errors import UserError
from oodbench.dsi import DSI
from oodbench.jobs.planner import plan_sweep
from tests.helpers import ROOT, enter_plan, run_here, tiny_sweep


def test_the_last_launch_s_protocol_predicts_and_an_earlier_one_never_stands_in(images, tmp_path, caplog):
    caplog.set_level("INFO", "oodbench")
    for steps in (1, 2, 1):
        run = run_here(tiny_sweep(images, tmp_path, test_envs=[0], steps=steps)).jobs[-1]
        DSI.from_sweep(tmp_path)
        assert f"picks run {run.id} at step " in caplog.messages[-1]
        assert caplog.messages[-1].endswith(f" of {steps}: ERM on toy, tested on a, trial 0")
    unfinished = tiny_sweep(images, tmp_path, test_envs=[0], steps=3)
    enter_plan(unfinished)
    with pytest.raises(UserError, match="no run of the last launch"):
        DSI.from_sweep(tmp_path)


def test_every_missing_choice_is_asked_for_at_once_and_without_torch():
    code = "import sys; sys.modules['torch'] = None; from oodbench import cli, predict; cli.run(predict.main)"
    flags = ["--input_dir", ROOT / "results/published/pacs_posthoc", "--images", "."]
    error = subprocess.run([sys.executable, "-c", code, *flags], capture_output=True, text=True).stderr
    assert "row (CLIP ViT-B/32, EfficientNet-B0) and the test_domain (art_painting, cartoon, photo, sketch)" in error


def test_a_forgotten_plug_in_is_named_but_not_imported(images, tmp_path, monkeypatch):
    code, built_in = (ROOT / "docs/examples/my_algorithm.py").read_text(), dict(ALGORITHMS._entries)
    for name in ("used.py", "copy.py"):
        (tmp_path / name).write_text(code)
    sweep = tiny_sweep(images, tmp_path / "out", test_envs=[0], steps=1, algorithms=["RiskRange"])
    monkeypatch.setattr(ALGORITHMS, "_entries", dict(built_in))
    run_here(sweep.model_copy(update={"plugins": [str(tmp_path / "used.py")]}))
    monkeypatch.setattr(ALGORITHMS, "_entries", built_in)
    for forgetful in (lambda: plan_sweep(sweep), lambda: DSI.from_sweep(sweep.folder)):
        with pytest.raises(UserError, match=r"unknown algorithm 'RiskRange'.* had --plugin \S+used\.py$"):
            forgetful()
    assert DSI.from_sweep(sweep.folder, plugins=[tmp_path / "copy.py"]).classes == ["cat", "dog"]
