"""Splits, draws and seeds equal DomainBed's."""

import json
from collections import Counter

import pytest

from oodbench.datasets.splits import split_domain
from oodbench.jobs import read_sweep
from oodbench.jobs.planner import plan_sweep
from tests.helpers import ROOT

VECTORS = json.loads((ROOT / "tests/data/split_vectors.json").read_text())


def runs(**values):
    plan = plan_sweep(read_sweep(**{"datasets": ["PACS"], "test_envs": [0], "n_trials": 1, **values}), read_data=False)
    return [job.spec for job in plan.jobs if job.stage == "train"]


def run_of(case, **values):
    draw = case["hparams_seed"]
    planned = runs(algorithms=[case["algorithm"]], n_hparams_from=draw, n_hparams=draw + 1, n_trials=3, **values)
    return [spec for spec in planned if spec["trial_seed"] == case["trial_seed"]]


@pytest.mark.parametrize("case", VECTORS["splits"])
def test_splits(case):
    inside, outside = split_domain(case["n"], case["env"], case["trial_seed"], case["holdout_fraction"])
    assert (len(inside), len(outside), outside.sum()) == (case["in_size"], case["out_size"], case["out_index_sum"])
    assert (inside[:10].tolist(), outside[:10].tolist()) == (case["in_first_10"], case["out_first_10"])


@pytest.mark.parametrize("case", VECTORS["hparam_draws"])
def test_hyperparameter_draws(case):
    (spec,) = run_of(case)
    expected = {name: value for name, value in case["hparams"].items() if name != "vit_dropout"}
    assert {name: spec["hparams"][name] for name in expected} == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("case", VECTORS["run_seeds"])
def test_run_seeds(case):
    planned = run_of(case, test_envs=[], selection=["leave_one_out"])
    assert [spec["seed"] for spec in planned if spec["test_envs"] == case["test_envs"]] == [case["seed"]]


def test_two_domains_are_held_out_only_for_the_leave_one_out_rule():
    assert len(runs(n_hparams=1, test_envs=[], selection=["validation", "oracle"])) == 4
    assert len(runs(n_hparams=1, test_envs=[], selection=["leave_one_out"])) == 10


def test_single_source_is_one_run_per_source():
    planned = runs(n_hparams=1, test_envs=[], split="single_source")
    assert [(spec["train_envs"], spec["test_envs"]) for spec in planned[:2]] == [([0], [1, 2, 3]), ([1], [0, 2, 3])]
    assert len(planned) == 4


def test_a_grid_applies_to_the_algorithms_that_have_its_keys():
    planned = runs(algorithms=["ERM", "CORAL"], grid={"lr": [1e-4, 5e-5], "mmd_gamma": [1, 0.1]}, repeats=2)
    coral = [(spec["hparams"]["lr"], spec["hparams"]["mmd_gamma"]) for spec in planned if spec["algorithm"] == "CORAL"]
    assert coral == [(1e-4, 1), (1e-4, 0.1), (5e-5, 1), (5e-5, 0.1)] * 2
    assert len({spec["seed"] for spec in planned}) == len(planned) == 12


def test_one_algorithm_s_grid_leaves_the_others_their_draws_and_a_flag_overrides_it(tmp_path):
    (tmp_path / "sweep.toml").write_text("algorithms = ['ERM', 'CORAL']\nper_algorithm.CORAL.grid.lr = [0.1, 0.2]")
    assert Counter(spec["algorithm"] for spec in runs(file=tmp_path / "sweep.toml")) == {"ERM": 20, "CORAL": 2}
    assert {spec["hparams"]["lr"] for spec in runs(file=tmp_path / "sweep.toml", hparams={"lr": 0.5})} == {0.5}


def test_a_flag_overrides_the_file_s_own_tables_but_not_another_flag_s(tmp_path):
    (tmp_path / "sweep.toml").write_text("algorithms = ['ERM', 'CORAL']\nper_algorithm.CORAL.hparams.lr = 0.1")
    planned = runs(file=tmp_path / "sweep.toml", hparams={"lr": 0.5}, per_algorithm={"ERM": {"hparams": {"lr": 0.9}}})
    assert {(spec["algorithm"], spec["hparams"]["lr"]) for spec in planned} == {("ERM", 0.9), ("CORAL", 0.5)}


def test_a_stated_range_replaces_the_built_in_one():
    own = {"SANDMask": {"search": {"tau": {"uniform": [0.7, 0.8]}}}}
    planned = runs(algorithms=["SANDMask"], search={"batch_size": {"log2_uniform": [8.5, 9.5]}}, per_algorithm=own)
    assert all(
        362 <= spec["hparams"]["batch_size"] <= 724 and 0.7 <= spec["hparams"]["tau"] <= 0.8 for spec in planned[1:]
    )
    assert len({spec["hparams"]["tau"] for spec in planned}) == 20


def test_a_dataset_can_have_its_own_ranges():
    plan = plan_sweep(read_sweep("dsi_table4"), read_data=False)
    drawn = [job.spec for job in plan.jobs if job.stage == "train" and job.spec["hparams_seed"]]
    large = {(spec["protocol"]["dataset"], spec["hparams"]["batch_size"] > 300) for spec in drawn}
    assert large == {("ImageNetR", False), ("ImageNetSketch", True)}


@pytest.mark.parametrize("path", sorted(ROOT.glob("sweeps/*.toml")), ids=lambda path: path.stem)
def test_every_bundled_sweep_plans_by_name(path):
    sweep = read_sweep(path.stem)
    stages = {job.stage for job in plan_sweep(sweep, read_data=False).jobs}
    assert ("train" in stages, "dsi" in stages) == (True, bool(sweep.dsi))


def test_the_variation_paper_s_grid_has_200_models_per_target():
    plan = plan_sweep(read_sweep("variation_table1", datasets=["PACS"], test_envs=[0]), read_data=False)
    assert sum(job.stage == "train" for job in plan.jobs) * len([2500, 5000]) == 200


@pytest.mark.parametrize(
    ("switches", "backbone"),
    [
        ({}, "resnet50.tv_in1k"),
        ({"resnet18": True}, "resnet18.tv_in1k"),
        ({"resnet18": True, "resnet50_augmix": False, "freeze_bn": True}, "resnet18.tv_in1k"),
        (VECTORS["constant_hparams"], "resnet50.ram_in1k"),
    ],
)
def test_domainbed_s_switches(switches, backbone):
    assert runs(n_hparams=1, hparams=switches)[0]["hparams"]["backbone"] == backbone
