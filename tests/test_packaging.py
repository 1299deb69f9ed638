"""The package list is written by hand, and an editable install hides what it lacks."""

import shutil
import subprocess
import sys
import zipfile

from tests.helpers import ROOT


def test_the_wheel_holds_every_file_of_the_package_and_every_sweep(tmp_path):
    for folder in ("oodbench", "sweeps"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    expected = {str(path.relative_to(tmp_path)) for path in tmp_path.glob("oodbench/**/*.*")}
    expected |= {f"oodbench/sweeps/{path.name}" for path in tmp_path.glob("sweeps/*")}
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=tmp_path, check=True)
    (wheel,) = tmp_path.glob("dist/*.whl")
    assert {name for name in zipfile.ZipFile(wheel).namelist() if name.startswith("oodbench/")} == expected
