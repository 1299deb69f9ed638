"""Optimisers as PyTorch users make them: each is used, and no parameter is left out in silence."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.optim import SGD

from oodbench.algorithms import ALGORITHMS, Algorithm, assembly
from oodbench.core.errors import UserError
from oodbench.networks.featurizer import Featurizer
from tests.algorithms.toy import BUILT_IN, build, plug_in, toy_batch, toy_hparams, train


def whole(self):
    self.optimizer = SGD(self.modules().parameters(), lr=0.1)


def under_another_name(self):
    self.sgd = SGD(self.modules().parameters(), lr=0.1)


def in_a_list(self):
    self.optimizers = [SGD(module.parameters(), lr=0.1) for module in (self.featurizer, self.classifier)]


def head_alone(self):
    self.featurizer.requires_grad_(False)
    self.optimizer = SGD(self.classifier.parameters(), lr=0.1)


def with_frozen_parameters(self):
    whole(self)
    self.featurizer.requires_grad_(False)


@pytest.mark.parametrize("made", [whole, under_another_name, in_a_list, head_alone, with_frozen_parameters])
def test_an_optimizer_from_build_takes_the_steps_of_a_plain_loop(made):
    algorithm = plug_in(build=made)
    plain = copy.deepcopy(nn.Sequential(algorithm.featurizer, algorithm.classifier))
    sgd = SGD(plain.parameters(), lr=0.1)
    for step in range(2):
        batch = toy_batch(step, device=algorithm.task.device)
        nn.functional.cross_entropy(plain(batch.x), batch.y).backward()
        sgd.step()
        sgd.zero_grad()
    train(algorithm, 2)
    torch.testing.assert_close(list(algorithm.modules().parameters()), list(plain.parameters()))


def test_optimizers_and_listed_tensors_follow_the_move_to_the_device():
    def made(self):
        self.optimizer = torch.optim.Adagrad(self.modules().parameters())
        self.means = {"a": [torch.zeros(2)]}

    built = plug_in(build=made)
    moved = type(built)(replace(built.task, dtype=torch.float64), built.hparams)
    assert set(moved.optimizer.state) == set(moved.modules().parameters())
    kept = [moved.means["a"][0], *(state["sum"] for state in moved.optimizer.state.values())]
    assert {(tensor.dtype, tensor.device.type) for tensor in kept} == {(torch.float64, moved.task.device.type)}


def module_after_the_optimizer(self):
    self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 1)
    self.late = nn.Linear(1, 1)


def optimizer_after_the_default(self):
    self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 1)
    self.head_optimizer = SGD(self.classifier.parameters())


@pytest.mark.parametrize(
    ("made", "message"),
    [
        (lambda self: setattr(self, "optimizer", SGD(self.classifier.parameters())), "leaves out .* self.featurizer"),
        (module_after_the_optimizer, "leaves out .* self.late"),
        (optimizer_after_the_default, "before reading self.optimizer"),
        (lambda self: setattr(self, "heads", [nn.Linear(1, 1)]), r"heads\[0\] would be neither trained"),
        (lambda self: setattr(self, "gains", {"a": nn.Parameter(torch.ones(1))}), "nn.ParameterList"),
    ],
)
def test_parameters_that_would_train_by_surprise_or_not_at_all_are_refused(made, message):
    with pytest.raises(UserError, match=message):
        plug_in(build=made)


def test_an_attribute_may_not_hide_a_method_that_the_loop_calls():
    with pytest.raises(UserError, match=r"self\.weights hides the method"):
        plug_in(build=lambda self: setattr(self, "weights", torch.ones(3)))


def test_unfreezing_what_no_optimizer_holds_is_refused():
    held, loose = plug_in(build=with_frozen_parameters), plug_in(build=head_alone)
    for algorithm in (held, loose):
        algorithm.featurizer.requires_grad_()
    assembly.check_thawed(held)
    with pytest.raises(UserError, match=r"unfroze parameters of self\.featurizer"):
        assembly.check_thawed(loose)


def test_an_objective_may_not_step_an_optimizer_that_will_be_stepped_again():
    def objective(self, batch):
        self.descend(self.risk(batch.x, batch.y), self.sgd)

    with pytest.raises(UserError, match="write train_step"):
        train(plug_in(build=under_another_name, objective=objective), 1)


def test_a_train_step_that_calls_the_default_steps_its_other_optimizers_itself():
    algorithm = plug_in(
        build=lambda self: setattr(self, "sgd", SGD(self.classifier.parameters(), lr=1)),
        train_step=lambda self, batch: Algorithm.train_step(self, batch),
    )
    head = algorithm.classifier.weight.clone()
    train(algorithm, 1)
    assert algorithm.classifier.weight.equal(head)


@pytest.mark.parametrize("name", [name for name in BUILT_IN if ALGORITHMS[name].replayable])
def test_whether_the_backbone_is_compiled_is_settled_before_the_first_step(name, monkeypatch):
    erm = build("ERM", toy_hparams("ERM"))
    values = toy_hparams(name, batch_size=2)
    monkeypatch.setattr("oodbench.networks.featurizer._compiled_features", lambda: Featurizer._features)
    task = replace(erm.task, make_featurizer=lambda channels: Featurizer(values, channels, 8, False, compiled=True))
    algorithm = ALGORITHMS[name](task, values)
    recorded = algorithm.featurizer.compiled
    train(algorithm, 1)
    assert algorithm.featurizer.compiled == recorded == (name not in ("IGA", "MIRO"))
