"""An algorithm's steps and predictions, replayed on a GPU where the algorithm allows it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from oodbench.algorithms import Algorithm, Batch
from oodbench.compute.replay import Replays, Tensors
from oodbench.core.errors import UserError

_DRAW = "draw/"


class Runner:
    def __init__(self, algorithm: Algorithm) -> None:
        self.algorithm = algorithm
        self._replays = Replays()

    def step(self, batch: Batch) -> Tensors:
        algorithm = self.algorithm
        if not algorithm.replayable:
            return algorithm.update(batch)
        if algorithm.step in algorithm.switches:
            self._replays = Replays()
        draws = {_DRAW + name: tensor for name, tensor in algorithm.with_draws(batch).draws.items()}
        inputs = {"x": batch.x, "y": batch.y, **draws}
        logs = self._replays.run(("step", algorithm.phase()), self._train_step, inputs)
        algorithm.step += 1
        return logs

    @torch.no_grad()
    def infer(self, images: Tensor) -> Tensors:
        """`features` and `logits`. The modules must be in evaluation mode."""
        inputs = {"x": images}
        return self._replays.run("infer", self._infer, inputs) if self.algorithm.replayable else self._infer(inputs)

    def _infer(self, inputs: Tensors) -> Tensors:
        features, logits = self.algorithm.infer(inputs["x"])
        return {"features": features, "logits": logits}

    def _train_step(self, inputs: Tensors) -> Tensors:
        draws = {name.removeprefix(_DRAW): tensor for name, tensor in inputs.items() if name.startswith(_DRAW)}
        random: Any = _NoRandom()
        batch = Batch(inputs["x"], inputs["y"], self.algorithm.task.n_domains, random, draws)
        with _state_kept_in_place(self.algorithm), _capturable(self.algorithm):
            return {name: value.detach() for name, value in self.algorithm.train_step(batch).items()}


class _NoRandom:
    def __getattr__(self, name: str) -> Any:
        raise UserError("a replayable algorithm may use batch.random only in draw(); a replay would repeat the numbers")


@contextmanager
def _state_kept_in_place(algorithm: Algorithm) -> Iterator[None]:
    """A replay reads the memory that was recorded, so a tensor that a step replaces is copied back there."""
    before = dict(vars(algorithm))
    yield
    for name, new in list(vars(algorithm).items()):
        old = before.get(name)
        if new is old:
            continue
        if not (isinstance(new, Tensor) and isinstance(old, Tensor) and new.shape == old.shape):
            raise UserError(f"{type(algorithm).__name__} is replayable, so its {name} must be a tensor made in build()")
        setattr(algorithm, name, old.copy_(new.detach()))


@contextmanager
def _capturable(algorithm: Algorithm) -> Iterator[None]:
    """The flag changes nothing in a fused optimiser, but torch insists on it in a recording and warns outside one."""
    recording = algorithm.task.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    optimizers = algorithm.attributes(torch.optim.Optimizer).values() if recording else ()
    groups = [group for optimizer in optimizers for group in optimizer.param_groups if group.get("fused")]
    for group in groups:
        group["capturable"] = True
    yield
    for group in groups:
        group["capturable"] = False
