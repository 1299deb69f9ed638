"""A plug-in that is written for DomainBed, or forgotten, gets a message that says what to do."""

from typing import TYPE_CHECKING

import pytest

from oodbench.algorithms import ALGORITHMS, Algorithm
from oodbench.core.errors import UserError
from oodbench.jobs.planner import plan_sweep
from tests.helpers import run_here, tiny_sweep

if TYPE_CHECKING:
    from oodbench.algorithms.inputs import Task


@pytest.fixture
def sweep_with(images, tmp_path, monkeypatch):
    def make(**methods):
        monkeypatch.setitem(ALGORITHMS._entries, "Ported", type("Ported", (Algorithm,), methods))
        return tiny_sweep(images, tmp_path, algorithms=["Ported"], test_envs=[0], steps=1)

    return make


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"update": lambda self, minibatches, unlabeled=None: {}}, "Ported overrides update"),
        ({"__init__": lambda self, input_shape, num_classes, num_domains, hparams: None}, "modules in build"),
        ({"predict": lambda self, x: x}, "evaluation never calls"),
    ],
)
def test_domainbed_s_methods_are_refused_at_planning(methods, message, sweep_with):
    with pytest.raises(UserError, match=message):
        plan_sweep(sweep_with(**methods))


def test_an_annotation_may_name_what_only_a_type_checker_imports(sweep_with):
    def init(self, task: Task, hparams):
        Algorithm.__init__(self, task, hparams)

    plan = plan_sweep(sweep_with(__init__=init))
    assert [job.stage for job in plan.jobs].count("train") == 1


@pytest.mark.parametrize("returned", [lambda loss: loss, lambda loss: (loss, {"loss": loss.item()})])
def test_an_objective_of_the_wrong_shape_is_explained(returned, sweep_with):
    with pytest.raises(UserError, match="should return the loss and a dict of tensors"):
        run_here(sweep_with(objective=lambda self, batch: returned(self.risk(batch.x, batch.y))))
