"""Rows under `[rows]`, and what a job's id does and does not depend on."""

import shutil

import pytest

from oodbench.core import layout
from oodbench.core.errors import UserError
from oodbench.jobs import read_sweep
from oodbench.jobs.execution import execute
from oodbench.jobs.planner import plan_sweep
from oodbench.jobs.stages.base import Work
from oodbench.reports import Report
from tests.helpers import EXACT, ROOT, records, run_here, stamps, tiny_sweep

FIXTURE = ROOT / "tests/data/format1"


def test_rows_share_a_table_splits_and_draws_whatever_their_backbones_and_steps(images, tmp_path):
    rows = {
        "wide": {"hparams": {"backbone": "mnist_cnn"}, "steps": 2},
        "CORAL, strong": {"algorithm": "CORAL", "hparams": {"mmd_gamma": 10.0}},
        "plain": {},
        "plain again": {"hparams": {"nonlinear_classifier": False}},
    }
    plan = run_here(tiny_sweep(images, tmp_path, rows=rows, test_envs=[0], steps=1, n_hparams=2))
    report = Report(tmp_path, ["validation"])
    assert [(cell["row"], cell["algorithm"], cell["backbone"], cell["steps"]) for cell in report.cells()] == [
        ("wide", "ERM", "mnist_cnn", 2),
        ("CORAL, strong", "CORAL", "cnn7", 1),
        ("plain", "ERM", "cnn7", 1),
        ("plain again", "ERM", "cnn7", 1),
    ]
    assert len(report.sheets) == 1
    assert sum(job.stage == "train" for job in plan.jobs) == 6
    assert len({run.hparams["weight_decay"] for run in report.collection.runs}) == 2
    notes = " ".join(report.tables()[0].notes)
    assert "backbone: mnist_cnn for wide" in notes
    assert "steps: 2 for wide" in notes


def test_all_shows_each_recipe_and_a_lost_ledger_mixes_none(images, tmp_path):
    def sizes(**options):
        return sorted(cell["n"] for cell in Report(tmp_path, ["validation"], **options).cells())

    run_here(tiny_sweep(images, tmp_path, test_envs=[0], steps=1, n_trials=2))
    run_here(tiny_sweep(images, tmp_path, test_envs=[0], steps=1, hparams={"lr": 0.1}))
    assert (sizes(), sizes(every_recipe=True)) == ([1], [1, 2])
    shutil.rmtree(tmp_path / layout.SWEEP)
    for path in tmp_path.glob("*/*.json"):
        path.unlink()
    assert sizes() == [1, 2]


def test_a_rule_s_settings_stay_with_the_rows_that_were_launched_with_them(images, tmp_path):
    for algorithm, r0 in [("ERM", 0.0), ("SD", 9.0)]:
        run_here(tiny_sweep(images, tmp_path, test_envs=[0], steps=1, algorithms=[algorithm], variation={"r0": r0}))
    (tmp_path / layout.LAUNCHES).unlink()
    assert {g.label: g.rule_settings.r0 for g in Report(tmp_path).collection.groups} == {"ERM": 0, "SD": 9}


@pytest.mark.parametrize(
    "change",
    [
        {"keep_checkpoints": "all"},
        {"selection": ["validation", "oracle", "leave_one_out"]},
        {"variation": {"delta": 0.1, "r0": 1.0}},
        {"hparams": {"frozen_stages": 0}, "first_checkpoint": 0},
        {"dsi": {"renamed": EXACT["exact"] | {"fallback": "last"}}},
        {"slurm": {"cpus": 9}, "workers": 3, "snapshot_seconds": 1.0},
    ],
)
def test_what_changes_no_result_changes_no_id(change, images, tmp_path):
    def keys(**values):
        return {job.key for job in plan_sweep(tiny_sweep(images, tmp_path, **{"dsi": EXACT, **values})).jobs}

    assert keys() <= keys(**change)


def test_a_run_is_trained_again_only_for_a_checkpoint_that_it_lacks(images, tmp_path):
    def trains(keep):
        before = stamps(tmp_path, f"*/{layout.RESULTS}")
        run_here(tiny_sweep(images, tmp_path, test_envs=[0], keep_checkpoints=keep))
        return stamps(tmp_path, f"*/{layout.RESULTS}") != before

    assert [trains("none"), trains("none")] == [True, False]
    first = records(tmp_path)
    assert [trains("all"), trains("selectable"), trains("none"), trains("all")] == [True, False, False, False]
    assert (records(tmp_path), len(list(tmp_path.glob("*/step*")))) == (first, 3)


@pytest.mark.parametrize("changed", ["backbone", "denoiser"])
def test_weights_count_by_their_bytes_and_are_checked_again_when_the_job_starts(changed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FIXTURE / "backbone", "backbone")
    shutil.copytree(next(FIXTURE.glob("out/diffusion/*/model/unet")).parent, "denoiser")
    given = {"denoiser": {"kind": "ddpm"}, "groups": "pooled", "models": {"pooled": "./denoiser"}}
    sweep = read_sweep(FIXTURE / "sweep.toml", datasets=[str(FIXTURE / "pictures")], n_trials=1, steps=1)
    sweep = read_sweep(**sweep.model_dump(exclude_unset=True) | {"dsi": {"given": given}})
    plan = plan_sweep(sweep)
    (path,) = (tmp_path / changed).rglob("*.safetensors")
    path.write_bytes(path.read_bytes()[:-1] + b"\1")
    with pytest.raises(UserError, match=f"the weights of .*{changed} changed after the sweep was launched"):
        for job in plan.jobs:
            execute(Work(job, sweep.folder, sweep.folder / job.key, plan.runtime))
    stages = {job.stage for job in plan_sweep(sweep).jobs if job.key not in {old.key for old in plan.jobs}}
    assert stages == {"transfer", "dsi", *["train", "select"] * (changed == "backbone")}


@pytest.mark.parametrize("lost", ["run", "denoiser"])
def test_what_was_made_from_a_redone_job_is_redone(lost, images, tmp_path):
    sweep = tiny_sweep(images, tmp_path, test_envs=[0], steps=1, dsi=EXACT)
    jobs = {job.stage: job for job in run_here(sweep).jobs}
    before = stamps(tmp_path, "dsi/*/done")
    shutil.rmtree(tmp_path / jobs["train" if lost == "run" else "diffusion"].key)
    run_here(sweep)
    assert stamps(tmp_path, "dsi/*/done") != before
    assert len(list(tmp_path.glob("transfer/logits-*"))) == 2
    assert [cell["n"] for cell in Report(tmp_path, ["validation"]).cells()] == [1, 1]


@pytest.mark.parametrize("exponents", [[1e-5, 1e-3], [300, 400], [0.001, 1.0]])
def test_values_in_place_of_exponents_are_refused(exponents):
    with pytest.raises(UserError, match="log10_uniform takes exponents"):
        read_sweep(datasets=["PACS"], search={"lr": {"log10_uniform": exponents}})
