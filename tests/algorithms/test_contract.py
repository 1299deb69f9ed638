"""What every registered algorithm must do."""

from contextlib import nullcontext

import pytest
import torch

from oodbench.algorithms import ALGORITHMS
from oodbench.compute.hardware import Hardware
from oodbench.compute.tensor_files import load_tree, save_tree
from oodbench.core.errors import UserError
from oodbench.jobs.planner import plan_sweep
from oodbench.training import models
from tests.algorithms.toy import BUILT_IN, accuracy, build, toy_hparams, train
from tests.helpers import tiny_sweep

pytestmark = pytest.mark.parametrize("name", BUILT_IN)


def assert_finite(algorithm, logs):
    assert all(value.isfinite() for step in logs for value in step.values())
    assert all(tensor.isfinite().all() for tensor in algorithm.weights().values())


def test_learns_at_its_defaults(name):
    algorithm = build(name, toy_hparams(name))
    while accuracy(algorithm) < 0.95:
        assert algorithm.step < 700
        train(algorithm, 10)
    assert algorithm.step > 0


def test_stays_finite_in_bf16_under_random_draws(name):
    for draw in range(4):
        algorithm = build(name, toy_hparams(name, draw, at_once=True, batch_size=4), precision="bf16")
        before = algorithm.featurizer.weights_identity()
        assert_finite(algorithm, train(algorithm, 8 if "DANN" in name else 4))
        assert algorithm.featurizer.weights_identity() != before
        assert all(parameter.dtype == torch.float32 for parameter in algorithm.modules().parameters())


def test_a_restored_copy_goes_on_identically(name, tmp_path):
    values = toy_hparams(name, at_once=True)
    original = build(name, values)
    train(original, 3)
    save_tree(tmp_path / "state", original.state_dict())
    restored = build(name, values, seed=1)
    restored.load_state_dict(load_tree(tmp_path / "state"))
    torch.testing.assert_close(train(restored, 3), train(original, 3), rtol=0, atol=0)
    torch.testing.assert_close(restored.weights(), original.weights(), rtol=0, atol=0)


def test_a_step_never_reads_a_value_back_from_the_device(name, monkeypatch):
    """The meta device holds no values, so a read raises, as does a tensor that was left on the CPU."""
    monkeypatch.setattr(models, "choose_hardware", lambda _: Hardware(torch.device("meta"), bf16=False))
    for optimizer in (torch.optim.Adam, torch.optim.SGD):
        monkeypatch.setattr(optimizer, "step", lambda _: None)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    with torch.device("meta"):
        algorithm = build(name, toy_hparams(name, at_once=True))
    logs = train(algorithm, 2)
    assert {value.device.type for step in logs for value in step.values()} == {"meta"}


@pytest.mark.parametrize("n_domains", [1, 2])
def test_few_domains_work_or_are_refused_when_planning(name, n_domains, images, tmp_path):
    sweep = tiny_sweep(
        images, tmp_path, algorithms=[name], split="single_source" if n_domains == 1 else "leave_one_out"
    )
    if n_domains < ALGORITHMS[name].min_domains:
        with pytest.raises(UserError, match=f"{name} compares domains, so it needs 2"):
            plan_sweep(sweep, read_data=False)
        return
    assert {len(job.spec["train_envs"]) for job in plan_sweep(sweep, read_data=False).jobs[1:]} == {n_domains}
    algorithm = build(name, toy_hparams(name, at_once=True), n_domains)
    before = algorithm.featurizer.weights_identity()
    assert_finite(algorithm, train(algorithm, 3))
    assert algorithm.featurizer.weights_identity() != before
