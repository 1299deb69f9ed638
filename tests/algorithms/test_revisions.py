"""A built-in algorithm's results change only together with its revision."""

from dataclasses import replace

import pytest
import torch

from oodbench.algorithms import ALGORITHMS, Algorithm
from oodbench.compute.snapshots import seed_everything
from tests.algorithms.toy import BUILT_IN, DELAYS, build, toy_batch, toy_hparams
from tests.helpers import ROOT
from tests.revisions import REFRESH, check_outputs

STORED = ROOT / "tests/data/algorithm_revisions.json"
STEPS, SWITCH, SIZE = 4, 2, 4
CASES = {"defaults": (0, {"freeze_bn": False}), "drawn": (1, {"freeze_bn": True, "resnet_dropout": 0.1})}
# These read gradients' signs. Live BatchNorm makes some gradients zero, and rounding then decides their sign.
NEED_FROZEN_NORMS = ("ANDMask", "SANDMask")


@pytest.fixture
def float64():
    """Initial weights too: drawn in float32, their last bit would depend on the processor."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def outputs_of(name, draw, fixed):
    values = toy_hparams(name, draw, batch_size=SIZE, **fixed)
    values["freeze_bn"] |= name in NEED_FROZEN_NORMS
    values |= {key: SWITCH for key in values if key.endswith((*DELAYS, "d_steps_per_g_step"))}
    task = replace(build("ERM", values).task, device=torch.device("cpu"), dtype=torch.float64)
    seed_everything("revisions")
    algorithm = ALGORITHMS[name](task, values)
    start = {key: tensor.clone() for key, tensor in algorithm.weights().items()}
    outputs = {}
    for step in range(STEPS):
        seed_everything(step)
        batch = toy_batch(step, size=SIZE)
        for key, value in algorithm.update(replace(batch, x=batch.x.double())).items():
            outputs.setdefault(key, []).append(value.item())
    moved = {}
    for key, tensor in algorithm.weights().items():
        if tensor.is_floating_point():
            part = key.partition(".")[0]
            moved[part] = moved.get(part, 0) + (tensor - start[key]).abs().sum().item()
    algorithm.modules().eval()
    with torch.no_grad():
        logits = algorithm.infer(toy_batch(STEPS, n_domains=1, size=2).x.double())[1]
    return {**outputs, "moved": [moved[part] for part in sorted(moved)], "logits": logits.numpy()}


@pytest.mark.parametrize("name", BUILT_IN)
def test_results_are_those_of_the_revision(name, float64):
    outputs = {f"{case} {key}": values for case in CASES for key, values in outputs_of(name, *CASES[case]).items()}
    check_outputs(STORED, name, ALGORITHMS[name].revision, outputs)


def test_a_raise_in_any_parent_raises_the_subclass_s_revision():
    def revision(first, second, own):
        parents = tuple(type("Parent", (Algorithm,), {"revision": number}) for number in (first, second))
        return type("Child", parents, {"revision": own}).revision - Algorithm.revision + 1

    assert [revision(*numbers) for numbers in [(1, 1, 1), (1, 1, 2), (2, 1, 2), (2, 2, 2)]] == [1, 2, 3, 4]


def test_a_refresh_stores_new_revisions_and_never_overwrites_one(tmp_path, monkeypatch):
    path = tmp_path / "stored.json"

    def refused(revision, outputs, message):
        with pytest.raises(pytest.fail.Exception, match=message):
            check_outputs(path, "Mine", revision, outputs)

    monkeypatch.delenv(REFRESH, raising=False)
    refused(1, {"loss": 1.0}, "no outputs for revision 1")
    monkeypatch.setenv(REFRESH, "1")
    check_outputs(path, "Mine", 1, {"loss": 1.0})
    first = path.read_text()
    check_outputs(path, "Mine", 1, {"loss": 1 + 1e-8})
    for changed in ({"loss": 1.001}, {"loss": [1.0, 1.0]}, {"loss": 1.0, "penalty": 0.0}):
        refused(1, changed, "raise `revision`")
    assert path.read_text() == first
    check_outputs(path, "Mine", 2, {"loss": 1.001})
    refused(1, {"loss": 1.0}, "fell from 2 to 1")
    monkeypatch.delenv(REFRESH)
    check_outputs(path, "Mine", 2, {"loss": 1.001})
