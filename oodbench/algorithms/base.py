"""What every algorithm shares: its networks, its optimiser, the update step and its saved state."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, TypeVar

import numpy as np

from oodbench.core.deferred import F, nn, torch
from oodbench.core.errors import UserError
from oodbench.core.registry import Registry
from oodbench.datasets import Dataset
from oodbench.hparams import Hparams, Space
from oodbench.networks import heads

if TYPE_CHECKING:
    from oodbench.networks.featurizer import Featurizer

T = TypeVar("T")
Logs: TypeAlias = "dict[str, torch.Tensor]"
Objective: TypeAlias = "tuple[torch.Tensor, Logs]"


@dataclass(frozen=True)
class Task:
    n_classes: int
    n_domains: int
    channels: int
    make_featurizer: Callable[[int], Featurizer]
    """Builds a featurizer for images with that many channels."""
    device: torch.device
    dtype: torch.dtype


@dataclass(frozen=True)
class Batch:
    """Equally many images from each training domain, one domain after another."""

    x: torch.Tensor
    y: torch.Tensor
    n_domains: int
    random: np.random.Generator
    """This step's random stream."""
    draws: dict[str, torch.Tensor] = field(default_factory=dict)
    """What the algorithm's `draw` returned, on the device."""

    def by_domain(self, rows: torch.Tensor) -> torch.Tensor:
        """[n, ...] as [domain, image, ...]."""
        return rows.unflatten(0, (self.n_domains, -1))

    def split(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        return list(zip(self.by_domain(self.x), self.by_domain(self.y), strict=True))

    @property
    def domains(self) -> torch.Tensor:
        return torch.arange(len(self.y), device=self.y.device) // (len(self.y) // self.n_domains)

    def risks(self, logits: torch.Tensor) -> torch.Tensor:
        """Each domain's mean cross-entropy."""
        return self.by_domain(F.cross_entropy(logits, self.y, reduction="none")).mean(dim=1)

    def tensor(self, values: Any) -> torch.Tensor:
        """Host numbers on the batch's device, without waiting for it."""
        tensor = values if isinstance(values, torch.Tensor) else torch.as_tensor(np.asarray(values))
        return tensor.to(self.x.device, self.x.dtype if tensor.is_floating_point() else None, non_blocking=True)


class Algorithm:
    """Most algorithms write `objective` and nothing else.

    Modules, tensors, optimisers and numbers that `build` assigns to attributes are moved to the
    device, saved and restored. Parameters that no other optimiser owns go to `self.optimizer`.
    """

    revision: ClassVar[int] = 1
    """Part of every run's id. Raise it when the algorithm's results change, so that its runs are redone."""
    space: ClassVar[Space] = {}
    """The algorithm's own hyperparameters."""
    min_domains: ClassVar[int] = 1
    min_batch_size: ClassVar[int] = 1
    linear_head_only: ClassVar[bool] = False
    tolerates_bf16: ClassVar[bool] = True
    replayable: ClassVar[bool] = False
    """A promise that Python does the same at every step of a `phase`, so that a GPU can replay the step."""

    def __init_subclass__(cls) -> None:
        # A parent cannot make that promise for code that it has not seen.
        cls.replayable = vars(cls).get("replayable", False)

    def __init__(self, task: Task, hparams: Hparams) -> None:
        self.task = task
        self.hparams = hparams
        self.step = 0
        self.switches: set[int] = set()
        """The steps at which an annealed weight changes."""
        self.featurizer = self.make_featurizer()
        self.n_features = self.featurizer.n_outputs
        self.classifier = self.make_classifier()
        self.build()
        for module in self.attributes(nn.Module).values():
            module.to(task.device, task.dtype)
        for tensor in self.attributes(torch.Tensor).values():
            tensor.data = tensor.data.to(task.device, task.dtype if tensor.is_floating_point() else None)
        optimizers = self.attributes(torch.optim.Optimizer).values()
        owned = {parameter for optimizer in optimizers for parameter in parameters_of(optimizer)}
        everything = [*self.modules().parameters(), *self.attributes(nn.Parameter).values()]
        self.optimizer = self.make_optimizer([p for p in everything if p.requires_grad and p not in owned])

    @classmethod
    def search_space(cls, dataset: Dataset) -> Space:
        return {**dataset.hparams, **cls.space}

    @classmethod
    def check(cls, hparams: Hparams, n_domains: int) -> None:
        """Refuse, at planning time, what could not train."""
        if mistake := _domainbed_habit(cls):
            raise UserError(f"{cls.__name__} {mistake}; see docs/extending.md")
        if n_domains < cls.min_domains:
            raise UserError(f"{cls.__name__} compares domains, so it needs {cls.min_domains} or more to train on")
        if hparams["batch_size"] < cls.min_batch_size:
            raise UserError(f"{cls.__name__} needs a batch_size of {cls.min_batch_size} or more")
        if cls.linear_head_only and hparams["nonlinear_classifier"]:
            raise UserError(f"{cls.__name__} needs a linear classifier")

    def make_featurizer(self) -> Featurizer:
        return self.task.make_featurizer(self.task.channels)

    def make_classifier(self) -> nn.Module:
        return heads.classifier(self.n_features, self.task.n_classes, self.hparams["nonlinear_classifier"])

    def build(self) -> None:
        """Create whatever the algorithm needs besides the featurizer and the classifier."""

    def make_optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return self.adam(parameters)

    def adam(self, parameters: Iterable[nn.Parameter], **settings: Any) -> torch.optim.Optimizer:
        defaults = {"lr": self.hparams["lr"], "weight_decay": self.hparams["weight_decay"]}
        return torch.optim.Adam(parameters, **{**defaults, **settings}, fused=True)

    def draw(self, batch: Batch) -> dict[str, Any]:
        """This step's numbers from `batch.random`. The step finds them in `batch.draws`."""
        return {}

    def phase(self) -> Hashable:
        """Which kind of step comes next, where there are several."""
        return None

    def objective(self, batch: Batch) -> Objective:
        """The loss to minimise, and the values to log."""
        raise NotImplementedError

    def train_step(self, batch: Batch) -> Logs:
        """Override this instead of `objective` when a step is more than one descent."""
        loss, logs = _checked(self.objective(batch))
        self.descend(loss)
        return logs

    def update(self, batch: Batch) -> Logs:
        logs = self.train_step(self.with_draws(batch))
        self.step += 1
        return {name: value.detach() for name, value in logs.items()}

    def with_draws(self, batch: Batch) -> Batch:
        return replace(batch, draws={name: batch.tensor(values) for name, values in self.draw(batch).items()})

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Features and logits."""
        features = self.featurizer(x)
        return features, self.classifier(features)

    def infer(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Features and logits for evaluation."""
        return self.forward(x)

    def risk(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(self.forward(x)[1], y)

    def descend(self, loss: torch.Tensor, optimizer: torch.optim.Optimizer | None = None) -> None:
        optimizer = optimizer or self.optimizer
        loss.backward(inputs=parameters_of(optimizer))
        optimizer.step()
        optimizer.zero_grad()

    def gradients(self, loss: torch.Tensor, create_graph: bool = False) -> list[torch.Tensor]:
        parameters = parameters_of(self.optimizer)
        return list(torch.autograd.grad(loss, parameters, create_graph=create_graph, materialize_grads=True))

    def apply_gradients(self, gradients: Sequence[torch.Tensor]) -> None:
        for parameter, gradient in zip(parameters_of(self.optimizer), gradients, strict=True):
            # The fused optimiser reads raw memory, so a gradient must be laid out like its parameter.
            same_layout = gradient.stride() == parameter.stride()
            parameter.grad = gradient if same_layout else torch.empty_like(parameter).copy_(gradient)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def annealed(self, at: int, before: float, after: float, new_lr: float | None = None) -> float:
        """A weight that switches at step `at`. Adam restarts there, as the gradients' scale jumps."""
        self.switches.add(at)
        if self.step == at:
            self.optimizer.state.clear()
            for group in self.optimizer.param_groups:
                group["lr"] = group["lr"] if new_lr is None else new_lr
        return before if self.step < at else after

    def modules(self) -> nn.ModuleDict:
        return nn.ModuleDict(self.attributes(nn.Module))

    def weights(self) -> dict[str, torch.Tensor]:
        """What prediction needs. The tensors are the live ones, not copies."""
        tensors = {name: tensor.detach() for name, tensor in self.attributes(torch.Tensor).items()}
        return {**self.modules().state_dict(), **tensors}

    def load_weights(self, weights: dict[str, torch.Tensor]) -> None:
        live = self.weights()
        for name in live.keys() | weights.keys():
            if name in live and name in weights and live[name].shape == weights[name].shape:
                live[name].copy_(weights[name])
            elif name in weights and "." not in name:  # A tensor that a step first creates, or resizes.
                setattr(self, name, weights[name].to(self.task.device))
            else:
                raise UserError(f"the saved {name} does not fit {type(self).__name__}; create its module in build()")

    def state_dict(self) -> dict[str, Any]:
        """What training needs to go on exactly."""
        optimizers = self.attributes(torch.optim.Optimizer)
        scalars = {name: value.item() for name, value in vars(self).items() if isinstance(value, np.generic)}
        return {
            "weights": self.weights(),
            "optimizers": {name: optimizer.state_dict() for name, optimizer in optimizers.items()},
            "numbers": {**self.attributes(int), **self.attributes(float), **scalars},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        from oodbench.compute.tensor_files import load_optimizer

        self.load_weights(state["weights"])
        for name, saved in state["optimizers"].items():
            load_optimizer(getattr(self, name), saved)
        vars(self).update(state["numbers"])

    def attributes(self, kind: type[T]) -> dict[str, T]:
        return {name: value for name, value in vars(self).items() if isinstance(value, kind)}


def _domainbed_habit(cls: type[Algorithm]) -> str | None:
    """What a class ported from DomainBed defines that would fail in a job, or be silently ignored."""
    if cls.update is not Algorithm.update:
        return "overrides update(); write objective(self, batch) or train_step(self, batch) instead"
    if "input_shape" in inspect.signature(cls.__init__).parameters:
        return "has DomainBed's __init__(); create its modules in build(self) instead"
    if hasattr(cls, "predict") and cls.forward is Algorithm.forward and cls.infer is Algorithm.infer:
        return "defines predict(), which evaluation never calls; return features and logits from infer(self, x)"
    return None


def _checked(objective: Any) -> Objective:
    match objective:
        case (torch.Tensor() as loss, dict() as logs) if all(map(torch.is_tensor, logs.values())):
            return loss, logs
    raise UserError('objective() should return the loss and a dict of tensors to log, as in: loss, {"loss": loss}')


def parameters_of(optimizer: torch.optim.Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


ALGORITHMS: Registry[Algorithm] = Registry("algorithm")
