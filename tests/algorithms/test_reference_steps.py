"""Replays update steps that were measured from DomainBed."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from oodbench.algorithms import ALGORITHMS, Batch, Task
from tests.helpers import ROOT

REFERENCE = json.loads(
    Path(os.environ.get("OODBENCH_REFERENCE_STEPS", ROOT / "tests/data/algorithm_steps.json")).read_text()
)
CORRECTED = {case["algorithm"] for case in REFERENCE["cases"] if not case["matches_domainbed"]}
CASES = [case for case in REFERENCE["cases"] if case["algorithm"] not in CORRECTED or not case["matches_domainbed"]]
# DomainBed logs these wrongly. They do not affect training.
MISLOGGED = {("VREx", "nll"), ("IB_ERM", "nll"), ("IB_IRM", "nll")}


def doubles(values):
    return torch.tensor(values, dtype=torch.float64)


def assert_matches(actual, expected, what):
    torch.testing.assert_close(
        actual.detach(), doubles(expected), atol=1e-8, rtol=1e-8, msg=lambda text: f"{what}: {text}"
    )


def make_featurizer(_channels):
    first, second = (np.shape(REFERENCE["initial_weights"][f"featurizer.{layer}.weight"]) for layer in (0, 2))
    featurizer = nn.Sequential(nn.Linear(first[1], first[0]), nn.Tanh(), nn.Linear(second[1], second[0]))
    featurizer.n_outputs = second[0]
    return featurizer


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_steps_match(case):
    n_domains = REFERENCE["n_domains"]
    task = Task(REFERENCE["n_classes"], n_domains, 1, make_featurizer, torch.device("cpu"), torch.float64)
    algorithm = ALGORITHMS[case["algorithm"]](task, case["hparams"])
    parameters = dict(algorithm.modules().named_parameters())
    initial = REFERENCE["initial_weights"] | case.get("extra_initial_weights", {})
    assert parameters.keys() == initial.keys()
    for name, values in initial.items():
        parameters[name].data.copy_(doubles(values))

    labels = case.get("labels", REFERENCE["labels"])
    for number, (step, x, y) in enumerate(zip(case["steps"], REFERENCE["inputs"], labels, strict=True)):
        algorithm.draw = lambda batch, step=step: step.get("draws", {})
        algorithm.modules().train()
        logs = algorithm.update(
            Batch(doubles(x).flatten(0, 1), torch.tensor(y).flatten(), n_domains, np.random.default_rng())
        )
        assert logs.keys() == step["returned"].keys()
        for name, value in step["returned"].items():
            if (case["algorithm"], name) not in MISLOGGED:
                assert_matches(logs[name], value, f"{name} of step {number}")
        algorithm.modules().eval()
        assert_matches(
            algorithm.infer(doubles(REFERENCE["probe_inputs"]))[1], step["probe_logits"], f"logits of step {number}"
        )

    assert parameters.keys() == case["final_weights"].keys()
    for name, values in case["final_weights"].items():
        assert_matches(parameters[name], values, name)
    for name, values in case.get("final_state", {}).items():
        assert_matches(getattr(algorithm, name), values, name)
