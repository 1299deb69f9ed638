"""An algorithm's steps and predictions, replayed on a GPU where the algorithm allows it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oodbench.algorithms import Algorithm, Batch
from oodbench.algorithms.base import detached
from oodbench.algorithms.state import contents, optimizers_of
from oodbench.compute.replay import Replays, Tensors
from oodbench.core.errors import UserError
from oodbench.training.quick_adam import quicken

_DRAW = "draw/"
_BATCH_TENSORS = ("x", "y", "unlabeled", "domain_ids")


class Runner:
    def __init__(self, algorithm: Algorithm, on_embeddings: bool = False) -> None:
        self.algorithm = algorithm
        # A CPU replays nothing, but checks that a GPU could. That would take longer than a head's whole step.
        is_tiny = on_embeddings and algorithm.task.device.type == "cpu"
        self._is_direct = is_tiny or not algorithm.replayable
        for optimizer in optimizers_of(algorithm).values() if is_tiny else ():
            quicken(optimizer)
        self._replays = Replays()
        # These two run at every step, outside the recording. Checking them costs time, so the defaults are spared.
        kind = type(algorithm)
        self._prepares_steps = kind.draw is not Algorithm.draw or kind.phase is not Algorithm.phase

    def step(self, batch: Batch) -> Tensors:
        algorithm = self.algorithm
        if self._is_direct:
            return algorithm.update(batch)
        if algorithm.step in algorithm.switches:
            self._replays = Replays()
        with _state_kept_in_place(algorithm) if self._prepares_steps else nullcontext():
            draws = {_DRAW + name: tensor for name, tensor in algorithm.with_draws(batch).draws.items()}
            phase = algorithm.phase()
        inputs = {name: tensor for name in _BATCH_TENSORS if (tensor := getattr(batch, name)) is not None} | draws
        logs = self._replays.run(("step", phase), self._train_step, inputs)
        algorithm.step += 1
        return logs

    @torch.no_grad()
    def infer(self, images: Tensor) -> Tensors:
        """`features` and `logits`. The modules must be in evaluation mode."""
        if self._is_direct:
            return self._infer({"x": images})
        with self.algorithm.step_hidden():
            return self._replays.run(("infer", self.algorithm.phase()), self._infer, {"x": images})

    def _infer(self, inputs: Tensors) -> Tensors:
        features, logits = self.algorithm.infer(inputs["x"])
        return {"features": features, "logits": logits}

    def _train_step(self, inputs: Tensors) -> Tensors:
        draws = {name.removeprefix(_DRAW): tensor for name, tensor in inputs.items() if name.startswith(_DRAW)}
        random: Any = _NoRandom()
        tensors = {name: inputs[name] for name in _BATCH_TENSORS if name in inputs}
        n_domains = len(inputs["domain_ids"]) if "domain_ids" in inputs else self.algorithm.task.n_domains
        batch = Batch(n_domains=n_domains, random=random, draws=draws, **tensors)
        with _state_kept_in_place(self.algorithm), _capturable(self.algorithm), self.algorithm.step_hidden():
            return detached(self.algorithm.train_step(batch))


class _NoRandom:
    def __getattr__(self, name: str) -> Any:
        raise UserError("a replayable algorithm may use batch.random only in draw(); a replay would repeat the numbers")


@contextmanager
def _state_kept_in_place(algorithm: Algorithm) -> Iterator[None]:
    """A replay reads the memory and the numbers that were recorded.

    So a tensor that a step replaces is copied back there, and any other change is refused.
    """
    tensors, (values, settings) = algorithm.attributes(Tensor), _recorded(algorithm)
    yield
    for name, old in tensors.items():
        new = getattr(algorithm, name, None)
        if new is not old and isinstance(new, Tensor) and new.shape == old.shape:
            setattr(algorithm, name, old.copy_(new.detach()))
    new_values, new_settings = _recorded(algorithm)
    changed = _differences(values, new_values)
    if algorithm.step not in algorithm.switches:  # At a switch, the step is recorded anew.
        changed += _differences(settings, new_settings)
    if changed:
        raise UserError(
            f"{type(algorithm).__name__} is replayable, so its {changed[0].partition('[')[0]} must be a tensor made "
            "in build(), or not change: a replay would freeze it. For a scheduler or other state in Python, set "
            "replayable = False"
        )


def _recorded(algorithm: Algorithm) -> tuple[dict[str, Any], dict[str, Any]]:
    """What a recording fixes: the attributes' values, and the optimisers' settings."""
    found = contents(algorithm)
    values = {path: _as_recorded(value) for path, value in found.items() if not path.startswith("switches[")}
    settings = {
        f"{path}'s {key}[{number}]": _as_recorded(value) if isinstance(value, Tensor) else value
        for path, optimizer in found.items()
        if isinstance(optimizer, torch.optim.Optimizer)
        for number, group in enumerate(optimizer.param_groups)
        for key, value in group.items()
    }
    return values, settings


def _differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    pairs = {key: (old.get(key, ...), new.get(key, ...)) for key in old | new}
    return [key for key, (was, now) in pairs.items() if was is not now and was != now]


def _as_recorded(value: Any) -> Any:
    """What must stay equal. A container's parts are compared one by one, so its own type is enough."""
    if isinstance(value, Tensor):
        return value.data_ptr(), value.shape
    if isinstance(value, np.ndarray | np.generic):
        return value.tobytes()
    return type(value) if isinstance(value, dict | list | tuple) else value


@contextmanager
def _capturable(algorithm: Algorithm) -> Iterator[None]:
    """The flag changes nothing in a fused optimiser, but torch insists on it in a recording and warns outside one."""
    recording = algorithm.task.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    optimizers = optimizers_of(algorithm).values() if recording else ()
    groups = [group for optimizer in optimizers for group in optimizer.param_groups if group.get("fused")]
    for group in groups:
        group["capturable"] = True
    yield
    for group in groups:
        group["capturable"] = False
