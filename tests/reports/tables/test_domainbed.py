"""A made-up sweep in DomainBed's format, against the figures that DomainBed's collect_results printed for it."""

import itertools
import json
import random
import re

import pytest

from oodbench.reports import Report
from tests.helpers import ROOT

EXPECTED = ROOT / "tests/data/domainbed_tables.json"
DATASETS = {"ColoredMNIST": 3, "PACS": 4}
ALGORITHMS = ("ERM", "CORAL")
STEPS = (0, 100, 200)


def write_sweep(root):
    """Only `random()` is drawn from, because Python keeps its stream the same in every version."""
    draw = random.Random(0).random
    for dataset, algorithm, trial, seed in itertools.product(DATASETS, ALGORITHMS, range(3), range(2)):
        envs = range(DATASETS[dataset])
        for test_envs in [*itertools.combinations(envs, 1), *itertools.combinations(envs, 2)]:
            folder = root / "-".join(map(str, [dataset, algorithm, trial, seed, *test_envs]))
            args = {"dataset": dataset, "algorithm": algorithm, "test_envs": test_envs, "output_dir": folder.name}
            args |= {"trial_seed": trial, "hparams_seed": seed, "seed": int(draw() * 2**31), "hparams": None}
            args |= {"steps": STEPS[-1] + 1, "checkpoint_freq": 100, "holdout_fraction": 0.2}
            shared = {"args": args, "hparams": {"lr": 10.0 ** -(3 + seed), "batch_size": 32, "resnet18": False}}
            scores = [f"env{env}_{split}_acc" for env in envs for split in ("in", "out")]
            lines = [shared | {"step": step} | {score: draw() for score in scores} for step in STEPS]
            folder.mkdir(parents=True)
            (folder / "results.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
            (folder / "done").write_text("done")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_sweep(root := tmp_path_factory.mktemp("domainbed"))
    return root


@pytest.mark.parametrize("rule", ["validation", "leave_one_out", "oracle"])
def test_the_tables_have_domainbeds_figures(folder, rule):
    expected = json.loads(EXPECTED.read_text())[rule]
    tables = Report(folder, [rule]).tables()
    assert len(tables) == len(expected) == len(DATASETS) + 1
    for title, rows in expected.items():
        (table,) = (table for table in tables if title.lower() in table.title.lower())
        ours = {str(row[0]): re.findall(r"\d+\.\d", " ".join(map(str, row[1:]))) for row in table.rows}
        # DomainBed stops at the average, before its error and the worst domain.
        count = 2 * DATASETS.get(title, len(DATASETS)) + 1
        assert {name: " ".join(figures[:count]) for name, figures in ours.items()} == rows
