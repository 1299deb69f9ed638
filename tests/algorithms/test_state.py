"""Whatever a plug-in keeps, a resumed run has it too, or the plug-in is refused."""

import copy
import random
from collections import Counter, defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from timm.scheduler import CosineLRScheduler
from torch.optim import lr_scheduler as schedulers

from oodbench.algorithms import Algorithm
from oodbench.compute.tensor_files import load_tree, save_tree
from oodbench.core.errors import UserError
from tests.algorithms.toy import plug_in, train


def assert_resumes(path, **members):
    """It is stopped twice, since what was restored must be fit to be saved again."""
    undisturbed, resumed, logs = plug_in(**members), plug_in(**members), []
    for steps in (3, 1, 2):
        logs += train(resumed, steps)
        save_tree(path / "state", resumed.state_dict())
        resumed = plug_in(**members)
        resumed.load_state_dict(load_tree(path / "state"))
    torch.testing.assert_close(logs, train(undisturbed, 6), rtol=0, atol=0)
    torch.testing.assert_close(resumed.weights(), undisturbed.weights(), rtol=0, atol=0)
    return logs


SCHEDULERS = {
    "cosine": lambda adam: schedulers.CosineAnnealingLR(adam, 6),
    "lambda": lambda adam: schedulers.LambdaLR(adam, lambda step: 1 / (1 + step)),
    "one cycle": lambda adam: schedulers.OneCycleLR(adam, 0.01, total_steps=10),
    "sequence": lambda adam: schedulers.SequentialLR(
        adam, [schedulers.LinearLR(adam), schedulers.MultiStepLR(adam, [1, 3])], [2]
    ),
    "timm": lambda adam: CosineLRScheduler(adam, 6),
}


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_scheduler_resumes(kind, tmp_path):
    def train_step(self, batch):
        logs = Algorithm.train_step(self, batch)
        self.schedulers[0].step(*[self.step + 1] * (kind == "timm"))
        return {**logs, "lr": torch.tensor(self.optimizer.param_groups[0]["lr"])}

    def build(self):
        self.schedulers = [SCHEDULERS[kind](self.optimizer)]

    logs = assert_resumes(tmp_path, build=build, train_step=train_step)
    assert logs[-1]["lr"] != logs[2]["lr"]


class Tally:
    def __init__(self):
        self.total = 0.0


def test_state_in_plain_python_resumes(tmp_path):
    def build(self):
        self.recent, self.by_step, self.seen, self.counts = deque(maxlen=2), defaultdict(list), set(), Counter()
        self.means, self.rows = [torch.zeros(())] * 2, [[]] * 2
        self.array, self.mood, self.best = np.zeros(2, np.float32), "calm", None
        self.tally, self.space = Tally(), SimpleNamespace(pair=(0, 1))
        self.generators = np.random.default_rng(0), np.random.RandomState(0), random.Random(0), torch.Generator()
        self.layers, self.views = [self.classifier], [self.classifier.weight.detach()]
        self.alias, self.squash = self.recent, torch.tanh

    def objective(self, batch):
        loss = self.risk(batch.x, batch.y)
        value = loss.detach().cpu()
        self.recent.append(value)
        self.by_step[self.step % 2, "key"].append(value.item())
        self.seen.add(self.step)
        self.counts[self.step % 2] += 1
        self.means[self.step % 2] = self.means[self.step % 2].cpu() + value
        self.rows[self.step % 2] = [*self.rows[self.step % 2], self.step]
        self.array += value.item()
        self.mood, self.best = self.mood + "!", np.float32(min(self.best or 9, value.item()) / 3)
        self.tally.total += value.item()
        self.space.pair = (self.space.pair[1], sum(self.space.pair))
        self.hparams["lr"] *= 2
        numbers = [
            *(sum(self.alias), sum(self.by_step[0, "key"]), len(self.seen), self.counts[0], *self.means, *self.array),
            *(sum(self.rows[0]), len(self.mood), self.best, self.tally.total, *self.space.pair, self.hparams["lr"]),
            *(generator.random() for generator in self.generators[:3]),
            torch.rand((), generator=self.generators[3]),
            *(self.layers[0].bias.detach().sum(), self.squash(self.views[0]).sum()),
        ]
        return loss, {"numbers": torch.tensor([float(number) for number in numbers], dtype=torch.float64)}

    assert_resumes(tmp_path, build=build, objective=objective)


def test_modes_freezing_and_accumulated_gradients_resume(tmp_path):
    def train_step(self, batch):
        if self.step == 2:
            self.featurizer.eval()
            self.classifier.bias.requires_grad_(False)
        loss = self.risk(batch.x, batch.y)
        loss.backward()
        if self.step % 2:
            self.optimizer.step()
            self.optimizer.zero_grad()
        return {"loss": loss}

    assert_resumes(tmp_path, train_step=train_step)


def test_a_snapshot_of_format_1_resumes():
    original, resumed = plug_in(), plug_in()
    train(original, 2)
    optimizers = {"optimizer": copy.deepcopy(original.optimizer.state_dict())}
    resumed.load_state_dict({"weights": original.weights(), "optimizers": optimizers, "numbers": {"step": 2}})
    torch.testing.assert_close(train(resumed, 2), train(original, 2), rtol=0, atol=0)


class Wrapper(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner = torch.optim.SGD(self.param_groups, lr=0.01, momentum=0.9)

    def step(self):
        self.inner.step()


def test_an_optimizer_inside_another_resumes(tmp_path):
    assert_resumes(tmp_path, build=lambda self: setattr(self, "optimizer", Wrapper(self.modules().parameters())))


@pytest.mark.parametrize(
    "make", [lambda self: schedulers.StepLR(self.optimizer, 1), lambda _: [Tally()], lambda _: torch.sigmoid]
)
def test_an_object_that_a_resumed_run_could_not_have_is_refused(make):
    algorithm = plug_in(build=lambda self: setattr(self, "late", torch.tanh))
    algorithm.late = make(algorithm)
    with pytest.raises(UserError, match="a resumed run would lose Mine's late"):
        algorithm.state_dict()
