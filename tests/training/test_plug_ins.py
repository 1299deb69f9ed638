"""Plug-ins in the real loop: modules' modes, logged values and checkpoints."""

import contextlib
import copy

import pytest
import torch

from oodbench.algorithms import ALGORITHMS, Algorithm
from oodbench.compute import interruption
from oodbench.compute.tensor_files import load_tree
from oodbench.core import progress
from oodbench.core.errors import UserError
from oodbench.networks.featurizer import batch_norms
from oodbench.training.evaluation import Diverged
from oodbench.training.logs import Means
from oodbench.training.models import Classifier
from tests.helpers import records, run_here, tiny_sweep


class Distilled(Algorithm):
    def build(self):
        self.teacher = copy.deepcopy(self.featurizer).requires_grad_(False).eval()
        batch_norms(self.teacher)[0].running_mean.fill_(3)
        self.offsets = [0.0]

    def objective(self, batch):
        if self.step == 1:
            self.classifier.eval()
        self.offsets[0] += 1
        self.teacher(batch.x)
        risks = batch.risks(self.forward(batch.x)[1])
        modes = [any(module.training for module in part.modules()) for part in self.modules().values()]
        return risks.mean(), {"loss": risks.mean(), "risks": risks, "trains": torch.tensor(modes)}


@pytest.mark.parametrize("suffix", ["", "+SWAD"])
def test_modes_last_through_checkpoints_and_resumes(suffix, images, tmp_path, monkeypatch):
    monkeypatch.setitem(ALGORITHMS._entries, "Distilled", Distilled)
    monkeypatch.setattr(progress, "listeners", [lambda _: interruption.request()])
    sweep = tiny_sweep(images, tmp_path, algorithms=["Distilled" + suffix], test_envs=[0], keep_checkpoints="all")
    while not records(tmp_path) or not list(tmp_path.glob("*/step6.safetensors")):
        interruption._requested.clear()
        with contextlib.suppress(interruption.Interrupted):
            run_here(sweep)
    (lines,) = records(tmp_path).values()
    assert all((line["trains_0"], line["trains_2"]) == (1, 0) for line in lines)
    assert lines[-1]["trains_1"] == (1 / 7 if suffix else 0)
    assert (lines[-1]["risks_0"] + lines[-1]["risks_1"]) / 2 == pytest.approx(lines[-1]["loss"])
    (last,) = tmp_path.glob("*/step6.safetensors")
    assert (load_tree(last)["weights"]["teacher.backbone.0.1.running_mean"] == 3).all()
    assert Classifier(last).algorithm.offsets == [7]
    for key in lines[-1].keys() - {"loss"}:
        if not key.startswith(("risks_", "trains_")):
            with pytest.raises(UserError, match=f"collide with the records' {key}"):
                Means().add({key: torch.ones(())}, 0.0)


def test_parameters_that_no_optimizer_stepped_are_named(images, tmp_path, monkeypatch, caplog):
    class HeadOnly(Algorithm):
        def build(self):
            self.head_optimizer = self.adam(self.classifier.parameters())

        def train_step(self, batch):
            self.descend(self.risk(batch.x, batch.y), self.head_optimizer)
            return {}

    monkeypatch.setitem(ALGORITHMS._entries, "HeadOnly", HeadOnly)
    run_here(tiny_sweep(images, tmp_path, algorithms=["HeadOnly"], test_envs=[0], steps=1))
    assert "No optimiser took a step for the parameters of self.featurizer" in caplog.messages


def test_each_element_of_a_logged_tensor_gets_its_mean():
    means, grid = Means(), torch.tensor([[1, 2], [3, 200]], dtype=torch.uint8)
    for step in range(400):
        means.add({"grid": grid, "one": torch.ones(1, dtype=torch.bfloat16), "odd": torch.tensor(step % 2 == 1)}, 0.5)
    expected = {"grid_0_0": 1, "grid_0_1": 2, "grid_1_0": 3, "grid_1_1": 200, "one": 1, "odd": 0.5, "step_time": 0.5}
    assert means.take() == expected
    means.add({"risks": torch.tensor([1, torch.inf])}, 0.0)
    with pytest.raises(Diverged, match="its risks is not finite"):
        means.take()


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([{"risk": 2, "risk_1": 1}], "risk_1 would collide"),
        ([{"risk_1": 1}, {"risk": 2}], "risk would collide"),
        ([{"step_time": 1}], "step_time would collide"),
        ([{"risk": 2}, {"risk": 1}], "risk changed shape"),
        ([{"pixels": 1001}], "log 1000 at most"),
    ],
)
def test_logs_that_a_record_cannot_hold_are_refused(steps, message):
    means = Means()
    with pytest.raises(UserError, match=message):
        for sizes in steps:
            means.add({name: torch.ones(size) for name, size in sizes.items()}, 0.0)
