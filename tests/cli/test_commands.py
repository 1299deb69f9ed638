"""Finding one's way between the commands."""

import re
import subprocess
import sys

import pytest

from oodbench import collect_results
from oodbench.core.errors import UserError
from tests.helpers import ROOT

PUBLISHED = ROOT / "results/published"


def test_the_package_lists_every_command():
    listing = subprocess.run([sys.executable, "-m", "oodbench"], capture_output=True, text=True, check=True).stdout
    commands = {path.stem for path in ROOT.glob("oodbench/*.py") if "cli.run(main)" in path.read_text()}
    assert set(re.findall(r"oodbench\.(\w+)", listing)) == commands


def test_a_folder_of_sweeps_names_them():
    with pytest.raises(UserError, match=r"give one of the sweeps in it: .*published/demo, "):
        collect_results.main(["--input_dir", str(PUBLISHED)])


@pytest.mark.parametrize(
    ("name", "flags", "start"),
    [("u.tex", [], "\\documentclass"), ("u.md", [], "###"), ("u.txt", [], "=="), ("u.tex", ["--format", "text"], "==")],
)
def test_the_output_s_suffix_sets_the_default_format(name, flags, start, tmp_path):
    collect_results.main(["--input_dir", str(PUBLISHED / "pacs_dsi"), "--output", str(tmp_path / name), *flags])
    assert (tmp_path / name).read_text().startswith(start)
