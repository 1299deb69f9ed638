"""One file of the user's adds a post-hoc method and a rule."""

import csv
import io
import json

import pytest

from oodbench.core import layout
from tests.helpers import ROOT, records, run_command, tiny_values, write_toml


def test_a_method_and_a_rule_from_one_file(images, tmp_path):
    plugin, out = ROOT / "docs/examples/my_posthoc.py", tmp_path / "out"
    values = {"posthoc": {"brighter": {"method": "Brighten", "choose": {"gamma": [1.0, 0.5]}}}, "workers": 1}
    values |= {"plugins": [str(plugin)], "selection": ["worst_domain"], "test_envs": [0], "n_hparams": 2}
    result = run_command("sweep", "launch", write_toml(tmp_path / "sweep.toml", tiny_values(images, out, **values)))
    assert result.returncode == 0, result.stderr

    assert f"had --plugin {plugin}" in run_command("collect_results", "--input_dir", out).stderr
    printed = run_command("collect_results", "--input_dir", out, "--plugin", plugin, "--format", "csv").stdout
    plain, brighter = csv.DictReader(io.StringIO(printed))
    lines = [(line, draw) for (_, _, draw, _), own in records(out).items() for line in own]
    best, _ = max(lines, key=lambda at: (min(at[0]["env1_out_acc"], at[0]["env2_out_acc"]), at[1], -at[0]["step"]))
    assert (plain["selection"], float(plain["mean"])) == ("worst_domain", pytest.approx(100 * best["env0_in_acc"]))

    (path,) = out.glob(f"posthoc/*/{layout.POSTHOC_RESULTS}")
    unchanged, changed = json.loads(path.read_text())["models"][0]["results"]
    assert unchanged["test"]["accuracy"] == best["env0_in_acc"]
    winner = changed if changed["validation"]["accuracy"] > unchanged["validation"]["accuracy"] else unchanged
    assert (brighter["posthoc"], brighter["dsi"]) == ("brighter", "")
    assert float(brighter["mean"]) == pytest.approx(100 * winner["test"]["accuracy"])
