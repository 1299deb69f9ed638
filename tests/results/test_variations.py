"""A corrected variation is never compared with a plain one."""

import json

import pytest
from safetensors.numpy import load_file

from oodbench.core import layout
from oodbench.reports import Report
from oodbench.results.records import read_run
from oodbench.results.variations import CORRECTED, PLAIN, UNCORRECTED_NOTE, model_variation
from tests.helpers import run_here, tiny_sweep


@pytest.fixture
def runs(images, tmp_path):
    values = {"selection": ["variation"], "variation": {"delta": 0.0, "r0": 1000.0}}
    plan = run_here(tiny_sweep(images, tmp_path, test_envs=[0], steps=1, n_hparams=2, **values))
    return [tmp_path / job.key for job in plan.jobs if job.stage == "train"]


def rewrite(folder, **estimates):
    record = json.loads((folder / layout.RESULTS).read_text())
    kept = {key: value for key, value in record.items() if key not in (PLAIN, CORRECTED)}
    text, length = json.dumps(kept | estimates), (folder / layout.RESULTS).stat().st_size
    (folder / layout.RESULTS).write_text(text.ljust(length - 1) + "\n")  # The marker knows the file's size.


def test_the_rule_ranks_by_the_corrected_figure_only_if_every_candidate_has_it(runs, tmp_path):
    def pick():
        report = Report(tmp_path)
        (cell,) = json.loads(report.render("json"))["cells"]
        return cell["trials"][0]["run_id"], UNCORRECTED_NOTE in " ".join(report.render().split())

    rewrite(runs[0], variation=0.7, variation_corrected=0.1)
    rewrite(runs[1], variation=0.6, variation_corrected=0.2)
    assert pick() == (runs[0].name, False)
    rewrite(runs[1], variation=0.6)
    assert pick() == (runs[1].name, True)


def test_another_delta_reads_each_estimates_own_row(runs):
    run = read_run(runs[0])
    plain, informativeness, corrected = load_file(runs[0] / layout.FEATURES)["0"]
    delta = float(sorted(informativeness)[-3])
    for estimate, row in {PLAIN: plain, CORRECTED: corrected}.items():
        assert run.checkpoints[0].values[estimate] == pytest.approx(row.mean(), abs=1e-6)
        expected = row[informativeness >= delta].mean()
        assert model_variation(run, run.checkpoints[0], delta, estimate) == pytest.approx(expected, abs=1e-6)
