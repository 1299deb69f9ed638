"""A replayed step must be the step that Python would have taken."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from oodbench.algorithms import ALGORITHMS
from oodbench.algorithms.erm import ERM
from oodbench.compute.replay import Replays
from oodbench.compute.snapshots import seed_everything
from oodbench.core.errors import UserError
from oodbench.training.runner import Runner
from tests.algorithms.toy import BUILT_IN, DELAYS, build, plug_in, toy_batch, toy_hparams
from tests.helpers import needs_gpu

REPLAYABLE = [name for name in BUILT_IN if ALGORITHMS[name].replayable]
SWITCH = 7


def switching_midway(name):
    values = toy_hparams(name, draw=1, resnet_dropout=0.1)
    return values | {key: SWITCH for key in values if key.endswith(DELAYS)} | {"d_steps_per_g_step": 1}


def take_steps(step, device, count=2 * SWITCH):
    logs = []
    for number in range(count):
        seed_everything(number)
        logs.append(step(toy_batch(number, device=device)))
    return logs


class Kernels(TorchDispatchMode):
    """What a recording would fix: each operation, its shapes and its plain numbers."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
        if operation.namespace == "aten":
            self.seen.append((operation, tree_map_only(torch.Tensor, torch.Tensor.size, (args, kwargs))))
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("name", REPLAYABLE)
def test_steps_that_would_be_replayed_launch_the_recorded_kernels(name, monkeypatch):
    traces = {}

    def run(replays, key, work, inputs):
        with Kernels() as kernels:
            outputs = work(inputs)
        traces.setdefault((replays, key), []).append(kernels.seen)
        return outputs

    monkeypatch.setattr(Replays, "run", run)
    algorithm = build(name, switching_midway(name))
    places = {key: tensor.data_ptr() for key, tensor in algorithm.weights().items()}
    take_steps(Runner(algorithm).step, algorithm.task.device)
    assert places == {key: tensor.data_ptr() for key, tensor in algorithm.weights().items()}
    for calls in traces.values():
        assert len(calls) > 3
        assert all(kernels == calls[2] for kernels in calls[3:])


@pytest.mark.parametrize("name", REPLAYABLE)
def test_the_runner_s_steps_and_predictions_are_the_algorithm_s_own(name, exact_kernels):
    plain, runner = build(name, switching_midway(name)), Runner(build(name, switching_midway(name)))
    device = plain.task.device
    torch.testing.assert_close(take_steps(runner.step, device), take_steps(plain.update, device))
    assert bool(runner._replays._recordings) == (device.type == "cuda")
    torch.testing.assert_close(runner.algorithm.weights(), plain.weights())
    for algorithm in (plain, runner.algorithm):
        algorithm.modules().eval()
    for number in range(5):
        images = toy_batch(number, device=device).x
        torch.testing.assert_close(tuple(runner.infer(images).values()), plain.infer(images))


class Heir(ERM):
    pass


class DrawsAnX(ERM):
    replayable = True

    def draw(self, batch):
        return {"x": 7}

    def train_step(self, batch):
        return {"images": batch.x, "drawn": batch.draws["x"]}


def test_a_draw_may_have_any_name():
    erm = build("ERM", toy_hparams("ERM"))
    batch = toy_batch(0, device=erm.task.device)
    logs = Runner(DrawsAnX(erm.task, erm.hparams)).step(batch)
    assert logs["images"].equal(batch.x) and logs["drawn"] == 7


class Rolls(ERM):
    replayable = True

    def objective(self, batch):
        return super().objective(batch)[0] * batch.random.random(), {}


class Counts(ERM):
    replayable = True

    def objective(self, batch):
        self.count = getattr(self, "count", 0) + 1
        return super().objective(batch)


def test_a_subclass_does_not_inherit_the_promise():
    assert ERM.replayable and not Heir.replayable


@pytest.mark.parametrize(("kind", "message"), [(Rolls, "batch.random only in draw"), (Counts, "its count must be")])
def test_a_broken_promise_is_refused_on_any_device(kind, message):
    erm = build("ERM", toy_hparams("ERM"))
    with pytest.raises(UserError, match=message):
        take_steps(Runner(kind(erm.task, erm.hparams)).step, erm.task.device)


def scheduled(self):
    self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, step_size=1000)


def stepping_the_schedule(self, batch):
    logs = ERM.train_step(self, batch)
    self.schedule.step()
    return logs


def decaying(self, batch):
    self.optimizer.param_groups[0]["lr"] *= 0.9
    return {}


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"objective": lambda self, batch: (self.risk(batch.x, batch.y) * self.step, {})}, "freeze self.step"),
        ({"build": scheduled, "train_step": stepping_the_schedule}, "its schedule must"),
        ({"train_step": decaying}, "its optimizer's lr must"),
        ({"draw": decaying}, "its optimizer's lr must"),
        ({"draw": lambda self, batch: vars(self).update(weight=self.step / 10) or {}}, "its weight must"),
        (
            {"build": lambda self: setattr(self, "seen", []), "train_step": lambda self, _: self.seen.append(1) or {}},
            "its seen must",
        ),
    ],
)
def test_what_a_replay_would_freeze_is_refused_before_any_recording(members, message):
    algorithm = plug_in(replayable=True, **members)
    with pytest.raises(UserError, match=message):
        take_steps(Runner(algorithm).step, algorithm.task.device, count=1)


def test_a_replayed_prediction_may_not_read_the_step():
    algorithm = plug_in(replayable=True, infer=lambda self, x: self.forward(x * self.step))
    with pytest.raises(UserError, match=r"freeze self\.step"):
        Runner(algorithm).infer(toy_batch(0, device=algorithm.task.device).x)
    assert algorithm.step == 0


def test_the_step_is_known_through_draw_phase_and_annealed():
    def train_step(self, batch):
        known = [self.phase(), self.annealed(2, 5, 7, new_lr=0.5)]
        return {"known": batch.draws["step"] + sum(known)}

    algorithm = plug_in(
        replayable=True,
        train_step=train_step,
        phase=lambda self: self.step % 2,
        draw=lambda self, _: {"step": self.step},
    )
    logs = take_steps(Runner(algorithm).step, algorithm.task.device, count=4)
    assert [step["known"].item() for step in logs] == [5, 7, 9, 11]


@needs_gpu
def test_work_that_reads_the_gpu_is_never_replayed():
    replays = Replays()

    def squared(inputs):
        return {"y": inputs["x"] * inputs["x"].item()}

    results = [replays.run("key", squared, {"x": torch.tensor(x, device="cuda")})["y"].item() for x in range(6)]
    assert results == [0, 1, 4, 9, 16, 25]


@needs_gpu
@pytest.mark.parametrize("name", ["ERM", "ANDMask", "DANN", "IGA", "MIRO"])
def test_a_compiled_backbone_takes_the_same_steps(name, exact_kernels, monkeypatch):
    values = switching_midway(name) | {"freeze_bn": True}
    plain = build(name, values)
    monkeypatch.setenv("OODBENCH_COMPILE", "1")
    runner = Runner(build(name, values))
    logs = [take_steps(step, "cuda", count=8) for step in (runner.step, plain.update)]
    assert runner.algorithm.featurizer.compiled == (name not in ("IGA", "MIRO"))
    torch.testing.assert_close(*logs, atol=1e-3, rtol=1e-3)
