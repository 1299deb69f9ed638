"""The manual's plug-ins and Python examples run."""

import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

from oodbench import predict
from oodbench.jobs import read_sweep
from oodbench.jobs.planner import plan_sweep
from oodbench.reports import Report
from tests.docs.manual import blocks, but
from tests.helpers import ROOT, TINY, run_command, run_here, write_toml


def test_the_plug_in_commands_run(images, tmp_path):
    for folder in ("my_images", "data/weather"):
        shutil.copytree(images, tmp_path / folder)
    for old, new in zip("abc", ("Sun", "rain", "snow"), strict=True):
        (tmp_path / "data/weather" / old).rename(tmp_path / "data/weather" / new)
    shutil.copytree(ROOT / "docs/examples", tmp_path, dirs_exist_ok=True)
    small = write_toml(tmp_path / "small.toml", {**TINY, "workers": 1, "output_dir": "out"})
    for line in blocks("sh", [ROOT / "docs/extending.md"]):
        result = run_command("sweep", "launch", small, *shlex.split(line)[4:], cwd=tmp_path)
        assert result.returncode == 0, result.stderr
    cells = Report(tmp_path / "out", ["validation"]).frame()
    assert cells.groupby(["dataset", "algorithm"])["n"].sum().to_dict() == {
        ("Weather", "ERM"): 3,
        **{("my_images", name): 3 for name in ("ERM", "RiskRange", "RiskRange+SWAD")},
    }


def test_an_edited_plug_in_gets_new_jobs_and_an_entry_point_registers_one(tmp_path):
    code = (ROOT / "docs/examples/my_algorithm.py").read_text()
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text("[oodbench.plugins]\nmine = mine\n")
    script = (
        "from oodbench.jobs import planner, read_sweep\n"
        "print(planner.plan_sweep(read_sweep(datasets=['PACS'], algorithms=['RiskRange']), False).jobs[1].id)"
    )
    ids = []
    for version in (code, code, code.replace("torch.min(risks)", "risks.mean()")):
        (tmp_path / "mine.py").write_text(version)
        ids.append(
            subprocess.run([sys.executable, "-B", "-c", script], cwd=tmp_path, capture_output=True, check=True).stdout
        )
    assert ids[0] == ids[1] != ids[2]


def test_the_python_examples_run(images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(images, "my_images")
    shutil.copytree(images / "a", "new_pictures")
    Path("my_images/c").rename("my_images/sketch")
    shutil.copy(ROOT / "docs/examples/mine.toml", ".")
    assert plan_sweep(read_sweep("mine.toml"), read_data=False).jobs
    denoiser = {"widths": [8], "image_size": 16, "steps": 2}
    shrunk = partial(read_sweep, **TINY, test_envs=["sketch"], dsi={"ddpm": {"denoiser": denoiser}})
    run_here(shrunk("mine.toml"))
    monkeypatch.setattr("oodbench.jobs.read_sweep", shrunk)
    (commands,) = (block for block in blocks("sh", [ROOT / "docs/dsi.md"]) if "oodbench.predict" in block)
    assert predict.main(shlex.split(commands.partition("oodbench.predict")[2].replace("\\\n", ""))) == 0
    names = {}
    for block in blocks("python", but("shipping.md")):  # That page has a test of its own.
        exec(block, names)
    assert len(names["cells"]) > 0
    assert len(names["frame"]) == 40
    assert names["measures"].variation.shape == (64,)
